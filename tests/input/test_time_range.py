"""Every entry point raises for times in the wrong unit. The data are synthetic."""

import numpy as np
import polars as pl
import pytest

import polylsq as pls

STEPS = np.arange(12)
Y = np.sin(STEPS)
UNIX_SECONDS = 1_700_000_000 + STEPS


def fit_file(x, tmp_path, **options):
    pl.DataFrame({"x": x, "y": Y}).write_csv(path := tmp_path / "log.csv")
    return pls.fit("x", "y", 1, data=path, **options)


def fit_dask(x, _, **options):
    array = pytest.importorskip("dask.array")
    return pls.fit(array.from_array(x, 5), array.from_array(Y, 5), 1, **options)


def update_tracker(x, _, **options):
    tracker = pls.Tracker(1, **options)
    tracker.update(0, 1.0)
    tracker.update(x[0].item(), 1.0)


def fit_valid_times(**options):
    return pls.fit(UNIX_SECONDS, Y, 1, **options)


ENTRY_POINTS = {
    "fit": lambda x, _, **options: pls.fit(x, Y, 1, **options),
    "robust": lambda x, _, **options: pls.fit(x, Y, 1, loss="huber", **options),
    "groups": lambda x, _, **options: pls.fit(x, Y, 1, by=STEPS % 2, **options),
    "series": lambda x, _, **options: pls.fit(np.c_[UNIX_SECONDS, x], np.c_[Y, Y], 1, **options),
    "moments": lambda x, _, **options: pls.moments(x, Y, 1, **options),
    "smooth": lambda x, _, **options: pls.smooth(x[::-1], Y, 1, window=5, **options),
    "track": lambda x, _, **options: pls.track(x, np.c_[Y, Y], 1, **options),
    "first sample": lambda x, _, **options: pls.Tracker(1, **options).update(x[0], 1.0),
    "later sample": update_tracker,
    "approximate": lambda x, _, **options: pls.approximate(x, Y, degree=1, **options),
    "file": fit_file,
    "dask": fit_dask,
    "at": lambda x, _, **options: fit_valid_times(**options).predict(x),
    "origin": lambda x, _, **options: fit_valid_times(origin=x[0], **options),
    "residuals": lambda x, _, **options: fit_valid_times(**options).residuals(x, Y),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (UNIX_SECONDS * 10**9, "with epoch 'ns' it would be 2023-11-14"),
        (UNIX_SECONDS * 1e3, "with epoch 'ms' it would be 2023-11-14"),
        (UNIX_SECONDS * -(10**6), "with epoch 'us' it would be 1916-02-18"),
        (UNIX_SECONDS * 1e290, "too large for any epoch"),
        (UNIX_SECONDS * 1e298, "too large for any epoch"),
    ],
)
def test_unix_time_in_wrong_unit_raises(entry_point, x, message, tmp_path):
    with pytest.raises(pls.DataError, match=message):
        ENTRY_POINTS[entry_point](x, tmp_path, epoch="s")


@pytest.mark.parametrize(
    "entry_point", ["fit", "groups", "moments", "smooth", "track", "first sample"]
)
@pytest.mark.parametrize("kind", ["M8[s]", "m8[s]", "M8[D]"])
def test_nanoseconds_cast_to_coarser_unit_raise(entry_point, kind):
    with pytest.raises(pls.DataError, match="over 30 million years"):
        ENTRY_POINTS[entry_point]((UNIX_SECONDS * 10**9).astype(kind), None)


@pytest.mark.parametrize("exclusion", [{"missing_values": 10**18}, {"x_range": (0, 2e9)}])
def test_out_of_range_row_is_named_and_can_be_excluded(exclusion):
    x = np.where(STEPS == 7, 10**18, UNIX_SECONDS)
    for call in (pls.fit, pls.track):
        with pytest.raises(pls.DataError, match="row 7: x is 1000000000000000000"):
            call(x, Y, 1, epoch="s")
    assert pls.fit(x, Y, 1, epoch="s", **exclusion).n == 11
    assert (pls.track(x, Y, 1, epoch="s", **exclusion).status == "accepted").sum() == 10


def test_extreme_valid_times_are_exact():
    ssr = pls.fit(STEPS, Y, 2).ssr
    assert pls.fit(253_402_300_799 - STEPS, Y, 2, epoch="s").ssr == pytest.approx(ssr, rel=1e-15)
    assert pls.fit((10**10 + STEPS).astype("M8[D]"), Y, 2).ssr == pytest.approx(ssr, rel=1e-15)
