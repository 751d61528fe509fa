"""Finds the first cell of a long grid that satisfies a condition, for many queries at once."""

from collections.abc import Callable, Sequence

import numpy as np

from polylsq._core.dataset import Array, Floats

_FANOUT_BITS = 2
_FANOUT = 1 << _FANOUT_BITS

# It takes the indices of some queries and the bounds of a few nodes for each, with shape (fields,
# queries, nodes). It must be exact for one cell, and true for a node that has a matching cell.
Condition = Callable[[Array, Floats], Array]


class BoundsTree:
    """For each series, a tree whose nodes bound some fields over a range of cells. NaN is ignored.

    The fields are lower bounds and then upper bounds.
    """

    def __init__(self, lows: Sequence[Floats], highs: Sequence[Floats]) -> None:
        nodes, levels = np.array([*lows, *highs]), []
        self.cell_count = nodes.shape[2]
        while True:
            # At least one node of padding, so that the position after the last node exists.
            padding = (0, 0), (0, 0), (0, _FANOUT - nodes.shape[2] % _FANOUT)
            nodes = np.pad(nodes, padding, constant_values=np.nan)
            levels.append(nodes.reshape(*nodes.shape[:2], nodes.shape[2] // _FANOUT, _FANOUT))
            if nodes.shape[2] == _FANOUT:
                break
            parts = (
                np.fmin.reduce(levels[-1][: len(lows)], 3),
                np.fmax.reduce(levels[-1][len(lows) :], 3),
            )
            nodes = np.concatenate(parts)
        self._offsets = np.cumsum([0, *(level.shape[2] for level in levels)])
        self._siblings = np.concatenate(levels, axis=2).reshape(len(nodes), -1, _FANOUT)

    def find_first(self, series: Array, starts: Array, condition: Condition) -> Array:
        """The first matching cell from each of `starts`, or `cell_count` if there is none."""
        found, top = np.full(len(series), self.cell_count), len(self._offsets) - 2
        rows = np.flatnonzero(starts < self.cell_count)
        nodes, lanes = starts[rows], np.arange(_FANOUT)
        levels = np.where(nodes == 0, top, 0)
        while len(rows):
            parents = nodes >> _FANOUT_BITS
            indices = series[rows] * self._offsets[-1] + self._offsets[levels] + parents
            is_match = condition(rows, self._siblings.take(indices, axis=1))
            is_match &= lanes >= (nodes - parents * _FANOUT)[:, None]
            lane = is_match.argmax(axis=1)
            has_match, matches = is_match[:, 0] | (lane > 0), parents * _FANOUT + lane
            is_found = has_match & (levels == 0)
            found[rows[is_found]] = matches[is_found]
            nodes = np.where(has_match, matches * _FANOUT, parents + 1)
            levels = np.where(has_match, levels - 1, levels + 1)
            is_active = ~is_found & (levels <= top)
            is_active &= nodes << (levels * _FANOUT_BITS).clip(0) < self.cell_count
            rows, nodes, levels = rows[is_active], nodes[is_active], levels[is_active]
        return found
