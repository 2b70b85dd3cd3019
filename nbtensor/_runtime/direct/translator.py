"""From the syntax of a function to LLVM IR. Each call is inlined, and constants stay Python values.

A variable keeps the type that it had before a loop or a branch, and one that is first set within does not
outlive it. A list comprehension over a constant range gives a tuple, whose items can stay in registers.
A named tuple can be made and passed on, but no loop or branch may give its variable another.
"""

from __future__ import annotations

import ast
import builtins
import functools
import linecache
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.dtypes import bool_, int64, uint8
from nbtensor._runtime.direct import complex_numbers
from nbtensor._runtime.direct.builtins import Divergent
from nbtensor._runtime.direct.emitter import Emitter, Register, dtype_of, lanes_of
from nbtensor._runtime.hints import rare_range, unrolled_range
from nbtensor._runtime.jit import ByKind, Function, Jitable

_OPERATORS: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("+", operator.add), ast.Sub: ("-", operator.sub), ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv), ast.FloorDiv: ("//", operator.floordiv), ast.Mod: ("%", operator.mod),
    ast.Pow: ("**", operator.pow), ast.LShift: ("<<", operator.lshift), ast.RShift: (">>", operator.rshift),
    ast.BitAnd: ("&", operator.and_), ast.BitOr: ("|", operator.or_), ast.BitXor: ("^", operator.xor),
    ast.Eq: ("==", operator.eq), ast.NotEq: ("!=", operator.ne), ast.Lt: ("<", operator.lt),
    ast.LtE: ("<=", operator.le), ast.Gt: (">", operator.gt), ast.GtE: (">=", operator.ge),
}  # fmt: skip
_UNROLLED = '!{!"llvm.loop.unroll.full"}'
_ROLLED = '!{!"llvm.loop.unroll.disable"}, !{!"llvm.loop.vectorize.enable", i1 false}'


class _Variable(NamedTuple):
    """A value on the stack, which loops and branches may change."""

    place: Register
    model: Register


def _is_spilled(value: Any) -> bool:
    return isinstance(value, _Variable) or (type(value) is tuple and any(map(_is_spilled, value)))


def translated(e: Emitter, function: Function, symbol: str) -> str:
    """The module in which `symbol` is `function`, on 64-bit integers."""
    parameters = [Register(f"%a{k}", int64) for k in range(function.__code__.co_argcount)]
    result = _Call(e, function).run(parameters)
    e.lines.append("ret void" if result is None else f"ret {e.cast(result, int64)}")
    return e.module(symbol, parameters, "void" if result is None else "i64")


def _called(e: Emitter, function: Any, arguments: Sequence[Any]) -> Any:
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
            return _Call(e, function.function).run(arguments)
        return e.builtins[function](e, *arguments)
    except Divergent:
        del e.lines[start:]
        return _lane_by_lane(e, function, arguments)


def _lane_by_lane(e: Emitter, function: Any, arguments: Sequence[Any]) -> Any:
    def spilled(x: Register) -> Register:
        e.store(place := e.on_stack(x := e.cast(x, uint8) if x.dtype == bool_ else x), x)
        return place

    width = lanes_of(*arguments)
    places = {k: spilled(x) for k, x in enumerate(arguments) if lanes_of(x) > 1}
    with e.counting(width) as lane:
        own = list(arguments)
        for k, place in places.items():
            own[k] = e.cast(e.load(e.advance(place, lane), e.cast(0, place.dtype)), arguments[k].dtype)
        found = _called(e, function, own)
        results = []
        for x in found if isinstance(found, tuple) else [found]:
            model = e.cast(0, uint8 if dtype_of(x) == bool_ else dtype_of(x), width)
            results.append((place := e.on_stack(model), model, dtype_of(x)))
            e.store(e.advance(place, lane), e.cast(x, model.dtype))
    vectors = tuple(e.cast(e.load(place, model), dtype) for place, model, dtype in results)
    return vectors if isinstance(found, tuple) else vectors[0]


class _Call:
    def __init__(self, e: Emitter, function: Any) -> None:
        self.e, self.function, self.definition = e, function, _definition(function)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self.variables: dict[str, Any] = {name: cell.cell_contents for name, cell in cells}
        self.loops: list[tuple[str, str]] = []  # where `continue` and `break` go
        self.depth = 0  # of branches and loops
        self.end: str | None = None  # where a `return` within those goes
        self.result: Any = None

    def run(self, arguments: Sequence[Any]) -> Any:
        self.variables |= zip((x.arg for x in self.definition.args.args), arguments, strict=True)
        self._block(self.definition.body)
        if self.end is not None:
            self.e.jump(self.end, self.end)
        return self._read(self.result)

    def _visit(self, node: ast.AST) -> Any:
        return getattr(self, f"_{type(node).__name__}")(node)

    def _block(self, statements: Sequence[ast.stmt]) -> bool:
        """Whether it surely returned."""
        return any(self._visit(statement) for statement in statements)

    # Variables

    def _spilled(self, value: Any) -> Any:
        if isinstance(value, _Variable) or value is None:
            return value
        if isinstance(value, tuple):
            return tuple(map(self._spilled, value))
        model = self.e.cast(value, dtype_of(value))
        self.e.store(place := self.e.on_stack(model), model)
        return _Variable(place, model)

    def _read(self, value: Any) -> Any:
        if isinstance(value, _Variable):
            return self.e.load(*value)
        return tuple(map(self._read, value)) if type(value) is tuple else value

    def _write(self, variable: Any, value: Any) -> None:
        if isinstance(variable, _Variable):
            if lanes_of(value) > variable.model.lanes:
                raise Divergent
            self.e.store(variable.place, self.e.cast(value, variable.model.dtype, variable.model.lanes))
        elif variable is not None:
            for part, item in zip(variable, value, strict=True):
                self._write(part, item)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple):
            for part, item in zip(target.elts, value, strict=True):
                self._assign(part, item)
        elif isinstance(target, ast.Subscript):
            p = self._visit(target.value)
            self.e.store(self.e.advance(p, self._visit(target.slice)), self.e.cast(value, p.dtype))
        elif _is_spilled(variable := self.variables.get(target.id)):  # type: ignore[attr-defined]
            self._write(variable, value)
        else:
            self.variables[target.id] = value  # type: ignore[attr-defined]

    def _nested(self, statements: Sequence[ast.stmt], /, **given: Any) -> None:
        outer, self.depth = self.variables, self.depth + 1
        self.variables = outer | given
        self._block(statements)
        self.variables, self.depth = outer, self.depth - 1

    def _spill_assigned(self, node: ast.stmt) -> None:
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and type(part.ctx) is ast.Store and part.id in self.variables:
                self.variables[part.id] = self._spilled(self.variables[part.id])

    def _test(self, node: ast.expr) -> Any:
        value = self._visit(node)
        if lanes_of(value) > 1:
            raise Divergent
        return self.e.cast(value, bool_) if isinstance(value, Register) else bool(value)

    # Statements

    def _Expr(self, node: ast.Expr) -> None:
        self._visit(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self._visit(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(node.target, self._operate(node.op, self._visit(node.target), self._visit(node.value)))

    def _Return(self, node: ast.Return) -> bool:
        value = node.value and self._visit(node.value)
        if self.end is None:
            self.result = self._spilled(value) if self.depth else value
            self.end = self.e.label() if self.depth else None
        else:
            self._write(self.result, value)
        if self.end is not None:
            self.e.jump(self.end)
        return True

    def _If(self, node: ast.If) -> bool:
        if not isinstance(condition := self._test(node.test), Register):
            return self._block(node.body if condition else node.orelse)
        self._spill_assigned(node)
        otherwise, end = self.e.label(), self.e.label()
        self.e.branch(condition, otherwise)
        self._nested(node.body)
        self.e.jump(end, otherwise)
        self._nested(node.orelse)
        self.e.jump(end, end)
        return False

    def _While(self, node: ast.While) -> None:
        self._spill_assigned(node)
        top, end = self.e.label(), self.e.label()
        self.e.jump(top, top)
        self.e.branch(self.e.cast(self._test(node.test), bool_), end)
        self._repeat(node.body, top, end, "")

    def _For(self, node: Any) -> None:
        """Over a range whose step is positive. On a GPU, constant bounds let arrays stay in registers."""
        bounds = [self._visit(x) for x in node.iter.args]
        if self._visit(node.iter.func) is unrolled_range:
            for number in range(*bounds):
                self.variables[node.target.id] = number
                self._block(node.body)
            return
        start, stop, step = [*([0, *bounds] if len(bounds) == 1 else bounds), 1][:3]
        self._spill_assigned(node)
        counter, top, end = self._spilled(self.e.cast(start, int64)), self.e.label(), self.e.label()
        self.e.jump(top, top)
        self.e.branch(self.e.compare("<", current := self._read(counter), stop), end)
        self._write(counter, self.e.binary("+", current, step))
        unrolls = self.e.triple.startswith("nvptx") and not any(isinstance(x, Register) for x in bounds)
        hints = _ROLLED if self._visit(node.iter.func) is rare_range else _UNROLLED * unrolls
        self._repeat(node.body, top, end, hints, **{node.target.id: current})

    def _repeat(self, body: Sequence[ast.stmt], top: str, end: str, hints: str, /, **given: Any) -> None:
        self.loops.append((top, end))
        self._nested(body, **given)
        self.loops.pop()
        self.e.jump(top, end, hints)

    def _Pass(self, _: ast.Pass) -> None:
        pass

    def _Continue(self, _: ast.Continue) -> None:
        self.e.jump(self.loops[-1][0])

    def _Break(self, _: ast.Break) -> None:
        self.e.jump(self.loops[-1][1])

    # Expressions

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(map(self._visit, node.elts))

    def _ListComp(self, node: Any) -> Any:
        (loop,), outer, items = node.generators, self.variables, []
        for number in range(*map(self._visit, loop.iter.args)):
            self.variables = outer | {loop.target.id: number}
            items.append(self._visit(node.elt))
        self.variables = outer
        return tuple(items)

    def _Name(self, node: ast.Name) -> Any:
        if node.id in self.variables:
            return self._read(self.variables[node.id])
        scope = self.function.__globals__
        return scope[node.id] if node.id in scope else getattr(builtins, node.id)

    def _Attribute(self, node: ast.Attribute) -> Any:
        if isinstance(owner := self._visit(node.value), Register):
            return self.e.parts(owner)[("real", "imag").index(node.attr)]
        return getattr(owner, node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        items, key = self._visit(node.value), self._visit(node.slice)
        if isinstance(items, Register):
            return self.e.load(self.e.advance(items, key), self.e.cast(0, items.dtype))
        return items[key]

    def _Call(self, node: ast.Call) -> Any:
        return _called(self.e, self._visit(node.func), [self._visit(x) for x in node.args])

    def _operate(self, op: ast.AST, a: Any, b: Any) -> Any:
        symbol, function = _OPERATORS[type(op)]
        if not isinstance(a, Register) and not isinstance(b, Register):
            return function(a, b)
        if "c" in (dtype_of(a).kind, dtype_of(b).kind):
            operands = self.e.alike(np.promote_types(dtype_of(a), dtype_of(b)), a, b)
            return _called(self.e, complex_numbers.OPERATORS[symbol], operands)
        if symbol == "**":
            return _called(self.e, math.pow, [a, b])
        return (self.e.compare if isinstance(op, ast.cmpop) else self.e.binary)(symbol, a, b)

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self._operate(node.op, self._visit(node.left), self._visit(node.right))

    def _Compare(self, node: ast.Compare) -> Any:
        (op,), (right,) = node.ops, node.comparators
        return self._operate(op, self._visit(node.left), self._visit(right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        x, kind = self._visit(node.operand), type(node.op)
        if not isinstance(x, Register):
            return -x if kind is ast.USub else ~x if kind is ast.Invert else not x
        if kind is ast.USub:
            return (
                _called(self.e, complex_numbers.negative, [x]) if x.dtype.kind == "c" else self.e.negative(x)
            )
        return self.e.invert(self.e.cast(x, bool_) if kind is ast.Not else x)

    def _IfExp(self, node: ast.IfExp) -> Any:
        return self._choice(self._test(node.test), lambda: self._visit(node.body), node.orelse)

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        """Its value is a truth."""
        first, *others = node.values
        rest = ast.BoolOp(node.op, others) if others[1:] else others[0]
        if isinstance(node.op, ast.Or):
            return self._choice(self._test(first), lambda: True, rest)
        return self._choice(self._test(first), lambda: self._test(rest), ast.Constant(False))

    def _choice(self, condition: Any, then: Callable[[], Any], otherwise: ast.expr) -> Any:
        if not isinstance(condition, Register):
            return then() if condition else self._visit(otherwise)
        second, end = self.e.label(), self.e.label()
        self.e.branch(condition, second)
        result = self._spilled(then())
        self.e.jump(end, second)
        self._write(result, self._visit(otherwise))
        self.e.jump(end, end)
        return self._read(result)


def _definition(function: Any) -> ast.FunctionDef:
    """A generated function has its text as the attribute `source`."""
    if hasattr(function, "source"):
        return ast.parse(function.source).body[0]
    return _definitions(function.__code__.co_filename)[function.__code__.co_firstlineno]


@functools.cache
def _definitions(file: str) -> dict[int, ast.FunctionDef]:
    """By their first lines."""
    nodes: list[Any] = [ast.parse("".join(linecache.getlines(file)))]
    for node in nodes:  # which grows meanwhile, by statements alone
        nodes += [*getattr(node, "body", ()), *getattr(node, "orelse", ())]
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    return {min([node.lineno, *(x.lineno for x in node.decorator_list)]): node for node in functions}
