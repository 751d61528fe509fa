"""The `Table` interface that every file format implements, and the readers' errors.

A pass is one read of all rows; on a live pipe (see `live`), it has only the new lines. Values are
the columns read as numbers or dates, and keys are the columns of group labels.
"""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from polylsq._core.errors import DataError, RowLocation
from polylsq._input.files.options import ReadOptions, format_option
lazy from polylsq._input.files.block_cache import BlockCache
lazy from polylsq._input.files.input_file import FileSource, InputFile

ColumnKind = Literal["number", "date", "text"]
LineNumbers = NDArray[np.int64] | range
ColumnScanner = Callable[[], Iterable[pl.Series]]
"""Starts a separate pass over one column, and returns its cells as blocks of strings."""

SECONDS_PER_DAY = 86_400
INVALID_CELL_REMEDY = (
    f"if it means missing, add it to {format_option('missing_values')}; if the table starts or "
    f"ends here, use {format_option('header')}, {format_option('first_line')} or "
    f"{format_option('last_line')}"
)

_MAX_LISTED_COLUMNS = 80
_MAX_TEXT_EXAMPLES = 3
_MAX_QUOTED_LENGTH = 60


@dataclass(eq=False)
class Convention:
    """A column's decimal mark or date order, which must be the same in all files of a table."""

    option_name: str  # "decimal" or "date_order"
    value: str | None  # None until an option or an unambiguous cell determines it
    scanner: ColumnScanner
    fallback: str | None = None  # the value detected in the file's other columns
    other_scanners: Sequence[ColumnScanner] = ()  # for the same column in the other files

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the scanners, which refer to open files."""
        return Convention, (self.option_name, self.value, tuple, self.fallback)

    def scan_blocks(self) -> Iterable[pl.Series]:
        """Read the column in every file, for when one block does not determine `value`."""
        return (block for scanner in (self.scanner, *self.other_scanners) for block in scanner())


@dataclass(frozen=True)
class Column:
    index: int  # 0-based, whereas users give 1-based column numbers
    name: str
    kind: ColumnKind  # "date" includes clock times and durations
    zone: str | None = None  # the time zone in which dates are displayed
    is_empty: bool = False  # no value was sampled; such a column is the last choice for x or y
    is_clock: bool = False  # holds times of day with no date
    text_example: str = ""  # in a text column, a cell that is neither a number nor a date
    is_duration: bool = False  # holds elapsed times, which do not wrap
    clock_period: int = SECONDS_PER_DAY  # seconds after which a clock time wraps to zero
    parts: tuple[Column, ...] = ()  # the columns that "Date+Time" or "Year+Month+Day" combines
    has_decimals: bool = False  # every sampled cell is a number, and one has a decimal mark
    has_stored_type: bool = False  # the format declares the type, as Parquet does
    is_predictor: bool = False  # selected as a further variable or a covariate
    convention: Convention | None = field(default=None, compare=False)

    @property
    def is_named(self) -> bool:
        return self.name != get_default_name(self.index)

    @property
    def has_calendar_dates(self) -> bool:
        return self.kind == "date" and not (self.is_clock or self.is_duration)


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows of one file. A column has the same dtype in every block of the file.

    Values are float64 (NaN if missing), int64 for integers beyond 2**53 (the minimum int64 if
    missing), datetime64 (in UTC if zoned) or timedelta64 for clock times (NaT if missing).
    """

    values: list[NDArray[Any]]
    keys: list[pl.Series]  # the cells' text without surrounding whitespace; null if empty
    line_noun: str  # what messages call the numbers in `lines`: "line", "row" or "record"
    lines: LineNumbers  # the 1-based line, row or record number of each row
    bytes_read: int  # progress, out of Table.size
    file_name: str
    # Moved here from `values` and `keys` by the consumer, for the columns with `is_predictor`.
    predictors: Sequence[Any] = ()

    def locate_line(self, line: int) -> RowLocation:
        return RowLocation(int(line), source=self.file_name, noun=self.line_noun)


class RowError(Exception):
    """An unreadable row. The table converts it to a DataError that names the file."""

    def __init__(self, line: int, reason: str) -> None:
        self.line, self.reason = line, reason


class CellError(Exception):
    """An unreadable cell of a block. The table adds its file, line, column and text."""

    def __init__(self, row_index: int, reason: str) -> None:
        self.row_index, self.reason = row_index, reason


def reject_cells(is_invalid: pl.Series, reason: str) -> None:
    """Raise CellError for the first row in which `is_invalid` is true, if there is one."""
    if is_invalid.any():
        raise CellError(is_invalid.arg_true()[0], reason)


class Table(ABC):
    """Named columns whose rows can be read, block by block, any number of times."""

    name: str
    size: int  # in bytes
    columns: list[Column]
    notes: list[str]  # what was skipped or assumed; complete once the rows have been read
    options = ReadOptions()
    clock_tail: pl.DataFrame | None = None  # each group's last clock time in the previous pass
    header_mismatch: str | None = None  # the reason why the header's names cannot be used
    # Wraps the blocks of each pass, for example to show progress.
    block_observer: Callable[[Table, Iterator[RowBlock]], Iterator[RowBlock]] | None = None
    observes_every_row = False  # if not, a cluster shows the observer a few rows of each block
    sources: Sequence[FileSource] = ()  # of `get_file_tables`; empty if no worker may read them
    input_files: Sequence[InputFile] = ()  # every file that was opened, with or without rows
    block_cache: BlockCache | None = None  # if set, passes after the first do not read the file
    # Drops rows after the checks on values have seen them.
    row_filter: Callable[[Iterator[RowBlock]], Iterator[RowBlock]] | None = None

    @abstractmethod
    def read_blocks(
        self, values: Sequence[Column], keys: Sequence[Column] = ()
    ) -> Iterator[RowBlock]:
        """Read `values` as numbers or dates and `keys` as strings, starting at the first row."""

    @abstractmethod
    def read_raw_blocks(self) -> Iterator[pl.DataFrame]:
        """Read every column without conversion, in the same blocks as `read_blocks`."""

    @cached_property
    def value_ranges(self) -> dict[int, tuple[float, float]]:
        """By column index, the minimum and maximum read so far, excluding sentinel values."""
        return {}

    @cached_property
    def x_checks(self) -> dict[Column, Any]:
        """Checks of x whose sample accumulates over the passes of a pipe."""
        return {}

    def finish_checks(self, checks: Sequence[Any]) -> None:
        """Complete the checks of `value_checks`, at the end of a pass."""
        for check in checks:
            check.finish()

    def validate_pass(
        self, values: Sequence[Column], keys: Sequence[Column]
    ) -> AbstractContextManager[None]:
        """Enclose a pass over `get_file_tables`, with the checks that compare the files."""
        return nullcontext()

    def get_file_tables(self) -> Sequence[Table]:
        return [self]

    def get_file_column(self, column: Column, table: Table) -> Column:
        """Return the column that holds `column` in one of `get_file_tables`."""
        return column

    def get_conventions(self, column: Column) -> list[Convention]:
        """Return the column's convention in each file that stores it as text."""
        return [column.convention] if column.convention else []

    def get_raw_dtypes(self) -> list[pl.DataType]:
        """Return the dtype of each column in `read_raw_blocks`."""
        return [pl.String()] * len(self.columns)

    def has_column(self, name: str | int) -> bool:
        """Whether a column has this 1-based number, or this name apart from case and spacing."""
        if not isinstance(name, str):
            return 1 <= name <= len(self.columns)
        return bool(self._match_name(name))

    def get_column(self, requested: str | int) -> Column:
        """Return the column with this name or, if there is none, with this 1-based number."""
        if isinstance(requested, bool) or not isinstance(requested, str | int | np.integer):
            if isinstance(requested, Sized):
                raise TypeError(
                    "with a file, each column is one name or number; to fit several columns, or "
                    "values from elsewhere, read the file into a frame"
                )
            raise TypeError(f"a column is a name or a number, not {requested!r}")
        if isinstance(requested, str):
            matches = self._match_name(requested)
            if len(matches) == 1:
                return matches[0]
            if matches:
                raise DataError(
                    f"{self.name} has several columns named {requested!r}; "
                    f"choose one by number: {format_columns(matches)}"
                )
            if combined := self._combine_columns(requested):
                return combined
        number = str(requested).strip()
        if number.isdecimal() and 1 <= int(number) <= len(self.columns):
            return self.columns[int(number) - 1]
        if re.fullmatch(r"0+|-\d+", number):
            raise ValueError(
                f"columns are counted from 1, so there is no column {number}; "
                f"the columns of {self.name} are {format_columns(self.columns)}"
            )
        if self.header_mismatch and not number.isdecimal():
            raise DataError(
                f"{self.name}: {self.header_mismatch}, so {requested!r} could be the wrong column; "
                f"choose columns by number, 1 to {len(self.columns)}"
            )
        raise DataError(
            f"{self.name} has no column {requested!r}; "
            f"its columns are {format_columns(self.columns)}"
        )

    def select_x_and_y(
        self,
        x: str | int | None,
        y: str | int | None,
        reserved: Mapping[Column, str] | None = None,
    ) -> tuple[Column, Column]:
        """Return the x and y columns. One given as None is inferred if that is unambiguous.

        `reserved` maps each column that another option uses to the name of that option.
        """
        reserved = reserved or {}
        explicit = [
            None if requested is None else self.get_column(requested) for requested in (x, y)
        ]
        inferred_count = explicit.count(None)
        used = [column for column in (*explicit, *reserved) if column]
        used_indices = {part.index for column in used for part in column.parts or [column]}
        candidates = [c for c in self.columns if c.kind != "text" and c.index not in used_indices]
        if len(nonempty := [c for c in candidates if not c.is_empty]) >= inferred_count:
            candidates = nonempty
        if len(candidates) < inferred_count:
            raise self._build_too_few_columns_error(reserved)
        if 0 < inferred_count < len(candidates):
            roles = [role for role, column in zip("xy", explicit, strict=True) if column is None]
            flags = " and ".join(f"{role} (-{role})" for role in roles)
            raise DataError(
                f"{self.name} has {len(candidates)} columns that could be {' or '.join(roles)}; "
                f"choose {flags} from {format_columns(candidates)}"
            )
        candidates.sort(key=_rank_as_x)
        return explicit[0] or candidates[0], explicit[1] or candidates[-1]

    def _match_name(self, name: str) -> list[Column]:
        """Return the columns with exactly this name, or else with the same normalized name."""
        exact_matches = [column for column in self.columns if column.name == name]
        normalized = normalize_name(name)
        return exact_matches or [c for c in self.columns if normalize_name(c.name) == normalized]

    def _combine_columns(self, expression: str) -> Column | None:
        """Resolve "Date+Time", or "Year+Month" with optional day, hour, minute and second."""
        if not 2 <= len(names := expression.split("+")) <= 6:
            return None
        try:
            parts = tuple(map(self.get_column, names))
        except ValueError:
            return None
        first, second = parts[:2]
        is_date_and_time = first.has_calendar_dates and (second.is_clock or second.is_duration)
        if (is_date_and_time and len(parts) == 2) or all(p.kind == "number" for p in parts):
            return replace(first, name="+".join(p.name for p in parts), kind="date", parts=parts)
        return None

    def _build_frame(self, cells: Iterable[pl.Series]) -> pl.DataFrame:
        """Build a frame from a series per column. A repeated name gains its column number."""
        series_by_name: dict[str, pl.Series] = {}
        for column, series in zip(self.columns, cells, strict=True):
            name = column.name
            while name in series_by_name:
                name += f" ({column.index + 1})"
            series_by_name[name] = series
        return pl.DataFrame(series_by_name)

    def _build_too_few_columns_error(self, reserved: Mapping[Column, str]) -> DataError:
        details = [f"its columns are {format_columns(self.columns)}"]
        details += [
            f"{quote_text(column.name)} is used for {option_name}"
            for column, option_name in reserved.items()
            if column.kind != "text"
        ]
        text_columns = [c for c in self.columns if c.text_example and c not in reserved]
        details += [
            f"{quote_text(column.name)} holds text such as {quote_text(column.text_example)}"
            for column in text_columns[:_MAX_TEXT_EXAMPLES]
        ]
        if text_columns:
            remedy = f"add it to {format_option('missing_values')}"
            details.append(f"if such text means missing, {remedy}")
        return DataError(
            f"{self.name} has too few columns of numbers or dates for x and y; {'; '.join(details)}"
        )


def _rank_as_x(column: Column) -> tuple[bool, bool, bool]:
    """A sort key that puts dates and the name "x" first, and the name "y" last."""
    name = normalize_name(column.name)
    return column.kind != "date", name != "x", name == "y"


def get_default_name(index: int) -> str:
    """Return the name of a column that has none in the file."""
    return f"column {index + 1}"


def get_common_zone(zones: Iterable[str | None]) -> str | None:
    """Return the time zone in which to display dates: the one that all have, or else UTC."""
    distinct = set(zones)
    return distinct.pop() if len(distinct) == 1 else "UTC"


def normalize_name(name: str) -> str:
    """Remove differences in case, spacing and Unicode representation."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def quote_text(text: str) -> str:
    """Quote text from a file, truncated to suit a message."""
    return repr(text if len(text) <= _MAX_QUOTED_LENGTH else text[: _MAX_QUOTED_LENGTH - 3] + "...")


def format_columns(columns: Sequence[Column]) -> str:
    """List the columns' numbers and names for a message."""
    listing = ", ".join(
        f"{column.index + 1} {quote_text(column.name)}{' (text)' if column.kind == 'text' else ''}"
        for column in columns[:_MAX_LISTED_COLUMNS]
    )
    omitted_count = len(columns) - _MAX_LISTED_COLUMNS
    return f"{listing} and {omitted_count:,} more" if omitted_count > 0 else listing
