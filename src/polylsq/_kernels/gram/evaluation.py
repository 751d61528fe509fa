"""Evaluates and differentiates surfaces: sums of the basis columns, in double-double arithmetic.

A surface record (see `layout`) may stack several surfaces under one header.
"""

from polylsq._kernels.gram import layout
from polylsq._kernels.gram.columns import (
    gather_chain,
    load_vector,
    map_block,
    mark_defined_rows,
    scatter_chain,
    store_vector,
    write_columns,
)
from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer
from polylsq._kernels.regression import evaluation, records

_BLOCK_STEPS = 8  # vectors of rows whose independent operations are pipelined


def evaluate_surfaces(
    surfaces: ArrayView, series: ArrayView, inputs: ArrayView, remainders: ArrayView, y: ArrayView,
    recipe: ArrayView, out: ArrayView, quantity: int,
) -> int:  # fmt: skip
    """Row i uses the record `series[i]`, or record 0 if `series` is empty.

    VALUE fills a row of `out` for each of the first surfaces of the stack. RESIDUAL and NORM fill
    one row. A row at a level that its series lacks gets NaN.
    """
    input_count, size, row_count = inputs.row_count, recipe.row_count, inputs.column_count
    header_width = layout.get_domain_offset(input_count)
    stack_count = (surfaces.column_count - header_width) // (2 * size)
    stack_count = stack_count if quantity == records.NORM else min(stack_count, out.row_count)
    tile = memory.allocate_heap(surfaces.column_count + 2 * _BLOCK_STEPS * (input_count + size + 2))
    us = (tile + surfaces.column_count).double_doubles
    columns = us + input_count * _BLOCK_STEPS
    totals = columns + size * _BLOCK_STEPS
    usage, norms = memory.allocate_stack(_BLOCK_STEPS), memory.allocate_stack(_BLOCK_STEPS)
    indices, loaded, start = memory.allocate_stack(1).integers, -1, 0
    stack, used_size = (tile + header_width).double_doubles, size
    for step in range(_BLOCK_STEPS):
        columns[step] = dd.create(1.0)

    while start < row_count:
        # A block is rows of one series, or else a single vector with a series in each lane.
        stop = min(start + _BLOCK_STEPS * LANES, row_count)
        indices[0] = series.integers[start] if series.row_count else 0
        for row in range(start + 1, stop if series.row_count else 0):
            if series.integers[row] != indices[0]:
                stop = row
                break
        if stop - start < min(LANES, row_count - start):
            stop, loaded = min(start + LANES, row_count), -1
            memory.load_tile(surfaces, series.integers + start, stop - start, tile)
            used_size = _count_used_columns(stack, stack_count, size)
        elif indices[0] != loaded:
            loaded = indices[0]
            memory.load_tile(surfaces, indices, 1, tile)
            used_size = _count_used_columns(stack, stack_count, size)
        step_count, exponent = (stop - start + LANES - 1) // LANES, tile[records.EXPONENT]

        for step in range(step_count):
            usage[step] = 0.0
        for index in range(input_count):
            input_map = tile + layout.get_domain_offset(index)
            mark_defined_rows(inputs, index, start, stop, input_map, usage)
            map_block(
                inputs, remainders, index, start, stop, input_map, usage, us + index * _BLOCK_STEPS
            )
        write_columns(recipe, used_size, us, _BLOCK_STEPS, step_count, columns)

        for member in range(stack_count):
            coefficients = stack + member * size
            rounding_error = records.RESOLUTION * abs(coefficients[0].hi)
            for step in range(step_count):
                totals[step] = coefficients[0]
                if quantity == records.RESIDUAL:  # first, so that a large offset costs no digits
                    observed = load_vector(y, 0, start + step * LANES, stop)
                    totals[step] = coefficients[0] - simd.ldexp(observed, -exponent)
            for k in range(1, used_size):
                coefficient, column = coefficients[k], columns + k * _BLOCK_STEPS
                if simd.any_lane(coefficient.hi != 0.0):
                    rounding_error += records.RESOLUTION * abs(coefficient.hi)
                    for step in range(step_count):
                        product = dd.multiply_unnormalized(column[step], coefficient)
                        totals[step] = dd.add_unnormalized(totals[step], product)
            for step in range(step_count):
                value = totals[step].hi + totals[step].lo
                value = -value if quantity == records.RESIDUAL else value
                value = simd.where(abs(value) <= rounding_error, 0.0, value) + usage[step]
                row = start + step * LANES
                if quantity != records.NORM:
                    store_vector(out, member, row, stop, simd.ldexp(value, exponent))
                    continue
                norms[step] = simd.hypot(norms[step], value) if member else abs(value)
                if member == stack_count - 1:
                    store_vector(out, 0, row, stop, simd.ldexp(norms[step], exponent))
        start = stop
    memory.free_heap(tile)
    return 0


@routine
def _count_used_columns(stack: DoubleDoublePointer, stack_count: int, size: int) -> int:
    """The later columns have no coefficient, as after an automatic choice of a low degree."""
    count = 1
    for member in range(stack_count):
        for k in range(count, size):
            if simd.any_lane(stack[member * size + k].hi != 0.0):
                count = k + 1
    return count


def differentiate_surfaces(
    surfaces: ArrayView, chains: ArrayView, rotations: ArrayView, variable: int, input_count: int,
    size: int, unit_high: float, unit_low: float,
) -> int:  # fmt: skip
    """Differentiate per unit of the input `variable`.

    A row of `rotations` is the column of a sine of that variable, which its cosine follows, and
    their double-double angular frequency per unit.
    """
    header_width = layout.get_domain_offset(input_count)
    tile = memory.allocate_heap(surfaces.column_count + 2 * size)
    result = (tile + surfaces.column_count).double_doubles
    values = memory.allocate_stack(2 * chains.column_count).double_doubles
    rows, unit = memory.allocate_stack(1).integers, dd.create(unit_high, unit_low)
    for first_row in range(0, surfaces.row_count, LANES):
        lane_count = memory.select_tile_rows(surfaces, first_row, rows)
        memory.load_tile(surfaces, rows, lane_count, tile)
        scale = tile[layout.get_domain_offset(variable) + records.SCALE]
        slope, exponent = evaluation.split_slope(scale, unit)
        tile[records.EXPONENT] += exponent
        for member in range((surfaces.column_count - header_width) // (2 * size)):
            coefficients = (tile + header_width).double_doubles + member * size
            for k in range(size):
                result[k] = dd.create(0.0)
            for chain in range(chains.row_count):
                if chains[chain].integers[layout.CHAIN_INPUT] == variable:
                    length = gather_chain(chains, chain, coefficients, 1, values)
                    evaluation.differentiate_series(values, length, slope)
                    scatter_chain(chains, chain, values, 1, result)
            for index in range(rotations.row_count):
                rotation = rotations[index].floats
                sine = int(rotation[0])
                frequency = dd.shift_exponent(dd.create(rotation[1], rotation[2]), -exponent)
                result[sine] = -(coefficients[sine + 1] * frequency)
                result[sine + 1] = coefficients[sine] * frequency
            for k in range(size):
                coefficients[k] = result[k]
        memory.store_tile(surfaces, rows, lane_count, tile)
    memory.free_heap(tile)
    return 0
