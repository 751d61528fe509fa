"""Each series of a batch is as accurate as a separate fit, independently of the other series."""

from fractions import Fraction

import numpy as np
import pytest
from oracle import assert_meets_bounds

import polylsq as pls


def generate_batch(seed, n, *shape):
    rng = np.random.default_rng(seed)
    x = 1.7e9 + rng.uniform(0, 1000, n)
    y = rng.normal(size=(n, *shape)) * 10.0 ** rng.integers(-30, 30, shape) + rng.integers(
        0, 2, shape
    )
    return rng, x, y


@pytest.mark.parametrize(
    ("n", "count"), [(9, 1), (9, 4), (30, 21), (300, 11), (2500, 9), (17_000, 2)]
)
@pytest.mark.parametrize("order", "CF")
def test_every_series_meets_the_bounds(n, count, order):
    rng, x, y = generate_batch(n, n, count)
    y[rng.random(y.shape) < 0.1] = np.nan
    fit = pls.fit(x, np.asarray(y, order=order), 2)
    assert fit.n_dropped.tolist() == np.isnan(y).sum(axis=0).tolist()
    for i in range(count):
        assert_meets_bounds(fit[i], x, y[:, i], 2)


@pytest.mark.parametrize("option", ["sigma", "weights"])
@pytest.mark.parametrize("shared", [True, False])
def test_x_and_noise_may_differ_by_series(option, shared):
    rng, x, y = generate_batch(1, 25, 13)
    xs, w = x[:, None] * rng.uniform(1, 2, 13), rng.uniform(0.1, 9, 25 if shared else y.shape)
    fit = pls.fit(xs.T, y.T, 3, axis=1, **{option: w.T})
    for i in range(13):
        assert_meets_bounds(fit[i], xs[:, i], y[:, i], 3, **{option: w if shared else w[:, i]})


@pytest.mark.parametrize("seed", range(25))
def test_any_shape_and_memory_order_matches_separate_fits(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 5, 9, 12], rng.integers(2, 5))
    shape[axis := rng.integers(len(shape))] = 14
    order = rng.permutation(len(shape))
    stored = rng.normal(size=2 * shape[order]).astype(rng.choice(["f4", "f8", ">f8"]))
    steps = rng.choice([1, 1, 2, -1], len(shape))
    y = stored[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, shape[order]))]
    y, x = y.transpose(np.argsort(order)), rng.normal(size=14)
    y = np.ma.masked_greater(y, 2, copy=False) if seed % 3 == 0 else y
    fit, rows_last = pls.fit(x, y, 2, axis=axis), np.moveaxis(y, axis, -1)
    residuals, fitted = (np.moveaxis(r, axis, -1) for r in (fit.residuals(x, y), fit.fitted(x)))
    assert fit.coef.shape == (*rows_last.shape[:-1], 3)
    for index in list(np.ndindex(fit.n.shape))[:: 1 + fit.n.size // 40]:
        single_fit = pls.fit(x, rows_last[index], 2)
        np.testing.assert_allclose(fit.coef[index], single_fit.coef, rtol=3e-16)
        np.testing.assert_allclose(fitted[index], single_fit(x), rtol=3e-16)
        expected = np.ma.filled(single_fit.residuals(x, rows_last[index]), np.nan)
        np.testing.assert_allclose(np.ma.filled(residuals[index], np.nan), expected, rtol=3e-16)


@pytest.mark.parametrize("degree", [0, 1, 2, 7])
@pytest.mark.parametrize("n", [33, 2100])
@pytest.mark.parametrize("option", [None, "sigma", "weights"])
def test_shared_x_is_bit_identical_to_per_series_x(n, degree, option):
    rng, x, y = generate_batch(n, n, 70)
    y[5, 27], y[n - 1, 50] = np.nan, np.inf
    w, ones = rng.uniform(1, 9, n), np.ones(70)
    shared = pls.fit(x, y, degree, **({option: w} if option else {}))
    per_series = pls.fit(
        np.outer(x, ones), y, degree, **({option: np.outer(w, ones)} if option else {})
    )
    np.testing.assert_array_equal(shared.coef, per_series.coef)
    np.testing.assert_array_equal(shared.cov, per_series.cov)


def test_missing_value_does_not_affect_other_series():
    fit = pls.fit(range(5), [[0, 1, 2, 3, 9], [1, 3, 5, 7, np.nan]], 1, axis=1)
    assert fit.coef[:, 1].tolist() == [2, 2]


def test_covariance_uses_row_count_of_each_series():
    y = np.c_[[1, 3, 2, 6, *[np.nan] * 6], np.arange(10)]
    assert pls.fit(range(10), y, 1).cov[0, 1, 1] == pytest.approx(float(Fraction(21, 50)), 1e-14)


def test_failed_series_do_not_affect_others():
    _, x, y = generate_batch(2, 12, 10)
    y[3, 1], y[:, 4], y[2:, 7] = np.inf, np.nan, np.nan
    fit = pls.fit(x, y, 2)
    assert fit.status[[1, 4, 7]].tolist() == ["bad value", "too few points", "too few points"]
    assert (fit.degree[[1, 4, 7]] == -1).all() and (fit.dof[[1, 4, 7]] == -1).all()
    for failed in (
        fit.coef,
        fit.stderr,
        fit.cov,
        fit.sigma,
        fit(x),
        fit.predict(x).high,
        fit.fitted(x).T,
    ):
        assert np.isnan(failed[[1, 4, 7]]).all()
    for i in (0, 2, 3, 5, 6, 8, 9):
        assert_meets_bounds(fit[i], x, y[:, i], 2)
    with pytest.raises(pls.DataError, match="needs 3 distinct x values, found 2"):
        fit[7]
    with pytest.raises(pls.DataError, match=r"row 0 of series \[4\]: y is missing"):
        pls.fit(x, y, 2, missing="raise")


@pytest.mark.parametrize("n", [20, 270_000])
def test_nearly_exact_series_get_accurate_ssr_from_second_pass(n):
    rng = np.random.default_rng(3)
    x = np.tile(rng.uniform(0, 1, 20), n // 20)
    y = np.stack([np.sin(9 * x), 1 / 3 + x / 7, 0 * x, np.pi * x], axis=1)
    fit = pls.fit(x, y, 1)
    for i in range(4):
        exact = assert_meets_bounds(pls.fit(x[:20], y[:20], 1)[i], x[:20], y[:20, i], 1)
        assert fit.ssr[i] == pytest.approx(float(exact.ssr) * n / 20, rel=1e-13, abs=0)


def test_automatic_degree_and_prediction_match_separate_fits():
    rng = np.random.default_rng(4)
    x, at = np.linspace(-1, 1, 60), [[0.2, 3], [-1, 1]]
    y = np.stack([x ** (i % 4) + 0.01 * rng.normal(size=60) for i in range(10)], axis=1)
    fit = pls.fit(x, y, max_degree=5, x_range=(-0.9, 1))
    batch_estimate, by_degree = fit.predict(at, band="prediction"), fit.degrees()
    assert fit.coef.shape == (10, 6) and not fit.n_dropped.any()
    for i in range(10):
        single_fit = pls.fit(x, y[:, i], max_degree=5, x_range=(-0.9, 1))
        single_estimate = single_fit.predict(at, band="prediction")
        np.testing.assert_allclose(
            fit.coef[i], np.pad(single_fit.coef, (0, 5 - single_fit.degree)), rtol=3e-16
        )
        np.testing.assert_allclose(batch_estimate.high[i], single_estimate.high, rtol=1e-14)
        assert (batch_estimate.extrapolated[i] == single_estimate.extrapolated).all()
        series_table = by_degree.filter(by_degree[:, 0] == i)
        np.testing.assert_allclose(series_table["bic"], single_fit.degrees()["bic"], rtol=1e-13)


def test_batch_moments_merge_and_are_independent_of_thread_count():
    _, x, y = generate_batch(5, 40, 20_000)
    total = (pls.moments(x[:1], y[:1], 2) + pls.moments(x[1:], y[1:], 2)).fit()
    assert_meets_bounds(total[-1], x, y[:, -1], 2, from_moments=True)
    assert len({pls.fit(x, y, 2, threads=count).cov.tobytes() for count in (1, 2, 5)}) == 1
    with pytest.raises(pls.DataError, match="shapes"):
        pls.moments(x, y[:, :2], 2) + pls.moments(x, y[:, :3], 2)


@pytest.mark.parametrize("shape", [(5, 0), (0, 3), (5, 2, 0)])
def test_empty_batch_gives_empty_results(shape):
    fit = pls.fit(np.arange(shape[0]), np.zeros(shape), 1)
    assert fit.coef.shape == fit([1, 2]).shape == fit.predict([1, 2]).low.shape == (*shape[1:], 2)
    assert len(fit.table()) == fit.n.size and str(fit)
