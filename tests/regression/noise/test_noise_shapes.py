"""A deterministic curve that no low degree follows is not treated as correlated noise."""

import numpy as np
import polars as pl
import pytest
from noise_examples import assert_identical_fit
from synthetic import create_rng

import polylsq as pls

SHAPES = {
    "log": lambda x: np.log(x / x.max() + 0.003),
    "saturating": lambda x: x / (x + 0.03 * x.max()),
    "step": lambda x: 1.0 * (x > np.quantile(x, 0.6)),
    "peak": lambda x: np.exp(-((3 * (x - np.median(x)) / x.std()) ** 2)),
}


def generate_curves(shape, spacing, row_count, series_count):
    """A curve with a standard deviation of 1, plus independent noise of 0.3."""
    rng = create_rng("shapes", shape, spacing, row_count)
    x = np.arange(float(row_count)) if spacing == "even" else rng.lognormal(0, 1.2, row_count)
    curve = SHAPES[shape](x)
    return x, (curve / curve.std())[:, None] + rng.normal(0, 0.3, (row_count, series_count))


def compute_reference_r2(x, y):
    """The r2 of NumPy's fit of degree 10."""
    return 1 - np.var(y - np.polynomial.Chebyshev.fit(x, y, 10)(x)) / np.var(y)


@pytest.mark.parametrize("row_count", [300, 3000])
@pytest.mark.parametrize("spacing", ["even", "skewed"])
@pytest.mark.parametrize("shape", SHAPES)
def test_selected_degree_describes_curve(shape, spacing, row_count):
    x, y = generate_curves(shape, spacing, row_count, 8)
    expected = np.array([compute_reference_r2(x, column) for column in y.T])
    assert (pls.fit(x, y).r2 > 0.85 * expected).all()


def test_warning_recommends_knots_and_is_saved(tmp_path):
    x, y = generate_curves("log", "skewed", 3000, 1)
    fit = pls.fit(x, y[:, 0])
    assert any("Transform x" in text and 'knot_count="auto"' in text for text in fit.warnings)
    fit.save(tmp_path / "log.polylsq")
    loaded = pls.load(tmp_path / "log.polylsq")
    assert_identical_fit(loaded, fit)
    assert loaded.warnings == fit.warnings


def test_selected_degree_describes_curve_with_covariate():
    x, y = generate_curves("step", "even", 400, 1)
    load = create_rng("load").normal(size=400)
    fit = pls.fit(x, y[:, 0] + 0.5 * load, covariates={"load": load})
    assert fit.r2 > 0.85 * compute_reference_r2(x, y[:, 0])


def test_random_walk_keeps_low_degree():
    y = create_rng("shapes", "walk").normal(size=(200, 300)).cumsum(axis=0)
    assert np.mean(pls.fit(np.arange(200), y).degree <= 2) > 0.95


@pytest.mark.parametrize("first_year", [1952, 2007])
def test_life_expectancy_follows_income(reference_data, first_year):
    frame = pl.read_csv(reference_data / "real/gapminder.tsv", separator="\t")
    x, y = frame.filter(pl.col("year") >= first_year)["gdpPercap", "lifeExp"].to_numpy().T
    fit = pls.fit(x, y)
    assert fit.r2 > 0.9 * compute_reference_r2(x, y)
    assert any('knot_count="auto"' in text for text in fit.warnings)
