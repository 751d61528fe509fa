"""The inputs of a fit with several of them: their rows, scales and typical values.

An offset is as in `compute_x_offsets`. For a category it is an index into the fit's levels.
"""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Block, Floats, Metadata, Points, PredictorColumn
from polylsq._core.model import Model
from polylsq._core.x_axis import DAY, SECOND
from polylsq._output.formatting import format_exactly, truncate_text
from polylsq._output.plot.axis import LINEAR_AXIS, NumberAxis
from polylsq._output.plot.elements import (
    ScaleReference,
    XScale,
    compute_x_offsets,
    iterate_chunks,
    read_plot_rows,
)
from polylsq._output.plot.knots import Knots
from polylsq._output.report.inputs import get_gram_equations
from polylsq._regression.solving import Solution

_TIME_STEPS = (DAY, 3600 * SECOND, 60 * SECOND, SECOND, 10**6, 10**3)  # in nanoseconds


def is_surface(solution: Solution) -> bool:
    return len(solution.model.variables) == 1


class InputRows(NamedTuple):
    offsets: Floats  # a row for each input
    residual: Floats  # on the scale of the fit, except for a surface

    def select_valid(self) -> InputRows:
        is_valid = ~np.isnan(self.residual)
        if is_valid.all():
            return self
        return InputRows(self.offsets.compress(is_valid, axis=1), self.residual[is_valid])


class NumericInput:
    """Accumulates the range and mean of a variable or a numeric covariate."""

    def __init__(
        self, reference: ScaleReference, metadata: Metadata, axis: NumberAxis = LINEAR_AXIS
    ) -> None:
        self.axis = axis
        self._reference, self._metadata, self.name = reference, metadata, metadata.x_name
        self.low, self.high, self._mean, self._count = math.inf, -math.inf, 0.0, 0

    def compute_offsets(self, column: PredictorColumn) -> Floats:
        return compute_x_offsets(column.values[:], column.tick, self._reference, self._metadata)

    def add(self, offsets: Floats) -> None:
        self.low, self.high = min(self.low, offsets.min()), max(self.high, offsets.max())
        self._count += len(offsets)
        self._mean += (float(offsets.mean()) - self._mean) * (len(offsets) / self._count)

    @property
    def scale(self) -> XScale:
        return XScale(self._reference, self._metadata, self.low, self.high, self.axis)

    @property
    def typical_offset(self) -> float:
        return float(self._round_mean() - Fraction(self.scale.origin))

    def format_typical_value(self) -> str:
        axis, value = self._metadata.x_axis, self._round_mean()
        return (
            format_exactly(float(value)) if axis.kind == "number" else axis.format_position(value)
        )

    def create_column(self, offsets: Floats) -> PredictorColumn:
        return PredictorColumn(self.scale.convert_to_points(offsets).values)

    def _round_mean(self) -> Fraction:
        """The mean to within 1% of the range, so that a short label states it exactly."""
        origin, tolerance = Fraction(self.scale.origin), (self.high - self.low) / 100
        if not tolerance:
            return origin + Fraction(self.low)
        if self._metadata.x_axis.kind == "number":
            step = Fraction(10) ** math.floor(math.log10(tolerance))
        else:
            step = Fraction(next((step for step in _TIME_STEPS if step <= tolerance), 1))
        mean = round((origin + Fraction(self._mean)) / step) * step
        return mean if mean or not self.axis.has_pole else step


class CategoricalInput:
    """Counts the rows of each level. The most frequent one is typical."""

    def __init__(self, name: str, levels: tuple[str, ...]) -> None:
        self.name, self.levels, self.counts = name, levels, np.zeros(len(levels), np.int64)

    def compute_offsets(self, column: PredictorColumn) -> Floats:
        indices = {level: index for index, level in enumerate(self.levels)}
        table = np.array([*(indices.get(level, np.nan) for level in column.levels or ()), np.nan])
        return np.asarray(table[np.maximum(column.values[:], -1)])

    def add(self, offsets: Floats) -> None:
        self.counts += np.bincount(offsets.astype(np.intp), minlength=len(self.levels))

    @property
    def typical_offset(self) -> float:
        return float(self.counts.argmax())

    def format_typical_value(self) -> str:
        return truncate_text(self.levels[self.counts.argmax()], 24)

    def create_column(self, offsets: Floats) -> PredictorColumn:
        return PredictorColumn(offsets.astype(np.int64), levels=self.levels)


class SeriesInputs:
    """The inputs of one series, x first. `add` accumulates their statistics."""

    def __init__(self, solution: Solution, metadata: Metadata) -> None:
        self.solution, self.metadata, self.row_count = solution, metadata, 0
        self.is_surface = is_surface(solution)
        self.residual_range = math.inf, -math.inf
        model = solution.solver.model
        models = [model, *(Model(0, unit=v.unit, unit_name=v.unit_name) for v in model.variables)]
        knots = Knots.from_solution(solution, metadata.x_axis.kind != "number")  # of one variable
        self.variables = [
            NumericInput(
                ScaleReference(variable.origin or 0, scale_model, knots),
                Metadata(x_name=variable.name, x_axis=axis),
                NumberAxis.create(model.x_transform, None),  # several variables have no transform
            )
            for variable, scale_model, axis in zip(
                model.list_variables(metadata.x_name), models, metadata.variable_axes, strict=True
            )
        ]
        self.y_axis = NumberAxis.create(model.y_transform, None)
        self.covariates = [
            CategoricalInput(name, levels)
            if is_categorical
            else NumericInput(ScaleReference(0, Model(0)), Metadata(x_name=name))
            for (name, is_categorical), levels in zip(
                solution.model.covariates, get_gram_equations(solution).basis.levels, strict=True
            )
        ]
        self.items = [*self.variables, *self.covariates]

    def iterate_rows(self, block: Block) -> Iterator[InputRows]:
        """Yield every row in chunks. The residual of an invalid row is NaN."""
        for chunk in iterate_chunks(block, self.metadata):
            rows, is_plotted = read_plot_rows(chunk, self.solution, self.metadata, True)
            columns = zip(self.items[1:], chunk.predictors, strict=True)
            x = self.variables[0].axis.restore(rows.x)
            offsets = np.array([x, *(item.compute_offsets(column) for item, column in columns)])
            residual = rows.residual
            if self.is_surface and self.y_axis.transform:  # a map shows y's units
                residual = self.y_axis.restore(rows.y) - self.y_axis.restore(rows.y - residual)
            yield InputRows(offsets, np.where(is_plotted, residual, np.nan))

    def add(self, rows: InputRows) -> None:
        offsets, residual = rows.select_valid()
        if not len(residual):
            return
        self.row_count += len(residual)
        low, high = self.residual_range
        self.residual_range = min(low, residual.min()), max(high, residual.max())
        for item, values in zip(self.items, offsets, strict=True):
            item.add(values)

    def create_points(self, offsets: Mapping[int, Floats]) -> Points:
        """Points at these offsets, by input index, with the other inputs at typical values."""
        shape = np.broadcast_shapes(*(values.shape for values in offsets.values()))

        def broadcast(values: Array) -> Array:
            return np.broadcast_to(values, shape)

        x, *predictors = (
            item.create_column(
                offsets[index] if index in offsets else np.array([item.typical_offset])
            )
            for index, item in enumerate(self.items)
        )
        return Points(x.values[:], x.tick, tuple(predictors)).map_values(broadcast)
