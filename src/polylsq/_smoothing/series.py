"""Windows whose length differs between series. A series is one column of one run.

The columns are stacked into one, so that each series is a run.
"""

import numpy as np

from polylsq._core.dataset import Array
from polylsq._core.sequences import Runs, Settings, States, Window
from polylsq._regression.ordering import Ties, WindowBounds, find_ties, widen_to_ties

_FRACTION_ROUNDING = 1e-7  # in float64, 0.29·100 is less than 29


def stack_columns(runs: Runs) -> Runs:
    """Return `runs` as one contiguous column, with the runs of each column in turn."""
    row_count, column_count = runs.y.shape
    x, bounds, w = np.ascontiguousarray(runs.x), np.ascontiguousarray(runs.bounds, np.int64), runs.w
    if column_count != 1:
        starts = bounds[:-1] + row_count * np.arange(column_count)[:, None]
        if runs.regressor is not None:
            runs = runs._replace(regressor=np.tile(runs.regressor, column_count))
        x, bounds = np.tile(x, column_count), np.append(starts, runs.y.size)
    if w is not None:
        w = np.ascontiguousarray(np.broadcast_to(w, runs.y.shape).T, np.float64).reshape(-1, 1)
    y = np.ascontiguousarray(runs.y.T, np.float64).reshape(-1, 1)
    return runs._replace(x=x, y=y, w=w, bounds=bounds)


def count_per_run(mask: Array, bounds: Array) -> Array:
    """Count the true cells of `mask`, as runs by columns."""
    totals = np.zeros((len(mask) + 1, mask.shape[1]), np.int64)
    np.cumsum(mask, 0, out=totals[1:])
    return np.diff(totals[bounds], axis=0)


def stack_series(runs: Runs, series: Array) -> Runs:
    """Return `series`, which are flat indices into (runs, columns), as the runs of one column."""
    run_indices, columns = np.divmod(series, runs.y.shape[1])
    lengths = np.diff(runs.bounds)[run_indices]
    bounds = np.concatenate([[0], lengths.cumsum()])
    rows = np.arange(bounds[-1]) + np.repeat(runs.bounds[run_indices] - bounds[:-1], lengths)
    cells = rows, np.repeat(columns, lengths)
    return runs._replace(
        x=runs.x[rows],
        y=runs.y[cells][:, None],
        w=None if runs.w is None else np.broadcast_to(runs.w, runs.y.shape)[cells][:, None],
        bounds=bounds,
        regressor=None if runs.regressor is None else runs.regressor[rows],
    )


def stack_counts(row_counts: Array | None) -> Array | None:
    return None if row_counts is None else np.ascontiguousarray(row_counts.T, np.int64).ravel()


def unstack_column(values: Array, shape: tuple[int, ...]) -> Array:
    """Convert the results of a stacked column to the `shape` of y, and any further axes."""
    return values.reshape(shape[1], shape[0], *values.shape[2:]).swapaxes(0, 1)


def unstack_states(states: States, shape: tuple[int, ...], row_counts: Array | None) -> States:
    value, stderr, dof, status = (unstack_column(values, shape) for values in states[:4])
    return States(value, stderr, dof, status, settings=Settings(row_counts))


def select_rows(runs: Runs, rows: Array) -> Runs:
    """Return the given `rows`, which are indices in ascending order of their runs."""
    w, regressor = (None if values is None else values[rows] for values in (runs.w, runs.regressor))
    bounds = rows.searchsorted(runs.bounds)
    return runs._replace(x=runs.x[rows], y=runs.y[rows], w=w, bounds=bounds, regressor=regressor)


def find_shared_ties(runs: Runs, window: Window) -> Ties | None:
    """Return the ties whose rows share one result."""
    return None if window.trailing or runs.regressor is not None else find_ties(runs)


def find_counted_rows(runs: Runs, window: Window) -> Array:
    """Return a mask of a column's rows that count towards a window's length."""
    if window.kernel == "uniform" and window.fraction is None:
        return np.ones(len(runs.x), bool)
    return runs.find_measurements()[:, 0]


def rank_rows(mask: Array) -> Array:
    """Return the count of true elements before each index, and then their total."""
    ranks = np.zeros(len(mask) + 1, np.int64)
    np.cumsum(mask, out=ranks[1:])
    return ranks


def count_window_rows(runs: Runs, window: Window) -> Array | None:
    """Return the window length of each series, as runs by columns, or None for a span."""
    shape = len(runs.bounds) - 1, runs.y.shape[1]
    if window.fraction is None:
        return None if window.rows is None else np.full(shape, min(window.rows, 2**62))
    is_valid = runs.find_measurements()
    counts = np.broadcast_to(np.diff(runs.bounds)[:, None], shape)
    if not is_valid.all():
        counts = count_per_run(is_valid, runs.bounds)
    return np.asarray(np.maximum(window.fraction * counts + _FRACTION_ROUNDING, 1), np.int64)


def is_next_nearer(x: Array, before: Array, after: Array) -> Array:
    """Return whether each x is strictly nearer to `after` than to `before`, which bracket it."""
    with np.errstate(over="ignore"):
        distances = np.stack([x - before, after - x])
    if distances.dtype.kind == "i":  # a difference may exceed int64
        distances = distances.view(np.uint64)
    return np.asarray(distances[1] < distances[0])


def find_bounds(runs: Runs, window: Window, row_counts: Array | None) -> WindowBounds:
    """Return uniform windows. With `row_counts`, one for each run, `runs` is a stacked column."""
    if row_counts is None:
        return WindowBounds(runs, window)
    return _SeriesBounds(runs, window, row_counts)


class _SeriesBounds(WindowBounds):
    """A row that is not counted has the window of the nearest one that is."""

    def __init__(self, runs: Runs, window: Window, row_counts: Array) -> None:
        self.x = runs.x if runs.regressor is None else np.ascontiguousarray(runs.regressor)
        ties = None if window.trailing else find_ties(runs)
        self.ties = ties if runs.regressor is None else None
        rows, lengths = np.arange(len(runs.x)), np.diff(runs.bounds)
        is_counted = find_counted_rows(runs, window)
        ranks, counted_rows = rank_rows(is_counted), np.flatnonzero(is_counted)
        counts, first, last = (
            np.repeat(values, lengths)
            for values in (row_counts, ranks[runs.bounds[:-1]], ranks[runs.bounds[1:]])
        )
        if window.trailing:
            low, high = np.maximum(ranks[1:] - counts, first), ranks[1:]
        else:
            centres = ranks[:-1].copy()
            gaps = np.flatnonzero(~is_counted & (centres > first) & (centres < last))
            before, after = (runs.x[counted_rows[centres[gaps] - k]] for k in (1, 0))
            centres[gaps] -= ~is_next_nearer(runs.x[gaps], before, after)
            centres = np.minimum(centres, last - 1)
            low = np.maximum(np.minimum(centres - counts // 2, last - counts), first)
            high = np.minimum(low + counts, last)
        starts = np.minimum(np.append(counted_rows, len(rows))[low], rows)
        ends = np.maximum(np.append(-1, counted_rows)[high], rows) + 1
        edges = np.stack([starts, ends])
        self._widened_bounds = widen_to_ties(edges, ties) if ties else edges
