"""The outlier test, and the variance functions that can explain apparent outliers.

Outliers mask one another, by biasing the curve and inflating sigma. So all suspects are deleted,
and each is tested as a new observation against the remaining fit, with Bonferroni's factor n.
With one suspect, that is the usual test of the largest studentised residual.

If x spans decades and the variance grows with x, the last few rows resemble outliers. So the fit
is repeated under each variance function, and restricted likelihoods are compared. Their ratio is
independent of the curve and of sigma, and under homoscedasticity exceeds R with probability < 1/R.

A suspect is a row with a large residual, e is the weighted residuals, and `design_matrix` defines
z. A weight rule derives weights from x, such as "1/x".
"""

import math
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._regression.design_matrix import DesignMatrix
from polylsq._regression.diagnostics.patterns import MEAN_ABSOLUTE_VALUE, ScaleTrend
from polylsq._regression.distributions import compute_t_tails

_SUSPECT_THRESHOLD = 2.5  # in sigmas
_TRIMMED_VARIANCE = 0.9113  # of standard normal noise truncated at that threshold
_MAX_PASSES = 8  # of the search for masked outliers
_ROUNDING_ERROR = 1e-13  # the rounding error of a scaled residual after deleting an outlier
# The decimal and binary resolutions to which y may have been rounded.
_QUANTIZATION_STEPS = sorted(
    {*(10.0**-k for k in range(10)), *(2.0**-k for k in range(11))}, reverse=True
)

# Keyed by the power of x in the standard deviation.
WEIGHT_RULE_BY_POWER = {0.5: "1/x", 1.0: "1/x^2"}
# To model noise with a constant component, x is offset by these fractions of its range.
_OFFSET_FRACTIONS = (0.04, 0.15)
_PRIORS = (4, 4, 1, 1)  # relative prior weights of the two rules and the two offsets
_MIN_SSR = 1e-20  # a smaller SSR means that the rows lie exactly on one curve


class OutlierTest(NamedTuple):
    """The result of the outlier test for each row."""

    p_values: Floats  # Bonferroni-adjusted; 1 for a row that is not a suspect
    scaled_residuals: Floats  # the residuals from the fit without the suspects


def run_outlier_test(
    design: DesignMatrix,
    e: Floats,
    variance_factors: Floats,
    dof: Floats,
    min_sigma: Floats,
    trend: ScaleTrend | None,
) -> OutlierTest:
    """Test the suspects. `e` has sigma near 1 without outliers, and `min_sigma` bounds it below."""
    deletion_fit = _DeletionFit(design, e, _find_suspects(design, e, variance_factors, dof), dof)
    sigmas = np.ones(len(dof))
    for _ in range(_MAX_PASSES):  # a huge outlier masks smaller ones
        if not (
            has_shrunk := (deletion_fit.sigmas < sigmas / 4)
            & (deletion_fit.sigmas > _ROUNDING_ERROR)
        ).any():
            break
        sigmas = np.where(has_shrunk, deletion_fit.sigmas, 0)
        inlier_e = np.where(deletion_fit.is_suspect, 0, deletion_fit.scaled_residuals)
        is_new = _find_suspects(design, inlier_e, variance_factors, deletion_fit.dof)
        is_new &= design.broadcast_rows(
            has_shrunk & (design.sum_by_series(is_new) <= deletion_fit.dof / 2)
        )
        deletion_fit = _DeletionFit(design, e, deletion_fit.is_suspect | is_new, dof)

    rows, group_indices = deletion_fit.rows, deletion_fit.group_indices
    noise = np.fmax(deletion_fit.sigmas, np.maximum(min_sigma, _ROUNDING_ERROR))[group_indices]
    if trend:
        noise = np.fmax(noise, trend.evaluate_rows(rows, group_indices))
    stderr = noise * np.sqrt(1 + deletion_fit.compute_variances())
    scores = np.abs(deletion_fit.scaled_residuals[rows]) / stderr
    is_sigma_known = (min_sigma > deletion_fit.sigmas)[group_indices]
    tails = compute_t_tails(
        np.where(is_sigma_known, np.inf, deletion_fit.dof[group_indices]), scores
    )
    p_values = np.ones(len(e))
    p_values[rows] = tails * np.diff(design.bounds)[group_indices]
    return OutlierTest(p_values, deletion_fit.scaled_residuals)


def mark_quantization_errors(design: DesignMatrix, y: Floats, deviations: Floats) -> Array:
    """Whether each deviation is within about one quantisation step of its series' y."""
    is_within, deviations = np.zeros(len(y), bool), np.abs(deviations)
    for step in _QUANTIZATION_STEPS:
        if not (is_near := deviations < 1.5 * step).any():
            break
        is_near[is_near] = _is_multiple(y[is_near], step)
        if is_near.any():
            is_within |= is_near & design.broadcast_rows(
                design.sum_by_series(~_is_multiple(y, step)) == 0
            )
    return is_within


def _is_multiple(y: Floats, step: float) -> Array:
    counts = y / step
    return np.asarray(np.abs(counts - np.rint(counts)) < 1e-4)


def _find_suspects(design: DesignMatrix, e: Floats, variance_factors: Floats, dof: Floats) -> Array:
    """Flag large residuals, by the mean absolute residual or, in small samples, studentised."""
    magnitudes = np.nan_to_num(np.abs(e) / np.sqrt(variance_factors))
    robust_sigma = design.sum_by_series(magnitudes) / np.diff(design.bounds) / MEAN_ABSOLUTE_VALUE
    deleted_sigma = np.sqrt(design.sum_squares(e) / (dof - 1 + _SUSPECT_THRESHOLD**2))
    thresholds = _SUSPECT_THRESHOLD * np.minimum(robust_sigma, deleted_sigma)
    return np.asarray(magnitudes > design.broadcast_rows(thresholds))


class _DeletionFit:
    """The fit without the suspects. As z·z' = I and z·e = 0, it needs only their rows."""

    def __init__(self, design: DesignMatrix, e: Floats, is_suspect: Array, dof: Floats) -> None:
        self.is_suspect, self.rows = is_suspect, np.flatnonzero(is_suspect)
        self.group_indices = np.searchsorted(design.bounds, self.rows, "right") - 1
        bounds = np.searchsorted(self.rows, design.bounds)
        self.suspects = suspects = DesignMatrix(
            bounds, design.z[:, self.rows], e[self.rows], None, None, None
        )
        suspect_counts, term_count = np.diff(bounds), len(design.z)
        products = [suspects.project_values(term) for term in suspects.z]
        deleted_gram = np.stack(products).transpose(2, 0, 1)
        self.inverses = np.zeros_like(deleted_gram)
        # The ridge avoids a singular matrix if the other rows do not determine the curve.
        has_suspects = suspect_counts > 0
        grams = (1 + 1e-13) * np.eye(term_count) - deleted_gram[has_suspects]
        self.inverses[has_suspects] = np.linalg.inv(grams)
        shift = np.einsum("sjk,ks->js", self.inverses, suspects.project_values(suspects.residuals))
        self.scaled_residuals = e + design.combine_terms(shift)
        self.dof = np.where(dof > suspect_counts, dof - suspect_counts, math.nan)
        inlier_e = np.where(is_suspect, 0, self.scaled_residuals)
        # The first suspect is allowed for by Bonferroni's factor, and the others by trimming.
        trimming = np.where(suspect_counts > 1, _TRIMMED_VARIANCE, 1)
        self.sigmas = np.sqrt(design.sum_squares(inlier_e) / self.dof / trimming)

    def compute_variances(self) -> Floats:
        """The variance of this fit's curve at each suspect, for sigma = 1."""
        z = self.suspects.z
        terms = (z[j] * self.suspects.combine_terms(self.inverses[:, j].T) for j in range(len(z)))
        return sum(terms, np.zeros(len(self.rows)))


class VarianceFunction(NamedTuple):
    """For each series, a standard deviation proportional to (offset + x - lowest x)^power."""

    power: Floats
    offset: Floats
    is_weight_rule: Array  # whether the offset is the lowest x, so that a weight rule matches
    p: Floats  # an upper bound on the p-value under homoscedasticity


def select_variance_function(
    design: DesignMatrix, e: Floats, lows: Floats, is_excluded: Array, dof: Floats
) -> VarianceFunction:
    """Return the most likely function. `lows` has the lowest x, or NaN where no rule applies."""
    dof, likelihoods = dof - design.sum_by_series(is_excluded), []
    candidates = [(power, lows) for power in WEIGHT_RULE_BY_POWER]
    candidates += [(1.0, fraction * design.x_spans) for fraction in _OFFSET_FRACTIONS]
    for power, offsets in [(0.0, lows), *candidates]:
        sqrt_weights = compute_sqrt_weights(design, offsets, np.full(len(lows), power))
        log_jacobian = design.sum_by_series(np.where(is_excluded, 0, np.log(sqrt_weights)))
        sqrt_weights[is_excluded] = 0
        residuals, log_determinant = _reweight_design(design, e, sqrt_weights)[1:]
        ssr = design.sum_squares(residuals)
        if not power:
            dof[~(ssr > _MIN_SSR)] = np.nan
        likelihoods.append(log_jacobian - log_determinant - dof / 2 * np.log(ssr))
    ratios = np.array(likelihoods[1:]) - likelihoods[0]
    priors = np.where(np.isnan(ratios), 0, np.array(_PRIORS)[:, None])
    ratios = np.nan_to_num(ratios, nan=-np.inf) + np.log(priors / priors.sum(axis=0))
    best = ratios.argmax(axis=0), np.arange(len(lows))
    powers, all_offsets = map(np.array, zip(*candidates, strict=True))
    p_values = np.where(dof > 0, 1 / np.exp(ratios).sum(axis=0), np.nan)
    return VarianceFunction(
        powers[best[0]], all_offsets[best], best[0] < len(WEIGHT_RULE_BY_POWER), p_values
    )


def compute_sqrt_weights(design: DesignMatrix, lows: Floats, powers: Floats) -> Floats:
    """√w of each row under a variance function. It is 1 where the power is 0, for any x."""
    relative_x = 1 + design.x_offsets / design.broadcast_rows(lows)
    return np.asarray(relative_x ** design.broadcast_rows(-powers))


def compute_weighted_p_values(
    design: DesignMatrix, e: Floats, sqrt_weights: Floats, dof: Floats
) -> Floats:
    z, e, _ = _reweight_design(design, e, sqrt_weights)
    weighted = design._replace(z=z)
    e /= weighted.broadcast_rows(np.sqrt(weighted.sum_squares(e) / dof))
    variance_factors = weighted.compute_variance_factors(weighted.compute_leverage())
    return run_outlier_test(weighted, e, variance_factors, dof, 0 * dof, None).p_values


def _reweight_design(
    design: DesignMatrix, e: Floats, sqrt_weights: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return z and e under additional weights, by Gram-Schmidt, and ln det of its R factor."""
    z, e = design.z * sqrt_weights, e * sqrt_weights
    log_determinant = np.zeros(len(design.bounds) - 1)
    for j, term in enumerate(z):
        norm = np.sqrt(design.sum_squares(term))
        norm[norm == 0] = 1  # a term that this series does not have
        term /= design.broadcast_rows(norm)
        log_determinant += np.log(norm)
        for later in (*z[j + 1 :], e):
            later -= term * design.broadcast_rows(design.dot_by_series(term, later))
    return z, e, log_determinant
