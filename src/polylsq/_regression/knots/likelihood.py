"""The likelihood of a piecewise fit under each of a grid of noise models.

Every model is a diagonal covariance: a variance function in the rows, and autocorrelation in their
discrete cosine transform, which nearly diagonalises any stationary process. Rows and frequencies
are grouped into bins of about equal variance, so a model's generalised least-squares fit needs
only one small Gram matrix per bin. A deviance is -2·ln(likelihood), up to a constant.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._regression.knots.rows import SeriesRows
from polylsq._regression.noise.model import MIN_CORRELATED_ROWS

_BIN_COUNT = 48
_MAX_FREQUENCIES = 4096  # that are resolved; all higher ones share the last bin
_MIN_VARIANCE_ROWS = 10  # for a variance function, and for each step of one
_MIN_RELATIVE_VARIANCE = 1e-5
_MIN_REPEATED_FRACTION = 0.1  # of the rows, for y to count as rounded
_MIN_EIGENVALUE = 1e-13  # relative; a smaller one belongs to a redundant column
_MIN_SINGLE_PASS_EIGENVALUE = 0.1  # relative; above it, one orthogonalisation loses under a digit
_MAX_CORRELATION_FRACTION = 1 / 8  # of the rows; noise with a longer memory could mimic any trend
_CUTOFF_FREQUENCIES = 16, 32, 64, 128  # indices in the cosine transform
_FREQUENCIES_PER_PARAMETER = 4  # below a cutoff
_MIN_CYCLE_FRACTION = 0.1  # of the SSR, above a cutoff
_LEAKAGE_FACTOR = 2  # a sinusoid at index k leaks up to (4/πk)² of its energy to each low index


class Columns:
    """An array of shape (columns, rows), with the sums that several noise grids share."""

    def __init__(self, columns: Floats) -> None:
        self.columns = columns

    @functools.cached_property
    def gram(self) -> Floats:
        return self.columns @ self.columns.T

    @functools.cached_property
    def spectra(self) -> Floats:
        return _compute_cosine_transform(self.columns)


class PieceFit(Columns):
    """A float64 fit at given knots: the orthonormal terms and then the residuals, all weighted."""

    @property
    def terms(self) -> Floats:
        return self.columns[:-1]

    @property
    def residuals(self) -> Floats:
        return np.asarray(self.columns[-1])

    @property
    def ssr(self) -> float:
        return float(np.einsum("i,i", self.residuals, self.residuals))

    def remove_terms(self, values: Floats) -> Floats:
        """Subtract the projection. The rounding of a BLAS dot product would depend on threads."""
        return np.asarray(values - np.einsum("...i,ji->...j", values, self.terms) @ self.terms)

    def exclude_row(self, row: int) -> PieceFit:
        """Add an indicator column for `row`."""
        indicator = self.remove_terms(np.eye(1, len(self.residuals), row)[0])
        indicator /= math.sqrt(indicator[row])
        residuals = self.residuals - indicator * (self.residuals[row] / indicator[row])
        return PieceFit(np.vstack([self.terms, indicator, residuals]))


def fit_pieces(rows: SeriesRows, knots: Floats, degree: int, continuity: int) -> PieceFit:
    splines = evaluate_splines(rows.x, knots.repeat(degree - continuity), degree)
    terms = rows.apply_weights(np.vstack([splines, rows.others]) if len(rows.others) else splines)
    for _ in range(2):  # a second pass removes the error of squaring the condition number
        gram = terms @ terms.T
        norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
        values, vectors = np.linalg.eigh(gram / norms / norms[:, None])
        is_kept = values > _MIN_EIGENVALUE * values[-1]
        transform = vectors[:, is_kept].T / norms / np.sqrt(values[is_kept, None])
        fit = PieceFit(np.empty((len(transform) + 1, len(rows.x))))
        terms = np.matmul(transform, terms, out=fit.terms)
        if values[0] > _MIN_SINGLE_PASS_EIGENVALUE * values[-1]:
            break
    fit.residuals[:] = rows.apply_weights(rows.y)
    fit.residuals[:] = fit.remove_terms(fit.residuals)
    return fit


def evaluate_splines(x: Floats, knots: Floats, degree: int) -> Floats:
    """The B-splines at sorted `x`, by the Cox-de Boor recurrence. `knots` may repeat."""
    padding = degree + 1
    ends = np.concatenate([x[:1].repeat(padding), knots, x[-1:].repeat(padding)]).tolist()
    bounds = [*np.searchsorted(x, ends[:-padding]).tolist(), *[len(x)] * padding]
    splines = np.zeros((len(ends) - 1, len(x)))
    for spline, (start, stop) in zip(splines, itertools.pairwise(bounds), strict=True):
        spline[start:stop] = 1
    for order in range(1, padding):
        for index in range(1, len(ends) - order):
            if (width := ends[index + order] - ends[index]) > 0:
                rows = slice(bounds[index], bounds[index + order])
                rising = splines[index, rows] * ((x[rows] - ends[index]) / width)
                splines[index - 1, rows] += splines[index, rows] - rising
                splines[index, rows] = rising
    return splines[: len(knots) + padding]


class NoiseGrid(NamedTuple):
    """Noise models that are diagonal in one domain."""

    is_spectral: bool
    bounds: Array  # of the bins
    variances: Floats  # shape (models, bins)
    penalties: Floats  # for the parameters of each model

    def compute_grams(self, source: Columns) -> Floats:
        """The Gram matrix of the columns in each bin."""
        if len(self.bounds) == 2 and not self.is_spectral:
            return source.gram[None]
        values = source.spectra if self.is_spectral else source.columns
        parts = (values[:, start:stop] for start, stop in itertools.pairwise(self.bounds.tolist()))
        grams = np.array([part @ part.T for part in parts])
        if values.shape != source.columns.shape:
            grams[-1] += source.gram - grams.sum(axis=0)
        return grams

    def fit_models(self, fit: PieceFit, min_ssr: float) -> GridFits:
        grams = np.tensordot(1 / self.variances, self.compute_grams(fit), 1)
        matrices, products = grams[:, :-1, :-1], grams[:, :-1, -1:]
        reductions = (np.linalg.solve(matrices, products) * products).sum(axis=(1, 2))
        return GridFits(
            np.maximum(grams[:, -1, -1] - reductions, min_ssr / self.variances.min(axis=1)),
            np.log(self.variances) @ np.diff(self.bounds),
            np.linalg.slogdet(matrices).logabsdet,
        )

    def compute_variances(self, directions: Columns) -> Floats:
        """The relative variance of the noise along each direction: models by directions."""
        energies = self.compute_grams(directions).diagonal(0, 1, 2).clip(np.finfo(float).tiny)
        return np.asarray(self.variances @ (energies / energies.sum(axis=0)))


def _compute_cosine_transform(columns: Floats) -> Floats:
    """The orthonormal DCT-II. Long columns are first averaged, which keeps the low frequencies."""
    if (row_count := columns.shape[1]) > _MAX_FREQUENCIES:
        bounds = np.arange(_MAX_FREQUENCIES + 1) * row_count // _MAX_FREQUENCIES
        columns = np.add.reduceat(columns, bounds[:-1], axis=1) / np.sqrt(np.diff(bounds))
    size = columns.shape[1]
    factors = np.exp(-0.5j * np.pi / size * np.arange(size)) * math.sqrt(2 / size)
    factors[0] /= math.sqrt(2)
    return np.ascontiguousarray((np.fft.rfft(columns, 2 * size)[:, :size] * factors).real)


class GridFits(NamedTuple):
    """The generalised fit under each model of a grid, whose covariance is a multiple of S."""

    ssr: Floats
    log_determinants: Floats  # of S
    information: Floats  # ln det Q·S⁻¹·Q' for the terms Q, which a restricted likelihood adds


def create_independent_grid(row_count: int) -> NoiseGrid:
    return NoiseGrid(False, np.array([0, row_count]), np.ones((1, 1)), np.zeros(1))


@functools.lru_cache(maxsize=8)
def create_correlation_grid(row_count: int) -> NoiseGrid:
    """AR(1) in the order of x, alone or with an independent part."""
    ends = np.geomspace(1, min(row_count, _MAX_FREQUENCIES // 2) + 1, _BIN_COUNT + 1)
    bounds = np.unique([*np.rint(ends).astype(int) - 1, row_count])
    max_length = max(row_count, MIN_CORRELATED_ROWS) * _MAX_CORRELATION_FRACTION
    lengths = np.exp(np.arange(-1, math.log(max_length) + 0.2, 0.2))
    # The mean of each spectrum over each bin, from its integral.
    angles = (bounds - 0.5) * (np.pi / 2 / row_count)
    spectra = np.diff(np.arctan(np.tan(angles) / np.tanh(0.5 / lengths[:, None]))) / np.diff(angles)
    mixtures = [spectra[::2] + nugget for nugget in (0.1, 0.3, 1, 3, 10)]
    variances = np.vstack([spectra, *mixtures])
    parameter_counts = 1 + (np.arange(len(variances)) >= len(spectra))
    # Less than BIC charges: a missed correlation costs false knots, and a false one only power.
    return NoiseGrid(True, bounds, variances, parameter_counts * math.log(row_count) - 3)


def create_cycle_grids(fit: PieceFit, parameter_count: int) -> list[NoiseGrid]:
    """AR(1) below a cutoff frequency, and the residuals' own spectrum above it, if the rows allow.

    AR(1) alone fits an unmodelled cycle only with a memory so long that it also absorbs the trend.
    """
    row_count = len(fit.residuals)
    grid = create_correlation_grid(row_count)
    counts, shapes = np.diff(grid.bounds), grid.variances[grid.penalties == grid.penalties[0]][::3]
    # Searched knots could remove nearly all the energy of a narrower band.
    min_cutoff = _FREQUENCIES_PER_PARAMETER * parameter_count
    cutoffs = [cutoff for cutoff in _CUTOFF_FREQUENCIES if min_cutoff <= cutoff <= row_count / 8]
    if not cutoffs or fit.ssr == 0:
        return []
    energies = grid.compute_grams(fit)[:, -1, -1].clip(fit.ssr * _MIN_EIGENVALUE)
    variances, penalties = [], []
    for end in np.searchsorted(grid.bounds, cutoffs):
        if energies[end:].sum() < _MIN_CYCLE_FRACTION * fit.ssr:  # smooth curvature, not a cycle
            continue
        table = np.tile(energies / counts, (len(shapes), 1))
        scales = (energies[:end] / shapes[:, :end]).sum(axis=1) / grid.bounds[end]
        # A cycle that is cut off at the ends leaks into this band, where it would attract a knot.
        leakage = _LEAKAGE_FACTOR * (energies[end:] / grid.bounds[end:-1] ** 2).sum()
        table[:, :end] = np.maximum(shapes[:, :end] * scales[:, None], leakage)
        variances.append(table / table.max(axis=1, keepdims=True))
        penalties += [(len(counts) - end + 1) * math.log(row_count)] * len(shapes)
    if not variances:
        return []
    return [grid._replace(variances=np.vstack(variances), penalties=np.array(penalties))]


def create_variance_grid(rows: SeriesRows, residuals: Floats) -> NoiseGrid:
    """Powers of the distance from either end of x, and step functions of the residuals' size."""
    x, row_count = rows.x, len(rows.x)
    bounds = np.unique(np.linspace(0, row_count, _BIN_COUNT + 1).astype(int))
    counts = np.diff(bounds)
    positions = np.add.reduceat(x / x[-1], bounds[:-1]) / counts
    distances = np.array([positions, 1 - positions])
    knees = np.array([0.003, 0.01, 0.03, 0.1, 0.3, 1])[:, None, None]
    # A knee within the end bins would let a few exact rows discount all the others.
    distances = distances + np.maximum(knees, np.diff(positions)[[0, -1], None])
    powers = np.vstack([*distances, *distances**2])
    squares = np.add.reduceat(residuals**2, bounds[:-1])
    variances = [*(powers * (squares.sum() / (powers @ counts))[:, None])]
    parameter_counts = [1] * len(variances)
    for step_count in (2, 3, 4, 6, 8, 12, 24):
        if row_count >= step_count * _MIN_VARIANCE_ROWS:
            steps = np.arange(len(counts)) * step_count // len(counts)
            variances.append((np.bincount(steps, squares) / np.bincount(steps, counts))[steps])
            parameter_counts.append(step_count - 1)
    # A run of equal values of a rounded y is not free of noise.
    changes = rows.apply_weights(np.abs(np.diff(rows.y, prepend=rows.y[0])))
    is_rounded = np.count_nonzero(changes[1:] == 0) > row_count * _MIN_REPEATED_FRACTION
    step = changes.min(where=changes > 0, initial=changes.max()) if is_rounded else 0.0
    table = np.maximum(variances, max(step**2 / 12, np.finfo(float).tiny))
    table = np.maximum(table / table.max(axis=1, keepdims=True), _MIN_RELATIVE_VARIANCE)
    return NoiseGrid(False, bounds, table, np.array(parameter_counts) * math.log(row_count) + 2)


def list_noise_grids(rows: SeriesRows, fit: PieceFit, errors: str = "auto") -> list[NoiseGrid]:
    """The noise models that `errors` allows. The first is independent noise, unless it is "ar1"."""
    row_count = len(rows.x)
    if errors == "ar1":
        return [create_correlation_grid(row_count)]
    grids = [create_independent_grid(row_count)]
    if row_count >= _MIN_VARIANCE_ROWS and rows.x[-1] > 0:
        grids.append(create_variance_grid(rows, fit.residuals))
    if row_count >= MIN_CORRELATED_ROWS and errors in ("auto", "hac"):
        grids.append(create_correlation_grid(row_count))
    return grids
