"""Rejects values in a file that would be fitted with the wrong meaning.

These are sentinel values such as -9999, and an x that is not elapsed time: dates written as
numbers, dates without their adjacent times, and clock times that wrap around.

A check gets `update` for each block and `finish` after a pass, which is one read of the table. On a
live pipe, each pass has only the new lines. A code is a number that may stand for a missing value.
A cluster checks each file apart, and calls `merge` in file order before `finish`.
A carry is a step at which a leading field increments, as from 202312 to 202401.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl

from polylsq._core.dataset import Array
from polylsq._core.errors import DataError
from polylsq._core.messages import format_count
from polylsq._core.rows import MISSING_INTEGER
from polylsq._input.files.dates import is_date_column_name
from polylsq._input.files.options import format_option
from polylsq._input.files.patterns import compile_lazily
from polylsq._input.files.table import Column, RowBlock, Table, quote_text

_DISABLE_DATES_OPTION = format_option("date_format", "")
_SAMPLE_SIZE = 256  # sampling of x stops at this many distinct values
_SERIAL_RANGE = (30_000, 60_000)  # a spreadsheet's day numbers for the years 1982 to 2064
_DAY_NAME = compile_lazily(r"(?i)(?<![a-z])(date|datum|day|tag\b|timestamp)|(?-i:Date)")
_JULIAN_NAME = compile_lazily(r"(?i)julian|jd")
_MONTH_NAME = compile_lazily(r"(?i)month|monat|mois|\bmes\b|period|fecha")
_TIME_NAME = compile_lazily(r"(?i)time|zeit|hour|heure|hora|\bora\b|clock|utc|gmt|hh|^t$")
_DEFAULT_NAME = compile_lazily(r"(?i)^column \d")
_YEAR_NAME = compile_lazily(r"(?i)year|jahr|yy|(?<![a-z])(yr|ym)")
_WEEK_NAME = compile_lazily(r"(?i)week|woche|semaine|semana|yyww|(?<![a-z])wk(?![a-z])")
_QUARTER_NAME = compile_lazily(r"(?i)quart[ea]|trimest|qtr|yyq")
_WEEK_FORMAT, _QUARTER_FORMAT = "%Y%V", "%Y%q"  # for matching only: strptime reads neither
_MIN_IRREGULAR_MONTHS = 8  # too many values to end in 01 to 12 by chance
_MIN_REGULAR_STEPS = 10  # this many equal steps show a regular series, even if it has gaps
_FIELD_PATTERNS = {
    "%Y": r"(?:1[89]|20)\d\d",
    "%y": r"\d\d",
    "%m": r"(?:0[1-9]|1[0-2])",
    "%d": r"(?:0[1-9]|[12]\d|3[01])",
    "%j": r"(?:00[1-9]|0[1-9]\d|[12]\d\d|3[0-5]\d|36[0-6])",
    "%V": r"(?:0[1-9]|[1-4]\d|5[0-3])",
    "%q": r"[1-4]",
    "%H": r"(?:[01]\d|2[0-4])",
    "%M": r"[0-5]\d",
    "%S": r"[0-5]\d",
}
# Formats that ordinary numbers rarely match, so the column's name is not consulted.
_DISTINCTIVE_FORMATS = ("%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S")
_SHORT_FORMATS = ("%y%m%d", "%d%m%y", "%m%d%y", "%d%m%Y", "%m%d%Y", "%Y%j", "%y%m%d%H")

# Repeated digits, such as -999.9 or 8888, and the limits of 16-bit and 32-bit integers.
_SENTINEL_PATTERN = compile_lazily(
    r"-?(9[9.]*9|9{3,}\.?\d|999\.25|8{3,}(\.8+)?|7{3,}(\.7+)?|[67]9{3,}"
    r"|3276\.?[78]|6553\.?5|214748364[78]|4294967295)"
)
_MIN_FILL_VALUE = 1e30  # netCDF's 9.96921e36, an instrument's 9.9e37, the largest float32
_CMIP_FILL_VALUE = 1e20  # used in climate model output
_MAX_SENTINELS = 4  # the limit on undeclared codes that are removed from one block
_NEGATIVE_CODES = ("-1", "-9", "-0.99", "-0.999", "-0.9999")
_MAX_NEAR_ZERO = 3  # a series that descends to -1 also has values from 0 to this limit


class _SampledCheck:
    """Checks x from a bounded sample of its distinct values."""

    def __init__(self, table: Table, column: Column) -> None:
        self._table, self._column = table, column
        self._sample: set[float] = set()

    def merge(self, other: Self) -> None:
        if len(self._sample) < _SAMPLE_SIZE:
            self._sample |= other._sample

    def _extend_sample(self, values: Array) -> None:
        if len(self._sample) < _SAMPLE_SIZE:
            values = np.ma.compressed(values) if np.ma.isMaskedArray(values) else values
            for part in (values[:_SAMPLE_SIZE], values[:: len(values) // _SAMPLE_SIZE + 1]):
                self._sample.update(part[np.isfinite(part)].tolist())


class NumericDateCheck(_SampledCheck):
    """Rejects numbers such as 202401, whose differences are not elapsed time."""

    def __init__(self, table: Table, column: Column, missing_values: Collection[float]) -> None:
        super().__init__(table, column)
        self._missing_values = set(missing_values)

    def update(self, rows: RowBlock) -> None:
        self._extend_sample(rows.values[0])

    def finish(self) -> None:
        if not (values := self._sample - self._missing_values):
            return
        name = self._column.name
        prefix = f"{self._table.name}: {quote_text(name)} holds numbers such as {min(values):.15g}"
        remedy = f"or use {_DISABLE_DATES_OPTION}"
        if period := self._detect_period(values):
            raise DataError(
                f"{prefix}, which look like a year and a {period}; replace each with the date of "
                f"the {period}'s first day, {remedy} if they are plain numbers"
            )
        formats = [f for f in self._list_formats(values) if _matches_format(values, f)]
        if formats := formats or self._list_clock_formats(values):
            choices = " or ".join(format_option("date_format", f) for f in formats)
            raise DataError(
                f"{prefix}, which look like dates or times; use {choices} if they are, "
                f"or {_DISABLE_DATES_OPTION} if they are plain numbers"
            )
        is_serial = _SERIAL_RANGE[0] <= min(values) and max(values) < _SERIAL_RANGE[1]
        if is_serial and _DAY_NAME.search(name) and not _JULIAN_NAME.search(name):
            raise DataError(
                f"{prefix}, which look like a spreadsheet's dates; format the column as dates, "
                f"{remedy} to fit the numbers, which count days from 1899-12-30"
            )

    def _detect_period(self, values: Collection[float]) -> str | None:
        """Return "week" or "quarter" for values such as 202352 or 20234 in more than one year."""
        name = self._column.name
        has_date_name = _is_date_name(name) or bool(_YEAR_NAME.search(name))
        for period, name_pattern, date_format, base, periods_per_year in (
            ("week", _WEEK_NAME, _WEEK_FORMAT, 100, 52),
            ("quarter", _QUARTER_NAME, _QUARTER_FORMAT, 10, 4),
        ):
            if _matches_format(values, date_format) and len({v // base for v in values}) > 1:
                is_regular = _has_regular_carry(values, base, periods_per_year)
                if name_pattern.search(name) or (has_date_name and is_regular):
                    return period
        return None

    def _list_clock_formats(self, values: Collection[float]) -> list[str]:
        """Return %H%M if x has a time's name, and its steps are regular only as clock times."""
        name = self._column.name
        is_clock = all(0 <= v <= 2400 and v % 1 == 0 and v % 100 < 60 for v in values)
        if not (is_clock and _TIME_NAME.search(name) and len({v // 100 for v in values}) > 1):
            return []
        # Add 24 hours to morning times, so that values across midnight become consecutive.
        unwrapped = {v + 2400 if v < 1200 else v for v in values}
        is_regular = any(_has_regular_carry(times, 100, 60) for times in (values, unwrapped))
        return ["%H%M"] if is_regular or re.search("(?i)hhmm(?!ss)", name) else []

    def _list_formats(self, values: Collection[float]) -> Iterator[str]:
        """Formats that ordinary numbers could match by chance need further evidence."""
        name = self._column.name
        has_date_name = _is_date_name(name)
        has_time_name = bool(_TIME_NAME.search(name) or _DEFAULT_NAME.search(name))
        integer_parts = {int(value) for value in values}
        if has_date_name or has_time_name or _YEAR_NAME.search(name) or _has_month_carry(values):
            yield "%Y%m"
        if "yymm" in name.lower() or (has_date_name and _has_regular_carry(values, 100, 12)):
            yield "%y%m"
        yield from _DISTINCTIVE_FORMATS
        if has_date_name and (len(values) > 2 or _DAY_NAME.search(name)):
            yield from _SHORT_FORMATS
        if has_date_name or (len(integer_parts) > 1 and len(values) > 3):
            yield from ("%m.%Y", "%Y.%m")
        # A counter would also take the values 60 to 99 before each carry.
        if has_time_name and len({value // 100 for value in integer_parts}) > 1:
            seconds = {value % 100 for value in integer_parts}
            if "hhmm" in name.lower() or (59 in seconds and 0 in seconds):
                yield "%H%M%S"


def _is_date_name(name: str) -> bool:
    return is_date_column_name(name) or bool(_MONTH_NAME.search(name))


def _list_steps(values: Collection[float], base: int, radix: int) -> list[tuple[float, bool]]:
    """Return each step of the sorted values, and whether it carries into the leading field.

    The last field is `value % base`, and `radix` of its units make one of the leading field.
    """
    fields = [divmod(value, base) for value in sorted(values)]
    return [((b[0] - a[0]) * radix + b[1] - a[1], b[0] > a[0]) for a, b in pairwise(fields)]


def _has_regular_carry(values: Collection[float], base: int, radix: int) -> bool:
    """Whether the most common step is the same across a carry, where the plain numbers jump."""
    if not (steps := _list_steps(values, base, radix)):
        return False
    step, occurrences = Counter(size for size, _ in steps).most_common(1)[0]
    is_dominant = occurrences > 0.75 * len(steps) or occurrences >= _MIN_REGULAR_STEPS
    return is_dominant and (step, True) in steps and (step, False) in steps


def _has_month_carry(values: Collection[float]) -> bool:
    """Whether values that match %Y%m cross a year boundary as a series of months does."""
    carries = [size for size, is_carry in _list_steps(values, 100, 12) if is_carry]
    if not carries or min(carries) >= 12:
        return False
    is_long = len(values) >= _MIN_IRREGULAR_MONTHS
    return is_long or min(carries) <= 3 or _has_regular_carry(values, 100, 12)


def _matches_format(values: Collection[float], date_format: str) -> bool:
    pattern = re.sub("%.", lambda field: _FIELD_PATTERNS[field[0]], re.escape(date_format))
    decimals = {"%m.%Y": 4, "%Y.%m": 2}.get(date_format, 0)
    cells = (f"{value:.{decimals}f}" for value in values if round(value, decimals) == value)
    # Parsing a cell as a number removes its leading zero.
    count = sum(bool(re.fullmatch(pattern, c) or re.fullmatch(pattern, f"0{c}")) for c in cells)
    return count >= 0.95 * len(values)


class AdjacentTimeCheck(_SampledCheck):
    """Rejects dates whose times of day are in an adjacent column that is not used."""

    def __init__(self, table: Table, column: Column, clock: Column) -> None:
        super().__init__(table, column)
        self._clock, self._has_ties = clock, False

    def update(self, rows: RowBlock) -> None:
        dates = rows.values[0]
        if dates.dtype.kind == "M":
            self._has_ties |= not rows.keys and bool(np.any(dates[1:] == dates[:-1]))
            self._extend_sample((dates - dates.astype("M8[D]")) / np.timedelta64(1, "s"))

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._has_ties |= other._has_ties

    def finish(self) -> None:
        has_time_name = any(p.search(self._clock.name) for p in (_TIME_NAME, _DEFAULT_NAME))
        if self._sample == {0} and (self._has_ties or has_time_name):
            dates, times = self._column.name, self._clock.name
            option = format_option("x", f"{dates}+{times}").replace("--x", "-x")
            raise DataError(
                f"{self._table.name}: {quote_text(dates)} has dates, and the adjacent column "
                f"{quote_text(times)} has times; use {option} to add the times, "
                f"or {_DISABLE_DATES_OPTION} to fit the dates alone"
            )


class ClockWrapCheck:
    """Rejects a clock that steps back by over half its period within a group."""

    def __init__(self, table: Table, column: Column) -> None:
        self._table, self._column = table, column
        self._previous = [] if table.clock_tail is None else [table.clock_tail]
        self._is_first_block = True

    def update(self, rows: RowBlock) -> None:
        keys = {f"key {index}": key for index, key in enumerate(rows.keys)}
        seconds = rows.values[0] / np.timedelta64(1, "s")
        lines = np.asarray(rows.lines, np.int64)
        frame = pl.DataFrame({"seconds": seconds, "line": lines} | keys).drop_nans("seconds")
        if self._is_first_block and len(lines):
            # Only a pipe continues after the lines of the previous pass.
            self._previous = [
                tail
                for tail in self._previous
                if tail.columns == frame.columns and (tail["line"] < lines[0]).all()
            ]
            self._is_first_block = False
        frame = pl.concat([*self._previous, frame])
        period = self._column.clock_period
        previous = pl.col("seconds").shift()
        previous = previous.over(list(keys)) if keys else previous
        wraps = frame.filter(previous - pl.col("seconds") > period / 2, previous <= period)
        if len(wraps):
            boundary = "the hour" if period == 3600 else "midnight"
            location = rows.locate_line(wraps["line"][0])
            raise DataError(
                f"{location}: {quote_text(self._column.name)} steps back, "
                f"as a clock does past {boundary}; add each row's date, as in x='Date+Time' "
                f"(-x Date+Time), or use {_DISABLE_DATES_OPTION} to fit the times as written"
            )
        self._previous = [frame.unique(list(keys), keep="last") if keys else frame.tail(1)]

    def finish(self) -> None:
        self._table.clock_tail = self._previous[0] if self._previous else None


class _NegativeCodeCheck:
    """Detects a small code, such as -1, that is the only negative value of a column."""

    def __init__(self, previous_minimum: float) -> None:
        self.code, self.code_count = "", 0
        self.low, self.high = math.inf, -math.inf  # of the non-negative values
        self._near_zero_count = 0
        # Whether the column has negative values that are not one code.
        self._is_signed = previous_minimum < 0 and f"{previous_minimum:g}" not in _NEGATIVE_CODES

    def update(self, values: Array, minimum: np.number, maximum: np.number) -> None:
        if self._is_signed:
            return
        if minimum < 0:
            code = _format_value(minimum)
            if code not in _NEGATIVE_CODES or self.code not in ("", code):
                self._is_signed = True
                return
            is_code = values == minimum
            self.code, self.code_count = code, self.code_count + int(np.count_nonzero(is_code))
            if not len(values := values[~is_code]):
                return
            minimum = np.fmin.reduce(values)
            self._is_signed = bool(minimum < 0)
        self.low, self.high = min(self.low, float(minimum)), max(self.high, float(maximum))
        if minimum <= _MAX_NEAR_ZERO:
            self._near_zero_count += int(np.count_nonzero(values <= _MAX_NEAR_ZERO))

    def merge(self, other: Self) -> None:
        self._is_signed |= other._is_signed or len({self.code, other.code} - {""}) > 1
        self.code, self.code_count = self.code or other.code, self.code_count + other.code_count
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self._near_zero_count += other._near_zero_count

    def has_sentinel(self) -> bool:
        if self._is_signed or self.code_count < 2 or self.low >= self.high:
            return False
        code = float(self.code)
        if not code.is_integer():
            return self.high != -code  # A symmetric range indicates real data.
        return self.high > _MAX_NEAR_ZERO and self.code_count > max(2, 2 * self._near_zero_count)


class SentinelDetector:
    """Rejects a sentinel value, such as -9999, in one pass over the column `name` of `source`.

    Most blocks cost only a minimum and a maximum.
    """

    def __init__(
        self,
        source: str,
        name: str,
        missing_values: Collection[float],
        previous_range: tuple[float, float] | None = None,
    ) -> None:
        self._source, self._name = source, name
        self._declared = {_format_value(code) for code in missing_values}
        self._counts: Counter[str] = Counter()
        self._low, self._high = previous_range or (math.inf, -math.inf)
        self._negative_check = _NegativeCodeCheck(self._low)

    def update(self, values: Array) -> None:
        if values.dtype.kind not in "fiu":
            return
        values = np.ma.compressed(values) if np.ma.isMaskedArray(values) else values
        for _ in range(_MAX_SENTINELS + len(self._declared)):
            if not len(values):
                return
            extremes = values.min(), values.max()
            if np.isnan(extremes[0]):
                extremes = np.fmin.reduce(values), np.fmax.reduce(values)
            code = next((value for value in extremes if self._is_candidate(value)), None)
            if code is None:
                self._low = min(self._low, float(extremes[0]))  # NaN changes neither
                self._high = max(self._high, float(extremes[1]))
                self._negative_check.update(values, *extremes)
                return
            others = values[values != code]
            if code.item() != MISSING_INTEGER and _format_value(code) not in self._declared:
                self._counts[_format_value(code)] += len(values) - len(others)
            values = others
        self._low, self._high = -math.inf, math.inf  # too many codes: treat all as data

    def merge(self, other: Self) -> None:
        self._counts += other._counts
        self._low, self._high = min(self._low, other._low), max(self._high, other._high)
        self._negative_check.merge(other._negative_check)

    def finish(self) -> None:
        counts = {code: n for code, n in self._counts.items() if self._is_outlier(code, n)}
        if counts and self._low <= self._high:
            context = f"far from its other values, {self._low:.6g} to {self._high:.6g}"
        elif counts:
            context = "and has no other value"
        elif (check := self._negative_check).has_sentinel():
            counts = {check.code: check.code_count}
            context = f"and is otherwise non-negative, {check.low:.6g} to {check.high:.6g}"
        else:
            return
        listing = " and ".join(f"{code} in {format_count(n, 'row')}" for code, n in counts.items())
        raise DataError(
            f"{self._source}: {quote_text(self._name)} is {listing}, {context}; if that "
            f"means missing, add it to {format_option('missing_values')}; if it is real, use "
            "missing_values=[] (--missing-values ''), or add '' to the other codes"
        )

    def _is_candidate(self, value: np.number) -> bool:
        text = _format_value(value)
        return (
            _is_fill_value(float(value))
            or text in self._declared
            or value.item() == MISSING_INTEGER
            or bool(_SENTINEL_PATTERN.fullmatch(text))
        )

    def _is_outlier(self, text: str, row_count: int) -> bool:
        """Whether the code `text` is far from the other values. A rare code needs a larger gap."""
        code = float(text)
        is_distinctive = code <= -99 or code >= 999 or (code <= -9.99 and row_count > 1)
        if self._low > self._high:
            is_constant = len(self._counts) == 1 and (row_count > 1 or code >= 9999)
            return is_distinctive and (code < 0 or is_constant)
        spread, gap = self._high - self._low, max(self._low - code, code - self._high)
        if gap <= abs(code) / 100:
            return False
        if not is_distinctive:
            return row_count > 1 and gap > 2 * spread > 0 and gap > abs(code) / 10
        spread = spread or abs(self._low)
        if _is_fill_value(code):
            return gap > 1e6 * spread
        if code <= -99 and self._low > code / 10 and (row_count > 1 or code <= -9999):
            return True
        return gap > spread * (2 if row_count > 1 or code < 0 else 4 if code >= 9999 else 10)


class SentinelCheck(SentinelDetector):
    """The table keeps the range of the other values, as each pass of a pipe may have one row."""

    def __init__(self, table: Table, column: Column, missing_values: Collection[float]) -> None:
        self._ranges, self._index = table.value_ranges, column.index
        super().__init__(table.name, column.name, missing_values, self._ranges.get(column.index))

    def finish(self) -> None:
        self._ranges[self._index] = self._low, self._high
        super().finish()


def _is_fill_value(value: float) -> bool:
    """Whether `value` is a very large missing-value code, allowing for float32 rounding."""
    magnitude = abs(value)
    is_cmip = math.isclose(magnitude, _CMIP_FILL_VALUE, rel_tol=1e-7)
    return is_cmip or _MIN_FILL_VALUE <= magnitude < math.inf


def _format_value(value: float | np.number) -> str:
    return str(value).removesuffix(".0")
