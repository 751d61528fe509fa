"""The terms of covariates: one column for a number, and an indicator per level of a category."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from polylsq._core.dataset import Array, Floats, Points, PredictorColumn
from polylsq._core.rows import as_floats, check_exact_integers
from polylsq._core.validation import parse_number
from polylsq._regression.terms.base import (
    Input,
    InputKind,
    Monomial,
    Term,
    create_linear_monomial,
)


@dataclasses.dataclass(frozen=True, slots=True)
class CovariateTerm(Term):
    name: str
    index: int  # among the predictors

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (Input(InputKind.NUMERIC, ("covariate", self.index)),)

    def write_inputs(
        self, points: Points, variables: Floats, remainders: Floats, out: Floats
    ) -> None:
        values = points.predictors[self.index].values[:]
        check_exact_integers(values, self.name)
        out[0] = as_floats(values)

    def format_columns(self, *variables: str) -> list[str]:
        return [self.name]


@dataclasses.dataclass(frozen=True, slots=True)
class CategoricalTerm(Term):
    """Every level is an input, as the reference level of a series is the first that it has."""

    name: str
    index: int  # among the predictors
    levels: tuple[str, ...]  # sorted by `sort_levels`

    @property
    def inputs(self) -> tuple[Input, ...]:
        # Without levels, one input must still mark every row as missing.
        return tuple(map(self.get_indicator, self.levels or (None,)))

    def get_indicator(self, level: str | None) -> Input:
        return Input(InputKind.INDICATOR, (self.index, level))

    @property
    def monomials(self) -> tuple[Monomial, ...]:
        return tuple(map(create_linear_monomial, self.inputs[1:]))

    def write_inputs(
        self, points: Points, variables: Floats, remainders: Floats, out: Floats
    ) -> None:
        """A row with a level that this term lacks counts as missing."""
        row_levels = self.find_level_indices(points.predictors[self.index])
        np.equal(np.arange(len(out))[:, None], row_levels, out=out)
        out[:1, row_levels < 0] = np.nan

    def find_level_indices(self, column: PredictorColumn) -> Array:
        """The index in `levels` of each row's level, or -1 if it has none of them."""
        indices = {level: index for index, level in enumerate(self.levels)}
        table = np.array([*(indices.get(level, -1) for level in column.levels or ()), -1])
        return np.asarray(table[np.maximum(np.ma.filled(column.values[:], -1), -1)])

    def format_columns(self, *variables: str) -> list[str]:
        return [f"{self.name}[{level}]" for level in self.levels[1:]]


def sort_levels(levels: Iterable[str]) -> tuple[str, ...]:
    """Sort distinct levels: those that are numbers by value, and then the others as text."""

    def get_sort_key(level: str) -> tuple[float, str]:
        number = parse_number(level)
        return math.inf if isinstance(number, str) or number != number else number, level

    return tuple(sorted(set(levels), key=get_sort_key))
