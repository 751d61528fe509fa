"""The amplitude and phase of each harmonic, with standard errors by the delta method.

A harmonic a·sin(θ) + b·cos(θ) is amplitude·sin(θ + phase), with the phase in radians.
"""

from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._core.model_terms import Period
from polylsq._regression.inference import ErrorBasis
from polylsq._regression.solving import Solution
lazy from polylsq._regression.piecewise.curves import PiecewiseCurves


class Seasonality(NamedTuple):
    """The arrays have a row for each series, and a column for each of `harmonics`."""

    harmonics: list[tuple[Period, int]]
    amplitude: Floats
    amplitude_stderr: Floats
    phase: Floats
    phase_stderr: Floats


@np.errstate(all="ignore")  # an amplitude of 0 has no phase
def compute_seasonality(solution: Solution) -> Seasonality:
    periods = solution.model.periods
    harmonics = [(period, k) for period in periods for k in range(1, period.harmonic_count + 1)]
    sines = solution.terms.polynomial.column_count + 2 * np.arange(len(harmonics))
    a, b = solution.coef[:, sines], solution.coef[:, sines + 1]
    amplitude = np.hypot(a, b)
    errors = np.empty((2, *a.shape))
    for series, chunk in solution.iterate_chunks():
        loadings = _compute_sinusoid_loadings(chunk, 2 * len(harmonics))
        a_errors, b_errors = loadings[..., ::2], loadings[..., 1::2]
        cosine, sine = ((part[series] / amplitude[series])[:, None] for part in (a, b))
        errors[0, series] = np.hypot.reduce(cosine * a_errors + sine * b_errors, axis=1)
        errors[1, series] = np.hypot.reduce(cosine * b_errors - sine * a_errors, axis=1)
    phase = np.where(amplitude > 0, np.arctan2(b, a), np.nan)
    return Seasonality(harmonics, amplitude, errors[0], phase, errors[1] / amplitude)


def _compute_sinusoid_loadings(solution: Solution, count: int) -> Floats:
    """A factor L of the covariance L'L of the sinusoids' coefficients, for each series."""
    if not solution.model.pieces:
        loadings, exponents = solution.compute_loadings()
        columns = solution.terms.polynomial.column_count + np.arange(count)
        return np.asarray(np.ldexp(loadings[:, :, columns], exponents[:, None, columns]))
    # The terms of one piece suffice, and they exist for any number of knots.
    terms, _, scales = ErrorBasis.from_solution(solution, 0)
    assert isinstance(terms, PiecewiseCurves)
    first = terms.pieces.subset(slice(None, None, terms.piece_count))
    stacks = first.coefficients.reshape(len(scales), first.stack_count, first.size)
    mantissas = stacks[..., 1 : 1 + count] * scales[:, None, None]  # after the constant
    return np.asarray(np.ldexp(mantissas, first.exponent.astype(np.int32)[:, None, None]))
