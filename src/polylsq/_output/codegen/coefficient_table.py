"""A LaTeX table of a fit's `coef` and `stderr`, which needs no package."""

import math
from fractions import Fraction

from polylsq._output.codegen.formulas import escape_latex, list_latex_conditions, typeset_exponents
from polylsq._output.codegen.listing import Listing
from polylsq._output.formatting import format_exactly, format_value_and_error
from polylsq._output.report.equation import format_variable
from polylsq._regression.polynomial.horner import Argument
from polylsq._regression.solving import Solution
from polylsq._regression.terms.base import Input, InputKind
from polylsq._regression.terms.covariate import CategoricalTerm, CovariateTerm
from polylsq._regression.terms.fourier import FourierTerm
lazy from polylsq._output.report.inputs import find_unused_levels


def write_coefficient_table(
    solution: Solution, listing: Listing, arguments: dict[int, Argument]
) -> str:
    """A row for each term of each piece, and then the terms that the pieces share."""
    terms, pieces = solution.fitted_terms.piece, listing.form.pieces
    symbols = [parameter.symbol for parameter in listing.parameters]
    symbols[0] = "t" if listing.input_steps else symbols[0]
    factors = _format_factors(solution, symbols, arguments)
    unused = find_unused_levels(solution) if solution.model.covariates else set()
    coef, stderr = (a[0, solution.fitted_columns] for a in (solution.coef, solution.stderr))
    labels = [f"${c}$" for c in list_latex_conditions(pieces, symbols[0])] if pieces else [""]
    split = terms.polynomial.column_count
    groups = [(label, k * terms.column_count, range(split)) for k, label in enumerate(labels)]
    groups.append(("all", 0, range(split, terms.column_count)))
    lines = ["Piece & " * bool(pieces) + r"Term & Coefficient & Standard error \\ \hline"]
    for label, start, columns in groups:
        for k in columns:
            powers = dict(terms.monomials[k])
            if k not in terms.active_columns or powers.keys() & unused:
                continue
            name = r"\,".join(
                text + f"^{{{powers[item]}}}" * (powers[item] > 1)
                for item, text in factors.items()
                if item in powers
            )
            numbers = format_value_and_error(coef[start + k], stderr[start + k])
            cells = [name or "1", *map(typeset_exponents, numbers)]
            cells[2] = cells[2] if math.isfinite(stderr[start + k]) else r"\mbox{unknown}"
            row = [typeset_exponents(label)] * bool(pieces) + [f"${cell}$" for cell in cells]
            lines.append(" & ".join(row) + r" \\")
            label = ""
    header = rf"\begin{{tabular}}{{{'l' * bool(pieces)}lrr}} \hline"
    return "\n".join([header, *lines, r"\hline \end{tabular}"])


def _format_factors(
    solution: Solution, symbols: list[str], arguments: dict[int, Argument]
) -> dict[Input, str]:
    """Each input of the terms, as a formula in the symbols of the equation."""

    def format_scaled(index: int, origin: Fraction | float, unit: Fraction | float) -> str:
        zero, step = arguments[index].zero, arguments[index].step
        shifted = (Fraction(origin) - zero) / step
        return typeset_exponents(format_variable(symbols[index], shifted, Fraction(unit) / step))

    polynomial = solution.terms.polynomial
    pairs = enumerate(zip(polynomial.inputs, polynomial.domains, strict=True))
    factors = {item: format_scaled(index, *domain) for index, (item, domain) in pairs}
    for term in solution.terms.others:
        if isinstance(term, CovariateTerm):
            factors[term.inputs[0]] = symbols[term.index + 1]
        elif isinstance(term, CategoricalTerm):
            for level in term.levels:
                text = rf"[{symbols[term.index + 1]} = \mbox{{{escape_latex(level)}}}]"
                factors[term.get_indicator(level)] = text
        elif isinstance(term, FourierTerm):
            x, step = format_scaled(0, 0, arguments[0].step), arguments[0].step
            period = typeset_exponents(format_exactly(Fraction(term.period.length) / step))
            for harmonic in term.harmonics:
                for function in ("sin", "cos"):
                    item = Input(InputKind.SINUSOID, (function, harmonic, term.period.length))
                    factors[item] = rf"\{function}({2 * harmonic}\pi {x} / ({period}))"
    return factors
