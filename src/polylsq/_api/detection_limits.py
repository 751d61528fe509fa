"""`DetectionLimits`, the result of `Fit.compute_detection_limits`, and the checks of that call."""

from typing import Any

lazy import polars as pl

from polylsq._api.json_values import to_json_object
from polylsq._core.dataset import Array, Floats
from polylsq._core.errors import DataError
from polylsq._core.libraries import convert_frame
from polylsq._core.transforms import restore_values
from polylsq._core.validation import parse_integer, parse_real
from polylsq._output.report.detection_limits import EXPLANATIONS, DetectionLimitsPage
from polylsq._output.tables import build_column, build_series_columns, join_columns
from polylsq._regression.calibration.limits import (
    LIMIT_NAMES,
    LimitOptions,
    LimitStatus,
    compute_limits,
)
lazy from polylsq._api.fit import Fit

_KINDS_WITH_BLANK_VARIANCE = ("equal", "sigma", "auto")
_REFUSED_STATUSES = (
    LimitStatus.NO_DEGREES_OF_FREEDOM,
    LimitStatus.NO_BLANK_VARIANCE,
    LimitStatus.NO_POSITIVE_X,
)


class UndefinedLimitsError(DataError):
    """The fit does not describe a blank, so its detection limits are undefined."""

    __module__ = "polylsq"


class DetectionLimits:
    """The lowest amounts that a calibration can detect and quantify, in the units of x.

    Each is a plain number for one fit, and an array for a batch. A limit that does not exist is
    NaN, and `status` says so.
    """

    __module__ = "polylsq"
    __slots__ = ("_batch", "_limits", "_lowest_x", "_metadata", "_options", "_status")

    def __init__(self, limits: Floats, status: Array, options: LimitOptions, fit: Fit) -> None:
        self._limits, self._status, self._options = limits, status, options
        self._metadata, self._batch, solution = fit._metadata, fit._batch, fit._solution
        lowest = solution.equations.anchor + solution.x_offsets[:, 0]
        self._lowest_x = restore_values(solution.model.x_transform, lowest)

    @property
    def critical_value(self) -> Any:
        """The x that the result for a blank exceeds with the probability `alpha`."""
        return self._reshape(self._limits[0])

    @property
    def detection_limit(self) -> Any:
        """The x whose result is below the critical value with the probability `beta`."""
        return self._reshape(self._limits[1])

    @property
    def quantification_limit(self) -> Any:
        """The x that is `k` times the half-width of its own two-sided 1 - `alpha` interval."""
        return self._reshape(self._limits[2])

    @property
    def status(self) -> Any:
        """Either "ok", or which limit is absent or above the calibrated range."""
        return self._reshape(self._status)

    def table(self) -> Any:
        """A row per series, keys first, in the frame library that the data came in."""
        return convert_frame(self.to_polars(), self._metadata.library)

    def to_polars(self) -> pl.DataFrame:
        """`table`, always as a Polars frame."""
        columns = zip((*LIMIT_NAMES, "status"), (*self._limits.copy(), self._status), strict=True)
        results = pl.DataFrame([build_column(*column) for column in columns])
        return join_columns(build_series_columns(self._batch), results)

    def to_dict(self) -> dict[str, Any]:
        """The members and the options as JSON-compatible values, as in `Fit.to_dict`."""
        members = {name: getattr(self, name) for name in (*LIMIT_NAMES, "status")}
        return to_json_object(members | self._options._asdict(), self._batch)

    def to_string(self) -> str:
        """The report with every series. `repr` abbreviates a long one."""
        return self._build_page(all_rows=True).format_text()

    def __repr__(self) -> str:
        return self._build_page().format_text()

    def _repr_html_(self) -> str:
        return self._build_page().format_html()

    def _build_page(self, all_rows: bool = False) -> DetectionLimitsPage:
        return DetectionLimitsPage(
            self._limits, self._status, self._options, self._metadata.x_name, self._batch,
            self._lowest_x, all_rows,
        )  # fmt: skip

    def _reshape(self, values: Array) -> Any:
        return values.reshape(self._batch.shape).copy() if self._batch.shape else values.item()


def compute_detection_limits(
    fit: Fit, alpha: Any, beta: Any, k: Any, replicates: Any
) -> DetectionLimits:
    options = _parse_options(alpha, beta, k, replicates)
    _check_blank_is_defined(fit)
    limits, status = compute_limits(fit._solution, options, fit._get_default_sigma())
    if not fit._batch.shape and status[0] in _REFUSED_STATUSES:
        raise UndefinedLimitsError(f"detection limits are undefined: {EXPLANATIONS[status[0]]}")
    return DetectionLimits(limits, status, options, fit)


def describe_further_inputs(fit: Fit) -> str | None:
    """What makes the fit more than a curve in one variable, to follow "the fit has"."""
    if fit._metadata.predictors:
        return f"the inputs {fit.input_names}"
    return "a period" if fit._solution.model.periods else None


def _parse_options(alpha: Any, beta: Any, k: Any, replicates: Any) -> LimitOptions:
    options = LimitOptions(
        parse_real(alpha, "alpha"),
        parse_real(beta, "beta"),
        parse_real(k, "k"),
        parse_integer(replicates, "replicates", 1),
    )
    # The quantiles take the level 1 - 2·alpha, which rounds to 1 for a much lower probability.
    if not 1e-12 <= options.alpha < 0.5:
        raise ValueError(f"alpha must be at least 1e-12 and below 0.5, such as 0.05, not {alpha!r}")
    if not 1e-12 <= options.beta <= 0.5:
        raise ValueError(f"beta must be from 1e-12 to 0.5, such as 0.05, not {beta!r}")
    if options.k < 1:
        raise ValueError(f"k must be at least 1, such as 3 for a precision of 33%, not {k!r}")
    return options


def _check_blank_is_defined(fit: Fit) -> None:
    model, noise, prefix = fit._solution.model, fit._metadata.noise, "detection limits need"
    if inputs := describe_further_inputs(fit):
        raise UndefinedLimitsError(
            f"{prefix} a curve in one variable, but the fit has {inputs}, so x = 0 does not define "
            "a blank; fit the response to the amount alone"
        )
    if fit._metadata.x_axis.kind != "number":
        raise UndefinedLimitsError(
            f"{prefix} a blank at x = 0, but {fit._metadata.x_name!r} holds dates or durations; "
            "fit the response to a numeric amount"
        )
    if model.x_transform not in (None, "sqrt"):
        raise UndefinedLimitsError(
            f"{prefix} a blank at x = 0, where x_transform={model.x_transform!r} is undefined; "
            "fit the low standards without x_transform"
        )
    if noise.kind not in _KINDS_WITH_BLANK_VARIANCE:
        raise UndefinedLimitsError(
            f"{prefix} a positive variance for a blank, which a fit with {noise} does not define; "
            'fit with weights="auto" (--weights auto)'
        )
