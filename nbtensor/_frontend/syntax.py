"""What the front ends read from a loop's syntax alone, before they interpret it."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence

MAX_UNROLLED_NODES = 1000  # the most AST nodes that unrolling a loop may produce, which bounds compile time
_NEED_CONSTANTS = {"comb", "factorial", "gamma", "perm"}  # `elementwise` calls these only in Python


def breaks(nodes: Sequence[ast.AST]) -> bool:
    """Return whether the loop whose body is `nodes` has a `break` of its own."""
    inner = (node for node in nodes if not isinstance(node, ast.For | ast.While))
    return any(isinstance(node, ast.Break) or breaks(list(ast.iter_child_nodes(node))) for node in inner)


def rebound_names(loop: ast.stmt, arrays: Collection[str]) -> list[str]:
    """Return the variables that `loop` rebinds. An operator such as `+=` does not rebind `arrays`."""
    updated = _augmented_targets([loop])
    targets = [x for x in ast.walk(loop) if isinstance(x, ast.Name) and type(x.ctx) is ast.Store]
    return [*dict.fromkeys(x.id for x in targets if not (x in updated and x.id in arrays))]


def is_read_outside(name: str, loop: ast.stmt, body: Sequence[ast.stmt]) -> bool:
    """Return whether the function whose `body` this is reads the variable `name` outside `loop`."""
    inside, updated = set(ast.walk(loop)), _augmented_targets(body)
    uses = (x for part in body for x in ast.walk(part) if isinstance(x, ast.Name) and x.id == name)
    return any(x not in inside and (type(x.ctx) is ast.Load or x in updated) for x in uses)


def _augmented_targets(statements: Sequence[ast.stmt]) -> set[ast.expr]:
    return {x.target for part in statements for x in ast.walk(part) if isinstance(x, ast.AugAssign)}


def is_cheap_to_unroll(loop: ast.For, max_iterations: int) -> bool:
    """Return whether `loop` stays small if it, and each loop within it, is unrolled `max_iterations` times.

    Only calls of a few built-ins are allowed, since any other is inlined and could hide much more code.
    """
    parts = [x for statement in loop.body for x in ast.walk(statement)]
    if breaks(loop.body) or any(isinstance(x, ast.While) for x in parts):
        return False
    calls = {x.func.id for x in parts if isinstance(x, ast.Call) and isinstance(x.func, ast.Name)}
    loops = sum(isinstance(x, ast.For) for x in parts)
    return (
        calls <= {"abs", "len", "max", "min", "range"}
        and len(parts) * max_iterations ** (loops + 1) <= MAX_UNROLLED_NODES
    )


def needs_unrolling(loop: ast.For) -> bool:
    """Return whether the loop uses one of its variables as an index, or where a constant is needed."""
    keys: list[ast.AST] = [node.slice for node in ast.walk(loop) if isinstance(node, ast.Subscript)]
    keys += [
        node
        for node in ast.walk(loop)
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _NEED_CONSTANTS
    ]
    targets = {
        node.id for node in ast.walk(loop) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store
    }
    return any(isinstance(node, ast.Name) and node.id in targets for key in keys for node in ast.walk(key))
