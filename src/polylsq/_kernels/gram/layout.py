"""The records and tables of the Gram kernels. Importable without Numba.

An *input* is a column of numbers that the design depends on: a variable, a covariate, a sinusoid
or the indicator of a level. Each is mapped to u in [-1, 1] by its range. The *basis* consists of
products of Chebyshev polynomials of the inputs. With a product, it has every product of lower
orders, so column 0 is the constant. Two integer tables describe it:

- The *recipe* has a row for each column, with the fields of the recurrence that computes it.
- A *chain* is the columns that differ only in the order of one input, from order 0 upward. The
  table of chains has a row for each, sorted by input.

Since T_j·T_k = (T_(j+k) + T_|j-k|)/2, most entries of the Gram matrix follow from others. A *plan*
is the *pairs* of columns whose products are summed, and the *identities* that then give the rest.
"""

from polylsq._kernels.regression import records
from polylsq._kernels.regression.records import SolutionLayout

# The kinds of input. A sinusoid has the fixed range [-1, 1], so that rounding error is not scaled.
NUMERIC, SINUSOID, INDICATOR = range(3)

# A column is u·lower if SECOND_LOWER is -1, and otherwise 2u·lower - second lower.
RECIPE_INPUT, LOWER, SECOND_LOWER, RECIPE_WIDTH = range(4)
CHAIN_INPUT, CHAIN_LENGTH, CHAIN_COLUMNS = range(3)
# A pair is two columns and their entry in the lower triangle. The last pairs are those with
# the constant, and then those with y.
PAIR_ENTRY, PAIR_WIDTH = 2, 3
# Identities are applied in order. Each adds an entry, times a signed power of two, to another.
TARGET, SOURCE, FACTOR, IDENTITY_WIDTH = range(4)

# A Gram record starts with the header of a moments record, whose x is the first input. The
# double-double minimum and maximum of each input follow. The rest is the lower triangle, by rows,
# of the weighted Gram matrix of the basis and then y, in double-double.
RANGES = records.SQUARE_SUM
RANGE_WIDTH = 4

COLLINEAR = records.UNCHECKED_DEGREE + 1  # the status of a series whose terms are dependent

# The solver's table of domains has a row for each input.
ORIGIN, ORIGIN_REMAINDER, UNIT, UNIT_REMAINDER, DOMAIN_WIDTH = range(5)


def get_sums_offset(input_count: int) -> int:
    return RANGES + RANGE_WIDTH * input_count


def get_gram_width(input_count: int, size: int) -> int:
    """The width of a Gram record, for a basis of `size` columns."""
    return RANGES + RANGE_WIDTH * input_count + (size + 1) * (size + 2)


# A surface record is a curve record whose header also has the anchor, centre and scale of each
# further input. The scale is 0 for the indicator of a level that the series lacks.
def get_domain_offset(input_index: int) -> int:
    return 3 * input_index + (input_index > 0)


def get_solution_layout(
    column_count: int, term_count: int, input_count: int, size: int
) -> SolutionLayout:
    """The layout for `column_count` reported coefficients, with surfaces in place of curves."""
    header_width = 3 * input_count + 1
    curve = records.COEF + 2 * column_count
    ssr_table = curve + header_width + 2 * size
    variance_curves = ssr_table + 2 * term_count
    loadings = variance_curves + header_width + 2 * size * term_count
    exponents = loadings + column_count * term_count
    return SolutionLayout(
        records.COEF + column_count, curve, ssr_table, ssr_table + term_count, variance_curves,
        loadings, exponents, exponents + column_count,
    )  # fmt: skip
