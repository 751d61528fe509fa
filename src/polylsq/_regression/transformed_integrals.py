"""Integrals of a curve with transforms, in the caller's units.

With t = T(x) and its inverse X, the integral of y is that of G(p(t))·X'(t) over t. Each interval is
split at the knots, and then bisected until Gauss quadrature on it agrees with that on its halves.
Here t is an offset from its series' anchor. `transformed` defines G and the standard errors.
"""

import functools
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.errors import DataError
from polylsq._core.pieces import LOW_OFFSET
from polylsq._core.transforms import TRANSFORMS, restore_values
from polylsq._regression import inference
from polylsq._regression.chebyshev import Curves, create_lines
from polylsq._regression.inference import Band, ErrorBasis, EstimateStatus, Functional
from polylsq._regression.polynomial.calculus import compute_gauss_rule
from polylsq._regression.solving import Solution
from polylsq._regression.transformed import ChainRule, transform_points
lazy from polylsq._regression.piecewise.equations import PiecewiseEquations
lazy from polylsq._regression.piecewise.solver import PiecewiseSolver

_NODE_COUNT = 12
_TOLERANCE = 1e-13  # of each interval, relative to the whole integral of |y|
_MAX_DEPTH = 100


class _Intervals(NamedTuple):
    items: Array  # the flat index of each interval's integral: its series, then its limits
    starts: Floats
    stops: Floats

    def subset(self, mask: Array) -> _Intervals:
        return _Intervals(*(field[mask] for field in self))

    def bisect(self) -> _Intervals:
        """All the first halves, and then all the second halves."""
        midpoints = self.starts / 2 + self.stops / 2
        return _Intervals(
            np.tile(self.items, 2),
            np.append(self.starts, midpoints),
            np.append(midpoints, self.stops),
        )


def integrate_curves(
    solution: Solution, order: int, start: Points, stop: Points, level: float
) -> Band:
    """As `calculus.integrate_curves`. An integral across a pole of y is NaN."""
    inference.check_level(level)
    model = solution.model
    limits = transform_points(model, start, "a"), transform_points(model, stop, "b")
    if model.x_transform == "reciprocal" and np.any(limits[0].values * limits[1].values < 0):
        raise DataError("a and b have opposite signs, and x_transform='reciprocal' has a pole at 0")
    if model.pieces:
        assert isinstance(solution.solver, PiecewiseSolver)
        solution.solver.check_dense_limit(f"integral with {model.describe_transforms()}")
        if order > model.pieces.continuity + 1:
            raise ValueError(
                f"with {model.describe_transforms()}, the integral of derivative {order} needs a "
                f"continuity of at least {order - 1}; integrate each of f.pieces"
            )
    parts = [
        _integrate_chunk(chunk, order, (start, stop), limits, level)
        for _, chunk in solution.iterate_chunks()
    ]
    return inference.concatenate_bands(parts, (solution.series_count, *start.values.shape))


@np.errstate(all="ignore")
def _integrate_chunk(
    solution: Solution, order: int, ends: tuple[Points, Points], limits: tuple[Points, Points],
    level: float,
) -> Band:  # fmt: skip
    """`limits` are the transformed `ends`."""
    broadcast = functools.partial(inference.broadcast_series, at=ends[0], group_indices=None)
    status = broadcast(solution.status)
    compute_change: Functional
    if order:
        first, last = (ChainRule(solution, solution.curves, end, order - 1) for end in ends)
        value = last.compute_value() - first.compute_value()
        if solution.model.y_transform == "reciprocal":
            value = np.where(_Quadrature(solution, limits).has_pole, np.nan, value)

        def compute_change(term: Curves) -> Floats:
            return last.compute_change(term) - first.compute_change(term)
    else:
        quadrature = _Quadrature(solution, limits)
        value, compute_change = quadrature.compute_value(), quadrature.compute_change
    basis = ErrorBasis.from_solution(solution, 0, is_pointwise=False)
    stderr = basis.compute_functional_stderr(compute_change, broadcast) + 0 * value
    half_width = stderr * broadcast(
        inference.compute_band_quantiles(solution, 0, "confidence", level)
    )
    end_values = functools.reduce(np.add, map(solution.curves.evaluate, limits))
    status = np.where(np.isnan(value) & ~np.isnan(end_values), EstimateStatus.POLE, status)
    is_extrapolated = inference.mark_extrapolated(solution.equations, limits[0])
    is_extrapolated |= inference.mark_extrapolated(solution.equations, limits[1])
    bias = inference.compute_max_bias(solution, 0, compute_change, broadcast)
    low, high = value - half_width, value + half_width
    return Band(value, stderr, low, high, is_extrapolated & ~np.isnan(value), status, bias)


class _Quadrature:
    """The nodes and weights that integrate each series' curve between each pair of limits."""

    def __init__(self, solution: Solution, limits: tuple[Points, Points]) -> None:
        self.model, self.anchors = solution.model, solution.equations.anchor
        self.curves = solution.curves.remove_anchor()
        lines = create_lines(self.anchors, np.zeros(len(self.anchors)), 0)
        first, last = map(lines.evaluate, limits)
        self.shape, self.limit_count = first.shape, max(limits[0].values.size, 1)
        self.intervals = self._refine_intervals(
            self._split_at_knots(solution, first.ravel(), last.ravel())
        )
        self.values, self.weights = self._evaluate_nodes(self.curves, self.intervals)
        self.has_pole = np.zeros(self.shape, bool)
        if self.model.y_transform == "reciprocal":
            ends = np.hstack([self.values, self._evaluate_ends(self.intervals)])
            has_both_signs = (ends.min(axis=1) <= 0) & (ends.max(axis=1) >= 0)
            self.has_pole.flat[self.intervals.items[has_both_signs]] = True

    def compute_value(self) -> Floats:
        total = self._sum_nodes(restore_values(self.model.y_transform, self.values))
        return np.where(self.has_pole, np.nan, total)

    def compute_change(self, term: Curves) -> Floats:
        """The first-order change in each integral when `term` is added to p."""
        changes, name = (
            self._evaluate_nodes(term.remove_anchor(), self.intervals)[0],
            self.model.y_transform,
        )
        slopes = TRANSFORMS[name].differentiate_inverse(self.values) if name else 1
        return self._sum_nodes(changes * slopes)

    def _sum_nodes(self, values: Floats) -> Floats:
        sums = (values * self.weights).sum(axis=1)
        return self._add_by_item(self.intervals, sums).reshape(self.shape)

    def _add_by_item(self, intervals: _Intervals, values: Floats) -> Floats:
        return np.bincount(intervals.items, values, np.prod(self.shape, dtype=int)).astype(float)

    def _split_at_knots(self, solution: Solution, first: Floats, last: Floats) -> _Intervals:
        whole = _Intervals(np.arange(len(first)), first, last)
        if not self.model.pieces:
            return whole
        assert isinstance(solution.equations, PiecewiseEquations)
        fields = solution.equations.knot_fields[..., :LOW_OFFSET]
        knots = np.nan_to_num(fields[..., 0] - self.anchors[:, None] + fields[..., 1], nan=np.inf)
        edges = np.pad(knots, ((0, 0), (1, 1)), constant_values=((0, 0), (-np.inf, np.inf)))
        low, high = np.minimum(first, last)[:, None], np.maximum(first, last)[:, None]
        edges = np.clip(edges.repeat(self.limit_count, axis=0)[: len(first)], low, high)
        edges = np.where((first > last)[:, None], edges[:, ::-1], edges)
        items, pieces = np.nonzero(edges[:, :-1] != edges[:, 1:])
        return _Intervals(items, edges[items, pieces], edges[items, pieces + 1])

    def _refine_intervals(self, intervals: _Intervals) -> _Intervals:
        def integrate(intervals: _Intervals) -> Floats:
            values, weights = self._evaluate_nodes(self.curves, intervals)
            return restore_values(self.model.y_transform, values) * weights

        accepted, scales = [], self._add_by_item(intervals, np.zeros(len(intervals.items)))
        for _ in range(_MAX_DEPTH):
            halves = intervals.bisect()
            whole, parts = integrate(intervals), integrate(halves)
            scales = np.fmax(scales, self._add_by_item(halves, np.abs(parts).sum(axis=1)))
            errors = np.abs(parts.sum(axis=1).reshape(2, -1).sum(axis=0) - whole.sum(axis=1))
            is_coarse = errors > _TOLERANCE * scales[intervals.items]
            if self.model.y_transform == "reciprocal":  # bisection would not converge at a pole
                is_pole = np.sign(self._evaluate_ends(intervals)).prod(axis=1) <= 0
                is_coarse &= ~np.isin(intervals.items, intervals.items[is_pole])
            accepted.append(halves.subset(~np.tile(is_coarse, 2)))
            if not len((intervals := halves.subset(np.tile(is_coarse, 2))).items):
                break
        return _Intervals(*map(np.concatenate, zip(*accepted, intervals, strict=True)))

    def _evaluate_ends(self, intervals: _Intervals) -> Floats:
        """The polynomial just inside each interval, as an end may be the knot of a jump."""
        starts, stops = intervals[1:]
        t = np.column_stack([np.nextafter(starts, stops), np.nextafter(stops, starts)])
        series = (intervals.items // self.limit_count).repeat(2)
        return self.curves.evaluate(Points(t.ravel()), series).reshape(t.shape)

    def _evaluate_nodes(self, curves: Curves, intervals: _Intervals) -> tuple[Floats, Floats]:
        """The values of `curves` and the weights, with a row of nodes for each interval."""
        nodes, weights = compute_gauss_rule(2 * _NODE_COUNT)
        series, widths = intervals.items // self.limit_count, intervals.stops - intervals.starts
        t = intervals.starts[:, None] + widths[:, None] * nodes
        values = curves.evaluate(Points(t.ravel()), series.repeat(len(nodes))).reshape(t.shape)
        weights = widths[:, None] * weights
        if name := self.model.x_transform:
            t = t + self.anchors[series, None]
            return values, weights * TRANSFORMS[name].differentiate_inverse(t)
        return values, weights / float(self.model.unit)
