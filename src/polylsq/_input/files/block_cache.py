"""Caches the converted blocks of one pass (a full read) of a table, to parse its text once."""

import contextlib
import pickle
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import IO

from polylsq._input.files.table import Column, RowBlock, Table

MAX_CACHE_BYTES = 1 << 30  # the temporary directory may be in memory


class BlockCache:
    """The first complete pass, in an anonymous temporary file.

    If that file cannot be written or would be too large, every pass reads the table.
    """

    def __init__(self) -> None:
        self._columns: tuple[list[Column], list[Column]] | None = None
        self._stored: tuple[IO[bytes], list[int]] | None = None  # the file and each block's offset

    def read_blocks(
        self, table: Table, values: Sequence[Column], keys: Sequence[Column]
    ) -> Iterator[RowBlock]:
        """Like `table.read_blocks`. Only the columns of the first call are cached.

        Every call must pass the same `table`.
        """
        columns = list(values), list(keys)
        if self._stored and columns == self._columns:
            return _load_blocks(*self._stored)
        blocks = table.read_blocks(values, keys)
        if self._columns is not None:
            return blocks
        self._columns = columns
        return self._store_blocks(blocks)

    def _store_blocks(self, blocks: Iterator[RowBlock]) -> Iterator[RowBlock]:
        try:
            file = tempfile.TemporaryFile(prefix="polylsq-")  # noqa: SIM115
        except OSError:
            yield from blocks
            return
        close_file = weakref.finalize(self, _discard_file, file)
        offsets = []
        for block in blocks:
            if not file.closed:
                offsets.append(file.tell())
                if not _append_block(file, block):
                    close_file()
            yield block
        if not file.closed:
            self._stored = file, offsets


def _append_block(file: IO[bytes], block: RowBlock) -> bool:
    """Return whether the block was stored within `MAX_CACHE_BYTES`."""
    try:
        pickle.dump(block, file, protocol=5)  # writes an array without copying it
        file.flush()
    except OSError:
        return False
    return file.tell() <= MAX_CACHE_BYTES


def _load_blocks(file: IO[bytes], offsets: Sequence[int]) -> Iterator[RowBlock]:
    for offset in offsets:
        file.seek(offset)  # passes can be interleaved
        yield pickle.load(file)


def _discard_file(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # `close` retries the flush of a failed write
        file.close()
