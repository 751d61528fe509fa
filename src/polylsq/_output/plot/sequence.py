"""The plot of `smooth` or `track`: a column for each series, and a row for each derivative.

A run is the sorted rows of one group, or of one series that has its own x (`_core/sequences.py`).
"""

import math
import textwrap
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from polylsq._core.dataset import Array, Floats
from polylsq._core.errors import DataError
from polylsq._core.model_building import build_polynomial_model
from polylsq._core.rows import as_floats
from polylsq._core.validation import parse_integer
from polylsq._output.formatting import escape_unprintable, format_number, truncate_text
from polylsq._output.plot.elements import (
    CURVE_COLOUR,
    ScaleReference,
    Scatter,
    XScale,
    compute_x_offsets,
    widen_empty_range,
)
from polylsq._output.plot.fit import create_figure
from polylsq._output.report.sequence import describe_unit, format_title, get_derivative_name
from polylsq._output.report.track import format_series_titles
from polylsq._output.sequence import SequenceResult

_MAX_COLUMNS, _MAX_PANELS = 4, 16
_BAND_POINTS, _MAX_FULL_SIZE_MARKERS = 2000, 40
_MARKER_STYLES: dict[str, dict[str, Any]] = {
    "outlier": {"marker": "x", "color": "black", "ms": 6, "mew": 1.2},
    "reacquired": {"marker": "o", "color": "#1a8a4a", "ms": 10, "mew": 1.6, "mfc": "none"},
    "above the axis": {"marker": "^", "color": "black", "ms": 6, "clip_on": False},
    "below the axis": {"marker": "v", "color": "black", "ms": 6, "clip_on": False},
}


class _Series:
    """One series of one group, in order of x."""

    def __init__(self, result: SequenceResult, run: int, column: int) -> None:
        measured = result.measured_rows or result.sorted_rows
        self.result, self.measured = result, measured
        sorted_rows = measured.replace_x_with_order_by()
        self.rows, x = sorted_rows.get_row_indices(run), sorted_rows.x.values
        self.series = column if measured.x.values.ndim == 1 else run
        x = x[self.rows] if x.ndim == 1 else x[self.rows, run]
        start = Fraction(x[0].item()) * Fraction(sorted_rows.x.tick)
        model = result.model
        if sorted_rows.order_by is not None:  # for the unit of its axis
            model = build_polynomial_model(0, None, None, None, None, sorted_rows.metadata.x_axis)
        reference = ScaleReference(start, model)
        x = as_floats(compute_x_offsets(x, sorted_rows.x.tick, reference, sorted_rows.metadata))
        self.estimate_rows, at, ends = self.rows, x + float(result.horizon), x[[0, -1]]
        if result.has_points:
            points = result.sorted_rows.x
            self.estimate_rows = result.sorted_rows.get_row_indices(
                0 if measured.keys is None else run
            )
            at = compute_x_offsets(
                points.values[self.estimate_rows], points.tick, reference, measured.metadata
            )
            ends = np.concatenate([ends, at])
        self.scale = XScale(reference, sorted_rows.metadata, ends.min(), ends.max())
        self.x, self.at = self.scale.transform_x(x), self.scale.transform_x(at)

    def draw_measurements(self, ax: Axes, estimate_limits: list[float]) -> None:
        """Also set the y axis, to cover `estimate_limits` and the rows that were not rejected."""
        y = self.measured.y[self.rows, self.series]
        x, y = self.x[is_finite := np.isfinite(y)], y[is_finite]
        masks = {label: mask[is_finite] for label, mask in self._find_marked_rows().items()}
        kept = y if masks["outlier"].all() else y[~masks["outlier"]]
        _set_y_limits(ax, estimate_limits + ([kept.min(), kept.max()] if len(y) else []))
        if not len(y):
            return
        low, high = ax.get_ylim()
        is_visible = (low <= y) & (y <= high)
        visible = y[is_visible]
        scatter = Scatter(len(visible), (x[0], x[-1]), (visible.min(), visible.max()), 200)
        scatter.add(x[is_visible], visible)
        scatter.draw(ax, "measurements", zoom=0.85)
        masks = {label: mask & is_visible for label, mask in masks.items()}
        masks |= {"above the axis": y > high, "below the axis": y < low}
        for label, mask in masks.items():
            if not (count := int(np.count_nonzero(mask))):
                continue
            style: dict[str, Any] = _MARKER_STYLES[label] | {"rasterized": count > _BAND_POINTS}
            if count > _MAX_FULL_SIZE_MARKERS:  # full-size markers would hide the track
                style |= {"ms": style["ms"] * 0.6, "mew": 0.6}
            ax.plot(x[mask], y[mask].clip(low, high), ls="", label=label, zorder=3, **style)

    def _find_marked_rows(self) -> dict[str, Array]:
        result = self.result
        if result.is_track:
            codes, names = result.status_codes[self.rows, 0], result.status_names
            return {status: codes == names.index(status) for status in ("outlier", "reacquired")}
        if (is_rejected := result.states.is_rejected) is None:
            return {"outlier": np.zeros(len(self.rows), bool)}
        is_rejected = self.measured.restore_order(is_rejected, False)
        return {"outlier": is_rejected[self.rows, self.series]}

    def draw_estimate(self, ax: Axes, order_index: int) -> list[float]:
        """Return the y range of the estimate, excluding its initial transient."""
        result, rows = self.result, self.estimate_rows
        value = result.get_array("value")[rows, self.series, order_index]
        if np.isnan(value).all():
            ax.text(
                0.5, 0.9, "no estimates", color=CURVE_COLOUR, ha="center", transform=ax.transAxes
            )
            return []
        label = "track" if result.is_track else "smooth"
        # A line alone would hide where the few points of `at` are.
        marker = "o" if result.has_points and len(rows) <= _MAX_FULL_SIZE_MARKERS else ""
        ax.plot(
            self.at, value, color=CURVE_COLOUR, lw=1.2, marker=marker, ms=4, label=label, zorder=4
        )
        band_rows = np.unique(np.linspace(0, len(value) - 1, _BAND_POINTS).round().astype(np.intp))
        half_width = result.compute_half_width(rows[band_rows])[:, self.series, order_index]
        if np.isnan(half_width).all():
            return [np.nanmin(value), np.nanmax(value)]
        low, high = value[band_rows] - half_width, value[band_rows] + half_width
        label = f"{format_number(100 * result.level, 12)}% confidence band"
        at = self.at[band_rows]
        ax.fill_between(at, low, high, color=CURVE_COLOUR, alpha=0.25, lw=0, label=label)
        if len(at) == 1:  # the band of a single point has no area
            ax.vlines(at, low, high, color=CURVE_COLOUR, alpha=0.25, lw=6)
        margin = 1.5 * float(np.nanmedian(half_width))
        stderr = result.get_array("stderr")[rows, self.series, order_index]
        # A centred window is full from the first row, so it has no transient.
        has_transient = result.is_track or np.isnan(stderr[0])
        steady_values = value[_find_transient_end(stderr) if has_transient else 0 :]
        return [np.nanmin(steady_values) - margin, np.nanmax(steady_values) + margin]


def _set_y_limits(ax: Axes, values: list[float]) -> None:
    if values:
        low, high = widen_empty_range(min(values), max(values))
        ax.set_ylim(low - (high - low) / 20, high + (high - low) / 20)


def _find_transient_end(stderr: Floats) -> int:
    """The first row after the initial ones whose `stderr` is far above the median."""
    transient_rows = np.flatnonzero(~(stderr[: len(stderr) // 10] <= 4 * np.nanmedian(stderr)))
    start = int(transient_rows[-1]) + 1 if len(transient_rows) else 0
    return 0 if np.isnan(stderr[start:]).all() else start


def _select_derivatives(
    result: SequenceResult, derivative: int | None, is_single_panel: bool
) -> list[int]:
    """The derivative orders that get a panel. The panel of order 0 shows the measurements."""
    if result.derivative is not None:
        return sorted({0, result.derivative})
    if derivative is not None:
        return [parse_integer(derivative, "derivative", 0, result.model.degree)]
    return [0] if is_single_panel else list(range(min(result.model.degree, 2) + 1))


def plot_sequence(
    result: SequenceResult, ax: Axes | None, pyplot: bool, derivative: int | None = None
) -> Figure:
    sorted_rows = result.measured_rows or result.sorted_rows
    orders = _select_derivatives(result, derivative, ax is not None)
    series_per_run = sorted_rows.runs.y.shape[1]
    runs = np.flatnonzero(np.diff(sorted_rows.runs.bounds))
    if not (series_count := len(runs) * series_per_run):
        raise DataError("no row is in use, so there is nothing to plot")
    if ax is not None:
        if series_count > 1:
            raise ValueError(f"{series_count:,} series need a figure of their own; omit ax")
        _draw_column(_Series(result, runs[0], 0), [ax], orders[-1:], True)
        ax.legend(fontsize="small", loc="best" if len(sorted_rows.y) < 20_000 else "upper left")
        return ax.figure.figure

    max_panels = _MAX_PANELS if len(orders) == 1 else _MAX_COLUMNS
    selected = (
        np.linspace(0, series_count - 1, min(series_count, max_panels)).round().astype(np.intp)
    )
    is_one_row = len(selected) <= 3 or len(orders) > 1
    column_count = len(selected) if is_one_row else math.ceil(len(selected) ** 0.5)
    row_count = -(-len(selected) // column_count) * len(orders)
    figure = create_figure(pyplot)
    figure.set_size_inches(max(9, 3.8 * column_count), max(5, 2.2 * row_count + 1))
    grid = figure.add_gridspec(row_count, column_count)
    titles = format_series_titles(
        result, runs[selected // series_per_run], selected % series_per_run
    )
    for panel_index, (series_index, name) in enumerate(zip(selected, titles, strict=True)):
        row, column = divmod(panel_index, column_count)
        axes = [figure.add_subplot(grid[row, column])]
        axes += [figure.add_subplot(grid[k, column], sharex=axes[0]) for k in range(1, len(orders))]
        axes[0].set_title(textwrap.fill(name, 40, max_lines=2), fontsize="medium", parse_math=False)
        series = _Series(
            result, runs[series_index // series_per_run], series_index % series_per_run
        )
        _draw_column(series, axes, orders, column == 0, 8 if column_count == 1 else 4)
    title = format_title(result)
    if len(selected) < series_count:
        title += f"; {len(selected)} of {series_count:,} series, evenly chosen"
    figure.suptitle(textwrap.fill(title, 95), fontsize="medium", parse_math=False)
    legend_entries: dict[str, Any] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        legend_entries.update(zip(labels, handles, strict=True))
    style: dict[str, Any] = {"ncols": 5 if len(legend_entries) <= 5 else 4, "frameon": False}
    figure.legend(legend_entries.values(), legend_entries, loc="outside lower center", **style)
    return figure


def _draw_column(
    series: _Series,
    axes: list[Axes],
    orders: Sequence[int],
    shows_y_labels: bool,
    max_ticks: int = 8,
) -> None:
    result, unit = series.result, truncate_text(describe_unit(series.result), 20)
    y_name = (
        "value" if result.series.shape else escape_unprintable(result.sorted_rows.metadata.y_name)
    )
    for ax, order in zip(axes, orders, strict=True):
        y_limits = []
        if result.is_track or order == result.derivative:
            y_limits = series.draw_estimate(ax, order if result.is_track else 0)
        if order:
            _set_y_limits(ax, y_limits)
            ax.axhline(0, color="#999999", lw=0.6, zorder=0)
        else:
            series.draw_measurements(ax, y_limits)
        if shows_y_labels:
            power = {1: "", 2: "²", 3: "³"}.get(order, f"^{order}")
            name = f"{get_derivative_name(order)} (per {unit}{power})"
            ax.set_ylabel(name if order else y_name, parse_math=False)
        ax.tick_params(labelbottom=ax is axes[-1])
        ax.xaxis.offsetText.set_visible(ax is axes[-1])
    series.scale.set_x_ticks(axes[-1], max_ticks)
    axes[-1].set_xlabel(series.scale.label, parse_math=False)
