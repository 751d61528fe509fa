"""Synthetic panels whose noise depends on a covariate, and the rates of their fits."""

import numpy as np
from scipy.stats import t as student_t
from term_examples import create_noise

import polylsq as pls

SLOPE = 0.5


def create_panel(rng, kind, level_count, time_count, series_count):
    """Return t, the covariates, the true mean, the noise's standard deviation, and y."""
    t = np.tile(np.arange(float(time_count)), level_count)
    levels, load = np.arange(level_count).repeat(time_count), rng.uniform(size=len(t))
    sigmas = {"level": 4 ** (levels / (level_count - 1)), "load": 4**load}.get(kind, t * 0 + 1)
    shape = time_count, level_count, series_count
    noise = create_noise(rng, kind if kind.startswith("ar") else "independent", shape)
    if kind == "heavy":
        noise = rng.standard_t(4, shape)
    mean = SLOPE * t + levels + load
    y = mean[:, None] + sigmas[:, None] * noise.swapaxes(0, 1).reshape(len(t), -1)
    return t, {"site": np.char.mod("s%03d", levels), "load": load}, mean, sigmas, y


def measure_rates(kind, level_count, time_count, series_count):
    """How often each dependence is detected at degree 1, and the coverage of 95% intervals."""
    rng = np.random.default_rng(1)
    t, covariates, mean, sigmas, y = create_panel(rng, kind, level_count, time_count, series_count)
    fitted = pls.fit(t, y, 1, covariates=covariates, errors="auto")
    solution = fitted._solution
    limits = student_t.ppf(0.975, solution.error_dof[:, None]) * fitted.stderr[:, [1, -2]]
    is_covered = abs(fitted.coef[:, [1, -2]] - [SLOPE, level_count - 1]) <= limits
    band = fitted.predict({"x": t, **covariates}, band="prediction")
    new_y = mean + sigmas * rng.normal(size=y.T.shape)
    is_inside = (band.low < new_y) & (new_y < band.high)
    return {
        "variance": (solution.noise_model.variance_inputs > 0).mean(),
        "clustered": (solution.noise_model.cluster_inputs > 0).mean(),
        "slope": is_covered[:, 0].mean(),
        "level": is_covered[:, 1].mean(),
        "quiet": is_inside[:, sigmas <= np.quantile(sigmas, 0.2)].mean(),
        "noisy": is_inside[:, sigmas >= np.quantile(sigmas, 0.8)].mean(),
    }
