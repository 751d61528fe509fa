"""JSON and JSON Lines tables. Every cell is kept as text, so no number is rounded or coerced."""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import polars as pl

from polylsq._core.errors import DataError
from polylsq._core.messages import format_count
from polylsq._input.files.input_file import (
    CHUNK_BYTES,
    Chunk,
    InputFile,
    TextFile,
    decode_lines,
    prefetch_items,
)
from polylsq._input.files.options import ReadOptions
from polylsq._input.files.table import LineNumbers, get_default_name, quote_text
from polylsq._input.files.typed import RawBlock, TypedTable

Record = dict[str, Any]
ColumnCells = dict[str, list[Any]]  # by column name

_HEAD_BYTES = 1 << 18  # the keys in this prefix of a JSON Lines file are its columns
_MAX_DEPTH = 100  # keeps the recursive functions below within Python's recursion limit
_MAX_LISTED_TABLES = 8
_STRUCTURE_REMEDY = "give a list of records, or an object with a list for each column"


class _NumberText(str):
    """The source text of a JSON number."""

    __slots__ = ()


_DECODER = json.JSONDecoder(
    parse_float=_NumberText, parse_int=_NumberText, parse_constant=_NumberText
)


class JsonTable(TypedTable):
    """The one table in a JSON document, which is held in memory."""

    _line_noun = "record"
    _has_stored_types = False

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        document = _parse_json(TextFile(file, options.encoding).read_text(), file.name, 1)
        tables = list(_find_tables(document, ""))
        if len(tables) != 1:
            paths = ", ".join(quote_text(path) for path, _ in tables[:_MAX_LISTED_TABLES])
            content = f"{format_count(len(tables), 'table')}, {paths}" if tables else "no table"
            raise DataError(f"{file.name} holds {content}; {_STRUCTURE_REMEDY}")
        ((path, columns),) = tables
        if len(lengths := {len(cells) for cells in columns.values()}) > 1:
            raise DataError(
                f"{file.name} has lists of {min(lengths):,} and of {max(lengths):,} values; "
                "make their lengths equal, with null for a missing value"
            )
        self._row_count = lengths.pop()
        self._cells = [_build_string_series(cells) for cells in columns.values()]
        super().__init__(file, options, _build_schema(columns), _find_number_columns(columns))
        if path:
            self.notes.append(f"Read the table under {quote_text(path)}.")

    def _read_columns(self, indices: Sequence[int]) -> Generator[RawBlock]:
        for rows, bytes_read in self._plan_blocks(self._row_count):
            columns = [self._cells[index].slice(rows.start - 1, len(rows)) for index in indices]
            yield RawBlock(columns, rows, bytes_read)


class JsonLinesTable(TypedTable):
    """A file with one JSON object per line, read one chunk at a time."""

    _line_noun = "line"
    _has_stored_types = False

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file, self.name = TextFile(file, options.encoding), file.name
        with closing(self._file.read_chunks(_HEAD_BYTES)) as chunks:
            records, _ = self._parse_records(next(chunks))
        columns = _transpose_records(records)
        self._keys = list(columns)
        super().__init__(file, options, _build_schema(columns), _find_number_columns(columns))

    def _read_columns(self, indices: Sequence[int]) -> Generator[RawBlock]:
        keys = [self._keys[index] for index in indices]
        chunks = self._file.read_chunks(CHUNK_BYTES)
        # The threshold is below one chunk, because `size` may be that of a compressed file.
        for chunk in prefetch_items(chunks) if self.size > CHUNK_BYTES // 16 else chunks:
            lines: LineNumbers = chunk.lines
            if (columns := _parse_flat_records(chunk, keys)) is None:
                records, lines = self._parse_records(chunk)
                columns = [
                    _build_string_series([record.get(key) for record in records]) for key in keys
                ]
            if len(lines):
                yield RawBlock(columns, lines, chunk.bytes_read)

    def _parse_records(self, chunk: Chunk) -> tuple[list[Record], LineNumbers]:
        records, lines = [], []
        for line, text in zip(chunk.lines, decode_lines(chunk.data), strict=True):
            if text.strip():
                if not isinstance(record := _parse_json(text, self.name, line), dict):
                    raise DataError(
                        f"{self.name}, line {line}: {quote_text(text)} is not a JSON object; "
                        "write one object on each line"
                    )
                records.append(_flatten_record(record))
                lines.append(line)
        return records, np.array(lines, np.int64)


def _parse_flat_records(chunk: Chunk, keys: Sequence[str]) -> list[pl.Series] | None:
    """The fast path. Return None unless every line is a valid object with no nested object."""
    if not chunk.data.count(b"{") == chunk.data.count(b"}") == len(chunk.lines):
        return None
    if b"[" * _MAX_DEPTH in chunk.data:  # Polars' parser is recursive too.
        return None
    try:
        frame = pl.read_ndjson(chunk.data, schema=dict.fromkeys(keys, pl.String))
    except pl.exceptions.PolarsError:
        return None
    return frame.get_columns() if len(frame) == len(chunk.lines) else None


def _parse_json(text: str, file_name: str, first_line: int) -> Any:
    try:
        document = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        context = quote_text(text[max(error.pos - 30, 0) : error.pos + 20].strip())
        raise DataError(
            f"{file_name}, line {first_line + error.lineno - 1}: the JSON is truncated or invalid "
            f"near {context} ({error.msg.removesuffix(' at')}, character {error.colno}); correct it"
        ) from None
    except RecursionError:
        pass
    else:
        # The bracket count bounds the depth, so most lines need no traversal.
        if text.count("{") + text.count("[") <= _MAX_DEPTH or not _exceeds_max_depth(document):
            return document
    raise DataError(
        f"{file_name}, line {first_line}: the JSON is nested too deeply, over {_MAX_DEPTH} levels; "
        f"{_STRUCTURE_REMEDY}"
    )


def _exceeds_max_depth(document: Any) -> bool:
    containers = [document] if isinstance(document, dict | list) else []
    for _ in range(_MAX_DEPTH):
        containers = [
            member
            for container in containers
            for member in (container.values() if isinstance(container, dict) else container)
            if isinstance(member, (dict, list))
        ]
    return bool(containers)


def _find_tables(value: Any, path: str) -> Iterator[tuple[str, ColumnCells]]:
    """Yield the dotted key path and the columns of each table within `value`."""
    if _is_list_of(dict, value):
        if columns := _transpose_records([_flatten_record(record) for record in value]):
            yield path, columns
    elif _is_list_of(list, value):
        has_header = all(type(cell) is str and cell[:1].isalpha() for cell in value[0])
        if columns := _transpose_rows(value[0] if has_header else [], value[has_header:]):
            yield path, columns
    elif isinstance(value, dict):
        yield from _find_tables_in_object(value, path)


def _find_tables_in_object(value: Record, path: str) -> Iterator[tuple[str, ColumnCells]]:
    members = list(value.values())
    if _is_scalar_list(value.get("columns")) and _is_list_of(list, value.get("data")):
        # pandas' orient="split"
        if columns := _transpose_rows(value["columns"], value["data"]):
            yield path, columns
    elif isinstance(schema := value.get("schema"), dict) and "fields" in schema:
        # pandas' orient="table": the fields describe the data and are not a second table.
        for data_path, columns in _find_tables(value.get("data"), path):
            index = columns.get("index")
            if len(columns) > 2 and index and index == [str(row) for row in range(len(index))]:
                del columns["index"]
            yield data_path, columns
    elif _is_list_of(dict, members) and all(_is_scalar_list([*m.values()]) for m in members):
        if all(key.isdecimal() for key in value):  # pandas' orient="index"
            yield path, _transpose_records(members)
        else:  # pandas' default, orient="columns": by column name, then by row label
            labels = list(_transpose_records(members))
            columns = {key: [cells.get(label) for label in labels] for key, cells in value.items()}
            are_row_numbers = all(label.isdecimal() and len(label) < 9 for label in labels)
            yield path, columns if are_row_numbers else {"index": labels} | columns
    else:
        columns = {key: cells for key, cells in value.items() if _is_scalar_list(cells)}
        if len(columns) > 1:
            yield path, columns
        for key, member in value.items():
            yield from _find_tables(member, f"{path}.{key}" if path else key)


def _transpose_rows(header: list[Any], rows: list[list[Any]]) -> ColumnCells:
    """Return no columns unless the rows, and the header if there is one, have equal lengths."""
    widths = {len(row) for row in rows} | ({len(header)} if header else set())
    if not rows or len(widths) != 1:
        return {}
    names = [str(name) for name in header]
    if len(set(names)) < (width := widths.pop()):
        names = [get_default_name(index) for index in range(width)]
    return {name: [row[index] for row in rows] for index, name in enumerate(names)}


def _transpose_records(records: Sequence[Record]) -> ColumnCells:
    keys = {key: None for r in records for key, cell in r.items() if not isinstance(cell, dict)}
    return {key: [record.get(key) for record in records] for key in keys}


def _flatten_record(record: Record, prefix: str = "") -> Record:
    """Add the members of nested objects under dotted keys, such as "sensor.reading"."""
    flat = {}
    for key, value in record.items():
        flat[prefix + key] = value
        if isinstance(value, dict):
            flat.update(_flatten_record(value, f"{prefix}{key}."))
    return flat


def _is_list_of(item_type: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, item_type) for v in value)


def _is_scalar_list(value: Any) -> bool:
    items = value if isinstance(value, list) else []
    return bool(items) and not any(isinstance(item, list | dict) for item in items)


def _build_schema(columns: ColumnCells) -> list[tuple[str, pl.DataType]]:
    return [(_escape_surrogates(name), pl.String()) for name in columns]


def _find_number_columns(columns: ColumnCells) -> list[int]:
    """Return the indices of the columns that have unquoted numbers."""
    return [i for i, cells in enumerate(columns.values()) if _NumberText in map(type, cells)]


def _build_string_series(cells: Sequence[Any]) -> pl.Series:
    texts = [cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in cells]
    return pl.Series([text and _escape_surrogates(text) for text in texts], dtype=pl.String)


def _escape_surrogates(text: str) -> str:
    """JSON can represent a lone surrogate, which UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()
