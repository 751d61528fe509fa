"""Synthetic rows with two variables, a cycle and covariates, for tests of saving and merging."""

import numpy as np
import polars as pl
from numpy.testing import assert_allclose, assert_array_equal, assert_array_max_ulp

OPTIONS = {"period": 1.5, "harmonics": 2, "covariates": ["z", "site"]}


def generate_rows(count):
    rng = np.random.default_rng(0)
    a, b, z, noise = rng.normal(size=(4, count)).round(4)
    site = rng.choice(["east", "north", "west"], count)
    y = 1 + a * b + np.sin(2 * np.pi * a / 1.5) + 2 * z + (site == "west") + 0.1 * noise
    w, device = rng.uniform(0.5, 2, count).round(2), rng.integers(0, 3, count)
    return pl.DataFrame(
        {"device": device, "w": w, "a": a, "b": b, "z": z, "site": site, "y": y.round(4)}
    )


ROWS = generate_rows(240)


def assert_same_fit(actual, expected):
    assert actual.terms == expected.terms
    assert_array_equal(actual.n, expected.n)
    assert_array_max_ulp(actual.coef, expected.coef, 1)
    assert_allclose(actual.stderr, expected.stderr, rtol=1e-14)
