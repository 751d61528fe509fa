"""The error for a result of `smooth` or `track` in which no row has a value."""

from collections import Counter
from fractions import Fraction

import numpy as np

from polylsq._core.errors import DataError
from polylsq._core.rows import as_floats
from polylsq._core.sequences import Length
from polylsq._output.formatting import format_number
from polylsq._output.report.sequence import format_length, format_status_counts
from polylsq._output.sequence import SequenceResult
from polylsq._regression.ordering import SortedRows


def create_empty_error(counts: Counter[str], explanation: str) -> DataError:
    return DataError(f"no row has a result: {format_status_counts(counts)}; {explanation}")


def explain_empty_result(result: SequenceResult, span: Length | None = None) -> str:
    """`span` is the width of the windows in x, if they have one."""
    rows, degree = result.measured_rows or result.sorted_rows, result.model.degree
    if not len(rows.runs.x):
        return "check the columns and x_range (--x-range)"
    requirement = f"degree {degree} needs measurements at {degree + 1} or more distinct x"
    if result.is_track:
        return f"{requirement} in a window or track"
    if not rows.runs.find_measurements().any():
        return "every y is missing or invalid; check the column, its weights and missing_values"
    if "ill-conditioned" in result.count_statuses():
        return "lower the degree, or list any huge fill value in missing_values"
    if result.has_points:
        return "no point of at has a valid window; move the points nearer to the rows"
    if "process_noise" in result.settings:
        return f"{requirement} in a series"
    spacing = _compute_median_spacing(rows) if span else None
    if span is None or spacing is None or span > spacing * 2 * (degree + 1):
        return f"{requirement} in a window ({result.method}); widen it or lower the degree"
    axis = rows.metadata.window_axis
    return (
        f"span is {format_length(span, axis)}, but the median spacing of the rows is "
        f"{format_length(spacing, axis)} and {requirement} in a window; give a span of "
        f"{format_length(spacing * 2 * (degree + 1), axis)} or more, or a window in rows"
    )


def _compute_median_spacing(rows: SortedRows) -> Length | None:
    """The median distance between consecutive distinct x with a measurement, within a run."""
    runs = rows.runs
    indices = np.flatnonzero(runs.find_measurements().any(1))
    is_same_run = np.diff(runs.bounds.searchsorted(indices, "right")) == 0
    gaps = as_floats(np.diff(runs.x[indices]))[is_same_run]
    if not len(gaps := gaps[gaps > 0]):
        return None
    spacing = Fraction(float(np.median(gaps))) * rows.replace_x_with_order_by().step
    is_number = rows.metadata.window_axis.kind == "number"
    return Fraction(format_number(float(spacing), 3)) if is_number else spacing
