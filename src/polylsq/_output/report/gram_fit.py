"""The reports of a model with several variables, seasonal terms or covariates."""

import textwrap
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property

import numpy as np

from polylsq._core.dataset import Batch, Floats, Metadata
from polylsq._core.model_terms import Period
from polylsq._output.formatting import (
    ELLIPSIS,
    LINE_WIDTH,
    Page,
    Rows,
    Summary,
    format_exactly,
    format_number,
    format_to_tolerance,
    truncate_text,
)
from polylsq._output.report.equation import format_sum
from polylsq._output.report.fit import (
    BatchReport,
    FitPage,
    Report,
    build_term_rows,
    format_plus_minus,
)
from polylsq._output.report.gram_equation import GramEquation, build_gram_equation
from polylsq._output.report.inputs import (
    Symbols,
    describe_levels,
    describe_ranges,
    format_monomial,
)
from polylsq._output.report.messages import describe_scales
from polylsq._regression.gram.seasonality import compute_seasonality
from polylsq._regression.solving import Solution

_MAX_EQUATION_LENGTH = 160  # a longer equation is printed as a column of the table
_MAX_TERM_LINES = 3  # of the list of a batch's terms


class _GramPage(FitPage):
    @cached_property
    def symbols(self) -> Symbols:
        return Symbols(self.solution, self.metadata)

    def _describe_rows(self, counts: str) -> Summary:
        solution, metadata = self.solution, self.metadata
        if metadata.grid_shape:
            counts += f"; a grid of {' by '.join(f'{n:,}' for n in metadata.grid_shape)}"
        return [("rows", counts), *describe_ranges(solution, metadata), *describe_levels(solution)]


class GramReport(_GramPage, Report):
    @cached_property
    def printed_terms(self) -> GramEquation:
        return build_gram_equation(self.solution, self.symbols)

    @cached_property
    def _sum_text(self) -> str:
        """The right side of the equation, or "" if it is too long or cannot be accurate."""
        names, coef, _, tolerances, _ = self.printed_terms
        text = "" if tolerances is None else format_sum(coef, tolerances, names)
        return text if len(text) <= _MAX_EQUATION_LENGTH else ""

    def list_formulas(self) -> list[str]:
        text = self._sum_text or "the sum of each term times its precise coef"
        formula = f"{self.symbols.y} = {text}"
        if self.printed_terms.tolerances is None:
            formula = "these terms cancel, so do not sum them: evaluate the fit, or export it"
        return [formula, *self.symbols.list_definitions()]

    def build_rows(self) -> Rows:
        names, coef, stderr, tolerances, _ = self.printed_terms
        precise = [] if tolerances is None else _format_precisely(coef, tolerances)
        if precise and self._is_converted:  # without an error, the conversion's rounding would show
            coef = np.where(stderr > 0, coef, list(map(float, precise)))
        rows = build_term_rows(self.solution, names, coef, stderr, self.level)
        if self._sum_text or not precise:
            return rows
        return [[*row, cell] for row, cell in zip(rows, ["precise coef", *precise], strict=True)]

    @property
    def _is_converted(self) -> bool:
        return self.printed_terms.domains != self.symbols.get_fit_domains()

    def _describe_terms(self) -> Summary:
        lines = [("coef", self._describe_conversion())] if self._is_converted else []
        return lines + self._describe_seasonality()

    def _describe_seasonality(self) -> Summary:
        """A line for each harmonic, as amplitude·sin(angle + phase)."""
        if not self.solution.model.periods:
            return []
        harmonics, *statistics = compute_seasonality(self.solution)
        lines = Summary()
        for index, (period, harmonic) in enumerate(harmonics):
            amplitude, amplitude_error, phase, phase_error = (s[0, index] for s in statistics)
            text = _format_harmonic(period, harmonic)
            text += f": amplitude {format_plus_minus(amplitude, amplitude_error)}"
            if amplitude > 2 * np.nan_to_num(amplitude_error):  # or the phase is undetermined
                text += f", phase {format_plus_minus(phase, phase_error)} rad"
            lines.append(("" if lines else "cycle", text))
        return lines

    def _describe_conversion(self) -> str:
        """How `coef` relates to the printed terms, and which `origin` of `fit` gives those."""
        solution, symbols = self.solution, self.symbols
        fit_domains, domains = symbols.get_fit_domains(), self.printed_terms.domains
        moved = [item for item in domains if domains[item] != fit_domains[item]]
        factors = symbols.format_fit_factors()
        text = f"the fit's coef is in powers of {', '.join(factors[item] for item in moved)}"
        variables = dict(
            zip(solution.terms.polynomial.inputs, solution.terms.polynomial.domains, strict=True)
        )
        if (
            solution.model.powers
            or solution.model.exponents
            or any(i not in variables or domains[i][1] != fit_domains[i][1] for i in moved)
        ):
            return f"{text}; the terms above expand to the same curve"
        origins = {}
        for item, (fit_origin, unit) in variables.items():
            (name, _, axis, _), origin = symbols.predictors[item], domains[item][0]
            if axis.kind != "number":
                time = Fraction(fit_origin) + Fraction(origin) * Fraction(unit)
                origins[name] = f'"{axis.format_position(time)}"'
            elif origin or item in moved:
                origins[name] = format_exactly(origin)
        option = ", ".join(f"{name!r}: {origin}" for name, origin in origins.items())
        option = f"{{{option}}}" if len(variables) > 1 else origins[self.metadata.x_name]
        return f"{text}; origin={option} gives the terms above"


def _format_precisely(coef: Floats, tolerances: Floats) -> list[str]:
    return [
        format_to_tolerance(value, tolerance) if abs(value) > tolerance / 2 else "0"
        for value, tolerance in zip(coef, tolerances, strict=True)
    ]


class GramBatchReport(_GramPage, BatchReport):
    @cached_property
    def _term_names(self) -> dict[int, str]:
        """The name of each column of `coef` that any series has."""
        terms, factors = self.solution.terms.piece, self.symbols.format_fit_factors()
        monomials, degrees = terms.monomials, terms.column_degrees
        max_degree = self.solution.degree.max(initial=0)
        return {
            k: format_monomial(monomials[k], factors)
            for k in terms.active_columns
            if degrees[k] <= max_degree or not self.solution.model.has_auto_degree
        }

    def list_formulas(self) -> list[str]:
        names = ", ".join(self._term_names.values())
        lines = textwrap.wrap(
            f"{self.symbols.y} = the sum of coef times each of the terms {names}",
            LINE_WIDTH,
            subsequent_indent="  ",
            break_on_hyphens=False,
            max_lines=_MAX_TERM_LINES,
            placeholder=f" {ELLIPSIS}",
        )
        return [*lines, *self.symbols.list_definitions()]

    def _iterate_term_cells(self, subset: Solution) -> Iterator[tuple[str, list[str]]]:
        """The polynomial, the amplitude of each period's first harmonic, and the covariates."""
        polynomial_count, periods = subset.terms.polynomial.column_count, subset.model.periods
        yield from self._iterate_polynomial_cells(subset)
        if periods:
            harmonics, amplitudes, errors, *_ = compute_seasonality(subset)
            for index, (period, harmonic) in enumerate(harmonics):
                if harmonic == 1:
                    pairs = zip(amplitudes[:, index], errors[:, index], strict=True)
                    yield f"amplitude[{period.label}]", [format_plus_minus(*p) for p in pairs]
        start = polynomial_count + sum(2 * period.harmonic_count for period in periods)
        stop = subset.terms.piece.column_count
        yield from self._iterate_coefficient_cells(subset, range(start, stop))

    def _iterate_polynomial_cells(self, subset: Solution) -> Iterator[tuple[str, list[str]]]:
        return self._iterate_coefficient_cells(subset, range(subset.terms.polynomial.column_count))

    def _iterate_coefficient_cells(
        self, subset: Solution, columns: range
    ) -> Iterator[tuple[str, list[str]]]:
        degrees = subset.terms.piece.column_degrees
        for k in filter(self._term_names.__contains__, columns):
            texts = map(format_plus_minus, subset.coef[:, k], subset.stderr[:, k], strict=True)
            is_used = degrees[k] <= subset.degree
            cells = [text * bool(flag) for text, flag in zip(texts, is_used, strict=True)]
            yield f"coef[{truncate_text(self._term_names[k])}]", cells

    def build_summary(self) -> Summary:
        solution, lines = self.solution, Summary()
        if solution.model.periods and solution.is_fitted.any():
            harmonics, amplitudes, *_ = compute_seasonality(solution.subset(solution.is_fitted))
            for (period, harmonic), values in zip(harmonics, amplitudes.T, strict=True):
                low, high = (format_number(end, 3) for end in (values.min(), values.max()))
                text = f"{_format_harmonic(period, harmonic)}: amplitude from {low} to {high}"
                lines.append(("" if lines else "cycle", text))
        return lines + super().build_summary()


def _format_harmonic(period: Period, harmonic: int) -> str:
    return f"period {period.label}" + f", harmonic {harmonic}" * (period.harmonic_count > 1)


class TrendReport(Page):
    """The terms of a fit's polynomial part, as its `coef` has them."""

    def __init__(self, solution: Solution, metadata: Metadata, batch: Batch) -> None:
        self.solution, self.metadata = solution, metadata
        self.symbols = Symbols(solution, metadata)
        self.batch_page = GramBatchReport(solution, metadata, batch) if batch.shape else None
        self.label_column_count = self.batch_page.label_column_count if self.batch_page else 1

    def format_title(self) -> str:
        return (
            f"trend of {(self.batch_page or Report(self.solution, self.metadata)).format_title()}"
        )

    def list_formulas(self) -> list[str]:
        return self.symbols.list_definitions()

    def build_summary(self) -> Summary:
        return describe_scales(self.solution.model, self.metadata, "the terms")

    def build_rows(self) -> Rows:
        if self.batch_page:
            return self.batch_page.build_rows()
        terms, factors = self.solution.fitted_terms, self.symbols.format_fit_factors()
        columns, monomials = list(terms.active_columns), terms.monomials
        names = [format_monomial(monomials[k], factors) for k in columns]
        coef, stderr = self.solution.coef[0, columns], self.solution.stderr[0, columns]
        return build_term_rows(self.solution, names, coef, stderr)
