"""Synthetic fits that together cover every type of value that a saved file can hold."""

import datetime as dt
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import cftime
import numpy as np
import pandas as pd
import polars as pl
import xarray as xr
from scipy.signal import lfilter

import polylsq as pls

X = np.arange(12.0)
Y = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]) / 7
# The last column is linear up to rounding, so its SSR is refined.
TABLE = np.c_[Y, Y**2, 1 + 0.1 * X]
DATES = np.datetime64("2024-03-01T00:00:00.000000001") + np.arange(12) * np.timedelta64(36, "h")
OSLO = ZoneInfo("Europe/Oslo")
LONG_X = np.arange(1.0, 121)
NOISE = np.random.default_rng(3).normal(size=120)
NOISY_SERIES = {
    "autocorrelated": LONG_X / 2 + lfilter([1], [1, -0.8], NOISE),
    "heteroscedastic": LONG_X * (2 + NOISE / 10),
    "cycle": LONG_X / 2 + 4 * np.sin(LONG_X * np.pi / 6) + NOISE,
    "outlier": LONG_X / 2 + 30 * (LONG_X == 100) + NOISE,
}
NOISY_TABLE = np.column_stack([LONG_X + NOISE, *NOISY_SERIES.values()])

KEYS = {
    "text": pl.Series(["0184", "é\n\0"]),
    "enum": pl.Series(["low", "high"], dtype=pl.Enum(["low", "unused", "high"])),
    "categorical": pl.Series(["b", "a"], dtype=pl.Categorical),
    "bytes": pl.Series([b"\0\xff", b""]),
    "bool": pl.Series([True, False]),
    "int8": pl.Series([-128, 5], dtype=pl.Int8),
    "uint64": pl.Series([2**64 - 1, 2**64 - 2], dtype=pl.UInt64),
    "int128": pl.Series([2**100, 2**100 + 1], dtype=pl.Int128),
    "float32": pl.Series([0.1, np.inf], dtype=pl.Float32),
    "decimal": pl.Series([Decimal("1.10"), Decimal("-12345678901234567890.25")]),
    "date": pl.Series([dt.date(1, 1, 1), dt.date(2024, 2, 29)]),
    "zoned": pl.Series(DATES[:2]).dt.replace_time_zone("Europe/Oslo"),
    "duration": pl.Series([dt.timedelta(-1), dt.timedelta(microseconds=1)]),
    "time": pl.Series([dt.time(1, 2, 3, 4), dt.time(23)]),
}
COLUMNS = {
    "tuples": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    "periods": pd.period_range("2024-01", periods=3, freq="M"),
    "intervals": pd.interval_range(0, 3),
    "stamps": pd.DatetimeIndex(DATES[:3], tz="Europe/Oslo"),
    "mixed": pd.Index([dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=OSLO), 1.5, None]),
}


def create_cube():
    attrs = {"units": "m", "range": np.array([0, 9], "f4"), "fill": np.float32("nan"), "d": {1: 2j}}
    coords = {
        "time": [cftime.Datetime360Day(2000, month, 30) for month in range(1, 13)],
        "depth": ("depth", [0.5, 1.5, 2.5], attrs),
        "start": ("depth", [cftime.DatetimeNoLeap(1, 2, day) for day in (1, 2, 3)]),
        "site": "north",
    }
    return xr.DataArray(TABLE, coords, ("time", "depth"), name="heat")


def fit_series_with_late_start():
    table = TABLE.copy()
    table[:3, 1] = np.nan
    return pls.fit(DATES, table, 1, unit="day")[1]


def merge_automatic_fits():
    first, second = (pls.fit(LONG_X[rows], NOISY_TABLE[rows]) for rows in np.s_[:70, 70:])
    return (first.moments() + second.moments()).fit()


def fit_every_term(degree=1, **options):
    """Two variables, of which the second holds dates, a period and both kinds of covariate."""
    dates = DATES[0] + (LONG_X * 37 % 120).astype(int) * np.timedelta64(1, "h")
    covariates = {"z": np.cos(LONG_X**2), "site": np.resize(["a", "b", "c", "b", "a"], 120)}
    x = {"t": LONG_X, "date": dates}
    return pls.fit(x, LONG_X + NOISE, degree, period=7.5, covariates=covariates, **options)


def fit_broken_lines(x=LONG_X, **options):
    """A batch with no change of slope, one, two, and a series without rows."""
    first, second = abs(LONG_X - 40), abs(LONG_X - 80)
    table = np.c_[LONG_X, first, first - second, LONG_X * np.nan] + NOISE[:, None]
    return pls.fit(x, table, **options)


def fit_spline_with_terms(degree=2, **options):
    covariates = {"z": np.cos(LONG_X**2), "site": np.resize(["a", "b", "c", "b", "a"], 120)}
    y = NOISY_SERIES["autocorrelated"]
    return pls.fit(LONG_X, y, degree, period=7.5, covariates=covariates, **options)


LONG_DATES = DATES[0] + np.arange(120) * np.timedelta64(36, "h")
PIECEWISE_FITS = {
    "spline": lambda: pls.fit(LONG_X, NOISY_TABLE, knots=[30, 70.1]),
    "exact spline": lambda: pls.fit(X, TABLE, 1, knots=[5], continuity=-1),
    "spline of dates": lambda: pls.fit(LONG_DATES, NOISE, 2, knots=LONG_DATES[[50]], unit="day"),
    "spline with terms": lambda: fit_spline_with_terms(knots=[60], by=LONG_X % 2),
    "spline with an empty piece": lambda: pls.fit(LONG_X, NOISE, 1, knots=[60], by=LONG_X < 30),
    "robust spline": lambda: fit_spline_with_terms(knots=[60], loss="huber"),
    "spline with hac": lambda: fit_spline_with_terms(knots=[60], errors="hac"),
    "merged spline": lambda: (
        FITS["spline"]().moments() + pls.moments(LONG_X + 90, NOISY_TABLE, knots=[30, 70.1])
    ).fit(),
    "searched knots": lambda: fit_broken_lines(knot_count=2, min_piece_rows=9),
    "searched count": lambda: fit_broken_lines(LONG_DATES, knot_count="auto"),
    "one of a searched batch": lambda: fit_broken_lines(knot_count="auto")[1],
    "searched jump": lambda: fit_spline_with_terms(0, knot_count=1, errors="hc3"),
    "robust search": lambda: fit_broken_lines(degree=1, knot_count=1, loss="bisquare"),
    "monotonic": lambda: pls.fit(X, TABLE, 4, monotonic="increasing"),
    "monotonic with errors": lambda: fit_broken_lines(monotonic="increasing"),
    "robust monotonic": lambda: pls.fit(X, Y, 3, monotonic="decreasing", loss="huber"),
    "monotonic spline": lambda: fit_broken_lines(knots=[40, 80], monotonic="increasing"),
    "monotonic search": lambda: fit_broken_lines(knot_count=1, monotonic="increasing"),
}
FITS = {
    **PIECEWISE_FITS,
    "every term": fit_every_term,
    "every term of one group": lambda: fit_every_term(by=LONG_X % 2)[0],
    "tensor product": lambda: fit_every_term((2, 1), unit={"date": "day"}, weights=LONG_X),
    "tuple powers": lambda: fit_every_term("auto", powers=[(2, 1), (0, 0), (1, 0)]),
    "submodel": lambda: fit_every_term(2).moments().fit(1),
    "grid": lambda: pls.fit({"row": X[:10, None], "column": X}, NOISE.reshape(10, 12), 2),
    "plain": lambda: pls.fit(X, Y, 2),
    "auto": lambda: pls.fit(X, Y, sigma=0.3, missing_values=[-np.inf, 2**70], x_range=(None, 9)),
    "powers": lambda: pls.fit(X + 1, Y, powers=[1, 3], weights="1/x", origin=-0.1, unit=3),
    "refined": lambda: pls.fit(X, TABLE[:, 2], 1),
    "large integers": lambda: pls.fit(2**62 + np.arange(12), Y, 2, origin=2**62 + 1, weights=Y),
    "far apart": lambda: (pls.moments([2**60], [1], 1) + pls.moments([1e-300], [2], 1)).fit(),
    "extremes": lambda: pls.fit(
        [-1e308, 1e-320, 1e308], [1e308, -1e308, 1], 1, weights=[1e-300, 1e300, 1e300]
    ),
    "fractions": lambda: pls.fit(X, Y, 1, epoch="ns", origin=0.3, unit=0.7),
    "zoned dates": lambda: pls.fit(pd.Series(DATES).dt.tz_localize(OSLO), Y, 2, unit="year"),
    "durations": lambda: pls.fit(DATES - DATES[0], Y, 1),
    "batch": lambda: pls.fit(X, np.c_[TABLE, X * np.nan, np.r_[Y[1:], np.inf]].T, axis=1),
    "no series": lambda: pls.fit(X, np.empty((12, 0)), 1),
    "one of a batch": fit_series_with_late_start,
    "lower than its moments": lambda: pls.moments(X, Y, 5).fit(2),
    "cube": lambda: pls.fit("time", create_cube(), 1, unit="year"),
    "two keys": lambda: pls.fit(X, Y, 1, by={"a": X // 6, "b": ["u", "v", None] * 4}),
    **{name: lambda y=y: pls.fit(LONG_X, y) for name, y in NOISY_SERIES.items()},
    "ar1": lambda: pls.fit(LONG_X, NOISY_SERIES["autocorrelated"], 1, errors="ar1"),
    "hc3": lambda: pls.fit(LONG_X, NOISY_SERIES["heteroscedastic"], 1, errors="hc3"),
    "hac": lambda: pls.fit(LONG_X, NOISY_SERIES["autocorrelated"], 1, errors="hac"),
    "through": lambda: pls.fit(X, Y, 2, through=[(0, 0.5)]),
    "automatic hc3": lambda: pls.fit(LONG_X, NOISY_TABLE, errors="hc3"),
    "automatic classical": lambda: pls.fit(LONG_X, NOISY_TABLE, errors="classical"),
    "automatic robust": lambda: pls.fit(LONG_X, NOISY_TABLE, loss="bisquare"),
    "transforms": lambda: pls.fit(X, TABLE, 2, sigma=0.1, x_transform="sqrt", y_transform="log"),
    "weights of y": lambda: pls.fit(X, TABLE, 1, weights="1/y^2"),
    "automatic weights": lambda: pls.fit(LONG_X, NOISY_TABLE, 1, weights="auto"),
    "errors in x": lambda: pls.fit(X, TABLE, 1, sigma=0.3, sigma_x=0.1),
    "merged": merge_automatic_fits,
    "automatic groups": lambda: pls.fit(
        LONG_X.repeat(5), NOISY_TABLE.ravel(), by=np.tile(list("abcde"), 120)
    ),
    "one of an automatic batch": lambda: pls.fit(LONG_X, NOISY_TABLE)[2],
    "refused series": lambda: pls.moments(
        LONG_X, np.c_[100 * np.sin(LONG_X / 10) + NOISE, NOISE]
    ).fit(),
    "no groups": lambda: pls.fit(X, Y, 1, by=[None] * 12),
    **{
        f"{name} keys": lambda key=key: pls.fit(X, Y, 1, by=key.gather([0, 1] * 6))
        for name, key in KEYS.items()
    },
    **{
        f"columns of {name}": lambda names=names: pls.fit(X, pd.DataFrame(TABLE, None, names), 1)
        for name, names in COLUMNS.items()
    },
}


def write_csv(name, **columns):
    pl.DataFrame(columns).write_csv(Path(name))


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, pl.DataFrame):
        assert actual.schema == expected.schema and actual.equals(expected)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype == object:
            assert_identical(actual.tolist(), expected.tolist())
        else:
            assert actual.tobytes() == expected.tobytes()
    else:
        assert repr(actual) == repr(expected)
