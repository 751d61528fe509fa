"""Memory access in kernels: NumPy arrays, read in place, and stack and heap workspaces.

Every load and store goes through `_Pointer`. With POLYLSQ_CHECK_BOUNDS=1, a pointer carries the
address range of the array or allocation that it was derived from, and an access outside that
range makes the kernel return OUT_OF_BOUNDS. Otherwise a pointer is a bare address.

A record is one row of a float64 array. A tile is LANES records, transposed so that each field is
one vector and each record is one lane.
"""

import ctypes
from typing import Any, ClassVar, Self

from llvmlite import ir
from numba.core import cgutils

from polylsq._kernels.jit import LANES, simd
from polylsq._kernels.jit.compiler import (
    BOOLEAN_TYPE,
    FLOAT_TYPE,
    INTEGER_TYPE,
    STATUS_TYPE,
    Traced,
    emit,
    emit_call,
    get_builder,
    primitive,
    return_if,
    routine,
)
from polylsq._kernels.jit.double_double import DoubleDouble
from polylsq._kernels.jit.signatures import CHECK_BOUNDS, OUT_OF_BOUNDS, OUT_OF_MEMORY
from polylsq._kernels.jit.simd import Mask, Vector

_BYTE, _INT32, _FLOAT32 = ir.IntType(8), ir.IntType(32), ir.FloatType()
ADDRESS_TYPE = _BYTE.as_pointer()
VECTOR_BYTES = 8 * LANES
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400  # NumPy's array flags
# An address, followed in the bounds-checked build by the start and end of its valid range.
_REFERENCE = ir.LiteralStructType([ADDRESS_TYPE] * 3) if CHECK_BOUNDS else ADDRESS_TYPE
_MAX_HEAP_VECTORS = 2**56  # a larger count would overflow the size in bytes


def _as_integer(value: Any) -> Any:
    return INTEGER_TYPE(value) if isinstance(value, int) else value


def _offset_address(address: Any, count: Any, element_type: Any = _BYTE) -> Any:
    pointer = emit.bitcast(address, element_type.as_pointer())
    return emit.bitcast(emit.gep(pointer, [_as_integer(count)]), ADDRESS_TYPE)


class _Reference(Traced):
    """An address and, in the bounds-checked build, the range that may be accessed through it."""

    @classmethod
    def create(cls, address: Any, start: Any, end: Any) -> Self:
        if not CHECK_BOUNDS:
            return cls(address)
        return cls(cgutils.make_anonymous_struct(get_builder(), [address, start, end]))

    def get_address(self) -> Any:
        return emit.extract_value(self.value, 0) if CHECK_BOUNDS else self.value

    def replace_address(self, address: Any) -> Any:
        """Return the LLVM value of a reference to `address` with the same valid range."""
        return emit.insert_value(self.value, address, 0) if CHECK_BOUNDS else address


class _Pointer(_Reference):
    """A pointer to consecutive elements, at any alignment. Adding an integer advances it."""

    element_type: ClassVar[Any]

    def __add__(self, count: int) -> Self:
        address = _offset_address(self.get_address(), count, self.element_type)
        return type(self)(self.replace_address(address))

    def __sub__(self, count: int) -> Self:
        return self.__add__(emit.neg(count))

    def load(self, llvm_type: Any, mask: Mask | None = None) -> Any:
        """Load a value. Lanes outside `mask` are zero, and their memory is not accessed."""
        pointer = self._get_checked_pointer(llvm_type, mask)
        if mask is None:
            return emit.load(pointer, align=1)
        name = f"llvm.masked.load.v{LANES}{llvm_type.element.intrinsic_name}.p0"
        return emit_call(name, llvm_type, pointer, _INT32(1), mask.value, llvm_type(None))

    def store(self, value: Any, mask: Mask | None = None) -> None:
        pointer = self._get_checked_pointer(value.type, mask)
        if mask is None:
            emit.store(value, pointer, align=1)
        else:
            name = f"llvm.masked.store.v{LANES}{value.type.element.intrinsic_name}.p0"
            emit_call(name, ir.VoidType(), value, pointer, _INT32(1), mask.value)

    def _get_checked_pointer(self, llvm_type: Any, mask: Mask | None) -> Any:
        address = self.get_address()
        if CHECK_BOUNDS and mask is None:
            end = _offset_address(address, 1, llvm_type)
            return_if(self._is_outside(address, end), OUT_OF_BOUNDS)
        elif CHECK_BOUNDS and mask is not None:
            bits = emit.zext(emit.bitcast(mask.value, ir.IntType(LANES)), INTEGER_TYPE)
            first_lane = emit.cttz(bits, BOOLEAN_TYPE(False))
            leading_zeros = emit.ctlz(bits, BOOLEAN_TYPE(False))
            end_lane = emit.sub(INTEGER_TYPE(INTEGER_TYPE.width), leading_zeros)
            start = _offset_address(address, first_lane, llvm_type.element)
            end = _offset_address(address, end_lane, llvm_type.element)
            is_accessed = emit.icmp_unsigned("!=", bits, INTEGER_TYPE(0))
            return_if(emit.and_(is_accessed, self._is_outside(start, end)), OUT_OF_BOUNDS)
        return emit.bitcast(address, llvm_type.as_pointer())

    def _is_outside(self, start: Any, end: Any) -> Any:
        is_below = emit.icmp_unsigned("<", start, emit.extract_value(self.value, 1))
        is_above = emit.icmp_unsigned(">", end, emit.extract_value(self.value, 2))
        return emit.or_(is_below, is_above)


class VectorPointer(_Pointer, llvm_type=_REFERENCE):
    element_type = simd.VECTOR_TYPE

    def __getitem__(self, index: int) -> Vector:
        return Vector((self + index).load(simd.VECTOR_TYPE))

    def __setitem__(self, index: int, value: Vector | float) -> None:
        (self + index).store(simd.splat(value).value)

    @property
    def double_doubles(self) -> DoubleDoublePointer:
        return DoubleDoublePointer(self.value)

    @property
    def floats(self) -> FloatPointer:
        """The same memory as scalars: lane k of vector i has the index i·LANES + k."""
        return FloatPointer(self.value)

    @property
    def integers(self) -> IntegerPointer:
        return IntegerPointer(self.value)


class DoubleDoublePointer(_Pointer, llvm_type=_REFERENCE):
    element_type = DoubleDouble.llvm_type

    def __getitem__(self, index: int) -> DoubleDouble:
        return DoubleDouble((self + index).load(DoubleDouble.llvm_type))

    def __setitem__(self, index: int, value: DoubleDouble) -> None:
        (self + index).store(value.value)


class _ScalarPointer[Scalar](_Pointer):
    def __getitem__(self, index: int) -> Scalar:
        return (self + index).load(self.element_type)  # type: ignore[no-any-return]

    def __setitem__(self, index: int, value: Scalar) -> None:
        if value.type != self.element_type:  # type: ignore[attr-defined]
            raise TypeError(f"cannot store {value} through a pointer to {self.element_type}")
        (self + index).store(value)


class FloatPointer(_ScalarPointer[float], llvm_type=_REFERENCE):
    element_type = FLOAT_TYPE


class IntegerPointer(_ScalarPointer[int], llvm_type=_REFERENCE):
    element_type = INTEGER_TYPE


class _ArrayFields(ctypes.Structure):
    """The start of PyArrayObject, which is part of NumPy's ABI."""

    _fields_ = (
        ("header", ctypes.c_byte * (object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p))),
        ("type", ctypes.c_void_p),
        ("data", ctypes.c_void_p),
        ("nd", ctypes.c_int),
        ("dimensions", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("descr", ctypes.c_void_p),
        ("flags", ctypes.c_int),
    )


class _DtypeFields(ctypes.Structure):
    """The start of PyArray_Descr in NumPy 2."""

    _fields_ = (
        ("header", ctypes.c_byte * object.__basicsize__),
        ("typeobj", ctypes.c_void_p),
        ("kind", ctypes.c_char),
        ("type", ctypes.c_char),
        ("byteorder", ctypes.c_char),
        ("type_num", ctypes.c_int),
        ("flags", ctypes.c_uint64),
        ("elsize", ctypes.c_ssize_t),
    )


def _load_invariant(address: Any, llvm_type: Any, byte_offset: Any) -> Any:
    """Load a value that is constant during the call, so that LLVM may keep it in a register."""
    pointer = emit.bitcast(_offset_address(address, byte_offset), llvm_type.as_pointer())
    value = emit.load(pointer)
    value.set_metadata("invariant.load", emit.module.add_metadata([]))
    return value


class ArrayHeader:
    """Emits reads of the header of the NumPy array object at `address`."""

    def __init__(self, address: Any) -> None:
        self._address = address

    def get_type(self) -> Any:
        return self._get_field("type")

    def get_data(self) -> Any:
        return self._get_field("data")

    def get_ndim(self) -> Any:
        return emit.sext(self._get_field("nd", _INT32), INTEGER_TYPE)

    def get_length(self, axis: Any) -> Any:
        """Return the length of `axis`, or 1 if the array has no such axis."""
        return self._get_axis_field("dimensions", axis, 1)

    def get_stride(self, axis: Any) -> Any:
        """Return the stride of `axis` in bytes, or 0 if the array has no such axis."""
        return self._get_axis_field("strides", axis, 0)

    def get_item_size(self) -> Any:
        return self._get_dtype_field("elsize", INTEGER_TYPE)

    def get_byte_order(self) -> Any:
        return self._get_dtype_field("byteorder", _BYTE)

    def has_dtype(self, character: str) -> Any:
        return emit.icmp_signed("==", self._get_dtype_field("type", _BYTE), _BYTE(ord(character)))

    def has_flag(self, flag: int) -> Any:
        masked_flags = emit.and_(self._get_field("flags", _INT32), _INT32(flag))
        return emit.icmp_unsigned("!=", masked_flags, _INT32(0))

    def compute_size(self) -> Any:
        size = cgutils.alloca_once_value(get_builder(), INTEGER_TYPE(1))
        with cgutils.for_range(get_builder(), self.get_ndim()) as loop:
            emit.store(emit.mul(emit.load(size), self.get_length(loop.index)), size)
        return emit.load(size)

    def compute_address_range(self) -> tuple[Any, Any]:
        """Return the lowest address of any element, and the address just past the highest."""
        data = self.get_data()
        start = cgutils.alloca_once_value(get_builder(), data)
        end = cgutils.alloca_once_value(get_builder(), _offset_address(data, self.get_item_size()))
        with cgutils.for_range(get_builder(), self.get_ndim()) as loop:
            last_index = emit.sub(self.get_length(loop.index), INTEGER_TYPE(1))
            extent = emit.mul(last_index, self.get_stride(loop.index))
            limit = emit.select(emit.icmp_signed("<", extent, INTEGER_TYPE(0)), start, end)
            emit.store(_offset_address(emit.load(limit), extent), limit)
        is_empty = emit.icmp_signed("==", self.compute_size(), INTEGER_TYPE(0))
        low, high = emit.load(start), emit.load(end)
        return low, emit.select(is_empty, low, high)

    def _get_field(self, name: str, llvm_type: Any = ADDRESS_TYPE) -> Any:
        return _load_invariant(self._address, llvm_type, getattr(_ArrayFields, name).offset)

    def _get_dtype_field(self, name: str, llvm_type: Any) -> Any:
        offset = getattr(_DtypeFields, name).offset
        return _load_invariant(self._get_field("descr"), llvm_type, offset)

    def _get_axis_field(self, name: str, axis: Any, default: int) -> Any:
        if isinstance(axis, int) and axis == 0:  # the entry point rejects 0-D arrays
            return _load_invariant(self._get_field(name), INTEGER_TYPE, 0)
        axis = _as_integer(axis)
        has_axis = emit.icmp_signed("<", axis, self.get_ndim())
        offset = emit.select(has_axis, emit.mul(axis, INTEGER_TYPE(8)), INTEGER_TYPE(0))
        value = _load_invariant(self._get_field(name), INTEGER_TYPE, offset)
        return emit.select(has_axis, value, INTEGER_TYPE(default))


class ArrayView(_Reference, llvm_type=_REFERENCE):
    """A NumPy array, indexed by its first two axes. A single column broadcasts to any number."""

    @classmethod
    def from_object(cls, address: Any) -> Self:
        return cls.create(address, *ArrayHeader(address).compute_address_range())

    def get_header(self) -> ArrayHeader:
        return ArrayHeader(self.get_address())

    def __getitem__(self, row: int) -> VectorPointer:
        """Return a pointer to the first element of `row`."""
        return get_pointer(self, emit.mul(_as_integer(row), self.row_stride))

    @property
    def floats(self) -> FloatPointer:
        """A pointer to the first element."""
        return get_pointer(self, 0).floats

    @property
    def integers(self) -> IntegerPointer:
        return get_pointer(self, 0).integers

    @property
    def row_count(self) -> int:
        return self.get_header().get_length(0)  # type: ignore[no-any-return]

    @property
    def column_count(self) -> int:
        return self.get_header().get_length(1)  # type: ignore[no-any-return]

    @property
    def row_stride(self) -> int:
        return self.get_header().get_stride(0)  # type: ignore[no-any-return]

    @property
    def column_stride(self) -> int:
        has_columns = emit.icmp_signed(">", self.column_count, INTEGER_TYPE(1))
        return emit.select(has_columns, self.get_header().get_stride(1), INTEGER_TYPE(0))  # type: ignore[no-any-return]

    @property
    def is_float32(self) -> bool:
        return self.get_header().has_dtype("f")  # type: ignore[no-any-return]

    @property
    def is_integer(self) -> bool:
        is_float = emit.or_(self.is_float32, self.get_header().has_dtype("d"))
        return emit.not_(is_float)  # type: ignore[no-any-return]


@primitive
def get_pointer(array: ArrayView, byte_offset: int) -> VectorPointer:
    """Return a pointer to `byte_offset` bytes past the first element of `array`."""
    address = _offset_address(array.get_header().get_data(), byte_offset)
    return VectorPointer(array.replace_address(address))


@primitive
def load_float32(array: ArrayView, byte_offset: int) -> float:
    return emit.fpext(get_pointer(array, byte_offset).load(_FLOAT32), FLOAT_TYPE)  # type: ignore[no-any-return]


@primitive
def load_float32_vector(array: ArrayView, byte_offset: int) -> Vector:
    values = get_pointer(array, byte_offset).load(ir.VectorType(_FLOAT32, LANES))
    return Vector(emit.fpext(values, simd.VECTOR_TYPE))


def _gather(
    array: ArrayView, lane_offsets: IntegerPointer, byte_offset: int, element_type: Any
) -> Any:
    # Eight scalar loads are faster than the gather instruction on most processors.
    offsets = [emit.add(lane_offsets[lane], byte_offset) for lane in range(LANES)]
    return simd.pack_lanes([get_pointer(array, offset).load(element_type) for offset in offsets])


@primitive
def gather(array: ArrayView, lane_offsets: IntegerPointer, byte_offset: int) -> Vector:
    return Vector(_gather(array, lane_offsets, byte_offset, FLOAT_TYPE))


@primitive
def gather_float32(array: ArrayView, lane_offsets: IntegerPointer, byte_offset: int) -> Vector:
    return Vector(emit.fpext(_gather(array, lane_offsets, byte_offset, _FLOAT32), simd.VECTOR_TYPE))


@primitive
def load_masked(mask: Mask, pointer: FloatPointer) -> Vector:
    """Load consecutive numbers. Lanes outside `mask` are zero, and their memory is not read."""
    return Vector(pointer.load(simd.VECTOR_TYPE, mask))


@primitive
def store_masked(mask: Mask, pointer: FloatPointer, value: Vector) -> None:
    pointer.store(value.value, mask)


@primitive
def load_masked_integers(mask: Mask, integers: IntegerPointer) -> Vector:
    return Vector(emit.sitofp(integers.load(simd.INTEGER_VECTOR_TYPE, mask), simd.VECTOR_TYPE))


def _get_status_pointer(array: ArrayView, row: int, column: int) -> VectorPointer:
    return get_pointer(array, emit.add(emit.mul(row, array.row_stride), column))


@primitive
def load_int8(array: ArrayView, row: int, column: int) -> int:
    """Return an element of an int8 array."""
    return emit.sext(_get_status_pointer(array, row, column).load(_BYTE), INTEGER_TYPE)  # type: ignore[no-any-return]


@primitive
def store_status(array: ArrayView, row: int, column: int, status: int) -> None:
    _get_status_pointer(array, row, column).store(emit.trunc(status, _BYTE))


@primitive
def store_masked_statuses(
    mask: Mask, array: ArrayView, row: int, column: int, statuses: Vector
) -> None:
    codes = emit.fptosi(statuses.value, ir.VectorType(_BYTE, LANES))
    _get_status_pointer(array, row, column).store(codes, mask)


@primitive
def prefetch(pointer: VectorPointer) -> None:
    """Prefetch into the L2 cache. The address need not be valid."""
    emit_call(
        "llvm.prefetch.p0", ir.VoidType(), pointer.get_address(), _INT32(0), _INT32(2), _INT32(1)
    )


def _create_workspace(address: Any, vector_count: Any) -> VectorPointer:
    return VectorPointer.create(
        address, address, _offset_address(address, vector_count, simd.VECTOR_TYPE)
    )


@primitive
def allocate_stack(vector_count: int) -> VectorPointer:
    """Allocate at most a few hundred vectors until the routine returns. Do not call in a loop."""
    allocation = emit.alloca(simd.VECTOR_TYPE, vector_count)
    allocation.align = VECTOR_BYTES
    return _create_workspace(emit.bitcast(allocation, ADDRESS_TYPE), vector_count)


def _get_heap_slots() -> list[Any]:
    """Return the current routine's variables that each hold a live heap block, or null."""
    return vars(emit.function).setdefault("heap_slots", [])  # type: ignore[no-any-return]


@primitive
def allocate_heap(vector_count: int) -> VectorPointer:
    """Allocate aligned vectors, which the same routine must free.

    On failure, the routine's other heap blocks are freed and the kernel returns OUT_OF_MEMORY.
    """
    is_valid = emit.icmp_unsigned("<", vector_count, INTEGER_TYPE(_MAX_HEAP_VECTORS))
    clamped_count = emit.select(is_valid, vector_count, INTEGER_TYPE(_MAX_HEAP_VECTORS))
    size = emit.mul(emit.add(clamped_count, INTEGER_TYPE(2)), INTEGER_TYPE(VECTOR_BYTES))
    block = emit_call("malloc", ADDRESS_TYPE, size)
    with emit.if_then(cgutils.is_null(get_builder(), block), likely=False):
        for slot in _get_heap_slots():
            emit_call("free", ir.VoidType(), emit.load(slot))
        emit.ret(STATUS_TYPE(OUT_OF_MEMORY))
    _get_heap_slots().append(cgutils.alloca_once_value(get_builder(), block))

    # The address of the block is stored just before the aligned workspace.
    misalignment = emit.and_(emit.ptrtoint(block, INTEGER_TYPE), INTEGER_TYPE(VECTOR_BYTES - 1))
    address = _offset_address(block, emit.sub(INTEGER_TYPE(2 * VECTOR_BYTES), misalignment))
    emit.store(block, _get_block_pointer(address))
    return _create_workspace(address, vector_count)


@primitive
def free_heap(workspace: VectorPointer) -> None:
    block = emit.load(_get_block_pointer(workspace.get_address()))
    emit_call("free", ir.VoidType(), block)
    for slot in _get_heap_slots():
        is_freed = emit.icmp_unsigned("==", emit.load(slot), block)
        emit.store(emit.select(is_freed, ADDRESS_TYPE(None), emit.load(slot)), slot)


def _get_block_pointer(address: Any) -> Any:
    return emit.bitcast(_offset_address(address, -1, ADDRESS_TYPE), ADDRESS_TYPE.as_pointer())


def _get_field_pointer(
    records: ArrayView, rows: IntegerPointer, lane: int, field: int
) -> VectorPointer:
    return VectorPointer((records[rows[lane]].floats + field).value)


@primitive
def _load_square(records: ArrayView, rows: IntegerPointer, field: int, tile: VectorPointer) -> None:
    """Transpose a block of LANES records by LANES fields, from `field`, into `tile`."""
    square = [_get_field_pointer(records, rows, lane, field)[0] for lane in range(LANES)]
    for k, vector in enumerate(simd.transpose_vectors(square)):
        (tile + field)[k] = vector


@primitive
def _store_square(
    records: ArrayView, rows: IntegerPointer, field: int, tile: VectorPointer
) -> None:
    for lane, vector in enumerate(
        simd.transpose_vectors([(tile + field)[k] for k in range(LANES)])
    ):
        _get_field_pointer(records, rows, lane, field)[0] = vector


@routine
def load_tile(
    records: ArrayView, rows: IntegerPointer, row_count: int, tile: VectorPointer
) -> None:
    """Transpose the `row_count` records at `rows` into `tile`. Unused lanes repeat the first."""
    if row_count == 1:
        record = records[rows[0]].floats
        for field in range(records.column_count):
            tile[field] = record[field]
        return
    if row_count == LANES and records.column_count >= LANES:
        for field in range(0, records.column_count, LANES):  # the last two blocks may overlap
            _load_square(records, rows, min(field, records.column_count - LANES), tile)
        return
    for lane in range(LANES):
        record = records[rows[lane if lane < row_count else 0]].floats
        for field in range(records.column_count):
            tile.floats[field * LANES + lane] = record[field]


@routine
def store_tile(
    records: ArrayView, rows: IntegerPointer, row_count: int, tile: VectorPointer
) -> None:
    """Transpose the first `row_count` lanes of a tile back into records."""
    if row_count == LANES and records.column_count >= LANES:
        for field in range(0, records.column_count, LANES):
            _store_square(records, rows, min(field, records.column_count - LANES), tile)
        return
    for lane in range(row_count):
        record = records[rows[lane]].floats
        for field in range(records.column_count):
            record[field] = tile.floats[field * LANES + lane]


@routine
def select_tile_rows(records: ArrayView, first_row: int, rows: IntegerPointer) -> int:
    """Fill `rows` with the indices of the tile at `first_row`, and return how many exist."""
    for lane in range(LANES):
        rows[lane] = first_row + lane
    for cache_line in range(
        records.column_count if first_row + 2 * LANES <= records.row_count else 0
    ):
        prefetch(records[first_row + LANES] + cache_line)
    return LANES if first_row + LANES <= records.row_count else records.row_count - first_row
