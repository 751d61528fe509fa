"""Describes why a piecewise polynomial has no fit, with the range of the piece that failed."""

from fractions import Fraction

from polylsq._core.dataset import Metadata
from polylsq._core.messages import format_count
from polylsq._core.pieces import LOW_OFFSET
from polylsq._core.transforms import restore_position
from polylsq._kernels.regression import records
from polylsq._regression.fit_status import FitStatus
from polylsq._regression.knots.search import MAX_SEARCHED_KNOTS
from polylsq._regression.normal_equations import sum_exactly
from polylsq._regression.piecewise.equations import PiecewiseEquations
from polylsq._regression.solving import Solution


def describe_piece_failure(
    solution: Solution, series: int, metadata: Metadata, dropped_text: str
) -> str | None:
    """Return None for a status whose message does not depend on the pieces."""
    equations, status = solution.equations, solution.get_status(series)
    assert isinstance(equations, PiecewiseEquations)
    if status == FitStatus.COLLINEAR:
        return (
            "the terms are collinear: the pieces and the other terms reproduce a seasonal term or "
            "a covariate on these rows, or nearly so; omit it, or use fewer knots"
        )
    if status == FitStatus.NOT_ROBUST:
        return None
    pieces, degree = solution.model.pieces, solution.model.degree
    if pieces and equations.knot_counts[series] < pieces.required_count:
        min_rows = pieces.get_min_rows(degree)
        return (
            f"knot_count={pieces.knot_count} needs {pieces.required_count + 1} pieces, each with "
            f"{format_count(min_rows, 'row')} and {degree + 1} distinct x at degree {degree}, and "
            f"there are {format_count(int(equations.row_counts[series]), 'row')}{dropped_text}; "
            f"use a lower knot_count or {'min_piece_rows' if min_rows > degree + 1 else 'degree'}"
        )
    if not equations.knot_counts[series]:
        return (
            f"even one piece is underdetermined at degree {degree}: too few distinct x in "
            f"{format_count(int(equations.row_counts[series]), 'row')}{dropped_text}; "
            "use a lower degree"
        )
    fields = equations.knot_fields[series, : equations.knot_counts[series], :LOW_OFFSET]
    knots = [sum_exactly(0, *pair) for pair in fields.tolist()]
    (low, high), index = equations.get_exact_range(series, 0), solution.max_term_counts[series]
    transform = solution.model.x_transform

    def format_x(x: Fraction | float) -> str:
        return metadata.x_axis.format_position(restore_position(transform, x))

    def format_range(*ends: Fraction | float) -> str:
        return " to ".join(map(format_x, ends[::-1] if transform == "reciprocal" else ends))

    if outside := [knot for knot in knots if not low < knot <= high]:
        side = "before" if (outside[0] <= low) != (transform == "reciprocal") else "after"
        remedy = "give only knots inside that range, without its ends"
        if len(knots) == 1 and knots[0] in range(1, MAX_SEARCHED_KNOTS + 1):
            remedy += f", or knot_count={knots[0]:.0f} for that number of knots"
        return (
            f"the piece {side} the knot at {format_x(outside[0])} has no rows{dropped_text}, as "
            f"{metadata.x_name} ranges from {format_range(low, high)}; {remedy}"
        )
    start, stop = [low, *knots, high][index : index + 2]
    piece = f"the piece from {format_range(start, stop)}"
    if not (row_count := int(equations.piece_records[series, index, records.COUNT])):
        return f"{piece} has no rows{dropped_text}; remove or move one of its knots"
    return (
        f"{piece} is underdetermined at degree {solution.model.degree}: it has "
        f"{format_count(row_count, 'row')}{dropped_text}, with too few distinct x there and in the "
        "pieces beside it; remove or move a knot, or use a lower degree"
    )
