"""Dates and durations as x."""

import datetime as dt
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from oracle import assert_meets_bounds

import polylsq as pls
from polylsq._core.x_axis import XAxis

RNG = np.random.default_rng(3)
DAYS = 19_800 + np.sort(RNG.choice(400, 30, replace=False))
Y = RNG.normal(size=30) + DAYS / 50
DATES = DAYS.astype("M8[D]")
SECONDS = DAYS * 86_400
PARIS = ZoneInfo("Europe/Paris")


def to_naive_dates(seconds):
    return seconds.astype("M8[s]")


def to_paris_dates(seconds):
    return pd.DatetimeIndex(to_naive_dates(seconds.ravel()), tz="UTC").tz_convert(PARIS)


def to_durations(seconds):
    return seconds.astype("m8[s]")


NAIVE = {unit: DATES.astype(f"M8[{unit}]") for unit in ("D", "h", "30m", "s", "ms", "us", "ns")} | {
    "big-endian": DATES.astype(">M8[s]"),
    "dates": DATES.tolist(),
    "datetimes": DATES.astype("M8[s]").tolist(),
    "timestamps": list(pd.DatetimeIndex(DATES)),
    "pandas": pd.Series(DATES),
    "pandas periods": pd.DatetimeIndex(DATES).to_period("D"),
    "pandas categories": pd.Series(DATES).astype("category"),
    "pandas arrow": pd.Series(DATES).astype("timestamp[s][pyarrow]"),
    "polars dates": pl.Series(DATES),
    "polars": pl.Series(DATES).cast(pl.Datetime("ns")),
    "arrow dates": pa.array(DATES),
    "arrow": pa.array(to_naive_dates(SECONDS)),
}
ZONED = {
    "pandas": pd.Series(to_paris_dates(SECONDS)),
    "datetimes": list(to_paris_dates(SECONDS).to_pydatetime()),
    "polars": pl.Series(pd.Series(to_paris_dates(SECONDS))),
    "arrow offset": pa.array(SECONDS).cast(pa.timestamp("s", "+05:30")),
}
DURATIONS = {
    "numpy": DAYS.astype("m8[D]"),
    "timedeltas": DAYS.astype("m8[D]").tolist(),
    "pandas": pd.Series(to_durations(SECONDS)),
    "polars": pl.Series(DAYS.astype("m8[D]").astype("m8[ms]")),
    "arrow": pa.array(to_durations(SECONDS)),
}


@pytest.mark.parametrize("x", NAIVE.values(), ids=NAIVE)
def test_naive_dates_count_seconds_from_the_earliest(x):
    f = pls.fit(x, Y, 2)
    assert f.origin == DATES[0]
    assert_meets_bounds(f, SECONDS, Y, 2, origin=int(SECONDS[0]), as_input=to_naive_dates)


@pytest.mark.parametrize("x", ZONED.values(), ids=ZONED)
def test_zoned_dates_count_elapsed_time_across_clock_changes(x):
    f = pls.fit(x, Y, 2, unit="day")
    assert f.origin == to_paris_dates(SECONDS)[0]
    assert_meets_bounds(
        f, SECONDS, Y, 2, origin=int(SECONDS[0]), unit=86_400, as_input=to_paris_dates
    )


@pytest.mark.parametrize("x", DURATIONS.values(), ids=DURATIONS)
def test_durations_count_from_zero(x):
    f = pls.fit(x, Y, 2, unit="year")
    assert_meets_bounds(f, SECONDS, Y, 2, unit=31_557_600, as_input=to_durations)


def test_nanoseconds_are_exact():
    ticks = 1_800_000_000_000_000_001 + DAYS
    f = pls.fit(ticks.astype("M8[ns]"), Y, 2, unit="ns")
    assert f.origin == ticks.astype("M8[ns]")[0]
    assert_meets_bounds(f, ticks, Y, 2, origin=int(ticks[0]), as_input=lambda t: t.astype("M8[ns]"))


@pytest.mark.parametrize("kind", [np.int64, np.float64])
def test_unix_time_is_converted_to_dates(kind):
    f = pls.fit((SECONDS * 1000).astype(kind), Y, 2, epoch="ms", origin="2024-06-01", unit="h")
    assert_meets_bounds(f, SECONDS, Y, 2, origin=1_717_200_000, unit=3600, as_input=to_naive_dates)
    assert f(1_717_200_000_000) == f("2024-06-01T02:00+02:00") == f(dt.date(2024, 6, 1))


@pytest.mark.parametrize(
    "container",
    [np.asarray, np.ndarray.tolist, pd.Series, pl.Series, pa.array, lambda v: list(pd.Index(v))],
)
def test_a_missing_date_drops_its_row_and_is_not_the_origin(container):
    dates = DATES.copy()
    dates[0] = "NaT"
    f = pls.fit(container(dates), Y, 1)
    assert (f.n_dropped, f.origin) == (1, DATES[1])
    assert_array_equal(f.coef, pls.fit(DATES[1:], Y[1:], 1).coef)


def test_points_and_ranges_take_dates_in_any_form():
    f = pls.fit(DATES, Y, 1, x_range=(str(DATES[3]), DATES[20].item()))
    assert (f.n, f.origin) == (18, DATES[3])
    day = dt.date(2024, 6, 1)
    forms = [day, "2024-06-01", np.datetime64("2024-06"), pd.Timestamp(day), pl.Series([day])]
    assert len({np.asarray(f(at)).item() for at in forms}) == 1
    assert np.isnan(f([["2024-06-01", None]])).tolist() == [[False, True]]
    assert f([]).shape == (0,)


@pytest.mark.parametrize(("calendar", "days"), [("360_day", 360), ("noleap", 365)])
def test_year_length_follows_calendar(calendar, days):
    cftime = pytest.importorskip("cftime")
    x = cftime.num2date(np.arange(9) * 100, "days since 0850-01-01", calendar)
    f = pls.fit(x, np.arange(9) * 100.0, 1, unit="year")
    assert (f.coef.tolist(), f.origin, f("0851-01-01")) == ([0, days], x[0], days)
    with pytest.raises(pls.DataError, match="one calendar"):
        f(DATES[0])


def test_dates_and_clock_times_in_a_file(tmp_path):
    path = tmp_path / "log.csv"
    rows = [f"2024-05-01T0{k}:00:00+02:00,0{k}:30:00,{3 * k}" for k in range(6)]
    path.write_text("\n".join(["when,clock,level", *rows]))
    f = pls.fit("when", "level", 1, data=path, unit="h")
    assert (f.coef.tolist(), f.origin) == ([0, 3], dt.datetime(2024, 4, 30, 22, tzinfo=dt.UTC))
    assert pls.fit("clock", "level", 1, data=path, unit="h").coef.tolist() == [-1.5, 3]


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        ([*NAIVE["datetimes"][:29], ZONED["datetimes"][29]], {}, pls.DataError, "time zone"),
        ([*NAIVE["dates"][:29], 5], {}, pls.DataError, "row 29"),
        (DATES, {"origin": "2024-01-01T00:00Z"}, pls.DataError, "time zone"),
        (ZONED["pandas"], {"origin": "2024-01-01"}, pls.DataError, "time zone"),
        (DATES.astype(str), {}, pls.DataError, "to_datetime"),
        (DAYS.astype("m8[M]"), {}, pls.DataError, "no fixed length"),
        (DURATIONS["numpy"], {"epoch": "s"}, pls.DataError, "omit epoch"),
        (DATES, {"origin": "2024-02-30"}, ValueError, "must be a date"),
        (DATES, {"origin": 0}, TypeError, "must be a date"),
        (DATES, {"unit": "month"}, ValueError, "must be a duration"),
        (DATES, {"unit": 60}, TypeError, "must be a duration"),
        (DATES, {"weights": "1/x"}, ValueError, "plain numbers"),
        (DAYS, {"unit": "5min"}, ValueError, "needs dates as x, or epoch"),
        (DAYS, {"unit": np.timedelta64(5, "ns")}, ValueError, "needs dates as x, or epoch"),
        (DAYS, {"epoch": "day"}, ValueError, "epoch must be"),
    ],
)
def test_invalid_time_input_raises(x, options, error, message):
    with pytest.raises(error, match=message):
        pls.fit(x, Y, 1, **options)


def test_mismatched_x_type_raises():
    f = pls.fit(DATES, Y, 1)
    for other in (DAYS, ZONED["pandas"], DURATIONS["numpy"]):
        for call in (f, f.fitted, lambda x: pls.moments(x, Y, 1) + pls.moments(DATES, Y, 1)):
            with pytest.raises(pls.DataError):
                call(other)


@pytest.mark.parametrize(
    ("x_axis", "text"),
    [
        (XAxis("date"), "0001-01-01"),
        (XAxis("date"), "1969-12-31T23:59:59.000000007"),
        (XAxis("date", "UTC"), "2024-05-01T00:00Z"),
        (XAxis("date", "Europe/Paris"), "2024-10-27T02:30+01:00"),
        (XAxis("date", "-03:30"), "2024-05-01T12:00:00.000000001-03:30"),
        (XAxis("duration"), "-90 min"),
        (XAxis("duration"), "61.5 s"),
    ],
)
def test_time_round_trips_through_text_and_scalar(x_axis, text):
    ns = x_axis.parse_position(text, "at")
    assert x_axis.format_position(ns) == text
    assert x_axis.parse_position(x_axis.to_scalar(ns), "at") == ns


@pytest.mark.parametrize(
    ("length", "seconds"),
    [("2.5 h", 9000), ("1h30min", 5400), ("weeks", 604_800), ("0.1s", Fraction(1, 10))],
)
def test_lengths_are_exact(length, seconds):
    assert XAxis("date").parse_length(length, "unit") == seconds * 10**9


def test_subnanosecond_times_raise():
    picoseconds, f = np.arange(30).astype("m8[ps]"), pls.fit(DATES, Y, 1)
    for call in (
        lambda: pls.fit(picoseconds, Y, 1),
        lambda: pls.fit(picoseconds.astype("M8[fs]"), Y, 1),
        lambda: pls.fit(DAYS, Y, 1, by=picoseconds),
        lambda: f("2024-05-01T00:00:00.0000000005"),
    ):
        with pytest.raises(pls.DataError, match="finer than a nanosecond"):
            call()
    assert_array_equal(
        pls.fit(picoseconds * 1000, Y, 1, unit="ns").coef, pls.fit(range(30), Y, 1).coef
    )


def test_period_is_converted_to_start_time():
    f = pls.fit(pd.period_range("2020", periods=30, freq="M"), Y, 1)
    assert f(pd.Period("2020-02")) == f("2020-02-01")
