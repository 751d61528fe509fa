"""The noise analysis of models with sinusoids, covariates or several variables."""

import dask.array as da
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from term_examples import (
    NOISE_KINDS,
    PERIOD,
    build_design,
    create_noise,
    create_series,
    measure_rates,
)

import polylsq as pls
from polylsq._regression.noise import summary


def fit_seasonal(t, z, y, degree="auto", **options):
    return pls.fit(t, y, degree, period=PERIOD, covariates={"z": z}, **options)


def compute_ar1_stderr(design, rho):
    """The true standard errors of least squares under AR(1) noise of unit variance."""
    weights = np.linalg.pinv(design)
    forward = lfilter([1], [1, -rho], weights)
    return np.sqrt((weights * (2 * forward - weights)).sum(axis=1))


@pytest.mark.parametrize("kind", NOISE_KINDS)
def test_degree_rate_and_coverage(kind):
    rates = measure_rates(kind, 100, 400)
    assert rates.pop("degree") > 0.88
    assert all(0.91 < rate < 0.99 for rate in rates.values()), rates


@pytest.mark.parametrize(
    ("row_count", "period"), [(2000, 12), (3000, 7), (20_000, 12), (20_000, 21), (20_000, 365)]
)
def test_each_term_gets_the_spectral_density_at_its_frequency(row_count, period):
    t, z, y = create_series(np.random.default_rng(2), "ar0.9", (row_count, 12), period)
    fitted = pls.fit(t, y, 1, period=period, covariates={"z": z}, errors="auto")
    ratios = fitted.stderr / compute_ar1_stderr(build_design(t, z, period), 0.9)
    assert_allclose(np.median(ratios, axis=0), 1, atol=0.15)


@pytest.mark.parametrize("errors", ["auto", "ar1"])
def test_tied_rows_share_the_correlated_noise(errors):
    rng = np.random.default_rng(3)
    t, z = np.arange(300.0).repeat(4), rng.normal(size=1200)
    noise = create_noise(rng, "ar0.9", (300, 30)).repeat(4, axis=0)
    y = (0.1 * t + z)[:, None] + noise + 0.5 * rng.normal(size=noise.shape)
    fitted = pls.fit(t, y, 1, covariates={"z": z}, errors=errors)
    weights = np.linalg.pinv(np.column_stack([t**0, t, z]))
    covariance = 0.9 ** abs(t - t[:, None]) + 0.25 * np.eye(1200)
    expected = np.sqrt(np.diag(weights @ covariance @ weights.T))
    assert_allclose(np.median(fitted.stderr, axis=0), expected, rtol=0.25)


@pytest.mark.parametrize("row_count", [300, 6000])
@pytest.mark.parametrize("kind", ["independent", "ar0.9", "heteroscedastic"])
@pytest.mark.parametrize("tie_size", [1, 10])
def test_curvature_in_the_second_variable_sets_the_degree(row_count, kind, tie_size):
    rng = np.random.default_rng(4)
    a = np.sort(rng.uniform(-1, 1, row_count // tie_size)).repeat(tie_size)
    b = rng.uniform(-1, 1, row_count)
    y = (a + 5 * b**3)[:, None] + create_noise(rng, kind, (row_count, 10))
    assert (pls.fit({"a": a, "b": b}, y).degree == 3).sum() >= 9


@pytest.mark.parametrize("row_count", [120, 5000])
@pytest.mark.parametrize("tie_size", [1, 4])
def test_outlier_is_located_and_covered(row_count, tie_size):
    rng = np.random.default_rng(5)
    t, z = np.arange(row_count) // tie_size, rng.normal(size=row_count)
    clean = 20 * t / t[-1] + z + rng.normal(size=row_count)
    y = clean + 300 * (np.arange(row_count) == row_count - 2)
    fitted, reference = (
        pls.fit(t, y, covariates={"z": z}),
        pls.fit(t, clean, 1, covariates={"z": z}),
    )
    assert fitted.degree == 1
    assert "outlier" in " ".join(fitted.warnings)
    expected = np.hypot(reference.stderr, fitted.coef - reference.coef)
    assert_allclose(fitted.stderr, expected, rtol=0.05)


def test_second_cycle_is_detected():
    t, z, y = create_series(np.random.default_rng(6), "independent", (600,))
    fitted = fit_seasonal(t, z, y + 3 * np.sin(2 * np.pi * t / 50))
    assert fitted.degree == 1
    assert fitted._solution.noise_model.cycle_periods[0, 0] == pytest.approx(50, rel=0.01)


@pytest.mark.parametrize("errors", ["auto", "hc3", "hac"])
@pytest.mark.parametrize("row_count", [1000, 8000])
def test_prediction_band_follows_the_variance(errors, row_count):
    t, z, y = create_series(np.random.default_rng(7), "heteroscedastic", (row_count,))
    at = {"x": np.array([0.2, 0.9]) * row_count, "z": np.zeros(2)}
    band = fit_seasonal(t, z, y, 1, errors=errors).predict(at, band="prediction")
    assert_allclose((band.high - band.low) / 2 / 1.96, [0.42, 1.54], rtol=0.15)


def test_grid_gets_no_correlation_by_default():
    rng = np.random.default_rng(8)
    axes = {"row": np.arange(60)[:, None], "column": np.arange(20)}
    image = 0.3 * axes["column"] + create_noise(rng, "ar0.9", (60, 1)) + rng.normal(size=(60, 20))
    assert not pls.fit(axes, image)._solution.noise_model.ar_orders.any()
    assert pls.fit(axes, image, errors="auto").noise_model == "autocorrelated"


def create_groups():
    """Three groups, of which one is long and two lack a level. Some covariates are missing."""
    rng, frames = np.random.default_rng(9), []
    for group, (row_count, levels) in enumerate([(300, "abc"), (3000, "bc"), (200, "a")]):
        t, z, y = create_series(rng, "ar0.6", (row_count,))
        site = rng.choice(list(levels), row_count)
        y[17] += 40
        z[5] = np.nan
        columns = {"t": t, "z": z, "site": site, "y": y + (site == "c"), "w": 1 + t % 2 / 4}
        frames.append(pl.DataFrame(columns | {"group": group}))
    return pl.concat(frames).sample(fraction=1, shuffle=True, seed=1)


GROUP_OPTIONS = {"period": PERIOD, "covariates": ["z", "site"]}


@pytest.mark.parametrize(
    "options",
    [{}, {"weights": "w"}, {"errors": "ar1"}, {"errors": "hc3"}, {"errors": "hac"}]
    + [{"loss": loss} for loss in ("huber", "bisquare")],
    ids=str,
)
def test_groups_with_different_levels_equal_single_fits(options):
    frame = create_groups()
    fitted = pls.fit("t", "y", data=frame, by="group", **GROUP_OPTIONS, **options)
    assert_array_equal(fitted.degree, 1)
    for group in range(3):
        single = pls.fit("t", "y", data=frame.filter(group=group), **GROUP_OPTIONS, **options)
        columns = [fitted[group].terms.index(name) for name in single.terms]
        assert_allclose(fitted[group].coef[columns], single.coef, rtol=1e-7)
        assert_allclose(fitted[group].stderr[columns], single.stderr, rtol=1e-6)


def test_files_and_several_passes_equal_one_pass_in_memory(tmp_path, monkeypatch):
    frame = create_groups()
    expected = pls.fit("t", "y", data=frame, by="group", **GROUP_OPTIONS)
    for index, part in enumerate(frame.iter_slices(1500)):
        part.write_parquet(tmp_path / f"{index}.parquet")
    monkeypatch.setattr(summary, "_DESIGN_BUDGET", 1)
    for data in (frame, str(tmp_path / "*.parquet")):
        fitted = pls.fit("t", "y", data=data, by="group", **GROUP_OPTIONS)
        assert_allclose(fitted.stderr, expected.stderr, rtol=1e-7)


@pytest.mark.parametrize("row_count", [300, 3000])
@pytest.mark.parametrize("row_chunks", [1, 3])
def test_dask_batch_equals_single_fits(row_count, row_chunks):
    t, z, y = create_series(np.random.default_rng(10), "ar0.6", (row_count, 3))
    y[200, 1], y[::7, 2] = 50, np.nan
    chunked = da.from_array(y, (row_count // row_chunks, 2))
    for fitted in (fit_seasonal(t, z, y), fit_seasonal(t, z, chunked)):
        for index in range(3):
            assert_allclose(fitted[index].stderr, fit_seasonal(t, z, y[:, index]).stderr, rtol=1e-7)


@pytest.mark.parametrize("later_levels", ["bc", "abc"])
def test_saved_fit_merges_under_its_noise_model(later_levels, tmp_path):
    rng = np.random.default_rng(11)
    t, z, y = create_series(rng, "ar0.9", (1200,))
    site = np.append(rng.choice(["b", "c"], 900), rng.choice(list(later_levels), 300))
    frame = pl.DataFrame({"t": t, "z": z, "site": site, "y": y + (site == "a")})
    first = pls.fit("t", "y", data=frame[:900], **GROUP_OPTIONS)
    first.save(tmp_path / "first.polylsq")
    saved = pls.load(tmp_path / "first.polylsq").moments()
    assert_allclose(saved.fit().stderr, first.stderr, rtol=1e-9)
    merged = (saved + pls.moments("t", "y", data=frame[900:], **GROUP_OPTIONS)).fit()
    whole = pls.fit("t", "y", data=frame, **GROUP_OPTIONS)
    assert (merged.degree, merged.noise_model) == (1, "autocorrelated")
    assert_allclose(merged.coef, whole.coef, rtol=1e-10)
    assert_allclose(merged.stderr[1:5], whole.stderr[1:5], rtol=0.35)
    assert (merged.stderr > 0.7 * whole.stderr).all()


def test_merged_fit_keeps_its_degree_despite_an_outlier():
    t, z, y = create_series(np.random.default_rng(12), "independent", (400,))
    y[299] += 100
    first = fit_seasonal(t[:300], z[:300], y[:300])
    assert_allclose(first.moments().fit().stderr, first.stderr, rtol=1e-9)
    later = pls.moments(t[300:], y[300:], period=PERIOD, covariates={"z": z[300:]})
    assert (first.moments() + later).fit().degree == 1


def test_bare_moments_refuse_a_degree_above_five():
    t, z, y = create_series(np.random.default_rng(13), "independent", (500,))
    sums = pls.moments(t, y + 50 * (t / 250 - 1) ** 8, period=PERIOD, covariates={"z": z})
    with pytest.raises(pls.DataError, match="degree above 5"):
        sums.fit()


@pytest.mark.parametrize("harmonics", [2, 4])
def test_mauna_loa_forecast(reference_data, harmonics):
    table = np.genfromtxt(reference_data / "real/co2_mm_mlo.csv", delimiter=",", usecols=(2, 3))
    fitted = pls.fit(*table.T, period=1, harmonics=harmonics)
    assert (fitted.degree, fitted.noise_model, fitted.warnings) == (2, "autocorrelated", [])
    assert 435 < fitted(2030.0) < 450


def test_noise_model_is_kept_without_a_square_of_x():
    t, z, y = create_series(np.random.default_rng(14), "ar0.9", (300,))
    fitted = fit_seasonal(t, z, y, max_degree=1)
    assert_allclose(fitted.moments().fit().stderr, fitted.stderr, rtol=1e-9)


def test_two_merged_fits_keep_the_error_of_an_outlier():
    t, z, y = create_series(np.random.default_rng(15), "independent", (400,))
    y[100] += 200
    first, second = (fit_seasonal(t[rows], z[rows], y[rows]) for rows in np.split(t.astype(int), 2))
    merged = (first.moments() + second.moments()).fit()
    assert merged.degree == 1
    assert_allclose(merged.stderr[1:], fit_seasonal(t, z, y, 1).stderr[1:], rtol=0.35)
