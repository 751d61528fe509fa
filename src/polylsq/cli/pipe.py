"""Standard input as a stream. A signal ends only the input, so no result is lost."""

import contextlib
import io
import itertools
import os
import select
import signal
import stat
import sys
import time
from collections.abc import Iterator
from typing import Any
lazy import fcntl

_TERMINATION_SIGNALS = [getattr(signal, n) for n in ("SIGTERM", "SIGHUP") if hasattr(signal, n)]
_CHUNK_BYTES = 1 << 20  # the maximum size of one read
_POLL_SECONDS = 0.2  # the maximum delay before a signal is noticed
# A second signal within this time is ignored: `timeout` signals a command, then its process group.
_DUPLICATE_SIGNAL_SECONDS = 1.0


def get_termination_signals() -> list[int]:
    """SIGTERM and SIGHUP, except any that the parent process ignores, as `nohup` does SIGHUP."""
    return [n for n in _TERMINATION_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]


class _SignalReceived(Exception):
    """Interrupts a read. An OSError would be retried, or suppressed by the polling loop."""


class Pipe:
    """Reads standard input in chunks, until it ends or a termination signal arrives."""

    def __init__(self) -> None:
        self._stream: Any = sys.stdin.buffer
        self._is_waiting, self._signum, self._signal_time = False, 0, 0.0
        if sys.platform == "linux":
            # Each chunk has a fixed cost, so a larger pipe buffer helps with a fast writer.
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._stream.fileno(), fcntl.F_SETPIPE_SZ, _CHUNK_BYTES)

    def peek(self) -> bytes:
        """The first bytes to arrive, without consuming them."""
        if not self._is_regular_file():
            return bytes(self._stream.peek())
        prefix: bytes = self._stream.read(_CHUNK_BYTES)
        self._stream.seek(-len(prefix), io.SEEK_CUR)
        return prefix

    def _is_regular_file(self) -> bool:
        """Check the file mode, because Windows pipes claim to be seekable."""
        try:
            return stat.S_ISREG(os.fstat(self._stream.fileno()).st_mode)
        except io.UnsupportedOperation:  # an in-memory stream has no descriptor
            return bool(self._stream.seekable())

    def read_chunks(self) -> Iterator[bytes]:
        """Yield chunks until the end of the input. A signal raises InterruptedError."""
        for index in itertools.count():
            with contextlib.suppress(_SignalReceived):
                self._is_waiting = True
                if index:  # the first chunk may already be buffered, which select does not report
                    self._wait_for_input()
                chunk = b"" if self._signum else self._stream.read1(_CHUNK_BYTES)
                self._is_waiting = False
            if self._signum:
                raise InterruptedError
            if not chunk:
                return
            yield chunk

    def _wait_for_input(self) -> None:
        """Poll, because a signal that is delivered to another thread does not interrupt a read."""
        with contextlib.suppress(OSError):  # not every stream can be polled
            while not self._signum and not select.select([self._stream], [], [], _POLL_SECONDS)[0]:
                pass

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Defer the exit until the block ends. A second signal exits immediately."""
        numbers = (signal.SIGINT, *get_termination_signals())
        previous_handlers = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
            if self._signum:
                raise SystemExit(128 + self._signum)

    def _on_signal(self, number: int, _frame: Any) -> None:
        if self._signum:
            if time.monotonic() - self._signal_time < _DUPLICATE_SIGNAL_SECONDS:
                return
            raise KeyboardInterrupt
        self._signum, self._signal_time = number, time.monotonic()
        if self._is_waiting:
            self._is_waiting = False
            raise _SignalReceived
