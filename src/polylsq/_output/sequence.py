"""The per-row result of `smooth` or `track`. Its arrays are computed on first use.

A smooth has one derivative of each series. A track has every derivative of each axis, which is
one component of a measurement.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
lazy import polars as pl

from polylsq._core.dataset import Array, Batch, Floats
from polylsq._core.model import Model
from polylsq._core.sequences import Length, Settings, States, TrackerStatus, WindowStatus
from polylsq._regression.inference import compute_t_quantiles
from polylsq._regression.ordering import Omission, SortedRows
lazy from polylsq._output.estimates import build_points_column
lazy from polylsq._output.tables import build_series_columns, join_columns

_BAND_NAMES = ("low", "high")
_STATUS_SPELLINGS = {"ILL_CONDITIONED": "ill-conditioned", "OUTSIDE_X_RANGE": "outside x_range"}


@dataclass(frozen=True)
class SequenceResult:
    sorted_rows: SortedRows
    states: States
    model: Model  # the degree, and the unit that derivatives are per
    method: str  # such as "centred window of 21 rows"
    derivative: int | None = None  # None for a track, which has every derivative
    level: float = 0.95
    index: Any = None  # pandas' labels of the rows
    horizon: Length = 0  # the distance from each row to its state; for times, in nanoseconds
    chosen_names: tuple[str, ...] = ()  # the fields of `states.settings` that were automatic
    # With `at`, `sorted_rows` holds the points of each group, and these are set too.
    measured_rows: SortedRows | None = None  # the rows that `states.is_rejected` refers to
    is_point_extrapolated: Array | None = None  # sorted points by series
    _arrays: dict[str, Floats] = field(default_factory=dict)

    @property
    def is_track(self) -> bool:
        return self.derivative is None

    @property
    def series(self) -> Batch:
        """The series or axes, without the group keys."""
        return self.sorted_rows.batch._replace(keys=None)

    @property
    def array_names(self) -> tuple[str, ...]:
        """The names of the result arrays, in column order."""
        if not self.is_track:
            return "value", "stderr", *_BAND_NAMES
        return ("state", "stderr") + ("bias", "rmse") * (self.states.bias is not None)

    @property
    def has_points(self) -> bool:
        return self.measured_rows is not None

    @property
    def settings(self) -> dict[str, Array]:
        """The values that a smooth used, each with shape (groups, series)."""
        shape = -1, self.sorted_rows.y.shape[1]
        fields = (self.states.settings or Settings())._asdict().items()
        return {name: values.reshape(shape) for name, values in fields if values is not None}

    @cached_property
    def is_extrapolated(self) -> Array:
        """Whether a value lies outside the measurements of its series: (rows, series)."""
        rows, is_outside = self.sorted_rows, self.is_point_extrapolated
        is_outside = (
            rows.find_extrapolated()
            if is_outside is None
            else rows.restore_order(is_outside, False)
        )
        return np.asarray(is_outside & ~np.isnan(self.get_array("value")[..., 0]))

    def get_array(self, name: str) -> Floats:
        """The array `name`, with shape (input rows, series, derivatives)."""
        if name not in self._arrays:
            self._arrays[name] = self._compute_array(name)
        return self._arrays[name]

    @cached_property
    def status_codes(self) -> Array:
        """Indices into `status_names`, with shape (rows, series), or (rows, 1) for a track."""
        status = self.states.status[:, None] if self.is_track else self.states.status
        return self.sorted_rows.restore_statuses(status) + len(Omission)

    @cached_property
    def status_names(self) -> list[str]:
        codes = *reversed(Omission), *(TrackerStatus if self.is_track else WindowStatus)
        return [_STATUS_SPELLINGS.get(c.name, c.name.lower().replace("_", " ")) for c in codes]

    @cached_property
    def statuses(self) -> Array:
        return np.asarray(np.array(self.status_names, object)[self.status_codes])

    def count_statuses(self) -> Counter[str]:
        counts = Counter[str]()
        for code, status in enumerate(self.status_names):  # "missing" has two codes
            counts[status] += int(np.count_nonzero(self.status_codes == code))
        return +counts

    def count_outliers(self) -> int | None:
        """The measurements that a robust loss rejected; None without one."""
        outliers = self.outliers
        return None if outliers is None else int(np.count_nonzero(outliers))

    @cached_property
    def outliers(self) -> Array | None:
        """The mask of those measurements, with shape (input rows, series), also with `at`."""
        if (is_rejected := self.states.is_rejected) is None:
            return None
        rows = self.measured_rows or self.sorted_rows
        return rows.restore_order(is_rejected & rows.runs.find_measurements(), False)

    def get_series_labels(self) -> list[str]:
        """The name of each series or axis, for column names and titles."""
        if not self.series.shape:
            return [self.sorted_rows.metadata.y_name]
        rows = build_series_columns(self.series).iter_rows()
        prefix = "" if self.series.labels else "axis" if self.is_track else "series"
        return [prefix + "_".join(map(str, row)) for row in rows]

    def build_result_columns(self, rows: slice = slice(None)) -> pl.DataFrame:
        """The results of input `rows`. With several series, each label prefixes its columns."""
        arrays = self._slice_arrays(rows)
        labels = self.get_series_labels()
        prefixes = [f"{label}_" for label in labels] if self.series.shape else [""]
        columns = []
        for series, prefix in enumerate(prefixes):
            for name in self.array_names:
                for k, values in enumerate(arrays[name][:, series].T):
                    columns.append(pl.Series(f"{prefix}{name}{k if self.is_track else ''}", values))
            if self.has_points:
                is_extrapolated = self.is_extrapolated[rows, series]
                columns.append(pl.Series(f"{prefix}extrapolated", is_extrapolated))
            if not self.is_track:
                codes = self.status_codes[rows, series]
                columns.append(self._build_status_column(f"{prefix}status", codes))
        if self.is_track:
            columns.append(self._build_status_column("status", self.status_codes[rows, 0]))
        return pl.DataFrame(columns)

    def build_table(self) -> pl.DataFrame:
        """The keys, x, y and results. The series of a smooth are stacked in long format."""
        inputs, metadata = self.sorted_rows, self.sorted_rows.metadata
        keys = pl.DataFrame() if inputs.keys is None else inputs.keys
        if inputs.order_by is not None and (column := metadata.order_by):
            order_by = build_points_column(column.name, inputs.order_by, column.axis)
            keys = join_columns(keys, order_by.to_frame())
        points = inputs.x._replace(values=inputs.x.values.T)
        x = build_points_column(metadata.x_name, points, metadata.x_axis)
        if self.is_track or not self.series.shape:
            y = pl.DataFrame(dict(zip(self.get_series_labels(), inputs.y.T, strict=True)))
            results = self.build_result_columns()
        else:
            series, rows = np.divmod(np.arange(inputs.y.size), max(len(inputs.y), 1))
            keys = keys[rows] if keys.width else keys
            keys = join_columns(keys, build_series_columns(self.series, series))
            x = x.gather(rows) if points.values.ndim == 1 else x
            y = pl.DataFrame({metadata.y_name: inputs.y.T.ravel()})
            arrays = [pl.Series(name, self.get_array(name).T.ravel()) for name in self.array_names]
            if self.has_points:
                arrays.append(pl.Series("extrapolated", self.is_extrapolated.T.ravel()))
            status = self._build_status_column("status", self.status_codes.T.ravel())
            results = pl.DataFrame([*arrays, status])
        for input_columns in [y] * (not self.has_points) + [x.to_frame()]:
            results = join_columns(input_columns, results, "_input")
        return join_columns(keys, results)

    def compute_half_width(self, rows: Any = slice(None)) -> Floats:
        """Half the width of the band at these rows."""
        is_noise_known = self.sorted_rows.metadata.noise.is_known
        dof = np.array(np.inf) if is_noise_known else self._dof[rows][..., None]
        stderr: Floats = self.get_array("stderr")[rows]
        if dof.size and (dof == dof.flat[0]).all():  # saves a sort and a search
            dof = dof.flat[:1]
        return stderr * compute_t_quantiles(dof, self.level)

    @cached_property
    def _dof(self) -> Floats:
        return self.sorted_rows.restore_order(self.states.dof)

    def _slice_arrays(self, rows: slice) -> dict[str, Floats]:
        """The band is computed for `rows` alone, so that writing a table does not store it."""
        names = (name for name in self.array_names if name not in _BAND_NAMES)
        arrays = {name: self.get_array(name)[rows] for name in names}
        return arrays if self.is_track else arrays | self._compute_band(rows)

    def _compute_band(self, rows: slice) -> dict[str, Floats]:
        value, half_width = self.get_array("value")[rows], self.compute_half_width(rows)
        return {"low": value - half_width, "high": value + half_width}

    def _compute_array(self, name: str) -> Floats:
        if name == "rmse":
            return np.asarray(np.hypot(self.get_array("stderr"), self.get_array("bias")))
        if name in _BAND_NAMES:
            self._arrays.update(self._compute_band(slice(None)))
            return self._arrays[name]
        if name == "state":
            return self.get_array("value")
        return self.sorted_rows.restore_order(getattr(self.states, name))

    def _build_status_column(self, name: str, codes: Array) -> pl.Series:
        return pl.Series(name, self.status_names).gather(codes)
