"""Sums and evaluates on a grid, one line at a time.

Along a line only one variable changes, so each column is T_k of that variable times a factor that
is constant on the line. `orders` has k for each column, and `inputs` has a column for each line,
with any finite value for the variable. Here the lanes hold eight lines.
"""

from math import inf

from polylsq._kernels.gram import layout, ranges
from polylsq._kernels.gram.columns import (
    get_range,
    load_vector,
    map_block,
    mark_defined_rows,
    store_vector,
    write_columns,
    write_map,
    write_x_range,
)
from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer, VectorPointer
from polylsq._kernels.regression import domain, merging, records

_BLOCK_STEPS = 16  # vectors of a line whose table of T_k stays in the L1 cache


def combine_lines(
    moments: ArrayView, total: ArrayView, inputs: ArrayView, remainders: ArrayView,
    counts: ArrayView, kinds: ArrayView, recipe: ArrayView, orders: ArrayView, out: ArrayView,
    variable: int,
) -> int:  # fmt: skip
    """`total` is the merged `moments`. `counts` is NaN for each line that has no used row."""
    input_count, size, line_count = inputs.row_count, recipe.row_count, moments.row_count
    width, degree = moments.column_count, records.get_moments_degree(moments.column_count)
    tile = memory.allocate_heap(
        out.column_count + 2 * width + 5 * input_count + 2 * size + line_count // LANES + 1
    )
    joint, lines = tile + out.column_count, tile + out.column_count + width
    maps, us = lines + width, (lines + width + 3 * input_count).double_doubles
    factors, usage = us + input_count, lines + width + 5 * input_count + 2 * size
    sums = (tile + layout.get_sums_offset(input_count)).double_doubles
    rows, line_header = memory.allocate_stack(1).integers, memory.allocate_stack(layout.RANGES + 4)
    products = memory.allocate_stack(2 * (degree + 1)).double_doubles

    ranges.write_header(
        inputs, remainders, counts, counts, records.UNWEIGHTED, kinds, 0, line_count, usage, tile
    )
    rows[0] = 0
    memory.load_tile(total, rows, 1, joint)
    _copy_header(joint, variable, line_header, tile)
    for index in range(input_count):
        write_map(get_range(tile, index), maps + 3 * index)
    pair_count, y_sums = (size + 1) * (size + 2) // 2, sums + size * (size + 1) // 2
    for pair in range(pair_count):
        sums[pair] = dd.create(0.0)
    has_sums = tile[records.COUNT][0] > 0.0 and not tile[records.HAS_INVALID_VALUE][0] > 0.0

    for first in range(0, line_count if has_sums else 0, LANES):
        lane_count = memory.select_tile_rows(moments, first, rows)
        memory.load_tile(moments, rows, lane_count, lines)
        merging.change_x_domain(
            lines, degree, line_header[records.ANCHOR], line_header[records.X_MIN],
            line_header[records.X_MAX],
        )  # fmt: skip
        domain.change_y_domain(lines, degree, tile[records.Y_MIN], tile[records.Y_MAX])
        line_usage, line_sums = usage + first // LANES, (lines + records.SQUARE_SUM).double_doubles
        scale = simd.make_power_of_two(lines[records.W_EXPONENT] - tile[records.W_EXPONENT])
        for k in range(3 * degree + 3):
            line_sums[k] = dd.apply_mask(
                line_usage[0] == 0.0, dd.scale_exactly(line_sums[k], scale)
            )
        for index in range(input_count):
            map_block(
                inputs, remainders, index, first, first + lane_count, maps + 3 * index, line_usage,
                us + index,
            )  # fmt: skip
        _write_factors(recipe, variable, us, factors)
        basis_sums = domain.get_basis_sums(lines, degree)
        for i in range(size):
            order, row = orders.integers[i], sums + i * (i + 1) // 2
            for k in range(degree + 1):
                doubled = basis_sums[order + k] + basis_sums[abs(order - k)]
                products[k] = dd.scale_exactly(doubled, 0.5) * factors[i]
            for j in range(i + 1):
                row[j] = dd.multiply_add(products[orders.integers[j]], factors[j], row[j])
            y_sums[i] = dd.multiply_add(domain.get_y_sums(lines)[order], factors[i], y_sums[i])
        y_sums[size] = y_sums[size] + line_sums[0]

    for pair in range(pair_count):
        sums[pair] = dd.reduce_sum(sums[pair])
    rows[0] = 0
    memory.store_tile(out, rows, 1, tile)
    memory.free_heap(tile)
    return 0


@routine
def _copy_header(
    moments: VectorPointer, variable: int, line_header: VectorPointer, tile: VectorPointer
) -> None:
    """Complete the header in `tile`, and give `line_header` the variable's range as that of x."""
    for field in (
        records.COUNT, records.DROPPED, records.Y_MIN, records.Y_MAX, records.W_EXPONENT,
        records.W_MAX,
    ):  # fmt: skip
        tile[field] = moments[field]
    is_invalid = records.HAS_INVALID_VALUE
    tile[is_invalid] = simd.maximum(tile[is_invalid], moments[is_invalid])
    for end in range(2):
        value = dd.create(moments[records.X_MIN + end], moments[records.X_MIN_REMAINDER + end])
        value = simd.where(
            abs(value.hi) < inf, value + moments[records.ANCHOR], dd.create(value.hi)
        )
        get_range(tile, variable)[end] = get_range(line_header, 0)[end] = value
    write_x_range(tile)
    write_x_range(line_header)


@routine
def _write_factors(
    recipe: ArrayView, variable: int, us: DoubleDoublePointer, factors: DoubleDoublePointer
) -> None:
    """The factors are the columns at u = 1, where every T_k of the variable is 1."""
    us[variable] = factors[0] = dd.create(1.0)
    write_columns(recipe, recipe.row_count, us, 1, 1, factors)


def evaluate_lines(
    surface: ArrayView, inputs: ArrayView, remainders: ArrayView, positions: ArrayView,
    position_remainders: ArrayView, y: ArrayView, recipe: ArrayView, orders: ArrayView,
    out: ArrayView, variable: int,
) -> int:  # fmt: skip
    """`positions` has the inputs along a line, of which only `variable` is read."""
    input_count, size, length = inputs.row_count, recipe.row_count, out.column_count
    line_count, order_count = out.row_count, 2
    for k in range(size):
        order_count = max(order_count, orders.integers[k] + 1)
    line_steps = (line_count + LANES - 1) // LANES
    tile = memory.allocate_heap(
        surface.column_count
        + 2 * (input_count + size + order_count * (line_steps + _BLOCK_STEPS) + _BLOCK_STEPS)
    )
    us = (tile + surface.column_count).double_doubles
    factors, table = us + input_count, us + input_count + size
    totals = table + order_count * _BLOCK_STEPS
    curves = totals + _BLOCK_STEPS  # the Chebyshev coefficients of each line
    usage, rows = memory.allocate_stack(_BLOCK_STEPS), memory.allocate_stack(1).integers
    rows[0] = 0
    memory.load_tile(surface, rows, 1, tile)
    coefficients = (tile + layout.get_domain_offset(input_count)).double_doubles
    rounding_error = simd.splat(0.0)
    used_orders = 1
    for k in range(size):
        rounding_error += records.RESOLUTION * abs(coefficients[k].hi)
        if simd.any_lane(coefficients[k].hi != 0.0):
            used_orders = max(used_orders, orders.integers[k] + 1)

    for first in range(0, line_count, LANES):
        curve, stop = curves + first // LANES * order_count, min(first + LANES, line_count)
        usage[0] = 0.0
        for index in range(input_count):
            input_map = tile + layout.get_domain_offset(index)
            mark_defined_rows(inputs, index, first, stop, input_map, usage)
            map_block(inputs, remainders, index, first, stop, input_map, usage, us + index)
        _write_factors(recipe, variable, us, factors)
        for order in range(order_count):
            curve[order] = dd.create(usage[0])
        for k in range(size):
            order = orders.integers[k]
            curve[order] = dd.multiply_add(factors[k], coefficients[k], curve[order])

    # The exponent of a fitted surface is in range, and that of a derivative need not be.
    exponent, input_map = tile[records.EXPONENT], tile + layout.get_domain_offset(variable)
    is_in_range = abs(exponent[0]) <= 1000.0
    scale, inverse_scale = simd.make_power_of_two(exponent), simd.make_power_of_two(-exponent)
    for start in range(0, length, _BLOCK_STEPS * LANES):
        stop = min(start + _BLOCK_STEPS * LANES, length)
        step_count, linear = (stop - start + LANES - 1) // LANES, table + _BLOCK_STEPS
        for step in range(step_count):
            usage[step], table[step] = 0.0, dd.create(1.0)
        mark_defined_rows(positions, variable, start, stop, input_map, usage)
        map_block(positions, position_remainders, variable, start, stop, input_map, usage, linear)
        for index in range(2 * _BLOCK_STEPS, order_count * _BLOCK_STEPS, _BLOCK_STEPS):
            for step in range(step_count):
                table[index + step] = dd.multiply_add(
                    dd.scale_exactly(linear[step], 2.0),
                    table[index + step - _BLOCK_STEPS],
                    -table[index + step - 2 * _BLOCK_STEPS],
                )
        for line in range(line_count):
            curve, lane = curves + line // LANES * order_count, line % LANES
            constant = dd.create(curve[0].hi[lane], curve[0].lo[lane])
            for step in range(step_count):
                totals[step] = constant
                if y.row_count:  # first, so that a large offset costs no digits
                    observed = load_vector(y, line, start + step * LANES, stop)
                    totals[step] = constant - (
                        observed * inverse_scale if is_in_range else simd.ldexp(observed, -exponent)
                    )
            for order in range(1, used_orders):
                coefficient = dd.create(curve[order].hi[lane], curve[order].lo[lane])
                column = table + order * _BLOCK_STEPS
                for step in range(step_count):
                    product = dd.multiply_unnormalized(column[step], coefficient)
                    totals[step] = dd.add_unnormalized(totals[step], product)
            for step in range(step_count):
                value = totals[step].hi + totals[step].lo
                value = -value if y.row_count else value
                value = simd.where(abs(value) <= rounding_error, 0.0, value) + usage[step]
                value = value * scale if is_in_range else simd.ldexp(value, exponent)
                store_vector(out, line, start + step * LANES, stop, value)
    memory.free_heap(tile)
    return 0
