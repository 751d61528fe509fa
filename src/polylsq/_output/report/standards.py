"""The printed form of back-calculated standards."""

import numpy as np
lazy import polars as pl

from polylsq._core.dataset import Batch
from polylsq._output.formatting import (
    Page,
    Rows,
    format_number,
    insert_ellipsis_row,
    select_head_and_tail,
    truncate_text,
)
from polylsq._output.report.detection_limits import format_notes
from polylsq._output.tables import format_series_cells

RESULT_COLUMNS = ("x", "y", "back_calculated", "relative_error", "status")


class StandardsPage(Page):
    """`table` has any key columns, and then `RESULT_COLUMNS`."""

    def __init__(self, table: pl.DataFrame, x_name: str, y_name: str, all_rows: bool = True):
        self.row_count = len(table)
        self.table = table if all_rows else table[select_head_and_tail(len(table))]
        self.names = truncate_text(x_name), truncate_text(y_name)
        self.label_column_count = table.width - len(RESULT_COLUMNS)

    def format_title(self) -> str:
        return "Back-calculated standards"

    def build_rows(self) -> Rows:
        table = self.table
        keys = Batch(keys=table.drop(RESULT_COLUMNS))
        header, key_cells = format_series_cells(keys, np.arange(len(table)))
        columns = (
            _format_values(table["x"], 15),
            _format_values(table["y"], 15),
            _format_values(table["back_calculated"], 5),
            ["" if error is None else f"{error:+z.1%}" for error in table["relative_error"]],
            format_notes(table["status"].to_list()),
        )
        rows = [[*key, *cells] for key, *cells in zip(key_cells, *columns, strict=True)]
        header += [*self.names, "back-calculated", "relative error", ""]
        return [header, *insert_ellipsis_row(rows, self.row_count)]


def _format_values(column: pl.Series, digits: int) -> list[str]:
    if not column.dtype.is_numeric():
        return ["" if time is None else str(time) for time in column]
    if column.dtype == pl.Float32:
        digits = min(digits, 7)
    return ["" if value is None else format_number(value, digits) for value in column]
