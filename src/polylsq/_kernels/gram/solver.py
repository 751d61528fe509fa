"""Solves Gram records, eight series at a time, with the factorization that moments use.

The *terms* of a series are combinations of the basis columns, in ascending order of degree. They
are given in a basis record: the degree of each term, and then its double-double coefficients. A
series that has fewer terms, because it lacks a level, has terms of zero with degree NaN at the end.

Accuracy is measured at the design rows e_0 and e_0 + e_k, for each column k. These reach the
extreme of every column, so they expose terms that are nearly collinear on the data.
"""

from math import inf

from polylsq._kernels.gram import coefficients, layout
from polylsq._kernels.gram.columns import get_range, write_map
from polylsq._kernels.gram.merging import change_y_domain, unpack_matrix
from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer, FloatPointer, VectorPointer
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression import domain, factorization, records, solver
from polylsq._kernels.regression.factorization import Expansion
from polylsq._kernels.regression.records import SolutionLayout

# A sinusoid that other terms reproduce to 9 digits differs from them only by the rounding of x.
MAX_SINUSOID_VARIANCE = 1e18


def solve_gram(
    sums: ArrayView, options: ArrayView, kinds: ArrayView, domains: ArrayView, chains: ArrayView,
    reported: ArrayView, bases: ArrayView, basis_indices: ArrayView, refined_ssr: ArrayView,
    adjustments: ArrayView, forced_counts: ArrayView, out: ArrayView, term_count: int, size: int,
) -> int:  # fmt: skip
    """Write a solution record for each Gram record, as `solve_moments` does for moments.

    `domains` has the origin and unit of each input, and `basis_indices` indexes `bases`.
    """
    settings, input_count, side = options.floats, kinds.row_count, size + 1
    offsets = layout.get_solution_layout(reported.row_count, term_count, input_count, size)
    cell_count = term_count * size
    tile = memory.allocate_heap(
        sums.column_count + bases.column_count + offsets.end + 2 * side * side
        + 2 * term_count * term_count + 4 * cell_count + size * size // LANES + 1 + 11 * term_count
    )  # fmt: skip
    degrees = tile + sums.column_count
    solution = degrees + bases.column_count
    matrix = (solution + offsets.end).double_doubles
    gram = matrix + side * side
    mantissas = gram + term_count * term_count
    exponents = solution + offsets.end + 2 * (side * side + term_count * term_count + cell_count)
    values, per_term = exponents + cell_count, exponents + 2 * cell_count
    inputs, ssr = per_term + 6 * term_count, (per_term + 7 * term_count).double_doubles
    points = (per_term + 11 * term_count).floats
    expansion = Expansion(
        size, term_count, 0, (per_term + 5 * term_count).integers,
        (degrees + term_count).double_doubles, (per_term + 3 * term_count).double_doubles, size,
        values, per_term, per_term + term_count, per_term + 2 * term_count,
    )  # fmt: skip
    for k in range(size * size):
        points[k] = 1.0 if k % size == 0 or k % size == k // size else 0.0
    header = memory.allocate_stack(records.Y_SUMS)  # of a moments record, for the shared routines
    rows, flagged_tile_count = memory.allocate_stack(1).integers, 0

    for first_row in range(0, sums.row_count, LANES):
        lane_count = memory.select_tile_rows(sums, first_row, rows)
        memory.load_tile(sums, rows, lane_count, tile)
        memory.load_tile(bases, basis_indices.integers + first_row, lane_count, degrees)
        unpack_matrix(tile, input_count, size, matrix)
        low, high = tile[records.Y_MIN], tile[records.Y_MAX]
        _find_last_columns(expansion)
        lacks_constant = expansion.degrees[0] > 0
        if lacks_constant:  # no term can absorb a shift of y
            change_y_domain(tile, size, simd.minimum(low, 0.0), simd.maximum(high, 0.0), matrix)
        for field in range(records.SQUARE_SUM):
            header[field] = tile[field]
        (header + records.SQUARE_SUM).double_doubles[0] = matrix[side * side - 1]
        total_weight = matrix[0]

        _build_system(expansion, matrix, degrees, gram)
        factorization.factorize_gram(expansion, gram)
        factorization.measure_polynomials(expansion, points)
        factorization.compute_projections(expansion, gram, expansion.projections)
        factorization.measure_curves(expansion)
        if lacks_constant:
            factorization.adjust_variance_for_offset(header, expansion, low, high)
        is_refined = solver.fill_ssr(header, expansion, refined_ssr, rows, lane_count, inputs, ssr)
        supported_count = _count_supported_terms(header, expansion, kinds, chains, degrees)
        factorization.score_term_counts(
            header, total_weight.hi, term_count, ssr, is_refined, settings[records.KNOWN_SIGMA],
            inputs,
        )  # fmt: skip
        term_counts = _select_term_counts(
            header, settings, degrees, term_count, inputs, supported_count, solution
        )
        term_counts = solver.force_term_counts(
            forced_counts, rows, lane_count, term_counts, solution
        )
        errors = solver.write_statistics(
            header, expansion, settings, term_counts, ssr, is_refined, solution
        )
        for j in range(term_count):
            solution[records.DEGREE] = simd.where(
                term_counts > j, degrees[j], solution[records.DEGREE]
            )
            solution[offsets.ssr_table + j] = ssr[j].hi
            solution[offsets.orthonormal_coefficients + j] = expansion.projections[j].hi
        solver.restore_y_shift(header, total_weight, expansion)
        solver.adjust_projections(adjustments, rows, lane_count, expansion)

        surface = solution + offsets.curve
        write_header(tile, input_count, surface)
        # `matrix` is no longer needed, and is large enough for the table of powers.
        coefficients.expand_in_powers(
            expansion, surface, domains, chains, matrix, mantissas, exponents
        )
        coefficients.write_coefficients(
            expansion, errors, reported, mantissas, exponents, solution, offsets
        )
        write_surfaces(tile, expansion, kinds, term_counts, out.column_count, offsets, solution)
        flagged_tile_count += solver.store_solutions(solution, rows, lane_count, out)
    memory.free_heap(tile)
    return flagged_tile_count


@routine
def _find_last_columns(expansion: Expansion) -> None:
    """Set `expansion.degrees` to the last basis column of each term or of any earlier one."""
    last = 0
    for j in range(expansion.term_count):
        for k in range(last + 1, expansion.size):
            if simd.any_lane(expansion.q[j * expansion.size + k].hi != 0.0):
                last = k
        expansion.degrees[j] = last


@routine
def _build_system(
    expansion: Expansion, matrix: DoubleDoublePointer, degrees: VectorPointer,
    gram: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Write the Gram matrix of the terms, and their products with y as the projections."""
    size, term_count = expansion.size, expansion.term_count
    products = memory.allocate_stack(2 * (size + 1)).double_doubles
    for j in range(term_count):
        for k in range(size + 1):
            products[k] = dd.create(0.0)
        for column in range(expansion.degrees[j] + 1):
            factor, row = expansion.q[j * size + column], matrix + column * (size + 1)
            if simd.any_lane(factor.hi != 0.0):
                for k in range(size + 1):
                    products[k] = dd.multiply_add(factor, row[k], products[k])
        expansion.projections[j] = products[size]
        for i in range(j, term_count):
            gram[i * term_count + j] = _dot_sparse(
                expansion.q + i * size, products, expansion.degrees[i] + 1
            )
        is_used = simd.is_not_nan(degrees[j])
        gram[j * term_count + j] = simd.where(is_used, gram[j * term_count + j], dd.create(1.0))


@routine
def _dot_sparse(
    sparse: DoubleDoublePointer, dense: DoubleDoublePointer, length: int
) -> DoubleDouble:
    total = dd.create(0.0)
    for k in range(length):
        if simd.any_lane(sparse[k].hi != 0.0):
            total = dd.multiply_add(sparse[k], dense[k], total)
    return total


@routine
def _count_supported_terms(
    header: VectorPointer, expansion: Expansion, kinds: ArrayView, chains: ArrayView,
    degrees: VectorPointer,
) -> Vector:  # fmt: skip
    """Return the number of leading terms that the data determine to enough digits."""
    weight_bound, count = factorization.compute_weight_bound(header), simd.splat(0.0)
    limit = 10.0 ** (factorization.WORKING_DIGITS - factorization.MIN_DIGITS)
    for j in range(expansion.term_count):
        is_supported = (count == j) & simd.is_not_nan(degrees[j])
        is_supported &= (weight_bound * expansion.max_variance[j] <= limit) & (
            header[records.COUNT] > j
        )
        for chain in range(chains.row_count):
            fields = chains[chain].integers
            if kinds.integers[fields[layout.CHAIN_INPUT]] == layout.SINUSOID:
                entry = expansion.q[j * expansion.size + fields[layout.CHAIN_COLUMNS + 1]].hi
                is_supported &= weight_bound * entry * entry <= MAX_SINUSOID_VARIANCE
        count = simd.where(is_supported, j + 1, count)
    return count


@routine
def _select_term_counts(
    header: VectorPointer, settings: FloatPointer, degrees: VectorPointer, term_count: int,
    scores: VectorPointer, supported_count: Vector, solution: VectorPointer,
) -> Vector:  # fmt: skip
    """Write the status, and return the term count: all terms up to the best or the given degree."""
    is_automatic, row_count = settings[records.AUTOMATIC] > 0.0, header[records.COUNT]
    required = best_count = usable_count = simd.splat(0.0)
    best_score = simd.splat(inf)
    for j in range(term_count):
        ends_degree = simd.is_not_nan(degrees[j])
        if j + 1 < term_count:
            ends_degree &= degrees[j + 1] != degrees[j]
        is_usable = ends_degree & (supported_count > j)
        usable_count = simd.where(is_usable, j + 1, usable_count)
        if is_automatic:
            required = simd.where(ends_degree & (required == 0.0), j + 1, required)
            is_better = is_usable & (scores[j] < best_score)
            best_count = simd.where(is_better, j + 1, best_count)
            best_score = simd.where(is_better, scores[j], best_score)
        else:
            required = simd.where(ends_degree, j + 1, required)
    status = simd.where(supported_count < required, layout.COLLINEAR, records.OK)
    if is_automatic and not settings[records.KNOWN_SIGMA] > 0.0:
        min_rows = required + (factorization.MIN_ROWS_FOR_SELECTION - 1)
        status = simd.where(row_count < min_rows, records.TOO_FEW_TO_CHOOSE, status)
    status = simd.where(row_count < required, records.TOO_FEW_POINTS, status)
    status = simd.where(header[records.HAS_INVALID_VALUE] > 0.0, records.BAD_VALUE, status)
    solution[records.STATUS] = status
    # After a failure, the count identifies the first term that depends on the earlier ones.
    solution[records.SUPPORTED_TERMS] = simd.where(
        status == records.OK, usable_count, supported_count
    )
    return simd.maximum(best_count, required)


@routine
def write_header(tile: VectorPointer, input_count: int, surface: VectorPointer) -> None:
    for index in range(input_count):
        write_map(get_range(tile, index), surface + layout.get_domain_offset(index))
    surface[records.EXPONENT] = domain.get_y_exponent(tile)


@routine
def write_surfaces(
    tile: VectorPointer, expansion: Expansion, kinds: ArrayView, term_counts: Vector, width: int,
    offsets: SolutionLayout, solution: VectorPointer,
) -> None:  # fmt: skip
    """Complete the fitted surface, and write the orthonormal terms if `width` includes them."""
    surface, terms = solution + offsets.curve, solution + offsets.variance_curves
    header_width = layout.get_domain_offset(kinds.row_count)
    for index in range(kinds.row_count):
        if kinds.integers[index] == layout.INDICATOR:
            field = layout.get_domain_offset(index) + records.SCALE
            surface[field] = simd.where(get_range(tile, index)[1].hi > 0.0, surface[field], 0.0)
    solver.sum_terms(expansion, (surface + header_width).double_doubles)
    if width > offsets.variance_curves:
        solver.write_variance_curves(tile, expansion, term_counts, surface, header_width, terms)
