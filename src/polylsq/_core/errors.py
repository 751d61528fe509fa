"""The exception for invalid data, and the location of the row that caused it."""

from typing import NamedTuple


class RowLocation(NamedTuple):
    """The position of a row, as in "row 3 of series [1]" or "a.csv, line 5"."""

    row: int
    series: tuple[int, ...] = ()  # the index within a batch
    source: str = ""  # the file, for a row that was read from one
    noun: str = "row"  # "line" in a text file

    def __str__(self) -> str:
        source = f"{self.source}, " if self.source else ""
        series = f" of series {list(self.series)}" if self.series else ""
        return f"{source}{self.noun} {self.row}{series}"


class DataError(ValueError):
    """The data cannot give the requested result. The message states the cause and the remedy."""

    __module__ = "polylsq"

    def __init__(self, *args: object, location: RowLocation | None = None) -> None:
        super().__init__(*args)
        self.location = location  # the row that the message names, indexed within its `Block`
