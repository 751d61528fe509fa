"""SHA-256 digests that identify the inputs of a report. docs/report.md defines them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
lazy import polars as pl

from polylsq._core.dataset import Array, Block, Dataset, Metadata
lazy from polylsq._input.files import Table


class InputDigest(NamedTuple):
    name: str  # of a file, as it was opened, or of a column
    digest: str
    is_file: bool


def hash_files(paths: Iterable[str]) -> list[InputDigest]:
    """For formats that are not read through a snapshot: NetCDF and saved files."""
    digests = []
    for path in paths:
        with Path(path).open("rb") as file:
            digests.append(InputDigest(path, hashlib.file_digest(file, "sha256").hexdigest(), True))
    return digests


def hash_table(table: Table) -> list[InputDigest]:
    return [InputDigest(file.name, file.compute_sha256(), True) for file in table.input_files]


def hash_column(name: str, values: Any) -> InputDigest:
    return InputDigest(name, hashlib.sha256(_encode_values(values)).hexdigest(), False)


def hash_dataset(dataset: Dataset) -> list[InputDigest]:
    """A digest for each column, which does not depend on how the rows are split into blocks."""
    hashes: dict[tuple[int, str], Any] = defaultdict(hashlib.sha256)
    for shard in range(len(dataset.shards) or 1):
        for block in dataset.iterate_shard(shard):
            for index, (name, values) in enumerate(_iterate_columns(block, dataset.metadata)):
                hashes[index, name].update(_encode_values(values))
    return [InputDigest(name, state.hexdigest(), False) for (_, name), state in hashes.items()]


def _iterate_columns(block: Block, metadata: Metadata) -> Iterator[tuple[str, Any]]:
    yield metadata.x_name, _scale_times(block.x[:], metadata.x_axis.kind, block.tick)
    for predictor, column in zip(metadata.predictors, block.predictors, strict=True):
        values = _scale_times(column.values[:], predictor.axis.kind, column.tick)
        if column.levels is not None:
            indices = np.maximum(np.ma.filled(values, -1), -1).astype(np.intp)
            values = np.array([*column.levels, None], object)[indices]
        yield predictor.name, values
    yield metadata.y_name, block.y[:]
    if block.w is not None and metadata.noise.is_per_row:
        yield str(metadata.column_names.noise or metadata.noise.option_name), block.w[:]
    if block.sigma_x is not None and metadata.sigma_x and metadata.sigma_x.value is None:
        yield str(metadata.sigma_x.column_name or "sigma_x"), block.sigma_x[:]
    for key in () if block.keys is None else block.keys:
        yield key.name, key.cast(pl.String).to_numpy()


def _scale_times(values: Array, kind: str, tick: float) -> Array:
    """Times in nanoseconds, so that the digest does not depend on their storage unit."""
    if kind == "number":
        return values
    return np.ma.masked_equal(values, np.iinfo(np.int64).min).astype(np.float64) * tick


def _encode_values(values: Any) -> bytes:
    """Numbers as little-endian float64 with one NaN for missing, and text as UTF-8 lines."""
    values = np.asanyarray(values)
    if values.dtype.kind in "OUT":
        lines = ("\n" if text is None else f"{text}\n" for text in values.flat)
        return "".join(lines).encode(errors="backslashreplace")
    numbers = np.ma.filled(values.astype(np.float64), np.nan)
    return np.where(np.isnan(numbers), np.nan, numbers).astype("<f8").tobytes()


def shorten_paths(paths: Sequence[str]) -> dict[str, str]:
    """Map each path to its file name, with only the directories that tell equal names apart."""
    parts = {path: PurePath(path).parts for path in paths}
    names: dict[str, str] = {}
    for length in range(1, max(map(len, parts.values()), default=0) + 1):
        counts = Counter(items[-length:] for items in parts.values())
        for path, items in parts.items():
            if counts[items[-length:]] == 1:
                names.setdefault(path, str(PurePath(*items[-length:])))
    return {path: names.get(path, PurePath(path).name) for path in paths}
