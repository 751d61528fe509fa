"""Blocks that Dask computes, and Dask arrays. This module is imported only for a Dask collection.

Each chunk or partition is one task, and a fixed tree of tasks merges their results. The tree
follows the chunk order, so the result does not depend on scheduling. A `DataError` is passed up
the tree as a value, because a task knows neither its row offset nor whether its error is first.

A shard is a subset of the series that shares chunks; see `DistributedBlocks` in `_core.dataset`.
"""

import copy
import functools
import itertools
import math
import operator
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from dask.base import compute
from dask.delayed import delayed
lazy import dask.array as da
lazy import dask.dataframe as dd
lazy from dask.layers import ArrayValuesDep

from polylsq._core.dataset import (
    Array,
    Batch,
    Block,
    BlockFunction,
    DistributedBlocks,
    GridColumn,
    PredictorColumn,
)
from polylsq._core.errors import DataError, RowLocation
from polylsq._core.libraries import get_dask_array, is_dask_array, is_dask_frame
from polylsq._core.threads import limit_threads
from polylsq._input.columns import (
    ConvertedColumn,
    as_column,
    as_x,
    is_missing,
    materialize_column,
)
from polylsq._input.grids import slice_grid_column
from polylsq._input.levels import encode_levels
lazy from polylsq._input.keys import as_keys

# Computes a task's result from its chunks of x, y and the other columns, in that order.
Task = Callable[..., Any]

_FAN_IN = 8  # the task results that one merge task combines
_VALUE_COLUMN_COUNT = 3  # x, y and w; the predictors and the keys follow them


@dataclass(frozen=True)
class _TaskResult:
    row_count: int
    value: Any = None  # the block function's result, merged over these rows
    error: DataError | None = None  # its location is relative to the first of these rows


class DaskBlocks(DistributedBlocks):
    shard_offsets: Sequence[tuple[int, ...]] = ((),)  # the index of each shard's first series
    _build_block: Callable[..., Block]  # takes the same arguments as a `Task`

    @abstractmethod
    def _schedule_tasks(self, tasks: Mapping[int, Task]) -> dict[int, list[Any]]:
        """For each shard index, return one delayed call of its task for each chunk, in order."""

    def transform_blocks(self, transform: Callable[[Block], Block]) -> DistributedBlocks:
        blocks = copy.copy(self)
        blocks._build_block = functools.partial(run_task, transform, self._build_block)
        return blocks

    def map_reduce_shards(
        self, functions: Mapping[int, BlockFunction], merge: Callable[[Any, Any], Any]
    ) -> list[Any]:
        delayed_merge = delayed(functools.partial(_merge_results, merge), name="polylsq-merge")
        roots = []
        for level in self._schedule_tasks(self._bind(_run_catching_errors, functions)).values():
            while len(level) > 1:
                groups = itertools.batched(level, _FAN_IN, strict=False)
                level = [delayed_merge(*group) for group in groups]
            roots += level
        results = compute(*roots)
        errors = [
            _offset_error(result.error, 0, self.shard_offsets[shard])
            for shard, result in zip(functions, results, strict=True)
            if result.error
        ]
        if errors:
            raise min(errors, key=lambda error: error.location or RowLocation(-1))
        return [result.value for result in results]

    def iterate_shard(self, shard: int) -> Iterator[Block]:
        start = 0
        tasks = self._bind(_run_catching_errors, {shard: _get_block})
        for task in self._schedule_tasks(tasks)[shard]:
            result = task.compute()
            if result.error:
                raise _offset_error(result.error, start, self.shard_offsets[shard])
            start += result.row_count
            yield result.value

    def _bind(self, run: Task, functions: Mapping[int, BlockFunction]) -> dict[int, Task]:
        return {
            shard: functools.partial(run, function, self._build_block)
            for shard, function in functions.items()
        }


def run_task(function: BlockFunction, build_block: Callable[..., Block], *columns: Any) -> Any:
    with limit_threads(1):  # the scheduler already runs one task on each core
        return function(build_block(*columns))


def _get_block(block: Block) -> Block:
    return block


def _run_catching_errors(
    function: BlockFunction, build_block: Callable[..., Block], *columns: Any
) -> _TaskResult:
    row_count = len(columns[1])
    try:
        return _TaskResult(row_count, run_task(function, build_block, *columns))
    except DataError as error:
        return _TaskResult(row_count, error=DataError(str(error), location=error.location))


def _merge_results(merge: Callable[[Any, Any], Any], *results: _TaskResult) -> _TaskResult:
    row_count = 0
    for result in results:
        if result.error:
            return _TaskResult(row_count, error=_offset_error(result.error, row_count))
        row_count += result.row_count
    with limit_threads(1):
        return _TaskResult(row_count, functools.reduce(merge, [result.value for result in results]))


def _offset_error(
    error: DataError, row_offset: int, first_series: tuple[int, ...] = ()
) -> DataError:
    """Return the error with `row_offset` and `first_series` added to its location."""
    if (old := error.location) is None:
        return error
    series = old.series
    if series and first_series:
        series = tuple(map(operator.add, series, first_series, strict=True))
    new = RowLocation(old.row + row_offset, series)
    return DataError(str(error).replace(str(old), str(new), 1), location=new)


def convert_dask_numbers(values: Any, name: str) -> Array:
    array, meta = _get_array_and_meta(values, name)
    as_column(meta, name)  # validates the dtype
    return cast(Array, array)


def convert_dask_x(values: Any, epoch: Any, name: str) -> ConvertedColumn:
    array, meta = _get_array_and_meta(values, name)
    converted = as_x(meta, epoch, name)
    if array.dtype.kind in "mM":
        array = array.map_blocks(_convert_to_ticks, meta=np.empty((0,) * array.ndim, np.int64))
    return converted._replace(values=array)


def convert_dask_levels(values: Any, name: str) -> PredictorColumn:
    """Return the labels with no levels, as each task encodes its own chunk."""
    if (array := get_dask_array(values)) is None:
        raise create_frame_mismatch_error(name)
    return PredictorColumn(array, levels=())


def sample_values(values: Any) -> Any:
    """Return values in memory that show the type of a column. Only objects are computed."""
    if is_dask_frame(values):
        if values.ndim > 1 or values.dtype != object:
            return dd.utils.make_meta(values)
        return values.dropna().head(1, npartitions=-1, compute=False).compute()
    array = get_dask_array(values)
    if array.dtype == object:
        for chunk in array.blocks.ravel():
            if not all(map(is_missing, (items := chunk.compute()).flat)):
                return items
    return np.empty(0, array.dtype)


def _get_array_and_meta(values: Any, name: str) -> tuple[Any, Array]:
    """Return the Dask array, and an empty array of its dtype on which to run the validation."""
    if (array := get_dask_array(values)) is None:
        raise create_frame_mismatch_error(name)
    if array.dtype.kind not in "fiubcmM":
        raise DataError(
            f"{name} is a Dask array of {array.dtype}; convert it to numbers or datetime64 "
            "with astype"
        )
    return array, np.empty(0, array.dtype)


def _convert_to_ticks(times: Array) -> Any:
    return as_x(times, None).values


class _Encoding(NamedTuple):
    """How a task makes a `PredictorColumn` from its chunk."""

    tick: float
    levels: tuple[str, ...] | None
    has_labels: bool  # whether the chunk has labels, instead of indices into `levels`

    def build_column(self, chunk: Any) -> PredictorColumn:
        if self.has_labels:
            return encode_levels(chunk, "a covariate")
        return PredictorColumn(chunk, self.tick, self.levels)


class ChunkBlocks(DaskBlocks):
    """One block for each chunk of `block.y`, with the other columns rechunked to match.

    `axis` is the row axis of the caller's y.
    """

    def __init__(self, block: Block, keys: Mapping[str, Any], axis: int) -> None:
        y: Any = block.y
        # A chunk without series would be a batch that no method accepts.
        sizes = [tuple(filter(None, chunks)) or chunks for chunks in y.chunks[1:]]
        y = y.rechunk((y.chunks[0], *sizes))
        key_columns = [_convert_key(name, values, len(y)) for name, values in keys.items()]
        predictors = [column.values for column in block.predictors]
        columns: list[Any] = [*block[:_VALUE_COLUMN_COUNT], *predictors, *key_columns]
        self._columns: list[Any] = [
            column.rechunk(y.chunks[: column.ndim])
            if is_dask_array(column)
            else column
            if isinstance(column, GridColumn)
            else materialize_column(column)
            for column in columns
        ]
        self.lazy_block, self._chunks = block, y.chunks
        encodings = [
            _Encoding(tick, levels, levels is not None and is_dask_array(values))
            for values, tick, levels in block.predictors
        ]
        self._build_block = functools.partial(
            _build_chunk_block, block.tick, encodings, list(keys), axis
        )
        self._row_slices, *series_slices = (
            [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]
            for sizes in y.chunks
        )
        self.has_whole_series = len(self._row_slices) == 1
        self._shard_slices = list(itertools.product(*series_slices))
        self.shard_offsets = [tuple(s.start for s in slices) for slices in self._shard_slices]
        if len(self._shard_slices) > 1:
            series_indices = np.arange(math.prod(y.shape[1:])).reshape(y.shape[1:])
            self.shards = [series_indices[slices].ravel() for slices in self._shard_slices]

    def _schedule_tasks(self, tasks: Mapping[int, Task]) -> dict[int, list[Any]]:
        grid = self._map_chunks(tasks, object).to_delayed().reshape(len(self._row_slices), -1)
        return {shard: grid[:, shard].tolist() for shard in tasks}

    def map_rows(self, functions: Mapping[int, BlockFunction], dtype: Any = float) -> Any:
        return self._map_chunks(self._bind(run_task, functions), dtype)

    def describe_rechunking(self, batch: Batch) -> str:
        dimension = batch.labels and batch.labels.row_dimension
        method, row_key = ("chunk", dimension) if dimension else ("rechunk", batch.axis)
        keys = [axis for axis in range(len(self._chunks)) if axis != batch.axis]
        sizes = {row_key: -1} | dict.fromkeys(batch.labels.dims if dimension else keys, "auto")  # type: ignore[union-attr]
        return (
            f"y has {len(self._row_slices):,} chunks along {'' if dimension else 'axis '}"
            f"{row_key!r}; use y.{method}({sizes}), or call compute() on the data"
        )

    def _map_chunks(self, tasks: Mapping[int, Task], dtype: type) -> Any:
        """Use `blockwise`, so that one task creates and consumes a chunk without a transfer."""
        # The cells of shards without a task stay None.
        calls = np.empty((len(self._row_slices), len(self._shard_slices)), object)
        for (row, rows), shard in itertools.product(enumerate(self._row_slices), tasks):
            slices = (rows, *self._shard_slices[shard])
            local_columns = {
                index: _slice_column(column, slices)
                for index, column in enumerate(self._columns)
                if not is_dask_array(column)
            }
            calls[row, shard] = functools.partial(_run_chunk, tasks[shard], local_columns)
        axes = tuple(range(len(self._chunks)))
        grid = dict(np.ndenumerate(calls.reshape([len(sizes) for sizes in self._chunks])))
        arrays = filter(is_dask_array, self._columns)
        return da.blockwise(
            operator.call,
            axes,
            ArrayValuesDep(self._chunks, grid),  # as map_blocks passes block_info
            axes,
            *itertools.chain.from_iterable((array, axes[: array.ndim]) for array in arrays),
            name=f"polylsq-{uuid.uuid4().hex}",
            align_arrays=False,
            adjust_chunks=dict(enumerate(self._chunks)),
            meta=np.empty((0,) * len(axes), dtype),
        )


def _convert_key(name: str, values: Any, row_count: int) -> Any:
    if is_dask_frame(values):
        raise create_frame_mismatch_error(f"the key {name!r}")
    if (array := get_dask_array(values)) is None:
        return as_keys({name: values}, row_count).to_series()
    if array.shape != (row_count,):
        raise DataError(
            f"the key {name!r} has shape {array.shape} but there are {row_count:,} rows; "
            "by needs one value per row"
        )
    return array


def create_frame_mismatch_error(name: str) -> TypeError:
    return TypeError(
        f"of y and {name}, only one is from a Dask frame, so their rows cannot be paired; "
        "make both columns of one frame, or use .to_dask_array(lengths=True)"
    )


def _slice_column(column: Any, slices: tuple[slice, ...]) -> Any:
    if column is None:
        return None
    if isinstance(column, GridColumn):
        return slice_grid_column(column, slices[0])
    return column[slices] if len(column.shape) > 1 else column[slices[0]]


def _run_chunk(task: Task, local_columns: dict[int, Any], *chunks: Any) -> Any:
    """`local_columns` has the in-memory columns, by their index among all columns."""
    columns = list(chunks)
    for index, column in local_columns.items():
        columns.insert(index, column)
    return task(*columns)


def _build_chunk_block(
    tick: float, encodings: list[_Encoding], key_names: list[str], axis: int, *columns: Any
) -> Block:
    value_count = _VALUE_COLUMN_COUNT + len(encodings)
    x, y, w, *chunks = (_normalize_memory_order(column, axis) for column in columns[:value_count])
    if any(c is not None and c.shape != y.shape[: c.ndim] for c in (x, w, *chunks)):
        raise DataError(
            "a Dask array's chunks are not of the sizes that it declares; "
            "call compute_chunk_sizes() on it"
        )
    named_keys = dict(zip(key_names, columns[value_count:], strict=True))
    keys = as_keys(named_keys, len(y)) if named_keys else None
    predictors = tuple(map(_Encoding.build_column, encodings, chunks, strict=True))
    return Block(x, y, w, tick=tick, keys=keys, predictors=predictors)


def _normalize_memory_order(chunk: Any, axis: int) -> Any:
    """Fix the memory order, which summation follows and a transfer between workers may change."""
    if chunk is None or chunk.ndim == 1:
        return chunk
    return np.moveaxis(np.require(np.moveaxis(chunk, 0, axis), requirements="C"), axis, 0)
