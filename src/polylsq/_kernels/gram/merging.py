"""Merges Gram records: both are transformed to the union of their ranges, and then added.

A change of one input's range acts on each chain (see `layout`) as it does on the moments of one
variable, along the rows of the Gram matrix and then along its columns. `matrix` is the full
symmetric Gram matrix, of side `size` + 1, with y last.
"""

from polylsq._kernels.gram import layout
from polylsq._kernels.gram.columns import (
    gather_chain,
    get_range,
    scatter_chain,
    write_map,
    write_x_range,
)
from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer, VectorPointer
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression import domain, merging, records


def merge_gram(
    sums: ArrayView, targets: ArrayView, sources: ArrayView, chains: ArrayView, input_count: int,
    size: int,
) -> int:  # fmt: skip
    width, side = sums.column_count, size + 1
    a = memory.allocate_heap(2 * width + 2 * side * side + layout.get_sums_offset(input_count))
    b, matrix = a + width, (a + 2 * width).double_doubles
    joint = a + 2 * width + 2 * side * side  # the header and ranges of the result
    total = (a + layout.get_sums_offset(input_count)).double_doubles
    for first in range(0, targets.row_count, LANES):
        lane_count = min(LANES, targets.row_count - first)
        memory.load_tile(sums, targets.integers + first, lane_count, a)
        memory.load_tile(sums, sources.integers + first, lane_count, b)
        for index in range(input_count):
            a_ends, b_ends, ends = get_range(a, index), get_range(b, index), get_range(joint, index)
            ends[0] = merging.select_minimum(a_ends[0], b_ends[0])
            ends[1] = -merging.select_minimum(-a_ends[1], -b_ends[1])
        write_x_range(joint)
        joint[records.Y_MIN] = simd.minimum(b[records.Y_MIN], a[records.Y_MIN])
        joint[records.Y_MAX] = simd.maximum(b[records.Y_MAX], a[records.Y_MAX])
        scales = merging.merge_counts_and_weights(a, b, joint)
        for part in range(2):
            tile, scale = b if part else a, scales[part]
            unpack_matrix(tile, input_count, size, matrix)
            change_input_domains(tile, joint, chains, size, matrix)
            change_y_domain(tile, size, joint[records.Y_MIN], joint[records.Y_MAX], matrix)
            for i in range(side):
                for j in range(i + 1):
                    entry = dd.apply_mask(
                        scale > 0.0, dd.scale_exactly(matrix[i * side + j], scale)
                    )
                    pair = i * (i + 1) // 2 + j
                    total[pair] = total[pair] + entry if part else entry
        for field in range(layout.get_sums_offset(input_count)):
            a[field] = joint[field]
        memory.store_tile(sums, targets.integers + first, lane_count, a)
    memory.free_heap(a)
    return 0


@routine
def unpack_matrix(
    tile: VectorPointer, input_count: int, size: int, matrix: DoubleDoublePointer
) -> None:
    sums, side = (tile + layout.get_sums_offset(input_count)).double_doubles, size + 1
    for i in range(side):
        for j in range(i + 1):
            matrix[i * side + j] = matrix[j * side + i] = sums[i * (i + 1) // 2 + j]


@routine
def change_input_domains(
    tile: VectorPointer, joint: VectorPointer, chains: ArrayView, size: int,
    matrix: DoubleDoublePointer,
) -> None:  # fmt: skip
    old_map, new_map, side = memory.allocate_stack(3), memory.allocate_stack(3), size + 1
    values = memory.allocate_stack(2 * chains.column_count).double_doubles
    for chain in range(chains.row_count):
        index = chains[chain].integers[layout.CHAIN_INPUT]
        old, new = get_range(tile, index), get_range(joint, index)
        is_changed = (old[0].hi != new[0].hi) | (old[0].lo != new[0].lo)
        is_changed |= (old[1].hi != new[1].hi) | (old[1].lo != new[1].lo)
        if not simd.any_lane(is_changed):
            continue
        write_map(old, old_map)
        write_map(new, new_map)
        has_width = (old[1].hi > old[0].hi) | (old[1].lo > old[0].lo)
        scale = new_map[records.SCALE]
        slope = dd.apply_mask(has_width, merging.divide_scales(scale, old_map[records.SCALE]))
        anchor_shift = dd.two_sum(old_map[records.CURVE_ANCHOR], -new_map[records.CURVE_ANCHOR])
        centre_shift = dd.two_sum(old_map[records.CENTRE], -new_map[records.CENTRE])
        offset = (centre_shift + anchor_shift) * scale
        for line in range(2 * side):  # each row, and then each column
            first, stride = (line * side, 1) if line < side else (line - side, side)
            length = gather_chain(chains, chain, matrix + first, stride, values)
            merging.transform_sums(values, length, slope, offset, is_changed)
            scatter_chain(chains, chain, values, stride, matrix + first)


@routine
def change_y_domain(
    tile: VectorPointer, size: int, low: Vector, high: Vector, matrix: DoubleDoublePointer
) -> None:
    """Transform `matrix` to a wider range of y, and set that range in `tile`."""
    side = size + 1
    y_row = matrix + size * side
    domain.transform_y_sums(tile, low, high, matrix, y_row, size, y_row + size)
    for k in range(size):
        matrix[k * side + size] = y_row[k]
