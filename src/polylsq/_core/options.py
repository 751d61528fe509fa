"""The options that select, read or weight rows."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from polylsq._core.errors import DataError
from polylsq._core.validation import as_list, check_choice, parse_integer, parse_real
from polylsq._core.x_axis import EPOCH_TICKS, XAxis

WEIGHT_RULES = ("1/x", "1/x^2")  # values of `weights` that compute each weight from x
Y_WEIGHT_RULES = ("1/y", "1/y^2")
Y_DEPENDENT_RULES = (*Y_WEIGHT_RULES, "auto")  # these need the observed y
ALL_WEIGHT_RULES = (*WEIGHT_RULES, *Y_DEPENDENT_RULES)
NoiseKindName = Literal[
    "equal", "sigma", "sigmas", "weights", "1/x", "1/x^2", "1/y", "1/y^2", "auto"
]
_MAX_LISTED_COLUMNS = 20

Ranges = tuple[tuple[Fraction | float, Fraction | float], ...]


class ReadKeywords(TypedDict, total=False):
    """How to read a file. Options that are not given are auto-detected."""

    separator: str | None
    decimal: Literal[".", ","] | None
    header: int | None
    first_line: int | None
    last_line: int | None
    comment: str | None
    date_order: Literal["dmy", "mdy", "ymd"] | None
    date_format: str | None
    encoding: str | None
    sheet: str | int | None


class NoiseSpec(NamedTuple):
    """How the noise was specified. `sigma` is set only for the kind "sigma", a single value."""

    # "sigmas" and "weights" have a value for each row.
    kind: NoiseKindName = "equal"
    sigma: float | None = None

    @property
    def is_known(self) -> bool:
        return self.kind in ("sigma", "sigmas")

    @property
    def option_name(self) -> str:
        return "sigma" if self.is_known else "weights"

    @property
    def is_weighted(self) -> bool:
        """Whether the weight varies between rows, by a column or by a rule."""
        return self.kind not in ("equal", "sigma")

    @property
    def is_per_row(self) -> bool:
        return self.kind in ("sigmas", "weights")

    def __str__(self) -> str:
        descriptions = {
            "equal": "no weights",
            "sigma": f"sigma={self.sigma}",
            "sigmas": "a sigma per point",
            "weights": "a weight per point",
        }
        return descriptions.get(self.kind, f"weights={self.kind!r}")


class RowSelection(NamedTuple):
    """Which rows are used, and how missing values are handled."""

    raise_on_missing: bool = False
    missing_values: tuple[float, ...] = ()
    x_range: Ranges = ()  # for times, in nanoseconds
    missing_texts: tuple[str, ...] = ()  # non-numeric missing values, applied by the file reader

    @property
    def missing_cells(self) -> tuple[float | str, ...]:
        """The numbers and strings that a file reader treats as missing."""
        return (*self.missing_values, *self.missing_texts)

    def merge(self, other: RowSelection) -> RowSelection:
        """Return the selection for the rows of two merged fits."""
        codes = tuple(dict.fromkeys(self.missing_values + other.missing_values))
        ranges = tuple(dict.fromkeys(self.x_range + other.x_range))
        texts = tuple(dict.fromkeys(self.missing_texts + other.missing_texts))
        return RowSelection(False, codes, ranges if self.x_range and other.x_range else (), texts)


EQUAL_NOISE, ALL_ROWS = NoiseSpec(), RowSelection()


@dataclass(slots=True)  # not frozen, which would add a microsecond to every fit
class DataOptions:
    """The options that select, read or weight rows. `fit` documents them.

    Construction validates everything that does not depend on the data.
    """

    data: Any = None
    by: Any = None
    axis: Any = None
    epoch: Any = None
    sigma: Any = None
    weights: Any = None
    missing: Any = "drop"
    missing_values: Any = None
    x_range: Any = None
    read_options: Mapping[str, Any] | None = None  # of a file reader, such as `separator`
    covariates: Any = None
    sigma_x: Any = None
    needs_whole_series: bool = True  # if false, a reader may split a series between chunks
    order_by: Any = None  # of `smooth`, which loads it as the last predictor
    has_weight_column: bool = False  # set by `resolve_weights`

    def __post_init__(self) -> None:
        if self.missing != "drop":
            check_choice(self.missing, "missing", ("drop", "raise"))
        if self.epoch is not None:
            check_choice(self.epoch, "epoch", tuple(EPOCH_TICKS))
        if self.sigma is not None and self.weights is not None:
            raise ValueError("give sigma (known noise) or weights (relative noise), not both")
        if self.missing_values is not None:
            self.missing_values = as_list(self.missing_values)

    @property
    def is_default(self) -> bool:
        """Whether x and y are to be used as given, in full and with equal weights."""
        return (
            self.data is self.by is self.axis is self.epoch is self.sigma is self.weights is None
            and self.missing_values is self.x_range is self.covariates is self.sigma_x is None
            and self.missing == "drop"
        )

    @property
    def noise_column(self) -> str | None:
        """The name of the column that holds `sigma` or `weights`, if either is one."""
        value = self.sigma if self.weights is None else self.weights
        if not isinstance(value, str):
            return None
        rules = WEIGHT_RULES if self.has_weight_column or self.weights is None else ALL_WEIGHT_RULES
        return None if value in rules else value

    def resolve_weights(self, has_column: Callable[[str], bool], names: Iterable[Any]) -> None:
        """Decide whether `weights` is a rule or a column. A column hides a rule that needs y."""
        if not isinstance(self.weights, str):
            return
        self.has_weight_column = has_column(self.weights)
        is_number = self.weights.strip().removeprefix("-").isdecimal()  # the reader checks it
        if not (self.has_weight_column or is_number or self.weights in ALL_WEIGHT_RULES):
            raise DataError(describe_unknown_rule(self.weights, names))

    def parse_missing(self, allows_text: bool = False) -> RowSelection:
        """Return the selection without `x_range`. Only a file can have text as a missing value."""
        values, texts = self.missing_values or [], []
        if allows_text:
            # missing_values=[], which says that sentinels such as -999 are data, is saved as "".
            is_empty = self.missing_values == []
            texts = [""] if is_empty else [value for value in values if isinstance(value, str)]
            values = [value for value in values if not isinstance(value, str)]
        codes = tuple(
            float(code) if _is_infinite(code) else parse_real(code, "each of missing_values")
            for code in values
            if code == code  # NaN is always missing
        )
        selection = RowSelection(self.missing == "raise", codes, (), tuple(texts))
        return ALL_ROWS if selection == ALL_ROWS else selection

    def add_x_range(
        self, selection: RowSelection, x_axis: XAxis, noise: NoiseSpec = EQUAL_NOISE
    ) -> RowSelection:
        """Add `x_range` to `selection`, and validate the options that depend on the kind of x."""
        if noise.kind in (*WEIGHT_RULES, "auto") and x_axis.kind != "number":
            raise ValueError(f"{noise} needs plain numbers as x; give a weight per point")
        if self.x_range is None:
            return selection
        return selection._replace(x_range=parse_ranges(self.x_range, x_axis))


def describe_unknown_rule(weights: str, column_names: Iterable[Any] | None = None) -> str:
    rules = ", ".join(map(repr, ALL_WEIGHT_RULES))
    if column_names is None:
        return f"weights must be numbers or one of the rules {rules}, not {weights!r}"
    names = list(map(repr, column_names))
    listed = ", ".join(names[:_MAX_LISTED_COLUMNS]) + ", ..." * (len(names) > _MAX_LISTED_COLUMNS)
    return (
        f"weights={weights!r} is neither a rule nor a column; the rules are {rules}, and the "
        f"columns are {listed}"
    )


def reject_y_dependent_rule(noise: NoiseSpec, feature: str) -> None:
    if noise.kind in Y_DEPENDENT_RULES:
        raise ValueError(
            f"{noise} applies to fit, not to {feature}; give '1/x', '1/x^2' or a weight per point"
        )


def parse_ranges(x_range: Any, x_axis: XAxis) -> Ranges:
    ranges = as_list(x_range)
    pairs = [as_list(pair) for pair in ranges] if ranges and np.ndim(ranges[0]) else [ranges]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"x_range must be (low, high), or a list of such pairs, not {x_range!r}")
    parsed_ranges = tuple(
        (
            -math.inf if low is None else _parse_range_bound(low, x_axis),
            math.inf if high is None else _parse_range_bound(high, x_axis),
        )
        for low, high in pairs
    )
    if any(low > high for low, high in parsed_ranges):
        raise ValueError(f"x_range must give its lower bound first, not {x_range!r}")
    return parsed_ranges


def _parse_range_bound(value: Any, x_axis: XAxis) -> Fraction | float:
    if _is_infinite(value):
        return float(value)
    return x_axis.parse_position(value, "each end of x_range")


def _is_infinite(value: Any) -> bool:
    return isinstance(value, float | np.floating) and math.isinf(value)


def parse_thread_count(threads: Any) -> int | None:
    return None if threads is None else parse_integer(threads, "threads", 1)


def normalize_axis(axis: Any, shape: tuple[int, ...]) -> int:
    """Return the row axis of y as a non-negative index."""
    if not shape:
        raise DataError("y must be a sequence of numbers, but its shape is ()")
    if axis is None:
        return 0
    return parse_integer(axis, "axis", -len(shape), len(shape) - 1) % len(shape)


def inherit_options(
    explicit: Mapping[str, Any],
    saved: Mapping[str, Any],
    exclusive_groups: Iterable[Collection[str]] = (),
) -> dict[str, Any]:
    """Return the `explicit` options, with the `saved` value for each that is absent or None.

    The options in one of `exclusive_groups` are alternatives, such as `sigma` and `weights`: if
    any of them is given, none of them is inherited.
    """
    explicit_names = {name for name, value in explicit.items() if value is not None}
    overridden = explicit_names.union(
        *(group for group in exclusive_groups if not explicit_names.isdisjoint(group))
    )
    return dict(explicit) | {name: value for name, value in saved.items() if name not in overridden}
