"""The reports of a piecewise polynomial: its pieces, its knots and the change at each knot."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.polynomial import chebyshev

from polylsq._core.dataset import Array, Batch, Floats, Metadata
from polylsq._core.model import MAX_TERMS
from polylsq._core.transforms import format_formula
from polylsq._core.x_axis import DAY, XAxis
from polylsq._output.formatting import (
    ELLIPSIS,
    Page,
    Rows,
    Summary,
    format_exactly,
    format_p_value,
    insert_ellipsis_row,
    select_head_and_tail,
    truncate_text,
)
from polylsq._output.pieces import (
    get_breakpoints,
    get_knot_positions,
    get_piece_row_counts,
    to_exact_position,
)
from polylsq._output.report.equation import format_fit_variable
from polylsq._output.report.fit import FitPage, build_term_rows, format_plus_minus
from polylsq._output.report.gram_fit import GramBatchReport, GramReport
from polylsq._output.report.messages import describe_scales
from polylsq._output.report.piece_equation import (
    format_rounded_position,
    get_trend,
    list_piece_equations,
    name_shared_columns,
    split_pieces,
)
from polylsq._output.tables import format_series_cells
from polylsq._regression.chebyshev import Curves
from polylsq._regression.inference import ErrorBasis, compute_p_values
from polylsq._regression.solving import Solution
lazy from polylsq._regression.knots.selection import MAX_AUTO_KNOTS

_MAX_LISTED_KNOTS = 6  # in the summary of a batch
_RESOLUTION = 1e-5  # of a position in a table, relative to the shorter piece beside it
_NEGLIGIBLE_CHANGE = 1e-9  # relative to its stderr: rounding noise, as between pooled steps
_JOINS = ("the curve may jump", "the value is continuous", "the value and slope are continuous")


class PiecewiseReport(GramReport):
    def list_formulas(self) -> list[str]:
        return list_piece_equations(self.solution, self.metadata)

    def build_tables(self) -> list[Rows]:
        solution = self.solution
        tables = [_build_piece_rows(solution, self.metadata, self.batch)]
        if solution.knot_counts[0]:
            tables.append(self._build_knot_rows())
        if names := name_shared_columns(solution, self.symbols):
            coef, stderr = solution.coef[0, list(names)], solution.stderr[0, list(names)]
            tables.append(build_term_rows(solution, list(names.values()), coef, stderr, self.level))
        if self.level is not None:
            tables.append(self._build_coefficient_rows())
        return tables

    def _build_coefficient_rows(self) -> Rows:
        """The polynomial terms of the first and last few pieces."""
        solution, size = self.solution, self.solution.model.degree + 1
        variable = format_fit_variable(solution, self.metadata)
        terms = ["1", variable, *(f"{variable}^{power}" for power in range(2, size))][:size]
        piece_count = int(solution.knot_counts[0]) + 1
        pieces = select_head_and_tail(piece_count)
        columns = (pieces[:, None] * solution.terms.piece.column_count + np.arange(size)).ravel()
        names = [f"piece {piece}: {term}" for piece in pieces for term in terms]
        coef, stderr = solution.coef[0, columns], solution.stderr[0, columns]
        rows = list(build_term_rows(solution, names, coef, stderr, self.level))
        if len(pieces) < piece_count:
            rows.insert(1 + len(names) // 2, [ELLIPSIS] + [""] * (len(rows[0]) - 1))
        return rows

    @cached_property
    def _knots(self) -> Floats:
        return np.asarray(get_knot_positions(self.solution)[0, : self.solution.knot_counts[0]])

    def _build_knot_rows(self) -> Rows:
        solution, pieces = self.solution, self.solution.model.pieces
        assert pieces
        indices = select_head_and_tail(len(self._knots))
        cells = [_format_breakpoint(solution, i + 1, self.metadata.x_axis) for i in indices]
        columns = {"knot": [position for position, _ in cells]}
        if pieces.is_searched:
            columns["95% interval"] = [interval for _, interval in cells]
        lowest_order = pieces.continuity + 1
        orders = range(lowest_order, max(lowest_order, min(solution.model.degree, 1)) + 1)
        for order in orders:
            changes, errors = _compute_changes(solution, order, indices, self._knots[indices, 0])
            changes = np.where(np.abs(changes) < _NEGLIGIBLE_CHANGE * errors, 0.0, changes)
            name = ("jump", "change of slope", f"change of derivative {order}")[min(order, 2)]
            columns[name] = list(map(format_plus_minus, changes, errors, strict=True))
        # A search chooses the largest change, which invalidates its t test.
        if len(orders) == 1 and not pieces.is_searched and (errors > 0).any():
            columns["p"] = list(map(format_p_value, compute_p_values(solution, changes, errors)[0]))
        rows = list(map(list, zip(*columns.values(), strict=True)))
        return [list(columns), *insert_ellipsis_row(rows, len(self._knots))]

    def _describe_terms(self) -> Summary:
        variable = format_fit_variable(self.solution, self.metadata)
        return [
            *_describe_knots(self.solution),
            ("coef", f"the fit's coef has a row for each piece, in powers of {variable}"),
            *_suggest_time_unit(self),
            *self._describe_seasonality(),
        ]


class PiecewiseBatchReport(GramBatchReport):
    """A table of the series, and then a table of their pieces."""

    def list_formulas(self) -> list[str]:
        return []

    def build_tables(self) -> list[Rows]:
        if not self.solution.is_fitted.any():
            return [self.build_rows()]
        return [self.build_rows(), _build_piece_rows(self.solution, self.metadata, self.batch)]

    def _iterate_polynomial_cells(self, subset: Solution) -> Iterator[tuple[str, list[str]]]:
        yield "knots", [f"{count:,}" for count in subset.knot_counts]

    def build_summary(self) -> Summary:
        pieces, lines = self.solution.model.pieces, _describe_knots(self.solution)
        assert pieces
        if knots := pieces.knots:
            is_long = len(knots) > _MAX_LISTED_KNOTS
            texts = [
                format_rounded_position(
                    knot, 0, self.metadata.x_axis, self.solution.model.x_transform
                )
                for knot in ((*knots[:3], *knots[-2:]) if is_long else knots)
            ]
            texts[3:3] = [ELLIPSIS] * is_long
            lines[0] = ("knots", f"given at {', '.join(texts)}")
        return lines + _suggest_time_unit(self) + super().build_summary()


def create_piecewise_page(solution: Solution, metadata: Metadata, batch: Batch) -> FitPage:
    if batch.shape:
        return PiecewiseBatchReport(solution, metadata, batch)
    return PiecewiseReport(solution, metadata)


class PiecewiseTrendReport(Page):
    """The pieces and knots of a fit's polynomial part."""

    def __init__(self, solution: Solution, metadata: Metadata, batch: Batch) -> None:
        self.page = create_piecewise_page(solution, metadata, batch)
        self.label_column_count = self.page.label_column_count

    def format_title(self) -> str:
        return f"trend of {self.page.format_title()}"

    def list_formulas(self) -> list[str]:
        return self.page.list_formulas()

    def build_tables(self) -> list[Rows]:
        return self.page.build_tables()

    def build_summary(self) -> Summary:
        return describe_scales(self.page.solution.model, self.page.metadata, "the terms")


def _build_piece_rows(solution: Solution, metadata: Metadata, batch: Batch) -> Rows:
    """The first and last few pieces of the fitted series."""
    pieces, degree, axis = solution.model.pieces, solution.model.degree, metadata.x_axis
    assert pieces
    piece_counts = (solution.knot_counts + 1) * solution.is_fitted
    bounds = np.append(0, piece_counts.cumsum())
    selected = select_head_and_tail(int(bounds[-1]))
    all_series = np.searchsorted(bounds, selected, "right") - 1
    has_intervals = bool(batch.shape and pieces.is_searched)  # a single fit has a table of knots
    header, rows = format_series_cells(batch, all_series)
    header += ["piece", "from", *["95% interval"] * has_intervals, "to", "rows"]
    header += [f"slope {_describe_unit(solution, metadata)}" if degree else "level"] * (degree <= 1)
    for row, series, index in zip(rows, all_series, selected - bounds[all_series], strict=True):
        single = solution.subset(slice(series, series + 1))
        is_reversed = solution.model.x_transform == "reciprocal"
        start, interval = _format_breakpoint(single, index + is_reversed, axis)
        end = _format_breakpoint(single, index + 1 - is_reversed, axis)[0]
        row += [str(index), start, *[interval] * has_intervals, end]
        row.append(f"{get_piece_row_counts(single)[0, index]:,}")
        if degree <= 1:  # the highest coefficient does not depend on the origin
            column = index * solution.terms.piece.column_count + degree
            row.append(format_plus_minus(single.coef[0, column], single.stderr[0, column]))
    return [header, *insert_ellipsis_row(rows, int(bounds[-1]))]


def _describe_unit(solution: Solution, metadata: Metadata) -> str:
    model = solution.model
    multiple = f"{format_exactly(model.unit)} " * (model.unit != 1)
    name = format_formula(model.x_transform, truncate_text(metadata.x_name))
    return f"per {model.unit_name or multiple + name}"


def _suggest_time_unit(page: FitPage) -> Summary:
    """Over days or years, slopes in the default unit of a second are too small to read."""
    solution = page.solution
    if solution.model.unit_name != "s" or not solution.model.degree:
        return []
    x = get_breakpoints(solution)[solution.is_fitted, :, 0]
    x = x[np.isfinite(x)]
    if not x.size or (days := np.ptp(x) / DAY) < 2:
        return []
    unit = "day" if days < 730 else "year"
    option = page.format_option("unit", unit)
    return [("unit", f"slopes are per second; for slopes per {unit}, give {option}")]


def _describe_knots(solution: Solution) -> Summary:
    pieces = solution.model.pieces
    assert pieces
    source, order = "found by search" if pieces.is_searched else "given", pieces.continuity
    if not solution.knot_counts.any():
        return [("knots", "none found" if pieces.knot_count else "none")]
    source += ", with the count chosen" * (pieces.knot_count == "auto")
    source += "; the errors allow for their positions" * (pieces.is_searched and order >= 0)
    text = _JOINS[order + 1] if order <= 1 else f"the derivatives up to {order} are continuous"
    lines = [("knots", source), ("joins", f"{text} at each knot (continuity {order})")]
    if pieces.knot_count == "auto" and solution.knot_counts.max() == MAX_AUTO_KNOTS:
        lines.insert(1, ("limit", f"auto stops at {MAX_AUTO_KNOTS} knots, so more may fit better"))
    return lines


def _format_breakpoint(solution: Solution, index: int, axis: XAxis) -> tuple[str, str]:
    """The start of a piece or the highest x, and its interval, with the digits that matter."""
    breakpoints, pieces = get_breakpoints(solution)[0], solution.model.pieces
    assert pieces
    widths = np.diff(breakpoints[max(index - 1, 0) : index + 2], axis=0).sum(axis=1)
    resolution = _RESOLUTION * widths.min(initial=math.inf, where=widths > 0)

    transform = solution.model.x_transform

    def format_pair(pair: Floats, step: float) -> str:
        return format_rounded_position(to_exact_position(pair), step, axis, transform)

    position = format_pair(breakpoints[index], resolution if axis.kind == "number" else 0)
    if not (pieces.is_searched and 0 < index <= solution.knot_counts[0]):
        return position, ""
    knot, low, high = get_knot_positions(solution)[0, index - 1]
    if math.isnan(width := (high - low).sum()):
        return position, "unknown"
    resolution = max(width / 20, resolution)
    if pieces.continuity >= 0:  # a jump is at a row, whose x is exact
        position = format_pair(knot, resolution)
    if transform == "reciprocal":
        low, high = high, low
    return position, f"{format_pair(low, resolution)} to {format_pair(high, resolution)}"


@np.errstate(all="ignore")
def _compute_changes(
    solution: Solution, order: int, indices: Array, knots: Floats
) -> tuple[Floats, Floats]:
    """The discontinuity of a derivative at the knots with these `indices`, and its stderr."""
    trend, size = get_trend(solution), solution.model.degree + 1

    def evaluate_stack(pieces: Curves) -> Floats:
        u = ((knots[:, 0] - pieces.anchor - pieces.centre) + knots[:, 1]) * pieces.scale
        stacks = pieces.coefficients.reshape(len(u), -1, size)
        values = np.einsum("kjc,kc->jk", stacks, chebyshev.chebvander(u, size - 1))
        return np.asarray(np.ldexp(values, pieces.exponent.astype(np.int32)))

    def subtract_sides(curves: Curves) -> Floats:
        pieces = split_pieces(curves)
        return evaluate_stack(pieces.subset(indices + 1)) - evaluate_stack(pieces.subset(indices))

    (changes,) = subtract_sides(trend.differentiate(trend.curves, order))
    if solution.solver.terms.parameter_count > MAX_TERMS:  # no covariance between pieces
        return changes, np.full_like(changes, np.nan)
    terms, factors, scales = ErrorBasis.from_solution(trend, order, is_pointwise=False)
    components = subtract_sides(terms)
    return changes, scales * np.hypot.reduce(
        factors[0] @ components if len(factors) else components
    )
