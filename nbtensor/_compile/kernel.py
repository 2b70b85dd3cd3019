"""A kernel of a schedule: the stored symbols that share its loops, and what it may read of them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbtensor._base.shapes import Shape
from nbtensor._compile.patterns import Instance
from nbtensor._compile.storage import is_slow_to_compile
from nbtensor._graph.symbols import Kind, Symbol
from nbtensor._kernels.scalar.nest import Memory

MOST_OPS, MOST_OUTPUTS, MOST_LEAVES = 192, 12, 128  # in a kernel that others join


@dataclass(eq=False, slots=True)
class Kernel:
    """`parts` say how each of the `outputs` would be computed alone."""

    shape: Shape
    position: int
    outputs: dict[Symbol, Memory]
    parts: list[Instance]
    body: set[Symbol]
    leaves: set[Symbol]

    def admits(self, part: Instance) -> bool:
        """It may read an output of this kernel only at the element that is being stored."""
        if len(self.parts) == MOST_OUTPUTS or len(body := self.body.union(part.body)) > MOST_OPS:
            return False
        if math.prod(self.shape) == 1 and is_slow_to_compile(body):
            return False
        return len(self.leaves.union(part.leaves)) <= MOST_LEAVES and all(
            x.kind is not Kind.FOLD and load.is_in_step_with(earlier.store())
            for (x, memory), earlier in zip(self.outputs.items(), self.parts, strict=True)
            if x in part.leaves
            for load in part.loads(memory)
        )

    def join(self, x: Symbol, memory: Memory, part: Instance) -> None:
        self.outputs[x] = memory
        self.parts.append(part)
        self.body.update(part.body)
        self.leaves.update(part.leaves)

    def may_redirect(self, own: Memory, memory: Memory) -> bool:
        """Whether what it stores into `own` can go into `memory` instead, which it may read."""
        number = [*self.outputs.values()].index(own)
        target, loads = self.parts[number].store(), [x for part in self.parts for x in part.loads(memory)]
        return [*self.outputs][number].kind is not Kind.FOLD and all(x.is_in_step_with(target) for x in loads)
