"""`approximate` and `Approximation`: a polynomial that replaces a function or a table."""

import math
from typing import Any, Literal, Unpack

lazy from matplotlib.figure import Figure

from polylsq._api.curve import Curve
from polylsq._api.functions import check_read_keywords
from polylsq._core.dataset import SINGLE_SERIES, Dataset, Metadata
from polylsq._core.errors import DataError
from polylsq._core.model import MAX_DEGREE, Model, ModelOptions
from polylsq._core.model_building import build_model
from polylsq._core.options import EQUAL_NOISE, DataOptions, ReadKeywords, parse_thread_count
from polylsq._core.pieces import MAX_PIECE_DEGREE
from polylsq._core.rows import concatenate_blocks
from polylsq._core.validation import as_list, parse_integer, parse_real
from polylsq._input.loading import build_dataset, check_single_variable
from polylsq._input.reloading import reload_dataset
from polylsq._output.codegen import build_overflow_error, compute_code_error
from polylsq._output.codegen.arguments import Accuracy
from polylsq._output.codegen.options import validate_dtype
from polylsq._output.formatting import format_upper_bound
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.polynomial.approximation import (
    Candidate,
    FunctionTarget,
    Rounding,
    SearchFailure,
    TableTarget,
    approximate_at_degree,
    discard_noise,
    search_lowest_degree,
)
from polylsq._regression.solving import Solution
lazy from polylsq._api.json_values import to_json_object
lazy from polylsq._output.formatting import Page
lazy from polylsq._output.plot.fit import plot_approximation
lazy from polylsq._output.report.fit import ApproximationReport
lazy from polylsq._regression.piecewise.approximation import UnreachableError, search_pieces

_DEFAULT_PIECE_DEGREE = 3
_OSCILLATION_WARNING = (
    "the rows are too few or too unevenly spaced for degree {}, which may oscillate far from them "
    "in between. Plot the curve, or use a lower degree"
)


class Approximation(Curve):
    """The polynomial or the pieces that replace a function or a table, and their maximum error.

    It has no random error, so its integral has a standard error of 0.
    """

    __module__ = "polylsq"
    __slots__ = ("_accuracy", "_max_error", "_row_counts")

    def __init__(
        self, candidate: Candidate, metadata: Metadata, accuracy: Accuracy, rows: NormalEquations
    ) -> None:
        super().__init__(discard_noise(candidate.solution), metadata, SINGLE_SERIES, 0)
        self._accuracy, self._max_error = accuracy, candidate.total
        self._row_counts = int(rows.row_counts[0]), int(rows.dropped_counts[0])

    @property
    def max_error(self) -> float:
        """The maximum error on the interval or at the rows; with `dtype`, of the exported code."""
        return self._max_error

    @property
    def dtype(self) -> str | None:
        return self._accuracy.dtype

    @property
    def warnings(self) -> list[str]:
        """The warnings about the input rows, as shown at the top of the report."""
        return list(self._metadata.warnings)

    def plot(
        self, x: Any = None, y: Any = None, *, data: Any = None, pyplot: bool = True
    ) -> Figure:
        """Draw the curve and its error. Give the function again, or x and y, or `data`.

        With `pyplot=False`, the figure is created without a GUI backend.
        """
        dataset = self._select_rows(x, y, data)
        return plot_approximation(self._solution, dataset, self._max_error, callable(x), pyplot)

    def to_dict(self) -> dict[str, Any]:
        """The members and the valid `x_range` as JSON-compatible values, as in `Fit.to_dict`."""
        metadata, solution, axis = self._metadata, self._solution, self._metadata.x_axis
        format_x: Any = axis.to_scalar if axis.kind == "number" else axis.format_position
        members = {name: getattr(self, name) for name in ("degree", "max_error", "dtype", "coef")}
        members |= {
            "origin": format_x(solution.origin),
            "unit": self.unit,
            "x": metadata.x_name,
            "y": metadata.y_name,
            "x_range": list(map(format_x, solution.equations.get_exact_x_range(0))),
            "n": self._row_counts[0],
            "n_dropped": self._row_counts[1],
        }
        if pieces := solution.model.pieces:
            members["knots"] = list(map(format_x, pieces.knots))
        return to_json_object(members)

    def __repr__(self) -> str:
        return self._build_page().format_text()

    def _repr_html_(self) -> str:
        return self._build_page().format_html()

    def _get_accuracy(self) -> Accuracy:
        return self._accuracy

    def _build_page(self) -> Page:
        return ApproximationReport(
            self._solution, self._metadata, self._accuracy, self._max_error, *self._row_counts
        )

    def _select_rows(self, x: Any, y: Any, data: Any) -> Dataset:
        metadata, is_function = self._metadata, callable(x)
        if is_function and y is None and data is None and metadata.x_axis.kind == "number":
            low, high = map(float, self._solution.equations.get_exact_x_range(0))
            return FunctionTarget(x, low, high, None).dataset
        if data is not None:
            x = metadata.column_names.x if x is None else x
            y = metadata.column_names.y if y is None else y
        if is_function or x is None or y is None:
            raise TypeError("an approximation holds no rows; give its function alone, or x and y")
        metadata = metadata._replace(noise=EQUAL_NOISE)
        return reload_dataset(metadata, SINGLE_SERIES, x, y, data, None)[0]


def approximate(
    x: Any = None,
    y: Any = None,
    degree: int | None = None,
    *,
    max_error: float | None = None,
    max_degree: int | None = None,
    knot_count: Literal["auto"] | None = None,
    dtype: Any = None,
    data: Any = None,
    origin: Any = None,
    unit: Any = None,
    epoch: Literal["s", "ms", "us", "ns"] | None = None,
    missing: Literal["drop", "raise"] = "drop",
    missing_values: Any = None,
    x_range: Any = None,
    threads: int | None = None,
    **read_keywords: Unpack[ReadKeywords],
) -> Approximation:
    """The least-squares polynomial of a function on an interval, or of a table.

    Call it as `approximate(func, (a, b), ...)`, or with x, y and `data` as in `fit`. The function
    may take arrays, or only one number. The options not listed here are those of `fit`.

    Args:
        degree: A fixed degree, in place of `max_error`.
        max_error: Take the lowest degree, up to `max_degree` (100), whose maximum absolute error
            is no more than this: anywhere on the interval, or at the table's rows.
        knot_count: "auto" for continuous pieces, each as long as `max_error` allows. Their degree
            is `degree`, or the lowest up to `max_degree` (3) that needs no more pieces.
        dtype: "float32" or "float64". The error is then that of the exported C or Python, with
            all its rounding in this arithmetic.

    Raises:
        DataError: No degree meets `max_error`, and the message gives the best found; or the
            function has no finite value at some x.
    """
    if read_keywords:
        _reject_spline_options(read_keywords)
        check_read_keywords(read_keywords, data, approximate)
    if knot_count is None:
        error_limit, highest_degree = _parse_degree_options(max_error, degree, max_degree)
    else:
        error_limit, highest_degree = _parse_piece_options(
            knot_count, max_error, degree, max_degree
        )
    dtype, threads = validate_dtype(dtype), parse_thread_count(threads)
    target: TableTarget
    if callable(x):
        table_options = data, epoch, missing_values, x_range
        if missing != "drop" or any(option is not None for option in table_options):
            raise ValueError(
                "data, epoch, missing, missing_values and x_range are for a table, not a function"
            )
        target = FunctionTarget(x, *_parse_interval(y), threads)
    else:
        options = DataOptions(
            data,
            epoch=epoch,
            missing=missing,
            missing_values=missing_values,
            x_range=x_range,
            read_options=read_keywords,
        )
        target = TableTarget(_load_rows(build_dataset(x, y, options)), threads)
    metadata = target.dataset.metadata
    model = build_model(ModelOptions(highest_degree, origin=origin, unit=unit), metadata)

    def compute_rounding_error(solution: Solution) -> float:
        return compute_code_error(solution, metadata.x_axis, dtype) if dtype else 0.0

    if error_limit is None:
        candidate = approximate_at_degree(target, model, compute_rounding_error)
        if not target.is_stable(candidate, 0):
            warning = _OSCILLATION_WARNING.format(highest_degree)
            metadata = metadata._replace(warnings=(*metadata.warnings, warning))
    elif knot_count is not None:
        candidate = _search_pieces(
            target, model, degree, error_limit, compute_rounding_error, dtype
        )
    else:
        search_result = search_lowest_degree(target, model, error_limit, compute_rounding_error)
        if isinstance(search_result, SearchFailure):
            raise _build_unreachable_error(search_result, error_limit, highest_degree, dtype)
        candidate = search_result
    if math.isinf(candidate.rounding):
        raise build_overflow_error(str(dtype))
    accuracy = Accuracy(candidate.error, not callable(x), error_limit, dtype)
    # The solution of pieces is fitted to samples of them, so it does not count the table's rows.
    rows = candidate.solution.equations if knot_count is None else target.accumulate_moments(0)
    return Approximation(candidate, metadata, accuracy, rows)


def _search_pieces(
    target: TableTarget, model: Model, degree: int | None, error_limit: float, rounding: Rounding,
    dtype: str | None,
) -> Candidate:  # fmt: skip
    approximate_at_degree(target, model._replace(degree=0), rounding)  # raises for invalid rows
    if target.x.min() == target.x.max():
        raise DataError("knot_count needs 2 distinct x values, found 1; omit knot_count")
    lowest_degree = 1 if degree is None else model.degree
    prefix = f"max_error {error_limit!r} cannot be met"
    try:
        candidate = search_pieces(target, model, lowest_degree, error_limit, rounding)
    except UnreachableError as error:
        raise DataError(f"{prefix}: {error}") from None
    if error_limit < candidate.total < math.inf:
        raise DataError(
            f"{prefix}: the best found is {format_upper_bound(candidate.total)}; rounding in "
            f"{dtype or 'float64'} limits the accuracy; {'use float64, ' * (dtype == 'float32')}"
            "allow that error, or narrow the range"
        )
    return candidate


def _reject_spline_options(keywords: ReadKeywords) -> None:
    for name in ("knots", "continuity", "min_piece_rows", "monotonic"):
        if name in keywords:
            raise TypeError(
                f"{name} is an option of fit, not of approximate, where knot_count='auto' chooses "
                "the knots and only the values of the pieces join; use fit, or omit it"
            )


def _parse_piece_options(
    knot_count: Any, max_error: Any, degree: Any, max_degree: Any
) -> tuple[float, int]:
    """The error limit, and the highest degree of a piece."""
    if not (isinstance(knot_count, str) and knot_count == "auto"):
        raise ValueError(
            f"knot_count must be 'auto', not {knot_count!r}, because max_error determines the "
            "number of knots; for a given number, use fit"
        )
    if max_error is None:
        raise ValueError("knot_count='auto' extends each piece as far as max_error; give max_error")
    if degree is not None and max_degree is not None:
        raise ValueError("give degree or max_degree for the pieces, not both")
    name, value = ("max_degree", max_degree) if degree is None else ("degree", degree)
    value = _DEFAULT_PIECE_DEGREE if value is None else value
    return _parse_error_limit(max_error), parse_integer(
        value, f"{name} with knot_count", 1, MAX_PIECE_DEGREE
    )


def _parse_error_limit(max_error: Any) -> float:
    if (limit := float(parse_real(max_error, "max_error"))) <= 0:
        raise ValueError(f"max_error must be positive, not {max_error!r}")
    return limit


def _parse_degree_options(max_error: Any, degree: Any, max_degree: Any) -> tuple[float | None, int]:
    """The error limit, if there is one, and the highest degree to fit."""
    if (max_error is None) == (degree is None):
        raise ValueError("give either max_error, for the lowest degree that meets it, or degree")
    if degree is not None:
        if max_degree is not None:
            raise ValueError("max_degree limits the search for max_error; it cannot go with degree")
        return None, parse_integer(degree, "degree", 0, MAX_DEGREE)
    limit = _parse_error_limit(max_error)
    highest_degree = MAX_DEGREE if max_degree is None else max_degree
    return limit, parse_integer(highest_degree, "max_degree", 0, MAX_DEGREE)


def _parse_interval(interval: Any) -> tuple[float, float]:
    if len(ends := as_list(interval)) != 2:
        raise TypeError("a function needs its interval, as in approximate(func, (a, b), ...)")
    low, high = (float(parse_real(end, "each end of the interval")) for end in ends)
    if not low < high:
        raise ValueError(f"the interval (a, b) must have a < b, not ({low!r}, {high!r})")
    return low, high


def _load_rows(dataset: Dataset) -> Dataset:
    """Read the rows into memory, because the search makes many passes over them."""
    check_single_variable(dataset.metadata, "approximate")
    if dataset.batch.shape:
        raise DataError(f"y has several series, {dataset.batch.shape}; approximate one at a time")
    return Dataset((concatenate_blocks(dataset),), dataset.get_final_metadata())


def _build_unreachable_error(
    failure: SearchFailure, error_limit: float, highest_degree: int, dtype: str | None
) -> DataError:
    if math.isinf(failure.best.rounding):
        return build_overflow_error(str(dtype))
    remedies = "allow that error, or narrow the range"
    if failure.cause != "rounding" or failure.unstable:
        remedies = f"use pieces with knot_count='auto' (--knot-count auto), {remedies}"
    if failure.unstable:
        degree = failure.unstable.solution.model.degree
        cause = f"degree {degree} meets it at the rows, but may oscillate far from them in between"
        remedies = f"give that degree to take it, add rows, {remedies}"
    elif failure.cause == "rows":
        cause = "the rows are too few or too unevenly spaced for a higher degree"
    elif failure.cause == "rounding":
        cause = f"rounding in {dtype or 'float64'} limits the accuracy"
        remedies = "use float64, " * (dtype == "float32") + remedies
    else:
        cause = f"the search ends at degree {highest_degree}"
        remedies = "raise max_degree, " * (highest_degree < MAX_DEGREE) + remedies
    return DataError(
        f"max_error {error_limit!r} cannot be met: "
        f"the best found is {format_upper_bound(failure.best.total)}, "
        f"at degree {failure.best.solution.model.degree}; {cause}; {remedies}"
    )
