"""A sliding-window tracker, which reuses the moments and solver of the smoothing kernels.

The rows are stored in a ring buffer. Each row before the pivot holds the moments from itself up to
the pivot, and one running sum covers the rest, so a window is the sum of two and nothing is
subtracted. When the oldest row passes the pivot, all moments are rebuilt, at an amortised constant
cost per row. The solved window is written as the track's estimator, so it is evaluated and gated
like a recursive one. If the solver reports insufficient accuracy, which is rare, the estimator is
built by Givens rotations instead. `layout` defines the track, slots, axes and the ring's rows.
"""

import math
from typing import NamedTuple

from polylsq._kernels.jit import LANES, memory
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer, FloatPointer, VectorPointer
from polylsq._kernels.jit.simd import any_lane, mask_lane_range, maximum, reduce_min, sqrt, where
from polylsq._kernels.smoothing import normal_equations
from polylsq._kernels.smoothing.precision import invert_number
from polylsq._kernels.tracking import layout, update
from polylsq._kernels.tracking.update import Model

# The per-axis fields of a ring buffer row.
_RING_MEASUREMENT, _RING_WEIGHT, _RING_MOMENTS = range(3)


class WindowGroup(NamedTuple):
    """The window of the eight axes that start at `axis`."""

    ring: ArrayView
    axis: int
    axis_count: int
    header: VectorPointer
    sample: VectorPointer


@routine
def is_past_span(age: DoubleDouble, settings: FloatPointer) -> bool:
    """Return whether a row of this `age` is outside the window.

    Only integer times use the low part. A float age is compared after rounding, as in `smooth`.
    """
    span = settings[layout.SPAN]
    if age.hi[0] == span and span >= 2.0**53:
        return age.lo[0] >= settings[layout.SPAN + 1]
    return age.hi[0] >= span > 0.0


@routine
def _load_ring_time(ring: ArrayView, row: int) -> DoubleDouble:
    entry = ring[row % ring.row_count].floats
    return dd.create(entry[0], entry[1])


@routine
def _get_ring_entry(ring: ArrayView, row: int, axis: int) -> FloatPointer:
    return ring[row % ring.row_count].floats + (layout.RING_FIELDS + axis)


@routine
def _add_running_moments(
    group: WindowGroup, row: int, workspace: DoubleDoublePointer, degree: int
) -> None:
    ring, axis, axis_count, header, sample = group
    entry, mask = _get_ring_entry(ring, row, axis), mask_lane_range(0, axis_count - axis)
    u = dd.scale_exactly(
        _load_ring_time(ring, row) - header.double_doubles[layout.TIME_ORIGIN],
        header[layout.TIME_SCALE],
    )
    v = dd.two_sum(
        memory.load_masked(mask, entry + _RING_MEASUREMENT * axis_count), -sample[layout.Y_ORIGIN]
    )
    w = memory.load_masked(mask, entry + _RING_WEIGHT * axis_count)
    normal_equations.write_sample_moments(workspace, degree, u, v, w)
    running_moments = sample.double_doubles + layout.RUNNING_MOMENTS
    normal_equations.add_moments(running_moments, degree, running_moments, workspace)


@routine
def _choose_y_origin(group: WindowGroup) -> None:
    """Set the origin of y to the newest measurement, which is the last to leave the window."""
    ring, axis, axis_count, header, sample = group
    mask = mask_lane_range(0, axis_count - axis)
    for row in range(int(header[layout.HEAD][0]), int(header[layout.TAIL][0])):
        entry = _get_ring_entry(ring, row, axis)
        is_used = memory.load_masked(mask, entry + _RING_WEIGHT * axis_count) > 0.0
        sample[layout.Y_ORIGIN] = where(
            is_used,
            memory.load_masked(mask, entry + _RING_MEASUREMENT * axis_count),
            sample[layout.Y_ORIGIN],
        )


@routine
def _rebuild_moments(group: WindowGroup, workspace: DoubleDoublePointer, degree: int) -> None:
    """Write the moments from each row up to the pivot, and clear the running moments."""
    ring, axis, axis_count, header, sample = group
    head, pivot = int(header[layout.HEAD][0]), int(header[layout.PIVOT][0])
    mask = mask_lane_range(0, axis_count - axis)
    running_moments = sample.double_doubles + layout.RUNNING_MOMENTS
    field_count = normal_equations.get_moments_size(degree)
    for field in range(field_count):
        running_moments[field] = dd.create(0.0)
    for row in range(pivot - 1, head - 1, -1):
        _add_running_moments(group, row, workspace, degree)
        entry = _get_ring_entry(ring, row, axis) + _RING_MOMENTS * axis_count
        for part in range(2 * field_count):
            memory.store_masked(
                mask, entry + part * axis_count, sample[2 * layout.RUNNING_MOMENTS + part]
            )
    for field in range(field_count):
        running_moments[field] = dd.create(0.0)


@routine
def _solve_window(
    moments: DoubleDoublePointer, sample: VectorPointer, estimator: VectorPointer, model: Model
) -> bool:
    """Write the solution of `moments` to `estimator`. Return False if it is inaccurate."""
    settings, term_count = model
    workspace = memory.allocate_stack(normal_equations.get_system_size(term_count - 1))
    dim = term_count + 1
    row_count = moments[normal_equations.COUNT].hi
    system = normal_equations.create_system(workspace, workspace.double_doubles, term_count - 1)
    sigma = math.nan
    if settings[layout.SIGMA] > 0.0:
        sigma = reduce_min(where(row_count > 0.0, sample[layout.KNOWN_NOISE], math.inf))[0]
    y_resolution = abs(sample[layout.MEASUREMENT]) * sqrt(abs(sample[layout.WEIGHT])) * 2.0**-52
    noise, is_accurate, _ = normal_equations.solve_moments(
        system, moments, sample[layout.Y_ORIGIN], sigma, y_resolution
    )
    factor, has_enough_rows = estimator.double_doubles + layout.FACTOR, row_count >= term_count
    for i in range(term_count):
        factor[i * dim + i] = dd.apply_mask(
            has_enough_rows, invert_number(system.matrix[i * dim + i])
        )
        for k in range(i + 1, dim):
            factor[i * dim + k] = dd.apply_mask(has_enough_rows, system.matrix[k * dim + i])
    estimator[layout.COUNT] = row_count
    estimator[layout.RESIDUAL_DOF] = maximum(row_count - term_count, 0.0)
    estimated_ssr = noise * noise * estimator[layout.RESIDUAL_DOF]
    ssr = system.workspace[term_count].hi if settings[layout.SIGMA] > 0.0 else estimated_ssr
    estimator[layout.SSR] = maximum(ssr, 0.0)
    return not any_lane(has_enough_rows & ~is_accurate)


@routine
def _add_rows_by_rotation(state: ArrayView, ring: ArrayView, first_row: int, model: Model) -> None:
    """Add the rows from `first_row` to the track, which must contain the window's earlier rows."""
    header, axis_count, track = state[0], int(model.settings[layout.AXES]), layout.TRACK
    if first_row == int(header[layout.HEAD][0]):
        update.clear_estimator(state, track, _load_ring_time(ring, first_row))
    for row in range(first_row, int(header[layout.TAIL][0])):
        for axis in range(0, axis_count, LANES):
            sample = state[update.get_group_row(axis) + layout.SAMPLE]
            entry, mask = _get_ring_entry(ring, row, axis), mask_lane_range(0, axis_count - axis)
            sample[layout.MEASUREMENT] = memory.load_masked(
                mask, entry + _RING_MEASUREMENT * axis_count
            )
            sample[layout.WEIGHT] = maximum(
                memory.load_masked(mask, entry + _RING_WEIGHT * axis_count), 0.0
            )
        update.update_estimators(state, track, _load_ring_time(ring, row), model)


@routine
def _append_row(
    state: ArrayView, ring: ArrayView, time: DoubleDouble, is_rejected: bool, settings: FloatPointer
) -> None:
    """Append the sample to the ring buffer, and drop the rows that are then outside the window."""
    header, axis_count = state[0], int(settings[layout.AXES])
    head, row = int(header[layout.HEAD][0]), int(header[layout.TAIL][0])
    time_entry = ring[row % ring.row_count].floats
    time_entry[0], time_entry[1] = time.hi[0], time.lo[0]
    for axis in range(0, axis_count, LANES):
        sample = state[update.get_group_row(axis) + layout.SAMPLE]
        entry, mask = _get_ring_entry(ring, row, axis), mask_lane_range(0, axis_count - axis)
        memory.store_masked(
            mask, entry + _RING_MEASUREMENT * axis_count, sample[layout.MEASUREMENT]
        )
        memory.store_masked(
            mask,
            entry + _RING_WEIGHT * axis_count,
            sample[layout.WEIGHT] * (-1.0 if is_rejected else 1.0),
        )
    head = max(head, row + 1 - ring.row_count)
    if settings[layout.WINDOW] > 0.0:
        head = max(head, row + 1 - int(settings[layout.WINDOW]))
    while head < row and is_past_span(time - _load_ring_time(ring, head), settings):
        head += 1
    header[layout.HEAD], header[layout.TAIL] = head, row + 1


@routine
def count_fallback_rows(header: VectorPointer, ring: ArrayView, settings: FloatPointer) -> int:
    """Return the number of the fallback's rows that are still in the window."""
    axis_count, row_count = int(settings[layout.AXES]), 0
    for row in range(int(header[layout.HEAD][0]), int(header[layout.FALLBACK_END][0])):
        weights, is_present = _get_ring_entry(ring, row, 0) + _RING_WEIGHT * axis_count, False
        for axis in range(axis_count):
            is_present |= weights[axis] < 0.0
        row_count += is_present
    return row_count


@routine
def _swap_rows(header: VectorPointer, ring: ArrayView, accepted_slot: int, axis_count: int) -> None:
    """Activate the rows of the candidate or fallback. The track's rows become the fallback's."""
    head, newest = int(header[layout.HEAD][0]), int(header[layout.TAIL][0]) - 1
    start, end = int(header[layout.CANDIDATE_START][0]), newest
    if accepted_slot == layout.FALLBACK:
        start, end = head, int(header[layout.FALLBACK_END][0])
    for row in range(head, newest):
        weights = _get_ring_entry(ring, row, 0) + _RING_WEIGHT * axis_count
        for axis in range(axis_count):
            weights[axis] = -weights[axis] if weights[axis] > 0.0 or start <= row < end else 0.0
    header[layout.FALLBACK_END] = float(newest)


@routine
def slide_window(
    state: ArrayView, ring: ArrayView, time: DoubleDouble, accepted_slot: int, model: Model
) -> None:
    """Advance the window by one sample. `accepted_slot` is the result of gating that sample."""
    settings, term_count = model
    is_rejected = accepted_slot == layout.NO_ESTIMATOR
    is_restart = not is_rejected and accepted_slot != layout.TRACK
    header, axis_count, degree = state[0], int(settings[layout.AXES]), term_count - 1
    previous_head = int(header[layout.HEAD][0])
    _append_row(state, ring, time, is_rejected, settings)
    tail, field_count = int(header[layout.TAIL][0]), normal_equations.get_moments_size(degree)
    if is_restart:
        _swap_rows(header, ring, accepted_slot, axis_count)
    head = int(header[layout.HEAD][0])
    needs_rebuild = is_restart or head >= header[layout.PIVOT][0]
    if needs_rebuild:
        header[layout.PIVOT], header.double_doubles[layout.TIME_ORIGIN] = tail, time
    workspace = memory.allocate_stack(2 * field_count)
    moments = workspace.double_doubles
    scratch = memory.allocate_stack(2 * (layout.FACTOR + term_count * (term_count + 1)))
    for axis in range(0, axis_count, LANES):
        sample = state[update.get_group_row(axis) + layout.SAMPLE]
        group = WindowGroup(ring, axis, axis_count, header, sample)
        if needs_rebuild:
            _choose_y_origin(group)
            _rebuild_moments(group, moments, degree)
        else:
            _add_running_moments(group, tail - 1, moments, degree)
    # Rebuilding the track for each of many equal times would take quadratic time. So while the
    # window only grows, a dry run checks the moments without overwriting the track.
    is_dry_run = header[layout.IS_ROTATED][0] > 0.0 and head == previous_head and not is_restart
    while True:
        is_accurate = True
        for axis in range(0, axis_count, LANES):
            group_row = update.get_group_row(axis)
            sample = state[group_row + layout.SAMPLE]
            estimator = scratch if is_dry_run else state[group_row + layout.TRACK]
            entry = _get_ring_entry(ring, head, axis) + _RING_MOMENTS * axis_count
            for part in range(2 * field_count):
                workspace[part] = memory.load_masked(
                    mask_lane_range(0, axis_count - axis), entry + part * axis_count
                )
            normal_equations.add_moments(
                moments, degree, moments, sample.double_doubles + layout.RUNNING_MOMENTS
            )
            estimator.double_doubles[layout.TIME] = header.double_doubles[layout.TIME_ORIGIN]
            if not (is_rejected or is_dry_run):
                newest = estimator.double_doubles[layout.NEWEST_MEAN].hi
                newest = where(sample[layout.WEIGHT] > 0.0, sample[layout.MEASUREMENT], newest)
                estimator.double_doubles[layout.NEWEST_MEAN] = dd.create(newest)
            is_accurate &= _solve_window(moments, sample, estimator, model)
        if not (is_accurate and is_dry_run):
            break
        is_dry_run = False
    header[layout.IS_ROTATED] = 0.0 if is_accurate else 1.0
    if not is_accurate:
        _add_rows_by_rotation(state, ring, tail - 1 if is_dry_run else head, model)


def restore_derived_fields(state: ArrayView, ring: ArrayView, options: ArrayView) -> int:
    """Recompute the fields that a saved tracker omits: scaled options and a window's moments."""
    header, settings = state[0], options.floats
    axis_count, degree = int(settings[layout.AXES]), int(settings[layout.TERMS]) - 1
    update.set_time_scale(header, header[layout.TIME_SCALE][0], Model(settings, degree + 1))
    workspace = memory.allocate_stack(2 * normal_equations.get_moments_size(degree)).double_doubles
    for axis in range(0, axis_count, LANES):
        sample = state[update.get_group_row(axis) + layout.SAMPLE]
        update.update_derived_scales(sample, settings)
        group = WindowGroup(ring, axis, axis_count, header, sample)
        _rebuild_moments(group, workspace, degree)
        for row in range(int(header[layout.PIVOT][0]), int(header[layout.TAIL][0])):
            _add_running_moments(group, row, workspace, degree)
    return 0
