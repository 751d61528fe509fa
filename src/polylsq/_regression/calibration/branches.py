"""Inverts a curve on a chosen branch, which is a monotonic part between two turning points.

As in `polynomial.inverse`, x is relative to its series' anchor.
"""

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.threads import map_tasks, split_range
from polylsq._regression.fit_status import FitStatus
from polylsq._regression.inference import EstimateStatus
from polylsq._regression.polynomial import calculus
from polylsq._regression.polynomial.inverse import TASK_READINGS, Calibration, InverseOptions
from polylsq._regression.solving import Solution
lazy from polylsq._regression.piecewise.inverse import PiecewiseCalibration

_END_MARGIN = 1e-7  # a turning point within this fraction of the range is at the range's end


def create_calibration(solution: Solution) -> Calibration:
    calibration_type = PiecewiseCalibration if solution.model.pieces else Calibration
    return calibration_type(solution, InverseOptions("prediction", 0.95, (), str))


def find_branches(calibration: Calibration, series: Array, x: Floats) -> tuple[Floats, Floats]:
    """The ends of the branch of each x. At an end of the range, it is the branch of the data."""
    turning_x, (low, high) = calibration.turning_points, calibration.ends.T
    inner_low, inner_high = low + _END_MARGIN * (high - low), high - _END_MARGIN * (high - low)
    if calibration.solution.model.monotonic:  # rounding can split a double root of the slope
        is_inside = (inner_low[:, None] < turning_x) & (turning_x < inner_high[:, None])
        turning_x = np.sort(np.where(is_inside, np.nan, turning_x), axis=1)
    x = np.where(x == low[series], inner_low[series], x)
    x = np.where(x == high[series], inner_high[series], x)
    counts = calculus.search_rows(turning_x, series, x)
    starts = np.where(counts > 0, turning_x[series, counts - 1], -np.inf)
    return starts, np.fmin(turning_x[series, counts], np.inf)


def invert_on_branches(
    calibration: Calibration, series: Array, x: Floats, y: Floats
) -> tuple[Floats, Array]:
    """The root of each y on the branch of its x, or NaN, and its `EstimateStatus` code."""
    roots, status = np.empty(len(y)), np.empty(len(y), np.int64)

    @np.errstate(all="ignore")
    def run_task(rows: slice) -> None:
        roots[rows], status[rows] = _invert_rows(calibration, series[rows], x[rows], y[rows])

    map_tasks(run_task, split_range(len(y), TASK_READINGS), None)
    return roots, status


def _invert_rows(
    calibration: Calibration, series: Array, x: Floats, y: Floats
) -> tuple[Floats, Array]:
    grid, values = calibration.grid, calibration.grid_values
    starts, stops = find_branches(calibration, series, x)
    left = np.maximum(calculus.search_rows(grid, series, starts) - 1, 0)
    # A jump is between two adjacent floats, and one at the branch's end is not part of it.
    right = calculus.search_rows(grid, series, np.nextafter(np.nextafter(stops, -np.inf), -np.inf))
    right = np.minimum(right, grid.shape[1] - 1)
    directions = np.sign(values[series, right] - values[series, left])

    def compute_excess(columns: Array) -> Floats:
        return np.asarray(directions * (values[series, columns] - y))

    is_reached = (compute_excess(left) <= 0) & (compute_excess(right) >= 0) & (directions != 0)
    while (right - left > 1).any():
        middle = (left + right) // 2
        is_past = (compute_excess(middle) >= 0) & (middle > left)
        left, right = np.where(is_past, left, middle), np.where(is_past, middle, right)
    status = np.where(is_reached, FitStatus.OK, EstimateStatus.UNREACHED)
    if calibration.solution.model.pieces:
        assert isinstance(calibration, PiecewiseCalibration)
        _mark_jumps_and_plateaus(calibration, series, x, y, left, status)
    status[calibration.is_constant[series] & ~is_reached] = EstimateStatus.FLAT
    rows, roots = np.flatnonzero(status == FitStatus.OK), np.full(len(y), np.nan)
    roots[rows] = calculus.refine_crossings(
        calibration.curves, grid, values, series[rows], left[rows], y[rows]
    )
    return roots + 0.0, status


def _mark_jumps_and_plateaus(
    calibration: PiecewiseCalibration, series: Array, x: Floats, y: Floats, cells: Array,
    status: Array,
) -> None:  # fmt: skip
    """Update `status`. `cells` has the index of the grid point below each root."""
    profile, grid, values = calibration.profile, calibration.grid, calibration.grid_values
    is_flat, is_jump = profile.mark_flat(grid), profile.mark_jumps(grid)[series, cells]
    is_found = status == FitStatus.OK
    status[is_found & is_jump & (values[series, cells + 1] != y)] = EstimateStatus.INSIDE_JUMP
    status[is_found & ~is_jump & is_flat[series, cells]] = EstimateStatus.UNREACHED
    for columns in (cells, cells + 1, calculus.search_rows(grid, series, x) - 1):
        is_equal = np.abs(values[series, columns] - y) <= profile.tolerance[series, 0]
        status[is_equal & is_flat[series, columns]] = EstimateStatus.FLAT_PIECE
