"""A single-pass screen that accepts most series with independent noise, with no model built.

It applies loose forms of the model selection tests to the solver's residuals, whose mean square
is about 1. That is valid only where leverages are small.
"""

from math import log, pi, sqrt

from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer, IntegerPointer
from polylsq._kernels.regression.noise import layout

# A term is weak if its squared t statistic is below WEAK_T_SQUARE. A fit with more weak terms, or
# more terms in all, than these limits may be following correlated noise. The terms of one order
# count as one.
WEAK_T_SQUARE, MAX_WEAK_TERMS, MAX_TRUSTED_TERMS = 50.0, 2, 6
_MIN_ROWS, _MIN_ROWS_PER_TERM = 48, 12
_SEGMENT_COUNT = 8  # ranges of equal row count whose variances are compared
_SEGMENT_LIMIT = 15.0  # for their chi-square statistic, on 7 degrees of freedom
_END_ROWS = 3  # rows at each end whose squares are doubled, as leverage shrinks an outlier there


@routine
def is_clearly_independent(
    rows: ArrayView,
    first_row: int,
    row_count: int,
    order: IntegerPointer,
    request: FloatPointer,
    coefficient_count: int,
    orders: FloatPointer,
) -> bool:
    """Return whether the residuals pass every screening test. `order` sorts rows by position."""
    term_count, positions = int(request[layout.SOLVER_TERMS]), rows.floats + first_row
    min_rows = max(_MIN_ROWS, _MIN_ROWS_PER_TERM * term_count)
    has_orders = rows.row_count > layout.ROW_TERMS
    max_order = int(orders[term_count - 1]) if has_orders else term_count
    if row_count < min_rows or max_order > MAX_TRUSTED_TERMS:
        return False
    weak_count, t_square = 0, 0.0
    for k in range(1, min(term_count, coefficient_count)):
        if has_orders:
            t_square += request[layout.CURVE + k] ** 2
            if orders[k] > 1.0 and orders[k + 1] != orders[k]:
                weak_count, t_square = weak_count + (t_square < WEAK_T_SQUARE), 0.0
        else:
            weak_count += request[layout.CURVE + k] ** 2 * row_count / 2.0 < WEAK_T_SQUARE
    if weak_count > MAX_WEAK_TERMS or abs(positions[order[row_count // 2]] - 0.5) > 0.25:
        return False

    residuals, sqrt_weights = rows[1].floats + first_row, rows[2].floats + first_row
    scale, sqrt_weight_scale = request[layout.RESIDUAL_SCALE], request[layout.SQRT_WEIGHT_SCALE]
    is_weighted = rows.row_count > 2
    previous = before_previous = first_lag = second_lag = max_square = segment_statistic = 0.0
    abs_sum = abs_moment = position_sum = position_squares = 0.0
    for segment in range(_SEGMENT_COUNT):
        start = row_count * segment // _SEGMENT_COUNT
        stop, squares = row_count * (segment + 1) // _SEGMENT_COUNT, 0.0
        for rank in range(start, stop):
            row = order[rank]
            sqrt_weight = sqrt_weights[row] * sqrt_weight_scale if is_weighted else 1.0
            residual = residuals[row] * sqrt_weight * scale
            position, square = positions[row], residual * residual
            first_lag += residual * previous
            second_lag += residual * before_previous
            previous, before_previous, squares = residual, previous, squares + square
            square *= 2.0 if min(rank, row_count - 1 - rank) < _END_ROWS else 1.0
            max_square = square if square > max_square else max_square
            abs_sum, abs_moment = abs_sum + abs(residual), abs_moment + abs(residual) * position
            position_sum, position_squares = position_sum + position, position_squares + position**2
        segment_statistic += (squares - (stop - start)) ** 2 / (2.0 * (stop - start))
    position_variation = position_squares - position_sum**2 / row_count
    trend = (abs_moment - abs_sum * position_sum / row_count) / sqrt(
        position_variation * (1.0 - 2.0 / pi)
    )
    # Each fitted term lowers the lagged sums by about 1.
    return (
        -3.0 < first_lag / sqrt(row_count) < 2.0 - term_count / sqrt(row_count)
        and abs(second_lag) < 3.0 * sqrt(row_count)
        and abs(trend) < 2.3
        and segment_statistic < _SEGMENT_LIMIT
        and max_square < 1.5 * log(60.0 * row_count)
    )
