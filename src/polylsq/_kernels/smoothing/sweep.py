"""Fits every window at a cost per row that is independent of the window length.

A block is a set of consecutive windows that all contain one row, the pivot. Cumulative moments run
outward from the pivot in both directions, so the moments of each window are the sum of two entries
and include no row outside it. The lanes are eight consecutive windows. A window that needs more
precision gets the status INACCURATE. x may be in any order.

`y`, `dof` and `status` have shape (columns, rows), and `value`, `stderr` and `bias` have shape
(columns, derivatives, rows). `edges` holds the window bounds from `first_row`. `precision` defines
`like` and planes.
"""

import math
from typing import NamedTuple

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit.compiler import primitive, routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, FloatPointer, IntegerPointer, VectorPointer
from polylsq._kernels.jit.simd import Mask, Vector
from polylsq._kernels.smoothing import layout, normal_equations
from polylsq._kernels.smoothing.normal_equations import OutputPointers, Series
from polylsq._kernels.smoothing.precision import (
    NumberPointer,
    decode_x,
    gather_field,
    is_double_double,
    load_field,
    make_number,
    mask_number,
    round_number,
    scan_backward,
    scan_forward,
    store_field,
    subtract_x,
    subtract_y,
)


class Block(NamedTuple):
    end: int  # the end of the rows whose windows belong to the block
    low: int  # the first row in any of those windows
    pivot: int
    high: int  # the end of the last window
    x_origin: DoubleDouble
    scale: Vector  # multiplies x - x_origin
    y_origin: Vector


@routine
def _plan_block(
    series: Series,
    degree: int,
    starts: IntegerPointer,
    ends: IntegerPointer,
    row: int,
    end_row: int,
) -> Block:
    low, pivot = starts[row], ends[row] - 1
    # Every window of the block contains the origin of y, so an outlier cannot cost accuracy in
    # windows that exclude it.
    origin_row = pivot
    while origin_row >= low and not normal_equations.is_present(series, origin_row):
        origin_row -= 1
    # High powers need the origin of x near the middle of each window, so their blocks are short.
    slack = max((pivot + 1 - low) >> (2 if degree > 3 else 0), LANES - 1)
    max_start = min(origin_row if origin_row >= low else pivot, low + slack)
    end = row
    while end + LANES <= end_row and starts[end + LANES - 1] <= max_start:
        if ends[end + LANES - 1] > pivot + 1 + slack:
            break
        end += LANES
    if end == row:
        while end < end_row and starts[end] <= max_start and ends[end] <= pivot + 1 + slack:
            end += 1
    high = ends[end - 1]
    if origin_row < low:
        origin_row = pivot
        while origin_row < high - 1 and not normal_equations.is_present(series, origin_row):
            origin_row += 1

    # Unless x is sorted, the x of a missing row can be NaN or far from the others.
    middle_row = (low + high) >> 1
    while middle_row >= low and not normal_equations.is_present(series, middle_row):
        middle_row -= 1
    x_bits = simd.splat(series.x.floats[middle_row if middle_row >= low else origin_row])
    x_origin, scale = decode_x(series.x, x_bits), simd.splat(1.0)
    return Block(end, low, pivot, high, x_origin, scale, simd.splat(series.y[origin_row]))


@routine
def _scale_block(series: Series, like: NumberPointer, block: Block) -> Block:
    """Return the block with x scaled to about unit width, so that no power of x overflows."""
    width = simd.splat(0.0)
    for row in range(block.low, block.high, LANES):
        mask = simd.mask_lane_range(0, block.high - row)
        x = decode_x(series.x, memory.load_masked(mask, series.x.floats + row))
        distance = abs(round_number(subtract_x(like, x, block.x_origin)))
        w = _load_weights(series, mask, memory.load_masked(mask, series.y + row), row)
        width = simd.maximum(simd.where(w > 0.0, distance, 0.0), width)
    width = simd.reduce_max(width)
    scale = simd.where(width > 0.0, simd.make_power_of_two(-simd.get_exponent(width)), 1.0)
    return Block(
        block.end, block.low, block.pivot, block.high, block.x_origin, scale, block.y_origin
    )


@routine
def _load_weights(series: Series, mask: Mask, y: Vector, row: int) -> Vector:
    w = memory.load_masked(mask, series.w + row) if series.is_weighted else simd.splat(1.0)
    return simd.where(mask & simd.is_not_nan(y), w, 0.0)


@routine
def _tabulate_moments(
    series: Series,
    degree: int,
    block: Block,
    workspace: NumberPointer,
    table: FloatPointer,
    stride: int,
) -> None:
    """Write cumulative moments: from each row up to the pivot, or from the pivot through it."""
    field_count, x = normal_equations.get_moments_size(degree), series.x.floats
    sample, cumulative = workspace, workspace + field_count
    for is_forward in range(2):
        for field in range(field_count):
            cumulative[field] = make_number(workspace, 0.0)
        row, step = (block.pivot, LANES) if is_forward else (block.pivot - LANES, -LANES)
        while block.low - LANES < row < block.high:
            mask = simd.mask_lane_range(block.low - row, block.high - row)
            y, x_bits = memory.load_masked(mask, series.y + row), memory.load_masked(mask, x + row)
            u = subtract_x(workspace, decode_x(series.x, x_bits), block.x_origin) * block.scale
            v = subtract_y(workspace, y, block.y_origin)
            normal_equations.write_sample_moments(
                sample, degree, u, v, _load_weights(series, mask, y, row)
            )
            if is_forward:
                for field in range(field_count):
                    cumulative[field] = scan_forward(sample[field], cumulative[field])
            else:
                for field in range(field_count):
                    cumulative[field] = scan_backward(sample[field], cumulative[field])
            for field in range(field_count):
                store_field(cumulative, table + row, stride, field)
            row += step


@routine
def _load_moments(
    moments: NumberPointer,
    degree: int,
    table: FloatPointer,
    stride: int,
    rows: IntegerPointer,
    lane_count: int,
    indices: IntegerPointer,
) -> None:
    """Load the table entries at `rows`: contiguously if they are consecutive, or else by gather."""
    field_count = normal_equations.get_moments_size(degree)
    offsets = memory.load_masked_integers(simd.mask_lane_range(0, lane_count), rows) - rows[0]
    if not simd.any_lane(
        simd.mask_lane_range(0, lane_count) & (offsets != simd.get_lane_indices())
    ):
        for field in range(field_count):
            moments[field] = load_field(moments, table + rows[0], stride, field)
        return
    for lane in range(LANES):
        indices[lane] = rows[min(lane, lane_count - 1)]
    for field in range(field_count):
        moments[field] = gather_field(moments, table, stride, field, indices)


@routine
def _compute_y_resolution(series: Series, moments: NumberPointer, mask: Mask, row: int) -> Vector:
    """Return about one ulp of the weighted y, or 0 in float64, whose sums are less accurate."""
    if not is_double_double(moments):
        return simd.splat(0.0)
    y = memory.load_masked(mask, series.y + row)
    row_count = round_number(moments[normal_equations.COUNT])
    deviation = mask_number(
        row_count > normal_equations.MAX_REFIT_ROWS,
        simd.sqrt(round_number(moments[normal_equations.SQUARE_SUM])) * 8.0,
    )
    return (
        simd.maximum(abs(y) * simd.sqrt(_load_weights(series, mask, y, row)), deviation) * 2.0**-52
    )


@routine
def _find_min_abs_y(series: Series, block: Block) -> Vector:
    """Return the smallest nonzero √w·|y| in the block."""
    min_abs_y = simd.splat(math.inf)
    for row in range(block.low, block.high, LANES):
        mask = simd.mask_lane_range(0, block.high - row)
        y = memory.load_masked(mask, series.y + row)
        abs_y = abs(y) * simd.sqrt(_load_weights(series, mask, y, row))
        min_abs_y = simd.minimum(simd.where(abs_y > 0.0, abs_y, math.inf), min_abs_y)
    return simd.reduce_min(min_abs_y)


@primitive
def _select_precision(workspace: VectorPointer, float64_degree: int | None) -> NumberPointer:
    return workspace.double_doubles if float64_degree is None else workspace


def sweep_windows(
    x: ArrayView, y: ArrayView, w: ArrayView, edges: ArrayView, options: ArrayView,
    value: ArrayView, stderr: ArrayView, bias: ArrayView, dof: ArrayView, status: ArrayView,
    first_row: int, max_length: int, float64_degree: int | None,
) -> int:  # fmt: skip
    """Fit every window in float64, at a constant degree that unrolls the loops.

    If `float64_degree` is None, fit each block with an INACCURATE window in double-double instead.
    Returns the total length of the windows that are still INACCURATE.
    """
    settings, like = options.floats, _select_precision(x[0], float64_degree)
    degree = int(settings[layout.DEGREE]) if float64_degree is None else float64_degree
    field_count = normal_equations.get_moments_size(degree)
    workspace = memory.allocate_stack(normal_equations.get_system_size(degree))
    system = normal_equations.create_system(
        workspace, _select_precision(workspace, float64_degree), degree
    )
    moments = _select_precision(memory.allocate_stack(4 * field_count), float64_degree)
    offsets = _select_precision(memory.allocate_stack(field_count), float64_degree)
    forward_moments, indices = moments + field_count, memory.allocate_stack(1).integers
    distinct_rows = memory.allocate_stack(degree // LANES + 1).integers
    stride = (2 * max_length // LANES + 6) | 1  # odd, so that the planes use different cache sets
    heap = memory.allocate_heap(stride * field_count * (2 if is_double_double(like) else 1))
    stride *= LANES
    starts, ends = edges.integers - first_row, edges[1].integers - first_row
    horizon = make_number(like, settings[layout.HORIZON], settings[layout.HORIZON + 1])
    sigma, end_row, inaccurate_length = settings[layout.SIGMA], first_row + edges.column_count, 0

    for column in range(y.row_count):
        series, row = normal_equations.get_series(x, y, w, column), first_row
        counter = normal_equations.create_counter(distinct_rows, degree)
        while row < end_row:
            if (
                is_double_double(like)
                and memory.load_int8(status, column, row) != layout.INACCURATE
            ):
                row += 1
                continue
            block = _plan_block(series, degree, starts, ends, row, end_row)
            min_abs_y = simd.splat(math.inf)  # float64 sums are accepted only within the noise
            if is_double_double(like):
                block, min_abs_y = _scale_block(series, like, block), _find_min_abs_y(series, block)
            table = heap.floats + (LANES * ((block.pivot - block.low) // LANES + 1) - block.pivot)
            _tabulate_moments(series, degree, block, moments, table, stride)
            while row < block.end:
                lane_count = min(LANES, block.end - row)
                mask = simd.mask_lane_range(0, lane_count)
                _load_moments(moments, degree, table, stride, starts + row, lane_count, indices)
                _load_moments(
                    forward_moments, degree, table - 1, stride, ends + row, lane_count, indices
                )
                starts_before_pivot = memory.load_masked_integers(mask, starts + row) < block.pivot
                for field in range(field_count):
                    moments[field] = mask_number(starts_before_pivot, moments[field])
                normal_equations.add_moments(moments, degree, moments, forward_moments)

                y_resolution = _compute_y_resolution(series, moments, mask, row)
                noise, is_accurate, squared_error = normal_equations.solve_moments(
                    system, moments, block.y_origin, sigma, y_resolution
                )
                residual_dof = round_number(moments[normal_equations.COUNT]) - (degree + 1)
                is_accurate &= residual_dof >= 0.0
                target_x = decode_x(x, memory.load_masked(mask, x.floats + row))
                offset = (subtract_x(like, target_x, block.x_origin) + horizon) * block.scale
                for k in range(degree + 1):
                    offsets[k] = offset
                results = OutputPointers(
                    value[column].floats + row,
                    stderr[column].floats + row,
                    bias[column].floats + row,
                    x.row_count,
                    mask,
                )
                scales = block.scale, simd.splat(1.0)
                error = normal_equations.drop_negligible_error(
                    simd.sqrt(squared_error), noise, min_abs_y
                )
                is_accurate = normal_equations.write_results(
                    system, settings, offsets, scales, noise, error, is_accurate, results
                )
                memory.store_masked(
                    mask, dof[column].floats + row, simd.where(is_accurate, residual_dof, math.nan)
                )
                statuses = simd.where(simd.is_not_nan(noise), layout.OK, layout.NO_RESIDUAL_DOF)
                failures = simd.where(residual_dof < 0.0, layout.TOO_FEW_POINTS, layout.INACCURATE)
                memory.store_masked_statuses(
                    mask, status, column, row, simd.where(is_accurate, statuses, failures)
                )
                if simd.any_lane(mask & ~is_accurate):
                    for i in range(row, row + lane_count):
                        if memory.load_int8(status, column, i) != layout.INACCURATE:
                            continue
                        counter = normal_equations.slide_counter(
                            series, counter, degree, starts[i], ends[i]
                        )
                        if distinct_rows[degree] >= starts[i]:
                            inaccurate_length += ends[i] - starts[i]
                        else:
                            memory.store_status(status, column, i, layout.TOO_FEW_DISTINCT)
                row += lane_count
    memory.free_heap(heap)
    return inaccurate_length
