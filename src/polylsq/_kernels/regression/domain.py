"""Affine maps from the ranges of x and y onto [-1, 1].

u = (x - centre)·scale is a double-double, and v = (y - shift)/2**exponent is exact in float64. Each
map depends only on the range, so a moments record stores its ranges, and any two records can be
transformed to a common domain. Integer x beyond 2**52, such as nanosecond timestamps, is first made
relative to an anchor: a round number near the data.

x is stored in ticks, which `tick_size` converts to a common unit (nanoseconds, for times). A tile
holds the moments records of eight series, one per lane (see `jit.memory`).
"""

from polylsq._kernels.jit import LANES, simd
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit.compiler import emit, primitive, register_python_functions, routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import DoubleDoublePointer, VectorPointer
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.regression import records

# Registered here because every kernel that reads a moments record imports this module.
register_python_functions(
    records.get_basis_sums_offset,
    records.get_distinct_offset,
    records.get_moments_degree,
    records.get_solution_layout,
)


@primitive
def compute_x_centre(low: Vector, high: Vector) -> Vector:
    return simd.where(high > low, 0.5 * low + 0.5 * high, low)


@primitive
def compute_x_scale(low: Vector, high: Vector) -> Vector:
    """Return 1 over the half-width of the range, or over |x| if the range is a single point."""
    centre = compute_x_centre(low, high)
    fallback_radius = simd.where(centre == 0.0, 1.0, abs(centre))
    return simd.minimum(
        1.0 / simd.where(high > low, simd.maximum(high - centre, centre - low), fallback_radius),
        2.0**1020,
    )


@primitive
def map_x(x: Vector, remainder: Vector, centre: Vector, scale: Vector) -> DoubleDouble:
    """Return u for x + remainder, where `remainder` is the float64 rounding error of x."""
    distance = dd.two_sum(x, -centre)
    return dd.multiply_unnormalized(dd.create(distance.hi, distance.lo + remainder), scale)


@primitive
def compute_y_shift(low: Vector, high: Vector) -> Vector:
    # Subtraction is exact within a factor of two (Sterbenz's lemma), and unnecessary outside it.
    is_narrow = high - low <= 1.5 * simd.minimum(abs(low), abs(high))
    return simd.where(is_narrow, compute_x_centre(low, high), 0.0)


@primitive
def compute_y_exponent(low: Vector, high: Vector) -> Vector:
    shift = compute_y_shift(low, high)
    radius = simd.maximum(simd.maximum(high - shift, shift - low), abs(shift) * 2.0**-60)
    return simd.minimum(simd.maximum(simd.get_exponent(radius), -1000.0), 1022.0)


@primitive
def get_y_exponent(tile: VectorPointer) -> Vector:
    return compute_y_exponent(tile[records.Y_MIN], tile[records.Y_MAX])


@primitive
def choose_anchor(x: Vector) -> Vector:
    """Return a round number near x, or 0 if x is small. The difference of two anchors is exact."""
    is_large = (abs(x) >= 2.0**52) & (abs(x) < 2.0**80)
    return simd.where(is_large, simd.floor(x * 2.0**-30) * 2.0**30, 0.0)


@primitive
def convert_integers(bits: Vector) -> DoubleDouble:
    """Convert the bits of int64 values exactly. MISSING_INTEGER becomes NaN."""
    value = dd.fast_two_sum(*simd.split_integers(bits))
    integers = simd.get_bits(bits)
    is_missing = emit.icmp_signed("==", integers, simd.splat_integer(records.MISSING_INTEGER))
    nan = simd.VECTOR_TYPE([float("nan")] * LANES)
    return dd.create(Vector(emit.select(is_missing, nan, value.hi.value)), value.lo)


@routine
def subtract_anchor(
    raw: Vector, is_integer: bool, tick_size: float, anchor: Vector
) -> DoubleDouble:
    """Return raw·tick_size - anchor, exactly. With `is_integer`, `raw` holds int64 bits."""
    ticks = convert_integers(raw) if is_integer else dd.create(raw)
    value = ticks if tick_size == 1.0 else dd.multiply_unnormalized(ticks, tick_size)
    distance = dd.two_sum(value.hi, -anchor)
    exact = dd.fast_two_sum(distance.hi, distance.lo + value.lo)
    # Double-double arithmetic turns an infinity into NaN, which would be read as a missing value.
    rounded = exact.hi if is_integer else simd.where(simd.is_not_nan(exact.hi), exact.hi, value.hi)
    return dd.create(rounded, exact.lo)


@routine
def get_y_sums(tile: VectorPointer) -> DoubleDoublePointer:
    return (tile + records.Y_SUMS).double_doubles


@routine
def get_basis_sums(tile: VectorPointer, degree: int) -> DoubleDoublePointer:
    return (tile + records.get_basis_sums_offset(degree)).double_doubles


@routine
def change_y_domain(tile: VectorPointer, degree: int, low: Vector, high: Vector) -> None:
    """Transform the sums of a moments tile to a wider range of y."""
    square_sum, basis_sums = (
        (tile + records.SQUARE_SUM).double_doubles,
        get_basis_sums(tile, degree),
    )
    transform_y_sums(tile, low, high, basis_sums, get_y_sums(tile), degree + 1, square_sum)


@routine
def transform_y_sums(
    tile: VectorPointer, low: Vector, high: Vector, basis_sums: DoubleDoublePointer,
    y_sums: DoubleDoublePointer, size: int, square_sum: DoubleDoublePointer,
) -> None:  # fmt: skip
    """Set a wider range of y in `tile`, on which v' = ratio·v + offset, and transform the sums."""
    exponent = compute_y_exponent(low, high)
    ratio = simd.make_power_of_two(get_y_exponent(tile) - exponent)
    shift_change = dd.two_sum(
        compute_y_shift(tile[records.Y_MIN], tile[records.Y_MAX]),
        -compute_y_shift(low, high),
    )
    offset = dd.shift_exponent(shift_change, -exponent)
    cross = dd.multiply_add(offset, basis_sums[0], dd.scale_exactly(y_sums[0], 2.0 * ratio))
    square_sum[0] = dd.multiply_add(offset, cross, dd.scale_exactly(square_sum[0], ratio * ratio))
    for k in range(size):
        y_sums[k] = dd.multiply_add(offset, basis_sums[k], dd.scale_exactly(y_sums[k], ratio))
    tile[records.Y_MIN], tile[records.Y_MAX] = low, high
