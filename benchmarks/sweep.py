"""Each feature through each interface, on a synthetic log with irregular times and gaps."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from harness import (
    COMMAND,
    format_duration,
    measure_process,
    measure_seconds,
    print_header,
    print_row,
)

import polylsq as pls

SIZES = (100, 10_000, 10_000_000)


def create_method_call(attribute):
    def call(t, y, **data):
        return getattr(pls.fit(t, y, 3, **data), attribute)(t, y, **data)

    return call


def create_attribute_call(function, attribute, *arguments, **options):
    return lambda t, y, **data: getattr(function(t, y, *arguments, **options, **data), attribute)


# Each feature has a Python call and the equivalent command.
FEATURES = {
    "fit": (create_attribute_call(pls.fit, "stderr", 3), "fit -d 3"),
    "fit, choosing the degree": (create_attribute_call(pls.fit, "stderr"), "fit"),
    "fit and residuals": (create_method_call("residuals"), "fit -d 3 --residuals {out}"),
    "fit and diagnose": (
        lambda *rows, **data: create_method_call("diagnose")(*rows, **data).autocorrelation_p,
        "fit -d 3 --diagnose",
    ),
    "bisquare fit": (
        create_attribute_call(pls.fit, "stderr", 3, loss="bisquare"),
        "fit -d 3 --loss bisquare",
    ),
    "HAC errors": (
        create_attribute_call(pls.fit, "stderr", 3, errors="hac"),
        "fit -d 3 --errors hac",
    ),
    "smooth": (
        create_attribute_call(pls.smooth, "stderr", span="1min"),
        "smooth --span 1min -o {out}",
    ),
    "bisquare smooth": (
        create_attribute_call(pls.smooth, "stderr", window=25, loss="bisquare"),
        "smooth --window 25 --loss bisquare -o {out}",
    ),
    "track": (
        create_attribute_call(pls.track, "stderr", half_life="1min"),
        "track --half-life 1min -o {out}",
    ),
    "track with a gate": (
        create_attribute_call(pls.track, "stderr", window=50, gate=0.999),
        "track --window 50 --gate 0.999 -o {out}",
    ),
    "approximate": (create_attribute_call(pls.approximate, "max_error", 3), "approximate -d 3"),
}


def generate_log(n):
    rng = np.random.default_rng(n)
    steps = (1 + rng.exponential(2000, n)).astype("m8[ms]")
    y = np.linspace(-2, 3, n) ** 3 + rng.standard_t(5, n)
    y[rng.random(n) < 0.01] = np.nan
    return pl.DataFrame({"t": np.datetime64("2026-05-01") + steps.cumsum(), "y": y})


def measure_python_calls(logs):
    sizes = [f"{n:,}" for n in SIZES]
    print_header(
        "In Python, by rows",
        "Feature",
        *(f"{kind}: {size}" for kind in ("Arrays", "pandas", "Parquet") for size in sizes),
    )
    for name, (call, _) in FEATURES.items():
        times = []
        for frame, path in logs:
            t, y, pandas_frame = frame["t"].to_numpy(), frame["y"].to_numpy(), frame.to_pandas()
            variants = [
                lambda: call(t, y),
                lambda: call("t", "y", data=pandas_frame),
                lambda: call("t", "y", data=path.with_suffix(".parquet")),
            ]
            for variant in variants[1:]:
                np.testing.assert_allclose(variant(), variants[0](), rtol=1e-9, atol=1e-12)
            times.append([measure_seconds(variant, 0.3) for variant in variants])
        print_row(name, *map(format_duration, np.transpose(times).flat))


def measure_commands(logs, directory):
    columns = (f"{n:,} rows" for n in SIZES)
    print_header("As commands, on a CSV file", "Feature", "First run, compiling", *columns)
    for index, (name, (_, arguments)) in enumerate(FEATURES.items()):
        command = [*COMMAND, *arguments.format(out=directory / "out.parquet").split()]
        cache_env = {"POLYLSQ_CACHE_DIR": str(directory / f"cache{index}")}
        times = [measure_process([*command, logs[0][1]], 1, cache_env)[1]]
        times += [measure_process([*command, path], 2, cache_env)[1] for _, path in logs]
        print_row(name, *map(format_duration, times))


def main():
    with tempfile.TemporaryDirectory() as directory:
        logs = [(generate_log(n), Path(directory, f"{n}.csv")) for n in SIZES]
        for frame, path in logs:
            frame.write_csv(path)
            frame.write_parquet(path.with_suffix(".parquet"))
        measure_python_calls(logs)
        measure_commands(logs, Path(directory))
