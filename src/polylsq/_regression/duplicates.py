"""Finds measurements that were logged more than once, which automatic settings must ignore.

Equal replicates imply that there is no noise, so the selected fit would interpolate. They also
occur by chance in quantised data, but then other replicates differ by one quantisation step.
"""

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.sequences import Runs
from polylsq._regression.ordering import find_ties

_MAX_REPEATS_PER_STEP = 10  # repeated values per pair of replicates that are one step apart


def mask_duplicates(runs: Runs) -> Runs:
    """Return `runs` with NaN in y for each redundant copy of a measurement."""
    if runs.regressor is not None or not (ties := find_ties(runs)):
        return runs
    y, is_measured = runs.y, runs.find_measurements()
    w = np.broadcast_to(1.0 if runs.w is None else runs.w, y.shape)
    is_candidate = is_measured & (np.diff(ties.bounds) > 1)[ties.indices, None]
    run_indices = np.repeat(np.arange(len(runs.bounds) - 1), np.diff(runs.bounds))
    for column in range(y.shape[1]):
        rows = np.flatnonzero(is_candidate[:, column])
        if (values := np.sort(y[rows, column]))[1:].size == 0 or (values[1:] != values[:-1]).all():
            continue
        rows = rows[np.lexsort((-w[rows, column], y[rows, column], ties.indices[rows]))]
        measured = np.flatnonzero(is_measured[:, column])
        with np.errstate(over="ignore"):
            steps = _find_min_steps(y[measured, column], run_indices[measured], len(runs.bounds))
            is_copy = _find_copies(y[rows, column], ties.indices[rows], run_indices[rows], steps)
        if is_copy.any():
            y = y.copy() if y is runs.y else y
            y[rows[is_copy], column] = np.nan
    return runs._replace(y=y)


def _find_min_steps(y: Floats, run_indices: Array, run_count: int) -> Floats:
    """Return the smallest positive difference between two values of each run."""
    differences = np.diff(y[np.lexsort((y, run_indices))])
    is_step = (differences > 0) & (np.diff(run_indices) == 0)
    steps = np.full(run_count, np.inf)
    np.minimum.at(steps, run_indices[1:][is_step], differences[is_step])
    return steps


def _find_copies(y: Floats, tie_indices: Array, run_indices: Array, steps: Floats) -> Array:
    """Return a mask of the copies among rows that are sorted by tie, then by y.

    A tie was logged k times if k divides the count of each of its values.
    """
    is_new_tie, differences = np.diff(tie_indices, prepend=-1) > 0, np.diff(y, prepend=y[0])
    starts = np.flatnonzero(is_new_tie | (differences > 0))
    counts = np.diff(starts, append=len(y))
    is_one_step = ~is_new_tie & (differences > 0) & (differences < 1.5 * steps[run_indices])
    step_counts = np.bincount(run_indices[is_one_step], minlength=len(steps))
    repeat_counts = np.bincount(run_indices[starts[counts > 1]], minlength=len(steps))
    is_logged_again = repeat_counts > _MAX_REPEATS_PER_STEP * step_counts
    factors = np.gcd.reduceat(counts, np.flatnonzero(is_new_tie[starts]))[is_new_tie.cumsum() - 1]
    offsets = np.arange(len(y)) - np.repeat(starts, counts)
    return np.asarray(is_logged_again[run_indices] & (offsets % factors > 0))
