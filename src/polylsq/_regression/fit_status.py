"""The status of each series of a fit, and its public string."""

import enum

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._kernels.gram import layout as gram_layout
from polylsq._kernels.regression import records


class FitStatus(enum.IntEnum):
    """Whether a series was fitted, or why not."""

    OK = records.OK
    BAD_VALUE = records.BAD_VALUE
    TOO_FEW_POINTS = records.TOO_FEW_POINTS
    TOO_FEW_DISTINCT = records.TOO_FEW_DISTINCT
    ILL_CONDITIONED = records.ILL_CONDITIONED
    TOO_FEW_TO_CHOOSE = records.TOO_FEW_TO_CHOOSE
    UNCHECKED_DEGREE = records.UNCHECKED_DEGREE
    COLLINEAR = gram_layout.COLLINEAR
    NOT_ROBUST = gram_layout.COLLINEAR + 1  # set in Python, not by the kernel
    NOT_MONOTONIC = enum.auto()
    NOT_CONVERGED = enum.auto()
    TOO_FEW_FOR_WEIGHTS = enum.auto()

    @property
    def text(self) -> str:
        """The public status string."""
        return STATUS_TEXTS[self]


STATUS_TEXTS = {
    FitStatus.OK: "ok",
    FitStatus.BAD_VALUE: "bad value",
    FitStatus.TOO_FEW_POINTS: "too few points",
    FitStatus.TOO_FEW_DISTINCT: "too few distinct x",
    FitStatus.ILL_CONDITIONED: "ill-conditioned",
    FitStatus.TOO_FEW_TO_CHOOSE: "too few points to choose a degree",
    FitStatus.UNCHECKED_DEGREE: "degree too high to choose from moments",
    FitStatus.COLLINEAR: "collinear terms",
    FitStatus.NOT_ROBUST: "too few points for a robust fit",
    FitStatus.NOT_MONOTONIC: "no monotonic curve",
    FitStatus.NOT_CONVERGED: "not converged",
    FitStatus.TOO_FEW_FOR_WEIGHTS: "too few points for automatic weights",
}


def mark_failed(table: Floats, series: Array, status: Array | int) -> None:
    """Clear the solution records that `series` selects, as the kernels do."""
    table[series, records.SSR :], table[series, records.STATUS] = np.nan, status
    table[series, records.IS_SSR_INACCURATE : records.SSR] = 0, -1, -1, 0
