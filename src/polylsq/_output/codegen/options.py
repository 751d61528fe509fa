"""Validation of the options of `Curve.export`."""

import functools
import itertools
import re
import string
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.validation import check_choice
from polylsq._output.codegen.identifiers import is_reserved
from polylsq._regression.polynomial.horner import FLOAT32, FLOAT64

LANGUAGES = ("c", "python", "excel", "latex")
DTYPES = {"float64": FLOAT64, "float32": FLOAT32}
_CELL_PATTERN = r"(\$?)([A-Z]{1,3})(\$?)([1-9][0-9]{0,6})"
_COLUMN_COUNT, _ROW_COUNT = 2**14, 2**20  # of an Excel sheet


class ExportOptions(NamedTuple):
    language: str
    name: str
    dtype: str | None
    cell: str | tuple[str, ...]  # the first of consecutive columns, or one for each input
    is_inverse: bool = False
    x_range: Any = None

    def list_cells(self, input_names: list[str]) -> list[str]:
        if not isinstance(self.cell, str):
            if len(self.cell) != len(input_names):
                raise ValueError(
                    f"cell={list(self.cell)} must have a cell for each input of {input_names}; "
                    "or give one cell, the first of consecutive columns"
                )
            return list(self.cell)
        column_lock, column, row_lock, row = _parse_cell(self.cell)
        columns = _list_columns()[_list_columns().index(column) :][: len(input_names)]
        if len(columns) < len(input_names):
            raise ValueError(
                f"cell={self.cell!r} leaves too few columns for the {len(input_names)} inputs; "
                "choose an earlier column, or give a list of cells"
            )
        return [column_lock + name + row_lock + row for name in columns]


def validate_export_options(
    language: Any, name: Any, dtype: Any, cell: Any, inverse: Any = False, x_range: Any = None
) -> ExportOptions:
    check_choice(language, "the language", LANGUAGES)
    _check_name(name, language)
    if dtype is not None and language not in ("c", "python"):
        raise ValueError(f"dtype is for c and python, not for {language}; omit it")
    if cell is not None and language != "excel":
        raise ValueError(f"cell is for excel, not for {language}; omit it")
    if not isinstance(inverse, bool | np.bool):
        raise TypeError(f"inverse must be True or False, not {inverse!r}")
    if x_range is not None and not inverse:
        raise ValueError(f"x_range={x_range!r} limits an inverse; give inverse=True, or omit it")
    cells = "A2" if cell is None else _validate_cells(cell)
    return ExportOptions(language, name, validate_dtype(dtype), cells, bool(inverse), x_range)


def validate_dtype(dtype: Any) -> str | None:
    """Return the name of `dtype`, which is a name or a type."""
    if dtype is None:
        return None
    # Strings bypass NumPy, which would read "float" as C's double.
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    check_choice(name, "dtype", tuple(DTYPES))
    return str(name)


def _check_name(name: Any, language: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    if not (name.isascii() and name.isidentifier() and len(name) <= 63):
        raise ValueError(
            "name must be up to 63 ASCII letters, digits and underscores, and not start with a "
            f"digit, so it cannot be {name!r}"
        )
    if is_reserved(name, language):
        scope = "C, C++ or their libraries" if language == "c" else "the Python code"
        raise ValueError(f"the name {name} is reserved in {scope}; choose another")


def _validate_cells(cell: Any) -> str | tuple[str, ...]:
    if not isinstance(cell, list | tuple):
        return "".join(_parse_cell(cell))
    cells = tuple("".join(_parse_cell(item)) for item in cell)
    if len({item.replace("$", "") for item in cells}) < len(cells):
        raise ValueError(f"cell must have a different cell for each input, not {cell!r}")
    return cells


def _parse_cell(cell: Any) -> tuple[str, ...]:
    """Return the column and the row, each after its dollar sign or an empty string."""
    match = isinstance(cell, str) and cell.isascii() and re.fullmatch(_CELL_PATTERN, cell.upper())
    if not match or match[2] not in _list_columns() or int(match[4]) > _ROW_COUNT:
        raise ValueError(f"cell must be one cell of a sheet, such as A2 or $B$7, not {cell!r}")
    return match.groups()


@functools.cache
def _list_columns() -> list[str]:
    products = (itertools.product(string.ascii_uppercase, repeat=count) for count in (1, 2, 3))
    return list(map("".join, itertools.chain(*products)))[:_COLUMN_COUNT]
