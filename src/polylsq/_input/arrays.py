"""Builds a `Dataset` from columns that are in memory or in Dask arrays."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from polylsq._core.dataset import (
    SINGLE_SERIES,
    Array,
    Batch,
    Block,
    Column,
    Coordinate,
    Dataset,
    GeneratedBlocks,
    Labels,
    Metadata,
    Predictor,
    PredictorColumn,
)
from polylsq._core.errors import DataError, RowLocation
from polylsq._core.libraries import is_dask_backed, is_dask_frame, is_frame
from polylsq._core.options import (
    ALL_ROWS,
    ALL_WEIGHT_RULES,
    EQUAL_NOISE,
    NoiseSpec,
    describe_unknown_rule,
    normalize_axis,
)
from polylsq._core.x_axis import NUMERIC_AXIS
from polylsq._input.arguments import InputColumns, get_x_name, strip_labels
from polylsq._input.columns import ConvertedColumn, as_column, as_numbers, as_x, materialize_column
from polylsq._input.frames import ColumnSource, StackedColumns, as_matrix, get_name, is_xarray
from polylsq._input.grids import Grid, broadcast_array
from polylsq._input.predictors import NamedInput
lazy from polylsq._input import dask_blocks, dask_frames
lazy from polylsq._input.keys import as_keys
lazy from polylsq._input.levels import encode_levels, is_categorical


def build_array_dataset(
    columns: InputColumns, axis: Any, epoch: Any, missing_values: tuple[float, ...] = ()
) -> Dataset:
    """`axis` is the row axis of y, or a `Grid`. If `columns.y` is None, y is a broadcast zero."""
    if (is_distributed := is_dask_backed(columns.y)) and is_dask_frame(columns.y):
        return dask_frames.build_partitioned_dataset(columns, axis, epoch, missing_values)
    x_name = get_x_name(columns.x, columns.column_names, columns.predictors)
    names = columns.x_name or x_name, get_name(columns.y, "y")
    grid, labels = axis if isinstance(axis, Grid) else None, None
    if grid:
        labels = grid.labels
    elif is_xarray(columns.y):
        columns, axis, labels = strip_labels(columns, axis)
    x_label = "x" if columns.x_name is None else f"the variable {columns.x_name!r}"
    # For times, `tick` is nanoseconds per unit.
    x, x_axis, tick = _convert_variable(columns.x, epoch, x_label)
    convert = partial(_convert_numbers, missing_values)
    y = np.broadcast_to(0.0, x.shape) if columns.y is None else convert(columns.y, "y")
    noise, w = _parse_noise(columns.sigma, columns.weights, convert)
    y_shape, axis = y.shape, 0 if grid else normalize_axis(axis, y.shape)

    def arrange_rows(values: Column, source: Any, name: str, is_named: bool = False) -> Column:
        if grid:
            return grid.flatten(values, source, name)
        if is_named and values.shape in ((), (1,)):
            return broadcast_array(values, (y_shape[axis],))
        return _move_rows_first(values, name, y_shape, axis)

    x = arrange_rows(x, columns.x, x_label, columns.x_name is not None)
    if w is not None:
        w = arrange_rows(w, columns.sigma if noise.is_known else columns.weights, noise.option_name)
    predictors, predictor_columns = [], []
    for item in columns.predictors:
        predictor, column = _convert_predictor(item, convert)
        is_named = item.role not in ("order_by", "sigma_x")
        values = arrange_rows(column.values, item.values, item.label, is_named)
        predictors.append(predictor)
        predictor_columns.append(column._replace(values=values))
    if grid:
        y = grid.flatten(y, columns.y, "y")
        columns = columns._replace(keys={n: grid.flatten_key(k) for n, k in columns.keys.items()})
    batch, keys = SINGLE_SERIES, None  # a `Batch` describes the series or groups of y
    if columns.keys:
        if y.ndim > 1:
            raise ValueError(f"by needs one y per row, but y has shape {y_shape}; fit each series")
        # Distributed keys are converted in each task, so only their names are needed here.
        empty_keys = dict.fromkeys(columns.keys, ())
        keys = as_keys(empty_keys, 0) if is_distributed else as_keys(columns.keys, len(y))
        batch = Batch(keys=keys.clear())
    elif y.ndim > 1 or labels:
        if axis or not (grid or isinstance(y, StackedColumns)):
            y = np.moveaxis(materialize_column(y), axis, 0)
        labels = _get_frame_labels(columns.y, axis) if is_frame(columns.y) and not grid else labels
        batch = Batch(y.shape[1:], axis, labels)
    metadata = Metadata(noise, ALL_ROWS, *names, x_axis, columns.library, columns.column_names)
    if predictors or grid:
        grid_shape = grid.shape if grid else ()
        metadata = metadata._replace(predictors=tuple(predictors), grid_shape=grid_shape)
    block = Block(x, y, w, tick=tick, keys=keys, predictors=tuple(predictor_columns))
    if is_distributed:
        return Dataset(dask_blocks.ChunkBlocks(block, columns.keys, axis), metadata, batch)
    for stacked in [y, w] + [column.values for column in predictor_columns]:
        if isinstance(stacked, StackedColumns):
            blocks = GeneratedBlocks(partial(_split_block, block, stacked.bounds))
            return Dataset(blocks, metadata, batch)
    return Dataset((block,), metadata, batch)


def _convert_variable(values: Any, epoch: Any, name: str) -> ConvertedColumn:
    return (dask_blocks.convert_dask_x if is_dask_backed(values) else as_x)(values, epoch, name)


def _convert_predictor(
    item: NamedInput, convert_numbers: Callable[[Any, str], Column]
) -> tuple[Predictor, PredictorColumn]:
    values, role, axis = item.values, item.role, NUMERIC_AXIS
    if role is None:
        sample = dask_blocks.sample_values(values) if is_dask_backed(values) else values
        role = "categorical" if is_categorical(sample) else "numeric"
    if role in ("variable", "order_by", "sigma_x"):
        converted, axis, tick = _convert_variable(values, None, item.label)
        column = PredictorColumn(converted, tick)
    elif role == "numeric":
        column = PredictorColumn(convert_numbers(values, item.label))
    elif is_dask_backed(values):
        column = dask_blocks.convert_dask_levels(values, item.label)
    else:
        column = encode_levels(values, item.label)
    return Predictor(item.name, role, axis, item.column_name), column


def _split_block(block: Block, bounds: Sequence[int]) -> Iterator[Block]:
    for start, stop in itertools.pairwise(bounds):
        rows = block.map_columns(operator.itemgetter(slice(start, stop)))
        yield rows._replace(locate_row=partial(_locate_row, start))


def _locate_row(start: int, row: int) -> RowLocation:
    return RowLocation(start + row)


def parse_noise(sigma: Any, weights: Any) -> tuple[NoiseSpec, Array | None]:
    """Return the kind of noise, and the sigma or weight of each row if the options give one."""
    return _parse_noise(sigma, weights, as_numbers)


def _parse_noise[Values: Column](
    sigma: Any, weights: Any, convert: Callable[[Any, str], Values]
) -> tuple[NoiseSpec, Values | None]:
    if sigma is None and weights is None:
        return EQUAL_NOISE, None
    if sigma is not None and weights is not None:
        raise ValueError("give sigma (known noise) or weights (relative noise), not both")
    if isinstance(weights, str):
        if weights not in ALL_WEIGHT_RULES:
            raise ValueError(describe_unknown_rule(weights))
        return NoiseSpec(weights), None  # type: ignore[arg-type]
    if weights is not None:
        return NoiseSpec("weights"), convert(weights, "weights")
    sigmas = convert(sigma, "sigma")
    if sigmas.ndim:
        return NoiseSpec("sigmas"), sigmas
    if np.ma.is_masked(scalar := materialize_column(sigmas)) or not 0 < float(scalar) < math.inf:
        raise DataError(f"sigma must be positive and finite, not {sigma!r}")
    return NoiseSpec("sigma", float(scalar)), None


def _convert_numbers(missing_values: tuple[float, ...], values: Any, name: str) -> Column:
    if is_dask_backed(values):
        return dask_blocks.convert_dask_numbers(values, name)
    return as_matrix(values, missing_values) if is_frame(values) else as_column(values, name)


def _move_rows_first(values: Column, name: str, shape: tuple[int, ...], axis: int) -> Column:
    """Check a column against the shape of y, and move the row axis to the front."""
    if values.shape == (shape[axis],):
        return values
    if values.shape == shape:
        return np.moveaxis(materialize_column(values), axis, 0)
    if (
        name == "x"
        and values.ndim > 1
        and (
            values.shape[1:] == shape
            or (values.ndim > 2 and math.prod(values.shape[1:]) == math.prod(shape))
        )
    ):
        raise DataError(
            f"x has shape {values.shape} but y has {shape}; if x lists {len(values)} variables, "
            "give them as a dict of arrays shaped like y, such as {'a': X, 'b': Y}"
        )
    if len(shape) > 1:
        hint = ", or choose another axis" if values.ndim == 1 and len(values) in shape else ""
        if hint and name.startswith("the variable"):
            hint += "; for a grid, give each variable its own axis, as in rows[:, None]"
        raise DataError(
            f"{name} has shape {values.shape} but y has {shape}; give {shape[axis]:,} values, one "
            f"for each step along axis {axis}, or an array shaped like y{hint}"
        )
    if name != "x":
        raise DataError(f"{name} has shape {values.shape} but y has {shape}; give one per row")
    if values.ndim != 1:
        raise DataError(f"x must be a sequence of numbers, but its shape is {values.shape}")
    raise DataError(
        f"x has {len(values):,} values but y has {shape[0]:,}; they must have the same length"
    )


def _get_frame_labels(frame: Any, axis: int) -> Labels | None:
    if axis == 1 and not hasattr(frame, "iloc"):
        return None
    dim, names = ("row", frame.index) if axis else ("column", ColumnSource(frame).names)
    is_text = all(isinstance(name, str) for name in names)
    values = np.array(list(names), str) if is_text else np.array(frame.axes[1 - axis])
    return Labels((dim,), {dim: Coordinate((dim,), values, {})})
