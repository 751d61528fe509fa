"""Report text for the inputs of a model with several terms: symbols, ranges and levels."""

from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Metadata, Predictor
from polylsq._core.messages import format_count
from polylsq._core.transforms import format_formula
from polylsq._core.x_axis import DAY, XAxis
from polylsq._output.formatting import Summary, escape_unprintable, format_number, truncate_text
from polylsq._output.report import messages
from polylsq._output.report.equation import define_time_symbol, format_factor, format_variable
from polylsq._regression.gram.equations import GramEquations
from polylsq._regression.solving import Solution
from polylsq._regression.terms.base import Input, InputKind, Monomial
from polylsq._regression.terms.covariate import CategoricalTerm, CovariateTerm
from polylsq._regression.terms.fourier import FourierTerm

_FUNCTION_NAMES = ("pi", "sin", "cos")
_CALENDAR_UNITS = ("month", "year", "decade", "century")  # their length is a convention


def get_gram_equations(solution: Solution) -> GramEquations:
    assert isinstance(solution.equations, GramEquations)
    return solution.equations


def map_numeric_inputs(solution: Solution, metadata: Metadata) -> dict[Input, Predictor]:
    """The variables, and then the numeric covariates."""
    x = Predictor(metadata.x_name, "variable", metadata.x_axis)
    inputs = list(solution.terms.polynomial.inputs)
    inputs += [term.inputs[0] for term in solution.terms if isinstance(term, CovariateTerm)]
    predictors = [x, *(p for p in metadata.predictors if p.role != "categorical")]
    return dict(zip(inputs, predictors, strict=True))


def find_unused_levels(solution: Solution) -> set[Input]:
    """The reference level of each category, and the levels that a single series lacks."""
    equations = get_gram_equations(solution)
    inputs, is_present = equations.basis.inputs, equations.mark_present_levels()[0]
    present = {item for item, flag in zip(inputs, is_present, strict=True) if flag}
    unused = set(inputs) - present
    for term in solution.terms.others:
        levels = [item for item in term.inputs if item.kind == InputKind.INDICATOR]
        unused.update([item for item in levels if item in present][:1])
    return unused


class Symbols:
    """The names in a model's formulas, which are those of the columns if they are identifiers."""

    def __init__(self, solution: Solution, metadata: Metadata) -> None:
        self.solution, self.metadata = solution, metadata
        self.predictors = map_numeric_inputs(solution, metadata)
        self._reserved = set(_FUNCTION_NAMES if solution.model.periods else ())
        self._column_names = {metadata.y_name, metadata.x_name}
        self._column_names |= {predictor.name for predictor in metadata.predictors}
        self._definitions: list[str] = []
        self._symbols: dict[Input, str] = {}
        variables = solution.solver.model.list_variables()
        model = solution.model
        max_degree = solution.degree.max(initial=0) if model.has_auto_degree else model.degree
        time_count = sum(p.axis.kind != "number" for p in self.predictors.values())
        for index, (item, (name, _, axis, _)) in enumerate(self.predictors.items()):
            if axis.kind == "number":
                symbol = self._choose_symbol(name, f"x{index + 1}")
                definition = f"{symbol} is {name!r}" * (symbol != name)
            else:
                default = "t" if time_count == 1 else f"t{index + 1}"
                symbol = self._choose_symbol(name if name == default else "", default)
                _, origin, _, unit = variables[index]
                definition = define_time_symbol(symbol, axis, origin or 0, unit)
                definition += f" (from {name!r})" * (len(variables) > 1 and symbol != name)
                definition *= bool(max_degree)  # the sinusoids have their own symbol
            if not index:
                self.phase = symbol  # x itself: the variable of the sinusoids and of the knots
                symbol = format_factor(model.x_transform, symbol)
            self._symbols[item] = symbol
            self._definitions += [escape_unprintable(definition)] * bool(definition)
        self.y = format_formula(model.y_transform, self._choose_symbol(metadata.y_name, "y"))
        if metadata.x_axis.kind != "number":
            self.phase = self._choose_symbol(metadata.x_name, "time")

    def _choose_symbol(self, name: str, default: str) -> str:
        if not name.isidentifier() or name in self._reserved:
            return self._create_symbol(default)
        self._reserved.add(name)
        return name

    def _create_symbol(self, symbol: str) -> str:
        while symbol in self._reserved or symbol in self._column_names:
            symbol += "_"
        self._reserved.add(symbol)
        return symbol

    def get_symbol(self, item: Input) -> str:
        return self._symbols[item]

    def get_fit_domains(self) -> dict[Input, tuple[Fraction | float, Fraction | float]]:
        """The origin and unit that `coef` has for each symbol. A time's symbol includes them."""
        domains = dict(zip(self.solution.terms.inputs, self.solution.terms.domains, strict=True))
        return {
            item: domains[item] if predictor.axis.kind == "number" else (0, 1)
            for item, predictor in self.predictors.items()
        }

    def format_factors(
        self,
        domains: dict[Input, tuple[Fraction | float, Fraction | float]],
        reduces_phase: bool = False,
    ) -> dict[Input, str]:
        """Each input as a formula. `reduces_phase` takes x modulo the period, which is exact."""
        factors = {item: format_variable(self._symbols[item], *domains[item]) for item in domains}
        for term in self.solution.terms.others:
            if isinstance(term, FourierTerm):
                x = f"({self.phase} % {term.period.label})" if reduces_phase else self.phase
                factors |= zip(term.inputs, term.format_columns(x), strict=True)
            elif isinstance(term, CategoricalTerm):
                names = map(escape_unprintable, term.format_columns())
                factors |= zip(term.inputs[1:], names, strict=True)
        return factors

    def format_fit_factors(self) -> dict[Input, str]:
        return self.format_factors(self.get_fit_domains())

    def list_definitions(self) -> list[str]:
        definitions, axis = list(self._definitions), self.metadata.x_axis
        if (periods := self.solution.model.periods) and axis.kind != "number":
            text = f"{self.phase} in the sinusoids is {_describe_phase_origin(axis)}"
            for length, _, label in periods:
                if label in _CALENDAR_UNITS:
                    text += f"; a {label} is {format_number(float(length / DAY), 12)} days"
            definitions.append(text)
        return [f"{'  and' if k else 'where'} {text}" for k, text in enumerate(definitions)]


def _describe_phase_origin(axis: XAxis) -> str:
    if axis.kind == "duration" and not axis.is_clock:
        return "the duration"
    return f"the time since {axis.format_position(0)}"


def format_monomial(monomial: Monomial, factors: dict[Input, str]) -> str:
    powers = dict(monomial)
    parts = (
        text if powers[item] == 1 else f"{text}^{powers[item]}"
        for item, text in factors.items()
        if item in powers
    )
    return "*".join(parts) or "1"


def describe_ranges(solution: Solution, metadata: Metadata) -> Summary:
    """A line for each variable and numeric covariate, with its range over the fitted series."""
    if not solution.is_fitted.any():
        return []
    equations, lines = get_gram_equations(solution).subset(solution.is_fitted), Summary()
    for item, predictor in map_numeric_inputs(solution, metadata).items():
        index = equations.basis.input_indices[item]
        highs = equations.ranges[:, index, 1]
        high = equations.get_exact_range(int(np.lexsort(highs.T[::-1])[-1]), index)[1]
        low = equations.find_lowest_input(index)
        transform = None if lines else solution.model.x_transform
        text = messages.format_range(predictor.name, predictor.axis, low, high, transform)
        lines.append(("" if lines else "range", text))
    return lines


def describe_levels(solution: Solution) -> Summary:
    """A line for each categorical covariate, which names its reference level."""
    equations, lines = get_gram_equations(solution), Summary()
    is_present = equations.mark_present_levels()[solution.is_fitted]
    for term in solution.terms:
        if not (isinstance(term, CategoricalTerm) and len(is_present)):
            continue
        levels = is_present[:, [equations.basis.input_indices[item] for item in term.inputs]]
        references = levels.argmax(axis=1)
        reference = truncate_text(term.levels[references.min()])
        text = f"{escape_unprintable(term.name)} has "
        text += f"{format_count(int(levels.any(axis=0).sum()), 'level')}; "
        text += f"the reference is {reference}"
        if other_count := int((references > references.min()).sum()):
            text += f", or in {other_count:,} series without it, the first level present"
        lines.append(("" if lines else "levels", text))
    return lines
