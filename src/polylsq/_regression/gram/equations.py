"""The mergeable sums of a model that has more than a polynomial in x: its weighted Gram matrix.

`_kernels.gram.layout` defines the records. Their header is that of moments, with the first variable
as x. Sums in different bases are added in the basis that has the levels of both.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Self

import numpy as np

from polylsq._core.dataset import Array, Batch, Floats, reduce_pairwise
from polylsq._kernels import gram as kernels
from polylsq._kernels.gram import layout
from polylsq._regression.gram.basis import Basis, get_basis
from polylsq._regression.normal_equations import NormalEquations, sum_exactly
from polylsq._regression.terms.covariate import CategoricalTerm, CovariateTerm, sort_levels

_CACHED_RECORDS = 2**8  # for so few, computing the merge steps takes longer than merging


class GramEquations(NormalEquations):
    __slots__ = ("basis",)

    def __init__(self, records: Floats, batch: Batch | None, basis: Basis) -> None:
        super().__init__(records, batch)
        self.basis = basis

    def with_records(self, records: Floats, batch: Batch | None = None) -> Self:
        return type(self)(records, batch, self.basis)

    @property
    def degree(self) -> int:
        return self.basis.model.degree

    @property
    def sum_fields(self) -> slice:
        return slice(layout.get_sums_offset(self.basis.input_count), None)

    @property
    def ranges(self) -> Floats:
        """A view of shape (series, inputs, 2, 2): the two ends, each as a double-double."""
        fields = self.records[:, layout.RANGES : self.sum_fields.start]
        return fields.reshape(len(fields), self.basis.input_count, 2, 2)

    def get_predictor_ranges(self) -> list[Floats | None]:
        basis = self.basis
        inputs: list[int | None] = list(range(1, basis.variable_count))
        for term in basis.terms.others[len(basis.model.periods) :]:
            is_numeric = isinstance(term, CovariateTerm)
            inputs.append(basis.input_indices[term.inputs[0]] if is_numeric else None)
        return [None if index is None else self.ranges[:, index] for index in inputs]

    def compute_maps(self) -> Floats:
        """The anchor, centre and scale of each input, with shape (series, inputs, 3)."""
        ranges = np.ascontiguousarray(self.ranges).reshape(-1, layout.RANGE_WIDTH)
        maps = np.empty((len(ranges), 3))
        kernels.compute_maps(ranges, maps)
        return maps.reshape(self.series_count, self.basis.input_count, 3)

    def get_basis_sum(self, order: int) -> Floats:
        """Σw·T_order(u) for the first variable, rounded to float64, for an order up to `degree`."""
        monomial = frozenset({(self.basis.inputs[0], order)} if order else ())
        column = self.basis.column_indices[monomial]
        return self.records[:, self.sum_fields.start + column * (column + 1)]

    def get_square_sums(self) -> tuple[Floats, Floats]:
        sums = self.records[:, self.sum_fields][:, ::2]
        column = self.basis.column_indices.get(frozenset({(self.basis.inputs[0], 1)}))
        if column is None:
            return np.full(len(sums), np.nan), sums[:, -1]
        return sums[:, column * (column + 3) // 2], sums[:, -1]

    def get_matrix(self, series: int) -> Floats:
        """The Gram matrix of the basis and then y, rounded to float64."""
        indices = np.arange(self.basis.size + 1)
        sums = self.records[series, self.sum_fields][::2]
        return np.asarray(sums[locate_pairs(indices[:, None], indices)])

    def get_exact_range(self, series: int, input_index: int) -> list[Fraction | float]:
        """The lowest and the highest value of an input."""
        return [sum_exactly(0, *end) for end in self.ranges[series, input_index].tolist()]

    def find_lowest_input(self, input_index: int) -> Fraction | float:
        """The exact lowest value of an input in all series, or 0 if none has rows."""
        lows = self.ranges[:, input_index, 0]
        lows = lows[np.isfinite(lows).all(axis=1)]
        return sum_exactly(0, *lows[np.lexsort(lows.T[::-1])[0]].tolist()) if len(lows) else 0

    def mark_present_levels(self) -> Array:
        """For each series and input, false for the indicator of a level that the series lacks."""
        return np.asarray((self.ranges[:, :, 1, 0] > 0) | (self.basis.kinds != layout.INDICATOR))

    def remove_absent_levels(self) -> Self:
        """Remove the levels that occur only in dropped rows."""
        basis = self.basis
        if not any(basis.levels) or (is_present := self.mark_present_levels().any(axis=0)).all():
            return self
        levels = tuple(
            tuple(n for n in term.levels if is_present[basis.input_indices[term.get_indicator(n)]])
            if isinstance(term, CategoricalTerm)
            else ()
            for term in basis.terms.others[len(basis.model.periods) :]
        )
        return self.convert_to_basis(get_basis(basis.model, levels))

    def has_same_predictors(self, other: Self) -> bool:
        return self.basis.levels == other.basis.levels and np.array_equal(self.ranges, other.ranges)

    def has_same_rows(self, other: Self) -> bool:
        """The lowest sums do not include y here, so its row of the matrix is compared too."""
        y_sums = slice(-2 * (self.basis.size + 1), None, 2)
        return super().has_same_rows(other) and np.allclose(
            self.records[:, y_sums], other.records[:, y_sums], rtol=1e-12, atol=1e-12
        )

    def truncate(self, degree: int) -> Self:
        if degree == self.degree:
            return self
        model = self.basis.model._replace(degree=degree)
        return self.convert_to_basis(get_basis(model, self.basis.levels))

    def convert_to_basis(self, basis: Basis) -> Self:
        """`basis` may omit columns, and may add levels, which these rows then lack."""
        old = self.basis
        if basis is old:
            return self
        inputs = np.array([old.input_indices.get(item, -1) for item in basis.inputs])
        columns = np.array([*(old.column_indices.get(m, -1) for m in basis.monomials), old.size])
        rows, others = (columns[indices] for indices in np.tril_indices(len(columns)))
        range_fields = layout.RANGE_WIDTH * inputs[:, None] + np.arange(layout.RANGE_WIDTH)
        sum_fields = 2 * locate_pairs(rows, others)[:, None] + np.arange(2)
        fields = np.concatenate([
            np.arange(layout.RANGES),
            np.where(inputs[:, None] < 0, -1, layout.RANGES + range_fields).ravel(),
            np.where(
                (np.minimum(rows, others) < 0)[:, None], -1, self.sum_fields.start + sum_fields
            ).ravel(),
        ])  # fmt: skip
        records = self.records.take(fields, axis=1)
        records[:, fields < 0] = 0  # a constant input is mapped to 0, so all its sums are 0
        converted = type(self)(records, self.batch, basis)
        converted.ranges[np.ix_(self.row_counts == 0, inputs < 0)] = [[np.inf, 0], [-np.inf, 0]]
        return converted

    @classmethod
    def align(cls, parts: Sequence[Self]) -> Sequence[Self]:
        bases = list(dict.fromkeys(part.basis for part in parts))
        if len(bases) < 2:
            return parts
        by_covariate = zip(*(basis.levels for basis in bases), strict=True)
        levels = tuple(sort_levels(set().union(*names)) for names in by_covariate)
        model = min((basis.model for basis in bases), key=lambda model: model.degree)
        return [part.convert_to_basis(get_basis(model, levels)) for part in parts]

    def reduce_records(self, parts: Iterable[Floats]) -> Floats:
        """Sum one or more arrays of records pairwise, holding few of them in memory."""
        total = reduce_pairwise(parts, self.merge_records)
        assert total is not None
        return total

    def merge_ranges(self, records: Floats, bounds: Array) -> Floats:
        basis, edges = self.basis, tuple(bounds.tolist()) if bounds[-1] <= _CACHED_RECORDS else ()
        for targets, sources in _get_merge_steps(edges) if edges else _iterate_merge_steps(bounds):
            kernels.merge_gram(
                records, targets, sources, basis.chains, basis.input_count, basis.size
            )
        return records[bounds[:-1]]


def _iterate_merge_steps(bounds: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the targets and sources of each step of a pairwise reduction between `bounds`."""
    counts = np.diff(bounds)
    ranks = np.arange(bounds[0], bounds[-1]) - bounds[:-1].repeat(counts)
    lengths, stride = counts.repeat(counts), 1
    while len(targets := np.flatnonzero((ranks % (2 * stride) == 0) & (ranks + stride < lengths))):
        yield targets + bounds[0], targets + (bounds[0] + stride)
        stride *= 2


@functools.lru_cache(maxsize=32)
def _get_merge_steps(bounds: tuple[int, ...]) -> list[tuple[Array, Array]]:
    return list(_iterate_merge_steps(np.array(bounds)))


def locate_pairs(rows: Array, columns: Array | int) -> Array:
    """The index of each entry of a symmetric matrix in its packed lower triangle."""
    larger = np.maximum(rows, columns)
    return np.asarray(larger * (larger + 1) // 2 + np.minimum(rows, columns))
