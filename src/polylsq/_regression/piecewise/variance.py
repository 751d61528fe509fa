"""The standard error of a piecewise curve at a point, from a few terms for each piece."""

import numpy as np

from polylsq._regression.gram.trend import SolutionView
from polylsq._regression.piecewise.curves import PiecewiseCurves
from polylsq._regression.piecewise.solver import PiecewiseSolver
from polylsq._regression.solving import Solution


def select_terms(solution: Solution, curves: PiecewiseCurves) -> PiecewiseCurves:
    """The part of the solver's `curves` that `solution` describes, such as the trend."""
    selected = solution.select_terms(curves) if isinstance(solution, SolutionView) else curves
    assert isinstance(selected, PiecewiseCurves)
    return selected


def compute_pointwise_terms(solution: Solution) -> PiecewiseCurves:
    """A stack whose norm is the standard error for sigma = 1, under the solution's noise model.

    Terms of different pieces are unrelated, so the stack does not give the error of an integral.
    """
    solver, factors = solution.solver, solution.covariance_factors
    assert isinstance(solver, PiecewiseSolver)
    if not len(factors):
        return select_terms(solution, solver.compute_local_terms(solution.equations))
    terms = solution.variance_curves
    assert isinstance(terms, PiecewiseCurves)
    pieces, size = terms.pieces, terms.basis.size
    stacks = pieces.coefficients.reshape(len(factors), terms.piece_count, terms.stack_count, size)
    with np.errstate(invalid="ignore", over="ignore"):
        products = np.einsum("sij,spjk->spik", factors, stacks)
    is_finite = np.isfinite(products).all(axis=(2, 3), keepdims=True)
    triangles = np.linalg.qr(np.where(is_finite, products, 0), mode="r")
    pairs = np.zeros((*triangles.shape, 2))
    pairs[..., 0] = np.where(is_finite, triangles, np.nan)
    header = pieces.records[:, : pieces.header_width]
    records = np.hstack([header, pairs.reshape(len(header), 2 * size * triangles.shape[2])])
    return terms.with_pieces(pieces.with_records(records))
