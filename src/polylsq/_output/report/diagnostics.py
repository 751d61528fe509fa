"""The findings of the residual diagnostics, each with a remedy, and the table of their tests.

A finding is a warning about the residuals. `bend_p` is the p-value of the test for curvature.
"""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np

from polylsq._core.dataset import Array, Batch, Metadata
from polylsq._core.messages import OptionFormatter, format_keyword
from polylsq._core.model import MAX_TERMS, SANDWICH_ERRORS
from polylsq._output.formatting import (
    Page,
    Rows,
    Summary,
    escape_unprintable,
    format_number,
    format_p_value,
    insert_ellipsis_row,
    select_head_and_tail,
)
from polylsq._output.report import messages
from polylsq._output.report.cycles import Cycle, describe_cycle
from polylsq._output.report.noise import (
    INDEPENDENT_ROWS_REMEDY,
    MIN_CYCLE_VARIANCE_FRACTION,
    Findings,
    collect_noise_findings,
    describe_checks,
    describe_errors,
    describe_outliers,
    suggest_weights,
)
from polylsq._output.tables import format_series_cells, prefix_series_subset
from polylsq._regression.diagnostics.analysis import (
    OUTLIER_ALPHA,
    ResidualAnalysis,
    needs_pointwise_checks,
)
from polylsq._regression.diagnostics.outliers import WEIGHT_RULE_BY_POWER
from polylsq._regression.diagnostics.patterns import DEFAULT_ALPHA
from polylsq._regression.diagnostics.sharded import Analysis, ShardedAnalysis
from polylsq._regression.noise.model import MIN_CLUSTERS, NoiseKind
from polylsq._regression.solving import Solution
lazy from polylsq._output.report.term_findings import list_term_findings

_MIN_AUTOCORRELATION = 0.1  # a smaller one changes the standard errors by under 10%
_MIN_DISTORTING_FRACTION = 0.1  # of SSR, that the best added term would remove
_MAX_LISTED_OUTLIERS = 3
_MAX_SMALL_SAMPLE = 30  # rows
_MIN_HAC_SAMPLE = 50  # effective rows: with fewer, HAC intervals cover under 88%
_MIN_PARTIAL_CORRELATION = 0.15  # at lag 2: with more, AR(1) errors are too small
_POINTWISE_NOTE = (
    "checks",
    "the spline is large, so the tests use only leverage, and are conservative",
)
_BATCH_COLUMNS = ("n", "n_outliers", "loo_mse", "lack_of_fit_p", "autocorrelation", "period_p")


def list_findings(
    residuals: Analysis, format_option: OptionFormatter = format_keyword
) -> list[str]:
    return _format_findings(_collect_findings(residuals, format_option), residuals.dataset.batch)


def add_findings(
    report: Page,
    solution: Solution,
    metadata: Metadata,
    batch: Batch,
    residuals: Analysis | None,
    format_option: OptionFormatter,
) -> None:
    """Add the findings of `residuals`, or without them those of noise model selection."""
    has_diagnosis = residuals is not None
    report.noise_summary = describe_errors(solution, metadata, format_option) + describe_checks(
        solution, metadata, has_diagnosis, format_option
    )
    if has_diagnosis and needs_pointwise_checks(solution):
        report.noise_summary = [*report.noise_summary, _POINTWISE_NOTE]
    if residuals is None:
        noise_findings = collect_noise_findings(solution, metadata, format_option)
        report.findings = _format_findings(noise_findings, batch)
    else:
        report.findings = list_findings(residuals, format_option)
    if solution.model.needs_gram:
        report.findings = [*list_term_findings(solution, batch, format_option), *report.findings]


def _format_findings(findings: Findings, batch: Batch) -> list[str]:
    """For a batch, each finding quotes the statistics of the first affected series."""
    return [
        prefix_series_subset(batch, mask, describe(int(mask.argmax())))
        for mask, describe in findings.values()
        if mask.any()
    ]


def _collect_findings(residuals: Analysis, format_option: OptionFormatter) -> Findings:
    tested_count = max(int(residuals.is_noisy.sum()), 1)
    collect = _test_shards if isinstance(residuals, ShardedAnalysis) else _test_residuals
    by_kind = collect(residuals, format_option, tested_count)  # type: ignore[arg-type]
    # Noise model selection may have found more, such as a cycle that the trend hides.
    solution, metadata = residuals.solution, residuals.dataset.metadata
    noise_findings = collect_noise_findings(solution, metadata, format_option)
    reported = {kind for kind, (mask, _) in by_kind.items() if mask.any()}
    if metadata.predictors and "heteroscedasticity" in reported:
        reported.add("outliers")  # selection has not allowed for the variance along that input
    return by_kind | {
        kind: finding for kind, finding in noise_findings.items() if kind not in reported
    }


def _test_shards(
    residuals: ShardedAnalysis, format_option: OptionFormatter, tested_count: int
) -> Findings:
    """The first affected series of the batch is the first of its shard, so only it is described."""
    parts = residuals.map(partial(_describe_first_series, format_option, tested_count))
    all_series, findings = np.arange(residuals.solution.series_count), Findings()
    for kind in parts[0]:
        masks, texts = zip(*(part[kind] for part in parts), strict=True)
        text_by_series = {
            int(all_series[series][mask.argmax()]): text
            for series, mask, text in zip(residuals.shards.series, masks, texts, strict=True)
            if text
        }
        findings[kind] = residuals.shards.join(masks), text_by_series.__getitem__
    return findings


def _describe_first_series(
    format_option: OptionFormatter, tested_count: int, residuals: ResidualAnalysis
) -> dict[str, tuple[Array, str]]:
    findings = _test_residuals(residuals, format_option, tested_count).items()
    return {
        kind: (mask, describe(int(mask.argmax())) if mask.any() else "")
        for kind, (mask, describe) in findings
    }


def _test_residuals(
    residuals: ResidualAnalysis, format_option: OptionFormatter, tested_count: int
) -> Findings:
    """Omits a finding that the fit already allows for, or that another finding explains."""
    solution = residuals.solution
    model, significance = solution.model, DEFAULT_ALPHA / tested_count  # Bonferroni correction
    patterns = _find_patterns(residuals.statistics, significance)
    if patterns.any():
        patterns &= _find_patterns(residuals.statistics_without_outliers, significance)
    cycle, lack_of_fit, correlation, next_term = patterns
    if correlation.any():
        correlation &= residuals.compute_tie_averaged_correlation() >= _MIN_AUTOCORRELATION
    has_pattern = cycle | lack_of_fit | correlation
    is_heteroscedastic = ~has_pattern & residuals.is_heteroscedastic(significance)
    if model.errors == "ar1" and (automatic_fit := residuals.automatic_fit) is not None:
        # Autocorrelation invalidates the tests of variance, so the noise model must agree.
        is_confirmed = automatic_fit.noise_model.has_variance_function
        is_heteroscedastic |= is_confirmed & residuals.is_heteroscedastic(significance)
    curvature, is_distorted = np.zeros((2, len(next_term)), bool)
    if not model.has_auto_degree and (has_pattern | next_term).any():
        curvature = (has_pattern | next_term) & residuals.needs_higher_degree()
        curvature |= next_term & ~has_pattern & ~is_heteroscedastic
    if model.needs_gram and next_term.any():
        # No degree adds the square of a covariate, and `automatic_fit` may not exist.
        test = residuals.curvature
        is_covariate = test.powers[:, 1 + len(model.variables) :].any(axis=1)
        is_confirmed = next_term & residuals.mark_large_scores(test.robust_score)
        if model.pieces:  # the most significant of many terms overstates its score
            is_confirmed &= ~correlation | residuals.mark_large_scores(test.robust_score / 1.5)
        elif model.has_auto_degree:
            is_confirmed &= is_covariate
        elif residuals.automatic_fit is not None:
            is_confirmed &= is_covariate | ~correlation
        curvature |= is_confirmed
        # Strong curvature across scattered points imitates heteroscedasticity and outliers.
        is_distorted = is_confirmed & (test.fraction > _MIN_DISTORTING_FRACTION)
        is_heteroscedastic &= ~is_distorted
    if (may_need_knots := correlation & ~cycle & messages.mark_highest_degree(solution)).any():
        curvature |= may_need_knots & residuals.mark_smooth_residuals()
    is_unexplained = ~(cycle | curvature)
    is_correlated = (correlation & is_unexplained) | (solution.noise_model.ar_orders > 0)
    if (lack_of_fit | correlation).any():
        is_unexplained &= ~_allows_for_correlation(residuals)
    has_leverage = residuals.design.sum_by_series(np.isnan(residuals.variance_factors)) > 0
    has_leverage &= model.errors not in SANDWICH_ERRORS and residuals.design.sqrt_weights is None
    has_variance_function = solution.noise_model.has_variance_function & (model.errors == "auto")
    if has_variance_function.any():  # it is a function of x alone
        has_variance_function = has_variance_function & (residuals.find_variance_inputs() == 0)
    is_clustered = solution.noise_model.cluster_inputs > 0
    has_variance_function = has_variance_function | (solution.noise_model.variance_inputs > 0)
    levels = residuals.level_correlation
    level_correlation = (levels.inputs > 0) & ~is_clustered
    if level_correlation.any():
        level_correlation &= levels.statistics["autocorrelation_p"] < significance
    # Autocorrelation within levels invalidates the tests of variance.
    is_heteroscedastic &= ~(level_correlation | is_clustered)
    is_heteroscedastic &= ~has_variance_function & (model.errors not in SANDWICH_ERRORS)
    outliers = residuals.has_outliers(OUTLIER_ALPHA / tested_count) & (not residuals.is_robust)

    writer = _FindingWriter(residuals, format_option)
    return {
        "curvature": (curvature, partial(writer.describe_curvature, lack_of_fit)),
        "lack of fit": (lack_of_fit & ~correlation & is_unexplained, writer.describe_lack_of_fit),
        "cycle": (cycle, writer.describe_cycle),
        "autocorrelation": (
            correlation & is_unexplained & (levels.inputs == 0),
            writer.describe_autocorrelation,
        ),
        "level autocorrelation": (level_correlation, writer.describe_level_correlation),
        "heteroscedasticity": (is_heteroscedastic, writer.describe_heteroscedasticity),
        "outliers": (outliers & ~is_distorted, partial(writer.describe_outliers, is_correlated)),
        "leverage": (has_leverage & residuals.is_noisy, writer.describe_leverage),
    }


def _find_patterns(statistics: dict[str, Array], significance: float) -> Array:
    """Masks of the series with a cycle, lack of fit, autocorrelation and curvature."""
    tests = ("period_p", "autocorrelation_p", "lack_of_fit_p", "bend_p")
    cycle, correlation, lack_of_fit, next_term = (statistics[test] < significance for test in tests)
    cycle &= statistics["period_share"] >= MIN_CYCLE_VARIANCE_FRACTION
    correlation &= statistics["autocorrelation"] >= _MIN_AUTOCORRELATION
    return np.array([cycle, lack_of_fit, correlation, next_term])


@np.errstate(all="ignore")
def _allows_for_correlation(residuals: ResidualAnalysis) -> Array:
    """A mask of the series whose standard errors already account for their autocorrelation."""
    solution = residuals.solution
    if solution.model.errors == "ar1":
        return ~_has_long_memory(residuals)
    if solution.model.errors == "hac":
        rho = residuals.statistics["autocorrelation"]
        inflation = (1 + rho) / (1 - rho)
        has_enough_rows = residuals.row_counts > _MIN_HAC_SAMPLE * inflation
        return np.asarray(has_enough_rows & (solution.second_pass_counts >= inflation))
    return np.asarray(solution.noise_kinds == "autocorrelated")


@np.errstate(all="ignore")
def _has_long_memory(residuals: ResidualAnalysis) -> Array:
    """Whether the autocorrelation decays more slowly than that of AR(1) noise."""
    # 3.3 standard errors is a two-sided test at p = 0.001.
    limit = np.maximum(_MIN_PARTIAL_CORRELATION, 3.3 / np.sqrt(residuals.row_counts))
    # With tied x, errors="ar1" already has an independent component that explains this.
    is_untied = residuals.design.sum_by_series(~residuals.design.mark_distinct_x()) == 0
    return np.asarray(is_untied & (residuals.compute_partial_correlation() > limit))


class _FindingWriter:
    """Each `describe_` method returns the text of one kind of finding, for a series index."""

    def __init__(self, residuals: ResidualAnalysis, format_option: OptionFormatter) -> None:
        self.residuals, self.format_option = residuals, format_option
        self.statistics, self.metadata = residuals.statistics, residuals.dataset.metadata

    def describe_curvature(self, lack_of_fit: Array, series: int) -> str:
        test, name = ("lack of fit, ", "lack_of_fit_p") if lack_of_fit[series] else ("", "bend_p")
        is_significant = self.statistics[name][series] < DEFAULT_ALPHA
        evidence = f" ({test}{self._format_p(name, series)})" if is_significant else ""
        location, remedy = "", self._suggest_knots(series) or self._suggest_automatic_degree(series)
        if self.residuals.solution.model.needs_gram and self.residuals.curvature.p[series] < 0.05:
            powers = self.residuals.curvature.powers[series].tolist()
            names = [self._get_input_name(index) for index, power in enumerate(powers) if power]
            location = f" in {'the product of ' * (len(names) > 1)}{messages.join_names(names)}"
            remedy = self._suggest_term(series, powers, remedy)
        remedy = remedy or "Try a higher degree."
        return f"the residuals show curvature{location}{evidence}, so the model underfits. {remedy}"

    def _suggest_knots(self, series: int) -> str:
        """More knots, or pieces in place of a polynomial whose degree should not be raised."""
        solution, format_option = self.residuals.solution, self.format_option
        if pieces := solution.model.pieces:
            if pieces.knot_count == "auto":
                count = solution.knot_counts[series]
                return f"Try a higher degree, or a {format_option('knot_count')} above {count}."
            option = format_option("knot_count", "auto")
            if pieces.is_searched:
                return f"Try more knots, or let {option} choose their number."
            return f"Try more knots, or search for them with {option}."
        is_high = messages.mark_highest_degree(solution)[series]
        if not is_high and (automatic_fit := self.residuals.automatic_fit) is not None:
            is_high = (
                messages.mark_highest_degree(automatic_fit) & self.residuals.needs_higher_degree()
            )[series]
        if not is_high:
            return ""
        return (
            f"One polynomial would need a high degree, so {messages.suggest_pieces(format_option)}."
        )

    def _suggest_automatic_degree(self, series: int) -> str:
        automatic_fit = self.residuals.automatic_fit
        if automatic_fit is None or not self.residuals.needs_higher_degree()[series]:
            return ""
        if automatic_fit.noise_model.kinds[series] == NoiseKind.AUTOCORRELATED:
            option = self.format_option("degree", "auto")
            return f"Use {option}, which allows for their autocorrelation too."
        option = self.format_option("degree", str(automatic_fit.get_degree(series)))
        return f"Try a higher degree: {option}."

    def _suggest_term(self, series: int, powers: list[int], automatic_remedy: str) -> str:
        """How to add the term with these `powers` of the inputs."""
        solution = self.residuals.solution
        model, index = solution.model, int(np.argmax(powers))
        powers = powers[: 1 + len(model.variables)]
        if not any(powers):
            name = self._get_input_name(index)
            return f"A covariate is linear, so give {name} as a variable, or add its square."
        if automatic_remedy:
            return automatic_remedy
        term = tuple(powers) if model.variables else powers[0]
        if model.powers or model.exponents:
            return f"Add {term} to powers."
        degrees = model.degrees and tuple(map(max, model.degrees, powers, strict=True))
        higher_model = model._replace(degree=solution.get_degree(series) + 1, degrees=degrees)
        if messages.count_spare_terms(solution, higher_model) < 0:
            return f"A higher degree exceeds {MAX_TERMS} terms, so give powers that include {term}."
        degree = ",".join(map(str, degrees or [higher_model.degree]))
        return f"Try a higher degree: {self.format_option('degree', degree)}."

    def _get_input_name(self, index: int) -> str:
        predictors = self.metadata.predictors
        return escape_unprintable(predictors[index - 1].name if index else self.metadata.x_name)

    def describe_lack_of_fit(self, series: int) -> str:
        p, remedy = self._format_p("lack_of_fit_p", series), self._suggest_errors(series)
        return (
            f"the curve misses the replicates by more than their pure error (lack of fit, {p}). If "
            f"the replicates have correlated noise, use {remedy}; otherwise fit a narrower range."
        )

    def describe_cycle(self, series: int) -> str:
        residuals, fraction = self.residuals, self.statistics["period_share"][series]
        design = residuals.design
        counts = residuals.row_counts, design.sum_by_series(design.mark_distinct_x())
        period, span = residuals.refine_period(series), design.x_spans[series]
        cycle = Cycle(period, fraction, span, *(int(count[series]) for count in counts))
        strength = f"{fraction:.0%} of their variance"
        return describe_cycle(
            cycle, strength, residuals.solution, self.metadata, self.format_option
        )

    def describe_autocorrelation(self, series: int) -> str:
        rho = self.statistics["autocorrelation"][series]
        p, remedy = self._format_p("autocorrelation_p", series), self._suggest_errors(series)
        return (
            f"the residuals are autocorrelated (autocorrelation {rho:.2f}, {p}), so the "
            f"standard errors are too small. Use {remedy}."
        )

    def describe_level_correlation(self, series: int) -> str:
        levels, errors = self.residuals.level_correlation, self.residuals.solution.model.errors
        name = self._get_input_name(int(levels.inputs[series]))
        rho, p = (levels.statistics[k][series] for k in ("autocorrelation", "autocorrelation_p"))
        option = self.format_option("errors", "auto")
        option += " with least squares" * self.residuals.is_robust
        remedy = f"Use {option}, which can cluster them by {name}."
        is_known = self.residuals.solution.noise.is_known
        if errors == "auto" or is_known or levels.level_counts[series] < MIN_CLUSTERS:
            by = self.format_option("by", name)
            remedy = (
                f"Fit each level separately: replace the covariate with {by}, and use {option}."
            )
        p_text = f"p {format_p_value(p)}".replace("<", "< ")
        return (
            f"the residuals are autocorrelated within each level of {name} (autocorrelation "
            f"{rho:.2f}, {p_text}), so the standard errors are too small. {remedy}"
        )

    def describe_heteroscedasticity(self, series: int) -> str:
        residuals = self.residuals
        noise, variance_fit = residuals.solution.noise, residuals.variance_function
        first_scale, last_scale, trend_p = (values[series] for values in residuals.scale_trend[:3])
        change = "increases" if last_scale > first_scale else "decreases"
        input_index = int(residuals.find_variance_inputs()[series])
        trend_p = trend_p if residuals.find_trend_inputs()[series] == input_index else 1
        function_p = 1 if input_index else variance_fit.p[series]  # it is a function of x
        if not np.fmin(trend_p, function_p) < DEFAULT_ALPHA:
            change = "varies"
        remedy = "weights" if noise.kind == "equal" else f"other {noise.option_name}"
        if noise.kind == "equal" and change != "varies" and not input_index:
            remedy = suggest_weights(
                residuals.solution,
                residuals.dataset.metadata,
                series,
                change == "increases",
                self.format_option,
            )
        if function_p < DEFAULT_ALPHA and variance_fit.is_weight_rule[series]:
            rule = self.format_option("weights", WEIGHT_RULE_BY_POWER[variance_fit.power[series]])
            remedy = rule if remedy == "weights" else f"{remedy} or {rule}"
        if not (residuals.is_robust or residuals.solution.model.has_x_errors):
            errors = "hc3"
            solution = residuals.solution
            is_correlated = solution.noise_kinds[series] == "autocorrelated"
            if solution.model.errors == "ar1" or (input_index and is_correlated):
                errors = "hac" if input_index else "auto"
            remedy += f", or use {self.format_option('errors', errors)}"
        x_name = self._get_input_name(input_index)
        p = self._format_p("heteroscedasticity_p", series)
        return (
            f"the residuals are heteroscedastic: their variance {change} with {x_name} ({p}), so "
            f"the bands are too narrow where it is largest. Give {remedy}."
        )

    def describe_outliers(self, is_correlated: Array, series: int) -> str:
        residuals = self.residuals
        start, stop = residuals.design.bounds[series : series + 2]
        rows = start + np.flatnonzero(residuals.outliers[start:stop])
        largest = rows[
            np.argsort(-np.abs(residuals.scaled_residuals[rows]), kind="stable")[
                :_MAX_LISTED_OUTLIERS
            ]
        ]
        location = "the largest: " * (len(rows) > len(largest)) + self._format_rows(largest)
        excludes_loss = is_correlated[series] or self.residuals.solution.model.has_x_errors
        text = describe_outliers(len(rows), location, excludes_loss, self.format_option)
        if (
            residuals.row_counts[series] > _MAX_SMALL_SAMPLE
            or residuals.variance_function.p[series] < DEFAULT_ALPHA
        ):
            return text
        # In a small sample, outliers at large x are indistinguishable from heteroscedasticity.
        variance_fit = residuals.fit_variance_function(np.zeros_like(residuals.outliers))
        if variance_fit.p[series] < DEFAULT_ALPHA and variance_fit.is_weight_rule[series]:
            weights = self.format_option(
                "weights", WEIGHT_RULE_BY_POWER[variance_fit.power[series]]
            )
            text += f" If the variance increases with x, give {weights}."
        return text

    def describe_leverage(self, series: int) -> str:
        start, stop = self.residuals.design.bounds[series : series + 2]
        row = start + np.isnan(self.residuals.variance_factors[start:stop]).argmax()
        remedy = "Measure again near that x, or use a lower degree."
        if (pieces := self.residuals.solution.model.pieces) and pieces.is_searched:
            remedy = f"Use fewer knots, or raise {self.format_option('min_piece_rows')}."
        elif pieces:
            remedy = "Measure again near that x, or use fewer knots."
        elif self.metadata.predictors:
            remedy = "Measure again with the same inputs, or use fewer terms."
        return (
            f"one point has leverage 1 ({self._format_rows([row])}), so the curve passes through "
            f"it whatever its y. {remedy}"
        )

    def _format_p(self, name: str, series: int) -> str:
        return f"p {format_p_value(self.statistics[name][series])}".replace("<", "< ")

    def _suggest_errors(self, series: int) -> str:
        if self.residuals.solution.model.has_x_errors:
            return INDEPENDENT_ROWS_REMEDY
        errors = "auto" if _has_long_memory(self.residuals)[series] else "ar1"
        return (
            self.format_option("errors", errors) + " with least squares" * self.residuals.is_robust
        )

    def _format_rows(self, rows: Iterable[int]) -> str:
        """Consecutive rows from one file name it only once."""
        texts, previous_source = [], ""
        for row in rows:
            location = self.residuals.locate_row(int(row))
            is_same_file = location.source == previous_source
            texts.append(str(location._replace(source="") if is_same_file else location))
            previous_source = location.source
        return escape_unprintable("; ".join(texts))


def get_series_statistics(residuals: Analysis) -> dict[str, Array]:
    """The test statistics of each series. On a time axis, the period is in the fit's unit."""
    is_time = residuals.dataset.metadata.x_axis.kind != "number"
    unit = float(residuals.solution.model.unit) if is_time else 1
    return residuals.statistics | {"period": residuals.statistics["period"] / unit}


class DiagnosisReport(Page):
    def __init__(self, residuals: Analysis) -> None:
        self.residuals, self.statistics = residuals, get_series_statistics(residuals)
        self.findings, self.batch = list_findings(residuals), residuals.dataset.batch
        self.title_suffix = "" if self.findings else ": no problems found"
        if not residuals.is_noisy.any():
            self.title_suffix = ": no noise to test"
        self.series = select_head_and_tail(len(residuals.row_counts))
        if self.batch.shape:
            self.header, self.key_cells = format_series_cells(self.batch, self.series)
            self.label_column_count = len(self.header)

    def format_title(self) -> str:
        variables = messages.format_variables(self.residuals.dataset.metadata)
        return f"residuals of {variables}{self.title_suffix}"

    def build_rows(self) -> Rows:
        if self.batch.shape:
            rows = [
                [*key, *(self._format_cell(name, series) for name in _BATCH_COLUMNS)]
                for key, series in zip(self.key_cells, self.series, strict=True)
            ]
            return [
                [*self.header, *_BATCH_COLUMNS],
                *insert_ellipsis_row(rows, len(self.residuals.row_counts)),
            ]
        tests = {
            "outliers": ("n_outliers", None),
            "leave-one-out mean square": ("loo_mse", None),
            "lack of fit, F": ("lack_of_fit_f", "lack_of_fit_p"),
            "curvature": (None, "bend_p"),
            "autocorrelation": ("autocorrelation", "autocorrelation_p"),
            "heteroscedasticity": (None, "heteroscedasticity_p"),
            "strongest period": ("period", "period_p"),
        }
        if not self.statistics["period_p"][0] < 0.05:  # any noise has a strongest period
            del tests["strongest period"]
        rows = [
            [test, *(self._format_cell(name, 0) for name in names)] for test, names in tests.items()
        ]
        return [["check", "value", "p"], *(row for row in rows if any(row[1:]))]

    def build_summary(self) -> Summary:
        return [_POINTWISE_NOTE] * needs_pointwise_checks(self.residuals.solution)

    def _format_cell(self, name: str | None, series: int | np.integer) -> str:
        if name is None or math.isnan(value := self.statistics[name][series].item()):
            return ""
        return format_p_value(value) if name.endswith("_p") else format_number(value, 4)
