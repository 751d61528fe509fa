"""Aligns labelled arguments by label, or rejects them, so that none is paired by position."""

from collections.abc import Sequence
from typing import Any, NamedTuple

lazy import pandas as pd

from polylsq._core.dataset import Batch
from polylsq._core.errors import DataError
from polylsq._core.libraries import get_library


class _Axis(NamedTuple):
    dimension: Any  # None outside xarray
    labels: Any  # a pandas Index, or None


def check_same_labels(arguments: dict[str, Any]) -> None:
    """Reject pandas or xarray arguments whose trailing axes have different labels."""
    named_axes = [(name, axes) for name, value in arguments.items() if (axes := _get_axes(value))]
    _check_same_axes(named_axes, "indexes, dimensions or coordinates")


def check_same_index(arguments: list[tuple[str, Any]]) -> None:
    """Reject pandas arguments whose rows have different labels."""
    indexes = [(name, value.index) for name, value in arguments if hasattr(value, "iloc")]
    if indexes:
        indexes += [(n, value) for n, value in arguments if _is_reordering(value, indexes[0][1])]
    _check_same_axes([(name, [_Axis(None, index)]) for name, index in indexes], "pandas indexes")


def _check_same_axes(named_axes: list[tuple[str, list[_Axis]]], label_noun: str) -> None:
    for name, axes in named_axes[1:]:
        first_name, first_axes = named_axes[0]
        if not all(map(_are_same_axis, reversed(axes), reversed(first_axes), strict=False)):
            raise DataError(
                f"{first_name} and {name} have different {label_noun}; "
                "align them, or use .to_numpy() to pair them by position"
            )


def _is_reordering(value: Any, index: Any) -> bool:
    """Whether `value` is a pandas Index with the labels of `index` in another order."""
    return (
        isinstance(value, pd.Index)
        and value.dtype == index.dtype
        and len(value) == len(index)
        and not value.equals(index)
        and bool(value.isin(index).all() and index.isin(value).all())
    )


def check_batch_labels(name: str, value: Any, batch: Batch) -> None:
    """Reject an argument whose leading axes are not labelled like a fit's series (`batch`)."""
    if not (axes := _get_axes(value)):
        return
    for axis, batch_axis in zip(axes, _get_batch_axes(batch), strict=False):
        # A default pandas index does not identify the series of a value.
        if not isinstance(axis.labels, pd.RangeIndex) and not _are_same_axis(axis, batch_axis):
            raise DataError(
                f"{name} is not labelled like the fit's series; give the same labels in the "
                "same order, or use .to_numpy() to pair them by position"
            )


def find_column_order(name: str, columns: Sequence[Any], y_columns: Sequence[Any]) -> list[Any]:
    """Return the `columns` of an argument in the order of `y_columns`.

    Names that y does not have, such as `a_error` for `a`, keep their positions.
    """
    if set(columns) >= set(y_columns):
        return list(y_columns)
    common_names = set(columns) & set(y_columns)
    if any(a != b and common_names & {a, b} for a, b in zip(columns, y_columns, strict=False)):
        raise DataError(
            f"{name} has only some of y's column names, at other positions; give it the same "
            "columns as y, or use .to_numpy() to pair them by position"
        )
    return list(columns)


def _get_axes(value: Any) -> list[_Axis]:
    library = get_library(value)
    if library == "pandas":
        return [_Axis(None, index) for index in getattr(value, "axes", ())]
    if library == "xarray":
        indexes = getattr(value, "indexes", {})
        return [_Axis(dimension, indexes.get(dimension)) for dimension in value.dims]
    return []


def _get_batch_axes(batch: Batch) -> list[_Axis]:
    if batch.keys is not None:
        keys = batch.keys.rows() if batch.keys.width > 1 else batch.keys.to_series().to_list()
        return [_Axis(None, pd.Index(keys))]
    if (labels := batch.labels) is None:
        return []
    return [
        _Axis(
            None if labels.row_dimension is None else dimension,
            pd.Index(labels.coords[dimension].values) if dimension in labels.coords else None,
        )
        for dimension in labels.dims
    ]


def _are_same_axis(first: _Axis, second: _Axis) -> bool:
    if None not in (first.dimension, second.dimension) and first.dimension != second.dimension:
        return False
    return first.labels is None or second.labels is None or first.labels.equals(second.labels)
