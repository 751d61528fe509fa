"""The thread pool: result order, errors and shutdown."""

import subprocess
import sys
import threading

import pytest

from polylsq._core import threads


@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_results_are_in_task_order_and_no_thread_remains(thread_count):
    threads_before = set(threading.enumerate())
    assert threads.map_tasks(str, range(200), thread_count) == list(map(str, range(200)))
    assert set(threading.enumerate()) <= threads_before


@pytest.mark.parametrize(("task_count", "thread_count"), [(1, 4), (4, 1)])
def test_one_task_or_one_thread_creates_no_pool(task_count, thread_count, monkeypatch):
    monkeypatch.setattr(threads, "ThreadPoolExecutor", None)
    workers = threads.map_tasks(lambda _: threading.get_ident(), range(task_count), thread_count)
    assert set(workers) == {threading.get_ident()}


def test_error_in_a_pool_thread_reaches_the_caller():
    barrier, caller = threading.Barrier(2), threading.get_ident()

    def run_task(_):
        barrier.wait(60)
        if threading.get_ident() != caller:
            raise RuntimeError("from the pool")

    with pytest.raises(RuntimeError, match="from the pool"):
        threads.map_tasks(run_task, range(2), 2)


@pytest.mark.parametrize("earlier_call", ["", "run(abs, [1, 2], 2)"])
def test_tasks_run_during_interpreter_shutdown(earlier_call):
    code = (
        "import atexit, threading\n"
        f"from {threads.__name__} import {threads.map_tasks.__name__} as run\n{earlier_call}\n"
        "atexit.register(lambda: print(run(abs, [-1, -2, -3], 2)))"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.stdout.strip(), process.stderr) == ("[1, 2, 3]", "")
