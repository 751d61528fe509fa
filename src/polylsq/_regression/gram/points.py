"""Sums many scattered points whose inputs are a few columns of floats, without converting them.

Such a fit needs so little arithmetic that copying its rows in NumPy would take as long.
"""

from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Block, Floats, Metadata
from polylsq._core.options import ALL_ROWS, WEIGHT_RULES
from polylsq._core.rows import EMPTY_ARRAY, is_kernel_array
from polylsq._core.threads import map_tasks, split_range
from polylsq._kernels import gram as kernels
from polylsq._regression.gram.basis import Basis
from polylsq._regression.gram.equations import GramEquations
from polylsq._regression.gram.plan import get_plan
from polylsq._regression.tiling import get_segment_bounds

_MAX_INPUTS = 3  # the kernel's parameters
_MAX_SIZE = 64  # a larger basis is limited by its arithmetic
_MIN_ROWS = 2**16
_SEGMENT_ROWS, _TASK_SEGMENTS = 2**15, 4
_BUFFER_PADDING = 72  # keeps the rows of the buffer in different cache sets
_MERGED_SEGMENTS = 2**8  # the records that are in memory together


def find_float_columns(block: Block, metadata: Metadata, basis: Basis) -> list[Any] | None:
    """Return y and the inputs, if the block is one unweighted series that this module can sum."""
    if len(block.y) < _MIN_ROWS or basis.input_count > _MAX_INPUTS or basis.size > _MAX_SIZE:
        return None
    columns = [block.y, block.x, *(predictor.values for predictor in block.predictors)]
    ticks = [block.tick, *(predictor.tick for predictor in block.predictors)]
    is_supported = (
        not basis.model.periods
        and block.w is None
        and metadata.noise.kind not in WEIGHT_RULES
        and metadata.selection == ALL_ROWS
        and all(tick == 1 for tick in ticks)
        and all(map(_is_float_column, columns))
    )
    return columns if is_supported else None


def _is_float_column(column: Any) -> bool:
    return is_kernel_array(column) and column.ndim == 1 and column.dtype.kind == "f"


def accumulate_points(columns: list[Array], template: GramEquations, threads: int | None) -> Floats:
    """Return the record of the columns that `find_float_columns` gave."""
    basis = template.basis
    tables = basis.kinds, basis.recipe, *get_plan(basis, _SEGMENT_ROWS)
    y, *inputs = columns
    inputs += [y] * (_MAX_INPUTS - len(inputs))
    bounds = get_segment_bounds(len(y), _SEGMENT_ROWS)

    def sum_segments(segments: slice) -> Floats:
        edges = bounds[segments.start : segments.stop + 1]
        out = np.empty((len(edges) - 1, basis.record_width))

        def run_task(span: slice) -> None:
            buffer = _allocate_aligned(len(columns), _SEGMENT_ROWS + _BUFFER_PADDING)
            kernels.accumulate_points(
                inputs[0], inputs[1], inputs[2], y, edges[span.start : span.stop + 1], *tables,
                buffer[1:], buffer[0], EMPTY_ARRAY, out[span],
            )  # fmt: skip

        map_tasks(run_task, split_range(len(out), _TASK_SEGMENTS), threads)
        return template.merge_parts(out[None])

    return template.reduce_records(
        map(sum_segments, split_range(len(bounds) - 1, _MERGED_SEGMENTS))
    )


def _allocate_aligned(row_count: int, length: int) -> Floats:
    """Start at a cache line, so that no vector is split between two."""
    buffer = np.empty(row_count * length + 8)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + row_count * length].reshape(row_count, length)
