"""Tests for curvature, autocorrelation, heteroscedasticity and periodicity.

Each takes the weighted residuals e, sorted by x within each series. `design_matrix` defines z,
and `variance_factors` is 1 minus each row's leverage.
"""

import math
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._regression.design_matrix import DesignMatrix
from polylsq._regression.distributions import compute_beta_cdf, compute_f_tail, compute_normal_tails

MEAN_ABSOLUTE_VALUE = math.sqrt(2 / math.pi)  # of standard normal noise
DEFAULT_ALPHA = 1e-3
SEQUENCE_STATISTICS = (  # of the tests that depend on the order of the rows
    *("autocorrelation", "durbin_watson", "autocorrelation_p"),
    *("period", "period_share", "period_p"),
)
_MIN_SIGMA_RATIO = 1.5  # the smallest ratio of standard deviations that is reported
_INTERVAL_COUNT, _MIN_LEVENE_ROWS = 5, 50  # for Levene's test
_MIN_CYCLES = 3  # over the range of x; a lower frequency is a trend
_MIN_DISTINCT_X = 16  # for the periodicity test
_BACKGROUND_FREQUENCIES = np.geomspace(0.5, 2, 32)  # frequencies relative to a peak
_MEDIAN_EFFICIENCY = np.log(2) ** 2  # relative to the mean, for an exponential distribution


def run_lack_of_fit_test(design: DesignMatrix, e: Floats, dof: Floats) -> dict[str, Floats]:
    """The lack-of-fit F test against pure error. NaN without replicates."""
    is_new = design.mark_distinct_x()
    f = p = np.full(len(dof), np.nan)
    if not is_new.all():
        starts, sqrt_weights = np.flatnonzero(is_new), np.ones(len(e))
        counts = np.diff(starts, append=len(e))
        if design.sqrt_weights is not None:  # scaled, as their squares may overflow
            sqrt_weights = design.sqrt_weights / np.maximum.reduceat(
                design.sqrt_weights, starts
            ).repeat(counts)
        means = np.add.reduceat(sqrt_weights * e, starts) / np.add.reduceat(sqrt_weights**2, starts)
        misfit = means.repeat(counts) * sqrt_weights
        misfit_ss, pure_ss = design.sum_squares(misfit), design.sum_squares(e - misfit)
        pure_dof = design.sum_by_series(~is_new)
        # Duplicated rows have no pure error, and are not replicates.
        is_testable = (pure_ss > 1e-24 * misfit_ss) & (pure_dof > 0) & (dof > pure_dof)
        f = np.where(is_testable, misfit_ss / (dof - pure_dof) / (pure_ss / pure_dof), np.nan)
        p = compute_f_tail(dof - pure_dof, pure_dof, f)
    return {"lack_of_fit_f": f, "lack_of_fit_p": p}


def run_curvature_test(design: DesignMatrix, e: Floats, dof: Floats) -> dict[str, Floats]:
    """The F test of one more degree (Mandel, 1964), which needs no replicates."""
    term = design.z.sum(axis=0) * (design.x_offsets / design.broadcast_rows(design.x_spans))
    term -= design.combine_terms(design.project_values(term))
    squared_norm = design.sum_squares(term)
    fraction = design.dot_by_series(term, e) ** 2 / (squared_norm * design.sum_squares(e))
    return {"bend_p": np.where(squared_norm > 1e-16, compute_added_term_p(fraction, dof), np.nan)}


def compute_added_term_p(fraction: Floats, dof: Floats) -> Floats:
    """The p-value of a term that would remove this fraction of SSR."""
    p = compute_beta_cdf((dof - 1) / 2, 0.5, fraction / np.maximum(1 - fraction, 0))
    return np.where(dof > 1, p, np.nan)


def compute_tie_averaged_correlation(design: DesignMatrix, e: Floats) -> Floats:
    """The lag-1 autocorrelation, averaged over all orders of the rows that share an x.

    Rows that are sorted by y within each x appear autocorrelated, whatever their noise.
    """
    starts = np.flatnonzero(design.mark_distinct_x())
    counts = np.diff(starts, append=len(e))
    means = (np.add.reduceat(e, starts) / counts).repeat(counts)
    within_ss = design.sum_by_series((e - means) ** 2 / counts.repeat(counts))
    return (design.sum_lag_products(means) - within_ss) / design.sum_squares(e)


def run_durbin_watson_test(
    design: DesignMatrix, e: Floats, dof: Floats, omitted_counts: Array | int = 0
) -> dict[str, Floats]:
    """Durbin and Watson's d = e'Ae/e'e, and its lower-tail p-value by their beta approximation.

    The mean of d is exact. Its variance omits the small off-diagonal part of z·A·z'. If `design`
    lacks `omitted_counts` terms, the mean is its lower bound, as A has no eigenvalue above 4.
    """
    n, squares = np.diff(design.bounds), design.sum_squares(e)
    differences = design.compute_differences(e)
    d = design.sum_squares(differences) / squares
    trace, square_trace = 2.0 * (n - 1) - 4 * omitted_counts, 2.0 * (3 * n - 4)
    for term in design.z:
        differences = design.compute_differences(term)
        quadratic_form = design.sum_squares(differences)
        second_form = design.sum_squares(np.diff(differences, append=0))
        trace = trace - quadratic_form
        square_trace = square_trace - 2 * second_form + quadratic_form**2
    mean = trace / dof
    variance = 2 * (square_trace - trace * mean) / (dof * (dof + 2))
    # For dof <= 2 the variance is rounding error, and the beta function is very slow.
    concentration = np.where(dof > 2, mean * (4 - mean) / variance - 1, np.nan)
    p = compute_beta_cdf(concentration * mean / 4, concentration * (1 - mean / 4), (4 - d) / d)
    return {
        "autocorrelation": design.sum_lag_products(e) / squares,
        "durbin_watson": d,
        "autocorrelation_p": p,
    }


class ScaleTrend(NamedTuple):
    """For each series, the regression of its absolute residuals on an input (Glejser, 1969)."""

    first: Floats  # the standard deviation at the lowest value
    last: Floats  # the standard deviation at the highest value
    p: Floats
    positions: Floats  # the input at each row, scaled to [0, 1]

    def is_significant(self, alpha: float = DEFAULT_ALPHA) -> Array:
        low, high = np.fmin(self.first, self.last), np.fmax(self.first, self.last)
        return np.asarray((self.p < alpha) & (high > _MIN_SIGMA_RATIO * low))

    def is_increasing(self) -> Array:
        return np.asarray(self.last > _MIN_SIGMA_RATIO * self.first)

    def evaluate_rows(self, rows: Array, group_indices: Array) -> Floats:
        """The fitted standard deviation of `rows`; 0 where the trend is not significant."""
        fractions = self.positions[rows]
        line = self.first[group_indices] + fractions * (self.last - self.first)[group_indices]
        return np.where(self.is_significant()[group_indices], line, 0)


def fit_scale_trend(
    design: DesignMatrix, positions: Floats, e: Floats, variance_factors: Floats
) -> ScaleTrend:
    n = np.diff(design.bounds)
    magnitudes = np.nan_to_num(np.abs(e) / np.sqrt(variance_factors)) / MEAN_ABSOLUTE_VALUE
    centre, level = design.sum_by_series(positions) / n, design.sum_by_series(magnitudes) / n
    x = positions - design.broadcast_rows(centre)
    magnitudes -= design.broadcast_rows(level)
    magnitudes *= x
    # The score's variance is estimated empirically, so one outlier at an end is not significant.
    score = design.sum_by_series(magnitudes)
    slope, z = score / design.sum_squares(x), score / np.sqrt(design.sum_squares(magnitudes))
    first = level - slope * centre
    return ScaleTrend(first, first + slope, compute_normal_tails(z), positions)


class LeveneTest(NamedTuple):
    """Levene's test of equal variance in consecutive intervals of x."""

    sigmas: Floats  # the standard deviation in each row's interval
    p: Floats  # 1 where the ratio of those is below _MIN_SIGMA_RATIO


def run_levene_test(
    design: DesignMatrix, e: Floats, variance_factors: Floats, is_excluded: Array
) -> LeveneTest:
    n, starts = np.diff(design.bounds), np.flatnonzero(design.mark_distinct_x())
    ranks = starts.repeat(np.diff(starts, append=len(e)))
    ranks -= design.broadcast_rows(design.bounds[:-1])
    intervals = ranks * _INTERVAL_COUNT // design.broadcast_rows(n)  # tied rows stay together
    intervals += design.broadcast_rows(np.arange(len(n)) * _INTERVAL_COUNT)
    magnitudes = np.where(is_excluded, 0, np.nan_to_num(np.abs(e) / np.sqrt(variance_factors)))
    counts, totals = (
        np.bincount(intervals, values, len(n) * _INTERVAL_COUNT).reshape(-1, _INTERVAL_COUNT)
        for values in (~is_excluded, magnitudes)
    )
    means, row_count = totals / counts, counts.sum(axis=1)
    explained = np.nansum(totals * means, axis=1)
    between_ss = explained - totals.sum(axis=1) ** 2 / row_count
    within_ss = design.sum_squares(magnitudes) - explained
    interval_count = (counts > 0).sum(axis=1)
    dof = interval_count - 1, row_count - interval_count
    p = compute_f_tail(*dof, between_ss / dof[0] / (within_ss / dof[1]))
    is_large = np.fmax.reduce(means, axis=1) > _MIN_SIGMA_RATIO * np.fmin.reduce(means, axis=1)
    p = np.where(is_large & (n >= _MIN_LEVENE_ROWS), p, 1)
    return LeveneTest(means.ravel()[intervals] / MEAN_ABSOLUTE_VALUE, p)


def compute_partial_correlation(design: DesignMatrix, e: Floats) -> Floats:
    """The partial autocorrelation at lag 2, from the autocorrelation of the AR(1) innovations."""
    rho = design.sum_lag_products(e) / design.sum_squares(e)
    differences = design.compute_differences(e)
    innovations = differences + design.broadcast_rows(1 - rho) * (e - differences)
    return -design.sum_lag_products(innovations) / design.sum_squares(innovations) / rho


def run_periodicity_test(design: DesignMatrix, e: Floats, is_eligible: Array) -> dict[str, Floats]:
    """The period of the strongest cycle, its fraction of the residual variance, and its p-value.

    Rows are assigned to the nearest of n equally spaced points, and an FFT gives the periodogram.
    Autocorrelated noise has more power at low frequencies, so the highest peak must be significant
    against both white noise and the median of the two adjacent octaves.
    """
    n, spans = np.diff(design.bounds), design.x_spans
    cycles, fraction, p = np.full((3, len(n)), np.nan)
    distinct = design.sum_by_series(design.mark_distinct_x())
    is_eligible = is_eligible & (distinct >= _MIN_DISTINCT_X) & (spans > 0) & np.isfinite(spans)
    lengths = np.where(is_eligible, 2 ** np.ceil(np.log2(2 * n + 1)), 0).astype(np.int64)
    for length in np.unique(lengths[is_eligible]):  # series of similar length share one FFT
        is_selected = lengths == length
        power = np.abs(np.fft.rfft(_resample_uniformly(design, e, is_selected, length)))
        power *= power
        cycles[is_selected], fraction[is_selected], p[is_selected] = _find_peaks(
            power, n[is_selected], distinct[is_selected]
        )
    return {"period": spans / cycles, "period_share": fraction, "period_p": p}


def refine_period(design: DesignMatrix, e: Floats, series: int, period: float) -> float:
    """The least-squares period near the periodogram's, which the trend and uneven x can bias."""
    rows, span = slice(*design.bounds[series : series + 2]), design.x_spans[series]
    angles, z = math.tau * design.x_offsets[rows] / span, design.z[:, rows]
    weights = 1.0 if design.sqrt_weights is None else design.sqrt_weights[rows]
    weights = weights / np.max(weights)

    def compute_explained_ss(cycles: float) -> float:
        columns = np.array([np.sin(cycles * angles), np.cos(cycles * angles)]) * weights
        projections, products = np.einsum("ji,ki", columns, z), np.einsum("ji,i", columns, e[rows])
        gram = np.einsum("ji,ki", columns, columns) - np.einsum("ji,ki", projections, projections)
        return float(products @ np.linalg.pinv(gram, hermitian=True) @ products)

    cycles = span / period
    for step in (0.2, 0.05):  # each moves to the vertex of a parabola through three values
        before, peak, after = (compute_explained_ss(cycles + k * step) for k in (-1, 0, 1))
        if (curvature := 2 * peak - before - after) > 0:
            cycles += step * min(max((after - before) / (2 * curvature), -2), 2)
    return float(span / cycles)


def _resample_uniformly(design: DesignMatrix, e: Floats, is_selected: Array, length: int) -> Floats:
    """A row for each selected series, normalised, in float32 and padded with zeros."""
    n = np.diff(design.bounds)
    rows = slice(None) if is_selected.all() else is_selected.repeat(n)
    positions = design.x_offsets / design.broadcast_rows(design.x_spans)
    grid_indices = np.rint(positions * design.broadcast_rows(n - 1))
    series_starts = design.broadcast_rows((is_selected.cumsum() - 1) * length)
    cells = (grid_indices + series_starts)[rows].astype(np.intp)
    grid = np.bincount(cells, e[rows], is_selected.sum() * length).reshape(-1, length)
    norms = np.float32(np.sqrt(design.sum_squares(e))[is_selected, None])
    return np.asarray(grid.astype(np.float32) / norms)


def _find_peaks(power: Floats, n: Array, distinct: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each highest peak's cycle count, variance fraction and p-value."""
    series, last = np.arange(len(n)), power.shape[1] - 1
    # For white noise, each power is exponential with mean 1.
    step = (n - 1) / (2 * last)  # cycles over the whole span, from one column to the next
    is_in_band = np.arange(last + 1) >= (_MIN_CYCLES / step)[:, None]
    is_in_band &= np.arange(last + 1) <= (distinct / 2 / step)[:, None]  # the rest are aliases
    peak_index = np.where(is_in_band, power, 0).argmax(axis=1)
    before, peak, after = (power[series, last - np.abs(last - peak_index - k)] for k in (-1, 0, 1))
    left, right = np.sqrt(before), np.sqrt(after)
    asymmetry = (right - left) / (2 * np.sqrt(peak) - right - left)
    cycles = (peak_index + np.clip(np.nan_to_num(asymmetry) / 2, -0.5, 0.5)) * step
    # Near the Nyquist frequency, the sine and the cosine become collinear.
    fraction = np.minimum(2 * peak / n / (1 + np.abs(np.sinc(n - 1 - 2 * cycles))), 1)

    frequencies = np.minimum(peak_index, last / 2)[:, None] * _BACKGROUND_FREQUENCIES
    neighbours = np.rint(frequencies).astype(np.intp)
    background = np.median(power[series[:, None], neighbours], axis=1) / np.log(2)
    sample_size = np.minimum(1.5 * np.minimum(cycles, n / 4), len(_BACKGROUND_FREQUENCIES))
    effective_size = _MEDIAN_EFFICIENCY * sample_size
    # The significance level is divided equally among the octaves.
    local_p = 2 * cycles * np.log(n) * (1 + peak / background / effective_size) ** -effective_size
    # Fisher's test, as if all the noise were at frequencies this low: the spectral leakage of a
    # low-frequency peak inflates the median.
    fisher_p = 2 * cycles * (1 - fraction) ** (cycles + 1)
    white_noise_p = n * (1 - fraction) ** (n / 2 - 2)
    p = np.maximum(np.minimum(local_p, fisher_p), white_noise_p)
    p = np.where(peak >= before, np.minimum(p, 1), 1)
    return cycles, fraction, p
