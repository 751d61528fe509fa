"""Finds where a gated track coasts on its prediction, through consecutive rejected samples."""

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.sequences import Runs, States, TrackerStatus

_MIN_RANGES, _MIN_SIGMAS = 2.0, 10.0  # of the error of a diverged track
_MAX_LOOKBACK = 64  # in rows; keeps the cost linear


def count_rejections(status: Array, bounds: Array) -> Array:
    """Return the number of consecutive outliers that ends at each row, ignoring missing rows."""
    is_outlier = status == TrackerStatus.OUTLIER
    totals = is_outlier.cumsum()
    is_reset = ~is_outlier & (status != TrackerStatus.MISSING)
    is_reset[bounds[bounds < len(status)]] = True
    offsets = np.maximum.accumulate(np.where(is_reset, totals - is_outlier, 0))
    return np.asarray((totals - offsets) * is_outlier)


def find_diverged_rows(runs: Runs, states: States, sigma: Floats) -> Array:
    """Return a mask, as rows by axes, of the rejected samples from which the track has diverged.

    There its error far exceeds both the noise and the range of the samples since the last accepted
    one. At a spike or a step, the error only equals that range.
    """
    counts = count_rejections(states.status, runs.bounds)
    y = np.where(runs.find_measurements(), runs.y, np.nan)
    rows = np.flatnonzero(states.status != TrackerStatus.MISSING)
    low, high = y.copy(), y.copy()
    indices = np.flatnonzero(counts[rows])
    for count in range(1, min(counts.max(initial=0), _MAX_LOOKBACK) + 1):
        current, previous = rows[indices], rows[np.maximum(indices - count, 0)]
        low[current] = np.fmin(low[current], y[previous])
        high[current] = np.fmax(high[current], y[previous])
        indices = indices[counts[current] > count]
    with np.errstate(all="ignore"):
        noise = np.repeat(sigma, np.diff(runs.bounds), 0) / np.sqrt(1 if runs.w is None else runs.w)
        limits = np.maximum(_MIN_RANGES * (high - low), _MIN_SIGMAS * noise)
        return np.asarray((counts > 1)[:, None] & (abs(states.value[..., 0] - y) > limits))
