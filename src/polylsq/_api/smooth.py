"""`smooth` and its result. `smooth_methods` selects and applies the method."""

import copy
from typing import Any, Literal, Unpack

import numpy as np
lazy import polars as pl
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from polylsq._api.estimate import JSON_MEMBERS, Estimate
from polylsq._api.functions import check_read_keywords
from polylsq._api.row_results import RowResults
from polylsq._api.smooth_methods import MethodOptions, Smoother, parse_degree, parse_method
from polylsq._core.dataset import Array, Points
from polylsq._core.model_building import build_polynomial_model
from polylsq._core.options import DataOptions, ReadKeywords, parse_thread_count
from polylsq._core.sequences import Settings, Window
from polylsq._core.validation import check_choice, parse_integer
from polylsq._input.loading import load_rows, parse_step
from polylsq._output.estimates import convert_to_axis_type, format_times
from polylsq._output.report.sequence import SequenceReport
from polylsq._output.report.settings import list_notes
from polylsq._output.sequence import SequenceResult
from polylsq._regression.inference import check_level
lazy from polylsq._api.json_values import to_json_object
lazy from polylsq._api.point_rows import get_x_range
lazy from polylsq._api.sharded_smooth import ShardedSmoothEstimate
lazy from polylsq._input.smooth_points import parse_points
lazy from polylsq._output.plot.sequence import plot_sequence
lazy from polylsq._output.report.smooth import compute_findings, list_residual_warnings
lazy from polylsq._output.smooth_dataset import build_smooth_dataset


def smooth(
    x: Any = None,
    y: Any = None,
    degree: int = 2,
    *,
    process_noise: float | Literal["auto"] | None = None,
    window: int | Literal["auto"] | None = None,
    span: Any = None,
    window_fraction: float | None = None,
    kernel: Literal["uniform", "tricube", "epanechnikov"] | None = None,
    align: Literal["center", "trailing"] | None = None,
    order_by: Any = None,
    at: Any = None,
    derivative: int = 0,
    loss: Literal["squared", "bisquare"] = "squared",
    level: float = 0.95,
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
) -> SmoothEstimate:
    """Estimate a smooth curve through noisy data, or a derivative, with its uncertainty.

    By default this is a Kalman smoother that estimates its own settings. `window`, `span` or
    `window_fraction` selects local regression instead: a polynomial fit to the window around each
    row. `kernel`, `align` or `order_by` alone implies `window="auto"`.

    Rows may be in any order, and the results are in that order. A row with a missing y gets a
    value too. The other arguments are those of `fit`. If y is a Dask array whose chunks each hold
    whole series, the results are lazy.

    Args:
        x: As for `fit`, or one number or duration: the even step between rows. With `data`, an
            integer is a column, so write a step as a float.
        degree: Up to 8 for the Kalman smoother, and 20 for local regression.
        process_noise: As in `track`. A number needs `sigma`; "auto" is by maximum likelihood.
        window: The rows in a window, or "auto". Only a uniform window counts missing rows.
        span: Instead of `window`, its full width in x: a number, or a duration such as "5min".
        window_fraction: Instead of `window`, its fraction of the valid rows.
        kernel: The weights within a window: "uniform" by default, or "tricube" for LOESS.
        align: A "center" window slides inward at the ends. A "trailing" one ends at its row.
        order_by: Windows follow this column or array instead of x: a rolling regression.
        at: Evaluate at these x instead of the rows' own: points, or an inclusive grid as
            "START:STOP:STEP" or a slice. An omitted start or stop comes from the range of x.
        derivative: The order of the derivative to return, per `unit`.
        loss: "bisquare" downweights outliers.
        level: The probability of the band from `low` to `high`. That of local regression
            excludes lag bias.
    """
    check_read_keywords(read_keywords, data, smooth)
    degree = parse_degree(degree, has_extent=not (window is span is window_fraction is None))
    derivative = parse_integer(derivative, f"derivative of a degree {degree} smooth", 0, degree)
    check_choice(loss, "loss", ("squared", "bisquare"))
    check_level(level)
    threads = parse_thread_count(threads)
    options = MethodOptions(window, span, window_fraction, kernel, align, order_by, process_noise)
    method = parse_method(options, degree, sigma is not None)
    if at is not None and order_by is not None:
        raise ValueError(
            "at and order_by are mutually exclusive: a point has no order_by value, and so no "
            "window; add rows with a missing y instead"
        )
    if data is None and y is None and x is not None:
        raise TypeError("give both x and y; for evenly spaced rows, x is the step: smooth(1, y)")

    data_options = DataOptions(
        data, by, axis, epoch, sigma, weights, missing, missing_values, x_range, read_keywords
    )
    step = parse_step(x, data_options)
    if order_by is not None and (x is None or step):
        raise ValueError(
            f"order_by needs x (-x), the regressor, as a column or an array, not {x!r}"
        )
    if not (isinstance(x, str) and isinstance(order_by, str) and x == order_by):
        data_options.order_by = order_by
    rows = load_rows(x, y, data_options, step, allows_chunks=True)
    x_axis = rows.metadata.x_axis
    model = build_polynomial_model(degree, None, None, None, unit, x_axis)
    if isinstance(method, Window) and span is not None:
        axis_name = "order_by" if rows.metadata.order_by else "x"
        width = rows.metadata.window_axis.parse_length(span, "span", axis_name)
        method = method._replace(span=width)
    smoother = Smoother(model, method, derivative, loss, level, step and step.length, threads)
    if rows.chunks:
        return ShardedSmoothEstimate(smoother, rows, at)
    sorted_rows = smoother.sort_rows(*rows[:3])
    points = None if at is None else parse_points(at, x_axis, lambda: get_x_range(sorted_rows))
    result = smoother.smooth_rows(sorted_rows, points, rows.index)
    smoother.check_any_value(result)
    return SmoothEstimate(result, points, threads)


class SmoothEstimate(RowResults, Estimate):
    """An `Estimate` at each row of the data, shaped like y. It keeps the rows, to plot them.

    With `at`, the points replace the rows of y, and `by` adds a first axis for the groups.
    """

    __slots__ = ("_findings", "_points", "_result", "_threads")

    def __init__(
        self, result: SequenceResult, points: Points | None = None, threads: int | None = None
    ) -> None:
        self._result, self._points, self._threads = result, points, threads
        self._findings: Array | None = None

    @property
    def at(self) -> Any:
        """Each row's x, or `at`. Dates with a zone are in UTC here, and in that zone in `table`."""
        x = self._points or self._rows.x
        at = convert_to_axis_type(x, self._rows.metadata.x_axis)
        return at[()] if at.ndim < 2 else self._reshape_like_y(at)

    @property
    def value(self) -> Any:
        return self._get_array("value")

    @property
    def stderr(self) -> Any:
        return self._get_array("stderr")

    @property
    def low(self) -> Any:
        return self._get_array("low")

    @property
    def high(self) -> Any:
        return self._get_array("high")

    @property
    def bias(self) -> None:
        return None

    @property
    def rmse(self) -> None:
        return None

    @property
    def extrapolated(self) -> Any:
        """Whether a value lies before the first measurement of its series, or after the last."""
        return self._reshape_like_y(self._result.is_extrapolated)

    @property
    def status(self) -> Any:
        """Either "ok", or why a value or its uncertainty is NaN."""
        return self._reshape_like_y(self._result.statuses)

    @property
    def outliers(self) -> Any:
        """Whether `loss="bisquare"` rejected each measurement, shaped like y; otherwise None."""
        if (outliers := self._get_outliers()) is None:
            return None
        return np.moveaxis(outliers, 0, self._layout.batch.axis)

    @property
    def warnings(self) -> list[str]:
        """The warnings at the top of the report. The first access checks the residuals."""
        return super().warnings + self._list_residual_warnings()

    @property
    def notes(self) -> list[str]:
        """The report's notes: the count of outliers, and whether the result is one polynomial."""
        return list_notes(self._get_chosen(), self._model.degree, self._count_outliers())

    @property
    def band(self) -> str:
        return "confidence"

    @property
    def level(self) -> float:
        return self._result.level

    def to_polars(self) -> pl.DataFrame:
        return self._result.build_table()

    def to_dict(self) -> dict[str, Any]:
        members = {name: getattr(self, name) for name in (*JSON_MEMBERS, *Settings._fields)}
        x, axis = self._points or self._rows.x, self._rows.metadata.x_axis
        if axis.kind != "number":
            texts = np.array(format_times(x, axis), object).reshape(x.values.shape)
            members["at"] = texts if texts.ndim < 2 else self._reshape_like_y(texts)
        return to_json_object(members, self._layout.batch)

    def to_string(self) -> str:
        return self._build_report(all_rows=True).format_text()

    def to_xarray(self) -> Any:
        """A Dataset on the dimensions of y, with the settings of each series."""
        rows, at, points = self._layout, self.at, self._points
        if points and not points.values.ndim:  # a single point keeps its dimension
            estimate = copy.copy(self)
            estimate._points = points.map_values(np.atleast_1d)
            return estimate.to_xarray()
        names = ["value", "stderr", "low", "high", *["extrapolated"] * bool(points), "status"]
        members = {name: getattr(self, name) for name in names}
        has_group_axis = points is not None and rows.batch.keys is not None
        if np.ndim(at) > 1:
            members["x"], at = at, np.arange(at.shape[rows.batch.axis])
        settings = {name: getattr(self, name) for name in Settings._fields}
        settings = {name: values for name, values in settings.items() if values is not None}
        attrs = {"band": self.band, "level": self.level, "derivative": self._derivative}
        return build_smooth_dataset(members, settings, np.asarray(at), rows, has_group_axis, attrs)

    def plot(self, ax: Axes | None = None, *, pyplot: bool = True) -> Figure:
        """Draw the measurements, the smooth and its band, and return the figure.

        A derivative has its own panel under the measurements; with `ax`, only that panel is drawn.
        With `pyplot=False`, the figure is not registered with pyplot.
        """
        return plot_sequence(self._result, ax, pyplot)

    @property
    def _derivative(self) -> int | None:
        return self._result.derivative

    def _build_report(self, all_rows: bool = False) -> SequenceReport:
        report = SequenceReport(self._result, all_rows)
        report.findings = self._list_residual_warnings()
        return report

    def _list_residual_warnings(self) -> list[str]:
        if "process_noise" not in self._get_chosen():
            return []
        return list_residual_warnings(self._get_findings(), self._layout.batch)

    def _get_findings(self) -> Array:
        if self._findings is None:
            self._findings = compute_findings(self._result, self._threads)
        return self._findings

    def _get_outliers(self) -> Any:
        if (outliers := self._result.outliers) is None:
            return None
        return outliers.reshape(len(outliers), *self._rows.batch.shape)

    def _count_outliers(self) -> int | None:
        return self._result.count_outliers()

    def _get_array(self, name: str) -> Any:
        return self._reshape_like_y(self._result.get_array(name))

    def _reshape_like_y(self, values: Array) -> Any:
        return self._move_rows_like_y(values.reshape(len(values), *self._rows.batch.shape))

    def _move_rows_like_y(self, values: Any) -> Any:
        """The first axis of `values` is the rows of the result, and the others are the batch."""
        batch, points = self._layout.batch, self._points
        if points is None:
            return np.moveaxis(values, 0, batch.axis)
        group_shape = () if batch.keys is None else (len(batch.keys),)
        values = values.reshape(group_shape + points.values.shape + batch.shape)
        if not points.values.ndim:
            return values[()]
        return np.moveaxis(values, len(group_shape), len(group_shape) + batch.axis)
