"""Noise models on degenerate designs and after a change of model, on synthetic data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import polylsq as pls

X = np.linspace(0, 10, 200)
NOISE = np.random.default_rng(0).normal(size=200)
HETEROSCEDASTIC_NOISE = 0.02 * (X + 0.1) * NOISE


@pytest.mark.parametrize("options", [{"max_degree": 1}, {"through": (0, 0)}])
def test_moments_discard_noise_model_of_different_curve(options):
    y = 5 + X + 0.3 * X**2 * ("max_degree" in options) + HETEROSCEDASTIC_NOISE
    analyzed = pls.fit(X, y, max_degree=3)
    assert analyzed.noise_model == "heteroscedastic"
    actual = analyzed.moments().fit(**options)
    expected = pls.moments(X, y, max_degree=3).fit(**options)
    assert actual.degree == expected.degree
    assert_allclose(actual.stderr, expected.stderr, rtol=1e-9)


@pytest.mark.parametrize("errors", ["auto", "hc3"])
def test_one_distinct_x_has_no_variance_function(errors):
    fit = pls.fit(np.full(20, 3.0), NOISE[:20], errors=errors)
    expected = NOISE[:20].std(ddof=1) * np.sqrt(1 + 1 / 20)
    assert fit.predict(3, band="prediction").stderr == pytest.approx(expected, rel=0.01)


def test_single_x_fits_merge_into_line():
    levels, noise = np.arange(1.0, 7), 0.1 * NOISE[:120].reshape(6, 20)
    noise[2, 3] = 2  # an outlier gives that part a noise model
    parts = [pls.fit(np.full(20, x), 2 * x + e) for x, e in zip(levels, noise, strict=True)]
    assert "outlier" in parts[2].warnings[0]
    merged = sum(part.moments() for part in parts).fit()
    assert merged.degree == 1 and abs(merged.coef[1] - 2) < 2 * merged.stderr[1] < 0.1


@pytest.mark.parametrize("options", [{"max_degree": 0}, {"degree": 0, "errors": "hc3"}])
def test_constant_fit_with_variance_function_round_trips(options):
    fit = pls.fit(X, HETEROSCEDASTIC_NOISE, **options)
    fit.save("constant.polylsq")
    low, high = pls.load("constant.polylsq").predict([1, 9], band="prediction").stderr
    assert high > 4 * low


@pytest.mark.parametrize(
    "options", [{}, {"through": (0, 0)}, {"powers": [1], "errors": "hac"}, {"errors": "hc3"}]
)
def test_an_empty_batch_gives_empty_results(options):
    fit = pls.fit(X, np.empty((200, 0)), **options)
    assert (
        fit.degree.shape == fit.inverse(1.0).value.shape == fit.integral(0, 1).value.shape == (0,)
    )


def test_outlier_is_located_at_tiny_x_scale():
    y = np.append(np.random.default_rng(1).normal(size=4999), 50)
    assert "outlier" in pls.fit(np.linspace(0, 1e-306, 5000), 1e-10 * y).warnings[0]


@pytest.mark.parametrize("options", [{"errors": "auto"}, {"weights": "auto"}])
@pytest.mark.parametrize("scale", [1e-300, 1e-305])
def test_standard_errors_scale_with_tiny_y(options, scale):
    y = X + HETEROSCEDASTIC_NOISE
    expected = pls.fit(X, y, 1, **options).stderr
    assert_allclose(pls.fit(X, scale * y, 1, **options).stderr / scale, expected, rtol=1e-6)


def test_x_may_span_sixty_decades():
    x = np.logspace(-60, 0, 200)
    assert pls.fit(x, np.sin(np.arange(200)) + 0.1 * NOISE).degree == 0


@pytest.mark.parametrize("function", [np.exp, np.sqrt, lambda x: 1 / (1 + (x - 5) ** 2)])
def test_noise_free_smooth_function_gets_max_degree(function):
    fit = pls.fit(X, function(X))
    assert (fit.degree, fit.noise_model) == (10, "independent")


def test_dilution_series_has_low_outlier_false_positive_rate():
    x = np.array([1, 2, 5, 10, 50, 100, 500, 1000.0])
    y = x[:, None] * np.random.default_rng(2).normal(1, 0.04, (8, 1000))
    assert np.mean(pls.fit(x, y, 1).diagnose(x, y).n_outliers > 0) < 0.15


@pytest.mark.parametrize("errors", ["classical", "ar1"])
def test_curvature_is_reported_despite_autocorrelation(errors):
    drift = np.convolve(NOISE, 0.8 ** np.arange(40))[:200]
    y = (X - 5) ** 2 + drift
    finding = pls.fit(X, y, 1, errors=errors).diagnose(X, y).findings[0]
    assert "curvature" in finding and 'degree="auto"' in finding
    assert pls.fit(X, y).diagnose(X, y).findings == []
