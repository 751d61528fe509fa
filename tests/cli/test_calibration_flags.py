"""--back-calculate and --detection-limits."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import polylsq as pls

X = np.arange(8.0)
Y = np.round(5 + 3 * X + np.random.default_rng(0).normal(0, 0.3, len(X)), 2)
FIT = "fit run.csv -x dose -y area -d 1"


@pytest.fixture(autouse=True)
def write_standards(working_directory):
    pl.DataFrame({"dose": X, "area": Y, "height": 2 * Y, "day": [1, 2] * 4}).write_csv("run.csv")


def test_json_has_the_results_of_the_library(run_cli):
    flags = "--back-calculate --detection-limits --alpha 0.01 --beta 0.1 --k 4 --replicates 2"
    members, fit = json.loads(run_cli(f"{FIT} {flags} --json").stdout), pls.fit(X, Y, 1)
    assert members["detection_limits"] == fit.compute_detection_limits(0.01, 0.1, 4, 2).to_dict()
    assert members["back_calculation"] == fit.back_calculate(X, Y).to_dict(as_series=False)


def test_text_has_each_section_in_order(run_cli):
    text = run_cli(f"{FIT} --back-calculate --detection-limits --inverse 9 --replicates 2").stdout
    titles = "Back-calculated standards", "Limits of dose (", "replicates = 2", "prediction band"
    indices = list(map(text.index, titles))
    assert indices == sorted(indices)


def test_groups_and_several_columns(run_cli):
    members = json.loads(
        run_cli(f"{FIT} --by day --back-calculate --detection-limits --json").stdout
    )
    assert members["back_calculation"]["keys"] == {"day": [1, 2] * 4}
    expected = pls.fit(X[1::2], Y[1::2], 1).compute_detection_limits().critical_value
    assert members["detection_limits"]["critical_value"][1] == pytest.approx(expected)
    members = json.loads(run_cli(f"{FIT} -y height --back-calculate --json").stdout)
    assert_allclose(*np.reshape(members["back_calculation"]["back_calculated"], (2, -1)))
    assert "\nheight " in run_cli(f"{FIT} -y height --back-calculate").stdout.split("standards")[1]


def test_netcdf_standards(run_cli):
    xr.Dataset({"area": (("dose", "well"), np.c_[Y, 2 * Y])}, {"dose": X}).to_netcdf("run.nc")
    members = json.loads(run_cli("fit run.nc -x dose -y area -d 1 --back-calculate --json").stdout)
    expected = pls.fit(X, Y, 1).back_calculate(X, Y)["back_calculated"]
    assert_allclose(members["back_calculation"]["back_calculated"], np.tile(expected, 2))


def test_predict_gives_the_limits_of_a_saved_fit(run_cli):
    run_cli(f"{FIT} --save run.polylsq")
    expected = pls.fit(X, Y, 1).compute_detection_limits(replicates=3)
    command = "predict run.polylsq --detection-limits --replicates 3"
    assert json.loads(run_cli(f"{command} --json").stdout) == {
        "detection_limits": expected.to_dict()
    }
    members = json.loads(run_cli(f"{command} --inverse 9 --json").stdout)
    assert members["at"] == [9] and members["detection_limits"] == expected.to_dict()
    assert run_cli(f"{command} -o limits.csv").stdout.startswith("Limits of dose")
    assert pl.read_csv("limits.csv").equals(expected.to_polars())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{FIT} --alpha 0.01", "add --detection-limits"),
        (f"{FIT} --detection-limits --alpha 5", "alpha must be"),
        (f"{FIT} --detection-limits --k three", "k must be a number"),
        (f"{FIT} --detection-limits --replicates day", "replicates must be an integer"),
        (f"{FIT} --detection-limits --level 0.9", "add --at or --inverse"),
        ("fit run.polylsq --back-calculate", "--back-calculate needs a table"),
        ("predict run.polylsq --at 1 --k 2", "add --detection-limits"),
        ("predict run.polylsq run.csv --detection-limits", "omit the file"),
    ],
)
def test_usage_errors(run_cli, command, message):
    run_cli(f"{FIT} --save run.polylsq")
    assert message in run_cli(command, status=2).stderr


def test_refused_limits_write_no_file(run_cli):
    result = run_cli(f"{FIT} --weights height --detection-limits --save run.polylsq", status=1)
    assert "--weights auto" in result.stderr
    assert not Path("run.polylsq").exists()


def test_unknowns_are_compared_with_the_limits_of_their_group(run_cli):
    lines = ["sample,day,area"]
    for day in (1, 2):
        fit = pls.fit(X[day - 1 :: 2], Y[day - 1 :: 2], 1)
        limits = fit.compute_detection_limits()
        for limit in (limits.critical_value, limits.quantification_limit):
            lines += [f"S,{day},{fit(limit * factor)}" for factor in (0.99, 1.01)]
    Path("samples.csv").write_text("\n".join(lines))
    text = run_cli(f"{FIT} --by day --unknowns samples.csv --detection-limits").stdout
    rows = text.splitlines()[-8:]
    assert ["below the critical value" in row for row in rows] == [True, False, False, False] * 2
    assert ["below the quantification" in row for row in rows] == [False, True, True, False] * 2


def test_output_table_with_unknowns_has_a_note(run_cli):
    Path("samples.csv").write_text("sample,area\nA7,9\n")
    assert "-o has the coefficients" in run_cli(f"{FIT} --unknowns samples.csv -o out.csv").stderr


@pytest.mark.parametrize(
    ("decimal", "cell", "reading"),
    [(".", "12,5", 12.5), (",", "12.5", 12.5), (".", "1,300", 1300), (",", "1.300", 1300)],
)
def test_decimal_mark_of_the_standards_only_resolves_ambiguity(decimal, cell, reading, run_cli):
    pl.read_csv("run.csv").write_csv("run.csv", separator="\t", decimal_comma=decimal == ",")
    Path("samples.csv").write_text(f"sample\tarea\nA7\t{cell}\n")
    members = json.loads(run_cli(f"{FIT} --unknowns samples.csv --json").stdout)
    slope, intercept = np.polyfit(X, Y, 1)
    assert_allclose(members["unknowns"]["value"], [(reading - intercept) / slope])


@pytest.mark.parametrize(
    ("flags", "has_warning"),
    [("", False), ("--x-range 3,", True), ("--x-range 3, --by day --sigma 0.1", True)],
)
def test_limits_below_every_standard_have_a_warning(flags, has_warning, run_cli):
    text = run_cli(f"{FIT} --detection-limits {flags}").stdout
    assert ("every limit is below the lowest standard" in " ".join(text.split())) == has_warning
