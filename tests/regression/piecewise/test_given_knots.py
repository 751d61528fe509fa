"""Splines with given knots, against rational arithmetic and SciPy."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from design_oracle import as_rationals, assert_meets_design_bounds, build_sinusoids
from scipy.interpolate import BSpline, make_lsq_spline
from spline_oracle import solve_spline

import polylsq as pls


def flatten_fit(fit):
    return SimpleNamespace(coef=fit.coef.ravel(), stderr=fit.stderr.ravel(), ssr=fit.ssr)


def generate_problem(seed):
    """Synthetic rows whose pieces differ in width by up to a factor of 1,000."""
    rng = np.random.default_rng(seed)
    degree = int(rng.choice([0, 1, 1, 2, 3, 3, 5, 10]))
    continuity = int(rng.choice([degree - 1, rng.integers(-1, degree)]))
    ends = np.append(0, np.cumsum(10 ** rng.uniform(-rng.choice([0.5, 3]), 0, rng.integers(2, 5))))
    u = rng.uniform(ends[:-1], ends[1:], (degree + 6, len(ends) - 1)).ravel()
    offset, scale = rng.choice([0, 1e3, 1e9]), 10.0 ** rng.integers(0, 4)
    y = np.sin(3 * u) + rng.choice([1e-9, 0.1]) * rng.normal(size=len(u)) + rng.choice([0, 1e5])
    weights = 10 ** rng.uniform(-2, 2, len(u)) if seed % 3 == 0 else None
    return offset + scale * u, y, degree, offset + scale * ends[1:-1], continuity, weights


@pytest.mark.parametrize("seed", range(40))
def test_random_splines_meet_the_bounds_whole_and_merged(seed):
    x, y, degree, knots, continuity, weights = generate_problem(seed)
    exact = solve_spline(x, y, degree, knots, continuity, weights)
    options = {"knots": knots, "continuity": continuity}
    fit = pls.fit(x, y, degree, weights=weights, **options)
    assert_meets_design_bounds(flatten_fit(fit), exact, fit(x))
    assert abs(fit.digits - min(15, math.floor(28 - math.log10(exact.condition)))) <= 1

    first, *rest = (
        pls.moments(
            x[rows], y[rows], degree, weights=None if weights is None else weights[rows], **options
        )
        for rows in np.array_split(np.argsort(x) if seed % 2 else np.arange(len(x)), 3)
    )
    merged = sum(rest, first).fit()
    assert_meets_design_bounds(flatten_fit(merged), exact, merged(x), from_moments=True)


@pytest.mark.parametrize("offset", [0, 10**9])
def test_covariates_and_seasonal_terms_meet_the_bounds(offset):
    rng = np.random.default_rng(1)
    x, z = offset + rng.uniform(0, 30, 80), 1e4 + rng.normal(size=80)
    site, y, knots = rng.choice(["a", "b"], 80), rng.normal(size=80), [offset + 9, offset + 20]
    others = [*build_sinusoids(x, 7), as_rationals(z), as_rationals((site == "b") * 1)]
    fit = pls.fit(x, y, 2, knots=knots, period=7, covariates={"z": z, "site": site})
    exact = solve_spline(x, y, 2, knots, 1, others=others)
    # The sinusoids are within an ulp of the correctly rounded ones.
    np.testing.assert_allclose(fit.coef.ravel(), [float(c) for c in exact.coef], rtol=1e-13)
    np.testing.assert_allclose(fit.stderr.ravel(), exact.stderr, rtol=1e-13)

    fit = pls.fit(x, y, 2, knots=knots, covariates={"z": z, "site": site})
    assert_meets_design_bounds(flatten_fit(fit), solve_spline(x, y, 2, knots, 1, others=others[2:]))


@pytest.mark.parametrize("offset", [0, 10**9, 2**62])
def test_exactly_piecewise_data_give_exact_coefficients(offset):
    steps = np.arange(30)
    fit = pls.fit(
        offset + steps, abs(steps - 7), 3, knots=[offset + 7], continuity=0, origin=offset
    )
    assert fit.coef.tolist() == [[7, -1, 0, 0], [-7, 1, 0, 0]]
    assert fit.ssr == 0 and not fit.stderr.any()
    assert not fit.derivative(2)(offset + steps).any()


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
def test_values_agree_with_scipy(degree):
    rng = np.random.default_rng(degree)
    x = np.sort(rng.uniform(0, 10, 3000))
    y, weights, knots = (
        np.sin(x) + rng.normal(size=3000),
        rng.uniform(1, 9, 3000),
        np.arange(1, 50) / 5,
    )
    padded = np.r_[[x[0]] * (degree + 1), knots, [x[-1]] * (degree + 1)]
    expected = make_lsq_spline(x, y, padded, degree, np.sqrt(weights))
    fit, at = pls.fit(x, y, degree, knots=knots, weights=weights), np.linspace(-0.1, 10.1, 500)
    np.testing.assert_allclose(fit(at), expected(at), rtol=1e-11, atol=1e-12)
    np.testing.assert_allclose(fit.derivative()(at), expected(at, 1), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("errors", ["classical", "hc0"])
def test_bands_agree_with_dense_linear_algebra(errors):
    rng = np.random.default_rng(2)
    x, at, knots = np.sort(rng.uniform(0, 10, 200)), np.linspace(1, 9, 17), [2, 5, 7.5]
    y, padded = np.sin(x) + x * rng.normal(size=200), np.r_[[0] * 4, knots, [10] * 4]
    design, points = (BSpline.design_matrix(v, padded, 3).toarray() for v in (x, at))
    influence = points @ np.linalg.pinv(design)
    squares = (y - design @ np.linalg.lstsq(design, y)[0]) ** 2
    variances = squares if errors == "hc0" else squares.sum() / (200 - 7)
    fit = pls.fit(x, y, 3, knots=knots, errors=errors)
    expected = np.sqrt((influence**2 * variances).sum(axis=1))
    np.testing.assert_allclose(fit.predict(at).stderr, expected, rtol=1e-12)
    assert fit.cov.shape == (4, 4, 4, 4) and fit.dof == 193


def test_a_row_at_a_knot_belongs_to_the_right_piece():
    fit = pls.fit([0, 1, 2, 3], [1, 1, 5, 7], 0, knots=[2])
    assert fit([np.nextafter(2, 0), 2]).tolist() == [1, 6]
    times = np.datetime64("2024-01-01", "ns") + np.arange(4)
    assert pls.fit(times, [1, 1, 5, 7], 0, knots=[times[2]])(times).tolist() == [1, 1, 6, 6]


def test_ten_thousand_knots_have_bands_but_no_dense_covariance():
    x = np.arange(40_004.0)
    fit = pls.fit(x, x % 2, 0, knots=4 * np.arange(1, 10_001))
    assert (fit.coef == 0.5).all()
    assert fit.predict(777).stderr == pytest.approx(fit.sigma / 2)
    with pytest.raises(ValueError, match="limited to 500 parameters"):
        _ = fit.cov


@pytest.mark.parametrize(
    ("knots", "message"),
    [
        ([4.2, 4.8], "the piece from 4.2 to 4.8 has no rows"),
        ([3, 25], "the piece after the knot at 25.0 has no rows, as x ranges from 0.0 to 19.0"),
        (30, "or knot_count=30 for that number of knots"),
        ([0, 9], "the piece before the knot at 0.0 has no rows"),
        ([4.5, 5.5], "the piece from 4.5 to 5.5 is underdetermined at degree 3: it has 1 row"),
        ([19], "the piece from 19.0 to 19.0 is underdetermined"),
    ],
)
def test_an_empty_or_underdetermined_piece_is_refused_with_its_range(knots, message):
    x = np.arange(20.0)
    with pytest.raises(pls.DataError, match=message):
        pls.fit(x, np.sin(x), 3, knots=knots, continuity=0)


def test_a_failed_series_does_not_affect_the_others():
    x = np.arange(20.0)
    y = np.column_stack([np.sin(x), np.where(x < 10, np.nan, x), np.full(20, np.nan)])
    batch = pls.fit(x, y, 2, knots=[10])
    assert batch.status.tolist() == ["ok", "too few points", "too few points"]
    assert np.isnan(batch.coef[1:]).all() and np.isnan(batch(3)[1:]).all()
    np.testing.assert_array_equal(batch.coef[0], pls.fit(x, y[:, 0], 2, knots=[10]).coef)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"knots": [3], "knot_count": 1}, "not both"),
        ({"continuity": 0}, "give knots or knot_count too"),
        ({"knots": [3], "min_piece_rows": 4}, "give knot_count too"),
        ({"knots": [3, 3]}, "twice"),
        ({"knots": "auto"}, "knot_count='auto'"),
        ({"knots": [3], "continuity": 3}, "continuity at degree 3"),
        ({"knots": [3], "degree": 11}, "at most 10"),
        ({"knots": [3], "through": (0, 0)}, "through applies to a single polynomial"),
        ({"knots": np.linspace(1, 2, 497)}, "this spline has 501; give degree 3"),
        ({"knots": np.linspace(1, 2, 10_001)}, "the limit is 10,000"),
    ],
)
def test_invalid_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        pls.fit(np.arange(20.0), np.arange(20.0), **options)
