"""The polynomial term: powers of (x - origin)/unit, all or some, optionally through points.

The solver works in Chebyshev series on the data's range. With `powers` or `through` it needs a
well-conditioned basis of the polynomials that satisfy the constraint.

Far from the origin the powers are more collinear on the data than double-double arithmetic can
resolve. So they are orthonormalised here, as Chebyshev series, in arbitrary precision.
Through k points, the basis is the polynomials that are zero at all of them, and it is followed
by the curve of degree k - 1 that passes through them.
"""

import bisect
import dataclasses
import decimal
import math
from decimal import Decimal
from fractions import Fraction
from typing import Any, Self

import numpy as np

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.model import FixedPoints, Order
from polylsq._regression.chebyshev import to_decimal
from polylsq._regression.terms.base import Domain, Input, Monomial, Term
from polylsq._regression.terms.surface import create_monomial, get_variable_input

_to_decimals: Any = np.frompyfunc(Decimal, 1, 1)
# Each absent power divides the highest coefficient by the origin's distance from the data. This
# limits the total, in powers of ten, to prevent underflow.
MAX_DECADES = 140


@dataclasses.dataclass(frozen=True, slots=True)
class PolynomialTerm(Term):
    """Column k is ((x - origin)/unit)**k, for k up to `degree`."""

    degree: int
    powers: tuple[int, ...] | None = None  # the active columns; None for all
    through: FixedPoints = ()  # points (x, y) that the polynomial must pass through
    origin: Fraction | float = 0
    unit: Fraction | float = 1

    @property
    def column_count(self) -> int:
        return self.degree + 1

    @property
    def active_columns(self) -> tuple[int, ...]:
        return self.powers or tuple(range(self.degree + 1))

    @property
    def parameter_degrees(self) -> tuple[int, ...]:
        """The degree of the basis polynomial of each independent parameter, ascending."""
        return self.powers or tuple(range(len(self.through), self.degree + 1))

    @property
    def parameter_count(self) -> int:
        return len(self.parameter_degrees)

    @property
    def is_constrained(self) -> bool:
        return bool(self.powers or self.through)

    @property
    def has_free_constant(self) -> bool:
        return self.parameter_degrees[0] == 0

    @property
    def fixed_constant(self) -> float | None:
        """The coefficient of column 0, if a point of `through` is at the origin."""
        for x, y in self.through:
            if x == self.origin:
                return float(y)
        return None

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (get_variable_input(0),)

    @property
    def domains(self) -> tuple[Domain, ...]:
        return ((self.origin, self.unit),)

    def write_inputs(
        self, points: Points, variables: Floats, remainders: Floats, out: Floats
    ) -> None:
        """The variable is the first input, so it is already there."""

    @property
    def monomials(self) -> tuple[Monomial, ...]:
        return tuple(create_monomial((power,)) for power in range(self.column_count))

    def format_columns(self, *variables: str) -> list[str]:
        names = ["1", variables[0], *(f"{variables[0]}^{k}" for k in range(2, self.degree + 1))]
        return names[: self.column_count]

    def evaluate(self, offsets: Floats | float) -> Floats:
        """The columns at x = origin + `offsets`, along a new last axis."""
        scaled = np.asarray(offsets / float(self.unit))
        return np.asarray(scaled[..., None] ** np.arange(self.column_count))

    def differentiate(self, coefficients: Floats, order: Order) -> Floats:
        assert isinstance(order, int)
        factors = [float(math.perm(power, order)) for power in range(self.column_count)]
        # Adding 0.0 turns -0.0 into 0.0.
        return np.asarray((coefficients * factors)[..., min(order, self.degree) :] + 0.0)

    def get_derivative(self, order: Order) -> Self:
        assert isinstance(order, int)
        return dataclasses.replace(
            self, degree=max(self.degree - order, 0), powers=None, through=()
        )

    def count_vanishing_parameters(self, order: Order) -> int:
        assert isinstance(order, int)
        return bisect.bisect_left(self.parameter_degrees, order)

    def with_domain(self, origin: Fraction | float, unit: Fraction | float) -> Self:
        return dataclasses.replace(self, origin=origin, unit=unit)

    def truncate(self, degree: int) -> Self:
        """Return this term without the columns above `degree`."""
        powers = self.powers and tuple(power for power in self.powers if power <= degree)
        return dataclasses.replace(self, degree=degree, powers=powers)

    def count_parameters(self, degrees: Array) -> Array:
        """The number of independent parameters at each of these chosen degrees."""
        if not self.is_constrained:
            return degrees + 1
        return np.array(self.parameter_degrees).searchsorted(degrees, side="right")

    def build_basis(self, domains: Floats) -> Floats:
        """For each row of `Curves.domains`, a double-double Chebyshev series per parameter.

        The row is NaN if the origin is too far from the data for float64.
        """
        return _build_constrained_basis(self, domains)


def _build_constrained_basis(term: PolynomialTerm, domains: Floats) -> Floats:
    distinct_domains, domain_indices = find_distinct_domains(domains)
    size, degrees = term.column_count, term.parameter_degrees
    with decimal.localcontext(decimal.Context(prec=100)) as context:
        root_x = [x for x, _ in term.through] or [term.origin]
        roots = [map_root(to_decimal(x), distinct_domains) for x in root_x]
        decades = set_precision(context, roots, term.degree)
        products = build_newton_basis(roots + roots[-1:] * (term.degree - len(roots)), size)
        series = orthonormalize_rows([products[degree] for degree in degrees])
        if term.through:
            series.append(_build_interpolant(term, products, distinct_domains[:, 2]))
        pairs = round_to_pairs(np.stack(series, axis=1))
    pairs[decades * (size - len(degrees)) > MAX_DECADES] = np.nan
    return pairs.reshape(len(distinct_domains), -1)[domain_indices]


def find_distinct_domains(domains: Floats) -> tuple[Array, Array]:
    """Return the distinct rows as decimals, and the index of each row among them.

    A row has the anchor, centre and scale of one or more inputs.
    """
    finite = np.nan_to_num(domains, posinf=0, neginf=0)
    scales = finite[:, 2::3]
    scales[scales == 0] = 1  # a series without rows, which the solver rejects
    distinct, indices = np.unique(finite, axis=0, return_inverse=True)
    return _to_decimals(distinct), indices.ravel()


def map_root(x: Decimal, domains: Array) -> Array:
    """Return u at x, for each row of `domains`."""
    return np.asarray((x - domains[:, 0] - domains[:, 1]) * domains[:, 2])


def set_precision(context: decimal.Context, roots: list[Array], degree: int) -> Floats:
    """Allow for the cancellation that these roots cause. Return each domain's largest, as log10."""
    decades = np.log10(np.maximum(np.abs(np.array(roots, float)).max(axis=0), 1))
    context.prec = 50 + int(degree * (2 + min(decades.max(), 300)))
    return np.asarray(decades)


def round_to_pairs(decimals: Array) -> Floats:
    """Convert to double-doubles, along a new last axis."""
    high = decimals.astype(float)
    return np.stack([high, (decimals - _to_decimals(high)).astype(float)], axis=-1)


def build_newton_basis(roots: list[Array], size: int) -> list[Array]:
    """1, u - r0, (u - r0)(u - r1) and so on, as arrays of domains by Chebyshev coefficients."""
    series = np.full((len(roots[0]), size), Decimal(0))
    series[:, 0] = Decimal(1)
    products = [series]
    for root in roots[: size - 1]:
        halves = series / 2  # u·T_k = (T_(k+1) + T_|k-1|)/2
        series = series * -root[:, None]
        series[:, 1:] += halves[:, :-1]
        series[:, :-1] += halves[:, 1:]
        series[:, 1] += halves[:, 0]
        products.append(series)
    return products


def _build_interpolant(term: PolynomialTerm, products: list[Array], scale: Array) -> Array:
    """The polynomial through `term.through`, in Newton's form with exact divided differences."""
    xs, ys = ([Fraction(value) for value in column] for column in zip(*term.through, strict=True))
    interpolant = products[0] * 0
    for k in range(len(xs)):
        interpolant += products[k] * (to_decimal(ys[0]) / scale**k)[:, None]
        ys = [(ys[i + 1] - ys[i]) / (xs[i + k + 1] - xs[i]) for i in range(len(ys) - 1)]
    return interpolant


def orthonormalize_rows(rows: list[Array]) -> list[Array]:
    """Modified Gram-Schmidt, for each domain."""
    basis: list[Array] = []
    for row in rows:
        for earlier in basis:
            row = row - earlier * (row * earlier).sum(axis=1, keepdims=True)
        basis.append(row / np.sqrt((row * row).sum(axis=1, keepdims=True)))
    return basis
