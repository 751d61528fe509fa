"""The test for curvature in a model with several terms.

Each candidate is a term that the model lacks: the next power of a variable, the square of a
numeric covariate, the next product of variables, or a higher power within one piece.
The smallest p-value of their F tests is multiplied by their number (Bonferroni).
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from polylsq._core.dataset import Array, Floats
from polylsq._core.model import Model, list_exponents
from polylsq._regression.design_matrix import DesignMatrix
from polylsq._regression.diagnostics.inputs import InputRows
from polylsq._regression.diagnostics.patterns import compute_added_term_p
from polylsq._regression.solving import Solution
lazy from polylsq._regression.diagnostics.pieces import iterate_local_terms

_MAX_PRODUCTS = 100  # each candidate costs a pass over the design matrix
_MIN_RELATIVE_NORM = 1e-10  # squared; with less left, the model already spans the candidate

Powers = tuple[int, ...]  # of each input


class CurvatureTest(NamedTuple):
    """An item for each series."""

    p: Floats
    powers: Array  # of each input, in the most significant candidate
    fraction: Floats  # of SSR that it would remove
    robust_score: Floats  # its t statistic, allowing for autocorrelation and heteroscedasticity


def list_candidates(model: Model, degree: int, inputs: Sequence[InputRows]) -> list[Powers]:
    """The terms to test in a series of this total degree."""
    exponents = list_exponents(model) if model.variables else [(k,) for k in range(degree + 1)]
    padding = (0,) * len(model.covariates)
    present = {powers + padding for powers in exponents if sum(powers) <= degree}
    if model.powers:
        present = {powers for powers in present if powers[0] in model.powers}
    present.add(constant := (0,) * len(inputs))

    def shift_power(powers: Powers, index: int, step: int) -> Powers:
        return (*powers[:index], powers[index] + step, *powers[index + 1 :])

    variables = range(1 + len(model.variables))
    adjacent = {shift_power(powers, index, 1) for powers in present for index in variables}
    candidates = [
        powers
        for powers in sorted(adjacent - present, key=lambda p: (sum(p), [-power for power in p]))
        if all(shift_power(powers, i, -1) in present for i in variables if powers[i])
    ]
    covariates = range(len(variables), len(inputs))
    return [
        *(powers for powers in candidates if max(powers) == sum(powers)),
        *(shift_power(constant, i, 2) for i in covariates if inputs[i].spans is not None),
        *[powers for powers in candidates if max(powers) < sum(powers)][:_MAX_PRODUCTS],
    ]


def run_curvature_tests(
    solution: Solution,
    design: DesignMatrix,
    inputs: Sequence[InputRows],
    e: Floats,
    is_ordered: bool,
) -> CurvatureTest:
    """`e` is orthogonal to the terms. `is_ordered` is false if x does not order the rows."""
    series_count, dof = solution.series_count, solution.dof
    masks: dict[Powers, Array] = {}
    for degree in np.unique(solution.degree[solution.is_fitted]).tolist():
        for powers in list_candidates(solution.model, degree, inputs):
            masks[powers] = masks.get(powers, False) | (solution.degree == degree)
    weights = np.ones(len(e))
    if (sqrt_weights := design.sqrt_weights) is not None:  # scaled, as their squares may overflow
        weights = sqrt_weights / design.broadcast_rows(design.sum_by_series(sqrt_weights))

    @functools.cache
    def evaluate_factor(index: int, order: int) -> Floats:
        u = 2 * inputs[index].compute_positions(design) - 1
        return np.asarray(chebyshev.chebval(u, np.eye(order + 1)[order]))

    def iterate_candidates() -> Iterator[tuple[Powers, Floats, Array]]:
        """Yield each term with the number of tests that it stands for in each series."""
        for powers, mask in masks.items():
            factors = (evaluate_factor(i, order) for i, order in enumerate(powers) if order)
            yield powers, np.asarray(math.prod(factors, start=weights)), mask
        if solution.model.pieces and len(e):
            powers = (solution.model.degree + 1, *[0] * (len(inputs) - 1))
            yield from ((powers, *t) for t in iterate_local_terms(solution, design, weights, e))

    squares, test_counts = design.sum_squares(e), np.zeros(series_count)
    fractions, best_term = np.full(series_count, -1.0), np.zeros(len(e))
    best_powers = np.zeros((series_count, len(inputs)), np.int64)
    for powers, term, counts in iterate_candidates():
        total = design.sum_squares(term)
        squared_norm = total - (design.project_values(term) ** 2).sum(axis=0)
        is_testable = (counts > 0) & (squared_norm > _MIN_RELATIVE_NORM * total)
        fraction = design.dot_by_series(term, e) ** 2 / (squared_norm * squares)
        test_counts += is_testable * counts
        if (is_best := is_testable & (fraction > fractions)).any():
            fractions[is_best], best_powers[is_best] = fraction[is_best], powers
            best_term = np.where(design.broadcast_rows(is_best), term, best_term)
    p = np.minimum(test_counts * compute_added_term_p(fractions.clip(0, 1), dof), 1)
    score = _compute_robust_score(design, best_term, e, is_ordered)
    return CurvatureTest(np.where(fractions >= 0, p, np.nan), best_powers, fractions, score)


def _compute_robust_score(
    design: DesignMatrix, term: Floats, e: Floats, is_ordered: bool
) -> Floats:
    """White's t statistic, deflated as for an AR(1) regressor and AR(1) noise."""
    term = term - design.combine_terms(design.project_values(term))
    product, squared_norm = design.dot_by_series(term, e), design.sum_squares(term)
    e = e - term * design.broadcast_rows(product / squared_norm)
    variance = design.sum_squares(term * e)
    if is_ordered:
        rho = design.sum_lag_products(e) / design.sum_squares(e)
        rho = np.maximum(rho * design.sum_lag_products(term) / squared_norm, 0)
        variance = variance * np.nan_to_num((1 + rho) / (1 - rho), nan=1)
    return np.asarray(np.abs(product) / np.sqrt(variance))
