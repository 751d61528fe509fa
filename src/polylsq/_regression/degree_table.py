"""The table that compares the degrees of a fit: SSR, information criteria and F tests."""

import numpy as np
lazy from scipy import special

from polylsq._core.dataset import Array
from polylsq._regression.distributions import compute_f_tail
from polylsq._regression.solving import Solution


def compute_degree_table(solution: Solution) -> tuple[Array, dict[str, Array]]:
    """SSR, AIC, BIC and the sequential F test of the terms of each total degree.

    Returns the series index of each row, and columns with a row for each fitted degree. Seasonal
    terms and covariates are in the model of every row.
    """
    solution, terms = solution.unconstrained, solution.terms
    if solution.model.variables:
        term_degrees = terms.column_degrees[: terms.polynomial.column_count]
    else:
        term_degrees = list(terms.univariate.parameter_degrees)
    degrees, sizes = np.unique(term_degrees, return_counts=True)
    parts = [_compute_degree_columns(part, degrees, sizes) for _, part in solution.iterate_chunks()]
    is_used = degrees <= solution.degree[:, None]
    columns = {name: np.concatenate([part[name] for part in parts])[is_used] for name in parts[0]}
    return np.nonzero(is_used)[0], columns


def _compute_degree_columns(solution: Solution, degrees: Array, sizes: Array) -> dict[str, Array]:
    """`sizes` has the number of terms of each of `degrees`."""
    n, dof, sigma = solution.row_counts[:, None], solution.dof[:, None], solution.sigma[:, None]
    term_counts, exponent = solution.term_counts[:, None], solution.residual_exponent[:, None]
    polynomial_counts = (sizes * (degrees <= solution.degree[:, None])).sum(axis=1, keepdims=True)
    k = term_counts - polynomial_counts + sizes.cumsum()  # the terms up to each degree
    counts = np.arange(1, solution.terms.parameter_count + 1)
    with np.errstate(all="ignore"):
        projections = np.where(counts <= term_counts, solution.projections, 0)
        roots = np.sqrt(np.maximum(solution.ssr_table, 0)), projections
        norm, projection = np.ldexp(roots, exponent.astype(np.int32)) / (solution.noise.sigma or 1)
        is_exact = (sigma == 0) | (dof == 0)
        last_count = np.where(projection != 0, counts, 0).max(axis=1, keepdims=True)
        norm = np.take_along_axis(np.where(is_exact & (counts >= last_count), 0, norm), k - 1, 1)
        squares = (projection if solution.noise.is_known else projection / sigma) ** 2
        # The polynomial's terms follow the others, except for the constant, which is not tested.
        polynomial = term_counts - polynomial_counts + np.arange(sizes.sum())
        squares = np.take_along_axis(squares, polynomial, 1)
        score = np.add.reduceat(squares, sizes.cumsum() - sizes, axis=1) / sizes
        score[:, 0] = np.nan
        if solution.noise.is_known:
            misfit, p = norm**2, special.chdtrc(sizes, score * sizes)
        else:
            misfit, p = n * (2 * np.log(norm) - np.log(n)), compute_f_tail(sizes, dof, score)
        return {
            "degree": np.broadcast_to(degrees, norm.shape),
            **({"n_terms": k} if solution.model.needs_gram else {}),
            "ssr": np.where(k == term_counts, solution.ssr[:, None], norm**2),
            "aic": misfit + 2 * k,
            "bic": misfit + k * np.log(n),
            "f": score,
            "p": p,
        }
