"""A polynomial in up to 20 features, as a scikit-learn regressor."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from polylsq._api.fit import Fit
from polylsq._api.functions import fit, moments
from polylsq._api.moments import Moments
from polylsq._core.dataset import Array
from polylsq._core.errors import DataError
from polylsq._core.model import MAX_VARIABLES
from polylsq._core.options import EQUAL_NOISE, NoiseSpec

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError:
    raise ImportError(
        "polylsq.sklearn needs scikit-learn: pip install 'polylsq[sklearn]'"
    ) from None

__all__ = ["PolynomialRegressor"]

_DEFAULT_DEGREE = 2
_FITTED_ATTRIBUTES = ("fit_", "degree_", "intercept_", "coef_", "knots_")
_SHAPE_OPTIONS = ("knots", "knot_count", "continuity", "min_piece_rows", "monotonic", "x_transform")


class PolynomialRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Exact least squares for a polynomial in up to 20 features.

    Args:
        degree: The total degree, a tuple with the degree of each feature, or "auto" to choose a
            total degree as `polylsq.fit` does.
        max_degree: The highest degree that "auto" may choose; 10 by default.
        powers: The terms, in place of `degree`: a row for each, with the power of each feature, as
            in `PolynomialFeatures.powers_`. Without a row of zeros, the intercept is 0.
        knots, knot_count, continuity, min_piece_rows, monotonic: For one feature, as in
            `polylsq.fit`. `knot_count` excludes `partial_fit`.
        x_transform, y_transform: As in `polylsq.fit`; `x_transform` needs one feature. Predictions
            are in the units of y, and the coefficients are on the transformed scales.

    Attributes:
        fit_: The `polylsq.Fit`, with the report, standard errors and bands.
        degree_: Its degree.
        intercept_, coef_: The constant, and the other coefficients in the order of
            `PolynomialFeatures`, or of `powers` for several features. `fit_.terms` names them.
            With knots, both have a first axis of pieces.
        knots_: The knots, if there are pieces.
        moments_: The moments of all rows so far, to which `partial_fit` adds.
    """

    moments_: Moments
    intercept_: Any

    def __init__(
        self,
        degree: int | tuple[int, ...] | Literal["auto"] = _DEFAULT_DEGREE,
        *,
        max_degree: int | None = None,
        powers: ArrayLike | None = None,
        knots: ArrayLike | None = None,
        knot_count: int | Literal["auto"] | None = None,
        continuity: int | None = None,
        min_piece_rows: int | None = None,
        monotonic: Literal["increasing", "decreasing"] | None = None,
        x_transform: Literal["log", "log10", "reciprocal", "sqrt"] | None = None,
        y_transform: Literal["log", "log10", "reciprocal", "sqrt"] | None = None,
    ) -> None:
        self.degree = degree
        self.max_degree = max_degree
        self.powers = powers
        self.knots = knots
        self.knot_count = knot_count
        self.continuity = continuity
        self.min_piece_rows = min_piece_rows
        self.monotonic = monotonic
        self.x_transform = x_transform
        self.y_transform = y_transform

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit y to the columns of X. The weights are relative inverse variances."""
        self._delete_attributes("moments_", *_FITTED_ATTRIBUTES)
        x, y, weights = self._validate_rows(X, y, sample_weight)
        if len(y) == 1 and self.degree != 0:
            raise DataError(f"degree={self.degree!r} needs more than 1 sample; give more rows")
        with _adapt_collinearity_remedy():
            self._set_fit(fit(x, y, weights=weights, **self._build_model_options()))
        if self.knot_count is None:
            self.moments_ = self.fit_.moments()
        return self

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add rows to the earlier ones, in any order. `predict` raises until they define a fit."""
        x, y, weights = self._validate_rows(X, y, sample_weight)
        new_moments = moments(x, y, weights=weights, **self._build_model_options())
        self.moments_ = (
            _merge_moments(self.moments_, new_moments) if hasattr(self, "moments_") else new_moments
        )
        self._delete_attributes(*_FITTED_ATTRIBUTES)
        with contextlib.suppress(DataError):
            self._set_fit(self.moments_.fit())
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Return the curve at X and, with `return_std`, the prediction error at weight 1."""
        check_is_fitted(self, ("moments_", "fit_"), all_or_any=any)
        x = self._name_features(validate_data(self, X, reset=False))
        with _adapt_collinearity_remedy():
            curve = self.fit_ if hasattr(self, "fit_") else self.moments_.fit()  # raises DataError
        if not return_std:
            return curve(x)
        weights = 1 if _is_weighted(curve) else None
        estimate = curve.predict(x, band="prediction", weights=weights)
        return estimate.value, estimate.stderr

    def _build_model_options(self) -> dict[str, Any]:
        options = {name: v for name in _SHAPE_OPTIONS if (v := getattr(self, name)) is not None}
        if options and self.n_features_in_ > 1:
            raise ValueError(
                f"{next(iter(options))} needs one feature, but X has {self.n_features_in_}; select "
                "one, or give the others to polylsq.fit as covariates"
            )
        options |= {"max_degree": self.max_degree, "y_transform": self.y_transform}
        if self.powers is None:
            return options | {"degree": self.degree}
        if self.degree != _DEFAULT_DEGREE:
            raise ValueError(f"powers lists every term, so omit degree={self.degree!r}")
        powers = np.array(self.powers, object)
        if self.n_features_in_ == 1 and powers.shape[1:] == (1,):
            powers = powers[:, 0]
        return options | {"powers": powers.tolist()}

    def _validate_rows(self, X: Any, y: Any, weights: Any) -> tuple[Any, Array, Array | None]:
        X, y = validate_data(self, X, y, y_numeric=True, reset=not hasattr(self, "moments_"))
        if weights is not None:
            weights = np.asarray(weights)
            weights = weights if weights.ndim else np.full(len(y), weights)
            weights = check_array(weights, ensure_2d=False, input_name="sample_weight")
        return self._name_features(X), y, weights

    def _name_features(self, X: Array) -> Any:
        if X.shape[1] > MAX_VARIABLES:
            raise ValueError(
                f"X has {X.shape[1]} features, but {type(self).__name__} takes at most "
                f"{MAX_VARIABLES}; select some, for example with a ColumnTransformer"
            )
        if X.shape[1] == 1:
            return X[:, 0]
        names = getattr(self, "feature_names_in_", None)
        return X if names is None else dict(zip(names.tolist(), X.T, strict=True))

    def _set_fit(self, result: Fit) -> None:
        self.fit_, self.degree_ = result, result.degree
        if result.coef.ndim > 1:
            self.knots_ = result.knots
            self.intercept_, self.coef_ = result.coef[:, 0], result.coef[:, 1:]
            return
        is_constant = np.array(result.terms) == "1"
        is_constant[1:] &= self.powers is not None  # a feature may be named "1"
        self.intercept_ = float(result.coef[is_constant].sum())
        self.coef_ = result.coef[~is_constant]

    def _delete_attributes(self, *names: str) -> None:
        for name in vars(self).keys() & names:
            delattr(self, name)


@contextlib.contextmanager
def _adapt_collinearity_remedy() -> Iterator[None]:
    """The remedies of `polylsq.fit` include covariates, which the regressor does not have."""
    try:
        yield
    except DataError as error:
        if not str(error).startswith("the terms are collinear"):
            raise
        raise DataError(
            f"{str(error).rpartition('; ')[0]}; use a lower degree, drop a feature, or give powers "
            "the rows of PolynomialFeatures.powers_ without that term"
        ) from None


def _is_weighted(summary: Fit | Moments) -> bool:
    return summary._metadata.noise != EQUAL_NOISE


def _merge_moments(first: Moments, second: Moments) -> Moments:
    """Merge moments. Unweighted rows have weight 1, so only their metadata needs to change."""
    if _is_weighted(first) != _is_weighted(second):
        first, second = (
            summary._replace(metadata=summary._metadata._replace(noise=NoiseSpec("weights")))
            for summary in (first, second)
        )
    return first + second
