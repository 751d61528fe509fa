"""The settings record and status codes of the window kernels. Importable without Numba."""

# The settings, as float64. Derivatives are per UNIT of x, and are evaluated at HORIZON past each
# row's x; both are double-doubles. END_DERIVATIVE is exclusive. SIGMA is NaN if the noise is
# estimated, and BOUND is NaN if there is no bound on the top derivative. SHRINKAGE starts the
# factors that multiply each orthogonal term; NaN for the top term requests the minimax factor.
DEGREE, FIRST_DERIVATIVE, END_DERIVATIVE, SIGMA, BOUND, UNIT, _, HORIZON, _, SHRINKAGE = range(10)

# The status of a window. An INACCURATE window is retried with a more precise method, and is
# ill-conditioned if it still has that status after the last one.
OK, NO_RESIDUAL_DOF, TOO_FEW_POINTS, TOO_FEW_DISTINCT, INACCURATE = range(5)

# Above this degree, float64 power sums are seldom accurate enough to be worth trying.
MAX_FLOAT64_DEGREE = 4
