"""Validates the caller's options, and builds the `Model` that they specify."""

import functools
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from polylsq._core import model_terms
from polylsq._core.dataset import Metadata
from polylsq._core.model import (
    DIRECTIONS,
    ERROR_KINDS,
    LOSSES,
    FixedPoints,
    Model,
    ModelOptions,
    TermFractions,
)
from polylsq._core.model_terms import MAX_DEGREE, MAX_TERMS, Covariate
from polylsq._core.options import EQUAL_NOISE, NoiseSpec
from polylsq._core.pieces import PieceOptions, parse_pieces
from polylsq._core.transforms import parse_transform, transform_values
from polylsq._core.validation import as_list, check_choice, is_labelled, parse_integer, parse_real
from polylsq._core.x_axis import NUMERIC_AXIS, XAxis

_DEFAULT_MAX_DEGREE = 10
_NO_PIECES = PieceOptions()


_AUTOMATIC_MODEL = Model(_DEFAULT_MAX_DEGREE, has_auto_degree=True)


def build_model(options: ModelOptions, metadata: Metadata) -> Model:
    """Validate the options, and convert their dates and durations to the units of the variables."""
    x_axis, noise = metadata.x_axis, metadata.noise
    if not options.x_transform is options.y_transform is None:
        return _build_transformed_model(options, metadata)
    if not (
        options.knots is options.knot_count is options.continuity is options.min_piece_rows is None
    ):
        return _build_piecewise_model(options, metadata)
    if metadata.predictors or not options.period is options.harmonics is None:
        model = _build_model_with_terms(options, metadata)
    else:
        model = build_polynomial_model(
            options.degree, options.max_degree, options.powers, options.origin, options.unit,
            x_axis, metadata.x_name,
        )  # fmt: skip
    if not options.through is options.fractions is options.bound is None:
        model = apply_through(model, options.through, x_axis)
        model = apply_fractions(model, options.fractions, options.bound, noise)
    loss, errors, lags = options.loss, options.errors, options.lags
    if noise.kind == "auto":
        model = model._replace(has_auto_weights=True)
    if errors is None and metadata.grid_shape:  # the order of a grid's cells implies no correlation
        errors = "classical"
    is_default = loss == "squared" and errors in (None, "classical") and lags is None
    if model.has_auto_degree or model.has_auto_weights or not is_default:
        model = apply_estimator(model, loss, errors, lags, noise)
    return model if options.monotonic is None else apply_monotonic(model, options.monotonic)


def _build_transformed_model(options: ModelOptions, metadata: Metadata) -> Model:
    model = build_model(options._replace(x_transform=None, y_transform=None), metadata)
    model = apply_transforms(model, options.x_transform, options.y_transform, metadata.x_axis)
    if model.pieces and model.x_transform:
        knots = np.array(model.pieces.knots, float)
        knots = transform_values(model.x_transform, knots, "x", "x", lambda _: "knots")
        if len(distinct := np.unique(knots)) < len(knots):
            raise ValueError(
                f"two of knots are equal after {model.describe_transforms()}; omit one"
            )
        model = model._replace(pieces=model.pieces._replace(knots=tuple(distinct.tolist())))
    return transform_fixed_points(model) if model.through else model


def apply_transforms(model: Model, x_transform: Any, y_transform: Any, x_axis: XAxis) -> Model:
    x_transform = parse_transform(x_transform, "x_transform")
    for is_excluded, cause in (
        (x_axis.kind != "number", f"needs plain numbers, but x holds {x_axis}; convert them"),
        (model.variables, "needs one variable; transform the columns, or give covariates"),
        (model.periods, "excludes period, whose cycles are in x itself; omit one of them"),
    ):
        if x_transform and is_excluded:
            raise ValueError(f"x_transform={x_transform!r} {cause}")
    y_transform = parse_transform(y_transform, "y_transform")
    return model._replace(x_transform=x_transform, y_transform=y_transform)


def transform_fixed_points(model: Model) -> Model:
    """Convert `through` from the caller's units."""

    def convert(name: str | None, role: str, value: Fraction | float) -> Fraction | float:
        label = f"the {role} of through"
        return float(transform_values(name, np.array(float(value)), role, label)) if name else value

    points = (
        (convert(model.x_transform, "x", x), convert(model.y_transform, "y", y))
        for x, y in model.through
    )
    return apply_fixed_points(model, tuple(sorted(points)))


def apply_x_errors(model: Model, noise: NoiseSpec) -> Model:
    """For rows with `sigma_x`: orthogonal distance regression of a polynomial in x."""
    if not noise.is_known:
        raise ValueError(
            "sigma_x needs sigma, the standard deviation of y, as their ratio determines the fit; "
            + ("give sigma too" if noise.kind == "equal" else "give sigma in place of weights")
        )
    for option, is_given in (
        ("several variables", model.variables),
        ("period", model.periods),
        ("covariates", model.covariates),
        ("knot_count" if model.pieces and model.pieces.is_searched else "knots", model.pieces),
        ("monotonic", model.monotonic),
        ("fractions" if model.bound is None else "bound", model.is_fractional),
        (f"loss={model.loss!r}", model.loss != "squared"),
        (f"errors={model.errors!r}", model.errors != "classical"),
    ):
        if is_given:
            raise ValueError(
                "sigma_x fits one polynomial in x by least squares with known, independent errors, "
                f"so it excludes {option}; omit one of them"
            )
    return model._replace(has_x_errors=True)


def _build_piecewise_model(options: ModelOptions, metadata: Metadata) -> Model:
    piece_options = PieceOptions(*(getattr(options, name) for name in PieceOptions._fields))
    name = "knots" if options.knot_count is None else "knot_count"
    is_automatic = isinstance(options.degree, str) and options.degree == "auto"
    degree = piece_options.default_degree if is_automatic else options.degree
    if len(names := metadata.variable_names) > 1:
        raise ValueError(f"{name} needs one variable, not {names}; give the others as covariates")
    for option in ("max_degree", "powers", "through", "fractions", "bound"):
        if getattr(options, option) is not None:
            raise ValueError(f"{option} applies to a single polynomial, so it excludes {name}")
    model = build_model(options._replace(degree=degree, **_NO_PIECES._asdict()), metadata)
    pieces = parse_pieces(piece_options, model.degree, metadata.x_axis)
    if model.monotonic:
        apply_monotonic(model._replace(pieces=pieces), model.monotonic)
    # A model that the caller did not fully name must suit the noise too.
    is_chosen = is_automatic or pieces.knot_count == "auto"
    is_default = options.errors is None and model.loss == "squared" and not metadata.noise.is_known
    if not (is_chosen and is_default):
        return model._replace(pieces=pieces)
    parameter_count = model.degree + 1 + len(pieces.knots) * (model.degree - pieces.continuity)
    if parameter_count > MAX_TERMS:
        raise ValueError(
            f"without a degree the errors allow for a noise model, which is limited to {MAX_TERMS} "
            f"parameters, and this spline has {parameter_count:,}; give degree {model.degree} for "
            "errors that assume independent noise, or use fewer knots"
        )
    return model._replace(pieces=pieces, errors="auto")


def apply_monotonic(model: Model, direction: Any) -> Model:
    check_choice(direction, "monotonic", DIRECTIONS)
    if model.variables:
        raise ValueError("monotonic needs one variable; give the others as covariates")
    if model.is_fractional:
        raise ValueError("fractions and bound would undo monotonic; give only one of them")
    if model.pieces and model.pieces.continuity < 0 and model.degree:
        raise ValueError(
            "monotonic needs pieces that join, or steps of degree 0; omit continuity=-1"
        )
    return model._replace(monotonic=direction)


def _build_model_with_terms(options: ModelOptions, metadata: Metadata) -> Model:
    axes = {metadata.x_name: metadata.x_axis}
    axes |= {p.name: p.axis for p in metadata.predictors if p.role == "variable"}
    names, degree, powers = list(axes), options.degree, options.powers
    origins = model_terms.distribute_option(options.origin, "origin", axes)
    units = model_terms.distribute_option(options.unit, "unit", axes)
    degrees = exponents = None
    if len(names) > 1 and powers is not None:
        exponents, powers = model_terms.parse_exponents(powers, names), [0]
    if len(names) > 1 and _is_degree_list(degree):
        degrees, degree = model_terms.parse_degrees(list(degree), names), 0
    model = build_polynomial_model(
        degree, options.max_degree, powers, origins[0], units[0], metadata.x_axis, names[0]
    )
    variables = map(model_terms.parse_variable, names, origins, units, axes.values(), strict=True)
    covariates = (p for p in metadata.predictors if p.role != "variable")
    return model._replace(
        degree=max(map(sum, exponents or [degrees or [model.degree]])),
        variables=tuple(variables)[1:],
        degrees=degrees,
        exponents=exponents,
        periods=model_terms.parse_periods(options.period, options.harmonics, metadata.x_axis),
        covariates=tuple(Covariate(p.name, p.role == "categorical") for p in covariates),
    )


def _is_degree_list(degree: Any) -> bool:
    return isinstance(degree, tuple | list) or (isinstance(degree, np.ndarray) and degree.ndim > 0)


def _check_plain_polynomial(model: Model, option: str) -> None:
    for name, terms in (
        ("several variables", model.variables),
        ("period", model.periods),
        ("covariates", model.covariates),
    ):
        if terms:
            raise ValueError(
                f"{option} applies to a polynomial in one variable alone, so it excludes {name}"
            )


def build_polynomial_model(
    degree: Any,
    max_degree: Any,
    powers: Any,
    origin: Any,
    unit: Any,
    x_axis: XAxis = NUMERIC_AXIS,
    x_name: str = "x",
) -> Model:
    has_defaults = max_degree is powers is origin is unit is None and x_axis is NUMERIC_AXIS
    if has_defaults and type(degree) is int:
        return _get_default_model(degree)
    if has_defaults and type(degree) is str and degree == "auto":
        return _AUTOMATIC_MODEL
    if _is_degree_list(degree):
        (degree,) = model_terms.parse_degrees(list(degree), [x_name])
    is_automatic = isinstance(degree, str)
    if is_automatic and degree != "auto":
        raise ValueError(f"degree must be an integer or 'auto', not {degree!r}")
    if max_degree is not None and (powers is not None or not is_automatic):
        raise ValueError("max_degree limits degree='auto', so it excludes degree and powers")
    if powers is not None:
        if not is_automatic:
            raise ValueError("powers replaces degree; give only one of them")
        powers, is_automatic = _parse_powers(powers), False
        degree = powers[-1]
    elif is_automatic:
        limit = _DEFAULT_MAX_DEGREE if max_degree is None else max_degree
        degree = parse_integer(limit, "max_degree", 0, MAX_DEGREE)
    else:
        degree = parse_integer(degree, "degree", 0, MAX_DEGREE)
    if isinstance(origin, Mapping) or isinstance(unit, Mapping):
        (origin,) = model_terms.distribute_option(origin, "origin", {x_name: x_axis})
        (unit,) = model_terms.distribute_option(unit, "unit", {x_name: x_axis})
    powers = powers if powers and len(powers) <= degree else None
    variable = model_terms.parse_variable(x_name, origin, unit, x_axis)
    return Model(degree, is_automatic, powers, *variable[1:])


@functools.cache
def _get_default_model(degree: int) -> Model:
    return Model(parse_integer(degree, "degree", 0, MAX_DEGREE))


def _parse_powers(powers: Any) -> tuple[int, ...]:
    items = [p[0] if isinstance(p, tuple) and len(p) == 1 else p for p in as_list(powers)]
    parsed = [parse_integer(power, "each power", 0, MAX_DEGREE) for power in items]
    if not parsed or len(set(parsed)) < len(parsed):
        raise ValueError(f"powers must list one or more powers, each once, not {parsed}")
    return tuple(sorted(parsed))


def apply_through(model: Model, through: Any, x_axis: XAxis) -> Model:
    """`through` is one point (x, y), or a list of points."""
    if through is None:
        return model
    _check_plain_polynomial(model, "through")
    items = as_list(through)
    if any(map(is_labelled, (through, *items))):
        raise ValueError(
            "through must be a point (x, y), or a list of them, not a dict, Series or frame; "
            "use list(zip(x, y))"
        )
    pairs = [as_list(item) for item in items]
    if all(len(pair) == 1 for pair in pairs):
        pairs = [items]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"through must be a point (x, y), or a list of them, not {through!r}")
    points = {
        (x_axis.parse_position(x, "each x of through"), parse_real(y, "each y of through"))
        for x, y in pairs
    }
    return apply_fixed_points(model, tuple(sorted(points)))


def apply_fixed_points(model: Model, points: FixedPoints) -> Model:
    if not points:
        return model
    if len({x for x, _ in points}) < len(points):
        raise ValueError("through has two points at one x, and no curve passes through both")
    if model.powers:
        raise ValueError("through requires degree, not powers; omitting power 0 fixes (0, 0)")
    if len(points) > model.degree:
        raise ValueError(
            f"through fixes the whole curve up to degree {len(points) - 1}, which leaves "
            f"no free coefficient; use degree {len(points)} or higher"
        )
    return model._replace(through=points)


def parse_fractional_order(
    fractions: Any, bound: Any, degree: int, noise: NoiseSpec
) -> tuple[TermFractions | None, float | None]:
    """Return the fraction kept of each orthogonal term, and the bound on the highest derivative.

    With `bound` alone the fractions are None, because the optimal one depends on the data.
    """
    parsed = None if fractions is None else _parse_fractions(fractions, degree)
    if bound is None:
        return parsed, None
    if (limit := float(parse_real(bound, "bound"))) < 0:
        raise ValueError(
            f"bound limits the magnitude of derivative {degree}, so must be at least 0, "
            f"not {bound!r}"
        )
    if not noise.is_known:
        raise ValueError("bound trades bias against a known noise level, so give sigma too")
    if parsed and any(fraction < 1 for fraction in parsed[:-1]):
        raise ValueError(
            "bound limits only the highest derivative, so it cannot limit the bias of a fraction "
            "below 1 in a lower term; give one number as fractions"
        )
    return parsed, limit


def _parse_fractions(fractions: Any, degree: int) -> TermFractions:
    parsed = [float(parse_real(fraction, "each of fractions")) for fraction in as_list(fractions)]
    if np.ndim(fractions) == 0:
        parsed = [1.0] * degree + parsed
    if len(parsed) != degree + 1:
        raise ValueError(
            f"fractions must be one number, for the highest term, or {degree + 1} numbers for "
            f"degree {degree}, not {len(parsed)}"
        )
    if not all(0 <= fraction <= 1 for fraction in parsed):
        raise ValueError(f"fractions must be from 0 to 1, not {fractions!r}")
    return tuple(parsed)


def apply_fractions(model: Model, fractions: Any, bound: Any, noise: NoiseSpec) -> Model:
    if fractions is None and bound is None:
        return model
    name = "bound" if fractions is None else "fractions"
    _check_plain_polynomial(model, name)
    if model.powers:
        raise ValueError(f"{name} scales the terms of a full polynomial; give degree, not powers")
    if model.through:
        raise ValueError(f"{name} would move the curve off the points of through; give only one")
    if model.has_auto_degree:
        raise ValueError(
            f"{name} applies to the highest term, which is unknown with degree='auto'; "
            "give the degree"
        )
    parsed, limit = parse_fractional_order(fractions, bound, model.degree, noise)
    return model._replace(fractions=parsed, bound=limit)


def apply_estimator(
    model: Model, loss: Any, errors: Any, lags: Any, noise: NoiseSpec = EQUAL_NOISE
) -> Model:
    """With `errors=None`, an automatic degree implies an automatic noise model."""
    check_choice(loss, "loss", LOSSES)
    if errors is None:
        is_automatic = model.has_auto_degree and loss == "squared" and not noise.is_known
        errors = "auto" if is_automatic else "classical"
    check_choice(errors, "errors", ERROR_KINDS)
    if lags is not None:
        if errors != "hac":
            raise ValueError("lags applies only to errors='hac'; set that too, or omit lags")
        lags = parse_integer(lags, "lags", 0, 2**40)
    if loss != "squared" and errors != "classical":
        raise ValueError("a robust loss has its own covariance; give loss or errors, not both")
    if loss != "squared" and model.has_auto_weights:
        raise ValueError(
            f"weights='auto' estimates the variance from squared residuals, so it excludes "
            f"loss={loss!r}; give another rule, or a weight per point"
        )
    model = model._replace(loss=loss, errors=errors, lags=lags)
    if model.unmergeable_option and model.is_fractional:
        raise ValueError(
            f"fractional order requires plain least squares, not {model.unmergeable_option}"
        )
    return model
