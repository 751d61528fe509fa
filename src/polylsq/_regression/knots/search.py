"""The search for the knots of one series that minimise the SSR.

Pieces that share no coefficient have an exact solution by dynamic programming over every distinct
x. Otherwise the SSR is not convex in the knots, and each round of the search profiles it on a grid
and refines the lowest local minima. Later rounds add the best knots and their neighbourhoods to the
grid, so that the grid's error at one knot does not hide an improvement at another.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._regression.knots.search_grid import Grid, Profile, Sweep
from polylsq._regression.knots.search_intervals import find_limits
from polylsq._regression.knots.search_series import ZERO_SSR, LocalFit, SearchSeries, scale_rows

MAX_SEARCHED_KNOTS = 50
MAX_EXACT_DISTINCT_X = 20_000  # the exact search takes quadratic time

_GRID_SIZE = 320
_START_COUNT = 24  # the local minima that a round refines
_MAX_ROUNDS = 8
_ROUNDING_SSR = 1e-30  # per row, for y of magnitude 1


class Candidate(NamedTuple):
    knots: Floats
    ssr: float


class KnotSearch:
    """`x` holds ascending offsets from the lowest x, and `others` has one shared column per row.

    Each piece has at least `min_rows` rows and `degree` + 1 distinct x. A row at a knot belongs to
    the piece on its right.
    """

    def __init__(
        self,
        x: Floats,
        y: Floats,
        weights: Floats | None,
        others: Floats,
        degree: int,
        continuity: int,
        min_rows: int,
    ) -> None:
        rows, self._x_unit, self._ssr_unit = scale_rows(x, y, weights, others)
        self._series = series = SearchSeries(rows, degree, continuity, min_rows)
        self._packed_knots = series.pack_knots(MAX_SEARCHED_KNOTS)
        self.max_knot_count = len(self._packed_knots)  # at most MAX_SEARCHED_KNOTS
        self._has_all_jumps = continuity < 0 and len(series.distinct_x) <= MAX_EXACT_DISTINCT_X
        self._is_exact = self._has_all_jumps and not len(others)
        self._fits: dict[int, LocalFit] = {}
        self._exact_sweep: Sweep | None = None
        self._profile: tuple[Floats, Profile] | None = None

    def find_knots(self, count: int) -> Candidate | None:
        """Return the best `count` knots, or None if the rows do not allow that many."""
        if count > self.max_knot_count:
            return None
        if count not in self._fits:
            self._fits[count] = self._search_knots(count)
        knots, ssr, _ = self._fits[count]
        return Candidate(knots * self._x_unit, ssr * self._ssr_unit) if ssr < math.inf else None

    def compute_intervals(self, candidate: Candidate, max_ssr: Floats | float) -> Floats:
        """Return for each knot the hull of the positions whose profile SSR is at most `max_ssr`.

        `max_ssr` is one number, or one per knot.
        """
        series, knots, count = self._series, candidate.knots / self._x_unit, len(candidate.knots)
        if count == 0:
            return np.empty((0, 2))
        fit = series.refine_knots(knots, max_iterations=0)
        # The limits are finite, as an infinite SSR marks knots that leave a piece too short.
        limits = np.broadcast_to(max_ssr, count) / self._ssr_unit
        limits = limits.clip(fit.ssr + ZERO_SSR, 1e150)
        if self._is_exact:
            forward = self._get_exact_sweep(count)
            backward = self._exact_grid.sweep_independent(count, is_backward=True)
            ssr = forward.costs[1 : count + 1] + backward.costs[:0:-1, ::-1]
            profile = Profile(self._exact_grid.positions, ssr, forward, backward)
        else:
            profile = self._get_profile(knots)
        return find_limits(series, profile, fit, limits, self._is_exact) * self._x_unit

    def _search_knots(self, count: int) -> LocalFit:
        series = self._series
        if count == 0:
            return series.refine_knots(np.empty(0), max_iterations=0)
        if self._is_exact:
            knots = _trace_optimum(self._exact_grid, self._get_exact_sweep(count), count)
            return series.refine_knots(knots, max_iterations=0)
        starts = self._build_grid(count).compute_profile(count).list_minima(_START_COUNT // 4)
        best = self._refine_best(starts or [self._packed_knots[:count]])
        for _ in range(_MAX_ROUNDS):
            profile = self._get_profile(best.knots)
            fit = self._refine_best([*profile.list_minima(_START_COUNT), *self._shift_knots(best)])
            if not self._is_better(fit, best):
                break
            best = fit
        return self._alternate_shared(best) if self._has_all_jumps else best

    def _refine_best(self, starts: list[Floats]) -> LocalFit:
        """Refine `starts` in stages, each of which continues with the best few."""
        x = self._series.distinct_x
        for max_iterations, count in (1, 4), (6, 1):
            fits = [self._series.refine_knots(knots, -1, 1e-5, max_iterations) for knots in starts]
            by_gaps: dict[bytes, Floats] = {}  # knots in the same gaps converge to one minimum
            for fit in sorted(fits, key=lambda fit: fit.ssr):
                by_gaps.setdefault(x.searchsorted(fit.knots).tobytes(), fit.knots)
            starts = list(by_gaps.values())[:count]
        return self._series.refine_knots(starts[0])

    def _shift_knots(self, fit: LocalFit) -> list[Floats]:
        """Return the knots, and copies with one in an adjacent gap, which has its own minimum."""
        starts, x = [fit.knots], self._series.distinct_x
        if self._series.continuity == 0:
            for knot, index in enumerate(x.searchsorted(fit.knots).tolist()):
                for gap in (index - 1, index + 1):
                    if 0 < gap < len(x):
                        starts.append(fit.knots.copy())
                        starts[-1][knot] = (x[gap - 1] + x[gap]) / 2
        return starts

    def _get_profile(self, knots: Floats) -> Profile:
        """Return the profile around `knots`, which the intervals reuse from the last round."""
        if self._profile is None or not np.array_equal(self._profile[0], knots):
            grid = self._build_grid(len(knots), knots)
            self._profile = knots, grid.compute_profile(len(knots), knots)
        return self._profile[1]

    def _is_better(self, fit: LocalFit, best: LocalFit) -> bool:
        return fit.ssr < best.ssr * (1 - 1e-9) - _ROUNDING_SSR * len(self._series.rows)

    def _alternate_shared(self, best: LocalFit) -> LocalFit:
        """Alternate between the exact jumps for given shared coefficients, and those."""
        count = len(best.knots)
        for _ in range(_MAX_ROUNDS):
            series = self._series.subtract_shared(best.shared_coef)
            grid = Grid(series, series.distinct_x)
            knots = _trace_optimum(grid, grid.sweep_independent(count + 1), count)
            if not self._is_better(fit := self._series.refine_knots(knots), best):
                break
            best = fit
        return best

    @functools.cached_property
    def _exact_grid(self) -> Grid:
        return Grid(self._series, self._series.distinct_x)

    def _get_exact_sweep(self, count: int) -> Sweep:
        solved_count = 0 if self._exact_sweep is None else len(self._exact_sweep.costs) - 2
        if self._exact_sweep is None or solved_count < count:
            # One sweep solves every lower count too, so ascending counts need few sweeps.
            max_count = min(max(count, 3 * solved_count, 3), self.max_knot_count)
            self._exact_sweep = self._exact_grid.sweep_independent(max_count + 1)
        return self._exact_sweep

    def _build_grid(self, count: int, knots: Floats | None = None) -> Grid:
        """Return a coarse grid, or with `knots` a fine one that is finest around them."""
        series, x = self._series, self._series.distinct_x
        # The time of a sweep is proportional to size² · width³.
        size = int(_GRID_SIZE * min(1, (8 / series.width) ** 1.5))
        size = max(size // 4 if knots is None else size, 8 * count, 32)
        indices = np.arange(1, len(x)) if len(x) <= size else np.arange(1, size) * len(x) // size
        parts = [x[indices], self._packed_knots[:count]]
        divided, division_count = indices, min(size // len(x), 6)
        if knots is not None:
            parts.append(knots)
            division_count += division_count == 1
        if knots is not None and division_count < 2:
            centers, spacing = x.searchsorted(knots)[:, None], len(x) / size
            offsets = (2 * spacing + 2) ** np.linspace(0, 1, 12 if count < 10 else 5)
            nearby = centers + np.concatenate([-offsets, offsets]).astype(np.int64)
            parts.append(x.take(nearby, mode="clip").ravel())
            divided, division_count = np.clip(centers + np.arange(-2, 3), 1, len(x) - 1).ravel(), 3
        if series.continuity >= 0:
            # Where rows are sparse, a knot's position within a gap matters.
            even = np.arange(1, 32) * (x[-1] / 32)
            following = x.searchsorted(even)
            parts.append(even[x[following] - x[following - 1] > x[-1] / 32])
            if division_count >= 2:
                # The first division is just after a row, where the shortest pieces end.
                fractions = np.linspace(0, 1, division_count)[:, None].clip(2.0**-30)
                parts.append((x[divided] - (1 - fractions) * (x[divided] - x[divided - 1])).ravel())
        return Grid(series, np.concatenate(parts))


def _trace_optimum(grid: Grid, sweep: Sweep, count: int) -> Floats:
    return grid.positions[sweep.trace_nodes(count + 1, len(grid.positions) - 1)[::-1]]
