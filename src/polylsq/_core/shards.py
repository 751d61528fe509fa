"""Runs an in-memory method on each shard of a distributed dataset, as on a smaller batch.

`DistributedBlocks` defines shards. Each must hold whole series, and so be a single block.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Block, BlockFunction, Dataset, DistributedBlocks

# A method takes the in-memory dataset of one shard. It is sent to a worker, so must be picklable.
type Method[Result] = Callable[[Dataset], Result]


class Shards:
    """The shards of a distributed dataset. `feature` names what needs them, for the error.

    Attributes:
        series: The ascending indices in the whole batch of each shard's series.
    """

    def __init__(self, dataset: Dataset, feature: str) -> None:
        blocks = dataset.blocks
        assert isinstance(blocks, DistributedBlocks)
        if not blocks.has_whole_series:
            cause = blocks.describe_rechunking(dataset.batch)
            if grid_shape := dataset.metadata.grid_shape:
                cause = (
                    f"the grid of shape {grid_shape} is split; rechunk y with the size -1 for each "
                    "axis of the grid, or call compute() on the data"
                )
            raise ValueError(f"{feature} requires each series within one Dask chunk, but {cause}")
        self.dataset, self._blocks = dataset, blocks
        self.series: Sequence[Any] = dataset.shards or [slice(None)]

    def map[Result](self, methods: Method[Result] | Sequence[Method[Result]]) -> list[Result]:
        """Compute one method, or a method for each shard, and return the results in shard order."""
        return self._blocks.map_reduce_shards(self._bind(methods), operator.add)

    def map_rows(self, methods: Method[Array] | Sequence[Method[Array]], dtype: Any) -> Any:
        """Return a lazy array of the results, each of which is shaped like its shard's y."""
        return self._blocks.map_rows(self._bind(methods), dtype)

    def map_blocks(self, methods: Sequence[Method[Block]]) -> Dataset:
        """Return a lazy dataset, in which each method's result replaces the block of its shard."""
        return self.dataset.with_blocks(_MappedBlocks(self._blocks, self._bind(methods)))

    @property
    def batch_order(self) -> Any:
        """The index that puts the concatenated series of all shards in the order of the batch."""
        shards = self.dataset.shards
        return np.argsort(np.concatenate(shards)) if shards else slice(None)

    def join(self, parts: Sequence[Array]) -> Array:
        """Join an array for each shard, with a row for each of its series."""
        return np.asarray(np.concatenate(parts)[self.batch_order])

    def _bind(self, methods: Method[Any] | Sequence[Method[Any]]) -> dict[int, BlockFunction]:
        methods = [methods] * len(self.series) if callable(methods) else methods
        # Labels would be sent with every task.
        template = Dataset((), self.dataset.metadata, self.dataset.batch._replace(labels=None))
        return dict(enumerate(partial(_run_method, method, template) for method in methods))


def _run_method[Result](method: Method[Result], template: Dataset, block: Block) -> Result:
    batch = template.batch
    if batch.keys is None:
        batch = batch._replace(shape=block.y.shape[1:])
    return method(Dataset((block,), template.metadata, batch))


class _MappedBlocks(DistributedBlocks):
    """Blocks that pass through a different function in each shard."""

    def __init__(self, blocks: DistributedBlocks, transforms: Mapping[int, BlockFunction]) -> None:
        self._blocks, self._transforms = blocks, transforms
        self.shards, self.has_whole_series = blocks.shards, blocks.has_whole_series

    def map_reduce_shards(
        self, functions: Mapping[int, BlockFunction], merge: Callable[[Any, Any], Any]
    ) -> list[Any]:
        return self._blocks.map_reduce_shards(self._compose(functions), merge)

    def map_rows(self, functions: Mapping[int, BlockFunction], dtype: Any = float) -> Any:
        return self._blocks.map_rows(self._compose(functions), dtype)

    def transform_blocks(self, transform: Callable[[Block], Block]) -> DistributedBlocks:
        return _MappedBlocks(self, dict.fromkeys(self._transforms, transform))

    def iterate_shard(self, shard: int) -> Iterator[Block]:
        return iter(self._blocks.map_reduce_shards({shard: self._transforms[shard]}, operator.add))

    def _compose(self, functions: Mapping[int, BlockFunction]) -> dict[int, BlockFunction]:
        return {
            shard: partial(_call_composed, function, self._transforms[shard])
            for shard, function in functions.items()
        }


def _call_composed(outer: BlockFunction, inner: BlockFunction, block: Block) -> Any:
    return outer(inner(block))
