"""Sums the rows of one block by piece, one tile (see `tiling`) at a time.

Where x is sorted, a piece is a range of rows, which a binary search finds. The records' own ranges
of x then confirm the search, so no pass checks the order. Otherwise each piece of each series is a
group of rows. A polynomial with no other terms is summed as moments, which is faster, and converted
to Gram records. The method depends only on the tile, so results are identical for any thread count.
"""

import itertools
import math
import operator

import numpy as np

from polylsq._core.dataset import Array, Batch, Block, Floats, Metadata
from polylsq._core.memory import get_memory_limit
from polylsq._core.pieces import KNOT_WIDTH, LOW_OFFSET, Pieces
from polylsq._core.rows import EMPTY_ARRAY, get_kernel_columns, select_rows
from polylsq._core.threads import map_tasks, raise_if_cancelled, split_range
from polylsq._kernels import gram as gram_kernels
from polylsq._kernels import piecewise as kernels
from polylsq._kernels.gram.layout import RANGE_WIDTH, RANGES
from polylsq._kernels.regression import records as layout
from polylsq._kernels.regression.records import LANES
from polylsq._regression import tiling
from polylsq._regression.accumulation import accumulate_groups, accumulate_ranges
from polylsq._regression.chebyshev import split_double_double
from polylsq._regression.gram import cells
from polylsq._regression.gram.accumulation import ReplaceY, accumulate_gram
from polylsq._regression.gram.basis import Basis
from polylsq._regression.gram.equations import GramEquations
from polylsq._regression.gram.shared_design import has_shared_design
from polylsq._regression.grouping import Grouping, locate_keys
from polylsq._regression.piecewise.curves import locate_pieces
from polylsq._regression.piecewise.equations import PiecewiseEquations

_LOCATED_ROWS = 2**15  # so that the converted x and the indices stay in the cache
_MIN_PIECE_ROWS = 64  # of a tile, on average, so that its records are smaller than its rows
_SHARED_TILE_CELLS = 2**20  # a wide tile divides the cost of a shared x among more series
_MIN_SHARED_CELLS = 2**12  # of a piece, to repay the Python calls for its design
_MERGED_VALUES, _MIN_MERGED_TILES = 2**17, 8  # of the records that are in memory together
_RECORD_COPIES = 4  # that a fit holds at its peak
_UNCHECKED_BYTES = 2**28


def get_knot_fields(pieces: Pieces, batch: Batch) -> Floats:
    """The fields of each knot, for each series of a block's `batch` or once for all."""
    if (table := pieces.table) is None:
        assert not pieces.is_searched
        fields = np.full((1, len(pieces.knots), KNOT_WIDTH), np.nan)
        if pieces.knots:
            fields[0, :, :LOW_OFFSET] = list(map(split_double_double, pieces.knots))
        return fields
    if table.keys is None or batch.keys is None:
        return table.fields
    return np.asarray(table.fields[locate_keys(table.keys, batch.keys)])


def accumulate_pieces(
    block: Block,
    grouping: Grouping | None,
    metadata: Metadata,
    basis: Basis,
    knot_fields: Floats,
    threads: int | None,
    replace_y: ReplaceY | None = None,
) -> PiecewiseEquations:
    """As `accumulate_gram`. `replace_y` gets the indices that `locate_pieces` gives."""
    series_count = math.prod(block.y.shape[1:]) if grouping is None else grouping.count
    _check_record_memory(series_count, knot_fields.shape[1], basis)
    accumulator = _Accumulator(metadata, basis, knot_fields, replace_y)
    if grouping is None:
        records = accumulator.accumulate_series(block, threads)
    else:
        records = accumulator.sum_groups(block, grouping, np.arange(series_count), threads)
    return PiecewiseEquations.from_pieces(GramEquations(records, None, basis), knot_fields)


def _check_record_memory(series_count: int, knot_count: int, basis: Basis) -> None:
    byte_count = _RECORD_COPIES * 8 * series_count * (knot_count + 2) * basis.record_width
    if byte_count > _UNCHECKED_BYTES and byte_count > (limit := get_memory_limit()):
        raise ValueError(
            f"{knot_count:,} knots for {series_count:,} series, with {basis.size} terms in each "
            f"piece, need about {byte_count / 1e9:,.1f} GB of memory, and {limit / 1e9:,.1f} GB "
            "is the limit here; use fewer knots or terms, or fit fewer series or groups in one call"
        )


class _Accumulator:
    """Its methods return a Gram record for each piece of each series in turn."""

    def __init__(
        self, metadata: Metadata, basis: Basis, knot_fields: Floats, replace_y: ReplaceY | None
    ) -> None:
        self.metadata, self.basis, self.replace_y = metadata, basis, replace_y
        self.piece_count = knot_fields.shape[1] + 1
        self.starts = np.zeros((len(knot_fields), self.piece_count, 2))
        self.starts[:, 1:] = knot_fields[..., :LOW_OFFSET]
        self.uses_moments = basis.input_count == 1 and not replace_y

    def accumulate_series(self, block: Block, threads: int | None) -> Floats:
        row_count, all_series = len(block.y), np.arange(math.prod(block.y.shape[1:]))
        if block.y.ndim == 1 and row_count <= tiling.TASK_CELLS:  # tasks would slow a small fit
            return self._sum_tile(block, slice(0, row_count), all_series)
        out = np.empty((len(all_series), self.piece_count, self.basis.record_width))
        if not len(out):
            return out.reshape(0, out.shape[2])
        tile_cells = tiling.TASK_CELLS
        if not self.uses_moments and has_shared_design(block):
            tile_cells = _SHARED_TILE_CELLS
        step = max(tile_cells // max(row_count, self.piece_count) // LANES, 1) * LANES
        tile_rows = max(tile_cells // min(step, len(out)), _MIN_PIECE_ROWS * self.piece_count)
        row_slices = tiling.split_rows(row_count, tile_rows, *block[:3])
        template = GramEquations(out[:0, 0], None, self.basis)
        planes = [
            (cells.select_columns(plane, columns), all_series[series][columns])
            for series, plane, _ in cells.iterate_planes(block)
            for columns in split_range(len(all_series[series]), step)
        ]
        is_split_by_series = len(planes) >= len(row_slices)

        def store_plane(task: tuple[Block, Array]) -> None:
            plane, series = task

            def sum_tiles(span: slice) -> Floats:
                parts = map_tasks(
                    lambda rows: self._sum_tile(plane, rows, series),
                    row_slices[span],
                    1 if is_split_by_series else threads,
                )
                return template.merge_parts(np.stack(parts, axis=1)) if parts[1:] else parts[0]

            tile_count = max(_MERGED_VALUES // (len(series) * out[0].size), _MIN_MERGED_TILES)
            spans = split_range(len(row_slices), tile_count)
            out[series] = template.reduce_records(map(sum_tiles, spans)).reshape(-1, *out.shape[1:])

        map_tasks(store_plane, planes, threads if is_split_by_series else 1)
        return out.reshape(-1, out.shape[2])

    def sum_groups(
        self, block: Block, grouping: Grouping | None, series: Array, threads: int | None
    ) -> Floats:
        """Sum rows in any order. Group g is `series[g]`, and None stands for one group."""
        count = len(series) * self.piece_count
        tokens = np.empty(len(block.y), np.min_scalar_type(-count - 1))
        starts = self.starts[series] if len(self.starts) > 1 else self.starts

        def locate_rows(rows: slice) -> None:
            groups = EMPTY_ARRAY if grouping is None else grouping.get_group_indices(rows)
            x = get_kernel_columns(block, rows, self.metadata)[0]
            tokens[rows] = locate_pieces(starts, groups, *_convert_positions(x, block.tick))

        map_tasks(locate_rows, split_range(len(tokens), _LOCATED_ROWS) if count else [], threads)
        return self._sum_tokens(block, tokens, series, threads)

    def _sum_tokens(
        self, block: Block, tokens: Array, series: Array, threads: int | None
    ) -> Floats:
        """`tokens` has the index of each row's record, or -1."""
        count = len(series) * self.piece_count
        grouping = Grouping(tokens, -1, np.arange(-1, count), count)
        if self.uses_moments:
            degree = self.basis.model.degree
            moments = accumulate_groups(block, grouping, self.metadata, degree, threads)
            return self._convert_moments(moments)
        replace_y = None
        if replace := self.replace_y:
            indices = (series[:, None] * self.piece_count + np.arange(self.piece_count)).ravel()

            def replace_y(chunk: cells.Cells, groups: Array) -> Floats:
                return replace(chunk, indices[groups])

        return accumulate_gram(
            block, grouping, self.metadata, self.basis, threads, replace_y
        ).records

    def _sum_tile(self, plane: Block, rows: slice, series: Array) -> Floats:
        raise_if_cancelled()
        tile = plane.map_columns(operator.itemgetter(rows))
        if len(series) == 1 and tile.y.ndim > 1:
            tile = tile.map_columns(lambda column: column[:].reshape(len(column)))
        if tile.x.ndim == 1 and len(self.starts) == 1:
            if (records := self._sum_sorted(tile, series)) is not None:
                return records
            if len(series) > 1:  # one permutation sorts every series by piece
                x = get_kernel_columns(tile, slice(None), self.metadata)[0]
                pieces = locate_pieces(self.starts, EMPTY_ARRAY, *_convert_positions(x, tile.tick))
                order = np.argsort(pieces, kind="stable")
                edges = np.searchsorted(pieces[order], np.arange(self.piece_count + 1))
                return self._sum_ranges(tile.map_columns(operator.itemgetter(order)), edges, series)
        if len(series) == 1:
            return self.sum_groups(tile, None, series, 1)
        groups = np.arange(len(series))
        grouping = Grouping(groups.repeat(len(tile.y)), 0, groups, len(series))
        return self.sum_groups(_flatten_series(tile), grouping, series, 1)

    def _sum_sorted(self, tile: Block, series: Array) -> Floats | None:
        """Return None unless the used rows are in the order of their pieces."""
        x = get_kernel_columns(tile._replace(y=EMPTY_ARRAY, w=None), slice(None), self.metadata)[0]
        edges = np.empty(self.piece_count + 1, np.int64)
        if kernels.find_piece_bounds(self.starts[0], x, tile.tick, edges):
            return None
        records = self._sum_ranges(tile, edges, series)
        ends = records[:, RANGES : RANGES + RANGE_WIDTH]
        pieces = locate_pieces(
            self.starts, EMPTY_ARRAY, ends[:, ::2].ravel(), ends[:, 1::2].ravel()
        ).reshape(len(series), self.piece_count, 2)
        is_outside = pieces != np.arange(self.piece_count)[:, None]
        return None if records[is_outside.any(axis=2).ravel(), layout.COUNT].any() else records

    def _sum_ranges(self, tile: Block, edges: Array, series: Array) -> Floats:
        """Each piece has the rows between two `edges`."""
        count = len(series) * self.piece_count
        if self.uses_moments:
            selected, is_excluded = select_rows(tile, slice(None), self.metadata)
            moments = np.empty((count, layout.get_moments_width(self.basis.model.degree)))
            accumulate_ranges(selected, edges, moments, self.metadata)
            if is_excluded is not None:  # x is shared, so every series excludes the same rows
                is_excluded = is_excluded[:, 0] if is_excluded.ndim > 1 else is_excluded
                excluded_counts = np.diff(np.append(0, is_excluded.cumsum())[edges])
                moments[:, layout.DROPPED] -= np.tile(excluded_counts, len(series))
            return self._convert_moments(moments)
        is_long = math.prod(tile.y.shape) >= _MIN_SHARED_CELLS * self.piece_count
        if is_long and not self.replace_y and has_shared_design(tile):
            spans = itertools.starmap(slice, itertools.pairwise(edges.tolist()))
            pieces = (tile.map_columns(operator.itemgetter(rows)) for rows in spans)
            parts = [accumulate_gram(p, None, self.metadata, self.basis, 1).records for p in pieces]
            return np.stack(parts, axis=1).reshape(count, -1)
        tokens = np.arange(count).repeat(np.tile(np.diff(edges), len(series)))
        return self._sum_tokens(_flatten_series(tile), tokens, series, 1)

    def _convert_moments(self, moments: Floats) -> Floats:
        out = np.empty((len(moments), self.basis.record_width))
        kernels.convert_moments(moments, out, self.basis.model.degree)
        return out


def _flatten_series(plane: Block) -> Block:
    def flatten_column(column: Array) -> Array:
        values = column[:]
        flat = tiling.flatten_cells(np.ma.getdata(values), plane.y.shape)
        if not np.ma.is_masked(values):
            return flat
        return np.ma.masked_array(
            flat, tiling.flatten_cells(np.ma.getmaskarray(values), plane.y.shape)
        )

    return plane.map_columns(flatten_column)


def _convert_positions(x: Array, tick: float) -> tuple[Floats, Floats]:
    """Return x·tick as float64, and its rounding errors unless it is exact."""
    x = np.ascontiguousarray(x, float if x.dtype.kind == "f" else None)
    if tick == 1 and x.dtype.kind == "f":
        return x, EMPTY_ARRAY
    rounded, remainders = np.empty((2, len(x)))
    gram_kernels.convert_positions(x, tick, rounded, remainders)
    return rounded, remainders
