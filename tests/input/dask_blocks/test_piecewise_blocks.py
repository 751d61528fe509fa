"""Splines of Dask collections equal those of the same synthetic rows in memory."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import polylsq as pls

X = np.arange(600.0)
NOISE = lfilter([1], [1, -0.6], np.random.default_rng(0).normal(0, 0.1, (600, 4)), axis=0)
Y = np.sin(X / 80)[:, None] + np.where(X[:, None] == 9, np.nan, NOISE)
OPTIONS = [
    {"degree": 3},
    {},
    {"degree": 2, "monotonic": "decreasing"},
    {"degree": 1, "continuity": -1, "errors": "hc3"},
]
WHOLE_SERIES_OPTIONS = [{"degree": 2, "errors": "hac"}, {"degree": 2, "loss": "huber"}]


def assert_same_fit(actual, expected, options):
    assert_array_equal([actual.n, actual.n_dropped], [expected.n, expected.n_dropped])
    is_iterative = "loss" in options or "monotonic" in options
    assert_allclose(
        actual.coef, expected.coef, rtol=1e-9 if is_iterative else 5e-16, atol=1e-12 * is_iterative
    )
    assert_allclose(actual.stderr, expected.stderr, rtol=1e-8)


@pytest.mark.parametrize(
    ("chunks", "options"),
    [((130, 3), o) for o in OPTIONS] + [((600, 1), o) for o in OPTIONS + WHOLE_SERIES_OPTIONS],
    ids=str,
)
def test_array_matches_memory(chunks, options):
    options = options | {"knots": [130, 400.5]}
    actual = pls.fit(X, da.from_array(Y, chunks), **options)
    assert_same_fit(actual, pls.fit(X, Y, **options), options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_frame_with_groups_levels_and_dates_matches_memory(options):
    frame = pd.DataFrame({
        "t": np.tile(np.datetime64("2024-01-01", "ns") + X.astype("m8[D]"), 2),
        "y": Y[:, :2].T.ravel(),
        "key": np.repeat(["b", "a"], 600),
        "site": np.where(np.arange(1200) % 3, "q", np.repeat(["r", "p", "s"], 400)),
    })  # fmt: skip
    options = options | {"knots": ["2024-05-01", "2025-01-01"], "by": "key", "covariates": "site"}
    actual = pls.fit("t", "y", data=dd.from_pandas(frame, 5), **options)
    assert_same_fit(actual, pls.fit("t", "y", data=frame, **options), options)
