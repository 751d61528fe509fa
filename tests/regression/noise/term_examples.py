"""Synthetic series with a trend, a sinusoid and a covariate, and the rates of their fits."""

import numpy as np
from scipy.signal import lfilter
from scipy.stats import t as student_t

import polylsq as pls

PERIOD = 12
TRUE_COEF = {"trend": 8.0, "sine": 2.0, "covariate": 0.5}
NOISE_KINDS = ("independent", "ar0.6", "ar0.9", "heteroscedastic")


def create_noise(rng, kind, shape):
    """Noise of about unit variance along the first axis."""
    if kind == "heteroscedastic":
        return (np.linspace(0.1, 1.7, shape[0]) * rng.normal(size=shape).T).T
    rho = 0 if kind == "independent" else float(kind.removeprefix("ar"))
    innovations = rng.normal(size=(shape[0] + 200, *shape[1:])) * np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], innovations, axis=0)[200:]


def create_series(rng, kind, shape, period=PERIOD):
    """Return t, a white covariate and y."""
    t, z = np.arange(float(shape[0])), rng.normal(size=shape[0])
    signal = TRUE_COEF["trend"] * t / len(t) + TRUE_COEF["covariate"] * z
    signal += TRUE_COEF["sine"] * np.sin(2 * np.pi * t / period)
    return t, z, (signal + create_noise(rng, kind, shape).T).T


def build_design(t, z, period=PERIOD):
    phase = 2 * np.pi * t / period
    return np.column_stack([np.ones(len(t)), t, np.sin(phase), np.cos(phase), z])


def measure_rates(kind, row_count, trial_count, period=PERIOD):
    """The rate of degree 1 in automatic fits, and each coefficient's 95% coverage."""
    t, z, y = create_series(np.random.default_rng(1), kind, (row_count, trial_count), period)
    fitted = pls.fit(t, y, period=period, covariates={"z": z})
    truth = np.array(list(TRUE_COEF.values())) / [row_count, 1, 1]
    columns, dof = [1, -3, -1], fitted._solution.error_dof[:, None]
    limits = student_t.ppf(0.975, dof) * fitted.stderr[:, columns]
    is_covered = abs(fitted.coef[:, columns] - truth) <= limits
    coverage = dict(zip(TRUE_COEF, is_covered.mean(axis=0), strict=True))
    return {"degree": (fitted.degree == 1).mean()} | coverage
