"""The fitted curve as an equation whose printed digits reproduce it.

Three bases are tried in turn, until one has no harmful cancellation: the powers of the fit's own
`coef`, powers about a round number near the centre of the data, and Chebyshev polynomials.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from polylsq._core.dataset import Batch, Floats, Metadata
from polylsq._core.model import Order
from polylsq._core.transforms import format_formula, restore_range
from polylsq._core.x_axis import XAxis
from polylsq._output.formatting import format_exactly, format_number, format_to_tolerance
from polylsq._output.report import messages
from polylsq._regression.inference import ErrorBasis
from polylsq._regression.solving import Solution

EPSILON = 2.0**-52
_SMALLEST_NORMAL = 2.0**-1022


class Equation(NamedTuple):
    """The printed curve, and the basis that it is printed in."""

    text: str
    names: list[str]  # of the terms, by ascending degree
    coef: Floats
    tolerances: Floats  # the rounding error allowed in each printed coefficient
    convert: Callable[[Floats], Floats] | None  # from a Chebyshev series; None for the fit's `coef`
    origin_and_unit: tuple[Fraction | float, Fraction | float] | None  # None for Chebyshev


def get_symbols(metadata: Metadata) -> tuple[str, str]:
    """The names of x and y in formulas: the column names, if they are distinct identifiers."""
    x, default_x = (metadata.x_name, "x") if metadata.x_axis.kind == "number" else ("t", "t")
    y = metadata.y_name
    return (x, y) if x.isidentifier() and y.isidentifier() and x != y else (default_x, "y")


def format_factor(transform: str | None, symbol: str) -> str:
    """The transform of `symbol`, in a form that can be multiplied or raised to a power."""
    formula = format_formula(transform, symbol)
    return f"({formula})" if transform == "reciprocal" else formula


def get_model_symbols(solution: Solution, metadata: Metadata) -> tuple[str, str]:
    """As `get_symbols`, within the model's transforms."""
    (x, y), model = get_symbols(metadata), solution.model
    return format_factor(model.x_transform, x), format_formula(model.y_transform, y)


def format_fit_variable(solution: Solution, metadata: Metadata) -> str:
    """The expression whose powers the fit's `coef` multiplies."""
    if metadata.x_axis.kind != "number":
        return "t"
    return format_variable(
        get_model_symbols(solution, metadata)[0], solution.origin, solution.model.unit
    )


def define_time_variable(solution: Solution, metadata: Metadata) -> list[str]:
    """The line that defines t, or no line if x is not a time."""
    axis, unit = metadata.x_axis, solution.model.unit_name
    if axis.kind == "number":
        return []
    return [f"where {define_time_symbol('t', axis, solution.origin, unit)}"]


def define_time_symbol(symbol: str, axis: XAxis, origin: Fraction | float, unit: str) -> str:
    if axis.kind == "duration" and not axis.is_clock and not origin:
        return f"{symbol} is the duration, with unit {unit}"
    calendar = f" ({axis.calendar} calendar)" if axis.calendar else ""
    return f"{symbol} is the time since {axis.format_position(origin)}{calendar}, with unit {unit}"


@np.errstate(all="ignore")
def build_equation(solution: Solution, metadata: Metadata, max_error: float = math.inf) -> Equation:
    """`max_error` is an additional limit on the rounding error of the printed equation."""
    model, terms, curves = solution.model, solution.fitted_terms, solution.curves
    term_count, scale, centre = terms.column_count, curves.scale[0], curves.get_exact_centre()
    x_name, y_name = get_model_symbols(solution, metadata)
    chebyshev_coef = curves.get_scaled_coefficients(term_count)
    tolerance = compute_tolerance(solution, chebyshev_coef, max_error) / term_count

    def build_chebyshev_equation(*factors: Fraction | float) -> Equation:
        names = ["1", *(f"T{k}(u)" for k in range(1, term_count))]
        tolerances = np.full(term_count, tolerance)
        u = format_variable(x_name, centre, 1)
        u += "".join(f"*{format_number(float(factor), 17)}" for factor in factors)
        text = f"{y_name} = {format_sum(chebyshev_coef, tolerances, names)}, where u = {u}"
        text += " and Tk is the Chebyshev polynomial of degree k"
        return Equation(text, names, chebyshev_coef, tolerances, np.asarray, None)

    fit_basis = (solution.origin, model.unit)
    if metadata.x_axis.kind != "number":  # the variable is t = (x - origin)/unit
        centre = (centre - Fraction(solution.origin)) / Fraction(model.unit)
        if not _SMALLEST_NORMAL < float(scale) * float(model.unit) < 1 / _SMALLEST_NORMAL:
            return build_chebyshev_equation(model.unit, scale)
        scale, fit_basis = scale * float(model.unit), (0, 1)
    round_origin, exponent = round_centre(centre, 1 / scale), -math.log10(scale)
    round_unit = 10.0 ** round(exponent) if abs(exponent) * term_count > 100 else 1
    shift = float(round_origin - centre) * scale
    to_centred = partial(convert_to_powers, shift, scale * round_unit)
    for convert, origin, unit in ((None, *fit_basis), (to_centred, round_origin, round_unit)):
        coef = convert(chebyshev_coef) if convert else solution.coef[0, :term_count]
        max_distance = abs(float(centre - Fraction(origin))) + 1 / scale
        max_basis_values = terms.univariate.with_domain(origin, unit).evaluate(max_distance)
        is_in_range = np.all(np.abs(np.log10(max_basis_values)) < 300) and np.all(np.isfinite(coef))
        if is_in_range and EPSILON * np.abs(coef) @ max_basis_values <= tolerance:
            names = terms.format_columns(format_variable(x_name, origin, unit))
            text = f"{y_name} = {format_sum(coef, tolerance / max_basis_values, names)}"
            return Equation(
                text, names, coef, tolerance / max_basis_values, convert, (origin, unit)
            )
    return build_chebyshev_equation(scale)


@np.errstate(all="ignore")
def compute_terms(solution: Solution, equation: Equation) -> tuple[Floats, Floats]:
    """The coefficient and standard error of each term of `equation`."""
    term_count, convert = len(equation.names), equation.convert
    if convert is None:
        return equation.coef, solution.stderr[0, :term_count]
    stderr = ErrorBasis.from_solution(solution, 0).compute_functional_stderr(
        lambda term: convert(term.get_scaled_coefficients(term_count)),
        lambda per_series: per_series,
    )
    # `through` or `powers` can fix a term, whose standard error is then only rounding error.
    relative_stderr = stderr / equation.tolerances
    stderr[relative_stderr < 4 * term_count * EPSILON * relative_stderr.max()] = 0
    printed = [
        float(format_to_tolerance(value, tolerance)) if abs(value) > tolerance / 2 else 0.0
        for value, tolerance in zip(equation.coef, equation.tolerances, strict=True)
    ]
    return np.where(stderr > 0, equation.coef, printed), stderr


def convert_to_powers(shift: float, step: float, chebyshev_coef: Floats) -> Floats:
    """The coefficients in powers of v, where the Chebyshev variable is `shift + step * v`."""
    coef = np.asarray(Chebyshev(chebyshev_coef)(Polynomial([shift, 1])).coef, float)
    return np.pad(coef * step ** np.arange(len(coef)), (0, len(chebyshev_coef) - len(coef)))


def compute_tolerance(solution: Solution, chebyshev_coef: Floats, max_error: float) -> float:
    """The rounding error allowed: far below the curve's range and stderr, if float64 permits."""
    equations = solution.equations
    exponent = -int(equations.weight_exponent[0]) // 2
    min_curve_stderr = np.ldexp(solution.unit_sigma[0], exponent) / equations.weight_bound[0] ** 0.5
    tolerance = min(1e-9 * (np.abs(chebyshev_coef[1:]).sum() or abs(chebyshev_coef[0])), max_error)
    if min_curve_stderr > 0:
        tolerance = min(tolerance, 1e-3 * min_curve_stderr)
    return float(max(tolerance, 4 * len(chebyshev_coef) * EPSILON * np.abs(chebyshev_coef).sum()))


def round_centre(centre: Fraction, half_range: Fraction | float) -> Fraction:
    step = Fraction(10) ** math.floor(math.log10(half_range / 2))
    rounded = round(centre / step) * step
    # The printed value is parsed as a float, unless it is an integer.
    is_int64 = rounded.denominator == 1 and abs(rounded) < 2**63
    return rounded if is_int64 else Fraction(float(rounded))


def format_variable(name: str, origin: Fraction | float, unit: Fraction | float) -> str:
    """(name - origin)/unit, omitting an `origin` of 0 and a `unit` of 1."""
    if origin:
        name = f"({name} {'-' if origin > 0 else '+'} {format_exactly(max(origin, -origin))})"
    return name if unit == 1 else f"({name}/{format_exactly(unit)})"


def format_sum(coef: Floats, tolerances: Floats, names: list[str]) -> str:
    text = ""
    for value, tolerance, name in zip(coef, tolerances, names, strict=True):
        if abs(value) > tolerance / 2:
            term = format_to_tolerance(abs(value), tolerance) + ("" if name == "1" else f"*{name}")
            text += f" {'-' if value < 0 else '+'} {term}" if text else "-" * int(value < 0) + term
    return text or "0"


def build_numpy_chebyshev(solution: Solution, order: int, axis: XAxis) -> Chebyshev:
    """Derivative `order` of the curve. The ends of its domain are rounded to floats."""
    curve = solution.curves.differentiate(order, solution.model.unit)
    term_count = max(solution.get_degree() - order, 0) + 1
    centre, half_range = curve.get_exact_centre(), 1 / Fraction(curve.scale[0])
    if axis.kind != "number":
        unit = Fraction(solution.model.unit)
        centre, half_range = (centre - Fraction(solution.origin)) / unit, half_range / unit
    domain = [float(centre - half_range), float(centre + half_range)]
    return Chebyshev(curve.get_scaled_coefficients(term_count), domain)


def format_curve_repr(solution: Solution, order: Order, metadata: Metadata, batch: Batch) -> str:
    name = f"derivative {order} of " * bool(order) + messages.format_variables(metadata)
    name += messages.describe_pieces(solution)
    if batch.shape:
        return f"<Curve: {name}, {solution.series_count:,} series>"
    if solution.model.variables:
        return f"<Curve: {name}>"
    ends = restore_range(solution.model.x_transform, *solution.get_exact_x_range(0))
    low, high = map(metadata.x_axis.format_position, ends)
    return f"<Curve: {name}, from {low} to {high}>"
