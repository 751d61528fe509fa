"""Tables of cumulative moments, from which a kernel-weighted sum over a long range follows.

On one side of a target the kernel is a polynomial, so a weighted sum is a combination of plain
power sums. With t and v the x and y of a sample relative to an origin, a table holds four sequences
of them: Σw·t^k, Σw·v·t^k, Σw·v²·t^k and, if there are weights, Σt^k. Its entry i is the sum over
the i + 1 chunks of samples that are nearest to a pivot, in one direction. A range that contains the
pivot is then the sum of two entries, which include no sample outside it. A tile is eight entries.
"""

from typing import NamedTuple

from polylsq._kernels.jit import LANES, simd
from polylsq._kernels.jit.compiler import always_inline, primitive, routine
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.memory import (
    DoubleDoublePointer,
    FloatPointer,
    IntegerPointer,
    VectorPointer,
)
from polylsq._kernels.jit.simd import Vector
from polylsq._kernels.smoothing.normal_equations import Series
from polylsq._kernels.smoothing.precision import (
    Number,
    NumberPointer,
    decode_x,
    fma_number,
    make_number,
    mask_number,
    round_number,
    scan_forward,
    subtract_x,
    subtract_y,
)

CHUNK_ROWS = 8
_TILES_PER_SCAN = 4  # among those that are not kept
_MIN_SQUARE = 1e-300  # prevents underflow, so that a zero Σw·v² means that y is constant


class Sequences(NamedTuple):
    """The index at which each sequence starts in an entry. That of Σw·t^k is 0."""

    linear: int
    quadratic: int
    unweighted: int
    field_count: int


class Origin(NamedTuple):
    x: DoubleDouble
    scale: Vector  # a power of two that multiplies x minus its origin
    y: Vector


class Table(NamedTuple):
    """The sizes of a table. Entries before `first_tile` are summed but not kept."""

    pivot: int
    direction: int  # 1 for the samples from the pivot, and -1 for those before it
    first_tile: int
    chunk_count: int
    offset: int  # of its first tile in the memory of all tables
    end_offset: int


@primitive
def gather_lanes(values: FloatPointer, indices: IntegerPointer) -> Vector:
    return Vector(simd.pack_lanes([values[indices[lane]] for lane in range(LANES)]))


@primitive
def _broadcast_lane(numbers: NumberPointer, lane: int) -> Number:
    floats = VectorPointer(numbers.value).floats + lane
    if isinstance(numbers, DoubleDoublePointer):
        return make_number(numbers, floats[0], floats[LANES])
    return simd.splat(floats[0])


@routine
def locate_sequences(degree: int, kernel_degree: int, is_weighted: bool) -> Sequences:
    linear = 2 * (degree + kernel_degree) + 1
    quadratic = linear + degree + kernel_degree + 1
    unweighted = quadratic + kernel_degree + 1
    field_count = unweighted + (2 * kernel_degree + 1 if is_weighted else 0)
    return Sequences(linear, quadratic, unweighted, field_count)


@routine
def plan_table(pivot: int, direction: int, min_rows: int, max_rows: int, offset: int) -> Table:
    """Plan a table for ranges that extend `min_rows` to `max_rows` from the `pivot`."""
    first_tile, chunk_count = max(min_rows // CHUNK_ROWS - 1, 0) // LANES, max_rows // CHUNK_ROWS
    tile_count = (chunk_count + LANES - 1) // LANES - first_tile
    return Table(pivot, direction, first_tile, chunk_count, offset, offset + tile_count)


@routine
def _add_powers(sums: NumberPointer, length: int, t: NumberPointer, terms: NumberPointer) -> None:
    """Add Σ terms·t^k over a chunk. Four independent products at a time hide their latency."""
    for row in range(0, CHUNK_ROWS, 4):
        a, b, c, d = terms[row], terms[row + 1], terms[row + 2], terms[row + 3]
        for k in range(length):
            sums[k] = sums[k] + ((a + b) + (c + d))
            a, b, c, d = a * t[row], b * t[row + 1], c * t[row + 2], d * t[row + 3]


@routine
def get_workspace_size(sequences: Sequences) -> int:
    """Return the count of numbers that `fill_table` needs."""
    return 3 * sequences.field_count + 5 * CHUNK_ROWS


@routine
def fill_table(
    series: Series,
    sequences: Sequences,
    origin: Origin,
    table: Table,
    tiles: NumberPointer,
    workspace: NumberPointer,
    rows: IntegerPointer,
) -> None:
    linear, quadratic, unweighted, field_count = sequences
    sums, carry, compensation = workspace, workspace + field_count, workspace + 2 * field_count
    t, zero = workspace + 3 * field_count, make_number(workspace, 0.0)
    terms = t + CHUNK_ROWS
    for field in range(field_count):
        sums[field], carry[field], compensation[field] = zero, zero, zero
    for tile in range((table.chunk_count + LANES - 1) // LANES):
        for lane in range(LANES):  # a repeated last chunk affects only entries that are never read
            chunk = min(tile * LANES + lane, table.chunk_count - 1)
            rows[lane] = table.pivot + CHUNK_ROWS * (chunk if table.direction > 0 else -1 - chunk)
        for row in range(CHUNK_ROWS):
            x = decode_x(series.x, gather_lanes(series.x.floats + row, rows))
            v = subtract_y(workspace, gather_lanes(series.y + row, rows), origin.y)
            w = gather_lanes(series.w + row, rows) if series.is_weighted else simd.splat(1.0)
            floor = make_number(workspace, mask_number(round_number(v) != 0.0, _MIN_SQUARE))
            t[row] = subtract_x(workspace, x, origin.x) * origin.scale
            terms[row], terms[CHUNK_ROWS + row] = make_number(workspace, w), v * w
            terms[2 * CHUNK_ROWS + row] = fma_number(v * w, v, floor)
            terms[3 * CHUNK_ROWS + row] = make_number(workspace, 1.0)
        starts = 0, linear, quadratic, unweighted, field_count
        for k in range(4):
            _add_powers(sums + starts[k], starts[k + 1] - starts[k], t, terms + k * CHUNK_ROWS)
        if tile + 1 < table.first_tile and (tile + 1) % _TILES_PER_SCAN:
            continue
        entries = tiles + (table.offset + max(tile - table.first_tile, 0)) * field_count
        for field in range(field_count):
            sums[field] = scan_forward(sums[field], zero)
            entries[field] = carry[field] + sums[field]
        for field in range(field_count):  # Kahan's sum keeps the error independent of the length
            addend = _broadcast_lane(sums + field, LANES - 1) - compensation[field]
            total = carry[field] + addend
            compensation[field], carry[field] = (total - carry[field]) - addend, total
            sums[field] = zero


@routine
def add_entry(
    sums: NumberPointer, field_count: int, table: Table, tiles: NumberPointer, edge: int
) -> int:
    """Add the whole chunks from the pivot toward `edge`, and return the row that they reach."""
    chunk_count = (edge - table.pivot) * table.direction // CHUNK_ROWS
    if chunk_count:
        tile, lane = (chunk_count - 1) // LANES, (chunk_count - 1) % LANES
        entries = tiles + (table.offset + tile - table.first_tile) * field_count
        for field in range(field_count):
            sums[field] = sums[field] + _broadcast_lane(entries + field, lane)
    return table.pivot + table.direction * chunk_count * CHUNK_ROWS


@routine
def expand_kernel(
    like: NumberPointer, slope: Number, intercept: Number, power: int
) -> tuple[Number, Number, Number, Number]:
    """Return the coefficients of 1 - |u|**power in t, where |u| = `slope`·t + `intercept`."""
    always_inline()
    one, product = make_number(like, 1.0), slope * intercept
    if power == 2:
        return one - intercept * intercept, product * -2.0, -(slope * slope), make_number(like, 0.0)
    constant, product = one - intercept * intercept * intercept, product * -3.0
    return constant, product * intercept, product * slope, -(slope * slope * slope)


@routine
def apply_kernel(
    sums: NumberPointer,
    length: int,
    coefficients: tuple[Number, Number, Number, Number],
    power: int,
    exponent: int,
) -> None:
    """Weight power sums by the kernel, in place. `power`·`exponent` fewer sums remain."""
    always_inline()
    a, b, c, d = coefficients
    for step in range(1, exponent + 1):
        for k in range(length - step * power):
            total = fma_number(sums[k + 2], c, sums[k + power] * d)
            sums[k] = fma_number(sums[k], a, fma_number(sums[k + 1], b, total))


@routine
def add_shifted_sums(
    totals: NumberPointer, sums: NumberPointer, length: int,
    shift: Number, scale: Number, workspace: NumberPointer,
) -> None:  # fmt: skip
    """Convert sums of powers of t to those of u = (t + `shift`)·`scale`, and add them."""
    always_inline()
    for k in range(length):
        workspace[k] = sums[k]
    for order in range(length):
        totals[order] = totals[order] + workspace[0]
        for k in range(length - 1 - order):
            workspace[k] = fma_number(workspace[k], shift, workspace[k + 1]) * scale
