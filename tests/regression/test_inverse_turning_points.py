"""The status of an inverse whose interval contains a turning point. The data are synthetic."""

import json

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls

TURNING_POINT_STATUS = "interval spans a turning point"
X = np.arange(0, 90, 10)
Y = np.array([50, 49.9, 49.7, 49.2, 47.9, 45.2, 40.6, 33.5, 23.4])


@pytest.mark.parametrize("offset", [0, 1_800_000_000_000_000_000])
def test_interval_spanning_second_branch_is_flagged(offset):
    estimate = pls.fit(X + offset, Y, 2).inverse([45, 30])
    assert estimate.status.tolist() == [TURNING_POINT_STATUS, "ok"]
    if not offset:
        assert_allclose([estimate.low[0], estimate.high[0]], [-26.6, 56.0], atol=0.05)


@pytest.mark.parametrize("band", ["prediction", "confidence", "simultaneous"])
@pytest.mark.parametrize("x_range", [None, (5, 100)])
@pytest.mark.parametrize("peak", [-0.5, 5, 10.5])
def test_status_matches_the_vertex_of_each_parabola(band, x_range, peak):
    x = np.linspace(0, 10, 15)
    y = np.random.default_rng(0).normal(0, 0.5, (15, 50)) - (x[:, None] - peak) ** 2
    fit = pls.fit(x, y, 2)
    estimate = fit.inverse(-np.geomspace(0.01, 40, 20), band, x_range=x_range)
    vertex = -fit.coef[:, [1]] / (2 * fit.coef[:, [2]])
    is_bounded = np.isfinite(estimate.high - estimate.low)
    expected = is_bounded & (estimate.low < vertex) & (vertex < estimate.high)
    assert_array_equal(estimate.status == TURNING_POINT_STATUS, expected)


def test_status_is_set_on_date_axis():
    fit = pls.fit(np.datetime64("2024-01-01") + X, Y, 2)
    assert fit.inverse(45).status == TURNING_POINT_STATUS


def test_command_line_reports_the_status_for_points_and_rows(run_cli):
    pl.DataFrame({"x": [*X, *X], "y": [*Y, *X], "k": ["a"] * 9 + ["b"] * 9}).write_csv("rows.csv")
    pl.DataFrame({"x": X, "y": Y}).write_csv("single.csv")
    assert TURNING_POINT_STATUS in run_cli("fit single.csv -d 2 --inverse 45").stdout
    output = run_cli("fit rows.csv -d 2 --by k --inverse 45 --json --save f.polylsq").stdout
    assert json.loads(output)["inverse"]["status"] == [[TURNING_POINT_STATUS], ["ok"]]
    output = run_cli("predict f.polylsq - -y y", input="k,y\na,45\nb,45\na,30\n").stdout
    assert pl.read_csv(output.encode())["status"].to_list() == [TURNING_POINT_STATUS, "ok", "ok"]
