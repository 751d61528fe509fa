"""Recursive least squares: the time update and measurement update of an estimator.

The state x is the coefficients of a polynomial in the time since the estimator's TIME. Its
information matrix is stored as U'DU, with U unit upper triangular, and is updated by Gentleman's
square-root-free Givens rotations. The `factor` has shape (terms, terms + 1): D on the diagonal, U
above it, and the orthogonal coefficients U·x in the last column. It starts at zero, so there is no
prior information. It is double-double, so large measurements and long series lose no accuracy.

Measurements at the same time are merged into one row. A pivot is therefore exactly zero until there
are enough distinct times. `layout` defines the fields, and the terms estimator, axis and slot.
"""

import math
from typing import NamedTuple

from polylsq._kernels.jit import LANES, memory, simd
from polylsq._kernels.jit.compiler import always_inline, primitive, routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer, FloatPointer, VectorPointer
from polylsq._kernels.jit.simd import Mask, Vector
from polylsq._kernels.tracking import lanes, layout
from polylsq._kernels.tracking.unrolling import never_inline, unroll_loops

MIN_PIVOT = 1e-280  # below this, a double-double's low part underflows
MIN_FAST_COSINE = 1 / 16  # below this, a measurement dominates a pivot; see `add_measurement`
_MAX_FAST_CONDITION = 2.0**12  # above this, float64 is inaccurate in `add_process_noise`
MAX_AGE = 200.0  # e-foldings after which an estimator is reset


class Model(NamedTuple):
    settings: FloatPointer
    term_count: int  # a compile-time constant in the unrolled kernels


@routine
def get_group_row(axis: int) -> int:
    """Return the first row of the state array for the group that contains `axis`."""
    return 1 + axis // LANES * layout.GROUP_ROWS


@primitive
def _invert_unnormalized(value: DoubleDouble) -> DoubleDouble:
    estimate = 1.0 / value.hi
    return lanes.create(
        estimate, estimate * lanes.fma(-estimate, value.lo, lanes.fma(-estimate, value.hi, 1.0))
    )


@routine
def get_faded_covariance(estimator: VectorPointer, term_count: int) -> VectorPointer:
    """Return the covariance of the orthogonal coefficients at unit noise, stored under fading.

    A second matrix, the overlaps, follows it: half the covariance of their products with
    SSR / RESIDUAL_DOF. Only the upper triangle of each is used.
    """
    return estimator + 2 * (layout.FACTOR + term_count * (term_count + 1))


@routine
def add_row(
    old: DoubleDoublePointer,
    new: DoubleDoublePointer,
    row: DoubleDoublePointer,
    weight: DoubleDouble,
    size: int,
    rotations: VectorPointer,
) -> Vector:
    """Rotate a weighted `row` into a factor, and return the weight of its residual.

    The residual is left in `row[size]`. `rotations` receives each rotation's generalised cosine and
    sine.
    """
    for i in range(size):
        offset, leading = i * (size + 1), row[i]
        pivot, weighted_leading = old[offset + i], lanes.multiply_unnormalized(weight, leading)
        new_pivot = lanes.multiply_add(weighted_leading, leading, pivot)
        is_used = new_pivot.hi > MIN_PIVOT
        inverse_pivot = lanes.apply_mask(is_used, _invert_unnormalized(new_pivot))
        cosine = lanes.where(
            is_used, lanes.multiply_unnormalized(pivot, inverse_pivot), lanes.create(1.0)
        )
        sine = lanes.multiply_unnormalized(weighted_leading, inverse_pivot)
        new[offset + i] = lanes.apply_mask(is_used, new_pivot)
        weight = lanes.multiply_unnormalized(weight, cosine)
        rotations[2 * i], rotations[2 * i + 1] = cosine.hi, sine.hi
        for k in range(i + 1, size + 1):
            stored, entry = old[offset + k], row[k]
            row[k] = lanes.multiply_add(-leading, stored, entry)
            new[offset + k] = lanes.multiply_add(
                cosine, stored, lanes.multiply_unnormalized(sine, entry)
            )
    return weight.hi


@routine
def _repeat_measurement(
    old: DoubleDoublePointer, new: DoubleDoublePointer, measurement: DoubleDouble,
    weight: DoubleDouble, term_count: int, row: DoubleDoublePointer, rotations: VectorPointer,
    mask: Mask,
) -> Vector:  # fmt: skip
    """Replace the results of `add_measurement` by those of `add_row`, in the lanes of `mask`."""
    never_inline()
    factor = lanes.allocate_stack(old, 2 * term_count * (term_count + 1)).double_doubles
    exact_row = lanes.allocate_stack(old, 2 * term_count + 2).double_doubles
    exact_rotations = lanes.allocate_stack(old, 2 * term_count)
    exact_row[0], exact_row[term_count] = lanes.create(1.0), measurement
    for k in range(1, term_count):
        exact_row[k] = lanes.create(0.0)
    result = add_row(old, factor, exact_row, weight, term_count, exact_rotations)
    for i in range(term_count):
        row[i + 1] = lanes.where(mask, exact_row[i + 1], row[i + 1])
        for k in range(2 * i, 2 * i + 2):
            rotations[k] = lanes.where(mask, exact_rotations[k], rotations[k])
        for k in range(i * (term_count + 2), (i + 1) * (term_count + 1)):
            new[k] = lanes.where(mask, factor[k], new[k])
    return result


@routine
def add_measurement(
    old: DoubleDoublePointer, new: DoubleDoublePointer, measurement: DoubleDouble,
    full_weight: DoubleDouble, term_count: int, row: DoubleDoublePointer, rotations: VectorPointer,
    min_cosine: float,
) -> Vector:  # fmt: skip
    """Like `add_row` for a measurement at the factor's own time, but twice as fast.

    The rotations are only float64. Each scales a whole row of residuals, so its rounding error acts
    like a perturbed weight. That fails where the measurement dominates a pivot, so `add_row`
    repeats each lane that has a cosine below `min_cosine`.
    """
    always_inline()
    unroll_loops(term_count)
    row[0], row[term_count] = lanes.create(1.0), measurement - old[term_count]
    for k in range(1, term_count):
        row[k] = -old[k]
    weight = full_weight.hi
    is_unstable = weight < 0.0
    for i in range(term_count):
        offset, leading = i * (term_count + 1), row[i]
        pivot, weighted_leading = old[offset + i], weight * leading.hi
        new_pivot = lanes.fma(weighted_leading, leading.hi, pivot.hi)
        inverse_pivot = 1.0 / new_pivot
        cosine = lanes.where(new_pivot > MIN_PIVOT, pivot.hi * inverse_pivot, 1.0)
        sine = lanes.where(new_pivot > MIN_PIVOT, weighted_leading * inverse_pivot, 0.0)
        is_unstable = is_unstable | (cosine < min_cosine)
        new[offset + i], weight = pivot + weighted_leading * leading.hi, weight * cosine
        rotations[2 * i], rotations[2 * i + 1] = cosine, sine
        for k in range(i + 1, term_count + 1):
            if i:
                row[k] = lanes.multiply_add(-leading, old[offset + k], row[k])
            new[offset + k] = lanes.multiply_add(row[k], sine, old[offset + k])
    if lanes.any_lane(is_unstable):
        exact_weight = _repeat_measurement(
            old, new, measurement, full_weight, term_count, row, rotations, is_unstable
        )
        weight = lanes.where(is_unstable, exact_weight, weight)
    return weight


@routine
def shift_factor(
    old: DoubleDoublePointer, new: DoubleDoublePointer, step: DoubleDouble, term_count: int
) -> None:
    """Taylor-shift a factor to an origin of time that is later by `step`."""
    unroll_loops(term_count)
    negative_step = -step
    for i in range(term_count):
        offset = i * (term_count + 1)
        for k in range(i, term_count + 1):
            new[offset + k] = old[offset + k]
        for sweep in range(1, term_count):
            for k in range(term_count - 1, max(sweep - 1, i + 1), -1):
                new[offset + k] = lanes.add_unnormalized(
                    lanes.multiply_unnormalized(negative_step, new[offset + k - 1]), new[offset + k]
                )
            if sweep <= i + 1 < term_count:  # the entry to its left is U's implicit unit diagonal
                new[offset + i + 1] = lanes.add_unnormalized(new[offset + i + 1], negative_step)


@routine
def compute_transition(step: Vector, power: int, term_count: int) -> Vector:
    """Return the change in coefficient `power` over `step`, per unit of the top derivative."""
    always_inline()
    transition = simd.splat(1.0)
    for k in range(1, term_count - power):
        transition *= step / k
    for k in range(1, power + 1):
        transition /= k
    return transition


@routine
def _fill_noise_gains(
    gains: VectorPointer, step: Vector, process_noise: Vector, term_count: int
) -> None:
    """Write the effect on each coefficient of each Legendre component of the noise over `step`.

    Component k has the variance 2k + 1, and affects the powers below `term_count - k`.
    """
    unroll_loops(term_count)
    stddev = lanes.sqrt(step) * lanes.sqrt(process_noise)
    for power in range(term_count):
        order = term_count - 1 - power
        gain = stddev * compute_transition(step, power, term_count) * (1 / (order + 1))
        for k in range(term_count):
            gains[power * term_count + k] = gain
            gain *= (order - k) / (order + k + 2)


@routine
def _eliminate_noise(
    factor: DoubleDoublePointer, gains: VectorPointer, term_count: int, mask: Mask
) -> None:
    """Add process noise in the lanes of `mask`, by eliminating its Legendre components."""
    never_inline()
    size = 2 * term_count
    joint = lanes.allocate_stack(factor, 2 * size * (size + 1)).double_doubles
    row = lanes.allocate_stack(factor, 2 * size + 2).double_doubles
    rotations = lanes.allocate_stack(factor, 2 * size)
    for k in range(size * (size + 1)):
        joint[k] = lanes.create(0.0)
    for k in range(term_count):
        joint[k * (size + 2)] = lanes.create(1.0 / (2 * k + 1))
    for i in range(term_count):
        offset = i * (term_count + 1)
        for k in range(term_count + i):
            row[k] = lanes.create(0.0)
        for k in range(i, term_count + 1):
            row[term_count + k] = factor[offset + k] if k > i else lanes.create(1.0)
        for power in range(i, term_count):
            for k in range(term_count - power):
                gain = gains[power * term_count + k]
                row[k] = lanes.multiply_add(row[term_count + power], gain, row[k])
        add_row(joint, joint, row, factor[offset + i], size, rotations)
    for i in range(term_count):
        for k in range(i, term_count + 1):
            index = i * (term_count + 1) + k
            entry = joint[(term_count + i) * (size + 1) + term_count + k]
            factor[index] = lanes.where(mask, entry, factor[index])


@routine
def _fill_noise_covariance(
    covariance: VectorPointer, factor: DoubleDoublePointer, gains: VectorPointer, term_count: int
) -> None:
    """Write the upper triangle of the covariance that process noise adds to U·x."""
    unroll_loops(term_count)
    effects = lanes.allocate_stack(factor, term_count * term_count)
    for i in range(term_count):
        for k in range(term_count - i):
            effect = gains[i * term_count + k]
            for power in range(i + 1, term_count - k):
                entry = factor[i * (term_count + 1) + power]
                effect = lanes.fma(entry.hi + entry.lo, gains[power * term_count + k], effect)
            effects[i * term_count + k] = effect
    for j in range(term_count):
        for i in range(j + 1):
            total = effects[i * term_count] * effects[j * term_count]
            for k in range(1, term_count - j):
                weighted = effects[i * term_count + k] * float(2 * k + 1)
                total = lanes.fma(weighted, effects[j * term_count + k], total)
            covariance[i * term_count + j] = total


@routine
def add_process_noise(
    factor: DoubleDoublePointer, step: Vector, process_noise: Vector, term_count: int
) -> None:
    """Add the process noise over `step`, mostly in float64 in the lanes where that is accurate.

    The noise raises the covariance of U·x from D⁻¹ to D⁻¹ + N, which is factored as W·E⁻¹·W' with W
    unit upper triangular. The new factor is E and W⁻¹·[U | U·x]. Only the latter is double-double,
    so rounding in W and E perturbs the covariance but not x. The relative perturbation is about
    2⁻⁵³ over the determinant of the correlation matrix of U·x, whose inverse is `condition`.
    """
    unroll_loops(term_count)
    noise = lanes.allocate_stack(factor, term_count * term_count)
    variances = lanes.allocate_stack(factor, term_count)
    decays = lanes.allocate_stack(factor, 2 * term_count).double_doubles
    gains = lanes.allocate_stack(factor, term_count * term_count)
    _fill_noise_gains(gains, step, process_noise, term_count)
    _fill_noise_covariance(noise, factor, gains, term_count)
    for j in range(term_count):
        variances[j] = noise[j * term_count + j]
    condition = simd.splat(1.0)
    for j in range(term_count - 1, -1, -1):
        pivot = factor[j * (term_count + 2)].hi
        growth = pivot * noise[j * term_count + j]
        decay = 1.0 / (1.0 + growth)
        condition *= lanes.fma(pivot, variances[j], 1.0) * abs(decay)
        # Near 1, the rounding error of a float64 decay would accumulate over many small steps.
        decays[j] = lanes.where(
            growth < 1.0, lanes.two_sum(simd.splat(1.0), -growth * decay), lanes.create(decay)
        )
        for i in range(j):
            multiplier = noise[i * term_count + j] * (pivot * decay)
            for k in range(i, j):
                index = i * term_count + k
                noise[index] = lanes.fma(-multiplier, noise[k * term_count + j], noise[index])
            noise[j * term_count + i] = -multiplier
    is_accurate = condition <= _MAX_FAST_CONDITION
    if lanes.any_lane(~is_accurate):
        _eliminate_noise(factor, gains, term_count, ~is_accurate)
        for j in range(term_count):
            decays[j] = lanes.where(is_accurate, decays[j], lanes.create(1.0))
            for k in range(j * term_count, j * term_count + j):
                noise[k] = lanes.where(is_accurate, noise[k], 0.0)
    for j in range(term_count - 1, -1, -1):
        source = factor + j * (term_count + 1)
        source[j] = source[j] * decays[j]
        for i in range(j):
            target, multiplier = factor + i * (term_count + 1), noise[j * term_count + i]
            target[j] += multiplier
            for k in range(j + 1, term_count + 1):
                target[k] = lanes.multiply_add(source[k], multiplier, target[k])


@primitive
def _expm1(x: Vector) -> Vector:
    """Return exp(x) - 1 for |x| < 1/2 by Taylor series. A C library call would spill registers."""
    square, even, odd = x * x, simd.splat(0.0), simd.splat(0.0)
    for k in range(14, 0, -2):
        even = lanes.fma(even, square, 1 / math.factorial(k))
        odd = lanes.fma(odd, square, 1 / math.factorial(k + 1))
    return lanes.fma(lanes.fma(odd, x, even), square, x)


@routine
def _apply_fading(
    old: VectorPointer, new: VectorPointer, e_foldings: float, term_count: int
) -> None:
    unroll_loops(term_count)
    # Near 1, the rounding error of a float64 decay would accumulate over many small steps.
    if e_foldings < 0.5:
        decay = lanes.two_sum(simd.splat(1.0), _expm1(lanes.broadcast(old, -e_foldings)))
    else:
        decay = lanes.create(math.exp(-e_foldings))
    new[layout.AGE] = old[layout.AGE] + e_foldings
    is_retained = new[layout.AGE] <= MAX_AGE
    decay, factor = lanes.apply_mask(is_retained, decay), new.double_doubles + layout.FACTOR
    for i in range(term_count):
        factor[i * (term_count + 2)] = lanes.multiply_unnormalized(
            factor[i * (term_count + 2)], decay
        )
    new[layout.SSR] = lanes.where(is_retained, old[layout.SSR] * decay.hi, 0.0)
    new[layout.RESIDUAL_DOF] = old[layout.RESIDUAL_DOF] * decay.hi
    new[layout.INVERSE_DOF] = old[layout.INVERSE_DOF]
    new[layout.COUNT] = lanes.where(is_retained, old[layout.COUNT], 0.0)
    source = get_faded_covariance(old, term_count)
    target = get_faded_covariance(new, term_count)
    matrix_size = term_count * term_count
    for i in range(term_count):
        for offset in range(i * term_count + i, (i + 1) * term_count):
            target[offset], target[matrix_size + offset] = (
                source[offset],
                source[matrix_size + offset],
            )


@routine
def _rotate_covariance(
    old: VectorPointer,
    new: VectorPointer,
    cross: VectorPointer,
    residual_variance: Vector,
    row: DoubleDoublePointer,
    rotations: VectorPointer,
    term_count: int,
) -> Vector:
    """Apply `rotations` to a covariance that is bordered by the variance of a new measurement.

    Returns the variance of the residual, and writes its covariance with each coefficient to
    `cross`.
    """
    unroll_loops(term_count)
    for i in range(term_count):
        cross[i] = 0.0
        for offset in range(i * term_count + i, (i + 1) * term_count):
            new[offset] = old[offset]
    for i in range(term_count):
        cosine, sine, leading = rotations[2 * i], rotations[2 * i + 1], -row[i].hi
        for j in range(term_count):
            if j != i:
                offset = min(i, j) * term_count + max(i, j)
                stored = new[offset]
                new[offset] = lanes.fma(cosine, stored, sine * cross[j])
                cross[j] = lanes.fma(leading, stored, cross[j])
        diagonal, cross_term = new[i * term_count + i], cross[i]
        old_covariance = lanes.fma(cosine, diagonal, sine * cross_term)
        new_covariance = lanes.fma(cosine, cross_term, sine * residual_variance)
        new[i * term_count + i] = lanes.fma(cosine, old_covariance, sine * new_covariance)
        cross[i] = lanes.fma(leading, old_covariance, new_covariance)
        residual_variance = lanes.fma(
            leading, lanes.fma(leading, diagonal, cross_term + cross_term), residual_variance
        )
    return residual_variance


@routine
def _update_faded_statistics(
    old: VectorPointer,
    new: VectorPointer,
    weight: Vector,
    row: DoubleDoublePointer,
    rotations: VectorPointer,
    term_count: int,
) -> None:
    """Update the covariance and the degrees of freedom under fading.

    Faded weights are not inverse variances, so D alone determines neither.
    """
    unroll_loops(term_count)
    source = get_faded_covariance(old, term_count)
    target = get_faded_covariance(new, term_count)
    matrix_size = term_count * term_count
    cross = lanes.allocate_stack(old, term_count)
    newest_weight = new.double_doubles[layout.NEWEST_WEIGHT].hi
    overlap = _rotate_covariance(
        source + matrix_size,
        target + matrix_size,
        cross,
        lanes.broadcast(old, 0.0),
        row,
        rotations,
        term_count,
    )
    measurement_variance = lanes.where(newest_weight > 0.0, 1.0 / newest_weight, 0.0)
    dof_increment = weight * _rotate_covariance(
        source, target, cross, measurement_variance, row, rotations, term_count
    )
    new[layout.RESIDUAL_DOF] = old[layout.RESIDUAL_DOF] + dof_increment
    inverse_residual_dof = lanes.where(
        new[layout.RESIDUAL_DOF] > MIN_PIVOT, 1.0 / new[layout.RESIDUAL_DOF], 0.0
    )
    old_fraction = old[layout.RESIDUAL_DOF] * inverse_residual_dof
    relative_weight = weight * inverse_residual_dof
    new_fraction = dof_increment * inverse_residual_dof
    new[layout.INVERSE_DOF] = lanes.fma(
        old_fraction,
        lanes.fma(old_fraction, old[layout.INVERSE_DOF], 2.0 * relative_weight * overlap),
        new_fraction * new_fraction,
    )
    for i in range(term_count):
        for j in range(i, term_count):
            offset = matrix_size + i * term_count + j
            target[offset] = lanes.fma(
                old_fraction, target[offset], relative_weight * cross[i] * cross[j]
            )


@routine
def _merge_tied_measurement(
    prior: VectorPointer, posterior: VectorPointer, sample: VectorPointer, term_count: int
) -> None:
    """Average a measurement with others at the same time. Their variation is pure error."""
    weight = posterior.double_doubles[layout.NEWEST_WEIGHT]
    mean = posterior.double_doubles[layout.NEWEST_MEAN]
    total_weight, deviation = weight + sample[layout.WEIGHT], -mean + sample[layout.MEASUREMENT]
    gain = lanes.apply_mask(
        total_weight.hi > 0.0, _invert_unnormalized(total_weight) * sample[layout.WEIGHT]
    )
    posterior.double_doubles[layout.NEWEST_WEIGHT] = total_weight
    posterior.double_doubles[layout.NEWEST_MEAN] = lanes.multiply_add(deviation, gain, mean)
    is_tied = weight.hi * gain.hi > 0.0
    residual_dof = prior[layout.RESIDUAL_DOF] + 1.0
    old_fraction = lanes.where(is_tied, prior[layout.RESIDUAL_DOF] / residual_dof, 1.0)
    prior[layout.SSR] += weight.hi * gain.hi * deviation.hi * deviation.hi
    prior[layout.INVERSE_DOF] = old_fraction * old_fraction * prior[
        layout.INVERSE_DOF
    ] + lanes.where(is_tied, 1.0 / residual_dof / residual_dof, 0.0)
    prior[layout.RESIDUAL_DOF] = lanes.where(is_tied, residual_dof, prior[layout.RESIDUAL_DOF])
    overlaps = get_faded_covariance(prior, term_count) + term_count * term_count
    for k in range(term_count * term_count):
        overlaps[k] *= old_fraction


@routine
def _update_estimator(
    prior: VectorPointer,
    posterior: VectorPointer,
    sample: VectorPointer,
    time: DoubleDouble,
    header: VectorPointer,
    model: Model,
) -> None:
    """Apply the time update to `prior` if time has advanced, and then the measurement update."""
    settings, term_count = model
    old, new = prior.double_doubles + layout.FACTOR, posterior.double_doubles + layout.FACTOR
    row = lanes.allocate_stack(prior, 2 * term_count + 2).double_doubles
    rotations = lanes.allocate_stack(prior, 2 * term_count)
    elapsed = time - posterior.double_doubles[layout.TIME]
    if elapsed.hi[0] > 0.0:
        step = lanes.scale_exactly(elapsed, header[layout.TIME_SCALE])
        shift_factor(new, old, step, term_count)
        if settings[layout.FADING] > 0.0:
            _apply_fading(posterior, prior, elapsed.hi[0] * settings[layout.FADING], term_count)
        else:
            prior[layout.SSR] = posterior[layout.SSR]
            prior[layout.RESIDUAL_DOF] = posterior[layout.RESIDUAL_DOF]
            prior[layout.COUNT] = posterior[layout.COUNT]
        if header[layout.SCALED_PROCESS_NOISE][0] > 0.0:
            add_process_noise(old, step.hi, get_process_noise(header, sample), term_count)
        posterior.double_doubles[layout.TIME] = time
        posterior.double_doubles[layout.NEWEST_WEIGHT] = lanes.create(sample[layout.WEIGHT])
        posterior.double_doubles[layout.NEWEST_MEAN] = lanes.create(sample[layout.MEASUREMENT])
    else:
        _merge_tied_measurement(prior, posterior, sample, term_count)
    is_present = sample[layout.WEIGHT] > 0.0
    posterior.double_doubles[layout.EARLIEST] = lanes.where(
        prior[layout.COUNT] > 0.0, posterior.double_doubles[layout.EARLIEST], time
    )
    posterior.double_doubles[layout.LATEST] = lanes.where(
        is_present, time, posterior.double_doubles[layout.LATEST]
    )
    prior[layout.COUNT] += lanes.where(is_present, 1.0, 0.0)

    newest_weight = posterior.double_doubles[layout.NEWEST_WEIGHT]
    mean = posterior.double_doubles[layout.NEWEST_MEAN]
    weight = add_measurement(
        old, new, mean, newest_weight, term_count, row, rotations, MIN_FAST_COSINE
    )
    posterior[layout.SSR] = lanes.fma(
        weight * row[term_count].hi, row[term_count].hi, prior[layout.SSR]
    )
    posterior[layout.COUNT] = prior[layout.COUNT]
    posterior[layout.AGE] = lanes.where(newest_weight.hi > 0.0, 0.0, prior[layout.AGE])
    if settings[layout.FADING] > 0.0:
        _update_faded_statistics(prior, posterior, weight, row, rotations, term_count)
    else:
        posterior[layout.RESIDUAL_DOF] = prior[layout.RESIDUAL_DOF] + lanes.where(
            weight > 0.0, 1.0, 0.0
        )


@primitive
def get_process_noise(header: VectorPointer, sample: VectorPointer) -> Vector:
    """Return the process noise relative to the variance of a measurement of scaled weight 1."""
    return lanes.where(
        sample[layout.WEIGHT_SCALE] > 0.0,
        header[layout.SCALED_PROCESS_NOISE] / sample[layout.WEIGHT_SCALE],
        0.0,
    )


@routine
def update_estimators(state: ArrayView, slot: int, time: DoubleDouble, model: Model) -> None:
    """Add the sample to the estimator in `slot`, on all axes. `time` must not precede its TIME."""
    for group_row in range(1, state.row_count, layout.GROUP_ROWS):
        prior, posterior = state[group_row + slot - 1], state[group_row + slot]
        sample = state[group_row + layout.SAMPLE]
        _update_estimator(prior, posterior, sample, time, state[0], model)


# Initialises a tracker, and loads samples into its lanes.
#
# Times, measurements and weights are multiplied by powers of two, which is exact, so that their
# powers and squares stay within the range of float64.


@routine
def load_time(like: VectorPointer, x: ArrayView, row: int) -> DoubleDouble:
    """Return `x[row]` exactly. x holds floats, integers, or double-doubles in two columns."""
    cell = x[row]
    if x.is_integer:
        ticks = cell.integers[0]
        high = lanes.broadcast(like, float(ticks & -2048))
        return lanes.two_sum(high, simd.splat(float(ticks & 2047)))
    low = memory.get_pointer(x, row * x.row_stride + x.column_stride).floats[0]
    return lanes.create(lanes.broadcast(like, cell.floats[0]), low if x.column_count == 2 else 0.0)


@routine
def set_time_scale(pointer: VectorPointer, time_scale: float, model: Model) -> None:
    """Write every lane of the header at `pointer`, as the output of one axis uses them all."""
    settings, term_count = model
    header, scale = lanes.as_vector_pointer(pointer), simd.splat(time_scale)
    unit = lanes.scale_exactly(
        lanes.create(settings[layout.UNIT], settings[layout.UNIT + 1]), scale
    )
    factor, process_noise = lanes.create(1.0), settings[layout.PROCESS_NOISE] / unit.hi
    for k in range(term_count):
        header.double_doubles[layout.DERIVATIVE_SCALES + k] = factor
        header[layout.SCALED_PROCESS_NOISE] = process_noise
        factor, process_noise = factor * unit * float(k + 1), process_noise / unit.hi / unit.hi
    header[layout.TIME_SCALE] = scale


@routine
def choose_time_scale(header: VectorPointer, step: Vector, model: Model) -> None:
    """Set the time scale as near the unit as the first `step` allows; that step may be atypical."""
    step_exponent, max_shift = lanes.get_exponent(step), float(270 // model.term_count)
    exponent = lanes.minimum(
        lanes.get_exponent(simd.splat(model.settings[layout.UNIT])), step_exponent + max_shift
    )
    exponent = lanes.maximum(exponent, step_exponent - max_shift)
    header[layout.IS_SCALED] = 1.0
    set_time_scale(header, lanes.make_power_of_two(-exponent)[0], model)


@routine
def clear_estimator(state: ArrayView, slot: int, time: DoubleDouble) -> None:
    for group_row in range(1, state.row_count, layout.GROUP_ROWS):
        for row in range(group_row + slot - 1, group_row + slot + 1):
            estimator = state[row]
            for k in range(state.column_count // LANES):
                estimator[k] = 0.0
            estimator.double_doubles[layout.TIME] = time


@routine
def initialize_state(state: ArrayView, time: DoubleDouble, model: Model) -> None:
    header = state[0]
    header.double_doubles[layout.CLOCK], header[layout.IS_STARTED] = time, 1.0
    header[layout.IS_SCALED], header[layout.HAS_CANDIDATE] = 0.0, 0.0
    header[layout.REJECTIONS], header[layout.FALLBACK_TTL] = 0.0, 0.0
    header[layout.HEAD], header[layout.PIVOT], header[layout.TAIL] = 0.0, 0.0, 0.0
    set_time_scale(header, 1.0, model)
    clear_estimator(state, layout.TRACK, time)
    for group_row in range(1, state.row_count, layout.GROUP_ROWS):
        sample = state[group_row + layout.SAMPLE]
        sample[layout.MEASUREMENT_SCALE] = sample[layout.WEIGHT_SCALE] = sample[layout.Y_ORIGIN] = (
            0.0
        )
        sample[layout.INVERSE_SCALE], sample[layout.KNOWN_NOISE] = 1.0, model.settings[layout.SIGMA]


@routine
def update_derived_scales(sample: VectorPointer, settings: FloatPointer) -> None:
    sample[layout.INVERSE_SCALE] = lanes.where(
        sample[layout.MEASUREMENT_SCALE] > 0.0, 1.0 / sample[layout.MEASUREMENT_SCALE], 1.0
    )
    sample[layout.KNOWN_NOISE] = (
        settings[layout.SIGMA]
        / sample[layout.INVERSE_SCALE]
        * lanes.sqrt(sample[layout.WEIGHT_SCALE])
    )


@routine
def _choose_sample_scales(
    sample: VectorPointer, measurement: Vector, weight: Vector, settings: FloatPointer
) -> None:
    """Choose the scales of the measurements and weights, so that their squares stay in range.

    Only an extreme first measurement is scaled, as it may be an outlier.
    """
    exponent = lanes.get_exponent(measurement)
    shift = lanes.where(exponent > 350.0, -500.0, lanes.where(exponent < -350.0, 500.0, 0.0))
    is_first = (sample[layout.MEASUREMENT_SCALE] == 0.0) & (measurement != 0.0)
    sample[layout.MEASUREMENT_SCALE] = lanes.where(
        is_first, lanes.make_power_of_two(shift), sample[layout.MEASUREMENT_SCALE]
    )
    is_first = (sample[layout.WEIGHT_SCALE] == 0.0) & (weight > 0.0)
    scale = lanes.make_power_of_two(
        lanes.maximum(lanes.minimum(1.0 - lanes.get_exponent(weight), 1000.0), -1000.0)
    )
    sample[layout.WEIGHT_SCALE] = lanes.where(is_first, scale, sample[layout.WEIGHT_SCALE])
    update_derived_scales(sample, settings)


@routine
def load_sample(
    state: ArrayView, y: ArrayView, w: ArrayView, row: int, settings: FloatPointer
) -> bool:
    """Load one row of `y` and `w` into the sample rows. Return whether any axis is present."""
    is_present, axis = False, 0
    for group_row in range(1, state.row_count, layout.GROUP_ROWS):
        sample = state[group_row + layout.SAMPLE]
        measurement = weight = lanes.broadcast(sample, 0.0)
        for lane in range(lanes.count_lanes(sample, y.column_count - axis)):
            y_value = memory.get_pointer(y, row * y.row_stride + axis * y.column_stride).floats[0]
            w_value = memory.get_pointer(w, row * w.row_stride + axis * w.column_stride).floats[0]
            if y_value == y_value and w_value > 0.0:
                is_lane = simd.get_lane_indices() == float(lane)
                measurement = lanes.where(is_lane, y_value, measurement)
                weight = lanes.where(is_lane, w_value, weight)
                is_present = True
            axis += 1
        is_new = (sample[layout.MEASUREMENT_SCALE] == 0.0) & (measurement != 0.0)
        if lanes.any_lane(is_new | (sample[layout.WEIGHT_SCALE] == 0.0) & (weight > 0.0)):
            _choose_sample_scales(sample, measurement, weight, settings)
        sample[layout.MEASUREMENT] = measurement * sample[layout.MEASUREMENT_SCALE]
        sample[layout.WEIGHT] = weight * sample[layout.WEIGHT_SCALE]
    return is_present
