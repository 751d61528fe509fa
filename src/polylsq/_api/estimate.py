"""`Estimate`: values of a curve or of its inverse, with their uncertainty."""

from typing import Any

import numpy as np
lazy import polars as pl

from polylsq._core.errors import DataError
from polylsq._output.estimates import (
    SCALED_MEMBERS,
    EstimateReport,
    Estimates,
    ValueScale,
    compute_bias_members,
    convert_to_axis_type,
    format_times,
    split_inputs,
)
lazy from polylsq._api.json_values import to_json_object
lazy from polylsq._core.dataset import Array, Batch, Metadata, Points
lazy from polylsq._core.libraries import convert_frame
lazy from polylsq._core.model_terms import Order
lazy from polylsq._regression.inference import Band

JSON_MEMBERS = ("at", "value", "stderr", "low", "high", "extrapolated", "status", "band", "level")


class OptionRequiredError(DataError):
    """The call is ambiguous without the keyword argument `option`, for the reason in `cause`."""

    __module__ = "polylsq"

    def __init__(self, cause: str, remedy: str, option: str) -> None:
        super().__init__(cause, remedy, option)
        self.cause, self.option = cause, option

    def __str__(self) -> str:
        return f"{self.cause}; {self.args[1]}"


class Estimate:
    """Values of a curve, each with its standard error and interval.

    The arrays have the axes of the batch, if any, and then those of `at`. For one point of one
    fit they are plain numbers.
    """

    __module__ = "polylsq"
    __slots__ = ("_estimates",)

    def __init__(self, estimates: Estimates) -> None:
        # The query points are copied, because the caller may modify the originals.
        queries = {
            name: (points._replace(values=points.values.copy("K")), axis)
            for name, (points, axis) in estimates.queries.items()
        }
        self._estimates = estimates._replace(queries=queries)

    @property
    def at(self) -> Any:
        """The requested x; for an inverse, the requested y; for an integral, its upper limits.

        If the model has several inputs, it is a dict with the values of each.
        Dates with a zone are in UTC here, and in that zone in `table`.
        """
        if self._estimates.has_named_inputs:
            queries = self._estimates.queries.items()
            return {name: convert_to_axis_type(*query)[()] for name, query in queries}
        return convert_to_axis_type(*self._estimates.at)[()]

    @property
    def value(self) -> Any:
        return self._reshape(self._estimates.get_member("value"))

    @property
    def stderr(self) -> Any:
        """The standard error of `value`. For a time, it is in the fit's `unit`."""
        return self._reshape(self._estimates.arrays.stderr)

    @property
    def low(self) -> Any:
        return self._reshape(self._estimates.get_member("low"))

    @property
    def high(self) -> Any:
        return self._reshape(self._estimates.get_member("high"))

    @property
    def bias(self) -> Any:
        """The largest bias that the fit's `bound` allows; None without one.

        The interval from `low` to `high` covers the noise alone.
        """
        return self._get_bias_member("bias")

    @property
    def rmse(self) -> Any:
        """The root mean square error at the largest bias; None without a `bound`."""
        return self._get_bias_member("rmse")

    @property
    def extrapolated(self) -> Any:
        """Whether the point is outside its series' fitted range of any numeric input."""
        return self._reshape(self._estimates.arrays.extrapolated)

    @property
    def status(self) -> Any:
        """Either "ok", or why a value or its uncertainty is not a finite number.

        For an inverse, it also reports a finite interval that spans a turning point of the curve.
        """
        return self._reshape(self._estimates.get_statuses())

    @property
    def band(self) -> str:
        return self._estimates.band

    @property
    def level(self) -> float:
        return self._estimates.level

    def table(self) -> Any:
        """A row per series and point, keys first, in the frame library that the data came in."""
        return convert_frame(self.to_polars(), self._estimates.metadata.library)

    def to_polars(self) -> pl.DataFrame:
        """`table`, always as a Polars frame."""
        return self._estimates.build_frame()

    def to_dict(self) -> dict[str, Any]:
        """The members as JSON-compatible values, as in `Fit.to_dict`. Times become ISO text."""
        estimates, scale = self._estimates, self._estimates.scale
        members = {name: getattr(self, name) for name in JSON_MEMBERS}
        if self.bias is not None:
            members |= {"bias": self.bias, "rmse": self.rmse}
        if estimates.has_named_inputs:
            for name, (points, axis) in estimates.queries.items():
                if axis.kind != "number":
                    texts = format_times(points, axis)
                    members["at"][name] = np.array(texts, object).reshape(points.values.shape)
        elif estimates.at[1].kind != "number":
            members["at"] = format_times(*estimates.at)
        for name in SCALED_MEMBERS if scale.axis.kind != "number" else ():
            texts = format_times(Points(getattr(estimates.arrays, name), scale.tick), scale.axis)
            members[name] = np.array(texts, object).reshape(np.shape(self.stderr))
        return to_json_object(members | {"derivative": estimates.derivative}, estimates.batch)

    def to_string(self) -> str:
        """The report with every row. `repr` abbreviates a long one."""
        return EstimateReport(self._estimates, all_rows=True).format_text()

    def to_xarray(self) -> Any:
        """A Dataset on the dimensions of the batch and `at`."""
        return self._estimates.build_xarray()

    def __repr__(self) -> str:
        return EstimateReport(self._estimates).format_text()

    def _repr_html_(self) -> str:
        return EstimateReport(self._estimates).format_html()

    def _get_bias_member(self, name: str) -> Any:
        members = compute_bias_members(self._estimates.arrays)
        return self._reshape(members[name]) if members else None

    def _reshape(self, values: Array) -> Any:
        return values.reshape(self._estimates.batch.shape + values.shape[1:])[()]


def build_estimate(
    arrays: Band,
    at: Points,
    metadata: Metadata,
    batch: Batch,
    band: str,
    level: float,
    derivative: Order,
) -> Estimate:
    """The estimate of a curve, or of its derivative, at the points `at`."""
    is_named = bool(at.predictors)
    queries = split_inputs(at, metadata) if is_named else {"at": (at, metadata.x_axis)}
    scale = ValueScale(f"derivative {derivative}" if derivative else "value")
    return Estimate(
        Estimates(arrays, queries, scale, metadata, batch, band, level, derivative, is_named)
    )
