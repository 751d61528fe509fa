"""Least-squares approximation of a table or a function, at the lowest degree within a tolerance.

The maximum error is not monotonic in the degree, so degrees are tried in order. Most are rejected
at a few probe rows: a sample of the rows, and those where other degrees had their largest error.

A function is sampled at the Clenshaw-Curtis nodes, which include the ends and cluster near them.
With their quadrature weights, a weighted fit minimises the integral of the squared error.
"""

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Block, Dataset, Floats, Metadata, Points
from polylsq._core.errors import DataError
from polylsq._core.model import MAX_DEGREE, Model
from polylsq._core.options import NoiseSpec
from polylsq._core.rows import as_floats, select_rows
from polylsq._core.validation import is_real, unwrap_scalar
from polylsq._core.validity import find_missing_rows
from polylsq._regression.accumulation import accumulate_dataset
from polylsq._regression.estimation import check_fitted, create_fit_error
from polylsq._regression.normal_equations import NormalEquations
from polylsq._regression.solving import Solution

# Moments of each of these degrees are reused for the degrees below it.
_MOMENT_DEGREES = (10, 32, MAX_DEGREE)
_PROBE_ROWS = 256
MAX_AMPLIFICATION = 10.0  # up to this, a fit is stable; see `compute_amplification`
_MIN_EXTRA_ROWS = 2  # symmetry alone can put one extra row on the curve
_MAX_MEASURED_CANDIDATES = 6  # candidates measured at every row after a failed search
_CHUNK_ROWS = 2**20

_INTERVAL_COUNT = 4096  # between the quadrature nodes
_NODE_STRIDE = 32  # `compute_degree_bound` checks only every 32nd node
_MAX_PEAKS = 128  # more than the error of degree 100 has, if the function is smooth
# Each iteration narrows a peak's bracket eightfold, down to the spacing of floats.
_BRACKET_GRID, _MAX_ITERATIONS = np.linspace(0, 1, 17), 20
_PEAK_TOLERANCE = 1e-6  # relative to the maximum error


class TableTarget:
    """Rows to be approximated, in one block. The error is measured at the rows."""

    resolution = 0.0  # the rounding error of a measured error

    def __init__(self, dataset: Dataset, threads: int | None) -> None:
        self.dataset, self.threads = dataset, threads
        (block,) = dataset.blocks
        rows, _ = select_rows(block, slice(None), dataset.metadata)
        x, y = rows.x[:], as_floats(rows.y[:])
        if (is_missing := find_missing_rows(as_floats(x), y)).any():
            x, y = x[~is_missing], y[~is_missing]
        self.x, self.y, self.tick = x, y, block.tick
        self._probe_rows = np.linspace(0, len(y) - 1, min(len(y), _PROBE_ROWS)).astype(np.intp)

    def accumulate_moments(self, degree: int) -> NormalEquations:
        return accumulate_dataset(self.dataset, Model(degree), self.threads)

    def solve_moments(self, moments: NormalEquations, model: Model) -> Solution:
        return Solution(moments, model, self.dataset.metadata.noise)

    def compute_degree_bound(self, limit: float) -> int:
        """A cheap lower bound on the lowest degree whose error is within `limit`."""
        return 0

    def compute_error_bound(self, solution: Solution) -> float:
        """A cheap lower bound on `measure_error`, from the probe rows."""
        return float(self._compute_errors(solution, self._probe_rows).max()) + self.resolution

    def measure_error(self, solution: Solution) -> float:
        starts = range(0, len(self.y), _CHUNK_ROWS)
        worst_rows = [
            k + self._compute_errors(solution, slice(k, k + _CHUNK_ROWS)).argmax() for k in starts
        ]
        self._probe_rows = np.append(self._probe_rows, worst_rows)
        return self.compute_error_bound(solution)

    def compute_amplification(self, solution: Solution) -> float:
        """The largest factor by which a perturbation of the rows is amplified between them."""
        half_range = np.ptp(solution.x_offsets / 2)
        at = Points(half_range * np.cos(np.linspace(0, np.pi, 4 * solution.model.degree + 1)))
        return float(solution.variance_curves.remove_centre().evaluate_norms(at).max())

    def is_stable(self, candidate: Candidate, limit: float) -> bool:
        """Whether the rows also constrain the curve between them.

        With a high amplification, that needs extra rows and an amplified error within `limit`.
        """
        if (amplification := self.compute_amplification(candidate.solution)) <= MAX_AMPLIFICATION:
            return True
        term_count = candidate.solution.terms.parameter_count
        is_within_limit = amplification * candidate.error <= limit
        return is_within_limit and len(np.unique(self.x)) >= term_count + _MIN_EXTRA_ROWS

    def _compute_errors(self, solution: Solution, rows: slice | Array) -> Floats:
        values = solution.curves.evaluate(Points(self.x[rows], self.tick))[0]
        with np.errstate(over="ignore"):
            values -= self.y[rows]
        return np.asarray(np.abs(values, out=values))


class Candidate(NamedTuple):
    solution: Solution
    error: float  # the maximum absolute approximation error
    rounding: float  # the rounding error of the exported code

    @property
    def total(self) -> float:
        return self.error + self.rounding


# What limits the accuracy: the maximum degree, rounding error, or the number and spacing of rows.
FailureCause = Literal["degree", "rounding", "rows"]


class SearchFailure(NamedTuple):
    """No degree meets the tolerance."""

    best: Candidate
    cause: FailureCause
    unstable: Candidate | None  # the first that meets the tolerance at the rows but is not stable


Rounding = Callable[[Solution], float]  # returns `Candidate.rounding`


def approximate_at_degree(target: TableTarget, model: Model, rounding: Rounding) -> Candidate:
    solution = target.solve_moments(target.accumulate_moments(model.degree), model)
    check_fitted(solution)
    return Candidate(solution, target.measure_error(solution), rounding(solution))


def search_lowest_degree(
    target: TableTarget, model: Model, limit: float, rounding: Rounding
) -> Candidate | SearchFailure:
    """Return the first stable fit whose total error is within `limit`, up to `model.degree`."""
    first_degree, tried, unstable = min(target.compute_degree_bound(limit), model.degree), [], None
    for solution in _iterate_solutions(target, model, first_degree):
        tried.append(solution)
        if target.compute_error_bound(solution) > max(limit, 2 * target.resolution):
            continue
        candidate = Candidate(solution, target.measure_error(solution), rounding(solution))
        if candidate.total <= limit:
            if target.is_stable(candidate, limit):
                return candidate
            unstable = unstable or candidate
        elif _is_rounding_limited(target, candidate):
            break
    skipped = _iterate_solutions(target, model._replace(degree=first_degree - 1), 0)
    return SearchFailure(
        *_explain_failure(target, [*skipped, *tried], model.degree, rounding), unstable
    )


def discard_noise(solution: Solution) -> Solution:
    """Approximation error is not random noise, so there are no standard errors."""
    solution.discard_noise()
    return solution


def _explain_failure(
    target: TableTarget, tried: list[Solution], max_degree: int, rounding: Rounding
) -> tuple[Candidate, FailureCause]:
    # The amplification never decreases with the degree.
    stable_count = bisect.bisect(tried, MAX_AMPLIFICATION, 1, key=target.compute_amplification)
    candidates = []
    for solution in tried[:stable_count]:
        candidate = Candidate(solution, target.compute_error_bound(solution), rounding(solution))
        if _is_rounding_limited(target, candidate):
            candidate = candidate._replace(error=target.measure_error(solution))
        candidates.append(candidate)
        if _is_rounding_limited(target, candidate):
            return _select_best(target, candidates), "rounding"
    return _select_best(target, candidates), "rows" if stable_count <= max_degree else "degree"


def _iterate_solutions(target: TableTarget, model: Model, first_degree: int) -> Iterator[Solution]:
    """Yield the solution of each degree from `first_degree`, while the rows determine one."""
    moments_degree = -1
    for degree in range(first_degree, model.degree + 1):
        if degree > moments_degree:
            moments_degree = min(
                next(stage for stage in _MOMENT_DEGREES if stage >= degree), model.degree
            )
            moments = target.accumulate_moments(moments_degree)
        solution = target.solve_moments(moments, model._replace(degree=degree))
        if solution.get_status():
            if degree == 0:
                raise create_fit_error(solution)
            return
        yield solution


def _is_rounding_limited(target: TableTarget, candidate: Candidate) -> bool:
    """Whether rounding error dominates, so that no higher degree can do better."""
    return candidate.error < max(2 * target.resolution, candidate.rounding / 100)


def _select_best(target: TableTarget, tried: list[Candidate]) -> Candidate:
    """Measure the most promising candidates in full. Each measurement adds probe rows."""
    measured: list[Candidate] = []
    while tried and len(measured) < _MAX_MEASURED_CANDIDATES:
        candidate, *tried = sorted(tried, key=lambda candidate: candidate.total)
        measured.append(candidate._replace(error=target.measure_error(candidate.solution)))
        best = min(measured, key=lambda candidate: candidate.total)
        tried = [
            other._replace(error=target.compute_error_bound(other.solution)) for other in tried
        ]
        tried = [other for other in tried if other.total < best.total]
    return best


class FunctionTarget(TableTarget):
    """A function sampled on [low, high]. The error is also measured between the nodes."""

    def __init__(
        self, function: Callable[[Any], Any], low: float, high: float, threads: int | None
    ) -> None:
        self._function, self._is_vectorized = function, True
        nodes, weights = _compute_quadrature_rule()
        x = np.clip(low / 2 + high / 2 + (high / 2 - low / 2) * nodes, low, high)
        x[[0, -1]] = low, high
        y = self.evaluate(x)
        if self._is_vectorized and not self._is_elementwise(x, y):
            self._is_vectorized = False
            y = self.evaluate(x)
        super().__init__(Dataset((Block(x, y, weights),), Metadata(NoiseSpec("weights"))), threads)
        # The values of the function and of the curve are both rounded.
        self.resolution = 2 * math.ulp(np.abs(y).max()) if np.ptp(y / 2) else 0.0

    def evaluate(self, x: Floats) -> Floats:
        with np.errstate(all="ignore"):
            y = self._call_vectorized(x) if self._is_vectorized else None
            if y is None:
                self._is_vectorized = False
                y = np.array([self._call_scalar(at) for at in x.tolist()])
        if not (is_finite := np.isfinite(y)).all():
            first = is_finite.argmin()
            raise _create_value_error(float(x[first]), f"gives {y[first]}")
        return y

    def add_nodes(self, x: Floats) -> None:
        """Measure the error at these x too. The quadrature keeps its own nodes."""
        self.x, indices = np.unique(np.append(self.x, x), return_index=True)
        self.y = np.append(self.y, self.evaluate(x.ravel()))[indices]

    def compute_degree_bound(self, limit: float) -> int:
        """A lower bound from the Legendre series, whose partial sums are the fit of each degree."""
        projection_matrix, terms = _compute_legendre_basis()
        low, high = float(self.x[0]), float(self.x[-1])
        with np.errstate(all="ignore"):
            sums = np.cumsum((projection_matrix @ self.y)[:, None] * terms, axis=0)
            errors = np.abs(sums - self.y[::_NODE_STRIDE]).max(axis=1)
            # Rounding moves each node by this fraction of the width, which the degree amplifies.
            node_error = math.ulp(max(-low, high)) / (high - low) + math.ulp(1)
            slack = 4 * MAX_DEGREE**2 * node_error * np.abs(self.y).max()
            return int(np.cumprod((errors > limit + slack) & np.isfinite(errors)).sum())

    def measure_error(self, solution: Solution) -> float:
        """Refine every local maximum of the error at the nodes that could be the global one."""
        errors = self._compute_errors(solution, slice(None))
        self._probe_rows = np.append(self._probe_rows, errors.argmax())
        padded = np.concatenate([errors[1:2], errors, errors[-2:-1]])
        peaks = np.flatnonzero((errors >= padded[:-2]) & (errors >= padded[2:]))
        heights, drops = errors[peaks], errors[peaks] - np.minimum(padded[peaks], padded[peaks + 2])
        lows, highs = self.x.take(peaks - 1, mode="clip"), self.x.take(peaks + 1, mode="clip")
        max_error, pieces = float(errors.max()), solution.model.pieces
        peak_count = _MAX_PEAKS * (len(pieces.knots) + 1 if pieces else 1)
        for _ in range(_MAX_ITERATIONS):
            # A smooth peak rises by less than it drops to a neighbour, but a cusp may rise more.
            upper_bounds = heights + 4 * drops
            min_drop = max(_PEAK_TOLERANCE * max_error, self.resolution / 2)
            is_active = (upper_bounds > max_error) & (drops > min_drop)
            chosen = np.flatnonzero(is_active)[np.argsort(-upper_bounds[is_active])[:peak_count]]
            if not len(chosen):
                break
            lows, highs = lows[chosen, None], highs[chosen, None]
            x = np.clip(lows + (highs - lows) * _BRACKET_GRID, lows, highs)
            expected = self.evaluate(x.ravel()).reshape(x.shape)
            errors = np.abs(solution.curves.evaluate(Points(x))[0] - expected)
            rows, peak_indices = np.arange(len(x)), errors.argmax(axis=1)
            left = np.maximum(peak_indices - 1, 0)
            right = np.minimum(peak_indices + 1, len(_BRACKET_GRID) - 1)
            lows, highs, heights = x[rows, left], x[rows, right], errors[rows, peak_indices]
            drops = heights - np.minimum(errors[rows, left], errors[rows, right])
            max_error = max(max_error, float(heights.max()))
        return max_error * (1 + _PEAK_TOLERANCE) + self.resolution

    def compute_amplification(self, solution: Solution) -> float:
        return 1.0  # the error is measured between the nodes as well

    def _call_vectorized(self, x: Floats) -> Floats | None:
        """None if the function is not vectorised. Any other error recurs in the scalar calls."""
        with contextlib.suppress(Exception):
            y = np.asanyarray(self._function(x.copy()))
            if y.shape == x.shape and y.dtype.kind in "fiub":
                return np.asarray(np.ma.filled(y.astype(float), np.nan))
        return None

    def _is_elementwise(self, x: Floats, y: Floats) -> bool:
        """A scalar function may accept an array without being elementwise, as when it sums."""
        indices = [len(x) // 5, 2 * len(x) // 3]
        try:
            with np.errstate(all="ignore"):
                scalar_values = [self._call_scalar(at) for at in x[indices].tolist()]
                return bool(np.abs(y[indices] - scalar_values).max() <= 1e-13 * np.abs(y).max())
        except Exception:  # the function accepts only arrays
            return True

    def _call_scalar(self, x: float) -> float:
        try:
            y = self._function(x)
            if type(y) is float or is_real(y := unwrap_scalar(y)) or isinstance(y, np.bool_):
                return float(y)
        except (ArithmeticError, ValueError) as error:
            raise _create_value_error(x, f"raises {type(error).__name__} ({error})") from error
        raise _create_value_error(x, f"gives {y!r}")


def _create_value_error(x: float, problem: str) -> DataError:
    return DataError(
        f"the function {problem} at x = {x!r}; it needs one finite real value at every x of the "
        "interval, ends included"
    )


@functools.cache
def _compute_quadrature_rule() -> tuple[Floats, Floats]:
    """Nodes and weights on [-1, 1], exactly symmetric so that odd functions get no even terms."""
    half = _INTERVAL_COUNT // 2
    integrals = 2 / (1 - (2.0 * np.arange(half + 1)) ** 2)  # of the even Chebyshev polynomials
    weights = np.fft.irfft(integrals)[: half + 1]
    weights[0] /= 2
    nodes = np.sin(np.pi * np.arange(-half, half + 1) / _INTERVAL_COUNT)
    return nodes, np.append(weights, weights[-2::-1])


@functools.cache
def _compute_legendre_basis() -> tuple[Floats, Floats]:
    """The matrix from node values to Legendre coefficients, and the terms at a subset of nodes."""
    nodes, weights = _compute_quadrature_rule()
    terms = np.asarray(np.polynomial.legendre.legvander(nodes, MAX_DEGREE), float).T
    squares = terms**2 @ weights
    return terms * weights / squares[:, None], terms[:, ::_NODE_STRIDE].copy()
