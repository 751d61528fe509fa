"""`--trend`, and the points that a fit with several inputs accepts, against NumPy's `lstsq`."""

import io
import json

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polylsq as pls

FIT = "fit rows.csv -x t -y y -d 2 --period 12 --covariate load"


@pytest.fixture(autouse=True)
def trend(working_directory):
    """Write synthetic rows, and return their polynomial part."""
    rng = np.random.default_rng(0)
    t, load = np.arange(60.0), rng.normal(size=60)
    angle = 2 * np.pi * t / 12
    y = 0.01 * t**2 + 3 * np.sin(angle) + 2 * load + rng.normal(size=60)
    pl.DataFrame({"t": t, "load": load, "y": y}).write_csv("rows.csv")
    design = np.column_stack([t**0, t, t**2, np.sin(angle), np.cos(angle), load])
    return np.polynomial.Polynomial(np.linalg.lstsq(design, y)[0][:3])


def test_each_command_gives_the_growth_rate(run_cli, trend):
    options, expected = "--trend --derivative 1", trend.deriv()([10, 20])
    output = run_cli(f"{FIT} {options} --at 10,20 --save f.polylsq --json").stdout
    assert_allclose(json.loads(output)["predict"]["value"], expected)
    output = run_cli(f"predict f.polylsq {options} --at 10,20 --json").stdout
    assert_allclose(json.loads(output)["value"], expected)
    pl.DataFrame({"t": [10, 20]}).write_csv("new.csv")
    output = run_cli(f"predict f.polylsq new.csv {options}").stdout
    assert_allclose(pl.read_csv(io.StringIO(output))["value"], expected)
    namespace = {}
    exec(run_cli(f"export f.polylsq --to python {options}").stdout, namespace)
    assert_allclose([namespace["curve"](t) for t in (10, 20)], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (FIT, "add --at"),
        (f"{FIT} --inverse 3", "--trend goes with --at"),
        (f"{FIT} --at 3 --band prediction", "takes no --band prediction"),
        (f"{FIT} --at t=3,load=1", "the trend's inputs are ['t']"),
        ("predict f.polylsq rows.csv --band prediction", "takes no --band prediction"),
        ("predict f.polylsq rows.csv --covariate load", "omit --covariate"),
        ("predict f.polylsq rows.csv -y y", "omit -y"),
    ],
)
def test_options_that_a_trend_lacks_are_refused(run_cli, arguments, message):
    run_cli(f"{FIT} --save f.polylsq")
    assert message in run_cli(f"{arguments} --trend", status=2).stderr


@pytest.mark.parametrize("command", [FIT, "fit rows.csv -x t -x load -y y -d 1"])
@pytest.mark.parametrize("points", ["40", "10,20"])
def test_several_inputs_require_names(run_cli, command, points):
    assert "--at t=VALUE,load=VALUE" in run_cli(f"{command} --at {points}", status=2).stderr


@pytest.mark.parametrize("convert", [list, tuple, np.array, pl.Series])
def test_flat_sequence_is_refused_for_one_variable_with_covariates(convert):
    fit = pls.fit("t", "y", 1, data="rows.csv", covariates=["load"])
    with pytest.raises(pls.DataError, match=r"flat sequence.*'t': \.\.\., 'load': \.\.\."):
        fit.predict(convert([10, 20]))
    assert_allclose(fit([[10, 20]]), [fit.coef @ [1, 10, 20]])
    surface = pls.fit(["t", "load"], "y", 1, data="rows.csv")
    assert_allclose(surface(convert([10, 20])), fit.coef @ [1, 10, 20])
