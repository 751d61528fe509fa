"""Every feature through arrays, a frame, a CSV file and the command line, on synthetic data.

Each time is divided by that of a baseline with the same input and output: the feature's peer, or
without one our own call on arrays. `python benchmarks/features.py NAME...` runs the named rows.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
lazy import tempfile

import numpy as np
import polars as pl
lazy import harness
lazy import odrpack
lazy import pwlf
lazy import statsmodels.api as sm
lazy from scipy import interpolate, signal, special

lazy import polylsq as pls
lazy from polylsq.io import FileSet

SMALL_ROWS, LARGE_ROWS = 100, 100_000
INTERFACES = "arrays", "frame", "file", "command"
KNOTS = [2.5, 5.0, 7.5]
PERIOD, SIGMA, SIGMA_X, WINDOW, FRACTION = 2.0, 0.1, 0.02, 21, 0.3
ROWS_PER_GROUP = 20
BASELINE_SCRIPT = "import sys, features; features.run_baseline_process(*sys.argv[1:])"


class Feature(NamedTuple):
    """`call` and `peer` take the `columns`, and return the values that `answer` names."""

    call: Callable
    command: str
    answer: str  # a key of the command's JSON, or a column of its {output} table
    peer_name: str = ""
    peer: Callable | None = None
    columns: tuple[str, ...] = ("x", "y")
    peer_tolerance: float = 1e-6  # relative to the largest answer
    max_peer_rows: int = LARGE_ROWS


def generate_frame(row_count):
    rng = np.random.default_rng(row_count)
    x, z = np.linspace(0.1, 10, row_count), rng.random(row_count)
    curve, noise = 2 + x + 0.1 * x**2, rng.normal(0, SIGMA, row_count)
    return pl.DataFrame(
        {
            "x": x,
            "y": curve + noise,
            "z": z,
            "group": rng.permutation(row_count) // ROWS_PER_GROUP,
            "hinge": np.abs(x - 3) - 2 * np.maximum(x - 7, 0) + noise,
            "signal": curve + noise * np.hypot(1, x),
        }
    )


def solve_design(design, y):
    return np.linalg.lstsq(design, y)[0]


def fit_numpy(x, y):
    return np.polyfit(x, y, 2)[::-1]


def fit_groups_numpy(x, y, group):
    """The slope of each group, in the order of the keys."""
    counts = np.bincount(group)
    offsets = x - (np.bincount(group, x) / counts)[group]
    return np.bincount(group, offsets * y) / np.bincount(group, offsets * offsets)


def fit_surface_numpy(x, z, y):
    return solve_design(np.column_stack([np.ones(len(x)), x, z, x * x, x * z, z * z]), y)


def fit_seasonal_numpy(x, y):
    angle = 2 * np.pi / PERIOD * x
    return solve_design(np.column_stack([np.vander(x, 3, True), np.sin(angle), np.cos(angle)]), y)


def fit_huber_statsmodels(x, y):
    return sm.RLM(y, np.vander(x, 3, True)).fit().params


def fit_spline_scipy(x, y):
    return interpolate.LSQUnivariateSpline(x, y, KNOTS).get_residual()


def search_knots_pwlf(x, y):
    return pwlf.PiecewiseLinFit(x, y, seed=0).fit(3)[1:-1]


def fit_odrpack(x, y):
    def evaluate_curve(x, coef):
        return coef[0] + x * (coef[1] + x * coef[2])

    weights = {"weight_x": SIGMA_X**-2, "weight_y": SIGMA**-2}
    return odrpack.odr_fit(evaluate_curve, x, y, fit_numpy(x, y), **weights).beta


def predict_numpy(x, y):
    """Fit, and return the lower confidence limit at each x."""
    coef, cov = np.polyfit(x, y, 2, cov=True)
    design = np.vander(x, 3)
    stderr = np.sqrt(np.einsum("ij,ij->i", design @ cov, design))
    return design @ coef - special.stdtrit(len(x) - 3, 0.975) * stderr


def invert_numpy(x, y):
    """Fit a line, and return the x of each y, with no interval."""
    slope, intercept = np.polyfit(x, y, 1)
    return (y - intercept) / slope


def smooth_lowess_statsmodels(x, y):
    return sm.nonparametric.lowess(y, x, FRACTION, it=0, is_sorted=True, return_sorted=False)


def fit_groups(x, y, group, **data):
    return pls.fit(x, y, 1, by=group, **data).coef[:, 1]


def fit_surface(x, z, y, **data):
    return pls.fit([x, z] if data else {"x": x, "z": z}, y, 2, **data).coef


def predict_rows(x, y, data=None):
    fit = pls.fit(x, y, 2, data=data)
    if isinstance(data, Path):
        return pl.concat(FileSet(data).predict(fit))["low"]
    return fit.predict(x if data is None else data[x]).low


def invert_rows(x, y, data=None):
    fit = pls.fit(x, y, 1, data=data)
    if isinstance(data, Path):
        return pl.concat(FileSet(data).predict(fit, y=y, x_range=(-50, 50)))["value"]
    return fit.inverse(y if data is None else data[y], x_range=(-50, 50)).value


def back_calculate_rows(x, y, **data):
    return pls.fit(x, y, 1, **data).back_calculate(x, y, **data)["back_calculated"]


def create_feature(function_name, answer, *arguments, **options):
    """A feature whose Python keywords are also the flags of its command."""
    fields = {key: options.pop(key) for key in Feature._fields if key in options}

    def call(x, y, **data):
        return getattr(getattr(pls, function_name)(x, y, *arguments, **options, **data), answer)

    flags = [f"-d {degree}" for degree in arguments] + [
        f"--{key.replace('_', '-')} {','.join(map(str, np.atleast_1d(value)))}"
        for key, value in options.items()
    ]
    flags += ["-o {output}" if function_name in ("smooth", "track") else "--json"]
    return Feature(call, " ".join([function_name, "{input} -x 1 -y 2", *flags]), answer, **fields)


# fmt: off
FEATURES = {
    "fit, degree 2": create_feature("fit", "coef", 2, peer_name="NumPy", peer=fit_numpy),
    "default fit": create_feature("fit", "coef"),
    "groups": Feature(
        fit_groups, "fit {input} -x x -y y --by group -d 1 -o {output}", "coef1",
        "NumPy", fit_groups_numpy, ("x", "y", "group"),
    ),
    "two variables": Feature(
        fit_surface, "fit {input} -x x -x z -y y -d 2 --json", "coef",
        "NumPy", fit_surface_numpy, ("x", "z", "y"),
    ),
    "seasonal terms": create_feature(
        "fit", "coef", 2, period=PERIOD, peer_name="NumPy", peer=fit_seasonal_numpy,
    ),
    "Huber loss": create_feature(
        "fit", "coef", 2, loss="huber",
        peer_name="statsmodels", peer=fit_huber_statsmodels, peer_tolerance=1e-3,
    ),
    "given knots": create_feature(
        "fit", "ssr", 3, knots=KNOTS, peer_name="SciPy", peer=fit_spline_scipy,
    ),
    "searched knots": create_feature(
        "fit", "knots", 1, knot_count=2, columns=("x", "hinge"),
        peer_name="pwlf", peer=search_knots_pwlf, peer_tolerance=1e-3, max_peer_rows=SMALL_ROWS,
    ),
    "automatic knots": create_feature("fit", "knots", knot_count="auto", columns=("x", "hinge")),
    "monotonic": create_feature("fit", "coef", 5, monotonic="increasing", columns=("x", "hinge")),
    "sigma_x": create_feature(
        "fit", "coef", 2, sigma=SIGMA, sigma_x=SIGMA_X,
        peer_name="odrpack", peer=fit_odrpack, peer_tolerance=1e-4,
    ),
    "transforms": create_feature(
        "fit", "coef", 2, x_transform="log", y_transform="log",
        peer_name="NumPy", peer=lambda x, y: fit_numpy(np.log(x), np.log(y)),
    ),
    "automatic weights": create_feature("fit", "coef", 2, weights="auto", columns=("x", "signal")),
    "predict": Feature(
        predict_rows, "predict {quadratic} {input} -o {output}", "low", "NumPy", predict_numpy,
    ),
    "inverse": Feature(
        invert_rows, "predict {line} {input} -y y --x-range -50,50 -o {output}", "value",
        "NumPy", invert_numpy,
    ),
    "back-calculation": Feature(
        back_calculate_rows, "fit {input} -d 1 --back-calculate --json", "back_calculated",
        "NumPy", invert_numpy,
    ),
    "default smoother": create_feature("smooth", "value"),
    "LOESS": create_feature(
        "smooth", "value", 1, window_fraction=FRACTION, kernel="tricube",
        peer_name="statsmodels", peer=smooth_lowess_statsmodels, max_peer_rows=SMALL_ROWS,
    ),
    "window": create_feature(
        "smooth", "value", window=WINDOW,
        peer_name="SciPy", peer=lambda x, y: signal.savgol_filter(y, WINDOW, 2),
    ),
    "tracking": Feature(
        lambda x, y, **data: pls.track(x, y, half_life=1, **data).state[:, 0],
        "track {input} --half-life 1 -o {output}", "state0",
    ),
    "approximation": create_feature("approximate", "max_error", 3),
}
# fmt: on


def get_baseline(feature, row_count):
    return feature.peer if feature.peer and row_count <= feature.max_peer_rows else feature.call


def list_arrays(frame):
    return [column.to_numpy() for column in frame]


def run_baseline_process(name, input_path, output_path):
    """Do the command's job as a script would, writing a table only if the command does."""
    feature, frame = FEATURES[name], pl.read_csv(input_path)
    answer = get_baseline(feature, len(frame))(*list_arrays(frame))
    if "{output}" not in feature.command:
        print(json.dumps(np.asarray(answer).tolist()))
    elif len(answer) == len(frame):
        frame.with_columns(answer=pl.Series(answer)).write_csv(output_path)
    else:
        pl.DataFrame({"answer": answer}).write_csv(output_path)


def assert_same_answer(actual, expected, tolerance, label):
    limit = tolerance * np.nanmax(np.abs(expected))
    np.testing.assert_allclose(np.asarray(actual, float), expected, 0, limit, err_msg=label)


def measure_feature(name, frame, paths):
    """Return the seconds of each interface, and those of its baseline."""
    feature = FEATURES[name]
    frame, baseline = frame.select(feature.columns), get_baseline(feature, len(frame))
    frame.write_csv(paths["input"])
    arrays = list_arrays(frame)
    expected = np.asarray(feature.call(*arrays))
    assert_same_answer(baseline(*arrays), expected, feature.peer_tolerance, f"{name}: peer")
    calls = [lambda: feature.call(*arrays)] + [
        lambda data=data: feature.call(*feature.columns, data=data)
        for data in (frame, paths["input"])
    ]
    for interface, call in zip(INTERFACES[1:3], calls[1:], strict=True):
        assert_same_answer(call(), expected, 1e-9, f"{name}: {interface}")
    loads = [lambda: list_arrays(frame), lambda: list_arrays(pl.read_csv(paths["input"]))]
    *seconds, peer_seconds, frame_seconds, file_seconds = (
        harness.measure_seconds(call, 0.05, 0.3)
        for call in (*calls, lambda: baseline(*arrays), *loads)
    )
    if baseline is feature.call:
        peer_seconds = seconds[0]

    command = [*harness.COMMAND, *(word.format(**paths) for word in feature.command.split())]
    output, command_seconds, _ = harness.measure_process(command, 1)
    if "{output}" in feature.command:
        answer = pl.read_csv(paths["output"])[feature.answer]
    else:
        members = json.loads(output)
        answer = members.get("back_calculation", members)[feature.answer]
    assert_same_answer(answer, expected, 1e-9, f"{name}: command")
    script = [sys.executable, "-c", BASELINE_SCRIPT, name, paths["input"], paths["output"]]
    script_seconds = harness.measure_process(script, 1, {"PYTHONPATH": os.pathsep.join(sys.path)})[
        1
    ]
    baselines = [peer_seconds, peer_seconds + frame_seconds, peer_seconds + file_seconds]
    return [*seconds, command_seconds], [*baselines, script_seconds]


def print_table(row_count, names, directory):
    frame = generate_frame(row_count)
    paths = {name: directory / f"{name}.csv" for name in ("input", "output")}
    for degree, name in enumerate(("line", "quadratic"), 1):
        paths[name] = directory / f"{name}.json"
        pls.fit("x", "y", degree, data=frame).save(paths[name], overwrite=True)
    title = f"{row_count:,} rows: time, and its multiple of the baseline's"
    harness.print_header(title, "feature", "baseline", *INTERFACES)
    for name in names:
        feature = FEATURES[name]
        has_peer = get_baseline(feature, row_count) is feature.peer
        cells = (
            f"{harness.format_duration(seconds)} ({harness.format_ratio(seconds / baseline)})"
            for seconds, baseline in zip(*measure_feature(name, frame, paths), strict=True)
        )
        harness.print_row(name, feature.peer_name if has_peer else "own arrays", *cells)


def main(names=FEATURES):
    with tempfile.TemporaryDirectory() as directory:
        for row_count in SMALL_ROWS, LARGE_ROWS:
            print_table(row_count, names, Path(directory))


print_headline = main

if __name__ == "__main__":
    main(sys.argv[1:] or FEATURES)
