"""The knots and the pieces of each series, as arrays for tables, JSON, reports and plots.

A position is a double-double, on a last axis of length 2. It is NaN where a series has none.
"""

from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.pieces import LOW_OFFSET, POSITION_REMAINDER
from polylsq._core.transforms import restore_inputs, restore_interval
from polylsq._core.x_axis import XAxis
from polylsq._regression.normal_equations import sum_exactly
from polylsq._regression.piecewise.equations import PiecewiseEquations
from polylsq._regression.solving import Solution
lazy from polylsq._output.estimates import convert_knots, convert_positions


def get_piecewise_equations(solution: Solution) -> PiecewiseEquations:
    assert isinstance(solution.equations, PiecewiseEquations)
    return solution.equations


def get_piece_row_counts(solution: Solution) -> Array:
    """Shape (series, pieces)."""
    return get_piecewise_equations(solution).piece_row_counts


def get_breakpoints(solution: Solution) -> Floats:
    """Each series' lowest x, knots and highest x: shape (series, pieces + 1, 2)."""
    equations = get_piecewise_equations(solution)
    ends, knots = equations.ranges[:, 0], equations.knot_fields[..., :LOW_OFFSET]
    positions = np.concatenate([ends[:, :1], knots, np.full_like(ends[:, :1], np.nan)], axis=1)
    positions[np.arange(len(ends)), equations.knot_counts + 1] = ends[:, 1]
    return np.where(np.isfinite(positions[..., :1]), positions, np.nan)


def get_knot_positions(solution: Solution) -> Floats:
    """Each knot, and then its two confidence limits: shape (series, knots, 3, 2)."""
    fields = get_piecewise_equations(solution).knot_fields
    positions = np.repeat(fields[:, :, None, :LOW_OFFSET], 3, axis=2)
    positions[:, :, 1:, POSITION_REMAINDER] += fields[..., LOW_OFFSET:]
    return np.where(np.isfinite(positions).all(axis=-1, keepdims=True), positions, np.nan)


def restore_knots(name: str, knots: Floats) -> Floats:
    """Convert transformed knots, each followed by its limits on the last axis, to values of x."""
    limits = restore_interval(name, *np.moveaxis(knots, -1, 0))
    return np.stack([restore_inputs(name, knots[..., 0]), *limits], axis=-1)


def to_exact_position(pair: Floats) -> Fraction | float:
    return sum_exactly(0, *pair.tolist())


def build_piece_columns(solution: Solution, axis: XAxis) -> tuple[Array, Array, dict[str, Array]]:
    """The series, the index and the range of each piece that a series has.

    After a search, `start_low` and `start_high` are the confidence limits of the knot at `start`.
    """
    breakpoints, pieces = get_breakpoints(solution), solution.model.pieces
    assert pieces
    positions = {"start": breakpoints[:, :-1], "end": breakpoints[:, 1:]}
    transform = solution.model.x_transform
    if is_reversed := transform == "reciprocal":
        positions = {"start": positions["end"], "end": positions["start"]}
    if pieces.is_searched:
        padding = (0, 0), (0, 1) if is_reversed else (1, 0), (0, 0), (0, 0)
        knots = np.pad(get_knot_positions(solution), padding, constant_values=np.nan)
        positions |= {"start_low": knots[:, :, 1], "start_high": knots[:, :, 2]}
    series, indices = np.nonzero(
        np.arange(breakpoints.shape[1] - 1) <= solution.knot_counts[:, None]
    )
    columns = {
        name: convert_positions(values[..., 0], values[..., 1], solution, axis)[series, indices]
        for name, values in positions.items()
    }
    if transform:
        if pieces.is_searched:
            limits = restore_knots(transform, knots.sum(axis=-1))[series, indices]
            columns |= {"start_low": limits[:, 1], "start_high": limits[:, 2]}
        columns |= {name: restore_inputs(transform, columns[name]) for name in ("start", "end")}
    return series, indices, {"piece": indices} | columns


def build_knot_fields(solution: Solution, axis: XAxis, shape: tuple[int, ...]) -> dict[str, Array]:
    """The JSON members for the knots and pieces of a batch of this `shape`."""
    knot_count = None if shape else int(solution.knot_counts[0])
    positions = _convert_to_json_positions(get_knot_positions(solution)[:, :knot_count], axis)
    if solution.model.x_transform:
        parts = convert_knots(solution, axis), convert_knots(solution, axis, has_limits=True)
        positions = np.dstack(parts)[:, :knot_count]
    fields = {
        "knots": positions[..., 0],
        "knot_intervals": positions[..., 1:],
        "piece_n": get_piece_row_counts(solution)[:, : positions.shape[1] + 1],
    }
    return {name: values.reshape(shape + values.shape[1:]) for name, values in fields.items()}


def _convert_to_json_positions(positions: Floats, axis: XAxis) -> Array:
    """Numbers, or times as text with None for a missing one."""
    if axis.kind == "number":
        return np.asarray(positions.sum(axis=-1))
    texts = [
        None if np.isnan(pair[0]) else axis.format_position(to_exact_position(pair))
        for pair in positions.reshape(-1, 2)
    ]
    return np.array(texts, object).reshape(positions.shape[:-1])
