"""The transforms that a fit may apply to x or y before it fits a polynomial.

A `Solution` and its `Model` are on the transformed scales, except for `monotonic`. A value v in the
caller's units becomes t = apply(v). The functions here take a transform's name, or None for none.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.errors import DataError
from polylsq._core.options import NoiseSpec, Ranges
from polylsq._core.validation import check_choice

_LN_10 = math.log(10)


class Transform(NamedTuple):
    """A function that is monotonic on each side of any pole. Callers set NumPy's error state."""

    apply: Callable[[Floats], Floats]
    invert: Callable[[Floats], Floats]  # a value below the range of `apply` is clipped to it
    differentiate: Callable[..., Floats]  # `apply` at v, to an optional order of at least 1
    differentiate_inverse: Callable[..., Floats]  # the same for `invert` at t
    mark_invalid: Callable[[Floats], Array]  # outside the domain; NaN is missing, not invalid
    domain: str  # completes "values must be"
    template: str  # the formula, with a field for the argument's name


def _differentiate_power(exponent: float, values: Floats, order: int = 1) -> Floats:
    factor = math.prod(exponent - k for k in range(order))
    return np.asarray(factor * np.power(values, exponent - order) if factor else 0 * values)


def _differentiate_log(scale: float, values: Floats, order: int = 1) -> Floats:
    return _differentiate_power(-1, values, order - 1) / scale


TRANSFORMS = {
    "log": Transform(
        np.log,
        np.exp,
        partial(_differentiate_log, 1),
        lambda t, order=1: np.exp(t),
        lambda v: v <= 0,
        "positive",
        "ln({})",
    ),
    "log10": Transform(
        np.log10,
        partial(np.power, 10.0),
        partial(_differentiate_log, _LN_10),
        lambda t, order=1: _LN_10**order * np.power(10.0, t),
        lambda v: v <= 0,
        "positive",
        "log10({})",
    ),
    "reciprocal": Transform(
        np.reciprocal,
        np.reciprocal,
        partial(_differentiate_power, -1),
        partial(_differentiate_power, -1),
        lambda v: np.abs(v) <= 2.0**-1024,  # 1/v overflows
        "nonzero",
        "1/{}",
    ),
    "sqrt": Transform(
        np.sqrt,
        lambda t: np.square(np.maximum(t, 0)),
        partial(_differentiate_power, 0.5),
        lambda t, order=1: np.where(t < 0, 0, _differentiate_power(2, t, order)),
        lambda v: v < 0,
        "at least 0",
        "sqrt({})",
    ),
}


def parse_transform(name: Any, option: str) -> str | None:
    if name is not None:
        check_choice(name, option, tuple(TRANSFORMS))
    return None if name is None else str(name)


def format_formula(name: str | None, argument: str) -> str:
    return TRANSFORMS[name].template.format(argument) if name else argument


def describe_invalid_value(name: str, role: str, label: str, value: float) -> str:
    """`role` is "x" or "y", and `label` names the value."""
    domain = TRANSFORMS[name].domain
    return f"{label} is {value:g}, but {role}_transform={name!r} needs values that are {domain}"


def describe_unweighted_value(name: str, noise: NoiseSpec, label: str, value: float) -> str:
    """For a value in the domain, to whose transform the rule of `noise` gives no weight."""
    return (
        f"{label} is {value:g}, where {noise} gives no weight, as the rule applies to "
        f"{format_formula(name, label)}"
    )


def transform_values(
    name: str | None, values: Floats, role: str, label: str,
    format_index: Callable[[int], str] = "point {}".format,
) -> Floats:  # fmt: skip
    """Transform float64 values. Raise `DataError` for the first that is outside the domain."""
    if name is None:
        return values
    if (is_invalid := TRANSFORMS[name].mark_invalid(values)).any():
        index = int(is_invalid.argmax())
        location = f"{format_index(index)}: " if values.ndim else ""
        cause = describe_invalid_value(name, role, label, values.flat[index])
        raise DataError(f"{location}{cause}; correct or remove it")
    return np.asarray(TRANSFORMS[name].apply(values))


@np.errstate(all="ignore")
def restore_values(name: str | None, values: Floats) -> Floats:
    """Convert transformed values to the caller's units."""
    return np.asarray(TRANSFORMS[name].invert(values)) if name else values


@np.errstate(all="ignore")
def restore_inputs(name: str | None, transformed: Any) -> Floats:
    """As `restore_values`, for values that the caller gave, such as knots or the range of x.

    Each result transforms to exactly its input if a nearby float does, and short decimals are
    preferred, so that a knot at 10 is not returned as 10.000000000000002.
    """
    values = np.asarray(transformed, float)
    if name is None:
        return values
    result = estimate = restore_values(name, values)
    candidates = [estimate + step * np.spacing(estimate) for step in (2, -2, 1, -1, 0)]
    candidates += [np.char.mod(f"%.{digits}g", estimate).astype(float) for digits in (15, 12)]
    for candidate in candidates if values.size else ():
        result = np.where(TRANSFORMS[name].apply(candidate) == values, candidate, result)
    return result


def restore_position(name: str | None, position: Fraction | float) -> Fraction | float:
    """As `restore_inputs`, for one number, which stays exact without a transform."""
    return float(restore_inputs(name, float(position))) if name else position


@np.errstate(all="ignore")
def restore_interval(
    name: str | None, value: Floats, low: Floats, high: Floats
) -> tuple[Floats, Floats]:
    """The ascending limits of an interval around `value`. Past a pole, a limit is infinite."""
    if name != "reciprocal":
        return restore_values(name, low), restore_values(name, high)
    return (
        np.where((value < 0) & (high >= 0), -np.inf, 1 / high),
        np.where((value >= 0) & (low <= 0), np.inf, 1 / low),
    )


def restore_range(name: str | None, low: Any, high: Any) -> tuple[Any, Any]:
    """The ascending ends of a range of inputs. One that spans a pole is the whole line."""
    if name is None:
        return low, high
    if name == "reciprocal" and low < 0 < high:
        return -math.inf, math.inf
    first, last = sorted(restore_inputs(name, [low, high]).tolist())
    return first, last


@np.errstate(all="ignore")
def transform_ranges(name: str | None, ranges: Ranges) -> Ranges:
    """The transformed part of each range that is within the domain."""
    if name is None or not ranges:
        return ranges
    ends = np.array(ranges, float)
    parts = [np.maximum(ends[ends[:, 1] >= 0], 0) + 0.0]
    if name == "reciprocal":
        parts = [parts[0][parts[0][:, 1] > 0], -np.abs(np.minimum(ends[ends[:, 0] < 0], 0))]
    if not len(inside := np.concatenate(parts)):
        raise ValueError(
            f"x_range={ends.tolist()} has no x that is {TRANSFORMS[name].domain}, as "
            f"x_transform={name!r} needs; give it in the units of x"
        )
    return tuple(map(tuple, np.sort(TRANSFORMS[name].apply(inside)).tolist()))
