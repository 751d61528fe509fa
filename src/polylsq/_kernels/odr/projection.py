"""The point of a polynomial that is nearest to each of eight rows.

Distances are in units of a row's standard deviations. With t the shift in x, a row's squared
distance is g(t) = r(t)² + t², where the polynomial r(t) is the curve minus y. Newton's method finds
a local minimum. Unless a bound on the curvature proves that it is the global one, every root of g'
is compared with it. Polynomials have ascending powers of t.
"""

from polylsq._kernels.jit import simd
from polylsq._kernels.jit.compiler import always_inline, routine
from polylsq._kernels.jit.memory import VectorPointer
from polylsq._kernels.jit.simd import Mask, Vector

_MAX_NEWTON_STEPS = 8
_MAX_ROOT_STEPS = 100
_TOLERANCE = 1e-7  # of the last Newton step, which leaves an error of about its square


@routine
def get_workspace_size(size: int) -> int:
    return 6 * size + 2


@routine
def evaluate_derivatives(
    polynomial: VectorPointer, size: int, t: Vector
) -> tuple[Vector, Vector, Vector]:
    """Return the value and the first two derivatives."""
    always_inline()
    value, slope, curvature = polynomial[size - 1], simd.splat(0.0), simd.splat(0.0)
    for k in range(size - 2, -1, -1):
        curvature = simd.fma(curvature, t, slope)
        slope = simd.fma(slope, t, value)
        value = simd.fma(value, t, polynomial[k])
    return value, slope, 2.0 * curvature


@routine
def find_nearest_shift(residual: VectorPointer, size: int, workspace: VectorPointer) -> Vector:
    """Return the t that minimises g. `residual` has `size` coefficients, and at least two."""
    always_inline()
    t = -residual[0] * residual[1] / simd.fma(residual[1], residual[1], 1.0)
    if size <= 2:
        return t
    t, is_unfinished = _refine_shift(residual, size, t)
    distance = _compute_squared_distance(residual, size, t)
    radius = simd.sqrt(simd.minimum(distance, residual[0] * residual[0]))
    is_uncertain = is_unfinished | ~_is_convex(residual, size, radius)
    is_uncertain &= radius > 0.0
    if simd.any_lane(is_uncertain):
        radius = simd.where(is_uncertain, radius, 0.0)
        t = simd.where(is_uncertain, _search_globally(residual, size, radius, workspace), t)
    return t


@routine
def _compute_squared_distance(residual: VectorPointer, size: int, t: Vector) -> Vector:
    always_inline()
    value = evaluate_derivatives(residual, size, t)[0]
    return simd.fma(value, value, t * t)


@routine
def _refine_shift(residual: VectorPointer, size: int, t: Vector) -> tuple[Vector, Mask]:
    """Return t after Newton's method, and the lanes in which that has not converged."""
    always_inline()
    is_active = simd.is_not_nan(t)
    for _ in range(_MAX_NEWTON_STEPS):
        value, slope, curvature = evaluate_derivatives(residual, size, t)
        step = simd.fma(value, slope, t) / simd.fma(value, curvature, simd.fma(slope, slope, 1.0))
        t = simd.where(is_active, t - step, t)
        is_active &= ~(abs(step) <= _TOLERANCE * abs(t))
        if not simd.any_lane(is_active):
            break
    return t, is_active


@routine
def _is_convex(residual: VectorPointer, size: int, radius: Vector) -> Mask:
    """Whether g''/2 = 1 + r'² + r·r'' is positive between all points with g below radius²."""
    always_inline()
    slope_change = max_curvature = simd.splat(0.0)
    for k in range(size - 1, 1, -1):
        slope_change = (slope_change + abs(residual[k]) * k) * radius
        max_curvature = simd.fma(max_curvature, radius, abs(residual[k]) * (k * (k - 1)))
    min_slope = simd.maximum(abs(residual[1]) - slope_change, 0.0)
    # If r is monotonic, |r| is below the radius between two such points too.
    excess = simd.where(min_slope > 0.0, 0.0, abs(residual[1]) + slope_change)
    return simd.fma(min_slope, min_slope, 1.0) > radius * (excess + 1.0) * max_curvature


@routine
def _search_globally(
    residual: VectorPointer, size: int, radius: Vector, workspace: VectorPointer
) -> Vector:
    """Return the best root of g' within `radius`. Each derivative's roots bracket the next's."""
    degree = 2 * size - 3
    gradient, derivative, points = workspace, workspace + 2 * size, workspace + 4 * size
    for k in range(degree + 1):
        gradient[k] = 1.0 if k == 1 else 0.0
    for j in range(size):
        for k in range(1, size):
            gradient[j + k - 1] = simd.fma(residual[j], residual[k] * k, gradient[j + k - 1])
    for count in range(1, degree + 1):  # the degree of this derivative, and its number of roots
        order, binomial = degree - count, 1.0
        for k in range(count + 1):
            derivative[k] = gradient[order + k] * binomial
            binomial *= (order + k + 1) / (k + 1)
        low, points[count - 1] = -radius, radius
        for k in range(count):
            high = points[k]
            points[k] = _find_root(derivative, count + 1, low, high)
            low = high
    best, best_distance = simd.splat(0.0), residual[0] * residual[0]
    for k in range(degree):
        distance = _compute_squared_distance(residual, size, points[k])
        best = simd.where(distance <= best_distance, points[k], best)
        best_distance = simd.minimum(distance, best_distance)
    # The expanded g' has more rounding error than r.
    refined = _refine_shift(residual, size, best)[0]
    is_better = _compute_squared_distance(residual, size, refined) <= best_distance * (1.0 + 1e-9)
    return simd.where(is_better, refined, best)


@routine
def _find_root(polynomial: VectorPointer, size: int, low: Vector, high: Vector) -> Vector:
    """Return the root of a polynomial that is monotonic on the interval, or else `high`."""
    low_value = evaluate_derivatives(polynomial, size, low)[0]
    sign = simd.where(low_value > 0.0, -1.0, 1.0)
    is_active = (evaluate_derivatives(polynomial, size, high)[0] * sign > 0.0) & (high > low)
    t = simd.where(is_active, 0.5 * (low + high), high)
    for _ in range(_MAX_ROOT_STEPS):
        if not simd.any_lane(is_active):
            break
        value, slope, _curvature = evaluate_derivatives(polynomial, size, t)
        is_below = value * sign < 0.0
        low, high = simd.where(is_below, t, low), simd.where(is_below, high, t)
        candidate = t - value / slope
        candidate = simd.where(
            (candidate >= low) & (candidate <= high), candidate, 0.5 * (low + high)
        )
        step, t = candidate - t, simd.where(is_active, candidate, t)
        is_active &= abs(step) > 1e-10 * abs(t)
    return t
