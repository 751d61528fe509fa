"""The best knots on a grid of positions, by the dynamic programme of `_kernels/knots/grid.py`."""

from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.threads import raise_if_cancelled
from polylsq._kernels import knots as kernels
from polylsq._kernels.jit import LANES
from polylsq._regression.knots.search_series import WORK_PER_CALL, SearchSeries


class Sweep(NamedTuple):
    """By number of pieces and node, in the order of the sweep."""

    costs: Floats
    parents: Array
    messages: Floats

    def trace_nodes(self, layer: int, node: int) -> list[int]:
        """Return the nodes of the knots before the one at `node`, nearest first."""
        return [node := self.parents.item(k, node) for k in range(layer, 1, -1)]


class Profile(NamedTuple):
    """The lowest SSR found with each knot at each of `positions`, and the others on the grid."""

    positions: Floats
    ssr: Floats  # shape (knots, positions)
    forward: Sweep
    backward: Sweep

    def trace_knots(self, knot: int, node: int) -> Floats:
        last = len(self.positions) - 1
        before = self.forward.trace_nodes(knot + 1, node)
        after = self.backward.trace_nodes(len(self.ssr) - knot, last - node)
        return self.positions[[*reversed(before), node, *(last - other for other in after)]]

    def list_minima(self, max_count: int) -> list[Floats]:
        """Return the knots of the lowest distinct local minima."""
        inner = self.ssr[:, 1:-1]
        knots, nodes = np.nonzero((inner < self.ssr[:, :-2]) & (inner <= self.ssr[:, 2:]))
        values = inner[knots, nodes]
        order = values.argsort(kind="stable")
        # A solution is a minimum for each of its knots, with an SSR that differs only by rounding.
        is_new = np.ones(len(order), bool)
        is_new[1:] = values[order[1:]] > values[order[:-1]] * (1 + 1e-11)
        return [self.trace_knots(knots[k], nodes[k] + 1) for k in order[is_new][:max_count]]


class Grid:
    """The nodes are the start of the series, the candidate positions and the end."""

    def __init__(self, series: SearchSeries, candidates: Floats) -> None:
        self._series, x = series, series.distinct_x
        candidates = np.unique(candidates[(candidates > 0) & (candidates <= x[-1])])
        self.positions: Floats = np.concatenate([[0.0], candidates, x[-1:]])
        indices = x.searchsorted(self.positions)
        indices[-1] = len(x)
        self._cells = series.factor_cells(indices)
        min_ends = series.min_ends[indices]
        self._forward_counts = min_ends.searchsorted(indices, "right")
        self._backward_counts = len(indices) - indices.searchsorted(min_ends[::-1])

    def compute_profile(self, count: int, near: Floats | None = None) -> Profile:
        """Profile `count` knots, each within two places in the order of the knots `near`."""
        node_count = len(self.positions)
        windows = np.empty((count + 1, 2), np.int64)
        windows[0], windows[1:] = (0, 1), (1, node_count - 1)
        if near is not None and count > 3:
            nodes = self.positions.searchsorted(near)
            windows[4:, 0], windows[1:-3, 1] = nodes[:-3], nodes[3:]
        reversed_windows = windows.copy()
        reversed_windows[1:] = node_count - windows[:0:-1, ::-1]
        backward = self.sweep_nodes(reversed_windows, True, is_backward=True)
        forward = self.sweep_nodes(windows, True, lookahead=backward)
        if count == 1:
            return Profile(self.positions, forward.costs[1:], forward, backward)
        backward = self.sweep_nodes(reversed_windows, True, is_backward=True, lookahead=forward)
        return Profile(self.positions, backward.costs[:0:-1, ::-1], forward, backward)

    def sweep_independent(self, piece_count: int, is_backward: bool = False) -> Sweep:
        """Return the exact optima of up to `piece_count` pieces that share no coefficient."""
        windows = np.array([(0, 1)] + [(1, len(self.positions))] * piece_count)
        return self.sweep_nodes(windows, False, is_backward)

    def sweep_nodes(
        self,
        windows: Array,
        is_coupled: bool,
        is_backward: bool = False,
        lookahead: Sweep | None = None,
    ) -> Sweep:
        series, node_count, layer_count = self._series, len(self.positions), len(windows)
        size, tile_count = series.factor_size, -(-node_count // LANES)
        message_layers = layer_count if is_coupled else 0
        messages = np.empty((message_layers * node_count, size))
        costs = np.full((layer_count, tile_count * LANES), np.inf)
        parents = np.zeros((layer_count, node_count), np.int64)
        arrays = (
            self.positions[::-1].copy() if is_backward else self.positions,
            self._cells[::-1].copy() if is_backward else self._cells,
            self._backward_counts if is_backward else self._forward_counts,
            windows,
            messages[:0] if lookahead is None else lookahead.messages,
            messages,
            np.empty((message_layers * tile_count, LANES * size)),
            np.empty((tile_count, LANES * size)),
            costs,
            parents,
        )
        kernel = kernels.sweep_grid.get(series.shape, kernels.sweep_grid[None])
        node_work = tile_count * (layer_count + (message_layers + 1) * series.width**3)
        step = WORK_PER_CALL // node_work + 1
        for first in range(0, node_count, step):
            raise_if_cancelled()
            kernel(*arrays, first, min(first + step, node_count), series.free_terms, *series.shape)
        return Sweep(costs[:, :node_count], parents, messages)
