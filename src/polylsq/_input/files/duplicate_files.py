"""Detects input rows that would count twice: in copies, earlier outputs and logs already summed.

Saved moments hold only sums, so they recognise the rows in those sums by two kinds of digest:

- A `Checkpoint` is the SHA-256 of a prefix of a file. A log that starts with those bytes has only
  grown since, and its new rows are those after the checkpoint's line.
- A window digest is a 64-bit hash of a window of `_WINDOW_ROWS` consecutive rows, the first or last
  of a file. It finds those rows in a file whose bytes have changed, such as a rolling log.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary
lazy import hashlib

import numpy as np
from numpy.typing import NDArray

from polylsq._core.dataset import ROW_DIGEST_PREFIX
from polylsq._core.errors import DataError
from polylsq._input.files.input_file import InputFile
from polylsq._input.files.multi_file import parse_partition
from polylsq._input.files.table import RowBlock, Table, normalize_name

_RESULT_COLUMNS = ({"fitted", "residual"}, {"value", "stderr", "status"})
_LINE_FORMATS = ("text", "JSON Lines")
_HEAD_BYTES = 1 << 12  # the prefix that is compared before a whole file is hashed
_READ_BYTES = 1 << 20
_DIGEST_HEX_DIGITS = 24
_WINDOW_ROWS = 3
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio

# The checkpoint at the end of each scanned file. A reader that rewrites a file changes its path.
_END_CHECKPOINTS: WeakKeyDictionary[InputFile, dict[Path, Checkpoint]] = WeakKeyDictionary()


class NoRowsError(DataError):
    """No table was found in a text. `last_line` is None if the text was not read to its end."""

    def __init__(self, message: str, last_line: str | None = None) -> None:
        super().__init__(message)
        self.last_line = last_line

    def is_header_only(self, others: Sequence[Table]) -> bool:
        """Whether the file is blank, or ends with the names that another file has."""
        if not (line := self.last_line):
            return line == "" and bool(others)
        headers = ([normalize_name(c.name) for c in t.columns if c.is_named] for t in others)
        return any(
            names and all(name in normalize_name(line) for name in names) for names in headers
        )


def reject_earlier_outputs(tables: Sequence[Table]) -> None:
    """Reject the output of an earlier command among the inputs, as it repeats their rows."""
    for names in _RESULT_COLUMNS:
        is_result = [names <= {column.name for column in table.columns} for table in tables]
        if any(is_result) and not all(is_result):
            raise DataError(
                f"{tables[is_result.index(True)].name} has the columns "
                f"{', '.join(sorted(names))}, unlike the other files, so it seems to be an earlier "
                "result, whose rows would count twice; move it, or remove those columns"
            )


def reject_copies(files: Sequence[InputFile]) -> None:
    """Reject a file whose decompressed bytes start another's, as a log's earlier copy does."""
    heads = {}
    for file in files if len(files) > 1 else ():
        with file.open() as (stream, _):
            heads[file] = repr(parse_partition(file.name)).encode() + stream.read(_HEAD_BYTES)
    # In sorted order, a prefix is followed by a file that extends it. Only those are read whole.
    pairs = pairwise(sorted(heads, key=heads.__getitem__))
    candidates = {
        file for pair in pairs if heads[pair[1]].startswith(heads[pair[0]]) for file in pair
    }
    checkpoints = {file: _get_end_checkpoint(file) for file in files if file in candidates}
    for file, end_checkpoint in reversed(checkpoints.items()):
        prefixes = {
            checkpoint: other
            for other, checkpoint in checkpoints.items()
            if other is not file and heads[file].startswith(heads[other])
        }
        if end_checkpoint in prefixes:
            match: Checkpoint | None = end_checkpoint
        elif any(prefix.byte_count < end_checkpoint.byte_count for prefix in prefixes):
            match = FileScan(file, prefixes).checkpoint
        else:
            continue
        if match:
            relation = "is a copy of" if match == end_checkpoint else "starts with a copy of"
            raise DataError(
                f"{file.name} {relation} {prefixes[match].name}, so its rows would count twice; "
                "leave one out, or concatenate them into one file if both are meant to count"
            )


class Checkpoint(NamedTuple):
    """A prefix of a file's uncompressed bytes, and the line of the last row in it."""

    byte_count: int
    last_line: int
    digest: str

    def serialize(self) -> str:
        return f"{self.byte_count}:{self.last_line}:{self.digest}"

    @classmethod
    def parse_digests(cls, digests: Iterable[str]) -> list[Self]:
        matches = (re.fullmatch(r"(\d{1,19}):(\d{1,18}):(\w+)", digest) for digest in digests)
        return [cls(int(match[1]), int(match[2]), match[3]) for match in matches if match]


class FileScan:
    """One pass of SHA-256 over a file, which also finds the longest checkpoint that it extends."""

    def __init__(self, file: InputFile, checkpoints: Iterable[Checkpoint]) -> None:
        self.file, self.is_appendable = file, file.format in _LINE_FORMATS
        self.checkpoint: Checkpoint | None = None
        self.is_mid_line = False  # whether the line at the checkpoint was written only in part
        by_size: defaultdict[int, dict[str, Checkpoint]] = defaultdict(dict)
        for checkpoint in sorted(checkpoints) if self.is_appendable else ():
            by_size[checkpoint.byte_count][checkpoint.digest] = checkpoint
        # Partition directories add columns, so equal files in different ones have other rows.
        salt = repr(partition).encode() if (partition := parse_partition(file.name)) else b""
        hasher, self.byte_count, chunk = hashlib.sha256(salt), 0, b""
        with file.open() as (stream, raw_file):
            for size in (*by_size, 1 << 63):
                while self.byte_count < size and (
                    chunk := stream.read(min(size - self.byte_count, _READ_BYTES))
                ):
                    hasher.update(chunk)
                    self.byte_count += len(chunk)
                if self.byte_count < size:
                    break
                if match := by_size[size].get(hasher.hexdigest()[:_DIGEST_HEX_DIGITS]):
                    neighbors = chunk[-1:] + stream.peek(1)[:1]
                    self.checkpoint = match
                    self.is_mid_line = not re.search(b"[\r\n]", neighbors)
            self._digest = hasher.hexdigest()[:_DIGEST_HEX_DIGITS]
            if stream is not raw_file:
                raw_file.seek(0)
                hasher = hashlib.file_digest(raw_file, lambda: hashlib.sha256(salt))
        self.file_digest = hasher.digest()
        _END_CHECKPOINTS[file] = {file.path: self.build_checkpoint(0)}

    def build_checkpoint(self, last_line: int) -> Checkpoint:
        return Checkpoint(self.byte_count, last_line, self._digest)


def _get_end_checkpoint(file: InputFile) -> Checkpoint:
    """The checkpoint at the end of `file`, from an earlier scan if there was one."""
    return _END_CHECKPOINTS.get(file, {}).get(file.path) or FileScan(file, ()).build_checkpoint(0)


def select_lines(
    blocks: Iterable[RowBlock], line_ranges: Mapping[str, range]
) -> Iterator[RowBlock]:
    """Keep the rows within each file's range. A file with no range keeps all its rows."""
    for rows in blocks:
        if (line_range := line_ranges.get(rows.file_name)) is None:
            yield rows
            continue
        start, stop = np.searchsorted(rows.lines, [line_range.start, line_range.stop]).tolist()
        if start < stop:
            yield replace(
                rows,
                values=[column[start:stop] for column in rows.values],
                keys=[column[start:stop] for column in rows.keys],
                lines=rows.lines[start:stop],
                predictors=[column[start:stop] for column in rows.predictors],
            )


def record_end_digests(
    blocks: Iterable[RowBlock], digests: dict[tuple[str, bool], str]
) -> Iterator[RowBlock]:
    """Set `digests[file name, is_last]` for the first and last window of rows in each file."""
    for rows in blocks:
        for is_last, end in enumerate((slice(_WINDOW_ROWS), slice(-_WINDOW_ROWS, None))):
            key, window = (rows.file_name, bool(is_last)), [v[end] for v in rows.values]
            if _is_distinctive(window) and (is_last or key not in digests):
                digests[key] = _format_window_digest(rows, end)
        yield rows


class OverlapFinder:
    """Collects in `locations` the file and line of each window that one of `digests` describes."""

    def __init__(self, digests: Iterable[str]) -> None:
        pattern = ROW_DIGEST_PREFIX + r"[0-9a-f]{16}:\w+"
        self._digests = {digest for digest in digests if re.fullmatch(pattern, digest)}
        self._hashes = np.array(
            [int(digest.split(":")[1], 16) for digest in self._digests], np.uint64
        )
        self.locations: list[str] = []

    def search(self, rows: RowBlock) -> None:
        if not len(self._hashes) or len(rows.values) < 2 or len(rows.lines) < _WINDOW_ROWS:
            return
        for start in np.flatnonzero(np.isin(_hash_rows(rows, slice(None)), self._hashes)).tolist():
            if _format_window_digest(rows, slice(start, start + _WINDOW_ROWS)) in self._digests:
                self.locations.append(f"{rows.locate_line(rows.lines[start])}")


def _format_window_digest(rows: RowBlock, window: slice) -> str:
    """Include the keys and the predictors, because rows that differ in them are different rows."""
    cells = [_list_cells(column[window]) for column in (*rows.keys, *rows.predictors)]
    keys = repr(cells).encode()
    return f"{ROW_DIGEST_PREFIX}{_hash_rows(rows, window)[0]:016x}:{zlib.crc32(keys):08x}"


def _list_cells(column: Any) -> list[Any]:
    """Return values that do not depend on the dtype in which a format stores them."""
    if not isinstance(column, np.ndarray):
        return list(column)
    kind = column.dtype.kind
    return list(column.astype(f"{kind}8[ns]" if kind in "mM" else np.float64).tolist())


def _is_distinctive(window: list[NDArray[np.generic]]) -> bool:
    """Whether the y values all differ. Separate experiments can share a constant y."""
    return len(window) > 1 and len(np.unique(window[1])) == _WINDOW_ROWS


def _hash_rows(rows: RowBlock, selection: slice) -> NDArray[np.uint64]:
    """Hash x and y for each window in `selection`. Polars' own hashes differ among versions."""
    columns = [np.asarray(values[selection]) for values in rows.values[:2]]
    columns = [c.astype(f"{c.dtype.kind}8[ns]") if c.dtype.kind in "mM" else c for c in columns]
    hashes = np.zeros(len(columns[0]) - _WINDOW_ROWS + 1, np.uint64)
    for column in columns:
        bits = (column if column.itemsize == 8 else column.astype(np.float64)).view(np.uint64)
        for offset in range(_WINDOW_ROWS):
            hashes ^= bits[offset : offset + len(hashes)]
            hashes ^= hashes >> np.uint64(32)
            hashes *= _HASH_MULTIPLIER
    return hashes
