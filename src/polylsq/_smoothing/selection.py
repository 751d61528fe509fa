"""Selects the window of each series by corrected AIC (Hurvich, Simonoff and Tsai, 1998).

With n measurements, weighted residual sum of squares RSS and hat matrix H, the score of a window is

    n·log(RSS / n) + 2n·(tr H + 1) / (n - tr H - 2)    if the noise is estimated
    RSS / σ² + 2·tr H                                  if it is known: the unbiased risk, plus n

The best trailing window can have tr H near n, where the first penalty diverges. Trailing windows
therefore use the second score, with σ estimated from the best centred window.

The candidates are a geometric sequence that does not depend on the data, so series that share one
are fitted in one call. `series` defines a series.
"""

from functools import partial

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.options import NoiseSpec
from polylsq._core.sequences import Runs, Settings, States, Window
from polylsq._regression.duplicates import mask_duplicates
from polylsq._smoothing.series import count_per_run, stack_series
from polylsq._smoothing.windows import fit_robust_windows, fit_windows, fit_with_leverages

_CANDIDATES_PER_OCTAVE, _COARSE_STRIDE = 8, 4
_MAX_UNFITTED_FRACTION = 0.05  # of the measurements, not counting the start of a trailing fit
_MAX_GAP_VARIANCE = 10.0  # of the value at a missing row, relative to that of a measurement
_MAX_VARIANCE_GROWTH = 2.0  # of the residuals, if a window is widened to span gaps
_MIN_ROBUST_ROWS = 5  # plus 2 per degree; a smaller window cannot reject a spike
_PILOT_ROWS = 15  # plus 3 per degree: the window of the robust fit that finds spikes


def fit_automatic_windows(
    runs: Runs, degree: int, window: Window, derivatives: range, loss: str, threads: int | None
) -> States:
    """Fit each series with its own window, which `settings` reports, or 0 if none can be fitted."""
    fit_function = fit_windows if loss == "squared" else fit_robust_windows
    sizes = select_windows(runs, degree, window, loss, threads)
    row_counts = np.maximum(sizes, degree + 1)
    fixed = window._replace(rows=int(row_counts.max(initial=1)))
    is_shared = (row_counts == fixed.rows).all()  # one size for all series is faster
    states = fit_function(
        runs, degree, fixed, derivatives, threads, row_counts=None if is_shared else row_counts
    )
    return states._replace(settings=Settings(window=sizes))


def select_windows(
    runs: Runs, degree: int, window: Window, loss: str, threads: int | None
) -> Array:
    """Return the window of each series in rows, as an array of runs by columns."""
    sizes = np.zeros((len(runs.bounds) - 1, runs.y.shape[1]), np.int64)
    unique = mask_duplicates(runs)
    is_measured = unique.find_measurements()
    if not (series := np.flatnonzero(count_per_run(is_measured, runs.bounds) > degree)).size:
        return sizes
    if loss == "bisquare":
        is_measured &= ~_find_spikes(runs, degree, threads)
    stacked = stack_series(runs._replace(y=np.where(is_measured, runs.y, np.nan)), series)
    # A kernel's window counts measurements, and a uniform one counts rows.
    counts = np.repeat(np.diff(runs.bounds), runs.y.shape[1])
    total_counts = counts
    if window.kernel != "uniform":
        counts = count_per_run(unique.find_measurements(), runs.bounds).ravel()
        total_counts = count_per_run(runs.find_measurements(), runs.bounds).ravel()
    with np.errstate(all="ignore"):
        criterion, counts = _Criterion(stacked, degree, threads), counts[series]
        if window.trailing and criterion.variances is None:
            centred = window._replace(trailing=False)
            criterion.variances = _search_windows(criterion, centred, counts)[1]
        best_sizes, variances = _search_windows(criterion, window, counts)
        if window.kernel == "uniform" and not window.trailing and runs.regressor is None:
            is_missing = ~stack_series(runs, series).find_measurements()[:, 0]
            best_sizes = _widen_over_gaps(criterion, window, best_sizes, variances, is_missing)
    best_sizes, counts = best_sizes * total_counts[series] // counts, total_counts[series]
    min_size = _MIN_ROBUST_ROWS + 2 * degree if loss == "bisquare" else 0
    sizes.flat[series] = np.maximum(best_sizes, np.minimum(min_size, counts))
    return sizes


def _find_spikes(runs: Runs, degree: int, threads: int | None) -> Array:
    pilot = Window(_PILOT_ROWS + 3 * degree | 1)
    is_rejected = fit_robust_windows(runs, degree, pilot, range(1), threads).is_rejected
    assert is_rejected is not None
    return is_rejected


def _list_candidates(degree: int, window: Window, max_size: int) -> tuple[Array, Array]:
    """Return ascending sizes that reach `max_size`, and the indices of the coarse grid."""
    min_size = degree + 2
    step_count = int(_CANDIDATES_PER_OCTAVE * (np.log2(max(max_size / min_size, 1)) + 1))
    sizes = np.rint(min_size * np.exp2(np.arange(step_count) / _CANDIDATES_PER_OCTAVE)).astype(int)
    if window.kernel == "uniform" and not window.trailing:
        sizes |= 1  # an even window is not centred
    sizes, indices = np.unique(sizes, return_inverse=True)
    return sizes, np.unique(indices[::_COARSE_STRIDE])


def _search_windows(criterion: _Criterion, window: Window, counts: Array) -> tuple[Array, Floats]:
    """Return the best size for each series, and the residual variance of that fit.

    The search covers the coarse grid, then every candidate between the neighbours of its optimum.
    """
    sizes, coarse = _list_candidates(criterion.degree, window, int(counts.max()))
    last = sizes.searchsorted(counts)  # the candidate that holds the whole series
    scores, variances = np.full((2, len(sizes), len(counts)), np.nan)
    startup_counts = criterion.count_startup_rows(window)

    def try_candidate(index: int, is_selected: Array) -> Floats:
        """Record the scores, and return the lower bounds of `_Criterion.evaluate`."""
        series, fixed = np.flatnonzero(is_selected), window._replace(rows=int(sizes[index]))
        result = criterion.evaluate(series, fixed, startup_counts[series])
        scores[index, series], variances[index, series], lower_bounds = result
        return lower_bounds

    def find_best() -> Array:
        """The largest of the minima, as a short series can have only infinite scores."""
        return np.asarray(len(sizes) - 1 - (scores == np.fmin.reduce(scores))[::-1].argmax(0))

    is_active = np.ones(len(counts), bool)
    for index in np.union1d(coarse, last).tolist():
        is_selected = is_active & (index <= last if index in coarse else index == last)
        if is_selected.any():
            lower_bounds = try_candidate(index, is_selected)
            is_active[is_selected] = lower_bounds <= np.fmin.reduce(scores[:, is_selected])
    best, neighbours = find_best(), np.concatenate([[0], coarse, [len(sizes)]])
    low = neighbours[coarse.searchsorted(best)]
    high = np.minimum(neighbours[coarse.searchsorted(best, "right") + 1], last)
    for index in range(low.min() + 1, high.max()):
        if index not in coarse and (is_selected := (low < index) & (index < high)).any():
            try_candidate(index, is_selected)
    best = find_best()
    return np.minimum(sizes[best], counts), variances[best, np.arange(len(counts))]


def _widen_over_gaps(
    criterion: _Criterion, window: Window, sizes: Array, variances: Floats, is_missing: Array
) -> Array:
    """Return the smallest windows, from `sizes` up, that determine the values in every gap.

    A series keeps its size if such a window would fit its measurements much worse, or if the gaps
    are a large part of it.
    """
    runs, sizes = criterion.runs, sizes.copy()
    starts, lengths, rows = runs.bounds[:-1], np.diff(runs.bounds), np.arange(len(runs.x))
    first = np.minimum.reduceat(np.where(is_missing, len(rows), rows), starts)
    last = np.maximum.reduceat(np.where(is_missing, -1, rows), starts)
    is_gap = is_missing & (np.repeat(first, lengths) < rows) & (rows < np.repeat(last, lengths))
    is_active = np.logical_or.reduceat(is_gap, starts) & (sizes < lengths)
    for size in _list_candidates(criterion.degree, window, int(lengths.max()))[0].tolist():
        if not (series := np.flatnonzero(is_selected := is_active & (sizes <= size))).size:
            continue
        fixed, selected = window._replace(rows=size), stack_series(runs, series)
        new_variances = criterion.evaluate(series, fixed, np.zeros_like(series))[1]
        is_close = new_variances <= _MAX_VARIANCE_GROWTH * variances[series]
        # Without weights, the leverage of a missing row is its relative variance.
        leverages = criterion.fit(selected._replace(w=None), fixed)[1][:, 0]
        is_poor = is_gap[np.repeat(is_selected, lengths)] & ~(leverages <= _MAX_GAP_VARIANCE)
        poor_counts = np.add.reduceat(is_poor, selected.bounds[:-1], dtype=np.int64)
        is_close &= poor_counts <= _MAX_UNFITTED_FRACTION * lengths[series]
        is_determined = poor_counts == 0
        sizes[series[is_close & is_determined]] = size
        is_active[series] = is_close & ~is_determined & (size < lengths[series])
    return np.minimum(sizes, lengths)


class _Criterion:
    """Scores windows for the non-empty runs of one column."""

    def __init__(self, runs: Runs, degree: int, threads: int | None) -> None:
        self.degree, self._threads = degree, threads
        starts, lengths = runs.bounds[:-1], np.diff(runs.bounds)
        expand = partial(np.repeat, repeats=lengths)
        # Scale y and w to a maximum of 1, so that neither overflow nor rounding depends on units.
        y = runs.y[:, 0]
        low, high = np.fmin.reduceat(y, starts) / 2, np.fmax.reduceat(y, starts) / 2
        scales = np.where(high > low, high - low, 1)
        y = (y - expand(low + high)) / expand(scales)
        w, max_weights = None, np.ones(len(starts))
        if runs.w is not None:
            w = np.where(np.isnan(y), 0, runs.w[:, 0])
            max_weights = np.maximum.reduceat(w, starts)
            w = (w / expand(max_weights))[:, None]
        self.runs = runs._replace(y=y[:, None], w=w, noise=NoiseSpec("sigma", 1.0))
        self._counts = count_per_run(~np.isnan(self.runs.y), runs.bounds)[:, 0]
        self.variances: Floats | None = None  # of the scaled noise
        if runs.noise.is_known:
            sigmas = (runs.noise.sigma or 1) / scales / np.sqrt(max_weights)
            self.variances = np.maximum(sigmas**2, 1e-200)
        # Below the rounding error of y and of the fit, every RSS is equal and the penalty decides.
        resolution = 2.0**-40 + 2.0**-51 * abs(low + high) / scales
        total_weights = self._counts if w is None else np.add.reduceat(w[:, 0], starts)
        self._min_rss = total_weights * resolution**2

    def count_startup_rows(self, window: Window) -> Array:
        """Count the measurements at the start of each series that no trailing window can fit."""
        runs = self.runs
        if not window.trailing:
            return np.zeros_like(self._counts)
        x, rows = runs.x if runs.regressor is None else runs.regressor, np.arange(len(runs.x))
        starts, lengths = runs.bounds[:-1], np.diff(runs.bounds)
        is_new = is_measured = ~np.isnan(runs.y[:, 0])
        # A kernel gives its farthest row the weight 0, so it needs one more distinct x.
        for _ in range(self.degree + 1 + (window.kernel != "uniform")):
            first_rows = np.minimum.reduceat(np.where(is_new, rows, len(rows)), starts)
            is_new = is_new & (x != np.repeat(x.take(first_rows, mode="clip"), lengths))
        is_startup = is_measured & (rows < np.repeat(first_rows, lengths))
        return np.add.reduceat(is_startup, starts, dtype=np.int64)

    def fit(self, runs: Runs, window: Window) -> tuple[Floats, Floats]:
        return fit_with_leverages(runs, self.degree, window, self._threads)

    def evaluate(
        self, series: Array, window: Window, startup_counts: Array
    ) -> tuple[Floats, Floats, Floats]:
        """Return the scores, the residual variances, and lower bounds for larger windows' scores.

        The RSS tends to grow with the window, so the bounds assume that it never halves.
        """
        runs = self.runs if len(series) == len(self._counts) else stack_series(self.runs, series)
        values, leverages = self.fit(runs, window)
        squares = (runs.y - values) ** 2
        if runs.w is not None:
            squares *= runs.w
        is_unused = np.isnan(squares)
        squares[is_unused] = leverages[is_unused] = 0
        sum_runs = partial(np.add.reduceat, indices=runs.bounds[:-1], dtype=np.float64)
        counts = self._counts[series] - startup_counts
        unfitted_counts = counts - sum_runs(~is_unused[:, 0])
        trace = sum_runs(leverages[:, 0]) + unfitted_counts  # those count as interpolated
        rss = np.maximum(sum_runs(squares[:, 0]), self._min_rss[series])
        if self.variances is None:
            penalty = 2 * (trace + 1) / np.maximum(counts - trace - 2, 0)
            scores = counts * (np.log(rss / counts) + penalty)
            lower_bounds = counts * np.log(rss / counts / 2)
        else:
            chi_square = rss / self.variances[series]
            scores, lower_bounds = chi_square + 2 * trace, chi_square / 2
        scores[np.isnan(scores) | (unfitted_counts > _MAX_UNFITTED_FRACTION * counts)] = np.inf
        return scores, rss / np.maximum(counts - trace, 1), lower_bounds
