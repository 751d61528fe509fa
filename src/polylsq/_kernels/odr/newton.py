"""Minimises chi-square over the curve, with each row at its nearest point (variable projection).

`projection` defines r and t. With z the terms over sigma_y at that point, and ' the derivative in
t, a row adds r·z to the gradient of chi-square/2, and z·zᵀ/(1 + r'²) to the Gauss-Newton matrix.
It adds z·zᵀ - v·vᵀ/h to the Hessian, where v = r'·z + r·z' and h = 1 + r'² + r·r''.

Gauss-Newton steps alone converge slowly if the errors in x are large, so each step uses as much of
the Hessian as is safe, and is halved until chi-square falls. Only the change of the curve is
evaluated in float64: the residuals of the initial curve are exact.
"""

import math

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit.compiler import always_inline, routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer, VectorPointer
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.monotonic.minima import differentiate_series
from polylsq._kernels.odr import NOT_CONVERGED, projection

_MAX_ITERATIONS = 200
_MAX_HALVINGS = 30
# Limits on the decrease that a Gauss-Newton step predicts, relative to chi-square.
_TOLERANCE, _STALLED_TOLERANCE = 1e-19, 1e-12
_ROUNDING = 1e-12  # the relative increase in chi-square that a step may cause
_DIRECTION_COUNT = 64
_MAX_SLOPE_RATIO = 1e5  # to a slope that spans the rows; a steeper line counts as vertical
_MAX_SMALL_SIGMA = 0.1  # of x, relative to half its range

# The arrays u, residuals, sigma_u, sigma_y and out, and the first and the past-the-end row.
type Rows = tuple[ArrayView, ArrayView, ArrayView, ArrayView, ArrayView, int, int]
# A series' row of `curves`, `size`, `terms`, and the workspaces for vectors and for scalars.
type Problem = tuple[FloatPointer, int, int, VectorPointer, FloatPointer]


def minimize_distances(
    u: ArrayView, residuals: ArrayView, sigma_u: ArrayView, sigma_y: ArrayView, bounds: ArrayView,
    curves: ArrayView, out: ArrayView, iteration_counts: ArrayView, size: int, terms: int,
) -> int:  # fmt: skip
    sum_count = _count_sums(terms)
    vector_count = sum_count + 2 * size + 2 * terms + 2 + projection.get_workspace_size(size)
    scalar_count = sum_count + (size + terms + 1) * size + terms * (terms + 5)
    workspace = memory.allocate_heap(vector_count + scalar_count // LANES + 1)
    parameters = (workspace + vector_count).floats
    restart, scratch = parameters + terms, parameters + 3 * terms
    for series in range(curves.row_count):
        start, stop = bounds.integers[series], bounds.integers[series + 1]
        rows = u, residuals, sigma_u, sigma_y, out, start, stop
        problem = curves[series].floats, size, terms, workspace, scratch + terms * (terms + 2)
        for j in range(terms):
            parameters[j] = 0.0
        count, chi_square = _minimize_locally(rows, problem, parameters, scratch)
        is_poor_fit = count == NOT_CONVERGED or chi_square > 2.0 * (stop - start)
        if size == 2 and terms > 0 and _needs_restart(rows, is_poor_fit):
            count, other = _restart_line(rows, problem, restart, scratch)
            if other > chi_square * (1.0 + _ROUNDING):
                count = _minimize_locally(rows, problem, parameters, scratch)[0]
        iteration_counts.integers[series] = count
    memory.free_heap(workspace)
    return 0


@routine
def _minimize_locally(
    rows: Rows, problem: Problem, parameters: FloatPointer, scratch: FloatPointer
) -> tuple[int, float]:
    """Move `parameters` to a local minimum, and return the iteration count and chi-square."""
    terms, sums = problem[2], problem[4]
    step, trial, factor = scratch, scratch + terms, scratch + 2 * terms
    for j in range(terms):
        step[j] = 0.0
    chi_square, floor, decrement, length, iteration = math.inf, 0.0, math.inf, 1.0, 0
    while iteration < _MAX_ITERATIONS:
        for j in range(terms):
            trial[j] = parameters[j] + length * step[j]
        _sum_rows(rows, problem, trial)
        if not sums[0] <= chi_square * (1.0 + _ROUNDING) + floor:
            length *= 0.5
            if length > 0.5**_MAX_HALVINGS and iteration > 0:
                continue
            if decrement <= _STALLED_TOLERANCE * chi_square < math.inf:
                return iteration, chi_square
            break
        floor = 1e-28 * sums[0] if iteration == 0 else floor
        chi_square, length, iteration = sums[0], 1.0, iteration + 1
        for j in range(terms):
            parameters[j] = trial[j]
        if terms == 0 or chi_square == 0.0:
            return iteration, chi_square
        previous, decrement = decrement, _solve_step(sums, terms, 1.0, factor, step)
        if not decrement < math.inf:
            break
        is_stalled = previous <= decrement <= _STALLED_TOLERANCE * chi_square
        if is_stalled or decrement <= _TOLERANCE * chi_square + floor:
            if _solve_step(sums, terms, 0.0, factor, step) < math.inf:  # not a saddle point
                return iteration, chi_square
            break
        _choose_step(sums, terms, factor, step)
    return NOT_CONVERGED, chi_square


@routine
def _needs_restart(rows: Rows, is_poor_fit: bool) -> bool:
    """With large and unequal errors, a line has several minima."""
    return _find_max_magnitude(rows[2], rows) > (0.0 if is_poor_fit else _MAX_SMALL_SIGMA)


@routine
def _find_max_magnitude(values: ArrayView, rows: Rows) -> float:
    magnitude = 0.0
    for row in range(rows[5], rows[6]):
        if abs(values.floats[row]) > magnitude:
            magnitude = abs(values.floats[row])
    return magnitude


@routine
def _restart_line(
    rows: Rows, problem: Problem, parameters: FloatPointer, scratch: FloatPointer
) -> tuple[int, float]:
    """As `_minimize_locally`, from the best of many directions. `parameters` can hold two lines."""
    curves, size, terms, _workspace, _sums = problem
    slope_scale = 0.5 * (abs(curves[1]) + _find_max_magnitude(rows[1], rows))
    _scan_slopes(rows, problem, slope_scale, parameters, scratch)
    for j in range(terms):  # a descent cannot pass the vertical, so this line starts beyond it
        parameters[terms + j] = -parameters[j]
    lowest = math.inf
    for _ in range(2):
        count, chi_square = _minimize_locally(rows, problem, parameters, scratch)
        slope_change = abs(parameters[terms - 1] * curves[terms * size + 1])
        is_vertical = slope_change > _MAX_SLOPE_RATIO * slope_scale
        if count != NOT_CONVERGED and not is_vertical and chi_square <= lowest:
            return count, chi_square
        lowest = min(lowest, chi_square)
        parameters += terms
    return NOT_CONVERGED, lowest


@routine
def _scan_slopes(
    rows: Rows, problem: Problem, slope_scale: float, best: FloatPointer, trial: FloatPointer
) -> None:
    """Write the best line of evenly spaced directions. Chi-square is quadratic in its constant."""
    curves, size, terms, _workspace, sums = problem
    lowest = math.inf
    best[0] = best[terms - 1] = 0.0
    trial[0] = 0.0
    for index in range(_DIRECTION_COUNT):
        slope = slope_scale * math.tan(math.pi * ((index + 0.5) / _DIRECTION_COUNT - 0.5))
        trial[terms - 1] = (slope - curves[1]) / curves[terms * size + 1]
        _sum_rows(rows, problem, trial)
        shift = -sums[1] / sums[1 + terms] if terms == 2 else 0.0
        chi_square = sums[0] + shift * sums[1]
        if chi_square < lowest:
            lowest = chi_square
            best[0] = shift
            best[terms - 1] = trial[terms - 1]


@routine
def _count_sums(terms: int) -> int:
    """Chi-square, the gradient, and the lower triangles of both matrices, interleaved."""
    return 1 + terms + terms * (terms + 1)


@routine
def _build_tables(
    curves: FloatPointer, parameters: FloatPointer, size: int, terms: int, out: FloatPointer
) -> None:
    """Write Chebyshev series: the curve's change, each derivative k over k!, the terms' slopes."""
    curve = out + (size + terms) * size
    for k in range(size):
        change = 0.0
        for j in range(terms):
            change += parameters[j] * curves[(j + 1) * size + k]
        out[k], curve[k] = change, curves[k] + change
    for order in range(1, size):
        derivative = out + order * size
        differentiate_series(curve, size, derivative)
        for k in range(size):
            derivative[k] = derivative[k] / order
        curve = derivative
    for j in range(terms):
        differentiate_series(curves + (j + 1) * size, size, out + (size + j) * size)


@routine
def _fill_chebyshev(u: Vector, size: int, out: VectorPointer) -> None:
    always_inline()
    current, previous = simd.splat(1.0), u
    for k in range(size):
        out[k] = current
        current, previous = simd.fma(2.0 * u, current, -previous), current


@routine
def _sum_series(coefficients: FloatPointer, chebyshev: VectorPointer, size: int) -> Vector:
    always_inline()
    total = simd.splat(0.0)
    for k in range(size):
        total = simd.fma(chebyshev[k], coefficients[k], total)
    return total


@routine
def _sum_rows(rows: Rows, problem: Problem, parameters: FloatPointer) -> None:
    """Project the rows onto a curve, and write `out`. The scalar workspace starts with the sums."""
    u, residuals, sigma_u, sigma_y, out, start, stop = rows
    curves, size, terms, workspace, sums = problem
    sum_count = _count_sums(terms)
    basis, tables = curves + size, sums + sum_count
    _build_tables(curves, parameters, size, terms, tables)
    totals, chebyshev = workspace, workspace + sum_count
    residual = chebyshev + size
    z = residual + size + 2
    z_slopes, scratch = z + terms, z + 2 * terms
    for k in range(sum_count):
        totals[k] = 0.0
    residual[1] = 0.0
    for row in range(start, stop, LANES):
        mask = simd.mask_lane_range(0, stop - row)
        position = memory.load_masked(mask, u.floats + row)
        x_sigma = memory.load_masked(mask, sigma_u.floats + row)
        y_sigma = memory.load_masked(mask, sigma_y.floats + row)
        scale = simd.where(y_sigma > 0.0, 1.0 / y_sigma, 0.0)  # a missing sigma drops the row
        _fill_chebyshev(position, size, chebyshev)
        change = _sum_series(tables, chebyshev, size)
        residual[0] = (change - memory.load_masked(mask, residuals.floats + row)) * scale
        power = scale
        for k in range(1, size):
            power *= x_sigma
            residual[k] = _sum_series(tables + k * size, chebyshev, size - k) * power
        t = projection.find_nearest_shift(residual, size, scratch)
        value, slope, curvature = projection.evaluate_derivatives(residual, size, t)
        memory.store_masked(mask, out[0].floats + row, t)
        memory.store_masked(mask, out[1].floats + row, slope)

        # On a steep curve r cancels, so it is derived from the tangent's residual at t = 0.
        variance, tangent_residual = simd.fma(slope, slope, 1.0), value - slope * t
        weight = simd.where(variance < math.inf, 1.0 / variance, math.nan)  # 0 would hide the row
        value = tangent_residual * weight
        totals[0] = simd.fma(tangent_residual, value, totals[0])
        inverse = 1.0 / simd.maximum(simd.fma(value, curvature, variance), 1e-8 * variance)
        outer = simd.fma(value, curvature, 1.0) * inverse
        cross, inner = -value * slope * inverse, -value * value * inverse
        _fill_chebyshev(simd.fma(t, x_sigma, position), size, chebyshev)
        entry = totals + 1 + terms
        for j in range(terms):
            term = _sum_series(basis + j * size, chebyshev, size) * scale
            term_slope = _sum_series(tables + (size + j) * size, chebyshev, size - 1)
            term_slope *= scale * x_sigma
            z[j], z_slopes[j] = term, term_slope
            totals[1 + j] = simd.fma(value, term, totals[1 + j])
            weighted = weight * term
            left = simd.fma(outer, term, cross * term_slope)
            right = simd.fma(cross, term, inner * term_slope)
            for k in range(j + 1):
                entry[0] = simd.fma(weighted, z[k], entry[0])
                entry[1] = simd.fma(left, z[k], simd.fma(right, z_slopes[k], entry[1]))
                entry += 2
    for k in range(sum_count):
        total = 0.0
        for lane in range(LANES):
            total += totals.floats[k * LANES + lane]
        sums[k] = total


@routine
def _choose_step(sums: FloatPointer, terms: int, factor: FloatPointer, step: FloatPointer) -> None:
    """Blend in the Gauss-Newton matrix until the step predicts a plausible decrease."""
    share = 0.0
    while not _solve_step(sums, terms, share, factor, step) <= 0.5 * sums[0] and share < 1.0:
        share = max(2.0 * share, 2.0**-6)


@routine
def _solve_step(
    sums: FloatPointer, terms: int, share: float, factor: FloatPointer, step: FloatPointer
) -> float:
    """Solve by Cholesky, with this `share` of the Gauss-Newton matrix and the rest of the Hessian.

    Return the predicted decrease in chi-square, or infinity if the matrix is not positive definite.
    """
    entry, decrement = sums + 1 + terms, 0.0
    for j in range(terms):
        row, projected = factor + j * terms, -sums[1 + j]
        for k in range(j + 1):
            value = share * entry[0] + (1.0 - share) * entry[1]
            entry += 2
            for i in range(k):
                value -= row[i] * factor[k * terms + i]
            if k < j:
                row[k] = value / factor[k * terms + k]
                projected -= row[k] * step[k]
            elif value > 0.0:
                row[j] = math.sqrt(value)
            else:
                return math.inf
        step[j] = projected / row[j]
        decrement += step[j] * step[j]
    for j in range(terms - 1, -1, -1):
        value = step[j]
        for k in range(j + 1, terms):
            value -= factor[k * terms + j] * step[k]
        step[j] = value / factor[j * terms + j]
    return decrement
