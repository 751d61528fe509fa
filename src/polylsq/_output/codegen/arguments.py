"""The encoding and type of the arguments of exported code, and the comments that document them."""

import datetime as dt
import math
import re
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Metadata
from polylsq._core.errors import DataError
from polylsq._core.model_terms import Order, Variable
from polylsq._core.transforms import format_formula, restore_range
from polylsq._core.x_axis import DAY, EPOCH_TICKS, SECOND, UNIX_EPOCH, XAxis
from polylsq._output.codegen.listing import Step
from polylsq._output.codegen.transforms import has_pole
from polylsq._output.formatting import (
    format_exactly,
    format_number,
    format_upper_bound,
    truncate_text,
)
from polylsq._regression.polynomial.horner import (
    FLOAT32,
    FLOAT64,
    INTEGER,
    LIBRARY_ULPS,
    Argument,
    Arithmetic,
    HornerForm,
)
from polylsq._regression.solving import Solution
lazy from polylsq._regression.gram.equations import GramEquations
lazy from polylsq._regression.piecewise.horner import has_sensitive_knots
lazy from polylsq._regression.terms.covariate import CovariateTerm

_EXCEL_EPOCH = (dt.datetime(1899, 12, 30) - UNIX_EPOCH).days * DAY
# Serial days from March 1900, as Excel treats 1900 as a leap year, to the end of the year 9999.
_EXCEL_DAY_RANGE = (61, 2_958_466)
# At this many half ranges or periods from zero, the offset takes too many of a float's digits.
_MAX_RELATIVE_OFFSET = 100


class TimeEncoding(NamedTuple):
    """Encodes a time as (time - zero) / step. `description` is empty if x is not a time."""

    description: str = ""
    zero: Fraction = Fraction(0)
    step: Fraction = Fraction(1)


class NumericInput(NamedTuple):
    """A variable or a numeric covariate, in the fit's units."""

    axis: XAxis
    variable: Variable
    ends: tuple[Fraction | float, ...]  # the fitted range
    shortest_period: Fraction | float = math.inf  # of any harmonic
    has_sensitive_knots: bool = False  # whether rounding to float32 could select a wrong piece


def get_x_input(solution: Solution, order: Order, axis: XAxis) -> NumericInput:
    model = solution.model
    periods = (Fraction(period.length) / period.harmonic_count for period in model.periods)
    variable = model.list_variables()[0]._replace(origin=solution.origin)
    is_sensitive = bool(model.pieces) and has_sensitive_knots(solution, order)
    ends = solution.get_exact_x_range(0)
    return NumericInput(axis, variable, ends, min(periods, default=math.inf), is_sensitive)


def list_numeric_inputs(
    solution: Solution, order: Order, metadata: Metadata
) -> dict[int, NumericInput]:
    """The inputs by the index of their argument: 0 for x, and then that of each predictor."""
    inputs = {0: get_x_input(solution, order, metadata.x_axis)}
    if not metadata.predictors:
        return inputs
    equations = solution.equations
    assert isinstance(equations, GramEquations)
    for index, variable in enumerate(solution.solver.model.variables, 1):
        ends = tuple(equations.get_exact_range(0, index))
        inputs[index] = NumericInput(metadata.variable_axes[index], variable, ends)
    for term in solution.terms.others:
        if isinstance(term, CovariateTerm):
            ends = tuple(
                equations.get_exact_range(0, equations.basis.input_indices[term.inputs[0]])
            )
            inputs[term.index + 1] = NumericInput(XAxis(), Variable(term.name), ends)
    return inputs


def choose_time_encoding(item: NumericInput, language: str) -> TimeEncoding:
    """The usual encoding of times in `language`, unless the input was already numeric."""
    axis, origin = item.axis, item.variable.origin or 0
    if axis.kind == "number":
        return TimeEncoding()
    if axis.epoch:
        return TimeEncoding(f"as Unix time in {axis.epoch}", step=Fraction(EPOCH_TICKS[axis.epoch]))
    unit, name = Fraction(item.variable.unit), item.variable.unit_name
    if axis.kind == "duration":
        if language == "excel":
            return TimeEncoding("as an Excel time, in days", step=Fraction(DAY))
        return TimeEncoding(f"in units of {name}", step=unit)
    if axis.calendar or language == "latex":
        calendar = f" of the {axis.calendar} calendar" if axis.calendar else ""
        description = f"in units of {name} since {axis.format_position(origin)}{calendar}"
        return TimeEncoding(description, Fraction(origin), unit)
    if language != "excel":
        clock = "" if axis.zone else ", with its clock read as UTC"
        return TimeEncoding(f"as Unix time in s{clock}", step=Fraction(SECOND))
    first, last = ((Fraction(end) - _EXCEL_EPOCH) / DAY for end in item.ends)
    if first < _EXCEL_DAY_RANGE[0] or last >= _EXCEL_DAY_RANGE[1]:
        raise DataError(
            "Excel dates are valid only from March 1900 to the year 9999; "
            "fit against a number, such as the year, or choose another language"
        )
    description = "as an Excel date (1900 system)" + " in UTC" * bool(axis.zone)
    return TimeEncoding(description, Fraction(_EXCEL_EPOCH), Fraction(DAY))


def choose_argument(item: NumericInput, encoding: TimeEncoding, arithmetic: Arithmetic) -> Argument:
    """Choose the type of x: that of `arithmetic`, unless it would lose significant digits."""
    low, high = ((Fraction(end) - encoding.zero) / encoding.step for end in item.ends)
    argument = Argument(arithmetic, arithmetic.roundoff, encoding.zero, encoding.step, low, high)
    if arithmetic not in (FLOAT32, FLOAT64):
        return argument
    axis, length = item.axis, min((high - low) / 2, item.shortest_period / encoding.step)
    magnitude = max(abs(low), abs(high))
    is_offset = magnitude >= _MAX_RELATIVE_OFFSET * length
    is_numeric_input = axis.kind == "number" or bool(axis.epoch)
    if is_numeric_input and is_offset and 2**53 < magnitude < 2**63:
        return argument._replace(arithmetic=INTEGER, rounding=0.0)
    needs_float64 = is_offset or item.has_sensitive_knots
    if arithmetic is FLOAT32 and not needs_float64 and 1e-30 < magnitude < 1e30:
        return argument
    is_exact = is_numeric_input and magnitude <= 2**53
    return argument._replace(arithmetic=FLOAT64, rounding=0.0 if is_exact else FLOAT64.roundoff)


class Accuracy(NamedTuple):
    """The error of an approximation, relative to its function or table."""

    error: float  # before any rounding in exported code
    is_tabulated: bool  # whether the target is a table of values, not a function
    limit: float | None = None  # the max_error that was requested
    dtype: str | None = None


def describe_curve(solution: Solution, order: Order, metadata: Metadata) -> list[str]:
    model, whole_model = solution.model, solution.solver.model
    curve = f"polynomial of degree {model.degrees or solution.get_degree()}"
    is_minimax = whole_model.pieces and math.isinf(solution.dof[0])  # see `discard_noise`
    curve = curve if is_minimax else f"least-squares {curve}"
    if model.pieces and solution.knot_counts[0]:
        curve += f" in {solution.knot_counts[0] + 1:,} pieces"
    others = ["seasonal terms"] * bool(whole_model.periods)
    others += ["covariates"] * bool(whole_model.covariates)
    is_trend = bool(others) and not (model.periods or model.covariates)
    curve += f" with {' and '.join(others)}" if others and not is_trend else ""
    curve += f" for {_quote_name(metadata.y_name)}" * (metadata.y_name != "y")
    notes = [f"It is the trend alone, without the fit's {' and '.join(others)}."] * is_trend
    if is_trend and whole_model.covariates:
        notes.append("Each numeric covariate is 0, and each category is at its reference level.")
    if model.has_transforms:
        x, y = format_formula(model.x_transform, "x"), format_formula(model.y_transform, "y")
        notes.append(f"The polynomial gives {y} from {x}; this code applies the transforms.")
    if not order:
        return [f"The {curve}.", *notes]
    units = []
    counts = order if isinstance(order, tuple) else (order,)
    for (name, _, unit, unit_name), count in zip(
        model.list_variables(metadata.x_name), counts, strict=True
    ):
        label = _quote_name(name) if metadata.predictors else "x"
        if count and unit_name:
            units.append(unit_name + f" of {label}" * bool(model.variables))
        elif count and unit != 1:
            units.append(f"{format_number(float(unit), 17)} of {label}")
    unit_text = f", per {' and '.join(units)}," if units else ""
    return [f"Derivative {order}{unit_text} of the {curve}.", *notes]


def describe_category(symbol: str, column_name: str, language: str) -> str:
    details = {
        "c": "as one of the constants above; any other value gives NaN",
        "python": "a string or an array of strings; a level that is not listed below gives NaN",
        "excel": "as text; a level that is not in this formula gives #DIV/0!",
        "latex": "one of the levels below",
    }[language]
    return f"{symbol} is {_quote_name(column_name)}, {details}."


def describe_argument(
    x: str, column_name: str | None, encoding: TimeEncoding, argument: Argument, language: str
) -> list[str]:
    name = (
        "the time" * bool(encoding.description) if column_name is None else _quote_name(column_name)
    )
    details = [detail for detail in (name, encoding.description) if detail]
    if language == "python" and argument.arithmetic is not FLOAT32:
        is_integer = argument.arithmetic is INTEGER
        details.append(
            "an int or an array of int64" if is_integer else "a float or an array of float64"
        )
    return [f"{x} is {', '.join(details)}."] if details else []


def format_range(
    symbol: str, argument: Argument, transform: str | None, item: NumericInput | None = None,
    encoding: TimeEncoding | None = None,
) -> tuple[tuple[str, ...], str]:  # fmt: skip
    """The ends of the range in the caller's units, unless a pole splits it, and an inequality."""
    ends = [format_exactly(argument.low), format_exactly(argument.high)]
    limits = np.array([argument.low, argument.high], float)
    if has_pole(transform, limits):
        return (), f"{ends[0]} <= {format_formula(transform, symbol)} <= {ends[1]}"
    if transform:
        ends = list(map(format_exactly, restore_range(transform, *limits)))
    text = f"{ends[0]} <= {symbol} <= {ends[1]}"
    if item and encoding and encoding.description:
        text += " ({} to {})".format(*map(item.axis.format_position, item.ends))
    return tuple(ends), text


def describe_jumps(form: HornerForm, x: str) -> list[str]:
    if not (form.pieces and form.pieces.has_jumps):
        return []
    comments = ["The curve jumps at its knots, where it has the value of the piece on the right."]
    if distance := form.pieces.knot_error:
        comments.append(f"Within {format_upper_bound(distance)} of a knot, {x} may count as at it.")
    return comments


def describe_conditions(
    form: HornerForm, arithmetic: Arithmetic, language: str, steps: tuple[Step, ...]
) -> str:
    """The assumptions of the bound on the rounding error."""
    conditions = {
        "c": f"in {arithmetic.name}, with or without FMA",
        "python": f"in {arithmetic.name}",
        "excel": "in Excel's arithmetic",
        "latex": "in exact arithmetic",
    }[language]
    functions = ["sin"] * bool(form.seasons)
    functions += sorted(set(re.findall(r"log\d*|exp|pow", " ".join(s.code for s in steps))))
    if functions and language != "latex":
        verb = "are" if len(functions) > 1 else "is"
        conditions += f", if {' and '.join(functions)} {verb} within {LIBRARY_ULPS} ulps"
    return conditions


def describe_approximation_error(accuracy: Accuracy, error: float, rounding: str) -> list[str]:
    total_error = format_upper_bound(accuracy.error + error, accuracy.limit)
    target = (
        "the table, at its rows" if accuracy.is_tabulated else "the function, as found by search"
    )
    return [f"Maximum error: {total_error} from {target}.", f"Rounding is included: {rounding}."]


def _quote_name(name: str) -> str:
    return f"'{truncate_text(name, 80)}'"
