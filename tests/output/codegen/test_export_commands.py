"""`polylsq approximate` and `polylsq export`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from exported import parse_stated_error, run_exported, run_python

import polylsq as pls

X = np.linspace(1, 5, 41)
Y = np.log(X)


@pytest.fixture(autouse=True)
def input_files(working_directory):
    pd.DataFrame({"volts": X, "level": Y}).to_csv("table.csv", index=False)
    pls.fit(X, Y, 3).save("saved")


def test_export_writes_inverse_on_x_range(run_cli):
    text = run_cli("export saved --to python --inverse --x-range 2,").stdout
    fit = pls.load("saved")
    assert text == fit.export("python", inverse=True, x_range=(2, 5))
    assert abs(run_python(text, fit(3.0)) - 3) <= parse_stated_error(text)


def test_report_matches_library(run_cli):
    curve = pls.approximate(data="table.csv", max_error=1e-3)
    assert run_cli("approximate table.csv --max-error 1e-3").stdout == f"{curve}\n"


def test_approximate_writes_json_and_plot_from_stdin(run_cli):
    arguments = "approximate - -d 2 --x-range 2,4 --origin 3 --json --to c --plot out.svg"
    actual = json.loads(run_cli(arguments, input=Path("table.csv").read_text()).stdout)
    curve = pls.approximate(data="table.csv", degree=2, x_range=(2, 4), origin=3, dtype="float64")
    assert actual == {
        **{"degree": 2, "max_error": curve.max_error, "dtype": "float64", "origin": 3, "unit": 1},
        **{"x": "volts", "y": "level", "x_range": [2, 4], "n": 21, "n_dropped": 0},
        **{"coef": curve.coef.tolist(), "code": curve.export("c").rstrip()},
    }
    assert "<svg" in Path("out.svg").read_text()


@pytest.mark.parametrize("to", ["c", "c --dtype float32", "python", "excel", "latex"])
def test_exported_code_meets_max_error(run_cli, to, tmp_path):
    text = run_cli(f"approximate table.csv --max-error 1e-5 --name level --to {to}").stdout
    errors = run_exported(to.split()[0], text.rstrip(), X, tmp_path) - Y
    assert np.abs(errors).max() <= parse_stated_error(text) <= 1e-5


def test_knot_count_gives_pieces(run_cli, tmp_path):
    arguments = "approximate table.csv --max-error 1e-3 -d 2 --knot-count auto"
    actual = json.loads(run_cli(f"{arguments} --json --to c --plot out.svg").stdout)
    curve = pls.approximate(
        data="table.csv", degree=2, max_error=1e-3, knot_count="auto", dtype="float64"
    )
    assert (actual["knots"], actual["coef"]) == (curve.knots.tolist(), curve.coef.tolist())
    assert np.abs(run_exported("c", actual["code"], X, tmp_path) - Y).max() <= 1e-3
    assert f"degree 2 in {len(curve.pieces)} pieces" in actual["code"]
    assert "<svg" in Path("out.svg").read_text()


def test_warnings_go_to_stderr(run_cli):
    result = run_cli(
        "approximate - -d 3 --to python --missing-values=",
        input="x,y\n1,1\n2,\n3,2\n4,7\n5,1\n999,3\n",
    )
    assert run_python(result.stdout, 999.0) == pytest.approx(3)
    assert "rows dropped as missing: 1" in result.stderr
    assert "may oscillate" in result.stderr


@pytest.mark.parametrize("language", ["c", "python", "excel", "latex"])
def test_export_matches_library(run_cli, language):
    text = pls.fit(X, Y, 3).derivative().export(language, "slope")
    result = run_cli(f"export saved --to {language} --name slope --derivative 1")
    assert result.stdout == text.rstrip() + "\n"


@pytest.mark.parametrize(
    ("keys", "key_arguments"),
    [
        (["a", "b"], "--key b"),
        (["184", "0184"], "--key 0184"),
        ([1, 2], "--key 2"),
        ([0.5, 2.0], "--key 2"),
        (pd.date_range("2024-01-01", periods=2, tz="Europe/Paris"), "--key 2024-01-01T23:00Z"),
        ([False, True], "--key true"),
        (np.array(["2024-01-01", "2024-01-02"], "M8[D]"), "--key 2024-01-02"),
        (np.array(["2024-01-01", "2024-01-02"], "M8[s]"), "--key 2024-01-02"),
        (np.array(["2024-01-01", "2024-01-01T06:30"], "M8[s]"), "--key 2024-01-01T06:30"),
    ],
)
def test_key_selects_group(run_cli, keys, key_arguments):
    pls.fit([0, 1, 0, 1], [0, 0, 1, 3], 1, by=np.repeat(keys, 2)).save("groups")
    assert run_python(run_cli(f"export groups --to python {key_arguments}").stdout, 0.5) == 2


def test_key_selects_by_two_columns_or_series_index(run_cli):
    frame = pd.DataFrame({"x": [0, 1, 0, 1, 0], "y": [0, 0, 1, 3, 0], "k": [1, 1, 2, 2, 3]})
    pls.fit("x", "y", 1, data=frame.assign(site="n"), by=["site", "k"]).save("groups")
    assert run_python(run_cli("export groups --to python --key n --key 2").stdout, 0.5) == 2
    assert "for site and then for k: n 1, n 2" in run_cli("export groups --to c --key n", 2).stderr
    assert "needs 2" in run_cli("export groups --to c --key n --key 3", 1).stderr
    pls.fit([0, 1], [[0, 1], [0, 3]], 1).save("series")
    assert run_python(run_cli("export series --to python --key 1").stdout, 0.5) == 2


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("approximate table.csv", 2, "either --max-error"),
        ("approximate table.csv --max-error -1", 2, "must be positive"),
        ("approximate table.csv -d 2 --name f", 2, "choose a language with --to"),
        ("approximate table.csv -d 2 --dtype half", 2, "dtype must be one of"),
        ("approximate table.csv -d 2 --to c --name int", 2, "reserved"),
        ("approximate table.csv --max-error 1e-9 --dtype float32 --plot out.svg", 1, "best found"),
        ("approximate absent.csv -d 2", 1, "absent.csv"),
        ("export saved", 2, "choose a language with --to"),
        ("export saved --to c --key a", 2, "this is one fit"),
        ("export saved --to c --derivative -1", 2, "--derivative"),
        ("export table.csv --to c", 1, "table.csv"),
        ("export absent --to c", 1, "not a file"),
    ],
)
def test_errors_print_one_line_and_write_no_file(run_cli, arguments, status, message):
    result = run_cli(arguments, status)
    assert message in result.stderr
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)
    assert sorted(path.name for path in Path().iterdir()) == ["saved", "table.csv"]


def test_export_of_several_inputs_matches_library(run_cli):
    covariates = {"site": np.resize(["lab", "roof"], len(X))}
    fit = pls.fit({"a": X, "b": np.cos(7 * X)}, Y, 2, period=1.5, covariates=covariates)
    fit.save("surface")
    assert run_cli("export surface --to c").stdout == fit.export("c")
    expected = fit.derivative((1, 0)).export("excel", cell=["A2", "C2", "F2"])
    result = run_cli("export surface --to excel --derivative 1,0 --cell A2,C2,F2")
    assert result.stdout == f"{expected}\n"
