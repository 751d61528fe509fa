"""Results as Polars frames and xarray datasets, and frames as CSV, TSV or Parquet files.

A batch (`_core/dataset.py`) is the set of series in a fit, and a member is a named result array.
"""

import contextlib
import io
import json
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any
lazy from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
lazy import polars as pl

from polylsq._core.dataset import Array, Batch, Coordinate, Metadata
from polylsq._core.filesystem import translate_closed_pipe
from polylsq._core.libraries import build_labelled
from polylsq._core.messages import format_count
from polylsq._core.threads import get_default_thread_count
from polylsq._output.formatting import escape_unprintable, truncate_text
from polylsq._output.model_fields import get_model_fields, get_seasonality_fields, to_attributes
from polylsq._regression.degree_table import compute_degree_table
from polylsq._regression.solving import Solution
lazy from polylsq._output.estimates import convert_knots
lazy from polylsq._output.pieces import build_piece_columns, get_piece_row_counts

_FORMULA_PATTERN = r"^\s*[=+\-@]|^[\t\r]"  # text that a spreadsheet would evaluate
# The exceptions: a signed number or clock time in any locale, and a lone sign.
_SIGNED_NUMBER_PATTERN = (
    r"(?i)^\s*[+-]([\d.,:' \u{a0}\u{202f}]*([ed][+-]?\d+)?%?|inf|infinity|nan)$"
)
# Half-open ranges of text that starts with an ASCII digit or letter, and so is not a formula.
_PLAIN_TEXT_RANGES = (("0", ":"), ("A", "{"))

_SLICE_ROWS = 1 << 16
_MIN_THREADED_ROWS = 1 << 10
_MAX_FORMAT_THREADS = 4  # bounds the memory of the slices that wait to be written


def build_fit_table(solution: Solution, metadata: Metadata, batch: Batch) -> pl.DataFrame:
    labels, members = _get_fit_members(solution, metadata, batch)
    series, columns = None, dict[str, Array]()
    if solution.model.pieces:
        series, indices, columns = build_piece_columns(solution, metadata.x_axis)
        members["n"] = members["piece_n"]
        members = {
            name: values[series] if values.ndim == 1 else values[series, indices]
            for name, values in members.items()
        }
    columns |= {name: members[name] for name in ("n", "degree")}
    suffixes = [f"[{label}]" if isinstance(label, str) else label for label in labels]
    for name in ("coef", "stderr"):
        columns |= {f"{name}{suffix}": members[name][:, k] for k, suffix in enumerate(suffixes)}
    names = "sigma", *solution.variance_parameters, "r2", "status"
    columns |= {name: members[name] for name in names}
    results = pl.DataFrame([build_column(name, values) for name, values in columns.items()])
    if (axis := metadata.x_axis).zone and series is not None:
        times = pl.col(pl.Datetime).dt.replace_time_zone("UTC")
        is_named = axis.zone[0] not in "+-"  # Polars has no fixed offsets
        results = results.with_columns(times.dt.convert_time_zone(axis.zone) if is_named else times)
    return join_columns(build_series_columns(batch, series), results)


def build_degrees_table(solution: Solution, batch: Batch) -> pl.DataFrame:
    series, columns = compute_degree_table(solution)
    return join_columns(build_series_columns(batch, series), pl.DataFrame(columns))


def build_series_columns(batch: Batch, series: Array | None = None) -> pl.DataFrame:
    """The keys, labels or indices of the given `series`, or by default of all."""
    if batch.keys is not None:
        return batch.keys if series is None else batch.keys[series]
    if not batch.shape:
        return pl.DataFrame()
    if series is None:
        series = np.arange(np.prod(batch.shape))
    indices = dict(
        zip(_get_dimension_names(batch), np.unravel_index(series, batch.shape), strict=True)
    )
    columns = {str(dim): pl.Series(str(dim), index) for dim, index in indices.items()}
    for name, (dims, values, _) in batch.labels.coords.items() if batch.labels else ():
        if dims:
            flat = np.ravel_multi_index([indices[dim] for dim in dims], values.shape)
            is_subset = len(flat) < values.size  # object labels convert slowly
            column = build_column(str(name), values.flat[flat] if is_subset else values.reshape(-1))
            columns[str(name)] = column if is_subset else column.gather(flat)
    return pl.DataFrame(columns)


def format_series_cells(batch: Batch, series: Array) -> tuple[list[str], list[list[str]]]:
    """The header and rows of `build_series_columns`, as printable text."""
    frame = build_series_columns(batch, series)
    cells = [_format_cells(column) for column in frame]
    rows = [[column[row] for column in cells] for row in range(len(series))]
    return [truncate_text(name) for name in frame.columns], rows


def _format_cells(column: pl.Series) -> list[str]:
    if column.dtype == pl.Float32:  # conversion to a Python float would add spurious digits
        column = column.cast(pl.String)
    texts = (v if isinstance(v, str) else str(v).removesuffix(" 00:00:00") for v in column)
    return list(map(truncate_text, texts))


def format_series_names(batch: Batch, series: Array) -> list[str]:
    """A name for each of `series`, such as "lat 10, lon 20"."""
    names, rows = format_series_cells(batch, series)
    return [", ".join(map("{} {}".format, names, row, strict=True)) for row in rows]


def format_series_count(batch: Batch, series_count: int) -> str:
    return format_count(series_count, "series" if batch.keys is None else "group")


def describe_series_subset(batch: Batch, mask: Array) -> str:
    """Describe the series in `mask`, as in "3 of 40 groups (first: country Chad)"."""
    (name,), count = format_series_names(batch, np.flatnonzero(mask)[:1]), int(mask.sum())
    return f"{count:,} of {format_series_count(batch, len(mask))} ({'first: ' * (count > 1)}{name})"


def prefix_series_subset(batch: Batch, mask: Array, warning: str) -> str:
    """For a batch, start `warning` with the series that it applies to."""
    return f"in {describe_series_subset(batch, mask)}, {warning}" if batch.shape else warning


def iterate_frames(blocks: pl.DataFrame | Iterable[pl.DataFrame]) -> Iterable[pl.DataFrame]:
    """Treat a single frame as one block, because iterating over it would give its columns."""
    return [blocks] if isinstance(blocks, pl.DataFrame) else blocks


def join_columns(inputs: pl.DataFrame, results: pl.DataFrame, suffix: str = "_key") -> pl.DataFrame:
    """Stack horizontally. A column of `inputs` whose name is in `results` gets `suffix`."""
    renamed = inputs.rename(deduplicate_names(inputs.columns, results.columns, suffix))
    return pl.DataFrame([*renamed, *results])


def build_column(name: str, values: Array) -> pl.Series:
    if values.dtype.kind in "mM" and np.datetime_data(values.dtype)[0] not in ("ms", "us", "ns"):
        values = values.astype(f"{values.dtype.kind}8[ms]")  # the coarsest that Polars has
    if values.dtype.kind != "O":
        return pl.Series(name, values)
    items = values.tolist()
    item_types = set(map(type, items)) - {type(None)}
    if len(item_types) == 1 and _has_polars_dtype(item_types.pop()):
        return pl.Series(name, items)
    # Other labels, such as cftime dates or mixed types, become text.
    return pl.Series(name, [None if item is None else str(item) for item in items], pl.String)


def _has_polars_dtype(item_type: type) -> bool:
    is_standard = item_type.__module__.partition(".")[0] in (
        "builtins",
        "datetime",
        "decimal",
        "pandas",
    )
    return is_standard and item_type.__name__ not in ("tuple", "Interval", "Period")


def _get_fit_members(
    solution: Solution, metadata: Metadata, batch: Batch
) -> tuple[Sequence[int | str], dict[str, Array]]:
    """The labels of the terms, and a copy of each result array with the series on axis 0.

    In a piecewise fit, `coef`, `stderr` and `piece_n` have the pieces on axis 1.
    """
    # A single fit has no terms above its own degree.
    terms = solution.terms if batch.shape else solution.fitted_terms
    labels = terms.piece.get_labels(metadata.variable_names)
    if not isinstance(labels, range):
        labels = _make_distinct(map(str, labels))
    columns = slice(None) if batch.shape else solution.fitted_columns
    members = {
        "coef": solution.coef[:, columns].copy(),
        "stderr": solution.stderr[:, columns].copy(),
        "n": solution.row_counts,
        "n_dropped": solution.dropped_counts,
        "degree": solution.degree,
        "dof": solution.dof.astype(np.int64),
        "ssr": solution.ssr.copy(),
        "sigma": solution.reported_sigma.copy(),
        "r2": solution.r2.copy(),
        "digits": np.nan_to_num(solution.digits).astype(np.int64),
        "status": solution.status_texts,
        **solution.variance_parameters,
    }
    if solution.model.pieces:
        shape = solution.series_count, members["coef"].shape[1] // len(labels), len(labels)
        members |= {name: members[name].reshape(shape) for name in ("coef", "stderr")}
        members["piece_n"] = get_piece_row_counts(solution)[:, : shape[1]]
    return labels, members


def _make_distinct(names: Iterable[str]) -> list[str]:
    """A covariate can have the name of another term, such as "x^2". The later gets a suffix."""
    distinct: dict[str, None] = {}
    for name in names:
        distinct[deduplicate_names([name], distinct, "_")[name] if name in distinct else name] = (
            None
        )
    return list(distinct)


def _get_dimension_names(batch: Batch) -> tuple[str, ...]:
    if batch.keys is not None:
        return (batch.keys.columns[0] if batch.keys.width == 1 else "group",)
    return batch.labels.dims if batch.labels else build_dimension_names("series", len(batch.shape))


def build_dimension_names(name: str, dimension_count: int) -> tuple[str, ...]:
    """Return dimension names: `name` alone, or `name` with each index appended."""
    return (name,) if dimension_count == 1 else tuple(f"{name}{k}" for k in range(dimension_count))


def deduplicate_names(
    names: Iterable[str], reserved: Collection[str], suffix: str
) -> dict[str, str]:
    """Map each name to a unique one, appending `suffix` to those that are `reserved`."""
    renamed = {name: name for name in names}
    used_names = {*renamed, *reserved}
    for name in renamed.keys() & set(reserved):
        while renamed[name] in used_names:
            renamed[name] += suffix
        used_names.add(renamed[name])
    return renamed


def build_fit_dataset(solution: Solution, metadata: Metadata, batch: Batch) -> Any:
    (labels, members), axis = _get_fit_members(solution, metadata, batch), metadata.x_axis
    attrs: dict[str, Any] = {"x": metadata.x_name, "y": metadata.y_name}
    attrs |= to_attributes(get_model_fields(solution, metadata))
    if axis.calendar:
        attrs["calendar"] = axis.calendar
    dim = "power" if isinstance(labels, range) else "term"
    coords = {dim: Coordinate((dim,), np.array(labels), {})}
    member_dims: dict[str, tuple[str, ...]] = {}
    if solution.model.periods:
        harmonics, statistics = get_seasonality_fields(solution, metadata)
        coords |= {name: Coordinate(("harmonic",), v, {}) for name, v in harmonics.items()}
        members, member_dims = members | statistics, dict.fromkeys(statistics, ("harmonic",))
    if solution.model.monotonic:
        members["monotonic_active"] = solution.is_constraint_active
    if not solution.model.pieces:
        return build_xarray_dataset(members, batch, coords, attrs, member_dims)
    piece_count = members["piece_n"].shape[1]
    members["knots"] = convert_knots(solution, axis)[:, : piece_count - 1]
    members["knot_intervals"] = convert_knots(solution, axis, True)[:, : piece_count - 1]
    member_dims |= dict.fromkeys(("coef", "stderr"), ("piece", dim))
    member_dims |= {"piece_n": ("piece",), "knots": ("knot",), "knot_intervals": ("knot", "limit")}
    indices = {
        "piece": range(piece_count),
        "knot": range(piece_count - 1),
        "limit": ["low", "high"],
    }
    coords |= {name: Coordinate((name,), np.array(values), {}) for name, values in indices.items()}
    dataset = build_xarray_dataset(members, batch, coords, attrs, member_dims)
    for name in ("knots", "knot_intervals") if axis.zone else ():
        dataset[name].attrs["zone"] = "UTC"
    return dataset


def build_xarray_dataset(
    members: dict[str, Array],
    batch: Batch,
    inner_coords: dict[str, Coordinate],
    attrs: dict[str, Any],
    member_dims: dict[str, tuple[str, ...]] | None = None,
) -> Any:
    """Axis 0 of each member is the series.

    Any other axes are its `member_dims`, or by default those of the first of `inner_coords`.
    """
    try:
        import xarray
    except ImportError:
        raise ImportError("to_xarray needs xarray: pip install 'polylsq[xarray]'") from None

    inner_dims = next(iter(inner_coords.values())).dims
    dims, coords = _get_dimension_names(batch), _get_coordinates(batch)
    if batch.keys is not None and batch.keys.width > 1:
        dims = (deduplicate_names(dims, coords, "_index")[dims[0]],)
        coords = {name: key._replace(dims=dims) for name, key in coords.items()}
    names = deduplicate_names([*dims, *coords], [*members, *inner_coords, *inner_dims], "_key")
    batch_dims = tuple(names[dim] for dim in dims)
    all_coords: dict[str, Any] = {
        names[name]: (tuple(names[dim] for dim in coord_dims), values, dict(coord_attrs))
        for name, (coord_dims, values, coord_attrs) in coords.items()
    }
    all_coords |= {name: tuple(coord) for name, coord in inner_coords.items()}
    variables = {}
    for name, values in members.items():
        shape = batch.shape + values.shape[1:]
        other_dims = (member_dims or {}).get(name, inner_dims[: values.ndim - 1])
        variables[name] = batch_dims + other_dims, values.reshape(shape)
    return build_labelled(xarray.Dataset, variables, all_coords, attrs=attrs)


def _get_coordinates(batch: Batch) -> dict[str, Coordinate]:
    if batch.keys is not None:
        return {
            key.name: Coordinate(_get_dimension_names(batch), key.to_numpy(), {})
            for key in batch.keys
        }
    return batch.labels.coords if batch.labels else {}


def write_table(blocks: Iterable[pl.DataFrame], path: Path, file_format: str) -> None:
    """Write `blocks` to `path`, which must be a new, empty file."""
    if file_format != "parquet":
        with path.open("ab") as file:  # After a truncation, ext4 makes `close` start the writeback.
            write_text(blocks, file, "\t" if file_format == "tsv" else ",", flushes_blocks=False)
        return
    # Polars cannot append to a Parquet file, but it can stream many files into one.
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as directory:
        parts: list[Path] = []
        for block in blocks:
            parts.append(Path(directory, str(len(parts))))
            block.write_ipc(buffer := io.BytesIO())
            parts[-1].write_bytes(buffer.getvalue())  # a full disk raises Python's OSError
        with path.open("wb") as file:
            try:
                pl.scan_ipc(parts, glob=False).sink_parquet(file)
            except pl.exceptions.PolarsError as error:
                raise OSError(str(error).partition("\n")[0]) from None


def write_text(
    blocks: Iterable[pl.DataFrame],
    file: IO[bytes],
    separator: str = ",",
    flushes_blocks: bool = True,
    is_terminal: bool = False,
) -> None:
    """Write delimited text. NaN is an empty cell, and a spreadsheet formula gets an apostrophe.

    Threads format slices of rows while the caller writes them in order. With `flushes_blocks`, each
    block is written before the next is requested, as a live pipe requires.
    """
    format_rows = partial(_format_rows, separator=separator, is_terminal=is_terminal)
    worker_count = min(get_default_thread_count(), _MAX_FORMAT_THREADS)
    pending: deque[Callable[[], list[bytes]]] = deque()

    def write_pending(remaining_count: int) -> None:
        while len(pending) > remaining_count:
            buffers = pending.popleft()()
            with translate_closed_pipe():
                file.writelines(buffers)
                file.flush()

    with ThreadPoolExecutor(worker_count) as pool:
        for index, block in enumerate(blocks):
            if index == 0:
                pending.append(partial(format_rows, pl.DataFrame([block.columns], orient="row")))
            for rows in block.iter_slices(_SLICE_ROWS):
                task = partial(format_rows, rows if flushes_blocks else _copy_rows(rows))
                if len(rows) >= _MIN_THREADED_ROWS:
                    # During interpreter shutdown the pool rejects tasks, and this thread runs them.
                    with contextlib.suppress(RuntimeError):
                        task = partial(Future.result, pool.submit(task))
                pending.append(task)
                write_pending(worker_count + 1)
            if flushes_blocks:
                write_pending(0)
        write_pending(0)


def _copy_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Copy `rows`, which can view a NumPy array that its producer reuses for the next block."""
    # Polars has no deep copy, but it must allocate to join two non-empty chunks.
    return pl.concat([rows, rows[:1]], rechunk=True)[:-1]


class _BufferList(io.RawIOBase):
    """Collects the buffers that are written to it. `BytesIO` would copy them."""

    def __init__(self) -> None:
        self.buffers: list[bytes] = []

    def write(self, data: Any) -> int:
        self.buffers.append(bytes(data))
        return len(data)


def _format_rows(rows: pl.DataFrame, separator: str, is_terminal: bool) -> list[bytes]:
    """Format in memory, so that Python does the writing and a failed write raises OSError."""
    columns = [_convert_for_csv(column) for column in rows]
    if is_terminal:
        columns = [_escape_control_characters(column) for column in columns]
    sink: Any = _BufferList()
    pl.DataFrame(columns).write_csv(sink, include_header=False, separator=separator)
    return list(sink.buffers)


def _escape_control_characters(column: pl.Series) -> pl.Series:
    if column.dtype != pl.String:
        return column
    return pl.Series(column.name, [cell and escape_unprintable(cell) for cell in column], pl.String)


def _convert_for_csv(column: pl.Series) -> pl.Series:
    if column.dtype.is_float():
        return column.fill_nan(None)
    if column.dtype == pl.Duration:
        return column.dt.to_string("iso")
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if column.dtype.is_nested():
        cells = [None if v is None else json.dumps(v, default=str) for v in column.to_list()]
        return pl.Series(column.name, cells, pl.String)
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    text = column.cast(pl.String)
    if not _may_have_formulas(text):
        return text
    is_formula = text.str.contains(_FORMULA_PATTERN) & ~text.str.contains(_SIGNED_NUMBER_PATTERN)
    return ("'" + text).zip_with(is_formula, text).alias(column.name)


def _may_have_formulas(text: pl.Series) -> bool:
    """Exclude cells by their first character, then as numbers. Both are cheaper than a pattern."""
    for low, high in _PLAIN_TEXT_RANGES:
        text = text.filter((text < low) | (text >= high))
        if text.is_empty():
            return False
    non_numbers = text.filter(text.cast(pl.Float64, strict=False).is_null())
    return bool(non_numbers.str.contains(_FORMULA_PATTERN).any())
