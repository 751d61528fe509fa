"""Restricted maximum likelihood (REML) for the process noise and the measurement noise.

With innovations e of variance sigma²·F, the deviance (-2 log likelihood) is, up to a constant,

    sum(log F) + dof·log(sigma²) + sum(e²/F) / sigma²

where dof is the measurement count minus the term count. e and F depend only on the ratio of the
process noise to sigma², and an unknown sigma² is sum(e²/F) / dof. The search is over the logarithm
of that ratio. A grid covers the range from a global polynomial to interpolation, and each local
minimum that could be the lowest is refined. One pass of the filter evaluates LANES ratios.
"""

import math
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.sequences import Runs, Settings
from polylsq._kernels.jit import LANES
from polylsq._kernels.kalman import fields
from polylsq._regression.duplicates import mask_duplicates
from polylsq._tracking.series import Series, Tiles, collect_series, enumerate_parts, run_filters

_GRID_SIZE = 2 * LANES - 1  # of one section of a grid; the remaining lane has the ratio 0
_LONG_SERIES = 2**16  # nodes, above which the grid is three times coarser
_LOG_MARGIN = math.log(1e3)  # at the grid's ends, the fit is within 1/1000 of its limit
_MAX_LOG_RATIO = 400.0  # keeps the filter's pivots within the range of float64
_MIN_VARIANCE = 2.0**-200  # of scaled y; below any rounding error, so it applies to exact data
_MIN_KNOWN_VARIANCE = 2.0**-500  # a smaller one can need a log ratio above the maximum
_MIN_IMPROVEMENT = 1e-6  # in deviance; a flat likelihood selects the ratio 0
_BRACKET = np.linspace(0, 1, 2 * LANES + 2)  # its ends are known, and the rest takes two passes
_MAX_SPACING = 1.0  # of the log ratios between which a minimum is interpolated
_STENCIL = np.linspace(-1, 1, 9)
_TO_COEFFICIENTS = np.linalg.inv(np.vander(_STENCIL, increasing=True))


class Noise(NamedTuple):
    """Runs by columns, in the caller's units. The ratio is defined even if sigma is 0 or NaN."""

    sigma: Floats
    log_ratio: Floats

    @classmethod
    def from_settings(cls, settings: Settings) -> Noise:
        sigma, density = np.asarray(settings.sigma), np.asarray(settings.process_noise)
        with np.errstate(divide="ignore", invalid="ignore"):
            return cls(sigma, np.where(density > 0, np.log(density) - 2 * np.log(sigma), -np.inf))

    def to_settings(self) -> Settings:
        with np.errstate(divide="ignore", over="ignore"):
            return Settings(None, self.sigma, np.exp(self.log_ratio + 2 * np.log(self.sigma)))


def maximize_likelihood(
    runs: Runs, degree: int, threads: int | None, *, is_polynomial: bool = False
) -> Noise:
    """Estimate each series' noise ratio, and its sigma unless that is known.

    Too little data gives a NaN sigma. With `is_polynomial` the ratio is fixed at 0.
    """
    runs = runs if is_polynomial else mask_duplicates(runs)  # a polynomial cannot interpolate
    series = collect_series(runs, degree, threads, keeps_empty=False)
    known_sigma = (runs.noise.sigma or 1.0) if runs.noise.is_known else None
    with np.errstate(all="ignore"):  # a series with too little data gives NaN
        likelihood = _Likelihood(series, known_sigma, threads)
        if is_polynomial:
            log_ratios = np.full((len(series.lengths), LANES), -np.inf)
            variances = likelihood.evaluate(np.arange(len(log_ratios)), log_ratios)[1]
            log_ratio, variance = log_ratios[:, 0], variances[:, 0]
        else:
            log_ratio, variance = _search_ratios(likelihood)
        if likelihood.known_variance is not None:
            log_ratio[likelihood.known_variance < _MIN_KNOWN_VARIANCE] = np.nan
        sigma = np.sqrt(np.where(variance > _MIN_VARIANCE, variance, variance * 0))
    sigma = np.full_like(sigma, known_sigma) if known_sigma else sigma / likelihood.sigma_scale
    shape = len(runs.bounds) - 1, runs.y.shape[1]
    return Noise(sigma.reshape(shape), (log_ratio - series.log_ratio_scale).reshape(shape))


class _Likelihood:
    """The deviance of each series, in its scaled units."""

    def __init__(self, series: Series, known_sigma: float | None, threads: int | None) -> None:
        self.series, self.threads, summary = series, threads, series.summary
        is_solvable = summary[fields.DISTINCT_COUNT] >= series.term_count
        self.dof = (summary[fields.MEASUREMENT_COUNT] - series.term_count) * is_solvable
        self.sigma_scale = np.where(is_solvable, series.sigma_scale, np.inf)
        self.known_variance = None if known_sigma is None else (known_sigma * self.sigma_scale) ** 2

    def evaluate(self, indices: Array, log_ratios: Floats) -> tuple[Floats, Floats]:
        """Return the deviance and the estimate of sigma² at `log_ratios`, a row for each series."""
        ratios = np.exp(log_ratios)
        cursors = np.repeat(self.series.create_cursors(indices), ratios.shape[1], axis=0)
        sums = run_filters(self.series, Tiles(cursors, ratios.reshape(-1, LANES)), self.threads)
        ssr, log_determinant = (array.reshape(ratios.shape) for array in sums)
        ssr = ssr + self.series.summary[fields.PURE_ERROR, indices, None]
        dof = self.dof[indices, None]
        variance = np.where(dof > 0, ssr / dof, np.nan)
        if self.known_variance is None:
            misfit = dof * np.log(variance + _MIN_VARIANCE)
        else:
            misfit = ssr / self.known_variance[indices, None]
        return np.fmin(log_determinant + misfit, np.inf), variance

    def find_range(self) -> tuple[Floats, Floats]:
        """Return the log ratios below which the fit is a polynomial, and above which it is exact.

        The smoother passes frequencies below (ratio·weight density)^(1 / (2·term count)).
        """
        summary, term_count = self.series.summary, self.series.term_count
        power, distinct_count = 2 * term_count - 1, summary[fields.DISTINCT_COUNT]
        log_weight = np.log(summary[fields.TOTAL_WEIGHT])
        low = (power + 1) * math.log(math.pi * (term_count + 1) / 2) - _LOG_MARGIN
        low = low - power * np.log(summary[fields.SPAN]) - log_weight
        log_weight = np.log(summary[fields.MIN_WEIGHT])
        high = (power + 1) * math.log(math.pi) + _LOG_MARGIN
        high = high - power * np.log(summary[fields.MIN_SPAN] / term_count) - log_weight
        # If sigma is known or ties determine it, the ratio grows with the signal without limit.
        variance = self.known_variance
        if variance is None:
            pure_error = summary[fields.PURE_ERROR]
            tie_dof = summary[fields.MEASUREMENT_COUNT] - distinct_count
            variance = np.where(pure_error > 0, pure_error / tie_dof, np.inf)
        signal = summary[fields.Y_RANGE] ** 2 / variance
        high += np.fmax(np.log(signal) + log_weight - _LOG_MARGIN, 0)
        high, is_used = np.minimum(high, _MAX_LOG_RATIO), distinct_count > term_count
        return np.where(is_used, low, np.inf), np.where(is_used, high, -np.inf)


def _build_grid(likelihood: _Likelihood) -> tuple[Array, Floats]:
    """Return the series and the log ratios of each section. Adjacent sections share two points.

    A step of the term count in the log ratio changes the bandwidth by a factor of exp(1/2).
    """
    low, high = likelihood.find_range()
    width, stride = np.where(low < high, high - low, 0), _GRID_SIZE - 2
    is_long = likelihood.series.lengths > _LONG_SERIES
    max_step = max(likelihood.series.term_count, 2) * np.where(is_long, 3, 1)
    counts = np.ceil((width / max_step - 1) / stride).clip(1, _MAX_LOG_RATIO).astype(np.int64)
    indices = np.repeat(np.arange(len(low)), counts)
    positions = enumerate_parts(counts)[:, None] * stride + np.arange(_GRID_SIZE)
    start, step = np.where(low < high, low, -np.inf), width / (counts * stride + 1)
    grid = start[indices, None] + step[indices, None] * positions
    return indices, np.column_stack([np.full(len(indices), -np.inf), grid])


def _search_ratios(likelihood: _Likelihood) -> tuple[Floats, Floats]:
    """Return each series' log ratio of least deviance, and the estimate of sigma² there."""
    best = np.full((3, len(likelihood.dof)), np.inf)  # log ratio, deviance, log variance

    def keep_lowest(indices: Array, points: Floats) -> None:
        np.fmin.at(best[1], indices, points[1])
        is_best = points[1] == best[1, indices]
        best[:, indices[is_best]] = points[:, is_best]

    indices, grid = _build_grid(likelihood)
    deviance, variance = likelihood.evaluate(indices, grid)
    deviance[:, 0] -= _MIN_IMPROVEMENT
    points = np.stack([grid, deviance, np.log(variance)])
    keep_lowest(indices, points[:, np.arange(len(indices)), deviance.argmin(1)])

    # A convex function cannot fall below a grid point by more than it rises to a neighbour.
    left, centre, right = deviance[:, 1:-2], deviance[:, 2:-1], deviance[:, 3:]
    lower_bound = 2 * centre - np.maximum(left, right)
    is_candidate = (centre < left) & (centre <= right) & (lower_bound < best[1, indices, None])
    rows, columns = np.nonzero(is_candidate)
    indices, brackets = indices[rows], points[:, rows[:, None], columns[:, None] + np.array([1, 3])]
    while len(indices):
        points = np.empty((3, len(indices), len(_BRACKET)))
        points[..., [0, -1]], width = brackets, brackets[0, :, 1] - brackets[0, :, 0]
        points[0] = brackets[0, :, :1] + np.outer(width, _BRACKET)
        points[1, :, 1:-1], variance = likelihood.evaluate(indices, points[0, :, 1:-1])
        points[2, :, 1:-1] = np.log(variance)
        lowest = points[1, :, 1:-1].argmin(1) + 1
        is_final = width * _BRACKET[1] <= _MAX_SPACING
        if is_final.any():
            keep_lowest(
                indices[is_final], _interpolate_minima(points[:, is_final], lowest[is_final])
            )
        rows = np.flatnonzero(~is_final)
        indices = indices[rows]
        brackets = points[:, rows[:, None], lowest[rows, None] + np.array([-1, 1])]
    return best[0], np.exp(best[2])


def _interpolate_minima(points: Floats, lowest: Array) -> Floats:
    """Return the three quantities of `points` at the least deviance, near the index `lowest`."""
    rows, size = np.arange(len(lowest))[:, None], len(_STENCIL)
    first = np.clip(lowest - size // 2, 0, len(_BRACKET) - size)
    origin, lowest = points[:, rows[:, 0], lowest], lowest - first
    points = points[:, rows, first[:, None] + np.arange(size)]
    # Unlike a matrix product, this sum rounds the same for any number of rows.
    coefficients = ((points - origin[..., None])[..., None, :] * _TO_COEFFICIENTS).sum(-1)
    orders = np.arange(size)
    slope = coefficients[1, :, 1:] * orders[1:]
    curvature = slope[:, 1:] * orders[1:-1]
    position, low, high = _STENCIL[lowest], _STENCIL[lowest - 1], _STENCIL[lowest + 1]
    for _ in range(4):  # Newton's method
        powers = position[:, None] ** orders
        step = (slope * powers[:, :-1]).sum(1) / abs((curvature * powers[:, :-2]).sum(1))
        position = np.fmin(np.fmax(position - step, low), high)
    minima: Floats = origin + (coefficients * position[:, None] ** orders).sum(-1)
    return minima
