"""Choosing which symbols are materialized. Every other symbol is recomputed inside each kernel that needs it.

A symbol that broadcasting has expanded is stored only if a result or a library call needs it, or if
recomputing it would cost too much. Costs are counted in cheap scalar steps, such as an addition.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection, Sequence

from nbtensor._base.devices import is_cuda
from nbtensor._base.shapes import Shape
from nbtensor._graph.symbols import FUSIBLE, Kind, Symbol, base_of, loop_of
from nbtensor._kernels.scalar.nest import COSTLY_STEP, cost_of, is_transcendental

MAX_FUSED_OPS = 96  # behind one stored symbol; a kernel's compile time grows faster than its length
CHEAP = 4  # this many steps cost no more than storing their result and loading it again
FITS_CACHE = 1 << 16  # elements that stay in cache, so that storing them is cheap even if they are expanded
FITS_L1_CACHE = 1 << 11  # elements for which a store costs less than any costly op
MAX_COPIES = 16  # of one expanded op in a kernel, beyond which storing it beats recomputing it
# The most calls of functions such as `exp` in a CPU kernel on single numbers. Beyond this, another launch
# costs less than compiling them does.
MAX_SCALAR_TRANSCENDENTALS = 8
# The steps for each element that a stencil may repeat, to save a temporary and a pass over memory.
MAX_RECOMPUTED = 24

_VIEW, _MAP, _WRITE, _GATHER, _FOLD = Kind.VIEW, Kind.MAP, Kind.WRITE, Kind.GATHER, Kind.FOLD
_MATMUL, _CALL = Kind.MATMUL, Kind.CALL
_NONE: frozenset[Symbol] = frozenset()


class StoragePlan:
    """The `stored` symbols, and in `last_read`, the number of the last symbol that reads each."""

    def __init__(self, symbols: Sequence[Symbol], required: Collection[Symbol]) -> None:
        self.stored: set[Symbol] = set(required)
        self.last_read: dict[Symbol, float] = dict.fromkeys(required, math.inf)
        self._body: dict[Symbol, frozenset[Symbol]] = {}  # the ops that computing each symbol takes
        self._leaves: dict[Symbol, frozenset[Symbol]] = {}  # the stored symbols that those ops load
        # For each dense symbol, each consumer and the view, or the symbol itself, that it reads.
        self._uses: dict[Symbol, list[tuple[Symbol, Symbol]]] = collections.defaultdict(list)
        self._overwritten: dict[Symbol, int] = {}  # the number of the first write or loop that replaces each
        # The stored symbols that read each symbol which is stored only because it is shared.
        self._readers: dict[Symbol, set[Symbol]] = {}
        self._copies: dict[Symbol, int] = {}  # how often a kernel would repeat each expanded op
        self._source_sizes: dict[Symbol, int] = {}  # as `Symbol.source_size`, given the choices so far
        for x in symbols:
            self._note_uses(x)
        for x in symbols:
            if x.kind is not _VIEW:
                self._add(x)
        for x, readers in reversed(self._readers.items()):
            if len(readers) == 1:
                self._inline(x, *readers)

    def _note_uses(self, x: Symbol) -> None:
        """Record what `x` reads, and store the inputs that it can read only from memory."""
        if (kind := x.kind) is _VIEW:
            base = x.inputs[0]
            if base.kind in FUSIBLE and (x.dtype != base.dtype or x.detail.coordinates(base.shape) is None):
                self.stored.add(base)
            return
        for source in x.inputs:
            self._uses[source.inputs[0] if source.kind is _VIEW else source].append((x, source))
        if kind is _WRITE:
            self.stored.add(base_of(x.inputs[0]))
            self._overwritten.setdefault(x.inputs[0], x.number)
        elif kind is _GATHER and not x.inputs[0].is_expanded:
            self.stored.add(base_of(x.inputs[0]))
        elif kind is _MATMUL or kind is _CALL:
            self.stored.update(map(base_of, x.inputs))
            for base in x.inputs[: len(loop.nexts)] if (loop := loop_of(x)) else ():
                self._overwritten.setdefault(base, x.number)

    def _add(self, x: Symbol) -> None:
        """Decide whether to store `x`, whose inputs have all been decided."""
        body, leaves, source_size, stored = frozenset([x]), _NONE, 0, self.stored
        for source in x.inputs:
            base = source.inputs[0] if source.kind is _VIEW else source
            if base in stored:
                leaves |= {base}
            else:
                body, leaves = body | self._body[base], leaves | self._leaves[base]
            source_size = max(source_size, self._source_sizes[base])
        self._body[x], self._leaves[x], self._source_sizes[x] = body, leaves, source_size if x.inputs else 1
        if x in stored or x.kind not in FUSIBLE or self._is_worth_storing(x):
            stored.add(x)
            self._source_sizes[x] = x.size
            self._note_reads(x, leaves)

    def _note_reads(self, x: Symbol, leaves: Collection[Symbol]) -> None:
        for leaf in leaves:
            if self.last_read.get(leaf, -1) < x.number:
                self.last_read[leaf] = x.number
            if leaf in self._readers:
                self._readers[leaf].add(x)

    def _cost(self, x: Symbol) -> int:
        """Return the cost of recomputing an element of `x`. Loop-invariant scalar ops are free."""
        return sum([_cost(y) for y in self._body[x] if y.size > 1 or x.size == 1])

    def _expiry(self, x: Symbol) -> float:
        """Return the number of the first symbol that overwrites anything that `x` is computed from."""
        numbers = [self._overwritten[leaf] for leaf in self._leaves[x] if leaf in self._overwritten]
        return min(numbers) if numbers else math.inf

    def _is_worth_storing(self, x: Symbol) -> bool:
        uses, expanded = self._uses[x], x.size > self._source_sizes[x] > 1
        if (
            len(self._body[x]) >= MAX_FUSED_OPS * (4 if expanded else 1)
            or len(self._leaves[x]) >= MAX_FUSED_OPS
        ):
            return True
        if (
            x.size == 1
            and len(self._body[x]) > MAX_SCALAR_TRANSCENDENTALS
            and is_slow_to_compile(self._body[x])
        ):
            return True
        shared, widest, scattered = False, 0, False
        for use in uses:
            user, view = use
            shared, widest = shared or use != uses[0], max(widest, view.size, _iterations_of(user))
            # a scatter is not vectorized
            scattered = scattered or (user.kind is _WRITE and len(user.inputs) > 2)
        reuse = widest // x.size  # how often a consumer's broadcast would recompute each element
        if expanded:
            return self._is_worth_storing_expanded(x, shared, reuse)
        # A value that is used after its inputs are overwritten is stored, so that the write can be in place.
        if x.kind is _FOLD or x.number < self._expiry(x) < uses[-1][0].number:
            return True
        if not (shared or scattered or reuse > 1):
            return False
        if x.size == 1:
            # A step of its own costs a launch on a GPU, and may come between kernels that could merge.
            is_free = reuse == 1 and not is_cuda(x.device)
            return shared and self._cost(x) > (CHEAP if is_free else 2 * COSTLY_STEP)
        if self._cost(x) <= CHEAP:
            return False
        if not scattered and reuse <= 1:
            self._readers[x] = set()
        return True

    def _is_worth_storing_expanded(self, x: Symbol, shared: bool, reuse: int) -> bool:
        """Whether an expanded symbol is costly and often recomputed, or would be copied too often."""
        ways = {
            view if user.kind is not _FOLD or user.size <= self._source_sizes[x] else user
            for user, view in self._uses[x]
        }
        inner = [self._copies.get(y, 1) for y in map(base_of, x.inputs) if y not in self.stored]
        self._copies[x], cost = len(ways) * max(inner, default=1), self._cost(x)
        repeated = (
            shared and x.size <= FITS_CACHE and cost > (1 if x.size <= FITS_L1_CACHE else 4) * COSTLY_STEP
        ) or (reuse > MAX_COPIES and cost > CHEAP)
        return repeated or self._copies[x] > MAX_COPIES

    def _inline(self, x: Symbol, reader: Symbol) -> None:
        """Stop storing a shared symbol whose one reader is a write or a stencil, if recomputing pays."""
        body, leaves = self._body[reader] | self._body[x], self._leaves[reader] - {x} | self._leaves[x]
        if len(body) >= MAX_FUSED_OPS or len(leaves) >= MAX_FUSED_OPS or _iterations_of(reader) > x.size:
            return
        copies = _shifts(x, reader, self._body[reader])
        if copies < (1 if reader.kind is _WRITE else 2) or (copies - 1) * self._cost(x) > MAX_RECOMPUTED:
            return
        if self._expiry(x) < reader.number + (copies > 1):  # or the reader would overwrite its own input
            return
        self.stored.remove(x)
        self._body[reader], self._leaves[reader] = body, leaves
        for leaf in self._leaves[x] & self._readers.keys():
            self._readers[leaf].remove(x)
        self._note_reads(reader, self._leaves[x])


def is_slow_to_compile(body: Collection[Symbol]) -> bool:
    """Whether these ops on single numbers are better cut into several kernels, which may then share code."""
    costly = [x for x in body if x.kind is _MAP and is_transcendental(x.detail)]
    return len(costly) > MAX_SCALAR_TRANSCENDENTALS and not is_cuda(costly[0].device)


def _shifts(x: Symbol, reader: Symbol, body: Collection[Symbol]) -> int:
    """Count the offsets at which `reader` needs `x` for one element; 0 unless all between is elementwise."""
    shifts: dict[Symbol, set[Shape]] = collections.defaultdict(set)
    shifts[reader].add(())
    for y in sorted(body, key=lambda y: -y.number):
        if y.kind is _FOLD or y.kind is _GATHER:
            return 0
        for source in y.inputs:
            if (base := base_of(source)) is x or base in body:
                start = _corner(source)
                if start is None:
                    return 0
                pairs = [itertools.zip_longest(own, start, fillvalue=0) for own in shifts[y]]
                shifts[base].update(tuple(map(sum, own)) for own in pairs)
    return len(shifts[x])


def _corner(x: Symbol) -> Shape | None:
    """Return the coordinates at which `x` starts in its base, if it is a box there with steps of 1."""
    if x.kind is not _VIEW:
        return (0,) * len(x.shape)
    start, steps = x.detail.coordinates(x.inputs[0].shape)
    moves = [step for step in steps if any(step)]
    is_box = all(step.count(1) == 1 == len(step) - step.count(0) for step in moves)
    return start if is_box and moves == sorted(moves, reverse=True) else None


def _iterations_of(x: Symbol) -> int:
    """Return how many elements the kernel for `x` computes."""
    return x.inputs[1].size if x.kind is _WRITE else x.size


def _cost(x: Symbol) -> int:
    if x.kind is _MAP:
        return cost_of(x.detail)
    return {Kind.IOTA: 0, Kind.GATHER: CHEAP, Kind.FOLD: COSTLY_STEP}.get(x.kind, 8 * COSTLY_STEP)
