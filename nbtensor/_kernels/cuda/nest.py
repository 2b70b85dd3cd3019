"""Generating a fused loop nest as a CUDA kernel.

A team of threads takes each element of a reduction's result, or a segment of its terms. Elementwise outputs
are written along the way, and if there are only those, a team takes part of a row. Each thread has several
terms in flight, and adjacent threads read adjacent memory, so their loads coalesce.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from nbtensor._base.dtypes import int64
from nbtensor._base.graphs import topological_order
from nbtensor._kernels.cuda import team, tuning
from nbtensor._kernels.cuda.offsets import divisor, quotient
from nbtensor._kernels.cuda.operands import define_direct
from nbtensor._kernels.cuda.team import BLOCK_BITS, SHARE, WARP_BITS, Partition
from nbtensor._kernels.scalar.nest import Final, Launch, Load, Nest, NestValue, Output, Total
from nbtensor._kernels.scalar.nest_writer import (
    LoopBody,
    Writer,
    combine_source,
    identity_source,
    split_reduction,
)
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.jit import Function

LONG_ROW = 128  # from this length on, a team takes a row, and so computes its outer indices once
SECTOR_BITS = 3  # 2**3 adjacent threads read a whole sector of memory
MOST_VALUES = 256  # the most values that a thread holds for its terms in flight, which bounds its registers


def launches(nest: Nest) -> list[Launch]:
    """The launches for `nest`. Reductions that keep the same axes share one.

    Elementwise outputs go in the last, since they may overwrite an input.
    """
    groups: dict[tuple[int, ...], list[Output]] = {}
    for out in nest.outputs:
        groups.setdefault(tuple(axis for axis in nest.space if axis in out.place.axes), []).append(out)
    maps = groups.pop(tuple(nest.space), [])
    kept, totals = groups.popitem() if groups else (None, [])
    earlier = [launch for axes, others in groups.items() for launch in _launches(nest, axes, others, [])]
    return earlier + _launches(nest, kept, totals, maps)


@kernel_family
def compiled(source: str, count: int) -> Function:
    """The kernel whose body is `source`, and whose arguments are its `count` words."""
    words = "".join(f"w{k}, " for k in range(count))
    body = [f"words = ({words})", *source.split("\n")]
    joins = {
        match[0]: team.joiner(match[1], np.dtype(match[2]))
        for match in re.finditer(r"join_(\w+)_(\w+)", source)
    }
    return define_direct(
        f"fused({words})", body, quotient=quotient, team_position=team.team_position, **joins
    )


def _launches(
    nest: Nest, kept: Sequence[int] | None, totals: list[Output], maps: list[Output]
) -> list[Launch]:
    """The launches for the reductions `totals`, which keep the axes `kept`, and the elementwise `maps`."""
    values = topological_order([out.value for out in totals + maps], lambda value: value.sources())
    space = _in_memory_order(nest, values, maps)
    if kept is None:
        kept = space[:-1] if nest.size_of(space[-1:]) >= LONG_ROW else []
    outer, inner = [axis for axis in space if axis in kept], [axis for axis in space if axis not in kept]
    results, length = nest.size_of(outer), nest.size_of(inner)
    across = bool(outer) and outer[-1] == space[-1]
    share = min(SHARE, 1 << tuning.ceil_log2(results * length // tuning.busy_threads))
    partition = _split(results, length, across, share, bool(totals))
    segment, after = max(nest.sizes, default=0) + 1, list[Launch]()
    nest.sizes[segment] = partition.segments
    if totals and partition.segments > 1:
        totals, after = _in_segments(nest, totals, outer, segment)
    writer = Writer(nest, 1, lambda writer, memory: writer.word(memory))
    for name, number in (*partition._asdict().items(), ("results", results), ("length", length)):
        writer.parameter(name, number)
    writer.top.axes |= {segment, *outer}
    writer.top.lines += [
        f"result, j{segment}, rank = team_position(low, high, groups)",
        *_indices(writer, "min(result, results - 1)", outer),
        f"lanes, first = 1 << high - low, j{segment} * span + rank",
        f"stop = select(result < results, min(length, j{segment} * span + span), 0)",
    ]
    names = [writer.name() for _ in totals]
    writer.top.lines += [
        f"{name} = {identity_source(str(x.combine), x.value.dtype)}"
        for name, x in zip(names, totals, strict=True)
    ]
    with writer.top.nested("while first < stop", []) as loop:
        items = _terms_in_flight(values, partition.span >> partition.high - partition.low)
        _write_terms(
            writer,
            loop,
            [LoopBody(loop, inner) for _ in range(items)],
            inner,
            values,
            dict(zip(names, totals, strict=True)),
            maps,
        )
    _write_totals(writer, dict(zip(names, totals, strict=True)))
    return [Launch(writer.text(), writer.words, partition.groups * partition.segments), *after]


def _in_memory_order(nest: Nest, values: Sequence[NestValue], maps: Sequence[Output]) -> list[int]:
    """The nest's axes, with the one along which the most elements are contiguous moved last."""
    places = [x.place for x in values if isinstance(x, Load) and x.place.memory] + [x.place for x in maps]

    def adjacent(axis: int) -> int:
        return sum(nest.size_of(x.axes) for x in places if abs(x.stride(axis)) == 1)

    last = max(reversed(nest.space), key=adjacent, default=None)
    return sorted(nest.space, key=lambda axis: axis == last)


def _split(results: int, length: int, across: bool, share: int, folds: bool) -> Partition:
    """Give each thread about `share` terms. A reduction is split only if that is worth a second launch.

    `across` is as for `team.split`, and `folds` says that some output is a reduction.
    """
    bits = min(BLOCK_BITS, tuning.ceil_log2(tuning.ceil_div(length, share)))
    if across:
        bits = min(
            bits, BLOCK_BITS - min(WARP_BITS if share == SHARE else SECTOR_BITS, tuning.ceil_log2(results))
        )
    else:
        bits = max(bits, min(SECTOR_BITS, tuning.ceil_log2(length)))
    groups = tuning.ceil_div(results, THREADS >> bits)
    segments = tuning.ceil_div(length, share << bits)
    if folds:
        is_busy = groups * THREADS >= tuning.busy_threads or length <= 2 * SHARE << bits
        segments = 1 if is_busy else min(segments, tuning.enough_blocks // groups)
    span = tuning.ceil_div(length, segments * share << bits) * share << bits
    low = BLOCK_BITS - bits if across else 0
    return Partition(low, low + bits, groups, tuning.ceil_div(length, span), span)


def _terms_in_flight(values: Sequence[NestValue], terms: int) -> int:
    """How many of its `terms` a thread has in flight."""
    if terms == 1 or any(isinstance(x, Final) for x in values):
        return 1
    return next(
        count
        for count in (8, 4, 2, 1)
        if count == 1 or (count <= terms and count * len(values) <= MOST_VALUES)
    )


def _in_segments(
    nest: Nest, totals: list[Output], kept: list[int], segment: int
) -> tuple[list[Output], list[Launch]]:
    """Redirect the reductions to partial results in scratch memory, and add launches to combine those."""
    parts, finished = [], []
    for out in totals:
        part, last = split_reduction(nest, out, kept, segment)
        total, place, _ = last.outputs[0]
        assert isinstance(total, Total)
        parts.append(part)
        finished.append(Output(total.term, place, total.combine))
    space = [segment, *kept]
    return parts, launches(Nest({axis: nest.sizes[axis] for axis in space}, space, finished))


def _indices(writer: Writer, position: str, axes: Sequence[int]) -> list[str]:
    """Source lines that unravel the flat `position` into an index along each of `axes`."""
    lines = []
    for axis in axes[:0:-1]:
        reciprocal, shift = divisor(writer.nest.sizes[axis])
        operands = writer.parameter(f"reciprocal{axis}", reciprocal), writer.parameter(f"shift{axis}", shift)
        rest = writer.name()
        lines += [
            f"{rest} = quotient({position}, {', '.join(operands)})",
            f"j{axis} = {position} - {rest} * {writer.size(axis)}",
        ]
        position = rest
    return lines + [f"j{axis} = {position}" for axis in axes[:1]]


def _write_terms(
    writer: Writer, loop: LoopBody, items: list[LoopBody], axes: list[int], values: Sequence[NestValue],
    totals: dict[str, Output], maps: list[Output],
) -> None:  # fmt: skip
    """Write the loop's body: all loads, then all arithmetic, then all stores.

    Past the end of its range, a thread reloads its first term and discards the result.
    """
    loads = [x for x in values if isinstance(x, Load) and x.axes <= items[0].axes and not x.place.picks]
    indices, stores = "".join(f"j{axis}, " for axis in axes), []
    for u, item in enumerate(items):
        item.lines += [
            f"is_term{u} = {f'first + {u} * lanes < stop' if u else True}",
            *_indices(writer, f"select(is_term{u}, first + {u} * lanes, first)", axes),
            f"indices{u} = ({indices})",
        ]
        for load in loads:
            writer.source(load, item)
        loop.lines += item.lines
    for u, item in enumerate(items):
        item.lines = [restored := f"({indices}) = indices{u}"]
        for name, (value, _, combine) in totals.items():
            more = combine_source(str(combine), value.dtype, name, writer.source(value, item))
            item.lines.append(f"{name} = select(is_term{u}, {more}, {name})")
        lines = [writer.store(x.place, x.value.dtype, writer.source(x.value, item), item) for x in maps]
        stores += [restored, f"if is_term{u}:", *(f"    {line}" for line in lines)] if maps else []
        loop.lines += item.lines
    loop.lines += [*stores, f"first += {len(items)} * lanes"]


def _write_totals(writer: Writer, totals: dict[str, Output]) -> None:
    """Write the end of the kernel, in which a team combines its totals and its first thread stores them."""
    lines, stores = writer.top.lines, []
    kinds = {name: team.combiner_for(str(x.combine), x.value.dtype).dtype for name, x in totals.items()}
    for dtype in dict.fromkeys([*kinds.values(), int64]) if totals else ():
        lines.append(f"scratch_{dtype} = shared(np.{dtype}, {THREADS})")
    for name, (value, place, combine) in totals.items():
        dtype = kinds[name]
        lines.append(
            f"{name} = join_{combine}_{dtype}(np.{dtype}({name}), low, high, scratch_{dtype}, scratch_int64)"
        )
        stores.append(f"    {writer.store(place, value.dtype, name, writer.top)}")
    lines += ["if (rank == 0) & (result < results):", *stores] if totals else []
