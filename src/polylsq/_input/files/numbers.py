"""Parses numbers with either decimal mark, thousands separators and Fortran exponents.

Cells are normalized to plain notation, which Polars converts with correct rounding.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from polylsq._core.validation import parse_number
from polylsq._input.files.options import format_option
from polylsq._input.files.patterns import compile_lazily
from polylsq._input.files.table import INVALID_CELL_REMEDY, ColumnScanner, Convention, reject_cells
lazy from polylsq._input.columns import as_column, materialize_column

_OTHER_MARK = {".": ",", ",": "."}
_THOUSANDS_SEPARATORS = " \u00a0\u202f\u2009'\u2019"
_MAX_EVIDENCE_CELLS = 99  # the unambiguous cells per block that vote on the decimal mark


def _build_number_pattern(decimal: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{_OTHER_MARK[decimal]}{_THOUSANDS_SEPARATORS}]\d{{3}})+"
    digits = rf"(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return rf"^[-+−]?(?:(?:{digits})(?:[eEdD][-+−]?\d+)?|(?i:inf|infinity))$"


_PATTERNS = {decimal: _build_number_pattern(decimal) for decimal in ".,"}
_POINT_NUMBER, _COMMA_NUMBER = (compile_lazily(_PATTERNS[decimal]) for decimal in ".,")
_INTEGER = compile_lazily(r"[-+]?[0-9]{1,20}")


def is_number(cell: str) -> bool:
    return bool(_POINT_NUMBER.match(cell) or _COMMA_NUMBER.match(cell))


def match_numbers(cells: pl.Series) -> pl.Series:
    """Like `is_number`, for each of `cells`."""
    return cells.str.contains("|".join(_PATTERNS.values()))


def parse_missing_codes(text: str) -> list[Any]:
    """Return the markers in one `--missing-values` argument, or [""] if it has none."""
    codes: list[str] = []
    for item in map(str.strip, text.replace("\u2212", "-").split(",")):
        parts = re.split(r"[;\s]+", item)
        codes += parts if all(map(is_number, parts)) and not is_number(item) else [item]
    # The whole text is a marker too: "off, no power" is one cell of the file.
    return [parse_number(code) for code in dict.fromkeys([*codes, text]) if code] or [""]


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark that more cells require: 1,5 and 1.234,5 require a comma, 1,234 neither."""
    votes = sum(bool(_POINT_NUMBER.match(cell)) - bool(_COMMA_NUMBER.match(cell)) for cell in cells)
    return None if votes == 0 else "." if votes > 0 else ","


class NumberReader:
    """Reads one column. Its decimal mark is determined by the first cells that depend on it."""

    def __init__(
        self,
        sample: Sequence[str],
        scanner: ColumnScanner,
        decimal: str | None,
        file_decimal: str | None,
        has_ambiguous_point: bool,
    ) -> None:
        """`file_decimal` is the decimal mark of the file's other columns.

        `has_ambiguous_point` means that 1.234 may be 1234.
        """
        decimal = decimal or detect_decimal_mark(sample)
        self.convention = Convention("decimal", decimal, scanner, file_decimal)
        self._has_ambiguous_point = (
            has_ambiguous_point or file_decimal == "," or _suggests_thousands_point(sample)
        )
        # Integers that float64 would round are read as integers.
        has_integers = all(map(_INTEGER.fullmatch, sample))
        magnitude = max(map(abs, map(int, sample)), default=0) if has_integers else 0
        integer_type = pl.Int64 if magnitude < 2**63 else pl.Int128
        self.dtype: type[pl.DataType] = integer_type if magnitude > 2**53 else pl.Float64

    @property
    def decimal(self) -> str | None:
        return self.convention.value

    def can_parse_natively(self, data: bytes, decimal: str) -> bool:
        """Whether Polars' CSV parser, given `decimal`, cannot misread this column of `data`."""
        if self.decimal is None:
            return decimal == "." and not (self._has_ambiguous_point and b"." in data)
        return self.decimal == decimal and (decimal == "." or b"." not in data)

    def read(self, text: pl.Series) -> NDArray[Any]:
        if text.dtype != pl.String:  # already parsed on the splitter's fast path
            return _convert_to_numpy(text)
        self.convention.value = decimal = self.decimal or self._resolve_decimal_mark(text)
        values = text.cast(self.dtype, strict=False)
        if decimal == "," or values.null_count() > text.null_count():
            decimal = decimal or "."
            replacements = {"−": "-", "d": "e", "D": "e", decimal: "."}
            replacements |= dict.fromkeys(_OTHER_MARK[decimal] + _THOUSANDS_SEPARATORS, "")
            values = text.str.replace_many(replacements).cast(self.dtype, strict=False)
            is_invalid = ~text.str.contains(_PATTERNS[decimal]) & ~values.cast(pl.Float64).is_nan()
            is_invalid = is_invalid.fill_null(False) | (values.is_null() & text.is_not_null())
            if is_invalid.any():
                reject_cells(is_invalid, self._describe_error(text.filter(is_invalid)[0], decimal))
        return _convert_to_numpy(values)

    def _describe_error(self, cell: str, decimal: str) -> str:
        if not is_number(cell):
            return f"is not a number; {INVALID_CELL_REMEDY}"
        if not re.match(_PATTERNS[decimal], cell):
            return (
                f"is not a number with the decimal mark {decimal!r}; correct it, or use "
                f"{format_option('decimal', _OTHER_MARK[decimal])}"
            )
        if self.dtype != pl.Float64:
            return "is not a 64-bit integer, as the values before it are; use one format for all"
        return "has digits other than 0 to 9; replace them with ASCII digits"

    def _resolve_decimal_mark(self, text: pl.Series) -> str | None:
        """Return the mark, or None if no cell depends on it. Raises CellError if ambiguous."""
        if (depends_on_mark := text.str.contains("[.,]")).any():
            depends_on_mark &= match_numbers(text)
        if not depends_on_mark.any():
            return None
        if not self._has_ambiguous_point and not text.str.contains(",", literal=True).any():
            return "."
        for block in chain([text], self.convention.scan_blocks()):
            fits_point, fits_comma = (block.str.contains(_PATTERNS[mark]) for mark in ".,")
            evidence = block.filter(fits_point != fits_comma).head(_MAX_EVIDENCE_CELLS)
            if decimal := detect_decimal_mark(evidence):
                return decimal
        if self.convention.fallback is None:
            reject_cells(
                depends_on_mark,
                "could have a decimal mark or a thousands separator; "
                f"use {format_option('decimal', '.')} or {format_option('decimal', ',')}",
            )
        return self.convention.fallback


def _suggests_thousands_point(cells: Sequence[str]) -> bool:
    """Whether there are cells like both 900 and 1.200, which is unusual with a decimal point."""
    has_hundreds = any(re.fullmatch(r"[1-9]\d\d", cell) and cell != "999" for cell in cells)
    return has_hundreds and any(re.fullmatch(r"[1-9]\.\d\d\d", cell) for cell in cells)


def _convert_to_numpy(values: pl.Series) -> NDArray[Any]:
    if values.dtype == pl.Int128:
        return materialize_column(as_column(values, "a column of the file"))
    if values.dtype == pl.Int64:
        values = values.fill_null(np.iinfo(np.int64).min)
    return values.to_numpy()
