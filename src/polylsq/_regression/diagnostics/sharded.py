"""The residual diagnostics of a distributed dataset, computed where each shard is stored.

No rows are kept. Each request builds the `ResidualAnalysis` of every shard again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Block, Dataset
from polylsq._core.shards import Method, Shards
from polylsq._regression.diagnostics.analysis import ResidualAnalysis, check_diagnosable
from polylsq._regression.solving import Solution


class ShardedAnalysis:
    """The members of `ResidualAnalysis` that describe a whole batch. Per-row arrays are lazy."""

    def __init__(self, solution: Solution, dataset: Dataset) -> None:
        check_diagnosable(solution)
        self.solution, self.dataset = solution, dataset
        self.shards = Shards(dataset, "diagnose")
        self._solutions = [solution.subset(series) for series in self.shards.series]
        for part in self._solutions:  # a task needs only the table rows of its own series
            part.noise_model = part.noise_model.compact()
        statistics, is_noisy = zip(*self.map(_get_statistics), strict=True)
        self.statistics = {
            name: self.shards.join([part[name] for part in statistics]) for name in statistics[0]
        }
        self.is_noisy, self.row_counts = self.shards.join(is_noisy), self.statistics["n"]

    def map[Result](self, function: Callable[[ResidualAnalysis], Result]) -> list[Result]:
        """Return the result of a picklable `function` for the analysis of each shard."""
        return self.shards.map(self._bind(function))

    def get_row_values(self, name: str) -> Any:
        """A lazy array like y, of the per-row member `name` of `ResidualAnalysis`."""
        methods = self._bind(partial(ResidualAnalysis.get_row_values, name=name))
        return self.shards.map_rows(methods, bool if name == "outliers" else float)

    def get_row_blocks(self, name: str) -> list[Array]:
        return [np.asarray(self.get_row_values(name))]

    def select_outliers(self) -> Dataset | None:
        """The same rows, with y missing except in outliers; None if there is no outlier."""
        if not self.statistics["n_outliers"].any():
            return None
        return self.shards.map_blocks(self._bind(_mask_inliers))

    def _bind[Result](self, function: Callable[[ResidualAnalysis], Result]) -> list[Method[Result]]:
        series_count = self.solution.series_count
        return [partial(_analyze_shard, function, part, series_count) for part in self._solutions]


type Analysis = ResidualAnalysis | ShardedAnalysis


def _analyze_shard[Result](
    function: Callable[[ResidualAnalysis], Result],
    solution: Solution,
    batch_series_count: int,
    dataset: Dataset,
) -> Result:
    return function(ResidualAnalysis(solution, dataset, batch_series_count))


def _get_statistics(analysis: ResidualAnalysis) -> tuple[dict[str, Array], Array]:
    return analysis.statistics, analysis.is_noisy


def _mask_inliers(analysis: ResidualAnalysis) -> Block:
    (block,) = analysis.mask_inliers()
    return block
