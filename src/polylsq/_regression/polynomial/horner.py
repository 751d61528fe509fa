"""A curve in Horner's form on a centred variable, and a bound on its error in some arithmetic.

With u = (x - centre)·scale, the steps are y_n = a_n and y_k = y_(k+1)·u + a_k. If each product
and sum has relative error e, the result's error is at most e·Σ(|u·y_(k+1)| + |y_k|)·|u|^k: the
running error bound of Higham's Accuracy and Stability of Numerical Algorithms, 5.1. A fused
multiply-add only omits the first of each pair. To this are added the rounding of the
coefficients, and that of x and u times the slope.

The total error is the greatest of several polynomials of degree n. On 16n + 1 Chebyshev points each
comes within 0.5% of its maximum (Ehlich and Zeller), so a grid gives a true bound.
"""

import contextlib
import decimal
import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._regression.chebyshev import to_decimal
from polylsq._regression.solving import Solution

# A safety factor on the bounds. It covers the spacing of the grid, and second-order errors.
SAFETY_FACTOR = 1.02
LIBRARY_ULPS = 4  # the error allowed to the library's sin, log, log10, exp and pow
# A term below this fraction of the curve is the solver's rounding error for an exact zero.
NEGLIGIBLE_FRACTION = Decimal("1e-27")
_LOGARITHM_CONTEXT = decimal.Context(prec=12, traps=[])  # full precision is 10 times slower


class Arithmetic(NamedTuple):
    """A number format: how its literals are written and parsed, and its rounding error."""

    name: str
    format_literal: Callable[[Decimal], str]
    parse_literal: Callable[[str], float | str]  # the value that a literal stands for
    roundoff: float  # the unit roundoff: the maximum relative error of one operation
    smallest: float = 2.0**-1022  # anything less may be flushed to zero
    largest: float = 1.79e308
    # A knot's literal must not exceed the argument at that knot. None if `format_literal` does not.
    format_knot: Callable[[Decimal], str] | None = None


def _to_float32(number: Decimal | str) -> np.float32:
    with np.errstate(over="ignore", under="ignore"):
        return np.float32(float(number))


FLOAT64 = Arithmetic("float64", lambda number: repr(float(number)), float, 2.0**-53)
FLOAT32 = Arithmetic(
    "float32",
    lambda number: str(_to_float32(number)),
    lambda text: float(_to_float32(text)),
    2.0**-24,
    2.0**-126,
    3.4e38,
)
INTEGER = Arithmetic(
    "int64", lambda number: str(int(number)), str, 0.0, format_knot=lambda k: str(math.ceil(k))
)


class Argument(NamedTuple):
    """The argument of the generated code. The fit's x is `zero + step * argument`."""

    arithmetic: Arithmetic  # the argument's type, in which the centre is also subtracted
    rounding: float  # the relative error of converting the caller's x to that type
    zero: Fraction
    step: Fraction
    low: Fraction  # the fitted range, in the argument's units
    high: Fraction
    absolute_rounding: float = 0.0  # in addition to `rounding`

    @property
    def max_rounding(self) -> Decimal:
        """The absolute error of converting the caller's value to the argument."""
        magnitude = to_decimal(max(abs(self.low), abs(self.high)))
        return Decimal(self.rounding) * magnitude + Decimal(self.absolute_rounding)


class AffineMap(NamedTuple):
    """The literals of u = (argument - centre)·scale, None where they have no effect."""

    centre: str | None = None
    scale: str | None = None

    def parse_literals(self, argument: Argument) -> tuple[Decimal, Decimal]:
        return (
            Decimal(argument.arithmetic.parse_literal(self.centre or "0")),
            Decimal(get_scale_arithmetic(argument.arithmetic).parse_literal(self.scale or "1")),
        )

    def compute_rounding(self, argument: Argument, arithmetic: Arithmetic) -> float:
        """The relative error of u."""
        count = bool(self.centre) + bool(self.scale) + (argument.arithmetic is not arithmetic)
        return count * arithmetic.roundoff

    def compute_chebyshev_map(self, argument: Argument, domain: Floats) -> tuple[Decimal, Decimal]:
        """The Chebyshev variable of `domain` (anchor, centre, scale) as offset + slope·u."""
        centre, scale = self.parse_literals(argument)
        curve_centre, curve_scale = Decimal(domain[0]) + Decimal(domain[1]), Decimal(domain[2])
        step = to_decimal(argument.step)
        offset = (to_decimal(argument.zero) + centre * step - curve_centre) * curve_scale
        return offset, step * curve_scale / scale


class Polynomial(NamedTuple):
    """Horner's form in the u of one argument. A coefficient is a literal or a nested polynomial."""

    argument_index: int
    coef: list[str | Polynomial | None]  # descending, with None for 0; the first is never None

    def list_argument_indices(self) -> set[int]:
        """The arguments on which the value depends."""
        nested = (a.list_argument_indices() for a in self.coef if isinstance(a, Polynomial))
        return set([self.argument_index] * (len(self.coef) > 1)).union(*nested)


class Season(NamedTuple):
    """Σ amplitude·sin(harmonic·angle + phase), with angle = (x - centre)·frequency."""

    centre: str | None
    period: str  # C and Python reduce x - centre modulo this
    frequency: str
    harmonics: list[tuple[int, str, str | None]]  # the harmonic, its amplitude and its phase
    max_angle: float  # of the highest harmonic


class Category(NamedTuple):
    argument_index: int
    offsets: dict[str, str | None]  # the literal that each level adds; None if the series lacks it


class PieceTable(NamedTuple):
    """The literals of each piece. An x that is not below a knot selects a later piece."""

    knots: list[str]
    mappings: list[AffineMap]
    polynomials: list[Polynomial]
    has_jumps: bool
    knot_error: float  # within this distance of a knot, x may select the piece on the other side


class HornerForm(NamedTuple):
    """A curve's literals, and error bounds on the fitted range.

    The value is the sum of `polynomial` and the fields from `covariates` to `constant`, from left
    to right. With `pieces`, the selected piece replaces `polynomial` and the mapping of x.
    """

    mappings: dict[int, AffineMap]  # for each numeric argument
    polynomial: Polynomial
    rounding_error: float  # infinite if something overflows
    argument_error: float  # the additional error from `Argument.rounding`
    value_range: float  # the curve's maximum minus its minimum
    max_magnitude: float
    covariates: tuple[Polynomial, ...] = ()
    seasons: tuple[Season, ...] = ()
    categories: tuple[Category, ...] = ()
    constant: str | None = None
    pieces: PieceTable | None = None

    @property
    def error(self) -> float:
        return self.rounding_error + self.argument_error


def build_horner_form(
    solution: Solution, order: int, argument: Argument, arithmetic: Arithmetic
) -> HornerForm:
    """Return the Horner form of derivative `order` of a single series."""
    curve = solution.curves.differentiate(order, solution.model.unit)
    degree = max(solution.get_degree() - order, 0)
    with use_exact_arithmetic(degree):
        series = curve.get_decimal_coefficients(degree + 1)
        while len(series) > 1 and not series[-1]:
            series.pop()
        return convert_series(series, curve.domains[0], argument, arithmetic)


@contextlib.contextmanager
def use_exact_arithmetic(degree: int) -> Iterator[None]:
    """Use enough decimal digits for a change of basis, and let overflow give an infinite bound."""
    context = decimal.Context(prec=120 + degree, traps=[])
    with decimal.localcontext(context), np.errstate(all="ignore"):
        yield


def convert_series(
    series: list[Decimal], domain: Floats, argument: Argument, arithmetic: Arithmetic
) -> HornerForm:
    """Return the Horner form of a Chebyshev series on `domain`. Needs `use_exact_arithmetic`."""
    low, high = to_decimal(argument.low), to_decimal(argument.high)
    mapping = choose_mapping(argument, len(series) - 1, max(map(abs, series)), arithmetic)
    centre, scale = mapping.parse_literals(argument)
    exact = convert_to_powers(series, *mapping.compute_chebyshev_map(argument, domain))
    ends = (low - centre) * scale, (high - centre) * scale
    max_u, negligible = max(map(abs, ends)) or 1, NEGLIGIBLE_FRACTION * sum(map(abs, series))
    texts = [
        arithmetic.format_literal(a if abs(a) * max_u**k > negligible else Decimal(0))
        for k, a in enumerate(exact)
    ]
    stored = [Decimal(arithmetic.parse_literal(text)) for text in texts]
    coef_errors = np.array([a - b for a, b in zip(stored, exact, strict=True)], float)
    shift = float(centre * scale)
    relative_errors = argument.rounding, mapping.compute_rounding(argument, arithmetic)
    rounded, interval = np.array(stored, float), np.array(ends, float)
    absolute_error = argument.absolute_rounding * float(scale)
    errors = _compute_error_bounds(
        rounded, coef_errors, interval, shift, absolute_error, *relative_errors, arithmetic
    )
    coef: list[str | Polynomial | None] = [
        text if a else None for text, a in zip(texts[::-1], stored[::-1], strict=True)
    ]
    while len(coef) > 1 and coef[0] is None:
        coef.pop(0)
    coef[0] = coef[0] or texts[0]
    return HornerForm({0: mapping}, Polynomial(0, coef), *errors)


def get_scale_arithmetic(argument_type: Arithmetic) -> Arithmetic:
    return FLOAT64 if argument_type is INTEGER else argument_type


def choose_mapping(
    argument: Argument, degree: int, magnitude: Decimal, arithmetic: Arithmetic
) -> AffineMap:
    """A round centre, and a scale only if the coefficients would be far out of range without.

    `magnitude` is that of the largest Chebyshev coefficient.
    """
    argument_type = argument.arithmetic
    low, high = to_decimal(argument.low), to_decimal(argument.high)
    centre, scale, half_range = Decimal(0), Decimal(1), (high - low) / 2
    if degree and half_range:
        centre = round((low + high) / 2, -(half_range / 10).adjusted())
        if argument_type is INTEGER and abs(Decimal(float(centre)) - centre) < half_range / 10:
            centre = Decimal(float(centre))  # so that x may be a float as well
        log_half = half_range.log10(_LOGARITHM_CONTEXT)
        decades = abs(log_half) * degree + abs(magnitude.adjusted())
        if decades > math.log10(arithmetic.largest) / 2:
            scale = scale.scaleb(-round(log_half))
    scale_text = get_scale_arithmetic(argument_type).format_literal(scale)
    mapping = AffineMap(argument_type.format_literal(centre), scale_text)
    centre, scale = mapping.parse_literals(argument)
    return AffineMap(mapping.centre if centre else None, None if scale == 1 else scale_text)


def convert_to_powers(series: list[Decimal], offset: Decimal, slope: Decimal) -> list[Decimal]:
    """Σ c_k·T_k(offset + slope·u) in ascending powers of u, by Clenshaw's recurrence."""
    current = previous = np.full(len(series), Decimal(0))
    for k in reversed(range(len(series))):
        multiplier = 2 if k else 1
        following = current * (multiplier * offset) - previous
        following[1:] += current[:-1] * (multiplier * slope)
        following[0] += series[k]
        current, previous = following, current
    return list(current)


def _compute_error_bounds(
    coef: Floats,
    coef_errors: Floats,
    ends: Floats,
    shift: float,
    absolute_rounding: float,
    x_rounding: float,
    u_rounding: float,
    arithmetic: Arithmetic,
) -> tuple[float, float, float, float]:
    """The four numbers of `HornerForm`. `u + shift` is x, scaled as u is."""
    padding = x_rounding * np.abs(ends + shift).max() + u_rounding * np.abs(ends).max()
    padding += absolute_rounding
    angles = np.linspace(0, np.pi, 16 * len(coef))
    u = ends.mean() + ((ends[1] - ends[0]) / 2 + padding) * np.cos(angles)
    value, slope = np.full_like(u, coef[-1]), np.zeros_like(u)
    error = np.abs(coef_errors[-1] + 0 * u)
    largest = abs(coef[-1])
    for a, coef_error in zip(coef[-2::-1], coef_errors[-2::-1], strict=True):
        slope, product = slope * u + value, value * u
        value = product + a
        rounded = arithmetic.roundoff * np.abs(product) + arithmetic.roundoff * np.abs(value)
        error = error * np.abs(u) + rounded + (abs(coef_error) + 2 * arithmetic.smallest)
        largest = max(largest, abs(a), np.abs(product).max(), np.abs(value).max())
    # The reference values of the curve are themselves rounded to float64.
    error += np.abs(slope) * (u_rounding * np.abs(u)) + FLOAT64.roundoff * np.abs(value)
    total_error = error + np.abs(slope) * (x_rounding * np.abs(u + shift) + absolute_rounding)
    if not (largest * SAFETY_FACTOR < arithmetic.largest and np.isfinite(total_error).all()):
        return math.inf, 0.0, 0.0, 0.0
    rounding_error = SAFETY_FACTOR * float(error.max())
    argument_error = SAFETY_FACTOR * float(total_error.max()) - rounding_error
    return rounding_error, argument_error, float(np.ptp(value)), float(np.abs(value).max())
