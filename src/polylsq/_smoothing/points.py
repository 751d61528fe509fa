"""Evaluates a smooth at points that are not rows, by inserting them as rows with y = NaN.

Such rows would shift a uniform window: they count towards its rows, and a centred span is clamped
to the ends of its run. So the bounds of uniform windows are derived from the original rows.
"""

from functools import partial
from typing import Any

import numpy as np

from polylsq._core.dataset import Array
from polylsq._core.sequences import Runs, States, Window
from polylsq._regression.ordering import WindowBounds, find_ties
from polylsq._smoothing.series import is_next_nearer, stack_columns, stack_series, unstack_states
from polylsq._smoothing.windows import fit_robust_windows, fit_windows


class MergedRows:
    """The rows of each run, merged with the same sorted points. A point follows rows with its x."""

    def __init__(self, runs: Runs, points: Array) -> None:
        self.points, run_indices = points, np.arange(len(runs.bounds))
        self.bounds = runs.bounds + run_indices * len(points)
        offsets = np.repeat(run_indices[:-1] * len(points), np.diff(runs.bounds))
        self.row_indices = np.arange(len(runs.x)) + offsets + points.searchsorted(runs.x)
        self.is_point = np.ones(self.bounds[-1], bool)
        self.is_point[self.row_indices] = False
        self.x = self._insert_points(runs.x, np.tile(points, len(run_indices) - 1))

    def insert_points(self, runs: Runs) -> Runs:
        y, w = (
            self._insert_points(runs.y, np.nan),
            None if runs.w is None else self._insert_points(runs.w, 1.0),
        )
        return runs._replace(x=self.x, y=y, w=w, bounds=self.bounds, is_strictly_ascending=False)

    def select_points(self, states: States) -> States:
        """The states at the points. `is_rejected` stays with the original rows."""
        value, stderr, dof, status = (array[self.is_point] for array in states[:4])
        is_rejected = None if states.is_rejected is None else states.is_rejected[self.row_indices]
        return States(value, stderr, dof, status, None, states.settings, is_rejected)

    def _insert_points(self, values: Array, fill: Any) -> Array:
        merged = np.empty((len(self.is_point), *values.shape[1:]), values.dtype)
        merged[self.row_indices], merged[self.is_point] = values, fill
        return merged


def fit_windows_at(
    runs: Runs,
    degree: int,
    window: Window,
    derivatives: range,
    threads: int | None,
    *,
    points: Array,
    is_robust: bool,
) -> States:
    """Evaluate each run at the sorted `points`, which have the dtype of x."""
    merged = MergedRows(runs, points)
    if window.kernel != "uniform" or window.fraction:
        fit_function = fit_robust_windows if is_robust else fit_windows
        states = fit_function(merged.insert_points(runs), degree, window, derivatives, threads)
        return merged.select_points(states)
    fit_final = partial(_fit_uniform_windows, merged)
    if is_robust:
        return fit_robust_windows(runs, degree, window, derivatives, threads, fit_final=fit_final)
    return fit_final(runs, degree, window, derivatives, threads)


def fit_sized_windows_at(
    runs: Runs,
    degree: int,
    window: Window,
    derivatives: range,
    threads: int | None,
    *,
    points: Array,
    is_robust: bool,
    sizes: Array,
) -> States:
    """As `fit_windows_at`, with the rows per window of each run and column in `sizes`."""
    stacked, series_sizes = stack_columns(runs), np.maximum(sizes.T.ravel(), degree + 1)
    cell_count = sizes.size * len(points)
    value, stderr = np.empty((2, cell_count, 1, len(derivatives)))
    output = States(value, stderr, np.empty((cell_count, 1)), np.empty((cell_count, 1), np.int8))
    for size in np.unique(series_sizes).tolist():
        is_selected, sized = series_sizes == size, window._replace(rows=size)
        subset = stack_series(stacked, np.flatnonzero(is_selected))
        states = fit_windows_at(
            subset, degree, sized, derivatives, threads, points=points, is_robust=is_robust
        )
        cells = np.repeat(is_selected, len(points))
        for target, source in zip(output[:4], states[:4], strict=True):
            target[cells] = source
    return unstack_states(output, (len(sizes) * len(points), sizes.shape[1]), sizes)


def _fit_uniform_windows(
    merged: MergedRows, runs: Runs, degree: int, window: Window, *arguments: Any, **keywords: Any
) -> States:
    merged_runs = merged.insert_points(runs)
    find_edges = _find_nearest_row_edges if window.rows else _find_span_edges
    bounds = _ExplicitBounds(merged_runs, window, find_edges(merged, runs, window))
    states = fit_windows(merged_runs, degree, window, *arguments, bounds=bounds, **keywords)
    return merged.select_points(states)


class _ExplicitBounds(WindowBounds):
    def __init__(self, runs: Runs, window: Window, edges: Array) -> None:
        self.x, self._widened_bounds = runs.x, edges
        self.ties = None if window.trailing else find_ties(runs)


def _find_span_edges(merged: MergedRows, runs: Runs, window: Window) -> Array:
    """A centred window outside a run's rows is that of the nearest end."""
    x = merged.x
    if not window.trailing and len(runs.x):
        lengths = np.diff(merged.bounds)
        ends = runs.bounds[:-1], runs.bounds[1:] - 1
        x = x.clip(*(np.repeat(runs.x.take(end, mode="clip"), lengths) for end in ends))
    return WindowBounds(runs._replace(x=x, bounds=merged.bounds), window).find(slice(0, len(x)))[0]


def _find_nearest_row_edges(merged: MergedRows, runs: Runs, window: Window) -> Array:
    """Each point gets the window of its nearest row, or if trailing of the last row up to it."""
    indices = np.arange(len(merged.x))
    if not len(runs.x):
        return np.stack([indices, indices + 1])
    lengths = np.diff(merged.bounds)
    first, end = np.repeat(runs.bounds[:-1], lengths), np.repeat(runs.bounds[1:], lengths)
    rows = (~merged.is_point).cumsum() - 1
    if not window.trailing:
        before, after = (runs.x.take(rows + offset, mode="clip") for offset in (0, 1))
        takes_next = merged.is_point & is_next_nearer(merged.x, before, after)
        rows += (rows + 1 < end) & ((rows < first) | takes_next)
    starts, ends = (
        WindowBounds(runs, window).find(slice(0, len(runs.x)))[0].take(rows, 1, mode="clip")
    )
    # The kernels need each row inside its window, and only points are added to achieve that.
    edges = (
        np.minimum(merged.row_indices[starts], indices),
        np.maximum(merged.row_indices[ends - 1], indices) + 1,
    )
    return np.where(rows >= first, edges, (indices, indices + 1))
