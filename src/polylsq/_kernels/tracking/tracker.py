"""The entry points of the tracker: process a sequence of samples, and write or predict states.

Each sample is scaled, tested against the prediction (`gating`), and added to the recursive
least-squares estimator (`update`) or to the sliding window (`window`). `layout` describes the
`state` array and defines axes, slots and the track. `ring` is the window's ring buffer, or None for
a recursive filter.
"""

import math
from typing import NamedTuple

from polylsq._kernels.jit import LANES, memory
from polylsq._kernels.jit.compiler import always_inline, routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer, FloatPointer, VectorPointer
from polylsq._kernels.jit.simd import Mask, Vector, splat
from polylsq._kernels.tracking import estimate, gating, lanes, layout, update
from polylsq._kernels.tracking.lanes import any_lane, sqrt, where
from polylsq._kernels.tracking.unrolling import get_term_count, unroll_loops
from polylsq._kernels.tracking.update import Model
from polylsq._kernels.tracking.window import count_fallback_rows, is_past_span, slide_window

# The values of `TrackerStatus`.
STARTING, ACCEPTED, MISSING, OUTLIER, LATE, REACQUIRED, ILL_CONDITIONED = range(7)


@routine
def _gate_sample(
    state: ArrayView,
    ring: ArrayView | None,
    gate_limits: ArrayView,
    time: DoubleDouble,
    model: Model,
) -> int:
    """Return the slot of the estimator that accepts the sample, or NO_ESTIMATOR for an outlier.

    If that is CANDIDATE or FALLBACK, it has already replaced the track.
    """
    header, gate_result = state[0], gating.apply_gate(state, gate_limits, model)
    # A short window can run out of measurements while the candidate collects extra confirmations.
    is_exhausted = gate_result == gating.UNTESTED and gating.has_confirmed_candidate(header)
    is_rejected = gate_result == gating.FAILED or is_exhausted
    has_fallback = header[layout.FALLBACK_TTL][0] > 0.0
    gating.record_gate_result(header, is_rejected)
    if not is_rejected:
        gating.penalize_candidate(header)
        return layout.TRACK
    if ring is not None:
        has_fallback = (
            has_fallback and count_fallback_rows(header, ring, model.settings) > model.term_count
        )
    if has_fallback and gating.try_fallback(state, gate_limits, time, model):
        return layout.FALLBACK
    if is_exhausted or gating.gate_against_candidate(state, gate_limits, time, model):
        gating.promote_candidate(state)
        return layout.CANDIDATE
    return layout.NO_ESTIMATOR


@routine
def _check_state(state: ArrayView, time: DoubleDouble, status: int, model: Model) -> int:
    """Return `status`, or the reason why an axis with a measurement has no valid state."""
    always_inline()
    for group_row in range(1, state.row_count, layout.GROUP_ROWS):
        estimator, sample = state[group_row + layout.TRACK], state[group_row + layout.SAMPLE]
        is_present = sample[layout.WEIGHT] > 0.0
        is_unsolvable = ~estimate.is_solvable(estimator, model) & is_present
        if any_lane(is_unsolvable):
            is_imprecise = is_unsolvable & ~estimate.is_precise(estimator, model)
            return ILL_CONDITIONED if any_lane(is_imprecise) else STARTING
        is_suspect = estimate.has_spike(estimator, model.term_count) & is_present
        if any_lane(is_suspect) and any_lane(
            is_suspect & estimate.has_reference_scale(estimator, model.settings)
        ):
            group = state[0], sample, estimator
            if any_lane(_find_inaccurate_lanes(group, time, model) & is_present):
                return ILL_CONDITIONED
    return status


@routine
def _process_sample(
    state: ArrayView,
    ring: ArrayView | None,
    gate_limits: ArrayView,
    time: DoubleDouble,
    is_present: bool,
    needs_innovation: bool,
    model: Model,
) -> int:
    """Gate and apply one sample, and return its status, which `_check_state` may replace.

    With `needs_innovation`, the innovation is computed even if there is no gate.
    """
    settings = model.settings
    header, slot = state[0], layout.TRACK
    status = ACCEPTED if is_present else MISSING
    elapsed = time - header.double_doubles[layout.CLOCK]
    if elapsed.hi[0] < 0.0:
        return LATE
    if header[layout.IS_SCALED][0] == 0.0 and elapsed.hi[0] > 0.0:
        update.choose_time_scale(header, elapsed.hi, model)
    header.double_doubles[layout.CLOCK] = time
    if ring is not None:  # noqa: SIM102, as Numba drops only a plain test for None
        if is_past_span(elapsed, settings):
            update.clear_estimator(state, slot, time)
    accepted_slot = layout.TRACK
    if is_present and (needs_innovation or settings[layout.IS_GATED] > 0.0):
        gating.compute_innovation(state, slot, time, model)
        if settings[layout.IS_GATED] > 0.0:
            accepted_slot = _gate_sample(state, ring, gate_limits, time, model)
        if accepted_slot == layout.NO_ESTIMATOR:
            slot, status = layout.CANDIDATE, OUTLIER
        elif accepted_slot != layout.TRACK:
            header[layout.HAS_CANDIDATE], status = 0.0, REACQUIRED
    if is_present and (ring is None or slot == layout.CANDIDATE):
        update.update_estimators(state, slot, time, model)
    if ring is not None:
        slide_window(state, ring, time, accepted_slot, model)
    return status


def track_rows(
    array: ArrayView, ring: ArrayView | None, options: ArrayView, gate_limits: ArrayView,
    x: ArrayView, y: ArrayView, w: ArrayView, bounds: ArrayView, value: ArrayView,
    stderr: ArrayView, dof: ArrayView, bias: ArrayView, statuses: ArrayView,
    fixed_terms: int | None, is_scalar: int | None,
) -> int:  # fmt: skip
    """Track the rows between each two `bounds` from an empty state, and write each row's state.

    If `bounds` is empty, the rows continue from the state in `array`. If `statuses` is empty, no
    results are written. `fixed_terms` is the term count, or None to read it. Unless `is_scalar`
    is None, there is one axis. Returns the status of the last row.
    """
    state = lanes.select_lanes(array, is_scalar)
    settings, header, results = options.floats, state[0], (value, stderr, dof, bias, bias)
    model = Model(settings, get_term_count(settings[layout.TERMS], fixed_terms))
    status, is_resumed = MISSING, bounds.row_count == 0
    output_buffer, buffered_count = memory.allocate_stack(_get_buffer_size(state)), 0
    for k in range(_get_buffer_size(state) if statuses.row_count else 0):
        output_buffer[k] = 0.0
    for series in range(1 if is_resumed else bounds.row_count - 1):
        start_row, end_row = 0, x.row_count
        if not is_resumed:
            header[layout.IS_STARTED] = 0.0
            start_row = bounds[series].integers[0]
            end_row = bounds[series + 1].integers[0]
        for row in range(start_row, end_row):
            time = update.load_time(header, x, row)
            needs_innovation = is_resumed and row + 1 == end_row
            if header[layout.IS_STARTED][0] == 0.0:
                update.initialize_state(state, time, model)
            is_present = update.load_sample(state, y, w, row, settings)
            status = _process_sample(
                state, ring, gate_limits, time, is_present, needs_innovation, model
            )
            is_reported = statuses.row_count > 0 or row + 1 == end_row
            if is_reported and status in (ACCEPTED, REACQUIRED):
                status = _check_state(state, time, status, model)
            if statuses.row_count == 0:
                continue
            memory.store_status(statuses, row, 0, status)
            if y.column_count == 1:
                _buffer_state(array, output_buffer, buffered_count, model)
                buffered_count += 1
                # Buffered rows share the header's time scale, so flush until that is final.
                if (
                    buffered_count < LANES
                    and row + 1 < end_row
                    and header[layout.IS_SCALED][0] > 0.0
                ):
                    continue
            _write_row_states(array, output_buffer, buffered_count, row, results, model)
            buffered_count = 0
    return status


# Output of states to arrays of shape (times, axes, terms).
#
# A single axis would leave seven lanes idle. Its estimators at eight consecutive rows are therefore
# copied to the lanes of an output buffer, which is then evaluated as if it held eight axes.

AxisGroup = tuple[VectorPointer, VectorPointer, VectorPointer]  # header, sample, estimator
OutputArrays = tuple[ArrayView, ...]  # value, stderr, dof, bias, cov

# The output buffer holds each row's time and sample scales, and from this offset its estimator.
_ESTIMATOR_OFFSET = layout.KNOWN_NOISE + 1


class Output(NamedTuple):
    arrays: OutputArrays
    first_index: int  # of the state that lane 0 holds
    lane_count: int
    has_cov: bool


@routine
def _store_lanes(
    array: ArrayView, index: int, stride: int, lane_count: int, values: Vector
) -> None:
    destination = array.floats + index
    for lane in range(lane_count):
        destination[lane * stride] = values[lane]


@routine
def _prepare_basis(
    group: AxisGroup,
    step: DoubleDouble,
    basis: DoubleDoublePointer,
    workspace: VectorPointer,
    bias: VectorPointer,
    model: Model,
) -> VectorPointer:
    """Fill `basis` and, for a fractional degree, `bias`. Return the orthogonal covariance."""
    always_inline()
    header, sample, estimator = group
    estimate.fill_basis(estimator, step, basis, model.term_count)
    orthogonal_cov = estimate.compute_orthogonal_cov(
        estimator, model.settings, workspace, model.term_count
    )
    if model.settings[layout.IS_FRACTIONAL] > 0.0:
        estimate.apply_shrinkage(orthogonal_cov, basis, bias, header, sample, model)
    return orthogonal_cov


@routine
def _find_inaccurate_lanes(group: AxisGroup, now: DoubleDouble, model: Model) -> Mask:
    """Return the lanes whose output would be NaN because of rounding error from a huge outlier."""
    settings, term_count = model
    header, sample, estimator = group
    basis = lanes.allocate_stack(header, 2 * term_count * term_count).double_doubles
    workspace = lanes.allocate_stack(header, term_count * term_count)
    bias = lanes.allocate_stack(header, term_count)
    time = now + lanes.create(settings[layout.HORIZON], settings[layout.HORIZON + 1])
    step = lanes.scale_exactly(
        time - estimator.double_doubles[layout.TIME], header[layout.TIME_SCALE]
    )
    _prepare_basis(group, step, basis, workspace, bias, model)
    error = estimate.bound_rounding_error(estimator, sample, model)
    return estimate.find_inaccurate_lanes(estimator, basis, error, model)


@routine
def _write_states(
    group: AxisGroup, now: DoubleDouble, time: DoubleDouble, output: Output, model: Model
) -> None:
    """Write the states of one group at `time`."""
    unroll_loops(model.term_count)
    settings, term_count = model
    header, sample, estimator = group
    (value, stderr, dof, bias, cov), first_index, lane_count, has_cov = output
    basis = lanes.allocate_stack(header, 2 * term_count * term_count).double_doubles
    workspace = lanes.allocate_stack(header, term_count * term_count)
    max_bias = lanes.allocate_stack(header, term_count)
    step = lanes.scale_exactly(
        time - estimator.double_doubles[layout.TIME], header[layout.TIME_SCALE]
    )
    derivative_scales = header.double_doubles + layout.DERIVATIVE_SCALES
    orthogonal_cov = _prepare_basis(group, step, basis, workspace, max_bias, model)
    is_valid = estimate.is_unexpired(estimator, now, settings) & estimate.is_solvable(
        estimator, model
    )
    output_scale = where(is_valid, 1.0, math.nan)  # multiplies every output
    error = splat(0.0)
    if any_lane(estimate.has_spike(estimator, term_count)):
        error = estimate.bound_rounding_error(estimator, sample, model)
        output_scale = where(
            estimate.find_inaccurate_lanes(estimator, basis, error, model), math.nan, output_scale
        )
    _store_lanes(
        dof, first_index, 1, lane_count, estimate.get_dof(estimator, settings) * output_scale
    )
    output_scale *= sample[layout.INVERSE_SCALE]
    noise = estimate.get_noise(estimator, sample, model)
    for i in range(term_count):
        index, factor = first_index * term_count + i, derivative_scales[i].hi * output_scale
        coefficient = estimate.compute_coefficient(estimator, basis, i, term_count)
        if any_lane(error > 0.0):
            error_bound = estimate.propagate_rounding_error(estimator, basis, error, i, term_count)
            coefficient = lanes.apply_mask(~(abs(coefficient.hi) < error_bound), coefficient)
        _store_lanes(
            value,
            index,
            term_count,
            lane_count,
            (coefficient * derivative_scales[i]).hi * output_scale,
        )
        if settings[layout.BOUND] >= 0.0:
            _store_lanes(bias, index, term_count, lane_count, max_bias[i] * factor)
        for j in range(i, term_count):
            if j > i and not has_cov:
                continue
            covariance = estimate.compute_covariance(orthogonal_cov, basis, i, j, model)
            covariance += estimate.compute_process_covariance(
                header, sample, step, i, j, term_count
            )
            if j == i:
                _store_lanes(
                    stderr, index, term_count, lane_count, sqrt(covariance) * noise * factor
                )
            if has_cov:
                covariance *= noise * factor * (noise * derivative_scales[j].hi * output_scale)
                stride, transposed = term_count * term_count, first_index * term_count + j
                _store_lanes(cov, index * term_count + j, stride, lane_count, covariance)
                _store_lanes(cov, transposed * term_count + i, stride, lane_count, covariance)


@routine
def _get_buffer_size(state: ArrayView) -> int:
    return _ESTIMATOR_OFFSET + state.column_count // LANES


@routine
def _copy_first_lane(source: VectorPointer, target: FloatPointer, start: int, end: int) -> None:
    always_inline()
    for k in range(start, end):
        target[k * LANES] = source.floats[k * LANES]


@routine
def _buffer_state(state: ArrayView, output_buffer: VectorPointer, lane: int, model: Model) -> None:
    """Copy the fields of the first axis that `_write_states` reads to one lane of the buffer."""
    unroll_loops(model.term_count)
    settings, term_count = model
    estimator, buffer_lane = state[1 + layout.TRACK], output_buffer.floats + lane
    destination = (output_buffer + _ESTIMATOR_OFFSET).floats + lane
    _copy_first_lane(state[0], buffer_lane, 2 * layout.CLOCK, 2 * layout.CLOCK + 2)
    _copy_first_lane(state[1 + layout.SAMPLE], buffer_lane, layout.WEIGHT_SCALE, _ESTIMATOR_OFFSET)
    _copy_first_lane(estimator, destination, 2 * layout.TIME, 2 * layout.TIME + 2)
    _copy_first_lane(estimator, destination, 2 * layout.NEWEST_MEAN, 2 * layout.NEWEST_MEAN + 1)
    _copy_first_lane(estimator, destination, layout.SSR, layout.AGE + 1)
    for i in range(term_count):
        diagonal = layout.FACTOR + i * (term_count + 2)
        row_end = layout.FACTOR + (i + 1) * (term_count + 1)
        _copy_first_lane(estimator, destination, 2 * diagonal, 2 * row_end)
    if settings[layout.FADING] > 0.0:
        for i in range(term_count):
            offset = 2 * (layout.FACTOR + term_count * (term_count + 1)) + i * term_count
            _copy_first_lane(estimator, destination, offset + i, offset + term_count)


@routine
def _write_row_states(
    state: ArrayView,
    output_buffer: VectorPointer,
    buffered_count: int,
    row: int,
    results: OutputArrays,
    model: Model,
) -> None:
    """Write the buffered states, which end at `row`, or the current state if none is buffered."""
    settings = model.settings
    header, axis_count = state[0], int(settings[layout.AXES])
    for axis in range(0, axis_count, LANES):
        sample, estimator = output_buffer, output_buffer + _ESTIMATOR_OFFSET
        now = output_buffer.double_doubles[layout.CLOCK]
        first_index, lane_count = row + 1 - buffered_count, buffered_count
        if not buffered_count:
            group_row = update.get_group_row(axis)
            sample = state[group_row + layout.SAMPLE]
            estimator = state[group_row + layout.TRACK]
            now, first_index = header.double_doubles[layout.CLOCK], row * axis_count + axis
            lane_count = min(LANES, axis_count - axis)
        time = now + lanes.create(settings[layout.HORIZON], settings[layout.HORIZON + 1])
        group, output = (header, sample, estimator), Output(results, first_index, lane_count, False)
        _write_states(group, now, time, output, model)


def predict_states(
    state: ArrayView, options: ArrayView, times: ArrayView, value: ArrayView, stderr: ArrayView,
    dof: ArrayView, bias: ArrayView, cov: ArrayView, statistics: ArrayView,
) -> int:  # fmt: skip
    """Write the state at each of `times`, and each axis' `statistics`. `cov` may be empty."""
    settings, header = options.floats, state[0]
    axis_count = statistics.row_count
    term_count = int(settings[layout.TERMS])
    now = header.double_doubles[layout.CLOCK]
    has_cov = cov.row_count > 0
    model, results = Model(settings, term_count), (value, stderr, dof, bias, cov)
    for axis in range(0, axis_count, LANES):
        group_row, lane_count = update.get_group_row(axis), min(LANES, axis_count - axis)
        sample, estimator = state[group_row + layout.SAMPLE], state[group_row + layout.TRACK]
        for row in range(times.row_count):
            output = Output(results, row * axis_count + axis, lane_count, has_cov)
            group, time = (header, sample, estimator), update.load_time(header, times, row)
            _write_states(group, now, time, output, model)
        noise = estimate.estimate_noise(estimator, term_count) * sample[layout.INVERSE_SCALE]
        noise /= sqrt(sample[layout.WEIGHT_SCALE])
        is_retained = estimate.is_unexpired(estimator, now, settings)
        offset = axis * layout.STATISTICS_WIDTH
        noise = where(is_retained, noise, math.nan)
        measurement_count = where(is_retained, estimator[layout.COUNT], 0.0)
        _store_lanes(statistics, offset + layout.NOISE, layout.STATISTICS_WIDTH, lane_count, noise)
        _store_lanes(
            statistics,
            offset + layout.MEASUREMENT_COUNT,
            layout.STATISTICS_WIDTH,
            lane_count,
            measurement_count,
        )
    return 0
