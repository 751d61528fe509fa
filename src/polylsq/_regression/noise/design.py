"""The terms that the noise kernel analyses, for a model that is more than a polynomial in x.

The kernels' `layout` defines orders and the table of rows. A series' orthonormal terms take far
more memory than its solution, so they are computed for a few series at a time.
"""

from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Block, Floats, Metadata
from polylsq._core.options import ALL_ROWS
from polylsq._kernels.regression.noise import layout
from polylsq._regression.chebyshev import Curves
from polylsq._regression.design_matrix import evaluate_stack, get_orthonormal_terms
from polylsq._regression.grouping import Grouping
from polylsq._regression.solving import Solution
from polylsq._regression.tiling import flatten_cells

# The candidates have up to this many degrees more than the choice for independent noise, or up to
# this many polynomial terms: an outlier or a cycle can hide several degrees from that choice.
_EXTRA_DEGREES, _MIN_POLYNOMIAL_TERMS = 2, 15


class Design(NamedTuple):
    """The first `term_count` orthonormal terms of each series of `solution`."""

    solution: Solution
    term_count: int

    @property
    def cell_width(self) -> int:
        """The width of the kernel's record of a cell."""
        return layout.CELL_WIDTH + 4 * self.term_count + 2 * layout.EXTREME_TERMS

    @property
    def extreme_rows(self) -> tuple[slice, slice]:
        """The fields of a cell for the rows of its lowest and its highest residual."""
        start = layout.CELL_WIDTH + 2 * self.term_count
        middle = (start + self.cell_width) // 2
        return slice(start, middle), slice(middle, self.cell_width)

    @property
    def stack_width(self) -> int:
        """The count of numbers in one series' result of `compute_terms`."""
        offsets = self.solution.solver.layout
        return offsets.loadings - offsets.variance_curves

    def subset(self, series: slice | Array) -> Design:
        return Design(self.solution.subset(series), self.term_count)

    def compute_terms(self) -> Curves:
        terms = get_orthonormal_terms(self.solution.solve_all_terms())
        return terms.truncate_stack(self.term_count)


def count_polynomial_terms(solution: Solution) -> Array:
    """The count of polynomial terms for each degree that the solution's model allows."""
    polynomial, degrees = solution.terms.polynomial, range(solution.model.degree + 1)
    return np.array([polynomial.truncate(degree).parameter_count for degree in degrees])


def compute_orders(solution: Solution, term_count: int) -> Array:
    """The order of each series' terms. It exceeds the model's degree + 1 after the last term."""
    if not solution.model.has_auto_degree:
        return 1 + (np.arange(term_count) >= solution.term_counts[:, None])
    polynomial_counts = count_polynomial_terms(solution)
    other_counts = solution.term_counts - polynomial_counts[solution.degree]
    polynomial_indices = np.arange(term_count) - other_counts[:, None]
    return np.asarray(1 + np.searchsorted(polynomial_counts, polynomial_indices, "right"))


def describe_candidates(solution: Solution) -> tuple[Array, Floats, Floats]:
    """Each series' highest term count, its orders, and its projections relative to sigma."""
    max_terms = solution.term_counts
    if solution.model.has_auto_degree:
        counts, degrees = count_polynomial_terms(solution), solution.degree
        min_degree = np.count_nonzero(counts <= _MIN_POLYNOMIAL_TERMS) - 1
        max_degrees = np.maximum(degrees + _EXTRA_DEGREES, min_degree).clip(max=len(counts) - 1)
        max_terms = max_terms + counts[max_degrees] - counts[degrees]
        max_terms = np.minimum(max_terms, solution.max_term_counts) * solution.is_fitted
    term_count = int(max_terms.max(initial=1))
    is_candidate = np.arange(term_count + 1) < max_terms[:, None]
    orders = np.where(is_candidate, compute_orders(solution, term_count + 1), layout.END_ORDER)
    # The terms that every model has stay 0, as a large projection would cost digits.
    projections = np.zeros((len(orders), term_count))
    for span, chunk in solution.iterate_chunks() if solution.model.has_auto_degree else ():
        scales = np.exp2(chunk.residual_exponent) / chunk.sigma
        is_fitted = np.arange(term_count) < chunk.term_counts[:, None]
        is_optional = is_fitted & (orders[span, :-1] > 1)
        projections[span] = np.where(is_optional, chunk.projections[:, :term_count], 0)
        projections[span] *= scales[:, None]
    return max_terms, orders, projections


def evaluate_terms(
    terms: Curves, block: Block, is_used: Array, indices: Array | None, metadata: Metadata
) -> Floats:
    """The terms at the used cells of `block`. `indices` has each such cell's row of `terms`."""
    shape, series_count = block.y.shape, len(terms.records)
    cells = block.map_columns(lambda values: flatten_cells(values, shape)[is_used])
    grouping = None
    if indices is not None:
        grouping = Grouping(indices, 0, np.arange(series_count), series_count)
    return evaluate_stack(terms, cells, grouping, metadata._replace(selection=ALL_ROWS))
