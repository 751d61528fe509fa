"""Track synthetic accelerating targets at degrees from 1 to 2, and compare the errors.

Prints the errors of predicting one second ahead. Given a directory, also saves a plot there.
"""

import sys
from pathlib import Path

import numpy as np

import polylsq as pls

SIGMA, ACCELERATION, WINDOW, SAMPLE_COUNT = 5.0, 0.8, 8, 200_000

t = np.arange(SAMPLE_COUNT, dtype=float)
z = ACCELERATION / 2 * t**2 + np.random.default_rng(7).normal(0, SIGMA, SAMPLE_COUNT)
truth = ACCELERATION / 2 * (t + 1) ** 2


def compute_errors(fraction):
    """The measured RMS error, then the stderr, bias and RMS error that the track reports."""
    track = pls.track(
        t, z, 2, window=WINDOW, sigma=SIGMA, bound=ACCELERATION, fractions=fraction, ahead=1
    )
    measured = np.sqrt(np.mean((track.state[WINDOW:, 0] - truth[WINDOW:]) ** 2))
    return measured, track.stderr[-1, 0], track.bias[-1, 0], track.rmse[-1, 0]


def save_plot(output_directory):
    from matplotlib.figure import Figure

    fractions = np.linspace(0, 1, 21)
    measured, stderr, bias, rmse = np.transpose(
        [compute_errors(fraction) for fraction in fractions]
    )
    best_fraction = pls.fit(t[:WINDOW], z[:WINDOW], 2, sigma=SIGMA, bound=ACCELERATION).fractions[
        -1
    ]
    figure = Figure((7, 4), layout="constrained")
    ax = figure.subplots()
    ax.plot(1 + fractions, rmse, color="#c62828", label="rmse")
    ax.plot(1 + fractions, measured, "o", ms=4, color="#3b6ea5", label="measured RMS error")
    ax.plot(1 + fractions, stderr, "--", color="#555555", label="stderr")
    ax.plot(1 + fractions, bias, ":", color="#555555", label="bias")
    ax.plot(
        1 + best_fraction,
        compute_errors(None)[0],
        "k*",
        ms=13,
        label=f"chosen by bound: {1 + best_fraction:.2f}",
    )
    ax.set(xlabel="degree", ylabel="error one second ahead (m)", ylim=(0, None))
    ax.legend(loc="lower left", frameon=False)
    figure.savefig(output_directory / "fraction.png", dpi=90)


if __name__ == "__main__":
    for name, top_fraction in (("degree 1", 0), ("best fraction", None), ("degree 2", 1)):
        measured, *_, reported = compute_errors(top_fraction)
        print(f"{name:<14} measured {measured:.2f} m, reported {reported:.2f} m")
    if len(sys.argv) > 1:
        save_plot(Path(sys.argv[1]))
