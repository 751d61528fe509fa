"""`smooth` for a Dask array whose chunks each hold whole series, with lazy results.

One task smooths one chunk, and returns a dict of arrays. Each member of the result takes one item
of those dicts, so members that are computed together share the tasks.
"""

import operator
from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, NamedTuple
lazy import html

import numpy as np
lazy import polars as pl

from polylsq._api.point_rows import get_x_range
from polylsq._api.smooth import SmoothEstimate
from polylsq._api.smooth_methods import Smoother
from polylsq._core.dataset import SINGLE_SERIES, Array, Block, Dataset, Metadata, Points
from polylsq._core.errors import DataError
from polylsq._core.libraries import is_dask_array
from polylsq._core.model import Model
from polylsq._core.options import RowSelection
from polylsq._core.rows import create_empty_predictors
from polylsq._core.sequences import Window
from polylsq._core.shards import Shards
from polylsq._core.threads import reject_thread_count
from polylsq._core.x_axis import XAxis
from polylsq._input.loading import LoadedRows
from polylsq._input.smooth_points import parse_points
from polylsq._output.estimates import convert_to_axis_type
from polylsq._output.report.empty import create_empty_error
from polylsq._output.report.sequence import format_title, list_input_warnings
from polylsq._output.report.smooth import compute_findings
from polylsq._output.sequence import SequenceResult
from polylsq._regression.ordering import SortedRows


class _ShardSummary(NamedTuple):
    status_counts: Counter[str]
    chosen: dict[str, Array]
    has_values: bool
    has_measurements: bool
    empty_explanation: str
    findings: Array
    outlier_count: int


class ShardedSmoothEstimate(SmoothEstimate):
    """A `SmoothEstimate` whose arrays are Dask arrays. Tables and plots compute every row."""

    def __init__(self, smoother: Smoother, rows: LoadedRows, at: Any = None) -> None:
        assert rows.chunks is not None
        reject_thread_count(smoother.threads)
        self._smoother, self._lazy_rows = smoother, rows
        self._shards = Shards(
            Dataset(rows.chunks, rows.metadata, rows.batch._replace(keys=None)), "smooth"
        )
        x_axis = rows.metadata.x_axis
        self._points = None if at is None else parse_points(at, x_axis, self._get_x_range)
        self._smooth_shard = partial(_smooth_shard, smoother, rows.block.keys, self._points)
        # A result without rows validates the options, and supplies what no row affects.
        no_rows = Block(np.empty(0, rows.block.x[:0].dtype), np.empty(0), tick=rows.block.tick)
        no_rows = no_rows._replace(predictors=create_empty_predictors(rows.metadata))
        self._template = smoother.smooth_rows(
            smoother.sort_rows(no_rows, rows.metadata, SINGLE_SERIES)
        )
        self._check_span()
        if rows.metadata.selection.raise_on_missing:
            self._shards.map(partial(self._smooth_shard, SequenceResult.count_statuses))
        self._shard_arrays = self._shards.map_rows(
            partial(self._smooth_shard, _collect_arrays), object
        )

    @cached_property
    def _result(self) -> SequenceResult:  # type: ignore[override]
        block, metadata, batch = self._lazy_rows[:3]
        rows = self._smoother.sort_rows(block.map_columns(_compute_column), metadata, batch)
        return self._smoother.smooth_rows(rows, self._points)

    @property
    def at(self) -> Any:
        block, metadata = self._lazy_rows[:2]
        x = self._points or (self._sorted_x.x if block.x.ndim == 1 else block.points)
        convert = partial(_convert_x, x.tick, metadata.x_axis)
        values: Any = x.values
        if is_dask_array(values):
            meta = convert(np.empty((0,) * values.ndim, values.dtype))
            at = values.map_blocks(convert, meta=meta)
        else:
            at = convert(values)
        return at[()] if at.ndim < 2 else self._move_rows_like_y(at)

    @property
    def extrapolated(self) -> Any:
        return self._get_array("extrapolated", bool)

    @property
    def status(self) -> Any:
        codes, names = (
            self._get_array("status", np.int8),
            np.array(self._template.status_names, object),
        )
        take_names = partial(operator.getitem, names)
        return codes.map_blocks(take_names, meta=np.empty((0,) * codes.ndim, object))

    @property
    def level(self) -> float:
        return self._smoother.level

    @property
    def status_counts(self) -> Counter[str]:
        return sum((summary.status_counts for summary in self._summaries), Counter())

    @property
    def warnings(self) -> list[str]:
        rows, first_error = self._lazy_rows, None
        if "bad value" in self.status_counts:
            try:  # the scheduler returns the first of the shards' errors, located in the batch
                self._shards.map(partial(self._smooth_shard, _raise_invalid_value))
            except DataError as error:
                first_error = error
        warnings = list_input_warnings(rows.metadata, first_error, rows.block.keys is not None)
        return warnings + self._list_residual_warnings()

    def raise_if_empty(self) -> None:
        if not any(summary.has_values for summary in self._summaries):
            summary = max(self._summaries, key=operator.attrgetter("has_measurements"))
            raise create_empty_error(self.status_counts, summary.empty_explanation)

    def to_dict(self) -> dict[str, Any]:
        return SmoothEstimate(self._result, self._points).to_dict()

    def __repr__(self) -> str:
        value = self.value
        return (
            f"{format_title(self._template)}\n\nnot computed: value, stderr, low, high and status "
            f"are Dask arrays of shape {value.shape}, in chunks of {value.chunksize}"
        )

    def _repr_html_(self) -> str:
        return f'<pre class="tex2jax_ignore mathjax_ignore">{html.escape(repr(self))}</pre>'

    @cached_property
    def _sorted_x(self) -> SortedRows:
        """The shared x and the keys, sorted with a y of zeros. Sorting finds the groups."""
        block, metadata, batch = self._lazy_rows[:3]
        x = _compute_column(block.x)
        placeholder = Block(x, np.zeros(len(x)), tick=block.tick, keys=block.keys)
        selection = RowSelection(x_range=metadata.selection.x_range)
        metadata = Metadata(x_axis=metadata.x_axis, selection=selection)
        return self._smoother.sort_rows(
            placeholder, metadata, batch._replace(shape=(), labels=None)
        )

    @cached_property
    def _layout(self) -> SortedRows:
        block, metadata, batch = self._lazy_rows[:3]
        rows = self._template.sorted_rows if batch.keys is None else self._sorted_x
        batch, order_by = batch._replace(keys=rows.batch.keys), None
        if metadata.order_by:
            values, tick, _ = block.predictors[0]
            order_by = Points(_compute_column(values)[:], tick)
        return rows._replace(batch=batch, metadata=metadata, order_by=order_by)

    @property
    def _derivative(self) -> int:
        return self._smoother.derivative

    @property
    def _model(self) -> Model:
        return self._smoother.model

    @cached_property
    def _summaries(self) -> list[_ShardSummary]:
        return self._shards.map(
            partial(self._smooth_shard, partial(_summarize_shard, self._smoother))
        )

    def _get_x_range(self) -> tuple[Fraction, Fraction]:
        if self._lazy_rows.block.x.ndim > 1:
            raise ValueError(
                "the series of this Dask array each have their own x, so the grid in at needs a "
                "start and a stop"
            )
        return get_x_range(self._sorted_x)

    def _check_span(self) -> None:
        """A span that is too short for the spacing of x is found without computing y."""
        smoother, x = self._smoother._replace(loss="squared"), self._lazy_rows.block.x
        has_span = isinstance(smoother.method, Window) and smoother.method.span is not None
        if (
            has_span
            and not self._lazy_rows.metadata.order_by
            and x.ndim == 1
            and not is_dask_array(x)
        ):
            smoother.check_any_value(smoother.smooth_rows(self._sorted_x))

    def _get_chosen(self) -> dict[str, Array]:
        return {
            name: self._shards.join([summary.chosen[name].T for summary in self._summaries]).T
            for name in self._template.chosen_names
        }

    def _get_findings(self) -> Array:
        return self._shards.join([summary.findings.T for summary in self._summaries]).T

    def _get_outliers(self) -> Any:
        if self._smoother.loss != "bisquare":
            return None
        return self._take_item("outliers", bool, len(self._shard_arrays))

    def _count_outliers(self) -> int | None:
        if self._smoother.loss != "bisquare":
            return None
        return sum(summary.outlier_count for summary in self._summaries)

    def _get_setting(self, name: str) -> Any:
        if (template := self._template.settings.get(name)) is None:
            return None
        keys = self._layout.batch.keys
        values = self._take_item(name, template.dtype, 1 if keys is None else len(keys))
        return values[0] if keys is None else values

    def _get_array(self, name: str, dtype: Any = float) -> Any:
        row_count, keys = len(self._shard_arrays), self._layout.batch.keys
        if self._points:
            row_count = self._points.values.size * (1 if keys is None else len(keys))
        return self._move_rows_like_y(self._take_item(name, dtype, row_count))

    def _take_item(self, name: str, dtype: Any, row_count: int) -> Any:
        arrays = self._shard_arrays
        chunks, meta = ((row_count,), *arrays.chunks[1:]), np.empty((0,) * arrays.ndim, dtype)
        return arrays.map_blocks(operator.itemgetter(name), chunks=chunks, meta=meta)


def _smooth_shard[Result](
    smoother: Smoother,
    keys: pl.DataFrame | None,
    points: Points | None,
    function: Callable[[SequenceResult], Result],
    dataset: Dataset,
) -> Result:
    (block,) = dataset.blocks
    rows = smoother.sort_rows(block._replace(keys=keys), dataset.metadata, dataset.batch)
    return function(smoother.smooth_rows(rows, points))


def _collect_arrays(result: SequenceResult) -> Any:
    """The results and settings of one shard. The axes after the first are those of its batch."""
    arrays = {name: result.get_array(name) for name in result.array_names} | result.settings
    arrays |= {
        "status": result.status_codes.astype(np.int8),
        "extrapolated": result.is_extrapolated,
    }
    if result.outliers is not None:
        arrays["outliers"] = result.outliers
    shape = result.series.shape
    return {name: values.reshape(len(values), *shape) for name, values in arrays.items()}


def _raise_invalid_value(result: SequenceResult) -> None:
    if error := result.sorted_rows.invalid_value_error:
        raise error


def _summarize_shard(smoother: Smoother, result: SequenceResult) -> _ShardSummary:
    chosen = {name: result.settings[name] for name in result.chosen_names}
    has_values = not np.isnan(result.states.value).all()
    runs = (result.measured_rows or result.sorted_rows).runs
    explanation = "" if has_values else smoother.explain_empty_result(result)
    has_measurements = bool(runs.find_measurements().any())
    return _ShardSummary(
        result.count_statuses(),
        chosen,
        has_values,
        has_measurements,
        explanation,
        compute_findings(result, smoother.threads),
        result.count_outliers() or 0,
    )


def _convert_x(tick: float, x_axis: XAxis, values: Array) -> Array:
    return convert_to_axis_type(Points(values, tick), x_axis)


def _compute_column(column: Any) -> Any:
    return column.compute() if is_dask_array(column) else column
