"""Noise whose variance depends on a covariate, or that is autocorrelated within levels."""

import dask.array as da
import numpy as np
import polars as pl
import pytest
import xarray as xr
from input_examples import create_panel, measure_rates
from numpy.testing import assert_allclose

import polylsq as pls

OPTIONS = {"covariates": ["site", "load"]}


def create_frame(kind, level_count, time_count, seed=0):
    rng = np.random.default_rng(seed)
    t, covariates, _, _, y = create_panel(rng, kind, level_count, time_count, 1)
    return pl.DataFrame({"t": t, **covariates, "y": y[:, 0]})


def fit_frame(frame, *degree, **options):
    return pls.fit("t", "y", *degree, data=frame, **OPTIONS, **options)


def solve_reference(frame):
    """The design of degree 1, its pseudo-inverse and the residuals."""
    indicators = frame["site"].to_dummies().to_numpy()[:, 1:]
    design = np.column_stack([np.ones(len(frame)), frame["t"], indicators, frame["load"]])
    inverse, y = np.linalg.pinv(design), frame["y"].to_numpy()
    return design, inverse, y - design @ inverse @ y


def get_widths(fitted, frame):
    band = fitted.predict(frame, band="prediction")
    return np.asarray(band.high - band.low)


def list_findings(fitted, frame):
    return " ".join(fitted.diagnose("t", "y", data=frame).findings)


@pytest.mark.parametrize(("kind", "name"), [("level", "site"), ("load", "load")])
def test_variance_along_a_covariate_gives_hc3_errors(kind, name):
    frame = create_frame(kind, 5, 300)
    fitted = fit_frame(frame)
    design, inverse, residuals = solve_reference(frame)
    scores = inverse * residuals / (1 - np.einsum("ij,ji->i", design, inverse))
    assert_allclose(fitted.stderr, np.linalg.norm(scores, axis=1), rtol=1e-8)
    assert (fitted.noise_model, fitted.warnings) == ("heteroscedastic", [])
    assert f"depends on {name}" in " ".join(str(fitted).split())
    assert list_findings(fitted, frame) == ""


def test_variance_along_a_further_variable_sets_the_prediction_band():
    rng = np.random.default_rng(1)
    x, z = rng.uniform(size=(2, 4000))
    fitted = pls.fit({"x": x, "z": z}, x + z + (1 + 20 * (z - 0.5) ** 2) * rng.normal(size=4000))
    band = fitted.predict({"x": [0.5] * 3, "z": [0.1, 0.5, 0.9]}, band="prediction")
    assert_allclose(band.stderr, [4.2, 1, 4.2], rtol=0.2)


def test_rows_of_a_rare_noisy_level_are_not_outliers():
    frame = create_frame("independent", 20, 40)
    noise = 8 * np.random.default_rng(2).normal(size=len(frame))
    frame = frame.with_columns(y=pl.col("y") + (pl.col("site") == "s007") * pl.Series(noise))
    fitted = fit_frame(frame)
    assert (fitted.noise_model, fitted.warnings) == ("heteroscedastic", [])
    assert list_findings(fitted, frame) == ""
    findings = list_findings(fit_frame(frame, 1), frame)
    assert "varies with site" in findings
    assert "outlier" not in findings


@pytest.mark.parametrize("kind", ["independent", "level"])
def test_gross_outlier_is_reported_and_is_not_a_noisy_level(kind):
    frame = create_frame(kind, 5, 100)
    frame[30, "y"] += 300
    fitted = fit_frame(frame)
    assert "1 outlier is" in fitted.warnings[0]
    assert ("depends on" in " ".join(str(fitted).split())) == (kind == "level")


def test_variance_along_an_axis_of_a_grid_is_found():
    u, v = np.arange(60.0), np.arange(50.0)
    y = u[:, None] + (1 + v / 10) * np.random.default_rng(4).normal(size=(60, 50))
    fitted = pls.fit(["u", "v"], xr.DataArray(y, coords={"u": u, "v": v}), errors="auto")
    assert (fitted.noise_model, fitted.warnings) == ("heteroscedastic", [])


def test_level_with_one_row_has_a_finite_error():
    frame = create_frame("level", 5, 100)
    frame[0, "site"] = "single"
    fitted = fit_frame(frame)
    assert fitted.noise_model == "heteroscedastic"
    assert np.isfinite(fitted.stderr).all()
    assert np.isfinite(get_widths(fitted, frame)).all()


def test_panel_errors_are_clustered_by_level():
    frame = create_frame("ar0.9", 40, 12)
    fitted = fit_frame(frame, 1, errors="auto")
    _, inverse, residuals = solve_reference(frame)
    scores = (inverse[1] * residuals).reshape(40, 12).sum(axis=1)
    assert_allclose(fitted.stderr[1], np.linalg.norm(scores) * (40 / 39) ** 0.5, rtol=0.01)
    assert fitted.noise_model == "autocorrelated"
    assert "clustered by site); 39 effective" in " ".join(str(fitted).split())
    assert "autocorrelated" not in list_findings(fitted, frame)


@pytest.mark.parametrize(("level_count", "remedy"), [(40, 'errors="auto"'), (4, 'by="site"')])
def test_diagnose_finds_autocorrelation_within_levels(level_count, remedy):
    frame = create_frame("ar0.9", level_count, 480 // level_count)
    findings = list_findings(fit_frame(frame, 1), frame.sample(fraction=1, shuffle=True, seed=0))
    residuals = solve_reference(frame)[2].reshape(level_count, -1)
    expected = np.corrcoef(residuals[:, 1:].ravel(), residuals[:, :-1].ravel())[0, 1]
    assert f"within each level of site (autocorrelation {expected:.2f}" in findings
    assert remedy in findings


def test_diagnose_names_the_strongest_input():
    rng = np.random.default_rng(3)
    t, levels = rng.uniform(18, 80, 3000), rng.integers(5, size=3000)
    y = t + np.sqrt(t) * 1.5**levels * rng.normal(size=3000)
    frame = pl.DataFrame({"t": t, "site": levels.astype(str), "load": rng.random(3000), "y": y})
    findings = list_findings(fit_frame(frame, 1), frame)
    assert "varies with site" in findings
    assert "1/x" not in findings


@pytest.mark.parametrize("kind", ["level", "load", "ar0.9"])
def test_noise_model_survives_saving_and_merging(kind, tmp_path):
    frame = create_frame(kind, 12, 60)
    is_first = frame["site"] != "s000"
    first, later = frame.filter(is_first), frame.filter(~is_first)
    fitted = fit_frame(first)
    fitted.save(tmp_path / "first.polylsq")
    loaded = pls.load(tmp_path / "first.polylsq")
    assert_allclose(get_widths(loaded, first), get_widths(fitted, first), rtol=1e-12)
    for other in (pls.moments("t", "y", data=later, **OPTIONS), fit_frame(later).moments()):
        merged = (loaded.moments() + other).fit()
        assert merged.noise_model != "independent"
        assert_allclose(get_widths(merged, first), get_widths(fitted, first), rtol=0.3)


@pytest.mark.parametrize("row_chunks", [1, 3])
def test_batches_and_groups_equal_single_fits(row_chunks):
    frames = [create_frame(kind, 12, 40) for kind in ("level", "independent", "ar0.9", "load")]
    first, y = frames[0], np.column_stack([frame["y"] for frame in frames])
    covariates = {name: first[name].to_numpy() for name in OPTIONS["covariates"]}
    chunked = da.from_array(y, (len(y) // row_chunks, 2))
    batch = pls.fit(first["t"].to_numpy(), chunked, 1, covariates=covariates, errors="auto")
    stacked = pl.concat(frame.with_columns(key=key) for key, frame in enumerate(frames))
    groups = fit_frame(stacked, 1, errors="auto", by="key")
    for index, frame in enumerate(frames):
        expected = fit_frame(frame, 1, errors="auto")
        assert_allclose(batch[index].stderr, expected.stderr, rtol=1e-7)
        assert_allclose(groups[index].stderr, expected.stderr, rtol=1e-7)
        assert_allclose(get_widths(groups[index], frame), get_widths(expected, frame), rtol=1e-7)


@pytest.mark.parametrize("kind", ["independent", "level", "load", "ar0.9"])
def test_coverage_and_false_alarms(kind):
    rates = measure_rates(kind, 10, 40, 300)
    assert 0.91 < rates["slope"] < 0.99
    if kind != "ar0.9":
        assert_allclose([rates["quiet"], rates["noisy"]], 0.95, atol=0.02)
        assert rates["clustered"] < 0.025
    if kind == "independent":
        assert rates["variance"] < 0.025
