"""Grouping by key, against Python's own sorting."""

import numpy as np
import polars as pl
import pytest

from polylsq._regression import grouping, text_keys
from polylsq._regression.grouping import find_groups

KEY_FORMATS = {
    "variable length": "device-{}".format,
    "fixed length": "{:07}".format,
    "sparse": lambda n: f"{n * 7919:x}",
    "non-ASCII": lambda n: f"é{chr(0x4E00 + n % 500)}{n // 500}",
    "NUL bytes": lambda n: str(n // 4 or "") + "\0" * (n % 4),
    "long prefix": lambda n: f"{'directory/' * 10}{n}",
    "two vectors": lambda n: f"{n % 10}{'-' * 15}{n // 10}",
    "over 63 bits": lambda n: f"{n * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:032x}",
    "tied tokens": lambda n: f"{'az'[n % 2] * 20}{n}" if n % 3 else f"{n}",
    "one long key": lambda n: "~" * 1000 + str(n) if n < 2 else str(n),
}


def assert_groups_match_python(labels, threads=None):
    groups, keys = find_groups(pl.DataFrame({"key": labels}), threads)
    expected = sorted(set(labels) - {None})
    assert keys["key"].to_list() == expected
    ranks = {label: rank for rank, label in enumerate(expected)}
    assert groups.get_group_indices().tolist() == [ranks.get(label, -1) for label in labels]


@pytest.mark.parametrize("group_count", [50, 100_000])
@pytest.mark.parametrize("name", KEY_FORMATS)
def test_text_keys_are_grouped_and_sorted(name, group_count):
    numbers = np.random.default_rng(0).permutation(140_000) % group_count
    labels = [*map(KEY_FORMATS[name], numbers.tolist()), None]
    assert_groups_match_python(labels)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("format_key", [lambda n: n * 2**40, lambda n: n / 7, "k{}".format])
def test_partitions_merge_for_any_thread_count(format_key, threads, monkeypatch):
    monkeypatch.setattr(grouping, "TASK_CELLS", 1000)
    numbers = np.random.default_rng(0).integers(-600, 600, 60_000)
    assert_groups_match_python([*map(format_key, numbers.tolist())], threads)


@pytest.mark.parametrize(("group_count", "expected"), [(10, 4), (10_000, 4), (500_000, 1)])
def test_many_distinct_tokens_are_not_partitioned(group_count, expected):
    assert len(grouping._choose_partitions(np.arange(2**21) % group_count, 4)) == expected


def test_shared_bytes_are_not_encoded():
    key = pl.Series([f"device-{n:05}-eu" for n in range(100_000)])
    assert text_keys.encode_distinct_text(key, None).tolist() == list(range(100_000))


def test_hash_collision_does_not_merge_groups(monkeypatch):
    compute_hash, seeds = pl.Series.hash, []

    def compute_colliding_hash(key, seed):
        seeds.append(seed)
        return compute_hash(key.replace("b", "a") if seed < 2 else key, seed)

    monkeypatch.setattr(pl.Series, "hash", compute_colliding_hash)
    assert_groups_match_python(["c", "a", "b", "a", "c"])
    assert seeds == [0, 1, 2]


def test_keys_that_the_sample_misses_do_not_merge():
    """Only the last two keys make the encoding lossy, and they would share a token."""
    labels = [*map(str, range(200_000)), "~" * 99 + "a", "~" * 99 + "b"]
    assert text_keys.encode_distinct_text(pl.Series(labels), None) is None
    assert_groups_match_python(labels)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([200, 3, 127, 128, 3], np.uint8),
        np.array([2**64 - 1, 0, 1, 2**64 - 1], np.uint64),
        np.array([2**63 - 1, 2**63 - 2]),
        np.array([2**63 - 1, -(2**63), 0]),
        np.array([-1.0, np.nextafter(-1, 0), np.nextafter(-1, -2)]),
        np.array([True, False, True]),
    ],
)
def test_numbers_sort_by_value_and_not_by_their_bits(labels):
    groups, keys = find_groups(pl.DataFrame({"key": labels}), None)
    expected_keys, expected_indices = np.unique(labels, return_inverse=True)
    assert keys["key"].to_list() == expected_keys.tolist()
    assert groups.get_group_indices().tolist() == expected_indices.tolist()
