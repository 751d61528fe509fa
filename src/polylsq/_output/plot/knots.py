"""What a piecewise fit adds to a plot: a grid that resolves its knots, gaps, and knot markers."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from polylsq._core.dataset import Floats
from polylsq._core.messages import format_count
from polylsq._output.pieces import get_knot_positions
from polylsq._output.plot.axis import NumberAxis
from polylsq._regression.chebyshev import split_double_double
from polylsq._regression.solving import Solution
lazy from polylsq._output.plot.elements import XScale

_KNOT_COLOUR = "#444444"
_MAX_KNOT_LINES = 20  # more knots are ticks at the bottom of the axes
_TICK_HEIGHT = 0.025  # as a fraction of the axes
_POINTS_PER_DEGREE, _MAX_GRID_POINTS = 4, 50_000  # in each piece, and in all


class Knots(NamedTuple):
    """The knots of one series, as offsets from `compute_x_offsets`."""

    positions: Floats
    limits: Floats  # shape (knots, 2); NaN for a given knot
    has_jumps: bool
    degree: int

    @classmethod
    def from_solution(cls, solution: Solution, is_time: bool) -> Knots:
        if not (pieces := solution.model.pieces):
            return NO_KNOTS
        pairs = get_knot_positions(solution)[0, : solution.knot_counts[0]]
        offsets = (pairs - split_double_double(solution.origin if is_time else 0)).sum(axis=2)
        return cls(offsets[:, 0], offsets[:, 1:], pieces.continuity < 0, solution.model.degree)

    def refine_grid(self, grid: Floats, resolution: float) -> Floats:
        """Add a point `resolution` from each side of each knot, and several in each piece."""
        knots = self.positions[(grid[0] < self.positions) & (self.positions <= grid[-1])]
        if not len(knots):
            return grid
        ends = np.r_[grid[0], knots, grid[-1]]
        count = min(_POINTS_PER_DEGREE * self.degree, _MAX_GRID_POINTS // len(ends))
        inner = np.linspace(ends[:-1], ends[1:], count + 2)[1:-1].ravel()
        # Rounding could put a nearer point on the other side of its knot.
        points = np.r_[grid, inner]
        is_near = np.searchsorted(knots, points - resolution) < np.searchsorted(
            knots, points + resolution
        )
        return np.unique(np.r_[points[~is_near], knots - resolution, knots + resolution])

    def restore(self, axis: NumberAxis) -> Knots:
        """Convert from the scale of the fit to the caller's units."""
        if not axis.transform:
            return self
        order = np.argsort(positions := axis.restore(self.positions))
        return self._replace(positions=positions[order], limits=axis.restore(self.limits)[order])


NO_KNOTS = Knots(np.empty(0), np.empty((0, 2)), False, 0)


def draw_knots(ax: Axes, scale: XScale, is_labelled: bool = True) -> None:
    """Mark each knot of `scale`, and shade its confidence interval."""
    if not (count := len(scale.knots.positions)):
        return
    is_sparse, transform = count <= _MAX_KNOT_LINES, ax.get_xaxis_transform()
    height = 1 if is_sparse else _TICK_HEIGHT
    x = np.repeat(scale.transform_x(scale.knots.positions), 3)
    ax.plot(
        x, np.tile([0, height, np.nan], count), c=_KNOT_COLOUR, transform=transform, zorder=3.5,
        ls=":" if is_sparse else "-", lw=float(np.interp(np.log10(count), [2, 3], [1, 0.2])),
        label=format_count(count, "knot") if is_labelled else None,
    )  # fmt: skip
    limits = scale.transform_x(scale.knots.limits)
    for index, (low, high) in enumerate(limits[np.isfinite(limits).all(axis=1)]):
        label = "95% knot interval" if is_labelled and not index else None
        alpha = 0.12 if is_sparse else 0.25
        ax.axvspan(low, high, 0, height, fc=_KNOT_COLOUR, alpha=alpha, lw=0, label=label, zorder=0)
