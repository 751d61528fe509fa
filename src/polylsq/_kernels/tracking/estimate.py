"""The state, covariance and worst-case bias that an estimator implies at any time.

With the information matrix U'DU (see `update`), the orthogonal coefficients are c = U·x and,
without fading, their covariance is D⁻¹. The `basis` is U⁻¹ Taylor-shifted to the requested time:
column j holds the monomial coefficients of the j-th orthogonal polynomial. The state is then
basis·c. Nothing in this module modifies an estimator. `layout` defines estimators and their fields.
"""

import math

from polylsq._kernels.jit import simd
from polylsq._kernels.jit.compiler import always_inline, primitive, routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import DoubleDoublePointer, FloatPointer, VectorPointer
from polylsq._kernels.jit.simd import Mask, Vector
from polylsq._kernels.smoothing.normal_equations import CANCELLATION_ERROR, TOLERANCE
from polylsq._kernels.tracking import lanes, layout, update
from polylsq._kernels.tracking.unrolling import unroll_loops
from polylsq._kernels.tracking.update import Model

_DOUBLE_DOUBLE_ERROR = 1e-28  # relative, with a safety margin
_MAX_SQUARED_CONDITION = 1e42  # beyond this, rounding error may exceed 1e-9 of a standard error


@primitive
def is_unexpired(estimator: VectorPointer, now: DoubleDouble, settings: FloatPointer) -> Mask:
    """Return the lanes whose last measurement has not faded beyond MAX_AGE at `now`."""
    elapsed = now - estimator.double_doubles[layout.TIME]
    return lanes.fma(elapsed.hi, settings[layout.FADING], estimator[layout.AGE]) <= update.MAX_AGE


@routine
def _get_pivot(estimator: VectorPointer, power: int, term_count: int) -> Vector:
    return estimator.double_doubles[layout.FACTOR + power * (term_count + 2)].hi


@routine
def compute_column_squares(estimator: VectorPointer, power: int, term_count: int) -> Vector:
    """Return the squared norm of the design column of `power`, excluding its pivot."""
    always_inline()
    factor, squares = estimator.double_doubles + layout.FACTOR, simd.splat(0.0)
    for i in range(power):
        entry = factor[i * (term_count + 1) + power].hi
        squares = lanes.fma(factor[i * (term_count + 2)].hi * entry, entry, squares)
    return squares


@routine
def is_precise(estimator: VectorPointer, model: Model) -> Mask:
    """Return the lanes whose rounding error is negligible relative to their standard errors.

    This fails across a gap far longer than the time span of the measurements on either side.
    Rounding error is relative to the norm of a design column, and is amplified by the standard
    error of its orthogonal coefficient.
    """
    unroll_loops(model.term_count)
    settings, term_count = model
    factor = estimator.double_doubles + layout.FACTOR
    is_valid = estimator.double_doubles[layout.FACTOR].hi >= 0.0
    for j in range(1, term_count):
        pivot = factor[j * (term_count + 2)].hi
        squares = compute_column_squares(estimator, j, term_count)
        if settings[layout.FADING] > 0.0:
            variance = update.get_faded_covariance(estimator, term_count)[j * term_count + j]
            is_valid &= squares * variance <= _MAX_SQUARED_CONDITION
        else:
            limit = lanes.where(pivot > update.MIN_PIVOT, pivot, math.inf)
            is_valid &= squares * (1 / _MAX_SQUARED_CONDITION) <= limit
    return is_valid


@routine
def is_solvable(estimator: VectorPointer, model: Model) -> Mask:
    unroll_loops(model.term_count)
    is_valid = is_precise(estimator, model)
    for i in range(model.term_count):
        is_valid &= _get_pivot(estimator, i, model.term_count) > update.MIN_PIVOT
    return is_valid


@routine
def estimate_noise(estimator: VectorPointer, term_count: int) -> Vector:
    """Return the noise at a scaled weight of 1, or NaN if there are no degrees of freedom."""
    dof = estimator[layout.RESIDUAL_DOF]
    constant = estimator.double_doubles[layout.FACTOR + term_count].hi
    noise = lanes.sqrt(estimator[layout.SSR] / lanes.where(dof > update.MIN_PIVOT, dof, math.nan))
    return lanes.where(noise < _DOUBLE_DOUBLE_ERROR * abs(constant), 0.0, noise)


@routine
def get_noise(estimator: VectorPointer, sample: VectorPointer, model: Model) -> Vector:
    if model.settings[layout.SIGMA] > 0.0:
        return sample[layout.KNOWN_NOISE]
    return estimate_noise(estimator, model.term_count)


@routine
def get_dof(estimator: VectorPointer, settings: FloatPointer) -> Vector:
    if settings[layout.FADING] > 0.0:
        return lanes.where(
            estimator[layout.INVERSE_DOF] > 0.0, 1.0 / estimator[layout.INVERSE_DOF], 0.0
        )
    return estimator[layout.RESIDUAL_DOF]


@routine
def fill_basis(
    estimator: VectorPointer, step: DoubleDouble, basis: DoubleDoublePointer, term_count: int
) -> None:
    """Write the basis about the estimator's time plus `step`, which is in scaled units."""
    always_inline()  # the gate reads only the first row, so LLVM can drop the others
    unroll_loops(term_count)
    factor = estimator.double_doubles + layout.FACTOR
    for j in range(term_count):
        basis[j * term_count + j] = lanes.create(1.0)
        for i in range(j - 1, -1, -1):
            total = factor[i * (term_count + 1) + j]
            for k in range(i + 1, j):
                total = lanes.multiply_add(
                    factor[i * (term_count + 1) + k], basis[k * term_count + j], total
                )
            basis[i * term_count + j] = -total
    if lanes.any_lane(step.hi != 0.0):
        for j in range(term_count):
            for sweep in range(j):
                for i in range(j - 1, sweep - 1, -1):
                    index = i * term_count + j
                    basis[index] = lanes.multiply_add(step, basis[index + term_count], basis[index])


@routine
def compute_coefficient(
    estimator: VectorPointer, basis: DoubleDoublePointer, power: int, term_count: int
) -> DoubleDouble:
    always_inline()
    orthogonal = estimator.double_doubles + (layout.FACTOR + term_count)
    total = lanes.multiply_unnormalized(
        basis[power * term_count + power], orthogonal[power * (term_count + 1)]
    )
    for j in range(power + 1, term_count):
        total = lanes.multiply_add(
            basis[power * term_count + j], orthogonal[j * (term_count + 1)], total
        )
    return total


@routine
def compute_orthogonal_cov(
    estimator: VectorPointer, settings: FloatPointer, workspace: VectorPointer, term_count: int
) -> VectorPointer:
    """Return the covariance of the orthogonal coefficients. Without fading it is diagonal."""
    unroll_loops(term_count)
    if settings[layout.FADING] > 0.0:
        return update.get_faded_covariance(estimator, term_count)
    for j in range(term_count):
        workspace[j * term_count + j] = 1.0 / _get_pivot(estimator, j, term_count)
    return workspace


@routine
def compute_covariance(
    orthogonal_cov: VectorPointer,
    basis: DoubleDoublePointer,
    first_power: int,
    second_power: int,
    model: Model,
) -> Vector:
    """Return the covariance of two monomial coefficients at unit noise.

    `first_power` must not exceed `second_power`.
    """
    always_inline()
    settings, term_count = model
    total = simd.splat(0.0)
    for j in range(second_power, term_count):
        inner = basis[first_power * term_count + j].hi * orthogonal_cov[j * term_count + j]
        if settings[layout.FADING] > 0.0:
            for i in range(first_power, term_count):
                if i != j:
                    off_diagonal = orthogonal_cov[min(i, j) * term_count + max(i, j)]
                    inner = lanes.fma(basis[first_power * term_count + i].hi, off_diagonal, inner)
        total = lanes.fma(inner, basis[second_power * term_count + j].hi, total)
    return total


@routine
def compute_process_covariance(
    header: VectorPointer,
    sample: VectorPointer,
    step: DoubleDouble,
    first_power: int,
    second_power: int,
    term_count: int,
) -> Vector:
    """Return the covariance that process noise adds to two coefficients over a scaled `step`."""
    if header[layout.SCALED_PROCESS_NOISE][0] == 0.0 or not lanes.any_lane(step.hi != 0.0):
        return simd.splat(0.0)
    duration, order = step.hi, 2 * term_count - 1 - first_power - second_power
    sensitivity = update.compute_transition(duration, first_power, term_count)
    sensitivity *= update.compute_transition(duration, second_power, term_count)
    return update.get_process_noise(header, sample) * (duration * sensitivity / order)


@routine
def apply_shrinkage(
    orthogonal_cov: VectorPointer,
    basis: DoubleDoublePointer,
    bias: VectorPointer,
    header: VectorPointer,
    sample: VectorPointer,
    model: Model,
) -> None:
    """Shrink each basis polynomial for a fractional degree, and write the worst-case `bias`."""
    settings, term_count = model
    top = term_count - 1
    max_top_coefficient = settings[layout.BOUND] / (
        header.double_doubles[layout.DERIVATIVE_SCALES + top].hi * sample[layout.INVERSE_SCALE]
    )
    shrinkage = simd.splat(settings[layout.SHRINKAGE + top])
    complement = 1.0 - shrinkage
    if settings[layout.IS_MINIMAX] > 0.0:
        # The shrinkage that minimises the worst-case error of the value at this time.
        signal, cross = max_top_coefficient / sample[layout.KNOWN_NOISE], simd.splat(0.0)
        top_variance = orthogonal_cov[top * term_count + top]
        if settings[layout.FADING] > 0.0:
            for k in range(top):
                cross = lanes.fma(orthogonal_cov[k * term_count + top], basis[k].hi, cross)
            cross = lanes.where(basis[top].hi == 0.0, 0.0, cross / basis[top].hi)
        denominator = lanes.fma(signal, signal, top_variance)
        shrinkage = lanes.maximum(
            lanes.minimum(lanes.fma(signal, signal, -cross) / denominator, 1.0), 0.0
        )
        complement = lanes.maximum(lanes.minimum((top_variance + cross) / denominator, 1.0), 0.0)
    for i in range(term_count):
        bias[i] = complement * max_top_coefficient * abs(basis[i * term_count + top].hi)
        for j in range(i, term_count):
            factor = shrinkage if j == top else simd.splat(settings[layout.SHRINKAGE + j])
            basis[i * term_count + j] = basis[i * term_count + j] * factor


# Detection of states in which rounding error from a spike hides the other measurements.
#
# A spike (a huge outlier) normally dominates the state, whose relative error is then small. Where
# its weight in a component cancels, as in the value of a fit with no degrees of freedom, only its
# rounding error remains. Errors are in the units of a measurement with a scaled weight of 1.

# The ratio of the fitted curve to the newest measurement below which no digits are lost.
_SPIKE_RATIO = 2.0**18
_WEIGHT_ROUNDING = 2.0**-50  # weights are float64, so each residual causes this relative error
_MISFIT_TOLERANCE = 1e-6  # relative to the noise; a smaller weight error is ignored


@routine
def has_spike(estimator: VectorPointer, term_count: int) -> Mask:
    """Return a cheap superset of the lanes in which `bound_rounding_error` is positive."""
    unroll_loops(term_count)
    factor, squares = estimator.double_doubles + layout.FACTOR, simd.splat(0.0)
    for j in range(term_count):
        term = factor[j * (term_count + 1) + term_count].hi
        squares = lanes.fma(factor[j * (term_count + 2)].hi * term, term, squares)
    limit = estimator.double_doubles[layout.NEWEST_MEAN].hi * _SPIKE_RATIO
    return squares > factor[0].hi * limit * limit


@routine
def bound_rounding_error(estimator: VectorPointer, sample: VectorPointer, model: Model) -> Vector:
    """Return the fit's rounding error, or 0 if negligible relative to the noise or measurement."""
    term_count = model.term_count
    factor = estimator.double_doubles + layout.FACTOR
    norm = simd.splat(0.0)
    condition = simd.splat(1.0)
    for j in range(term_count):
        pivot = factor[j * (term_count + 2)].hi
        norm += lanes.sqrt(pivot) * abs(factor[j * (term_count + 1) + term_count].hi)
        condition = lanes.maximum(
            compute_column_squares(estimator, j, term_count) / pivot, condition
        )
    sum_error = CANCELLATION_ERROR * lanes.sqrt(condition) * norm
    weight_error = _WEIGHT_ROUNDING * lanes.minimum(lanes.sqrt(estimator[layout.SSR]), norm)
    noise = get_noise(estimator, sample, model)
    error = sum_error + lanes.where(weight_error < _MISFIT_TOLERANCE * noise, 0.0, weight_error)
    scale = lanes.maximum(
        noise, abs(estimator.double_doubles[layout.NEWEST_MEAN].hi) * lanes.sqrt(factor[0].hi)
    )
    return lanes.where(has_spike(estimator, term_count) & (error > TOLERANCE * scale), error, 0.0)


@routine
def propagate_rounding_error(
    estimator: VectorPointer, basis: DoubleDoublePointer, error: Vector, power: int, term_count: int
) -> Vector:
    """Return the error in the coefficient of `power`, for this `error` bound of the fit."""
    total = simd.splat(0.0)
    for j in range(power, term_count):
        pivot = _get_pivot(estimator, j, term_count)
        total += abs(basis[power * term_count + j].hi) / lanes.sqrt(pivot)
    return total * error


@routine
def has_reference_scale(estimator: VectorPointer, settings: FloatPointer) -> Mask:
    """Return False where the newest measurement is 0 and sigma is unknown.

    With no scale to compare it with, rounding error is flushed to zero instead of being reported.
    """
    return (estimator.double_doubles[layout.NEWEST_MEAN].hi != 0.0) | (
        simd.splat(settings[layout.SIGMA]) > 0.0
    )


@routine
def find_inaccurate_lanes(
    estimator: VectorPointer, basis: DoubleDoublePointer, error: Vector, model: Model
) -> Mask:
    """Return the lanes in which a component of the state is not accurate to TOLERANCE."""
    settings, term_count = model
    is_inaccurate = simd.splat(0.0) > 0.0
    for power in range(term_count):
        magnitude = abs(compute_coefficient(estimator, basis, power, term_count).hi)
        error_bound = propagate_rounding_error(estimator, basis, error, power, term_count)
        is_inaccurate |= error_bound > TOLERANCE * magnitude
    return is_inaccurate & has_reference_scale(estimator, settings)
