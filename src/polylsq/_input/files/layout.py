"""Locates a text table's header and its first data row.

The rows above the first valid data row are examined from the bottom up: first malformed data rows,
then the header block of names, units and similar rows. Whatever remains is a preamble.
`dialect` defines `Body`, the shape of the data rows, and their values: numbers, dates or times.
"""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from polylsq._core.messages import format_count
from polylsq._input.files.dialect import Body, Dialect, ParsedHead, Row
from polylsq._input.files.options import format_option
from polylsq._input.files.patterns import compile_lazily
from polylsq._input.files.table import RowError, quote_text

_UNIT = (
    r"(?:[pnuµμmcdhkMG]?(?:[smglLVAWJNKFHTCΩ]|Hz|Pa|bar|mol|eV|Wh|Ah|Nm|rad|[Oo]hm|sec)"
    r"|[°º] ?[CFK]?|[%‰$€£1hd]|(?i:deg(?:rees?)? ?[CFK]?|pp[mbt]|psi|rpm|dB[mA]?|a\.u\.|ft|in|mph"
    r"|(?:min|hr|yr|lb|second|minute|hour|day|year|volt|amp|meter|metre|count|unit)s?"
    r"|celsius|kelvin|percent|utc|usd|eur))(?:\^?-?\d|[²³])?"
)
# Header cells other than names: units, scale factors, types, date patterns and field widths.
_ANNOTATION = compile_lazily(
    rf"[(\[].*[)\]]|-*|{_UNIT}(?:[/*·. ]{_UNIT})*|10\^.*|\d+[a-z]|(?:float|u?int)\d*"
    r"|(?i:(?:(?:yy|mm|dd|hh|ss)[-/.: T]?)+)"
)
_SCALED_UNIT = compile_lazily(r"[\d./]+ \D+")  # such as "0.1 mm"
_COMMENT_COLUMN_NAME = compile_lazily(r"(?i)(comment|note|remark|annotation|event|flag)s?")
_PLAUSIBLE_YEARS = range(1800, 2201)


@dataclass
class Layout:
    dialect: Dialect
    body: Body
    first_line: int  # of the data
    names: list[str]  # one per column; "" for an unnamed one
    min_width: int  # the number of cells in a row without a trailing separator
    header_line: int = 0  # 0 if there is no header
    header_text: str | None = None  # set only if no data row could have the same text
    header_mismatch: str | None = None  # why the header's names do not fit the columns
    notes: list[str] = field(default_factory=list)
    aliases: list[list[str]] = field(default_factory=list)  # the other rows of the header block

    def has_aligned_values(self, row: Row) -> bool:
        """Whether a row of another width can be read, because its values are in their columns."""
        # In whitespace-aligned text, extra words are prose unless the last column holds text.
        if self.dialect.is_aligned and self.body.value_columns[-1] == len(self.names) - 1:
            return False
        return self.body.has_aligned_values(row)


class LayoutDetector:
    def __init__(self, head: ParsedHead) -> None:
        self._dialect, self._rows, self._body = head
        body = self._body
        self._is_value, self._options = body.classifier.is_value, body.classifier.options
        # `_filled_width` excludes trailing empty cells; `_max_width` includes trailing text.
        self._filled_width = max(len(_trim_cells(row.cells)) for row in body.rows)
        rows = [row for row in head.rows if row.line >= body.rows[0].line and not row.is_comment]
        widths = [len(row.cells) for row in rows if body.has_aligned_values(row)]
        self._max_width = max([body.width, *widths])

    def detect_layout(self) -> Layout:
        """Raises RowError if a row could be either a header, a comment or data."""
        options, body = self._options, self._body
        first_line = options.first_line or body.rows[0].line
        candidate_lines = range((options.header or 0) + 1, first_line)
        rows_above = [row for row in self._rows if row.line in candidate_lines and row.has_content]
        irregular_rows: list[Row] = []
        while (
            rows_above
            and not options.first_line
            and (self._could_be_data(rows_above[-1]) or self._ends_with_non_detect(rows_above))
        ):
            irregular_rows.insert(0, rows_above.pop())
        first_line = irregular_rows[0].line if irregular_rows else first_line
        header, other_header_rows = self._find_header(rows_above, first_line)
        names = self._parse_names(header) if header else None
        if names is None and options.header is None:
            for row in irregular_rows:
                self._check_headerless_row(row)

        name_count = len(names or ())
        layout = Layout(
            self._dialect,
            body,
            first_line,
            [*(names or ()), *[""] * (body.width - name_count)],
            min_width=max(self._filled_width, min(name_count, body.width)),
            notes=self._describe_skipped_rows(first_line, header, other_header_rows),
            aliases=[alias for row in other_header_rows if (alias := self._parse_names(row))],
        )
        if header:
            layout.header_line = header.line
            if not header.is_comment and self._has_all_value_column_names(header):
                layout.header_text = header.text
        if header and names is None:
            layout.header_mismatch = (
                f"the header on line {header.line} has "
                f"{format_count(len(_trim_cells(header.cells)), 'name')}, "
                f"but the rows have {format_count(self._filled_width, 'column')}"
            )
            layout.notes.append(f"Ignored the names: {layout.header_mismatch}.")
        else:
            self._check_first_row(has_header=header is not None)
        for row in () if options.first_line else self._rows:
            if row.is_comment and layout.header_line < row.line < first_line:
                body.check_comment(row)
        return layout

    def _find_header(self, rows_above: list[Row], first_line: int) -> tuple[Row | None, list[Row]]:
        """Return the row of names, and the other rows of the header block."""
        if (header_line := self._options.header) == 0:
            return None, []
        if header_line:
            for row in self._rows:
                if row.line == header_line:
                    return row, []
            raise RowError(header_line, f"the line is blank; check {format_option('header')}")
        block = self._find_header_block(rows_above)
        if candidates := [row for row in reversed(block) if self._parse_names(row) is not None]:
            header = max(candidates, key=self._count_names)  # the lowest row wins a tie
            return header, [row for row in block if row is not header]
        if rows_above and 2 <= len(_trim_cells(rows_above[-1].cells)) <= self._body.width + 1:
            return rows_above[-1], []
        comments = [row for row in self._rows if row.is_comment and row.line < first_line]
        for row in reversed(comments[-2:]):
            are_units = all(name.startswith(("(", "[")) for name in self._parse_names(row) or ())
            if self._has_all_value_column_names(row) and not (row.is_horizontal_rule or are_units):
                return row, []
        return None, []

    def _find_header_block(self, rows_above: list[Row]) -> list[Row]:
        """Return the rows directly above the data that name or describe the columns."""
        block = rows_above[-1:]
        for row in reversed(rows_above[:-1]):
            has_names = any(map(self._count_names, block))
            if has_names and row.line + 1 < block[0].line:
                break
            # Numbers, such as channel numbers, are names only above rows that have no names.
            has_values = any(self._body.classify_value_cells(row))
            if self._parse_names(row) is None or (has_values and has_names):
                break
            block.insert(0, row)
        return block

    def _count_names(self, row: Row) -> int:
        """Count the distinct cells that could name a column."""
        names = self._parse_names(row) or []
        is_title = len(names) < min(2, self._filled_width) or names[0].endswith(":")
        if is_title or _is_annotation_row(row):
            return 0
        # One letter, such as T or V, is as often a name as a unit.
        distinct = {
            name
            for name in names
            if len(name) == 1 or not (_ANNOTATION.fullmatch(name) or _SCALED_UNIT.fullmatch(name))
        }
        return 0 if len(names) > 1 == len(set(names)) else len(distinct)

    def _parse_names(self, row: Row) -> list[str] | None:
        """Return the row's cells as names, or None unless there is one for each column."""
        for cells in self._dialect.split_header(row):
            names = _trim_cells(cells)
            if len(names) == self._max_width + 1 and _COMMENT_COLUMN_NAME.fullmatch(names[-1]):
                names = names[:-1]  # an optional column that the sampled rows do not use
            if self._filled_width <= len(cells) and len(names) <= self._max_width:
                return names
        return None

    def _has_all_value_column_names(self, row: Row) -> bool:
        names = dict(enumerate(self._parse_names(row) or ()))
        return not names.get(0, "").endswith(":") and all(
            self._is_value(names.get(index, "")) is False for index in self._body.value_columns
        )

    def _has_only_missing_values(self, row: Row) -> bool:
        is_complete = len(row.cells) == self._body.width
        return is_complete and set(self._body.classify_value_cells(row)) <= {None}

    def _could_be_data(self, row: Row) -> bool:
        classes = [self._is_value(cell) for cell in row.cells]
        if _is_annotation_row(row) and not any(classes):
            return False
        if self._has_only_missing_values(row):
            return True
        if self._body.get_value_cells(row) and self._body.has_number_prefixes(row):
            return True
        if len(row.cells) <= self._body.width:
            return any(self._body.classify_value_cells(row))
        return classes.count(True) > classes.count(False)

    def _ends_with_non_detect(self, rows: list[Row]) -> bool:
        """Whether the last row is a sample such as "A7,n.d.", below a row that could be names."""
        has_row_above = len(rows) > 1 and self._parse_names(rows[-2]) is not None
        return has_row_above and self._body.has_non_detects(rows[-1])

    def _check_headerless_row(self, row: Row) -> None:
        """Raise RowError for an irregular leading row that may be the undetected header."""
        if not self._has_only_missing_values(row):
            raise RowError(
                row.line,
                f"{quote_text(row.text.strip())} does not match the rows below it, which have "
                f"{format_count(self._filled_width, 'column')}. If it is a malformed row, correct "
                f"it; if it is the header, use {format_option('header', row.line)}; to start "
                f"below it, use {format_option('first_line', row.line + 1)}",
            )

    def _check_first_row(self, has_header: bool) -> None:
        """Raise RowError if the first data row could be a header of numbers."""
        if self._could_be_numeric_header(has_header):
            row = self._body.rows[0]
            data_option = ("first_line", row.line) if has_header else ("header", 0)
            raise RowError(
                row.line,
                f"{quote_text(row.text.strip())} could be column names or data; for names, use "
                f"{format_option('header', row.line)}, and for data, {format_option(*data_option)}",
            )

    def _could_be_numeric_header(self, has_header: bool) -> bool:
        """Whether the first data row is like "country,2019,2020", or numbers the columns."""
        if self._options.header is not None or self._options.first_line:
            return False
        first_row, *next_rows = map(self._body.get_value_cells, self._body.rows[:3])
        cells = [cell for cell in first_row if cell]
        if len(cells) < 2 or not all(map(_is_small_integer, cells)):
            return False
        numbers = [int(cell) for cell in cells]
        start = numbers[0] if len(cells) < self._filled_width else 0
        is_counter = numbers == list(range(start, start + len(numbers)))
        is_years = all(number in _PLAUSIBLE_YEARS for number in numbers) and any(
            numbers == sorted(set(numbers), reverse=reverse) for reverse in (False, True)
        )
        if has_header:  # If the row were data, the next rows would have the same magnitude.
            below = [re.split("[.,]", cell)[0] for row in next_rows for cell in row]
            has_years_below = any(
                _is_small_integer(cell) and int(cell) in _PLAUSIBLE_YEARS for cell in below
            )
            return is_years and bool(below) and not has_years_below
        # Two rows cannot show a constant step, and a live pipe must process its first row at once.
        if len(next_rows) < 2:
            return is_years or (is_counter and start > 1)
        first_column = [row[0] for row in (first_row, *next_rows)]
        return (is_counter or is_years) and not _has_constant_step(first_column)

    def _describe_skipped_rows(
        self, first_line: int, header: Row | None, other_header_rows: list[Row]
    ) -> list[str]:
        below_header = [row for row in other_header_rows if header and row.line > header.line]
        notes = [
            f"Skipped the {'units' if _is_annotation_row(row) else 'header row'} "
            f"on line {row.line}."
            for row in below_header
        ]
        unreported = [r for r in self._rows if r.line < first_line and not r.is_horizontal_rule]
        lines = [row.line for row in unreported if row is not header and row not in below_header]
        if lines:
            span = f"line {lines[0]}" if len(lines) == 1 else f"lines {lines[0]} to {lines[-1]}"
            header_clause = f"; the header is line {header.line}" if header else ""
            notes.insert(0, f"Skipped {span} above the data{header_clause}.")
        return notes


def _is_annotation_row(row: Row) -> bool:
    return all(map(_ANNOTATION.fullmatch, row.cells))


def _is_small_integer(cell: str) -> bool:
    return cell.isdecimal() and len(cell) <= 4


def _has_constant_step(cells: list[str]) -> bool:
    try:
        numbers = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return False
    steps = {round(after - before, 9) for before, after in pairwise(numbers)}
    return len(steps) == 1 and 0 not in steps


def _trim_cells(cells: list[str]) -> list[str]:
    """Remove trailing empty cells."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]
