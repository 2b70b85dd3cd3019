"""Translating the statements of a function to LLVM IR.

With the emitter's `infers_types`, variables have the types that Numba would give them: an assignment sets the
type, and where paths meet the types are promoted. Otherwise a variable keeps the type that it had before a
loop or a branch, and one that is first set inside is not set afterwards. Nor is a loop's counter, either way.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base.dtypes import DType, bool_, int32, int64, uint64
from nbtensor._runtime.direct.builtins import NoVectorForm
from nbtensor._runtime.direct.emitter import Emitter, Register, dtype_of, lanes_of
from nbtensor._runtime.direct.expressions import Expressions
from nbtensor._runtime.direct.joins import Join, Variables, cast_to_model, leaves, merge_models, model_of
from nbtensor._runtime.direct.sources import assigned_names, definition
from nbtensor._runtime.hints import rare_range, unrolled_range
from nbtensor._runtime.jit import Function

_FULL_UNROLL = '!{!"llvm.loop.unroll.full"}'
# Unrolling by a count that is known only at run time takes a third of a compile, and gains next to nothing.
_NO_RUNTIME_UNROLL = '!{!"llvm.loop.unroll.runtime.disable"}'
_NO_UNROLL = '!{!"llvm.loop.unroll.disable"}, !{!"llvm.loop.vectorize.enable", i1 false}'


def translate(e: Emitter, function: Function, symbol: str) -> str:
    """The text of an LLVM module that defines `function`, on 64-bit integers, as `symbol`."""
    parameters = [Register(f"%a{k}", int64) for k in range(function.__code__.co_argcount)]
    result = _InlinedCall(e, function).run(parameters)
    e.lines.append("ret void" if result is None else f"ret {e.cast(result, int64)}")
    return e.module(symbol, parameters, "void" if result is None else "i64")


class _InlinedCall(Expressions):
    """Translates one call. The method for a statement returns True if control never falls through it."""

    def __init__(self, e: Emitter, function: Any) -> None:
        super().__init__(e, function)
        self.fixed_types: Variables = {}  # the models of the variables that keep their types
        self.loops: list[tuple[Join, Join]] = []  # where `continue` and `break` go
        self.end = Join(e)

    def run(self, arguments: Sequence[Any]) -> Any:
        syntax, defaults = definition(self.function), self.function.__defaults__ or ()
        names = [x.arg for x in syntax.args.args]
        left_out = defaults[len(defaults) + len(arguments) - len(names) :]
        self.variables |= zip(names, (*arguments, *left_out), strict=True)
        if not self._block(syntax.body):
            self.end.jump({"": None})
        return self._result(self.end, self.e.infers_types)

    def _block(self, statements: Sequence[ast.stmt]) -> bool:
        for statement in statements:
            try:
                if self._visit(statement):
                    return True
            except Exception as error:
                error.add_note(f"compiling line {statement.lineno}, in {self.function.__qualname__}")
                raise
        return False

    # Variables

    def _assign(self, target: Any, value: Any) -> None:
        if isinstance(target, ast.Tuple):
            for part, item in zip(target.elts, value, strict=True):
                self._assign(part, item)
        elif isinstance(target, ast.Subscript):
            self.e.write(self._visit(target.value), self._visit(target.slice), value)
        elif target.id in self.fixed_types:
            model = self.fixed_types[target.id]
            if any(lanes_of(x) > lanes_of(m) for x, m in zip(leaves(value), leaves(model), strict=True)):
                raise NoVectorForm
            self.variables[target.id] = cast_to_model(self.e, value, model)
        else:
            self.variables[target.id] = value

    def _changed_in(self, node: ast.stmt) -> Variables:
        """The models of the variables that are set already, and that `node` may set again.

        Unless types are inferred, this also fixes their types from here on.
        """
        names = sorted(assigned_names([node]) & self.variables.keys())
        models = {name: model_of(self.variables[name]) for name in names}
        if not self.e.infers_types:
            self.fixed_types = models | self.fixed_types
        return models

    def _nested_block(
        self, statements: Sequence[ast.stmt], outer: Variables, end: Join, **given: Any
    ) -> None:
        fixed_types = self.fixed_types
        self.variables, self.fixed_types = (
            outer | given,
            {k: x for k, x in fixed_types.items() if k not in given},
        )
        if not self._block(statements):
            end.jump(self.variables)
        self.fixed_types = fixed_types

    def _resume(self, join: Join, outer: Variables) -> bool:
        """Continue after a loop or a branch. Return True if no path leaves it."""
        if (variables := join.close(self.e.infers_types)) is None:
            return True
        self.variables = (
            variables if self.e.infers_types else {k: x for k, x in variables.items() if k in outer}
        )
        return False

    # Statements

    def _Expr(self, node: ast.Expr) -> None:
        self._visit(node.value)

    def _Pass(self, _: ast.Pass) -> None:
        pass

    def _Assign(self, node: ast.Assign) -> None:
        value = self._visit(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._assign(node.target, self._visit(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Subscript):  # evaluate the pointer and the index only once
            p, index = self._visit(node.target.value), self._visit(node.target.slice)
            self.e.write(p, index, self._operate(node.op, self.e.read(p, index), self._visit(node.value)))
        else:
            value = self._operate(node.op, self._visit(node.target), self._visit(node.value))
            self._assign(node.target, value)

    def _Return(self, node: ast.Return) -> bool:
        self.end.jump({"": node.value and self._visit(node.value)})
        return True

    def _Continue(self, _: ast.Continue) -> bool:
        self.loops[-1][0].jump(self.variables)
        return True

    def _Break(self, _: ast.Break) -> bool:
        self.loops[-1][1].jump(self.variables)
        return True

    def _If(self, node: ast.If) -> bool:
        if not isinstance(condition := self._test(node.test), Register):
            return self._block(node.body if condition else node.orelse)
        self._changed_in(node)
        outer, otherwise, end = self.variables, self.e.label(), Join(self.e)
        self.e.branch(condition, otherwise)
        self._nested_block(node.body, outer, end)
        self.e.start(otherwise)
        self._nested_block(node.orelse, outer, end)
        return self._resume(end, outer)

    def _While(self, node: ast.While) -> bool:
        return self._loop(node, lambda: (self._test(node.test), {}), "")

    def _For(self, node: Any) -> bool:
        """Translate a loop over a range, whose step must be positive or constant.

        On a GPU, a loop with constant bounds is unrolled, so that the arrays it indexes can stay in
        registers.
        """
        e, kind, name = self.e, self._visit(node.iter.func), node.target.id
        bounds = [self._visit(x) for x in node.iter.args]
        if kind is unrolled_range:
            for number in range(*bounds):
                self.variables[name] = number
                if self._block(node.body):
                    return True
            return False
        if kind not in (range, rare_range):
            raise TypeError(
                f"a `for` loop in a kernel needs a range, not `{ast.unparse(node.iter)}`; loop over indices"
            )
        start, stop, step = [*([0, *bounds] if len(bounds) == 1 else bounds), 1][:3]
        dtype = _counter_dtype(bounds) if e.infers_types else int64
        counter = f"#{e.label()}"  # a name that no Python variable can have
        comparison = "<" if isinstance(step, Register) or step > 0 else ">"

        def advance() -> tuple[Any, Variables]:
            current = self.variables[counter]
            self.variables[counter] = e.binary("+", current, step)
            return e.compare(comparison, current, e.cast(stop, int64)), {name: e.cast(current, dtype)}

        self.variables.pop(name, None)
        self.variables[counter] = e.cast(start, int64)
        unrolls = e.triple.startswith("nvptx") and not any(isinstance(x, Register) for x in bounds)
        if kind is rare_range:
            hints = _NO_UNROLL
        elif e.infers_types:
            hints = _NO_RUNTIME_UNROLL
        else:
            hints = _FULL_UNROLL if unrolls else ""
        ends = self._loop(node, advance, hints, counter)
        self.variables.pop(counter, None)
        return ends

    def _loop(
        self, node: Any, advance: Callable[[], tuple[Any, Variables]], hints: str, *counter: str
    ) -> bool:
        """Translate a loop.

        `advance` emits an iteration's condition, and returns it with that iteration's variables. The loop is
        translated again, with wider types, until an iteration changes no variable's type.
        """
        if node.orelse:
            raise TypeError(
                "a loop in a kernel cannot have an `else`; set a flag before `break`, and test that"
            )
        e, outer, first_line, returns = self.e, self.variables, len(self.e.lines), len(self.end.edges)
        models = outer | self._changed_in(node) | {name: model_of(outer[name]) for name in counter}
        while True:
            top, again, end = Join(e), Join(e), Join(e)
            top.jump(outer)
            self.variables = top.enter(models)
            condition, given = advance()
            if condition is not True:
                e.branch(e.cast(condition, bool_), done := e.label())
            tested = self.variables
            self.loops.append((again, end))
            self._nested_block(node.body, tested, again, **given)
            self.loops.pop()
            if (last := again.close(e.infers_types)) is None:
                break
            top.jump(last, hints)
            wider = merge_models(models, last, e.infers_types)
            changed = {k: x for k, x in wider.items() if x is not models[k] and x != models[k]}
            if not changed and len(wider) == len(models):
                break
            models = wider
            del e.lines[first_line:], self.end.edges[returns:]
        top.seal()
        if condition is not True:
            e.start(done)
            end.jump(tested)
        return self._resume(end, outer)


def _counter_dtype(bounds: Sequence[Any]) -> DType:
    """The type that Numba's `range` gives its counter."""
    dtypes = [dtype_of(x) for x in bounds]
    if all(dtype.kind == "u" for dtype in dtypes):
        return uint64
    return int32 if all(np.can_cast(dtype, int32) for dtype in dtypes) else int64
