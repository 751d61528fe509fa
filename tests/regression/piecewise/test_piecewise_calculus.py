"""The members of a piecewise curve, against SciPy's splines and dense linear algebra."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.interpolate import BSpline, PPoly

import polylsq as pls

KNOTS = [1.5, 2.0, 4.5, 4.6, 6.0, 7.0, 8.5]
STARTS = np.array([0.5, -1, 9, 2, 4.55, 1.9, 3, 6, 4.5 - 1e-7])
STOPS = np.array([9.5, 11, 1, 7, 4.56, 2.1, 3, 8.6, 4.5 + 1e-7])
SHAPES = [(0, -1), (1, 0), (1, -1), (2, 0), (3, 2), (3, 1), (3, -1), (7, 6), (10, 9)]


def create_rows(seed=0, row_count=1001):
    x = np.linspace(0, 10, row_count)
    return x, np.sin(2 * x) + 0.1 * np.random.default_rng(seed).normal(size=row_count)


def create_basis(degree, continuity, knots=KNOTS):
    """Every B-spline on [0, 10], as one vector-valued spline."""
    t = np.r_[[0.0] * (degree + 1), np.repeat(knots, degree - continuity), [10.0] * (degree + 1)]
    return BSpline(t, np.eye(len(t) - degree - 1), degree)


def solve_dense(design, y):
    """Return the coefficients and a factor F of their covariance F·F'."""
    inverse = np.linalg.pinv(design)
    coef = inverse @ y
    return coef, inverse * np.linalg.norm(y - design @ coef) / np.sqrt(len(y) - len(coef))


def integrate_basis(basis, order, starts=STARTS, stops=STOPS):
    nodes, weights = np.polynomial.legendre.leggauss(8)
    rows = []
    for start, stop in zip(starts, stops, strict=True):
        ends = np.unique(np.clip([start, stop, *KNOTS], min(start, stop), max(start, stop)))
        halves = np.diff(ends)[:, None] / 2
        values = basis((ends[:-1, None] + halves * (1 + nodes)).ravel(), order)
        rows.append(np.sign(stop - start) * (halves * weights).ravel() @ values)
    return np.array(rows)


@pytest.mark.parametrize(("degree", "continuity"), SHAPES)
def test_integrals_match_dense_least_squares(degree, continuity):
    (x, y), basis = create_rows(), create_basis(degree, continuity)
    coef, factor = solve_dense(basis(x), y)
    fit = pls.fit(x, y, degree, knots=KNOTS, continuity=continuity)
    for order in range(min(degree, 2) + 1):
        result, rows = fit.derivative(order).integral(STARTS, STOPS), integrate_basis(basis, order)
        assert_allclose(result.value, rows @ coef, rtol=1e-7)
        assert_allclose(result.stderr, np.linalg.norm(rows @ factor, axis=1), rtol=1e-7)
    assert_array_equal(result.extrapolated, STARTS < 0)


@pytest.mark.parametrize("errors", ["classical", "hc3"])
@pytest.mark.parametrize(("degree", "continuity"), [(3, 2), (1, -1)])
def test_trend_counts_the_other_terms_in_its_errors(degree, continuity, errors):
    (x, y), basis, rng = create_rows(), create_basis(degree, continuity), np.random.default_rng(1)
    load, site = 50 + x + rng.normal(size=len(x)), rng.choice(["a", "b"], len(x))
    others = np.column_stack(
        [np.sin(2 * np.pi * x / 3), np.cos(2 * np.pi * x / 3), load, site == "b"]
    )
    design, y = np.hstack([basis(x), others]), y + others @ [1, 2, 0.1, 3]
    coef, factor = solve_dense(design, y)
    if errors == "hc3":
        inverse = np.linalg.pinv(design)
        factor = inverse * (y - design @ coef) / (1 - np.einsum("ij,ji->i", design, inverse))
    coef, factor = coef[:-4], factor[:-4]
    options = {"knots": KNOTS, "continuity": continuity, "period": 3, "errors": errors}
    fit = pls.fit(x, y, degree, covariates={"load": load, "site": site}, **options)
    trend, rows = fit.trend, integrate_basis(basis, 0)
    for result, functional in [
        (trend.integral(STARTS, STOPS), rows),
        (trend.predict(STARTS), basis(STARTS)),
        (trend.pieces[3].integral(STARTS[[4]], STOPS[[4]]), rows[[4]]),
    ]:
        assert_allclose(result.value, functional @ coef, rtol=1e-8)
        assert_allclose(result.stderr, np.linalg.norm(functional @ factor, axis=1), rtol=1e-8)
    assert_array_equal(trend.coef, fit.coef[:, : degree + 1])
    assert_allclose(np.einsum("pkpk->pk", trend.cov), trend.stderr**2)
    assert_allclose(trend.to_scipy()(x), basis(x) @ coef, atol=1e-9)
    assert "trend of" in repr(trend)
    with pytest.raises(ValueError, match=r"use f\.trend\.integral"):
        fit.integral(0, 1)


def test_integral_error_has_no_limit_on_parameters():
    (x, y), knots = create_rows(row_count=3001), np.linspace(0, 10, 601)[1:-1]
    basis = create_basis(3, 2, knots)
    design, antiderivative = BSpline.design_matrix(x, basis.t, 3), basis.antiderivative()
    rows = antiderivative(STOPS[2:6]) - antiderivative(STARTS[2:6])
    fit = pls.fit(x, y, 3, knots=knots)
    variances = np.vecdot(rows, np.linalg.solve((design.T @ design).toarray(), rows.T).T)
    result = fit.integral(STARTS[2:6], STOPS[2:6])
    assert_allclose(result.stderr, fit.sigma * np.sqrt(variances), rtol=1e-9)


def test_integral_of_the_slope_allows_for_searched_knots():
    x, noise = create_rows()[0], np.random.default_rng(2).normal(size=1001)
    fit = pls.fit(x, np.abs(x - 4) + 0.1 * noise, 1, knot_count=1)
    knot = fit.knots[0]

    def build_jacobian(at):
        return np.column_stack([np.ones(len(at)), at, np.maximum(at - knot, 0), at >= knot])

    row = np.diff(build_jacobian(np.array([1.0, 9.0])), axis=0)
    expected = fit.sigma * np.linalg.norm(row @ np.linalg.pinv(build_jacobian(x)))
    result = fit.derivative().integral(1, 9)
    assert_allclose([result.value, result.stderr], [fit(9) - fit(1), expected], rtol=1e-9)


@pytest.mark.parametrize(("degree", "continuity"), SHAPES[1:-1])
def test_roots_and_extrema_match_scipy(degree, continuity):
    (x, y), basis = create_rows(), create_basis(degree, continuity)
    spline = BSpline(basis.t, solve_dense(basis(x), y)[0], degree)
    fit = pls.fit(x, y, degree, knots=KNOTS, continuity=continuity)
    for order in (0, 1):
        converted = fit.derivative(order).to_scipy()
        assert_array_equal(converted.x, [0, *KNOTS, 10])
        assert_allclose(converted(STARTS), spline(STARTS, order), rtol=1e-8)
        expected = np.sort(converted.roots(extrapolate=False))
        assert_allclose(fit.derivative(order).roots(), expected, rtol=1e-9)
    if continuity >= 0:
        assert_allclose(fit.extrema(), expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("function", "degree", "continuity", "roots", "extrema"),
    [
        (lambda x: 0.3 * np.abs(x - 4), 1, 0, [4], [4]),
        (lambda x: 0.3 * (x - 4), 1, -1, [4], []),
        (lambda x: 0.3 * (x - 4) ** 2, 3, 2, [4], [4]),
        (lambda x: (x - 5) ** 3, 3, 2, [5], []),
        (lambda x: np.where(x < 4, -1.0, 1.0), 0, -1, [4], []),
        (lambda x: np.where(x < 4, x + 1, x - 5), 1, -1, [4, 5], [4]),
        (lambda x: 0.3 * np.maximum(x - 4, 0), 1, 0, [0], []),
        (lambda x: 0.3 * np.maximum(np.abs(x - 5) - 1, 0), 1, 0, [4], [4]),
        (lambda x: 0.3 * (x - np.clip(x, 4, 6)), 1, 0, [4], []),
    ],
)
def test_kinks_jumps_and_flat_pieces(function, degree, continuity, roots, extrema):
    x = np.arange(81) / 8
    fit = pls.fit(x, function(x), degree, knots=[4, 6], continuity=continuity)
    assert_allclose(fit.roots(), roots, rtol=1e-14)
    assert_allclose(fit.extrema(), extrema, rtol=1e-14)


@pytest.mark.parametrize(
    ("origin", "step"),
    [(1e9, 1), (2**60, 2**20), (np.datetime64("1700-01-01", "us"), np.timedelta64(100, "D"))],
)
def test_offsets_and_dates_do_not_change_results(origin, step):
    index, y, knots = np.arange(1001), create_rows()[1], np.array([150, 300, 400, 550, 700, 850])
    plain, fit = (
        pls.fit(index, y, knots=knots),
        pls.fit(origin + index * step, y, knots=origin + knots * step),
    )
    assert_array_equal(fit.knots, origin + knots * step)
    assert fit.knot_intervals is None
    for find in (pls.Curve.roots, pls.Curve.extrema, lambda f: f.pieces[1].extrema()):
        assert_allclose((find(fit) - origin) / step, find(plain), atol=3e-4)
    expected, result = (
        plain.integral(20, 900),
        fit.integral(origin + 20 * step, origin + 900 * step),
    )
    assert_allclose(result.stderr / result.value, expected.stderr / expected.value, rtol=1e-10)
    converted = fit.to_scipy()
    assert_allclose(converted(converted.x), plain([0, *knots, 1000]), atol=1e-10)
    expected, result = (
        plain.inverse(0.0, x_range=(100, 250)),
        fit.inverse(0.0, x_range=(origin + 100 * step, origin + 250 * step)),
    )
    assert_allclose((result.value - origin) / step, expected.value, atol=3e-4)
    assert_allclose((result.high - origin) / step, expected.high, atol=3e-4)


def test_groups_with_different_knot_counts_match_single_fits():
    x, noise = np.linspace(0, 10, 201), 0.02 * np.random.default_rng(3).normal(size=201)
    series = {
        "a": x - 3,
        "b": np.abs(x - 4) - 1,
        "c": np.abs(np.abs(x - 5) - 2) - 1,
        "d": x * np.nan,
    }
    frames = [pl.DataFrame({"x": x, "y": y + noise, "key": key}) for key, y in series.items()]
    batch = pls.fit("x", "y", data=pl.concat(frames), by="key", knot_count="auto")
    assert_array_equal(np.isfinite(batch.knots).sum(axis=1), [0, 1, 3, 0])
    assert batch.knot_intervals.shape == (4, 3, 2)
    assert_array_equal(np.isnan(batch.pieces[1](3.0)), [True, False, False, True])
    assert batch.pieces[1].integral(0, 1).status[0] != "ok"
    for index, key in enumerate("abc"):
        single = pls.fit("x", "y", data=frames[index], knot_count="auto")
        for get_values in (
            lambda f: f.knots,
            lambda f: f.knot_intervals,
            lambda f: f.roots(),
            lambda f: f.extrema(),
            lambda f: f.integral([0, 1], [10, 6]).stderr,
            lambda f: f.pieces[0].integral([0], [1]).stderr,
            lambda f: f.predict([1.0], 1, "simultaneous").high,
            lambda f: f.inverse([-0.9, 1.5], x_range=(0, 4)).low,
        ):
            expected, row = np.ravel(get_values(single)), get_values(batch)[index].ravel()
            assert_allclose(np.ravel(get_values(batch[key])), expected, rtol=1e-7)
            assert_allclose(row[: len(expected)], expected, rtol=1e-7)
            assert np.isnan(row[len(expected) :]).all()
        assert len(batch[key].pieces) == len(single.knots) + 1
        assert_allclose(batch[key].to_scipy()(x), single(x), atol=1e-7)
    with pytest.raises(pls.DataError, match="zero everywhere"):
        batch["b"].derivative(2).roots()


def test_each_piece_is_a_curve_on_its_interval():
    fit = pls.fit(*create_rows(), knots=[3, 6])
    piece = fit.derivative().pieces[1]
    assert repr(piece) == "<Curve: derivative 1 of y against x, from 3.0 to 6.0>"
    assert (
        repr(fit.derivative())
        == "<Curve: derivative 1 of y against x in 3 pieces, from 0.0 to 10.0>"
    )
    assert piece.knots is piece.pieces is None
    assert_array_equal(piece.coef, fit.derivative().coef[1])
    at, namespace = np.array([0.0, 4.0, 9.0]), {}
    exec(piece.export("python"), namespace)
    for function in (piece, piece.to_numpy(), piece.to_scipy(), namespace["curve"]):
        assert_allclose(function(at), np.polynomial.polynomial.polyval(at, piece.coef), rtol=1e-10)
    assert_array_equal(piece.integral([3, 2], 6).extrapolated, [False, True])


def test_conversions_and_their_errors():
    x, y = create_rows()
    plain = pls.fit(x, y, 4)
    assert plain.knots is plain.knot_intervals is plain.pieces is None
    assert isinstance(plain.to_scipy(), PPoly)
    assert_allclose(plain.to_scipy()(STARTS), plain(STARTS), rtol=1e-11)
    with pytest.raises(ValueError, match=r"to_numpy needs one polynomial.*to_scipy"):
        pls.fit(x, y, knots=[5]).to_numpy()
    with pytest.raises(TypeError, match="to_scipy is for one curve"):
        pls.fit(x, np.column_stack([y, y]), knots=[5]).to_scipy()


@pytest.mark.parametrize(("continuity", "order"), [(2, 0), (2, 1), (0, 2), (-1, 1)])
def test_simultaneous_band_has_the_rank_of_the_derivative(continuity, order):
    x, y = create_rows()
    fit = pls.fit(x, y, 3, knots=KNOTS, continuity=continuity)
    rank = np.linalg.matrix_rank(create_basis(3, continuity)(x, order))
    band = fit.predict(3.0, order, "simultaneous")
    expected = np.sqrt(rank * stats.f.ppf(0.95, rank, fit.dof))
    assert_allclose((band.high - band.value) / band.stderr, expected)


def test_missing_and_empty_arguments():
    fit = pls.fit(*create_rows(), knots=KNOTS)
    assert fit.integral([np.nan, 9], [9, np.nan]).status.tolist() == ["missing"] * 2
    assert fit.integral([], []).value.shape == fit.inverse([]).value.shape == (0,)
    assert fit.inverse([np.nan]).status.tolist() == ["missing"]
    empty = pls.fit(np.arange(9), np.empty((9, 0)), 1, knots=[4])
    assert empty.integral(1, 6).stderr.shape == empty.inverse(1).value.shape == (0,)


def test_integral_error_is_accurate_beside_a_short_piece():
    knots = [1, 1.06, 1.12, 5, 9.9]
    (x, y), basis = create_rows(row_count=2001), create_basis(10, 9, knots)
    row = np.diff(basis.antiderivative()([6, 9.95]), axis=0)
    expected = np.linalg.norm(row @ solve_dense(basis(x), y)[1])
    assert_allclose(pls.fit(x, y, 10, knots=knots).integral(6, 9.95).stderr, expected, rtol=1e-8)


@pytest.mark.parametrize("knots", [None, np.array([3.0, 6.0])])
@pytest.mark.parametrize("scale", [2.0**-300, 2.0**300])
def test_integral_scales_with_x(knots, scale):
    x, y = create_rows()
    expected = pls.fit(x, y, 3, knots=knots).integral(1, 8)
    fit = pls.fit(x * scale, y, 3, knots=None if knots is None else knots * scale)
    result = fit.integral(scale, 8 * scale)
    assert_allclose(
        [result.value / scale, result.stderr / scale], [expected.value, expected.stderr]
    )
