"""Accumulates moments: the sufficient statistics of a polynomial least-squares fit.

For degree d and x, y mapped to u, v in [-1, 1] (see `domain`), the moments are Σw·v², Σw·T_k(u)·v
for k ≤ d, and Σw·T_m(u) for m ≤ 2d, where T_k is a Chebyshev polynomial. All are double-doubles.
The recurrence runs only to d: since T_j·T_k = (T_(j+k) + T_(j-k))/2, the sums of w·T_k² and
w·T_k·T_(k-1) give the rest. The loops work with C_k = 2·T_k (see `summation`).

Each segment is first scanned for its ranges, which also brings it into the cache. `batching`
defines segments, batches, steps and tiles. A block is up to `summation.BLOCK_LENGTH` steps.
"""

from math import inf
from typing import NamedTuple

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import primitive, routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import (
    ArrayView,
    DoubleDoublePointer,
    FloatPointer,
    IntegerPointer,
    VectorPointer,
)
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression import batching, domain, records, summation
from polylsq._kernels.regression.batching import Columns, PrefetchPlan
from polylsq._kernels.regression.summation import BASIS_BIAS, PRODUCT_BIAS, UNIT_BIAS


class SumOptions(NamedTuple):
    degree: int
    weighting: int
    has_remainders: bool  # x was rounded to float64, and `Columns` has its rounding errors
    square_bias: float  # the initial value of each block's Σw·v² (see `summation`)
    fills_table: bool  # store w·C_k for later batches that share x and the weights


class Recurrence(NamedTuple):
    """One block each of C_1, C_(k-1) and C_k, and the output for C_(k+1) if k < `degree`."""

    linear: DoubleDoublePointer
    previous: DoubleDoublePointer
    current: DoubleDoublePointer
    following: DoubleDoublePointer
    k: int
    degree: int


def accumulate_moments(
    x: ArrayView,
    y: ArrayView,
    w: ArrayView,
    bounds: ArrayView,
    out: ArrayView,
    tick_size: float,
    weighting: int,
    is_residual: int,
) -> int:
    """Write one moments record to `out` for each segment of each series.

    `y` has shape (rows, series); `x` and `w` may have a single column. `bounds` holds the row
    bounds of the segments, each at most MAX_SEGMENT_ROWS long. x is multiplied by `tick_size`
    exactly, so timestamps of any resolution give the same moments.

    With `is_residual`, the sum of squares is accurate to 15 digits of its own size, instead of 30
    digits of the largest possible term: residuals do not cancel, but their weights may be tiny.
    """
    degree = records.get_moments_degree(out.column_count)
    is_weighted = weighting != records.UNWEIGHTED
    has_shared_w = w.column_count == 1 or not is_weighted
    has_shared_x = y.column_count > LANES and x.column_count == 1 and has_shared_w
    table_rows = min(y.row_count, records.MAX_BATCH_VECTORS) if has_shared_x else 0
    table_size = 2 * (degree + 1) * table_rows // LANES + 1
    workspace = memory.allocate_heap(4 * records.MAX_BATCH_VECTORS + out.column_count + table_size)
    x_buffer, x_remainders = workspace, workspace + records.MAX_BATCH_VECTORS
    y_buffer = workspace + 2 * records.MAX_BATCH_VECTORS
    w_buffer = workspace + 3 * records.MAX_BATCH_VECTORS
    tile = workspace + 4 * records.MAX_BATCH_VECTORS
    basis_table, table_row = (tile + out.column_count).floats, -1
    batch = memory.allocate_stack(batching.BATCH_VECTORS).integers
    first_segment, has_remainders = 0, x.is_integer or tick_size != 1.0
    while first_segment < out.row_count:
        batching.plan_batch(y, bounds, first_segment, batch)
        ys = batching.load_float_batch(y, batch, y_buffer)
        start_row = _get_common_start_row(batch) if has_shared_x and not is_residual else -1
        if 0 <= start_row == table_row and _accumulate_with_shared_x(
            ys, batching.plan_prefetch(y, batch), basis_table, is_weighted, batch, tile, degree
        ):
            memory.store_tile(out, batch + batching.RECORD, LANES, tile)
            first_segment += LANES
            continue
        ws = ys
        if is_weighted:
            ws = batching.load_float_batch(w, batch, w_buffer)
            batching.mask_excluded_rows(ys, ws, weighting, batch[batching.STEP_COUNT], y_buffer)
            ys = y_buffer
        xs = raw = batching.load_batch(x, batch, x_buffer)
        tile[records.ANCHOR] = tile[records.X_MIN_REMAINDER] = tile[records.X_MAX_REMAINDER] = 0.0
        if has_remainders:
            tile[records.ANCHOR] = batching.find_anchor(x, raw, tick_size, ys, batch)
            batching.convert_batch(
                x, raw, tick_size, batch, tile[records.ANCHOR], x_buffer, x_remainders
            )
            xs = x_buffer
        columns = Columns(xs, x_remainders, ys, ws)
        batching.scan_ranges(columns, weighting, batch, tile)
        if has_remainders:
            batching.find_range_remainders(columns, batch, tile)
        batching.collect_distinct(
            columns, batch, tile + records.get_distinct_offset(degree), degree + 1
        )
        square_bias = 0.0 if is_residual else UNIT_BIAS
        is_incomplete = simd.any_lane(tile[records.DROPPED] + tile[records.HAS_INVALID_VALUE] > 0.0)
        table_row = -1 if is_incomplete else start_row
        prefetch_plans = (
            batching.plan_prefetch(x, batch),
            batching.plan_prefetch(y, batch),
            batching.plan_prefetch(w, batch),
        )
        options = SumOptions(degree, weighting, has_remainders, square_bias, table_row >= 0)
        _accumulate_batch(columns, batch, options, prefetch_plans, tile, basis_table)
        memory.store_tile(out, batch + batching.RECORD, batch[batching.SEGMENT_COUNT], tile)
        first_segment += batch[batching.SEGMENT_COUNT]
    memory.free_heap(workspace)
    return 0


@routine
def _accumulate_batch(
    columns: Columns,
    batch: IntegerPointer,
    options: SumOptions,
    prefetch_plans: tuple[PrefetchPlan, ...],
    tile: VectorPointer,
    basis_table: FloatPointer,
) -> None:
    """Write the sums of a batch to `tile`, and with `fills_table` w and w·C_k to `basis_table`.

    The work is split into short loops so that the values of each fit in the AVX2 registers.
    """
    xs, x_remainders, ys, ws = columns
    degree, weighting, has_remainders, square_bias, fills_table = options
    x_low, x_high = tile[records.X_MIN], tile[records.X_MAX]
    x_shift, slope, intercept, remainder = summation.create_linear_map(x_low, x_high)
    y_scale = simd.make_power_of_two(-domain.get_y_exponent(tile))
    y_shift = domain.compute_y_shift(tile[records.Y_MIN], tile[records.Y_MAX])
    y_map = y_scale, -y_shift * y_scale
    w_exponent = tile[records.W_EXPONENT] * (
        -1.0 if weighting == records.RELATIVE else 1.0 if weighting == records.INVERSE else 0.5
    )
    is_weighted, step_count = weighting != records.UNWEIGHTED, batch[batching.STEP_COUNT]
    has_dropped_rows = simd.any_lane(tile[records.DROPPED] > 0.0)
    unmasked_steps = 0 if has_dropped_rows else batch[batching.FULL_STEP_COUNT]

    vs = memory.allocate_stack(summation.BLOCK_LENGTH)
    constant_basis = memory.allocate_stack(2 * summation.BLOCK_LENGTH).double_doubles
    linear_basis = memory.allocate_stack(2 * summation.BLOCK_LENGTH).double_doubles
    even_basis = memory.allocate_stack(2 * summation.BLOCK_LENGTH).double_doubles
    odd_basis = memory.allocate_stack(2 * summation.BLOCK_LENGTH).double_doubles
    weights = memory.allocate_stack(2 * summation.BLOCK_LENGTH).double_doubles
    weighted_basis = memory.allocate_stack(2 * summation.BLOCK_LENGTH).double_doubles
    # Index 0 holds the sum of w, index 2k that of w·C_k², and index 2k - 1 that of w·C_k·C_(k-1).
    products = memory.allocate_stack(6 * degree + 6).double_doubles
    square_sum, y_sums = products + 2 * degree + 1, products + 2 * degree + 2
    for k in range(3 * degree + 3):
        products[k] = dd.create(0.0)
    for i in range(min(unmasked_steps, summation.BLOCK_LENGTH)):
        constant_basis[i] = dd.create(2.0)

    for start in range(0, step_count, summation.BLOCK_LENGTH):
        block_length = min(summation.BLOCK_LENGTH, step_count - start)
        block_xs, block_ys = xs + start, ys + start
        for i in range(block_length):
            batching.prefetch_step(prefetch_plans[0], start + i)
            distance = block_xs[i] - x_shift
            linear_basis[i] = summation.map_to_basis(distance, slope, intercept, remainder)
        for i in range(block_length if has_remainders else 0):
            term = linear_basis[i]
            linear_basis[i] = dd.create(term.hi, simd.fma(x_remainders[start + i], slope, term.lo))
        if start + block_length > unmasked_steps:
            # A dropped row gets v = C_0 = C_1 = 0, and so every C_k = 0.
            for i in range(block_length):
                is_valid = batching.is_valid_row(block_xs[i], block_ys[i])
                constant_basis[i] = dd.apply_mask(is_valid, dd.create(2.0))
                linear_basis[i] = dd.apply_mask(is_valid, linear_basis[i])
                vs[i] = simd.where(is_valid, block_ys[i], y_shift)
            block_ys = vs
        if is_weighted:
            sum_w = sum_v = dd.create(UNIT_BIAS)
            sum_vv = dd.create(square_bias)
            for i in range(block_length):
                batching.prefetch_step(prefetch_plans[2], start + i)
                weight = dd.create(simd.ldexp(ws[start + i], w_exponent))
                if weighting != records.RELATIVE:
                    weight = dd.reciprocal(simd.minimum(abs(weight.hi), 2.0**300))
                if weighting >= records.INVERSE_SQUARE:
                    weight = dd.multiply_unnormalized(weight, weight)
                weights[i] = dd.apply_mask(constant_basis[i].hi > 0.0, weight)
            for i in range(block_length):
                batching.prefetch_step(prefetch_plans[1], start + i)
                vs[i] = v = simd.fma(block_ys[i], y_map[0], y_map[1])
                wv = dd.multiply_unnormalized(weights[i], v)
                sum_w = dd.accumulate_product(sum_w, weights[i], 1.0)
                sum_v = dd.accumulate_product(sum_v, wv, 1.0)
                sum_vv = dd.accumulate_product(sum_vv, wv, v)
            products[0] = summation.flush_accumulator(products[0], sum_w, UNIT_BIAS)
            y_sums[0] = summation.flush_accumulator(y_sums[0], sum_v, UNIT_BIAS)
            square_sum[0] = summation.flush_accumulator(square_sum[0], sum_vv, square_bias)
            if fills_table:
                _store_table_entries(weights, block_length, basis_table + 2 * start)
        else:
            _accumulate_y(
                block_ys, y_map, prefetch_plans[1], start, block_length, square_bias, vs, square_sum
            )

        previous, basis = constant_basis, linear_basis
        for k in range(1, degree + 1):
            following = even_basis if k & 1 else odd_basis  # from k = 3, this is `previous`
            recurrence = Recurrence(linear_basis, previous, basis, following, k, degree)
            pair = products + (2 * k - 1)
            if is_weighted:
                _accumulate_weighted_term(
                    recurrence, vs, weights, block_length, weighted_basis, pair, y_sums + k
                )
            else:
                _accumulate_term(recurrence, vs, block_length, pair, y_sums + k)
            if fills_table:
                entries = basis_table + 2 * (k * step_count + start)
                _store_table_entries(
                    weighted_basis if is_weighted else basis, block_length, entries
                )
            previous, basis = basis, following

    if batch[batching.SEGMENT_COUNT] == 1:
        for k in range(3 * degree + 3):
            products[k] = dd.reduce_sum(products[k])
    (tile + records.SQUARE_SUM).double_doubles[0] = square_sum[0]
    for k in range(degree + 1):
        domain.get_y_sums(tile)[k] = dd.scale_exactly(y_sums[k], 0.5 if k else 1.0)
    basis_sums = domain.get_basis_sums(tile, degree)
    basis_sums[0] = products[0] if is_weighted else dd.create(tile[records.COUNT])
    for k in range(1, 2 * degree + 1):
        scaled_sum = dd.scale_exactly(products[k], 0.5 if k > 1 else 0.25)
        basis_sums[k] = scaled_sum - basis_sums[k & 1] if k > 1 else scaled_sum


@routine
def _accumulate_y(
    ys: VectorPointer,
    y_map: tuple[Vector, Vector],
    prefetch_plan: PrefetchPlan,
    start: int,
    block_length: int,
    square_bias: float,
    vs: VectorPointer,
    sums: DoubleDoublePointer,
) -> None:
    """Map one block of y to `vs`, and add its sums of v² and of v to `sums`."""
    summation.prevent_inlining()
    (scale, offset), sum_vv, sum_v = y_map, dd.create(square_bias), dd.create(UNIT_BIAS)
    for i in range(block_length):
        summation.prevent_unrolling()
        batching.prefetch_step(prefetch_plan, start + i)
        vs[i] = v = simd.fma(ys[i], scale, offset)
        sum_v = summation.accumulate_floats(sum_v, v, 1.0)
        sum_vv = summation.accumulate_floats(sum_vv, v, v)
    sums[0] = summation.flush_accumulator(sums[0], sum_vv, square_bias)
    sums[1] = summation.flush_accumulator(sums[1], sum_v, UNIT_BIAS)


@routine
def _accumulate_term(
    recurrence: Recurrence,
    vs: VectorPointer,
    block_length: int,
    products: DoubleDoublePointer,
    y_sums: DoubleDoublePointer,
) -> None:
    """Add one block's sums of C_k·C_(k-1) and C_k² to `products`, and of C_k·v to `y_sums`."""
    summation.prevent_inlining()
    linear, previous, current, following, k, degree = recurrence
    square_sum = cross_sum = dd.create(PRODUCT_BIAS)
    y_sum, mixed_sum = dd.create(BASIS_BIAS), simd.splat(0.0)
    for i in range(block_length):
        summation.prevent_unrolling()
        term = current[i]
        y_sum = dd.accumulate_product(y_sum, term, vs[i])
        square_sum = summation.accumulate_floats(square_sum, term.hi, term.hi)
        mixed_sum = simd.fma(term.hi, term.lo, mixed_sum)  # a square contains this twice
    square_sum = dd.create(square_sum.hi, simd.fma(mixed_sum, 2.0, square_sum.lo))
    products[1] = summation.flush_accumulator(products[1], square_sum, PRODUCT_BIAS)
    y_sums[0] = summation.flush_accumulator(y_sums[0], y_sum, BASIS_BIAS)
    if degree == 1:  # C_0 is 2
        for i in range(block_length):
            cross_sum = dd.accumulate_product(cross_sum, current[i], 2.0)
    elif k == degree:
        for i in range(block_length):
            cross_sum = dd.accumulate_product(cross_sum, current[i], previous[i])
    else:  # one loop, as the product and the recurrence share their operands
        for i in range(block_length):
            term, older = current[i], previous[i]
            cross_sum = dd.accumulate_product(cross_sum, term, older)
            following[i] = summation.advance_basis(linear[i], term, older)
    products[0] = summation.flush_accumulator(products[0], cross_sum, PRODUCT_BIAS)


@routine
def _accumulate_weighted_term(
    recurrence: Recurrence,
    vs: VectorPointer,
    weights: DoubleDoublePointer,
    block_length: int,
    weighted_terms: DoubleDoublePointer,
    products: DoubleDoublePointer,
    y_sums: DoubleDoublePointer,
) -> None:
    """Like `_accumulate_term` with a factor w in each sum. Write w·C_k to `weighted_terms`."""
    summation.prevent_inlining()
    linear, previous, current, following, k, degree = recurrence
    square_sum = cross_sum = dd.create(PRODUCT_BIAS)
    y_sum = dd.create(BASIS_BIAS)
    for i in range(block_length):
        term = current[i]
        weighted_terms[i] = weighted_term = dd.multiply_unnormalized(term, weights[i])
        square_sum = dd.accumulate_product(square_sum, weighted_term, term)
    products[1] = summation.flush_accumulator(products[1], square_sum, PRODUCT_BIAS)
    for i in range(block_length):
        cross_sum = dd.accumulate_product(cross_sum, weighted_terms[i], previous[i])
        y_sum = dd.accumulate_product(y_sum, weighted_terms[i], vs[i])
    products[0] = summation.flush_accumulator(products[0], cross_sum, PRODUCT_BIAS)
    y_sums[0] = summation.flush_accumulator(y_sums[0], y_sum, BASIS_BIAS)
    for i in range(block_length if k < degree else 0):
        following[i] = summation.advance_basis(linear[i], current[i], previous[i])


# A fast path for series that share x and weights, and have no missing values.
#
# Only their sums with y differ. A fully accumulated batch leaves its tile and a table of w·C_k
# for each row. Later batches recompute only the sums with y, by the same operations, so the results
# are identical.


@routine
def _get_common_start_row(batch: IntegerPointer) -> int:
    """Return the row at which all segments of a full batch start, or -1 if there is none."""
    is_aligned = (
        batch[batching.SEGMENT_COUNT] == LANES
        and batch[batching.ROW + LANES - 1] == batch[batching.ROW]
    )
    return batch[batching.ROW] if is_aligned else -1


@routine
def _store_table_entries(
    terms: DoubleDoublePointer, block_length: int, entries: FloatPointer
) -> None:
    for i in range(block_length):
        entries[2 * i], entries[2 * i + 1] = terms[i].hi[0], terms[i].lo[0]


@primitive
def _load_table_entry(entry: FloatPointer) -> DoubleDouble:
    return dd.create(entry[0], entry[1])


@routine
def _accumulate_with_shared_x(
    ys: VectorPointer,
    prefetch_plan: PrefetchPlan,
    basis_table: FloatPointer,
    is_weighted: bool,
    batch: IntegerPointer,
    tile: VectorPointer,
    degree: int,
) -> bool:
    """Update `tile` for new `ys`. Return False if any y is missing or infinite."""
    step_count, low = batch[batching.STEP_COUNT], simd.splat(inf)
    high, checksum = simd.splat(-inf), simd.splat(0.0)
    for step in range(step_count):
        low = simd.minimum(ys[step], low)
        high = simd.maximum(ys[step], high)
        checksum = checksum + ys[step]
    if simd.any_lane(~simd.is_not_nan(checksum - checksum)):
        return False
    tile[records.Y_MIN], tile[records.Y_MAX] = low, high
    y_scale = simd.make_power_of_two(-domain.compute_y_exponent(low, high))
    y_offset = -domain.compute_y_shift(low, high) * y_scale
    vs, y_sums = memory.allocate_stack(summation.BLOCK_LENGTH), domain.get_y_sums(tile)
    sums = (tile + records.SQUARE_SUM).double_doubles  # `y_sums` follows the sum of squares
    for k in range(degree + 2):
        sums[k] = dd.create(0.0)
    for start in range(0, step_count, summation.BLOCK_LENGTH):
        block_length = min(summation.BLOCK_LENGTH, step_count - start)
        if is_weighted:
            sum_v = sum_vv = dd.create(UNIT_BIAS)
            for i in range(block_length):
                batching.prefetch_step(prefetch_plan, start + i)
                vs[i] = v = simd.fma(ys[start + i], y_scale, y_offset)
                wv = dd.multiply_unnormalized(_load_table_entry(basis_table + 2 * (start + i)), v)
                sum_v = dd.accumulate_product(sum_v, wv, 1.0)
                sum_vv = dd.accumulate_product(sum_vv, wv, v)
            sums[0] = summation.flush_accumulator(sums[0], sum_vv, UNIT_BIAS)
            y_sums[0] = summation.flush_accumulator(y_sums[0], sum_v, UNIT_BIAS)
        else:
            y_map = y_scale, y_offset
            _accumulate_y(
                ys + start, y_map, prefetch_plan, start, block_length, UNIT_BIAS, vs, sums
            )
        for k in range(1, degree + 1):
            basis = basis_table + 2 * (k * step_count + start)
            y_sum = dd.create(BASIS_BIAS)
            for i in range(block_length):
                y_sum = dd.accumulate_product(y_sum, _load_table_entry(basis + 2 * i), vs[i])
            y_sums[k] = summation.flush_accumulator(y_sums[k], y_sum, BASIS_BIAS)
    for k in range(1, degree + 1):
        y_sums[k] = dd.scale_exactly(y_sums[k], 0.5)
    return True
