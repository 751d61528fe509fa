"""Converts the moments of a polynomial in x to its Gram record.

By T_j·T_k = (T_(j+k) + T_|j-k|)/2, each entry is the mean of two moments.
"""

from math import inf

from polylsq._kernels.gram import layout
from polylsq._kernels.gram.columns import get_range, write_x_range
from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.memory import ArrayView
from polylsq._kernels.regression import domain, merging, records


def convert_moments(moments: ArrayView, out: ArrayView, degree: int) -> int:
    source = memory.allocate_heap(moments.column_count + out.column_count)
    tile, rows = source + moments.column_count, memory.allocate_stack(1).integers
    sums, size = (tile + layout.get_sums_offset(1)).double_doubles, degree + 1
    basis_sums, y_sums = domain.get_basis_sums(source, degree), sums + size * (size + 1) // 2
    for first_row in range(0, moments.row_count, LANES):
        lane_count = memory.select_tile_rows(moments, first_row, rows)
        memory.load_tile(moments, rows, lane_count, source)
        for field in range(layout.RANGES):
            tile[field] = source[field]
        for end in range(2):
            x = dd.create(source[records.X_MIN + end], source[records.X_MIN_REMAINDER + end])
            exact = x + source[records.ANCHOR]
            get_range(tile, 0)[end] = simd.where(abs(x.hi) < inf, exact, dd.create(x.hi))
        write_x_range(tile)  # a Gram record has its own rule for the anchor
        merging.change_x_domain(
            source, degree, tile[records.ANCHOR], tile[records.X_MIN], tile[records.X_MAX]
        )
        has_sums = (tile[records.COUNT] > 0.0) & (tile[records.HAS_INVALID_VALUE] == 0.0)
        for i in range(size):
            for j in range(i + 1):
                entry = dd.scale_exactly(basis_sums[i + j] + basis_sums[i - j], 0.5)
                sums[i * (i + 1) // 2 + j] = dd.apply_mask(has_sums, entry)
            y_sums[i] = dd.apply_mask(has_sums, domain.get_y_sums(source)[i])
        y_sums[size] = dd.apply_mask(has_sums, (source + records.SQUARE_SUM).double_doubles[0])
        memory.store_tile(out, rows, lane_count, tile)
    memory.free_heap(source)
    return 0
