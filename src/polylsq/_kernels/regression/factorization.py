"""Factorizes moments into the polynomials q_0, q_1, ... that are orthonormal on the data.

Cholesky elimination is applied to the augmented matrix [G | b | B], where G is the Gram matrix of
the basis, b holds its inner products with y, and B its Chebyshev coefficients. Afterwards, row j of
B is q_j and b_j is the projection of y on q_j, so the first j rows are the fit with j terms. Each
lane is a separate series, and the arithmetic is double-double. A tile holds the moments records
(see `records`) of eight series, with one vector per field.
"""

from math import cos, inf, nan, pi
from typing import NamedTuple

from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit import memory, simd
from polylsq._kernels.jit.compiler import primitive, routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import (
    DoubleDoublePointer,
    FloatPointer,
    IntegerPointer,
    VectorPointer,
)
from polylsq._kernels.jit.simd import Mask, Vector
from polylsq._kernels.regression import records
from polylsq._kernels.regression.domain import get_basis_sums, get_y_exponent, get_y_sums


class Expansion(NamedTuple):
    """The fits of one tile as Σ projections[j]·q_j, with bounds on each q_j."""

    size: int  # Chebyshev coefficients per polynomial
    term_count: int
    # The number of points that the curve must interpolate. If it is positive, an extra q and
    # projection hold the fixed curve through them.
    constraint_count: int
    degrees: IntegerPointer  # of each q_j
    q: DoubleDoublePointer  # shape (term_count, size)
    projections: DoubleDoublePointer
    point_count: int  # Chebyshev points at which the polynomials are evaluated
    values: VectorPointer  # q_j at each point; shape (term_count, point_count)
    max_abs: VectorPointer  # the maximum of |q_j|
    max_variance: VectorPointer  # the maximum of Σ q_i² over i ≤ j
    curve_range: VectorPointer  # the range of the curve that the terms up to j form


@routine
def count_curve_terms(expansion: Expansion) -> int:
    return expansion.term_count + (expansion.constraint_count > 0)


@primitive
def _compute_gram_entry(sums: DoubleDoublePointer, index_sum: int, index_gap: int) -> DoubleDouble:
    """Return Σw·T_j·T_k, given index_sum = j + k and index_gap = |j - k|."""
    return dd.scale_exactly(sums[index_sum] + sums[index_gap], 0.5)


@routine
def build_chebyshev_system(
    tile: VectorPointer, degree: int, expansion: Expansion, gram: DoubleDoublePointer
) -> None:
    """Build G and B for the basis T_0, T_1, ... For it, b is the tile's Y_SUMS."""
    sums = get_basis_sums(tile, degree)
    for i in range(expansion.term_count):
        for j in range(i + 1):
            gram[i * expansion.term_count + j] = _compute_gram_entry(sums, i + j, i - j)
        for k in range(expansion.size):
            expansion.q[i * expansion.size + k] = dd.create(1.0 if k == i else 0.0)


@routine
def build_custom_system(
    tile: VectorPointer, degree: int, expansion: Expansion, gram: DoubleDoublePointer
) -> None:
    """Build G and b for the basis that `expansion.q` holds."""
    sums = get_basis_sums(tile, degree)
    gram_product = memory.allocate_stack(2 * expansion.size).double_doubles
    y_sums, square_sum = get_y_sums(tile), (tile + records.SQUARE_SUM).double_doubles
    for i in range(-1 if expansion.constraint_count else 0, expansion.term_count):
        row = expansion.q + (i if i >= 0 else expansion.term_count) * expansion.size
        y_product = _dot_double_double(row, y_sums, expansion.size)
        for k in range(expansion.size):
            gram_product[k] = dd.create(0.0)
            for j in range(expansion.size):
                gram_product[k] = dd.multiply_add(
                    row[j], _compute_gram_entry(sums, j + k, abs(j - k)), gram_product[k]
                )
        if i < 0:  # subtract the fixed curve from y; the free terms fit the remainder
            curve_squares = _dot_double_double(row, gram_product, expansion.size)
            square_sum[0] = square_sum[0] + curve_squares - dd.scale_exactly(y_product, 2.0)
            for k in range(expansion.size):
                y_sums[k] = y_sums[k] - gram_product[k]
            continue
        expansion.projections[i] = y_product
        for j in range(i + 1):
            gram[i * expansion.term_count + j] = _dot_double_double(
                expansion.q + j * expansion.size, gram_product, expansion.size
            )


@routine
def _dot_double_double(a: DoubleDoublePointer, b: DoubleDoublePointer, size: int) -> DoubleDouble:
    total = dd.create(0.0)
    for k in range(size):
        total = dd.multiply_add(a[k], b[k], total)
    return total


@routine
def factorize_gram(expansion: Expansion, gram: DoubleDoublePointer) -> None:
    """Eliminate in G and B, leaving the Cholesky factor in `gram`, with its diagonal inverted.

    A pivot that is not positive gives NaN in its term and all later ones.
    """
    term_count = expansion.term_count
    for j in range(term_count):
        inverse_norm = dd.reciprocal_sqrt(gram[j * term_count + j])
        pivot_row, length = expansion.q + j * expansion.size, expansion.degrees[j] + 1
        gram[j * term_count + j] = inverse_norm
        for k in range(length):
            pivot_row[k] = pivot_row[k] * inverse_norm
        for i in range(j + 1, term_count):
            gram_row, row = gram + i * term_count, expansion.q + i * expansion.size
            gram_row[j] = gram_row[j] * inverse_norm
            factor = -gram_row[j]
            for k in range(j + 1, i + 1):
                gram_row[k] = dd.multiply_add(factor, gram[k * term_count + j], gram_row[k])
            for k in range(length):
                row[k] = dd.multiply_add(factor, pivot_row[k], row[k])


@routine
def compute_projections(
    expansion: Expansion, factor: DoubleDoublePointer, y_products: DoubleDoublePointer
) -> None:
    """Eliminate in b, which is `y_products`, by forward substitution with the Cholesky `factor`."""
    for i in range(expansion.term_count):
        row, remainder = factor + i * expansion.term_count, y_products[i]
        for j in range(i):
            remainder = dd.multiply_add(-row[j], expansion.projections[j], remainder)
        expansion.projections[i] = remainder * row[i]


@routine
def tabulate_chebyshev(size: int, point_count: int, table: FloatPointer) -> None:
    """Write T_k at the Chebyshev extreme points to `table`, of shape (point_count, size)."""
    for point in range(point_count):
        u = cos(pi * point / (point_count - 1)) if point else 1.0
        previous, current = u, 1.0
        for k in range(size):
            table[point * size + k] = current
            previous, current = current, 2.0 * u * current - previous


@routine
def measure_polynomials(expansion: Expansion, table: FloatPointer) -> None:
    """Bound each q_j over the whole range of x. Growth between the data points costs accuracy."""
    variances = memory.allocate_stack(expansion.point_count)
    for point in range(expansion.point_count):
        variances[point] = 0.0
    for j in range(expansion.term_count):
        row = expansion.q + j * expansion.size
        max_abs, variance = simd.splat(0.0), simd.splat(0.0)
        for point in range(expansion.point_count):
            value = _evaluate_polynomial(
                row, expansion.degrees[j] + 1, table + point * expansion.size
            )
            expansion.values[j * expansion.point_count + point] = value
            variances[point] = simd.fma(value, value, variances[point])
            max_abs = simd.maximum(abs(value), max_abs)
            variance = simd.maximum(variances[point], variance)
        expansion.max_abs[j] = max_abs
        expansion.max_variance[j] = simd.where(simd.is_not_nan(variances[0]), variance, inf)


@routine
def measure_curves(expansion: Expansion) -> None:
    """Write the range of each partial sum of the fit, after `measure_polynomials`."""
    curve = memory.allocate_stack(expansion.point_count)
    for j in range(expansion.term_count):
        values, projection = expansion.values + j * expansion.point_count, expansion.projections[j]
        low, high = simd.splat(inf), simd.splat(-inf)
        for point in range(expansion.point_count):
            partial_sum = curve[point] if j else simd.splat(0.0)
            curve[point] = value = simd.fma(values[point], projection.hi, partial_sum)
            low, high = simd.minimum(value, low), simd.maximum(value, high)
        expansion.curve_range[j] = high - low


@routine
def _evaluate_polynomial(row: DoubleDoublePointer, length: int, basis: FloatPointer) -> Vector:
    value = simd.splat(0.0)
    for k in range(length):
        value = simd.fma(row[k].hi, basis[k], value)
    return value


# Accuracy bounds, the SSR of each term count, and the selection of a term count.

# Rounding errors are in units of the weight bound M (the row count times the largest weight) and
# the range Y of y or of the curve. The condition number K is M times the maximum variance of the
# curve, and costs log10(K) digits.
WORKING_DIGITS = 28  # accurate digits at K = 1
MIN_DIGITS = 3  # a fit with fewer accurate digits is ill-conditioned
SSR_FLOOR = 1e-26  # times M·Y²; an SSR from moments below this is rounding error
MIN_ROWS_FOR_SELECTION = 5  # to select a term count when the noise is estimated
_EPSILON = 2.0**-52


@primitive
def compute_weight_bound(tile: VectorPointer) -> Vector:
    return tile[records.COUNT] * tile[records.W_MAX]


@primitive
def compute_y_range(tile: VectorPointer) -> Vector:
    scale = simd.make_power_of_two(-get_y_exponent(tile))
    return tile[records.Y_MAX] * scale - tile[records.Y_MIN] * scale


@routine
def adjust_variance_for_offset(
    tile: VectorPointer, expansion: Expansion, low: Vector, high: Vector
) -> None:
    """Inflate the variances of a model with no constant term.

    Its rounding errors scale with the magnitude of y, not with the range from `low` to `high`.
    """
    scale = simd.make_power_of_two(-get_y_exponent(tile))
    # A lower bound, as this is only float64.
    residual_squares = tile[records.SQUARE_SUM] * (1.0 - 1e-13)
    for j in range(expansion.term_count):
        residual_squares -= expansion.projections[j].hi * expansion.projections[j].hi
        # Constant data have no range, so a curve that is far from them is scaled by its residual.
        residual = simd.sqrt(residual_squares / compute_weight_bound(tile))
        curve_range = simd.maximum(
            residual, expansion.curve_range[j] - 1e-14 * compute_y_range(tile)
        )
        offset_ratio = compute_y_range(tile) / simd.maximum(curve_range, high * scale - low * scale)
        # The error bounds already have a margin of 10.
        expansion.max_variance[j] *= simd.maximum(offset_ratio / 10.0, 1.0)


@routine
def fill_ssr(
    tile: VectorPointer,
    expansion: Expansion,
    refined_ssr: VectorPointer,
    has_refined: bool,
    ssr: DoubleDoublePointer,
) -> None:
    """Write the SSR after each term.

    `refined_ssr` has more accurate values from some term onward, and NaN before it.
    """
    remainder = (tile + records.SQUARE_SUM).double_doubles[0]
    for j in range(expansion.term_count):
        remainder = dd.multiply_add(-expansion.projections[j], expansion.projections[j], remainder)
        ssr[j] = remainder
    if has_refined:
        extrapolated = simd.splat(nan)
        for reverse_index in range(expansion.term_count):
            j = expansion.term_count - 1 - reverse_index
            improved = simd.where(simd.is_not_nan(refined_ssr[j]), refined_ssr[j], extrapolated)
            ssr[j] = simd.where(simd.is_not_nan(improved), dd.create(improved), ssr[j])
            extrapolated = simd.fma(
                expansion.projections[j].hi, expansion.projections[j].hi, improved
            )


@routine
def count_supported_terms(tile: VectorPointer, degree: int, expansion: Expansion) -> Vector:
    """Return the number of terms that the data determine to at least MIN_DIGITS digits."""
    supported_count, limit = simd.splat(0.0), 10.0 ** (WORKING_DIGITS - MIN_DIGITS)
    for j in range(expansion.term_count):
        is_supported = simd.is_not_nan(tile[records.get_distinct_offset(degree) + j]) & (
            compute_weight_bound(tile) * expansion.max_variance[j] <= limit
        )
        supported_count = simd.where(is_supported, j + 1, supported_count)
    return supported_count


@routine
def compute_status(
    tile: VectorPointer,
    degree: int,
    required_count: int,
    supported_count: Vector,
    needs_selection: bool,
) -> Vector:
    """Return each lane's status code, for a fit that needs `required_count` terms."""
    status = simd.where(supported_count < required_count, records.ILL_CONDITIONED, records.OK)
    status = simd.where(
        simd.is_not_nan(tile[records.get_distinct_offset(degree) + required_count - 1]),
        status,
        records.TOO_FEW_DISTINCT,
    )
    if needs_selection:
        status = simd.where(
            tile[records.COUNT] < MIN_ROWS_FOR_SELECTION, records.TOO_FEW_TO_CHOOSE, status
        )
    status = simd.where(tile[records.COUNT] < required_count, records.TOO_FEW_POINTS, status)
    return simd.where(tile[records.HAS_INVALID_VALUE] > 0.0, records.BAD_VALUE, status)


@routine
def score_term_counts(
    tile: VectorPointer, total_weight: Vector, term_count: int, ssr: DoubleDoublePointer,
    is_refined: Mask, sigma: float, scores: VectorPointer,
) -> None:  # fmt: skip
    """Write the information criterion of each term count k.

    It is χ² + k·ln(n) if `sigma` is known, and n·ln(SSR/n) + k·ln(n)·n/(n - k - 1) if it is NaN.
    In that case, an SSR within the rounding error of y scores -inf.
    """
    n, log_n = tile[records.COUNT], simd.log(tile[records.COUNT])
    y_range, y_exponent = compute_y_range(tile), get_y_exponent(tile)
    ssr_floor = simd.where(
        is_refined, 0.0, SSR_FLOOR * compute_weight_bound(tile) * y_range * y_range
    )
    noise = simd.ldexp(simd.splat(sigma), -y_exponent - 0.5 * tile[records.W_EXPONENT])
    max_abs_y = simd.maximum(abs(tile[records.Y_MIN]), abs(tile[records.Y_MAX]))
    rounding = _EPSILON * simd.ldexp(max_abs_y, -y_exponent)
    negligible_ssr = simd.maximum(rounding * rounding * total_weight, ssr_floor)
    for j in range(term_count):
        k, term_ssr = j + 1.0, ssr[j].hi
        if sigma > 0.0:
            scores[j] = simd.where(term_ssr > ssr_floor, term_ssr / noise / noise, 0.0) + k * log_n
        else:
            score = simd.where(
                n > k + 1.0, n * simd.log(term_ssr / n) + k * log_n * n / (n - k - 1.0), inf
            )
            scores[j] = simd.where((term_ssr <= negligible_ssr) & (n > k), -inf, score)


@routine
def select_term_count(
    tile: VectorPointer, degree: int, term_count: int, scores: VectorPointer,
    supported_count: Vector,
) -> Vector:  # fmt: skip
    """Return the supported term count with the lowest of `scores`."""
    best_count, best_score = simd.splat(1.0), simd.splat(inf)
    for j in range(term_count):
        k, score = j + 1.0, scores[j]
        if k >= MIN_ROWS_FOR_SELECTION and j < degree:
            # Interpolating every distinct x is no evidence, even if rows are repeated.
            has_extra_x = simd.is_not_nan(tile[records.get_distinct_offset(degree) + j + 1])
            score = simd.where((score == -inf) & ~has_extra_x, inf, score)
        is_better = (score < best_score) & (supported_count >= k)
        best_count = simd.where(is_better, k, best_count)
        best_score = simd.where(is_better, score, best_score)
    return best_count
