"""The interface of a term: a set of related columns in a model's design matrix."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Hashable
from fractions import Fraction
from typing import NamedTuple

from polylsq._core.dataset import Floats, Points
from polylsq._core.model import Order
from polylsq._kernels.gram import layout


class InputKind(enum.IntEnum):
    NUMERIC = layout.NUMERIC
    SINUSOID = layout.SINUSOID
    INDICATOR = layout.INDICATOR


class Input(NamedTuple):
    """A column of numbers, computed from the data, whose powers are design columns."""

    kind: InputKind
    key: Hashable  # identifies it within a model


Monomial = frozenset[tuple[Input, int]]  # inputs with their positive powers; empty for the constant
Domain = tuple[Fraction | float, Fraction | float]  # an origin and a unit


def create_linear_monomial(factor: Input) -> Monomial:
    return frozenset({(factor, 1)})


class Term(ABC):
    """A set of design columns, each with one reported coefficient. A term is immutable.

    Every column is a monomial in (input - origin)/unit. So a term only names its inputs and
    computes them, and the Gram kernels sum, solve and evaluate any combination of terms.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def inputs(self) -> tuple[Input, ...]: ...

    @property
    def domains(self) -> tuple[Domain, ...]:
        """The origin and unit of each input."""
        return ((0, 1),) * len(self.inputs)

    @abstractmethod
    def write_inputs(
        self, points: Points, variables: Floats, remainders: Floats, out: Floats
    ) -> None:
        """Write a row of `out` for each input, with NaN where it is missing.

        `points` holds 1-D kernel arrays. `variables` has a row for each of the polynomial's
        variables, and `remainders` has their rounding errors, or no rows if all are 0.
        """

    @property
    def monomials(self) -> tuple[Monomial, ...]:
        """The monomial of each reported column."""
        return tuple(map(create_linear_monomial, self.inputs))

    @property
    def column_count(self) -> int:
        """The number of reported coefficients."""
        return len(self.monomials)

    @property
    def active_columns(self) -> tuple[int, ...]:
        """The indices of the columns that are in the model. The other coefficients are 0."""
        return tuple(range(self.column_count))

    @property
    def parameter_count(self) -> int:
        """The number of independent parameters: the active columns minus any constraints."""
        return len(self.active_columns)

    @abstractmethod
    def format_columns(self, *variables: str) -> list[str]:
        """Each column as a formula in the names of the variables. The constant column is "1"."""

    def differentiate(self, coefficients: Floats, order: Order) -> Floats:
        """The coefficients of `get_derivative(order)`. Columns are on the last axis."""
        return coefficients[..., :0]

    def get_derivative(self, order: Order) -> Term | None:
        """The columns of a derivative per unit, of a nonzero order; None if there are none."""
        return None

    def count_vanishing_parameters(self, order: Order) -> int:
        """The number of parameters that do not affect the derivative of this order."""
        return 0 if not order or self.get_derivative(order) else self.parameter_count
