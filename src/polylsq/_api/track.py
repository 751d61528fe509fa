"""`track`: recursive least squares over whole arrays, and its result.

`Runs`, the sorted rows of each group, and `States` are defined in `_core/sequences.py`.
"""

from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from polylsq._api.functions import check_read_keywords
from polylsq._api.row_results import RowResults
from polylsq._core.dataset import Array
from polylsq._core.errors import DataError
from polylsq._core.model_building import build_polynomial_model
from polylsq._core.options import DataOptions, NoiseSpec, ReadKeywords, parse_thread_count
from polylsq._core.sequences import (
    Length,
    Runs,
    Settings,
    States,
    TrackerOptions,
    TrackerStatus,
    Tracking,
    WindowStatus,
    build_tracking,
    is_automatic,
    parse_horizon,
)
from polylsq._input.loading import LoadedRows, load_rows, parse_step
from polylsq._output.estimates import convert_to_axis_type
from polylsq._output.report.sequence import SequenceReport, describe_tracking
from polylsq._output.sequence import SequenceResult
from polylsq._regression.inference import check_level
from polylsq._regression.ordering import SortedRows, sort_rows
lazy from polylsq._output.plot.sequence import plot_sequence
lazy from polylsq._output.report.rejections import list_rejection_warnings
lazy from polylsq._output.report.track import list_lag_warnings
lazy from polylsq._smoothing.windows import fit_windows
lazy from polylsq._tracking.automatic import track_runs_automatically
lazy from polylsq._tracking.recursion import track_runs


def track(
    t: Any = None,
    z: Any = None,
    degree: int = 2,
    *,
    half_life: Any = None,
    window: int | None = None,
    span: Any = None,
    process_noise: float | Literal["auto"] | None = None,
    gate: float | None = None,
    ahead: Any = 0,
    fractions: Any = None,
    bound: float | None = None,
    data: Any = None,
    by: Any = None,
    axis: int | str | None = None,
    sigma: Any = None,
    weights: Any = None,
    unit: Any = None,
    epoch: Literal["s", "ms", "us", "ns"] | None = None,
    missing: Literal["drop", "raise"] = "drop",
    missing_values: Any = None,
    x_range: Any = None,
    threads: int | None = None,
    **read_keywords: Unpack[ReadKeywords],
) -> Track:
    """Estimate the value and its derivatives at each sample, from the samples up to it.

    Rows may be in any order, and the results are in that order. With none of `half_life`,
    `window`, `span` and `process_noise`, no sample is forgotten. The other arguments are those of
    `fit`.

    Args:
        t: As x in `smooth`: times, numbers, or one even step.
        z: The measurements. Several columns are the axes of one target, which share a gate.
        degree: Up to 8. A state has the value and this many derivatives, each per `unit`.
        half_life: The age at which a sample has half its weight: a number, or such as "10s".
        window: The length of a trailing window in rows, including missing ones.
        span: The length of a trailing window in units of t.
        process_noise: The spectral density of white noise that drives the derivative above the
            top one, as in a Kalman filter. A number needs `sigma`. "auto" estimates it from all
            the rows of each group and axis, together with `sigma` unless that is given.
        gate: The probability that a valid measurement is accepted, such as 0.999.
        ahead: The prediction horizon: each state is for this long after its sample.
        fractions: The retained fraction of the top orthogonal term, or of each.
        bound: The maximum magnitude of the top derivative. It adds `bias` and `rmse`, and
            without `fractions` selects the optimal fraction.
    """
    check_read_keywords(read_keywords, data, track)
    threads = parse_thread_count(threads)
    data_options = DataOptions(
        data, by, axis, epoch, sigma, weights, missing, missing_values, x_range, read_keywords
    )
    step = parse_step(t, data_options)
    rows = load_rows(t, z, data_options, step)
    sorted_rows, metadata = sort_tracker_rows(rows, step and step.length, threads), rows.metadata
    options = TrackerOptions(
        degree, half_life, window, span, process_noise, gate, fractions, bound, unit
    )
    noise = metadata.noise
    if estimates_noise := is_automatic(process_noise):  # the other options are validated as usual
        options, noise = options._replace(process_noise=1), NoiseSpec("sigmas")
    tracking = build_tracking(options, noise, metadata.x_axis, sorted_rows.to_steps)
    model = build_polynomial_model(tracking.degree, None, None, None, unit, metadata.x_axis)
    horizon = parse_horizon(ahead, metadata.x_axis)
    runs = sorted_rows.runs._replace(unit=sorted_rows.to_steps(model.unit))
    compute_states = track_runs_automatically if estimates_noise else _compute_states
    states = compute_states(runs, tracking, threads, sorted_rows.to_steps(horizon))
    description = describe_tracking(tracking, sorted_rows.step, horizon, metadata.x_axis)
    result = SequenceResult(
        sorted_rows, states, model, description, index=rows.index, horizon=horizon
    )
    if estimates_noise:
        names = ("sigma",) * (not metadata.noise.is_known) + ("process_noise",)
        method = description.replace("process noise 1", "automatic process noise")
        result = replace(result, method=method, chosen_names=names)
    return Track(result, tracking)


def sort_tracker_rows(
    rows: LoadedRows, even_step: Length | None, threads: int | None
) -> SortedRows:
    if len(rows.batch.shape) > 1:
        raise DataError(
            "z has a column for each axis of one target, but its rows have shape "
            f"{rows.batch.shape}; reshape it, or use by for several targets"
        )
    return sort_rows(*rows[:3], threads, even_step=even_step, columns_are_axes=True)


def _compute_states(runs: Runs, tracking: Tracking, threads: int | None, horizon: Length) -> States:
    """Without a gate, a windowed tracker equals a trailing smooth, which is faster."""
    degree, _, window, _, gate, fractions, bound = tracking
    if window is None or gate is not None:
        return track_runs(runs, tracking, threads, horizon)
    orders = range(degree + 1)
    states = fit_windows(
        runs, degree, window, orders, threads, ahead=horizon, fractions=fractions, bound=bound
    )
    is_present = runs.find_measurements()
    status = np.full(len(runs.y), TrackerStatus.ACCEPTED, np.int8)
    status[(is_present & np.isnan(states.value[..., 0])).any(1)] = TrackerStatus.STARTING
    is_ill_conditioned = states.status == WindowStatus.ILL_CONDITIONED
    status[(is_present & is_ill_conditioned).any(1)] = TrackerStatus.ILL_CONDITIONED
    status[~is_present.any(1)] = TrackerStatus.MISSING
    return states._replace(status=status)


def _add_given_settings(result: SequenceResult, tracking: Tracking) -> SequenceResult:
    runs, settings = result.sorted_rows.runs, result.states.settings
    if settings is None:
        shape = len(runs.bounds) - 1, runs.y.shape[1]
        values = tracking.window and tracking.window.rows, runs.noise.sigma, tracking.process_noise
        settings = Settings(*(None if v is None else np.full(shape, v) for v in values))
    elif runs.noise.kind == "sigmas":
        settings = settings._replace(sigma=None)
    return replace(result, states=result.states._replace(settings=settings))


class Track(RowResults):
    """A tracker's state at each row of the data. It keeps the rows, to plot them.

    `state`, `stderr`, `bias` and `rmse` have the shape (rows, degree + 1), or with several axes
    (rows, axes, degree + 1). They are NaN where there is too little data.
    """

    __module__ = "polylsq"
    __slots__ = ("_result", "_track_warnings", "_tracking")

    def __init__(self, result: SequenceResult, tracking: Tracking) -> None:
        super().__init__(_add_given_settings(result, tracking))
        self._tracking = tracking
        self._track_warnings: list[str] | None = None

    @property
    def warnings(self) -> list[str]:
        """The warnings at the top of the report, including one if the track lags or coasts."""
        return super().warnings + self._list_track_warnings()

    @property
    def t(self) -> Array:
        """Each sample's time. Dates with a zone are in UTC here, and in that zone in `table`."""
        return convert_to_axis_type(self._rows.x, self._rows.metadata.x_axis)

    @property
    def state(self) -> Array:
        """The value, then its derivatives."""
        return self._get_array("state")

    @property
    def stderr(self) -> Array:
        """The standard error from noise. It excludes lag bias."""
        return self._get_array("stderr")

    @property
    def bias(self) -> Array | None:
        """The largest bias that `bound` allows; None without one."""
        return self._get_array("bias") if "bias" in self._result.array_names else None

    @property
    def rmse(self) -> Array | None:
        """The root mean square error at the largest bias; None without a `bound`."""
        return self._get_array("rmse") if "rmse" in self._result.array_names else None

    @property
    def status(self) -> Array:
        """The outcome of each sample, such as "starting", "accepted", "missing" or "outlier"."""
        return self._result.statuses[:, 0]

    def plot(
        self,
        ax: Axes | None = None,
        *,
        derivative: int | None = None,
        level: float = 0.95,
        pyplot: bool = True,
    ) -> Figure:
        """Draw the measurements and the track, over a panel for each of the first two derivatives.

        With `derivative` or `ax` there is one panel. Returns the figure, which is registered
        with pyplot unless `pyplot` is false.
        """
        check_level(level)
        return plot_sequence(replace(self._result, level=level), ax, pyplot, derivative)

    def _build_report(self) -> SequenceReport:
        report = SequenceReport(self._result)
        report.findings = self._list_track_warnings()
        return report

    def _list_track_warnings(self) -> list[str]:
        if self._track_warnings is None:
            self._track_warnings = list_lag_warnings(self._result, self._tracking)
            if self._tracking.gate is not None and self._result.chosen_names:
                self._track_warnings += list_rejection_warnings(self._result)
        return self._track_warnings

    def _get_array(self, name: str) -> Array:
        values = self._result.get_array(name)
        return values if self._result.series.shape else values[:, 0]
