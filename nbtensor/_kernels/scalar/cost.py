"""The cost model of scalar expressions, which guides fusion, task sizes and vectorization.

An expression costs as much as the most expensive operator or function in it. A function inherits the cost of
the functions that it calls, unless it declares its own with `@costs`. No op is named here.
"""

from __future__ import annotations

import ast
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from nbtensor._kernels.scalar.scope import scalar_scope
from nbtensor._runtime import intrinsics
from nbtensor._runtime.jit import CompiledOnly, Function, Jitable


class Cost(enum.IntEnum):
    TRIVIAL = 0  # an instruction or two, so a loop of these is bound by memory
    MODERATE = 1  # still cheaper to compute again than to store
    TRANSCENDENTAL = 2  # `exp`, or anything about as slow, whose result is worth storing


class ExpressionCost(NamedTuple):
    level: Cost
    divides: bool  # whether it has `/` or `//`
    vectorizes: bool  # whether LLVM is expected to vectorize a loop that holds it


_declared: dict[Function, Cost] = {
    intrinsics.like: Cost.TRIVIAL,
    intrinsics.select: Cost.TRIVIAL,
    intrinsics.polynomial: Cost.TRANSCENDENTAL,
}
_not_vectorized: set[Function] = set()

_OPERATORS = {ast.FloorDiv: Cost.MODERATE, ast.Mod: Cost.MODERATE, ast.Pow: Cost.TRANSCENDENTAL}
# The functions of `math` that are machine instructions. The others call the C library.
_INSTRUCTIONS = {"copysign": Cost.MODERATE, "sqrt": Cost.TRANSCENDENTAL}


def costs(level: Cost, *, vectorizes: bool = True) -> Callable[[Function], Function]:
    """Declare the cost of a compiled function, and whether a loop that calls it can be vectorized."""

    def declare(function: Function) -> Function:
        _declared[function] = level
        if not vectorizes:
            _not_vectorized.add(function)
        return function

    return declare


@functools.cache
def expression_cost(expression: str) -> ExpressionCost:
    scope, nodes = scalar_scope(), list(ast.walk(ast.parse(expression)))
    operators = {type(node.op) for node in nodes if isinstance(node, ast.BinOp)}
    callees = [node.func for node in nodes if isinstance(node, ast.Call)]
    levels = [_OPERATORS.get(operator, Cost.TRIVIAL) for operator in operators]
    levels += [_call_cost(callee, scope) for callee in callees]
    calls_library = (
        ast.Pow in operators
        or any(isinstance(callee, ast.Name) and scope.get(callee.id) in _not_vectorized for callee in callees)
        # This is cautious: the constants `math.inf` and `math.nan` count too.
        or any(_math_attribute(node) not in (None, *_INSTRUCTIONS) for node in nodes)
    )
    divides = ast.Div in operators or ast.FloorDiv in operators
    return ExpressionCost(max(levels, default=Cost.TRIVIAL), divides, not calls_library)


def _math_attribute(node: ast.AST) -> str | None:
    """Return "sin" for the syntax `math.sin`, and None for anything that is not from `math`."""
    is_math = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "math"
    return node.attr if is_math else None  # type: ignore[attr-defined]


def _call_cost(callee: ast.expr, scope: dict[str, Function]) -> Cost:
    if name := _math_attribute(callee):
        return _INSTRUCTIONS.get(name, Cost.TRANSCENDENTAL)
    if not isinstance(callee, ast.Name) or callee.id == "abs":  # the former is a cast, such as `np.int64`
        return Cost.TRIVIAL
    return _function_cost(scope.get(callee.id))


@functools.cache
def _function_cost(function: Any) -> Cost:
    if function in _declared:
        return _declared[function]
    if not isinstance(function, Jitable):
        return Cost.MODERATE
    body = function.function
    used = [body.__globals__.get(name) for name in body.__code__.co_names]
    callees = [x for x in used if isinstance(x, CompiledOnly) and x is not function]
    return max([Cost.MODERATE, *map(_function_cost, callees)])
