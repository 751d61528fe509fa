"""The functions that sum rows: `fit`, `moments` and `weighting`."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Unpack, cast
lazy import difflib
lazy import inspect

import numpy as np
from numpy.typing import ArrayLike

from polylsq._api.fit import Fit
from polylsq._api.moments import ESTIMATOR_DEFAULTS, Moments
from polylsq._core.dataset import Dataset, Floats, Points
from polylsq._core.model import MAX_DEGREE, Model, ModelOptions, describe_unmergeable
from polylsq._core.model_building import apply_estimator, apply_x_errors, build_model
from polylsq._core.options import (
    DataOptions,
    ReadKeywords,
    parse_thread_count,
    reject_y_dependent_rule,
)
from polylsq._core.sequences import is_automatic
from polylsq._core.transformed_rows import transform_dataset
from polylsq._core.validation import parse_integer
from polylsq._input.columns import as_points
from polylsq._input.frames import is_file
from polylsq._input.loading import build_dataset, check_single_variable
from polylsq._regression.accumulation import accumulate_dataset
from polylsq._regression.estimation import check_fitted, fit_model
from polylsq._regression.inference import compute_data_weights
from polylsq._regression.solving import Solution
lazy from polylsq._api.file_set import merge_saved_inputs, solve_total


def fit(
    x: Any = None,
    y: Any = None,
    degree: int | tuple[int, ...] | Literal["auto"] = "auto",
    *,
    data: Any = None,
    by: Any = None,
    axis: int | None = None,
    sigma: Any = None,
    sigma_x: Any = None,
    weights: Any = None,
    powers: Iterable[int] | Iterable[tuple[int, ...]] | None = None,
    max_degree: int | None = None,
    period: Any = None,
    harmonics: int | Iterable[int] | None = None,
    covariates: Any = None,
    knots: Any = None,
    knot_count: int | Literal["auto"] | None = None,
    continuity: int | None = None,
    min_piece_rows: int | None = None,
    monotonic: Literal["increasing", "decreasing"] | None = None,
    x_transform: Literal["log", "log10", "reciprocal", "sqrt"] | None = None,
    y_transform: Literal["log", "log10", "reciprocal", "sqrt"] | None = None,
    through: Any = None,
    loss: Literal["squared", "huber", "bisquare"] = "squared",
    errors: Literal["auto", "classical", "ar1", "hc0", "hc1", "hc2", "hc3", "hac"] | None = None,
    lags: int | None = None,
    fractions: float | Iterable[float] | None = None,
    bound: float | None = None,
    origin: Any = None,
    unit: Any = None,
    epoch: Literal["s", "ms", "us", "ns"] | None = None,
    missing: Literal["drop", "raise"] = "drop",
    missing_values: Any = None,
    x_range: Any = None,
    threads: int | None = None,
    **read_keywords: Unpack[ReadKeywords],
) -> Fit:
    """Fit a polynomial to y against x by least squares.

    Args:
        x, y: Lists, arrays or Series, or with `data` the names of columns. x may be dates or
            durations. NaN, null, NaT and masked cells are missing. For up to 20 variables, x is a
            list of names, a frame, an (n, k) array, or a dict of arrays that broadcast over y.
        degree: Up to 100, or "auto" to choose one for each series, up to `max_degree` (10),
            together with a noise model. For several variables it is the total degree, or a tuple
            with the degree of each.
        data: A pandas, Polars or Arrow frame, an xarray Dataset, or a file's path, a glob,
            a directory or a list of them. Saved files among these are merged with the other rows,
            and supply the options that are left at their defaults.
        by: Fit each group of rows: a key per row, or a list of several such keys.
        axis: The axis of y that runs along x (0). Each index on the others is a series.
        sigma: The known standard deviation of the noise: one number, or one per point.
        sigma_x: The known standard deviation of x, given as `sigma` is, which it needs. The fit is
            then a weighted orthogonal distance regression.
        weights: Relative inverse variances: one per point, or the rule "1/x", "1/x^2", "1/y" or
            "1/y^2". "auto" fits a variance function of x, which allows blanks. The noise level is
            then estimated. This is the square of NumPy's `w`.
        powers: Fit only these powers, in place of `degree`. For several variables, each is a tuple.
        period: Add a sine and a cosine of x with this period: a number, a duration or a list.
        harmonics: How many multiples of each period's frequency to fit (1).
        covariates: Further inputs, as names or a dict of arrays. A number adds one term. Text,
            booleans and categories add an indicator for each level after the first.
        knots: Fit a polynomial between each two of these x, up to 10,000: a spline. A row at a
            knot belongs to the piece on its right. The degree is at most 10, and 3 by default.
        knot_count: In place of `knots`, how many to search for, or "auto" to choose that too. The
            degree is then 1 by default.
        continuity: The highest derivative that is continuous at each knot (`degree - 1`), or -1
            to allow jumps.
        min_piece_rows: The fewest rows that the search may leave in a piece.
        monotonic: "increasing" or "decreasing", at every x in the range of the rows. The errors
            are those of the unconstrained fit.
        x_transform, y_transform: Fit the polynomial to "log" (natural), "log10", "reciprocal" or
            "sqrt" of x or y. `coef`, `cov`, `ssr`, the fit's `sigma` and `weights` are on that
            scale. All other arguments and results are in the units of x and y.
        through: A point (x, y), or a list of them, that the curve must pass through exactly.
        loss: "huber" limits the influence of outliers in y, and "bisquare" ignores gross ones.
        errors: "classical" assumes independent noise, and "ar1" a correlation that decays along x.
            "auto" chooses a noise model from the residuals. "hc0" to "hc3" allow for any
            heteroscedasticity, and "hac" for autocorrelation too. The default is "auto" with an
            automatic degree and no `sigma` or `loss`, and otherwise "classical".
        lags: How many rows apart "hac" allows correlation. By default the residuals decide.
        fractions: The fraction to keep of the top orthogonal term, or a list with one per term.
        bound: The maximum magnitude of the top derivative, which sets the optimal fraction.
        origin, unit: `coef[k]` multiplies `((x - origin) / unit) ** k`. For dates they default to
            the earliest one used, and "s". For several variables, each may be a dict by name.
        epoch: "s", "ms", "us" or "ns", if x is Unix time in that unit.
        missing: "drop" leaves out and counts rows with a missing value; "raise" refuses them.
        missing_values: Further codes that mean missing, such as -9999. A file with such
            a value is refused until it is listed; `[]` says that such values are real.
        x_range: Use only rows with x in `(low, high)`, ends included, or in any of several ranges.
        threads: The maximum thread count. The result does not depend on it.
        **read_keywords: For files, overrides of auto-detection: `separator`, `decimal`, `header`,
            `first_line`, `last_line`, `comment`, `date_order`, `date_format`, `encoding` and
            `sheet`.

    Raises:
        DataError: The data cannot give this fit. The message gives the remedy. In a batch,
            a series that cannot be fitted gets NaN and a `status` instead.
    """
    if read_keywords:
        check_read_keywords(read_keywords, data)
    if data is not None and is_file(data) and (merged := merge_saved_inputs(locals())):
        return solve_total(merged, errors)
    data_options = DataOptions(
        data, by, axis, epoch, sigma, weights, missing, missing_values, x_range, read_keywords,
        covariates, sigma_x,
    )  # fmt: skip
    model_options = ModelOptions(
        degree, max_degree, powers, origin, unit, through, fractions, bound, loss, errors, lags,
        period, harmonics, knots, knot_count, continuity, min_piece_rows, monotonic, x_transform,
        y_transform,
    )  # fmt: skip
    dataset, model = _build_inputs(x, y, data_options, model_options)
    rows = dataset if x_transform is y_transform is None else transform_dataset(dataset, model)
    solution, batch = fit_model(rows, model, parse_thread_count(threads))
    return Fit(solution, dataset.metadata if data is None else dataset.get_final_metadata(), batch)


def moments(
    x: Any = None,
    y: Any = None,
    degree: int | tuple[int, ...] | Literal["auto"] = "auto",
    *,
    data: Any = None,
    by: Any = None,
    axis: int | None = None,
    sigma: Any = None,
    weights: Any = None,
    powers: Iterable[int] | Iterable[tuple[int, ...]] | None = None,
    max_degree: int | None = None,
    period: Any = None,
    harmonics: int | Iterable[int] | None = None,
    covariates: Any = None,
    knots: Any = None,
    continuity: int | None = None,
    monotonic: Literal["increasing", "decreasing"] | None = None,
    x_transform: Literal["log", "log10", "reciprocal", "sqrt"] | None = None,
    y_transform: Literal["log", "log10", "reciprocal", "sqrt"] | None = None,
    through: Any = None,
    fractions: float | Iterable[float] | None = None,
    bound: float | None = None,
    origin: Any = None,
    unit: Any = None,
    epoch: Literal["s", "ms", "us", "ns"] | None = None,
    missing: Literal["drop", "raise"] = "drop",
    missing_values: Any = None,
    x_range: Any = None,
    threads: int | None = None,
    **read_keywords: Unpack[ReadKeywords],
) -> Moments:
    """Summarise rows for fits up to `degree`. The arguments are those of `fit`.

    `knot_count`, `sigma_x`, `loss` and `errors` depend on every row, so only `fit` has them.
    """
    if read_keywords:
        _pop_estimator_options(cast("dict[str, Any]", read_keywords))
        check_read_keywords(read_keywords, data)
    if data is not None and is_file(data) and (merged := merge_saved_inputs(locals())):
        return merged.moments()
    data_options = DataOptions(
        data, by, axis, epoch, sigma, weights, missing, missing_values, x_range, read_keywords,
        covariates,
    )  # fmt: skip
    model_options = ModelOptions(
        degree, max_degree, powers, origin, unit, through, fractions, bound,
        period=period, harmonics=harmonics, knots=knots, continuity=continuity, monotonic=monotonic,
        x_transform=x_transform, y_transform=y_transform,
    )  # fmt: skip
    dataset, model = _build_inputs(x, y, data_options, model_options)
    if model.has_auto_weights:
        raise ValueError(describe_unmergeable(model.unmergeable_option))
    rows = transform_dataset(dataset, model)
    equations = accumulate_dataset(rows, model, parse_thread_count(threads))
    return Moments(equations, model, dataset.get_final_metadata())


def _pop_estimator_options(keywords: dict[str, Any]) -> None:
    """Remove the options that only `fit` has. Raise if they need a second pass."""
    if (knot_count := keywords.pop("knot_count", None)) is not None:
        raise ValueError(describe_unmergeable(f"knot_count={knot_count!r}"))
    if keywords.pop("sigma_x", None) is not None:
        raise ValueError(describe_unmergeable("sigma_x"))
    values = [keywords.pop(name, default) for name, default in ESTIMATOR_DEFAULTS.items()]
    if option := apply_estimator(Model(0), *values).unmergeable_option:
        raise ValueError(describe_unmergeable(option))


def _build_inputs(
    x: Any, y: Any, data_options: DataOptions, model_options: ModelOptions
) -> tuple[Dataset, Model]:
    if data_options.data is not None:
        data_options.needs_whole_series = model_options.needs_whole_series or is_automatic(
            data_options.weights
        )
    dataset = build_dataset(x, y, data_options)
    model = build_model(model_options, metadata := dataset.metadata)
    return dataset, apply_x_errors(model, metadata.noise) if metadata.sigma_x else model


# A keyword from another function or library, the option that replaces it, and the advice.
_KEYWORD_REMEDIES = {
    "frac": ("window_fraction", "for a fraction of the rows, give window_fraction={!r}"),
    "loss": ("gate", "a tracker rejects outliers with a gate, so give gate=0.999"),
}


def check_read_keywords(
    read_keywords: ReadKeywords, data: Any, function: Callable[..., Any] = fit
) -> None:
    for name, value in read_keywords.items():
        if name not in ReadKeywords.__annotations__:
            valid_names = [*ReadKeywords.__annotations__, *inspect.signature(function).parameters]
            matches = difflib.get_close_matches(name, valid_names, 1)
            suggestion = f"; did you mean {matches[0]!r}?" if matches else ""
            option, remedy = _KEYWORD_REMEDIES.get(name, ("", ""))
            if option in valid_names:
                suggestion = f"; {remedy.format(value)}"
            raise TypeError(f"unexpected keyword argument {name!r}{suggestion}")
        if value is not None and not is_file(data):
            raise TypeError(f"{name} is a file reading option, but data is not a path; omit it")


def weighting(
    x: Any,
    degree: int,
    at: Any,
    derivative: int = 0,
    weights: ArrayLike | None = None,
    *,
    sigma: ArrayLike | None = None,
    fractions: float | Iterable[float] | None = None,
    bound: float | None = None,
    unit: Any = None,
) -> Floats:
    """The weight of each sample in the fitted curve: `h @ y == fit(x, y, degree)(at)`.

    It needs no y, so it can evaluate a planned set of x values: the curve's variance at `at`
    is `sigma**2 * (h**2 / weights).sum(-1)`. The shape is `at.shape + x.shape`, and a row with a
    missing x or weight gets 0.
    """
    x = list(x) if hasattr(x, "__next__") else x
    degree = parse_integer(degree, "degree", 0, MAX_DEGREE)
    y = np.broadcast_to(0.0, np.shape(x)[:1])
    model_options = ModelOptions(degree, unit=unit, fractions=fractions, bound=bound)
    dataset, model = _build_inputs(x, y, DataOptions(sigma=sigma, weights=weights), model_options)
    check_single_variable(dataset.metadata, "weighting")
    reject_y_dependent_rule(dataset.metadata.noise, "weighting, which has no y")
    x_axis, (block,) = dataset.metadata.x_axis, dataset.blocks
    equations = accumulate_dataset(dataset, model, None)
    solution = Solution(equations, model, dataset.metadata.noise)
    check_fitted(solution)
    w = None if block.w is None else block.w[:]
    samples = Points(block.x[:], block.tick)
    return compute_data_weights(solution, samples, w, as_points(at, x_axis), derivative)
