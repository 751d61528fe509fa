"""The variance function of a noise model: a power law times a profile.

The logarithm of the profile is piecewise linear. `layout` defines the parameters.
"""

from math import exp, log

from polylsq._kernels.jit import LANES, simd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, FloatPointer, allocate_stack
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression.noise import layout
from polylsq._kernels.regression.noise.series import (
    CELL_ROWS,
    POSITION,
    PROFILE,
    SCRATCH,
    WITHIN_SSR,
    Series,
    get_array,
    get_contrasts,
    write_leverages,
    write_residuals,
)

MIN_PROFILE_ROWS = 30  # a shorter series gets no profile
_MIN_SEGMENT_ROWS = 8  # in the last segment, where a segment is the rows that give one knot


@routine
def has_variance_function(parameters: FloatPointer) -> bool:
    return parameters[layout.POWER] > 0.0 or parameters[layout.KNOT_COUNT] > 0.0


@routine
def compute_distance_powers(positions: Vector, origin: float, power: float) -> Vector:
    distances = abs(positions - origin) * (1.0 / max(origin, 1.0 - origin))
    return simd.vector_exp(power * simd.vector_log(distances + 1e-100))


@routine
def interpolate_profile(parameters: FloatPointer, position: float) -> float:
    """Return the profile at `position`. It is constant beyond the outer knots."""
    knots, values = parameters + layout.KNOT_POSITIONS, parameters + layout.KNOT_LOG_VARIANCES
    log_variance = values[0]
    for k in range(1, int(parameters[layout.KNOT_COUNT])):
        fraction = (position - knots[k - 1]) / (knots[k] - knots[k - 1])
        log_variance += min(max(fraction, 0.0), 1.0) * (values[k] - values[k - 1])
    return exp(log_variance) if parameters[layout.KNOT_COUNT] else 1.0


@routine
def write_variances(
    parameters: FloatPointer, positions: FloatPointer, count: int, out: FloatPointer
) -> None:
    batch = allocate_stack(1)
    for start in range(0, count, LANES):
        width = min(LANES, count - start)
        batch[0] = 1.0
        if parameters[layout.POWER]:
            for lane in range(width):
                batch.floats[lane] = positions[start + lane]
            batch[0] = compute_distance_powers(
                batch[0], parameters[layout.VARIANCE_ORIGIN], parameters[layout.POWER]
            ) + exp(parameters[layout.POWER] * parameters[layout.LOG_KNEE])
        for lane in range(width):
            profile = interpolate_profile(parameters, positions[start + lane])
            out[start + lane] = batch.floats[lane] * profile


def evaluate_variances(
    parameters: ArrayView, indices: ArrayView, positions: ArrayView, out: ArrayView
) -> int:
    """Write the variance at each position, using the row of `parameters` given by `indices`."""
    rows, start = indices.integers, 0
    for stop in range(1, indices.row_count + 1):
        if stop == indices.row_count or rows[stop] != rows[start]:
            record, points = parameters[rows[start]].floats, positions.floats
            write_variances(record, points + start, stop - start, out.floats + start)
            start = stop
    return 0


@routine
def apply_profile(series: Series, parameters: FloatPointer) -> None:
    """Write the profile of `parameters` at each cell to the PROFILE array of `series`."""
    position, profile = get_array(series, POSITION), get_array(series, PROFILE)
    for i in range(series.cell_count):
        profile[i] = interpolate_profile(parameters, position[i])


@routine
def standardize_squares(
    series: Series, term_count: int, parameters: FloatPointer
) -> tuple[FloatPointer, FloatPointer]:
    """Return each cell's sum of squared residuals over its variance, and its degrees of freedom."""
    squares, dof = get_array(series, SCRATCH), get_array(series, SCRATCH + 1)
    variances = get_array(series, SCRATCH + 2)
    cell_rows, within_ssr = get_array(series, CELL_ROWS), get_array(series, WITHIN_SSR)
    write_residuals(series, term_count, squares)
    write_leverages(series, term_count, dof)
    if series.contrast_count and not series.is_binned:
        contrasts, leverages = get_contrasts(series, squares), get_contrasts(series, dof)
        for i in range(series.cell_count):
            count = int(cell_rows[i]) if cell_rows[i] > 1.0 else 0
            squares[i], dof[i] = squares[i] ** 2, cell_rows[i] - dof[i]
            for row in range(count):
                squares[i], dof[i] = squares[i] + contrasts[row] ** 2, dof[i] - leverages[row]
            contrasts, leverages = contrasts + count, leverages + count
    else:
        for i in range(series.cell_count):
            squares[i], dof[i] = squares[i] ** 2 + within_ssr[i], cell_rows[i] - dof[i]
    if has_variance_function(parameters):
        write_variances(parameters, get_array(series, POSITION), series.cell_count, variances)
        for i in range(series.cell_count):
            squares[i] /= variances[i]
    return squares, dof


@routine
def compute_dispersion(series: Series, term_count: int, parameters: FloatPointer) -> float:
    """Return the variance of the squared residuals relative to normal noise, and at least 1.

    Heavy tails inflate every test of equal variance by this factor (Box, 1953).
    """
    squares, dof = standardize_squares(series, term_count, parameters)
    square_sum = total_dof = dispersion = 0.0
    for i in range(series.cell_count):
        square_sum, total_dof = square_sum + squares[i], total_dof + dof[i]
    for i in range(series.cell_count):
        dispersion += (squares[i] * total_dof / square_sum - dof[i]) ** 2 / (2.0 * max(dof[i], 0.5))
    return max(dispersion / series.cell_count, 1.0)


@routine
def fit_profile(series: Series, term_count: int, parameters: FloatPointer) -> float:
    """Write knots for segments of equal row count, and return Bartlett's statistic for them."""
    squares, dof = standardize_squares(series, term_count, parameters)
    position, cell_rows = get_array(series, POSITION), get_array(series, CELL_ROWS)
    segment_count = min(max(int(series.row_count ** (1 / 3) + 0.5), 3), layout.MAX_KNOTS)
    segment_rows = series.row_count / segment_count
    knot_count, remaining_rows = 0, series.row_count
    filled_rows = position_sum = square_sum = total_dof = pooled_squares = pooled_dof = (
        statistic
    ) = 0.0
    for i in range(series.cell_count):
        filled_rows, remaining_rows = filled_rows + cell_rows[i], remaining_rows - cell_rows[i]
        position_sum = position_sum + cell_rows[i] * position[i]
        square_sum, total_dof = square_sum + squares[i], total_dof + dof[i]
        is_full = filled_rows >= segment_rows - 0.5 and knot_count < segment_count - 1
        if (is_full and remaining_rows >= _MIN_SEGMENT_ROWS) or i == series.cell_count - 1:
            log_variance = log(max(square_sum / max(total_dof, 0.5), 1e-12))
            parameters[layout.KNOT_POSITIONS + knot_count] = position_sum / filled_rows
            parameters[layout.KNOT_LOG_VARIANCES + knot_count] = log_variance
            statistic -= total_dof * log_variance
            knot_count, pooled_squares, pooled_dof = (
                knot_count + 1,
                pooled_squares + square_sum,
                pooled_dof + total_dof,
            )
            filled_rows = position_sum = square_sum = total_dof = 0.0
    parameters[layout.KNOT_COUNT] = float(knot_count)
    log_pooled = log(pooled_squares / pooled_dof)
    for k in range(knot_count):  # a segment of equal values must not get a variance of 0
        value = parameters[layout.KNOT_LOG_VARIANCES + k] - log_pooled
        parameters[layout.KNOT_LOG_VARIANCES + k] = max(value, -9.0)
    return statistic + pooled_dof * log_pooled
