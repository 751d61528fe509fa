"""Chebyshev series on the data's range: the form in which every curve is evaluated.

An anchor is an offset subtracted exactly from times and large integers, and is otherwise 0. `tick`
is that of `Block`. A kernel array is one that `_core.rows.is_kernel_array` accepts.
"""

import enum
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.model_terms import Order
from polylsq._core.rows import is_kernel_array, to_kernel_array
from polylsq._core.threads import map_tasks
from polylsq._kernels import regression as kernels
from polylsq._kernels.regression import records as layout
from polylsq._kernels.regression.records import CURVE_COEFFICIENTS
from polylsq._regression import tiling


class Quantity(enum.IntEnum):
    """What the evaluation kernels write for each point."""

    VALUE = layout.VALUE
    RESIDUAL = layout.RESIDUAL  # y minus the value, rounded after the subtraction
    NORM = layout.NORM  # the Euclidean norm over the stack


def to_decimal(number: Fraction | float) -> Decimal:
    numerator, denominator = number.as_integer_ratio()
    return Decimal(numerator) / denominator


def split_double_double(number: Fraction | float) -> tuple[float, float]:
    rounded = float(number)
    return rounded, float(Fraction(number) - Fraction(rounded)) if number != rounded else 0.0


class Curves:
    """For each series, a stack of curves 2**exponent · Σ c_k·T_k(u), for k < `size`.

    Here u = (x - anchor - centre)·scale, and each c_k is a double-double number. A stack is one or
    more curves that share u and the exponent.
    """

    __slots__ = ("records", "size")

    def __init__(self, records: Floats, size: int) -> None:
        self.records, self.size = records, size

    def with_records(self, records: Floats) -> Curves:
        """Other curves of the same size."""
        return Curves(records, self.size)

    @property
    def header_width(self) -> int:
        return CURVE_COEFFICIENTS

    @property
    def anchor(self) -> Floats:
        return self.records[:, layout.CURVE_ANCHOR]

    @property
    def centre(self) -> Floats:
        return self.records[:, layout.CENTRE]

    @property
    def scale(self) -> Floats:
        return self.records[:, layout.SCALE]

    @property
    def exponent(self) -> Floats:
        return self.records[:, layout.EXPONENT]

    @property
    def domains(self) -> Floats:
        """A row of anchor, centre and scale for each series."""
        return self.records[:, : layout.SCALE + 1]

    @property
    def coefficients(self) -> Floats:
        """A row for each series: the c_k of each stacked curve in turn, rounded to float64."""
        return self.records[:, self.header_width :: 2]

    @property
    def is_zero(self) -> Array:
        return np.asarray(~self.records[:, self.header_width :].any(axis=1))

    @property
    def resolution(self) -> Floats:
        """The rounding error of each series' values, in units of 2**exponent."""
        return np.asarray(layout.RESOLUTION * np.abs(self.coefficients).sum(axis=1))

    def get_exact_centre(self, series: int = 0) -> Fraction:
        """The x at which u is 0."""
        return Fraction(self.anchor[series]) + Fraction(self.centre[series])

    def get_scaled_coefficients(self, size: int, series: int = 0) -> Floats:
        """The first `size` of 2**exponent·c_k, in float64."""
        return np.asarray(np.ldexp(self.coefficients[series, :size], int(self.exponent[series])))

    def get_decimal_coefficients(self, size: int, series: int = 0) -> list[Decimal]:
        """The first `size` of 2**exponent·c_k, in the current decimal context."""
        pairs = self.records[series, self.header_width :][: 2 * size].reshape(-1, 2).tolist()
        factor = Decimal(2) ** int(self.exponent[series])
        return [(Decimal(high) + Decimal(low)) * factor for high, low in pairs]

    def truncate(self, size: int) -> Curves:
        """The first curve of each stack, with its first `size` coefficients."""
        return Curves(self.records[:, : self.header_width + 2 * size], size)

    def evaluate(self, at: Points, group_indices: Array | None = None) -> Floats:
        """Values of shape (series, *points); with `group_indices`, each point in its own series."""
        return self._evaluate(at, group_indices, Quantity.VALUE)

    def evaluate_norms(self, at: Points, group_indices: Array | None = None) -> Floats:
        """As `evaluate`, for the Euclidean norm over each stack."""
        return self._evaluate(at, group_indices, Quantity.NORM)

    def subset(self, series: slice | Array) -> Curves:
        return self.with_records(self.records[series])

    def fill(self, out: Floats, x: Array, y: Array, tick: float, quantity: Quantity) -> None:
        """Write a column of `out` for each curve. `x` and `y` are kernel arrays."""
        bounds = tiling.get_segment_bounds(len(x), tiling.get_segment_row_count(out))
        kernels.evaluate_curves(self.records, x, y, bounds, out, tick, self.size, quantity)

    def fill_by_row(
        self, out: Floats, group_indices: Array, x: Array, y: Array, tick: float, quantity: Quantity
    ) -> None:
        """Write row i of `out` from the curve of series `group_indices[i]`."""
        kernel, bounds = kernels.evaluate_curves_by_row, tiling.get_segment_bounds(len(x))
        kernel(self.records, group_indices, x, y, bounds, out, tick, self.size, quantity)

    def differentiate(self, order: int, unit: Fraction | float) -> Curves:
        if not order:
            return self
        records = self.records.copy()
        for _ in range(min(order, self.size)):
            kernels.differentiate_curves(records, self.size, *split_double_double(unit))
        return self.with_records(records)

    def differentiate_variables(self, order: Order, units: Sequence[Fraction | float]) -> Curves:
        """Differentiate per unit of each variable."""
        assert isinstance(order, int)
        return self.differentiate(order, units[0])

    def scale_by_power_of_two(self, exponents: Array) -> Curves:
        records = self.records.copy()
        records[:, layout.EXPONENT] += exponents
        return self.with_records(records)

    def remove_anchor(self) -> Curves:
        """The same curves, as functions of x - anchor."""
        return self._clear_fields([layout.CURVE_ANCHOR])

    def remove_centre(self) -> Curves:
        """The same curves, as functions of x - anchor - centre."""
        return self._clear_fields([layout.CURVE_ANCHOR, layout.CENTRE])

    def _clear_fields(self, fields: list[int]) -> Curves:
        records = self.records.copy()
        records[:, fields] = 0
        return self.with_records(records)

    @property
    def stack_count(self) -> int:
        return int(self.records.shape[1] - self.header_width) // (2 * self.size)

    def truncate_stack(self, curve_count: int) -> Curves:
        return self.with_records(self.records[:, : self.header_width + 2 * self.size * curve_count])

    def unstack(self) -> list[Curves]:
        header, width = self.records[:, : self.header_width], 2 * self.size
        starts = range(self.header_width, self.records.shape[1], width)
        return [
            self.with_records(np.hstack([header, self.records[:, k : k + width]])) for k in starts
        ]

    def _evaluate(self, at: Points, group_indices: Array | None, quantity: Quantity) -> Floats:
        if group_indices is None:
            return self._evaluate_all_series(at, quantity)
        if len(self.records) == 1:
            return self._evaluate_all_series(at, quantity).reshape(-1)
        out, x = np.empty(len(group_indices)), to_kernel_array(at.values)
        self.fill_by_row(out, group_indices, x, x, at.tick, quantity)
        return out

    def _evaluate_all_series(self, at: Points, quantity: Quantity) -> Floats:
        x = at.values if at.values.ndim == 1 else at.values.reshape(-1)
        out = np.empty((len(self.records), len(x)))

        def run_task(tile: tiling.Tile) -> None:
            rows, series = tile.rows, tile.columns
            points = to_kernel_array(x[rows])
            self.subset(series).fill(out[series, rows].T, points, points, at.tick, quantity)

        if out.size <= tiling.TASK_CELLS and is_kernel_array(x):
            self.fill(out.T, x, x, at.tick, quantity)
        else:
            map_tasks(run_task, tiling.split_into_tiles(out.T, tiling.TASK_CELLS // 2), None)
        return out.reshape(len(out), *at.values.shape)


def create_lines(
    anchors: Floats, starts: Floats, remainders: Floats | float, scales: Floats | float = 1
) -> Curves:
    """For each series, (x - anchor - start - remainder)·scale."""
    lines = np.zeros((len(anchors), CURVE_COEFFICIENTS + 4))
    lines[:, layout.CURVE_ANCHOR], lines[:, layout.CENTRE] = anchors, starts
    lines[:, layout.SCALE] = scales
    lines[:, CURVE_COEFFICIENTS], lines[:, CURVE_COEFFICIENTS + 2] = -remainders * scales, 1
    return Curves(lines, 2)


def create_shift_matrix(row_count: int, column_count: int) -> Floats:
    """Row k is u·T_k = (T_(k+1) + T_|k-1|)/2 as a Chebyshev series, truncated to `column_count`."""
    matrix = (np.eye(row_count, column_count, 1) + np.eye(row_count, column_count, -1)) / 2
    matrix[0, 1:2] = 1
    return matrix
