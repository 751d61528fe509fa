"""A self-contained HTML document, for screens and for print. Every text argument is escaped."""

import base64
import html
import io
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

lazy import matplotlib as mpl
lazy from matplotlib.figure import Figure

from polylsq._core.filesystem import PathName, check_writable
from polylsq._output.formatting import ELLIPSIS, Page, Rows, escape_unprintable

_GENERATOR_TAG = '<meta name="generator" content="polylsq">'
_HEAD = f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
{_GENERATOR_TAG}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
"""
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1b1b; background: #fff; max-width: 52em;
  margin: 0 auto; padding: 1em; overflow-wrap: anywhere }
h1 { font-size: 1.6em; margin-bottom: .2em }
h2 { font-size: 1.25em; margin: 1.6em 0 .5em; border-bottom: 1px solid #999 }
h3 { font-size: 1.05em; margin: 1.4em 0 .4em }
p { margin: .5em 0 }
code { font: .9em ui-monospace, monospace }
.note { color: #555; font-size: .9em }
.warning { border-left: 4px solid #b71c1c; background: #fdf0ef; padding: .4em .7em }
.table { overflow-x: auto; margin: .7em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15em .6em; text-align: right; vertical-align: top; overflow-wrap: normal }
th { border-bottom: 1px solid #555; vertical-align: bottom }
td { border-bottom: 1px solid #e2e2e2; white-space: nowrap }
.text { text-align: left }
.words { white-space: normal }
.long { overflow-wrap: anywhere; min-width: 6em }
dl { display: grid; grid-template-columns: fit-content(50%) 1fr; gap: .15em 1em; margin: .7em 0 }
dt { font-weight: 600 }
dd { margin: 0 }
figure { margin: 1em 0 }
img { display: block; max-width: 100%; margin: 0 auto }
.narrow-note { display: none }
@media screen and (max-width: 32em) {
  table { font-size: .75em }
  th, td { padding: .15em .3em }
  .row-note { display: none }
  .narrow-note { display: table-row; font-style: italic }
  tr:has(+ .narrow-note) td { border-bottom: none }
}
@page { margin: 16mm; @bottom-right { content: counter(page) " / " counter(pages);
  font: 8pt sans-serif } }
@media print {
  body { font-size: 9.5pt; max-width: none; padding: 0 }
  .table { overflow: visible }
  .wide td, .wide th { font-size: 7.5pt; padding: .15em .3em }
  h1, h2, h3, .caption { break-after: avoid }
  .new-page { break-before: page }
  figure, tr, dl, .warning, .short { break-inside: avoid }
  img { max-height: 120mm }
}
"""
_NUMBERS_PATTERN = re.compile(r"[\d\s.,<%±e+-]*")
_MAX_SINGLE_PAGE_ROWS = 16  # a table of at most this many rows is printed on one page
_MAX_UNWRAPPED_LENGTH = 16  # of a word in a cell, unless it is a number
_MAX_PRINTED_WIDTH = 85  # in characters: a wider table is printed in a smaller font


class Document:
    """`aliases` maps each file path that a message may quote to the name that replaces it."""

    def __init__(self, title: str, aliases: Mapping[str, str]) -> None:
        self._parts: list[str] = []
        self._aliases = {
            escape_unprintable(path): escape_unprintable(name)
            for path, name in aliases.items()
            if path != name
        }
        paths = sorted(self._aliases, key=len, reverse=True)
        self._path_pattern = re.compile("|".join(map(re.escape, paths))) if paths else None
        self._title = self._escape_text(title)
        self.add_heading(title, 1)

    def add_heading(self, text: str, depth: int, starts_page: bool = False) -> None:
        style = _format_class("new-page" * starts_page)
        self._parts.append(f"<h{depth}{style}>{self._escape_text(text)}</h{depth}>")

    def add_paragraph(self, text: str, style: str = "") -> None:
        """`style` is "note", "warning", or "caption" for text that introduces a table."""
        self._parts.append(f"<p{_format_class(style)}>{self._escape_text(text)}</p>")

    def add_warnings(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.add_paragraph(f"WARNING: {text}", "warning")

    def add_definitions(self, items: Iterable[tuple[str, str]], is_code: bool = False) -> None:
        template = "<dt>{}</dt><dd><code>{}</code></dd>" if is_code else "<dt>{}</dt><dd>{}</dd>"
        if lines := [template.format(*map(self._escape_text, item)) for item in items]:
            self._parts += ["<dl>", *lines, "</dl>"]

    def add_table(self, rows: Rows, label_count: int = 1, has_notes: bool = False) -> None:
        """The first `label_count` columns, and with `has_notes` the last, hold text."""
        if has_notes and not any(row[-1].strip() for row in rows[1:]):
            rows, has_notes = [row[:-1] for row in rows], False
        note_index = len(rows[0]) - 1 if has_notes else None

        def format_row(tag: str, row: Sequence[str]) -> str:
            cells = []
            for index, text in enumerate(row):
                style = _choose_cell_style(text, index < label_count or index == note_index)
                style += " row-note" * (index == note_index)
                content = self._escape_text(text.strip()).replace("± ", "<wbr>± ")
                cells.append(f"<{tag}{_format_class(style)}>{content}</{tag}>")
            line = f"<tr>{''.join(cells)}</tr>"
            if has_notes and (note := self._escape_text(row[-1].strip())):
                # A narrow screen cannot fit the last column, and shows this row instead.
                line += f'<tr class="narrow-note"><td class="words" colspan="{note_index}">'
                line += f"{note}</td></tr>"
            return line

        width = sum(max(map(len, column)) + 2 for column in zip(*rows, strict=True))
        style = "table" + " short" * (len(rows) <= _MAX_SINGLE_PAGE_ROWS)
        self._parts += [
            f"<div{_format_class(style + ' wide' * (width > _MAX_PRINTED_WIDTH))}><table>",
            f"<thead>{format_row('th', rows[0])}</thead><tbody>",
            *(format_row("td", row) for row in rows[1:]),
            "</tbody></table></div>",
        ]
        if any(row[0] == ELLIPSIS and not any(row[1:]) for row in rows):
            self.add_paragraph(f"The rows at {ELLIPSIS} are omitted.", "note")

    def add_page(self, page: Page) -> None:
        """The formulas, tables and summary of `page`, without its title and warnings."""
        self._parts += [f"<p><code>{self._escape_text(t)}</code></p>" for t in page.list_formulas()]
        for rows in page.build_tables():
            self.add_table(rows, page.label_column_count)
        self.add_definitions([*page.build_summary(), *page.noise_summary])

    def add_figure(self, figure: Figure, description: str) -> None:
        """Embed `figure` as an SVG image, whose text the browser draws in its own fonts."""
        buffer = io.BytesIO()
        # The salt and the omitted date make the output reproducible.
        settings = mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "polylsq"})
        with settings, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
        source = f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        self._parts.append(
            f'<figure><img alt="{self._escape_text(description)}" src="{source}"></figure>'
        )

    def format_html(self) -> str:
        head = f"{_HEAD}<title>{self._title}</title>\n<style>{_STYLE}</style>\n</head>"
        return "\n".join([head, "<body>", *self._parts, "</body>", "</html>", ""])

    def _escape_text(self, text: str) -> str:
        text = escape_unprintable(text)
        if self._path_pattern:
            text = self._path_pattern.sub(lambda match: self._aliases[match[0]], text)
        return html.escape(text)


def _choose_cell_style(text: str, is_left_aligned: bool) -> str:
    """A line may break within text, but never within a number."""
    style = "text" * is_left_aligned
    if _NUMBERS_PATTERN.fullmatch(text):
        return style
    return style + " words" + " long" * (max(map(len, text.split())) > _MAX_UNWRAPPED_LENGTH)


def _format_class(style: str) -> str:
    return f' class="{" ".join(style.split())}"' if style else ""


def check_report_path(path: PathName, overwrite: bool = False) -> None:
    """Raise unless `path` is an HTML file that is new, is an earlier report or may be replaced."""
    target = Path(path)
    if target.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"a report needs a name that ends in .html or .htm, not {target}")
    check_writable(target)
    if overwrite or not target.exists():
        return
    with target.open("rb") as file:
        head = file.read(len(_HEAD))
    if head and _GENERATOR_TAG.encode() not in head:
        raise ValueError(
            f"{target} exists and is not a polylsq report; choose another name, or replace it "
            "with overwrite=True (--overwrite)"
        )
