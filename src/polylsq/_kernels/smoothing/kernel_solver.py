"""The estimates of a kernel-weighted fit, and bounds on their rounding errors.

A kernel weight l is not an inverse variance. With A = Σl·w·φφ' and B = Σl²·w·φφ', the covariance is
σ²·A⁻¹BA⁻¹, and SSR/(Σl - tr(A⁻¹B)) is unbiased for σ². Satterthwaite's degrees of freedom
also need tr(A⁻¹·Σl³·w·φφ'). Its lower bound tr((A⁻¹B)²) is used, which can only widen a band.
"""

import math
from typing import NamedTuple

from polylsq._kernels.jit import simd
from polylsq._kernels.jit.compiler import always_inline, routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import FloatPointer, VectorPointer
from polylsq._kernels.jit.simd import Mask, Vector, fma, maximum, splat, sqrt, where
from polylsq._kernels.smoothing import kernel_layout, layout
from polylsq._kernels.smoothing.normal_equations import (
    MAX_REFIT_ROWS,
    TOLERANCE,
    Factorization,
    NormalSystem,
    evaluate_derivative,
)
from polylsq._kernels.smoothing.precision import (
    Number,
    NumberPointer,
    fma_number,
    is_double_double,
    make_number,
    round_number,
)

# A window of over MAX_REFIT_ROWS is not refitted to resolve noise below this multiple of the
# rounding error of its sums. That is about 1e-13 of the variation of y.
_NOISE_RESOLUTION = 128.0


class KernelSums(NamedTuple):
    """What a kernel-weighted fit needs in addition to the `NormalSystem` of A."""

    squared_matrix: NumberPointer  # the lower triangle of B, laid out as A
    row_count: Vector
    kernel_sum: Number  # Σl
    squared_kernel_sum: Vector  # Σl²
    errors: VectorPointer  # bounds on the rounding errors of the diagonal of A, and of Σl·w·y²
    squared_errors: VectorPointer  # likewise for B
    kernel_sum_error: Vector


class Scales(NamedTuple):
    """The system is in x·`x`, y/`y` and √w·`sqrt_weight`."""

    x: Vector
    y: Vector
    sqrt_weight: Vector


@routine
def compute_kernel_weight(offset: DoubleDouble, bandwidth: DoubleDouble, power: int) -> Vector:
    """Return the weight at an `offset` within the `bandwidth`, without cancellation at the edge."""
    always_inline()
    residual = bandwidth.lo + where(offset.hi < 0.0, offset.lo, -offset.lo)
    margin = ((bandwidth.hi - abs(offset.hi)) + residual) * (1.0 / bandwidth.hi)  # 1 - |u|
    if power == 2:
        return margin * (2.0 - margin)
    base = margin * fma(margin, margin - 3.0, 3.0)
    return base * base * base


@routine
def _propagate_errors(system: NormalSystem, errors: VectorPointer) -> Vector:
    """Convert `errors` to the orthogonal basis, and return their size relative to A."""
    dim, relative_error = system.degree + 2, splat(0.0)
    for step in range(dim):
        j = dim - 1 - step
        for k in range(j):
            weight = system.error_terms[j * dim + k]
            errors[j] = fma(weight * errors[k], weight, errors[j])
        if step:
            relative_error += errors[j] * abs(round_number(system.matrix[j * dim + j]))
    return relative_error


@routine
def _compute_traces(system: NormalSystem, squared: NumberPointer) -> tuple[Number, Vector]:
    """Convert B to the orthogonal basis, and return tr(A⁻¹B) and tr((A⁻¹B)²)."""
    matrix, size, dim = system.matrix, system.degree + 1, system.degree + 2
    for j in range(size):
        for k in range(j):
            squared[k * dim + j] = squared[j * dim + k]
    for j in range(size):
        for m in range(j):
            for k in range(size):
                entry = j * dim + k
                squared[entry] = fma_number(
                    -matrix[j * dim + m], squared[m * dim + k], squared[entry]
                )
    trace, squared_trace = make_number(matrix, 0.0), splat(0.0)
    for j in range(size):
        row, inverse_pivot = squared + j * dim, matrix[j * dim + j]
        for k in range(j + 1):
            for m in range(k):
                row[k] = fma_number(-matrix[k * dim + m], row[m], row[k])
            entry_value = round_number(row[k])
            product = entry_value * round_number(inverse_pivot)
            product *= entry_value * round_number(matrix[k * dim + k])
            squared_trace += product if k == j else product * 2.0
        trace = fma_number(row[j], inverse_pivot, trace)
    return trace, squared_trace


@routine
def _compute_variance(system: NormalSystem, sums: KernelSums) -> tuple[Vector, Vector]:
    """Return the variance of the last evaluated derivative at unit noise, and its error from B."""
    matrix, dim = system.matrix, system.degree + 2
    weights, orthogonal = system.workspace, system.workspace + 2 * dim
    variance, error = make_number(matrix, 0.0), splat(0.0)
    for j in range(dim - 1):
        weights[j] = orthogonal[j] * matrix[j * dim + j]
        row, total = sums.squared_matrix + j * dim, make_number(matrix, 0.0)
        for k in range(j):
            total = fma_number(row[k], weights[k], total)
        variance = fma_number(fma_number(row[j], weights[j], total + total), weights[j], variance)
        error = fma(
            round_number(weights[j]) * sums.squared_errors[j], round_number(weights[j]), error
        )
    return round_number(variance), error


@routine
def write_estimates(
    system: NormalSystem,
    factorization: Factorization,
    sums: KernelSums,
    settings: FloatPointer,
    offsets: NumberPointer,
    scales: Scales,
    is_refit: bool,
    ones: VectorPointer,
    results: VectorPointer,
) -> Vector:
    """Write the `results` of a factorized system, and return their statuses.

    A refit is the last method, so it is not rejected for noise that is below its resolution.
    """
    degree, sigma = system.degree, settings[kernel_layout.SIGMA]
    square_sum_error = sums.errors[degree + 1]
    relative_error = _propagate_errors(system, sums.errors)
    ssr_error, max_dof = sums.errors[degree + 1], sums.row_count - (degree + 1)
    is_accurate: Mask = (relative_error < TOLERANCE) & (factorization.condition < math.inf)
    is_accurate &= factorization.ssr_magnitude < 1e300

    trace, squared_trace = _compute_traces(system, sums.squared_matrix)
    divisor = round_number(sums.kernel_sum - trace)
    divisor_error = relative_error + _propagate_errors(system, sums.squared_errors)
    divisor_error += sums.kernel_sum_error
    has_dof, is_divisor_accurate = max_dof > 0.0, divisor_error <= divisor * TOLERANCE
    if is_refit:  # the kernel weights of the redundant samples may be negligible
        has_dof &= is_divisor_accurate
    spread_error = fma(sums.squared_kernel_sum, 2.0**-48, divisor_error * 2.0)
    dof = divisor * divisor / ((sums.squared_kernel_sum - squared_trace) + spread_error)
    results[kernel_layout.DOF] = where(has_dof, simd.minimum(maximum(dof, 1.0), max_dof), 0.0)

    noise, resolution = scales.sqrt_weight * sigma / scales.y, splat(0.0)
    if sigma != sigma:
        ssr = where(factorization.ssr > ssr_error, factorization.ssr, 0.0)
        noise = where(has_dof, sqrt(ssr / divisor), math.nan)
        if is_double_double(system.matrix):
            resolution = sqrt(square_sum_error / round_number(sums.kernel_sum)) * _NOISE_RESOLUTION
            resolution = where(sums.row_count > MAX_REFIT_ROWS, resolution, 0.0)
        if not is_refit:
            tolerance = maximum(noise * TOLERANCE, resolution)
            is_ssr_accurate = ssr_error <= divisor * tolerance * (noise + tolerance)
            is_accurate &= ~has_dof | (is_divisor_accurate & is_ssr_accurate)

    fit_error, factor = sqrt(ssr_error) * sqrt(relative_error), scales.y
    first_derivative = int(settings[kernel_layout.FIRST_DERIVATIVE])
    for derivative in range(int(settings[kernel_layout.END_DERIVATIVE])):
        exact_value, leverage, _ = evaluate_derivative(system, offsets, derivative, ones)
        if derivative == 0:
            results[kernel_layout.LEVERAGE] = leverage * scales.sqrt_weight * scales.sqrt_weight
        if derivative >= first_derivative:
            variance, variance_error = _compute_variance(system, sums)
            value, deviation, gain = round_number(exact_value), sqrt(variance), sqrt(leverage)
            variance_error = fma(relative_error * gain, deviation * 2.0, variance_error)
            is_accurate &= variance_error < variance * TOLERANCE
            if sigma == sigma or not is_refit:
                tolerance = maximum(deviation * noise * TOLERANCE, resolution * gain * 2.0**-16)
                tolerance = maximum(abs(value) * (TOLERANCE if is_refit else 2.0**-53), tolerance)
                is_accurate &= fit_error * gain <= tolerance
            estimate = results + (kernel_layout.ESTIMATES + 2 * (derivative - first_derivative))
            estimate[0], estimate[1] = value * factor, deviation * noise * factor
        factor *= scales.x * settings[kernel_layout.UNIT]
    statuses = where(simd.is_not_nan(noise), layout.OK, layout.NO_RESIDUAL_DOF)
    return where(is_accurate, statuses, layout.INACCURATE)
