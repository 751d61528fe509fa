"""Results of a fit with transforms, in the caller's units.

The curve is y = G(p(T(x))), for the polynomial p, the transform T of x and the inverse G of the
transform of y. Limits of values are transformed back. Standard errors, and the limits of
derivatives, are those of the curve's linearization in its parameters (the delta method).
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator

import numpy as np

from polylsq._core.dataset import Array, Block, Dataset, Floats, Points
from polylsq._core.errors import DataError
from polylsq._core.model import Model, Order
from polylsq._core.options import WEIGHT_RULES
from polylsq._core.rows import as_floats, get_kernel_columns, to_kernel_array
from polylsq._core.transformed_rows import transform_dataset
from polylsq._core.transforms import (
    TRANSFORMS,
    describe_unweighted_value,
    restore_interval,
    restore_values,
    transform_values,
)
from polylsq._core.validity import check_weights, find_invalid_weights
from polylsq._regression import inference
from polylsq._regression.chebyshev import Curves, Quantity
from polylsq._regression.fit_status import FitStatus
from polylsq._regression.inference import Band, ErrorBasis, EstimateStatus
from polylsq._regression.residuals import evaluate_blocks
from polylsq._regression.solving import Solution
lazy from polylsq._regression.knots.bands import move_knots

MAX_ORDER = 10  # the terms of the chain rule grow as its factorial, and cancel

type Index = tuple[int, ...]  # the order of a derivative in each variable
type Derivatives = Callable[[Index], Floats]


def transform_points(
    model: Model, at: Points, label: str = "at",
    format_index: Callable[[int], str] = "point {}".format,
) -> Points:  # fmt: skip
    """Raise `DataError` for an x outside the transform's domain."""
    if not model.x_transform:
        return at
    x = as_floats(to_kernel_array(at.values))
    return at._replace(values=transform_values(model.x_transform, x, "x", label, format_index))


def transform_band_points(
    solution: Solution, at: Points, band: str, label: str = "at",
    format_index: Callable[[int], str] = "point {}".format,
) -> Points:  # fmt: skip
    """As `transform_points`. A prediction band also needs a weight from a rule of x."""
    name, noise = solution.model.x_transform, solution.noise
    points = transform_points(solution.model, at, label, format_index)
    is_checked = band == "prediction" and noise.kind in WEIGHT_RULES
    if name and is_checked and (is_invalid := find_invalid_weights(noise, points.values)).any():
        index = int(is_invalid.argmax())
        cause = describe_unweighted_value(name, noise, "x", at.values.flat[index])
        raise DataError(f"{format_index(index)}: {cause}; remove it, or use band='confidence'")
    return points


def evaluate_curves(solution: Solution, at: Points, order: Order) -> Floats:
    """The curves or a derivative at points in the caller's units, shaped as by `Curves`."""
    if order:
        return ChainRule(solution, solution.curves, at, order).compute_value()
    values = solution.curves.evaluate(transform_points(solution.model, at))
    return restore_values(solution.model.y_transform, values)


def evaluate_rows(model: Model, curves: Curves, dataset: Dataset, block: Block) -> list[Floats]:
    """The fitted values and residuals of a block. An x outside the domain gives NaN."""
    metadata = dataset.metadata
    metadata = metadata._replace(selection=metadata.selection._replace(x_range=()))
    rows = Dataset((block,), metadata, dataset.batch)
    rows = transform_dataset(rows, model._replace(y_transform=None), is_checked=False)
    (values,) = next(evaluate_blocks(curves, rows, Quantity.VALUE))
    (converted,) = rows.blocks
    if model.x_transform:
        np.copyto(values.T, np.nan, where=np.isinf(converted.x[:]).T)
    fitted = restore_values(model.y_transform, values)
    with np.errstate(invalid="ignore"):
        return [fitted, as_floats(get_kernel_columns(block, slice(None), metadata)[1]) - fitted]


def predict_transformed(
    solution: Solution, at: Points, derivative: Order, band: str, level: float, w: Array | None,
    group_indices: Array | None,
) -> Band:  # fmt: skip
    """As `inference.predict`. A sigma in `w` is converted at the predicted value."""
    model = solution.model
    points = transform_band_points(solution, at := inference.to_finite_points(at, "at"), band)
    if derivative:
        compute = functools.partial(_compute_derivative_band, at)
        return inference.predict_polynomial(
            solution, points, derivative, band, level, w, group_indices, compute
        )
    if model.y_transform and solution.noise.is_known and w is not None:
        sigma = np.broadcast_arrays(as_floats(to_kernel_array(w)), at.values)[0]
        check_weights(solution.noise, sigma, "point {}".format)
        values = solution.curves.evaluate(points, group_indices)
        with np.errstate(all="ignore"):
            w = sigma / np.abs(TRANSFORMS[model.y_transform].differentiate_inverse(values))
        w = np.maximum(w, np.finfo(float).tiny)  # the slope overflows where the value does
    result = inference.predict_polynomial(solution, points, 0, band, level, w, group_indices)
    return restore_band(model.y_transform, result)


@np.errstate(all="ignore")
def restore_residuals(name: str | None, y: Floats, residuals: Floats) -> Floats:
    """Convert the residuals of a transformed `y` to the caller's units."""
    return restore_values(name, y) - restore_values(name, y - residuals) if name else residuals


@np.errstate(all="ignore")
def restore_band(name: str | None, band: Band, unit: float = 1) -> Band:
    """Convert estimates on the scale of a transform, whose errors are counted in `unit`s."""
    if name is None:
        return band
    slope = unit * np.abs(TRANSFORMS[name].differentiate_inverse(band.value))
    low, high = restore_interval(name, band.value, band.low, band.high)
    status = np.where(np.isinf(low) | np.isinf(high), EstimateStatus.UNBOUNDED, FitStatus.OK)
    if name == "sqrt":
        status = np.where((band.low < 0) & (status == FitStatus.OK), EstimateStatus.CLIPPED, status)
    status = np.where(band.status == FitStatus.OK, status, band.status)
    return dataclasses.replace(
        band,
        value=restore_values(name, band.value),
        stderr=np.where(np.isinf(band.stderr), np.inf, band.stderr * slope),
        low=low,
        high=high,
        status=status,
        bias=None if band.bias is None else band.bias * slope,
    )


def _compute_derivative_band(
    at: Points, solution: Solution, points: Points, order: Order, band: str, level: float,
    w: Array | None, group_indices: Array | None, knot_limit: int | None = None,
) -> Band:  # fmt: skip
    """`points` is `at` after the transform of x. The other arguments are those of a band."""
    broadcast = functools.partial(inference.broadcast_series, at=at, group_indices=group_indices)

    def compute_chunk(chunk: Solution) -> Band:
        curves, basis = chunk.curves, ErrorBasis.from_solution(chunk, 0)
        if knot_limit is not None:
            curves = move_knots(curves, chunk.equations, knot_limit)
            basis = basis._replace(terms=move_knots(basis.terms, chunk.equations, knot_limit))
        rule = ChainRule(chunk, curves, at, order, group_indices)
        value = rule.compute_value()
        stderr = basis.compute_functional_stderr(rule.compute_change, broadcast)
        varying_order = 0 if chunk.model.y_transform else 1  # the constant may vanish
        quantiles = inference.compute_band_quantiles(chunk, varying_order, band, level)
        result = inference.predict_polynomial(
            chunk, points, 0, "confidence", level, None, group_indices
        )
        with np.errstate(invalid="ignore", over="ignore"):
            half_width = stderr * broadcast(quantiles)
            low, high = value - half_width, value + half_width
            bias = inference.compute_max_bias(chunk, 0, rule.compute_change, broadcast)
        is_singular = ~np.isfinite(value) & np.isfinite(result.value)
        status = np.where(is_singular, EstimateStatus.SINGULAR, result.status)
        return Band(value, stderr, low, high, result.extrapolated, status, bias)

    if group_indices is not None:
        return compute_chunk(solution)
    parts = [compute_chunk(chunk) for _, chunk in solution.iterate_chunks()]
    return inference.concatenate_bands(parts, (solution.series_count, *at.values.shape))


class ChainRule:
    """A derivative of G(p(T(x))) at some points, where p is `curves`."""

    def __init__(
        self, solution: Solution, curves: Curves, at: Points, order: Order,
        group_indices: Array | None = None,
    ) -> None:  # fmt: skip
        model = self.model = solution.model
        self.index: Index = (order,) if isinstance(order, int) else order
        if sum(self.index) > MAX_ORDER:
            raise ValueError(
                f"with {model.describe_transforms()}, a derivative's order must be at most "
                f"{MAX_ORDER}, not {order}"
            )
        self.solution, self.group_indices = solution, group_indices
        self.x, self.points = as_floats(to_kernel_array(at.values)), transform_points(model, at)
        self.inner = inner = self._differentiate_in_x(curves)
        self.outer = None
        if model.y_transform:
            transform, values = TRANSFORMS[model.y_transform], inner((0,) * len(self.index))
            self.outer = _compose_derivatives(
                lambda k: (
                    transform.differentiate_inverse(values, k) if k else transform.invert(values)
                ),
                inner,
            )

    @np.errstate(all="ignore")
    def compute_value(self) -> Floats:
        return self.outer(0, self.index) if self.outer else self.inner(self.index)

    @np.errstate(all="ignore")
    def compute_change(self, term: Curves) -> Floats:
        """The first-order change in the derivative when `term` is added to p."""
        change = self._differentiate_in_x(term)
        if not self.outer:
            return change(self.index)
        return _differentiate_product(functools.partial(self.outer, 1), change, self.index)

    def _differentiate_in_x(self, curves: Curves) -> Derivatives:
        """The derivatives of curves(T(x)): per unit of each variable, or with T per 1 of x."""

        def evaluate(curves: Curves) -> Floats:
            return curves.evaluate(self.points, self.group_indices)

        if not (name := self.model.x_transform):

            @functools.cache
            def differentiate(index: Index) -> Floats:
                order = (index if len(index) > 1 else index[0]) if any(index) else 0
                return evaluate(self.solution.differentiate(curves, order))

            return differentiate
        composition = _compose_derivatives(
            lambda k: evaluate(curves.differentiate_variables(k, [1]) if k else curves),
            lambda index: TRANSFORMS[name].differentiate(self.x, index[0]),
        )
        return functools.partial(composition, 0)


def _compose_derivatives(
    outer: Callable[[int], Floats], inner: Derivatives
) -> Callable[[int, Index], Floats]:
    """The derivatives of f^(k)(g), by k and their index. `outer(k)` is f^(k) at g."""
    cache: dict[tuple[int, Index], Floats] = {}

    def differentiate(k: int, index: Index) -> Floats:
        if (k, index) in cache:
            return cache[k, index]
        if not any(index):
            return cache.setdefault((k, index), outer(k))
        axis = int(np.flatnonzero(index)[0])

        def shift(orders: Index, step: int) -> Index:
            return (*orders[:axis], orders[axis] + step, *orders[axis + 1 :])

        factor = functools.partial(differentiate, k + 1)
        result = _differentiate_product(factor, lambda i: inner(shift(i, 1)), shift(index, -1))
        return cache.setdefault((k, index), result)

    return differentiate


def _differentiate_product(left: Derivatives, right: Derivatives, index: Index) -> Floats:
    """Leibniz's rule."""

    def iterate_terms() -> Iterator[Floats]:
        for part in itertools.product(*(range(order + 1) for order in index)):
            rest = tuple(map(operator.sub, index, part, strict=True))
            yield math.prod(map(math.comb, index, part, strict=True)) * left(part) * right(rest)

    return np.asarray(sum(iterate_terms()))
