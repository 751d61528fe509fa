"""Reads a sheet of an Excel workbook. Importing this module requires openpyxl.

The sheet is converted to CSV, so that `text` detects its titles, header rows and footers.

openpyxl's public readers round times to milliseconds and return None for a formula with no cached
value, and the streaming one omits merged ranges and hidden rows. Its XML parser has all four.
"""

import csv
import datetime as dt
import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np
import openpyxl
import polars as pl
from openpyxl.utils.datetime import from_excel
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from polylsq._core.errors import DataError
from polylsq._core.messages import format_count
from polylsq._input.files.conversion import CellClassifier
from polylsq._input.files.input_file import InputFile
from polylsq._input.files.options import ReadOptions, format_option
from polylsq._input.files.table import (
    SECONDS_PER_DAY,
    Column,
    LineNumbers,
    RowBlock,
    Table,
    normalize_name,
    quote_text,
)
from polylsq._input.files.text import TextTable

CellText = defaultdict[int, dict[int, str]]  # by 0-based column index, then by 1-based row number

_SAMPLE_ROW_COUNT = 200  # the rows read to decide whether a sheet has a table
_MICROSECONDS_PER_DAY = SECONDS_PER_DAY * 10**6
_SERIAL_DIGITS = 15  # Excel's precision for a date, which it stores as a serial number of days
_WORKBOOK_PART = "xl/workbook.xml"


def open_sheet(file: InputFile, options: ReadOptions) -> Table:
    with file.materialize_path().open("rb") as stream, warnings.catch_warnings(action="ignore"):
        try:
            with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book:
                sheet = _select_sheet(book.worksheets, file.name, options)
                if len(book.worksheets) > 1:
                    file.name += f", sheet {quote_text(sheet.title)}"
                cells = _SheetCells(sheet)
                _write_csv(cells, file)
        except DataError:
            raise
        except Exception as error:  # openpyxl propagates any zipfile or XML error.
            raise DataError(
                f"{file.name} is not a readable .xlsx workbook ({error}); if it is a zip archive, "
                "extract it, and if it is .xls, .ods or encrypted, save it as .xlsx or CSV"
            ) from None
    table = _SheetTable(file, options, cells)
    if options.sheet is None and len(book.worksheets) > 1:
        note = f"Read the sheet {quote_text(sheet.title)}; no other sheet has a table."
        table.notes.insert(0, note)
    return table


class _SheetTable(TextTable):
    """Restores or rejects the cells that have a placeholder in the CSV."""

    _line_noun = "row"

    def __init__(self, file: InputFile, options: ReadOptions, cells: _SheetCells) -> None:
        cells.rows.clear()  # frees memory; the rows are now read from the CSV
        self._cells = cells
        super().__init__(file, replace(options, separator=","), cells.float_columns)
        self.columns = [
            replace(column, is_clock=False, is_duration=True)
            if column.is_clock and column.index in cells.negative_durations
            else column
            for column in self.columns
        ]
        if hidden := cells.hidden_rows:
            self.notes.append(
                f"The sheet has {format_count(len(hidden), 'hidden row')}, first row {hidden[0]}; "
                "hidden rows are read like the others."
            )

    def read_blocks(
        self, values: Sequence[Column], keys: Sequence[Column] = ()
    ) -> Iterator[RowBlock]:
        self._reject_marked_cells(
            (*values, *keys),
            self._cells.uncached_formulas,
            "is a formula with no cached value; recalculate and save the workbook in Excel or "
            "LibreOffice",
        )
        self._reject_marked_cells(
            values[1:2],  # y
            self._cells.merged_cells,
            "is merged with the cell above, so one observation would count more than once; "
            "unmerge the cells",
        )
        negative_durations = self._cells.negative_durations
        for block in super().read_blocks(values, keys):
            for index, column in enumerate(values):
                if column.is_duration and column.index in negative_durations:
                    is_negative = np.isin(block.lines, list(negative_durations[column.index]))
                    durations = block.values[index]
                    block.values[index] = np.where(is_negative, -durations, durations)
            block.keys[:] = [
                self._restore_text(column, text, block.lines)
                for column, text in zip(keys, block.keys, strict=True)
            ]
            yield block

    def read_raw_blocks(self) -> Iterator[pl.DataFrame]:
        if not self._cells.uncached_formulas and not self._cells.negative_durations:
            yield from super().read_raw_blocks()
            return
        for block in super().read_blocks([], self.columns):
            yield self._build_frame(
                self._restore_text(column, text, block.lines)
                for column, text in zip(self.columns, block.keys, strict=True)
            )

    def _reject_marked_cells(self, columns: Sequence[Column], cells: CellText, reason: str) -> None:
        for column in columns:
            if column.index in cells:
                for block in super().read_blocks([], [column]):
                    if len(row_numbers := np.intersect1d(block.lines, list(cells[column.index]))):
                        location = block.locate_line(row_numbers[0])
                        raise DataError(f"{location}: {quote_text(column.name)} {reason}")

    def _restore_text(self, column: Column, text: pl.Series, lines: LineNumbers) -> pl.Series:
        for cells in (self._cells.uncached_formulas, self._cells.negative_durations):
            if originals := cells.get(column.index):
                pairs = zip(lines, text, strict=True)
                restored = [originals.get(line, cell) or None for line, cell in pairs]
                text = pl.Series(text.name, restored, pl.String)
        return text


def _select_sheet(sheets: list[Any], file_name: str, options: ReadOptions) -> Any:
    listing = ", ".join(
        f"{number} {quote_text(sheet.title)}" for number, sheet in enumerate(sheets, 1)
    )
    if options.sheet is None:
        visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        classifier = CellClassifier(options)
        candidates = [s for s in visible if len(visible) == 1 or _has_table(s, classifier)]
        if len(candidates) == 1:
            return candidates[0]
        raise DataError(
            f"{file_name} has several sheets; choose {format_option('sheet')} from {listing}"
        )
    requested = str(options.sheet)
    for sheet in sheets if isinstance(options.sheet, str) else ():
        if normalize_name(sheet.title) == normalize_name(requested):
            return sheet
    if requested.isdecimal() and 1 <= int(requested) <= len(sheets):
        return sheets[int(requested) - 1]
    raise DataError(f"{file_name} has no sheet {options.sheet!r}; its sheets are {listing}")


def _has_table(sheet: Any, classifier: CellClassifier) -> bool:
    """Whether at least two of the first rows have at least two numbers or dates each."""
    rows = _SheetCells(sheet, _SAMPLE_ROW_COUNT).rows.values()
    return sum(sum(bool(classifier.is_value(c)) for c in row.values()) > 1 for row in rows) > 1


def _write_csv(cells: _SheetCells, file: InputFile) -> None:
    """Write a line for each row, so that line numbers are row numbers."""
    width = max((max(row) + 1 for row in cells.rows.values() if row), default=0)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for number in range(1, max(cells.rows, default=1) + 1):
        row = cells.rows.get(number)
        writer.writerow([row.get(index, "") for index in range(width)] if row else [])
    with file.replace_content() as copy:
        copy.write(text.getvalue().encode())


class _SheetCells:
    """A sheet's cells as text. A cell that CSV cannot represent has a placeholder in `rows`."""

    def __init__(self, sheet: Any, row_limit: int | None = None) -> None:
        self._book = sheet.parent
        self.rows: dict[int, dict[int, str]] = {}  # by row number, then by column index
        self.float_columns: set[int] = set()
        # The text to restore for each placeholder: "" for a formula, or the signed duration.
        self.uncached_formulas: CellText = defaultdict(dict)
        self.negative_durations: CellText = defaultdict(dict)
        self.merged_cells: CellText = defaultdict(dict)  # except each range's first cell
        formulas = []
        with sheet._get_source() as source:
            parser = _FormulaParser(source, sheet._shared_strings, data_only=True)
            for row_number, cells in islice(parser.parse(), row_limit):
                formulas += [cell for cell in cells if cell["is_formula"]]
                self.rows[row_number] = {
                    cell["column"] - 1: text for cell in cells if (text := self._format_cell(cell))
                }
        self._mark_uncached_formulas(formulas)
        for merged_range in parser.merged_cells.mergeCell if parser.merged_cells else ():
            self._fill_merged_range(merged_range)
        self.hidden_rows = [
            int(number)
            for number, attributes in parser.row_dimensions.items()
            if attributes.get("hidden") in ("1", "true") and self.rows.get(int(number))
        ]

    def _format_cell(self, cell: dict[str, Any]) -> str:
        value, style = cell["value"], cell["style_id"]
        if type(value) in (int, float) and style in self._book._date_formats:
            try:
                return self._format_serial(cell)
            except OverflowError, ValueError:
                return "#VALUE!"
        if type(value) is float:
            self.float_columns.add(cell["column"] - 1)
        if isinstance(value, dt.timedelta):
            return self._format_duration(value, cell)
        if isinstance(value, dt.datetime):
            return _format_date(value)
        return "" if value is None else " ".join(str(value).splitlines()).strip()

    def _format_serial(self, cell: dict[str, Any]) -> str:
        elapsed = _convert_serial(cell["value"])
        if abs(cell["value"]) < 1 or cell["style_id"] in self._book._timedelta_formats:
            return self._format_duration(elapsed, cell)
        midnight = from_excel(elapsed.days, self._book.epoch)
        return _format_date(midnight + elapsed % dt.timedelta(days=1))

    def _format_duration(self, duration: dt.timedelta, cell: dict[str, Any]) -> str:
        hours, remainder = divmod(abs(duration), dt.timedelta(hours=1))
        text = f"{hours}:{(dt.datetime.min + remainder).time().isoformat()[3:]}"
        if duration.days < 0:
            self.negative_durations[cell["column"] - 1][cell["row"]] = f"-{text}"
        return text

    def _mark_uncached_formulas(self, formulas: list[dict[str, Any]]) -> None:
        # XlsxWriter stores 0 for every formula, and asks for a recalculation on load.
        are_placeholders = (
            not any(cell["value"] for cell in formulas) and self._needs_recalculation()
        )
        for cell in formulas:
            if not cell["is_cached"] or (are_placeholders and cell["value"] == 0):
                # A number, so that the column remains a candidate for x or y.
                self.rows[cell["row"]][cell["column"] - 1] = "0"
                self.uncached_formulas[cell["column"] - 1][cell["row"]] = ""

    def _needs_recalculation(self) -> bool:
        """Read the flag from the XML, because `book.calculation` reports True if it is absent."""
        archive = self._book._archive
        return _WORKBOOK_PART in archive.namelist() and bool(
            re.search(rb'fullCalcOnLoad="(1|true)"', archive.read(_WORKBOOK_PART))
        )

    def _fill_merged_range(self, merged_range: Any) -> None:
        index, first_row = merged_range.min_col - 1, merged_range.min_row
        if not (text := self.rows.get(first_row, {}).get(index)):
            return
        for number in range(first_row + 1, merged_range.max_row + 1):
            if self.rows.get(number):  # A row with no cell of its own is not an observation.
                self.rows[number][index] = self.merged_cells[index][number] = text
                for cells in (self.uncached_formulas, self.negative_durations):
                    if first_row in cells.get(index, ()):
                        cells[index][number] = cells[index][first_row]


class _FormulaParser(WorkSheetParser):  # type: ignore[misc]
    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell: dict[str, Any] = super().parse_cell(element)
        cell["is_formula"] = element.find(FORMULA_TAG) is not None
        # The type "str" with no value is a cached empty string.
        cell["is_cached"] = cell["value"] is not None or element.get("t") == "str"
        return cell


def _convert_serial(days: float) -> dt.timedelta:
    """Round `days` to the coarsest of 1000, 100, 10 or 1 µs that is within Excel's precision."""
    microseconds = Fraction(days) * _MICROSECONDS_PER_DAY
    last_digit = 10.0 ** (math.floor(math.log10(abs(days) or 1)) + 1 - _SERIAL_DIGITS)
    tolerance = 0.6 * last_digit * _MICROSECONDS_PER_DAY  # half a digit, plus binary rounding
    for digits in (-3, -2, -1, 0):
        if abs((rounded := round(microseconds, digits)) - microseconds) <= tolerance:
            break
    return dt.timedelta(microseconds=int(rounded))


def _format_date(date: dt.datetime) -> str:
    return date.isoformat(" ").removesuffix(" 00:00:00")
