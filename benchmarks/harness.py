"""Timing, memory measurement and Markdown table output for the benchmark suites."""

import ctypes
import gc
import itertools
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # for the exact oracle

PEERS = [
    *("scipy", "statsmodels", "scikit-learn", "pandas", "polars", "polars-ds", "polars-ols"),
    *("duckdb", "xarray", "filterpy", "astropy", "odrpack"),
]
COMMAND = [str(Path(sys.executable).with_name("polylsq"))]


def measure_seconds(call, budget=1.0, max_seconds=8):
    """The minimum time of one call, over as many rounds as fit in `budget` seconds.

    The first call may compile a kernel, so a second always runs. Page faults slow the first calls,
    so at least three rounds run, unless `max_seconds` have passed.
    """
    start = time.perf_counter()
    call()
    best = time.perf_counter() - start
    calls_per_round = max(1, int(0.005 / best))
    for round_count in itertools.count(1):
        timeout = budget if round_count >= 3 else max_seconds
        if round_count > 1 and time.perf_counter() - start > timeout:
            break
        round_start = time.perf_counter()
        for _ in range(calls_per_round):
            call()
        best = min(best, (time.perf_counter() - round_start) / calls_per_round)
    return best


def measure_time_ratio(call, baseline, budget=1.0):
    """The ratio of minimum times, interleaved so that drift in the machine's speed cancels."""
    timings = [
        (measure_seconds(call, budget / 8), measure_seconds(baseline, budget / 8)) for _ in range(4)
    ]
    return min(call_time for call_time, _ in timings) / min(
        baseline_time for _, baseline_time in timings
    )


def measure_peak_megabytes(call):
    """The call's result and its peak increase in resident memory (NaN without Linux and glibc)."""
    if platform.libc_ver()[0] != "glibc":
        return call(), float("nan")
    measure_resident_megabytes()
    Path("/proc/self/clear_refs").write_text("5")
    before = _read_peak_kilobytes("self")
    return call(), (_read_peak_kilobytes("self") - before) / 1000


def measure_resident_megabytes():
    """The resident memory, after freed memory is returned to the system."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss / 1024 / 1000


def measure_working_megabytes(call):
    """The call's result, and its peak memory beyond what that result keeps."""
    call()  # loading the kernels is timed in `startup`
    resident = measure_resident_megabytes()
    result, peak = measure_peak_megabytes(call)
    return result, max(peak - max(measure_resident_megabytes() - resident, 0), 0)


def _read_peak_kilobytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def measure_process(arguments, rounds=5, env=None):
    """The output, minimum wall time and peak resident megabytes of a subprocess."""
    # Use a small parent, because a child's peak starts at the size of the process that forked it.
    wrapper_script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True); elapsed = time.perf_counter() - start;"
        "print(elapsed, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    times = []
    for _ in range(rounds):
        command = [sys.executable, "-c", wrapper_script, *map(str, arguments)]
        result = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | (env or {})
        )
        assert result.returncode == 0, result.stderr
        output, _, measured = result.stdout.rstrip().rpartition("\n")
        times.append(float(measured.split()[0]))
    peak = int(measured.split()[1]) / (1e6 if sys.platform == "darwin" else 1e3)
    return output, min(times), peak


def count_correct_digits(actual, exact):
    """The correct digits of the least accurate value; 16 means correctly rounded."""
    error = np.max(np.abs(np.asarray(actual, float) / exact - 1))
    return float(np.clip(-np.log10(max(error, 1e-16)), 0, 16))


def format_duration(value):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if value >= size or unit == "µs":
            return f"{float(f'{value / size:.3g}'):g} {unit}"
    raise AssertionError


def format_ratio(value):
    return f"{value:.2f}×" if value < 3 else f"{value:.1f}×" if value < 20 else f"{value:.0f}×"


def print_header(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main():
    import llvmlite.binding as llvm

    memory = psutil.virtual_memory().total / 2**30
    print(
        f"{psutil.cpu_count()} cores ({llvm.get_host_cpu_name()}), {memory:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}, NumPy {np.__version__}\n"
    )
    print("Peers:", ", ".join(f"{name} {version(name)}" for name in PEERS))


print_headline = main
