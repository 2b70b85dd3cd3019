"""Checkpointing, which splits the outermost loops into segments when saved values exceed the stack budget.

A segment ends once its saved values fill their part of the budget. They are then discarded, and only a
snapshot of the memory at the segment's start is kept. The reverse sweep restores the snapshot, and runs the
segment again.
"""

from __future__ import annotations

from collections.abc import Sequence

from nbtensor._base.dtypes import int64
from nbtensor._njit.builder import LoopBuilder
from nbtensor._njit.program import ENDLESS, TRUE, ZERO, LoopInfo, LoopProgram, Op, Opcode, Value
from nbtensor._njit.rewriting import Rewriter, pruned


def _is_segmented(op: Op) -> bool:
    return op.kind is Opcode.LOOP and not op.block.depth and not op.detail.is_independent


def can_checkpoint(program: LoopProgram) -> bool:
    return any(map(_is_segmented, program.body.walk()))


def in_segments(program: LoopProgram) -> LoopProgram:
    return pruned(_Segmenting().program(program))


class _Segmenting(Rewriter):
    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        b, (old,), count = self.b, op.blocks, inputs[0]
        if not _is_segmented(op):
            return super().loop(op, inputs)
        segments = LoopBuilder(b, b.select(count > 0, ENDLESS, 0), LoopInfo(is_checkpointed=True))
        with b.within(segments.body):
            done, *initials = map(segments.carry, (ZERO, *inputs[1:]))
            steps = LoopBuilder(b, b.single(Opcode.RUNTIME, [count - done], int64, "begin_segment"))
            with b.within(steps.body):
                steps.carry(TRUE)
                self.values |= zip(
                    old.parameters, [done + steps.counter, *map(steps.carry, initials)], strict=True
                )
                self.values[old.parameters[0]].is_nonnegative = True
                updates = self.block(old)
                continues = updates[0] & b.equal(b.single(Opcode.RUNTIME, [], int64, "is_full"), 0)
            taken, is_unfinished, *finals = steps.close(continues, updates)
            b.single(Opcode.RUNTIME, [taken], int64, "end_segment")
            done = done + taken
            continues = is_unfinished & (done < count)
        return segments.close(continues, [done, *finals])[1:]
