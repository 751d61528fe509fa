"""How far the SSR may rise above its minimum within the 95% confidence interval of a knot.

For noise with a variance s² on d degrees of freedom, the rise is d·s²·(exp(c/(d - ½)) - 1).
This is s²·c in a large sample, and close to the square of Student's t in a small one.
"""

import math

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._core.model import Model
from polylsq._regression.knots.likelihood import Columns, PieceFit, fit_pieces, list_noise_grids
from polylsq._regression.knots.rows import SeriesRows

# The critical values c. The position of a jump is not asymptotically normal.
_JUMP_QUANTILE = -2 * math.log(1 - math.sqrt(0.95))
# The chi-square quantile of 3.84 covers under 90% of weak knots, whose profile has many minima.
_CONTINUOUS_QUANTILE = 5.0
_JUMP_WINDOW_FRACTION = 1 / 20  # of the rows, on each side: their noise moves a jump


def compute_ssr_margins(
    rows: SeriesRows, knots: Floats, ssr: float, model: Model, continuity: int
) -> Floats:
    """The permitted rise for each knot; infinite if the variance of the noise is unknown."""
    parameter_count = count_parameters(rows, len(knots), model.degree, continuity)
    quantile = _JUMP_QUANTILE if continuity < 0 else _CONTINUOUS_QUANTILE
    residual_dof = len(rows.x) - parameter_count
    if rows.sigma and (model.errors == "classical" or residual_dof < 1):
        return np.full(len(knots), quantile * rows.sigma**2)
    if residual_dof < 1:
        return np.full(len(knots), np.inf)
    variances, dof = np.full(len(knots), ssr / residual_dof), np.full(len(knots), residual_dof)
    if model.errors != "classical" and ssr > len(rows.x) * rows.compute_resolution() ** 2:
        fit = fit_pieces(rows, knots, model.degree, continuity)
        directions = Columns(_compute_directions(rows, knots, fit, continuity))
        variances, dof = _average_noise_models(rows, fit, directions, model.errors, residual_dof)
    margins = dof * variances * np.expm1(quantile / (dof - 0.5))
    return np.asarray(np.maximum(margins, quantile * rows.sigma**2))


def count_parameters(rows: SeriesRows, knot_count: int, degree: int, continuity: int) -> int:
    """The coefficients and the positions of the knots."""
    return degree + 1 + len(rows.others) + knot_count * (degree - continuity + 1)


def _compute_directions(rows: SeriesRows, knots: Floats, fit: PieceFit, continuity: int) -> Floats:
    """For each knot, the component of the noise that moves it."""
    row_count, starts = len(rows.x), np.searchsorted(rows.x, knots)[:, None]
    if continuity < 0:
        distances = np.abs(np.arange(row_count) + 0.5 - starts)
        return np.asarray(distances < max(row_count * _JUMP_WINDOW_FRACTION, 3), float)
    powers = ((rows.x - knots[:, None]) / rows.x[-1]) ** continuity
    return fit.remove_terms(rows.apply_weights(powers * (np.arange(row_count) >= starts)))


def _average_noise_models(
    rows: SeriesRows, fit: PieceFit, directions: Columns, errors: str, dof: int
) -> tuple[Floats, Floats]:
    """The variance along each direction, and its degrees of freedom.

    The single best model would undercover, so all are weighted by their restricted likelihood.
    """
    deviances, log_variances = [], []
    for grid in list_noise_grids(rows, fit, errors):
        fits = grid.fit_models(fit, len(rows.x) * rows.compute_resolution() ** 2)
        deviances.append(
            dof * np.log(fits.ssr) + fits.log_determinants + fits.information + grid.penalties
        )
        log_variances.append(np.log(grid.compute_variances(directions) * fits.ssr[:, None] / dof))
    deviance, logs = np.concatenate(deviances), np.concatenate(log_variances)
    weights = np.exp((deviance.min() - deviance) / 2)
    mean = np.average(logs, 0, weights)
    spread = np.average((logs - mean) ** 2, 0, weights)
    # The logarithm of a chi-square variable has a variance of about 2/dof. The spread is raised
    # by half, as a searched knot absorbs correlated noise, and short series would undercover.
    return np.exp(mean), np.maximum(1 / (1 / dof + 1.5 * spread / 2), 1)
