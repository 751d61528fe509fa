"""The layouts of the float64 records that kernels read and write, one record per series.

A double-double occupies two consecutive fields: its high part, then its low part.
"""

from typing import NamedTuple

from polylsq._kernels.jit import LANES as LANES

# The maximum length of a segment, the rows summed on one domain. Its columns fit the L2 cache.
MAX_SEGMENT_ROWS = 16_384
# The maximum number of vectors in a batch (see `batching`), and so of rows in a one-lane segment.
MAX_BATCH_VECTORS = MAX_SEGMENT_ROWS // LANES
# The sentinel for a missing 64-bit integer. It is also NumPy's NaT.
MISSING_INTEGER = -(2**63)

# How a column is converted to weights. `SIGMAS` is `INVERSE_SQUARE` restricted to positive values.
UNWEIGHTED, RELATIVE, INVERSE, INVERSE_SQUARE, SIGMAS = range(5)

# The header of a moments record. x is stored relative to `ANCHOR`, which is 0 unless x is an
# integer or a time too large for float64. Weights are stored divided by 2**`W_EXPONENT`.
COUNT, DROPPED, HAS_INVALID_VALUE, ANCHOR, X_MIN, X_MAX, Y_MIN, Y_MAX, W_EXPONENT, W_MAX = range(10)
# The low parts of the minimum and maximum x.
X_MIN_REMAINDER, X_MAX_REMAINDER = 10, 11
# Double-double sums over the rows follow, where u and v are x and y mapped into [-1, 1]:
# w·v², then w·T_k(u)·v for k up to the degree, then w·T_k(u) for k up to twice the degree.
# The record ends with up to degree + 1 distinct values of x, padded with NaN.
SQUARE_SUM = 12
Y_SUMS = 14


def get_basis_sums_offset(degree: int) -> int:
    return Y_SUMS + 2 * (degree + 1)


def get_distinct_offset(degree: int) -> int:
    return Y_SUMS + 6 * degree + 4


def get_moments_width(degree: int) -> int:
    return Y_SUMS + 7 * degree + 5


def get_moments_degree(width: int) -> int:
    return (width - Y_SUMS - 5) // 7


# A curve is 2**`EXPONENT` · Σ c_k·T_k(u), with u = (x - `CURVE_ANCHOR` - `CENTRE`)·`SCALE`.
# The double-double c_k follow the header. Several Chebyshev series may share one header.
CURVE_ANCHOR, CENTRE, SCALE, EXPONENT, CURVE_COEFFICIENTS = range(5)
# A value below this fraction of Σ|c_k| is rounding error, and evaluates to zero.
RESOLUTION = 1e-28
# The quantity that an evaluation kernel writes.
VALUE, RESIDUAL, NORM = range(3)

# The solver's settings, shared by all series. `KNOWN_SIGMA` is NaN if the noise is estimated.
# Coefficients are in (x - `ORIGIN`)/`UNIT`, and each `_REMAINDER` is a double-double's low part.
MAX_DEGREE, AUTOMATIC, KNOWN_SIGMA, ORIGIN, ORIGIN_REMAINDER, UNIT, UNIT_REMAINDER = range(7)

# The header of a solution record. `SUPPORTED_TERMS` is the number of terms that the data determine.
# `IS_SSR_INACCURATE` is 1 if cancellation in the moments leaves too few accurate digits of the SSR.
STATUS, SUPPORTED_TERMS, IS_SSR_INACCURATE, DEGREE, DOF, DIGITS, SSR, SIGMA, R2, COEF = range(10)
OK, BAD_VALUE, TOO_FEW_POINTS, TOO_FEW_DISTINCT, ILL_CONDITIONED, TOO_FEW_TO_CHOOSE = range(6)
# The status of a series whose automatic degree is too high to accept without its residuals. The
# caller requests it by passing `UNCHECKED_TERM_COUNT` as the term count.
UNCHECKED_DEGREE, UNCHECKED_TERM_COUNT = 6, -1


class SolutionLayout(NamedTuple):
    """Offsets of the variable-length parts of a solution. A short record ends at `ssr_table`."""

    stderr: int
    curve: int
    ssr_table: int  # SSR with 1, 2, ... terms, in units of 2**(2·EXPONENT + W_EXPONENT)
    orthonormal_coefficients: int  # in the square root of those units
    variance_curves: int  # curves whose sum of squares is the variance of the fit, for unit noise
    loadings: int  # terms by powers; scaled by `exponents`, its Gram matrix is the covariance
    exponents: int  # the binary exponent of each column of `loadings`
    end: int


def get_solution_layout(size: int, term_count: int) -> SolutionLayout:
    """Return the layout for `size` coefficients, fitted with at most `term_count` free terms."""
    curve = COEF + 2 * size
    ssr_table = curve + CURVE_COEFFICIENTS + 2 * size
    projections, variance_curves = ssr_table + term_count, ssr_table + 2 * term_count
    loadings = variance_curves + CURVE_COEFFICIENTS + 2 * size * term_count
    exponents, end = loadings + size * term_count, loadings + size * term_count + size
    return SolutionLayout(
        COEF + size, curve, ssr_table, projections, variance_curves, loadings, exponents, end
    )


# The loss functions of a robust fit.
HUBER, BISQUARE, TRIMMED = range(3)
HUBER_THRESHOLD, BISQUARE_THRESHOLD = 1.345, 4.685  # in sigmas; 95% efficient on normal noise
LARGE_SAMPLE_ROWS_PER_TERM = 25  # from this size, the covariance is Huber's H1 without correction

# The statistics of one robust fit. ERROR_FACTOR multiplies its standard errors, and is NaN if there
# is no robust fit. IS_EXACT is 1 if most rows lie exactly on the curve.
ERROR_FACTOR, OUTLIER_COUNT, IS_EXACT, STATISTICS_WIDTH = range(4)
