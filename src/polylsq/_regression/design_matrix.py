"""The orthonormal design matrix of the fitted rows, with the series concatenated.

With q_j the polynomials that are orthonormal on a series' weighted rows, z[j, i] = √w_i·q_j(x_i).
Each is evaluated in double-double arithmetic and rounded once. As z·z' = I, float64 is enough for
every computation on z, for any range of x. A cell is one value of y: one row of one series.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Batch, Block, Floats, Metadata
from polylsq._core.options import ALL_ROWS
from polylsq._core.rows import as_floats, select_rows
from polylsq._core.threads import split_segments
from polylsq._core.validity import find_used_rows
from polylsq._regression.chebyshev import Curves, Quantity
from polylsq._regression.grouping import Grouping, match_groups, sort_row_indices
from polylsq._regression.inference import compute_checked_sigma
from polylsq._regression.residuals import evaluate_groups, evaluate_series
from polylsq._regression.solving import Solution
from polylsq._regression.tiling import flatten_cells
lazy from polylsq._regression.gram.surfaces import Surfaces

_TASK_ROWS = 2**15


class DesignMatrix(NamedTuple):
    """Series s has the rows from `bounds[s]` up to `bounds[s + 1]`."""

    bounds: Array
    z: Floats  # shape (terms, rows)
    residuals: Floats  # unweighted
    sqrt_weights: Floats | None  # None for equal weights
    sorted_x: Floats | None  # x minus the series' lowest x, if the rows were sorted by it
    cells: Array | None  # each row's index among the cells of all blocks; None if all, in order

    @property
    def weighted_residuals(self) -> Floats:
        return self.residuals if self.sqrt_weights is None else self.residuals * self.sqrt_weights

    @property
    def x_offsets(self) -> Floats:
        assert self.sorted_x is not None
        return self.sorted_x

    @property
    def x_spans(self) -> Floats:
        """The range of x in each series."""
        spans, has_rows = np.zeros(len(self.bounds) - 1), np.diff(self.bounds) > 0
        spans[has_rows] = self.x_offsets[self.bounds[1:][has_rows] - 1]
        return spans

    def mark_distinct_x(self) -> Array:
        """Whether each row is the first of its series with its x."""
        is_new = np.ones(len(self.x_offsets) + 1, bool)
        np.not_equal(self.x_offsets[1:], self.x_offsets[:-1], out=is_new[1:-1])
        is_new[self.bounds] = True
        return is_new[:-1]

    def broadcast_rows(self, per_series: Array) -> Array:
        """Repeat each series' value for its rows. A single value is left to broadcast."""
        return per_series if len(per_series) == 1 else per_series.repeat(np.diff(self.bounds))

    def sum_by_series(self, values: Array) -> Floats:
        if len(self.bounds) == 2:
            return np.array([values.sum()], float)
        totals, has_rows = np.zeros(len(self.bounds) - 1), np.diff(self.bounds) > 0
        totals[has_rows] = np.add.reduceat(values, self.bounds[:-1][has_rows], dtype=float)
        return totals

    def dot_by_series(self, left: Floats, right: Floats) -> Floats:
        """The dot product for each series. BLAS is avoided, as its rounding depends on threads."""
        if len(self.bounds) == 2:
            return np.array([np.einsum("i,i", left, right)])
        return self.sum_by_series(left * right)

    def sum_squares(self, values: Floats) -> Floats:
        return self.dot_by_series(values, values)

    def project_values(self, values: Floats) -> Floats:
        """The projection of `values` onto each term: terms by series."""
        return np.array([self.dot_by_series(term, values) for term in self.z])

    def combine_terms(self, coefficients: Floats) -> Floats:
        """The linear combination of the terms at each row. `coefficients` is terms by series."""
        row_coefficients = map(self.broadcast_rows, coefficients)
        return np.asarray(sum(map(np.multiply, self.z, row_coefficients, strict=True)))

    def compute_leverage(self) -> Floats:
        return np.asarray(np.einsum("ji,ji->i", self.z, self.z))

    @staticmethod
    def compute_variance_factors(leverage: Floats) -> Floats:
        """Var(residual)/sigma² = 1 - h. NaN near h = 1, where the residual is rounding error."""
        return np.where(leverage > 1 - 1e-12, np.nan, 1 - leverage)

    def compute_differences(self, values: Floats) -> Floats:
        """First differences within each series; 0 at its first row."""
        differences = np.zeros(len(values) + 1)
        np.subtract(values[1:], values[:-1], out=differences[1:-1])
        differences[self.bounds] = 0
        return differences[:-1]

    def sum_lag_products(self, values: Floats) -> Floats:
        """For each series, the sum of the products of consecutive values."""
        products = np.zeros(len(values) + 1)
        np.multiply(values[1:], values[:-1], out=products[1:-1])
        products[self.bounds] = 0
        return self.sum_by_series(products[:-1])

    def split_tasks(self) -> list[slice]:
        """Slices of the series, one for each thread task."""
        return split_segments(self.bounds, _TASK_ROWS)


def get_orthonormal_terms(solution: Solution) -> Curves:
    """The stack of each series' orthonormal polynomials; NaN where there is no fit."""
    parts = [part.variance_curves.records for _, part in solution.iterate_chunks()]
    return solution.curves.with_records(np.concatenate(parts))


def unflatten_cells(cells: Array, blocks: Sequence[Block]) -> list[Array]:
    """The inverse of `flatten_cells`, for the concatenated cells of `blocks`."""
    shapes = [block.y.shape for block in blocks]
    if shapes == [cells.shape]:
        return [cells]
    parts = np.split(cells, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
    return [
        np.moveaxis(part.reshape(*shape[1:], shape[0]), -1, 0)
        for part, shape in zip(parts, shapes, strict=True)
    ]


def get_cell_series(shape: tuple[int, ...], grouping: Grouping | None) -> Array | None:
    """The series index of each cell of a y of this shape; None for a single series."""
    if grouping is not None:
        return grouping.get_group_indices()
    return np.arange(math.prod(shape[1:])).repeat(shape[0]) if len(shape) > 1 else None


def evaluate_cells(
    curves: Curves,
    block: Block,
    grouping: Grouping | None,
    metadata: Metadata,
    quantity: Quantity,
    out: Floats | None = None,
) -> Floats:
    """The `quantity` at each cell of `block`, from the curve of the cell's series."""
    if grouping is not None:
        return evaluate_groups(curves, block, grouping, metadata, quantity, out)
    table = None if out is None else unflatten_cells(out, [block])[0]
    return flatten_cells(evaluate_series(curves, block, metadata, quantity, table), block.y.shape)


def evaluate_stack(
    curves: Curves, block: Block, grouping: Grouping | None, metadata: Metadata
) -> Floats:
    """The value of each stacked curve at each cell of `block`: curves by cells."""
    out = np.empty((curves.stack_count, math.prod(block.y.shape)))
    if type(curves) is Curves:
        for curve, row in zip(curves.unstack(), out, strict=True):
            evaluate_cells(curve, block, grouping, metadata, Quantity.VALUE, row)
    else:
        assert isinstance(curves, Surfaces)
        tables = [unflatten_cells(row, [block])[0] for row in out]
        curves.evaluate_block(block, grouping, metadata, Quantity.VALUE, tables)
    return out


def build_design_matrix(
    blocks: Sequence[Block],
    metadata: Metadata,
    batch: Batch,
    terms: Curves,
    curves: Curves | None,
    sort_lines: Curves | None = None,
) -> DesignMatrix:
    """Evaluate the orthonormal `terms`, and the residuals of `curves`, at each used cell.

    Without `curves`, the residuals are y. `sort_lines` are straight lines that give x minus each
    series' lowest x; with them, the rows of each series are sorted by x.
    """
    parts = [
        _evaluate_columns(block, metadata, batch, terms, curves, sort_lines) for block in blocks
    ]
    group_indices, x, w, is_used, residuals, sorted_x, z = (
        column[0] if len(column) == 1 or column[0] is None else np.concatenate(column, axis=-1)
        for column in zip(*parts, strict=True)
    )
    used_cells = None if is_used.all() else np.flatnonzero(is_used)
    cells = sort_row_indices(used_cells, group_indices, sorted_x)
    if cells is not None:
        group_indices, x, w, residuals, sorted_x, z = (
            None if column is None else column.take(cells, axis=-1)
            for column in (group_indices, x, w, residuals, sorted_x, z)
        )
    bounds = np.array([0, len(residuals)])
    if group_indices is not None:
        bounds = np.searchsorted(group_indices, np.arange(len(terms.records) + 1))
    sqrt_weights = None if x is None else 1 / compute_checked_sigma(metadata.noise, x, w)
    if sqrt_weights is not None:
        z *= sqrt_weights
    return DesignMatrix(bounds, z, np.ascontiguousarray(residuals), sqrt_weights, sorted_x, cells)


def _evaluate_columns(
    block: Block,
    metadata: Metadata,
    batch: Batch,
    terms: Curves,
    curves: Curves | None,
    sort_lines: Curves | None,
) -> tuple[Any, ...]:
    """The per-cell columns of one block for `build_design_matrix`; None for any not needed."""
    selected: Any = select_rows(block, slice(None), metadata)[0]
    shape, metadata = selected.y.shape, metadata._replace(selection=ALL_ROWS)
    grouping = x = w = None
    if batch.keys is not None and block.keys is not None:
        grouping = match_groups(batch.keys, block.keys, None)
    group_indices = get_cell_series(shape, grouping)

    def evaluate_block(
        stacked_curves: Curves, quantity: Quantity = Quantity.VALUE, out: Floats | None = None
    ) -> Floats:
        return evaluate_cells(stacked_curves, selected, grouping, metadata, quantity, out)

    z = evaluate_stack(terms, selected, grouping, metadata)
    if curves is None:
        residuals = flatten_cells(as_floats(selected.y), shape)
    else:
        residuals = evaluate_block(curves, Quantity.RESIDUAL)
    is_used = np.isfinite(residuals) & np.isfinite(z[-1])
    if metadata.noise.is_weighted:
        x = flatten_cells(as_floats(selected.x), shape)
        is_used &= np.isfinite(x)
    if selected.w is not None:
        w = flatten_cells(as_floats(selected.w), shape)
        is_used &= find_used_rows(metadata.noise, None, None, w)
    x_offsets = None if sort_lines is None else evaluate_block(sort_lines)
    return group_indices, x, w, is_used, residuals, x_offsets, z
