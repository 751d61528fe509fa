"""The median absolute residual of each series, which sets the scale of a robust fit."""

from polylsq._kernels.jit import LANES, memory
from polylsq._kernels.jit.memory import ArrayView
from polylsq._kernels.regression import arrays


def compute_medians(residuals: ArrayView, bounds: ArrayView, out: ArrayView) -> int:
    heap = memory.allocate_heap((residuals.row_count + 2 * arrays.BLOCK_ROWS) // LANES + 1)
    for series in range(out.row_count):
        start, stop = bounds.integers[series], bounds.integers[series + 1]
        median = arrays.compute_median(residuals.floats + start, stop - start, True, heap.floats)
        out.floats[series] = median
    memory.free_heap(heap)
    return 0
