"""Static analyses of a program: aliasing, activity, dependence and the shapes of its results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._njit.program import WRITES, AliasSet, Block, LoopProgram, Op, Opcode, Value


def _control_flow_edges(op: Op) -> Iterator[tuple[Value, Value]]:
    """Yield the `(source, target)` pairs by which values flow into, around and out of a branch or loop."""
    if op.kind is Opcode.IF:
        for block in op.blocks:
            yield from zip(block.results, op.outputs, strict=True)
    elif op.kind is Opcode.LOOP:
        (body,) = op.blocks
        for sources in (op.inputs, body.results):
            for targets in (body.parameters, op.outputs):
                yield from zip(sources[1:], targets[1:], strict=True)


def _reachable(starts: Iterable[Any], edges: Iterable[tuple[Any, Any]]) -> set[Any]:
    successors: dict[Any, list[Any]] = {}
    for source, target in edges:
        successors.setdefault(source, []).append(target)
    found = set(pending := list(starts))
    while pending:
        new = set(successors.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def aliases(block: Block, pointers: Iterable[Value]) -> set[Value]:
    """Return `pointers`, together with every pointer within `block` that may be one of them."""
    return _reachable(
        pointers, (pair for op in block.walk() for pair in _control_flow_edges(op) if pair[0].alias_set)
    )


def written(program: LoopProgram) -> dict[int, str]:
    """Return the positions of the buffers that `program` may write to, each with a source line that does."""
    writes = {pointer: op.location for op in program.body.walk() for pointer in op.writes}
    alias_sets = {pointer.alias_set for pointer in writes}
    reached = {
        k: aliases(program.body, [x]) for k, x in enumerate(program.buffers) if x.alias_set in alias_sets
    }
    return {k: location for k, own in reached.items() for x, location in writes.items() if x in own}


def varied(program: LoopProgram, positions: Sequence[int]) -> set[Value | AliasSet]:
    """Activity analysis: return what depends differentiably on the buffers at `positions`.

    The set holds float values, and the alias sets of float buffers. Tapenade calls these "varied". Those that
    reach no result are left to dead code elimination.
    """

    def edges() -> Iterator[tuple[Any, Any]]:
        for op in program.body.walk():
            if op.kind is Opcode.COMPUTE and op.outputs[0].dtype.kind == "f":
                yield from (
                    (x, op.outputs[0]) for k, x in enumerate(op.inputs) if op.detail.has_derivative(k)
                )
            elif op.kind is Opcode.LOAD:
                yield op.inputs[0].alias_set, op.outputs[0]
            elif op.kind in WRITES:
                yield op.inputs[2], op.inputs[0].alias_set
            elif op.kind is Opcode.PRODUCT:
                yield from ((x.alias_set, op.writes[0].alias_set) for x in op.reads)
            yield from _control_flow_edges(op)

    return _reachable([program.buffers[k].alias_set for k in positions], edges())


def depending(block: Block, source: Value) -> set[Any]:
    """Return the values within `block` that are computed from `source`, directly or through memory."""

    def edges() -> Iterator[tuple[Any, Any]]:
        for op in block.walk():
            targets = [*op.outputs, *(x.alias_set for x in op.writes if block.holds(x))]
            yield from ((x.alias_set or x, y) for x in op.inputs for y in targets)
            yield from _control_flow_edges(op)

    return _reachable([source], edges())


def result_shapes(program: LoopProgram, numbers: Sequence[Any]) -> list[Shape] | None:
    """Return the results' shapes for these scalar arguments, or None if one depends on a buffer."""
    known = {x: x.dtype.type(number) for x, number in zip(program.numbers, numbers, strict=True)}
    _propagate(program.body, known)
    shapes = [[_number(x, known) for x in result.shape] for result in program.results]
    if any(size is None for shape in shapes for size in shape):
        return None
    return [tuple(max(0, int(size)) for size in shape) for shape in shapes]


def _number(x: Value, known: dict[Value, Any]) -> Any:
    return known.get(x) if x.constant is None else x.constant


def _propagate(block: Block, known: dict[Value, Any]) -> list[Any]:
    """Propagate constants through `block`, and return its results, with None for each that is unknown.

    The analysis is optimistic: a carried value is assumed constant until an iteration changes it.
    """
    for op in block.ops:
        given = [_number(x, known) for x in op.inputs]
        found: list[Any] = [None] * len(op.outputs)
        if op.kind is Opcode.COMPUTE and None not in given and (op.detail.ufunc or op.detail.name == "cast"):
            compute = op.detail.ufunc or np.asarray
            found = [quiet().run(lambda: np.asarray(compute(*given)).astype(op.outputs[0].dtype)[()])]  # noqa: B023
        elif op.kind is Opcode.IF:
            sides = op.blocks if given[0] is None else [op.blocks[not given[0]]] * 2
            found = [*map(_common, *(_propagate(side, known) for side in sides))]
        elif op.kind is Opcode.LOOP:
            (body,), carried, before = op.blocks, given[1:], None
            while before is None or carried.count(None) != before.count(None):
                known |= zip(body.parameters[1:], before := carried, strict=True)
                carried = [*map(_common, carried, _propagate(body, known)[1:])]
            found = [None, *carried]
        known |= zip(op.outputs, found, strict=True)
    return [_number(x, known) for x in block.results]


def _common(a: Any, b: Any) -> Any:
    return a if a is not None and b is not None and a.tobytes() == b.tobytes() else None
