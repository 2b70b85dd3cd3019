"""Decorators and type aliases for compiled code.

They let kernel modules load without importing a compiler.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

Scalar: TypeAlias = Any
"""A machine number in compiled code. Its type is fixed when the caller is compiled."""

Pointer: TypeAlias = Any
"""A typed address in compiled code. `p[i]` reads and writes, with no bounds check or wrap-around."""

ConstPointer: TypeAlias = Any
"""A `Pointer` through which a kernel only reads. Recording a launch for `fuse` relies on that."""

Function: TypeAlias = Callable[..., Any]


class CompiledOnly:
    """Something that compiled code calls, and that Python cannot."""

    def __call__(self, *arguments: Any) -> NoReturn:
        name = getattr(self, "__name__", "this function")
        raise TypeError(f"`{name}` cannot be called from Python; call it from a kernel")


class Jitable(CompiledOnly):
    def __init__(self, function: Function) -> None:
        self.function = function
        functools.update_wrapper(self, function)


class Intrinsic(CompiledOnly):
    def __init__(self, declaration: Function) -> None:
        self.name = declaration.__name__
        functools.update_wrapper(self, declaration)


class ByKind(CompiledOnly):
    def __init__(self, versions: dict[str, Function]) -> None:
        self.versions = {kind: function for kinds, function in versions.items() for kind in kinds}


def jitable(function: Function) -> Function:
    """Mark a function that is compiled, and inlined, wherever a kernel calls it."""
    return Jitable(function)


def intrinsic(declaration: Function) -> Function:
    """Declare a function that each compiler implements in its table of builtins, under the same name."""
    return Intrinsic(declaration)


def by_kind(**versions: Function) -> Function:
    """Choose among jitable functions by the dtype kind of the first argument: `f=..., iub=...`."""
    return ByKind(versions)
