"""The output files of a command: validated before any work, and replaced together at the end."""

import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

lazy import polars as pl

import polylsq as pls
from polylsq import io
from polylsq.cli.console import print_note

STANDARD_OUTPUT = Path("-")
_TABLE_FORMATS = ("csv", "tsv", "parquet", "nc")
_FORMATS_BY_FLAG = {"--plot": ("png", "svg", "pdf", "jpg", "jpeg"), "--report": ("html", "htm")}


class CommandOutputs(io.Transaction):
    """A transaction whose output paths are checked against the `inputs` and each other.

    `tables` maps the flag of each output table, such as "-o", to its path. `json` is whether
    --json prints to standard output.
    """

    def __init__(
        self,
        inputs: Sequence[str],
        tables: dict[str, Path | None],
        plot: Path | None,
        json: bool,
        save: Path | None = None,
        overwrite: bool = False,
        report: Path | None = None,
    ) -> None:
        super().__init__()
        self._save, self._overwrite = save, overwrite
        stdout_flags = [flag for flag, path in tables.items() if path == STANDARD_OUTPUT]
        self._prints_table = bool(stdout_flags)
        if len(stdout_flags := stdout_flags + ["--json"] * json) > 1:
            raise ValueError(
                f"{' and '.join(stdout_flags)} cannot share standard output; name a file"
            )
        paths = {flag: path for flag, path in tables.items() if path != STANDARD_OUTPUT}
        paths |= {"--plot": plot, "--save": save, "--report": report}
        files = {flag: path for flag, path in paths.items() if path}
        input_paths = [Path("/dev/stdin" if name == "-" else name) for name in inputs]
        input_uses = dict.fromkeys(input_paths, "is being read")
        output_uses: dict[Path, str] = {}
        for flag, path in files.items():
            if flag == "--save" and path in input_paths and not path.exists():
                raise ValueError(f"{path} does not exist yet; leave it out of the first command")
            is_update = flag == "--save" and io.is_saved_file(path)  # --save may name an input
            for other, use in (output_uses if is_update else input_uses | output_uses).items():
                if _is_same_file(path, other):
                    raise ValueError(f"{path} {use}, so {flag} needs another name")
            _check_output(flag, path)
            if flag == "--report":
                io.check_report_path(path, overwrite)
            if flag in tables and not overwrite:
                _check_not_data_file(flag, path, input_paths)
            output_uses[path] = f"is written by {flag}"

    def lock_saved_file(self, is_tracker: bool) -> contextlib.AbstractContextManager[None]:
        """Lock the --save path. Hold the lock from reading the inputs to replacing the outputs."""
        if not (path := self._save):
            return contextlib.nullcontext()
        return io.lock_saved_file(
            path,
            "tracker" if is_tracker else "fit",
            overwrite=self._overwrite,
            on_wait=lambda: print_note(f"waiting for another process to update {path}"),
        )

    def save_result(self, path: Path, result: pls.Fit | pls.Moments | pls.Tracker) -> None:
        self.save(path, result, overwrite=self._overwrite)

    def write_rows(self, path: Path, blocks: Iterable[pl.DataFrame]) -> None:
        if path == STANDARD_OUTPUT:
            io.print_table(blocks)
        else:
            self.write_table(path, blocks)

    def write_result(
        self, path: Path, result: pls.Fit | pls.Estimate, inputs: io.FileSet | None = None
    ) -> None:
        """Write a result as a table or, with the attributes of NetCDF `inputs`, as NetCDF."""
        if _get_format(path) == "nc":
            attrs = inputs.netcdf.get_attributes() if inputs and inputs.netcdf else {}
            dataset = result.to_xarray()
            self.write_netcdf(path, dataset.assign_attrs(attrs | dataset.attrs))
        else:
            self.write_rows(path, [result.to_polars()])

    def write_dataset(self, path: Path, dataset: Any) -> None:
        if _get_format(path) == "nc":
            self.write_netcdf(path, dataset)
        else:
            self.write_rows(path, io.convert_dataset_to_rows(dataset))

    def print_report(self, text: str) -> None:
        """Print to standard output or, if a table is written there, to standard error."""
        if self._prints_table:
            print(text, file=sys.stderr)
        else:
            io.print_text(text)


def _get_format(path: Path) -> str:
    return path.suffix.lower()[1:]


def _is_same_file(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()


def _check_not_data_file(flag: str, path: Path, inputs: Sequence[Path]) -> None:
    """Raise if `path` has an input's header: the shell expands `-o *.csv` to a data file."""
    if not path.is_file() or not path.stat().st_size:
        return
    sibling = next((p for p in inputs if _get_format(p) == _get_format(path) and p.is_file()), None)
    if sibling and _read_header(path) == _read_header(sibling):
        raise ValueError(
            f"{path} has the same header as the input {sibling}, so {flag} would replace data; "
            "choose another name, or replace it with overwrite=True (--overwrite)"
        )


def _read_header(path: Path) -> list[str] | bytes:
    """The column or variable names, or the first line of a file that needs reading options."""
    try:
        if netcdf := io.FileSet(path).netcdf:
            return sorted(netcdf.names)
        return [column.name for column in io.open_table(path).columns]
    except ValueError:
        with path.open("rb") as file:
            return file.readline(1 << 16)


def _check_output(flag: str, path: Path) -> None:
    directory = path.resolve().parent
    is_writable = directory.is_dir() and os.access(directory, os.W_OK)
    if not is_writable or (path.exists() and not path.is_file()):
        raise ValueError(f"cannot write {path}: give a file in a writable directory")
    formats = _FORMATS_BY_FLAG.get(flag, _TABLE_FORMATS)
    if flag == "--save":
        if path == STANDARD_OUTPUT:
            raise ValueError("--save needs the name of a file, such as fit.polylsq")
    elif _get_format(path) not in formats:
        suffixes = f".{', .'.join(formats[:-1])} or .{formats[-1]}"
        raise ValueError(f"{flag} needs a name that ends in {suffixes}, not {path}")
    elif _get_format(path) == "nc":
        io.check_netcdf_support(path)
