"""The first pass over a segment: its used rows, its ranges and the scale of its weights.

`usage` has a vector for every eight rows: 0 for a used row and NaN for the others, so that adding
it masks a value.
"""

from math import inf, nan

from polylsq._kernels.gram import layout
from polylsq._kernels.gram.columns import get_range, load_vector, write_x_range
from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, VectorPointer
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression import records

_MAX_WEIGHT_RATIO = 2.0**900


@routine
def write_header(
    inputs: ArrayView, remainders: ArrayView, y: ArrayView, w: ArrayView, weighting: int,
    kinds: ArrayView, first: int, stop: int, usage: VectorPointer, tile: VectorPointer,
) -> None:  # fmt: skip
    """Write `usage`, the counts and the ranges, and flag an infinite value."""
    count = simd.splat(float(stop - first))
    # Masking doubles the cost, so first try without it.
    if weighting == records.UNWEIGHTED and _write_ranges(
        inputs, y, first, stop, usage, False, tile
    ):
        full_steps, tail_length = divmod(stop - first, LANES)
        for step in range(full_steps):
            usage[step] = 0.0
        usage[full_steps] = simd.where(simd.mask_lane_range(0, tail_length), 0.0, nan)
    else:
        count = _mark_unused_rows(inputs, y, w, weighting, first, stop, usage)
        _write_ranges(inputs, y, first, stop, usage, True, tile)
    tile[records.COUNT], tile[records.DROPPED] = count, float(stop - first) - count
    low, high = tile[records.Y_MIN], tile[records.Y_MAX]
    is_infinite = (low == -inf) | (high == inf)
    for index in range(inputs.row_count):
        low, high = simd.splat(-1.0), simd.splat(1.0)
        if kinds.integers[index] != layout.SINUSOID:
            low, high = get_range(tile, index)[0].hi, get_range(tile, index)[1].hi
        is_infinite |= (low == -inf) | (high == inf)
        low_remainder = high_remainder = simd.splat(0.0)
        if index < remainders.row_count and count[0] > 0.0:
            low_remainder, high_remainder = simd.splat(inf), simd.splat(-inf)
            for step, start in enumerate(range(first, stop, LANES)):
                values = load_vector(inputs, index, start, stop) + usage[step]
                errors = load_vector(remainders, index, start, stop)
                low_remainder = simd.minimum(simd.where(values == low, errors, nan), low_remainder)
                high_remainder = simd.maximum(
                    simd.where(values == high, errors, nan), high_remainder
                )
        ends = get_range(tile, index)
        ends[0] = dd.create(low, simd.reduce_min(low_remainder))
        ends[1] = dd.create(high, simd.reduce_max(high_remainder))
    tile[records.HAS_INVALID_VALUE] = simd.where(is_infinite, 1.0, 0.0)
    write_x_range(tile)


@routine
def _mark_unused_rows(
    inputs: ArrayView, y: ArrayView, w: ArrayView, weighting: int, first: int, stop: int,
    usage: VectorPointer,
) -> Vector:  # fmt: skip
    """Write `usage`, and return the number of used rows."""
    for step, start in enumerate(range(first, stop, LANES)):
        is_used = simd.is_not_nan(load_vector(y, 0, start, stop))
        if weighting != records.UNWEIGHTED:
            values = load_vector(w, 0, start, stop)
            is_used &= abs(values) > 0.0 if weighting == records.RELATIVE else abs(values) >= 0.0
        usage[step] = simd.where(is_used, 0.0, nan)
    for index in range(inputs.row_count):
        for step, start in enumerate(range(first, stop, LANES)):
            is_used = simd.is_not_nan(load_vector(inputs, index, start, stop))
            usage[step] = simd.where(is_used, usage[step], nan)
    count = simd.splat(0.0)
    for step in range((stop - first + LANES - 1) // LANES):
        count += simd.where(usage[step] == 0.0, 1.0, 0.0)
    return dd.reduce_sum(dd.create(count)).hi


@routine
def _write_ranges(
    inputs: ArrayView, y: ArrayView, first: int, stop: int, usage: VectorPointer,
    is_masked: bool, tile: VectorPointer,
) -> bool:  # fmt: skip
    """Write the rounded ranges. Unless `is_masked`, return False if a value may be missing."""
    low, high, has_nan = _find_range(y, 0, first, stop, usage, is_masked)
    tile[records.Y_MIN], tile[records.Y_MAX] = low, high
    for index in range(inputs.row_count):
        if has_nan:
            break
        low, high, has_nan = _find_range(inputs, index, first, stop, usage, is_masked)
        get_range(tile, index)[0], get_range(tile, index)[1] = dd.create(low), dd.create(high)
    return not has_nan


@routine
def _find_range(
    array: ArrayView, row: int, first: int, stop: int, usage: VectorPointer, is_masked: bool
) -> tuple[Vector, Vector, bool]:
    """Return the minimum, the maximum, and whether a value may be NaN without `is_masked`."""
    full_steps, tail_length = divmod(stop - first, LANES)
    vectors = memory.get_pointer(array, row * array.row_stride + 8 * first)
    low, high, checksum = simd.splat(inf), simd.splat(-inf), simd.splat(0.0)
    for step in range(full_steps if is_masked else 0):
        values = vectors[step] + usage[step]
        low, high = simd.minimum(values, low), simd.maximum(values, high)
    for step in range(0, 0 if is_masked else full_steps, 2):  # pairs halve the additions' latency
        a, b = vectors[step], vectors[min(step + 1, full_steps - 1)]
        low = simd.minimum(a, simd.minimum(b, low))
        high, checksum = simd.maximum(a, simd.maximum(b, high)), simd.fma(a, b, checksum)
    if tail_length:
        values = load_vector(array, row, stop - tail_length, stop)
        if is_masked:
            values += usage[full_steps]
        else:
            checksum += simd.where(simd.mask_lane_range(0, tail_length), values, 0.0)
        low, high = simd.minimum(values, low), simd.maximum(values, high)
    has_nan = simd.any_lane(~simd.is_not_nan(checksum))
    return simd.reduce_min(low) + 0.0, simd.reduce_max(high) + 0.0, has_nan


@routine
def scale_weights(
    w: ArrayView, weighting: int, first: int, stop: int, usage: VectorPointer, tile: VectorPointer
) -> Vector:
    """Write the weight fields, and return the exponent of `w` that puts every weight below 1."""
    tile[records.W_EXPONENT], tile[records.W_MAX] = 0.0, 1.0
    if weighting == records.UNWEIGHTED or not tile[records.COUNT][0] > 0.0:
        return simd.splat(0.0)
    low, high, _ = _find_range(w, 0, first, stop, usage, True)
    smallest = simd.splat(inf)
    for step, start in enumerate(range(first, stop, LANES)):
        smallest = simd.minimum(abs(load_vector(w, 0, start, stop)) + usage[step], smallest)
    smallest = simd.reduce_min(smallest)
    is_invalid = (low == -inf) | (high == inf) | (smallest == 0.0)
    if weighting != records.INVERSE_SQUARE:
        is_invalid |= low < 0.0
    if simd.any_lane(is_invalid):
        tile[records.HAS_INVALID_VALUE] = 1.0
        return simd.splat(0.0)
    # The exponent of the weights is even, so that it has a square root.
    if weighting == records.RELATIVE:
        extreme, exponent = high, 2.0 * simd.floor(0.5 * (simd.get_exponent(high) + 1.0))
        tile[records.W_EXPONENT] = exponent
    else:
        extreme, exponent = smallest, 2.0 * simd.floor(0.5 * (simd.get_exponent(smallest) - 1.0))
        tile[records.W_EXPONENT] = exponent * (-1.0 if weighting == records.INVERSE else -2.0)
    root = compute_root_weights(simd.ldexp(extreme, -exponent), weighting)
    tile[records.W_MAX] = (root * root).hi
    return exponent


@routine
def compute_root_weights(values: Vector, weighting: int) -> DoubleDouble:
    values = simd.minimum(simd.maximum(values, 1.0 / _MAX_WEIGHT_RATIO), _MAX_WEIGHT_RATIO)
    if weighting == records.RELATIVE:
        return dd.reciprocal_sqrt(dd.create(values)) * values
    if weighting == records.INVERSE:
        return dd.reciprocal_sqrt(dd.create(values))
    return dd.reciprocal(values)
