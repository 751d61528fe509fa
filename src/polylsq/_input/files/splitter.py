"""Splits chunks of a table's data rows into columns of cells.

On the fast path, Polars parses a chunk in which every line is a row of the table's width. It gives
the same cells as `Dialect.parse_rows`, which handles any other chunk row by row. A chunk is
a buffer of complete lines (`input_file.Chunk`), and aligned text is separated by whitespace.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from polylsq._core.messages import format_count
from polylsq._input.files.conversion import strip_cells
from polylsq._input.files.dialect import (
    HORIZONTAL_RULE,
    TIMESTAMP_PREFIX,
    WHITESPACE_WITH_TIMESTAMPS,
    WIDE_WHITESPACE,
    Dialect,
    Row,
)
from polylsq._input.files.input_file import (
    CACHE_SLICE_BYTES,
    MAX_ASCII,
    Chunk,
    count_byte,
    decode_lines,
    find_max_byte,
    slice_lines,
)
from polylsq._input.files.layout import Layout
from polylsq._input.files.numbers import NumberReader
from polylsq._input.files.options import format_option
from polylsq._input.files.table import LineNumbers, RowError, quote_text

ColumnDtypes = Mapping[int, type[pl.DataType]]  # by column index

_BATCH_ROWS = 20_000  # bounds the memory held in Python objects
_PREFETCHED_CHUNKS = 2
# The leading bytes of a line to search for singly, which is twenty times faster than for the line.
_PROBED_BYTES = 8
_UNIT_SEPARATOR = "\x1f"  # replaces the whitespace between aligned cells
_ASCII_WHITESPACE = b" \t\v\f"  # without the line terminators


class CellBlock(NamedTuple):
    columns: dict[int, pl.Series]  # by column index
    lines: LineNumbers


class _Prefetch(NamedTuple):
    """A chunk that a worker thread is parsing on the fast path."""

    decimal_marks: list[str | None]  # as known at submission
    cells: Future[CellBlock | None]


class Splitter:
    """One pass over the data rows. Cells are strings, or numbers if their column has a reader."""

    def __init__(
        self, layout: Layout, indices: Sequence[int], readers: Mapping[int, NumberReader] | None
    ) -> None:
        """`indices` selects the columns. `readers` is None to only inspect or copy the cells."""
        self._layout, self._dialect = layout, layout.dialect
        self._column_indices, self._number_readers = indices, readers or {}
        # Extra cells could belong to a trailing text column, which matters if it is in use.
        self._allows_extra_cells = readers is None or max(indices) <= layout.body.value_columns[-1]
        self._skipped_lines: dict[str, tuple[int, int]] = {}  # noun: (first line, line count)
        self._expects_skipped_lines = False  # whether the previous chunk had non-data lines

    def split_chunks(self, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, CellBlock]]:
        """Yield each chunk with its cells, while threads parse the next ones. Raises RowError."""
        pending: deque[tuple[Chunk, _Prefetch | None]] = deque()
        with ThreadPoolExecutor(_PREFETCHED_CHUNKS) as pool:
            for chunk in chunks:
                prefetch = None
                if pending and not self._expects_skipped_lines:
                    decimal_marks = self._get_decimal_marks()
                    prefetch = _Prefetch(decimal_marks, pool.submit(self._split_all_lines, chunk))
                pending.append((chunk, prefetch))
                if len(pending) > _PREFETCHED_CHUNKS:
                    yield self._split_chunk(*pending.popleft())
            while pending:
                yield self._split_chunk(*pending.popleft())

    def describe_skipped_lines(self) -> list[str]:
        return [
            f"Skipped {format_count(count, noun)} among the rows, starting on line {first_line}."
            for noun, (first_line, count) in self._skipped_lines.items()
        ]

    def _split_chunk(self, chunk: Chunk, prefetch: _Prefetch | None) -> tuple[Chunk, CellBlock]:
        fast_paths: list[Callable[[Chunk], CellBlock | None]] = [
            self._split_all_lines,
            self._split_data_lines,
        ]
        # The prefetched result is stale if an earlier chunk has since determined a decimal mark.
        if prefetch and prefetch.decimal_marks == self._get_decimal_marks():
            fast_paths[0] = lambda _: prefetch.cells.result()
        for split in reversed(fast_paths) if self._expects_skipped_lines else fast_paths:
            if cells := split(chunk):
                self._expects_skipped_lines = len(cells.lines) < len(chunk.lines)
                return chunk, cells
        return chunk, self._split_row_by_row(chunk)

    def _get_decimal_marks(self) -> list[str | None]:
        return [reader.decimal for reader in self._number_readers.values()]

    def _split_all_lines(self, chunk: Chunk) -> CellBlock | None:
        return self._split_with_polars(chunk.data, chunk.lines)

    def _split_data_lines(self, chunk: Chunk) -> CellBlock | None:
        """Remove blank lines and comments, which are too common to disable the fast path."""
        text = pl.Series([chunk.data[:-1].decode()]).str.split("\n").explode()
        pattern = rf"{self._dialect.comment_pattern}|^\s*(?:{HORIZONTAL_RULE}\s*)?$"
        is_removed = text.str.contains(pattern)
        if header := self._layout.header_text:
            is_removed |= text.is_in([header, f"{header}\r"])
        if not is_removed.any() or is_removed.all():
            return None
        lines = np.arange(chunk.lines.start, chunk.lines.stop)
        is_nonblank = is_removed & (text.str.strip_chars() != "")
        removed_rows = [
            row
            for line, line_text in zip(lines[is_nonblank], text.filter(is_nonblank), strict=True)
            for row in self._dialect.parse_rows([line_text.removesuffix("\r")], int(line))
        ]
        if any(row.has_content and row.text != header for row in removed_rows):
            return None
        data = (text.filter(~is_removed).str.join("\n").item() + "\n").encode()
        if cells := self._split_with_polars(data, lines[~is_removed]):
            for row in removed_rows:
                self._skip_non_data_row(row)
        return cells

    def _split_with_polars(self, data: bytes, lines: LineNumbers) -> CellBlock | None:
        """Parse numeric columns as numbers if possible, and otherwise all columns as strings."""
        decimal = "," if "," in self._get_decimal_marks() else "."
        shape = len(lines), len(self._layout.names)
        string_dtypes: ColumnDtypes = dict.fromkeys(self._column_indices, pl.String)
        number_dtypes = {
            index: reader.dtype
            for index, reader in self._number_readers.items()
            if reader.can_parse_natively(data, decimal)
        }
        columns = None
        if number_dtypes:
            dtypes = {**string_dtypes, **number_dtypes}
            columns = parse_rectangular(data, self._dialect, shape, dtypes, decimal)
        # A repeated header fails to parse as numbers, but would be accepted as strings.
        header = self._layout.header_text
        if not columns and not (header and _contains_line(data, header)):
            columns = parse_rectangular(data, self._dialect, shape, string_dtypes, decimal)
        return CellBlock(columns, lines) if columns else None

    def _split_row_by_row(self, chunk: Chunk) -> CellBlock:
        data_rows = (
            (row.line, self._pad_row(row, chunk))
            for row in self._dialect.parse_rows(decode_lines(chunk.data), chunk.lines.start)
            if not self._skip_non_data_row(row)
        )
        columns = {index: pl.Series(dtype=pl.String) for index in self._column_indices}
        lines = pl.Series(dtype=pl.Int64)
        for batch in batched(data_rows, _BATCH_ROWS, strict=False):
            lines.append(pl.Series([line for line, _ in batch]))
            for index, column in columns.items():
                column.append(pl.Series([row[index] or None for _, row in batch], dtype=pl.String))
        return CellBlock(columns, lines.to_numpy())

    def _skip_non_data_row(self, row: Row) -> bool:
        """Return whether `row` is skipped, and count it if it is a comment or a repeated header."""
        if row.is_comment:
            self._layout.body.check_comment(row)
        elif row.text != self._layout.header_text:  # Concatenated files repeat the header.
            return row.is_horizontal_rule
        noun = "comment" if row.is_comment else "repeated header"
        first_line, count = self._skipped_lines.get(noun, (row.line, 0))
        self._skipped_lines[noun] = first_line, count + 1
        return True

    def _pad_row(self, row: Row, chunk: Chunk) -> list[str]:
        """Return at least one cell per column. Raises RowError if cells could be misassigned."""
        if row.has_open_quote:
            raise RowError(row.line, f"a quote in {quote_text(row.text)} is not closed; close it")
        cells, width, min_width = row.cells, len(self._layout.names), self._layout.min_width
        is_short = len(cells) < min_width
        # Without its newline, a short last row may end in the middle of a number.
        is_truncated = is_short and chunk.lacks_newline and row.line == chunk.lines[-1]
        is_long = any(cells[width:])
        if (
            is_truncated
            or (is_long and not self._allows_extra_cells)
            or ((is_short or is_long) and not self._layout.has_aligned_values(row))
        ):
            raise RowError(
                row.line,
                f"the row {quote_text(row.text.strip())} is too "
                f"{'short' if len(cells) < width else 'long'}: it has "
                f"{format_count(len(cells), 'cell')} where the table has {min_width}. Correct it "
                f"or, if the table ends above it, use {format_option('last_line', row.line - 1)}",
            )
        return cells + [""] * (width - len(cells))


def parse_rectangular(
    data: bytes, dialect: Dialect, shape: tuple[int, int], dtypes: ColumnDtypes, decimal: str
) -> dict[int, pl.Series] | None:
    """Return the columns in `dtypes`, or None unless `data` is exactly `shape` rows and columns.

    Strings are stripped, and null if empty. Polars pads short rows and, when columns are omitted,
    ignores long ones, so the shape is checked here.
    """
    (height, width), separator = shape, dialect.separator
    requested = set(dtypes)
    # The first column reveals comments, and the last reveals short rows.
    dtypes = {0: pl.String, width - 1: pl.String, **dtypes}
    quote_count = count_byte(b'"', data)
    # Polars would keep the quotes of a cell that starts with a space.
    if quote_count and (quote_count % 2 or dialect.is_aligned or b' "' in data):
        return None
    if dialect.is_aligned:
        if separator == WIDE_WHITESPACE and b"#" in data:
            return None
        delimited = _insert_delimiters(data, separator)
        if separator == WHITESPACE_WITH_TIMESTAMPS and not _joins_only_timestamps(data, delimited):
            return None
        data, separator = delimited, _UNIT_SEPARATOR
        dtypes[width] = pl.String  # receives trailing spaces, or the extra cell of a long row
    try:
        frame = pl.read_csv(
            data,
            has_header=False,
            separator=separator,
            quote_char='"' if quote_count else None,
            schema={str(index): dtypes.get(index, pl.String) for index in range(max(dtypes) + 1)},
            columns=sorted(dtypes),
            missing_columns="insert",
            decimal_comma=decimal == ",",
        )
    except pl.exceptions.PolarsError:
        return None
    if frame.height != height:
        return None
    columns = {int(column.name): column for column in frame}

    def strip_columns(indices: Iterable[int]) -> None:
        indices = [index for index in indices if _has_strings(columns[index])]
        if indices and (quote_count or dialect.is_aligned or _may_have_padding(data, separator)):
            columns.update({index: strip_cells(columns[index]) for index in indices})

    strip_columns(requested)
    # The columns that only validate the shape need stripping only if a row could be blank.
    if dialect.is_aligned or all(columns[index].has_nulls() for index in requested):
        strip_columns(columns.keys() - requested)
    may_be_short = columns[width - 1].has_nulls()
    if dialect.is_aligned:
        is_rectangular = not may_be_short and columns.pop(width).null_count() == height
    else:
        # Polars itself rejects a long row if every column is parsed.
        is_rectangular = not may_be_short and (
            len(dtypes) == width or count_byte(separator.encode(), data) == (width - 1) * height
        )
        is_rectangular = is_rectangular or _has_uniform_width(data, separator, width)
    if is_rectangular and not _may_have_non_data_lines(data, columns, dialect):
        return columns
    return None


def _contains_line(data: bytes, text: str) -> bool:
    if not all(byte in data for byte in text.encode()[:_PROBED_BYTES]):
        return False
    line = re.escape(text.encode()) + rb"\r?\n"
    return bool(re.match(line, data) or re.search(rb"\n" + line, data))


def _has_strings(column: pl.Series) -> bool:
    return column.dtype == pl.String and column.null_count() < len(column)


def _may_have_padding(data: bytes, separator: str) -> bool:
    """Whether a cell could have surrounding whitespace. Polars itself removes the CR of a CRLF."""
    whitespace = _ASCII_WHITESPACE.replace(separator.encode(), b"")
    return any(byte in data for byte in whitespace) or find_max_byte(data) > MAX_ASCII


def _may_have_non_data_lines(
    data: bytes, columns: Mapping[int, pl.Series], dialect: Dialect
) -> bool:
    """Whether a line could be blank, a comment or a horizontal rule."""
    # A number in every row excludes blank lines and rules, which leaves only comments.
    first_cells = columns[0]
    if any(
        column.dtype != pl.String and not column.has_nulls() for column in columns.values()
    ) and not (first_cells.dtype == pl.String and dialect.may_have_comments(data)):
        return False
    if first_cells.dtype == pl.String:
        if not dialect.comment:  # Drop cells with a leading digit, ten times faster than a regex.
            first_cells = first_cells.filter((first_cells < "0") | (first_cells >= ":"))
        pattern = rf"{dialect.comment_pattern}|^\s*{HORIZONTAL_RULE}\s*$"
        if first_cells.str.contains(pattern).any():
            return True
    if not all(column.has_nulls() for column in columns.values()):
        return False
    has_blank_row = pl.all_horizontal(pl.all().is_null()).any()
    return bool(pl.DataFrame(list(columns.values())).select(has_blank_row).item())


def _has_uniform_width(data: bytes, separator: str, width: int) -> bool:
    """Whether every row has `width` cells, counting only the separators outside quotes."""
    codes = np.frombuffer(data, np.uint8)
    structural = codes[np.flatnonzero(_match_characters(codes, separator + '\n"'))]
    is_quote = structural == ord('"')
    unquoted = structural[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    row_ends = np.flatnonzero(unquoted == ord("\n"))
    return bool((np.diff(row_ends, prepend=-1) == width).all())


def _insert_delimiters(data: bytes, whitespace_mode: str) -> bytes:
    """Overwrite the first space after each cell. Polars skips the others, so no byte moves."""
    slices = []
    for lines in slice_lines(data, CACHE_SLICE_BYTES):
        codes = np.frombuffer(lines, np.uint8)
        is_space = _match_characters(codes, " \t")
        ends_cell = np.zeros_like(is_space)
        np.logical_and(is_space[1:], codes[:-1] > ord(" "), out=ends_cell[1:])
        if whitespace_mode == WIDE_WHITESPACE:
            ends_cell[:-1] &= is_space[1:] | (codes[:-1] == ord("\t"))
        elif whitespace_mode == WHITESPACE_WITH_TIMESTAMPS:
            # Keep the space in "-31 12:" or "/2024 12:".
            follows_date = _match_characters(codes[2:-6], "-/") | (codes[:-8] == ord("/"))
            ends_cell[5:-3] &= ~(follows_date & (codes[8:] == ord(":")))
        # A branch-free np.where(ends_cell, _UNIT_SEPARATOR, codes).
        difference = ends_cell.view(np.uint8) * (codes ^ np.uint8(ord(_UNIT_SEPARATOR)))
        slices.append((codes ^ difference).data)
    return b"".join(slices)


def _joins_only_timestamps(data: bytes, delimited: bytes) -> bool:
    """Whether the number of spaces left within cells equals the number of timestamps."""
    codes = np.frombuffer(delimited, np.uint8)
    space_count = np.count_nonzero(_match_characters(codes[1:], " \t") & (codes[:-1] > ord(" ")))
    pattern = rf"(?-u)(?:^|\s){TIMESTAMP_PREFIX}"
    return bool(pl.Series([data.decode()]).str.count_matches(pattern).item() == space_count)


def _match_characters(codes: NDArray[np.uint8], characters: str) -> NDArray[np.bool_]:
    is_match: NDArray[np.bool_] = codes == ord(characters[0])
    for character in characters[1:]:
        is_match |= codes == ord(character)
    return is_match
