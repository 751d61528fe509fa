"""Infers each text column's kind (number, date or text), and converts its cells."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import polars as pl
from numpy.typing import NDArray

from polylsq._core.errors import DataError
from polylsq._input.files.dates import (
    ClockReader,
    DateReader,
    StrptimeReader,
    detect_packed_format,
    has_format_width,
    is_clock,
    is_clock_format,
    is_date,
    is_date_column_name,
    matches_format,
)
from polylsq._input.files.numbers import NumberReader, detect_decimal_mark, is_number
from polylsq._input.files.options import ReadOptions
from polylsq._input.files.patterns import compile_lazily
from polylsq._input.files.table import CellError, Column, LineNumbers, get_default_name, quote_text

CellReader = NumberReader | DateReader | ClockReader | StrptimeReader
"""Each `read` converts stripped strings, null if missing, to an array, or raises CellError."""

SAMPLE_CELL_COUNT = 64  # per column, for inferring its kind

_MISSING_WORDS = ("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none")
_DEFAULT_MISSING_MARKERS = frozenset(
    [case for word in (*_MISSING_WORDS, "missing") for case in (word, word.upper(), word.title())]
    + ["", "NaN", "NaT", "\\N", "?", ".", "..", "-", "--", "---", "\u2013", "\u2014"]
    + ["*" * count for count in range(1, 17)]
)
_ISO_DATE = compile_lazily(r"\d{4}-\d\d-\d\d")


def strip_cells(text: pl.Series) -> pl.Series:
    """Remove surrounding whitespace, and replace empty strings with null."""
    text = text.str.strip_chars()
    return text.replace("", None) if (text == "").any() else text


class CellClassifier:
    """Classifies a single cell as a value, a missing-value marker or text."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        markers = {marker.strip() for marker in options.missing_values if isinstance(marker, str)}
        self.missing_markers = _DEFAULT_MISSING_MARKERS | markers
        self.has_numeric_markers = any(map(is_number, markers))

    def is_value(self, cell: str) -> bool | None:
        """Return True for a number, date or time, None if missing, and False for other text."""
        if cell in self.missing_markers:
            return None
        return (
            is_number(cell)
            or is_date(cell)
            or matches_format(cell, self.options.date_format)
            or is_clock(cell)
        )


class ColumnConverter:
    """Selects a reader for each column from a sample of its cells, and applies it to blocks."""

    def __init__(
        self,
        names: Sequence[str],
        samples: Sequence[Sequence[str]],
        classifier: CellClassifier,
        scan_column: Callable[[int], Iterable[pl.Series]],
        has_ambiguous_point: bool = False,
        native_number_columns: Collection[int] = (),
    ) -> None:
        """`scan_column` reads the whole column at an index, for when its sample is ambiguous.

        `has_ambiguous_point` means that 1.234 may be 1234. `native_number_columns` store numbers
        rather than text, so their decimal mark is ".".
        """
        self._classifier, self._options = classifier, classifier.options
        self._scan_column = scan_column
        self._has_ambiguous_point = has_ambiguous_point
        self._native_number_columns = native_number_columns
        self._samples = [
            [cell for cell in sample if cell not in classifier.missing_markers]
            for sample in samples
        ]
        self.readers = [self._create_reader(index, name) for index, name in enumerate(names)]
        self.columns = [self._describe_column(index, name) for index, name in enumerate(names)]

    def convert_cells(
        self, index: int, cells: pl.Series, location: str, lines: LineNumbers
    ) -> NDArray[Any]:
        """Convert one block of a column. `location` and `lines` identify an invalid cell."""
        try:
            return self.readers[index].read(self._mask_missing(index, cells))
        except CellError as error:
            cell, name = quote_text(cells[error.row_index]), quote_text(self.columns[index].name)
            line = lines[error.row_index]
            raise DataError(f"{location} {line}: {cell} in {name} {error.reason}") from None

    def _create_reader(self, index: int, name: str) -> CellReader:
        def scan_cells() -> Iterator[pl.Series]:
            return (self._mask_missing(index, text) for text in self._scan_column(index))

        sample = self._samples[index]
        number_count = sum(map(is_number, sample))
        if date_format := self._select_date_format(name, sample, number_count):
            return StrptimeReader(sample, date_format)
        if number_count < len(sample):
            min_count = max(_get_min_match_count(sample), number_count + 1)
            if sum(map(is_date, sample)) >= min_count:
                return DateReader(sample, scan_cells, self._options.date_order)
            if sum(map(is_clock, sample)) >= min_count:
                return ClockReader(sample)
        decimal = "." if index in self._native_number_columns else self._options.decimal
        return NumberReader(
            sample, scan_cells, decimal, self._file_decimal, self._has_ambiguous_point
        )

    def _describe_column(self, index: int, name: str) -> Column:
        reader, sample = self.readers[index], self._samples[index]
        column = Column(index, name or get_default_name(index), "date", is_empty=not sample)
        if isinstance(reader, DateReader | NumberReader):
            is_native = index in self._native_number_columns
            column = replace(column, convention=None if is_native else reader.convention)
        match reader:
            case ClockReader() | StrptimeReader(is_clock=True):
                return replace(column, is_clock=True, clock_period=reader.period)
            case DateReader() | StrptimeReader():
                return replace(column, zone=reader.zone)
        number_count = sum(map(is_number, sample))
        if not sample or number_count >= _get_min_match_count(sample):
            has_mark = any("." in cell or "," in cell for cell in sample)
            has_decimals = has_mark and number_count == len(sample)
            return replace(column, kind="number", has_decimals=has_decimals)
        text_cells = (cell for cell in sample if not self._classifier.is_value(cell))
        return replace(column, kind="text", text_example=next(text_cells, ""))

    def _select_date_format(
        self, name: str, sample: Sequence[str], number_count: int
    ) -> str | None:
        """Return the `strptime` format of a column, if it is to be read with one."""
        explicit = self._options.date_format
        packed = detect_packed_format(sample) if is_date_column_name(name) else None
        if not explicit or not sample:
            return packed if explicit is None else None
        match_count = sum(matches_format(cell, explicit) for cell in sample)
        if number_count == len(sample):
            is_selected = match_count == len(sample) or (packed and match_count)
            is_selected = is_selected and any(has_format_width(cell, explicit) for cell in sample)
            return explicit if is_selected else packed if is_clock_format(explicit) else None
        if match_count >= _get_min_match_count(sample):
            return explicit
        # Other dates or times must not be read in a way that contradicts the given format.
        if is_clock_format(explicit):
            return explicit if any(map(is_clock, sample)) else None
        is_iso = not match_count and any(map(_ISO_DATE.match, sample))
        return explicit if any(map(is_date, sample)) and not is_iso else None

    @cached_property
    def _file_decimal(self) -> str | None:
        """The decimal mark of the columns that reveal one, if they all agree."""
        marks = {detect_decimal_mark(sample) for sample in self._samples} - {None}
        return marks.pop() if len(marks) == 1 else None

    def _mask_missing(self, index: int, cells: pl.Series) -> pl.Series:
        if cells.dtype != pl.String:
            return cells
        markers = list(self._classifier.missing_markers)
        if self.columns[index].kind == "date":  # A marker such as -9999 would fail to parse.
            markers += [str(marker).removesuffix(".0") for marker in self._options.missing_values]
        is_missing = cells.is_in(markers).fill_null(False)
        return cells.set(is_missing, None) if is_missing.any() else cells


def _get_min_match_count(sample: Sequence[str]) -> float:
    """Return a low threshold, so that a column with many invalid cells raises, and is not text."""
    return max(len(sample) / 4, 1)
