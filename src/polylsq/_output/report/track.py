"""What the report of `track` adds to that of any sequence: the lag warning."""

import numpy as np

from polylsq._core.dataset import Array
from polylsq._core.sequences import Tracking
from polylsq._output.formatting import escape_unprintable
from polylsq._output.sequence import SequenceResult
lazy from polylsq._output.tables import format_series_names
lazy from polylsq._tracking.lag import detect_lag

_MAX_LISTED_SERIES = 3


def format_series_titles(result: SequenceResult, runs: Array, columns: Array) -> list[str]:
    """The group and the label of each series or axis; empty if the result has only one."""
    sorted_rows, parts = result.measured_rows or result.sorted_rows, []
    if sorted_rows.keys is not None:
        parts.append(format_series_names(sorted_rows.batch, runs))
    if result.series.shape:
        labels = result.get_series_labels()
        indices = columns if sorted_rows.x.values.ndim == 1 else runs
        parts.append([escape_unprintable(labels[index]) for index in indices])
    return [", ".join(part[k] for part in parts) for k in range(len(runs))]


def list_lag_warnings(result: SequenceResult, tracking: Tracking) -> list[str]:
    if tracking.bound is not None or tracking.fractions is not None:  # their bias is intended
        return []
    rows = result.sorted_rows
    runs = rows.runs._replace(unit=rows.to_steps(result.model.unit))
    has_lag = detect_lag(runs, result.states, rows.to_steps(result.horizon))
    if not (count := int(has_lag.sum())):
        return []
    subject = "The track lags"
    if has_lag.size > 1:
        indices = (index[:_MAX_LISTED_SERIES] for index in np.nonzero(has_lag))
        names = format_series_titles(result, *indices) + ["..."] * (count > _MAX_LISTED_SERIES)
        subject += f" in {count:,} of {has_lag.size:,} series ({'; '.join(names)})"
    return [
        f"{subject}: its innovations are autocorrelated, so stderr understates its error. "
        f"{_recommend_options(result, tracking)}."
    ]


def _recommend_options(result: SequenceResult, tracking: Tracking) -> str:
    automatic = 'process_noise="auto" (--process-noise auto)'
    if result.chosen_names:
        return (
            "Try another degree: 0 or 1 for a rough signal such as a random walk, or a higher one "
            "for a smooth signal. If sigma is given, check that it is not too large"
        )
    if tracking.process_noise is not None:
        return f"Increase the process noise, or use {automatic}"
    if window := tracking.window:
        return f"Shorten the {'window' if window.rows else 'span'}, or replace it by {automatic}"
    if tracking.half_life is not None:
        return f"Shorten the half-life, or replace it by {automatic}"
    return f"Use {automatic}, or limit the memory with a half-life or a window"
