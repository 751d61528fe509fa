"""Synthetic trajectories and time converters for the tracking tests."""

import datetime as dt
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl

START = dt.datetime(
    2026, 3, 29, 0, 59, 58, tzinfo=dt.UTC
)  # 2 s before daylight saving starts in Berlin
TIME_CONVERTERS = {
    "datetime": lambda s: START.replace(tzinfo=None) + dt.timedelta(seconds=s),
    "zoned": lambda s: (START + dt.timedelta(seconds=s)).astimezone(ZoneInfo("Europe/Berlin")),
    "text": lambda s: (START + dt.timedelta(seconds=s)).isoformat(),
    "NumPy": lambda s: np.datetime64("2026-01-01T00:00:00.000000001") + np.timedelta64(s, "s"),
    "pandas": lambda s: pd.Timestamp(START) + pd.Timedelta(s * 10**9 + 1),
    "timedelta": lambda s: dt.timedelta(seconds=s),
    "ns": lambda s: (1_800_000_000 + s) * 10**9 + 1,
    "ms": lambda s: np.int64(1_800_000_000 + s) * 1000,
    "s": lambda s: 1.8e9 + s,
}


def generate_flight(axes=(), n=150):
    """Return times and readings with repeated times, missing values, outliers and a manoeuvre."""
    rng = np.random.default_rng(0)
    t = np.cumsum(rng.choice([0, 0.5, 1, 1.25], n))
    z = (rng.normal(size=(*axes, n)) + t + 60 * (t - t[90]) * (t > t[90])).T
    z[[40, 41, 70]] += 500
    z[rng.random(z.shape) < 0.1] = z[[0, 20]] = np.nan
    return t, z


T, Z = generate_flight((2,))
_UNIX_MS = (pl.col("t") * 1000 + 1.8e12).cast(int)
FLIGHT_TABLE = (
    pl.DataFrame(
        {"t": T, "east": Z[:, 0], "north": Z[:, 1], "s": 1 + T % 3, "key": np.arange(len(T)) % 3}
    )
    .fill_nan(None)
    .with_columns(ms=_UNIX_MS, date=pl.from_epoch(_UNIX_MS, "ms").dt.replace_time_zone("UTC"))
)
