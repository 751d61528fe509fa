"""The findings for each violated assumption, in Python, in the report and in the plot."""

import io
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

import polylsq as pls

X = np.linspace(1, 11, 300)
NOISE = np.random.default_rng(0).normal(size=300)
SPIKES = 20.0 * np.isin(np.arange(300), [40, 41, 200])
VIOLATIONS = {
    "are autocorrelated": (lfilter([1], [1, -0.7], NOISE), {"errors": "ar1"}),
    "variance increases with x": (NOISE * X, {"weights": "1/x^2"}),
    "variance decreases with x": (NOISE * X[::-1], {"errors": "hc3"}),
    "3 outliers are": (NOISE + SPIKES, {"loss": "bisquare"}),
}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def fit_and_diagnose(x, y, degree=1, **options):
    return pls.fit(x, y, degree, **options).diagnose(x, y)


@pytest.mark.parametrize("message", VIOLATIONS)
def test_each_violation_gives_one_finding_that_its_remedy_removes(message):
    y, remedy = VIOLATIONS[message]
    ((option, value),) = remedy.items()
    (finding,) = fit_and_diagnose(X, 2 * X + y).findings
    assert message in finding and f'{option}="{value}"' in finding
    assert fit_and_diagnose(X, 2 * X + y, **remedy).findings == []


def test_cycle_finding_is_removed_only_by_subtracting_cycle():
    cycle = 2 * np.sin(2 * np.pi * X / 0.4)
    y = 2 * X + NOISE + cycle
    (finding,) = fit_and_diagnose(X, y).findings
    assert "period of about 0.4 in x" in finding and "period=0.4" in finding
    assert fit_and_diagnose(X, y, errors="hac").findings == [finding]
    assert fit_and_diagnose(X, y - cycle).findings == []


@pytest.mark.parametrize("n", [8, 20, 100])
def test_false_positive_rate_is_low(n):
    x, y = np.arange(n), np.random.default_rng(n).normal(size=(n, 10_000))
    diagnosis = fit_and_diagnose(x, y, 2)
    assert 0.005 < np.mean(diagnosis.n_outliers > 0) < 0.015
    assert np.mean(diagnosis.period_p < 0.001) < 0.002
    assert diagnosis.findings == []  # thresholds are corrected for the number of series


def test_random_walk_is_not_reported_as_cycle():
    diagnosis = fit_and_diagnose(
        X, np.random.default_rng(2).normal(size=(300, 1000)).cumsum(axis=0)
    )
    assert (diagnosis.autocorrelation_p < 0.001).all() and np.mean(
        diagnosis.period_p < 0.001
    ) < 0.005


@pytest.mark.parametrize("magnitudes", [[12] * 30, [1e9, 1e5, 10], [-10, 10]])
def test_outliers_do_not_mask_each_other(magnitudes):
    y, rows = NOISE.copy(), np.random.default_rng(1).choice(300, len(magnitudes), replace=False)
    y[rows] += magnitudes
    assert set(np.flatnonzero(fit_and_diagnose(X, y, 2).outliers)) == set(rows)


@pytest.mark.parametrize("noise", [0, 1])
def test_robust_outlier_flags_match_outlier_count(noise):
    y = 0.1 * X + noise * NOISE + SPIKES
    diagnosis = (fit := pls.fit(X, y, 1, loss="bisquare")).diagnose(X, y)
    assert np.flatnonzero(diagnosis.outliers).tolist() == [40, 41, 200] and fit.n_outliers == 3
    assert np.isnan(diagnosis.cooks_distance).all()


def test_period_of_irregular_dates_is_in_given_unit():
    rng = np.random.default_rng(4)
    hours = np.sort(rng.choice(24 * 30, 400, replace=False))
    t, y = np.datetime64("2025-03-01T00") + hours, np.sin(hours / 24 * 2 * np.pi)
    diagnosis = fit_and_diagnose(t, y + rng.normal(0, 0.3, 400), unit="day")
    assert diagnosis.period == pytest.approx(1, rel=0.002) and "about 24 h" in diagnosis.findings[0]


def test_co2_record_has_annual_period(reference_data):
    path = reference_data / "real/co2_mm_mlo.csv"
    assert pls.fit(3, 4, 2, data=path).diagnose(3, 4, data=path).period == pytest.approx(1, 0.001)


def test_report_starts_with_findings_and_gives_line_numbers(run_cli):
    pl.DataFrame({"x": X, "y": NOISE + SPIKES}).write_csv("rows.csv")
    report = " ".join(run_cli("fit rows.csv -d 1").stdout.split())
    assert report.startswith("WARNING: 3 outliers") and "--loss bisquare" in report
    assert "line 42" in report and "line 202" in report
    piped = run_cli("fit - -d 1", input=Path("rows.csv").read_bytes())
    assert piped.stdout.startswith("WARNING: 3 outliers")
    assert "WARNING" not in run_cli("fit rows.csv -d 1 --no-diagnose").stdout
    payload = json.loads(run_cli("fit rows.csv -d 1 --json").stdout)
    assert payload["diagnosis"]["loo_mse"] == fit_and_diagnose(X, NOISE + SPIKES).loo_mse
    assert payload["warnings"][0].startswith("3 outliers")


def test_diagnose_flag_prints_all_checks_and_adds_residual_columns(run_cli):
    pl.DataFrame({"x": X, "y": NOISE + SPIKES}).write_csv("rows.csv")
    assert "leave-one-out" in run_cli("fit rows.csv -d 1 --diagnose").stdout
    rows = pl.read_csv(io.StringIO(run_cli("fit rows.csv -d 1 --diagnose --residuals -").stdout))
    assert rows["outlier"].arg_true().to_list() == [40, 41, 200]
    assert (
        rows["cooks_distance"].to_list()
        == fit_and_diagnose(X, NOISE + SPIKES).cooks_distance.tolist()
    )


def test_large_input_is_diagnosed_only_on_request(run_cli, monkeypatch):
    monkeypatch.setattr("polylsq._regression.diagnostics.analysis.MAX_DEFAULT_ROWS", 100)
    pl.DataFrame({"x": X, "y": NOISE + SPIKES}).write_csv("rows.csv")
    result = run_cli("fit rows.csv -d 1")
    assert "only with --diagnose" in result.stderr and "WARNING" not in result.stdout
    assert "3 outliers" in run_cli("fit rows.csv -d 1 --diagnose").stdout


def test_diagnosing_saved_file_fails(run_cli):
    pls.fit(X, NOISE, 1).save("f.polylsq")
    assert "holds no rows" in run_cli("fit f.polylsq --diagnose", 2).stderr


def get_circled_x(figure):
    lines = (line for ax in figure.axes for line in ax.lines if line.get_mfc() == "none")
    return [line.get_xdata().tolist() for line in lines]


def test_plot_circles_outliers_of_fitted_rows():
    y, at = NOISE + SPIKES, X[[40, 41, 200]].tolist()
    fit, batch_y = pls.fit(X, y, 1), np.column_stack([NOISE, y])
    assert get_circled_x(fit.plot(X, y)) == [pytest.approx(at)] * 2
    assert get_circled_x(pls.fit(X, batch_y, 1).plot(X, batch_y)) == [pytest.approx(at)]
    assert get_circled_x(fit.plot(X[:100], y[:100])) == []


def test_html_escapes_column_names():
    data = pl.DataFrame({"<i>": X, "y": NOISE * X})
    assert "<i>" not in pls.fit("<i>", "y", 1, data=data).diagnose(data=data)._repr_html_()
