"""The cells of one series, as a weighted regression on orthonormal columns.

A cell of weight W contributes √W times its mean to each column. The sum of squares within cells is
stored separately, as it is the same for every curve. The columns are two for each cycle and then
the polynomial terms, so y = residual + Σ projection_j·column_j, and a fit with fewer terms is a
prefix of that sum. `layout` defines cells, cycles, orders, positions and requests. Terms that vary
within cells extend each column with contrasts, which `design` defines.
"""

from math import cos, pi, sin, sqrt
from typing import NamedTuple

from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import FloatPointer
from polylsq._kernels.regression.arrays import copy, dot, fill
from polylsq._kernels.regression.noise import design, layout
from polylsq._kernels.regression.noise.design import Design

# The arrays of a series, each with one entry per cell. The deviations are those of a cell's extreme
# residuals from its mean. Four scratch arrays start at SCRATCH.
POSITION, SQRT_WEIGHT, CELL_ROWS, WITHIN_SSR, LOW_DEVIATION, HIGH_DEVIATION, PROFILE, RESIDUAL = (
    range(8)
)
SCRATCH = 8
_BASIS = SCRATCH + 4
_PADDING = 16  # `dot` has no scalar tail on a multiple of this


class SeriesSource(NamedTuple):
    """The inputs of `build_series`."""

    cells: FloatPointer
    cell_count: int
    request: FloatPointer
    coefficient_count: int  # Chebyshev coefficients in the request's curve
    basis: FloatPointer  # a Chebyshev series per term, if `has_basis`; or the terms' orders
    has_basis: bool
    is_binned: bool
    storage: FloatPointer  # holds `get_storage_size` numbers
    design: Design


class Series(NamedTuple):
    cell_count: int
    length: int  # of each array, padded with zeros after the cells; 8 more entries may be read
    stride: int  # between consecutive arrays or columns
    row_count: float
    outlier_count: float  # excluded rows
    within_ssr: float  # the sum of squares within cells, unless the contrasts hold it
    median_position: float
    cycle_columns: int
    term_count: int
    arrays: FloatPointer
    basis: FloatPointer  # the orthonormal polynomial terms, without cycles
    columns: FloatPointer  # the orthonormal cycle columns, then the terms
    projections: FloatPointer  # of y on each column
    column_length: int  # `length` and then the contrasts, with padding before and after them
    contrast_count: int
    is_binned: bool
    has_orders: bool  # otherwise term j has order j + 1
    orders: FloatPointer


@routine
def get_storage_size(cell_count: int, term_count: int) -> int:
    column_count = _BASIS + 2 * term_count + 2 * layout.MAX_CYCLES
    return column_count * (cell_count + 4 * _PADDING) + term_count + 2 * layout.MAX_CYCLES


@routine
def get_array(series: Series, index: int) -> FloatPointer:
    return series.arrays + index * series.stride


@routine
def get_contrasts(series: Series, column: FloatPointer) -> FloatPointer:
    return column + (series.length + _PADDING)


@routine
def get_order(series: Series, term_count: int) -> int:
    """Return the total degree plus 1 of the model with `term_count` terms."""
    return int(series.orders[term_count - 1]) if series.has_orders else term_count


@routine
def is_whole_degree(series: Series, term_count: int) -> bool:
    return not series.has_orders or series.orders[term_count] != series.orders[term_count - 1]


@routine
def count_terms(has_orders: bool, orders: FloatPointer, order: int, limit: int) -> int:
    """Return the count of terms up to `order`, and at most `limit`."""
    if not has_orders:
        return min(order, limit)
    term_count = 0
    while term_count < limit and orders[term_count] <= order:
        term_count += 1
    return term_count


@routine
def compute_within_ssr(series: Series, residual: FloatPointer) -> float:
    if not series.contrast_count:
        return series.within_ssr
    contrasts = get_contrasts(series, residual)
    return dot(contrasts, contrasts, series.contrast_count)


@routine
def compute_within_leverage(series: Series, term_count: int) -> float:
    """Return the degrees of freedom that the terms take from within the cells."""
    leverage = 0.0
    for j in range(series.cycle_columns + term_count if series.contrast_count else 0):
        leverage += compute_within_ssr(series, series.columns + j * series.stride)
    return leverage


@routine
def count_between_dof(series: Series, term_count: int) -> float:
    """Return the residual degrees of freedom of the cell means."""
    return series.cell_count - term_count + compute_within_leverage(series, term_count)


@routine
def is_skewed(series: Series) -> bool:
    """Return whether x is concentrated at one end, like calibration standards that span decades.

    The few distant rows then have a leverage near 1.
    """
    return abs(series.median_position - 0.5) > 0.28


@routine
def add_multiple(factor: float, source: FloatPointer, length: int, target: FloatPointer) -> None:
    for i in range(length):
        target[i] += factor * source[i]


@routine
def build_series(source: SeriesSource, term_count: int, parameters: FloatPointer) -> Series:
    """Build the regression without the outliers of `parameters`, and with its cycles.

    The result has fewer than `term_count` terms if the columns are linearly dependent.
    """
    length = cell_length = (source.cell_count + _PADDING - 1) // _PADDING * _PADDING
    if source.design.contrast_capacity:
        length += (source.design.contrast_capacity + 2 * _PADDING - 1) // _PADDING * _PADDING
    stride, arrays = length + _PADDING // 2, source.storage
    has_terms, contrast_count = source.design.term_count > 0, 0
    cycle_columns = 2 * int(parameters[layout.CYCLE_COUNT])
    basis = arrays + _BASIS * stride
    columns = basis + term_count * stride if cycle_columns else basis
    projections = columns + (cycle_columns + term_count) * stride
    fill(arrays, _BASIS * stride, 0.0)
    if has_terms:
        design.locate_outliers(source.design, source.cells, source.cell_count, parameters)
    cell_count, row_count, within_ssr = _load_cells(source, parameters, stride)
    position, sqrt_weight = arrays + POSITION * stride, arrays + SQRT_WEIGHT * stride
    curve, residual = arrays + SCRATCH * stride, arrays + RESIDUAL * stride
    if has_terms:
        within_ssr = 0.0
        contrast_count = design.load_terms(
            source.design, source.cells, source.cell_count, source.request, source.is_binned,
            term_count, basis, residual, stride, cell_length + _PADDING,
        )  # fmt: skip
        for j in range(term_count):
            add_multiple(source.request[layout.CURVE + j], basis + j * stride, length, curve)
    else:
        _evaluate_chebyshev(source, source.request + layout.CURVE, stride, curve)

    for j in range(term_count):
        column = basis + j * stride
        if not has_terms:
            _write_polynomial(source, j, stride, column)
        if not _orthonormalize_column(basis, j, length, stride):
            term_count = j
            break
    for j in range(cycle_columns + term_count if cycle_columns else 0):
        column = columns + j * stride
        if j >= cycle_columns:
            copy(basis + (j - cycle_columns) * stride, stride, column)
        elif j % 2 == 0:
            frequency = parameters[layout.CYCLE_FREQUENCIES + j // 2]
            write_sinusoids(position, sqrt_weight, stride, frequency, column, column + stride)
        if not _orthonormalize_column(columns, j, length, stride):
            term_count = max(j - cycle_columns, 0)
            break

    # The curve is orthogonal to the higher terms, so projecting it on them only adds rounding
    # error.
    for j in range(cycle_columns + term_count):
        column = columns + j * stride
        projections[j] = dot(column, residual, length)
        add_multiple(-projections[j], column, length, residual)
        if j - cycle_columns < source.request[layout.SOLVER_TERMS]:
            projections[j] += dot(column, curve, length)
    return Series(
        cell_count, cell_length, stride, row_count, parameters[layout.OUTLIER_COUNT], within_ssr,
        (position[(cell_count - 1) // 2] + position[cell_count // 2]) / 2.0, cycle_columns,
        term_count, arrays, basis, columns, projections, length, contrast_count, source.is_binned,
        has_terms, source.basis,
    )  # fmt: skip


@routine
def _write_polynomial(source: SeriesSource, index: int, stride: int, column: FloatPointer) -> None:
    """Write term `index` of a polynomial in x. The earlier columns must be orthonormal."""
    position = source.storage + POSITION * stride
    if source.has_basis:
        _evaluate_chebyshev(source, source.basis + index * source.coefficient_count, stride, column)
    elif index:  # Arnoldi's recurrence is stable however x is distributed
        for i in range(stride):
            column[i] = position[i] * (column - stride)[i]
    else:
        copy(source.storage + SQRT_WEIGHT * stride, stride, column)


@routine
def _load_cells(
    source: SeriesSource, parameters: FloatPointer, stride: int
) -> tuple[int, float, float]:
    """Fill the per-cell arrays. Return the counts of cells and rows, and the within SSR."""
    cell_count, row_count, total_within = 0, 0.0, 0.0
    term_count = source.design.term_count
    cell_width = design.get_cell_width(term_count)
    for index in range(source.cell_count):
        cell = source.cells + index * cell_width
        position, all_rows = design.get_cell_position(cell), cell[layout.ROW_COUNT]
        if term_count:
            cell = design.exclude_outliers(source.design, cell, index)
        cell_rows = cell[layout.ROW_COUNT]
        weight = cell[layout.WEIGHT]
        residual_sum, squares = cell[layout.RESIDUAL_SUM], cell[layout.SQUARE_SUM]
        for outlier in range(0 if term_count else int(parameters[layout.OUTLIER_COUNT])):
            if parameters[layout.OUTLIER_POSITIONS + outlier] == position:
                is_high = parameters[layout.OUTLIER_DEVIATIONS + outlier] > 0.0
                residual = cell[layout.MAX_RESIDUAL if is_high else layout.MIN_RESIDUAL]
                residual_sum, squares = (
                    residual_sum - sqrt(weight / cell_rows) * residual,
                    squares - residual**2,
                )
                cell_rows, weight = cell_rows - 1.0, weight - weight / cell_rows
        if not weight > 0.0:
            continue
        cell_entries, sqrt_weight = source.storage + cell_count, sqrt(weight)
        cell_entries[POSITION * stride] = position
        cell_entries[SQRT_WEIGHT * stride] = sqrt_weight
        cell_entries[CELL_ROWS * stride] = cell_rows
        cell_entries[PROFILE * stride], cell_entries[RESIDUAL * stride] = (
            1.0,
            residual_sum / sqrt_weight,
        )
        if cell_rows > 1.0:
            cell_entries[WITHIN_SSR * stride] = within_ssr = max(
                squares - residual_sum * residual_sum / weight, 0.0
            )
            total_within += within_ssr
            if cell_rows == all_rows:  # otherwise an extreme has been left out
                mean = residual_sum / sqrt_weight / sqrt(cell_rows)
                cell_entries[LOW_DEVIATION * stride] = max(
                    cell[layout.MIN_RESIDUAL] - mean, -sqrt(within_ssr)
                )
                cell_entries[HIGH_DEVIATION * stride] = min(
                    cell[layout.MAX_RESIDUAL] - mean, sqrt(within_ssr)
                )
        cell_count, row_count = cell_count + 1, row_count + cell_rows
    return cell_count, row_count, total_within


@routine
def _evaluate_chebyshev(
    source: SeriesSource, coefficients: FloatPointer, stride: int, out: FloatPointer
) -> None:
    """Write √W times a Chebyshev series at each cell, by Clenshaw's recurrence."""
    position = source.storage + POSITION * stride
    sqrt_weight = source.storage + SQRT_WEIGHT * stride
    current = source.storage + (SCRATCH + 1) * stride
    previous, offset = current + stride, source.request[layout.CURVE_OFFSET]
    size = source.coefficient_count
    while size > 1 and coefficients[size - 1] == 0.0:
        size -= 1
    fill(current, 2 * stride, 0.0)
    for k in range(size - 1, 0, -1):
        coefficient = coefficients[k]
        for i in range(stride):
            u = 2.0 * position[i] - offset
            previous[i] = coefficient + 2.0 * u * current[i] - previous[i]
        current, previous = previous, current
    constant = coefficients[0]
    for i in range(stride):
        u = 2.0 * position[i] - offset
        out[i] = sqrt_weight[i] * (constant + u * current[i] - previous[i])


@routine
def _orthonormalize_column(columns: FloatPointer, index: int, length: int, stride: int) -> bool:
    """Apply Gram-Schmidt to column `index`. Return False if it depends on the earlier columns."""
    column = columns + index * stride
    initial = norm = dot(column, column, length)
    for _ in range(2):
        previous = norm
        project_out(columns, index, length, stride, column)
        norm = dot(column, column, length)
        if norm > 1e-4 * previous:  # otherwise cancellation has cost orthogonality
            break
    if not norm > 1e-24 * initial:
        return False
    scale = 1.0 / sqrt(norm)
    for i in range(length):
        column[i] *= scale
    return True


@routine
def project_out(
    columns: FloatPointer, column_count: int, length: int, stride: int, values: FloatPointer
) -> None:
    for j in range(column_count):
        column = columns + j * stride
        add_multiple(-dot(column, values, length), column, length, values)


@routine
def write_sinusoids(
    position: FloatPointer,
    sqrt_weight: FloatPointer,
    length: int,
    frequency: float,
    cosine: FloatPointer,
    sine: FloatPointer,
) -> None:
    for i in range(length):
        phase = 2.0 * pi * frequency * position[i]
        cosine[i], sine[i] = sqrt_weight[i] * cos(phase), sqrt_weight[i] * sin(phase)


@routine
def write_residuals(series: Series, term_count: int, out: FloatPointer) -> None:
    """Write the residuals of the least-squares fit with `term_count` terms."""
    copy(get_array(series, RESIDUAL), series.stride, out)
    for j in range(series.cycle_columns + term_count, series.cycle_columns + series.term_count):
        column = series.columns + j * series.stride
        add_multiple(series.projections[j], column, series.column_length, out)


@routine
def write_leverages(series: Series, term_count: int, out: FloatPointer) -> None:
    fill(out, series.stride, 0.0)
    for j in range(series.cycle_columns + term_count):
        column = series.columns + j * series.stride
        for i in range(series.column_length):
            out[i] += column[i] * column[i]


@routine
def compute_ssr(series: Series, term_count: int) -> float:
    residual = get_array(series, RESIDUAL)
    ssr = series.within_ssr + dot(residual, residual, series.column_length)
    for j in range(series.cycle_columns + term_count, series.cycle_columns + series.term_count):
        ssr += series.projections[j] ** 2
    return ssr
