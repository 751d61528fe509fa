"""The scikit-learn regressor."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from oracle import ExactFit
from scipy.interpolate import make_lsq_spline
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from polylsq import DataError
from polylsq.sklearn import PolynomialRegressor

RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (60, 1))
Y = 1 + X[:, 0] ** 3 + RNG.normal(0, 0.2, 60)
W = RNG.uniform(0.5, 2, 60)


WIDER_CHECKS = {"check_sample_weight_equivalence_on_dense_data": "X has 30 features"}
# A quadratic has more terms than these checks have distinct rows.
UNDERDETERMINED_CHECKS = dict.fromkeys(
    [
        *("check_dtype_object", "check_estimators_dtypes", "check_regressors_int"),
        *("check_regressors_no_decision_function", "check_sample_weights_not_overwritten"),
        "check_sample_weights_shape",
    ],
    "the data are underdetermined",
)


def get_expected_failures(estimator):
    return WIDER_CHECKS | (UNDERDETERMINED_CHECKS if estimator.degree > 1 else {})


@parametrize_with_checks(
    [PolynomialRegressor(), PolynomialRegressor(1)],
    expected_failed_checks=get_expected_failures,
    xfail_strict=True,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_several_features_match_the_pipeline():
    frame = pd.DataFrame({"x": X[:, 0], "w": W})
    model = PolynomialRegressor(3).partial_fit(frame[:7], Y[:7]).partial_fit(frame[7:], Y[7:])
    pipeline = make_pipeline(PolynomialFeatures(3, include_bias=False), LinearRegression())
    pipeline.fit(frame, Y)
    assert_allclose(model.coef_, pipeline[-1].coef_, rtol=1e-9)
    assert_allclose(model.predict(frame), pipeline.predict(frame), atol=1e-11)
    assert model.fit_.terms[:5] == ["1", "x", "w", "x^2", "x*w"]
    assert PolynomialRegressor((3, 0)).fit(frame, Y).degree_ == (3, 0)
    with pytest.raises(ValueError, match="21 features, but PolynomialRegressor takes at most 20"):
        PolynomialRegressor().fit(RNG.normal(size=(60, 21)), Y)


@pytest.mark.parametrize("weights", [None, W])
def test_coefficients_are_exact_at_large_offset(weights):
    model = PolynomialRegressor(3).fit(X + 1.8e9, Y, weights)
    exact = ExactFit(X[:, 0] + 1.8e9, Y, 3, weights=weights)
    assert exact.count_ulps([model.intercept_, *model.coef_]).max() <= 1
    assert_allclose(model.predict(X + 1.8e9), exact.value(X[:, 0] + 1.8e9), rtol=1e-13)


@pytest.mark.parametrize("weights", [None, W, 4.0])
def test_return_std_matches_statsmodels_prediction_stderr(weights):
    mean, std = PolynomialRegressor(3).fit(X, Y, weights).predict(X[:5], return_std=True)
    design = np.vander(X[:, 0], 4)
    reference = sm.WLS(Y, design, 1.0 if weights is None else weights).fit()
    expected = reference.get_prediction(design[:5], weights=1)
    assert_allclose([mean, std], [expected.predicted_mean, expected.se_obs], rtol=1e-11)


@pytest.mark.parametrize("degree", [3, "auto"])
def test_partial_fit_matches_full_fit(degree):
    model = PolynomialRegressor(degree).partial_fit(X[:1], Y[:1])
    with pytest.raises(DataError, match="found 1"):
        model.predict(X)
    model.partial_fit(X[1:30], Y[1:30], W[1:30]).partial_fit(X[:3], Y[:3], np.zeros(3))
    model = pickle.loads(pickle.dumps(model)).partial_fit(X[30:], Y[30:])
    weights = np.concatenate([[1], W[1:30], np.ones(30)])
    expected = PolynomialRegressor(degree).fit(X, Y, weights)
    assert model.degree_ == expected.degree_ >= 3
    assert_allclose(model.predict(X, True), expected.predict(X, True), rtol=1e-13)


def test_partial_fit_continues_and_fit_resets():
    model = PolynomialRegressor(3).fit(X[:20], Y[:20]).partial_fit(X[20:], Y[20:])
    assert ExactFit(X[:, 0], Y, 3).count_ulps(model.fit_.coef).max() <= 1
    assert model.fit(X[:20], Y[:20]).fit_.n == 20


def test_failed_partial_fit_keeps_state_and_failed_fit_clears_it():
    model = PolynomialRegressor().fit(X, Y)
    for weights in (-W, W * np.nan, W[1:]):
        with pytest.raises(ValueError, match="weight"):
            model.partial_fit(X, Y, weights)
    assert model.fit_.n == model.moments_.n == 60
    with pytest.raises(DataError, match="3 distinct x"):
        model.fit(X[:2], Y[:2])
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_grid_search_over_pipeline_finds_degree():
    frame = pd.DataFrame({"other": W, "x": X[:, 0]})
    transformer = make_column_transformer((StandardScaler(), ["x"]))
    grid = {"polynomialregressor__degree": np.arange(4)}
    search = GridSearchCV(
        make_pipeline(transformer, PolynomialRegressor()), grid, error_score="raise"
    )
    search.fit(frame, Y, polynomialregressor__sample_weight=W)
    assert search.best_params_ == {"polynomialregressor__degree": 3}
    mean, std = search.best_estimator_.predict(frame, return_std=True)
    assert_allclose([mean, std], PolynomialRegressor(3).fit(X, Y, W).predict(X, True), rtol=1e-11)


def test_feature_names_are_checked():
    model = PolynomialRegressor().fit(pd.DataFrame({"x": X[:, 0]}), Y)
    assert_array_equal(model.feature_names_in_, ["x"])
    with pytest.raises(ValueError, match="feature names"):
        model.predict(pd.DataFrame({"t": X[:, 0]}))


def test_missing_scikit_learn_error_names_install_command():
    code = "import sys; sys.modules['sklearn'] = None; import polylsq.dropin, polylsq.sklearn"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.endswith("pip install 'polylsq[sklearn]'\n")


def test_spline_from_batches_matches_scipy():
    x = np.arange(60.0)
    y = np.sin(x / 9) + np.random.default_rng(0).normal(0, 0.1, 60)
    model = PolynomialRegressor(3, knots=[20, 40])
    for rows in np.s_[:15, 15:]:
        model.partial_fit(x[rows, None], y[rows])
    expected = make_lsq_spline(x, y, [0] * 4 + [20, 40] + [59] * 4)
    assert_allclose(model.predict(x[:, None]), expected(x), atol=1e-13)
    assert_allclose(model.intercept_[2] + model.coef_[2] @ 50.0 ** np.arange(1, 4), expected(50))
    with pytest.raises(ValueError, match="knots needs one feature, but X has 2"):
        model.fit(np.c_[x, y], y)


def test_searched_monotonic_fit_predicts_but_has_no_partial_fit():
    x = np.arange(60.0)[:, None]
    y = np.maximum(x[:, 0] - 25, 0) + np.random.default_rng(0).normal(0, 0.1, 60)
    model = PolynomialRegressor(1, knot_count=1, monotonic="increasing").fit(x, y)
    assert_allclose(model.knots_, [25], atol=0.2)
    values, errors = model.predict(x, return_std=True)
    assert np.diff(values).min() > -1e-12
    assert_allclose(errors, 0.1, rtol=0.3)
    with pytest.raises(ValueError, match="knot_count=1 depends on every row"):
        model.partial_fit(x, y)
