"""Chooses a degree from moments, under the noise model that an earlier fit found.

There are no residuals, so the earlier covariance V of the orthonormal terms is rescaled to the
merged rows. If the terms from k up are only noise, s'V⁻¹s is chi-square distributed for their
projections s, and the criterion is that of a known sigma. A history (`NoiseHistory`) stores the
earlier noise model, with the row count, degree and sigma of its analysis. `noise.model` defines
the analysis and its listed series.

A short series underestimates a slow correlation, so an increase in degree competes with drift:
additional variance in the polynomial terms, which is estimated from their projections.

A spline has no degree to choose, so only V is rescaled.
"""

import contextlib

import numpy as np

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.model import MAX_UNCHECKED_DEGREE, Model
from polylsq._core.options import NoiseSpec
from polylsq._kernels.regression.noise import layout
from polylsq._kernels.regression.records import UNCHECKED_TERM_COUNT
from polylsq._regression.noise.model import (
    DEGREE,
    FIELD_COUNT,
    MEAN_VARIANCE,
    ROW_COUNT,
    SIGMA,
    NoiseHistory,
    NoiseModel,
)
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.residuals import mark_exact_fits
from polylsq._regression.solving import Solution
lazy from polylsq._regression.covariance import add_outlier_rows, compute_outlier_effects
lazy from polylsq._regression.noise.design import compute_orders, count_polynomial_terms
lazy from polylsq._regression.piecewise.equations import PiecewiseEquations

# Drift multiplies the variance of a term by 1 + gain / order**exponent. Under short correlation,
# the exponents describe a longer correlation, a random walk and an integrated random walk.
_DRIFT_EXPONENTS = np.array([0, 2, 4])
_DRIFT_GAINS = 2.0 ** np.arange(40)
_DRIFT_PENALTY = 2.0
_UNCHECKED_DEGREE_PENALTY = 8.0  # for each new term above MAX_UNCHECKED_DEGREE
_MIN_DRIFT_DOF = 3
_DRIFT_BATCH_SIZE = 256  # series; limits the memory for the table of scores


def get_history(solution: Solution) -> NoiseHistory | None:
    """Return the fit's noise history, or None if its residuals were never analysed."""
    if solution.history is not None or not solution.noise_model.is_analyzed:
        return solution.history
    fields = np.zeros((solution.series_count, FIELD_COUNT))
    fields[:, ROW_COUNT] = solution.row_counts
    fields[:, DEGREE] = solution.degree
    fields[:, SIGMA] = np.nan_to_num(solution.unit_sigma)
    noise_model = solution.noise_model.without_sandwich()
    listed = noise_model.listed_series
    mean_variances = _compute_mean_variance(solution.subset(listed), noise_model.subset(listed))
    fields[listed, MEAN_VARIANCE] = mean_variances
    return NoiseHistory(noise_model, fields)


@np.errstate(all="ignore")  # a series that overflows gets NaN errors
def solve_moments(
    equations: NormalEquations, model: Model, noise: NoiseSpec, history: NoiseHistory | None
) -> Solution:
    """Solve merged or loaded sums. A polynomial of fixed degree has classical errors."""
    if model.monotonic:
        unconstrained = solve_moments(equations, model._replace(monotonic=None), noise, history)
        return unconstrained.constrain(model.monotonic)
    solution = Solution(equations, model.classical, noise)
    if not model.has_auto_degree and model.errors == "classical":
        solution.history = history
        return solution
    history = history or NoiseHistory.create_empty(solution.series_count)
    # Below the analysed degree the residuals hold misfit, which the noise model does not describe.
    is_valid = history.fields[:, DEGREE] <= model.degree
    history = history.reindex(np.where(is_valid, np.arange(solution.series_count), -1))
    resized = history.noise_model.resize(solution.terms.parameter_count)
    if model.needs_gram:
        model = model._replace(degree=solution.model.degree)
        resized = _align_terms(solution, history, resized)
    series, matrices, parameters = resized.get_rows()
    fields, is_fitted = history.fields[series], solution.is_fitted

    is_changed = is_fitted[series] & (solution.row_counts[series] != fields[:, ROW_COUNT])
    changed = np.flatnonzero(is_changed)
    scales = np.ones(len(series))
    for rows, chunk in solution.iterate_subset_chunks(series[changed]):
        indices = changed[rows]
        chunk_model = NoiseModel.from_rows(
            len(indices), np.arange(len(indices)), matrices[indices], parameters[indices]
        )
        matrices[indices], parameters[indices], scales[indices] = _adapt_noise_model(
            chunk, chunk_model, fields[indices]
        )

    unchecked_series = np.setdiff1d(
        np.flatnonzero(_mark_unchecked_degrees(solution, history)), series
    )
    rejected_parameters = np.zeros((len(unchecked_series), parameters.shape[1]))
    rejected_parameters[:, layout.TERMS] = UNCHECKED_TERM_COUNT
    noise_model = NoiseModel.from_rows(
        solution.series_count,
        np.append(series, unchecked_series),
        np.concatenate([matrices, np.zeros((len(unchecked_series), *matrices.shape[1:]))]),
        np.concatenate([parameters, rejected_parameters]),
    )._replace(is_applied=model.errors == "auto")
    solution.apply_term_counts(noise_model)

    # The matrices are relative to the sigma at the degree that was just chosen.
    ratios = fields[:, SIGMA] * scales / solution.unit_sigma[series]
    noise_model.matrices[: len(series)] *= ratios[:, None, None]
    noise_model.parameters[: len(series), layout.NOISE_RATIO] *= ratios
    if not model.needs_gram:
        add_outlier_rows(solution)
    solution.set_noise_model(model, noise_model)
    solution.history = history
    return solution


def _align_terms(solution: Solution, history: NoiseHistory, resized: NoiseModel) -> NoiseModel:
    """Adapt the `resized` noise model of a design with several inputs to new rows and levels.

    New rows change the terms, so each outlier becomes an equal, independent error in all of them.
    A new level may mark one span of x, so all levels then get the highest variance of any term.
    """
    if not len(resized.listed_series):
        return resized
    series, matrices, parameters = resized.get_rows()
    size, fields = matrices.shape[2], history.fields[series]
    outlier_rows = matrices[:, size:]

    counts, fitted = count_polynomial_terms(solution), solution.subset(series)
    earlier_counts = parameters[:, layout.TERMS] - counts[fields[:, DEGREE].astype(np.intp)]
    other_counts = fitted.term_counts - counts[fitted.degree]
    is_changed = fitted.is_fitted & (fitted.row_counts != fields[:, ROW_COUNT])
    for row in np.flatnonzero(is_changed):
        covariance = matrices[row, :size].T @ matrices[row, :size]
        if (new_count := int(other_counts[row] - earlier_counts[row])) > 0:
            end = int(fitted.term_counts[row] if solution.model.pieces else other_counts[row] + 1)
            covariance = _insert_levels(solution, covariance, end, new_count)
        outlier_variance = (outlier_rows[row, :, : int(parameters[row, layout.TERMS])] ** 2).sum()
        outlier_variance *= fields[row, ROW_COUNT] / fitted.row_counts[row]
        covariance += np.eye(size) * outlier_variance / parameters[row, layout.TERMS]
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(covariance))
        matrices[row, :size] = np.sqrt(np.maximum(eigenvalues, 0))[:, None] * eigenvectors.T
        outlier_rows[row] = 0
    aligned = NoiseModel.from_rows(solution.series_count, series, matrices, parameters)
    return aligned._replace(is_applied=resized.is_applied)


def _insert_levels(solution: Solution, covariance: Floats, end: int, new_count: int) -> Floats:
    """Insert `new_count` terms for levels. The terms of covariates then stop at `end`."""
    covariates, size = solution.model.covariates, len(covariance)
    is_categorical = [covariate.is_categorical for covariate in covariates]
    start = _count_splines(solution) if solution.model.pieces else 1
    start += 2 * sum(period.harmonic_count for period in solution.model.periods)
    start, end = start + is_categorical.index(True), end - is_categorical[::-1].index(True)
    targets, sources = np.r_[:start, end:size], np.r_[:start, end - new_count : size - new_count]
    inserted = np.eye(size) * covariance.diagonal()[1:].max()
    inserted[np.ix_(targets, targets)] = covariance[np.ix_(sources, sources)]
    return inserted


def _mark_unchecked_degrees(solution: Solution, history: NoiseHistory) -> Array:
    """Whether a high degree depends mostly on rows whose residuals were never analysed."""
    fields, degrees = history.fields.T, solution.degree
    is_high = degrees > np.maximum(fields[DEGREE], MAX_UNCHECKED_DEGREE)
    is_high &= 2 * fields[ROW_COUNT] < solution.row_counts
    if solution.noise.is_known or not (is_high.any() and solution.model.has_auto_degree):
        return np.zeros(len(degrees), bool)
    return np.asarray(is_high & ~mark_exact_fits(solution, None))


def _adapt_noise_model(
    solution: Solution, noise_model: NoiseModel, fields: Floats
) -> tuple[Floats, Floats, Floats]:
    """The matrices and parameters for the merged rows, and the factor for their earlier sigma."""
    _, matrices, parameters = noise_model.get_rows()
    full_fit, max_term_count = solution.solve_all_terms(), matrices.shape[2]
    row_count, earlier_degree, sigma, earlier_variance = fields.T
    mean_variance = _compute_mean_variance(solution, noise_model)
    # The new rows may be noisier than the earlier ones.
    sigma_ratios = full_fit.sigma / (sigma * np.sqrt(mean_variance))
    scales = np.ones(len(sigma)) if solution.noise.is_known else np.fmax(sigma_ratios, 1)
    span = np.ptp(solution.x_offsets, axis=1) * parameters[:, layout.DOMAIN_SCALE]
    dof = parameters[:, layout.EFFECTIVE_DOF]
    dof = np.where(dof > 0, dof, row_count - 1)
    if solution.model.pieces:
        ratios = np.repeat((mean_variance / earlier_variance)[:, None], max_term_count, axis=1)
        ratios[:, : _count_splines(solution)] = _compute_spline_ratios(
            solution, noise_model, row_count
        )
        parameters[:, layout.TERMS], parameters[:, layout.EFFECTIVE_DOF] = solution.term_counts, dof
        return matrices * np.sqrt(ratios)[:, None, :], parameters, scales
    orders = np.arange(1, max_term_count + 2)[None]
    if solution.model.needs_gram:
        orders = compute_orders(solution, max_term_count + 1)
    is_whole_degree, orders = orders[:, 1:] != orders[:, :-1], orders[:, :-1]
    variance_ratios = _compute_spectrum(parameters, solution.row_counts, span, orders - 1)
    variance_ratios /= _compute_spectrum(parameters, row_count, np.ones(len(span)), orders - 1)
    # Sinusoids and covariates keep their frequencies as the range of x grows.
    variance_ratios[:, 1:] = np.where(orders[:, 1:] > 1, variance_ratios[:, 1:], 1)
    matrices *= np.sqrt(variance_ratios * (mean_variance / earlier_variance)[:, None])[:, None, :]

    exponents = full_fit.residual_exponent.astype(np.int32)
    projections = np.ldexp(full_fit.projections, exponents[:, None])
    if not solution.model.needs_gram:
        projections -= compute_outlier_effects(full_fit, parameters).sum(axis=1)
    is_supported = np.arange(max_term_count) < full_fit.term_counts[:, None]
    projections = np.where(is_supported, projections / (sigma * scales)[:, None], 0)
    factors = _factor_covariance(matrices[:, :max_term_count], is_supported)
    term_counts = np.arange(1, max_term_count + 1)
    penalties = term_counts * np.log(solution.row_counts)[:, None]
    penalties += np.maximum(orders - 2, 0) * layout.CURVATURE_PENALTY
    penalties = np.where(is_supported & is_whole_degree, penalties, np.inf)
    scores = _compute_tail_chi_squares(factors, projections[:, None])[:, 0] + penalties
    selected = scores.argmin(axis=1)

    degrees = np.broadcast_to(orders - 1, scores.shape)
    is_raised = degrees[np.arange(len(selected)), selected] > earlier_degree
    raised = np.flatnonzero(is_raised & (parameters[:, layout.AR_ORDER] > 0))
    for start in range(0, len(raised), _DRIFT_BATCH_SIZE):
        rows = raised[start : start + _DRIFT_BATCH_SIZE]
        selected[rows], inflation = _select_with_drift(
            factors[rows],
            projections[rows],
            penalties[rows],
            np.where(is_supported[rows], degrees[rows], 0),
            earlier_degree[rows, None],
        )
        # Drift also adds to the noise of a new observation.
        variances = (matrices[rows, :max_term_count] ** 2).sum(axis=1)
        excess = (variances * (inflation - 1)).sum(axis=1) / solution.row_counts[rows]
        parameters[rows, layout.NOISE_RATIO] *= np.sqrt(1 + excess / mean_variance[rows])
        matrices[rows, :max_term_count] *= np.sqrt(inflation)[:, None]
        # Its variance is estimated from the omitted terms alone.
        drift_dof = np.maximum(full_fit.term_counts[rows] - selected[rows] - 1, _MIN_DRIFT_DOF)
        dof[rows] = np.minimum(dof[rows], np.where(inflation[:, 0] > 1, drift_dof, np.inf))
    parameters[:, layout.TERMS], parameters[:, layout.EFFECTIVE_DOF] = selected + 1, dof
    return matrices, parameters, scales


def _count_splines(solution: Solution) -> int:
    """The number of B-splines, whose terms precede those of the seasonal terms and covariates."""
    terms = solution.terms
    return terms.parameter_count - terms.piece.parameter_count + solution.model.degree + 1


def _compute_spline_ratios(
    solution: Solution, noise_model: NoiseModel, row_counts: Floats
) -> Floats:
    """The factor by which new rows change the variance of each B-spline's term.

    A term is local, so it follows the density of rows and, at either end, its wider support.
    `row_counts` are those of the analysis.
    """
    model, equations, parameters = solution.model, solution.equations, noise_model.get_rows()[2]
    assert model.pieces and isinstance(equations, PiecewiseEquations)
    anchor, low, remainder, scale = parameters[:, layout.DOMAIN].T[..., None]
    offset = anchor - solution.curves.anchor[:, None] + low + remainder
    breakpoints = equations.get_breakpoints(equations.piece_count - 1)
    positions = (breakpoints[..., 0] - anchor - low + breakpoints[..., 1] - remainder) * scale
    indices, multiplicity = (
        np.arange(_count_splines(solution)),
        model.degree - model.pieces.continuity,
    )
    first_pieces = np.maximum(-((model.degree - indices) // multiplicity), 0)
    last_pieces = np.minimum(indices // multiplicity, equations.piece_count - 1)

    def compute_variances(ends: Floats, counts: Floats) -> Floats:
        lows, highs, span = ends[:, first_pieces], ends[:, last_pieces + 1], np.ptp(ends, axis=1)
        degrees = (model.degree + 0.5) * span[:, None] / np.maximum(highs - lows, 1e-9) - 0.5
        variances = _evaluate_variances(solution, noise_model, offset + (lows + highs) / 2 / scale)
        return variances * _compute_spectrum(parameters, counts, span, degrees)

    variances = compute_variances(positions, solution.row_counts)
    return variances / compute_variances(positions.clip(0, 1), row_counts)


def _select_with_drift(
    factors: Floats, projections: Floats, penalties: Floats, degrees: Array, earlier_degree: Floats
) -> tuple[Array, Floats]:
    """The index of the last selected term, and the factor by which drift scales each variance.

    The selected degree is at least `earlier_degree`. `degrees` is 0 for an unsupported term.
    """
    is_polynomial = degrees > 0
    is_polynomial[:, 0] = True  # the constant; sinusoids and covariates have degree 0 too
    shapes = is_polynomial[:, None] / (degrees[:, None] + 1.0) ** _DRIFT_EXPONENTS[:, None]
    excess = (shapes[:, None] * _DRIFT_GAINS[:, None, None]).reshape(
        len(degrees), -1, degrees.shape[1]
    )
    inflation = 1 + np.insert(excess, 0, 0, axis=1)  # candidate 0 has no drift
    is_unchecked = degrees > np.maximum(earlier_degree, MAX_UNCHECKED_DEGREE)
    penalties = penalties + _UNCHECKED_DEGREE_PENALTY * is_unchecked.cumsum(axis=1)
    scores = _compute_tail_chi_squares(factors, projections[:, None] / np.sqrt(inflation))
    scores += np.log(inflation).sum(axis=2, keepdims=True)
    scores += np.where(degrees >= earlier_degree, penalties, np.inf)[:, None]
    scores[:, 1:] += _DRIFT_PENALTY
    candidates, terms = np.divmod(scores.reshape(len(scores), -1).argmin(axis=1), scores.shape[2])
    return terms, inflation[np.arange(len(scores)), candidates]


def _factor_covariance(matrices: Floats, is_used: Array) -> Floats:
    """The Cholesky factor of V, with the terms in reverse order."""
    covariance = np.einsum("sjk,sjl->skl", matrices, matrices)
    identity = np.eye(is_used.shape[1])
    is_valid = is_used[:, None] & is_used[..., None] & np.isfinite(covariance)
    covariance = np.where(is_valid, covariance * (1 + 1e-9 * identity), identity)
    return np.linalg.cholesky(covariance[:, ::-1, ::-1] + 1e-300 * identity)


def _compute_tail_chi_squares(factors: Floats, projections: Floats) -> Floats:
    """For 1, 2, ... terms, s'V⁻¹s over the higher terms. The axes are series, candidate, term."""
    squares = np.linalg.solve(factors, projections[..., ::-1].mT).mT ** 2
    return np.asarray((squares.cumsum(axis=2) - squares)[..., ::-1])


def _compute_spectrum(
    parameters: Floats, row_counts: Floats, spans: Floats, degrees: Array
) -> Floats:
    """The approximate variance of each term under the autocorrelation; 1 without any."""
    order = parameters[:, [layout.AR_ORDER]]
    length = np.exp(parameters[:, [layout.LOG_LENGTH]]) * (order > 0)
    second_length = np.exp(parameters[:, [layout.LOG_SECOND_LENGTH]]) * (order > 1)
    frequencies = np.pi * (degrees + 0.5) / spans[:, None]
    spectrum = 2 * length * (row_counts / spans)[:, None] / (1 + (frequencies * length) ** 2)
    second_filter_gain = np.hypot(1, 2 * second_length * (row_counts / spans)[:, None])
    spectrum *= second_filter_gain / (1 + (frequencies * second_length) ** 2)
    return np.where(order > 0, np.hypot(1, spectrum), 1)


@np.errstate(all="ignore")
def _compute_mean_variance(solution: Solution, noise_model: NoiseModel) -> Floats:
    """The mean squared noise ratio at the mean of x plus and minus its standard deviation."""
    equations, curves = solution.equations, solution.curves
    series_count = equations.series_count
    # The means of T_1(u) and T_2(u); the defaults are for uniform x.
    mean, mean_t2 = np.zeros(series_count), np.full(series_count, -1 / 3)
    if equations.degree:
        with contextlib.suppress(KeyError):  # a Gram basis may lack these powers of x
            mean, mean_t2 = (equations.get_basis_sum(k) / equations.total_weight for k in (1, 2))
    deviation = np.sqrt(np.maximum((mean_t2 + 1) / 2 - mean**2, 0))
    x = curves.centre + (mean + [[-1], [1]] * deviation) / curves.scale
    return np.asarray(_evaluate_variances(solution, noise_model, x.T).mean(axis=1))


def _evaluate_variances(solution: Solution, noise_model: NoiseModel, x: Floats) -> Floats:
    """The squared noise ratios at `x`, which has a row of offsets from each series' anchor."""
    shifted = noise_model._replace(is_applied=True).shift_anchors(solution.curves.anchor)
    group_indices = np.arange(len(x)).repeat(x.shape[1])
    ratios = shifted.compute_noise_ratios(Points(x.ravel()), group_indices) * np.ones(x.size)
    return np.asarray(ratios.reshape(x.shape) ** 2)
