"""Matches a caller's inputs to those of a fit, and converts the points at which it is evaluated."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
lazy import xarray as xr

from polylsq._core.dataset import Metadata, Points, Predictor, PredictorColumn
from polylsq._core.errors import DataError
from polylsq._core.libraries import get_library, is_dask_backed
from polylsq._input.alignment import check_same_index
from polylsq._input.columns import as_numbers, as_points, count_axes, materialize_iterator
from polylsq._input.frames import ColumnSource, is_table, is_xarray
from polylsq._input.grids import broadcast_array
from polylsq._input.levels import encode_levels
from polylsq._input.predictors import NamedInput, format_input_name, get_matrix_columns


def list_model_inputs(metadata: Metadata) -> list[Predictor]:
    """Return x as a `Predictor`, then the other variables and the covariates."""
    x = Predictor(metadata.x_name, "variable", metadata.x_axis, metadata.column_names.x)
    return [x, *metadata.predictors]


def select_by_name(container: Any, names: Sequence[str]) -> dict[str, Any]:
    """Return those of `names` that a dict, a frame or an xarray object has."""
    source = ColumnSource(container)
    labels = {format_input_name(label): label for label in source.names}
    labels |= {name: name for name in names if name in source}
    if not (labels := {name: labels[name] for name in names if name in labels}):
        return {}
    columns = source.select_columns(list(labels.values()))
    return {name: materialize_iterator(columns[label]) for name, label in labels.items()}


def select_by_position(
    matrix: Any, names: Sequence[str], argument: str, optional_count: int = 0
) -> dict[str, Any]:
    """Name the columns of an array. The last `optional_count` of `names` may be absent."""
    columns = get_matrix_columns(matrix, argument) if count_axes(matrix) else {}
    if any(isinstance(label, str) for label in columns):
        return {name: columns[name] for name in names if name in columns}
    if len(columns) not in (len(names), len(names) - optional_count) or not columns:
        actual = f"has {len(columns):,} in its last axis" if count_axes(matrix) else "is a scalar"
        raise DataError(
            f"the fit has the {len(names)} inputs {list(names)}, but {argument} {actual}; give a "
            "dict or a frame with these names, or an array with one column for each"
        )
    return dict(zip(names, columns.values(), strict=False))


def as_model_points(at: Any, metadata: Metadata, name: str = "at") -> Points:
    """Convert points with a value for every input of a fit, and broadcast them to one shape."""
    if not metadata.predictors and not isinstance(at, Mapping):
        return as_points(at, metadata.x_axis, name)
    inputs = list_model_inputs(metadata)
    names = [item.name for item in inputs]
    values = _select_inputs(at, names, name, len(metadata.variable_names))
    if missing := [input_name for input_name in names if input_name not in values]:
        raise DataError(
            f"{name} has no {' or '.join(map(repr, missing))}; give every input of the fit: {names}"
        )
    check_same_index([(n, v) for n, v in values.items() if get_library(v) == "pandas"])
    if labelled := {n: v for n, v in values.items() if is_xarray(v)}:
        values |= zip(labelled, xr.broadcast(*align_inputs(labelled)), strict=True)
    columns = [_convert_input(values[item.name], item) for item in inputs]
    shape = broadcast_shapes({n: c.values.shape for n, c in zip(names, columns, strict=True)})
    x, *predictors = (c.map_values(lambda array: broadcast_array(array, shape)) for c in columns)
    return Points(np.asanyarray(x.values), x.tick, tuple(predictors))


def _select_inputs(
    at: Any, names: Sequence[str], argument: str, variable_count: int
) -> dict[str, Any]:
    if is_dask_backed(at) and not is_xarray(at):
        at = at.compute()
    if hasattr(at, "iloc") and at.ndim == 1:  # a row of a frame, labelled with its columns
        at = dict(at.items()) if at.index.inferred_type == "string" else at.to_numpy()
    if isinstance(at, Mapping) or is_table(at):
        return select_by_name(at, names)
    if is_xarray(at) and (coordinates := select_by_name(at, names)):
        return coordinates
    at = materialize_iterator(at)
    if variable_count == 1 and count_axes(at) == 1:
        labels = get_matrix_columns(at, argument) if is_xarray(at) else {}
        if not any(isinstance(label, str) for label in labels):
            example = ", ".join(f"{name!r}: ..." for name in names)
            raise DataError(
                f"{argument} is a flat sequence, which could be values of {names[0]!r} or one "
                f"point, as the fit has covariates; give every input by name: {{{example}}}"
            )
    return select_by_position(at, names, argument)


def align_inputs(arrays: Mapping[str, Any]) -> Any:
    try:
        return xr.align(*map(xr.DataArray, arrays.values()), join="exact", copy=False)
    except ValueError:
        raise DataError(
            f"the inputs {list(arrays)} have different coordinates, so their values may not "
            "correspond; align them with xarray.align"
        ) from None


def broadcast_shapes(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise DataError(
            f"the inputs have the shapes {dict(shapes)}, which do not broadcast together; give "
            "one length, or for a grid add an axis, as in rows[:, None]"
        ) from None


def _convert_input(values: Any, predictor: Predictor) -> PredictorColumn:
    label = NamedInput(predictor.name, values, predictor.role).label
    if predictor.role == "categorical":
        return encode_levels(values, label)
    if predictor.role == "numeric":
        return PredictorColumn(as_numbers(values, label))
    points = as_points(values, predictor.axis, label, f"the fit's {predictor.name!r}")
    return PredictorColumn(points.values, points.tick)
