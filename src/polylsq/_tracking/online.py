"""The state of an online tracker, and the kernel calls that update and evaluate it.

An axis is one column of y. A tick is the internal unit of time: the even step if there is one, and
otherwise a unit of x. `_kernels.tracking.layout` defines the state array and the ring buffer.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.errors import DataError
from polylsq._core.model_building import build_polynomial_model
from polylsq._core.rows import as_floats, to_kernel_array
from polylsq._core.sequences import (
    Length,
    SampleFormat,
    States,
    TrackerOptions,
    TrackerStatus,
    Window,
    build_tracking,
    split_double_double,
    to_decimal_fraction,
)
from polylsq._core.validation import parse_integer
from polylsq._core.x_axis import EPOCH_TICKS, simplify_fraction
from polylsq._kernels import tracking as kernels
from polylsq._kernels.regression.records import LANES
from polylsq._kernels.tracking import layout
from polylsq._regression.ordering import SortedRows
from polylsq._tracking import recursion
from polylsq._tracking.recursion import NO_ROWS, allocate_ring, allocate_states, get_output_arrays
lazy from polylsq._regression.fit_status import FitStatus
lazy from polylsq._regression.inference import Band, check_band, compute_t_quantiles

NO_KEY = ()  # the group key of ungrouped rows
_UNBOUNDED = 2**62  # a ring buffer capacity that is never exhausted


class StateEstimate(NamedTuple):
    """Arrays of shape (times, axes, derivatives). The last two fields have shape (axes,)."""

    value: Floats
    stderr: Floats
    bias: Floats | None
    cov: Floats  # empty unless requested
    dof: Floats
    noise: Floats  # the estimated standard deviation at weight 1
    measurement_count: Floats


class TrackerConfig:
    """A tracker's options, validated against its input format. Times are counted in ticks."""

    def __init__(self, options: TrackerOptions, sample_format: SampleFormat) -> None:
        self.options, self.sample_format = options, sample_format
        self.x_axis, self.noise, self.shape, self.even_step = sample_format
        tick = self.even_step or EPOCH_TICKS.get(self.x_axis.epoch or "", 1)
        self.tick = simplify_fraction(to_decimal_fraction(tick))
        self.axis_count = sample_format.axis_count
        self.tracking = build_tracking(options, self.noise, self.x_axis, self.to_ticks)
        self.degree = self.tracking.degree
        self.model = build_polynomial_model(
            self.degree, None, None, None, options.unit, self.x_axis
        )

    def get_option_values(self) -> dict[str, Any]:
        """Each option in a canonical form, in which "60s" equals "1min"."""
        rows, span = (self.tracking.window or Window())[:2]
        return self.tracking._asdict() | {"window": rows, "span": span, "unit": self.model.unit}

    def to_ticks(self, length: Length) -> Length:
        return length if self.tick == 1 else to_decimal_fraction(length) / self.tick

    def convert_times(self, points: Points) -> Array:
        """The times in ticks, as int64, float64 or double-double. No point may be missing."""
        values = to_kernel_array(points.values).reshape(-1)
        values = values if values.dtype.kind == "i" else as_floats(values)
        if (ratio := simplify_fraction(Fraction(points.tick) / self.tick)) == 1:
            return values
        is_integer = values.dtype.kind == "i" and isinstance(ratio, int)
        if is_integer and int(np.abs(values).max(initial=1)) * ratio < 2**63:
            return values * int(ratio)
        to_fraction = to_decimal_fraction if self.even_step else Fraction
        pairs = [split_double_double(to_fraction(value) * ratio) for value in values.tolist()]
        return np.array(pairs).reshape(-1, 2)

    def pack_settings(self, horizon: Length = 0) -> Floats:
        unit, horizon = self.to_ticks(self.model.unit), self.to_ticks(horizon)
        return recursion.pack_settings(self.tracking, self.noise, self.axis_count, unit, horizon)


class OnlineFilter:
    """A tracker's state. To update it, fill `sample` and call `step`."""

    step: Callable[[], int]

    def __init__(self, config: TrackerConfig) -> None:
        self.config, axis_count = config, config.axis_count
        self.state = recursion.allocate_state(config.tracking, axis_count)
        self.header = self.state[0, ::LANES]
        self.ring = allocate_ring(config.tracking, axis_count, 0)
        self.sample = np.zeros(2 + 2 * axis_count)  # the next three arrays are views of it
        self.time, self.measurements, self.weights = np.split(self.sample, [2, 2 + axis_count])
        self.settings = config.pack_settings()
        self.status: int | None = None  # of the last sample; the caller of `step` assigns it
        self._bound_predictions: dict[bool, tuple[Callable[[], int], StateEstimate]] = {}
        self._remaining_steps = 0
        self.step = self._bind_and_step

    @property
    def is_started(self) -> bool:
        return bool(self.header[layout.IS_STARTED])

    @property
    def clock(self) -> Floats:
        """The latest time in ticks, as a double-double."""
        return self.header[2 * layout.CLOCK :][:2].copy()

    @property
    def latest_time(self) -> Length | None:
        """The latest time in the units of its axis. None before the first sample."""
        if not self.is_started:
            return None
        high, low = self.clock.tolist()
        exact = simplify_fraction((Fraction(high) + Fraction(low)) * self.config.tick)
        is_exact_needed = self.config.x_axis.kind != "number" or (low and isinstance(exact, int))
        return exact if is_exact_needed else float(exact)

    def update_many(self, x: Array, y: Floats, w: Floats | None, horizon: Length) -> States:
        """Process the samples in the given order. A late sample gets a NaN state."""
        states = allocate_states(self.config.tracking, len(x), self.config.axis_count)
        self.reserve_ring(len(x))
        inputs = x, y, np.broadcast_to(1.0, len(x)) if w is None else w, NO_ROWS
        settings = self.config.pack_settings(horizon)
        self.status = self._bind_update(settings, *inputs, *get_output_arrays(states))()
        self.step = self._bind_and_step
        for output in (states.value, states.stderr, states.dof, states.bias):
            if output is not None:
                output[states.status == TrackerStatus.LATE] = np.nan
        return states

    def get_innovations(self) -> Floats:
        """For each axis, the last sample's innovation, its variance and its score."""
        if self.status in (None, TrackerStatus.MISSING, TrackerStatus.LATE):
            return np.full((self.config.axis_count, 3), np.nan)
        return self.get_axis_fields(layout.SAMPLE)[:, layout.INNOVATION :][:, :3]

    def estimate_current_state(self, with_cov: bool = False) -> StateEstimate:
        """The estimate at the latest time. The next call overwrites its arrays."""
        if with_cov not in self._bound_predictions:
            clock = self.header[None, 2 * layout.CLOCK :][:, :2]
            self._bound_predictions[with_cov] = self._bind_prediction(clock, with_cov)
        run_kernel, estimate = self._bound_predictions[with_cov]
        run_kernel()
        return estimate

    def predict_band(
        self, at: Points, derivative: int, band: str, level: float, weight: Floats | None
    ) -> Band:
        """Bands of shape (axes, *at.shape). `weight` is that of a predicted measurement."""
        config, degree, noise = self.config, self.config.degree, self.config.noise
        derivative = parse_integer(
            derivative, f"derivative of a degree {degree} tracker", 0, degree
        )
        check_band(band, level, derivative, ("confidence", "prediction"))
        points = to_kernel_array(at.values).reshape(-1)
        if np.isinf(as_floats(points)).any():
            raise DataError("at contains an infinite time; give finite times")
        is_present = ~np.isnan(as_floats(points))
        times = config.convert_times(at._replace(values=points[is_present]))
        if config.tracking.process_noise and (_subtract_times(times, self.clock[None]) < 0).any():
            raise ValueError(
                "at precedes the latest sample, and process_noise keeps no past states; "
                "predict at its newest time or later"
            )

        def pad_missing(values: Array, fill: float = np.nan) -> Array:
            expanded = np.full((config.axis_count, len(points)), fill, values.dtype)
            expanded[:, is_present] = values.T
            return expanded.reshape(config.axis_count, *at.values.shape)

        run_kernel, estimate = self._bind_prediction(times, False)
        run_kernel()
        value, stderr = estimate.value[..., derivative], estimate.stderr[..., derivative]
        if weight is not None:
            sigma = (noise.sigma or 1) if noise.is_known else estimate.noise
            with np.errstate(divide="ignore"):  # hypot(NaN, inf) is inf, so NaN is added back
                stderr = np.hypot(stderr, sigma / np.sqrt(weight)) + 0 * stderr
        dof = np.full_like(estimate.dof, np.inf) if noise.is_known else estimate.dof
        half_width = stderr * compute_t_quantiles(dof, level)
        first, last = self._get_time_range()
        is_outside = (_subtract_times(times, first) < 0) | (_subtract_times(times, last) > 0)
        extrapolated = pad_missing(is_outside & ~np.isnan(value), False)
        status = np.where(np.isnan(value).any(0), FitStatus.TOO_FEW_POINTS, FitStatus.OK)
        status = status.reshape(-1, *[1] * at.values.ndim)
        bias = None if estimate.bias is None else pad_missing(estimate.bias[..., derivative])
        low, high = pad_missing(value - half_width), pad_missing(value + half_width)
        return Band(pad_missing(value), pad_missing(stderr), low, high, extrapolated, status, bias)

    def _get_time_range(self) -> tuple[Floats, Floats]:
        """For each axis, the double-double times of the first and last measurements in use."""
        if not len(rows := self.copy_ring_rows()):
            ends = self.get_axis_fields(layout.TRACK)[:, 2 * layout.EARLIEST :]
            return ends[:, :2], ends[:, 2:4]
        axis_count = self.config.axis_count
        is_used = rows[:, layout.RING_FIELDS + axis_count :][:, :axis_count] > 0
        return rows[is_used.argmax(0), :2], rows[::-1][is_used[::-1].argmax(0), :2]

    def _bind_prediction(
        self, at: Array, with_cov: bool
    ) -> tuple[Callable[[], int], StateEstimate]:
        """A bound kernel call, and the arrays that it fills."""
        shape = (len(at), self.config.axis_count, self.config.degree + 1)
        value, stderr, bias = np.empty((3, *shape))
        dof, summary = np.empty(shape[:2]), np.empty((shape[1], layout.STATISTICS_WIDTH))
        cov = np.empty((*shape, shape[-1])) if with_cov else NO_ROWS
        arrays = self.state, self.settings, at, value, stderr, dof, bias, cov, summary
        max_bias = None if self.config.tracking.bound is None else bias
        estimate = StateEstimate(value, stderr, max_bias, cov, dof, *summary.T)
        return functools.partial(kernels.predict_states, *arrays), estimate

    def get_axis_fields(self, row: int) -> Floats:
        """A copy of one state `row`, such as `layout.SAMPLE`, with shape (axes, fields)."""
        vectors = self.state[1 + row :: layout.GROUP_ROWS]
        lanes = vectors.reshape(len(vectors), -1, LANES).swapaxes(1, 2)
        return np.asarray(np.concatenate(lanes)[: self.config.axis_count])

    def set_axis_fields(self, row: int, fields: Floats) -> None:
        """The inverse of `get_axis_fields`. Padding lanes get the last axis's time, or zeros."""
        vectors = self.state[1 + row :: layout.GROUP_ROWS]
        lanes = np.zeros((len(vectors) * LANES, fields.shape[1]))
        if row != layout.SAMPLE:
            lanes[:, 2 * layout.TIME :][:, :2] = fields[-1, 2 * layout.TIME :][:2]
        lanes[: len(fields)] = fields
        vectors[:] = lanes.reshape(len(vectors), LANES, -1).swapaxes(1, 2).reshape(vectors.shape)

    def copy_ring_rows(self) -> Floats:
        """A copy of the window's rows, oldest first."""
        return np.take(self.ring, self._get_ring_indices() % max(len(self.ring), 1), axis=0)

    def reserve_ring(self, row_count: int) -> int:
        """Grow the ring buffer for `row_count` more rows, and return its free capacity."""
        if not self.config.tracking.window:
            return _UNBOUNDED
        stored_count = int(self.header[layout.TAIL] - self.header[layout.HEAD])
        max_rows = int(self.settings[layout.WINDOW]) or _UNBOUNDED
        if len(self.ring) < min(stored_count + row_count, max_rows):
            size = min(max(stored_count + row_count, 2 * len(self.ring)), max_rows)
            ring = allocate_ring(self.config.tracking, self.config.axis_count, size)
            ring[self._get_ring_indices() % size] = self.copy_ring_rows()
            self.ring = ring
        return _UNBOUNDED if len(self.ring) >= max_rows else len(self.ring) - stored_count

    def _get_ring_indices(self) -> Array:
        return np.arange(int(self.header[layout.HEAD]), int(self.header[layout.TAIL]))

    def _bind_update(self, settings: Floats, *arrays: Array) -> Callable[[], int]:
        tracking = self.config.tracking
        thresholds = recursion.compute_gate_thresholds(tracking.gate, self.config.axis_count)
        kernel = recursion.select_tracking_kernel(tracking, self.config.axis_count)
        return functools.partial(kernel, self.state, self.ring, settings, thresholds, *arrays)

    def _bind_and_step(self) -> int:
        """Bind the kernel, which later steps call directly until the ring buffer could overflow."""
        self._remaining_steps = capacity = self.reserve_ring(64)
        sample = self.time[None], self.measurements[None], self.weights[None]
        self._advance = self._bind_update(self.settings, *sample, *[NO_ROWS] * 6)
        self.step = self._advance if capacity == _UNBOUNDED else self._count_and_step
        return self.step()

    def _count_and_step(self) -> int:
        if not self._remaining_steps:
            return self._bind_and_step()
        self._remaining_steps -= 1
        return self._advance()


class FilterGroup:
    """One `OnlineFilter` per group key, created when the first row of its group arrives."""

    def __init__(
        self, config: TrackerConfig, horizon: Length, resumed: OnlineFilter | None
    ) -> None:
        """`resumed` is continued by the rows that have no key."""
        self.config, self.horizon = config, horizon
        self.filters = defaultdict[tuple[Any, ...], OnlineFilter](lambda: OnlineFilter(config))
        # With an even step, a row's time is its index within its group.
        self.row_counts = defaultdict[tuple[Any, ...], int](int)
        if resumed:
            self.filters[NO_KEY], self.row_counts[NO_KEY] = resumed, int(resumed.clock[0]) + 1

    def update_many(self, rows: SortedRows) -> States:
        config, (x, y, w, bounds, noise) = self.config, rows.runs[:5]
        states = allocate_states(config.tracking, len(x), config.axis_count)
        if w is not None and noise.is_known and config.noise.sigma:
            w = w * config.noise.sigma**2
        keys = [NO_KEY] if rows.batch.keys is None else rows.batch.keys.rows()
        for key, start, end in zip(keys, bounds, bounds[1:], strict=False):
            if start == end:
                continue
            if config.even_step:
                times = x[start:end] + self.row_counts[key]
                self.row_counts[key] += end - start
            else:
                times = config.convert_times(Points(x[start:end], rows.x.tick))
            weights = None if w is None else w[start:end]
            group_states = self.filters[key].update_many(times, y[start:end], weights, self.horizon)
            for output, part in zip(states[:5], group_states[:5], strict=True):
                if output is not None:
                    output[start:end] = part
        return states


def _subtract_times(times: Array, references: Floats) -> Floats:
    """The matrix of `times[i] - references[j]`. The references are double-doubles."""
    if times.ndim == 2:
        high, low = times.T
    elif times.dtype.kind == "i":
        high, low = (times & -2048).astype(float), times & 2047  # both are exact in float64
    else:
        high, low = times, np.zeros(len(times))
    return np.asarray((high[:, None] - references[:, 0]) + (low[:, None] - references[:, 1]))
