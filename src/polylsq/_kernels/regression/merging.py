"""Merges two moments records: both are transformed to the union of their ranges, and then added.

On the joint range u' = a·u + b, with |a| + |b| ≤ 1. The mixed sums s[k, l] of w·T_k(u')·T_l(u)
satisfy s[k+1, l] = a·(s[k, l+1] + s[k, |l-1|]) + 2b·s[k, l] - s[k-1, l], and s[k, 0] is the
transformed moment. This is the modified Chebyshev algorithm. It is stable because u' stays in
[-1, 1].
"""

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import primitive, routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import (
    ArrayView,
    DoubleDoublePointer,
    IntegerPointer,
    VectorPointer,
)
from polylsq._kernels.jit.simd import Mask, Vector
from polylsq._kernels.regression import batching, domain, records


def merge_moments(moments: ArrayView, bounds: ArrayView) -> int:
    """Merge the records between each two `bounds` into the first of them, by pairwise reduction."""
    edges = bounds.integers
    workspace = memory.allocate_heap(2 * moments.column_count)
    left_indices = memory.allocate_stack(1).integers
    right_indices = memory.allocate_stack(1).integers
    stride, has_pairs = 1, True
    while has_pairs:
        pair_count, has_pairs = 0, False
        for range_index in range(bounds.row_count - 1):
            left = edges[range_index]
            while left + stride < edges[range_index + 1]:
                left_indices[pair_count], right_indices[pair_count] = left, left + stride
                left, pair_count, has_pairs = left + 2 * stride, pair_count + 1, True
                if pair_count == LANES:
                    _merge_pairs(moments, left_indices, right_indices, pair_count, workspace)
                    pair_count = 0
        if pair_count:
            _merge_pairs(moments, left_indices, right_indices, pair_count, workspace)
        stride *= 2
    memory.free_heap(workspace)
    return 0


@routine
def _merge_pairs(
    moments: ArrayView,
    left_indices: IntegerPointer,
    right_indices: IntegerPointer,
    pair_count: int,
    a: VectorPointer,
) -> None:
    """Merge each right record into its left one. `a` is workspace for two tiles."""
    degree, b = records.get_moments_degree(moments.column_count), a + moments.column_count
    memory.load_tile(moments, left_indices, pair_count, a)
    memory.load_tile(moments, right_indices, pair_count, b)
    has_a, has_b = a[records.COUNT] > 0.0, b[records.COUNT] > 0.0

    # An empty record has low = +inf and high = -inf, so it does not affect the joint range.
    anchor = simd.where(has_a, a[records.ANCHOR], b[records.ANCHOR])
    anchor_shift = b[records.ANCHOR] - anchor
    b_low = dd.create(b[records.X_MIN], b[records.X_MIN_REMAINDER]) + anchor_shift
    b_high = dd.create(b[records.X_MAX], b[records.X_MAX_REMAINDER]) + anchor_shift
    low = select_minimum(dd.create(a[records.X_MIN], a[records.X_MIN_REMAINDER]), b_low)
    high = -select_minimum(-dd.create(a[records.X_MAX], a[records.X_MAX_REMAINDER]), -b_high)
    x_low, x_high = low.hi, high.hi
    a[records.X_MIN_REMAINDER], a[records.X_MAX_REMAINDER] = low.lo, high.lo
    y_low = simd.minimum(b[records.Y_MIN], a[records.Y_MIN])
    y_high = simd.maximum(b[records.Y_MAX], a[records.Y_MAX])
    for side in range(2):
        tile = b if side else a
        change_x_domain(tile, degree, anchor, x_low, x_high)
        domain.change_y_domain(tile, degree, y_low, y_high)

    a_scale, b_scale = merge_counts_and_weights(a, b, a)
    a_sums = (a + records.SQUARE_SUM).double_doubles
    b_sums = (b + records.SQUARE_SUM).double_doubles
    for k in range((records.get_distinct_offset(degree) - records.SQUARE_SUM) // 2):
        a_sum = dd.apply_mask(has_a, dd.scale_exactly(a_sums[k], a_scale))
        a_sums[k] = a_sum + dd.apply_mask(has_b, dd.scale_exactly(b_sums[k], b_scale))
    for slot in range(records.get_distinct_offset(degree), moments.column_count):
        batching.insert_distinct(
            a + records.get_distinct_offset(degree), degree + 1, b[slot] + anchor_shift
        )
    memory.store_tile(moments, left_indices, pair_count, a)


@routine
def merge_counts_and_weights(
    a: VectorPointer, b: VectorPointer, out: VectorPointer
) -> tuple[Vector, Vector]:
    """Write those fields of the header, and return the factor for the sums of `a` and of `b`."""
    has_a, has_b = a[records.COUNT] > 0.0, b[records.COUNT] > 0.0
    w_exponent = simd.maximum(
        simd.where(has_a, a[records.W_EXPONENT], b[records.W_EXPONENT]),
        simd.where(has_b, b[records.W_EXPONENT], a[records.W_EXPONENT]),
    )
    a_scale = simd.where(has_a, simd.make_power_of_two(a[records.W_EXPONENT] - w_exponent), 0.0)
    b_scale = simd.where(has_b, simd.make_power_of_two(b[records.W_EXPONENT] - w_exponent), 0.0)
    out[records.W_MAX] = simd.maximum(
        b[records.W_MAX] * b_scale, simd.where(has_a, a[records.W_MAX] * a_scale, 0.0)
    )
    out[records.W_EXPONENT] = w_exponent
    out[records.HAS_INVALID_VALUE] = simd.maximum(
        a[records.HAS_INVALID_VALUE], b[records.HAS_INVALID_VALUE]
    )
    out[records.COUNT] = a[records.COUNT] + b[records.COUNT]
    out[records.DROPPED] = a[records.DROPPED] + b[records.DROPPED]
    return a_scale, b_scale


@primitive
def divide_scales(scale: Vector, old_scale: Vector) -> DoubleDouble:
    # For a range above 1e292, the remainder of the division would underflow.
    factor = simd.where(old_scale < 2.0**-500, 2.0**500, 1.0)
    return dd.create(scale * factor) / (old_scale * factor)


@primitive
def select_minimum(best: DoubleDouble, candidate: DoubleDouble) -> DoubleDouble:
    is_tied = (candidate.hi == best.hi) & (candidate.lo < best.lo)
    return simd.where((candidate.hi < best.hi) | is_tied, candidate, best)


@routine
def change_x_domain(
    tile: VectorPointer, degree: int, anchor: Vector, low: Vector, high: Vector
) -> None:
    """Transform the sums to the range from `low` to `high`, which is relative to `anchor`."""
    old_low, old_high = tile[records.X_MIN], tile[records.X_MAX]
    is_changed = (old_low != low) | (old_high != high) | (tile[records.ANCHOR] != anchor)
    if simd.any_lane(is_changed):
        scale = domain.compute_x_scale(low, high)
        old_scale = domain.compute_x_scale(old_low, old_high)
        slope = dd.apply_mask(old_high > old_low, divide_scales(scale, old_scale))
        centre_shift = dd.two_sum(
            domain.compute_x_centre(old_low, old_high), -domain.compute_x_centre(low, high)
        )
        offset = (centre_shift + (tile[records.ANCHOR] - anchor)) * scale
        transform_sums(
            domain.get_basis_sums(tile, degree), 2 * degree + 1, slope, offset, is_changed
        )
        transform_sums(domain.get_y_sums(tile), degree + 1, slope, offset, is_changed)
    tile[records.ANCHOR], tile[records.X_MIN], tile[records.X_MAX] = anchor, low, high


@routine
def transform_sums(
    sums: DoubleDoublePointer,
    size: int,
    slope: DoubleDouble,
    offset: DoubleDouble,
    is_changed: Mask,
) -> None:
    """Replace sums of T_k(u) with sums of T_k(slope·u + offset), in the lanes of `is_changed`."""
    current = memory.allocate_stack(2 * size).double_doubles
    previous = memory.allocate_stack(2 * size).double_doubles
    for k in range(size):
        current[k], previous[k] = sums[k], dd.create(0.0)
    for k in range(1, size):
        factor = 0.5 if k == 1 else 1.0  # T_1 = u, where the recurrence would give 2u
        a, b = dd.scale_exactly(slope, factor), dd.scale_exactly(offset, 2.0 * factor)
        for j in range(size - k):
            neighbours = current[j + 1] + current[j - 1 if j else 1]
            previous[j] = dd.multiply_add(
                a, neighbours, dd.multiply_add(b, current[j], -previous[j])
            )
        current, previous = previous, current
        sums[k] = simd.where(is_changed, current[0], sums[k])
