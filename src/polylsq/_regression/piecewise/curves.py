"""Piecewise curves, with a Chebyshev series for each piece on the interval between its knots."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.model import Order
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._kernels import piecewise as kernels
from polylsq._kernels.gram import layout
from polylsq._kernels.regression.records import CURVE_ANCHOR, EXPONENT
from polylsq._regression.chebyshev import Curves, Quantity
from polylsq._regression.gram.basis import Basis, Inputs
from polylsq._regression.gram.surfaces import Surfaces


def locate_pieces(starts: Floats, series: Array, x: Floats, remainders: Floats) -> Array:
    """For each x, its series index times the piece count plus the index of its piece, or -1.

    `starts` has shape (series or 1, pieces, 2), with the double-double x at which each piece
    starts. `series` is empty for a single series, and `remainders` if x is exact.
    """
    out, piece_count = np.empty(len(x), np.int64), starts.shape[1]
    table = np.ascontiguousarray(starts).reshape(len(starts), 2 * piece_count)
    kernels.locate_pieces(table, series, x, remainders, out, piece_count)
    return out


class PiecewiseCurves(Surfaces):
    """A record's header is that of the whole series, the start of each piece, and their headers.

    Each stacked curve then has the coefficients of every piece. The exponent of a piece is added to
    that of the series. A piece that a series lacks starts at infinity.
    """

    __slots__ = ("_pieces", "piece_count")

    def __init__(self, records: Floats, basis: Basis, piece_count: int) -> None:
        super().__init__(records, basis)
        self.piece_count, self.size = piece_count, piece_count * basis.size
        self._pieces: Surfaces | None = None

    @classmethod
    def from_pieces(cls, pieces: Surfaces, header: Floats, starts: Floats) -> PiecewiseCurves:
        """The inverse of the properties `pieces` and `starts`, given each series' own header."""
        (series_count, piece_count), width = starts.shape[:2], pieces.header_width
        records = pieces.records.reshape(series_count, piece_count, pieces.records.shape[1])
        headers = records[..., :width].copy()
        headers[..., EXPONENT] -= header[:, None, EXPONENT]
        shape = series_count, piece_count, pieces.stack_count, 2 * pieces.size
        parts = starts, headers, records[..., width:].reshape(shape).swapaxes(1, 2)
        flat = [part.reshape(series_count, math.prod(part.shape[1:])) for part in parts]
        return cls(np.hstack([header, *flat]), pieces.basis, piece_count)

    def with_records(self, records: Floats) -> PiecewiseCurves:
        return PiecewiseCurves(records, self.basis, self.piece_count)

    def with_pieces(self, pieces: Surfaces) -> PiecewiseCurves:
        """Other curves with the same knots. They may lack the inputs after x."""
        return self.from_pieces(pieces, self.records[:, : pieces.header_width], self.starts)

    @property
    def _domain_width(self) -> int:
        return layout.get_domain_offset(self.basis.input_count)

    @property
    def header_width(self) -> int:
        return self._domain_width + self.piece_count * (self._domain_width + 2)

    @property
    def starts(self) -> Floats:
        """Shape (series, pieces, 2): the lowest x, and then each knot, as double-doubles."""
        fields = self.records[:, self._domain_width :][:, : 2 * self.piece_count]
        return fields.reshape(len(fields), self.piece_count, 2)

    @property
    def pieces(self) -> Surfaces:
        """A record for each piece of each series in turn. Do not modify it: it is cached."""
        if self._pieces is None:
            self._pieces = self._split_pieces()
        return self._pieces

    @property
    def polynomials(self) -> Curves:
        """`pieces` as ordinary curves, for a model that has no other terms."""
        assert self.basis.input_count == 1
        return Curves(self.pieces.records, self.basis.size)

    @property
    def is_zero(self) -> Array:
        is_zero = self.pieces.is_zero.reshape(len(self.records), self.piece_count)
        return np.asarray((is_zero | np.isinf(self.starts[..., 0])).all(axis=1))

    def get_piece(self, index: int) -> Curves:
        pieces = self.polynomials if self.basis.input_count == 1 else self.pieces
        return pieces.subset(np.arange(index, len(pieces.records), self.piece_count))

    def _split_pieces(self) -> Surfaces:
        series_count, piece_count, width = len(self.records), self.piece_count, self._domain_width
        stack_shape = series_count, self.stack_count, piece_count, 2 * self.basis.size
        records = np.empty((series_count, piece_count, width + stack_shape[1] * stack_shape[3]))
        headers = self.records[:, width + 2 * piece_count : self.header_width]
        records[..., :width] = headers.reshape(series_count, piece_count, width)
        records[..., EXPONENT] += self.exponent[:, None]
        stacks = self.records[:, self.header_width :].reshape(stack_shape).swapaxes(1, 2)
        records[..., width:] = stacks.reshape(records[..., width:].shape)
        records[~np.isfinite(self.starts[..., 0])] = np.nan
        return Surfaces(records.reshape(-1, records.shape[2]), self.basis)

    def differentiate_variables(
        self, order: Order, units: Sequence[Fraction | float]
    ) -> PiecewiseCurves:
        return self.with_pieces(self.pieces.differentiate_variables(order, units))

    def differentiate(self, order: int, unit: Fraction | float) -> PiecewiseCurves:
        return self.differentiate_variables(order, [unit]) if order else self

    def remove_anchor(self) -> PiecewiseCurves:
        """The knots are rounded to float64, so that each is a possible value of x - anchor."""
        pieces = self.pieces.with_records(self.pieces.records.copy())
        header, starts = self.records[:, : self._domain_width].copy(), np.zeros_like(self.starts)
        anchors = np.nan_to_num(self.anchor)
        starts[..., 0] = self.starts[..., 0] - anchors[:, None] + self.starts[..., 1]
        pieces.anchor[:] -= anchors.repeat(self.piece_count)
        header[:, CURVE_ANCHOR] = 0
        return self.from_pieces(pieces, header, starts)

    def fill_by_row(
        self, out: Floats, group_indices: Array, x: Array, y: Array, tick: float, quantity: Quantity
    ) -> None:
        indices = self.locate_points(Points(x, tick), group_indices)
        self.polynomials.fill_by_row(out, indices, x, y, tick, quantity)

    def locate_points(self, at: Points, group_indices: Array) -> Array:
        """The index in `pieces` of each point. `at` holds a 1-D kernel array."""
        return self._locate_inputs(self.basis.compute_inputs(at), group_indices)

    def _locate_inputs(self, inputs: Inputs, series: Array) -> Array:
        remainders = inputs.remainders[0] if len(inputs.remainders) else EMPTY_ARRAY
        return locate_pieces(self.starts, series, inputs.values[0], remainders)

    def evaluate_inputs(
        self,
        inputs: Inputs,
        series: Array,
        quantity: Quantity,
        y: Floats = EMPTY_ARRAY,
        stack_count: int = 1,
    ) -> Floats:
        if len(self.records):
            series = self._locate_inputs(inputs, series)
        return self.pieces.evaluate_inputs(inputs, series, quantity, y, stack_count)
