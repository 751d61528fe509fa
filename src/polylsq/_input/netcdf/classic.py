"""Detects a truncated NetCDF-3 file, whose absent bytes the netCDF library would read as zeros.

The header gives the offset and shape of each variable. Its integers are big-endian, and its names
and attribute values are padded to 4 bytes. Records interleave the variables that have the
unlimited dimension, whose length is stored as 0.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

# The bytes in a value of each nc_type.
_TYPE_SIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), 1))


def check_classic_size(path: Path) -> None:
    """Raise ValueError if `path` is a NetCDF-3 file that ends before its last value."""
    with path.open("rb") as file:
        if (magic := file.read(4))[:3] != b"CDF":
            return
        header = _HeaderReader(file, version=magic[3])
        try:
            expected_size = header.compute_data_end()
        except LookupError:
            raise ValueError("its header has an invalid type or dimension") from None
    if header.file_size < expected_size:
        raise ValueError(f"it has {header.file_size:,} of the {expected_size:,} bytes it declares")


class _HeaderReader:
    def __init__(self, file: IO[bytes], version: int) -> None:
        self._file, self.file_size = file, os.fstat(file.fileno()).st_size
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def compute_data_end(self) -> int:
        record_count = self._read_count()
        lengths = [self._read_count() for _ in self._iterate_named_items()]
        self._skip_attributes()
        ends, record_variables = [0], []
        for _ in self._iterate_named_items():
            shape = [lengths[self._read_count()] for _ in range(self._read_count())]
            self._skip_attributes()
            size = _TYPE_SIZES[self._read_integer(4)] * math.prod(filter(None, shape))
            self._read_count()  # the stored size, which overflows for a large variable
            end = self._read_integer(self._offset_bytes) + size
            if 0 in shape:
                record_variables.append((end, size))
            else:
                ends.append(end)
        sizes = [size for _, size in record_variables]
        record_size = sizes[0] if len(sizes) == 1 else sum(map(_pad_size, sizes))
        if record_count:
            ends += [end + (record_count - 1) * record_size for end, _ in record_variables]
        return max(ends)

    def _iterate_named_items(self) -> Iterator[None]:
        """Yield once for each item of a list, with the file positioned after the item's name."""
        self._read_integer(4)  # the tag of the list
        for _ in range(self._read_count()):
            self._skip_bytes(self._read_count())
            yield

    def _skip_attributes(self) -> None:
        for _ in self._iterate_named_items():
            self._skip_bytes(_TYPE_SIZES[self._read_integer(4)] * self._read_count())

    def _skip_bytes(self, byte_count: int) -> None:
        self._file.seek(min(_pad_size(byte_count), self.file_size), os.SEEK_CUR)

    def _read_count(self) -> int:
        return self._read_integer(self._count_bytes)

    def _read_integer(self, byte_count: int) -> int:
        if len(data := self._file.read(byte_count)) < byte_count:
            raise ValueError("it ends within its header")
        return int.from_bytes(data)


def _pad_size(byte_count: int) -> int:
    return -(-byte_count // 4) * 4
