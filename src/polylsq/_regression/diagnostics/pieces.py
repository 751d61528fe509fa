"""The tests for a curve that has too few knots."""

from collections.abc import Iterator

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._regression.design_matrix import DesignMatrix
from polylsq._regression.piecewise.equations import PiecewiseEquations
from polylsq._regression.solving import Solution

_MIN_RELATIVE_NORM = 1e-10  # squared; with less left, the model already spans the term
_MIN_BIN_ROWS, _BINS_PER_PIECE, _MIN_BIN_COUNT = 24, 4, 16
_BIN_DEGREE = 2
_MAX_NOISE_FRACTION, _NEGLIGIBLE_FRACTION = 0.5, 0.003  # of SSR, that the bins leave
_MAX_WHITE_CORRELATION = 0.1


def _split_rows(design: DesignMatrix, row_counts: Array) -> tuple[DesignMatrix, Floats]:
    """Treat consecutive ranges of rows as series. Also return x, mapped to [-1, 1] in each."""
    ranges = design._replace(bounds=np.append(0, row_counts.cumsum()))
    lows, highs = (
        design.x_offsets[rows.clip(0, len(design.x_offsets) - 1)]
        for rows in (ranges.bounds[:-1], ranges.bounds[1:] - 1)
    )
    x = 2 * design.x_offsets - ranges.broadcast_rows(lows + highs)
    return ranges, np.nan_to_num(x / ranges.broadcast_rows(highs - lows))


def iterate_local_terms(
    solution: Solution, design: DesignMatrix, weights: Floats, e: Floats
) -> Iterator[tuple[Floats, Array]]:
    """Yield an even and an odd term, each with the number of pieces that it was chosen from.

    A term has a higher degree in one piece, keeps the continuity, and is 0 elsewhere. In each
    series it is in the piece where it would remove most of SSR.
    """
    equations, pieces = solution.equations, solution.model.pieces
    assert isinstance(equations, PiecewiseEquations) and pieces
    row_counts = equations.piece_row_counts * solution.is_fitted[:, None]
    by_piece, u = _split_rows(design, row_counts.ravel())
    envelope = weights * (1 - u**2) ** (pieces.continuity + 1)
    lowest_power = max(solution.model.degree - 2 * pieces.continuity - 1, 0)
    for term in (envelope * u**lowest_power, envelope * u ** (lowest_power + 1)):
        totals = by_piece.sum_squares(term)
        norms = totals - (by_piece.project_values(term) ** 2).sum(axis=0)
        reductions = by_piece.dot_by_series(term, e) ** 2 / norms
        reductions = np.where(norms > _MIN_RELATIVE_NORM * totals, reductions, -1)
        reductions = reductions.reshape(row_counts.shape)
        is_best = np.arange(row_counts.shape[1]) == reductions.argmax(axis=1)[:, None]
        yield term * by_piece.broadcast_rows(is_best.ravel()), (reductions >= 0).sum(axis=1)


def mark_smooth_residuals(solution: Solution, design: DesignMatrix, e: Floats) -> Array:
    """Whether each series' autocorrelation is a smooth signal, which more knots would follow.

    A quadratic in each of a few bins per piece removes such a signal, and leaves white noise or
    almost nothing. Autocorrelated noise stays autocorrelated.
    """
    n = np.diff(design.bounds)
    if not n.any():
        return np.zeros(len(n), bool)
    piece_counts = solution.knot_counts + 1 if solution.model.pieces else 1
    bin_counts = np.maximum(_BINS_PER_PIECE * piece_counts, _MIN_BIN_COUNT)
    bin_counts = np.minimum(bin_counts, n // _MIN_BIN_ROWS).clip(1)[:, None]
    edges = np.minimum(np.arange(bin_counts.max() + 1), bin_counts) * n[:, None] // bin_counts
    bins, u = _split_rows(design, np.diff(edges).ravel())
    weights = 1 if design.sqrt_weights is None else design.sqrt_weights / design.sqrt_weights.max()
    terms, noise = [weights * u**power for power in range(_BIN_DEGREE + 1)], e.copy()
    for index, term in enumerate(terms):  # Gram-Schmidt
        for later in (*terms[index + 1 :], noise):
            factors = np.nan_to_num(bins.dot_by_series(term, later) / bins.sum_squares(term))
            later -= term * bins.broadcast_rows(factors)
    # Each bin counts equally, as the few that hold a kink or a jump keep some signal.
    sums, shape = bins.sum_squares(noise), (len(n), -1)
    correlations = np.nan_to_num(bins.sum_lag_products(noise) / sums).reshape(shape)
    is_white = correlations.sum(axis=1) / bin_counts[:, 0] < _MAX_WHITE_CORRELATION
    descending = -np.sort(-sums.reshape(shape), axis=1)
    medians = np.take_along_axis(descending, (bin_counts - 1) // 2, axis=1) * bin_counts
    ssr = design.sum_squares(e)
    is_signal = is_white & (design.sum_squares(noise) < _MAX_NOISE_FRACTION * ssr)
    return np.asarray(is_signal | (medians[:, 0] < _NEGLIGIBLE_FRACTION * ssr))
