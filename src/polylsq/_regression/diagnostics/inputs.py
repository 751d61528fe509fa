"""The variables and covariates at each row of a design matrix, for tests along each of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Block, Dataset, Floats
from polylsq._core.options import ALL_ROWS
from polylsq._core.rows import select_rows
from polylsq._regression.chebyshev import Quantity, create_lines
from polylsq._regression.design_matrix import DesignMatrix, evaluate_cells
from polylsq._regression.grouping import match_groups, sort_row_indices
from polylsq._regression.solving import Solution
from polylsq._regression.tiling import flatten_cells


class InputRows(NamedTuple):
    """Input 0 is x, and the others follow `Metadata.predictors`."""

    offsets: Floats  # from the series' lowest value; for a category, an index for each level
    spans: Floats | None  # the range in each series; None for a category

    def compute_positions(self, design: DesignMatrix) -> Floats:
        """Each row's value, scaled to [0, 1]."""
        assert self.spans is not None
        return self.offsets / design.broadcast_rows(self.spans)


def read_inputs(solution: Solution, dataset: Dataset, design: DesignMatrix) -> list[InputRows]:
    inputs, metadata = [InputRows(design.x_offsets, design.x_spans)], dataset.metadata
    if not metadata.predictors:
        return inputs
    keys, blocks = dataset.batch.keys, list(dataset.blocks)
    groupings = [
        None if keys is None or block.keys is None else match_groups(keys, block.keys, None)
        for block in blocks
    ]
    blocks = [select_rows(block, slice(None), metadata)[0] for block in blocks]
    metadata = metadata._replace(selection=ALL_ROWS, predictors=())
    for index, ends in enumerate(solution.equations.get_predictor_ranges()):
        if ends is None:
            offsets, spans = _read_levels(blocks, index), None
        else:
            lines, parts = create_lines(ends[:, 0, 0], ends[:, 0, 1], 0.0), []
            for block, grouping in zip(blocks, groupings, strict=True):
                values, tick, _ = block.predictors[index]
                column = Block(values, block.y, tick=tick)
                parts.append(evaluate_cells(lines, column, grouping, metadata, Quantity.VALUE))
            offsets, spans = np.concatenate(parts), (ends[:, 1] - ends[:, 0]).sum(axis=1)
        inputs.append(InputRows(offsets if design.cells is None else offsets[design.cells], spans))
    return inputs


def _read_levels(blocks: Sequence[Block], index: int) -> Floats:
    """Each cell's index among the sorted levels of all blocks."""
    columns = [block.predictors[index] for block in blocks]
    levels = sorted({level for column in columns for level in column.levels or ()})
    indices, parts = {level: k for k, level in enumerate(levels)}, []
    for block, column in zip(blocks, columns, strict=True):
        mapping = np.array([*(indices[level] for level in column.levels or ()), -1], float)
        parts.append(flatten_cells(mapping[np.maximum(column.values[:], -1)], block.y.shape))
    return np.concatenate(parts)


def sort_by_input(design: DesignMatrix, values: Floats) -> tuple[Array | slice, DesignMatrix]:
    """The order that sorts each series by `values`, and the rows in it with `values` as x."""
    order = sort_row_indices(None, _get_series_indices(design), values)
    rows = slice(None) if order is None else order
    return rows, _select_rows(design, rows, values[rows])


def sort_replicates(
    design: DesignMatrix, inputs: Sequence[InputRows]
) -> tuple[Array | slice, DesignMatrix]:
    """As `sort_by_input`, with an x that is equal only where every input is."""
    if len(inputs) == 1 or (is_new := design.mark_distinct_x()).all():
        return slice(None), design
    keys = [*(item.offsets for item in inputs[1:]), is_new.cumsum()]
    order = np.lexsort(keys)
    for key in keys[:-1]:
        is_new[1:] |= np.diff(key[order]) != 0
    return order, _select_rows(design, order, is_new.cumsum(dtype=float))


def _get_series_indices(design: DesignMatrix) -> Array | None:
    series_count = len(design.bounds) - 1
    return design.broadcast_rows(np.arange(series_count)) if series_count > 1 else None


def _select_rows(design: DesignMatrix, rows: Array | slice, x: Floats) -> DesignMatrix:
    """The result has no terms or residuals."""
    sqrt_weights = None if design.sqrt_weights is None else design.sqrt_weights[rows]
    return DesignMatrix(design.bounds, design.z[:0], x[:0], sqrt_weights, x, None)
