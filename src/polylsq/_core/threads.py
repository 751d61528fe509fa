"""Runs independent tasks on a thread pool, and splits work into tasks."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from typing import Any
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np

from polylsq._core.dataset import Array

_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
# One list of errors for each enclosing call of `map_tasks`.
_task_errors: ContextVar[tuple[list[BaseException], ...]] = ContextVar("errors", default=())


@contextlib.contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Set the thread count of calls in this context that pass `threads=None`."""
    with _thread_limit.set(thread_count):
        yield


def reject_thread_count(threads: int | None) -> None:
    """For work that a scheduler runs, with one thread for each task."""
    if threads is not None:
        raise ValueError(f"threads={threads} is not used by Dask's scheduler; omit threads")


def get_default_thread_count() -> int:
    return _thread_limit.get() or os.process_cpu_count() or 1


def raise_if_cancelled() -> None:
    """A long task calls this between kernel calls, to stop after Ctrl-C or another task's error."""
    for errors in _task_errors.get():
        if errors:
            raise errors[0]


def map_tasks[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], threads: int | None
) -> list[Result]:
    """Return the results in task order. The calling thread is one of the workers.

    The pool is shut down before returning, so that a later fork finds no threads.
    """
    worker_count = min(len(tasks), threads or get_default_thread_count()) if len(tasks) > 1 else 1
    if worker_count == 1:
        return list(map(function, tasks))
    pending = deque(enumerate(tasks))
    results: list[Any] = [None] * len(tasks)
    errors: list[BaseException] = []

    def run_worker() -> None:
        _task_errors.set((*_task_errors.get(), errors))
        while not errors:
            try:
                index, task = pending.popleft()
            except IndexError:
                return
            try:
                results[index] = function(task)
            except BaseException as error:  # Ctrl-C must stop the other workers too.
                errors.append(error)

    pool = None
    try:
        # During interpreter shutdown a pool cannot start, and this thread runs every task.
        with contextlib.suppress(RuntimeError):
            pool = ThreadPoolExecutor(worker_count - 1, "polylsq")
            for _ in range(worker_count - 1):
                pool.submit(copy_context().run, run_worker)
        copy_context().run(run_worker)
        if pool:
            pool.shutdown()
    except BaseException as error:  # Ctrl-C between tasks, or while waiting for the workers
        errors.append(error)
        if pool:
            pool.shutdown(wait=False)
        raise
    if errors:
        raise errors[0]
    return results


def split_range(length: int, step: int) -> list[slice]:
    """Return consecutive slices that cover `length`. A length of 0 gives one empty slice."""
    return [slice(start, min(start + step, length)) for start in range(0, max(length, 1), step)]


def split_segments(bounds: Array, row_count: int) -> list[slice]:
    """Group segments, the row ranges between `bounds`, into slices of about `row_count` rows."""
    if bounds[-1] <= row_count:
        return [slice(0, len(bounds) - 1)]
    boundaries = np.searchsorted(bounds, np.arange(0, bounds[-1], row_count))
    ends = np.unique([0, *boundaries, len(bounds) - 1]).tolist()
    return list(map(slice, ends[:-1], ends[1:], strict=True))
