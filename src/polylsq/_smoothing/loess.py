"""Kernel-weighted local regression (LOESS) of a stacked column: see `series`.

A sample is a valid row, and a target is an x at which a fit is evaluated. As for uniform windows,
each target is fitted from float64 sums, then from double-double sums, and last from its samples.
"""

import itertools
import math

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.sequences import Runs, States, Window
from polylsq._core.threads import map_tasks, raise_if_cancelled, split_segments
from polylsq._kernels import smoothing as kernels
from polylsq._kernels.regression.records import LANES
from polylsq._kernels.smoothing import kernel_layout, layout
from polylsq._kernels.smoothing.kernel_layout import CENTRE, END, ESTIMATES, START
from polylsq._regression.ordering import find_ties
from polylsq._smoothing.series import rank_rows, select_rows

_KERNELS = {"tricube": (3, 3), "epanechnikov": (2, 1)}  # p and q in (1 - |u|**p)**q
_TASK_TARGETS = 8192
_REFIT_TERMS_PER_CALL = 2**24  # Python handles Ctrl-C only between kernel calls
_NO_WEIGHTS, _NO_ROW_COUNTS = np.empty((0, 1)), np.empty(0, np.int64)


def fit_kernel_windows(
    runs: Runs,
    degree: int,
    window: Window,
    row_counts: Array | None,
    derivatives: range,
    threads: int | None,
) -> tuple[States, Floats]:
    """Return the states, and the leverage that each row would have at the weight 1.

    `row_counts` has the window length of each run, unless the window is a span.
    """
    sigma = (runs.noise.sigma or 1.0) if runs.noise.is_known else math.nan
    orders = degree, derivatives.start, derivatives.stop
    settings = np.array([*orders, sigma, float(runs.unit), *_KERNELS[window.kernel]])
    is_valid = runs.find_measurements()[:, 0]
    ties = None if window.trailing else find_ties(runs)
    if ties is None and is_valid.all():
        centres = np.arange(window.trailing, len(runs.x) + window.trailing)
        fitter = _TargetFitter(runs, window, row_counts, settings, threads)
        results, status = fitter.fit_targets(runs.x, runs.bounds, centres)
    else:
        samples, ranks = select_rows(runs, np.flatnonzero(is_valid)), rank_rows(is_valid)
        fitter = _TargetFitter(samples, window, row_counts, settings, threads)
        tie_bounds = ties.bounds if ties else np.arange(len(runs.x) + 1)
        has_y = np.diff(rank_rows(~np.isnan(runs.y[:, 0]))[tie_bounds]) > 0
        results = np.empty((ESTIMATES + 2 * len(derivatives), len(has_y)))
        status = np.empty(len(has_y), np.int8)
        # Rows with no y are fitted separately, so that they cannot affect the others' rounding.
        for targets in map(np.flatnonzero, (has_y, ~has_y)):
            rows = tie_bounds[targets]
            results[:, targets], status[targets] = fitter.fit_targets(
                runs.x[rows], rows.searchsorted(runs.bounds), ranks[rows + window.trailing]
            )
        if ties:
            results, status = results.take(ties.indices, 1), status[ties.indices]
    value, stderr = results[ESTIMATES::2].T[:, None], results[ESTIMATES + 1 :: 2].T[:, None]
    states = States(value, stderr, results[kernel_layout.DOF, :, None], status[:, None])
    return states, results[kernel_layout.LEVERAGE, :, None]


class _TargetFitter:
    """Fits the windows of any targets to one set of samples."""

    def __init__(
        self,
        samples: Runs,
        window: Window,
        row_counts: Array | None,
        settings: Floats,
        threads: int | None,
    ) -> None:
        self._samples, self._settings, self._threads = samples, settings, threads
        self._degree, self._is_trailing = int(settings[kernel_layout.DEGREE]), int(window.trailing)
        self._row_counts = _NO_ROW_COUNTS if row_counts is None else row_counts
        self._bandwidth = float(window.span or 0) / (1 if window.trailing else 2)
        self._ties = find_ties(samples)

    def fit_targets(self, x: Array, bounds: Array, centres: Array) -> tuple[Floats, Array]:
        """Return the results of `kernel_layout`, and the statuses."""
        samples, settings, degree = self._samples, self._settings, self._degree
        first, end = settings[kernel_layout.FIRST_DERIVATIVE : kernel_layout.END_DERIVATIVE + 1]
        results = np.empty((ESTIMATES + 2 * int(end - first), len(x)))
        edges, bandwidths = (
            np.empty((kernel_layout.EDGE_COUNT, len(x)), np.int64),
            np.empty((2, len(x))),
        )
        edges[CENTRE] = centres
        extent = self._row_counts, self._bandwidth, self._is_trailing
        kernels.find_kernel_edges(samples.x, samples.bounds, x, bounds, *extent, edges, bandwidths)
        lengths = edges[END] - edges[START]
        status = self._check_windows(edges, lengths, bandwidths[0])
        w = _NO_WEIGHTS if samples.w is None else samples.w.T
        arguments = samples.x, samples.y.T, w, x, edges, bandwidths, settings, results, status[None]
        sweeps = [kernels.fit_kernel_windows_double_double]
        if degree <= layout.MAX_FLOAT64_DEGREE:
            variants = kernels.fit_kernel_windows_float64
            sweeps.insert(0, variants[degree if degree < len(variants) else 0])

        def fit_task(task: tuple[int, int]) -> None:
            for sweep in sweeps:
                if not sweep(*arguments, *task, self._is_trailing):
                    return
                raise_if_cancelled()
            pending = task[0] + np.flatnonzero(status[slice(*task)] == layout.INACCURATE)
            term_count = int(lengths[pending].max()) * (degree + 2) ** 2
            step = max(_REFIT_TERMS_PER_CALL // term_count, LANES)
            for start, stop in itertools.pairwise([*pending[::step].tolist(), task[1]]):
                raise_if_cancelled()
                kernels.refit_kernel_windows(*arguments, start, stop, self._is_trailing)

        map_tasks(fit_task, _split_tasks(bounds, lengths), self._threads)
        if status.any():
            results[:, status > layout.NO_RESIDUAL_DOF] = np.nan
        return results, status

    def _check_windows(self, edges: Array, lengths: Array, bandwidths: Floats) -> Array:
        """Return why each window cannot be fitted, or else INACCURATE, which requests a fit."""
        status = np.full(len(lengths), layout.INACCURATE, np.int8)
        status[lengths <= self._degree] = layout.TOO_FEW_POINTS
        if self._ties:
            first, last = self._ties.indices.take([edges[START], edges[END] - 1], mode="clip")
            is_degenerate = (lengths > self._degree) & (last - first < self._degree)
            status[is_degenerate] = layout.TOO_FEW_DISTINCT
        status[bandwidths == 0] = layout.TOO_FEW_DISTINCT  # the nearest samples are at the target
        return status


def _split_tasks(bounds: Array, window_lengths: Array) -> list[tuple[int, int]]:
    """Return ranges of targets. Where a series is split depends on that series alone."""
    if bounds[-1] <= _TASK_TARGETS:
        return [(0, int(bounds[-1]))]
    splits = {0, *(int(bounds[runs.stop]) for runs in split_segments(bounds, _TASK_TARGETS))}
    for run in np.flatnonzero(np.diff(bounds) > _TASK_TARGETS):
        target = int(bounds[run])
        while target < bounds[run + 1]:
            splits.add(target)
            target += max(_TASK_TARGETS, int(window_lengths[target]) // 2)
    return list(itertools.pairwise(sorted(splits)))
