"""The knot search for a robust loss, which omits the outliers so that they attract no knot.

Running medians give the first inliers. The search then alternates with a bisquare fit at its knots,
whose residuals give the next inliers. This runs from a short and a long window, as only the first
keeps short pieces and only the second removes bursts of outliers.
"""

from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.pieces import Pieces
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._kernels import regression as kernels
from polylsq._kernels import smoothing as window_kernels
from polylsq._kernels.regression import records as layout
from polylsq._regression.knots.likelihood import fit_pieces
from polylsq._regression.knots.rows import SeriesRows
from polylsq._regression.knots.selection import Selection, select_knots
from polylsq._regression.robust import NORMAL_QUARTILE, OUTLIER_LIMIT

_MAX_ITERATIONS = 5
_SHORT_HALF_WINDOW, _MAX_HALF_WINDOW = 2, 50
_START_LIMIT = 3  # in sigmas; an inlier that the start omits returns in the next iteration


class _Trial(NamedTuple):
    selection: Selection
    residuals: Floats  # of all rows, weighted
    scale: float


def select_knots_robustly(rows: SeriesRows, degree: int, pieces: Pieces) -> Selection | None:
    row_count = len(rows.x)
    detrended = _compute_robust_residuals(rows, EMPTY_ARRAY, degree, pieces.continuity)
    if rows.sqrt_weights is not None:
        detrended /= rows.sqrt_weights
    piece_count = 1 + (pieces.knot_count if isinstance(pieces.knot_count, int) else 2)
    long_half_window = min(row_count // (4 * piece_count), _MAX_HALF_WINDOW)
    half_windows = sorted({_SHORT_HALF_WINDOW, max(long_half_window, _SHORT_HALF_WINDOW)})
    starts = [_mark_local_inliers(rows, detrended, half_window) for half_window in half_windows]
    trials = [trial for start in starts if (trial := _iterate_search(rows, start, degree, pieces))]
    if not trials:
        return select_knots(rows, degree, pieces)
    scale = min(trial.scale for trial in trials)

    def compute_loss(trial: _Trial) -> float:
        ratios = np.minimum(np.abs(trial.residuals), _START_LIMIT * scale) / scale
        # A piece must explain more than a few outliers would cost.
        penalty = len(trial.selection.candidate.knots) * 3 * np.log(row_count)
        return float(ratios @ ratios + penalty)

    return min(trials, key=compute_loss).selection


def _iterate_search(
    rows: SeriesRows, is_inlier: Array, degree: int, pieces: Pieces
) -> _Trial | None:
    trial = None
    for _ in range(_MAX_ITERATIONS):
        if not is_inlier.any():
            break
        if (selection := select_knots(rows.subset(is_inlier), degree, pieces)) is None:
            break
        knots = rows.convert_offsets(selection.candidate.knots, is_inlier)
        residuals = _compute_robust_residuals(rows, knots, degree, pieces.continuity)
        scale = max(rows.sigma or _estimate_scale(residuals), selection.rows.compute_resolution())
        trial, previous = _Trial(selection, residuals, scale), is_inlier
        is_inlier = np.abs(residuals) <= OUTLIER_LIMIT * scale
        if np.array_equal(is_inlier, previous):
            break
    return trial


def _mark_local_inliers(rows: SeriesRows, values: Floats, half_window: int) -> Array:
    """Whether each value is near the median of its window, which follows steps and slopes."""
    length = min(2 * half_window + 1, len(values))
    starts = (np.arange(len(values)) - half_window).clip(0, len(values) - length)
    medians = np.empty((1, len(values)))
    edges = np.array([starts, starts + length])
    window_kernels.compute_window_medians(values[None], edges, length, medians)
    deviations = rows.apply_weights(values - medians[0])
    # Many values equal their median, so differences give the better scale in a short window.
    differences = np.diff(values, prepend=values[0]) / np.sqrt(2)
    scale = max(map(_estimate_scale, (deviations, rows.apply_weights(differences))))
    rounding_error = rows.precision * np.abs(rows.apply_weights(rows.y + rows.y_centre))
    return np.asarray(np.abs(deviations) <= _START_LIMIT * scale + rounding_error)


def _estimate_scale(residuals: Floats) -> float:
    return float(np.median(np.abs(residuals))) / NORMAL_QUARTILE


def _compute_robust_residuals(
    rows: SeriesRows, knots: Floats, degree: int, continuity: int
) -> Floats:
    fit, y = fit_pieces(rows, knots, degree, continuity), np.ascontiguousarray(rows.y)
    pseudo_y, statistics = np.empty(len(y)), np.empty((1, layout.STATISTICS_WIDTH))
    kernels.compute_pseudo_observations(
        fit.terms, y, EMPTY_ARRAY if rows.sqrt_weights is None else rows.sqrt_weights,
        np.array([0, len(y)]), pseudo_y, statistics, layout.BISQUARE, rows.sigma, True, True,
    )  # fmt: skip
    is_present = ~np.isnan(pseudo_y)  # an exact fit has no value at its outliers
    weighted = rows.apply_weights(pseudo_y)[is_present]
    coefficients = np.linalg.lstsq(fit.terms[:, is_present].T, weighted)[0]
    return np.asarray(rows.apply_weights(y) - coefficients @ fit.terms)
