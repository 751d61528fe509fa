"""Inverse prediction (calibration): the x at which a curve equals a reading, and its interval.

The interval is the set of x whose band contains the reading (Fieller's method, for any degree). It
extends from the root until the band excludes the reading, and includes any other part of the fitted
range where the band contains it. The standard error is that of the band divided by the slope.
The interval is contiguous, so it reaches a second branch only by containing a turning point.

A reading is an observed y, and a branch is a monotonic part of the curve. Here x is relative to
its series' anchor (see `chebyshev`). A weight rule gives the noise at each x, not at the reading.
"""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.model_terms import MAX_DEGREE
from polylsq._core.options import ALL_WEIGHT_RULES, Y_WEIGHT_RULES, Ranges
from polylsq._core.threads import map_tasks, split_range
from polylsq._kernels import roots as kernels
from polylsq._regression import inference
from polylsq._regression.fit_status import FitStatus
from polylsq._regression.inference import Band, ErrorBasis, EstimateStatus
from polylsq._regression.polynomial import calculus
from polylsq._regression.solving import Solution
from polylsq._regression.weight_rules import compute_rule_sigma
lazy from polylsq._regression.piecewise.inverse import PiecewiseCalibration

TASK_READINGS = 8192
# The priority of a root: in the fitted range, then before the next turning point, then any other.
_INSIDE, _SAME_BRANCH, _OTHER_BRANCH = range(3)


class InverseOptions(NamedTuple):
    band: str
    level: float
    x_range: Ranges
    format_root: Callable[[Fraction], str]  # formats a root for the MULTIPLE_ROOTS status


class Readings(NamedTuple):
    """Arrays with an item for each reading, or with one for all."""

    y: Floats
    group_indices: Array
    noise: Floats  # relative to the sigma at weight 1, before any weight rule

    def subset(self, rows: slice | Array) -> Readings:
        noise = self.noise[rows] if len(self.noise) > 1 else self.noise
        return Readings(self.y[rows], self.group_indices[rows], noise)


def invert_curves(solution: Solution, readings: Readings, options: InverseOptions) -> Band:
    """Return the root and interval of each reading, relative to the anchor of its series."""
    calibration_type = PiecewiseCalibration if solution.model.pieces else Calibration
    reading_count, calibration = len(readings.y), calibration_type(solution, options)
    estimates = np.full((5, reading_count), np.nan)
    is_extrapolated, status = np.zeros(reading_count, bool), solution.status[readings.group_indices]
    root_texts = np.empty(reading_count, object)

    def run_task(rows: slice) -> None:
        selected = readings.subset(rows)
        with np.errstate(all="ignore"):
            x = calibration.find_roots(selected, status[rows], root_texts[rows])
            solved_rows = np.flatnonzero(~np.isnan(x))
            estimates[:, rows][:, solved_rows] = calibration.compute_estimates(
                selected.subset(solved_rows), x[solved_rows]
            )
        low, high = solution.x_offsets[selected.group_indices].T
        is_extrapolated[rows] = (x < low) | (x > high)
        lower, upper = estimates[2:4, rows]
        turning_x, series = calibration.turning_points, selected.group_indices
        spans_turning_point = (
            turning_x[series, calculus.search_rows(turning_x, series, lower)] < upper
        )
        spans_turning_point &= ~np.isnan(lower)
        status[rows][spans_turning_point] = EstimateStatus.SPANS_TURNING_POINT

    map_tasks(run_task, split_range(reading_count, TASK_READINGS), None)
    value, stderr, low, high, bias = estimates
    status[np.isinf(low) | np.isinf(high)] = EstimateStatus.UNBOUNDED
    if options.band == "prediction" and solution.noise.kind in Y_WEIGHT_RULES:
        has_no_weight = (readings.y <= 0) & ~np.isnan(value)
        status[has_no_weight] = EstimateStatus.NOT_POSITIVE
        estimates[1:4, has_no_weight] = np.nan
    has_bias = solution.model.bound is not None
    return Band(
        value, stderr, low, high, is_extrapolated, status, bias if has_bias else None, root_texts
    )


class Calibration:
    """The state that all readings share: each series' grid, and its curve and error there."""

    max_listed_roots = MAX_DEGREE

    def __init__(self, solution: Solution, options: InverseOptions) -> None:
        self.solution, self.options = solution, options
        self.anchors = solution.curves.anchor
        self.curves = curves = solution.curves.remove_anchor()
        self.noise_model = solution.noise_model.shift_anchors(self.anchors)
        self.slopes = curves.differentiate(1, solution.model.unit)
        errors = ErrorBasis.from_solution(solution, 0)
        self.errors = errors._replace(terms=errors.terms.remove_anchor())
        self.prediction_sigma = solution.prediction_sigma
        self.quantile_ratios = inference.compute_quantile_ratios(solution, options.level)
        self.ends, self.ranges = (
            solution.x_offsets,
            _subtract_anchors(options.x_range, self.anchors),
        )
        turning_x, grid = self._build_grid()
        self.grid = grid
        self.turning_points = np.hstack([turning_x, np.full((len(grid), 1), np.nan)])
        low, high = self.ends.T[..., None]
        self.branch_ends = (
            np.max(turning_x, axis=1, where=turning_x < low, initial=-np.inf),
            np.min(turning_x, axis=1, where=turning_x > high, initial=np.inf),
        )
        if solution.model.x_transform in ("sqrt", "reciprocal"):  # a branch also ends at 0
            start, stop = self.branch_ends
            self.branch_ends = (
                np.where(low[:, 0] >= 0, np.maximum(start, 0), start),
                np.where(high[:, 0] < 0, np.minimum(stop, 0), stop),
            )
        self.is_constant = self.slopes.is_zero
        self.grid_values = calculus.evaluate_per_series(curves, grid)
        group_indices = np.arange(len(grid)).repeat(grid.shape[1])
        self.grid_errors = self.errors.compute_stderr(Points(grid.ravel()), group_indices).reshape(
            grid.shape
        )
        with np.errstate(all="ignore"):
            noise = self.scale_noise(grid, np.arange(len(grid))[:, None], np.ones((1, 1)))
        self.grid_noise = np.broadcast_to(noise, grid.shape)
        self.grid_ranks = self._rank_roots(grid.ravel(), group_indices).reshape(grid.shape)
        self.is_searched = self.grid_ranks == _INSIDE

    @functools.cached_property
    def quantiles(self) -> Floats:
        """They import SciPy, which a back-calculation does not need."""
        options = self.options
        return inference.compute_band_quantiles(self.solution, 0, options.band, options.level)

    def _build_grid(self) -> tuple[Floats, Floats]:
        """Return the turning points and the grid."""
        turning_x = calculus.find_turning_points(self.curves)
        return turning_x, calculus.build_search_grid(
            self.curves, self.ends, turning_x, *self.ranges
        )

    def _find_crossings(self, readings: Readings) -> tuple[Array, Floats]:
        y, group_indices, _ = readings
        return calculus.find_crossings(self.curves, self.grid, self.grid_values, group_indices, y)

    def _select_points(self, readings: Readings, x: Floats) -> tuple[Array, ...]:
        """An index into the grid, for the points that can determine each reading's limits."""
        return (readings.group_indices if len(self.grid) != 1 else np.zeros(1, int),)

    def find_roots(self, readings: Readings, status: Array, root_texts: Array) -> Floats:
        """Return each reading's unique root, or NaN. Write the cause to `status`, `root_texts`."""
        y, group_indices, _ = readings
        level_indices, x = self._find_crossings(readings)
        ranks, best = self._rank_roots(x, group_indices[level_indices]), np.full(len(y), np.inf)
        np.fmin.at(best, level_indices, ranks)
        is_best = ranks == best[level_indices]
        level_indices, x = level_indices[is_best], x[is_best]
        counts, roots = np.bincount(level_indices, minlength=len(y)), np.full(len(y), np.nan)
        roots[level_indices] = np.where(counts[level_indices] == 1, x + 0.0, np.nan)
        if len(rootless := np.flatnonzero((counts == 0) & ~np.isnan(y))):
            rootless = rootless[status[rootless] == FitStatus.OK]
            is_flat = self.is_constant[group_indices[rootless]]
            status[rootless] = np.where(is_flat, EstimateStatus.FLAT, EstimateStatus.UNREACHED)
        for row in np.flatnonzero(counts > 1):
            anchor = Fraction(self.anchors[group_indices[row]])
            first = np.searchsorted(level_indices, row)
            listed = x[first:][: min(counts[row], self.max_listed_roots)]
            texts = [self.options.format_root(anchor + Fraction(root)) for root in listed]
            texts += [inference.MORE_ROOTS] * (len(listed) < int(counts[row]))
            status[row], root_texts[row] = EstimateStatus.MULTIPLE_ROOTS, tuple(texts)
        return roots

    def compute_estimates(self, readings: Readings, x: Floats) -> list[Floats]:
        """The value, standard error, interval limits and bias of readings that have a root."""
        _, group_indices, noise = readings
        slope = np.abs(self.slopes.evaluate(Points(x), group_indices))
        stderr = self.compute_stderr(x, group_indices, noise)
        low, high = self._find_limits(readings, x)
        bias = inference.compute_max_bias(
            self.solution,
            0,
            lambda term: term.remove_anchor().evaluate(Points(x), group_indices),
            lambda per_series: per_series[group_indices],
        )
        ends = (np.where(np.isnan(stderr), np.nan, end) for end in (low, high))

        def divide_by_slope(error: Floats | float) -> Floats:
            return np.where(error == 0, 0, error / slope)

        x_bias = divide_by_slope(np.nan if bias is None else bias)
        return [x, divide_by_slope(stderr), *ends, x_bias]

    def _find_limits(self, readings: Readings, x: Floats) -> Floats:
        """The lower and upper limits. They are refined together, as each step has a fixed cost."""
        points = self._select_points(readings, x)
        grid, series = self.grid[points], points[0].ravel()
        scaled_noise = readings.noise * self.quantile_ratios[readings.group_indices]
        if (scaled_noise == scaled_noise[:1]).all():  # one band then serves every reading
            scaled_noise = scaled_noise[:1]
        errors = self.grid_errors[points].T
        if self.options.band == "prediction":
            errors = np.hypot(errors, self.grid_noise[points].T * scaled_noise)
        half_widths = (errors * self.quantiles[series]).T
        tables = grid, self.grid_values[points], half_widths, self.is_searched[points]
        x, y, grid, values, half_widths, is_searched = (
            np.ascontiguousarray(array, float) for array in (x, readings.y, *tables)
        )
        brackets = np.empty((2, 2 * len(x)))
        kernels.bracket_limits(
            x, y, grid, values, half_widths, is_searched, brackets, grid.shape[1]
        )
        bounded = np.flatnonzero(~np.isnan(brackets[0]))
        outer, inner = brackets.take(bounded, axis=1)
        selected = readings.subset(np.tile(np.arange(len(x)), 2)[bounded])

        def compute_distance(at: Floats, indices: Array | slice = slice(None)) -> Floats:
            return self._compute_band_distance(selected.subset(indices), at)

        ends = compute_distance(outer), np.minimum(compute_distance(inner), 0)
        limits = np.repeat([-np.inf, np.inf], len(x))
        limits[bounded] = calculus.refine_roots(compute_distance, (outer, inner), ends, 1e-17)
        return limits.reshape(2, len(x))

    def _compute_band_distance(self, readings: Readings, x: Floats) -> Floats:
        """How far each reading lies outside the band at x."""
        y, group_indices, noise = readings
        stderr = self.compute_stderr(x, group_indices, noise * self.quantile_ratios[group_indices])
        distance = np.abs(calculus.subtract_curves(self.curves, x, group_indices, y))
        return np.asarray(distance - stderr * self.quantiles[group_indices])

    def compute_stderr(self, x: Floats, group_indices: Array, noise: Floats) -> Floats:
        """The standard error of the curve, and for a prediction band of the readings too."""
        stderr = self.errors.compute_stderr(Points(x), group_indices)
        if self.options.band != "prediction":
            return stderr
        return np.asarray(np.hypot(stderr, self.scale_noise(x, group_indices, noise)))

    def scale_noise(self, x: Floats, group_indices: Array, noise: Floats) -> Floats:
        """The standard deviation that readings add to the band at x."""
        if self.options.band != "prediction":
            return np.zeros(1)
        if self.noise_model.adjusts_errors:
            points = Points(x.ravel()), np.broadcast_to(group_indices, x.shape).ravel()
            noise = noise * np.reshape(self.noise_model.compute_noise_ratios(*points), x.shape)
        if (kind := self.solution.noise.kind) in ALL_WEIGHT_RULES:
            curve = x  # only a rule of y reads it
            if kind in Y_WEIGHT_RULES:
                series = np.broadcast_to(group_indices, x.shape).ravel()
                curve = self.curves.evaluate(Points(x.ravel()), series).reshape(x.shape)
            absolute_x = x + self.anchors[group_indices]
            noise = noise * compute_rule_sigma(self.solution, absolute_x, curve, group_indices)
        return np.asarray(noise * self.prediction_sigma[group_indices])

    def _rank_roots(self, x: Floats, group_indices: Array) -> Floats:
        """The priority of each x as a root; NaN if it is not eligible."""
        nearest = np.clip(x, *self.ends[group_indices].T)
        low, high = (ends[group_indices] for ends in self.branch_ends)
        is_same_branch = (low <= x) & (x <= high)
        other_branch_rank = _OTHER_BRANCH if self.ranges else np.nan
        ranks = np.where(
            x == nearest, _INSIDE, np.where(is_same_branch, _SAME_BRANCH, other_branch_rank)
        )
        bounds = (ends[group_indices].T for ends in self.ranges)
        is_in_range = [(start <= x) & (x <= stop) for start, stop in bounds]
        return np.where(np.any(is_in_range, axis=0), ranks, np.nan) if is_in_range else ranks


def _subtract_anchors(ranges: Ranges, anchors: Floats) -> list[Floats]:
    """For each range, a row per series with its two ends minus the anchor."""
    if not ranges:
        return []
    distinct, indices = np.unique(np.nan_to_num(anchors), return_inverse=True)
    return [
        np.array([[end - Fraction(anchor) for end in ends] for anchor in distinct], float)[indices]
        for ends in ranges
    ]
