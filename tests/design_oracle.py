"""Exact least squares for any design matrix: the reference for models with several terms.

It shares no code with polylsq. Columns are rationals, and sinusoids are correctly rounded to
float64 first. The bounds are those of `oracle`, with v a row of the design matrix.
"""

import math
from typing import NamedTuple

import numpy as np
from flint import arb, ctx, fmpq, fmpq_mat
from oracle import as_rational


class ExactDesign(NamedTuple):
    coef: list  # rational
    stderr: np.ndarray
    ssr: float
    fitted: np.ndarray
    bounds: np.ndarray  # B_k
    condition: float  # K
    ssr_floor: float  # 1e-26 M Y^2


def as_rationals(values):
    return np.array([as_rational(value) for value in np.asarray(values).tolist()], object)


def build_monomials(variables, exponents, origins=None, units=None):
    """A rational column for each tuple of powers."""
    origins, units = origins or [0] * len(variables), units or [1] * len(variables)
    scaled = [
        (as_rationals(values) - as_rational(origin)) / as_rational(unit)
        for values, origin, unit in zip(variables, origins, units, strict=True)
    ]
    return [
        math.prod(column**power for column, power in zip(scaled, powers, strict=True))
        for powers in exponents
    ]


def build_sinusoids(x, period, harmonics=1):
    """The sine and the cosine of each harmonic, each rounded once."""
    turns, columns = as_rationals(x) / as_rational(period), []
    with ctx.workprec(200):
        for harmonic in range(1, harmonics + 1):
            pairs = [arb.sin_cos_pi_fmpq(2 * harmonic * turn) for turn in turns]
            columns += [as_rationals([float(pair[i]) for pair in pairs]) for i in (0, 1)]
    return columns


def build_indicators(labels):
    """A column for each level after the first."""
    return [
        as_rationals((np.asarray(labels) == level).astype(int)) for level in np.unique(labels)[1:]
    ]


def solve_design(columns, y, weights=None, is_noise_known=False):
    """`columns` and `weights` are rational, and no value is missing."""
    y = as_rationals(y)
    weights = np.full(len(y), fmpq(1)) if weights is None else weights
    design = fmpq_mat([list(column) for column in columns])
    weighted = fmpq_mat([list(column * weights) for column in columns])
    inverse = (weighted * design.transpose()).inv()
    coef = inverse * (weighted * fmpq_mat([[value] for value in y]))
    fitted = np.array((design.transpose() * coef).entries(), object)
    ssr = sum(weights * (y - fitted) ** 2)
    variance = fmpq(1) if is_noise_known else ssr / max(len(y) - len(columns), 1)
    influence = np.array((inverse * design).tolist(), object)
    weight_bound = len(y) * max(weights)
    y_range = max(max(y) - min(y), max(fitted) - min(fitted))
    return ExactDesign(
        coef.entries(),
        np.array([float(arb(inverse[k, k] * variance).sqrt()) for k in range(len(columns))]),
        _to_float(ssr),
        np.array([_to_float(value) for value in fitted]),
        np.array([_to_float(weight_bound * y_range * max(abs(row))) for row in influence]),
        _to_float(weight_bound * max((influence * np.array(columns)).sum(axis=0))),
        1e-26 * _to_float(weight_bound * y_range**2),
    )


def _to_float(number):
    return int(number.p) / int(number.q)


def measure_coefficient_error(coef, exact):
    """The largest error of a coefficient, as a fraction of 1 ulp + 1e-26 B."""
    return max(
        _to_float(abs(as_rational(actual) - expected)) / (math.ulp(_to_float(expected)) + 1e-26 * b)
        for actual, expected, b in zip(
            np.asarray(coef).tolist(), exact.coef, exact.bounds, strict=True
        )
    )


def assert_meets_design_bounds(fit, exact, fitted=None, from_moments=False):
    """Check one series. `fitted` is its values at the rows."""
    __tracebackhide__ = True
    assert measure_coefficient_error(fit.coef, exact) <= 1
    assert all(actual == 0 for actual, c in zip(fit.coef, exact.coef, strict=True) if c == 0)
    assert abs(fit.ssr - exact.ssr) <= (
        math.ulp(exact.ssr) + exact.ssr_floor if from_moments else 2e-13 * exact.ssr
    )
    if not from_moments:
        np.testing.assert_allclose(fit.stderr, exact.stderr, rtol=1e-13)
    if fitted is not None:
        np.testing.assert_allclose(
            fitted, exact.fitted, rtol=0, atol=1e-13 * abs(exact.fitted).max()
        )
