"""Reads `sigma_x`, the standard deviation of x, into the blocks of a dataset.

A column is loaded as the last predictor, so that it is aligned and chunked as any other input. It
then moves to `Block.sigma_x`, as it is not an input of the model.
"""

from functools import partial
from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Block, Dataset, Floats, Metadata, SigmaX
from polylsq._core.errors import DataError, RowLocation
from polylsq._core.rows import (
    as_floats,
    check_exact_integers,
    get_kernel_columns,
    get_predictor_columns,
    select_rows,
)
from polylsq._core.validation import is_real, unwrap_scalar
from polylsq._core.validity import create_row_error, find_missing_rows
from polylsq._core.x_axis import EPOCH_TICKS, NUMERIC_AXIS, XAxis


def is_sigma_x_column(sigma_x: Any, data: Any) -> bool:
    """With `data`, text is a name, unless it is a duration with a number, such as "2s"."""
    if isinstance(sigma_x, str):
        is_duration = NUMERIC_AXIS.as_time(sigma_x) is not None
        return not is_duration or (data is not None and sigma_x[:1].isalpha())
    return isinstance(sigma_x, list | tuple) or bool(
        getattr(sigma_x, "ndim", hasattr(sigma_x, "__iter__"))
    )


def parse_sigma_x(value: Any, x_axis: XAxis) -> SigmaX:
    """Validate one standard deviation for all rows."""
    if is_real(value := unwrap_scalar(value)) and not 0 <= value < np.inf:
        raise DataError(f"sigma_x must be finite and at least 0, not {value!r}")
    time = x_axis.as_time(value)
    if value == 0 if time is None else time.kind == "duration" and time.ns == 0:
        return SigmaX(0.0)
    return SigmaX(float(x_axis.parse_length(value, "sigma_x")))


def select_reloaded_column(metadata: Metadata, sigma_x: Any, data: Any) -> Any:
    """Check `sigma_x` against the fit that `metadata` describes. Return it if it is a column."""
    if sigma_x is None:
        return None
    if metadata.sigma_x is None:
        raise ValueError("the fit had no sigma_x, so these rows cannot have one; omit sigma_x")
    is_column = is_sigma_x_column(sigma_x, data)
    if metadata.sigma_x.value != (
        None if is_column else parse_sigma_x(sigma_x, metadata.x_axis)[0]
    ):
        raise ValueError("sigma_x differs from the fit's; give the one that was fitted")
    return sigma_x if is_column else None


def attach_constant(dataset: Dataset, sigma_x: SigmaX) -> Dataset:
    transform = partial(_attach_constant, sigma_x.value)
    return dataset.transform_blocks(transform, dataset.metadata._replace(sigma_x=sigma_x))


def attach_column(dataset: Dataset) -> Dataset:
    """Move the last predictor of each block to its `sigma_x`."""
    metadata = dataset.metadata
    *predictors, column = metadata.predictors
    x_axis, unit = metadata.x_axis, 1.0
    if column.axis.kind == "number" and x_axis.epoch:
        unit = float(EPOCH_TICKS[x_axis.epoch])
    elif column.axis.kind != (expected := "number" if x_axis.kind == "number" else "duration"):
        raise DataError(
            f"x holds {x_axis.kind}s, so sigma_x must hold {expected}s, not {column.axis.kind}s"
        )
    is_single = not dataset.batch.shape and dataset.batch.keys is None
    result = metadata._replace(
        predictors=tuple(predictors), sigma_x=SigmaX(None, column.column_name)
    )
    return dataset.transform_blocks(partial(_attach_column, metadata, unit, is_single), result)


def _attach_constant(value: float | None, block: Block) -> Block:
    return block._replace(sigma_x=np.broadcast_to(np.float64(value), len(block.y)))


def _attach_column(metadata: Metadata, unit: float, is_single: bool, block: Block) -> Block:
    """Drop the rows whose sigma_x is missing. An invalid one fails its series."""
    column = get_predictor_columns(block, slice(None), metadata)[-1]
    values = as_floats(column.values[:])
    y = block.y
    if not (is_valid := (values >= 0) & (values < np.inf)).all():
        y = _exclude_rows(block, metadata, values, is_single)
        values = np.where(is_valid, values, np.nan)
    sigma_x = values * (column.tick * unit)
    return block._replace(y=y, predictors=block.predictors[:-1], sigma_x=sigma_x)


def _exclude_rows(block: Block, metadata: Metadata, sigma_x: Floats, is_single: bool) -> Array:
    """Return y, with NaN where sigma_x is missing, and infinity where it is invalid."""
    selected = select_rows(block, slice(None), metadata)[0]
    is_used = ~find_missing_rows(as_floats(selected.x[:]).T, as_floats(selected.y[:]).T).T
    sigma_x = np.broadcast_to(sigma_x.T, is_used.T.shape).T
    is_missing = is_used & np.isnan(sigma_x)
    is_invalid = is_used & ((sigma_x < 0) | np.isinf(sigma_x))
    is_rejected = (is_missing & metadata.selection.raise_on_missing) | (is_invalid & is_single)
    if is_rejected.any():
        row, *series = index = tuple(map(int, np.argwhere(is_rejected)[0]))
        cause = f"is {sigma_x[index]:g}; it must be finite and at least 0"
        if is_missing[index]:
            cause = "is missing; fill it in, or set missing to 'drop'"
        raise create_row_error(block, RowLocation(row, tuple(series)), f"sigma_x {cause}")
    y = get_kernel_columns(block, slice(None), metadata)[1]
    check_exact_integers(y, metadata.y_name)
    return np.where(is_missing, np.nan, np.where(is_invalid, np.inf, as_floats(y)))
