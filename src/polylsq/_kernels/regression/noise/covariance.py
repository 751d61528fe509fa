"""The covariance of the least-squares projections, with the noise model's uncertainty.

A plug-in estimate of a correlation gives intervals that are too narrow. The covariance is
therefore averaged over the grid of searched parameters, weighted by their restricted likelihood.
That mixture is approximated by one Student t distribution: its degrees of freedom match the
dispersion of the variances, and each term's scale matches the mixture's 97.5% quantile.
"""

from math import exp, inf, log, sqrt

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import FloatPointer, VectorPointer
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression.arrays import dot
from polylsq._kernels.regression.noise import design, layout, search
from polylsq._kernels.regression.noise.design import Design
from polylsq._kernels.regression.noise.kalman import (
    KalmanWorkspace,
    add_contrast_gram,
    compute_gram,
    factor_gram,
)
from polylsq._kernels.regression.noise.search import GridAxis
from polylsq._kernels.regression.noise.series import (
    CELL_ROWS,
    POSITION,
    RESIDUAL,
    SCRATCH,
    SQRT_WEIGHT,
    Series,
    count_between_dof,
    get_array,
    write_sinusoids,
)
from polylsq._kernels.regression.noise.variance import apply_profile, write_variances

# The prior falls as a power of the correlation length, beyond the spacing of the rows. The power
# 1/2 is uniform in arcsin(rho); short series need a lower one for 95% coverage at high rho.
_MIN_PRIOR_DECAY, _MAX_PRIOR_DECAY, _CELLS_AT_MAX_DECAY = 0.05, 0.5, 100
_NORMAL_QUANTILE = 1.96  # the 97.5% quantile of the standard normal
_BISECTION_STEPS = 12
_MIN_SCORE_BINS = 30  # with fewer, the noise within bins is taken to be independent
_NEGLIGIBLE_WEIGHT = 1e-4  # grid points with no more posterior probability than this are skipped


@routine
def estimate_covariance(
    series: Series, terms: Design, kalman: KalmanWorkspace, ssr: float, parameters: FloatPointer,
    sums: VectorPointer, mixing: FloatPointer, matrix_size: int,
) -> None:  # fmt: skip
    """Write EFFECTIVE_DOF, NOISE_RATIO and the upper triangular M whose M'M is the covariance.

    Both are relative to the sigma implied by `ssr`, the SSR of the polynomial alone. `mixing`
    receives M, of side n = `matrix_size`. `sums` is workspace for n·(n + MAX_GRID_ROWS) vectors.
    """
    term_count, max_terms = int(parameters[layout.TERMS]), series.term_count
    scores = memory.allocate_stack(search.MAX_GRID_ROWS)
    apply_profile(series, parameters)
    _, first_axis, second_axis = search.search_grid(
        series, kalman, parameters, term_count, term_count, inf, scores
    )
    log_variances, correlations = sums, sums + search.MAX_GRID_ROWS * max_terms
    _compute_grid_posterior(
        series, terms, kalman, parameters, first_axis, second_axis, scores, log_variances,
        correlations,
    )  # fmt: skip

    dof = series.row_count - term_count
    if parameters[layout.AR_ORDER]:
        dof = count_between_dof(series, term_count)
    dof = (dof - 1.5 * series.cycle_columns) / max(parameters[layout.KNOT_COUNT], 1.0)
    dof, log_variance_variance = max(dof, 1.0), 0.0
    first_term = min(term_count - 1, 1)  # near a unit root the constant's variance is unbounded
    for j in range(first_term, term_count):
        mean = square = simd.splat(0.0)
        for row in range(second_axis.count):
            value = log_variances[j * search.MAX_GRID_ROWS + row]
            mean = simd.fma(scores[row], value, mean)
            square = simd.fma(scores[row], value * value, square)
        log_variance_variance += max(_sum_lanes(square) - _sum_lanes(mean) ** 2, 0.0) / (
            term_count - first_term
        )
    # The variance of the logarithm of a variance estimate is about 2/dof.
    effective_dof = parameters[layout.EFFECTIVE_DOF] = max(
        1.0 / (1.0 / dof + log_variance_variance / 2.0), min(dof, 3.0)
    )
    t_square = effective_dof * (exp(_NORMAL_QUANTILE**2 / (effective_dof - 0.5)) - 1.0)
    for j in range(max_terms):
        term_log_variances = log_variances + j * search.MAX_GRID_ROWS
        kalman.states[j] = sqrt(
            _find_quantile(term_log_variances, scores, second_axis.count, dof) / t_square
        )
        for k in range(j + 1):
            correlation = _sum_lanes(correlations[j * max_terms + k])
            kalman.gram[j * kalman.width + k] = correlation * kalman.states[j] * kalman.states[k]
    _add_cycle_covariance(series, kalman, parameters)

    sigma, trace = sqrt(ssr / (series.row_count - term_count)), 0.0
    for j in range(term_count):
        trace += kalman.gram[j * kalman.width + j][0]
    added_variance = trace / term_count
    for j in range(1, max_terms if series.has_orders else 0):  # fast terms lower the mean
        added_variance = max(added_variance, kalman.gram[j * kalman.width + j][0])
    factor_gram(kalman, max_terms)
    for j in range(matrix_size):
        for k in range(j + 1 if j < max_terms else 0):
            mixing[k * matrix_size + j] = kalman.gram[j * kalman.width + k][0] / sigma
        if j >= max_terms:  # these terms are undetermined until more rows are merged
            mixing[j * matrix_size + j] = sqrt(added_variance) / sigma
    parameters[layout.NOISE_RATIO] = (
        sqrt(_estimate_noise_variance(series, kalman, parameters, ssr + trace)) / sigma
    )


@routine
def _compute_grid_posterior(
    series: Series, terms: Design, kalman: KalmanWorkspace, parameters: FloatPointer,
    first_axis: GridAxis, second_axis: GridAxis, scores: VectorPointer,
    log_variances: VectorPointer, correlations: VectorPointer,
) -> None:  # fmt: skip
    """Convert `scores` to posterior probabilities over the grid.

    Also write ln(variance) of each term at each grid point, and the probability-weighted
    correlations between terms, summed over the grid rows.
    """
    term_count, max_terms = int(parameters[layout.TERMS]), series.term_count
    min_score, weight_sum = search.find_min_score(scores, second_axis.count), simd.splat(0.0)
    fraction = min(series.cell_count / _CELLS_AT_MAX_DECAY, 1.0)
    decay = _MIN_PRIOR_DECAY + fraction * (_MAX_PRIOR_DECAY - _MIN_PRIOR_DECAY)
    for row in range(second_axis.count):
        scores[row] = simd.vector_exp(0.5 * (min_score - scores[row]))
        if parameters[layout.AR_ORDER]:
            search.set_candidates(kalman, parameters, first_axis, second_axis, row)
            excess = simd.maximum(
                kalman.candidates[layout.LOG_LENGTH] - log(parameters[layout.MEDIAN_GAP]), 0.0
            )
            scores[row] *= simd.vector_exp(-decay * excess)
        weight_sum += scores[row]
    for i in range(max_terms * (max_terms + search.MAX_GRID_ROWS)):
        log_variances[i] = 0.0  # also clears `correlations`, which follows in memory
    uses_scores = series.has_orders and series.is_binned and series.cell_count >= _MIN_SCORE_BINS
    if uses_scores:
        design.estimate_within_covariance(
            terms, series.cell_count, max_terms, series.basis, get_array(series, RESIDUAL),
            series.stride,
        )  # fmt: skip
    for row in range(second_axis.count):
        weight = scores[row] / _sum_lanes(weight_sum)
        is_used = weight > _NEGLIGIBLE_WEIGHT
        scores[row] = simd.where(is_used, weight, 0.0)
        if not simd.any_lane(is_used):
            continue
        search.set_candidates(kalman, parameters, first_axis, second_axis, row)
        search.score_candidates(series, kalman, term_count, True)
        last_column = series.basis + (max_terms - 1) * series.stride
        compute_gram(series, kalman, series.basis, max_terms - 1, last_column, True)
        if uses_scores:
            _add_within_covariance(terms, kalman, max_terms, kalman.variances[term_count])
        elif series.contrast_count:
            add_contrast_gram(series, kalman, series.basis, max_terms - 1, last_column, True)
        for j in range(max_terms):
            entries = kalman.gram + j * kalman.width
            log_variance = simd.vector_log(entries[j] * kalman.variances[term_count])
            log_variances[j * search.MAX_GRID_ROWS + row] = simd.where(is_used, log_variance, 0.0)
            kalman.states[j] = 1.0 / simd.sqrt(entries[j])
            for k in range(j + 1):
                correlation = entries[k] * kalman.states[j] * kalman.states[k]
                correlations[j * max_terms + k] += simd.where(is_used, weight * correlation, 0.0)


@routine
def _add_within_covariance(
    terms: Design, kalman: KalmanWorkspace, term_count: int, variance: Vector
) -> None:
    """Extend the covariance of the bin means, which is in units of `variance`, to the rows."""
    for j in range(term_count):
        entries = kalman.gram + j * kalman.width
        for k in range(j + 1):
            within = terms.covariance[j * term_count + k] / variance
            entries[k] = simd.fma(terms.gains[j] * terms.gains[k], entries[k], within)


@routine
def _find_quantile(
    log_variances: VectorPointer, weights: VectorPointer, row_count: int, dof: float
) -> float:
    """Return the squared 97.5% quantile of a mixture of t distributions, by bisection.

    Student's t is mapped to a normal z by z² = (dof - 1/2)·ln(1 + t²/dof).
    """
    centre = simd.splat(0.0)
    for row in range(row_count):
        centre = simd.fma(weights[row], log_variances[row], centre)
    log_square, step = _sum_lanes(centre) + 4.0, 4.0
    for _ in range(_BISECTION_STEPS):
        excess = simd.splat(0.0)
        for row in range(row_count):
            t_square = simd.vector_exp(log_square - log_variances[row])
            z = simd.sqrt((dof - 0.5) * simd.vector_log(1.0 + t_square / dof))
            # The ratio of the normal tails, by Lin's (1989) approximation.
            ratio = simd.vector_exp(
                (_NORMAL_QUANTILE - z) * simd.fma(0.416, z + _NORMAL_QUANTILE, 0.717)
            )
            excess = simd.fma(weights[row], ratio - 1.0, excess)
        step /= 2.0
        log_square += step if _sum_lanes(excess) > 0.0 else -step
    return exp(log_square)


@routine
def _sum_lanes(values: Vector) -> float:
    total = 0.0
    for lane in range(LANES):
        total += values[lane]
    return total


@routine
def _add_cycle_covariance(
    series: Series, kalman: KalmanWorkspace, parameters: FloatPointer
) -> None:
    """Add the bias that each cycle causes in the projections, treating its phase as random."""
    cosine, sine = get_array(series, SCRATCH), get_array(series, SCRATCH + 1)
    position, sqrt_weight = get_array(series, POSITION), get_array(series, SQRT_WEIGHT)
    for cycle in range(int(parameters[layout.CYCLE_COUNT])):
        frequency = parameters[layout.CYCLE_FREQUENCIES + cycle]
        write_sinusoids(position, sqrt_weight, series.length, frequency, cosine, sine)
        variance = parameters[layout.CYCLE_AMPLITUDES + cycle] ** 2 / 2.0
        for index in range(2):
            sinusoid = sine if index else cosine
            for j in range(series.term_count):
                kalman.states[j] = dot(series.basis + j * series.stride, sinusoid, series.length)
                for k in range(j + 1):
                    entry = kalman.gram + (j * kalman.width + k)
                    entry[0] = simd.fma(variance * kalman.states[j], kalman.states[k], entry[0])


@routine
def _estimate_noise_variance(
    series: Series, kalman: KalmanWorkspace, parameters: FloatPointer, noise_squares: float
) -> float:
    """Return the variance of a new observation where the variance function is 1.

    `noise_squares` estimates the sum of the squared noise: the SSR plus what the fit absorbed.
    """
    if parameters[layout.AR_ORDER] or parameters[layout.CYCLE_COUNT]:
        variances = get_array(series, SCRATCH)
        write_variances(parameters, get_array(series, POSITION), series.cell_count, variances)
        return noise_squares / dot(variances, get_array(series, CELL_ROWS), series.cell_count)
    fixed_axis = GridAxis(layout.MEDIAN_GAP, 0.0, 0.0, 1)
    search.set_candidates(kalman, parameters, fixed_axis, fixed_axis, 0)
    search.score_candidates(series, kalman, int(parameters[layout.TERMS]), True)
    return kalman.variances[int(parameters[layout.TERMS])][0]
