"""The graph's one form of control flow, the while loop, and dead code elimination through it.

A scan is a loop with a counter, and a branch is a loop that runs at most once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Literal, TypeAlias

from nbtensor._base.dtypes import bool_, int64
from nbtensor._base.windows import Window
from nbtensor._graph import writes
from nbtensor._graph.builder import Builder
from nbtensor._graph.symbols import BodyScope, Call, Kind, Loop, Symbol, ancestors, loop_of

# How often a body runs, which decides which of its loop-invariant ops can be hoisted safely and profitably.
TripCount: TypeAlias = Literal["at least once", "any number", "at most once"]

_NO_INPUTS = (Kind.CONSTANT, Kind.EMPTY, Kind.IOTA)


def captured_by(scope: BodyScope, roots: Sequence[Symbol], runs: TripCount) -> list[Symbol]:
    """Return the dense symbols that a body reads from outside, after its loop invariants are hoisted."""
    inner: set[Symbol] = set()
    free: set[Symbol] = set()  # views and constants, which cost nothing to rebuild inside
    reads = dict.fromkeys(roots)
    symbols = ancestors(roots, lambda x: x.number < scope.start and x.kind is not Kind.VIEW)
    for x in symbols:
        if x.kind in _NO_INPUTS or (x.kind is Kind.VIEW and x.inputs[0] not in inner):
            free.add(x)
        elif x.number > scope.start and (
            x.scope is scope or not inner.isdisjoint(x.inputs) or _stays_inside(x, runs)
        ):
            inner.add(x)
            reads |= dict.fromkeys(x.inputs)
    reads |= {x.inputs[0]: None for x in reads if x in free and x.inputs}
    return [x for x in reads if x not in inner and x not in free]


def _stays_inside(x: Symbol, runs: TripCount) -> bool:
    """Whether a loop-invariant symbol must not be hoisted.

    Nothing leaves a branch, a call that may raise leaves only a loop that runs at least once, and a large
    broadcast would need memory outside.
    """
    if x.kind is Kind.INPUT:  # it is made at its tensor's first use, which may be in the body
        return False
    if x.kind is Kind.CALL:
        return runs == "at most once" or (x.detail.may_raise and runs != "at least once")
    return runs == "at most once" or x.size > x.source_size


def repeat(
    graph: Builder,
    firsts: Sequence[Symbol],
    step: Callable[[list[Symbol]], Sequence[Symbol]],
    runs: TripCount,
) -> list[Symbol]:
    """Add a while loop, and return its final carry.

    The carry starts as `firsts`, and `step` traces one iteration. The loop ends when the first carried value
    is false.
    """
    firsts, name = [*map(graph.copy, firsts)], graph.name
    with graph.scoped(name) as scope:
        parameters = [graph.parameter(x.shape, x.dtype, x.device) for x in firsts]
        nexts = [*map(graph.copy, step(list(parameters)))]
    captured = captured_by(scope, [*nexts, *scope.effects], runs)
    graph.name = name
    loop = Loop((*parameters, *captured), tuple(nexts), tuple(scope.effects))
    call = graph.track_effect(
        graph.new(Kind.CALL, (), bool_, firsts[0].device, [*firsts, *captured], _call(loop))
    )
    return [graph.new(Kind.RESULT, x.shape, x.dtype, x.device, [call], k) for k, x in enumerate(firsts)]


def _call(loop: Loop) -> Call:
    """Wrap `loop` as a call. Any loop may raise, if only KeyboardInterrupt."""
    return Call(loop, has_effect=bool(loop.effects), may_raise=True)


def scan(
    graph: Builder,
    length: int,
    firsts: Sequence[Symbol],
    stacks: Sequence[Symbol],
    step: Callable[[list[Symbol]], Sequence[Symbol]],
    templates: Sequence[Symbol],
    reverse: bool = False,
    history: bool = False,
) -> list[Symbol]:
    """Add a loop of `length` iterations over the leading axis of `stacks`.

    `step` takes the carry and a slice of each stack. It returns the next carry, and then one output with the
    shape and dtype of each of `templates`.

    The result is the final carry, and then each output stacked. With `history`, a stack of each carried
    value, as it was before each iteration, comes between those two.
    """
    templates = [*firsts, *templates] if history else templates
    outs = [graph.new(Kind.EMPTY, (length, *x.shape), x.dtype, x.device) for x in templates]
    if not length:
        return [*firsts, *outs]
    count, device = len(firsts), next((x.device for x in (*firsts, *stacks, *templates)), "cpu")
    start, stop = (length - 1, -1) if reverse else (0, length)

    def iteration(state: list[Symbol]) -> list[Symbol]:
        index, carried, outs = state[1], state[2 : 2 + count], state[2 + count :]

        def stack(values: Sequence[Symbol], start: int) -> None:
            name, graph.name = graph.name, ""
            for k, x in enumerate(values, start):
                outs[k] = writes.write(
                    graph, outs[k], Window.whole(outs[k].shape), x, 0, [index], False, in_bounds=True
                )
            graph.name = name

        stack(carried if history else [], 0)  # before the step, so that it may overwrite them
        stepped = step([*carried, *(graph.gather(x, 0, [index], in_bounds=True) for x in stacks)])
        stack(stepped[count:], count if history else 0)
        graph.name = ""
        following = graph.map_expression("x - 1" if reverse else "x + 1", int64, index)
        more = graph.map_expression("x != y", bool_, following, graph.number(stop, int64, device))
        return [more, following, *stepped[:count], *outs]

    counters = graph.number(True, bool_, device), graph.number(start, int64, device)
    return repeat(graph, [*counters, *firsts, *outs], iteration, "at least once")[2:]


def prune(graph: Builder, roots: Sequence[Symbol]) -> tuple[Builder, list[Symbol]]:
    """Return a graph with the same `roots` and effects, whose loops carry only values that are used."""
    symbols, results = _live_symbols([*roots, *graph.effects], ())
    if not results:
        return graph, list(roots)
    return (fresh := Builder()), _copy_live(fresh, symbols, results, {}, roots)


def body_of(loop: Loop, inputs: Sequence[Symbol]) -> tuple[Builder, list[Symbol]]:
    """Return the loop's body as a pruned graph of its own over `inputs`, and its next carry there."""
    given = dict(zip(loop.parameters, inputs, strict=True))
    symbols, results = _live_symbols([*loop.nexts, *loop.effects], given)
    return (fresh := Builder()), _copy_live(fresh, symbols, results, given, loop.nexts)


def _live_symbols(
    roots: Sequence[Symbol], given: Collection[Symbol]
) -> tuple[list[Symbol], dict[Symbol, set[int]]]:
    """Return the live symbols behind `roots`, in order, and the live results of each loop among them."""
    live, results = set(roots), dict[Symbol, set[int]]()
    symbols = ancestors(roots, given.__contains__)
    for x in reversed(symbols):
        if x not in live or x in given:
            continue
        if (loop := loop_of(x)) is not None:
            live.update(x.inputs[k] for k in _used_parameters(loop, frozenset(results.setdefault(x, set()))))
        else:
            live.update(x.inputs)
        if x.kind is Kind.RESULT and loop_of(x.inputs[0]):
            results.setdefault(x.inputs[0], set()).add(x.detail)
    return [x for x in symbols if x in live], results


_uses: weakref.WeakKeyDictionary[Loop, dict[frozenset[int], list[int]]] = weakref.WeakKeyDictionary()


def _used_parameters(loop: Loop, results: frozenset[int]) -> list[int]:
    """Return the positions of the parameters that affect the condition, an effect, or one of `results`."""
    known = _uses.setdefault(loop, {})
    if results not in known:
        used, before, given = {0, *results}, set[int](), set(loop.parameters)
        while used != before:
            roots = [*(x for k, x in enumerate(loop.nexts) if k in used - before), *loop.effects]
            live = set(_live_symbols(roots, given)[0])
            before, used = used, used | {k for k, x in enumerate(loop.parameters) if x in live}
        known[results] = sorted(used)
    return known[results]


def _copy_live(
    graph: Builder, symbols: Sequence[Symbol], results: dict[Symbol, set[int]], given: dict[Symbol, Symbol],
    roots: Sequence[Symbol],
) -> list[Symbol]:  # fmt: skip
    """Copy `symbols` into `graph`, narrowing each loop to its live `results`. Returns the new `roots`."""
    copies, places = dict(given), dict[Symbol, list[int]]()
    for x in symbols:
        if x in given or x.kind is Kind.INPUT:
            copies.setdefault(x, x)
        elif x.scope is not None and not given:
            raise x.scope.escape()
        elif (loop := loop_of(x)) is not None:
            used = places[x] = _used_parameters(loop, frozenset(results[x]))
            nexts = tuple(loop.nexts[k] for k in used if k < len(loop.nexts))
            narrow = Loop(tuple(loop.parameters[k] for k in used), nexts, loop.effects)
            copies[x] = graph.rebuild(x, [copies[x.inputs[k]] for k in used], _call(narrow))
        else:
            place = (
                places[x.inputs[0]].index(x.detail)
                if x.kind is Kind.RESULT and x.inputs[0] in places
                else None
            )
            copies[x] = graph.rebuild(x, [copies[source] for source in x.inputs], place)
    return [copies[x] for x in roots]
