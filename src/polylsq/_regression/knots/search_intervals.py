"""The limits of each knot at which the profile of the SSR crosses a threshold."""

import math

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._regression.knots.search_grid import Profile
from polylsq._regression.knots.search_series import LocalFit, SearchSeries

_TOLERANCE = 1e-3  # of a limit, relative to its distance from the knot
_MAX_STEPS = 40
_MAX_OUTER_MINIMA = 3


def find_limits(
    series: SearchSeries, profile: Profile, fit: LocalFit, max_ssr: Floats, is_exact: bool
) -> Floats:
    """Return the lowest and highest position of each knot with a profile SSR up to `max_ssr`."""
    limits = np.empty((len(fit.knots), 2))
    for knot, center in enumerate(fit.knots):
        if is_exact:
            inside = profile.positions[profile.ssr[knot] <= max_ssr[knot]]
            limits[knot] = inside.min(initial=center), inside.max(initial=center)
            continue
        nodes = np.flatnonzero(profile.ssr[knot] < np.inf)
        positions = profile.positions[nodes]
        for side, outward in enumerate(
            [nodes[positions < center][::-1], nodes[positions > center]]
        ):
            finder = _LimitFinder(series, profile, fit, knot, float(max_ssr[knot]))
            limits[knot, side] = finder.find_limit(outward, side * series.distinct_x[-1])
    return limits


class _LimitFinder:
    def __init__(
        self, series: SearchSeries, profile: Profile, fit: LocalFit, knot: int, max_ssr: float
    ) -> None:
        self._series, self._profile, self._fit = series, profile, fit
        self._knot, self._max_ssr = knot, max_ssr
        self._tolerance = 1e-3 * (max_ssr - fit.ssr) / max_ssr

    def find_limit(self, nodes: Array, end: float) -> float:
        """Return the limit on the side of `nodes`, which lead from the knot towards `end`."""
        inside, count = self._fit, 0
        ssr = self._profile.ssr[self._knot, nodes]
        if len(accepted := np.flatnonzero(ssr <= self._max_ssr)):
            count = accepted[-1] + 1
            # In an ill-conditioned fit, the grid and the refinement can disagree.
            if (trial := self._refine_node(nodes[count - 1])).ssr <= self._max_ssr:
                inside = trial
        # The grid overstates the profile, so a minimum that is slightly too high may be inside.
        is_minimum = ssr < 3 * self._max_ssr - 2 * self._fit.ssr
        is_minimum[1:] &= ssr[1:] < ssr[:-1]
        is_minimum[:-1] &= ssr[:-1] <= ssr[1:]
        for index in np.flatnonzero(is_minimum[count:])[::-1][:_MAX_OUTER_MINIMA] + count:
            if (trial := self._refine_node(nodes[index])).ssr <= self._max_ssr:
                inside, count = trial, index + 1
                break
        for position in [*self._profile.positions[nodes[count:]], end]:
            if (trial := self._move_knot(inside, position)).ssr > self._max_ssr:
                return self._find_crossing(inside, trial)
            inside = trial
        return end

    def _refine_node(self, node: int) -> LocalFit:
        knots = self._profile.trace_knots(self._knot, node)
        return self._series.refine_knots(knots, self._knot, self._tolerance)

    def _move_knot(self, start: LocalFit, position: float) -> LocalFit:
        knots = start.knots.copy()
        knots[self._knot] = position
        return self._series.refine_knots(knots, self._knot, self._tolerance)

    def _compute_excess(self, fit: LocalFit) -> float:
        """Return a function that is zero at the limit, and linear if the profile is quadratic."""
        min_ssr = self._fit.ssr
        return math.sqrt(max(fit.ssr - min_ssr, 0)) - math.sqrt(self._max_ssr - min_ssr)

    def _find_crossing(self, inside: LocalFit, outside: LocalFit) -> float:
        x, center = self._series.distinct_x, self._fit.knots[self._knot]
        has_jumps = self._series.continuity < 0
        for step in range(_MAX_STEPS):
            near, far = inside.knots[self._knot], outside.knots[self._knot]
            if has_jumps:
                first, last = sorted(x.searchsorted([near, far]))
                if last - first <= 1:
                    break
                position = x[(first + last) // 2]
            else:
                below, above = self._compute_excess(inside), self._compute_excess(outside)
                # Every third step bisects, as interpolation can stall.
                is_interpolated = below < above < math.inf and step % 3 < 2
                fraction = below / (below - above) if is_interpolated else 0.5
                position = near + fraction * (far - near)
                if abs(far - near) <= _TOLERANCE * abs(far - center):
                    return float(position if is_interpolated else near)
            trial = self._move_knot(inside, position)
            margin = self._max_ssr - self._fit.ssr
            if not has_jumps and abs(trial.ssr - self._max_ssr) <= _TOLERANCE * margin:
                return float(position)
            inside, outside = (trial, outside) if trial.ssr <= self._max_ssr else (inside, trial)
        return float(inside.knots[self._knot])
