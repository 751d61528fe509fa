"""Access to the content of input files.

`expand_paths` lists the files, `InputFile` detects a file's format and returns the same bytes on
every pass, and `TextFile` decodes them to chunks of complete UTF-8 lines that end in LF or CRLF.
A pass is one read of a file from its start; a fit may need several.
"""

import codecs
import copy
import glob
import gzip
import io
import itertools
import os
import re
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Generator, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple
lazy import hashlib

import numpy as np
lazy from charset_normalizer import from_bytes

from polylsq._core.errors import DataError
from polylsq._core.filesystem import PathName
from polylsq._input.files.options import format_option

Paths = PathName | Sequence[PathName]
FileFormat = Literal["text", "JSON", "JSON Lines", "Parquet", "Arrow", "Excel", "NumPy"]

MAX_LINE_BYTES = 1 << 20
# Smaller chunks leave Polars' threads idle, and larger ones overflow the CPU cache.
CHUNK_BYTES = 4 << 20
# NumPy is several times faster on slices whose temporary arrays fit in the CPU cache.
CACHE_SLICE_BYTES = 1 << 17
MAX_ASCII = 0x7F

_HEAD_BYTES = 1 << 16  # the prefix from which the format is detected
_SPOOL_READ_BYTES = 4 * MAX_LINE_BYTES
_MAX_BUFFERED_BYTES = 1 << 20
_MAX_PINNED_FILES = 32  # bounds the memory and file descriptors that a large directory uses
_CHECKSUM_BYTES = 1 << 14  # at each end of a file
_DETECTED_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_LINE_SEARCH_BYTES = 1 << 12  # how far before the end of a buffer to search for a line end
_MAX_LINES_PER_CELL = 200  # bounds the search for the start of a multi-line quoted cell
_OVERWRITE_ERROR = "it was overwritten while it was being read; try again, or read a copy"

# Metadata and lock files that Spark, Dask, Windows and Excel create beside the data.
_IGNORED_NAMES = {"_SUCCESS", "_metadata", "_common_metadata", "Thumbs.db", "desktop.ini"}
_IGNORED_NAMES |= {"_temporary", "_spark_metadata"}
_IGNORED_PREFIXES = (".", "~$", "_started_", "_committed_")

_GZIP_MAGIC = b"\x1f\x8b"
_BINARY_MAGIC: dict[FileFormat, bytes] = {
    "Parquet": rb"PAR1[\x00-\x08\x0e-\x1f]",
    "Arrow": rb"ARROW1\0|\xff{4}",
    "Excel": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "NumPy": rb"\x93NUMPY",
}
_BOM_AND_WHITESPACE = rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*"
_JSON_PREFIXES: dict[FileFormat, bytes] = {
    "JSON Lines": _BOM_AND_WHITESPACE + rb'\{[ \t]*"[^\r\n]*[\r\n]\s*\{',
    "JSON": _BOM_AND_WHITESPACE + rb'(?:\{\s*["}]|\[\s*[\[{\]])',
}
_SAVED_FIT_MAGIC = rb"(?s)PK\x03\x04.{26}polylsq\.json"
# bzip2, xz, zstd and 7z
_UNSUPPORTED_COMPRESSION_MAGIC = rb"BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf"
_NETCDF_MAGIC = rb"CDF[\x01\x02\x05]|\x89HDF\r\n\x1a\n"  # NetCDF-4 is a subset of HDF5
_UNSUPPORTED_FORMAT_MAGIC = {
    "MATLAB": rb"MATLAB \d\.\d MAT-file",
    "SQLite": rb"SQLite format 3\0",
    "PDF": rb"%PDF-\d",
}

_pinned_snapshots: weakref.WeakSet[_Snapshot] = weakref.WeakSet()


def expand_paths(paths: Paths) -> list[str]:
    """Return the distinct files in the order given, sorted by name within a glob or directory."""
    files_by_identity: dict[Hashable, str] = {}
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        for file in _expand_path(os.fspath(path)):
            files_by_identity.setdefault(_get_file_identity(file), file)
    return list(files_by_identity.values())


def _expand_path(path: str) -> list[str]:
    if not path:
        raise DataError("a file's name is empty")
    if not os.path.lexists(path):
        path = os.path.expanduser(path)  # noqa: PTH111
    is_pattern = glob.escape(path) != path and not os.path.lexists(path)
    matches = sorted(glob.glob(path, recursive=True)) if is_pattern else [path]  # noqa: PTH207
    files: list[str] = []
    for match in matches:
        if not (is_pattern and _is_ignored_match(match, path)):
            is_directory = match != "-" and Path(match).is_dir()
            files += _walk_directory(Path(match)) if is_directory else [match]
    if not files:
        raise DataError(
            f"no file matches {path}" if is_pattern else f"the directory {path} is empty"
        )
    return files


def _walk_directory(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    if (resolved := directory.resolve()) in ancestors:  # a cycle of symbolic links
        return
    try:
        entries = sorted(entry for entry in directory.iterdir() if not _is_ignored(entry.name))
    except OSError as error:
        raise DataError(f"cannot read {directory}: {error.strerror}") from None
    for entry in entries:
        if entry.is_dir():
            yield from _walk_directory(entry, (*ancestors, resolved))
        else:
            yield str(entry)


def _is_ignored_match(match: str, pattern: str) -> bool:
    """Whether a wildcard matched an ignored name. A literal directory in `pattern` is allowed."""
    path, literal_parts = Path(match), Path(pattern).parts
    directories = (part for part in path.parent.parts if part not in literal_parts)
    return _is_ignored(path.name) or any(
        part[0] != "." and _is_ignored(part) for part in directories
    )


def _is_ignored(name: str) -> bool:
    return name.startswith(_IGNORED_PREFIXES) or name in _IGNORED_NAMES


def _get_file_identity(file: str) -> Hashable:
    """Return a key that is equal for all links to the same file."""
    try:
        status = os.fstat(sys.stdin.fileno()) if file == "-" else Path(file).stat()
    except OSError, ValueError:
        return file  # The error is reported when the file is opened.
    return (status.st_dev, status.st_ino) if status.st_ino else Path(file).resolve()


def detect_format(head: bytes) -> FileFormat:
    """Return the format of a file whose decompressed content starts with `head`."""
    text_head = head.replace(b"\0", b"")  # so that the ASCII patterns match UTF-16 too
    for patterns, content in ((_BINARY_MAGIC, head), (_JSON_PREFIXES, text_head)):
        for file_format, pattern in patterns.items():
            if re.match(pattern, content):
                return file_format
    return "text"


def is_netcdf_file(path: str) -> bool:
    """Whether `path` is a regular file that starts as NetCDF does. A pipe is never read."""
    try:
        if path == "-" or not Path(path).is_file():
            return False
        with Path(path).open("rb") as file:
            return bool(re.match(_NETCDF_MAGIC, file.read(8)))
    except OSError:
        return False  # `InputFile` reports it


def build_worker_access_error(cause: str) -> DataError:
    return DataError(
        f"on a worker of the scheduler (--scheduler), {cause}; each worker needs the same files at "
        "the same absolute paths, as on a shared file system"
    )


def require_package(package: str, reason: str, requirement: str | None = None) -> None:
    """Raise DataError unless the optional dependency `package` is installed."""
    if not find_spec(package):
        raise DataError(f"{reason}; to read it, run: pip install {requirement or package}")


class FileSource(NamedTuple):
    """What another process needs to read the same bytes as an `InputFile`."""

    name: str
    path: Path
    size: int
    checksum: int
    is_pipe: bool


class InputFile:
    """A file that yields the same bytes on every pass. Pipes are copied to a temporary file."""

    first_line = 1  # the number of the first line; it advances if `is_live`
    is_live = False  # whether this holds only the latest lines of an unbounded stream; see `live`

    def __init__(self, name: str, max_size: int = sys.maxsize) -> None:
        self.name = "standard input" if name == "-" else name
        self.path = Path(name).absolute()
        self.is_pipe = name == "-" or not self.path.is_file()
        with self._wrap_io_errors():
            if name == "-":
                self._spool_stream(sys.stdin.buffer)
            elif self.is_pipe:
                with self.path.open("rb") as pipe:
                    self._spool_stream(pipe)
            else:
                self._take_snapshot(can_change=True, max_size=max_size)
        self._original = self._snapshot  # `replace_content` may decompress or convert the file
        checksum = self._snapshot.checksum
        self.source = FileSource(self.name, self.path, self.size, checksum, self.is_pipe)
        with self.open() as (stream, raw_file):
            head, self._is_compressed = stream.read(_HEAD_BYTES), stream is not raw_file
        self._check_format_is_supported(head)
        self.format = detect_format(head)

    @classmethod
    def reopen(cls, source: FileSource) -> InputFile:
        """On a worker, open the bytes that the client saw. Bytes appended since are ignored."""
        try:
            file = cls(str(source.path), source.size)
        except DataError as error:
            raise build_worker_access_error(str(error)) from None
        if (file.source.size, file.source.checksum) != (source.size, source.checksum):
            raise build_worker_access_error(f"{source.path} has other contents")
        file.name = source.name
        return file

    @contextmanager
    def open(self) -> Iterator[tuple[io.BufferedReader | gzip.GzipFile, io.BufferedReader]]:
        """Yield the decompressed stream, and the raw file, whose position gives the progress."""
        with self._wrap_io_errors(), self._snapshot.open(self.size) as raw_file:
            is_compressed = raw_file.peek().startswith(_GZIP_MAGIC)
            yield gzip.GzipFile(fileobj=raw_file) if is_compressed else raw_file, raw_file

    def compute_sha256(self) -> str:
        """Hash the bytes that the file had when it was opened, before any decompression."""
        with self._wrap_io_errors(), self._original.open(self._original.size) as raw_file:
            return hashlib.file_digest(raw_file, "sha256").hexdigest()

    def materialize_path(self) -> Path:
        """Return a path to the decompressed content, for formats that need random access."""
        with self.open() as (stream, _):
            if self._is_compressed or self._snapshot.content is not None:
                with self.replace_content() as target:
                    shutil.copyfileobj(stream, target)
        return self._snapshot.path

    def copy_prefix(self, byte_count: int) -> InputFile:
        """Return the file as it was when it had `byte_count` uncompressed bytes."""
        prefix = copy.copy(self)
        if self._is_compressed:
            prefix.materialize_path()
        prefix.size = byte_count
        return prefix

    @contextmanager
    def replace_content(self) -> Iterator[IO[bytes]]:
        """Yield a temporary file to write to. Later passes read it instead of the original."""
        with tempfile.NamedTemporaryFile(prefix="polylsq-", delete=False) as target:
            weakref.finalize(self, Path(target.name).unlink, missing_ok=True)
            yield target
        self.path, self._is_compressed = Path(target.name), False
        self._take_snapshot(can_change=False)

    def build_corruption_error(self, error: BaseException) -> DataError:
        """Convert the error of a library that failed to parse the file."""
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        return DataError(
            f"cannot read {self.name} as {self.format}: {reason.rstrip('.')}. "
            "If it is truncated or corrupt, copy or export it again"
        )

    def _check_format_is_supported(self, head: bytes) -> None:
        if re.match(_SAVED_FIT_MAGIC, head) or self.name.lower().endswith(".polylsq"):
            raise DataError(
                f"{self.name} is a saved fit and holds no rows; read it with pls.load, "
                "or give its path to polylsq fit or predict"
            )
        if re.match(_UNSUPPORTED_COMPRESSION_MAGIC, head):
            raise DataError(f"{self.name} is compressed, but not with gzip; decompress it first")
        if re.match(_NETCDF_MAGIC, head):
            raise DataError(
                f"{self.name} is a NetCDF-3 or NetCDF-4 file, not a table; only fit and smooth "
                "read NetCDF, from paths (not pipes), uncompressed, and with no other kind of file"
            )
        for format_name, pattern in _UNSUPPORTED_FORMAT_MAGIC.items():
            if re.match(pattern, head):
                raise DataError(
                    f"{self.name} is a binary {format_name} file, which is not supported; export "
                    "it as CSV or Parquet, or load it in Python and pass the arrays"
                )

    def _take_snapshot(self, can_change: bool, max_size: int = sys.maxsize) -> None:
        self._snapshot = _Snapshot(self.path, can_change, max_size)
        self.size = self._snapshot.size

    def _spool_stream(self, stream: IO[bytes]) -> None:
        with self.replace_content() as target:
            data = stream.read(_SPOOL_READ_BYTES)
            is_text = detect_format(data) == "text" and not data.startswith(_GZIP_MAGIC)
            while target.write(data):
                if is_text and len(data) == _SPOOL_READ_BYTES and not re.search(b"[\r\n]", data):
                    break  # The reader will reject this overlong line, so do not wait for its end.
                data = stream.read(_SPOOL_READ_BYTES)

    @contextmanager
    def _wrap_io_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(f"cannot read {self.name}: {error.strerror or error}") from None
        except (EOFError, zlib.error, UnicodeError) as error:
            raise DataError(f"cannot read {self.name}: {error}") from None


class _Snapshot:
    """The bytes that a file had when it was first opened; appended bytes are ignored.

    A file that can change is pinned: a small one is buffered, and a large one is kept open.
    If neither preserves the original bytes, `open` raises OSError.
    """

    def __init__(self, path: Path, can_change: bool, max_size: int) -> None:
        self.path, self.content = path, None
        with path.open("rb") as file:
            self.size = min(os.fstat(file.fileno()).st_size, max_size)
            can_pin = can_change and len(_pinned_snapshots) < _MAX_PINNED_FILES
            if can_pin and self.size <= _MAX_BUFFERED_BYTES:
                self.content = file.read(max_size if self.size == max_size else -1)
                self.size = len(self.content)
                _pinned_snapshots.add(self)
            elif can_pin and sys.platform == "linux" and Path("/proc/self/fd").is_dir():
                descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, descriptor)
                self.path = Path(f"/proc/self/fd/{descriptor}")  # survives a rename or an unlink
                _pinned_snapshots.add(self)
            self.checksum = self._compute_checksum(file)

    def open(self, size: int) -> io.BufferedReader:
        """Return a stream of the first `size` bytes."""
        if self.content is not None:
            return io.BufferedReader(io.BytesIO(self.content[:size]))
        file = self.path.open("rb", buffering=0)
        if self._compute_checksum(file) != self.checksum:
            file.close()
            raise OSError(_OVERWRITE_ERROR)
        file.seek(0)
        return io.BufferedReader(_BoundedReader(file, size))

    def _compute_checksum(self, file: io.BufferedReader | io.FileIO) -> int:
        """Checksum only the two ends, so that a pass costs no extra read of the whole file."""
        checksum, length = 0, min(self.size, _CHECKSUM_BYTES)
        for offset in (0, self.size - length):
            file.seek(offset)
            checksum = zlib.crc32(file.read(length), checksum)
        return checksum


class _BoundedReader(io.RawIOBase):
    """The first `size` bytes of a file. Raises OSError if the file has become shorter."""

    def __init__(self, file: io.FileIO, size: int) -> None:
        self._file, self._size = file, size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            return self._file.seek(self._size + offset)
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self._size - self._file.tell(), 0)]
        byte_count = self._file.readinto(view) or 0
        if len(view) and not byte_count:
            raise OSError(_OVERWRITE_ERROR)
        return byte_count

    def close(self) -> None:
        self._file.close()
        super().close()


class Chunk(NamedTuple):
    data: bytes
    lines: range  # 1-based line numbers
    bytes_read: int  # the position in the file, for progress
    lacks_newline: bool = False  # the file's last line had no terminator, so it may be truncated

    def skip_to_line(self, line: int) -> Chunk:
        """Return the chunk without the lines before `line`."""
        count = max(line - self.lines.start, 0)
        return self._replace(data=self.data.split(b"\n", count)[-1], lines=self.lines[count:])


class TextFile:
    """The decoded text of an input file, which can be read any number of times."""

    def __init__(self, file: InputFile, encoding: str | None, last_line: int | None = None) -> None:
        self._file, self._encoding = file, encoding
        self._last_line = last_line or sys.maxsize

    def read_text(self) -> str:
        """Return the whole text, with no limit on line length."""
        return b"".join(data for data, _, _ in self._read_utf8(64 * MAX_LINE_BYTES)).decode()

    def read_chunks(self, size: int) -> Generator[Chunk]:
        """Yield the text up to `last_line`, in chunks of about `size` bytes."""
        line, remainder = self._file.first_line, b""
        for buffer, bytes_read, is_last in self._read_utf8(size):
            end = len(buffer) if is_last else _find_last_row_end(remainder, buffer)
            if end == len(buffer) and not remainder:
                data = buffer
            elif end or is_last:
                data, remainder = remainder + memoryview(buffer)[:end], buffer[end:]
            else:
                data, remainder = b"", remainder + buffer
            if data:
                lacks_newline = not data.endswith((b"\n", b"\r"))
                data = _normalize_line_ends(data)
                stop = line + count_byte(b"\n", data)
                if (excess := stop - 1 - self._last_line) > 0:
                    data, stop = data.rsplit(b"\n", excess + 1)[0] + b"\n", stop - excess
                self._check_line_lengths(data, line)
                yield Chunk(data, range(line, stop), bytes_read, lacks_newline and excess <= 0)
                if (line := stop) > self._last_line:
                    return
            self._check_line_lengths(remainder, line)

    def _read_utf8(self, size: int) -> Iterator[tuple[bytes, int, bool]]:
        """Yield each buffer as UTF-8, with the file position and whether it is the last."""
        decoder = codecs.getincrementaldecoder(self._encoding)() if self._encoding else None
        with self._file.open() as (stream, raw_file):
            for limit in itertools.count(size, size):
                byte_count = (
                    _count_whole_line_bytes(raw_file, limit) if stream is raw_file else size
                )
                if not (buffer := stream.read(byte_count)):
                    return
                is_last = not stream.peek(1)
                if decoder or find_max_byte(buffer) > MAX_ASCII:  # ASCII is already UTF-8.
                    try:
                        decoder = decoder or _create_decoder(buffer, is_last)
                        buffer = decoder.decode(buffer, is_last).removeprefix("\ufeff").encode()
                    except UnicodeError as error:
                        raise DataError(
                            f"cannot decode {self._file.name}: {error}. If it is text and not "
                            f"binary, set {format_option('encoding')}"
                        ) from None
                yield buffer, raw_file.tell(), is_last

    def _check_line_lengths(self, data: bytes, first_line: int) -> None:
        position = 0
        while len(data) - position > MAX_LINE_BYTES:
            end = data.rfind(b"\n", position, position + MAX_LINE_BYTES + 1)
            if end < 0:
                line = first_line + data.count(b"\n", 0, position)
                raise DataError(
                    f"{self._file.name}, line {line}: the line is over 1 MB long; "
                    "a table has one row per line"
                )
            position = end + 1


def prefetch_items[Item](items: Generator[Item]) -> Iterator[Item]:
    """Yield `items`, producing each on a worker thread while the previous one is in use."""
    with closing(items), ThreadPoolExecutor(1) as pool:
        item = next(items, None)
        while item is not None:
            next_item = pool.submit(next, items, None)
            yield item
            item = next_item.result()


def decode_lines(data: bytes, max_count: int = -1) -> list[str]:
    """Return the first `max_count` lines of a chunk's data, or all, without their terminators."""
    lines = data.decode().split("\n", max_count)[:-1]
    return [line.removesuffix("\r") for line in lines] if b"\r" in data else lines


def slice_lines(data: bytes, size: int) -> Iterator[memoryview]:
    """Yield views of complete lines, each of about `size` bytes."""
    start = 0
    while start < len(data):
        end = data.find(b"\n", start + size) + 1 or len(data)
        yield memoryview(data)[start:end]
        start = end


def count_byte(byte: bytes, data: bytes) -> int:
    """Equivalent to `data.count(byte)`, but six times faster."""
    if byte not in data:
        return 0
    codes = np.frombuffer(data, np.uint8)
    slices = (codes[i : i + CACHE_SLICE_BYTES] for i in range(0, len(codes), CACHE_SLICE_BYTES))
    return int(sum(np.count_nonzero(codes_slice == ord(byte)) for codes_slice in slices))


def find_max_byte(data: bytes) -> int:
    """Return the largest byte, or 0. As a test for ASCII, it is twice as fast as `isascii`."""
    return int(np.frombuffer(data, np.uint8).max(initial=0))


def _create_decoder(buffer: bytes, is_last: bool) -> codecs.IncrementalDecoder:
    # An even offset at a line end splits no UTF-8 or UTF-16 character.
    sample = buffer if is_last else buffer[: (_find_last_line_end(buffer) or len(buffer)) & ~1]
    # chunk_size=0 disables the natural-language heuristics, which are meaningless for a table.
    match = from_bytes(sample, steps=1, chunk_size=0, cp_isolation=_DETECTED_ENCODINGS).best()
    if match is None:
        raise UnicodeError("it is not UTF-8, UTF-16 or Latin-1")
    return codecs.getincrementaldecoder(match.encoding)()


def _count_whole_line_bytes(file: io.BufferedReader, limit: int) -> int:
    """Return the distance to the last LF before the offset `limit`, or to `limit` if none is near.

    A buffer that ends with a line terminator becomes a chunk without being copied.
    """
    start = file.tell()
    search_start = file.seek(max(start, limit - _LINE_SEARCH_BYTES))
    tail = file.read(limit - search_start)
    # An LF may be within a quoted cell, or half of a UTF-16 character.
    can_align = file.peek(1) and b'"' not in tail and b"\0" not in tail
    end = tail.rfind(b"\n") + 1 if can_align else 0
    file.seek(start)
    return (search_start + end if end else limit) - start


def _find_last_line_end(buffer: bytes) -> int:
    """Return the offset after the last line terminator, or 0 if there is none."""
    # A final CR is excluded, because it may be the first half of a CRLF.
    return buffer.rfind(b"\n") + 1 or buffer.rfind(b"\r", 0, -1) + 1


def _find_last_row_end(remainder: bytes, buffer: bytes) -> int:
    """Return the last line end in `buffer` outside quotes, or the last if a quote is unmatched.

    `remainder` is the incomplete row that precedes `buffer`.
    """
    row_end = line_end = _find_last_line_end(buffer)
    quote_count = remainder.count(b'"') + count_byte(b'"', buffer) - buffer.count(b'"', line_end)
    for _ in range(_MAX_LINES_PER_CELL):
        if quote_count % 2 == 0 or row_end == 0:
            break
        previous_end = buffer.rfind(b"\n", 0, row_end - 1) + 1
        quote_count -= buffer.count(b'"', previous_end, row_end)
        row_end = previous_end
    return line_end if quote_count % 2 else row_end


def _normalize_line_ends(data: bytes) -> bytes:
    if not data.endswith(b"\n"):
        data += b"\n"
    if b"\r" in data:
        # Polars accepts CRLF, and searching for a lone CR is far cheaper than replacing.
        codes = np.frombuffer(data, np.uint8)
        if ((codes[:-1] == ord("\r")) & (codes[1:] != ord("\n"))).any():
            return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data
