"""An equation for each piece, centred on it, whose printed digits reproduce the curve."""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Array, Metadata
from polylsq._core.transforms import TRANSFORMS, format_formula, restore_position
from polylsq._core.x_axis import UNITS, XAxis
from polylsq._output.formatting import (
    ELLIPSIS,
    format_exactly,
    format_to_tolerance,
    select_head_and_tail,
)
from polylsq._output.pieces import get_breakpoints, get_piecewise_equations, to_exact_position
from polylsq._output.report.equation import (
    compute_tolerance,
    convert_to_powers,
    format_sum,
    format_variable,
    round_centre,
)
from polylsq._output.report.inputs import Symbols, find_unused_levels, format_monomial
from polylsq._regression.chebyshev import Curves
from polylsq._regression.gram.trend import TrendSolution
from polylsq._regression.piecewise.curves import PiecewiseCurves
from polylsq._regression.solving import Solution
from polylsq._regression.terms.base import InputKind

SHARED_SYMBOL = "[shared terms]"
_KNOT_RESOLUTION = 1e-9  # of a printed knot that was searched for, relative to its shorter piece


def get_trend(solution: Solution) -> Solution:
    return TrendSolution(solution) if solution.terms.others else solution


def split_pieces(curves: Curves) -> Curves:
    assert isinstance(curves, PiecewiseCurves)
    return curves.pieces


def select_printed_pieces(solution: Solution) -> Array:
    return select_head_and_tail(int(solution.knot_counts[0]) + 1)


def format_rounded_position(
    x: Fraction | float, resolution: float, axis: XAxis, transform: str | None = None
) -> str:
    """Round to a decimal digit, or to a unit of time, that is at most `resolution`.

    `x` and `resolution` are on the scale of `transform`, and the text is in the caller's units.
    """
    if transform:
        with np.errstate(all="ignore"):
            resolution *= abs(float(TRANSFORMS[transform].differentiate_inverse(np.float64(x))))
        if math.isinf(x := restore_position(transform, x)):
            return str(x)
    if axis.kind == "number":
        if not 0 < resolution < math.inf:
            return format_exactly(x)
        exponent = math.floor(math.log10(resolution))
        count = round(Fraction(x) / Fraction(10) ** exponent)
        if exponent < 0 and not -(2**53) < x < 2**53 and x != int(x):  # among large integers
            return str(Decimal(f"{count}e{exponent}"))
        return format_exactly(count * Fraction(10) ** exponent)
    tick = next((ns for name, ns in UNITS.items() if ns <= resolution and name != "week"), 1)
    return axis.format_position(round(Fraction(x) / tick) * tick)


@np.errstate(all="ignore")
def list_piece_equations(
    solution: Solution, metadata: Metadata, max_error: float = math.inf
) -> list[str]:
    """The equations of the first and last few pieces, and the definitions of their symbols.

    `max_error` is an additional limit on the rounding error of an equation.
    """
    symbols, indices = Symbols(solution, metadata), select_printed_pieces(solution)
    pieces, size = split_pieces(get_trend(solution).curves), solution.model.degree + 1
    series = [pieces.get_scaled_coefficients(size, index) for index in indices]
    tolerance = min(
        (compute_tolerance(solution, coef, max_error) for coef in series if coef.any()), default=0
    )
    tolerance /= size
    conditions = [_format_condition(solution, symbols, index) for index in indices]
    width, suffix = max(map(len, conditions)), f" + {SHARED_SYMBOL}" * bool(solution.terms.others)
    lines = [
        f"{condition:<{width}}  {symbols.y} = "
        f"{_format_piece(solution, symbols, pieces.subset(np.array([index])), tolerance)}{suffix}"
        for condition, index in zip(conditions, indices, strict=True)
    ]
    for gap in np.flatnonzero(np.diff(indices) > 1):
        lines.insert(gap + 1, ELLIPSIS)
    if suffix:
        lines.append(f"{SHARED_SYMBOL} = {_format_shared_terms(solution, symbols, tolerance)}")
    return [*lines, *symbols.list_definitions()]


def _format_condition(solution: Solution, symbols: Symbols, index: int) -> str:
    """The x of one piece. The first and the last piece extend beyond the data."""
    pieces, axis = solution.model.pieces, symbols.metadata.x_axis
    assert pieces
    knot_count, breakpoints = int(solution.knot_counts[0]), get_breakpoints(solution)[0]

    def format_knot(knot: int) -> str:
        resolution = 0.0
        if pieces.is_searched and pieces.continuity >= 0:
            widths = np.diff(breakpoints[knot - 1 : knot + 2], axis=0).sum(axis=1)
            resolution = _KNOT_RESOLUTION * widths.min()
        position = to_exact_position(breakpoints[knot])
        return format_rounded_position(position, resolution, axis, transform)

    name, transform = symbols.phase, solution.model.x_transform
    if transform == "reciprocal":  # a condition on x itself would depend on its sign
        name, transform = format_formula(transform, name), None
    if not knot_count:
        return f"all {name}:"
    if index == knot_count:
        return f"{name} >= {format_knot(index)}:"
    start = f"{format_knot(index)} <= " if index else ""
    return f"{start}{name} < {format_knot(index + 1)}:"


def _format_piece(solution: Solution, symbols: Symbols, piece: Curves, tolerance: float) -> str:
    size, variable = solution.model.degree + 1, solution.terms.polynomial.inputs[0]
    coef, centre, scale = (
        piece.get_scaled_coefficients(size),
        piece.get_exact_centre(),
        piece.scale[0],
    )
    if size == 1:
        return format_to_tolerance(coef[0], tolerance)
    unit = solution.model.unit
    if symbols.metadata.x_axis.kind != "number":  # the variable is t = (x - origin)/unit
        centre = (centre - Fraction(solution.origin)) / Fraction(unit)
        scale, unit = scale * float(unit), 1
    if abs(math.log10(scale) + math.log10(unit)) * size > 100:  # the powers could overflow
        unit = 10.0 ** round(-math.log10(scale))
    origin = round_centre(centre, 1 / scale)
    shift, step = float(origin - centre) * scale, scale * float(unit)
    max_values = ((1 + abs(shift)) / step) ** np.arange(size)
    names = solution.terms.polynomial.format_columns(
        format_variable(symbols.get_symbol(variable), origin, unit)
    )
    return format_sum(convert_to_powers(shift, step, coef), tolerance / max_values, names)


def name_shared_columns(solution: Solution, symbols: Symbols) -> dict[int, str]:
    """The seasonal terms and covariates of one series, by their column in the first piece."""
    terms, unused = solution.terms.piece, find_unused_levels(solution)
    factors, monomials = symbols.format_fit_factors(), terms.monomials
    return {
        k: format_monomial(monomials[k], factors)
        for k in terms.active_columns
        if k >= terms.polynomial.column_count and not dict(monomials[k]).keys() & unused
    }


def _format_shared_terms(solution: Solution, symbols: Symbols, tolerance: float) -> str:
    equations, names = get_piecewise_equations(solution), name_shared_columns(solution, symbols)
    monomials, max_values = solution.terms.piece.monomials, np.ones(len(names))
    for index, column in enumerate(names):
        ((item, _),) = monomials[column]
        if item.kind == InputKind.NUMERIC:
            max_values[index] = np.abs(
                equations.ranges[0, equations.basis.input_indices[item]]
            ).max()
    tolerances = tolerance / (len(names) * max_values)
    return format_sum(solution.coef[0, list(names)], tolerances, list(names.values()))
