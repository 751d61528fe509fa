"""The state of an online tracker as named arrays, independent of the kernels' layout.

A last axis of length 2 holds a double-double. Times are in ticks. The kernels check no bounds, so a
snapshot from a file must pass `validate_snapshot` before it is restored.

An axis is one column of y, and `online` defines ticks. The track is the estimator whose results are
reported, the gate is its outlier test, and fading is exponential forgetting.
"""

import math
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.sequences import STATUS_NAMES
from polylsq._kernels import tracking as kernels
from polylsq._kernels.regression.records import LANES
from polylsq._kernels.tracking import layout
from polylsq._regression.validation import require_all, require_array, require_field
from polylsq._tracking.online import OnlineFilter, TrackerConfig

type Estimator = tuple[Factorization, ...]  # before and after the samples at the newest time


class Factorization(NamedTuple):
    """A least-squares problem for each axis, in powers of the scaled time since `time`."""

    time: Floats
    newest_weight: Floats  # the total weight and weighted mean of the measurements at `time`
    newest_mean: Floats
    first_time: Floats  # the times of the first and last measurements
    last_time: Floats
    ssr: Floats
    residual_dof: Floats  # the divisor of `ssr` in the noise variance
    inverse_dof: Floats  # under fading, 1 over the degrees of freedom
    measurement_count: Floats
    age: Floats  # of the last measurement, in time constants of the fading
    factor: Floats  # the upper triangle of [D and U | U·x], by rows, for a normal matrix U'DU
    covariance_factors: Floats  # under fading, the upper triangles of two covariance factors


class Candidate(NamedTuple):
    """The estimator of consecutive outliers, which replaces the track once it is confirmed."""

    estimator: Estimator
    confirmation_count: int  # the count of samples that it has predicted within the gate
    first_row: int  # the index of its first row in the `WindowBuffer`


class Fallback(NamedTuple):
    """The track that the last restart replaced."""

    estimator: Estimator
    ttl: int  # measurements until it expires
    end_row: int  # the index after its last row in the `WindowBuffer`


class WindowBuffer(NamedTuple):
    """The rows of a window, oldest first, with the pivot and origins of its moments."""

    times: Floats
    measurements: Floats
    weights: Floats  # 0 if missing, and negative if rejected or the fallback's
    pivot: int  # the first row in the running moments; earlier rows store their own moments
    time_origin: Floats
    y_origin: Floats


class Snapshot(NamedTuple):
    clock: Floats  # the time of the newest sample
    time_scale: float | None  # the scales are powers of two; None or 0 until data determine them
    measurement_scale: Floats
    weight_scale: Floats
    status: str  # of the last sample
    innovation: Floats  # per axis: the last sample's innovation, its variance and its score
    estimator: Estimator  # of the track
    candidate: Candidate | None
    window: WindowBuffer | None
    rejection_bits: int  # a bit mask of the gate's recent rejections
    fallback: Fallback | None


def _compute_field_indices(config: TrackerConfig) -> list[Array]:
    """The indices of each `Factorization` field in a row of the state, shaped as for one axis."""
    terms, pair = config.tracking.degree + 1, np.arange(2)
    newest = layout.TIME, layout.NEWEST_WEIGHT, layout.NEWEST_MEAN
    double_doubles = [2 * index + pair for index in (*newest, layout.EARLIEST, layout.LATEST)]
    scalars = layout.SSR, layout.RESIDUAL_DOF, layout.INVERSE_DOF, layout.COUNT, layout.AGE
    rows, columns = np.triu_indices(terms, m=terms + 1)
    factor = 2 * (layout.FACTOR + rows * (terms + 1) + columns)[:, None] + pair
    rows, columns = np.triu_indices(0 if config.tracking.half_life is None else terms)
    offsets = 2 * (layout.FACTOR + terms * (terms + 1)) + terms * terms * pair[:, None]
    return [*double_doubles, *map(np.array, scalars), factor, offsets + rows * terms + columns]


def take_snapshot(source: OnlineFilter) -> Snapshot:
    """Copy the state of `source`, which must have processed a measurement."""
    header, sample = source.header, source.get_axis_fields(layout.SAMPLE)
    indices, head = _compute_field_indices(source.config), int(header[layout.HEAD])

    def read_estimator(slot: int) -> Estimator:
        rows = source.get_axis_fields(slot - 1), source.get_axis_fields(slot)
        return tuple(Factorization._make(row[:, index] for index in indices) for row in rows)

    candidate = fallback = window = None
    if ttl := int(header[layout.FALLBACK_TTL]):
        end_row = max(int(header[layout.FALLBACK_END]) - head, 0)
        fallback = Fallback(read_estimator(layout.FALLBACK), ttl, end_row)
    if header[layout.HAS_CANDIDATE]:
        first_row = max(int(header[layout.CANDIDATE_START]) - head, 0)
        confirmation_count = int(header[layout.CONFIRMATION_COUNT])
        candidate = Candidate(read_estimator(layout.CANDIDATE), confirmation_count, first_row)
    if source.config.tracking.window:
        splits = layout.RING_FIELDS + source.config.axis_count * np.arange(3)
        times, values, weights, _ = np.hsplit(source.copy_ring_rows(), splits)
        origins = header[2 * layout.TIME_ORIGIN :][:2].copy(), sample[:, layout.Y_ORIGIN]
        window = WindowBuffer(times, values, weights, int(header[layout.PIVOT]) - head, *origins)
    return Snapshot(
        source.clock,
        float(header[layout.TIME_SCALE]) if header[layout.IS_SCALED] else None,
        sample[:, layout.MEASUREMENT_SCALE],
        sample[:, layout.WEIGHT_SCALE],
        STATUS_NAMES[source.status or 0],
        source.get_innovations(),
        read_estimator(layout.TRACK),
        candidate,
        window,
        int(header[layout.REJECTIONS]),
        fallback,
    )


def restore_filter(config: TrackerConfig, snapshot: Snapshot) -> OnlineFilter:
    """A filter whose later results are bit-identical to those of the original."""
    restored, indices = OnlineFilter(config), _compute_field_indices(config)
    header, sample = np.zeros_like(restored.header), restored.get_axis_fields(layout.SAMPLE)

    def write_estimator(slot: int, estimator: Estimator) -> None:
        for row, factorization in enumerate(estimator, slot - 1):
            fields = np.zeros_like(sample)
            for index, values in zip(indices, factorization, strict=True):
                fields[:, index] = values
            restored.set_axis_fields(row, fields)

    restored.status = STATUS_NAMES.index(snapshot.status)
    header[2 * layout.CLOCK :][:2], header[layout.IS_STARTED] = snapshot.clock, 1
    header[layout.IS_SCALED] = snapshot.time_scale is not None
    header[layout.TIME_SCALE] = snapshot.time_scale or 1
    header[layout.REJECTIONS] = snapshot.rejection_bits
    sample[:, layout.MEASUREMENT_SCALE] = snapshot.measurement_scale
    sample[:, layout.WEIGHT_SCALE] = snapshot.weight_scale
    sample[:, layout.INNOVATION :][:, :3] = snapshot.innovation
    write_estimator(layout.TRACK, snapshot.estimator)
    if candidate := snapshot.candidate:
        write_estimator(layout.CANDIDATE, candidate.estimator)
        header[layout.HAS_CANDIDATE], header[layout.CANDIDATE_START] = 1, candidate.first_row
        header[layout.CONFIRMATION_COUNT] = candidate.confirmation_count
    if fallback := snapshot.fallback:
        write_estimator(layout.FALLBACK, fallback.estimator)
        header[layout.FALLBACK_TTL], header[layout.FALLBACK_END] = fallback.ttl, fallback.end_row
    if window := snapshot.window:
        rows = np.hstack([window.times, window.measurements, window.weights])
        restored.reserve_ring(len(rows))
        restored.ring[: len(rows), : rows.shape[1]] = rows
        header[layout.PIVOT], header[layout.TAIL] = window.pivot, len(rows)
        header[2 * layout.TIME_ORIGIN :][:2] = window.time_origin
        sample[:, layout.Y_ORIGIN] = window.y_origin
    restored.set_axis_fields(layout.SAMPLE, sample)
    restored.state[0] = np.repeat(header, LANES)
    kernels.restore_derived_fields(restored.state, restored.ring, restored.settings)
    return restored


def validate_snapshot(snapshot: Snapshot, config: TrackerConfig) -> None:
    """Raise ValueError for an invalid field, with the name that the field has in the file."""
    _require_finite_array(snapshot.clock, "time", (2,))
    config.x_axis.format_position(snapshot.clock.sum() * config.tick)  # raises if out of range
    require_array(snapshot.innovation, "innovation", (config.axis_count, 3))
    require_field(snapshot.status in STATUS_NAMES, "status", snapshot.status)
    bits = snapshot.rejection_bits
    require_field(0 <= bits < 2**layout.HISTORY_BITS, "rejection_bits", bits)
    time_scale = snapshot.time_scale
    require_field(time_scale is None or math.frexp(time_scale)[0] == 0.5, "time_scale", time_scale)
    scales = {"value_scale": snapshot.measurement_scale, "weight_scale": snapshot.weight_scale}
    for name, scale in scales.items():
        _require_finite_array(scale, name, (config.axis_count,))
        require_field(np.isin(np.frexp(scale)[0], (0, 0.5)).all(), name, scale)
    _validate_estimator(snapshot.estimator, config)

    window, gate = snapshot.window, config.tracking.gate
    require_all((window is None) == (config.tracking.window is None), "window for these options")
    if window and config.tracking.window:
        _validate_window(window, config.axis_count, config.tracking.window.rows)
    row_indices = range(len(window.times) if window else 1)
    require_field(gate or not (snapshot.candidate or snapshot.fallback), "gate", gate)
    if snapshot.candidate:
        estimator, confirmation_count, first_row = snapshot.candidate
        require_field(0 <= confirmation_count < 2**31, "confirmed_count", confirmation_count)
        require_field(first_row in row_indices, "first_row", first_row)
        _validate_estimator(estimator, config)
    if snapshot.fallback:
        estimator, ttl, end_row = snapshot.fallback
        require_field(0 < ttl <= layout.FALLBACK_LIFETIME, "ttl", ttl)
        require_field(end_row in row_indices, "end_row", end_row)
        _validate_estimator(estimator, config)


def _require_finite_array(array: Floats, name: str, shape: tuple[int, ...]) -> None:
    require_array(array, name, shape)
    require_field(np.isfinite(array).all(), name, array)


def _validate_estimator(estimator: Estimator, config: TrackerConfig) -> None:
    require_field(len(estimator) == 2, "factorizations.length", len(estimator))
    for state in estimator:
        for array, indices in zip(state, _compute_field_indices(config), strict=True):
            require_array(array, "factorizations", (config.axis_count, *indices.shape))
        # Sums can overflow in a valid file, so only the times and counts have to be finite.
        times, count = [state.time, state.first_time, state.last_time], state.measurement_count
        require_all(np.isfinite(times), "times in factorizations")
        require_field((state.time == state.time[0]).all(), "time", state.time)
        require_field(((count >= 0) & (count <= 2**53)).all(), "count", count)
        require_field(not (state.ssr < 0).any(), "ssr", state.ssr)
        require_field(not (state.age < 0).any(), "age", state.age)


def _validate_window(window: WindowBuffer, axis_count: int, max_row_count: int | None) -> None:
    times, row_count = window.times, len(window.times)
    _require_finite_array(times, "window.times", (row_count, 2))
    _require_finite_array(window.time_origin, "window.origin", (2,))
    require_array(window.y_origin, "window.level", (axis_count,))
    require_array(window.measurements, "window.values", (row_count, axis_count))
    require_array(window.weights, "window.weights", (row_count, axis_count))
    require_field(0 < window.pivot <= row_count, "window.pivot", window.pivot)
    require_field(row_count <= (max_row_count or row_count), "window.times.shape", times.shape)
    require_all(times[1:, 0] >= times[:-1, 0], "order of window.times")
