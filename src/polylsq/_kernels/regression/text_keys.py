"""Encodes text keys as integer tokens. `text` has the concatenated keys, of the given `lengths`."""

from llvmlite import ir

from polylsq._kernels.jit import memory
from polylsq._kernels.jit.compiler import emit, primitive
from polylsq._kernels.jit.memory import ArrayView, VectorPointer
from polylsq._kernels.regression import TEXT_PADDING

_BYTE = ir.IntType(8)
_BYTES = ir.VectorType(_BYTE, TEXT_PADDING)


def find_byte_ranges(
    text: ArrayView, lengths: ArrayView, minima: ArrayView, maxima: ArrayView
) -> int:
    """Update `minima[i]` and `maxima[i]` with byte i of each key that has one."""
    start = 0
    for row in range(lengths.row_count):
        length = lengths.integers[row]
        for i in range(0, length, TEXT_PADDING):
            _update_ranges(
                memory.get_pointer(text, start + i),
                min(length - i, TEXT_PADDING),
                memory.get_pointer(minima, i),
                memory.get_pointer(maxima, i),
            )
        start += length
    return 0


@primitive
def _update_ranges(
    text: VectorPointer, byte_count: int, minima: VectorPointer, maxima: VectorPointer
) -> None:
    counts = emit.insert_element(_BYTES(None), emit.trunc(byte_count, _BYTE), _BYTE(0))
    counts = emit.shuffle_vector(counts, counts, ir.VectorType(ir.IntType(32), TEXT_PADDING)(None))
    is_in_key = emit.icmp_signed("<", _BYTES(list(range(TEXT_PADDING))), counts)
    values = text.load(_BYTES)
    for pointer, comparison, identity in ((minima, "<", 255), (maxima, ">", 0)):
        old = pointer.load(_BYTES)
        new = emit.select(is_in_key, values, _BYTES([identity] * TEXT_PADDING))
        pointer.store(emit.select(emit.icmp_unsigned(comparison, new, old), new, old))


def encode_text(text: ArrayView, lengths: ArrayView, digits: ArrayView, tokens: ArrayView) -> int:
    """Write each key's mixed-radix number, the sum of `(key[index] - offset) * weight`.

    Each row of `digits` is an index, an offset and a weight. The indices ascend, and those past the
    end of a key are skipped.
    """
    start = 0
    for row in range(lengths.row_count):
        length, token = lengths.integers[row], 0
        for k in range(digits.row_count):
            digit = digits.integers + 3 * k
            if digit[0] >= length:
                break
            token += ((memory.load_int8(text, 0, start + digit[0]) & 255) - digit[1]) * digit[2]
        tokens.integers[row] = token
        start += length
    return 0
