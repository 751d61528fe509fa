"""Loads an array of shape (rows, series) in batches of SIMD vectors.

A segment is the part of one series between two row bounds. A batch is either one long segment, with
consecutive rows in the lanes, or up to LANES short segments, one per lane. A step is one vector of
a batch. Later stages see only vectors, so the same loops serve a single series, many series and
groups. A tile holds the output records of a batch, with one vector per field. `domain`
defines ticks and anchors.
"""

from math import inf, nan
from typing import NamedTuple

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import primitive, routine
from polylsq._kernels.jit.memory import ArrayView, IntegerPointer, VectorPointer
from polylsq._kernels.jit.simd import Mask, Vector
from polylsq._kernels.regression import records
from polylsq._kernels.regression.domain import choose_anchor, subtract_anchor

# Segments up to this length are transposed to one per lane. Longer ones are faster that way only if
# the array is row-major, which needs no transposition.
_MAX_TRANSPOSED_ROWS = 256
_SCAN_STEPS = 64  # the steps between two tests for missing values

# A batch descriptor is an integer array. These fields have one entry per lane: its first row, its
# series, its number of steps, and the index of its output record.
ROW, COLUMN, LENGTH, RECORD = (field * LANES for field in range(4))
# The counts of segments, of steps, and of steps in which every lane has a row.
SEGMENT_COUNT, STEP_COUNT, FULL_STEP_COUNT = range(4 * LANES, 4 * LANES + 3)
BATCH_VECTORS = 5  # the size of a descriptor


@routine
def plan_batch(
    array: ArrayView, bounds: ArrayView, first_segment: int, batch: IntegerPointer
) -> None:
    """Fill `batch` with the descriptor of the batch that starts at `first_segment`.

    Segments are visited row block by row block, but their output records are ordered by series.
    """
    series_count, edges = array.column_count, bounds.integers
    segments_per_series = bounds.row_count - 1
    is_row_major = series_count > 1 and abs(array.column_stride) < abs(array.row_stride)
    max_length = records.MAX_BATCH_VECTORS if is_row_major else _MAX_TRANSPOSED_ROWS
    segment, column = divmod(first_segment, series_count)
    short_count = 0
    for lane in range(LANES):
        is_past_end = segment >= segments_per_series
        length = max_length + 1 if is_past_end else edges[segment + 1] - edges[segment]
        batch[ROW + lane], batch[COLUMN + lane] = edges[segment], column
        batch[LENGTH + lane], batch[RECORD + lane] = length, column * segments_per_series + segment
        if length > max_length:
            break
        short_count += 1
        column += 1
        if column == series_count:
            segment, column = segment + 1, 0

    batch[SEGMENT_COUNT] = short_count if short_count > LANES // 2 else 1
    row, length = batch[ROW], batch[LENGTH]
    step_count, full_steps = 0, length
    for lane in range(LANES):
        if batch[SEGMENT_COUNT] == 1:
            batch[ROW + lane], batch[COLUMN + lane] = row + lane, batch[COLUMN]
            batch[LENGTH + lane] = (length - lane + LANES - 1) // LANES
        elif lane >= short_count:
            batch[ROW + lane], batch[COLUMN + lane], batch[LENGTH + lane] = row, batch[COLUMN], 0
        step_count = max(step_count, batch[LENGTH + lane])
        full_steps = min(full_steps, batch[LENGTH + lane])
    batch[STEP_COUNT], batch[FULL_STEP_COUNT] = step_count, full_steps


@routine
def _get_byte_offset(array: ArrayView, batch: IntegerPointer, lane: int) -> int:
    return batch[ROW + lane] * array.row_stride + batch[COLUMN + lane] * array.column_stride


@routine
def _has_lane_stride(array: ArrayView, batch: IntegerPointer, stride: int) -> bool:
    """Return whether the addresses of consecutive lanes are all `stride` bytes apart."""
    start = _get_byte_offset(array, batch, 0)
    is_uniform = True
    for lane in range(1, LANES):
        is_uniform &= _get_byte_offset(array, batch, lane) == start + lane * stride
    return is_uniform


class Columns(NamedTuple):
    """The vectors of a batch. The rounding errors of x, and `ws`, are undefined if unused."""

    xs: VectorPointer
    x_remainders: VectorPointer
    ys: VectorPointer
    ws: VectorPointer


class PrefetchPlan(NamedTuple):
    """The predicted location of a later batch, in bytes. One cache line is prefetched per step."""

    array: ArrayView
    start: int
    stride: int


@routine
def plan_prefetch(array: ArrayView, batch: IntegerPointer) -> PrefetchPlan:
    start = _get_byte_offset(array, batch, 0)
    if batch[SEGMENT_COUNT] == 1:
        stride = LANES * array.row_stride
        return PrefetchPlan(array, start + batch[STEP_COUNT] * stride, stride)
    if 0 < array.column_stride <= 8:
        return PrefetchPlan(array, start + 4 * memory.VECTOR_BYTES, array.row_stride)
    end = _get_byte_offset(array, batch, LANES - 1) + batch[LENGTH + LANES - 1] * array.row_stride
    return PrefetchPlan(array, end, memory.VECTOR_BYTES)


@routine
def prefetch_step(plan: PrefetchPlan, step: int) -> None:
    memory.prefetch(memory.get_pointer(plan.array, plan.start + step * plan.stride))


@routine
def load_batch(array: ArrayView, batch: IntegerPointer, workspace: VectorPointer) -> VectorPointer:
    """Return the vectors of a batch, padded with NaN.

    The result is a view of `array` if its layout allows, and otherwise a copy in `workspace`.
    Integers are returned as raw bits, for `convert_batch`.
    """
    start, is_float32 = _get_byte_offset(array, batch, 0), array.is_float32
    stride = array.row_stride * (LANES if batch[SEGMENT_COUNT] == 1 else 1)
    full_steps = batch[FULL_STEP_COUNT]
    if _has_lane_stride(array, batch, 4 if is_float32 else 8):
        if not is_float32 and stride == memory.VECTOR_BYTES and full_steps == batch[STEP_COUNT]:
            return memory.get_pointer(array, start)
        for step in range(full_steps):
            offset = start + step * stride
            if is_float32:
                workspace[step] = memory.load_float32_vector(array, offset)
            else:
                workspace[step] = memory.get_pointer(array, offset)[0]
            # A large row stride defeats the hardware prefetcher.
            memory.prefetch(memory.get_pointer(array, offset) + 2)
    elif not is_float32 and _has_lane_stride(array, batch, 0):
        for step in range(full_steps):
            workspace[step] = memory.get_pointer(array, start + step * stride).floats[0]
    else:
        starts = memory.allocate_stack(1).integers
        for lane in range(LANES):
            starts[lane] = _get_byte_offset(array, batch, lane)
        for step in range(full_steps):
            offset = step * stride
            if is_float32:
                workspace[step] = memory.gather_float32(array, starts, offset)
            else:
                workspace[step] = memory.gather(array, starts, offset)
            memory.prefetch(memory.get_pointer(array, start + offset + 32 * stride))
    for step in range(batch[FULL_STEP_COUNT], batch[STEP_COUNT]):
        workspace[step] = nan
    for lane in range(LANES):
        start = _get_byte_offset(array, batch, lane)
        for step in range(full_steps, batch[LENGTH + lane]):
            offset = start + step * stride
            value = (
                memory.load_float32(array, offset)
                if is_float32
                else memory.get_pointer(array, offset).floats[0]
            )
            workspace.floats[step * LANES + lane] = value
    return workspace


@routine
def convert_batch(
    array: ArrayView,
    raw: VectorPointer,
    tick_size: float,
    batch: IntegerPointer,
    anchor: Vector,
    values: VectorPointer,
    remainders: VectorPointer,
) -> None:
    """Write raw·tick_size - anchor as float64 `values` and their rounding errors, `remainders`."""
    for step in range(batch[STEP_COUNT]):
        exact = subtract_anchor(raw[step], array.is_integer, tick_size, anchor)
        remainders[step] = exact.lo
        values[step] = exact.hi
    for lane in range(LANES):
        for step in range(batch[LENGTH + lane], batch[STEP_COUNT]):
            values.floats[step * LANES + lane] = nan


@routine
def load_float_batch(
    array: ArrayView, batch: IntegerPointer, workspace: VectorPointer
) -> VectorPointer:
    """Like `load_batch`, but round integers to float64."""
    loaded = load_batch(array, batch, workspace)
    if not array.is_integer:
        return loaded
    convert_batch(array, loaded, 1.0, batch, simd.splat(0.0), workspace, workspace)
    return workspace


@routine
def store_batch(array: ArrayView, batch: IntegerPointer, values: VectorPointer) -> None:
    """Write the vectors of a batch to a float64 array."""
    stride = array.row_stride * (LANES if batch[SEGMENT_COUNT] == 1 else 1)
    full_steps = batch[FULL_STEP_COUNT] if _has_lane_stride(array, batch, 8) else 0
    start = _get_byte_offset(array, batch, 0)
    for step in range(full_steps):
        memory.get_pointer(array, start + step * stride)[0] = values[step]
    for lane in range(LANES):
        start = _get_byte_offset(array, batch, lane)
        for step in range(full_steps, batch[LENGTH + lane]):
            memory.get_pointer(array, start + step * stride).floats[0] = values.floats[
                step * LANES + lane
            ]


# The first pass over a batch finds its valid rows, its ranges and its distinct x values.


@primitive
def is_valid_row(x: Vector, y: Vector) -> Mask:
    return simd.is_not_nan(x) & simd.is_not_nan(y)


@routine
def mask_excluded_rows(
    ys: VectorPointer, ws: VectorPointer, weighting: int, step_count: int, out: VectorPointer
) -> None:
    """Copy y to `out`, with NaN in rows that the weight excludes. Later loops then test only y."""
    for step in range(step_count):
        is_zero = (ws[step] == 0.0) & (simd.splat(weighting) == records.RELATIVE)
        out[step] = simd.where(simd.is_not_nan(ws[step]) & ~is_zero, ys[step], nan)


@routine
def find_anchor(
    array: ArrayView, raw: VectorPointer, tick_size: float, ys: VectorPointer, batch: IntegerPointer
) -> Vector:
    """Return an anchor near the first valid x of each lane."""
    anchor = simd.splat(inf)
    for step in range(batch[STEP_COUNT]):
        x = subtract_anchor(raw[step], array.is_integer, tick_size, simd.splat(0.0)).hi
        is_first_valid = is_valid_row(x, ys[step]) & (anchor == inf)
        anchor = simd.where(is_first_valid, choose_anchor(x), anchor)
        if not simd.any_lane(anchor == inf):
            break
    if batch[SEGMENT_COUNT] == 1:
        anchor = simd.reduce_min(anchor)
    return simd.where(anchor == inf, 0.0, anchor)


@routine
def scan_ranges(
    columns: Columns, weighting: int, batch: IntegerPointer, tile: VectorPointer
) -> None:
    """Write the row counts, the ranges of x and y, and the weight scale to a tile of moments."""
    xs, _, ys, ws = columns
    x_low = y_low = w_low = simd.splat(inf)
    x_high = y_high = w_high = simd.splat(-inf)
    unmasked_steps = 0
    while unmasked_steps < batch[FULL_STEP_COUNT]:  # masking doubles the cost, so defer it
        end = min(unmasked_steps + _SCAN_STEPS, batch[FULL_STEP_COUNT])
        saved_ranges, checksum = (x_low, x_high, y_low, y_high), simd.splat(0.0)
        for step in range(unmasked_steps, end):
            x, y = xs[step], ys[step]
            x_low, x_high = simd.minimum(x, x_low), simd.maximum(x, x_high)
            y_low, y_high = simd.minimum(y, y_low), simd.maximum(y, y_high)
            checksum = simd.fma(x, y, checksum)
        if simd.any_lane(~simd.is_not_nan(checksum)):
            x_low, x_high, y_low, y_high = saved_ranges
            break
        unmasked_steps = end
    row_count = simd.splat(unmasked_steps)
    for step in range(unmasked_steps, batch[STEP_COUNT]):
        is_valid = is_valid_row(xs[step], ys[step])
        x, y = simd.where(is_valid, xs[step], nan), simd.where(is_valid, ys[step], nan)
        x_low, x_high = simd.minimum(x, x_low), simd.maximum(x, x_high)
        y_low, y_high = simd.minimum(y, y_low), simd.maximum(y, y_high)
        row_count += simd.where(is_valid, 1.0, 0.0)
    if weighting != records.UNWEIGHTED:
        for step in range(batch[STEP_COUNT]):
            w = abs(ws[step]) if weighting == records.INVERSE_SQUARE else ws[step]
            w = simd.where(is_valid_row(xs[step], ys[step]), w, nan)
            w_low, w_high = simd.minimum(w, w_low), simd.maximum(w, w_high)
    for lane in range(LANES):
        (tile + records.DROPPED).floats[lane] = float(batch[LENGTH + lane])
    dropped_count = tile[records.DROPPED] - row_count
    if batch[SEGMENT_COUNT] == 1:
        row_count = dd.reduce_sum(dd.create(row_count)).hi
        dropped_count = dd.reduce_sum(dd.create(dropped_count)).hi
        x_low, y_low, w_low = simd.reduce_min(x_low), simd.reduce_min(y_low), simd.reduce_min(w_low)
        x_high, y_high = simd.reduce_max(x_high), simd.reduce_max(y_high)
        w_high = simd.reduce_max(w_high)

    has_infinity = (x_low == -inf) | (y_low == -inf) | (x_high == inf) | (y_high == inf)
    tile[records.HAS_INVALID_VALUE] = simd.where(
        has_infinity | (w_high == inf) | (w_low <= 0.0), 1.0, 0.0
    )
    tile[records.COUNT], tile[records.DROPPED] = row_count, dropped_count
    tile[records.X_MIN], tile[records.X_MAX] = x_low, x_high
    tile[records.Y_MIN], tile[records.Y_MAX] = y_low, y_high

    # Scale the largest weight into [1/4, 1]. The exponent is even, so its square root is exact.
    exponent, max_weight = simd.splat(0.0), simd.splat(1.0)
    if weighting == records.RELATIVE:
        exponent = 2.0 * simd.floor(0.5 * simd.get_exponent(w_high) + 0.5)
        max_weight = simd.ldexp(w_high, -exponent)
    elif weighting != records.UNWEIGHTED:
        order = 1.0 if weighting == records.INVERSE else 2.0
        exponent = -2.0 * simd.floor(0.5 * order * (simd.get_exponent(w_low) - 1.0))
        max_weight = 1.0 / simd.ldexp(w_low, exponent / order)
        max_weight = max_weight if weighting == records.INVERSE else max_weight * max_weight
    tile[records.W_EXPONENT], tile[records.W_MAX] = exponent, max_weight


@routine
def find_range_remainders(columns: Columns, batch: IntegerPointer, tile: VectorPointer) -> None:
    """Write the rounding errors of the minimum and maximum x.

    They keep the ends of a time range exact to the nanosecond, even if it spans centuries.
    """
    (xs, x_remainders, ys, _), low, high = columns, tile[records.X_MIN], tile[records.X_MAX]
    low_remainder, high_remainder = simd.splat(inf), simd.splat(-inf)
    for step in range(batch[STEP_COUNT]):
        if simd.any_lane((xs[step] == low) | (xs[step] == high)):
            x = simd.where(is_valid_row(xs[step], ys[step]), xs[step], nan)
            low_remainder = simd.minimum(
                simd.where(x == low, x_remainders[step], nan), low_remainder
            )
            high_remainder = simd.maximum(
                simd.where(x == high, x_remainders[step], nan), high_remainder
            )
    if batch[SEGMENT_COUNT] == 1:
        low_remainder = simd.reduce_min(low_remainder)
        high_remainder = simd.reduce_max(high_remainder)
    tile[records.X_MIN_REMAINDER] = simd.where(low_remainder < inf, low_remainder, 0.0)
    tile[records.X_MAX_REMAINDER] = simd.where(high_remainder > -inf, high_remainder, 0.0)


@routine
def collect_distinct(
    columns: Columns, batch: IntegerPointer, slots: VectorPointer, slot_count: int
) -> None:
    """Write the first `slot_count` distinct values of x to `slots`, padded with NaN."""
    for slot in range(slot_count):
        slots[slot] = nan
    (xs, _, ys, _), is_single_segment = columns, batch[SEGMENT_COUNT] == 1
    for step in range(batch[STEP_COUNT]):
        x = simd.where(is_valid_row(xs[step], ys[step]), xs[step], nan)
        if is_single_segment:  # every lane of `slots` holds the same set
            for slot in range(slot_count):
                x = simd.where(x == slots[slot], nan, x)
                if not (
                    simd.any_lane(simd.is_not_nan(x))
                    and simd.any_lane(simd.is_not_nan(slots[slot]))
                ):
                    break
            if simd.any_lane(simd.is_not_nan(x)):
                for lane in range(LANES):
                    insert_distinct(slots, slot_count, simd.splat(x[lane]))
        else:
            insert_distinct(slots, slot_count, x)
        if not simd.any_lane(~simd.is_not_nan(slots[slot_count - 1])):
            return


@routine
def insert_distinct(slots: VectorPointer, slot_count: int, x: Vector) -> None:
    """Insert x in each lane's set of `slots`, unless it is present or no slot is free (NaN)."""
    is_new = simd.is_not_nan(x)
    for slot in range(slot_count):
        stored = slots[slot]
        slots[slot] = simd.where(is_new & ~simd.is_not_nan(stored), x, stored)
        is_new &= slots[slot] != x
        if not simd.any_lane(is_new):
            return
