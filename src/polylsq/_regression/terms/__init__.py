"""The design columns of a model.

To add a kind of term, implement `Term` in a module of this package and append it in `build_terms`.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from polylsq._core.dataset import Floats, Points
from polylsq._core.model import Model, Order, list_exponents
from polylsq._regression.terms.base import Domain, Input, Monomial, Term
from polylsq._regression.terms.polynomial import PolynomialTerm
from polylsq._regression.terms.surface import SurfaceTerm
lazy from polylsq._regression.terms.covariate import CategoricalTerm, CovariateTerm
lazy from polylsq._regression.terms.fourier import FourierTerm

Levels = tuple[tuple[str, ...], ...]  # the sorted levels of each covariate; empty for a number


class ModelTerms(Term):
    """The concatenated terms of a model. The polynomial is first: only it has a degree."""

    __slots__ = ("_column_count", "others", "polynomial")

    def __init__(self, polynomial: PolynomialTerm | SurfaceTerm, *others: Term) -> None:
        self.polynomial, self.others = polynomial, others
        self._column_count = sum(term.column_count for term in self)

    def __iter__(self) -> Iterator[Term]:
        return iter((self.polynomial, *self.others))

    @property
    def piece(self) -> ModelTerms:
        """The columns of one piece, which are all of them for a model without knots."""
        return self

    @property
    def univariate(self) -> PolynomialTerm:
        """The polynomial of a model that has one variable."""
        assert isinstance(self.polynomial, PolynomialTerm)
        return self.polynomial

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(item for term in self for item in term.inputs)

    @property
    def domains(self) -> tuple[Domain, ...]:
        return tuple(domain for term in self for domain in term.domains)

    def write_inputs(
        self, points: Points, variables: Floats, remainders: Floats, out: Floats
    ) -> None:
        for term in self:
            input_count = len(term.inputs)
            term.write_inputs(points, variables, remainders, out[:input_count])
            out = out[input_count:]

    @property
    def monomials(self) -> tuple[Monomial, ...]:
        return tuple(monomial for term in self for monomial in term.monomials)

    @property
    def column_count(self) -> int:
        return self._column_count

    @property
    def active_columns(self) -> tuple[int, ...]:
        return tuple(
            columns.start + index
            for term, columns in self.get_column_slices()
            for index in term.active_columns
        )

    @property
    def parameter_count(self) -> int:
        return sum(term.parameter_count for term in self)

    @property
    def column_degrees(self) -> list[int]:
        """The total degree of each column of the polynomial, and 0 for the other columns."""
        degrees = [sum(power for _, power in monomial) for monomial in self.polynomial.monomials]
        return degrees + [0] * (self.column_count - len(degrees))

    def format_columns(self, *variables: str) -> list[str]:
        return [name for term in self for name in term.format_columns(*variables)]

    def get_labels(self, variables: Sequence[str]) -> Sequence[int | str]:
        """An identifier for each column: its power in a plain polynomial, or else its name."""
        is_plain = not self.others and isinstance(self.polynomial, PolynomialTerm)
        return range(self.column_count) if is_plain else self.format_columns(*variables)

    def differentiate(self, coefficients: Floats, order: Order) -> Floats:
        parts = [
            term.differentiate(coefficients[..., columns], order)
            for term, columns in self.get_column_slices()
        ]
        return np.concatenate(parts, axis=-1)

    def get_derivative(self, order: Order) -> ModelTerms:
        others = (term.get_derivative(order) for term in self.others)
        return ModelTerms(self.polynomial.get_derivative(order), *filter(None, others))

    def count_vanishing_parameters(self, order: Order) -> int:
        return sum(term.count_vanishing_parameters(order) for term in self)

    def get_column_slices(self) -> list[tuple[Term, slice]]:
        slices, start = [], 0
        for term in self:
            slices.append((term, slice(start, start + term.column_count)))
            start += term.column_count
        return slices

    def truncate(self, degree: int) -> ModelTerms:
        """The terms of a series for which this degree was chosen."""
        return ModelTerms(self.polynomial.truncate(degree), *self.others)


def build_terms(model: Model, levels: Levels = ()) -> ModelTerms:
    """Every origin in `model` must be resolved: none may still stand for the earliest date."""
    domains = [(variable.origin or 0, variable.unit) for variable in model.list_variables()]
    polynomial = (
        SurfaceTerm(list_exponents(model), tuple(domains))
        if model.variables
        else PolynomialTerm(model.degree, model.powers, model.through, *domains[0])
    )
    others: list[Term] = [FourierTerm(period, model.unit) for period in model.periods]
    for index, (name, is_categorical) in enumerate(model.covariates):
        position = len(model.variables) + index
        others.append(
            CategoricalTerm(name, position, levels[index])
            if is_categorical
            else CovariateTerm(name, position)
        )
    return ModelTerms(polynomial, *others)
