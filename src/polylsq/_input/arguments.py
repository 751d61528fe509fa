"""Resolves a caller's arguments to columns: names are looked up, and xarray axes are aligned.

A key is a column of group labels, given as `by`. A series is one y sequence along the row axis.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
lazy import polars as pl
lazy import xarray as xr
lazy from dask.array import broadcast_to, zeros

from polylsq._core.dataset import ColumnNames, Coordinate, Labels
from polylsq._core.errors import DataError
from polylsq._core.libraries import (
    FRAME_LIBRARIES,
    build_labelled,
    get_dask_array,
    get_library,
    is_dask_array,
    is_dask_backed,
)
from polylsq._core.options import DataOptions, normalize_axis
from polylsq._input.alignment import check_same_index, check_same_labels, find_column_order
from polylsq._input.columns import count_axes
from polylsq._input.frames import ColumnSource, get_name, is_name, is_table, is_xarray
from polylsq._input.predictors import (
    NamedInput,
    check_inputs,
    list_covariates,
    list_order_by,
    list_sigma_x,
    list_variables,
    split_matrix,
)

_PLAIN_TYPES = frozenset((np.ndarray, list, float, type(None)))  # types without names or indexes


class InputColumns(NamedTuple):
    """The caller's columns, in their original containers."""

    x: Any
    y: Any
    sigma: Any
    weights: Any
    keys: dict[str, Any]  # by key name
    library: str  # the frame library in which results are returned
    column_names: ColumnNames = ColumnNames()
    predictors: tuple[NamedInput, ...] = ()  # the variables after x, then the covariates
    x_name: str | None = None  # set if x was given as a named variable, which can span a grid

    @property
    def inputs(self) -> list[tuple[str, Any]]:
        """The name and values of x and of each predictor."""
        return [(self.x_name or "x", self.x)] + [(p.name, p.values) for p in self.predictors]

    @property
    def arguments(self) -> list[tuple[str, Any]]:
        """The name and values of every column that is given."""
        roles = [("y", self.y), *self.inputs, ("sigma", self.sigma), ("weights", self.weights)]
        roles += [("by", key) for key in self.keys.values()]
        return [role for role in roles if role[1] is not None]

    def map_columns(self, function: Callable[[Any, str], Any]) -> InputColumns:
        """Replace every column but y with `function(values, name)`."""
        return self._replace(
            x=function(self.x, self.x_name or "x"),
            sigma=function(self.sigma, "sigma"),
            weights=function(self.weights, "weights"),
            keys={name: function(key, "by") for name, key in self.keys.items()},
            predictors=tuple(
                p._replace(values=function(p.values, p.name)) for p in self.predictors
            ),
        )


def resolve_columns(
    x: Any,
    y: Any,
    options: DataOptions,
    needs_y: bool = True,
    inputs: Sequence[NamedInput] | None = None,
) -> InputColumns:
    """Look up the columns that are given by name, and check that their labels are aligned.

    `inputs`, if given, are the variables and covariates, and replace x and `options.covariates`.
    """
    data, by, sigma, weights = options.data, options.by, options.sigma, options.weights
    if (
        data is by is options.covariates is options.order_by is options.sigma_x is inputs is None
        and _PLAIN_TYPES.issuperset(map(type, (x, y, sigma, weights)))
        and x is not None
        and y is not None
        and (count_axes(x) != 2 or count_axes(y) != 1)
    ):
        return InputColumns(x, y, sigma, weights, {}, "polars")
    x, y, sigma, weights = map(_wrap_variable, (x, y, sigma, weights))
    source = y if data is None and is_xarray(y) else data
    frame = None if source is None else ColumnSource(source)
    labels, keys = _split_keys(by, frame)
    if inputs is None:
        inputs = [*list_variables(x, frame), *list_covariates(options.covariates, frame)]
        inputs += list_order_by(options.order_by, frame) + list_sigma_x(options.sigma_x)
    if has_variables := bool(inputs and inputs[0].role == "variable"):
        x = inputs[0].values
    column_names = ColumnNames()
    if frame is None:
        roles = [("x", x), ("y", y), ("sigma", sigma), *(("by", key) for key in keys)]
        for role, value in roles + [(i.label, i.values) for i in inputs if i.role != "categorical"]:
            if isinstance(value, str):
                raise TypeError(f"{role} is the name {value!r}, so give the frame or file as data")
    else:
        options.resolve_weights(frame.__contains__, frame.names)
        x, y, keys, noise, inputs, column_names = _look_up_columns(
            frame, x, y, keys, options.noise_column, inputs, needs_y
        )
        if options.noise_column is not None:
            sigma, weights = (noise, None) if weights is None else (None, noise)
    if x is None or (y is None and needs_y):
        raise TypeError("give both x and y, or a frame or file as data")
    is_column = (
        frame is not None and frame.library in FRAME_LIBRARIES and column_names.x is not None
    )
    if not (has_variables or is_column) and y is not None and (variables := split_matrix(x, y)):
        has_variables, x, inputs = True, variables[0].values, [*variables, *inputs]
    x_name, predictors = (inputs[0].name, inputs[1:]) if has_variables else (None, inputs)
    if predictors:
        check_inputs(x_name or get_x_name(x, column_names, predictors), predictors, column_names)
        predictors = [item._replace(values=_wrap_variable(item.values)) for item in predictors]
    x, named_keys = _wrap_variable(x), _name_keys(labels, list(map(_wrap_variable, keys)))
    columns = InputColumns(
        x, y, sigma, weights, named_keys, "polars", column_names, tuple(predictors), x_name
    )
    # These steps are conditional because they would slow down every small fit.
    if is_table(y):
        columns = columns.map_columns(lambda values, name: _align_columns(name, values, y))
    if "dask" in sys.modules and any(is_dask_backed(values) for _, values in columns.arguments):
        reference = select_template(columns) if y is None else y
        columns = columns.map_columns(lambda values, _: _match_laziness(values, reference))
        columns = columns._replace(y=_match_laziness(y, reference))
    library = _check_labels(columns, data)
    return columns if library == columns.library else columns._replace(library=library)


def _check_labels(columns: InputColumns, data: Any) -> str:
    """Reject misaligned labels, and return the library of the first argument from a frame."""
    roles = columns.arguments if data is None else [("data", data), *columns.arguments]
    libraries = [get_library(value) for _, value in roles]
    if "pandas" in libraries:
        check_same_index([role for role in roles if get_library(role[1]) == "pandas"])
    # Beside a DataArray y, or the zeros that replace it, each argument is aligned by dimension.
    is_aligned_later = columns.x_name is not None if columns.y is None else is_xarray(columns.y)
    if "xarray" in libraries and not is_aligned_later:
        check_same_labels({role: v for role, v in columns.arguments if is_xarray(v)})
    return next((library for library in libraries if library in FRAME_LIBRARIES), "polars")


def select_template(columns: InputColumns) -> Any:
    """Return the input whose shape and container per-row results take if there is no y."""
    if not columns.predictors:
        return columns.x
    return max(
        (values for _, values in columns.inputs),
        key=lambda values: (count_axes(values), is_dask_backed(values), bool(get_library(values))),
    )


def get_x_name(x: Any, column_names: ColumnNames, predictors: Sequence[NamedInput]) -> str:
    """Beside covariates, `at` refers to x by name, so an array from a dict takes its key."""
    has_key = predictors and isinstance(column_names.x, str)
    return get_name(x, column_names.x if has_key else "x")


def _wrap_variable(value: Any) -> Any:
    """Convert an xarray Variable to a DataArray without coordinates. Keep other values."""
    is_variable = is_xarray(value) and isinstance(value, xr.Variable)
    return xr.DataArray(value.to_base_variable()) if is_variable else value


def _align_columns(name: str, frame: Any, y: Any) -> Any:
    """If both are frames, put the columns of `frame` in the order of y's."""
    if not (is_table(frame) and is_table(y)):
        return frame
    columns, y_columns = (
        list(v.column_names if get_library(v) == "pyarrow" else v.columns) for v in (frame, y)
    )
    if (order := find_column_order(name, columns, y_columns)) == columns:
        return frame
    return frame.select(order) if get_library(frame) == "pyarrow" else frame[order]


def _look_up_columns(
    frame: ColumnSource,
    x: Any,
    y: Any,
    keys: list[Any],
    noise_column: str | None,
    inputs: Sequence[NamedInput],
    needs_y: bool,
) -> tuple[Any, Any, list[Any], Any, list[NamedInput], ColumnNames]:
    """Return x, y, the keys, the sigma or weight column and the inputs, with names looked up."""
    is_column = functools.partial(is_name, frame=frame)
    is_name_list = isinstance(y, list | tuple) and all(isinstance(item, str) for item in y)
    y_names = list(y) if is_name_list and not is_column(y) else []
    if len(set(y_names)) < len(y_names):
        raise ValueError(f"y names a column twice, {y_names}; name each once")
    other_names = [*y_names, *filter(is_column, (noise_column, *keys))]
    other_names += [item.values for item in inputs if is_column(item.values)]
    if needs_y and (x is None or y is None):
        x, y = frame.infer_x_and_y(x, y, [*filter(is_column, (x, y)), *other_names])
    names = [*filter(is_column, (x, y)), *other_names]
    column_names = ColumnNames(
        x if is_column(x) else None,
        y if is_column(y) else y_names or None,
        keys if keys and all(map(is_column, keys)) else None,
        noise_column,
    )
    columns = frame.select_columns(names) if names else {}

    def resolve(value: Any) -> Any:
        return columns.get(value, value) if is_column(value) else value

    if y_names:
        y = frame.combine_columns({name: columns[name] for name in y_names})
    inputs = [
        item._replace(values=resolve(item.values), column_name=item.values)
        if is_column(item.values)
        else item
        for item in inputs
    ]
    keys = list(map(resolve, keys))
    return resolve(x), resolve(y), keys, resolve(noise_column), inputs, column_names


def _split_keys(by: Any, frame: ColumnSource | None) -> tuple[list[Any], list[Any]]:
    """Return the label of each key, or "" if it has none, and each key as a name or an array."""
    if by is None:
        return [], []
    if get_library(by) == "pandas" and getattr(by, "nlevels", 1) > 1:
        by = [by.get_level_values(level) for level in range(by.nlevels)]
    if is_table(by):
        source = ColumnSource(by)
        by = source.select_columns(source.names)
    if isinstance(by, Mapping):
        labels, keys = list(by), list(by.values())
    else:
        is_list = isinstance(by, list | tuple) and not is_name(by, frame)
        keys = list(by) if is_list and _is_key_list(by, frame) else [by]
        labels = [key if is_name(key, frame) else get_name(key, "") for key in keys]
    if not keys:
        raise ValueError("by must have at least one key")
    return labels, keys


def _is_key_list(by: Any, frame: ColumnSource | None) -> bool:
    """Whether a list holds several keys, rather than the values of one key."""
    if not by or any(isinstance(v, Sized) and not isinstance(v, str | bytes) for v in by[:32]):
        return True
    # One existing name suffices, so that a misspelt name next to it is reported as unknown.
    return (
        frame is not None
        and all(map(is_name, by))
        and len(set(by)) == len(by)
        and (len(by) == 1 or any(name in frame for name in by))
    )


def _name_keys(labels: list[Any], keys: list[Any]) -> dict[str, Any]:
    names = [str(label) or f"key{i if len(keys) > 1 else ''}" for i, label in enumerate(labels)]
    if len(set(names)) < len(names):
        raise ValueError(f"by has several keys of one name, {names}; name them in a dict")
    return dict(zip(names, keys, strict=True))


def rename_keys[Key](keys: dict[str, Key], fitted_keys: pl.DataFrame | None) -> dict[str, Key]:
    """Give `keys` the names and order of `fitted_keys`. Other names pair by position."""
    if fitted_keys is None or not keys:
        return keys
    if len(keys) != len(names := fitted_keys.columns):
        raise ValueError(f"the fit is grouped by {names}, but by has {list(keys)}; give each key")
    if keys.keys() == set(names):
        return {name: keys[name] for name in names}
    return dict(zip(names, keys.values(), strict=True))


def _match_laziness(value: Any, reference: Any) -> Any:
    """Make a Dask column compatible with `reference`, which is y if there is one, or else x."""
    if not is_dask_backed(value):
        return value
    if not is_dask_backed(reference):  # `value` is no larger than `reference`, which is in memory
        return value.compute()
    if is_dask_array(value) and any(size != size for size in value.shape):  # NaN if unknown
        return value.copy().compute_chunk_sizes()
    return value


def strip_labels(columns: InputColumns, axis: Any) -> tuple[InputColumns, Any, Labels]:
    """For a DataArray y, return plain arrays in its axis order, the row axis and the labels."""
    y = columns.y
    check_data_array(y)
    row_dimension = _find_row_dimension(columns.x, y, axis)
    plain = columns.map_columns(lambda values, name: _align_to_y(values, name, y, row_dimension))
    labels = get_series_labels(y, (row_dimension,))
    return plain._replace(y=get_values(y)), y.dims.index(row_dimension), labels


def check_data_array(y: Any) -> None:
    if hasattr(y, "data_vars"):
        raise TypeError(f"y is a Dataset; choose one of its variables, {list(y.data_vars)}")


def get_series_labels(y: Any, row_dims: tuple[Any, ...]) -> Labels:
    """Return the labels of the other dimensions. A grid's `row_dims` are named as one dimension."""
    coords = {
        name: Coordinate(coord.dims, np.array(coord.data), dict(coord.attrs))
        for name, coord in y.coords.items()
        if set(row_dims).isdisjoint(coord.dims)
    }
    row_dimension = row_dims[0] if len(row_dims) == 1 else "_".join(map(str, row_dims))
    return Labels(tuple(dim for dim in y.dims if dim not in row_dims), coords, row_dimension)


def transpose_like_fit(labels: Labels, axis: int, y: Any) -> Any:
    """Transpose y to the axis order of a fit."""
    other_dims = [dim for dim in y.dims if dim not in labels.dims]
    if len(other_dims) != 1 or y.ndim != len(labels.dims) + 1:
        raise DataError(
            f"the fit has the dimensions {labels.dims} and one along x, but y has {y.dims}"
        )
    return y.transpose(*labels.dims[:axis], *other_dims, *labels.dims[axis:])


def create_labelled_zeros(labels: Labels, shape: tuple[int, ...], axis: int, x: Any) -> Any:
    """Return a broadcast zero y, labelled with the rows of x and the series of a fit."""
    if not is_xarray(x):
        if np.ndim(x) == 1:
            row_coords = {} if is_dask_backed(x) else {labels.row_dimension: np.asarray(x)}
            x = xr.DataArray(x, row_coords, (labels.row_dimension,))
        elif np.ndim(x) == len(shape) + 1:
            row_dims = (*labels.dims[:axis], labels.row_dimension, *labels.dims[axis:])
            x = xr.DataArray(x, dims=row_dims)
    other_dims = [dim for dim in getattr(x, "dims", ()) if dim not in labels.dims]
    if len(other_dims) != 1:
        raise DataError(f"x must have one dimension besides {labels.dims}; or call the fit on it")
    sizes = list(zip(labels.dims, shape, strict=True))
    sizes.insert(axis, (other_dims[0], x.sizes[other_dims[0]]))
    coords = {name: c.variable for name, c in x.coords.items() if other_dims[0] in c.dims}
    dims, lengths = zip(*sizes, strict=True)
    series_coords = {name: tuple(coord) for name, coord in labels.coords.items()}
    return build_labelled(
        xr.DataArray, np.broadcast_to(0.0, lengths), series_coords | coords, dims=dims
    )


def create_chunked_zeros(zero_y: Any, chunks: dict[Any, Any]) -> Any:
    """Return Dask zeros like `zero_y`, using `chunks` for each dimension whose size they match."""
    sizes = [
        chunks[d] if sum(chunks.get(d, [-1])) == n else "auto" for d, n in zero_y.sizes.items()
    ]
    return zero_y.copy(deep=False, data=zeros(zero_y.shape, chunks=tuple(sizes)))


def _find_row_dimension(x: Any, y: Any, axis: Any) -> Any:
    if isinstance(axis, str) and axis not in y.dims:
        raise ValueError(f"axis must be one of y's dimensions, {y.dims}, not {axis!r}")
    if axis is None and is_xarray(x):
        if x.ndim != 1:
            raise DataError(f"x has the dimensions {x.dims}; name the one to fit along as axis")
        if x.dims[0] not in y.dims:
            raise DataError(f"x runs along {x.dims[0]!r}, but y has the dimensions {y.dims}")
        return x.dims[0]
    row_dimension = axis if isinstance(axis, str) else y.dims[normalize_axis(axis, y.shape)]
    if is_xarray(x) and x.ndim and row_dimension not in x.dims and set(x.dims) <= set(y.dims):
        raise ValueError(
            f"axis is {row_dimension!r}, but x has only the dimensions {x.dims}; choose one of them"
        )
    return row_dimension


def check_aligned(values: Any, name: str, y: Any) -> None:
    """Reject a DataArray whose dimensions and coordinates are not among those of y."""
    if not set(values.dims) <= set(y.dims):
        raise DataError(f"{name} has the dimensions {values.dims}, but y has only {y.dims}")
    try:
        xr.align(values, y, join="exact", copy=False)
    except ValueError:
        raise DataError(
            f"{name} and y have different coordinates, so their values may not correspond; "
            "align them with xarray.align"
        ) from None


def _align_to_y(values: Any, name: str, y: Any, row_dimension: Any) -> Any:
    """Convert a DataArray to a plain array that is 1-D along the rows, or shaped like y."""
    if not is_xarray(values):
        return values
    check_aligned(values, name, y)
    if values.dims in ((), (row_dimension,)):
        return get_values(values)
    if is_dask_backed(y):  # broadcast chunk by chunk, to avoid an array of y's full size
        chunks = {dim: y.variable.chunksizes[dim] for dim in values.dims}
        plain = values.variable.to_base_variable()  # an index variable cannot be chunked
        expanded = plain.chunk(chunks).set_dims(y.dims).transpose(*y.dims)
        return broadcast_to(expanded.data, y.shape, y.chunks)
    return values.variable.set_dims(dict(y.sizes)).transpose(*y.dims).to_numpy()


def get_values(array: Any) -> Any:
    if is_dask_backed(array):
        return get_dask_array(array)
    # NumPy has no time zones or categories, so xarray stores those as pandas arrays.
    if isinstance(array.dtype, np.dtype) or array.ndim != 1:
        return array.to_numpy()
    return array.variable.to_index()
