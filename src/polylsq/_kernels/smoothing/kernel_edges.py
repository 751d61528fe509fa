"""The bandwidth and the samples of each kernel-weighted window. See `kernel_layout`."""

import math

from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import always_inline, routine
from polylsq._kernels.jit.memory import ArrayView
from polylsq._kernels.jit.simd import splat
from polylsq._kernels.smoothing.kernel_layout import CENTRE, END, SERIES, START

_LOW_BITS = 2**32 - 1
_MAX_RELATIVE_ROUNDING = 2.0**-40  # of a bandwidth


@routine
def _split_offset(x: ArrayView, row: int, targets: ArrayView, target: int) -> tuple[float, float]:
    """Return two floats that sum to x[row] - targets[target], which may overflow an integer."""
    always_inline()
    if not x.is_integer:
        return x.floats[row], -targets.floats[target]
    a, b = x.integers[row], targets.integers[target]
    return ((a >> 32) - (b >> 32)) * 2.0**32, float((a & _LOW_BITS) - (b & _LOW_BITS))


@routine
def _compute_offset(x: ArrayView, row: int, targets: ArrayView, target: int) -> float:
    always_inline()
    a, b = _split_offset(x, row, targets, target)
    return a + b


@routine
def _compute_distance(
    x: ArrayView, row: int, targets: ArrayView, target: int
) -> tuple[float, float]:
    """Return |x[row] - targets[target]| as a double-double."""
    always_inline()
    a, b = _split_offset(x, row, targets, target)
    offset = dd.two_sum(splat(a), splat(b))
    return abs(offset.hi[0]), -offset.lo[0] if a + b < 0 else offset.lo[0]


def find_kernel_edges(
    x: ArrayView, bounds: ArrayView, targets: ArrayView, target_bounds: ArrayView,
    row_counts: ArrayView, fixed_bandwidth: float, is_trailing: int,
    edges: ArrayView, bandwidths: ArrayView,
) -> int:  # fmt: skip
    """Write `bandwidths` and `edges`, of which CENTRE is an input.

    A bandwidth is the distance to the farthest of the series' `row_counts` nearest samples, or
    `fixed_bandwidth` if `row_counts` is empty. It is 0 only if several samples are at the target.
    """
    for series in range(bounds.row_count - 1):
        low, high = bounds.integers[series], bounds.integers[series + 1]
        count = min(row_counts.integers[series], high - low) if row_counts.row_count else 0
        first, start, end = low, low, low  # `first` is the first of the nearest samples
        for i in range(target_bounds.integers[series], target_bounds.integers[series + 1]):
            centre, bandwidth, residual = edges[CENTRE].integers[i], fixed_bandwidth, 0.0
            if count and is_trailing and centre > low:
                bandwidth, residual = _compute_distance(x, max(centre - count, low), targets, i)
            elif count and not is_trailing:
                while first + count < high and (
                    _compute_offset(x, first + count, targets, i)
                    < -_compute_offset(x, first, targets, i)
                ):
                    first += 1
                last = first + count - 1
                is_left = -_compute_offset(x, first, targets, i) > _compute_offset(
                    x, last, targets, i
                )
                bandwidth, residual = _compute_distance(x, first if is_left else last, targets, i)
            limit = bandwidth
            if not x.is_integer:  # at 0.2, both 0.1 and 0.3 have the weight 0, as in other units
                rounding = (abs(targets.floats[i]) + bandwidth) * 2.0**-50
                limit -= min(rounding, bandwidth * _MAX_RELATIVE_ROUNDING)
            while start < centre and -_compute_offset(x, start, targets, i) >= limit:
                start += 1
            while start > low and -_compute_offset(x, start - 1, targets, i) < limit:
                start -= 1
            end = max(end, centre)
            while not is_trailing and end < high and _compute_offset(x, end, targets, i) < limit:
                end += 1
            while end > centre and _compute_offset(x, end - 1, targets, i) >= limit:
                end -= 1
            edges[START].integers[i], edges[END].integers[i] = start, end
            available_count = min(count, centre - low) if is_trailing else count
            is_defined = bandwidth > 0 or available_count > 1
            edges[SERIES].integers[i] = series
            bandwidths.floats[i] = bandwidth if is_defined else math.nan
            bandwidths[1].floats[i] = residual
    return 0
