"""A piecewise curve as a table of Horner forms, and a bound on the error of the exported code.

Each piece has its own centre and its own bound. Seasonal terms and covariates are the same in every
piece, so they are added once, to the value of the selected piece.

Rounding is monotonic, so an x at or above a knot selects the piece on its right. An x just below
the knot may also select it. The bound therefore covers each piece slightly beyond its knots, and
includes the difference between neighbouring pieces there, unless the curve jumps.
"""

import itertools
from decimal import Decimal
from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._core.errors import DataError
from polylsq._core.model_terms import Order
from polylsq._regression.chebyshev import to_decimal
from polylsq._regression.gram.horner import add_shared_terms
from polylsq._regression.gram.surfaces import Surfaces
from polylsq._regression.piecewise.curves import PiecewiseCurves
from polylsq._regression.polynomial import horner
from polylsq._regression.polynomial.horner import (
    AffineMap,
    Argument,
    Arithmetic,
    HornerForm,
    PieceTable,
    Polynomial,
)
from polylsq._regression.solving import Solution

# In units of `Argument.rounding`. This many also cover Excel, which compares only 15 digits.
_COMPARISON_ROUNDINGS = 3
_MIN_FLOAT32_WIDTH = 1e-5  # of a piece, relative to the magnitude of its knots


def has_sensitive_knots(solution: Solution, order: Order) -> bool:
    """Whether x needs float64 to select a piece: at a jump, or if a piece is very narrow."""
    assert isinstance(order, int)
    knots = _list_knots(solution)
    return (bool(knots) and has_jumps(solution, order)) or any(
        high - low < _MIN_FLOAT32_WIDTH * abs(high) for low, high in itertools.pairwise(knots)
    )


def _list_knots(solution: Solution) -> list[Fraction]:
    curves = solution.curves
    assert isinstance(curves, PiecewiseCurves)
    pairs = curves.starts[0, 1 : 1 + solution.knot_counts[0]].tolist()
    return [Fraction(high) + Fraction(low) for high, low in pairs]


def has_jumps(solution: Solution, order: int) -> bool:
    """Whether derivative `order` is discontinuous at the knots."""
    pieces = solution.model.pieces
    return pieces is not None and pieces.continuity < order <= solution.get_degree()


def build_piecewise_form(
    solution: Solution, order: int, arguments: dict[int, Argument], arithmetic: Arithmetic
) -> HornerForm:
    """Return derivative `order` of a single series. `arguments` is that of `build_model_form`."""
    argument, degree = arguments[0], max(solution.get_degree() - order, 0)
    derivative = solution.differentiate(solution.curves, order)
    assert isinstance(derivative, PiecewiseCurves)
    curves = derivative.pieces
    knots = [(knot - argument.zero) / argument.step for knot in _list_knots(solution)]
    with horner.use_exact_arithmetic(degree):
        literals, margins = _round_knots(knots, argument)
        ranges = zip(
            [argument.low, *(knot - margin for knot, margin in zip(knots, margins, strict=True))],
            [*(knot + margin for knot, margin in zip(knots, margins, strict=True)), argument.high],
            strict=True,
        )
        pieces = [_get_polynomial(curves, index, degree) for index in range(len(knots) + 1)]
        forms = [
            horner.convert_series(*piece, argument._replace(low=low, high=high), arithmetic)
            for piece, (low, high) in zip(pieces, ranges, strict=True)
        ]
        is_discontinuous, mismatch = has_jumps(solution, order), 0.0
        if not is_discontinuous:
            pairs = zip(itertools.pairwise(pieces), knots, margins, strict=True)
            mismatch = max((_bound_difference(*item, argument) for item in pairs), default=0.0)
        form = forms[0]
        if knots:
            mappings, polynomials = [f.mappings[0] for f in forms], [f.polynomial for f in forms]
            table = PieceTable(
                literals, mappings, polynomials, is_discontinuous, float(max(margins))
            )
            form = _combine_forms(forms, table, mismatch, arithmetic)
        if solution.model.periods or solution.model.covariates:
            return add_shared_terms(form, curves, arguments, arithmetic)
        return form


def _round_knots(knots: list[Fraction], argument: Argument) -> tuple[list[str], list[Fraction]]:
    """Each knot's literal, and the distance from it within which x may select the wrong piece."""
    x_type = argument.arithmetic
    literals = [(x_type.format_knot or x_type.format_literal)(to_decimal(knot)) for knot in knots]
    margins = [
        abs(Fraction(x_type.parse_literal(literal)) - knot)
        + _COMPARISON_ROUNDINGS * Fraction(argument.rounding) * abs(knot)
        + Fraction(argument.absolute_rounding)
        for knot, literal in zip(knots, literals, strict=True)
    ]
    for index, (knot, following) in enumerate(itertools.pairwise(knots)):
        if following - knot < margins[index] + margins[index + 1]:
            raise DataError(
                f"the knots at {float(knot)!r} and {float(following)!r} are too close to "
                f"distinguish in {x_type.name}; fit against x minus a value near them"
            )
    return literals, margins


_Series = tuple[list[Decimal], Floats]  # Chebyshev coefficients and their domain


def _get_polynomial(curves: Surfaces, index: int, degree: int) -> _Series:
    """The constant and the columns of x in one piece. The shared terms are between them."""
    series = curves.get_decimal_coefficients(curves.size, index)
    return [series[0], *series[curves.basis.input_count :][:degree]], curves.domains[index]


def _bound_difference(
    pieces: tuple[_Series, _Series], knot: Fraction, margin: Fraction, argument: Argument
) -> float:
    """A bound on the difference between two pieces, within `margin` of their knot."""
    shifted = argument._replace(
        zero=argument.zero + knot * argument.step, step=margin * argument.step
    )
    left, right = (
        horner.convert_to_powers(series, *AffineMap().compute_chebyshev_map(shifted, domain))
        for series, domain in pieces
    )
    return float(sum(abs(a - b) for a, b in zip(left, right, strict=True)))


def _combine_forms(
    forms: list[HornerForm], table: PieceTable, mismatch: float, arithmetic: Arithmetic
) -> HornerForm:
    rounding_error = max(form.rounding_error for form in forms)
    error = max(form.error for form in forms) + horner.SAFETY_FACTOR * mismatch
    # The constant term is a value of its piece, so both ranges are lower bounds.
    constants = np.array([str(form.polynomial.coef[-1] or 0) for form in forms], float)
    value_range = max(float(np.ptp(constants)), *(form.value_range for form in forms))
    zero = Polynomial(0, [arithmetic.format_literal(Decimal(0))])
    argument_error = error - rounding_error if error < np.inf else 0.0
    max_magnitude = max(form.max_magnitude for form in forms)
    return HornerForm(
        {0: AffineMap()}, zero, rounding_error, argument_error, value_range, max_magnitude,
        pieces=table,
    )  # fmt: skip
