"""Converts a block's rows to the arrays that the Gram kernels read.

A cell is one value of y: one row of one series. The cells of a plane (see `tiling`) are ordered by
series and then by row.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Block, Floats, Metadata
from polylsq._core.options import WEIGHT_RULES
from polylsq._core.rows import EMPTY_ARRAY, as_floats, select_rows
from polylsq._kernels import gram as kernels
from polylsq._kernels.regression import records as layout
from polylsq._regression import tiling
from polylsq._regression.gram.basis import Basis, Inputs
from polylsq._regression.gram.plan import get_plan
from polylsq._regression.normal_equations import WEIGHTING_BY_NOISE_KIND

_CHUNK_VALUES = 2**18  # of all inputs together, so that a chunk stays in the cache
_MIN_CHUNK_CELLS, _MAX_CHUNK_CELLS = 2**11, 2**16


class Cells(NamedTuple):
    inputs: Inputs
    y: Floats
    w: Floats  # the values that define the weights; empty for equal weights
    is_excluded: Array | None  # by `x_range`, in which case y is NaN


def get_chunk_cell_count(basis: Basis) -> int:
    return min(max(_CHUNK_VALUES // basis.input_count, _MIN_CHUNK_CELLS), _MAX_CHUNK_CELLS)


def iterate_planes(block: Block, *others: Array) -> Iterator[tuple[slice, Block, list[Array]]]:
    """Yield a slice of the series, the block's plane for it, and the planes of `others`."""
    values = [predictor.values for predictor in block.predictors]
    for series, (y, x, w, *rest) in tiling.iterate_planes(
        [block.y, block.x, block.w, *values, *others]
    ):
        predictors = (
            predictor._replace(values=plane)
            for predictor, plane in zip(block.predictors, rest, strict=False)
        )
        plane_block = Block(x, y, w, tick=block.tick, predictors=tuple(predictors))
        yield series, plane_block, rest[len(values) :]


def select_columns(plane: Block, columns: slice) -> Block:
    return plane.map_columns(lambda values: tiling.select_columns(values, columns))


def read_cells(plane: Block, rows: slice, metadata: Metadata, basis: Basis) -> Cells:
    """Read `rows` of a block whose y has one or two axes."""
    selected: Any
    selected, is_excluded = select_rows(plane, rows, metadata)
    shape = selected.y.shape

    def flatten(values: Array) -> Array:
        return tiling.flatten_cells(values, shape)

    if all(column.ndim == 1 for column in (selected.x, *(p.values for p in selected.predictors))):
        inputs = basis.compute_inputs(selected.points)
        if len(shape) > 1:
            inputs = Inputs(*(np.tile(part, shape[1]) for part in inputs))
    else:
        inputs = basis.compute_inputs(selected.points.map_values(flatten))
    w = inputs.values[0] if metadata.noise.kind in WEIGHT_RULES else EMPTY_ARRAY
    if selected.w is not None:
        w = np.ascontiguousarray(as_floats(flatten(selected.w)))
    y = np.ascontiguousarray(as_floats(flatten(selected.y)))
    return Cells(inputs, y, w, None if is_excluded is None else flatten(is_excluded))


def sum_cells(
    chunk: Cells, bounds: Array, metadata: Metadata, basis: Basis, design: Floats = EMPTY_ARRAY
) -> Floats:
    """Return a Gram record for the cells between each two `bounds`, and fill any `design`."""
    out = np.empty((len(bounds) - 1, basis.record_width))
    plan = get_plan(basis, len(chunk.y) // len(out))
    kernels.accumulate_gram(
        *chunk.inputs, chunk.y, chunk.w, bounds, basis.kinds, basis.recipe, *plan, out, design,
        WEIGHTING_BY_NOISE_KIND[metadata.noise.kind],
    )  # fmt: skip
    if chunk.is_excluded is not None:
        out[:, layout.DROPPED] -= np.diff(np.append(0, chunk.is_excluded.cumsum())[bounds])
    return out
