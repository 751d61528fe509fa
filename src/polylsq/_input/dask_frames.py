"""Blocks from the partitions of Dask frames. `dask_blocks` describes the tasks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
lazy import dask.dataframe as dd
lazy import pandas as pd

from polylsq._core.dataset import (
    Block,
    BlockFunction,
    Dataset,
    Metadata,
    Predictor,
)
from polylsq._core.errors import DataError
from polylsq._core.libraries import is_dask_frame
from polylsq._core.options import DataOptions, normalize_axis
from polylsq._input.arguments import InputColumns, resolve_columns
from polylsq._input.arrays import build_array_dataset
from polylsq._input.columns import (
    as_x,
    count_axes,
    materialize_column,
)
from polylsq._input.dask_blocks import (
    DaskBlocks,
    Task,
    create_frame_mismatch_error,
    run_task,
    sample_values,
)
from polylsq._input.frames import as_matrix, wrap_like
from polylsq._input.levels import is_categorical
from polylsq._input.predictors import NamedInput


def build_partitioned_dataset(
    inputs: InputColumns, axis: Any, epoch: Any, missing_values: tuple[float, ...]
) -> Dataset:
    if normalize_axis(axis, (0,) * inputs.y.ndim):
        raise ValueError(
            "x must run along the rows of a Dask frame; for axis=1, use .to_dask_array()"
        )
    inputs = inputs.map_columns(lambda column, name: _align_partitions(column, name, inputs.y))
    # The dtype `object` does not distinguish dates or text from numbers, so a value is sampled.
    empty_inputs = inputs.map_columns(lambda column, _: _get_empty_partition(column))
    template = build_array_dataset(
        empty_inputs._replace(y=_get_empty_partition(inputs.y), library="pandas"), None, epoch
    )
    metadata, batch = template.metadata, template.batch
    if _has_objects(inputs.x):
        metadata = metadata._replace(x_axis=as_x(sample_values(inputs.x), epoch).x_axis)
    predictors = map(_refine_predictor, metadata.predictors, inputs.predictors, strict=True)
    metadata = metadata._replace(predictors=tuple(predictors))
    columns = [inputs.x, inputs.y, inputs.sigma, inputs.weights]
    columns += [*(item.values for item in inputs.predictors), *inputs.keys.values()]
    build_block = functools.partial(
        _build_partition_block, list(inputs.keys), epoch, missing_values, metadata
    )
    return Dataset(_PartitionBlocks(columns, build_block), metadata, batch)


def _get_empty_partition(column: Any) -> Any:
    return dd.utils.make_meta(column) if is_dask_frame(column) else column


def _has_objects(column: Any) -> bool:
    return is_dask_frame(column) and column.ndim == 1 and column.dtype == object


def _refine_predictor(predictor: Predictor, item: NamedInput) -> Predictor:
    """Determine the axis or role of a column of objects from its first value."""
    if not _has_objects(item.values):
        return predictor
    if item.role in ("variable", "sigma_x"):
        return predictor._replace(axis=as_x(sample_values(item.values), None, item.label).x_axis)
    if item.role is None and is_categorical(sample_values(item.values)):
        return predictor._replace(role="categorical")
    return predictor


def create_partitioned_zeros(x: Any, names: Any) -> Any:
    """Return zeros indexed like x: a Series for one name, or a frame for a list of names."""
    zeros = functools.partial(_create_zero_partition, names)
    return dd.map_partitions(zeros, x, meta=zeros(dd.utils.make_meta(x)))


def _create_zero_partition(names: Any, x: Any) -> Any:
    index = x if isinstance(x, pd.Index) else x.index
    if isinstance(names, list):
        return pd.DataFrame(0.0, index, names)
    return pd.Series(0.0, index, name=names)


def _align_partitions(column: Any, name: str, y: Any) -> Any:
    """Match partitions by position. The indexes of each pair are compared when it is read."""
    if not is_dask_frame(column):
        if name != "by" and not count_axes(column):  # a scalar, a weight rule or None
            return column
        raise create_frame_mismatch_error(name)
    if column.divisions == y.divisions:
        return column
    ends = [(c.divisions[0], c.divisions[-1]) for c in (column, y) if c.known_divisions]
    if len(ends) == 2 and ends[0] == ends[1]:
        return column.repartition(divisions=y.divisions)
    if column.npartitions == y.npartitions:
        return column
    raise DataError(
        f"{name} and y are partitioned differently, so their rows may not correspond; "
        "make both columns of one frame"
    )


class _PartitionBlocks(DaskBlocks):
    def __init__(self, columns: list[Any], build_block: Callable[..., Block]) -> None:
        self._columns, self._build_block = columns, build_block

    def _schedule_tasks(self, tasks: Mapping[int, Task]) -> dict[int, list[Any]]:
        return {0: self._map_partitions(tasks[0], pd.Series(dtype=float)).to_delayed()}

    def map_rows(self, functions: Mapping[int, BlockFunction], dtype: Any = float) -> Any:
        task = functools.partial(_run_and_wrap, self._bind(run_task, functions)[0])
        y = dd.utils.make_meta(self._columns[1])
        return self._map_partitions(task, wrap_like(np.empty(y.shape, dtype), y))

    def _map_partitions(self, task: Task, meta: Any) -> Any:
        return dd.map_partitions(
            task, *self._columns, meta=meta, enforce_metadata=False, align_dataframes=False
        )


def _run_and_wrap(task: Task, *columns: Any) -> Any:
    return wrap_like(task(*columns), columns[1])


def _build_partition_block(
    key_names: list[str],
    epoch: Any,
    missing_values: tuple[float, ...],
    metadata: Metadata,
    *columns: Any,
) -> Block:
    x, y, sigma, weights, *others = columns
    predictors = [
        NamedInput(predictor.name, values, predictor.role)
        for predictor, values in zip(metadata.predictors, others, strict=False)
    ]
    by = dict(zip(key_names, others[len(predictors) :], strict=True)) or None
    named_inputs = [NamedInput(metadata.x_name, x, "variable"), *predictors] if predictors else []
    options = DataOptions(by=by, sigma=sigma, weights=weights)
    inputs = resolve_columns(x, y, options, inputs=named_inputs)
    if y.ndim > 1:  # summation order must not depend on how pandas stores the columns
        matrix = materialize_column(as_matrix(y, missing_values))
        inputs = inputs._replace(y=np.require(matrix, requirements="F"))
    dataset = build_array_dataset(inputs, None, epoch, missing_values)
    (block,), actual = dataset.blocks, dataset.metadata
    axes = [(metadata.x_axis, actual.x_axis, x)]
    axes += [
        (expected.axis, predictor.axis, values)
        for expected, predictor, values in zip(
            metadata.predictors, actual.predictors, others, strict=False
        )
    ]
    for expected_axis, axis, values in axes:
        if axis != expected_axis and values.notna().any():
            expected_axis.check_compatible(axis, "one of its partitions")
    return block
