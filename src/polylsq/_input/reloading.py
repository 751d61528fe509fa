"""Builds the `Dataset` of rows given to an existing fit, for fitted values, residuals and plots.

The fit is described by its `Metadata` and its `Batch` (its series or groups), from `_core.dataset`.
Each `_prepare_*` function returns the columns, the row axis of y and a `WrapResult`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
lazy import polars as pl
lazy import xarray as xr
lazy from dask.array import zeros

from polylsq._core.dataset import (
    Batch,
    Block,
    Dataset,
    DistributedBlocks,
    Floats,
    GeneratedBlocks,
    Labels,
    Metadata,
    Predictor,
)
from polylsq._core.errors import DataError
from polylsq._core.keys import match_keys
from polylsq._core.libraries import (
    build_labelled,
    choose_installed_library,
    get_dask_array,
    is_dask_backed,
    is_dask_frame,
)
from polylsq._core.options import DataOptions
from polylsq._input.alignment import check_same_labels
from polylsq._input.arguments import (
    InputColumns,
    create_chunked_zeros,
    create_labelled_zeros,
    rename_keys,
    resolve_columns,
    select_template,
    transpose_like_fit,
)
from polylsq._input.arrays import build_array_dataset
from polylsq._input.columns import count_axes, get_shape, materialize_iterator
from polylsq._input.fitted_inputs import match_inputs
from polylsq._input.frames import (
    ColumnSource,
    is_file,
    is_name,
    is_xarray,
    wrap_in_frame,
    wrap_like,
)
from polylsq._input.grids import Grid
from polylsq._input.points import align_inputs, broadcast_shapes
from polylsq._input.predictors import NamedInput
from polylsq._input.sigma_x import attach_column, attach_constant, select_reloaded_column
lazy from polylsq._input.dask_frames import create_partitioned_zeros
lazy from polylsq._input.netcdf import open_netcdf
lazy from polylsq._input.tables import as_table, build_table_dataset

WrapResult = Callable[[Floats], Any]  # converts per-row results to the caller's container


def reload_dataset(
    metadata: Metadata,
    batch: Batch,
    x: Any,
    y: Any = None,
    data: Any = None,
    by: Any = None,
    sigma: Any = None,
    weights: Any = None,
    covariates: Any = None,
    sigma_x: Any = None,
) -> tuple[Dataset, WrapResult]:
    """Return the rows, validated against a fit, and a function that wraps per-row results.

    That function takes an array shaped like a block's y, for all rows, and returns the caller's
    kind of container. If `y` is None, y is zeros. For one group of a grouped fit, the rows of
    other groups are missing. With `data`, each predictor defaults to its fitted column.
    """
    is_one_group = batch.keys is None and (
        metadata.group_keys is not None or bool(metadata.column_names.by)
    )
    if batch.keys is None and by is not None and not is_one_group:
        raise ValueError("the fit has no groups, so its rows cannot have by")
    if batch.keys is not None and by is None:
        by = metadata.column_names.by
        if data is None or by is None:
            raise ValueError(f"the fit has groups, so give by: each row's {batch.keys.columns}")
    wrap_result: WrapResult = np.asarray
    keys: pl.DataFrame | None = batch.keys
    x = materialize_iterator(x)
    if (inputs := match_inputs(metadata, batch, x, y, data, covariates)) is not None:
        x = [item.values for item in inputs]
    if is_file(data) and (netcdf := open_netcdf(data)):
        data = netcdf.read_fitted_variables(metadata, x, y, by, sigma, weights, sigma_x)
    if is_file(data):
        data = as_table(data, metadata.selection.missing_cells, metadata.file_options)
    if is_one_group:
        by, keys = _select_key_columns(metadata, data, by)
    options = DataOptions(data, by, epoch=metadata.x_axis.epoch, sigma=sigma, weights=weights)
    options.sigma_x = select_reloaded_column(metadata, sigma_x, data)
    if is_file(data):
        if inputs is not None:
            x, options.covariates = _get_table_columns(inputs, metadata)
        dataset = build_table_dataset(data, x, y, options, y is not None, keys)
    else:
        columns = resolve_columns(None if inputs else x, y, options, y is not None, inputs)
        columns = columns._replace(keys=rename_keys(columns.keys, keys))
        if is_dask_frame(select_template(columns) if y is None else columns.y):
            columns, axis, wrap_result = _prepare_partitioned(columns, metadata, batch)
        elif y is None:
            prepare = _prepare_without_y if inputs is None else _prepare_inputs_without_y
            columns, axis, wrap_result = prepare(columns, metadata, batch, data)
        else:
            columns, axis, wrap_result = _prepare_with_y(columns, batch)
        missing_values = metadata.selection.missing_values
        dataset = build_array_dataset(columns, axis, options.epoch, missing_values)
    if options.sigma_x is not None:
        dataset.metadata = dataset.metadata._replace(selection=metadata.selection)
        dataset = attach_column(dataset)
    elif metadata.sigma_x and metadata.sigma_x.value is not None:
        dataset = attach_constant(dataset, metadata.sigma_x)
    _check_metadata(metadata, dataset.metadata)
    _check_batch(batch, dataset.batch)
    blocks = dataset.blocks
    if is_one_group and by is not None:
        blocks = _mask_other_groups(blocks, keys)
    if (grid_shape := dataset.metadata.grid_shape) != metadata.grid_shape:
        metadata = metadata._replace(grid_shape=grid_shape)
    return Dataset(blocks, metadata, batch), wrap_result


def _get_table_columns(
    inputs: list[NamedInput], metadata: Metadata
) -> tuple[list[Any], list[Predictor]]:
    """Return a file's columns for the variables, and the covariates with their fitted roles."""
    for item in inputs:
        if not is_name(item.values):
            raise TypeError(f"with a file, {item.label} must name one of its columns")
    covariates = [
        predictor._replace(column_name=item.values)
        for predictor, item in zip(metadata.predictors, inputs[1:], strict=True)
        if item.role != "variable"
    ]
    return [item.values for item in inputs if item.role == "variable"], covariates


def _get_series_shape(batch: Batch) -> tuple[int, ...]:
    return batch.shape if batch.keys is None else ()


def _get_xarray_labels(batch: Batch) -> Labels | None:
    return batch.labels if batch.labels and batch.labels.row_dimension is not None else None


def _find_grid(columns: InputColumns, batch: Batch) -> Grid | None:
    """Return the grid of y, if it has two or more axes besides the fit's series."""
    y, inputs = columns.y, [values for _, values in columns.inputs]
    if columns.x_name is None or hasattr(y, "data_vars"):
        return None
    if (ndim := count_axes(y) - len(_get_series_shape(batch))) < 2:
        return None
    if not (is_xarray(y) and any(map(is_xarray, inputs))) and max(map(count_axes, inputs)) < ndim:
        return None
    if not (is_xarray(y) and (labels := _get_xarray_labels(batch))):
        return Grid.create(y, tuple(range(ndim)))
    if not set(labels.dims) <= set(y.dims):
        raise DataError(f"the fit has series along {labels.dims}, but y has only {y.dims}")
    grid_axes = tuple(axis for axis, dim in enumerate(y.dims) if dim not in labels.dims)
    return Grid.create(y, grid_axes, y.get_axis_num(labels.dims))


def _prepare_with_y(columns: InputColumns, batch: Batch) -> tuple[InputColumns, Any, WrapResult]:
    if grid := _find_grid(columns, batch):
        return columns, grid, grid.wrap_rows
    y, labels = columns.y, batch.labels
    is_by_name = is_xarray(y) and labels is not None and labels.row_dimension is not None
    transposed_y = transpose_like_fit(labels, batch.axis, y) if labels and is_by_name else y
    wrap_result = partial(_wrap_like_y, transposed_y, batch.axis, y.dims if is_by_name else None)
    return columns._replace(y=transposed_y), batch.axis, wrap_result


def _wrap_like_y(y: Any, axis: int, dims: tuple[Any, ...] | None, values: Floats) -> Any:
    """A module-level function, because a `Diagnosis` holds it and must be picklable."""
    result = wrap_like(np.moveaxis(values, 0, axis), y)
    return result if dims is None else result.transpose(*dims)


def _prepare_partitioned(
    columns: InputColumns, metadata: Metadata, batch: Batch
) -> tuple[InputColumns, Any, WrapResult]:
    """Each partition's result is wrapped in its own task, so nothing is left to wrap here."""
    if columns.y is None:
        names: Any = metadata.y_name
        if batch.shape and batch.keys is None:
            column = batch.labels and batch.labels.coords.get("column")
            names = column.values.tolist() if column else list(range(batch.shape[0]))
        columns = columns._replace(y=create_partitioned_zeros(select_template(columns), names))
    return columns, 0, lambda values: values


def _get_fitted_y(data: Any, metadata: Metadata) -> Any:
    """Return the fitted y if `data` is an xarray Dataset that has it, and otherwise `data`."""
    name = metadata.column_names.y
    has_y = is_xarray(data) and isinstance(name, str) and name in getattr(data, "data_vars", ())
    return data[name] if has_y else data


def _get_y_chunks(data: Any, metadata: Metadata) -> dict[Any, Any]:
    """Return the chunk sizes of the fitted y in an xarray object, by dimension."""
    data = _get_fitted_y(data, metadata)
    return dict(data.variable.chunksizes) if is_xarray(data) and is_dask_backed(data) else {}


def _create_zeros(shape: tuple[int, ...], x: Any) -> Any:
    """Return zeros without allocating them. They are lazy if x is, which keeps the results lazy."""
    if (array := get_dask_array(x)) is None:
        return np.broadcast_to(0.0, shape)
    if array.shape != shape[: array.ndim]:  # x is broadcast over a grid
        return zeros(shape)
    return zeros(shape, chunks=array.chunks + ("auto",) * (len(shape) - array.ndim))


def _prepare_inputs_without_y(
    columns: InputColumns, metadata: Metadata, batch: Batch, data: Any
) -> tuple[InputColumns, Any, WrapResult]:
    """Broadcast named inputs together, by dimension if they are labelled and else by shape."""
    series_shape, template = _get_series_shape(batch), select_template(columns)
    labelled = {name: values for name, values in columns.inputs if is_xarray(values)}
    if any(map(count_axes, labelled.values())) and (_get_xarray_labels(batch) or not series_shape):
        y_dims = tuple(getattr(_get_fitted_y(data, metadata), "dims", ()))
        zero_y = _create_broadcast_zeros(labelled, batch, y_dims).rename(metadata.y_name)
        if (chunks := _get_y_chunks(data, metadata)) or is_dask_backed(template):
            zero_y = create_chunked_zeros(zero_y, chunks or _get_y_chunks(template, metadata))
        return _prepare_with_y(columns._replace(y=zero_y), batch)
    check_same_labels(labelled)
    if metadata.grid_shape or not series_shape:
        # In a batch, a covariate may also span the series.
        spanning = columns.inputs[: len(metadata.variable_names) if series_shape else None]
        shape = broadcast_shapes({name: get_shape(values) for name, values in spanning})
        if len(shape) > 1:
            zero_y = _create_zeros(shape + series_shape, template)
            return _prepare_with_y(columns._replace(y=zero_y), batch)
    if metadata.grid_shape:  # scattered points lie along none of the grid's dimensions
        batch = batch._replace(labels=None)
    prepared, axis, wrap_result = _prepare_without_y(
        columns._replace(x=template), metadata, batch, data
    )
    y = _create_zeros(get_shape(prepared.x), None) if prepared.y is None else prepared.y
    return columns._replace(y=y), axis, wrap_result


def _create_broadcast_zeros(arrays: dict[str, Any], batch: Batch, y_dims: tuple[Any, ...]) -> Any:
    """Return zeros over the dimensions of `arrays` and of the series, ordered as `y_dims`."""
    labels = _get_xarray_labels(batch) or Labels((), {})
    sizes: dict[Any, int] = {}
    coords: dict[Any, Any] = {name: tuple(coord) for name, coord in labels.coords.items()}
    for array in sorted(align_inputs(arrays), key=lambda array: -array.ndim):
        row_sizes = {dim: size for dim, size in array.sizes.items() if dim not in labels.dims}
        sizes |= row_sizes
        coords |= {n: c.variable for n, c in array.coords.items() if row_sizes.keys() & c.dims}
    if not sizes:
        raise DataError(f"x must have a dimension besides {labels.dims}; or call the fit on it")
    axis, series_dims = batch.axis, labels.dims
    dims = (*series_dims[:axis], *sizes, *series_dims[axis:])
    dims = y_dims if set(y_dims) == set(dims) else dims
    sizes |= zip(series_dims, batch.shape, strict=False)
    values = np.broadcast_to(0.0, [sizes[dim] for dim in dims])
    return build_labelled(xr.DataArray, values, coords, dims=dims)


def _prepare_without_y(
    columns: InputColumns, metadata: Metadata, batch: Batch, data: Any
) -> tuple[InputColumns, Any, WrapResult]:
    x, labels, shape = columns.x, batch.labels, get_shape(columns.x)
    chunks = _get_y_chunks(data, metadata)
    if labels and labels.row_dimension is not None and (batch.shape or len(shape) == 1):
        zero_y = create_labelled_zeros(labels, batch.shape, batch.axis, x).rename(metadata.y_name)
        if chunks or is_dask_backed(x):
            zero_y = create_chunked_zeros(zero_y, chunks)
        return _prepare_with_y(columns._replace(y=zero_y), batch)
    if not batch.shape or batch.keys is not None:
        if len(shape) != 1 and batch.keys is None:
            columns = columns._replace(x=np.ravel(get_dask_array(x) if is_dask_backed(x) else x))
        if chunks and is_xarray(x) and x.ndim == 1:
            zero_y = create_chunked_zeros(wrap_like(_create_zeros(shape, None), x), chunks)
            columns = columns._replace(y=zero_y.data)
        elif is_dask_backed(x):
            columns = columns._replace(y=_create_zeros(columns.x.shape, columns.x))
        return columns, 0, lambda values: wrap_like(values.reshape(shape), x, metadata.y_name)
    if len(shape) > 1:
        zero_y = _create_zeros(shape, x)
    elif shape:
        zero_y = np.moveaxis(_create_zeros(shape + batch.shape, x), 0, batch.axis)
    else:
        raise DataError("x must have one value per row; for a single point, call the fit on it")

    def wrap_result(values: Floats) -> Any:
        if labels and batch.axis == 0 and not is_dask_backed(values):
            names = labels.coords["column"].values.tolist()
            return wrap_in_frame(values, names, choose_installed_library(metadata.library), x)
        return wrap_like(np.moveaxis(values, 0, batch.axis), x if len(shape) > 1 else None)

    return columns._replace(y=zero_y), batch.axis, wrap_result


def _check_metadata(fit: Metadata, rows: Metadata) -> None:
    if len(rows.predictors) != len(fit.predictors):
        raise DataError(
            f"the fit has the variables {fit.variable_names}, but x has "
            f"{len(rows.variable_names)} columns; give the column that was fitted"
        )
    fit.x_axis.merge(rows.x_axis)
    for expected, actual in zip(fit.predictors, rows.predictors, strict=True):
        expected.axis.check_compatible(actual.axis, "this data", f"the fit's {expected.name!r}")
    if rows.noise.kind != "equal" and rows.noise != fit.noise:
        raise ValueError(f"the fit had {fit.noise}, so these rows cannot have {rows.noise}")


def _check_batch(fit: Batch, rows: Batch) -> None:
    if fit.keys is None and fit.shape != rows.shape:
        raise DataError(
            f"the fit has series in the shape {fit.shape}, but these rows have {rows.shape}; "
            "give them in the shape that was fitted"
        )
    if fit.labels and rows.labels:
        for dim in fit.labels.dims:
            expected, actual = fit.labels.coords.get(dim), rows.labels.coords.get(dim)
            if expected and actual and not _are_equal(expected.values, actual.values):
                raise DataError(
                    f"these rows' {dim!r} labels are not the fit's; give the same ones, in order"
                )


def _are_equal(expected: Any, actual: Any) -> bool:
    """Compare two label arrays, treating NaN as equal to NaN."""
    return bool(np.all((expected == actual) | ((expected != expected) & (actual != actual))))


def _select_key_columns(metadata: Metadata, data: Any, by: Any) -> tuple[Any, pl.DataFrame | None]:
    """Return the `by` to read from `data`, a frame or an open table, and the keys to match.

    If `data` has no key column, all rows belong to the fit's group, and `by` is None.
    """
    keys, names = metadata.group_keys, metadata.column_names.by
    if by is not None or data is None:
        return by, keys
    if names is None:
        assert keys is not None
        raise ValueError(
            f"the fit is one group, and its key {keys.columns} was not a column chosen by name; "
            "give by again, or give that group's x and y without data"
        )
    indices = [index for index, name in enumerate(names) if _has_column(data, name)]
    if not indices:
        return None, None
    by = [names[index] for index in indices]
    return by, None if keys is None else keys[:, indices].unique(maintain_order=True)


def _has_column(data: Any, name: Any) -> bool:
    return bool(data.has_column(name)) if is_file(data) else name in ColumnSource(data)


def _mask_other_groups(blocks: Iterable[Block], keys: pl.DataFrame | None) -> Iterable[Block]:
    """Mask the rows that do not match `keys`, and drop the key columns, as `f[key]` requires.

    Rows are masked, not removed, so that per-row results still align with the input.
    """
    if not isinstance(blocks, DistributedBlocks):
        return GeneratedBlocks(partial(_mask_blocks, blocks, keys))
    if keys is None:  # a task sees one block, so check here that all blocks have the same key
        for _ in _mask_blocks(blocks, None):
            pass
    return blocks.transform_blocks(partial(_mask_block, keys))


def _mask_blocks(blocks: Iterable[Block], keys: pl.DataFrame | None) -> Iterator[Block]:
    is_key_unknown = keys is None
    for block in blocks:
        assert block.keys is not None
        if is_key_unknown and len(block.keys):  # the key must not change between blocks
            keys = _get_only_key(block.keys if keys is None else keys.vstack(block.keys))
        yield _mask_block(keys, block)


def _mask_block(keys: pl.DataFrame | None, block: Block) -> Block:
    assert block.keys is not None
    is_other_group = ~match_keys(block.keys, _get_only_key(block.keys) if keys is None else keys)
    x, y = (np.ma.masked_array(column[:], is_other_group) for column in (block.x, block.y))
    w = None if block.w is None else np.ma.masked_array(block.w[:], is_other_group)
    return block._replace(x=x, y=y, w=w, keys=None)


def _get_only_key(row_keys: pl.DataFrame) -> pl.DataFrame:
    """Return the key that all rows share, for a version 1 saved fit, which records none."""
    if len(distinct := row_keys.unique()) > 1:
        raise DataError(
            f"the fit is one group but does not record its key, and these rows have several values "
            f"of {row_keys.columns}; give only that group's rows, or fit and save it again"
        )
    return distinct
