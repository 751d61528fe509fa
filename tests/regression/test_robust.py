"""Huber and bisquare fits."""

import json
from pathlib import Path

import dask.array as da
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import polylsq as pls

NORMS = {
    "huber": sm.robust.norms.HuberT(),
    "bisquare": sm.robust.norms.TukeyBiweight(),
}
parametrize_loss = pytest.mark.parametrize("loss", NORMS)


def generate_contaminated(seed=0, n=200):
    rng = np.random.default_rng(seed)
    x = rng.integers(64, 704, n) / 64
    return x, 1 + x - 0.2 * x**2 + rng.normal(0, 0.3, n) + (rng.random(n) < 0.1) * 8


def fit_statsmodels_rlm(design, y, loss):
    return sm.RLM(y, design, NORMS[loss]).fit(conv="coefs", tol=1e-13, maxiter=1000)


@parametrize_loss
@pytest.mark.parametrize("offset", [0, 1.7e9])
@pytest.mark.parametrize("seed", range(4))
def test_robust_fit_matches_statsmodels(loss, offset, seed):
    x, y = generate_contaminated(seed)
    expected = fit_statsmodels_rlm(np.vander(x, 3, increasing=True), y, loss)
    fit = pls.fit(x + offset, y, 2, loss=loss, origin=offset)
    assert_allclose(fit.coef, expected.params, rtol=1e-10)
    assert_allclose(fit.cov, expected.cov_params(), rtol=1e-9)
    assert_allclose(fit.sigma, expected.scale, rtol=1e-10)
    at = np.array([1, 12, 144])
    assert_allclose(
        fit.predict(offset + 12).stderr ** 2, at @ expected.cov_params() @ at, rtol=1e-9
    )


@parametrize_loss
def test_weights_powers_and_through_match_transformed_design(loss):
    x, y = generate_contaminated()
    weighted = fit_statsmodels_rlm(np.vander(x, 3, increasing=True) / x[:, None], y / x, loss)
    for weights in ("1/x^2", x**-2):
        assert_allclose(pls.fit(x, y, 2, loss=loss, weights=weights).coef, weighted.params, 1e-9)
    design = np.column_stack([x, x**2])
    powers_fit = pls.fit(x, y, powers=[1, 2], loss=loss)
    assert_allclose(powers_fit.coef, [0, *fit_statsmodels_rlm(design, y, loss).params], 1e-9)
    through_fit = pls.fit(x, y, 2, through=[(0, 1)], loss=loss)
    assert_allclose(through_fit.coef, [1, *fit_statsmodels_rlm(design, y - 1, loss).params], 1e-9)


@parametrize_loss
def test_known_sigma_is_used_as_scale(loss):
    x, y = generate_contaminated()
    fit = pls.fit(x, y, 2, loss=loss, sigma=0.25)
    assert_allclose(NORMS[loss].psi((y - fit(x)) / 0.25) @ np.vander(x / 10, 3), 0, atol=1e-9)


@parametrize_loss
def test_fit_is_independent_of_outlier_magnitude(loss):
    x, y = generate_contaminated()
    near, far = (pls.fit(x, np.append(size, y[1:]), 2, loss=loss) for size in (1e3, 9.96921e36))
    assert_allclose([far.coef, far.stderr], [near.coef, near.stderr], rtol=1e-10)


@pytest.mark.parametrize("seed", range(5))
def test_outlier_cluster_at_one_end_is_rejected(seed):
    rng = np.random.default_rng(seed)
    x = np.linspace(0, 10, 100)
    y = 2 * x + rng.normal(0, 0.2, 100) - 40 * (x > 7)
    fit = pls.fit(x, y, 1, loss="bisquare")
    assert fit.n_outliers == 30 and abs(fit.coef[1] - 2) < 0.05


@parametrize_loss
def test_exact_data_with_outliers_give_the_exact_polynomial(loss):
    k = np.arange(50)
    y = np.where(k % 10 == 3, 500, 7 + k / 2)
    fit = pls.fit(1_800_000_000 + k, y, 1, loss=loss)
    assert (fit.coef.tolist(), fit.sigma, fit.n_outliers) == ([-899999993, 0.5], 0, 5)


@parametrize_loss
def test_degree_selection_ignores_outliers(loss):
    x, y = generate_contaminated()
    y[0] = 1e6
    assert pls.fit(x, y, loss=loss).degree == 2


@parametrize_loss
def test_batches_groups_and_files_match_separate_fits(loss, tmp_path):
    (x, first), second = (
        generate_contaminated(),
        np.where(np.arange(200) % 7, generate_contaminated(1)[1], np.nan),
    )
    separate = [pls.fit(x, y, 2, loss=loss) for y in (first, second)]
    short = np.where(np.arange(200) < 5, first, np.nan)
    table = np.column_stack([first, second, short])
    rows = pl.DataFrame({"x": x.repeat(3), "y": table.ravel(), "key": [0, 1, 2] * 200})
    rows.write_csv(path := tmp_path / "rows.csv")
    grouped = (pls.fit("x", "y", 2, data=data, by="key", loss=loss) for data in (rows, path))
    for fit in (pls.fit(x, table, 2, loss=loss), *grouped):
        assert_allclose(fit.coef[:2], [single_fit.coef for single_fit in separate], rtol=1e-11)
        assert_allclose(fit.stderr[:2], [single_fit.stderr for single_fit in separate], rtol=1e-11)
        assert fit.status[2] != "ok" and np.isnan(fit.coef[2]).all()


def test_result_is_independent_of_thread_count():
    x, y = generate_contaminated(n=100_000)
    serial, parallel = (pls.fit(x, y, 2, loss="huber", threads=threads) for threads in (1, 2))
    assert_array_equal(serial.cov, parallel.cov)


def test_robust_fit_round_trips_but_cannot_merge(run_cli):
    x, y = generate_contaminated()
    pl.DataFrame({"x": x, "y": y}).write_csv("rows.csv")
    payload = json.loads(run_cli("fit rows.csv -d 2 --loss huber --save f.polylsq --json").stdout)
    fit, loaded = pls.fit(x, y, 2, loss="huber"), pls.load("f.polylsq")
    assert (payload["cov"], payload["n_outliers"]) == (fit.cov.tolist(), fit.n_outliers)
    assert repr(loaded) == repr(fit) and loaded.predict(3).low == fit.predict(3).low
    assert "loss" in run_cli("fit f.polylsq rows.csv", 1).stderr
    with pytest.raises(ValueError, match="no moments to merge"):
        loaded.moments()


def test_invalid_robust_input_raises():
    x, y = generate_contaminated()
    with pytest.raises(pls.DataError, match="6"):
        pls.fit(x[:5], y[:5], 2, loss="huber")
    with pytest.raises(ValueError, match="errors"):
        pls.fit(x, y, 2, loss="huber", errors="hc3")
    with pytest.raises(ValueError, match="bisquare"):
        pls.fit(x, y, 2, loss="tukey")
    with pytest.raises(ValueError, match="rechunk"):
        pls.fit(x, da.from_array(y, 7), 2, loss="huber")


def measure_coverage(loss, x, degree, rng, trial_count=4000, **options):
    """Confidence and prediction band coverage at both ends and the centre of x, for sigma 1."""
    fit = pls.fit(x, rng.normal(size=(len(x), trial_count)), degree, loss=loss, **options)
    at = [x.min(), (x.min() + x.max()) / 2, x.max()]
    confidence_band, prediction_band = fit.predict(at), fit.predict(at, band="prediction")
    confidence = np.mean((confidence_band.low < 0) & (confidence_band.high > 0), axis=0)
    return confidence, np.mean(
        special.ndtr(prediction_band.high) - special.ndtr(prediction_band.low), axis=0
    )


@parametrize_loss
@pytest.mark.parametrize(
    ("row_count", "degree"), [(8, 0), (8, 1), (9, 2), (8, 3), (9, 3), (12, 3), (30, 0), (30, 2)]
)
def test_bands_cover_on_small_samples(loss, row_count, degree):
    rng = np.random.default_rng([row_count, degree])
    for x in (np.arange(row_count), rng.random(row_count)):
        coverage = np.array(measure_coverage(loss, x, degree, rng, 2000))
        assert coverage.min() > 0.92 and coverage.max() < 0.985


@parametrize_loss
def test_bands_cover_on_small_samples_with_known_sigma(loss):
    confidence, prediction = measure_coverage(
        loss, np.arange(8), 2, np.random.default_rng(0), sigma=1
    )
    assert min(*confidence, *prediction) > 0.93


@parametrize_loss
@pytest.mark.parametrize(("row_count", "degree"), [(8, 0), (8, 1), (8, 2), (12, 3), (30, 2)])
def test_gross_outlier_does_not_inflate_small_sample_errors(loss, row_count, degree):
    x, y = np.arange(row_count), np.random.default_rng(1).normal(size=(row_count, 500))
    expected = np.median(pls.fit(x, y, degree).stderr[:, -1])
    y[row_count // 2] += 1e6
    stderr = pls.fit(x, y, degree, loss=loss).stderr[:, -1]
    assert np.median(stderr) < 2 * expected and stderr.max() < 10 * expected


@parametrize_loss
def test_small_sample_correction_changes_only_the_errors(loss):
    x, y = generate_contaminated(n=20)
    expected = fit_statsmodels_rlm(np.vander(x, 3, increasing=True), y, loss)
    fit = pls.fit(x, y, 2, loss=loss)
    assert_allclose([*fit.coef, fit.sigma], [*expected.params, expected.scale], rtol=1e-9)
    assert (fit.stderr >= expected.bse * (1 - 1e-9)).all()


@parametrize_loss
def test_inverse_uses_the_corrected_prediction_band(loss):
    x = np.arange(9.0)
    fit = pls.fit(x, 2 * x + np.random.default_rng(2).normal(0, 0.2, 9), 1, loss=loss)
    interval = fit.inverse(8)
    band = fit.predict([interval.low, interval.high], band="prediction")
    assert_allclose([band.high[0], band.low[1]], 8, rtol=1e-12)


@pytest.mark.parametrize("row_count", [8, 12, 20, 50])
def test_documented_coverage_matches_simulation(row_count):
    x, rng = np.linspace(0, 1, row_count), np.random.default_rng(row_count)
    bands = (band for loss in NORMS for band in measure_coverage(loss, x, 2, rng))
    cells = " | ".join(f"{band.mean():.1%}" for band in bands)
    manual = Path(__file__).parents[2] / "docs" / "benchmarks.md"
    assert f"| {row_count} | {cells} |" in manual.read_text(encoding="utf-8")


def test_levels_of_other_groups_do_not_affect_a_group():
    rng, x = np.random.default_rng(8), np.arange(48.0)
    y, by = x / 7 + rng.normal(size=48), np.repeat([0, 1], [8, 40])
    site = np.array([*"ab" * 4, *"cdef" * 10])
    actual = pls.fit(x, y, 1, by=by, covariates={"site": site}, loss="huber")[0]
    expected = pls.fit(x[:8], y[:8], 1, covariates={"site": site[:8]}, loss="huber")
    np.testing.assert_allclose(actual.stderr[:3], expected.stderr, 1e-9)
    assert actual.ssr == pytest.approx(expected.ssr, 1e-9)
