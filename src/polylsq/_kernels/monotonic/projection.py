"""Minimises |d|², subject to s(u) + Σ d_j·g_j(u) ≥ 0 at every u of every segment.

Here s and the g_j are Chebyshev series. Goldfarb and Idnani's (1983) dual method adds the lowest
point of each segment in turn as a linear constraint, and drops those whose multiplier reaches 0.
Where the slope touches zero, two active points close in on the contact from both sides, which
determines d to half its digits. Newton's method on the optimality conditions gives the rest.

Each constraint has a margin just above the rounding error, so that the exact slope is nonnegative.
"""

from math import inf, nan, sqrt
from typing import NamedTuple

from polylsq._kernels.jit import LANES, memory
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer
from polylsq._kernels.monotonic import MARGIN, minima
from polylsq._kernels.regression import arrays

_DEPENDENT = 2.0**-100  # the squared sine at which a normal is in the span of the others
_SWEEPS_PER_TERM = 200
_CONTACT_WIDTH = 1e-4  # in u; active points this close are one contact
_MIN_CURVATURE = 1e8  # in margins; below it, the slope is flat and has no isolated contact
_MAX_REFINEMENT_CHANGE = 1e-4  # relative to |d|

# The fields of an active constraint.
_SEGMENT, _POSITION, _MULTIPLIER, _ACTIVE_WIDTH = range(4)


class Problem(NamedTuple):
    slopes: FloatPointer  # shape (segments, size, term_count + 1); s follows the g_j
    limits: FloatPointer
    segment_count: int
    size: int
    term_count: int
    q: FloatPointer  # an orthonormal basis of the active normals, in rows of 2·term_count
    r: FloatPointer  # row i has normal i in that basis, in rows of term_count + 1
    active: FloatPointer
    normal: FloatPointer
    steps: FloatPointer
    series: FloatPointer  # the slope of one segment, and workspace for two derivatives
    workspace: FloatPointer


def solve_shifts(
    slopes: ArrayView, limits: ArrayView, out: ArrayView, segment_count: int, size: int
) -> int:
    """Write d for each series, or NaN if it is infeasible."""
    n = out.column_count
    square_size, vector_size = 2 * n * (2 * n + 1), 2 * n + 2
    heap = memory.allocate_heap(
        (2 * square_size + 7 * vector_size + 3 * size + minima.get_workspace_size(size)) // LANES
        + 1
    )
    q, vectors = heap.floats, heap.floats + 2 * square_size
    series = vectors + 7 * vector_size
    for row in range(slopes.row_count):
        problem = Problem(
            slopes[row].floats, limits[row].floats, segment_count, size, n, q, q + square_size,
            vectors, vectors + 2 * vector_size, vectors + 3 * vector_size, series,
            series + 3 * size,
        )  # fmt: skip
        shifts = out[row].floats
        active_count = _run_exchange(problem, shifts)
        if active_count < 0:
            arrays.fill(shifts, n, nan)
        else:
            _refine_shifts(problem, active_count, shifts, vectors + 4 * vector_size)
    memory.free_heap(heap)
    return 0


@routine
def _run_exchange(problem: Problem, shifts: FloatPointer) -> int:
    """Return the number of active constraints, or -1 on failure."""
    arrays.fill(shifts, problem.term_count, 0.0)
    count = 0
    for _ in range(_SWEEPS_PER_TERM * (problem.term_count + 1)):
        is_feasible = True
        for segment in range(problem.segment_count):
            u, minimum, margin = _find_lowest_point(problem, segment, shifts)
            if minimum < 0.5 * margin:
                count = _add_constraint(problem, count, segment, u, margin - minimum, shifts)
                is_feasible = False
                if count < 0:
                    return -1
        if is_feasible:
            return count
    return -1


@routine
def _write_slope(problem: Problem, segment: int, shifts: FloatPointer) -> float:
    """Write the shifted slope to `problem.series`, and return its margin."""
    n, magnitude = problem.term_count, 0.0
    for k in range(problem.size):
        row = problem.slopes + (segment * problem.size + k) * (n + 1)
        problem.series[k] = row[n] + arrays.dot(row, shifts, n)
        magnitude += abs(row[n])
        for j in range(n):
            magnitude += abs(row[j] * shifts[j])
    return MARGIN * magnitude


@routine
def _find_lowest_point(
    problem: Problem, segment: int, shifts: FloatPointer
) -> tuple[float, float, float]:
    """Return its u, the slope there, and the margin."""
    margin, ends = _write_slope(problem, segment, shifts), problem.limits + 2 * segment
    u, minimum = minima.find_minimum(
        problem.series, problem.size, ends[0], ends[1], problem.workspace
    )
    return u, minimum, margin


@routine
def _write_normal(problem: Problem, segment: int, u: float, order: int) -> None:
    """Write each g_j(u), or with `order` 1 its derivative, followed by zeros."""
    n = problem.term_count
    arrays.fill(problem.normal, 2 * n, 0.0)
    value, previous, slope, previous_slope = 1.0, u, 0.0, 1.0  # T_0 and T_-1 = T_1
    for k in range(problem.size):
        row = problem.slopes + (segment * problem.size + k) * (n + 1)
        _add_multiple(row, slope if order else value, n, problem.normal)
        slope, previous_slope = 2.0 * (value + u * slope) - previous_slope, slope
        value, previous = 2.0 * u * value - previous, value


@routine
def _add_multiple(source: FloatPointer, factor: float, length: int, target: FloatPointer) -> None:
    for i in range(length):
        target[i] += factor * source[i]


@routine
def _orthogonalize_normal(
    problem: Problem, count: int, length: int, weights: FloatPointer
) -> float:
    """Write the unit part of the normal that is orthogonal to `count` rows of q, as the next row.

    Returns the length of that part, or 0 if the normal depends on the rows.
    """
    stride = 2 * problem.term_count
    part = problem.q + count * stride
    arrays.copy(problem.normal, length, part)
    arrays.fill(weights, count, 0.0)
    original = square = arrays.dot(part, part, length)
    previous = inf
    while _DEPENDENT * original < square < 0.25 * previous:  # repeat after cancellation
        for i in range(count):
            weight = arrays.dot(problem.q + i * stride, part, length)
            _add_multiple(problem.q + i * stride, -weight, length, part)
            weights[i] += weight
        previous, square = square, arrays.dot(part, part, length)
    if count >= length or not square > _DEPENDENT * original:
        return 0.0
    norm = sqrt(square)
    for i in range(length):
        part[i] /= norm
    return norm


@routine
def _add_constraint(
    problem: Problem, count: int, segment: int, u: float, deficit: float, shifts: FloatPointer
) -> int:
    """Raise the slope at u by `deficit`. Return the new active count, or -1 if infeasible."""
    n, steps, multiplier = problem.term_count, problem.steps, 0.0
    _write_normal(problem, segment, u, 0)
    while True:
        weights = problem.r + count * (n + 1)
        norm = weights[count] = _orthogonalize_normal(problem, count, n, weights)
        step, blocking = deficit / norm / norm if norm > 0.0 else inf, -1
        arrays.copy(weights, count, steps)
        for i in range(count - 1, -1, -1):
            row = problem.r + i * (n + 1)
            steps[i] /= row[i]
            _add_multiple(row, -steps[i], i, steps)
            available = problem.active[i * _ACTIVE_WIDTH + _MULTIPLIER]
            if steps[i] > 0.0 and available < step * steps[i]:
                step, blocking = max(available, 0.0) / steps[i], i
        if not step < inf:
            return -1
        for i in range(count):
            problem.active[i * _ACTIVE_WIDTH + _MULTIPLIER] -= step * steps[i]
        _add_multiple(problem.q + count * 2 * n, step * norm, n, shifts)
        multiplier, deficit = multiplier + step, deficit - step * norm * norm
        if blocking < 0:
            fields = problem.active + count * _ACTIVE_WIDTH
            fields[_SEGMENT], fields[_POSITION], fields[_MULTIPLIER] = float(segment), u, multiplier
            return count + 1
        count -= 1
        _drop_constraint(problem, blocking, count)


@routine
def _drop_constraint(problem: Problem, index: int, count: int) -> None:
    """Remove one normal, leaving `count`, and make r triangular again with Givens rotations."""
    n, r = problem.term_count, problem.r
    for i in range(index, count):
        arrays.copy(r + (i + 1) * (n + 1), i + 2, r + i * (n + 1))
        fields = problem.active + i * _ACTIVE_WIDTH
        arrays.copy(fields + _ACTIVE_WIDTH, _ACTIVE_WIDTH, fields)
    for i in range(index, count):
        pair = r + i * (n + 1) + i
        radius = sqrt(pair[0] * pair[0] + pair[1] * pair[1])
        cosine, sine = pair[0] / radius, pair[1] / radius
        _apply_rotation(pair, pair + 1, count - i, n + 1, cosine, sine)
        _apply_rotation(problem.q + i * 2 * n, problem.q + (i + 1) * 2 * n, n, 1, cosine, sine)


@routine
def _apply_rotation(
    a: FloatPointer, b: FloatPointer, count: int, stride: int, cosine: float, sine: float
) -> None:
    for step in range(count):
        i = step * stride
        a[i], b[i] = cosine * a[i] + sine * b[i], cosine * b[i] - sine * a[i]


@routine
def _refine_shifts(
    problem: Problem, count: int, shifts: FloatPointer, workspace: FloatPointer
) -> None:
    """Replace `shifts` with the result of two Newton steps, if that is near and feasible."""
    n, refined = problem.term_count, workspace
    count = _merge_contacts(problem, count, shifts)
    arrays.copy(shifts, n, refined)
    for _ in range(2):
        _take_newton_step(problem, count, refined, workspace + n)
    change = 0.0
    for j in range(n):
        change += (refined[j] - shifts[j]) ** 2
    if not change <= _MAX_REFINEMENT_CHANGE**2 * arrays.dot(shifts, shifts, n):
        return
    for segment in range(problem.segment_count):
        _, minimum, margin = _find_lowest_point(problem, segment, refined)
        if not minimum >= 0.25 * margin:
            return
    arrays.copy(refined, n, shifts)


@routine
def _measure_contact(
    problem: Problem, fields: FloatPointer, shifts: FloatPointer
) -> tuple[float, float]:
    """Return the margin, and the second derivative of the slope at an isolated contact, or 0.

    The slope and its two derivatives are left in `problem.series`.
    """
    segment, u, size = int(fields[_SEGMENT]), fields[_POSITION], problem.size
    margin, series = _write_slope(problem, segment, shifts), problem.series
    minima.differentiate_series(series, size, series + size)
    minima.differentiate_series(series + size, size, series + 2 * size)
    curvature = minima.evaluate_series(series + 2 * size, size, u)
    is_interior = problem.limits[2 * segment] < u < problem.limits[2 * segment + 1]
    return margin, curvature if is_interior and curvature > _MIN_CURVATURE * margin else 0.0


@routine
def _merge_contacts(problem: Problem, count: int, shifts: FloatPointer) -> int:
    """Keep one active point for each contact, with the sum of the multipliers."""
    merged_count = 0
    for i in range(count):
        fields, target = problem.active + i * _ACTIVE_WIDTH, merged_count
        if _measure_contact(problem, fields, shifts)[1] > 0.0:
            for k in range(merged_count):
                other = problem.active + k * _ACTIVE_WIDTH
                is_near = abs(other[_POSITION] - fields[_POSITION]) < _CONTACT_WIDTH
                target = k if is_near and other[_SEGMENT] == fields[_SEGMENT] else target
        if target < merged_count:
            problem.active[target * _ACTIVE_WIDTH + _MULTIPLIER] += fields[_MULTIPLIER]
        else:
            arrays.copy(fields, _ACTIVE_WIDTH, problem.active + target * _ACTIVE_WIDTH)
            merged_count += 1
    return merged_count


@routine
def _take_newton_step(
    problem: Problem, count: int, shifts: FloatPointer, solution: FloatPointer
) -> None:
    """Solve the linearised optimality conditions, as a minimum-norm problem with equalities.

    The slope is zero at each active point. A contact with multiplier λ and curvature c may also
    move, at a cost: slope'(u) + √(c/λ)·e = 0, where e² is added to |d|².
    """
    n, size, series, rank = problem.term_count, problem.size, problem.series, 0
    arrays.fill(solution, 2 * n, 0.0)
    for i in range(count):
        fields = problem.active + i * _ACTIVE_WIDTH
        margin, curvature = _measure_contact(problem, fields, shifts)
        is_contact = curvature > 0.0 and fields[_MULTIPLIER] > 0.0
        if is_contact:
            fields[_POSITION] -= (
                minima.evaluate_series(series + size, size, fields[_POSITION]) / curvature
            )
        for order in range(2 if is_contact else 1):
            _write_normal(problem, int(fields[_SEGMENT]), fields[_POSITION], order)
            value = minima.evaluate_series(series + order * size, size, fields[_POSITION])
            target = arrays.dot(problem.normal, shifts, n) - value + (0.0 if order else margin)
            if order:
                problem.normal[n + i] = sqrt(curvature / fields[_MULTIPLIER])
            norm = _orthogonalize_normal(problem, rank, 2 * n, problem.steps)
            if norm > 0.0:
                step = (target - arrays.dot(problem.normal, solution, 2 * n)) / norm
                _add_multiple(problem.q + rank * 2 * n, step, 2 * n, solution)
                rank += 1
    arrays.copy(solution, n, shifts)
