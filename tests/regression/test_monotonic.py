"""Monotonic fits, against SciPy's constrained solvers on synthetic data."""

import numpy as np
import pytest
from numpy.polynomial import chebyshev
from numpy.testing import assert_allclose, assert_array_equal
from scipy import interpolate, optimize, special

import polylsq as pls

GRID = np.linspace(0, 1, 4097)
KNOTS = np.array([2, 3, 4, 5, 6]) / 8
# The reference holds the slope only on GRID, so its contacts are misplaced by up to half a step.
CURVE_TOLERANCE, SSR_TOLERANCE = 2e-4, 1e-5


def generate_rows(seed, row_count=80, noise=0.1):
    """x is a multiple of 2**-12 in [0, 1], so that adding an offset is exact."""
    rng = np.random.default_rng(seed)
    x = np.sort(np.r_[0, 1, rng.choice(GRID[1:-1], row_count - 2, replace=False)])
    signal = np.tanh(20 * (x - 0.5)) if seed % 2 else 2 * x + 0.5 * np.sin(12 * x)
    return x, signal + rng.normal(0, noise, row_count)


def build_chebyshev_design(x, degree):
    """The columns at x, and their slopes on GRID."""
    slopes = chebyshev.chebval(2 * GRID - 1, chebyshev.chebder(np.eye(degree + 1))).T
    return chebyshev.chebvander(2 * x - 1, degree), slopes


def solve_reference(design, slopes, y, min_slopes=0.0):
    """Lawson and Hanson's reduction of least squares with inequalities to NNLS."""
    q, r = np.linalg.qr(design)
    normals, projections = np.linalg.solve(r.T, slopes.T), q.T @ y
    system = np.vstack([normals, min_slopes - projections @ normals])
    target = np.eye(len(system))[-1]
    residual = system @ optimize.nnls(system, target, maxiter=10**5)[0] - target
    return q @ (projections - residual[:-1] / residual[-1])


def assert_optimal(fitted, expected, y, weights=1.0):
    assert_allclose(fitted, expected, atol=CURVE_TOLERANCE * np.ptp(y))
    ssr, relaxed_ssr = (np.sum(weights * (y - values) ** 2) for values in (fitted, expected))
    assert relaxed_ssr * (1 - 1e-9) <= ssr <= relaxed_ssr * (1 + SSR_TOLERANCE)


def assert_monotonic(curve, sign=1, offset=0.0):
    assert (sign * curve.derivative()(GRID + offset) >= 0).all()
    assert (sign * np.diff(curve(GRID + offset)) >= 0).all()


@pytest.mark.parametrize("offset", [0, 1e4, 1e9])
@pytest.mark.parametrize("seed", range(8))
def test_polynomial_matches_reference(seed, offset):
    (x, y), degree = generate_rows(seed), 5 + seed
    direction, sign = ("increasing", 1) if seed < 4 else ("decreasing", -1)
    y, weights = sign * y + offset - offset, np.random.default_rng(seed).uniform(0.2, 5, len(x))
    f = pls.fit(x + offset, y + offset, degree, weights=weights, monotonic=direction)
    (design, slopes), roots = build_chebyshev_design(x, degree), np.sqrt(weights)
    expected = solve_reference(design * roots[:, None], sign * slopes, y * roots) / roots
    residuals = f.residuals(x + offset, y + offset)
    assert f._solution.is_constraint_active[0]
    assert_optimal(y - residuals, expected, y, weights)
    assert_monotonic(f, sign, offset)
    ssr, total = weights @ residuals**2, weights @ (y - np.average(y, weights=weights)) ** 2
    assert_allclose([f.ssr, f.sigma**2 * f.dof, f.r2], [ssr, ssr, 1 - ssr / total], rtol=1e-11)


def test_interior_contact_has_full_accuracy():
    """The best increasing cubic for x³ - x on a symmetric range is a multiple of x³."""
    x = np.arange(-20, 21) / 16
    y = x**3 - x
    f = pls.fit(x, y, 3, monotonic="increasing")
    assert_allclose(f.coef, [0, 0, 0, y @ x**3 / np.sum(x**6)], atol=1e-12)
    estimate = f.inverse(f([0.0, 1e-3, 1.0]))
    assert_allclose(estimate.value, [0, 1e-3, 1], atol=1e-6)


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize(("degree", "continuity"), [(1, 0), (2, 1), (3, 2), (3, 0), (4, 2)])
def test_spline_matches_reference(degree, continuity, offset):
    x, y = generate_rows(degree, 160, 0.3)
    options = {"knots": KNOTS + offset, "continuity": continuity, "monotonic": "increasing"}
    f = pls.fit(x + offset, y, degree, **options)
    knots = np.r_[[0] * (degree + 1), KNOTS.repeat(degree - continuity), [1] * (degree + 1)]
    basis = interpolate.BSpline(knots, np.eye(len(knots) - degree - 1), degree)
    expected = solve_reference(basis(x), basis(np.r_[GRID, KNOTS - 1e-13], 1), y)
    assert_optimal(f(x + offset), expected, y)
    assert_monotonic(f, 1, offset)
    ssr = np.sum((y - f(x + offset)) ** 2)
    assert_allclose([f.ssr, f.r2], [ssr, 1 - ssr / y.var() / len(y)], rtol=1e-11)


@pytest.mark.parametrize("direction", ["increasing", "decreasing"])
def test_steps_match_isotonic_regression(direction):
    x, y = np.arange(60.0), generate_rows(0, 60, 0.5)[1]
    f = pls.fit(x, y, 0, knots=x[1:] - 0.5, monotonic=direction)
    expected = optimize.isotonic_regression(y, increasing=direction == "increasing").x
    assert_allclose(f(x), expected, atol=1e-11)


@pytest.mark.parametrize(
    ("powers", "origin"),
    [([0, 2, 3, 5], 0), ([0, 3, 4, 5], 0.5), ([0, 2, 3, 4, 5], 0.5), ([0, 2, 3], 1), ([1, 3], 0.5)],
)
def test_powers_match_reference(powers, origin):
    x, y = generate_rows(1)
    f = pls.fit(x, y, powers=powers, origin=origin, monotonic="increasing")
    # A lowest even power has a slope of both signs around an interior origin.
    used = np.array([power for power in powers if (power, origin) != (2, 0.5)])
    slopes = used * (GRID[origin != GRID, None] - origin) ** (used - 1)
    slopes /= np.linalg.norm(slopes, axis=1, keepdims=True)
    expected = solve_reference((x[:, None] - origin) ** used, slopes, y)
    assert_allclose(f(x), expected, atol=10 * CURVE_TOLERANCE)
    assert_monotonic(f)


def test_fixed_points_hold():
    x, y = generate_rows(1)
    f = pls.fit(x, y, 7, through=[(0, -1), (1, 1)], monotonic="increasing")
    design, slopes = build_chebyshev_design(x, 7)
    vanishing = np.eye(8)[:, 2:] - np.eye(8)[:, :6]  # T_(k+2) - T_k is 0 at both ends
    line = 2 * x - 1
    expected = line + solve_reference(design @ vanishing, slopes @ vanishing, y - line, -1.0)
    assert_optimal(f(x), expected, y)
    assert_allclose(f([0, 1]), [-1, 1], rtol=1e-15)


def test_infeasible_fixed_points_fail():
    x, y = generate_rows(1)
    options = {"through": [(0.25, 1), (0.75, -1)], "monotonic": "increasing"}
    with pytest.raises(pls.DataError, match="no strictly increasing curve"):
        pls.fit(x, y, 5, **options)
    batch = pls.fit(x, np.column_stack([y, y]), 5, **options)
    assert list(batch.status) == ["no monotonic curve"] * 2 and np.isnan(batch.coef).all()


@pytest.mark.parametrize("knots", [None, [0.5]])
def test_only_the_trend_is_constrained(knots):
    x, y = generate_rows(1, 200)
    z = np.random.default_rng(2).normal(size=len(x)) + x
    y = y + np.sin(16 * np.pi * x) + z
    options = {"covariates": "z", "period": 0.125, "harmonics": 1, "knots": knots}
    f = pls.fit("x", "y", 5, data={"x": x, "y": y, "z": z}, monotonic="increasing", **options)
    design, slopes = build_chebyshev_design(x, 5)
    if knots:
        design = np.column_stack([design, np.maximum(x - 0.5, 0) ** 5])
        slopes = np.column_stack([slopes, 2.5 * np.maximum(GRID - 0.5, 0) ** 4])
    design = np.column_stack([design, z, np.sin(16 * np.pi * x), np.cos(16 * np.pi * x)])
    expected = solve_reference(design, np.pad(slopes, ((0, 0), (0, 3))), y)
    assert_allclose(f.ssr, np.sum((y - expected) ** 2), rtol=SSR_TOLERANCE)
    assert_monotonic(f.trend)


@pytest.mark.parametrize(
    "options",
    [{}, {"degree": 5}, {"degree": 5, "errors": "hac"}, {"degree": 5, "errors": "ar1"},
     {"degree": 5, "sigma": 0.1}, {"knots": KNOTS}, {"knot_count": 3}],
)  # fmt: skip
def test_errors_are_unconstrained(options):
    x, y = generate_rows(2, 200)
    free, f = (pls.fit(x, y, monotonic=direction, **options) for direction in (None, "increasing"))
    assert_array_equal(f.cov, free.cov)
    assert_array_equal(f.predict(GRID).stderr, free.predict(GRID).stderr)
    assert_array_equal(f.diagnose(x, y).residuals, free.diagnose(x, y).residuals)
    assert f.degree == free.degree and f.ssr > free.ssr
    assert_allclose(f.ssr, np.sum(((y - f(x)) / options.get("sigma", 1)) ** 2), rtol=1e-11)
    assert_monotonic(f)


@pytest.mark.parametrize(
    ("y", "options"),
    [(np.arange(-10, 11) ** 3, {"degree": 3}), (np.arange(21) ** 2, {"degree": 4}),
     (np.full(21, 3), {"degree": 2}), (np.sqrt(np.arange(21)), {"degree": 3, "loss": "huber"}),
     (np.maximum(np.arange(21), 10), {"degree": 1, "knots": [5, 10]}),
     (0.1 * (np.arange(21) > 10) + 0.3, {"degree": 0, "knots": [4.5, 10.5]})],
)  # fmt: skip
def test_monotonic_fit_is_unchanged(y, options):
    f = pls.fit(np.arange(21), y, monotonic="increasing", **options)
    assert_array_equal(f._solution.records, pls.fit(np.arange(21), y, **options)._solution.records)
    assert not f._solution.is_constraint_active[0]


@pytest.mark.parametrize("knots", [None, KNOTS])
def test_opposite_direction_is_exactly_flat(knots):
    x = generate_rows(0)[0]
    f = pls.fit(x, 5 - x, 3, knots=knots, monotonic="increasing")
    assert_allclose(f.coef[..., 0], np.mean(5 - x), rtol=1e-12)
    assert not f.coef[..., 1:].any()
    assert f.inverse([7.0]).status[0] == "flat curve"
    assert "ill-conditioned" not in str(f)


def test_refined_ssr_includes_the_constraint():
    x = np.arange(-20, 21) / 16
    y = x**3 - 1e-9 * x + np.random.default_rng(0).normal(0, 1e-11, len(x))
    f = pls.fit(x, y, 3, monotonic="increasing")
    assert len(f._solution.refined_ssr)
    assert_allclose(f.ssr, np.sum(f.residuals(x, y) ** 2), rtol=1e-10)


@pytest.mark.parametrize("options", [{"degree": 5}, {}, {"knots": KNOTS}, {"loss": "huber"}])
def test_batches_and_groups_match_single_fits(options):
    x = generate_rows(0, 120)[0]
    noise = np.random.default_rng(0).normal(0, 0.05, (len(x), 4))
    y = np.column_stack([20 * x, -x, np.sin(6 * x), x * np.nan]) + noise
    options = options | {"monotonic": "increasing"}
    batch = pls.fit(x, y, **options)
    groups = pls.fit(x.repeat(4), y.ravel(), by=np.tile(np.arange(4), len(x)), **options)
    assert list(batch._solution.is_constraint_active) == [False, True, True, False]
    for index in range(3):
        expected = pls.fit(x, y[:, index], **options)
        for f in (batch[index], groups[index]):
            assert_allclose(f(GRID), expected(GRID), atol=1e-9)
            assert_allclose(f.stderr, expected.stderr, rtol=1e-8)


def test_merged_moments_match_one_fit():
    x, y = generate_rows(1)
    parts = [pls.moments(x[i::2], y[i::2], 7, monotonic="increasing") for i in range(2)]
    expected = pls.fit(x, y, 7, monotonic="increasing")
    assert_allclose(sum(parts).fit()(GRID), expected(GRID), atol=1e-12)


@pytest.mark.parametrize("loss", ["huber", "bisquare"])
def test_robust_fit_minimises_its_loss(loss):
    x, y = generate_rows(1, 200)
    y[5::17] += 10
    free, f = (pls.fit(x, y, 5, loss=loss, monotonic=option) for option in (None, "increasing"))
    # At the optimum, a least-squares fit with the weights of the loss reproduces the curve.
    scores = np.abs(y - f(x)) / f.sigma
    roots = np.maximum(1 - (scores / 4.685) ** 2, 0)
    roots = np.sqrt(np.minimum(1.345 / scores, 1)) if loss == "huber" else roots
    design, slopes = build_chebyshev_design(x, 5)
    expected = solve_reference(design * roots[:, None], slopes, y * roots)
    assert_optimal(f(x) * roots, expected, y * roots)
    assert_allclose(f.stderr, free.stderr, rtol=1e-12)
    assert_allclose(f.sigma, max(np.median(np.abs(y - f(x))) / special.ndtri(0.75), free.sigma))
    assert f.n_outliers == len(y[5::17]) == f.diagnose(x, y).n_outliers
    assert_monotonic(f)


@pytest.mark.parametrize("noise", [0, 1e-9])
def test_robust_scale_includes_the_misfit(noise):
    x = np.linspace(0, 1, 200)
    y = x * x - 0.5 * x + np.random.default_rng(0).normal(0, noise, len(x))
    y[::30] += 5
    f = pls.fit(x, y, 2, loss="bisquare", monotonic="increasing")
    assert f.n_outliers < len(x) / 4 and 0.001 < f.sigma < 0.1
    assert_monotonic(f)


def test_inverse_of_a_flat_stretch_has_a_status():
    x = generate_rows(0, 200)[0]
    y = np.interp(x, [0, 0.25, 0.5, 0.75, 1], [0, 1.1, 0.9, 2, 1.9])
    f = pls.fit(x, y, 1, knots=[0.25, 0.5, 0.75], monotonic="increasing")
    assert not f.coef[[1, 3], 1].any()
    estimate = f.inverse([f(0.125), f(0.375), 3.0])
    assert_allclose(estimate.value[0], 0.125)
    assert estimate.status[1:].tolist() == ["flat piece", "never reached"]


def test_digits_allow_for_ill_conditioning():
    x, y = generate_rows(1, 100)
    x, y = np.append(x, 10), np.append(y, 1.5)
    f = pls.fit(x, y, 8, monotonic="increasing")
    # The optimum over a cone is orthogonal to its residuals.
    error = abs((y - f(x)) @ (f(x) - y.mean())) / y.var() / len(y)
    assert error < 10.0**-f.digits


def test_parameter_limit_raises():
    x = np.linspace(0, 1, 2000)
    with pytest.raises(ValueError, match="monotonic is limited to 500 parameters"):
        pls.fit(x, x, 1, knots=x[3:-3:3], monotonic="increasing")
