"""Backtests: the default fit to the first 80% of a real series forecasts the last 20%."""

import importlib

import numpy as np
from noise_examples import select_degrees_by_bic

import polylsq as pls

COLUMNS = {
    "macrodata": [
        *("realgdp", "realcons", "realinv", "realgovt", "realdpi", "cpi", "m1", "tbilrate"),
        *("unemp", "pop", "infl", "realint"),
    ],
    "co2": ["co2"],
    "sunspots": ["SUNACTIVITY"],
    "nile": ["volume"],
    "elnino": ["JAN", "JUL"],
    "elec_equip": ["STS.M.I7.W.TOVT.NS0016.4.000"],
    "interest_inflation": ["Dp", "R"],
    "danish_data": ["lrm", "lry", "lpy", "ibo"],
    "copper": ["WORLDCONSUMPTION", "COPPERPRICE"],
}


def load_series():
    for name, columns in COLUMNS.items():
        frame = importlib.import_module(f"statsmodels.datasets.{name}").load_pandas().data
        for column in columns:
            y = frame[column].to_numpy(float)
            yield f"{name}.{column}", np.flatnonzero(np.isfinite(y)), y[np.isfinite(y)]


def compute_forecast_error(x, y, degree):
    """The RMS error over the last fifth, relative to the range of y."""
    split = len(x) * 4 // 5
    if degree == "plain":
        degree = select_degrees_by_bic(x[:split], y[:split, None])[0]
    errors = pls.fit(x[:split], y[:split], degree)(x[split:]) - y[split:]
    return np.sqrt(np.mean(errors**2)) / np.ptp(y)


def test_five_series_in_six_are_forecast_within_half_their_range(record_property):
    series = list(load_series())
    errors = {name: compute_forecast_error(x, y, "auto") for name, x, y in series}
    failures = {name: error for name, error in errors.items() if not error < 0.5}
    plain_count = sum(compute_forecast_error(x, y, "plain") >= 0.5 for _, x, y in series)
    record_property(
        "rate", f"{failures} of {len(series)} fail; {plain_count} by the plain criterion"
    )
    assert len(failures) <= len(series) / 6 < plain_count, failures
