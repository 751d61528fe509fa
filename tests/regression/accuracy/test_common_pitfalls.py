"""Small inputs with exact answers, of kinds that other fitting tools get wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import polylsq as pls

ULP = 2**-52
K = np.arange(50)
EPOCH = 1_800_000_000 + K


def test_sigma_is_absolute_and_weights_are_relative():
    x, y, sigma = range(5), [1, 3, 4, 8, 9], np.array([0.5, 0.5, 1, 2, 4])
    known, relative = pls.fit(x, y, 1, sigma=sigma), pls.fit(x, y, 1, weights=sigma**-2)
    assert_allclose([known.coef, relative.coef], [[3589 / 3569, 6729 / 3569]] * 2, rtol=ULP)
    assert_allclose(known.cov[1, 1], 596 / 3569, rtol=1e-13)
    assert_allclose(relative.cov[1, 1], 2363140 / 38213283, rtol=1e-13)


def test_coefficients_refer_to_unscaled_x():
    x = np.arange(10, 17)
    assert pls.fit(x, 4 - 3 * x + 2 * x**2, 2).coef.tolist() == [4, -3, 2]


def test_omitted_power_has_zero_coefficient():
    x = np.arange(1, 7)
    assert pls.fit(x, 3 * x + x**2 / 2, powers=[1, 2]).coef.tolist() == [0, 3, 0.5]


@pytest.mark.parametrize(
    "y",
    [np.ma.masked_equal([2, 5, 999, 11, 14, 18], 999), [2, 5, np.nan, 11, 14, 18]],
    ids=["masked", "nan"],
)
def test_missing_value_is_dropped(y):
    fit = pls.fit(np.arange(6), y, 1)
    assert_allclose(fit.coef, [79 / 43, 135 / 43], rtol=ULP)
    assert (fit.n, fit.n_dropped) == (5, 1)


def test_missing_rows_do_not_reduce_covariance():
    fit = pls.fit(np.arange(10), [1, 3, 2, 6] + [np.nan] * 6, 1)
    assert_allclose(fit.cov[1, 1], 21 / 50, rtol=1e-13)


@pytest.mark.parametrize("degree", [1, 5])
def test_line_in_epoch_seconds_is_exact(degree):
    coef = pls.fit(EPOCH, 7 + K / 2, degree).coef
    assert coef.tolist() == [-899_999_993, 0.5] + [0] * (degree - 1)


def test_fitted_values_are_accurate_at_large_offset():
    y = (K - 20) ** 2
    fit = pls.fit(EPOCH, y, 2)
    assert_allclose([fit(EPOCH), fit.fitted(EPOCH)], [y, y], rtol=0, atol=1e-13 * y.max())
    assert_allclose(fit.residuals(EPOCH, y), 0, atol=1e-13 * y.max())


def test_short_linear_series_gets_degree_1():
    assert pls.fit(range(8), [1.1, 2.9, 5.3, 6.9, 9.0, 11.5, 13.2, 14.8]).degree == 1


def test_too_few_distinct_x_raise():
    with pytest.raises(pls.DataError, match="distinct") as exc_info:
        pls.fit([1, 1, 3, 3], [1, 2, 3, 4], 2)
    assert exc_info.match(r"\b2\b")
    assert exc_info.match(r"\b3\b")


@pytest.mark.parametrize(("degree", "variance"), [(3, 1.668027337447659), (4, 2.7108045495407924)])
def test_variance_is_accurate_on_calendar_years(degree, variance):
    i = np.arange(21)
    fit = pls.fit(2000 + i, (7 * i**2 + 3 * i) % 11, degree)
    assert_allclose(fit.predict(2010).stderr ** 2, variance, rtol=2e-13)


def test_centre_weight_of_long_window_is_accurate():
    assert_allclose(pls.weighting(np.arange(201), 8, 100)[100], 0.0301413635832673, rtol=1e-13)


def test_missing_value_sentinel_is_dropped_from_co2_record(reference_data):
    path = reference_data / "real" / "co2_mm_mlo.csv"
    rows = [line for line in path.read_text().splitlines() if line[:1].isdigit()]
    x, y = np.loadtxt(rows, delimiter=",", usecols=(2, 6), unpack=True)
    fit = pls.fit(x, y, 1, missing_values=[-9.99])
    assert fit.n_dropped == 196
    assert fit.coef[1] == pytest.approx(0.00386, abs=5e-6)
