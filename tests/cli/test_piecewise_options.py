"""The flags of piecewise and monotonic fits. All data but GISTEMP's are synthetic."""

import json

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import make_lsq_spline

import polylsq as pls
from polylsq._input.files import text

X = np.arange(200.0)
Y = X / 10 + np.maximum(X - 80, 0) + np.random.default_rng(0).normal(0, 0.3, 200)
DATES = np.datetime64("2024-01-01") + np.arange(200)
SPLINE = make_lsq_spline(X, Y, [0, 0, 0, 30, 80, 150.5, 199, 199, 199], k=2)


@pytest.fixture(autouse=True)
def write_tables(working_directory):
    frame = pl.DataFrame({"x": X, "y": Y})
    for name, part in {"all": frame, "first": frame[:50], "second": frame[50:]}.items():
        part.write_csv(f"{name}.csv")
    pl.DataFrame({"day": DATES, "y": Y}).write_csv("dates.csv")


@pytest.fixture
def run_json(run_cli):
    return lambda arguments: json.loads(run_cli(f"{arguments} --json").stdout)


@pytest.mark.parametrize("knots", ["--knots 30,80,150.5", "--knots 150.5 --knots 30,80"])
@pytest.mark.parametrize("files", ["all.csv", "second.csv first.csv"])
def test_files_read_in_blocks_match_scipy(run_json, monkeypatch, files, knots):
    monkeypatch.setattr(text, "CHUNK_BYTES", 512)
    result = run_json(f"fit {files} -d 2 {knots} --at 10,100")
    assert result["knots"] == [30, 80, 150.5]
    assert_allclose(result["predict"]["value"], SPLINE([10, 100]), rtol=1e-13)
    assert_allclose(result["coef"], pls.fit(X, Y, 2, knots=result["knots"]).coef, rtol=5e-16)


def test_knots_may_be_dates(run_json):
    result = run_json(
        "fit dates.csv -d 2 --knots 2024-01-31,2024-03-21,2024-05-30T12 --at 2024-01-11"
    )
    assert_allclose(result["predict"]["value"], SPLINE(10), rtol=1e-13)


def test_saved_moments_with_empty_pieces_are_completed_by_a_later_file(run_cli, run_json):
    notes = run_cli("fit first.csv -d 2 --knots 30,80,150.5 --save total.polylsq").stderr
    assert "no fit yet" in notes
    run_cli("fit total.polylsq second.csv --save total.polylsq")
    assert_allclose(run_json("predict total.polylsq --at 100")["value"], SPLINE(100), rtol=1e-13)
    inverse = run_json(f"predict total.polylsq --inverse {SPLINE(100)}")
    assert_allclose(inverse["value"], 100, rtol=1e-13)
    assert "count twice" in run_cli("fit total.polylsq second.csv", status=1).stderr


def test_saved_files_that_differ_in_continuity_need_the_flag(run_cli, run_json):
    run_cli("fit first.csv -d 1 --knots 80 --save a.polylsq")
    run_cli("fit second.csv -d 1 --knots 80 --continuity -1 --save b.polylsq")
    assert "choose one with --continuity" in run_cli("fit a.polylsq b.polylsq", status=1).stderr
    result = run_json("fit a.polylsq b.polylsq --continuity -1")
    expected = [np.polyfit(X[rows], Y[rows], 1)[::-1] for rows in np.s_[:80, 80:]]
    assert_allclose(result["coef"], expected, rtol=1e-11)


@pytest.mark.parametrize("count", ["1 --min-piece-rows 20", "auto"])
def test_searched_fit_predicts_after_saving_but_is_not_merged(run_cli, run_json, count):
    result = run_json(f"fit second.csv first.csv --knot-count {count} --at 150 --save f.polylsq")
    assert_allclose(result["knots"], [80], atol=0.5)
    assert run_json("predict f.polylsq --at 150")["low"] == result["predict"]["low"]
    assert "no moments to merge" in run_cli("fit f.polylsq all.csv", status=1).stderr


def test_monotonic_flag_applies_to_rows_and_to_saved_files(run_cli, run_json):
    run_cli("fit all.csv -d 2 --save f.polylsq")
    for source in ("all.csv -d 2", "f.polylsq"):
        coef = run_json(f"fit {source} --monotonic Increasing")["coef"]
        # The constraint is active at x = 0, where it removes the linear term.
        expected = np.linalg.lstsq(np.c_[X**0, X**2], Y)[0]
        assert_allclose(coef, [expected[0], 0, expected[1]], atol=1e-8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--knots auto", "give --knot-count auto"),
        ("--knots 30,", "empty item"),
        ("--knots 1,000", "one number or several"),
        ("--knots 30 --knots 30", "twice"),
        ("--knots 30 --knot-count 1", "not both"),
        ("--knots 30 80", "80 is not a file; separate knots by commas"),
        ("--knots 30 -d auto", "excludes --knots; give the degree"),
        ("--knot-count 1 -d auto", "omit -d for degree 1"),
        ("--knot-count -1", "knot_count must be at least 0, not -1"),
        ("--knot-count 20000", "knot_count must be at most 50, not 20000"),
        ("--knot-count 1.5", "knot_count"),
        ("--knot-count many", "integer or 'auto'"),
        ("--continuity 0", "give knots"),
        ("--monotonic up", "increasing"),
    ],
)
def test_invalid_flags_are_usage_errors(run_cli, arguments, message):
    assert message in run_cli(f"fit all.csv {arguments}", status=2).stderr


def test_search_that_fails_saves_nothing(run_cli, tmp_path):
    run_cli("fit first.csv --knot-count 9 --min-piece-rows 20 --save f.polylsq", status=1)
    assert not (tmp_path / "f.polylsq").exists()


def test_gistemp_changes_rate_near_1970(run_json, reference_data):
    result = run_json(f"fit {reference_data}/real/GLB.Ts+dSST.csv -x Year -y J-D --knot-count 1")
    assert 1965 < result["knots"][0] < 1980
    assert result["coef"][1][1] > 4 * result["coef"][0][1] > 0


def test_knots_may_be_years(run_json):
    dates = np.datetime64("1960-01") + np.arange(200)
    pl.DataFrame({"day": dates.astype("M8[D]"), "y": Y}).write_csv("months.csv")
    expected = run_json("fit months.csv --knots 1965-01-01,1970-01-01")
    assert run_json("fit months.csv --knots 1965,1970") == expected
    for knots in (["1965", "1970"], [1965, 1970]):
        assert_allclose(pls.fit("day", "y", data="months.csv", knots=knots).coef, expected["coef"])


def test_reversed_forecast_has_a_status(run_cli):
    output = run_cli("fit all.csv -d 2 --monotonic increasing --at -50 --save f.polylsq").stdout
    assert "extrapolated, beyond a turning point" in output
    pl.DataFrame({"x": [-50, 100, 300]}).write_csv("points.csv")
    rows = pl.read_csv(run_cli("predict f.polylsq points.csv").stdout.encode())
    assert rows["status"].to_list() == ["beyond a turning point", "ok", "ok"]
