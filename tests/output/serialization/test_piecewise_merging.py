"""Splines from merged moments and saved files, against fits of all the rows. Data are synthetic."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from archives import read_members, write_members
from numpy.testing import assert_allclose, assert_array_equal
from saved_examples import FITS
from scipy.interpolate import make_lsq_spline
from scipy.signal import lfilter

import polylsq as pls

RNG = np.random.default_rng(0)
X = np.arange(200.0)
Y = np.sin(X / 25) + RNG.normal(0, 0.1, 200)
KNOTS = [50, 120.5]
DATES = np.datetime64("2024-03-01T00:00:00.000000001") + np.arange(200) * np.timedelta64(7, "h")


def assert_same_fit(actual, expected):
    for name in ("n", "n_dropped", "dof", "status", "knots"):
        assert_array_equal(getattr(actual, name), getattr(expected, name))
    assert_allclose(actual.coef, expected.coef, rtol=5e-16)
    assert_allclose(actual.stderr, expected.stderr, rtol=1e-13)


def write_rows(path, rows=slice(None), **columns):
    pl.DataFrame({"x": X, "y": Y} | columns)[rows].write_csv(path)


@pytest.mark.parametrize("splits", [[0], [1, 199], [50, 51], [30, 130]])
def test_merged_moments_match_scipy(splits):
    parts = [pls.moments(X[i], Y[i], knots=KNOTS) for i in np.split(np.arange(200), splits)]
    merged = sum(reversed(parts)).fit()
    assert_same_fit(merged, pls.fit(X, Y, 3, knots=KNOTS))
    assert_allclose(merged(X), make_lsq_spline(X, Y, [0] * 4 + KNOTS + [199] * 4)(X), atol=1e-13)


def test_parts_may_have_other_keys_and_levels():
    frame = pl.DataFrame({
        "x": np.where(X == 7, np.nan, X * 37 % 200),
        "y": np.where(X == 90, np.nan, Y),
        "key": np.where(X < 60, "b", np.where(X < 150, "c", "a")),
        "site": np.where(X % 2, "q", np.where(X < 100, "r", "p")),
        "w": 1 + X % 3,
    })  # fmt: skip
    options = {"by": "key", "covariates": "site", "weights": "w", "period": 9, "knots": KNOTS}
    parts = [pls.moments("x", "y", 1, data=part, **options) for part in frame.iter_slices(70)]
    parts[0].save("part.polylsq")
    merged = sum(parts[1:], pls.load("part.polylsq")).fit()
    assert merged.n_dropped.tolist() == [0, 1, 1]
    assert_same_fit(merged, pls.fit("x", "y", 1, data=frame, **options))


@pytest.mark.parametrize(
    ("summed", "overrides", "expected"),
    [
        ({}, {"degree": 1}, {"continuity": 0}),
        ({}, {"continuity": -1}, {}),
        ({"continuity": 0}, {"degree": 2}, {}),
        ({"continuity": 1}, {"degree": 0}, {"continuity": -1}),
        ({}, {"monotonic": "decreasing"}, {}),
        ({"monotonic": "decreasing"}, {"origin": 100, "unit": 10}, {}),
        ({"monotonic": "decreasing"}, {"monotonic": "increasing", "degree": 2}, {}),
    ],
)
def test_options_can_be_chosen_after_summing(summed, overrides, expected):
    options = {"degree": 3, "knots": KNOTS} | summed
    pls.moments(X, Y, **options).fit(**overrides).save("f.polylsq")
    assert_same_fit(pls.load("f.polylsq"), pls.fit(X, Y, **options | overrides | expected))


def test_polynomial_can_be_made_monotonic_after_summing():
    merged = pls.moments(X[:9], Y[:9], 5) + pls.moments(X[9:], Y[9:], 5)
    expected = pls.fit(X, Y, 4, monotonic="decreasing")
    assert_allclose(merged.fit(4, monotonic="decreasing")(X), expected(X), atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"knots": [50, 121]}, r"knots=\[50, 120.5\] to moments with knots=\[50, 121\]"),
        ({"knots": [50, *range(121, 130)]}, r"knots=\[..., 121, ...\] \(10 knots\)"),
        ({}, "to moments with no knots"),
        ({"knots": KNOTS, "continuity": 1}, "differ in continuity"),
        ({"knots": KNOTS, "monotonic": "increasing"}, "differ in monotonic"),
    ],
)
def test_moments_of_another_spline_are_refused(options, message):
    with pytest.raises(pls.DataError, match=message):
        pls.moments(X, Y, 3, knots=KNOTS) + pls.moments(X, Y, 3, **options)


@pytest.mark.parametrize(
    ("knots", "options", "message"),
    [
        (KNOTS, {"knots": [50]}, r"summed with knots=\[50, 120.5\]; for knots=\[50\]"),
        (None, {"knots": [50]}, "summed with no knots"),
        (None, {"continuity": 0}, "continuity applies at knots"),
        (KNOTS, {"degree": 4}, "go up to degree 3"),
        (KNOTS, {"through": (0, 0)}, "excludes knots"),
        (KNOTS, {"min_piece_rows": 9}, "give knot_count too"),
        (KNOTS, {"knot_count": 2}, "holds no rows, which knot_count=2 needs"),
        (KNOTS, {"continuity": -1, "monotonic": "increasing"}, "pieces that join"),
    ],
)
def test_options_that_a_saved_file_cannot_follow_are_refused(knots, options, message):
    pls.fit(X, Y, 3, knots=knots).save("f.polylsq")
    with pytest.raises(ValueError, match=message):
        pls.fit(data="f.polylsq", **options)


def test_searched_fit_is_saved_but_not_merged():
    (f := pls.fit(X, Y, knot_count=2)).save("f.polylsq")
    write_rows("new.csv")
    assert_array_equal(pls.fit(data="f.polylsq").knot_intervals, f.knot_intervals)
    for merge in (
        f.moments,
        lambda: pls.moments(X, Y, knot_count=2),
        lambda: pls.fit(data=["f.polylsq", "new.csv"]),
        lambda: pls.update("f.polylsq", X, Y),
        lambda: pls.update("other.polylsq", X, Y, knot_count=2),
    ):
        with pytest.raises(ValueError, match=r"knot_count=2 depends on every row.*fixed knots"):
            merge()


@pytest.mark.parametrize(
    "x", [X + 0.1, 2**62 + np.arange(200), DATES, DATES - DATES[0],
          pd.DatetimeIndex(DATES, tz="UTC").tz_convert("Europe/Oslo")],
    ids=["floats", "integers", "dates", "durations", "zoned"],
)  # fmt: skip
def test_updates_inherit_exact_knots_and_may_start_with_empty_pieces(x):
    options = {"degree": 2, "knots": x[[50, 120]], "continuity": -1}
    assert isinstance(pls.update("total.polylsq", x[:40], Y[:40], **options), pls.Moments)
    assert_same_fit(pls.update("total.polylsq", x[40:], Y[40:]), pls.fit(x, Y, **options))


def test_completed_last_line_of_a_log_replaces_its_partial_row():
    write_rows("full.csv", key=["a", "b"] * 100)
    content = pl.read_csv("full.csv").select("key", "x", "y").write_csv()
    Path("log.csv").write_text(content[: content.index("\nb,151.0") - 12])
    options = {"x": "x", "y": "y", "degree": 2, "knots": KNOTS, "by": "key", "data": "log.csv"}
    pls.update("total.polylsq", **options)
    Path("log.csv").write_text(content)
    pls.update("total.polylsq", data="log.csv")
    assert_same_fit(pls.load("total.polylsq"), pls.fit(**options))


def test_log_is_recognised_by_its_moments():
    pls.fit("x", "y", 2, data=pl.DataFrame({"x": X, "y": Y})[:150], knots=KNOTS).save("f.polylsq")
    write_rows("log.csv")
    assert_same_fit(pls.fit(data=["f.polylsq", "log.csv"]), pls.fit(X, Y, 2, knots=KNOTS))


def test_rows_that_differ_only_in_the_first_piece_are_not_taken_as_duplicates():
    y = np.r_[Y[1], Y[0], Y[2:]]
    pls.fit("x", "y", 2, data=pl.DataFrame({"x": X, "y": y}), knots=KNOTS).save("f.polylsq")
    write_rows("new.csv")
    assert pls.fit(data=["f.polylsq", "new.csv"]).n == 400


@pytest.mark.parametrize("noise", ["autocorrelated", "heteroscedastic"])
@pytest.mark.parametrize("is_first", [np.arange(600) < 360, np.arange(600) % 3 == 0])
def test_merged_bands_follow_the_saved_noise_model(noise, is_first):
    x, y = np.arange(600.0), np.random.default_rng(1).normal(size=(700, 150))
    y = (
        lfilter([1], [1, -0.8], y, axis=0)[100:]
        if noise[0] == "a"
        else y[100:] * (1 + x / 60)[:, None]
    )
    pls.fit(x[is_first], y[is_first], knots=[120, 240]).save("total.polylsq")
    band = pls.update("total.polylsq", x[~is_first], y[~is_first]).predict([0, 180, 400, 599])
    coverage = ((band.low < 0) & (band.high > 0)).mean(axis=0)
    assert coverage.min() >= 0.88  # 95%, less four standard errors of 150 series
    expected = pls.fit(x, y, knots=[120, 240]).predict(band.at)
    assert_allclose(np.median(band.stderr / expected.stderr, axis=0), 1, atol=0.4)


def test_noise_model_survives_new_levels_and_groups():
    noise = lfilter([1], [1, -0.8], np.random.default_rng(2).normal(size=400))
    frame = pl.DataFrame({"x": np.tile(X, 2), "y": noise, "key": np.repeat(["b", "a"], 200)})
    frame = frame.with_columns(site=np.where(frame["x"] > 170, "p", np.resize(["q", "r"], 400)))
    options = {"x": "x", "y": "y", "by": "key", "covariates": "site", "knots": KNOTS}
    first = pls.fit(data=frame[:170], **options)
    merged = (first.moments() + pls.moments(data=frame[170:], **options)).fit()
    expected = pls.fit(data=frame, **options)
    assert merged.noise_model.tolist() == ["independent", "autocorrelated"]
    assert_allclose(merged.coef, expected.coef, rtol=5e-16)
    assert_allclose(merged.stderr[1, :, :4], expected.stderr[1, :, :4], rtol=0.5)


def test_noise_model_belongs_to_one_spline():
    y = lfilter([1], [1, -0.8], np.random.default_rng(2).normal(size=200))
    summary = (f := pls.fit(X, y, knots=KNOTS)).moments()
    assert_same_fit(summary.fit(), f)
    assert_same_fit(summary.fit(errors="classical"), pls.fit(X, y, 3, knots=KNOTS))
    assert_same_fit(summary.fit(3, continuity=1), pls.fit(X, y, 3, knots=KNOTS, continuity=1))
    with pytest.raises(pls.DataError, match="noise model is for continuity=2"):
        summary.fit(continuity=1)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("knots", {"tuple": [70.1, 30]}, "order of pieces.knots"),
        ("knots", {"tuple": [30, 70]}, "knots in records"),
        ("knots", {"tuple": [30]}, "records.shape"),
        ("knots", {"tuple": [30, {"float": ["nan"]}]}, "range of pieces.knots"),
        ("continuity", 3, "continuity"),
        ("knot_count", 2, "not both"),
        ("min_piece_rows", 9, "min_piece_rows"),
    ],
)
def test_invalid_pieces_are_refused(key, value, message):
    FITS["spline"]().save("f.polylsq")
    header, members = read_members("f.polylsq")
    header["content"]["moments"]["model"]["pieces"][key] = value
    write_members("f.polylsq", header, members)
    with pytest.raises(pls.DataError, match=f"damaged.*{message}"):
        pls.load("f.polylsq")


# A Gram record of a line has 28 items, so two knots start at 28 and the first piece at 36.
@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (28, 190, "knots in records"),
        (28, np.nan, "knots in records"),
        (29, 1, "knots in records"),
        (30, 1, "knot intervals"),
        (28, 5, "x range of a piece"),
        (32, np.inf, "x range of a piece"),
        (36, 1, "row counts of the pieces"),
        (-1, np.nan, "sums or ranges"),
    ],
)
def test_invalid_records_are_refused(index, value, message):
    pls.fit(X, Y, 1, knot_count=2).save("f.polylsq")
    header, members = read_members("f.polylsq")
    records = np.frombuffer(members["0"]).copy()
    records[index] = value
    write_members("f.polylsq", header, members | {"0": records.tobytes()})
    with pytest.raises(pls.DataError, match=f"damaged.*{message}"):
        pls.load("f.polylsq")
