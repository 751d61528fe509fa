"""Sums a series that has a categorical covariate of many levels, without its indicator columns.

The rows of each level are summed as a group, in the basis of the other terms. An indicator is
constant within a level, so its entries of the Gram matrix follow from the levels' sums.
"""

import numpy as np

from polylsq._core.dataset import Block, Floats, PredictorColumn
from polylsq._regression.gram.basis import Basis, get_basis
from polylsq._regression.gram.equations import GramEquations, locate_pairs
from polylsq._regression.grouping import Grouping
from polylsq._regression.terms.base import create_linear_monomial
from polylsq._regression.terms.covariate import CategoricalTerm

_MIN_LEVELS = 8
_MIN_ROWS = 2**13


def find_widest_category(block: Block, basis: Basis) -> CategoricalTerm | None:
    """Return the covariate with the most levels, if summing by level is faster."""
    terms = [term for term in basis.terms if isinstance(term, CategoricalTerm)]
    if not terms or block.y.ndim > 1 or len(block.y) < _MIN_ROWS:
        return None
    widest = max(terms, key=lambda term: len(term.levels))
    return widest if len(widest.levels) >= _MIN_LEVELS else None


def remove_levels(basis: Basis, term: CategoricalTerm) -> Basis:
    """Return the basis in which `term` has only its first level."""
    levels = list(basis.levels)
    levels[term.index - len(basis.model.variables)] = term.levels[:1]
    return get_basis(basis.model, tuple(levels))


def group_by_level(block: Block, term: CategoricalTerm) -> tuple[Block, Grouping]:
    """Group the rows by level, and give them all the first one, unless theirs is missing."""
    predictors, level_count = list(block.predictors), len(term.levels)
    indices = term.find_level_indices(predictors[term.index])
    predictors[term.index] = PredictorColumn(-(indices < 0).view(np.int8), levels=term.levels[:1])
    grouping = Grouping(np.maximum(indices, 0), 0, np.arange(level_count), level_count)
    return block._replace(predictors=tuple(predictors)), grouping


def join_levels(by_level: GramEquations, term: CategoricalTerm, basis: Basis) -> Floats:
    """Return the record in `basis`, from the records of the groups of `group_by_level`."""
    total = by_level.merge_parts(by_level.records[None].copy())
    out = by_level.with_records(total).convert_to_basis(basis)
    levels = np.flatnonzero(by_level.row_counts > 0)
    inputs = np.array([basis.input_indices[item] for item in term.inputs])
    if len(levels):
        out.ranges[0, inputs] = 0
    out.ranges[0, inputs[levels], 1, 0] = 1
    if len(levels) < 2:  # a constant input is mapped to 0
        out.ranges[0, inputs[levels], 0, 0] = 1
        return out.records

    # Merging with a record of zeros that has the joint ranges puts each level on those ranges.
    total[:, by_level.sum_fields] = 0
    parts = by_level.merge_records(by_level.records[levels], total.repeat(len(levels), axis=0))
    kept = np.array([*(basis.column_indices[m] for m in by_level.basis.monomials), basis.size])
    indicators = np.array([basis.column_indices[create_linear_monomial(i)] for i in term.inputs])
    sums = out.records[0, out.sum_fields].reshape(-1, 2)
    level_sums: Floats = parts[:, by_level.sum_fields].reshape(len(levels), -1, 2)
    # Σw·c on each level and on all, for each other column c. An indicator is mapped to ±1.
    positions = np.arange(len(kept))
    own, overall = level_sums[:, locate_pairs(positions, 0)], sums[locate_pairs(kept, 0)]
    columns = indicators[levels]
    products = _add_exactly(2 * own, -overall)
    sums[locate_pairs(columns[:, None], kept)] = products
    sums[locate_pairs(columns[:, None], columns)] = _add_exactly(-products[:, :1], -2 * own[:, 0])
    sums[locate_pairs(columns, columns)] = overall[0]
    return out.records


def _add_exactly(a: Floats, b: Floats) -> Floats:
    """Add double-doubles, whose two parts are on the last axis."""
    total = a[..., 0] + b[..., 0]
    rounded_b = total - a[..., 0]
    error = (a[..., 0] - (total - rounded_b)) + (b[..., 0] - rounded_b) + (a[..., 1] + b[..., 1])
    high = total + error
    return np.stack([high, error - (high - total)], axis=-1)
