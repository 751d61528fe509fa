"""The residuals that a plot can show: raw, weighted or relative."""

import numpy as np

from polylsq._core.dataset import Floats, Points
from polylsq._core.errors import DataError
from polylsq._core.validity import compute_relative_sigma
from polylsq._output.plot.axis import NumberAxis
from polylsq._output.plot.elements import PlotRows
from polylsq._regression.residuals import mark_exact_fits
from polylsq._regression.solving import Solution

RESIDUAL_LABELS = {
    "raw": "residual",
    "weighted": "weighted\nresidual",
    "relative": "relative\nresidual (%)",
}


def choose_residual_kind(solution: Solution, rows: PlotRows, kind: str | None) -> str:
    """Check `kind`, or choose the one whose scatter is constant under the fit's assumptions."""
    noise, cause = solution.noise, None
    if noise.is_per_row and rows.w is None:
        cause = f"the fit had {noise}, so residuals='weighted' needs {noise.option_name} again"
    elif solution.model.has_x_errors and rows.sigma_x is None:
        cause = "the fit had a sigma_x per point, so residuals='weighted' needs sigma_x again"
    elif not noise.is_known and mark_exact_fits(solution, None)[0]:
        cause = "the fit is exact, so residuals='weighted' has no sigma to divide by"
    if kind == "weighted" and cause:
        raise DataError(f"{cause}; otherwise use residuals='raw'")
    if kind:
        return kind
    if (noise.is_weighted or solution.model.has_x_errors) and not cause:
        return "weighted"
    return "relative" if solution.model.y_transform in ("log", "log10") else "raw"


def interpolate_noise(solution: Solution, at: Floats, x: Floats, w: Floats) -> Floats:
    """The sigma or weight at `at`, from a standard deviation that is linear between the rows."""
    power = 1 if solution.noise.is_known else -0.5
    return np.asarray(np.interp(at, x, w**power) ** (1 / power))


@np.errstate(all="ignore")
def compute_deviations(kind: str, values: Floats, fitted: Floats) -> Floats:
    """The raw or relative distance of `values` from the curve, both in the caller's units."""
    return 100 * (values - fitted) / np.abs(fitted) if kind == "relative" else values - fitted


@np.errstate(all="ignore")
def convert_residuals(
    kind: str, solution: Solution, y_axis: NumberAxis, rows: PlotRows, points: Points
) -> Floats:
    """`rows` and `points` are on the scales of the fit."""
    sign = -1 if y_axis.has_pole else 1  # a reciprocal reverses the order
    if kind == "weighted" and rows.distance is not None:
        return sign * rows.distance
    if kind == "weighted":
        ratios = solution.noise_model.compute_noise_ratios(points, None)
        if solution.noise.is_weighted:
            values = rows.x if rows.w is None else rows.w
            ratios = ratios * compute_relative_sigma(solution.noise, values)
        return np.ravel(sign * rows.residual / (solution.prediction_sigma[0] * ratios))
    if kind == "none" or (kind == "raw" and not y_axis.transform):
        return rows.residual
    return compute_deviations(kind, y_axis.restore(rows.y), y_axis.restore(rows.y - rows.residual))
