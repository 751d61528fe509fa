"""Counts the harmonics of a period that the x of each series resolve.

Where x covers a cycle uniformly, each sinusoid has variance 1/2 and they are uncorrelated. Near the
Nyquist frequency, or on a part of the cycle, some combination of them has a much smaller variance,
and the variance of its coefficient is inflated by the same factor.
"""

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.threads import split_range
from polylsq._regression.gram.equations import GramEquations, locate_pairs
from polylsq._regression.terms.fourier import FourierTerm

MAX_VARIANCE_INFLATION = 25  # the first days of months give about 80 for harmonic 6 of a year
_CHUNK_VALUES = 2**18


def count_resolved_harmonics(equations: GramEquations) -> Array:
    """For each series and period, the leading harmonics within `MAX_VARIANCE_INFLATION`."""
    basis = equations.basis
    terms = [term for term in basis.terms if isinstance(term, FourierTerm)]
    sums = equations.records[:, equations.sum_fields][:, ::2]
    counts = np.empty((equations.series_count, len(terms)), int)
    for index, term in enumerate(terms):
        sinusoids = (basis.column_indices[frozenset({(item, 1)})] for item in term.inputs)
        columns = np.array([0, *sinusoids])
        fields = locate_pairs(columns[:, None], columns)
        for series in split_range(len(sums), max(_CHUNK_VALUES // fields.size, 1)):
            counts[series, index] = _count_resolved_sinusoids(sums[series].T[fields]) // 2
    return counts


@np.errstate(all="ignore")  # a series may have no rows
def _count_resolved_sinusoids(gram: Floats) -> Array:
    """`gram` has the constant and the sinusoids on its first two axes, and the series last.

    The pivots of the shifted matrix are positive while the leading sinusoids have a covariance
    whose eigenvalues all exceed the shift.
    """
    matrix = gram / gram[0, 0]
    diagonal = np.arange(1, len(matrix))
    matrix[diagonal, diagonal] -= 0.5 / MAX_VARIANCE_INFLATION
    for k in diagonal:
        matrix[k:, k:] -= matrix[k:, k - 1, None] * (matrix[k - 1, k:] / matrix[k - 1, k - 1])
    return np.asarray(np.logical_and.accumulate(matrix[diagonal, diagonal] > 0).sum(axis=0))
