"""The minimum of a Chebyshev series on an interval of u, in float64.

A polynomial is monotonic between the roots of its derivative, so each derivative's roots bracket
those of the one below. High derivatives lose digits, so above `_MAX_ORDER` a grid replaces them.
"""

from math import inf

from polylsq._kernels.jit import LANES, memory
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer
from polylsq._kernels.regression import arrays

_MAX_ORDER = 4  # the highest derivative whose roots are found
_GRID_DENSITY = 4  # points per coefficient
_MAX_NEWTON_STEPS = 60


def find_minima(slopes: ArrayView, limits: ArrayView, out: ArrayView) -> int:
    """Write the minimum of each series between its `limits`, over Σ|c_k|, and its u.

    For a series whose constant dominates, the value is only a positive lower bound.
    """
    size = slopes.column_count
    heap = memory.allocate_heap(get_workspace_size(size) // LANES + 1)
    for row in range(slopes.row_count):
        series, ends = slopes[row].floats, limits[row].floats
        u, minimum = find_minimum(series, size, ends[0], ends[1], heap.floats)
        norm = compute_norm(series, size)
        out[row].floats[0], out[row].floats[1] = minimum / norm if norm > 0.0 else 0.0, u
    memory.free_heap(heap)
    return 0


@routine
def get_workspace_size(size: int) -> int:
    return (_MAX_ORDER + 2) * size + 2 * _get_point_capacity(size)


@routine
def _get_point_capacity(size: int) -> int:
    return (_GRID_DENSITY + _MAX_ORDER) * size + 2


@routine
def compute_norm(series: FloatPointer, size: int) -> float:
    norm = 0.0
    for k in range(size):
        norm += abs(series[k])
    return norm


@routine
def evaluate_series(series: FloatPointer, size: int, u: float) -> float:
    current = previous = 0.0
    for k in range(size - 1, 0, -1):
        current, previous = series[k] - previous + 2.0 * u * current, current
    return series[0] - previous + u * current


@routine
def differentiate_series(series: FloatPointer, size: int, out: FloatPointer) -> None:
    """Write `size` coefficients, of which the last is 0."""
    higher = current = 0.0
    for k in range(size - 1, -1, -1):
        lower = 2.0 * k * series[k] + higher
        out[k] = current if k else 0.5 * current
        higher, current = current, lower


@routine
def find_minimum(
    series: FloatPointer, size: int, low: float, high: float, workspace: FloatPointer
) -> tuple[float, float]:
    """Return u and the minimum. If the constant dominates, return a positive lower bound."""
    bound = 2.0 * series[0] - compute_norm(series, size)
    if bound > 0.01 * series[0] > 0.0:
        return low, bound
    top_order = min(size - 2, _MAX_ORDER)
    arrays.copy(series, size, workspace)
    for order in range(top_order + 1):
        differentiate_series(workspace + order * size, size, workspace + (order + 1) * size)
    points = workspace + (_MAX_ORDER + 2) * size
    refined = points + _get_point_capacity(size)
    point_count = 2 if top_order == size - 2 else _GRID_DENSITY * size
    for i in range(1, point_count - 1):  # denser near the ends, as the roots of T_k are
        t = i / (point_count - 1)
        points[i] = low + (high - low) * t * t * (3.0 - 2.0 * t)
    points[0], points[point_count - 1] = low, high
    for order in range(top_order, 0, -1):
        point_count = _insert_roots(workspace + order * size, size, points, point_count, refined)
        points, refined = refined, points
    best_u, minimum = low, inf
    for i in range(point_count):
        value = evaluate_series(series, size, points[i])
        if value < minimum:
            best_u, minimum = points[i], value
    return best_u, minimum


@routine
def _insert_roots(
    series: FloatPointer, size: int, points: FloatPointer, point_count: int, out: FloatPointer
) -> int:
    """Merge `points` with the roots between them, and return the count.

    The derivative follows `series` in memory.
    """
    count, previous = 0, 0.0
    for i in range(point_count):
        value = evaluate_series(series, size, points[i])
        # Rounding error can cause more sign changes than the degree.
        has_capacity = count - i < size
        if has_capacity and (value < 0.0 < previous or previous < 0.0 < value):
            out[count] = _refine_root(series, size, points[i - 1], points[i], value > 0.0)
            count += 1
        out[count], previous = points[i], value
        count += 1
    return count


@routine
def _refine_root(series: FloatPointer, size: int, low: float, high: float, rises: bool) -> float:
    """Newton's method, with bisection for a step that leaves the bracket."""
    u = 0.5 * (low + high)
    for _ in range(_MAX_NEWTON_STEPS):
        value, slope = evaluate_series(series, size, u), evaluate_series(series + size, size, u)
        if abs(value) <= 1e-15 * abs(slope) or high - low < 1e-15:
            break
        low, high = (low, u) if (value > 0.0) == rises else (u, high)
        newton_u = u - value / slope if slope != 0.0 else inf
        u = newton_u if low < newton_u < high else 0.5 * (low + high)
    return u
