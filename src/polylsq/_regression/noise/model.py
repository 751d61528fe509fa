"""A fit's noise model: the covariance of its terms, and the variance of a new observation.

The analysis is the second pass over the residuals, in `noise.estimation`. Terms are the design's
columns, made orthonormal on a series' rows. A cycle is a sinusoid detected in the residuals.
"""

import enum
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats, Points
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._kernels import regression as kernels
from polylsq._kernels.regression.noise import layout
from polylsq._regression.chebyshev import create_lines
from polylsq._regression.noise import input_variance
from polylsq._regression.noise.input_variance import stack_parameters

MAX_OUTLIERS = layout.MAX_OUTLIERS  # the most outliers that the analysis locates in one series
MIN_CORRELATED_ROWS = layout.MIN_CORRELATED_CELLS  # fewer rows get no autocorrelation test
MIN_TERMS_FIELD = layout.MIN_TERMS
MIN_CLUSTERS = 8  # the fewest levels for a clustered covariance
_INDEPENDENT = np.zeros((1, layout.PARAMETER_WIDTH))
_INDEPENDENT[:, layout.NOISE_RATIO] = 1

# The columns of `NoiseHistory.fields`, at the time of the analysis; zero if there was none.
# MEAN_VARIANCE is the mean of the squared noise ratios over the series' rows.
ROW_COUNT, DEGREE, SIGMA, MEAN_VARIANCE, FIELD_COUNT = range(5)


class NoiseKind(enum.IntEnum):
    INDEPENDENT = layout.INDEPENDENT
    HETEROSCEDASTIC = layout.HETEROSCEDASTIC
    AUTOCORRELATED = layout.AUTOCORRELATED


class NoiseModel(NamedTuple):
    """One form for classical, variance-function, AR, HC, HAC, robust and fractional errors.

    The covariance of a series' orthonormal terms is sigma²·M'M for its covariance factor M. Each
    row of the tables `matrices` (M) and `parameters` is a result of the analysis. Most series have
    independent noise and share the last row, where M = I. M has an extra row per possible outlier.
    """

    indices: Array  # each series' row of the tables, or -1; empty if there was no analysis
    matrices: Floats
    parameters: Floats  # the columns are in the noise kernel's `layout` and `input_variance`
    sandwich: Floats = EMPTY_ARRAY  # an M for every series, which replaces that of the analysis
    is_applied: bool = True  # False if the analysis serves only to choose the degree

    @classmethod
    def from_rows(
        cls, series_count: int, series: Array, matrices: Floats, parameters: Floats
    ) -> NoiseModel:
        """Build from one table row for each of `series`. Other series have independent noise."""
        indices = np.full(series_count, -1)
        indices[series] = np.arange(len(series))
        matrices = np.concatenate([matrices, np.eye(*matrices.shape[1:])[None]])
        return cls(indices, matrices, stack_parameters([parameters, _INDEPENDENT]))

    @classmethod
    def from_parts(
        cls, series_count: int, parts: Iterable[tuple[Array, Floats, Floats]]
    ) -> NoiseModel:
        """Build from several sets of the arguments of `from_rows`."""
        series, matrices, parameters = zip(*parts, strict=True)
        tables = np.concatenate(matrices), stack_parameters(parameters)
        return cls.from_rows(series_count, np.concatenate(series), *tables)

    @classmethod
    def create_independent(cls, series_count: int, term_count: int) -> NoiseModel:
        identity = np.eye(term_count + layout.MAX_OUTLIERS, term_count)
        return cls(np.full(series_count, -1), identity[None], _INDEPENDENT)

    @classmethod
    def with_term_count(cls, series_count: int, term_count: int) -> NoiseModel:
        """Classical errors, with `term_count` in place of an automatic choice."""
        parameters = np.zeros((1, layout.PARAMETER_WIDTH))
        parameters[:, layout.TERMS] = term_count
        return cls(np.zeros(series_count, np.int64), EMPTY_ARRAY, parameters, is_applied=False)

    def fix_term_counts(self, term_counts: Array) -> NoiseModel:
        """Give every series its own table row, with this term count. It is not applied."""
        rows = self.indices
        parameters = self.parameters[rows]
        parameters[:, layout.TERMS] = term_counts
        fixed = self.from_rows(len(rows), np.arange(len(rows)), self.matrices[rows], parameters)
        return fixed._replace(sandwich=self.sandwich, is_applied=False)

    # These properties have an item per series, or one that broadcasts if there was no analysis.

    @property
    def kinds(self) -> Array:
        """The integer value of each `NoiseKind`."""
        return self.get_field(layout.KIND).astype(np.intp)

    @property
    def term_counts(self) -> Floats:
        """The number of terms chosen with the noise model; 0 keeps the solver's choice."""
        return self.get_field(layout.TERMS)

    @property
    def has_nonpolynomial_trend(self) -> Array:
        """Whether the degree was raised because apparent correlation is a deterministic curve."""
        return np.asarray(self.get_field(layout.MIN_TERMS) > 0)

    @property
    def effective_dof(self) -> Floats:
        """The degrees of freedom for Student's t; 0 where those of the residuals apply."""
        return self.get_field(layout.EFFECTIVE_DOF)

    @property
    def ar_orders(self) -> Floats:
        return self.get_field(layout.AR_ORDER)

    @property
    def has_nugget(self) -> Array:
        """Whether correlated noise also has an independent part."""
        return np.asarray(self.get_field(layout.NUGGET_KIND) != layout.NO_NUGGET)

    @property
    def has_tied_nugget(self) -> Array:
        """Whether the independent part of the noise is the variance among rows with equal x."""
        return np.asarray(self.get_field(layout.NUGGET_KIND) == layout.TIED_NUGGET)

    @property
    def outlier_counts(self) -> Floats:
        return self.get_field(layout.OUTLIER_COUNT)

    @property
    def cycle_counts(self) -> Floats:
        return self.get_field(layout.CYCLE_COUNT)

    @property
    def cycle_amplitudes(self) -> Floats:
        """The amplitudes in the units of y, with a column for each cycle; 0 if it is absent."""
        return self._get_cycle_fields(layout.CYCLE_AMPLITUDES)

    @property
    def cycle_periods(self) -> Floats:
        """The periods in the units of x, with a column for each cycle; NaN if it is absent."""
        frequencies = self._get_cycle_fields(layout.CYCLE_FREQUENCIES)
        frequencies *= self.position_scales[:, None]
        return 1 / np.where(frequencies > 0, frequencies, np.nan)

    @property
    def position_scales(self) -> Floats:
        """The reciprocal of the range of x that was analysed."""
        return self.get_field(layout.DOMAIN_SCALE)

    def _get_cycle_fields(self, start: int) -> Floats:
        indices = np.arange(layout.MAX_CYCLES)
        fields = np.column_stack([self.get_field(start + index) for index in indices.tolist()])
        return np.where(indices < self.cycle_counts[:, None], fields, 0)

    @property
    def cluster_inputs(self) -> Array:
        """The input by whose levels the covariance is clustered, or 0."""
        return self._get_input_field(input_variance.CLUSTER_INPUT)

    @property
    def variance_inputs(self) -> Array:
        """The input other than x on which the variance depends most clearly, or 0."""
        return self._get_input_field(input_variance.VARIANCE_INPUT)

    def _get_input_field(self, field: int) -> Array:
        if field >= self.parameters.shape[1]:
            return np.zeros(max(len(self.indices), 1), np.intp)
        return self.get_field(field).astype(np.intp)

    def get_outlier_x(self, series: int) -> list[Fraction]:
        """The approximate x of each outlier, ascending."""
        parameters = self.parameters[self.indices[[series]]]
        outlier_count = int(parameters[0, layout.OUTLIER_COUNT])
        anchor = parameters[:, layout.DOMAIN_ANCHOR]
        offsets = np.sort(locate_outliers(parameters, anchor)[0, :outlier_count])
        return [Fraction(anchor[0]) + Fraction(offset) for offset in offsets]

    @property
    def is_analyzed(self) -> bool:
        return len(self.indices) > 0

    @property
    def listed_series(self) -> Array:
        """The indices of the series that have their own table row."""
        return np.flatnonzero(self.indices >= 0)

    @property
    def adjusts_errors(self) -> bool:
        """Whether the analysis is applied, and some series has its own table row."""
        return self.is_applied and self.is_analyzed and bool(self.indices.max() >= 0)

    @property
    def has_variance_function(self) -> Array:
        return (self.get_field(layout.POWER) > 0) | (self.get_field(layout.KNOT_COUNT) > 0)

    @property
    def covariance_factors(self) -> Floats:
        """A matrix for each series; empty if every series has classical errors."""
        if len(self.sandwich) or not self.adjusts_errors:
            return self.sandwich
        return self.matrices[self.indices]

    def subset(self, series: Any) -> NoiseModel:
        if self is CLASSICAL:
            return self
        indices, sandwich = (
            array[series] if len(array) else array for array in (self.indices, self.sandwich)
        )
        return self._replace(indices=indices, sandwich=sandwich)

    def compact(self) -> NoiseModel:
        """Drop the table rows that no series uses, which a `subset` keeps."""
        if not self.is_analyzed:
            return self
        compacted = self.from_rows(len(self.indices), *self.get_rows())
        return compacted._replace(sandwich=self.sandwich, is_applied=self.is_applied)

    def without_sandwich(self) -> NoiseModel:
        return self._replace(sandwich=EMPTY_ARRAY)

    def resize(self, term_count: int) -> NoiseModel:
        """Resize the factors to `term_count` terms. Added terms get the variance of the last."""
        matrices = np.zeros((len(self.parameters), term_count + layout.MAX_OUTLIERS, term_count))
        if self.is_analyzed:
            size = min(term_count, self.matrices.shape[2])
            last_stderr = np.linalg.norm(self.matrices[:, :size, size - 1], axis=1)
            matrices += last_stderr[:, None, None] * np.eye(*matrices.shape[1:])
            matrices[:, :size, :size] = self.matrices[:, :size, :size]
            matrices[:, term_count:, :size] = self.matrices[:, -layout.MAX_OUTLIERS :, :size]
        return self._replace(matrices=matrices)

    def get_rows(self) -> tuple[Array, Floats, Floats]:
        """Copies of the `series`, `matrices` and `parameters` that `from_rows` takes."""
        series = self.listed_series
        return series, self.matrices[self.indices[series]], self.parameters[self.indices[series]]

    def get_field(self, field: int | slice) -> Floats:
        """A column of `parameters` by series; without an analysis, one item that broadcasts."""
        return self.parameters[self.indices, field] if self.is_analyzed else _INDEPENDENT[:, field]

    def compute_noise_ratios(self, at: Points, group_indices: Array | None) -> Floats | float:
        """A new observation's standard deviation, divided by the fit's sigma at the same weight.

        It is shaped as the series and then the points, or with `group_indices` as the points.
        """
        if not self.adjusts_errors:
            return 1.0
        rows = self.indices if group_indices is None else self.indices[group_indices]
        if group_indices is None:
            rows = rows.reshape(-1, *[1] * at.values.ndim)
        ratios = self.parameters[rows, layout.NOISE_RATIO]
        if at.predictors and self.variance_inputs.any():
            point_rows = np.broadcast_to(rows, np.broadcast_shapes(rows.shape, at.values.shape))
            logs = input_variance.evaluate_log_variances(self.parameters, point_rows, at)
            ratios = ratios * np.exp(logs / 2)
        if not self.has_variance_function.any():
            return np.asarray(ratios)
        positions = create_lines(*self.get_field(layout.DOMAIN).T).evaluate(at, group_indices)
        variances, rows = np.empty(positions.shape), np.broadcast_to(rows, positions.shape)
        table_rows = rows.ravel() % len(self.parameters)
        kernels.evaluate_variances(self.parameters, table_rows, positions.ravel(), variances)
        return np.asarray(ratios * np.sqrt(variances))

    def shift_anchors(self, anchors: Floats) -> NoiseModel:
        """Return a model for `compute_noise_ratios` at x minus each series' anchor."""
        if not self.adjusts_errors:
            return self
        series, matrices, parameters = self.get_rows()
        parameters[:, layout.DOMAIN_ANCHOR] -= anchors[series]
        return self.from_rows(len(self.indices), series, matrices, parameters)


def locate_outliers(parameters: Floats, anchors: Floats) -> Floats:
    """The x of each outlier, minus its series' anchor."""
    anchor, low, remainder, scale = parameters[:, layout.DOMAIN].T[..., None]
    positions = parameters[:, layout.OUTLIER_POSITIONS :][:, : layout.MAX_OUTLIERS]
    return np.asarray(anchor - anchors[:, None] + low + remainder + positions / scale)


CLASSICAL = NoiseModel(np.empty(0, np.int64), EMPTY_ARRAY, _INDEPENDENT)


class NoiseHistory(NamedTuple):
    """The noise model of an automatic fit, stored with its moments for later merges."""

    noise_model: NoiseModel
    fields: Floats

    @classmethod
    def create_empty(cls, series_count: int) -> NoiseHistory:
        return cls(CLASSICAL, np.zeros((series_count, FIELD_COUNT)))

    @property
    def row_counts(self) -> Floats:
        """The number of rows whose residuals were analysed, for each series."""
        return self.fields[:, ROW_COUNT]

    def subset(self, series: Any) -> NoiseHistory:
        return NoiseHistory(self.noise_model.subset(series), self.fields[series])

    def reindex(self, sources: Array) -> NoiseHistory:
        """Reorder so that series i has the history of series `sources[i]`, or none for -1."""
        fields = np.vstack([self.fields, np.zeros(FIELD_COUNT)])[sources]
        noise_model = self.noise_model
        if noise_model.is_analyzed:
            noise_model = noise_model._replace(indices=np.append(noise_model.indices, -1)[sources])
        return NoiseHistory(noise_model, fields)

    def merge(self, other: NoiseHistory) -> NoiseHistory:
        """Each series keeps the more conservative noise model, or else the one with more rows."""
        if not (self.noise_model.is_analyzed and other.noise_model.is_analyzed):
            return self if self.noise_model.is_analyzed else other
        self_keys, other_keys = self._get_sort_keys(), other._get_sort_keys()
        deciding_key = (self_keys != other_keys).argmax(axis=0), np.arange(len(self.fields))
        is_from_self = self_keys[deciding_key] >= other_keys[deciding_key]
        fields = np.where(is_from_self[:, None], self.fields, other.fields)
        term_count = min(part.noise_model.matrices.shape[2] for part in (self, other))
        rows = [
            part.noise_model._replace(indices=np.where(is_selected, part.noise_model.indices, -1))
            .resize(term_count)
            .get_rows()
            for part, is_selected in ((self, is_from_self), (other, ~is_from_self))
        ]
        merged = NoiseModel.from_parts(len(fields), rows)
        is_applied = self.noise_model.is_applied or other.noise_model.is_applied
        return NoiseHistory(merged._replace(is_applied=is_applied), fields)

    def _get_sort_keys(self) -> Floats:
        """Keys by series, in priority order. Sigma breaks ties, so that `merge` is commutative."""
        kinds, is_listed = self.noise_model.kinds, self.noise_model.indices >= 0
        return np.array([kinds, is_listed, self.row_counts, self.fields[:, SIGMA]])
