"""Synthetic workbooks with formulas, merged cells, durations and hidden rows."""

import datetime as dt
import zipfile

import openpyxl
import polars as pl
import pytest

import polylsq as pls
from polylsq._input.files import open_table


@pytest.fixture
def save_workbook(tmp_path):
    def save_workbook(rows, merged=(), hidden=(), x_format=None):
        book = openpyxl.Workbook()
        sheet = book.active
        for row in rows:
            sheet.append(row)
        for cell_range in merged:
            sheet.merge_cells(cell_range)
        for number in hidden:
            sheet.row_dimensions[number].hidden = True
        for cell in sheet["A"][1:] if x_format else ():
            cell.number_format = x_format
        book.save(path := tmp_path / "book.xlsx")
        return path

    return save_workbook


def set_cached_values(path, value):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            for empty in (b"<v />", b"<v/>", b"<v></v>"):
                content = content.replace(empty, b"<v>%d</v>" % value)
            archive.writestr(name, content)


@pytest.mark.parametrize("placeholder", [None, 0])
def test_uncached_formulas_raise_only_when_used(save_workbook, placeholder):
    path = save_workbook([["t", "a", "b"], *([k, f"=A{k + 2}*2", 3 * k] for k in range(5))])
    if placeholder is not None:
        set_cached_values(path, placeholder)
    with pytest.raises(pls.DataError, match="3 columns that could be"):
        pls.fit(degree=1, data=path)
    with pytest.raises(pls.DataError, match="row 2: 'a' is a formula with no cached value"):
        pls.fit("t", "a", 1, data=path)
    assert pls.fit("t", "b", 1, data=path).coef.tolist() == [0, 3]
    assert pl.concat(open_table(path).read_raw_blocks())["a"].null_count() == 5


def test_cached_formulas_are_read(save_workbook):
    path = save_workbook([["t", "a"], *([k, "=3+4"] for k in range(5))])
    set_cached_values(path, 7)
    assert pls.fit(degree=1, data=path).coef.tolist() == [7, 0]


def test_merged_cells_apply_to_each_row(save_workbook):
    rows = [["a", "b"], [1, 1], [None, 3], [2, 3], [None, 5], [3, 6], [None, None]]
    path = save_workbook(rows, merged=["A2:A3", "A4:A5", "A6:A7"])
    fit = pls.fit("a", "b", 1, data=path)
    assert (fit.n, fit.coef.tolist()) == (5, [0, 2])
    with pytest.raises(pls.DataError, match="row 3: 'a' is merged"):
        pls.fit("b", "a", 1, data=path)


@pytest.mark.parametrize(
    ("start", "x_format"),
    [(45_000.25, "yyyy-mm-dd hh:mm:ss.000"), (0.5, "hh:mm:ss.000"), (2, "[h]:mm:ss.000")],
)
def test_submillisecond_steps_are_preserved(save_workbook, start, x_format):
    rows = [["t", "y"], *([start + k * 0.0004 / 86_400, k] for k in range(12))]
    fit = pls.fit(degree=1, data=save_workbook(rows, x_format=x_format))
    assert fit.coef[1] == pytest.approx(2500, rel=1e-14)


@pytest.mark.parametrize("x_format", [None, "h:mm"])
def test_negative_durations_keep_their_sign(save_workbook, x_format):
    rows = [["t", "y"], *([dt.timedelta(minutes=90 * k), 3 * k] for k in range(-3, 4))]
    path = save_workbook(rows, x_format=x_format)
    fit = pls.fit(degree=1, data=path, unit="h")
    assert (fit.n, fit.coef.tolist()) == (7, [0, 2])
    assert pl.concat(open_table(path).read_raw_blocks())["t"][0] == "-4:30:00"


def test_hidden_rows_are_read_and_noted(save_workbook):
    path = save_workbook([["x", "y"], *([k, k] for k in range(5))], hidden=[3, 4])
    assert pls.fit(degree=1, data=path).n == 5
    assert "2 hidden rows, first row 3" in " ".join(open_table(path).notes)
