"""Recursive least squares over whole arrays, and the arguments of its kernels.

A run is one group's rows, sorted by x, and an axis is one column of y.
`_kernels.tracking.layout` defines the state array.

Threads take whole runs. One long run with a half-life is split into segments: after a warm-up of a
few hundred half-lives, a tracker's state is bit-identical to that of one that processed every row.
That is verified at each boundary, and a segment that fails is recomputed serially.

Any other long run is split in two. The second thread repeats the recursion of the first part
without writing its states, which is faster, and so reaches its own part before the first finishes.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
lazy from scipy import special

from polylsq._core.dataset import Array, Floats
from polylsq._core.options import NoiseSpec
from polylsq._core.sequences import Length, Runs, States, Tracking, Window, split_double_double
from polylsq._core.threads import (
    get_default_thread_count,
    map_tasks,
    raise_if_cancelled,
    split_segments,
)
from polylsq._kernels import tracking as kernels
from polylsq._kernels.jit.loader import Kernel
from polylsq._kernels.regression.records import LANES
from polylsq._kernels.tracking import layout
from polylsq._regression.ordering import WindowBounds

NO_ROWS = np.empty((0, 2))  # the placeholder for an unused kernel argument
_WORK_PER_CALL = 2**20  # rows times axis groups times squared matrix size
_UNROLLED_KERNELS = {1: kernels.track_linear, 2: kernels.track_quadratic}
_ROWS_PER_TASK = 50_000
_WARM_UP_HALF_LIVES = 250  # decays the initial state below 106 bits, with a margin
_FIRST_PART_FRACTION = 0.7  # balances the threads if output takes about 40% of the time per row
_SCALING_ROWS = slice(0, 64)  # these determine a tracker's scale factors

Advance = Callable[[Floats, slice, bool], None]  # state, rows, writes_output
Segment = tuple[slice, slice]  # the warm-up rows, and the output rows


def track_runs(runs: Runs, tracking: Tracking, threads: int | None, horizon: Length) -> States:
    """The state `horizon` steps of x after each row. The columns of y are the axes."""
    row_count, axis_count = runs.y.shape
    w = np.broadcast_to(1.0, row_count) if runs.w is None else runs.w
    settings = pack_settings(tracking, runs.noise, axis_count, runs.unit, horizon)
    thresholds = compute_gate_thresholds(tracking.gate, axis_count)
    kernel, ring_rows = select_tracking_kernel(tracking, axis_count), 0
    if tracking.window:
        _, ring_rows = WindowBounds(runs, tracking.window).find(slice(0, row_count))
    results = get_output_arrays(states := allocate_states(tracking, row_count, axis_count))

    # Python handles Ctrl-C only between kernel calls.
    call_rows = max(_WORK_PER_CALL // (-(-axis_count // LANES) * (tracking.degree + 2) ** 2), 1)

    def track_task(run_range: slice) -> None:
        bounds = runs.bounds[run_range.start : run_range.stop + 1].copy()
        state, ring = (
            allocate_state(tracking, axis_count),
            allocate_ring(tracking, axis_count, ring_rows),
        )
        end, bounds[-1] = bounds[-1], min(bounds[-1], bounds[-2] + call_rows)
        kernel(state, ring, settings, thresholds, runs.x, runs.y, w, bounds, *results)
        advance_state(state, slice(bounds[-1], end), True, ring)

    def advance_state(
        state: Floats, rows: slice, writes_output: bool, ring: Floats = NO_ROWS
    ) -> None:
        for start in range(rows.start, rows.stop, call_rows):
            raise_if_cancelled()
            part = slice(start, min(start + call_rows, rows.stop))
            inputs = runs.x[part], runs.y[part], w[part], NO_ROWS
            outputs = (array[part] if writes_output else NO_ROWS for array in results)
            kernel(state, ring, settings, thresholds, *inputs, *outputs)

    def track_part(rows: slice) -> None:
        state = allocate_state(tracking, axis_count)
        advance_state(state, slice(0, rows.start), False)
        advance_state(state, rows, True)

    segments, task_count = [], 1
    if len(runs.bounds) == 2 and not tracking.window and row_count >= 2 * _ROWS_PER_TASK:
        task_count = min(threads or get_default_thread_count(), row_count // _ROWS_PER_TASK)
    if tracking.half_life and task_count > 1:
        segments = _split_into_segments(runs.x, float(tracking.half_life), task_count)
    if segments:
        track_segments(
            segments, lambda: allocate_state(tracking, axis_count), advance_state, axis_count
        )
    elif task_count > 1:
        split = int(row_count * _FIRST_PART_FRACTION)
        map_tasks(track_part, [slice(0, split), slice(split, row_count)], 2)
    elif row_count:
        map_tasks(track_task, split_segments(runs.bounds, _ROWS_PER_TASK), threads)
    return states


def allocate_states(tracking: Tracking, row_count: int, axis_count: int) -> States:
    shape = (row_count, axis_count, tracking.degree + 1)
    bias = None if tracking.bound is None else np.empty(shape)
    dof, status = np.empty(shape[:2]), np.empty(row_count, np.int8)
    return States(np.empty(shape), np.empty(shape), dof, status, bias)


def get_output_arrays(states: States) -> tuple[Array, ...]:
    """The arrays of `states`, in the order of the kernels' output arguments."""
    bias = NO_ROWS if states.bias is None else states.bias
    return states.value, states.stderr, states.dof, bias, states.status


def select_tracking_kernel(tracking: Tracking, axis_count: int) -> Kernel:
    if tracking.window:
        return kernels.track_window
    if axis_count > 1:
        return kernels.track_axes
    return _UNROLLED_KERNELS.get(tracking.degree, kernels.track_any_degree)


def allocate_state(tracking: Tracking, axis_count: int) -> Floats:
    """A zeroed state, aligned so that no SIMD vector straddles two cache lines."""
    axis_groups = -(-axis_count // LANES)
    shape = 1 + axis_groups * layout.GROUP_ROWS, LANES * layout.get_row_vectors(tracking.degree + 1)
    buffer = np.zeros(math.prod(shape) + LANES)
    return buffer[-buffer.ctypes.data // 8 % LANES :][: math.prod(shape)].reshape(shape)


def allocate_ring(tracking: Tracking, axis_count: int, row_count: int) -> Floats:
    return np.zeros((row_count, layout.get_ring_width(tracking.degree + 1, axis_count)))


def pack_settings(
    tracking: Tracking, noise: NoiseSpec, axis_count: int, unit: Length, horizon: Length
) -> Floats:
    term_count, sigma = tracking.degree + 1, (noise.sigma or 1) if noise.is_known else 0
    packed = np.zeros(layout.SHRINKAGE + term_count)
    packed[[layout.TERMS, layout.AXES, layout.SIGMA]] = term_count, axis_count, sigma
    if tracking.half_life is not None:
        packed[layout.FADING] = math.log(2) / tracking.half_life
    if tracking.process_noise:
        packed[layout.PROCESS_NOISE] = tracking.process_noise / sigma / sigma
    packed[layout.BOUND] = -1 if tracking.bound is None else tracking.bound
    packed[layout.IS_FRACTIONAL] = tracking.bound is not None or tracking.fractions is not None
    packed[layout.IS_MINIMAX] = tracking.bound is not None and tracking.fractions is None
    packed[layout.IS_GATED] = tracking.gate is not None
    rows, span = (tracking.window or Window())[:2]
    packed[layout.WINDOW] = min(rows or 0, 2**53)
    for index, length in {
        layout.UNIT: unit,
        layout.HORIZON: horizon,
        layout.SPAN: span or 0,
    }.items():
        packed[index : index + 2] = split_double_double(length)
    packed[layout.SHRINKAGE :] = tracking.fractions or 1
    return packed


@functools.lru_cache(8)
def compute_gate_thresholds(gate: float | None, axis_count: int) -> Floats:
    """Score thresholds by axis count and 1/dof: the chi-square quantile, then F quantiles."""
    if gate is None:
        return NO_ROWS
    axis_counts = np.arange(1, axis_count + 1)[:, None]
    dof = layout.MIN_GATE_DOF * layout.GATE_STEPS / np.arange(1, layout.GATE_STEPS + 2)
    return np.hstack(
        [special.chdtri(axis_counts, 1 - gate), axis_counts * special.fdtri(axis_counts, dof, gate)]
    )


def _split_into_segments(x: Array, half_life: float, segment_count: int) -> list[Segment]:
    """One segment per thread, or none if the warm-ups would cost too much."""
    segments = [(slice(0, 0), slice(0, len(x) // segment_count))]
    splits = [len(x) * k // segment_count for k in range(1, segment_count + 1)]
    for start, end in itertools.pairwise(splits):
        if (earliest := float(x[start]) - _WARM_UP_HALF_LIVES * half_life) <= x[_SCALING_ROWS.stop]:
            return []
        first = int(np.searchsorted(x[:start], x.dtype.type(earliest)))
        if 2 * (start - first) > end - start:
            return []
        segments.append((slice(first, start), slice(start, end)))
    return segments


def track_segments(
    segments: list[Segment],
    create_state: Callable[[], Floats],
    advance_state: Advance,
    axis_count: int,
) -> None:
    """Track the segments in parallel, and redo any whose warm-up gave a different state."""

    def track_segment(segment: Segment) -> tuple[bytes | None, Floats]:
        (warm_up, rows), state = segment, create_state()
        if rows.start:
            advance_state(state, _SCALING_ROWS, False)
            advance_state(state, warm_up, False)
        initial_signature = _compute_signature(state, axis_count)
        advance_state(state, rows, True)
        return initial_signature, state

    (_, state), *others = map_tasks(track_segment, segments, len(segments))
    for (_, rows), (initial_signature, final_state) in zip(segments[1:], others, strict=True):
        if initial_signature and initial_signature == _compute_signature(state, axis_count):
            state = final_state
        else:
            advance_state(state, rows, True)


def _compute_signature(state: Floats, axis_count: int) -> bytes | None:
    """The bytes of `state` that determine later results; None while a gate restart is pending."""
    fields = state.reshape(len(state), -1, LANES)
    if fields[0, layout.HAS_CANDIDATE, 0] or fields[0, layout.FALLBACK_TTL, 0]:
        return None
    axis_groups = fields[1:].reshape(-1, layout.GROUP_ROWS, *fields.shape[1:])
    by_axis = np.concatenate(np.moveaxis(axis_groups, 3, 1))[:axis_count]  # without padding lanes
    scales = by_axis[:, layout.SAMPLE, layout.MEASUREMENT_SCALE : layout.KNOWN_NOISE]
    counters = layout.COUNT, 2 * layout.EARLIEST, 2 * layout.EARLIEST + 1
    estimators = np.delete(by_axis[:, layout.TRACK - 1 : layout.TRACK + 1], counters, axis=2)
    header = fields[0, [*range(layout.HAS_CANDIDATE), layout.REJECTIONS]]
    return b"".join(part.tobytes() for part in (header, scales, estimators))
