"""The members that the results of `smooth` and `track` share."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
lazy import polars as pl

from polylsq._core.dataset import Array
from polylsq._core.model import Model
from polylsq._core.threads import split_range
from polylsq._output.report.empty import create_empty_error, explain_empty_result
from polylsq._output.report.sequence import SequenceReport, list_warnings
from polylsq._output.report.settings import format_chosen_settings
from polylsq._output.sequence import SequenceResult
from polylsq._regression.ordering import SortedRows
lazy from polylsq._api.indexing import get_keys
lazy from polylsq._core.libraries import convert_frame

_BLOCK_ROWS = 1 << 18  # rows per frame of `iter_columns`, which bounds its memory


class RowResults:
    """A mixin for results that have one entry per input row.

    `window`, `sigma` and `process_noise` are numbers for one series. Otherwise they have an axis
    for the groups, if any, and then the axes of the batch.
    """

    __slots__ = ()
    _result: SequenceResult

    def __init__(self, result: SequenceResult) -> None:
        self._result = result  # type: ignore[misc]  # the subclasses have the slot

    @property
    def _rows(self) -> SortedRows:
        return self._result.sorted_rows

    @property
    def _layout(self) -> SortedRows:
        """Rows whose batch, keys and metadata are those of the result."""
        return self._rows

    @property
    def _model(self) -> Model:
        return self._result.model

    @property
    def keys(self) -> Any:
        """The groups' keys, sorted: tuples if there are several. None without groups."""
        return get_keys(self._layout.batch)

    @property
    def window(self) -> Any:
        """The rows in a smooth's window; 0 if none could be chosen. Otherwise None."""
        return self._get_setting("window")

    @property
    def sigma(self) -> Any:
        """The noise at weight 1. None if it is given per row, or estimated in each window."""
        return self._get_setting("sigma")

    @property
    def process_noise(self) -> Any:
        """The process noise per `unit`. None for a method that has none."""
        return self._get_setting("process_noise")

    @property
    def warnings(self) -> list[str]:
        """The warnings at the top of the report."""
        return list_warnings(self._result)

    @property
    def status_counts(self) -> Counter[str]:
        """The count of each status that occurs."""
        return self._result.count_statuses()

    def format_chosen_settings(self, *, as_flags: bool = False) -> list[str]:
        """The automatic settings, as the keywords or command-line flags that reproduce them.

        There is a line for each series, or for more than eight, one line with the ranges.
        """
        batch, noise = self._layout.batch, self._layout.metadata.noise
        return format_chosen_settings(self._get_chosen(), batch, noise, self._model, as_flags)

    def table(self) -> Any:
        """The keys, x, y and results of each row, in the frame library that the data came in."""
        result = self._result
        table = convert_frame(result.build_table(), result.sorted_rows.metadata.library)
        is_per_row = result.is_track or not (result.series.shape or result.has_points)
        if result.index is not None and is_per_row and hasattr(table, "iloc"):
            table.index = result.index
        return table

    def to_columns(self) -> pl.DataFrame:
        """The results alone, one row per input row, for `polylsq.io.join_results`.

        With several y columns, each result column starts with the name of its y.
        """
        return self._result.build_result_columns()

    def iter_columns(self) -> Iterator[pl.DataFrame]:
        """Yield `to_columns` in blocks of rows, which takes less memory."""
        return map(self._result.build_result_columns, split_range(len(self._rows.y), _BLOCK_ROWS))

    def raise_if_empty(self) -> None:
        """Raise a DataError that gives the cause, if the value of every row is NaN."""
        if np.isnan(self._result.states.value).all():
            raise create_empty_error(self.status_counts, explain_empty_result(self._result))

    def _get_chosen(self) -> dict[str, Array]:
        settings = self._result.settings
        return {name: settings[name] for name in self._result.chosen_names}

    def _get_setting(self, name: str) -> Any:
        if (values := self._result.settings.get(name)) is None:
            return None
        batch = self._rows.batch
        values = values.reshape(values.shape[: batch.keys is not None] + batch.shape)
        return values if values.ndim else values.item()

    def _build_report(self) -> SequenceReport:
        return SequenceReport(self._result)

    def __repr__(self) -> str:
        return self._build_report().format_text()

    def _repr_html_(self) -> str:
        return self._build_report().format_html()
