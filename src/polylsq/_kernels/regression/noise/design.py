"""The columns of a model whose terms are given by their values at the rows.

A covariate, a sinusoid or a second variable varies within a cell. Each column therefore has
*contrasts* after its cells: entries whose cross products equal those within the cells. For ties,
they are the rows' deviations from their cell's mean. For bins, they are the Cholesky factor of the
cross products within all bins, which follow from the cell sums because the terms are orthonormal.

A *score* is the product of a term and the residual. `layout` defines cells, orders and rows.
"""

from math import pi, sin, sqrt
from typing import NamedTuple

from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer, IntegerPointer
from polylsq._kernels.regression.arrays import copy, dot, fill
from polylsq._kernels.regression.noise import layout

_MIN_PIVOT = 1e-11  # a smaller sum of squares within bins is rounding error in a term of norm 1
# An outlier record is its cell's index (-1 if unused), its residual, and then an extreme row.
_OUTLIER_CELL, _OUTLIER_RESIDUAL, _OUTLIER_ROW = range(3)


class Design(NamedTuple):
    term_count: int  # 0 for a polynomial in x, which is evaluated at the cells' positions
    contrast_capacity: int
    rows: FloatPointer  # not read for a binned series
    row_stride: int
    order: IntegerPointer  # sorts the series' rows, counted from `first_row`
    first_row: int
    cell: FloatPointer  # a copy of one cell, without its outliers
    outliers: FloatPointer
    gains: FloatPointer  # see `estimate_within_covariance`
    covariance: FloatPointer
    scores: FloatPointer  # the sum of each term's scores within each cell: cells by terms


@routine
def get_cell_width(term_count: int) -> int:
    extra_width = 2 * term_count + 2 * (layout.EXTREME_TERMS + term_count)
    return layout.CELL_WIDTH + (extra_width if term_count else 0)


@routine
def _get_extreme_row(cell: FloatPointer, term_count: int, is_high: bool) -> FloatPointer:
    offset = layout.EXTREME_TERMS + term_count if is_high else 0
    return cell + (layout.CELL_WIDTH + 2 * term_count + offset)


@routine
def _get_outlier(design: Design, index: int) -> FloatPointer:
    return design.outliers + index * (_OUTLIER_ROW + layout.EXTREME_TERMS + design.term_count)


@routine
def get_design_size(cell_count: int, term_count: int) -> int:
    """Return the count of numbers that `create_design` needs."""
    return (1 + layout.MAX_OUTLIERS) * get_cell_width(term_count) + term_count * (
        3 + term_count + cell_count
    )


@routine
def create_design(
    term_count: int, contrast_capacity: int, rows: ArrayView, order: IntegerPointer,
    first_row: int, storage: FloatPointer,
) -> Design:  # fmt: skip
    cell_width = get_cell_width(term_count)
    gains = storage + (1 + layout.MAX_OUTLIERS) * cell_width
    covariance = gains + 3 * term_count
    return Design(
        term_count, contrast_capacity, rows.floats, rows.row_stride // 8, order, first_row, storage,
        storage + cell_width, gains, covariance, covariance + term_count * term_count,
    )  # fmt: skip


@routine
def add_terms(
    cell: FloatPointer, rows: ArrayView, row: int, sqrt_weight: float, residual: float
) -> None:
    """Add a row's terms to `cell`, whose extreme residuals must not include the row yet."""
    term_count, stride = rows.row_count - layout.ROW_TERMS, rows.row_stride // 8
    values, sums = rows[layout.ROW_TERMS].floats + row, cell + layout.CELL_WIDTH
    for j in range(term_count):
        sums[j] += sqrt_weight * values[j * stride]
        sums[term_count + j] += residual * values[j * stride]
    for side in range(2):
        if residual > cell[layout.MAX_RESIDUAL] if side else residual < cell[layout.MIN_RESIDUAL]:
            extreme = _get_extreme_row(cell, term_count, side > 0)
            extreme[layout.EXTREME_INDEX] = float(row)
            extreme[layout.EXTREME_SQRT_WEIGHT] = sqrt_weight
            for j in range(term_count):
                extreme[layout.EXTREME_TERMS + j] = values[j * stride]


@routine
def get_cell_position(cell: FloatPointer) -> float:
    if cell[layout.MAX_POSITION] > cell[layout.MIN_POSITION]:
        return cell[layout.POSITION_SUM] / cell[layout.WEIGHT]
    return cell[layout.MIN_POSITION]


@routine
def locate_outliers(
    design: Design, cells: FloatPointer, cell_count: int, parameters: FloatPointer
) -> None:
    """Write a record for each outlier of `parameters`. A row that is listed again is unused."""
    term_count, cell_width = design.term_count, get_cell_width(design.term_count)
    for k in range(layout.MAX_OUTLIERS):
        record = _get_outlier(design, k)
        fill(record, _OUTLIER_ROW + layout.EXTREME_TERMS + term_count, 0.0)
        record[_OUTLIER_CELL] = -1.0
        for index in range(cell_count if k < parameters[layout.OUTLIER_COUNT] else 0):
            cell = cells + index * cell_width
            if get_cell_position(cell) != parameters[layout.OUTLIER_POSITIONS + k]:
                continue
            is_high, is_new = parameters[layout.OUTLIER_DEVIATIONS + k] > 0.0, True
            residual = cell[layout.MAX_RESIDUAL if is_high else layout.MIN_RESIDUAL]
            for earlier in range(k):
                other = _get_outlier(design, earlier)
                is_new &= other[_OUTLIER_CELL] != index or other[_OUTLIER_RESIDUAL] != residual
            if is_new:
                record[_OUTLIER_CELL], record[_OUTLIER_RESIDUAL] = float(index), residual
                extreme = _get_extreme_row(cell, term_count, is_high)
                copy(extreme, layout.EXTREME_TERMS + term_count, record + _OUTLIER_ROW)


@routine
def get_outlier_terms(design: Design, index: int) -> FloatPointer:
    """Return the terms at a located outlier; zeros if it is unused."""
    return _get_outlier(design, index) + (_OUTLIER_ROW + layout.EXTREME_TERMS)


@routine
def exclude_outliers(design: Design, cell: FloatPointer, cell_index: int) -> FloatPointer:
    """Return `cell`, or a copy whose sums lack its outliers."""
    term_count, result = design.term_count, cell
    for k in range(layout.MAX_OUTLIERS):
        record = _get_outlier(design, k)
        if record[_OUTLIER_CELL] != cell_index:
            continue
        copy(result, layout.CELL_WIDTH + 2 * term_count, design.cell)
        result, values = design.cell, get_outlier_terms(design, k)
        residual = record[_OUTLIER_RESIDUAL]
        sqrt_weight = record[_OUTLIER_ROW + layout.EXTREME_SQRT_WEIGHT]
        result[layout.ROW_COUNT] -= 1.0
        result[layout.WEIGHT] -= sqrt_weight * sqrt_weight
        if not result[layout.ROW_COUNT]:
            result[layout.WEIGHT] = 0.0
        result[layout.RESIDUAL_SUM] -= sqrt_weight * residual
        result[layout.SQUARE_SUM] -= residual * residual
        for j in range(term_count):
            result[layout.CELL_WIDTH + j] -= sqrt_weight * values[j]
            result[layout.CELL_WIDTH + term_count + j] -= residual * values[j]
    return result


@routine
def load_terms(
    design: Design, cells: FloatPointer, cell_count: int, request: FloatPointer, is_binned: bool,
    term_count: int, columns: FloatPointer, residuals: FloatPointer, stride: int, start: int,
) -> int:  # fmt: skip
    """Write `term_count` columns, and return the count of contrasts, which begin at `start`.

    `residuals` receives its contrasts too. The outliers must have been located.
    """
    fill(columns, term_count * stride, 0.0)
    entry, end, first_rank, within_ssr = 0, start, 0, 0.0
    for index in range(cell_count):
        original = cells + index * get_cell_width(design.term_count)
        cell, row_count = exclude_outliers(design, original, index), int(original[layout.ROW_COUNT])
        first_rank += row_count
        if not cell[layout.WEIGHT] > 0.0:
            continue
        sums, scale = cell + layout.CELL_WIDTH, 1.0 / sqrt(cell[layout.WEIGHT])
        mean = cell[layout.RESIDUAL_SUM] / cell[layout.WEIGHT]
        for j in range(term_count):
            columns[j * stride + entry] = sums[j] * scale
        if is_binned:
            within_ssr += cell[layout.SQUARE_SUM] - mean * cell[layout.RESIDUAL_SUM]
            scores = design.scores + entry * design.term_count
            for j in range(term_count):
                scores[j] = sums[design.term_count + j] - mean * sums[j]
        elif cell[layout.ROW_COUNT] > 1.0:
            for rank in range(first_rank - row_count, first_rank):
                row = design.first_row + design.order[rank]
                if _is_outlier(design, index, row):
                    continue
                values = design.rows + row
                sqrt_weight = values[2 * design.row_stride] * request[layout.SQRT_WEIGHT_SCALE]
                residual = values[design.row_stride] * request[layout.RESIDUAL_SCALE]
                residuals[end] = sqrt_weight * (residual - mean)
                for j in range(term_count):
                    value = values[(layout.ROW_TERMS + j) * design.row_stride]
                    columns[j * stride + end] = value - sqrt_weight * sums[j] * scale * scale
                end += 1
        entry += 1
    if not is_binned:
        return end - start
    _factor_within_bins(design, entry, within_ssr, term_count, columns, residuals, stride, start)
    return term_count + 1


@routine
def _is_outlier(design: Design, cell_index: int, row: int) -> bool:
    for k in range(layout.MAX_OUTLIERS):
        record = _get_outlier(design, k)
        row_index = record[_OUTLIER_ROW + layout.EXTREME_INDEX]
        if record[_OUTLIER_CELL] == cell_index and row_index == row:
            return True
    return False


@routine
def _factor_within_bins(
    design: Design, cell_count: int, within_ssr: float, term_count: int, columns: FloatPointer,
    residuals: FloatPointer, stride: int, start: int,
) -> None:  # fmt: skip
    """Write the contrasts: a Cholesky factor of the total cross products minus those of means."""
    residual_factor = residuals + start
    for j in range(term_count):
        column = columns + j * stride
        factor = column + start
        for k in range(j + 1):
            other = columns + k * stride
            entry = 1.0 * (j == k) - dot(column, other, cell_count) - dot(factor, other + start, k)
            for outlier in range(layout.MAX_OUTLIERS):
                values = get_outlier_terms(design, outlier)
                entry -= values[j] * values[k]
            if k == j:
                factor[k] = sqrt(entry) if entry > _MIN_PIVOT else 0.0
            elif other[start + k]:
                factor[k] = entry / other[start + k]
        if factor[j]:
            entry = -dot(factor, residual_factor, j)
            for i in range(cell_count):
                entry += design.scores[i * design.term_count + j]
            residual_factor[j] = entry / factor[j]
    explained = dot(residual_factor, residual_factor, term_count)
    residual_factor[term_count] = sqrt(max(within_ssr - explained, 0.0))


@routine
def estimate_within_covariance(
    design: Design, cell_count: int, term_count: int, columns: FloatPointer,
    residuals: FloatPointer, stride: int,
) -> None:  # fmt: skip
    """Write `gains` g and `covariance` U, so that the projections have covariance g·V·g + U.

    V is the covariance due to the bin means, which the noise model gives. That model says nothing
    of the spectrum within bins, so the rest is estimated from tapered sums of the scores over
    consecutive bins (Welch, 1967). Each term's within-bin sums are regressed on those of its bin
    means: the slope is g - 1, and U is the covariance of the remainders.
    """
    width = max(int(sqrt(cell_count) / 2.0), 1)
    gains, covariance = design.gains, design.covariance
    between, within = gains + term_count, gains + 2 * term_count
    fill(gains, term_count, 0.0)
    for stage in range(2):  # the slopes, with their denominators in `covariance`; then U
        fill(covariance, term_count * term_count, 0.0)
        for first in range(1 - width, cell_count):
            fill(between, 2 * term_count, 0.0)
            for i in range(max(first, 0), min(first + width, cell_count)):
                taper = sin(pi * (i - first + 1) / (width + 1)) * sqrt(2.0 / (width + 1))
                for j in range(term_count):
                    between[j] += taper * columns[j * stride + i] * residuals[i]
                    within[j] += taper * design.scores[i * design.term_count + j]
            for j in range(term_count):
                if stage:
                    within[j] -= gains[j] * between[j]
                    for k in range(j + 1):
                        covariance[j * term_count + k] += within[j] * within[k]
                else:
                    gains[j] += within[j] * between[j]
                    covariance[j] += between[j] ** 2 + 1e-6 * within[j] ** 2
        for j in range(0 if stage else term_count):
            gains[j] = gains[j] / covariance[j] if covariance[j] > 0.0 else 0.0
    # U has about 2·cells/width degrees of freedom, and t² exceeds z² by 2.5/dof at 95%.
    inflation = 1.0 + 1.25 * width / cell_count
    for j in range(term_count):
        gains[j] += 1.0
        for k in range(j + 1):
            covariance[j * term_count + k] *= inflation
