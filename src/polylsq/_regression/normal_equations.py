"""The mergeable sums from which a least-squares polynomial is solved.

With x mapped to u in [-1, 1] and y mapped to v, the sums are Σw·v², Σw·T_k(u)·v up to the degree
and Σw·T_k(u) up to twice the degree, in double-double precision. As T_j·T_k is (T_(j+k) +
T_|j-k|)/2, they give the Gram matrix of this and of every lower degree. Adding two sets of sums
first maps both onto the union of their ranges. A record is one series' sums, counts and ranges,
in the layout of `_kernels.regression.records`.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Protocol, Self

import numpy as np

from polylsq._core.dataset import Array, Batch, Floats
from polylsq._core.keys import concatenate_keys
from polylsq._core.threads import split_range
from polylsq._kernels import regression as kernels
from polylsq._kernels.regression import records as layout
from polylsq._regression.grouping import find_groups, locate_keys

_MERGE_CHUNK_KEYS = 2048  # a sorted copy of all records would double the memory
_COUNT_FIELDS = [layout.COUNT, layout.DROPPED]
WEIGHTING_BY_NOISE_KIND = {
    "equal": layout.UNWEIGHTED,
    "sigma": layout.UNWEIGHTED,
    "sigmas": layout.SIGMAS,
    "weights": layout.RELATIVE,
    "1/x": layout.INVERSE,
    "1/x^2": layout.INVERSE_SQUARE,
    "1/y": layout.INVERSE,
    "1/y^2": layout.SIGMAS,
    "auto": layout.SIGMAS,
}


class _HasRecords(Protocol):
    @property
    def records(self) -> Floats: ...


class RecordField:
    """A descriptor for one column of `records`: a view with an item for each series."""

    __slots__ = ("_index",)

    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, instance: _HasRecords, owner: type | None = None) -> Floats:
        return self if instance is None else instance.records[:, self._index]


class NormalEquations:
    """The sums of each series of a batch. `a + b` gives those of the rows of both.

    Each field has an item for each series. A series without rows has low = inf and high = -inf.
    """

    __slots__ = ("batch", "records")

    # The lowest x is anchor + x_low + x_low_remainder, and likewise the highest. The anchor and
    # the remainders are 0 unless x is an integer or a time that float64 cannot represent.
    anchor = RecordField(layout.ANCHOR)
    x_low = RecordField(layout.X_MIN)
    x_high = RecordField(layout.X_MAX)
    x_low_remainder = RecordField(layout.X_MIN_REMAINDER)
    x_high_remainder = RecordField(layout.X_MAX_REMAINDER)
    y_low = RecordField(layout.Y_MIN)
    y_high = RecordField(layout.Y_MAX)
    # The true weights are the summed ones times 2**weight_exponent.
    weight_exponent = RecordField(layout.W_EXPONENT)
    max_weight = RecordField(layout.W_MAX)
    # Nonzero if a value was infinite or a weight was out of range.
    has_invalid_value = RecordField(layout.HAS_INVALID_VALUE)

    def __init__(self, records: Floats, batch: Batch | None = None) -> None:
        """Without `batch`, the series form one unlabelled axis."""
        self.records = records
        self.batch = Batch((len(records),)) if batch is None else batch

    def with_records(self, records: Floats, batch: Batch | None = None) -> Self:
        """Other sums of the same design columns."""
        return type(self)(records, batch)

    @classmethod
    def align(cls, parts: Sequence[Self]) -> Sequence[Self]:
        """Convert the sums of one model to records of one layout."""
        return parts

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The series of all parts, as an unlabelled batch."""
        parts = cls.align(parts)
        return parts[0].with_records(np.concatenate([part.records for part in parts]))

    def remove_absent_levels(self) -> Self:
        """Moments have no categorical terms."""
        return self

    def get_predictor_ranges(self) -> list[Floats | None]:
        """For each predictor, its ends as double-doubles: (series, 2, 2). None for a category."""
        return []

    @property
    def sum_fields(self) -> slice:
        return slice(layout.SQUARE_SUM, layout.get_distinct_offset(self.degree))

    @property
    def series_count(self) -> int:
        return len(self.records)

    @property
    def degree(self) -> int:
        """The highest degree that these sums can fit."""
        return layout.get_moments_degree(self.records.shape[1])

    @property
    def row_counts(self) -> Array:
        return self.records[:, layout.COUNT].astype(np.int64)

    @property
    def dropped_counts(self) -> Array:
        """The number of rows dropped for a missing value or a zero weight."""
        return self.records[:, layout.DROPPED].astype(np.int64)

    @property
    def input_row_count(self) -> int:
        """The number of used and dropped rows, over all series."""
        return int(self.records[:, _COUNT_FIELDS].sum())

    @property
    def distinct_x_counts(self) -> Array:
        """The number of distinct x values, capped at `degree + 1`."""
        values = self.records[:, layout.get_distinct_offset(self.degree) :]
        return np.asarray(np.count_nonzero(~np.isnan(values), axis=1))

    @property
    def total_weight(self) -> Floats:
        return self.get_basis_sum(0)

    def get_square_sums(self) -> tuple[Floats, Floats]:
        """Σw·u² and Σw·v² for the mapped x and y. The first is NaN at degree 0."""
        y_sum = self.records[:, layout.SQUARE_SUM]
        if not self.degree:
            return np.full_like(y_sum, np.nan), y_sum
        return (self.total_weight + self.get_basis_sum(2)) / 2, y_sum

    def compute_relative_rms(self) -> tuple[Floats, Floats]:
        """The weighted RMS of x and of y, each divided by its largest magnitude.

        It is 1 where the sums omit x, and for a y range so narrow that `domain` shifts it.
        """
        (u_sum, v_sum), total = self.get_square_sums(), self.total_weight
        low, high = self.anchor + self.x_low, self.anchor + self.x_high
        centre, radius = np.array([low / 2 + high / 2, high / 2 - low / 2]) / np.fmax(-low, high)
        mean_u = np.nan if np.isnan(u_sum).all() else self.get_basis_sum(1) / total
        x_square = centre**2 + 2 * centre * radius * mean_u + radius**2 * u_sum / total
        low, high = self.y_low, self.y_high
        is_shifted = high - low <= 1.5 * np.minimum(abs(low), abs(high))
        max_v = np.frexp(np.maximum(-low, high))[0]
        y_ratio = np.where(is_shifted, 1, np.sqrt(v_sum / total) / max_v)
        return np.fmin(np.sqrt(np.abs(x_square)), 1), np.fmin(y_ratio, 1)

    @property
    def weight_bound(self) -> Floats:
        """The row count times the largest weight: an upper bound on `total_weight`."""
        return self.records[:, layout.COUNT] * self.max_weight

    @property
    def has_invalid_rows(self) -> bool:
        """Whether any series has a dropped row or an invalid value."""
        flags = self.records[:, layout.DROPPED : layout.HAS_INVALID_VALUE + 1]
        return bool(np.count_nonzero(flags))

    def get_basis_sum(self, order: int) -> Floats:
        """Σw·T_order(u), rounded to float64."""
        return self.records[:, layout.get_basis_sums_offset(self.degree) + 2 * order]

    @property
    def x_offsets(self) -> Floats:
        """A row for each series: its lowest and highest x minus its anchor, rounded to float64."""
        remainders = self.records[:, [layout.X_MIN_REMAINDER, layout.X_MAX_REMAINDER]]
        return self.records[:, [layout.X_MIN, layout.X_MAX]] + remainders

    @property
    def has_float_range(self) -> bool:
        """Whether `x_low` and `x_high` are the exact ends of x in every series."""
        fields = [layout.ANCHOR, layout.X_MIN_REMAINDER, layout.X_MAX_REMAINDER]
        return not self.records[:, fields].any()

    @property
    def x_range(self) -> tuple[float, float]:
        """The lowest and highest x of all series, rounded to float64."""
        lows, highs = self.x_low + self.anchor, self.x_high + self.anchor
        return float(lows.min(initial=np.inf)), float(highs.max(initial=-np.inf))

    @property
    def y_range(self) -> tuple[float, float]:
        """The lowest and highest y of all series."""
        return float(self.y_low.min(initial=np.inf)), float(self.y_high.max(initial=-np.inf))

    def get_exact_x_range(self, series: int) -> tuple[Fraction | float, Fraction | float]:
        anchor = self.anchor[series]
        return (
            sum_exactly(anchor, self.x_low[series], self.x_low_remainder[series]),
            sum_exactly(anchor, self.x_high[series], self.x_high_remainder[series]),
        )

    def find_lowest_x(self) -> Fraction | float:
        """The exact lowest x of all series, or 0 if none has rows."""
        anchors, lows = self.anchor, self.x_low
        has_rows = np.isfinite(lows)
        if not has_rows.any():
            return 0
        reference = (anchors + lows)[has_rows].min()
        offsets = np.where(has_rows, anchors - reference + lows + self.x_low_remainder, np.inf)
        return self.get_exact_x_range(int(offsets.argmin()))[0]

    def subset(self, series: Any) -> Self:
        """The series at a slice or an array of indices, as an unlabelled batch."""
        return self.with_records(self.records[series])

    def truncate(self, degree: int) -> Self:
        """The sums for a degree no higher than `self.degree`."""
        if degree == self.degree:
            return self
        basis_start = layout.get_basis_sums_offset(degree)
        basis_width = layout.get_distinct_offset(degree) - basis_start
        basis_sums = self.records[:, layout.get_basis_sums_offset(self.degree) :][:, :basis_width]
        distinct_x = self.records[:, layout.get_distinct_offset(self.degree) :][:, : degree + 1]
        records = np.hstack([self.records[:, :basis_start], basis_sums, distinct_x])
        return self.with_records(records, self.batch)

    def __add__(self, other: Self) -> Self:
        """Add series by series, or groups by key. Both must have the same degree."""
        first, second = self.align([self, other])
        keys, other_keys = self.batch.keys, other.batch.keys
        missing_key_count = self.batch.missing_key_count + other.batch.missing_key_count
        batch = self.batch._replace(missing_key_count=missing_key_count)
        if (
            keys is None
            or other_keys is None
            or (keys.schema == other_keys.schema and keys.equals(other_keys))
        ):
            return first.with_records(first.merge_records(first.records, second.records), batch)
        batch = batch._replace(keys=concatenate_keys([keys, other_keys]))
        return first.merge_by_key([first.records, second.records], batch)

    def __sub__(self, other: Self) -> Self:
        """Remove rows that these sums include.

        The ranges and the distinct x values are kept, so they must hold for the remaining rows.
        """
        other = self.align([self, other])[1]
        count_fields, sum_fields = other.locate_additive_fields()
        negated = other.records.copy()
        negated[:, sum_fields] *= -1
        difference = self + other.with_records(negated, other.batch)
        counts = other.records[:, count_fields]
        if difference.batch.keys is not None and other.batch.keys is not None:
            indices = locate_keys(other.batch.keys, difference.batch.keys)
            counts = counts[indices] * (indices >= 0)[:, None] if len(counts) else counts.sum(0)
        difference.records[:, count_fields] -= 2 * counts  # the addition has counted them again
        missing_count = self.batch.missing_key_count - other.batch.missing_key_count
        return difference.with_records(
            difference.records, difference.batch._replace(missing_key_count=missing_count)
        )

    def locate_additive_fields(self) -> tuple[Array, Array]:
        """The indices in a record of the row counts, and of the sums."""
        return np.array(_COUNT_FIELDS), np.arange(self.records.shape[1])[self.sum_fields]

    def has_same_predictors(self, other: Self) -> bool:
        """Whether the further variables and the covariates have equal ranges and levels."""
        return True

    def has_same_rows(self, other: Self) -> bool:
        """Whether keys, counts and ranges are equal, and the lowest sums agree to rounding."""
        first, second = self.records, other.records
        first_keys, second_keys = (
            None if batch.keys is None else batch.keys.rows() for batch in (self.batch, other.batch)
        )
        if first.shape != second.shape or first_keys != second_keys:
            return False
        if not self.has_same_predictors(other):
            return False
        exact, sums = slice(layout.Y_MAX + 1), slice(start := self.sum_fields.start, start + 6)
        return np.array_equal(first[:, exact], second[:, exact]) and np.allclose(
            first[:, sums], second[:, sums], rtol=1e-12, atol=1e-12
        )

    # These methods add any records that have the layout of `self`.

    def merge_ranges(self, records: Floats, bounds: Array) -> Floats:
        """Sum `records[bounds[i] : bounds[i + 1]]` for each i. `records` is overwritten."""
        kernels.merge_moments(records, bounds)
        return records[bounds[:-1]]

    def merge_parts(self, parts: Floats) -> Floats:
        """Sum an array of shape (series, parts, fields) over its parts, overwriting it."""
        series_count, part_count, width = parts.shape
        return self.merge_ranges(parts.reshape(-1, width), np.arange(series_count + 1) * part_count)

    def merge_records(self, first: Floats, second: Floats) -> Floats:
        return self.merge_parts(np.stack([first, second], axis=1))

    def merge_by_key(self, parts: list[Floats], batch: Batch) -> Self:
        """Sort the records of all `parts` by their keys, adding those whose keys are equal."""
        assert batch.keys is not None
        grouping, keys = find_groups(batch.keys, None)
        groups = grouping.get_group_indices()
        bounds = np.append(0, np.bincount(groups, minlength=len(keys)).cumsum())
        order, offsets = np.argsort(groups, kind="stable"), np.cumsum([0, *map(len, parts)])
        merged = np.empty((len(keys), parts[0].shape[1]))
        for chunk in split_range(len(keys), _MERGE_CHUNK_KEYS):
            indices = order[bounds[chunk.start] : bounds[chunk.stop]]
            gathered = np.empty((len(indices), merged.shape[1]))
            for part, offset in zip(parts, offsets, strict=False):
                is_in_part = (indices >= offset) & (indices < offset + len(part))
                gathered[is_in_part] = part[indices[is_in_part] - offset]
            chunk_bounds = bounds[chunk.start : chunk.stop + 1] - bounds[chunk.start]
            merged[chunk] = self.merge_ranges(gathered, chunk_bounds)
        return self.with_records(merged, batch._replace(shape=(len(keys),), keys=keys))


def sum_exactly(anchor: float, end: float, remainder: float) -> Fraction | float:
    if not (anchor or remainder) or not math.isfinite(end):
        return float(end)
    total = Fraction(anchor) + Fraction(end) + Fraction(remainder)
    return total.numerator if total.denominator == 1 else total


MOMENTS = NormalEquations(
    np.empty((0, 0))
)  # merges moments records, whose width gives their degree
