"""Sums the weighted Gram matrix of the basis and y, in double-double arithmetic.

A segment is consecutive rows of one series, eight to a vector. A first pass (`ranges`) finds the
used rows and the ranges. The second computes the columns for one block of vectors at a time, each
multiplied by √w, and sums the products of a plan (see `layout`). Both use the fixed-point
arithmetic of `regression.summation`, so the columns and v are doubled until the end.
"""

from typing import NamedTuple

from polylsq._kernels.gram import layout, ranges
from polylsq._kernels.gram.columns import (
    get_range,
    load_vector,
    map_block,
    store_vector,
    write_map,
)
from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import primitive, routine
from polylsq._kernels.jit.memory import (
    ArrayView,
    DoubleDoublePointer,
    FloatPointer,
    IntegerPointer,
    VectorPointer,
)
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression import batching, domain, records, summation
from polylsq._kernels.regression.arrays import cast_to_vectors
from polylsq._kernels.regression.batching import PrefetchPlan
from polylsq._kernels.regression.summation import BLOCK_LENGTH, PRODUCT_BIAS

STRIDE = BLOCK_LENGTH + 1  # a power of two would put every column in the same cache sets
_GRID_BIAS = 6.0  # adding it rounds 2u to a multiple of 2**-50


class Rows(NamedTuple):
    inputs: ArrayView
    remainders: ArrayView
    y: ArrayView
    w: ArrayView
    weighting: int


class Tables(NamedTuple):
    kinds: ArrayView
    recipe: ArrayView
    pairs: ArrayView
    identities: ArrayView


def accumulate_gram(
    inputs: ArrayView, remainders: ArrayView, y: ArrayView, w: ArrayView, bounds: ArrayView,
    kinds: ArrayView, recipe: ArrayView, pairs: ArrayView, identities: ArrayView, out: ArrayView,
    design: ArrayView, weighting: int,
) -> int:  # fmt: skip
    """`weighting` converts `w` to weights, as for moments.

    `design`, unless it is empty, gets the high and then the low part of each column times √w.
    """
    rows, edges = Rows(inputs, remainders, y, w, weighting), bounds.integers
    tables, plan = Tables(kinds, recipe, pairs, identities), PrefetchPlan(y, 0, 0)
    workspace = memory.allocate_heap(_count_workspace_vectors(tables, bounds, out))
    for segment in range(out.row_count):
        first, stop = edges[segment], edges[segment + 1]
        _sum_segment(rows, first, stop, tables, (plan, plan, plan, plan), workspace, design)
        _store_record(out, segment, workspace)
    memory.free_heap(workspace)
    return 0


def accumulate_points(
    a: ArrayView, b: ArrayView, c: ArrayView, y: ArrayView, bounds: ArrayView, kinds: ArrayView,
    recipe: ArrayView, pairs: ArrayView, identities: ArrayView, input_buffer: ArrayView,
    y_buffer: ArrayView, empty: ArrayView, out: ArrayView,
) -> int:  # fmt: skip
    """Like `accumulate_gram` for unweighted rows, whose inputs are the first few of a, b and c.

    Each segment is copied to the buffers, and the next is prefetched while it is summed.
    """
    rows = Rows(input_buffer, empty, y_buffer, empty, records.UNWEIGHTED)
    tables, sources = Tables(kinds, recipe, pairs, identities), (y, a, b, c)
    workspace = memory.allocate_heap(_count_workspace_vectors(tables, bounds, out))
    batch = memory.allocate_stack(batching.BATCH_VECTORS).integers
    for segment in range(out.row_count):
        batching.plan_batch(y, bounds, segment, batch)
        for index in range(kinds.row_count + 1):
            buffer = input_buffer[index - 1] if index else y_buffer[0]
            _copy_segment(sources[index], batch, buffer)
        plans = (
            batching.plan_prefetch(y, batch), _plan_prefetch(a, batch, 0),
            _plan_prefetch(b, batch, 1), _plan_prefetch(c, batch, 2),
        )  # fmt: skip
        row_count = bounds.integers[segment + 1] - bounds.integers[segment]
        _sum_segment(rows, 0, row_count, tables, plans, workspace, empty)
        _store_record(out, segment, workspace)
    memory.free_heap(workspace)
    return 0


@primitive
def _load_alternate(values: FloatPointer) -> Vector:
    """Load every second number, without reading past the last of them."""
    first, second = cast_to_vectors(values)[0], cast_to_vectors(values + (LANES - 1))[0]
    return Vector(simd.shuffle(first.value, [0, 2, 4, 6, 9, 11, 13, 15], second.value))


@routine
def _copy_segment(array: ArrayView, batch: IntegerPointer, out: VectorPointer) -> None:
    step_count = batch[batching.STEP_COUNT]
    is_whole = step_count == batch[batching.FULL_STEP_COUNT] and not array.is_float32
    if is_whole and array.row_stride == 16:  # one of two columns, which is faster than a gather
        values = array[batch[batching.ROW]].floats
        for step in range(step_count):
            out[step] = _load_alternate(values + 2 * LANES * step)
        return
    loaded = batching.load_batch(array, batch, out)
    for step in range(step_count if is_whole and array.row_stride == 8 else 0):  # it is a view
        out[step] = loaded[step]


@routine
def _plan_prefetch(array: ArrayView, batch: IntegerPointer, index: int) -> PrefetchPlan:
    """The columns of a row-major array share their cache lines, so each prefetches another."""
    plan = batching.plan_prefetch(array, batch)
    return PrefetchPlan(array, plan.start + index * memory.VECTOR_BYTES, plan.stride)


@routine
def _count_workspace_vectors(tables: Tables, bounds: ArrayView, out: ArrayView) -> int:
    max_steps, edges = 1, bounds.integers
    for segment in range(out.row_count):
        max_steps = max(max_steps, (edges[segment + 1] - edges[segment]) // LANES + 1)
    column_vectors = 2 * STRIDE * (tables.recipe.row_count + 1)
    return out.column_count + column_vectors + 4 * tables.kinds.row_count + max_steps


@routine
def _store_record(out: ArrayView, segment: int, tile: VectorPointer) -> None:
    row = memory.allocate_stack(1).integers
    row[0] = segment
    memory.store_tile(out, row, 1, tile)


@routine
def _sum_segment(
    rows: Rows, first: int, stop: int, tables: Tables, prefetch_plans: tuple[PrefetchPlan, ...],
    tile: VectorPointer, design: ArrayView,
) -> None:  # fmt: skip
    """Write a record to `tile`, which the rest of the workspace follows."""
    inputs, remainders, y, w, weighting = rows
    kinds, recipe, pairs, identities = tables
    input_count, size = kinds.row_count, recipe.row_count
    pair_count, offset = (size + 1) * (size + 2) // 2, layout.get_sums_offset(input_count)
    sums, is_weighted = (tile + offset).double_doubles, weighting != records.UNWEIGHTED
    columns, maps = sums + pair_count, tile + offset + 2 * (pair_count + STRIDE * (size + 1))
    linear_columns, usage = (maps + 3 * input_count).integers, maps + 4 * input_count
    vs, y_sums = memory.allocate_stack(BLOCK_LENGTH), sums + (pair_count - size - 1)
    roots = memory.allocate_stack(2 * BLOCK_LENGTH).double_doubles

    ranges.write_header(inputs, remainders, y, w, weighting, kinds, first, stop, usage, tile)
    w_exponent = ranges.scale_weights(w, weighting, first, stop, usage, tile)
    for index in range(input_count):
        write_map(get_range(tile, index), maps + 3 * index)
    for pair in range(pair_count):
        sums[pair] = dd.create(0.0)
    if not tile[records.COUNT][0] > 0.0 or tile[records.HAS_INVALID_VALUE][0] > 0.0:
        return
    y_shift = domain.compute_y_shift(tile[records.Y_MIN], tile[records.Y_MAX])
    y_scale = 2.0 * simd.make_power_of_two(-domain.get_y_exponent(tile))

    for start in range(first, stop, BLOCK_LENGTH * LANES):
        end, first_step = min(start + BLOCK_LENGTH * LANES, stop), (start - first) // LANES
        step_count, block_usage = (end - start + LANES - 1) // LANES, usage + first_step
        is_complete = tile[records.DROPPED][0] == 0.0 and (end - start) % LANES == 0
        if is_weighted or start == first or not is_complete:
            for step in range(step_count):
                columns[step] = dd.create(simd.where(block_usage[step] == 0.0, 2.0, 0.0))
        if is_complete:
            ys = memory.get_pointer(y, 8 * start)
            for step in range(step_count):
                vs[step] = (ys[step] - y_shift) * y_scale
        else:
            for step in range(step_count):
                v = (load_vector(y, 0, start + step * LANES, stop) - y_shift) * y_scale
                vs[step] = simd.where(block_usage[step] == 0.0, v, 0.0)
        for k in range(1, size):
            fields, column = recipe[k].integers, columns + k * STRIDE
            index = fields[layout.RECIPE_INPUT]
            if fields[layout.LOWER]:
                _write_product(fields, linear_columns[index], step_count, columns, column)
            else:
                linear_columns[index] = k
                _write_input(
                    rows, index, start, end, is_complete, tile, maps + 3 * index, block_usage,
                    column,
                )  # fmt: skip

        if is_weighted:
            for step in range(step_count):
                values = abs(load_vector(w, 0, start + step * LANES, stop))
                root = ranges.compute_root_weights(simd.ldexp(values, -w_exponent), weighting)
                roots[step] = dd.apply_mask(block_usage[step] == 0.0, root)
                columns[size * STRIDE + step] = dd.create(vs[step])
            for k in range(size + 1):
                for step in range(step_count):
                    columns[k * STRIDE + step] = columns[k * STRIDE + step] * roots[step]
        else:
            _add_y_sums(vs, step_count, prefetch_plans[0], first_step, y_sums + size, y_sums)
            for k in range(1, size):
                own_sum = sums + k * (k + 1) // 2
                _add_column_sums(columns + k * STRIDE, vs, step_count, own_sum, y_sums + k)
        product_count = pairs.row_count if is_weighted else pairs.row_count - 2 * size - 1
        add_products(
            columns, step_count, pairs, product_count, prefetch_plans[1:], first_step, sums
        )
        for k in range(design.row_count // 2):
            for step in range(step_count):
                value, row = columns[k * STRIDE + step], start + step * LANES
                store_vector(design, 2 * k, row, stop, 0.5 * value.hi)
                store_vector(design, 2 * k + 1, row, stop, 0.5 * value.lo)

    for index in range(pairs.row_count):
        pair = pairs[index].integers[layout.PAIR_ENTRY]
        sums[pair] = dd.scale_exactly(dd.reduce_sum(sums[pair]), 0.25)
    if not is_weighted:
        sums[0] = dd.create(tile[records.COUNT])
    apply_identities(identities, sums)


@routine
def _write_input(
    rows: Rows, index: int, start: int, stop: int, is_complete: bool, tile: VectorPointer,
    input_map: VectorPointer, usage: VectorPointer, out: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Write 2u with its high part on the fixed-point grid, or 0 in the unused rows."""
    summation.prevent_inlining()
    inputs, step_count = rows.inputs, (stop - start + LANES - 1) // LANES
    is_plain = index >= rows.remainders.row_count and input_map[records.CURVE_ANCHOR][0] == 0.0
    if is_complete and is_plain:
        low, high = get_range(tile, index)[0].hi, get_range(tile, index)[1].hi
        shift, slope, intercept, remainder = summation.create_linear_map(low, high)
        xs = memory.get_pointer(inputs, index * inputs.row_stride + 8 * start)
        for step in range(step_count):
            out[step] = summation.map_to_basis(xs[step] - shift, slope, intercept, remainder)
        return
    map_block(inputs, rows.remainders, index, start, stop, input_map, usage, out)
    for step in range(step_count):
        doubled = dd.scale_exactly(out[step], 2.0)
        rounded = (doubled.hi + _GRID_BIAS) - _GRID_BIAS
        out[step] = dd.create(rounded, (doubled.hi - rounded) + doubled.lo)


@routine
def _write_product(
    fields: IntegerPointer, linear_column: int, step_count: int, columns: DoubleDoublePointer,
    out: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Write the column that a row of the recipe describes."""
    summation.prevent_inlining()
    linear, lower = columns + linear_column * STRIDE, columns + fields[layout.LOWER] * STRIDE
    if fields[layout.SECOND_LOWER] < 0:
        for step in range(step_count):
            u = dd.scale_exactly(linear[step], 0.5)
            out[step] = summation.advance_basis(u, lower[step], dd.create(0.0))
        return
    second_lower = columns + fields[layout.SECOND_LOWER] * STRIDE
    for step in range(step_count):
        out[step] = summation.advance_basis(linear[step], lower[step], second_lower[step])


@routine
def _add_y_sums(
    vs: VectorPointer, step_count: int, prefetch_plan: PrefetchPlan, first_step: int,
    square_sum: DoubleDoublePointer, y_sum: DoubleDoublePointer,
) -> None:  # fmt: skip
    summation.prevent_inlining()
    square_total = y_total = dd.create(PRODUCT_BIAS)
    for step in range(step_count):
        summation.prevent_unrolling()
        batching.prefetch_step(prefetch_plan, first_step + step)
        square_total = summation.accumulate_floats(square_total, vs[step], vs[step])
        y_total = summation.accumulate_floats(y_total, vs[step], 2.0)
    square_sum[0] = summation.flush_accumulator(square_sum[0], square_total, PRODUCT_BIAS)
    y_sum[0] = summation.flush_accumulator(y_sum[0], y_total, PRODUCT_BIAS)


@routine
def _add_column_sums(
    column: DoubleDoublePointer, vs: VectorPointer, step_count: int, own_sum: DoubleDoublePointer,
    y_sum: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Add the products of an unweighted column with the constant and with v."""
    summation.prevent_inlining()
    own_total = y_total = dd.create(PRODUCT_BIAS)
    for step in range(step_count):
        summation.prevent_unrolling()
        own_total = dd.accumulate_product(own_total, column[step], 2.0)
        y_total = dd.accumulate_product(y_total, column[step], vs[step])
    own_sum[0] = summation.flush_accumulator(own_sum[0], own_total, PRODUCT_BIAS)
    y_sum[0] = summation.flush_accumulator(y_sum[0], y_total, PRODUCT_BIAS)


@routine
def add_products(
    columns: DoubleDoublePointer, step_count: int, pairs: ArrayView, pair_count: int,
    prefetch_plans: tuple[PrefetchPlan, ...], first_step: int, sums: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Add the products of the first `pair_count` pairs of doubled columns to `sums`, lane by lane.

    Two products are summed at once, which fills the registers of AVX2. Each of the first loops
    also runs one of `prefetch_plans`.
    """
    summation.prevent_inlining()
    for index in range(0, pair_count, 2):
        first, second = pairs[index].integers, pairs[min(index + 1, pair_count - 1)].integers
        a, b = columns + first[0] * STRIDE, columns + first[1] * STRIDE
        c, d = columns + second[0] * STRIDE, columns + second[1] * STRIDE
        plan = prefetch_plans[min(index // 2, len(prefetch_plans) - 1)]
        first_total = second_total = dd.create(PRODUCT_BIAS)
        if index + 1 == pair_count:
            for step in range(step_count):
                batching.prefetch_step(plan, first_step + step)
                first_total = dd.accumulate_product(first_total, a[step], b[step])
        for step in range(step_count if index + 1 < pair_count else 0):
            summation.prevent_unrolling()
            batching.prefetch_step(plan, first_step + step)
            first_total = dd.accumulate_product(first_total, a[step], b[step])
            second_total = dd.accumulate_product(second_total, c[step], d[step])
        entry = first[layout.PAIR_ENTRY]
        sums[entry] = summation.flush_accumulator(sums[entry], first_total, PRODUCT_BIAS)
        if index + 1 < pair_count:
            entry = second[layout.PAIR_ENTRY]
            sums[entry] = summation.flush_accumulator(sums[entry], second_total, PRODUCT_BIAS)


@routine
def apply_identities(identities: ArrayView, sums: DoubleDoublePointer) -> None:
    """Derive the entries that were not summed, which must be 0."""
    for index in range(identities.row_count):
        fields = identities[index].floats
        target, source = int(fields[layout.TARGET]), int(fields[layout.SOURCE])
        sums[target] = sums[target] + dd.scale_exactly(sums[source], fields[layout.FACTOR])
