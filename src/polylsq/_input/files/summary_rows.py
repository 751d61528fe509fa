"""Rejects summary rows: totals, means and extremes of the rows above them.

Their label is often in a column that the fit does not use, so they would be read as data. A row
is labelled if it has a word such as Total or Mean. A chunk is the text of a `RowBlock`.
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import polars as pl
from numpy.typing import NDArray

from polylsq._input.files.dialect import Dialect, Row
from polylsq._input.files.input_file import MAX_ASCII, Chunk, decode_lines, find_max_byte
from polylsq._input.files.options import ReadOptions, format_option
from polylsq._input.files.patterns import compile_lazily
from polylsq._input.files.table import RowBlock, RowError, quote_text

_MEAN_LABELS = "mean|average|avg|mittel(?:wert)?|durchschnitt|moyenne|promedio"
_LABELS = (
    "(?:sub|grand )?total(?:s|e|es)?|(?:zwischen|gesamt)?summe|sum(?:s|a|ma)?|somm[ae]|totaal"
    f"|(?:ins)?gesamt|{_MEAN_LABELS}"
)
_NON_ASCII_LABELS = "合計|合计|総計|總計|总计|小計|小计|平均|합계|평균|итого|всего|сумма|среднее"
_LABEL_IN_LINE = rf"(?i-u:\b(?:{_LABELS})\b)|(?i:{_NON_ASCII_LABELS})"
# "All" and "Overall" also name ordinary groups and occur in prose, so they must be a whole cell.
_ALL_LABEL_IN_LINE = r'(?im)(?:^|[,;|\t]|  ) *"?(?:over)?all:?"?(?: *(?:[,;|\t\r]|$)| +[-+.0-9])'
_ANY_LABEL_IN_LINE = f"{_LABEL_IN_LINE}|{_ALL_LABEL_IN_LINE}"
_LABEL_CELL = compile_lazily(
    rf"(?i)(?:{_LABELS}|{_NON_ASCII_LABELS}|median|std(?: ?dev)?|minimum|maximum):?"
)
_EXTREME_LABEL_CELL = compile_lazily(r"(?i)(?:min|max)[.:]?")
# A substring of each label. Polars finds these literals five times faster than the pattern above.
_LABEL_SUBSTRINGS = "ota|sum|Sum|omm|esamt|ean|verag|avg|Avg|ittel|chnitt|oyenn|romed|all|All"
_LABEL_LETTERS = b"amsAMS"  # every ASCII label has one, and a chunk of numbers has none
_TAIL_BYTES, _TAIL_LINES = 4096, 16  # how much of a table's end is searched for summary rows
_RELATIVE_TOLERANCE = 1e-3  # a total of unrounded values differs from that of the printed ones


@dataclass
class _RunningTotal:
    """The sum and count of one column's unlabelled rows, overall and up to the last label."""

    total: float = 0.0
    count: int = 0
    total_at_label: float = 0.0
    count_at_label: int = 0

    def add_values(self, values: NDArray[np.float64]) -> None:
        total, count = float(values.sum()), len(values)
        if not np.isfinite(total):
            finite = values[np.isfinite(values)]
            total, count = float(finite.sum()), len(finite)
        self.total += total
        self.count += count

    def match_summaries(
        self, values: NDArray[np.float64], is_labelled: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Return whether each labelled row holds the sum (index 0) or mean (index 1) of others.

        The others are all rows above it, or its section: the rows since the previous label.
        """
        is_counted = ~is_labelled & np.isfinite(values)
        totals = self.total + np.cumsum(np.where(is_counted, values, 0))[is_labelled]
        counts = self.count + np.cumsum(is_counted)[is_labelled]
        # Consecutive labelled rows describe the same section.
        previous = np.searchsorted(counts, counts)
        section_totals = totals - np.append(self.total_at_label, totals)[previous]
        section_counts = counts - np.append(self.count_at_label, counts)[previous]
        self.total_at_label, self.count_at_label = totals[-1], counts[-1]

        labelled_values = values[is_labelled]
        tolerance = np.maximum(
            _estimate_rounding_error(labelled_values), _RELATIVE_TOLERANCE * abs(labelled_values)
        )
        matches = np.zeros((2, len(labelled_values)), np.bool_)
        for total, count in ((totals, counts), (section_totals, section_counts)):
            error = abs(labelled_values - np.stack([total, total / count]))
            matches |= (count > 1) & (error <= tolerance)
        return matches


@dataclass(frozen=True)
class _Statistics:
    """The sum, count and extremes of one column's values, without NaN."""

    total: float = 0.0
    count: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf

    def merge_values(self, values: NDArray[np.float64], needs_extremes: bool = True) -> _Statistics:
        if np.isnan(total := values.sum()):
            values = values[~np.isnan(values)]
            total = values.sum()
        candidates = values if needs_extremes else values[:0]
        return _Statistics(
            self.total + float(total),
            self.count + len(values),
            float(candidates.min(initial=self.minimum)),
            float(candidates.max(initial=self.maximum)),
        )


class SummaryDetector:
    """Checks the blocks of one pass, in order."""

    def __init__(self, options: ReadOptions) -> None:
        self._last_line = options.last_line
        self._totals: defaultdict[int, _RunningTotal] = defaultdict(_RunningTotal)
        self._last_chunks: deque[Chunk] = deque(maxlen=2)
        self._last_block: RowBlock | None = None
        self._ratings: set[str] = set()
        self._statistics: defaultdict[int, _Statistics] = defaultdict(_Statistics)

    @np.errstate(all="ignore")
    def check_block(self, chunk: Chunk, block: RowBlock) -> None:
        """Raise RowError for a labelled row that summarizes the rows above it."""
        self._retain_block(chunk, block)
        is_labelled = _find_labelled_rows(chunk, block)
        # x is skipped: a counter such as 1, 2, 3 equals its own sum by coincidence.
        for index, column in enumerate(block.values[1:] or block.values):
            if column.dtype != np.float64:
                continue
            if is_labelled is not None:
                matches = self._totals[index].match_summaries(column, is_labelled)
                lines = np.asarray(block.lines)[is_labelled]
                is_match = matches.any(0)
                for cells in block.predictors:
                    is_match &= ~self._find_ratings(cells.filter(is_labelled), matches[1])
                for row in np.flatnonzero(is_match):
                    line, is_mean = int(lines[row]), matches[1, row]
                    text = decode_lines(chunk.skip_to_line(line).data, 1)[0]
                    # A rating such as "average" can equal the sum by coincidence.
                    if line != self._last_line and (is_mean or not _has_only_mean_labels(text)):
                        raise RowError(
                            line,
                            f"{quote_text(text)} is a row of totals or means of the rows above it; "
                            f"delete it, skip lines that start with its label with "
                            f"{format_option('comment')}, end the table with "
                            f"{format_option('last_line', line - 1)}, or keep every row with "
                            f"{format_option('comment', '')}",
                        )
            self._totals[index].add_values(column if is_labelled is None else column[~is_labelled])

    @np.errstate(all="ignore")
    def check_trailing_rows(self, dialect: Dialect) -> None:
        """Raise RowError if the table ends with Min or Max rows, or with unlabelled column sums."""
        if (block := self._last_block) is None or self._last_line:
            return
        for key in block.keys:
            if not key[-1] or _EXTREME_LABEL_CELL.fullmatch(key[-1].strip()):
                return  # The last row forms a group of its own.
        tail = [row for chunk in self._last_chunks for row in _parse_tail(chunk, dialect)]
        tail = [row for row in tail if row.line <= block.lines[-1]]
        if len(tail) < 2:
            return
        extremes = list(
            takewhile(lambda row: any(map(_EXTREME_LABEL_CELL.fullmatch, row.cells)), tail[::-1])
        )
        if 0 < len(extremes) <= 2:
            summary, is_summary = extremes[-1], self._match_extreme(block, extremes[0].cells)
        else:
            cell_pairs = zip(tail[-2].cells, tail[-1].cells, strict=False)
            has_empty_label = any(preceding and not cell for preceding, cell in cell_pairs)
            summary, is_summary = tail[-1], has_empty_label and self._match_sums(block)
        if is_summary:
            raise RowError(
                summary.line,
                f"{quote_text(summary.text)} is a row of totals or extremes of the rows above it; "
                f"exclude it with {format_option('last_line', summary.line - 1)}, or keep it "
                f"with {format_option('last_line', tail[-1].line)}",
            )

    def _find_ratings(self, cells: pl.Series, is_mean: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return a mask of a covariate's cells that are a level such as "average".

        Some of such a level's rows equal a mean by chance, whereas all rows of means do.
        """
        for level in cells.unique().drop_nulls():
            if _has_only_mean_labels(level):
                is_level = cells.eq_missing(level).to_numpy()
                if np.count_nonzero(~is_mean[is_level]) > max(2, is_level.sum() / 4):
                    self._ratings.add(level)
        return cells.is_in(list(self._ratings)).fill_null(False).to_numpy()

    def _retain_block(self, chunk: Chunk, block: RowBlock) -> None:
        """Keep the last block, and reduce the previous one to its statistics."""
        if not len(block.lines):
            return
        for index, column in enumerate(self._last_block.values[:2] if self._last_block else ()):
            if column.dtype == np.float64:
                is_y = index == min(1, len(block.values) - 1)
                self._statistics[index] = self._statistics[index].merge_values(column, is_y)
        self._last_chunks.append(chunk)
        # The consumer may replace items of `values`, so the list is copied.
        self._last_block = replace(block, values=list(block.values))

    def _match_extreme(self, block: RowBlock, cells: Sequence[str]) -> bool:
        """Whether the last y repeats the minimum or maximum that the label in `cells` names."""
        index = min(1, len(block.values) - 1)
        if (column := block.values[index]).dtype != np.float64:
            return False
        preceding = self._statistics[index].merge_values(column[:-1])
        is_minimum = next(filter(_EXTREME_LABEL_CELL.fullmatch, cells)).lower().startswith("min")
        extreme = preceding.minimum if is_minimum else preceding.maximum
        return preceding.count > 1 and math.isclose(column[-1], extreme)

    def _match_sums(self, block: RowBlock) -> bool:
        """Whether the last x and the last y are both the sums of their columns."""
        for index, column in enumerate(block.values[:2]):
            if column.dtype != np.float64:
                return False
            preceding = self._statistics[index].merge_values(column[:-1])
            is_sum = math.isclose(column[-1], preceding.total, rel_tol=_RELATIVE_TOLERANCE)
            if preceding.count < 2 or not is_sum:
                return False
        return len(block.values) > 1


def _parse_tail(chunk: Chunk, dialect: Dialect) -> list[Row]:
    """Return the last rows of `chunk`, without comments."""
    tail = chunk.data[-_TAIL_BYTES:].split(b"\n", len(chunk.data) > _TAIL_BYTES)[-1]
    lines = decode_lines(tail)[-_TAIL_LINES:]
    return [r for r in dialect.parse_rows(lines, chunk.lines.stop - len(lines)) if not r.is_comment]


def check_trailing_labels(chunks: Sequence[Chunk], dialect: Dialect, options: ReadOptions) -> None:
    """Raise RowError if only the last rows are labelled, whichever statistic they hold.

    `chunks` are the last two, because the last may have no other rows.
    """
    data = b"".join(chunk.data[-_TAIL_BYTES - 1 :] for chunk in chunks)
    rows = _parse_tail(chunks[-1]._replace(data=data), dialect)
    labelled = [row for row in rows if any(map(_LABEL_CELL.fullmatch, row.cells))]
    if options.last_line or len(labelled) == len(rows) or labelled != rows[-len(labelled) :]:
        return
    raise RowError(
        labelled[0].line,
        f"{quote_text(labelled[0].text)} looks like a row of totals; exclude it with "
        f"{format_option('last_line', labelled[0].line - 1)}, or keep it with "
        f"{format_option('last_line', labelled[-1].line)}",
    )


def _find_labelled_rows(chunk: Chunk, block: RowBlock) -> NDArray[np.bool_] | None:
    """Return a mask of the rows with a label outside their group keys, or None if there is none."""
    if not _has_label(chunk.data):
        return None
    lines = pl.Series([chunk.data]).cast(pl.String).str.split("\n").explode()
    indices = np.asarray(block.lines, np.int64) - chunk.lines.start
    is_labelled: NDArray[np.bool_] = lines.str.contains(_LABEL_IN_LINE).to_numpy()[indices]
    # Consecutive rows labelled All are a group with that name.
    is_all = np.pad(lines.str.contains(_ALL_LABEL_IN_LINE).to_numpy()[indices], 1)
    is_labelled |= is_all[1:-1] & ~is_all[:-2] & ~is_all[2:]
    for key in block.keys:  # A row with a label in its key forms a separate group.
        is_labelled &= ~key.str.contains(_ANY_LABEL_IN_LINE).fill_null(False).to_numpy()
    return is_labelled if is_labelled.any() else None


def _has_only_mean_labels(text: str) -> bool:
    labels = re.findall(rf"(?i)\b(?:{_LABELS})\b", text)
    return bool(labels) and all(re.fullmatch(_MEAN_LABELS, label.lower()) for label in labels)


def _has_label(data: bytes) -> bool:
    max_byte = find_max_byte(data)
    is_ascii = max_byte <= MAX_ASCII
    if is_ascii and not any(letter <= max_byte and letter in data for letter in _LABEL_LETTERS):
        return False
    substrings = f"{_LABEL_SUBSTRINGS}|{_LABEL_SUBSTRINGS.upper()}"
    if not is_ascii:
        substrings += f"|(?i:{_NON_ASCII_LABELS})"
    # Polars treats a series of length 1 as a scalar, and copies it several times per operation.
    text = pl.Series([data, b""]).cast(pl.String)
    return all(text.str.contains(pattern).any() for pattern in (substrings, _ANY_LABEL_IN_LINE))


def _estimate_rounding_error(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return half a unit in the last decimal place of each value, down to six places."""
    error = np.zeros_like(values)
    for decimals in range(6, -1, -1):
        error[np.round(values, decimals) == values] = 0.5 * 10.0**-decimals
    return error
