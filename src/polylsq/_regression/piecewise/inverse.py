"""Inverse prediction on a piecewise curve. `polynomial.inverse` defines the result.

The grid grows with the knots, so each reading searches trees instead of testing every grid point.
A cell is the interval between two grid points, on which the curve is monotonic.
"""

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.pieces import HIGH_OFFSET, LOW_OFFSET, Pieces
from polylsq._regression.chebyshev import Curves
from polylsq._regression.gram.trend import SolutionView
from polylsq._regression.inference import EstimateStatus
from polylsq._regression.knots.bands import move_knots
from polylsq._regression.piecewise.calculus import PiecewiseProfile
from polylsq._regression.piecewise.grid_search import BoundsTree, Condition
from polylsq._regression.polynomial import calculus
from polylsq._regression.polynomial.inverse import Calibration, InverseOptions, Readings
from polylsq._regression.solving import Solution

_POINTS_PER_TERM = 3  # on each piece, to find where the band contains a reading


class _MovedKnotsSolution(SolutionView):
    """The pieces change at one limit of each knot's interval, where they do not join."""

    __slots__ = ("_limit",)

    def __init__(self, solution: Solution, limit: int) -> None:
        super().__init__(solution)
        self._limit, self.model = limit, solution.model._replace(pieces=Pieces(continuity=-1))

    def select_terms(self, curves: Curves) -> Curves:
        return move_knots(curves, self.equations, self._limit)


class PiecewiseCalibration(Calibration):
    max_listed_roots = 10  # there can be thousands

    def __init__(self, solution: Solution, options: InverseOptions) -> None:
        with np.errstate(all="ignore"):
            self.profile = PiecewiseProfile(solution, 0)
            super().__init__(solution, options)
            self._build_root_trees()
            self._build_band_trees()
        pieces = solution.model.pieces
        has_searched_jumps = pieces and pieces.is_searched and pieces.continuity < 0
        self._moved: list[PiecewiseCalibration] = [
            PiecewiseCalibration(_MovedKnotsSolution(solution, limit), options)
            for limit in ((LOW_OFFSET, HIGH_OFFSET) if has_searched_jumps else ())
        ]

    def _build_grid(self) -> tuple[Floats, Floats]:
        profile, pieces = self.profile, self.profile.curves.polynomials
        u = np.linspace(-1, 1, _POINTS_PER_TERM * pieces.size + 2)[1:-1]
        points = calculus.map_to_x(pieces, u).reshape(profile.shape[0], profile.shape[1] * len(u))
        return profile.find_turning_points(), profile.build_grid(points, *self.ranges)

    def _build_root_trees(self) -> None:
        """Index the cells by the readings that they give, skip in a jump, or stay at."""
        profile, left, right = self.profile, self.grid_values[:, :-1], self.grid_values[:, 1:]
        is_eligible = ~np.isnan(self.grid_ranks)
        is_inside = is_eligible[:, :-1] & is_eligible[:, 1:] & (np.diff(self.grid) > 0)
        is_jump = profile.mark_jumps(self.grid)
        is_flat = profile.mark_flat(self.grid[:, :-1]) & ~is_jump

        def build_tree(is_used: Array, first: Floats, second: Floats) -> BoundsTree:
            first = np.where(is_used, first, np.nan)
            return BoundsTree([np.minimum(first, second)], [np.maximum(first, second)])

        # A cell has the value at its end, but not that at its start.
        first = np.where(is_jump, right, np.nextafter(left, right))
        is_searched = is_eligible[:, 1:] & (left != right)
        self._crossings = build_tree(is_searched, np.where(is_inside, first, right), right)
        self._jumps = build_tree(is_jump & is_eligible[:, 1:], left, right)
        tolerance = profile.tolerance
        self._plateaus = build_tree(is_flat & is_inside, left - tolerance, left + tolerance)

    def _build_band_trees(self) -> None:
        """Index the grid points by their band, in ascending and in descending order."""
        values, errors = self.grid_values, [self.grid_errors, self.grid_noise]
        searched = np.where(self.is_searched, values, np.nan)
        self._band_trees = [
            (
                BoundsTree([searched[:, order]], [a[:, order] for a in (searched, *errors)]),
                BoundsTree([a[:, order] for a in (values, *errors)], [values[:, order]]),
            )
            for order in (slice(None), slice(None, None, -1))
        ]

    def find_roots(self, readings: Readings, status: Array, root_texts: Array) -> Floats:
        """A jump inside the range takes precedence over a root outside it."""
        y, series, _ = readings
        roots = super().find_roots(readings, status, root_texts)
        starts, condition = np.zeros(len(y), np.int64), _create_level_condition(y)
        is_jump, is_flat = (
            tree.find_first(series, starts, condition) < tree.cell_count
            for tree in (self._jumps, self._plateaus)
        )
        low, high = self.ends[series].T
        is_unreached = (status == EstimateStatus.UNREACHED) | (status == EstimateStatus.FLAT)
        is_jump &= is_unreached | (roots < low) | (roots > high)
        status[is_jump], status[is_flat] = EstimateStatus.INSIDE_JUMP, EstimateStatus.FLAT_PIECE
        return np.where(is_jump | is_flat, np.nan, roots)

    def _find_crossings(self, readings: Readings) -> tuple[Array, Floats]:
        """The search stops once a reading has more roots in the range than a status lists."""
        (y, series, _), tree = readings, self._crossings
        rows, cells, parts = np.arange(len(y)), np.full(len(y), -1), []
        for _ in range(self.max_listed_roots + 2 + self.solution.model.degree):
            cells = tree.find_first(series[rows], cells + 1, _create_level_condition(y[rows]))
            rows, cells = rows[cells < tree.cell_count], cells[cells < tree.cell_count]
            parts.append((rows, cells))
            if not len(rows):
                break
        rows, cells = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(rows, kind="stable")
        rows, cells = rows[order], cells[order]
        return rows, calculus.refine_crossings(
            self.curves, self.grid, self.grid_values, series[rows], cells, y[rows]
        )

    def _find_limits(self, readings: Readings, x: Floats) -> Floats:
        """As in `inference.predict`, the band allows for the intervals of searched knots."""
        limits = super()._find_limits(readings, x)
        for moved in self._moved:
            rows, roots = moved._find_crossings(readings)
            low, high = self.ends[readings.group_indices[rows]].T
            is_new = (low <= roots) & (roots <= high) & (roots != x[rows])
            rows, roots = np.append(np.arange(len(x)), rows[is_new]), np.append(x, roots[is_new])
            lower, upper = moved._find_limits(readings.subset(rows), roots)
            np.minimum.at(limits[0], rows, lower)
            np.maximum.at(limits[1], rows, upper)
        return limits

    def _select_points(self, readings: Readings, x: Floats) -> tuple[Array, Array]:
        """On each side: the last point that contains the reading, and the cell of the limit."""
        y, series, noise = readings
        noise = noise * self.quantile_ratios[series]
        quantiles, last = self.quantiles[series], self.grid.shape[1] - 1

        def compute_half_widths(rows: Array, errors: Floats, scales: Floats) -> Floats:
            return np.hypot(errors, noise[rows, None] * scales) * quantiles[rows, None]

        def may_contain(rows: Array, bounds: Floats) -> Array:
            distances = np.maximum(bounds[0] - y[rows, None], y[rows, None] - bounds[1])
            return np.asarray(distances <= compute_half_widths(rows, bounds[2], bounds[3]))

        def may_exclude(rows: Array, bounds: Floats) -> Array:
            distances = np.maximum(y[rows, None] - bounds[0], bounds[3] - y[rows, None])
            return np.asarray(distances > compute_half_widths(rows, bounds[1], bounds[2]))

        sides, zeros = [], np.zeros(len(y), np.int64)
        above = calculus.search_rows(self.grid, series, x)
        below = calculus.search_rows(self.grid, series, np.nextafter(x, -np.inf)) - 1
        for side, start in enumerate((above, last - below)):
            contained = last - self._band_trees[1 - side][0].find_first(series, zeros, may_contain)
            start = np.maximum(start, contained + 1)
            excluded = self._band_trees[side][1].find_first(series, start, may_exclude)
            columns = np.clip([contained, excluded - 1, excluded], 0, last)
            sides.append(last - columns if side else columns)
        return series[:, None], np.sort(np.concatenate(sides).T, axis=1)


def _create_level_condition(y: Floats) -> Condition:
    return lambda rows, bounds: (bounds[0] <= y[rows, None]) & (y[rows, None] <= bounds[1])
