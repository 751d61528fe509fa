"""One series, scaled and indexed so that a trial set of knots costs O(log n) per piece."""

import math
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.threads import raise_if_cancelled, split_range
from polylsq._kernels import knots as kernels

WORK_PER_CALL = 50_000_000  # multiplications in a kernel call, between checks for an interrupt
_MAX_ITERATIONS = 60
ZERO_SSR = 1e-150  # the kernels' empty factors have tiny positive pivots


class LocalFit(NamedTuple):
    """A fit in the units of a `SearchSeries`."""

    knots: Floats
    ssr: float
    shared_coef: Floats


class SearchSeries:
    """`rows` has the columns x, weight, the shared columns and y, each of magnitude about 1."""

    def __init__(self, rows: Floats, degree: int, continuity: int, min_rows: int) -> None:
        min_rows = min(min_rows, len(rows) + 1)  # a larger one could overflow the indices
        self.rows, self.degree, self.continuity, self.min_rows = rows, degree, continuity, min_rows
        self.free_terms, self.width = degree - continuity, degree + rows.shape[1] - 1
        self.shape, self.factor_size = (degree + 1, self.width), self.width**2 + 1
        x = rows[:, 0]
        self.starts: Array = np.flatnonzero(np.concatenate([[True], x[1:] != x[:-1], [True]]))
        self.distinct_x: Floats = x[self.starts[:-1]]
        # A piece that starts at the distinct x of index i ends before `min_ends[i]` or later.
        indices = np.arange(len(self.starts))
        if len(self.distinct_x) == len(x):
            self.min_ends: Array = indices + max(min_rows, degree + 1)
        else:
            min_ends = self.starts.searchsorted(self.starts + min_rows)
            self.min_ends = np.maximum(min_ends, indices + degree + 1)

        # Long series have larger leaves, which keeps the tree smaller than the rows.
        leaf_size = self.width * (1 if len(x) < 10_000 else 6)
        self._tree = np.empty((2 * math.ceil(len(x) / leaf_size), self.factor_size))
        step = WORK_PER_CALL // (leaf_size * self.factor_size) + 1
        for last in range(len(self._tree), 1, -step):
            raise_if_cancelled()
            kernels.build_tree(rows, self._tree, max(last - step, 1), last, *self.shape)

    def pack_knots(self, max_count: int) -> Floats:
        """Return as many knots as fit, up to `max_count`, each as low as possible."""
        indices, end = [self.min_ends[0]], len(self.distinct_x)
        while len(indices) <= max_count and indices[-1] < end >= self.min_ends[indices[-1]]:
            indices.append(self.min_ends[indices[-1]])
        return self.distinct_x[np.array(indices[:-1], np.int64)]

    def factor_cells(self, indices: Array) -> Floats:
        """Return the factors of the rows between consecutive `indices` of distinct x."""
        cells, bounds = np.empty((len(indices) - 1, self.factor_size)), self.starts[indices]
        for part in split_range(len(cells), WORK_PER_CALL // (20 * self.width**3) + 1):
            raise_if_cancelled()
            part_bounds = bounds[part.start : part.stop + 1]
            kernels.factor_cells(self.rows, self._tree, part_bounds, cells[part], *self.shape)
        return cells

    def refine_knots(
        self,
        knots: Floats,
        fixed_knot: int = -1,
        tolerance: float = 1e-11,
        max_iterations: int = _MAX_ITERATIONS,
    ) -> LocalFit:
        """Return the local minimum from `knots`, of which the one at `fixed_knot` does not move."""
        raise_if_cancelled()
        positions = np.empty(len(knots) + 2)
        positions[0], positions[1:-1], positions[-1] = 0.0, knots, self.distinct_x[-1]
        solution = np.zeros(self.width - self.degree - 1)
        kernels.refine_knots.get(self.shape, kernels.refine_knots[None])(
            self.rows, self._tree, self.distinct_x, self.starts, self.min_ends, positions, solution,
            fixed_knot + 1, max_iterations, tolerance, self.free_terms, *self.shape,
        )  # fmt: skip
        if self.continuity < 0:
            positions = self.distinct_x[self.distinct_x.searchsorted(positions)]
        ssr = 0.0 if solution[-1] < ZERO_SSR else float(solution[-1])
        return LocalFit(positions[1:-1], ssr, solution[:-1])

    def subtract_shared(self, shared_coef: Floats) -> SearchSeries:
        """Return the series with the shared terms subtracted from y."""
        rows = np.ascontiguousarray(self.rows[:, [0, 1, -1]])
        rows[:, 2] -= np.einsum("ij,j->i", self.rows[:, 2:-1], shared_coef)
        return SearchSeries(rows, self.degree, self.continuity, self.min_rows)


def scale_rows(
    x: Floats, y: Floats, weights: Floats | None, others: Floats
) -> tuple[Floats, float, float]:
    """Return the rows of a `SearchSeries`, and the units of their x and of their SSR."""
    rows = np.empty((len(x), len(others) + 3))
    x_unit = _choose_unit(x[-1])
    weight_unit = 1.0 if weights is None else _choose_unit(weights.max())
    rows[:, 0], rows[:, 1] = x / x_unit, 1.0 if weights is None else weights / weight_unit
    for index, column in enumerate([*others, y], 2):
        centered = column - column[len(x) // 2]  # exact where the offset dominates
        unit = _choose_unit(max(centered.max(), -centered.min()))
        if index < rows.shape[1] - 1:
            unit *= _choose_unit(math.sqrt(np.sum(rows[:, 1] * (centered / unit) ** 2)))
        np.divide(centered, unit, out=rows[:, index])
    return rows, x_unit, unit * weight_unit * unit


def _choose_unit(magnitude: float) -> float:
    """Return a power of two near `magnitude`, so that scaling is exact."""
    return math.ldexp(0.5, math.frexp(magnitude)[1])
