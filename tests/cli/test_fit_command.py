"""The `polylsq fit` command: options, outputs and errors."""

import csv
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import polylsq as pls
from polylsq._input.files.dates import DateReader

X, Y, S = [0, 1, 2, 3, 4], [1, 3, 4, 8, 9], [0.5, 0.5, 1, 2, 4]
GROUPS_CSV = """id,t,v
0184,0,1.50
=1+1,0,-1
0184,1,3.5
,1,9
=1+1,2,-5
0184,2,
-7,5,5
0184,3,7.5
"""
DATES_CSV = "day,v\n01/02/2024,1\n02/02/2024,3\n03/02/2024,5\n04/02/2024,70\n"


@pytest.fixture(autouse=True)
def data_files(working_directory):
    np.savetxt("data.txt", np.c_[X, Y])
    np.savetxt("three.csv", np.c_[X, Y, S], delimiter=",", header="t,v,s", comments="")
    Path("groups.csv").write_text(GROUPS_CSV)


def test_prints_report_and_prediction(run_cli):
    output = run_cli("fit data.txt -d 1 --at 2,9").stdout
    assert "y = 0.8 + 2.1*x" in output
    assert output.endswith("extrapolated\n")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("-d 2", {"degree": 2}),
        ("", {}),
        ("-d 1 --sigma 0.3", {"degree": 1, "sigma": 0.3}),
        ("-d 1 --sigma-column s", {"degree": 1, "sigma": S}),
        ("-d 1 --weights 3", {"degree": 1, "weights": S}),
        ("--powers 1,2 --origin -1 --unit 2", {"powers": [1, 2], "origin": -1, "unit": 2}),
        ("-d 1 --x-range 1, --missing-values 8", {"degree": 1, "x_range": (1, 9)}),
    ],
)
def test_json_equals_python_result_exactly(run_cli, flags, options):
    actual = json.loads(run_cli(f"fit three.csv -x t -y v --json --at 1.5 {flags}").stdout)
    f = pls.fit(X, Y, missing_values=8 if "missing" in flags else None, **options)
    for name in ("coef", "stderr", "cov", "degree", "n", "n_dropped", "dof", "ssr", "sigma", "r2"):
        assert actual[name] == np.asarray(getattr(f, name)).tolist()
    assert actual["predict"]["low"] == [f.predict(1.5).low]


def test_nan_is_null(run_cli):
    assert json.loads(run_cli("fit data.txt -d 4 --json").stdout)["sigma"] is None


def test_standard_input(run_cli):
    assert "y = 1 + 2*x" in run_cli("fit - -d 1", input="0 1\n1 3\n2 5\n").stdout


def test_plot_option_writes_only_plot_file(run_cli, tmp_path):
    run_cli("fit data.txt -d 1 --plot fit.png")
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("absent.txt", 1, "absent.txt"),
        ("three.csv", 1, "3 columns that could be x or y"),
        ("three.csv -x t -y w", 1, "no column 'w'"),
        ("data.txt -d 5", 1, "needs 6 distinct x values"),
        ("data.txt -d 1 --weights 1/x", 1, "line 1: x is 0"),
        ("three.csv -d 1 --sigma-column s --at 1 --band prediction", 2, "add --at-sigma"),
        ("three.csv -d 1 --weights s --at 1 --band prediction", 2, "add --at-weight"),
        ("three.csv -d 1 --weights s --at 1 --at-weight 2", 2, "add --band prediction"),
        ("data.txt -d 1 --at abc", 2, "--at needs numbers, not 'abc'"),
        ("data.txt -d 1 --at 2024-01-01", 2, "--at needs numbers"),
        ("data.txt -d 1 --epoch s --at abc", 2, "so at must be a date"),
        ("data.txt -d 1 --at 1,", 2, "--at has an empty item"),
        ("data.txt -d 1 --at inf", 2, "--at needs finite points"),
        ("data.txt -d 1 --at nan", 2, "--at needs finite points"),
        ("data.txt -x 0", 2, "counted from 1"),
        ("data.txt -y -1", 2, "counted from 1"),
        ("data.txt --header 99", 1, "ends at line 5, so header=99 (--header 99) leaves no rows"),
        ("data.txt --header 5", 1, "ends at line 5"),
        ("data.txt --first-line 6", 1, "(--first-line 6) leaves no rows"),
        ("data.txt --missing-values -9,99", 2, "-9,99 could be one number or two"),
        ("data.txt --missing-values ERR,-9,99,-8", 2, "-9,99 could be one number or two"),
        ("data.txt --weights 2", 1, "'column 2' is used for weights"),
        ("data.txt --by 1", 1, "'column 1' is used for by"),
        ("data.txt -d 101", 2, "from 0 to 100"),
        ("data.txt -d 1 --level 0.9", 2, "--at"),
        ("data.txt -d 1 --plot fit.doc", 2, ".png"),
        ("data.txt -d 1 --plot data.txt", 2, "being read"),
        ("data.txt -d 1 --plot absent/fit.png", 2, "cannot write"),
        ("groups.csv --by id -d 3 -o out.csv", 1, "no group could be fitted; for id -7, degree 3"),
        ("groups.csv --by site -d 1", 1, "no column 'site'"),
        ("groups.csv --by id --residuals ./groups.csv", 2, "being read"),
        ("groups.csv --by id -o out.csv --residuals ./out.csv", 2, "written by -o"),
        ("groups.csv --by id -o - --json", 2, "standard output"),
        ("groups.csv --by id -o out.xls", 2, ".parquet"),
        ("data.txt -d 1 --unit day", 2, "epoch"),
    ],
)
def test_error_prints_one_line_and_sets_exit_status(run_cli, arguments, status, message):
    result = run_cli(f"fit {arguments}", status=status)
    assert message in result.stderr
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert not Path("out.csv").exists()


def read_rows(path, delimiter=","):
    return list(csv.reader(Path(path).read_text().splitlines(), delimiter=delimiter))


def test_failed_group_is_reported_and_keys_are_verbatim(run_cli):
    result = run_cli("fit groups.csv --by id -d 1 -o table.tsv --plot groups.png")
    assert result.stdout.startswith("WARNING: 1 of 3 groups (id -7) could not be fitted")
    assert [row[:5] + row[-1:] for row in read_rows("table.tsv", "\t")] == [
        ["id", "n", "degree", "coef0", "coef1", "status"],
        ["-7", "1", "-1", "", "", "too few points"],
        ["0184", "3", "1", "1.5", "2.0", "ok"],
        ["'=1+1", "2", "1", "-1.0", "-2.0", "ok"],
    ]


def test_residuals_keep_input_order_and_text(run_cli):
    run_cli("fit - --by id -d 1 --residuals rows.csv", input=GROUPS_CSV)
    assert read_rows("rows.csv")[:8] == [
        ["id", "t", "v", "fitted", "residual"],
        ["0184", "0", "1.50", "1.5", "0.0"],
        ["'=1+1", "0", "-1", "-1.0", "0.0"],
        ["0184", "1", "3.5", "3.5", "0.0"],
        ["", "1", "9", "", ""],
        ["'=1+1", "2", "-5", "-5.0", "0.0"],
        ["0184", "2", "", "5.5", ""],
        ["-7", "5", "5", "", ""],
    ]


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_residuals_of_many_blocks(run_cli, monkeypatch, tmp_path, name):
    monkeypatch.setattr("polylsq._input.files.text.CHUNK_BYTES", 4096)
    monkeypatch.setattr("polylsq._input.tables.COALESCED_BYTES", 10_000)
    rng = np.random.default_rng(4)
    columns = {"k": rng.integers(9, size=2000), "x": rng.random(2000), "fitted": rng.random(2000)}
    (frame := pl.DataFrame(columns)).write_csv("long.csv")
    run_cli(f"fit long.csv --by k -d 2 --residuals {name}")
    actual = pl.read_csv(name) if name.endswith("csv") else pl.read_parquet(name)
    assert actual.columns == ["k", "x", "fitted_input", "fitted", "residual"]
    f = pls.fit("x", "fitted", 2, data=frame, by="k")
    expected = f.residuals("x", "fitted", data=frame, by="k")
    np.testing.assert_allclose(actual["residual"], expected, rtol=0, atol=1e-14)
    assert not list(tmp_path.glob(".*"))


def test_residuals_of_columns_that_share_a_name(run_cli):
    result = run_cli("fit - -d 1 --residuals -", input="a,a\n0,1\n1,3\n")
    assert result.stdout.splitlines() == ["a,a (2),fitted,residual", "0,1,1.0,0.0", "1,3,3.0,0.0"]


def test_table_on_stdout_redirects_report_to_stderr(run_cli):
    result = run_cli("fit data.txt -d 1 -o -")
    assert pl.read_csv(result.stdout.encode())["coef1"].to_list() == [2.1]
    assert "y = 0.8 + 2.1*x" in result.stderr


def test_failed_run_leaves_outputs_unchanged(run_cli, monkeypatch):
    def fail(*_):
        raise OSError("disk full")

    monkeypatch.setattr("polylsq._input.files.text.TextTable.read_raw_blocks", fail)
    Path("table.csv").write_text("old")
    run_cli("fit data.txt -d 1 -o table.csv --residuals rows.csv", status=1)
    assert Path("table.csv").read_text() == "old"
    assert len(list(Path().iterdir())) == 4


def test_json_has_groups_as_parallel_arrays(run_cli):
    actual = json.loads(run_cli("fit groups.csv --by id -d 1 --at 1,2 --json").stdout)
    assert (actual["keys"], actual["n_missing_key"]) == ({"id": ["-7", "0184", "=1+1"]}, 1)
    assert actual["coef"] == [[None, None], [1.5, 2], [-1, -2]]
    assert actual["status"] == ["too few points", "ok", "ok"]
    assert actual["predict"]["value"] == [[None, None], [3.5, 5.5], [-3, -5]]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (DATES_CSV, "--date-order dmy"),
        ("day,v\n20240201,1\n20240202,3\n20240203,5\n20240204,70\n", "--date-format %Y%m%d"),
        ("1706745600 1\n1706832000 3\n1706918400 5\n1707004800 70\n", "--epoch s"),
    ],
)
def test_dates_in_every_option(run_cli, text, flags):
    dates = "--origin 2024-01-31 --unit day --x-range ,2024-02-03 --at 2024-02-10"
    actual = json.loads(run_cli(f"fit - -d 1 {flags} {dates} --json", input=text).stdout)
    assert (actual["coef"], actual["unit"], actual["predict"]["value"]) == ([-1, 2], "day", [19])
    assert actual["origin"].startswith("2024-01-31")
    assert actual["predict"]["at"][0].startswith("2024-02-10")


@pytest.mark.parametrize(
    "codes", ["-9999,-999", "-9999;-999", "ERR,-999,-9999,", "\u22129999,-999.0"]
)
def test_a_list_of_missing_codes(run_cli, codes):
    text = "0 1\n1 3\n2 -9999\n3 7\n4 -999\n"
    actual = json.loads(run_cli(f"fit - -d 1 --json --missing-values {codes}", input=text).stdout)
    assert (actual["coef"], actual["n_dropped"]) == ([1, 2], 2)


def test_missing_code_with_decimal_point_matches_decimal_comma(run_cli):
    text = "0;1,5\n1;3,5\n2;-9,99\n3;7,5\n"
    assert "y = 1.5 + 2*x" in run_cli("fit - -d 1 --missing-values -9.99", input=text).stdout


def test_too_few_columns_error_quotes_text_cell(run_cli):
    result = run_cli("fit - -d 1", input="t,v\n0,3 V\n1,4 V\n2,5 V\n", status=1)
    assert "'v' holds text such as '3 V'" in result.stderr


def test_error_in_coalesced_blocks_names_line(run_cli, monkeypatch):
    monkeypatch.setattr("polylsq._input.files.text.CHUNK_BYTES", 256)
    text = "k,x,y\n" + "a,1,2\n" * 200 + "\n" + "b,2,3\n" * 200 + "b,3,\n"
    assert "line 403" in run_cli("fit - --by k -d 0 --missing raise", input=text, status=1).stderr


def test_times_of_day_keep_input_format(run_cli):
    text = "t,v\n10:15:00,1\n10:45:00,2\n11:15:00.5,4\n"
    output = run_cli("fit - -d 1 --at 12:00", input=text).stdout
    assert "t from 10:15:00 to 11:15:00.5" in output
    assert "12:00:00" in output


@pytest.mark.parametrize("flags", ["", "--date-format %Y-%m-%dT%H:%M%z"])
@pytest.mark.parametrize(
    ("second_offset", "expected"), [("+0200", "10:00+02:00"), ("+01:00", "08:00Z")]
)
def test_dates_print_in_common_utc_offset(run_cli, flags, second_offset, expected):
    text = f"t,v\n2024-05-01T10:00+02:00,1\n2024-05-02T10:00{second_offset},2\n"
    assert f"t from 2024-05-01T{expected}" in run_cli(f"fit - -d 1 {flags}", input=text).stdout


def test_date_column_is_parsed_once(monkeypatch):
    Path("dates.csv").write_text("t,v\n2024-05-01,1\n2024-05-02,3\n")
    read, calls = DateReader.read, []
    monkeypatch.setattr(DateReader, "read", lambda *arguments: calls.append(1) or read(*arguments))
    pls.moments("t", "v", 1, data="dates.csv")
    assert len(calls) == 1


def test_help_has_headings(run_cli):
    help_text = run_cli("fit --help").stdout
    assert (
        help_text.index("Columns and rows:")
        < help_text.index("--by COL")
        < help_text.index("Results:")
    )
