"""`Curve`: a polynomial as a function, with its calculus and its export as code.

A batch is several series, each with its own curve: see `Batch` in `_core/dataset.py`.
"""

from typing import Any

import numpy as np
lazy from numpy.polynomial import Chebyshev
lazy from scipy.interpolate import PPoly

from polylsq._api.estimate import Estimate, build_estimate
from polylsq._api.indexing import get_keys
from polylsq._core.dataset import Array, Batch, Floats, Metadata, Points
from polylsq._core.errors import DataError
from polylsq._core.model_terms import Order, parse_derivative
from polylsq._core.transforms import restore_values
from polylsq._input.alignment import check_same_labels
from polylsq._input.columns import as_points
from polylsq._input.points import as_model_points
from polylsq._output.codegen import export_curve
from polylsq._output.codegen.arguments import Accuracy
from polylsq._output.codegen.options import validate_export_options
from polylsq._output.estimates import (
    Estimates,
    ValueScale,
    add_anchors,
    convert_knots,
    convert_to_axis_type,
)
from polylsq._regression import inference
from polylsq._regression.chebyshev import Curves
from polylsq._regression.inference import to_finite_points
from polylsq._regression.polynomial import calculus
from polylsq._regression.solving import Solution
lazy from polylsq._output.ppoly import build_ppoly
lazy from polylsq._output.report.equation import build_numpy_chebyshev, format_curve_repr
lazy from polylsq._regression import transformed, transformed_integrals
lazy from polylsq._regression.gram.levels import check_known_levels
lazy from polylsq._regression.gram.stationary_point import find_stationary_offsets
lazy from polylsq._regression.gram.surfaces import Surfaces
lazy from polylsq._regression.piecewise import calculus as piecewise_calculus
lazy from polylsq._regression.piecewise.views import split_solution

_SCAN_REMEDY = "evaluate the derivative on a grid"


def shape_per_series(values: Array, batch: Batch, dtype: type = float) -> Any:
    """An array with the shape of the batch, or a Python scalar for one series."""
    return values.astype(dtype).reshape(batch.shape) if batch.shape else dtype(values[0])


class Curve:
    """A polynomial on a range of x, or a batch of them. Call it for its values."""

    __module__ = "polylsq"
    __slots__ = ("_batch", "_metadata", "_order", "_solution")

    def __init__(self, solution: Solution, metadata: Metadata, batch: Batch, order: Order) -> None:
        # This object is the derivative of order `order` of the solution's curve.
        self._solution, self._metadata, self._batch, self._order = solution, metadata, batch, order

    def __call__(self, at: Any) -> Any:
        """The curve's values, shaped as the batch and then `at`."""
        points = self._convert_points(at)
        if self._solution.model.has_transforms:
            values = transformed.evaluate_curves(self._solution, points, self._order)
        else:
            values = self._curves.evaluate(points)
        return values.reshape(self._batch.shape + points.values.shape)[()]

    @property
    def coef(self) -> Floats:
        """Ascending powers: `coef[..., k]` multiplies `((x - origin) / unit) ** k`."""
        solution = self._solution
        coef = self._get_columns(solution.coef)
        if not self._order:
            return coef
        self._reject_transforms("the coef of a derivative", "call the derivative for its values")
        terms = solution.terms if self._batch.shape else solution.fitted_terms
        return terms.differentiate(coef, self._order)

    @property
    def terms(self) -> list[str]:
        """The name of the term that each of `coef` multiplies."""
        terms = self._solution.terms if self._batch.shape else self._solution.fitted_terms
        terms = terms.get_derivative(self._order) if self._order else terms
        return terms.piece.format_columns(*self._metadata.variable_names)

    @property
    def input_names(self) -> list[str]:
        """The names of the variables and then the covariates, which a point needs values of."""
        return [self._metadata.x_name, *(item.name for item in self._metadata.predictors)]

    @property
    def degree(self) -> Any:
        """The degree, or -1 for a series that could not be fitted.

        For several variables it is the total degree, or the tuple that was given.
        """
        if (limits := self._solution.model.degrees) is not None:
            return tuple(np.maximum(np.subtract(limits, self._order), 0).tolist())
        return shape_per_series(self._total_degrees, self._batch, int)

    @property
    def origin(self) -> Any:
        """The origin of `coef`. For several variables, a dict by name."""
        variables = self._solution.solver.model.list_variables()
        pairs = zip(self._metadata.variable_axes, variables, strict=True)
        return self._name_values([axis.to_scalar(variable.origin or 0) for axis, variable in pairs])

    @property
    def unit(self) -> Any:
        """The unit of `coef`. For several variables, a dict by name."""
        variables = self._solution.model.list_variables()
        return self._name_values([variable.unit_name or variable.unit for variable in variables])

    @property
    def keys(self) -> Any:
        """The groups' keys, sorted: tuples if there are several. None without groups."""
        return get_keys(self._batch)

    @property
    def knots(self) -> Array | None:
        """The x at which the pieces join, ascending; None for a model without knots.

        In a batch, each series has a row, padded with NaN or NaT.
        """
        return self._get_knots(False) if self._solution.model.pieces else None

    @property
    def knot_intervals(self) -> Array | None:
        """The 95% limits of each of `knots`, on a last axis; None unless they were searched for."""
        pieces = self._solution.model.pieces
        return self._get_knots(True) if pieces and pieces.is_searched else None

    @property
    def pieces(self) -> list[Curve] | None:
        """A curve for each piece, on the interval between its knots; None without knots.

        Its uncertainty is that of the whole fit. In a batch, each item is a batch too, which is NaN
        for a series that has fewer pieces. They are in the order of `coef`, which for
        x_transform="reciprocal" is that of 1/x.
        """
        if not self._solution.model.pieces:
            return None
        return [
            Curve(piece, self._metadata, self._batch, self._order)
            for piece in split_solution(self._solution, 1 + self._count_knots())
        ]

    def derivative(self, order: int | tuple[int, ...] = 1) -> Curve:
        """The derivative per `unit` of x. The fit's `predict` gives its uncertainty.

        For several variables, `order` has an item for each. With transforms, it is the derivative
        of y with respect to x themselves, and has no `coef`.
        """
        total = np.add(self._order, self._parse_order(order, "order")).tolist()
        return Curve(self._solution, self._metadata, self._batch, self._parse_order(total, "order"))

    def integral(self, a: Any, b: Any, level: float = 0.95) -> Estimate:
        """The area under the curve from a to b, with x counted in `unit`s, and its uncertainty."""
        axis, order = self._metadata.x_axis, self._get_polynomial_order("integral")
        check_same_labels({"a": a, "b": b})
        limits = [
            to_finite_points(as_points(x, axis, name), name) for name, x in (("a", a), ("b", b))
        ]
        try:
            broadcast = np.broadcast_arrays(*(limit.values for limit in limits))
        except ValueError:
            shapes = " and ".join(str(limit.values.shape) for limit in limits)
            raise DataError(f"a and b must have one shape, not {shapes}") from None
        start, stop = (Points(x, limit.tick) for x, limit in zip(broadcast, limits, strict=True))
        module = transformed_integrals if self._solution.model.has_transforms else calculus
        arrays = module.integrate_curves(self._solution, order, start, stop, level)
        queries, scale = {"a": (start, axis), "b": (stop, axis)}, ValueScale("integral")
        return Estimate(
            Estimates(arrays, queries, scale, self._metadata, self._batch, "confidence", level)
        )

    def roots(self) -> Array:
        """The sorted x, within the data's range, where the curve is zero.

        In a batch, each series has a row, padded with NaN. A jump across zero gives its knot, and
        consecutive pieces that are zero throughout give their first x.
        """
        order = self._get_polynomial_order("roots")
        model = self._solution.model
        if order > 1:
            self._reject_transforms(f"roots of derivative {order}", _SCAN_REMEDY)
        has_roots = order or model.y_transform in (None, "sqrt")  # the others never restore to 0
        if has_roots and not self._batch.shape and self._curves.is_zero[0]:
            raise DataError("the curve is zero everywhere, so every x is a root")
        module = piecewise_calculus if model.pieces else calculus
        offsets = module.find_roots(self._solution, order)
        return self._convert_offsets(offsets if has_roots else offsets * np.nan)

    def extrema(self) -> Array:
        """As `roots`, for each local maximum and minimum. The ends of the range are excluded.

        A kink or a jump that reverses the direction gives its knot, and a plateau its first x.

        For a quadratic surface, it is the stationary point, with an item for each variable. That
        may be a saddle point, and may be outside the data. In a batch, it is NaN for other series.
        """
        if self._solution.model.variables and not self._solution.model.periods:
            if self._order:
                self._reject_transforms(f"extrema of derivative {self._order}", _SCAN_REMEDY)
            return self._find_stationary_point()
        if order := self._get_polynomial_order("extrema"):
            self._reject_transforms(f"extrema of derivative {order}", _SCAN_REMEDY)
        module = piecewise_calculus if self._solution.model.pieces else calculus
        return self._convert_offsets(module.find_extrema(self._solution, order))

    def to_numpy(self) -> Chebyshev:
        """The curve as a `numpy.polynomial.Chebyshev` series on the data's range.

        NumPy's values are those at an x within a few ulps of the one given. Where x holds times,
        its variable is `(x - origin) / unit`.
        """
        self._check_single_series("to_numpy")
        self._reject_transforms("to_numpy", "call the fit, or use coef on the transformed scales")
        order = self._get_polynomial_order("to_numpy")
        if self._solution.model.pieces:
            raise ValueError(
                "to_numpy needs one polynomial, but the fit has knots; use f.to_scipy(), or "
                "f.pieces[i].to_numpy() for one piece"
            )
        return build_numpy_chebyshev(self._solution, order, self._metadata.x_axis)

    def to_scipy(self) -> PPoly:
        """The curve as a `scipy.interpolate.PPoly`, with its knots and its range as breakpoints.

        Where x holds times, its variable is `(x - origin) / unit`.
        """
        self._check_single_series("to_scipy")
        self._reject_transforms("to_scipy", "call the fit, or use coef on the transformed scales")
        order = self._get_polynomial_order("to_scipy")
        return build_ppoly(self._solution, order, self._metadata.x_axis)

    def export(
        self,
        language: str,
        name: str = "curve",
        *,
        dtype: Any = None,
        cell: str | list[str] | None = None,
        inverse: bool = False,
        x_range: Any = None,
    ) -> str:
        """The curve as text in "c", "python", "excel" or "latex": Horner's form, centred.

        There is an argument for each variable and covariate. The text states what each is, its
        valid range, a bound on the error of the code as written, and a fit's residual error.

        Args:
            name: The function's name.
            dtype: For C and Python: "float64", or "float32". An approximation keeps its own.
            cell: For Excel, the cell that holds x; "A2" by default. Further inputs are in the next
                columns, unless this is a list with a cell for each input.
            inverse: Write x as a function of y. The curve must be monotonic.
            x_range: For an inverse, (low, high): the part of the fitted range to invert.

        Raises:
            DataError: The code's rounding error is too large, or exceeds an approximation's
                `max_error`.
        """
        self._check_single_series("export")
        request = validate_export_options(language, name, dtype, cell, inverse, x_range)
        if inverse:
            self._get_polynomial_order("inverse")
        return export_curve(
            self._solution, self._order, self._metadata, request, self._get_accuracy()
        )

    def __repr__(self) -> str:
        return format_curve_repr(self._solution, self._order, self._metadata, self._batch)

    @property
    def _curves(self) -> Curves:
        return self._solution.differentiate(self._solution.curves, self._order)

    def _count_knots(self) -> int:
        """The length of the axis of knots. That of a batch may include padding."""
        if not self._batch.shape:
            return int(self._solution.knot_counts[0])
        terms = self._solution.terms
        return terms.column_count // terms.piece.column_count - 1

    def _get_knots(self, has_limits: bool) -> Array:
        knots = convert_knots(self._solution, self._metadata.x_axis, has_limits)
        knots = knots[:, : self._count_knots()]
        return knots.reshape(self._batch.shape + knots.shape[1:])

    def _convert_points(self, at: Any) -> Points:
        points = as_model_points(at, self._metadata)
        if self._solution.model.covariates and points.predictors:
            check_known_levels(self._solution.equations, points)
        return points

    def _parse_order(self, order: Any, option: str) -> Order:
        return parse_derivative(order, option, self._metadata.variable_names)

    def _get_polynomial_order(self, method: str) -> int:
        """The order of this derivative, for a method that needs a polynomial in one variable."""
        model = self._solution.model
        if model.variables:
            raise ValueError(
                f"{method} needs one variable, but the fit has {self._metadata.variable_names}"
            )
        if model.periods or model.covariates:
            remedy = f"use f.trend.{method} for the polynomial part"
            if method == "inverse" and model.periods:
                remedy = "omit it, or for the trend fit y - y0 and use f.trend.roots()"
            elif method == "inverse":
                remedy = f"fit {self._metadata.x_name} as a function of the other columns"
            raise ValueError(
                f"{method} needs a polynomial alone, but the fit has "
                f"{'a period' if model.periods else 'covariates'}; {remedy}"
            )
        assert isinstance(self._order, int)
        return self._order

    @property
    def _total_degrees(self) -> Array:
        degrees = self._solution.degree
        if not self._order:
            return degrees
        return np.where(degrees < 0, -1, np.maximum(degrees - np.sum(self._order), 0))

    def _name_values(self, values: list[Any]) -> Any:
        names = self._metadata.variable_names
        return dict(zip(names, values, strict=True)) if len(names) > 1 else values[0]

    def _find_stationary_point(self) -> Array:
        surfaces, degrees = self._curves, self._total_degrees
        assert isinstance(surfaces, Surfaces)
        offsets = np.where((degrees == 2)[:, None], find_stationary_offsets(surfaces), np.nan)
        has_one_degree = not (self._solution.model.has_auto_degree and self._batch.shape)
        if has_one_degree and (degree := degrees.max(initial=-1)) not in (2, -1):
            raise ValueError(
                f"extrema needs a quadratic surface, but the total degree is {degree}; "
                "fit with degree=2"
            )
        if not self._batch.shape and np.isnan(offsets).any():
            raise DataError("the surface is a plane or a ridge, so it has no one stationary point")
        anchors = np.array([surfaces.get_input_domains(i)[:, 0] for i in range(offsets.shape[1])])
        point, axes = anchors.T + offsets, self._metadata.variable_axes
        if any(axis.kind != "number" for axis in axes):
            rows = [
                [None if x != x else axis.to_scalar(x) for x, axis in zip(row, axes, strict=True)]
                for row in point.tolist()
            ]
            point = np.array(rows, object)
        return np.asarray(point).reshape(*self._batch.shape, len(axes))

    def _predict(
        self, points: Points, derivative: Any, band: str, level: float, w: Array | None
    ) -> Estimate:
        order = self._parse_order(derivative, "derivative")
        arrays = inference.predict(self._solution, points, order, band, level, w)
        return build_estimate(arrays, points, self._metadata, self._batch, band, level, order)

    def _get_accuracy(self) -> Accuracy | None:
        return None

    def _reject_transforms(self, method: str, remedy: str) -> None:
        if (model := self._solution.model).has_transforms:
            raise ValueError(
                f"{method} needs a polynomial in the units of x and y, but the fit has "
                f"{model.describe_transforms()}; {remedy}"
            )

    def _check_single_series(self, method: str) -> None:
        if self._batch.shape:
            raise TypeError(f"{method} is for one curve, not a batch; choose one with f[key]")

    def _get_columns(self, values: Floats) -> Floats:
        """Copy `values`, of shape (series, coefficients), into the shape of `coef`."""
        if not self._batch.shape:
            values = values[0, self._solution.fitted_columns]
        return values.copy().reshape(self._batch.shape + self._get_coef_shape(values))

    def _get_coef_shape(self, values: Floats) -> tuple[int, ...]:
        """The shape of one series' coefficients, which are on the last axis of `values`."""
        if not self._solution.model.pieces:
            return values.shape[-1:]
        column_count = self._solution.terms.piece.column_count
        return values.shape[-1] // column_count, column_count

    def _convert_offsets(self, offsets: Floats) -> Array:
        """Convert offsets from each series' anchor (its reference x) to the caller's x."""
        group_indices, axis = np.arange(len(offsets))[:, None], self._metadata.x_axis
        positions = convert_to_axis_type(
            add_anchors(offsets, self._solution, group_indices, axis), axis
        )
        if name := self._solution.model.x_transform:
            positions = np.sort(restore_values(name, positions), axis=1)
        if self._batch.shape:
            return positions.reshape(*self._batch.shape, offsets.shape[1])
        return positions[~np.isnan(offsets)]


class FittedCurve(Curve):
    """A curve whose coefficients have a covariance."""

    __slots__ = ()

    @property
    def stderr(self) -> Floats:
        """The standard error of each coefficient."""
        return self._get_columns(self._solution.stderr)

    @property
    def cov(self) -> Floats:
        """The covariance of the coefficients."""
        covariance = self._solution.covariance
        if not self._batch.shape:
            columns = self._solution.fitted_columns
            covariance = covariance[0, columns][:, columns]
        return covariance.reshape(self._batch.shape + 2 * self._get_coef_shape(covariance))
