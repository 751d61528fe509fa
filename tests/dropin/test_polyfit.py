"""`polyfit` matches NumPy where NumPy is accurate, and the exact solution elsewhere."""

import inspect
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import ExactFit

from polylsq import DataError
from polylsq.dropin import polyfit

X = np.arange(6.0)
Y = np.array([0.0, 0.8, 0.9, 0.1, -0.8, -1.0])
OUTPUT_OPTIONS = [
    {},
    {"full": True},
    {"cov": True},
    {"cov": "unscaled"},
    {"full": True, "cov": True},
]


def assert_matches_numpy(*arguments, **options):
    actual, expected = polyfit(*arguments, **options), np.polyfit(*arguments, **options)
    assert type(actual) is type(expected)
    pairs = (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )
    for actual_part, expected_part in pairs:
        assert type(actual_part) is type(expected_part)
        magnitude = np.abs(np.nan_to_num(expected_part)).max(initial=0)
        assert_allclose(actual_part, expected_part, rtol=0, atol=1e-9 * magnitude, strict=True)


def test_signature_matches_numpy():
    actual, expected = (
        inspect.signature(function).parameters.values() for function in (polyfit, np.polyfit)
    )
    assert [(p.name, p.kind, p.default) for p in actual] == [
        (p.name, p.kind, p.default) for p in expected
    ]


@pytest.mark.parametrize("seed", range(20))
def test_random_arguments_match_numpy(seed):
    rng = np.random.default_rng(seed)
    for options in OUTPUT_OPTIONS * 4:
        degree = rng.integers(6)
        n = degree + rng.choice([8, 30, 300])
        x = rng.uniform(-3, 4, n).astype(rng.choice(["f8", "f4", ">f8"]))
        y = rng.normal(0, 9, (n, *[(), (), (1,), (3,), (19,)][rng.integers(5)]))
        y = y + 1j * rng.normal(size=y.shape) if rng.random() < 0.2 else y
        y = y if y.dtype.kind == "c" else y.astype(rng.choice(["f8", "f8", "i2", "i8"]))
        w = rng.uniform(0.5, 2, n) * rng.choice([-1, 1], n) * 10.0 ** rng.integers(-5, 6)
        w[:2] *= rng.integers(2)
        rcond = 1e-13 if x.itemsize == 4 or rng.random() < 0.3 else None
        assert_matches_numpy(x, y, degree, rcond, w=w if rng.random() < 0.5 else None, **options)


@pytest.mark.parametrize("options", OUTPUT_OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("x", "y", "degree"),
    [
        (list(X), tuple(Y), 2.7),
        (range(6), pd.Series(Y, index=X[::-1]), np.int8(2)),
        (X.astype("u1"), pd.DataFrame({"a": Y, "b": Y**2}), True),
        (X.astype("f4"), Y > 0, 1),
        (X > 2, Y, 1),
        (X[::-1], np.ma.masked_less(Y, 0), 1),
        (np.full(6, 3), Y + 1, 0),
        (np.array([-(2**63), 0, 5, 2**62]), Y[:4], 1),
        (X[:4], np.array([-(2**63), 0, 5, 2**62]), 1),
        (X, np.empty((6, 0)), 1),
        (X, np.where(X == 2, np.nan, Y), 2),
    ],
)
def test_input_types_match_numpy(x, y, degree, options):
    assert_matches_numpy(x, y, degree, **options)


@pytest.mark.parametrize("options", [{}, {"full": True}, {"cov": "unscaled"}], ids=str)
def test_zero_dof_matches_numpy(options):
    assert_matches_numpy(X[:4], Y[:4], 3, **options)


@pytest.mark.parametrize(
    ("error_type", "arguments", "options"),
    [
        (ValueError, (X, Y, -1), {}),
        (ValueError, (X, Y, -0.5), {}),
        (TypeError, (X, Y, None), {}),
        (TypeError, (X[:, None], Y, 1), {}),
        (TypeError, (1, 2, 0), {}),
        (TypeError, ([], [], 1), {}),
        (TypeError, (X, 1, 1), {}),
        (TypeError, (X, Y[:, None, None], 1), {}),
        (TypeError, (X, Y[1:], 1), {}),
        (TypeError, (X, Y.astype(str), 1), {}),
        (TypeError, (X, Y.astype(object), 1), {}),
        (TypeError, (X.astype("M8[D]"), Y, 1), {}),
        (TypeError, (X, Y, 1), {"w": 2}),
        (TypeError, (X, Y, 1), {"w": Y[1:]}),
        (ValueError, (X, Y, 5), {"cov": True}),
        (np.linalg.LinAlgError, (np.where(X == 2, np.nan, X), Y, 1), {}),
        (np.linalg.LinAlgError, (np.where(X == 2, np.inf, X), Y, 1), {"w": X != 2}),
        (np.linalg.LinAlgError, (X, Y, 1), {"w": X * 0}),
        (np.linalg.LinAlgError, (X, Y, 1), {"w": np.where(X == 2, np.nan, 1)}),
        (np.linalg.LinAlgError, (X, Y, 1), {"w": np.where(X == 2, np.inf, 1)}),
    ],
)
def test_exception_types_match_numpy(error_type, arguments, options):
    with pytest.raises(error_type), np.errstate(all="ignore"):
        np.polyfit(*arguments, **options)
    with pytest.raises(error_type):
        polyfit(*arguments, **options)


@pytest.mark.parametrize(("offset", "degree"), [(2000, 5), (1.8e9, 3), (1.8e9, 6), (0, 22)])
def test_ill_conditioned_fit_matches_oracle(offset, degree):
    rng = np.random.default_rng(degree)
    x, y = offset + rng.uniform(0, 30, 200), rng.normal(size=200)
    for w in (None, rng.uniform(0.5, 2, 200)):
        exact = ExactFit(x, y, degree, weights=None if w is None else w * w)
        coef, cov = polyfit(x, y, degree, w=w, cov=True)
        assert exact.count_ulps(coef[::-1]).max() <= 1
        assert_array_equal(polyfit(x, y, degree, w=w), coef)
        assert_allclose(cov[::-1, ::-1], exact.cov, rtol=1e-11)
        with warnings.catch_warnings(action="ignore"):
            assert not np.allclose(np.polyfit(x, y, degree, w=w)[::-1], exact.coef, 1e-6, 0)
        _, ssr, rank, singular, _ = polyfit(x, y, degree, full=True, w=w)
        assert (ssr, rank) == (pytest.approx([exact.ssr], 1e-13), degree + 1)
        assert_allclose(singular, np.polyfit(x, y, degree, full=True, w=w)[3], atol=1e-13)


def test_singular_values_of_clustered_x_match_numpy():
    x = np.append(np.linspace(0, 1, 30), 300)
    assert_allclose(
        *(function(x, x % 1, 3, full=True)[3] for function in (polyfit, np.polyfit)), atol=1e-13
    )


def test_small_ssr_is_accurate():
    x = np.linspace(0, 1e4, 50)
    y = x**2 + np.random.default_rng(0).normal(0, 1e-7, 50)
    assert polyfit(x, y, 2, full=True)[1] == pytest.approx([ExactFit(x, y, 2).ssr], 1e-12, 0)


def test_large_integers_are_not_rounded():
    x = 1_800_000_000_000_000_000 + np.arange(6)
    assert ExactFit(x, Y, 1).count_ulps(polyfit(x, Y, 1)[::-1]).max() <= 1


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_result_is_invariant_to_weight_scale(scale):
    actual, expected = (polyfit(X, Y, 2, w=(X + 1) * s, cov=True) for s in (scale, 1))
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert_array_equal(actual_part, expected_part)


@pytest.mark.parametrize("nonfinite", [np.nan, np.inf])
@pytest.mark.parametrize("w", [None, X != 2])
def test_nonfinite_value_affects_only_its_series(nonfinite, w):
    y = np.column_stack([np.where(X == 2, nonfinite, Y), Y])
    coef, cov = polyfit(X, y, 2, w=w, cov=True)
    assert np.isnan(coef[:, 0]).all() and np.isnan(cov[..., 0]).all()
    separate = polyfit(X, Y, 2, w=w, cov=True)
    assert_array_equal(coef[:, 1], separate[0])
    assert_allclose(cov[..., 1], separate[1], rtol=1e-14)


@pytest.mark.parametrize("options", OUTPUT_OPTIONS[:3], ids=str)
def test_rank_deficient_fit_raises(options):
    with pytest.raises(DataError, match="needs 7 distinct x values, found 6; use degree 5"):
        polyfit(X, Y, 6, **options)
    with pytest.raises(DataError, match="found 2 after dropping 4"):
        polyfit(X, np.column_stack([Y, Y]), 2, w=X < 2, **options)


def test_complex_x_and_degree_above_limit_raise():
    with pytest.raises(TypeError, match="x must be real numbers"):
        polyfit(X + 1j, Y, 1)
    with pytest.raises(ValueError, match="deg must be from 0 to 100"):
        polyfit(X, Y, 101)


def test_rcond_has_no_effect_and_inputs_are_unchanged():
    x, y, w = X.copy(), Y.copy(), X + 1
    assert_array_equal(polyfit(x, y, 3, rcond=0.9, w=w), polyfit(x, y, 3, w=w))
    assert_array_equal([x, y, w], [X, Y, X + 1])


def test_large_input_matches_numpy_and_propagates_nan():
    rng = np.random.default_rng(0)
    x, y, w = rng.uniform(1, 2, (3, 300_000))
    assert_matches_numpy(x, y, 2, w=w, cov=True)
    y[-1] = np.nan
    assert np.isnan(polyfit(x, y, 2)).all()
