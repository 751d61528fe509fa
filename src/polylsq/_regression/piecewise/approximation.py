"""Approximation of a table or a function by few continuous pieces, within a tolerance.

`segmentation` finds the pieces. A spline on their knots, fitted to samples of them, reproduces them
as an ordinary `Solution`. Its error is then measured as that of a single polynomial is. If rounding
or the function's values between the nodes exceed the limit, the search repeats with a lower one.
"""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Array, Block, Dataset, Floats, Metadata
from polylsq._core.errors import DataError
from polylsq._core.model import Model
from polylsq._core.options import EQUAL_NOISE
from polylsq._core.pieces import MAX_KNOTS, Pieces
from polylsq._core.x_axis import simplify_fraction
from polylsq._regression.accumulation import accumulate_dataset
from polylsq._regression.piecewise.segmentation import Piece, Segmenter
from polylsq._regression.polynomial.approximation import (
    Candidate,
    FunctionTarget,
    Rounding,
    TableTarget,
)
from polylsq._regression.solving import Solution

_MARGIN = 1e-3  # of the limit, left for the rounding in any language that the curve is exported to
_MAX_ATTEMPTS = 8
_MAX_REFINEMENTS = 20  # of a function's nodes
_NODES_PER_TERM = 16  # that a piece of a function needs


class UnreachableError(DataError):
    """The message is the cause and the remedy."""


def search_pieces(
    target: TableTarget, model: Model, lowest_degree: int, limit: float, rounding: Rounding
) -> Candidate:
    """Return few pieces whose total error is within `limit`, or else those of the last attempt.

    Their degree is the lowest from `lowest_degree` that needs no more pieces than `model.degree`.
    """
    tolerance = limit * (1 - _MARGIN) - target.resolution
    for _ in range(_MAX_ATTEMPTS):
        segmenter, pieces = _segment_target(target, model.degree, tolerance)
        for degree in reversed(range(lowest_degree, model.degree)):
            lower = replace(segmenter, degree=degree)
            if not (lower_pieces := lower.find_complete_pieces(len(pieces))):
                break
            segmenter, pieces = lower, lower_pieces
        solution = _solve_spline(target, model, segmenter, segmenter.balance_pieces(pieces))
        candidate = Candidate(solution, target.measure_error(solution), rounding(solution))
        if candidate.total <= limit * (1 - _MARGIN / 2):
            break
        overshoot = max(candidate.error - tolerance, 0)
        tolerance = min(limit - 1.25 * (candidate.rounding + overshoot), tolerance) * (1 - _MARGIN)
        if tolerance < limit / 100:
            break
    return candidate


def _segment_target(
    target: TableTarget, degree: int, tolerance: float
) -> tuple[Segmenter, list[Piece]]:
    """Find the pieces. A function is sampled more densely until each piece has enough nodes."""
    if tolerance < 2 * np.spacing(np.abs(target.y).max()):
        raise UnreachableError("rounding in float64 limits the accuracy; allow a larger error")
    node_count = _NODES_PER_TERM * (degree + 1)
    for _ in range(_MAX_REFINEMENTS):
        segmenter = _create_segmenter(target, degree, tolerance)
        x, pieces = segmenter.x, segmenter.find_pieces(MAX_KNOTS + 1)
        if (last := pieces[-1].last) < len(x) - 1:
            raise UnreachableError(
                f"{MAX_KNOTS:,} knots, the limit, reach only {_format_x(target, x[last])}"
                "; allow a larger error, raise max_degree, or use fit if y is noisy"
            )
        sparse = [piece for piece in pieces if piece.last - piece.first < node_count]
        if not (sparse and isinstance(target, FunctionTarget)):
            return segmenter, pieces
        # The knots will move, so a piece that has barely enough nodes gets more too.
        ends = x[np.array([p[:2] for p in pieces if p.last - p.first < 2 * node_count])]
        target.add_nodes(_spread_nodes(ends[:, 0], ends[:, 1], 2 * node_count))
        if len(target.x) == len(x):
            break
    raise UnreachableError(
        f"the function jumps or is too steep near {_format_x(target, x[sparse[0].first])}; "
        "allow a larger error, or approximate each side separately"
    )


def _create_segmenter(target: TableTarget, degree: int, tolerance: float) -> Segmenter:
    """Sort the rows. Those at one x become their midrange, with a smaller tolerance."""
    order = np.argsort(target.x, kind="stable")
    x, y = target.x[order], target.y[order]
    if x.dtype.kind == "f" or max(-int(x[0]), int(x[-1])) < 2**53:
        x = x.astype(float)
    starts = np.flatnonzero(np.append(True, x[1:] != x[:-1]))
    lows, highs = np.minimum.reduceat(y, starts) / 2, np.maximum.reduceat(y, starts) / 2
    x, spreads = x[starts], highs - lows
    if spreads.max() >= tolerance:
        raise UnreachableError(
            f"the rows at {_format_x(target, x[spreads.argmax()])} differ by "
            f"{2 * spreads.max():.3g}; allow a larger error, or use fit if y is noisy"
        )
    return Segmenter(x, lows + highs, tolerance - spreads, degree)


def _spread_nodes(lows: Array, highs: Array, interval_count: int) -> Array:
    """A row of Chebyshev points for each interval, with the dtype of its ends."""
    fractions: Floats = np.sin(np.linspace(0, np.pi / 2, interval_count + 1)[:-1]) ** 2
    if lows.dtype.kind == "f":
        steps = (highs / 2 - lows / 2)[:, None] * fractions
        nodes = np.minimum(lows[:, None] + steps + steps, highs[:, None])
    else:
        steps = (highs - lows).view(np.uint64)[:, None] * fractions
        nodes = lows[:, None] + steps.round().astype(np.uint64).view(lows.dtype)
    return np.column_stack([nodes, highs])


def _solve_spline(
    target: TableTarget, model: Model, segmenter: Segmenter, pieces: list[Piece]
) -> Solution:
    """The table itself cannot serve as the samples, because a piece may have only two rows."""
    ends = segmenter.x[[*(piece.first for piece in pieces), -1]]
    x = _spread_nodes(ends[:-1], ends[1:], 2 * segmenter.degree)
    y = np.concatenate(list(map(segmenter.evaluate, pieces, x, strict=True)))
    knots = tuple(_convert_to_position(target, knot) for knot in ends[1:-1])
    model = model._replace(degree=segmenter.degree, pieces=Pieces(0, knots))
    metadata = Metadata(x_axis=target.dataset.metadata.x_axis)
    samples = Dataset((Block(x.ravel(), y, tick=target.tick),), metadata)
    solution = Solution(accumulate_dataset(samples, model, target.threads), model, EQUAL_NOISE)
    if solution.get_status():
        narrowest = ends[np.diff(ends).argmin()]
        raise UnreachableError(
            f"the piece at {_format_x(target, narrowest)} is too narrow for the precision of x; "
            "allow a larger error, lower max_degree, or subtract the first value from x"
        )
    return solution


def _convert_to_position(target: TableTarget, x: np.generic) -> Fraction | float:
    if target.dataset.metadata.x_axis.kind == "number":
        return int(x) if isinstance(x, np.integer) else float(x)
    return simplify_fraction(Fraction(x.item()) * Fraction(target.tick))


def _format_x(target: TableTarget, x: np.generic) -> str:
    position = _convert_to_position(target, x)
    return f"x = {target.dataset.metadata.x_axis.format_position(position)}"
