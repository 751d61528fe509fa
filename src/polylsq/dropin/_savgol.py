"""`scipy.signal.savgol_filter` and `savgol_coeffs`."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from polylsq._core.dataset import Array, Batch, Block, Dataset, Floats, Metadata, Points
from polylsq._core.errors import DataError
from polylsq._core.model import MAX_DEGREE, Model
from polylsq._core.options import EQUAL_NOISE
from polylsq._core.sequences import MAX_WINDOW_DEGREE
from polylsq._core.validation import check_choice, parse_integer, parse_real
from polylsq._regression.accumulation import accumulate_dataset
from polylsq._regression.solving import Solution
from polylsq._smoothing.savgol import (
    SavgolFilter,
    apply_filter,
    build_centred_filter,
    compute_savgol_curve,
)

_MODES = ("mirror", "constant", "nearest", "wrap", "interp")


def savgol_coeffs(
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: float = 1.0,
    pos: float | None = None,
    use: str = "conv",
    *,
    xp: Any = None,
    device: Any = None,
) -> Floats:
    """Compute the weights of a Savitzky-Golay filter, as `scipy.signal.savgol_coeffs` does.

    Args:
        window_length: The number of weights.
        polyorder: The degree of the fit: less than `window_length`, and up to 100.
        deriv, delta: The order of the derivative, and the step between samples.
        pos: The index in the window at which the fit is evaluated; its centre by default.
        use: "conv" orders the weights for a convolution, and "dot" for a dot product.
        xp, device: Only NumPy, on the "cpu".
    """
    window, degree, order, step = _parse_options(window_length, polyorder, deriv, delta, MAX_DEGREE)
    if pos is not None and not 0 <= pos < window:
        raise ValueError(f"pos must be nonnegative and less than window_length, not {pos!r}")
    check_choice(use, "use", ("conv", "dot"))
    if xp is not None and not isinstance(xp.empty(0), np.ndarray):
        raise TypeError("xp can only be NumPy; omit it, and pass the result to xp.asarray")
    if order > degree:
        return np.zeros(window, device=device)
    at = (window - 1) / 2 if pos is None else float(pos)
    curve = compute_savgol_curve(window, degree, order, step, at)
    weights = curve.evaluate(Points(np.arange(float(window)))).reshape(-1)
    return np.asarray(weights[::-1] if use == "conv" else weights, order="C", device=device)


def savgol_filter(
    x: ArrayLike,
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: float = 1.0,
    axis: int = -1,
    mode: str = "interp",
    cval: float = 0.0,
) -> Array:
    """Smooth or differentiate evenly spaced samples, as `scipy.signal.savgol_filter` does.

    For uneven steps, gaps, weights or standard errors, use `polylsq.smooth`.

    Args:
        x: The samples. The result has their shape, and is float64 unless they are float32.
        window_length: The samples in a window. If even, it is evaluated half a step later.
        polyorder: The degree of the fit: less than `window_length`, and up to 20.
        deriv, delta: The order of the derivative, and the step between samples.
        axis: The axis to filter along.
        mode: "interp" takes the ends from fits to the first and last windows. "mirror", "nearest",
            "wrap" and "constant" extend the samples instead, the last with `cval`.
    """
    check_choice(mode, "mode", _MODES)
    samples = np.asarray(x)
    if samples.dtype.char not in "df" or not samples.dtype.isnative:
        samples = samples.astype(np.float64)
    window, degree, order, step = _parse_options(
        window_length, polyorder, deriv, delta, MAX_WINDOW_DEGREE
    )
    axis = normalize_axis_index(axis, samples.ndim)
    transposed = samples.swapaxes(axis, -1)
    length = transposed.shape[-1]
    if mode == "interp" and window > length:
        raise ValueError(
            f"with mode 'interp', window_length must be at most the size of x, {length}, not "
            f"{window}; use a shorter window or another mode"
        )
    if order > degree or not samples.size:
        return np.zeros(samples.shape, samples.dtype)

    rows = np.ascontiguousarray(transposed).reshape(-1, length)
    weights = build_centred_filter(window, degree, order, step)
    if mode == "interp":
        ends = _fit_ends(rows, window, degree, order, step)
        out = _filter_interior(rows, weights)
        out[:, : window // 2], out[:, length - window // 2 :] = ends
    elif length < 4 * window:  # a short row is padded whole
        out = _filter_padded(rows, weights, range(length), mode, cval)
    else:
        out = _filter_interior(rows, weights)
        for end in (range(window // 2), range(length - window // 2, length)):
            out[:, end.start : end.stop] = _filter_padded(rows, weights, end, mode, cval)
    return np.ascontiguousarray(out.reshape(transposed.shape).swapaxes(axis, -1), samples.dtype)


def _parse_options(
    window_length: Any, polyorder: Any, deriv: Any, delta: Any, max_degree: int
) -> tuple[int, int, int, float]:
    window = _parse_count(window_length, "window_length")
    degree = _parse_count(polyorder, "polyorder", max_degree)
    if degree >= window:
        raise ValueError(f"polyorder must be less than window_length, {window}, not {degree}")
    order = _parse_count(deriv, "deriv")
    step = parse_real(delta, "delta") if 0 < order <= degree else 1
    if not step:
        raise ZeroDivisionError("delta is 0; give the step between samples")
    return window, degree, order, step


def _parse_count(value: Any, name: str, maximum: float = math.inf) -> int:
    """Parse a non-negative integer. Like SciPy in some arguments, accept 5.0 and True."""
    is_integer = isinstance(value, bool | float | np.floating) and float(value).is_integer()
    return parse_integer(int(value) if is_integer else value, name, 0, maximum)


def _filter_interior(rows: Array, weights: SavgolFilter) -> Array:
    """Filter the rows as one series. Results within half a window of a row's ends are invalid."""
    out, window = np.empty_like(rows), weights.window
    apply_filter(
        weights, rows.reshape(-1), out.reshape(-1)[(window - 1) // 2 : out.size - window // 2]
    )
    return out


def _filter_padded(
    rows: Array, weights: SavgolFilter, positions: range, mode: str, cval: float
) -> Array:
    """The results at `positions`, from windows that may extend past the ends of the rows."""
    length, padding = rows.shape[1], (weights.window - 1) // 2
    indices = np.arange(positions.start - padding, positions.stop + weights.window // 2)
    if mode == "mirror":
        indices %= max(2 * length - 2, 1)
        indices = np.minimum(indices, 2 * length - 2 - indices)
    padded = rows.take(indices, 1, mode="wrap" if mode == "wrap" else "clip")
    if mode == "constant":
        padded = padded.astype(np.float64, copy=False)
        padded[:, (indices < 0) | (indices >= length)] = float(cval)
    return _filter_interior(padded, weights)[:, padding : padding + len(positions)]


def _fit_ends(rows: Array, window: int, degree: int, order: int, step: float) -> list[Floats]:
    """The first and the last half window of each row, from the fit to its whole window."""
    indices, row_count = np.arange(float(window)), len(rows)
    ends = np.concatenate([rows[:, :window], rows[:, -window:]])
    samples = Dataset((Block(indices, ends.T),), Metadata(), Batch((2 * row_count,)))
    equations = accumulate_dataset(samples, Model(degree), None)
    if equations.has_invalid_rows:
        raise DataError(
            "x must not contain infs or NaNs within a window of its ends, which mode 'interp' "
            "fits; use another mode, or polylsq.smooth, which fills gaps"
        )
    curves = Solution(equations, Model(degree), EQUAL_NOISE).curves
    curves = curves.differentiate(order, 1 / Fraction(step) if order else 1)
    return [
        curves.subset(slice(row_count)).evaluate(Points(indices[: window // 2])),
        curves.subset(slice(row_count, None)).evaluate(Points(indices[window - window // 2 :])),
    ]
