"""Parses dates and clock times.

`DateReader` infers a format from a cell and has Polars apply it to the column. `StrptimeReader`
applies a given `date_format`, with the semantics of `datetime.strptime`. `ClockReader` reads
times that have no date.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from polylsq._core.x_axis import get_zone_name, parse_time_zone
from polylsq._input.files.numbers import is_number
from polylsq._input.files.options import format_option
from polylsq._input.files.patterns import compile_lazily
from polylsq._input.files.table import (
    INVALID_CELL_REMEDY,
    SECONDS_PER_DAY,
    CellError,
    ColumnScanner,
    Convention,
    get_common_zone,
    reject_cells,
)

TimeUnit = Literal["ns", "us"]

_SECONDS_PER_HOUR = 3600
_MIN_YEAR = 1000  # %Y would otherwise read the "24" of 24-01-31 as the year 24
_FIRST_AMBIGUOUS_YEAR = 2040  # A two-digit year from 40 to 68 could equally be in the 1900s.
_CENTURY_ERROR = "has a two-digit year whose century is ambiguous; write four-digit years"
_ZONE_ABBREVIATION_ERROR = (
    "has a time zone abbreviation, which does not determine an offset; "
    "replace it with the offset, such as -05:00"
)

_MONTH_NAME = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# The format for each date pattern, with \1 and \2 for its punctuation; None if it needs date_order.
_DATE_FORMATS = {
    r"\d{4}([-/.])\d\d?([-/.])\d\d?": r"%Y\1%m\2%d",
    r"\d\d?([-/.])\d\d?([-/.])(?:\d{4}|\d\d)": None,
    rf"\d\d?(\.? |[-/]?){_MONTH_NAME}(,? |[-/]?)\d{{4}}": r"%d\1%B\2%Y",
    rf"\d\d?([-/ ]){_MONTH_NAME}([-/ ])\d\d": r"%d\1%B\2%y",
    rf"{_MONTH_NAME}([-/ ])\d\d?(,? |[-/])\d{{4}}": r"%B\1%d\2%Y",
    rf"\d{{4}}([-/ ]){_MONTH_NAME}([-/ ])\d\d?": r"%Y\1%B\2%d",
    r"\d{4}([-/])(?:0[1-9]|1[0-2])": r"%Y\1%m",
    rf"{_MONTH_NAME}([- ])\d{{4}}": r"%B\1%Y",
}
_DATETIME = compile_lazily(
    rf"(?P<weekday>(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>{'|'.join(_DATE_FORMATS)})"
    r"(?:(?P<separator>T|_|,? +)\d\d?:\d\d(?P<seconds>:\d\d(?P<fraction>[.,]\d+)?)?"
    r"(?P<meridiem> ?[AP]M)?(?P<zone> ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?))?"
    r"(?P<abbreviation> (?-i:[A-Z]{3,5}))?)?",
    re.IGNORECASE,
)
_HOUR_24 = r"([T_ ])24(:00(?::00(?:[.,]0+)?)?(?:$|[^:.,\d]))"
_SUBMICROSECOND_TIME = r":\d\d[.,]\d{6}0*[1-9]"
# A packed date has no punctuation, as in 20240131.
_PACKED_DATE = r"(?:1[89]|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_PACKED_PATTERNS = {
    "%Y%m%d": _PACKED_DATE,
    "%Y%m%d%H%M": _PACKED_DATE + r"[012]\d[0-5]\d",
    "%Y%m%d%H%M%S": _PACKED_DATE + r"[012]\d[0-5]\d[0-5]\d",
}

_CLOCK = r"(?i)^(\d{1,5}):([0-5]\d)(?::([0-5]\d)(?:[.,](\d+))?)?(?: ?([AP])M)?$"
_CLOCK_WITH_ANY_MINUTES = _CLOCK.replace(r"([0-5]\d)", r"(\d{1,5})", 1)
_MINUTES_AND_SECONDS = r"^\d{1,5}:[0-5]\d[.,]\d+$"
_ANY_CLOCK = compile_lazily(f"{_CLOCK}|{_MINUTES_AND_SECONDS}")

_ZONE_ABBREVIATION = compile_lazily(r"(?<![A-Za-z])(?!UTC|GMT)[A-Z]{3,5}(?![A-Za-z])")
_YEAR_DIRECTIVES, _DAY_DIRECTIVES = set("YyGcxFD"), set("mdejbBhaAUWVuw")
_HOUR_DIRECTIVES = set("HIklTRXr")
# By strptime directive, the pattern of its zero-padded form.
_CANONICAL_FIELDS = {
    "Y": "[1-9][0-9]{3}",
    "b": "[A-Z][a-z]{2}",
    "S": "[0-5][0-9]",
    "3f": "[0-9]{3}",
    "6f": "[0-9]{6}",
} | dict.fromkeys("mdHM", "[0-9]{2}")
_STRPTIME_DEFAULT_DATE = np.datetime64("1900-01-01")
_EXAMPLE_DATE = datetime(2000, 11, 22, 10, 30, 45, tzinfo=UTC)


def is_date(cell: str) -> bool:
    # The first test saves compiling the pattern for the names in a header.
    return any(map(str.isdecimal, cell)) and bool(_DATETIME.fullmatch(cell))


def is_clock(cell: str) -> bool:
    return ":" in cell and bool(_ANY_CLOCK.match(cell))


def is_date_column_name(name: str) -> bool:
    return bool(re.search(r"(?i)dat[eu]|time|day|\btag\b|zeit|yymm", name))


def detect_packed_format(cells: Sequence[str]) -> str | None:
    """Return the format of dates without punctuation, such as 20240131, if most cells have it."""
    for date_format, pattern in _PACKED_PATTERNS.items():
        if 2 * sum(bool(re.fullmatch(pattern, cell)) for cell in cells) > len(cells):
            return date_format
    return None


def is_clock_format(date_format: str) -> bool:
    return not _get_directives(date_format) & _YEAR_DIRECTIVES


def matches_format(cell: str, date_format: str | None) -> bool:
    return bool(date_format and _parse_cell(cell, date_format))


def has_format_width(cell: str, date_format: str) -> bool:
    """Return False for a number too short to indicate the format, such as 12 for %H%M%S."""
    return len(cell) >= _get_numeric_width(cell, date_format) - 1


def validate_date_format(date_format: str) -> None:
    directives = _get_directives(date_format)
    if is_clock_format(date_format) and (not directives or directives & _DAY_DIRECTIVES):
        raise ValueError(
            "date_format needs a year, %Y or %y, or else only a time, such as %M:%S; "
            f"got {date_format!r}"
        )
    try:  # A usable format parses its own output.
        datetime.strptime(_EXAMPLE_DATE.strftime(date_format), date_format)
    except (ValueError, re.error) as error:
        raise ValueError(f"date_format {date_format!r} is invalid: {error}") from None


class DateReader:
    """Reads one column, whose cells may differ in format but not in having a time zone."""

    def __init__(self, sample: Sequence[str], scanner: ColumnScanner, order: str | None) -> None:
        self.convention = Convention("date_order", order, scanner)
        self.zone: str | None = None  # affects only how the dates are displayed
        if _has_zone(next(filter(is_date, sample))):
            self.zone = get_common_zone(map(_parse_zone, filter(_has_zone, sample)))
        has_nanoseconds = any(re.search(r":\d\d[.,]\d{7}", cell) for cell in sample)
        self._unit: TimeUnit = "ns" if has_nanoseconds else "us"

    def read(self, text: pl.Series) -> NDArray[Any]:
        dates = _create_null_dates(len(text), self._unit)
        if (is_pending := text.is_not_null()).any():
            dates = self._parse_like_row(text, is_pending.arg_max() or 0, is_exact=True)
            is_pending &= dates.is_null()
        if is_pending.any() and self._unit == "us":
            reject_cells(
                text.str.contains(_SUBMICROSECOND_TIME),
                "is finer than a microsecond, unlike the first rows; use one precision for all",
            )
        while is_pending.any():
            row = is_pending.arg_max() or 0
            dates = dates.zip_with(~is_pending, self._parse_like_row(text, row))
            is_pending &= dates.is_null()
            if is_pending[row]:
                order = f" in the order {self.convention.value}" if self.convention.value else ""
                remedy = f"correct it, or {INVALID_CELL_REMEDY}"
                raise CellError(row, f"is not a valid date{order}; {remedy}")
        return dates.to_numpy()

    def _parse_like_row(self, text: pl.Series, row: int, is_exact: bool = False) -> pl.Series:
        """Parse the cells that have the format of `text[row]`, and return null for the others.

        `is_exact` also requires that cell's zone and number of decimals, which makes Polars
        several times faster.
        """
        if (match := _DATETIME.fullmatch(text[row])) is None:
            remedy = f"for an unusual format, use {format_option('date_format')}"
            raise CellError(row, f"is not a date; {remedy}; {INVALID_CELL_REMEDY}")
        date_format = self._infer_format(match, text, row)
        if bool(match["zone"]) != bool(self.zone):
            raise CellError(
                row,
                f"has {'no' if self.zone else 'a'} time zone, unlike the first date; "
                "give every date a zone, or none",
            )
        applied_format = self._specialize_format(date_format, match) if is_exact else date_format
        if applied_format is None:
            return _create_null_dates(len(text), self._unit)
        if "%.f" in date_format and "," in text[row]:
            text = text.str.replace(r"(:\d\d),(\d)", "${1}.${2}")
        is_hour_24 = None
        if re.search(_HOUR_24, text[row]):  # 24:00 is 00:00 of the next day
            is_hour_24 = text.str.contains(_HOUR_24)
            text = text.str.replace(_HOUR_24, "${1}00${2}")

        def parse_dates(unit: TimeUnit) -> pl.Series:
            dates = _parse_series(text, applied_format, unit)
            if "%#z" in date_format and "%#z" not in applied_format:
                # The offset was matched as a literal, so it has yet to be applied.
                utc_date = _parse_series(text[row : row + 1], date_format, unit)
                dates += utc_date - dates[row : row + 1]
            if is_hour_24 is not None:
                dates = (dates + timedelta(days=1)).zip_with(is_hour_24, dates)
            return dates

        try:
            dates = parse_dates("us")
            is_valid = dates >= datetime(_MIN_YEAR, 1, 1)
            if self._unit == "ns":  # Nanoseconds overflow silently outside these years.
                is_valid, dates = dates.dt.year().is_between(1678, 2261), parse_dates("ns")
        except pl.exceptions.PolarsError as error:
            raise CellError(row, f"cannot be read as {date_format!r}: {error}") from None
        if "%y" in date_format:
            remedy = f", or use {format_option('date_format')}, whose %y is 1969 to 2068"
            reject_cells(dates.dt.year() >= _FIRST_AMBIGUOUS_YEAR, _CENTURY_ERROR + remedy)
        return dates if is_valid.all() else dates.set(~is_valid.fill_null(True), None)

    def _specialize_format(self, date_format: str, match: re.Match[str]) -> str | None:
        """Substitute the zone and decimal count of `match`. Return None if Polars cannot."""
        decimal_count = len(match["fraction"] or ".") - 1
        if decimal_count not in ((0, 3, 6, 9) if self._unit == "ns" else (0, 3, 6)):
            return None
        zone = (match["zone"] or "").strip()
        return date_format.replace("%.f", f".%{decimal_count}f").replace("%#z", zone)

    def _infer_format(self, match: re.Match[str], text: pl.Series, row: int) -> str:
        if match["abbreviation"] and not match["zone"]:
            raise CellError(row, _ZONE_ABBREVIATION_ERROR)
        date, template = next(
            (date, template)
            for pattern, template in _DATE_FORMATS.items()
            if (date := re.fullmatch(pattern, match["date"], re.IGNORECASE))
        )
        if template is None:
            has_century = date[0][-4:].isdigit()
            order = self.convention.value or self._resolve_date_order(text, row, has_century)
            self.convention.value = order
            template = r"%{}\1%{}\2%{}".format(*order.replace("y", "Y" if has_century else "y"))
        weekday = re.sub(r"\w+", "%A", match["weekday"] or "")
        return weekday + date.expand(template) + _infer_time_format(match)

    def _resolve_date_order(self, text: pl.Series, row: int, has_century: bool) -> str:
        """Return "dmy" or "mdy", from the dates in the column whose day is over 12."""
        if not has_century:
            remedy = f"set {format_option('date_order')} to dmy, mdy or ymd"
            raise CellError(row, f"does not show which part is the year; {remedy}")
        day = r"(?:1[3-9]|2\d|3[01])"
        patterns = rf"^\D*{day}[-/.]\d\d?[-/.]\d", rf"^\D*\d\d?[-/.]{day}[-/.]\d"
        for block in chain([text], self.convention.scan_blocks()):
            dmy_count, mdy_count = (block.str.contains(pattern).sum() for pattern in patterns)
            if dmy_count != mdy_count:
                return "dmy" if dmy_count > mdy_count else "mdy"
        raise CellError(
            row,
            "could have the day or the month first, and no other date determines the order; "
            f"use {format_option('date_order', 'dmy')} or {format_option('date_order', 'mdy')}",
        )


class ClockReader:
    """Reads times without a date, such as 12:30:05, as durations. Hours may exceed 24."""

    def __init__(self, sample: Sequence[str]) -> None:
        # A fraction after two fields, as in 01:02.5, shows that they are minutes and seconds.
        self._omits_hours = any(re.match(_MINUTES_AND_SECONDS, cell) for cell in sample)
        has_hours = not self._omits_hours or any(cell.count(":") > 1 for cell in sample)
        self.period = SECONDS_PER_DAY if has_hours else _SECONDS_PER_HOUR  # when the clock wraps

    def read(self, text: pl.Series) -> NDArray[Any]:
        if self._omits_hours:
            text = text.str.replace(r"^(\d+:\d\d(?:[.,]\d+)?)$", "0:${1}")
        fields = text.str.extract_groups(_CLOCK_WITH_ANY_MINUTES if self._omits_hours else _CLOCK)
        hours, minutes, seconds, fraction, meridiem = fields.struct.unnest()
        hours = hours.cast(pl.Int64, strict=False)
        is_pm = meridiem.is_in(["P", "p"])
        total = hours.zip_with(meridiem.is_null(), hours % 12 + 12 * is_pm.cast(int))
        nanoseconds = fraction.fill_null("").str.pad_end(9, "0").str.head(9)
        for digits, scale in ((minutes, 60), (seconds.fill_null("0"), 60), (nanoseconds, 10**9)):
            total = total * scale + digits.cast(pl.Int64, strict=False)
        reject_cells(total.is_null() & text.is_not_null(), f"is not a time; {INVALID_CELL_REMEDY}")
        return total.cast(pl.Duration("ns")).to_numpy()


class StrptimeReader:
    """Reads dates in a given format, or durations since midnight if the format has no year."""

    def __init__(self, sample: Sequence[str], date_format: str) -> None:
        self._format, self._directives = date_format, _get_directives(date_format)
        self.is_clock = is_clock_format(date_format)
        self.period = SECONDS_PER_DAY if self._directives & _HOUR_DIRECTIVES else _SECONDS_PER_HOUR
        self.zone: str | None = None
        if self._directives & {"z", "Z"} and not self.is_clock:
            dates = filter(None, (_parse_cell(cell, date_format) for cell in sample))
            self.zone = get_common_zone(get_zone_name(date.tzinfo or UTC) for date in dates)
        self._has_1900s = self._has_ambiguous_years = False

    def read(self, text: pl.Series) -> NDArray[Any]:
        if "Z" in self._directives and "z" not in self._directives:
            reject_cells(~text.str.contains("(?i)UTC|GMT"), _ZONE_ABBREVIATION_ERROR)
        dates = self._parse_canonical(text)
        if (is_pending := dates.is_null() & text.is_not_null()).any():
            cells = text.filter(is_pending).unique()
            parsed = pl.Series([self._parse_utc(cell) for cell in cells], dtype=dates.dtype)
            dates = dates.fill_null(text.replace_strict(cells, parsed, default=None))
            format_text = format_option("date_format", self._format)
            reason = f"does not match {format_text}; {INVALID_CELL_REMEDY}"
            reject_cells(dates.is_null() & is_pending, reason)
        if "y" in self._directives:
            self._check_century(dates.dt.year())
        values = dates.to_numpy()
        return (values - _STRPTIME_DEFAULT_DATE).astype("m8[ns]") if self.is_clock else values

    def _parse_utc(self, cell: str) -> datetime | None:
        date = _parse_cell(cell, self._format)
        return date.astimezone(UTC).replace(tzinfo=None) if date and date.tzinfo else date

    def _parse_canonical(self, text: pl.Series) -> pl.Series:
        """A fast path for zero-padded cells, on which Polars and `strptime` agree."""
        dates = _create_null_dates(len(text), "us")
        is_supported = self._directives <= {*_CANONICAL_FIELDS, "f"} and "%%" not in self._format
        if self.is_clock or not is_supported:
            return dates
        for date_format in {self._format.replace("%f", digits) for digits in ("%3f", "%6f")}:
            pattern = re.sub("%([36]f|.)|.", _translate_token, date_format)
            is_canonical = text.str.contains(f"^{pattern}$").fill_null(False)
            if is_canonical.any():
                with suppress(pl.exceptions.PolarsError):  # for example, %H without %M
                    dates = _parse_series(text, date_format, "us").zip_with(is_canonical, dates)
        return dates

    def _check_century(self, years: pl.Series) -> None:
        is_1900s, is_ambiguous = years < 2000, years >= _FIRST_AMBIGUOUS_YEAR
        self._has_1900s |= bool(is_1900s.any())
        self._has_ambiguous_years |= bool(is_ambiguous.any())
        if self._has_1900s and self._has_ambiguous_years:
            reject_cells(is_1900s | is_ambiguous, _CENTURY_ERROR)


def _create_null_dates(row_count: int, unit: TimeUnit) -> pl.Series:
    return pl.repeat(None, row_count, dtype=pl.Datetime(unit), eager=True)


def _parse_series(text: pl.Series, date_format: str, unit: TimeUnit) -> pl.Series:
    """Parse with Polars to naive UTC, giving null where a cell does not match."""
    dates = text.str.to_datetime(date_format, time_unit=unit, strict=False, cache=False)
    return dates.dt.replace_time_zone(None)


def _has_zone(cell: str) -> bool:
    return bool((match := _DATETIME.fullmatch(cell)) and match["zone"])


def _parse_zone(cell: str) -> str | None:
    offset = re.search(r"[-+](?:[01]\d|2[0-3])(?::?[0-5]\d)?$", cell)
    return get_zone_name(parse_time_zone(offset[0])) if offset else "UTC"


def _infer_time_format(match: re.Match[str]) -> str:
    if not match["separator"]:
        return ""
    clock = "%I:%M" if match["meridiem"] else "%H:%M"
    seconds = (":%S" if match["seconds"] else "") + ("%.f" if match["fraction"] else "")
    meridiem = re.sub(r"\w+", "%p", match["meridiem"] or "")
    zone = re.sub(r"[-+].*", "%#z", match["zone"] or "")
    return f"{match['separator']}{clock}{seconds}{meridiem}{zone}"


def _get_directives(date_format: str) -> set[str]:
    return set(re.findall(r"%[-_0^#:EO]?(.)", date_format)) - {"%"}


def _parse_cell(cell: str, date_format: str) -> datetime | None:
    if "%Z" in date_format:  # strptime accepts the local zone's names, which vary by machine.
        cell = _replace_zone_abbreviation(cell)
    if width := _get_numeric_width(cell, date_format):
        cell = cell.zfill(width)
    try:
        date = datetime.strptime(cell, date_format)
    except ValueError, re.error:
        return None
    return date if date.year >= _MIN_YEAR else None


def _get_numeric_width(cell: str, date_format: str) -> int:
    """Return the format's padded width for a number, which may lack leading zeros; otherwise 0."""
    if "%f" in date_format or not is_number(cell):
        return 0
    return len(datetime(2000, 1, 1).strftime(date_format))


def _replace_zone_abbreviation(cell: str) -> str:
    """Replace only the last abbreviation with UTC, because a month may be in capitals too."""
    matches = [] if re.search("UTC|GMT", cell) else list(_ZONE_ABBREVIATION.finditer(cell))
    return cell[: matches[-1].start()] + "UTC" + cell[matches[-1].end() :] if matches else cell


def _translate_token(token: re.Match[str]) -> str:
    """Return the regular expression for one directive or literal character of a format."""
    return _CANONICAL_FIELDS.get(token[1]) or pl.escape_regex(token[0])
