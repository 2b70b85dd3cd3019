"""Choosing which symbols get memory, and which of those share a kernel.

All else is computed again wherever it is needed. What broadcasting has blown up gets memory only if it is
asked for.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from nbtensor._base.graphs import ordered
from nbtensor._fusion.lowering import is_folded_last, space_of
from nbtensor._fusion.symbols import Kind, Symbol
from nbtensor._kernels.scalar.nest import is_costly

DEEPEST = 96  # chain of ops in a kernel; the time to compile one grows faster than its length


def planned(wanted: Sequence[Symbol], known: Collection[Symbol]) -> list[list[Symbol]]:
    """The outputs of each kernel, in an order to run them in."""
    every = [x for x in ordered(wanted, lambda x: () if x in known else x.inputs) if x not in known]
    held = _held(every, wanted)
    stages: dict[Symbol, int] = {}
    groups = collections.defaultdict(list)
    for x in every:
        stages[x] = max(
            [stages[source] + (source in held) for source in x.inputs if source in stages], default=0
        )
        if x in held:
            groups[stages[x], x.device, x if x.kind is Kind.VIEW else space_of(x)].append(x)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def _held(every: list[Symbol], wanted: Sequence[Symbol]) -> set[Symbol]:
    """Those wanted, reductions, and what is costly and would be repeated along an axis that it lacks."""
    held, pending = set(wanted), set(every)
    for x in reversed(every):
        if x.kind is Kind.VIEW and x in held:
            held.add(x.inputs[0])
    costly: set[Symbol] = set()
    depths: dict[Symbol, int] = {}
    for x in every:
        for source in x.inputs:
            while source.kind is Kind.VIEW and source in pending:
                source = source.inputs[0]
            if source in costly and 1 < source.size < x.size and not source.is_blown_up:
                held.add(source)
        inner = [source for source in x.inputs if source in pending and source not in held]
        depths[x] = 1 + max(map(depths.__getitem__, inner), default=0)
        if (
            x.kind is Kind.FINAL
            or (x.kind is Kind.MAP and is_costly(x.detail))
            or not costly.isdisjoint(inner)
        ):
            costly.add(x)
        if is_folded_last(x) or (depths[x] >= DEEPEST and x.kind is Kind.MAP and not x.is_blown_up):
            held.add(x)
    return held
