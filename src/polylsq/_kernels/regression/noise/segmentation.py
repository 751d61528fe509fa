"""Scores a deterministic curve of any shape with independent noise, by the criterion in `search`.

The curve is the optimal partition of the cells into linear segments, which may be discontinuous. A
logarithm, a step or a peak needs few segments. Correlated noise changes at every row, so it needs
many, and its own model has the lower score. `layout` defines cells.
"""

from math import inf, log

from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import FloatPointer
from polylsq._kernels.regression.noise import layout, search
from polylsq._kernels.regression.noise.series import (
    POSITION,
    SCRATCH,
    SQRT_WEIGHT,
    Series,
    compute_within_ssr,
    get_array,
    write_residuals,
)

_SEGMENT_PARAMETERS = 3  # the breakpoint, the intercept and the slope
_MIN_SEGMENT_CELLS = 3
_MAX_ITERATIONS = 6
_BASE_MARGIN = 10.0  # a Bayes factor of about 150
_FULL_MARGIN_ROWS = 200.0  # with more rows, segments seldom fit correlated noise by chance
_GAP_TOLERANCE = 0.15  # relative to the median gap, so that calendar months are evenly spaced


@routine
def compute_margin(series: Series, parameters: FloatPointer) -> float:
    """Return the score difference that segments need over the noise model in `parameters`.

    It doubles for each sign of a time series, where drift is common and a high degree would bias a
    forecast: evenly spaced x, and correlated noise with no independent component.
    """
    position, median_gap = get_array(series, POSITION), search.compute_median_gap(series)
    even_count = 0
    for i in range(1, series.cell_count):
        even_count += abs(position[i] - position[i - 1] - median_gap) < _GAP_TOLERANCE * median_gap
    margin = _BASE_MARGIN * (2.0 if 2 * even_count > series.cell_count else 1.0)
    margin *= min(_FULL_MARGIN_ROWS / series.row_count, 1.0)
    has_white_noise = parameters[layout.NUGGET_KIND] or not parameters[layout.AR_ORDER]
    return margin if has_white_noise else 2.0 * margin


@routine
def score_segments(series: Series, term_count: int, variance: float) -> float:
    """Return the score of the first `term_count` terms plus linear segments in x.

    The partition and the noise variance are estimated in turn, starting from `variance`.
    """
    residual, row_count = get_array(series, SCRATCH), series.row_count
    write_residuals(series, term_count, residual)
    within_ssr, best_score = compute_within_ssr(series, residual), inf
    segment_penalty = _SEGMENT_PARAMETERS * log(row_count)
    for _ in range(_MAX_ITERATIONS):
        ssr, segment_count = _partition_cells(series, residual, segment_penalty * variance)
        ssr += within_ssr
        # The first segment has no breakpoint, and its intercept is among the terms.
        parameter_count = _SEGMENT_PARAMETERS * segment_count - 2.0
        dof = row_count - term_count - parameter_count - 1.0
        if dof <= 0.0:
            break
        score = search.score_independent(series, term_count, ssr)
        score += parameter_count * log(row_count) * row_count / dof
        if not score < best_score:
            break
        best_score, variance = score, ssr / dof
    return best_score


@routine
def _partition_cells(series: Series, residual: FloatPointer, penalty: float) -> tuple[float, float]:
    """Minimise the SSR plus `penalty` per segment. Return the SSR and the segment count."""
    position, sqrt_weight = get_array(series, POSITION), get_array(series, SQRT_WEIGHT)
    # Entry i describes the optimal partition of the first i cells.
    costs, counts = get_array(series, SCRATCH + 1), get_array(series, SCRATCH + 2)
    costs[0] = counts[0] = 0.0
    for end in range(1, series.cell_count + 1):
        min_cost, best_start = inf, 0
        weight = sum_x = sum_y = sum_xx = sum_xy = sum_yy = 0.0
        x_origin, y_origin = position[end - 1], residual[end - 1] / sqrt_weight[end - 1]
        for start in range(end - 1, -1, -1):
            scale = sqrt_weight[start]
            x, y = scale * (position[start] - x_origin), residual[start] - scale * y_origin
            weight, sum_x, sum_y = weight + scale * scale, sum_x + scale * x, sum_y + scale * y
            sum_xx, sum_xy, sum_yy = sum_xx + x * x, sum_xy + x * y, sum_yy + y * y
            if end - start < _MIN_SEGMENT_CELLS:
                continue
            xx, xy = weight * sum_xx - sum_x * sum_x, weight * sum_xy - sum_x * sum_y
            ssr = sum_yy - (sum_y * sum_y * xx + xy * xy) / (weight * xx)
            cost = costs[start] + max(ssr, 0.0) + penalty
            if cost < min_cost:
                min_cost, best_start = cost, start
            elif start >= _MIN_SEGMENT_CELLS and cost > min_cost + penalty:
                break  # a split never raises the SSR, so a longer segment cannot cost less
        costs[end], counts[end] = min_cost, counts[best_start] + 1.0
    segment_count = counts[series.cell_count]
    return costs[series.cell_count] - penalty * segment_count, segment_count
