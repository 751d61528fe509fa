"""The reports of a single fit, a batch (a fit for each of several series) and an approximation."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property

import numpy as np

from polylsq._core.dataset import Batch, Floats, Metadata
from polylsq._core.messages import OptionFormatter, format_count, format_keyword
from polylsq._core.transforms import format_formula
from polylsq._output.codegen.arguments import Accuracy
from polylsq._output.formatting import (
    ELLIPSIS,
    LINE_WIDTH,
    Page,
    Rows,
    Summary,
    escape_unprintable,
    format_coefficient,
    format_exactly,
    format_level,
    format_number,
    format_p_value,
    format_r2,
    format_table,
    format_upper_bound,
    format_value_and_error,
    insert_ellipsis_row,
    select_head_and_tail,
)
from polylsq._output.report import messages
from polylsq._output.report.equation import (
    Equation,
    build_equation,
    compute_terms,
    define_time_variable,
    format_fit_variable,
    get_model_symbols,
)
from polylsq._output.tables import (
    describe_series_subset,
    format_series_cells,
    format_series_count,
    prefix_series_subset,
)
from polylsq._regression.estimation import describe_ill_conditioning
from polylsq._regression.fit_status import FitStatus
from polylsq._regression.inference import compute_p_values, compute_t_quantiles
from polylsq._regression.solving import ITERATIVE_DIGITS, Solution
lazy from polylsq._output.report.piece_equation import list_piece_equations

_FULL_DIGITS = 15  # the accurate decimal digits of a well-conditioned fit
_MAX_PRINTED_TERMS = 4  # in a batch


class FitPage(Page):
    """The title, warnings and summary, which a single fit and a batch share."""

    level: float | None = None  # if set, a single fit's coefficients have confidence intervals

    def __init__(self, solution: Solution, metadata: Metadata, batch: Batch) -> None:
        self.solution, self.metadata, self.batch = solution, metadata, batch
        self.format_option: OptionFormatter = format_keyword
        self.digits = int(solution.digits.min(initial=_FULL_DIGITS, where=solution.is_fitted))
        is_iterative = solution.model.loss != "squared" or solution.model.monotonic
        self.expected_digits = ITERATIVE_DIGITS if is_iterative else _FULL_DIGITS

    def list_result_warnings(self) -> list[str]:
        solution, batch = self.solution, self.batch
        warnings = list(self.metadata.warnings)
        is_fitted = solution.is_fitted
        for code in sorted(set(solution.status[~is_fitted].tolist())):
            failed = describe_series_subset(batch, solution.status == code)
            warnings.append(f"{failed} could not be fitted: {FitStatus(code).text}.")
        if batch.missing_key_count:
            rows = format_count(batch.missing_key_count, "row")
            warnings.append(f"dropped {rows} with a missing key.")
        accuracy_text, chi_square_text = f"as few as {self.digits} accurate digits", ""
        if not batch.shape:
            chi_square_text = (
                f" (chi-square {format_number(solution.ssr[0], 4)} on {self._format_dof()})"
            )
            if self.digits < self.expected_digits:
                accuracy_text = (
                    f"only {self.digits} accurate digits: {describe_ill_conditioning(solution)}"
                )
        remedy = "fewer terms" if solution.model.needs_gram else "a lower degree"
        remedy = "fewer knots or a lower degree" if solution.model.pieces else remedy
        ill_conditioned = f"the fit is ill-conditioned, with {accuracy_text}. Use {remedy}."
        masks = {ill_conditioned: solution.digits < self.expected_digits}
        masks |= messages.find_numerical_warnings(solution, self.format_option)
        masks |= messages.find_monotonicity_warnings(solution, self.format_option)
        masks |= messages.find_dispersion_warnings(solution, chi_square_text)
        return warnings + [
            prefix_series_subset(batch, affected, text)
            for text, mask in masks.items()
            if (affected := mask & is_fitted).any()
        ]

    def _build_common_summary(self, noise: str, quality: list[str]) -> Summary:
        solution = self.solution
        used_count, dropped_count = (
            int(solution.row_counts.sum()),
            int(solution.dropped_counts.sum()),
        )
        rows = f"{used_count:,} used, {dropped_count:,} dropped"
        if self.digits < self.expected_digits:
            quality.append(f"{'at least ' * bool(self.batch.shape)}{self.digits} accurate digits")
        lines = [*self._describe_rows(rows), ("noise", noise)]
        lines += [("weight", self._describe_variance_function()), ("fit", "; ".join(quality))]
        lines += messages.describe_scales(solution.model, self.metadata)
        lines += messages.describe_constraints(solution, self.metadata)
        lines += messages.describe_monotonicity(solution)
        lines += messages.describe_estimator(solution)
        return [(label, text) for label, text in lines if text]

    def _describe_variance_function(self) -> str:
        if not (parameters := self.solution.variance_parameters):
            return ""
        x_name = format_formula(
            self.solution.model.x_transform, escape_unprintable(self.metadata.x_name)
        )
        text = f"from the variance s0^2 + s1^2*|{x_name}|^p"
        if self.batch.shape:
            return f"{text}, where s0 is sigma"
        values = (f"{name} {format_number(value[0], 4)}" for name, value in parameters.items())
        return f"{text}, with {', '.join(values)}"

    def _describe_rows(self, counts: str) -> Summary:
        has_range = self.solution.is_fitted.any()
        return [("rows", f"{counts}; {self._format_x_range()}" if has_range else counts)]

    def _format_x_range(self) -> str:
        """The range of x over all fitted series."""
        solution = self.solution
        equations, fitted = solution.observed_equations, np.flatnonzero(solution.is_fitted)
        # x_low and x_high are offsets from each series' anchor.
        anchors = equations.anchor[fitted] - equations.anchor[fitted[0]]
        low = solution.get_exact_x_range(int(fitted[np.argmin(anchors + equations.x_low[fitted])]))[
            0
        ]
        high = solution.get_exact_x_range(
            int(fitted[np.argmax(anchors + equations.x_high[fitted])])
        )[1]
        name, axis = self.metadata.x_name, self.metadata.x_axis
        return messages.format_range(name, axis, low, high, solution.model.x_transform)

    def _format_dof(self) -> str:
        return f"{format_count(int(self.solution.dof[0]), 'degree')} of freedom"

    def _describe_degree_range(self) -> str:
        model = self.solution.model
        return f"chosen from {len(model.through)} to {model.degree}"

    def _describe_given_sigma(self) -> str:
        sigma = self.metadata.noise.sigma
        text = "a sigma per point" if sigma is None else f"sigma {format_number(sigma)}"
        if sigma_x := self.metadata.sigma_x:
            text += f" and {messages.describe_sigma_x(sigma_x, self.metadata.x_axis)}"
        return f"{text}, as given"

    def _describe_weights(self) -> str:
        noise = self.solution.noise
        return "" if noise.kind == "equal" else f" at weight 1 ({noise})"


class Report(FitPage):
    def __init__(self, solution: Solution, metadata: Metadata) -> None:
        super().__init__(solution, metadata, Batch())

    @cached_property
    def equation(self) -> Equation:
        return build_equation(self.solution, self.metadata)

    def format_title(self) -> str:
        model, variables = self.solution.model, messages.format_variables(self.metadata)
        title = f"{variables}, degree {model.degrees or self.solution.get_degree()}"
        title += f" ({self._describe_degree_range()})" if model.has_auto_degree else ""
        return (
            title + messages.describe_pieces(self.solution) + messages.describe_other_terms(model)
        )

    def list_formulas(self) -> list[str]:
        return [self.equation.text, *define_time_variable(self.solution, self.metadata)]

    def build_rows(self) -> Rows:
        solution, equation = self.solution, self.equation
        coef, stderr = compute_terms(solution, equation)
        columns = list(
            range(len(coef)) if equation.convert else solution.fitted_terms.active_columns
        )
        names = [equation.names[k] for k in columns]
        return build_term_rows(solution, names, coef[columns], stderr[columns], self.level)

    def build_summary(self) -> Summary:
        r2 = self.solution.r2[0]
        uncentred = "" if self.solution.terms.polynomial.has_free_constant else " (uncentred)"
        quality = [] if math.isnan(r2) else [f"r2 {format_r2(r2)}{uncentred}"]
        return self._describe_terms() + self._build_common_summary(self._describe_noise(), quality)

    def _describe_terms(self) -> Summary:
        return [("coef", self._describe_basis())] if self.equation.convert else []

    def _describe_noise(self) -> str:
        solution, dof = self.solution, self._format_dof()
        ssr = format_number(solution.ssr[0])
        sigma = f"sigma {format_number(solution.sigma[0], 4)}{self._describe_weights()}"
        if solution.noise.is_known:
            return f"{self._describe_given_sigma()}; chi-square {ssr} on {dof}"
        if int(solution.dof[0]) == 0:
            return "unknown, with no degrees of freedom"
        if solution.model.loss != "squared":
            return f"{sigma}, from the median absolute residual; {dof}"
        if solution.sigma[0] == 0:
            return "none: the fit is exact to working precision"
        return f"{sigma}, estimated from SSR {ssr} on {dof}"

    def _describe_basis(self) -> str:
        """How `coef` relates to the printed terms, and which options of `fit` give those."""
        solution, axis = self.solution, self.metadata.x_axis
        basis = f"the fit's coef is in powers of {format_fit_variable(solution, self.metadata)}"
        if self.equation.origin_and_unit is None and solution.model.has_transforms:
            return f"{basis}; the terms above expand to the same curve"
        if self.equation.origin_and_unit is None:
            return f"{basis}; to_numpy() gives the terms above"
        if solution.model.powers:  # another origin would select other terms
            return f"{basis}; the terms above expand to the same curve"
        origin, unit = self.equation.origin_and_unit
        if axis.kind == "number":
            options = f"origin={format_exactly(origin)}"
            options += f" with unit={format_exactly(unit)}" * (unit != solution.model.unit)
        else:  # origin and unit are in units of the printed time variable t
            time = Fraction(solution.origin) + Fraction(origin) * Fraction(solution.model.unit)
            options = f'origin="{axis.format_position(time)}"'
            options += f" with {format_exactly(unit)} times the unit" * (unit != 1)
        return f"{basis}; {options} gives the terms above"


class BatchReport(FitPage):
    """The report of a batch, with a table row for each of the first and last few series."""

    def __init__(self, solution: Solution, metadata: Metadata, batch: Batch) -> None:
        super().__init__(solution, metadata, batch)
        self.size_text = format_series_count(batch, solution.series_count)
        self.series = select_head_and_tail(solution.series_count)
        self.header, self.key_cells = format_series_cells(batch, self.series)
        self.label_column_count = len(self.header)

    def format_title(self) -> str:
        model, batch, size = self.solution.model, self.batch, self.size_text
        degree = self._describe_degree_range() if model.has_auto_degree else model.degree
        if batch.keys is not None:
            size += f" by {', '.join(map(escape_unprintable, batch.keys.columns))}"
        elif len(batch.shape) > 1:
            size += f" ({' by '.join(map(str, batch.shape))})"
        title = f"{messages.format_variables(self.metadata)}, degree {model.degrees or degree}"
        title += messages.describe_pieces(self.solution)
        return f"{title}{messages.describe_other_terms(model)}: {size}"

    def list_formulas(self) -> list[str]:
        solution, metadata = self.solution, self.metadata
        names = solution.terms.format_columns(format_fit_variable(solution, metadata))
        terms = [
            f"coef{k}" + ("" if names[k] == "1" else f"*{names[k]}")
            for k in self._get_used_columns()
        ]
        if len(terms) > _MAX_PRINTED_TERMS + 1:
            terms[_MAX_PRINTED_TERMS - 1 : -1] = [ELLIPSIS]
        equation = f"{get_model_symbols(solution, metadata)[1]} = {' + '.join(terms)}"
        return [equation, *define_time_variable(solution, metadata)]

    def build_rows(self) -> Rows:
        """The table, with as many coefficients as `LINE_WIDTH` allows."""
        for term_count in range(_MAX_PRINTED_TERMS, 1, -1):
            rows = self._build_rows_with_terms(term_count)
            if len(format_table(rows).partition("\n")[0]) <= LINE_WIDTH:
                break
        return rows

    def _iterate_term_cells(self, subset: Solution) -> Iterator[tuple[str, list[str]]]:
        """The header and cells of each term's column. A cell is empty above its series' degree."""
        degrees = subset.degree
        for k in self._get_used_columns():
            if k <= degrees.max(initial=0):
                texts = map(format_plus_minus, subset.coef[:, k], subset.stderr[:, k], strict=True)
                pairs = zip(texts, degrees, strict=True)
                yield f"coef{k}", [text if k <= degree else "" for text, degree in pairs]

    def _build_rows_with_terms(self, term_count: int) -> Rows:
        subset = self.solution.subset(self.series)
        results = {"degree": list(map(str, subset.degree))} if subset.model.has_auto_degree else {}
        term_cells = self._iterate_term_cells(subset)
        results |= itertools.islice(term_cells, term_count)
        if omitted := next(term_cells, None):
            results[ELLIPSIS] = [cell and ELLIPSIS for cell in omitted[1]]
        if subset.noise.is_known:
            results["chi-square"] = [format_number(ssr, 4) for ssr in subset.ssr]
        else:
            results["sigma"] = [format_number(sigma, 3) for sigma in subset.sigma]
        for name, values in list(subset.variance_parameters.items())[1:]:  # s0 is sigma
            results[name] = [format_number(value, 3) for value in values]
        results["r2"] = list(map(format_r2, subset.r2))
        columns = {"n": [f"{int(count):,}" for count in subset.row_counts]}
        for name, cells in results.items():
            pairs = zip(cells, subset.is_fitted, strict=True)
            columns[name] = [
                cell if is_fitted and cell != "nan" else "" for cell, is_fitted in pairs
            ]
        if not subset.is_fitted.all():
            columns["status"] = list(subset.status_texts)
        rows = [[*key, *row] for key, *row in zip(self.key_cells, *columns.values(), strict=True)]
        return [[*self.header, *columns], *insert_ellipsis_row(rows, self.solution.series_count)]

    def build_summary(self) -> Summary:
        noise = f"each has its own estimate of sigma{self._describe_weights()}"
        if self.solution.noise.is_known:
            noise = self._describe_given_sigma()
        fitted = f"{int(self.solution.is_fitted.sum()):,} of {self.size_text} fitted"
        return self._build_common_summary(noise, [fitted])

    def _get_used_columns(self) -> tuple[int, ...]:
        solution, terms = self.solution, self.solution.terms
        if solution.model.has_auto_degree:
            terms = terms.truncate(int(solution.degree.max(initial=0)))
        return terms.active_columns


def build_term_rows(
    solution: Solution, names: list[str], coef: Floats, stderr: Floats, level: float | None = None
) -> Rows:
    """With a `level`, each term also has the limits of its confidence interval."""
    p = compute_p_values(solution, coef[None], stderr[None])[0]
    rows = [
        [name, *format_coefficient(coef[k], stderr[k]), format_p_value(p[k])]
        for k, name in enumerate(names)
    ]
    header = ["term", "coef", "stderr", "p"]
    if level is not None:
        header[3:3] = [f"{format_level(level)} {end}" for end in ("low", "high")]
        margins = compute_t_quantiles(solution.error_dof, level) * stderr
        for row, value, error, margin in zip(rows, coef, stderr, margins, strict=True):
            ends = (format_value_and_error(value + sign * margin, error)[0] for sign in (-1, 1))
            row[3:3] = ends if margin > 0 else ("", "")
    return [header, *rows]


def format_plus_minus(value: float, error: float) -> str:
    has_error = 0 < error < math.inf
    return " ± ".join(format_coefficient(value, error)) if has_error else format_number(value)


class ApproximationReport(Page):
    label_column_count = 0

    def __init__(
        self, solution: Solution, metadata: Metadata, accuracy: Accuracy, max_error: float,
        row_count: int, dropped_count: int,
    ) -> None:  # fmt: skip
        self.row_count, self.dropped_count = row_count, dropped_count
        self.solution, self.metadata = solution, metadata
        self.accuracy, self.max_error = accuracy, max_error

    def list_result_warnings(self) -> list[str]:
        return list(self.metadata.warnings)

    def format_title(self) -> str:
        variables = messages.format_variables(self.metadata)
        return f"Approximation of {variables if self.accuracy.is_tabulated else 'a function'}"

    def list_formulas(self) -> list[str]:
        if self.solution.model.pieces:
            return list_piece_equations(self.solution, self.metadata, self.max_error / 1000)
        equation = build_equation(self.solution, self.metadata, self.max_error / 1000)
        return [equation.text, *define_time_variable(self.solution, self.metadata)]

    def build_rows(self) -> Rows:
        error = format_upper_bound(self.max_error, self.accuracy.limit)
        ends = map(self.metadata.x_axis.format_position, self.solution.get_exact_x_range(0))
        row = [str(self.solution.model.degree), error, *ends]
        header = ["degree", "max_error", "from", "to"]
        if pieces := self.solution.model.pieces:
            return [["pieces", *header], [f"{len(pieces.knots) + 1:,}", *row]]
        return [header, row]

    def build_summary(self) -> Summary:
        text = "the maximum found on the interval"
        if self.accuracy.is_tabulated:
            text = f"the maximum at the table's {format_count(self.row_count, 'row')}"
            if self.dropped_count:
                text += f" ({self.dropped_count:,} dropped as missing)"
        if self.accuracy.dtype:
            text += f", as {self.accuracy.dtype} code"
        return [("error", text)]
