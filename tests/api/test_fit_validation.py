"""Invalid data raise `DataError`; invalid options raise `ValueError` or `TypeError`."""

import numpy as np
import pytest

import polylsq as pls

X, Y = [0, 1, 2, 3, 4], [1, 3, 4, 8, 9]

INVALID_DATA = [
    (([], [], 1), {}, "no rows"),
    (([1, 2], [np.nan, None], 0), {}, "no rows to fit after dropping 2"),
    ((X, Y[:4], 1), {}, "x has 5 values but y has 4"),
    ((X, [1, 2, "three", 4, 5], 1), {}, "row 2 is text: 'three'"),
    ((X, np.array(Y) * 1j, 1), {}, "complex"),
    (([1, 1, 3, 3], [1, 2, 3, 4], 2), {}, "needs 3 distinct x values, found 2; use degree 1"),
    ((X, [1, 2, 3, np.inf, 5], 1), {}, "row 3: y is inf"),
    (([0, -np.inf, 2, 3, 4], Y, 1), {}, "row 1: x is -inf"),
    ((X, Y, 1), {"weights": [1, 1, -2, 1, 1]}, "row 2: the weight is -2"),
    ((X, Y, 1), {"weights": [1, 1, np.inf, 1, 1]}, "row 2: weights is inf"),
    ((X, Y, 1), {"weights": [0] * 5}, "after dropping 5 with missing values or zero weights"),
    ((X, Y, 1), {"weights": [1, 1]}, "one per row"),
    ((X, Y, 1), {"weights": "1/x^2"}, "row 0: x is 0.*give a weight per point"),
    ((X, Y, 1), {"sigma": [1, 1, 1, 1, 0]}, "row 4: sigma is 0"),
    ((X, Y, 1), {"sigma": -1}, "positive"),
    ((X, [1, None, 3, 4, 5], 1), {"missing": "raise"}, "row 1: y is missing"),
    ((X, Y, 1), {"x_range": (7, 8)}, "x_range"),
    ((X[:4], Y[:4]), {}, "choosing a degree needs 5 points, found 4"),
    (([0, 1e-14, 2e-14, 3e-14, 1], Y, 3), {}, "fewer than 3 digits.*use degree 1"),
]

INVALID_OPTIONS = [
    ({"degree": 101}, ValueError),
    ({"degree": -1}, ValueError),
    ({"degree": 1.5}, TypeError),
    ({"degree": True}, TypeError),
    ({"degree": "best"}, ValueError),
    ({"degree": 1, "max_degree": 3}, ValueError),
    ({"degree": 1, "powers": [1]}, ValueError),
    ({"powers": [1, 1]}, ValueError),
    ({"sigma": 1, "weights": Y}, ValueError),
    ({"weights": "1/z"}, ValueError),
    ({"missing": "ignore"}, ValueError),
    ({"x_range": (3, 1)}, ValueError),
    ({"unit": 0}, ValueError),
    ({"threads": 0}, ValueError),
]


@pytest.mark.parametrize(("arguments", "options", "message"), INVALID_DATA)
def test_invalid_data_raises(arguments, options, message):
    with pytest.raises(pls.DataError, match=message):
        pls.fit(*arguments, **options)


@pytest.mark.parametrize(("options", "error"), INVALID_OPTIONS)
def test_invalid_options_raise(options, error):
    with pytest.raises(error) as raised:
        pls.fit(X, Y, **options)
    assert raised.type is error


@pytest.mark.parametrize("option", ["knots", "origin", "unit", "period", "sigma_x"])
def test_integer_beyond_float64_raises(option):
    with pytest.raises(ValueError, match=f"{option} has a number too large for float64"):
        pls.fit(X, Y, 1, sigma=1, **{option: 10**400})


@pytest.mark.parametrize("distinct_count", [1, 2, 3])
def test_automatic_degree_is_limited_by_distinct_x_count(distinct_count):
    x, y = np.tile(X[:distinct_count], 20), np.tile(Y[:distinct_count], 20)
    f = pls.fit(x, y)
    assert f.degree == distinct_count - 1
    np.testing.assert_allclose(f(x), y, rtol=1e-15)


def test_prediction_at_infinity_raises():
    with pytest.raises(pls.DataError, match="finite points"):
        pls.fit(X, Y, 1).predict([1, np.inf])


def test_error_names_first_invalid_row_of_large_input():
    y = np.ones(300_000)
    y[[250_001, 290_000]] = np.inf
    with pytest.raises(pls.DataError, match="row 250001: y is inf"):
        pls.fit(np.arange(len(y)), y, 1)


@pytest.mark.parametrize("option", ["sigma", "weights"])
def test_prediction_band_requires_noise_of_new_points(option):
    f = pls.fit(X, Y, 1, **{option: Y})
    with pytest.raises(pls.DataError, match=f"give {option}"):
        f.predict(2, band="prediction")
    with pytest.raises(ValueError, match="cannot have"):
        f.predict(2, band="prediction", **{"sigma" if option == "weights" else "weights": 4})
    noise_sigma = 4 if option == "sigma" else f.sigma / 2
    band = f.predict(2, band="prediction", **{option: 4})
    assert band.stderr == pytest.approx(np.hypot(f.predict(2).stderr, noise_sigma), rel=1e-15)


def test_prediction_band_reuses_weight_rule_or_scalar_sigma():
    weighted_fit, known_sigma_fit = pls.fit(Y, X, 1, weights="1/x^2"), pls.fit(X, Y, 1, sigma=3)
    for f, noise_sigma in ((weighted_fit, 2 * weighted_fit.sigma), (known_sigma_fit, 3)):
        expected = np.hypot(f.predict(2).stderr, noise_sigma)
        assert f.predict(2, band="prediction").stderr == pytest.approx(expected, rel=1e-15)


def test_zero_dof_gives_coefficients_and_nan_uncertainty():
    f = pls.fit([0, 1], [1, 3], 1)
    assert f.coef.tolist() == [1, 2]
    assert np.isnan([*f.stderr, f.sigma, f.predict(5).low]).all()
    assert f.predict(5).status == "no degrees of freedom"
    assert pls.fit([0, 1], [1, 3], 1, sigma=2).stderr[0] == pytest.approx(2, rel=1e-15)


@pytest.mark.parametrize(
    ("degree", "options", "message"),
    [(2, {}, "degrees 1 and 2"), (1, {"sigma": 1}, "sigma"), (1, {"origin": 2}, "origin")],
)
def test_adding_incompatible_moments_raises(degree, options, message):
    with pytest.raises(pls.DataError, match=message):
        pls.moments(X, Y, 1) + pls.moments(X, Y, degree, **options)
