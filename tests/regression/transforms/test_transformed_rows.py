"""Every kind of input under a transform: containers, bad rows, files, merging and Dask."""

import json
import pickle

import dask.array as da
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from transform_examples import AT, LOG_LOG, X, Y

import polylsq as pls
from polylsq.sklearn import PolynomialRegressor

FLAGS = "--x-transform log --y-transform log"


def replace_row(values, row, value):
    return np.where(np.arange(len(values)) == row, value, values)


def fit_logs(x, y, degree=2, **options):
    return pls.fit(np.log(x, dtype=float), np.log(y, dtype=float), degree, **options)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
def test_any_dtype_is_transformed_in_float64(dtype):
    x, y = (4 * X).astype(dtype), (4 * Y).astype(dtype)
    f = pls.fit(x, y, 2, x_transform="reciprocal", y_transform="log")
    expected = pls.fit(1 / x.astype(float), np.log(y.astype(float)), 2)
    assert_array_equal(f.coef, expected.coef)
    assert_allclose(f(x), np.exp(expected(1 / x.astype(float))))
    assert_allclose(
        f.inverse(y[5:8]).value, 1 / expected.inverse(np.log(y[5:8], dtype=float)).value
    )


@pytest.mark.parametrize(
    "options",
    [
        {"degree": "auto"},
        {"loss": "bisquare"},
        {"errors": "hac"},
        {"errors": "ar1"},
        {"weights": X},
        {"weights": "1/x"},
        {"weights": "1/y^2"},
        {"weights": "auto"},
        {"fractions": 0.5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_estimators_see_the_transformed_rows(options):
    options = {"degree": 2} | options
    f, expected = pls.fit(X, Y, **options, **LOG_LOG), fit_logs(X, Y, **options)
    assert_allclose(f.cov, expected.cov, rtol=1e-12)
    weights = {"weights": 2} if options.get("weights") is X else {}
    actual = f.predict(AT, band="prediction", **weights)
    assert_allclose(
        actual.low, np.exp(expected.predict(np.log(AT), 0, "prediction", **weights).low)
    )
    f.save("fit.polylsq")
    assert_allclose(pls.load("fit.polylsq").predict(AT, 1).high, f.predict(AT, 1).high)


@pytest.mark.parametrize("options", [{}, {"sigma": 0.2}, {"degree": "auto"}, {"knots": [5]}])
def test_long_columns_are_converted_in_slices(options):
    x = np.linspace(2, 12, 70_000)
    y = 3 * x**0.8 + np.random.default_rng(0).normal(0, 0.2, len(x))
    options = {"degree": 2} | options
    f = pls.fit(x, y, **options, **LOG_LOG)
    options |= {"sigma": 0.2 / y} if "sigma" in options else {}
    options |= {"knots": np.log([5])} if "knots" in options else {}
    assert_allclose(f.coef, fit_logs(x, y, **options).coef, rtol=1e-9)
    assert_allclose(f.residuals(x, y), y - f(x), atol=1e-13)
    with pytest.raises(pls.DataError, match="row 69000: y is -1"):
        pls.fit(x, replace_row(y, 69_000, -1), 2, **LOG_LOG)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("log", 0, "is 0, but ._transform='log' needs values that are positive"),
        ("log10", -1, "is -1, but"),
        ("sqrt", -1, "is -1, but .* at least 0"),
        ("reciprocal", 0, "is 0, but .* nonzero"),
        ("reciprocal", np.inf, "is inf"),
    ],
)
@pytest.mark.parametrize("role", ["x", "y"])
def test_value_outside_domain_fails_its_series(role, name, value, message):
    rows, options = {"x": X, "y": Y}, {"degree": 1, f"{role}_transform": name, "sigma": 0.1}
    bad = rows | {role: replace_row(rows[role], 7, value)}
    with pytest.raises(pls.DataError, match=f"row 7: {role} {message}"):
        pls.fit(**bad, **options)
    batch = {key: np.column_stack([rows[key], bad[key]]) for key in rows}
    groups = {key: values.ravel() for key, values in batch.items()} | {
        "by": np.tile([0, 1], len(X))
    }
    for f in (pls.fit(**batch, **options), pls.fit(**groups, **options)):
        assert f.status.tolist() == ["ok", "bad value"]
        assert_allclose(f[0].cov, pls.fit(**rows, **options).cov)
        assert f.predict(3, 1).status.tolist() == f.integral(3, 4).status.tolist() == list(f.status)


@pytest.mark.parametrize(
    ("rows", "dropped_count"),
    [
        ({"x_range": (0, None)}, 0),
        ({"x_range": (0, None), "missing": "raise"}, 0),
        ({"x_range": (0, None), "loss": "huber"}, 0),
        ({"missing_values": [-1, 0]}, 1),
        ({"weights": replace_row(np.ones(len(X)), 0, 0)}, 1),
        ({"y": replace_row(Y, 0, np.nan)}, 1),
        ({"y": np.ma.masked_array(Y, X == 2)}, 1),
    ],
)
def test_unused_rows_may_be_outside_domain(rows, dropped_count):
    x = replace_row(X / 4, 0, -1)  # ln(1) is 0, which must not match the missing code
    f = pls.fit(**{"x": x, "y": replace_row(Y, 0, -5), "degree": 2} | rows, **LOG_LOG)
    assert (f.n, f.n_dropped) == (len(X) - 1, dropped_count)
    assert_allclose(f.coef, fit_logs(x[1:], Y[1:], loss=rows.get("loss", "squared")).coef)
    assert_allclose(f.fitted(x), [np.nan, *f(x[1:])])


def test_x_range_includes_its_ends_and_not_their_neighbours():
    x = np.array([np.nextafter(1e5, 0), 1e5, 2e5, 3e5, np.nextafter(3e5, 1e6)])
    f = pls.fit(x, x, 1, x_range=(1e5, 3e5), **LOG_LOG)
    assert f.n == 3
    assert_allclose(f.fitted(x), x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x_transform": "ln"}, "x_transform must be.*'log10'"),
        ({"x_transform": "log", "x": np.arange(41).astype("M8[D]")}, "x holds dates"),
        ({"x_transform": "log", "period": 3}, "excludes period"),
        ({"x_transform": "log", "x": {"a": X, "b": Y}}, "needs one variable"),
        ({"x_transform": "log", "knots": [-1, 4]}, "knots: x is -1"),
        ({"x_transform": "log", "knots": [30]}, "after the knot at 30.0 .* from 2.0 to 12.0"),
        ({"x_transform": "reciprocal", "knots": [30]}, "after the knot at 30.0 .* 2.0 to 12.0"),
        ({"y_transform": "log", "through": (0, 0)}, "the y of through is 0"),
        ({"y_transform": "sqrt", "y": X - 2, "sigma": 1}, "row 0: y is 0.*cannot convert sigma"),
        ({"y_transform": "reciprocal", "y": 1e200 * Y, "sigma": 1}, "row 0: sigma is 0"),
        ({"x_transform": "log", "x": X / 4, "weights": "1/x"}, r"x is 0.5, .*applies to ln\(x\)"),
        ({"y_transform": "log", "y": X / 2, "weights": "1/y"}, r"y is 1, .*applies to ln\(y\)"),
        ({"y_transform": "log", "sigma": replace_row(X, 3, -2)}, "row 3: sigma is -2"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pls.fit(**{"x": X, "y": Y, "degree": 1} | options)


def test_sigma_per_row_is_converted_in_a_batch():
    y, sigma = np.column_stack([Y, 3 * Y]), X / 50
    f, expected = pls.fit(X, y, 2, sigma=sigma, **LOG_LOG), fit_logs(X, y, sigma=sigma[:, None] / y)
    assert_allclose(f.cov, expected.cov)
    reference = expected.predict(np.log(AT), 0, "prediction", sigma=AT / 50 / f(AT))
    assert_allclose(f.predict(AT, 0, "prediction", sigma=AT / 50).low, np.exp(reference.low))
    assert_allclose(f.residuals(X, y), y - f(X).T, atol=1e-13)
    assert_allclose(f.diagnose(X, y, sigma=sigma).leverage.sum(axis=0), 3)


@pytest.mark.parametrize("sigma", [None, 0.2])
def test_diagnosis_tests_transformed_rows(sigma):
    f, log_sigma = pls.fit(X, Y, 2, sigma=sigma, **LOG_LOG), sigma and sigma / Y
    diagnosis = pickle.loads(pickle.dumps(f.diagnose(X, Y)))
    expected = fit_logs(X, Y, sigma=log_sigma).diagnose(np.log(X), np.log(Y), sigma=log_sigma)
    assert_allclose(diagnosis.studentized, expected.studentized)
    assert_allclose(diagnosis.residuals, Y - f(X), atol=1e-13)
    without_first = pls.fit(X[1:], Y[1:], 2, sigma=sigma, **LOG_LOG)
    assert_allclose(diagnosis.loo_residuals[0], Y[0] - without_first(X[0]))


@pytest.mark.parametrize("options", [{"sigma": 0.2}, {"knots": [10 / 3, 7]}, {"through": (3, 11)}])
def test_moments_merge_and_load(options):
    options = options | {"x_transform": "reciprocal", "y_transform": "log"}
    expected = pls.fit(X, Y, 2, **options).predict(AT, band="prediction")
    total = pls.moments(X[:9], Y[:9], 2, **options) + pls.moments(X[9:], Y[9:], 2, **options)
    pls.update("total.polylsq", X[::2], Y[::2], 2, **options)
    pls.update("total.polylsq", X[1::2], Y[1::2])
    refit = total.fit(2, through=options.get("through"))
    for f in (total.fit(), refit, pls.load("total.polylsq")):
        assert_allclose(f.predict(AT, band="prediction").low, expected.low, rtol=1e-12)


def test_different_transforms_do_not_merge():
    with pytest.raises(pls.DataError, match="y_transform='log' to moments with no transform"):
        pls.moments(X, Y, 1, y_transform="log") + pls.moments(X, Y, 1)
    pls.update("total.polylsq", X, Y, 1, y_transform="log")
    with pytest.raises(pls.DataError, match="for y_transform='sqrt', sum the rows again"):
        pls.update("total.polylsq", X, Y, y_transform="sqrt")
    with pytest.raises(pls.DataError, match="without the missing code 15"):
        pls.update("total.polylsq", X, Y, missing_values=15)


@pytest.mark.parametrize("chunks", [(10, 1), (-1, 1)])
@pytest.mark.parametrize("options", [{"degree": 2, "sigma": 0.2}, {"degree": "auto"}])
def test_dask_matches_memory(chunks, options):
    y = np.column_stack([Y, Y + 3])
    lazy = da.from_array(y, chunks)
    f, expected = pls.fit(X, lazy, **options, **LOG_LOG), pls.fit(X, y, **options, **LOG_LOG)
    assert_allclose(f.predict(AT).low, expected.predict(AT).low)
    assert_allclose(f.residuals(X, lazy).compute(), y - expected(X).T, atol=1e-12)


def test_outlier_is_located_in_caller_units():
    (warning,) = pls.fit(X, replace_row(Y, 21, 3 * Y[21]), **LOG_LOG).warnings
    assert "near x = 7.25)" in warning


def test_cycle_is_reported_on_the_transformed_scale():
    x = np.geomspace(1, 1e4, 300)
    y = np.sin(2 * np.pi * np.log(x)) + np.random.default_rng(0).normal(0, 0.1, len(x))
    findings = " ".join(pls.fit(x, y, 1, x_transform="log").diagnose(x, y).findings)
    assert "period of about 1 in ln(x)" in findings
    assert "period=" not in findings  # x_transform excludes that option


def test_grid_of_several_variables():
    inputs = {"a": np.linspace(0, 1, 300)[:, None], "b": np.linspace(0, 1, 250)}
    y = np.exp(inputs["a"] - 2 * inputs["b"])
    f = pls.fit(inputs, y, 1, y_transform="log")
    assert_allclose(f.coef, [0, 1, -2], atol=1e-14)
    assert_allclose(f.fitted(inputs), y)


def test_regressor_predicts_in_caller_units():
    regressor = PolynomialRegressor(**LOG_LOG).fit(X[:20, None], Y[:20])
    regressor.partial_fit(X[20:, None], Y[20:])
    assert_allclose(regressor.predict(AT[:, None]), np.exp(fit_logs(X, Y)(np.log(AT))))


@pytest.mark.parametrize("by", ["", "--by g"])
def test_command_line_fits_saves_and_predicts(run_cli, by):
    frame = pl.DataFrame({"r": X, "t": Y, "g": "a"})
    frame.write_csv("all.csv")
    frame[:20].write_csv("first.csv")
    frame[20:].write_csv("second.csv")
    f, options = pls.fit(X, Y, 2, sigma=0.2, **LOG_LOG), f"-x r -y t -d 2 --sigma 0.2 {FLAGS} {by}"
    run_cli(f"fit all.csv {options} --residuals residuals.csv")
    assert_allclose(pl.read_csv("residuals.csv")["residual"], Y - f(X), atol=1e-12)
    run_cli(f"fit first.csv {options} --save first.polylsq")
    result = json.loads(run_cli("fit first.polylsq second.csv --save all.polylsq --json").stdout)
    assert LOG_LOG.items() <= result.items()
    assert_allclose(np.ravel(result["coef"]), f.coef)
    for flags, expected in (
        ("--band prediction", f.predict(X, band="prediction")),
        ("--derivative 1", f.predict(X, 1)),
        ("-y t", f.inverse(Y)),
    ):
        run_cli(f"predict all.polylsq all.csv {flags} -o out.csv")
        assert_allclose(
            pl.read_csv("out.csv")["value", "low"].to_numpy().T, [expected.value, expected.low]
        )


def test_errors_in_files_name_the_line(run_cli):
    pl.DataFrame({"r": replace_row(X, 3, -1), "t": replace_row(Y, 5, 0)}).write_csv("bad.csv")
    pls.fit(X, Y, 1, **LOG_LOG).save("fit.polylsq")
    for command, message in (
        (f"fit bad.csv -d 1 {FLAGS}", "bad.csv, line 5: r is -1"),
        ("fit bad.csv -d 1 --y-transform log", "bad.csv, line 7: t is 0"),
        ("predict fit.polylsq bad.csv -x r", "bad.csv, line 5: x is -1"),
        ("predict fit.polylsq bad.csv -y t", "bad.csv, line 7: the reading is 0"),
    ):
        assert message in run_cli(command, status=1).stderr
