"""Builds a `Dataset` from whatever a caller passes as x, y and `data`.

`_core.dataset` defines `Block` (rows in memory) and `Batch` (the series or groups that they hold).
"""

from dataclasses import replace
from datetime import timedelta
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import (
    Batch,
    Block,
    Coordinate,
    Dataset,
    DistributedBlocks,
    Labels,
    Metadata,
)
from polylsq._core.errors import DataError
from polylsq._core.keys import compute_group_row_indices
from polylsq._core.libraries import is_dask_backed, is_dask_frame
from polylsq._core.options import DataOptions, normalize_axis, reject_y_dependent_rule
from polylsq._core.rows import as_floats, compute_even_x, concatenate_blocks
from polylsq._core.sequences import is_automatic
from polylsq._core.validation import as_list, is_real, unwrap_scalar
from polylsq._core.x_axis import NUMERIC_AXIS, XAxis
from polylsq._input.arguments import InputColumns, resolve_columns, strip_labels
from polylsq._input.arrays import build_array_dataset
from polylsq._input.columns import materialize_iterator
from polylsq._input.frames import is_file, is_name, is_xarray
from polylsq._input.grids import find_row_axes
lazy from polylsq._input import sigma_x
lazy from polylsq._input.keys import as_keys
lazy from polylsq._input.netcdf import open_netcdf
lazy from polylsq._input.tables import as_table, build_file_dataset, build_file_options

_DEFAULT_METADATA = Metadata()


class Step(NamedTuple):
    """The spacing of evenly spaced rows, given as a scalar x."""

    length: Fraction | float  # in nanoseconds for a duration
    x_axis: XAxis


class LoadedRows(NamedTuple):
    block: Block
    metadata: Metadata
    batch: Batch  # may have both keys and a shape
    index: Any = None  # the pandas index of the rows
    chunks: DistributedBlocks | None = None  # of a Dask array y, whose `block` is lazy


def build_dataset(x: Any, y: Any, options: DataOptions) -> Dataset:
    """Validate the caller's input. No rows are copied, and a file is read only when iterated."""
    # A fast path for two plain arrays, as the general one takes longer than a small fit.
    if (
        type(x) is type(y) is np.ndarray
        and options.is_default
        and x.ndim == y.ndim == 1
        and len(x) == len(y)
        and x.dtype.kind in "fiub"
        and y.dtype.kind in "fiub"
    ):
        return Dataset((Block(x, y),), _DEFAULT_METADATA)
    if options.sigma_x is None:
        return _load_dataset(x, y, options)
    if sigma_x.is_sigma_x_column(options.sigma_x, options.data):
        return sigma_x.attach_column(_load_dataset(x, y, options))
    dataset = _load_dataset(x, y, replace(options, sigma_x=None))
    constant = sigma_x.parse_sigma_x(options.sigma_x, dataset.metadata.x_axis)
    return sigma_x.attach_constant(dataset, constant)


def _load_dataset(x: Any, y: Any, options: DataOptions) -> Dataset:
    if not is_file(options.data):
        return _build_memory_dataset(resolve_columns(x, y, options), options)
    if netcdf := open_netcdf(options.data):
        return netcdf.build_dataset(x, y, options, _load_dataset)
    is_y_list = isinstance(y, list | tuple) and all(isinstance(column, str | int) for column in y)
    if is_y_list or isinstance(x, float | timedelta | np.timedelta64):
        return _load_file_dataset(x, y, options)
    return build_file_dataset(x, y, options)


def _build_memory_dataset(columns: InputColumns, options: DataOptions) -> Dataset:
    selection = options.parse_missing()
    axis = options.axis
    if axis is None and columns.x_name is not None:
        axis = find_row_axes(columns)
    dataset = build_array_dataset(columns, axis, options.epoch, selection.missing_values)
    metadata = dataset.metadata
    selection = options.add_x_range(selection, metadata.x_axis, metadata.noise)
    if selection is not metadata.selection:
        dataset.metadata = metadata._replace(selection=selection)
    return dataset


def parse_step(x: Any, options: DataOptions) -> Step | None:
    """Return None unless x is a scalar step. With `data`, strings and integers are columns."""
    if getattr(x, "ndim", 0):
        return None
    # np.timedelta64 is a subclass of np.integer.
    if options.data is not None and is_name(x) and not isinstance(x, np.timedelta64):
        return None
    if is_real(x := unwrap_scalar(x)):
        x_axis = NUMERIC_AXIS
    elif (time := NUMERIC_AXIS.as_time(x)) is not None and time.kind == "duration":
        x_axis = XAxis("duration")
    else:
        return None
    if options.epoch is not None:
        raise ValueError("epoch declares x as Unix time, but x is an even step; omit epoch")
    return Step(x_axis.parse_length(x, "the even step"), x_axis)


def load_rows(
    x: Any, y: Any, options: DataOptions, step: Step | None = None, allows_chunks: bool = False
) -> LoadedRows:
    """Load all rows into one block, as `smooth` and `track` require.

    With `step`, the block's x is a placeholder. With `allows_chunks`, y may be a Dask array.
    """
    try:
        loaded = _load_all_rows(x, y, options, step, allows_chunks)
    except (TypeError, DataError) as error:  # "auto" is valid if a column has that name
        if is_automatic(options.sigma) and "'auto'" in str(error):
            raise type(error)(
                "sigma must be a number, array or column, not 'auto'; omit sigma to estimate it"
            ) from None
        raise
    check_single_variable(loaded.metadata, "smoothing or tracking")
    reject_y_dependent_rule(loaded.metadata.noise, "smoothing or tracking")
    return loaded


def check_single_variable(metadata: Metadata, feature: str) -> None:
    """Reject further variables, covariates and grids, for a `feature` that follows one x."""
    if predictors := [p for p in metadata.predictors if p.role != "order_by"]:
        names = [metadata.x_name, *(predictor.name for predictor in predictors)]
        raise DataError(
            f"{feature} takes one variable as x, but was given {len(names)}: {names}; "
            "choose one of them, or use fit for a polynomial in several variables"
        )
    if metadata.grid_shape:
        raise DataError(
            f"{feature} takes x along one axis, but {metadata.x_name!r} spans a grid of shape "
            f"{metadata.grid_shape}; flatten x and y"
        )


def _load_all_rows(
    x: Any, y: Any, options: DataOptions, step: Step | None, allows_chunks: bool = False
) -> LoadedRows:
    if is_file(options.data) and (netcdf := open_netcdf(options.data)):
        arguments = netcdf.resolve_arguments(x, y, options, "smooth" if allows_chunks else "none")
        loaded = _load_all_rows(*arguments, None, allows_chunks)
        netcdf.reject_sentinels(Dataset(loaded.chunks or (loaded.block,), loaded.metadata), options)
        return loaded
    load_from_memory = partial(_load_from_memory, allows_chunks=allows_chunks)
    load = _load_from_file if is_file(options.data) else load_from_memory
    if step is None:
        return load(x, y, options, has_step=False)
    loaded = load(x, y, replace(options, x_range=None), has_step=True)
    selection = options.add_x_range(loaded.metadata.selection, step.x_axis, loaded.metadata.noise)
    metadata = loaded.metadata._replace(x_name="x", x_axis=step.x_axis, selection=selection)
    return loaded._replace(metadata=metadata)


def _load_from_memory(
    x: Any, y: Any, options: DataOptions, has_step: bool, allows_chunks: bool
) -> LoadedRows:
    axis, x = options.axis, 0.0 if has_step else x
    inputs = resolve_columns(x, materialize_iterator(y), options)
    if is_dask_frame(inputs.y) or (is_dask_backed(inputs.y) and not allows_chunks):
        raise TypeError(
            "y is a Dask collection, but smooth takes only Dask arrays, and tracking requires rows "
            "in memory; call compute() on the data"
        )
    if has_step:
        inputs = inputs._replace(x=np.broadcast_to(0.0, _count_rows(inputs, axis)))
    dataset = _build_memory_dataset(inputs._replace(keys={}), options)
    chunks: Any = dataset.blocks if dataset.is_distributed else None
    block, batch = chunks.lazy_block if chunks else concatenate_blocks(dataset), dataset.batch
    if inputs.keys and not dataset.metadata.grid_shape:
        columns = strip_labels(inputs, axis)[0].keys if is_xarray(inputs.y) else inputs.keys
        keys = as_keys(columns, len(block.y))
        block, batch = block._replace(keys=keys), batch._replace(keys=keys.clear())
    if chunks:
        return LoadedRows(block, dataset.metadata, batch, chunks=chunks)
    indexed = [value for value in (inputs.y, inputs.x) if hasattr(value, "iloc")]
    index = indexed[0].index if indexed and not batch.axis else None
    return LoadedRows(_copy_block(block, has_step), dataset.metadata, batch, index)


def _copy_block(block: Block, has_step: bool) -> Block:
    """Copy the rows, because the result keeps them and the caller may modify the originals."""
    keys = block.keys
    return block._replace(
        x=block.x if has_step else np.array(block.x),
        y=np.array(block.y),
        w=None if block.w is None else np.array(block.w),
        keys=None if keys is None else keys[np.arange(len(keys))],  # `clone` shares memory
        predictors=tuple(column.map_values(np.array) for column in block.predictors),
    )


def _count_rows(inputs: InputColumns, axis: Any) -> int:
    if is_xarray(inputs.y):
        inputs, axis, _ = strip_labels(inputs, axis)
    shape = np.shape(inputs.y)
    return int(shape[normalize_axis(axis, shape)])


def _load_from_file(x: Any, y: Any, options: DataOptions, has_step: bool) -> LoadedRows:
    file_options = build_file_options(options.data, options.read_options)
    table = as_table(options.data, as_list(options.missing_values), file_options)
    options = replace(options, data=table, read_options=None)
    options.resolve_weights(table.has_column, (column.name for column in table.columns))
    is_y_list = isinstance(y, list | tuple)
    y_columns = list(y) if is_y_list else [y]
    if x is None and len(y_columns) > 1:  # none of the y columns is a candidate for x
        reserved = {table.get_column(key): "by" for key in as_list(options.by)}
        if (noise_column := options.noise_column) is not None:
            reserved[table.get_column(noise_column)] = "weights" if options.weights else "sigma"
        reserved |= {table.get_column(name): "covariates" for name in as_list(options.covariates)}
        reserved |= {table.get_column(name): "sigma_x" for name in as_list(options.sigma_x)}
        reserved |= {table.get_column(column): "y" for column in y_columns}
        x = table.select_x_and_y(None, y_columns[0], reserved)[0].index + 1
    if has_step and y is None:
        y_columns = [1] if len(table.columns) == 1 else []
    if not y_columns:
        raise ValueError(f"choose the column to use as y (-y) from those of {table.name}")
    blocks, names = [], []
    for column in y_columns:
        dataset = build_file_dataset(column if has_step else x, column, options)
        blocks.append(concatenate_blocks(dataset))
        names.append(dataset.metadata.y_name)
    dataset.metadata = dataset.metadata._replace(file_options=file_options)
    metadata = dataset.get_final_metadata()
    if not is_y_list:
        return LoadedRows(blocks[0], metadata, dataset.batch)
    if len(set(names)) < len(names):
        raise ValueError(f"y names a column twice, {names}; name each once")
    labels = Labels(("column",), {"column": Coordinate(("column",), np.array(names), {})})
    block = blocks[0]._replace(y=np.column_stack([as_floats(block.y[:]) for block in blocks]))
    batch = dataset.batch._replace(shape=(len(names),), labels=labels)
    return LoadedRows(block, metadata._replace(y_name="y"), batch)


def _load_file_dataset(x: Any, y: Any, options: DataOptions) -> Dataset:
    """Load a file's columns into memory, for several y columns or an even step as x."""
    step = parse_step(x, options)
    block, metadata, batch, *_ = _load_all_rows(x, y, options, step)
    if batch.shape:
        if batch.keys is not None:
            raise ValueError("by cannot be combined with several y columns; fit one y at a time")
        assert batch.labels is not None
        names = batch.labels.coords["column"].values.tolist()
        metadata = metadata._replace(column_names=metadata.column_names._replace(y=names))
    if step:
        keys = block.keys
        row_indices = np.arange(len(block.y)) if keys is None else compute_group_row_indices(keys)
        points = compute_even_x(row_indices, step.length, step.x_axis)
        block = block._replace(x=points.values, tick=points.tick)
        metadata = metadata._replace(column_names=metadata.column_names._replace(x=None))
    return Dataset((block,), metadata, batch)
