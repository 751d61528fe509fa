"""The schema of saved fits and moments, and their validation.

Every key in the file is a string literal here, so renaming a class or a field cannot change the
format. A new option needs one `Field`, with a default.

Moments are the sums that determine a fit, stored as one float64 record for each series. A digest
is a hash that identifies an input. docs/file-format.md defines every key and record section.
"""

import hashlib
import json
import math
from collections.abc import Hashable
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

from polylsq._core.dataset import (
    Array,
    Batch,
    ColumnNames,
    Coordinate,
    FileOptions,
    Floats,
    Labels,
    Metadata,
    SigmaX,
)
from polylsq._core.model import MAX_DEGREE, Model
from polylsq._core.options import EQUAL_NOISE, NoiseKindName, NoiseSpec, RowSelection
from polylsq._core.x_axis import EPOCH_TICKS, XAxis, parse_time_zone
from polylsq._output.serialization.model_schema import (
    BASIS,
    MODEL,
    NUMBER,
    NUMBER_PAIRS,
    PREDICTOR,
    X_AXIS,
    SavedBasis,
    define_tuple_field,
    validate_basis,
    validate_model,
)
from polylsq._output.serialization.values import (
    Field,
    ListOf,
    Nullable,
    Schema,
    encode_value,
    is_frame,
)
from polylsq._regression.noise.auto_weights import AutoWeights
from polylsq._regression.noise.model import CLASSICAL, MIN_TERMS_FIELD, NoiseModel
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.terms import Levels, build_terms
from polylsq._regression.validation import (
    require_all,
    require_array,
    require_field,
    validate_gram_records,
    validate_moment_records,
    validate_noise_history,
    validate_noise_rows,
    validate_piecewise_records,
)
lazy from polylsq._regression.gram.equations import GramEquations
lazy from polylsq._regression.piecewise.equations import PiecewiseEquations
lazy from polylsq._regression.piecewise.solver import PiecewiseSolver

# The sections of a row of `records`, in order, as (constant, slope): a section has
# constant + slope·degree columns. The kernels use the same layout, so rows are copied unchanged.
_RECORD_SECTIONS = {
    "row_count": (1, 0),
    "dropped_count": (1, 0),
    "fault": (1, 0),
    "x_anchor": (1, 0),
    "x_range": (2, 0),
    "y_range": (2, 0),
    "weight_exponent": (1, 0),
    "max_weight": (1, 0),
    "x_range_errors": (2, 0),
    "square_sum": (2, 0),
    "y_sums": (2, 2),
    "basis_sums": (2, 4),
    "distinct_x": (1, 1),
}
_DEGREES_BY_WIDTH = {
    sum(constant + slope * degree for constant, slope in _RECORD_SECTIONS.values()): degree
    for degree in range(MAX_DEGREE + 1)
}
NAMED_VALUES = tuple[tuple[str, Any], ...]


def get_record_section(records: Floats, name: str) -> Floats:
    """A Gram record has only the sections before `square_sum`."""
    degree = _DEGREES_BY_WIDTH.get(records.shape[1], 0)
    start = 0
    for section_name, (constant, slope) in _RECORD_SECTIONS.items():
        stop = start + constant + slope * degree
        if section_name == name:
            return records[:, start:stop]
        start = stop
    raise KeyError(name)


class SavedNoise(NamedTuple):
    """A `NoiseModel`, with a row for each series whose noise is not independent."""

    series: Array
    matrices: Floats
    parameters: Floats
    is_applied: bool

    def validate(self, series_count: int) -> None:
        validate_noise_rows(series_count, self.series, self.matrices, self.parameters)


class SavedMoments(NamedTuple):
    records: Floats
    model: Model
    metadata: Metadata
    batch: Batch
    digests: tuple[str, ...] = ()  # the digests of the inputs that `records` includes
    noise_model: SavedNoise | None = None
    noise_history: Floats | None = None  # `NoiseHistory.fields`: noise statistics for later merges
    basis: SavedBasis | None = None  # None unless `records` are Gram records

    @property
    def levels(self) -> Levels:
        return self.basis.levels if self.basis else ()

    def unpack_equations(self, batch: Batch | None = None) -> NormalEquations:
        if self.basis is None:
            return NormalEquations(self.records, batch)
        equations_type = PiecewiseEquations if self.model.pieces else GramEquations
        return equations_type(self.records, batch, self.basis.unpack(self.model))

    def validate(self) -> None:
        unmergeable_option = self.model.unmergeable_option
        require_all(not unmergeable_option, f"option for moments: {unmergeable_option}")
        _validate_moments(self)


class SavedFit(NamedTuple):
    """The inputs of a solution. Loading solves them again, so no result can be inconsistent."""

    moments: SavedMoments
    origin: Fraction | float  # as solved: a series from a batch keeps the batch's earliest date
    refined_ssr: Floats | None = None  # with 1, 2, ... terms, from a second pass over the rows
    sandwich: Floats | None = None  # the covariance factors of robust, HC and HAC errors
    second_pass_counts: Array | None = None  # outliers of a robust fit, or lags of HAC errors
    noise_model: SavedNoise | None = None  # as adapted to merged moments
    variable_origins: tuple[Fraction | float, ...] = ()  # as `origin`, for the further variables
    observed_records: Floats | None = None  # with sigma_x: moments of degree 0 of the observed rows
    auto_weights: AutoWeights | None = None

    def get_solved_model(self) -> Model:
        """The model with every origin resolved."""
        model = self.moments.model
        pairs = zip(model.variables, self.variable_origins, strict=True)
        variables = tuple(variable._replace(origin=origin) for variable, origin in pairs)
        return model._replace(origin=self.origin, variables=variables)

    def get_noise_model(self) -> SavedNoise | None:
        """The noise model that the fit was solved with."""
        model = self.moments.model
        is_used = model.has_auto_degree or model.errors != "classical"
        return self.noise_model or (self.moments.noise_model if is_used else None)

    def validate(self) -> None:
        _validate_moments(self.moments)
        _validate_fit(self)


def pack_noise_model(noise_model: NoiseModel) -> SavedNoise | None:
    if not noise_model.is_analyzed:
        return None
    series, matrices, parameters = noise_model.get_rows()
    return SavedNoise(series, matrices, parameters, noise_model.is_applied)


def _pad_noise_parameters(parameters: Floats) -> Floats:
    """Version 1 has no MIN_TERMS column."""
    is_version_1 = parameters.shape[1:] == (MIN_TERMS_FIELD,)
    return np.pad(parameters, ((0, 0), (0, 1))) if is_version_1 else parameters


def unpack_noise_model(saved: SavedNoise | None, series_count: int) -> NoiseModel:
    if saved is None:
        return CLASSICAL
    noise_model = NoiseModel.from_rows(series_count, saved.series, saved.matrices, saved.parameters)
    return noise_model._replace(is_applied=saved.is_applied)


def compute_digest(*values: Any) -> str:
    """The first 24 hexadecimal digits of the SHA-256 of the encoded `values`."""
    buffers: list[Any] = []
    digest = hashlib.sha256(json.dumps(encode_value(values, buffers)).encode())
    for buffer in buffers:
        digest.update(buffer)
    return digest.hexdigest()[:24]


def compute_records_digest(records: Floats, batch: Batch, levels: Levels) -> str:
    """Equal sums for other keys or other levels are from other rows."""
    return compute_digest(records, batch.keys, *levels)


def add_records_digest(moments: SavedMoments) -> SavedMoments:
    """Add a digest of the records, which identifies them in any copy or merged result."""
    if not get_record_section(moments.records, "row_count").any():
        return moments
    digest = compute_records_digest(moments.records, moments.batch, moments.levels)
    return moments._replace(digests=tuple(sorted({*moments.digests, digest})))


# The schemas. Each keyword is an attribute in memory, and its `Field` is the key in the file.


class _NamedCoordinate(NamedTuple):
    name: Any  # xarray allows any hashable name
    dims: tuple[str, ...]
    values: Array
    attrs: dict[Any, Any]


def _is_frame_or_none(value: Any) -> bool:
    return value is None or is_frame(value)


WEIGHTING = Schema(
    NoiseSpec,
    kind=Field("kind", NoiseKindName, "equal"),
    sigma=Field("sigma", float | None, None),
)
_SELECTION = Schema(
    RowSelection,
    raise_on_missing=Field("raise_on_missing", bool, False),
    missing_values=Field("missing_values", tuple[float, ...], ()),
    x_range=Field("x_range", NUMBER_PAIRS, ()),
    missing_texts=Field("missing_texts", tuple[str, ...], ()),
)
_COLUMNS = Schema(
    ColumnNames,
    x=Field("x", Any, None),
    y=Field("y", Any, None),
    by=Field("by", Any, None),
    noise=Field("weights", Any, None),
)
_SIGMA_X = Schema(
    SigmaX, value=Field("value", float | None, None), column_name=Field("column", Any, None)
)
_METADATA = Schema(
    Metadata,
    noise=Field("weighting", WEIGHTING, {}),
    selection=Field("selection", _SELECTION, {}),
    x_name=Field("x_name", str, "x"),
    y_name=Field("y_name", str, "y"),
    x_axis=Field("x_axis", X_AXIS, {}),
    library=Field("library", Literal["polars", "pandas", "pyarrow"], "polars"),
    column_names=Field("columns", _COLUMNS, {}),
    file_options=Field(
        "read_options",
        NAMED_VALUES,
        (),
        to_stored=lambda file_options: file_options.options,  # file paths are never saved
        from_stored=lambda options: FileOptions(options=options),
    ),
    warnings=Field("warnings", tuple[str, ...], ()),
    group_keys=Field("group_keys", _is_frame_or_none, None),
    is_merged=Field("is_merged", bool, False),
    predictors=define_tuple_field("predictors", PREDICTOR),
    grid_shape=Field("grid_shape", tuple[int, ...], ()),
    sigma_x=Field("sigma_x", Nullable(_SIGMA_X), None),
)
_COORDINATE = Schema(
    _NamedCoordinate,
    name=Field("name", Any),
    dims=Field("dims", tuple[str, ...]),
    values=Field("values", np.ndarray),
    attrs=Field("attrs", dict),
)
_LABELS = Schema(
    Labels,
    dims=Field("dims", tuple[str, ...]),
    coords=Field(
        "coords",
        ListOf(_COORDINATE),
        to_stored=lambda coords: [_NamedCoordinate(name, *coords[name]) for name in coords],
        from_stored=lambda items: {name: Coordinate(*rest) for name, *rest in items},
    ),
    row_dimension=Field("x_dim", str | None, None),
)
_BATCH = Schema(
    Batch,
    shape=Field("shape", tuple[int, ...], ()),
    axis=Field("axis", int, 0),
    labels=Field("labels", Nullable(_LABELS), None),
    keys=Field("keys", _is_frame_or_none, None),
    keys_are_text=Field("keys_are_text", bool, False),
    missing_key_count=Field("missing_key_count", int, 0),
)
_NOISE_MODEL = Schema(
    SavedNoise,
    series=Field("series", np.ndarray),
    matrices=Field("matrices", np.ndarray),
    parameters=Field("parameters", np.ndarray, from_stored=_pad_noise_parameters),
    is_applied=Field("is_applied", bool),
)
MOMENTS = Schema(
    SavedMoments,
    records=Field("records", np.ndarray),
    model=Field("model", MODEL),
    metadata=Field("metadata", _METADATA),
    batch=Field("batch", _BATCH),
    digests=Field("digests", tuple[str, ...], ()),
    noise_model=Field("noise_model", Nullable(_NOISE_MODEL), None),
    noise_history=Field("noise_history", np.ndarray | None, None),
    basis=Field("basis", Nullable(BASIS), None),
)
_AUTO_WEIGHTS = Schema(
    AutoWeights,
    function=Field("function", np.ndarray),
    components=Field("components", np.ndarray),
    factors=Field("factors", np.ndarray),
)
FIT = Schema(
    SavedFit,
    moments=Field("moments", MOMENTS),
    origin=Field("origin", NUMBER),
    variable_origins=Field("variable_origins", tuple[NUMBER, ...], ()),
    refined_ssr=Field("refined_ssr", np.ndarray | None, None),
    observed_records=Field("observed_records", np.ndarray | None, None),
    sandwich=Field("sandwich", np.ndarray | None, None),
    auto_weights=Field("auto_weights", Nullable(_AUTO_WEIGHTS), None),
    second_pass_counts=Field("second_pass_counts", np.ndarray | None, None),
    noise_model=Field("noise_model", Nullable(_NOISE_MODEL), None),
)


# Validation


def validate_weighting(weighting: NoiseSpec) -> None:
    sigma = weighting.sigma
    require_field((weighting.kind == "sigma") == (sigma is not None), "sigma", sigma)
    require_field(sigma is None or 0 < float(sigma) < math.inf, "sigma", sigma)


def validate_x_axis(axis: XAxis) -> None:
    require_field(axis.epoch in (None, *EPOCH_TICKS), "epoch", axis.epoch)
    has_date_fields = (axis.zone, axis.calendar, axis.epoch) != (None, None, None)
    require_field(axis.kind == "date" or not has_date_fields, "x_axis.kind", axis.kind)
    if axis.zone is not None:
        parse_time_zone(axis.zone)  # raises for an unknown zone


def _validate_fit(fit: SavedFit) -> None:
    model, series_count = fit.moments.model, len(fit.moments.records)
    origins = fit.variable_origins
    require_field(len(origins) == len(model.variables), "variable_origins", origins)
    axes = _list_variable_axes(fit.moments.metadata)
    for variable, origin, axis in zip(
        model.list_variables(), (fit.origin, *origins), axes, strict=True
    ):
        require_field(math.isfinite(origin) and variable.origin in (None, origin), "origin", origin)
        axis.format_position(origin)  # raises for a time out of range
    if basis := fit.moments.basis:  # only moments keep a degree above the limit on terms
        require_field(model.degree <= basis.degree, "degree", model.degree)
    terms = build_terms(model, fit.moments.levels)
    if basis and model.pieces:
        require_field(model.degree == basis.degree, "degree", model.degree)
        terms = PiecewiseSolver(fit.moments.unpack_equations(), model, EQUAL_NOISE).terms
    term_count = terms.parameter_count
    if fit.refined_ssr is not None:
        require_array(fit.refined_ssr, "refined_ssr", (series_count, term_count))

    sandwich, counts = fit.sandwich, fit.second_pass_counts
    has_counts = model.loss != "squared" or model.errors == "hac" or model.has_x_errors
    options = f"loss={model.loss!r} and errors={model.errors!r}"
    require_all((sandwich is not None) == model.has_sandwich, f"sandwich for {options}")
    require_all((counts is not None) == has_counts, f"second_pass_counts for {options}")
    if sandwich is not None:
        require_array(sandwich, "sandwich", (series_count, term_count, term_count))
    if counts is not None:
        require_array(counts, "second_pass_counts", (series_count,), np.int64)

    require_all((fit.auto_weights is not None) == model.has_auto_weights, "auto_weights")
    if fit.auto_weights is not None:
        _validate_auto_weights(fit.auto_weights, series_count, term_count)
    observed = fit.observed_records
    require_all((observed is not None) == model.has_x_errors, "observed_records for this model")
    if observed is not None:
        require_array(observed, "observed_records", (series_count, min(_DEGREES_BY_WIDTH)))
        validate_moment_records(observed, axes[0].kind != "number")

    if fit.noise_model is not None:
        fit.noise_model.validate(series_count)
    if (noise_model := fit.get_noise_model()) is not None:
        shape = noise_model.matrices.shape
        require_field(shape[2] == term_count, "noise_model.matrices.shape", shape)


def _validate_auto_weights(saved: AutoWeights, series_count: int, term_count: int) -> None:
    template = AutoWeights.create_constant(1, term_count)
    for name, table, expected in zip(saved._fields, saved, template, strict=True):
        require_array(table, f"auto_weights.{name}", (series_count, *expected.shape[1:]))
    require_all(saved.subset(saved.is_estimated).is_valid, "variance function in auto_weights")


def _validate_moments(moments: SavedMoments) -> None:
    records, model = moments.records, moments.model
    require_field(records.ndim == 2, "records.shape", records.shape)
    require_field(records.dtype == np.float64, "records.dtype", records.dtype)
    validate_model(model, moments.metadata)
    is_temporal = [axis.kind != "number" for axis in _list_variable_axes(moments.metadata)]
    require_all(model.needs_gram == (moments.basis is not None), "basis for this model")
    if moments.basis is not None and model.pieces:
        basis = validate_basis(moments.basis, model)
        validate_piecewise_records(records, basis, model.pieces, is_temporal)
    elif moments.basis is not None:
        validate_gram_records(records, validate_basis(moments.basis, model), is_temporal)
    else:
        require_field(records.shape[1] in _DEGREES_BY_WIDTH, "records.shape", records.shape)
        require_field(model.degree <= _DEGREES_BY_WIDTH[records.shape[1]], "degree", model.degree)
        validate_moment_records(records, is_temporal[0])
    _validate_batch(moments.batch, len(records))
    _validate_metadata(moments.metadata)
    if moments.noise_model is not None:
        moments.noise_model.validate(len(records))
        require_field(moments.noise_history is not None, "noise_history", None)
    if moments.noise_history is not None:
        validate_noise_history(moments.noise_history, len(records))


def _list_variable_axes(metadata: Metadata) -> list[XAxis]:
    return [metadata.x_axis, *(p.axis for p in metadata.predictors if p.role == "variable")]


def _validate_shape(shape: tuple[int, ...], key: str) -> None:
    require_field(all(0 <= size < 2**40 for size in shape) and len(shape) < 64, key, shape)


def _validate_batch(batch: Batch, series_count: int) -> None:
    shape, labels = batch.shape, batch.labels
    _validate_shape(shape, "shape")
    require_field(math.prod(shape) == series_count, "shape", shape)
    require_field(batch.keys is None or shape == (len(batch.keys),), "shape", shape)
    require_field(0 <= batch.axis <= len(shape), "axis", batch.axis)
    require_field(batch.missing_key_count >= 0, "missing_key_count", batch.missing_key_count)
    if labels is not None and batch.keys is None:
        sizes = dict(zip(labels.dims, shape, strict=True))
        require_field(len(sizes) == len(shape), "dims", labels.dims)
        for name, coordinate in labels.coords.items():
            expected_shape = tuple(sizes.get(dim) for dim in coordinate.dims)
            require_all(coordinate.values.shape == expected_shape, f"shape of coordinate {name!r}")


def _validate_metadata(metadata: Metadata) -> None:
    validate_weighting(metadata.noise)
    if sigma_x := metadata.sigma_x:
        require_field(0 <= (sigma_x.value or 0) < math.inf, "sigma_x.value", sigma_x.value)
        require_field(isinstance(sigma_x.column_name, Hashable), "column", sigma_x.column_name)
    keys, names = metadata.group_keys, metadata.column_names.by
    if keys is not None and names is not None:
        require_field(isinstance(names, list) and len(names) == keys.width, "columns.by", names)
    x_range = metadata.selection.x_range
    require_field(all(low <= high for low, high in x_range), "x_range", x_range)
    _validate_shape(metadata.grid_shape, "grid_shape")
    require_field(len(metadata.grid_shape) != 1, "grid_shape", metadata.grid_shape)
    for predictor in metadata.predictors:
        is_valid = predictor.role == "variable" or predictor.axis.kind == "number"
        require_field(is_valid, "predictors.axis.kind", predictor.axis.kind)
        require_field(isinstance(predictor.column_name, Hashable), "column", predictor.column_name)
    for axis in (metadata.x_axis, *(predictor.axis for predictor in metadata.predictors)):
        validate_x_axis(axis)
        if axis.kind != "number":
            axis.format_position(0)  # raises for an unknown calendar
