"""The mergeable sums of a piecewise polynomial: a Gram record for each piece.

A record is the Gram record of the whole series, then the fields of each knot (see `_core.pieces`),
and then the Gram record of each piece. A series with fewer knots than others has empty last pieces.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from polylsq._core.dataset import Array, Batch, Floats
from polylsq._core.pieces import KNOT_WIDTH, LOW_OFFSET, POSITION
from polylsq._kernels.regression.records import COUNT
from polylsq._regression.gram.basis import Basis
from polylsq._regression.gram.equations import GramEquations


class PiecewiseEquations(GramEquations):
    """The inherited members describe the whole series."""

    __slots__ = ()

    @classmethod
    def from_pieces(cls, pieces: GramEquations, knot_fields: Floats) -> Self:
        """`pieces` has the pieces of each series in turn. `knot_fields` may have one series."""
        parts = pieces.records.reshape(-1, knot_fields.shape[1] + 1, pieces.basis.record_width)
        totals = pieces.merge_parts(parts.copy())
        knot_fields = np.broadcast_to(knot_fields, (len(parts), *knot_fields.shape[1:]))
        return cls._join(
            np.concatenate([totals[:, None], parts], axis=1), knot_fields, pieces.basis
        )

    @classmethod
    def _join(
        cls, sums: Floats, knot_fields: Floats, basis: Basis, batch: Batch | None = None
    ) -> Self:
        """`sums` has shape (series, 1 + pieces, fields), with the whole series first."""
        parts = sums[:, :1], knot_fields, sums[:, 1:]
        flat = [part.reshape(len(sums), part.shape[1] * part.shape[2]) for part in parts]
        return cls(np.hstack(flat), batch, basis)

    @property
    def piece_count(self) -> int:
        """The highest number of pieces that a record can hold."""
        width = self.basis.record_width
        return int(self.records.shape[1] - width + KNOT_WIDTH) // (width + KNOT_WIDTH)

    @property
    def knot_fields(self) -> Floats:
        """A view of shape (series, knots, KNOT_WIDTH)."""
        knot_count = self.piece_count - 1
        fields = self.records[:, self.basis.record_width :][:, : KNOT_WIDTH * knot_count]
        return fields.reshape(len(fields), knot_count, KNOT_WIDTH)

    @property
    def knot_counts(self) -> Array:
        return np.asarray(np.isfinite(self.knot_fields[..., POSITION]).sum(axis=1))

    @property
    def piece_records(self) -> Floats:
        """A view of shape (series, pieces, fields)."""
        shape = self.series_count, self.piece_count, self.basis.record_width
        return self.records[:, -shape[1] * shape[2] :].reshape(shape)

    @property
    def piece_row_counts(self) -> Array:
        return self.piece_records[..., COUNT].astype(np.int64)

    @property
    def totals(self) -> GramEquations:
        """The sums of each series, without its knots."""
        return GramEquations(self.records[:, : self.basis.record_width], self.batch, self.basis)

    @property
    def sum_fields(self) -> slice:
        return slice(super().sum_fields.start, self.basis.record_width)

    @property
    def pieces(self) -> GramEquations:
        """The sums of each piece of each series in turn."""
        return self.totals.with_records(self.piece_records.reshape(-1, self.basis.record_width))

    def get_breakpoints(self, knot_count: int) -> Floats:
        """The lowest x, the first knots and the highest x: shape (series, knot_count + 2, 2)."""
        ends, knots = self.ranges[:, 0], self.knot_fields[:, :knot_count, :LOW_OFFSET]
        return np.concatenate([ends[:, :1], knots, ends[:, 1:]], axis=1)

    def locate_additive_fields(self) -> tuple[Array, Array]:
        width = self.basis.record_width
        starts = np.append(0, self.records.shape[1] - width * np.arange(self.piece_count, 0, -1))
        counts, sums = self.totals.locate_additive_fields()
        return (starts[:, None] + counts).ravel(), (starts[:, None] + sums).ravel()

    def has_same_rows(self, other: Self) -> bool:
        return self.totals.has_same_rows(other.totals) and self.pieces.has_same_rows(other.pieces)

    def convert_to_basis(self, basis: Basis) -> Self:
        if basis is self.basis:
            return self
        sums = self._stack_sums()
        flat = self.totals.with_records(sums.reshape(-1, sums.shape[2])).convert_to_basis(basis)
        converted = flat.records.reshape(*sums.shape[:2], basis.record_width)
        return self._join(converted, self.knot_fields, basis, self.batch)

    @classmethod
    def align(cls, parts: Sequence[Self]) -> Sequence[Self]:
        piece_count = max(part.piece_count for part in parts)
        return [part._pad_pieces(piece_count) for part in super().align(parts)]

    def merge_ranges(self, records: Floats, bounds: Array) -> Floats:
        """The records of each range have the same knots, and the ranges include every record."""
        parts = self.with_records(records)
        sums = np.ascontiguousarray(parts._stack_sums().swapaxes(0, 1))
        starts = (len(records) * np.arange(len(sums))[:, None] + bounds[:-1]).ravel()
        flat = sums.reshape(-1, sums.shape[2])
        merged = self.totals.merge_ranges(flat, np.append(starts, len(flat)))
        merged = merged.reshape(len(sums), len(bounds) - 1, sums.shape[2]).swapaxes(0, 1)
        return self._join(merged, parts.knot_fields[bounds[:-1]], self.basis).records

    def _stack_sums(self) -> Floats:
        return np.concatenate([self.totals.records[:, None], self.piece_records], axis=1)

    def _pad_pieces(self, piece_count: int) -> Self:
        if not (extra_count := piece_count - self.piece_count):
            return self
        padding = (0, 0), (0, extra_count), (0, 0)
        empty = self.totals.with_records(np.zeros((1, self.basis.record_width)))
        empty.x_low[:] = empty.y_low[:] = empty.ranges[..., 0, 0] = np.inf
        empty.x_high[:] = empty.y_high[:] = empty.ranges[..., 1, 0] = -np.inf
        sums, knot_fields = np.pad(self._stack_sums(), padding), np.pad(self.knot_fields, padding)
        sums[:, -extra_count:], knot_fields[:, -extra_count:] = empty.records, ABSENT_KNOT
        return self._join(sums, knot_fields, self.basis, self.batch)


ABSENT_KNOT = np.inf, 0.0, np.nan, np.nan
