"""Files and streams: opening tables, and writing results atomically."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self

lazy import numpy as np
lazy import polars as pl
lazy from matplotlib import rc_context
lazy from matplotlib.figure import Figure

from polylsq._core.filesystem import (
    PathName,
    check_writable,
    lock_path,
    translate_closed_pipe,
    translate_write_errors,
    write_atomically,
)
lazy from polylsq._api import saving
lazy from polylsq._api.back_calculation import BackCalculation
lazy from polylsq._api.deduplication import ProgressCallback, report_progress
lazy from polylsq._api.file_set import FileSet
lazy from polylsq._api.fit import Fit
lazy from polylsq._api.moments import Moments
lazy from polylsq._api.row_prediction import join_results
lazy from polylsq._api.tracker import Tracker
lazy from polylsq._api.unknowns import Unknowns
lazy from polylsq._core import validation
lazy from polylsq._core.cluster import connect_scheduler
lazy from polylsq._core.libraries import require_netcdf
lazy from polylsq._core.x_axis import NUMERIC_AXIS, XAxis
lazy from polylsq._input import files
lazy from polylsq._input.files import Table, expand_paths, numbers
lazy from polylsq._output import netcdf, tables
lazy from polylsq._output.codegen.options import validate_export_options
lazy from polylsq._output.document import check_report_path
lazy from polylsq._output.formatting import escape_unprintable
lazy from polylsq._output.serialization.container import check_overwrite, is_saved_file

__all__ = [
    "BackCalculation",
    "FileSet",
    "Table",
    "Transaction",
    "Unknowns",
    "check_export_options",
    "check_netcdf_support",
    "check_report_path",
    "connect_scheduler",
    "convert_dataset_to_rows",
    "escape_text",
    "expand_paths",
    "is_number",
    "is_saved_file",
    "join_results",
    "lock_saved_file",
    "open_table",
    "parse_duration",
    "parse_missing_codes",
    "parse_number",
    "print_table",
    "print_text",
]


def is_number(text: str) -> bool:
    """Whether a cell with this text can be read as one number, with either decimal separator."""
    return numbers.is_number(text)


def parse_number(text: str) -> Any:
    """An int or a float if `text` is one, and otherwise the stripped text."""
    return validation.parse_number(text)


def parse_missing_codes(text: str) -> list[Any]:
    """The numbers and strings in a list such as "-999, NA", as `--missing-values` reads it."""
    return numbers.parse_missing_codes(text)


def parse_duration(text: str) -> np.timedelta64 | None:
    """The duration that text such as "10ms" or "1.5 h" represents, or None if it is not one."""
    time = NUMERIC_AXIS.as_time(text)
    return XAxis("duration").to_scalar(time.ns) if time and time.kind == "duration" else None


def open_table(
    paths: PathName | Sequence[PathName],
    *,
    missing_values: float | str | Iterable[float | str] = (),
    progress: ProgressCallback | None = None,
    **read_keywords: Any,
) -> Table:
    """Open files once, to pass as `data` to several calls. Every pass reads the same rows.

    The table has a `name`, its `columns`, and `notes` on what the reader skipped or assumed.

    Args:
        paths: A path, a glob, a directory or a list of them. "-" is standard input.
        missing_values: The codes that mean missing. Pass numeric codes to each call as well.
        progress: Called as `progress(name, position, size)` at the start of each pass, with
            position 0, after each block, and at the end of the pass, with `position == size`.
        **read_keywords: `separator`, `decimal` and the others of `polylsq.fit`.
    """
    codes = tuple(validation.as_list(missing_values))
    options = files.ReadOptions(**read_keywords, missing_values=codes)
    table = files.open_table(paths, options)
    if progress:
        table.block_observer = functools.partial(report_progress, progress)
    return table


class Transaction(contextlib.ExitStack):
    """A context manager that writes several files, all or none.

    Each is written to a temporary file beside its path. If the block ends normally, they are
    renamed in reverse order, so the file that was written first is replaced last.
    """

    _is_entered = False

    def __enter__(self) -> Self:
        self._is_entered = True
        return super().__enter__()

    def write_table(self, path: PathName, blocks: Iterable[pl.DataFrame]) -> None:
        """Write blocks of rows as .csv, .tsv, .parquet or .nc, by the suffix of `path`."""
        blocks, name = tables.iterate_frames(blocks), os.fspath(path)
        if (suffix := _get_suffix(path)) not in ("csv", "tsv", "parquet", "nc"):
            raise ValueError(f"path must end in .csv, .tsv, .parquet or .nc, not {name!r}")
        if suffix == "nc":
            check_netcdf_support(path)
            self.write_netcdf(path, netcdf.convert_rows_to_dataset(blocks))
        else:
            tables.write_table(blocks, self._create_temporary(path), suffix)

    def write_netcdf(self, path: PathName, dataset: Any) -> None:
        """Write an xarray Dataset, such as that of `Fit.to_xarray`, as NetCDF-4."""
        check_netcdf_support(path)
        netcdf.write_dataset(dataset, self._create_temporary(path))

    def write_figure(self, path: PathName, figure: Figure) -> None:
        """Write a Matplotlib figure, in the format that the suffix of `path` names."""
        temporary_path = self._create_temporary(path)
        suffix = _get_suffix(path)
        # Journals reject Type 3 fonts, which are the default, and coarse rasters in vector files.
        with rc_context({"pdf.fonttype": 42}):
            figure.savefig(
                temporary_path, format=suffix, dpi=300 if suffix in ("pdf", "svg") else 125
            )

    def write_report(self, path: PathName, text: str, *, overwrite: bool = False) -> None:
        """Write the HTML of `FileSet.format_report`, to a path that `check_report_path` allows."""
        check_report_path(path, overwrite)
        self._create_temporary(path).write_bytes(text.encode())

    def save(
        self, path: PathName, result: Fit | Moments | Tracker, *, overwrite: bool = False
    ) -> None:
        """As `result.save(path)`, but without the lock, which `lock_saved_file` provides."""
        if not overwrite:
            saving.check_replacement(result, Path(path))
        saving.write_result(result, self._create_temporary(path))

    def _create_temporary(self, path: PathName) -> Path:
        if not self._is_entered:
            raise RuntimeError("a Transaction writes only inside a `with` block")
        check_writable(Path(path))
        return self.enter_context(write_atomically(path))


def _get_suffix(path: PathName) -> str:
    return Path(path).suffix.lower()[1:]


@contextlib.contextmanager
def lock_saved_file(
    path: PathName,
    kind: Literal["fit", "tracker"] = "fit",
    *,
    overwrite: bool = False,
    on_wait: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Hold the exclusive lock of a saved file. It is not reentrant: save with a `Transaction`.

    Args:
        kind: What will be saved; "fit" includes moments. Unless `overwrite` is true, a file at
            `path` that holds anything else raises ValueError.
        on_wait: Called once if another process holds the lock.
    """
    validation.check_choice(kind, "kind", ("fit", "tracker"))
    check_writable(Path(path))
    with lock_path(path, on_wait):
        if not overwrite:
            check_overwrite(Path(path), kind == "tracker")
        yield


def check_export_options(
    language: str, name: str = "curve", *, dtype: Any = None, cell: str | list[str] | None = None
) -> None:
    """Raise the error that `Curve.export` would raise for these arguments, before any fitting."""
    validate_export_options(language, name, dtype, cell)


def check_netcdf_support(path: PathName) -> None:
    """Raise ValueError if the extra that writes the NetCDF file `path` is not installed."""
    require_netcdf(f"writing {os.fspath(path)}")


def convert_dataset_to_rows(dataset: Any) -> Iterator[pl.DataFrame]:
    """Yield blocks of a table with a row for each cell of an xarray Dataset, coordinates first."""
    return netcdf.convert_dataset_to_rows(dataset)


def print_table(blocks: Iterable[pl.DataFrame]) -> None:
    """Write blocks of rows to standard output as CSV, flushing after each."""
    with translate_write_errors("standard output"):
        tables.write_text(
            tables.iterate_frames(blocks), sys.stdout.buffer, is_terminal=sys.stdout.isatty()
        )


def print_text(text: object) -> None:
    """Print and flush. A closed pipe raises BrokenPipeError on every platform."""
    with translate_write_errors("standard output"), translate_closed_pipe():
        print(text, flush=True)


def escape_text(text: str) -> str:
    """The text with control characters escaped, so that it is safe to show on a terminal."""
    return escape_unprintable(text)
