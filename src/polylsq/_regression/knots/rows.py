"""The rows of each series in the form that the knot search takes, and the map back to exact x."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Dataset, Floats
from polylsq._core.model import Model
from polylsq._core.rows import EXACT_INTEGER_LIMIT, concatenate_blocks
from polylsq._regression.chebyshev import create_lines
from polylsq._regression.design_matrix import (
    DesignMatrix,
    build_design_matrix,
    get_orthonormal_terms,
)
from polylsq._regression.residuals import estimate_rounding_error
from polylsq._regression.solving import Solution
from polylsq._regression.tiling import flatten_cells

_SAMPLE_ROWS = 1024  # for the centre and the scale of y
_MAX_SCALED_Y = 1e100  # keeps the square of any outlier finite
_SEARCH_PRECISION = 1e-8  # relative to the range of y; the error of a continuous knot causes it


class SeriesRows(NamedTuple):
    """The used rows of one series, sorted by x. y and the weights are scaled to about 1."""

    x: Floats  # minus the lowest x
    y: Floats  # minus a central value
    sqrt_weights: Floats | None
    others: Floats  # the seasonal and covariate columns, with shape (columns, rows)
    stored_x: Array  # as in the block
    sigma: float  # the known standard deviation at weight 1, or 0
    y_centre: float
    precision: float  # the rounding error of the data, relative to the largest |y|

    def subset(self, rows: Array) -> SeriesRows:
        x = self.x[rows]
        return self._replace(
            x=x - x[:1],
            y=self.y[rows],
            sqrt_weights=None if self.sqrt_weights is None else self.sqrt_weights[rows],
            others=self.others[:, rows],
            stored_x=self.stored_x[rows],
        )

    def convert_offsets(self, offsets: Floats, rows: Array) -> Floats:
        """Convert offsets in `subset(rows)` to offsets here. One at a row stays at that row."""
        x = self.x[rows]
        indices = np.searchsorted(x - x[0], offsets).clip(max=len(x) - 1)
        return np.asarray(np.where(x[indices] - x[0] == offsets, x[indices], offsets + x[0]))

    def apply_weights(self, values: Floats) -> Floats:
        return values if self.sqrt_weights is None else values * self.sqrt_weights

    def compute_resolution(self) -> float:
        """The size of a weighted residual that rounding can explain."""
        low, high = self.y.min(), self.y.max()
        magnitude = max(abs(low + self.y_centre), abs(high + self.y_centre))
        precision = self.precision
        if self.sqrt_weights is not None and magnitude:
            # Rounding error is relative to each x and y, and the weights may select the smallest.
            x, y = np.abs(self.stored_x.astype(float)), np.abs(self.y + self.y_centre)
            errors = self.sqrt_weights * np.maximum(x / (x.max() or 1), y / magnitude)
            precision *= min(np.sqrt(np.mean(errors**2)) / self.sqrt_weights.mean(), 1)
        error = max(precision * magnitude, _SEARCH_PRECISION * (high - low), 1 / _MAX_SCALED_Y)
        return float(error * (1 if self.sqrt_weights is None else self.sqrt_weights.mean()))

    def restore_position(self, offset: float, tick: float, is_time: bool) -> Fraction:
        """The x at an offset. It is exact for the offset of a row, which a jump requires."""
        start, stop = np.searchsorted(self.x, offset), np.searchsorted(self.x, offset, "right")
        if start < stop:  # distinct x may have been rounded to one offset
            return Fraction(self.stored_x[start:stop].min().item()) * Fraction(tick)
        position = Fraction(self.stored_x[0].item()) * Fraction(tick) + Fraction(offset)
        # Round up, as a knot that is just after a row must not move onto it.
        if is_time:
            return Fraction(math.ceil(position))
        if self.stored_x.dtype.kind != "f" and abs(position) > EXACT_INTEGER_LIMIT / 2:
            return position
        rounded = float(position)
        return Fraction(rounded if rounded >= position else math.nextafter(rounded, math.inf))


def build_baseline_model(model: Model) -> Model:
    """The constant, and the terms that all pieces share."""
    return model.classical._replace(degree=0, pieces=None, monotonic=None)


def merge_blocks(dataset: Dataset) -> Dataset:
    """Hold all rows in one block, so that every x has the same dtype and tick."""
    return dataset.with_blocks((concatenate_blocks(dataset),))


def iterate_series_rows(dataset: Dataset, baseline: Solution) -> Iterator[tuple[int, SeriesRows]]:
    """Yield the index and the rows of each series that `baseline` fits. `dataset` has one block."""
    (block,), noise = dataset.blocks, dataset.metadata.noise
    if not baseline.is_fitted.any():
        return
    equations, terms = baseline.equations, get_orthonormal_terms(baseline)
    # Evaluation rounds a tiny value to 0, so the offsets are scaled by a power of two.
    x_scales = np.ldexp(1.0, np.frexp(baseline.curves.scale)[1] - 1)
    lines = create_lines(equations.anchor, equations.x_low, equations.x_low_remainder, x_scales)
    design = build_design_matrix([block], dataset.metadata, dataset.batch, terms, None, lines)
    stored_x = flatten_cells(block.x[:], block.y.shape)
    stored_x = stored_x if design.cells is None else stored_x[design.cells]
    with np.errstate(all="ignore"):
        magnitudes = np.maximum(-equations.y_low, equations.y_high)
        precisions = np.nan_to_num(estimate_rounding_error(baseline, block) / magnitudes)
    term_counts = baseline.term_counts
    for series in np.flatnonzero(baseline.is_fitted).tolist():
        rows = _order_tied_rows(design, *design.bounds[series : series + 2].tolist())
        y, centre, scale = _standardize_values(design.residuals[rows])
        others = design.z[1 : term_counts[series], rows]
        sqrt_weights, sigma = None, (noise.sigma or 1.0) / scale if noise.is_known else 0.0
        if design.sqrt_weights is not None:
            largest = float(design.sqrt_weights[rows].max())
            sqrt_weights, sigma = design.sqrt_weights[rows] / largest, sigma / largest
            others = others / sqrt_weights
        inputs = design.x_offsets[rows] / x_scales[series], y, sqrt_weights, others, stored_x[rows]
        yield series, SeriesRows(*inputs, sigma, centre / scale, precisions[series])


def _order_tied_rows(design: DesignMatrix, start: int, stop: int) -> slice | Array:
    """Index the rows so that those with one x are in a pseudorandom order of their own values.

    The noise models and the running medians read the rows in order. The input order would make the
    knots depend on it, and an order by y would look like autocorrelation.
    """
    rows = slice(start, stop)
    x, keys = design.x_offsets[rows], design.residuals[rows]
    if (is_new := x[1:] != x[:-1]).all():
        return rows
    groups = np.append(0, is_new.cumsum())
    if design.sqrt_weights is None:
        order = np.argsort(keys)
    else:
        order = np.lexsort((design.sqrt_weights[rows], keys))
    order = order[np.argsort(groups[order] * len(x) + np.arange(len(x)))]
    return np.asarray(start + order[np.argsort(groups + np.random.default_rng(0).random(len(x)))])


@np.errstate(over="ignore")
def _standardize_values(y: Floats) -> tuple[Floats, float, float]:
    """Return (y - centre)/scale, the centre and the scale. Outliers affect neither of these."""
    sample = np.sort(y[:: len(y) // _SAMPLE_ROWS + 1])
    centre = float(sample[len(sample) // 2])
    deviations = y / 2 - centre / 2  # halved against overflow
    spread = sample[len(sample) * 3 // 4] / 2 - sample[len(sample) // 4] / 2
    scale = float(spread or np.abs(deviations).max() or 1)
    deviations /= scale / 2
    return deviations.clip(-_MAX_SCALED_Y, _MAX_SCALED_Y, out=deviations), centre, scale
