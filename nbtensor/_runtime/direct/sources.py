"""Finding and parsing the source of the functions that are compiled."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import re
from typing import Any


def definition(function: Any) -> ast.FunctionDef:
    """The syntax tree of `function`. A generated function carries its text in the attribute `source`."""
    if hasattr(function, "source"):
        return ast.parse(function.source).body[0]
    return _parse_function(function.__code__.co_filename, function.__code__.co_firstlineno)


def assigned_names(statements: list[Any]) -> set[str]:
    """The names that `statements` bind, at any depth."""
    names, nodes = set(), list(statements)
    for node in nodes:  # a worklist, which grows by nested statements and assignment targets only
        if isinstance(node, ast.Name):
            names.add(node.id)
        for field in ("body", "orelse", "targets", "elts"):
            nodes += getattr(node, field, ())
        if hasattr(node, "target"):
            nodes.append(node.target)
    return names


@functools.cache
def _parse_function(file: str, number: int) -> Any:
    """Parse only the function that starts at line `number`.

    Parsing its whole file would take as long as translating the function.
    """
    first, *rest = linecache.getlines(file)[number - 1 :]
    margin = len(first) - len(first.lstrip())
    header = next(k for k, line in enumerate([first, *rest]) if line.startswith("def ", margin))
    is_inside = re.compile(rf" {{{margin + 1}}}|\s*($|#|\))").match
    text = "".join([first, *rest[:header], *itertools.takewhile(is_inside, rest[header:])])
    # Blank lines keep the numbering, and an `if` lets a nested function keep its indentation.
    nested: Any = ast.parse("\n" * (number - 2) + ("if True:\n" if margin else "\n") + text).body[0]
    return nested.body[0] if margin else nested
