"""Export a curve as code or a formula, with its valid range and a bound on its rounding error."""

import decimal
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Metadata
from polylsq._core.errors import DataError
from polylsq._core.model_terms import Order
from polylsq._core.transforms import format_formula, restore_values
from polylsq._core.x_axis import XAxis
from polylsq._output.codegen import arguments, transforms
from polylsq._output.codegen.arguments import (
    Accuracy,
    NumericInput,
    choose_argument,
    choose_time_encoding,
    describe_conditions,
)
from polylsq._output.codegen.c_writer import write_c
from polylsq._output.codegen.formulas import write_excel, write_latex
from polylsq._output.codegen.identifiers import Namespace
from polylsq._output.codegen.listing import Listing, Parameter, Step
from polylsq._output.codegen.options import DTYPES, ExportOptions
from polylsq._output.codegen.python_writer import write_python
from polylsq._output.codegen.residuals import describe_inverse_residuals, describe_residuals
from polylsq._output.formatting import format_exactly, format_upper_bound
from polylsq._regression.polynomial.horner import (
    FLOAT32,
    Argument,
    Arithmetic,
    HornerForm,
    build_horner_form,
)
from polylsq._regression.solving import Solution
lazy from polylsq._output.codegen.coefficient_table import write_coefficient_table
lazy from polylsq._output.codegen.inverse import Branch, build_inversion
lazy from polylsq._regression.gram.horner import build_model_form
lazy from polylsq._regression.piecewise.horner import build_piecewise_form

_WRITERS: dict[str, Callable[[Listing], str]] = {
    "c": write_c,
    "python": write_python,
    "excel": write_excel,
    "latex": write_latex,
}


def _format_excel_knot(knot: Decimal) -> str:
    """Round the shortest decimal form down, so that a cell that holds the knot is not below it."""
    context = decimal.Context(15, decimal.ROUND_FLOOR)
    return f"{float(context.create_decimal(repr(float(knot)))):.15g}"


# Excel reads 15 digits, and spreadsheets flush a difference below 2**-48 of its terms to zero.
_EXCEL_ARITHMETIC = Arithmetic(
    "Excel", lambda number: f"{float(number):.15g}", float, 2.0**-48, 2.3e-308, 9.9e307,
    _format_excel_knot,
)  # fmt: skip
# Limits on the rounding error, relative to the range of the curve's values.
_TOLERANCE, _COARSE_TOLERANCE, _LATEX_TOLERANCE = 1e-6, 1e-3, 1e-8
_INVERSE_TOLERANCE = 0.05  # of the range of x; it is loose, as the slope may touch zero


def compute_code_error(solution: Solution, axis: XAxis, dtype: str) -> float:
    """A bound on the rounding error of C or Python code that evaluates the curve in `dtype`."""
    arithmetic, x = DTYPES[dtype], arguments.get_x_input(solution, 0, axis)
    argument = choose_argument(x, choose_time_encoding(x, "c"), arithmetic)
    return _build_form(solution, 0, {0: argument}, arithmetic).error


def _build_form(
    solution: Solution, order: Order, chosen: dict[int, Argument], arithmetic: Arithmetic
) -> HornerForm:
    if solution.model.needs_gram and not solution.model.pieces:
        return build_model_form(solution, order, chosen, arithmetic)
    assert isinstance(order, int)
    if solution.model.pieces:
        return build_piecewise_form(solution, order, chosen, arithmetic)
    return build_horner_form(solution, order, chosen[0], arithmetic)


def build_overflow_error(arithmetic: str) -> DataError:
    precision_advice = "use float64, or " * (arithmetic == "float32")
    return DataError(
        f"this curve has numbers too large for {arithmetic}; {precision_advice}change the units"
    )


def export_curve(
    solution: Solution,
    order: Order,
    metadata: Metadata,
    options: ExportOptions,
    accuracy: Accuracy | None,
) -> str:
    """Return the code for derivative `order`. `accuracy` is None except for an approximation."""
    language, model = options.language, solution.model
    if np.any(order) and model.has_transforms:
        raise ValueError(
            f"export cannot write a derivative of a fit with {model.describe_transforms()}; "
            "export the curve itself, or fit the transformed values"
        )
    inputs = arguments.list_numeric_inputs(solution, order, metadata)
    if options.is_inverse:
        assert isinstance(order, int)
        listing = _list_inverse(solution, order, metadata, inputs[0], options, accuracy)
        return _WRITERS[language](listing) + "\n" * (language != "excel")
    names = [metadata.x_name, *(predictor.name for predictor in metadata.predictors)]
    has_other_terms = bool(model.periods or model.covariates)
    uses_names = has_other_terms or bool(model.variables)
    namespace = Namespace(language, [options.name] * uses_names)
    symbols = _choose_symbols(names, options, namespace, uses_names)
    encodings = {index: choose_time_encoding(item, language) for index, item in inputs.items()}
    for arithmetic in _list_arithmetics(options, accuracy):
        chosen = {i: choose_argument(item, encodings[i], arithmetic) for i, item in inputs.items()}
        chosen[0] = transforms.add_input_rounding(model.x_transform, chosen[0])
        form = _build_form(solution, order, chosen, arithmetic)
        if form.error <= min(_LATEX_TOLERANCE * form.value_range, _compute_error_budget(accuracy)):
            break
    _check_error(form, arithmetic, accuracy)
    comments = arguments.describe_curve(solution, order, metadata)
    ranges, parameters = [], []
    for index, (symbol, name) in enumerate(zip(symbols, names, strict=True)):
        if index not in inputs:
            comments.append(arguments.describe_category(symbol, name, language))
            parameters.append(Parameter(symbol, name))
            continue
        item, encoding, argument = inputs[index], encodings[index], chosen[index]
        label = None if names == ["x"] else name
        comments += arguments.describe_argument(symbol, label, encoding, argument, language)
        transform = None if index else model.x_transform
        ends, text = arguments.format_range(symbol, argument, transform, item, encoding)
        ranges.append(f"Valid for {text}.")
        parameters.append(Parameter(symbol, name, argument.arithmetic, encoding.description, ends))
    x_formula = format_formula(model.x_transform, symbols[0])
    comments += ranges + arguments.describe_jumps(form, x_formula)
    error, output_steps = format_upper_bound(form.error), tuple[Step, ...]()
    if model.y_transform:
        branch = None if uses_names else Branch(solution, 0, metadata.x_axis)
        error, output_steps = _transform_result(model.y_transform, form, arithmetic, branch)
    input_steps = transforms.list_apply_steps(model.x_transform)
    conditions = describe_conditions(form, arithmetic, language, input_steps + output_steps)
    rounding = f"{error} from the {'model' if has_other_terms else 'polynomial'}, {conditions}"
    if accuracy:
        comments += arguments.describe_approximation_error(accuracy, form.error, rounding)
    else:
        comments += [
            f"Maximum error: {rounding}.",
            describe_residuals(solution, metadata, inputs, order),
        ]
    listing = Listing(
        form, options.name, comments, arithmetic, parameters, namespace, input_steps, output_steps
    )
    if language == "latex" and math.isfinite(solution.dof[0]) and not np.any(order):
        return write_latex(listing, write_coefficient_table(solution, listing, chosen)) + "\n"
    return _WRITERS[language](listing) + "\n" * (language != "excel")


def _transform_result(
    name: str, form: HornerForm, arithmetic: Arithmetic, branch: Branch | None
) -> tuple[str, tuple[Step, ...]]:
    """The error of the result, and the steps that give it. Only a branch has exact limits."""
    if branch and not transforms.has_pole(name, branch.limits):
        error = transforms.bound_output_error(name, branch.limits, form.error, arithmetic)
        if math.isinf(error):
            raise build_overflow_error(arithmetic.name)
        if 0 < np.abs(restore_values(name, branch.limits)).max() < 1e3 * arithmetic.smallest:
            raise DataError(f"y is too small for {arithmetic.name}; change the units of y")
        is_in_domain = bool(branch.limits[0] > form.error)
        return format_upper_bound(error), transforms.list_invert_steps(name, is_in_domain)
    factor, scale = transforms.bound_scaled_error(name, form.max_magnitude, form.error, arithmetic)
    return f"{format_upper_bound(factor)} times {scale}", transforms.list_invert_steps(name, False)


def _list_inverse(
    solution: Solution, order: int, metadata: Metadata, item: NumericInput, options: ExportOptions,
    accuracy: Accuracy | None,
) -> Listing:  # fmt: skip
    language, model = options.language, solution.model
    branch = Branch(solution, order, metadata.x_axis, options.x_range)
    branch.check_invertible()
    item, limits = item._replace(ends=branch.exact_ends), branch.limits
    encoding, zero, one = choose_time_encoding(item, language), Fraction(0), Fraction(1)
    limits = np.maximum(limits, 0) if model.y_transform == "sqrt" else limits
    readings = np.sort(restore_values(model.y_transform, limits))
    low, high = map(Fraction, limits.tolist())
    for arithmetic in _list_arithmetics(options, accuracy):
        roundoff = arithmetic.roundoff
        x = choose_argument(item, encoding, arithmetic)._replace(arithmetic=arithmetic, rounding=0)
        reading = Argument(arithmetic, roundoff, zero, one, low, high)
        reading = transforms.add_input_rounding(model.y_transform, reading)
        inversion, ends = (
            build_inversion(branch, x, reading, language),
            np.array([x.low, x.high], float),
        )
        if inversion.error <= _LATEX_TOLERANCE * np.ptp(ends):
            break
    error = transforms.bound_output_error(model.x_transform, ends, inversion.error, arithmetic)
    is_in_range = reading.arithmetic is arithmetic and np.abs(ends).max() < arithmetic.largest
    if not (is_in_range and math.isfinite(error + inversion.form.error)):
        raise build_overflow_error(arithmetic.name)
    if inversion.error > _INVERSE_TOLERANCE * np.ptp(ends):
        raise DataError(
            f"in {arithmetic.name}, the inverse has an error of up to {format_upper_bound(error)}, "
            "because the curve is flat somewhere or a range is narrow for its magnitude; "
            f"{'use float64, or ' * (arithmetic is FLOAT32)}give an x_range where it has a slope"
        )
    namespace = Namespace(language, [])
    (symbol,) = (
        options.list_cells(["y"]) if language == "excel" else namespace.create_parameters("y")
    )
    input_steps = transforms.list_apply_steps(model.y_transform)
    output_steps = inversion.steps + transforms.list_invert_steps(model.x_transform)
    conditions = describe_conditions(
        inversion.form, arithmetic, language, input_steps + output_steps
    )
    title, *comments = arguments.describe_curve(solution, order, metadata)
    comments.insert(0, f"The inverse, {inversion.method}, of {title[0].lower()}{title[1:]}")
    label = None if metadata.x_name == "x" else metadata.x_name
    comments += arguments.describe_argument("The result x", label, encoding, x, "")
    valid_range, text = arguments.format_range(symbol, reading, model.y_transform)
    outside = {"excel": "gives #N/A", "latex": "is not covered"}.get(language, "gives NaN")
    comments += [
        f"Valid for {text}. Any other reading {outside}.",
        f"The result is in {arguments.format_range('x', x, model.x_transform, item, encoding)[1]}.",
        f"Maximum error: {format_upper_bound(error)} from the exact inverse, {conditions}.",
    ]
    if accuracy:
        shift = format_upper_bound(branch.bound_shift(accuracy.error) / float(x.step))
        comments.append(f"The approximation's own error adds up to {shift}.")
    elif order:
        comments.append(describe_residuals(solution, metadata, {0: item}, order))
    else:
        comments.append(describe_inverse_residuals(branch, metadata, float(x.step)))
    # The margin keeps a reading at an end of the range valid, however it was rounded.
    magnitudes = np.abs(readings) if model.y_transform else np.abs(readings).max()
    limits = readings + (4 * roundoff + 1e-14) * magnitudes * np.array([-1, 1])
    return Listing(
        inversion.form, options.name, comments, arithmetic,
        [Parameter(symbol, metadata.y_name, arithmetic, "", valid_range)], namespace, input_steps,
        output_steps, tuple(arithmetic.format_literal(Decimal(end)) for end in limits),
        inversion.bisection,
    )  # fmt: skip


def _choose_symbols(
    names: list[str], options: ExportOptions, namespace: Namespace, uses_names: bool
) -> list[str]:
    """What stands for each input in the code."""
    if options.language == "excel":
        return options.list_cells(names)
    if options.language != "latex":
        return namespace.create_parameters(names if uses_names else ["x"])
    return [f"x_{{{index + 1}}}" for index in range(len(names))] if len(names) > 1 else ["x"]


def _list_arithmetics(options: ExportOptions, accuracy: Accuracy | None) -> list[Arithmetic]:
    """The candidates in order. LaTeX uses the fewest digits that are accurate enough."""
    if options.language == "latex":
        return list(map(_build_decimal_arithmetic, (10, 13, 17)))
    if options.language == "excel":
        return [_EXCEL_ARITHMETIC]
    return [DTYPES[options.dtype or (accuracy and accuracy.dtype) or "float64"]]


def _build_decimal_arithmetic(digits: int) -> Arithmetic:
    def format_literal(number: Decimal) -> str:
        rounded = number.normalize(decimal.Context(digits))
        return format(rounded, "f" if -5 < rounded.adjusted() < digits else "e")

    def format_knot(knot: Decimal) -> str:
        return format_exactly(Fraction(knot))

    return Arithmetic(f"{digits} digits", format_literal, str, 0.0, format_knot=format_knot)


def _compute_error_budget(accuracy: Accuracy | None) -> float:
    """The rounding error that is negligible beside an approximation's own error."""
    if accuracy is None:
        return math.inf
    return min(accuracy.error / 100, (accuracy.limit or math.inf) - accuracy.error)


def _check_error(form: HornerForm, arithmetic: Arithmetic, accuracy: Accuracy | None) -> None:
    """Raise if the code exceeds `max_error` or, without one, departs too far from the curve."""
    is_float32, name = arithmetic is FLOAT32, arithmetic.name
    precision_advice = "use float64, or " * is_float32
    if math.isinf(form.error):
        raise build_overflow_error(name)
    if accuracy and accuracy.limit:
        if (bound := accuracy.error + form.error) <= accuracy.limit:
            return
        advice = "allow a larger max_error, or give a degree instead"
        if form.error > accuracy.limit:
            advice = f"{precision_advice}allow a larger max_error, or narrow the range"
        elif name in DTYPES:
            advice = f"approximate with dtype {name}, which allows for rounding"
        raise DataError(
            f"rounding in {name} could increase the error to {format_upper_bound(bound)}, above "
            f"max_error={accuracy.limit!r}; {advice}"
        )
    negligible_errors = (
        max(8 * arithmetic.roundoff, 2.0**-50) * form.max_magnitude,
        accuracy.error if accuracy else 0,
    )
    if form.rounding_error > max(
        (_COARSE_TOLERANCE if is_float32 else _TOLERANCE) * form.value_range, *negligible_errors
    ):
        is_tiny = form.max_magnitude < 1e9 * arithmetic.smallest
        advice = "change the units of y" if is_tiny else "use a lower degree or a narrower range"
        raise DataError(
            f"in {name}, Horner's form of this curve has a rounding error of up to "
            f"{format_upper_bound(form.error)}, which is too large for its range; "
            f"{precision_advice}{advice}"
        )
    if form.argument_error > max(_COARSE_TOLERANCE * form.value_range, *negligible_errors):
        x = "an input" if len(form.mappings) > 1 else "x"
        raise DataError(
            f"the range {'or period ' * bool(form.seasons)}of {x} is too narrow for its magnitude: "
            f"rounding {x} could move the curve by {format_upper_bound(form.argument_error)}; "
            f"fit against {x} minus its first value"
        )
