"""The selection criterion of degree="auto", and the table that `degrees` returns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import ExactFit, assert_meets_bounds
from scipy import stats
from synthetic import create_rng, generate_noise_options, generate_x, generate_y

import polylsq as pls


def select_reference_degree(x, y, max_degree=10, **options):
    n, is_sigma_known = len(x), "sigma" in options
    max_term_count = min(max_degree + 1, len(set(x)), n if is_sigma_known else n - 2)
    k = np.arange(1, max_term_count + 1)
    ssr = np.array([ExactFit(x, y, degree, **options).ssr for degree in range(max_term_count)])
    if is_sigma_known:
        return np.argmin(ssr + k * np.log(n))
    return np.argmin(n * np.log(ssr / n) + k * np.log(n) * n / (n - k - 1))


@pytest.mark.parametrize("n", [5, 6, 8, 13, 40, 300])
@pytest.mark.parametrize("kind", ["plain", "weights", "one sigma", "sigmas"])
@pytest.mark.parametrize("true_degree", [0, 1, 3, 6])
def test_automatic_degree_matches_reference_criterion(n, kind, true_degree):
    rng = create_rng(n, kind, true_degree)
    x = 2000 + 20 * generate_x(rng, "uniform", n)
    y = generate_y(rng, x, true_degree, noise=0.3)
    options = generate_noise_options(rng, kind, n)
    degree = select_reference_degree(x, y, **options)
    fit = pls.fit(x, y, **options)
    assert fit.degree == degree
    assert_meets_bounds(fit, x, y, degree, **options)


def test_short_noisy_line_gets_degree_1_in_90_percent_of_trials():
    rng, trial_count = create_rng("line"), 700
    grids = [np.arange(6.0 + trial % 7) for trial in range(trial_count)]
    correct_count = sum(
        pls.fit(x, 1 + 2 * x + rng.normal(0, 0.3, len(x))).degree == 1 for x in grids
    )
    assert correct_count / trial_count >= 0.9 - 4 * np.sqrt(0.9 * 0.1 / trial_count)


@pytest.mark.parametrize("true_degree", [0, 1, 2, 5, 10])
@pytest.mark.parametrize("y_offset", [0, 1e6])
@pytest.mark.parametrize("n", [25, 3000])
def test_rounding_error_does_not_raise_degree(true_degree, y_offset, n):
    rng = create_rng(true_degree, y_offset, n)
    x = np.linspace(-1, 1, n)
    # Evaluated in rationals, so that the only noise is the final rounding of y.
    nodes = x[np.linspace(0, n - 1, true_degree + 1).astype(int)]
    y = ExactFit(nodes, y_offset + rng.normal(size=true_degree + 1), true_degree).value(x)
    assert pls.fit(x, y).degree == true_degree


def test_selection_stops_at_max_degree_and_reports_it():
    x = np.linspace(0, 30, 200)
    assert pls.fit(x, np.exp(x / 3)).degree == 10
    fit = pls.fit(x, np.exp(x / 3), max_degree=3)
    assert fit.degree == 3
    assert "max_degree" in str(fit)


def test_selection_is_limited_by_distinct_x():
    x = np.repeat([1.0, 2, 4], 10)
    assert pls.fit(x, x**2 + create_rng("tied").normal(0, 0.01, 30)).degree == 2


def test_fewer_than_five_rows_require_degree_or_sigma():
    x, y = [0, 1, 2, 3], [1.0, 3.1, 4.9, 7.0]
    with pytest.raises(pls.DataError, match="degree"):
        pls.fit(x, y)
    assert pls.fit(x, y, sigma=0.1).degree == 1


@pytest.mark.parametrize("kind", ["plain", "weights"])
@pytest.mark.parametrize("offset", [0, 1e12])
def test_degree_table_matches_oracle(kind, offset):
    rng = create_rng(kind, offset)
    x = offset + 9 * generate_x(rng, "uniform", 40)
    y = generate_y(rng, x, 3, noise=0.5)
    options = generate_noise_options(rng, kind, 40)
    table = pls.fit(x, y, 6, **options).degrees()
    ssr = [ExactFit(x, y, degree, **options).rational_ssr for degree in range(7)]
    f_statistic = np.array([float((ssr[d - 1] - ssr[d]) / (ssr[6] / 33)) for d in range(1, 7)])
    ssr = np.array([float(value) for value in ssr])

    assert table.columns == ["degree", "ssr", "aic", "bic", "f", "p"]
    assert table["degree"].to_list() == list(range(7))
    assert_allclose(table["ssr"], ssr, rtol=2e-13)
    assert np.isnan([table["f"].to_numpy()[0], table["p"].to_numpy()[0]]).all()
    assert_allclose(table["f"][1:], f_statistic, rtol=2e-13)
    assert_allclose(table["p"][1:], stats.f.sf(table["f"][1:], 1, 33), rtol=1e-13)
    # The criteria are defined up to a constant, so compare their differences.
    log_ssr_change = 40 * np.diff(np.log(ssr))
    assert_allclose(np.diff(table["aic"]), log_ssr_change + 2, rtol=0, atol=40 * 4e-13)
    assert_allclose(np.diff(table["bic"]), log_ssr_change + np.log(40), rtol=0, atol=40 * 4e-13)
