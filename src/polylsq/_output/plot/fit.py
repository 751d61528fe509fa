"""The plots of a single fit, a batch (a fit for each of several series) and an approximation."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
lazy import matplotlib.pyplot as plt

from polylsq._core.dataset import Array, Batch, Dataset, Floats, Metadata, Points
from polylsq._core.errors import DataError
from polylsq._core.messages import format_count
from polylsq._core.transforms import format_formula
from polylsq._output.formatting import escape_unprintable, format_level, format_upper_bound
from polylsq._output.plot.axis import LINEAR_AXIS, VerticalView
from polylsq._output.plot.elements import (
    CURVE_COLOUR,
    CURVE_POINTS,
    DATA_COLOUR,
    Forecast,
    PlotRows,
    Scatter,
    XScale,
    circle_outliers,
    draw_band,
    iterate_plot_rows,
    prepare_rows,
)
from polylsq._output.plot.knots import draw_knots
from polylsq._output.plot.options import PlotOptions
from polylsq._output.plot.overlay import DrawnFit, Overlay, list_data_artists, set_colour
from polylsq._output.plot.panel import (
    AxisPair,
    Extent,
    RowMarkers,
    SeriesPanel,
    convert_rows,
    create_number_axes,
)
from polylsq._output.plot.residuals import (
    RESIDUAL_LABELS,
    choose_residual_kind,
    compute_deviations,
    convert_residuals,
    interpolate_noise,
)
from polylsq._output.tables import format_series_cells, format_series_count, format_series_names
from polylsq._regression.diagnostics.sharded import Analysis
from polylsq._regression.grouping import iterate_series
from polylsq._regression.inference import compute_t_quantiles
from polylsq._regression.solving import Solution

NO_ROWS_MESSAGE = "there are no rows to plot; give the rows that were fitted"
_MAX_PANELS = 16
_PANEL_INCHES = (3.0, 2.2)


def create_figure(pyplot: bool) -> Figure:
    """With `pyplot`, the figure is registered for `pyplot.show`. Otherwise it needs no GUI."""
    return (plt.figure if pyplot else Figure)(figsize=(8, 6), layout="constrained")


def plot_fit(
    solution: Solution,
    samples: Dataset,
    ax: Axes | None,
    pyplot: bool,
    diagnosis: Analysis | None,
    forecast: Forecast,
    options: PlotOptions,
) -> Figure:
    """Draw the data, curve and bands in `ax`, with any earlier fits, and the residuals below."""
    if ax is not None:
        options = Overlay.from_axes(ax).inherit_options(options)
    plot = _SingleFitPlot(solution, samples, forecast, options)
    overlay = Overlay.from_axes(ax := ax or create_figure(pyplot).add_subplot())
    scale, residual_kind = plot.panel.scale, plot.residual_kind
    x_scale, y_scale = ("log" if axis.is_log else "linear" for axis in plot.axes)
    overlay.start_fit(PlotOptions(x_scale, y_scale, residual_kind), scale.units)
    earlier_artists = set(overlay.list_artists())
    points, curve = plot.draw(overlay, diagnosis)
    if not overlay.fits:
        y_label = RESIDUAL_LABELS.get(residual_kind, "")
        _label_axes(ax, overlay.residual_ax, scale, samples.metadata, y_label)
    artists = [a for a in overlay.list_artists() if a not in earlier_artists | {overlay.zero_line}]
    overlay.add_fit(DrawnFit(options.label, options.color, points, curve, artists))
    overlay.draw_legend(solution.model.needs_gram)  # cycles and knots can fill every corner
    return ax.figure.figure


class _SingleFitPlot:
    """Reads the rows twice, in bounded memory, and raises any error before `draw` is called."""

    def __init__(
        self, solution: Solution, samples: Dataset, forecast: Forecast, options: PlotOptions
    ) -> None:
        self._solution, self._forecast, self._metadata = solution, forecast, samples.metadata
        samples = prepare_rows(solution, samples)
        self._origin = 0 if samples.metadata.x_axis.kind == "number" else float(solution.origin)
        self.axes = create_number_axes(solution, samples.metadata, options)
        self.residual_kind, self._extent = "", Extent(self.axes)
        for rows in _iterate_rows(solution, samples):
            self.residual_kind = self.residual_kind or choose_residual_kind(
                solution, rows, options.residuals
            )
            self._extent.add(self._convert_rows(rows))
        if not (row_count := self._extent.row_count):
            raise DataError(NO_ROWS_MESSAGE)
        self._extent.check_visible()
        self.panel = SeriesPanel(solution, self._metadata, self._extent, forecast, 0, (240, 400))
        low, high = self._extent.ranges[2]
        self._residual_range = (low, high) if low <= high else (0, 0)
        axes = self.axes[0], LINEAR_AXIS
        self._residuals = RowMarkers(
            Scatter(row_count, self.panel.x_range, self._residual_range, 90, axes=axes)
        )
        self._noise_samples: list[Floats] = []  # each has x, and the sigma or weight
        stride = -(-row_count // CURVE_POINTS)
        for rows in map(self._convert_rows, _iterate_rows(solution, samples)):
            self.panel.add(rows)
            self._residuals.add(self.panel.scale.transform_x(rows.x), rows.residual)
            if rows.w is not None and self._metadata.noise.is_per_row:
                self._noise_samples.append(np.array([rows.x[::stride], rows.w[::stride]]))

    def draw(self, overlay: Overlay, diagnosis: Analysis | None) -> tuple[Line2D, Line2D]:
        """Return the line of the rows and that of the curve."""
        solution, panel, ax = self._solution, self.panel, overlay.ax
        outliers = np.empty((3, 0))
        if samples := diagnosis and diagnosis.select_outliers():
            parts = [self._convert_rows(rows)[:3] for rows in _iterate_rows(solution, samples)]
            outliers = np.hstack([outliers, *parts])
            outliers[0] = panel.scale.transform_x(outliers[0])
        label = f"degree {solution.get_degree()} fit"
        if solution.model.has_transforms:
            x_axis, y_axis = self.axes
            label += f" of {format_formula(y_axis.transform, 'y')}"
            label += f" against {format_formula(x_axis.transform, 'x')}"
        label += f", {solution.model.monotonic}" if solution.model.monotonic else ""
        panel.configure(ax)
        with panel.view.limit_autoscaling(ax, panel.grid_range):
            points = panel.markers.draw(ax, f"{self._extent.row_count:,} points")
            panel.draw_error_bars(ax)
            curve = panel.draw_curve(ax, label)
            bands = {band: panel.draw_band(ax, band, x, w) for band, x, w in self._list_bands()}
            if solution.model.periods:
                panel.draw_trend(ax, curve)
            panel.draw_forecast(ax)
            draw_knots(ax, panel.scale)
            circle_outliers(
                ax, outliers[0], outliers[1], format_count(outliers.shape[1], "outlier")
            )
        if self.residual_kind != "none":
            self._draw_residuals(overlay, bands, outliers)
        return points, curve

    def _convert_rows(self, rows: PlotRows) -> PlotRows:
        points = Points(rows.x + self._origin)
        residual = convert_residuals(self.residual_kind, self._solution, self.axes[1], rows, points)
        return convert_rows(rows._replace(residual=residual), self._solution, self.axes)

    def _list_bands(self) -> Iterator[tuple[str, Floats, Floats | None]]:
        """Yield each band's kind, its offsets, and any sigma or weight at them."""
        grid = self.panel.grid
        yield self._forecast.curve_band, grid, None
        if not self._metadata.noise.is_per_row:
            yield "prediction", grid, None
        elif self._noise_samples:  # the noise is known only at the rows
            samples = np.hstack(self._noise_samples)
            samples = samples[:, self.axes[0].mark_visible(samples[0])]
            x, w = samples[:, np.argsort(samples[0])]
            if len(x):  # the band must follow the curve between the rows
                at = np.union1d(x, grid[(x[0] <= grid) & (grid <= x[-1])])
                yield "prediction", at, interpolate_noise(self._solution, at, x, w)

    def _draw_residuals(
        self, overlay: Overlay, bands: dict[str, list[Floats]], outliers: Floats
    ) -> None:
        ax, kind, scale = overlay.residual_ax, self.residual_kind, self.panel.scale
        assert ax is not None
        # A band can be far wider than the residuals at a jump, a pole or a root of the curve.
        has_knot_intervals = bool(np.isfinite(scale.knots.limits).any())
        is_limited = kind == "relative" or (
            kind == "raw" and (has_knot_intervals or self._solution.model.has_transforms)
        )
        limit = float(np.abs(self._residual_range).max())
        max_spans = 0.4 if has_knot_intervals else 0.8
        view = VerticalView(LINEAR_AXIS, (-limit, limit), is_limited and limit > 0, max_spans)
        with view.limit_autoscaling(ax, self.panel.x_range):
            self._residuals.draw(ax)
            if not overlay.fits:
                overlay.zero_line = ax.axhline(0, color=CURVE_COLOUR, lw=1, zorder=4)
            if kind == "weighted":
                quantiles = compute_t_quantiles(self._solution.error_dof, self._forecast.level)
                high = np.repeat(quantiles, 2)
                draw_band(ax, "prediction", np.array(self.panel.x_range), -high, high, None)
                bands = {}
            for band, (x, value, *ends) in bands.items():
                # An extrapolated band would flatten the residuals.
                mask = (self.panel.ends[0] <= x) & (x <= self.panel.ends[1])
                low, high = (view.clip(compute_deviations(kind, end, value)[mask]) for end in ends)
                x, low, high = scale.transform_curve(x[mask], low, high)
                draw_band(ax, band, x, low, high, label=None)
            draw_knots(ax, scale, is_labelled=False)
            circle_outliers(ax, outliers[0], outliers[2])


def _label_axes(
    upper_ax: Axes, lower_ax: Axes | None, scale: XScale, metadata: Metadata, y_label: str
) -> None:
    upper_ax.set_ylabel(escape_unprintable(metadata.y_name), parse_math=False)
    scale.set_x_ticks(lower_ax or upper_ax, 8)
    (lower_ax or upper_ax).set_xlabel(scale.label, parse_math=False)
    if lower_ax:
        lower_ax.set_ylabel(y_label)
        upper_ax.tick_params(which="both", labelbottom=False)
        upper_ax.xaxis.offsetText.set_visible(False)


def _iterate_rows(solution: Solution, samples: Dataset) -> Iterator[PlotRows]:
    for block in samples.blocks:
        yield from iterate_plot_rows(block, solution, samples.metadata, with_residuals=True)


def _draw_batch_panel(
    ax: Axes, panel: SeriesPanel, has_prediction_band: bool, outliers: list[PlotRows], color: Any
) -> None:
    solution, forecast = panel.solution, panel.forecast
    panel.configure(ax)
    with panel.view.limit_autoscaling(ax, panel.grid_range):
        panel.markers.draw(ax, zoom=0.7)
        panel.draw_error_bars(ax)
        for rows in outliers:
            circle_outliers(ax, panel.scale.transform_x(rows.x), rows.y)
        if solution.is_fitted[0]:
            panel.draw_band(ax, forecast.curve_band, panel.grid)
            curve = panel.draw_curve(ax, None, 1.3)
            if has_prediction_band:
                panel.draw_band(ax, "prediction", panel.grid)
            panel.draw_forecast(ax)
        if color is not None:  # the title names the colours of trends and knots
            set_colour(list_data_artists(ax), color)
        if solution.is_fitted[0]:
            if solution.model.periods:
                panel.draw_trend(ax, curve)
            draw_knots(ax, panel.scale)
    panel.scale.set_x_ticks(ax, 4)


def plot_batch(
    solution: Solution,
    samples: Dataset,
    pyplot: bool,
    diagnosis: Analysis | None,
    forecast: Forecast,
    options: PlotOptions,
) -> Figure:
    """Draw a panel for each series, or for an evenly spaced sample of a large batch."""
    names = ("label",) if options.residuals == "none" else ("label", "residuals")
    options.reject("the small multiples of a batch", *names, remedy=", or use f[key].plot")
    metadata, batch, series_count = samples.metadata, samples.batch, solution.series_count
    series, axes = (
        sample_series(series_count, _MAX_PANELS),
        create_number_axes(solution, metadata, options),
    )
    samples = prepare_rows(solution, samples)
    extents = [Extent(axes) for _ in series]
    for index, rows in _iterate_panel_rows(solution, samples, series, axes):
        extents[index].add(rows)
    panels = {
        i: SeriesPanel(
            solution.subset(series[i : i + 1]),
            metadata,
            extent,
            forecast,
            int(series[i]),
            (90, 140),
        )
        for i, extent in enumerate(extents)
        if not extent.get_empty_axis()
    }
    subset = solution.subset(series)
    has_rows = any(extent.row_count for extent in extents)
    if not has_rows and (not series_count or subset.row_counts.any()):
        raise DataError(NO_ROWS_MESSAGE)
    for index, rows in _iterate_panel_rows(solution, samples, series, axes):
        if index in panels:
            panels[index].add(rows)
    outliers: dict[int, list[PlotRows]] = {}
    if outlier_samples := diagnosis and diagnosis.select_outliers():
        for index, rows in _iterate_panel_rows(solution, outlier_samples, series, axes):
            outliers.setdefault(index, []).append(rows)

    has_prediction_band = forecast.band == "prediction" and not metadata.noise.is_per_row
    figure = create_figure(pyplot)
    column_count = len(series) if len(series) <= 3 else math.ceil(math.sqrt(len(series)))
    row_count = math.ceil(len(series) / column_count)
    width, height = column_count * _PANEL_INCHES[0], row_count * _PANEL_INCHES[1]
    figure.set_size_inches(max(width, 6), height + 0.9)
    x_labels = {panel.scale.label for panel in panels.values()}
    for index, title in enumerate(format_panel_titles(subset, samples, series)):
        ax = figure.add_subplot(row_count, column_count, index + 1)
        ax.set_title(title, fontsize="medium", parse_math=False)
        ax.tick_params(which="both", labelsize="small")
        for axis in (ax.xaxis, ax.yaxis):
            axis.offsetText.set_fontsize("small")
        if index in panels:
            _draw_batch_panel(
                ax, panels[index], has_prediction_band, outliers.get(index, []), options.color
            )
            if len(x_labels) > 1:
                ax.set_xlabel(panels[index].scale.label, fontsize="x-small", parse_math=False)
        else:
            ax.set(xticks=[], yticks=[])
        if not subset.is_fitted[index]:
            draw_status(ax, subset.status_texts[index])
        elif not extents[index].row_count:
            draw_status(ax, "no rows given")
        elif name := extents[index].get_empty_axis():
            draw_status(ax, f"no positive {name} for the log axis")

    size_text = describe_sample(batch, series, series_count)
    degree = "" if solution.model.has_auto_degree else f"degree {solution.model.degree} "
    outlier_note = "; outliers circled" * bool(outliers)
    level = format_level(forecast.level)
    bands = forecast.curve_band + " and prediction" * has_prediction_band
    title = f"{size_text}: {degree}fits with {level} {bands} bands{outlier_note}"
    if solution.model.periods:
        title += "; black lines are trends"
    if (pieces := solution.model.pieces) and subset.knot_counts.any():
        title += "\ngrey lines mark knots" + ", with shaded 95% intervals" * pieces.is_searched
    if len(forecast.x):
        title += f"\ndiamonds mark forecasts, with {level} {forecast.band} intervals"
    if any(panel.markers.has_edge_points for panel in panels.values()):
        title += "\ntriangles on an edge mark values ≤ 0"
    figure.suptitle(title, wrap=True)
    x_label = x_labels.pop() if len(x_labels) == 1 else escape_unprintable(metadata.x_name)
    figure.supxlabel(x_label, fontsize="medium", parse_math=False)
    figure.supylabel(escape_unprintable(metadata.y_name), fontsize="medium", parse_math=False)
    return figure


def sample_series(series_count: int, limit: int) -> Array:
    return np.linspace(0, series_count - 1, min(series_count, limit)).round().astype(np.int64)


def describe_sample(batch: Batch, series: Array, series_count: int) -> str:
    text = format_series_count(batch, series_count)
    return text if len(series) == series_count else f"{len(series)} of {text}, evenly spaced"


def _iterate_panel_rows(
    solution: Solution, samples: Dataset, series: Array, axes: AxisPair
) -> Iterator[tuple[int, PlotRows]]:
    for index, block in iterate_series(samples, samples.batch, series):
        for rows in iterate_plot_rows(block, solution, samples.metadata, with_residuals=False):
            yield index, convert_rows(rows, solution, axes)


def format_panel_titles(subset: Solution, samples: Dataset, series: Array) -> list[str]:
    keys, titles = samples.batch.keys, format_series_names(samples.batch, series)
    if keys is not None and not any(dtype.is_numeric() for dtype in keys.dtypes):
        titles = [", ".join(row) for row in format_series_cells(samples.batch, series)[1]]
    for index in np.flatnonzero(subset.model.has_auto_degree & (subset.degree >= 0)):
        titles[index] += f" (degree {subset.degree[index]})"
    return [textwrap.fill(title, 32, max_lines=2) for title in titles]


def draw_status(ax: Axes, status: str) -> None:
    ax.set_facecolor("#f3f3f3")
    text = textwrap.fill(status, 24)
    ax.text(
        0.5, 0.8, text, c=CURVE_COLOUR, ha="center", va="center", transform=ax.transAxes, zorder=5
    )


def plot_approximation(
    solution: Solution, samples: Dataset, max_error: float, is_function: bool, pyplot: bool
) -> Figure:
    """Draw the curve above, and its error below."""
    metadata = samples.metadata
    parts = [rows[:3] for rows in _iterate_rows(solution, samples)]
    if not parts:
        raise DataError(NO_ROWS_MESSAGE)
    x, y, residuals = map(np.concatenate, zip(*parts, strict=True))
    scale = XScale(solution, metadata, x.min(), x.max())
    grid = scale.resolve_knots(np.linspace(x.min(), x.max(), CURVE_POINTS))
    x, figure = scale.transform_x(x), create_figure(pyplot)
    curve_ax, error_ax = figure.subplots(2, sharex=True)
    for ax, values in ((curve_ax, y), (error_ax, -residuals)):
        if is_function:
            ax.plot(x, values, color=DATA_COLOUR, lw=3 if ax is curve_ax else 1.2, label="function")
        else:
            scatter = Scatter(len(x), (x.min(), x.max()), (values.min(), values.max()), 160)
            scatter.add(x, values)
            scatter.draw(ax, f"{len(x):,} rows")
    curve, degree = (
        solution.curves.evaluate(scale.convert_to_points(grid))[0],
        solution.model.degree,
    )
    curve_ax.plot(
        scale.transform_x(grid), curve, color=CURVE_COLOUR, lw=1.2, label=f"degree {degree}"
    )
    draw_knots(curve_ax, scale)
    draw_knots(error_ax, scale, is_labelled=False)
    for side in (-1, 1):
        limit = error_ax.axhline(side * max_error, color=CURVE_COLOUR, lw=1, ls="--")
    _label_axes(curve_ax, error_ax, scale, metadata, "approximation error")
    handles, labels = curve_ax.get_legend_handles_labels()
    labels.append(f"max_error {format_upper_bound(max_error)}")
    figure.legend([*handles, limit], labels, loc="outside upper center", ncols=4, frameon=False)
    return figure
