"""Orthogonal distance regression against published results, closed forms and odrpack."""

import json

import numpy as np
import pytest
from numpy.polynomial import Polynomial
from numpy.testing import assert_allclose

import polylsq as pls


def generate_rows(seed, degree, row_count=60, x_noise=0.02):
    rng = np.random.default_rng(seed)
    true_x = rng.uniform(-1, 1, row_count)
    sigma_x, sigma = rng.uniform(0.5, 1.5, (2, row_count)) * [[x_noise], [0.03]]
    y = Polynomial(rng.normal(size=degree + 1))(true_x) + rng.normal(0, sigma)
    return true_x + rng.normal(0, sigma_x), y, sigma, sigma_x


def fit_odrpack(x, y, sigma, sigma_x, powers, initial=None):
    odrpack = pytest.importorskip("odrpack")
    powers = np.array(powers)[:, None]
    if initial is None:
        initial = np.linalg.lstsq((x**powers / sigma).T, y / sigma)[0]
    return odrpack.odr_fit(
        lambda x, beta: beta @ x**powers,
        x,
        y,
        initial,
        weight_x=sigma_x**-2.0,
        weight_y=sigma**-2.0,
        jac_beta=lambda x, beta: x**powers,
        jac_x=lambda x, beta: beta @ (powers * x ** np.maximum(powers - 1, 0)),
        sstol=1e-15,
        partol=1e-15,
        maxit=1000,
    )


def compute_chi_square(coef, x, y, sigma, sigma_x):
    """Take each row's nearest point among all roots of the derivative of its distance."""
    curve, total = Polynomial(coef), 0.0
    for row_x, row_y, sy, sx in np.broadcast(x, y, sigma, sigma_x):
        distance = ((curve - row_y) / sy) ** 2 + (Polynomial([-row_x, 1]) / sx) ** 2
        roots = distance.deriv().roots().real
        total += (((curve(roots) - row_y) / sy) ** 2 + ((roots - row_x) / sx) ** 2).min()
    return total


def read_published(reference_data, name):
    directory = reference_data / "models"
    published = json.loads((directory / "published.json").read_text())[name]
    return np.loadtxt(directory / name, delimiter=",", skiprows=1).T, published


def test_pearson_york(reference_data):
    (x, weight_x, y, weight_y), published = read_published(reference_data, "pearson_york.csv")
    result = pls.fit(x, y, 1, sigma=weight_y**-0.5, sigma_x=weight_x**-0.5)
    computed = published["computed_here_not_published"]
    assert_allclose(result.coef, [published["intercept"], published["slope"]], rtol=2e-9)
    assert_allclose(result.ssr / result.dof, published["chi2_per_dof"], atol=5e-5)
    assert_allclose(result.ssr, computed["chi2"], atol=1e-9)
    assert_allclose(result.stderr, computed["stderr_gauss_newton_unscaled"], atol=1e-8)


def test_iso_28037(reference_data):
    (x, sigma_x, y, sigma), published = read_published(reference_data, "iso28037_xy.csv")
    result = pls.fit(x, y, 1, sigma=sigma, sigma_x=sigma_x)
    assert_allclose(result.coef, published["coef"], atol=5e-5)
    assert_allclose(result.stderr, published["stderr"], atol=5e-5)
    assert_allclose(result.cov[0, 1], published["cov01"], atol=5e-5)
    assert_allclose(result.ssr, published["chi2"], atol=5e-4)


@pytest.mark.parametrize(
    ("sigma_x", "sigma"), [(0.1, 0.1), (1, 0.2), (3, 1), (1, 1e-9), (1e-9, 1), (1e-60, 3e-60)]
)
@pytest.mark.parametrize("seed", range(5))
def test_deming_closed_form(seed, sigma_x, sigma):
    rng = np.random.default_rng(seed)
    true_x = rng.normal(size=50)
    x, y = true_x + rng.normal(size=50), 2 - 3 * true_x + rng.normal(size=50)
    (xx, xy), (_, yy) = np.cov(x, y)
    ratio = (sigma / sigma_x) ** 2
    spread = yy - ratio * xx
    root = np.sqrt(spread**2 + 4 * ratio * xy**2)
    slope = (spread + root) / (2 * xy) if spread > 0 else 2 * ratio * xy / (root - spread)
    result = pls.fit(x, y, 1, sigma=sigma, sigma_x=sigma_x)
    assert_allclose(result.coef, [y.mean() - slope * x.mean(), slope], rtol=1e-8)


@pytest.mark.parametrize("powers", [[0, 1], [0, 1, 2], [0, 1, 2, 3], range(6), [1], [0, 1, 3]])
@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_odrpack(seed, powers):
    x, y, sigma, sigma_x = generate_rows(seed, max(powers), x_noise=0.01)
    absent = np.setdiff1d(range(max(powers)), powers)
    y -= np.polynomial.polynomial.polyfit(x, y, max(powers))[absent] @ x ** absent[:, None]
    expected = fit_odrpack(x, y, sigma, sigma_x, powers)
    result = pls.fit(x, y, powers=powers, sigma=sigma, sigma_x=sigma_x)
    stderr = np.sqrt(np.diag(expected.cov_beta))
    assert_allclose((result.coef[powers] - expected.beta) / stderr, 0, atol=1e-4)
    assert_allclose(result.cov[np.ix_(powers, powers)], expected.cov_beta, rtol=1e-4)
    assert_allclose(result.ssr, expected.sum_square, rtol=1e-9)


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_offset_of_1e9_agrees_with_odrpack_on_centred_rows(degree):
    x, y, sigma, sigma_x = generate_rows(degree, degree)
    x, y = x + 1e9, y + 1e9
    expected = fit_odrpack(x - 1e9, y - 1e9, sigma, sigma_x, range(degree + 1))
    result = pls.fit(x, y, degree, sigma=sigma, sigma_x=sigma_x, origin=1e9)
    coef = result.coef - 1e9 * (np.arange(degree + 1) == 0)
    assert_allclose((coef - expected.beta) / result.stderr, 0, atol=1e-4)
    assert_allclose(result.cov, expected.cov_beta, rtol=1e-4)
    assert_allclose(result.ssr, expected.sum_square, rtol=1e-5)  # y is rounded to 4e-6 sigma
    if degree > 1:
        assert fit_odrpack(x, y, sigma, sigma_x, range(degree + 1)).sum_square > 1.1 * result.ssr


@pytest.mark.parametrize(("degree", "x_noise"), [(2, 0.1), (2, 0.5), (3, 0.1), (4, 0.1)])
@pytest.mark.parametrize("seed", range(3))
def test_large_errors_reach_a_minimum_with_every_nearest_point(seed, degree, x_noise):
    rows = x, y, sigma, sigma_x = generate_rows(seed, degree, 30, x_noise)
    result = pls.fit(x, y, degree, sigma=sigma, sigma_x=sigma_x)
    assert_allclose(compute_chi_square(result.coef, *rows), result.ssr, rtol=1e-9)
    for step in 0.01 * np.linalg.cholesky(result.cov).T:
        assert compute_chi_square(result.coef + step, *rows) > result.ssr
        assert compute_chi_square(result.coef - step, *rows) > result.ssr


@pytest.mark.parametrize("powers", [[0, 1], [1]])
def test_line_with_large_unequal_errors_reaches_the_global_minimum(powers):
    rng = np.random.default_rng(0)
    true_x = rng.normal(size=(10, 200))
    sigma_x, sigma = 10 ** rng.uniform(-1, 1, (2, 10, 200))
    x, y = rng.normal(true_x, sigma_x), rng.normal(2 * true_x, sigma)
    slopes = np.tan(np.linspace(-1.57, 1.57, 1000))[:, None, None]
    weights, residuals = 1 / (sigma**2 + (slopes * sigma_x) ** 2), y - slopes * x
    if 0 in powers:
        residuals -= np.average(residuals, 1, weights, keepdims=True)
    lowest = (weights * residuals**2).sum(1).min(0)
    assert (pls.fit(x, y, powers=powers, sigma=sigma, sigma_x=sigma_x).ssr <= lowest).all()


def test_exact_x_gives_the_ordinary_fit():
    x, y, sigma, _ = generate_rows(0, 3)
    result, expected = pls.fit(x, y, 3, sigma=sigma, sigma_x=0), pls.fit(x, y, 3, sigma=sigma)
    assert_allclose(result.coef, expected.coef, rtol=1e-14)
    assert_allclose(result.cov, expected.cov, rtol=1e-14)


def test_zero_in_a_row_is_the_limit_of_a_small_sigma_x():
    x, y, sigma, sigma_x = generate_rows(1, 2)
    is_exact = np.arange(len(x)) % 3 == 0
    result = pls.fit(x, y, 2, sigma=sigma, sigma_x=np.where(is_exact, 0, sigma_x))
    expected = fit_odrpack(x, y, sigma, np.where(is_exact, 1e-7, sigma_x), range(3))
    assert_allclose(result.coef, expected.beta, rtol=1e-5)


@pytest.mark.parametrize("degree", [0, 1, 2])
def test_noiseless_rows(degree):
    for x in (np.arange(degree + 1.0), np.linspace(0, 1, 20)):
        result = pls.fit(x, Polynomial([1, 2, 3][: degree + 1])(x), degree, sigma=0.1, sigma_x=0.1)
        assert_allclose(result.coef, [1, 2, 3][: degree + 1], rtol=1e-12)
        assert result.ssr < 1e-20


def test_through_is_a_shifted_fit_without_a_constant():
    x, y, sigma, sigma_x = generate_rows(2, 2)
    y0 = float(pls.fit(x, y, 2)(0.5))
    result = pls.fit(x, y, 2, sigma=sigma, sigma_x=sigma_x, through=(0.5, y0), origin=0.5)
    expected = fit_odrpack(x - 0.5, y - y0, sigma, sigma_x, [1, 2])
    assert_allclose(result.coef, [y0, *expected.beta], rtol=1e-6)


def test_transforms_convert_both_sigmas():
    x, y, sigma, sigma_x = generate_rows(3, 2)
    expected = fit_odrpack(x, y, sigma, sigma_x, range(3))
    x, y = np.exp(x), np.exp(y)
    noise = {"sigma": sigma * y, "sigma_x": sigma_x * x}
    result = pls.fit(x, y, 2, x_transform="log", y_transform="log", **noise)
    assert_allclose(result.coef, expected.beta, rtol=1e-6)
    assert result.diagnose(x, y, **noise).n_outliers == 0


def test_automatic_degree_equals_the_fit_of_that_degree():
    rng = np.random.default_rng(4)
    true_x = np.linspace(-1, 1, 80)[:, None]
    y = np.hstack([0 * true_x, 2 * true_x, 3 * true_x**2, 4 * true_x**3 - true_x])
    x, y = true_x + rng.normal(0, 0.03, y.shape), y + rng.normal(0, 0.02, y.shape)
    result = pls.fit(x, y, sigma=0.02, sigma_x=0.03)
    assert result.degree.tolist() == [0, 1, 2, 3]
    for degree in range(4):
        expected = pls.fit(x[:, degree], y[:, degree], degree, sigma=0.02, sigma_x=0.03)
        assert_allclose(result[degree].coef, expected.coef, rtol=1e-9)
        assert_allclose(result[degree].stderr, expected.stderr, rtol=1e-9)


def test_bands_and_inverse_intervals_cover():
    rng = np.random.default_rng(5)
    true_x = np.linspace(0, 10, 20)[:, None] + np.zeros(2000)
    x, y = rng.normal(true_x, 0.2), rng.normal(1 + 2 * true_x, 0.1)
    result = pls.fit(x, y, 1, sigma=0.1, sigma_x=0.2)
    readings = rng.normal(19, 0.1, 2000)
    for estimate, truth in (
        (result.predict(9), 19),
        (result.predict(9, band="prediction"), readings),
        (result.inverse(19, band="confidence"), 9),
    ):
        assert 0.935 < np.mean((estimate.low <= truth) & (truth <= estimate.high)) < 0.965
