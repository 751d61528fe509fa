"""Maps inputs to [-1, 1], and computes the columns of the basis from them.

A tile holds one record per lane. A map is the three vectors of an anchor, a centre and a scale,
with u = (x - anchor - centre)·scale, as in `regression.domain`.
"""

from math import inf, nan

from polylsq._kernels.gram import layout
from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import (
    always_inline,
    primitive,
    register_python_functions,
    routine,
)
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer, VectorPointer
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression import domain, records

register_python_functions(
    layout.get_sums_offset, layout.get_domain_offset, layout.get_solution_layout
)


@routine
def load_vector(array: ArrayView, row: int, start: int, stop: int) -> Vector:
    """Load the items of `row` from `start`, with NaN from `stop` on. A 1-D array is row 0."""
    always_inline()
    pointer = memory.get_pointer(array, row * array.row_stride + 8 * start)
    if start + LANES <= stop:
        return pointer[0]
    mask = simd.mask_lane_range(0, stop - start)
    return simd.where(mask, memory.load_masked(mask, pointer.floats), nan)


@routine
def store_vector(array: ArrayView, row: int, start: int, stop: int, value: Vector) -> None:
    always_inline()
    pointer = memory.get_pointer(array, row * array.row_stride + 8 * start)
    if start + LANES <= stop:
        pointer[0] = value
    else:
        memory.store_masked(simd.mask_lane_range(0, stop - start), pointer.floats, value)


@routine
def get_range(tile: VectorPointer, input_index: int) -> DoubleDoublePointer:
    """Return the minimum and the maximum of an input in a tile of Gram records."""
    return (tile + layout.RANGES + layout.RANGE_WIDTH * input_index).double_doubles


@primitive
def _subtract_anchor(x: DoubleDouble, anchor: Vector) -> DoubleDouble:
    return simd.where(anchor == 0.0, x, x - anchor)  # arithmetic would turn an infinity into NaN


@routine
def write_map(ends: DoubleDoublePointer, out: VectorPointer) -> None:
    """Write the map of the range between two `ends`."""
    anchor = out[records.CURVE_ANCHOR] = domain.choose_anchor(ends[0].hi)
    low, high = _subtract_anchor(ends[0], anchor).hi, _subtract_anchor(ends[1], anchor).hi
    out[records.CENTRE] = domain.compute_x_centre(low, high)
    out[records.SCALE] = domain.compute_x_scale(low, high)


@routine
def write_x_range(tile: VectorPointer) -> None:
    """Copy the range of the first input to the fields that a moments record has for x."""
    ends = get_range(tile, 0)
    anchor = tile[records.ANCHOR] = domain.choose_anchor(ends[0].hi)
    low, high = _subtract_anchor(ends[0], anchor), _subtract_anchor(ends[1], anchor)
    tile[records.X_MIN], tile[records.X_MIN_REMAINDER] = low.hi, low.lo
    tile[records.X_MAX], tile[records.X_MAX_REMAINDER] = high.hi, high.lo


@routine
def _map_input(
    inputs: ArrayView, remainders: ArrayView, index: int, start: int, stop: int,
    input_map: VectorPointer,
) -> DoubleDouble:  # fmt: skip
    """Return u for one vector of the input at `index`."""
    always_inline()
    x, anchor = load_vector(inputs, index, start, stop), input_map[records.CURVE_ANCHOR]
    centre, scale = input_map[records.CENTRE], input_map[records.SCALE]
    if index < remainders.row_count:
        exact = dd.create(x, load_vector(remainders, index, start, stop)) - anchor
    elif simd.any_lane(anchor != 0.0):
        exact = dd.two_sum(x, -anchor)
    else:
        return domain.map_x(x, simd.splat(-0.0), centre, scale)
    return domain.map_x(exact.hi, exact.lo, centre, scale)


@routine
def mark_defined_rows(
    inputs: ArrayView, index: int, start: int, stop: int, input_map: VectorPointer,
    usage: VectorPointer,
) -> None:  # fmt: skip
    """Set `usage` to NaN where an input is not finite, or is a level that the surface lacks."""
    for step, row in enumerate(range(start, stop, LANES)):
        x = load_vector(inputs, index, row, stop)
        is_absent = (input_map[records.SCALE] == 0.0) & (x != 0.0)
        usage[step] = simd.where(is_absent | ~(abs(x) < inf), nan, usage[step])


@routine
def map_block(
    inputs: ArrayView, remainders: ArrayView, index: int, start: int, stop: int,
    input_map: VectorPointer, usage: VectorPointer, out: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Write u for the rows from `start` to `stop`, or 0 where `usage` is NaN."""
    centre, scale = input_map[records.CENTRE], input_map[records.SCALE]
    has_anchor = input_map[records.CURVE_ANCHOR] != 0.0
    is_plain = not (index < remainders.row_count or simd.any_lane(has_anchor))
    plain_steps = (stop - start) // LANES if is_plain else 0
    xs = memory.get_pointer(inputs, index * inputs.row_stride + 8 * start)
    for step in range(plain_steps):
        x = simd.where(usage[step] == 0.0, xs[step], centre)
        out[step] = domain.map_x(x, simd.splat(-0.0), centre, scale)
    for step in range(plain_steps, (stop - start + LANES - 1) // LANES):
        u = _map_input(inputs, remainders, index, start + step * LANES, stop, input_map)
        out[step] = dd.apply_mask(usage[step] == 0.0, u)


@routine
def write_columns(
    recipe: ArrayView, size: int, us: DoubleDoublePointer, stride: int, step_count: int,
    columns: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Write the columns from 1 to `size` - 1; column 0 is 1. Here u may be outside [-1, 1].

    Each input in `us` and each column has `step_count` vectors, and starts at a multiple of
    `stride`.
    """
    always_inline()
    for index in range(1, size):
        fields, column = recipe[index].integers, columns + index * stride
        u, lower = (
            us + fields[layout.RECIPE_INPUT] * stride,
            columns + fields[layout.LOWER] * stride,
        )
        if fields[layout.SECOND_LOWER] >= 0:
            second_lower = columns + fields[layout.SECOND_LOWER] * stride
            for step in range(step_count):
                doubled = dd.scale_exactly(u[step], 2.0)
                column[step] = dd.multiply_add(doubled, lower[step], -second_lower[step])
        elif fields[layout.LOWER]:
            for step in range(step_count):
                column[step] = u[step] * lower[step]
        else:
            for step in range(step_count):
                column[step] = u[step]


@routine
def gather_chain(
    chain: ArrayView, row: int, values: DoubleDoublePointer, stride: int, out: DoubleDoublePointer
) -> int:
    """Copy the `values` at the columns of a chain, `stride` apart, and return its length."""
    fields = chain[row].integers
    for order in range(fields[layout.CHAIN_LENGTH]):
        out[order] = values[fields[layout.CHAIN_COLUMNS + order] * stride]
    return fields[layout.CHAIN_LENGTH]


@routine
def scatter_chain(
    chain: ArrayView, row: int, values: DoubleDoublePointer, stride: int, out: DoubleDoublePointer
) -> None:
    """The inverse of `gather_chain`."""
    fields = chain[row].integers
    for order in range(fields[layout.CHAIN_LENGTH]):
        out[fields[layout.CHAIN_COLUMNS + order] * stride] = values[order]
