"""The options that control how a file is read."""

import shlex
from dataclasses import dataclass
from numbers import Real

_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
    """Each field is a keyword in Python and a flag on the command line. None means auto-detect."""

    separator: str | None = None
    """One character, "tab", or "space" for any run of spaces and tabs."""
    decimal: str | None = None
    """The decimal mark, "." or ","; the other one is accepted as a thousands separator."""
    header: int | None = None
    """The 1-based line number of the column names; 0 if there is no header."""
    first_line: int | None = None
    """The line number of the first data row."""
    last_line: int | None = None
    """The number of the last line to read."""
    comment: str | None = None
    """The prefix of comment lines; "" disables comments."""
    date_order: str | None = None
    """The field order of a date such as 01/02/03: "dmy", "mdy" or "ymd"."""
    date_format: str | None = None
    """A strptime format such as "%Y%m%d"; "" reads date-like numbers as numbers."""
    encoding: str | None = None
    """The name of a Python text codec, such as "cp1251" or "shift_jis"."""
    sheet: str | int | None = None
    """The name or 1-based number of a workbook's sheet."""
    missing_values: tuple[float | str, ...] = ()
    """Additional missing-value markers. In numeric columns the readers apply only the strings."""

    def __post_init__(self) -> None:
        for name in ("separator", "comment", "date_format", "encoding"):
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"{name} must be a string, not {getattr(self, name)!r}")
        self._check_line_numbers()
        if isinstance(self.sheet, bool) or not isinstance(self.sheet, str | int | None):
            raise TypeError(f"sheet must be a name or a number, not {self.sheet!r}")
        if (character := self.separator_character) is not None and (
            len(character) != 1
            or not character.isascii()
            or character.isalnum()
            or character in '"\r\n'
        ):
            raise ValueError(
                f"separator must be one punctuation character, 'tab' or 'space', not {character!r}"
            )
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if self.date_order not in (None, "dmy", "mdy", "ymd"):
            raise ValueError(f"date_order must be 'dmy', 'mdy' or 'ymd', not {self.date_order!r}")
        if self.encoding is not None:
            try:
                "0".encode(self.encoding)
            except LookupError:
                raise ValueError(
                    f"encoding must name a text encoding, such as 'cp1252', not {self.encoding!r}"
                ) from None
        if not isinstance(self.missing_values, tuple | list) or not all(
            isinstance(marker, Real | str) for marker in self.missing_values
        ):
            raise TypeError(
                "missing_values must be a tuple of numbers and strings, "
                f"not {self.missing_values!r}"
            )

    @property
    def separator_character(self) -> str | None:
        return _SEPARATOR_ALIASES.get(self.separator or "", self.separator)

    @property
    def min_data_line(self) -> int:
        """The first line that `header` and `first_line` allow to be a data row."""
        return self.first_line or (self.header or 0) + 1

    def _check_line_numbers(self) -> None:
        for name, minimum in (("header", 0), ("first_line", 1), ("last_line", 1)):
            line = getattr(self, name)
            if isinstance(line, bool) or not isinstance(line, int | None):
                raise TypeError(f"{name} must be a line number, not {line!r}")
            if line is not None and line < minimum:
                raise ValueError(f"{name} must be at least {minimum}, not {line}")
        if self.header and self.first_line and self.first_line <= self.header:
            raise ValueError(
                f"first_line must be greater than header={self.header}, not {self.first_line}"
            )
        if self.last_line and self.last_line < self.min_data_line:
            raise ValueError(
                f"last_line must be at least {self.min_data_line}, the first line that header and "
                f"first_line leave for data, not {self.last_line}"
            )


def format_option(name: str, value: str | int | None = None) -> str:
    """Format an option for a message, as both a Python keyword and a command-line flag."""
    flag = "--" + name.replace("_", "-")
    if value is None:
        return f"{name} ({flag})"
    return f"{name}={value!r} ({flag} {shlex.quote(str(value))})"
