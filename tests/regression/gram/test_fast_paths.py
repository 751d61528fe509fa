"""Each fast method of summation, against the general kernel and the rational oracle."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from design_oracle import (
    as_rationals,
    assert_meets_design_bounds,
    build_indicators,
    build_monomials,
    build_sinusoids,
    measure_coefficient_error,
    solve_design,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import PolynomialFeatures

import polylsq as pls
from polylsq._kernels import gram as kernels
from polylsq._regression import accumulation
from polylsq._regression.gram import by_level, grids, plan, points, shared_design

DAY = np.timedelta64(86_400 * 10**9 + 1, "ns")
START = np.datetime64("2020-01-01", "ns")


@pytest.fixture(autouse=True)
def lower_thresholds(monkeypatch):
    """Use the fast methods on data that are small enough for the oracle."""
    monkeypatch.setattr(grids, "_MIN_CELLS", 1)
    monkeypatch.setattr(grids, "_MIN_LINE_LENGTH", 12)
    monkeypatch.setattr(grids, "_SLAB_LINES", 20)
    monkeypatch.setattr(by_level, "_MIN_ROWS", 1)
    monkeypatch.setattr(plan, "_MIN_REDUCED_ROWS", 50)


@contextlib.contextmanager
def disable_fast_paths():
    with (
        mock.patch.object(grids, "find_lines", return_value=None),
        mock.patch.object(by_level, "find_widest_category", return_value=None),
        mock.patch.object(points, "find_float_columns", return_value=None),
        mock.patch.object(shared_design, "has_shared_design", return_value=False),
        mock.patch.object(plan, "_MIN_REDUCED_ROWS", np.inf),
    ):
        yield


@contextlib.contextmanager
def expect_call(module, name):
    with mock.patch.object(module, name, wraps=getattr(module, name)) as function:
        yield
    assert function.called


def accumulate(*arguments, **options):
    """Return the sums that `moments` computes."""
    results, original = [], accumulation._accumulate_block

    def record_result(*block_arguments, **keywords):
        results.append(original(*block_arguments, **keywords))
        return results[-1]

    with mock.patch.object(accumulation, "_accumulate_block", record_result):
        pls.moments(*arguments, **options)
    (equations,) = results
    return equations


def assert_matches_general_kernel(*arguments, **options):
    actual = accumulate(*arguments, **options, threads=1)
    assert_array_equal(accumulate(*arguments, **options, threads=3).records, actual.records)
    with disable_fast_paths():
        expected = accumulate(*arguments, **options)
    for field in (
        *("row_counts", "dropped_counts", "has_invalid_value", "ranges"),
        *("anchor", "x_low", "x_high", "y_low", "y_high"),
    ):
        assert_array_equal(getattr(actual, field), getattr(expected, field), field)
    scale = np.exp2(actual.weight_exponent - expected.weight_exponent)
    is_valid = (expected.has_invalid_value == 0) & (expected.row_counts > 0)
    assert_allclose((actual.max_weight * scale)[is_valid], expected.max_weight[is_valid], 1e-15)
    difference = (
        actual.records[:, actual.sum_fields] * scale[:, None]
        - expected.records[:, expected.sum_fields]
    )
    errors = abs(difference[:, ::2] + difference[:, 1::2]).max(axis=1)
    assert (errors <= 1e-29 * expected.weight_bound)[is_valid].all()


def list_exponents(variable_count, degree):
    return PolynomialFeatures(degree).fit(np.zeros((1, variable_count))).powers_.tolist()


@pytest.mark.parametrize(
    ("variable_count", "options"),
    [
        (1, {"degree": 12, "period": 0.3}),
        (2, {"degree": 9}),
        (4, {"degree": 4}),
        (10, {"degree": 2}),
        (5, {"degree": (1, 2, 0, 1, 3)}),
        (3, {"powers": [(5, 0, 0), (1, 1, 1), (0, 2, 3)]}),
    ],
)
def test_identities_give_every_entry(variable_count, options):
    rng = np.random.default_rng(0)
    *variables, y, z, w = rng.uniform(0.1, 1, (variable_count + 3, 700))
    x = {f"v{index}": values for index, values in enumerate(variables)}
    assert_matches_general_kernel(x, y, **options, covariates={"z": z}, weights=w)


@pytest.mark.parametrize(
    "layout", ["row-major", "column-major", "float32", "reversed", "three inputs", "NaN"]
)
def test_points_match_general_kernel(layout, monkeypatch):
    monkeypatch.setattr(points, "_MERGED_SEGMENTS", 5)
    rng = np.random.default_rng(4)
    x, y = rng.normal([1e6, 0], size=(200_003, 2)), rng.normal(size=200_003)
    x, options = {
        "row-major": (x, {}),
        "column-major": (np.asfortranarray(x), {}),
        "float32": (np.hstack([x, x]).astype(np.float32)[:, :2], {}),
        "reversed": (x[::-1], {}),
        "three inputs": (x, {"covariates": {"z": y[::-1]}}),
        "NaN": (np.where(rng.random(x.shape) < 1e-5, np.nan, x), {}),
    }[layout]
    with expect_call(kernels, "accumulate_points"):
        assert_matches_general_kernel(x, y, 3, **options)


@pytest.mark.parametrize("degree", [2, 7])
def test_points_meet_bounds(degree):
    """Repeating the rows leaves the exact coefficients unchanged."""
    rng = np.random.default_rng(5)
    x, y = rng.normal([1e9, 3], size=(100, 2)), rng.normal(size=100)
    order = rng.permutation(70_000) % 100
    with expect_call(kernels, "accumulate_points"):
        fit = pls.fit(x[order], y[order], degree)
    exact = solve_design(build_monomials(list(x.T), list_exponents(2, degree)), y)
    assert measure_coefficient_error(fit.coef, exact) <= 1


def test_groups_of_several_runs_match_separate_fits():
    rng = np.random.default_rng(6)
    x, y, keys = (
        rng.normal(size=(300_000, 2)),
        rng.normal(size=300_000),
        rng.integers(3, size=300_000),
    )
    keys[-50:] = 3
    fit = pls.fit(x, y, 2, by=keys)
    for key in range(4):
        assert_allclose(fit[key].coef, pls.fit(x[keys == key], y[keys == key], 2).coef, rtol=3e-16)


def create_image(shape=(45, 37)):
    rng = np.random.default_rng(1)
    rows, columns = 1e9 + np.arange(shape[0])[:, None], rng.uniform(-3, 5, shape[1])
    return {"row": rows, "column": columns}, 50 + columns**2 + rng.normal(size=shape), rng


def create_grid_cases():
    x, image, rng = create_image()
    mask, w = rng.random(image.shape) < 0.2, rng.uniform(0.1, 9, image.shape)
    mask[:3] = mask[:, :9] = mask[20] = True
    incomplete = {name: values.copy() for name, values in x.items()}
    incomplete["row"][[0, 7]] = incomplete["column"][[0, 9]] = np.nan
    times = {"row": START + DAY * np.arange(45)[:, None], "column": START + DAY * np.arange(37)}
    volume = dict(zip("abc", np.ogrid[:3, :25, :13], strict=True))
    sites = np.resize(["a", "b", "c"], (45, 1))
    return {
        "plain": (x, image, {}),
        "NaN": (x, np.where(mask, np.nan, image), {}),
        "masked integers": (x, np.ma.array(image.astype(np.int16), mask=mask), {}),
        "missing values": (x, np.where(mask, -99, image), {"missing_values": -99}),
        "missing coordinates": (incomplete, image, {}),
        "float32": (x, image.astype(np.float32), {}),
        "Fortran order": (x, np.asfortranarray(image), {}),
        "reversed": (x, image[::-1, ::-1], {}),
        "meshgrid": ({k: np.broadcast_to(v, image.shape).copy() for k, v in x.items()}, image, {}),
        "weights": (x, image, {"weights": np.where(mask, 0, w)}),
        "sigma by row": (x, image, {"sigma": w[:, :1] * 10.0 ** rng.integers(-3, 3, (45, 1))}),
        "weight rule": (x, image, {"weights": "1/x"}),
        "x_range": (x, image, {"x_range": (1e9 + 5, 1e9 + 30)}),
        "times": (times, image, {}),
        "period": (x, image, {"period": 7.3, "covariates": {"z": w[:, :1], "site": sites}}),
        "stack": (x, np.stack([np.where(mask, np.nan, image), w, w * np.nan], axis=-1), {}),
        "volume": (volume, rng.normal(size=(3, 25, 13)), {"degree": (2, 1, 3)}),
    }


GRID_CASES = create_grid_cases()


@pytest.mark.parametrize("case", GRID_CASES)
def test_grid_matches_general_kernel(case):
    x, y, options = GRID_CASES[case]
    with expect_call(kernels, "combine_lines"):
        assert_matches_general_kernel(x, y, **{"degree": 4} | options)


@pytest.mark.parametrize("case", GRID_CASES)
def test_grid_evaluation_matches_general_kernel(case):
    x, y, options = GRID_CASES[case]
    fit = pls.fit(x, y, **{"degree": 4} | options)
    at = x | options.get("covariates", {})
    with expect_call(kernels, "evaluate_lines"):
        residuals = fit.residuals(at, y)
    with expect_call(kernels, "evaluate_lines"):
        values = fit(at)
    with disable_fast_paths():
        assert_allclose(residuals, fit.residuals(at, y), rtol=3e-16)
        assert_allclose(values, fit(at), rtol=3e-16)


def test_grid_meets_bounds():
    x, image, rng = create_image((23, 17))
    is_used, w = rng.random(image.shape) < 0.8, rng.choice([0.3, 1, 7.1], image.shape)
    with expect_call(kernels, "combine_lines"):
        fit = pls.fit(x, np.where(is_used, image, np.nan), 4, weights=w)
    variables = [np.broadcast_to(values, image.shape)[is_used] for values in x.values()]
    columns = build_monomials(variables, list_exponents(2, 4))
    exact = solve_design(columns, image[is_used], as_rationals(w[is_used]))
    assert_meets_design_bounds(fit, exact, fit(x)[is_used])


def test_exact_grid_has_zero_coefficients_and_residuals():
    x = dict(zip("ab", np.ogrid[-20:21, :30], strict=True))
    image = x["a"] * x["b"]
    fit = pls.fit(x, image, 3)
    assert fit.coef.tolist() == [0, 0, 0, 0, 1, 0, 0, 0, 0, 0]
    assert not fit.residuals(x, image).any()


def test_grid_with_one_irregular_coordinate_is_not_separated():
    x, image, _ = create_image()
    x = {name: np.broadcast_to(values, image.shape).copy() for name, values in x.items()}
    x["column"][20, 11] += 1
    assert_matches_general_kernel(x, image, 3)


@pytest.mark.parametrize("name", ["row", "column", "y"])
def test_infinite_value_in_grid_raises(name):
    x, image, _ = create_image()
    (x | {"y": image})[name].flat[5] = np.inf
    with pytest.raises(pls.DataError, match="inf"):
        pls.fit(x, image, 2)


def create_cube(row_count=90):
    """Series with few gaps, with many, with part of the range, and with no valid data."""
    rng = np.random.default_rng(2)
    cube = rng.normal(size=(row_count, 21)) + 10.0 ** rng.integers(0, 7, 21)
    cube[rng.random(cube.shape) < np.linspace(0, 0.7, 21)] = np.nan
    cube[:2, 1] = cube[:25, 2] = cube[14:, 3] = cube[:, 4] = cube[1:, 5] = np.nan
    cube[40, 6] = np.inf
    return 1e9 + np.arange(row_count) + rng.random(row_count), cube, rng


def create_cube_cases():
    x, cube, rng = create_cube()
    w, sites = rng.uniform(0.1, 9, 90), np.resize(["a", "b", "c"], 90)
    w[[5, 10]] = 0, 1e9
    sites[:2] = "d"
    gaps = np.where(np.arange(90) % 11, x, np.nan)
    return {
        "plain": (x, cube, {}),
        "column-major": (x, np.asfortranarray(cube), {}),
        "three axes": (x, cube.reshape(90, 3, 7)[:, ::-1], {}),
        "float32": (x, cube.astype(np.float32), {}),
        "masked": (x, np.ma.masked_invalid(cube), {}),
        "integers": (x, rng.integers(0, 9, cube.shape), {"missing_values": 0}),
        "missing x": (gaps, cube, {}),
        "x_range": (x, cube, {"x_range": (1e9 + 5, 1e9 + 70)}),
        "weights": (x, cube, {"weights": w}),
        "sigma": (x, cube, {"sigma": w + 1}),
        "weight rule": (x - 1e9, cube, {"weights": "1/x^2"}),
        "times": (START + DAY * rng.permutation(90), cube, {"period": "7d"}),
        "covariates": (x, cube, {"covariates": {"z": w % 1, "site": sites}}),
        "two variables": ({"a": x, "b": w % 1}, cube, {}),
        "several chunks": (*create_cube(9000)[:2], {}),
    }


CUBE_CASES = create_cube_cases()


@pytest.mark.parametrize("degree", [1, 5])
@pytest.mark.parametrize("case", CUBE_CASES)
def test_cube_matches_general_kernel(case, degree):
    x, y, options = CUBE_CASES[case]
    with expect_call(kernels, "accumulate_shared_design"):
        assert_matches_general_kernel(x, y, degree, **{"period": 7.3, "harmonics": 2} | options)


def test_cube_meets_bounds_on_the_range_of_each_series():
    x, cube, _ = create_cube()
    fit = pls.fit(x, cube, 3, period=7.3)
    for series in (0, 1, 2, 3, 12, 20):
        is_used = ~np.isnan(cube[:, series])
        used = x[is_used]
        columns = build_monomials([used], list_exponents(1, 3)) + build_sinusoids(used, 7.3)
        exact = solve_design(columns, cube[is_used, series])
        assert_meets_design_bounds(fit[series], exact, fit[series](used))
        assert_array_equal(fit[series].predict(x).extrapolated, (x < used[0]) | (x > used[-1]))


def test_series_of_cube_do_not_affect_each_other():
    x, cube, rng = create_cube()
    order = rng.permutation(21)[:13]
    expected = accumulate(x, cube, 2, period=7.3).records[order]
    assert_array_equal(accumulate(x, cube[:, order], 2, period=7.3).records, expected)


def create_levels(row_count):
    rng = np.random.default_rng(3)
    sites = rng.choice(list("abcdefghijk"), row_count)
    x = 1e9 + rng.random(row_count) + np.unique(sites, return_inverse=True)[1]
    return x, rng.normal(size=row_count) + 100 * (sites == "c"), sites, rng


@pytest.mark.parametrize("dropped", ["", "a", "ck", "abcdefghij", "bcdefghijk", "abcdefghijk"])
def test_levels_match_general_kernel(dropped):
    x, y, sites, rng = create_levels(400)
    y[np.isin(sites, list(dropped))] = np.nan
    weights = np.where(sites == "d", 1e3, rng.random(400))
    covariates = {
        "wet": rng.random(400) < 0.5,
        "site": np.where(rng.random(400) < 0.1, None, sites),
        "z": rng.random(400),
    }
    with expect_call(by_level, "join_levels"):
        assert_matches_general_kernel(x, y, 2, covariates=covariates, weights=weights)


def test_levels_of_many_rows_match_general_kernel():
    x, y, sites, _ = create_levels(140_000)
    assert_matches_general_kernel(x, y, 1, covariates={"site": sites}, x_range=(1e9 + 0.5, 2e9))


def test_levels_meet_bounds():
    x, y, sites, _ = create_levels(150)
    with expect_call(by_level, "join_levels"):
        fit = pls.fit(x, y, 2, covariates={"site": sites})
    columns = build_monomials([x], list_exponents(1, 2)) + build_indicators(sites)
    assert_meets_design_bounds(fit, solve_design(columns, y))


def test_evaluation_skips_only_the_columns_above_each_chosen_degree():
    x, _, rng = create_image()
    row, column = np.broadcast_arrays(x["row"] - 1e9, x["column"])
    images = np.stack([row, row * column**2], axis=-1) + rng.normal(0, 0.1, (*row.shape, 2))
    fit = pls.fit(x, images)
    assert fit.degree.tolist() == [1, 3]
    at = {"row": 1e9 + row[7], "column": column[7]}
    for series, degree in enumerate((1, 3)):
        expected = pls.fit(x, images[..., series], degree)
        assert_allclose(fit[series](x), expected(x), rtol=1e-14)
        assert_allclose(fit[series](at), expected(at), rtol=1e-14)
