"""A table on an unbounded stream, parsed in batches: the lines that each read completes."""

import copy
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader, BytesIO

import polars as pl

from polylsq._core.errors import DataError
from polylsq._input.files import ReadOptions, Table, open_files
from polylsq._input.files.input_file import MAX_LINE_BYTES, FileFormat, InputFile, detect_format

Lines = list[bytes]

_MAX_PREAMBLE_LINES = 200  # the search for a table fails after this many lines
_MIN_LAYOUT_ROWS = 3  # with this many data rows, the detected layout is final


def detect_line_format(prefix: bytes) -> FileFormat | None:
    """Return the format of a stream from its `prefix`, or None if it is not line-oriented."""
    if b"\0" in prefix.partition(b"\n")[0] or not prefix:  # for example gzip or UTF-16
        return None
    if (detected := detect_format(prefix)) in ("text", "JSON Lines"):
        return detected
    try:
        first_record = json.loads(prefix.partition(b"\n")[0])
    except ValueError, RecursionError:
        return None
    value_types = (
        set(map(type, first_record.values())) if isinstance(first_record, dict) else {list}
    )
    # An object of lists, or of objects alone, is a whole table on one line and not a record.
    return "JSON Lines" if list not in value_types and value_types - {dict} else None


def split_lines(chunks: Iterable[bytes], name: str) -> Iterator[Lines]:
    """Yield the lines that each chunk completes.

    The end of `chunks` completes the last line. An InterruptedError from it discards that line.
    """
    partial_line, follows_carriage_return = b"", False
    try:
        for chunk in filter(None, chunks):
            data = partial_line + (chunk.removeprefix(b"\n") if follows_carriage_return else chunk)
            lines, follows_carriage_return = data.splitlines(keepends=True), data.endswith(b"\r")
            partial_line = lines.pop() if lines and not data.endswith((b"\r", b"\n")) else b""
            if lines:
                yield lines
            if len(partial_line) > MAX_LINE_BYTES:
                raise DataError(f"{name} has a line over 1 MB long; a table has one row per line")
    except InterruptedError:
        return
    if partial_line:
        yield [partial_line]


class _LineBuffer(InputFile):
    """An in-memory file that contains the current batch of lines."""

    is_live = True

    def __init__(self, name: str, file_format: FileFormat) -> None:
        self.name, self.size, self.format, self._data = name, 0, file_format, b""

    def set_lines(self, lines: Lines, first_line: int) -> None:
        self._data, self.first_line = b"".join(lines), first_line

    @contextmanager
    def open(self) -> Iterator[tuple[BufferedReader, BufferedReader]]:
        file: BufferedReader = BufferedReader(BytesIO(self._data))
        with self._wrap_io_errors():
            yield file, file


class LiveTable:
    """The constructor blocks until the lines form a table that `select_columns` accepts."""

    def __init__(
        self,
        chunks: Iterable[bytes],
        name: str,
        options: ReadOptions,
        select_columns: Callable[[Table], object],
    ) -> None:
        """`select_columns` raises DataError to reject a table.

        It gets the table without rows, because any of the first lines may be invalid.
        """
        chunks = iter(chunks)
        try:
            first_chunk = next(filter(None, chunks), b"")
        except InterruptedError:
            first_chunk = b""
        if not first_chunk:
            raise DataError(f"{name} is empty")
        if isinstance(first_chunk, str):
            raise TypeError(f"{name} must yield bytes, not str; encode the lines")
        if (file_format := detect_line_format(first_chunk)) is None:
            raise DataError(
                f"{name} cannot be read line by line; give uncompressed text or JSON Lines"
            )
        self._line_batches = split_lines(itertools.chain([first_chunk], chunks), name)
        self._options, self._file = options, _LineBuffer(name, file_format)
        self._head: Lines = []  # the lines that were read to detect the layout
        self.table = self._open_table(select_columns)

    def build_empty_frame(self) -> pl.DataFrame:
        """The columns of `table.read_raw_blocks()`, with no rows."""
        dtypes = self.table.get_raw_dtypes()
        return self.table._build_frame(pl.Series(dtype=dtype) for dtype in dtypes)

    def parse_batches[Parsed](
        self, parse: Callable[[Table], Parsed]
    ) -> Iterator[Parsed | DataError]:
        """Yield the result of `parse` for each batch, or its error for each invalid line.

        `table` contains those lines until the next item is requested.
        """
        first_line, lines, last_line = 1, self._head, self._options.last_line
        while lines:
            yield from self._parse_lines(
                lines[: last_line and last_line + 1 - first_line], first_line, parse
            )
            first_line += len(lines)
            lines = [] if last_line and first_line > last_line else next(self._line_batches, [])

    def _parse_lines[Parsed](
        self, lines: Lines, first_line: int, parse: Callable[[Table], Parsed]
    ) -> Iterator[Parsed | DataError]:
        self._file.set_lines(lines, first_line)
        self.table.notes.clear()  # keeps memory bounded
        try:
            result: Parsed | DataError = parse(self.table)
        except DataError as error:
            result = error
        # Bisect a failed batch, to isolate its invalid lines.
        if isinstance(result, DataError) and (half := len(lines) // 2):
            yield from self._parse_lines(lines[:half], first_line, parse)
            yield from self._parse_lines(lines[half:], first_line + half, parse)
        else:
            yield result

    def _open_table(self, select_columns: Callable[[Table], object]) -> Table:
        last_error = DataError(f"{self._file.name} is empty")
        skipped_line_count = self._options.first_line or self._options.header or 0
        for lines in self._line_batches:
            self._head += lines
            self._file.set_lines(self._head, 1)
            table = None
            try:
                table = open_files([self._file], self._options)
                select_columns(_copy_without_rows(table))
            except DataError as error:
                last_error = error
            else:
                return table
            if len(self._head) > skipped_line_count + _MAX_PREAMBLE_LINES or _is_layout_certain(
                table
            ):
                break
        raise last_error


def _copy_without_rows(table: Table) -> Table:
    empty = copy.copy(table)
    empty.read_blocks = lambda *_: iter(())  # type: ignore[method-assign]
    return empty


def _is_layout_certain(table: Table | None) -> bool:
    """Whether `table` has too many numeric cells to be the free text before a header."""
    if table is None or sum(column.kind != "text" for column in table.columns) < 2:
        return False
    return sum(map(len, table.read_raw_blocks())) >= _MIN_LAYOUT_ROWS
