"""The `Model` of a fit, and the options that specify it.

Fractional order multiplies orthogonal terms by `fractions` in [0, 1], trading bias for variance.
`bound` limits the true curve's highest derivative, which determines the optimal last fraction.
"""

from fractions import Fraction
from typing import Any, NamedTuple

from polylsq._core import model_terms
from polylsq._core.model_terms import MAX_DEGREE as MAX_DEGREE
from polylsq._core.model_terms import MAX_TERMS as MAX_TERMS
from polylsq._core.model_terms import MAX_VARIABLES as MAX_VARIABLES
from polylsq._core.model_terms import Covariate, Exponents, Period, Variable
from polylsq._core.model_terms import Order as Order
from polylsq._core.options import NoiseSpec
from polylsq._core.pieces import Pieces

MAX_UNCHECKED_DEGREE = 5  # the limit of degree="auto" on moments, which have no residuals to check
LOSSES = ("squared", "huber", "bisquare")
SANDWICH_ERRORS = ("hc0", "hc1", "hc2", "hc3", "hac")
ERROR_KINDS = ("auto", "classical", "ar1", *SANDWICH_ERRORS)
DIRECTIONS = ("increasing", "decreasing")

FixedPoints = tuple[tuple[Fraction | float, Fraction | float], ...]
TermFractions = tuple[float, ...]


class ModelOptions(NamedTuple):
    """The options of `fit` that specify the polynomial and its estimator, as given."""

    degree: Any = "auto"
    max_degree: Any = None
    powers: Any = None
    origin: Any = None
    unit: Any = None
    through: Any = None
    fractions: Any = None
    bound: Any = None
    loss: Any = "squared"
    errors: Any = "classical"  # None for the default of `fit`, which depends on the other options
    lags: Any = None
    period: Any = None
    harmonics: Any = None
    knots: Any = None
    knot_count: Any = None
    continuity: Any = None
    min_piece_rows: Any = None
    monotonic: Any = None
    x_transform: Any = None
    y_transform: Any = None

    @property
    def needs_whole_series(self) -> bool:
        """Whether the estimator may read the residuals of each series together."""
        is_auto = self.errors is None and isinstance(self.degree, str) and self.powers is None
        is_auto |= self.knot_count is not None
        return is_auto or self.errors not in (None, "classical") or self.loss != "squared"


class Model(NamedTuple):
    """The polynomial, its estimator, and the variable in which its coefficients are reported."""

    degree: int  # the highest total degree; the maximum, if automatic
    has_auto_degree: bool = False
    powers: tuple[int, ...] | None = None  # None for all powers up to the degree
    origin: Fraction | float | None = 0  # None for the earliest date used
    unit: Fraction | float = 1  # for times, both are in nanoseconds
    unit_name: str = ""  # for times only
    fractions: TermFractions | None = None  # the fraction kept of each orthogonal term
    bound: float | None = None  # on the magnitude of the highest derivative, per `unit`
    through: FixedPoints = ()  # points (x, y) that the curve must pass through
    loss: str = "squared"
    errors: str = "classical"
    lags: int | None = None  # of HAC errors; None for automatic
    variables: tuple[Variable, ...] = ()
    degrees: tuple[int, ...] | None = None  # of each variable, x first, for a tensor product
    exponents: Exponents | None = None  # `powers` for several variables, in the caller's order
    periods: tuple[Period, ...] = ()
    covariates: tuple[Covariate, ...] = ()
    pieces: Pieces | None = None
    monotonic: str | None = None  # one of DIRECTIONS
    x_transform: str | None = None  # a key of `TRANSFORMS`; the polynomial is on that scale
    y_transform: str | None = None
    has_x_errors: bool = False  # whether `sigma_x` was given
    has_auto_weights: bool = False

    @property
    def needs_gram(self) -> bool:
        """Whether the model is more than a polynomial in x, which moments alone determine."""
        return bool(self.variables or self.periods or self.covariates or self.pieces)

    @property
    def has_transforms(self) -> bool:
        return not self.x_transform is self.y_transform is None

    def describe_transforms(self) -> str:
        """The transforms as keywords, for messages."""
        options = {"x_transform": self.x_transform, "y_transform": self.y_transform}
        texts = (f"{option}={name!r}" for option, name in options.items() if name)
        return " and ".join(texts) or "no transform"

    def transform_noise(self, noise: NoiseSpec) -> NoiseSpec:
        """One sigma in the units of y differs between rows on the transformed scale."""
        return NoiseSpec("sigmas") if self.y_transform and noise.kind == "sigma" else noise

    def list_variables(self, x_name: str = "x") -> tuple[Variable, ...]:
        """All variables of the polynomial, with x first."""
        return Variable(x_name, self.origin, self.unit, self.unit_name), *self.variables

    @property
    def unmergeable_option(self) -> str:
        """The option that prevents merging, as "name=value", or an empty string."""
        if self.pieces and self.pieces.is_searched:
            return f"knot_count={self.pieces.knot_count!r}"
        if self.has_x_errors:
            return "sigma_x"
        if self.has_auto_weights:
            return "weights='auto'"
        if self.loss != "squared":
            return f"loss={self.loss!r}"
        is_mergeable = self.errors == "classical" or (
            self.errors == "auto" and self.has_mergeable_noise
        )
        return "" if is_mergeable else f"errors={self.errors!r}"

    @property
    def has_mergeable_noise(self) -> bool:
        """Whether moments keep the noise model, as they do where errors="auto" is a default."""
        return self.has_auto_degree or self.pieces is not None

    @property
    def has_sandwich(self) -> bool:
        """Whether the covariance is robust, HC or HAC, and so requires each row's residual."""
        return self.loss != "squared" or self.errors in SANDWICH_ERRORS

    @property
    def classical(self) -> Model:
        """The same polynomial, with squared loss and classical errors."""
        return self._replace(loss="squared", errors="classical", lags=None)

    @property
    def is_fractional(self) -> bool:
        return self.fractions is not None or self.bound is not None

    @property
    def without_fractions(self) -> Model:
        """The same model without fractional order."""
        return self._replace(fractions=None, bound=None)


def count_polynomial_terms(model: Model) -> int:
    if model.exponents:
        return len(model.exponents)
    return model_terms.count_exponents(model.degree, 1 + len(model.variables), model.degrees)


def list_exponents(model: Model) -> Exponents:
    """The power of each variable in each term of the polynomial, in the order of `coef`."""
    limits = model.degrees or (model.degree,) * (1 + len(model.variables))
    return model.exponents or model_terms.generate_exponents(model.degree, limits)


def describe_unmergeable(option: str) -> str:
    remedy = "give fixed knots" if option.startswith("knot_count") else "omit that option"
    return (
        f"a fit with {option} depends on every row, so it has no moments to merge; "
        f"fit all the rows together, or {remedy}"
    )
