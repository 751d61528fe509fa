"""The Chebyshev basis in which a model's Gram matrix is summed, and the tables that describe it.

`_kernels.gram.layout` defines inputs, the basis, the recipe and chains. A basis column is
identified by the monomial that has its orders as powers.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.errors import DataError
from polylsq._core.model import MAX_TERMS, Model, count_polynomial_terms
from polylsq._core.model_terms import Variable
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._kernels import gram as kernels
from polylsq._kernels.gram import layout
from polylsq._regression.terms import Levels, build_terms
from polylsq._regression.terms.base import Input, Monomial, create_linear_monomial

CONSTANT: Monomial = frozenset()
_MAX_SIZE = 2 * MAX_TERMS  # chosen powers bring all their divisors, and a category its reference
_NO_REMAINDERS = np.empty((0, 0))


class Inputs(NamedTuple):
    """The kernels' view of some rows: a row of `values` for each input."""

    values: Floats
    remainders: Floats  # of the variables; it has no rows if they are plain floats


class Basis:
    """The columns are the constant, the other terms, and then the polynomial by total degree.

    `model` has only the fields that determine the columns. Get instances from `get_basis`.
    """

    def __init__(self, model: Model, levels: Levels) -> None:
        self.model, self.levels, self.terms = model, levels, build_terms(model, levels)
        self.inputs = self.terms.inputs
        self.input_indices = {item: index for index, item in enumerate(self.inputs)}
        others = self.inputs[self.variable_count :]
        polynomial = sorted(find_divisors(self.terms.polynomial.monomials), key=self._get_sort_key)
        self.monomials = (CONSTANT, *map(create_linear_monomial, others), *polynomial[1:])
        self.column_indices = {monomial: index for index, monomial in enumerate(self.monomials)}
        self.size, self.input_count = len(self.monomials), len(self.inputs)
        self.record_width = layout.get_gram_width(self.input_count, self.size)
        self.kinds = np.array([item.kind for item in self.inputs], np.int64)
        self.recipe, self.chains = self._build_recipe(), self._build_chains()

    @functools.cached_property
    def orders(self) -> Array:
        """The order of each input in each column, with shape (inputs, columns)."""
        orders = np.zeros((self.input_count, self.size), np.int64)
        for column, monomial in enumerate(self.monomials):
            for factor, power in monomial:
                orders[self.input_indices[factor], column] = power
        return orders

    def __reduce__(self) -> tuple[Any, ...]:
        return get_basis, (self.model, self.levels)

    @property
    def variable_count(self) -> int:
        return 1 + len(self.model.variables)

    def compute_inputs(self, points: Points) -> Inputs:
        """`points` holds 1-D kernel arrays of one length."""
        variables = [(points.values, points.tick)]
        variables += [(p.values[:], p.tick) for p in points.predictors[: self.variable_count - 1]]
        values, remainders = np.empty((self.input_count, len(points.values))), _NO_REMAINDERS
        if any(tick != 1 or x.dtype.kind != "f" for x, tick in variables):
            remainders = np.empty_like(values[: len(variables)])
        for index, (x, tick) in enumerate(variables):
            if len(remainders):
                exact = np.ascontiguousarray(x, float if x.dtype.kind == "f" else None)
                kernels.convert_positions(exact, tick, values[index], remainders[index])
            else:
                values[index] = x
        self.terms.write_inputs(points, values[: len(variables)], remainders, values)
        return Inputs(values, remainders)

    def _get_sort_key(self, monomial: Monomial) -> tuple[int, ...]:
        powers = dict(monomial)
        variables = self.inputs[: self.variable_count]
        return sum(powers.values()), *(-powers.get(variable, 0) for variable in variables)

    def _build_recipe(self) -> Array:
        recipe = np.full((self.size, layout.RECIPE_WIDTH), -1, np.int64)
        for fields, monomial in zip(recipe[1:], self.monomials[1:], strict=True):
            # A first power needs one product, and a higher one needs the recurrence.
            factor, power = min(monomial, key=lambda pair: (pair[1], self.input_indices[pair[0]]))
            fields[layout.RECIPE_INPUT] = self.input_indices[factor]
            fields[layout.LOWER] = self.column_indices[set_power(monomial, factor, power - 1)]
            if power > 1:
                second_lower = set_power(monomial, factor, power - 2)
                fields[layout.SECOND_LOWER] = self.column_indices[second_lower]
        return recipe

    def _build_chains(self) -> Array:
        columns: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for column, monomial in enumerate(self.monomials):
            for factor, _ in monomial:
                base = self.column_indices[set_power(monomial, factor, 0)]
                columns[self.input_indices[factor], base].append(column)
        width = layout.CHAIN_COLUMNS + 1 + max(map(len, columns.values()), default=0)
        chains = np.zeros((len(columns), width), np.int64)
        for fields, ((index, base), higher) in zip(chains, sorted(columns.items()), strict=True):
            fields[: layout.CHAIN_COLUMNS + 1 + len(higher)] = index, len(higher) + 1, base, *higher
        return chains if len(chains) else EMPTY_ARRAY


def set_power(monomial: Monomial, factor: Input, power: int) -> Monomial:
    return frozenset(pair for pair in (dict(monomial) | {factor: power}).items() if pair[1])


def find_divisors(monomials: Iterable[Monomial]) -> set[Monomial]:
    """Return every monomial that divides one of these."""
    divisors = set(monomials)
    pending = list(divisors)
    while pending:
        for factor, power in (monomial := pending.pop()):
            if (lower := set_power(monomial, factor, power - 1)) not in divisors:
                divisors.add(lower)
                pending.append(lower)
        if len(divisors) > _MAX_SIZE:
            raise ValueError(
                f"powers and the monomials that divide them exceed the limit of {_MAX_SIZE}; "
                "use lower powers, or fewer variables in each"
            )
    return divisors


def get_basis(model: Model, levels: Levels) -> Basis:
    """Return the basis for these levels. An automatic degree is lowered to the limit on terms."""
    other_count = 2 * sum(period.harmonic_count for period in model.periods)
    other_count += sum(max(len(names) - 1, 0) for names in levels)
    other_count += sum(not covariate.is_categorical for covariate in model.covariates)
    while (count := count_polynomial_terms(model) + other_count) > MAX_TERMS:
        if not (model.has_auto_degree and model.degree > 1):
            raise _create_limit_error(model, levels, count)
        model = model._replace(degree=model.degree - 1)
    columns_only = Model(
        model.degree,
        model.has_auto_degree,
        variables=tuple(Variable(variable.name) for variable in model.variables),
        degrees=model.degrees,
        exponents=model.exponents,
        periods=model.periods,
        covariates=model.covariates,
    )
    return _create_basis(columns_only, levels)


_create_basis = functools.lru_cache(maxsize=32)(Basis)


def _create_limit_error(model: Model, levels: Levels, term_count: int) -> ValueError:
    message = f"the model has {term_count:,} terms, and the limit is {MAX_TERMS}"
    if not any(levels):
        return ValueError(f"{message}; use a lower degree, or fewer variables or harmonics")
    names, covariate = max(zip(levels, model.covariates, strict=True), key=lambda p: len(p[0]))
    return DataError(
        f"{message}: the covariate {covariate.name!r} has at least {len(names):,} levels; "
        "combine levels, or give it as by to fit each level separately"
    )
