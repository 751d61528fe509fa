"""Matches the x and covariates of rows that are given to an existing fit with the fit's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from polylsq._core.dataset import Batch, Metadata, Predictor
from polylsq._core.errors import DataError
from polylsq._core.validation import as_list
from polylsq._input.columns import count_axes, get_shape
from polylsq._input.frames import ColumnSource, is_file, is_name, is_table, is_xarray
from polylsq._input.points import list_model_inputs, select_by_name, select_by_position
from polylsq._input.predictors import NamedInput, format_input_name, is_name_list, list_covariates


def match_inputs(
    metadata: Metadata, batch: Batch, x: Any, y: Any, data: Any, covariates: Any
) -> list[NamedInput] | None:
    """Return values or a column name for each input, in the fit's order.

    Return None for a plain x of a fit that has no other input, which needs no matching.
    """
    source = y if data is None and is_xarray(y) else data
    if source is None or x is None or is_name(x):
        is_list = False
    elif is_file(source):
        is_list = isinstance(x, list | tuple)
    else:
        is_list = is_name_list(x, ColumnSource(source))
    is_named = is_list or isinstance(x, Mapping) or _is_single_column_matrix(x, metadata, batch)
    if not (is_named or metadata.predictors or metadata.grid_shape) and covariates is None:
        return None
    inputs = list_model_inputs(metadata)
    if is_list:
        candidates = inputs if len(x) > len(metadata.variable_names) else _get_variables(inputs)
        given = _pair_inputs([(name, name) for name in x], candidates, "x")
    else:
        given = {} if x is None else _select_from_x(x, inputs, metadata, batch, source is not None)
    if covariates is not None:
        given |= _select_covariates(covariates, inputs[len(metadata.variable_names) :], source)
    matched = []
    for name, role, _, column_name in inputs:
        values = given.get(name, None if source is None else column_name)
        matched.append(item := NamedInput(name, values, role))
        if values is None:
            # A column of the same name may hold other values.
            cause = "is not given" if source is None else "was not a column chosen by name"
            argument = "x, as a dict or a frame" if role == "variable" else "covariates"
            raise DataError(f"{item.label} of the fit {cause}; give it in {argument}")
    return matched


def _is_single_column_matrix(x: Any, metadata: Metadata, batch: Batch) -> bool:
    """Whether x is like the frame or (n, 1) array that gave a fit its only variable."""
    if (batch.shape and batch.keys is None) or metadata.column_names.x is not None:
        return False
    if is_table(x):
        return list(map(format_input_name, ColumnSource(x).names)) == [metadata.x_name]
    return metadata.x_name == format_input_name(0) and get_shape(x)[1:] == (1,)


def _get_variables(inputs: Sequence[Predictor]) -> list[Predictor]:
    return [item for item in inputs if item.role == "variable"]


def _select_from_x(
    x: Any, inputs: Sequence[Predictor], metadata: Metadata, batch: Batch, has_data: bool
) -> dict[str, Any]:
    names, variable_count = [item.name for item in inputs], len(metadata.variable_names)
    if isinstance(x, Mapping):
        given = select_by_name(x, names)
        # With data, a misspelt name would silently give way to the fitted column.
        if has_data and len(given) < min(len(x), variable_count):
            raise DataError(f"the fit's inputs are {names}, but x has {list(x)}; use those names")
        return given
    # With one variable, x may be shaped like the y of a batch or a grid.
    has_columns = variable_count > 1 or not (
        metadata.grid_shape or (batch.shape and batch.keys is None)
    )
    if is_xarray(x) and variable_count > 1 and count_axes(x) > 1:
        coordinates = select_by_name(x, names)
        if coordinates.keys() >= set(names[:variable_count]):
            return coordinates
    if is_table(x):
        given = select_by_name(x, names)
        if has_columns and given.keys().isdisjoint(names[:variable_count]):
            raise DataError(
                f"the fit's variables are {names[:variable_count]}, but x has the columns "
                f"{ColumnSource(x).names}; rename them, or use .to_numpy() to pair them by position"
            )
        if has_columns or names[0] in given:
            return given
    elif has_columns and count_axes(x) > 1:
        return select_by_position(x, names, "x", len(names) - variable_count)
    return {names[0]: x}


def _select_covariates(covariates: Any, inputs: Sequence[Predictor], source: Any) -> dict[str, Any]:
    if is_table(covariates) and (given := select_by_name(covariates, [i.name for i in inputs])):
        return given
    if is_file(source) and not isinstance(covariates, Mapping):
        items = [(name, name) for name in as_list(covariates)]
    else:
        frame = None if source is None or is_file(source) else ColumnSource(source)
        items = [(item.name, item.values) for item in list_covariates(covariates, frame)]
    return _pair_inputs(items, inputs, "covariates")


def _pair_inputs(
    items: Sequence[tuple[Any, Any]], inputs: Sequence[Predictor], argument: str
) -> dict[str, Any]:
    """Pair labelled values with `inputs` by name. Other labels pair by position, if none moves."""
    names = [item.name for item in inputs]
    aliases = {item.column_name: item.name for item in inputs} | {name: name for name in names}
    matches = [aliases.get(label) for label, _ in items]
    if None not in matches and len(set(matches)) == len(matches):
        return {aliases[label]: values for label, values in items}
    if len(items) == len(names) and all(
        match in (None, name) for match, name in zip(matches, names, strict=True)
    ):
        return {name: values for name, (_, values) in zip(names, items, strict=True)}
    raise DataError(
        f"{argument} has {[label for label, _ in items]}, but the fit has {names or 'none'}; "
        "use the fit's names, or give one for each in the fit's order"
    )
