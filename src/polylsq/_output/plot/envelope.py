"""Reduces a curve or a band to its envelope where its cycles are too short to tell apart."""

import numpy as np

from polylsq._core.dataset import Floats
from polylsq._core.model import Model

_MAX_DRAWN_CYCLES = 150  # more would fill the envelope and hide the rows
_MAX_BINS = 300


def get_bin_width(model: Model, span: float) -> float:
    """The width over which to take extremes on an axis of this `span`; 0 if none is needed."""
    lengths = [float(period.length) for period in model.periods]
    unresolved = [length for length in lengths if span > _MAX_DRAWN_CYCLES * length]
    return max(*unresolved, span / _MAX_BINS) if unresolved else 0


def compute_envelope(
    x: Floats, low: Floats, high: Floats, bin_width: float
) -> tuple[Floats, Floats, Floats]:
    """The centre, the minimum of `low` and the maximum of `high` in each bin of ascending `x`."""
    if not bin_width or not len(x) or x[-1] - x[0] < 2 * bin_width:
        return x, low, high
    edges = np.linspace(x[0], x[-1], int((x[-1] - x[0]) / bin_width), endpoint=False)
    starts = np.unique(np.searchsorted(x, edges))
    centres = (x[starts] + x[np.append(starts[1:], len(x)) - 1]) / 2
    return centres, np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
