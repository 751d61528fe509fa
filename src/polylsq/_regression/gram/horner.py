"""A model with several terms as literals for exported code, and a bound on that code's error.

The polynomial is Horner's form in the first variable, whose coefficients are Horner's forms in the
further ones. Each sine and cosine pair becomes one sine with a phase. The constant is added last,
so that a large offset of y is rounded only once.

A grid is too large in several variables, so the bound is not that of `polynomial.horner`. Each
intermediate result carries bounds on its magnitude and on its error that hold on the whole box of
the fitted ranges. Rounding an argument moves the point at which the model is evaluated, and is
bounded separately: a step of δ changes T_k on [-1, 1] by at most exp(k²δ) - 1.
"""

import math
from collections import defaultdict
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._core.model_terms import Order
from polylsq._regression.chebyshev import to_decimal
from polylsq._regression.gram.surfaces import Surfaces
from polylsq._regression.polynomial import horner
from polylsq._regression.polynomial.horner import (
    FLOAT32,
    FLOAT64,
    INTEGER,
    AffineMap,
    Argument,
    Arithmetic,
    Category,
    HornerForm,
    Polynomial,
    Season,
)
from polylsq._regression.solving import Solution
from polylsq._regression.terms.base import Input, create_linear_monomial
from polylsq._regression.terms.covariate import CategoricalTerm, CovariateTerm
from polylsq._regression.terms.fourier import TWO_PI, FourierTerm

# Relative to the amplitude: the errors of hypot and atan2 here, and of the fit's own sinusoids.
_POLAR_FORM_ERROR = 12 * FLOAT64.roundoff

_Coefficients = dict[tuple[int, ...], Decimal]  # by the power, or the order, of each variable


class _Bound(NamedTuple):
    magnitude: float  # of the exact value
    error: float = 0.0


def build_model_form(
    solution: Solution, order: Order, arguments: dict[int, Argument], arithmetic: Arithmetic
) -> HornerForm:
    """Return derivative `order` of a single series. `arguments` has x at 0, then each predictor."""
    surface = solution.differentiate(solution.curves, order)
    assert isinstance(surface, Surfaces)
    with horner.use_exact_arithmetic(solution.get_degree()):
        return _FormBuilder(surface, arguments, arithmetic).build_form()


def add_shared_terms(
    trend: HornerForm, pieces: Surfaces, arguments: dict[int, Argument], arithmetic: Arithmetic
) -> HornerForm:
    """Add the seasonal terms and covariates of `pieces` to the form of their polynomials."""
    return _FormBuilder(pieces, arguments, arithmetic).build_form(trend)


class _FormBuilder:
    """Converts each term of a surface, and bounds the operations that the code will perform."""

    def __init__(
        self, surface: Surfaces, arguments: dict[int, Argument], arithmetic: Arithmetic
    ) -> None:
        self.surface, self.basis = surface, surface.basis
        self.arguments, self.arithmetic = arguments, arithmetic
        series = surface.get_decimal_coefficients(surface.size)
        self.series = dict(zip(self.basis.monomials, series, strict=True))
        self.magnitude = sum(map(abs, series), Decimal(0))
        self.negligible = horner.NEGLIGIBLE_FRACTION * self.magnitude
        self.mappings: dict[int, AffineMap] = {}
        self.u_bounds: dict[int, _Bound] = {}
        self.constant = Decimal(0)
        self.literal_error = self.argument_error = self.largest = 0.0

    def build_form(self, trend: HornerForm | None = None) -> HornerForm:
        """`trend`, if given, replaces the surface's polynomial and constant."""
        variables = dict(enumerate(self.basis.inputs[: self.basis.variable_count]))
        if trend is None:
            polynomial, total = self._build_polynomial(variables)
        else:
            polynomial, total = trend.polynomial, self._adopt_trend(trend)
        covariates, seasons, categories = [], [], []
        terms = self.basis.terms.others
        for term in terms:
            if isinstance(term, CovariateTerm):
                line, bound = self._build_polynomial({term.index + 1: term.inputs[0]})
                if len(line.coef) > 1:
                    covariates.append(line)
                    total = self._add_bounds(total, bound)
        for term in terms:
            if isinstance(term, FourierTerm):
                season, total = self._build_season(term, total)
                seasons += [season] * bool(season.harmonics)
        for term in terms:
            if isinstance(term, CategoricalTerm):
                category, bound = self._build_category(term)
                categories.append(category)
                total = self._add_bounds(total, bound)
        constant, value = self._round_coefficient(self.constant)
        total = self._add_bounds(total, _Bound(float(abs(value))))

        # The reference values of the fit are themselves rounded to float64.
        shared_error = self.literal_error + FLOAT64.roundoff * float(self.magnitude)
        errors = [
            horner.SAFETY_FACTOR * e for e in (total.error + shared_error, self.argument_error)
        ]
        is_in_range = self.largest * horner.SAFETY_FACTOR < self.arithmetic.largest
        if not (is_in_range and math.isfinite(sum(errors))):
            errors = [math.inf, 0.0]
        # The range is at least twice the standard deviation under Chebyshev's weight.
        deviation = math.hypot(
            *(float(c) * 0.5 ** (len(m) / 2) for m, c in self.series.items() if m)
        )
        return HornerForm(
            self.mappings, polynomial, errors[0], errors[1],
            max(2 * deviation, trend.value_range if trend else 0), float(self.magnitude),
            tuple(covariates), tuple(seasons), tuple(categories), constant if value else None,
            trend.pieces if trend else None,
        )  # fmt: skip

    def _adopt_trend(self, trend: HornerForm) -> _Bound:
        self.series |= dict.fromkeys(self.basis.terms.polynomial.monomials, Decimal(0))
        magnitude = horner.SAFETY_FACTOR * trend.max_magnitude
        self.magnitude = sum(map(abs, self.series.values()), Decimal(magnitude))
        self.mappings |= trend.mappings
        self.argument_error = trend.argument_error
        return _Bound(magnitude, trend.rounding_error)

    def _get_domain(self, item: Input) -> Floats:
        return np.asarray(self.surface.get_input_domains(self.basis.input_indices[item])[0])

    def _round_coefficient(self, exact: Decimal, factor: Decimal | int = 1) -> tuple[str, Decimal]:
        """Return the literal and its value. `factor` bounds what the coefficient multiplies."""
        is_negligible = abs(exact) * factor <= self.negligible
        text = self.arithmetic.format_literal(Decimal(0) if is_negligible else exact)
        value = Decimal(self.arithmetic.parse_literal(text))
        self.literal_error += float(abs(value - exact) * factor)
        if abs(value) < self.arithmetic.smallest:  # it may be flushed to zero
            self.literal_error += float(abs(value) * factor)
        return text, value

    def _round_result(self, magnitude: float, error: float) -> _Bound:
        self.largest = max(self.largest, magnitude + error)
        rounding = self.arithmetic.roundoff * (magnitude + error) + self.arithmetic.smallest
        return _Bound(magnitude, error + rounding)

    def _add_bounds(self, a: _Bound, b: _Bound) -> _Bound:
        if not any(b):  # adding 0 is exact
            return a
        return self._round_result(a.magnitude + b.magnitude, a.error + b.error)

    def _multiply_bounds(self, a: _Bound, b: _Bound) -> _Bound:
        error = a.error * (b.magnitude + b.error) + a.magnitude * b.error
        return self._round_result(a.magnitude * b.magnitude, error)

    def _build_polynomial(self, inputs: dict[int, Input]) -> tuple[Polynomial, _Bound]:
        """Convert the columns of these inputs, by argument. The constant goes to `constant`."""
        items = list(inputs.values())
        coefficients = {
            tuple(dict(monomial).get(item, 0) for item in items): value
            for monomial, value in self.series.items()
            if value and all(item in items for item, _ in monomial) and (monomial or 0 in inputs)
        }
        steps = [
            float(self.arguments[index].max_rounding)
            * float(self.arguments[index].step)
            * self._get_domain(item)[2]
            for index, item in inputs.items()
        ]
        for orders, value in coefficients.items():
            self.argument_error += float(abs(value)) * float(np.expm1(np.square(orders) @ steps))
        degree = max(map(sum, coefficients), default=0)
        for axis, (index, item) in enumerate(inputs.items()):
            argument, is_used = self.arguments[index], any(key[axis] for key in coefficients)
            mapping = horner.choose_mapping(
                argument, degree * is_used, self.magnitude, self.arithmetic
            )
            self.mappings[index] = mapping
            self.u_bounds[index] = _bound_variable(argument, mapping, self.arithmetic)
            chebyshev_map = mapping.compute_chebyshev_map(argument, self._get_domain(item))
            coefficients = _convert_axis(coefficients, axis, *chebyshev_map)
        self.constant += coefficients.pop((0,) * len(items), 0)
        limits = [Decimal(self.u_bounds[index].magnitude) for index in inputs]
        literals = {}
        for powers, exact in coefficients.items():
            factor = math.prod(u**k for u, k in zip(limits, powers, strict=True) if k)
            if (literal := self._round_coefficient(exact, factor))[1]:
                literals[powers] = literal
        first = next(iter(inputs))
        if not literals:
            zero = self.arithmetic.format_literal(Decimal(0))
            return Polynomial(first, [zero]), _Bound(0.0)
        polynomial, bound = self._nest_literals(literals, first)
        assert isinstance(polynomial, Polynomial)
        return polynomial, bound

    def _nest_literals(
        self, literals: dict[tuple[int, ...], tuple[str, Decimal]], index: int
    ) -> tuple[str | Polynomial, _Bound]:
        """Return Horner's form in the arguments from `index` on."""
        if () in literals:
            return literals[()][0], _Bound(float(abs(literals[()][1])))
        by_power: defaultdict[int, dict[tuple[int, ...], tuple[str, Decimal]]] = defaultdict(dict)
        for powers, literal in literals.items():
            by_power[powers[0]][powers[1:]] = literal
        first, bound = self._nest_literals(by_power[max(by_power)], index + 1)
        coef: list[str | Polynomial | None] = [first]
        for power in reversed(range(max(by_power))):
            bound, addend = self._multiply_bounds(bound, self.u_bounds[index]), None
            if power in by_power:
                addend, addend_bound = self._nest_literals(by_power[power], index + 1)
                bound = self._add_bounds(bound, addend_bound)
            coef.append(addend)
        return Polynomial(index, coef) if len(coef) > 1 else first, bound

    def _build_season(self, term: FourierTerm, total: _Bound) -> tuple[Season, _Bound]:
        """Return the term, and `total` after each harmonic has been added to it."""
        season, angle = self._build_angle(Fraction(term.period.length))
        argument, roundoff = self.arguments[0], self.arithmetic.roundoff
        centre = Fraction(AffineMap(season.centre).parse_literals(argument)[0])
        turns = (argument.zero + centre * argument.step) / Fraction(term.period.length)
        shift = argument.max_rounding * Decimal(season.frequency)
        pairs = [float(self.series[create_linear_monomial(item)]) for item in term.inputs]
        for harmonic, sine, cosine in zip(term.harmonics, pairs[::2], pairs[1::2], strict=True):
            amplitude, value = self._round_coefficient(Decimal(math.hypot(sine, cosine)))
            if not value:
                continue
            exact = Fraction(math.atan2(cosine, sine)) + TWO_PI * harmonic * turns
            exact_phase = to_decimal(exact - TWO_PI * round(exact / TWO_PI))
            phase = self.arithmetic.format_literal(exact_phase)
            stored_phase = Decimal(self.arithmetic.parse_literal(phase))
            multiple = self._multiply_bounds(angle, _Bound(harmonic))
            shifted = self._add_bounds(multiple, _Bound(float(abs(stored_phase))))
            # The slope of a sine is at most 1, so it passes on the error of its argument.
            error = shifted.error + float(abs(stored_phase - exact_phase))
            sine_bound = _Bound(1.0, error + 2 * horner.LIBRARY_ULPS * roundoff + _POLAR_FORM_ERROR)
            total = self._add_bounds(
                total, self._multiply_bounds(_Bound(float(abs(value))), sine_bound)
            )
            self.argument_error += float(value * harmonic * shift)
            season.harmonics.append((harmonic, amplitude, phase if stored_phase else None))
            season = season._replace(max_angle=shifted.magnitude)
        return season, total

    def _build_angle(self, length: Fraction) -> tuple[Season, _Bound]:
        """Return a season without harmonics, and the bound on its angle, modulo 2π.

        fmod is exact, so x needs no centre if the period is exact too. Otherwise the centre limits
        the number of cycles over which the period's rounding error accumulates.
        """
        argument, is_reduced = self.arguments[0], self.arithmetic in (FLOAT32, FLOAT64)
        angle_type = horner.get_scale_arithmetic(argument.arithmetic)
        exact = to_decimal(length / argument.step), to_decimal(TWO_PI * argument.step / length)
        period, frequency = map(angle_type.format_literal, exact)
        period_error, frequency_error = (
            float(abs(Decimal(angle_type.parse_literal(text)) / value - 1))
            for text, value in zip((period, frequency), exact, strict=True)
        )
        is_symbolic = not self.arithmetic.roundoff  # the angle is then written as 2πx/period
        centre = None
        if period_error or argument.arithmetic is INTEGER or not (is_reduced or is_symbolic):
            centre = horner.choose_mapping(argument, 1, Decimal(1), self.arithmetic).centre
        distance = _bound_variable(argument, AffineMap(centre), angle_type)
        error = (distance.error + period_error * distance.magnitude) * float(exact[1])
        magnitude = distance.magnitude * float(exact[1])
        if is_reduced:
            magnitude = min(magnitude, math.tau)
        if not is_symbolic:  # the product, and its conversion to the type of the result
            error += magnitude * (frequency_error + angle_type.roundoff + self.arithmetic.roundoff)
        return Season(centre, period, frequency, [], 0.0), _Bound(magnitude, error)

    def _build_category(self, term: CategoricalTerm) -> tuple[Category, _Bound]:
        """Each indicator adds c·(indicator - centre)·scale. An absent level has scale 0."""
        steps = {}
        for level in term.levels:
            item = term.get_indicator(level)
            _, centre, scale = map(Decimal, self._get_domain(item))
            if scale:
                steps[level] = self.series[create_linear_monomial(item)] * scale
                self.constant -= steps[level] * centre
        reference = next(iter(steps.values()))
        self.constant += reference
        offsets: dict[str, str | None] = dict.fromkeys(term.levels)
        magnitude = Decimal(0)
        for level, step in steps.items():
            offsets[level], value = self._round_coefficient(step - reference)
            magnitude = max(magnitude, abs(value))
        return Category(term.index + 1, offsets), _Bound(float(magnitude))


def _bound_variable(argument: Argument, mapping: AffineMap, arithmetic: Arithmetic) -> _Bound:
    centre, scale = mapping.parse_literals(argument)
    distance = max(abs(to_decimal(end) - centre) for end in (argument.low, argument.high))
    magnitude = float((distance + argument.max_rounding) * scale)
    rounding = mapping.compute_rounding(argument, arithmetic) * magnitude
    return _Bound(magnitude, rounding + arithmetic.smallest)


def _convert_axis(
    coefficients: _Coefficients, axis: int, offset: Decimal, slope: Decimal
) -> _Coefficients:
    """Convert one variable from Chebyshev polynomials of offset + slope·u to powers of u."""
    chains: defaultdict[tuple[int, ...], dict[int, Decimal]] = defaultdict(dict)
    for key, value in coefficients.items():
        chains[*key[:axis], *key[axis + 1 :]][key[axis]] = value
    converted = {}
    for others, chain in chains.items():
        series = [chain.get(order, Decimal(0)) for order in range(max(chain) + 1)]
        for power, value in enumerate(horner.convert_to_powers(series, offset, slope)):
            converted[*others[:axis], power, *others[axis:]] = value
    return converted
