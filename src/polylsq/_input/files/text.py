"""The table in a file of delimited or whitespace-aligned text, read one chunk at a time.

`dialect` and `layout` detect the separator and header from the head (the first lines). `splitter`
splits each chunk (a buffer of complete lines) into cells, and `conversion` parses them.
"""

from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import compress

import polars as pl

from polylsq._core.errors import DataError
from polylsq._input.files.conversion import SAMPLE_CELL_COUNT, CellClassifier, ColumnConverter
from polylsq._input.files.dialect import ParsedHead, Row, detect_dialect
from polylsq._input.files.duplicate_files import NoRowsError
from polylsq._input.files.input_file import (
    CHUNK_BYTES,
    MAX_LINE_BYTES,
    Chunk,
    InputFile,
    TextFile,
    decode_lines,
)
from polylsq._input.files.layout import Layout, LayoutDetector
from polylsq._input.files.numbers import NumberReader
from polylsq._input.files.options import ReadOptions, format_option
from polylsq._input.files.patterns import compile_lazily
from polylsq._input.files.splitter import CellBlock, Splitter
from polylsq._input.files.summary_rows import SummaryDetector, check_trailing_labels
from polylsq._input.files.table import (
    Column,
    RowBlock,
    RowError,
    Table,
    format_columns,
    normalize_name,
    quote_text,
)

_MAX_HEAD_BYTES = MAX_LINE_BYTES // 2  # the head ends with the chunk that exceeds either limit
_MAX_HEAD_LINES = 8192
_MAX_FOOTER_LINES = 1000
_X_COLUMN_NAME = compile_lazily(r"(?i)(x|time)(?![a-z])")


class TextTable(Table):
    _line_noun = "line"  # what messages call the numbers in `RowBlock.lines`

    def __init__(
        self, file: InputFile, options: ReadOptions, native_number_columns: Collection[int] = ()
    ) -> None:
        self.name, self.size, self.options = file.name, file.size, options
        self._file = TextFile(file, options.encoding, options.last_line)
        self._is_live = file.is_live
        self._location = f"{file.name}, {self._line_noun}"
        self._classifier = CellClassifier(options)
        self._rejects_summary_rows = options.comment != ""  # "" declares every line to be data
        head = self._parse_head()
        self._dialect, self._body = head.dialect, head.body
        with self._wrap_row_errors():
            self._layout = LayoutDetector(head).detect_layout()
        self._width = len(self._layout.names)
        self.notes = self._layout.notes
        self.header_mismatch = self._layout.header_mismatch
        self._converter = ColumnConverter(
            self._layout.names,
            self._sample_columns(head.rows),
            self._classifier,
            self._scan_column,
            has_ambiguous_point=self._dialect.separator == ";",
            native_number_columns=native_number_columns,
        )
        self.columns = self._converter.columns

    def has_column(self, name: str | int) -> bool:
        return super().has_column(name) or self._find_alias(name) is not None

    def get_column(self, requested: str | int) -> Column:
        return self._find_alias(requested) or super().get_column(requested)

    def select_x_and_y(
        self,
        x: str | int | None,
        y: str | int | None,
        reserved: Mapping[Column, str] | None = None,
    ) -> tuple[Column, Column]:
        x_column, y_column = super().select_x_and_y(x, y, reserved)
        # An empty first column that is named like x must not be silently replaced by another.
        first = self.columns[0]
        is_replaced = x is None and first.is_empty and _X_COLUMN_NAME.match(first.name)
        intended_x = first if is_replaced and x_column.kind != "date" else x_column
        if intended_x.is_empty and not self._is_live and not self._has_values(intended_x.index):
            alternatives = format_columns([c for c in self.columns if not c.is_empty])
            raise DataError(
                f"{self.name}: column {quote_text(intended_x.name)} is empty in every row, so "
                f"there are no x values; export the file with them, or choose x (-x) from "
                f"{alternatives}"
            )
        return x_column, y_column

    def read_blocks(
        self, values: Sequence[Column], keys: Sequence[Column] = ()
    ) -> Iterator[RowBlock]:
        convert_cells = self._converter.convert_cells
        # The splitter may parse these columns as numbers, because their text is not needed.
        number_readers = {
            column.index: reader
            for column in values
            if isinstance(reader := self._converter.readers[column.index], NumberReader)
            and all(column.index != key.index for key in keys)
            and not self._classifier.has_numeric_markers
        }
        can_have_labels = self._width > len(number_readers)
        detector = SummaryDetector(self.options) if self._rejects_summary_rows and values else None
        indices = [column.index for column in (*values, *keys)]
        for chunk, (columns, lines) in self._read_cells(indices, number_readers):
            block = RowBlock(
                [convert_cells(c.index, columns[c.index], self._location, lines) for c in values],
                [columns[column.index].alias(column.name) for column in keys],
                self._line_noun,
                lines,
                chunk.bytes_read,
                self.name,
            )
            if detector and can_have_labels:
                # Unlike a group, a level such as "Total" shares the polynomial with the other rows.
                checked = replace(
                    block,
                    values=list(compress(block.values, (not c.is_predictor for c in values))),
                    keys=list(compress(block.keys, (not c.is_predictor for c in keys))),
                    predictors=list(compress(block.keys, (c.is_predictor for c in keys))),
                )
                with self._wrap_row_errors():
                    detector.check_block(chunk, checked)
            yield block
        if detector:
            with self._wrap_row_errors():
                detector.check_trailing_rows(self._dialect)

    def read_raw_blocks(self) -> Iterator[pl.DataFrame]:
        for _, cells in self._read_cells(range(self._width)):
            yield self._build_frame(cells.columns[index] for index in range(self._width))

    def _scan_column(self, index: int) -> Iterator[pl.Series]:
        return (cells.columns[index] for _, cells in self._read_cells([index]))

    def _has_values(self, index: int) -> bool:
        markers = list(self._classifier.missing_markers)
        return any(not cells.is_in(markers).all() for cells in self._scan_column(index))

    def _find_alias(self, name: str | int) -> Column | None:
        """Return the one column that has `name` in another row of the header block."""
        if not isinstance(name, str) or super().has_column(name):
            return None
        matches = {
            index: alias
            for row in self._layout.aliases
            for index, alias in enumerate(row[: self._width])
            if normalize_name(alias) == normalize_name(name)
            and self._classifier.is_value(alias) is False
        }
        if len(matches) != 1:
            return None
        index, alias = matches.popitem()
        return replace(self.columns[index], name=alias)

    def _parse_head(self) -> ParsedHead:
        head, is_whole_file = b"", True
        with closing(self._file.read_chunks(MAX_LINE_BYTES)) as chunks:
            for chunk in chunks:
                head += chunk.data
                if len(head) > _MAX_HEAD_BYTES or chunk.lines.stop > _MAX_HEAD_LINES:
                    is_whole_file = False
                    break
        if not head or head.isspace():
            raise NoRowsError(f"{self.name} is empty", "" if is_whole_file else None)
        if parsed := detect_dialect(head, self._classifier):
            return parsed
        self._check_start_within_file()
        raise NoRowsError(
            f"{self.name} has no rows of numbers or dates near its start, "
            f"{quote_text(decode_lines(head.lstrip(), 1)[0])}; if it is a table, try "
            f"{format_option('separator')}, {format_option('comment')}, "
            f"{format_option('first_line')} or {format_option('date_format')}; if it looks "
            f"binary, check its format and {format_option('encoding')}",
            head.decode().strip().rpartition("\n")[2] if is_whole_file else None,
        )

    def _check_start_within_file(self) -> None:
        header, first_line = self.options.header, self.options.first_line
        if not (first_line or header):
            return
        with closing(self._file.read_chunks(CHUNK_BYTES)) as chunks:
            for chunk in chunks:
                if (last_line := chunk.lines.stop - 1) >= self.options.min_data_line:
                    return
        flag = format_option("first_line" if first_line else "header", first_line or header)
        raise DataError(
            f"{self.name} ends at line {last_line}, so {flag} leaves no rows; give an earlier line"
        )

    def _sample_columns(self, rows: Sequence[Row]) -> list[list[str]]:
        """Return each column's cells in `rows`, or later ones for a named column that has none."""
        padded_rows = [
            [*row.cells, *[""] * self._width][: self._width]
            for row in rows
            if row.line >= self._layout.first_line
            and not row.is_comment
            and not self._body.is_text_row(row)
            and (len(row.cells) == self._body.width or self._layout.has_aligned_values(row))
        ]
        samples = [list(cells) for cells in zip(*padded_rows, strict=True)]
        markers = self._classifier.missing_markers
        empty_indices = [
            index
            for index, name in enumerate(self._layout.names)
            if name and markers.issuperset(samples[index])
        ]
        if empty_indices:
            with closing(self._read_cells(empty_indices)) as blocks:
                _, (columns, _) = next(blocks)
            for index in empty_indices:
                nonmissing_cells = columns[index].filter(~columns[index].is_in(list(markers)))
                samples[index] = nonmissing_cells.head(SAMPLE_CELL_COUNT).to_list()
        return samples

    def _read_cells(
        self, indices: Sequence[int], number_readers: dict[int, NumberReader] | None = None
    ) -> Generator[tuple[Chunk, CellBlock]]:
        """Yield each chunk that has data rows, with its cells in the columns at `indices`."""
        splitter = Splitter(self._layout, indices, number_readers)
        footer = _FooterFilter(self._layout)
        chunks: Iterator[Chunk] = (
            chunk.skip_to_line(self._layout.first_line)
            for chunk in self._file.read_chunks(CHUNK_BYTES)
            if chunk.lines.stop > self._layout.first_line
        )
        if not self._is_live:
            chunks = footer.remove_footer(chunks)
        last_chunks: deque[Chunk] = deque(maxlen=2)
        with self._wrap_row_errors():
            for chunk, cells in splitter.split_chunks(chunks):
                last_chunks.append(chunk)
                if len(cells.lines):
                    yield chunk, cells
            if last_chunks and self._rejects_summary_rows:
                check_trailing_labels(last_chunks, self._dialect, self.options)
        notes = splitter.describe_skipped_lines()
        if footer.first_line:
            notes.append(f"Skipped the text below the data, starting on line {footer.first_line}.")
        self.notes.extend([note for note in notes if note not in self.notes])

    @contextmanager
    def _wrap_row_errors(self) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise DataError(f"{self._location} {error.line}: {error.reason}") from None


@dataclass
class _FooterFilter:
    """Removes the text below the last data row.

    Text that is followed by more data stays in the stream, where the splitter or the converter
    rejects it, because it may be the title of a second table.
    """

    layout: Layout
    first_line: int | None = None  # of the footer, once every chunk has been read

    def remove_footer(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Defer the text at the end of each chunk to the next one, and drop that of the last."""
        deferred = b""
        for chunk in chunks:
            if self.first_line:
                lines = range(self.first_line, chunk.lines.stop)
                chunk = chunk._replace(data=deferred + chunk.data, lines=lines)
            offset, self.first_line = self._find_footer(chunk)
            if self.first_line:
                deferred, lines = chunk.data[offset:], range(chunk.lines.start, self.first_line)
                chunk = Chunk(chunk.data[:offset], lines, chunk.bytes_read)
            if chunk.lines:
                yield chunk

    def _find_footer(self, chunk: Chunk) -> tuple[int, int | None]:
        """Return the byte offset and line of the first text row below the last data row."""
        end = len(chunk.data)
        footer: tuple[int, int | None] = end, None
        for line in reversed(chunk.lines[-_MAX_FOOTER_LINES:]):
            start = chunk.data.rfind(b"\n", 0, end - 1) + 1
            text, end = chunk.data[start:end].decode().rstrip("\r\n"), start
            if text.count('"') % 2:  # possibly the end of a multi-line cell
                break
            for row in self.layout.dialect.parse_rows([text], line):
                if self._is_data_row(row) or self.layout.body.has_non_detects(row):
                    return footer
                if row.has_content and self.layout.body.is_text_row(row):
                    footer = start, line
        return footer

    def _is_data_row(self, row: Row) -> bool:
        """One value after a label, as in "Points,300", is not enough to make a row data."""
        body = self.layout.body
        value_count = body.classify_value_cells(row).count(True)
        starts_with_value = bool(body.classifier.is_value(row.cells[0]))
        return starts_with_value or value_count >= min(2, len(body.value_columns))
