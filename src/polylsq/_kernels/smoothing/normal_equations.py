"""The moments of a window, and the least-squares polynomial that solves them.

Let u and v be x and y relative to an origin, and d the degree. The moments are the row count,
Σw·v², Σw·u^k·v for k ≤ d, and Σw·u^k for k ≤ 2d. Moments about the same origin are added but never
subtracted, so a row that leaves a window leaves no rounding error. Each lane is a separate problem,
in float64 or in double-double (see `precision`). A row is present if it has a y and a positive w.

A fit calls `write_sample_moments` for each row, `add_moments`, `solve_moments`, and then
`evaluate_derivative` for each derivative. The solver reports the lanes in which its precision was
sufficient.
"""

import math
from typing import NamedTuple

from polylsq._kernels.jit.compiler import always_inline, routine
from polylsq._kernels.jit.memory import (
    ArrayView,
    FloatPointer,
    IntegerPointer,
    VectorPointer,
    store_masked,
)
from polylsq._kernels.jit.simd import Mask, Vector, fma, maximum, splat, sqrt, where
from polylsq._kernels.smoothing import layout
from polylsq._kernels.smoothing.precision import (
    Number,
    NumberPointer,
    fma_number,
    invert_number,
    is_double_double,
    make_number,
    mask_number,
    round_number,
)

COUNT, SQUARE_SUM, POWER_SUMS = range(3)
TOLERANCE = 1e-9  # the accepted rounding error, relative to a standard error
MAX_REFIT_ROWS = 256  # a longer window is too slow to refit for errors below the rounding of its y
_MIN_SQUARE = 1e-300
_MIN_PIVOT = 1e-270  # below this, a double-double starts to underflow
CANCELLATION_ERROR = 2.0**-98  # the relative rounding error left by double-double cancellation


class NormalSystem(NamedTuple):
    """Normal equations of side degree + 2, with y as the last basis function.

    Factorization gives L·D·L', stored as L below the diagonal and 1/D on it. The last row then
    holds the coefficients of the fit in the monic orthogonal polynomials.
    """

    degree: int
    matrix: NumberPointer
    workspace: NumberPointer  # three rows
    # The inverse of L, then the original diagonal, then each row's magnitude before cancellation.
    error_terms: VectorPointer


class Factorization(NamedTuple):
    ssr: Vector
    square_sum: Vector  # Σw·v²
    condition: Vector  # the factor by which rounding error in the sums is amplified in a variance
    ssr_magnitude: Vector  # the magnitude of the terms that cancel to give the SSR


@routine
def get_moments_size(degree: int) -> int:
    return POWER_SUMS + 3 * degree + 2


@routine
def get_system_size(degree: int) -> int:
    """Return the number of vectors that `create_system` needs."""
    return 3 * (degree + 2) * (degree + 5)


@routine
def create_system(workspace: VectorPointer, numbers: NumberPointer, degree: int) -> NormalSystem:
    """Lay out a system in `workspace`. `numbers` is that memory in the working precision."""
    dim = degree + 2
    return NormalSystem(degree, numbers, numbers + dim * dim, workspace + 2 * dim * (dim + 3))


@routine
def write_sample_moments(
    moments: NumberPointer, degree: int, u: Number, v: Number, w: Vector
) -> None:
    """Write the moments of one row. They are zero unless w is positive."""
    is_present = w > 0.0
    u, v = mask_number(is_present, u), mask_number(is_present, v)
    term = make_number(moments, mask_number(is_present, w))
    moments[COUNT] = make_number(moments, where(is_present, 1.0, 0.0))
    # _MIN_SQUARE prevents underflow to zero, so a zero sum always means that y is constant.
    moments[SQUARE_SUM] = fma_number(
        term * v, v, make_number(moments, mask_number(round_number(v) != 0.0, _MIN_SQUARE))
    )
    for k in range(degree + 1):
        moments[POWER_SUMS + k] = term * v
        moments[POWER_SUMS + degree + 1 + k] = term
        term = term * u
    for k in range(degree):
        moments[POWER_SUMS + 2 * degree + 2 + k] = term
        term = term * u


@routine
def add_moments(total: NumberPointer, degree: int, a: NumberPointer, b: NumberPointer) -> None:
    for field in range(get_moments_size(degree)):
        total[field] = a[field] + b[field]


@routine
def _factorize_row(system: NormalSystem, j: int) -> None:
    always_inline()
    degree, matrix, row, error_terms = system
    dim = degree + 2
    if j >= dim:
        return
    matrix_row, diagonal = matrix + j * dim, error_terms + dim * dim
    magnitudes = error_terms + dim * (dim + 1)
    diagonal[j] = row_magnitude = round_number(matrix_row[j])
    for k in range(j + 1):
        remainder = matrix_row[k]
        for m in range(k):
            remainder = fma_number(-row[m], matrix[k * dim + m], remainder)
        row[k] = remainder
        matrix_row[k] = remainder * matrix[k * dim + k] if k < j else invert_number(remainder)
    # Row j of the inverse of L: the multiples of the basis functions that cancel to form this
    # orthogonal polynomial.
    for k in range(j):
        weight = -round_number(matrix_row[k])
        for m in range(k + 1, j):
            weight = fma(-round_number(matrix_row[m]), error_terms[m * dim + k], weight)
        error_terms[j * dim + k] = weight
        row_magnitude = fma(weight * diagonal[k], weight, row_magnitude)
    if j <= degree:
        row_magnitude = where(round_number(row[j]) > _MIN_PIVOT, row_magnitude, math.inf)
    magnitudes[j] = row_magnitude


@routine
def factorize_system(system: NormalSystem) -> Factorization:
    degree, matrix, row, error_terms = system
    dim, unrolled_rows = degree + 2, 0
    if not is_double_double(matrix):  # LLVM unrolls the loops within a row only for a constant j
        _factorize_row(system, 0)
        _factorize_row(system, 1)
        _factorize_row(system, 2)
        _factorize_row(system, 3)
        _factorize_row(system, 4)
        unrolled_rows = 5
    for j in range(unrolled_rows, dim):
        _factorize_row(system, j)
    diagonal, magnitudes = error_terms + dim * dim, error_terms + dim * (dim + 1)
    condition = splat(0.0)
    for j in range(degree + 1):
        condition = fma(magnitudes[j], abs(round_number(matrix[j * dim + j])), condition)
    return Factorization(
        round_number(row[dim - 1]), diagonal[dim - 1], condition, magnitudes[dim - 1]
    )


@routine
def compute_sum_error(like: NumberPointer, row_count: Vector) -> Vector:
    """Return a conservative bound on the relative error of a sum of `row_count` terms."""
    return fma(row_count, 1 / 48, 8.0) * (2.0**-105 if is_double_double(like) else 2.0**-53)


@routine
def estimate_noise(
    factorization: Factorization, dof: Vector, relative_sum_error: Vector, sigma: float
) -> Vector:
    """Return the known `sigma`, or its estimate if that is NaN."""
    if sigma == sigma:
        return splat(sigma)
    return sqrt(
        where(
            factorization.ssr > relative_sum_error * factorization.ssr_magnitude,
            factorization.ssr,
            0.0,
        )
        / dof
    )


@routine
def solve_moments(
    system: NormalSystem,
    moments: NumberPointer,
    y_origin: Vector,
    sigma: float,
    y_resolution: Vector,
) -> tuple[Vector, Mask, Vector]:
    """Return the noise, the lanes accurate to TOLERANCE, and the squared rounding error.

    A standard error also counts as accurate if its error is within `y_resolution`, the rounding
    error of the weighted y.
    """
    degree, matrix = system.degree, system.matrix
    dim = degree + 2
    coefficients = matrix + (dim - 1) * dim
    for j in range(degree + 1):
        coefficients[j] = moments[POWER_SUMS + j]
        for k in range(j + 1):
            matrix[j * dim + k] = moments[POWER_SUMS + degree + 1 + j + k]
    coefficients[dim - 1] = moments[SQUARE_SUM]
    factorization = factorize_system(system)

    row_count = round_number(moments[COUNT])
    relative_sum_error, dof = compute_sum_error(matrix, row_count), row_count - (degree + 1)
    noise = estimate_noise(factorization, dof, relative_sum_error, sigma)
    # The squared rounding error of the fit, in the units of the noise.
    squared_error = (
        relative_sum_error
        * factorization.ssr_magnitude
        * (relative_sum_error * factorization.condition)
    )
    y_resolution = mask_number(
        (factorization.condition < 1e8) | (row_count > MAX_REFIT_ROWS), y_resolution
    )
    tolerance = maximum(noise * TOLERANCE, y_resolution * 2.0**-16)
    is_accurate = (relative_sum_error * factorization.condition < TOLERANCE) & (
        squared_error <= tolerance * tolerance
    )
    if sigma != sigma:
        tolerance = maximum(
            noise * TOLERANCE, where(noise > 0.0, y_resolution * 2.0**-7, y_resolution)
        )
        max_ssr_error = dof * tolerance * (noise + tolerance)
        is_accurate &= (relative_sum_error * factorization.ssr_magnitude <= max_ssr_error) | (
            dof == 0.0
        )
    is_in_range = (factorization.square_sum > 1e-200) & (factorization.ssr_magnitude < 1e300)
    is_accurate &= is_in_range | (factorization.square_sum == 0.0)

    if is_double_double(matrix):  # exactly polynomial data must give zeros above their degree
        for j in range(degree + 1):
            coefficient = round_number(coefficients[j])
            squared_limit = squared_error * round_number(matrix[j * dim + j])
            coefficients[j] = mask_number(
                coefficient * coefficient > squared_limit, coefficients[j]
            )
    coefficients[0] = coefficients[0] + y_origin
    return noise, is_accurate, squared_error


@routine
def evaluate_derivative(
    system: NormalSystem, offsets: NumberPointer, derivative: int, shrinkage: VectorPointer
) -> tuple[Number, Vector, Vector]:
    """Return a derivative of the fit, and its variance at unit noise.

    The third result is the same derivative of the highest orthogonal polynomial.
    Basis function k is the product of the first k `offsets`, each of which is x minus a constant.
    Call this for derivatives 0, 1, ... in order, as each uses the workspace of the one before.
    """
    degree, matrix = system.degree, system.matrix
    dim = degree + 2
    basis, orthogonal = system.workspace + dim, system.workspace + 2 * dim
    current = make_number(matrix, 1.0 if derivative == 0 else 0.0)
    for k in range(degree + 1):
        lower_derivative = basis[k] * splat(derivative) if derivative else make_number(matrix, 0.0)
        basis[k] = remainder = current
        current = fma_number(current, offsets[k], lower_derivative)
        for m in range(k):
            remainder = fma_number(-orthogonal[m], matrix[k * dim + m], remainder)
        orthogonal[k] = remainder

    value, variance, abs_sum = make_number(matrix, 0.0), splat(0.0), splat(0.0)
    for reverse_index in range(degree + 1):  # the constant, which may be large, is added last
        k = degree - reverse_index
        shrunk, coefficient = orthogonal[k] * shrinkage[k], matrix[(dim - 1) * dim + k]
        value = fma_number(shrunk, coefficient, value)
        rounded = round_number(shrunk)
        variance = fma(rounded * round_number(matrix[k * dim + k]), rounded, variance)
        abs_sum += abs(rounded * round_number(coefficient))
    if is_double_double(matrix):
        value = mask_number(~(abs(round_number(value)) < abs_sum * CANCELLATION_ERROR), value)
    return value, variance, round_number(orthogonal[degree])


# The inputs and outputs that the window kernels share.


class Series(NamedTuple):
    """One column of y, with its x and weights. Row indices are relative to the whole array."""

    x: ArrayView
    y: FloatPointer
    w: FloatPointer
    is_weighted: bool


class OutputPointers(NamedTuple):
    """The destination of eight results. Consecutive derivatives are `stride` numbers apart."""

    value: FloatPointer
    stderr: FloatPointer
    bias: FloatPointer
    stride: int
    mask: Mask  # the lanes to write


class DistinctCounter(NamedTuple):
    """The last present row at each of the degree + 1 most recent distinct x before `end`."""

    rows: IntegerPointer  # in descending order, and -1 where there is none
    end: int


@routine
def get_series(x: ArrayView, y: ArrayView, w: ArrayView, column: int) -> Series:
    """Select a column. `y` has shape (columns, rows); `w` may also have one row, or none."""
    weights = w[column if w.row_count > 1 else 0].floats
    return Series(x, y[column].floats, weights, w.row_count > 0)


@routine
def is_present(series: Series, row: int) -> bool:
    return series.y[row] == series.y[row] and (not series.is_weighted or series.w[row] > 0)


@routine
def _is_tie(x: ArrayView, left: int, right: int) -> bool:
    if x.is_integer:
        return x.integers[left] == x.integers[right]
    return x.floats[left] == x.floats[right]


@routine
def create_counter(rows: IntegerPointer, degree: int) -> DistinctCounter:
    for k in range(degree + 1):
        rows[k] = -1
    return DistinctCounter(rows, 0)


@routine
def slide_counter(
    series: Series, counter: DistinctCounter, degree: int, start: int, end: int
) -> DistinctCounter:
    """Advance to a later window. It has enough distinct x if `rows[degree]` is at least `start`."""
    rows = counter.rows
    for row in range(max(counter.end, start), end):
        if is_present(series, row):
            displaced = row
            for k in range(degree + 1):
                displaced, rows[k] = rows[k], displaced
                if displaced < 0 or _is_tie(series.x, displaced, row):
                    break
    return DistinctCounter(rows, end)


@routine
def drop_negligible_error(error: Vector, noise: Vector, min_abs_y: Vector) -> Vector:
    """Return `error`, or 0 if it is within TOLERANCE of the noise or of the smallest |y|."""
    return where(error > TOLERANCE * maximum(noise, min_abs_y), error, 0.0)


@routine
def write_results(
    system: NormalSystem,
    settings: FloatPointer,
    offsets: NumberPointer,
    scales: tuple[Vector, Vector],
    noise: Vector,
    y_error: Vector,
    is_fitted: Mask,
    results: OutputPointers,
) -> Mask:
    """Write the value, standard error and bias bound of each derivative.

    Lanes outside `is_fitted` get NaN. The system is in x·scales[0] and y/scales[1], while `noise`
    and the rounding `y_error` are in the units of y.

    Returns the fitted lanes in which `y_error` is within TOLERANCE of every result. That fails
    where the weight of a huge outlier cancels and leaves only its rounding error.
    """
    degree, matrix = system.degree, system.matrix
    (x_scale, y_scale), mask = scales, results.mask
    unit_scale = make_number(matrix, settings[layout.UNIT], settings[layout.UNIT + 1]) * x_scale
    shrinkage = system.error_terms  # this memory is free once the system is solved
    for k in range(degree + 1):
        shrinkage[k] = settings[layout.SHRINKAGE + k]
    bound, max_top_coefficient = settings[layout.BOUND], splat(settings[layout.BOUND])
    if bound == bound:
        for k in range(degree):
            max_top_coefficient /= round_number(unit_scale) * (k + 1)
        if settings[layout.SHRINKAGE + degree] != settings[layout.SHRINKAGE + degree]:
            ratio = noise * sqrt(round_number(matrix[degree * (degree + 3)])) / max_top_coefficient
            shrinkage[degree] = 1.0 / (1.0 + ratio * ratio)

    first_derivative = int(settings[layout.FIRST_DERIVATIVE])
    unit_factor = make_number(matrix, where(is_fitted, 1.0, math.nan))
    for derivative in range(int(settings[layout.END_DERIVATIVE])):
        value, variance, top_basis_value = evaluate_derivative(
            system, offsets, derivative, shrinkage
        )
        if derivative >= first_derivative:
            offset = (derivative - first_derivative) * results.stride
            rounded_factor = round_number(unit_factor)
            # If the double-double product overflows it is NaN, but the float64 product is correct.
            exact = round_number(value * unit_factor)
            float_product = round_number(value) * rounded_factor
            store_masked(
                mask, results.value + offset, where(exact == exact, exact, float_product) * y_scale
            )
            store_masked(mask, results.stderr + offset, sqrt(variance) * noise * rounded_factor)
            if is_double_double(matrix):
                tolerance = TOLERANCE * abs(round_number(value)) * y_scale
                is_fitted &= ~(sqrt(variance) * y_error > tolerance)
            if bound == bound:
                bias = (1.0 - shrinkage[degree]) * abs(top_basis_value) * max_top_coefficient
                store_masked(mask, results.bias + offset, bias * rounded_factor)
        unit_factor = unit_factor * unit_scale
    return is_fitted
