"""Atomic writes, file locks and portable write errors."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

lazy from filelock import FileLock, Timeout

type PathName = str | os.PathLike[str]


@contextlib.contextmanager
def write_atomically(path: PathName) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block exits without an exception."""
    target = Path(path).resolve()  # follow a symbolic link instead of replacing it
    temporary = target.with_name(f".{os.urandom(6).hex()}{target.suffix}")
    try:
        with translate_write_errors(path):
            temporary.touch(exist_ok=False)
            if target.exists():
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            yield temporary
            temporary.replace(target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def lock_path(path: PathName, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold the exclusive lock for `path`. The operating system releases it if the process dies."""
    target = Path(path).resolve()
    lock_file = target.with_name(f".{target.name:.60}.lock")  # hidden, so globs skip it
    lock = FileLock(lock_file)
    with translate_write_errors(path):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock_file.unlink()  # filelock retries if the file that it locked was unlinked
        lock.release()


@contextlib.contextmanager
def translate_write_errors(path: PathName) -> Iterator[None]:
    """Name the caller's `path` in an OSError, instead of a temporary file or no file."""
    try:
        yield
    except OSError as error:
        if isinstance(error, BrokenPipeError) or isinstance(error.__cause__, OSError):
            raise  # standard output was closed, or a nested write already named its path
        translated = type(error)(f"cannot write {os.fspath(path)}: {error.strerror or error}")
        translated.errno = error.errno
        raise translated from error


@contextlib.contextmanager
def translate_closed_pipe() -> Iterator[None]:
    """Raise BrokenPipeError for EINVAL, which is how Windows reports a write to a closed pipe."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise BrokenPipeError(errno.EPIPE, "the pipe is closed") from None


def check_writable(path: Path) -> None:
    """Raise if `path` cannot be a file. Call it before `lock_path`, which creates directories."""
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is a directory or a device; name a file")
    if not path.resolve().parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its directory does not exist")
