"""Detects categorical covariates, and encodes their labels as indices into a tuple of levels."""

from typing import Any

import numpy as np
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa

from polylsq._core.dataset import PredictorColumn
from polylsq._core.libraries import get_library
from polylsq._core.threads import split_range
from polylsq._input.columns import count_axes, get_arrow_column, is_missing
from polylsq._input.frames import is_xarray
lazy from polylsq._input.keys import convert_labels

_SLICE_ROWS = 2**18  # bounds the temporary memory of encoding a column


def is_categorical(values: Any) -> bool:
    """Whether a column holds text, booleans or categories. Objects are judged by the first."""
    library, dtype = get_library(values), getattr(values, "dtype", None)
    if library == "pyarrow" and hasattr(values, "type"):
        return pa.types.is_dictionary(values.type) or is_categorical(pl.from_arrow(values[:0]))
    if library == "polars" and dtype is not None and dtype != pl.Object:
        return dtype in (pl.String, pl.Binary, pl.Boolean, pl.Categorical, pl.Enum)
    if get_library(dtype) == "pandas":
        if isinstance(dtype, pd.ArrowDtype):
            return is_categorical(get_arrow_column(pd.array([], dtype)))
        return isinstance(dtype, pd.CategoricalDtype | pd.StringDtype | pd.BooleanDtype)
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return dtype.kind in "USTb"
    is_flat_list = isinstance(values, list | tuple) and count_axes(values) == 1
    items = values if is_flat_list else np.asarray(values, object).flat
    first = next((item for item in items if not is_missing(item)), None)
    return isinstance(first, str | bytes | bool | np.bool_)


def encode_levels(values: Any, name: str) -> PredictorColumn:
    """Encode labels of any shape. Only the levels that occur are listed."""
    if is_xarray(values):
        is_numpy = isinstance(values.dtype, np.dtype) or values.ndim != 1
        values = values.to_numpy() if is_numpy else values.variable.to_index()
    if count_axes(values) != 1:
        values = np.array(values, object) if isinstance(values, list) else np.asanyarray(values)
        column = encode_levels(values.reshape(-1), name)
        return column.map_values(lambda indices: indices.reshape(values.shape))
    level_indices: dict[str, int] = {}
    indices = np.empty(len(values), np.int8)
    for rows in split_range(len(values), _SLICE_ROWS):
        labels = convert_labels(getattr(values, "iloc", values)[rows], name)
        codes, levels = _factorize_labels(labels)
        lookup = np.full(max(levels, default=0) + 2, -1)
        for code, level in levels.items():
            if level:  # an empty string is missing, as in a file
                lookup[code] = level_indices.setdefault(level, len(level_indices))
        if len(level_indices) > np.iinfo(indices.dtype).max:
            indices = indices.astype(np.int32)
        indices[rows] = lookup.astype(indices.dtype).take(codes)
    return PredictorColumn(indices, levels=tuple(level_indices))


def _factorize_labels(labels: pl.Series) -> tuple[Any, dict[int, str]]:
    """Return a code for each label, or -1 if it is missing, and the level of each code in use."""
    if labels.dtype == pl.Boolean:
        levels = {int(label): str(label) for label in labels.unique().drop_nulls()}
        return labels.cast(pl.Int8).fill_null(-1).to_numpy(), levels
    if labels.dtype not in (pl.Categorical, pl.Enum):
        labels = _format_labels(labels).cast(pl.Categorical(pl.Categories.random()))
    distinct = labels.unique().drop_nulls()
    levels = dict(sorted(zip(distinct.to_physical(), distinct.cast(pl.String), strict=True)))
    return labels.to_physical().cast(pl.Int64).fill_null(-1).to_numpy(), levels


def _format_labels(labels: pl.Series) -> pl.Series:
    if labels.dtype.is_float():
        # Integer labels become floats beside a NaN, and must still give the same levels.
        labels = labels.fill_nan(None)
        integers = labels.cast(pl.Int64, strict=False)
        is_integer = (integers == labels).fill_null(False)
        return integers.cast(pl.String).zip_with(is_integer, labels.cast(pl.String))
    if labels.dtype == pl.Binary:  # a cast would fail on bytes that are not UTF-8
        distinct = labels.unique().drop_nulls()
        texts = [label.decode(errors="backslashreplace") for label in distinct]
        return labels.replace_strict(distinct, texts, default=None, return_dtype=pl.String)
    if labels.dtype == pl.Duration:
        return labels.dt.to_string("polars")
    return labels.cast(pl.String)
