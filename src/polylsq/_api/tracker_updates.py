"""Updating a `Tracker`: with one sample, with a batch of rows, or from a stream of lines.

A tick is the filter's unit of time (see `TrackerConfig`). A run is the sorted rows of one group.
"""

import datetime as dt
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from math import isfinite, isinf
from typing import Any

import numpy as np
lazy import polars as pl

from polylsq._core import sequences
from polylsq._core.dataset import CONVENTION_OPTIONS, Block, Dataset, Floats
from polylsq._core.errors import DataError
from polylsq._core.options import (
    EQUAL_NOISE,
    WEIGHT_RULES,
    DataOptions,
    NoiseSpec,
    inherit_options,
    parse_thread_count,
)
from polylsq._core.rows import as_floats, check_exact_integers, concatenate_blocks, to_kernel_array
from polylsq._core.sequences import Length, SampleFormat, States, TrackerOptions, TrackerStatus
from polylsq._core.validation import as_list, is_real, unwrap_scalar
from polylsq._core.validity import check_weights, compute_weights
from polylsq._core.x_axis import DAY, NUMERIC_AXIS, SECOND, UNIX_EPOCH, XAxis, is_nat
from polylsq._input.columns import as_numbers
from polylsq._regression.ordering import SortedRows
from polylsq._tracking.online import NO_KEY, FilterGroup, OnlineFilter, TrackerConfig
lazy from polylsq._api.track import Track, sort_tracker_rows
lazy from polylsq._input.files import ReadOptions, Table
lazy from polylsq._input.files.live import LiveTable
lazy from polylsq._input.loading import LoadedRows, load_rows, parse_step
lazy from polylsq._input.tracker_input import (
    SavedOptions,
    decode_input_options,
    encode_input_options,
)
lazy from polylsq._output.report.sequence import describe_tracking, list_input_warnings
lazy from polylsq._output.sequence import SequenceResult
lazy from polylsq._output.tables import join_columns

_UNREADABLE = "unreadable"


class SampleUpdater:
    """Validates single samples, and passes them to a tracker's filter.

    The filter is a placeholder until a measurement determines the sample format. Common types have
    fast paths, because the general checks take ten times as long as an update.
    """

    def __init__(self, options: TrackerOptions, sigma: Any, epoch: str | None) -> None:
        self.sigma, self.epoch = sequences.parse_tracker_sigma(sigma), epoch
        self.input_options: SavedOptions = ()
        self.set_options(options)

    def set_options(self, options: TrackerOptions) -> None:
        """Replace the filter by a placeholder with these options."""
        sample_format = sequences.infer_sample_format(options, self.sigma, self.epoch)
        config = TrackerConfig(options, sample_format)
        config.options = options._replace(fractions=config.tracking.fractions)  # an immutable copy
        self.attach(OnlineFilter(config))

    def attach_with_format(self, filter_: OnlineFilter) -> None:
        """Attach a filter whose format was determined by a batch of rows."""
        x_axis, noise, shape, _ = filter_.config.sample_format
        sigma_shape = (len(self.sigma),) if isinstance(self.sigma, tuple) else None
        if noise.kind != "sigmas" or sigma_shape != shape:
            self.sigma = noise.sigma
        self.epoch = x_axis.epoch
        self.attach(filter_)

    def attach(self, filter_: OnlineFilter) -> None:
        """Make `filter_` the current filter, and cache what the fast paths need."""
        x_axis, noise, shape, step = filter_.config.sample_format
        # The buffer holds the time as a double-double, then the measurements, then their weights.
        self.filter, self._buffer = filter_, filter_.sample.data.cast("B").cast("d")
        self._is_started, self._shape = filter_.is_started, shape
        self._axis_count = filter_.config.axis_count
        # A number whose magnitude is below `_max_numeric_time` is a valid time in ticks as it is.
        accepts_numbers = not step and (x_axis.kind == "number" or x_axis.epoch)
        self._max_numeric_time = (
            float(x_axis.position_limit / filter_.config.tick) if accepts_numbers else 0.0
        )
        is_date = x_axis.kind == "date" and not (x_axis.calendar or x_axis.epoch)
        self._unix_epoch = is_date and UNIX_EPOCH.replace(tzinfo=dt.UTC if x_axis.zone else None)
        self._reference_sigma = (noise.sigma or 1.0) if noise.is_known else None
        self._accepts_weights = noise.kind == "weights"
        self._default_weights: Floats | None = None
        if not noise.is_weighted or isinstance(self.sigma, tuple):
            self._default_weights = self.compute_sample_weights(None, None, None)
        self._buffer_has_default_weights = False

    def update(self, t: Any, z: Any, sigma: Any, weights: Any) -> int:
        """Process a sample and return its status. An invalid sample leaves the state unchanged."""
        if not self._is_started:
            return self._update_first(t, z, sigma, weights)
        filter_, buffer = self.filter, self._buffer
        if isinstance(t, float) and abs(t) < self._max_numeric_time:
            buffer[0], buffer[1] = t, 0.0
        elif (time := self._to_ticks(t)) is None:
            filter_.status = TrackerStatus.MISSING
            return filter_.status
        else:
            buffer[0], buffer[1] = sequences.split_double_double(time)
        if isinstance(z, float) and not self._shape and not isinf(z):
            buffer[2] = z
        else:
            self._set_measurements(z)
        if sigma is not None or weights is not None or not self._buffer_has_default_weights:
            self._set_weights(t, sigma, weights)
        filter_.status = status = filter_.step()
        return status

    def compute_sample_weights(self, t: Any, sigma: Any, weights: Any) -> Floats:
        """Inverse variances, relative to the tracker's scalar `sigma` if any. NaN means missing."""
        _, noise, shape, _ = self.filter.config.sample_format
        if sigma is not None and weights is not None:
            raise ValueError("give sigma (known noise) or weights (relative noise), not both")
        raw_values = sigma if weights is None else weights
        new_noise = NoiseSpec("sigmas" if weights is None else "weights")
        if raw_values is None and isinstance(self.sigma, tuple):
            raw_values = self.sigma
        elif raw_values is None and noise.kind in WEIGHT_RULES:
            raw_values, new_noise = t, noise
        elif raw_values is None and noise.is_per_row:
            raise DataError(f"earlier samples had {noise.option_name}, so give it for this one too")
        elif raw_values is None:
            return np.ones(1)
        elif new_noise != noise and not (new_noise.is_known and noise.is_known):
            raise ValueError(
                f"the tracker started with {noise}, so this sample cannot have "
                f"{new_noise.option_name}; use either sigma or weights for all samples"
            )
        values = _as_floats(raw_values, new_noise.option_name)
        if values.shape not in ((), shape):
            raise DataError(
                f"{new_noise.option_name} has shape {values.shape}, but z has shape {shape}"
            )
        check_weights(new_noise, values)
        if np.isinf(values).any():
            raise DataError(f"{new_noise.option_name} is infinite; give NaN to omit a measurement")
        return compute_weights(new_noise, values.reshape(-1) / (noise.sigma or 1))

    def _update_first(self, t: Any, z: Any, sigma: Any, weights: Any) -> int:
        measurements, placeholder = _as_measurements(z), self.filter
        options = placeholder.config.options
        x_axis, noise, shape, _ = sequences.infer_sample_format(options, self.sigma, self.epoch)
        if (not measurements.ndim and np.isnan(measurements)) or _is_missing_time(t):
            return TrackerStatus.MISSING
        if not x_axis.epoch:
            time = NUMERIC_AXIS.as_time(unwrap_scalar(t))
            x_axis = NUMERIC_AXIS if time is None else XAxis.from_time(time)
        if self.sigma is None and sigma is None:
            noise = EQUAL_NOISE if weights is None else NoiseSpec("weights")
        sample_format = SampleFormat(x_axis, noise, shape or measurements.shape)
        filter_ = OnlineFilter(TrackerConfig(options, sample_format))
        self.attach(filter_)
        self._is_started = True
        try:
            return self.update(t, measurements, sigma, weights)
        finally:
            self.attach(filter_ if filter_.is_started else placeholder)

    def _to_ticks(self, t: Any) -> Length | None:
        """`t` in ticks, or None if it is missing."""
        if type(t) is int and abs(t) < self._max_numeric_time:
            return t
        start, config = self._unix_epoch, self.filter.config
        if type(t) is dt.datetime and start and (t.tzinfo is None) == (start.tzinfo is None):
            elapsed = t - start
            return elapsed.days * DAY + elapsed.seconds * SECOND + elapsed.microseconds * 1000
        if _is_missing_time(t):
            return None
        if isinstance(t, list) or getattr(t, "shape", None):
            raise TypeError("t is one time; for many samples at once, use update_many")
        if is_real(t) and isinf(t):
            raise DataError(f"t is {t}; a time must be finite")
        return config.to_ticks(config.x_axis.parse_position(t, "t"))

    def _set_measurements(self, z: Any) -> None:
        values = z.tolist() if type(z) is np.ndarray and z.dtype.kind == "f" else z
        if type(values) in (list, tuple) and (len(values),) == self._shape:
            for index, value in enumerate(values, 2):
                if not isinstance(value, float) or isinf(value):
                    break
                self._buffer[index] = value
            else:
                return
        if type(z) is int and not self._shape and z.bit_length() < 1024:  # fits in a float64
            self._buffer[2] = float(z)
            return
        measurements = _as_measurements(z)
        if measurements.shape != self._shape and (measurements.ndim or not np.isnan(measurements)):
            expected = f"one for each of {self._axis_count} axes" if self._shape else "one number"
            raise DataError(f"z has shape {measurements.shape}, but this tracker takes {expected}")
        self.filter.measurements[:] = measurements

    def _set_weights(self, t: Any, sigma: Any, weights: Any) -> None:
        self._buffer_has_default_weights, weight = False, 0.0
        if isinstance(sigma, float) and weights is None and self._reference_sigma:
            ratio = float(sigma) / self._reference_sigma
            # Outside these limits the square may overflow or underflow, so 0 selects the slow path.
            weight = 1 / (ratio * ratio) if 1e-150 < ratio < 1e150 else 0.0
        elif isinstance(weights, float) and sigma is None and self._accepts_weights:
            weight = weights
        if weight > 0 and isfinite(weight):
            for index in range(2 + self._axis_count, 2 + 2 * self._axis_count):
                self._buffer[index] = weight
        elif sigma is weights is None and self._default_weights is not None:
            self.filter.weights[:], self._buffer_has_default_weights = self._default_weights, True
        elif not np.isnan(self.filter.measurements).all():
            self.filter.weights[:] = self.compute_sample_weights(t, sigma, weights)


def _is_missing_time(t: Any) -> bool:
    if t is None or t is np.ma.masked or type(t).__name__ == "NAType" or is_nat(t):
        return True
    return is_real(t) and bool(t != t)


def _as_measurements(z: Any) -> Floats:
    """One number, or one for each axis; NaN where there is none."""
    measurements = _as_floats(z, "z")
    if measurements.ndim > 1 or not measurements.size:
        raise DataError(
            f"z is one measurement, or one for each axis, but its shape is {measurements.shape}; "
            "for many samples at once, use update_many"
        )
    if np.isinf(measurements).any():
        raise DataError("z is infinite; give None or NaN for a missing measurement")
    return measurements


def _as_floats(values: Any, name: str) -> Floats:
    numbers = to_kernel_array(as_numbers(values, name))
    check_exact_integers(numbers, name)
    return as_floats(numbers)


class BlockUpdater:
    """Reads batches of rows with one set of options, and passes them to a tracker's filter.

    `keywords` are those of `Tracker.update_many`, with None for any that were omitted.
    `has_columns` is whether they name the columns of a table, instead of holding arrays.
    `read_options` are those of the table, if the rows come from a file or a stream.
    """

    group: FilterGroup

    def __init__(
        self,
        tracker: SampleUpdater,
        keywords: dict[str, Any],
        has_columns: bool,
        read_options: ReadOptions | None,
        threads: int | None,
        by: Any = None,
    ) -> None:
        self._threads = parse_thread_count(threads)
        self._tracker, self._by, self._is_file = tracker, by, read_options is not None
        if by is not None and tracker.filter.is_started:
            raise ValueError(
                f"by={by!r} needs a tracker per group, but this one already follows one target; "
                "use a new Tracker"
            )
        saved: dict[str, Any] = {"epoch": tracker.epoch, "missing": "drop"}
        saved |= {"sigma": tracker.sigma} if isinstance(tracker.sigma, float) else {}
        saved |= decode_input_options(tracker.input_options, has_columns)
        options = inherit_options(keywords, saved, [{"sigma", "weights"}])
        self._keywords = keywords
        if read_options:
            codes = [*read_options.missing_values, *as_list(keywords["missing_values"])]
            conventions = {name: getattr(read_options, name) for name in CONVENTION_OPTIONS}
            self._keywords = (
                keywords | conventions | {"missing_values": [*dict.fromkeys(codes)] or None}
            )
            if codes:  # the reader has applied the text codes
                numbers = [code for code in dict.fromkeys(codes) if not isinstance(code, str)]
                options["missing_values"] = numbers or None
        self._t, self._z, self._ahead = (options.pop(name) for name in ("t", "z", "ahead"))
        self.data_options = DataOptions(by=by, **options)

    def read_rows(self, data: Any) -> LoadedRows:
        options = replace(self.data_options, data=data)
        step = parse_step(self._t, options)
        if step and options.x_range is not None:  # each batch would be counted from 0
            raise ValueError(
                "x_range (--x-range) cannot be combined with an even step (--step) in a stream "
                "or a resumable tracker; select the rows first"
            )
        rows, self._step = load_rows(self._t, self._z, options, step), step and step.length
        if isinstance(sigmas := self._tracker.sigma, tuple) and rows.metadata.noise == EQUAL_NOISE:
            rows = _attach_axis_sigmas(rows, sigmas)
        # One batch cannot show that the keys of every batch are integers.
        return rows._replace(batch=rows.batch._replace(keys_are_text=False))

    def sort_rows(self, rows: LoadedRows) -> SortedRows:
        return sort_tracker_rows(rows, self._step, self._threads)

    def start(self, rows: SortedRows) -> None:
        """Check that the tracker accepts rows in this format, and only then modify it."""
        metadata, tracker = rows.metadata, self._tracker
        new_format = SampleFormat(metadata.x_axis, metadata.noise, rows.batch.shape, self._step)
        config, resumed = tracker.filter.config, None
        if tracker.filter.is_started:
            _check_compatible(config.sample_format, new_format)
            resumed = tracker.filter
        else:
            config = TrackerConfig(config.options, new_format)
        horizon = sequences.parse_horizon(self._ahead or 0, metadata.x_axis)
        self.group = FilterGroup(config, horizon, resumed)
        if self._by is None:
            tracker.input_options = encode_input_options(
                self._keywords, tracker.input_options, metadata, self._step, self._is_file
            )
            tracker.attach_with_format(self.group.filters[NO_KEY])

    def update(self, rows: SortedRows) -> States:
        states = self.group.update_many(rows)
        if self._by is None:
            self._tracker.attach(self.group.filters[NO_KEY])
        return states

    def build_track(self, rows: SortedRows, states: States, index: Any = None) -> Track:
        config, horizon = self.group.config, self.group.horizon
        description = describe_tracking(config.tracking, config.tick, horizon, config.x_axis)
        result = SequenceResult(
            rows, states, config.model, description, index=index, horizon=horizon
        )
        return Track(result, config.tracking)


def _attach_axis_sigmas(rows: LoadedRows, sigmas: tuple[float, ...]) -> LoadedRows:
    if rows.batch.shape != (len(sigmas),):
        raise DataError(
            f"the tracker has a sigma for each of {len(sigmas)} axes, but the rows of z have "
            f"shape {rows.batch.shape}; give a column of z (-y) for each axis"
        )
    block = rows.block._replace(w=np.broadcast_to(sigmas, rows.block.y.shape))
    return rows._replace(block=block, metadata=rows.metadata._replace(noise=NoiseSpec("sigmas")))


def _check_compatible(current: SampleFormat, new: SampleFormat) -> None:
    if current.even_step != new.even_step:
        raise ValueError(
            "the tracker started with another even step (--step), or with none; use the same step"
        )
    if current.x_axis.kind != new.x_axis.kind or not current.even_step:
        current.x_axis.check_compatible(new.x_axis, "the new input")
    if current.axis_count != new.axis_count:
        raise DataError(
            f"the tracker has {current.axis_count} axes, but there are {new.axis_count}; "
            "give a column of z (-y) for each"
        )
    if current.noise != new.noise and not (current.noise.is_known and new.noise.kind == "sigmas"):
        raise ValueError(
            f"the tracker started with {current.noise}, so it cannot continue with {new.noise}"
        )


class TrackStream:
    """The iterator that `Tracker.follow` returns.

    Each item is a Polars frame of the lines that have just arrived, with their results appended.
    The first has the columns and no rows.

    Attributes:
        notes: What the reader skipped or inferred in the first lines.
        status_counts: The count of each status so far, including "unreadable".
    """

    def __init__(
        self,
        updater: BlockUpdater,
        chunks: Iterable[bytes],
        name: str,
        read_options: ReadOptions,
        on_warning: Callable[[str], object],
        keep_rows: bool,
    ) -> None:
        self._updater, self._on_warning, self._has_warned = updater, on_warning, False
        self._recorded_batches: list[tuple[Block, list[Any]]] | None = [] if keep_rows else None
        self._live_table = LiveTable(chunks, name, read_options, self._select_columns)
        self.notes = list(self._live_table.table.notes)
        self.status_counts = Counter[str]()
        self._frames = self._generate_frames()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return self

    def __next__(self) -> pl.DataFrame:
        return next(self._frames)

    def to_track(self) -> Track:
        """The readable rows so far as one `Track`. It needs `keep_rows=True`."""
        if self._recorded_batches is None:
            raise ValueError("to_track needs the rows; call follow with keep_rows=True")
        if not self._recorded_batches:
            return self._empty_track
        blocks, batch_arrays = zip(*self._recorded_batches, strict=True)
        metadata, batch = self._empty_rows.metadata, self._empty_rows.batch
        block = concatenate_blocks(Dataset(blocks, metadata, batch))
        rows = self._updater.sort_rows(LoadedRows(block, metadata, batch))
        order = slice(None) if rows.order is None else rows.order
        fields: list[Any] = [
            None if field_arrays[0] is None else np.concatenate(field_arrays)[order]
            for field_arrays in zip(*batch_arrays, strict=True)
        ]
        states = States(*fields)
        return self._updater.build_track(rows, states._replace(status=states.status[:, 0]))

    def _select_columns(self, empty_table: Table) -> None:
        self._empty_rows = rows = self._updater.sort_rows(self._updater.read_rows(empty_table))
        self._updater.start(rows)
        self._empty_track = self._updater.build_track(rows, self._updater.update(rows))

    def _parse_table(self, table: Table) -> tuple[Block, SortedRows]:
        sorted_rows = self._updater.sort_rows(rows := self._updater.read_rows(table))
        if sorted_rows.invalid_value_error:
            raise sorted_rows.invalid_value_error
        return rows.block, _restore_arrival_order(sorted_rows)

    def _generate_frames(self) -> Iterator[pl.DataFrame]:
        live = self._live_table
        header = join_columns(live.build_empty_frame(), self._empty_track.to_columns(), "_input")
        yield header
        for batch in live.parse_batches(self._parse_table):
            if isinstance(batch, DataError):
                self._skip_line(batch)
                yield header.clear(1).with_columns(status=pl.lit(_UNREADABLE))
            elif len(results := self._update_batch(*batch).to_columns()):
                yield join_columns(pl.concat(live.table.read_raw_blocks()), results, "_input")

    def _skip_line(self, error: DataError) -> None:
        if self._updater.data_options.missing == "raise":
            raise error
        self._on_warning(str(error))
        self.status_counts[_UNREADABLE] += 1
        self._updater.group.row_counts[NO_KEY] += 1

    def _update_batch(self, block: Block, rows: SortedRows) -> Track:
        track = self._updater.build_track(rows, states := self._updater.update(rows))
        self.status_counts += track.status_counts
        # Lag is not tested, because the outcome would depend on how the lines arrive.
        messages = list_input_warnings(rows.metadata, None, rows.keys is not None)
        for message in () if self._has_warned else messages:
            self._has_warned = True
            self._on_warning(message)
        if self._recorded_batches is not None:
            columns = states._replace(status=states.status[:, None])
            arrays = [
                None if field is None else rows.restore_order(field, 0) for field in columns[:5]
            ]
            self._recorded_batches.append((block, arrays))
        return track


def _restore_arrival_order(rows: SortedRows) -> SortedRows:
    """Undo the sort by x within each run, keeping the rows grouped."""
    if rows.order is None:
        return rows
    x, y, w, bounds = rows.runs[:4]
    order = np.lexsort((rows.order, np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))))
    runs = rows.runs._replace(x=x[order], y=y[order], w=None if w is None else w[order])
    return rows._replace(runs=runs, order=rows.order[order])
