"""Partial residuals: a panel for each input, with the other inputs held at typical values.

An input's component is the fit as that input alone varies, and a row's partial residual is its
residual plus the component. Seasonal terms belong to x, and are 0 in the other components.
"""

import math
import textwrap
from abc import ABC, abstractmethod

import numpy as np
from matplotlib.axes import Axes

from polylsq._core.dataset import Floats, Points
from polylsq._output.formatting import escape_unprintable, format_level, truncate_text
from polylsq._output.plot import seasonal
from polylsq._output.plot.axis import LINEAR_AXIS
from polylsq._output.plot.elements import (
    CURVE_COLOUR,
    CURVE_POINTS,
    MAX_MARKERS,
    Scatter,
    circle_outliers,
    draw_band,
)
from polylsq._output.plot.inputs import CategoricalInput, InputRows, NumericInput, SeriesInputs
from polylsq._output.plot.knots import draw_knots
from polylsq._regression.gram.trend import DeseasonalizedSolution
from polylsq._regression.inference import Band, predict
from polylsq._regression.transformed import transform_points

_JITTER_WIDTH = 0.5  # as a fraction of the distance between levels
_MAX_LEVEL_LABELS = 12
_MAX_UNROTATED_CHARACTERS = 30


class _Component(ABC):
    """The panel of one input. `grid` has the offsets at which the component is drawn."""

    def __init__(
        self, inputs: SeriesInputs, index: int, grid: Floats, band: str, level: float
    ) -> None:
        self.inputs, self.index, self.band, self.level = inputs, index, band, level
        self.solution = DeseasonalizedSolution(inputs.solution) if index else inputs.solution
        self.is_seasonal = bool(not index and self.solution.model.periods)
        if self.is_seasonal:
            grid = seasonal.refine_grid(
                self.solution, self.create_points, grid, (grid[0], grid[-1])
            )
        self.grid = grid
        self.estimates = predict(self.solution, self.create_points(grid), 0, band, level, None)
        self.band_label = f"{format_level(level)} {band} band"
        low, high = inputs.residual_range
        values = self._evaluate_component(grid)
        y_range = np.sort(
            inputs.y_axis.restore(np.array([values.min() + low, values.max() + high]))
        )
        item = inputs.items[index]
        axes = item.axis if isinstance(item, NumericInput) else LINEAR_AXIS, inputs.y_axis
        self.scatter = Scatter(inputs.row_count, self.get_x_range(), tuple(y_range), 110, 150, axes)

    @abstractmethod
    def get_x_range(self) -> tuple[float, float]: ...

    @abstractmethod
    def transform_x(self, offsets: Floats) -> Floats: ...

    @abstractmethod
    def draw_estimates(self, ax: Axes) -> str:
        """Draw the component and the x ticks, and return the label of the x axis."""

    def create_points(self, offsets: Floats) -> Points:
        return self.inputs.create_points({self.index: offsets})

    def compute_partial_residuals(self, rows: InputRows) -> tuple[Floats, Floats]:
        offsets = rows.offsets[self.index]
        y = self.inputs.y_axis.restore(self._evaluate_component(offsets) + rows.residual)
        return self.transform_x(offsets), y

    def add(self, rows: InputRows) -> None:
        x, y = self.compute_partial_residuals(rows)
        if self.inputs.row_count > MAX_MARKERS:  # the component can peak between grid points
            y = y.clip(*map(self.inputs.y_axis.from_uniform, self.scatter.y_range))
        self.scatter.add(x, y)

    def _evaluate_component(self, offsets: Floats) -> Floats:
        """The component on the scale of the fit, where residuals add to it."""
        points = transform_points(self.solution.model, self.create_points(offsets))
        return np.asarray(self.solution.curves.evaluate(points)[0])


class _NumericComponent(_Component):
    def __init__(
        self, inputs: SeriesInputs, index: int, item: NumericInput, band: str, level: float
    ) -> None:
        self.scale = item.scale
        grid = self.scale.resolve_knots(item.axis.build_grid(item.low, item.high, CURVE_POINTS))
        super().__init__(inputs, index, grid, band, level)

    def get_x_range(self) -> tuple[float, float]:
        return self.scale.transform_x(self.grid[0]), self.scale.transform_x(self.grid[-1])

    def transform_x(self, offsets: Floats) -> Floats:
        return np.asarray(self.scale.transform_x(offsets))

    def draw_estimates(self, ax: Axes) -> str:
        estimates = self.estimates
        x, values = self.scale.transform_curve(self.grid, estimates.value[0])
        (curve,) = ax.plot(x, values, color=CURVE_COLOUR, label="fit", zorder=4)
        band = self.scale.transform_band(self.grid, estimates.low[0], estimates.high[0])
        draw_band(ax, self.band, *band, self.band_label)
        if self.is_seasonal:
            seasonal.adapt_curve(curve, self.grid, self.solution.model, self.scale)
            trend = self._predict_trend()
            columns = [trend.value[0], trend.low[0], trend.high[0]]
            seasonal.draw_trend(ax, self.scale, self.grid, columns, "without seasonal terms")
        draw_knots(ax, self.scale)
        self.scale.set_x_ticks(ax, 4)
        return self.scale.label

    def _predict_trend(self) -> Band:
        trend = DeseasonalizedSolution(self.solution)
        return predict(trend, self.create_points(self.grid), 0, self.band, self.level, None)


class _CategoricalComponent(_Component):
    """Shows only the levels that the rows of this series have."""

    def __init__(
        self, inputs: SeriesInputs, index: int, item: CategoricalInput, band: str, level: float
    ) -> None:
        self.item = item
        super().__init__(inputs, index, np.flatnonzero(item.counts).astype(float), band, level)

    def get_x_range(self) -> tuple[float, float]:
        return -0.5, len(self.grid) - 0.5

    def transform_x(self, offsets: Floats) -> Floats:
        return np.searchsorted(self.grid, offsets).astype(float)

    def compute_partial_residuals(self, rows: InputRows) -> tuple[Floats, Floats]:
        x, y = super().compute_partial_residuals(rows)
        # The jitter is a hash of the residual, so that an outlier's circle is on its marker.
        hashes = rows.residual.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return x + _JITTER_WIDTH * (hashes.view(np.int64) / 2.0**64), y

    def draw_estimates(self, ax: Axes) -> str:
        value, low, high = self.estimates.value[0], self.estimates.low[0], self.estimates.high[0]
        x, errors = np.arange(len(self.grid)), np.array([value - low, high - value])
        size = 5 if len(x) <= _MAX_LEVEL_LABELS else 2
        ax.errorbar(x, value, errors, fmt="s", ms=size, capsize=size, c=CURVE_COLOUR, zorder=4)
        ticks = x[:: math.ceil(len(x) / _MAX_LEVEL_LABELS)]
        labels = [truncate_text(self.item.levels[int(index)], 20) for index in self.grid[ticks]]
        ax.set_xticks(ticks, labels, parse_math=False)
        if len(labels) * (max(map(len, labels)) + 1) > _MAX_UNROTATED_CHARACTERS:
            for label in ax.get_xticklabels():
                label.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")
        ax.set_xlim(self.get_x_range())
        return escape_unprintable(self.item.name)


class PartialResidualPlot:
    """The panels of one series. `scan` sees every row before `add` sees any."""

    panel_inches = (3.6, 3.2)

    def __init__(self, inputs: SeriesInputs, band: str, level: float) -> None:
        self.inputs, self._band, self._level = inputs, band, level
        self._components: list[_Component] = []

    def scan(self, rows: InputRows) -> None:
        self.inputs.add(rows)

    def prepare(self) -> None:
        inputs, band, level = self.inputs, self._band, self._level
        self._components = [
            _NumericComponent(inputs, index, item, band, level)
            if isinstance(item, NumericInput)
            else _CategoricalComponent(inputs, index, item, band, level)
            for index, item in enumerate(inputs.items)
        ]

    def add(self, rows: InputRows) -> None:
        for component in self._components:
            component.add(rows)

    def draw(self, axes: list[Axes], outliers: InputRows) -> None:
        for ax, component, item in zip(axes, self._components, self.inputs.items, strict=True):
            for axis, name in zip(component.scatter.axes, "xy", strict=True):
                if axis.is_log:
                    axis.configure(ax, name)
            component.scatter.draw(ax, "partial residuals", zoom=0.8)
            label = component.draw_estimates(ax)
            if len(outliers.residual):
                circle_outliers(ax, *component.compute_partial_residuals(outliers), "outliers")
            note = f"held at {item.format_typical_value()} in other panels"
            note = textwrap.fill(note + ", without seasonal terms" * component.is_seasonal, 38)
            ax.set_title(note, fontsize="small", color="#555555", parse_math=False)
            ax.set_xlabel(label, parse_math=False)
            if ax.get_position().x0 == axes[0].get_position().x0:
                ax.set_ylabel(truncate_text(self.inputs.metadata.y_name), parse_math=False)
