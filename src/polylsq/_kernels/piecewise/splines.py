"""The B-splines that are nonzero on one piece, as Chebyshev series on that piece.

The breakpoints are the lowest x, the knots and the highest x. Each knot is repeated `multiplicity`
times, so piece p has the degree + 1 B-splines from index p·multiplicity on.
"""

from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit import memory
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import DoubleDoublePointer, VectorPointer
from polylsq._kernels.regression import records


@routine
def write_splines(
    breakpoints: DoubleDoublePointer, piece: int, piece_count: int, degree: int, multiplicity: int,
    x_map: VectorPointer, out: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Write a row of `out` for each B-spline, by the recurrence of Cox and de Boor."""
    size = degree + 1
    left = memory.allocate_stack(2 * size).double_doubles
    right = memory.allocate_stack(2 * size).double_doubles
    scaled = memory.allocate_stack(2 * size + 2).double_doubles
    anchor, centre = x_map[records.CURVE_ANCHOR], x_map[records.CENTRE]
    for k in range(degree):  # u at the k-th knot outward from each end of the piece
        low, high = (
            max(piece - k // multiplicity, 0),
            min(piece + 1 + k // multiplicity, piece_count),
        )
        left[k] = (breakpoints[low] - anchor - centre) * x_map[records.SCALE]
        right[k] = (breakpoints[high] - anchor - centre) * x_map[records.SCALE]
    for k in range(size * size):
        out[k] = dd.create(0.0 if k else 1.0)
    for order in range(1, size):
        for reverse_index in range(order):
            index = order - 1 - reverse_index
            spline, start, stop = out + index * size, left[reverse_index], right[index]
            root = dd.reciprocal_sqrt(stop - start)
            for k in range(order + 2):
                if k <= size:
                    scaled[k] = spline[k] * (root * root) if k < order else dd.create(0.0)
            for k in range(order + 1):
                # u·T_k = (T_(k+1) + T_|k-1|)/2
                product = scaled[k + 1]
                if k:
                    product = product + dd.scale_exactly(scaled[k - 1], 2.0 if k == 1 else 1.0)
                product = dd.scale_exactly(product, 0.5)
                spline[size + k] = spline[size + k] + dd.multiply_add(-start, scaled[k], product)
                spline[k] = dd.multiply_add(stop, scaled[k], -product)
