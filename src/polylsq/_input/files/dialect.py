"""Splits lines of text into cells, and detects a file's dialect from its first lines.

A dialect is a separator and a comment prefix. For each candidate separator, the body is the set of
rows of the most common width that hold numbers or dates. Candidates are ranked by its row count.

The fast path in `splitter` must give the same cells as `Dialect.parse_rows`.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple
lazy from _csv import Reader

from polylsq._input.files.conversion import CellClassifier
from polylsq._input.files.input_file import decode_lines
from polylsq._input.files.options import format_option
from polylsq._input.files.patterns import compile_lazily
from polylsq._input.files.table import RowError, quote_text

# A separator is one character, or one of these three modes for whitespace-aligned text.
WHITESPACE = "whitespace"  # any run of spaces and tabs
WHITESPACE_WITH_TIMESTAMPS = "timestamps"  # the same, but a date and its time are one cell
WIDE_WHITESPACE = "wide whitespace"  # a tab or two spaces, so that "New York" is one cell

HORIZONTAL_RULE = r"[-=_+|:~ ]*[-=_~]{3}[-=_+|:~ ]*"
TIMESTAMP_PREFIX = r"\d+[-/.]\w+[-/.]\d+ +\d\d?:"
_TIMESTAMP = TIMESTAMP_PREFIX + r"[^ \t]+(?: [AP]M\b)?"

_QUOTED_CELL = r'"[^"]*"(?!\S)'
_ALIGNED_CELLS = {
    WHITESPACE: compile_lazily(rf"{_QUOTED_CELL}|[^ \t]+"),
    WHITESPACE_WITH_TIMESTAMPS: compile_lazily(rf"{_QUOTED_CELL}|{_TIMESTAMP}|[^ \t]+"),
    WIDE_WHITESPACE: compile_lazily(rf"{_QUOTED_CELL}|[^ \t]+(?: [^ \t]+)*"),
}
_RULE_OR_EMPTY_CELL = compile_lazily(f"(?:{HORIZONTAL_RULE})?")
_NAME_WITH_UNIT = compile_lazily(r"\S+(?: [(\[][^)\]]*[)\]])?")
_TRAILING_COMMENT = compile_lazily(r"(?<=\d)[ \t]+# .*")
_DEFAULT_COMMENT_PREFIX = r"#+|%+|//|!|```"
_DEFAULT_COMMENT_BYTES = b"#%/!`"
# Cells such as #N/A or #DIV/0!, which start like a comment but are data.
_SPREADSHEET_ERROR = compile_lazily(r"\s*(#(N/A|[A-Z/0]+[!?])|#{3,}\s*[,;\t]\s*\S)")

# The comma is last, because it also occurs within the cells that the others separate.
_DELIMITERS = ";\t|,"
_SAMPLE_LINE_COUNTS = (64, 512, 4096)
_NUMBER_PREFIX = compile_lazily(r"[<>~]? ?[-+]?[.,]?\d")
# What a laboratory writes in place of a reading. "Nd" is neodymium, and "<T>" is a mean.
_NON_DETECT = compile_lazily(
    r"nd|ND|(?i:[<>] ?[^<>]+|n[./] ?[adf]\.?|b\.?d\.?l\.?|blq|bql|not (detected|found)|no peak)"
)
_COMMENT_LIKE_LABEL = compile_lazily(r"(#(?![#\s])|%|!|//)\s*\S")


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and not all empty
    text: str  # the original line, for messages
    is_comment: bool = False
    has_open_quote: bool = False  # a quoted cell is never closed

    @property
    def is_horizontal_rule(self) -> bool:
        return all(map(_RULE_OR_EMPTY_CELL.fullmatch, self.cells))

    @property
    def has_content(self) -> bool:
        return not (self.is_comment or self.is_horizontal_rule)


@dataclass(frozen=True)
class Dialect:
    separator: str
    comment: str | None = None  # the comment prefix; None for the defaults, "" for no comments

    @property
    def is_aligned(self) -> bool:
        """Whether whitespace separates the cells, instead of a delimiter character."""
        return self.separator in _ALIGNED_CELLS

    @cached_property
    def comment_pattern(self) -> str:
        """A pattern, valid in `re` and in Polars, that matches the start of a comment line."""
        if self.comment is None:
            return rf"^\s*(?:{_DEFAULT_COMMENT_PREFIX})"
        escaped = "".join(f"\\U{ord(character):08x}" for character in self.comment)
        return rf"^\s*{escaped}" if escaped else r"^[^\s\S]"

    def may_have_comments(self, data: bytes) -> bool:
        if self.comment is None:
            return any(byte in data for byte in _DEFAULT_COMMENT_BYTES)
        return bool(self.comment) and self.comment.encode() in data

    def parse_rows(self, lines: Sequence[str], first_line: int) -> Iterator[Row]:
        """Yield the rows that are not blank. A quoted cell may span several lines."""
        match_comment = re.compile(self.comment_pattern).match
        index = 0
        while index < len(lines):
            line, line_count = lines[index], 1
            is_comment = bool(match_comment(line)) and not _SPREADSHEET_ERROR.match(line)
            cells = self._split_line(line)
            has_open_quote = bool(cells) and cells[-1].endswith("\n") and not is_comment
            if has_open_quote:
                with suppress(csv.Error):
                    remaining_lines = (lines[i] + "\n" for i in range(index, len(lines)))
                    reader = self._create_csv_reader(remaining_lines, strict=True)
                    cells, line_count, has_open_quote = next(reader), reader.line_num, False
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield Row(first_line + index, cells, line, is_comment, has_open_quote)
            index += line_count

    def split_header(self, row: Row) -> Iterator[list[str]]:
        """Return the possible splits of `row` into column names, the most likely first."""
        text = re.sub(self.comment_pattern, "", row.text) if row.is_comment else row.text
        cells = [cell.strip() for cell in self._split_line(text)] if row.is_comment else row.cells
        splits = [cells]
        if self.is_aligned:
            splits.append(Dialect(WIDE_WHITESPACE)._split_line(text))
            if '"' not in text:
                splits.insert(0, _NAME_WITH_UNIT.findall(text))
        # A label may precede the names, as in "Data:  y  x".
        without_label = (names[1:] for names in splits if names and names[0].endswith(":"))
        return chain(without_label, splits)

    def _split_line(self, line: str) -> list[str]:
        """Return the cells of one line. The last ends in LF if its quote is not closed."""
        if self.is_aligned:
            content = _TRAILING_COMMENT.sub("", line) if "#" in line else line
            cells = _ALIGNED_CELLS[self.separator].findall(content)
            return [cell.strip('"') for cell in cells] if '"' in line else cells
        if '"' in line:
            with suppress(csv.Error):
                return next(self._create_csv_reader(iter([line + "\n"]), strict=False))
        return line.split(self.separator)

    def _create_csv_reader(self, lines: Iterator[str], strict: bool) -> Reader:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)


@dataclass(frozen=True)
class Body:
    """The shape of a table's data rows. A value is a number, a date or a clock time."""

    width: int
    value_columns: list[int]  # the indices of the columns that hold mostly values
    rows: list[Row]  # the sampled rows of this width with no text in those columns
    classifier: CellClassifier

    def get_value_cells(self, row: Row) -> list[str]:
        return [row.cells[index] for index in self.value_columns if index < len(row.cells)]

    def classify_value_cells(self, row: Row) -> list[bool | None]:
        """For each cell in a value column, return True (value), None (missing) or False (text)."""
        return [self.classifier.is_value(cell) for cell in self.get_value_cells(row)]

    def has_number_prefixes(self, row: Row) -> bool:
        """Whether every value cell starts like a number, as a malformed one such as 1.5x does."""
        return all(map(_NUMBER_PREFIX.match, self.get_value_cells(row)))

    def has_non_detects(self, row: Row) -> bool:
        """Whether a complete row has a cell such as "n.d.", and no other text, among its values."""
        texts = [c for c in self.get_value_cells(row) if self.classifier.is_value(c) is False]
        is_complete = len(row.cells) == self.width
        return is_complete and bool(texts) and all(map(_NON_DETECT.fullmatch, texts))

    def is_text_row(self, row: Row) -> bool:
        """Whether the row is prose, as opposed to values that are valid, missing or malformed."""
        classes = self.classify_value_cells(row)
        if True in classes:
            return False
        is_complete = len(classes) == len(self.value_columns)
        return not is_complete or (False in classes and not self.has_number_prefixes(row))

    def has_aligned_values(self, row: Row) -> bool:
        """Whether a row of another width differs only in the text after the last value column."""
        end = self.value_columns[-1] + 1
        return (
            len(row.cells) >= end
            and False not in self.classify_value_cells(row)
            and not any(map(self.classifier.is_value, row.cells[end:]))
        )

    def check_comment(self, row: Row) -> None:
        """Raise RowError if a comment could be a data row with a label such as "#7" or "% fat"."""
        if (
            self.classifier.options.comment is None
            and 0 not in self.value_columns
            and len(row.cells) == self.width
            and (label := _COMMENT_LIKE_LABEL.match(row.cells[0]))
            and _has_values_and_no_text(self.classify_value_cells(row))
        ):
            raise RowError(
                row.line,
                f"{quote_text(row.text.strip())} could be a row or a comment; to read it, use "
                f"{format_option('comment', '')}, and to skip it, "
                f"{format_option('comment', label[1])}",
            )


class ParsedHead(NamedTuple):
    """The first lines of a file, parsed with one dialect."""

    dialect: Dialect
    rows: list[Row]
    body: Body

    @property
    def score(self) -> tuple[int, bool]:
        """The number of data rows, then whether the row above them has the same width."""
        first_line = self.body.rows[0].line
        above = [row for row in self.rows if row.line < first_line and not row.is_horizontal_rule]
        return len(self.body.rows), bool(above) and len(above[-1].cells) == self.body.width


def detect_dialect(head: bytes, classifier: CellClassifier) -> ParsedHead | None:
    """Parse increasing samples of `head`, until most of a sample is data rather than preamble."""
    preamble_length = classifier.options.first_line or classifier.options.header or 0
    for line_count in _SAMPLE_LINE_COUNTS:
        lines = decode_lines(head, preamble_length + line_count)
        parsed = _select_dialect(lines, classifier)
        has_xy = parsed and len(parsed.body.value_columns) > 1
        data_row_count = len(parsed.body.rows) if parsed and has_xy else 0
        if len(lines) < preamble_length + line_count or data_row_count > line_count * 3 // 4:
            break
    return parsed


def _select_dialect(lines: Sequence[str], classifier: CellClassifier) -> ParsedHead | None:
    options = classifier.options

    def try_separators(separators: Sequence[str]) -> list[ParsedHead]:
        candidates = []
        for separator in separators:
            dialect = Dialect(separator, options.comment)
            rows = list(dialect.parse_rows(lines, 1))
            if body := _find_body(rows, classifier):
                candidates.append(ParsedHead(dialect, rows, body))
        return candidates

    if options.separator_character not in (None, " "):
        return next(iter(try_separators([options.separator_character])), None)

    text = "\n".join(lines)
    has_timestamps = ":" in text and re.search(rf"\b{_TIMESTAMP}", text) is not None
    modes = [WHITESPACE_WITH_TIMESTAMPS, WHITESPACE] if has_timestamps else [WHITESPACE]
    if "  " in text:
        modes.append(WIDE_WHITESPACE)
    aligned = max(try_separators(modes), key=lambda parsed: parsed.score, default=None)
    if options.separator:
        return aligned
    # A tab after a comma is padding, not a delimiter.
    delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in text.replace(",\t", ",")]
    delimited = [parsed for parsed in try_separators(delimiters) if parsed.body.width > 1]
    max_row_count = max((len(p.body.rows) for p in (*delimited, aligned) if p), default=0)
    for parsed in delimited:
        is_plausible = 2 * len(parsed.body.rows) > max_row_count
        if is_plausible and not (aligned and _is_aligned_better(parsed, aligned)):
            return parsed
    return aligned


def _is_aligned_better(delimited: ParsedHead, aligned: ParsedHead) -> bool:
    if delimited.dialect.separator == "\t":  # Tabs used for alignment give rows of varying width.
        return aligned.score > delimited.score
    # Splitting "0,5 1,5" at commas would give two numbers with text between them.
    value_count = len(delimited.body.value_columns)
    return (
        delimited.dialect.separator == ","
        and any(re.search(r",\S", row.text) for row in delimited.body.rows)
        and value_count < delimited.body.width
        and value_count <= len(aligned.body.value_columns)
        and aligned.body.width > 1
        and aligned.score >= delimited.score
    )


def _find_body(rows: Sequence[Row], classifier: CellClassifier) -> Body | None:
    min_line = classifier.options.min_data_line
    rows_by_width: defaultdict[int, list[tuple[Row, list[bool | None]]]] = defaultdict(list)
    width_scores: defaultdict[int, float] = defaultdict(float)
    for row in rows:
        if row.line >= min_line and not row.is_comment:
            classes = [classifier.is_value(cell) for cell in row.cells]
            if value_count := classes.count(True):
                rows_by_width[len(classes)].append((row, classes))
                width_scores[len(classes)] += value_count / (value_count + classes.count(False))
    if not width_scores:
        return None
    width = max(width_scores, key=lambda width: (width_scores[width], width))
    candidates = rows_by_width[width]
    # Use only the second half, because a preamble of the same width would be in the first.
    second_half = (classes for _, classes in candidates[(len(candidates) - 1) // 2 :])
    value_columns = [
        index
        for index, column in enumerate(zip(*second_half, strict=True))
        if column.count(True) >= max(column.count(False), 1)
    ]
    data_rows = [
        row
        for row, classes in candidates
        if _has_values_and_no_text([classes[index] for index in value_columns])
    ]
    return Body(width, value_columns, data_rows, classifier) if data_rows else None


def _has_values_and_no_text(classes: Sequence[bool | None]) -> bool:
    return True in classes and False not in classes
