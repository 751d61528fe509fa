"""The layout of a tracker's arrays. Importable without Numba.

The `state` array is a table of vectors, with one axis in each lane. Row 0 is the header, followed
by GROUP_ROWS rows for each group of eight axes. A double-double occupies two vectors, and the index
of a double-double field counts double-doubles. An estimator is the state of one recursive
least-squares filter. The track is the estimator whose results are reported; `gating` describes the
candidate and the fallback. An axis is one column of y, and a sample is one row of all axes.
"""

# The settings, as float64, derived from the options. Durations are in ticks: x as it is stored.
TERMS = 0
AXES = 1
SIGMA = 2  # the known noise at weight 1; 0 if it is estimated
FADING = 3  # weights fall as exp(-FADING·age)
PROCESS_NOISE = 4  # relative to SIGMA²
BOUND = 5  # on the top derivative; negative if there is none
IS_FRACTIONAL = 6  # the terms are shrunk, or there is a BOUND
IS_MINIMAX = 7  # choose the top term's shrinkage to minimise the worst-case error
IS_GATED = 8
WINDOW = 9  # in rows; 0 if there is none
UNIT = 10  # double-double: derivatives are per this duration
HORIZON = 12  # double-double: each state is predicted this far ahead
SPAN = 14  # double-double: the duration of the window; 0 if there is none
SHRINKAGE = 16  # the factor that multiplies each orthogonal term

# The header.
CLOCK = 0  # double-double: the time of the newest sample, accepted or not
IS_STARTED = 2
IS_SCALED = 3  # TIME_SCALE is final
TIME_SCALE = 4  # a power of two that brings the steps near 1
SCALED_PROCESS_NOISE = 5
HAS_CANDIDATE = 6
CONFIRMATION_COUNT = 7  # the samples that the candidate has predicted
HEAD = 8  # ring buffer: the oldest row
PIVOT = 9  # ring buffer: the first row in RUNNING_MOMENTS
TAIL = 10  # ring buffer: the next row to write
CANDIDATE_START = 11  # ring buffer: the candidate's first row
TIME_ORIGIN = 6  # double-double: the origin of time in a window's moments
REJECTIONS = 14  # one bit per recent sample, the newest lowest: 1 if the gate rejected it
FALLBACK_TTL = 15  # samples until the fallback expires; 0 if there is none
FALLBACK_END = 16  # ring buffer: the row after the fallback's last
IS_ROTATED = 17  # a window's track was built by Givens rotations, not from its moments
DERIVATIVE_SCALES = 9  # double-doubles: convert each monomial coefficient to a derivative

# The rows of an axis group. The track, the restart candidate and the fallback each have two rows.
# The row named here, its slot, holds the estimator after the samples of the newest time, and the
# preceding row holds it before them.
SAMPLE = 0
TRACK = 2
CANDIDATE = 4
FALLBACK = 6
GROUP_ROWS = 7
NO_ESTIMATOR = -1  # the slot of a sample that no estimator accepts

# The sample row.
MEASUREMENT = 0
WEIGHT = 1  # 0 for a missing measurement
MEASUREMENT_SCALE = 2  # powers of two, set by the first measurement and weight; 0 until then
WEIGHT_SCALE = 3
INVERSE_SCALE = 4  # 1 / MEASUREMENT_SCALE
KNOWN_NOISE = 5  # SIGMA in scaled units
SCORE = 6  # the squared innovation over its variance, for the estimator that was tested last
INNOVATION = 7  # against the track, in the caller's units; then its variance and score
Y_ORIGIN = 10  # the origin of the measurements in a window's moments
RUNNING_MOMENTS = 6  # double-doubles: the moments of the rows from PIVOT onward

# An estimator row.
TIME = 0  # double-double: the origin of time of the polynomial
NEWEST_WEIGHT = 1  # double-doubles: the total weight and weighted mean of the measurements at TIME
NEWEST_MEAN = 2
SSR = 6
RESIDUAL_DOF = 7  # the divisor of SSR in the noise estimate
INVERSE_DOF = 8  # with fading, 1 over the effective degrees of freedom for Student's t
COUNT = 9  # of measurements
AGE = 10  # of the last measurement at TIME, in e-foldings
EARLIEST = 6  # double-doubles: the times of the first and last measurements
LATEST = 7
FACTOR = 8  # double-doubles, shape (terms, terms + 1); with fading, two square matrices follow

# The table of gate limits has a row for each axis count, with GATE_STEPS intervals of 1/dof from 0
# to 1/MIN_GATE_DOF.
MIN_GATE_DOF = 2.0
GATE_STEPS = 256

HISTORY_BITS = 48  # the samples that REJECTIONS records; they must fit in a float64 mantissa
FALLBACK_LIFETIME = 24  # the initial FALLBACK_TTL

# A row of a window's ring buffer, as float64. The time takes RING_FIELDS numbers. Each later field
# has one number per axis: the measurement, the weight (negative if the row is not part of the
# track), and the moments from this row up to PIVOT.
RING_FIELDS = 2

# The statistics that `predict_states` writes for each axis.
NOISE, MEASUREMENT_COUNT, STATISTICS_WIDTH = range(3)


def get_row_vectors(term_count: int) -> int:
    """Return the number of vectors in a row of the `state` array."""
    estimator_size = 2 * (FACTOR + term_count * (term_count + 1)) + 2 * term_count * term_count
    return max(estimator_size, 2 * (RUNNING_MOMENTS + _get_moments_size(term_count)))


def get_ring_width(term_count: int, axis_count: int) -> int:
    return RING_FIELDS + axis_count * (2 + 2 * _get_moments_size(term_count))


def _get_moments_size(term_count: int) -> int:
    """Match the window kernels' moments size, which cannot be imported without Numba."""
    return 3 * term_count + 1
