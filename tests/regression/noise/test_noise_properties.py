"""Invariances of the automatic fit, and its interaction with the other options."""

import dask
import dask.array as da
import numpy as np
import polars as pl
import pytest
from noise_examples import EXPECTED_MODELS, assert_identical_fit, assert_same_fit, generate_series
from numpy.testing import assert_allclose, assert_array_equal
from synthetic import create_rng

import polylsq as pls
from polylsq._input.files import text

KINDS = list(EXPECTED_MODELS)
AT = np.array([10, 150, 290])
parametrize_kind = pytest.mark.parametrize("kind", KINDS)
parametrize_row_count = pytest.mark.parametrize("row_count", [300, 5000], ids=["rows", "bins"])


def generate_batch(row_count):
    columns = [generate_series(kind, row_count) for kind in KINDS]
    return columns[0][0], np.column_stack([y for _, y in columns])


@parametrize_kind
@pytest.mark.parametrize("row_count", [300, 2048, 2049, 5000])
def test_coefficients_match_fit_of_selected_degree(kind, row_count):
    x, y = generate_series(kind, row_count)
    fit = pls.fit(x, y)
    assert (fit.degree, fit.noise_model) == (2, EXPECTED_MODELS[kind])
    fixed_degree = pls.fit(x, y, fit.degree)
    assert_allclose([*fit.coef, fit.ssr], [*fixed_degree.coef, fixed_degree.ssr], rtol=1e-13)
    if kind == "independent":
        assert_allclose(fit.cov, fixed_degree.cov, rtol=1e-13)


@parametrize_kind
def test_explicit_degree_keeps_classical_errors(kind):
    x, y = generate_series(kind)
    expected = np.polyfit(x, y, 2, cov=True)[1][::-1, ::-1]
    for options in ({"degree": 2}, {"powers": [0, 1, 2]}, {"errors": "classical"}):
        assert_allclose(pls.fit(x, y, **options).cov, expected, rtol=1e-10)
    assert pls.fit(x, y, 2).noise_model == "independent"


@parametrize_kind
@parametrize_row_count
@pytest.mark.parametrize("tie_count", [1, 4])
def test_fit_is_invariant_to_row_order(kind, row_count, tie_count):
    x, y = generate_series(kind, row_count)
    x, order = np.ceil(x / tie_count), create_rng("order").permutation(row_count)
    assert_same_fit(pls.fit(x[order], y[order]), pls.fit(x, y), AT)


@parametrize_kind
@parametrize_row_count
@pytest.mark.parametrize(("scale", "offset"), [(1e-120, 0), (-3e120, 0), (1, 1e7)])
def test_fit_is_invariant_to_y_scale_and_offset(kind, row_count, scale, offset):
    x, y = generate_series(kind, row_count)
    actual, expected = pls.fit(x, scale * y + offset), pls.fit(x, y)
    assert (actual.degree, actual.noise_model) == (expected.degree, expected.noise_model)
    assert_allclose(actual.stderr, abs(scale) * expected.stderr, rtol=1e-6)


@parametrize_kind
@parametrize_row_count
def test_dates_match_offsets_from_first_row(kind, row_count):
    y, days = generate_series(kind, row_count)[1], np.arange(row_count)
    actual, expected = pls.fit(np.datetime64("2001-02-03") + days, y, unit="day"), pls.fit(days, y)
    assert (actual.degree, actual.noise_model) == (expected.degree, expected.noise_model)
    assert_allclose(actual.coef, expected.coef, rtol=1e-12)
    assert_allclose(actual.stderr, expected.stderr, rtol=1e-6)


@pytest.mark.parametrize("layout", ["long", "batch", "groups"])
def test_result_is_independent_of_thread_count(layout):
    if layout == "long":
        x, y = generate_series("autocorrelated", 700_000)
        order = create_rng("threads").permutation(len(x))
        arguments = {"x": x[order], "y": y[order]}
    else:
        x, y = generate_batch(300)
        y = np.tile(y, 100) + create_rng("threads").normal(0, 0.01, (300, 500))
        arguments = {"x": x, "y": y}
        if layout == "groups":
            arguments = {"x": x.repeat(500), "y": y.ravel(), "by": np.tile(np.arange(500), 300)}
    expected = pls.fit(**arguments, threads=1)
    assert np.any(expected.noise_model == "autocorrelated")
    assert_identical_fit(pls.fit(**arguments, threads=3), expected)


def fit_from_source(source, x, y, options):
    """Fit every column of y through `source`; the result is indexable by column."""
    if source == "batch":
        return pls.fit(x, y, **options)
    if source.startswith("Dask"):
        chunks = (len(x) // 3 + 1, -1) if source == "Dask along x" else (-1, 2)
        with dask.config.set(scheduler="synchronous"):
            return pls.fit(x, da.from_array(y, chunks), **options)
    keys = np.tile(np.arange(y.shape[1]), len(x))
    data = pl.DataFrame({"x": x.repeat(y.shape[1]), "y": y.ravel(), "key": keys})
    if source == "groups":
        return pls.fit("x", "y", data=data, by="key", **options)
    fits = []
    for part in data.partition_by("key"):
        part.write_csv("rows.csv")
        fits.append(pls.fit("x", "y", data="rows.csv", **options))
    return fits


@parametrize_row_count
@pytest.mark.parametrize("options", [{}, {"degree": 2, "errors": "ar1"}], ids=["auto", "ar1"])
@pytest.mark.parametrize(
    "source", ["batch", "groups", "CSV", "CSV in blocks", "Dask along x", "Dask across series"]
)
def test_every_source_matches_in_memory_series(source, options, row_count, monkeypatch):
    if source == "CSV in blocks":
        monkeypatch.setattr(text, "CHUNK_BYTES", 4 * row_count)
    x, y = generate_batch(row_count)
    fits = fit_from_source(source, x, y, options)
    for index in range(len(KINDS)):
        assert_same_fit(fits[index], pls.fit(x, y[:, index], **options), AT)


@parametrize_row_count
def test_failed_series_does_not_affect_others(row_count):
    x, y = generate_batch(row_count)
    bad = np.full((row_count, 5), np.nan)
    bad[:2, 1], bad[:, 2], bad[:, 3], bad[:, 4] = 1, 7, y[:, 1], 1e300 * y[:, 1]
    bad[9, 3] = np.inf
    fit = pls.fit(x, np.c_[bad, y])
    assert_array_equal(fit.status[:5] == "ok", [False, False, True, False, True])
    for index in range(len(KINDS)):
        assert_same_fit(fit[5 + index], pls.fit(x, y[:, index]), AT)


@parametrize_row_count
def test_weights_replace_the_variance_function(row_count):
    x, y = generate_series("heteroscedastic", row_count)
    weights = (0.05 + 2 * x / row_count) ** -2
    fit = pls.fit(x, y, weights=weights)
    assert fit.degree == 2 and fit.warnings == []
    assert_allclose(fit.cov, pls.fit(x, y, 2, weights=weights).cov, rtol=1e-12)


@parametrize_row_count
@pytest.mark.parametrize(
    "options",
    [
        {"weights": "1/x"},
        {"through": (0, 5)},
        {"powers": [0, 1, 2], "errors": "auto"},
        {"sigma": 1, "errors": "auto"},
    ],
    ids=["weights", "through", "powers", "sigma"],
)
def test_autocorrelation_widens_the_errors_with_other_options(options, row_count):
    x, y = generate_series("autocorrelated", row_count)
    fit = pls.fit(x, y, **options)
    degree = {} if "powers" in options else {"degree": 2}
    classical = pls.fit(x, y, **options | degree | {"errors": "classical"})
    assert (fit.degree, fit.noise_model) == (2, "autocorrelated")
    assert_allclose(fit.coef, classical.coef, rtol=1e-12)
    assert fit.stderr[2] > 2 * classical.stderr[2]


@pytest.mark.parametrize("options", [{"sigma": 1}, {"loss": "huber"}, {"loss": "bisquare"}])
def test_sigma_and_loss_keep_their_errors_and_warn_of_autocorrelation(options):
    x, y = generate_series("autocorrelated")
    fit = pls.fit(x, y, **options)
    assert fit.degree == 2
    assert_allclose(fit.cov, pls.fit(x, y, 2, **options).cov, rtol=1e-9)
    assert any("autocorrelated" in warning for warning in fit.warnings)
