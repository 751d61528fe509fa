"""Sums Gram records of series that share every input and weight, eight series at a time.

The design is computed once, on the ranges of all rows. Only the sums with y need every row of a
series: the rest of its matrix is the shared one minus its missing rows, or else the sum of its few
used rows. The matrix is then transformed to the series' own ranges. That amplifies the rounding
errors, so a series whose ranges or weights are much smaller is left to the general kernel.
"""

from math import inf, nan

from polylsq._kernels.gram import layout, merging
from polylsq._kernels.gram.accumulation import STRIDE, add_products, apply_identities
from polylsq._kernels.gram.columns import get_range, write_x_range
from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import BOOLEAN_TYPE, emit, primitive, routine
from polylsq._kernels.jit.memory import (
    ArrayView,
    DoubleDoublePointer,
    FloatPointer,
    IntegerPointer,
    VectorPointer,
)
from polylsq._kernels.jit.simd import Mask, Vector
from polylsq._kernels.regression import batching, domain, records, summation
from polylsq._kernels.regression.batching import PrefetchPlan
from polylsq._kernels.regression.summation import BLOCK_LENGTH, UNIT_BIAS

_MAX_AMPLIFICATION = 4.0  # of the rounding errors; at 16, they reached a tenth of the stated bounds


def accumulate_series(
    y: ArrayView, design: ArrayView, shared: ArrayView, inputs: ArrayView, remainders: ArrayView,
    orders: ArrayView, kinds: ArrayView, chains: ArrayView, pairs: ArrayView,
    identities: ArrayView, out: ArrayView, size: int,
) -> int:  # fmt: skip
    """`shared` and `design` are those of a series that has no missing value.

    `orders` has that series' used rows in ascending order of each input, and then of the weight.
    """
    row_count, input_count, width = y.row_count, kinds.row_count, out.column_count
    side, pair_count = size + 1, size * (size + 1) // 2
    table_vectors = 2 * size * row_count // LANES + 1
    tile = memory.allocate_heap(
        2 * width + 2 * side * side + 2 * STRIDE * size + 2 * row_count + table_vectors
    )
    shared_tile, matrix = tile + width, (tile + 2 * width).double_doubles
    columns, ys = matrix + side * side, tile + 2 * (width + side * side + STRIDE * size)
    row_lists, table = (ys + row_count).integers, (ys + 2 * row_count).floats
    offset = layout.get_sums_offset(input_count)
    sums, shared_sums = (tile + offset).double_doubles, (shared_tile + offset).double_doubles
    batch = memory.allocate_stack(batching.BATCH_VECTORS).integers
    batch[0] = 0
    memory.load_tile(shared, batch, 1, shared_tile)
    _write_weighted_design(design, table)

    for first in range(0, y.column_count, LANES):
        lane_count = min(LANES, y.column_count - first)
        for lane in range(LANES):
            batch[batching.ROW + lane], batch[batching.LENGTH + lane] = 0, row_count
            batch[batching.COLUMN + lane] = first + min(lane, lane_count - 1)
        batch[batching.SEGMENT_COUNT] = LANES
        batch[batching.STEP_COUNT] = batch[batching.FULL_STEP_COUNT] = row_count
        _scan_y(batching.load_float_batch(y, batch, ys), design, ys, tile)
        is_accurate = _write_ranges(
            ys, design, inputs, remainders, orders, kinds, chains, shared_tile, tile
        )
        for pair in range(pair_count + side):
            sums[pair] = dd.create(0.0)
        is_empty = tile[records.COUNT] == 0.0
        if simd.any_lane(is_accurate):
            _sum_y(ys, row_count, table, size, batching.plan_prefetch(y, batch), tile, sums)
            is_mostly_used = 2.0 * tile[records.COUNT] >= shared_tile[records.COUNT]
            _sum_rows(ys, design, is_mostly_used, is_accurate, pairs, row_lists, columns, sums)
            apply_identities(identities, sums)
            for pair in range(pair_count):
                partial = dd.scale_exactly(sums[pair], 0.25)
                sums[pair] = simd.where(is_mostly_used, shared_sums[pair] - partial, partial)
            merging.unpack_matrix(tile, input_count, size, matrix)
            merging.change_input_domains(shared_tile, tile, chains, size, matrix)
            for i in range(side):
                for j in range(i + 1):
                    sums[i * (i + 1) // 2 + j] = dd.apply_mask(is_accurate, matrix[i * side + j])
        tile[records.COUNT] = simd.where(is_accurate | is_empty, tile[records.COUNT], nan)
        memory.store_tile(out, batch + batching.COLUMN, lane_count, tile)
    memory.free_heap(tile)
    return 0


@routine
def _write_weighted_design(design: ArrayView, table: FloatPointer) -> None:
    """Write each column times w, as consecutive double-doubles."""
    row_count = design.row_count
    for row in range(row_count):
        fields = design[row].floats
        for k in range(design.column_count // 2):
            value = dd.create(fields[2 * k], fields[2 * k + 1]) * dd.create(fields[0], fields[1])
            entry = table + 2 * (k * row_count + row)
            entry[0], entry[1] = value.hi[0], value.lo[0]


@routine
def _scan_y(
    loaded: VectorPointer, design: ArrayView, ys: VectorPointer, tile: VectorPointer
) -> None:
    """Copy y to `ys` with NaN in the rows that no series uses, and write its counts and range."""
    count, low, high = simd.splat(0.0), simd.splat(inf), simd.splat(-inf)
    for row in range(design.row_count):
        ys[row] = y = loaded[row] if design[row].floats[0] > 0.0 else simd.splat(nan)
        low, high = simd.minimum(y, low), simd.maximum(y, high)
        count += simd.where(simd.is_not_nan(y), 1.0, 0.0)
    tile[records.COUNT], tile[records.DROPPED] = count, float(design.row_count) - count
    tile[records.Y_MIN], tile[records.Y_MAX], tile[records.HAS_INVALID_VALUE] = low, high, 0.0


@routine
def _find_first_rows(
    ys: VectorPointer, order: IntegerPointer, length: int, step: int, is_pending: Mask
) -> Vector:
    """Return the first used row of each pending lane, along `order` in direction `step`."""
    rows, index = simd.splat(order[0]), 0 if step > 0 else length - 1
    while simd.any_lane(is_pending):
        rows = simd.where(is_pending, order[index], rows)
        is_pending &= ~simd.is_not_nan(ys[order[index]])
        index += step
    return rows


@routine
def _gather_rows(values: FloatPointer, rows: Vector, stride: int) -> Vector:
    result = memory.allocate_stack(1)
    for lane in range(LANES):
        result.floats[lane] = values[int(rows[lane]) * stride]
    return result[0]


@routine
def _write_ranges(
    ys: VectorPointer, design: ArrayView, inputs: ArrayView, remainders: ArrayView,
    orders: ArrayView, kinds: ArrayView, chains: ArrayView, shared: VectorPointer,
    tile: VectorPointer,
) -> Mask:  # fmt: skip
    """Complete the header, and return the lanes that the shared design sums accurately."""
    has_rows, length = tile[records.COUNT] > 0.0, orders.column_count
    for index in range(kinds.row_count):
        for end in range(2):
            value = get_range(shared, index)[end]
            if kinds.integers[index] != layout.SINUSOID:
                rows = _find_first_rows(ys, orders[index].integers, length, 1 - 2 * end, has_rows)
                value = dd.create(_gather_rows(inputs[index].floats, rows, 1) + 0.0)
                if index < remainders.row_count:
                    value = dd.create(value.hi, _gather_rows(remainders[index].floats, rows, 1))
                value = simd.where(has_rows, value, dd.create(-inf if end else inf))
            get_range(tile, index)[end] = value
    write_x_range(tile)
    rows = _find_first_rows(ys, orders[kinds.row_count].integers, length, -1, has_rows)
    stride = design.row_stride // 8
    root = dd.create(
        _gather_rows(design.floats, rows, stride), _gather_rows(design.floats + 1, rows, stride)
    )
    tile[records.W_MAX] = simd.where(has_rows, (root * root).hi, 1.0)
    tile[records.W_EXPONENT] = simd.where(has_rows, shared[records.W_EXPONENT], 0.0)

    amplification, previous_index = shared[records.W_MAX] / tile[records.W_MAX], -1
    for chain in range(chains.row_count):
        fields = chains[chain].integers
        if fields[layout.CHAIN_INPUT] != previous_index:  # an input's first chain is its longest
            previous_index = fields[layout.CHAIN_INPUT]
            old, new = get_range(shared, previous_index), get_range(tile, previous_index)
            old_width, new_width = (old[1] - old[0]).hi, (new[1] - new[0]).hi
            # On the series' own domain, the shared range reaches at most this value of |u|.
            reach = simd.where(old_width == 0.0, 1.0, 2.0 * (old_width / new_width) - 1.0)
            lower, growth = simd.splat(1.0), reach
            for _ in range(2, fields[layout.CHAIN_LENGTH]):
                lower, growth = growth, 2.0 * reach * growth - lower
            amplification *= growth * growth
    is_finite = (tile[records.Y_MIN] > -inf) & (tile[records.Y_MAX] < inf)
    return has_rows & is_finite & (amplification <= _MAX_AMPLIFICATION)


@routine
def _sum_y(
    ys: VectorPointer, row_count: int, table: FloatPointer, size: int, prefetch_plan: PrefetchPlan,
    tile: VectorPointer, sums: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Sum the last row of the triangle."""
    summation.prevent_inlining()
    shift = domain.compute_y_shift(tile[records.Y_MIN], tile[records.Y_MAX])
    scale = simd.make_power_of_two(-domain.get_y_exponent(tile))
    vs, y_sums = memory.allocate_stack(BLOCK_LENGTH), sums + size * (size + 1) // 2
    for start in range(0, row_count, BLOCK_LENGTH):
        step_count, total = min(BLOCK_LENGTH, row_count - start), dd.create(UNIT_BIAS)
        for step in range(step_count):
            summation.prevent_unrolling()
            batching.prefetch_step(prefetch_plan, start + step)
            y, weight = ys[start + step], table + 2 * (start + step)
            vs[step] = v = simd.where(simd.is_not_nan(y), (y - shift) * scale, 0.0)
            product = dd.multiply_unnormalized(dd.create(weight[0], weight[1]), v)
            total = dd.accumulate_product(total, product, v)
        y_sums[size] = summation.flush_accumulator(y_sums[size], total, UNIT_BIAS)
        for k in range(0, size, 2):
            a = table + 2 * (k * row_count + start)
            b = table + 2 * (min(k + 1, size - 1) * row_count + start)
            a_total = b_total = dd.create(UNIT_BIAS)
            for step in range(step_count):
                summation.prevent_unrolling()
                v, i = vs[step], 2 * step
                a_total = dd.accumulate_product(a_total, dd.create(a[i], a[i + 1]), v)
                b_total = dd.accumulate_product(b_total, dd.create(b[i], b[i + 1]), v)
            y_sums[k] = summation.flush_accumulator(y_sums[k], a_total, UNIT_BIAS)
            if k + 1 < size:
                y_sums[k + 1] = summation.flush_accumulator(y_sums[k + 1], b_total, UNIT_BIAS)


@primitive
def _count_trailing_zeros(bits: int) -> int:
    return emit.cttz(bits, BOOLEAN_TYPE(False))  # type: ignore[no-any-return]


@routine
def _sum_rows(
    ys: VectorPointer, design: ArrayView, selects_missing: Mask, is_active: Mask, pairs: ArrayView,
    row_lists: IntegerPointer, columns: DoubleDoublePointer, sums: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Sum the products of doubled columns over each lane's missing rows, or else its used rows."""
    row_count, size = design.row_count, design.column_count // 2
    lengths = memory.allocate_stack(1)
    lengths[0], max_length = 0.0, 0
    for start in range(0, row_count, BLOCK_LENGTH):
        step_count = min(BLOCK_LENGTH, row_count - start)
        bits, bit = simd.splat(0.0), simd.splat(1.0)  # bit i is set if row start + i is used
        for step in range(step_count):
            bits, bit = bits + simd.where(simd.is_not_nan(ys[start + step]), bit, 0.0), bit + bit
        bits = simd.where(is_active, simd.where(selects_missing, bit - 1.0 - bits, bits), 0.0)
        for lane in range(LANES if simd.any_lane(bits > 0.0) else 0):
            selected, length = int(bits[lane]), int(lengths.floats[lane])
            while selected:
                row_lists[length * LANES + lane] = start + _count_trailing_zeros(selected)
                selected, length = selected & (selected - 1), length + 1
            lengths.floats[lane], max_length = float(length), max(max_length, length)
    for lane in range(LANES):
        for step in range(int(lengths.floats[lane]), max_length):
            row_lists[step * LANES + lane] = 0

    gathered, pair_count = memory.allocate_stack(2 * size), pairs.row_count - size - 1
    for start in range(0, max_length, BLOCK_LENGTH):
        step_count = min(BLOCK_LENGTH, max_length - start)
        for step in range(step_count):
            memory.load_tile(design, row_lists + (start + step) * LANES, LANES, gathered)
            has_row = lengths[0] > start + step
            for k in range(size):
                doubled = dd.scale_exactly(gathered.double_doubles[k], 2.0)
                columns[k * STRIDE + step] = dd.apply_mask(has_row, doubled)
        add_products(columns, step_count, pairs, pair_count, (PrefetchPlan(design, 0, 0),), 0, sums)
