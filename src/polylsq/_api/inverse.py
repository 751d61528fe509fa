"""`Fit.inverse`: validates the readings, and converts the roots to the units of the x axis.

A reading is a value of y to invert. The solver gives each root as an offset from its series'
anchor (a reference x), and times are returned as integer multiples of a tick in nanoseconds.
"""

import dataclasses
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from polylsq._api.estimate import Estimate, OptionRequiredError
from polylsq._core.dataset import Array, Block, Dataset, Floats, Points
from polylsq._core.errors import DataError
from polylsq._core.options import ALL_ROWS, DataOptions
from polylsq._core.rows import as_floats, check_exact_integers, get_kernel_columns, to_kernel_array
from polylsq._core.transforms import TRANSFORMS, restore_values, transform_ranges, transform_values
from polylsq._core.x_axis import NUMERIC_AXIS
from polylsq._input.alignment import check_same_labels
from polylsq._input.columns import as_numbers
from polylsq._output.estimates import (
    SCALED_MEMBERS,
    Estimates,
    ValueScale,
    add_anchors,
    choose_tick,
)
from polylsq._output.formatting import format_number, format_to_tolerance
from polylsq._regression import inference
from polylsq._regression.inference import MORE_ROOTS, Band, EstimateStatus
from polylsq._regression.polynomial.inverse import InverseOptions, Readings, invert_curves
from polylsq._regression.row_estimates import check_finite, estimate_by_group
from polylsq._regression.solving import Solution
lazy from polylsq._api.fit import Fit
lazy from polylsq._regression.transformed import restore_band


class Inversion:
    """The validated options of an inverse, to be applied to any readings."""

    def __init__(self, fit: Fit, band: str, level: float, x_range: Any) -> None:
        fit._get_polynomial_order("inverse")
        inference.check_band(band, level, 0)
        self.solution, self.axis = solution, axis = fit._solution, fit._metadata.x_axis
        self.scale = ValueScale(fit._metadata.x_name, axis, choose_tick(solution, axis))
        ranges = DataOptions(x_range=x_range).add_x_range(ALL_ROWS, axis).x_range
        self.x_transform, self.y_transform = solution.model.x_transform, solution.model.y_transform
        ranges = transform_ranges(self.x_transform, ranges)
        self.options = InverseOptions(band, level, ranges, self.format_root)
        with np.errstate(invalid="ignore", over="ignore"):
            x_spans = np.abs(np.diff(solution.x_offsets))
            # Roots are printed to a millionth of the narrowest range of x.
            self.resolution = 1e-6 * np.fmin.reduce(x_spans, axis=None, initial=np.inf)

    def format_root(self, x: Fraction | float) -> str:
        if self.x_transform:
            return format_number(float(restore_values(self.x_transform, np.array(float(x)))), 7)
        if self.axis.kind == "number":
            return format_to_tolerance(float(x), self.resolution)
        return self.axis.format_position(round(round(x), 1 - len(str(int(self.resolution)))))

    def compute_noise(
        self,
        w: Array | None,
        replicates: Any,
        shape: tuple[int, ...],
        format_row: Callable[[int], str] = "reading {}".format,
    ) -> Floats:
        """The standard deviation of each mean reading, relative to that at weight 1."""
        counts = as_floats(to_kernel_array(as_numbers(replicates, "replicates")))
        if counts.ndim and counts.shape != shape:
            raise DataError(f"replicates has shape {counts.shape}, but the readings have {shape}")
        is_invalid = (counts < 1) | (counts > np.floor(counts)) | np.isinf(counts)
        if is_invalid.any() or (not counts.ndim and np.isnan(counts)):
            index = int(is_invalid.argmax())
            message = f"replicates must be whole and at least 1, not {counts.flat[index]:g}"
            if counts.ndim:
                raise DataError(f"{format_row(index)}: {message}")
            raise ValueError(message)
        if self.options.band != "prediction" and (counts != 1).any():
            raise ValueError("replicates describes measured readings; use band='prediction'")
        noise = self.solution.noise
        sigma_ratio = (
            1.0
            if w is None
            else inference.compute_checked_sigma(noise, np.zeros(()), w, format_row)
        )
        return np.asarray(sigma_ratio / np.sqrt(counts))

    def transform_readings(
        self, y: Floats, noise: Floats, format_row: Callable[[int], str] = "reading {}".format
    ) -> tuple[Floats, Floats]:
        """Convert readings, and their `compute_noise`, to the scale of the transform of y."""
        transformed = transform_values(self.y_transform, y, "y", "the reading", format_row)
        if self.y_transform and self.solution.noise.is_known:
            with np.errstate(divide="ignore", over="ignore"):
                slopes = np.abs(TRANSFORMS[self.y_transform].differentiate(y))
            if self.options.band != "prediction":
                return transformed, noise
            if (is_singular := np.isinf(slopes)).any():
                raise DataError(
                    f"{format_row(index := int(is_singular.argmax()))}: y_transform="
                    f"{self.y_transform!r} has an infinite derivative at {y.flat[index]:g}, so it "
                    "cannot convert sigma; remove the reading, or use band='confidence'"
                )
            noise = np.asarray(noise * slopes)
        return transformed, noise

    def invert_series(self, subset: Solution, readings: Readings) -> Band:
        """Invert a subset of the series, for transformed readings. NaN noise counts as missing."""
        arrays = invert_curves(
            subset, readings._replace(y=readings.y + 0 * readings.noise), self.options
        )
        converted = {
            name: add_anchors(
                getattr(arrays, name), subset, readings.group_indices, self.axis, self.scale.tick
            ).values
            for name in SCALED_MEMBERS
        }
        arrays = dataclasses.replace(arrays, **converted)
        if self.x_transform == "reciprocal" and (roots := arrays.roots) is not None:
            for row in np.flatnonzero(arrays.status == EstimateStatus.MULTIPLE_ROOTS):
                texts = sorted((text for text in roots[row] if text != MORE_ROOTS), key=float)
                roots[row] = (*texts, *roots[row][len(texts) :])
        if self.x_transform:
            return restore_band(self.x_transform, arrays, float(subset.model.unit))
        return arrays

    def invert_rows(self, dataset: Dataset, w: Array | None, replicates: Any) -> Iterator[Band]:
        """Invert each block's x. If `replicates` is None, its y holds the replicate counts."""

        def invert_block(block: Block) -> Band:
            readings, counts, row_w = get_kernel_columns(block, slice(None), dataset.metadata)
            check_finite(block, readings, "y")
            check_exact_integers(readings, "y0")
            y, counts = as_floats(readings), counts if replicates is None else replicates
            row_w = w if row_w is None else row_w
            noise = self.compute_noise(row_w, counts, y.shape, block.format_row)
            y, noise = self.transform_readings(y, noise, block.format_row)
            noise = np.broadcast_to(noise, y.shape)

            def invert_group(subset: Solution, rows: Array, series_indices: Array) -> Band:
                return self.invert_series(subset, Readings(y[rows], series_indices, noise[rows]))

            is_time = self.axis.kind != "number"
            return estimate_by_group(self.solution, dataset, block, invert_group, is_time)

        return map(invert_block, dataset.blocks)


def compute_inverse(
    fit: Fit,
    y0: Any,
    band: str,
    level: float,
    replicates: Any,
    x_range: Any,
    sigma: Any,
    weights: Any,
) -> Estimate:
    check_same_labels({"y0": y0, "sigma": sigma, "weights": weights, "replicates": replicates})
    inversion, solution = Inversion(fit, band, level, x_range), fit._solution
    readings = inference.to_finite_points(Points(as_numbers(y0, "y0")), "y0").values
    check_exact_integers(readings, "y0")
    y = as_floats(readings)
    w = fit._convert_band_noise(band, sigma, weights, y.shape)
    noise = inversion.compute_noise(w, replicates, y.shape)
    levels, noise = inversion.transform_readings(y, noise)
    shape = (solution.series_count, *y.shape)

    def invert_subset(series: slice, subset: Solution) -> Band:
        subset_noise = np.broadcast_to(noise, shape)[series] if noise.ndim else noise
        series_indices = np.arange(subset.series_count).repeat(y.size)
        subset_y = np.tile(levels.ravel(), subset.series_count)
        return inversion.invert_series(
            subset, Readings(subset_y, series_indices, subset_noise.ravel())
        )

    arrays = inference.concatenate_bands(
        [invert_subset(*chunk) for chunk in solution.iterate_chunks()], shape
    )
    if not (y.ndim or fit._batch.shape):
        _check_root(inversion, float(y), arrays)
    queries, scale = {"y0": (Points(y), NUMERIC_AXIS)}, inversion.scale
    return Estimate(Estimates(arrays, queries, scale, fit._metadata, fit._batch, band, level))


def _check_root(inversion: Inversion, y: float, arrays: Band) -> None:
    status = arrays.status[0]
    if status == EstimateStatus.MULTIPLE_ROOTS:
        assert arrays.roots is not None
        cause = f"the curve gives {y:g} at {inference.format_roots(arrays.roots[0])}"
        raise OptionRequiredError(cause, "choose one with x_range", "x_range")
    if status == EstimateStatus.FLAT:
        raise DataError("the curve is flat, so a reading does not determine x")
    if status == EstimateStatus.FLAT_PIECE:
        raise DataError(
            f"the curve is flat at {y:g} on a whole piece, so this reading does not determine x; "
            "see f.pieces, or exclude that piece with x_range"
        )
    if status == EstimateStatus.INSIDE_JUMP:
        raise DataError(
            f"the curve jumps past {y:g} at a knot, so no x gives this reading; check the reading, "
            "or fit with a continuity of at least 0"
        )
    if status == EstimateStatus.UNREACHED and inversion.options.x_range:
        raise DataError(f"the curve does not reach {y:g} within x_range; widen it")
    if status == EstimateStatus.UNREACHED and inversion.x_transform in ("sqrt", "reciprocal"):
        raise DataError(
            f"the curve has a turning point, or leaves the domain of x_transform="
            f"{inversion.x_transform!r}, before it reaches {y:g}; check the reading"
        )
    if status == EstimateStatus.UNREACHED:
        raise DataError(
            f"the curve has a turning point before it reaches {y:g}; check the reading, or "
            "calibrate a wider range"
        )
