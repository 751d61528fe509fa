"""Sums of the columns of a `Basis`: the form in which a model with several terms is evaluated."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Block, Floats, GridColumn, Metadata, Points, Predictor
from polylsq._core.model import Order
from polylsq._core.options import EQUAL_NOISE, RowSelection
from polylsq._core.rows import EMPTY_ARRAY, check_exact_integers, to_kernel_array
from polylsq._core.threads import map_tasks, split_range
from polylsq._kernels import gram as kernels
from polylsq._kernels.gram import layout
from polylsq._regression.chebyshev import Curves, Quantity, split_double_double
from polylsq._regression.gram import cells, grids
from polylsq._regression.gram.basis import Basis, Inputs
from polylsq._regression.grouping import Grouping
from polylsq._regression.terms.base import create_linear_monomial
from polylsq._regression.terms.fourier import FourierTerm


class Surfaces(Curves):
    """`Curves` of several inputs. The anchor, centre and scale are those of the first variable."""

    __slots__ = ("basis",)

    def __init__(self, records: Floats, basis: Basis) -> None:
        super().__init__(records, basis.size)
        self.basis = basis

    def with_records(self, records: Floats) -> Surfaces:
        return Surfaces(records, self.basis)

    @property
    def header_width(self) -> int:
        return layout.get_domain_offset(self.basis.input_count)

    def get_input_domains(self, input_index: int) -> Floats:
        """A row of anchor, centre and scale for each series."""
        offset = layout.get_domain_offset(input_index)
        return self.records[:, offset : offset + 3]

    def differentiate_variables(self, order: Order, units: Sequence[Fraction | float]) -> Surfaces:
        records, basis = self.records.copy(), self.basis
        for variable, count in enumerate([order] if isinstance(order, int) else order):
            rotations = self._build_rotations(units[0]) if variable == 0 else EMPTY_ARRAY
            for _ in range(count if len(rotations) else min(count, basis.model.degree + 1)):
                kernels.differentiate_surfaces(
                    records, basis.chains, rotations, variable, basis.input_count, basis.size,
                    *split_double_double(units[variable]),
                )  # fmt: skip
        return self.with_records(records)

    def _build_rotations(self, unit: Fraction | float) -> Floats:
        terms = (FourierTerm(period, unit) for period in self.basis.model.periods)
        columns = self.basis.column_indices
        return np.array([
            (columns[create_linear_monomial(sine)], *split_double_double(frequency))
            for term in terms
            for sine, frequency in zip(term.inputs[::2], term.frequencies, strict=True)
        ])  # fmt: skip

    def evaluate_inputs(
        self,
        inputs: Inputs,
        series: Array,
        quantity: Quantity,
        y: Floats = EMPTY_ARRAY,
        stack_count: int = 1,
    ) -> Floats:
        """Return `stack_count` rows, with an item for each cell. Series -1 gives NaN."""
        out = np.empty((stack_count, inputs.values.shape[1]))
        if not len(self.records):
            return np.full_like(out, np.nan)
        indices = EMPTY_ARRAY if len(self.records) == 1 else np.maximum(series, 0)
        kernels.evaluate_surfaces(
            self.records, indices, *inputs, y, self.basis.recipe, out, quantity
        )
        if series.min(initial=0) < 0:
            out[:, series < 0] = np.nan
        return out

    def evaluate_block(
        self,
        block: Block,
        grouping: Grouping | None,
        metadata: Metadata,
        quantity: Quantity,
        outs: Sequence[Floats],
    ) -> None:
        """Write the first surfaces of the stack to `outs`, which are shaped like the block's y."""
        if not math.prod(block.y.shape):
            return
        # Weights and `x_range` select the rows to fit, and do not limit those to evaluate.
        selection = RowSelection(missing_values=metadata.selection.missing_values)
        metadata = metadata._replace(selection=selection, noise=EQUAL_NOISE)
        block = block._replace(w=None)
        if type(self) is Surfaces and not grouping and len(outs) == 1 and quantity != Quantity.NORM:
            is_residual = quantity == Quantity.RESIDUAL
            if lines := grids.find_lines(block, metadata, self.basis, needs_last_axis=True):
                grids.evaluate_lines(lines, self.records, metadata, self.basis, is_residual, *outs)
                return
        chunk_cells, row_count = cells.get_chunk_cell_count(self.basis), len(block.y)
        series_indices = np.arange(math.prod(block.y.shape[1:]))
        tasks = [
            (plane, planes, series_indices[series], rows, columns)
            for series, plane, planes in cells.iterate_planes(block, *outs)
            for columns in split_range(
                len(series_indices[series]), max(chunk_cells // row_count, 1)
            )
            for rows in split_range(row_count, chunk_cells)
        ]

        def run_task(task: tuple[Block, list[Floats], Array, slice, slice]) -> None:
            plane, planes, series, rows, columns = task
            plane = cells.select_columns(plane, columns)
            if quantity == Quantity.RESIDUAL and isinstance(plane.y, np.ndarray):
                check_exact_integers(to_kernel_array(plane.y[rows]), metadata.y_name)
            chunk = cells.read_cells(plane, rows, metadata, self.basis)
            indices = (
                grouping.get_group_indices(rows)
                if grouping
                else series[columns].repeat(rows.stop - rows.start)
            )
            results = self.evaluate_inputs(chunk.inputs, indices, quantity, chunk.y, len(planes))
            for out, values in zip(planes, results, strict=True):
                target = out[rows] if out.ndim == 1 else out[rows, columns].T
                target[...] = values.reshape(target.shape)

        map_tasks(run_task, tasks, None)

    def _evaluate(self, at: Points, group_indices: Array | None, quantity: Quantity) -> Floats:
        shape, series_count = at.values.shape, len(self.records)
        flat = at.map_values(_flatten_points)
        point_count, grouping = len(flat.values), None
        out = np.empty((series_count, point_count) if group_indices is None else point_count)
        if group_indices is not None:
            grouping = Grouping(group_indices, 0, np.arange(series_count), series_count)
        y = np.broadcast_to(0.0, out.T.shape)
        block = Block(flat.values, y, tick=at.tick, predictors=flat.predictors)
        # Points have no missing-value codes, so the predictors need no description.
        predictors = (Predictor("", "numeric"),) * len(at.predictors)
        metadata = Metadata(predictors=predictors, grid_shape=shape if len(shape) > 1 else ())
        self.evaluate_block(block, grouping, metadata, quantity, [out.T])
        return out if grouping else out.reshape(series_count, *shape)


def _flatten_points(values: Array) -> Any:
    """Flatten without copying an array that is broadcast."""
    is_broadcast = values.ndim > 1 and 0 in values.strides
    return GridColumn.create(values, values.shape) if is_broadcast else values.reshape(-1)
