"""The oracle matches Gauss-Jordan elimination in rationals, and detects small errors in a fit."""

import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import ExactFit, assert_meets_bounds
from synthetic import create_rng, generate_noise_options, generate_y


def to_fractions(values):
    return np.array([Fraction(value) for value in values], dtype=object)


def invert_matrix(matrix):
    size = len(matrix)
    rows = np.hstack([matrix, np.eye(size, dtype=int).astype(object)])
    for i in range(size):
        rows[i] /= rows[i, i]
        for j in set(range(size)) - {i}:
            rows[j] -= rows[j, i] * rows[i]
    return rows[:, size:]


@pytest.mark.parametrize("powers", [[0, 1, 2, 3], [1, 3]], ids=str)
@pytest.mark.parametrize("kind", ["plain", "weights", "sigmas", "1/x", "1/x^2"])
def test_oracle_matches_rational_elimination(kind, powers):
    rng = create_rng(kind, powers)
    x = rng.uniform(1, 9, 11)
    y = generate_y(rng, x, 3)
    options = generate_noise_options(rng, kind, 11)
    exact = ExactFit(x, y, powers=powers, origin=0.7, unit=0.3, **options)

    w = {
        "plain": lambda: to_fractions([1] * 11),
        "weights": lambda: to_fractions(options["weights"]),
        "sigmas": lambda: to_fractions(options["sigma"]) ** -2,
        "1/x": lambda: 1 / to_fractions(x),
        "1/x^2": lambda: to_fractions(x) ** -2,
    }[kind]()
    t = (to_fractions(x) - Fraction(0.7)) / Fraction(0.3)
    design = np.array([t**k for k in powers]).T
    inverse = invert_matrix(design.T * w @ design)
    coef = inverse @ (design.T * w @ to_fractions(y))
    ssr = w @ (to_fractions(y) - design @ coef) ** 2
    cov = inverse * (1 if kind == "sigmas" else ssr / (11 - len(powers)))
    centre = w @ to_fractions(y) / w.sum() if 0 in powers else 0
    slope = np.array([k * t[0] ** (k - 1) for k in powers])

    assert exact.coef[powers].tolist() == [float(c) for c in coef]
    assert exact.ssr == float(ssr)
    assert exact.r2 == float(1 - ssr / (w @ (to_fractions(y) - centre) ** 2))
    assert exact.cov[np.ix_(powers, powers)].tolist() == cov.astype(float).tolist()
    assert exact.value(x).tolist() == (design @ coef).astype(float).tolist()
    assert exact.value(x[0], derivative=1) == float(slope @ coef)
    assert exact.variance(x[0], derivative=1) == float(slope @ cov @ slope)


def test_condition_numbers_of_two_point_line():
    # C is half the identity and M is 2, so K = 1 + t^2 at t = 1, and each B is Y.
    exact = ExactFit([-1, 1], [3, 8], 1)
    assert_allclose([exact.K, exact.Y, *exact.B], [2, 5, 5, 5], rtol=1e-15)
    assert exact.digits == 15


class FakeFit:
    """The rounded exact solution, with the attributes of a fit."""

    def __init__(self, exact):
        for name in ["n", "degree", "dof", "digits", "coef", "ssr", "sigma", "r2", "stderr", "cov"]:
            setattr(self, name, getattr(exact, name))
        self.exact, self.curve, self.band = exact, 1, 1

    def __call__(self, at):
        return self.exact.value(at) * self.curve

    def predict(self, at):
        return SimpleNamespace(value=self(at), stderr=np.sqrt(self.exact.variance(at)) * self.band)


@pytest.mark.parametrize(
    ("attribute", "factor", "message"),
    [
        ("coef", 1 + 1e-15, "coef within 1 ulp"),
        ("coef", math.nan, "coef within 1 ulp"),
        ("coef", math.inf, "coef within 1 ulp"),
        ("ssr", 1 + 1e-12, "ssr"),
        ("sigma", 1 + 1e-12, "sigma"),
        ("r2", 1 - 1e-12, "r2"),
        ("stderr", 1 + 1e-12, "stderr to 13 digits"),
        ("cov", 1 + 1e-12, "cov to 13 digits"),
        ("curve", 1 + 1e-12, "curve's largest"),
        ("band", 1 + 1e-12, r"predict\(x\).stderr"),
        ("digits", 2, "digits overstates"),
        ("n", 2, "n is"),
    ],
)
def test_failure_message_names_violated_bound(attribute, factor, message):
    rng = create_rng("imitation")
    x = 1e6 + rng.uniform(0, 1, 30)
    y = generate_y(rng, x, 3)
    fit = FakeFit(ExactFit(x, y, 3))
    assert_meets_bounds(fit, x, y, 3)
    setattr(fit, attribute, getattr(fit, attribute) * factor)
    with pytest.raises(AssertionError, match=message):
        assert_meets_bounds(fit, x, y, 3)
