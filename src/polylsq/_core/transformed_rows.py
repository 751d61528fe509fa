"""Converts a `Dataset` from the caller's units to the scales of a model's transforms.

A value outside a transform's domain becomes -inf, so the rules of `validity` apply to it: it is
ignored in an unused row, and otherwise fails its series. An x outside `x_range` becomes +inf, which
the new selection excludes. Long columns are converted one slice at a time, so they are not copied.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Block, ChunkedColumn, Column, Dataset, Floats, Metadata
from polylsq._core.errors import DataError, RowLocation
from polylsq._core.model import Model
from polylsq._core.options import ALL_ROWS, NoiseSpec, RowSelection
from polylsq._core.rows import (
    as_floats,
    convert_block,
    find_outside_range,
    predictor_as_floats,
    select_rows,
    to_kernel_array,
)
from polylsq._core.threads import split_range
from polylsq._core.transforms import TRANSFORMS, describe_invalid_value, describe_unweighted_value
from polylsq._core.validity import find_invalid_weights, find_used_rows

_SLICE_ROWS = 2**16
_FINITE_RANGE = ((-np.inf, sys.float_info.max),)


def transform_dataset(dataset: Dataset, model: Model, is_checked: bool = True) -> Dataset:
    """The rows on the model's scales. With `is_checked`, a bad row of a single series raises."""
    if not model.has_transforms:
        return dataset
    metadata, batch = dataset.metadata, dataset.batch
    if (block := _convert_plain_rows(dataset, model)) is not None:
        return Dataset((block,), metadata, batch)
    is_checked &= not batch.shape and batch.keys is None
    x_range = metadata.selection.x_range
    selection = RowSelection(metadata.selection.raise_on_missing, x_range=x_range)
    if model.x_transform and x_range:
        selection = selection._replace(x_range=_FINITE_RANGE)
    transformed = metadata._replace(
        noise=model.transform_noise(metadata.noise), selection=selection
    )
    converter = _RowConverter(model.x_transform, model.y_transform, metadata, is_checked)
    return dataset.transform_blocks(converter.convert_block, transformed)


def _convert_plain_rows(dataset: Dataset, model: Model) -> Block | None:
    """A fast path for two float64 arrays without a missing or invalid value; otherwise None."""
    blocks, metadata = dataset.blocks, dataset.metadata
    if type(blocks) is not tuple or len(blocks) != 1:
        return None
    if metadata.noise.kind not in ("equal", "weights") or metadata.selection is not ALL_ROWS:
        return None
    x, y, *others = blocks[0]
    # For an estimator with several passes, one copy is cheaper than converting slices in each.
    if len(y) > _SLICE_ROWS and not (model.has_auto_degree or model.unmergeable_option):
        return None
    columns: list[Any] = [x, y]
    for index, name in enumerate((model.x_transform, model.y_transform)):
        if name:
            values = columns[index]
            if type(values) is not np.ndarray or values.dtype.char != "d" or values.ndim != 1:
                return None
            with np.errstate(all="ignore"):
                columns[index] = TRANSFORMS[name].apply(values)
                # A NaN or an infinity in either reaches the sum. BLAS would start its threads.
                if not math.isfinite(np.einsum("i,i", values, columns[index])):
                    return None
    return Block._make(columns + others)


class _RowConverter(NamedTuple):
    x_transform: str | None
    y_transform: str | None
    metadata: Metadata  # of the rows in the caller's units
    is_checked: bool

    def convert_block(self, block: Block) -> Block:
        if self.metadata.selection.missing_values:  # a transformed value may equal a code
            block = convert_block(block, self.metadata)
        if self.is_checked:
            for rows in split_range(len(block.y), _SLICE_ROWS):
                self._check_domains(block, rows)
        x, y, w, sigma_x, noise = *block[:3], block.sigma_x, self.metadata.noise
        if self.x_transform:
            x = _map_slices(partial(_convert_x, self.x_transform, self.metadata.selection), x)
            if sigma_x is not None:
                sigma_x = _convert_sigma(self.x_transform, block.x[:], sigma_x[:])
                if (is_invalid := np.isinf(sigma_x)).any():  # at a pole of the derivative
                    x = np.where(is_invalid.T & np.isfinite(x[:].T), -np.inf, x[:].T).T
        if self.y_transform:
            y = _map_slices(partial(_convert_column, self.y_transform), y)
            sigma = w if noise.sigma is None else np.broadcast_to(noise.sigma, len(y))
            if noise.is_known and sigma is not None:
                w = _map_slices(partial(_convert_sigma, self.y_transform), block.y, sigma)
        return block._replace(x=x, y=y, w=w, sigma_x=sigma_x)

    def _check_domains(self, block: Block, rows: slice) -> None:
        metadata, failures = self.metadata, []
        for role, name, label, column in (
            ("x", self.x_transform, metadata.x_name, block.x),
            ("y", self.y_transform, metadata.y_name, block.y),
        ):
            if name is None:
                continue
            values = _read_floats(column[rows])
            is_invalid = TRANSFORMS[name].mark_invalid(values) | np.isinf(values)
            if role == "y" and name == "sqrt" and metadata.noise.is_known:
                is_invalid |= values == 0
            if role == "x" and name == "sqrt" and block.sigma_x is not None:
                is_invalid |= (values == 0) & (block.sigma_x[rows] > 0)
            if metadata.noise.kind.startswith(f"1/{role}"):
                is_invalid |= find_invalid_weights(metadata.noise, _convert_column(name, values))
            if is_invalid.any() and (is_invalid := is_invalid & self._mark_used(block, rows)).any():
                row = int(is_invalid.argmax())
                cause = _describe_row(name, role, label, values[row], metadata.noise)
                failures.append((rows.start + row, cause))
        if failures:
            row, cause = min(failures)
            raise DataError(f"{block.format_row(row)}: {cause}", location=RowLocation(row))

    def _mark_used(self, block: Block, rows: slice) -> Array:
        selected = select_rows(block, rows, self.metadata)[0]
        x, y, w = (None if column is None else as_floats(column[:]) for column in selected[:3])
        predictors = map(predictor_as_floats, selected.predictors)
        return find_used_rows(self.metadata.noise, x, y, w, *predictors)


def _describe_row(name: str, role: str, label: str, value: float, noise: NoiseSpec) -> str:
    if np.isinf(value):
        return f"{label} is {value:g}; remove the row, or set the value to NaN to drop it"
    if noise.kind.startswith(f"1/{role}") and not TRANSFORMS[name].mark_invalid(np.array(value)):
        return f"{describe_unweighted_value(name, noise, label, value)}; give a weight per point"
    if name == "sqrt" and value == 0 and role == "x":
        return (
            f"{label} is 0, where x_transform='sqrt' has an infinite derivative and so cannot "
            "convert sigma_x; remove the row, or give it a sigma_x of 0"
        )
    if name == "sqrt" and value == 0:
        return (
            f"{label} is 0, where y_transform='sqrt' has an infinite derivative and so cannot "
            "convert sigma; remove the row, or give weights in place of sigma"
        )
    remedy = "exclude it with x_range" if role == "x" else "list the value in missing_values"
    return f"{describe_invalid_value(name, role, label, value)}; remove the row, or {remedy}"


def _read_floats(values: Floats) -> Floats:
    return as_floats(to_kernel_array(values))


def _map_slices(function: Callable[..., Floats], *columns: Column) -> Column:
    first = columns[0]
    if first.ndim > 1 or len(first) <= _SLICE_ROWS:
        return function(*(column[:] for column in columns))
    bounds = first.bounds if isinstance(first, ChunkedColumn) else (0, len(first))
    return ChunkedColumn(partial(_read_slice, function, columns), bounds)


def _read_slice(
    function: Callable[..., Floats], columns: tuple[Column, ...], start: int, stop: int
) -> Floats:
    return function(*(column[start:stop] for column in columns))


@np.errstate(all="ignore")
def _convert_column(name: str, column: Floats) -> Floats:
    transform, values = TRANSFORMS[name], _read_floats(column)
    result, is_invalid = transform.apply(values), transform.mark_invalid(values)
    if name == "reciprocal":
        is_invalid |= np.isinf(values)
    if is_invalid.any():
        result[is_invalid] = -np.inf
    return result


def _convert_x(name: str, selection: RowSelection, column: Floats) -> Floats:
    result = _convert_column(name, column)
    if selection.x_range:
        result[result == np.inf] = -np.inf
        result[find_outside_range(to_kernel_array(column), 1.0, selection)] = np.inf
    return result


@np.errstate(all="ignore")
def _convert_sigma(name: str, y: Floats, sigma: Floats) -> Floats:
    """An invalid sigma, or one of an invalid y, is kept: the row must not become a missing one."""
    values = _read_floats(sigma).T
    converted = np.abs(TRANSFORMS[name].differentiate(_read_floats(y))).T * values
    return np.where(np.isnan(converted) | (values <= 0), values, converted).T
