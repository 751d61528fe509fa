"""Operations on group keys, which are a Polars frame with one column per key."""

import functools
from collections.abc import Sequence

import numpy as np
lazy import polars as pl

from polylsq._core.dataset import Array
from polylsq._core.errors import DataError


def has_key(key: pl.Series) -> Array:
    """Return a mask of the rows whose key is neither null nor NaN."""
    is_present = key.is_not_nan().fill_null(False) if key.dtype.is_float() else key.is_not_null()
    return is_present.to_numpy()


def has_all_keys(keys: pl.DataFrame) -> Array:
    return np.asarray(np.all([has_key(key) for key in keys], axis=0))


def match_keys(keys: pl.DataFrame, known_keys: pl.DataFrame) -> Array:
    """Return a mask of the rows of `keys` that equal a row of `known_keys`."""
    combined = concatenate_keys([known_keys, keys])
    combined.columns = names = [f"key {index}" for index in range(combined.width)]
    known, rows = combined[: len(known_keys)], combined[len(known_keys) :].with_row_index()
    is_match = np.zeros(len(keys), bool)
    is_match[rows.join(known, on=names, how="semi")["index"].to_numpy()] = True
    return np.asarray(is_match & has_all_keys(keys))


def compute_group_row_indices(keys: pl.DataFrame) -> Array:
    """Return the index of each row within its group."""
    row_indices = pl.int_range(pl.len()).over([pl.nth(index) for index in range(keys.width)])
    return keys.select(row_indices).to_series().to_numpy()


def concatenate_keys(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate frames of keys in common types, in which 7 and "7" are the same key."""
    if len({frame.width for frame in frames}) > 1:
        names = " and ".join(str(frame.columns) for frame in frames)
        raise DataError(f"the groups have different keys, {names}; group every part the same way")
    columns = zip(*(frame.get_columns() for frame in frames), strict=True)
    return pl.DataFrame([_concatenate_column(parts) for parts in columns])


def _concatenate_column(parts: Sequence[pl.Series]) -> pl.Series:
    dtypes = [part.dtype for part in parts if len(part)] or [parts[0].dtype]
    common_dtype = dtypes[0]
    if any(dtype != common_dtype for dtype in dtypes):
        common_dtype = pl.String()
        if all(dtype.is_numeric() for dtype in dtypes):
            empty_frames = [pl.DataFrame(schema={"": dtype}) for dtype in dtypes]
            common_dtype = pl.concat(empty_frames, how="vertical_relaxed").dtypes[0]
            _check_cast_is_exact(parts, common_dtype)
        elif all(dtype.is_temporal() for dtype in dtypes):
            common_dtype = functools.reduce(_choose_finer_dtype, dtypes)
    return pl.concat([part.cast(common_dtype) for part in parts]).alias(parts[0].name)


def _check_cast_is_exact(parts: Sequence[pl.Series], common_dtype: pl.DataType) -> None:
    """Rounding large integers to floats would merge adjacent keys."""
    for part in parts:
        if (
            part.dtype.is_integer()
            and common_dtype.is_float()
            and not part.cast(common_dtype).cast(part.dtype, strict=False).equals(part)
        ):
            raise DataError(
                f"the key {parts[0].name!r} mixes floats with integers too large for a float; "
                "convert it to one type"
            )


def _choose_finer_dtype(first: pl.DataType, second: pl.DataType) -> pl.DataType:
    if len({pl.Date if t == pl.Datetime else t.base_type() for t in (first, second)}) > 1:
        raise DataError(f"some keys are {first} and others {second}; convert them to one type")
    if (getattr(first, "time_zone", None) is None) != (getattr(second, "time_zone", None) is None):
        raise DataError(
            "some keys are naive times and others have a zone; give all of them a time zone"
        )
    # From coarse to fine: no time unit, then the initials of ms, us and ns.
    return max(first, second, key=lambda dtype: "_mun".index(getattr(dtype, "time_unit", "_")[0]))
