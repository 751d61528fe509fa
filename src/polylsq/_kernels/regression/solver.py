"""Solves the normal equations of each series, eight series at a time.

The moments are factorized into orthonormal polynomials q_j, so the fit is Σ p_j·q_j and each added
term lowers the SSR by p_j² (see `factorization`). The solver then selects the term count, and
writes the curve, the monomial coefficients and their standard errors to a solution record.

A tile holds the records (see `records`) of eight series, one per lane. The q_j depend only on x and
the weights, so a tile reuses those of the previous tile if it can.
"""

from math import nan
from typing import NamedTuple

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import (
    ArrayView,
    DoubleDoublePointer,
    FloatPointer,
    IntegerPointer,
    VectorPointer,
)
from polylsq._kernels.jit.simd import Mask, Vector
from polylsq._kernels.regression import domain, factorization, records
from polylsq._kernels.regression.factorization import Expansion
from polylsq._kernels.regression.records import SolutionLayout

# Both are in the error units of `factorization`. A projection below _ROUNDING_ERROR is set to zero.
# An SSR below _MIN_ACCURATE_SSR has fewer than 14 accurate digits.
_ROUNDING_ERROR = 0.5 * 10.0**-factorization.WORKING_DIGITS
_MIN_ACCURATE_SSR = 1e-14


class PowerTable(NamedTuple):
    """Each T_i in powers of t: the coefficient of t^k is its mantissa·2**(i·growth + k·step)."""

    size: int
    mantissas: DoubleDoublePointer  # shape (size, size); row i is T_i
    growth: Vector
    step: Vector


class ErrorModel(NamedTuple):
    """The rounding and statistical error scales of each fit in a tile."""

    term_counts: Vector
    # Bounds the rounding error of a quantity, per unit of covariance with the curve.
    rounding_error: Vector
    is_exact: Mask  # the SSR is zero
    noise: Vector  # times 2**noise_exponent, this is the standard error of a projection
    noise_exponent: Vector


def solve_moments(
    moments: ArrayView, options: ArrayView, powers: ArrayView, bases: ArrayView,
    refined_ssr: ArrayView, adjustments: ArrayView, forced_counts: ArrayView, out: ArrayView,
) -> int:  # fmt: skip
    """Write a solution record for each moments record, truncated to the width of `out`.

    These arrays are optional, and empty if unused:

    - `powers` and `bases`: the degrees of a custom basis, and its Chebyshev coefficients for each
      series. One extra polynomial in `bases` is a fixed curve of degree `powers[0] - 1`.
    - `refined_ssr`: a more accurate SSR for each series and term count.
    - `adjustments`: for each series, a factor for each projection, and then a shift for each.
    - `forced_counts`: for each series, a term count that replaces the automatic one, or 0.

    Returns the number of tiles in which a series failed or has an inaccurate SSR.
    """
    settings = options.floats
    degree = records.get_moments_degree(moments.column_count)
    size = int(settings[records.MAX_DEGREE]) + 1
    term_count, point_count = powers.row_count or size, 4 * size - 3
    offsets = records.get_solution_layout(size, term_count)

    matrix_size = 2 * size * size
    record_sizes = 2 * moments.column_count + offsets.end
    workspace = memory.allocate_heap(
        4 * matrix_size + 2 * point_count * size + 9 * size + record_sizes
    )
    q, gram = workspace, (workspace + matrix_size).double_doubles
    mantissas = (workspace + 2 * matrix_size).double_doubles
    power_mantissas = (workspace + 3 * matrix_size).double_doubles
    values = workspace + 4 * matrix_size
    chebyshev_table = values + point_count * size
    per_term = chebyshev_table + point_count * size
    inputs, degrees = per_term + 5 * size, per_term + 6 * size
    ssr = (per_term + 7 * size).double_doubles
    tile = per_term + 9 * size
    factorized_tile, solution = tile + moments.column_count, tile + 2 * moments.column_count
    constraint_count = powers.integers[0] if bases.column_count > 2 * size * term_count else 0
    expansion = Expansion(
        size,
        term_count,
        constraint_count,
        degrees.integers,
        q.double_doubles,
        (per_term + 3 * size).double_doubles,
        point_count,
        values,
        per_term,
        per_term + size,
        per_term + 2 * size,
    )
    for j in range(term_count):
        expansion.degrees[j] = powers.integers[j] if powers.row_count else j
    if constraint_count:
        expansion.degrees[term_count] = constraint_count - 1
        expansion.projections[term_count] = dd.create(1.0)
        expansion.max_abs[term_count] = 0.0
    factorization.tabulate_chebyshev(size, point_count, chebyshev_table.floats)

    table = PowerTable(size, mantissas, simd.splat(0.0), simd.splat(0.0))
    rows, flagged_tile_count = memory.allocate_stack(1).integers, 0
    for first_row in range(0, moments.row_count, LANES):
        lane_count = memory.select_tile_rows(moments, first_row, rows)
        memory.load_tile(moments, rows, lane_count, tile)
        low, high = tile[records.Y_MIN], tile[records.Y_MAX]
        y_products = expansion.projections if powers.row_count else domain.get_y_sums(tile)
        if powers.row_count or not first_row or not _has_same_design(tile, factorized_tile, degree):
            if powers.row_count:
                memory.load_tile(bases, rows, lane_count, q)
                if expansion.degrees[0] > 0:
                    _remove_y_shift(tile, degree, expansion)
                factorization.build_custom_system(tile, degree, expansion, gram)
            else:
                factorization.build_chebyshev_system(tile, degree, expansion, gram)
            factorization.factorize_gram(expansion, gram)
            factorization.measure_polynomials(expansion, chebyshev_table.floats)
            table = _expand_in_powers(tile, expansion, settings, mantissas, power_mantissas)
            for field in range(
                moments.column_count if first_row + LANES < moments.row_count else 0
            ):
                factorized_tile[field] = tile[field]
        factorization.compute_projections(expansion, gram, y_products)
        factorization.measure_curves(expansion)
        if expansion.degrees[0] > 0:
            factorization.adjust_variance_for_offset(tile, expansion, low, high)

        is_refined = fill_ssr(tile, expansion, refined_ssr, rows, lane_count, inputs, ssr)
        term_counts = _select_term_counts(
            tile, degree, expansion, settings, ssr, is_refined, solution
        )
        term_counts = force_term_counts(forced_counts, rows, lane_count, term_counts, solution)
        errors = write_statistics(tile, expansion, settings, term_counts, ssr, is_refined, solution)
        curve, is_detailed = solution + offsets.curve, out.column_count > offsets.ssr_table
        for j in range(term_count if is_detailed else 0):
            solution[offsets.ssr_table + j] = ssr[j].hi
            solution[offsets.orthonormal_coefficients + j] = expansion.projections[j].hi
        restore_y_shift(tile, domain.get_basis_sums(tile, degree)[0], expansion)
        adjust_projections(adjustments, rows, lane_count, expansion)
        _write_curve(tile, expansion, curve)
        if is_detailed:
            write_variance_curves(
                tile,
                expansion,
                term_counts,
                curve,
                records.CURVE_COEFFICIENTS,
                solution + offsets.variance_curves,
            )

        write_coefficients(
            expansion,
            errors,
            table,
            power_mantissas,
            curve[records.EXPONENT],
            solution + records.COEF,
        )
        write_standard_errors(expansion, errors, table, power_mantissas, solution, offsets)

        flagged_tile_count += store_solutions(solution, rows, lane_count, out)
    memory.free_heap(workspace)
    return flagged_tile_count


@routine
def _has_same_design(tile: VectorPointer, other: VectorPointer, degree: int) -> bool:
    """Return whether each lane of two tiles has the same domain of x and the same Gram matrix."""
    is_equal = tile[records.ANCHOR] == other[records.ANCHOR]
    is_equal &= tile[records.X_MIN] == other[records.X_MIN]
    is_equal &= tile[records.X_MAX] == other[records.X_MAX]
    for field in range(records.get_basis_sums_offset(degree), records.get_distinct_offset(degree)):
        is_equal &= tile[field] == other[field]
    return not simd.any_lane(~is_equal)


@routine
def _expand_in_powers(
    tile: VectorPointer,
    expansion: Expansion,
    settings: FloatPointer,
    table_mantissas: DoubleDoublePointer,
    out: DoubleDoublePointer,
) -> PowerTable:
    """Write the monomial mantissas of each q_j to a row of `out`, and return their table."""
    low, high, size = tile[records.X_MIN], tile[records.X_MAX], expansion.size
    origin = (
        dd.two_sum(simd.splat(settings[records.ORIGIN]), -tile[records.ANCHOR])
        + settings[records.ORIGIN_REMAINDER]
    )
    distance, scale = origin - domain.compute_x_centre(low, high), domain.compute_x_scale(low, high)
    unit = dd.create(settings[records.UNIT], settings[records.UNIT_REMAINDER])
    table = build_power_table(size, distance, unit, scale, table_mantissas)
    for j in range(factorization.count_curve_terms(expansion)):
        convert_to_powers(table, expansion.q + j * size, expansion.degrees[j], out + j * size)
    return table


@routine
def _remove_y_shift(tile: VectorPointer, degree: int, expansion: Expansion) -> None:
    """Rescale y on a range that contains 0, as there is no constant term to absorb a shift.

    The range also contains the fixed curve, which is converted to the same scale.
    """
    fixed_curve, bound = expansion.q + expansion.term_count * expansion.size, simd.splat(0.0)
    for k in range(expansion.constraint_count):
        bound += abs(fixed_curve[k].hi)
    low = simd.minimum(-bound, simd.minimum(tile[records.Y_MIN], 0.0))
    high = simd.maximum(bound, simd.maximum(tile[records.Y_MAX], 0.0))
    domain.change_y_domain(tile, degree, low, high)
    for k in range(expansion.constraint_count):
        fixed_curve[k] = dd.shift_exponent(fixed_curve[k], -domain.compute_y_exponent(low, high))


@routine
def _select_term_counts(
    tile: VectorPointer,
    degree: int,
    expansion: Expansion,
    settings: FloatPointer,
    ssr: DoubleDoublePointer,
    is_refined: Mask,
    solution: VectorPointer,
) -> Vector:
    """Write the status, and return the term count of each series."""
    supported_count = solution[records.SUPPORTED_TERMS] = factorization.count_supported_terms(
        tile, degree, expansion
    )
    is_automatic, sigma = settings[records.AUTOMATIC] > 0.0, settings[records.KNOWN_SIGMA]
    required_count = 1 if is_automatic else expansion.term_count
    solution[records.STATUS] = factorization.compute_status(
        tile, degree, required_count, supported_count, is_automatic and not sigma > 0.0
    )
    if not is_automatic:
        return simd.splat(expansion.term_count)
    scores = memory.allocate_stack(expansion.term_count)
    total_weight = domain.get_basis_sums(tile, degree)[0].hi
    factorization.score_term_counts(
        tile, total_weight, expansion.term_count, ssr, is_refined, sigma, scores
    )
    return factorization.select_term_count(
        tile, degree, expansion.term_count, scores, supported_count
    )


@routine
def fill_ssr(
    tile: VectorPointer, expansion: Expansion, refined_ssr: ArrayView, rows: IntegerPointer,
    lane_count: int, workspace: VectorPointer, ssr: DoubleDoublePointer,
) -> Mask:  # fmt: skip
    """Write the SSR after each term, and return which series have a row of `refined_ssr`."""
    is_refined = simd.splat(0.0) > 0.0
    if refined_ssr.row_count:
        memory.load_tile(refined_ssr, rows, lane_count, workspace)
        for j in range(expansion.term_count):
            is_refined |= simd.is_not_nan(workspace[j])
    factorization.fill_ssr(tile, expansion, workspace, refined_ssr.row_count > 0, ssr)
    return is_refined


@routine
def force_term_counts(
    forced_counts: ArrayView, rows: IntegerPointer, lane_count: int, term_counts: Vector,
    solution: VectorPointer,
) -> Vector:  # fmt: skip
    """Return `term_counts`, with the positive items of `forced_counts` substituted."""
    if not forced_counts.row_count:
        return term_counts
    forced = memory.allocate_stack(1)
    memory.load_tile(forced_counts, rows, lane_count, forced)
    solution[records.STATUS] = simd.where(
        forced[0] == records.UNCHECKED_TERM_COUNT,
        records.UNCHECKED_DEGREE,
        solution[records.STATUS],
    )
    supported_count = solution[records.SUPPORTED_TERMS]
    return simd.where(forced[0] > 0.0, simd.minimum(forced[0], supported_count), term_counts)


@routine
def write_statistics(
    tile: VectorPointer,
    expansion: Expansion,
    settings: FloatPointer,
    term_counts: Vector,
    ssr: DoubleDoublePointer,
    is_refined: Mask,
    solution: VectorPointer,
) -> ErrorModel:
    """Write the scalar statistics, and zero the projections that are unused or rounding error."""
    exact_ssr, y_span = dd.create(0.0), simd.splat(0.0)
    variance = explained_squares = simd.splat(0.0)
    weight_bound = factorization.compute_weight_bound(tile)
    y_range, y_exponent = factorization.compute_y_range(tile), domain.get_y_exponent(tile)
    for j in range(expansion.term_count):
        is_used = term_counts > j
        term_span = simd.maximum(expansion.curve_range[j], y_range)
        ssr_floor = simd.where(
            is_refined, 0.0, factorization.SSR_FLOOR * weight_bound * term_span * term_span
        )
        is_significant = (ssr[j].hi > ssr_floor) & (tile[records.COUNT] > j + 1)
        exact_ssr = simd.where(is_used, dd.apply_mask(is_significant, ssr[j]), exact_ssr)
        y_span = simd.where(is_used, term_span, y_span)
        variance = simd.where(is_used, expansion.max_variance[j], variance)
        solution[records.DEGREE] = simd.where(
            is_used, expansion.degrees[j], solution[records.DEGREE]
        )

    # A highest term that is only rounding error would dominate the low-order coefficients when the
    # data are far from the origin.
    is_discarded, error = term_counts > 0.0, _ROUNDING_ERROR * weight_bound * y_span
    for reverse_index in range(expansion.term_count):
        j = expansion.term_count - 1 - reverse_index
        projection = abs(expansion.projections[j].hi)
        is_discarded &= (term_counts <= j) | (projection <= error * expansion.max_abs[j])
        expansion.projections[j] = dd.apply_mask(~is_discarded, expansion.projections[j])
        if expansion.degrees[j] > 0:
            explained_squares = simd.where(
                is_discarded, explained_squares, simd.fma(projection, projection, explained_squares)
            )

    digits, limit = simd.splat(15.0), 10.0 ** (factorization.WORKING_DIGITS - 15)
    while simd.any_lane(
        (weight_bound * variance > limit) & (solution[records.STATUS] == records.OK)
    ):
        digits = simd.where(weight_bound * variance > limit, digits - 1.0, digits)
        limit *= 10.0
    dof, rounded_ssr = tile[records.COUNT] - term_counts, exact_ssr.hi
    solution[records.DIGITS], solution[records.DOF] = digits, dof
    solution[records.R2] = explained_squares / (explained_squares + rounded_ssr)
    is_inaccurate = (rounded_ssr < _MIN_ACCURATE_SSR * weight_bound * y_span * y_span) & (dof > 0.0)
    solution[records.IS_SSR_INACCURATE] = simd.where(is_inaccurate, 1.0, 0.0)

    root_exponent = y_exponent + 0.5 * tile[records.W_EXPONENT]
    noise, noise_exponent = simd.sqrt(rounded_ssr / dof), root_exponent
    solution[records.SIGMA] = simd.ldexp(noise, root_exponent)
    solution[records.SSR] = simd.ldexp(rounded_ssr, 2.0 * root_exponent)
    if settings[records.KNOWN_SIGMA] > 0.0:
        noise_exponent = simd.get_exponent(simd.splat(settings[records.KNOWN_SIGMA]))
        noise = simd.ldexp(simd.splat(settings[records.KNOWN_SIGMA]), -noise_exponent)
        solution[records.SSR] = simd.ldexp(
            (exact_ssr / noise / noise).hi, 2.0 * (root_exponent - noise_exponent)
        )
    return ErrorModel(
        term_counts,
        error,
        rounded_ssr == 0.0,
        noise,
        noise_exponent - 0.5 * tile[records.W_EXPONENT],
    )


@routine
def restore_y_shift(tile: VectorPointer, total_weight: DoubleDouble, expansion: Expansion) -> None:
    """Add the shift that was subtracted from y before accumulation back to the constant term."""
    low, high = tile[records.Y_MIN], tile[records.Y_MAX]
    shift = domain.compute_y_shift(low, high) * simd.make_power_of_two(
        -domain.compute_y_exponent(low, high)
    )
    sqrt_total_weight = total_weight * expansion.q[0]
    expansion.projections[0] = dd.multiply_add(sqrt_total_weight, shift, expansion.projections[0])


@routine
def adjust_projections(
    adjustments: ArrayView, rows: IntegerPointer, lane_count: int, expansion: Expansion
) -> None:
    """Multiply each projection by its factor, and add its shift. No statistic depends on them."""
    if adjustments.row_count:
        factors = memory.allocate_stack(adjustments.column_count)
        memory.load_tile(adjustments, rows, lane_count, factors)
        for j in range(expansion.term_count):
            shift = dd.create(factors[expansion.term_count + j])
            expansion.projections[j] = expansion.projections[j] * factors[j] + shift


@routine
def _write_curve(tile: VectorPointer, expansion: Expansion, curve: VectorPointer) -> None:
    """Write the fitted curve as a Chebyshev series, with its domain."""
    curve[records.CURVE_ANCHOR] = tile[records.ANCHOR]
    curve[records.CENTRE] = domain.compute_x_centre(tile[records.X_MIN], tile[records.X_MAX])
    curve[records.SCALE] = domain.compute_x_scale(tile[records.X_MIN], tile[records.X_MAX])
    curve[records.EXPONENT] = domain.get_y_exponent(tile)
    sum_terms(expansion, (curve + records.CURVE_COEFFICIENTS).double_doubles)


@routine
def sum_terms(expansion: Expansion, series: DoubleDoublePointer) -> None:
    """Write the Chebyshev coefficients of Σ projections[j]·q_j."""
    for k in range(expansion.size):
        series[k] = dd.create(0.0)
    for j in range(factorization.count_curve_terms(expansion)):
        is_used = expansion.projections[j].hi != 0.0
        for k in range(expansion.degrees[j] + 1):
            term = dd.multiply_add(
                expansion.projections[j], expansion.q[j * expansion.size + k], series[k]
            )
            series[k] = simd.where(is_used, term, series[k])


@routine
def write_variance_curves(
    tile: VectorPointer,
    expansion: Expansion,
    term_counts: Vector,
    curve: VectorPointer,
    header_width: int,
    out: VectorPointer,
) -> None:
    """Write the selected q_j as curves, whose squares sum to the fit's variance at unit noise."""
    for field in range(header_width):
        out[field] = curve[field]
    out[records.EXPONENT] = -0.5 * tile[records.W_EXPONENT]
    for j in range(expansion.term_count):
        for k in range(j * expansion.size, (j + 1) * expansion.size):
            (out + header_width).double_doubles[k] = dd.apply_mask(term_counts > j, expansion.q[k])


@routine
def store_solutions(
    solution: VectorPointer, rows: IntegerPointer, lane_count: int, out: ArrayView
) -> bool:
    """Return whether any series failed or has an inaccurate SSR."""
    has_failed = solution[records.STATUS] != records.OK
    is_flagged = simd.any_lane(has_failed | (solution[records.IS_SSR_INACCURATE] > 0.0))
    if is_flagged:
        _clear_failed_lanes(has_failed, solution, out.column_count)
    memory.store_tile(out, rows, lane_count, solution)
    return is_flagged


@routine
def _clear_failed_lanes(has_failed: Mask, solution: VectorPointer, width: int) -> None:
    for field in range(records.SSR, width):
        solution[field] = simd.where(has_failed, nan, solution[field])
    solution[records.DEGREE] = simd.where(has_failed, -1.0, solution[records.DEGREE])
    solution[records.DOF] = simd.where(has_failed, -1.0, solution[records.DOF])
    solution[records.DIGITS] = simd.where(has_failed, 0.0, solution[records.DIGITS])
    solution[records.IS_SSR_INACCURATE] = simd.where(
        has_failed, 0.0, solution[records.IS_SSR_INACCURATE]
    )


# Converts Chebyshev series to monomial coefficients in t = (x - origin)/unit.
#
# With u = a·t + b, the coefficients of a polynomial of degree g grow as a^k·b^(g-k), far beyond the
# range of float64. They are therefore stored as mantissas: the coefficient of t^k is its mantissa
# times 2**(g·growth + k·step), where 2**growth bounds b and 2**(growth + step) bounds a.


@routine
def build_power_table(
    size: int, distance: DoubleDouble, unit: DoubleDouble, scale: Vector, out: DoubleDoublePointer
) -> PowerTable:
    """Expand each T_i in powers of t, for u = (distance + unit·t)·scale."""
    scale_exponent, unit_exponent = simd.get_exponent(scale), simd.get_exponent(unit.hi)
    mantissa = simd.ldexp(scale, -scale_exponent)
    growth = simd.maximum(simd.get_exponent(distance.hi) + scale_exponent, 0.0)
    a = dd.shift_exponent(unit, -unit_exponent) * mantissa
    b = dd.shift_exponent(distance, scale_exponent - growth) * mantissa
    damping = -simd.make_power_of_two(-2.0 * growth)
    out[0] = dd.create(1.0)
    for i in range(1, size):
        row, current, previous = out + i * size, out + (i - 1) * size, out + (i - 2) * size
        for k in range(i + 1):
            entry = dd.scale_exactly(previous[k], damping) if k < i - 1 else dd.create(0.0)
            if k < i:
                entry = dd.multiply_add(b, current[k], entry)
            if k > 0:
                entry = dd.multiply_add(a, current[k - 1], entry)
            row[k] = entry
        if i == 1:  # from T_2 on, the recurrence has 2u
            a, b = dd.scale_exactly(a, 2.0), dd.scale_exactly(b, 2.0)
    return PowerTable(size, out, growth, unit_exponent + scale_exponent - growth)


@routine
def convert_to_powers(
    table: PowerTable, series: DoubleDoublePointer, degree: int, out: DoubleDoublePointer
) -> None:
    """Write the monomial mantissas of a Chebyshev series of the given `degree` to `out`."""
    for k in range(table.size):
        out[k] = dd.create(0.0)
    for i in range(degree + 1):
        term = dd.scale_exactly(series[i], simd.make_power_of_two(table.growth * (i - degree)))
        for k in range(i + 1):
            out[k] = dd.multiply_add(term, table.mantissas[i * table.size + k], out[k])


# The monomial coefficients of a fit, and their standard errors.
#
# If the orthonormal polynomials are q_j = Σ_k a_jk·t^k and the fit is Σ_j p_j·q_j, coefficient k is
# Σ_j p_j·a_jk and its variance is noise²·Σ_j a_jk².


@routine
def write_coefficients(
    expansion: Expansion,
    errors: ErrorModel,
    table: PowerTable,
    power_mantissas: DoubleDoublePointer,
    y_exponent: Vector,
    out: VectorPointer,
) -> None:
    """Write the monomial coefficients to `out`. `power_mantissas` has one row for each q_j."""
    top_degree, column = simd.splat(0.0), memory.allocate_stack(expansion.size)
    for j in range(factorization.count_curve_terms(expansion)):
        top_degree = simd.maximum(
            simd.where(expansion.projections[j].hi != 0.0, expansion.degrees[j], 0.0), top_degree
        )
    for k in range(expansion.size):
        coefficient, bound = dd.create(0.0), simd.splat(0.0)
        is_term = k < expansion.constraint_count
        for j in range(factorization.count_curve_terms(expansion)):
            is_term |= expansion.degrees[j] == k
            if expansion.degrees[j] < k:
                column[j] = 0.0
                continue
            rescale = simd.make_power_of_two(table.growth * (expansion.degrees[j] - top_degree))
            entry = dd.scale_exactly(power_mantissas[j * expansion.size + k], rescale)
            entry = dd.apply_mask(top_degree >= expansion.degrees[j], entry)
            coefficient = dd.multiply_add(expansion.projections[j], entry, coefficient)
            column[j] = entry.hi
            bound = simd.where(
                entry.hi == 0.0, bound, simd.fma(abs(entry.hi), expansion.max_abs[j], bound)
            )
        value = round_coefficient(expansion, errors, coefficient.hi, column, bound)
        value = simd.ldexp(value, y_exponent + top_degree * table.growth + k * table.step)
        out[k] = value + 0.0 if is_term else simd.splat(0.0)  # adding 0 turns -0 into 0


@routine
def round_coefficient(
    expansion: Expansion, errors: ErrorModel, value: Vector, column: VectorPointer, bound: Vector
) -> Vector:
    """Return zero for a coefficient within its rounding error of zero.

    For exact data, all digits below that error are removed, which recovers the generating
    polynomial. `bound` is an upper bound on `_compute_max_covariance(expansion, column)`.
    """
    resolution = simd.where(errors.is_exact, 2.0**-50, 1.0) * abs(value)
    if not simd.any_lane(resolution < errors.rounding_error * bound):
        return value
    error = errors.rounding_error * _compute_max_covariance(expansion, column)
    grid_exponent = simd.get_exponent(error) + 1.0
    quantized = simd.ldexp(simd.floor(simd.ldexp(value, -grid_exponent) + 0.5), grid_exponent)
    value = simd.where(abs(value) <= error, 0.0, value)
    return simd.where(errors.is_exact & (abs(value) * 2.0**-50 < error), quantized, value)


@routine
def _compute_max_covariance(expansion: Expansion, column: VectorPointer) -> Vector:
    """Return the maximum over x of the covariance between a coefficient and the curve.

    `column[j]` is that coefficient in q_j.
    """
    max_covariance = simd.splat(0.0)
    for point in range(expansion.point_count):
        covariance = simd.splat(0.0)
        for j in range(expansion.term_count):
            term = simd.fma(
                column[j], expansion.values[j * expansion.point_count + point], covariance
            )
            covariance = simd.where(column[j] == 0.0, covariance, term)
        max_covariance = simd.maximum(abs(covariance), max_covariance)
    return max_covariance


@routine
def write_standard_errors(
    expansion: Expansion,
    errors: ErrorModel,
    table: PowerTable,
    power_mantissas: DoubleDoublePointer,
    solution: VectorPointer,
    offsets: SolutionLayout,
) -> None:
    """Write the standard errors, and the factor whose Gram matrix is the covariance."""
    top_degree = solution[records.DEGREE]
    for k in range(expansion.size):
        square_sum, is_term = simd.splat(0.0), k < expansion.constraint_count
        for j in range(expansion.term_count):
            is_term |= expansion.degrees[j] == k
        for j in range(expansion.term_count):
            rescale = simd.make_power_of_two(table.growth * (expansion.degrees[j] - top_degree))
            entry = power_mantissas[j * expansion.size + k].hi * rescale * errors.noise
            is_used = (errors.term_counts > j) & (top_degree >= k)
            entry = simd.where(is_used, entry, 0.0) if is_term else simd.splat(0.0)
            solution[offsets.loadings + j * expansion.size + k] = entry
            square_sum = simd.fma(entry, entry, square_sum)
        exponent = errors.noise_exponent + top_degree * table.growth + k * table.step
        solution[offsets.exponents + k] = exponent
        solution[offsets.stderr + k] = simd.ldexp(simd.sqrt(square_sum), exponent)
