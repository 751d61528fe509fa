"""The ten polynomial sets of NIST's Statistical Reference Datasets."""

import json
import math
from fractions import Fraction

import numpy as np
import pytest
from oracle import ExactFit, assert_meets_bounds

import polylsq as pls

DATASET_NAMES = [
    "Norris",
    "Pontius",
    "NoInt1",
    "NoInt2",
    "Filip",
    *(f"Wampler{k}" for k in range(1, 6)),
]


@pytest.fixture(params=DATASET_NAMES)
def nist(request, reference_data):
    """x, y, fit options, certified values, and the digits attainable from float64 inputs."""
    directory, name = reference_data / "nist", request.param
    certified = json.loads((directory / "certified.json").read_text())[name]
    attainable = json.loads((directory / "lre_ceilings.json").read_text())[name]
    x, y = np.loadtxt(directory / f"{name}.csv", delimiter=",", skiprows=1, unpack=True)
    model = {"degree": certified["degree"]} if certified["intercept"] else {"powers": [1]}
    return x, y, model, certified, attainable["float64_inputs_exact"]


def count_correct_digits(values, certified):
    """The lowest NIST log relative error, capped at 15; absolute where the certified value is 0."""
    errors = [
        abs(Fraction(float(value)) - Fraction(text)) / (abs(Fraction(text)) or 1)
        for value, text in zip(values, certified, strict=True)
    ]
    return -math.log10(max(*errors, 1e-15))


def test_oracle_reaches_attainable_digits(nist):
    x, y, model, certified, attainable = nist
    coef = ExactFit(x, y, **model).coef[certified["powers"]]
    assert count_correct_digits(coef, certified["coefficients"]) >= attainable["coefficients"] - 0.1


def test_coefficients_reach_attainable_digits(nist):
    x, y, model, certified, attainable = nist
    coef = pls.fit(x, y, **model).coef[certified["powers"]]
    assert count_correct_digits(coef, certified["coefficients"]) >= attainable["coefficients"] - 0.1


def test_statistics_have_13_digits(nist):
    x, y, model, certified, _ = nist
    fit = pls.fit(x, y, **model)
    assert (fit.n, fit.dof) == (certified["n"], certified["df_residual"])
    assert count_correct_digits(fit.stderr[certified["powers"]], certified["coefficient_sd"]) >= 13
    assert count_correct_digits([fit.sigma], [certified["residual_sd"]]) >= 13
    assert count_correct_digits([fit.r2], [certified["r_squared"]]) >= 13


def test_fit_meets_bounds(nist):
    x, y, model, _, _ = nist
    assert_meets_bounds(pls.fit(x, y, **model), x, y, **model)
