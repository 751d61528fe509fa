"""Tests a track for lag bias, from its states alone.

The residual of an accepted measurement from its own state is its innovation times 1 - gain, so it
stays bounded at the start and after a gap. Without lag, the residuals are uncorrelated, or
negatively correlated if the tracker forgets. With lag, they share a slowly varying mean.

For each run and axis, the products of adjacent block means estimate the square of that mean. Their
sum over the root of their sum of squares has at most about a normal tail, whatever the noise's
distribution and variance. Long blocks detect a bias that is far smaller than the noise.
"""

import math

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.sequences import Length, Runs, States, TrackerStatus, reduce_runs
from polylsq._regression.distributions import compute_normal_tails

_BLOCK_RATIO, _SCALE_COUNT = 8, 3  # blocks of 1, 8 and 64 measurements
_FALSE_DISCOVERY_RATE = 0.003
_MIN_SCORE = 2.5  # no lower score is significant at that rate
# A bias matters if its square exceeds that of `stderr`, or this fraction of the residuals'.
_MIN_BIAS_FRACTION = 0.25
_RELATIVE_ROUNDING = 2.0**-44


def detect_lag(runs: Runs, states: States, horizon: Length) -> Array:
    """Return a mask of runs by axes. The states are for `horizon` steps of x after their rows."""
    shape = len(runs.bounds) - 1, runs.y.shape[1]
    p_values = np.ones(shape)
    with np.errstate(all="ignore"):
        for axis in range(shape[1]):
            p_values[:, axis] = _test_axis(runs, states, axis, float(horizon / runs.unit))
    # The Benjamini-Hochberg procedure, so that many groups do not cause a false alarm.
    ordered = np.sort(p_values, axis=None)
    limits = _FALSE_DISCOVERY_RATE * np.arange(1, ordered.size + 1) / max(ordered.size, 1)
    return np.asarray(p_values <= ordered[ordered <= limits].max(initial=-1))


def _test_axis(runs: Runs, states: States, axis: int, horizon: float) -> Floats:
    """The p-value of each run, or 1 if its bias is negligible. `horizon` is in units of x."""
    value = states.value[:, axis]
    taylor = [(-horizon) ** k / math.factorial(k) for k in range(value.shape[1] if horizon else 1)]
    residuals = runs.y[:, axis] - (value @ taylor if horizon else value[:, 0])
    sqrt_weight = None if runs.w is None else np.sqrt(runs.w[:, min(axis, runs.w.shape[1] - 1)])
    if sqrt_weight is not None:
        residuals *= np.where(sqrt_weight > 0, sqrt_weight, np.nan)
    is_used = (states.status == TrackerStatus.ACCEPTED) & np.isfinite(residuals)
    bounds = _select_bounds(runs.bounds, is_used)
    residuals, counts = residuals[is_used], np.diff(bounds)
    scale = reduce_runs(np.maximum, abs(residuals), bounds)
    residuals /= np.repeat(scale, counts)  # so that fourth powers stay within float64's range
    scores, squared_bias = _compute_scores(residuals, bounds)
    p_values = np.ones(len(counts))
    if not (is_significant := scores > _MIN_SCORE).any():
        return p_values

    def compute_mean_square(values: Floats) -> Floats:
        values = (values if sqrt_weight is None else values * sqrt_weight)[is_used]
        values /= np.repeat(scale, counts)
        return reduce_runs(np.add, np.fmax(values * values, 0), bounds) / counts

    variance = reduce_runs(np.add, residuals * residuals, bounds) / counts
    is_large = squared_bias > _MIN_BIAS_FRACTION * variance
    if (is_significant & ~is_large).any():
        is_large |= squared_bias > compute_mean_square(states.stderr[:, axis, 0])
    # The rounding errors of a slowly varying value are autocorrelated too.
    resolution = _estimate_resolution(runs.y[:, axis], runs.bounds)
    if horizon:
        magnitude = (abs(value) @ np.abs(taylor))[is_used]
        resolution += _RELATIVE_ROUNDING * reduce_runs(np.maximum, magnitude, bounds)
    if sqrt_weight is not None:
        resolution *= reduce_runs(np.add, sqrt_weight[is_used], bounds) / counts
    is_significant &= is_large & (np.sqrt(variance) * scale > resolution / 2)
    best_scores = np.where(is_significant, scores, 0).max(0)
    return np.minimum(_SCALE_COUNT * compute_normal_tails(best_scores) / 2, p_values)


def _compute_scores(residuals: Floats, bounds: Array) -> tuple[Floats, Floats]:
    """The test statistic and the estimate of the squared bias, as block lengths by runs."""
    scores, squared_bias = np.empty((2, _SCALE_COUNT, len(bounds) - 1))
    sums = residuals
    for index in range(_SCALE_COUNT):
        if index:
            sums, bounds = _sum_blocks(sums, bounds)
        products = np.empty_like(sums)
        np.multiply(sums[1:], sums[:-1], out=products[1:])
        products[bounds[bounds < len(sums)]] = 0
        total = reduce_runs(np.add, products, bounds)
        products *= products
        scores[index] = total / np.sqrt(reduce_runs(np.add, products, bounds))
        squared_bias[index] = total / np.diff(bounds) / _BLOCK_RATIO ** (2 * index)
    return scores, squared_bias


def _sum_blocks(values: Floats, bounds: Array) -> tuple[Floats, Array]:
    """The sums of consecutive blocks within each run, and the bounds of the runs among them."""
    counts = -(-np.diff(bounds) // _BLOCK_RATIO)
    block_bounds = np.append(0, counts.cumsum())
    offsets = np.repeat(bounds[:-1] - _BLOCK_RATIO * block_bounds[:-1], counts)
    return np.add.reduceat(values, offsets + _BLOCK_RATIO * np.arange(len(offsets))), block_bounds


def _estimate_resolution(y: Floats, bounds: Array) -> Floats:
    """An upper bound on each run's quantisation step: its smallest nonzero second difference."""
    is_present = ~np.isnan(y)
    y, bounds = y[is_present], _select_bounds(bounds, is_present)
    rounding = _RELATIVE_ROUNDING * reduce_runs(np.maximum, abs(y), bounds)
    differences = np.zeros_like(y)
    differences[2:] = abs(np.diff(y, 2))
    starts = np.append(bounds, bounds + 1)
    differences[starts[starts < len(y)]] = 0
    differences[differences <= np.repeat(rounding, np.diff(bounds))] = np.inf
    steps = reduce_runs(np.minimum, differences, bounds)
    return np.where(np.isfinite(steps), steps, 0) + rounding


def _select_bounds(bounds: Array, is_selected: Array) -> Array:
    """The bounds of the runs among the selected rows."""
    return np.asarray(bounds - np.searchsorted(np.flatnonzero(~is_selected), bounds))
