"""File readers. `open_table` returns a `Table`, whose rows are read in blocks.

`input_file` expands the paths, detects each file's format and decodes text to chunks. Each file is
opened as a `Table`, and `multi_file` concatenates them.

`text` reads delimited and whitespace-aligned text, and `excel` converts a sheet to CSV for it:

    opening:  chunks -> dialect -> layout (header, first data row) -> conversion (column kinds)
    reading:  chunks -> splitter (cells) -> conversion (numbers, dates) -> RowBlock

`typed` and `json_tables` read the formats that store their own column names. `table` defines
`Table` and `RowBlock`. A chunk is a buffer of complete UTF-8 lines.
"""

from collections.abc import Callable, Sequence

from polylsq._core.errors import DataError
from polylsq._core.messages import format_count
from polylsq._input.files.dates import validate_date_format
from polylsq._input.files.duplicate_files import NoRowsError, reject_copies, reject_earlier_outputs
from polylsq._input.files.input_file import (
    FileFormat,
    InputFile,
    Paths,
    expand_paths,
    require_package,
)
from polylsq._input.files.json_tables import JsonLinesTable, JsonTable
from polylsq._input.files.multi_file import ConcatenatedTable, add_partition_columns
from polylsq._input.files.options import ReadOptions, format_option
from polylsq._input.files.table import Column, RowBlock, Table
from polylsq._input.files.text import TextTable
from polylsq._input.files.typed import ColumnarTable, NpyTable
lazy from polylsq._input.files.excel import open_sheet

__all__ = ["Column", "ReadOptions", "RowBlock", "Table", "expand_paths", "open_files", "open_table"]


def _open_workbook(file: InputFile, options: ReadOptions) -> Table:
    require_package("openpyxl", f"{file.name} is a workbook", requirement="'polylsq[excel]'")
    return open_sheet(file, options)


_DEFAULT_OPTIONS = ReadOptions()
_READERS: dict[FileFormat, Callable[[InputFile, ReadOptions], Table]] = {
    "text": TextTable,
    "Excel": _open_workbook,
    "JSON": JsonTable,
    "JSON Lines": JsonLinesTable,
    "Parquet": ColumnarTable,
    "Arrow": ColumnarTable,
    "NumPy": NpyTable,
}
# An option that is not listed applies to every format.
_FORMATS_BY_OPTION = {
    "separator": ["text"],
    "sheet": ["Excel"],
    "encoding": ["text", "JSON", "JSON Lines"],
} | {name: ["text", "Excel"] for name in ("header", "first_line", "last_line", "comment")}


def open_table(paths: Paths, options: ReadOptions = _DEFAULT_OPTIONS) -> Table:
    """Open a file, glob, directory or list of them as one table. "-" is standard input."""
    if not (names := expand_paths(paths)):
        raise ValueError("give at least one file")
    return open_files([InputFile(name) for name in names], options)


def open_files(files: Sequence[InputFile], options: ReadOptions) -> Table:
    """Open `files` as one table, skipping those that are empty or have only a header."""
    _check_options_apply(files, options)
    if options.date_format:
        validate_date_format(options.date_format)
    tables_by_file: dict[InputFile, Table] = {}
    empty_file_errors: dict[str, NoRowsError] = {}
    for file in files:
        try:
            tables_by_file[file] = open_file(file, options)
        except NoRowsError as error:
            empty_file_errors[file.name] = error
    tables = list(tables_by_file.values())
    for empty_file_error in empty_file_errors.values():
        if not empty_file_error.is_header_only(tables):
            raise DataError(str(empty_file_error))
    reject_earlier_outputs(tables)
    reject_copies(list(tables_by_file))
    table = tables[0] if len(tables) == 1 else ConcatenatedTable(tables)
    if names := list(empty_file_errors):
        file_count = format_count(len(names), "file")
        table.notes.append(f"Skipped {file_count} with no rows, first {names[0]}.")
    table.options, table.input_files = options, files
    table.sources = [file.source for file in tables_by_file if not file.is_live]
    return table


def open_file(file: InputFile, options: ReadOptions) -> Table:
    return add_partition_columns(_READERS[file.format](file, options), file, options)


def is_option_applicable(name: str, files: Sequence[InputFile]) -> bool:
    """Whether the `ReadOptions` field `name` affects how any of `files` is read."""
    formats = _FORMATS_BY_OPTION.get(name)
    return formats is None or any(file.format in formats for file in files)


def _check_options_apply(files: Sequence[InputFile], options: ReadOptions) -> None:
    for name, formats in _FORMATS_BY_OPTION.items():
        if getattr(options, name) is not None and not is_option_applicable(name, files):
            raise ValueError(
                f"{format_option(name)} is for {' and '.join(formats)} files, but "
                f"{files[0].name} is {files[0].format}; omit the option"
            )
