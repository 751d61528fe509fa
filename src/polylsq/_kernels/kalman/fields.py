"""The arrays that the fixed-interval smoother's kernels share with Python.

A series is one column of one run, and a node is one of its rows after scaling by powers of two.
The first node at each x holds the weighted mean of the measurements there, and the others are
empty. A cursor is a sequence of nodes that one lane visits. A tile is LANES cursors.
"""

# A node: the distance from the previous node and the measurement, in two parts each; the weight.
STEP, STEP_LOW, MEAN, MEAN_LOW, WEIGHT, NODE_WIDTH = range(6)

# The summary of a series. Scales multiply the caller's values, and the other fields are scaled.
(
    X_SCALE,
    Y_SCALE,
    WEIGHT_SCALE,
    MEASUREMENT_COUNT,
    DISTINCT_COUNT,  # of x that have a measurement
    SPAN,  # from the first measurement to the last
    MIN_SPAN,  # the shortest span of degree + 2 consecutive distinct x
    TOTAL_WEIGHT,
    MIN_WEIGHT,  # of a node with a measurement
    Y_RANGE,
    PURE_ERROR,  # the weighted sum of squares of tied measurements about their means
    SUMMARY_WIDTH,
) = range(12)

# A cursor visits the nodes ORIGIN + k·DIRECTION for k below LENGTH. Those outside its series,
# START to END, are empty. CHECKPOINT indexes its first block, and SERIES the per-series arrays.
ORIGIN, DIRECTION, LENGTH, START, END, CHECKPOINT, SERIES, CURSOR_WIDTH = range(8)

# The state of a filter, in vectors. Its factor follows these sums over the innovations.
SSR, LOG_DETERMINANT, FACTOR = range(3)

BLOCK_LENGTH = 128  # nodes between checkpoints; the factors of a block stay in the cache


def get_factor_size(term_count: int) -> int:
    """Return the number of float64 values in one lane of a factor."""
    return 2 * term_count * (term_count + 1)
