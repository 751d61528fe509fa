"""Square-root moments of ranges of rows, and a segment tree that gives any range in O(log n).

A factor is the decomposition U'DU of the moments of the columns (x - origin)**degree, ..., 1, the
shared columns and y. It is a square matrix with D on the diagonal and the unit triangle U above
it, followed by the origin. The last element of D is the SSR. Rows are added by rotations without
square roots (Gentleman, 1973), so the SSR is a sum of positive terms, and is accurate even when
it is 1e-20 of the sum of squares.

Powers descend so that omitting the first rows of a factor minimises over the highest coefficients,
which are those that may change at a knot. What remains is a *message*: the SSR of everything on one
side of the knot, as a function of the continuous derivatives and the shared coefficients.

Routines that take `Any` accept one factor or a tile of them.
"""

from typing import Any

from polylsq._kernels.jit import LANES, memory
from polylsq._kernels.jit.compiler import always_inline, routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer

Shape = tuple[int, int]  # terms, width

EMPTY_PIVOT = 1e-200  # positive, so that a rotation needs no branch
_RIDGE = 1e-22  # keeps an aliased shared column, of norm 1, from fitting its rounding errors


@routine
def clear_factor(factor: Any, origin: float, width: int) -> None:
    always_inline()
    for k in range(width * width):
        factor[k] = 0.0
    for k in range(width):
        factor[k * width + k] = EMPTY_PIVOT
    factor[width * width] = origin


@routine
def copy_factor(target: Any, source: Any, width: int) -> None:
    always_inline()
    for k in range(width * width + 1):
        target[k] = source[k]


@routine
def _add_row(factor: Any, row: Any, weight: Any, first_column: int, width: int) -> None:
    always_inline()
    for j in range(first_column, width - 1):
        line, value = factor + j * width, row[j]
        weighted = weight * value
        pivot = line[j] + weighted * value
        inverse = 1.0 / pivot
        cosine, sine = line[j] * inverse, weighted * inverse
        line[j], weight = pivot, weight * cosine
        for k in range(j + 1, width):
            element = row[k]
            row[k] = element - value * line[k]
            line[k] = cosine * line[k] + sine * element
    factor[width * width - 1] += weight * row[width - 1] * row[width - 1]


@routine
def add_factor(
    target: Any, source: Any, first_row: int, is_shifted: bool, row: Any, shape: Shape
) -> None:
    """Add the rows of `source` from `first_row`. Unless `is_shifted`, the origins are equal."""
    always_inline()
    terms, width = shape
    shift = source[width * width] - target[width * width]
    for i in range(first_row, width - 1):
        for k in range(width):
            row[k] = source[i * width + k]  # zero below the diagonal
        row[i] = source[i * width + i]
        weight = row[i]
        row[i] = 1.0
        if is_shifted and i < terms:
            for step in range(1, terms):
                for k in range(terms - step):
                    row[k] += shift * row[k + 1]
            _add_row(target, row, weight, 0, width)
        else:
            _add_row(target, row, weight, i, width)
    target[width * width - 1] += source[width * width - 1]


@routine
def merge_factor(
    target: FloatPointer, source: FloatPointer, first_row: int, row: FloatPointer, shape: Shape
) -> None:
    """Call `add_factor` on single factors, without inlining it."""
    add_factor(target, source, first_row, True, row, shape)


@routine
def _add_rows(
    factor: FloatPointer, rows: ArrayView, start: int, end: int, row: FloatPointer, shape: Shape
) -> None:
    terms, width = shape
    for index in range(start, end):
        values, power = rows[index].floats, 1.0
        for k in range(terms):
            row[terms - 1 - k] = power
            power *= values[0] - factor[width * width]
        for k in range(terms, width):
            row[k] = values[2 + k - terms]
        _add_row(factor, row, values[1], 0, width)


@routine
def _get_leaf_size(rows: ArrayView, tree: ArrayView) -> int:
    always_inline()
    return (rows.row_count - 1) // (tree.row_count // 2) + 1


@routine
def factor_range(
    factor: FloatPointer, rows: ArrayView, tree: ArrayView, start: int, end: int, origin: float,
    row: FloatPointer, shape: Shape,
) -> None:  # fmt: skip
    """Write the factor of the rows from `start` to `end`."""
    terms, width = shape
    clear_factor(factor, origin, width)
    for k in range(terms, width - 1):
        factor[k * width + k] = _RIDGE
    leaf_size, leaf_count = _get_leaf_size(rows, tree), tree.row_count // 2
    low, high = (start + leaf_size - 1) // leaf_size, end // leaf_size
    _add_rows(factor, rows, start, min(low * leaf_size, end), row, shape)
    _add_rows(factor, rows, max(low, high) * leaf_size, end, row, shape)
    low, high = low + leaf_count, high + leaf_count
    while low < high:
        if low & 1:
            merge_factor(factor, tree[low].floats, 0, row, shape)
        if high & 1:
            merge_factor(factor, tree[high - 1].floats, 0, row, shape)
        low, high = (low + 1) >> 1, high >> 1


def build_tree(
    rows: ArrayView, tree: ArrayView, first: int, last: int, terms: int, width: int
) -> int:
    """Write the nodes from `last` - 1 down to `first`. Node k merges nodes 2k and 2k + 1."""
    workspace = memory.allocate_heap(width // LANES + 1)
    row, shape = workspace.floats, (terms, width)
    leaf_size, leaf_count = _get_leaf_size(rows, tree), tree.row_count // 2
    for node in range(last - 1, first - 1, -1):
        factor = tree[node].floats
        if node < leaf_count:
            copy_factor(factor, tree[2 * node].floats, width)
            merge_factor(factor, tree[2 * node + 1].floats, 0, row, shape)
        else:
            start = (node - leaf_count) * leaf_size
            clear_factor(factor, rows[min(start, rows.row_count - 1)].floats[0], width)
            _add_rows(factor, rows, start, min(start + leaf_size, rows.row_count), row, shape)
    memory.free_heap(workspace)
    return 0


def factor_cells(
    rows: ArrayView, tree: ArrayView, bounds: ArrayView, cells: ArrayView, terms: int, width: int
) -> int:
    """Write the factor of the rows between each pair of consecutive `bounds`."""
    workspace = memory.allocate_heap(width // LANES + 1)
    for cell in range(cells.row_count):
        start, end = bounds.integers[cell], bounds.integers[cell + 1]
        origin = rows[min(start, rows.row_count - 1)].floats[0]
        factor = cells[cell].floats
        factor_range(factor, rows, tree, start, end, origin, workspace.floats, (terms, width))
    memory.free_heap(workspace)
    return 0
