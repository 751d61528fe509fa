"""The schema of a saved model and of the basis of its Gram records, and their validation.

Sizes are checked against the limits before any table of terms is built from them.
"""

import math
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from polylsq._core.dataset import Metadata, Predictor
from polylsq._core.model import Model, count_polynomial_terms
from polylsq._core.model_building import (
    apply_estimator,
    apply_fixed_points,
    apply_fractions,
    apply_monotonic,
    apply_transforms,
    apply_x_errors,
)
from polylsq._core.model_terms import (
    MAX_DEGREE,
    MAX_TERMS,
    MAX_VARIABLES,
    Covariate,
    Exponents,
    Period,
    Variable,
)
from polylsq._core.pieces import PieceOptions, Pieces, parse_pieces
from polylsq._core.x_axis import NUMERIC_AXIS, XAxis
from polylsq._output.serialization.values import Field, ListOf, Nullable, Schema
from polylsq._regression.terms import Levels
from polylsq._regression.validation import require_all, require_field
lazy from polylsq._regression.gram.basis import Basis, get_basis
lazy from polylsq._regression.gram.submodels import contains_model
lazy from polylsq._regression.terms.covariate import sort_levels

NUMBER = Fraction | float
NUMBER_PAIRS = tuple[tuple[NUMBER, NUMBER], ...]


class SavedBasis(NamedTuple):
    """The polynomial that was summed, which contains that of the model, and the levels."""

    degree: int
    has_auto_degree: bool
    degrees: tuple[int, ...] | None
    exponents: Exponents | None
    levels: Levels

    @classmethod
    def pack(cls, basis: Basis) -> SavedBasis:
        model = basis.model
        return cls(
            model.degree, model.has_auto_degree, model.degrees, model.exponents, basis.levels
        )

    def apply_polynomial(self, model: Model) -> Model:
        return model._replace(
            degree=self.degree,
            has_auto_degree=self.has_auto_degree,
            degrees=self.degrees,
            exponents=self.exponents,
        )

    def unpack(self, model: Model) -> Basis:
        return get_basis(self.apply_polynomial(model), self.levels)


class _SavedPieces(NamedTuple):
    """`Pieces` without its table, as the records hold the knots of each series."""

    continuity: int
    knots: tuple[NUMBER, ...]
    knot_count: int | Literal["auto"] | None
    min_rows: int | None


def define_tuple_field(key: str, schema: Schema) -> Field:
    """A list of objects that is a tuple in memory, and is empty by default."""
    return Field(key, ListOf(schema), [], from_stored=tuple)


_SCALING: dict[str, Any] = {
    "origin": Field("origin", NUMBER | None, 0),
    "unit": Field("unit", NUMBER, 1),
    "unit_name": Field("unit_name", str, ""),
}
_POLYNOMIAL: dict[str, Any] = {
    "degree": Field("degree", int),
    "has_auto_degree": Field("automatic", bool, False),
    "degrees": Field("degrees", tuple[int, ...] | None, None),
    "exponents": Field("exponents", tuple[tuple[int, ...], ...] | None, None),
}
_VARIABLE = Schema(Variable, name=Field("name", str), **_SCALING)
_PERIOD = Schema(
    Period,
    length=Field("length", NUMBER),
    harmonic_count=Field("harmonics", int),
    label=Field("label", str),
)
_COVARIATE = Schema(Covariate, name=Field("name", str), is_categorical=Field("categorical", bool))
_PIECES = Schema(
    _SavedPieces,
    continuity=Field("continuity", int),
    knots=Field("knots", tuple[NUMBER, ...], ()),
    knot_count=Field("knot_count", int | str | None, None),
    min_rows=Field("min_piece_rows", int | None, None),
)
MODEL = Schema(
    Model,
    **_POLYNOMIAL,
    powers=Field("powers", tuple[int, ...] | None, None),
    **_SCALING,
    fractions=Field("fractions", tuple[float, ...] | None, None),
    bound=Field("bound", float | None, None),
    through=Field("through", NUMBER_PAIRS, ()),
    loss=Field("loss", str, "squared"),
    errors=Field("errors", str, "classical"),
    lags=Field("lags", int | None, None),
    variables=define_tuple_field("variables", _VARIABLE),
    periods=define_tuple_field("periods", _PERIOD),
    covariates=define_tuple_field("covariates", _COVARIATE),
    pieces=Field(
        "pieces", Nullable(_PIECES), None, from_stored=lambda saved: saved and Pieces(*saved)
    ),
    monotonic=Field("monotonic", str | None, None),
    has_auto_weights=Field("has_auto_weights", bool, False),
    x_transform=Field("x_transform", str | None, None),
    y_transform=Field("y_transform", str | None, None),
    has_x_errors=Field("has_x_errors", bool, False),
)
BASIS = Schema(SavedBasis, **_POLYNOMIAL, levels=Field("levels", tuple[tuple[str, ...], ...]))
X_AXIS = Schema(
    XAxis,
    kind=Field("kind", Literal["number", "date", "duration"], "number"),
    zone=Field("time_zone", str | None, None),
    calendar=Field("calendar", str | None, None),
    epoch=Field("epoch", str | None, None),
    is_clock=Field("is_time_of_day", bool, False),
)
PREDICTOR = Schema(
    Predictor,
    name=Field("name", str),
    role=Field("role", Literal["variable", "numeric", "categorical"]),
    axis=Field("axis", X_AXIS, {}),
    column_name=Field("column", Any, None),
)


def validate_model(model: Model, metadata: Metadata) -> None:
    _validate_inputs(model, metadata)
    _validate_polynomial(model, "")
    is_auto = metadata.noise.kind == "auto"
    require_field(model.has_auto_weights == is_auto, "has_auto_weights", model.has_auto_weights)
    if (powers := model.powers) is not None:
        is_increasing = list(powers) == sorted(set(powers))
        require_field(powers and is_increasing and not model.has_auto_degree, "powers", powers)
        require_field(powers[0] >= 0 and powers[-1] == model.degree, "powers", powers)
        require_field(not model.variables, "powers", powers)
    for variable in model.list_variables():
        require_field(math.isfinite(variable.origin or 0), "origin", variable.origin)
        require_field(0 < float(variable.unit) < math.inf, "unit", variable.unit)
    are_points_finite = all(math.isfinite(x) and math.isfinite(y) for x, y in model.through)
    require_field(
        are_points_finite and not (model.through and model.needs_gram), "through", model.through
    )

    # The validation of a caller's options must accept these, and leave them unchanged.
    rebuilt = apply_fixed_points(model.without_fractions.classical, model.through)
    rebuilt = apply_fractions(rebuilt, model.fractions, model.bound, metadata.noise)
    rebuilt = apply_estimator(rebuilt, model.loss, model.errors, model.lags)
    if model.pieces:
        _validate_pieces(model, model.pieces, metadata.x_axis)
    if model.monotonic is not None:
        rebuilt = apply_monotonic(rebuilt, model.monotonic)
    rebuilt = apply_transforms(rebuilt, model.x_transform, model.y_transform, metadata.x_axis)
    rebuilt = rebuilt._replace(has_x_errors=False)
    if metadata.sigma_x:
        rebuilt = apply_x_errors(rebuilt, metadata.noise)
    require_all(rebuilt == model, "combination of options in model")


def _validate_pieces(model: Model, pieces: Pieces, x_axis: XAxis) -> None:
    limit = x_axis.position_limit
    is_excluded = model.has_auto_degree or model.powers or model.variables or model.is_fractional
    require_all(not is_excluded, "combination of options in model")
    require_all(all(-limit < knot < limit for knot in pieces.knots), "range of pieces.knots")
    knots = None if pieces.is_searched and not pieces.knots else pieces.knots
    options = PieceOptions(knots, pieces.knot_count, pieces.continuity, pieces.min_rows)
    require_all(
        parse_pieces(options, model.degree, NUMERIC_AXIS) == pieces, "order of pieces.knots"
    )


def validate_basis(saved: SavedBasis, model: Model) -> Basis:
    """Return the basis of a model that is already validated."""
    _validate_polynomial(saved.apply_polynomial(model), "basis.")
    require_all(len(saved.levels) == len(model.covariates), "number of lists in basis.levels")
    for levels, covariate in zip(saved.levels, model.covariates, strict=True):
        is_valid = len(levels) <= MAX_TERMS * covariate.is_categorical
        require_all(is_valid and levels == sort_levels(levels), f"levels of {covariate.name!r}")
    basis = saved.unpack(model)  # raises past the limit on terms
    require_field(basis.model.degree == saved.degree, "basis.degree", saved.degree)
    require_all(contains_model(basis, model), "model: it has terms that basis lacks")
    return basis


def _validate_inputs(model: Model, metadata: Metadata) -> None:
    for key, count, limit in (
        ("variables", 1 + len(model.variables), MAX_VARIABLES),
        ("periods", len(model.periods), MAX_TERMS // 2),
        ("covariates", len(model.covariates), MAX_TERMS),
    ):
        require_all(count <= limit, f"number of {key}: {count:,}, and the limit is {limit}")
    for length, harmonic_count, _ in model.periods:
        require_field(0 < float(length) < math.inf, "periods.length", length)
        require_field(0 < harmonic_count <= MAX_TERMS // 2, "periods.harmonics", harmonic_count)
    lengths = [period.length for period in model.periods]
    require_field(len(set(lengths)) == len(lengths), "periods.length", lengths)

    expected = [(variable.name, "variable") for variable in model.variables]
    expected += [
        (c.name, "categorical" if c.is_categorical else "numeric") for c in model.covariates
    ]
    predictors = [(predictor.name, predictor.role) for predictor in metadata.predictors]
    require_field(predictors == expected, "predictors", predictors)
    names = [metadata.x_name, *(name for name, _ in predictors)]
    require_field(len(set(names)) == len(names), "predictors", names)


def _validate_polynomial(model: Model, prefix: str) -> None:
    """`prefix` precedes the name of a field in an error."""
    degree, degrees, exponents = model.degree, model.degrees, model.exponents
    if degrees is None and exponents is None:
        require_field(0 <= degree <= MAX_DEGREE, f"{prefix}degree", degree)
    else:
        key, terms = ("exponents", exponents or ()) if degrees is None else ("degrees", (degrees,))
        is_valid = (
            model.variables
            and not model.has_auto_degree
            and None in (degrees, exponents)
            and 0 < len(terms) == len(set(terms)) <= MAX_TERMS
            and all(len(term) == 1 + len(model.variables) for term in terms)
            and all(0 <= power <= MAX_DEGREE for term in terms for power in term)
        )
        require_field(is_valid, prefix + key, getattr(model, key))
        require_field(degree == max(map(sum, terms)), f"{prefix}degree", degree)
    if not model.has_auto_degree:
        count = count_polynomial_terms(model)
        require_all(count <= MAX_TERMS, f"number of terms: {count:,}, and the limit is {MAX_TERMS}")
