"""Lossless conversion between Python values and JSON with binary arrays.

A named tuple with a `Schema` is written as a JSON object. Any other value that JSON cannot
represent is written as `{tag: [arguments]}`. Saved hashes are computed from this encoding and
compared across releases, so the encoding of an existing type must never change.
"""

import datetime as dt
import math
import re
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from types import FunctionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import numpy as np
lazy import cftime
lazy import pandas
lazy import polars as pl

from polylsq._core.x_axis import (
    DAY,
    EPOCH_TICKS,
    create_calendar_date,
    get_zone_name,
    parse_time_zone,
)

type BufferReader = Callable[[int], bytes]

REQUIRED: Any = object()  # the `default` of a `Field` whose key must be present
# Little-endian dtypes of non-zero size that contain no pointers.
_DTYPE_PATTERN = r"[<|]([biufcSU][1-9]\d*|[mM]8(\[\d*[A-Za-z]{1,2}\])?)"


class UnsupportedFeatureError(Exception):
    """The file has a version, kind, field or tag that only a later release can write."""


class Field(NamedTuple):
    """One key of a JSON object."""

    key: str
    stored_type: Any  # a type, a predicate, a `Schema`, a `Nullable` or a `ListOf`
    default: Any = REQUIRED  # applies to files that predate the key, so it must never change
    # Conversions for an attribute whose type differs from `stored_type`.
    to_stored: Callable[[Any], Any] = lambda value: value
    from_stored: Callable[[Any], Any] = lambda value: value


class Schema:
    """Maps each attribute of a named tuple to a `Field`, for both encoding and decoding."""

    def __init__(self, tuple_type: Any, /, **fields: Field) -> None:
        if mismatched := set(fields) ^ set(tuple_type._fields):
            raise TypeError(f"{tuple_type.__name__} and its schema differ in {sorted(mismatched)}")
        self.tuple_type, self.fields = tuple_type, fields


class Nullable(NamedTuple):
    schema: Schema


class ListOf(NamedTuple):
    schema: Schema


def encode_field(value: Any, stored_type: Any, buffers: list[Any]) -> Any:
    """Like `encode_value`, but write the named tuples that `stored_type` describes as objects."""
    match stored_type:
        case Nullable(schema):
            return None if value is None else encode_field(value, schema, buffers)
        case ListOf(schema):
            return [encode_field(item, schema, buffers) for item in value]
        case Schema(fields=fields):
            node = {}
            for attribute, field in fields.items():
                stored = field.to_stored(getattr(value, attribute))
                node[field.key] = encode_field(stored, field.stored_type, buffers)
            return node
    return encode_value(value, buffers)


def decode_field(node: Any, stored_type: Any, key: str, read_buffer: BufferReader) -> Any:
    """The inverse of `encode_field`. Checks every type, and raises KeyError for a missing key."""
    match stored_type:
        case Nullable(schema):
            return None if node is None else decode_field(node, schema, key, read_buffer)
        case ListOf(schema):
            if not isinstance(node, list):
                raise ValueError(f"the field {key} is not a list")
            return [decode_field(item, schema, key, read_buffer) for item in node]
        case Schema():
            if not isinstance(node, dict):
                raise ValueError(f"the field {key} is not an object")
            return _decode_object(node, stored_type, read_buffer)
    value = decode_value(node, read_buffer)
    if not _matches_type(value, stored_type):
        raise ValueError(f"wrong type in the field {key}={value!r}")
    return value


def _decode_object(node: dict[str, Any], schema: Schema, read_buffer: BufferReader) -> Any:
    attributes = {}
    for attribute, (key, stored_type, default, _, from_stored) in schema.fields.items():
        member = node[key] if default is REQUIRED else node.get(key, default)
        attributes[attribute] = from_stored(decode_field(member, stored_type, key, read_buffer))
    if unknown_keys := node.keys() - {field.key for field in schema.fields.values()}:
        raise UnsupportedFeatureError(f"the field {min(unknown_keys)!r}")
    return schema.tuple_type(**attributes)


def _matches_type(value: Any, expected_type: Any) -> bool:
    origin, arguments = get_origin(expected_type) or expected_type, get_args(expected_type)
    if origin is Any:
        return True
    if isinstance(origin, FunctionType):
        return bool(origin(value))
    if origin is Union:
        return any(_matches_type(value, argument) for argument in arguments)
    if origin is Literal:
        return isinstance(value, str) and value in arguments
    if origin in (int, float):  # an int is a valid float, and a bool is neither
        return type(value) in (int, origin)
    if not isinstance(value, origin):
        return False
    if origin is not tuple:
        return True
    if arguments[-1] is ...:
        return all(_matches_type(item, arguments[0]) for item in value)
    return len(value) == len(arguments) and all(map(_matches_type, value, arguments, strict=True))


def encode_value(value: Any, buffers: list[Any]) -> Any:
    """Convert `value` to a JSON node, and append the bytes of its arrays to `buffers`."""
    if isinstance(value, np.str_):
        return str(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OTV":
        array = np.asarray(value, value.dtype.newbyteorder("<"), order="C")
        buffers.append(array.reshape(-1).view(np.uint8))
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: [array.dtype.str, list(array.shape), len(buffers) - 1]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": [repr(value)]}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [encode_value(item, buffers) for item in value]
    tag, arguments = _get_tag_and_arguments(value)
    return {tag: [encode_value(argument, buffers) for argument in arguments]}


def decode_value(node: Any, read_buffer: BufferReader) -> Any:
    if isinstance(node, list):
        return [decode_value(item, read_buffer) for item in node]
    if not isinstance(node, dict):
        return node
    if len(node) != 1:
        raise ValueError(f"a value has {len(node)} tags, expected 1")
    ((tag, arguments),) = node.items()
    if tag not in ("array", "scalar", *_CONSTRUCTORS):
        raise UnsupportedFeatureError(f"a value of type {tag!r}")
    if not isinstance(arguments, list):
        raise ValueError(f"the arguments of a {tag} value are not a list")
    arguments = decode_value(arguments, read_buffer)
    if tag in _CONSTRUCTORS:
        return _CONSTRUCTORS[tag](*arguments)
    array = _decode_array(read_buffer, *arguments)
    return array if tag == "array" else array[()]


def is_frame(value: Any) -> bool:
    """Equivalent to `isinstance(value, pl.DataFrame)`, without importing Polars."""
    return "polars" in sys.modules and isinstance(value, pl.DataFrame)


def _get_tag_and_arguments(value: Any) -> tuple[str, Any]:
    if is_frame(value):
        return "keys", [_encode_key_column(column) for column in value]
    if "cftime" in sys.modules and isinstance(value, cftime.datetime):
        date = value.year, value.month, value.day
        time = value.hour, value.minute, value.second, value.microsecond
        return "cftime", [type(value).__name__, value.calendar, value.has_year_zero, *date, *time]
    if type(value).__module__.partition(".")[0] == "pandas":
        match value:
            case pandas.Timestamp():
                return "Timestamp", [value.asm8, get_zone_name(value.tzinfo, value)]
            case pandas.Timedelta():
                return "Timedelta", [value.asm8]
            case pandas.Period():
                return "Period", [value.ordinal, value.freqstr]
            case pandas.Interval():
                return "Interval", [value.left, value.right, value.closed]
            case _ if value is pandas.NA:
                return "NAType", []
            case _ if isinstance(value, type(pandas.NaT)):
                return "NaTType", []
    match value:
        case tuple():
            return "tuple", value
        case frozenset():
            return "set", sorted(value)
        case dict():
            return "dict", [list(pair) for pair in value.items()]
        case np.ndarray() if value.dtype.kind != "V":
            return "objects", [list(value.shape), value.reshape(-1).tolist()]
        case Fraction():
            return "fraction", value.as_integer_ratio()
        case Decimal():
            return "decimal", [str(value)]
        case complex():
            return "complex", [value.real, value.imag]
        case bytes():
            return "bytes", [value.hex()]
        case dt.datetime():
            return "datetime", [value.isoformat(), get_zone_name(value.tzinfo, value)]
        case dt.date() | dt.time():
            return "date" if isinstance(value, dt.date) else "time", [value.isoformat()]
        case dt.timedelta():
            return "timedelta", [value.days, value.seconds, value.microseconds]
    raise TypeError(
        f"a label or attribute of type {type(value).__name__} cannot be saved; "
        "convert it to a string, or drop it, before the fit"
    )


def _decode_array(read_buffer: BufferReader, dtype: str, shape: list[int], index: int) -> Any:
    if not re.fullmatch(_DTYPE_PATTERN, dtype) or min(shape, default=0) < 0:
        raise ValueError(f"invalid array with dtype={dtype!r} and shape={shape}")
    array = np.frombuffer(read_buffer(index), dtype).reshape(shape)
    if array.dtype.kind == "U" and (array.reshape(-1).view("<u4") > sys.maxunicode).any():
        raise ValueError("a string array has an invalid code point")
    return array.astype(array.dtype.newbyteorder("="))


def _decode_datetime(text: str, zone: str | None) -> dt.datetime:
    time = dt.datetime.fromisoformat(text)
    return time.astimezone(parse_time_zone(zone)) if zone else time


def _decode_cftime(class_name: str, calendar: str, has_year_zero: bool, *components: int) -> Any:
    subclasses: list[Any] = cftime.datetime.__subclasses__()  # xarray infers the calendar from it
    for subclass in subclasses:
        if subclass.__name__ == class_name:
            return subclass(*components, has_year_zero=has_year_zero)
    return create_calendar_date(calendar, *components, has_year_zero=has_year_zero)


def _decode_timestamp(utc: np.datetime64, zone: str | None) -> Any:
    time = pandas.Timestamp(utc)
    return time.tz_localize("UTC").tz_convert(parse_time_zone(zone)) if zone else time


# Group keys are stored as columns of `[name, type, type parameters, values]`. Arrow IPC is not
# used, because its readers do not validate their input.

_STRING_TYPES = ("String", "Categorical", "Enum", "Decimal", "Int128", "UInt128", "Null")
_ARRAY_TYPES = (
    *("Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64"),
    *("Float16", "Float32", "Float64", "Boolean", "Date", "Datetime", "Duration", "Time"),
)
# The range of the corresponding Python type, in days. Dates count from 1970.
_YEARS_1_TO_9999 = (-719_162, 2_932_896)
_DAY_RANGES = {
    "Date": _YEARS_1_TO_9999,
    "Datetime": _YEARS_1_TO_9999,
    "Time": (0, 0),
    "Duration": (-999_999_999, 999_999_999),
}


def _encode_key_column(column: pl.Series) -> list[Any]:
    type_name = column.dtype.base_type().__name__
    values: Any
    if type_name in _ARRAY_TYPES:
        _check_time_range(column)
        values = column.to_physical().to_numpy()
    elif type_name in _STRING_TYPES:
        values = column.cast(pl.String).to_list()
    elif type_name == "Binary":
        values = column.to_list()
    else:
        raise TypeError(
            f"the key {column.name!r} has type {type_name}, which cannot be saved; "
            "convert it to a string"
        )
    return [column.name, type_name, _get_type_parameters(column.dtype), values]


def _get_type_parameters(dtype: pl.DataType) -> list[Any]:
    match dtype:
        case pl.Datetime():
            return [dtype.time_unit, dtype.time_zone]
        case pl.Duration():
            return [dtype.time_unit]
        case pl.Decimal():
            return [dtype.precision, dtype.scale]
        case pl.Enum():
            return [dtype.categories.to_list()]
    return []


def _decode_keys(*columns: list[Any]) -> pl.DataFrame:
    try:
        keys = pl.DataFrame([_decode_key_column(*column) for column in columns])
        if not keys.width or any(key.has_nulls() for key in keys) or keys.is_duplicated().any():
            raise ValueError("a group key is null or duplicated")
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(f"the group keys do not match their type: {error}") from None
    return keys


def _decode_key_column(name: str, type_name: str, parameters: list[Any], values: Any) -> pl.Series:
    if type_name in _ARRAY_TYPES:
        is_valid = isinstance(values, np.ndarray) and values.ndim == 1
        is_valid = is_valid and values.dtype.kind in "biuf" and values.itemsize <= 8
    else:
        item_type = bytes if type_name == "Binary" else str
        is_valid = type_name in (*_STRING_TYPES, "Binary")
        is_valid = is_valid and all(type(value) is item_type for value in values)
    if not is_valid or not isinstance(name, str):
        raise ValueError(f"the key {name!r} does not match its type {type_name!r}")

    dtype = getattr(pl, type_name)(*parameters)
    if type_name not in _ARRAY_TYPES:
        stored_dtype = pl.Binary if type_name == "Binary" else pl.String
        return pl.Series(name, values, stored_dtype).cast(dtype)
    column = pl.Series(name, values).cast(dtype)
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        column.dt.convert_time_zone(dtype.time_zone)  # raises for an unknown zone, unlike the cast
    _check_time_range(column)
    return column


def _check_time_range(column: pl.Series) -> None:
    """Reject a time that Python's types cannot represent, as Polars panics when formatting it."""
    dtype = column.dtype
    if not dtype.is_temporal() or column.is_empty():
        return
    unit = dtype.time_unit if isinstance(dtype, pl.Datetime | pl.Duration) else "ns"
    tick = DAY if dtype == pl.Date else EPOCH_TICKS[unit]
    ticks = column.to_physical().to_numpy()
    first_day, last_day = _DAY_RANGES[dtype.base_type().__name__]
    if int(ticks.min()) * tick < first_day * DAY or int(ticks.max()) * tick >= (last_day + 1) * DAY:
        raise ValueError(f"the key {column.name!r} has a time outside the range of Python's types")


# The lambdas defer the import of pandas until a file needs it.
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "float": float,
    "tuple": lambda *items: items,
    "set": lambda *items: frozenset(items),
    "dict": lambda *pairs: dict(pairs),
    "objects": lambda shape, items: np.fromiter(items, object, len(items)).reshape(shape),
    "fraction": lambda numerator, denominator: Fraction(numerator, int(denominator)),
    "decimal": Decimal,
    "complex": complex,
    "bytes": bytes.fromhex,
    "datetime": _decode_datetime,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "timedelta": dt.timedelta,
    "cftime": _decode_cftime,
    "Timestamp": _decode_timestamp,
    "Timedelta": lambda duration: pandas.Timedelta(duration),
    "Period": lambda ordinal, freq: pandas.Period(ordinal=ordinal, freq=freq),
    "Interval": lambda *arguments: pandas.Interval(*arguments),
    "NAType": lambda: pandas.NA,
    "NaTType": lambda: pandas.NaT,
    "keys": _decode_keys,
}
