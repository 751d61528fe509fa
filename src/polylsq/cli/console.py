"""Shared by all commands: parsing argument text, and printing notes, errors and progress."""

import atexit
import contextlib
import itertools
import json
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

lazy from rich.console import Console
lazy from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

import polylsq as pls
from polylsq import io

PROGRESS_DELAY_SECONDS = 1.0  # a shorter read does not justify importing Rich
EXIT_DATA_ERROR, EXIT_USAGE_ERROR = 1, 2
_FLAG_NAMES = {"sigma": "sigma-column", "covariates": "covariate"}


def print_note(message: str) -> None:
    with contextlib.suppress(OSError):  # after a hangup, the results must still be saved
        print(f"polylsq: {io.escape_text(message)}", file=sys.stderr)


def print_json(members: dict[str, Any]) -> None:
    io.print_text(json.dumps(members, allow_nan=False))


def format_flag(name: str, value: str | None = None) -> str:
    """The flag for a library keyword. The library's messages use `sigma` only for a column."""
    name = _FLAG_NAMES.get(name, name).replace("_", "-")
    flag = f"-{name}" if len(name) == 1 else f"--{name}"
    return flag if value is None else f"{flag} {value}"


class ProgressBar:
    """A `progress` callback that shows a transient bar, on a terminal, during a long read."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._start_time = 0.0

    def __call__(self, name: str, position: int, size: int) -> None:
        if position == 0:
            self._start_time = time.monotonic()
        elif position >= size:
            self._stop()
        elif self._bar:
            self._bar.update(self._bar.task_ids[0], completed=position)
        elif time.monotonic() - self._start_time >= PROGRESS_DELAY_SECONDS and sys.stderr.isatty():
            self._start(name, position, size)

    def _start(self, name: str, position: int, size: int) -> None:
        self._bar = Progress(
            TextColumn("Reading {task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._bar.add_task(io.escape_text(name), total=size, completed=position)
        atexit.register(self._stop)  # an error can leave a pass suspended before its end
        self._bar.start()

    def _stop(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None


@contextlib.contextmanager
def print_reader_notes(table: io.Table) -> Iterator[None]:
    """Print the reader's notes on exit, after an error too, as they may explain it."""
    try:
        yield
    finally:
        for message in table.notes:
            print_note(message)


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Print a library error as one line, and exit with the status for its type."""
    try:
        yield
    except BrokenPipeError:
        raise  # Click ends quietly, as a reader such as `head` expects
    except (ValueError, TypeError, OSError) as error:
        print_note(f"error: {error}")
        is_data_error = isinstance(error, pls.DataError | OSError)
        raise SystemExit(EXIT_DATA_ERROR if is_data_error else EXIT_USAGE_ERROR) from None


def parse_number_list(texts: Sequence[str] | None) -> list[Any]:
    """The items of an option that may be repeated, and may hold a list with commas."""
    return [io.parse_number(item) for text in texts or () for item in text.split(",")]


def parse_assignments(text: str, flag: str) -> dict[str, str]:
    """The pairs in NAME=VALUE,NAME=VALUE. A value, or the first name, may contain commas."""
    first_name, _, rest = text.partition("=")
    first_value, *others = re.split(r",([^,=]*)=", rest)
    names, values = [first_name, *others[::2]], [first_value, *others[1::2]]
    pairs = {name.strip(): value.strip() for name, value in zip(names, values, strict=True)}
    if "" in pairs or "" in pairs.values():
        raise ValueError(f"{flag} needs NAME=VALUE pairs such as counts=3,temp=20, not {text!r}")
    if len(pairs) < len(names):
        raise ValueError(f"{flag} repeats a name in {text!r}; give each name one value")
    return pairs


def parse_missing_codes(text: str) -> list[Any]:
    """The codes in one `--missing-values`. An ambiguous list raises: it would match nothing."""
    items = text.replace("\u2212", "-").split(",")
    for left, right in itertools.pairwise(items):
        if left and io.is_number(joined := f"{left.strip()},{right}") and right:
            raise ValueError(
                f"--missing-values {joined} could be one number or two; write one number with a "
                "decimal point and no comma, or repeat the option for each code"
            )
    return io.parse_missing_codes(text)
