"""`smooth` and `track` match their results on sorted arrays for every input type and row order."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls

RNG = np.random.default_rng(5)
X = np.cumsum(RNG.integers(1, 5, 40)).astype(float)
Y = np.sin(X / 9) + RNG.normal(0, 0.05, 40)
KEYS = RNG.choice(["a", "b"], 40)
PERMUTATION = RNG.permutation(40)
DATES = np.datetime64("2024-05-01T00:00:00") + X.astype("m8[s]")


def run_smooth(x=None, y=None, **options):
    return pls.smooth(x, y, 2, derivative=1, **{"window": 7} | options)


def run_track(x=None, y=None, **options):
    return pls.track(x, y, 1, **{"window": 7} | options)


def stack_estimates(result):
    values = result.state if isinstance(result, pls.Track) else result.value
    return np.stack([values, result.stderr], -1)


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-11, atol=1e-14)


parametrize_smooth_and_track = pytest.mark.parametrize("run", [run_smooth, run_track])


def test_smooth_equals_fit_of_each_window():
    estimate = run_smooth(X, Y, level=0.9)
    for row in (0, 2, 20, 39):
        start = min(max(row - 3, 0), 33)
        f = pls.fit(X[start : start + 7], Y[start : start + 7], 2)
        expected = f.predict(X[row], derivative=1, level=0.9)
        for name in ("value", "stderr", "low", "high"):
            assert_close(getattr(estimate, name)[row], getattr(expected, name))
    assert isinstance(estimate, pls.Estimate)
    assert (estimate.bias, estimate.rmse, estimate.band, estimate.level) == (
        None,
        None,
        "confidence",
        0.9,
    )


def test_track_equals_fit_of_preceding_rows_at_lead_time():
    track = pls.track(DATES, Y, 2, sigma=0.1, bound=4, ahead="3s", unit="min")
    f = pls.fit(DATES[:21], Y[:21], 2, sigma=0.1, bound=4, unit="min")
    for k in range(3):
        expected = f.predict(DATES[20] + np.timedelta64(3, "s"), derivative=k)
        actual = [field[20, k] for field in (track.state, track.stderr, track.bias, track.rmse)]
        assert_allclose(
            actual, [expected.value, expected.stderr, expected.bias, expected.rmse], rtol=1e-9
        )


@parametrize_smooth_and_track
def test_results_are_in_input_row_order(run):
    sigma = RNG.uniform(1, 2, 40)
    shuffled = [values[PERMUTATION] for values in (X, Y, sigma)]
    actual, expected = run(*shuffled[:2], sigma=shuffled[2]), run(X, Y, sigma=sigma)
    assert_array_equal(stack_estimates(actual), stack_estimates(expected)[PERMUTATION])
    assert_array_equal(actual.status, expected.status[PERMUTATION])
    assert_array_equal(shuffled[0], X[PERMUTATION])


def test_repeated_times_keep_their_order():
    track = pls.track([2, 1, 1, 1], [9, 1, 3, 8], 0)
    assert_close(track.state[:, 0], [21 / 4, 1, 2, 4])


@parametrize_smooth_and_track
def test_groups_are_independent(run):
    actual = stack_estimates(run(X[PERMUTATION], Y[PERMUTATION], by=KEYS[PERMUTATION]))[
        np.argsort(PERMUTATION)
    ]
    for key in "ab":
        assert_close(actual[key == KEYS], stack_estimates(run(X[key == KEYS], Y[key == KEYS])))


@parametrize_smooth_and_track
def test_excluded_row_has_status_and_affects_no_other_row(run):
    x, keys = X.copy(), np.array(["a"] * 40, object)
    x[4], keys[9] = np.nan, None
    actual = run(x, Y, by=keys, x_range=(None, X[37]))
    valid_rows = np.setdiff1d(np.arange(38), [4, 9])
    assert list(actual.status[[4, 9, 38]]) == ["missing", "missing", "outside x_range"]
    assert np.isnan(stack_estimates(actual)[[4, 9, 38, 39]]).all()
    assert_close(
        stack_estimates(actual)[valid_rows], stack_estimates(run(X[valid_rows], Y[valid_rows]))
    )


@parametrize_smooth_and_track
def test_infinite_value_raises_or_fails_only_its_group(run):
    y = Y.copy()
    y[6] = np.inf
    with pytest.raises(pls.DataError, match="row 6: y is inf"):
        run(X, y)
    actual, is_other_group = run(X, y, by=KEYS), KEYS[6] != KEYS
    assert set(actual.status[~is_other_group]) == {"bad value"}
    assert_close(
        stack_estimates(actual)[is_other_group],
        stack_estimates(run(X[is_other_group], Y[is_other_group])),
    )
    assert "row 6: y is inf" in repr(actual)


@parametrize_smooth_and_track
@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_table_has_type_of_input_frame(run, library):
    frame = library({"k": KEYS, "t": DATES.astype("M8[us]"), "value": Y})
    actual = run("t", "value", data=frame, by="k")
    assert_close(stack_estimates(actual), stack_estimates(run(X, Y, by=KEYS)))
    table = actual.table()
    assert type(table) is library
    assert list(table.columns)[:2] == ["k", "t"]
    assert_array_equal(table[table.columns[2]].to_numpy(), Y)


@parametrize_smooth_and_track
def test_pandas_table_keeps_input_index(run):
    frame = pd.DataFrame({"x": X, "y": Y}, index=PERMUTATION)
    assert run("x", "y", data=frame).table().index.equals(frame.index)


@parametrize_smooth_and_track
def test_file_input_matches_arrays(run, tmp_path):
    pl.DataFrame({"t": X, "a": Y, "b": -Y}).write_csv(path := tmp_path / "rows.csv")
    assert_array_equal(stack_estimates(run("t", "a", data=path)), stack_estimates(run(X, Y)))
    assert_close(
        stack_estimates(run(1, ["a", "b"], data=path)), stack_estimates(run(X, np.c_[Y, -Y]))
    )
    assert_close(
        stack_estimates(run(0.5, "a", data=path)), stack_estimates(run(np.arange(40) / 2, Y))
    )


@parametrize_smooth_and_track
def test_dates_durations_and_unix_time(run):
    expected = stack_estimates(run(X / 60, Y, window=None, span=20.5 / 60))
    zoned = pd.Series(DATES).dt.tz_localize("Europe/Berlin")
    options = {"window": None, "span": "20500ms", "unit": "min"}
    for x, epoch in ((DATES, None), (zoned, None), (DATES - DATES[0], None), (X + 1.8e9, "s")):
        assert_allclose(stack_estimates(run(x, Y, epoch=epoch, **options)), expected, rtol=1e-9)


@parametrize_smooth_and_track
def test_span_with_even_step_is_exact_in_decimal(run):
    steps = np.arange(40)
    expected = stack_estimates(run(steps, Y, window=None, span=6, unit=10))
    assert_close(stack_estimates(run(0.1, Y, window=None, span=0.6)), expected)
    step = dt.timedelta(milliseconds=100)
    assert_close(stack_estimates(run(step, Y, window=None, span="600ms")), expected)
    assert_close(stack_estimates(run("100ms", Y, window=None, span="600ms")), expected)


def test_3d_input_keeps_shape_and_labels():
    cube = RNG.normal(size=(3, 40, 2))
    estimate = run_smooth(X, cube, axis=1)
    assert (
        estimate.value.shape == estimate.status.shape == estimate.extrapolated.shape == cube.shape
    )
    assert_close(estimate.low[2, :, 1], run_smooth(X, cube[2, :, 1]).low)
    array = xr.DataArray(cube, dims=("a", "t", "b"), coords={"t": X, "b": ["u", "v"]})
    actual = run_smooth("t", array).to_xarray()["value"]
    xr.testing.assert_allclose(actual, array.copy(data=estimate.value))
    assert len(estimate.table()) == cube.size


def test_each_series_can_have_separate_x():
    estimate = run_smooth(np.c_[X, X[PERMUTATION] * 2], np.c_[Y, Y[PERMUTATION]])
    assert_close(
        estimate.value, np.c_[run_smooth(X, Y).value, run_smooth(X, Y).value[PERMUTATION] / 2]
    )


def test_track_state_has_rows_on_first_axis():
    track = run_track(X, np.array([Y, 2 * Y]), axis=1)
    assert track.state.shape == (40, 2, 2)
    assert track.status.shape == (40,)
    assert_close(track.state[:, 1], 2 * run_track(X, Y).state)


@parametrize_smooth_and_track
def test_empty_input_gives_empty_result(run):
    actual = run([], [])
    assert len(actual.table()) == len(actual.status) == 0
    assert "no rows" in repr(actual)


def test_track_rejects_dask_input():
    import dask.array

    with pytest.raises(TypeError, match="call compute"):
        pls.track(X, dask.array.from_array(Y), 1)


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        (run_smooth, {"span": 3}, "window and span are mutually exclusive"),
        (run_smooth, {"window": 2}, "at least 3"),
        (run_smooth, {"window": None, "span": "5min"}, "needs dates"),
        (run_smooth, {"window": "5min"}, "give span='5min'"),
        (run_smooth, {"align": "left"}, "align must be one of"),
        (run_smooth, {"level": 95}, "between 0 and 1"),
        (run_smooth, {"windw": 3}, "did you mean 'window'"),
        (run_track, {"ahead": -1}, "ahead must be positive"),
        (run_track, {"halflife": 3}, "did you mean 'half_life'"),
        (run_track, {"missing": "raise", "missing_values": Y[3]}, "row 3: y is missing"),
    ],
)
def test_invalid_options_raise(run, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(X, Y, **options)


@parametrize_smooth_and_track
def test_a_missing_integer_x_is_shown_as_missing(run):
    result = run([0, 1, 2, None, 4, 5], Y[:6])
    assert_array_equal(result.table()["x"], [0, 1, 2, np.nan, 4, 5])
    assert "922337" not in repr(result)


@pytest.mark.parametrize("start", [0, -7, 1000, 1.8e9])
@pytest.mark.parametrize(("step", "span"), [(0.1, 0.4), (0.1, 0.6), (0.003, 0.03)])
def test_centred_span_is_symmetric_despite_rounding_in_x(start, step, span):
    x = start + step * np.arange(40)
    by_rows = pls.smooth(x, Y, window=round(span / step) + 1)
    assert_close(stack_estimates(pls.smooth(x, Y, span=span)), stack_estimates(by_rows))


def test_span_is_not_widened_when_step_is_one_ulp():
    x = 2.0**52 + np.arange(40)
    assert_close(
        stack_estimates(pls.smooth(x, Y, span=4)), stack_estimates(pls.smooth(x, Y, window=5))
    )


def test_omitted_y_error_suggests_even_step():
    with pytest.raises(TypeError, match="x is the step"):
        run_smooth(Y)
