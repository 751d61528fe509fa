"""Chooses the entries of the Gram matrix to sum, and derives the identities for the others.

A moment is the weighted sum of a product of Chebyshev polynomials, one of each variable. By
T_j·T_k = (T_(j+k) + T_|j-k|)/2, an entry is the mean of the moment whose orders are the sums of its
two columns' orders, and of some lower moments. So one entry for each moment determines all: at
degree 5 in two variables, 66 of 231. `_kernels.gram.layout` defines the tables.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from polylsq._core.dataset import Array, Floats
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._regression.gram.basis import Basis

_MIN_REDUCED_ROWS = 512  # in a shorter segment, the identities cost about as much as they save
_MAX_MOMENT_CODE = 2**62


class Plan(NamedTuple):
    pairs: Array
    identities: Floats


def get_plan(basis: Basis, segment_rows: int) -> Plan:
    return _build_plan(basis, segment_rows >= _MIN_REDUCED_ROWS)


@functools.lru_cache(maxsize=32)
def _build_plan(basis: Basis, is_reduced: bool) -> Plan:
    upper, lower = np.tril_indices(basis.size + 1)
    pairs = np.column_stack([upper, lower, np.arange(len(upper))]).astype(np.int64)
    order = np.argsort(np.where(upper == basis.size, 2, lower == 0), kind="stable")
    orders = basis.orders[: basis.variable_count]
    radices = (2 * orders.max(axis=1) + 1).tolist()
    if not is_reduced or math.prod(radices) > _MAX_MOMENT_CODE:
        return Plan(pairs[order], EMPTY_ARRAY)
    is_polynomial = np.append(~basis.orders[basis.variable_count :].any(axis=0), False)
    is_summed = ~(is_polynomial[upper] & is_polynomial[lower])
    chosen, identities = _derive_identities(pairs[~is_summed], orders, radices)
    is_summed[chosen] = True
    return Plan(pairs[order[is_summed[order]]], identities)


def _derive_identities(pairs: Array, orders: Array, radices: list[int]) -> tuple[Array, Floats]:
    """Return an entry to sum for each moment, and the identities that give those of all `pairs`."""
    upper, lower, entries = pairs.T
    # Expand each pair into terms. A moment is coded by its orders, as a mixed-radix number.
    term_pairs, term_codes = np.arange(len(pairs)), np.zeros(len(pairs), np.int64)
    weights, imbalance = np.ones(len(pairs)), np.zeros(len(pairs), np.int64)
    for variable_orders, radix in zip(orders, radices, strict=True):
        a, b = variable_orders[upper], variable_orders[lower]
        is_shared, differences = (a > 0) & (b > 0), abs(a - b)
        weights[is_shared] /= 2
        imbalance += differences * is_shared
        split = np.flatnonzero(is_shared[term_pairs])
        low_codes = term_codes[split] * radix + differences[term_pairs[split]]
        term_codes = np.append(term_codes * radix + (a + b)[term_pairs], low_codes)
        term_pairs = np.append(term_pairs, term_pairs[split])

    # Equal orders leave only low moments to subtract, which keeps the rounding errors small.
    ranking = np.lexsort((lower > 0, -weights, imbalance))
    codes, first_ranks = np.unique(term_codes[ranking], return_index=True)
    chosen = ranking[first_ranks]
    # A chosen entry temporarily holds its highest moment, times its weight.
    sources = chosen[np.searchsorted(codes, term_codes)]
    terms = np.column_stack(
        [entries[term_pairs], entries[sources], weights[term_pairs] / weights[sources]]
    )
    is_chosen = np.isin(term_pairs, chosen)
    lower_terms = np.flatnonzero(is_chosen & (sources != term_pairs))
    ascending = terms[lower_terms[np.argsort(term_codes[term_pairs[lower_terms]], kind="stable")]]
    identities = np.vstack([ascending * [1, 1, -1], terms[~is_chosen], ascending[::-1]])
    return entries[chosen], identities
