"""`Moments`: the mergeable summary of a set of rows.

`_digests` are hashes of the files that were summed (see `deduplication.py`). `_history` is the
noise model of an earlier fit with an automatic degree, for choosing a degree without the rows.
"""

import functools
import os
from collections.abc import Iterable
from typing import Any, Literal, cast

from polylsq._api.curve import shape_per_series
from polylsq._api.fit import Fit
from polylsq._api.indexing import get_keys
from polylsq._api.moment_matching import (
    check_same_inputs,
    check_same_series,
    convert_knots_to_option,
    describe_knots,
    describe_periods,
    describe_polynomial,
    find_different_option,
    get_knots,
    merge_metadata,
)
from polylsq._core.dataset import ROW_DIGEST_PREFIX, Metadata
from polylsq._core.errors import DataError
from polylsq._core.messages import format_count
from polylsq._core.model import MAX_DEGREE, Model, ModelOptions
from polylsq._core.model_building import (
    apply_estimator,
    apply_fixed_points,
    apply_fractions,
    apply_monotonic,
    apply_through,
    build_model,
    transform_fixed_points,
)
from polylsq._core.model_terms import distribute_option
from polylsq._core.options import inherit_options
from polylsq._core.pieces import PieceOptions
from polylsq._regression.grouping import locate_keys
from polylsq._regression.noise.merging import solve_moments
from polylsq._regression.noise.model import NoiseHistory
from polylsq._regression.normal_equations import NormalEquations
lazy from polylsq._api.saving import save
lazy from polylsq._regression.gram import submodels
lazy from polylsq._regression.gram.basis import Basis, get_basis
lazy from polylsq._regression.gram.equations import GramEquations

ESTIMATOR_DEFAULTS = {"loss": "squared", "errors": None, "lags": None}
# The options that may differ between fits of the same moments.
POLYNOMIAL_OPTIONS = tuple(
    name
    for name in ModelOptions._fields
    if name not in (*ESTIMATOR_DEFAULTS, "period", "harmonics")
)
_TERM_FIELDS = ("degree", "has_auto_degree", "powers", "degrees", "exponents")


class Moments:
    """The sufficient statistics of a fit, whose size does not depend on the row count.

    `moments` creates them. Add them with `+` or `sum`, in any order, to get the moments of all
    the rows. Groups are matched by key, and the levels of a covariate by name.
    """

    __module__ = "polylsq"
    __slots__ = ("_digests", "_equations", "_history", "_metadata", "_model")

    def __init__(
        self,
        equations: NormalEquations,
        model: Model,
        metadata: Metadata,
        digests: tuple[str, ...] = (),
        history: NoiseHistory | None = None,
    ) -> None:
        self._equations, self._model, self._metadata = equations, model, metadata
        self._digests = digests
        self._history = history

    @property
    def degree(self) -> int:
        """The highest degree that these moments can fit; with several variables, of any term."""
        return self._equations.degree

    @property
    def n(self) -> Any:
        return shape_per_series(self._equations.row_counts, self._equations.batch, int)

    @property
    def n_dropped(self) -> Any:
        return shape_per_series(self._equations.dropped_counts, self._equations.batch, int)

    @property
    def keys(self) -> Any:
        return get_keys(self._equations.batch)

    def __add__(self, other: Moments) -> Moments:
        if not isinstance(other, Moments):
            return NotImplemented
        left, right = self._metadata, other._metadata
        check_same_inputs(left, self._model, right, other._model)
        first, second = self._align_levels(other)
        if left.noise != right.noise:
            raise DataError(
                f"cannot add moments with {left.noise} to moments with {right.noise}; "
                "weight every part the same way, with a sigma per point if the noise differs"
            )
        metadata, model = merge_metadata(left, right), first._model.classical
        option = find_different_option(model, second._model)
        if option in ("continuity", "monotonic"):
            raise DataError(f"cannot add moments that differ in {option}; give that to fit()")
        if option:
            raise DataError(
                "cannot add moments with different origins, units or terms; give those to fit()"
            )
        check_same_series(self._equations.batch, other._equations.batch)
        shared_digests = {*self._digests} & {*other._digests}
        if not all(digest.startswith(ROW_DIGEST_PREFIX) for digest in shared_digests):
            raise DataError(
                "both sides hold the rows of one saved file, which would count twice; "
                "add each saved file once, and none that a total already holds"
            )
        equations = first._equations + second._equations
        histories = [part._align_history(equations) for part in (self, other) if part._history]
        history = functools.reduce(NoiseHistory.merge, histories) if histories else None
        return Moments(equations, model, metadata, self._digests + other._digests, history)

    def __radd__(self, other: int) -> Moments:
        return self if other == 0 else NotImplemented  # sum() starts from 0

    def fit(
        self,
        degree: int | tuple[int, ...] | Literal["auto"] | None = None,
        *,
        powers: Iterable[int] | Iterable[tuple[int, ...]] | None = None,
        max_degree: int | None = None,
        continuity: int | None = None,
        monotonic: Literal["increasing", "decreasing"] | None = None,
        through: Any = None,
        fractions: float | Iterable[float] | None = None,
        bound: float | None = None,
        origin: Any = None,
        unit: Any = None,
        errors: Literal["auto", "classical"] | None = None,
    ) -> Fit:
        """Solve for the model of these moments, or for one of lower degree, as in `fit`.

        With several variables, any polynomial can be fitted whose terms were summed or divide
        one that was. The knots, the seasonal terms and the covariates are always included.

        If they came from a fit with an automatic degree, the degree is chosen again under that
        fit's noise model, which the errors follow too. Otherwise a choice above 5 is refused.
        A spline's errors follow the noise model of its fit too, unless the degree is changed.
        """
        request = ModelOptions(degree, max_degree, powers, origin, unit, through, fractions, bound)
        model = self._resolve_model(request._replace(continuity=continuity, monotonic=monotonic))
        history = self._get_history_for(model)
        has_noise_model = history is not None and history.noise_model.is_analyzed
        has_noise_model &= model.has_mergeable_noise
        if errors is None:
            is_applied = history is not None and history.noise_model.is_applied
            errors = "auto" if has_noise_model and is_applied else "classical"
        elif apply_estimator(model, "squared", errors, None).errors != "classical" and not (
            errors == "auto" and has_noise_model
        ):
            raise ValueError(
                f"errors={errors!r} needs the residuals, which moments do not hold; fit the rows"
            )
        noise, model = self._metadata.noise, model._replace(errors=errors)
        equations = self._equations.truncate(model.degree) if model.pieces else self._equations
        solution = solve_moments(equations, model, noise, history)
        return Fit(solution, self._metadata, self._equations.batch, self._digests)

    def moments(self) -> Moments:
        """Return these moments, so that `load(path).moments()` works whatever was saved."""
        return self

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a file for `load`, atomically. Its usual suffix is .polylsq.

        Raises:
            ValueError: `overwrite` is false, and `path` is a file that is not
                a saved fit or saved moments, or is a merged total with other inputs.
        """
        save(self, path, overwrite)

    @property
    def _basis(self) -> Basis | None:
        """None for a polynomial in x alone."""
        return cast("GramEquations", self._equations).basis if self._model.needs_gram else None

    @property
    def _max_total_degree(self) -> int:
        """The highest degree whose terms were all summed."""
        return submodels.find_max_total_degree(basis) if (basis := self._basis) else self.degree

    def _align_levels(self, other: Moments) -> tuple[Moments, Moments]:
        """Both parts with the levels of both. Raise unless they then have the same columns."""
        first, second = self._basis, other._basis
        if first is None or second is None:
            if self.degree != other.degree:
                raise DataError(
                    f"cannot add moments of degrees {self.degree} and {other.degree}; "
                    "sum every part to the same degree"
                )
            return self, other
        levels = submodels.merge_levels([first, second])
        basis = get_basis(first.model, levels)
        if basis.monomials != get_basis(second.model, levels).monomials:
            raise DataError(
                f"cannot add moments of {describe_polynomial(first.model)} to moments of "
                f"{describe_polynomial(second.model)}; sum every part with the same terms"
            )
        models = [submodels.limit_degree(part._model, levels) for part in (self, other)]
        if not submodels.contains_model(basis, models[0]):  # the levels have lowered its degree
            basis = get_basis(models[0], levels)
        return self._convert_to_basis(basis, models[0]), other._convert_to_basis(basis, models[1])

    def _resolve_model(self, request: ModelOptions) -> Model:
        """The model of these moments, overridden by the options in `request` that are not None."""
        saved = self._model
        for option in ("x_transform", "y_transform"):
            if (name := getattr(request, option)) not in (None, getattr(saved, option)):
                raise DataError(
                    f"these moments were summed with {saved.describe_transforms()}; for "
                    f"{option}={name!r}, sum the rows again"
                )
        request = request._replace(x_transform=None, y_transform=None)
        if all(value is None for value in map(request._asdict().get, POLYNOMIAL_OPTIONS)):
            return saved.classical
        if saved.pieces or any(getattr(request, name) is not None for name in PieceOptions._fields):
            model = self._resolve_pieces(request)
        else:
            model = self._resolve_polynomial(request)
        direction = saved.monotonic if request.monotonic is None else request.monotonic
        return model if direction is None else apply_monotonic(model, direction)

    def _resolve_pieces(self, request: ModelOptions) -> Model:
        saved, x_axis = self._model, self._metadata.x_axis
        if not (has_degree := request.degree is not None):
            request = request._replace(degree=saved.degree)
        if request.knots is None:
            request = request._replace(knots=convert_knots_to_option(saved, x_axis))
        parsed = build_model(request._replace(x_transform=saved.x_transform), self._metadata)
        knots, saved_knots = get_knots(parsed), get_knots(saved)
        if knots != saved_knots:
            raise DataError(
                f"these moments were summed with {describe_knots(saved_knots, x_axis, knots)}; "
                f"for {describe_knots(knots, x_axis, saved_knots)}, sum the rows again"
            )
        pieces = parsed.pieces
        assert pieces and saved.pieces
        # The default continuity follows the degree, and a lower one is kept.
        if request.continuity is None and saved.pieces.continuity < saved.degree - 1:
            pieces = pieces._replace(continuity=min(saved.pieces.continuity, pieces.continuity))
        is_adjusted = self._history is not None and self._history.noise_model.adjusts_errors
        if is_adjusted and pieces != saved.pieces and not has_degree:
            raise DataError(
                f"the noise model is for continuity={saved.pieces.continuity}; for continuity="
                f"{pieces.continuity}, fit the rows again, or give the degree for classical errors"
            )
        model = saved.classical._replace(degree=parsed.degree, pieces=pieces)
        return self._check_summed(self._apply_scaling(model, parsed, request))

    def _resolve_polynomial(self, request: ModelOptions) -> Model:
        saved, x_axis = self._model, self._metadata.x_axis
        degree = "auto" if request.degree is None else request.degree
        max_degree = request.max_degree
        if isinstance(degree, str) and request.powers is max_degree is None:
            max_degree = min(self._max_total_degree, MAX_DEGREE)
        options = ModelOptions(degree, max_degree, request.powers, request.origin, request.unit)
        parsed = build_model(options, self._metadata)
        # Fixed points and fractions are applied below, to validate them against the new degree.
        model = saved.classical.without_fractions._replace(through=())
        if not request.degree is request.max_degree is request.powers is None:
            model = model._replace(**{field: getattr(parsed, field) for field in _TERM_FIELDS})
        model = self._check_summed(self._apply_scaling(model, parsed, request))
        if request.through is None:
            model = apply_fixed_points(model, saved.through)
        else:
            model = transform_fixed_points(apply_through(model, request.through, x_axis))
        fractions, bound = request.fractions, request.bound
        terms = model.degree, model.has_auto_degree, model.powers
        if saved.is_fractional and terms == (saved.degree, saved.has_auto_degree, saved.powers):
            if bound is None and saved.bound is not None and model.unit != saved.unit:
                raise ValueError("bound is per unit, so give it again with the new unit")
            inherited = inherit_options(request._asdict(), saved._asdict())
            fractions, bound = inherited["fractions"], inherited["bound"]
        return apply_fractions(model, fractions, bound, self._metadata.noise)

    def _apply_scaling(self, model: Model, parsed: Model, request: ModelOptions) -> Model:
        """Take each origin and unit from `parsed` if `request` gives one for that variable."""
        metadata, variables = self._metadata, []
        axes = {metadata.x_name: metadata.x_axis}
        axes |= {p.name: p.axis for p in metadata.predictors if p.role == "variable"}
        origins = distribute_option(request.origin, "origin", axes)
        units = distribute_option(request.unit, "unit", axes)
        for variable, new, origin, unit in zip(
            model.list_variables(), parsed.list_variables(), origins, units, strict=True
        ):
            scaled = variable if unit is None else new
            variables.append(scaled._replace(origin=(variable if origin is None else new).origin))
        x, *others = variables
        return model._replace(
            origin=x.origin, unit=x.unit, unit_name=x.unit_name, variables=tuple(others)
        )

    def _check_summed(self, model: Model) -> Model:
        """Raise if `model` has terms that were not summed. Apply the limit on terms."""
        basis = self._basis
        if not (submodels.contains_model(basis, model) if basis else model.degree <= self.degree):
            summed = describe_polynomial(basis.model) if basis else f"degree {self.degree}"
            raise DataError(
                f"these moments go up to {summed}; for {describe_polynomial(model)}, "
                f"sum the rows again {'with those powers' if model.exponents else 'to that degree'}"
            )
        return submodels.limit_degree(model, basis.levels) if basis else model

    def _get_history_for(self, model: Model) -> NoiseHistory | None:
        """The noise history, or None if `model` has other fixed points or is another spline."""
        saved = self._model
        is_same_spline = (model.pieces, model.degree) == (saved.pieces, saved.degree)
        is_valid = model.through == saved.through and (is_same_spline or not model.pieces)
        return self._history if is_valid else None

    def _align_history(self, total: NormalEquations) -> NoiseHistory:
        """The noise history, reindexed to the groups of `total`."""
        assert self._history is not None
        keys, all_keys = self._equations.batch.keys, total.batch.keys
        if keys is None or all_keys is None:
            return self._history
        return self._history.reindex(locate_keys(keys, all_keys))

    def _replace(
        self,
        equations: NormalEquations | None = None,
        model: Model | None = None,
        metadata: Metadata | None = None,
        digests: tuple[str, ...] | None = None,
    ) -> Moments:
        model = model or self._model
        return Moments(
            self._equations if equations is None else equations,
            model,
            metadata or self._metadata,
            self._digests if digests is None else digests,
            self._get_history_for(model),
        )

    def _truncate(self, polynomial: Model, model: Model | None = None) -> Moments:
        """Keep only the sums that `polynomial` needs."""
        if (basis := self._basis) is None:
            return self._replace(self._equations.truncate(polynomial.degree), model)
        summed = submodels.replace_polynomial(self._model, polynomial)
        return self._convert_to_basis(get_basis(summed, basis.levels), model)

    def _convert_to_basis(self, basis: Basis, model: Model | None) -> Moments:
        return self._replace(cast("GramEquations", self._equations).convert_to_basis(basis), model)

    def __repr__(self) -> str:
        equations, batch = self._equations, self._equations.batch
        noun = "series" if batch.keys is None else "groups"
        series = f" in {equations.series_count:,} {noun}" if batch.shape else ""
        rows = format_count(int(equations.row_counts.sum()), "row")
        basis, model = self._basis, self._model
        terms = describe_polynomial(basis.model) if basis else f"degree {self.degree}"
        if model.variables:
            terms += f" in {self._metadata.variable_names}"
        if model.pieces:
            terms += f", {describe_knots(get_knots(model), self._metadata.x_axis)}"
        if model.periods:
            terms += f", {describe_periods(model.periods)}"
        if model.covariates:
            terms += f", covariates {[covariate.name for covariate in model.covariates]}"
        if model.has_transforms:
            terms += f", {model.describe_transforms()}"
        return f"<Moments of {rows}{series}, to {terms}, with {self._metadata.noise}>"


class NoFitError(DataError):
    """The rows are valid but give no fit. Their `moments` can be saved, to merge with more rows."""

    __module__ = "polylsq"

    def __init__(self, message: str, moments: Moments) -> None:
        super().__init__(message, moments)
        self.moments = moments

    def __str__(self) -> str:
        return str(self.args[0])
