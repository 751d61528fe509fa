"""Tail probabilities, against Arb's arbitrary-precision values and against SciPy."""

import flint
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from polylsq._regression.distributions import compute_beta_cdf, compute_f_tail, compute_t_tails

DEGREES_OF_FREEDOM = [0.3, 1, 2, 3, 7.5, 29, 30, 31, 1000, 1e5, 1e7, 1e10]


@pytest.mark.parametrize("a", [0.05, 0.5, 1, 4.25, 14.9, 15, 400])
@pytest.mark.parametrize("b", [0.5, 2, 33.3, 500])
def test_beta_cdf_matches_arbitrary_precision(a, b):
    odds = b / a * np.array([1e-9, 0.01, 0.5, 0.9, 1, 1.1, 2, 5, 100, 1e9])
    with flint.ctx.workprec(4000):
        expected = [
            float((1 / (1 + flint.arb(value))).beta_lower(a, b, regularized=True)) for value in odds
        ]
    # A tail of 1e-300 is exp(-690), so rounding its exponent alone gives 1e-13.
    assert_allclose(compute_beta_cdf(a, b, odds), expected, rtol=5e-13, atol=1e-300)


@pytest.mark.parametrize("dof", [*DEGREES_OF_FREEDOM, np.inf])
def test_t_tails_match_scipy(dof):
    t = np.concatenate([np.linspace(-8, 8, 161), np.geomspace(1e-3, 1e100, 300), [np.inf]])
    expected = 2 * special.stdtr(dof, -np.abs(t))
    assert_allclose(compute_t_tails(np.array([dof]), t), expected, rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize("numerator_dof", DEGREES_OF_FREEDOM[:-1])
def test_f_tail_matches_scipy(numerator_dof):
    dof = np.array(DEGREES_OF_FREEDOM[:-1])[:, None]
    f = np.exp(np.linspace(-6, 6, 49) * np.sqrt(2 / numerator_dof + 2 / dof))
    expected = special.fdtrc(numerator_dof, dof, f)
    assert_allclose(compute_f_tail(numerator_dof, dof, f), expected, rtol=1e-9, atol=1e-300)


def test_limits_and_invalid_arguments():
    assert_array_equal(compute_beta_cdf(2, 3, [0, np.inf, -1, np.nan]), [1, 0, np.nan, np.nan])
    invalid = [0, -1, np.nan, np.inf]
    assert np.isnan([compute_beta_cdf(invalid, 1, 1), compute_beta_cdf(1, invalid, 1)]).all()
    assert compute_t_tails(np.ones((0, 1)), np.ones((0, 3))).shape == (0, 3)
