"""The accuracy bounds for several variables, periods and covariates, on random problems."""

import itertools
from typing import NamedTuple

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

import polylsq as pls

OFFSETS = [0, 3, -40, 1e4, 1e9, -1e9]


class Problem(NamedTuple):
    variables: dict
    y: np.ndarray
    options: dict  # of the model
    per_row: dict  # `sigma` or `weights`
    covariates: dict
    columns: list

    def get_arguments(self, rows=slice(None)):
        def select(arrays):
            return {name: values[rows] for name, values in arrays.items()}

        covariates = {"covariates": select(self.covariates)} if self.covariates else {}
        keywords = self.options | select(self.per_row) | covariates
        return {"x": select(self.variables), "y": self.y[rows]} | keywords

    def solve(self):
        weights = None
        for name, values in self.per_row.items():
            weights = as_rationals(values) ** (-2 if name == "sigma" else 1)
        return solve_design(self.columns, self.y, weights, "sigma" in self.per_row)


def list_exponents(limits, degree):
    candidates = itertools.product(*(range(limit + 1) for limit in limits))
    ordered = sorted(candidates, key=lambda powers: (sum(powers), [-power for power in powers]))
    return [powers for powers in ordered if sum(powers) <= degree]


def draw_polynomial(rng, variable_count):
    """Return the options of a polynomial, and its exponents."""
    kind = rng.choice(["total", "tensor", "powers"]) if variable_count > 1 else "total"
    if kind == "tensor":
        limits = tuple(rng.integers(0, 5 - variable_count, variable_count, endpoint=True).tolist())
        return {"degree": limits}, list_exponents(limits, sum(limits))
    degree = int(rng.integers(1, 7 - variable_count))
    exponents = list_exponents([degree] * variable_count, degree)
    if kind == "total":
        return {"degree": degree}, exponents
    chosen = [exponents[i] for i in rng.permutation(len(exponents))[: rng.integers(1, 7)]]
    return {"powers": chosen}, chosen


def draw_problem(seed):
    rng = np.random.default_rng(seed)
    row_count, variable_count = int(rng.integers(60, 110)), int(rng.integers(1, 4))
    normalized = rng.uniform(-1, 1, (variable_count + 1, row_count))
    scales = rng.choice([0.5, 1, 30], (variable_count + 1, 1))
    *values, covariate = normalized * scales + rng.choice(OFFSETS, (variable_count + 1, 1))
    options, exponents = draw_polynomial(rng, variable_count)
    columns, covariates, per_row = build_monomials(values, exponents), {}, {}
    if variable_count == 1 or rng.random() < 0.4:
        period, harmonics = float(scales[0, 0] * rng.uniform(0.1, 0.6)), int(rng.integers(1, 4))
        options |= {"period": period, "harmonics": harmonics}
        columns += build_sinusoids(values[0], period, harmonics)
    if rng.random() < 0.5:
        covariates["z"] = covariate
        columns.append(as_rationals(covariate))
    if rng.random() < 0.5:
        covariates["site"] = rng.permutation(np.resize(["a", "b", "c", "d"], row_count))
        columns += build_indicators(covariates["site"])
    if rng.random() < 0.5:
        per_row[str(rng.choice(["sigma", "weights"]))] = rng.choice([0.3, 1, 7.1], row_count)
    noise = rng.choice([1, 1e-4, 1e-9]) * rng.normal(size=row_count)
    y = rng.choice([0, 5, 1e6]) + normalized[0] * (1 + normalized[-2]) + noise
    variables = {f"v{index}": column for index, column in enumerate(values)}
    return Problem(variables, y, options, per_row, covariates, columns)


@pytest.mark.parametrize("seed", range(60))
def test_random_problem_meets_bounds_whole_and_merged(seed):
    problem, rng = draw_problem(seed), np.random.default_rng(seed)
    exact, fit = problem.solve(), pls.fit(**problem.get_arguments())
    assert_meets_design_bounds(fit, exact, fit(problem.variables | problem.covariates))

    # Sorted rows give parts with different ranges and levels. Some parts are empty or one row.
    keys = [*problem.variables.values(), *problem.covariates.values(), problem.y]
    order = np.argsort(keys[rng.integers(len(keys))], kind="stable")
    parts = np.split(order, np.sort([0, 1, *rng.integers(0, len(order), 4)]))
    moments = [pls.moments(**problem.get_arguments(parts[i])) for i in rng.permutation(len(parts))]
    assert_meets_design_bounds(sum(moments).fit(), exact, from_moments=True)


@pytest.mark.parametrize("offset", [0, 2000, 10**9])
@pytest.mark.parametrize("degree", [2, 5])
def test_exact_surface_is_padded_with_zeros(offset, degree):
    rng = np.random.default_rng(1)
    a, b = rng.integers(0, 40, (2, 150))
    site = rng.choice(["p", "q"], 150)
    y = 7.0 + 3 * a - 2 * b + (a * b if offset < 10**9 else 0) + 5 * (site == "q")
    variables = [a + offset, b + offset]
    columns = build_monomials(variables, list_exponents([degree] * 2, degree))
    exact = solve_design(columns + build_indicators(site), y)
    fit = pls.fit(np.column_stack(variables), y, degree, covariates={"site": site})
    assert fit.coef.tolist() == [float(value) for value in exact.coef]
    assert fit.ssr == 0


def test_nanosecond_times_are_exact_in_every_variable():
    rng = np.random.default_rng(2)
    first, second = 1_700_000_000_000_000_001 + rng.integers(0, 5000, (2, 80))
    y, period = rng.normal(size=80), 700
    origins = [int(first.min()), int(second.min())]
    columns = build_monomials([first, second], list_exponents([2, 2], 2), origins, [1000, 1000])
    exact = solve_design(columns + build_sinusoids(first, period, 2), y)
    times = {"start": first.astype("M8[ns]"), "end": second.astype("M8[ns]")}
    fit = pls.fit(times, y, 2, period="700ns", harmonics=2, unit="us")
    assert_meets_design_bounds(fit, exact, fit(times))
    assert fit.origin == {name: values.min() for name, values in times.items()}


@pytest.mark.parametrize("scale", [1e-150, 1e150])
@pytest.mark.parametrize("option", ["sigma", "weights"])
def test_extreme_scales(scale, option):
    rng = np.random.default_rng(3)
    x, z = rng.uniform(1, 2, (2, 50)) * [[scale**0.25], [scale]]
    y, noise = rng.normal(size=50) * scale**0.5, rng.choice([1, 3], 50) * scale**0.5
    columns = [*build_monomials([x], [(0,), (1,), (2,)]), as_rationals(z)]
    weights = as_rationals(noise) ** (-2 if option == "sigma" else 1)
    fit = pls.fit(x, y, 2, covariates={"z": z}, **{option: noise})
    assert_meets_design_bounds(fit, solve_design(columns, y, weights, option == "sigma"))


@pytest.mark.parametrize(("rule", "power"), [("1/x", -1), ("1/x^2", -2)])
def test_weight_rules_use_the_first_variable(rule, power):
    rng = np.random.default_rng(4)
    x, z, y = rng.choice([0.7, 2, 5, 30], 40), rng.normal(size=40), rng.normal(size=40)
    columns = build_monomials([x, z], list_exponents([1, 1], 1))
    fit = pls.fit({"x": x, "z": z}, y, 1, weights=rule)
    assert_meets_design_bounds(fit, solve_design(columns, y, as_rationals(x) ** power))


def test_high_degree_far_from_origin_keeps_covariate_coefficient():
    """The polynomial's coefficients overflow, and must not take the covariate's with them."""
    rng = np.random.default_rng(5)
    x, z, y = 2.0**40 + rng.permutation(400), rng.normal(size=400), rng.normal(size=400)
    far, near = (pls.fit(x, y, 40, covariates={"z": z}, origin=origin) for origin in (0, 2.0**40))
    assert (far.coef[-1], far.stderr[-1]) == (near.coef[-1], near.stderr[-1])
    assert 0 < far.stderr[-1] < 1


def test_nearly_collinear_variables_keep_the_stated_digits():
    rng = np.random.default_rng(6)
    a, y = rng.normal(size=(2, 60))
    b = a + 1e-9 * rng.normal(size=60)
    exact = solve_design(build_monomials([a, b], list_exponents([1, 1], 1)), y)
    fit = pls.fit({"a": a, "b": b}, y, 1)
    assert 8 <= fit.digits < 15
    np.testing.assert_allclose(fit.coef, [float(c) for c in exact.coef], rtol=10.0**-fit.digits)


def test_many_rows_in_several_chunks():
    rng = np.random.default_rng(7)
    a, b, y = rng.integers(0, 30, (3, 200_000))
    order = np.argsort(a, kind="stable")
    # The fit is that of the mean y at each distinct point, weighted by its row count.
    pairs, inverse, weights = np.unique(
        np.column_stack([a, b]), axis=0, return_inverse=True, return_counts=True
    )
    means = as_rationals(np.bincount(inverse, y).astype(int)) / as_rationals(weights)
    columns = build_monomials(list(pairs.T + 10**9), list_exponents([3, 3], 3))
    exact = solve_design(columns, means, as_rationals(weights))
    x = np.column_stack([a, b])[order] + 1e9
    fits = [pls.fit(x, y[order].astype(float), 3, threads=threads) for threads in (1, 3)]
    assert measure_coefficient_error(fits[0].coef, exact) <= 1
    assert fits[0].coef.tolist() == fits[1].coef.tolist()
