"""`Dataset`: blocks of x, y, weights and keys, which inputs produce and methods read.

A series is one sequence of y values, and a batch is several series that are fitted separately.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, cast, runtime_checkable

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from polylsq._core.errors import RowLocation
from polylsq._core.options import ALL_ROWS, EQUAL_NOISE, NoiseSpec, RowSelection
from polylsq._core.x_axis import NUMERIC_AXIS, XAxis

Array = NDArray[Any]
Floats = NDArray[np.float64]

# Read options that also apply to other files. The remaining ones describe one file's layout.
CONVENTION_OPTIONS = ("decimal", "date_order", "date_format")
# Prefixes of the input hashes that detect rows counted twice (docs/file-format.md, "Digests").
ROW_DIGEST_PREFIX = "rows:"  # hashes a few rows, which replicates can share
FIRST_ROWS_PREFIX = f"{ROW_DIGEST_PREFIX}first:"  # hashes the first rows of a growing file


class Coordinate(NamedTuple):
    dims: tuple[str, ...]
    values: Array
    attrs: dict[str, Any]


class Labels(NamedTuple):
    """The labels of a batch's axes, from xarray coordinates or a frame's columns."""

    dims: tuple[str, ...]
    coords: dict[str, Coordinate]
    row_dimension: str | None = None  # the dimension of the rows, if y was a DataArray


class Batch(NamedTuple):
    """The series of a fit: one, an array of them, or groups. Results are in C order of `shape`."""

    shape: tuple[int, ...] = ()
    axis: int = 0  # the non-negative row axis of the caller's y
    labels: Labels | None = None
    keys: pl.DataFrame | None = None  # one row per group, sorted
    keys_are_text: bool = False  # keys from a text file, not yet converted to integers
    missing_key_count: int = 0  # the number of rows dropped for a missing key


SINGLE_SERIES = Batch()


@dataclass(frozen=True)
class ChunkedColumn:
    """A column that cannot be viewed as one array, and so is converted one slice at a time."""

    read: Callable[[int, int], Array]  # returns the rows in [start, stop)
    bounds: Sequence[int]  # the start of each chunk, then the length
    ndim = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self),)

    def __len__(self) -> int:
        return self.bounds[-1]

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        return self.read(start, stop)


@dataclass(frozen=True)
class GridColumn(ChunkedColumn):
    """An array that is broadcast over a grid, whose cells in C order are the rows."""

    compact: Array  # the array before broadcasting, with an axis for each axis of the grid
    grid_shape: tuple[int, ...]

    @classmethod
    def create(cls, compact: Array, grid_shape: tuple[int, ...]) -> GridColumn:
        read = functools.partial(read_grid_cells, compact, grid_shape)
        return cls(read, (0, math.prod(grid_shape)), compact, grid_shape)


def read_grid_cells(compact: Array, grid_shape: tuple[int, ...], start: int, stop: int) -> Array:
    """Copy the cells in [start, stop) alone. Axes of `compact` after the grid's are kept."""
    if np.ma.isMaskedArray(compact):
        parts = np.asarray(compact), np.ma.getmask(compact)
        data, mask = (read_grid_cells(np.asarray(p), grid_shape, start, stop) for p in parts)
        return np.ma.masked_array(data, mask) if parts[1].ndim else data
    series_shape = compact.shape[len(grid_shape) :]
    cells = np.empty((max(stop - start, 0), *series_shape), compact.dtype)
    _copy_cells(np.broadcast_to(compact, grid_shape + series_shape), start, cells)
    return cells


def _copy_cells(grid: Array, start: int, out: Array) -> None:
    """Fill `out` from a partial slice of the first axis, whole slices, and another partial one."""
    slice_cells = math.prod(grid.shape[1 : grid.ndim - out.ndim + 1])
    while out.size:
        index, offset = divmod(start, slice_cells)
        if offset or len(out) < slice_cells:
            count = min(slice_cells - offset, len(out))
            _copy_cells(grid[index], offset, out[:count])
        else:
            slices = grid[index : index + len(out) // slice_cells]
            count = len(slices) * slice_cells
            out[:count].reshape(slices.shape)[...] = slices
        start, out = start + count, out[count:]


Column = Array | ChunkedColumn


class Predictor(NamedTuple):
    """An input of the model besides x. The further variables precede the covariates.

    A covariate is "numeric" or "categorical".
    """

    name: str
    role: Literal["variable", "order_by", "sigma_x", "numeric", "categorical"]
    axis: XAxis = NUMERIC_AXIS  # a covariate cannot hold times
    column_name: Any = None  # in `data`; None if the predictor was given as values


class PredictorColumn(NamedTuple):
    """The values of one `Predictor`, stored and shaped as x may be.

    A categorical one has integer indices into `levels`, and a negative index where it is missing.
    The levels are distinct, in any order, and may differ between blocks.
    """

    values: Column
    tick: float = 1.0
    levels: tuple[str, ...] | None = None

    def map_values(self, function: Callable[[Any], Column]) -> PredictorColumn:
        return PredictorColumn(function(self.values), self.tick, self.levels)


class Block(NamedTuple):
    """Rows that are in memory together. The arrays may be masked, and of any real dtype.

    The first axis is the rows. In a batch, y has the batch's axes after it, and x and w are
    either 1-D or shaped like y. Times are int64, with NumPy's value for NaT.
    """

    x: Column
    y: Column
    w: Column | None = None  # the weight or sigma of each row
    locate_row: Callable[[int], RowLocation] = RowLocation  # from an index within this block
    tick: float = 1.0  # for times, the nanoseconds per unit of x
    keys: pl.DataFrame | None = None  # the group key of each row
    predictors: tuple[PredictorColumn, ...] = ()  # one for each of `Metadata.predictors`
    sigma_x: Column | None = None  # floats, shaped as x may be; for times, in nanoseconds

    def map_columns(self, function: Callable[[Any], Column]) -> Block:
        """Apply `function` to x, y, w, sigma_x and the values of each predictor."""
        return self._replace(
            x=function(self.x),
            y=function(self.y),
            w=None if self.w is None else function(self.w),
            sigma_x=None if self.sigma_x is None else function(self.sigma_x),
            predictors=tuple(column.map_values(function) for column in self.predictors),
        )

    @property
    def points(self) -> Points:
        """The inputs of the model at each row."""
        return Points(
            self.x[:] if isinstance(self.x, ChunkedColumn) else self.x, self.tick, self.predictors
        )

    def format_row(self, row: int) -> str:
        return str(self.locate_row(row))


BlockFunction = Callable[[Block], Any]


@runtime_checkable
class TableSource(Protocol):
    """An open file. `isinstance` can test for this protocol without importing the readers."""

    def has_column(self, name: str | int) -> bool: ...


@dataclass(frozen=True)
class GeneratedBlocks:
    """Blocks that are built on demand. Each pass calls `generate` again."""

    generate: Callable[[], Iterator[Block]]

    def __iter__(self) -> Iterator[Block]:
        return self.generate()


class FileBlocks(ABC):
    """Blocks that are read from files. The reader learns more about them during each pass."""

    @abstractmethod
    def __iter__(self) -> Iterator[Block]: ...

    @property
    def uses_scheduler(self) -> bool:
        """Whether the workers of a cluster read the files."""
        return False

    def map_reduce(self, function: BlockFunction, merge: Callable[[Any, Any], Any]) -> Any:
        """Merge the results for all blocks in order. Return None if there are none."""
        return reduce_pairwise(map(function, self), merge)

    @abstractmethod
    def get_conventions(self) -> dict[str, str]:
        """Return the `CONVENTION_OPTIONS` that were given, or detected in the rows read so far."""


@dataclass(frozen=True)
class _TransformedFileBlocks(FileBlocks):
    source: FileBlocks
    transform: Callable[[Block], Block]

    def __iter__(self) -> Iterator[Block]:
        return map(self.transform, self.source)

    @property
    def uses_scheduler(self) -> bool:
        return self.source.uses_scheduler

    def map_reduce(self, function: BlockFunction, merge: Callable[[Any, Any], Any]) -> Any:
        return self.source.map_reduce(functools.partial(self._apply_function, function), merge)

    def _apply_function(self, function: BlockFunction, block: Block) -> Any:
        return function(self.transform(block))

    def get_conventions(self) -> dict[str, str]:
        return self.source.get_conventions()


class DistributedBlocks(ABC):
    """Blocks that a scheduler holds. Functions are sent to them, and so must be picklable.

    A batch may also be split across its series, into shards. The blocks of a shard are those of a
    smaller batch, so the methods take one function for each shard index.
    """

    shards: Sequence[Array] = ()  # the ascending series indices of each shard; empty if not split
    has_whole_series = False  # whether each shard is a single block

    @abstractmethod
    def map_reduce_shards(
        self, functions: Mapping[int, BlockFunction], merge: Callable[[Any, Any], Any]
    ) -> list[Any]:
        """For each shard in `functions`, merge its function's results in row order."""

    @abstractmethod
    def map_rows(self, functions: Mapping[int, BlockFunction], dtype: Any = float) -> Any:
        """Return a lazy collection of the results, each of which is shaped like its block's y."""

    @abstractmethod
    def transform_blocks(self, transform: Callable[[Block], Block]) -> DistributedBlocks:
        """Return the same blocks, with `transform` applied in the task that builds each."""

    @abstractmethod
    def iterate_shard(self, shard: int) -> Iterator[Block]:
        """Fetch the blocks of one shard, one at a time."""

    def describe_rechunking(self, batch: Batch) -> str:
        """For an error message: how the series are split, and how to make them whole."""
        return (
            "the rows are in the partitions of a Dask frame; convert the columns with "
            ".to_dask_array(lengths=True).rechunk({0: -1}), or call compute() on the frame"
        )

    def __iter__(self) -> Iterator[Block]:
        assert not self.shards, "no block has every series"
        return self.iterate_shard(0)


class ShardSelection(NamedTuple):
    """The requested series that one shard holds."""

    request_indices: Array  # among the requested series
    local_indices: Array  # within the shard


class Points(NamedTuple):
    """Positions on the x axis, in an array of any shape. Times are stored as in a `Block`."""

    values: Array
    tick: float = 1.0
    predictors: tuple[PredictorColumn, ...] = ()  # arrays with the shape of `values`

    def map_values(self, function: Callable[[Any], Array]) -> Points:
        """Apply `function` to x and to the values of each predictor."""
        predictors = tuple(column.map_values(function) for column in self.predictors)
        return Points(function(self.values), self.tick, predictors)


class ColumnNames(NamedTuple):
    """The name of each column in `data`. None for a column that was given as values."""

    x: Any = None
    y: Any = None  # a list, for several series
    by: Any = None  # a list
    noise: Any = None  # the sigma or weight of each point


class SigmaX(NamedTuple):
    """How the standard deviation of x was given."""

    value: float | None = None  # for times, in nanoseconds; None if each row has its own
    column_name: Any = None  # in `data`


class FileOptions(NamedTuple):
    """The read options that a caller gave, and the files to which they apply."""

    options: tuple[tuple[str, Any], ...] = ()
    files: frozenset[str] = frozenset()


class Metadata(NamedTuple):
    """A description of the rows, which moments and fits keep without the rows themselves."""

    noise: NoiseSpec = EQUAL_NOISE
    selection: RowSelection = ALL_ROWS
    x_name: str = "x"
    y_name: str = "y"
    x_axis: XAxis = NUMERIC_AXIS
    library: str = "polars"  # or "pandas" or "pyarrow": the library in which tables are returned
    column_names: ColumnNames = ColumnNames()
    file_options: FileOptions = FileOptions()
    warnings: tuple[str, ...] = ()  # about the data; the report shows them first
    group_keys: pl.DataFrame | None = None  # the keys of a fit that was taken from a grouped fit
    is_merged: bool = False  # whether the rows were accumulated in separate calls
    predictors: tuple[Predictor, ...] = ()
    grid_shape: tuple[int, ...] = ()  # the leading axes of y, if two or more were flattened to rows
    sigma_x: SigmaX | None = None

    @property
    def order_by(self) -> Predictor | None:
        return next((p for p in self.predictors if p.role == "order_by"), None)

    @property
    def window_axis(self) -> XAxis:
        """The axis that windows follow, and on which a span is a distance."""
        return self.order_by.axis if self.order_by else self.x_axis

    @property
    def variable_axes(self) -> list[XAxis]:
        return [self.x_axis, *(p.axis for p in self.predictors if p.role == "variable")]

    @property
    def variable_names(self) -> list[str]:
        """The names of x and of the further variables."""
        return [self.x_name, *(p.name for p in self.predictors if p.role == "variable")]


@dataclass(slots=True)  # not frozen, for the speed of small fits
class Dataset:
    """Blocks of rows that can be iterated repeatedly, in memory, in files or on a cluster.

    With groups, `batch.keys` has the key columns and no rows: accumulation finds the groups.
    """

    blocks: Iterable[Block]
    metadata: Metadata
    batch: Batch = SINGLE_SERIES

    @property
    def is_distributed(self) -> bool:
        return isinstance(self.blocks, DistributedBlocks)

    @property
    def uses_scheduler(self) -> bool:
        """Whether `map_reduce` runs its functions as tasks, so that they must be picklable."""
        blocks = self.blocks
        return self.is_distributed or (isinstance(blocks, FileBlocks) and blocks.uses_scheduler)

    @property
    def shards(self) -> Sequence[Array]:
        """The series indices of each shard. Empty if every block has every series."""
        return self.blocks.shards if isinstance(self.blocks, DistributedBlocks) else ()

    @property
    def has_whole_series(self) -> bool:
        """Whether each series is known to lie within a single block."""
        if isinstance(self.blocks, tuple):
            return len(self.blocks) == 1
        return isinstance(self.blocks, DistributedBlocks) and self.blocks.has_whole_series

    def with_blocks(self, blocks: Iterable[Block]) -> Dataset:
        return Dataset(blocks, self.metadata, self.batch)

    def transform_blocks(self, transform: Callable[[Block], Block], metadata: Metadata) -> Dataset:
        """The rows that `metadata` describes after a picklable `transform` of each block."""
        blocks = self.blocks
        if isinstance(blocks, DistributedBlocks):
            blocks = blocks.transform_blocks(transform)
        elif isinstance(blocks, FileBlocks):
            blocks = _TransformedFileBlocks(blocks, transform)
        elif isinstance(blocks, tuple):
            blocks = tuple(map(transform, blocks))
        else:
            blocks = GeneratedBlocks(functools.partial(map, transform, blocks))
        return Dataset(blocks, metadata, self.batch)

    def with_batch(self, batch: Batch) -> Dataset:
        return Dataset(self.blocks, self.metadata, batch)

    def get_final_metadata(self) -> Metadata:
        """After a pass, return the metadata with the conventions that a file reader detected."""
        if not isinstance(self.blocks, FileBlocks):
            return self.metadata
        file_options = self.metadata.file_options
        options = dict(file_options.options) | self.blocks.get_conventions()
        return self.metadata._replace(
            file_options=file_options._replace(options=tuple(options.items()))
        )

    def materialize(self, feature: str) -> Dataset:
        """Hold all blocks in memory. `feature` names what requires that."""
        assert not self.is_distributed, f"{feature} must run on each shard: see `_core.shards`"
        return self.with_blocks(tuple(self.blocks))

    def iterate_shard(self, shard: int) -> Iterable[Block]:
        if isinstance(self.blocks, DistributedBlocks):
            return self.blocks.iterate_shard(shard)
        return self.blocks

    def locate_series(self, series: Array) -> dict[int, ShardSelection]:
        """Return a selection for the index of each shard that holds any of these series."""
        if not (shards := self.shards):
            return {0: ShardSelection(np.arange(len(series)), series)}
        request_indices = np.full(sum(map(len, shards)), -1)
        request_indices[series] = np.arange(len(series))
        return {
            index: ShardSelection(request_indices[shard[local_indices]], local_indices)
            for index, shard in enumerate(shards)
            if len(local_indices := np.flatnonzero(request_indices[shard] >= 0))
        }

    def map_reduce[Total](
        self,
        function: Callable[..., Total],
        merge: Callable[[Total, Total], Total],
        *per_series: Array,
    ) -> Total | None:
        """Merge `function(*per_series, block)` over all blocks. Return None if there are none.

        `per_series`, if given, is the indices of some series, then any arrays with a row for each
        of them. A shard receives only its own rows of these, with indices local to it, so the
        result for a batch must be an array with a row for each series.
        """
        if not (shards := self.shards):
            functions = {0: functools.partial(function, *per_series)}
            return cast("Total | None", self.map_reduce_shards(functions, merge)[0])
        shard_functions: dict[int, BlockFunction] = dict.fromkeys(range(len(shards)), function)
        if per_series:
            series, *arrays = per_series
            selections = self.locate_series(series)
            shards = [selection.request_indices for selection in selections.values()]
            shard_functions = {
                shard: functools.partial(function, local, *(array[requested] for array in arrays))
                for shard, (requested, local) in selections.items()
            }
        totals = self.map_reduce_shards(shard_functions, merge)
        result = np.empty_like(totals[0], shape=(sum(map(len, shards)), *totals[0].shape[1:]))
        for indices, total in zip(shards, totals, strict=True):
            result[indices] = total
        return cast(Total, result)

    def map_reduce_shards(
        self, functions: Mapping[int, BlockFunction], merge: Callable[[Any, Any], Any]
    ) -> list[Any]:
        """Return a merged result for each shard in `functions`. Unsharded data is shard 0."""
        if isinstance(self.blocks, DistributedBlocks):
            return self.blocks.map_reduce_shards(functions, merge)
        if isinstance(self.blocks, FileBlocks):
            return [self.blocks.map_reduce(function, merge) for function in functions.values()]
        return [reduce_pairwise(map(f, self.blocks), merge) for f in functions.values()]

    def map_rows(self, functions: Mapping[int, BlockFunction]) -> Any:
        """Concatenate results that are shaped like each block's y; lazily, if distributed."""
        if isinstance(self.blocks, DistributedBlocks):
            return self.blocks.map_rows(functions)
        parts = list(map(functions[0], self.blocks))
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0)])


class PairwiseReducer[Total]:
    """Merges equal numbers of totals, so that rounding error and memory grow as log(n)."""

    def __init__(self, merge: Callable[[Total, Total], Total]) -> None:
        self._merge, self._added_count = merge, 0
        self._stack: list[Total] = []

    def add(self, total: Total) -> None:
        count = self._added_count = self._added_count + 1
        while count % 2 == 0:
            total, count = self._merge(self._stack.pop(), total), count // 2
        self._stack.append(total)

    def get_total(self) -> Total | None:
        return functools.reduce(self._merge, self._stack) if self._stack else None


def reduce_pairwise[Total](
    totals: Iterable[Total], merge: Callable[[Total, Total], Total]
) -> Total | None:
    reducer = PairwiseReducer(merge)
    for total in totals:
        reducer.add(total)
    return reducer.get_total()
