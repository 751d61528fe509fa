"""Decides whether two sets of moments have the same inputs, and merges their descriptions."""

import itertools
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
lazy import polars as pl

from polylsq._core.dataset import Batch, Metadata
from polylsq._core.errors import DataError
from polylsq._core.keys import concatenate_keys
from polylsq._core.messages import format_count
from polylsq._core.model import Model
from polylsq._core.model_terms import Period
from polylsq._core.transforms import restore_inputs
from polylsq._core.x_axis import Time, XAxis

_MAX_LISTED_KNOTS = 6

type Knots = tuple[Fraction | float, ...] | None  # None for a single polynomial


def check_same_inputs(
    first: Metadata, first_model: Model, second: Metadata, second_model: Model
) -> None:
    """Raise DataError unless the variables, covariates, periods, knots and transforms match."""
    if first_model.describe_transforms() != second_model.describe_transforms():
        raise DataError(
            f"cannot add moments with {first_model.describe_transforms()} to moments with "
            f"{second_model.describe_transforms()}; give every part the same transforms"
        )
    if first_model.variables or second_model.variables:
        _check_same_names("variables", first.variable_names, second.variable_names)
    names = [[c.name for c in model.covariates] for model in (first_model, second_model)]
    _check_same_names("covariates", *names)
    for predictor, other in zip(first.predictors, second.predictors, strict=True):
        if predictor.role != other.role:
            raise DataError(
                f"cannot add moments whose covariate {predictor.name!r} is {predictor.role} to "
                f"moments where it is {other.role}; give it one type in every part"
            )
        predictor.axis.check_compatible(other.axis, "the other part", repr(predictor.name))
    if not are_same_periods(first_model.periods, second_model.periods):
        raise DataError(
            f"cannot add moments with {describe_periods(first_model.periods)} to moments with "
            f"{describe_periods(second_model.periods)}; give every part the same period and "
            "harmonics, in the same order"
        )
    knots, other_knots = get_knots(first_model), get_knots(second_model)
    if knots != other_knots:
        first.x_axis.merge(second.x_axis)  # raises if the knots are not of one kind
        raise DataError(
            f"cannot add moments with {describe_knots(knots, first.x_axis, other_knots)} to "
            f"moments with {describe_knots(other_knots, second.x_axis, knots)}; give every part "
            "the same knots"
        )


def convert_knots_to_option(model: Model, x_axis: XAxis) -> list[Any] | None:
    """The keyword `knots` that gives exactly the knots of `model`."""
    if (knots := get_knots(model)) is None or x_axis.kind == "number":
        return None if knots is None else list(knots)
    return [Time(Fraction(knot), x_axis.kind, x_axis.zone, x_axis.calendar) for knot in knots]


def get_knots(model: Model) -> Knots:
    """The given knots, ascending in the caller's units."""
    if model.pieces and model.x_transform:
        return tuple(sorted(restore_inputs(model.x_transform, model.pieces.knots).tolist()))
    return model.pieces.knots if model.pieces else None


def describe_knots(knots: Knots, x_axis: XAxis, others: Knots = None) -> str:
    """A long list is abbreviated to the part where it first differs from `others`."""
    if knots is None:
        return "no knots"
    texts = list(map(x_axis.format_position, knots))
    if len(knots) <= _MAX_LISTED_KNOTS:
        return f"knots=[{', '.join(texts)}]"
    start = sum(itertools.takewhile(bool, map(operator.eq, knots[:-1], others or (), strict=False)))
    items = ["..."] * (start > 0) + [texts[start]] + ["..."] * (start < len(knots) - 1)
    return f"knots=[{', '.join(items)}] ({format_count(len(knots), 'knot')})"


def are_same_names(first: Sequence[str], second: Sequence[str]) -> bool:
    """Letter case is ignored, unless it alone distinguishes two of the names."""
    folded, other_folded = ([name.casefold() for name in names] for names in (first, second))
    return first == second or (folded == other_folded and len(set(folded)) == len(folded))


def are_same_periods(first: Sequence[Period], second: Sequence[Period]) -> bool:
    """The labels may differ, as "day" and "24h" do."""
    return [p._replace(label="") for p in first] == [p._replace(label="") for p in second]


def describe_periods(periods: Sequence[Period]) -> str:
    texts = (f"period={period.label} (harmonics={period.harmonic_count})" for period in periods)
    return ", ".join(texts) or "no period"


def describe_polynomial(model: Model) -> str:
    if model.exponents:
        return f"powers {list(model.exponents)}"
    return f"degree {model.degrees or model.degree}"


def _check_same_names(role: str, first: Sequence[str], second: Sequence[str]) -> None:
    if not are_same_names(first, second):
        raise DataError(
            f"cannot add moments with the {role} {first} to moments with the {role} {second}; "
            f"give every part the same {role}, in the same order"
        )


def merge_metadata(first: Metadata, second: Metadata) -> Metadata:
    """The inputs must match. Their names are those of `first`."""
    pairs = zip(first.predictors, second.predictors, strict=True)
    return first._replace(
        x_axis=first.x_axis.merge(second.x_axis),
        selection=first.selection.merge(second.selection),
        warnings=tuple(dict.fromkeys(first.warnings + second.warnings)),
        group_keys=_merge_group_keys(first.group_keys, second.group_keys),
        is_merged=True,
        predictors=tuple(p._replace(axis=p.axis.merge(other.axis)) for p, other in pairs),
        grid_shape=first.grid_shape or second.grid_shape,
    )


def get_option_values(model: Model) -> dict[str, object]:
    """The values that must agree for two models with the same inputs to be one, by option."""
    variables = model.list_variables()
    return {
        "degree": (model.degree, model.has_auto_degree, model.degrees),
        "powers": (model.powers, model.exponents),
        "origin": [variable.origin for variable in variables],
        "unit": [variable.unit for variable in variables],
        "fractions": model.fractions,
        "bound": model.bound,
        "through": model.through,
        "continuity": model.pieces and model.pieces.continuity,
        "monotonic": model.monotonic,
    }


def find_different_option(first: Model, second: Model) -> str | None:
    values = get_option_values(second)
    return next((name for name, v in get_option_values(first).items() if v != values[name]), None)


def check_same_series(first: Batch, second: Batch) -> None:
    """Raise DataError if moments with these batches describe different series."""
    if (first.keys is None) != (second.keys is None):
        raise DataError("cannot add grouped moments to ungrouped ones; use the same by for both")
    if first.keys is not None and second.keys is not None:
        names, other_names = first.keys.columns, second.keys.columns
        if [name.casefold() for name in names] != [name.casefold() for name in other_names]:
            raise DataError(
                f"cannot add groups by {names} to groups by {other_names}; use the same keys"
            )
    elif first.shape != second.shape:
        raise DataError(f"cannot add batches of shapes {first.shape} and {second.shape}")
    elif (a := first.labels) and (b := second.labels):
        shared_dims = [name for name in a.dims if name in a.coords and name in b.coords]
        if a.dims != b.dims or not all(
            np.array_equal(a.coords[n].values, b.coords[n].values) for n in shared_dims
        ):
            raise DataError(
                "cannot add batches whose series have different labels; align them first"
            )


def _merge_group_keys(
    first: pl.DataFrame | None, second: pl.DataFrame | None
) -> pl.DataFrame | None:
    """The union of the keys of two fits taken from grouped fits; None if incompatible."""
    if first is None or second is None:
        return first
    if first.columns != second.columns:
        return None
    try:
        return concatenate_keys([first, second]).unique(maintain_order=True)
    except DataError:  # the moments still add, as their rows need no common key type
        return None
