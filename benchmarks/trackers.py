"""Tracking: a parabola's value, rate and acceleration at every row, with their standard errors."""

import datetime as dt
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import polars_ds
import polars_ols  # noqa: F401, as it adds `least_squares` to Polars' expressions
from filterpy.kalman import KalmanFilter
from harness import (
    COMMAND,
    format_duration,
    format_ratio,
    measure_process,
    measure_seconds,
    measure_time_ratio,
    print_header,
    print_row,
)
from windows import MILLION, generate_sinusoid

import polylsq as pls

HALF_LIFE = 50  # the mean step is 1, so this also suits baselines that count rows
MEMORIES = {"expanding": None, "fading": HALF_LIFE}

BASELINE_SCRIPT = """
import sys, polars as pl, polars_ols
x = pl.col("x") / pl.len()
fit = pl.col("y").least_squares.rls(x, (x * x).alias("xx"), add_intercept=True, half_life=50.0)
pl.read_csv(sys.argv[1]).with_columns(value=fit).write_csv(sys.argv[2])
"""


def check_last_state(t, z, state, stderr, half_life=None):
    """The last state's error against `fit`, in standard errors; at most 1e-9 of one, or 4 ulp."""
    rows = slice(np.searchsorted(t, t[-1] - 120 * half_life) if half_life else 0, None)
    weights = np.exp2((t[rows] - t[-1]) / half_life) if half_life else None
    expected = pls.fit(t[rows], z[rows], 2, weights=weights, origin=t[-1]).coef * [1, 1, 2]
    error = abs(state - expected)
    assert (error <= np.maximum(1e-9 * stderr, 4 * np.spacing(abs(expected)))).all(), error / stderr
    return max(error / stderr)


def check_track(t, z, half_life=None, **options):
    track = pls.track(t, z, 2, half_life=half_life, **options)
    return check_last_state(t, z, track.state[-1], track.stderr[-1], half_life)


def check_last_kalman_state(t, z, state, sigma, process_noise, row_count=3000):
    """Compare with filterpy on the last rows, over which its initial state is forgotten."""
    kalman, orders = KalmanFilter(3, 1), np.array([2, 1, 0])
    kalman.R, kalman.H, powers = sigma**2, np.eye(1, 3), orders[:, None] + orders + 1
    for step, reading in zip(np.diff(t)[-row_count:], z[-row_count:], strict=True):
        kalman.F[0, 1:], kalman.F[1, 2] = (step, step * step / 2), step
        kalman.Q = process_noise * step**powers / powers / np.outer([2, 1, 1], [2, 1, 1])
        kalman.predict()
        kalman.update(reading)
    assert (abs(state - kalman.x[:, 0]) <= 1e-9 * np.sqrt(np.diag(kalman.P))).all()


def track_with_polars_ds(frame):
    """polars-ds has no fading memory."""
    fit = polars_ds.recursive_lin_reg("u", "uu", target="y", start_with=10, add_bias=True)
    return frame.select(fit.struct["pred"]).to_series()


def track_with_polars_ols(frame, half_life, by=None):
    fit = pl.col("y").least_squares.rls(
        "u", "uu", add_intercept=True, half_life=half_life, initial_state_covariance=1e8
    )
    return frame.select(fit.over(by) if by else fit).to_series()


def create_baseline_frame(t, z, **columns):
    """The baselines lose all accuracy unless x is scaled, so add scaled powers of x."""
    return pl.DataFrame({"x": t, "y": z, "u": t / t[-1], "uu": (t / t[-1]) ** 2, **columns})


def track_with_filterpy(t, z, half_life):
    kalman, states = KalmanFilter(3, 1), []
    kalman.P, kalman.Q, kalman.H = 1e8 * np.eye(3), np.zeros((3, 3)), np.eye(1, 3)
    for step, reading in zip(np.diff(t, prepend=t[0]).tolist(), z.tolist(), strict=True):
        kalman.F[0, 1:], kalman.F[1, 2] = (step, step * step / 2), step
        if half_life:
            kalman.P *= 2 ** (step / half_life)
        kalman.predict()
        kalman.update(reading)
        states.append(kalman.x)
    return np.array(states)[..., 0]


def print_headline():
    t, z = generate_sinusoid(MILLION)
    frame, kalman = create_baseline_frame(t, z), {"sigma": 0.1, "process_noise": 1e-9}
    run_baseline = lambda: track_with_polars_ds(frame)
    prefix = t[:10_000], z[:10_000]  # the baseline drifts in a long run
    prediction = track_with_polars_ds(create_baseline_frame(*prefix))[-1]
    assert abs(prediction - pls.track(*prefix, 2).state[-1, 0]) < 0.05
    trackers = {
        "expanding": {},
        "`half_life`": {"half_life": HALF_LIFE},
        "`process_noise`": kalman,
        "`half_life`, `gate`": {"half_life": HALF_LIFE, "gate": 0.999},
        "`process_noise`, `gate`": kalman | {"gate": 0.999},
    }
    timings = {}
    for name, options in trackers.items():
        track = pls.track(t, z, 2, **options)
        accepted = track.status != "outlier"
        if "process_noise" in options:
            check_last_kalman_state(t[accepted], z[accepted], track.state[-1], **kalman)
        else:
            last_row = track.state[-1], track.stderr[-1]
            check_last_state(t[accepted], z[accepted], *last_row, options.get("half_life"))
        timings[name] = [
            measure_seconds(lambda k=k: pls.track(t, z, 2, threads=k, **options).stderr, 1)
            for k in (None, 1)
        ]
    baseline_time = measure_seconds(run_baseline, 5)
    print_header(
        "A million rows at degree 2, against the expanding recursion of polars-ds "
        f"{polars_ds.__version__}",
        *("tracker", "polylsq", "on one thread", "polars-ds"),
    )
    for name, times in timings.items():
        print_row(name, *map(format_duration, times), format_ratio(baseline_time / times[0]))


def compare_with_baselines():
    print_header(
        "Whole arrays at uneven times: time, then how many times longer each peer takes",
        *("points", "memory", "polylsq", "on one thread", "polars-ds", "polars-ols", "filterpy"),
    )
    for n in (100, 10_000, MILLION):
        t, z = generate_sinusoid(n)
        frame, subset_size = create_baseline_frame(t, z), min(n, 2000)
        for name, half_life in MEMORIES.items():
            run_polylsq = lambda threads=None: pls.track(
                t, z, 2, half_life=half_life, threads=threads
            )
            baselines = [
                None if half_life else lambda: track_with_polars_ds(frame),
                lambda: track_with_polars_ols(frame, half_life),
                lambda: track_with_filterpy(t[:subset_size], z[:subset_size], half_life),
            ]
            check_track(t, z, half_life)
            state = run_polylsq().state
            np.testing.assert_allclose(baselines[2]()[-1], state[subset_size - 1], atol=1e-6)
            # A loose check: these baselines use a prior or fade by row, and drift in a long run.
            for run_baseline in filter(None, baselines[:2] if n < MILLION else ()):
                assert abs(run_baseline()[-1] - state[-1, 0]) < 0.05
            polylsq_times = [
                measure_seconds(lambda k=k: run_polylsq(k).stderr, 0.6) for k in (None, 1)
            ]
            speedups = [
                format_ratio(measure_time_ratio(run_baseline, lambda: run_polylsq().stderr) * scale)
                if run_baseline
                else "none"
                for run_baseline, scale in zip(baselines, (1, 1, n / subset_size), strict=True)
            ]
            print_row(f"{n:,}", name, *map(format_duration, polylsq_times), *speedups)


def measure_updates(n=2000):
    t, z = generate_sinusoid(n)
    start = dt.datetime(2026, 1, 1, tzinfo=dt.UTC)
    dates = [start + dt.timedelta(seconds=timestamp) for timestamp in t]
    kalman = KalmanFilter(3, 1)
    kalman.H = np.eye(1, 3)
    run_baseline = lambda: (kalman.predict(), kalman.update(0.5))

    def run_tracker(times=t, readings=z, read_outputs=lambda tracker: None, **options):
        tracker = pls.Tracker(2, **options)
        for timestamp, reading in zip(times, readings, strict=True):
            tracker.update(timestamp, reading)
            read_outputs(tracker)
        return tracker

    tracker = run_tracker(half_life=HALF_LIFE)
    check_last_state(t, z, tracker.state, tracker.stderr, HALF_LIFE)
    axes = np.c_[z, z, z]
    calls = {
        "expanding": run_tracker,
        "fading": lambda: run_tracker(half_life=HALF_LIFE),
        "window of 101": lambda: run_tracker(window=101),
        "process noise and a gate": lambda: run_tracker(sigma=0.1, process_noise=1e-9, gate=0.999),
        "dates": lambda: run_tracker(dates, half_life="50s"),
        "three axes": lambda: run_tracker(readings=axes),
        "then `state`": lambda: run_tracker(read_outputs=lambda k: k.state),
        "then `state` and `cov`": lambda: run_tracker(read_outputs=lambda k: (k.state, k.cov)),
    }
    print_header("`Tracker.update`, per sample", "tracker", "time", "filterpy's predict and update")
    for name, call in calls.items():
        print_row(
            name,
            format_duration(measure_seconds(call, 0.3) / n),
            format_ratio(measure_time_ratio(run_baseline, call, 0.5) * n),
        )


def measure_options_and_inputs():
    t, z = generate_sinusoid(MILLION)
    rng = np.random.default_rng(1)
    frame = create_baseline_frame(t, z, key=rng.integers(0, 1000, MILLION))
    pandas, axes = frame.to_pandas(), np.c_[z, z, z]
    z_with_nan, dates = np.where(rng.random(MILLION) < 0.05, np.nan, z), (t * 1e9).astype("M8[ns]")
    calls = {
        "dates": lambda: pls.track(dates, z),
        "5% NaN": lambda: pls.track(t, z_with_nan),
        "Polars": lambda: pls.track("x", "y", data=frame),
        "pandas": lambda: pls.track("x", "y", data=pandas),
        "1,000 interleaved groups": lambda: pls.track("x", "y", data=frame, by="key"),
        "three axes": lambda: pls.track(t, axes),
        **{f"degree {d}": lambda d=d: pls.track(t, z, d) for d in (1, 4)},
        "`half_life`, `gate`": lambda: pls.track(t, z, half_life=HALF_LIFE, gate=0.999),
        "`half_life`, `bound`": lambda: pls.track(t, z, half_life=HALF_LIFE, sigma=0.1, bound=1e-7),
        "`process_noise`": lambda: pls.track(t, z, sigma=0.1, process_noise=1e-9),
        "`window`": lambda: pls.track(t, z, window=101),
        "`window`, `gate`": lambda: pls.track(t, z, window=101, gate=0.999),
    }
    print_header("A million points: time over the plain expanding track's", "input", "time")
    default_time = measure_seconds(lambda: pls.track(t, z).stderr)
    for name, call in calls.items():
        print_row(name, format_ratio(measure_seconds(lambda: call().stderr, 0.3) / default_time))

    print_header("1,000 groups, fading, as a table", "polylsq", "polars-ols")
    polylsq_time = measure_seconds(
        lambda: pls.track("x", "y", half_life=50_000, data=frame, by="key").table()
    )
    print_row(
        format_duration(polylsq_time),
        format_ratio(
            measure_seconds(lambda: track_with_polars_ols(frame, HALF_LIFE, "key")) / polylsq_time
        ),
    )


def measure_long_run_error():
    t, z = generate_sinusoid(100 * MILLION)
    z += 1e4
    t += 1.8e9
    print_header(
        "After 100 million steps on one thread, at Unix times and readings of 10,000",
        *("memory", "worst error of the last state, in standard errors"),
    )
    for half_life in (None, HALF_LIFE, MILLION // 10):
        name = f"half-life {half_life:,}" if half_life else "expanding"
        print_row(name, f"{check_track(t, z, half_life, threads=1):.0e}")


def measure_pipe_latency(lines):
    """The median latency from writing a line to a pipe to reading its output line."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "track", "-"], text=True, bufsize=1, **pipes) as child:
        latencies = []
        child.stdin.write("".join(lines[:2]))
        for _ in range(2):
            child.stdout.readline()
        for line in lines[2:]:
            start = time.perf_counter()
            child.stdin.write(line)
            assert child.stdout.readline().startswith(line.rstrip())
            latencies.append(time.perf_counter() - start)
        child.communicate()
    return statistics.median(latencies)


def measure_commands():
    print_header(
        "Whole processes, CSV to CSV, fading",
        *("rows", "`polylsq track`", "memory", "from a pipe", "memory", "polars-ols script"),
    )
    with tempfile.TemporaryDirectory() as directory:
        source, target = Path(directory, "in.csv"), Path(directory, "out.csv")
        options = ["--half-life", HALF_LIFE, "-o", target]
        piped = ["sh", "-c", 'cat "$0" | "$@"', source, *COMMAND, "track", "-", *options]
        for n in (MILLION, 1000):
            t, z = generate_sinusoid(n)
            pl.DataFrame({"x": t, "y": z}).write_csv(source)
            cells = []
            for command in (piped, [*COMMAND, "track", source, *options]):
                _, polylsq_time, megabytes = measure_process(command, 3)
                last = pl.read_csv(target)[-1, 2:8].to_numpy().reshape(2, 3)
                check_last_state(t, z, *last, HALF_LIFE)
                cells[:0] = format_duration(polylsq_time), f"{megabytes:.0f} MB"
            baseline_time = measure_process(
                [sys.executable, "-c", BASELINE_SCRIPT, source, target], 3
            )[1]
            print_row(f"{n:,}", *cells, format_ratio(baseline_time / polylsq_time))

        print_header("Latency", "of", "time")
        lines = source.read_text().splitlines(keepends=True)
        print_row(
            "the answer to one line of a live pipe",
            format_duration(measure_pipe_latency(lines[:300])),
        )


def main():
    print_headline()
    compare_with_baselines()
    measure_updates()
    measure_options_and_inputs()
    measure_long_run_error()
    measure_commands()
