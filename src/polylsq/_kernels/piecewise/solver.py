"""Solves the Gram records of the pieces of a spline, eight series at a time.

The unknowns are the coefficients of the B-splines, and then those of the other terms, which all
pieces share. Their Gram matrix is banded with a dense border. The *local* unknowns are those that
one piece depends on. `columns` has the basis column of each Chebyshev polynomial of x, then that of
each other unknown, and last that of y.

Each piece gets the solution record of a Gram solver, on the interval between its knots. Its terms
are a stack whose squares sum to the variance of the curve, followed by the curve itself. With
`is_dense` that stack is the orthonormal terms of the whole series. Otherwise it is a factor of the
local unknowns' covariance, which takes linear time but says nothing about any two pieces together.
"""

from math import nan
from typing import NamedTuple

from polylsq._kernels.gram import coefficients, layout
from polylsq._kernels.gram import solver as gram_solver
from polylsq._kernels.gram.columns import get_range, write_map
from polylsq._kernels.gram.merging import change_input_domains, change_y_domain, unpack_matrix
from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import (
    ArrayView,
    DoubleDoublePointer,
    IntegerPointer,
    VectorPointer,
)
from polylsq._kernels.piecewise import banded
from polylsq._kernels.piecewise.banded import Shape, locate_entry
from polylsq._kernels.piecewise.splines import write_splines
from polylsq._kernels.regression import domain, factorization, records, solver
from polylsq._kernels.regression.factorization import Expansion
from polylsq._kernels.regression.solver import ErrorModel

_MAX_CONDITION = 10.0 ** (factorization.WORKING_DIGITS - factorization.MIN_DIGITS)
_MAX_FLAT_RISE = 1e-12  # relative to the range of y


class Piece(NamedTuple):
    shape: Shape  # its bandwidth is the degree
    first_spline: int
    splines: DoubleDoublePointer  # see `write_splines`
    columns: IntegerPointer
    local_count: int


def solve_pieces(
    totals: ArrayView, pieces: ArrayView, breakpoints: ArrayView, options: ArrayView,
    kinds: ArrayView, domains: ArrayView, chains: ArrayView, reported: ArrayView,
    columns: ArrayView, points: ArrayView, refined_ssr: ArrayView, shifts: ArrayView,
    projections: ArrayView, out: ArrayView, piece_count: int, term_count: int, size: int,
    multiplicity: int, lost_dof: int, is_dense: int,
) -> int:  # fmt: skip
    """`totals` has the record of each whole series, and `points` the design rows for accuracy.

    `shifts` is added to the projections of y onto the orthonormal terms, to give the curve.
    `projections` gets those of y alone, and then the SSR. After a failed factorization, the count
    of supported terms is the index of the first unknown that depends on the earlier ones.
    """
    settings, input_count, side = options.floats, kinds.row_count, size + 1
    degree, local_count = int(settings[records.MAX_DEGREE]), columns.row_count - 1
    shape = Shape(degree + 1 + (piece_count - 1) * multiplicity, degree, term_count)
    stack_count, spline_cells = term_count if is_dense else local_count, (degree + 1) ** 2
    offsets = layout.get_solution_layout(reported.row_count, stack_count + 1, input_count, size)
    width, entry_count = totals.column_count, banded.count_entries(shape)
    inverse_count = term_count * term_count if is_dense else entry_count
    cell_count, point_count = (stack_count + 1) * size, points.row_count

    total = memory.allocate_heap(
        2 * width
        + offsets.end
        + term_count
        + 1
        + cell_count
        + (stack_count + 1) * (point_count + 4)
    )
    tile, solution = total + width, total + 2 * width
    rounded, exponents = solution + offsets.end, solution + offsets.end + term_count + 1
    per_term = exponents + cell_count
    heap = memory.allocate_heap(
        2 * (piece_count * (spline_cells + 1) + 1 + entry_count + inverse_count + term_count)
        + 2 * (2 * side * side + 2 * cell_count + stack_count + 1)
    )
    ends = heap.double_doubles
    splines = ends + (piece_count + 1)
    factor = splines + piece_count * spline_cells
    inverse = factor + entry_count
    unknowns = inverse + inverse_count
    matrix = unknowns + term_count
    workspace = matrix + side * side
    mantissas = workspace + side * side
    q, per_term_count = mantissas + cell_count, stack_count + 1
    last_columns, values = per_term.integers, per_term + 4 * per_term_count
    max_abs, max_variance = per_term + per_term_count, per_term + 2 * per_term_count
    stack = Expansion(
        size, stack_count, 0, last_columns, q, q + cell_count, point_count, values, max_abs,
        max_variance, max_variance,
    )  # fmt: skip
    terms = Expansion(
        size, stack_count + 1, 0, last_columns, q, q + cell_count, point_count, values, max_abs,
        max_variance, max_variance,
    )  # fmt: skip
    _initialize_terms(terms)
    rows, piece_rows = memory.allocate_stack(1).integers, memory.allocate_stack(1).integers
    x_map = memory.allocate_stack(3)

    for first_row in range(0, totals.row_count, LANES):
        lane_count = memory.select_tile_rows(totals, first_row, rows)
        memory.load_tile(totals, rows, lane_count, total)
        memory.load_tile(breakpoints, rows, lane_count, heap)
        unpack_matrix(total, input_count, size, matrix)
        root = matrix[size * side] * dd.reciprocal_sqrt(matrix[0])
        total_squares = dd.multiply_add(-root, root, matrix[side * side - 1])

        for entry in range(entry_count):
            factor[entry] = dd.create(0.0)
        for index in range(piece_count):
            _select_piece(rows, index, piece_count, ends, piece_rows, total)
            write_map(get_range(total, 0), x_map)
            basis = splines + index * spline_cells
            write_splines(ends, index, piece_count, degree, multiplicity, x_map, basis)
            memory.load_tile(pieces, piece_rows, lane_count, tile)
            _load_matrix(tile, total, chains, input_count, size, matrix)
            piece = Piece(shape, index * multiplicity, basis, columns.integers, local_count)
            _add_piece(piece, matrix, side, workspace, factor)

        weight_bound = factorization.compute_weight_bound(total)
        supported_count = banded.factorize_matrix(
            shape, factor, weight_bound / _MAX_CONDITION,
            weight_bound / gram_solver.MAX_SINUSOID_VARIANCE,
        )  # fmt: skip
        status = simd.where(supported_count < term_count, layout.COLLINEAR, records.OK)
        status = simd.where(supported_count < shape.band_rows, records.TOO_FEW_DISTINCT, status)

        ssr, is_refined = factor[entry_count - 1], simd.splat(0.0) > 0.0
        if refined_ssr.row_count:
            memory.load_tile(refined_ssr, rows, lane_count, rounded)
            is_refined = simd.is_not_nan(rounded[0])
            ssr = simd.where(is_refined, dd.create(rounded[0]), ssr)
        for j in range(term_count):
            unknowns[j] = factor[locate_entry(shape, term_count, j)]
            rounded[j] = unknowns[j].hi
        rounded[term_count] = ssr.hi
        memory.store_tile(projections, rows, lane_count, rounded)
        if shifts.row_count:
            memory.load_tile(shifts, rows, lane_count, rounded)
            for j in range(term_count):
                unknowns[j] = unknowns[j] + rounded[j]
        banded.solve_transposed(shape, factor, unknowns)
        if is_dense:
            _write_orthonormal_terms(shape, factor, inverse)
        else:
            banded.invert_selected(shape, factor, inverse)

        for index in range(piece_count):
            _select_piece(rows, index, piece_count, ends, piece_rows, total)
            basis = splines + index * spline_cells
            piece = Piece(shape, index * multiplicity, basis, columns.integers, local_count)
            if is_dense:
                for j in range(term_count):
                    _write_term(piece, inverse + j * term_count, workspace, size, q + j * size)
            else:
                _write_local_factor(piece, inverse, workspace, size, q)
            factorization.measure_polynomials(stack, points.floats)
            variance = max_variance[stack_count - 1]
            is_accurate = (status != records.OK) | (weight_bound * variance <= _MAX_CONDITION)
            solution[records.STATUS] = simd.where(is_accurate, status, records.ILL_CONDITIONED)
            solution[records.SUPPORTED_TERMS] = supported_count
            _write_term(piece, unknowns, workspace, size, q + stack_count * size)
            if shifts.row_count:
                _flatten_curve(piece, q + stack_count * size)
            errors = _write_statistics(
                total, terms, options, term_count, lost_dof, ssr, total_squares, is_refined,
                solution,
            )  # fmt: skip
            _finalize_curve(total, errors.rounding_error * variance, size, q + stack_count * size)

            surface = solution + offsets.curve
            gram_solver.write_header(total, input_count, surface)
            coefficients.expand_in_powers(
                terms, surface, domains, chains, matrix, mantissas, exponents
            )
            coefficients.write_coefficients(
                terms, errors, reported, mantissas, exponents, solution, offsets
            )
            gram_solver.write_surfaces(
                total, terms, kinds, errors.term_counts, out.column_count, offsets, solution
            )
            solver.store_solutions(solution, piece_rows, lane_count, out)
    memory.free_heap(heap)
    memory.free_heap(total)
    return 0


@routine
def _initialize_terms(terms: Expansion) -> None:
    """The last term is the curve, so it alone has a projection, and it has no variance."""
    last = terms.term_count - 1
    for j in range(terms.term_count):
        terms.degrees[j] = terms.size - 1
        terms.projections[j] = dd.create(1.0 if j == last else 0.0)
    terms.max_abs[last] = 0.0
    for point in range(terms.point_count):
        terms.values[last * terms.point_count + point] = 0.0


@routine
def _select_piece(
    rows: IntegerPointer, index: int, piece_count: int, ends: DoubleDoublePointer,
    piece_rows: IntegerPointer, total: VectorPointer,
) -> None:  # fmt: skip
    """Write the row of each lane's piece, and give `total` that piece's interval as its range."""
    for lane in range(LANES):
        piece_rows[lane] = rows[lane] * piece_count + index
    get_range(total, 0)[0], get_range(total, 0)[1] = ends[index], ends[index + 1]


@routine
def _load_matrix(
    tile: VectorPointer, total: VectorPointer, chains: ArrayView, input_count: int, size: int,
    matrix: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Write the Gram matrix of a piece, on the ranges and with the weight scale of `total`."""
    unpack_matrix(tile, input_count, size, matrix)
    change_input_domains(tile, total, chains, size, matrix)
    change_y_domain(tile, size, total[records.Y_MIN], total[records.Y_MAX], matrix)
    scale = simd.make_power_of_two(tile[records.W_EXPONENT] - total[records.W_EXPONENT])
    for k in range((size + 1) * (size + 1)):
        matrix[k] = dd.apply_mask(tile[records.COUNT] > 0.0, dd.scale_exactly(matrix[k], scale))


@routine
def _get_unknown(piece: Piece, local_index: int) -> int:
    degree = piece.shape.bandwidth
    if local_index <= degree:
        return piece.first_spline + local_index
    return piece.shape.band_rows + local_index - degree - 1


@routine
def _project_row(piece: Piece, local_index: int, row: DoubleDoublePointer) -> DoubleDouble:
    """Convert a row of inner products with the basis columns to that with one local unknown."""
    spline_count = piece.shape.bandwidth + 1
    if local_index >= spline_count:
        return row[piece.columns[local_index]]
    total, spline = dd.create(0.0), piece.splines + local_index * spline_count
    for k in range(spline_count):
        total = dd.multiply_add(spline[k], row[piece.columns[k]], total)
    return total


@routine
def _add_piece(
    piece: Piece, matrix: DoubleDoublePointer, side: int, products: DoubleDoublePointer,
    system: DoubleDoublePointer,
) -> None:  # fmt: skip
    for i in range(piece.local_count + 1):
        for column in range(side):
            products[column] = _project_row(piece, i, matrix + column * side)
        for j in range(i + 1):
            entry = locate_entry(piece.shape, _get_unknown(piece, i), _get_unknown(piece, j))
            system[entry] = system[entry] + _project_row(piece, j, products)


@routine
def _expand_local(
    piece: Piece, local: DoubleDoublePointer, size: int, out: DoubleDoublePointer
) -> None:
    """Write the coefficient of each basis column, given those of the local unknowns."""
    spline_count = piece.shape.bandwidth + 1
    for column in range(size):
        out[column] = dd.create(0.0)
    for i in range(spline_count):
        for k in range(spline_count):
            column = piece.columns[k]
            out[column] = dd.multiply_add(
                local[i], piece.splines[i * spline_count + k], out[column]
            )
    for i in range(spline_count, piece.local_count):
        out[piece.columns[i]] = local[i]


@routine
def _write_term(
    piece: Piece, unknowns: DoubleDoublePointer, local: DoubleDoublePointer, size: int,
    out: DoubleDoublePointer,
) -> None:  # fmt: skip
    for i in range(piece.local_count):
        local[i] = unknowns[_get_unknown(piece, i)]
    _expand_local(piece, local, size, out)


@routine
def _write_orthonormal_terms(
    shape: Shape, factor: DoubleDoublePointer, out: DoubleDoublePointer
) -> None:
    for j in range(shape.size):
        term = out + j * shape.size
        for i in range(shape.size):
            term[i] = dd.create(1.0 if i == j else 0.0)
        banded.solve_transposed(shape, factor, term)


@routine
def _write_local_factor(
    piece: Piece, inverse: DoubleDoublePointer, factor: DoubleDoublePointer, size: int,
    out: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Write a term for each column of the Cholesky factor of the local unknowns' covariance."""
    count = piece.local_count
    for j in range(count):
        column = factor + j * count
        for i in range(count):
            entry = inverse[
                locate_entry(piece.shape, _get_unknown(piece, i), _get_unknown(piece, j))
            ]
            for k in range(j):
                entry = dd.multiply_add(-factor[k * count + i], factor[k * count + j], entry)
            column[i] = entry if i >= j else dd.create(0.0)
        inverse_norm = dd.reciprocal_sqrt(column[j])
        for i in range(j, count):
            column[i] = column[i] * inverse_norm
        _expand_local(piece, column, size, out + j * size)


@routine
def _write_statistics(
    total: VectorPointer, terms: Expansion, options: ArrayView, term_count: int, lost_dof: int,
    ssr: DoubleDouble, total_squares: DoubleDouble, is_refined: simd.Mask, solution: VectorPointer,
) -> ErrorModel:  # fmt: skip
    """Present the fit to the shared routine as one term that explains all but `ssr`."""
    stack_count, fields = terms.term_count - 1, memory.allocate_stack(8)
    fit = Expansion(
        1, 1, 0, fields.integers, terms.q, (fields + 1).double_doubles, 0, fields, fields + 3,
        terms.max_variance + (stack_count - 1), fields + 4,
    )  # fmt: skip
    fit.degrees[0], fit.max_abs[0], fit.curve_range[0] = 1, 0.0, 0.0
    fit.projections[0] = dd.create(simd.sqrt(simd.maximum((total_squares - ssr).hi, 0.0)))
    for k in range(1, terms.size):
        fit.curve_range[0] += abs(terms.q[stack_count * terms.size + k].hi)
    table = (fields + 5).double_doubles
    # Searched knots can use up the degrees of freedom although the curve does not interpolate.
    table[0] = dd.apply_mask((total[records.COUNT] > term_count) | is_refined, ssr)
    parameter_count = term_count + lost_dof
    errors = solver.write_statistics(
        total, fit, options.floats, simd.splat(parameter_count), table, is_refined, solution
    )
    solution[records.DEGREE] = options.floats[records.MAX_DEGREE]
    has_dof, noise = solution[records.DOF] > 0.0, errors.noise
    solution[records.DOF] = simd.maximum(solution[records.DOF], 0.0)
    solution[records.SIGMA] = simd.where(has_dof, solution[records.SIGMA], nan)
    if not options.floats[records.KNOWN_SIGMA] > 0.0:
        noise = simd.where(has_dof, noise, nan)
    return ErrorModel(
        simd.splat(stack_count), errors.rounding_error, errors.is_exact, noise,
        errors.noise_exponent,
    )  # fmt: skip


@routine
def _flatten_curve(piece: Piece, curve: DoubleDoublePointer) -> None:
    """Make a piece constant if its slope is only the safety margin of a monotonic fit."""
    rise = simd.splat(0.0)
    for k in range(1, piece.shape.bandwidth + 1):
        rise += abs(curve[piece.columns[k]].hi)
    for k in range(1, piece.shape.bandwidth + 1):
        curve[piece.columns[k]] = dd.apply_mask(rise > _MAX_FLAT_RISE, curve[piece.columns[k]])


@routine
def _finalize_curve(
    total: VectorPointer, error: simd.Vector, size: int, curve: DoubleDoublePointer
) -> None:
    """Zero the coefficients that are rounding error, and restore the shift of y."""
    for k in range(size):
        curve[k] = dd.apply_mask(~(abs(curve[k].hi) <= error / size), curve[k])
    shift = domain.compute_y_shift(total[records.Y_MIN], total[records.Y_MAX])
    curve[0] = curve[0] + shift * simd.make_power_of_two(-domain.get_y_exponent(total))
