"""The running medians and the bisquare weights of the robust smoothers."""

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.threads import map_tasks
from polylsq._kernels import smoothing as kernels
from polylsq._regression.ordering import WindowBounds


def compute_running_medians(values: Floats, bounds: WindowBounds, threads: int | None) -> Floats:
    """The median of each row's window, ignoring NaN. `values` is (columns, rows) or (rows,)."""
    table = np.ascontiguousarray(np.atleast_2d(values))
    medians = np.empty(table.shape)

    def compute_task(rows: slice) -> None:
        kernels.compute_window_medians(table, *bounds.find(rows), medians[:, rows])

    map_tasks(compute_task, bounds.split_tasks(), threads)
    return medians.reshape(values.shape)


def compute_column_medians(values: Floats) -> Floats:
    """The median of each of (columns, rows), or 0, with shape (columns, 1). It ignores NaN."""
    present = (column[~np.isnan(column)] for column in values)
    return np.array([[np.median(c, overwrite_input=True) if len(c) else 0] for c in present])


def compute_bisquare_weights(ratio: Floats) -> Floats:
    """`ratio` is an absolute residual over the cutoff. NaN gives the weight 1."""
    ratio = np.fmax(ratio, 0)
    return np.asarray(np.maximum(1 - ratio * ratio, 0) ** 2)


def estimate_quantization_steps(y: Floats, run_bounds: Array, is_trailing: bool = False) -> Floats:
    """The step that each value is rounded to, or 0. `y` is (columns, rows) or (rows,)."""
    table = np.ascontiguousarray(np.atleast_2d(y))
    steps, run_bounds = np.empty(table.shape), np.ascontiguousarray(run_bounds, np.int64)
    kernels.estimate_quantization_steps(table, run_bounds, int(is_trailing), steps)
    return steps.reshape(y.shape)
