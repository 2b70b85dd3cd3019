"""A fused kernel on a GPU: a thread for each element of the outputs, or for each segment of one.

Segments interleave along the longest axis that is folded, so that neighbouring threads read neighbouring
memory. A kernel's arguments are the address of its words, and then those of its memories.
"""

from __future__ import annotations

import contextlib
import functools

from nbtensor._kernels.cuda import tuning
from nbtensor._kernels.cuda.operands import generated
from nbtensor._kernels.scalar.nest import Launch, Load, Memory, Nest, Output, Total
from nbtensor._kernels.scalar.nest_writer import Writer, combined, identity
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.jit import Function

LEAST_TERMS = 8  # of a segment


def launches(nest: Nest) -> list[Launch]:
    """Outputs that keep the same axes share one. Totals go first, as the others may overwrite an input."""
    groups: dict[tuple[int, ...], list[Output]] = {}
    for out in nest.outputs:
        groups.setdefault(tuple(axis for axis in nest.space if axis in out.place.axes), []).append(out)
    return [launch for kept in sorted(groups, key=len) for launch in _launches(nest, kept, groups[kept])]


def address(memories: list[Memory], writer: Writer, memory: Memory) -> str:
    """A memory's word, which is not read, says that it is an argument. The word after it gets the offset."""
    memories += [memory] * (memory not in memories)
    writer.word(memory)
    return f"a{memories.index(memory)}"


@kernel_family
def compiled(source: str, memories: int) -> Function:
    parameters = ", ".join(["table", *(f"a{k}" for k in range(memories))])
    return generated(f"fused({parameters})", ["words = pointer(table, np.int64)", *source.split("\n")])


def _launches(nest: Nest, kept: tuple[int, ...], outputs: list[Output]) -> list[Launch]:
    folded, count = [axis for axis in nest.space if axis not in kept], nest.size_of(kept)
    split, segment = max(folded, key=nest.sizes.__getitem__, default=None), max(nest.sizes, default=0) + 1
    terms = 0 if split is None else nest.sizes[split]
    segments = max(1, min(terms // LEAST_TERMS, tuning.enough_blocks * THREADS // (4 * count)))
    nest.sizes[segment], after = segments, []
    for k, out in enumerate(outputs if segments > 1 else ()):
        outputs[k], last = combined(nest, out, kept, segment)
        after += launches(_shared_out(last))
    writer = Writer(nest, 1, functools.partial(address, []))
    top, results, parts = writer.top, writer.parameter("results", count), writer.size(segment)
    top.axes |= {segment, *kept}
    along = split == nest.space[-1] if nest.space else False
    top.lines += [
        f"thread = block_index() * {THREADS} + thread_index()",
        f"if thread >= {results} * {parts}:",
        "    return",
        f"rest, j{segment} = "
        + (f"thread // {parts}, thread % {parts}" if along else "thread % results, thread // results"),
        *(f"j{j}, rest = rest % {writer.size(j)}, rest // {writer.size(j)}" for j in kept[:0:-1]),
        *(f"j{j} = rest" for j in kept[:1]),
    ]
    names = [writer.name() if folded else writer.source(out.value, top) for out in outputs]
    if folded:
        top.lines += [
            f"{name} = {identity(str(x.combine), x.value.dtype)}"
            for name, x in zip(names, outputs, strict=True)
        ]
        with contextlib.ExitStack() as loops:
            block = top
            for axis in folded:
                bounds = (f"j{segment}", writer.size(axis), parts) if axis == split else ()
                block = loops.enter_context(writer.loop(block, axis, False, bounds))
            for name, out in zip(names, outputs, strict=True):
                writer.accumulate(block, name, out.value, str(out.combine), False)
    top.lines += [
        writer.store(x.place, x.value.dtype, name, top) for name, x in zip(names, outputs, strict=True)
    ]
    return [Launch(writer.text(), writer.words, tuning.parts(count * segments, THREADS)), *after]


def _shared_out(last: Nest) -> Nest:
    """The nest that finishes a total, with its segments as a folded axis, so that threads share them too."""
    (out,), total = last.outputs, last.outputs[0].value
    assert isinstance(total, Total) and isinstance(total.term, Load)
    return Nest(last.sizes, [*last.space, *total.over], [Output(total.term, out.place, total.combine)])
