"""A model with several terms as an equation whose printed digits reproduce it.

The terms of the fit's own `coef` are used if they have no harmful cancellation. Otherwise the
inputs that are far from their origin, and failing that all of them, are centred on round numbers.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._output.report.equation import (
    EPSILON,
    compute_tolerance,
    convert_to_powers,
    round_centre,
)
from polylsq._output.report.inputs import (
    Symbols,
    find_unused_levels,
    format_monomial,
    get_gram_equations,
)
from polylsq._regression.gram.basis import find_divisors, set_power
from polylsq._regression.inference import ErrorBasis
from polylsq._regression.solving import Solution
from polylsq._regression.terms.base import Domain, Input, Monomial


class GramEquation(NamedTuple):
    """The printed terms of one series. Its reference levels and absent levels are left out."""

    names: list[str]
    coef: Floats
    stderr: Floats
    tolerances: Floats | None  # of each printed coefficient; None if no digits reproduce the curve
    domains: dict[Input, Domain]  # the printed origin and unit of each symbol


class _Interval(NamedTuple):
    """The range of an input, in terms of its symbol."""

    centre: Fraction
    scale: Fraction  # the reciprocal of the half-width; 0 for a level that the series lacks


@np.errstate(all="ignore")
def build_gram_equation(solution: Solution, symbols: Symbols) -> GramEquation:
    builder = _EquationBuilder(solution, symbols)
    fit_domains = symbols.get_fit_domains()
    if (equation := builder.build_fit_terms()).tolerances is not None:
        return equation
    centred = builder.choose_centred_domains()
    distant = {item: centred[item] for item in centred if builder.is_distant(item)}
    for domains in (fit_domains | distant, fit_domains | centred):
        if (candidate := builder.build_converted_terms(domains)).tolerances is not None:
            return candidate
    return equation


class _EquationBuilder:
    def __init__(self, solution: Solution, symbols: Symbols) -> None:
        self.solution, self.symbols = solution, symbols
        self.basis, self.fit_domains = get_gram_equations(solution).basis, symbols.get_fit_domains()
        self.intervals = self._compute_intervals()
        self.chebyshev_coef = solution.curves.get_scaled_coefficients(self.basis.size)
        terms, columns = solution.fitted_terms, solution.fitted_columns
        self.coef, self.stderr = solution.coef[0, columns], solution.stderr[0, columns]
        monomials, unused = terms.monomials, find_unused_levels(solution)
        self.columns = [k for k in terms.active_columns if not dict(monomials[k]).keys() & unused]
        self.monomials = [monomials[k] for k in self.columns]
        self.tolerance = compute_tolerance(solution, self.chebyshev_coef, math.inf)

    def _compute_intervals(self) -> dict[Input, _Interval]:
        maps = get_gram_equations(self.solution).compute_maps()[0].tolist()
        intervals = {}
        for item, (anchor, centre, scale), (origin, unit) in zip(
            self.basis.inputs, maps, self.solution.terms.domains, strict=True
        ):
            interval = _Interval(Fraction(anchor) + Fraction(centre), Fraction(scale))
            if item in self.fit_domains and self.symbols.predictors[item].axis.kind != "number":
                offset = interval.centre - Fraction(origin)
                interval = _Interval(offset / Fraction(unit), interval.scale * Fraction(unit))
            intervals[item] = interval
        return intervals

    def is_distant(self, item: Input) -> bool:
        """Whether the fit's origin is outside the range of this input, or its powers overflow."""
        (centre, scale), (origin, unit) = self.intervals[item], self.fit_domains[item]
        return abs(centre - Fraction(origin)) * scale > 2 or self._choose_unit(item) != unit

    def _choose_unit(self, item: Input) -> Fraction | float:
        scale, unit = self.intervals[item].scale, self.fit_domains[item][1]
        exponent = -_compute_log10(scale)
        is_extreme = abs(exponent - _compute_log10(unit)) * (self.solution.get_degree() + 1) > 100
        return 10.0 ** round(min(max(exponent, -300), 300)) if is_extreme else unit

    def choose_centred_domains(self) -> dict[Input, Domain]:
        return {
            item: (round_centre(centre, 1 / scale), self._choose_unit(item))
            for item, (centre, scale) in self.intervals.items()
            if item in self.fit_domains and 1e-300 < scale < 1e300
        }

    def build_fit_terms(self) -> GramEquation:
        coef, stderr = self.coef[self.columns], self.stderr[self.columns]
        return self._build_equation(self.monomials, coef, stderr, self.fit_domains)

    def build_converted_terms(self, domains: dict[Input, Domain]) -> GramEquation:
        # Moving an origin adds the divisors of chosen powers, which precede the other terms.
        indices, size = self.basis.column_indices, self.basis.size
        monomials, divisors = self.monomials, find_divisors(self.monomials)
        if len(divisors) > len(monomials):
            variables = set(self.basis.inputs[: self.basis.variable_count])
            monomials = sorted(
                divisors, key=lambda m: (not dict(m).keys() <= variables, indices[m])
            )
        matrix = self._build_conversion(domains)[[indices[monomial] for monomial in monomials]]
        stderr = ErrorBasis.from_solution(self.solution, 0).compute_functional_stderr(
            lambda term: matrix @ term.get_scaled_coefficients(size), lambda per_series: per_series
        )
        return self._build_equation(monomials, matrix @ self.chebyshev_coef, stderr, domains)

    def _build_conversion(self, domains: dict[Input, Domain]) -> Floats:
        """The matrix from Chebyshev coefficients to those of the monomials in `domains`."""
        indices = self.basis.column_indices
        matrix = np.eye(self.basis.size)
        for item, (centre, scale) in self.intervals.items():
            origin, unit = map(Fraction, domains.get(item, (0, 1)))
            orders = {m: order for m in indices if (order := dict(m).get(item, 0))}
            shift, step = _to_float((origin - centre) * scale), _to_float(scale * unit)
            identity = np.eye(max(orders.values(), default=0) + 1)
            powers = [convert_to_powers(shift, step, row) for row in identity]
            source = matrix.copy()
            matrix[[indices[monomial] for monomial in orders]] = 0
            for monomial, order in orders.items():
                lower = [indices[set_power(monomial, item, k)] for k in range(order + 1)]
                matrix[lower] += powers[order][: order + 1, None] * source[indices[monomial]]
        return matrix

    def _build_equation(
        self, monomials: list[Monomial], coef: Floats, stderr: Floats, domains: dict[Input, Domain]
    ) -> GramEquation:
        bounds = dict.fromkeys(self.intervals, np.float64(1))
        for item, (origin, unit) in domains.items():
            centre, scale = self.intervals[item]
            distance = abs(centre - Fraction(origin)) + (1 / scale if scale else 0)
            bounds[item] = np.float64(_to_float(distance / Fraction(unit)))
        max_values = np.array([math.prod(bounds[i] ** p for i, p in m) for m in monomials], float)
        tolerance = self.tolerance / len(monomials)
        is_accurate = np.all(np.abs(np.log10(max_values)) < 300)
        is_accurate &= EPSILON * np.abs(coef) @ max_values <= tolerance
        factors = self.symbols.format_factors(domains, self._has_large_phase(tolerance))
        names = [format_monomial(monomial, factors) for monomial in monomials]
        tolerances = tolerance / max_values if is_accurate else None
        return GramEquation(names, coef, stderr, tolerances, domains)

    def _has_large_phase(self, tolerance: float) -> bool:
        """Whether rounding 2·pi·x/period would change the curve by more than `tolerance`."""
        periods = self.solution.model.periods
        if not periods or self.symbols.metadata.x_axis.kind != "number":
            return False
        max_x = max(abs(float(x)) for x in self.solution.get_exact_x_range(0))
        cycle_count = max(max_x * period.harmonic_count / period.length for period in periods)
        sinusoid_count = sum(2 * period.harmonic_count for period in periods)
        amplitude = np.abs(self.chebyshev_coef[1 : 1 + sinusoid_count]).sum()
        phase_error = EPSILON * math.tau * float(cycle_count)
        return bool(cycle_count > 1000 and phase_error * amplitude > tolerance)


def _compute_log10(number: Fraction | float) -> float:
    """0 for 0. The number may be outside the range of float64."""
    numerator, denominator = (number or 1).as_integer_ratio()
    return math.log10(numerator) - math.log10(denominator)


def _to_float(number: Fraction) -> float:
    return float(number) if abs(number) < 1e308 else math.inf
