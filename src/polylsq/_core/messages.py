"""Formats options and counts in messages, for a Python or a command-line caller."""

import re
from collections.abc import Callable
from typing import NamedTuple, Protocol

_NUMBER_PATTERN = r"[\d.]+(e[+-]?\d+)?"


class OptionFormatter(Protocol):
    """Spells an option, and any value, for Python or a shell."""

    def __call__(self, name: str, value: str = ..., /) -> str: ...


def format_keyword(name: str, value: str | None = None) -> str:
    """An option, with any value as a shell would take it, in Python's keyword syntax."""
    if value is None:
        return name
    items = [
        item if re.fullmatch(_NUMBER_PATTERN, item) else f'"{item}"' for item in value.split(",")
    ]
    return f"{name}={items[0]}" if len(items) == 1 else f"{name}=({', '.join(items)})"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 or noun.endswith('s') else 's'}"


class Messages(NamedTuple):
    """Callbacks that receive informational notes, and format an option in the caller's syntax."""

    on_note: Callable[[str], None] = lambda _: None
    format_option: Callable[..., str] = format_keyword
