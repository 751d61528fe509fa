"""Sums and evaluates on a grid by lines, along which only one variable changes.

The lines are a batch of series in that variable, so the moments kernel sums them, whatever their
dtype, memory order and weights. `_kernels.gram.lines` combines their moments.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import (
    Array,
    Block,
    Column,
    Floats,
    GridColumn,
    Metadata,
    read_grid_cells,
)
from polylsq._core.options import WEIGHT_RULES
from polylsq._core.rows import EMPTY_ARRAY, as_floats, check_exact_integers, to_kernel_array
from polylsq._core.threads import map_tasks, split_range
from polylsq._kernels import gram as kernels
from polylsq._kernels.regression import records as layout
from polylsq._regression.accumulation import accumulate_series
from polylsq._regression.gram import cells
from polylsq._regression.gram.basis import Basis, Inputs
from polylsq._regression.gram.equations import GramEquations
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.tiling import TASK_CELLS

_MIN_LINE_LENGTH = 32
_MIN_CELLS = 2**13  # of one series; smaller grids do not repay the calls
_MIN_STACK_CELLS = 2**16  # a stack of smaller images is faster with a shared design
_SLAB_LINES = 2**12  # the lines whose moments are in memory together

Slab = tuple[slice, ...]  # selects whole lines of a grid


class Lines(NamedTuple):
    """A block as a grid. Its arrays have the axes of the grid, of length 1 where they are constant.

    y, and w if it differs between series, have the axes of the series after those.
    """

    block: Block
    shape: tuple[int, ...]
    axis: int  # along which the lines run
    variable: int  # the index of the only input that changes along that axis

    def iterate_slabs(self, line_count: int) -> Iterator[Slab]:
        """Split the grid into boxes of at most `line_count` lines."""
        spans = []
        for axis, length in reversed(list(enumerate(self.shape))):
            spans.append(
                [slice(0, length)] if axis == self.axis else split_range(length, line_count)
            )
            line_count = line_count if axis == self.axis else max(line_count // length, 1)
        return itertools.product(*reversed(spans))

    def select(self, values: Any, slab: Slab, series: int = 0) -> Array:
        """Return a view of one series in `slab`, in which constant axes keep the length 1."""
        spans = (s if n > 1 else slice(None) for s, n in zip(slab, values.shape, strict=False))
        series_shape = values.shape[len(slab) :]
        return values[(*spans, *(np.unravel_index(series, series_shape) if series_shape else ()))]  # type: ignore[no-any-return]

    def compute_inputs(self, slab: Slab, metadata: Metadata, basis: Basis) -> Inputs:
        """The inputs at each cell of `slab`, in C order."""
        shape = tuple(span.stop - span.start for span in slab)
        block = self.block._replace(y=np.zeros(shape), w=None)

        def flatten(values: Array) -> Array:
            part = values if values is block.y else self.select(values, slab)
            return read_grid_cells(part, shape, 0, math.prod(shape))

        return cells.read_cells(block.map_columns(flatten), slice(None), metadata, basis).inputs

    def compute_line_inputs(self, slab: Slab, metadata: Metadata, basis: Basis) -> Inputs:
        """The inputs of each line of `slab`, with 0 for the variable."""
        starts = (*slab[: self.axis], slice(0, 1), *slab[self.axis + 1 :])
        inputs = self.compute_inputs(starts, metadata, basis)
        for part in inputs:
            part[self.variable : self.variable + 1] = 0
        return inputs


def find_lines(
    block: Block, metadata: Metadata, basis: Basis, needs_last_axis: bool = False
) -> Lines | None:
    """Return None unless the block is a large grid with an axis that only one variable follows."""
    shape = block.x.grid_shape if isinstance(block.x, GridColumn) else metadata.grid_shape
    inputs = [block.x, *(predictor.values for predictor in block.predictors)]
    min_cells = min(_MIN_CELLS * math.prod(block.y.shape[1:]), _MIN_STACK_CELLS)
    if not (
        len(block.y) == math.prod(shape) >= min_cells > 0
        and all(column.ndim == 1 for column in inputs)
        and all(
            isinstance(column, np.ndarray)
            or (isinstance(column, GridColumn) and column.grid_shape == shape)
            for column in (*inputs, block.y, block.y if block.w is None else block.w)
        )
    ):
        return None
    grid: Any = block.map_columns(lambda column: _view_as_grid(column, shape))
    if grid.y.shape[: len(shape)] != shape:
        return None
    predictors = tuple(predictor.map_values(_remove_repetition) for predictor in grid.predictors)
    grid = grid._replace(x=_remove_repetition(grid.x), predictors=predictors)
    shapes = [grid.x.shape, *(predictor.values.shape for predictor in predictors)]
    # The moments kernel applies these options to its own x.
    selects_by_x = metadata.selection.x_range or metadata.noise.kind in WEIGHT_RULES
    axes = sorted(range(len(shape)), key=lambda axis: abs(grid.y.strides[axis]))
    for axis in [len(shape) - 1] if needs_last_axis else axes:
        varying = [index for index, lengths in enumerate(shapes) if lengths[axis] > 1]
        if shape[axis] < _MIN_LINE_LENGTH or len(varying) != 1:
            continue
        variable = varying[0]
        is_supported = variable < basis.variable_count and not (
            selects_by_x if variable else basis.model.periods
        )
        if is_supported and math.prod(shapes[variable]) == shape[axis]:
            return Lines(grid, shape, axis, variable)
    return None


def _view_as_grid(column: Column, shape: tuple[int, ...]) -> Array:
    if isinstance(column, GridColumn):
        return column.compact
    return column[:].reshape(shape + column.shape[1:])


def _remove_repetition(values: Array) -> Array:
    """Reduce each constant axis to the length 1, as for the results of `np.meshgrid`."""
    for axis in range(0 if np.ma.is_masked(values) else values.ndim):
        first, last = (values[(slice(None),) * axis + (end, None)] for end in (0, -1))
        if not values.strides[axis]:
            values = first
        elif values.shape[axis] > 1 and np.array_equal(first, last):
            repeated = np.broadcast_to(first, values.shape)
            spans = split_range(len(values), max(TASK_CELLS * len(values) // values.size, 1))
            if all(np.array_equal(values[span], repeated[span]) for span in spans):
                values = first
    return values


def accumulate_lines(
    lines: Lines, metadata: Metadata, template: GramEquations, threads: int | None
) -> Floats:
    """Return the Gram record of each series."""
    series_count = math.prod(lines.block.y.shape[len(lines.shape) :])
    slabs = list(lines.iterate_slabs(_SLAB_LINES))
    has_many_series = series_count >= layout.LANES

    def sum_series(series: int) -> Floats:
        slab_threads = 1 if has_many_series else threads
        return template.reduce_records(
            _sum_slab(lines, slab, series, metadata, template.basis, slab_threads) for slab in slabs
        )

    totals = map_tasks(sum_series, range(series_count), threads if has_many_series else 1)
    return np.concatenate(totals)


def _sum_slab(
    lines: Lines, slab: Slab, series: int, metadata: Metadata, basis: Basis, threads: int | None
) -> Floats:
    grid, variable = lines.block, lines.variable
    y, w = np.moveaxis(lines.select(grid.y, slab, series), lines.axis, 0), None
    if grid.w is not None:
        w = np.moveaxis(lines.select(grid.w, slab, series), lines.axis, 0)
        if w.shape != y.shape:
            w = np.broadcast_to(to_kernel_array(w, metadata.selection.missing_values), y.shape)
    x, tick, x_axis = grid.x, grid.tick, metadata.x_axis
    if variable:
        x, tick, _ = grid.predictors[variable - 1]
        x_axis = metadata.predictors[variable - 1].axis
    orders = basis.orders[variable]
    moments = accumulate_series(
        Block(x[:].reshape(-1), y, w, tick=tick),
        metadata._replace(x_axis=x_axis, predictors=()),
        int(orders.max()),
        threads,
    )
    inputs = lines.compute_line_inputs(slab, metadata, basis)
    _drop_lines(moments, np.isnan(inputs.values).any(axis=0))
    total = NormalEquations(moments, None).merge_parts(moments[None].copy())
    counts = np.where(moments[:, layout.COUNT] > 0, 1.0, np.nan)
    out = np.empty((1, basis.record_width))
    kernels.combine_lines(
        moments, total, *inputs, counts, basis.kinds, basis.recipe, orders, out, variable
    )
    return out


def _drop_lines(moments: Floats, is_dropped: Array) -> None:
    """Replace the records of these lines by empty ones."""
    if is_dropped.any():
        empty = np.zeros((np.count_nonzero(is_dropped), moments.shape[1]))
        empty[:, layout.DROPPED] = (moments[:, layout.COUNT] + moments[:, layout.DROPPED])[
            is_dropped
        ]
        empty[:, [layout.X_MIN, layout.Y_MIN]] = np.inf
        empty[:, [layout.X_MAX, layout.Y_MAX]] = -np.inf
        moments[is_dropped] = empty


def evaluate_lines(
    lines: Lines, surfaces: Floats, metadata: Metadata, basis: Basis, is_residual: bool, out: Floats
) -> None:
    """Write values or residuals to `out`, which is shaped like the block's y before it is a grid.

    The lines must follow the last axis.
    """
    length, variable = lines.shape[-1], lines.variable
    first_line = (*[slice(0, 1)] * lines.axis, slice(0, length))
    positions = lines.compute_inputs(first_line, metadata, basis)
    grid_out = out.reshape(lines.shape + out.shape[1:], copy=False)

    def run_task(task: tuple[int, Slab]) -> None:
        series, slab = task
        y: Array = EMPTY_ARRAY
        target = lines.select(grid_out, slab, series)
        if is_residual:
            y = lines.select(lines.block.y, slab, series)
            y = to_kernel_array(y, metadata.selection.missing_values)
            check_exact_integers(y, metadata.y_name)
            y = np.ascontiguousarray(as_floats(y)).reshape(-1, length)
        result = target if target.flags.c_contiguous else np.empty(target.shape)
        kernels.evaluate_lines(
            surfaces[series : series + 1], *lines.compute_line_inputs(slab, metadata, basis),
            *positions, y, basis.recipe, basis.orders[variable], result.reshape(-1, length),
            variable,
        )  # fmt: skip
        if result is not target:
            target[...] = result

    slabs = lines.iterate_slabs(max(TASK_CELLS // length, 1))
    map_tasks(run_task, list(itertools.product(range(len(surfaces)), slabs)), None)
