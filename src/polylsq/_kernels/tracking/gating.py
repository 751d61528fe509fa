"""Innovation gating: rejects outliers, and restarts a track that has lost its target.

The innovation of an axis is its measurement minus the prediction, and its score is the squared
innovation over its variance. A sample passes if Σ score/limit ≤ 1 over the tested axes, where each
limit is interpolated from `gate_limits` by the number of axes and the degrees of freedom.
`layout` defines axes, slots and the track.
"""

import math

from polylsq._kernels.jit import LANES
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, VectorPointer
from polylsq._kernels.tracking import estimate, lanes, layout
from polylsq._kernels.tracking.lanes import allocate_stack, sqrt, where
from polylsq._kernels.tracking.update import Model, clear_estimator, get_group_row

UNTESTED, PASSED, FAILED = range(3)
_MEASUREMENT_ROUNDING = 2.0**-50  # noise below this fraction of the measurements is rounding error


@routine
def compute_innovation(state: ArrayView, slot: int, time: DoubleDouble, model: Model) -> None:
    """Write the sample's score against the estimator in `slot`, or NaN if it has no prediction.

    The noise level always comes from the track, whichever estimator predicts.
    """
    settings, term_count = model
    header, basis = state[0], allocate_stack(state[0], 2 * term_count * term_count).double_doubles
    workspace = allocate_stack(state[0], term_count * term_count)
    for group_row in range(1, state.row_count, layout.GROUP_ROWS):
        sample, estimator = state[group_row + layout.SAMPLE], state[group_row + slot]
        step = lanes.scale_exactly(
            time - estimator.double_doubles[layout.TIME], header[layout.TIME_SCALE]
        )
        estimate.fill_basis(estimator, step, basis, term_count)
        orthogonal_cov = estimate.compute_orthogonal_cov(estimator, settings, workspace, term_count)
        variance = estimate.compute_covariance(orthogonal_cov, basis, 0, 0, model)
        variance += 1.0 / sample[layout.WEIGHT]
        variance += estimate.compute_process_covariance(header, sample, step, 0, 0, term_count)
        noise = sample[layout.KNOWN_NOISE]
        if settings[layout.SIGMA] == 0.0:
            noise = estimate.estimate_noise(state[group_row + layout.TRACK], term_count)
        is_testable = estimate.is_unexpired(estimator, time, settings) & (
            sample[layout.WEIGHT] > 0.0
        )
        is_testable &= estimate.is_solvable(estimator, model)
        prediction = estimate.compute_coefficient(estimator, basis, 0, term_count)
        innovation = (-prediction + sample[layout.MEASUREMENT]).hi
        innovation = where(is_testable, innovation, math.nan) * sample[layout.INVERSE_SCALE]
        deviation = (
            where(is_testable, noise * sqrt(variance), math.nan) * sample[layout.INVERSE_SCALE]
        )
        ratio = where(deviation > 0.0, innovation / deviation, math.nan)
        sample[layout.SCORE] = ratio * ratio
        if slot == layout.TRACK:
            output = sample + layout.INNOVATION
            output[0], output[1], output[2] = innovation, deviation * deviation, ratio * ratio


@routine
def _write_gate_dof(state: ArrayView, group_row: int, model: Model, dofs: VectorPointer) -> None:
    """Write the degrees of freedom: infinite for known noise, and 0 for an axis with no test."""
    sample, track = state[group_row + layout.SAMPLE], state[group_row + layout.TRACK]
    dofs[0] = math.inf
    if model.settings[layout.SIGMA] == 0.0:
        constant = track.double_doubles[layout.FACTOR + model.term_count].hi
        rounding = _MEASUREMENT_ROUNDING * abs(constant) * sqrt(sample[layout.WEIGHT])
        dofs[0] = where(
            estimate.estimate_noise(track, model.term_count) > rounding,
            estimate.get_dof(track, model.settings),
            0.0,
        )
    dofs[0] = where(sample[layout.SCORE] >= 0.0, dofs[0], 0.0)


@routine
def apply_gate(state: ArrayView, gate_limits: ArrayView, model: Model) -> int:
    """Return PASSED or FAILED for the combined scores of the axes, or UNTESTED if none has one."""
    dofs, tested_count, score_sum = allocate_stack(state[0], 1), 0, 0.0
    axis_count = lanes.count_axes(state, int(model.settings[layout.AXES]))
    # The first pass counts the axes, as each limit depends on that count.
    for is_second_pass in range(2):
        for axis in range(axis_count):
            group_row, lane = get_group_row(axis), axis % LANES
            if lane == 0:
                _write_gate_dof(state, group_row, model, dofs)
            if not dofs.floats[lane] >= layout.MIN_GATE_DOF:
                continue
            if not is_second_pass:
                tested_count += 1
                continue
            table_index = layout.GATE_STEPS * layout.MIN_GATE_DOF / dofs.floats[lane]
            entries = gate_limits[tested_count - 1].floats + int(table_index)
            limit = entries[0] + (table_index - int(table_index)) * (entries[1] - entries[0])
            score_sum += state[group_row + layout.SAMPLE][layout.SCORE][lane] / limit
    return UNTESTED if tested_count == 0 else PASSED if score_sum <= 1.0 else FAILED


# Restart of a track that the gate has locked out, and reversal of a restart caused by outliers.
#
# Consecutive rejected samples start a candidate estimator, which replaces the track once it has
# predicted enough of them within the same gate. A sample that it fails to predict resets it, so
# mutually inconsistent outliers have no effect. Two rules handle consistent outliers:
#
# - The candidate needs one more confirmation for each recent outlier, up to a limit.
# - The replaced track is kept for a time as the fallback. If the gate rejects a sample that the
#   fallback predicts, the two are swapped.

_MIN_CONFIRMATIONS = 3  # samples that a candidate must predict if there were no recent outliers
_MAX_CONFIRMATIONS = 8  # with no limit, frequent outliers could keep the gate locked


@routine
def record_gate_result(header: VectorPointer, is_rejected: bool) -> None:
    """Shift `is_rejected` into REJECTIONS, and count down the fallback's lifetime."""
    rejection_bits = 2 * int(header[layout.REJECTIONS][0]) + is_rejected
    header[layout.REJECTIONS] = float(rejection_bits & ((1 << layout.HISTORY_BITS) - 1))
    header[layout.FALLBACK_TTL] = max(header[layout.FALLBACK_TTL][0] - 1.0, 0.0)


@routine
def has_confirmed_candidate(header: VectorPointer) -> bool:
    return (
        header[layout.HAS_CANDIDATE][0] > 0.0
        and header[layout.CONFIRMATION_COUNT][0] >= _MIN_CONFIRMATIONS
    )


@routine
def penalize_candidate(header: VectorPointer) -> bool:
    """Record evidence against the candidate, and return whether it is retained.

    A candidate with few confirmations is discarded. Any other loses one confirmation, because
    frequent outliers would otherwise reset it indefinitely.
    """
    is_retained = has_confirmed_candidate(header)
    header[layout.HAS_CANDIDATE] = 1.0 if is_retained else 0.0
    header[layout.CONFIRMATION_COUNT] = (
        header[layout.CONFIRMATION_COUNT][0] - 1.0 if is_retained else 0.0
    )
    return is_retained


@routine
def _get_outlier_bits(header: VectorPointer) -> int:
    """Return the recent rejections, excluding the current streak, which may be of valid samples."""
    rejection_bits = int(header[layout.REJECTIONS][0])
    return rejection_bits & (rejection_bits + 1)


@routine
def _count_bits(bits: int) -> int:
    count = 0
    while bits:
        bits, count = bits & (bits - 1), count + 1
    return count


@routine
def _swap_estimators(state: ArrayView, left: int, right: int) -> None:
    for group_row in range(1, state.row_count, layout.GROUP_ROWS):
        for offset in range(2):
            a = state[group_row + left - offset]
            b = state[group_row + right - offset]
            for k in range(state.column_count // LANES):
                a[k], b[k] = b[k], a[k]


@routine
def try_fallback(
    state: ArrayView, gate_limits: ArrayView, time: DoubleDouble, model: Model
) -> bool:
    """Return whether the fallback predicts the rejected sample, and if so make it the track."""
    header, fallback = state[0], layout.FALLBACK
    compute_innovation(state, fallback, time, model)
    if apply_gate(state, gate_limits, model) != PASSED:
        return False
    _swap_estimators(state, layout.TRACK, fallback)
    # This sample is valid, and those that caused the restart now count as outliers.
    outlier_bits = (1 << (model.term_count + _MIN_CONFIRMATIONS + 1)) - 1
    header[layout.REJECTIONS] = float((int(header[layout.REJECTIONS][0]) | outlier_bits) - 1)
    return True


@routine
def promote_candidate(state: ArrayView) -> None:
    """Make the candidate the track, and the track the fallback."""
    header = state[0]
    _swap_estimators(state, layout.TRACK, layout.FALLBACK)
    _swap_estimators(state, layout.TRACK, layout.CANDIDATE)
    header[layout.REJECTIONS] = float(_get_outlier_bits(header))
    header[layout.FALLBACK_TTL] = float(layout.FALLBACK_LIFETIME)


@routine
def gate_against_candidate(
    state: ArrayView, gate_limits: ArrayView, time: DoubleDouble, model: Model
) -> bool:
    """Gate a rejected sample against the candidate. Return whether it should replace the track."""
    header, candidate, gate_result = state[0], layout.CANDIDATE, FAILED
    if header[layout.HAS_CANDIDATE][0] > 0.0:
        compute_innovation(state, candidate, time, model)
        gate_result = apply_gate(state, gate_limits, model)
    if gate_result == PASSED:
        header[layout.CONFIRMATION_COUNT] += 1.0
    elif gate_result == FAILED and penalize_candidate(header):
        # A weight of 0 makes the candidate skip the sample.
        for group_row in range(1, state.row_count, layout.GROUP_ROWS):
            state[group_row + layout.SAMPLE][layout.WEIGHT] = 0.0
    elif gate_result == FAILED:
        clear_estimator(state, candidate, time)
        header[layout.HAS_CANDIDATE], header[layout.CONFIRMATION_COUNT] = 1.0, 0.0
        header[layout.CANDIDATE_START] = header[layout.TAIL]
    required_count = min(
        _MIN_CONFIRMATIONS + _count_bits(_get_outlier_bits(header)), _MAX_CONFIRMATIONS
    )
    return gate_result == PASSED and header[layout.CONFIRMATION_COUNT][0] >= required_count
