"""Selects the further variables and the covariates of a table, and encodes categorical ones.

The role of a covariate is decided before the first pass. A numeric one is then read like y, which
rejects any text in it, and `LevelEncoder` rejects numbers in a categorical one.
"""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from polylsq._core.dataset import Predictor, PredictorColumn
from polylsq._core.errors import DataError, RowLocation
from polylsq._core.rows import format_missing_values
from polylsq._core.x_axis import NUMERIC_AXIS, XAxis
from polylsq._input.files import Column, Table
from polylsq._input.files.conversion import CellClassifier
from polylsq._input.files.numbers import match_numbers
from polylsq._input.files.options import format_option
from polylsq._input.files.table import normalize_name, quote_text

# Fewer than in a numeric column, because "none", "-" and "Na" are plausible levels.
_MISSING_LEVELS = frozenset(
    ("NA", "N/A", "n/a", "N.A.", "n.a.", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
)
_BOOLEAN_LEVELS = {"false": "False", "true": "True"}
_INTEGER = r"^[-+]?[0-9]+$"
_ZERO_PADDED = r"^0[0-9]+$"
_FORMATTED_NUMBER = r"^[^\w]{0,3}[0-9][0-9.,' ]*[^0-9]{0,6}$"  # 12, <0.5, $5, 20.5 °C
_MAX_NUMERIC_LEVELS = 20
_MAX_STORED_NUMERIC_LEVELS = 100  # a stored string type is evidence that they are labels
_FRAME_REMEDY = "if they are levels, read the file into a frame and make the column categorical"


class TablePredictor(NamedTuple):
    column: Column
    predictor: Predictor
    is_fitted: bool = False  # whether the role is that of an earlier fit, and was not inferred

    @property
    def option_name(self) -> str:
        names = {"variable": "x", "order_by": "order_by", "sigma_x": "sigma_x"}
        return names.get(self.predictor.role, "covariates")

    @property
    def is_categorical(self) -> bool:
        return self.predictor.role == "categorical"


def get_identifier(table: Table, column: Column) -> str | int:
    """Return the column's name, or its number if several columns share the name."""
    is_unique = sum(other.name == column.name for other in table.columns) <= 1
    return column.name if is_unique else column.index + 1


def get_axis(column: Column) -> XAxis:
    if column.kind != "date":
        return NUMERIC_AXIS
    if column.is_clock or column.is_duration:
        return XAxis("duration", is_clock=column.is_clock)
    return XAxis("date", column.zone)


def select_predictors(
    table: Table,
    variables: Sequence[Any],
    covariates: Any,
    order_by: Any = None,
    sigma_x: Any = None,
) -> list[TablePredictor]:
    """`variables` are those after x. A covariate given as a `Predictor` keeps its role."""
    selected = []
    for column in map(table.get_column, variables):
        if column.text_example:
            raise DataError(
                f"{table.name}: {quote_text(column.name)} holds text such as "
                f"{quote_text(column.text_example)}, so it cannot be a variable of x; give it in "
                f"covariates (--covariate), or add the text to {format_option('missing_values')}"
            )
        identifier = get_identifier(table, column)
        predictor = Predictor(column.name, "variable", get_axis(column), identifier)
        selected.append(TablePredictor(column, predictor))
    if isinstance(covariates, Predictor) or not isinstance(covariates, list | tuple):
        covariates = [] if covariates is None else [covariates]
    selected += [_select_covariate(table, covariate) for covariate in covariates]
    selected += [] if order_by is None else [_select_column(table, order_by, "order_by")]
    selected += [] if sigma_x is None else [_select_column(table, sigma_x, "sigma_x")]
    return [p._replace(column=replace(p.column, is_predictor=True)) for p in selected]


def _select_column(table: Table, name: Any, role: Literal["order_by", "sigma_x"]) -> TablePredictor:
    if not isinstance(name, str | int):
        raise TypeError(f"with a file, {role} must name one of its columns")
    if (column := table.get_column(name)).text_example:
        times = "dates" if role == "order_by" else "durations"
        raise DataError(
            f"{table.name}: {role} needs numbers or {times}, but {quote_text(column.name)} holds "
            f"text such as {quote_text(column.text_example)}; choose another column, or add the "
            f"text to {format_option('missing_values')}"
        )
    identifier = get_identifier(table, column)
    return TablePredictor(column, Predictor(column.name, role, get_axis(column), identifier))


def _select_covariate(table: Table, covariate: Any) -> TablePredictor:
    fitted = covariate if isinstance(covariate, Predictor) else None
    if fitted:
        covariate = fitted.name if fitted.column_name is None else fitted.column_name
    column = table.get_column(covariate)
    if column.parts or (column.kind == "date" and not (fitted and fitted.role == "categorical")):
        raise DataError(
            f"{table.name}: the covariate {quote_text(column.name)} holds dates or times; give it "
            "as a further variable of x (-x), or fit each value separately with by (--by)"
        )
    predictor = fitted or Predictor(
        column.name, "categorical" if _is_categorical(table, column) else "numeric"
    )
    predictor = predictor._replace(column_name=get_identifier(table, column))
    return TablePredictor(column, predictor, fitted is not None)


def check_distinct_columns(uses: Iterable[tuple[Column, str]]) -> None:
    """Reject a predictor that is also used otherwise. `uses` pairs columns with option names."""
    seen: dict[str, tuple[Column, str]] = {}
    for use in uses:
        column, option = use
        other, other_option = first_use = seen.setdefault(column.name, use)
        if first_use is use or not (column.is_predictor or other.is_predictor):
            continue
        name = quote_text(column.name)
        if column.index != other.index:
            raise ValueError(f"two of the selected columns are named {name}; rename one of them")
        options = (
            f"twice in {option}"
            if option == other_option
            else f"in both {other_option} and {option}"
        )
        raise ValueError(f"the column {name} is given {options}; give it once")


def _is_categorical(table: Table, column: Column) -> bool:
    """Read the column until a cell is not an integer, as a key such as 0184 may come late."""
    if column.has_stored_type:
        return not table.get_raw_dtypes()[column.index].is_numeric()
    if column.has_decimals:
        return False
    markers = list(CellClassifier(table.options).missing_markers)
    markers += format_missing_values(table.options.missing_values)
    number_count, has_levels = 0, False
    for rows in table.read_blocks([], [column]):
        (cells,) = rows.keys
        if _has_only_plain_integers(cells):
            number_count += cells.count()
            continue
        distinct = cells.unique().drop_nulls()
        has_levels |= not set(distinct.filter(distinct.is_in(markers))) <= _MISSING_LEVELS
        distinct = distinct.filter(~distinct.is_in(markers))
        is_number = match_numbers(distinct)
        has_fractions = not distinct.filter(is_number).str.contains(_INTEGER).all()
        if not has_fractions and len(
            padded := distinct.filter(distinct.str.contains(_ZERO_PADDED))
        ):
            _add_note(
                table,
                f"Read {quote_text(column.name)} as categorical, because {padded.min()!r} has a "
                "leading zero.",
            )
            return True
        number_count += int(cells.is_in(distinct.filter(is_number).implode()).sum())
        if not is_number.all():
            text_rows = cells.is_in(distinct.filter(~is_number).implode()).arg_true()
            if len(text_rows) >= number_count:
                return True
            raise DataError(
                f"{rows.locate_line(rows.lines[text_rows[0]])}: the covariate "
                f"{quote_text(column.name)} has the text {quote_text(cells[text_rows[0]])} among "
                f"numbers; if it means missing, add it to {format_option('missing_values')}; "
                f"{_FRAME_REMEDY}"
            )
        if has_fractions:
            return False
    if not (number_count or has_levels):
        raise DataError(
            f"{table.name}: the covariate {quote_text(column.name)} is missing in every row; "
            "omit it, or choose another column"
        )
    return not number_count


def _has_only_plain_integers(cells: pl.Series) -> bool:
    if cells.cast(pl.Int64, strict=False).null_count() > cells.null_count():
        return False
    return not (cells.str.starts_with("0") & (cells != "0")).any()


def _add_note(table: Table, note: str) -> None:
    if note not in table.notes:
        table.notes.append(note)


class LevelEncoder:
    """Converts the cells of a categorical covariate to indices of levels, over one pass."""

    def __init__(self, table: Table, column: Column, rejects_numbers: bool) -> None:
        self._table, self._column = table, column
        dtype = table.get_raw_dtypes()[column.index]
        self._rejects_numbers = rejects_numbers and dtype == pl.String
        # A format with stored types has its own null and its own booleans.
        self._is_verbatim = column.has_stored_type and dtype != pl.Boolean
        self._missing_codes = format_missing_values(table.options.missing_values)
        self._cells = pl.Series(dtype=pl.String)  # the distinct cells so far
        self._level_indices: list[int] = []  # for each of those
        self._levels: dict[str, int] = {}
        self._spellings: dict[str, str] = {}  # the first level with each normalized name

    def encode(self, cells: pl.Series, locate_row: Callable[[int], RowLocation]) -> PredictorColumn:
        # Most blocks have no new level, and then need one hash lookup per row.
        encoded = cells.cast(pl.Enum(self._cells), strict=False)
        if encoded.null_count() > cells.null_count():
            self._add_cells(
                cells.filter(encoded.is_null()).drop_nulls().unique(maintain_order=True)
            )
            if self._rejects_numbers:
                self._reject_numbers(cells, locate_row)
            encoded = cells.cast(pl.Enum(self._cells))
        cell_indices = encoded.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
        indices = cell_indices
        if len(self._levels) < len(self._cells):
            indices = np.array([*self._level_indices, -1], np.int32)[cell_indices]
        return PredictorColumn(indices, levels=tuple(self._levels))

    def _add_cells(self, cells: pl.Series) -> None:
        self._cells = pl.concat([self._cells, cells])
        for cell in cells:
            level = self._parse_level(cell.strip())
            index = -1 if level is None else self._levels.setdefault(level, len(self._levels))
            if (
                level
                and (first := self._spellings.setdefault(normalize_name(level), level)) != level
            ):
                _add_note(
                    self._table,
                    f"Read {quote_text(first)} and {quote_text(level)} in "
                    f"{quote_text(self._column.name)} as different levels.",
                )
            self._level_indices.append(index)

    def _parse_level(self, cell: str) -> str | None:
        if not cell or cell in self._missing_codes:
            return None
        if self._is_verbatim:
            return cell
        if cell in _MISSING_LEVELS:
            _add_note(self._table, f"Read {cell!r} in {quote_text(self._column.name)} as missing.")
            return None
        # Fixed-width exports pad with NUL, and systems differ in how they encode accents.
        level = unicodedata.normalize("NFC", cell.rstrip("\0"))
        return _BOOLEAN_LEVELS.get(level.lower(), level) or None

    def _reject_numbers(self, cells: pl.Series, locate_row: Callable[[int], RowLocation]) -> None:
        """Measurements after a run of text, or with units, would each become a level."""
        levels = pl.Series(list(self._levels), dtype=pl.String)
        is_integer, is_stored = levels.str.contains(_INTEGER), self._column.has_stored_type
        is_number = match_numbers(levels)
        is_numeric = is_number | levels.str.contains(_FORMATTED_NUMBER)
        if levels.str.contains(_ZERO_PADDED).any():
            is_numeric &= ~is_integer
        limit = _MAX_STORED_NUMERIC_LEVELS if is_stored else _MAX_NUMERIC_LEVELS
        suspects = levels.filter(is_numeric)[limit:]
        if not is_stored and (is_fraction := is_number & ~is_integer).any():
            suspects = levels.filter(is_fraction)
        if not suspects.is_empty() and len(rows := (cells == suspects[0]).arg_true()):
            raise DataError(
                f"{locate_row(rows[0])}: the covariate {quote_text(self._column.name)} is read as "
                f"text, which starts with {quote_text(levels[0])}, but has numbers such as "
                f"{quote_text(suspects[0])}; if they are measurements, write them as plain numbers "
                f"and add any text to {format_option('missing_values')}; {_FRAME_REMEDY}"
            )
