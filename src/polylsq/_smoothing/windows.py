"""Local regression: a least-squares polynomial over the window of every row.

A window is fitted from float64 sums, then from double-double sums, and last from its own rows in a
local basis. Each stage bounds its rounding error and passes on the windows that exceed tolerance.
`_regression.ordering` defines runs and ties. This module fits uniform windows, and `loess` fits
those with another kernel.

The robust fit uses the weights of Cleveland's LOWESS: the bisquare of a row's residual over six
times the median absolute residual. The initial residuals are from a running median, which is
insensitive to outliers. A trailing window takes medians over past rows only, so it stays causal.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.sequences import Length, Runs, States, Window, split_double_double
from polylsq._core.threads import map_tasks, raise_if_cancelled, split_range
from polylsq._kernels import smoothing as kernels
from polylsq._kernels.regression.records import LANES
from polylsq._kernels.smoothing.layout import INACCURATE, MAX_FLOAT64_DEGREE, OK
from polylsq._regression.grouping import sort_row_indices
from polylsq._regression.ordering import TASK_ROWS, Ties, WindowBounds, find_ties
from polylsq._regression.reweighting import (
    compute_bisquare_weights,
    compute_column_medians,
    compute_running_medians,
    estimate_quantization_steps,
)
from polylsq._smoothing import series
from polylsq._smoothing.loess import fit_kernel_windows

_NO_WEIGHTS = np.empty((0, 1))
_REFIT_ROWS_PER_CALL = 2**22  # Python handles Ctrl-C only between kernel calls
_ROBUST_ITERATION_COUNT = 2
_FIT_TOLERANCE = 1e-9  # relative to both the standard error and the value
_BISQUARE_CUTOFF = 6  # in median absolute residuals
# The robustness weights bias the noise estimate low. For Gaussian noise, the correction factor is
# sqrt(E[w] / E[w·r²]).
_ROBUST_STDERR_FACTOR = 1.13


def fit_windows(
    runs: Runs,
    degree: int,
    window: Window,
    derivatives: range,
    threads: int | None,
    *,
    ahead: Length = 0,
    fractions: tuple[float, ...] | None = None,
    bound: float | None = None,
    are_ties_ordered: bool = False,
    bounds: WindowBounds | None = None,
    row_counts: Array | None = None,
) -> States:
    """Fit each row's window, and evaluate `derivatives` at `ahead` steps of x after the row.

    A trailing window ends with its own row, even if later rows have the same x. In a centred
    window, tied rows share one result. `are_ties_ordered` skips sorting the ties. `row_counts`, of
    runs by columns, replaces `window.rows`. `ahead`, `fractions`, `bound` and `bounds`, which
    replaces the windows, apply only to a uniform window of one size.
    """
    if _is_shared(window, row_counts):
        bounds = bounds or WindowBounds(runs, window)
        if bounds.ties and not are_ties_ordered:
            runs = _sort_ties(runs, bounds.ties)[0]
        options = ahead, fractions, bound
        return _fit_uniform_windows(runs, degree, bounds, derivatives, threads, *options)
    if not are_ties_ordered and (ties := series.find_shared_ties(runs, window)):
        runs = _sort_ties(runs, ties)[0]
    row_counts = series.count_window_rows(runs, window) if row_counts is None else row_counts
    stacked, counts = series.stack_columns(runs), series.stack_counts(row_counts)
    if window.kernel == "uniform":
        bounds = series.find_bounds(stacked, window, counts)
        states = _fit_uniform_windows(stacked, degree, bounds, derivatives, threads)
    else:
        states = fit_kernel_windows(stacked, degree, window, counts, derivatives, threads)[0]
    return series.unstack_states(states, runs.y.shape, row_counts)


def fit_with_leverages(
    runs: Runs, degree: int, window: Window, threads: int | None
) -> tuple[Floats, Floats]:
    """Return the fitted values and the diagonal of the hat matrix, as rows by columns.

    `runs.noise` must be a sigma of 1, at which a uniform window's variance is its leverage.
    """
    if window.kernel == "uniform":
        states = fit_windows(runs, degree, window, range(1), threads, are_ties_ordered=True)
        value, leverage = states.value[..., 0], states.stderr[..., 0] ** 2
    else:
        stacked = series.stack_columns(runs)
        counts = series.stack_counts(series.count_window_rows(runs, window))
        states, leverage = fit_kernel_windows(stacked, degree, window, counts, range(1), threads)
        value = series.unstack_column(states.value[..., 0], runs.y.shape)
        leverage = series.unstack_column(leverage, runs.y.shape)
    return value, leverage if runs.w is None else leverage * runs.w


def _is_shared(window: Window, row_counts: Array | None) -> bool:
    """Return whether every column has the same windows, whatever its missing rows."""
    return window.kernel == "uniform" and window.fraction is None and row_counts is None


def _fit_uniform_windows(
    runs: Runs,
    degree: int,
    bounds: WindowBounds,
    derivatives: range,
    threads: int | None,
    ahead: Length = 0,
    fractions: tuple[float, ...] | None = None,
    bound: float | None = None,
) -> States:
    row_count, column_count = runs.y.shape
    y = np.ascontiguousarray(runs.y.T, np.float64)
    w = _NO_WEIGHTS if runs.w is None else np.ascontiguousarray(runs.w.T, np.float64)
    # The settings are in the order that the kernels' layout defines.
    sigma = (runs.noise.sigma or 1.0) if runs.noise.is_known else math.nan
    shrinkage = fractions or (*[1.0] * degree, 1.0 if bound is None else math.nan)
    orders = degree, derivatives.start, derivatives.stop
    lengths = *split_double_double(runs.unit), *split_double_double(ahead)
    max_derivative = math.nan if bound is None else bound
    settings = np.array([*orders, sigma, max_derivative, *lengths, *shrinkage])
    shape = column_count, len(derivatives), row_count
    value, stderr = np.empty(shape), np.empty(shape)
    bias = value if bound is None else np.empty(shape)  # without a bound it is not written
    dof, status = np.empty((column_count, row_count)), np.empty((column_count, row_count), np.int8)

    def fit_task(task: tuple[slice, slice]) -> None:
        rows, columns = task
        row_bounds, max_length = bounds.find(rows)
        inputs = bounds.x, y[columns], w[columns] if len(w) > 1 else w
        outputs = value[columns], stderr[columns], bias[columns], dof[columns], status[columns]
        task_status = status[columns, rows]
        arguments = *inputs, row_bounds, settings, *outputs, rows.start, max_length
        if degree <= MAX_FLOAT64_DEGREE:
            retry_count = kernels.fit_windows_float64[degree](*arguments)
            # Refitting a few short windows is faster than a second pass over the whole task.
            if retry_count > max(task_status.size // 2, TASK_ROWS):
                retry_count = kernels.fit_windows_double_double(*arguments)
        else:
            task_status[...] = INACCURATE
            retry_count = kernels.fit_windows_double_double(*arguments)
        if not retry_count:
            return
        if bounds.ties:  # refitting every row of a tie would take quadratic time
            task_status[:, bounds.ties.get_starts(rows) != np.arange(rows.start, rows.stop)] = OK
        splits = [0, rows.stop - rows.start]
        if retry_count * max_length > _REFIT_ROWS_PER_CALL:
            splits[1:1] = _split_refits(y[columns], task_status, row_bounds, max_length)
        for start, stop in itertools.pairwise(splits):
            raise_if_cancelled()
            refit_bounds = np.ascontiguousarray(row_bounds[:, start:stop])
            arguments = *inputs, refit_bounds, settings, *outputs, rows.start + start, max_length
            kernels.refit_windows(*arguments)

    column_ranges = split_range(column_count, max(1, TASK_ROWS // max(row_count, 1)))
    map_tasks(fit_task, list(itertools.product(bounds.split_tasks(), column_ranges)), threads)
    if bounds.ties:  # a tie's rows may round differently, so all take the first row's result
        first_rows = bounds.ties.get_starts(slice(None))
        results: list[Array] = [value, stderr, dof, status, *([] if bound is None else [bias])]
        for array in results:
            array[...] = array.take(first_rows, -1)
    value, stderr, bias = (array.transpose(2, 0, 1) for array in (value, stderr, bias))
    return States(value, stderr, dof.T, status.T, None if bound is None else bias)


def _split_refits(y: Floats, status: Array, row_bounds: Array, max_length: int) -> list[int]:
    """Indices that split the rows to refit into calls that each read a bounded row count."""
    present_count = int(np.count_nonzero(~np.isnan(y[:, row_bounds[0, 0] : row_bounds[1, -1]])))
    step = max(_REFIT_ROWS_PER_CALL // max(min(max_length * len(y), present_count), 1), LANES)
    return list(np.flatnonzero((status == INACCURATE).any(0))[step::step].tolist())


def _sort_ties(runs: Runs, ties: Ties) -> tuple[Runs, Array]:
    """Sort each tie by y and then w, so that rounding does not depend on the input order.

    Each column is sorted independently. The second result has the original row of each cell.
    """
    rows = np.flatnonzero(np.diff(ties.bounds)[ties.indices] > 1)
    y = np.array(runs.y.T, np.float64, order="C")
    w = None if runs.w is None else np.array(np.broadcast_to(runs.w.T, y.shape), order="C")
    columns = np.arange(len(y))[:, None]
    cells = (columns * y.shape[1] + rows).ravel()
    tie_indices = (columns * len(ties.bounds) + ties.indices[rows]).ravel()
    tables: list[Floats] = [table.reshape(-1) for table in (w, y) if table is not None]
    sources = np.tile(np.arange(y.shape[1]), len(y))
    for table in tables:  # the sort is stable, so the last key is the primary one
        order = sort_row_indices(None, tie_indices, np.fmin(table[cells], np.inf))  # NaN sorts last
        if order is not None:
            for permuted in (*tables, sources):
                permuted[cells] = permuted[cells[order]]
    return runs._replace(y=y.T, w=None if w is None else w.T), sources.reshape(y.shape).T


def fit_robust_windows(
    runs: Runs,
    degree: int,
    window: Window,
    derivatives: range,
    threads: int | None,
    *,
    row_counts: Array | None = None,
    fit_final: Callable[..., States] = fit_windows,
) -> States:
    """As `fit_windows`, with robustness weights. A kernel's nearest rows exclude rejected ones.

    For a uniform window of one size, `fit_final` replaces `fit_windows` in the last fit.
    """
    if _is_shared(window, row_counts):
        weighted, is_rejected = _apply_robustness(runs, degree, window, None, threads)
        states = fit_final(weighted, degree, window, derivatives, threads, are_ties_ordered=True)
    else:
        row_counts = series.count_window_rows(runs, window) if row_counts is None else row_counts
        stacked, counts = series.stack_columns(runs), series.stack_counts(row_counts)
        # Missing rows that a window does not count must not affect the weights.
        is_counted = series.find_counted_rows(stacked, window)
        samples = series.select_rows(stacked, np.flatnonzero(is_counted))
        samples, is_rejected = _apply_robustness(samples, degree, window, counts, threads)
        y, w, is_rejected = (
            _scatter_rows(values, is_counted) for values in (samples.y, samples.w, is_rejected)
        )
        y[~is_counted] = np.nan
        weighted = stacked._replace(y=y, w=w)
        if window.kernel == "uniform":
            bounds = series.find_bounds(stacked, window, counts)
            states = _fit_uniform_windows(weighted, degree, bounds, derivatives, threads)
        else:
            states = fit_kernel_windows(weighted, degree, window, counts, derivatives, threads)[0]
        states = series.unstack_states(states, runs.y.shape, row_counts)
        is_rejected = series.unstack_column(is_rejected, runs.y.shape)
    if not runs.noise.is_known:
        states.stderr[...] *= _ROBUST_STDERR_FACTOR
    return states._replace(is_rejected=is_rejected)


def _apply_robustness(
    runs: Runs, degree: int, window: Window, counts: Array | None, threads: int | None
) -> tuple[Runs, Array]:
    """Return `runs` with robustness weights and ordered ties, and the original rejected rows."""
    if not runs.y.size:
        return runs._replace(w=np.ones(runs.y.shape)), np.zeros(runs.y.shape, bool)
    original, sources = runs, None
    if not window.trailing and (ties := find_ties(runs)):
        runs, sources = _shuffle_ties(runs, ties)
    bounds = series.find_bounds(runs, window, counts)
    # The kernels take arrays of shape (columns, rows).
    y = np.ascontiguousarray(runs.y.T, np.float64)
    w = np.ones((1, 1)) if runs.w is None else runs.w.T
    if runs.w is not None:
        y = np.where(w > 0, y, np.nan)
    weighting = _RobustnessWeights(runs, window.trailing, bounds, y, np.sqrt(w), threads)
    with np.errstate(all="ignore"):
        robustness = weighting.compute_initial()
        for _ in range(_ROBUST_ITERATION_COUNT):
            weighted = runs._replace(w=(w * robustness).T)
            if window.kernel == "uniform":
                fitted = _fit_uniform_windows(weighted, degree, bounds, range(1), threads)
            else:
                fitted = fit_kernel_windows(weighted, degree, window, counts, range(1), threads)[0]
            robustness = weighting.compute_next(fitted, robustness)
    weights, is_rejected = (w * robustness).T, robustness.T == 0
    if sources is not None:
        np.put_along_axis(is_rejected, sources, is_rejected.copy(), 0)
        if runs.regressor is not None:  # tied rows have separate results, so restore their order
            np.put_along_axis(weights, sources, weights.copy(), 0)
            runs = original
    return runs._replace(w=weights), is_rejected


def _scatter_rows(values: Any, mask: Array) -> Array:
    """Return a column that has `values` at the rows of `mask`, and zero elsewhere."""
    column = np.zeros((len(mask), 1), values.dtype)
    column[mask] = values
    return column


def _shuffle_ties(runs: Runs, ties: Ties) -> tuple[Runs, Array]:
    """Like `_sort_ties`, but in a pseudo-random order that does not depend on the input order.

    Differences between consecutive rows then measure the noise, which sorted rows understate.
    """
    if runs.regressor is None:
        runs, sources = _sort_ties(runs, ties)
    else:  # the columns share the regressor, so it is the primary sort key
        rows = np.lexsort((runs.regressor, ties.indices))
        subgroups = runs._replace(x=runs.regressor[rows], bounds=ties.bounds)
        runs, sources = series.select_rows(runs, rows), np.broadcast_to(rows, runs.y.T.shape).T
        if regressor_ties := find_ties(subgroups):
            runs, sources = _sort_ties(runs, regressor_ties)
            sources = rows[sources]
    lengths = np.diff(runs.bounds)
    offsets = np.arange(len(runs.x)) - np.repeat(runs.bounds[:-1], lengths)
    keys = np.random.default_rng(0).random(lengths.max())[offsets]
    if (order := sort_row_indices(None, ties.indices, keys)) is None:
        return runs, sources
    return series.select_rows(runs, order), sources[order]


def _find_off_centre_rows(bounds: WindowBounds, tasks: list[slice]) -> tuple[Array, Floats, Floats]:
    """Rows not at their window's centre, with offsets in distinct x and in half-windows."""
    parts = [(np.empty(0, np.int64), np.empty(0), np.empty(0))]
    for rows in tasks:
        starts, ends = bounds.find(rows)[0]
        position, first, last = np.arange(rows.start, rows.stop), starts, ends - 1
        if bounds.ties:
            position, first, last = (bounds.ties.indices[row] for row in (position, first, last))
        double_offset = abs(2 * position - first - last)
        selected = np.flatnonzero(double_offset > 1)
        double_offset, width = double_offset[selected], last[selected] - first[selected]
        parts.append((selected + rows.start, double_offset / 2, double_offset / width))
    indices, offsets, relative_offsets = map(np.concatenate, zip(*parts, strict=True))
    return indices, offsets, relative_offsets


class _RobustnessWeights:
    """Computes each row's robustness weight, from 0 to 1."""

    def __init__(
        self,
        runs: Runs,
        is_trailing: bool,
        local_bounds: WindowBounds,
        y: Floats,
        sqrt_weight: Floats,
        threads: int | None,
    ) -> None:
        self._y, self._sqrt_weight, self._threads = y, sqrt_weight, threads
        self._run_bounds = np.ascontiguousarray(runs.bounds, np.int64)
        self._local_bounds, self._is_trailing = local_bounds, is_trailing
        self._global_bounds = WindowBounds(runs, Window(len(runs.x), trailing=is_trailing))
        self._off_centre = _find_off_centre_rows(
            local_bounds, [] if is_trailing else local_bounds.split_tasks()
        )
        # In quantised data the median residual can be 0, so half a step is the minimum scale.
        self._min_scale = estimate_quantization_steps(y, self._run_bounds, is_trailing)
        self._min_scale *= sqrt_weight / 2

    def compute_initial(self) -> Floats:
        centre = self._compute_medians(self._y, self._local_bounds)
        residuals = abs(self._y - centre) * self._sqrt_weight
        # On a slope most rows equal their median, so first differences also enter the scale.
        steps = abs(np.diff(self._y, prepend=np.nan)) * self._sqrt_weight
        steps[:, self._run_bounds[self._run_bounds < steps.shape[1]]] = np.nan
        if not self._is_trailing:  # the minimum, so an outlier does not affect adjacent rows
            steps[:, :-1] = np.fmin(steps[:, :-1], steps[:, 1:])
        local_scale = self._compute_medians(np.fmax(residuals, steps), self._local_bounds)
        rows, offsets, _ = self._off_centre  # their medians are centred `offsets` away
        local_scale[:, rows] *= np.maximum(offsets / 3, 1)
        return self._apply_bisquare(residuals, local_scale, centre)

    def compute_next(self, fitted: States, robustness: Floats) -> Floats:
        centre = fitted.value[:, :, 0].T
        residuals = abs(self._y - centre)
        # A fit with ties can interpolate some rows, whose rounding errors must not set the scale.
        residuals[
            residuals < _FIT_TOLERANCE * np.minimum(fitted.stderr[:, :, 0].T, abs(centre))
        ] = 0
        residuals *= self._sqrt_weight
        residuals[(fitted.dof.T == 0) & (robustness > 0)] = np.nan  # the fit interpolates these
        local_scale = self._compute_medians(residuals, self._local_bounds)
        # Bias is largest at the ends of a window, and downweighting those rows would increase it.
        rows, _, relative_offsets = self._off_centre
        local_scale[:, rows] *= 1 + 2 * relative_offsets**2
        return self._apply_bisquare(residuals, local_scale, centre)

    def _apply_bisquare(self, residuals: Floats, local_scale: Floats, centre: Floats) -> Floats:
        """Return the robustness weights. A row with a NaN residual gets the weight 1."""
        # The local scale keeps half of each window where the fit is poor, as at a peak.
        scale = np.fmax(local_scale, self._compute_global_scale(residuals))
        np.fmax(scale, self._min_scale, out=scale)
        np.fmax(scale, abs(centre) * (2.0**-48 * self._sqrt_weight), out=scale)
        return compute_bisquare_weights(residuals / scale / _BISQUARE_CUTOFF)

    def _compute_global_scale(self, residuals: Floats) -> Floats:
        if self._is_trailing or len(self._run_bounds) > 2 or len(residuals) > residuals.shape[1]:
            return self._compute_medians(residuals, self._global_bounds)
        return compute_column_medians(residuals)

    def _compute_medians(self, values: Floats, bounds: WindowBounds) -> Floats:
        return compute_running_medians(values, bounds, self._threads)
