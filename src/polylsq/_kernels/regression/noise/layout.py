"""Layouts of the float64 records of the noise kernels. Importable without Numba.

A position is x mapped onto [0, 1] by the range of its series. Residuals r come from the fit that
the solver chose for independent noise, and are scaled to a weighted mean square of about 1. A cycle
is a sinusoid in the residuals.
"""

# A cell summarises the rows at one x, or in one bin of x. The sums are of 1, w, w·position, w·r
# and w·r². The minimum and maximum residual are those of √w·r.
ROW_COUNT, WEIGHT, POSITION_SUM, RESIDUAL_SUM, SQUARE_SUM = range(5)
MIN_RESIDUAL, MIN_POSITION, MAX_RESIDUAL, MAX_POSITION, CELL_WIDTH = range(5, 10)

# The table of rows holds the position, the residual and, if weighted, √w. For a model that is more
# than a polynomial in x, it always has √w, and then z = √w·q for each orthonormal term q. A cell
# then continues with Σ√w·z and Σ√w·r·z for each term, and the rows of its two extreme residuals.
ROW_TERMS = 3
EXTREME_INDEX, EXTREME_SQRT_WEIGHT, EXTREME_TERMS = range(3)
# The order of a term is its total degree plus 1, or 1 if every candidate model includes it. A
# model ends where the order changes. END_ORDER follows the last term.
END_ORDER = 1000.0

# A request describes one series. The two scales multiply its residuals and its √w. ZERO_POSITION is
# the position of x = 0, or NaN for times. SOLVER_TERMS is the term count that the solver chose. The
# fitted curve follows, as a Chebyshev series in 2·position - CURVE_OFFSET, or as its projections
# on the terms if the rows hold those.
RESIDUAL_SCALE, SQRT_WEIGHT_SCALE, ZERO_POSITION, SOLVER_TERMS, MAX_TERMS, CURVE_OFFSET, CURVE = (
    range(7)
)

# The analysis mode: select the best model, force AR(1), or allow only a variance function.
SELECTED, FORCED_AR1, VARIANCE_ONLY = range(3)

# The values of KIND.
INDEPENDENT, HETEROSCEDASTIC, AUTOCORRELATED = range(3)
MAX_KNOTS, MAX_OUTLIERS, MAX_CYCLES = 12, 3, 3
CURVATURE_PENALTY = 1.5  # in the criterion of `search`, for each term after the slope
# The minimum sample sizes for a variance function, an outlier, and correlation or a cycle.
MIN_VARIANCE_ROWS, MIN_OUTLIER_ROWS, MIN_CORRELATED_CELLS = 5, 10, 20

# The parameters of a noise model; all zeros is independent noise. Saved files hold this layout.
# The variance is proportional to d^POWER + exp(LOG_KNEE·POWER), where d is the distance from
# VARIANCE_ORIGIN over its maximum, times a profile whose logarithm is linear between knots.
POWER, LOG_KNEE, VARIANCE_ORIGIN = range(3)
# Each of AR_ORDER filters has the correlation exp(-distance/length). The nugget is the variance of
# an independent part, relative to the innovation variance over MEDIAN_GAP.
AR_ORDER, LOG_LENGTH, LOG_SECOND_LENGTH, NUGGET_KIND, LOG_NUGGET, MEDIAN_GAP = range(3, 9)
SEARCH_WIDTH = 9  # the grid search varies only the fields before this index
# A tied nugget is also the variance within cells. With a free nugget, the two are separate.
NO_NUGGET, FREE_NUGGET, TIED_NUGGET = 0.0, 1.0, 2.0
# EFFECTIVE_DOF is for Student's t, and 0 where the residual degrees of freedom apply.
# NOISE_RATIO scales a new observation's noise, relative to the least-squares sigma.
# CLEAN_SIGMA is that sigma without the outliers.
KIND, TERMS, EFFECTIVE_DOF, NOISE_RATIO, CLEAN_SIGMA = range(9, 14)
KNOT_COUNT, OUTLIER_COUNT, CYCLE_COUNT = range(14, 17)
# The map from x: position = (x - DOMAIN_ANCHOR - DOMAIN_LOW - DOMAIN_REMAINDER)·DOMAIN_SCALE.
DOMAIN_ANCHOR, DOMAIN_LOW, DOMAIN_REMAINDER, DOMAIN_SCALE = range(17, 21)
DOMAIN = slice(DOMAIN_ANCHOR, DOMAIN_SCALE + 1)
KNOT_POSITIONS = 21
KNOT_LOG_VARIANCES = KNOT_POSITIONS + MAX_KNOTS
OUTLIER_POSITIONS = KNOT_LOG_VARIANCES + MAX_KNOTS
OUTLIER_DEVIATIONS = OUTLIER_POSITIONS + MAX_OUTLIERS  # √w·r, from the fit of the other rows
OUTLIER_SQRT_WEIGHTS = OUTLIER_DEVIATIONS + MAX_OUTLIERS  # √w
CYCLE_FREQUENCIES = OUTLIER_SQRT_WEIGHTS + MAX_OUTLIERS  # in cycles over the range of x
CYCLE_AMPLITUDES = CYCLE_FREQUENCIES + MAX_CYCLES
CYCLE_END = CYCLE_AMPLITUDES + MAX_CYCLES
# The lower bound on TERMS if the apparent correlation is a deterministic curve, and otherwise 0.
MIN_TERMS = CYCLE_END
PARAMETER_WIDTH = MIN_TERMS + 1
