"""Convolution with polynomial weights, for evenly spaced x, at a cost independent of the window.

By Newton's forward series, the weight at offset d in the window is Σ Δ^k·C(d, k), and the sums of
C(d, k)·y follow from each other by Pascal's rule. Each window is a suffix of one block, summed
backward, plus a prefix of the next, summed forward. Nothing is subtracted, so an outlier or a NaN
affects only the windows that contain it. Sums are double-double, and each result is rounded once.
"""

from polylsq._kernels.jit import LANES, memory
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer
from polylsq._kernels.jit.simd import Vector, any_lane, is_not_nan, splat, where

# The low parts of the sums are renormalised at this interval, before they grow and lose digits.
_RENORMALIZE_INTERVAL = 16


def convolve_polynomial(
    stretches: ArrayView,
    out: ArrayView,
    differences: ArrayView,
    zero_tolerance: float,
    scale: float,
) -> int:
    """Write the weighted sum of each window times `scale`, and return whether any is NaN.

    Each row of `stretches` is a segment of y that is convolved in its own lane, and is window - 1
    longer than a row of `out`. `differences` has two rows of double-double Δ^k: from the first and
    from the last element of the window. A result below `zero_tolerance` times the window's end
    values becomes zero.
    """
    window_length, term_count = (
        stretches.column_count - out.column_count + 1,
        differences.column_count // 2,
    )
    ys = memory.allocate_heap(stretches.column_count + 2 * window_length + 6 * term_count)
    suffix_sums = (ys + stretches.column_count).double_doubles
    indices = memory.allocate_stack(1).integers
    sums, from_first = suffix_sums + window_length, suffix_sums + window_length + term_count
    from_last = suffix_sums + window_length + 2 * term_count
    for end in range(2):
        coefficients = differences[end].floats
        for k in range(term_count):
            from_first[end * term_count + k] = dd.create(
                coefficients[2 * k], coefficients[2 * k + 1]
            )

    has_nan = splat(0.0) > 0.0
    for first_segment in range(0, stretches.row_count, LANES):
        # Prefetching one cache line per step is 25% faster than prefetching all the rows at once.
        for lane in range(LANES):
            indices[lane] = first_segment + lane
        lane_count = min(LANES, stretches.row_count - first_segment)
        next_input, output = stretches[first_segment + LANES], out[first_segment]
        memory.load_tile(stretches, indices, lane_count, ys)
        start = 0
        # `range` with a variable step could raise, which kernels must not do.
        while start < out.column_count:
            block = ys + start
            for step in range(window_length):
                memory.prefetch(next_input + start + step)
                memory.prefetch(output + start + step)
                i = window_length - 1 - step
                suffix_sums[i] = _push_value(sums, term_count, step, block[i], from_first)
            for i in range(min(window_length, out.column_count - start)):
                total, last_value = suffix_sums[i], block[i + window_length - 1]
                if i:
                    total = dd.add_unnormalized(
                        total, _push_value(sums, term_count, i - 1, last_value, from_last)
                    )
                value = total.hi + total.lo
                threshold = zero_tolerance * abs(block[i]) + zero_tolerance * abs(last_value)
                block[i] = where(abs(value) < threshold, 0.0, value * scale)
                has_nan = has_nan | ~is_not_nan(value)
            start += window_length
        memory.store_tile(out, indices, lane_count, ys)
    memory.free_heap(ys)
    return int(any_lane(has_nan))


@routine
def _push_value(
    sums: DoubleDoublePointer,
    term_count: int,
    value_count: int,
    y: Vector,
    differences: DoubleDoublePointer,
) -> DoubleDouble:
    """Shift the `value_count` values in `sums` by one, insert y, and return the weighted sum."""
    if value_count % _RENORMALIZE_INTERVAL == 0:
        for k in range(term_count):
            sums[k] = dd.two_sum(sums[k].hi, sums[k].lo) if value_count else dd.create(0.0)
    previous, first_sum = sums[0], dd.two_sum(sums[0].hi, y)
    sums[0] = dd.create(first_sum.hi, first_sum.lo + previous.lo)
    total = dd.multiply_unnormalized(sums[0], differences[0])
    for k in range(1, term_count):
        current = sums[k]
        sums[k] = updated = dd.add_unnormalized(current, previous)
        previous = current
        total = dd.add_unnormalized(total, dd.multiply_unnormalized(updated, differences[k]))
    return total
