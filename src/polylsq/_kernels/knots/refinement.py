"""Moves knots to a local minimum of the SSR, between rows as well as across them.

With continuity c, the derivative of the curve by a knot t is a multiple of (x - t)₊**c. A fit with
continuity c - 1 therefore gives the Gauss-Newton step -J[c] / ((c + 1)·J[c + 1]), where J holds the
jumps of the coefficients at t. Each iteration moves the unconstrained knots jointly, and then
each knot alone, which handles the constraints and the corners that the SSR has at rows.

`knots` includes both ends of the series. The index of a knot is that of the first distinct x at
or after it, and a piece that starts at index i must end at `min_ends[i]` or later.
"""

import math
from typing import Any

from polylsq._kernels.jit import LANES, memory
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer, IntegerPointer
from polylsq._kernels.knots.factors import (
    Shape,
    clear_factor,
    copy_factor,
    factor_range,
    merge_factor,
)

Series = tuple[ArrayView, ArrayView, ArrayView, ArrayView, ArrayView]  # as for `refine_knots`
# The factors left and right of each knot, one more factor, and a row.
Workspace = tuple[FloatPointer, FloatPointer, FloatPointer, FloatPointer]
Knots = tuple[FloatPointer, IntegerPointer, IntegerPointer]  # positions, indices, free terms

_GAP_RADIUS = 2  # the gaps between rows that are tried on each side of a knot
_GAP_MARGIN = 2.0**-30  # the least fraction of its gap by which a knot follows a row
_LINE_SEARCH_STEPS = 6


@routine
def _count_below(values: Any, count: int, limit: Any) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < limit else (low, middle)
    return low


@routine
def _find_index(series: Series, position: float) -> int:
    return _count_below(series[2].floats, series[2].row_count, position)


@routine
def _get_gap(series: Series, index: int) -> tuple[float, float]:
    """Return the lowest and highest position of a knot with this index."""
    low, high = series[2].floats[index - 1], series[2].floats[index]
    return min(low + max((high - low) * _GAP_MARGIN, low * 2.0**-52), high), high


@routine
def _get_index_range(series: Series, previous: int, following: int) -> tuple[int, int]:
    """Return the lowest and highest index of a knot between the knots at two indices."""
    min_ends = series[4].integers
    return min_ends[previous], _count_below(min_ends, series[4].row_count, following + 1) - 1


@routine
def _get_limits(series: Series, previous: int, following: int) -> tuple[float, float]:
    low, high = _get_index_range(series, previous, following)
    return _get_gap(series, low)[0], _get_gap(series, high)[1]


@routine
def _update_side(
    series: Series, knots: Knots, k: int, side: int, workspace: Workspace, shape: Shape
) -> None:
    """Write the factor of all rows left (`side` = -1) or right (1) of knot k."""
    positions, indices, free_terms = knots
    size, starts = shape[1] * shape[1] + 1, series[3].integers
    factor, row = (workspace[0] if side < 0 else workspace[1]) + k * size, workspace[3]
    start, end = starts[indices[min(k, k + side)]], starts[indices[max(k, k + side)]]
    factor_range(factor, series[0], series[1], start, end, positions[k], row, shape)
    merge_factor(factor, factor + side * size, free_terms[k + side], row, shape)


@routine
def _join_sides(k: int, free_terms: int, workspace: Workspace, shape: Shape) -> float:
    """Write the factor of all rows, for the piece left of knot k, and return the SSR."""
    left, right, joined, row = workspace
    size = shape[1] * shape[1] + 1
    copy_factor(joined, left + k * size, shape[1])
    merge_factor(joined, right + k * size, free_terms, row, shape)
    return joined[size - 2]


@routine
def _back_substitute(factor: FloatPointer, coef: FloatPointer, count: int, width: int) -> None:
    """Solve for the first `count` coefficients, given the others."""
    for i in range(count - 1, -1, -1):
        value = factor[i * width + width - 1]
        for j in range(i + 1, width - 1):
            value -= factor[i * width + j] * coef[j]
        coef[i] = value


@routine
def _compute_step(k: int, free_terms: int, workspace: Workspace, shape: Shape) -> float:
    """Return the Gauss-Newton step of knot k, or 0 if it is undefined."""
    (terms, width), (_, right, joined, coef) = shape, workspace
    if free_terms == terms:
        return 0.0
    _join_sides(k, free_terms + 1, workspace, shape)
    _back_substitute(joined, coef, width - 1, width)
    continuous, free = coef[free_terms], coef[free_terms - 1]
    _back_substitute(right + k * (width * width + 1), coef, free_terms + 1, width)
    step = (continuous - coef[free_terms]) / ((terms - free_terms) * (coef[free_terms - 1] - free))
    return step if abs(step) < math.inf else 0.0


@routine
def _try_position(
    series: Series, knots: Knots, k: int, position: float, workspace: Workspace, shape: Shape
) -> tuple[float, float]:
    """Move knot k, and return the SSR and the position that a Gauss-Newton step leads to."""
    knots[0][k], knots[1][k] = position, _find_index(series, position)
    _update_side(series, knots, k, -1, workspace, shape)
    _update_side(series, knots, k, 1, workspace, shape)
    ssr = _join_sides(k, knots[2][k], workspace, shape)
    return ssr, position + _compute_step(k, knots[2][k], workspace, shape)


@routine
def _step_knot(
    series: Series, knots: Knots, k: int, position: float, low: float, high: float,
    workspace: Workspace, shape: Shape,
) -> tuple[float, float]:  # fmt: skip
    """Take one step of knot k from `position` within the limits, and return the SSR and the end."""
    ssr, target = _try_position(series, knots, k, position, workspace, shape)
    step = target - position
    if shape[0] > 2 and knots[2][k] < shape[0]:
        # Gauss-Newton overshoots where curved pieces are almost tangent, so measure the curvature.
        gap_low, gap_high = _get_gap(series, knots[1][k])
        is_forward = gap_high - position > position - gap_low
        delta = (gap_high - gap_low) * (1e-3 if is_forward else -1e-3)
        near = _try_position(series, knots, k, position + delta, workspace, shape)[0] - ssr
        far = _try_position(series, knots, k, position + 2 * delta, workspace, shape)[0] - ssr
        if far - 2 * near > 1e-12 * ssr and abs(step) > 0.01 * abs(delta):
            step = delta * (0.5 - near / (far - 2 * near))
    step = min(max(position + step, low), high) - position
    for _ in range(_LINE_SEARCH_STEPS):
        if abs(step) < 1e-15:
            break
        trial = min(max(position + step, low), high)
        trial_ssr = _try_position(series, knots, k, trial, workspace, shape)[0]
        if trial_ssr < ssr:
            return trial_ssr, trial
        if shape[0] == 2 and _find_index(series, position) == knots[1][k]:
            break  # the step is exact for lines within a gap
        step *= 0.3
    return ssr, position


@routine
def _move_knot(series: Series, knots: Knots, k: int, workspace: Workspace, shape: Shape) -> None:
    """Improve knot k alone, and update the factor on its left."""
    positions, indices, free_terms = knots
    low, high = _get_limits(series, indices[k - 1], indices[k + 1])
    best_ssr, best = _step_knot(series, knots, k, positions[k], low, high, workspace, shape)
    if free_terms[k] >= shape[0] - 1:  # each gap can have a local minimum
        center = _find_index(series, best)
        first, last = _get_index_range(series, indices[k - 1], indices[k + 1])
        for index in range(max(center - _GAP_RADIUS, first), min(center + _GAP_RADIUS, last) + 1):
            low, high = _get_gap(series, index)
            ssr, position = _step_knot(series, knots, k, high, low, high, workspace, shape)
            if ssr < best_ssr:
                best, best_ssr = position, ssr
    if positions[k] != best:
        positions[k], indices[k] = best, _find_index(series, best)
        _update_side(series, knots, k, -1, workspace, shape)


@routine
def _compute_ssr(
    series: Series, knots: Knots, end: int, workspace: Workspace, shape: Shape
) -> float:
    """Update the factors right of every knot, and return the SSR."""
    for k in range(end - 1, -1, -1):
        _update_side(series, knots, k, 1, workspace, shape)
    return workspace[1][shape[1] * shape[1] - 1]


@routine
def _compute_joint_steps(
    series: Series, knots: Knots, relaxed_terms: IntegerPointer, fixed_knot: int, end: int,
    steps: FloatPointer, workspace: Workspace, shape: Shape,
) -> None:  # fmt: skip
    """Write the Gauss-Newton steps of the knots that are at neither a limit nor a corner."""
    positions, indices, free_terms = knots
    for k in range(1, end):
        low, high = _get_limits(series, indices[k - 1], indices[k + 1])
        if free_terms[k] == shape[0] - 1:
            low, high = _get_gap(series, indices[k])
        is_free = k != fixed_knot and free_terms[k] < shape[0] and low < positions[k] < high
        relaxed_terms[k] = free_terms[k] + (1 if is_free else 0)
    relaxed = positions, indices, relaxed_terms
    _compute_ssr(series, relaxed, end, workspace, shape)
    for k in range(1, end):
        _update_side(series, relaxed, k, -1, workspace, shape)
        is_free = relaxed_terms[k] > free_terms[k]
        steps[k] = _compute_step(k, free_terms[k], workspace, shape) if is_free else 0.0


@routine
def _search_line(
    series: Series, knots: Knots, end: int, steps: FloatPointer, workspace: Workspace, shape: Shape
) -> float:
    """Move the knots by a fraction of `steps` that lowers the SSR, if any, and return the SSR."""
    positions, indices, previous = knots[0], knots[1], steps + end
    for k in range(1, end):
        previous[k] = positions[k]
    initial_ssr, scale = _compute_ssr(series, knots, end, workspace, shape), 1.0
    ssr = initial_ssr
    for attempt in range(_LINE_SEARCH_STEPS + 1):
        for k in range(1, end):
            positions[k], indices[k] = previous[k], _find_index(series, previous[k])
        for k in range(1, end):
            if abs(steps[k]) > 1e-15 and attempt < _LINE_SEARCH_STEPS:
                low, high = _get_limits(series, indices[k - 1], indices[k + 1])
                positions[k] = min(max(previous[k] + scale * steps[k], low), high)
                indices[k] = _find_index(series, positions[k])
        ssr, scale = _compute_ssr(series, knots, end, workspace, shape), scale * 0.4
        if ssr <= initial_ssr * (1 + 1e-14):
            break
    return ssr


@routine
def _make_feasible(series: Series, knots: Knots, fixed_knot: int, end: int) -> bool:
    """Move knots away from `fixed_knot` until each piece is long enough, if that is possible."""
    positions, indices = knots[0], knots[1]
    min_ends = series[4].integers
    for k in range(fixed_knot + 1, end + 1):
        index = min_ends[indices[k - 1]]
        if index > indices[k]:
            if k == end or index >= indices[end]:
                return False
            positions[k], indices[k] = series[2].floats[index], index
    for k in range(fixed_knot - 1, -1, -1):
        index = _get_index_range(series, 0, indices[k + 1])[1]
        if index < indices[k]:
            if k == 0 or index <= 0:
                return False
            positions[k], indices[k] = series[2].floats[index], index
    return True


def refine_knots(
    rows: ArrayView, tree: ArrayView, distinct_x: ArrayView, starts: ArrayView,
    min_ends: ArrayView, positions: ArrayView, solution: ArrayView, fixed_knot: int,
    max_iterations: int, tolerance: float, free_terms: int, terms: int, width: int,
) -> int:  # fmt: skip
    """Move every knot but `fixed_knot`, until the SSR falls by less than `tolerance` of itself.

    `solution` receives the shared coefficients and the SSR, which is infinite if no knots fit.
    """
    series, shape = (rows, tree, distinct_x, starts, min_ends), (terms, width)
    count, size = positions.row_count, width * width + 1
    end = count - 1
    heap = memory.allocate_heap(((2 * count + 2) * size + 7 * count) // LANES + 1)
    indices, free, relaxed = heap.integers, heap.integers + count, heap.integers + 2 * count
    steps, history, left = heap.floats + 3 * count, heap.floats + 5 * count, heap.floats + 7 * count
    right, joined = left + count * size, left + 2 * count * size
    workspace, knots = (left, right, joined, joined + size), (positions.floats, indices, free)
    for k in range(count):
        indices[k] = _find_index(series, positions.floats[k]) if k < end else distinct_x.row_count
        free[k] = relaxed[k] = free_terms
    clear_factor(left, positions.floats[0], width)
    clear_factor(right + end * size, positions.floats[end], width)
    ssr = math.inf
    if _make_feasible(series, knots, fixed_knot, end):
        ssr = _compute_ssr(series, knots, end, workspace, shape)
        for iteration in range(max_iterations):
            previous_ssr = ssr
            _compute_joint_steps(series, knots, relaxed, fixed_knot, end, steps, workspace, shape)
            _search_line(series, knots, end, steps, workspace, shape)
            for k in range(1, end):
                if k == fixed_knot:
                    _update_side(series, knots, k, -1, workspace, shape)
                else:
                    _move_knot(series, knots, k, workspace, shape)
            # Slow convergence means ill-conditioning along the last two iterations' direction.
            earlier = history + (iteration & 1) * count
            for k in range(1, end):
                steps[k] = 6 * (positions.floats[k] - earlier[k]) if iteration > 1 else 0.0
                earlier[k] = positions.floats[k]
            ssr = _search_line(series, knots, end, steps, workspace, shape)
            if not ssr < previous_ssr * (1.0 - tolerance):
                break
        _back_substitute(right, joined, width - 1, width)
        for k in range(terms, width - 1):
            solution.floats[k - terms] = joined[k]
    solution.floats[width - terms - 1] = ssr
    memory.free_heap(heap)
    return 0
