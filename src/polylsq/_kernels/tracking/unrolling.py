"""Complete unrolling of the loops over terms, in the kernels that have a fixed term count.

LLVM's cost model leaves most of these triangular loops rolled, which keeps every intermediate in
memory. It warns if it is told to unroll a loop of unknown length, so the request must be absent
from the other kernels. The type of the term count distinguishes them: only a fixed one is int32.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from polylsq._kernels.jit.compiler import INTEGER_TYPE, get_builder, primitive
from polylsq._kernels.jit.signatures import CHECK_BOUNDS

_NO_ARGUMENTS = ir.FunctionType(ir.VoidType(), [])


@intrinsic  # type: ignore[untyped-decorator]
def get_term_count(_: Any, stored_terms: Any, fixed_terms: Any) -> Any:
    """Return `fixed_terms` as int32, or `stored_terms` if it is None."""
    index, result = (0, types.int64) if fixed_terms == types.none else (1, types.int32)

    def emit_cast(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.cast(builder, values[index], signature.args[index], result)

    return result(stored_terms, fixed_terms), emit_cast


@primitive
def unroll_loops(term_count: int) -> None:
    """If `term_count` is fixed, unroll the remaining loops of the calling routine."""
    if CHECK_BOUNDS or term_count.type == INTEGER_TYPE:  # type: ignore[attr-defined]
        return
    builder, loop_ids = get_builder(), {}
    emit_branch = builder.branch

    def emit_annotated_branch(target: Any) -> Any:
        if not target.is_terminated or builder.block is builder.function.entry_basic_block:
            return emit_branch(target)  # a forward edge
        # This emits no code, but stops LLVM from removing an empty latch with its metadata.
        builder.call(builder.module.declare_intrinsic("llvm.sideeffect", (), _NO_ARGUMENTS), [])
        if target.name not in loop_ids:
            loop_ids[target.name] = _create_loop_id(builder.module)
        branch = emit_branch(target)
        branch.set_metadata("llvm.loop", loop_ids[target.name])
        return branch

    builder.branch = emit_annotated_branch


@primitive
def never_inline() -> None:
    """Keep the calling routine, a rare branch, from taking the registers of an unrolled loop."""
    get_builder().function.attributes.add("noinline")


def _create_loop_id(module: Any) -> Any:
    """Return a loop's metadata, whose first operand must be itself."""
    request = module.add_metadata(["llvm.loop.unroll.full"])
    loop_id = ir.MDValue(module, [], str(len(module.metadata)))
    loop_id.operands = loop_id, request
    return loop_id
