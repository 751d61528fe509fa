"""`Tracker`: recursive least squares on samples as they arrive."""

import io
import os
import warnings
from collections import namedtuple
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np

from polylsq._api.estimate import Estimate, build_estimate
from polylsq._core.dataset import Array, Batch, Metadata
from polylsq._core.errors import DataError
from polylsq._core.options import ReadKeywords
from polylsq._core.sequences import STATUS_NAMES, TrackerOptions
from polylsq._input.columns import as_points
lazy from polylsq._api.functions import check_read_keywords
lazy from polylsq._api.saving import save
lazy from polylsq._api.track import Track
lazy from polylsq._api.tracker_updates import BlockUpdater, SampleUpdater, TrackStream
lazy from polylsq._input.files import Table, open_table
lazy from polylsq._input.files.live import detect_line_format
lazy from polylsq._input.files.options import format_option
lazy from polylsq._input.frames import is_file
lazy from polylsq._input.tracker_input import build_read_options, decode_read_options
lazy from polylsq._output.formatting import Page
lazy from polylsq._output.report.sequence import TrackerReport
lazy from polylsq._output.serialization.tracker_schema import SavedTracker
lazy from polylsq._tracking.online import OnlineFilter, TrackerConfig
lazy from polylsq._tracking.snapshot import restore_filter, take_snapshot

_CHUNK_BYTES = 1 << 20  # the maximum size of one read from a stream
_InputKeywords = namedtuple(
    "_InputKeywords", "t z ahead sigma weights epoch missing missing_values x_range"
)


class Innovation(NamedTuple):
    """A measurement minus its prediction. Each member is shaped like a measurement."""

    value: Any
    variance: Any
    score: Any  # value² / variance, the gate's test statistic


class Tracker:
    """Estimates a value and its derivatives, online: sample by sample, or in batches.

    The options are those of `track`, and so are the results. `sigma` is one number, or one for
    each axis. The first measurement determines the type of time and the number of axes.

    `state`, `stderr`, `bias` and `rmse` have the shape (degree + 1,), or with several axes
    (axes, degree + 1). They are for the newest time, are NaN while there is too little data, and
    are new arrays each time. Only one thread may use a tracker at once.
    """

    __module__ = "polylsq"

    def __init__(
        self,
        degree: int = 2,
        *,
        half_life: Any = None,
        window: int | None = None,
        span: Any = None,
        process_noise: float | None = None,
        gate: float | None = None,
        fractions: Any = None,
        bound: float | None = None,
        sigma: Any = None,
        unit: Any = None,
        epoch: Literal["s", "ms", "us", "ns"] | None = None,
    ) -> None:
        options = TrackerOptions(
            degree, half_life, window, span, process_noise, gate, fractions, bound, unit
        )
        self._updater = SampleUpdater(options, sigma, epoch)

    def update(self, t: Any, z: Any, *, sigma: Any = None, weights: Any = None) -> str:
        """Process a sample, and return its status.

        Args:
            t: A number, date or duration. A sample older than the newest is skipped.
            z: The measurement, or one for each axis. With None or NaN, only the time advances.
            sigma: Its known noise, instead of the tracker's: one number, or one for each axis.
            weights: Instead of `sigma`, its relative inverse variance.

        Returns:
            "starting", "accepted", "missing", "outlier", "late", "reacquired" or "ill-conditioned".
        """
        return STATUS_NAMES[self._updater.update(t, z, sigma, weights)]

    def update_many(
        self,
        t: Any = None,
        z: Any = None,
        *,
        data: Any = None,
        ahead: Any = None,
        sigma: Any = None,
        weights: Any = None,
        epoch: Literal["s", "ms", "us", "ns"] | None = None,
        missing: Literal["drop", "raise"] | None = None,
        missing_values: Any = None,
        x_range: Any = None,
        threads: int | None = None,
        **read_keywords: Unpack[ReadKeywords],
    ) -> Track:
        """Process many rows in order of time, and return the state at each, in the given order.

        The arguments are those of `track`. Rows older than the tracker have the status "late".

        The tracker stores the column names, the even step, `read_options` and the arguments from
        `ahead` to `x_range`, except arrays. Later calls default to them, also after `save` and
        `load`. A call that raises ValueError leaves the tracker unchanged.
        """
        check_read_keywords(read_keywords, data, self.update_many)
        keywords = _InputKeywords(
            t, z, ahead, sigma, weights, epoch, missing, missing_values, x_range
        )
        if is_file(data) and not isinstance(data, Table):
            saved = self._updater.input_options
            data = open_table(data, build_read_options(saved, missing_values, read_keywords))
        read_options = data.options if is_file(data) else None
        batch_updater = BlockUpdater(
            self._updater, keywords._asdict(), data is not None, read_options, threads
        )
        sorted_rows = batch_updater.sort_rows(rows := batch_updater.read_rows(data))
        batch_updater.start(sorted_rows)
        return batch_updater.build_track(sorted_rows, batch_updater.update(sorted_rows), rows.index)

    def follow(
        self,
        stream: Iterable[bytes],
        t: Any = None,
        z: Any = None,
        *,
        by: Any = None,
        ahead: Any = None,
        sigma: Any = None,
        weights: Any = None,
        epoch: Literal["s", "ms", "us", "ns"] | None = None,
        missing: Literal["drop", "raise"] | None = None,
        missing_values: Any = None,
        x_range: Any = None,
        threads: int | None = None,
        name: str = "the stream",
        on_warning: Callable[[str], object] = warnings.warn,
        keep_rows: bool = False,
        **read_keywords: Unpack[ReadKeywords],
    ) -> TrackStream:
        """Process the lines of a table as they arrive, without sorting them.

        This blocks until the first lines determine the layout. The tracker is then updated as the
        result is iterated. The other arguments, and their defaults, are those of `update_many`.

        Args:
            stream: A binary file or an iterable of bytes, with delimited text or JSON Lines. If it
                raises InterruptedError, the input ends and an incomplete last line is discarded.
            by: Key columns. Each group gets a new tracker with these options. This tracker must
                have had no measurement, and is not updated.
            name: The name of the stream in messages.
            on_warning: Called with each warning, such as for a line that is "unreadable".
            keep_rows: Keep the rows and their results in memory, for `to_track()`.
        """
        if isinstance(stream, str | bytes | os.PathLike | io.TextIOBase):
            raise TypeError(
                f"stream must be a binary file or an iterable of bytes, not {type(stream).__name__}"
            )
        check_read_keywords(read_keywords, name, self.follow)
        keywords = _InputKeywords(
            t, z, ahead, sigma, weights, epoch, missing, missing_values, x_range
        )
        if isinstance(stream, io.BufferedIOBase):  # iterating it would give one line per batch
            stream = iter(partial(stream.read1, _CHUNK_BYTES), b"")
        saved = self._updater.input_options
        read_options = build_read_options(saved, missing_values, read_keywords)
        batch_updater = BlockUpdater(
            self._updater, keywords._asdict(), True, read_options, threads, by
        )
        return TrackStream(batch_updater, stream, name, read_options, on_warning, keep_rows)

    @staticmethod
    def can_follow(prefix: bytes) -> bool:
        """Whether `follow` can read a stream that starts with these bytes."""
        return detect_line_format(prefix) is not None

    def configure(self, **options: Any) -> None:
        """Set options of the constructor, except `sigma` and `epoch`.

        Raises:
            ValueError: An option differs from its current value, after the first measurement.
        """
        config = self._filter.config
        if unknown := options.keys() - config.options._fields:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        requested = config.options._replace(**options)
        if not self._filter.is_started:
            self._updater.set_options(requested)
            return
        requested_values = TrackerConfig(requested, config.sample_format).get_option_values()
        for name, current_value in config.get_option_values().items():
            if requested_values[name] != current_value:
                option, value = format_option(name), getattr(config.options, name)
                current = f"no {option}" if value is None else format_option(name, value)
                raise ValueError(
                    f"the tracker started with {current}, which cannot change; omit {option}"
                )

    @property
    def read_options(self) -> dict[str, Any]:
        """The stored `missing_values`, `decimal`, `date_order` and `date_format`.

        `update_many` applies them to paths. For an open table, pass them to `io.open_table`.
        """
        return decode_read_options(self._updater.input_options)

    @property
    def degree(self) -> int:
        return self._filter.config.degree

    @property
    def t(self) -> Any:
        """The newest time; None before the first measurement."""
        position = self._filter.latest_time
        return None if position is None else self._filter.config.x_axis.to_scalar(position)

    @property
    def status(self) -> str | None:
        """The status of the last sample; None before the first measurement."""
        return None if self._filter.status is None else STATUS_NAMES[self._filter.status]

    @property
    def state(self) -> Array:
        """The value, then its derivatives, each per `unit`."""
        return self._copy_per_axis(self._filter.estimate_current_state().value[0])

    @property
    def stderr(self) -> Array:
        """The standard error from noise. It excludes lag bias."""
        return self._copy_per_axis(self._filter.estimate_current_state().stderr[0])

    @property
    def cov(self) -> Array:
        """The covariance of `state`. Axes are independent, and each has its own."""
        return self._copy_per_axis(self._filter.estimate_current_state(with_cov=True).cov[0])

    @property
    def bias(self) -> Array | None:
        """The largest bias that `bound` allows; None without one."""
        bias = self._filter.estimate_current_state().bias
        return None if bias is None else self._copy_per_axis(bias[0])

    @property
    def rmse(self) -> Array | None:
        """The root mean square error at the largest bias; None without a `bound`."""
        return None if (bias := self.bias) is None else np.hypot(bias, self.stderr)

    @property
    def innovation(self) -> Innovation:
        """The last sample's innovation. NaN if it was missing, late or could not be predicted."""
        return Innovation._make(map(self._copy_per_axis, self._filter.get_innovations().T))

    @property
    def n(self) -> Any:
        """The count of measurements in the estimate, regardless of their weights."""
        measurement_count = self._filter.estimate_current_state().measurement_count
        return self._copy_per_axis(measurement_count.astype(np.int64))

    @property
    def dof(self) -> Any:
        """The degrees of freedom of the estimated noise. With `half_life` they are fractional."""
        return self._copy_per_axis(self._filter.estimate_current_state().dof[0])

    @property
    def sigma(self) -> Any:
        """The given scalar `sigma`, or else the estimated noise at weight 1."""
        known_sigma = self._filter.config.noise.sigma
        return known_sigma or self._copy_per_axis(self._filter.estimate_current_state().noise)

    def predict(
        self,
        at: Any,
        derivative: int = 0,
        band: str = "confidence",
        level: float = 0.95,
        *,
        sigma: Any = None,
        weights: Any = None,
    ) -> Estimate:
        """The value or a derivative at other times. The tracker is not changed.

        A "confidence" band covers the true curve, and a "prediction" band a new measurement, with
        its own `sigma` or `weights` if the samples have them. Axes come first in the arrays.
        """
        config, weight = self._filter.config, None
        if not self._filter.is_started:
            raise DataError("the tracker has no measurement, so it cannot predict; update it first")
        if band == "prediction":
            weight = self._updater.compute_sample_weights(at, sigma, weights)
        elif sigma is not None or weights is not None:
            raise ValueError("sigma and weights describe a new measurement; use band='prediction'")
        points = as_points(at, config.x_axis)
        bands = self._filter.predict_band(points, derivative, band, level, weight)
        metadata = Metadata(config.noise, x_name="t", x_axis=config.x_axis)
        return build_estimate(bands, points, metadata, Batch(config.shape), band, level, derivative)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the tracker, so that `load` gives one whose later results are bit-identical.

        Raises:
            ValueError: `overwrite` is false, and `path` is a file that is not a saved tracker.
        """
        save(self, path, overwrite)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_tracker, (self._build_saved_state(),)

    def __repr__(self) -> str:
        return self._build_report().format_text()

    def _repr_html_(self) -> str:
        return self._build_report().format_html()

    @property
    def _filter(self) -> OnlineFilter:
        return self._updater.filter

    def _copy_per_axis(self, values: Array) -> Array:
        """Copy `values`, without the first dimension if a measurement is a scalar."""
        selected: Array = values if self._filter.config.shape else values[0]
        return selected.copy()

    def _build_report(self) -> Page:
        config, position = self._filter.config, self._filter.latest_time
        time = None if position is None else config.x_axis.format_position(position)
        return TrackerReport(config, self._filter.estimate_current_state(), time, self.status)

    def _build_saved_state(self) -> SavedTracker:
        updater, config = self._updater, self._filter.config
        sample_format = state = None
        if self._filter.is_started:
            sample_format, state = config.sample_format, take_snapshot(self._filter)
        options = config.options, updater.sigma, updater.epoch
        return SavedTracker(*options, sample_format, state, updater.input_options)


def restore_tracker(saved: SavedTracker) -> Tracker:
    epoch: Any = saved.epoch
    tracker = Tracker(**saved.options._asdict(), sigma=saved.sigma, epoch=epoch)
    tracker._updater.input_options = saved.command_options
    if saved.sample_format and saved.state:
        config = TrackerConfig(saved.options, saved.sample_format)
        tracker._updater.attach(restore_filter(config, saved.state))
    return tracker
