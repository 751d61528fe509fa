"""Tables whose format stores column names and types: Parquet, Arrow IPC and .npy.

`TypedTable` is also the base of the JSON tables. String columns are converted as in a CSV.
"""

import base64
import json
import re
from abc import abstractmethod
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
lazy import pandas as pd
lazy import pyarrow as pa
lazy from pyarrow.parquet import ParquetFile, ParquetWriter

from polylsq._core.errors import DataError
from polylsq._input.columns import as_column, materialize_column
from polylsq._input.files.conversion import (
    SAMPLE_CELL_COUNT,
    CellClassifier,
    ColumnConverter,
    strip_cells,
)
from polylsq._input.files.dates import is_date_column_name
from polylsq._input.files.input_file import FileFormat, InputFile, prefetch_items, require_package
from polylsq._input.files.options import ReadOptions
from polylsq._input.files.patterns import compile_lazily
from polylsq._input.files.table import (
    Column,
    LineNumbers,
    RowBlock,
    Table,
    get_default_name,
    quote_text,
)
from polylsq._input.keys import as_keys

_BLOCK_CELLS = 1 << 20  # the target rows times columns of a block
_MIN_BLOCK_ROWS = 1 << 15
_BLOCKS_PER_READ = 4  # A read decodes whole row groups, which often have a million rows.
_MAX_BLOCKS_PER_READ = 64
_STRING_DTYPES = (pl.String, pl.Categorical, pl.Enum)

_ARROW_FILE_MAGIC = b"ARROW1"  # absent from Arrow's stream format
_MAX_ARROW_SCHEMA_BYTES = 1 << 24
# Polars maps whole-hour offsets from -12 to +14 to named zones, and panics on the others.
_UNSUPPORTED_OFFSET = r"[-+]\d\d:(?!00)[0-5]\d|-(?:1[3-9]|2\d):00|\+(?:1[5-9]|2\d):00"
# In an Arrow schema, a FlatBuffers string is its length, its bytes and a NUL.
_SERIALIZED_OFFSET = compile_lazily(rb"\x06\0\0\0(%b)\0" % _UNSUPPORTED_OFFSET.encode())

_MAX_NPY_COLUMNS = 10_000
_MAX_NPY_HEADER_BYTES = 10_000  # NumPy's own limit
_NPY_OBJECT_DESCRIPTOR = b"'|O'"


class RawBlock(NamedTuple):
    """Consecutive rows of some columns, in the types that the file stores."""

    columns: Sequence[pl.Series]
    lines: LineNumbers
    bytes_read: int


class TypedTable(Table):
    _line_noun = "row"  # what messages call the numbers in `RowBlock.lines`
    _has_stored_types = True  # false if every cell is read as text

    def __init__(
        self,
        file: InputFile,
        options: ReadOptions,
        schema: Sequence[tuple[str, pl.DataType]],
        native_number_columns: Collection[int] = (),
    ) -> None:
        self.name, self.size, self.notes = file.name, file.size, []
        self._dtypes = [dtype for _, dtype in schema]
        names = [name.strip() for name, _ in schema]
        self._converter = ColumnConverter(
            names,
            self._sample_columns(names, options),
            CellClassifier(options),
            lambda index: (_cast_to_text(raw.columns[0]) for raw in self._read_columns([index])),
            native_number_columns=native_number_columns,
        )
        self.columns = [
            replace(_apply_dtype(column, dtype), has_stored_type=self._has_stored_types)
            for column, dtype in zip(self._converter.columns, self._dtypes, strict=True)
        ]

    @abstractmethod
    def _read_columns(self, indices: Sequence[int]) -> Generator[RawBlock]:
        """Read these distinct columns. The block boundaries must not depend on `indices`."""

    def read_blocks(
        self, values: Sequence[Column], keys: Sequence[Column] = ()
    ) -> Iterator[RowBlock]:
        for column in (*values, *keys):
            dtype = self._dtypes[column.index]
            if dtype.is_nested() or dtype in (pl.Binary, pl.Object):
                raise DataError(
                    f"{self.name}: {quote_text(column.name)} holds {dtype}; "
                    "choose a column with one number, date or string in each row"
                )
        location = f"{self.name}, {self._line_noun}"
        indices = list(dict.fromkeys(column.index for column in (*values, *keys)))
        for columns, lines, bytes_read in self._read_columns(indices):
            cells = dict(zip(indices, columns, strict=True))
            yield RowBlock(
                [self._convert_values(c, cells[c.index], location, lines) for c in values],
                [_format_keys(c, cells[c.index]).alias(c.name) for c in keys],
                self._line_noun,
                lines,
                bytes_read,
                self.name,
            )

    def read_raw_blocks(self) -> Iterator[pl.DataFrame]:
        blocks = self._read_columns(range(len(self._dtypes)))
        return (self._build_frame(block.columns) for block in blocks)

    def get_raw_dtypes(self) -> list[pl.DataType]:
        return self._dtypes

    def _plan_blocks(self, row_count: int) -> Iterator[tuple[range, int]]:
        """Yield each block's 1-based row numbers, and the progress in bytes at its end."""
        step = max(_BLOCK_CELLS // max(len(self._dtypes), 1), _MIN_BLOCK_ROWS)
        for start in range(0, row_count, step):
            rows = range(1, row_count + 1)[start : start + step]
            yield rows, self.size * rows[-1] // row_count

    def _convert_values(
        self, column: Column, cells: pl.Series, location: str, lines: LineNumbers
    ) -> NDArray[Any]:
        if cells.dtype in _STRING_DTYPES or (cells.dtype.is_integer() and column.kind == "date"):
            text = _cast_to_text(cells)
            return self._converter.convert_cells(column.index, text, location, lines)
        if cells.dtype == pl.Time:
            cells = cells.to_physical().cast(pl.Duration("ns"))
        if cells.dtype.is_temporal():
            return cells.to_numpy()
        cells = cells.cast(pl.Float64) if cells.dtype == pl.Null else cells
        return materialize_column(as_column(cells, column.name))

    def _sample_columns(self, names: Sequence[str], options: ReadOptions) -> list[list[str]]:
        """Sample the string columns, and the integer ones that could be dates such as 20240131."""
        samples: list[list[str]] = [[] for _ in self._dtypes]
        indices = [
            index
            for index, (name, dtype) in enumerate(zip(names, self._dtypes, strict=True))
            if dtype in _STRING_DTYPES
            or (dtype.is_integer() and (options.date_format or is_date_column_name(name)))
        ]
        if indices:
            with closing(self._read_columns(indices)) as blocks:
                if first_block := next(blocks, None):
                    for index, cells in zip(indices, first_block.columns, strict=True):
                        text = _cast_to_text(cells.drop_nulls().head(SAMPLE_CELL_COUNT))
                        samples[index] = text.drop_nulls().to_list()
        return samples


def _apply_dtype(column: Column, dtype: pl.DataType) -> Column:
    """Describe a column by its stored type, unless its cells are parsed as text."""
    if dtype in _STRING_DTYPES or column.kind == "date":
        return column
    return Column(
        column.index,
        column.name,
        "date" if dtype.is_temporal() else "number" if dtype.is_numeric() else "text",
        dtype.time_zone if isinstance(dtype, pl.Datetime) else None,
        # pandas stores the row numbers of a filtered frame under this name.
        is_empty=dtype == pl.Null or (column.name == "__index_level_0__" and dtype.is_integer()),
        is_clock=dtype == pl.Time,
        is_duration=dtype == pl.Duration,
    )


def _cast_to_text(cells: pl.Series) -> pl.Series:
    return strip_cells(cells.cast(pl.String))


def _format_keys(column: Column, cells: pl.Series) -> pl.Series:
    """Format group keys as a CSV of the same table would, so that both have the same groups."""
    if cells.dtype in _STRING_DTYPES:  # `LevelEncoder` strips only the distinct cells
        return cells.cast(pl.String) if column.is_predictor else _cast_to_text(cells)
    if cells.dtype.is_float():  # pandas stores integers with missing values as floats
        text = cells.fill_nan(None).cast(pl.String)
        return text.str.replace(r"^-0\.0$", "0").str.strip_suffix(".0")
    if cells.dtype == pl.Duration:
        return cells.dt.to_string("polars")
    if isinstance(cells.dtype, pl.Datetime):
        return cells.dt.to_string("%F %T%.f%:z" if cells.dtype.time_zone else "%F %T%.f")
    return cells.cast(pl.String)


class ColumnarTable(TypedTable):
    """A Parquet or Arrow file, from which Polars reads only the requested columns and rows."""

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file = file
        with self._wrap_polars_errors():
            original_zones = _convert_unsupported_zones(file)
            self._scan = _scan_file(file)
            schema = self._scan.collect_schema()
            self._row_count: int = self._scan.select(pl.len()).collect().item()
            dtypes = [self._convert_periods(pl.Series(dtype=t)).dtype for t in schema.values()]
        super().__init__(file, options, list(zip(schema, dtypes, strict=True)))
        for index, name in enumerate(schema):
            if zone := original_zones.get(name):
                self.columns[index] = replace(self.columns[index], zone=zone)

    def _read_columns(self, indices: Sequence[int]) -> Generator[RawBlock]:
        scan = self._scan.select(pl.nth(indices))
        # A query for fewer columns can read more rows in the same memory.
        width_ratio = max(len(self._dtypes) // max(len(indices), 2), 1)
        blocks_per_read = min(_BLOCKS_PER_READ * width_ratio, _MAX_BLOCKS_PER_READ)
        plans = list(batched(self._plan_blocks(self._row_count), blocks_per_read, strict=False))
        reads = (self._collect_blocks(scan, plan) for plan in plans)
        for blocks in prefetch_items(reads) if len(plans) > 1 else reads:
            yield from blocks

    def _collect_blocks(
        self, scan: pl.LazyFrame, plan: Sequence[tuple[range, int]]
    ) -> list[RawBlock]:
        """Read consecutive blocks from `_plan_blocks` with one query."""
        start, stop = plan[0][0].start, plan[-1][0].stop
        with self._wrap_polars_errors():
            frame = scan.slice(start - 1, stop - start).collect()
        frame = pl.DataFrame([self._convert_periods(column) for column in frame])
        return [
            RawBlock(frame.slice(rows.start - start, len(rows)).get_columns(), rows, bytes_read)
            for rows, bytes_read in plan
        ]

    def _convert_periods(self, column: pl.Series) -> pl.Series:
        """Convert pandas periods, stored as ordinals, to their start times. Keep other columns."""
        dtype = column.dtype
        if not isinstance(dtype, pl.Extension) or dtype.ext_name() != "pandas.period":
            return column
        require_package("pandas", f"{self._file.name} has a column of pandas periods")
        frequency = json.loads(dtype.ext_metadata() or "{}").get("freq")
        ordinals = column.ext.storage().fill_null(pd.NaT.value).to_numpy()
        try:
            starts = pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).to_timestamp()
        except (ValueError, TypeError) as error:
            raise self._file.build_corruption_error(error) from None
        unit = "ns" if frequency.endswith("ns") else "us"
        return pl.Series(column.name, starts.as_unit(unit).to_numpy())

    @contextmanager
    def _wrap_polars_errors(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise self._file.build_corruption_error(error) from None


def _scan_file(file: InputFile) -> pl.LazyFrame:
    path = file.materialize_path()
    if file.format == "Parquet":
        return pl.scan_parquet(path, glob=False, hive_partitioning=False)
    if _read_prefix(path, len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC:
        return pl.scan_ipc(path, glob=False, hive_partitioning=False)
    return pl.read_ipc_stream(path.read_bytes()).lazy()  # The stream format has no index to seek.


def _read_prefix(path: Path, byte_count: int) -> bytes:
    with path.open("rb") as stream:
        return stream.read(byte_count)


def _convert_unsupported_zones(file: InputFile) -> dict[str, str]:
    """Switch `file` to a copy with zones such as +05:30 in UTC. Return them by column name."""
    path = file.materialize_path()
    if not (match := _SERIALIZED_OFFSET.search(_read_arrow_schema_bytes(path, file.format))):
        return {}
    require_package("pyarrow", f"{file.name} has a column in the time zone {match[1].decode()}")
    try:
        with _open_batches(path, file.format) as (schema, batches), file.replace_content() as copy:
            zones = {}
            for index, field in enumerate(schema):
                zone = field.type.tz if pa.types.is_timestamp(field.type) else None
                if zone and re.fullmatch(_UNSUPPORTED_OFFSET, zone):
                    zones[field.name] = zone
                    utc_field = field.with_type(pa.timestamp(field.type.unit, "UTC"))
                    schema = schema.set(index, utc_field)
            open_writer = ParquetWriter if file.format == "Parquet" else pa.ipc.new_file
            with open_writer(copy, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch.cast(schema))
    except pa.ArrowException as error:
        raise file.build_corruption_error(error) from None
    return zones


def _read_arrow_schema_bytes(path: Path, file_format: FileFormat) -> bytes:
    if file_format == "Parquet":
        return base64.b64decode(pl.read_parquet_metadata(path).get("ARROW:schema", ""))
    with path.open("rb") as stream:
        # The first message is the schema, after a continuation marker and its length.
        _, _, message = stream.read(128).partition(b"\xff" * 4)
        length = int.from_bytes(message[:4], "little")
        return message + stream.read(min(length, _MAX_ARROW_SCHEMA_BYTES))


@contextmanager
def _open_batches(path: Path, file_format: FileFormat) -> Iterator[tuple[Any, Any]]:
    """Yield the pyarrow schema and an iterator of record batches."""
    with path.open("rb") as stream:
        if file_format == "Parquet":
            reader = ParquetFile(stream)
            yield reader.schema_arrow, reader.iter_batches()
        elif stream.peek().startswith(_ARROW_FILE_MAGIC):
            reader = pa.ipc.open_file(stream)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(stream)
            yield reader.schema, reader


class NpyTable(TypedTable):
    """A .npy file that holds a matrix with a row per point, or a structured array."""

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file = file
        array = self._map_array()
        self._fields, self._row_count = array.dtype.names, len(array) if array.ndim else 0
        if array.ndim != (1 if self._fields else 2) or array[:1].size > _MAX_NPY_COLUMNS:
            raise DataError(
                f"{file.name} holds an array of shape {array.shape}; save a row for each point "
                "and a column for each quantity, as numpy.column_stack([x, y]) gives"
            )
        names = self._fields or [""] * array.shape[1]
        dtypes = [self._extract_column(array[:1], index).dtype for index in range(len(names))]
        super().__init__(file, options, list(zip(names, dtypes, strict=True)))

    def _read_columns(self, indices: Sequence[int]) -> Generator[RawBlock]:
        for rows, bytes_read in self._plan_blocks(self._row_count):
            # Map the file again for each block, because the pages of one mapping stay resident.
            block = self._map_array()[rows.start - 1 : rows.stop - 1]
            columns = [self._extract_column(block, index) for index in indices]
            yield RawBlock(columns, rows, bytes_read)

    def _map_array(self) -> NDArray[Any]:
        path = self._file.materialize_path()
        try:
            return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
        except Exception as error:  # A corrupt header raises any error of Python's parser.
            if _NPY_OBJECT_DESCRIPTOR in _read_prefix(path, _MAX_NPY_HEADER_BYTES):
                raise DataError(
                    f"{self._file.name} holds pickled Python objects, which are never loaded; "
                    "save it as an array of numbers"
                ) from None
            raise self._file.build_corruption_error(error) from None

    def _extract_column(self, block: NDArray[Any], index: int) -> pl.Series:
        values = np.array(block[self._fields[index]] if self._fields else block[:, index])
        if values.ndim != 1 or values.dtype.kind in "cV":
            raise DataError(
                f"{self._file.name}: column {index + 1} holds {block.dtype}; "
                "save one real number, date or string in each cell"
            )
        if values.dtype.kind == "S":
            values = np.strings.decode(values, "latin-1")
        return as_keys({get_default_name(index): values}, len(values)).to_series()
