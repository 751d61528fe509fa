"""Splits the arguments x and `covariates` into named inputs: variables and covariates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from polylsq._core.dataset import ColumnNames
from polylsq._core.errors import DataError
from polylsq._core.libraries import is_dask_array
from polylsq._core.model import MAX_VARIABLES
from polylsq._core.validation import as_list
from polylsq._core.x_axis import NUMERIC_AXIS
from polylsq._input.columns import count_axes, materialize_iterator
from polylsq._input.frames import ColumnSource, get_name, is_name, is_table, is_xarray


class NamedInput(NamedTuple):
    """A variable or covariate, in the caller's container."""

    name: str
    values: Any  # or, until it is looked up, the name of a column
    # None stands for any covariate.
    role: Literal["variable", "order_by", "sigma_x", "numeric", "categorical"] | None
    column_name: Any = None  # in `data`

    @property
    def label(self) -> str:
        """The description of this input in errors."""
        if self.role in ("order_by", "sigma_x"):
            return self.role
        return f"the {'variable' if self.role == 'variable' else 'covariate'} {self.name!r}"


def list_variables(x: Any, frame: ColumnSource | None) -> list[NamedInput]:
    """Return the variables of a dict or a list of names, and none for any other x."""
    if isinstance(x, Mapping):
        items = list(x.items())
    elif frame is not None and is_name_list(x, frame):
        items = [(name, name) for name in as_list(x)]
    else:
        return []
    return _create_variables(items)


def is_name_list(x: Any, frame: ColumnSource) -> bool:
    """Whether x lists columns of `frame`. A list of numbers or of ISO dates is values."""
    if _is_name_array(x, frame):
        return True
    if not isinstance(x, list | tuple) or not x or is_name(x, frame):
        return False
    if not all(isinstance(item, str | tuple) and is_name(item, frame) for item in x):
        return False
    return x[0] in frame or NUMERIC_AXIS.as_time(x[0]) is None or x[0].isalpha()


def _is_name_array(values: Any, frame: ColumnSource | None) -> bool:
    """Whether `values` is an array or pandas Index of column names, such as `df.columns[:2]`."""
    is_array = type(values) is np.ndarray or hasattr(type(values), "inferred_type")
    if frame is None or not is_array or values.ndim != 1 or not 0 < len(values) <= len(frame.names):
        return False
    return all(isinstance(item, str) and item in frame for item in values)


def split_matrix(x: Any, y: Any) -> list[NamedInput]:
    """Return the columns of a frame or 2-D array x as variables if y is 1-D, and otherwise none."""
    if not (is_table(x) or count_axes(x) == 2) or is_table(y) or count_axes(y) != 1:
        return []
    if is_xarray(x) and is_xarray(y) and x.dims[1] == y.dims[0]:
        x = x.transpose()
    if is_table(x):
        return _create_variables(list(get_table_columns(x).items()))
    if hasattr(x, "toarray"):
        raise TypeError("x is a sparse matrix; convert it to a dense array with x.toarray()")
    if hasattr(y, "__len__") and not is_dask_array(y) and not is_dask_array(x) and len(x) != len(y):
        raise DataError(
            f"x has {len(x):,} rows but y has {len(y):,} values; give one column of x for each "
            "variable, or a dict of variables"
        )
    return _create_variables(list(get_matrix_columns(x, "x").items()))


def get_table_columns(table: Any) -> dict[Any, Any]:
    source = ColumnSource(table)
    return source.select_columns(source.names)


def get_matrix_columns(matrix: Any, name: str) -> dict[Any, Any]:
    """Return a view for each index of the last axis, by its text label or else by its index."""
    if isinstance(matrix, list | tuple) and not (matrix and isinstance(matrix[0], np.ndarray)):
        # An object array keeps large integers, dates and text beside floats.
        items = np.array(matrix, object)
        if items.ndim < count_axes(matrix):
            raise _create_ragged_error(name)
        return dict(enumerate(np.moveaxis(items, -1, 0).tolist()))
    if isinstance(matrix, list | tuple):
        if len(set(map(np.shape, matrix))) > 1:
            raise _create_ragged_error(name)
        matrix = (np.ma.stack if any(map(np.ma.is_masked, matrix)) else np.array)(matrix)
    elif not (is_xarray(matrix) or is_dask_array(matrix) or np.ma.isMaskedArray(matrix)):
        matrix = np.asarray(matrix)
    labels: Sequence[Any] = range(matrix.shape[-1])
    if is_xarray(matrix) and (index := matrix.indexes.get(matrix.dims[-1])) is not None:
        if index.is_unique and all(isinstance(label, str) for label in index):
            labels = list(index)
        matrix = matrix.drop_vars(matrix.dims[-1])
    return {label: matrix[..., position] for position, label in enumerate(labels)}


def _create_ragged_error(name: str) -> DataError:
    return DataError(f"{name} has rows of different lengths, so it is not an array")


def format_input_name(label: Any) -> str:
    """An integer label, such as the index of an array's column, gives x0, x1 and so on."""
    return f"x{label}" if isinstance(label, int | np.integer) else str(label)


def _create_variables(items: list[tuple[Any, Any]]) -> list[NamedInput]:
    if not 1 <= len(items) <= MAX_VARIABLES:
        raise DataError(
            f"x must have from 1 to {MAX_VARIABLES} variables, not {len(items):,}; "
            "further linear inputs can be given as covariates"
        )
    return [_create_input(label, values, "variable") for label, values in items]


def _create_input(label: Any, values: Any, role: Literal["variable"] | None) -> NamedInput:
    item = NamedInput(format_input_name(label), materialize_iterator(values), role)
    if values is None:
        raise TypeError(f"{item.label} is None; give its values, or the name of a column")
    return item


def list_covariates(covariates: Any, frame: ColumnSource | None) -> list[NamedInput]:
    if covariates is None:
        return []
    if is_table(covariates):
        covariates = get_table_columns(covariates)
    if isinstance(covariates, Mapping):
        return [_create_input(label, values, None) for label, values in covariates.items()]
    convert = as_list if _is_name_array(covariates, frame) else materialize_iterator
    covariates = convert(covariates)
    is_list = isinstance(covariates, list | tuple) and not is_name(covariates, frame)
    inputs = []
    for item in covariates if is_list else [covariates]:
        is_column = isinstance(item, str) or (frame is not None and is_name(item, frame))
        if (label := item if is_column else get_name(item, "")) == "":
            raise TypeError(
                "covariates must be column names, a dict of arrays, a frame or a named Series, "
                f"not an unnamed {type(covariates).__name__}; use covariates={{'name': values}}"
            )
        inputs.append(_create_input(label, item, None))
    return inputs


def list_order_by(order_by: Any, frame: ColumnSource | None) -> list[NamedInput]:
    if order_by is None:
        return []
    if isinstance(order_by, str) or (frame is not None and is_name(order_by, frame)):
        return [NamedInput(str(order_by), order_by, "order_by")]
    if frame is not None and is_name_list(order_by, frame):
        raise TypeError(f"order_by takes one column, not the list {order_by!r}; name one of them")
    return [NamedInput(get_name(order_by, "order_by"), materialize_iterator(order_by), "order_by")]


def list_sigma_x(sigma_x: Any) -> list[NamedInput]:
    if sigma_x is None:
        return []
    return [NamedInput("sigma_x", materialize_iterator(sigma_x), "sigma_x")]


def check_inputs(x_name: str, predictors: Sequence[NamedInput], columns: ColumnNames) -> None:
    """Reject a name that occurs twice, and a column that has two roles."""
    predictors = [item for item in predictors if item.role not in ("order_by", "sigma_x")]
    roles = {
        name: role
        for role, names in (
            ("y", columns.y),
            ("by", columns.by),
            ("sigma or weights", columns.noise),
        )
        for name in (names if isinstance(names, list) else [names])
    }
    inputs = [(columns.x, "x")]
    inputs += [(p.column_name, "x" if p.role == "variable" else "covariates") for p in predictors]
    for column, role in inputs:
        if column is not None and column in roles:
            usage = (
                f"twice in {role}" if roles[column] == role else f"in {roles[column]} and {role}"
            )
            raise ValueError(f"the column {column!r} is used {usage}; give each column one role")
        roles[column] = role
    name, count = Counter([x_name, *(item.name for item in predictors)]).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{count} variables or covariates have the name {name!r}; name them in a dict"
        )
