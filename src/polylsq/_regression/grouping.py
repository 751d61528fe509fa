"""Groups rows by their keys, sorts them by group, and selects the rows of given series.

Groups are numbered in the sorted order of their keys. `Grouping` defines tokens and ranks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy import polars as pl

from polylsq._core.dataset import Array, Batch, Block, Dataset
from polylsq._core.errors import RowLocation
from polylsq._core.keys import concatenate_keys, has_key
from polylsq._core.threads import get_default_thread_count, map_tasks, split_range
from polylsq._kernels import regression as kernels
from polylsq._regression.text_keys import argsort_text, encode_distinct_text
from polylsq._regression.tiling import TASK_CELLS

_TASK_ROWS = TASK_CELLS // 2


class Grouping(NamedTuple):
    """Row i is in group `ranks[tokens[i] - base]`, or in none if that is -1.

    A token is an integer that identifies a key, and `base` is the lowest token. A rank is the index
    of a key in sorted order. `count` is the number of groups.
    """

    tokens: Array
    base: int
    ranks: Array
    count: int  # type: ignore[assignment]
    has_missing_keys: bool = False  # whether some row has a null key

    def get_group_indices(self, rows: slice = slice(None)) -> Array:
        return np.asarray(self.ranks[self.get_tokens(rows) - self.base])

    def get_tokens(self, rows: slice) -> Array:
        return self.tokens[rows].astype(np.int64, copy=False)

    def renumber(self, new_indices: Array, count: int) -> Grouping:
        """Give group g the index `new_indices[g]`, among `count` groups."""
        return self._replace(ranks=np.append(new_indices, -1)[self.ranks], count=count)

    def reorder(self, order: Array) -> Grouping:
        """Give group `order[i]` the index i."""
        new_indices = np.empty(self.count, np.int64)
        new_indices[order] = np.arange(self.count)
        return self.renumber(new_indices, self.count)


def find_groups(keys: pl.DataFrame, threads: int | None) -> tuple[Grouping, pl.DataFrame]:
    """The group of each row, and the keys of each group."""
    grouping, values = _group_by_column(keys.to_series(0), threads)
    group_keys = values.to_frame()
    for key in keys.get_columns()[1:]:
        inner, values = _group_by_column(key, threads)
        outer_indices, inner_indices = grouping.get_group_indices(), inner.get_group_indices()
        pair_tokens = pl.Series(outer_indices * inner.count + inner_indices)
        if (is_missing := (outer_indices < 0) | (inner_indices < 0)).any():
            pair_tokens = pair_tokens.scatter(np.flatnonzero(is_missing), None)
        grouping, distinct_pairs = _group_by_column(pair_tokens, threads)
        group_keys = group_keys[distinct_pairs // inner.count].with_columns(
            values.gather(distinct_pairs % inner.count)
        )
    return grouping, group_keys


def _group_by_column(key: pl.Series, threads: int | None) -> tuple[Grouping, pl.Series]:
    if key.dtype.is_float():
        key = key.fill_nan(None).replace(0.0, 0.0)  # one group for both signs of zero
    if key.has_nulls():
        grouping, values = _group_by_column(key.drop_nulls(), threads)
        codes = np.full(len(key), len(grouping.ranks))
        codes[has_key(key)] = grouping.get_tokens(slice(None)) - grouping.base
        return Grouping(codes, 0, np.append(grouping.ranks, -1), grouping.count, True), values
    if key.is_empty():
        return Grouping(np.empty(0, np.int64), 0, np.empty(0, np.int64), 0), key
    if (tokens := _get_ordered_tokens(key, threads)) is not None:
        grouping, sample_rows = _group_by_token(tokens, threads)
        return grouping, key[sample_rows]
    if key.dtype == pl.Categorical:  # unlike an Enum, it defines no order
        grouping, sample_rows = _group_by_token(key.to_physical().to_numpy(), threads)
        values = key.gather(sample_rows).cast(pl.String)
    else:
        grouping, values = _group_by_hash(key, threads)
    if values.is_sorted():
        return grouping, values
    is_text = values.dtype == pl.String
    order = argsort_text(values, threads) if is_text else values.arg_sort().to_numpy()
    return grouping.reorder(order), values.gather(order)


def _get_ordered_tokens(key: pl.Series, threads: int | None) -> Array | None:
    """Numbers of at most 64 bits that compare as the keys do, if there are any."""
    if key.dtype == pl.String:
        return encode_distinct_text(key, threads)
    physical = key if key.dtype.is_integer() else key.to_physical()  # which runs a query
    if key.dtype == pl.Categorical or physical.dtype in (pl.Int128, pl.UInt128):
        return None
    is_number = physical.dtype.is_numeric() or physical.dtype == pl.Boolean
    return physical.to_numpy() if is_number else None


def _group_by_hash(
    key: pl.Series, threads: int | None, seed: int = 0
) -> tuple[Grouping, pl.Series]:
    """Group by hash, and retry with another seed if comparing the keys finds a collision."""
    hashes, tasks = np.empty(len(key), np.uint64), split_range(len(key), _TASK_ROWS)
    map_tasks(lambda rows: np.copyto(hashes[rows], key[rows].hash(seed).to_numpy()), tasks, threads)
    grouping, sample_rows = _factorize_tokens(hashes.view(np.int64), threads)
    values = key.gather(sample_rows)
    are_keys_equal = map_tasks(
        lambda rows: values.gather(grouping.get_group_indices(rows)).equals(key[rows]),
        tasks,
        threads,
    )
    return (grouping, values) if all(are_keys_equal) else _group_by_hash(key, threads, seed + 1)


def _group_by_token(numbers: Array, threads: int | None) -> tuple[Grouping, Array]:
    """Return the groups in the order of `numbers`, and the index of one row of each."""
    tokens = numbers.view(f"i{numbers.itemsize}")
    if span := _find_dense_span(tokens, threads):
        sample_rows, ranks = np.full(len(span), -1), np.full(len(span), -1)

        def mark_rows(rows: slice) -> None:
            values = tokens[rows].astype(np.int64, copy=False)
            kernels.mark_tokens(values, span.start, rows.start, sample_rows)

        map_tasks(mark_rows, split_range(len(tokens), _TASK_ROWS), threads)
        present = np.flatnonzero(sample_rows >= 0)
        ranks[present], sample_rows = np.arange(len(present)), sample_rows[present]
        grouping = Grouping(tokens, span.start, ranks, len(present))
        distinct = (present + span.start).astype(tokens.dtype, copy=False).view(numbers.dtype)
    else:
        grouping, sample_rows = _factorize_tokens(tokens, threads)
        distinct = numbers[sample_rows]
    if not _mark_decreases(distinct).any():
        return grouping, sample_rows
    order = np.argsort(distinct)
    return grouping.reorder(order), sample_rows[order]


def _find_dense_span(tokens: Array, threads: int | None) -> range | None:
    """The range of the tokens, if it is small enough to index a table directly."""
    max_span = max(len(tokens) // 2, 2**12)
    if int(tokens[:64].max()) - int(tokens[:64].min()) >= max_span:
        return None
    tasks = split_range(len(tokens), _TASK_ROWS)
    ranges = map_tasks(lambda s: (tokens[s].min(), tokens[s].max()), tasks, threads)
    start, stop = int(min(low for low, _ in ranges)), int(max(high for _, high in ranges)) + 1
    return range(start, stop) if stop - start <= max_span else None


def _factorize_tokens(tokens: Array, threads: int | None) -> tuple[Grouping, Array]:
    """Return the groups in order of first appearance, and the first row of each."""
    row_count = len(tokens)
    codes, first_rows = np.empty(row_count, np.int64), np.empty(row_count, np.int64)
    partitions = _choose_partitions(tokens, threads or get_default_thread_count())

    def factorize_rows(rows: slice) -> Array:
        selected = tokens[rows].astype(np.int64, copy=False)
        progress, table_bits = np.zeros(2, np.int64), 10
        while progress[0] < len(selected):
            table = np.full((1 << table_bits, 2), -1)  # unlike malloc, NumPy requests huge pages
            outputs = progress, codes[rows], first_rows[rows]
            kernels.factorize_tokens(selected, table, table_bits, *outputs)
            table_bits = min(table_bits + 3, len(selected).bit_length() + 1)
        return np.asarray(first_rows[rows][: progress[1]] + rows.start)

    parts = map_tasks(factorize_rows, partitions, threads)
    if len(parts) == 1:
        return Grouping(codes, 0, np.arange(len(parts[0])), len(parts[0])), parts[0]
    # Make the codes of the partitions disjoint, and factorize their distinct tokens.
    code_count = 0
    for rows, previous_part in zip(partitions[1:], parts, strict=False):
        code_count += len(previous_part)
        codes[rows] += code_count
    sample_rows = np.concatenate(parts)
    merged, first_indices = _factorize_tokens(tokens[sample_rows], 1)
    return Grouping(codes, 0, merged.tokens, merged.count), sample_rows[first_indices]


def _choose_partitions(tokens: Array, threads: int) -> list[slice]:
    """Split the rows among threads, but keep about 8 rows per distinct token in each partition.

    The partitions' distinct tokens are merged on one thread, so more partitions would be slower.
    """
    row_count = len(tokens)
    if threads == 1 or row_count <= TASK_CELLS:
        return [slice(0, row_count)]
    # If each token occurs m times in n rows, a sample of 4√n rows has about 8m duplicates.
    sample_rows = np.random.default_rng(0).choice(row_count, 4 * math.isqrt(row_count), False)
    duplicate_count = len(sample_rows) - len(np.unique(tokens[sample_rows]))
    partition_count = min(max(duplicate_count // 64, 1), threads)
    return split_range(row_count, max(-(-row_count // partition_count), TASK_CELLS))


def locate_keys(reference_keys: pl.DataFrame, keys: pl.DataFrame) -> Array:
    """The index of each row of `keys` in `reference_keys`, or -1."""
    if reference_keys.dtypes == keys.dtypes and reference_keys.equals(keys):
        return np.arange(len(reference_keys))
    grouping, _ = find_groups(concatenate_keys([reference_keys, keys]), None)
    groups, indices = grouping.get_group_indices(), np.full(grouping.count + 1, -1)
    indices[groups[: len(reference_keys)]] = np.arange(len(reference_keys))
    return np.asarray(indices[groups[len(reference_keys) :]])


def match_groups(reference_keys: pl.DataFrame, keys: pl.DataFrame, threads: int | None) -> Grouping:
    """Group rows by the index of their key in `reference_keys`. Other rows are in no group."""
    grouping, group_keys = find_groups(keys, threads)
    return grouping.renumber(locate_keys(reference_keys, group_keys), len(reference_keys))


def parse_integer_keys(keys: pl.DataFrame) -> pl.DataFrame:
    """Convert text keys to integers where that is lossless: "12" is converted, but not "012"."""

    def parse_column(key: pl.Series) -> pl.Series:
        if key.dtype != pl.String:
            return key
        integers = key.cast(pl.Int64, strict=False)
        return integers if integers.cast(pl.String).equals(key) else key

    return pl.DataFrame([parse_column(key) for key in keys])


def sort_row_indices(
    rows: Array | None, group_indices: Array | None, x: Array | None
) -> Array | None:
    """Sort `rows` stably by group and then by x. None stands for all rows in their given order."""

    def take_current(values: Array) -> Array:
        return values if rows is None else values[rows]

    def permute_rows(permutation: Array) -> Array:
        return permutation if rows is None else rows[permutation]

    if group_indices is not None and _mark_decreases(selected := take_current(group_indices)).any():
        rows = permute_rows(argsort_indices(selected))
    if x is None or not (is_decrease := _mark_decreases(selected := take_current(x))).any():
        return rows
    if group_indices is None:
        return permute_rows(_argsort_values(selected))
    if (is_decrease & (np.diff(take_current(group_indices)) == 0)).any():
        rows = permute_rows(_argsort_values(selected))
        rows = permute_rows(argsort_indices(take_current(group_indices)))
    return rows


def argsort_indices(group_indices: Array) -> Array:
    """A stable argsort. Sorting with the row index in the low bits is several times faster."""
    shift = len(group_indices).bit_length()
    packed = group_indices.astype(np.int64) << shift | np.arange(len(group_indices))
    packed.sort()
    return np.asarray(packed & ((1 << shift) - 1))


def _argsort_values(x: Array) -> Array:
    """A stable argsort. NumPy's unstable sort is far faster, so ties are ordered afterwards."""
    order = np.argsort(x)
    ascending = x[order]
    if (is_new := ascending[1:] != ascending[:-1]).all():
        return order
    ranks = np.empty(len(x), np.int64)
    ranks[order] = np.append(0, is_new.cumsum())
    return argsort_indices(ranks)


def _mark_decreases(values: Array) -> Array:
    return np.asarray(values[1:] < values[:-1])


def iterate_series(
    dataset: Dataset, batch: Batch, indices: Sequence[int] | Array
) -> Iterator[tuple[int, Block]]:
    """In one pass, yield the position of a series in `indices` and a block of its rows."""
    for shard, (positions, series) in dataset.locate_series(np.asarray(indices)).items():
        for block in dataset.iterate_shard(shard):
            if batch.keys is None or block.keys is None:
                for position, series_index in zip(positions.tolist(), series.tolist(), strict=True):
                    selected = select_series(block, series_index)
                    yield position, selected._replace(locate_row=block.locate_row)
            else:
                groups = match_groups(batch.keys[series], block.keys, None).get_group_indices()
                rows = np.flatnonzero(groups >= 0)
                columns, groups = block.map_columns(lambda column: column[:]), groups[rows]
                for position in np.unique(groups).tolist():
                    group_rows = rows[groups == position]
                    locate_row = partial(_locate_selected_row, block.locate_row, group_rows)
                    yield position, take_rows(columns, group_rows)._replace(locate_row=locate_row)


def _locate_selected_row(
    locate_row: Callable[[int], RowLocation], rows: Array, index: int
) -> RowLocation:
    return locate_row(int(rows[index]))


def select_series(block: Block, series: int | Array) -> Block:
    """Select series by their flat indices in the batch. A single series is a view."""
    index = (slice(None), *np.unravel_index(series, block.y.shape[1:])) if block.y.ndim > 1 else ()
    return _map_values(block, lambda column: column if column.ndim == 1 else column[index])


def select_groups(block: Block, batch: Batch, groups: Array) -> tuple[Block, Array]:
    """Return the rows of `groups`, and for each row the position of its group in `groups`."""
    assert batch.keys is not None and block.keys is not None
    group_indices = match_groups(batch.keys[groups], block.keys, None).get_group_indices()
    rows = np.flatnonzero(group_indices >= 0)
    if len(rows) == len(group_indices):
        return block, group_indices
    return take_rows(block, rows), group_indices[rows]


def take_rows(block: Block, rows: Array) -> Block:
    return _map_values(block, lambda column: column[:][rows])


def _map_values(block: Block, function: Callable[[Any], Any]) -> Block:
    """Map the columns, and drop the keys and row locations, which may no longer apply."""
    return block._replace(locate_row=RowLocation, keys=None).map_columns(function)
