"""Finds the models that a Gram matrix determines: those whose terms are columns of its basis."""

from collections.abc import Sequence

from polylsq._core.model import MAX_TERMS, Model, count_polynomial_terms, list_exponents
from polylsq._regression.gram.basis import Basis, get_basis
from polylsq._regression.terms import Levels
from polylsq._regression.terms.covariate import sort_levels


def contains_model(basis: Basis, model: Model) -> bool:
    """Both have the same inputs. An automatic degree is first lowered to the limit on terms."""
    if model.has_auto_degree:
        model = get_basis(model, basis.levels).model
    if count_polynomial_terms(model) > MAX_TERMS:
        return False
    variables = basis.inputs[: basis.variable_count]
    return all(
        frozenset(pair for pair in zip(variables, powers, strict=True) if pair[1])
        in basis.column_indices
        for powers in list_exponents(model)
    )


def find_max_total_degree(basis: Basis) -> int:
    """The highest degree whose terms are all in `basis`."""
    model = basis.model._replace(degree=0, has_auto_degree=False, degrees=None, exponents=None)
    while contains_model(basis, higher := model._replace(degree=model.degree + 1)):
        model = higher
    return model.degree


def find_common_polynomial(bases: Sequence[Basis], fallback: Model) -> Model:
    """The model of a basis that all of `bases` contain, or else `fallback`."""
    for candidate in sorted(bases, key=lambda basis: basis.model.degree):
        if all(contains_model(basis, candidate.model) for basis in bases):
            return candidate.model
    return fallback


def merge_levels(bases: Sequence[Basis]) -> Levels:
    by_covariate = zip(*(basis.levels for basis in bases), strict=True)
    return tuple(sort_levels(set().union(*names)) for names in by_covariate)


def limit_degree(model: Model, levels: Levels) -> Model:
    """Lower an automatic degree to the limit on terms. Raise if another model exceeds it."""
    return model._replace(degree=get_basis(model, levels).model.degree)


def replace_polynomial(model: Model, polynomial: Model) -> Model:
    return model._replace(
        degree=polynomial.degree,
        has_auto_degree=polynomial.has_auto_degree,
        degrees=polynomial.degrees,
        exponents=polynomial.exponents,
    )
