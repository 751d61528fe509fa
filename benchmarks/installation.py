"""Builds and installs the wheel, and compares each feature's first run with a later run."""

import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from harness import format_duration, format_ratio, measure_process, print_header, print_row

CHECKOUT = Path(__file__).resolve().parents[1]
ROUNDS = 3
# `-c` marks Python code. The others are arguments of the command.
FEATURES = {
    "`fit` in Python": "-c import polylsq; print(polylsq.fit([0, 1, 2], [1, 2, 4], 1).coef)",
    "`polylsq fit -d 2`": "fit {data} -d 2",
    "automatic degree": "fit {data}",
    "`--loss huber`": "fit {data} -d 2 --loss huber",
    "`--at` and `--plot`": "fit {data} -d 2 --at 1 --plot {directory}/fit.png",
    "`--period`": "fit {data} -d 2 --period 3",
    "`--knot-count` and `--monotonic`": "fit {data} --knot-count 2 --monotonic increasing",
    "`--sigma-x`": "fit {data} -d 2 --sigma 4 --sigma-x 0.01",
    "`--weights auto` and `--report`": "fit {data} -d 2 --weights auto --report {directory}/r.html",
    "`polylsq smooth`": "smooth {data}",
    "`smooth --window`": "smooth {data} --window 501",
    "`smooth --kernel tricube`": "smooth {data} --kernel tricube --window-fraction 0.3",
    "`polylsq track`": "track {data} -y y --step 1 -d 1",
}


def build_wheel(directory):
    """The wheel's path, and its build time, which includes installing the build dependencies."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", directory]
    subprocess.run([*command, CHECKOUT], check=True)
    return next(directory.glob("*.whl")), time.perf_counter() - start


def install_wheel(wheel, directory):
    """The interpreter of a new environment with the wheel."""
    venv.create(directory / "environment", with_pip=True)
    python = directory / "environment" / "bin" / "python"
    subprocess.run([python, "-I", "-m", "pip", "install", "--quiet", wheel], check=True)
    return python


def measure_first_and_later_run(command):
    """The best times with empty caches, including Matplotlib's, and with the caches of one run."""
    first_times, later_times = [], []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as caches:
            kernel_cache = Path(caches, "kernels")
            environment = {"POLYLSQ_CACHE_DIR": str(kernel_cache), "MPLCONFIGDIR": caches}
            environment |= {"PYTHONPATH": "", "PYTHONPYCACHEPREFIX": ""}
            first_output, first_time, _ = measure_process(command, 1, environment)
            later_output, later_time, _ = measure_process(command, 1, environment)
            assert first_output == later_output
            assert not kernel_cache.exists(), f"{command} compiled a kernel"
        first_times.append(first_time)
        later_times.append(later_time)
    return min(first_times), min(later_times)


def print_first_runs(python, directory):
    data = directory / "data.txt"
    example = CHECKOUT / "examples" / "noisy_parabola.py"
    data.write_text(measure_process([python, example], 1)[0] + "\n")
    print_header("First run after `pip install`", "feature", "first run", "later run", "ratio")
    for name, arguments in FEATURES.items():
        if arguments.startswith("-c"):
            command = [python, *arguments.split(maxsplit=1)]
        else:
            words = [word.format(data=data, directory=directory) for word in arguments.split()]
            command = [python.with_name("polylsq"), *words]
        times = measure_first_and_later_run(command)
        print_row(name, *map(format_duration, times), format_ratio(times[0] / times[1]))


def print_headline():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        wheel, build_time = build_wheel(directory)
        print_first_runs(install_wheel(wheel, directory), directory)
        size = wheel.stat().st_size / 1e6
        print(f"\nThe wheel has {size:.1f} MB, and takes {format_duration(build_time)} to build.")


def main():
    print_headline()
