"""What the report of `smooth` adds to that of any sequence: warnings about its residuals."""

import numpy as np

from polylsq._core.dataset import Array, Batch
from polylsq._output.report.settings import format_series_labels
from polylsq._output.sequence import SequenceResult
from polylsq._tracking.diagnostics import Finding, diagnose_smoother

_MAX_LISTED_SERIES = 3
_MESSAGES = {
    Finding.OUTLIERS: (
        "There are outliers{}, which distort the smooth and its chosen settings. "
        'Use loss="bisquare" (--loss bisquare).'
    ),
    Finding.INTERPOLATION: (
        "The smooth nearly interpolates the rows{}: sigma could not be separated from the signal, "
        "so the band is not meaningful. Give sigma (--sigma), or a window (--window)."
    ),
    Finding.HETEROSCEDASTICITY: (
        "The residuals are heteroscedastic{}, so the band is too narrow at some x and too wide at "
        'others. Give weights (--weights) proportional to 1 / variance, or use kernel="tricube" '
        "(--kernel tricube), which estimates the noise in each window."
    ),
}


def compute_findings(result: SequenceResult, threads: int | None) -> Array:
    """A `Finding` for each group and series. Only an automatic Kalman smoother is checked."""
    rows = result.measured_rows or result.sorted_rows
    runs = rows.runs._replace(unit=rows.to_steps(result.model.unit))
    findings = np.zeros((len(runs.bounds) - 1, runs.y.shape[1]), np.int8)
    if "process_noise" in result.chosen_names:
        findings = diagnose_smoother(runs, result.model.degree, result.states, threads)
    return findings.reshape(-1, rows.y.shape[1])


def list_residual_warnings(findings: Array, batch: Batch) -> list[str]:
    warnings = []
    for finding, template in _MESSAGES.items():
        groups, series = np.nonzero(findings == finding)
        if not (count := len(groups)):
            continue
        scope = ""
        if findings.size > 1:
            listed = slice(_MAX_LISTED_SERIES)
            names = format_series_labels(batch, groups[listed], series[listed])
            names += ["..."] * (count > _MAX_LISTED_SERIES)
            scope = f" in {count:,} of {findings.size:,} series ({'; '.join(names)})"
        warnings.append(template.format(scope))
    return warnings
