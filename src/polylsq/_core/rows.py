"""Converts rows to the dtypes that kernels accept, with every missing value as NaN or NaT.

A kernel array is a native float64, float32 or int64 array. `tick` is the size of one unit of the
stored x: nanoseconds for times, and 1 for numbers.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from polylsq._core.dataset import (
    Array,
    Block,
    Dataset,
    Floats,
    Metadata,
    Points,
    PredictorColumn,
)
from polylsq._core.errors import DataError, RowLocation
from polylsq._core.keys import concatenate_keys
from polylsq._core.options import RowSelection
from polylsq._core.x_axis import XAxis

EMPTY_ARRAY = np.empty(0)
MISSING_INTEGER = -(2**63)  # marks a missing int64, as it does NaT; the kernels use the same value
EXACT_INTEGER_LIMIT = 2**53  # float64 represents every integer up to this magnitude
# Kernels dispatch on the dtype character, in which equal dtypes can differ: a 64-bit longdouble
# equals float64, but its character is "g".
_KERNEL_DTYPES = frozenset(
    np.dtype(scalar_type).char for scalar_type in (np.float64, np.float32, np.int64)
)
_FLOAT64 = np.dtype(np.float64)  # testing its identity first shortens a small fit


def is_kernel_array(values: Any) -> bool:
    return type(values) is np.ndarray and (
        (dtype := values.dtype) is _FLOAT64 or (dtype.char in _KERNEL_DTYPES and dtype.isnative)
    )


def to_kernel_array(values: Array, missing_values: tuple[float, ...] = ()) -> Array:
    """Convert to float64, float32 or int64, copying only if necessary."""
    if not missing_values and is_kernel_array(values):
        return values
    data, missing = np.asarray(values), getattr(values, "mask", False)
    with np.errstate(over="ignore"):
        for code in missing_values:  # compared in the array's dtype, so -9.99 matches a float32
            missing = missing | (data == code)
        dtype: type = np.float32 if data.dtype.char == "f" else np.float64
        if data.dtype.kind in "iu" and data.itemsize == 8:
            present = np.where(missing, 0, data) if data.dtype.kind == "u" else EMPTY_ARRAY
            if present.max(initial=0) < 2**63:
                dtype = np.int64
            else:
                check_exact_integers(present, "a uint64 column")
        converted: Array = data.astype(dtype, copy=False).view(dtype)  # astype keeps an equal dtype
    if not np.any(missing):
        return converted
    return np.where(missing, MISSING_INTEGER if dtype is np.int64 else np.nan, converted)


def check_exact_integers(values: Array, name: str) -> None:
    """Raise if a conversion to float64 would round any of these unmasked integers."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return
    low, high = values.min(initial=0), values.max(initial=0)
    if low >= -EXACT_INTEGER_LIMIT and high <= EXACT_INTEGER_LIMIT:
        return
    # The largest integers round up to a float that their dtype cannot hold.
    max_float = np.nextafter(float(np.iinfo(values.dtype).max), 0)
    is_inexact = np.minimum(values.astype(np.float64), max_float).astype(values.dtype) != values
    if is_inexact.any():
        raise create_rounding_error(name, values.flat[is_inexact.argmax()])


def create_rounding_error(name: str, integer: Any) -> DataError:
    return DataError(
        f"{name} has the integer {integer}, which exceeds 2**53 and would be rounded to float64; "
        "subtract an offset from the column, or convert it to floats to accept the rounding"
    )


def as_floats(values: Array) -> Floats:
    """Convert a kernel array to float64, with NaN for `MISSING_INTEGER`."""
    if values.dtype.kind == "f":
        return values.astype(np.float64, copy=False)
    return np.where(values == MISSING_INTEGER, np.nan, values)


def select_rows(block: Block, rows: slice, metadata: Metadata) -> tuple[Block, Array | None]:
    """Return `rows` as kernel arrays, and a mask of the cells outside `x_range`, whose y is NaN."""
    x, y, w = get_kernel_columns(block, rows, metadata)
    outside_mask = None
    if metadata.selection.x_range:
        is_outside = find_outside_range(x, block.tick, metadata.selection)
        outside_mask = np.broadcast_to(is_outside.T, y.T.shape).T
        y = np.where(outside_mask, np.nan, as_floats(y))
    predictors = get_predictor_columns(block, rows, metadata)
    return Block(x, y, w, tick=block.tick, predictors=predictors), outside_mask


def get_kernel_columns(
    block: Block, rows: slice, metadata: Metadata
) -> tuple[Array, Array, Array | None]:
    """Return x, y and w of `rows` as kernel arrays, with `missing_values` applied."""
    missing_values = metadata.selection.missing_values
    x = to_kernel_array(block.x[rows], _get_missing_values(metadata, metadata.x_axis))
    y = to_kernel_array(block.y[rows], missing_values)
    return x, y, None if block.w is None else to_kernel_array(block.w[rows], missing_values)


def get_predictor_columns(
    block: Block, rows: slice, metadata: Metadata
) -> tuple[PredictorColumn, ...]:
    """Return the predictors of `rows` as kernel arrays. Level indices are int64."""
    if not block.predictors:
        return ()
    return tuple(
        column._replace(
            values=to_kernel_array(column.values[rows], _get_missing_values(metadata, axis))
            if column.levels is None
            else _get_level_indices(column, rows, metadata.selection.missing_values)
        )
        for column, axis in zip(
            block.predictors, (predictor.axis for predictor in metadata.predictors), strict=True
        )
    )


def _get_level_indices(
    column: PredictorColumn, rows: slice, missing_values: tuple[float, ...]
) -> Array:
    """Return -1 for a masked row, and for a level that is one of `missing_values`."""
    indices: Array = np.ma.filled(column.values[rows].astype(np.int64, copy=False), -1)
    if not missing_values:
        return indices
    texts = format_missing_values(missing_values)
    missing_indices = [index for index, level in enumerate(column.levels or ()) if level in texts]
    return np.where(np.isin(indices, missing_indices), -1, indices)


def format_missing_values(codes: Iterable[Any]) -> list[str]:
    """Return the levels that these codes match: -9999.0 also matches "-9999"."""
    return [
        code.strip() if isinstance(code, str) else text
        for code in codes
        for text in (str(code), str(code).removesuffix(".0"))
    ]


def _get_missing_values(metadata: Metadata, axis: XAxis) -> tuple[float, ...]:
    """A missing value such as 0 is a number, and must not match the date whose tick count is 0."""
    return metadata.selection.missing_values if axis.kind == "number" or axis.epoch else ()


def convert_block(block: Block, metadata: Metadata) -> Block:
    """Return the block with kernel arrays as its columns, and `missing_values` applied."""
    rows = slice(0, len(block.y))
    x, y, w = get_kernel_columns(block, rows, metadata)
    return block._replace(x=x, y=y, w=w, predictors=get_predictor_columns(block, rows, metadata))


def predictor_as_floats(column: PredictorColumn) -> Floats:
    """Convert a predictor's kernel array to float64, with NaN where it is missing."""
    values = column.values[:]
    return as_floats(values) if column.levels is None else np.where(values < 0, np.nan, values)


def find_outside_range(x: Array, tick: float, selection: RowSelection) -> Array:
    """Return a mask of the x that are neither missing nor within any range of `x_range`."""
    is_integer = x.dtype.kind == "i"
    comparable_x = x if is_integer else x.astype(np.float64, copy=False)
    is_outside: Array = ~np.isnan(as_floats(x))
    round_float = _round_to_float32 if x.dtype == np.float32 else float
    round_low, round_high = (math.ceil, math.floor) if is_integer else (round_float, round_float)
    for low, high in selection.x_range:
        is_below = comparable_x < _convert_bound_to_ticks(low, tick, round_low)
        is_outside &= is_below | (comparable_x > _convert_bound_to_ticks(high, tick, round_high))
    return is_outside


def _round_to_float32(bound: Fraction) -> float:
    """Round a bound as x was rounded, unless it would underflow or overflow."""
    limits, value = np.finfo(np.float32), float(bound)
    is_normal = float(limits.smallest_normal) <= abs(value) <= float(limits.max)
    return float(np.float32(value)) if is_normal else value


def _convert_bound_to_ticks(bound: Any, tick: float, round_bound: Callable[[Any], Any]) -> Any:
    return bound if abs(bound) == math.inf else round_bound(Fraction(bound) / Fraction(tick))


def concatenate_blocks(dataset: Dataset) -> Block:
    """Return all rows as one block of kernel arrays, with `missing_values` applied."""
    metadata = dataset.metadata
    blocks = [convert_block(block, metadata) for block in dataset.blocks]
    for block in blocks:
        check_exact_integers(block.y[:], metadata.y_name)
    if len(blocks) == 1:
        return blocks[0]
    if not blocks:
        w = np.empty(0) if metadata.noise.is_per_row else None
        y, keys = np.empty((0, *dataset.batch.shape)), dataset.batch.keys
        return Block(np.empty(0), y, w, keys=keys, predictors=create_empty_predictors(metadata))
    starts = [0, *itertools.accumulate(len(block.y) for block in blocks)]
    locators = [block.locate_row for block in blocks]

    def locate_row(row: int) -> RowLocation:
        index = bisect.bisect_right(starts, row) - 1
        return locators[index](row - starts[index])

    x, tick, _ = _concatenate_predictor([PredictorColumn(block.x, block.tick) for block in blocks])
    y = _concatenate_exactly([block.y[:] for block in blocks])
    w_parts = [block.w[:] for block in blocks if block.w is not None]
    key_parts = [block.keys for block in blocks if block.keys is not None]
    w = _concatenate_exactly(w_parts) if w_parts else None
    keys = concatenate_keys(key_parts) if key_parts else None
    predictors = zip(*(block.predictors for block in blocks), strict=True)
    joined = Block(x, y, w, locate_row, tick, keys, tuple(map(_concatenate_predictor, predictors)))
    sigma_x = [block.sigma_x[:] for block in blocks if block.sigma_x is not None]
    return joined._replace(sigma_x=np.concatenate(sigma_x)) if sigma_x else joined


def create_empty_predictors(metadata: Metadata) -> tuple[PredictorColumn, ...]:
    return tuple(
        PredictorColumn(np.empty(0, np.int64), levels=())
        if predictor.role == "categorical"
        else PredictorColumn(EMPTY_ARRAY)
        for predictor in metadata.predictors
    )


def _concatenate_predictor(parts: Sequence[PredictorColumn]) -> PredictorColumn:
    """Concatenate times at their finest tick, and level indices into the union of the levels."""
    if parts[0].levels is None:
        tick = min(part.tick for part in parts)
        scaled = [_scale_ticks(part.values[:], round(part.tick / tick)) for part in parts]
        return PredictorColumn(_concatenate_exactly(scaled), tick)
    level_indices: dict[str, int] = {}
    indices = []
    for part in parts:
        lookup = [level_indices.setdefault(name, len(level_indices)) for name in part.levels or ()]
        indices.append(np.array([*lookup, -1])[np.maximum(part.values[:], -1)])
    return PredictorColumn(np.concatenate(indices), levels=tuple(level_indices))


def _scale_ticks(x: Array, factor: int) -> Array:
    if factor == 1 or x.dtype.kind == "f":
        return x if factor == 1 else x * factor
    if np.any(np.abs(as_floats(x)) * factor >= 2.0**63):
        raise DataError("the files' times overflow int64 at their finest resolution; round them")
    return np.where(x == MISSING_INTEGER, x, x * factor)


def _concatenate_exactly(parts: list[Array]) -> Array:
    if len({part.dtype for part in parts}) == 1:
        return np.concatenate(parts)
    for part in parts:
        check_exact_integers(part, "a column that is float in other blocks")
    return np.concatenate([as_floats(part) for part in parts])


def compute_even_x(row_indices: Array, step: Fraction | float, x_axis: XAxis) -> Points:
    """Return multiples of `step` as a decimal: three steps of 0.1 give exactly 0.3."""
    step = Fraction(str(step))
    if x_axis.kind != "number":
        return Points(row_indices, float(step))
    if max(step.numerator, step.denominator) >= EXACT_INTEGER_LIMIT:
        return Points(row_indices * float(step))
    values = row_indices * float(step.numerator)
    return Points(np.divide(values, step.denominator, out=values))
