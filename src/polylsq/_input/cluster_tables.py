"""Reduces the blocks of table files on the workers of a Dask cluster, one task for each file.

The checks that span files are completed on the client. It merges each task's value checks, and
repeats the pass on a summary of each file: the first row with each level of a covariate.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import BlockFunction, PairwiseReducer, reduce_pairwise
from polylsq._input.files import Column, RowBlock
from polylsq._input.files.cluster import FilePart, map_files
from polylsq._input.tables import TableBlocks


class _FileResult(NamedTuple):
    total: Any  # None if the file has no blocks
    checks: list[Any]
    summary: list[RowBlock]


def reduce_on_workers(
    blocks: TableBlocks, function: BlockFunction, merge: Callable[[Any, Any], Any]
) -> Any:
    """Merge `function(block)` over all blocks. Only the result for each file is transferred."""
    # A worker cannot judge the levels of its file alone, so it takes their roles as settled.
    predictors = [predictor._replace(is_fitted=True) for predictor in blocks.predictors]
    template = replace(blocks, table=None, predictors=predictors)  # type: ignore[arg-type]
    reduce_file = partial(_reduce_file, template, function, merge)
    reducer, checks = PairwiseReducer(merge), list[Any]()

    def read_summaries(values: Sequence[Column], keys: Sequence[Column]) -> Iterator[RowBlock]:
        for result, offset in map_files(blocks.table, values, keys, reduce_file):
            if result.total is not None:
                reducer.add(result.total)
            for check, other in zip(checks, result.checks, strict=bool(checks)):
                check.merge(other)
            checks[:] = checks or result.checks
            yield from (replace(r, bytes_read=offset + r.bytes_read) for r in result.summary)

    for _ in replace(blocks, selection=None, reader=read_summaries):
        pass
    blocks.table.finish_checks(checks)
    return reducer.get_total()


def _reduce_file(
    template: TableBlocks, function: BlockFunction, merge: Callable[[Any, Any], Any], part: FilePart
) -> _FileResult:
    summary = []

    def read_blocks(values: Sequence[Column], keys: Sequence[Column]) -> Iterator[RowBlock]:
        for rows in part.read_blocks(values, keys):
            summary.append(_select_first_levels(rows, keys))
            yield rows

    total = reduce_pairwise(map(function, replace(template, table=part, reader=read_blocks)), merge)
    return _FileResult(total, part.checks, summary)


def _select_first_levels(rows: RowBlock, keys: Sequence[Column]) -> RowBlock:
    """Keep the first row, and the first one with each level of each categorical covariate."""
    pairs = zip(keys, rows.keys, strict=True)
    first_rows = [cells.arg_unique().to_numpy() for key, cells in pairs if key.is_predictor]
    indices = np.unique(np.concatenate([np.arange(len(rows.lines[:1])), *first_rows]))
    return replace(
        rows,
        values=[column[indices] for column in rows.values],
        keys=[column[indices] for column in rows.keys],
        lines=np.array([rows.lines[index] for index in indices], np.int64),
    )
