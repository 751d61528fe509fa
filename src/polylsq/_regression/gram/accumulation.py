"""Sums the rows of one block into a Gram record for each series or group.

The rows are converted one chunk at a time (see `cells`). The chunks depend only on the block, so
results are identical for any thread count. `grids`, `points`, `shared_design` and `by_level` are
faster methods for some blocks, and give records of the same form.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable

import numpy as np

from polylsq._core.dataset import Array, Batch, Block, Floats, Metadata
from polylsq._core.model import Model
from polylsq._core.pieces import KNOT_WIDTH
from polylsq._core.rows import is_kernel_array
from polylsq._core.threads import map_tasks, raise_if_cancelled, split_range, split_segments
from polylsq._kernels.regression import records as layout
from polylsq._kernels.regression.records import LANES
from polylsq._regression.chebyshev import Curves, Quantity
from polylsq._regression.gram import by_level, cells, grids, points, shared_design
from polylsq._regression.gram.basis import Basis, get_basis
from polylsq._regression.gram.cells import Cells
from polylsq._regression.gram.equations import GramEquations
from polylsq._regression.gram.shared_design import SharedDesign
from polylsq._regression.gram.surfaces import Surfaces
from polylsq._regression.grouping import Grouping, match_groups, select_series, sort_row_indices
from polylsq._regression.terms.covariate import CategoricalTerm, sort_levels
from polylsq._regression.tiling import TASK_CELLS, split_into_segments
lazy from polylsq._regression.piecewise.accumulation import accumulate_pieces
lazy from polylsq._regression.piecewise.curves import PiecewiseCurves

# A part is the rows of one task. The records of all parts are in memory until they are merged.
_MIN_PARTS, _MAX_PARTS, _PART_VALUES = 4, 32, 2**19
_RESIDUAL_CELLS = 2**20
_RUN_ROWS = 2**17  # the rows that are sorted by group together
_MAX_RUN_GROUPS = 2**10  # with more, merging the runs costs more than sorting all rows at once
_RECORD_VALUES = 2**17  # of the records of one task
_CACHED_DESIGNS = 8
_WIDE_BASIS_SIZE = 100

# Returns other values of y for some cells, given the series index of each.
ReplaceY = Callable[[Cells, Array], Floats]
# Returns the records of some rows of a plane, given the index of each of its series.
SumSeries = Callable[[Block, slice, Array], Floats]


def find_basis(block: Block, model: Model) -> Basis:
    """The basis with the levels that occur in the rows of `block`."""
    names = []
    for column in block.predictors[len(model.variables) :]:
        is_present = np.zeros(len(column.levels or ()) + 1, bool)  # the last is for missing values
        for rows in split_range(len(column.values), TASK_CELLS) if column.levels else ():
            is_present[np.maximum(np.ma.filled(column.values[rows], -1), -1)] = True
        names.append(sort_levels(itertools.compress(column.levels or (), is_present)))
    return get_basis(model, tuple(names) or ((),) * len(model.covariates))


def accumulate_gram(
    block: Block,
    grouping: Grouping | None,
    metadata: Metadata,
    basis: Basis,
    threads: int | None,
    replace_y: ReplaceY | None = None,
) -> GramEquations:
    """Return the sums of each group of `grouping`, or else of each series, as a flat batch."""
    empty = GramEquations(np.empty((0, basis.record_width)), None, basis)
    accumulator = _Accumulator(empty, metadata, threads, replace_y)
    if grouping is not None:
        records = accumulator.accumulate_groups(block, grouping)
    elif not replace_y and (lines := grids.find_lines(block, metadata, basis)):
        records = grids.accumulate_lines(lines, metadata, empty, threads)
    elif not replace_y and (category := by_level.find_widest_category(block, basis)):
        records = accumulator.accumulate_levels(block, category)
    elif not replace_y and (columns := points.find_float_columns(block, metadata, basis)):
        records = points.accumulate_points(columns, empty, threads)
    else:
        records = accumulator.accumulate_series(block)
    return empty.with_records(records)


def accumulate_gram_residuals(
    template: Curves, metadata: Metadata, batch: Batch, threads: int | None, series: Array,
    surface_records: Floats, block: Block,
) -> Floats:  # fmt: skip
    """The records of `series`, with y replaced by the residuals of their surfaces."""
    assert isinstance(template, Surfaces)

    def accumulate(part: Block, grouping: Grouping | None, span: slice) -> Floats:
        surfaces = template.with_records(surface_records[span])
        by_group = surfaces.pieces if isinstance(surfaces, PiecewiseCurves) else surfaces

        def compute_residuals(chunk: Cells, indices: Array) -> Floats:
            results = by_group.evaluate_inputs(chunk.inputs, indices, Quantity.RESIDUAL, chunk.y)
            return np.asarray(results[0])

        inputs = part, grouping, metadata, template.basis
        if isinstance(surfaces, PiecewiseCurves):
            knot_fields = np.pad(surfaces.starts[:, 1:], ((0, 0), (0, 0), (0, KNOT_WIDTH - 2)))
            return accumulate_pieces(*inputs, knot_fields, threads, compute_residuals).records
        return accumulate_gram(*inputs, threads, compute_residuals).records

    if batch.keys is not None and block.keys is not None:
        return accumulate(block, match_groups(batch.keys[series], block.keys, None), slice(None))
    # Selecting several series copies them, so a long series is selected alone, as a view.
    step = max(_RESIDUAL_CELLS // max(len(block.y), 1), 1)
    parts = []
    for span in split_range(len(series), step):
        selected = select_series(block, series[span] if step > 1 else series[span.start])
        parts.append(accumulate(selected, None, span))
    return np.concatenate(parts)


class _Accumulator:
    def __init__(
        self,
        template: GramEquations,
        metadata: Metadata,
        threads: int | None,
        replace_y: ReplaceY | None,
    ) -> None:
        self.template, self.basis, self.metadata = template, template.basis, metadata
        self.threads, self.replace_y = threads, replace_y
        self.chunk_cells = cells.get_chunk_cell_count(self.basis)
        if self.basis.size > _WIDE_BASIS_SIZE:  # merging would take as long as summing a chunk
            self.chunk_cells *= 4

    def accumulate_series(self, block: Block) -> Floats:
        row_count, width = len(block.y), self.basis.record_width
        if block.y.ndim == 1 and row_count <= self.chunk_cells:  # tasks would slow a small fit
            return self._sum_series(block, slice(0, row_count), np.zeros(1, np.int64))
        out = np.empty((math.prod(block.y.shape[1:]), width))
        sum_chunk: SumSeries = self._sum_series
        chunk_rows = task_cells = self.chunk_cells
        if row_count and not self.replace_y and shared_design.has_shared_design(block):
            sum_chunk = self._create_shared_summation(block)
            chunk_rows = shared_design.get_chunk_row_count(self.basis)
            is_copied = self.metadata.selection.missing_values or not is_kernel_array(block.y)
            task_cells = TASK_CELLS if is_copied else 4 * TASK_CELLS
        chunks = split_range(row_count, chunk_rows)
        step = min(task_cells // max(chunks[0].stop, 1), _RECORD_VALUES // width)
        step, series_indices = step // LANES * LANES or max(step, 1), np.arange(len(out))
        parts = self._split_into_parts(chunks, min(step, len(out)))
        tasks = [
            (cells.select_columns(plane, columns), series_indices[series][columns])
            for series, plane, _ in (cells.iterate_planes(block) if len(out) else ())
            for columns in split_range(len(series_indices[series]), step)
        ]

        def sum_chunks(plane: Block, series: Array, row_slices: list[slice]) -> Floats:
            return self.template.reduce_records(sum_chunk(plane, r, series) for r in row_slices)

        def store_series(task: tuple[Block, Array]) -> None:
            out[task[1]] = sum_chunks(*task, chunks)

        if len(parts) == 1 or len(tasks) > _MAX_PARTS:
            map_tasks(store_series, tasks, self.threads)
            return out
        for plane, series in tasks:  # too few series to occupy the threads
            totals = map_tasks(functools.partial(sum_chunks, plane, series), parts, self.threads)
            out[series] = self.template.merge_parts(np.stack(totals, axis=1))
        return out

    def accumulate_levels(self, block: Block, category: CategoricalTerm) -> Floats:
        basis = by_level.remove_levels(self.basis, category)
        template = GramEquations(np.empty((0, basis.record_width)), None, basis)
        records = _Accumulator(template, self.metadata, self.threads, None)._sum_runs(
            block, len(category.levels), lambda run, _: by_level.group_by_level(run, category)
        )
        return by_level.join_levels(template.with_records(records), category, self.basis)

    def accumulate_groups(self, block: Block, grouping: Grouping) -> Floats:
        if len(block.y) <= _RUN_ROWS or not 0 < grouping.count <= _MAX_RUN_GROUPS:
            return self._sum_groups(block, grouping, self.threads)
        return self._sum_runs(
            block,
            grouping.count,
            lambda run, rows: (run, grouping._replace(tokens=grouping.tokens[rows])),
        )

    def _sum_runs(
        self,
        block: Block,
        group_count: int,
        group_rows: Callable[[Block, slice], tuple[Block, Grouping]],
    ) -> Floats:
        """Sort one run of rows at a time, which keeps it in the cache and bounds the memory."""

        def sum_run(rows: slice) -> Floats:
            run = block.map_columns(operator.itemgetter(rows))
            return self._sum_groups(*group_rows(run, rows), threads=1)

        def sum_part(runs: list[slice]) -> Floats:
            return self.template.reduce_records(map(sum_run, runs))

        parts = self._split_into_parts(split_range(len(block.y), _RUN_ROWS), group_count)
        return self.template.reduce_records(map_tasks(sum_part, parts, self.threads))

    def _split_into_parts(self, spans: list[slice], series_count: int) -> list[list[slice]]:
        """Group `spans` into tasks, so few that the records of all fit in memory together."""
        part_count = _PART_VALUES // (max(series_count, 1) * self.basis.record_width)
        step = -(-len(spans) // min(max(part_count, _MIN_PARTS), _MAX_PARTS))
        return [spans[part] for part in split_range(len(spans), step)]

    def _sum_groups(self, block: Block, grouping: Grouping, threads: int | None) -> Floats:
        group_indices = grouping.get_group_indices()
        order = np.flatnonzero(group_indices >= 0) if group_indices.min(initial=0) < 0 else None
        counts = np.bincount(
            group_indices if order is None else group_indices[order], minlength=grouping.count
        )
        if (order := sort_row_indices(order, group_indices, None)) is not None:
            block = block.map_columns(lambda column: column[:])
        edges = np.append(0, counts.cumsum())
        bounds, first_segments = split_into_segments(edges, self.chunk_cells)
        segment_groups = np.arange(grouping.count).repeat(np.diff(first_segments))
        segments = np.empty((len(bounds) - 1, self.basis.record_width))

        def run_task(span: slice) -> None:
            task_bounds = bounds[span.start : span.stop + 1]
            part, rows = block, slice(int(task_bounds[0]), int(task_bounds[-1]))
            if order is not None:
                part, rows = block.map_columns(operator.itemgetter(order[rows])), slice(None)
            local_bounds = task_bounds - task_bounds[0]
            segments[span] = self._sum_segments(part, rows, local_bounds, segment_groups[span])

        spans = split_segments(bounds, self.chunk_cells) if len(segments) else []
        map_tasks(run_task, spans, threads)
        if len(segments) == grouping.count:
            return segments
        return self.template.merge_ranges(segments, first_segments)

    def _create_shared_summation(self, block: Block) -> SumSeries:
        """Return a faster `_sum_series` for the planes of a block that has a shared design."""

        @functools.lru_cache(_CACHED_DESIGNS)
        def get_design(rows: slice) -> SharedDesign:
            return SharedDesign.create(block, rows, self.metadata, self.basis)

        def sum_series(plane: Block, rows: slice, series: Array) -> Floats:
            raise_if_cancelled()
            out = get_design(rows).accumulate(plane.y[rows], self.metadata)
            remaining = np.flatnonzero(np.isnan(out[:, layout.COUNT]))
            step = max(self.chunk_cells // (rows.stop - rows.start), 1)
            for span in split_range(len(remaining), step) if len(remaining) else ():
                columns = remaining[span]
                part = plane.map_columns(operator.itemgetter(rows))
                part = part._replace(y=part.y[:][:, columns])
                out[columns] = self._sum_series(part, slice(0, len(part.y)), series[columns])
            return out

        return sum_series

    def _sum_series(self, plane: Block, rows: slice, series: Array) -> Floats:
        bounds = np.arange(len(series) + 1) * (rows.stop - rows.start)
        return self._sum_segments(plane, rows, bounds, series)

    def _sum_segments(self, plane: Block, rows: slice, bounds: Array, series: Array) -> Floats:
        """Return a record for the cells between each two `bounds`, which belong to `series`."""
        raise_if_cancelled()
        chunk = cells.read_cells(plane, rows, self.metadata, self.basis)
        if self.replace_y:
            chunk = chunk._replace(y=self.replace_y(chunk, series.repeat(np.diff(bounds))))
        return cells.sum_cells(chunk, bounds, self.metadata, self.basis)
