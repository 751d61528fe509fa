"""Refits INACCURATE windows directly from their rows, with one window per lane.

Powers of x cannot resolve clustered points. This module uses a Newton basis whose nodes are x
values of the window, each where the previous weighted basis function is largest (Leja ordering).
That is equivalent to Gaussian elimination with partial pivoting, and keeps the normal equations
well conditioned for any x and weights. The polynomial that interpolates the nodes is subtracted
from y first, so the SSR suffers no cancellation either. A row is present if it has a y and a
positive weight, and `layout` defines the statuses.
"""

import math
from typing import NamedTuple

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import (
    ArrayView,
    DoubleDoublePointer,
    IntegerPointer,
    VectorPointer,
)
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.smoothing import layout, normal_equations
from polylsq._kernels.smoothing.normal_equations import NormalSystem, OutputPointers, Series
from polylsq._kernels.smoothing.precision import decode_x, invert_number, subtract_x

# The double-double fields of a row. The two parts of WEIGHT hold w and √w.
X, Y, WEIGHT, BASIS, FIELD_COUNT = range(5)


class RowIndex(NamedTuple):
    """Skips missing rows, so that a window costs only as much as its present rows."""

    rows: IntegerPointer  # the present rows, in order
    ranks: IntegerPointer  # for each row, the count of present rows before it


class WindowBatch(NamedTuple):
    fields: DoubleDoublePointer  # FIELD_COUNT for each row
    length: int  # rows in the longest window; the others are padded with zero weights
    row_count: Vector  # present rows in each window
    x_scale: Vector  # x was multiplied by this
    y_scale: Vector  # y was divided by this
    sqrt_weight_scale: Vector  # the weights were multiplied by the square of this


@routine
def _choose_scale(magnitude: Vector, power: float) -> Vector:
    """Return a power of two near magnitude**power."""
    exponent = simd.minimum(
        simd.maximum(simd.floor(simd.get_exponent(magnitude) * power), -1000.0), 1000.0
    )
    return simd.where(magnitude > 0.0, simd.make_power_of_two(exponent), 1.0)


@routine
def index_present_rows(series: Series, first_row: int, end: int, index: RowIndex) -> None:
    present_count, index.rows[0] = 0, first_row
    for row in range(first_row, end):
        index.ranks[row] = present_count
        if normal_equations.is_present(series, row):
            index.rows[present_count] = row
            present_count += 1
    index.ranks[end] = present_count


@routine
def gather_windows(
    series: Series,
    index: RowIndex,
    starts: IntegerPointer,
    ends: IntegerPointer,
    target_rows: IntegerPointer,
    workspace: VectorPointer,
) -> WindowBatch:
    """Copy the present rows of the windows of `target_rows`, scaled to prevent overflow."""
    x, length = series.x.floats, 1
    for lane in range(LANES):
        length = max(
            length, index.ranks[ends[target_rows[lane]]] - index.ranks[starts[target_rows[lane]]]
        )
    for lane in range(LANES):
        start, end = index.ranks[starts[target_rows[lane]]], index.ranks[ends[target_rows[lane]]]
        for i in range(length):
            row = index.rows[max(min(start + i, end - 1), 0)]
            cell, is_inside = (workspace + 2 * FIELD_COUNT * i).floats + lane, start + i < end
            cell[2 * X * LANES] = x[row]
            cell[2 * Y * LANES] = series.y[row] if is_inside else 0.0
            weight = series.w[row] if series.is_weighted else 1.0
            cell[2 * WEIGHT * LANES] = weight if is_inside else 0.0

    fields = workspace.double_doubles
    row_count, max_abs_y, max_weight = simd.splat(0.0), simd.splat(0.0), simd.splat(0.0)
    left, right = simd.splat(math.inf), simd.splat(-math.inf)
    for i in range(length):
        row_fields = fields + FIELD_COUNT * i
        row_fields[X] = decode_x(series.x, row_fields[X].hi)
        has_weight = row_fields[WEIGHT].hi > 0.0
        row_count += simd.where(has_weight, 1.0, 0.0)
        max_abs_y = simd.maximum(abs(row_fields[Y].hi), max_abs_y)
        max_weight = simd.maximum(row_fields[WEIGHT].hi, max_weight)
        offset = simd.where(has_weight, subtract_x(workspace, row_fields[X], fields[X]), math.nan)
        left, right = simd.minimum(offset, left), simd.maximum(offset, right)
    y_scale, sqrt_weight_scale = _choose_scale(max_abs_y, 1.0), _choose_scale(max_weight, -0.5)
    for i in range(length):
        row_fields = fields + FIELD_COUNT * i
        w = row_fields[WEIGHT].hi * sqrt_weight_scale * sqrt_weight_scale
        row_fields[Y] = dd.create(row_fields[Y].hi / y_scale)
        row_fields[WEIGHT] = dd.create(w, simd.sqrt(w))
        row_fields[BASIS] = dd.create(simd.where(w > 0.0, 1.0, 0.0))
    return WindowBatch(
        fields, length, row_count, _choose_scale(right - left, -1.0), y_scale, sqrt_weight_scale
    )


@routine
def _measure_y(windows: WindowBatch) -> tuple[Vector, Vector]:
    """Return the smallest nonzero |y| and the largest √w·|y|."""
    min_abs_y, max_weighted_y = simd.splat(math.inf), simd.splat(0.0)
    for i in range(windows.length):
        fields = windows.fields + FIELD_COUNT * i
        abs_y = abs(fields[Y].hi)
        min_abs_y = simd.minimum(simd.where(abs_y > 0.0, abs_y, math.inf), min_abs_y)
        max_weighted_y = simd.maximum(abs_y * fields[WEIGHT].lo, max_weighted_y)
    return min_abs_y * windows.y_scale, max_weighted_y * windows.y_scale


@routine
def compute_offset(windows: WindowBatch, x: DoubleDouble, node: DoubleDouble) -> DoubleDouble:
    return dd.scale_exactly(subtract_x(windows.fields, x, node), windows.x_scale)


@routine
def subtract_interpolant(
    windows: WindowBatch, degree: int, nodes: DoubleDoublePointer, interpolant: DoubleDoublePointer
) -> None:
    """Choose the nodes, write the `interpolant` in their Newton basis, and subtract it from y."""
    for k in range(degree + 1):
        max_magnitude, node = simd.splat(0.0), dd.create(0.0)
        y, basis = dd.create(0.0), dd.create(0.0)
        for i in range(windows.length):
            row_fields = windows.fields + FIELD_COUNT * i
            magnitude = abs(row_fields[BASIS].hi) * row_fields[WEIGHT].lo
            is_pivot = magnitude > max_magnitude
            max_magnitude = simd.where(is_pivot, magnitude, max_magnitude)
            node = simd.where(is_pivot, row_fields[X], node)
            y = simd.where(is_pivot, row_fields[Y], y)
            basis = simd.where(is_pivot, row_fields[BASIS], basis)
        nodes[k], interpolant[k] = node, y * invert_number(basis)
        for i in range(windows.length):
            row_fields = windows.fields + FIELD_COUNT * i
            remainder = dd.multiply_add(-interpolant[k], row_fields[BASIS], row_fields[Y])
            rounding_error = abs(row_fields[Y].hi) * normal_equations.CANCELLATION_ERROR
            row_fields[Y] = dd.apply_mask(~(abs(remainder.hi) < rounding_error), remainder)
            row_fields[BASIS] = row_fields[BASIS] * compute_offset(windows, row_fields[X], node)


@routine
def accumulate_system(
    windows: WindowBatch, nodes: DoubleDoublePointer, system: NormalSystem
) -> None:
    degree, matrix, basis = system.degree, system.matrix, system.workspace
    dim = degree + 2
    for entry in range(dim * dim):
        matrix[entry] = dd.create(0.0)
    for i in range(windows.length):
        row_fields = windows.fields + FIELD_COUNT * i
        basis[0] = dd.create(simd.where(row_fields[WEIGHT].hi > 0.0, 1.0, 0.0))
        basis[dim - 1] = row_fields[Y]
        for k in range(degree):
            basis[k + 1] = basis[k] * compute_offset(windows, row_fields[X], nodes[k])
        for j in range(dim):
            weighted, sums = basis[j] * row_fields[WEIGHT].hi, matrix + j * dim
            for k in range(j + 1):
                sums[k] = dd.multiply_add(weighted, basis[k], sums[k])


@routine
def add_interpolant(system: NormalSystem, interpolant: DoubleDoublePointer) -> None:
    """Add the interpolant to the orthogonal coefficients of the factorized system."""
    dim = system.degree + 2
    terms = system.matrix + (dim - 1) * dim
    for k in range(dim - 1):
        term = terms[k] + interpolant[k]
        for j in range(k + 1, dim - 1):
            term = dd.multiply_add(system.matrix[j * dim + k], interpolant[j], term)
        terms[k] = term


def refit_windows(
    x: ArrayView, y: ArrayView, w: ArrayView, edges: ArrayView, options: ArrayView,
    value: ArrayView, stderr: ArrayView, bias: ArrayView, dof: ArrayView, status: ArrayView,
    first_row: int, max_length: int,
) -> int:  # fmt: skip
    """Refit each window whose status is INACCURATE. The arguments are as in `sweep`."""
    settings = options.floats
    degree, sigma = int(settings[layout.DEGREE]), settings[layout.SIGMA]
    derivative_count = int(settings[layout.END_DERIVATIVE] - settings[layout.FIRST_DERIVATIVE])
    workspace = memory.allocate_stack(normal_equations.get_system_size(degree))
    heap = memory.allocate_heap(2 * FIELD_COUNT * max_length)
    system = normal_equations.create_system(workspace, workspace.double_doubles, degree)
    nodes = memory.allocate_stack(2 * degree + 2).double_doubles
    interpolant = memory.allocate_stack(2 * degree + 2).double_doubles
    output_buffer = memory.allocate_stack(3 * derivative_count)
    pending_rows, target_x = memory.allocate_stack(1).integers, memory.allocate_stack(1)
    buffer, size = output_buffer.floats, derivative_count * LANES
    results = OutputPointers(
        buffer, buffer + size, buffer + 2 * size, LANES, simd.mask_lane_range(0, LANES)
    )
    starts, ends = edges.integers - first_row, edges[1].integers - first_row
    horizon = dd.create(settings[layout.HORIZON], settings[layout.HORIZON + 1])
    end_row, has_bound = first_row + edges.column_count, not math.isnan(settings[layout.BOUND])
    low, high = starts[first_row], ends[end_row - 1]
    index_memory = memory.allocate_heap(2 * (high - low + 1) // LANES + 1)
    index = RowIndex(index_memory.integers, index_memory.integers + (high - low + 1 - low))

    for column in range(y.row_count):
        series, row = normal_equations.get_series(x, y, w, column), first_row
        index_present_rows(series, low, high, index)
        while True:
            lane_count = 0
            while row < end_row and lane_count < LANES:
                if memory.load_int8(status, column, row) == layout.INACCURATE:
                    pending_rows[lane_count] = row
                    lane_count += 1
                row += 1
            if not lane_count:
                break
            for lane in range(LANES):
                pending_rows[lane] = pending_rows[min(lane, lane_count - 1)]
                target_x.floats[lane] = x.floats[pending_rows[lane]]

            windows = gather_windows(series, index, starts, ends, pending_rows, heap)
            min_abs_y, max_weighted_y = _measure_y(windows)
            subtract_interpolant(windows, degree, nodes, interpolant)
            accumulate_system(windows, nodes, system)
            solution = normal_equations.factorize_system(system)
            add_interpolant(system, interpolant)
            residual_dof = windows.row_count - (degree + 1)
            error = normal_equations.compute_sum_error(nodes, windows.row_count)
            noise = normal_equations.estimate_noise(solution, residual_dof, error, sigma)
            noise *= windows.sqrt_weight_scale if sigma == sigma else windows.y_scale
            is_accurate = (error * solution.condition < normal_equations.TOLERANCE) & (
                solution.ssr_magnitude < math.inf
            )
            for k in range(degree + 1):
                offset = compute_offset(windows, decode_x(x, target_x[0]), nodes[k])
                nodes[k] = offset + dd.scale_exactly(horizon, windows.x_scale)
            scales = windows.x_scale, windows.y_scale
            y_error = normal_equations.drop_negligible_error(
                normal_equations.CANCELLATION_ERROR * max_weighted_y, noise, min_abs_y
            )
            is_accurate = normal_equations.write_results(
                system, settings, nodes, scales, noise, y_error, is_accurate, results
            )
            validity_factor = simd.where(is_accurate, 1.0, math.nan)

            statuses = simd.where(simd.is_not_nan(noise), layout.OK, layout.NO_RESIDUAL_DOF)
            statuses = simd.where(is_accurate, statuses, layout.INACCURATE)
            residual_dof = simd.where(is_accurate, residual_dof, math.nan)
            for lane in range(lane_count):
                memory.store_status(status, column, pending_rows[lane], int(statuses[lane]))
                dof[column].floats[pending_rows[lane]] = residual_dof[lane]
                for d in range(derivative_count):
                    target, source = d * x.row_count + pending_rows[lane], d * LANES + lane
                    value[column].floats[target] = results.value[source] * validity_factor[lane]
                    stderr[column].floats[target] = results.stderr[source] * validity_factor[lane]
                    if has_bound:
                        bias[column].floats[target] = results.bias[source] * validity_factor[lane]
    memory.free_heap(heap)
    memory.free_heap(index_memory)
    return 0
