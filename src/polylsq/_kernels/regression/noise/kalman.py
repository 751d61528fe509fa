"""Gram matrices of a series' columns under eight candidate noise models, one per lane.

Let S be the noise covariance. A Kalman filter applies the inverse Cholesky factor of S in one pass
over the cells, at any spacing, which gives X'S⁻¹X for the likelihood. The adjoint recursion applies
the transposed factor, which gives X'SX: the covariance of the least-squares coefficients.
`layout` defines cells, positions and the model parameters, and `series` the columns.
"""

import math
from typing import NamedTuple

from polylsq._kernels.jit import LANES, simd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import FloatPointer, VectorPointer, allocate_stack
from polylsq._kernels.jit.simd import Mask, Vector
from polylsq._kernels.regression.arrays import cast_to_vectors
from polylsq._kernels.regression.noise import layout
from polylsq._kernels.regression.noise.series import (
    CELL_ROWS,
    POSITION,
    PROFILE,
    WITHIN_SSR,
    Series,
    compute_within_leverage,
    get_array,
    get_contrasts,
)
from polylsq._kernels.regression.noise.variance import compute_distance_powers

# The coefficients of the filter at each cell.
_SCALE, _TRANSITION, _GAIN, _PRECISION, _SECOND_TRANSITION, _SECOND_PRECISION = range(6)
_COEFFICIENT_COUNT = 6
_BLOCK_ROWS = 16  # filtered cells that are buffered between updates of the Gram matrix
_MIN_PIVOT = 1e-12  # relative to its diagonal entry
_FACTORS_PER_LOG = 4  # determinant factors per logarithm; their product stays within float64
MIN_WITHIN_VARIANCE = 1e-3  # so that a few duplicated rows do not decide the model
_GRAM_TILE_WIDTH = 4  # Gram entries that are accumulated in registers together


class KalmanWorkspace(NamedTuple):
    width: int  # of a row of `block` and of `gram`
    candidates: VectorPointer  # the first SEARCH_WIDTH parameters
    scores: VectorPointer  # the criterion for each term count
    variances: VectorPointer  # the noise variance for each term count
    states: VectorPointer  # the filter state of each column; also scratch space
    block: VectorPointer  # the filtered columns at the latest _BLOCK_ROWS cells
    gram: VectorPointer
    coefficients: VectorPointer  # also serves as scratch space for 48 numbers per cell


@routine
def get_workspace_size(cell_count: int, term_count: int) -> int:
    """Return the number of vectors that `create_workspace` needs."""
    width = term_count + 2 * layout.MAX_CYCLES + _GRAM_TILE_WIDTH + 1
    return layout.SEARCH_WIDTH + width * (4 + _BLOCK_ROWS + width) + _COEFFICIENT_COUNT * cell_count


@routine
def create_workspace(storage: VectorPointer, term_count: int) -> KalmanWorkspace:
    width = term_count + 2 * layout.MAX_CYCLES + _GRAM_TILE_WIDTH + 1
    scores = storage + layout.SEARCH_WIDTH
    block = scores + 4 * width
    gram = block + _BLOCK_ROWS * width
    for i in range(_BLOCK_ROWS * width):
        block[i] = 0.0
    return KalmanWorkspace(
        width, storage, scores, scores + width, scores + 2 * width, block, gram,
        gram + width * width,
    )  # fmt: skip


@routine
def compute_nugget(series: Series, candidates: VectorPointer) -> Vector:
    """Return the variance of each row's independent noise, relative to the correlated noise."""
    innovation = -simd.vector_expm1(
        -2.0 * candidates[layout.MEDIAN_GAP] * simd.vector_exp(-candidates[layout.LOG_LENGTH])
    )
    nugget = (
        simd.vector_exp(candidates[layout.LOG_NUGGET])
        * innovation
        * (series.row_count / series.cell_count)
    )
    return simd.where(candidates[layout.NUGGET_KIND] > 0.0, nugget, 0.0)


@routine
def prepare_filter(series: Series, kalman: KalmanWorkspace) -> tuple[Vector, Vector]:
    """Write the filter coefficients of each cell for the current candidates.

    Returns ln det S over all rows, and the within-cell sum of squares divided by the variances.
    """
    candidates, position = kalman.candidates, get_array(series, POSITION)
    cell_rows, within_ssr = get_array(series, CELL_ROWS), get_array(series, WITHIN_SSR)
    profile, order = get_array(series, PROFILE), candidates[layout.AR_ORDER][0]
    rate = simd.vector_exp(-candidates[layout.LOG_LENGTH])
    second_rate = simd.vector_exp(-candidates[layout.LOG_SECOND_LENGTH])
    nugget = compute_nugget(series, candidates)
    log_determinant = weighted_within = state_variance = simd.splat(0.0)
    transition = second_transition = simd.splat(0.0)
    innovation = second_innovation = simd.splat(1.0)
    power, previous_gap, determinant = candidates[layout.POWER][0], 0.0, simd.splat(1.0)
    knee, distance_powers = simd.vector_exp(power * candidates[layout.LOG_KNEE]), allocate_stack(1)
    contrast_scales = _get_contrast_scales(series, kalman)
    for i in range(series.cell_count):
        variance, cell = simd.splat(profile[i]), kalman.coefficients + i * _COEFFICIENT_COUNT
        if i % _FACTORS_PER_LOG == 0:
            log_determinant = log_determinant + simd.vector_log(determinant)
            determinant = simd.splat(1.0)
        if power:  # the candidates differ only in the knee
            if i % LANES == 0:
                positions = cast_to_vectors(position + i)[0]
                origin = candidates[layout.VARIANCE_ORIGIN][0]
                distance_powers[0] = compute_distance_powers(positions, origin, power)
            variance *= knee + distance_powers.floats[i % LANES]
        if cell_rows[i] > 1.0:
            weighted_within += within_ssr[i] / variance
            log_determinant += (cell_rows[i] - 1.0) * simd.vector_log(variance)
            if series.contrast_count and not series.is_binned:
                for row in range(int(cell_rows[i])):
                    contrast_scales[row] = 1.0 / simd.sqrt(variance)
                contrast_scales = contrast_scales + int(cell_rows[i])
        if not order:
            cell[_SCALE] = 1.0 / simd.sqrt(variance)
            determinant *= variance
            continue
        gap = position[i] - position[max(i - 1, 0)]
        if abs(gap - previous_gap) > 1e-9 * gap:
            previous_gap, decay = gap, simd.vector_expm1(-gap * rate)
            transition, innovation = 1.0 + decay, -decay * (2.0 + decay)
            if order > 1.0:
                decay = simd.vector_expm1(-gap * second_rate)
                second_transition, second_innovation = 1.0 + decay, -decay * (2.0 + decay)
        # The correlated part is shared by a cell's rows, and the nugget averages out among them.
        predicted = simd.fma(transition * transition, state_variance, innovation)
        total_variance = simd.fma(nugget, 1.0 / cell_rows[i], predicted)
        precision = 1.0 / simd.sqrt(total_variance)
        if power:
            cell[_SCALE] = 1.0 / simd.sqrt(variance * cell_rows[i])
        else:
            cell[_SCALE] = 1.0 / math.sqrt(profile[i] * cell_rows[i])
        cell[_TRANSITION], cell[_PRECISION] = transition, precision
        cell[_GAIN] = gain = predicted * precision * precision
        cell[_SECOND_TRANSITION] = second_transition
        cell[_SECOND_PRECISION] = (
            1.0 / simd.sqrt(second_innovation) if order > 1.0 else simd.splat(1.0)
        )
        state_variance = gain * nugget * (1.0 / cell_rows[i])
        determinant *= variance * cell_rows[i] * total_variance * second_innovation
    if series.contrast_count and series.is_binned:  # all bins share the contrasts
        total_within = 0.0
        for i in range(series.cell_count):
            total_within += within_ssr[i]
        for i in range(series.contrast_count):
            contrast_scales[i] = simd.sqrt((weighted_within + 1e-100) / (total_within + 1e-100))
    return log_determinant + simd.vector_log(determinant), weighted_within


@routine
def _get_contrast_scales(series: Series, kalman: KalmanWorkspace) -> VectorPointer:
    """Return the reciprocal of each contrast's standard deviation, stored after the cells."""
    return kalman.coefficients + series.cell_count * _COEFFICIENT_COUNT


@routine
def scale_contrasts(
    series: Series, kalman: KalmanWorkspace, term_count: int, residual: FloatPointer
) -> Vector:
    """Scale the contrasts by their variance relative to the correlated noise. Return its ln det.

    A tied nugget is that variance. Otherwise it is the ratio of the residual variances within and
    between cells, of which the Gram matrix must hold the second.
    """
    scales, contrasts = _get_contrast_scales(series, kalman), get_contrasts(series, residual)
    within_count = series.row_count - series.cell_count
    if kalman.candidates[layout.NUGGET_KIND][0] == layout.TIED_NUGGET:
        ratio = compute_nugget(series, kalman.candidates)
    else:
        within_ssr, leverage = simd.splat(0.0), compute_within_leverage(series, term_count)
        for i in range(series.contrast_count):
            within_ssr += scales[i] * scales[i] * contrasts[i] ** 2
        column_count = series.cycle_columns + term_count
        within_dof = max(within_count - leverage, 0.5)
        between_dof = max(series.cell_count - column_count + leverage, 0.5)
        floored_ssr = simd.maximum(within_ssr, MIN_WITHIN_VARIANCE * within_dof)
        between_ssr = kalman.gram + column_count * (kalman.width + 1)
        ratio = floored_ssr / between_ssr[0] * (between_dof / within_dof)
        between_ssr[0] = between_ssr[0] + (floored_ssr - within_ssr) / ratio
    for i in range(series.contrast_count):
        scales[i] = scales[i] / simd.sqrt(ratio)
    return within_count * simd.vector_log(ratio)


@routine
def add_contrast_gram(
    series: Series, kalman: KalmanWorkspace, columns: FloatPointer, column_count: int,
    last_column: FloatPointer, is_adjoint: bool,
) -> None:  # fmt: skip
    """Add the contrasts' part to the result of `compute_gram`. Their noise is independent."""
    scales = _get_contrast_scales(series, kalman)
    contrasts, last_contrasts = get_contrasts(series, columns), get_contrasts(series, last_column)
    for i in range(series.contrast_count):
        row = kalman.block + i % _BLOCK_ROWS * kalman.width
        scale = 1.0 / scales[i] if is_adjoint else scales[i]
        for j in range(column_count):
            row[j] = scale * contrasts[j * series.stride + i]
        row[column_count] = scale * last_contrasts[i]
        if i % _BLOCK_ROWS == _BLOCK_ROWS - 1 or i == series.contrast_count - 1:
            _accumulate_block(kalman, column_count + 1, i % _BLOCK_ROWS + 1)


@routine
def compute_gram(
    series: Series,
    kalman: KalmanWorkspace,
    columns: FloatPointer,
    column_count: int,
    last_column: FloatPointer,
    is_adjoint: bool,
) -> None:
    """Write the lower triangle of X'S⁻¹X, or with `is_adjoint` of X'SX.

    X is `column_count` columns followed by `last_column`.
    """
    states, second_states = kalman.states, kalman.states + kalman.width
    is_correlated = kalman.candidates[layout.AR_ORDER][0] > 0.0
    for j in range(column_count + 1):
        states[j] = second_states[j] = 0.0
        for k in range(j + _GRAM_TILE_WIDTH):
            kalman.gram[j * kalman.width + k] = 0.0
    for step in range(series.cell_count):
        i = series.cell_count - 1 - step if is_adjoint else step
        cell = kalman.coefficients + i * _COEFFICIENT_COUNT
        row = kalman.block + step % _BLOCK_ROWS * kalman.width
        scale = 1.0 / cell[_SCALE] if is_adjoint else cell[_SCALE]
        for j in range(column_count):
            row[j] = scale * columns[j * series.stride + i]
        row[column_count] = scale * last_column[i]
        transition, gain, precision = cell[_TRANSITION], cell[_GAIN], cell[_PRECISION]
        second_transition, second_precision = cell[_SECOND_TRANSITION], cell[_SECOND_PRECISION]
        if is_correlated and is_adjoint:
            deviation, second_deviation = 1.0 / precision, 1.0 / second_precision
            for j in range(column_count + 1):
                first_stage = simd.fma(
                    simd.fma(gain, states[j], row[j]), deviation, second_states[j]
                )
                states[j] = transition * (row[j] + states[j])
                second_states[j] = second_transition * first_stage
                row[j] = first_stage * second_deviation
        elif is_correlated:
            for j in range(column_count + 1):
                predicted = transition * states[j]
                innovation = row[j] - predicted
                first_stage = innovation * precision
                row[j] = (
                    simd.fma(-second_transition, second_states[j], first_stage) * second_precision
                )
                states[j], second_states[j] = simd.fma(gain, innovation, predicted), first_stage
        if step % _BLOCK_ROWS == _BLOCK_ROWS - 1 or step == series.cell_count - 1:
            _accumulate_block(kalman, column_count + 1, step % _BLOCK_ROWS + 1)


@routine
def _accumulate_block(kalman: KalmanWorkspace, column_count: int, row_count: int) -> None:
    for j in range(column_count):
        for k in range(0, j + 1, _GRAM_TILE_WIDTH):
            entries = kalman.gram + (j * kalman.width + k)
            first, second, third, fourth = entries[0], entries[1], entries[2], entries[3]
            for i in range(row_count):
                row = kalman.block + i * kalman.width
                first = simd.fma(row[j], row[k], first)
                second = simd.fma(row[j], row[k + 1], second)
                third = simd.fma(row[j], row[k + 2], third)
                fourth = simd.fma(row[j], row[k + 3], fourth)
            entries[0], entries[1], entries[2], entries[3] = first, second, third, fourth


@routine
def factor_gram(kalman: KalmanWorkspace, column_count: int) -> Mask:
    """Cholesky-factorize the Gram matrix in place, raising negligible pivots to _MIN_PIVOT.

    Returns the lanes in which a pivot before the last column was raised.
    """
    is_singular = is_tiny_pivot = simd.splat(0.0) > 0.0
    for j in range(column_count):
        row = kalman.gram + j * kalman.width
        for k in range(j + 1):
            pivot_row, entry = kalman.gram + k * kalman.width, row[k]
            for i in range(k):
                entry = simd.fma(-row[i], pivot_row[i], entry)
            if k < j:
                row[k] = entry * kalman.states[k]
            else:
                is_singular = is_singular | is_tiny_pivot
                is_tiny_pivot = entry < _MIN_PIVOT * row[j]
                row[j] = simd.sqrt(simd.where(is_tiny_pivot, _MIN_PIVOT * row[j], entry))
                kalman.states[j] = 1.0 / row[j]
    return is_singular
