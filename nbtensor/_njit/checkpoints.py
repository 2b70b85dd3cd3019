"""Cutting the outermost loops into segments, for a call whose saved values do not fit the budget.

A segment ends once its saved values fill their share. They are then dropped, and only a copy of the memory
at its start is kept. The reverse sweep goes back to that copy, and runs the segment again.
"""

from __future__ import annotations

from collections.abc import Sequence

from nbtensor._base.dtypes import int64
from nbtensor._njit.builder import Loop
from nbtensor._njit.program import ENDLESS, TRUE, ZERO, Kind, Op, Program, Schedule, Value
from nbtensor._njit.rewriting import Rewriter, pruned


def _is_cut(op: Op) -> bool:
    return op.kind is Kind.LOOP and not op.block.depth and not op.detail.is_independent


def can_be_cut(program: Program) -> bool:
    return any(map(_is_cut, program.body.walk()))


def in_segments(program: Program) -> Program:
    return pruned(_Segmenting().program(program))


class _Segmenting(Rewriter):
    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        b, (old,), count = self.b, op.blocks, inputs[0]
        if not _is_cut(op):
            return super().loop(op, inputs)
        segments = Loop(b, b.select(count > 0, ENDLESS, 0), Schedule(is_checkpointed=True))
        with b.within(segments.body):
            done, *firsts = map(segments.carry, (ZERO, *inputs[1:]))
            steps = Loop(b, b.single(Kind.RUNTIME, [count - done], int64, "begin_segment"))
            with b.within(steps.body):
                steps.carry(TRUE)
                self.values |= zip(
                    old.parameters, [done + steps.counter, *map(steps.carry, firsts)], strict=True
                )
                self.values[old.parameters[0]].is_natural = True
                nexts = self.block(old)
                goes_on = nexts[0] & b.equal(b.single(Kind.RUNTIME, [], int64, "is_full"), 0)
            taken, is_unfinished, *lasts = steps.close(goes_on, nexts)
            b.single(Kind.RUNTIME, [taken], int64, "end_segment")
            done = done + taken
            goes_on = is_unfinished & (done < count)
        return segments.close(goes_on, [done, *lasts])[1:]
