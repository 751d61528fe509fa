"""Finds likely outliers by running medians, before any noise level is known.

A row's deviation is its distance from a running median, after the running median of the slope has
been integrated and subtracted. That preserves steps and corners, and a steep slope hides no spike.
A long window resists bursts, and a short one follows sharp curves. A peak also deviates from the
long median, but gradually, whereas a burst starts with a jump.
"""

from itertools import pairwise

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.sequences import Runs, Window
from polylsq._regression.ordering import WindowBounds, find_ties
from polylsq._regression.reweighting import (
    compute_column_medians,
    compute_running_medians,
    estimate_quantization_steps,
)

_SHORT_ROWS, _LONG_ROWS = 7, 31  # a burst of over half the long window counts as a level shift
# Between adjacent rows, as a fraction of the peak's height. The median of an even count can make a
# jump exactly 1/2, where rounding would decide the comparison.
_MAX_PEAK_JUMP = 0.499
_MIN_PEAK_ROWS = 4  # two nearby spikes can imitate a shorter peak at the end of a series
_FLANK_STEPS = 3  # on each side of a sharp peak
_MIN_FLANK_STEP, _MAX_FLANK_GROWTH = 2.0, 3.0  # in noise levels; relative to the next step outward
_MEDIAN_TO_SIGMA = 1.4826
_RELATIVE_ROUNDING = 2.0**-44


def stack_measurements(runs: Runs) -> tuple[Runs, Array]:
    """One column with a run for each series, and each row's flat index in `runs.y.T`.

    Missing rows are omitted, so they affect no median. Ties get an order that is independent of
    the input order, and scrambled so that adjacent rows are independent.
    """
    row_count, column_count = runs.y.shape
    cells = np.flatnonzero(runs.find_measurements().T)
    starts = np.arange(column_count)[:, None] * row_count + runs.bounds[:-1]
    bounds = np.append(np.searchsorted(cells, starts.ravel()), len(cells))

    def select_cells(cells: Array) -> Runs:
        columns, rows = np.divmod(cells, row_count)
        y = runs.y[rows, columns, None]
        w = None if runs.w is None else np.broadcast_to(runs.w, runs.y.shape)[rows, columns, None]
        return Runs(runs.x[rows], y, w, bounds, runs.noise, runs.unit)

    if ties := find_ties(stacked := select_cells(cells)):
        w = stacked.y if stacked.w is None else stacked.w
        cells = cells[np.lexsort((w[:, 0], stacked.y[:, 0], ties.indices))]
        offsets = np.arange(len(cells)) - np.repeat(bounds[:-1], np.diff(bounds))
        keys = np.random.default_rng(0).random(offsets.max() + 1)[offsets]
        stacked = select_cells(cells := cells[np.lexsort((keys, ties.indices))])
    return stacked, cells


class Screening:
    """The `deviations` of stacked measurements and their `scale`, at weight 1.

    `max_scores` bounds how far each row can be from the signal, given the rows around it.
    """

    def __init__(self, runs: Runs, threads: int | None) -> None:
        self._runs, self._threads, y = runs, threads, runs.y[:, 0]
        untied = runs._replace(is_strictly_ascending=True)  # a window may split a tie
        short, self._long, self._whole = (
            WindowBounds(untied, Window(rows)) for rows in (_SHORT_ROWS, _LONG_ROWS, len(y))
        )
        self._is_first = np.zeros(len(y), bool)
        self._is_first[runs.bounds[runs.bounds < len(y)]] = True
        sqrt_weight = 1.0 if runs.w is None else np.sqrt(runs.w[:, 0])
        # In quantised or noise-free data, a median deviation can be 0.
        rounding = _RELATIVE_ROUNDING * self._compute_medians(abs(y), self._long)
        self._min_scale = (estimate_quantization_steps(y, runs.bounds) / 2 + rounding) * sqrt_weight
        from_long, from_short = map(self._compute_deviations, (self._long, short))
        excursions, deviations = from_long - from_short, abs(from_long) * sqrt_weight
        self.scale = self.estimate_scale(deviations)
        noise = _MEDIAN_TO_SIGMA * self._compute_medians(deviations, self._whole) / sqrt_weight
        deviations[self._find_peaks(excursions, noise)] = 0
        from_short = abs(from_short) * sqrt_weight
        self.deviations = np.maximum(deviations, from_short)
        # On a sharp curve, a spike can move the median onto itself and away from its neighbours.
        previous = np.where(self._is_first, 0, np.roll(from_short, 1))
        following = np.roll(np.where(self._is_first, 0, from_short), -1)
        self.max_scores = np.maximum(self.deviations, previous + following)
        is_sharp_peak = self._find_sharp_peaks(from_long, noise)
        self.deviations[is_sharp_peak] = self.max_scores[is_sharp_peak] = 0

    def estimate_scale(self, magnitudes: Floats) -> Floats:
        """A robust standard deviation: that of the series, or of the nearby rows if larger."""
        local, whole = (self._compute_medians(magnitudes, b) for b in (self._long, self._whole))
        return np.fmax(_MEDIAN_TO_SIGMA * np.fmax(local, whole), self._min_scale)

    def _compute_deviations(self, bounds: WindowBounds) -> Floats:
        x, y = self._runs.x, self._runs.y[:, 0]
        steps = np.where(self._is_first, 0.0, np.diff(x, prepend=x[0]))
        slopes = np.where(steps > 0, np.diff(y, prepend=y[0]) / steps, np.nan)
        rises = np.nan_to_num(self._compute_medians(slopes, bounds) * steps)
        # One sum over all series would pass its rounding error from each to the next.
        trend = np.concatenate([part.cumsum() for part in np.split(rises, self._runs.bounds[1:-1])])
        return np.asarray(y - trend - self._compute_medians(y - trend, bounds))

    def _find_peaks(self, excursions: Floats, noise: Floats) -> Array:
        """Return a mask of the rows in excursions that exceed `noise`, and have no large jump."""
        signs = np.sign(excursions) * (abs(excursions) > noise)
        is_start = self._is_first | (np.diff(signs, prepend=0) != 0)
        starts = np.flatnonzero(is_start)
        jumps = np.where(self._is_first, 0, abs(np.diff(excursions, prepend=0)))
        max_jumps = np.maximum.reduceat(np.maximum(jumps, np.roll(jumps, -1)), starts)
        is_gradual = max_jumps < _MAX_PEAK_JUMP * np.maximum.reduceat(abs(excursions), starts)
        is_gradual &= np.diff(starts, append=len(signs)) >= _MIN_PEAK_ROWS
        return np.asarray(is_gradual[is_start.cumsum() - 1] & (signs != 0))

    def _find_sharp_peaks(self, deviations: Floats, noise: Floats) -> Array:
        """Return a mask of the rows in peaks that are too narrow for the short median to follow.

        Both flanks are monotonic, and no step is far larger than the next one outward, as the step
        to a spike or a burst is.
        """
        steps = np.where(self._is_first, np.nan, np.diff(deviations, prepend=0))
        signs, is_apex = np.sign(deviations), np.ones(len(steps), bool)
        left = [signs * np.roll(steps, k) for k in range(_FLANK_STEPS)]
        right = [-signs * np.roll(steps, -1 - k) for k in range(_FLANK_STEPS)]
        for flank in left, right:
            is_apex &= flank[0] >= 0
            for inner, outer in pairwise(flank):
                is_apex &= (outer > _MIN_FLANK_STEP * noise) & (inner < _MAX_FLANK_GROWTH * outer)
        apex_signs, shifts = np.where(is_apex, signs, 0), range(-_FLANK_STEPS, _FLANK_STEPS + 1)
        return np.asarray(np.any([np.roll(apex_signs, k) * signs > 0 for k in shifts], axis=0))

    def _compute_medians(self, values: Floats, bounds: WindowBounds) -> Floats:
        if bounds is self._whole and len(self._runs.bounds) == 2:  # faster than a running median
            return compute_column_medians(values[None]).ravel()
        return compute_running_medians(values, bounds, self._threads)
