"""Validates scalar options."""

import contextlib
import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def is_real(value: Any) -> bool:
    is_excluded = isinstance(value, complex | np.complexfloating | np.timedelta64)
    return isinstance(value, numbers.Number) and not is_excluded  # timedelta64 is an np.integer


def unwrap_scalar(value: Any) -> Any:
    """Return the item of a zero-dimensional array, and any other value unchanged."""
    has_no_axes = getattr(value, "shape", None) == () and not isinstance(value, np.generic)
    return np.asarray(value)[()] if has_no_axes else value


def parse_real(value: Any, name: str) -> float:
    """Return a finite Python number. An integer is not converted to float, so it stays exact."""
    if not is_real(value := unwrap_scalar(value)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    try:
        number = float(value)
    except OverflowError:  # the value is not quoted, as `repr` limits the digits of an integer
        raise ValueError(f"{name} has a number too large for float64; rescale it") from None
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {value!r}")
    return int(value) if isinstance(value, numbers.Integral) else number


def parse_integer(value: Any, name: str, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not minimum <= (number := operator.index(value)) <= maximum:
        allowed = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be {allowed}, not {number}")
    return number


def check_choice(value: Any, name: str, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def as_list(values: Any) -> list[Any]:
    if values is None:
        return []
    is_iterable = isinstance(values, Iterable) and not isinstance(values, str)
    return list(values) if is_iterable and getattr(values, "shape", None) != () else [values]


def is_labelled(value: Any) -> bool:
    """Whether `value` is a mapping, frame or Series, whose labels iteration would misread."""
    return isinstance(value, Mapping) or any(hasattr(value, name) for name in ("columns", "iloc"))


def as_ordered_list(values: Any, option: str) -> list[Any]:
    """As `as_list`, for an option whose items are identified by their index."""
    if is_labelled(values) or isinstance(values, set | frozenset):
        raise TypeError(
            f"{option} is matched by position, so it must be a list or a tuple, "
            f"not a {type(values).__name__}"
        )
    return as_list(values)


def parse_number(text: str) -> Any:
    """An int or a float if `text` is one, and otherwise the stripped text."""
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(text)
    return text.strip()
