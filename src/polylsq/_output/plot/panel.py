"""The rows, the curve, the bands and the forecasts of one series, in the caller's units."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from polylsq._core.dataset import Floats, Metadata
from polylsq._core.errors import DataError
from polylsq._core.messages import format_count
from polylsq._core.options import WEIGHT_RULES
from polylsq._core.transforms import transform_values
from polylsq._core.validity import find_invalid_weights
from polylsq._output.formatting import format_level
from polylsq._output.plot.axis import NumberAxis, VerticalView, draw_markers
from polylsq._output.plot.elements import (
    CURVE_COLOUR,
    DATA_COLOUR,
    MAX_MARKERS,
    Forecast,
    PlotRows,
    Scatter,
    XScale,
    draw_band,
)
from polylsq._output.plot.options import PlotOptions
from polylsq._regression.inference import predict
from polylsq._regression.solving import Solution
from polylsq._regression.transformed import evaluate_curves
lazy from polylsq._output.plot import seasonal
lazy from polylsq._regression.gram.trend import TrendSolution

_FORECAST_COLOUR = "#17694a"
_MAX_ERROR_BARS = 100  # more would hide each other

type AxisPair = tuple[NumberAxis, NumberAxis]


def create_number_axes(solution: Solution, metadata: Metadata, options: PlotOptions) -> AxisPair:
    if options.x_scale == "log" and metadata.x_axis.kind != "number":
        raise ValueError(
            f"x_scale='log' needs numbers, but x holds {metadata.x_axis.kind}s; omit it, or fit "
            "the elapsed time as numbers"
        )
    return (
        NumberAxis.create(solution.model.x_transform, options.x_scale),
        NumberAxis.create(solution.model.y_transform, options.y_scale),
    )


def convert_rows(rows: PlotRows, solution: Solution, axes: AxisPair) -> PlotRows:
    """Convert x, y and their sigmas from the scales of the fit to the caller's units."""
    x_axis, y_axis = axes
    return rows._replace(
        x=x_axis.restore(rows.x),
        y=y_axis.restore(rows.y),
        w=y_axis.restore_sigma(rows.y, rows.w) if solution.noise.is_known else rows.w,
        sigma_x=x_axis.restore_sigma(rows.x, rows.sigma_x),
    )


class Extent:
    """Accumulates the row count, and the ranges of the x, y and residuals that the axes show."""

    def __init__(self, axes: AxisPair) -> None:
        self.axes, self.row_count = axes, 0
        self.ranges = [(math.inf, -math.inf)] * 3

    def add(self, rows: PlotRows) -> None:
        self.row_count += len(rows.x)
        for index, axis in enumerate((*self.axes, NumberAxis())):
            values, (low, high) = rows[index], self.ranges[index]
            assert values is not None
            if len(values := values[axis.mark_visible(values)]):
                self.ranges[index] = min(low, values.min()), max(high, values.max())

    def get_empty_axis(self) -> str | None:
        """The name of a log axis that can show no row."""
        return next((n for n, (a, b) in zip("xy", self.ranges, strict=False) if a > b), None)

    def check_visible(self) -> None:
        if name := self.get_empty_axis():
            raise DataError(
                f"{name}_scale='log' needs a positive {name}, and no row has one; omit it"
            )


class RowMarkers:
    """A `Scatter`, and markers on the edges of the axes for the rows that a log axis omits."""

    def __init__(self, scatter: Scatter) -> None:
        self._scatter, self._edge_points = scatter, np.empty((2, 0))
        self._edge_counts, self._undefined_count = np.zeros(3, int), 0

    def add(self, x: Floats, y: Floats) -> None:
        if not (is_defined := np.isfinite(y)).all():  # a relative residual where the curve is 0
            self._undefined_count += int(np.count_nonzero(~is_defined))
            x, y = x[is_defined], y[is_defined]
        x_axis, y_axis = self._scatter.axes
        if x_axis.is_log or y_axis.is_log:
            is_left, is_below = ~x_axis.mark_visible(x), ~y_axis.mark_visible(y)
            is_edge = is_left | is_below
            self._edge_counts += np.count_nonzero([is_left, is_below, is_edge], axis=1)
            points = np.hstack([self._edge_points, [x[is_edge], y[is_edge]]])
            self._edge_points = points[:, :: points.shape[1] // MAX_MARKERS + 1]
            x, y = x[~is_edge], y[~is_edge]
        self._scatter.add(x, y)

    def draw(self, ax: Axes, label: str | None = None, zoom: float = 1) -> Line2D:
        line = self._scatter.draw(ax, label, zoom)
        names = " or ".join(n for n, count in zip("xy", self._edge_counts, strict=False) if count)
        note = f"{format_count(int(self._edge_counts[2]), 'point')} with {names} ≤ 0, on the edge"
        style = {"c": DATA_COLOUR, "ms": 7 * zoom, "mew": 0, "zorder": 5}
        x, y = self._edge_points
        draw_markers(ax, x, y, label and note, **style)
        if self._undefined_count:
            note = f"undefined for {format_count(self._undefined_count, 'point')}"
            ax.text(0.99, 0.95, note, size="small", ha="right", va="top", transform=ax.transAxes)
        return line

    @property
    def has_edge_points(self) -> bool:
        return bool(self._edge_counts[2])


class SeriesPanel:
    """Draws one series. `series` is its index in `forecast`, and `bins` is (height, width)."""

    def __init__(
        self,
        solution: Solution,
        metadata: Metadata,
        extent: Extent,
        forecast: Forecast,
        series: int,
        bins: tuple[int, int],
    ) -> None:
        self.solution, self.forecast, self._series = solution, forecast, series
        self._noise = metadata.noise  # as the caller gave it
        x_axis, self.y_axis = extent.axes
        self.ends, y_range, _ = extent.ranges
        if x_axis.is_log and (forecast.x <= 0).any():
            raise ValueError(
                f"at has {forecast.x.min():g}, which x_scale='log' cannot show; omit that point, "
                "or use x_scale='linear'"
            )
        grid = forecast.build_grid(x_axis, *self.ends)
        self.scale = scale = XScale(solution, metadata, grid[0], grid[-1], x_axis)
        if solution.model.periods and solution.is_fitted[0]:
            grid = seasonal.refine_grid(solution, scale.convert_to_points, grid, self.ends)
        self.grid = scale.resolve_knots(grid)
        self.x_range = scale.transform_x(self.ends[0]), scale.transform_x(self.ends[1])
        self.grid_range = scale.transform_x(self.grid[0]), scale.transform_x(self.grid[-1])
        self.markers = RowMarkers(
            Scatter(extent.row_count, self.x_range, y_range, *bins, extent.axes)
        )
        self._has_error_bars = extent.row_count <= _MAX_ERROR_BARS
        self._error_bars: list[Floats] = []  # each has x, y and their sigmas
        heights = np.array(y_range)
        if len(forecast.x):
            heights = np.r_[heights, *(values[series] for values in forecast[3:])]
        heights = heights[self.y_axis.mark_visible(heights)]
        is_limited = self.y_axis != NumberAxis() or x_axis.has_pole
        self.view = VerticalView(self.y_axis, (heights.min(), heights.max()), is_limited)

    def add(self, rows: PlotRows) -> None:
        self.markers.add(self.scale.transform_x(rows.x), rows.y)
        if self._has_error_bars and rows.sigma_x is not None:
            sigma_y = np.full(len(rows.y), self._noise.sigma, float) if rows.w is None else rows.w
            self._error_bars.append(np.array([rows.x, rows.y, rows.sigma_x, sigma_y]))

    def draw_error_bars(self, ax: Axes) -> None:
        """Draw one standard deviation on each side of each row, for a fit with sigma_x."""
        if not self._error_bars:
            return
        bars, transform_x = np.hstack(self._error_bars), self.scale.transform_x
        is_visible = self.scale.number_axis.mark_visible(bars[0])
        x, y, sigma_x, sigma_y = bars[:, is_visible & self.y_axis.mark_visible(bars[1])]
        style: dict[str, Any] = {"color": DATA_COLOUR, "lw": 0.9, "zorder": 2}
        ax.hlines(y, transform_x(x - sigma_x), transform_x(x + sigma_x), label="±1 sigma", **style)
        ax.vlines(transform_x(x), self.view.clip(y - sigma_y), self.view.clip(y + sigma_y), **style)

    def configure(self, ax: Axes) -> None:
        self.scale.number_axis.configure(ax, "x")
        self.y_axis.configure(ax, "y")

    def draw_curve(self, ax: Axes, label: str | None, width: float | None = None) -> Line2D:
        values = evaluate_curves(self.solution, self.scale.convert_to_points(self.grid), 0)[0]
        values = self.view.clip(self.y_axis.break_at_poles(values)[0])
        x, y = self.scale.transform_curve(self.grid, values)
        return ax.plot(x, y, color=CURVE_COLOUR, lw=width, label=label, zorder=4)[0]

    def draw_band(self, ax: Axes, band: str, x: Floats, w: Floats | None = None) -> list[Floats]:
        """Draw a band. Return the offsets where it is defined, the curve and the two limits."""
        solution, level = self.solution, self.forecast.level
        if band == "prediction" and solution.noise.kind in WEIGHT_RULES:
            values = transform_values(solution.model.x_transform, x, "x", "x")
            x = x[~find_invalid_weights(solution.noise, values)]
        elif band == "prediction" and solution.noise.is_per_row and w is None:
            w = np.array(self._noise.sigma)  # y_transform gave each row its own
        value, low, high = self._compute_band(solution, band, x, w)
        # Edges that follow cycles cross the rows many times.
        width = 0.5 if solution.model.periods and not self.scale.envelope_width else 1
        edges = self.scale.transform_band(x, self.view.clip(low), self.view.clip(high))
        draw_band(ax, band, *edges, f"{format_level(level)} {band} band", width)
        return [x, value, low, high]

    def draw_trend(self, ax: Axes, curve: Line2D) -> None:
        """Draw the trend of a seasonal fit, and restyle `curve`, the line of the whole fit."""
        solution, scale, forecast = self.solution, self.scale, self.forecast
        x = scale.resolve_knots(forecast.build_grid(scale.number_axis, *self.ends))
        trend = self._compute_band(TrendSolution(solution), forecast.curve_band, x, None)
        label = f"degree {solution.get_degree()} trend and its {format_level(forecast.level)} band"
        seasonal.draw_trend(ax, scale, x, list(map(self.view.clip, trend)), label)
        curve.set_label("seasonal fit")
        seasonal.adapt_curve(curve, self.grid, solution.model, scale)

    def draw_forecast(self, ax: Axes) -> None:
        if not len((forecast := self.forecast).x):
            return
        value, low, high = (self.view.clip(values[self._series]) for values in forecast[3:])
        errors = np.array([value - low, high - value])
        interval = f", {format_level(forecast.level)} {forecast.band} interval"
        label = "forecast" + ("" if np.isnan(errors).all() else interval)
        x = self.scale.transform_x(forecast.x)
        ax.errorbar(
            x, value, errors, fmt="D", ms=5, capsize=4, c=_FORECAST_COLOUR, label=label, zorder=6
        )
        if self.y_axis.is_log:
            x = x[forecast.value[self._series] <= 0]
            draw_markers(ax, x, 0 * x, "forecast ≤ 0, on the edge", c=_FORECAST_COLOUR, zorder=6)

    def _compute_band(
        self, solution: Solution, band: str, x: Floats, w: Floats | None
    ) -> list[Floats]:
        result = predict(solution, self.scale.convert_to_points(x), 0, band, self.forecast.level, w)
        return self.y_axis.break_at_poles(result.value[0], result.low[0], result.high[0])
