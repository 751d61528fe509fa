"""Accumulates the normal equations of a dataset, block by block.

A moments record holds the sums of one series (see `normal_equations`). Rows are split into segments
at fixed indices, and the segments' records are merged in a fixed tree, so the result is identical
for any thread count. `tiling` defines planes and tiles. With `is_residual`, y holds residuals,
whose sum of squares is accumulated to full relative accuracy.

Grouped rows may come in any order. Each run (rows that fit the cache) is sorted by group, and each
group is accumulated as a segment. With many groups, the rows are first partitioned into bins of
consecutive groups, so that each run has few groups. Both sorts are stable. `grouping` defines
tokens and ranks.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import (
    SINGLE_SERIES,
    Array,
    Batch,
    Block,
    ChunkedColumn,
    Dataset,
    Floats,
    Metadata,
)
from polylsq._core.model import Model
from polylsq._core.options import ALL_ROWS
from polylsq._core.rows import (
    EMPTY_ARRAY,
    EXACT_INTEGER_LIMIT,
    as_floats,
    check_exact_integers,
    create_empty_predictors,
    is_kernel_array,
    select_rows,
    to_kernel_array,
)
from polylsq._core.threads import map_tasks, reject_thread_count, split_range
from polylsq._core.validity import check_rows, check_time_range
from polylsq._kernels import regression as kernels
from polylsq._kernels.regression import records as layout
from polylsq._kernels.regression.records import MAX_BATCH_VECTORS, MAX_SEGMENT_ROWS
from polylsq._regression import tiling
from polylsq._regression.grouping import Grouping, find_groups, parse_integer_keys
from polylsq._regression.normal_equations import MOMENTS, WEIGHTING_BY_NOISE_KIND, NormalEquations
from polylsq._regression.weight_rules import attach_y_weights
lazy from polylsq._regression.gram.accumulation import accumulate_gram, find_basis
lazy from polylsq._regression.piecewise.accumulation import accumulate_pieces, get_knot_fields

_RUN_ROWS = 2**17
_BIN_ROWS = 2**15  # the minimum mean row count of a bin
_MAX_BINS = 128
_MAX_UNBINNED_GROUPS = 512


def accumulate_dataset(dataset: Dataset, model: Model, threads: int | None) -> NormalEquations:
    dataset = attach_y_weights(dataset)
    blocks, metadata, batch = dataset.blocks, dataset.metadata, dataset.batch
    if type(blocks) is tuple and len(blocks) == 1:
        equations = _accumulate_block(blocks[0], metadata, batch, model, threads)
    else:
        if dataset.uses_scheduler:
            reject_thread_count(threads)
        unlabelled = batch._replace(labels=None)  # labels would be sent with every task
        accumulate = functools.partial(
            _accumulate_block, metadata=metadata, batch=unlabelled, model=model, threads=threads
        )
        shards = dataset.shards
        functions = dict.fromkeys(range(len(shards) or 1), accumulate)
        totals = dataset.map_reduce_shards(functions, operator.add)
        equations = totals[0] or accumulate(_create_empty_block(metadata, batch))
        if shards:
            equations = equations.concatenate(totals).subset(np.argsort(np.concatenate(shards)))
        if batch.keys is None:
            equations.batch = batch
    if batch.keys_are_text and equations.batch.keys is not None:
        keys = parse_integer_keys(equations.batch.keys)
        batch = equations.batch._replace(keys=keys, keys_are_text=False)
        equations = equations.merge_by_key([equations.records], batch)
    return equations.remove_absent_levels() if model.covariates else equations


def _accumulate_block(
    block: Block, metadata: Metadata, batch: Batch, model: Model, threads: int | None
) -> NormalEquations:
    grouping = None
    if block.keys is not None:
        grouping, keys = find_groups(block.keys, threads)
        missing_row_count = (
            np.count_nonzero(grouping.get_group_indices() < 0) if grouping.has_missing_keys else 0
        )
        batch = batch._replace(
            shape=(len(keys),), keys=keys, missing_key_count=int(missing_row_count)
        )
    equations: NormalEquations
    if model.pieces:
        basis, knot_fields = find_basis(block, model), get_knot_fields(model.pieces, batch)
        equations = accumulate_pieces(block, grouping, metadata, basis, knot_fields, threads)
        equations.batch = batch
    elif model.needs_gram:
        equations = accumulate_gram(block, grouping, metadata, find_basis(block, model), threads)
        equations.batch = batch
    elif grouping is None:
        equations = NormalEquations(
            accumulate_series(block, metadata, model.degree, threads), batch
        )
    else:
        records = accumulate_groups(block, grouping, metadata, model.degree, threads)
        equations = NormalEquations(records, batch)
    if (
        metadata.x_axis.kind != "number"
        and _may_exceed_limit(equations, metadata.x_axis.position_limit)
    ) or (model.variables and any(p.axis.kind != "number" for p in metadata.predictors)):
        check_time_range(block, metadata)
    _check_exact_y(block, metadata, equations.records)
    is_single_series = batch is SINGLE_SERIES or not batch.shape
    if (is_single_series and equations.records.item(layout.HAS_INVALID_VALUE)) or (
        metadata.selection.raise_on_missing
        and (equations.dropped_counts.any() or batch.missing_key_count)
    ):
        check_rows(block, metadata, missing_only=not is_single_series)
    return equations


def _may_exceed_limit(equations: NormalEquations, limit: float) -> bool:
    """Whether any |x| may reach `limit`. A time that overflowed is flagged as an invalid value."""
    anchors = equations.anchor  # an empty series has ends ±inf, and so the magnitude -inf
    magnitudes = np.maximum(equations.x_high + anchors, -anchors - equations.x_low)
    return bool(((magnitudes >= float(limit)) | (equations.has_invalid_value != 0)).any())


def _create_empty_block(metadata: Metadata, batch: Batch) -> Block:
    y = EMPTY_ARRAY if batch.keys is not None else np.empty((0, *batch.shape))
    predictors = create_empty_predictors(metadata)
    return Block(EMPTY_ARRAY, y, EMPTY_ARRAY, keys=batch.keys, predictors=predictors)


def _accumulate_segments(
    block: Block, bounds: Array, out: Floats, metadata: Metadata, is_residual: bool
) -> None:
    """Write a moments record for each segment of each series. The columns are kernel arrays."""
    columns: Any = block
    x, y, w = columns.x, columns.y, columns.w
    weighting = WEIGHTING_BY_NOISE_KIND[metadata.noise.kind]
    kernels.accumulate_moments(
        x, y, x if w is None else w, bounds, out, block.tick, weighting, is_residual
    )


def accumulate_series(
    block: Block, metadata: Metadata, degree: int, threads: int | None, is_residual: bool = False
) -> Floats:
    """Return a moments record for each series."""
    x, y, w = block.x, block.y, block.w
    width = layout.get_moments_width(degree)
    if (
        metadata.selection == ALL_ROWS
        and isinstance(y, np.ndarray)
        and is_kernel_array(y)
        and y.size <= MAX_SEGMENT_ROWS
        and (y.ndim == 1 or (y.ndim == 2 and y.size and len(y) <= MAX_BATCH_VECTORS))
        and is_kernel_array(x)
        and (w is None or is_kernel_array(w))
    ):
        out = np.empty((1 if y.ndim == 1 else y.shape[1], width))
        _accumulate_segments(block, tiling.get_segment_bounds(len(y)), out, metadata, is_residual)
        return out

    out = np.empty((math.prod(y.shape[1:]), width))
    if not len(out):
        return out
    is_zero_copy = metadata.selection == ALL_ROWS and not is_residual
    is_zero_copy &= all(
        column is None or isinstance(column, ChunkedColumn) or is_kernel_array(column)
        for column in (x, y, w)
    )
    tile_cells = (
        tiling.get_task_cell_count(len(y) * len(out), degree)
        if is_zero_copy
        else tiling.COPIED_CELLS
    )
    tasks, unmerged = [], []
    for series, (ys, xs, ws) in tiling.iterate_planes([y, x, w]):
        tiles, parts = tiling.split_into_tiles(ys, tile_cells, xs, ws), out[series, None]
        if tiles[-1].part:
            parts = np.empty((len(parts), tiles[-1].part + 1, width))
            unmerged.append((series, parts))
        tasks += [(block._replace(x=xs, y=ys, w=ws), tile, parts) for tile in tiles]

    def run_task(task: tuple[Block, tiling.Tile, Floats]) -> None:
        plane, (rows, columns, part), parts = task
        xs, ys, ws = (tiling.select_columns(array, columns) for array in plane[:3])
        selected, is_excluded = select_rows(Block(xs, ys, ws, tick=block.tick), rows, metadata)
        records = parts[columns, part]
        segment_rows = tiling.get_segment_row_count(selected.y)
        bounds = tiling.get_segment_bounds(len(selected.y), segment_rows)
        if len(bounds) == 2:  # one segment: skipping the copies saves 15% for short series
            _accumulate_segments(selected, bounds, records, metadata, is_residual)
        else:
            segments = np.empty((len(records) * (len(bounds) - 1), width))
            _accumulate_segments(selected, bounds, segments, metadata, is_residual)
            records[:] = MOMENTS.merge_parts(segments.reshape(len(records), -1, width))
        if is_excluded is not None:
            records[:, layout.DROPPED] -= np.count_nonzero(is_excluded, axis=0)

    map_tasks(run_task, tasks, threads)
    for series, parts in unmerged:
        out[series] = MOMENTS.merge_parts(parts)
    return out


class _Run(NamedTuple):
    """Rows that one task sorts and accumulates, and their output records."""

    block: Block
    grouping: Grouping
    rows: slice
    out: Floats


def accumulate_groups(
    block: Block,
    grouping: Grouping,
    metadata: Metadata,
    degree: int,
    threads: int | None,
    is_residual: bool = False,
) -> Floats:
    """Return a moments record for each group."""
    out = np.empty((grouping.count, layout.get_moments_width(degree)))
    if not grouping.count:
        return out
    row_slices = tiling.split_rows(len(block.y), _RUN_ROWS, *block[:3])
    bins, run_metadata = [(block, grouping, row_slices, out)], metadata
    if grouping.count > _MAX_UNBINNED_GROUPS and len(row_slices) > 1:
        bins = _partition_into_bins(block, grouping, metadata, row_slices, out, threads)
        run_metadata = Metadata(metadata.noise)  # the row selection has been applied

    runs, unmerged = [], []
    for bin_block, bin_grouping, run_slices, records in bins:
        parts = records[:, None]
        if len(run_slices) > 1:
            parts = np.empty((len(records), len(run_slices), records.shape[1]))
            unmerged.append((records, parts))
        runs += [
            _Run(bin_block, bin_grouping, rows, parts[:, i]) for i, rows in enumerate(run_slices)
        ]
    map_tasks(lambda run: _accumulate_run(run, run_metadata, is_residual), runs, threads)
    map_tasks(lambda job: np.copyto(job[0], MOMENTS.merge_parts(job[1])), unmerged, threads)
    if metadata.selection.x_range:
        out[:, layout.DROPPED] -= _count_excluded(block, grouping, metadata, row_slices)
    return out


def _count_excluded(
    block: Block, grouping: Grouping, metadata: Metadata, row_slices: list[slice]
) -> Array:
    """Rows outside `x_range` reach the kernel as missing ones, but do not count as dropped."""
    counts = np.zeros(grouping.count, np.int64)
    for rows in row_slices:
        tokens = grouping.tokens[rows][select_rows(block, rows, metadata)[1]]
        _count_bin_rows(grouping._replace(tokens=tokens), slice(None), 0, counts)
    return counts


def _count_bin_rows(grouping: Grouping, rows: slice, shift: int, counts: Array) -> Array:
    """Add the number of `rows` in each bin of 2**shift groups to `counts`."""
    kernels.count_bins(grouping.get_tokens(rows), grouping.base, grouping.ranks, shift, counts)
    return counts


def _scatter_rows(
    block: Block,
    grouping: Grouping,
    rows: slice,
    metadata: Metadata,
    shift: int,
    offsets: Array,
    out: Floats,
) -> Block:
    """Copy rows to their bins' `offsets` in `out`, and return its columns with their dtypes."""
    columns = [column for column in select_rows(block, rows, metadata)[0][:3] if column is not None]
    x, y, *w = (np.asarray(c, np.float64 if c.dtype.kind == "f" else None) for c in columns)  # type: ignore[union-attr]
    # Chunks of a column may differ in dtype, and `out` has one dtype: only x must stay integer.
    y, w = as_floats(y), [as_floats(column) for column in w]
    tokens, base, ranks = grouping.get_tokens(rows), grouping.base, grouping.ranks
    kernels.fill_bins(tokens, base, ranks, shift, offsets, x, y, w[0] if w else y, len(w), out)
    return Block(out[:, 0].view(x.dtype), out[:, 1], out[:, 2] if w else None, tick=block.tick)


def _partition_into_bins(
    block: Block,
    grouping: Grouping,
    metadata: Metadata,
    row_slices: list[slice],
    out: Floats,
    threads: int | None,
) -> list[tuple[Block, Grouping, list[slice], Floats]]:
    """Return the rows, grouping, runs and output records of each bin of consecutive groups."""
    bin_count = min(len(block.y) // _BIN_ROWS, _MAX_BINS)
    shift = max((grouping.count // bin_count).bit_length(), 1)
    bin_groups = split_range(grouping.count, 1 << shift)
    counts = np.zeros((len(row_slices), len(bin_groups)), np.int64)
    task_indices = range(len(row_slices))
    map_tasks(
        lambda i: _count_bin_rows(grouping, row_slices[i], shift, counts[i]), task_indices, threads
    )
    edges = np.append(0, counts.sum(axis=0).cumsum())
    offsets = edges[:-1] + counts.cumsum(axis=0) - counts
    sorted_rows = np.empty((edges[-1], 3 + (block.w is not None)))

    def scatter_task(i: int) -> Block:
        return _scatter_rows(
            block, grouping, row_slices[i], metadata, shift, offsets[i].copy(), sorted_rows
        )

    views = map_tasks(scatter_task, task_indices, threads)
    if len({view.x.dtype for view in views}) > 1:  # type: ignore[union-attr]
        block = block._replace(x=block.x[:])  # concatenating the chunks gives them one dtype
        return _partition_into_bins(block, grouping, metadata, row_slices, out, threads)
    tokens, ranks = sorted_rows[:, -1].view(np.int64), np.arange(1 << shift)
    run_rows, bins = max(_RUN_ROWS, 16 << shift), []
    for groups, start, stop in zip(bin_groups, edges.tolist(), edges[1:].tolist(), strict=False):
        bin_grouping = Grouping(tokens, groups.start, ranks, groups.stop - groups.start)
        bins.append((views[0], bin_grouping, tiling.split_span(start, stop, run_rows), out[groups]))
    return bins


def _accumulate_run(run: _Run, metadata: Metadata, is_residual: bool) -> None:
    block, grouping, rows, out = run
    edges = np.zeros(grouping.count + 1, np.int64)
    _count_bin_rows(grouping, rows, 0, edges[1:])
    edges.cumsum(out=edges)
    sorted_rows = np.empty((2 + (block.w is not None), edges[-1])).T
    sorted_block = _scatter_rows(block, grouping, rows, metadata, 0, edges[:-1].copy(), sorted_rows)
    accumulate_ranges(sorted_block, edges, out, metadata, is_residual)


def accumulate_ranges(
    block: Block, edges: Array, out: Floats, metadata: Metadata, is_residual: bool = False
) -> None:
    """Like `_accumulate_segments`, for ranges of any length between `edges`, which start at 0."""
    segment_rows, lengths = tiling.get_segment_row_count(block.y), edges[1:] - edges[:-1]
    if lengths.max() <= segment_rows:
        _accumulate_segments(block, edges, out, metadata, is_residual)
        return
    bounds, first_segments = tiling.split_into_segments(edges, segment_rows)
    series_count, segment_count = len(out) // len(lengths), len(bounds) - 1
    segments = np.empty((series_count * segment_count, out.shape[1]))
    _accumulate_segments(block, bounds, segments, metadata, is_residual)
    out[:] = MOMENTS.merge_ranges(segments, tiling.repeat_bounds(first_segments, series_count))


def _check_exact_y(block: Block, metadata: Metadata, records: Floats) -> None:
    """Reject integers that float64 rounds. `records` has y's range, so most blocks need no scan."""
    if isinstance(block.y, np.ndarray) and block.y.dtype.kind == "f":
        return
    if len(records) == 1:  # Reductions would slow a small fit down.
        low, high = records.item(layout.Y_MIN), records.item(layout.Y_MAX)
    else:
        low = np.fmin.reduce(records[:, layout.Y_MIN], initial=0)
        high = np.fmax.reduce(records[:, layout.Y_MAX], initial=0)
    if max(-low, high) >= EXACT_INTEGER_LIMIT:
        for rows in split_range(len(block.y), MAX_SEGMENT_ROWS):
            y = to_kernel_array(block.y[rows], metadata.selection.missing_values)
            check_exact_integers(y, metadata.y_name)
