"""The result of `smooth` as an xarray Dataset. Its arrays may be NumPy or Dask arrays."""

import math
from typing import Any

import numpy as np

from polylsq._core.dataset import Array, Coordinate
from polylsq._output.estimates import convert_to_axis_type
from polylsq._output.tables import build_xarray_dataset, deduplicate_names
from polylsq._regression.ordering import SortedRows


def build_smooth_dataset(
    members: dict[str, Any],
    settings: dict[str, Any],
    labels: Array,
    rows: SortedRows,
    has_group_axis: bool,
    attrs: dict[str, Any],
) -> Any:
    """Label the arrays of a smooth. `labels` is the coordinate of its rows or points.

    `members` are shaped like y, after an axis of groups if `has_group_axis`. `settings` have an
    axis of groups if there are any, and then the axes of the batch.
    """
    batch, group_keys = rows.batch._replace(keys=None), rows.batch.keys
    row_dimension = (batch.labels and batch.labels.row_dimension) or "at"
    time_attrs = {"zone": "UTC"} if rows.metadata.x_axis.zone else {}
    coordinate = Coordinate((row_dimension,), labels, time_attrs)
    # Placeholders, because flattening the series of a Dask array would rechunk it.
    zeros = np.broadcast_to(0.0, (math.prod(batch.shape), len(labels)))
    output = build_xarray_dataset(
        dict.fromkeys(members, zeros), batch, {row_dimension: coordinate}, attrs
    )
    if rows.order_by is not None and (column := rows.metadata.order_by):
        name = column.name if column.name not in output.variables else "order_by"
        order_by = convert_to_axis_type(rows.order_by, column.axis)
        output = output.assign_coords({name: (row_dimension, order_by)})
    series_dims = output["value"].dims[:-1]
    dims = (*series_dims[: batch.axis], row_dimension, *series_dims[batch.axis :])
    if group_keys is not None:
        if not has_group_axis and rows.keys is not None:
            row_keys = (key for key in rows.keys if key.name != row_dimension)
            output = output.assign_coords({k.name: (row_dimension, k.to_numpy()) for k in row_keys})
        names = [*group_keys.columns, *["group"] * (group_keys.width > 1)]
        renamed = deduplicate_names(names, [*output.variables, *output.dims], "_key")
        dimension = renamed[names[-1]]
        output = output.assign_coords(
            {renamed[key.name]: (dimension, key.to_numpy()) for key in group_keys}
        )
        series_dims = (dimension, *series_dims)
        dims = (dimension, *dims) if has_group_axis else dims
    renamed = deduplicate_names(settings, [*output.variables, *output.dims], "_used")
    variables = {name: (dims, values) for name, values in members.items()}
    variables |= {renamed[name]: (series_dims, values) for name, values in settings.items()}
    return output.assign(variables)
