"""Datasets of several files: concatenation by column name, and Hive partition columns."""

from collections import defaultdict
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

import numpy as np
import polars as pl
from numpy.typing import NDArray

from polylsq._core.errors import DataError
from polylsq._core.messages import format_count
from polylsq._input.files.input_file import InputFile
from polylsq._input.files.options import ReadOptions, format_option
from polylsq._input.files.table import (
    Column,
    Convention,
    RowBlock,
    Table,
    format_columns,
    get_common_zone,
    normalize_name,
    quote_text,
)
from polylsq._input.files.typed import RawBlock, TypedTable

ColumnByFile = dict[Table, Column]  # one column of the dataset, in each file that has it

_MAX_NOTES = 12
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ConcatenatedTable(Table):
    """The rows of several files. Its columns are the first file's, then those of later files."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self.name = _format_file_names(tables)
        self.size = sum(table.size for table in tables)
        self.header_mismatch = tables[0].header_mismatch
        self._file_columns = _match_columns(tables)
        self.columns = [
            _merge_columns(index, by_file) for index, by_file in enumerate(self._file_columns)
        ]
        self.notes, self._file_notes = [], list[str]()
        self._update_notes()

    def read_blocks(
        self, values: Sequence[Column], keys: Sequence[Column] = ()
    ) -> Iterator[RowBlock]:
        offset = 0
        with self.validate_pass(values, keys):
            for table in self._tables:
                file_values = [self.get_file_column(column, table) for column in values]
                file_keys = [self.get_file_column(column, table) for column in keys]
                for block in table.read_blocks(file_values, file_keys):
                    pairs = zip(values, block.values, strict=True)
                    arrays = [conform_to_kind(column, array, block) for column, array in pairs]
                    yield replace(block, values=arrays, bytes_read=offset + block.bytes_read)
                offset += table.size

    @contextmanager
    def validate_pass(self, values: Sequence[Column], keys: Sequence[Column]) -> Iterator[None]:
        for column in (*values, *keys):
            self._check_column(column, is_value=column in values)
        for column in values:
            self._share_convention(column)
        try:
            yield
            for column in values:  # A cell beyond the sample may have set a conflicting value.
                self._share_convention(column)
        finally:
            self._update_notes()

    def read_raw_blocks(self) -> Iterator[pl.DataFrame]:
        dtypes = self.get_raw_dtypes()
        for table in self._tables:
            for frame in table.read_raw_blocks():
                yield self._build_frame(
                    frame.to_series(by_file[table].index).cast(dtype)
                    if table in by_file
                    else pl.repeat(None, len(frame), dtype=dtype, eager=True)
                    for by_file, dtype in zip(self._file_columns, dtypes, strict=True)
                )

    def get_raw_dtypes(self) -> list[pl.DataType]:
        dtypes = {table: table.get_raw_dtypes() for table in self._tables}
        return [
            _find_common_dtype([dtypes[table][column.index] for table, column in by_file.items()])
            for by_file in self._file_columns
        ]

    def get_conventions(self, column: Column) -> list[Convention]:
        return [c.convention for c in self._file_columns[column.index].values() if c.convention]

    def get_file_tables(self) -> Sequence[Table]:
        return self._tables

    def get_file_column(self, column: Column, table: Table) -> Column:
        return replace(self._file_columns[column.index][table], is_predictor=column.is_predictor)

    def _share_convention(self, column: Column) -> None:
        """Apply a decimal mark or date order that one file determines to all the files."""
        conventions = {
            table: file_column.convention
            for table, file_column in self._file_columns[column.index].items()
            if file_column.convention and not file_column.is_empty
        }
        tables_by_value = {
            value: table for table, c in conventions.items() if (value := c.value or c.fallback)
        }
        if len(tables_by_value) > 1:
            name = next(iter(conventions.values())).option_name
            conflict = " but ".join(
                f"{format_option(name, value)} in {table.name}"
                for value, table in tables_by_value.items()
            )
            raise DataError(
                f"{quote_text(column.name)} is read with {conflict}; all files of a fit need the "
                f"same {format_option(name)}, so give it, or convert the files that differ"
            )
        scanners = [convention.scanner for convention in conventions.values()]
        for convention in conventions.values():
            convention.value = next(iter(tables_by_value), None)
            convention.other_scanners = scanners

    def _check_column(self, column: Column, is_value: bool) -> None:
        """Require the column in every file and, if `is_value` (not a key), with one type."""
        by_file = self._file_columns[column.index]
        for table in self._tables:
            if table not in by_file:
                raise DataError(
                    f"{table.name} has no column to match {quote_text(column.name)} of "
                    f"{next(iter(by_file)).name}; its columns are {format_columns(table.columns)}. "
                    "Files are matched by their columns' names, so give them the same header"
                )
        contents = {_describe_content(c): table for table, c in by_file.items() if not c.is_empty}
        if is_value and len(contents) > 1:
            conflict = " but ".join(f"{content} in {t.name}" for content, t in contents.items())
            raise DataError(
                f"{quote_text(column.name)} holds {conflict}; use the same type in every file"
            )

    def _update_notes(self) -> None:
        """Collect the files' notes again, and keep those that were added to this table."""
        added_notes = [note for note in self.notes if note not in self._file_notes]
        self._file_notes = _group_notes(self._tables)
        self.notes = self._file_notes + added_notes


def _group_notes(tables: Sequence[Table]) -> list[str]:
    tables_by_note: defaultdict[str, list[Table]] = defaultdict(list)
    for table in tables:
        for note in table.notes:
            tables_by_note[note].append(table)
    notes = [f"{_format_file_names(group)}: {note}" for note, group in tables_by_note.items()]
    if (omitted_count := len(notes) - _MAX_NOTES) > 0:
        notes[_MAX_NOTES:] = [f"And {format_count(omitted_count, 'more note')} like these."]
    return notes


def _format_file_names(tables: Sequence[Table]) -> str:
    others = f" (and {format_count(len(tables) - 1, 'more file')})" if len(tables) > 1 else ""
    return tables[0].name + others


def _match_columns(tables: Sequence[Table]) -> list[ColumnByFile]:
    matches: defaultdict[Hashable, ColumnByFile] = defaultdict(dict)
    for table in tables:
        names = [normalize_name(column.name) for column in table.columns]
        pairs = list(zip(names, table.columns, strict=True))
        # A trailing separator makes an empty, unnamed column, which is not part of the header.
        header = tuple(name for name, column in pairs if column.is_named or not column.is_empty)
        for name, column in pairs:
            # Unnamed or duplicate columns are matched by index, and only under identical headers.
            is_unique = column.is_named and names.count(name) == 1
            matches[name if is_unique else (header, column.index)][table] = column
    return list(matches.values())


def _merge_columns(index: int, by_file: ColumnByFile) -> Column:
    columns = list(by_file.values())
    nonempty = [column for column in columns if not column.is_empty] or columns
    template = next((column for column in nonempty if column.kind != "text"), nonempty[0])
    zone = get_common_zone(column.zone for column in nonempty)
    has_stored_type = all(column.has_stored_type for column in columns)
    return replace(
        template, index=index, name=columns[0].name, zone=zone, has_stored_type=has_stored_type
    )


def _describe_content(column: Column) -> str:
    if column.kind != "date":  # Text among numbers is rejected when it is read, with its line.
        return "numbers"
    if not column.has_calendar_dates:
        return "times without a date"
    return f"dates {'with' if column.zone else 'without'} a time zone"


def conform_to_kind(column: Column, values: NDArray[Any], block: RowBlock) -> NDArray[Any]:
    """Convert missing values to the column's type. A file reads an empty column as numbers."""
    if (column.kind == "date") == (values.dtype.kind in "mM"):
        return values
    if len(present := np.flatnonzero(values == values)):  # NaN and NaT are unequal to themselves
        raise DataError(
            f"{block.locate_line(block.lines[present[0]])}: {quote_text(column.name)} holds "
            f"{_describe_content(column)} in the other files; use the same type in every file"
        )
    if column.kind != "date":
        return np.full(len(values), np.nan)
    return np.full(len(values), "NaT", "M8[us]" if column.has_calendar_dates else "m8[ns]")


def _find_common_dtype(dtypes: Sequence[pl.DataType]) -> pl.DataType:
    """Return a dtype that represents the values of all `dtypes` without loss."""
    distinct = set(dtypes) - {pl.Null()}
    if len(distinct) == 1:
        return distinct.pop()
    if distinct and all(dtype.is_float() for dtype in distinct):
        return pl.Float64()
    if distinct and all(dtype.is_signed_integer() for dtype in distinct):
        return pl.Int128() if pl.Int128() in distinct else pl.Int64()
    return pl.String()


def parse_partition(path: str) -> dict[str, str | None]:
    """Return the name and value of each Hive partition directory in `path`, as in `device=d00`."""
    directories = (map(unquote, part.partition("=")) for part in PurePath(path).parent.parts)
    return {
        name: None if value == _NULL_PARTITION else value
        for name, separator, value in directories
        if name and separator
    }


def add_partition_columns(table: Table, file: InputFile, options: ReadOptions) -> Table:
    """Append a constant column for each partition, unless the file has a column of that name."""
    partition = parse_partition(file.name)
    cells = {name: value for name, value in partition.items() if not table.has_column(name)}
    return _PartitionedTable(table, _PartitionRow(file, options, cells)) if cells else table


class _PartitionRow(TypedTable):
    """The partition values as a table of one row, so that they are parsed like any text cell."""

    _has_stored_types = False

    def __init__(self, file: InputFile, options: ReadOptions, cells: dict[str, str | None]) -> None:
        self._cells = [pl.Series([cell], dtype=pl.String) for cell in cells.values()]
        super().__init__(file, options, [(name, pl.String()) for name in cells])

    def _read_columns(self, indices: Sequence[int]) -> Generator[RawBlock]:
        yield RawBlock([self._cells[index] for index in indices], range(1, 2), 0)


class _PartitionedTable(Table):
    """A file's columns, followed by its partition columns."""

    def __init__(self, table: Table, partition: _PartitionRow) -> None:
        self._table, self._partition, self._width = table, partition, len(table.columns)
        self.name, self.size, self.header_mismatch = table.name, table.size, table.header_mismatch
        self.notes = table.notes  # the same list, which grows as the file is read
        # `is_empty` keeps a partition such as year=2024 out of the automatic choice of x and y.
        self.columns = table.columns + [
            replace(column, index=self._width + column.index, is_empty=True)
            for column in partition.columns
        ]

    def read_blocks(
        self, values: Sequence[Column], keys: Sequence[Column] = ()
    ) -> Iterator[RowBlock]:
        file_values, partition_values = self._split_columns(values)
        file_keys, partition_keys = self._split_columns(keys)
        (constants,) = self._partition.read_blocks(partition_values, partition_keys)
        if not file_values and not file_keys:  # Some column must be read to count the rows.
            file_keys = self._table.columns[:1]
        for block in self._table.read_blocks(file_values, file_keys):
            row_count = len(block.lines)
            repeated_values = [value.repeat(row_count) for value in constants.values]
            repeated_keys = [key.new_from_index(0, row_count) for key in constants.keys]
            yield replace(
                block,
                values=self._interleave_columns(values, block.values, repeated_values),
                keys=self._interleave_columns(keys, block.keys, repeated_keys),
            )

    def read_raw_blocks(self) -> Iterator[pl.DataFrame]:
        (constants,) = self._partition.read_raw_blocks()
        for frame in self._table.read_raw_blocks():
            repeated = (cell.new_from_index(0, len(frame)) for cell in constants)
            yield self._build_frame([*frame, *repeated])

    def get_raw_dtypes(self) -> list[pl.DataType]:
        return self._table.get_raw_dtypes() + self._partition.get_raw_dtypes()

    def _split_columns(self, columns: Sequence[Column]) -> tuple[list[Column], list[Column]]:
        """Return those of `columns` that are in the file, and those that are partitions."""
        width, partition_columns = self._width, self._partition.columns
        return (
            [column for column in columns if column.index < width],
            [partition_columns[c.index - width] for c in columns if c.index >= width],
        )

    def _interleave_columns[Cells](
        self, columns: Sequence[Column], from_file: list[Cells], from_partition: list[Cells]
    ) -> list[Cells]:
        """Restore the order of `columns`, which `_split_columns` separated."""
        sources = iter(from_file), iter(from_partition)
        return [next(sources[column.index >= self._width]) for column in columns]
