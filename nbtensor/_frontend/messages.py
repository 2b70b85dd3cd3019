"""The parts of error messages that the front ends share, for code that they cannot compile."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_COMPREHENSION = "write a `for` loop in place of the comprehension"
_INNER_DEFINITION = "define it outside this function, and pass it the values that it needs"
_ADVICE: dict[type, str] = {
    ast.ListComp: _COMPREHENSION,
    ast.SetComp: _COMPREHENSION,
    ast.DictComp: _COMPREHENSION,
    ast.GeneratorExp: _COMPREHENSION,
    ast.FunctionDef: _INNER_DEFINITION,
    ast.Lambda: _INNER_DEFINITION,
    ast.List: "use a tuple",
    ast.Set: "use a tuple",
    ast.Dict: "use a tuple or a named tuple",
    ast.Try: "test for the failure with `if`",
    ast.Match: "use `if` and `elif`",
    ast.Import: "move the import out of the function",
    ast.ImportFrom: "move the import out of the function",
    ast.Global: "return the new value",
    ast.Nonlocal: "return the new value",
    ast.Raise: "return NaN, or check the arguments before the call",
    ast.Assert: "check the arguments before the call",
}


def unsupported_syntax(node: ast.AST, default_advice: str) -> str:
    """Return the message for a statement or an expression that an interpreter has no method for."""
    text = textwrap.shorten(ast.unparse(node).splitlines()[0], 50, placeholder=" ...")
    return f"`{text}` cannot be compiled; {_ADVICE.get(type(node), default_advice)}"


def check_arguments(
    name: str, implementation: Callable[..., Any], values: Sequence[Any], options: Mapping[str, Any]
) -> None:
    """Raise TypeError unless `implementation`, which stands for the function `name`, takes the arguments."""
    signature = inspect.signature(implementation)
    try:
        signature.bind(*values, **options)
    except TypeError as error:
        bare = inspect.Signature([x.replace(annotation=x.empty) for x in signature.parameters.values()])
        raise TypeError(f"{name} can be compiled only as {name}{bare}: {error}") from None


def type_name(value: Any) -> str:
    """Return the type of a Python object with its article, such as "an int"."""
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def unassigned(name: str) -> str:
    """Return the message for a local variable that is read before it has a value."""
    return f"`{name}` has no value here; assign it before the branch or loop, so that every path does"
