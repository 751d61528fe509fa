"""The rows of the result of `smooth` with `at`: every point, for each group in turn.

Series that have their own x are runs of the input, but share the points, so they become columns.
"""

from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Array, Points
from polylsq._core.errors import DataError
from polylsq._core.sequences import Runs, to_decimal_fraction
from polylsq._regression.ordering import Omission, SortedRows
from polylsq._smoothing.points import MergedRows


def get_x_range(rows: SortedRows) -> tuple[Fraction, Fraction]:
    if not len(x := rows.runs.x):
        raise DataError("no row is in use, so the grid in at needs a start and a stop")
    low, high = (to_decimal_fraction(end.item()) * rows.step for end in (x.min(), x.max()))
    return low, high


def build_point_rows(rows: SortedRows, points: Points, order: Array) -> SortedRows:
    """`order` sorts the points."""
    group_keys, point_count = rows.batch.keys, len(order)
    groups = np.arange(1 if group_keys is None else len(group_keys))
    x = points._replace(values=np.tile(points.values.reshape(-1), len(groups)))
    y = np.broadcast_to(np.nan, (len(x.values), rows.y.shape[1]))
    order = (groups[:, None] * point_count + order).ravel()
    bounds = np.arange(len(groups) + 1) * point_count
    runs = Runs(x.values[order], y, None, bounds, rows.runs.noise)
    omitted = None
    if rows.omitted is not None:  # a bad value marks every row of its series
        codes = rows.omitted if rows.order is None else rows.omitted[rows.order]
        has_rows = np.diff(rows.runs.bounds) > 0
        run_codes = np.zeros((len(has_rows), codes.shape[1]), np.int8)
        run_codes[has_rows] = codes[rows.runs.bounds[:-1][has_rows]]
        run_codes[run_codes != Omission.BAD_VALUE] = 0
        omitted = np.repeat(run_codes.reshape(len(groups), y.shape[1]), point_count, 0)
    keys = None if group_keys is None else group_keys[np.repeat(groups, point_count)]
    return rows._replace(runs=runs, order=order, omitted=omitted, x=x, y=y, keys=keys)


def unstack_points(rows: SortedRows, values: Array) -> Array:
    """Map (runs times points, columns, ...) to (groups times points, series, ...)."""
    if rows.x.values.ndim == 1:
        return values
    series_count = rows.y.shape[1]
    return values.reshape(series_count, len(values) // series_count, *values.shape[2:]).swapaxes(
        0, 1
    )


def find_extrapolated_points(rows: SortedRows, merged: MergedRows) -> Array:
    runs = merged.insert_points(rows.runs)
    unsorted = rows._replace(runs=runs, order=None, x=Points(runs.x))
    return np.asarray(unsorted.find_extrapolated()[merged.is_point])
