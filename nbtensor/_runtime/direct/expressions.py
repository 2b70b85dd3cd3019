"""Translating expressions to LLVM IR. Every call is inlined, and constants stay Python values.

A list comprehension over a constant range gives a tuple, whose items can stay in registers.
"""

from __future__ import annotations

import ast
import builtins
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base.dtypes import bool_, uint8
from nbtensor._runtime.direct import complex_numbers
from nbtensor._runtime.direct.builtins import NoVectorForm
from nbtensor._runtime.direct.emitter import Emitter, Register, dtype_of, lanes_of
from nbtensor._runtime.direct.joins import Join, Variables
from nbtensor._runtime.jit import ByKind, Jitable

_OPERATORS: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("+", operator.add), ast.Sub: ("-", operator.sub), ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv), ast.FloorDiv: ("//", operator.floordiv), ast.Mod: ("%", operator.mod),
    ast.Pow: ("**", operator.pow), ast.LShift: ("<<", operator.lshift), ast.RShift: (">>", operator.rshift),
    ast.BitAnd: ("&", operator.and_), ast.BitOr: ("|", operator.or_), ast.BitXor: ("^", operator.xor),
    ast.Eq: ("==", operator.eq), ast.NotEq: ("!=", operator.ne), ast.Lt: ("<", operator.lt),
    ast.LtE: ("<=", operator.le), ast.Gt: (">", operator.gt), ast.GtE: (">=", operator.ge),
}  # fmt: skip


class Expressions:
    """Translates the expressions in one inlined call of `function`. A subclass adds statements and `run`."""

    def __init__(self, e: Emitter, function: Any) -> None:
        self.e, self.function = e, function
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self.variables: Variables = {name: cell.cell_contents for name, cell in cells}

    def run(self, arguments: Sequence[Any]) -> Any:
        raise NotImplementedError

    def _visit(self, node: ast.AST) -> Any:
        if (visit := getattr(self, f"_{type(node).__name__}", None)) is None:
            raise TypeError(
                f"a kernel does not support the syntax `{ast.unparse(node)}`; write it another way"
            )
        return visit(node)

    def _test(self, node: ast.expr) -> Any:
        """Translate a condition, to a bool register or to a Python bool if it is constant."""
        if isinstance(node, ast.BoolOp):
            return self._logical(node.op, node.values, self._test)
        return self._truth(self._visit(node))

    def _truth(self, value: Any) -> Any:
        if lanes_of(value) > 1:
            raise NoVectorForm
        return self.e.cast(value, bool_) if isinstance(value, Register) else bool(value)

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(map(self._visit, node.elts))

    def _ListComp(self, node: Any) -> Any:
        (loop,), outer, items = node.generators, self.variables, []
        if loop.ifs:
            raise TypeError(f"a comprehension in a kernel cannot have an `if`, as `{ast.unparse(node)}` does")
        for number in range(*map(self._visit, loop.iter.args)):
            self.variables = outer | {loop.target.id: number}
            items.append(self._visit(node.elt))
        self.variables = outer
        return tuple(items)

    def _Name(self, node: ast.Name) -> Any:
        if node.id in self.variables:
            return self.variables[node.id]
        if node.id in (code := self.function.__code__).co_varnames or node.id in code.co_cellvars:
            raise TypeError(
                f"`{node.id}` is not set on every path to this line, or its types on them do not match; "
                "give it a value before the loop or branch"
            )
        scope = self.function.__globals__
        return scope[node.id] if node.id in scope else getattr(builtins, node.id)

    def _Attribute(self, node: ast.Attribute) -> Any:
        if isinstance(owner := self._visit(node.value), Register):
            parts = self.e.parts(owner) if owner.dtype.kind == "c" else (owner, self.e.cast(0, owner.dtype))
            return parts[("real", "imag").index(node.attr)]
        return getattr(owner, node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        items, key = self._visit(node.value), self._visit(node.slice)
        return self.e.read(items, key) if isinstance(items, Register) else items[key]

    def _Call(self, node: ast.Call) -> Any:
        if node.keywords:
            raise TypeError(f"`{ast.unparse(node)}` has a keyword argument; in a kernel, pass it by position")
        return self._call(self._visit(node.func), [self._visit(x) for x in node.args])

    def _call(self, function: Any, arguments: Sequence[Any]) -> Any:
        e = self.e
        if isinstance(function, type) and issubclass(function, np.generic):
            (value,) = arguments
            return e.cast(value, np.dtype(function))
        if isinstance(function, type) and issubclass(function, tuple):
            return function(*arguments)
        if function is abs and dtype_of(arguments[0]).kind == "c":
            function = complex_numbers.absolute
        if isinstance(function, ByKind):
            function = function.versions[dtype_of(arguments[0]).kind]
        start = len(e.lines)
        try:
            if isinstance(function, Jitable):
                return type(self)(e, function.function).run(arguments)
            return e.builtins[function](e, *arguments)
        except NoVectorForm:
            del e.lines[start:]
            return self._scalarize(function, arguments)

    def _scalarize(self, function: Any, arguments: Sequence[Any]) -> Any:
        """Scalarize a call: spill the vector arguments to the stack, and loop over their lanes."""
        e = self.e

        def spill(x: Register) -> Register:
            e.store(place := e.on_stack(x := e.cast(x, uint8) if x.dtype == bool_ else x), x)
            return place

        width = lanes_of(*arguments)
        places = {k: spill(x) for k, x in enumerate(arguments) if lanes_of(x) > 1}
        with e.counted_loop(width) as lane:
            own = list(arguments)
            for k, place in places.items():
                own[k] = e.cast(e.load(e.advance(place, lane), e.cast(0, place.dtype)), arguments[k].dtype)
            result = self._call(function, own)
            results = []
            for x in result if isinstance(result, tuple) else [result]:
                model = e.cast(0, uint8 if dtype_of(x) == bool_ else dtype_of(x), width)
                results.append((place := e.on_stack(model), model, dtype_of(x)))
                e.store(e.advance(place, lane), e.cast(x, model.dtype))
        vectors = tuple(e.cast(e.load(place, model), dtype) for place, model, dtype in results)
        return vectors if isinstance(result, tuple) else vectors[0]

    def _operate(self, op: ast.AST, a: Any, b: Any) -> Any:
        symbol, function = _OPERATORS[type(op)]
        typed = (Register, np.generic) if self.e.infers_types else Register  # NumPy promotes by other rules
        if not isinstance(a, typed) and not isinstance(b, typed):
            return function(a, b)
        if "c" in (dtype_of(a).kind, dtype_of(b).kind):
            operands = self.e.cast_all(np.promote_types(dtype_of(a), dtype_of(b)), a, b)
            return self._call(complex_numbers.OPERATORS[symbol], operands)
        if symbol == "**":
            if self.e.infers_types and dtype_of(b).kind != "f":
                raise TypeError(
                    f"`**` in a kernel needs a float exponent, not {dtype_of(b)}; write it as a product"
                )
            return self._call(math.pow, [a, b])
        return (self.e.compare if isinstance(op, ast.cmpop) else self.e.binary)(symbol, a, b)

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self._operate(node.op, self._visit(node.left), self._visit(node.right))

    def _Compare(self, node: ast.Compare) -> Any:
        def compare_from(left: Any, k: int) -> Any:
            holds = self._operate(node.ops[k], left, right := self._visit(node.comparators[k]))
            if k + 1 == len(node.ops):
                return holds
            return self._conditional(
                self._truth(holds), lambda: compare_from(right, k + 1), lambda: False, True
            )

        return compare_from(self._visit(node.left), 0)

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        x, kind = self._visit(node.operand), type(node.op)
        if kind is ast.UAdd:
            raise TypeError(
                f"a kernel does not support the unary plus in `{ast.unparse(node)}`; leave it out"
            )
        if not isinstance(x, Register):
            if kind is ast.USub:
                return -x
            return ~x if kind is ast.Invert else not x
        if kind is ast.USub:
            return self._call(complex_numbers.negative, [x]) if x.dtype.kind == "c" else self.e.negative(x)
        return self.e.invert(self.e.cast(x, bool_) if kind is ast.Not else x)

    def _IfExp(self, node: ast.IfExp) -> Any:
        arms = lambda: self._visit(node.body), lambda: self._visit(node.orelse)
        return self._conditional(self._test(node.test), *arms, self.e.infers_types)

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        return self._logical(node.op, node.values, self._visit)

    def _logical(self, op: ast.boolop, nodes: list[ast.expr], operand: Callable[[ast.expr], Any]) -> Any:
        """Translate a short-circuiting `and` or `or`. `operand` translates each of `nodes`."""
        first = operand(nodes[0])
        if len(nodes) == 1:
            return first
        arms = lambda: first, lambda: self._logical(op, nodes[1:], operand)
        then, otherwise = arms if isinstance(op, ast.Or) else arms[::-1]
        return self._conditional(self._truth(first), then, otherwise, True)

    def _conditional(
        self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any], promotes: bool
    ) -> Any:
        """Emit `then() if condition else otherwise()`. A constant condition emits only one branch."""
        if not isinstance(condition, Register):
            return then() if condition else otherwise()
        second, end = self.e.label(), Join(self.e)
        self.e.branch(condition, second)
        end.jump({"": then()})
        self.e.start(second)
        end.jump({"": otherwise()})
        return self._result(end, promotes)

    def _result(self, join: Join, promotes: bool) -> Any:
        """Close `join`, and return the merged value that its paths stored under the name ""."""
        result = join.close(promotes)
        if result == {}:
            raise TypeError(
                "the branches give values with no common type, such as a number and a pointer; "
                "make them give the same type"
            )
        return result and result[""]
