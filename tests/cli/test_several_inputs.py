"""Several variables, covariates and periods on the command line, against NumPy's `lstsq`."""

import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polylsq as pls
from polylsq._input.files import text
from polylsq.io import FileSet

ROW_COUNT = 120
MODEL = "-x counts -x temp -y kpa -d 1 --covariate site --covariate flow"


@pytest.fixture(autouse=True)
def frame(working_directory):
    """Synthetic rows, in which the level that sorts first appears last."""
    rng = np.random.default_rng(5)
    frame = pl.DataFrame(
        {name: rng.uniform(1, 9, ROW_COUNT) for name in ("counts", "temp", "flow", "kpa", "volts")}
    ).with_columns(
        site=pl.Series([*rng.choice(["north", "south"], ROW_COUNT - 20), *["east"] * 20]),
        device=pl.Series(["a", "b"] * (ROW_COUNT // 2)),
        day=np.datetime64("2024-01-01") + np.arange(ROW_COUNT) * 5,
    )
    frame.write_csv("rows.csv")
    return frame


@pytest.fixture
def run_json(run_cli):
    return lambda arguments: json.loads(run_cli(f"{arguments} --json").stdout)


def build_design(frame):
    """The design matrix of `MODEL`."""
    columns = [frame["counts"], frame["temp"], *(frame["site"] == s for s in ("north", "south"))]
    return np.column_stack([np.ones(len(frame)), *columns, frame["flow"]])


def solve(design, y):
    return np.linalg.lstsq(design, np.asarray(y))[0]


@pytest.mark.parametrize("files", ["rows.csv", "rows.parquet", "rows.jsonl", "a.csv b.parquet"])
def test_formats_give_the_least_squares_fit(frame, run_json, monkeypatch, files):
    monkeypatch.setattr(text, "CHUNK_BYTES", 2048)
    frame.write_parquet("rows.parquet")
    frame.write_ndjson("rows.jsonl")
    frame[:70].write_csv("a.csv")
    frame[70:].write_parquet("b.parquet")
    expected = solve(build_design(frame), frame["kpa"])
    assert_allclose(run_json(f"fit {files} {MODEL}")["coef"], expected, rtol=1e-10)


def test_groups_and_several_y(frame, run_json):
    groups = frame.partition_by("device")
    expected = [solve(build_design(group), group["kpa"]) for group in groups]
    assert_allclose(run_json(f"fit rows.csv {MODEL} --by device")["coef"], expected, rtol=1e-10)
    expected = solve(build_design(frame), frame["kpa", "volts"]).T
    assert_allclose(run_json(f"fit rows.csv {MODEL} -y volts")["coef"], expected, rtol=1e-10)


def test_rows_with_a_missing_predictor_are_dropped(frame):
    frame[3, "site"], frame[4, "flow"], frame[5, "temp"] = "NA", -9999, None
    frame.write_csv("rows.csv")
    options = {"covariates": ["site", "flow"], "missing_values": -9999}
    fit, kept = (
        pls.fit(["counts", "temp"], "kpa", 1, data="rows.csv", **options),
        frame[:3].vstack(frame[6:]),
    )
    assert fit.n_dropped == 3
    assert_allclose(fit.coef, solve(build_design(kept), kept["kpa"]), rtol=1e-10)


@pytest.mark.parametrize(
    ("option", "powers"),
    [
        ("-d 1,1", [(0, 0), (1, 0), (0, 1), (1, 1)]),
        ("--powers 1:1,0:0 --powers 0:2", [(1, 1), (0, 0), (0, 2)]),
    ],
)
def test_powers_and_origins_by_variable(frame, run_json, option, powers):
    counts, temp = frame["counts"].to_numpy(), frame["temp"].to_numpy()
    has_origin = option.startswith("-d")
    if has_origin:
        option += " --origin temp=5 --unit counts=2 --unit temp=4"
        counts, temp = counts / 2, (temp - 5) / 4
    design = np.column_stack([counts**i * temp**j for i, j in powers])
    actual = run_json(f"fit rows.csv -x counts -x temp -y kpa {option}")["coef"]
    assert_allclose(actual, solve(design, frame["kpa"]), rtol=1e-10)


def test_periods_on_dates(frame, run_json):
    days = frame["day"].to_physical().to_numpy().astype(float)
    angles = [2 * np.pi * days / length for length in (365.25, 365.25 / 2, 28)]
    waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
    design = np.column_stack([np.ones(ROW_COUNT), days - days[0], *waves])
    options = "-x day -y kpa -d 1 --unit day --period year --period 28d --harmonics 2,1"
    actual = run_json(f"fit rows.csv {options}")["coef"]
    assert_allclose(actual, solve(design, frame["kpa"]), rtol=1e-8)


def test_named_points_and_partial_derivative(frame, run_json):
    coef = solve(build_design(frame), frame["kpa"])
    points = "--at counts=3,temp=20,site=south,flow=1 --at site=east,flow=2,temp=4,counts=5"
    values = run_json(f"fit rows.csv {MODEL} {points}")["predict"]["value"]
    assert_allclose(values, [[1, 3, 20, 0, 1, 1], [1, 5, 4, 0, 0, 2]] @ coef, rtol=1e-10)
    slopes = run_json(f"fit rows.csv {MODEL} {points} --derivative 0,1")["predict"]["value"]
    assert_allclose(slopes, [coef[2]] * 2, rtol=1e-10)


@pytest.mark.parametrize(
    ("cells", "level"), [(["0184", "12"], "0184"), (["TRUE", "FALSE"], "true")]
)
def test_point_with_a_date_and_a_level_that_looks_like_a_value(frame, run_json, cells, level):
    frame.with_columns(code=pl.Series(cells * (ROW_COUNT // 2))).write_csv("rows.csv")
    days, indicator = np.arange(ROW_COUNT) * 5, np.arange(ROW_COUNT) % 2
    coef = solve(np.column_stack([np.ones(ROW_COUNT), days, indicator]), frame["kpa"])
    options = f"-x day -y kpa -d 1 --covariate code --at day=2024-01-11,code={level}"
    assert_allclose(run_json(f"fit rows.csv {options}")["predict"]["value"], [coef @ [1, 10, 0]])


@pytest.mark.parametrize(("option", "column"), [("", "residual"), ("-y volts", "residual_kpa")])
def test_residuals(frame, run_cli, option, column):
    run_cli(f"fit rows.csv {MODEL} {option} --residuals out.csv")
    design = build_design(frame)
    expected = frame["kpa"].to_numpy() - design @ solve(design, frame["kpa"])
    assert_allclose(pl.read_csv("out.csv")[column], expected, atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [f"{MODEL} --at counts=3,temp=4,site=east,flow=1", "-x counts -y kpa -d 1 --at counts=3"],
)
def test_named_point_can_accompany_a_plot(run_cli, options):
    assert "95% confidence band" in run_cli(f"fit rows.csv {options} --plot out.svg").stdout
    assert "</svg>" in Path("out.svg").read_text()


def test_rows_are_predicted_with_the_fitted_roles(frame):
    frame = frame.with_columns(pl.col("site").replace("north", "7"))
    fit = pls.fit("counts", "kpa", 1, data=frame, covariates=["site"])
    design = np.column_stack(
        [np.ones(ROW_COUNT), frame["counts"], *(frame["site"] == s for s in ("east", "south"))]
    )
    coef = solve(design, frame["kpa"])
    pl.DataFrame({"site": [7, 7], "counts": [1, 2]}).write_csv("new.csv")
    (rows,) = FileSet("new.csv").predict(fit)
    assert_allclose(rows["value"], [coef[0] + coef[1], coef[0] + 2 * coef[1]], rtol=1e-10)


def test_saved_fit_predicts_the_rows_of_a_table(frame, run_cli):
    run_cli(f"fit rows.csv {MODEL} --save saved")
    design = build_design(frame)
    expected = design @ solve(design, frame["kpa"])
    frame.rename({"temp": "celsius"}).write_csv("renamed.csv")
    for arguments in ("rows.csv", "renamed.csv -x counts -x celsius"):
        rows = pl.read_csv(io.StringIO(run_cli(f"predict saved {arguments}").stdout))
        assert_allclose(rows["value"], expected, rtol=1e-10)
    assert "the saved fit used 'temp'" in run_cli("predict saved renamed.csv", status=1).stderr
    assert "has the other inputs" in run_cli("predict saved rows.csv -y kpa", status=2).stderr


def test_saved_total_supplies_the_inputs_and_their_roles(frame, run_cli, run_json):
    frame = frame.with_columns(pl.col("site").replace("east", "7"))
    frame[:100].write_csv("old.csv")
    frame[100:].write_csv("new.csv")  # its only level looks like a number
    run_cli(f"fit old.csv {MODEL} --save total")
    actual = run_json("fit total new.csv --save total --residuals out.csv")["coef"]
    design = build_design(frame)
    assert_allclose(actual, expected := solve(design, frame["kpa"]), rtol=1e-10)
    assert_allclose(pl.read_csv("out.csv")["fitted"], design[100:] @ expected, rtol=1e-10)
    frame[90:100].write_csv("overlap.csv")
    assert "would count twice" in run_cli("fit total overlap.csv", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"fit rows.csv {MODEL} --at counts=3,temp=", "needs NAME=VALUE pairs"),
        (f"fit rows.csv {MODEL} --at counts=3 --at 4", "needs NAME=VALUE pairs"),
        (f"fit rows.csv {MODEL} --at counts=3,counts=4", "repeats a name"),
        (f"fit rows.csv {MODEL} --at counts=3 --at temp=4", "name different inputs"),
        (f"fit rows.csv {MODEL} --at counts=inf", "needs finite points"),
        (f"fit rows.csv {MODEL} --at counts=3,temp=4", "has no 'site' or 'flow'"),
        (f"fit rows.csv {MODEL} --at counts=3,temp=4,site=east,flow=1,rate=2", "'rate'"),
        ("fit rows.csv -x counts -y kpa --at counts=3,temp=4", "--at has 'temp'"),
        (f"fit rows.csv {MODEL} --at counts=3 --derivative 1:0", "--derivative must be"),
        (f"fit rows.csv {MODEL} --origin 1 --origin temp=2", "write each as NAME=VALUE"),
        ("smooth rows.csv -x counts -x temp -y kpa --window 5", "-x takes one value"),
        ("track rows.csv -x counts -x temp -y kpa", "-x takes one value"),
        ("smooth rows.csv -x counts -y kpa --window 5 --covariate site", "No such option"),
    ],
)
def test_invalid_option_is_a_usage_error(run_cli, arguments, message):
    assert message in run_cli(arguments, status=2).stderr
