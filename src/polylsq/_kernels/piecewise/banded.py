"""Cholesky factorization of a banded matrix with a dense border, in double-double arithmetic.

Only the lower triangle is stored. The last row of the border is the right-hand side, so that the
factorization leaves the projections in it, and the SSR on its diagonal.
"""

from typing import NamedTuple

from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit import simd
from polylsq._kernels.jit.compiler import always_inline, routine
from polylsq._kernels.jit.memory import DoubleDoublePointer
from polylsq._kernels.jit.simd import Vector


class Shape(NamedTuple):
    band_rows: int
    bandwidth: int  # the number of diagonals below the main one
    size: int  # the number of unknowns; the right-hand side is the row with this index


@routine
def locate_entry(shape: Shape, row: int, column: int) -> int:
    """The index in storage of an entry, or of its transpose."""
    always_inline()
    i, j = max(row, column), min(row, column)
    if i < shape.band_rows:
        return i * (shape.bandwidth + 1) + i - j
    return shape.band_rows * (shape.bandwidth + 1) + (i - shape.band_rows) * (shape.size + 1) + j


@routine
def count_entries(shape: Shape) -> int:
    return locate_entry(shape, shape.size, shape.size) + 1


@routine
def _find_next_row(shape: Shape, row: int, column: int) -> int:
    """The next row after `row` that has an entry in `column`."""
    always_inline()
    return row + 1 if row < column + shape.bandwidth else max(row + 1, shape.band_rows)


@routine
def factorize_matrix(
    shape: Shape, matrix: DoubleDoublePointer, min_band_pivot: Vector, min_border_pivot: Vector
) -> Vector:
    """Replace `matrix` by its factor L, with the diagonal inverted.

    Return the index of the first pivot that is too small, or the size if there is none.
    """
    supported_count = simd.splat(0.0)
    for j in range(shape.size):
        diagonal = locate_entry(shape, j, j)
        min_pivot = min_band_pivot if j < shape.band_rows else min_border_pivot
        is_supported = (supported_count == j) & (matrix[diagonal].hi > min_pivot)
        supported_count = simd.where(is_supported, j + 1, supported_count)
        matrix[diagonal] = inverse_norm = dd.reciprocal_sqrt(matrix[diagonal])
        i = _find_next_row(shape, j, j)
        while i <= shape.size:
            entry = matrix[locate_entry(shape, i, j)] * inverse_norm
            matrix[locate_entry(shape, i, j)] = entry
            k = _find_next_row(shape, j, j)
            while k <= i:
                target, other = locate_entry(shape, i, k), matrix[locate_entry(shape, k, j)]
                matrix[target] = dd.multiply_add(-entry, other, matrix[target])
                k = _find_next_row(shape, k, j)
            i = _find_next_row(shape, i, j)
    return supported_count


@routine
def solve_transposed(
    shape: Shape, factor: DoubleDoublePointer, values: DoubleDoublePointer
) -> None:
    """Replace `values` by the solution a of L'·a = values."""
    for reverse_index in range(shape.size):
        j = shape.size - 1 - reverse_index
        remainder, i = values[j], _find_next_row(shape, j, j)
        while i < shape.size:
            remainder = dd.multiply_add(-factor[locate_entry(shape, i, j)], values[i], remainder)
            i = _find_next_row(shape, i, j)
        values[j] = remainder * factor[locate_entry(shape, j, j)]


@routine
def invert_selected(shape: Shape, factor: DoubleDoublePointer, out: DoubleDoublePointer) -> None:
    """Write the entries of (L·L')⁻¹ within the band and the border, by Takahashi's recurrence."""
    for reverse_index in range(shape.size):
        j = shape.size - 1 - reverse_index
        inverse_norm = diagonal = factor[locate_entry(shape, j, j)]
        i = _find_next_row(shape, j, j)
        while i < shape.size:
            total, k = dd.create(0.0), _find_next_row(shape, j, j)
            while k < shape.size:
                entry = factor[locate_entry(shape, k, j)]
                total = dd.multiply_add(-entry, out[locate_entry(shape, i, k)], total)
                k = _find_next_row(shape, k, j)
            out[locate_entry(shape, i, j)] = total = total * inverse_norm
            diagonal = dd.multiply_add(-factor[locate_entry(shape, i, j)], total, diagonal)
            i = _find_next_row(shape, i, j)
        out[locate_entry(shape, j, j)] = diagonal * inverse_norm
