"""Selects the term count jointly with a noise model, by the criterion in `search`.

The candidates are a variance function, AR(1) or AR(2) correlation with an optional nugget, outliers
and cycles. Most series have independent noise, so each grid search runs only if a cheap statistic
of the least-squares residuals suggests that it could lower the score. `layout` defines cells,
cycles, nuggets and the parameters.
"""

from math import inf, log, sqrt
from typing import NamedTuple

from polylsq._kernels.jit import LANES
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import FloatPointer, allocate_stack
from polylsq._kernels.regression.arrays import copy, dot, fill
from polylsq._kernels.regression.noise import layout, search
from polylsq._kernels.regression.noise.kalman import (
    KalmanWorkspace,
)
from polylsq._kernels.regression.noise.screening import (
    MAX_TRUSTED_TERMS,
    MAX_WEAK_TERMS,
    WEAK_T_SQUARE,
)
from polylsq._kernels.regression.noise.segmentation import compute_margin, score_segments
from polylsq._kernels.regression.noise.series import (
    CELL_ROWS,
    POSITION,
    RESIDUAL,
    SCRATCH,
    SQRT_WEIGHT,
    Series,
    SeriesSource,
    add_multiple,
    build_series,
    compute_ssr,
    compute_within_leverage,
    compute_within_ssr,
    count_terms,
    get_array,
    get_order,
    is_skewed,
    is_whole_degree,
    write_leverages,
    write_residuals,
)
from polylsq._kernels.regression.noise.variance import (
    MIN_PROFILE_ROWS,
    apply_profile,
    compute_dispersion,
    fit_profile,
    has_variance_function,
    standardize_squares,
)

RECORD_VECTORS = layout.PARAMETER_WIDTH // LANES + 1
_OVERFITTING_PENALTY = 8.0  # added to the score of an uncorrelated model with too many terms
_INTERPOLATION_PENALTY = 3.0  # for each term after the slope, if a row has a leverage near 1
_MAX_UNEXPLAINED_FRACTION = 0.1  # of the variation that the solver's degree explains


class SelectionOptions(NamedTuple):
    is_automatic: bool  # the term count is selected too
    allows_variance_function: bool
    allows_correlation: bool  # and cycles


class SearchContext(NamedTuple):
    """A series, with the range of term counts to select from."""

    series: Series
    kalman: KalmanWorkspace
    min_terms: int
    max_terms: int
    independent_score: float  # the best score under independent noise
    independent_terms: int  # the term count with that score


@routine
def select_model(
    source: SeriesSource,
    kalman: KalmanWorkspace,
    options: SelectionOptions,
    parameters: FloatPointer,
) -> None:
    """Write the best model to `parameters`, which must be zeros.

    A slowly varying noise model can imitate any curve, and costs less than the terms that it
    replaces. If it has replaced a deterministic curve, the search is repeated with more terms.
    """
    for attempt in range(2):
        _search_models(source, kalman, options, parameters)
        is_correlated = parameters[layout.AR_ORDER] or parameters[layout.CYCLE_COUNT]
        if attempt or not (options.is_automatic and is_correlated):
            return
        min_terms = _find_min_terms(source, kalman, options, parameters)
        if not min_terms:
            return
        fill(parameters, layout.PARAMETER_WIDTH, 0.0)
        parameters[layout.MIN_TERMS] = float(min_terms)


@routine
def _find_min_terms(
    source: SeriesSource,
    kalman: KalmanWorkspace,
    options: SelectionOptions,
    parameters: FloatPointer,
) -> int:
    """Return the term count that a deterministic curve needs, if `parameters` treat one as noise.

    Otherwise return 0.
    """
    term_count = int(parameters[layout.TERMS])
    if term_count >= source.request[layout.SOLVER_TERMS]:
        return 0
    trial = allocate_stack(RECORD_VECTORS).floats
    copy(parameters, layout.PARAMETER_WIDTH, trial)
    trial[layout.CYCLE_COUNT] = 0.0
    context = create_context(source, kalman, options, trial)
    solver_terms = min(int(source.request[layout.SOLVER_TERMS]), context.max_terms)
    series, min_ssr = context.series, compute_ssr(context.series, solver_terms)
    explained = compute_ssr(series, context.min_terms) - min_ssr
    if compute_ssr(series, term_count) <= min_ssr + _MAX_UNEXPLAINED_FRACTION * explained:
        return 0
    max_ssr = min_ssr + _MAX_UNEXPLAINED_FRACTION * min(explained, min_ssr)
    while term_count < solver_terms and not (
        is_whole_degree(series, term_count) and compute_ssr(series, term_count) <= max_ssr
    ):
        term_count += 1
    curve_score = score_segments(series, context.min_terms, min_ssr / series.row_count)
    curve_score += compute_margin(series, parameters)
    # The segments have a constant variance, so the noise model is scored with one too.
    copy(parameters, layout.PARAMETER_WIDTH, trial)
    clear_noise(trial)
    options = SelectionOptions(True, False, True)
    noise_score = _select_noise(create_context(source, kalman, options, trial), options, 0.0, trial)
    return term_count if curve_score < noise_score else 0


@routine
def _search_models(
    source: SeriesSource,
    kalman: KalmanWorkspace,
    options: SelectionOptions,
    parameters: FloatPointer,
) -> None:
    """Write the model with the lowest score and at least MIN_TERMS terms to `parameters`.

    Outliers and cycles are added one at a time, for as long as each lowers the best score.
    """
    base, trial = allocate_stack(RECORD_VECTORS).floats, allocate_stack(RECORD_VECTORS).floats
    copy(parameters, layout.PARAMETER_WIDTH, base)
    context = create_context(source, kalman, options, base)
    solver_terms = min(int(source.request[layout.SOLVER_TERMS]), context.max_terms)
    solver_ssr = compute_ssr(context.series, solver_terms)
    is_misfit = options.is_automatic and _is_smooth_misfit(context.series, solver_terms)
    best_score = _select_noise(context, options, source.request[layout.ZERO_POSITION], parameters)
    attempt = 0  # 0: an outlier; 1: a cycle; 2: a cycle in the prewhitened spectrum
    while attempt < (3 if options.allows_correlation else 1):
        copy(base, layout.PARAMETER_WIDTH, trial)
        if attempt:
            has_proposal = _propose_cycle(
                context, int(parameters[layout.TERMS]), attempt > 1, trial
            )
        else:
            has_proposal = _propose_outlier(context, trial)
        attempt += 1
        if not has_proposal:
            continue
        context = create_context(source, kalman, options, trial)
        score = _select_noise(context, options, source.request[layout.ZERO_POSITION], trial)
        if score < best_score:
            best_score, attempt = score, 0
            copy(trial, layout.PARAMETER_WIDTH, parameters)
            copy(trial, layout.PARAMETER_WIDTH, base)
            clear_noise(base)
        else:
            context = create_context(source, kalman, options, base)
    term_count = int(parameters[layout.TERMS])
    is_periodic = (
        parameters[layout.CYCLE_COUNT]
        and compute_ssr(context.series, term_count) < 1e-3 * solver_ssr
    )
    if is_misfit and not (
        is_periodic and get_order(context.series, term_count) <= MAX_TRUSTED_TERMS
    ):
        fill(parameters, layout.PARAMETER_WIDTH, 0.0)


@routine
def _is_smooth_misfit(series: Series, term_count: int) -> bool:
    """Return whether the residuals are noise-free approximation error on a smooth function.

    Their curvature then changes sign about `term_count` times.
    """
    residual, position = get_array(series, SCRATCH), get_array(series, POSITION)
    sqrt_weight, change_count, slope, curvature = get_array(series, SQRT_WEIGHT), 0, 0.0, 0.0
    write_residuals(series, term_count, residual)
    for i in range(1, series.cell_count):
        step = residual[i] / sqrt_weight[i] - residual[i - 1] / sqrt_weight[i - 1]
        new_slope = step / (position[i] - position[i - 1])
        change_count += (i > 2) & (curvature * (new_slope - slope) <= 0.0)
        slope, curvature = new_slope, new_slope - slope
    has_ties = compute_within_ssr(series, residual) > 0.1 * dot(residual, residual, series.length)
    has_enough_cells = series.cell_count >= layout.MIN_CORRELATED_CELLS
    max_changes = min(2 * term_count, series.cell_count // 5)
    return has_enough_cells and not has_ties and change_count <= max_changes


@routine
def clear_noise(parameters: FloatPointer) -> None:
    """Remove the variance function and the correlation, but not the outliers and cycles."""
    parameters[layout.POWER] = parameters[layout.KNOT_COUNT] = 0.0
    parameters[layout.AR_ORDER] = parameters[layout.NUGGET_KIND] = 0.0


@routine
def create_context(
    source: SeriesSource,
    kalman: KalmanWorkspace,
    options: SelectionOptions,
    parameters: FloatPointer,
) -> SearchContext:
    solver_terms = int(source.request[layout.SOLVER_TERMS])
    term_count = int(source.request[layout.MAX_TERMS])
    has_orders, orders = source.design.term_count > 0, source.basis
    if not (parameters[layout.OUTLIER_COUNT] or parameters[layout.CYCLE_COUNT]):
        # Other noise models seldom need a much higher degree.
        solver_order = int(orders[solver_terms - 1]) if has_orders else solver_terms
        term_count = count_terms(has_orders, orders, solver_order + 2, term_count)
    series = build_series(source, term_count, parameters)
    min_terms = (
        count_terms(has_orders, orders, 1, solver_terms) if options.is_automatic else solver_terms
    )
    min_terms = max(min_terms, min(int(parameters[layout.MIN_TERMS]), series.term_count))
    best_score, best_terms = inf, min_terms
    for term_count in range(min_terms, series.term_count + 1):
        score = search.score_independent(series, term_count, compute_ssr(series, term_count))
        if score < best_score:
            best_score, best_terms = score, term_count
    return SearchContext(series, kalman, min_terms, series.term_count, best_score, best_terms)


@routine
def _select_noise(
    context: SearchContext,
    options: SelectionOptions,
    zero_position: float,
    parameters: FloatPointer,
) -> float:
    """Write the best variance function and correlation to `parameters`, and return their score."""
    series, candidate = context.series, allocate_stack(RECORD_VECTORS).floats
    best_score, term_count = context.independent_score, context.independent_terms
    parameters[layout.TERMS] = float(term_count)
    if (
        not best_score < inf
        or compute_ssr(series, term_count) <= search.SSR_FLOOR * series.row_count
    ):
        return best_score
    copy(parameters, layout.PARAMETER_WIDTH, candidate)
    variance_penalty = 0.0
    if options.allows_variance_function:
        cutoff = best_score + _compute_interpolation_penalty(series, term_count)
        score, variance_penalty = select_variance(context, zero_position, 1.0, cutoff, parameters)
        best_score = score if score < cutoff else best_score
    has_enough_cells = series.cell_count >= layout.MIN_CORRELATED_CELLS
    if not (options.allows_correlation and has_enough_cells and _may_be_correlated(context)):
        return best_score
    # On few cells, a smooth random drift is far more common than a polynomial of high degree.
    max_order = max(MAX_TRUSTED_TERMS, series.cell_count // 6)
    is_overfitted = term_count > context.min_terms and get_order(series, term_count) > max_order
    cutoff = score = best_score + _OVERFITTING_PENALTY * is_overfitted
    if has_variance_function(parameters):  # with that variance function, and then without
        score = _select_correlation(context, variance_penalty, score, parameters, parameters)
    score = _select_correlation(context, 0.0, score, candidate, parameters)
    return min(score, best_score) if score < cutoff else best_score


@routine
def _compute_interpolation_penalty(series: Series, term_count: int) -> float:
    """Return the penalty for a leverage near 1, as an interpolated row hides its noise."""
    leverage, max_leverage = get_array(series, SCRATCH), 0.0
    order = get_order(series, term_count)
    if order <= 3 or not is_skewed(series):
        return 0.0
    write_leverages(series, term_count, leverage)
    for i in range(series.cell_count):
        max_leverage = max(max_leverage, leverage[i] / get_array(series, CELL_ROWS)[i])
    return _INTERPOLATION_PENALTY * (order - 2) if max_leverage > 0.99 else 0.0


@routine
def _search_model(context: SearchContext, cutoff: float, parameters: FloatPointer) -> float:
    apply_profile(context.series, parameters)
    series, kalman, min_terms, max_terms, _, _ = context
    scores = allocate_stack(search.MAX_GRID_ROWS)
    return search.search_grid(series, kalman, parameters, min_terms, max_terms, cutoff, scores)[0]


@routine
def select_variance(
    context: SearchContext,
    zero_position: float,
    penalty_scale: float,
    best_score: float,
    parameters: FloatPointer,
) -> tuple[float, float]:
    """Add a variance function if it scores below `best_score`. Return the score and its penalty."""
    series, initial = context.series, allocate_stack(RECORD_VECTORS).floats
    trial = allocate_stack(RECORD_VECTORS).floats
    row_count, best_penalty = series.row_count, 0.0
    if series.cell_count < 2:
        return best_score, best_penalty
    dof = max(row_count - parameters[layout.TERMS] - 2.0, 1.0)
    unit_penalty = penalty_scale * (log(row_count) + 3.0) * row_count / dof
    copy(parameters, layout.PARAMETER_WIDTH, initial)
    trend = _test_variance_trend(series, int(initial[layout.TERMS]), initial)
    # The variance may grow with the distance from x = 0 or from either end, or follow a profile.
    for attempt in range(4):
        origin, penalty = zero_position if attempt == 0 else attempt - 1.0, unit_penalty
        is_likely = (trend if origin < 0.5 else -trend) > min(1.0 + row_count / 30.0, 2.3)
        if is_skewed(series) and (origin - 0.5) * (series.median_position - 0.5) > 0.0:
            penalty, is_likely = 0.0, True  # high leverage hides the variance from any test
        if attempt == 0:
            is_likely = is_likely and -1.0 <= zero_position <= 2.0
        elif attempt < 3:
            is_likely = is_likely and not abs(zero_position - origin) < 0.02
        else:
            is_likely = row_count >= MIN_PROFILE_ROWS
        if not is_likely:
            continue
        copy(initial if attempt < 3 else parameters, layout.PARAMETER_WIDTH, trial)
        if attempt < 3:
            trial[layout.POWER], trial[layout.VARIANCE_ORIGIN] = 1.0, origin
        else:
            statistic = fit_profile(series, int(trial[layout.TERMS]), trial)
            penalty = unit_penalty + 3.0 * penalty_scale * (trial[layout.KNOT_COUNT] - 1.0)
            if not statistic > penalty:
                continue
        score = _search_model(context, best_score - penalty, trial)
        if row_count >= MIN_PROFILE_ROWS and score + penalty < best_score:
            penalty = max(penalty, unit_penalty / 2.0)
            penalty *= compute_dispersion(series, int(trial[layout.TERMS]), trial)
        penalty += best_penalty if attempt == 3 else 0.0
        if score + penalty < best_score:
            best_score, best_penalty = score + penalty, penalty
            copy(trial, layout.PARAMETER_WIDTH, parameters)
    return best_score, best_penalty


@routine
def _test_variance_trend(series: Series, term_count: int, parameters: FloatPointer) -> float:
    """Return the z score of Glejser's test, which is positive if the residuals grow with x."""
    squares, dof = standardize_squares(series, term_count, parameters)
    position, cell_count, length = get_array(series, POSITION), series.cell_count, series.length
    for i in range(cell_count):
        squares[i], dof[i] = sqrt(squares[i] / max(dof[i], 1e-3)), 1.0
    mean_magnitude = dot(squares, dof, length) / cell_count
    mean = dot(position, dof, length) / cell_count
    covariance = dot(squares, position, length) - cell_count * mean_magnitude * mean
    position_variation = dot(position, position, length) - cell_count * mean * mean
    return covariance / (
        0.755 * mean_magnitude * sqrt(position_variation * cell_count / series.row_count)
    )


@routine
def _is_degree_suspect(context: SearchContext) -> bool:
    """Return whether the terms may be fitting slow noise, which leaves uncorrelated residuals."""
    series, term_count, weak_count = context.series, context.independent_terms, 0
    limit = WEAK_T_SQUARE * compute_ssr(series, term_count) / series.row_count
    squares = 0.0
    for j in range(context.min_terms, term_count):
        squares += series.projections[series.cycle_columns + j] ** 2
        if is_whole_degree(series, j + 1):
            weak_count, squares = weak_count + (squares < limit), 0.0
    is_high = term_count > context.min_terms and get_order(series, term_count) > MAX_TRUSTED_TERMS
    return is_high or weak_count > MAX_WEAK_TERMS


@routine
def _may_be_correlated(context: SearchContext) -> bool:
    """Return whether a cheap test suggests that a correlated model could have the best score."""
    series, residual = context.series, get_array(context.series, SCRATCH)
    best_score, best_terms = context.independent_score, context.independent_terms
    cell_count, within_dof = series.cell_count, series.row_count - series.cell_count
    if _is_degree_suspect(context):
        return True
    if within_dof:
        write_residuals(series, best_terms, residual)
        within_ssr = compute_within_ssr(series, residual)
        leverage = compute_within_leverage(series, best_terms)
        between_dof, within_dof = cell_count - best_terms + leverage, within_dof - leverage
        between_ssr = compute_ssr(series, best_terms) - within_ssr
        ratio = between_ssr / between_dof / (within_ssr / within_dof)
        if not abs(log(ratio)) < 2.5 * sqrt(2.0 / between_dof + 2.0 / within_dof):
            return True
    copy(get_array(series, RESIDUAL), series.stride, residual)
    for term_count in range(series.term_count, context.min_terms - 1, -1):
        ssr, end_squares = dot(residual, residual, series.length), residual[0] ** 2
        end_squares += residual[cell_count - 1] ** 2
        rho = max((dot(residual, residual + 1, series.length) + end_squares / 2.0) / ssr, 0.0)
        score_reduction = -cell_count * log(1.0 - rho * rho)
        ssr += compute_within_ssr(series, residual)
        if search.score_independent(series, term_count, ssr) - score_reduction < best_score - 3.5:
            return True
        j = series.cycle_columns + term_count - 1
        add_multiple(
            series.projections[j],
            series.columns + j * series.stride,
            series.column_length,
            residual,
        )
    return False


@routine
def _select_correlation(
    context: SearchContext,
    base_penalty: float,
    best_score: float,
    base: FloatPointer,
    parameters: FloatPointer,
) -> float:
    """Try AR(1) on top of `base`; then AR(2) and a nugget, if AR(1) may be inadequate."""
    series, initial = context.series, allocate_stack(RECORD_VECTORS).floats
    trial = allocate_stack(RECORD_VECTORS).floats
    unit_penalty = log(series.cell_count) + 2.0
    has_ties = series.row_count > series.cell_count
    copy(base, layout.PARAMETER_WIDTH, initial)
    initial[layout.MEDIAN_GAP] = search.compute_median_gap(series)
    second_lag_z, is_suspect = 0.0, False
    for attempt in range(3):  # 0: AR(1); 1: AR(2); 2: AR(1) with a nugget
        if attempt and not (is_suspect or (second_lag_z if attempt == 1 else -second_lag_z) > 2.0):
            continue
        copy(initial, layout.PARAMETER_WIDTH, trial)
        trial[layout.AR_ORDER] = 1.0 + (attempt == 1)
        trial[layout.NUGGET_KIND] = layout.FREE_NUGGET * (attempt == 2)
        penalty = base_penalty + unit_penalty + 2.0 * has_ties
        penalty += unit_penalty if attempt == 1 else 2.0 * attempt
        score = _search_model(context, best_score - penalty, trial) + penalty
        if not attempt:
            term_count = int(trial[layout.TERMS])
            is_promising = score < context.independent_score + 2.0
            second_lag_z = _test_second_lag(series, term_count) if is_promising else 0.0
            is_suspect = has_ties or (
                get_order(series, term_count) > 2 and _is_degree_suspect(context)
            )
            # Without a nugget, a few close rows get huge weights, and fast terms fit their noise.
            is_suspect |= series.has_orders and _has_close_cells(series, initial[layout.MEDIAN_GAP])
        if score < best_score:
            best_score = score
            copy(trial, layout.PARAMETER_WIDTH, parameters)
    return best_score


@routine
def _has_close_cells(series: Series, median_gap: float) -> bool:
    position, min_gap = get_array(series, POSITION), median_gap
    for i in range(1, series.cell_count):
        min_gap = min(min_gap, position[i] - position[i - 1])
    return min_gap < median_gap / 4.0


@routine
def _test_second_lag(series: Series, term_count: int) -> float:
    """Return the z score of the AR(1) innovations' autocorrelation; positive for smoother noise."""
    residual, innovations = get_array(series, SCRATCH), get_array(series, SCRATCH + 1)
    write_residuals(series, term_count, residual)
    count = series.cell_count - 1
    rho = dot(residual, residual + 1, count) / dot(residual, residual, count)
    for i in range(count):
        innovations[i] = residual[i + 1] - rho * residual[i]
    lagged = dot(innovations, innovations + 1, count - 1)
    correlation = lagged / dot(innovations, innovations, count)
    return correlation * sqrt(count) / max(abs(rho), 0.05)


@routine
def _propose_outlier(context: SearchContext, parameters: FloatPointer) -> bool:
    """Append an outlier to `parameters`, and return whether it lowers the score."""
    series = context.series
    if (
        parameters[layout.OUTLIER_COUNT] == layout.MAX_OUTLIERS
        or series.row_count < layout.MIN_OUTLIER_ROWS
    ):
        return False
    max_terms = min(context.independent_terms, context.max_terms)
    score = search.find_outlier(series, context.min_terms, max_terms, parameters)
    return score < context.independent_score


@routine
def _propose_cycle(
    context: SearchContext, term_count: int, is_prewhitened: bool, parameters: FloatPointer
) -> bool:
    """Append a cycle to `parameters`, and return whether one was found.

    A polynomial of high degree absorbs a slow cycle, so the search without prewhitening uses the
    residuals of a cubic.
    """
    series, residual = context.series, get_array(context.series, SCRATCH)
    if (
        parameters[layout.CYCLE_COUNT] == layout.MAX_CYCLES
        or series.cell_count < layout.MIN_CORRELATED_CELLS
    ):
        return False
    independent_terms = context.independent_terms
    if independent_terms > context.max_terms:
        return False
    write_residuals(series, independent_terms, residual)
    # A sinusoid has an absolute autocorrelation of at least 1/2, at lag 1 or at lag 2.
    lagged = abs(dot(residual, residual + 1, series.length))
    lagged = max(lagged, abs(dot(residual, residual + 2, series.length)))
    is_likely = lagged * sqrt(series.cell_count) > 3.0 * dot(residual, residual, series.length)
    if not (is_likely or _is_degree_suspect(context)):
        return False
    cubic_terms = count_terms(series.has_orders, series.orders, 4, context.max_terms)
    term_count = max(term_count if is_prewhitened else context.min_terms, cubic_terms)
    term_count = min(term_count, context.max_terms)
    return search.find_cycle(
        series, term_count, is_prewhitened, context.kalman.coefficients.floats, parameters
    )
