"""Reads each file of a table in one task of a Dask cluster.

The client opens the table, which reads the head of each file and matches their columns. A task
opens its file again as a `FilePart`. It returns what the pass would have changed in the client's
table: the conventions that it detected, and its notes.
"""

import copy
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from polylsq._core.cluster import get_active_client
from polylsq._core.errors import DataError
from polylsq._core.threads import limit_threads
from polylsq._input.files import open_file
from polylsq._input.files.input_file import FileSource, InputFile, build_worker_access_error
from polylsq._input.files.multi_file import conform_to_kind
from polylsq._input.files.options import ReadOptions
from polylsq._input.files.table import Column, RowBlock, Table

_PENDING_TASKS_PER_THREAD = 2  # bounds the results that wait for the client


class _FileColumn(NamedTuple):
    source: FileSource
    column_index: int  # within the file


# For the index of a column that has a convention, that column in every file: an ambiguous
# cell is resolved by scanning them.
type _SharedColumns = Mapping[int, Sequence[_FileColumn]]


class FilePart(Table):
    """The rows of one file, with the name and the columns of the whole table. It is picklable."""

    def __init__(self, table: Table, source: FileSource, file_columns: dict[int, Column]) -> None:
        """`file_columns` maps the index of each column to be read to that column in the file."""
        self.name, self.size, self.options = table.name, source.size, table.options
        self.columns, self.notes, self.file_notes = table.columns, [], list[str]()
        self.source, self.file_columns = source, file_columns
        self.dtypes: list[pl.DataType] = []
        self.shared_columns: _SharedColumns = {}
        self.checks: list[Any] = []

    def read_blocks(
        self, values: Sequence[Column], keys: Sequence[Column] = ()
    ) -> Iterator[RowBlock]:
        table = _reopen_file(self.source, self.options)
        for index, column in self.file_columns.items():
            if column.convention and (convention := table.columns[column.index].convention):
                convention.value = column.convention.value
                convention.other_scanners = [
                    partial(_scan_column, other, self.options)
                    for other in self.shared_columns.get(index, ())
                ]
            self.file_columns[index] = table.columns[column.index]
        file_values, file_keys = (
            [replace(self.file_columns[c.index], is_predictor=c.is_predictor) for c in columns]
            for columns in (values, keys)
        )
        self.file_notes = table.notes  # the list grows as the file is read
        for block in table.read_blocks(file_values, file_keys):
            pairs = zip(values, block.values, strict=True)
            yield replace(block, values=[conform_to_kind(*pair, block) for pair in pairs])

    def read_raw_blocks(self) -> Iterator[pl.DataFrame]:
        return _reopen_file(self.source, self.options).read_raw_blocks()

    def get_raw_dtypes(self) -> list[pl.DataType]:
        return self.dtypes

    def finish_checks(self, checks: Sequence[Any]) -> None:
        """Keep the checks unfinished: the client first merges those of all files."""
        self.checks = list(checks)


def _reopen_file(source: FileSource, options: ReadOptions) -> Table:
    return open_file(InputFile.reopen(source), options)


def _scan_column(column: _FileColumn, options: ReadOptions) -> Iterator[pl.Series]:
    if convention := _reopen_file(column.source, options).columns[column.column_index].convention:
        yield from convention.scanner()


def map_files[Result](
    table: Table,
    values: Sequence[Column],
    keys: Sequence[Column],
    function: Callable[[FilePart], Result],
) -> Iterator[tuple[Result, int]]:
    """Make one pass over these columns, by calling `function` on a worker for each file.

    Yields each result in file order, with the total size of the preceding files.
    """
    client, dtypes, offset = get_active_client(), table.get_raw_dtypes(), 0
    with table.validate_pass(values, keys):
        parts, file_tables = [], table.get_file_tables()
        for source, file_table in zip(table.sources, file_tables, strict=True):
            if source.is_pipe:
                raise ValueError(
                    f"the workers of a scheduler (--scheduler) cannot read {source.name}, "
                    "which is a pipe; save it as a file that they can read"
                )
            columns = {c.index: table.get_file_column(c, file_table) for c in (*values, *keys)}
            parts.append(FilePart(table, source, columns))
            parts[-1].dtypes = dtypes
        # One future holds this table, which would otherwise make the graph quadratic in size.
        shared = client.submit(partial(dict, _list_shared_columns(parts)), pure=False)
        futures = (
            client.submit(partial(_run_task, function, part), shared, pure=False) for part in parts
        )
        pending_count = _PENDING_TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)
        pending = deque(itertools.islice(futures, pending_count))
        for part, file_table in zip(parts, file_tables, strict=True):
            result, conventions, notes = pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))
            file_table.notes.extend([note for note in notes if note not in file_table.notes])
            if isinstance(result, DataError):
                raise result
            for index, value in conventions.items():
                if convention := part.file_columns[index].convention:
                    convention.value = value
            yield result, offset
            offset += file_table.size


def _list_shared_columns(parts: Sequence[FilePart]) -> _SharedColumns:
    columns: dict[int, list[_FileColumn]] = {}
    for part in parts:
        for index, column in part.file_columns.items():
            if column.convention and column.convention.other_scanners:
                columns.setdefault(index, []).append(_FileColumn(part.source, column.index))
    return columns


def _run_task(
    function: Callable[[FilePart], Any], part: FilePart, shared_columns: _SharedColumns
) -> tuple[Any, dict[int, str | None], list[str]]:
    """A `DataError` is returned as the result, so that the worker does not log it as a failure."""
    part = copy.copy(part)  # a task may run twice
    part.shared_columns, part.file_columns = shared_columns, dict(part.file_columns)
    try:
        with limit_threads(1):  # the scheduler already runs one task on each core
            result = function(part)
    except DataError as error:
        result = DataError(str(error), location=error.location)
    conventions = {i: c.convention.value for i, c in part.file_columns.items() if c.convention}
    part.shared_columns, part.file_columns = {}, {}  # a check in the result refers to `part`
    return result, conventions, part.file_notes


def check_worker_access(paths: Sequence[str]) -> None:
    """Raise unless each worker can open these files, and finds the sizes that they have here."""
    sizes = {Path(path).absolute(): Path(path).stat().st_size for path in paths}
    for cause in get_active_client().run(_describe_access_failure, sizes).values():
        if cause:
            raise build_worker_access_error(cause)


def _describe_access_failure(sizes: Mapping[Path, int]) -> str:
    for path, size in sizes.items():
        try:
            with path.open("rb") as file:
                if file.seek(0, os.SEEK_END) != size:
                    return f"{path} has other contents"
        except OSError as error:
            return f"cannot read {path}: {error.strerror}"
    return ""


def fetch_blocks(
    table: Table, values: Sequence[Column], keys: Sequence[Column]
) -> Iterator[RowBlock]:
    """Like `table.read_blocks`, but the workers parse the files, and send their rows here."""
    for blocks, offset in map_files(table, values, keys, partial(_list_blocks, values, keys)):
        for block in blocks:
            yield replace(block, bytes_read=offset + block.bytes_read)


def _list_blocks(
    values: Sequence[Column], keys: Sequence[Column], part: FilePart
) -> list[RowBlock]:
    return list(part.read_blocks(values, keys))
