"""Robust regression: M-estimates by iteratively reweighted least squares (IRLS).

The design columns z are orthonormal. The scale is the median absolute residual over 0.6745, and is
re-estimated at each step. Huber's loss is convex, so its fit is found first, starting from the
median of y. A cluster of outliers can still bias that fit, so the best of many fits to random
subsets (Rousseeuw, 1984) is a second starting point, used only if its scale is clearly smaller.

The output is pseudo-observations (Street, Carroll and Ruppert, 1988): the robust curve plus a
multiple of ψ(residual). Their least-squares fit equals the robust fit.

The covariance is Huber's H1. With few rows per term the fit can interpolate about half of them, so
the scale and H1 collapse; `_correct_error_factor` then applies a lower bound.
"""

from math import inf, nan, sqrt
from typing import NamedTuple

from polylsq._kernels.jit import LANES
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer, allocate_heap, free_heap
from polylsq._kernels.regression import arrays
from polylsq._kernels.regression import records as layout

_NORMAL_QUARTILE = 0.6744897501960817
_RELATIVE_ROUNDING = 2.0**-49  # the relative rounding error of a residual
_SUBSAMPLE_ROWS = 256  # the rows on which random-subset fits are scored, unless terms are many
# Re-estimating the scale can make IRLS cycle. With a fixed scale, each step lowers the loss.
_MAX_RESCALING_STEPS, _MAX_STEPS = 300, 3000
_MAX_FULL_SEARCH_TERMS = 101  # with more terms, fewer subsets are drawn, at the same total cost
# A trimmed loss whose rejected rows keep a tiny Huber weight. They then decide only the terms that
# no accepted row determines, such as a level that a subset lacks.
_SOFT_TRIMMED, _REJECTED_WEIGHT, _RECOVERY_STEPS = -1, 1e-7, 20
# From this many terms, the Gram matrix is most of the cost of a step. It is then reused while the
# weights hardly change, which leaves the fixed point the same.
_MIN_REUSE_TERMS, _MAX_REUSE_CHANGE = 16, 0.5  # the change of a coefficient, relative to the scale
_VARIANCE_RATIO = 1.05  # of either M-estimate to least squares, on normal noise
_CUTOFF_DOF = 12  # widens the outlier cutoff; calibrated on simulated normal noise


class Problem(NamedTuple):
    """The regression of one series, or of a random sample of its rows."""

    z: FloatPointer  # column j starts at j·stride
    stride: int
    term_count: int
    row_count: int
    y: FloatPointer
    residuals: FloatPointer
    workspace: FloatPointer  # for a median or an IRLS step


def compute_pseudo_observations(
    z: ArrayView, y: ArrayView, sqrt_weights: ArrayView, bounds: ArrayView, out: ArrayView,
    statistics: ArrayView, loss: int, sigma: float, has_constant: int, has_levels: int,
) -> int:  # fmt: skip
    """Write pseudo-observations to `out`, and a row of `statistics` for each series.

    `z` has shape (terms, rows), and `bounds` holds the row bounds of the series. `sqrt_weights` is
    empty for unweighted data. `sigma` is the known noise, or 0 to estimate it. With
    `has_levels`, some terms may be nonzero in few rows.
    """
    term_count, row_bounds = z.row_count, bounds.integers
    max_rows = sample_rows = _count_sample_rows(term_count)
    for series in range(statistics.row_count):
        max_rows = max(max_rows, row_bounds[series + 1] - row_bounds[series])
    workspace_size = max_rows + 2 * arrays.BLOCK_ROWS + term_count * (term_count + 2)
    heap = allocate_heap(
        (max_rows + workspace_size + (term_count + 2) * (2 * sample_rows + 4)) // LANES + 1
    )
    centred_y, workspace = heap.floats, heap.floats + max_rows
    beta, candidate = workspace + workspace_size, workspace + workspace_size + term_count
    for series in range(statistics.row_count):
        first_row, n = row_bounds[series], row_bounds[series + 1] - row_bounds[series]
        record = statistics[series].floats
        observed, pseudo = y.floats + first_row, out.floats + first_row
        sqrt_w = sqrt_weights.floats + first_row
        record[layout.ERROR_FACTOR] = nan
        record[layout.OUTLIER_COUNT] = record[layout.IS_EXACT] = 0.0
        term_count = _count_terms(z, first_row, n)
        if n < 2 * term_count:  # any fit through `term_count` rows would have a scale of 0
            arrays.copy(observed, n, pseudo)
            continue
        y_median = arrays.compute_median(observed, n, False, workspace) if has_constant else 0.0
        for i in range(n):
            centred_y[i] = (observed[i] - y_median) * (sqrt_w[i] if sqrt_weights.row_count else 1.0)
        problem = Problem(
            z.floats + first_row, z.row_stride // 8, term_count, n, centred_y, pseudo, workspace
        )
        _estimate_coefficients(problem, loss, sigma, has_levels > 0, beta, candidate)

        residual_scale = _compute_residual_scale(problem, beta)
        min_scale = _compute_min_scale(problem, beta) + _RELATIVE_ROUNDING * abs(y_median) * (
            sqrt_w[0] if sqrt_weights.row_count else 1
        )
        record[layout.IS_EXACT] = 1.0 if residual_scale <= min_scale else 0.0
        scale = min_scale if residual_scale <= min_scale else sigma or residual_scale
        for i in range(n):
            record[layout.OUTLIER_COUNT] += abs(pseudo[i]) > layout.BISQUARE_THRESHOLD * scale
        if record[layout.IS_EXACT]:  # the caller refits the inliers exactly
            record[layout.ERROR_FACTOR] = 1.0
            for i in range(n):
                pseudo[i] = (
                    nan if abs(pseudo[i]) > layout.BISQUARE_THRESHOLD * scale else observed[i]
                )
            continue
        is_small_sample = n < layout.LARGE_SAMPLE_ROWS_PER_TERM * term_count
        inlier_noise = _estimate_inlier_noise(problem) if is_small_sample else 0.0
        factor = _compute_pseudo_residuals(problem, loss, scale, residual_scale)
        record[layout.ERROR_FACTOR] = _correct_error_factor(problem, factor, inlier_noise / scale)
        for j in range(term_count):
            column = problem.z + j * problem.stride
            for i in range(n):
                pseudo[i] += beta[j] * column[i]
        for i in range(n):
            pseudo[i] = y_median + (pseudo[i] / sqrt_w[i] if sqrt_weights.row_count else pseudo[i])
    free_heap(heap)
    return 0


@routine
def _count_terms(z: ArrayView, first_row: int, row_count: int) -> int:
    """A series that lacks a knot or a level of a covariate has terms of zero at the end."""
    term_count = z.row_count
    while term_count > 1:
        column = z.floats + first_row + (term_count - 1) * (z.row_stride // 8)
        if arrays.dot(column, column, row_count) != 0:
            break
        term_count -= 1
    return term_count


@routine
def _count_sample_rows(term_count: int) -> int:
    return max(_SUBSAMPLE_ROWS, 5 * term_count // 2)


@routine
def _estimate_coefficients(
    problem: Problem, loss: int, sigma: float, has_levels: bool, beta: FloatPointer,
    candidate: FloatPointer,
) -> None:  # fmt: skip
    """Write the M-estimate to `beta`. `candidate` is followed by the subset search's workspace."""
    arrays.fill(beta, problem.term_count, 0.0)
    if loss != layout.HUBER:
        _run_irls(problem, layout.HUBER, 0.0, 1e-2, beta)
    scale = _run_irls(problem, loss, 0.0, 1e-13, beta)
    # A few rows can fit closely by chance, so the required improvement grows at low dof. Normal
    # noise seldom passes this threshold.
    threshold = scale * 0.9 ** (
        1 + 48 * problem.term_count / (problem.row_count - problem.term_count)
    )
    trimmed_loss = _SOFT_TRIMMED if has_levels else layout.TRIMMED
    _search_random_subsets(problem, trimmed_loss, candidate, candidate + problem.term_count)
    for _ in range(_RECOVERY_STEPS if has_levels else 0):
        limit = 2.5 * _compute_residual_scale(problem, candidate)
        if not _take_irls_step(problem, _SOFT_TRIMMED, limit, candidate, False) > 0.1 * limit:
            break
    is_promising = _compute_residual_scale(problem, candidate) < threshold
    if is_promising and _run_irls(problem, loss, 0.0, 1e-13, candidate) < threshold:
        arrays.copy(candidate, problem.term_count, beta)
    if sigma:
        _run_irls(problem, loss, sigma, 1e-13, beta)


@routine
def _run_irls(
    problem: Problem, loss: int, sigma: float, tolerance: float, beta: FloatPointer
) -> float:
    """Iterate `beta` to convergence, and return the scale, to which `tolerance` is relative."""
    scale, previous_change, is_factored = sigma, inf, False
    limit = layout.HUBER_THRESHOLD if loss == layout.HUBER else layout.BISQUARE_THRESHOLD
    for step in range(_MAX_STEPS):
        min_scale = _compute_min_scale(problem, beta)
        if step < _MAX_RESCALING_STEPS and not sigma:
            scale = _compute_residual_scale(problem, beta)
        else:
            _write_residuals(problem, beta)
        if not scale > min_scale:
            break
        change = _take_irls_step(problem, loss, limit * scale, beta, is_factored)
        if not change / sqrt(problem.row_count) > tolerance * scale + min_scale / 8:
            break
        # Changes that halve have a bounded sum, so a reused matrix stays close to the current one.
        is_converging = change < min(_MAX_REUSE_CHANGE * scale, 0.5 * previous_change)
        is_factored = is_converging and problem.term_count >= _MIN_REUSE_TERMS
        previous_change = change
    return scale


@routine
def _compute_min_scale(problem: Problem, beta: FloatPointer) -> float:
    """Return the scale below which residuals are rounding error."""
    abs_sum = 0.0
    for j in range(problem.term_count):
        abs_sum += abs(beta[j])
    return _RELATIVE_ROUNDING * abs_sum / sqrt(problem.row_count)


@routine
def _write_residuals(problem: Problem, beta: FloatPointer) -> None:
    for start in range(0, problem.row_count, arrays.BLOCK_ROWS):
        block_length = min(arrays.BLOCK_ROWS, problem.row_count - start)
        residuals = problem.residuals + start
        arrays.copy(problem.y + start, block_length, residuals)
        for j in range(problem.term_count):
            column, coefficient = problem.z + j * problem.stride + start, beta[j]
            for i in range(block_length):
                residuals[i] -= coefficient * column[i]


@routine
def _compute_residual_scale(problem: Problem, beta: FloatPointer) -> float:
    """Write the residuals of `beta`, and return their normalised median absolute value."""
    _write_residuals(problem, beta)
    median = arrays.compute_median(problem.residuals, problem.row_count, True, problem.workspace)
    return median / _NORMAL_QUARTILE


@routine
def _compute_weight(loss: int, residual: float, limit: float) -> float:
    magnitude = abs(residual)
    if loss == layout.HUBER:
        return limit / max(magnitude, limit)
    if loss == layout.BISQUARE:
        return max(1 - (magnitude / limit) ** 2, 0.0) ** 2
    if magnitude <= limit:
        return 1.0
    return _REJECTED_WEIGHT * limit / magnitude if loss == _SOFT_TRIMMED else 0.0


@routine
def _take_irls_step(
    problem: Problem, loss: int, limit: float, beta: FloatPointer, is_factored: bool
) -> float:
    """Add the weighted fit of the residuals to `beta`, and return the largest change.

    With `is_factored`, the workspace still has the Cholesky factor of an earlier step.
    """
    term_count, weights = problem.term_count, problem.workspace
    weighted_column = problem.workspace + arrays.BLOCK_ROWS
    gram = weighted_column + arrays.BLOCK_ROWS + problem.row_count  # beyond a median's workspace
    change = gram + term_count * term_count
    arrays.fill(gram, 0 if is_factored else term_count * term_count, 0.0)
    arrays.fill(change, term_count, 0.0)
    for start in range(0, problem.row_count, arrays.BLOCK_ROWS):
        block_length = min(arrays.BLOCK_ROWS, problem.row_count - start)
        residuals = problem.residuals + start
        for i in range(block_length):
            weights[i] = _compute_weight(loss, residuals[i], limit)
        for j in range(term_count):
            column = problem.z + j * problem.stride + start
            for i in range(block_length):
                weighted_column[i] = weights[i] * column[i]
            change[j] += arrays.dot(weighted_column, residuals, block_length)
            for k in range(0 if is_factored else j + 1):
                gram[j * term_count + k] += arrays.dot(
                    weighted_column, problem.z + k * problem.stride + start, block_length
                )
    _solve_cholesky(gram, term_count, change, is_factored)
    max_change = 0.0
    for j in range(term_count):
        beta[j] += change[j]
        max_change = max(max_change, abs(change[j]))
    return max_change


@routine
def _solve_cholesky(
    gram: FloatPointer, term_count: int, values: FloatPointer, is_factored: bool
) -> None:
    """Solve gram·x = values in place. A term that the rows do not determine gets 0."""
    for j in range(term_count):
        row = gram + j * term_count
        if not is_factored:
            for k in range(j):
                other = gram + k * term_count
                row[k] = (row[k] - arrays.dot(row, other, k)) * other[k]
            pivot = row[j] - arrays.dot(row, row, j)
            row[j] = 1 / sqrt(pivot) if pivot > 1e-14 * row[j] else 0.0
        values[j] = (values[j] - arrays.dot(row, values, j)) * row[j]
    for j in range(term_count - 1, -1, -1):
        values[j] *= gram[j * term_count + j]
        for k in range(j):
            values[k] -= gram[j * term_count + k] * values[j]


@routine
def _search_random_subsets(
    problem: Problem, trimmed_loss: int, best: FloatPointer, workspace: FloatPointer
) -> None:
    """Write the random-subset fit with the smallest scale to `best`.

    Each promising fit is refitted once to the rows within one scale of it.
    """
    term_count, beta, random_state, sample = problem.term_count, workspace, 1, problem
    sample_rows = _count_sample_rows(term_count)
    if problem.row_count > sample_rows:
        sample, random_state = _draw_rows(
            problem, sample_rows, random_state, workspace + term_count
        )
    best_scale, subset_rows = inf, workspace + term_count + (term_count + 2) * sample_rows
    arrays.fill(best, term_count, 0.0)
    cost_ratio = max(term_count / _MAX_FULL_SEARCH_TERMS, 1.0) ** 3
    for _ in range(int((8 << min(term_count, 6)) / cost_ratio)):
        subset, random_state = _draw_rows(sample, term_count, random_state, subset_rows)
        arrays.fill(beta, term_count, 0.0)
        _write_residuals(subset, beta)
        _take_irls_step(subset, layout.TRIMMED, inf, beta, False)
        scale = _compute_residual_scale(sample, beta)
        if scale < 2 * best_scale:
            _take_irls_step(sample, trimmed_loss, scale, beta, False)
            scale = _compute_residual_scale(sample, beta)
        if scale < best_scale:
            best_scale = scale
            arrays.copy(beta, term_count, best)


@routine
def _draw_rows(
    problem: Problem, row_count: int, random_state: int, workspace: FloatPointer
) -> tuple[Problem, int]:
    """Sample `row_count` rows with replacement into `workspace`. Also return the random state."""
    y = workspace + problem.term_count * row_count
    for i in range(row_count):
        random_state, row = arrays.draw_random_index(random_state, problem.row_count)
        y[i] = problem.y[row]
        for j in range(problem.term_count):
            workspace[j * row_count + i] = problem.z[j * problem.stride + row]
    sample = Problem(
        workspace, row_count, problem.term_count, row_count, y, y + row_count, problem.workspace
    )
    return sample, random_state


@routine
def _compute_pseudo_residuals(
    problem: Problem, loss: int, scale: float, residual_scale: float
) -> float:
    """Replace the residuals with multiples of ψ whose noise estimate is `residual_scale`.

    Returns the ratio of the standard errors of Huber's H1 to those that `scale` alone would give.
    """
    limit = layout.HUBER_THRESHOLD if loss == layout.HUBER else layout.BISQUARE_THRESHOLD
    square_sum = slope_sum = slope_squares = 0.0
    for i in range(problem.row_count):
        score = min(max(problem.residuals[i] / scale, -1e100), 1e100)
        problem.residuals[i] = psi = score * _compute_weight(loss, score, limit)
        relative_square = min((score / limit) ** 2, 1.0)
        bisquare_slope = (1 - relative_square) * (1 - 5 * relative_square)
        slope = 1.0 * (relative_square < 1) if loss == layout.HUBER else bisquare_slope
        square_sum, slope_sum = square_sum + psi**2, slope_sum + slope
        slope_squares = slope_squares + slope**2
    mean_slope = slope_sum / problem.row_count
    psi_rms = sqrt(square_sum / (problem.row_count - problem.term_count))
    multiplier = residual_scale / psi_rms if psi_rms else 0.0
    for i in range(problem.row_count):
        problem.residuals[i] *= multiplier
    correction = 1 + problem.term_count / problem.row_count * (
        slope_squares / problem.row_count / mean_slope**2 - 1
    )
    return correction * psi_rms / mean_slope if mean_slope > 0 else nan


@routine
def _estimate_inlier_noise(problem: Problem) -> float:
    """Return the winsorized RMS residual per degree of freedom, excluding gross outliers.

    The sum of squares includes the distance from the least-squares curve, so it grows when the fit
    has rejected valid rows. The cutoff ignores the `term_count - 1` smallest residuals, which any
    fit can make 0, and widens at low dof: the median is imprecise there, and with many terms the
    fit can reject several adjacent rows together.
    """
    trimmed_median = arrays.compute_trimmed_median(
        problem.residuals, problem.row_count, problem.term_count - 1, problem.workspace
    )
    dof = problem.row_count - problem.term_count
    widening = 1 + _CUTOFF_DOF / dof + 2 * problem.term_count * (problem.term_count / dof) ** 2
    cutoff = layout.BISQUARE_THRESHOLD * widening * trimmed_median / _NORMAL_QUARTILE
    square_sum, inlier_count = 0.0, 0
    for i in range(problem.row_count):
        leverage = 0.0
        for j in range(problem.term_count):
            leverage += problem.z[j * problem.stride + i] ** 2
        # A valid row that the fit rejects has the variance of a leave-one-out residual.
        ratio, limit = abs(problem.residuals[i]) / cutoff, 1 / sqrt(max(1 - leverage, 1e-12))
        if ratio <= limit:
            square_sum += min(ratio, limit / 2) ** 2
            inlier_count += 1
    return cutoff * sqrt(square_sum / (inlier_count - problem.term_count))


@routine
def _correct_error_factor(problem: Problem, factor: float, relative_noise: float) -> float:
    """Raise H1's `factor` to that of `relative_noise`, tapering to 0 at the large-sample size."""
    minimum = sqrt(_VARIANCE_RATIO) * relative_noise
    if not minimum > factor:
        return factor
    weight = min(
        2 - 2 * problem.row_count / (layout.LARGE_SAMPLE_ROWS_PER_TERM * problem.term_count), 1.0
    )
    return minimum * sqrt(weight + (1 - weight) * (factor / minimum) ** 2)


# The middle matrix of a sandwich covariance, with Bartlett weights (Newey and West, 1987).
#
# With scores g_i = e_i·z_i and maximum lag L, the sum over lags l of (1 - |l|/(L + 1))·Σ
# g_i·g_(i-l)' equals Σ m_t·m_t'/(L + 1), where m_t is the moving sum of the L + 1 scores up to t.
# The cost is therefore independent of L.


def compute_sandwich_meat(
    z: ArrayView, e: ArrayView, bounds: ArrayView, lags: ArrayView, out: ArrayView
) -> int:
    """Write the lower triangle of each series' matrix to a row of `out`.

    `z` has shape (terms, rows), and `e` holds the residuals. Each of `lags` must be less than the
    row count of its series.
    """
    term_count, row_bounds = z.row_count, bounds.integers
    workspace = allocate_heap(term_count * (arrays.BLOCK_ROWS // LANES + 1))
    moving_sums, carried_sums = workspace.floats, workspace.floats + term_count * arrays.BLOCK_ROWS
    for series in range(out.row_count):
        first_row, row_count = row_bounds[series], row_bounds[series + 1] - row_bounds[series]
        residuals = e.floats + first_row
        width, matrix = lags[series].integers[0] + 1, out[series].floats
        arrays.fill(matrix, term_count * term_count, 0.0)
        arrays.fill(carried_sums, term_count, 0.0)
        for start in range(0, row_count + width - 1, arrays.BLOCK_ROWS):
            block_length = min(arrays.BLOCK_ROWS, row_count + width - 1 - start)
            for j in range(term_count):
                column = z[j].floats + first_row
                moving_sum = moving_sums + j * arrays.BLOCK_ROWS
                for t in range(max(min(block_length, row_count - start), 0)):
                    moving_sum[t] = column[start + t] * residuals[start + t]
                if width > 1:
                    for t in range(max(row_count - start, 0), block_length):
                        moving_sum[t] = 0.0
                    for t in range(max(width - start, 0), block_length):
                        moving_sum[t] -= column[start + t - width] * residuals[start + t - width]
                    total = carried_sums[j]
                    for t in range(block_length):
                        moving_sum[t] = total = total + moving_sum[t]
                    carried_sums[j] = total
                for i in range(j + 1):
                    matrix[j * term_count + i] += (
                        arrays.dot(moving_sum, moving_sums + i * arrays.BLOCK_ROWS, block_length)
                        / width
                    )
    free_heap(workspace)
    return 0
