"""Finds the knots of one series: a given number, or the number that minimises a criterion.

The criterion is BIC under the best noise model of `likelihood`, with or without outliers. A search
fits noise better than a linear parameter does, so a position costs ln n, and twice that at a jump.
"""

import math
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._core.model import Model
from polylsq._core.pieces import Pieces
from polylsq._regression.knots.intervals import compute_ssr_margins, count_parameters
from polylsq._regression.knots.likelihood import (
    PieceFit,
    create_cycle_grids,
    fit_pieces,
    list_noise_grids,
)
from polylsq._regression.knots.rows import SeriesRows
from polylsq._regression.knots.search import Candidate, KnotSearch
from polylsq._regression.noise.model import MAX_OUTLIERS

MAX_AUTO_KNOTS = 20
_LOOKAHEAD_COUNTS = 3  # a peak needs three continuous knots before the criterion falls
_MIN_POSITION_PENALTY = 5.5  # ln n alone gives false knots in 5% of short straight lines
_MIN_OUTLIER_ROWS = 10
_MIN_ROWS_PER_OUTLIER = 6  # a larger share of a short series could be a piece
_MAX_EXCLUDED_ROWS = 20
_OUTLIER_PENALTY = 3  # times ln n
_MAX_LEVERAGE = 0.999
_NO_KNOTS = Candidate(np.empty(0), math.nan)


class Selection(NamedTuple):
    """The knots that were found, as offsets in `rows`, which may omit outliers."""

    rows: SeriesRows
    search: KnotSearch
    candidate: Candidate

    def compute_intervals(self, model: Model, pieces: Pieces) -> Floats:
        """The 95% confidence limits, with shape (knots, 2)."""
        knots, ssr = self.candidate.knots, self.candidate.ssr
        if not len(knots):
            return np.empty((0, 2))
        margins = compute_ssr_margins(self.rows, knots, ssr, model, pieces.continuity)
        if np.isinf(margins).any():
            return np.tile([0, self.rows.x[-1]], (len(knots), 1))
        return self.search.compute_intervals(self.candidate, ssr + margins)


class _Score(NamedTuple):
    best: float
    independent: float  # under independent noise
    outliers: tuple[int, ...] = ()  # the rows that the best model excludes


def create_search(rows: SeriesRows, degree: int, pieces: Pieces) -> KnotSearch:
    weights = None if rows.sqrt_weights is None else rows.sqrt_weights**2
    min_rows = pieces.get_min_rows(degree)
    return KnotSearch(rows.x, rows.y, weights, rows.others, degree, pieces.continuity, min_rows)


def select_knots(rows: SeriesRows, degree: int, pieces: Pieces) -> Selection | None:
    """Return None if the rows cannot hold a given number of knots."""
    if pieces.knot_count != "auto":
        search = create_search(rows, degree, pieces)
        count = pieces.required_count
        candidate = search.find_knots(count) if count else _NO_KNOTS
        return None if candidate is None else Selection(rows, search, candidate)
    max_outliers = len(rows.x) // _MIN_ROWS_PER_OUTLIER
    selection, outliers = _select_count(rows, degree, pieces, max_outliers)
    if outliers:  # they may have attracted knots, or hidden them
        inliers = rows.subset(np.delete(np.arange(len(rows.x)), outliers))
        # The passes share one limit, or together they could exclude a whole piece.
        selection = _select_count(inliers, degree, pieces, max_outliers - len(outliers))[0]
    return selection


def _select_count(
    rows: SeriesRows, degree: int, pieces: Pieces, max_outliers: int
) -> tuple[Selection, tuple[int, ...]]:
    search, continuity = create_search(rows, degree, pieces), pieces.continuity
    row_count, min_ssr = len(rows.x), len(rows.x) * rows.compute_resolution() ** 2
    best_candidate, best = _NO_KNOTS, _Score(math.inf, math.inf)
    min_independent, last_improvement = math.inf, 0
    for count in range(min(search.max_knot_count, MAX_AUTO_KNOTS) + 1):
        parameter_count = count_parameters(rows, count, degree, continuity)
        if count > last_improvement + _LOOKAHEAD_COUNTS or parameter_count >= row_count:
            break
        if (candidate := search.find_knots(count) if count else _NO_KNOTS) is None:
            break
        fit = fit_pieces(rows, candidate.knots, degree, continuity)
        if fit.ssr <= min_ssr:
            return Selection(rows, search, candidate), ()
        penalty = _compute_penalty(rows, count, degree, continuity)
        score = _score_fit(rows, fit, parameter_count, penalty, min_ssr, max_outliers)
        # Autocorrelation can explain many real knots until nearly all are in the model.
        if score.best < best.best or score.independent < min_independent:
            min_independent, last_improvement = min(score.independent, min_independent), count
        if score.best < best.best:
            best_candidate, best = candidate, score
    return Selection(rows, search, best_candidate), best.outliers


def _compute_penalty(rows: SeriesRows, knot_count: int, degree: int, continuity: int) -> float:
    """A jump's parameters depend only on its share of the rows, which replaces n."""
    log_rows = math.log(len(rows.x) / (max(knot_count, 1) if continuity < 0 else 1))
    position_penalty = max(log_rows * (2 if continuity < 0 else 1), _MIN_POSITION_PENALTY)
    knot_penalty = (degree - continuity) * log_rows + position_penalty
    shared_count = count_parameters(rows, 0, degree, continuity)
    return shared_count * math.log(len(rows.x)) + knot_count * knot_penalty


def _score_fit(
    rows: SeriesRows,
    fit: PieceFit,
    parameter_count: int,
    penalty: float,
    min_ssr: float,
    max_outliers: int,
) -> _Score:
    """The better score of the fit and of the fit without its outliers."""
    score = _score_noise_models(rows, fit, parameter_count, penalty, min_ssr)
    fit, outliers = _exclude_outliers(fit, parameter_count, min_ssr, max_outliers)
    if not outliers:
        return score
    penalty += len(outliers) * _OUTLIER_PENALTY * math.log(len(rows.x))
    other = _score_noise_models(rows, fit, parameter_count, penalty, min_ssr)
    best = min(score, other._replace(outliers=outliers))
    return best._replace(independent=min(score.independent, other.independent))


def _exclude_outliers(
    fit: PieceFit, parameter_count: int, min_ssr: float, max_outliers: int
) -> tuple[PieceFit, tuple[int, ...]]:
    """Exclude the largest residuals in turn, and return the best fit under independent noise."""
    row_count, outliers = len(fit.residuals), list[int]()
    log_rows, best, gain = math.log(row_count), (fit, tuple(outliers)), 0.0
    max_count = min(max(row_count // 10, MAX_OUTLIERS), _MAX_EXCLUDED_ROWS, max_outliers)
    max_count = min(max_count, row_count - parameter_count - _MIN_OUTLIER_ROWS // 2)
    for _ in range(max_count if row_count >= _MIN_OUTLIER_ROWS else 0):
        leverage = np.einsum("ji,ji->i", fit.terms, fit.terms)
        reductions = fit.residuals**2 / np.where(leverage < _MAX_LEVERAGE, 1 - leverage, np.inf)
        row, ssr = int(reductions.argmax()), fit.ssr
        # Less than the penalty suffices to continue, as other outliers inflate the SSR.
        if ssr <= min_ssr or reductions[row] < -math.expm1(-2 * log_rows / row_count) * ssr:
            break
        fit = fit.exclude_row(row)
        outliers.append(row)
        gain += row_count * math.log(ssr / max(fit.ssr, min_ssr)) - _OUTLIER_PENALTY * log_rows
        if gain > 0:  # since the best fit so far
            best, gain = (fit, tuple(outliers)), 0.0
    return best


def _score_noise_models(
    rows: SeriesRows, fit: PieceFit, parameter_count: int, penalty: float, min_ssr: float
) -> _Score:
    row_count, scores = len(rows.x), []
    # An estimated variance lets a small sample overfit, which this factor corrects as in AICc.
    corrected_penalty = penalty * row_count / max(row_count - parameter_count - 1, 0.01)
    for grid in list_noise_grids(rows, fit) + create_cycle_grids(fit, parameter_count):
        fits = grid.fit_models(fit, min_ssr)
        deviances = row_count * (np.log(fits.ssr / row_count) + 1) + fits.log_determinants
        scores.append(float((deviances + grid.penalties).min()) + corrected_penalty)
    if rows.sigma:  # the other models remain, with one more parameter, in case sigma is too small
        scores = [score + math.log(row_count) + 2 for score in scores]
        deviance = fit.ssr / rows.sigma / rows.sigma + 2 * row_count * math.log(rows.sigma)
        scores[0] = min(scores[0], deviance + penalty)
    return _Score(min(scores), scores[0])
