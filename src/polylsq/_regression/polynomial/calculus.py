"""Roots, extrema and integrals of fitted curves and of their derivatives.

Eigenvalues only suggest the points of a grid between which a curve is monotonic. Each root is
then bracketed by two grid points, and refined to the nearest float with the curve's exact values.
`order` is the derivative to operate on. `chebyshev` defines anchors and kernel arrays.
"""

import functools
from collections.abc import Callable

import numpy as np
lazy from scipy import special

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.rows import as_floats
from polylsq._kernels import roots as kernels
from polylsq._regression.chebyshev import Curves, Quantity, create_lines, create_shift_matrix
from polylsq._regression.inference import (
    Band,
    ErrorBasis,
    check_level,
    compute_band_quantiles,
    compute_max_bias,
    concatenate_bands,
    mark_extrapolated,
)
from polylsq._regression.solving import Solution
lazy from polylsq._regression.piecewise.integrals import integrate_pieces

# Grid points beyond the data, in half-ranges from the centre. The last stands for infinity.
_OUTER_GRID = 1 + 2.0 ** np.array([*range(-3, 7), *range(8, 41, 4)])
_MAX_ITERATIONS = 400


def build_search_grid(curves: Curves, *extra: Floats) -> Floats:
    """Sorted points for each series: a grid that extends far beyond the data, 0, and `extra`."""
    inside = np.cos(np.pi * (np.arange(3 * curves.size) + 0.5) / (3 * curves.size))
    grid = map_to_x(curves, np.concatenate([-_OUTER_GRID, inside, _OUTER_GRID]))
    points = np.hstack([grid, np.zeros((len(grid), 1)), *extra])
    return np.sort(np.where(np.isfinite(points), points, grid[:, :1]), axis=1)


def evaluate_per_series(curves: Curves, points: Floats) -> Floats:
    """Evaluate the curve of series i at row i of `points`."""
    group_indices = np.arange(len(points)).repeat(points.shape[1])
    return curves.evaluate(Points(points.reshape(-1)), group_indices).reshape(points.shape)


def find_turning_points(curves: Curves) -> Floats:
    """Where each slope changes sign, on the whole line: a sorted row padded with NaN."""
    if curves.size <= 2:
        return np.empty((len(curves.records), 0))
    slopes = curves.differentiate(1, 1)
    grid = build_search_grid(slopes, _estimate_roots(slopes.differentiate(1, 1)))
    stationary = find_grid_roots(slopes, grid, evaluate_per_series(slopes, grid))
    ends = np.hstack([grid[:, :1], np.fmin(stationary, grid[:, -1:]), grid[:, -1:]])
    signs = np.sign(evaluate_per_series(slopes, ends[:, :-1] / 2 + ends[:, 1:] / 2))
    return np.sort(np.where(signs[:, :-1] * signs[:, 1:] < 0, stationary, np.nan), axis=1)


def find_grid_roots(curves: Curves, grid: Floats, values: Floats) -> Floats:
    """Return the roots as a sorted row for each series, padded with NaN."""
    series = np.arange(len(grid))
    group_indices, x = find_crossings(curves, grid, values, series, np.zeros(len(series)))
    columns = np.arange(len(group_indices)) - np.searchsorted(group_indices, group_indices)
    padded = np.full((len(grid), columns.max(initial=-1) + 1), np.nan)
    padded[group_indices, columns] = x
    return padded


def find_crossings(
    curves: Curves, grid: Floats, values: Floats, group_indices: Array, levels: Floats
) -> tuple[Array, Floats]:
    """Solve curve(x) = level for each of `levels`. Return each root's level index and its x."""
    selected = values[group_indices] if len(values) > 1 else values
    is_below, is_above = selected < levels[:, None], selected > levels[:, None]
    is_crossed = (is_below[:, :-1] > is_below[:, 1:]) | (is_above[:, :-1] > is_above[:, 1:])
    level_indices, left = np.divmod(np.flatnonzero(is_crossed), is_crossed.shape[1])
    series, level = group_indices[level_indices], levels[level_indices]
    return level_indices, refine_crossings(curves, grid, values, series, left, level)


def refine_crossings(
    curves: Curves, grid: Floats, values: Floats, series: Array, left: Array, levels: Floats
) -> Floats:
    """Solve curve(x) = level between the grid points at each of `left` and the next."""
    gaps = [levels - values[series, end] for end in (left, left + 1)]
    return refine_roots(
        lambda x, rows: subtract_curves(curves, x, series[rows], levels[rows]),
        (grid[series, left], grid[series, left + 1]),
        (gaps[0], gaps[1]),
    )


def search_rows(table: Floats, rows: Array, x: Floats) -> Array:
    """For each x, how many items of its sorted row of `table` are at most x. NaN sorts last."""
    if len(table) == 1:
        return np.where(np.isnan(x), 0, table[0].searchsorted(x, "right"))
    counts, width = np.zeros(len(x), np.int64), table.shape[1]
    for bit in reversed(range(width.bit_length())):
        trial = np.minimum(counts + (1 << bit), width)
        counts = np.where(table[rows, trial - 1] <= x, trial, counts)
    return counts


def subtract_curves(curves: Curves, x: Floats, group_indices: Array, levels: Floats) -> Floats:
    """Each level minus the curve of its series, rounded only after the subtraction."""
    out = np.empty(len(x))
    curves.fill_by_row(out, group_indices, x, levels, 1.0, Quantity.RESIDUAL)
    return out


def refine_roots(
    function: Callable[[Floats, Array], Floats],
    brackets: tuple[Floats, Floats],
    values: tuple[Floats, Floats],
    tolerance: float = 1e-30,
) -> Floats:
    """The root of `function(x, rows)` in each bracket, by Anderson and Björck's false position.

    It stops at adjacent floats, or within `tolerance` times the bracket's initial width.
    """
    (far, near), (far_y, near_y) = brackets, values
    state = np.array([far, near, far_y, near_y, far_y, tolerance * np.abs(near - far)])
    solutions, x, rows = np.empty(len(near)), np.empty(len(near)), np.arange(len(near))
    y = x
    with np.errstate(all="ignore"):
        for step in range(_MAX_ITERATIONS):
            if not (count := kernels.advance_brackets(state, rows, x, y, solutions, step)):
                break
            y = np.ascontiguousarray(function(x[:count], rows[:count]))
    return solutions


def map_to_x(curves: Curves, u: Floats) -> Floats:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray((curves.anchor + curves.centre)[:, None] + u / curves.scale[:, None])


def _estimate_roots(curves: Curves) -> Floats:
    """The real parts of each series' roots, from its colleague matrix, padded with NaN."""
    series = np.nan_to_num(curves.coefficients)
    is_significant = np.abs(series) > 1e-14 * np.abs(series).max(axis=1, keepdims=True)
    degrees = (is_significant * np.arange(curves.size)).max(axis=1)
    roots = np.full((len(series), degrees.max(initial=0)), np.nan)
    for degree in np.unique(degrees[degrees > 0]):
        selected = series[degrees == degree]
        shift = create_shift_matrix(degree, degree + 1)
        matrices = np.repeat(shift[None, :, :-1], len(selected), axis=0)
        matrices[:, -1] -= shift[-1, -1] * selected[:, :degree] / selected[:, [degree]]
        roots[degrees == degree, :degree] = np.linalg.eigvals(matrices).real
    return map_to_x(curves, roots)


def find_roots(solution: Solution, order: int) -> Floats:
    """The roots in the fitted range, minus the anchor: a sorted row per series, padded with NaN."""
    curves = solution.curves.differentiate(order, 1).remove_anchor()
    # A double root is a turning point of the curve, and a triple root one of its slope.
    turning_x = (
        find_turning_points(curves.differentiate(extra_order, 1)) for extra_order in (0, 1)
    )
    grid = build_search_grid(curves, solution.x_offsets, *turning_x)
    roots = find_grid_roots(curves, grid, evaluate_per_series(curves, grid))
    return select_in_range(roots, solution, solution.model.degree - order)


def find_extrema(solution: Solution, order: int) -> Floats:
    """As `find_roots`, for the points where the slope changes sign."""
    turning_x = find_turning_points(solution.curves.differentiate(order, 1).remove_anchor())
    return select_in_range(turning_x, solution, solution.model.degree - order - 1)


def select_in_range(points: Floats, solution: Solution, max_count: int) -> Floats:
    low, high = solution.x_offsets.T[..., None]
    inside = np.where((low <= points) & (points <= high), points + 0.0, np.nan)
    padding = np.full((len(points), max(max_count, 0)), np.nan)
    return np.sort(np.hstack([inside, padding]), axis=1)[:, : max(max_count, 0)]


def integrate_curves(
    solution: Solution, order: int, start: Points, stop: Points, level: float
) -> Band:
    """Integrate from each `start` to its `stop`, which are kernel arrays of the same shape."""
    check_level(level)
    parts = [
        _integrate_chunk(part, order, start, stop, level) for _, part in solution.iterate_chunks()
    ]
    return concatenate_bands(parts, (solution.series_count, *start.values.shape))


def _integrate_chunk(
    solution: Solution, order: int, start: Points, stop: Points, level: float
) -> Band:
    model, curves = solution.model, solution.curves
    first, last = (compute_offsets(curves.domains, limit) for limit in (start, stop))
    width = last - first
    if start.tick == stop.tick and start.values.dtype == stop.values.dtype:
        exact_width = as_floats(np.asarray(stop.values - start.values)) * start.tick
        width = np.where(np.abs(width) < 2**62 * start.tick, exact_width, width)
    series = np.arange(solution.series_count).repeat(start.values.size)

    def integrate_curve(curves: Curves) -> Floats:
        values = integrate_spans(curves, series, first.ravel(), width.ravel())
        return values.reshape(width.shape) / float(model.unit)

    def broadcast(per_series: Array) -> Array:
        return per_series.reshape(-1, *[1] * start.values.ndim)

    with np.errstate(invalid="ignore", over="ignore"):
        if model.pieces:
            value, stderr = integrate_pieces(solution, order, start, stop, width)
        else:
            value = integrate_curve(solution.curves.differentiate(order, model.unit))
            stderr = ErrorBasis.from_solution(solution, order).compute_functional_stderr(
                integrate_curve, broadcast
            )
        quantiles = compute_band_quantiles(solution, order, "confidence", level)
        half_width = stderr * broadcast(quantiles)
        low, high = value - half_width, value + half_width
    is_extrapolated = mark_extrapolated(solution.observed_equations, start)
    is_extrapolated |= mark_extrapolated(solution.observed_equations, stop)
    bias = compute_max_bias(solution, order, integrate_curve, broadcast)
    status = np.broadcast_to(broadcast(solution.status), value.shape)
    return Band(value, stderr, low, high, is_extrapolated & ~np.isnan(value), status, bias)


def compute_offsets(domains: Floats, at: Points, group_indices: Array | None = None) -> Floats:
    """x minus the anchor and the centre of each of `domains`, shaped as by `Curves.evaluate`."""
    anchors, centres, scales = domains.T
    # Without a scale, the kernel would round the offsets in a tiny range of x to 0.
    exponents = np.frexp(scales)[1]
    lines = create_lines(anchors, centres, 0, np.ldexp(1.0, exponents))
    return lines.scale_by_power_of_two(-exponents).evaluate(at, group_indices)


def integrate_spans(curves: Curves, series: Array, starts: Floats, widths: Floats) -> Floats:
    """Use Gauss quadrature, which is exact here and has no cancellation on a short interval.

    `starts` are relative to the centre of each of `series`.
    """
    nodes, weights = compute_gauss_rule(curves.size)
    points = starts[:, None] + widths[:, None] * nodes
    values = curves.remove_centre().evaluate(Points(points.ravel()), series.repeat(len(nodes)))
    return np.asarray(values.reshape(points.shape) @ weights * widths)


@functools.cache
def compute_gauss_rule(size: int) -> tuple[Floats, Floats]:
    """Gauss-Legendre nodes and weights on [0, 1], for polynomials of `size` coefficients."""
    nodes, weights = special.roots_sh_legendre((size + 1) // 2)
    return nodes, weights / weights.sum()
