"""The options that add variables and seasonal terms to a model, and the columns that they imply."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from polylsq._core.validation import as_ordered_list, is_real, parse_integer, unwrap_scalar
from polylsq._core.x_axis import XAxis, get_unit_name

MAX_DEGREE = 100
MAX_VARIABLES = 20
MAX_TERMS = 500

Exponents = tuple[tuple[int, ...], ...]  # for each term, the power of each variable
Order = int | tuple[int, ...]  # of a derivative: 0, or else a tuple if there are several variables


class Variable(NamedTuple):
    """A variable of the polynomial. The fields after `name` are as in `Model`."""

    name: str
    origin: Fraction | float | None = 0
    unit: Fraction | float = 1
    unit_name: str = ""


class Period(NamedTuple):
    """A seasonal cycle along x."""

    length: Fraction | float  # in nanoseconds for times
    harmonic_count: int
    label: str  # such as "year" or "12"


class Covariate(NamedTuple):
    name: str
    is_categorical: bool


def parse_variable(name: str, origin: Any, unit: Any, axis: XAxis) -> Variable:
    is_time = axis.kind != "number"
    if unit is None:
        unit = "s" if is_time else 1
    length = axis.parse_length(unit, "unit")
    if origin is not None:
        origin = axis.parse_position(origin, "origin")
    elif axis.kind != "date":
        origin = 0
    return Variable(name, origin, length, get_unit_name(unit, Fraction(length)) if is_time else "")


def distribute_option(value: Any, option: str, axes: Mapping[str, XAxis]) -> list[Any]:
    """Return `origin` or `unit` for each variable, or None where it is not given.

    One number applies to the numeric variables, and one time to those that hold times.
    """
    if isinstance(value, Mapping):
        if unknown := [name for name in value if str(name) not in axes]:
            raise ValueError(f"{option} names {unknown[0]!r}, but the variables are {list(axes)}")
        by_name = {str(name): item for name, item in value.items()}
        return [by_name.get(name) for name in axes]
    if isinstance(value, tuple | list) and len(axes) > 1:
        raise TypeError(f"{option} must be one value, or a dict by {list(axes)}, not {value!r}")
    applies = [(axis.kind == "number") == is_real(unwrap_scalar(value)) for axis in axes.values()]
    return [value if is_matching or not any(applies) else None for is_matching in applies]


def parse_degrees(degrees: Sequence[Any], names: Sequence[str]) -> tuple[int, ...]:
    if len(degrees) != len(names):
        raise ValueError(
            f"degree={tuple(degrees)} must have one item for each variable of {list(names)}; "
            "or give one number, the total degree"
        )
    return tuple(parse_integer(degree, "each degree", 0, MAX_DEGREE) for degree in degrees)


def parse_exponents(powers: Any, names: Sequence[str]) -> Exponents:
    terms = as_ordered_list(powers, "powers")
    items = [as_ordered_list(item, "each of powers") for item in terms]
    if not items or any(len(item) != len(names) for item in items):
        example = [(0,) * len(names), (1,) * len(names)]
        raise ValueError(
            f"powers must list a tuple for each term, with a power for each of {list(names)}, "
            f"such as {example}, not {powers!r}"
        )
    exponents = tuple(
        tuple(parse_integer(power, "each power", 0, MAX_DEGREE) for power in item) for item in items
    )
    if len(set(exponents)) < len(exponents):
        raise ValueError(f"powers must list each term once, not {list(exponents)}")
    return exponents


def parse_periods(period: Any, harmonics: Any, axis: XAxis) -> tuple[Period, ...]:
    if not (values := as_ordered_list(period, "period")):
        if harmonics is not None:
            raise ValueError("harmonics counts the multiples of a period; give period too")
        return ()
    counts = as_ordered_list(1 if harmonics is None else harmonics, "harmonics")
    if len(counts) not in (1, len(values)):
        raise ValueError(
            f"harmonics must be one number, or one for each of the {len(values)} periods, "
            f"not {harmonics!r}"
        )
    periods: list[Period] = []
    for value, count in zip(values, itertools.cycle(counts)):
        length = axis.parse_length(value, "period")
        is_time = axis.kind != "number"
        label = get_unit_name(value, Fraction(length)) if is_time else repr(length)
        harmonic_count = parse_integer(count, "harmonics", 1, MAX_TERMS // 2)
        periods.append(Period(length, harmonic_count, label.removesuffix(".0")))
    for first, second in itertools.combinations(periods, 2):
        ratio = Fraction(first.length) / Fraction(second.length)
        if ratio.numerator <= first.harmonic_count and ratio.denominator <= second.harmonic_count:
            raise ValueError(
                f"harmonic {ratio.numerator} of period {first.label} is harmonic "
                f"{ratio.denominator} of period {second.label}, so their terms are collinear; "
                "use fewer harmonics, or omit one period"
            )
    return tuple(periods)


def count_exponents(degree: int, variable_count: int, degrees: tuple[int, ...] | None) -> int:
    """The number of terms of a tensor product with these `degrees`, or else of total `degree`."""
    if degrees:
        return math.prod(limit + 1 for limit in degrees)
    return math.comb(degree + variable_count, degree)


@functools.lru_cache(maxsize=32)
def generate_exponents(degree: int, limits: tuple[int, ...]) -> Exponents:
    """Terms up to a total `degree`, in scikit-learn's order, with a limit on each power."""

    def iterate_powers(total: int, remaining: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        if not remaining:
            yield ()
            return
        lowest = max(total - sum(remaining[1:]), 0)
        for power in range(min(total, remaining[0]), lowest - 1, -1):
            yield from ((power, *rest) for rest in iterate_powers(total - power, remaining[1:]))

    return tuple(p for total in range(degree + 1) for p in iterate_powers(total, limits))


def parse_derivative(value: Any, option: str, names: Sequence[str]) -> Order:
    """Validate the order of a derivative, for the variables with these names."""
    if len(names) == 1 and not isinstance(value, tuple | list):
        return parse_integer(value, option, 0)
    orders = tuple(parse_integer(item, option, 0) for item in as_ordered_list(value, option))
    if len(orders) != len(names) and orders != (0,):
        example = (1,) + (0,) * (len(names) - 1)
        raise ValueError(
            f"{option} must have an order for each variable of {list(names)}, such as {example}, "
            f"not {value!r}"
        )
    return orders if len(orders) > 1 and any(orders) else orders[0]
