"""Finds the points whose level of a categorical covariate was not fitted."""

from collections.abc import Iterator

import numpy as np

from polylsq._core.dataset import Array, Points
from polylsq._core.errors import DataError
from polylsq._regression.gram.equations import GramEquations
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.terms.covariate import CategoricalTerm

_MAX_LISTED_LEVELS = 10


def _iterate_categories(equations: NormalEquations) -> Iterator[tuple[CategoricalTerm, Array]]:
    """Yield each categorical term, and whether each series has each of its levels."""
    assert isinstance(equations, GramEquations)
    basis, is_present = equations.basis, equations.mark_present_levels()
    for term in basis.terms:
        if isinstance(term, CategoricalTerm):
            yield term, is_present[:, [basis.input_indices[item] for item in term.inputs]]


def mark_absent_levels(
    equations: NormalEquations, at: Points, group_indices: Array | None = None
) -> Array:
    """Whether each series lacks a level of each point. A missing level is not absent."""
    is_absent = np.array(False)
    for term, is_present in _iterate_categories(equations):
        column, indices = at.predictors[term.index], {name: k for k, name in enumerate(term.levels)}
        # Two more columns stand for a level that no series has, and for a missing one.
        table = np.hstack([~is_present, np.tile([True, False], (len(is_present), 1))])
        mapping = np.array([*(indices.get(name, -2) for name in column.levels or ()), -1])
        levels = mapping[np.maximum(np.asarray(column.values), -1).astype(np.intp)]
        is_absent = (
            is_absent | table[slice(None) if group_indices is None else group_indices, levels]
        )
    return is_absent


def check_known_levels(equations: NormalEquations, at: Points) -> None:
    """Raise `DataError` if a point has a level that no series has."""
    for term, is_present in _iterate_categories(equations):
        column = at.predictors[term.index]
        known = [term.levels[k] for k in np.flatnonzero(is_present.any(axis=0))]
        for index, name in enumerate(column.levels or ()):
            if name not in known and (np.asarray(column.values) == index).any():
                listed = ", ".join(map(repr, known[:_MAX_LISTED_LEVELS]))
                listed += ", ..." * (len(known) > _MAX_LISTED_LEVELS)
                raise DataError(
                    f"the covariate {term.name!r} has no level {name!r} in this fit; "
                    f"give one of {listed}"
                )
