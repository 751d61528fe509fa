"""Text for reports: escaping, number formatting, and the page layout as plain text or HTML."""

import decimal
import html
import math
import textwrap
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from polylsq._core.dataset import Array

Rows = Sequence[Sequence[str]]
Summary = list[tuple[str, str]]  # the label and text of each line below a report's table

ELLIPSIS = "..."
LINE_WIDTH = 100
_HEAD_ROWS = 5


def escape_unprintable(text: str) -> str:
    """Escape non-printable characters, so that user text cannot control a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def truncate_text(text: str, max_length: int = 32) -> str:
    """Escape `text` and elide its middle, as long names tend to differ at the start or end."""
    half = (max_length - len(ELLIPSIS)) // 2
    return escape_unprintable(
        text if len(text) <= max_length else text[:half] + ELLIPSIS + text[-half:]
    )


def format_number(value: float, digits: int = 6) -> str:
    """Round to `digits` significant digits, without trailing zeros. An int is not rounded."""
    if isinstance(value, int) or not math.isfinite(value):
        return str(value)
    shortest = repr(float(f"{value:.{min(max(digits, 1), 17) - 1}e}") + 0.0)
    return shortest.removesuffix(".0")


def format_exactly(number: Fraction | float) -> str:
    """As an integer if it fits int64, and otherwise as the nearest float."""
    is_int64 = number == int(number) and -(2**63) < number < 2**63
    return str(int(number)) if is_int64 else format_number(float(number), 17)


def format_to_tolerance(value: float, tolerance: float) -> str:
    """Use the fewest digits that keep the rounding error below `tolerance`."""
    if not (value and math.isfinite(value) and 0 < tolerance < math.inf):
        return format_number(value, 17)
    return format_number(value, _get_exponent(value) - _get_exponent(tolerance) + 1)


def format_value_and_error(value: float, error: float) -> tuple[str, str]:
    """Round `error` to two significant digits, and `value` to the same decimal place."""
    if not (0 < error < math.inf and math.isfinite(value)):
        return format_number(value, 15), format_number(error)
    last_exponent = _get_exponent(float(f"{error:.1e}")) - 1
    first_exponent = _get_exponent(max(abs(value), error))
    if first_exponent - last_exponent > 15:
        return format_number(value, 17), f"{error:.1e}"
    if last_exponent <= 4 and first_exponent >= -4:
        decimals = max(-last_exponent, 0)
        value, error = round(value, -last_exponent) + 0.0, round(error, -last_exponent)
        return f"{value:.{decimals}f}", f"{error:.{decimals}f}"
    digits = _get_exponent(value) - last_exponent if value else 0
    return f"{value:.{max(digits, 0)}e}", f"{error:.1e}"


def format_coefficient(value: float, error: float) -> tuple[str, str]:
    """As `format_value_and_error`, but `value` keeps at least three significant digits."""
    value_text, error_text = format_value_and_error(value, error)
    is_rounded = value and math.isfinite(value) and 0 < error < math.inf
    if not is_rounded or _get_exponent(value) > _get_exponent(float(error_text)):
        return value_text, error_text
    scientific = f"{value:.2e}"
    exponent = _get_exponent(float(scientific))
    if "e" in error_text or exponent < -4:
        return scientific, error_text
    return f"{float(scientific):.{max(2 - exponent, 0)}f}", error_text


def format_upper_bound(error: float, limit: float | None = None) -> str:
    """Round `error` up to two digits, or to more if two would take it past `limit`."""
    for digits in range(2, 17):
        context = decimal.Context(digits, decimal.ROUND_CEILING)
        rounded = float(context.create_decimal(repr(error)))
        if limit is None or rounded <= limit or error > limit:
            return format_number(rounded, digits)
    return repr(error)


def format_level(level: float) -> str:
    return f"{format_number(100 * level, 12)}%"


def format_p_value(p: float) -> str:
    return "" if math.isnan(p) else "<1e-16" if p < 1e-16 else f"{p:#.2g}"


def format_r2(r2: float) -> str:
    """Use enough digits to distinguish `r2` from 1."""
    return format_to_tolerance(r2, min(1e-4, (1 - r2) / 10)) if r2 > 1e-3 else format_number(r2, 2)


def _get_exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def select_head_and_tail(row_count: int) -> Array:
    """The indices of the rows to print of a table with `row_count` rows."""
    if row_count <= 2 * _HEAD_ROWS + 2:
        return np.arange(row_count)
    return np.append(np.arange(_HEAD_ROWS), np.arange(row_count - _HEAD_ROWS, row_count))


def insert_ellipsis_row(rows: list[list[str]], row_count: int) -> list[list[str]]:
    """Mark where `select_head_and_tail` omitted rows, if it did."""
    if len(rows) == row_count:
        return rows
    return [*rows[:_HEAD_ROWS], [ELLIPSIS] + [""] * (len(rows[0]) - 1), *rows[_HEAD_ROWS:]]


def format_table(rows: Rows, left_columns: int = 1) -> str:
    """Left-align the first `left_columns` columns, and right-align the others."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{'<' if index < left_columns else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("   ".join(map(format, row, specs, strict=True)).rstrip() for row in rows)


class Page:
    """The layout of every report: warnings, a title, formulas, tables and a summary."""

    label_column_count = 1  # the table's leading text columns
    findings: Sequence[str] = ()  # warnings from the residual diagnostics
    noise_summary: Sequence[tuple[str, str]] = ()  # summary lines about the noise model and checks

    def format_title(self) -> str:
        raise NotImplementedError

    def build_rows(self) -> Rows:
        """The table, starting with its header."""
        raise NotImplementedError

    def build_tables(self) -> list[Rows]:
        return [self.build_rows()]

    def list_result_warnings(self) -> list[str]:
        return []

    def list_formulas(self) -> list[str]:
        return []

    def build_summary(self) -> Summary:
        return []

    def list_all_warnings(self) -> list[str]:
        return [*self.list_result_warnings(), *self.findings]

    def format_text(self) -> str:
        wrapper = textwrap.TextWrapper(LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        warnings = [wrapper.fill(f"WARNING: {text}") for text in self.list_all_warnings()]
        summary = [*self.build_summary(), *self.noise_summary]
        sections = [
            "\n".join([*warnings, self.format_title()]),
            "\n".join(self.list_formulas()),
            *(format_table(rows, self.label_column_count) for rows in self.build_tables()),
            "\n".join(f"{label:<7}{text}" for label, text in summary),
        ]
        return "\n\n".join(filter(None, sections))

    def format_html(self) -> str:
        def fill_template(template: str, texts: Sequence[str]) -> str:
            return "".join(template.format(html.escape(text)) for text in texts)

        def format_html_table(header: Sequence[str], *rows: Sequence[str]) -> str:
            lines = [
                fill_template("<th>{}</th>", header),
                *(fill_template("<td>{}</td>", row) for row in rows),
            ]
            return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"

        summary = [*self.build_summary(), *self.noise_summary]
        summary_lines = (f"<b>{label}</b> {html.escape(text)}" for label, text in summary)
        sections = [
            fill_template(
                '<p style="color:#c62828"><b>WARNING:</b> {}</p>', self.list_all_warnings()
            ),
            fill_template("<p><b>{}</b></p>", [self.format_title()]),
            fill_template("<p><code>{}</code></p>", self.list_formulas()),
            *(format_html_table(*rows) for rows in self.build_tables()),
            f"<p>{'<br>'.join(summary_lines)}</p>",
        ]
        # These classes stop notebooks from typesetting a name with dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(sections)}</div>'
