"""The syntax of the functions that are compiled."""

from __future__ import annotations

import ast
import functools
import linecache
from typing import Any


def definition(function: Any) -> ast.FunctionDef:
    """A generated function has its text as the attribute `source`."""
    if hasattr(function, "source"):
        return ast.parse(function.source).body[0]
    return _definitions(function.__code__.co_filename)[function.__code__.co_firstlineno]


def assigned(statements: list[Any]) -> set[str]:
    """The names that they bind, at any depth."""
    names, nodes = set(), list(statements)
    for node in nodes:  # which grows meanwhile, by statements and their targets alone
        if isinstance(node, ast.Name):
            names.add(node.id)
        for field in ("body", "orelse", "targets", "elts"):
            nodes += getattr(node, field, ())
        if hasattr(node, "target"):
            nodes.append(node.target)
    return names


@functools.cache
def _definitions(file: str) -> dict[int, ast.FunctionDef]:
    """By their first lines."""
    nodes: list[Any] = [ast.parse("".join(linecache.getlines(file)))]
    for node in nodes:  # which grows meanwhile, by statements alone
        nodes += [*getattr(node, "body", ()), *getattr(node, "orelse", ())]
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    return {min([node.lineno, *(x.lineno for x in node.decorator_list)]): node for node in functions}
