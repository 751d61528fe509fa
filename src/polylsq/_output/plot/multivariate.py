"""Plots a fit with several inputs: chooses its layout, reads the rows and arranges the panels."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpec

from polylsq._core.dataset import Array, Dataset
from polylsq._core.errors import DataError
from polylsq._output.plot.elements import prepare_rows
from polylsq._output.plot.fit import (
    NO_ROWS_MESSAGE,
    create_figure,
    describe_sample,
    draw_status,
    format_panel_titles,
    sample_series,
)
from polylsq._output.plot.inputs import InputRows, SeriesInputs, is_surface
from polylsq._output.plot.options import PlotOptions
from polylsq._output.plot.partial_residuals import PartialResidualPlot
from polylsq._output.plot.surface import SurfacePlot
from polylsq._regression.diagnostics.sharded import Analysis
from polylsq._regression.grouping import iterate_series
from polylsq._regression.inference import check_band
from polylsq._regression.solving import Solution

_MAX_PANELS = 24  # in a batch, which still shows at least 2 series

type SeriesPlot = SurfacePlot | PartialResidualPlot


def check_plot_options(
    solution: Solution, band: str, level: float, options: PlotOptions, **forecast: Any
) -> None:
    """Raise for an option that has no meaning in the layout. `forecast` has `at` and its noise."""
    check_band(band, level, 0)
    layout = "contours" if is_surface(solution) else "partial residuals"
    options.reject(f"this fit, which is drawn as {layout}", *options._fields)
    cause = f"this fit is drawn as {layout}"
    for name, value in forecast.items():
        if value is not None:
            raise ValueError(f"{cause}, which show no forecasts; omit {name}, and use predict")
    for name, value, default in (("band", band, "confidence"), ("level", level, 0.95)):
        if is_surface(solution) and value != default:
            raise ValueError(f"{cause}, which have no band; omit {name}={value!r}")
    if band == "prediction":
        raise ValueError(
            f"{cause}, which are not observations, so band='prediction' does not apply; "
            "use 'confidence' or 'simultaneous'"
        )


def plot_multivariate(
    solution: Solution,
    samples: Dataset,
    ax: Axes | None,
    pyplot: bool,
    diagnosis: Analysis | None,
    band: str,
    level: float,
) -> Figure:
    """Draw one fit in the area of `ax` or in a new figure, or a batch as small multiples."""
    samples = prepare_rows(solution, samples)
    has_contours, metadata = is_surface(solution), samples.metadata
    panel_count = 2 if has_contours else 1 + len(metadata.predictors)
    series = sample_series(solution.series_count, max(_MAX_PANELS // panel_count, 2))
    subset = solution.subset(series)
    plots: dict[int, SeriesPlot] = {}
    for index in np.flatnonzero(subset.is_fitted).tolist():
        inputs = SeriesInputs(subset.subset(slice(index, index + 1)), metadata)
        plots[index] = (
            SurfacePlot(inputs) if has_contours else PartialResidualPlot(inputs, band, level)
        )
    plots = _accumulate_rows(plots, samples, series)
    if not plots and (not len(series) or subset.is_fitted.any()):
        raise DataError(NO_ROWS_MESSAGE)
    outliers = _collect_outliers(plots, diagnosis, series)

    row_count = math.ceil(panel_count / (3 if panel_count <= 9 else 5))
    shape = row_count, math.ceil(panel_count / row_count)
    width, height = (SurfacePlot if has_contours else PartialResidualPlot).panel_inches
    size = width * shape[1], height * shape[0]
    figure = create_figure(pyplot) if ax is None else ax.figure.figure
    if samples.batch.shape:
        titles = format_panel_titles(subset, samples, series)
        areas = _create_series_axes(figure, titles, size)
        figure.suptitle(describe_sample(samples.batch, series, solution.series_count))
    elif ax is None:
        figure.set_size_inches(size[0], size[1] + 0.4)
        areas = [figure.add_subplot()]
    else:
        areas = [ax]
    legend: dict[str, Any] = {}
    for index, area in enumerate(areas):
        if index not in plots:
            area.set(xticks=[], yticks=[])
            is_fitted = subset.is_fitted[index]
            draw_status(area, "no rows given" if is_fitted else subset.status_texts[index])
            continue
        axes = _split_axes(area, shape, panel_count)
        plots[index].draw(axes, outliers[index])
        handles, labels = axes[0].get_legend_handles_labels()
        legend |= zip(labels, handles, strict=True)
    if legend and ax is None:
        column_count = 5 if shape[1] > 2 or len(legend) < 5 else 3
        style: dict[str, Any] = {"ncols": column_count, "fontsize": "small", "frameon": False}
        figure.legend(legend.values(), legend, loc="outside lower center", **style)
    elif legend:
        areas[0].legend(fontsize="x-small", loc="best")
    return figure


def _iterate_rows(
    plots: dict[int, SeriesPlot], samples: Dataset, series: Array
) -> Iterator[tuple[int, InputRows]]:
    for index, block in iterate_series(samples, samples.batch, series):
        for rows in plots[index].inputs.iterate_rows(block) if index in plots else ():
            yield index, rows


def _accumulate_rows(
    plots: dict[int, SeriesPlot], samples: Dataset, series: Array
) -> dict[int, SeriesPlot]:
    """Pass over the rows twice, in bounded memory. Return the plots that have any."""
    for index, rows in _iterate_rows(plots, samples, series):
        plots[index].scan(rows)
    plots = {index: plot for index, plot in plots.items() if plot.inputs.row_count}
    for plot in plots.values():
        plot.prepare()
    for index, rows in _iterate_rows(plots, samples, series):
        plots[index].add(rows.select_valid())
    return plots


def _collect_outliers(
    plots: dict[int, SeriesPlot], diagnosis: Analysis | None, series: Array
) -> dict[int, InputRows]:
    parts = {
        index: [InputRows(np.empty((len(plot.inputs.items), 0)), np.empty(0))]
        for index, plot in plots.items()
    }
    samples = diagnosis and diagnosis.select_outliers()
    for index, rows in _iterate_rows(plots, samples, series) if samples else ():
        parts[index].append(rows.select_valid())
    return {
        index: InputRows(*map(np.hstack, zip(*rows, strict=True))) for index, rows in parts.items()
    }


def _create_series_axes(figure: Figure, titles: list[str], size: tuple[float, float]) -> list[Axes]:
    """Return axes in a titled subfigure for each series. `size` is that of one, in inches."""
    width, height = 0.85 * size[0], 0.8 * size[1] + 0.3
    column_count = max(round(math.sqrt(len(titles) * height / width)), 1)
    row_count = math.ceil(len(titles) / column_count)
    figure.set_size_inches(column_count * width, row_count * height + 0.8)
    cells, axes = figure.add_gridspec(row_count, column_count), []
    for index, title in enumerate(titles):
        subfigure = figure.add_subfigure(cells[index])
        subfigure.suptitle(title, fontsize="medium", fontweight="bold", parse_math=False)
        axes.append(subfigure.add_subplot())
    return axes


def _split_axes(ax: Axes, shape: tuple[int, int], panel_count: int) -> list[Axes]:
    """Divide the area of `ax` into panels. `ax` becomes the first."""
    figure, cell = ax.figure, ax.get_subplotspec()
    gaps: dict[str, Any] = {"wspace": 0.6, "hspace": 0.7}  # for the labels
    if cell is None:
        left, bottom, right, top = ax.get_position().extents
        grid = GridSpec(*shape, left=left, bottom=bottom, right=right, top=top, **gaps)
        boxes = [grid[index].get_position(figure.figure) for index in range(panel_count)]
        ax.set_position(boxes[0])
        axes = [ax, *(figure.add_axes(box.bounds) for box in boxes[1:])]
    else:
        if figure.figure.get_constrained_layout():  # which reserves space for the labels itself
            gaps = {"wspace": 0.04, "hspace": 0.08}
        cells = cell.subgridspec(*shape, **gaps)
        ax.set_subplotspec(cells[0])
        axes = [ax, *(figure.add_subplot(cells[index]) for index in range(1, panel_count))]
    for panel in axes:
        panel.tick_params(which="both", labelsize="small")
        for axis in (panel.xaxis, panel.yaxis):
            axis.offsetText.set_fontsize("small")
    return axes
