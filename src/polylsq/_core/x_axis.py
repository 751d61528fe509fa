"""The kind of x (numbers, dates or durations), and the conversion of scalars along it.

A time is an exact count of nanoseconds. For a date, it counts from 1970 in UTC. A tick is the
number of nanoseconds in one unit of a stored time.
"""

import contextlib
import datetime as dt
import functools
import math
import re
import sys
from fractions import Fraction
from typing import Any, Literal, NamedTuple
lazy import zoneinfo

import numpy as np
lazy import cftime
lazy import pandas

from polylsq._core.errors import DataError
from polylsq._core.validation import is_real, parse_real, unwrap_scalar

Exact = int | Fraction

SECOND = 10**9
DAY = 86_400 * SECOND
UNIX_EPOCH = dt.datetime(1970, 1, 1)
EPOCH_TICKS = {"s": SECOND, "ms": 10**6, "us": 1000, "ns": 1}
UNITS = {"week": 7 * DAY, "day": DAY, "h": 3600 * SECOND, "min": 60 * SECOND, **EPOCH_TICKS}

_YEARS_PER_UNIT = {"year": 1, "decade": 10, "century": 100}
_DAYS_IN_YEAR = {"noleap": 365, "all_leap": 366, "360_day": 360}
_UNIT_ALIASES = {
    alias: name
    for name, aliases in {
        "ns": "nanosecond nanoseconds",
        "us": "µs μs microsecond microseconds",
        "ms": "millisecond milliseconds",
        "s": "sec secs second seconds",
        "min": "mins minute minutes",
        "h": "hr hrs hour hours",
        "day": "d D days",
        "week": "w W weeks",
        "year": "y yr years",
        "decade": "decades",
        "century": "centuries",
    }.items()
    for alias in (name, *aliases.split())
}
_NUMPY_TICKS: dict[str, Exact] = {
    **UNITS,
    **{"W": 7 * DAY, "D": DAY, "m": 60 * SECOND, "generic": 1},
    **{"ps": Fraction(1, 10**3), "fs": Fraction(1, 10**6), "as": Fraction(1, 10**9)},
}
_TERM_PATTERN = r"(\d+(?:\.\d*)?|\.\d+) *([^\W\d_]+) *"  # a number and its unit, as in "2.5 h"
_CLOCK_PATTERN = r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"
_ISO_PATTERN = (
    r"(\d{4})(?:-(\d\d)(?:-(\d\d)"
    r"(?:[T ](\d\d)(?::(\d\d)(?::(\d\d)(?:[.,](\d+))?)?)? ?(Z|[+-]\d\d(?::?[0-5]\d)?)?)?)?)?"
)
_DATES_HINT = "which needs dates as x, or epoch if x is Unix time"
# From 1970 to the year 10000. Current Unix time, read in too coarse a unit, is far beyond that.
_UNIX_TIME_LIMIT = 253_402_300_800 * SECOND
_TIME_LIMIT = 30_000_000 * 365 * DAY  # the kernels hold times exactly up to 2**80 ns


class Time(NamedTuple):
    ns: Exact
    kind: Literal["date", "duration"]
    zone: str | None = None
    calendar: str | None = None


class XAxis(NamedTuple):
    """The kind of values that x has, which determines how positions are parsed and formatted."""

    kind: Literal["number", "date", "duration"] = "number"
    zone: str | None = None  # an IANA name or an offset such as "+02:00"; None if naive
    calendar: str | None = None  # cftime's name for it; None for NumPy's
    epoch: str | None = None  # the unit of x, if it was given as Unix time
    is_clock: bool = False  # durations that are shown as 10:15:00

    @classmethod
    def from_time(cls, time: Time) -> XAxis:
        return cls(time.kind, time.zone, time.calendar)

    def __str__(self) -> str:
        if self.kind != "date":
            return f"{self.kind}s"
        if self.calendar:
            return f"dates of the {self.calendar} calendar"
        return "dates with a time zone" if self.zone else "dates without a time zone"

    @property
    def position_limit(self) -> float:
        """An exclusive bound on the magnitude of a position."""
        if self.kind == "number":
            return math.inf
        return _UNIX_TIME_LIMIT if self.epoch else _TIME_LIMIT

    def parse_position(self, value: Any, name: str) -> Fraction | float:
        """Convert a caller's scalar to a position: a number, or nanoseconds for a time."""
        time = self.as_time(value := unwrap_scalar(value))
        if time is not None:
            self.check_compatible(XAxis.from_time(time), name)
            if not -_TIME_LIMIT < time.ns < _TIME_LIMIT:
                raise self._replace(epoch=None).create_range_error(value, name)
            return time.ns
        if self.kind == "number" or (self.epoch and is_real(value)):
            position = self._convert_number(value, name)
            if self.epoch and not -_UNIX_TIME_LIMIT < position < _UNIX_TIME_LIMIT:
                raise self.create_range_error(value, name)
            return position
        example = "2024-05-01T12:00" + ("Z" if self.zone else "")
        error_type = ValueError if isinstance(value, str) else TypeError
        raise error_type(
            f"x holds {self}, so {name} must be a {self.kind} such as "
            f"{example if self.kind == 'date' else '5min'!r}, not {value!r}"
        )

    def create_range_error(self, number: Any, name: str) -> DataError:
        """Return the error for a time beyond the limit. With `epoch`, `number` is in that unit."""
        if not self.epoch:
            return DataError(
                f"{name} is a time of over 30 million years; check its unit, or use plain numbers"
            )
        magnitude = abs(int(number))
        units = [unit for unit, tick in EPOCH_TICKS.items() if magnitude * tick < _UNIX_TIME_LIMIT]
        remedy = "it is too large for any epoch, so correct or remove it"
        if units:
            day = np.datetime64(int(number) * EPOCH_TICKS[units[0]] // DAY, "D")
            remedy = f"with epoch {units[0]!r} it would be {day}"
        formatted = str(number).removesuffix(".0")
        return DataError(
            f"{name} is {formatted}, which as Unix time in {self.epoch} is over 8,000 years "
            f"from 1970; {remedy}"
        )

    def parse_length(self, value: Any, name: str, axis_name: str = "x") -> Fraction | float:
        """Convert a positive distance along the axis. With `epoch`, a number is in that unit."""
        time, length = self.as_time(value := unwrap_scalar(value)), None
        if time is not None and time.kind == "duration":
            if self.kind == "number":
                hint = _DATES_HINT if axis_name == "x" else f"which needs dates as {axis_name}"
                if name == "period" and isinstance(value, str) and value == "year":
                    hint += "; if x is in decimal years, use period=1 (--period 1)"
                raise ValueError(f"{name} is the duration {value!r}, {hint}")
            length = time.ns
        elif self.kind != "number" and not (self.epoch and is_real(value)):
            error_type = ValueError if isinstance(value, str) else TypeError
            raise error_type(
                f"{axis_name} holds {self.kind}s, so {name} must be a duration such as 'ms', 's', "
                f"'5min', 'h', 'day', 'week' or 'year', not {value!r}"
            )
        distance = self._convert_number(value, name) if length is None else length
        if distance <= 0:
            raise ValueError(f"{name} must be positive, not {value!r}")
        return distance

    def as_time(self, value: Any) -> Time | None:
        """Convert a date or duration, or parse a string in this calendar. Otherwise return None."""
        if isinstance(value, str):
            if self.kind == "number" and value.strip().isdecimal():
                return None
            calendar = self.calendar
            return parse_date(value, calendar) or parse_duration(value, calendar)
        return as_time(value)

    def to_scalar(self, ns: Fraction | float) -> Any:
        """Convert a position to the caller's kind of scalar. cftime keeps only microseconds."""
        if self.kind == "number":
            return ns
        ns = round(ns)
        if self.calendar:
            return create_calendar_date(self.calendar, 1970, 1, 1) + _convert_to_timedelta(ns)
        if not self.zone:
            scalar_type = np.datetime64 if self.kind == "date" else np.timedelta64
            return _convert_to_numpy_time(ns, scalar_type)
        with contextlib.suppress(OverflowError, ImportError):
            if ns % 1000 == 0:
                return self._convert_to_datetime(ns)
            return pandas.Timestamp(ns, tz=parse_time_zone(self.zone))
        return self.format_position(ns)  # no available type can represent it

    def format_position(self, ns: Fraction | float) -> str:
        """Format a position in the shortest exact ISO form, in the time zone of the axis."""
        if self.kind == "number":
            return repr(ns if isinstance(ns, int) else float(ns))
        if self.kind == "duration":
            return (format_clock if self.is_clock else format_duration)(round(ns))
        seconds, remainder = divmod(round(ns), SECOND)
        text_seconds, offset = str(np.datetime64(seconds, "s")), "Z" if self.zone else ""
        if self.calendar:
            text_seconds = self.to_scalar(seconds * SECOND).isoformat()
        elif self.zone and self.zone != "UTC":
            with contextlib.suppress(OverflowError):
                local = self._convert_to_datetime(seconds * SECOND).isoformat()
                if len(local) == 25:  # ISO has no seconds field, which some historical offsets need
                    text_seconds, offset = local[:19], local[19:]
        if remainder:
            return text_seconds + format_subseconds(remainder) + offset
        if not offset and text_seconds.endswith("T00:00:00"):
            return text_seconds.removesuffix("T00:00:00")
        return text_seconds.removesuffix(":00") + offset

    def merge(self, other: XAxis) -> XAxis:
        """Return the common axis of two datasets."""
        if self == other:
            return self
        if remedy := self._find_conflict(other):
            raise DataError(f"cannot combine {self} with {other} as x; {remedy}")
        epochs = {self.epoch, other.epoch} - {None}
        zone = self.zone if self.zone == other.zone else "UTC"
        return self._replace(zone=zone, epoch=epochs.pop() if len(epochs) == 1 else None)

    def check_compatible(self, other: XAxis, name: str, variable: str = "x") -> None:
        """Reject values whose axis is incompatible with this one, which is that of `variable`."""
        if self != other and (remedy := self._find_conflict(other)):
            raise DataError(f"{variable} holds {self}, but {name} has {other}; {remedy}")

    def _find_conflict(self, other: XAxis) -> str | None:
        """Return the remedy if the axes are incompatible, and otherwise None."""
        if self.kind != other.kind:
            if {self.kind, other.kind} == {"number", "date"}:
                return "use one kind for both, or fit with epoch if the numbers are Unix time"
            return "use one kind for both"
        if self.calendar != other.calendar:
            return "convert them to one calendar"
        if bool(self.zone) != bool(other.zone) and not (self.epoch or other.epoch):
            return "give a zone to both or to neither (in text, end with Z or an offset: +02:00)"
        return None

    def _convert_number(self, value: Any, name: str) -> Fraction | float:
        number = parse_real(value, name)
        if not self.epoch:
            return number
        return simplify_fraction(Fraction(number) * EPOCH_TICKS[self.epoch])

    def _convert_to_datetime(self, ns: int) -> dt.datetime:
        utc = UNIX_EPOCH.replace(tzinfo=dt.UTC) + _convert_to_timedelta(ns)
        return utc.astimezone(parse_time_zone(self.zone or "UTC"))


NUMERIC_AXIS = XAxis()


def _convert_to_timedelta(ns: int) -> dt.timedelta:
    return dt.timedelta(microseconds=ns // 1000)


def _convert_to_numpy_time(ns: int, scalar_type: Any) -> Any:
    """Use the coarsest exact unit, which also has the widest range."""
    units = [unit for unit in {"D": DAY, **EPOCH_TICKS}.items() if abs(ns) // unit[1] < 2**63]
    name, tick = next((unit for unit in units if ns % unit[1] == 0), units[-1])
    return scalar_type(ns // tick, name)


def simplify_fraction(number: Exact) -> Exact:
    return number.numerator if number.denominator == 1 else number


def to_fixed_unit(times: Any) -> tuple[Any, Exact]:
    """Return NumPy times in a unit of fixed length, and the nanoseconds in that unit."""
    unit, count = np.datetime_data(times.dtype)
    if unit not in ("Y", "M"):
        return times, count * _NUMPY_TICKS[unit]
    if times.dtype.kind == "m":
        raise ValueError(f"{times.dtype} has no fixed length; give the duration in days")
    return times.astype("M8[D]"), DAY


def is_nat(value: Any) -> bool:
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    return value is getattr(sys.modules.get("pandas"), "NaT", NotImplemented)


def as_time(value: Any) -> Time | None:
    """Return None unless `value` is a date or duration object. Strings are not parsed here."""
    if isinstance(value, Time):
        return value
    if is_nat(value):
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):
        value, tick = to_fixed_unit(value)
        ns = simplify_fraction(int(value.astype(np.int64)) * tick)
        return Time(ns, "date" if value.dtype.kind == "M" else "duration")
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.Period):
        value = value.start_time  # as in a column of periods
    if hasattr(value, "asm8"):  # pandas' scalars hold nanoseconds that their base classes do not
        time = as_time(value.asm8)
        return time and time._replace(zone=get_zone_name(getattr(value, "tzinfo", None), value))
    if isinstance(value, dt.timedelta):
        return Time(_count_nanoseconds(value), "duration")
    if isinstance(value, dt.datetime):
        offset = value.utcoffset()
        elapsed = value.replace(tzinfo=None) - UNIX_EPOCH
        if offset is None:
            return Time(_count_nanoseconds(elapsed), "date")
        zone = get_zone_name(value.tzinfo, value)
        return Time(_count_nanoseconds(elapsed - offset), "date", zone)
    if isinstance(value, dt.date):
        return Time((value - UNIX_EPOCH.date()).days * DAY, "date")
    if isinstance(value, dt.time) and value.tzinfo is None:
        elapsed = dt.datetime.combine(UNIX_EPOCH, value) - UNIX_EPOCH
        return Time(_count_nanoseconds(elapsed), "duration")
    if (cftime := sys.modules.get("cftime")) and isinstance(value, cftime.datetime):
        start = create_calendar_date(value.calendar, 1970, 1, 1, has_year_zero=value.has_year_zero)
        return Time(_count_nanoseconds(value - start), "date", None, value.calendar)
    return None


def create_calendar_date(calendar: str, *fields: Any, **options: Any) -> Any:
    return cftime.datetime(*fields, **{"calendar": calendar, **options})


def get_zone_name(zone: Any, instant: dt.datetime | None = None) -> str | None:
    """Return a time zone's IANA name or offset, or "UTC" if it has neither."""
    if zone is None or isinstance(zone, str):
        return zone
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    offset = zone.utcoffset(instant)
    if not offset or offset.seconds % 60:
        return "UTC"
    return dt.timezone(offset).tzname(None).removeprefix("UTC")


def parse_time_zone(name: str) -> dt.tzinfo:
    if name == "UTC" or name[0] in "+-":
        return dt.timezone(dt.timedelta(seconds=_parse_offset_seconds(name)))
    return zoneinfo.ZoneInfo(name)


def parse_date(text: str, calendar: str | None) -> Time | None:
    """Return None unless `text` is an ISO date that exists in `calendar`."""
    if not (match := re.fullmatch(_ISO_PATTERN, text.strip())):
        return None
    year, month, day, *clock, digits, offset = match.groups()
    fields: list[Any] = [int(year), int(month or 1), int(day or 1), *(int(n or 0) for n in clock)]
    try:
        date = create_calendar_date(calendar, *fields) if calendar else dt.datetime(*fields)
        time = as_time(date)
        zone = get_zone_name(offset and parse_time_zone("UTC" if offset == "Z" else offset))
    except ValueError:
        return None
    assert time is not None
    seconds = Fraction(f"0.{digits or 0}") - _parse_offset_seconds(offset or "Z")
    return time._replace(ns=simplify_fraction(time.ns + seconds * SECOND), zone=zone)


@functools.lru_cache(maxsize=64)
def parse_duration(text: str, calendar: str | None) -> Time | None:
    """Return None unless `text` has a form such as "day", "-2.5 h", "1h 30min" or "12:30:00"."""
    text = text.strip()
    sign, text = (-1, text[1:]) if text.startswith("-") else (1, text)
    if clock := re.fullmatch(_CLOCK_PATTERN, text):
        terms = list(zip(clock.groups("0"), ("h", "min", "s"), strict=True))
    else:
        terms = (
            re.findall(_TERM_PATTERN, text)
            if re.fullmatch(f"(?:{_TERM_PATTERN})+", text)
            else [("1", text)]
        )
    if any(unit not in _UNIT_ALIASES for _, unit in terms):
        return None
    year = Fraction(_DAYS_IN_YEAR.get(calendar or "", 365.25)) * DAY
    lengths: dict[str, Exact] = {**UNITS, **{name: n * year for name, n in _YEARS_PER_UNIT.items()}}
    total = sum(Fraction(count) * lengths[_UNIT_ALIASES[unit]] for count, unit in terms)
    return Time(simplify_fraction(sign * total), "duration")


def format_duration(ns: Exact) -> str:
    """Format as an integer count of the largest possible unit, or else as decimal seconds."""
    is_short = -SECOND < ns < SECOND
    for name, length in UNITS.items():
        if ns and name != "week" and ns % length == 0 and (length >= SECOND or is_short):
            count = ns // length
            return f"{count} {name}{'s' if name == 'day' and abs(count) != 1 else ''}"
    seconds, remainder = divmod(abs(round(ns)), SECOND)
    return f"{'-' if ns < 0 else ''}{seconds}{format_subseconds(remainder)} s"


def format_clock(ns: int) -> str:
    """Format as HH:MM:SS. The hours may exceed 24."""
    seconds, remainder = divmod(abs(ns), SECOND)
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{'-' if ns < 0 else ''}{clock}{format_subseconds(remainder)}"


def get_unit_name(unit: Any, ns: Exact) -> str:
    """Return the name of a time unit, for phrases such as "per day"."""
    text = unit.strip() if isinstance(unit, str) else format_duration(ns)
    return _UNIT_ALIASES.get(text.removeprefix("1").strip(), text)


def format_subseconds(ns: int) -> str:
    """Format the fractional part of a second, with its decimal point."""
    return f".{ns:09d}".rstrip("0") if ns else ""


def _count_nanoseconds(duration: dt.timedelta) -> int:
    return duration.days * DAY + duration.seconds * SECOND + duration.microseconds * 1000


def _parse_offset_seconds(offset: str) -> int:
    if offset[0] not in "+-":
        return 0
    digits = offset[1:].replace(":", "")
    return int(f"{offset[0]}1") * (int(digits[:2]) * 3600 + int(digits[2:] or 0) * 60)
