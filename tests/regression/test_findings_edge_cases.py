"""Findings on data prone to false positives, and diagnostics that must not make a fit fail."""

import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.signal import lfilter

import polylsq as pls

U = np.arange(200.0)
NOISE = np.random.default_rng(0).normal(size=200)
STANDARDS = np.repeat([1.0, 2, 5, 10, 20, 50, 100], 3)


def fit_and_diagnose(x, y, degree=1, **options):
    return pls.fit(x, y, degree, **options).diagnose(x, y)


def test_proportional_noise_suggests_weights_not_robust_loss():
    noise = np.random.default_rng(1).normal(0, 0.05, (60, 21))
    texts = [
        " ".join(fit_and_diagnose(STANDARDS, STANDARDS * (1 + trial_noise)).findings)
        for trial_noise in noise
    ]
    assert np.mean(['weights="1/x' in text for text in texts]) > 0.9
    assert np.mean(["bisquare" in text for text in texts]) < 0.2


def test_outlier_in_few_standards_mentions_heteroscedasticity():
    x = np.array([1.0, 2, 5, 10, 20, 50, 100, 200])
    (finding,) = fit_and_diagnose(x, x + np.append(0.1 * NOISE[:6], [9, 0])).findings
    assert "1 outlier" in finding and "If the variance increases with x" in finding


def test_outlier_at_highest_standard_is_detected():
    y = STANDARDS[:, None] + np.random.default_rng(2).normal(size=(21, 300))
    y[-1] += 30
    diagnosis = fit_and_diagnose(STANDARDS, y)
    assert diagnosis.outliers[-1].mean() > 0.97 and not any(
        "scatter" in text for text in diagnosis.findings
    )


@pytest.mark.parametrize(
    ("x", "sigma", "advice"),
    [
        (U + 1, np.sqrt(U + 1), 'Give weights="auto" or weights="1/x",'),
        (U + 1, U + 1, 'Give weights="auto" or weights="1/x^2",'),
        (U - U.min(), U - U.min() + 1, 'Give weights="auto",'),
        (U / 4 + 1950, U + 20, "Give weights,"),
    ],
)
def test_suggested_weight_rule_matches_noise(x, sigma, advice):
    (finding,) = fit_and_diagnose(x, NOISE * sigma).findings
    assert advice in finding


@pytest.mark.parametrize("step", [1, 0.1, 0.0625])
def test_quantization_noise_is_not_outlier_but_spike_is(step):
    y = step * np.round(20 + 0.25 * NOISE)
    assert len(set(y)) > 1 and fit_and_diagnose(U, y, 0).n_outliers == 0
    y[7] += 9 * step
    assert np.flatnonzero(fit_and_diagnose(U, y, 0).outliers).tolist() == [7]


def test_robust_fit_warns_when_quantization_gives_zero_scale():
    y = np.round(20 + 0.4 * NOISE)
    for values in (y, np.column_stack([y, NOISE])):
        assert "coarsely rounded" in " ".join(str(pls.fit(U, values, 1, loss="huber")).split())
    assert "WARNING" not in str(pls.fit(U, NOISE, 1, loss="huber"))


@pytest.mark.parametrize(
    ("x", "y"), [(1.7e9 + U / 10, U * 0.37), (2000 + U / 12, U), (U, np.float32(U * 0.37))]
)
def test_float_rounding_gives_no_findings(x, y):
    assert fit_and_diagnose(x, y).findings == []


def test_sorting_by_y_within_ties_is_not_autocorrelation():
    order = np.lexsort((NOISE, U // 10))
    diagnosis = fit_and_diagnose(U // 10, NOISE[order])
    assert diagnosis.autocorrelation_p < 1e-6 and diagnosis.findings == []


def test_cycle_and_autocorrelation_are_detected_with_tied_x():
    diagnosis = fit_and_diagnose(U // 2, NOISE + 3 * np.sin(U // 2 / 2))
    assert "a period of" in diagnosis.findings[0] and diagnosis.period == pytest.approx(
        4 * np.pi, 0.02
    )
    y = lfilter([1], [1, -0.8], NOISE)
    assert 'errors="ar1"' in fit_and_diagnose(U // 5, y).findings[0]
    assert fit_and_diagnose(U // 5, y, errors="ar1").findings == []


def test_curvature_in_few_standards_is_detected_by_f_test():
    x, y = U[:7], U[:7] + 0.05 * U[:7] ** 2 + 0.02 * NOISE[:7]
    line, parabola = (np.polyfit(x, y, degree, full=True)[1][0] for degree in (1, 2))
    diagnosis = fit_and_diagnose(x, y)
    assert diagnosis.bend_p == pytest.approx(stats.f.sf((line - parabola) / (parabola / 4), 1, 4))
    assert "higher degree" in diagnosis.findings[0] and fit_and_diagnose(x, y, 2).findings == []


def test_unit_leverage_row_is_reported():
    (finding,) = fit_and_diagnose(np.append(np.full(10, 8.0), 19), NOISE[:11]).findings
    assert "one point has leverage 1 (row 10)" in finding


@pytest.mark.parametrize("options", ["", "--sigma 1e200", "--weights w", "--by g --errors hc3"])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (U, NOISE * 1e-320),
        (U, NOISE * 1e290),
        (U * 1e-300, NOISE * 1e-160),
        (np.resize([-1.7e308, 0, 1.7e308], 200), NOISE),
        ((U - 100) * 1.7e306, NOISE),
    ],
)
def test_extreme_scales_are_diagnosed_without_warning(run_cli, x, y, options):
    pl.DataFrame({"x": x, "y": y, "w": 1e-300 * (1 + U), "g": U // 199}).write_csv("rows.csv")
    arguments = f"fit rows.csv -x x -y y -d 1 --missing-values '' {options}"  # 1.7e308 is data
    with warnings.catch_warnings(action="error"):
        result = run_cli(arguments)
        assert "checked" not in result.stderr
        run_cli(f"{arguments} --diagnose --residuals out.csv")


@pytest.mark.parametrize("appended_text", ["200,1\n", "200,1,2,3\n"])
def test_file_appended_during_fit_is_still_fitted(run_cli, monkeypatch, appended_text):
    pl.DataFrame({"x": U, "y": NOISE}).write_csv("rows.csv")
    original_fit = pls.fit

    def fit_and_append(**keywords):
        result = original_fit(**keywords)
        with Path("rows.csv").open("a") as log:
            log.write(appended_text)
        return result

    monkeypatch.setattr(pls, "fit", fit_and_append)
    result = run_cli("fit rows.csv -d 1")
    assert "200 used" in result.stdout and "past" not in result.stderr


def test_empty_series_in_constrained_batch_does_not_affect_others():
    y = np.column_stack([NOISE, np.full(200, np.nan)])
    fit = pls.fit(U, y, 2, through=[(0, 0), (1, 1)])
    assert fit.status[0] == "ok" and fit.status[1] != "ok"
    with pytest.raises(pls.DataError):
        pls.fit(U, NOISE, 1, through=[(0, 0)], x_range=(-2, -1))


@pytest.mark.parametrize("errors", ["hc3", "hac"])
def test_sandwich_overflow_emits_no_warning(errors):
    with warnings.catch_warnings(action="error"):
        fit = pls.fit(U, NOISE * 1e200, 1, weights=np.full(200, 1e300), errors=errors)
    assert fit.coef == pytest.approx(pls.fit(U, NOISE * 1e200, 1).coef)


def test_many_groups_are_diagnosed_only_on_request(run_cli, monkeypatch):
    monkeypatch.setattr("polylsq._regression.diagnostics.analysis._MAX_DEFAULT_TERM_PAIRS", 50)
    pl.DataFrame({"x": U, "y": NOISE, "g": U // 10}).write_csv("rows.csv")
    assert "so many groups" in run_cli("fit rows.csv -x x -y y --by g -d 1").stderr
    assert "so many groups" not in run_cli("fit rows.csv -x x -y y --by g -d 0").stderr


def test_diagnose_accepts_fitted_rows_with_extreme_weights():
    for seed in range(20):
        w = 10 ** np.random.default_rng(seed).uniform(-300, 300, 8)
        diagnosis = pls.fit(U[:8], NOISE[:8], 0, weights=w).diagnose(U[:8], NOISE[:8], weights=w)
        assert diagnosis.leverage.sum() == pytest.approx(1)
    y, w = NOISE * 1e-320, np.full(200, 1e300)
    assert pls.fit(U, y, 1, weights=w).diagnose(U, y, weights=w).findings == []
