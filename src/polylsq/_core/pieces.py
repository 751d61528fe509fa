"""The options that divide a polynomial into pieces, which join at knots."""

import dataclasses
import itertools
import math
from fractions import Fraction
from numbers import Integral
from typing import Any, Literal, NamedTuple

lazy import polars as pl

from polylsq._core.dataset import Floats
from polylsq._core.validation import as_list, parse_integer
from polylsq._core.x_axis import XAxis

MAX_KNOTS = 10_000
MAX_PIECE_DEGREE = 10  # each degree multiplies the condition number of B-splines by up to 4

# The fields of a knot in a table: its position as a double-double, which is infinite for a knot
# that a series lacks, and the offsets of its confidence limits, which are NaN for a given knot.
POSITION, POSITION_REMAINDER, LOW_OFFSET, HIGH_OFFSET, KNOT_WIDTH = range(5)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class KnotTable:
    """The knots that a search found for each series."""

    fields: Floats  # shape (series, knots, KNOT_WIDTH)
    keys: pl.DataFrame | None = None  # of each series, if they are groups


class Pieces(NamedTuple):
    """How a polynomial is divided. Either `knots` or `knot_count` is set."""

    continuity: int  # the highest derivative that is continuous, or -1
    knots: tuple[Fraction | float, ...] = ()  # ascending; for times, in nanoseconds
    knot_count: int | Literal["auto"] | None = None
    min_rows: int | None = None  # that a search may leave in a piece; None for the default
    table: KnotTable | None = None  # set only between a search and the end of its fit

    @property
    def is_searched(self) -> bool:
        return self.knot_count is not None

    @property
    def required_count(self) -> int:
        """The number of knots that a search must find."""
        return self.knot_count if isinstance(self.knot_count, int) else 0

    def get_min_rows(self, degree: int) -> int:
        """By default, only the coefficients limit a given count, so its SSR is the lowest."""
        return self.min_rows or degree + (3 if self.knot_count == "auto" else 1)


class PieceOptions(NamedTuple):
    """The options of `fit` for pieces, as given."""

    knots: Any = None
    knot_count: Any = None
    continuity: Any = None
    min_piece_rows: Any = None

    @property
    def default_degree(self) -> int:
        """Given knots define a cubic spline, and a search finds changes of slope."""
        return 3 if self.knot_count is None else 1


def parse_pieces(options: PieceOptions, degree: int, x_axis: XAxis) -> Pieces:
    knots, knot_count, continuity, min_rows = options
    if knots is not None and knot_count is not None:
        raise ValueError("give knots (their positions) or knot_count (to search), not both")
    if min_rows is not None and knot_count is None:
        raise ValueError("min_piece_rows limits the search for knots; give knot_count too")
    if knots is knot_count is None:
        raise ValueError("continuity applies at knots; give knots or knot_count too")
    if degree > MAX_PIECE_DEGREE:
        raise ValueError(
            f"degree must be at most {MAX_PIECE_DEGREE} with knots, not {degree}; "
            "use a lower degree and more knots"
        )
    continuity = degree - 1 if continuity is None else continuity
    continuity = parse_integer(continuity, f"continuity at degree {degree}", -1, degree - 1)
    if knots is not None:
        return Pieces(continuity, _parse_knots(knots, x_axis))
    if not isinstance(knot_count, str):
        knot_count = parse_integer(knot_count, "knot_count", 0)  # the search checks its limit
    elif knot_count != "auto":
        raise ValueError(f"knot_count must be an integer or 'auto', not {knot_count!r}")
    if min_rows is not None:
        min_rows = parse_integer(min_rows, f"min_piece_rows at degree {degree}", degree + 1)
    return Pieces(continuity, knot_count=knot_count, min_rows=min_rows)


def _is_year(item: Any) -> bool:
    return isinstance(item, Integral) and 1000 <= int(item) <= 9999


def _parse_knots(knots: Any, x_axis: XAxis) -> tuple[Fraction | float, ...]:
    if isinstance(knots, str) and knots == "auto":
        raise ValueError("knots gives positions; to search for them, give knot_count='auto'")
    if len(items := as_list(knots)) > MAX_KNOTS:
        raise ValueError(f"knots has {len(items):,} items, and the limit is {MAX_KNOTS:,}")
    if x_axis.kind == "date" and not x_axis.epoch:  # the command line parses a year as an integer
        items = [str(item) if _is_year(item) else item for item in items]
    is_plain = x_axis.kind == "number" and all(isinstance(item, float) for item in items)
    if is_plain and all(map(math.isfinite, items)):  # parsing each would take longer than the fit
        positions: list[Fraction | float] = sorted(map(float, items))
    else:
        positions = sorted(x_axis.parse_position(item, "each of knots") for item in items)
    for position, following in itertools.pairwise(positions):
        if position == following:
            raise ValueError(
                f"knots has {x_axis.format_position(position)} twice; give each once, and lower "
                "continuity for a sharper join"
            )
    return tuple(positions)
