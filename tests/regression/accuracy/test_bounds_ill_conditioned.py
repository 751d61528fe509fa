"""`digits` reports the accuracy left on ill-conditioned data; below 3 digits the fit raises."""

import itertools

import numpy as np
import pytest
from oracle import ExactFit, assert_meets_bounds
from synthetic import create_rng, generate_y

import polylsq as pls


def generate_distant_point(rng, severity):
    return np.r_[rng.uniform(0, 1, 40), 10 ** (severity / 2)], 4, {}


def generate_tight_clusters(rng, severity):
    return np.resize([1.0, 2.0], 40) + rng.uniform(0, 10.0**-severity, 40), 4, {}


def generate_log_spacing(rng, severity):
    return np.geomspace(10.0**-severity, 1, 40), 14, {}


def generate_dominant_weights(rng, severity):
    weights = np.r_[np.full(2, 1e3**severity), rng.uniform(1, 2, 38)]
    return rng.uniform(0, 1, 40), 3, {"weights": weights}


def generate_high_degree(rng, severity):
    degree = 10 + 5 * severity
    return np.arange(degree + 3.0), degree, {}


# The keys seed the random generators.
PROBLEMS = {
    "one_far_point": generate_distant_point,
    "two_tight_clusters": generate_tight_clusters,
    "log_spaced": generate_log_spacing,
    "two_heavy_points": generate_dominant_weights,
    "even_steps_and_a_high_degree": generate_high_degree,
}
FIXED_DEGREE_PROBLEMS = [name for name in PROBLEMS if name != "even_steps_and_a_high_degree"]


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("severity", range(1, 11))
@pytest.mark.parametrize("from_moments", [False, True], ids=["rows", "moments"])
def test_fit_meets_reported_digits_or_raises(problem, severity, from_moments):
    rng = create_rng(problem, severity)
    x, degree, options = PROBLEMS[problem](rng, severity)
    y = generate_y(rng, x, 3)

    def compute_fit():
        if from_moments:
            return pls.moments(x, y, degree, **options).fit()
        return pls.fit(x, y, degree, **options)

    if ExactFit(x, y, degree, **options).digits < 3:
        with pytest.raises(pls.DataError):
            compute_fit()
    else:
        assert_meets_bounds(compute_fit(), x, y, degree, from_moments=from_moments, **options)


@pytest.mark.parametrize("problem", FIXED_DEGREE_PROBLEMS)
def test_error_names_highest_feasible_degree(problem):
    rng = create_rng(problem)
    x, degree, options = PROBLEMS[problem](rng, 12)
    y = generate_y(rng, x, 3)
    highest_degree = next(
        d for d in itertools.count() if ExactFit(x, y, d + 1, **options).digits < 3
    )
    assert highest_degree < degree
    with pytest.raises(pls.DataError, match=rf"degree\D*\b{highest_degree}\b"):
        pls.fit(x, y, degree, **options)
    assert_meets_bounds(pls.fit(x, y, highest_degree, **options), x, y, highest_degree, **options)


@pytest.mark.parametrize("distant_x", [100, 1000, 5000])
def test_exact_line_is_recovered_when_ill_conditioned(distant_x):
    x = np.r_[np.arange(32) / 32, distant_x]
    y = 3 + 2 * x
    fit = pls.fit(x, y, 4)
    assert_meets_bounds(fit, x, y, 4)
    assert fit.coef.tolist() == [3, 2, 0, 0, 0]
