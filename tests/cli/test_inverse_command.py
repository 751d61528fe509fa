"""Inverse prediction on the command line: for `--inverse` values, and for a file of unknowns."""

import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import polylsq as pls

DOSE = np.repeat([1.0, 2, 4, 6, 8, 10], 2)
SIGNAL = 0.5 + 3 * DOSE - 0.05 * DOSE**2 + np.random.default_rng(0).normal(0, 0.1, 12)
ESTIMATE_FIELDS = ("value", "stderr", "low", "high", "extrapolated")


@pytest.fixture(autouse=True)
def saved_fit(working_directory):
    pl.DataFrame({"dose": DOSE, "signal": SIGNAL}).write_csv("standards.csv")
    (fit := pls.fit("dose", "signal", 2, data="standards.csv", weights="1/x")).save("f.polylsq")
    return fit


def parse_csv_output(result):
    return pl.read_csv(io.StringIO(result.stdout), try_parse_dates=True)


def assert_same_estimate(actual, expected):
    for name in ESTIMATE_FIELDS:
        assert_array_equal(actual[name], getattr(expected, name))


def test_inverse_defaults_to_prediction_band(run_cli, saved_fit):
    actual = json.loads(run_cli("predict f.polylsq --inverse 5,20,28 --replicates 3 --json").stdout)
    assert_same_estimate(actual, saved_fit.inverse([5, 20, 28], replicates=3))
    assert (actual["band"], actual["extrapolated"]) == ("prediction", [False, False, True])
    actual = json.loads(run_cli("predict f.polylsq --inverse 5 --band confidence --json").stdout)
    assert_same_estimate(actual, saved_fit.inverse([5], "confidence"))


def test_fit_command_accepts_inverse(run_cli, saved_fit):
    arguments = "fit standards.csv -d 2 --weights 1/x --inverse 20"
    assert_same_estimate(
        json.loads(run_cli(f"{arguments} --json").stdout)["inverse"], saved_fit.inverse([20])
    )
    assert run_cli(arguments).stdout.endswith(f"{saved_fit.inverse([20])}\n")


@pytest.mark.parametrize("column", ["-y signal", "-y 2", ""])
def test_file_of_unknowns_keeps_all_rows(run_cli, saved_fit, column):
    Path("u.csv").write_text("sample,Signal,n\n007,5,1\nb,,2\nc,20,4\nd,99,1\ne,9,\n")
    result = run_cli(f"predict f.polylsq u.csv {column} --replicates n")
    actual = parse_csv_output(result)
    assert actual["sample"].to_list() == ["007", "b", "c", "d", "e"]
    assert actual["status"].to_list() == ["ok", "missing", "ok", "never reached", "missing"]
    assert_same_estimate(actual[[0, 2]], saved_fit.inverse([5, 20], replicates=[1, 4]))
    assert ("the fit's y" in result.stderr) == (not column)


def test_file_with_x_and_y_is_predicted_from_x(run_cli, saved_fit):
    assert_same_estimate(
        parse_csv_output(run_cli("predict f.polylsq standards.csv")), saved_fit.predict(DOSE)
    )


def test_each_row_uses_its_group_and_sigma(run_cli):
    columns = {"dose": np.tile(DOSE, 2), "signal": np.append(SIGNAL, 2 * SIGNAL)}
    table = pl.DataFrame(columns | {"rig": ["a"] * 12 + ["b"] * 12, "s": np.linspace(0.1, 0.2, 24)})
    (fit := pls.fit("dose", "signal", 2, data=table, by="rig", sigma="s")).save("g.polylsq")
    Path("u.csv").write_text("rig,signal,s\nb,20,0.3\nz,20,0.1\na,20,0.1\n")
    actual = parse_csv_output(run_cli("predict g.polylsq u.csv -y signal"))
    assert_same_estimate(actual[:1], fit["b"].inverse([20], sigma=0.3))
    assert_same_estimate(actual[2:], fit["a"].inverse([20], sigma=0.1))
    assert actual["status"][1] == "no such group"


def test_inverse_on_date_axis_prints_dates(run_cli):
    days = np.datetime64("2024-01-01") + DOSE.astype(int)
    table = pl.DataFrame({"day": days, "level": SIGNAL, "well": ["a"] * 12})
    (fit := pls.fit("day", "level", 1, data=table, by="well")).save("t.polylsq")
    Path("u.csv").write_text("well,level\na,20\nb,20\n")
    actual = parse_csv_output(run_cli("predict t.polylsq u.csv"))
    assert_array_equal(actual["low"].to_numpy()[:1], fit["a"].inverse([20]).low)
    assert actual["value"][1] is None


def test_fit_command_refers_to_predict_for_ambiguous_root(run_cli):
    Path("bowl.csv").write_text("x,y\n" + "".join(f"{x},{(x - 3) ** 2}\n" for x in range(7)))
    assert "polylsq predict SAVED" in run_cli("fit bowl.csv -d 2 --inverse 4", 1).stderr


def test_two_roots_are_listed_unless_x_range_selects_one(run_cli):
    pls.fit(DOSE, (DOSE - 5) ** 2 + SIGNAL / 100, 2).save("bowl.polylsq")
    assert "2 roots" in run_cli("predict bowl.polylsq --inverse 4", 1).stderr
    assert "2 roots" in run_cli("predict bowl.polylsq --inverse 4,20").stdout
    chosen = run_cli("predict bowl.polylsq --inverse 4 --x-range 5, --json")
    assert json.loads(chosen.stdout)["value"] == pytest.approx([7], abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--inverse 5 --at 2", 2, "not both"),
        ("--inverse five", 2, "needs numbers"),
        ("--inverse 5 --derivative 1", 2, "takes no --derivative"),
        ("--inverse 5 --replicates n", 2, "is a number"),
        ("--inverse 5 --replicates 0", 2, "at least 1"),
        ("--inverse 5 --replicates nan", 2, "at least 1"),
        ("--inverse 99", 1, "turning point before"),
        ("--at 5 --replicates 2", 2, "goes with --inverse"),
        ("--at 5 --x-range 1,2", 2, "chooses among roots"),
        ("u.csv -x n -y signal", 2, "not both"),
        ("u.csv -x n --replicates 2", 2, "goes with --inverse"),
        ("u.csv --replicates n", 1, "line 3"),
    ],
)
def test_invalid_inverse_arguments_fail(run_cli, arguments, status, message):
    Path("u.csv").write_text("signal,n\n5,1\n6,1.5\n")
    assert message in run_cli(f"predict f.polylsq {arguments}", status).stderr
