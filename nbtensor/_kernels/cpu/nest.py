"""A fused kernel on the CPU.

Tasks take ranges of one axis, which is chosen at run time. A total that does not keep that axis gets a
segment for each task. Their number depends on sizes alone, so results are the same at any thread count.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from nbtensor._base.dtypes import Array, DType
from nbtensor._base.quiet import quiet
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.move import stream
from nbtensor._kernels.scalar.nest import Group, Nest, Output
from nbtensor._kernels.scalar.nest_writer import STRIP, Block, Writer, indented, merged, offset, start_of
from nbtensor._kernels.scalar.program import define, in_memory, stored
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import pointer
from nbtensor._runtime.jit import Function
from nbtensor._runtime.kernel import LATE, address, kernel_family
from nbtensor._runtime.native import native

MOST_TASKS, MOST_SEGMENTS, PARTIAL_BYTES = 256, 32, 1 << 24
LARGE = 1 << 20  # elements; NumPy copies fewer, so that a new size seldom compiles even that
GRAIN = 64  # of the axis that goes by strips, at multiples of which tasks are cut
REPEAT_COST = 16  # a guess at the turns of a loop


class Runner:
    """Gives each output as (1, *kept axes)."""

    def __init__(self, nest: Nest) -> None:
        sizes = {group: nest.size_of(group) for group in nest.space}
        self.nest, self._strips = (
            nest,
            max(reversed(nest.space), key=lambda g: (sizes[g] >= 16, sizes[g] > 4)),
        )
        self.source, self._arrangers = (
            _source(nest, self._strips),
            [nest.arranger(x, self._strips) for x in nest.loads],
        )
        self._launch = _fused(self.source).bind(LATE)
        self._split, share, self._tasks = _shares(nest, self._strips)
        streamed = (
            sum(nest.size_of(x.kept) * x.value.dtype.itemsize for x in nest.outputs)
            > tuning.cache_bytes() // 2
        )
        self._words = [
            *nest.loops(),
            self._split[0],
            share,
            streamed,
            _deliverer() if any(not x.combine for x in nest.outputs) else 0,
        ]

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        pairs = zip(self.nest.loads, self._arrangers, strict=True)
        inputs = [dense(arrays[load.source][key].transpose(order)) for load, (key, order) in pairs]
        words, results = [*self._words, *map(address, inputs)], []
        for value, kept, combine in self.nest.outputs:
            axes = [axis for group in self.nest.layout(kept, self._strips) for axis in group]
            segments = 1 if self._split[0] in kept else self._tasks
            out = buffer_pool.empty((segments, *(self.nest.sizes[axis] for axis in axes)), value.dtype)
            if combine:
                out.fill(start_of(combine, value.dtype))
            words += address(out), out.strides[0] * (segments > 1)
            results.append(out.transpose([0, *(1 + axes.index(axis) for axis in kept)]))
        self._launch.run(self._tasks, *words)
        return [
            _joined(segments, out.combine) for segments, out in zip(results, self.nest.outputs, strict=True)
        ]


def _joined(segments: Array, combine: str | None) -> Array:
    if len(segments) == 1:
        return segments
    return quiet().run((np.add if combine == "add" else np.maximum).reduce, segments, keepdims=True)


def dense(x: Array, dtype: DType | None = None) -> Array:
    if x.size >= LARGE and not (x.flags.c_contiguous and dtype in (None, x.dtype)):
        return elementwise.copy(x, dtype)
    return quiet().run(np.asarray, x, dtype, "C")


def _shares(nest: Nest, strips: Group) -> tuple[Group, int, int]:
    """The loop to cut, the size of a task's range, and the number of tasks."""
    wanted = min(MOST_TASKS, math.prod(nest.loops()) * REPEAT_COST**nest.repeats // (2 * tuning.task_size))

    def tasks(group: Group) -> int:
        partial = sum(8 * nest.size_of(out.kept) for out in nest.outputs if group[0] not in out.kept)
        extent = nest.size_of(group) // (GRAIN if group == strips else 1)
        return max(
            1, min(wanted, extent, min(MOST_SEGMENTS, PARTIAL_BYTES // partial) if partial else wanted)
        )

    split = max(nest.space, key=lambda group: min(tasks(group), MOST_SEGMENTS))
    grain, size = GRAIN if split == strips else 1, nest.size_of(split)
    share = -(-size // (tasks(split) * grain)) * grain
    return split, share, -(-size // share)


def _source(nest: Nest, strips: Group) -> str:
    writer, top, count = Writer(nest, strips), Block(), len(nest.loops())
    head = [f"n{axis} = words[{axis}]" for axis in range(count)]
    head.append(f"split, share, streamed, deliver = {', '.join(f'words[{count + k}]' for k in range(4))}")
    for k, load in enumerate(nest.loads):
        head.append(f"a{k} = pointer(words[{count + 4 + k}], np.{in_memory(load.dtype)})")
    for k, out in enumerate(nest.outputs):
        at = count + 4 + len(nest.loads) + 2 * k
        head.append(
            f"out{k} = pointer(words[{at}] + task * words[{at + 1}], np.{in_memory(out.value.dtype)})"
        )
    with contextlib.ExitStack() as loops:
        block = top
        for group in nest.space:
            j = group[0]
            head.append(f"first{j} = select(split == {j}, task * share, 0)")
            head.append(f"stop{j} = select(split == {j}, min(n{j}, first{j} + share), n{j})")
            if group != strips:
                block = loops.enter_context(block.loop(f"for j{j} in range(first{j}, stop{j})", group))
                continue
            block = loops.enter_context(
                block.loop(f"for strip in range((stop{j} - first{j} + {STRIP - 1}) // {STRIP})", group)
            )
            block.lines += [f"j{j} = first{j} + strip * {STRIP}", f"count = min({STRIP}, stop{j} - j{j})"]
        befores, uses, afters = zip(
            *(_ending(writer, k, out) for k, out in enumerate(nest.outputs)), strict=True
        )
        writer.each(
            block,
            [out.value for out in nest.outputs],
            lambda *values: [use.format(value) for use, value in zip(uses, values, strict=True)],
            [line for lines in befores for line in lines],
        )
        block.lines += [line for lines in afters for line in lines]
    return "\n".join([*head, *writer.declarations, *top.lines, "fence()"])


def _ending(writer: Writer, k: int, out: Output) -> tuple[list[str], str, list[str]]:
    """An output's lines before, within and after the last loop over a strip."""
    dtype, place, combine = out.value.dtype, offset(writer.nest.layout(out.kept, writer.strips)), out.combine
    if combine and writer.strips[0] not in out.kept:
        total = f"total{k}"
        step = (
            f"add_in_any_order({total}, {{}})" if dtype.kind == "f" else merged(combine, dtype, total, "{}")
        )
        after = f"out{k}[{place}] = {merged(combine, dtype, f'out{k}[{place}]', total)}"
        return [f"{total} = np.{dtype}({start_of(combine, dtype)})"], f"{total} = {step}", [after]
    buffer = writer.buffer(dtype)
    if combine:
        added = f"out{k}[{place} + i] = {merged(combine, dtype, f'out{k}[{place} + i]', f'{buffer}[i]')}"
        return [], f"{buffer}[i] = {{}}", indented("for i in range(count)", [added])
    ends = f"address_of(advance(out{k}, {place})), address_of({buffer})"
    after = f"call(deliver, {ends}, count * {dtype.itemsize}, streamed)"
    return [], f"{buffer}[i] = {stored(dtype, '{}')}", [after]


@kernel_family
def _fused(source: str) -> Function:
    return define("run(task, words)", source.split("\n"))


@native
def _deliverer() -> Function:
    def deliver(target: int, source: int, size: int, streamed: int) -> None:
        if streamed:
            stream(target, source, size)
        else:
            for i in range(size):
                pointer(target, np.uint8)[i] = pointer(source, np.uint8)[i]

    return deliver
