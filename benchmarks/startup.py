"""Process times on the demo file, which are dominated by imports."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import COMMAND, format_duration, measure_process, print_header, print_row

NUMPY_SCRIPT = """
import sys, numpy as np
x, y = np.loadtxt(sys.argv[1], skiprows=1, unpack=True)
print(np.polyfit(x, y, 2)[::-1].tolist())
"""
STATSMODELS_SCRIPT = """
import sys, numpy as np, pandas as pd, statsmodels.api as sm
frame = pd.read_csv(sys.argv[1], sep=" ")
result = sm.OLS(frame.y, np.vander(frame.x, 3, True)).fit()
print(result.summary().tables[1])
print(result.params.tolist())
"""
PYTHON = [sys.executable, "-c"]


def write_demo_file(directory):
    example = Path(__file__).parents[1] / "examples" / "noisy_parabola.py"
    path = Path(directory, "data.txt")
    path.write_text(measure_process([sys.executable, example], 1)[0] + "\n")
    return path


def print_times(title, commands, rounds):
    """Print the best time of each command, and its ratio to the first. Rounds are interleaved."""
    print_header(title, "process", "time", "relative to the first")
    samples = [
        [measure_process(command, 1)[1] for command in commands.values()] for _ in range(rounds)
    ]
    times = np.min(samples, axis=0)
    for name, time in zip(commands, times, strict=True):
        print_row(name, format_duration(time), f"{time / times[0]:.2f}×")


def print_headline():
    with tempfile.TemporaryDirectory() as directory:
        data = write_demo_file(directory)
        fit_command = [*COMMAND, "fit", data, "-d", "2"]
        coef = json.loads(measure_process([*fit_command, "--json"], 1)[0])["coef"]
        for script in (NUMPY_SCRIPT, STATSMODELS_SCRIPT):
            output = measure_process([*PYTHON, script, data], 1)[0]
            np.testing.assert_allclose(coef, json.loads(output.splitlines()[-1]), rtol=1e-11)
        commands = {
            "`numpy.loadtxt` and `polyfit`": [*PYTHON, NUMPY_SCRIPT, data],
            "`polylsq fit -d 2`": fit_command,
        }
        print_times("Start-up, on the demo file", commands, 30)


def measure_other_processes():
    with tempfile.TemporaryDirectory() as directory:
        data = write_demo_file(directory)
        fit_command = [*COMMAND, "fit", data]
        first_fit = "import polylsq; fit = polylsq.fit([0, 1, 2], [1, 2, 4], 1)"
        commands = {
            "`import numpy`": [*PYTHON, "import numpy"],
            "`import polylsq`, and a first fit": [*PYTHON, first_fit],
            "the same, and its report": [*PYTHON, f"{first_fit}; print(fit)"],
            "`polylsq --help`": [*COMMAND, "--help"],
            "`polylsq fit`, with an automatic degree": fit_command,
            "with `-d 2 --at 1`": [*fit_command, "-d", "2", "--at", "1"],
            "with `-d 2 --plot`": [*fit_command, "-d", "2", "--plot", Path(directory, "fit.png")],
            "`polylsq smooth`": [*COMMAND, "smooth", data, "--window", "11"],
            "a fit with pandas and statsmodels": [*PYTHON, STATSMODELS_SCRIPT, data],
        }
        print_times("Other processes", commands, 3)


def main():
    print_headline()
    measure_other_processes()
