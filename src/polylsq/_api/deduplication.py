"""Adds the rows of data files to a saved total, so that no row counts twice.

A total is the moments of all the rows added so far, and a log is a data file that grows by
appending. A total holds digests (hashes) instead of rows, and four tests recognise rows by them:

    file digest       the same bytes were added before: refuse the file
    byte checkpoint   a log starts with bytes that were added: skip their lines
    row hashes        a few consecutive rows were added, from other bytes: refuse the file
    equal moments     a log's first rows sum to the total: skip them; if all its rows do, refuse it
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polylsq._core.dataset import FIRST_ROWS_PREFIX, ROW_DIGEST_PREFIX, FileOptions
from polylsq._core.errors import DataError
from polylsq._core.options import Ranges, inherit_options
lazy from polylsq._api.functions import moments
lazy from polylsq._api.moments import Moments
lazy from polylsq._input.files import ReadOptions, RowBlock, Table, is_option_applicable, open_files
lazy from polylsq._input.files.duplicate_files import (
    Checkpoint,
    FileScan,
    OverlapFinder,
    record_end_digests,
    select_lines,
)
lazy from polylsq._input.files.input_file import InputFile
lazy from polylsq._output.serialization.fit_schema import compute_digest, compute_records_digest
lazy from polylsq._regression.normal_equations import NormalEquations

# The maximum ratio of |y| as read from an incomplete line to |y| in the completed line.
_MAX_PARTIAL_Y_RATIO = 1e3

type ProgressCallback = Callable[[str, int, int], None]  # (name, bytes read, size in bytes)


def report_progress(
    progress: ProgressCallback, table: Table, blocks: Iterator[RowBlock]
) -> Iterator[RowBlock]:
    progress(table.name, 0, table.size)
    try:
        for rows in blocks:
            yield rows
            progress(table.name, rows.bytes_read, table.size)
    finally:
        progress(table.name, table.size, table.size)


class TableInputs:
    """Opens `paths` as `table`, and hashes each file that is not a pipe.

    Args:
        read_options: The reading options that the caller gave; none of them is None.
        saved_digests: The digests of the total that the rows will join, or None to hash no file.
        saved_options, saved_y: That total's reading options, and the name of its y column.
    """

    def __init__(
        self,
        paths: Sequence[str],
        read_options: Mapping[str, Any],
        missing_values: tuple[Any, ...],
        progress: ProgressCallback | None,
        saved_digests: Iterable[str] | None = None,
        saved_options: Iterable[tuple[str, Any]] = (),
        saved_y: str | None = None,
    ) -> None:
        files = [InputFile(path) for path in paths]
        self._explicit_options, self._progress = dict(read_options), progress
        digests = list(saved_digests or ())
        # With last_line, the rows that are read do not reach the end of the hashed bytes.
        checkpoints = [] if "last_line" in read_options else Checkpoint.parse_digests(digests)
        hashed_files = () if saved_digests is None else files
        self.scans = [FileScan(file, checkpoints) for file in hashed_files if not file.is_pipe]
        # A saved line range would silently drop rows if it were applied to another file.
        is_same_log = len(files) == 1 and self.has_checkpoints
        excluded = ("last_line",) if is_same_log else ("first_line", "last_line")
        self._saved_options = {name: value for name, value in saved_options if name not in excluded}
        applicable = {
            name: value
            for name, value in self._saved_options.items()
            if name in ReadOptions.__annotations__ and is_option_applicable(name, files)
        }
        options = inherit_options({**read_options, "missing_values": missing_values}, applicable)
        self.options = ReadOptions(**options)
        self.table = open_files(files, self.options)
        is_header_inherited = "header" not in read_options and self.options.header
        if is_header_inherited and saved_y and not self.table.has_column(saved_y):
            self.options = replace(self.options, header=None)  # the file has another layout
            self.table = open_files(files, self.options)
        self.table.block_observer = self._observe_rows
        self.table.observes_every_row = bool(self.scans)
        self.overlaps = OverlapFinder(digests if self.scans else ())
        self.last_lines: dict[str, int] = {}  # the line of the last row read, by file name
        self._end_digests: dict[tuple[str, bool], str] = {}  # by file name and is_last

    @property
    def has_checkpoints(self) -> bool:
        return any(scan.checkpoint for scan in self.scans)

    def merge_read_options(self, detected: FileOptions) -> FileOptions:
        """The options to save. Given ones override detected ones, which override saved ones."""
        options = self._saved_options | dict(detected.options) | self._explicit_options
        return detected._replace(options=tuple(options.items()))

    def compute_file_digests(self, x_range: Ranges) -> dict[str, str]:
        """Map a digest of each file's bytes and row selection options to the file's name."""
        options = self.options.first_line, self.options.last_line, self.options.sheet, x_range
        return {compute_digest(scan.file_digest, *options): scan.file.name for scan in self.scans}

    def build_row_digests(self) -> tuple[str, ...]:
        """The byte checkpoints and the row hashes. Call this after the rows have been read."""
        checkpoints = (
            scan.build_checkpoint(self.last_lines[scan.file.name]).serialize()
            for scan in (() if self.options.last_line else self.scans)
            if scan.is_appendable and scan.file.name in self.last_lines
        )
        first_digests = {
            digest.replace(ROW_DIGEST_PREFIX, FIRST_ROWS_PREFIX)
            for (_, is_last), digest in self._end_digests.items()
            if not is_last
        }
        return (*checkpoints, *sorted({*self._end_digests.values(), *first_digests}))

    def open_lines(self, file: InputFile, lines: range) -> Table:
        """Select `lines`. All are parsed, so that dates and decimals are detected in context."""
        table = open_files([file], self.options)
        table.sources = ()  # `file` may be a prefix, which a worker would not reproduce
        table.block_observer = lambda _, blocks: select_lines(blocks, {file.name: lines})
        return table

    def _observe_rows(self, table: Table, blocks: Iterator[RowBlock]) -> Iterator[RowBlock]:
        if self._progress:
            blocks = report_progress(self._progress, table, blocks)
        for rows in record_end_digests(blocks, self._end_digests) if self.scans else blocks:
            if len(rows.lines):
                self.last_lines[rows.file_name] = int(rows.lines[-1])
            # Row hashes are of the columns as read, before date parts are joined.
            for new_rows in table.row_filter(iter([rows])) if table.row_filter else ():
                self.overlaps.search(new_rows)
            yield rows


def build_duplicate_error(name: str, source: str) -> DataError:
    return DataError(
        f"{name} has rows that {source} already holds, which would count twice; "
        "leave one of them out"
    )


def reject_known_digests(
    name: str, digests: Iterable[str], digest_sources: Mapping[str, str]
) -> None:
    """Raise for a digest in `digest_sources`, except row hashes: replicates can share rows."""
    for digest in digests:
        if (source := digest_sources.get(digest)) and not digest.startswith(ROW_DIGEST_PREFIX):
            raise build_duplicate_error(name, source)


@dataclass(frozen=True)
class Deduplicator:
    """Sums the rows of `inputs` that `total` does not hold yet."""

    total: Moments
    total_name: str
    digest_sources: Mapping[str, str]  # the saved file that has each digest of the total
    inputs: TableInputs
    options: Mapping[str, Any]  # the keywords of `moments` for the new rows
    on_note: Callable[[str], None]

    def sum_new_rows(
        self, file_digests: Mapping[str, str]
    ) -> tuple[Moments, list[NormalEquations]]:
        """The moments to add to the total, and the incomplete rows to subtract from it."""
        inputs = self.inputs
        self._reject_known_files(file_digests)
        inferred_scans = self._infer_checkpoints()
        new_moments = self._sum_after_checkpoints()
        for scan in inferred_scans:
            if scan.checkpoint and inputs.last_lines[scan.file.name] <= scan.checkpoint.last_line:
                raise build_duplicate_error(scan.file.name, self.total_name)
        self._reject_overlaps(new_moments)
        digests = self._list_new_digests(file_digests)
        if file_digests and not inputs.has_checkpoints:
            digests = sorted({*digests, *self._reject_equal_moments(new_moments)})
        digests += self._list_new_digests(inputs.build_row_digests())
        partial_rows = [self._sum_partial_row(scan) for scan in inputs.scans if scan.is_mid_line]
        for scan in inputs.scans:
            if scan.checkpoint:
                line = scan.checkpoint.last_line
                self.on_note(f"the total already has {scan.file.name} through line {line}.")
        return new_moments._replace(digests=tuple(digests)), partial_rows

    def _list_new_digests(self, digests: Iterable[str]) -> list[str]:
        return [digest for digest in digests if digest not in self.digest_sources]

    def _sum_lines(self, file: InputFile, lines: range) -> NormalEquations:
        return moments(data=self.inputs.open_lines(file, lines), **self.options)._equations

    def _reject_known_files(self, file_digests: Mapping[str, str]) -> None:
        """Raise for a file that was added before, unless it is a log given with a new file."""
        has_new_file = bool(self._list_new_digests(file_digests))
        logs = {scan.file.name for scan in self.inputs.scans if scan.checkpoint}
        for digest, name in file_digests.items():
            if not (has_new_file and name in logs):
                reject_known_digests(name, [digest], self.digest_sources)

    def _infer_checkpoints(self) -> list[FileScan]:
        """Recognise by its moments a log that has no checkpoint, or whose bytes have changed."""
        inputs, equations, inferred_scans = self.inputs, self.total._equations, []
        row_count = equations.input_row_count
        for scan in inputs.scans:
            if scan.checkpoint or not scan.is_appendable or not row_count:
                continue
            with suppress(DataError):  # the pass over all the rows reports any real error
                if not (line := self._find_line_of_row(scan, row_count)):
                    continue
                if equations.has_same_rows(self._sum_lines(copy.copy(scan.file), range(line + 1))):
                    scan.checkpoint = Checkpoint(0, line, "")
                    inferred_scans.append(scan)
        return inferred_scans

    def _find_line_of_row(self, scan: FileScan, row_count: int) -> int | None:
        """The line number of row `row_count`, counted from 1, if the file has so many rows."""
        if scan.byte_count < 2 * row_count:
            return None
        table = open_files([copy.copy(scan.file)], self.inputs.options)
        for rows in table.read_blocks([], table.columns[:1]):
            if row_count <= len(rows.lines):
                return int(rows.lines[row_count - 1])
            row_count -= len(rows.lines)
        return None

    def _sum_after_checkpoints(self) -> Moments:
        """Sum the rows after each checkpoint, and the row at it if that was incomplete.

        The checks on values still see every row, as sentinels and times that wrap at midnight
        show only in the context of the earlier rows.
        """
        # A sentinel value is recognised by its distance from the range of the earlier rows.
        table, equations, y = self.inputs.table, self.total._equations, self.options["y"]
        if isinstance(y, str | int) and equations.series_count:
            table.value_ranges[table.get_column(y).index] = equations.y_range
        line_ranges = {
            scan.file.name: range(scan.checkpoint.last_line + (not scan.is_mid_line), sys.maxsize)
            for scan in self.inputs.scans
            if scan.checkpoint
        }
        table.row_filter = functools.partial(select_lines, line_ranges=line_ranges)
        try:
            return moments(data=table, **self.options)
        finally:
            table.row_filter = None

    def _reject_overlaps(self, new_moments: Moments) -> None:
        """Raise for matching row hashes, except in replicates: rows with the total's x range."""
        locations = self.inputs.overlaps.locations
        if locations and new_moments._equations.x_range != self.total._equations.x_range:
            raise DataError(
                f"{locations[0]}: the total already holds rows from here, which would count "
                "twice; fit all the rows again with overwrite=True (--overwrite), skip the old "
                "ones with first_line (--first-line), or pipe the file to - if all are new"
            )

    def _reject_equal_moments(self, new_moments: Moments) -> list[str]:
        """Return the digest of the sums, as `save` computes it. Raise if the total has it."""
        equations = new_moments._equations
        if not equations.row_counts.any():
            return []
        levels = basis.levels if (basis := new_moments._basis) else ()
        digests = [compute_records_digest(equations.records, equations.batch, levels)]
        reject_known_digests(self.inputs.table.name, digests, self.digest_sources)
        return digests

    def _sum_partial_row(self, scan: FileScan) -> NormalEquations:
        """The last saved row of a log, as it was summed before its writer completed the line."""
        assert scan.checkpoint is not None
        byte_count, line, _ = scan.checkpoint
        partial = self._sum_lines(scan.file.copy_prefix(byte_count), range(line, line + 1))
        complete = self._sum_lines(copy.copy(scan.file), range(line, line + 1))
        if partial.row_counts.any() and not _can_replace_row(partial, complete):
            raise DataError(
                f"the last saved line of {scan.file.name} was incomplete, and its x or key, a "
                "covariate, or the scale of its y, has changed since; fit all the rows again"
            )
        return partial


def _can_replace_row(old: NormalEquations, new: NormalEquations) -> bool:
    """Whether `new` can replace `old`. Subtracting a row cannot remove its inputs or key."""
    old_keys, new_keys = old.batch.keys, new.batch.keys
    return (
        np.array_equal(old.anchor, new.anchor)  # x_low is an offset from the anchor
        and np.array_equal(old.x_low, new.x_low)
        and old.has_same_predictors(new)
        and (old_keys is None or new_keys is None or old_keys.equals(new_keys))
        # If 6e-10 was truncated to 6 and summed, it has rounded away the other residuals.
        and not np.any(abs(old.y_low) > _MAX_PARTIAL_Y_RATIO * abs(new.y_low))
    )
