"""Steps of Anderson and Björck's false position, and the brackets of an inverse's limits."""

from math import nan

from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView
from polylsq._kernels.roots import DAMPED_FAR_Y, FAR, FAR_Y, MIN_WIDTH, NEAR, NEAR_Y

_SECANT_STEPS = 8  # after these, every other step bisects
_SMALLEST_FLOAT = 5e-324


def advance_brackets(
    state: ArrayView, rows: ArrayView, x: ArrayView, y: ArrayView, solutions: ArrayView, step: int
) -> int:
    far_xs, near_xs, min_widths = state[FAR].floats, state[NEAR].floats, state[MIN_WIDTH].floats
    far_ys, near_ys = state[FAR_Y].floats, state[NEAR_Y].floats
    damped_ys, count = state[DAMPED_FAR_Y].floats, 0
    for index in range(y.row_count):
        far, near, far_y, near_y = far_xs[index], near_xs[index], far_ys[index], near_ys[index]
        damped_y, min_width, row = damped_ys[index], min_widths[index], rows.integers[index]
        if step:
            new_y = y.floats[index]
            has_crossed, damping = (new_y < 0) != (near_y < 0), 1 - new_y / near_y
            damped_y = near_y if has_crossed else damped_y * (damping if damping > 0 else 0.5)
            far, far_y = near if has_crossed else far, near_y if has_crossed else far_y
            near, near_y = x.floats[index], new_y
        solutions.floats[row] = far if abs(far_y) < abs(near_y) else near
        middle = far / 2 + near / 2
        is_active = middle != far and middle != near and abs(near - far) > min_width
        if not is_active or near_y == 0:
            continue
        far_xs[count], near_xs[count], far_ys[count], near_ys[count] = far, near, far_y, near_y
        damped_ys[count], min_widths[count], rows.integers[count] = damped_y, min_width, row
        x.floats[count] = near - (near - far) * (near_y / (near_y - damped_y))
        if x.floats[count] == near:
            _move_to_adjacent_float(x, count, far)
        is_inside = (x.floats[count] < near) != (x.floats[count] <= far)
        if not is_inside or (step > _SECANT_STEPS and step % 2 == 0):
            x.floats[count] = middle
        count += 1
    return count


@routine
def _move_to_adjacent_float(x: ArrayView, index: int, target: float) -> None:
    value = x.floats[index]
    if value == 0:
        x.floats[index] = _SMALLEST_FLOAT if target > 0 else -_SMALLEST_FLOAT
    else:
        x.integers[index] += 1 if (target > value) == (value > 0) else -1


def bracket_limits(
    x: ArrayView, y: ArrayView, grid: ArrayView, values: ArrayView, half_widths: ArrayView,
    is_searched: ArrayView, out: ArrayView, point_count: int,
) -> int:  # fmt: skip
    for row in range(x.row_count):
        points, level = grid[min(row, grid.row_count - 1)].floats, y.floats[row]
        curve = values[min(row, values.row_count - 1)].floats
        widths = half_widths[min(row, half_widths.row_count - 1)].floats
        flags = is_searched[min(row, is_searched.row_count - 1)].floats
        for side in range(2):
            direction, start, excluded = 2 * side - 1, x.floats[row], -1
            index = side * (point_count - 1)  # from the end of the grid, towards the root
            while 0 <= index < point_count and not direction * points[index] <= direction * start:
                if abs(curve[index] - level) > widths[index]:
                    excluded = index
                elif flags[index]:
                    start = points[index]
                index -= direction
            outer, inner = nan, start
            if excluded >= 0:
                outer = points[excluded]
                neighbor = points[min(max(excluded - direction, 0), point_count - 1)]
                inner = neighbor if direction * neighbor > direction * start else start
            out[0].floats[side * x.row_count + row] = outer
            out[1].floats[side * x.row_count + row] = inner
    return 0
