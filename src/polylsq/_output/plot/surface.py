"""A surface in two variables: contours of the fit, and a map of its residuals.

Covariates are held at typical values in the contours, and seasonal terms are 0 there. The residuals
are those of the whole model.
"""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize

from polylsq._core.dataset import Array, Floats
from polylsq._core.messages import format_count
from polylsq._output.formatting import truncate_text
from polylsq._output.plot.elements import MAX_MARKERS, circle_outliers, widen_empty_range
from polylsq._output.plot.inputs import InputRows, SeriesInputs
from polylsq._regression.gram.trend import DeseasonalizedSolution
from polylsq._regression.transformed import evaluate_curves

_CONTOUR_POINTS = 150  # along each axis
_MAX_POSITIONS = 3000  # more markers would hide the contours
_SCATTER_BINS, _MAX_IMAGE_BINS = 100, 512  # along each axis
_MAX_ASPECT = 5  # a more elongated grid is stretched to fill its axes
_COLOUR_LIMIT = 6  # times the median absolute residual: 4 sigma for normal noise
_RESIDUAL_COLOURS, _BLANK_COLOUR = "RdBu_r", "#c9c9c9"  # a zero residual is white


class _GridDetector:
    """Finds the coordinates of a rectilinear grid, whichever arrays or blocks hold them."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._cell_count = math.prod(shape) if shape else 0
        self.coordinates, self._change_counts = [np.empty(0), np.empty(0)], np.zeros(2)

    @property
    def is_grid(self) -> bool:
        return 0 < math.prod(map(len, self.coordinates)) <= self._cell_count

    @property
    def horizontal_variable(self) -> int:
        """The index of the variable along the last axis, which changes the most often."""
        return int(self._change_counts.argmax()) if self.is_grid else 0

    @property
    def has_pixel_indices(self) -> bool:
        return self.is_grid and any(
            all(np.array_equal(c, start + np.arange(len(c))) for c in self.coordinates)
            for start in (0, 1)
        )

    def add(self, offsets: Floats) -> None:
        if not self._cell_count or math.prod(map(len, self.coordinates)) > self._cell_count:
            return
        for index, values in enumerate(offsets[:2]):
            values = values[np.isfinite(values)]
            self._change_counts[index] += np.count_nonzero(values[1:] != values[:-1])
            self.coordinates[index] = np.union1d(self.coordinates[index], values)


class _ResidualMap:
    """Accumulates the mean residual in each bin. Axis 0 is the first variable."""

    def __init__(self, edges: list[Floats]) -> None:
        self.edges = edges
        self.sums, self.counts = np.zeros((2, len(edges[0]) - 1, len(edges[1]) - 1))

    def add(self, rows: InputRows) -> None:
        first, second = (
            np.searchsorted(edges[1:-1], offsets, "right")
            for edges, offsets in zip(self.edges, rows.offsets, strict=False)
        )
        bins, shape = first * self.sums.shape[1] + second, self.sums.shape
        self.sums += np.bincount(bins, rows.residual, self.sums.size).reshape(shape)
        self.counts += np.bincount(bins, minlength=self.sums.size).reshape(shape)

    def find_occupied_centres(self) -> Floats:
        pairs = zip(self.edges, np.nonzero(self.counts), strict=True)
        return np.array([(edges[bins] + edges[bins + 1]) / 2 for edges, bins in pairs])

    def compute_means(self) -> Any:
        return np.ma.masked_array(self.sums / np.maximum(self.counts, 1), self.counts == 0)


def _compute_cell_edges(centres: Floats) -> Floats:
    """Edges midway between the centres, with adjacent cells merged above `_MAX_IMAGE_BINS`."""
    if len(centres) == 1:
        return np.array(widen_empty_range(centres[0], centres[0]))
    half_steps = np.diff(centres) / 2
    lower_edges = centres - np.append(half_steps[0], half_steps)
    stride = math.ceil(len(centres) / _MAX_IMAGE_BINS)
    return np.append(lower_edges[::stride], centres[-1] + half_steps[-1])


class SurfacePlot:
    """The two panels of one series. `scan` sees every row before `add` sees any."""

    panel_inches = (5.2, 4.3)

    def __init__(self, inputs: SeriesInputs) -> None:
        self.inputs, self._grid = inputs, _GridDetector(inputs.metadata.grid_shape)
        self._map: _ResidualMap | None = None
        self._samples: list[Floats] = []  # each has the two variables and the residual
        self._rng = np.random.default_rng(0)

    def scan(self, rows: InputRows) -> None:
        self.inputs.add(rows)
        self._grid.add(rows.offsets)

    def prepare(self) -> None:
        self._ranges = [widen_empty_range(item.low, item.high) for item in self.inputs.variables]
        if self._grid.is_grid:
            self._map = _ResidualMap(list(map(_compute_cell_edges, self._grid.coordinates)))
            self._ranges = [(edges[0], edges[-1]) for edges in self._map.edges]
        elif self.inputs.row_count > MAX_MARKERS:
            edges = [np.linspace(*ends, _SCATTER_BINS + 1) for ends in self._ranges]
            self._map = _ResidualMap(edges)
        horizontal = self._grid.horizontal_variable
        self._axis_order = horizontal, 1 - horizontal

    def add(self, rows: InputRows) -> None:
        selection: slice | Array = slice(None)
        if self._map:
            self._map.add(rows)
            if (fraction := _MAX_POSITIONS / self.inputs.row_count) < 1:
                selection = np.flatnonzero(self._rng.random(len(rows.residual)) < fraction)
        self._samples.append(np.vstack([rows.offsets[:2, selection], rows.residual[selection]]))

    def draw(self, axes: list[Axes], outliers: InputRows) -> None:
        fit_ax, residual_ax = axes
        residual_ax.sharex(fit_ax)
        residual_ax.sharey(fit_ax)
        samples = np.hstack(self._samples)
        self._draw_contours(fit_ax, samples)
        self._draw_positions(fit_ax, samples)
        title = self._draw_residuals(residual_ax, samples)
        if count := len(outliers.residual):
            x, y = self._transform_offsets(outliers.offsets)
            circle_outliers(residual_ax, x, y)
            title += f"\n{format_count(count, 'outlier')} circled"
        residual_ax.set_title(title, fontsize="medium")
        fit_ax.set_title(self._format_fit_title(), fontsize="medium", parse_math=False)
        for ax in axes:
            self._format_axes(ax)
        residual_ax.set_ylabel("")  # it would adjoin the label of the contours' colour bar
        if self._grid.has_pixel_indices:  # row 0 of an image is at the top
            fit_ax.invert_yaxis()

    def _transform_offsets(self, offsets: Any) -> list[Floats]:
        """The horizontal and vertical coordinates of the offsets of the two variables."""
        return [self.inputs.variables[i].scale.transform_x(offsets[i]) for i in self._axis_order]

    def _orient_image(self, image: Array) -> Array:
        """Transpose an image, whose axis 0 is the first variable, so that axis 0 is vertical."""
        return image.transpose(self._axis_order[::-1])

    def _evaluate_surface(self, first: Floats, second: Floats) -> Floats:
        points = self.inputs.create_points({0: first, 1: second})
        return np.asarray(
            evaluate_curves(DeseasonalizedSolution(self.inputs.solution), points, 0)[0]
        )

    def _draw_contours(self, ax: Axes, samples: Floats) -> None:
        margin = 0 if self._map else 0.04  # padding for the markers
        grids = [
            np.linspace(low - margin * (high - low), high + margin * (high - low), _CONTOUR_POINTS)
            for low, high in self._ranges
        ]
        values = self._orient_image(self._evaluate_surface(grids[0][:, None], grids[1]))
        # The levels span the fit at the rows, as it can be extreme in a corner that has none.
        positions = self._map.find_occupied_centres() if self._map else samples[:2]
        fitted = self._evaluate_surface(*positions)
        low, high = widen_empty_range(fitted.min(), fitted.max())
        locator = ticker.MaxNLocator(12, steps=[1, 2, 2.5, 5, 10])
        levels = np.asarray(locator.tick_values(low, high))
        extend = _choose_extension(values, levels[0], levels[-1])
        contours = ax.contourf(*self._transform_offsets(grids), values, levels, extend=extend)
        _add_colour_bar(ax, contours, truncate_text(self.inputs.metadata.y_name), extend)

    def _draw_positions(self, ax: Axes, samples: Floats) -> None:
        if not (self._map and self._grid.is_grid):
            size = float(np.interp(np.log10(samples.shape[1]), [1, 3.5], [6, 1.5]))
            x, y = self._transform_offsets(samples)
            ax.plot(x, y, "o", ms=size, c="black", mec="white", mew=size / 8, alpha=0.8)
        elif not self._map.counts.all():
            is_blank = np.ma.masked_not_equal(self._orient_image(self._map.counts), 0)
            edges, white = self._transform_offsets(self._map.edges), ListedColormap(["white"])
            ax.pcolormesh(*edges, is_blank, cmap=white, alpha=0.6, rasterized=True)

    def _draw_residuals(self, ax: Axes, samples: Floats) -> str:
        """Return the title of the panel."""
        means = self._map.compute_means() if self._map else None
        residuals = samples[2] if means is None else means.compressed()
        magnitudes = np.abs(residuals)
        # A few outliers must not take up the whole scale.
        limit = min(magnitudes.max(), _COLOUR_LIMIT * np.median(magnitudes) or math.inf) or 1
        style: dict[str, Any] = {"cmap": _RESIDUAL_COLOURS, "norm": Normalize(-limit, limit)}
        title = f"residuals of {self.inputs.row_count:,} points"
        artist: ScalarMappable
        if self._map and means is not None:
            edges = self._transform_offsets(self._map.edges)
            artist = ax.pcolormesh(*edges, self._orient_image(means), rasterized=True, **style)
            ax.set_facecolor(_BLANK_COLOUR)
            if self._map.counts.max() > 1:
                title += ", binned means"
        else:
            order = np.argsort(magnitudes)  # the largest are drawn on top
            size = float(np.interp(np.log10(len(order)), [1, 2, 3, 4.3], [7, 6, 4, 2]))
            x, y = self._transform_offsets(samples[:, order])
            style |= {"edgecolors": "#777777", "linewidths": 0.4 if len(order) <= 2000 else 0}
            artist = ax.scatter(x, y, size**2, residuals[order], **style)
        _add_colour_bar(ax, artist, "residual", _choose_extension(residuals, -limit, limit))
        return title

    def _format_fit_title(self) -> str:
        solution = self.inputs.solution
        degrees = solution.model.degrees
        title = f"degree {degrees or solution.get_degree()} fit"
        if solution.model.periods:
            title += ",\nwithout seasonal terms"
        if self._map and not self._grid.is_grid:
            title += "\nwith a sample of the points"
        held = [
            f"{truncate_text(item.name, 24)} = {item.format_typical_value()}"
            for item in self.inputs.covariates
        ]
        return f"{title}\n{textwrap.fill('at ' + ', '.join(held), 48)}" if held else title

    def _format_axes(self, ax: Axes) -> None:
        scales = [self.inputs.variables[index].scale for index in self._axis_order]
        for axis, scale in zip((ax.xaxis, ax.yaxis), scales, strict=True):
            scale.set_ticks(axis, 5)
            axis.set_label_text(scale.label, parse_math=False)
        if self._grid.is_grid and all(scale.axis.kind == "number" for scale in scales):
            width, height = (len(self._grid.coordinates[index]) for index in self._axis_order)
            if 1 / _MAX_ASPECT <= height / width <= _MAX_ASPECT:
                ax.set_box_aspect(height / width)  # square cells


def _choose_extension(values: Floats, low: float, high: float) -> str:
    """The ends of a colour bar that need an arrow, for values outside [low, high]."""
    index = int(values.min() < low) + 2 * int(values.max() > high)
    return ("neither", "min", "max", "both")[index]


def _add_colour_bar(ax: Axes, artist: ScalarMappable, label: str, extend: str) -> None:
    bar = ax.figure.colorbar(artist, cax=ax.inset_axes((1.03, 0, 0.045, 1)), extend=extend)
    bar.set_label(label, parse_math=False)
    bar.ax.tick_params(labelsize="small")
    bar.ax.yaxis.set_offset_position("left")
    bar.ax.yaxis.offsetText.set_fontsize("small")
