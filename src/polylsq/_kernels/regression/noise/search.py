"""Scores noise models, and searches two of their parameters by grid refinement.

With n rows, noise covariance S and the generalised SSR, the criterion is n·ln(SSR/n) + ln det S
plus a penalty for the parameters; lower is better. Under a correlated model, the cell means and the
deviations within cells have separate variances. `layout` defines cells, cycles and the parameters.
"""

from math import cos, inf, log, nan, pi, sin, sqrt
from typing import NamedTuple

from polylsq._kernels.jit import LANES, simd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import FloatPointer, VectorPointer
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression.arrays import compute_median, dot, fill
from polylsq._kernels.regression.noise import layout
from polylsq._kernels.regression.noise.kalman import (
    MIN_WITHIN_VARIANCE,
    KalmanWorkspace,
    add_contrast_gram,
    compute_gram,
    compute_nugget,
    factor_gram,
    prepare_filter,
    scale_contrasts,
)
from polylsq._kernels.regression.noise.series import (
    CELL_ROWS,
    HIGH_DEVIATION,
    LOW_DEVIATION,
    POSITION,
    SCRATCH,
    SQRT_WEIGHT,
    Series,
    compute_ssr,
    count_terms,
    get_array,
    get_order,
    is_skewed,
    is_whole_degree,
    project_out,
    write_leverages,
    write_residuals,
    write_sinusoids,
)

MAX_GRID_ROWS = 6  # a grid row is one point of the second axis; its lanes span the first
SSR_FLOOR = 1e-11  # per row: what remains after an outlier or a cycle may be rounding error
_SKEWED_CURVATURE_PENALTY = 8.0  # replaces `layout.CURVATURE_PENALTY` if x is skewed
# For each term after the quadratic: real noise often has more slow drift than its AR model.
_CORRELATED_TERM_PENALTY = 3.0
_MAX_LEVELS = 5  # of grid refinement
_SCORE_MARGIN = 9.0  # the grid contracts to the points within this of the minimum score


class GridAxis(NamedTuple):
    """One searched parameter. Its points are the midpoints of `count` equal intervals."""

    field: int
    low: float
    high: float
    count: int  # type: ignore[assignment]


@routine
def compute_penalty(series: Series, term_count: int, sample_size: float) -> float:
    """Return the penalty for terms, cycles and outliers; infinite with no degrees of freedom."""
    row_count = series.row_count + series.outlier_count
    residual_dof = sample_size - term_count - 1.5 * series.cycle_columns - 1.0
    if residual_dof <= 0.0 or not is_whole_degree(series, term_count):
        return inf
    # An outlier costs about the critical value of Bonferroni's test at a level of 0.5%.
    penalty = (term_count + 2.5 * series.cycle_columns) * log(row_count)
    penalty += series.outlier_count * 2.0 * log(60.0 * row_count)
    # Curvature can imitate any other noise model, so it needs more evidence against those.
    slope = _SKEWED_CURVATURE_PENALTY if is_skewed(series) else layout.CURVATURE_PENALTY
    order = get_order(series, term_count)
    curvature = slope * max(order - 2, 0) + min(max(order - 5, 0), 3) ** 2
    if series.cell_count < layout.MIN_CORRELATED_CELLS and not is_skewed(series):
        curvature = 0.0
    return penalty * (sample_size + series.outlier_count) / residual_dof + curvature


@routine
def score_independent(series: Series, term_count: int, ssr: float) -> float:
    row_count = series.row_count + series.outlier_count
    deviance = row_count * log(max(ssr / row_count, SSR_FLOOR))
    return deviance + compute_penalty(series, term_count, series.row_count)


@routine
def score_candidates(
    series: Series, kalman: KalmanWorkspace, term_count: int, is_restricted: bool
) -> None:
    """Write the criterion for each count up to `term_count` to `kalman.scores`.

    With `is_restricted`, write only -2·ln(restricted likelihood) for `term_count`.
    """
    residual = get_array(series, SCRATCH)
    write_residuals(series, term_count, residual)
    column_count, row_count = series.cycle_columns + term_count, series.row_count
    log_determinant, within_ssr = prepare_filter(series, kalman)
    compute_gram(series, kalman, series.columns, column_count, residual, False)
    if series.contrast_count:
        if kalman.candidates[layout.AR_ORDER][0]:
            log_determinant += scale_contrasts(series, kalman, term_count, residual)
        add_contrast_gram(series, kalman, series.columns, column_count, residual, False)
    log_determinant = simd.where(factor_gram(kalman, column_count + 1), nan, log_determinant)
    projections = kalman.gram + column_count * kalman.width
    ssr, sample_size = projections[column_count] * projections[column_count], row_count
    if series.contrast_count:
        pass  # the Gram matrix includes the sum of squares within cells
    elif kalman.candidates[layout.NUGGET_KIND][0] == layout.TIED_NUGGET:
        nugget = compute_nugget(series, kalman.candidates)
        ssr += within_ssr / nugget
        log_determinant += (row_count - series.cell_count) * simd.vector_log(nugget)
    elif kalman.candidates[layout.AR_ORDER][0]:
        sample_size = float(series.cell_count)
        if row_count > sample_size:
            within_variance = simd.maximum(
                within_ssr / (row_count - sample_size), MIN_WITHIN_VARIANCE
            )
            log_determinant += (row_count - sample_size) * simd.vector_log(within_variance)
    else:
        ssr += within_ssr
    if is_restricted:
        for j in range(column_count):
            log_determinant += 2.0 * simd.vector_log(kalman.gram[j * kalman.width + j])
        dof = sample_size - column_count
        kalman.variances[term_count] = variance = simd.maximum(ssr, SSR_FLOOR) / dof
        kalman.scores[term_count] = simd.fma(dof, simd.vector_log(variance), log_determinant)
        return
    total_rows = row_count + series.outlier_count  # keeps scores comparable without the outliers
    for k in range(term_count, 0, -1):
        deviance = simd.fma(
            sample_size,
            simd.vector_log(simd.maximum(ssr / sample_size, SSR_FLOOR)),
            log_determinant,
        )
        constant = total_rows * log(row_count / total_rows) + compute_penalty(
            series, k, sample_size
        )
        if kalman.candidates[layout.AR_ORDER][0]:
            constant += _CORRELATED_TERM_PENALTY * max(get_order(series, k) - 3, 0)
        kalman.scores[k] = simd.fma(deviance, total_rows / row_count, constant)
        j = series.cycle_columns + k - 1
        projection = projections[j]
        for i in range(j, column_count):
            projection = simd.fma(
                kalman.gram[i * kalman.width + j], series.projections[i], projection
            )
        ssr = simd.fma(projection, projection, ssr)


@routine
def get_grid_point(axis: GridAxis, index: float) -> float:
    return axis.low + (index + 0.5) * (axis.high - axis.low) / axis.count


@routine
def set_candidates(
    kalman: KalmanWorkspace,
    parameters: FloatPointer,
    first_axis: GridAxis,
    second_axis: GridAxis,
    row: int,
) -> None:
    """Load one grid row: the lanes span `first_axis`, at point `row` of `second_axis`."""
    for field in range(layout.SEARCH_WIDTH):
        kalman.candidates[field] = parameters[field]
    for lane in range(LANES):
        kalman.candidates.floats[first_axis.field * LANES + lane] = get_grid_point(first_axis, lane)
    kalman.candidates[second_axis.field] = get_grid_point(second_axis, row)


@routine
def get_search_axes(series: Series, parameters: FloatPointer) -> tuple[GridAxis, GridAxis]:
    """Return the initial grid: for the correlation if any, or else for the variance function."""
    position, cell_count = get_array(series, POSITION), series.cell_count
    fixed_axis = GridAxis(
        layout.MEDIAN_GAP, parameters[layout.MEDIAN_GAP], parameters[layout.MEDIAN_GAP], 1
    )
    if parameters[layout.AR_ORDER]:
        log_gap, min_gap = log(parameters[layout.MEDIAN_GAP]), parameters[layout.MEDIAN_GAP]
        for i in range(1, cell_count):
            min_gap = min(min_gap, position[i] - position[i - 1])
        if parameters[layout.NUGGET_KIND]:
            nugget = GridAxis(layout.LOG_NUGGET, -4.0, 2.0 * log(cell_count), MAX_GRID_ROWS)
            return GridAxis(layout.LOG_LENGTH, log_gap - 1.5, 2.0, LANES), nugget
        length = GridAxis(layout.LOG_LENGTH, max(log(min_gap), log_gap - 12.0) - 2.5, 2.0, LANES)
        if parameters[layout.AR_ORDER] > 1.0:
            return length, GridAxis(layout.LOG_SECOND_LENGTH, log_gap - 1.5, 1.0, MAX_GRID_ROWS)
        return length, fixed_axis
    if not parameters[layout.POWER]:
        return GridAxis(layout.MEDIAN_GAP, fixed_axis.low, fixed_axis.high, LANES), fixed_axis
    origin, nearest = parameters[layout.VARIANCE_ORIGIN], inf
    for i in range(cell_count):
        if abs(position[i] - origin) > 1e-12:
            nearest = min(nearest, abs(position[i] - origin))
    knee = GridAxis(layout.LOG_KNEE, log(nearest / max(origin, 1.0 - origin) / 3.0), 0.0, LANES)
    power_count = 2 if series.row_count < 16 else 4
    return knee, GridAxis(layout.POWER, 0.5, 0.5 + power_count, power_count)


@routine
def search_grid(
    series: Series, kalman: KalmanWorkspace, parameters: FloatPointer, min_terms: int,
    max_terms: int, cutoff: float, scores: VectorPointer,
) -> tuple[float, GridAxis, GridAxis]:  # fmt: skip
    """Write the best grid point and its TERMS to `parameters`. Return its score and the grid.

    The search stops early if it cannot get below `cutoff`. With an infinite `cutoff`, the score is
    the restricted likelihood of `max_terms`. `scores` receives a vector for each row of the grid.
    """
    is_restricted, max_gain = cutoff == inf, 3.0 + series.row_count / 16.0
    first_limits, second_limits = get_search_axes(series, parameters)
    first_axis, second_axis, best_score = first_limits, second_limits, inf
    for level in range(_MAX_LEVELS):
        for row in range(second_axis.count):
            set_candidates(kalman, parameters, first_axis, second_axis, row)
            score_candidates(series, kalman, max_terms, is_restricted)
            scores[row] = inf
            for term_count in range(min_terms, max_terms + 1):
                scores[row] = simd.minimum(kalman.scores[term_count], scores[row])
                for lane in range(LANES):
                    if kalman.scores[term_count][lane] < best_score:
                        best_score = kalman.scores[term_count][lane]
                        parameters[layout.TERMS] = float(term_count)
                        parameters[first_axis.field] = get_grid_point(first_axis, lane)
                        parameters[second_axis.field] = get_grid_point(second_axis, row)
        narrow_first, narrow_second = _contract_grid(first_axis, second_axis, scores)
        contraction = min(
            _get_width_ratio(narrow_first, first_axis), _get_width_ratio(narrow_second, second_axis)
        )
        is_resolved = contraction > (0.6 if is_restricted else 0.45)
        if is_resolved or best_score > cutoff + max_gain or level == _MAX_LEVELS - 1:
            break
        next_order = get_order(series, int(parameters[layout.TERMS])) + 1
        max_terms = count_terms(series.has_orders, series.orders, next_order, max_terms)
        first_axis = _clip_axis(narrow_first, first_limits)
        second_axis = _clip_axis(narrow_second, second_limits)
    return best_score, first_axis, second_axis


@routine
def find_min_score(scores: VectorPointer, row_count: int) -> Vector:
    min_score = simd.splat(inf)
    for row in range(row_count):
        min_score = simd.minimum(scores[row], min_score)
    return simd.reduce_min(min_score)


@routine
def _contract_grid(
    first_axis: GridAxis, second_axis: GridAxis, scores: VectorPointer
) -> tuple[GridAxis, GridAxis]:
    """Return the grid that spans the plausible points and their neighbours."""
    limit = find_min_score(scores, second_axis.count)[0] + _SCORE_MARGIN
    low_lane, high_lane, low_row, high_row = LANES, -1, second_axis.count, -1
    for row in range(second_axis.count):
        for lane in range(LANES):
            if scores[row][lane] <= limit:
                low_lane, high_lane = min(low_lane, lane), max(high_lane, lane)
                low_row, high_row = min(low_row, row), max(high_row, row)
    return _slice_axis(first_axis, low_lane, high_lane), _slice_axis(second_axis, low_row, high_row)


@routine
def _slice_axis(axis: GridAxis, low: int, high: int) -> GridAxis:
    ends = get_grid_point(axis, low - 1.0), get_grid_point(axis, high + 1.0)
    return GridAxis(axis.field, ends[0], ends[1], axis.count)


@routine
def _clip_axis(axis: GridAxis, limits: GridAxis) -> GridAxis:
    return GridAxis(axis.field, max(axis.low, limits.low), min(axis.high, limits.high), axis.count)


@routine
def _get_width_ratio(narrow: GridAxis, axis: GridAxis) -> float:
    return (narrow.high - narrow.low) / (axis.high - axis.low) if axis.high > axis.low else 1.0


# Search for the outlier and the cycle that most improve a series' least-squares fit.

_MIN_CYCLES = 2.5  # over the range of x: anything slower is a trend
_PEAK_REFINEMENTS = 6


@routine
def compute_median_gap(series: Series) -> float:
    position, gaps = get_array(series, POSITION), get_array(series, SCRATCH + 2)
    for i in range(series.cell_count - 1):
        gaps[i] = position[i + 1] - position[i]
    return compute_median(gaps, series.cell_count - 1, False, get_array(series, SCRATCH + 3))


@routine
def find_outlier(series: Series, min_terms: int, max_terms: int, parameters: FloatPointer) -> float:
    """Append the row whose deletion gives the best score to `parameters`, and return that score."""
    residual, leverage = get_array(series, SCRATCH), get_array(series, SCRATCH + 1)
    cell_rows = get_array(series, CELL_ROWS)
    slot, best_score = parameters + int(parameters[layout.OUTLIER_COUNT]), inf
    low_deviations = get_array(series, LOW_DEVIATION)
    high_deviations = get_array(series, HIGH_DEVIATION)
    has_ties = series.row_count > series.cell_count
    reduced_series = Series(
        series.cell_count, series.length, series.stride, series.row_count - 1.0,
        series.outlier_count + 1.0, series.within_ssr, series.median_position, series.cycle_columns,
        series.term_count, series.arrays, series.basis, series.columns, series.projections,
        series.column_length, series.contrast_count, series.is_binned, series.has_orders,
        series.orders,
    )  # fmt: skip
    for term_count in range(min_terms, max_terms + 1):
        if not is_whole_degree(series, term_count):
            continue
        write_residuals(series, term_count, residual)
        write_leverages(series, term_count, leverage)
        for i in range(series.cell_count if has_ties else 0):
            mean = residual[i] / sqrt(cell_rows[i])
            is_high = 2.0 * mean + low_deviations[i] + high_deviations[i] > 0.0
            residual[i] = mean + (high_deviations[i] if is_high else low_deviations[i])
            leverage[i] /= cell_rows[i]
        index, ssr_reduction = 0, 0.0
        for i in range(series.cell_count):
            if residual[i] ** 2 > ssr_reduction * (1.0 - leverage[i]) and leverage[i] < 1.0 - 1e-9:
                index, ssr_reduction = i, residual[i] ** 2 / (1.0 - leverage[i])
        score = score_independent(
            reduced_series, term_count, compute_ssr(series, term_count) - ssr_reduction
        )
        if score < best_score:
            best_score, slot[layout.OUTLIER_POSITIONS] = score, get_array(series, POSITION)[index]
            slot[layout.OUTLIER_DEVIATIONS] = residual[index] / (1.0 - leverage[index])
            slot[layout.OUTLIER_SQRT_WEIGHTS] = get_array(series, SQRT_WEIGHT)[index] / sqrt(
                cell_rows[index]
            )
    parameters[layout.OUTLIER_COUNT] += 1.0
    return best_score


@routine
def find_cycle(
    series: Series,
    term_count: int,
    is_prewhitened: bool,
    spectrum: FloatPointer,
    parameters: FloatPointer,
) -> bool:
    """Append the periodogram's peak to `parameters`. Return whether it is significant.

    Significance is relative to AR(1) noise. With `is_prewhitened`, peaks are also ranked that way.
    """
    residual, position = get_array(series, SCRATCH), get_array(series, POSITION)
    grid_steps = int(min(1.0 / compute_median_gap(series) + 0.5, 4.0 * series.cell_count))
    write_residuals(series, term_count, residual)
    ssr, fft_size = dot(residual, residual, series.length), 2
    if ssr < SSR_FLOOR * series.row_count:
        return False
    while fft_size < 2 * grid_steps + 2:
        fft_size *= 2
    fill(spectrum, 2 * fft_size, 0.0)
    for i in range(series.cell_count):
        spectrum[min(max(int(position[i] * grid_steps + 0.5), 0), grid_steps)] += residual[i]
    rho = max(dot(residual, residual + 1, series.length) / ssr, 0.0)
    _compute_fft(spectrum, spectrum + fft_size, fft_size)

    frequency = peak = peak_ratio = 0.0
    reversed_index, twice_step_cosine = 0, 2.0 * cos(2.0 * pi / fft_size)
    cosine, previous_cosine = 1.0, twice_step_cosine / 2.0
    for index in range(fft_size // 2):
        power = spectrum[reversed_index] ** 2 + spectrum[fft_size + reversed_index] ** 2
        ratio = power * (1.0 - 2.0 * rho * cosine + rho * rho) / (ssr * (1.0 - rho * rho))
        height, cycles = ratio if is_prewhitened else power, index * grid_steps / fft_size
        if _MIN_CYCLES <= cycles <= series.cell_count and height > peak:
            frequency, peak, peak_ratio = cycles, height, ratio
        cosine, previous_cosine = twice_step_cosine * cosine - previous_cosine, cosine
        bit = fft_size // 2
        while reversed_index & bit:
            reversed_index, bit = reversed_index ^ bit, bit // 2
        reversed_index |= bit
    if peak_ratio < 1.2 * log(series.cell_count) + 1.0:
        return False

    step = 0.25
    for _ in range(_PEAK_REFINEMENTS):  # parabolic interpolation
        below = fit_sinusoid(series, term_count, frequency - step)[0]
        above = fit_sinusoid(series, term_count, frequency + step)[0]
        curvature = 2.0 * fit_sinusoid(series, term_count, frequency)[0] - below - above
        shift = (above - below) / (2.0 * max(curvature, 1e-300))
        frequency += step * min(max(shift, -1.0), 1.0)
        step *= 0.8 if abs(shift) > 1.0 else 0.125
    slot = parameters + int(parameters[layout.CYCLE_COUNT])
    slot[layout.CYCLE_FREQUENCIES] = frequency
    slot[layout.CYCLE_AMPLITUDES] = fit_sinusoid(series, term_count, frequency)[1]
    parameters[layout.CYCLE_COUNT] += 1.0
    return frequency >= _MIN_CYCLES and not (series.has_orders and _is_modelled(series, frequency))


@routine
def _is_modelled(series: Series, frequency: float) -> bool:
    """Return whether the terms that every model has explain most of this sinusoid.

    The peak is then a slow change in the amplitude or phase of a fitted cycle, and no new cycle.
    """
    cosine, sine = get_array(series, SCRATCH + 1), get_array(series, SCRATCH + 2)
    position, sqrt_weight = get_array(series, POSITION), get_array(series, SQRT_WEIGHT)
    write_sinusoids(position, sqrt_weight, series.length, frequency, cosine, sine)
    explained = 0.0
    for j in range(count_terms(True, series.orders, 1, series.term_count)):
        term = series.basis + j * series.stride
        explained += dot(term, cosine, series.length) ** 2 + dot(term, sine, series.length) ** 2
    return explained > 0.5 * dot(sqrt_weight, sqrt_weight, series.length)


@routine
def fit_sinusoid(series: Series, term_count: int, frequency: float) -> tuple[float, float]:
    """Fit a sinusoid to the residuals in SCRATCH. Return the SSR reduction and the amplitude."""
    residual, length = get_array(series, SCRATCH), series.column_length
    cosine, sine = get_array(series, SCRATCH + 1), get_array(series, SCRATCH + 2)
    position, sqrt_weight = get_array(series, POSITION), get_array(series, SQRT_WEIGHT)
    write_sinusoids(position, sqrt_weight, length, frequency, cosine, sine)
    project_out(series.columns, series.cycle_columns + term_count, length, series.stride, cosine)
    project_out(series.columns, series.cycle_columns + term_count, length, series.stride, sine)
    cosine_norm, sine_norm = dot(cosine, cosine, length), dot(sine, sine, length)
    ridge = 1e-9 * (cosine_norm + sine_norm)  # at two cells per cycle, the columns are collinear
    cosine_norm, sine_norm = cosine_norm + ridge, sine_norm + ridge
    cross = dot(cosine, sine, length)
    cosine_product, sine_product = dot(cosine, residual, length), dot(sine, residual, length)
    determinant = cosine_norm * sine_norm - cross * cross
    a = (sine_norm * cosine_product - cross * sine_product) / determinant
    b = (cosine_norm * sine_product - cross * cosine_product) / determinant
    ssr_reduction = a * cosine_product + b * sine_product
    max_square = 8.0 * ssr_reduction / dot(sqrt_weight, sqrt_weight, length)
    return ssr_reduction, sqrt(min(a * a + b * b, max_square))


@routine
def _compute_fft(real: FloatPointer, imaginary: FloatPointer, size: int) -> None:
    """Apply a radix-2 decimation-in-frequency FFT in place. The output is in bit-reversed order."""
    half = size // 2
    while half:
        step_cosine, step_sine, cosine, sine = cos(pi / half), sin(pi / half), 1.0, 0.0
        for offset in range(half):
            i = offset
            while i < size:
                dx, dy = real[i] - real[i + half], imaginary[i] - imaginary[i + half]
                real[i] += real[i + half]
                imaginary[i] += imaginary[i + half]
                real[i + half] = dx * cosine - dy * sine
                imaginary[i + half] = dx * sine + dy * cosine
                i += 2 * half
            cosine, sine = (
                cosine * step_cosine - sine * step_sine,
                sine * step_cosine + cosine * step_sine,
            )
        half //= 2
