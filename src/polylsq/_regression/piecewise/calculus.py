"""Roots and extrema of piecewise curves. Here x is relative to its series' anchor.

The end pieces extend to infinity, and a knot belongs to the piece on its right. Arrays have a row
for each series, padded with NaN.
"""

import numpy as np

from polylsq._core.dataset import Array, Floats, Points
from polylsq._regression.chebyshev import Curves
from polylsq._regression.piecewise.curves import PiecewiseCurves
from polylsq._regression.polynomial import calculus
from polylsq._regression.solving import Solution

_ROUNDING = 4 * np.finfo(float).eps


class PiecewiseProfile:
    """The jumps, flat pieces and turning points of a derivative of a solution's curves.

    A jump or a variation below `tolerance` is the rounding error of y, and counts as zero.
    """

    def __init__(self, solution: Solution, order: int) -> None:
        curves = solution.curves.differentiate(order, solution.model.unit).remove_anchor()
        assert isinstance(curves, PiecewiseCurves) and solution.model.pieces
        self.curves, self.ends, pieces = curves, solution.x_offsets, curves.polynomials
        self.shape = shape = solution.series_count, curves.piece_count
        self.knots = np.where(np.isfinite(curves.starts[:, 1:, 0]), curves.starts[:, 1:, 0], np.nan)
        sizes = np.abs(pieces.coefficients) * np.exp2(pieces.exponent)[:, None]
        self.tolerance = _ROUNDING * np.fmax.reduce(sizes.sum(axis=1).reshape(shape), 1)[:, None]
        self.is_flat = sizes[:, 1:].sum(axis=1).reshape(shape) <= self.tolerance
        self.jumps = np.zeros_like(self.knots)
        if order > solution.model.pieces.continuity:
            limits = np.pad(self.knots, ((0, 0), (1, 1)))
            sides = np.stack([limits[:, :-1].ravel(), limits[:, 1:].ravel()], axis=1)
            values = calculus.evaluate_per_series(pieces, sides).reshape(*shape, 2)
            jumps = values[:, 1:, 0] - values[:, :-1, 1]
            self.jumps = np.where(np.abs(jumps) > self.tolerance, jumps, 0)
        self.piece_turning_points = self.find_piece_turning_points(0)

    def find_piece_turning_points(self, order: int) -> Floats:
        """The turning points of a further derivative that are strictly between knots."""
        points = calculus.find_turning_points(self.curves.polynomials.differentiate(order, 1))
        points = points.reshape(*self.shape, points.shape[1])
        margins = _ROUNDING * np.maximum(np.abs(self.knots), np.diff(self.ends))
        points[:, 1:][points[:, 1:] <= (self.knots + margins)[..., None]] = np.nan
        points[:, :-1][points[:, :-1] >= (self.knots - margins)[..., None]] = np.nan
        points[self.is_flat] = np.nan
        return sort_rows(points.reshape(len(points), self.shape[1] * points.shape[2]))

    def find_turning_points(self) -> Floats:
        """Where the curve reverses direction: smoothly, at a kink or a jump, or on a plateau."""
        breaks = sort_rows(np.hstack([self.knots, self.piece_turning_points]))
        outer = calculus.build_search_grid(self._get_domains(), breaks)
        limits = np.hstack([outer[:, :1], np.fmin(breaks, outer[:, -1:]), outer[:, -1:]])
        starts, slopes = limits[:, :-1], self.curves.differentiate(1, 1)
        # The slope can touch zero at one probe without changing sign.
        probes = [starts + np.diff(limits) * fraction for fraction in (0.382, 0.5)]
        signs = np.sign(sum(calculus.evaluate_per_series(slopes, x) for x in probes))
        # The direction of each monotonic part, and then that of the jump at its end.
        directions = np.zeros((len(breaks), 2 * starts.shape[1]))
        directions[:, ::2] = np.where(self.mark_flat(starts), 0, np.nan_to_num(signs))
        directions[:, 1:-1:2] = np.sign(self._get_jumps(breaks))
        last = directions.shape[1] - 1
        indices = np.where(directions != 0, np.arange(last + 1), last)
        following = np.minimum.accumulate(indices[:, :0:-1], axis=1)[:, ::-1]
        is_reversed = directions[:, :-1] * np.take_along_axis(directions, following, 1) < 0
        return sort_rows(np.where(is_reversed[:, :-1:2] | is_reversed[:, 1::2], breaks, np.nan))

    def build_grid(self, *extra: Floats) -> Floats:
        """Points between which the curve is monotonic. A jump is between two adjacent floats."""
        left_limits = np.where(self.jumps != 0, np.nextafter(self.knots, -np.inf), np.nan)
        points = self.ends, self.knots, left_limits, self.piece_turning_points
        return calculus.build_search_grid(self._get_domains(), *points, *extra)

    def mark_flat(self, points: Floats) -> Array:
        return np.asarray(self.is_flat.ravel()[self._locate_points(points)])

    def mark_jumps(self, grid: Floats) -> Array:
        """Whether each interval between two points of `grid` is a jump."""
        return np.asarray((self._get_jumps(grid[:, 1:]) != 0) & (np.diff(grid) > 0))

    def mark_knots(self, points: Floats) -> Array:
        starts = self.curves.starts[..., 0].ravel()
        indices = self._locate_points(points)
        return np.asarray((starts[indices] == points) & (indices % self.shape[1] > 0))

    def _get_jumps(self, points: Floats) -> Floats:
        jumps = np.pad(self.jumps, ((0, 0), (1, 0))).ravel()[self._locate_points(points)]
        return np.where(self.mark_knots(points), jumps, 0)

    def _locate_points(self, points: Floats) -> Array:
        series = np.arange(len(points)).repeat(points.shape[1])
        return self.curves.locate_points(Points(points.ravel()), series).reshape(points.shape)

    def _get_domains(self) -> Curves:
        """Curves of which only the domain is meaningful: the range of each whole series."""
        return Curves(self.curves.records, self.curves.basis.size)


def sort_rows(points: Floats) -> Floats:
    """Sort each row, and drop the columns that are NaN in every row."""
    return np.sort(points, axis=1)[:, : (~np.isnan(points)).sum(axis=1).max(initial=0)]


def find_roots(solution: Solution, order: int) -> Floats:
    """As for one polynomial. A jump across zero gives its knot, and a zero interval its start."""
    with np.errstate(all="ignore"):
        profile = PiecewiseProfile(solution, order)
        grid = profile.build_grid(profile.find_piece_turning_points(1))
        values = calculus.evaluate_per_series(profile.curves, grid)
        above = np.nextafter(grid, np.inf)
        is_rounded = profile.mark_flat(grid) | profile.mark_knots(grid) | profile.mark_knots(above)
        values[is_rounded & (np.abs(values) <= profile.tolerance)] = 0
        roots = calculus.find_grid_roots(profile.curves, grid, values)
        above, low = np.nextafter(roots, np.inf), profile.ends[:, :1]
        roots = np.where(profile.mark_knots(above), above, roots)
        starts_at_zero = ((grid == low) & (values == 0)).any(axis=1, keepdims=True)
        is_zero = ~values.any(axis=1, keepdims=True)
        roots = np.sort(np.hstack([roots, np.where(starts_at_zero & ~is_zero, low, np.nan)]))
        roots[:, 1:][np.diff(roots) == 0] = np.nan
    return _select_in_range(roots, solution)


def find_extrema(solution: Solution, order: int) -> Floats:
    with np.errstate(all="ignore"):
        return _select_in_range(PiecewiseProfile(solution, order).find_turning_points(), solution)


def _select_in_range(points: Floats, solution: Solution) -> Floats:
    return sort_rows(calculus.select_in_range(points, solution, points.shape[1]))
