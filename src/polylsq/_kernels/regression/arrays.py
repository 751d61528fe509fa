"""Float64 array operations: dot products, copies and order statistics.

Sums are not compensated, so they are only for columns that are known to be well conditioned.
"""

from math import inf

from polylsq._kernels.jit import LANES
from polylsq._kernels.jit.compiler import multiply_add_wrapping, primitive, routine
from polylsq._kernels.jit.memory import FloatPointer, VectorPointer
from polylsq._kernels.jit.simd import fma, splat

# Callers process this many rows at a time, so that their columns stay in the L1 cache.
BLOCK_ROWS = 512


@primitive
def cast_to_vectors(values: FloatPointer) -> VectorPointer:
    return VectorPointer(values.value)


@routine
def dot(a: FloatPointer, b: FloatPointer, count: int) -> float:
    left, right, even, odd = cast_to_vectors(a), cast_to_vectors(b), splat(0.0), splat(0.0)
    pair_count = count // (2 * LANES)
    for i in range(pair_count):
        even = fma(left[2 * i], right[2 * i], even)
        odd = fma(left[2 * i + 1], right[2 * i + 1], odd)
    partial_sums, total = even + odd, 0.0
    for lane in range(LANES if pair_count else 0):
        total += partial_sums[lane]
    for i in range(2 * LANES * pair_count, count):
        total += a[i] * b[i]
    return total


@routine
def fill(values: FloatPointer, count: int, value: float) -> None:
    for i in range(count):
        values[i] = value


@routine
def copy(source: FloatPointer, count: int, target: FloatPointer) -> None:
    for i in range(count):
        target[i] = source[i]


# Medians by selection. For long arrays, a random sample first brackets the median.

_SAMPLE_SIZE = 2048
# The median lies within this many ranks of the sample median, except with probability 1/2,000.
_RANK_MARGIN = 80


@routine
def draw_random_index(random_state: int, limit: int) -> tuple[int, int]:
    """Advance Knuth's linear congruential generator. Return its state and an index < `limit`."""
    random_state = multiply_add_wrapping(random_state, 6364136223846793005, 1442695040888963407)
    return random_state, ((random_state >> 16) & (2**47 - 1)) % limit


@routine
def _quickselect(values: FloatPointer, count: int, rank: int) -> float:
    """Return the value of this `rank`, moved to that index with no greater value before it."""
    low, high = 0, count - 1
    while low < high:
        a, b, c = values[low], values[rank], values[high]
        pivot = max(min(a, b), min(max(a, b), c))
        split = _partition_values(values, low, high + 1, pivot, False)
        if rank < split:
            high = split - 1
        elif split > low:
            low = split
        else:  # the pivot is the minimum, and may be repeated
            low = max(_partition_values(values, low, high + 1, pivot, True), low + 1)
            if rank < low:
                break
    return values[rank]


@routine
def _partition_values(
    values: FloatPointer, start: int, stop: int, pivot: float, includes_equal: bool
) -> int:
    """Move values below `pivot` to the front, and return their end index.

    `includes_equal` also moves values equal to `pivot`. This is Lomuto's branchless scheme.
    """
    for i in range(start, stop):
        value = values[i]
        values[i], values[start] = values[start], value
        start += (value < pivot) | (includes_equal & (value == pivot))
    return start


@routine
def compute_median(
    values: FloatPointer, count: int, uses_magnitudes: bool, workspace: FloatPointer
) -> float:
    """Return the median of `values`, or of their magnitudes. `workspace` has `count` + 1 floats."""
    low, high, random_state = -inf, inf, 0
    if count > 4 * _SAMPLE_SIZE:
        for i in range(_SAMPLE_SIZE):
            random_state, row = draw_random_index(random_state, count)
            workspace[i] = abs(values[row]) if uses_magnitudes else values[row]
        low = _quickselect(workspace, _SAMPLE_SIZE, _SAMPLE_SIZE // 2 - _RANK_MARGIN)
        high = _quickselect(workspace, _SAMPLE_SIZE, _SAMPLE_SIZE // 2 + _RANK_MARGIN)
    while True:
        below_count = bracketed_count = 0
        for i in range(count):
            workspace[bracketed_count] = value = abs(values[i]) if uses_magnitudes else values[i]
            below_count += value < low
            bracketed_count += not ((value < low) | (value > high))
        if below_count <= (count - 1) // 2 and count // 2 < below_count + bracketed_count:
            break
        low, high = -inf, inf
    rank = count // 2 - below_count
    upper = _quickselect(workspace, bracketed_count, rank)
    lower = upper if count % 2 else -inf
    for i in range(0 if count % 2 else rank):
        lower = max(lower, workspace[i])
    return 0.5 * lower + 0.5 * upper


@routine
def compute_trimmed_median(
    values: FloatPointer, count: int, skip_count: int, workspace: FloatPointer
) -> float:
    """Return the median of the magnitudes, excluding the `skip_count` smallest."""
    for i in range(count):
        workspace[i] = abs(values[i])
    lower = _quickselect(workspace, count, (count + skip_count - 1) // 2)
    return 0.5 * lower + 0.5 * _quickselect(workspace, count, (count + skip_count) // 2)
