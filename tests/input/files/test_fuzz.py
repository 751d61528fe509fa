"""Seeded synthetic files with random corruption."""

import random

import pytest

from polylsq._core.errors import DataError
from polylsq._input.files import splitter

CELLS = [
    ["1", "-2.5", "3e4", "NA", "0.125"],
    ["1,5", "2", "1.234", "1.234,5"],
    ["2024-01-31", "2024-01-31 10:00:00", "13/01/2024", "2024-01-31T10:00Z"],
    ["12:30:05", "1:02"],
    ["1700000000000000001", "7"],
    ["a", "New York", '"b, c"', "", "é", '"d\ne"'],
]
CORRUPTIONS = [
    *',;\t "#%\n\r-.:|e0\x0c\u00a0',
    "\n\n",
    "---",
    "\n# x\n",
    "Total",
    "inf",
    '""',
    "\n,\n",
]
OPTIONS = [
    *({"header": 0}, {"header": 2}, {"first_line": 3}, {"last_line": 4}, {"comment": ""}),
    *({"separator": ","}, {"separator": "space"}, {"decimal": ","}, {"date_order": "mdy"}),
    *({"date_format": "%Y-%m-%d"}, {"missing_values": ("1", -1)}, *[{}] * 15),
]


def generate_corrupt_file(rng):
    separator = rng.choice([",", ";", "\t", " ", "  ", ", ", "|"])
    columns = [rng.sample(rng.choice(CELLS), 2) for _ in range(rng.randint(1, 4))]
    rows = [["t", "v", "w", "z"][: len(columns)]] * rng.randint(0, 2)
    rows += [[rng.choice(cells) for cells in columns] for _ in range(rng.randint(0, 9))]
    text = "".join(separator.join(row) + "\n" for row in rows)
    for _ in range(rng.choice([0, 1, 1, 2, 8])):
        position = rng.randint(0, len(text))
        text = text[:position] + rng.choice(CORRUPTIONS) + text[position + rng.randint(0, 2) :]
    return text, rng.choice(OPTIONS)


def read_outcomes(open_content, content, options):
    """Return the values and raw text of each column, or "rejected" where reading raises."""
    try:
        table = open_content(content, **options)
    except DataError:
        return "rejected"
    outcomes = []
    for column in table.columns:
        try:
            blocks = table.read_blocks([column], table.columns[-1:])
            rows = [(str(r.values[0].tolist()), list(r.keys[0]), list(r.lines)) for r in blocks]
            outcomes.append((rows, [frame.rows() for frame in table.read_raw_blocks()]))
        except DataError:
            outcomes.append("rejected")
    return outcomes


@pytest.mark.parametrize("seed", range(4))
def test_fast_path_matches_row_by_row_parser_on_corrupt_files(seed, open_content, monkeypatch):
    rng = random.Random(seed)
    for _ in range(75):
        content, options = generate_corrupt_file(rng)
        fast = read_outcomes(open_content, content, options)
        with monkeypatch.context() as patch:
            patch.setattr(splitter, "parse_rectangular", lambda *_: None)
            assert fast == read_outcomes(open_content, content, options), (content, options)
