"""The connection to a Dask cluster whose workers read files. Nothing else opens a connection."""

import contextlib
import re
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any
lazy import pkgutil

lazy import distributed
lazy from distributed.comm.core import CommClosedError

from polylsq._core.validation import parse_real

_ADDRESS_PATTERN = r"(\w+://\S+|\S+:\d{1,5})"
_VERSION_NAME = "polylsq:__version__"

_active_client: ContextVar[Any] = ContextVar("active_client", default=None)


def get_active_client() -> Any:
    """Return the `distributed.Client` of the enclosing `connect_scheduler`, or None."""
    return _active_client.get()


@contextlib.contextmanager
def connect_scheduler(address: str, *, timeout: float = 5) -> Iterator[Any]:
    """Within this block, the workers of a running Dask cluster read every data file.

    Yields the `distributed.Client`, which is also Dask's default until the block ends. The files
    must have the same absolute paths here and on the workers.

    Args:
        address: That of the scheduler, such as "tcp://127.0.0.1:8786".
        timeout: The seconds to wait for the scheduler, and then for its first worker.

    Raises:
        ConnectionError: The cluster is unreachable, has no workers or another version of
            polylsq, or fails during the block.
    """
    if not isinstance(address, str) or not re.fullmatch(_ADDRESS_PATTERN, address):
        raise ValueError(
            f"the scheduler's address (--scheduler) must be like tcp://HOST:PORT, not {address!r}"
        )
    if not parse_real(timeout, "timeout") > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if not find_spec("distributed"):
        raise ValueError("a scheduler (--scheduler) needs Dask: pip install 'polylsq[dask]'")
    with _create_client(address, timeout) as client, _active_client.set(client):
        try:
            _check_cluster(client, address, timeout)
            yield client
        except (distributed.KilledWorker, CommClosedError, CancelledError) as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise ConnectionError(
                f"the cluster at {address} did not finish a task: {reason.rstrip('.')}; "
                "check its logs and the memory of its workers"
            ) from None


def _create_client(address: str, timeout: float) -> Any:
    try:
        return distributed.Client(address, timeout=timeout, direct_to_workers=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, OverflowError) as error:
        raise ConnectionError(
            f"cannot connect to a Dask scheduler at {address}: {str(error).rstrip('.')}; "
            "check the address, and that the scheduler is running"
        ) from None


def _check_cluster(client: Any, address: str, timeout: float) -> None:
    """The scheduler and the workers unpickle tasks, so each must import this version of polylsq."""
    try:
        client.wait_for_workers(1, timeout)
    except TimeoutError:
        raise ConnectionError(
            f"the scheduler at {address} has no workers; start one with: dask worker {address}"
        ) from None
    # The function is from the standard library, so that it runs where polylsq is absent.
    by_worker = client.run(pkgutil.resolve_name, _VERSION_NAME, on_error="return")
    versions = {f"the worker {worker}": version for worker, version in by_worker.items()}
    expected, scheduler_version = pkgutil.resolve_name(_VERSION_NAME), None
    with contextlib.suppress(ImportError):
        scheduler_version = client.run_on_scheduler(pkgutil.resolve_name, _VERSION_NAME)
    for process, version in (versions | {f"the scheduler {address}": scheduler_version}).items():
        if version != expected:
            cause = f"has polylsq {version}" if isinstance(version, str) else "lacks polylsq"
            raise ConnectionError(
                f"{process} {cause}; install polylsq {expected} there, and restart it"
            )
