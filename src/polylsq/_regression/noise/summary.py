"""Reduces the residuals to a summary of bounded size, for the noise analysis.

A short series keeps its rows. A long one is summed into bins of x, so neither sorting nor memory
proportional to the rows is needed. The kernels' `layout` defines positions and requests.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Batch, Block, Floats, Metadata
from polylsq._core.options import ALL_ROWS
from polylsq._core.rows import EMPTY_ARRAY, as_floats, select_rows
from polylsq._core.threads import split_range
from polylsq._core.validity import find_used_rows
from polylsq._kernels import regression as kernels
from polylsq._kernels.regression.noise import layout
from polylsq._regression.chebyshev import Curves, Quantity
from polylsq._regression.design_matrix import evaluate_cells, get_cell_series
from polylsq._regression.grouping import Grouping, match_groups, sort_row_indices
from polylsq._regression.inference import compute_checked_sigma
from polylsq._regression.tiling import flatten_cells
lazy from polylsq._regression.noise.design import Design, evaluate_terms

MAX_ROWS = 2048  # the row limit of a short series; a long one gets half this many bins
_MIN_ROWS = 64  # the lowest value to which `limit_memory` reduces that limit
_ROW_BUDGET = 2**22  # over all series, when their rows arrive in several blocks
_CHUNK_CELLS = 2**18
_DESIGN_BUDGET = 2**23  # the numbers that one pass holds for the terms of a `Design`
_CHUNK_TERM_VALUES = 2**20
_MAX_BIN_FRACTION = 1 / 16  # of a series' rows: a larger bin hides too much structure
_EMPTY_BIN = np.zeros(layout.CELL_WIDTH)
_MINIMA = slice(layout.MIN_RESIDUAL, layout.MAX_RESIDUAL)
_MAXIMA = slice(layout.MAX_RESIDUAL, layout.CELL_WIDTH)
_EMPTY_BIN[_MINIMA], _EMPTY_BIN[_MAXIMA] = np.inf, -np.inf


class Plan(NamedTuple):
    """Which series to summarise. Each array has a row for every series of the blocks."""

    series: Array  # indices in the whole batch
    row_counts: Array  # 0 for a series to skip
    curves: Curves
    position_lines: Curves  # map x to its position in [0, 1]
    requests: Floats  # the kernel's input record for each series
    bases: Floats  # the terms as Chebyshev series for `powers` or `through`; a design's orders
    design: Design | None = None  # None for a polynomial in x
    max_rows: int = MAX_ROWS
    edges: Floats = EMPTY_ARRAY  # of the bins of each long series; empty for equal widths

    @property
    def long_series(self) -> Array:
        return np.flatnonzero(self.row_counts > self.max_rows)

    def subset(self, series: slice | Array) -> Plan:
        return Plan(
            self.series[series],
            self.row_counts[series],
            self.curves.subset(series),
            self.position_lines.subset(series),
            self.requests[series],
            self.bases[series] if len(self.bases) else EMPTY_ARRAY,
            self.design and self.design.subset(series),
            self.max_rows,
        )

    def limit_memory(self) -> Plan:
        """Halve `max_rows`, and so the bin count, until the summary fits `_ROW_BUDGET`."""
        max_rows = MAX_ROWS
        while max_rows > _MIN_ROWS and np.minimum(self.row_counts, max_rows).sum() > _ROW_BUDGET:
            max_rows //= 2
        return self._replace(max_rows=max_rows)

    def split(self) -> Iterator[Plan]:
        """Yield a plan for each pass over the rows, so that a design fits `_DESIGN_BUDGET`."""
        if self.design is None:
            yield self
            return
        row_sizes = self.row_counts * (layout.ROW_TERMS + self.design.term_count)
        bin_size = self.max_rows // 2 * self.design.cell_width
        sizes = np.where(self.row_counts > self.max_rows, bin_size, row_sizes)
        sizes = (sizes + self.design.stack_width) * (self.row_counts > 0)
        passes = (sizes.cumsum() - sizes) // _DESIGN_BUDGET
        for index in np.unique(passes[sizes > 0]):
            yield self._replace(row_counts=self.row_counts * (passes == index))


class Summary(NamedTuple):
    """The residuals as rows or bins. Each chunk pairs series indices with short series' rows."""

    chunks: list[tuple[Array, Floats]]
    bins: Floats  # long series by bins by fields
    extreme_rows: tuple[slice, slice] | None  # as in `Design`

    def merge(self, other: Summary) -> Summary:
        bins = self.bins + other.bins
        bins[..., _MINIMA] = np.minimum(self.bins[..., _MINIMA], other.bins[..., _MINIMA])
        bins[..., _MAXIMA] = np.maximum(self.bins[..., _MAXIMA], other.bins[..., _MAXIMA])
        extremes = layout.MIN_RESIDUAL, layout.MAX_RESIDUAL
        for field, row in zip(extremes, self.extreme_rows or (), strict=False):
            is_own = bins[..., [field]] == self.bins[..., [field]]
            bins[..., row] = np.where(is_own, self.bins[..., row], other.bins[..., row])
        return Summary(self.chunks + other.chunks, bins, self.extreme_rows)

    def gather_rows(self, series_count: int) -> tuple[Floats, Array]:
        """Return the rows sorted by series, and the bounds between the series."""
        group_indices, rows = (
            parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
            for parts in zip(*self.chunks, strict=True)
        )
        if (order := sort_row_indices(None, group_indices, None)) is not None:
            group_indices, rows = group_indices[order], rows.take(order, axis=1)
        return rows, np.searchsorted(group_indices, np.arange(series_count + 1))


def summarize_blocks(
    plan: Plan, metadata: Metadata, batch: Batch, blocks: Iterable[Block]
) -> Summary:
    long_series, series_count = plan.long_series, len(plan.series)
    design, terms, chunk_cells, cell_width = plan.design, None, _CHUNK_CELLS, layout.CELL_WIDTH
    if design:
        terms = design.subset(np.flatnonzero(plan.row_counts)).compute_terms()
        chunk_cells, cell_width = _CHUNK_TERM_VALUES // (design.term_count + 3), design.cell_width
    bins = np.zeros((len(long_series), plan.max_rows // 2, cell_width))
    bins[..., : layout.CELL_WIDTH] = _EMPTY_BIN
    summary = Summary([], bins, design and design.extreme_rows)
    long_requests = plan.requests[long_series]
    flat_bins = bins.reshape(len(bins), bins.shape[1] * cell_width)
    # The last item is for rows that belong to no group.
    bin_indices = np.full(series_count + 1, -1)
    bin_indices[long_series] = np.arange(len(long_series))
    is_short = np.append((plan.row_counts > 0) & (plan.row_counts <= plan.max_rows), False)
    has_short = is_short.any()

    for block in blocks:
        grouping, step = None, max(chunk_cells // math.prod(block.y.shape[1:]), 32)
        if batch.keys is not None and block.keys is not None:
            grouping, step = match_groups(batch.keys, block.keys, None), max(step, 8 * series_count)
        for span in split_range(len(block.y), step):
            span_grouping = grouping and grouping._replace(tokens=grouping.tokens[span])
            selected = select_rows(block, span, metadata)[0]
            group_indices, rows = _read_rows(plan, terms, selected, span_grouping, metadata)
            if has_short:
                if group_indices is None:
                    group_indices = np.zeros(rows.shape[1], np.int64)
                summary.chunks.append(_filter_rows(is_short[group_indices], group_indices, rows))
            if len(long_series):
                indices = EMPTY_ARRAY
                if group_indices is not None:
                    indices = bin_indices[group_indices]
                    indices, rows = _filter_rows(indices >= 0, indices, rows)
                kernel = kernels.accumulate_noise_bins
                kernel(rows, indices, long_requests, plan.edges, flat_bins)
    return summary


def _filter_rows(mask: Array, group_indices: Any, rows: Floats) -> tuple[Any, Floats]:
    if mask.all():
        return group_indices, rows
    return None if group_indices is None else group_indices[mask], rows.compress(mask, axis=1)


def _read_rows(
    plan: Plan, terms: Curves | None, block: Any, grouping: Grouping | None, metadata: Metadata
) -> tuple[Array | None, Floats]:
    """Return each fitted row's series (None for one series), and the table of rows.

    `terms` has the design of the series that the plan does not skip.
    """
    shape, noise, metadata = block.y.shape, metadata.noise, metadata._replace(selection=ALL_ROWS)
    rows = np.empty((2 + noise.is_weighted, block.y.size))
    evaluate_cells(plan.position_lines, block, grouping, metadata, Quantity.VALUE, rows[0])
    evaluate_cells(plan.curves, block, grouping, metadata, Quantity.RESIDUAL, rows[1])
    is_used = np.isfinite(rows[0]) & np.isfinite(rows[1])
    if noise.is_weighted:
        w = None if block.w is None else flatten_cells(as_floats(block.w), shape)
        if w is not None:
            is_used &= find_used_rows(noise, None, None, w)
            w = np.where(is_used, w, 1)
        x = np.where(is_used, flatten_cells(as_floats(block.x), shape), 1)
        np.divide(1, compute_checked_sigma(noise, x, w), out=rows[2])
    series = get_cell_series(shape, grouping)
    if terms is None:
        return _filter_rows(is_used, series, rows)
    is_planned = plan.row_counts > 0
    is_used &= is_planned[0 if series is None else series]
    series, rows = _filter_rows(is_used, series, rows)
    indices = None if series is None else (is_planned.cumsum() - 1)[series]
    values = evaluate_terms(terms, block, is_used, indices, metadata)
    if noise.is_weighted:
        return series, np.vstack([rows, values * rows[2]])
    return series, np.vstack([rows, np.ones(rows.shape[1]), values])


def plan_rebinning(plan: Plan, bins: Floats) -> Plan | None:
    """Plan bins of equal row count for the series whose x are clustered in one bin."""
    counts = bins[..., layout.ROW_COUNT]
    ends = bins[..., [layout.MIN_POSITION, layout.MAX_POSITION]]
    max_counts = np.where(ends[..., 1] > ends[..., 0], counts, 0).max(axis=1)
    bin_count = bins.shape[1]
    is_clustered = max_counts > max(_MAX_BIN_FRACTION, 16 / bin_count) * counts.sum(axis=1)
    if not is_clustered.any():
        return None
    # Half of the edges stay equally spaced, so that no bin spans a gap in x.
    edges, steps = [], np.arange(bin_count // 2) / (bin_count // 2)
    for bin_counts, bin_ends in zip(counts[is_clustered], ends[is_clustered], strict=True):
        totals = np.append(0, bin_counts[bin_counts > 0].cumsum())
        ranks = steps * totals[-1]
        quantile_edges = np.interp(ranks, totals.repeat(2)[1:-1], bin_ends[bin_counts > 0].ravel())
        edges.append(np.sort(np.append(quantile_edges, steps)))
    series, row_counts = plan.long_series[is_clustered], np.zeros_like(plan.row_counts)
    row_counts[series] = plan.row_counts[series]
    return plan._replace(row_counts=row_counts, edges=np.array(edges))
