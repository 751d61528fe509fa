"""Encodes text keys as tokens: integers in the same order, far faster to group and to sort.

A key is read as a mixed-radix number with one digit per byte index. The radix is the range of the
bytes at that index, plus one if some key ends before it, so bytes that all keys share cost nothing:
"device-0" to "device-999999" need 21 bits. Digits beyond 63 bits are dropped, and distinct keys may
then have the same token. Bytes order UTF-8 text as Polars does.
"""

from typing import NamedTuple

import numpy as np
lazy import polars as pl

from polylsq._core.dataset import Array
from polylsq._core.threads import map_tasks, split_range
from polylsq._kernels import regression as kernels

_TASK_ROWS = 2**16
_SAMPLE_ROWS = 2**11
_MAX_SAMPLE_DUPLICATES = 32  # expected of about 65,000 equally frequent keys
_MAX_MEAN_BYTES = 64  # encoding copies the text
_MIN_ENCODED_SORT_ROWS = 2**12  # fewer keys are sorted by Polars


class _Text(NamedTuple):
    """The concatenated bytes of some keys, their lengths, and the range of bytes at each index."""

    data: Array
    lengths: Array
    minima: Array
    maxima: Array


def encode_distinct_text(key: pl.Series, threads: int | None) -> Array | None:
    """Return a distinct token for each distinct key, or None if hashing is faster or necessary."""
    if len(key) < _TASK_ROWS:
        return None
    sample = key.gather(np.random.default_rng(0).choice(len(key), _SAMPLE_ROWS, replace=False))
    if sample.n_unique() < _SAMPLE_ROWS - _MAX_SAMPLE_DUPLICATES:
        return None  # the hash table fits the cache
    text = _read_text(sample)
    if text.lengths.mean() > _MAX_MEAN_BYTES or not _choose_digits([text])[1]:
        return None
    tokens, is_lossless = _encode_text(key, threads)
    return tokens if is_lossless else None


def argsort_text(key: pl.Series, threads: int | None) -> Array:
    """Sort distinct keys by their tokens, and compare the text only where tokens are equal."""
    if len(key) < _MIN_ENCODED_SORT_ROWS:
        return key.arg_sort().to_numpy()
    tokens, _ = _encode_text(key, threads)
    order = np.argsort(tokens)
    equals_next = np.diff(tokens[order]) == 0
    if equals_next.any():
        is_tied = np.append(equals_next, False) | np.append(False, equals_next)
        is_tied_row = np.zeros(len(key), bool)
        is_tied_row[order[is_tied]] = True
        # With a second sort key Polars row-encodes the keys, which is several times faster.
        by_value = pl.arg_sort_by("key", pl.int_range(pl.len()))
        tied_order = key.filter(is_tied_row).to_frame("key").select(by_value).to_series()
        order[is_tied] = np.flatnonzero(is_tied_row)[tied_order.to_numpy()]
    return order


def _encode_text(key: pl.Series, threads: int | None) -> tuple[Array, bool]:
    """Return the tokens, and whether no digit was dropped."""
    tasks, tokens = split_range(len(key), _TASK_ROWS), np.empty(len(key), np.int64)
    texts = map_tasks(lambda rows: _read_text(key[rows]), tasks, threads)
    digits, is_lossless = _choose_digits(texts)

    def encode_part(i: int) -> None:
        lengths = texts[i].lengths.astype(np.int64)
        kernels.encode_text(texts[i].data, lengths, digits, tokens[tasks[i]])

    map_tasks(encode_part, range(len(tasks)), threads)
    return tokens, is_lossless


def _read_text(key: pl.Series) -> _Text:
    padded = pl.concat([key, pl.Series([" " * kernels.TEXT_PADDING])], rechunk=False)
    data = np.frombuffer(padded.str.join("").cast(pl.Binary).item(), np.uint8)
    lengths = key.str.len_bytes().to_numpy()
    width = int(lengths.max())
    minima = np.full(width + kernels.TEXT_PADDING, 255, np.uint8)
    maxima = np.zeros_like(minima)
    kernels.find_byte_ranges(data, lengths.astype(np.int64), minima, maxima)
    return _Text(data, lengths, minima[:width], maxima[:width])


def _choose_digits(texts: list[_Text]) -> tuple[Array, bool]:
    """Return each digit's byte index, byte value for 0 and weight, and whether all digits fit."""
    width = max(len(text.minima) for text in texts)
    zero_bytes, maxima = np.full(width, 255, np.int16), np.zeros(width, np.int16)
    for text in texts:
        span = slice(len(text.minima))
        zero_bytes[span] = np.minimum(zero_bytes[span], text.minima)
        maxima[span] = np.maximum(maxima[span], text.maxima)
    zero_bytes[min(text.lengths.min() for text in texts) :] -= 1  # 0 is for keys that have ended
    indices = np.flatnonzero(maxima > zero_bytes)
    radices = (maxima - zero_bytes + 1)[indices].astype(np.int64)
    digit_count = np.count_nonzero(np.log2(radices).cumsum() < 62.99)
    weights = radices[:digit_count].prod() // radices[:digit_count].cumprod()
    digits = np.column_stack([indices[:digit_count], zero_bytes[indices[:digit_count]], weights])
    return digits, bool(digit_count == len(indices))
