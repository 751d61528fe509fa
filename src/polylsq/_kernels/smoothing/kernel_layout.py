"""The records of kernel-weighted windows. Importable without Numba.

A sample is a row with a y and a positive weight, and a target is an x at which a fit is evaluated.
Both are sorted within each series.
"""

# The settings, as float64. The kernel is (1 - |u|**POWER)**EXPONENT. The others are as in `layout`.
DEGREE, FIRST_DERIVATIVE, END_DERIVATIVE, SIGMA, UNIT, POWER, EXPONENT, SETTING_COUNT = range(8)

# The edges of a target: its samples of positive weight are START to END, those before CENTRE are
# at or left of it, and the others are at or right of it. SERIES is the index of its series.
START, CENTRE, END, SERIES, EDGE_COUNT = range(5)

# Its bandwidth is a double-double, because the weights near the edge are sensitive to rounding.

# The results of a target. LEVERAGE is that of a sample of weight 1 at the target. From ESTIMATES,
# each derivative has a value and then a standard error.
DOF, LEVERAGE, ESTIMATES = range(3)
