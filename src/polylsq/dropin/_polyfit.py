"""`numpy.polyfit`."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from polylsq._core.dataset import Array, Batch, Block, Dataset, Floats, Metadata
from polylsq._core.model import MAX_DEGREE, Model
from polylsq._core.options import NoiseSpec
from polylsq._core.rows import MISSING_INTEGER
from polylsq._core.validation import parse_integer
from polylsq._regression.accumulation import accumulate_dataset
from polylsq._regression.chebyshev import create_shift_matrix
from polylsq._regression.estimation import create_fit_error
from polylsq._regression.residuals import fit_least_squares
from polylsq._regression.solving import Solution

_UNWEIGHTED, _WEIGHTED = Metadata(), Metadata(NoiseSpec("weights"))
_UNIT_NOISE = NoiseSpec("sigmas")  # known noise, so the covariance is not scaled by the SSR
_MODELS = [Model(degree) for degree in range(MAX_DEGREE + 1)]  # indexed by degree
_ONE_SERIES = Batch((1,))  # in a batch, a bad value is a status and not an error


def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike | None = None,
    cov: bool | str = False,
) -> Any:
    """The least-squares polynomial's coefficients, highest power first, as `numpy.polyfit`.

    Args:
        x: M values.
        y: M values, or M by K for K series. A series with NaN or infinity gets NaN.
        deg: The degree, up to 100.
        rcond: Has no effect, as no singular value is truncated. `full` returns it.
        full: Return `(coefficients, ssr, rank, singular_values, rcond)`.
        w: Multiplies each residual before it is squared, so it is 1/sigma.
        cov: Return `(coefficients, covariance)`. If "unscaled", w is exactly 1/sigma.

    Raises:
        DataError: The data cannot determine this degree. NumPy only warns in that case.
    """
    degree = int(deg)
    x, y = _to_numeric_array(x, "x", "biuf"), _to_numeric_array(y, "y", "biufc")
    if deg < 0:
        raise ValueError("expected deg >= 0")
    model = _MODELS[parse_integer(degree, "deg", 0, MAX_DEGREE)]
    _check_shapes(x, y)
    weights, exponent = (
        (None, 0) if w is None else _square_weights(_to_numeric_array(w, "w", "biuf"), len(x))
    )
    is_complex = y.dtype.kind == "c"
    columns = np.column_stack([y.real, y.imag]) if is_complex else y
    solution, is_nonfinite = _solve_columns(x, columns, weights, model, bool(full or cov))

    coef = solution.coef[:, ::-1].T.copy()
    ssr = solution.ssr
    if is_nonfinite is not None:
        coef[:, is_nonfinite] = ssr[is_nonfinite] = np.nan
    if is_complex:
        half = len(ssr) // 2
        coef, ssr = coef[:, :half] + 1j * coef[:, half:], ssr[:half] + ssr[half:]
    coef = coef[:, 0] if y.ndim == 1 else coef[:, : y.shape[1]]
    if not (full or cov):
        return coef

    ssr, dof = ssr[: math.prod(y.shape[1:])], len(x) - degree - 1
    if full:
        if rcond is None:
            rcond = len(x) * np.finfo(x.dtype if x.dtype.kind == "f" else np.float64).eps
        residuals = np.ldexp(ssr, 2 * exponent) if dof else np.empty(0)
        return coef, residuals, np.int32(degree + 1), _compute_singular_values(solution), rcond
    first_series = _get_first_series(solution).equations
    covariance = Solution(first_series, model, _UNIT_NOISE, depth="full").covariance[0, ::-1, ::-1]
    if y.ndim == 2:
        covariance = covariance[:, :, None]
    if cov == "unscaled":
        return coef, np.ldexp(covariance, -2 * exponent)
    if not dof:
        raise ValueError(
            "the number of data points must exceed order to scale the covariance matrix"
        )
    return coef, covariance * (ssr / dof)


def _to_numeric_array(values: ArrayLike, name: str, dtype_kinds: str) -> Array:
    array = np.asarray(values)
    if array.dtype.kind not in dtype_kinds or array.dtype.char in "gG":
        expected = "numbers" if "c" in dtype_kinds else "real numbers"
        raise TypeError(f"{name} must be {expected} of up to double precision, not {array.dtype}")
    return array


def _check_shapes(x: Array, y: Array) -> None:
    if x.ndim != 1:
        raise TypeError("expected 1D vector for x")
    if not len(x):
        raise TypeError("expected non-empty vector for x")
    if not 1 <= y.ndim <= 2:
        raise TypeError("expected 1D or 2D array for y")
    if len(x) != len(y):
        raise TypeError("expected x and y to have same length")


def _square_weights(w: Array, length: int) -> tuple[Floats, int]:
    """The squares of w / 2**exponent, which cannot overflow, and that exponent."""
    if w.ndim != 1:
        raise TypeError("expected a 1-d array for weights")
    if len(w) != length:
        raise TypeError("expected w and y to have the same length")
    magnitudes = np.abs(w, dtype=np.float64)
    if not math.isfinite(largest := magnitudes.max()):
        raise np.linalg.LinAlgError("w has a NaN or an infinity; give that row a weight of 0")
    if not largest:
        raise np.linalg.LinAlgError("every w is 0, so there are no rows to fit")
    exponent = math.frexp(largest)[1]
    np.ldexp(magnitudes, -exponent, out=magnitudes)
    return np.square(magnitudes, out=magnitudes), exponent


def _solve_columns(
    x: Array, y: Array, weights: Floats | None, model: Model, needs_ssr: bool
) -> tuple[Solution, Array | None]:
    """The solution, and None or a mask of the non-finite series, which are fitted as zeros."""
    if not y.size:
        y = np.zeros(len(x))
    # NumPy rounds large integers to float64, whereas accumulation rejects them.
    y = y.astype(float) if y.dtype.kind in "iu" else y
    x = x.astype(float) if x.dtype.kind == "u" and x.max() >= 2**63 else x
    batch = _ONE_SERIES if y.ndim == 1 else Batch(y.shape[1:])
    metadata = _UNWEIGHTED if weights is None else _WEIGHTED
    dataset = Dataset((Block(x, y, weights),), metadata, batch)
    if needs_ssr:
        solution = fit_least_squares(dataset, model, None)[0]
    else:
        solution = Solution(accumulate_dataset(dataset, model, None), model, metadata.noise)

    if solution.equations.has_invalid_rows:
        if not np.isfinite(x).all():
            raise np.linalg.LinAlgError(
                "x has a NaN or an infinity; remove that row, or use polylsq.fit, which drops NaN"
            )
        is_nonfinite = ~np.isfinite(y).all(axis=0)
        if is_nonfinite.any():
            zeroed = np.where(is_nonfinite, 0, y)
            return _solve_columns(x, zeroed, weights, model, needs_ssr)[0], is_nonfinite.reshape(-1)
        if _has_missing_code(x):
            return _solve_columns(x.astype(float), y, weights, model, needs_ssr)
    if solution.has_flagged_series and solution.get_status():  # all series have the same x
        raise create_fit_error(solution)
    return solution, None


def _has_missing_code(values: Array) -> bool:
    """Whether `values` has the minimum int64, which the kernels, unlike NumPy, treat as missing."""
    return values.dtype.kind == "i" and bool(values.min() == MISSING_INTEGER)


def _get_first_series(solution: Solution) -> Solution:
    return solution if solution.series_count == 1 else solution.subset(slice(1))


def _compute_singular_values(solution: Solution) -> Floats:
    """The singular values of the weighted Vandermonde matrix, with columns of unit length.

    In the orthonormal basis it is a small square matrix, so no pass over the rows is needed.
    """
    first_series = _get_first_series(solution)
    terms, size = first_series.variance_curves, first_series.terms.column_count
    orthonormal = terms.coefficients[0].reshape(size, size)  # Chebyshev series in u
    # u = (x - anchor - centre) * scale, so x is proportional to u plus this offset.
    offset = (terms.anchor[0] + terms.centre[0]) * terms.scale[0]
    times_x = (create_shift_matrix(size, size).T + offset * np.eye(size)) / (1 + abs(offset))
    powers = np.eye(size)
    for k in range(1, size):
        powers[:, k] = times_x @ powers[:, k - 1]
    vandermonde = np.linalg.solve(orthonormal.T, powers)
    return np.linalg.svdvals(vandermonde / np.linalg.norm(vandermonde, axis=0))
