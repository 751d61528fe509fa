"""A merge distinguishes drift in the new rows from curvature."""

import numpy as np
import pytest
from noise_examples import assert_same_fit, compute_coverage, generate_ar1
from statsmodels.datasets import co2
from synthetic import create_rng

import polylsq as pls

X = np.arange(400.0)
U = X[:, None] / 400
SEASON = {"period": 1, "harmonics": 2}


def merge_rows(x, y, split, **options):
    earlier = pls.fit(x[:split], y[:split], **options)
    return (earlier.moments() + pls.moments(x[split:], y[split:], **options)).fit()


@pytest.mark.parametrize("options", [SEASON, {}], ids=["seasonal", "deseasonalised"])
@pytest.mark.parametrize("split", [800, 1200, 1500])
def test_merged_co2_has_degree_of_single_fit(split, options):
    series = co2.load_pandas().data["co2"].dropna()
    x, y = series.index.to_julian_date().to_numpy() / 365.25, series.to_numpy()
    if not options:
        seasonal_fit = pls.fit(x, y, 3, **SEASON)
        y = y - seasonal_fit(x) + seasonal_fit.trend(x)
    assert merge_rows(x, y, split, **options).degree == pls.fit(x, y, **options).degree == 3


def test_random_walk_does_not_raise_merged_degree():
    y = 40 * U + create_rng("walk").normal(size=(400, 300)).cumsum(axis=0)
    fit = merge_rows(X, y, 200)
    assert np.mean(fit.degree > 5) < 0.02 and np.mean(fit.degree <= 2) > 0.8
    for series in (0, 150, 299):
        assert_same_fit(fit[series], merge_rows(X, y[:, series], 200), [10, 390])


@pytest.mark.parametrize(
    ("degree", "curvature"), [(2, 25 * U**2), (3, 100 * (U - 0.25) ** 3)], ids=["2", "3"]
)
def test_merge_finds_curvature_in_new_rows(degree, curvature):
    trend = 40 * U + curvature
    fit = merge_rows(X, trend + 1.5 * generate_ar1(create_rng("curvature"), 0.8, 400, 300), 200)
    assert np.mean(fit.degree == degree) > 0.9
    assert compute_coverage(fit.predict(399), trend[-1]) > 0.9


def test_merge_finds_strong_term_above_degree_5():
    y = 40 * U + 2e5 * (U - 0.25) ** 7 + generate_ar1(create_rng("septic"), 0.8, 400, 100)
    assert np.mean(merge_rows(X, y, 160).degree == 7) > 0.9
