"""Monotonic fits: the least-squares curve whose slope keeps one sign over the range of x.

Adding d_j to the projection on each orthonormal term q_j adds |d|² to SSR. The constrained fit
therefore has the shortest shifts d for which the slope is nonnegative, and the normal equations
determine them. A segment is an interval on which the slope is one Chebyshev series.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.threads import map_tasks, split_range
from polylsq._kernels import monotonic as kernels
from polylsq._kernels.regression import records
from polylsq._regression.chebyshev import Curves, split_double_double
from polylsq._regression.fit_status import FitStatus, mark_failed
from polylsq._regression.solving import ITERATIVE_DIGITS, Solution
lazy from polylsq._regression.gram.equations import GramEquations
lazy from polylsq._regression.gram.surfaces import Surfaces
lazy from polylsq._regression.piecewise.curves import PiecewiseCurves
lazy from polylsq._regression.piecewise.solver import PiecewiseSolver

_TASK_VALUES = 2**14  # of the slopes of one task
_AMBIGUOUS_SLOPE = 1e-13  # relative; float64 cannot tell the sign of a smaller minimum
_FLAT_RATIO = 1e-11  # projections that the shifts cancel to this fraction are zero
_NEAR_ORIGIN = 1.5  # in u; a more distant origin does not make the slope small
_MIN_DIGITS = 3


class Segments(NamedTuple):
    """The polynomial part of a stack of curves, with a record for each piece of each series."""

    curves: Curves
    ends: Floats  # a row for each record: the lowest and highest x, minus the anchor
    piece_count: int = 1

    @classmethod
    def from_curves(cls, solution: Solution, curves: Curves) -> Segments:
        if type(curves) is Curves:
            return cls(curves, solution.x_offsets)
        assert isinstance(curves, Surfaces) and isinstance(solution.equations, GramEquations)
        if not isinstance(curves, PiecewiseCurves):
            return cls(_select_polynomial(curves), solution.x_offsets)
        pieces, highest = _select_polynomial(curves.pieces), solution.equations.ranges[:, 0, 1:]
        breakpoints = np.concatenate([curves.starts, highest], axis=1)
        breakpoints = np.where(np.isinf(breakpoints[..., :1]), highest, breakpoints)
        pairs = np.stack([breakpoints[:, :-1], breakpoints[:, 1:]], axis=2).reshape(-1, 2, 2)
        ends = pairs[..., 0] - pieces.anchor[:, None] + pairs[..., 1]
        return cls(pieces, ends, curves.piece_count)

    @property
    def limits(self) -> Floats:
        """`ends` in u."""
        offsets = np.subtract(self.ends, self.curves.centre[:, None], order="C")
        return np.asarray(offsets * self.curves.scale[:, None])

    def compute_slopes(self) -> Floats:
        """The derivatives in u, of shape (records, stack, coefficients). Steps give their jumps."""
        curves, shape = self.curves, (len(self.ends), self.curves.stack_count, self.curves.size)
        if curves.size > 1:
            return np.asarray(chebyshev.chebder(curves.coefficients.reshape(shape), axis=2))
        levels = curves.records[:, curves.header_width :].reshape(*shape[:2], 2)
        jumps = np.diff(levels, axis=0, append=levels[-1:]).sum(axis=2, keepdims=True)
        has_next = np.roll(curves.scale > 0, -1)
        has_next[self.piece_count - 1 :: self.piece_count] = False
        is_jump = np.abs(jumps) > records.RESOLUTION * np.abs(levels[..., :1])
        return np.where(has_next[:, None, None] & is_jump, jumps, 0)


def _select_polynomial(surfaces: Surfaces) -> Curves:
    """The constant and the powers of x, which are the first and the last columns of the basis."""
    size, series_count = surfaces.basis.model.degree + 1, len(surfaces.records)
    shape = series_count, surfaces.stack_count, surfaces.size, 2
    pairs = surfaces.records[:, surfaces.header_width :].reshape(shape)
    fields = pairs[:, :, [0, *range(1 - size, 0)]].reshape(series_count, 2 * size * shape[1])
    return Curves(np.hstack([surfaces.records[:, : records.CURVE_COEFFICIENTS], fields]), size)


class Constraints(NamedTuple):
    """The slope of each series as a function of the shifts, negated for a decreasing fit."""

    slopes: Floats  # (series, segments, coefficients, terms + 1): each term's, then the curve's
    limits: Floats  # (series, 2·segments)


def constrain_curves(solution: Solution) -> None:
    """Replace the curves that violate `solution.model.monotonic`, and their statistics."""
    direction, fit = str(solution.model.monotonic), fix_knots(solution.unconstrained)
    if isinstance(fit.solver, PiecewiseSolver):
        fit.solver.check_dense_limit("monotonic")
    if not len(series := find_violations(fit, direction)):
        return
    table, layout = solution.records.copy(), solution.solver.layout
    for span, chunk in fit.iterate_subset_chunks(series):
        adjustments, added_ssr, digits = _compute_adjustments(chunk, direction)
        adjusted, rows = chunk.solve_adjusted(np.nan_to_num(adjustments)), series[span]
        for fields in (slice(records.COEF, layout.stderr), slice(layout.curve, layout.ssr_table)):
            table[rows, fields] = adjusted[:, fields]
        _add_ssr(solution.subset(rows), _compute_total_squares(chunk), added_ssr, table, rows)
        table[rows, records.DIGITS] = np.minimum(table[rows, records.DIGITS], digits)
        if len(failed := rows[~(digits >= _MIN_DIGITS)]):
            solution.has_flagged_series = True
            for target in (table, solution.records):
                mark_failed(target, failed, FitStatus.NOT_MONOTONIC)
    solution.unconstrained_records, solution.records = solution.records, table


def fix_knots(solution: Solution) -> Solution:
    """Treat searched knots as given, so that the orthonormal terms are those of the curve."""
    if not (pieces := solution.model.pieces) or not pieces.is_searched:
        return solution
    model = solution.model.classical._replace(pieces=pieces._replace(knot_count=None))
    return Solution(solution.equations, model, solution.noise, solution.refined_ssr)


@np.errstate(all="ignore")  # a series that was not fitted is NaN
def find_violations(solution: Solution, direction: str) -> Array:
    """Return the indices of the series whose slope has the wrong sign somewhere."""
    curves, sign = solution.curves, _get_sign(solution, direction)
    if type(curves) is not Curves or solution.series_count == 1:
        return np.flatnonzero(_mark_violations(solution, sign))
    # In a large batch, gathering the ranges would cost more than this test, which most curves pass.
    coefficients, max_slopes = curves.coefficients[:, 1:], np.arange(1.0, curves.size) ** 2
    bounds = np.einsum("sk,k->s", np.abs(coefficients), max_slopes)  # as |T_k'| ≤ k²
    series = np.flatnonzero(1.99 * sign * coefficients[:, :1].sum(axis=1) < bounds)
    return series[_mark_violations(solution.subset(series), sign)] if len(series) else series


def _mark_violations(solution: Solution, sign: int) -> Array:
    segments = Segments.from_curves(solution, solution.curves)
    slopes = np.multiply(segments.compute_slopes()[:, 0], sign, order="C")
    minima = np.empty((len(slopes), 2))
    kernels.find_minima(slopes, segments.limits, minima)
    is_violated = minima[:, 0] < 0
    if len(
        rows := np.flatnonzero((np.abs(minima[:, 0]) < _AMBIGUOUS_SLOPE) & (slopes != 0).any(1))
    ):
        curves, ends = segments.curves.subset(rows).remove_anchor(), segments.ends[rows]
        lowest_x = np.clip(curves.centre + minima[rows, 1] / curves.scale, *ends.T)
        points = Points(np.column_stack([ends, lowest_x]).ravel())
        values = curves.differentiate(1, 1).evaluate(points, np.arange(len(rows)).repeat(3))
        is_violated[rows] = (sign * values.reshape(-1, 3) < 0).any(axis=1)
    is_violated = is_violated.reshape(-1, segments.piece_count).any(axis=1)
    return np.asarray(is_violated & solution.is_fitted)


def _get_sign(solution: Solution, direction: str) -> int:
    """The sign of the polynomial's slope. `direction` is in the caller's units."""
    model = solution.model
    is_reversed = (model.x_transform == "reciprocal") != (model.y_transform == "reciprocal")
    return 1 if (direction == "increasing") != is_reversed else -1


def build_constraints(solution: Solution, direction: str) -> Constraints:
    """Describe the slopes of `solution`, whose series must all be fitted."""
    terms = Segments.from_curves(solution, solution.variance_curves)
    segments, count = Segments.from_curves(solution, solution.curves), solution.series_count
    stack = np.concatenate([terms.compute_slopes(), segments.compute_slopes()], axis=1)
    stack = np.multiply(stack.swapaxes(1, 2), _get_sign(solution, direction), order="C")
    limits = segments.limits
    is_absent = np.isnan(limits[:, 0])  # a series may have fewer pieces than its batch
    stack[is_absent] = limits[is_absent] = 0
    return Constraints(stack.reshape(count, -1, *stack.shape[1:]), limits.reshape(count, -1))


def solve_shifts(solution: Solution, constraints: Constraints) -> Floats:
    """Return the shortest feasible shifts of each series, or NaN if there are none."""
    series_count, segment_count, size, width = constraints.slopes.shape
    slopes, offsets = constraints.slopes, np.zeros(())
    if solution.model.powers:
        slopes, offsets = _remove_origin_roots(solution, constraints)
    slopes, shifts = slopes.reshape(series_count, -1), np.empty((series_count, width - 1))

    def run_task(span: slice) -> None:
        limits = constraints.limits[span]
        kernels.solve_shifts(slopes[span], limits, shifts[span], segment_count, size)

    map_tasks(run_task, split_range(series_count, max(_TASK_VALUES // slopes.shape[1], 1)), None)
    return shifts + offsets


def _remove_origin_roots(solution: Solution, constraints: Constraints) -> tuple[Floats, Floats]:
    """Divide the slopes by the factor t^(k - 1) that they share if the lowest power is t^k.

    No shift can give the slope a margin at the origin. If the origin is inside the range and k is
    even, the factor changes sign, so the coefficient of t^k must be 0. Returns the slopes, and the
    shifts that this requires, which the slopes include.
    """
    curves, offsets = solution.curves, np.zeros_like(constraints.slopes[:, 0, 0, 1:])
    origin, remainder = split_double_double(solution.origin)
    roots = (origin - curves.anchor - curves.centre + remainder) * curves.scale
    low, high = (constraints.limits + np.array([1e-14, -1e-14])).T
    slopes, series = constraints.slopes[:, 0].copy(), np.flatnonzero(np.abs(roots) < _NEAR_ORIGIN)
    previous_power, signs = 1, np.where(roots < high, 1, -1)[:, None, None]
    for power in filter(None, solution.model.powers or ()):
        for _ in range(power - previous_power):
            slopes[series] = signs[series] * _divide_by_root(slopes[series], roots[series])
        previous_power = power
        series = series[((low < roots) & (roots < high))[series] & (power % 2 == 0)]
        at_root = chebyshev.chebvander(roots[series], slopes.shape[1] - 1)
        values = np.einsum("sk,skj->sj", at_root, slopes[series])
        direction = values[:, :-1] / np.square(values[:, :-1]).sum(axis=1, keepdims=True)
        offsets[series] -= direction * values[:, -1:]
        slopes[series] -= np.einsum("skj,sj,si->ski", slopes[series, :, :-1], direction, values)
    slopes[series] = 0  # every power is even, so the curve is flat
    return slopes[:, None], offsets


def _divide_by_root(slopes: Floats, roots: Floats) -> Floats:
    """Divide Chebyshev series along axis 1 by u - root, and discard the remainder."""
    quotient = np.zeros((len(slopes), slopes.shape[1] + 1, slopes.shape[2]))
    for k in range(slopes.shape[1] - 1, 0, -1):
        quotient[:, k - 1] = 2 * (slopes[:, k] + roots[:, None] * quotient[:, k])
        quotient[:, k - 1] -= quotient[:, k + 1]
    quotient[:, 0] /= 2
    return quotient[:, :-1]


@np.errstate(over="ignore", invalid="ignore")  # only damaged sums overflow, and get no digits
def _compute_adjustments(solution: Solution, direction: str) -> tuple[Floats, Floats, Floats]:
    """Return the solver's adjustments, the increase in SSR in its units, and the accurate digits.

    They are NaN for an infeasible series.
    """
    constraints = build_constraints(solution, direction)
    shifts = solve_shifts(solution, constraints)
    added_ssr, factors = np.square(shifts).sum(axis=1), np.ones(shifts.shape)
    weights = np.abs(np.column_stack([shifts, np.ones(len(shifts))]))
    margins = kernels.MARGIN * np.einsum("sikj,sj->si", np.abs(constraints.slopes), weights)
    # The solver scales y to a range near 1, and a margin bounds the error of the curve.
    digits = np.floor(-np.log10(np.maximum(margins.max(axis=1), 10.0**-ITERATIVE_DIGITS)))
    if not solution.model.pieces and len(solution.model.through) < 2:
        # A flat curve has coefficients of exactly 0, and needs no margin.
        has_slope = constraints.slopes[..., :-1].any(axis=(1, 2))
        remaining = np.square(np.where(has_slope, solution.projections + shifts, 0)).sum(axis=1)
        is_removed = has_slope & (remaining <= _FLAT_RATIO**2 * added_ssr)[:, None]
        factors[is_removed] = shifts[is_removed] = 0
    return np.hstack([factors, shifts]), added_ssr, digits


def _compute_total_squares(solution: Solution) -> Floats:
    """The denominator of R², in the solver's units."""
    if isinstance(solution.equations, GramEquations) and solution.model.pieces:
        sums = solution.equations.records[:, solution.equations.sum_fields][:, ::2]
        y_sum = sums[:, -solution.equations.basis.size - 1]
        return np.asarray(sums[:, -1] - y_sum**2 / sums[:, 0])
    has_constant = solution.terms.polynomial.has_free_constant
    return solution.ssr_table[:, 0] + (0 if has_constant else solution.projections[:, 0] ** 2)


@np.errstate(all="ignore")  # sigma is NaN without degrees of freedom
def _add_ssr(
    solution: Solution, total_squares: Floats, added_ssr: Floats, table: Floats, rows: Array
) -> None:
    """Write the statistics of the constrained `solution` to `rows` of `table`."""
    distance = np.ldexp(np.sqrt(added_ssr), solution.residual_exponent.astype(np.int32))
    table[rows, records.SSR] += np.square(distance / (solution.noise.sigma or 1))
    table[rows, records.SIGMA] = np.where(
        solution.dof > 0, np.hypot(solution.sigma, distance / np.sqrt(solution.dof)), np.nan
    )
    # Only fixed points can make the best monotonic curve worse than the baseline of R².
    min_r2 = -np.inf if len(solution.model.through) > 1 else 0
    table[rows, records.R2] = np.maximum(solution.r2 - added_ssr / total_squares, min_r2)
