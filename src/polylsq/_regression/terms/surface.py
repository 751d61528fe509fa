"""The polynomial term of several variables."""

import dataclasses
import math
from typing import Self

import numpy as np

from polylsq._core.dataset import Floats, Points
from polylsq._core.model_terms import Exponents, Order
from polylsq._regression.terms.base import Domain, Input, InputKind, Monomial, Term


def get_variable_input(index: int) -> Input:
    return Input(InputKind.NUMERIC, index)


def create_monomial(powers: tuple[int, ...]) -> Monomial:
    """The monomial with these powers of the variables."""
    return frozenset((get_variable_input(i), power) for i, power in enumerate(powers) if power)


@dataclasses.dataclass(frozen=True, slots=True)
class SurfaceTerm(Term):
    """Each column is the product of ((variable - origin)/unit)**power over the variables."""

    exponents: Exponents
    variable_domains: tuple[Domain, ...]

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(map(get_variable_input, range(len(self.variable_domains))))

    @property
    def domains(self) -> tuple[Domain, ...]:
        return self.variable_domains

    def write_inputs(
        self, points: Points, variables: Floats, remainders: Floats, out: Floats
    ) -> None:
        """The variables are the first inputs, so they are already there."""

    @property
    def monomials(self) -> tuple[Monomial, ...]:
        return tuple(map(create_monomial, self.exponents))

    @property
    def column_count(self) -> int:
        return len(self.exponents)

    @property
    def has_free_constant(self) -> bool:
        return not all(map(any, self.exponents))

    def format_columns(self, *variables: str) -> list[str]:
        return [
            "*".join(
                name if power == 1 else f"{name}^{power}"
                for name, power in zip(variables, powers, strict=True)
                if power
            )
            or "1"
            for powers in self.exponents
        ]

    def differentiate(self, coefficients: Floats, order: Order) -> Floats:
        factors = np.array(self._compute_derivative_factors(order))
        if not factors.any():
            return np.asarray(coefficients[..., :1] * 0.0 + 0.0)
        # Adding 0.0 turns -0.0 into 0.0.
        return np.asarray((coefficients * factors)[..., factors > 0] + 0.0)

    def get_derivative(self, order: Order) -> Self:
        assert isinstance(order, tuple)
        exponents = tuple(
            tuple(power - count for power, count in zip(powers, order, strict=True))
            for powers in self.exponents
        )
        remaining = tuple(powers for powers in exponents if min(powers) >= 0)
        return dataclasses.replace(self, exponents=remaining or ((0,) * len(order),))

    def count_vanishing_parameters(self, order: Order) -> int:
        return self._compute_derivative_factors(order).count(0) if order else 0

    def _compute_derivative_factors(self, order: Order) -> list[float]:
        assert isinstance(order, tuple)
        return [
            float(math.prod(map(math.perm, powers, order, strict=True)))
            for powers in self.exponents
        ]

    def truncate(self, degree: int) -> Self:
        """Return this term without the columns whose total degree is above `degree`."""
        exponents = tuple(powers for powers in self.exponents if sum(powers) <= degree)
        return dataclasses.replace(self, exponents=exponents)
