"""Reduction of rows to cells in ascending order of x: one cell per distinct x, or per bin.

`rows` is the contiguous table of rows that `layout` defines.
"""

from math import inf

from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer, IntegerPointer
from polylsq._kernels.regression.arrays import fill
from polylsq._kernels.regression.noise import design, layout


def accumulate_bins(
    rows: ArrayView, indices: ArrayView, requests: ArrayView, edges: ArrayView, bins: ArrayView
) -> int:
    """Add each data row to a bin of the series in `indices`, or of series 0 if that is empty.

    `edges` holds the lower edge of each bin of each series, or is empty for bins of equal width.
    """
    cell_width = design.get_cell_width(max(rows.row_count - layout.ROW_TERMS, 0))
    bin_count, positions = bins.column_count // cell_width, rows.floats
    for row in range(rows.column_count):
        series = indices.integers[row] if indices.row_count else 0
        if edges.row_count:
            index = _search_edges(edges[series].floats, bin_count, positions[row])
        else:
            index = min(max(int(positions[row] * bin_count), 0), bin_count - 1)
        cell = bins[series].floats + index * cell_width
        _add_row(cell, rows, row, requests[series].floats)
    return 0


@routine
def _search_edges(edges: FloatPointer, edge_count: int, position: float) -> int:
    """Return the index of the last edge at or below `position`, by branchless binary search."""
    index = 0
    while edge_count > 1:
        half = edge_count // 2
        index += half * (edges[index + half] <= position)
        edge_count -= half
    return index


@routine
def _add_row(cell: FloatPointer, rows: ArrayView, row: int, request: FloatPointer) -> None:
    position = rows.floats[row]
    sqrt_weight = (
        rows[2].floats[row] * request[layout.SQRT_WEIGHT_SCALE] if rows.row_count > 2 else 1.0
    )
    residual = rows[1].floats[row] * sqrt_weight * request[layout.RESIDUAL_SCALE]
    if rows.row_count > layout.ROW_TERMS:
        design.add_terms(cell, rows, row, sqrt_weight, residual)
    cell[layout.ROW_COUNT] += 1.0
    cell[layout.WEIGHT] += sqrt_weight * sqrt_weight
    cell[layout.POSITION_SUM] += sqrt_weight * sqrt_weight * position
    cell[layout.RESIDUAL_SUM] += sqrt_weight * residual
    cell[layout.SQUARE_SUM] += residual * residual
    cell[layout.MIN_RESIDUAL] = (
        residual if residual < cell[layout.MIN_RESIDUAL] else cell[layout.MIN_RESIDUAL]
    )
    cell[layout.MAX_RESIDUAL] = (
        residual if residual > cell[layout.MAX_RESIDUAL] else cell[layout.MAX_RESIDUAL]
    )
    cell[layout.MIN_POSITION] = (
        position if position < cell[layout.MIN_POSITION] else cell[layout.MIN_POSITION]
    )
    cell[layout.MAX_POSITION] = (
        position if position > cell[layout.MAX_POSITION] else cell[layout.MAX_POSITION]
    )


@routine
def merge_tied_rows(
    rows: ArrayView,
    first_row: int,
    row_count: int,
    order: IntegerPointer,
    request: FloatPointer,
    cells: FloatPointer,
) -> int:
    """Write a cell for each distinct position, and return their count. `order` sorts the rows."""
    positions, cell_count, previous = rows.floats + first_row, 0, -inf
    term_count = max(rows.row_count - layout.ROW_TERMS, 0)
    cell_width = design.get_cell_width(term_count)
    for rank in range(row_count):
        if positions[order[rank]] > previous or not cell_count:
            cell = cells + cell_count * cell_width
            fill(cell, layout.MIN_RESIDUAL, 0.0)
            fill(cell + layout.CELL_WIDTH, 2 * term_count, 0.0)
            cell[layout.MIN_RESIDUAL] = cell[layout.MIN_POSITION] = inf
            cell[layout.MAX_RESIDUAL] = cell[layout.MAX_POSITION] = -inf
            cell_count, previous = cell_count + 1, positions[order[rank]]
        _add_row(cells + (cell_count - 1) * cell_width, rows, first_row + order[rank], request)
    return cell_count


@routine
def _is_before(positions: FloatPointer, left: int, right: int) -> bool:
    return (positions[left] < positions[right]) | (
        (positions[left] == positions[right]) & (left < right)
    )


@routine
def sort_indices(positions: FloatPointer, count: int, order: IntegerPointer) -> None:
    """Shell-sort `order` by position. Ties go by index, so the initial order does not matter."""
    is_sorted = True
    for rank in range(1, count):
        is_sorted &= _is_before(positions, order[rank - 1], order[rank])
    gap = 0 if is_sorted else count
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for rank in range(gap, count):
            index, target = order[rank], rank
            while target >= gap and _is_before(positions, index, order[target - gap]):
                order[target], target = order[target - gap], target - gap
            order[target] = index
