"""The Term interface, checked against numpy.polynomial."""

import numpy as np
import pytest
from numpy.polynomial import polynomial as reference
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls
from polylsq._regression.terms import ModelTerms
from polylsq._regression.terms.polynomial import PolynomialTerm

X = np.linspace(-3, 5, 20)
Y = np.sin(X)


@pytest.mark.parametrize(
    ("term", "active_columns", "parameter_degrees"),
    [
        (PolynomialTerm(0), (0,), (0,)),
        (PolynomialTerm(3), (0, 1, 2, 3), (0, 1, 2, 3)),
        (PolynomialTerm(3, powers=(1, 3)), (1, 3), (1, 3)),
        (PolynomialTerm(3, through=((0, 1), (2, 5))), (0, 1, 2, 3), (2, 3)),
    ],
)
def test_column_and_parameter_counts(term, active_columns, parameter_degrees):
    assert (
        term.column_count == len(term.monomials) == len(term.format_columns("x")) == term.degree + 1
    )
    assert term.active_columns == active_columns
    assert term.parameter_count == len(parameter_degrees)
    for order in range(5):
        expected = sum(degree < order for degree in parameter_degrees)
        assert term.count_vanishing_parameters(order) == expected
    degrees = np.arange(-1, term.degree + 1)
    expected_counts = [sum(k <= degree for k in parameter_degrees) for degree in degrees]
    assert_array_equal(term.count_parameters(degrees), expected_counts)


@pytest.mark.parametrize("order", range(6))
def test_derivative_matches_numpy(order):
    coefficients = np.array([2.0, -3.0, 0.5, 4.0])
    actual = PolynomialTerm(3).differentiate(coefficients, order)
    assert_array_equal(actual, reference.polyder(coefficients, order))


@pytest.mark.parametrize("options", [{"degree": 3}, {"powers": [0, 3]}, {"degree": "auto"}])
def test_columns_times_coefficients_give_the_curve(options):
    fit = pls.fit(X, Y, origin=1, unit=4, **options)
    columns = fit._solution.fitted_terms.univariate.evaluate(X - 1)
    assert_allclose(columns @ fit.coef, fit(X), atol=1e-13)


def test_fixed_constant_depends_on_the_origin():
    term = PolynomialTerm(2, through=((3, 7),))
    assert term.fixed_constant is None
    assert term.with_domain(3, 1).fixed_constant == 7


def test_model_terms_concatenate_columns():
    terms = ModelTerms(PolynomialTerm(1), PolynomialTerm(3, powers=(2, 3)))
    assert (terms.column_count, terms.parameter_count) == (6, 4)
    assert terms.active_columns == (0, 1, 4, 5)
    assert terms.format_columns("t") == ["1", "t", "1", "t", "t^2", "t^3"]
    assert terms.count_vanishing_parameters(3) == 3
    assert_array_equal(terms.differentiate(np.arange(6.0), 1), [1, 3, 8, 15])
    assert terms.truncate(0).active_columns == (0, 3, 4)
