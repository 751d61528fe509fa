"""Factorizes group keys, and sorts rows by group with a counting sort.

Each key is encoded as a 64-bit integer, its token. `ranks[token - base]` is its group index, or -1
to exclude the row.
"""

from polylsq._kernels.jit import memory
from polylsq._kernels.jit.compiler import always_inline, multiply_add_wrapping, routine
from polylsq._kernels.jit.memory import ArrayView, IntegerPointer

_HASH_MULTIPLIER = -7046029254386353131  # 2**64 over the golden ratio: Fibonacci hashing
_PREFETCH_DISTANCE = 24  # in rows
_MAX_CACHED_ENTRIES = 2**15  # a table up to this size stays in the cache, and needs no prefetch


def mark_tokens(tokens: ArrayView, base: int, first_row: int, example_rows: ArrayView) -> int:
    """Store a row index in `example_rows[token - base]` for each token whose entry is still -1.

    Any row with that token is valid, so threads may share `example_rows`.
    """
    example_row = example_rows.integers
    for row in range(tokens.row_count):
        _prefetch_entry(example_rows, tokens, base, row)
        slot = tokens[row].integers[0] - base
        if example_row[slot] < 0:
            example_row[slot] = first_row + row
    return 0


def factorize_tokens(
    tokens: ArrayView,
    table: ArrayView,
    table_bits: int,
    progress: ArrayView,
    codes: ArrayView,
    example_rows: ArrayView,
) -> int:
    """Assign codes to tokens in order of first appearance, until `table` is half full.

    `example_rows` receives the row of each first appearance. `table` has 2**table_bits (token,
    code) pairs for open addressing, initially -1. `progress` has the counts of rows and of codes
    so far, so that a call with a larger table resumes the work.
    """
    example_row, code, pairs = example_rows.integers, codes.integers, table.integers
    row, code_count = progress.integers[0], progress.integers[1]
    for known_code in range(code_count):
        upcoming_row = example_row[min(known_code + _PREFETCH_DISTANCE, code_count - 1)]
        memory.prefetch(table[_hash_token(tokens[upcoming_row].integers[0], table_bits)])
        token = tokens[example_row[known_code]].integers[0]
        slot = _find_slot(pairs, table_bits, token)
        pairs[2 * slot], pairs[2 * slot + 1] = token, known_code
    while row < tokens.row_count and 2 * code_count < 1 << table_bits:
        memory.prefetch(table[_hash_token(_get_upcoming_token(tokens, row), table_bits)])
        token = tokens[row].integers[0]
        slot = _find_slot(pairs, table_bits, token)
        if pairs[2 * slot + 1] < 0:
            pairs[2 * slot], pairs[2 * slot + 1] = token, code_count
            example_row[code_count] = row
            code_count += 1
        code[row] = pairs[2 * slot + 1]
        row += 1
    progress.integers[0], progress.integers[1] = row, code_count
    return 0


@routine
def _get_upcoming_token(tokens: ArrayView, row: int) -> int:
    return tokens[min(row + _PREFETCH_DISTANCE, tokens.row_count - 1)].integers[0]


@routine
def _prefetch_entry(table: ArrayView, tokens: ArrayView, base: int, row: int) -> None:
    """Prefetch the entry of `table` for a later row.

    A store whose address depends on a cache miss can stall later loads, so misses do not overlap.
    """
    always_inline()
    if table.row_count > _MAX_CACHED_ENTRIES:
        memory.prefetch(table[_get_upcoming_token(tokens, row) - base])


@routine
def _hash_token(token: int, table_bits: int) -> int:
    product = multiply_add_wrapping(token ^ (token >> 32), _HASH_MULTIPLIER, 0)
    return (product >> (64 - table_bits)) & ((1 << table_bits) - 1)


@routine
def _find_slot(table: IntegerPointer, table_bits: int, token: int) -> int:
    slot = _hash_token(token, table_bits)
    while table[2 * slot] != token and table[2 * slot + 1] >= 0:
        slot = (slot + 1) & ((1 << table_bits) - 1)
    return slot


def count_bins(
    tokens: ArrayView, base: int, ranks: ArrayView, shift: int, counts: ArrayView
) -> int:
    """Count the rows in each bin of 2**shift groups."""
    rank, bin_sizes = ranks.integers, counts.integers
    for row in range(tokens.row_count):
        _prefetch_entry(ranks, tokens, base, row)
        group = rank[tokens[row].integers[0] - base]
        if group >= 0:
            bin_sizes[group >> shift] += 1
    return 0


def fill_bins(
    tokens: ArrayView,
    base: int,
    ranks: ArrayView,
    shift: int,
    cursors: ArrayView,
    x: ArrayView,
    y: ArrayView,
    w: ArrayView,
    has_w: int,
    out: ArrayView,
) -> int:
    """Copy each row to `out` at the cursor of its bin, and advance that cursor.

    The columns of `out` are x, y, w if `has_w`, and the group index if `shift` is not 0. Elements
    are copied as 64 bits of any type.
    """
    rank, cursor = ranks.integers, cursors.integers
    column_stride = out.column_stride
    for row in range(tokens.row_count):
        _prefetch_entry(ranks, tokens, base, row)
        group = rank[tokens[row].integers[0] - base]
        if group >= 0:
            offset = cursor[group >> shift] * out.row_stride
            cursor[group >> shift] += 1
            memory.get_pointer(out, offset).integers[0] = x[row].integers[0]
            memory.get_pointer(out, offset + column_stride).integers[0] = y[row].integers[0]
            if has_w:
                memory.get_pointer(out, offset + 2 * column_stride).integers[0] = w[row].integers[0]
            if shift:
                memory.get_pointer(out, offset + (2 + has_w) * column_stride).integers[0] = group
                # There are too many streams for the hardware prefetcher.
                memory.prefetch(memory.get_pointer(out, offset) + 3)
    return 0
