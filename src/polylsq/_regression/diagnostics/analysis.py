"""Residual diagnostics and the influence of each row (Belsley, Kuh and Welsch, 1980).

With e the weighted residual and h = |z|² the leverage, a row's leave-one-out residual is
e/(1 - h), and omitting the row reduces SSR by e²/(1 - h). So no refitting is needed.
`design_matrix` defines z and cells. A weight rule derives weights from x, such as "1/x".
"""

import math
import operator
from collections.abc import Callable
from functools import cached_property

import numpy as np

from polylsq._core.dataset import Array, Block, Dataset, Floats
from polylsq._core.errors import DataError, RowLocation
from polylsq._core.model import MAX_DEGREE, MAX_TERMS, count_polynomial_terms
from polylsq._core.rows import as_floats, get_kernel_columns
from polylsq._regression.chebyshev import Curves, Quantity
from polylsq._regression.design_matrix import (
    build_design_matrix,
    get_orthonormal_terms,
    unflatten_cells,
)
from polylsq._regression.diagnostics import outliers, patterns, variance
from polylsq._regression.diagnostics.curvature import CurvatureTest, run_curvature_tests
from polylsq._regression.diagnostics.inputs import InputRows, read_inputs, sort_replicates
from polylsq._regression.diagnostics.levels import LevelCorrelation, run_level_correlation_test
from polylsq._regression.diagnostics.outliers import OutlierTest, VarianceFunction
from polylsq._regression.estimation import fit_model
from polylsq._regression.inference import create_offset_lines
from polylsq._regression.residuals import (
    MIN_SIGMA,
    compute_rms,
    estimate_rounding_error,
    evaluate_blocks,
)
from polylsq._regression.robust import OUTLIER_LIMIT
from polylsq._regression.solving import Solution
from polylsq._regression.tiling import flatten_cells
from polylsq._regression.weight_rules import attach_weights
lazy from polylsq._regression.diagnostics import pieces
lazy from polylsq._regression.diagnostics.sharded import Analysis, ShardedAnalysis
lazy from polylsq._regression.odr import build_pseudo_rows
lazy from polylsq._regression.piecewise.solver import PiecewiseSolver
lazy from polylsq._regression.transformed import restore_residuals

MAX_DEFAULT_ROWS = 1_000_000  # the row limit of the default diagnostics
_MAX_TERMS_AT_FULL_LIMIT = 11  # with more terms, the row limit falls in proportion
_MAX_DEFAULT_TERM_PAIRS = 1_000_000  # the limit on terms², summed over the series
_MAX_SPLINE_DESIGN_VALUES = MAX_DEFAULT_ROWS * _MAX_TERMS_AT_FULL_LIMIT  # rows times terms
OUTLIER_ALPHA = 0.01  # the family-wise error rate of the outlier test, per series
_VARIANCE_FUNCTION_ALPHA = 0.05  # the level at which the outlier test uses a variance function
_SMALL_SAMPLE_ROWS = 10  # not counting suspected outliers
_MIN_SSR_FRACTION = 1e-12  # a leave-one-out SSR below this fraction of SSR is rounding error
_MAX_AUTOMATIC_DEGREE = 10
_MAX_GRAM_TERMS, _MAX_GRAM_PRODUCTS = 150, 10**9  # of the automatic fit: terms, and rows·terms²
_MIN_T_STATISTIC = 3.5  # raised by ln(series count)/2 for multiple testing

# A statistic that overflows or is undefined is NaN or infinite, and is never significant.
_ignore_float_errors = np.errstate(all="ignore")


class ResidualAnalysis:
    """The diagnostics of a fit. Arrays have an item per row of `design`, or per series."""

    @_ignore_float_errors
    def __init__(self, solution: Solution, dataset: Dataset, batch_series_count: int = 0) -> None:
        """`batch_series_count` is that of the whole batch, if these series are a shard of it."""
        self._batch_series_count = max(batch_series_count, solution.series_count, 1)
        self.is_robust = solution.model.loss != "squared"
        # Leverage and the tests assume least-squares residuals, which `monotonic` does not leave.
        self.solution = solution = solution if self.is_robust else solution.unconstrained
        self.dataset = dataset = attach_weights(solution, dataset.materialize("diagnose"))
        self.blocks = blocks = list(self.dataset.blocks)
        check_diagnosable(solution)
        _check_blocks(solution, blocks)
        if is_pointwise := needs_pointwise_checks(solution):
            assert isinstance(solution.solver, PiecewiseSolver)
            terms: Curves = solution.solver.compute_local_terms(solution.equations)
        else:
            term_count = solution.term_counts.max(initial=1)
            terms = get_orthonormal_terms(solution).truncate_stack(term_count)
        curves = terms, solution.curves, create_offset_lines(solution.equations)
        rows = self.dataset
        if solution.model.has_x_errors:
            rows = build_pseudo_rows(solution, rows)
        design = build_design_matrix(list(rows.blocks), rows.metadata, rows.batch, *curves)
        self.design = design
        self.dof, self.row_counts = solution.dof, np.diff(design.bounds)
        rounding = estimate_rounding_error(solution, blocks[0])
        self._is_rounding = np.abs(design.residuals) <= design.broadcast_rows(rounding)
        with np.errstate(all="ignore"):
            # No weighted residual exceeds the norm of the weighted rounding errors.
            ratios = estimate_rounding_error(solution, blocks[0], is_rms=True)
            ratios = ratios / compute_rms(solution)
            limits = design.broadcast_rows(ratios * solution.sigma * np.sqrt(self.row_counts))
        self._is_rounding &= ~(np.abs(design.weighted_residuals) > limits)
        self.is_noisy = (solution.sigma > MIN_SIGMA) & (self.dof > 0)
        self.is_noisy &= design.sum_by_series(np.abs(design.residuals) > MIN_SIGMA) > 0
        self.is_noisy &= design.sum_by_series(self._is_rounding) < self.row_counts
        self.sigmas = np.where(self.is_noisy, solution.sigma, np.nan)
        # Scaled so that their squares cannot overflow.
        self.scaled_residuals = design.weighted_residuals / design.broadcast_rows(self.sigmas)
        self.leverage = design.compute_leverage()
        if is_pointwise:  # these terms are not orthonormal, so nothing is projected on them
            self.design = design._replace(z=np.zeros_like(design.z[:1]))
        self._check_rows_match_fit()

    @cached_property
    def variance_factors(self) -> Floats:
        """1 - h; NaN where the curve must pass through the row."""
        return self.design.compute_variance_factors(self.leverage)

    @cached_property
    @_ignore_float_errors
    def studentized(self) -> Floats:
        """Residuals divided by the known or robust sigma, or else by the leave-one-out sigma."""
        design, internal = self.design, self.scaled_residuals / np.sqrt(self.variance_factors)
        if self.solution.noise.is_known:
            return internal * design.broadcast_rows(self.sigmas / self.solution.unit_sigma)
        if self.is_robust:
            return internal
        ssr, dof = (
            design.sum_squares(self.scaled_residuals),
            np.where(self.dof > 1, self.dof - 1, np.nan),
        )
        deleted_ssr = design.broadcast_rows(ssr) - internal**2
        deleted_ssr[deleted_ssr < design.broadcast_rows(_MIN_SSR_FRACTION * ssr)] = 0
        return np.asarray(internal / np.sqrt(deleted_ssr / design.broadcast_rows(dof)))

    @property
    @_ignore_float_errors
    def loo_residuals(self) -> Floats:
        return self._mask_if_robust(self.design.residuals / self.variance_factors)

    @property
    @_ignore_float_errors
    def cooks_distance(self) -> Floats:
        scales = (self.sigmas / self.solution.unit_sigma) ** 2 / self.solution.term_counts
        influence = self.leverage * (self.scaled_residuals / self.variance_factors) ** 2
        return self._mask_if_robust(influence * self.design.broadcast_rows(scales))

    @cached_property
    def outliers(self) -> Array:
        return np.asarray(self._outlier_test.p_values < OUTLIER_ALPHA)

    @cached_property
    @_ignore_float_errors
    def statistics(self) -> dict[str, Array]:
        """The test statistics and p-values of each series, by their public names."""
        loo_residuals = self.design.weighted_residuals / self.variance_factors
        loo_mse = self.design.sum_squares(loo_residuals) / self.row_counts
        variance_p = 3 * np.fmin(
            np.fmin(self.scale_trend.p, self.variance_function.p), self._levene_test.p
        )
        statistics = {
            "n": self.row_counts,
            "n_outliers": self.design.sum_by_series(self.outliers).astype(np.int64),
            "loo_mse": self._mask_if_robust(loo_mse),
            **self._run_tests(self._tested_residuals),
            "heteroscedasticity_p": np.where(self.is_noisy, np.minimum(variance_p, 1), np.nan),
        }
        levels = self.level_correlation
        for name, values in levels.statistics.items():
            statistics[name] = np.where(levels.inputs > 0, values, statistics[name])
        return statistics

    @cached_property
    def statistics_without_outliers(self) -> dict[str, Array]:
        """The tests repeated without the outliers, which can imitate a pattern."""
        if self.is_robust or not self.outliers.any():
            return self.statistics
        has_outliers = self.statistics["n_outliers"] > 0
        tests = self._run_tests(self._inlier_residuals).items()
        return {name: np.where(has_outliers, new, self.statistics[name]) for name, new in tests}

    @cached_property
    @_ignore_float_errors
    def inputs(self) -> list[InputRows]:
        return read_inputs(self.solution, self.dataset, self.design)

    @cached_property
    @_ignore_float_errors
    def level_correlation(self) -> LevelCorrelation:
        e = np.where(self._is_ordered, self._tested_residuals, np.nan)
        return run_level_correlation_test(self.design, self.inputs, e, self.dof)

    @cached_property
    def curvature(self) -> CurvatureTest:
        """For a model with several terms."""
        return self._test_curvature(self._tested_residuals)

    @cached_property
    @_ignore_float_errors
    def _scale_trends(self) -> dict[int, patterns.ScaleTrend]:
        e, factors = self._tested_residuals, self.variance_factors
        return variance.fit_scale_trends(self.design, self.inputs, e, factors)

    @cached_property
    def scale_trend(self) -> patterns.ScaleTrend:
        """The most significant trend along any input."""
        return variance.select_test(self.design, self._scale_trends)[1]

    def find_variance_inputs(self) -> Array:
        """The index of the input along which each series' variance changes most clearly."""
        trend_inputs = variance.select_test(self.design, self._scale_trends)[0]
        levene_inputs = variance.select_test(self.design, self._levene_tests)[0]
        trend_p = np.where(self.scale_trend.is_significant(), self.scale_trend.p, 1)
        # The likelihood ratio of the variance function overstates the evidence for heavy tails.
        is_x = (self.variance_function.p < self._levene_test.p) & ~(
            self._levene_test.p < patterns.DEFAULT_ALPHA
        )
        others = np.where(is_x, 0, levene_inputs)
        return np.where((trend_p < 1) & ~(self._levene_test.p < trend_p), trend_inputs, others)

    def find_trend_inputs(self) -> Array:
        """The index of the input of `scale_trend`."""
        return variance.select_test(self.design, self._scale_trends)[0]

    @cached_property
    def variance_function(self) -> VarianceFunction:
        initial_outliers = self._initial_outlier_test.p_values < OUTLIER_ALPHA
        is_same = np.array_equal(self.outliers, initial_outliers)
        return (
            self._initial_variance_function
            if is_same
            else self.fit_variance_function(self.outliers)
        )

    @_ignore_float_errors
    def fit_variance_function(self, is_excluded: Array) -> VarianceFunction:
        """Fit a variance function to the rows that are not `is_excluded`."""
        is_eligible = self._scale_trends[0].is_increasing() & (self.solution.noise.kind == "equal")
        if not is_eligible.any():
            return VarianceFunction(
                np.zeros(len(self.row_counts)),
                self._weight_rule_offsets,
                is_eligible,
                np.ones(len(self.row_counts)),
            )
        function = outliers.select_variance_function(
            self.design, self.scaled_residuals, self._weight_rule_offsets, is_excluded, self.dof
        )
        return function._replace(p=np.where(is_eligible, function.p, 1))

    def is_heteroscedastic(self, alpha: float) -> Array:
        is_unequal = self.scale_trend.is_significant(alpha) | (self.variance_function.p < alpha)
        return np.asarray(is_unequal | (self._levene_test.p < alpha / 10))

    @cached_property
    def automatic_fit(self) -> Solution | None:
        """The same rows, with the degree chosen together with a noise model."""
        model = self.solution.model
        if model.pieces:
            return None
        if model.powers or model.exponents or model.degrees or model.degree == MAX_DEGREE:
            return None
        degree = min(max(model.degree + 2, _MAX_AUTOMATIC_DEGREE), MAX_DEGREE)
        if model.needs_gram and (degree := self._limit_degree(degree)) <= model.degree:
            return None
        allows_noise_model = not (self.is_robust or model.has_x_errors)
        errors = "auto" if self._is_ordered and allows_noise_model else "classical"
        model = model._replace(degree=degree, has_auto_degree=True, errors=errors, lags=None)
        solution, batch = fit_model(self.dataset, model, None)
        return solution if batch.shape == self.dataset.batch.shape else None

    @_ignore_float_errors
    def needs_higher_degree(self) -> Array:
        """Whether `automatic_fit` has a higher degree than each series.

        Autocorrelation imitates curvature, so with it the highest term also needs a large t.
        """
        if (automatic := self.automatic_fit) is None:
            return np.zeros(len(self.row_counts), bool)
        degrees = automatic.degree
        is_highest = np.array(automatic.terms.column_degrees) == degrees[:, None]
        t = np.where(is_highest, np.abs(automatic.coef / automatic.stderr), 0).max(axis=1)
        is_large = self.mark_large_scores(t)
        is_correlated = automatic.noise_model.ar_orders > 0
        is_significant = ~is_correlated | (is_large & (not self.is_robust))
        return np.asarray((degrees > self.solution.degree) & is_significant)

    @_ignore_float_errors
    def mark_smooth_residuals(self) -> Array:
        return pieces.mark_smooth_residuals(self.solution, self.design, self._tested_residuals)

    def mark_large_scores(self, t: Floats) -> Array:
        return np.asarray(t > _MIN_T_STATISTIC + math.log(self._batch_series_count) / 2)

    def _limit_degree(self, degree: int) -> int:
        """Lower `degree` until a Gram fit of it is affordable as a check."""
        model, terms = self.solution.model, self.solution.terms
        max_count = min(
            math.isqrt(_MAX_GRAM_PRODUCTS // max(len(self.leverage), 1)), _MAX_GRAM_TERMS
        )
        max_count -= terms.column_count - terms.polynomial.column_count
        while degree and count_polynomial_terms(model._replace(degree=degree)) > max_count:
            degree -= 1
        return degree

    @_ignore_float_errors
    def refine_period(self, series: int) -> float:
        period = self.statistics["period"][series]
        return patterns.refine_period(self.design, self._tested_residuals, series, period)

    @_ignore_float_errors
    def compute_partial_correlation(self) -> Floats:
        return patterns.compute_partial_correlation(self.design, self._tested_residuals)

    @_ignore_float_errors
    def compute_tie_averaged_correlation(self) -> Floats:
        return patterns.compute_tie_averaged_correlation(self.design, self._tested_residuals)

    def has_outliers(self, alpha: float) -> Array:
        """Whether each series has a row whose Bonferroni p-value is below `alpha`."""
        return np.asarray(self.design.sum_by_series(self._outlier_test.p_values < alpha) > 0)

    def split_into_blocks(self, values: Array) -> list[Array]:
        """Split per-row `values` into arrays like each block's y. Unused rows are NaN or False."""
        if (cells := self.design.cells) is not None:
            fill_value = np.nan if values.dtype.kind == "f" else False
            all_cells = np.full(sum(math.prod(block.y.shape) for block in self.blocks), fill_value)
            all_cells[cells], values = values, all_cells
        return unflatten_cells(values, self.blocks)

    def get_row_blocks(self, name: str) -> list[Array]:
        """A copy of the per-row member `name`, such as "leverage", split like the blocks' y."""
        blocks = self.split_into_blocks(operator.attrgetter(name)(self).copy())
        if name == "design.residuals" and self.solution.model.has_x_errors:  # at the observed x
            observed = evaluate_blocks(self.solution.curves, self.dataset, Quantity.RESIDUAL)
            blocks = [values + 0 * used for (values,), used in zip(observed, blocks, strict=True)]
        transform = self.solution.model.y_transform
        if transform and name in ("design.residuals", "loo_residuals"):  # in the units of y
            ys = (as_floats(block.y[:]) for block in self.blocks)
            return [restore_residuals(transform, *pair) for pair in zip(ys, blocks, strict=True)]
        return blocks

    def get_row_values(self, name: str) -> Array:
        """The concatenation of `get_row_blocks`."""
        blocks = self.get_row_blocks(name)
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def select_outliers(self) -> Dataset | None:
        """The same rows, with y missing except in outliers; None if there is no outlier."""
        return self.dataset.with_blocks(self.mask_inliers()) if self.outliers.any() else None

    def mask_inliers(self) -> list[Block]:
        metadata, blocks = self.dataset.metadata, []
        for block, is_outlier in zip(
            self.blocks, self.split_into_blocks(self.outliers), strict=True
        ):
            y = as_floats(get_kernel_columns(block, slice(None), metadata)[1])
            blocks.append(block._replace(y=np.where(is_outlier, y, np.nan)))
        return blocks

    def locate_row(self, row: int) -> RowLocation:
        cell = row if self.design.cells is None else int(self.design.cells[row])
        for block in self.blocks:
            if cell < (size := math.prod(block.y.shape)):
                break
            cell -= size
        return block.locate_row(cell % len(block.y))

    @_ignore_float_errors
    def _run_tests(self, e: Floats) -> dict[str, Array]:
        design, dof = self.design, self.dof
        rows, replicates = sort_replicates(design, self.inputs)
        tests = patterns.run_lack_of_fit_test(replicates, e[rows], dof)
        if not self.solution.model.needs_gram:
            tests |= patterns.run_curvature_test(design, e, dof)
        else:
            curvature = self.curvature if e is self._tested_residuals else self._test_curvature(e)
            tests["bend_p"] = curvature.p
        if self._is_ordered:
            tests |= patterns.run_durbin_watson_test(design, e, dof, self._omitted_term_counts)
            tests |= patterns.run_periodicity_test(design, e, self.is_noisy)
        else:
            tests |= dict.fromkeys(patterns.SEQUENCE_STATISTICS, np.full(len(dof), np.nan))
        return {name: np.where(self.is_noisy, values, np.nan) for name, values in tests.items()}

    @_ignore_float_errors
    def _test_curvature(self, e: Floats) -> CurvatureTest:
        return run_curvature_tests(self.solution, self.design, self.inputs, e, self._is_ordered)

    @property
    def _omitted_term_counts(self) -> Array | int:
        """The number of terms that `design` lacks."""
        return self.solution.term_counts if needs_pointwise_checks(self.solution) else 0

    @property
    def _is_ordered(self) -> bool:
        """Whether the rows are a sequence along x, which the cells of a grid are not."""
        return not self.dataset.metadata.grid_shape

    @property
    def _tested_residuals(self) -> Floats:
        return self._inlier_residuals if self.is_robust else self.scaled_residuals

    @cached_property
    @_ignore_float_errors
    def _initial_outlier_test(self) -> OutlierTest:
        """The outlier test for a standard deviation that is constant or linear in x."""
        design, solution = self.design, self.solution
        if self.is_robust:  # use the fit's classification
            limits = design.broadcast_rows(OUTLIER_LIMIT * solution.unit_sigma)
            is_outlier = np.abs(design.weighted_residuals) > limits
            return OutlierTest(
                np.where(is_outlier & ~self._is_rounding, 0.0, 1.0), self.scaled_residuals
            )
        min_sigma = solution.unit_sigma / self.sigmas * solution.noise.is_known
        factors, trend = self.variance_factors, self.scale_trend
        return outliers.run_outlier_test(
            design, self.scaled_residuals, factors, self.dof, min_sigma, trend
        )

    @cached_property
    @_ignore_float_errors
    def _outlier_test(self) -> OutlierTest:
        """The outlier test, adjusted for heteroscedasticity and for the quantisation of y."""
        design, (p_values, e) = self.design, self._initial_outlier_test
        if self.is_robust or not (p_values < OUTLIER_ALPHA).any():
            return self._initial_outlier_test
        if (has_unequal_variance := self._levene_test.p < patterns.DEFAULT_ALPHA / 10).any():
            limits = design.broadcast_rows(np.sqrt(2 * np.log(self.row_counts / OUTLIER_ALPHA)))
            is_within_local_noise = np.abs(e) < limits * self._levene_test.sigmas
            p_values = np.where(
                design.broadcast_rows(has_unequal_variance) & is_within_local_noise, 1, p_values
            )
        function = self._initial_variance_function
        is_weighted = function.p < _VARIANCE_FUNCTION_ALPHA
        # In a small sample, the suspected outliers are most of the evidence for a variance
        # function. The other rows need only be consistent with it.
        is_small = (
            self.row_counts - design.sum_by_series(p_values < OUTLIER_ALPHA) <= _SMALL_SAMPLE_ROWS
        )
        if (is_possible := ~is_weighted & is_small & ~(function.p >= 1)).any():
            with_suspects = self.fit_variance_function(np.zeros(len(e), bool))
            is_weighted |= is_possible & (with_suspects.p < patterns.DEFAULT_ALPHA)
            pairs = zip(with_suspects, function, strict=True)
            function = VarianceFunction._make(np.where(is_possible, *pair) for pair in pairs)
        if is_weighted.any():
            powers = function.power * is_weighted
            sqrt_weights = outliers.compute_sqrt_weights(design, function.offset, powers)
            weighted_p_values = outliers.compute_weighted_p_values(
                design, self.scaled_residuals, sqrt_weights, self.dof
            )
            p_values = np.where(design.broadcast_rows(is_weighted), weighted_p_values, p_values)
        residuals = e * design.broadcast_rows(self.sigmas)
        deviations = np.where(p_values < OUTLIER_ALPHA, residuals, np.nan)
        deviations /= 1 if design.sqrt_weights is None else design.sqrt_weights
        is_quantization = outliers.mark_quantization_errors(design, self._read_y(), deviations)
        return OutlierTest(np.where(is_quantization, 1, p_values), e)

    @cached_property
    @_ignore_float_errors
    def _levene_tests(self) -> dict[int, patterns.LeveneTest]:
        p_values, e = self._initial_outlier_test
        return variance.run_levene_tests(
            self.design, self.inputs, e, self.variance_factors, p_values < OUTLIER_ALPHA
        )

    @cached_property
    def _levene_test(self) -> patterns.LeveneTest:
        return variance.select_test(self.design, self._levene_tests)[1]

    @cached_property
    def _initial_variance_function(self) -> VarianceFunction:
        return self.fit_variance_function(self._initial_outlier_test.p_values < OUTLIER_ALPHA)

    @cached_property
    def _weight_rule_offsets(self) -> Floats:
        """The lowest x of each series to which a weight rule could apply; otherwise NaN."""
        low, high = self.solution.x_offsets.T + self.solution.equations.anchor
        metadata = self.dataset.metadata
        is_eligible = metadata.noise.kind == "equal" and metadata.x_axis.kind == "number"
        return np.where(is_eligible & (low > 0) & (high / 2 >= low), low, np.nan)

    @cached_property
    @_ignore_float_errors
    def _inlier_residuals(self) -> Floats:
        e = np.where(self.outliers, 0, self._outlier_test.scaled_residuals)
        return e - self.design.combine_terms(self.design.project_values(e))

    def _read_y(self) -> Floats:
        metadata = self.dataset.metadata
        parts = (get_kernel_columns(block, slice(None), metadata)[1] for block in self.blocks)
        y = np.concatenate([flatten_cells(as_floats(part), part.shape) for part in parts])
        return y if self.design.cells is None else y[self.design.cells]

    def _mask_if_robust(self, values: Floats) -> Floats:
        return np.full_like(values, np.nan) if self.is_robust else values

    def _check_rows_match_fit(self) -> None:
        solution, counts = self.solution, self.solution.row_counts
        advice = "diagnose needs the rows that were fitted; for others, use residuals"
        if (differs := (self.row_counts != counts) & solution.is_fitted).any():
            first = int(differs.argmax())
            raise DataError(
                f"{self.row_counts[first]:,} rows are usable, not {counts[first]:,}: {advice}"
            )
        is_accurate = (solution.digits >= 12) & ~solution.is_ssr_inaccurate
        deviations = np.abs(self.design.sum_squares(self.scaled_residuals) - self.dof)
        if (
            not self.is_robust
            and (is_accurate & self.is_noisy & (deviations > 1e-6 * self.dof)).any()
        ):
            raise DataError(f"these rows give another SSR than the fit's: {advice}")


def needs_pointwise_checks(solution: Solution) -> bool:
    """Whether a spline's design matrix is too large, so that the checks have only its leverage.

    The tests then ignore the projection on the terms, which makes them conservative.
    """
    if not solution.model.pieces:
        return False
    count = solution.terms.parameter_count
    is_large = count * int(solution.row_counts.sum()) > _MAX_SPLINE_DESIGN_VALUES
    return count > MAX_TERMS or (is_large and count > _MAX_TERMS_AT_FULL_LIMIT)


def analyze_residuals(solution: Solution, dataset: Dataset) -> Analysis:
    return (ShardedAnalysis if dataset.is_distributed else ResidualAnalysis)(solution, dataset)


def run_default_diagnostics(
    solution: Solution, dataset: Dataset, notify: Callable[[str], None] = lambda _: None
) -> Analysis | None:
    """Diagnostics for a report or a plot. If they are skipped, `notify` receives the reason."""
    if solution.model.is_fractional or (dataset.is_distributed and not dataset.has_whole_series):
        return None
    term_count, blocks, cell_count = int(solution.term_counts.max(initial=0)), [], 0
    if needs_pointwise_checks(solution):
        term_count = solution.terms.piece.column_count
    if solution.series_count * term_count**2 > _MAX_DEFAULT_TERM_PAIRS:
        notify("with so many groups, the residuals are checked only with --diagnose")
        return None
    max_rows = (
        MAX_DEFAULT_ROWS * _MAX_TERMS_AT_FULL_LIMIT // max(term_count, _MAX_TERMS_AT_FULL_LIMIT)
    )
    is_small = solution.row_counts.sum() <= max_rows
    try:
        if is_small and dataset.is_distributed:
            return ShardedAnalysis(solution, dataset)
        for block in dataset.blocks if is_small else ():
            blocks.append(block)
            cell_count += math.prod(block.y.shape)
            if not (is_small := cell_count <= 2 * max_rows):
                break  # most of the rows were not fitted
        if is_small:
            return ResidualAnalysis(solution, dataset.with_blocks(blocks)) if cell_count else None
        notify(f"past {max_rows:,} rows, the residuals are checked only with --diagnose")
    except DataError:
        notify("the residuals were not checked: read again, the rows do not match the fit")
    return None


def check_diagnosable(solution: Solution) -> None:
    if solution.model.is_fractional:
        raise ValueError("diagnose assumes an integer degree; fit without fractions and bound")


def _check_blocks(solution: Solution, blocks: list[Block]) -> None:
    if not blocks:
        raise DataError("there are no rows to diagnose; give the rows that were fitted")
    if (noise := solution.noise).is_per_row and blocks[0].w is None:
        raise DataError(f"the fit had {noise}, so its diagnosis needs {noise.option_name} again")
    if solution.model.has_x_errors and blocks[0].sigma_x is None:
        raise DataError("the fit had a sigma_x per point, so its diagnosis needs sigma_x again")
