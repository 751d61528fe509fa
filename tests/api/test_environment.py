"""Threads, forks, pickling, imports and interrupts."""

import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from subprocesses import run_python

import polylsq as pls
from polylsq._core import threads
from polylsq._smoothing import windows
from polylsq._tracking import recursion


@pytest.fixture(scope="module")
def large_dataset():
    rng = np.random.default_rng(5)
    x = rng.uniform(0, 1e6, 1_200_000)
    return x, np.sqrt(x) + rng.normal(size=len(x))


def serialize_fit(fit):
    return np.concatenate([fit.coef, fit.cov.ravel(), [fit.ssr]]).tobytes()


def test_result_is_identical_for_any_thread_count(large_dataset):
    assert (
        len({serialize_fit(pls.fit(*large_dataset, 4, threads=count)) for count in (1, 2, 3, 7)})
        == 1
    )


def test_concurrent_fits_are_identical(large_dataset):
    with ThreadPoolExecutor(6) as pool:
        results = set(pool.map(lambda _: serialize_fit(pls.fit(*large_dataset, 3)), range(12)))
    assert results == {serialize_fit(pls.fit(*large_dataset, 3))}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_can_fit():
    code = (
        "import os, numpy as np, polylsq as pls; x = np.arange(1e6); pls.fit(x, np.sin(x), 2)\n"
        "if os.fork(): raise SystemExit(os.wait()[1])\n"
        "print(pls.fit(x, 2 * x, 1).coef)"
    )
    assert run_python(code) == "[0. 2.]"


def test_fits_and_moments_survive_pickling(large_dataset):
    moments = pls.moments(*large_dataset, 2)
    assert serialize_fit(pickle.loads(pickle.dumps(moments)).fit()) == serialize_fit(
        pickle.loads(pickle.dumps(moments.fit()))
    )


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "--help"]])
def test_help_imports_no_heavy_modules(arguments):
    code = (
        f"import sys, polylsq.cli; polylsq.cli.app({arguments}, standalone_mode=False);"
        "print({*sys.modules} & "
        "{'numpy', 'numba', 'llvmlite', 'matplotlib', 'scipy', 'polars', 'dask'})"
    )
    assert run_python(code).endswith("set()")


def test_time_zones_load_without_a_system_database():
    code = (
        "import zoneinfo, importlib.metadata as metadata; zoneinfo.ZoneInfo('Europe/Paris');"
        "print(any(line.startswith('tzdata') for line in metadata.requires('polylsq')))"
    )
    assert run_python(code, PYTHONTZPATH="") == "True"


def test_an_interrupt_stops_a_long_task_on_another_thread():
    barrier, outcomes = threading.Barrier(2), []

    def run_task(_):
        barrier.wait(60)
        if threading.current_thread() is caller:
            raise KeyboardInterrupt
        try:
            for _ in range(6000):
                threads.raise_if_cancelled()
                time.sleep(0.01)
        except KeyboardInterrupt:
            outcomes.append("cancelled")

    caller = threading.current_thread()
    with pytest.raises(KeyboardInterrupt):
        threads.map_tasks(run_task, range(2), 2)
    assert outcomes == ["cancelled"]
    threads.raise_if_cancelled()  # later calls are unaffected


@pytest.mark.parametrize(
    "options", [{"half_life": 30}, {"span": 12, "gate": 0.999}, {"window": 40, "gate": 0.999}]
)
def test_track_is_identical_when_split_into_short_kernel_calls(options, monkeypatch):
    rng = np.random.default_rng(3)
    x, y = np.arange(900) // 25 * 5, rng.standard_t(2, 900)
    groups = np.arange(900) >= 200
    expected = pls.track(x, y, 2, by=groups, **options)
    monkeypatch.setattr(recursion, "_WORK_PER_CALL", 200)
    actual = pls.track(x, y, 2, by=groups, **options)
    np.testing.assert_array_equal(actual.state, expected.state)
    np.testing.assert_array_equal(actual.stderr, expected.stderr)


def test_window_refits_are_identical_when_split_into_short_kernel_calls(monkeypatch):
    rng = np.random.default_rng(4)
    x = np.sort(rng.integers(0, 5, 600) + 1e-9 * rng.random(600))  # clusters need refits
    y = np.where(rng.random(600) < 0.3, np.nan, rng.normal(size=600))
    expected = pls.smooth(x, y, 4, window=201)
    split_counts, split_refits = [], windows._split_refits

    def record_split(*arguments):
        split_counts.append(len(indices := split_refits(*arguments)))
        return indices

    monkeypatch.setattr(windows, "_REFIT_ROWS_PER_CALL", 100)
    monkeypatch.setattr(windows, "_split_refits", record_split)
    np.testing.assert_array_equal(pls.smooth(x, y, 4, window=201).value, expected.value)
    assert min(split_counts) > 10
