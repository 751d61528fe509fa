"""What a seasonal fit adds to the plot of a curve: a grid that resolves its cycles, and a trend."""

import itertools
import math
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from polylsq._core.dataset import Floats, Points
from polylsq._core.model import Model
from polylsq._output.plot.elements import XScale
from polylsq._regression.solving import Solution

_TREND_COLOUR = "#1a1a1a"
_POINTS_PER_CYCLE = 16  # a sampled peak is then within 2% of the amplitude
_MAX_GRID_POINTS = 100_000
_EXTREME_BINS, _SAMPLES_PER_BIN = 1000, 500


def refine_grid(
    solution: Solution,
    create_points: Callable[[Floats], Points],
    grid: Floats,
    data_range: tuple[float, float],
) -> Floats:
    """Add offsets to `grid` until it resolves the highest harmonic.

    The data and the forecasts on each side are refined separately, as a forecast may be distant.
    """
    wavelength = min(float(p.length) / p.harmonic_count for p in solution.model.periods)
    ends, parts = np.unique([grid[0], *data_range, grid[-1]]), [grid]
    for low, high in itertools.pairwise(ends):
        point_count = _POINTS_PER_CYCLE * (high - low) / wavelength
        if point_count <= _MAX_GRID_POINTS:
            parts.append(np.linspace(low, high, math.ceil(point_count) + 1))
        else:
            parts.append(_find_extremes(solution, create_points, low, high))
    return np.unique(np.concatenate(parts))


def _find_extremes(
    solution: Solution, create_points: Callable[[Floats], Points], low: float, high: float
) -> Floats:
    """The offsets of the curve's minimum and maximum in each bin, for cycles under a pixel wide."""
    # Evenly spaced samples would alias.
    fractions = np.random.default_rng(0).random((_EXTREME_BINS, _SAMPLES_PER_BIN))
    bins = np.arange(_EXTREME_BINS)
    offsets = low + (bins[:, None] + fractions) * ((high - low) / _EXTREME_BINS)
    values = solution.curves.evaluate(create_points(offsets.ravel())).reshape(offsets.shape)
    return np.asarray(offsets[bins, [values.argmin(axis=1), values.argmax(axis=1)]].ravel())


def draw_trend(ax: Axes, scale: XScale, offsets: Floats, trend: list[Floats], label: str) -> None:
    """`trend` has the values and the two limits of the band."""
    x, value, low, high = scale.transform_curve(offsets, *trend)
    ax.fill_between(x, low, high, color=_TREND_COLOUR, alpha=0.25, lw=0, zorder=4)
    (line,) = ax.plot(x, value, color=_TREND_COLOUR, lw=1.2, label=label, zorder=4.5)
    if ax.images or any(isinstance(item, QuadMesh) for item in ax.collections):
        # A histogram of the rows is as dark as the line.
        line.set_path_effects([withStroke(linewidth=2.6, foreground="white")])


def adapt_curve(curve: Line2D, grid: Floats, model: Model, scale: XScale) -> None:
    """Thin a curve with many cycles, or reduce it to its envelope, so that the rows show."""
    if scale.envelope_width:
        values = np.asarray(curve.get_ydata())[~np.isnan(curve.get_xdata())]  # without the gaps
        x, low, high = scale.transform_band(grid, values, values)
        curve.set_data(np.r_[x, np.nan, x], np.r_[low, np.nan, high])
        curve.set(linewidth=1, label=f"envelope of the {curve.get_label()}")
    else:
        cycle_count = scale.span / min(float(period.length) for period in model.periods)
        curve.set_linewidth(float(np.interp(cycle_count, [10, 100], [1.3, 0.6])))
