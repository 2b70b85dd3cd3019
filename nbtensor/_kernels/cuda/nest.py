"""A fused kernel on a GPU: a thread for each element of the outputs, or for each segment of one.

Segments interleave along the longest axis that is folded, so that neighbouring threads read neighbouring
memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import int64
from nbtensor._kernels.cuda import elementwise, statistics, tuning
from nbtensor._kernels.cuda.operands import gathered, generated
from nbtensor._kernels.scalar.nest import Nest, Output
from nbtensor._kernels.scalar.nest_writer import Block, Writer, merged, start_of
from nbtensor._kernels.scalar.program import in_memory, loaded, stored
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.jit import Function

LEAST_TERMS = 8  # of a segment

dense = elementwise.contiguous


class Runner:
    """Gives each output as (1, *kept axes). Those that keep the same axes share a launch."""

    def __init__(self, nest: Nest) -> None:
        self.nest, self._arrangers = nest, [nest.arranger(load) for load in nest.loads]
        self._sources: dict[tuple[tuple[int, ...], tuple[bool, ...]], str] = {}

    @property
    def source(self) -> str:
        return "\n\n".join(self._sources.values())

    def __call__(self, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        nest, gpu, pairs = self.nest, arrays[0].gpu, zip(self.nest.loads, self._arrangers, strict=True)
        inputs = [
            dense(arrays[load.source][key].transpose(order)) if load.index else arrays[load.source]
            for load, (key, order) in pairs
        ]
        forms, words = gathered(inputs, gpu)
        loops = dict(enumerate(nest.loops()))
        results: dict[int, DeviceArray] = {}
        for kept in dict.fromkeys(out.kept for out in nest.outputs):
            own, count = (
                {k: out for k, out in enumerate(nest.outputs) if out.kept == kept},
                nest.size_of(kept),
            )
            variant = kept, tuple(form[2] is None for form in forms)
            source = self._sources.get(variant) or self._sources.setdefault(
                variant, _source(nest, list(own.values()), variant[1])
            )
            split = max(
                (group[0] for group in nest.space if group[0] not in kept), key=loops.__getitem__, default=-1
            )
            segments = max(
                1, min(loops.get(split, 1) // LEAST_TERMS, tuning.enough_blocks * THREADS // (4 * count))
            )
            shape = segments, *(nest.sizes[axis] for axis in kept)
            results |= {k: gpu.empty(shape, out.value.dtype) for k, out in own.items()}
            table: list[Any] = [*loops.values(), *words, *(results[k] for k in own)]
            uploaded = gpu.upload(
                np.array([word if type(word) is int else word.address for word in table], int64)
            )
            along = int(split == nest.space[-1][0])
            _fused(source).run(
                gpu, tuning.parts(count * segments, THREADS), uploaded, count, segments, split, along
            )
        return [_joined(results[k], out.combine) for k, out in enumerate(nest.outputs)]


def _joined(segments: DeviceArray, combine: str | None) -> DeviceArray:
    if len(segments) == 1:
        return segments
    return (
        statistics.total(segments, (0,), segments.dtype)
        if combine == "add"
        else statistics.extreme(segments, (0,), True)
    )


def _source(nest: Nest, outputs: list[Output], constants: tuple[bool, ...]) -> str:
    kept, count = outputs[0].kept, len(nest.loops())
    writer, top = Writer(nest), Block(None, kept)
    top.lines += [
        f"words, thread = pointer(table, np.int64), block_index() * {THREADS} + thread_index()",
        "if thread >= results * segments:",
        "    return",
        "result = rest = thread // segments if along else thread % results",
        "segment = thread % segments if along else thread // results",
        *(f"n{axis} = words[{axis}]" for axis in range(count)),
    ]
    for k, (load, constant) in enumerate(zip(nest.loads, constants, strict=True)):
        kind, word = f"np.{in_memory(load.dtype)}", f"words[{count + k}]"
        top.lines.append(
            f"a{k} = {loaded(load.dtype, f'from_bits({kind}(0), {word})')}"
            if constant
            else f"a{k} = pointer({word}, {kind})"
        )
        top.known |= {load: f"a{k}"} if constant else {}
    own = [group[0] for group in nest.space if group[0] in kept]
    top.lines += [f"j{j}, rest = rest % n{j}, rest // n{j}" for j in own[:0:-1]] + [
        f"j{j} = rest" for j in own[:1]
    ]
    top.lines += [
        f"total{k} = np.{x.value.dtype}({start_of(x.combine, x.value.dtype)})"
        for k, x in enumerate(outputs)
        if x.combine
    ]
    with contextlib.ExitStack() as loops:
        block = top
        for group in (group for group in nest.space if group[0] not in kept):
            j = group[0]
            top.lines.append(f"step{j} = select(split == {j}, segments, 1)")
            block.lines.append(f"j{j} = select(split == {j}, segment, 0) - step{j}")
            block = loops.enter_context(block.loop(f"while j{j} + step{j} < n{j}", group))
            block.lines.append(f"j{j} += step{j}")
        for k, (value, _, combine) in enumerate(outputs):
            term = writer.source(value, block)
            block.lines.append(
                f"total{k} = {merged(combine, value.dtype, f'total{k}', term) if combine else term}"
            )
    for k, (value, _, _) in enumerate(outputs):
        out = f"pointer(words[{count + len(constants) + k}], np.{in_memory(value.dtype)})"
        top.lines.append(f"{out}[segment * results + result] = {stored(value.dtype, f'total{k}')}")
    return "\n".join(top.lines)


@kernel_family
def _fused(source: str) -> Function:
    return generated("run(table, results, segments, split, along)", source.split("\n"))
