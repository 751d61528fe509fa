"""The input of each language's writer, and the expressions that the languages share.

Comments contain user text. It is already escaped, and is never at the end of a line, where a
backslash would continue a C comment.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from polylsq._output.codegen.identifiers import Namespace
from polylsq._regression.polynomial.horner import (
    FLOAT64,
    AffineMap,
    Arithmetic,
    HornerForm,
    Polynomial,
)

BOOLEAN_LEVELS = ("False", "True")


class Parameter(NamedTuple):
    """An input of the exported function. A categorical one has only the first two fields."""

    symbol: str  # an identifier, a cell or a LaTeX symbol
    column_name: str
    arithmetic: Arithmetic = FLOAT64
    time_description: str = ""  # the encoding, if it is a time
    valid_range: tuple[str, ...] = ()


class Step(NamedTuple):
    """A formula in v."""

    code: str  # with C's functions for a double, and a point or an exponent in each literal
    latex: str

    def format_code(
        self, operand: str, format_function: Callable[[str], str], template: str = "{}"
    ) -> str:
        def replace_token(match: re.Match[str]) -> str:
            if match[0] == "v":
                return operand
            return format_function(match[0]) if match[0][0].isalpha() else template.format(match[0])

        return re.sub(r"[a-z]\w*|[\d.]+(e[-+]?\d+)?", replace_token, self.code)


class Bisection(NamedTuple):
    """The result is the x between two literals at which the form equals the input."""

    low: str
    high: str
    step_count: int
    is_increasing: bool


class Listing(NamedTuple):
    form: HornerForm
    name: str
    comments: list[str]
    arithmetic: Arithmetic
    parameters: list[Parameter]
    namespace: Namespace  # for local variables
    input_steps: tuple[Step, ...] = ()  # applied to the first input
    output_steps: tuple[Step, ...] = ()  # applied to the result
    reading_limits: tuple[str, ...] = ()  # of an inverse, which has no value outside them
    bisection: Bisection | None = None


def apply_template(template: str, term: str) -> str:
    """Give a literal its type. An entry of a table already has one."""
    return term if term.endswith("]") else template.format(term)


def format_variable(
    mapping: AffineMap, x: str, centre_template: str = "{}", scale_template: str = "{}"
) -> str:
    """(x - centre) * scale, with each literal formatted by its template."""
    centre, scale = mapping
    if centre:
        x += format_addend(centre[1:] if centre[0] == "-" else f"-{centre}", centre_template)
    if scale:
        return f"{f'({x})' if centre else x} * {apply_template(scale_template, scale)}"
    return x


def format_addend(term: str | None, template: str = "{}") -> str:
    """Add a literal or a product, or subtract it if it starts with a minus sign."""
    if term is None:
        return ""
    return f" {'-' if term[0] == '-' else '+'} {apply_template(template, term.removeprefix('-'))}"


def format_polynomial(polynomial: Polynomial, symbols: dict[int, str], template: str = "{}") -> str:
    """Horner's form as one expression. `symbols` has the u of each argument."""

    def format_nested(nested: Polynomial) -> str:
        text = format_polynomial(nested, symbols, template)
        return text if nested.coef[-1] is None else f"({text})"

    first, *rest = polynomial.coef
    head = format_nested(first) if isinstance(first, Polynomial) else template.format(first)
    steps = (
        f" * {symbols[polynomial.argument_index]}"
        + (
            format_addend(format_nested(a))
            if isinstance(a, Polynomial)
            else format_addend(a, template)
        )
        for a in rest
    )
    return "(" * (len(rest) - 1) + head + ")".join(steps)


def format_phase(harmonic: int, angle: str, phase: str | None, template: str = "{}") -> str:
    """The argument of a harmonic's sine. `angle` is a symbol or a product."""
    multiplier = f" * {template.format(f'{harmonic}.0')}" * (harmonic > 1)
    return angle + multiplier + format_addend(phase, template)
