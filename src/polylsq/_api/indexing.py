"""Finds the series of a batch by index, by key, or by the text of a key."""

import contextlib
import datetime as dt
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
lazy import polars as pl

from polylsq._core.dataset import Array, Batch
from polylsq._core.x_axis import XAxis
from polylsq._regression.grouping import locate_keys
lazy from polylsq._input.keys import as_keys
lazy from polylsq._output.formatting import ELLIPSIS
lazy from polylsq._output.tables import build_series_columns, format_series_cells

_MAX_LISTED_KEYS = 5


def get_keys(batch: Batch) -> Array | None:
    """One key per group: a value, or a tuple of values if there are several key columns."""
    if (keys := batch.keys) is None:
        return None
    if keys.width > 1:
        return np.fromiter(_iter_key_tuples(keys), object, len(keys))
    key = keys.to_series()
    is_int128 = key.dtype.base_type().__name__.endswith("Int128")
    if is_int128 or getattr(key.dtype, "time_zone", None):  # NumPy has neither
        return np.array(_list_key_values(key), object)
    return key.to_numpy(writable=True)


def build_key_index(keys: pl.DataFrame) -> dict[tuple[Any, ...], int]:
    return dict(zip(_iter_key_tuples(keys), range(len(keys)), strict=True))


def _iter_key_tuples(keys: pl.DataFrame) -> Iterator[tuple[Any, ...]]:
    return zip(*map(_list_key_values, keys), strict=True)


def _list_key_values(key: pl.Series) -> list[Any]:
    """The keys as scalars. `datetime` is avoided where it would drop nanoseconds."""
    if getattr(key.dtype, "time_unit", None) != "ns" or (key.to_physical() % 1000 == 0).all():
        return key.to_list()
    times = key.to_numpy()
    if zone := getattr(key.dtype, "time_zone", None):
        return list(map(XAxis("date", zone).to_scalar, times.view(np.int64).tolist()))
    return list(times)


def find_key(keys: pl.DataFrame, key_index: dict[tuple[Any, ...], int], key: Any) -> int:
    key_values = key if isinstance(key, tuple) else (key,)
    with contextlib.suppress(KeyError, TypeError):
        return key_index[key_values]
    # The same value may be given in another type, such as a NumPy number.
    with contextlib.suppress(TypeError, ValueError, pl.exceptions.PolarsError):
        query = as_keys({str(i): [value] for i, value in enumerate(key_values)}, 1)
        if (index := locate_keys(keys, query)[0]) >= 0:
            return int(index)
    raise KeyError(
        f"no group has the key {key!r}; see .keys for the values of {', '.join(keys.columns)}"
    )


def resolve_index(batch: Batch, index: Any) -> Array:
    """The flat indices of the series that a NumPy index, or the name of a column, selects."""
    if not batch.shape:
        raise TypeError("this is one fit, not a batch, so it has no items")
    if isinstance(index, str) or (isinstance(index, tuple) and str in map(type, index)):
        names = [c.values for c in batch.labels.coords.values()] if batch.labels else []
        name = np.fromiter([index], object)  # a tuple is one name
        matches = [
            np.flatnonzero(values == name) for values in names if values.shape == batch.shape
        ]
        if len(batch.shape) > 1 or not (unique := [hits for hits in matches if len(hits) == 1]):
            raise KeyError(f"no single series is named {index!r}; index this batch by position")
        index = unique[0][0]
    axis_indices = index if isinstance(index, tuple) else (index,)
    if len(axis_indices) == len(batch.shape) and all(
        type(i) is int and 0 <= i < size for i, size in zip(axis_indices, batch.shape, strict=True)
    ):
        return np.asarray(np.ravel_multi_index(axis_indices, batch.shape))
    return np.asarray(np.arange(math.prod(batch.shape)).reshape(batch.shape)[index])


def compute_row_axis(batch: Batch, index: Any) -> int:
    """The axis of y that runs along x, after `index` is applied to the other axes."""
    indices = list(index) if isinstance(index, tuple) else [index]
    for position, item in enumerate(indices):
        if item is Ellipsis:
            indices[position : position + 1] = [slice(None)] * (len(batch.shape) - len(indices) + 1)
            break
    return batch.axis - sum(isinstance(item, int | np.integer) for item in indices[: batch.axis])


def find_key_texts(batch: Batch, texts: Sequence[str], series_count: int) -> int:
    """The flat index of the one series whose keys are written as `texts`."""
    names, cells = format_series_cells(batch, np.arange(min(series_count, _MAX_LISTED_KEYS)))
    if len(texts) == len(names):
        matches = list(map(_match_key, build_series_columns(batch), texts, strict=True))
        if len(indices := np.flatnonzero(np.all(matches, axis=0))) == 1:
            return int(indices[0])
    examples = [" ".join(row) for row in cells] + [ELLIPSIS] * (series_count > len(cells))
    cause = f"no single series has the key {' '.join(texts)!r}" if texts else "this is a batch"
    raise ValueError(
        f"{cause}; choose a series by its key (--key), given for "
        f"{' and then for '.join(names)}: {', '.join(examples)}"
    )


def _match_key(keys: pl.Series, text: str) -> list[bool]:
    """Whether each key is printed as `text`, or equals the value that `text` represents."""
    values: list[object] = []
    parsers: tuple[Callable[[str], object], ...] = ()
    if keys.dtype.is_numeric():
        parsers = (int, float)
    elif keys.dtype in (pl.Date, pl.Datetime):
        parsers = (dt.datetime.fromisoformat, dt.date.fromisoformat)
    elif keys.dtype == pl.Boolean:
        text = text.capitalize()
    for parse in parsers:
        with contextlib.suppress(ValueError):
            values.append(parse(text))
    if keys.dtype.is_numeric():
        del values[1:]  # a large integer would also match its rounded float
    return [key in values or str(key) == text for key in keys]
