"""Builds a `Dataset` from the columns of a table in a file.

A pass is one read of all rows. It converts the reader's `RowBlock`s to `Block`s and runs the checks
of `value_checks`. `Column` and `Convention` are defined in `files.table`.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polylsq._core.cluster import get_active_client
from polylsq._core.dataset import (
    CONVENTION_OPTIONS,
    SINGLE_SERIES,
    Array,
    Batch,
    Block,
    BlockFunction,
    ColumnNames,
    Dataset,
    FileBlocks,
    FileOptions,
    Metadata,
    PredictorColumn,
)
from polylsq._core.errors import DataError, RowLocation
from polylsq._core.options import ALL_ROWS, DataOptions, NoiseSpec, RowSelection, normalize_axis
from polylsq._core.x_axis import EPOCH_TICKS
from polylsq._input.arguments import rename_keys
from polylsq._input.arrays import parse_noise
from polylsq._input.columns import ConvertedColumn, apply_epoch, as_x, mask_missing_integers
from polylsq._input.files import Column, ReadOptions, RowBlock, Table, expand_paths, open_table
from polylsq._input.files.options import format_option
from polylsq._input.files.table import quote_text
from polylsq._input.table_predictors import (
    LevelEncoder,
    TablePredictor,
    check_distinct_columns,
    get_axis,
    get_identifier,
    select_predictors,
)
from polylsq._input.value_checks import (
    AdjacentTimeCheck,
    ClockWrapCheck,
    NumericDateCheck,
    SentinelCheck,
)
lazy from polylsq._input.cluster_tables import reduce_on_workers
lazy from polylsq._input.files.cluster import fetch_blocks

COALESCED_BYTES = 64 << 20  # about 2 million rows with one short key
# The name, minimum and maximum of each column in an x such as Year+Month+Day.
_DATE_FIELDS = (
    ("year", 1000, 9999),
    ("month", 1, 12),
    ("day", 1, 31),
    ("hour", 0, 24),
    ("minute", 0, 59),
    ("second", 0, 60),
)

XCheck = AdjacentTimeCheck | ClockWrapCheck | NumericDateCheck


@dataclass(frozen=True)
class TableBlocks(FileBlocks):
    table: Table
    columns: Sequence[Column]  # x, then y and w if they are read
    has_y: bool
    keys: dict[str, Column]
    epoch: str | None
    predictors: Sequence[TablePredictor]
    selection: RowSelection | None = None  # if set, each pass rejects ambiguous values
    reader: Callable[..., Iterator[RowBlock]] | None = None  # replaces `table.read_blocks`

    def __iter__(self) -> Iterator[Block]:
        rows = (self.table.row_filter or iter)(self._read_rows())
        encoders = [
            LevelEncoder(self.table, p.column, rejects_numbers=not p.is_fitted)
            for p in self.predictors
            if p.is_categorical
        ]
        for row_blocks in _coalesce_blocks(rows, COALESCED_BYTES if self.keys else 0):
            yield self._build_block(row_blocks, encoders)

    @property
    def uses_scheduler(self) -> bool:
        return get_active_client() is not None and bool(self.table.sources)

    def map_reduce(self, function: BlockFunction, merge: Callable[[Any, Any], Any]) -> Any:
        # Hashing, filtering and the check of a clock follow the rows of all files in order.
        table, has_clock = (
            self.table,
            any(c.is_clock for c in (*self.columns, *self._numeric_predictors)),
        )
        if not self.uses_scheduler or table.observes_every_row or table.row_filter or has_clock:
            return super().map_reduce(function, merge)
        return reduce_on_workers(self, function, merge)

    @property
    def _numeric_predictors(self) -> list[Column]:
        return [p.column for p in self.predictors if not p.is_categorical]

    def _read_rows(self) -> Iterator[RowBlock]:
        """Yield blocks in which `values` continues with the numeric predictors.

        Their `predictors` has only the categorical ones.
        """
        table, columns = self.table, [*self.columns, *self._numeric_predictors]
        x_checks, sentinel_checks = self._create_x_checks(), self._create_sentinel_checks()
        blocks = self._read_unjoined_rows()
        for rows in table.block_observer(table, blocks) if table.block_observer else blocks:
            cells = iter([*rows.values, *rows.predictors])
            values = [self._take_column(column, cells, rows) for column in columns]
            rows = replace(rows, values=values, predictors=list(cells))
            for index, x_check in x_checks.items():
                x_check.update(replace(rows, values=[values[index]]))
            if sentinel_checks:
                is_selected = self._select_rows(values[0])
                for index, check in sentinel_checks.items():
                    check.update(values[index][is_selected])
            yield rows
        table.finish_checks([*sentinel_checks.values(), *x_checks.values()])

    def _read_unjoined_rows(self) -> Iterator[RowBlock]:
        """Yield blocks with a column for each part of a date, and the predictors apart."""
        table, cache = self.table, self.table.block_cache
        values, numeric = _list_parts(self.columns), _list_parts(self._numeric_predictors)
        keys = list(self.keys.values())
        categorical = [p.column for p in self.predictors if p.is_categorical]
        read_blocks = partial(cache.read_blocks, table) if cache else table.read_blocks
        read_blocks = partial(fetch_blocks, table) if self.uses_scheduler else read_blocks
        for rows in (self.reader or read_blocks)(values + numeric, keys + categorical):
            yield replace(
                rows,
                values=rows.values[: len(values)],
                keys=rows.keys[: len(keys)],
                predictors=[*rows.values[len(values) :], *rows.keys[len(keys) :]],
            )

    def _take_column(self, column: Column, cells: Iterator[Array], rows: RowBlock) -> Array:
        if not column.parts:
            return next(cells)
        parts = [self._mask_missing_values(next(cells)) for _ in column.parts]
        return _join_date_parts(column, parts, rows)

    def _mask_missing_values(self, values: Array) -> Array:
        codes = [code for code in self.table.options.missing_values if not isinstance(code, str)]
        if values.dtype.kind not in "fi":
            return values
        return np.ma.masked_where(np.isin(values, codes), mask_missing_integers(values))

    def _create_sentinel_checks(self) -> dict[int, SentinelCheck]:
        if self.selection is None:
            return {}
        if "" in (*self.selection.missing_texts, *self.table.options.missing_values):
            return {}  # missing_values=[] declares that sentinel values are real
        codes = self.selection.missing_values
        columns = dict(enumerate(self.columns[:2])) | self._index_numeric_predictors()
        return {index: SentinelCheck(self.table, c, codes) for index, c in columns.items()}

    def _index_numeric_predictors(self) -> dict[int, Column]:
        """Return the numeric predictors by their index in the `values` of `_read_rows`."""
        return dict(enumerate(self._numeric_predictors, len(self.columns)))

    def _create_x_checks(self) -> dict[int, XCheck]:
        if self.selection is None or self.table.options.date_format == "":
            return {}
        inputs = self._index_numeric_predictors()
        if self.predictors and self.predictors[-1].predictor.role == "sigma_x":
            inputs.popitem()  # it holds distances, not positions
        if self.columns[0] not in self.columns[1:]:  # with an even step, y is a placeholder for x
            inputs = {0: self.columns[0]} | inputs
        checks = {index: self._create_x_check(x, inputs.values()) for index, x in inputs.items()}
        return {index: check for index, check in checks.items() if check}

    def _create_x_check(self, x: Column, inputs: Collection[Column]) -> XCheck | None:
        table = self.table
        assert self.selection is not None
        if x.is_clock:  # Beside a date, a time of day is meant to wrap.
            return None if any(c.has_calendar_dates for c in inputs) else ClockWrapCheck(table, x)
        if x.kind == "number" and (self.epoch is None or x.is_predictor):
            check = NumericDateCheck(table, x, self.selection.missing_values)
            shared: NumericDateCheck = table.x_checks.setdefault(x, check)
            return shared
        if x.has_calendar_dates and not x.parts:
            used = {column.index for column in _list_parts([*inputs, *self.keys.values()])}
            for neighbor in reversed(table.columns[max(x.index - 1, 0) : x.index + 2]):
                if neighbor.is_clock and neighbor.index not in used:
                    return AdjacentTimeCheck(table, x, neighbor)
        return None

    def _select_rows(self, x: Array) -> Array | slice:
        """Return an index of the rows within `x_range`, whose bounds are nanoseconds for times."""
        if not (self.selection and self.selection.x_range):
            return slice(None)
        if x.dtype.kind in "mM":
            x = x.astype(f"{x.dtype.kind}8[us]").view(np.int64) * 1e3
        elif self.epoch:
            x = x * float(EPOCH_TICKS[self.epoch])
        masks = [(x >= float(low)) & (x <= float(high)) for low, high in self.selection.x_range]
        return np.asarray(np.any(masks, axis=0))

    def get_conventions(self) -> dict[str, str]:
        by_option: dict[str, set[str]] = {}
        for column in _list_parts([*self.columns, *self._numeric_predictors]):
            for convention in self.table.get_conventions(column):
                if convention.value:
                    by_option.setdefault(convention.option_name, set()).add(convention.value)
        explicit = {name: getattr(self.table.options, name) for name in sorted(CONVENTION_OPTIONS)}
        detected = {name: values.pop() for name, values in by_option.items() if len(values) == 1}
        return detected | {name: value for name, value in explicit.items() if value is not None}

    def _build_block(self, row_blocks: list[RowBlock], encoders: Sequence[LevelEncoder]) -> Block:
        """Concatenate and clear `row_blocks`, so that the rows are not in memory twice."""
        columns = zip(*(rows.values for rows in row_blocks), strict=True)
        values = [_concatenate_with_masks(column) for column in columns]
        x, _, tick = as_x(values[0], self.epoch)
        y = values[1] if self.has_y else np.broadcast_to(0.0, len(x))
        w = values[len(self.columns) - 1] if len(self.columns) > 1 + self.has_y else None
        keys = {
            name: pl.concat((rows.keys[index] for rows in row_blocks), rechunk=True)
            for index, name in enumerate(self.keys)
        }
        # The locator gets blocks without columns, so that it does not keep those in memory.
        locate_row = partial(
            _locate_row, [replace(rows, values=[], keys=[], predictors=()) for rows in row_blocks]
        )
        converted = (as_x(column, None) for column in values[len(self.columns) :])
        numeric = (PredictorColumn(column.values, column.tick) for column in converted)
        categorical = (
            encoder.encode(pl.concat(rows.predictors[index] for rows in row_blocks), locate_row)
            for index, encoder in enumerate(encoders)
        )
        predictors = tuple(
            next(categorical if p.is_categorical else numeric) for p in self.predictors
        )
        row_blocks.clear()
        return Block(x, y, w, locate_row, tick, pl.DataFrame(keys) if keys else None, predictors)


def _list_parts(columns: Iterable[Column]) -> list[Column]:
    """Return the columns to read: each of `columns`, or the parts that it joins."""
    return [
        replace(part, is_predictor=column.is_predictor)
        for column in columns
        for part in column.parts or [column]
    ]


def _concatenate_with_masks(arrays: Sequence[Array]) -> Array:
    join = np.ma.concatenate if any(map(np.ma.isMaskedArray, arrays)) else np.concatenate
    return join(arrays) if len(arrays) > 1 else arrays[0]


def _locate_row(row_blocks: Sequence[RowBlock], row: int) -> RowLocation:
    for rows in row_blocks:
        if row < len(rows.lines):
            return rows.locate_line(rows.lines[row])
        row -= len(rows.lines)
    raise IndexError(row)


def _coalesce_blocks(blocks: Iterator[RowBlock], min_bytes: int) -> Iterator[list[RowBlock]]:
    """Coalesce blocks, because each costs a group search and a merge regardless of its size."""
    row_blocks: list[RowBlock] = []
    size = 0
    for rows in blocks:
        # Another file may have other dtypes, and concatenating them could round values.
        if row_blocks and [v.dtype for v in rows.values] != [v.dtype for v in row_blocks[0].values]:
            yield row_blocks
            row_blocks, size = [], 0
        row_blocks.append(rows)
        texts = [*rows.keys, *rows.predictors]
        size += 8 * len(rows.lines) * (len(rows.values) + 2 * len(texts))
        size += sum(int(text.estimated_size()) for text in texts)
        if size >= min_bytes:
            yield row_blocks
            row_blocks, size = [], 0
    if row_blocks:
        yield row_blocks


def as_table(data: Any, missing_values: Sequence[Any], file_options: FileOptions) -> Table:
    """Open the files in `data`, unless it is already a `Table`."""
    if isinstance(data, Table):
        return data
    options = dict(file_options.options)
    if options and not _resolve_paths(data) <= file_options.files:
        # Layout options such as last_line would silently truncate another file.
        options = {name: options[name] for name in options.keys() & CONVENTION_OPTIONS}
    return open_table(data, ReadOptions(**options, missing_values=tuple(missing_values)))


def build_file_options(data: Any, read_options: Mapping[str, Any] | None) -> FileOptions:
    if not read_options:
        return FileOptions()
    return FileOptions(tuple(read_options.items()), _resolve_paths(data))


def _resolve_paths(paths: Any) -> frozenset[str]:
    return frozenset(map(os.path.realpath, expand_paths(paths)))


def build_file_dataset(x: Any, y: Any, options: DataOptions) -> Dataset:
    """Open `options.data` for a new fit. Each pass rejects sentinel values and an ambiguous x."""
    normalize_axis(options.axis, (0,))
    selection = options.parse_missing(allows_text=True)
    file_options = build_file_options(options.data, options.read_options)
    table = as_table(options.data, selection.missing_cells, file_options)
    dataset = build_table_dataset(table, x, y, options)
    blocks, metadata = dataset.blocks, dataset.metadata
    assert isinstance(blocks, TableBlocks)
    selection = options.add_x_range(selection, metadata.x_axis, metadata.noise)
    metadata = metadata._replace(selection=selection, file_options=file_options)
    return Dataset(replace(blocks, selection=selection), metadata, dataset.batch)


def build_table_dataset(
    table: Table,
    x: Any,
    y: Any,
    options: DataOptions,
    needs_y: bool = True,
    fitted_keys: pl.DataFrame | None = None,
) -> Dataset:
    """If `needs_y` is false, y is zeros. With `fitted_keys`, the keys take their names.

    x is one column or a list of them. A covariate that is given as a `Predictor` keeps its role.
    """
    variables = list(x) if isinstance(x, list | tuple) else [x]
    if not variables:
        raise ValueError("x is an empty list; give one or more columns")
    x = variables[0]
    predictors = select_predictors(
        table, variables[1:], options.covariates, options.order_by, options.sigma_x
    )
    options.resolve_weights(table.has_column, (column.name for column in table.columns))
    if (noise_name := options.noise_column) is not None:
        noise = NoiseSpec("sigmas" if options.weights is None else "weights")
        noise_columns = [table.get_column(noise_name)]
    else:
        (noise, noise_values), noise_columns = parse_noise(options.sigma, options.weights), []
        if noise_values is not None:
            raise TypeError(
                f"with a file, {noise.option_name} per point must name one of its columns"
            )
    keys = rename_keys(_get_key_columns(table, options.by), fitted_keys)
    reserved = dict.fromkeys(noise_columns, noise.option_name) | dict.fromkeys(keys.values(), "by")
    uses = [(p.column, p.option_name) for p in predictors]
    reserved |= dict(uses)
    xy_columns = table.select_x_and_y(x, y, reserved) if needs_y else (table.get_column(x),)
    x_column, y_column, columns = xy_columns[0], xy_columns[-1], [*xy_columns, *noise_columns]
    for column in columns[1:]:
        if column.kind == "date":
            raise DataError(f"{table.name}: column {column.name!r} holds dates, not numbers")
    key_uses = [(column, "by") for column in keys.values()]
    check_distinct_columns([*zip(xy_columns, "xy", strict=False), *key_uses, *uses])
    _check_date_options(table, [x_column, *(p.column for p in predictors)])
    x_axis = apply_epoch(ConvertedColumn(np.empty(0), get_axis(x_column)), options.epoch).x_axis
    x, y, *by = (get_identifier(table, column) for column in (x_column, y_column, *keys.values()))
    names = ColumnNames(x, y, by or None, noise_name)
    metadata = Metadata(noise, ALL_ROWS, x_column.name, y_column.name, x_axis, column_names=names)
    metadata = metadata._replace(predictors=tuple(p.predictor for p in predictors))
    empty_keys = pl.DataFrame(schema=dict.fromkeys(keys, pl.String))
    batch = Batch(keys=empty_keys, keys_are_text=True) if keys else SINGLE_SERIES
    blocks = TableBlocks(table, columns, needs_y, keys, options.epoch, predictors)
    return Dataset(blocks, metadata, batch)


def _check_date_options(table: Table, inputs: Sequence[Column]) -> None:
    options = table.options
    name = "date_format" if options.date_format else "date_order" if options.date_order else None
    if name and not any(
        x.has_calendar_dates or x.is_empty or (x.is_clock and options.date_format) for x in inputs
    ):
        raise DataError(
            f"{table.name}: {format_option(name)} is given, but x, {inputs[0].name!r}, is not "
            "read as dates; check that every cell matches it, or omit the option"
        )


def _get_key_columns(table: Table, by: Any) -> dict[str, Column]:
    requested = [] if by is None else by if isinstance(by, list | tuple) else [by]
    keys = {column.name: column for column in map(table.get_column, requested)}
    if any(column.parts for column in keys.values()):
        raise ValueError("only x can join columns with +; give by each of the columns")
    if len(keys) < len(requested) or (by is not None and not keys):
        raise ValueError(f"by must list one or more columns of different names, not {by!r}")
    return keys


def _join_date_parts(x: Column, parts: Sequence[Array], rows: RowBlock) -> Array:
    """Combine a date and a time, or numeric fields from the year down, into datetime64."""
    if not x.parts[0].has_calendar_dates:
        return _join_numeric_date_parts(x, parts, rows)
    days, times = parts
    coarse = times.astype("m8[us]")  # datetime64[ns] covers only the years 1678 to 2261
    is_too_fine = (coarse != times) & ~np.isnat(times)
    _reject_rows(is_too_fine, x, rows, "has times finer than a microsecond; use one column")
    return np.asarray(days + coarse)


def _join_numeric_date_parts(x: Column, parts: Sequence[Array], rows: RowBlock) -> Array:
    values = np.array([np.ma.filled(part.astype(float), np.nan) for part in parts])
    is_missing = np.isnan(values).any(axis=0)
    fields = []
    for index, (name, low, high) in enumerate(_DATE_FIELDS):
        field = np.where(is_missing, low, values[index] if index < len(values) else low)
        is_invalid = (field < low) | (field > high)
        if name != "second":
            is_invalid |= field != np.floor(field)
        _reject_rows(is_invalid, x, rows, f"needs a whole {name} from {low} to {high}")
        fields.append(field)
    year, month, day, hour, minute, second = fields
    months = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1).astype(np.int64).astype("m8[D]")
    _reject_rows(days.astype("M8[M]") != months, x, rows, "has a day past the end of its month")
    microseconds = np.rint(((hour * 60 + minute) * 60 + second) * 1e6).astype(np.int64)
    dates: Array = days + microseconds.astype("m8[us]")
    dates[is_missing] = np.datetime64("NaT", "us")
    return dates


def _reject_rows(is_invalid: Array, x: Column, rows: RowBlock, cause: str) -> None:
    if is_invalid.any():
        line = rows.lines[int(is_invalid.argmax())]
        raise DataError(f"{rows.locate_line(line)}: {quote_text(x.name)} {cause}")
