"""Scheduling a fused kernel for the CPU: its loop order, the vectorized loop, and the loop split into tasks.

A reduction over the axis that is split gets a partial result for each task. The number of tasks depends on
sizes alone, so results are the same at any thread count.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.nest import Computed, Final, Launch, Load, Memory, Nest, Output, Place, cost_of
from nbtensor._kernels.scalar.nest_writer import (
    UNROLLED,
    LoopBody,
    Writer,
    combine_source,
    identity_source,
    split_reduction,
)
from nbtensor._kernels.scalar.program import define
from nbtensor._runtime import lanes
from nbtensor._runtime.jit import Function
from nbtensor._runtime.native import direct

MAX_TASKS = 256  # more would balance better on many threads, and cost more to claim
MAX_SEGMENTS, SEGMENT_BYTES = 32, 1 << 24  # limits on the number and the total size of partial reductions
STEPS_PER_ELEMENT = 16  # scalar steps that count as one element of `tuning.task_size`
IN_LOOPS = 8  # a task may be this many times smaller inside a loop, where the workers never sleep
LONG_AXIS = 16  # an axis from this length on fills its vectors
IN_CACHE = 1 << 10  # up to this many elements, the order of reading them costs nothing
LANE_STEPS = 4  # scalar steps that cost as much as moving one element to or from a lane
MIN_READS_TO_PACK = 4  # an array that is read this many times is worth copying into the order of the loops


def launches(nest: Nest) -> list[Launch]:
    """Return the nest's kernel, with any others that pack its inputs or finish its outputs."""
    loops, vector_axis, unrolled = _schedule(nest)
    before = [launch for load in nest.loads for launch in _packing_launches(nest, load, vector_axis)]
    width = 1 if vector_axis is None and not nest.over else _width(nest, vector_axis)
    split, chunk, tasks = _split_tasks(nest, loops, vector_axis, width)
    segment, after = max(nest.sizes, default=0) + 1, []
    nest.sizes[segment] = tasks
    for k, out in enumerate(nest.outputs):
        is_split = tasks > 1 and split not in out.place.axes
        if out.is_folded and (is_split or out.place.stride(vector_axis) > 1):
            nest.sizes[segment] = tasks if is_split else 1
            order = sorted([*unrolled, *loops], key=lambda axis: axis == vector_axis)
            nest.outputs[k], last = split_reduction(nest, out, order, segment)
            if not is_split:  # all tasks share one partial result, so drop the stride along `segment`
                place = nest.outputs[k].place
                nest.outputs[k] = out._replace(place=place._replace(strides=place.strides[:-1]))
            after += launches(last)
    writer = Writer(nest, width, address)
    writer.head.append(f"j{segment} = task")
    if vector_axis is not None and nest.sizes[vector_axis] >= width and _may_store_twice(nest):
        writer.overlapped = vector_axis
    bounds = {axis: ("0", writer.size(axis)) for axis in loops}
    if split is not None:
        size, step = writer.size(split), writer.parameter("share", chunk)
        writer.head += [f"first = task * {step}", f"stop = min({size}, first + {step})"]
        bounds[split] = "first", "stop"
    writer.top.axes |= {segment}
    _write_loops(writer, bounds, vector_axis, unrolled)
    return [*before, Launch(writer.text(), writer.words, tasks), *after]


def address(writer: Writer, memory: Memory) -> str:
    """Return source for a memory's address. Its word becomes its slot, and the next word gets its offset."""
    return f"slots[{writer.word(memory)}]"


@direct
def compiled(source: str) -> Function:
    """Compile a kernel's source. The frame's first slot holds the address of its words."""
    head = ["slots = pointer(frame, np.int64)", "words = pointer(slots[0], np.int64)"]
    return define("kernel(frame, task, thread)", [*head, *source.split("\n")], **vars(lanes))


def _schedule(nest: Nest) -> tuple[list[int], int | None, list[int]]:
    """Return the loops in order, the vectorized one, and the axes that are unrolled within them.

    The vectorized loop is innermost, unless the nest is small and its accumulators can stay in registers
    across other loops.
    """
    in_order = {axis for out in nest.outputs for value, _ in out.place.picks for axis in value.axes}
    free = [axis for axis in nest.space if axis not in in_order]
    long = [axis for axis in free if nest.sizes[axis] > UNROLLED]
    if not long:
        return nest.space, None, []
    places = [load.place for load in nest.loads] + [out.place for out in nest.outputs]

    def merit(axis: int) -> tuple[bool, int]:
        """Prefer to vectorize an axis that fills its vectors, and then one with few strided accesses."""
        strided = [x for x in places if axis in x.axes and x.stride(axis) != 1]
        return nest.sizes[axis] >= LONG_AXIS, -sum(nest.size_of(x.axes) for x in strided)

    vector_axis = max(reversed(long), key=merit)
    unrolled = [axis for axis in free if axis not in long][-2:]
    outer = [axis for axis in nest.space if axis not in (vector_axis, *unrolled)]
    kept = [out.place.axes for out in nest.outputs if out.is_folded]
    inner = []
    if kept and not in_order and nest.size_of(nest.space) <= IN_CACHE and all(vector_axis in x for x in kept):
        inner = [axis for axis in outer if not any(axis in x for x in kept)]
    loops = [*(axis for axis in outer if axis not in inner), vector_axis, *inner]
    return loops, None if _is_mostly_strided(nest, vector_axis) else vector_axis, unrolled


def _is_mostly_strided(nest: Nest, axis: int) -> bool:
    """Whether moving elements in and out of lanes would cost more than vectors save, as for a column."""
    values = [x for x in nest.values if axis in x.axes]
    if nest.over or any(x.dtype.itemsize < 4 or isinstance(x, Final) for x in values):
        return False
    if any(out.is_folded for out in nest.outputs) and nest.size_of(nest.space) > IN_CACHE:
        return False  # a scalar reduction would be bound by the latency of its accumulator
    places = [load.place for load in nest.loads if _reads(nest, load.place) < MIN_READS_TO_PACK]
    places += [out.place for out in nest.outputs]
    steps = len(nest.outputs) + sum(cost_of(x.step) if isinstance(x, Computed) else 1 for x in values)
    return steps <= LANE_STEPS * sum(x.stride(axis) not in (0, 1) for x in places)


def _reads(nest: Nest, place: Place) -> int:
    """Return how many times the nest reads each element of `place`."""
    return nest.size_of(axis for axis in nest.space if not place.stride(axis))


def _width(nest: Nest, vector_axis: int | None) -> int:
    """Return the vector width: several registers, so that independent instructions hide latency."""
    sizes = [x.dtype.itemsize for x in nest.values if x.axes and isinstance(x, Computed | Load)] or [4]
    in_register = tuning.register_bytes() // (8 if 2 * sizes.count(8) > len(sizes) else 4)
    registers = 0 if vector_axis is None else -(-nest.sizes[vector_axis] // in_register)
    # A short axis takes one register at a time, since a wider vector would leave a register unused.
    if registers == 1 or (registers == 3 and nest.sizes[vector_axis or 0] < LONG_AXIS):
        return in_register
    return in_register * (4 if any(isinstance(x, Final) for x in nest.values) else 2)


def _packing_launches(nest: Nest, load: Load, vector_axis: int | None) -> list[Launch]:
    """Return the launches that pack an array, if it is read many times and is strided along the vectors."""
    place, axes = load.place, [axis for axis, _ in load.place.strides if axis in nest.sizes]
    is_strided = place.stride(vector_axis) not in (0, 1)
    if not is_strided or place.picks or not place.memory or _reads(nest, place) < MIN_READS_TO_PACK:
        return []
    axes.sort(key=lambda axis: axis == vector_axis)
    steps = list(itertools.accumulate([1, *(nest.sizes[axis] for axis in axes[::-1])], int.__mul__))
    load.place = Place(
        Memory(steps[-1] * load.dtype.itemsize, "cpu"), 0, tuple(zip(axes[::-1], steps, strict=False))
    )
    copy = Output(Load(load.dtype, load.axes, place), load.place)
    return launches(Nest({axis: nest.sizes[axis] for axis in axes}, axes, [copy]))


def _split_tasks(
    nest: Nest, loops: Sequence[int], vector_axis: int | None, width: int
) -> tuple[int | None, int, int]:
    """Return the loop to split, the length of a task's range, and the number of tasks."""
    wanted = min(
        MAX_TASKS,
        nest.work() // (STEPS_PER_ELEMENT * tuning.task_size // (IN_LOOPS if nest.is_repeated else 1)),
    )
    picked = {axis for out in nest.outputs for value, _ in out.place.picks for axis in value.axes}

    def tasks(axis: int) -> int:
        partial = sum(8 * nest.size_of(x.place.axes) for x in nest.outputs if axis not in x.place.axes)
        extent = nest.sizes[axis] // (width if axis == vector_axis else 1)
        return max(1, min(wanted, extent, min(MAX_SEGMENTS, SEGMENT_BYTES // partial) if partial else wanted))

    split = max(
        (axis for axis in loops if axis not in picked), key=lambda axis: min(tasks(axis), 8), default=None
    )
    if split is None:
        return None, 0, 1
    grain, size = width if split == vector_axis else 1, nest.sizes[split]
    chunk = -(-size // (tasks(split) * grain)) * grain
    return split, chunk, -(-size // chunk)


def _write_loops(
    writer: Writer, bounds: dict[int, tuple[str, str]], vector_axis: int | None, unrolled: list[int]
) -> None:
    """Write the loops. An accumulator stays in a register across the innermost loops that it reduces over."""
    nest, loops = writer.nest, list(bounds)
    totals: dict[tuple[int, ...], str] = {}  # by the output's number, and its indices along unrolled axes
    depths = {
        k: max((depth for depth, axis in enumerate(loops, 1) if axis in out.place.axes), default=0)
        for k, out in enumerate(nest.outputs)
        if out.is_folded
    }

    def key(k: int, indices: dict[int, int]) -> tuple[int, ...]:
        return k, *(index for axis, index in indices.items() if axis in nest.outputs[k].place.axes)

    def write(block: LoopBody, depth: int) -> None:
        started = [(k, nest.outputs[k]) for k in depths if depths[k] == depth]
        for k, out in started:
            start = identity_source(str(out.combine), out.value.dtype)
            kept = [range(nest.sizes[axis]) for axis in unrolled if axis in out.place.axes]
            for steps in itertools.product(*kept):
                totals[k, *steps] = name = writer.name()
                block.lines.append(
                    f"{name} = {start if vector_axis is None else f'splat({start}, {writer.lanes})'}"
                )
        if depth < len(loops):
            with writer.loop(block, loops[depth], loops[depth] == vector_axis, bounds[loops[depth]]) as inner:
                write(inner, depth + 1)
        else:
            for inner, indices in writer.unrolled(block, unrolled):
                _write_body(writer, inner, {k: totals[key(k, indices)] for k in depths})
        for k, out in started:
            earlier = [
                f"(j{axis} == {bounds[axis][0]})" for axis in loops[:depth] if axis not in out.place.axes
            ]
            for inner, indices in writer.unrolled(
                block, [axis for axis in unrolled if axis in out.place.axes]
            ):
                _write_total(writer, inner, out, totals[key(k, indices)], vector_axis, " & ".join(earlier))

    write(writer.top, 0)
    if any(_is_streamed(nest, out) for out in nest.outputs):
        writer.top.lines.append("fence()")


def _write_body(writer: Writer, block: LoopBody, totals: dict[int, str]) -> None:
    """Write the loop body. All loads come before any store, so an output may overwrite an input."""
    stores = []
    for k, (value, place, combine) in enumerate(outputs := writer.nest.outputs):
        if k in totals:
            masked = block.vector_axis is not None and block.vector_axis not in place.axes
            writer.accumulate(block, totals[k], value, str(combine), masked)
            continue
        source = writer.source(value, block)
        if combine:
            source = combine_source(combine, value.dtype, writer.load(place, value.dtype, block), source)
        stores.append(writer.store(place, value.dtype, source, block, _is_streamed(writer.nest, outputs[k])))
    block.lines += stores


def _write_total(
    writer: Writer, block: LoopBody, out: Output, total: str, vector_axis: int | None, is_first: str
) -> None:
    """Store an accumulator. If an outer loop is reduced too, memory holds the total between iterations."""
    dtype, combine = out.value.dtype, str(out.combine)
    if vector_axis is not None and vector_axis not in out.place.axes:
        total = f"fold_lanes({total}, {combine!r})"
    if is_first:
        so_far = (
            f"select({is_first}, {identity_source(combine, dtype)}, {writer.load(out.place, dtype, block)})"
        )
        total = combine_source(combine, dtype, so_far, total)
    block.lines.append(writer.store(out.place, dtype, total, block))


def _may_store_twice(nest: Nest) -> bool:
    """Whether the last vector may overlap the one before, which costs less time and code than masks."""
    return not (nest.is_in_place or any(out.combine or _is_streamed(nest, out) for out in nest.outputs))


def is_streamable(memory: Memory) -> bool:
    return memory.is_aligned and memory.nbytes > tuning.cache_bytes() // 2


def _is_streamed(nest: Nest, out: Output) -> bool:
    """Whether an output gets non-temporal stores, as one long run that would evict the whole cache."""
    memory = out.place.memory
    flat = len(nest.space) == 1 and not out.place.offset and out.place.stride(nest.space[0]) == 1
    is_read = any(load.place.memory is memory for load in nest.loads)
    return flat and is_streamable(memory) and not (out.combine or is_read or out.place.picks)
