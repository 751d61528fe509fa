"""Merged moments meet the accuracy bounds for any partition of the rows and any merge order."""

import functools
import operator

import numpy as np
import pytest
from oracle import assert_meets_bounds
from synthetic import create_rng, generate_noise_options, generate_x, generate_y, slice_options

import polylsq as pls


def compute_partial_moments(x, y, degree, splits, **options):
    return [
        pls.moments(x[rows], y[rows], degree, **slice_options(options, rows)) for rows in splits
    ]


def merge_pairwise(parts):
    half = len(parts) // 2
    return merge_pairwise(parts[:half]) + merge_pairwise(parts[half:]) if half else parts[0]


MERGE_FUNCTIONS = {
    "sum": sum,
    "backwards": lambda parts: functools.reduce(operator.add, parts[::-1]),
    "in pairs": merge_pairwise,
}


@pytest.mark.parametrize("kind", ["plain", "weights", "one sigma", "sigmas", "1/x^2"])
@pytest.mark.parametrize(("offset", "degree"), [(0, 0), (0, 3), (2000, 8), (1e12, 2), (1e12, 14)])
@pytest.mark.parametrize("merge", MERGE_FUNCTIONS)
def test_random_partitions_with_empty_and_single_row_parts_meet_bounds(kind, offset, degree, merge):
    rng = create_rng(kind, offset, degree, merge)
    x = offset + 50 * np.sort(generate_x(rng, "uniform", 80))
    y = generate_y(rng, x, degree)
    options = generate_noise_options(rng, kind, 80)
    splits = np.split(np.arange(80), np.sort([0, 1, 40, 40, 41, 80, *rng.integers(0, 80, 4)]))
    splits = [splits[i] for i in rng.permutation(len(splits))]
    fit = MERGE_FUNCTIONS[merge](compute_partial_moments(x, y, degree, splits, **options)).fit()
    exact = assert_meets_bounds(fit, x, y, degree, from_moments=True, **options)
    if exact.K < 1e6:
        assert exact.count_ulps(fit.coef).max() <= 1


@pytest.mark.parametrize("split_index", range(13))
def test_every_split_of_short_series_meets_bounds(split_index):
    rng = create_rng("cut")
    x = 1.7e9 + generate_x(rng, "uniform", 12)
    y = generate_y(rng, x, 3)
    left, right = compute_partial_moments(x, y, 3, [slice(split_index), slice(split_index, None)])
    assert_meets_bounds((left + right).fit(), x, y, 3, from_moments=True)
    assert_meets_bounds((right + left).fit(), x, y, 3, from_moments=True)


@pytest.mark.parametrize("layout", ["even", "log", "clustered"])
@pytest.mark.parametrize(("n", "degree"), [(1000, 3), (150, 16)])
def test_row_by_row_merge_over_growing_range_meets_bounds(layout, n, degree):
    rng = create_rng(layout, degree)
    x = np.sort(generate_x(rng, layout, n))
    y = 1e6 + generate_y(rng, x, degree)
    fit = sum(compute_partial_moments(x, y, degree, np.arange(n)[:, None])).fit()
    assert_meets_bounds(fit, x, y, degree, from_moments=True)


def test_merge_at_degree_30_meets_bounds():
    rng = create_rng(30)
    x = 1e6 + np.sort(generate_x(rng, "uniform", 300))
    y = generate_y(rng, x, 30)
    fit = sum(compute_partial_moments(x, y, 30, np.array_split(np.arange(300), 7))).fit()
    assert_meets_bounds(fit, x, y, 30, from_moments=True)


@pytest.mark.parametrize("degree", range(8))
@pytest.mark.parametrize("kind", ["plain", "sigmas"])
def test_lower_degree_fit_of_merged_moments_meets_bounds(degree, kind):
    rng = create_rng(kind)
    x = 1e9 + generate_x(rng, "uniform", 70)
    y = generate_y(rng, x, 4)
    options = generate_noise_options(rng, kind, 70)
    merged = sum(compute_partial_moments(x, y, 7, np.array_split(np.argsort(x), 3), **options))
    assert_meets_bounds(merged.fit(degree), x, y, degree, from_moments=True, **options)


def test_distinct_x_are_counted_across_parts():
    x, y = np.array([1.0, 3, 3, 1, 7]), np.array([2.0, 1, 4, 3, 9])
    first, second, third = compute_partial_moments(x, y, 2, [slice(2), slice(2, 4), slice(4, 5)])
    with pytest.raises(pls.DataError, match="distinct"):
        (first + second).fit()
    assert_meets_bounds((first + second).fit(1), x[:4], y[:4], 1, from_moments=True)
    assert_meets_bounds((first + second + third).fit(), x, y, 2, from_moments=True)


@pytest.mark.parametrize("noise", [0, 1e-13, 1e-11, 1e-8])
@pytest.mark.parametrize("y_offset", [0, 1e3, 1e12])
def test_ssr_near_working_precision_meets_bounds(noise, y_offset):
    rng = create_rng(noise, y_offset)
    x = np.sort(generate_x(rng, "uniform", 60))
    y = y_offset + generate_y(rng, x, 2, noise)
    fit = sum(compute_partial_moments(x, y, 3, np.array_split(np.arange(60), 4))).fit()
    assert_meets_bounds(fit, x, y, 3, from_moments=True)


@pytest.mark.parametrize("merge", MERGE_FUNCTIONS)
def test_merged_exact_line_has_zero_ssr(merge):
    k = np.arange(50.0)
    x, y = 1.8e9 + k, 7 + k / 2
    fit = MERGE_FUNCTIONS[merge](
        compute_partial_moments(x, y, 5, np.split(np.arange(50), [1, 9, 30]))
    ).fit()
    assert fit.coef.tolist() == [-899_999_993, 0.5, 0, 0, 0, 0]
    assert (fit.ssr, fit.sigma) == (0, 0)
    assert not fit.stderr.any()
    assert np.isnan(fit.pvalues).all()
    assert "exact to working precision" in " ".join(str(fit).lower().split())


@pytest.mark.parametrize("column", ["x", "y", "weights"])
@pytest.mark.parametrize("factor", [0, 1e-150, 1e-9, 1e9, 1e150])
def test_parts_of_different_magnitude_meet_bounds(column, factor):
    rng = create_rng(column, factor)
    x = rng.uniform(1, 2, 40)
    data = {"x": x, "y": generate_y(rng, x, 2), "weights": rng.uniform(1, 2, 40)}
    data[column][:20] *= factor
    x, y, weights = data.values()
    small, large = compute_partial_moments(x, y, 2, [slice(20), slice(20, None)], weights=weights)
    for merged in (small + large, large + small):
        assert_meets_bounds(merged.fit(), x, y, 2, weights=weights, from_moments=True)


def test_origin_and_unit_apply_after_merge():
    rng = create_rng("origin")
    x = 2000 + 20 * generate_x(rng, "uniform", 30)
    y = generate_y(rng, x, 3)
    options = {"origin": 2010.1, "unit": 0.3}
    fit = sum(compute_partial_moments(x, y, 3, [slice(11), slice(11, None)])).fit(**options)
    assert_meets_bounds(fit, x, y, 3, from_moments=True, **options)


def test_chi_square_with_scalar_sigma_is_rounded_once():
    rng, x = create_rng("chi-square"), np.arange(8.0)
    for sigma in rng.uniform(0.1, 1, 100):
        y = rng.normal(size=8)
        fit = pls.moments(x, y, 1, sigma=sigma).fit()
        assert_meets_bounds(fit, x, y, 1, sigma=sigma, from_moments=True)
