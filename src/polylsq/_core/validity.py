"""Defines which rows a method uses, and their weights. The kernels apply the same rules.

- A row is *missing* if its x, y, w or any predictor is NaN. It is dropped and counted.
- A row is *used* if it is not missing and its weight is not 0.
- A used row is *invalid* if a value is infinite or defines no weight. Its series fails.

The columns are float arrays that broadcast together, and one that is None is not checked. `w` is
the sigma or weight of each row. `values`, v below, is w, or x for the kinds "1/x" and "1/x^2".
Under "1/y" and "1/y^2" w is y, and under "auto" it is a fitted relative sigma.

    noise.kind   weight      relative sigma   invalid
    "sigmas"     1 / v**2    v                v <= 0
    "weights"    v           1 / sqrt(v)      v < 0
    "1/x"        1 / v       sqrt(v)          v <= 0
    "1/x^2"      1 / v**2    abs(v)           v == 0
    "1/y"        1 / v       sqrt(v)          v <= 0
    "1/y^2"      1 / v**2    v                v <= 0
    "auto"       1 / v**2    v                never
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Block, Floats, Metadata
from polylsq._core.errors import DataError, RowLocation
from polylsq._core.keys import has_all_keys
from polylsq._core.options import WEIGHT_RULES, NoiseSpec
from polylsq._core.rows import as_floats, predictor_as_floats, select_rows, to_kernel_array
from polylsq._core.threads import split_range
from polylsq._core.x_axis import XAxis

_ROWS_PER_SCAN = 2**14
_LINEAR_RULES = ("1/x", "1/y")  # the variance is proportional to v
_MISSING_MESSAGE = "is missing; fill it in, or set missing to 'drop'"


def find_invalid_weights(noise: NoiseSpec, values: Floats) -> Array:
    """Return a mask of the values that define no weight. NaN is missing, not invalid."""
    match noise.kind:
        case "weights":
            return values < 0
        case "sigmas" | "1/x" | "1/y" | "1/y^2":
            return values <= 0
        case "1/x^2":
            return np.asarray(values == 0)
    return np.zeros(values.shape, bool)


def _describe_invalid_weight(noise: NoiseSpec, value: float) -> str:
    if noise.kind == "weights":
        return f"the weight is {value:g}; weights cannot be negative"
    if noise.kind == "sigmas":
        return f"sigma is {value:g}; it must be positive"
    return (
        f"{noise.kind[2]} is {value:g}, where the rule {noise.kind} gives no weight; "
        "exclude that x with x_range (--x-range), give a weight per point, or fit with "
        "weights='auto' (--weights auto), which accepts blanks"
    )


def check_weights(
    noise: NoiseSpec, values: Floats, format_row: Callable[[int], str] | None = None
) -> None:
    """Raise for the first invalid value. `format_row` gives the location from its flat index."""
    if (is_invalid := find_invalid_weights(noise, values)).any():
        index = int(np.argmax(is_invalid))
        location = f"{format_row(index)}: " if format_row else ""
        raise DataError(location + _describe_invalid_weight(noise, values.flat[index]))


def compute_weights(noise: NoiseSpec, values: Floats) -> Floats:
    """Return inverse variances, with NaN for a value that is invalid or infinite."""
    if (is_unusable := find_invalid_weights(noise, values) | np.isinf(values)).any():
        values = np.where(is_unusable, np.nan, values)
    if noise.kind == "weights":
        return values
    try:
        with np.errstate(over="raise", under="raise"):
            variances = values.copy() if noise.kind in _LINEAR_RULES else values * values
            return np.reciprocal(variances, out=variances)
    except FloatingPointError:
        raise DataError(
            f"with {noise}, a weight is outside float64's range; change units"
        ) from None


def compute_relative_sigma(noise: NoiseSpec, values: Floats) -> Floats:
    """Return standard deviations in units of the one at weight 1. `values` must be valid."""
    if noise.kind == "weights":
        with np.errstate(divide="ignore"):
            return 1 / np.sqrt(values)
    return np.sqrt(values) if noise.kind in _LINEAR_RULES else np.abs(values)


def find_missing_rows(*columns: Floats | None) -> Array:
    return _combine_masks([np.isnan(column) for column in columns if column is not None])


def find_used_rows(
    noise: NoiseSpec, x: Floats | None, y: Floats | None, w: Floats | None, *predictors: Floats
) -> Array:
    is_used = ~find_missing_rows(x, y, w, *predictors)
    return is_used & (w != 0) if w is not None and noise.kind == "weights" else is_used


def find_invalid_rows(
    noise: NoiseSpec, x: Floats | None, y: Floats | None, w: Floats | None, *predictors: Floats
) -> Array | None:
    """Return a mask, or None if no value is infinite and every weight is valid."""
    masks = [np.isinf(column) for column in (x, y, w, *predictors) if column is not None]
    if (values := x if w is None and noise.kind in WEIGHT_RULES else w) is not None:
        masks.append(find_invalid_weights(noise, values))
    if not any(mask.any() for mask in masks):
        return None
    return np.asarray(_combine_masks(masks) & find_used_rows(noise, x, y, w, *predictors))


def _combine_masks(masks: list[Array]) -> Array:
    return functools.reduce(operator.or_, masks)


def check_rows(block: Block, metadata: Metadata, missing_only: bool = False) -> None:
    """Raise for the first row that is invalid, or missing under missing="raise", if there is one.

    The kernels report only that such a row exists, so this scans the block to locate it.
    With `missing_only`, invalid rows are not reported.
    """
    noise, rejects_missing = metadata.noise, metadata.selection.raise_on_missing
    if block.keys is not None and rejects_missing and not (mask := has_all_keys(block.keys)).all():
        raise create_row_error(
            block, RowLocation(int(np.argmin(mask))), f"the key {_MISSING_MESSAGE}"
        )
    for rows in split_range(len(block.y), _ROWS_PER_SCAN if block.y.ndim == 1 else 1):
        chunk, is_outside = select_rows(block, rows, metadata)
        columns = _broadcast_floats(chunk)
        is_rejected = find_missing_rows(*columns) & rejects_missing
        if is_outside is not None:
            is_rejected &= ~is_outside
        is_invalid = None if missing_only else find_invalid_rows(noise, *columns)
        if is_invalid is not None:
            is_rejected |= is_invalid
        if is_rejected.any():
            row, *series = index = tuple(map(int, np.argwhere(is_rejected)[0]))
            values = [None if column is None else column[index] for column in columns]
            cause = _describe_rejected_row(values, metadata)
            if (shape := metadata.grid_shape) and len(block.y) == math.prod(shape):
                cell = list(map(int, np.unravel_index(rows.start + row, shape)))
                cause = f"in cell {cell} of the grid, {cause}"
            raise create_row_error(block, RowLocation(rows.start + row, tuple(series)), cause)


def _broadcast_floats(block: Block) -> list[Any]:
    """Return x, y, w or None, and the predictors of a block of kernel arrays, shaped like y."""
    columns = [None if column is None else as_floats(column[:]) for column in block[:3]]
    columns += map(predictor_as_floats, block.predictors)
    shape = block.y.shape[::-1]
    return [None if column is None else np.broadcast_to(column.T, shape).T for column in columns]


def _describe_rejected_row(values: list[Any], metadata: Metadata) -> str:
    """`values` is the row's x, y, sigma or weight or None, and predictors."""
    noise = metadata.noise
    names = [metadata.x_name, metadata.y_name, noise.option_name]
    names += [predictor.name for predictor in metadata.predictors]
    named_values = [pair for pair in zip(names, values, strict=False) if pair[1] is not None]
    for name, value in named_values:
        if np.isnan(value):
            return f"{name} {_MISSING_MESSAGE}"
    for name, value in named_values:
        if np.isinf(value):
            return f"{name} is {value:g}; remove the row, or set the value to NaN to drop it"
    return _describe_invalid_weight(noise, values[0 if noise.kind in WEIGHT_RULES else 2])


def create_row_error(block: Block, location: RowLocation, cause: str) -> DataError:
    prefix = block.format_row(location.row)
    if location.series:
        prefix += f" of series {list(location.series)}"
    return DataError(f"{prefix}: {cause}", location=location)


def find_out_of_range_times(x: Array, tick: float, x_axis: XAxis) -> Array | None:
    """Return a mask of the finite times beyond the limit of `x_axis`, or None if there are none."""
    limit = x_axis.position_limit / tick
    if not x.size or (x.dtype.kind == "i" and limit > 2.0**63):
        return None
    if -limit < float((plain := np.asarray(x)).min()) and float(plain.max()) < limit:
        return None
    magnitudes = np.abs(as_floats(to_kernel_array(x)))
    is_out_of_range = np.asarray((magnitudes >= limit) & np.isfinite(magnitudes))
    return is_out_of_range if is_out_of_range.any() else None


def check_time_range(block: Block, metadata: Metadata, needs_y: bool = True) -> None:
    """Raise for an out-of-range time. With `needs_y`, rows whose y is missing are ignored.

    This fails a whole batch, because the likely cause is a wrong unit for the whole column.
    """
    if 0 in block.y.shape:
        return
    _check_variable_range(block, metadata, metadata.x_name, metadata.x_axis, None, needs_y)
    for index, predictor in enumerate(metadata.predictors[: len(block.predictors)]):
        _check_variable_range(block, metadata, predictor.name, predictor.axis, index, needs_y)


def _check_variable_range(
    block: Block, metadata: Metadata, name: str, axis: XAxis, index: int | None, needs_y: bool
) -> None:
    """`index` is that of the variable among the predictors, or None for x."""

    def find_times(rows: Block) -> tuple[Array, Array | None]:
        values, tick = (rows.x, rows.tick) if index is None else rows.predictors[index][:2]
        return (times := values[:]), find_out_of_range_times(times, tick, axis)

    if axis.kind == "number" or find_times(block)[1] is None:
        return
    selected, outside = select_rows(block, slice(None), metadata)
    times, is_out_of_range = find_times(selected)
    if is_out_of_range is None:
        return
    if (unused := np.isnan(as_floats(selected.y[:])) if needs_y else outside) is not None:
        is_out_of_range &= ~unused.reshape(*times.shape, -1).all(axis=-1)
    if is_out_of_range.any():
        cell = np.unravel_index(is_out_of_range.argmax(), times.shape)
        error = axis.create_range_error(times[cell], name)
        raise create_row_error(block, RowLocation(int(cell[0])), str(error))
