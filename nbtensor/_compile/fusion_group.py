"""A fusion group: the stored symbols that one kernel computes in the same loops."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbtensor._base.shapes import Shape
from nbtensor._compile.patterns import KernelInstance
from nbtensor._compile.storage import is_slow_to_compile
from nbtensor._graph.symbols import Kind, Symbol
from nbtensor._kernels.scalar.nest import Memory

# A group takes no more members beyond these sizes. Larger groups save passes over memory, but compile slowly.
MAX_OPS, MAX_OUTPUTS, MAX_LEAVES = 192, 12, 128


@dataclass(eq=False, slots=True)
class FusionGroup:
    """One kernel of a schedule, which stores its `outputs` in loops over `shape`."""

    shape: Shape
    position: int  # among the schedule's steps
    outputs: dict[Symbol, Memory]
    instances: list[KernelInstance]  # how each output would be computed alone
    body: set[Symbol]  # the symbols that it computes
    leaves: set[Symbol]  # the stored symbols that it loads

    def can_join(self, instance: KernelInstance) -> bool:
        """Whether `instance` fits. It may read an output of this kernel only at the element being stored."""
        if len(self.instances) == MAX_OUTPUTS or len(body := self.body.union(instance.body)) > MAX_OPS:
            return False
        if math.prod(self.shape) == 1 and is_slow_to_compile(body):
            return False
        return len(self.leaves.union(instance.leaves)) <= MAX_LEAVES and all(
            x.kind is not Kind.FOLD and load.is_same_element_as(earlier.store())
            for (x, memory), earlier in zip(self.outputs.items(), self.instances, strict=True)
            if x in instance.leaves
            for load in instance.loads(memory)
        )

    def join(self, x: Symbol, memory: Memory, instance: KernelInstance) -> None:
        self.outputs[x] = memory
        self.instances.append(instance)
        self.body.update(instance.body)
        self.leaves.update(instance.leaves)

    def may_redirect(self, own: Memory, memory: Memory) -> bool:
        """Whether the output in `own` can be stored into `memory` instead, which the kernel may also read."""
        number = [*self.outputs.values()].index(own)
        target, loads = (
            self.instances[number].store(),
            [x for instance in self.instances for x in instance.loads(memory)],
        )
        return [*self.outputs][number].kind is not Kind.FOLD and all(
            x.is_same_element_as(target) for x in loads
        )
