"""Choosing which symbols get memory. All else is computed again wherever it is needed.

What broadcasting has expanded gets memory only if it is asked for, or if computing it again costs too much.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Sequence

from nbtensor._graph.symbols import FUSED, Kind, Symbol, base_of, loop_of
from nbtensor._kernels.scalar.nest import COSTLY_STEP, cost_of

LONGEST = 96  # ops behind one stored symbol; the time to compile a kernel grows faster than its length
CHEAP = 4  # steps that cost no more than storing their result and reading it back
SMALL = 1 << 16  # elements that stay in cache, so that storing them is cheap even if they are expanded
TINY = 1 << 11  # likewise for the first-level cache, where a store costs less than any costly op
MOST_COPIES = 16  # of one expanded op in a kernel, as when it is read at several shifts


class StoragePlan:
    """For each symbol but a view, `body` are the ops that it takes, back to the stored `leaves`."""

    def __init__(self, symbols: Sequence[Symbol], required: Collection[Symbol]) -> None:
        self.stored: set[Symbol] = set(required)
        self.body: dict[Symbol, frozenset[Symbol]] = {}
        self.leaves: dict[Symbol, frozenset[Symbol]] = {}
        self.last_read: dict[Symbol, float] = dict.fromkeys(required, math.inf)
        self._uses: dict[Symbol, list[tuple[Symbol, Symbol]]] = collections.defaultdict(list)
        self._overwritten: dict[Symbol, int] = {}
        self._costs: dict[Symbol, int] = {}
        self._copies: dict[Symbol, int] = {}
        self._rooms: dict[Symbol, int] = {}
        for x in symbols:
            self._note_uses(x)
        for x in symbols:
            self.add(x)

    def _note_uses(self, x: Symbol) -> None:
        if x.kind is Kind.VIEW:
            if x.dtype != x.inputs[0].dtype or x.detail.coordinates(x.inputs[0].shape) is None:
                self.stored.add(x.inputs[0])
            return
        for position, source in enumerate(x.inputs):
            self._uses[base := base_of(source)].append((x, source))
            addressed = x.kind is Kind.WRITE or (x.kind is Kind.GATHER and not source.is_expanded)
            if x.kind in (Kind.MATMUL, Kind.CALL) or (addressed and not position):
                self.stored.add(base)
        loop = loop_of(x)
        for base in x.inputs[: len(loop.nexts) if loop else x.kind is Kind.WRITE]:
            self._overwritten.setdefault(base, x.number)

    def add(self, x: Symbol) -> None:
        """Its inputs have been added."""
        if x.kind is Kind.VIEW:
            return
        sources = {base_of(source) for source in x.inputs}
        inner = [source for source in sources if source not in self.stored]
        self.body[x] = frozenset([x]).union(*[self.body[source] for source in inner])
        self.leaves[x] = frozenset(sources.difference(inner)).union(
            *[self.leaves[source] for source in inner]
        )
        self._costs[x] = _cost(x)
        self._rooms[x] = max([self._rooms[source] for source in sources], default=1)
        if x.kind not in FUSED or x in self.stored or self._is_worth_storing(x, inner):
            self.stored.add(x)
            self._rooms[x] = x.size
            for leaf in self.leaves[x]:
                self.last_read[leaf] = max(self.last_read.get(leaf, 0), x.number)

    def _is_worth_storing(self, x: Symbol, inner: list[Symbol]) -> bool:
        uses, body, leaves = self._uses[x], self.body[x], self.leaves[x]
        expanded = x.size > self._rooms[x] > 1
        if len(body) >= LONGEST * (4 if expanded else 1) or len(leaves) >= LONGEST:
            return True
        cost = sum(self._costs[y] for y in body if y.size > 1 or x.size == 1)
        shared, spread = len(set(uses)) > 1, max(max(user.size, view.size) for user, view in uses) // x.size
        if expanded:
            ways = {
                view if user.kind is not Kind.FOLD or user.size <= self._rooms[x] else user
                for user, view in uses
            }
            self._copies[x] = len(ways) * max([self._copies.get(source, 1) for source in inner], default=1)
            repeated = (shared and x.size <= SMALL and cost > (1 if x.size <= TINY else 4) * COSTLY_STEP) or (
                spread > MOST_COPIES and cost > CHEAP
            )
            return repeated or self._copies[x] > MOST_COPIES
        expires = min([self._overwritten.get(leaf, math.inf) for leaf in leaves], default=math.inf)
        if (
            x.kind is Kind.FOLD or x.number < expires < uses[-1][0].number
        ):  # so that the write can be in place
            return True
        if x.size == 1:
            return shared and cost > 2 * COSTLY_STEP
        scattered = any(
            user.kind is Kind.WRITE and len(user.inputs) > 2 for user, _ in uses
        )  # in scalar code
        return cost > CHEAP and (shared or scattered or spread > 1)


def _cost(x: Symbol) -> int:
    if x.kind is Kind.MAP:
        return cost_of(x.detail)
    return {Kind.IOTA: 0, Kind.GATHER: CHEAP, Kind.FOLD: COSTLY_STEP}.get(x.kind, 8 * COSTLY_STEP)
