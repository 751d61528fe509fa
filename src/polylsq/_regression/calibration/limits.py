"""The critical value, detection limit and quantification limit of a calibration curve f.

Let h(x, p) be the half-width of the prediction band that leaves the probability p in each tail, and
d = ±1 the direction of the curve. Each limit is the lowest x > 0 that satisfies its equation:

    critical value c      |f(c) - f(0)| = h(0, alpha), which also determines d
    detection limit       d·(f(x) - f(0)) - h(x, beta) = h(0, alpha)
    quantification limit  d·f'(x)·x = k·h(x, alpha / 2)

The last two are on the branch of c, and at least c. With a transform of y, f and h are on its
scale. Here x is relative to its series' anchor, as in `polynomial.inverse`.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.threads import split_range
from polylsq._core.transforms import TRANSFORMS, restore_values
from polylsq._regression import inference
from polylsq._regression.calibration.branches import create_calibration, find_branches
from polylsq._regression.polynomial import calculus
from polylsq._regression.solving import Solution

LIMIT_NAMES = ("critical_value", "detection_limit", "quantification_limit")
_EXTRA_POINTS = 32  # between 0 and the highest standard, as an equation can have several roots
_CHUNK_SERIES = 4096

Excess = Callable[[Floats, Array], Floats]  # of x and its series; it is negative below the limit


class LimitOptions(NamedTuple):
    alpha: float
    beta: float
    k: float
    replicates: int


class LimitStatus(enum.StrEnum):
    """The public status of a fitted series. The first that applies, and also ABOVE_RANGE."""

    NO_DEGREES_OF_FREEDOM = "no degrees of freedom"
    NO_BLANK_VARIANCE = "no variance for a blank"
    NO_POSITIVE_X = "no positive x"
    FLAT = "flat curve"
    TURNING_POINT = "turning point below the calibrated range"
    NO_CRITICAL_VALUE = "no critical value"
    NO_LIMITS = "no detection or quantification limit"
    NO_DETECTION_LIMIT = "no detection limit"
    NO_QUANTIFICATION_LIMIT = "no quantification limit"
    ABOVE_RANGE = "above the calibrated range"


def compute_limits(
    solution: Solution, options: LimitOptions, sigma: Array | None
) -> tuple[Floats, Array]:
    """Return a row for each of `LIMIT_NAMES` in the caller's x, and each series' status text.

    `sigma` is the known noise in the caller's y, if a transform of y has to convert it.
    """
    limits = np.full((len(LIMIT_NAMES), solution.series_count), np.nan)
    status, fitted = solution.status_texts.copy(), np.flatnonzero(solution.is_fitted)
    with np.errstate(all="ignore"):
        for span in split_range(len(fitted), _CHUNK_SERIES):
            for part, chunk in solution.iterate_subset_chunks(fitted[span]):
                series = fitted[span][part]
                limits[:, series], status[series] = _LimitSolver(chunk, options, sigma).solve()
    return limits, status


class _LimitSolver:
    def __init__(self, solution: Solution, options: LimitOptions, sigma: Array | None) -> None:
        self.solution, self.options, self.sigma = solution, options, sigma
        self.calibration = calibration = create_calibration(solution)
        self.series, self.zeros = np.arange(solution.series_count), -calibration.anchors
        self.blanks = calibration.curves.evaluate(Points(self.zeros), self.series)
        extra = np.linspace(self.zeros, calibration.ends[:, 1], _EXTRA_POINTS, axis=1)
        self.grid = np.sort(np.hstack([calibration.grid, extra]), axis=1)

    def solve(self) -> tuple[Floats, Array]:
        calibration, series, zeros = self.calibration, self.series, self.zeros
        (alpha, beta, k, _), (low, high) = self.options, calibration.ends.T
        thresholds = self._create_half_width(alpha)(zeros, series)
        critical = self._find_first_root(
            lambda x, rows: np.abs(self._compute_net_signal(x, rows)) - thresholds[rows],
            zeros,
            calibration.branch_ends[1],
        )
        # Two floats up, so that a critical value at a jump is on the piece that follows it.
        past_critical = np.nextafter(np.nextafter(critical, np.inf), np.inf)
        directions = np.sign(self._compute_net_signal(past_critical, series))
        stops = find_branches(calibration, series, past_critical)[1]
        slopes = calibration.curves.differentiate(1, 1)
        beta_width, two_sided_width = map(self._create_half_width, (beta, alpha / 2))

        def compute_detection_excess(x: Floats, rows: Array) -> Floats:
            signal = directions[rows] * self._compute_net_signal(x, rows)
            return np.asarray(signal - beta_width(x, rows) - thresholds[rows])

        def compute_quantification_excess(x: Floats, rows: Array) -> Floats:
            amount = self._convert_to_caller_x(x, rows)
            if name := self.solution.model.x_transform:  # the chain rule
                amount = amount * TRANSFORMS[name].differentiate(amount)
            signal = directions[rows] * slopes.evaluate(Points(x), rows) * amount
            return np.asarray(signal - k * two_sided_width(x, rows))

        detection, quantification = (
            self._find_first_root(excess, critical, stops)
            for excess in (compute_detection_excess, compute_quantification_excess)
        )
        limits = np.array([critical, detection, quantification])
        blank_sigma = calibration.scale_noise(zeros, series, self._convert_sigma(zeros, series))
        failures = {
            LimitStatus.NO_DEGREES_OF_FREEDOM: np.isnan(thresholds),
            LimitStatus.NO_BLANK_VARIANCE: (blank_sigma == 0) | np.isinf(blank_sigma),
            LimitStatus.NO_POSITIVE_X: high <= zeros,
            LimitStatus.FLAT: calibration.is_constant & np.isnan(critical),
            LimitStatus.TURNING_POINT: stops < low,
            LimitStatus.NO_CRITICAL_VALUE: np.isnan(critical),
        }
        limits[:, np.any(list(failures.values()), axis=0)] = np.nan
        conditions = failures | {
            LimitStatus.NO_LIMITS: np.isnan(detection) & np.isnan(quantification),
            LimitStatus.NO_DETECTION_LIMIT: np.isnan(detection),
            LimitStatus.NO_QUANTIFICATION_LIMIT: np.isnan(quantification),
        }
        texts = list(map(str, conditions))
        status = np.select(list(conditions.values()), texts, "ok").astype(object)
        for index in np.flatnonzero((limits > high).any(axis=0)):
            prefix = "" if status[index] == "ok" else f"{status[index]}; "
            status[index] = prefix + LimitStatus.ABOVE_RANGE.value
        return self._convert_to_caller_x(limits, series), status

    def _convert_to_caller_x(self, x: Floats, rows: Array) -> Floats:
        return restore_values(self.solution.model.x_transform, x - self.zeros[rows])

    def _convert_sigma(self, x: Floats, rows: Array) -> Floats:
        """The known `sigma` on the transformed scale of y; otherwise 1."""
        if self.sigma is None or not (name := self.solution.model.y_transform):
            return np.ones(len(x))
        y = restore_values(name, self.calibration.curves.evaluate(Points(x), rows))
        return np.asarray(self.sigma * np.abs(TRANSFORMS[name].differentiate(y)))

    def _compute_net_signal(self, x: Floats, rows: Array) -> Floats:
        return -calculus.subtract_curves(self.calibration.curves, x, rows, self.blanks[rows])

    def _create_half_width(self, tail: float) -> Callable[[Floats, Array], Floats]:
        """Return h(x, tail), for the mean of `replicates` new observations."""
        level = 1 - 2 * tail
        quantiles = inference.compute_band_quantiles(self.solution, 0, "prediction", level)
        # At tail = 0.5 every quantile is 0, and their ratio is undefined.
        ratios = np.nan_to_num(inference.compute_quantile_ratios(self.solution, level), nan=1)
        noise = ratios / np.sqrt(self.options.replicates)

        def compute_half_width(x: Floats, rows: Array) -> Floats:
            row_noise = noise[rows] * self._convert_sigma(x, rows)
            return np.asarray(quantiles[rows] * self.calibration.compute_stderr(x, rows, row_noise))

        return compute_half_width

    def _find_first_root(self, compute_excess: Excess, starts: Floats, stops: Floats) -> Floats:
        """The lowest x of each series in [start, stop) where the excess is at least 0, or NaN."""
        grid = np.hstack([starts[:, None], self.grid])
        grid = np.clip(grid, starts[:, None], np.nextafter(stops, -np.inf)[:, None])
        rows = self.series.repeat(grid.shape[1])
        excess = compute_excess(grid.ravel(), rows).reshape(grid.shape)
        is_reached = (excess >= 0) & (starts < stops)[:, None]
        roots, first = np.where(is_reached[:, 0], starts, np.nan), is_reached.argmax(axis=1)
        rows = np.flatnonzero(first > 0)
        below, above = (rows, first[rows] - 1), (rows, first[rows])
        roots[rows] = calculus.refine_roots(
            lambda x, indices: compute_excess(x, rows[indices]),
            (grid[below], grid[above]),
            (excess[below], excess[above]),
        )
        return roots
