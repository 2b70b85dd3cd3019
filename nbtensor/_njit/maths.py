"""Choosing between our maths functions and the C library's, for each place in a program.

Ours are inlined, so a loop that holds them can be vectorized. In scalar code, some of the C library's are up
to twice as fast, and an op's record names those as `unvectorized`. The choice is made before differentiation,
so that all sweeps compute the same bits.
"""

from __future__ import annotations

from nbtensor._kernels.scalar.cost import expression_cost
from nbtensor._njit.formulas import unordered_add
from nbtensor._njit.program import Block, Failure, LoopProgram, Op, Opcode
from nbtensor._njit.saving import enclosing_body
from nbtensor._njit.versioning import linear_indices


def choose_maths(program: LoopProgram) -> None:
    is_vectorized: dict[Block, bool] = {}
    for op in program.body.walk():
        if op.kind is Opcode.COMPUTE and op.detail.unvectorized:
            if (body := enclosing_body(op.block)) not in is_vectorized:
                is_vectorized[body] = body.owner is not None and _may_vectorize(body.owner)
            if not is_vectorized[body]:
                op.detail = op.detail._replace(expression=op.detail.unvectorized)


def _may_vectorize(loop: Op) -> bool:
    """Guess whether LLVM will vectorize a loop: innermost, with no calls, checks or dependences."""
    (body,) = loop.blocks
    ops, unchecked = [*body.walk()], linear_indices(body)
    for op in ops:
        if op.kind in (Opcode.LOOP, Opcode.ALLOCATE, Opcode.PRODUCT) or (
            isinstance(op.detail, Failure) and op not in unchecked
        ):
            return False
        if op.kind is Opcode.COMPUTE and not expression_cost(op.detail.expression).vectorizes:
            return False
    stores = {(*op.inputs[:2],) for op in ops if op.writes}
    written = {pointer for pointer, _ in stores}
    if any(op.reads and op.inputs[0] in written and (*op.inputs,) not in stores for op in ops):
        return False
    sums = [x.is_from("add") and x.op.detail.primitive is unordered_add.primitive for x in body.results[1:]]
    return loop.is_counted and all(sums)
