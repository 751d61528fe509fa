"""The printed form of detection limits."""

import math

import numpy as np

from polylsq._core.dataset import Array, Batch, Floats
from polylsq._output.formatting import (
    Page,
    Rows,
    format_number,
    insert_ellipsis_row,
    select_head_and_tail,
    truncate_text,
)
from polylsq._output.tables import format_series_cells, prefix_series_subset
from polylsq._regression.calibration.limits import LIMIT_NAMES, LimitOptions, LimitStatus

_LOW_SLOPE = (
    "the slope is too low or too uncertain for the noise; measure more standards or replicates"
)
_BELOW_RANGE = (
    "every limit is below the lowest standard, so the curve and the noise are extrapolated; "
    "add blanks and lower standards"
)
EXPLANATIONS: dict[str, str] = {
    LimitStatus.NO_DEGREES_OF_FREEDOM: (
        "the fit has no degrees of freedom to estimate the noise; add standards, or give sigma"
    ),
    LimitStatus.NO_BLANK_VARIANCE: (
        "the fit gives a blank no positive, finite variance; add measured blanks, and fit with "
        'weights="auto"'
    ),
    LimitStatus.NO_POSITIVE_X: "no standard has x > 0; fit the response to a positive amount",
    LimitStatus.FLAT: "the curve is flat, so no limit exists",
    LimitStatus.TURNING_POINT: (
        "the curve turns between x = 0 and the lowest standard, so it does not describe a blank; "
        "add blanks, or lower the degree"
    ),
    LimitStatus.NO_CRITICAL_VALUE: f"the curve never leaves the band of a blank: {_LOW_SLOPE}",
    LimitStatus.NO_LIMITS: f"no detection or quantification limit exists: {_LOW_SLOPE}",
    LimitStatus.NO_DETECTION_LIMIT: f"no detection limit exists: {_LOW_SLOPE}",
    LimitStatus.NO_QUANTIFICATION_LIMIT: f"no quantification limit exists: {_LOW_SLOPE}",
    LimitStatus.ABOVE_RANGE: "a limit is above the highest standard, so it is extrapolated",
}


class DetectionLimitsPage(Page):
    """One fit has a row for each limit, and a batch has a row for each series."""

    def __init__(
        self, limits: Floats, status: Array, options: LimitOptions, x_name: str, batch: Batch,
        lowest_x: Floats, all_rows: bool,
    ) -> None:  # fmt: skip
        self.limits, self.status, self.options = limits, status, options
        self.x_name, self.batch = truncate_text(x_name), batch
        self.is_below_range = (limits < lowest_x).all(axis=0)
        self.series = np.arange(len(status)) if all_rows else select_head_and_tail(len(status))
        if batch.shape:
            self.header, self.key_cells = format_series_cells(batch, self.series)
            self.label_column_count = len(self.header)

    def format_title(self) -> str:
        options = (f"{name} = {format_number(v)}" for name, v in self.options._asdict().items())
        return f"Limits of {self.x_name} ({', '.join(options)})"

    def list_result_warnings(self) -> list[str]:
        texts = self.status.astype(np.dtypes.StringDType())
        masks = {text: np.strings.find(texts, str(s)) >= 0 for s, text in EXPLANATIONS.items()}
        masks[_BELOW_RANGE] = self.is_below_range
        return [
            prefix_series_subset(self.batch, mask, text)
            for text, mask in masks.items()
            if mask.any()
        ]

    def build_rows(self) -> Rows:
        names = [name.replace("_", " ") for name in LIMIT_NAMES]
        cells = [list(map(_format_limit, row)) for row in self.limits.T[self.series].tolist()]
        if not self.batch.shape:
            return [["limit", self.x_name], *zip(names, cells[0], strict=True)]
        notes = format_notes(self.status[self.series].tolist())
        rows = [
            [*keys, *values, note]
            for keys, values, note in zip(self.key_cells, cells, notes, strict=True)
        ]
        return [[*self.header, *names, ""], *insert_ellipsis_row(rows, len(self.status))]


def format_notes(statuses: list[str]) -> list[str]:
    """The cells of a last, left-aligned column, which are empty for the status "ok"."""
    notes = ["" if status == "ok" else status for status in statuses]
    width = max(map(len, notes), default=0)
    return [note.ljust(width) for note in notes]


def _format_limit(limit: float) -> str:
    return "none" if math.isnan(limit) else format_number(limit, 4)
