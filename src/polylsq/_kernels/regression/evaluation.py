"""Evaluates and differentiates curves that are stored as Chebyshev series.

Clenshaw's recurrence b_k = c_k + 2u·b_(k+1) - b_(k+2) gives the value c_0 + u·b_1 - b_2. It runs in
double-double arithmetic, and the result is rounded once. A curve record (see `records`) may stack
several series of `size` coefficients on one domain. `batching` defines batches and steps, and
`domain` defines u, ticks and anchors.
"""

from math import inf

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer, VectorPointer
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression import batching, records
from polylsq._kernels.regression.domain import map_x, subtract_anchor

_BLOCK_STEPS = 32  # vectors of points that one pass of the recurrence evaluates


def evaluate_curves(
    curves: ArrayView,
    x: ArrayView,
    y: ArrayView,
    bounds: ArrayView,
    out: ArrayView,
    tick_size: float,
    size: int,
    quantity: int,
) -> int:
    """Evaluate row j of `curves` at x·tick_size into column j of `out`.

    `quantity` selects the VALUE, the RESIDUAL of y, or the Euclidean NORM of the stacked series.
    """
    workspace = memory.allocate_heap(3 * records.MAX_BATCH_VECTORS + curves.column_count)
    y_buffer = workspace + records.MAX_BATCH_VECTORS
    results = workspace + 2 * records.MAX_BATCH_VECTORS
    curve = workspace + 3 * records.MAX_BATCH_VECTORS
    batch = memory.allocate_stack(batching.BATCH_VECTORS).integers
    block = memory.allocate_stack(6 * _BLOCK_STEPS).double_doubles
    series_count = (curves.column_count - records.CURVE_COEFFICIENTS) // (2 * size)
    first_segment = 0
    while first_segment < out.column_count * (bounds.row_count - 1):
        batching.plan_batch(out, bounds, first_segment, batch)
        memory.load_tile(curves, batch + batching.COLUMN, batch[batching.SEGMENT_COUNT], curve)
        xs = batching.load_batch(x, batch, workspace)
        ys = batching.load_float_batch(y, batch, y_buffer) if quantity == records.RESIDUAL else xs
        anchor = curve[records.CURVE_ANCHOR]
        centre = curve[records.CENTRE]
        scale = curve[records.SCALE]
        is_plain_float = (
            not x.is_integer and tick_size == 1.0 and not simd.any_lane(abs(anchor) > 0.0)
        )
        for start in range(0, batch[batching.STEP_COUNT], _BLOCK_STEPS):
            step_count = min(_BLOCK_STEPS, batch[batching.STEP_COUNT] - start)
            for i in range(step_count):
                step = start + i
                if is_plain_float:
                    block[i] = map_x(xs[step], simd.splat(-0.0), centre, scale)
                else:
                    exact = subtract_anchor(xs[step], x.is_integer, tick_size, anchor)
                    block[i] = map_x(exact.hi, exact.lo, centre, scale)
                memory.prefetch(xs + step + 4 * _BLOCK_STEPS)
            _evaluate_block(
                curve, size, series_count, quantity, ys + start, step_count, block, results + start
            )
        batching.store_batch(out, batch, results)
        first_segment += batch[batching.SEGMENT_COUNT]
    memory.free_heap(workspace)
    return 0


def evaluate_curves_by_row(
    curves: ArrayView,
    curve_indices: ArrayView,
    x: ArrayView,
    y: ArrayView,
    bounds: ArrayView,
    out: ArrayView,
    tick_size: float,
    size: int,
    quantity: int,
) -> int:
    """Like `evaluate_curves` for one column, but row i uses the curve `curve_indices[i]`."""
    workspace = memory.allocate_heap(3 * records.MAX_BATCH_VECTORS + curves.column_count)
    y_buffer = workspace + records.MAX_BATCH_VECTORS
    results = workspace + 2 * records.MAX_BATCH_VECTORS
    curve = workspace + 3 * records.MAX_BATCH_VECTORS
    batch = memory.allocate_stack(batching.BATCH_VECTORS).integers
    block = memory.allocate_stack(6 * _BLOCK_STEPS).double_doubles
    series_count = (curves.column_count - records.CURVE_COEFFICIENTS) // (2 * size)
    indices = curve_indices.integers
    for segment in range(bounds.row_count - 1):
        batching.plan_batch(out, bounds, segment, batch)
        xs = batching.load_batch(x, batch, workspace)
        ys = batching.load_float_batch(y, batch, y_buffer) if quantity == records.RESIDUAL else xs
        for step in range(batch[batching.STEP_COUNT]):
            row = batch[batching.ROW] + step * LANES
            for upcoming_row in range(
                row + 2 * LANES, min(row + 3 * LANES, curve_indices.row_count)
            ):
                memory.prefetch(curves[indices[upcoming_row]])
                memory.prefetch(curves[indices[upcoming_row]] + 1)
            memory.load_tile(
                curves, indices + row, min(LANES, curve_indices.row_count - row), curve
            )
            exact = subtract_anchor(xs[step], x.is_integer, tick_size, curve[records.CURVE_ANCHOR])
            block[0] = map_x(exact.hi, exact.lo, curve[records.CENTRE], curve[records.SCALE])
            _evaluate_block(
                curve, size, series_count, quantity, ys + step, 1, block, results + step
            )
        batching.store_batch(out, batch, results)
    memory.free_heap(workspace)
    return 0


@routine
def _evaluate_block(
    curve: VectorPointer,
    size: int,
    series_count: int,
    quantity: int,
    ys: VectorPointer,
    step_count: int,
    us: DoubleDoublePointer,
    results: VectorPointer,
) -> None:
    """Write `quantity` to `results` for `step_count` vectors of mapped x, `us`."""
    exponent = curve[records.EXPONENT]
    for series_index in range(series_count):
        series = (curve + records.CURVE_COEFFICIENTS).double_doubles + series_index * size
        length, rounding_error = 1, simd.splat(0.0)
        for k in range(size):
            rounding_error += records.RESOLUTION * abs(series[k].hi)
            length = k + 1 if simd.any_lane(series[k].hi != 0.0) else length
        constant_term, is_last = series[0], series_index == series_count - 1
        current, previous = _run_clenshaw(series, length, us, step_count)
        for i in range(step_count):
            # Subtract y from the constant term first, so that a large offset costs no digits.
            y = simd.ldexp(ys[i], -exponent) if quantity == records.RESIDUAL else simd.splat(0.0)
            constant = constant_term - y if quantity == records.RESIDUAL else constant_term
            value = dd.multiply_add(
                us[i], current[i], dd.add_unnormalized(constant, -previous[i])
            ).hi
            if quantity == records.RESIDUAL:
                value = -value
            elif simd.any_lane(~simd.is_not_nan(value)):
                value = _restore_infinity(series, length, us[i].hi, value)
            value = simd.where(abs(value) <= rounding_error, 0.0, value)
            if quantity == records.NORM:
                value = simd.hypot(results[i], value) if series_index else abs(value)
            results[i] = simd.ldexp(value, exponent) if is_last else value
            if quantity == records.RESIDUAL and simd.any_lane(abs(y) == inf):
                # y overflows in the units of the curve, which can happen when the curve is 0.
                fitted = dd.multiply_add(
                    us[i], current[i], dd.add_unnormalized(constant_term, -previous[i])
                ).hi
                has_overflow = (abs(y) == inf) & (abs(ys[i]) < inf)
                results[i] = simd.where(
                    has_overflow, ys[i] - simd.ldexp(fitted, exponent), results[i]
                )


@routine
def _run_clenshaw(
    series: DoubleDoublePointer, length: int, us: DoubleDoublePointer, step_count: int
) -> tuple[DoubleDoublePointer, DoubleDoublePointer]:
    """Return b_1 and b_2 for each u, stored in the two blocks that follow `us`.

    The inner loop runs over points, so that their independent operations are pipelined.
    """
    current, previous = us + _BLOCK_STEPS, us + 2 * _BLOCK_STEPS
    for i in range(step_count):
        current[i] = series[length - 1] if length > 1 else dd.create(0.0)
        previous[i] = dd.create(0.0)
    for reverse_index in range(2, length):
        term = series[length - reverse_index]
        for i in range(step_count):
            previous[i] = dd.multiply_add(
                dd.scale_exactly(us[i], 2.0), current[i], dd.add_unnormalized(term, -previous[i])
            )
        current, previous = previous, current
    return current, previous


@routine
def _restore_infinity(series: DoubleDoublePointer, length: int, u: Vector, value: Vector) -> Vector:
    """Replace a NaN from double-double overflow with the signed infinity of the leading term."""
    limit, power = series[0].hi, simd.splat(inf)
    for k in range(1, length):
        power = simd.where(u < 0.0, -power, power)
        limit = simd.where(series[k].hi != 0.0, series[k].hi * power, limit)
    return simd.where(simd.is_not_nan(value) | ~simd.is_not_nan(u), value, limit)


# Differentiation uses the recurrence d_(k-1) = d_(k+1) + 2k·c_k, with d_0 halved.


def differentiate_curves(curves: ArrayView, size: int, unit_hi: float, unit_lo: float) -> int:
    """Replace each series of `size` coefficients with its derivative per unit of x, zero-padded."""
    curve, rows = memory.allocate_heap(curves.column_count), memory.allocate_stack(1).integers
    unit = dd.create(unit_hi, unit_lo)
    for first_row in range(0, curves.row_count, LANES):
        lane_count = memory.select_tile_rows(curves, first_row, rows)
        memory.load_tile(curves, rows, lane_count, curve)
        slope, exponent = split_slope(curve[records.SCALE], unit)
        curve[records.EXPONENT] += exponent
        for series_index in range((curves.column_count - records.CURVE_COEFFICIENTS) // (2 * size)):
            series = (curve + records.CURVE_COEFFICIENTS).double_doubles + series_index * size
            differentiate_series(series, size, slope)
        memory.store_tile(curves, rows, lane_count, curve)
    memory.free_heap(curve)
    return 0


@routine
def split_slope(scale: Vector, unit: DoubleDouble) -> tuple[DoubleDouble, Vector]:
    """Return the mantissa and the binary exponent of scale·unit, the slope of u per unit."""
    scale_exponent, unit_exponent = simd.get_exponent(scale), simd.get_exponent(unit.hi)
    mantissa = dd.shift_exponent(unit, -unit_exponent) * simd.ldexp(scale, -scale_exponent)
    return mantissa, scale_exponent + unit_exponent


@routine
def differentiate_series(series: DoubleDoublePointer, size: int, slope: DoubleDouble) -> None:
    higher = current = dd.create(0.0)
    for reverse_index in range(size):
        k = size - 1 - reverse_index
        lower = dd.multiply_add(series[k], 2.0 * k, higher)
        series[k] = current * slope * (1.0 if k else 0.5)
        higher, current = current, lower
