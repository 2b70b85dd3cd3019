"""The interpreter of `njit`, which runs a Python function on typed values to emit its IR.

Calls are inlined.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from nbtensor._base.dtypes import float64
from nbtensor._frontend import syntax
from nbtensor._frontend.interpreter import LOOPING, MAX_UNROLLED_ITEMS, RESULT, RETURNED, RUNNING, Frame
from nbtensor._frontend.messages import unassigned
from nbtensor._frontend.typed import linalg_loops, merging, numpy_loops
from nbtensor._frontend.typed.arithmetic import widened
from nbtensor._frontend.typed.arrays import ARRAYS, MAX_UNROLLED, ArrayView, may_alias, number, static
from nbtensor._frontend.typed.library import NUMBERS, Items, Library
from nbtensor._frontend.typed.merging import ANYTHING, UNSET, MaybeUnset, conflicts_in
from nbtensor._frontend.typed.options import options_of
from nbtensor._njit import scalar_ops
from nbtensor._njit.builder import LoopBuilder
from nbtensor._njit.formulas import unordered_add
from nbtensor._njit.program import ENDLESS, Block, LoopInfo, Value, constant

_FLAGS = (RUNNING, LOOPING, RETURNED)
_RAISED = {RUNNING: False, LOOPING: False, RETURNED: True}  # the flags after an exception


class _Unbound(Exception):
    """A variable is read before its assignment, though an earlier iteration may have assigned it."""


class TypedFrame(Frame):
    """`options` has "parallel", "fastmath", and "floats", the parameters that a signature types as floats."""

    op = "njit"
    remedy = "write it with loops, or do it outside the compiled function and pass in the result"
    numbers: Library

    def __init__(
        self, function: types.FunctionType, library: Library, options: dict[str, Any], depth: int = 0
    ) -> None:
        super().__init__(function, library, depth)
        self.b, self.arrays, self.options = library.b, library.arrays, options
        self._loops = 0  # the number of enclosing loops
        self._read_unset = False  # whether the loop's body has read a variable that may be unassigned
        # Library code implements a NumPy function. Its errors name the caller's line.
        self._is_library_code = function.__module__ in (numpy_loops.__name__, linalg_loops.__name__)

    def call(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        arguments = [*map(self.arrays.materialized, arguments)]
        options = {name: self.arrays.materialized(x) for name, x in options.items()}
        self.arrays.materialize_pending()
        return self.call_with(self._bind(arguments, options))

    def call_with(self, variables: dict[str, Any]) -> Any:
        for k, (name, x) in enumerate(variables.items()):
            if k in self.options["floats"] and not isinstance(x, ArrayView) and number(x).dtype.kind != "f":
                variables[name] = self.b.cast(number(x), float64)
        try:
            self._run(variables)
        except _Unbound as error:
            raise error.args[0] from None
        result = self.variables.get(RESULT)
        if self.variables[RUNNING] is not False and result is not None:
            self._require(
                self.variables[RETURNED],
                TypeError,
                "the function ended without returning a value; add a `return` to every path",
            )
        for conflict in conflicts_in(result):
            raise self.source.error(
                self.source.body[-1],
                f"the function returns {conflict.kinds}; return the same type on every path",
            )
        return result

    def _Call(self, node: ast.Call) -> Any:
        if (
            self._is_library_code
            and isinstance(node.func, ast.Name)
            and node.func.id in self.function.__globals__
        ):
            function, values = self._visit(node.func), [*map(self._visit, node.args)]
            if function is numpy_loops.refuse:
                return function(*static((*values,)))
            return self._callee_frame(function, function).call(values, {})
        return super()._Call(node)

    def _callee_frame(self, function: types.FunctionType, given: Any) -> Frame:
        return TypedFrame(function, self.numbers, self.options | options_of(given), self.depth + 1)

    def _captured(self, key: Hashable, read: Callable[[], Any]) -> Any:
        return read() if self._is_library_code else self.numbers.captured(key, read)

    def _visit(self, node: Any) -> Any:
        if self._is_library_code:
            return getattr(self, f"_{type(node).__name__}")(node)
        outer, self.b.location = self.b.location, self.source.location(node)
        try:
            return super()._visit(node)
        finally:
            self.b.location = outer

    def _require(self, holds: Any, kind: type[BaseException], message: str) -> None:
        text = message.replace("{", "{{").replace("}", "}}")
        self.b.check(self.b.negated(constant(holds)), self.arrays.failure(kind, text))

    # Branches

    def _branch(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if not isinstance(condition, Value):
            return then() if condition else otherwise()
        self.arrays.materialize_pending()
        b, before = self.b, self.variables
        blocks, sides = [Block(b.block), Block(b.block)], []
        for block, action in zip(blocks, (then, otherwise), strict=True):
            with b.within(block):
                self.variables = dict(before)
                sides.append((self._interpret_side(action), self.variables))
        names = [*(sides[0][1] | sides[1][1])]
        ends = [(value, *(_at_end(own, name) for name in names)) for value, own in sides]
        template = merging.unified(ends[0], ends[1], blocks[0].holds)
        for block, end in zip(blocks, ends, strict=True):
            with b.within(block):
                block.results = merging.contents(b, template, end)
        value, *found = merging.filled(template, iter(b.emit_if(condition, blocks)))
        self._set_variables(dict(zip(names, found, strict=True)))
        for conflict in conflicts_in(value):
            raise TypeError(f"this expression is {conflict.kinds}; give both the same type")
        return value

    def _interpret_side(self, action: Callable[[], Any]) -> Any:
        """Interpret one side of a branch. A read of an unassigned variable there becomes a run-time error."""
        try:
            return self.arrays.materialized(action())
        except _Unbound as error:
            self.arrays.discard_pending()
            self._read_unset = True
            self._require(False, UnboundLocalError, unassigned(error.args[1]))
            self.variables |= _RAISED
            return ANYTHING

    def _set_variables(self, variables: dict[str, Any]) -> None:
        self.variables = {name: x for name, x in variables.items() if x is not ANYTHING}
        self.variables |= {flag: self.numbers.truth(variables[flag]) for flag in _FLAGS}

    def _Return(self, node: ast.Return) -> None:
        super()._Return(node)
        self.variables[RESULT] = self.arrays.materialized(self.variables[RESULT])

    def _Raise(self, node: ast.Raise) -> None:
        call = node.exc if isinstance(node.exc, ast.Call) else None
        kind = node.exc and self._visit(call.func if call else node.exc)
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise TypeError(
                "`raise` needs an exception class or a call of one, as in `raise ValueError('...')`"
            )
        self._require(False, kind, self._message(call.args if call else []))
        self.variables |= _RAISED

    def _Assert(self, node: ast.Assert) -> None:
        self._require(self._test(node.test), AssertionError, self._message([node.msg] if node.msg else []))

    def _message(self, parts: Sequence[ast.expr]) -> str:
        """Return an exception's message. A part that is not a constant appears as its source text."""
        return " ".join(str(x.value) if isinstance(x, ast.Constant) else ast.unparse(x) for x in parts)

    # Loops

    def _loop(self, first: Any, test: Callable[[], Any], iterate: Callable[[], None], node: ast.stmt) -> None:
        self._emit_loop(self.b.select(constant(first), ENDLESS, 0), False, test, lambda _: iterate(), node)

    def _For(self, node: ast.For) -> None:
        items = self.numbers.items(self._visit(node.iter))
        if isinstance(items, Items) and _is_short(node, items):
            items = tuple(functools.partial(items.item, constant(k)) for k in range(static(items.count)))
        elif isinstance(items, tuple):
            items = tuple(functools.partial(lambda x: x, x) for x in items)
        if isinstance(items, Items):
            is_parallel = items.is_parallel and self.options["parallel"] and self.arrays.counter is None
            item = items.item
            self._emit_loop(
                items.count, is_parallel, lambda: True, lambda k: self._iteration(node, item(k)), node
            )
        elif len(items) > MAX_UNROLLED_ITEMS:
            raise TypeError(
                f"a loop over a tuple or a list is unrolled, so it can have {MAX_UNROLLED_ITEMS} items, "
                f"not {len(items)}; make it an array"
            )
        else:
            for read in items:
                self._if_running(functools.partial(lambda read: self._iteration(node, read()), read), LOOPING)
        self._after_loop(node, False)

    def _emit_loop(
        self,
        count: Value,
        is_parallel: bool,
        test: Callable[[], Any],
        iterate: Callable[[Value], None],
        node: ast.stmt,
    ) -> None:
        """Emit a loop, by interpreting its body until the carried variables' templates stop changing.

        The variables that the loop is the first to assign are `late`. They need no further pass, unless the
        value from one iteration may be read after another iteration has begun.
        """
        b, before, outer, read_unset = self.b, self.variables, self.arrays.counter, self._read_unset
        before.pop(RESULT, None)
        rebound = syntax.rebound_names(node, {name for name, x in before.items() if isinstance(x, ArrayView)})
        templates = {name: merging.likely_template(before[name]) for name in rebound if name in before}
        while True:
            loop = LoopBuilder(b, count, LoopInfo(is_library_code=self._is_library_code))
            if is_parallel:
                self.arrays.counter, loop.info = loop.counter, LoopInfo(parallel=loop.counter.number)
            initials = merging.contents(
                b, (*templates.values(),), [before.get(name, UNSET) for name in templates]
            )
            self._loops, self._read_unset = self._loops + 1, False
            try:
                with b.within(loop.body):
                    carried = merging.filled((*templates.values(),), map(loop.carry, initials))
                    self.variables = before | dict(zip(templates, carried, strict=True))
                    for name in () if self._is_library_code else templates:
                        _name_value(self.variables[name], name)
                    iterate(loop.counter)
                    continues = self._branch(self.variables[LOOPING], test, lambda: False)
            finally:
                self._loops, self.arrays.counter = self._loops - 1, outer
            after, holds = self.variables, loop.body.holds
            settled = {name: merging.unified(x, _at_end(after, name), holds) for name, x in templates.items()}
            new = [
                name for name in after if name not in templates and (name not in before or name == RETURNED)
            ]
            late = {name: merging.unified(_at_end(before, name), _at_end(after, name), holds) for name in new}
            settled |= {
                name: x
                for name, x in late.items()
                if isinstance(x, MaybeUnset) and self._outlives_iteration(name, after[name], node)
            }
            if settled == templates:
                break
            templates = settled
        for first in merging.contents(b, (*late.values(),), [_at_end(before, name) for name in late]):
            loop.carry(first)
        templates, self._read_unset = templates | late, read_unset or self._read_unset
        with b.within(loop.body):
            updates = merging.contents(
                b, (*templates.values(),), [_at_end(after, name) for name in templates]
            )
        finals = merging.filled(
            (*templates.values(),), iter(loop.close(constant(self.numbers.truth(continues)), updates)[1:])
        )
        self._set_variables(before | dict(zip(templates, finals, strict=True)))

    def _outlives_iteration(self, name: str, value: Any, loop: ast.stmt) -> bool:
        """Return whether a later iteration may read this variable, or may skip it and so must keep it."""
        return self._read_unset or (
            isinstance(value, MaybeUnset) and syntax.is_read_outside(name, loop, self.source.body)
        )

    # Variables

    def _Name(self, node: ast.Name) -> Any:
        name = node.id
        if name not in self.variables and self._loops and name in self.function.__code__.co_varnames:
            raise _Unbound(self.source.error(node, unassigned(name)), name)
        found = super()._Name(node)
        if isinstance(found, MaybeUnset):
            self._read_unset = True
            if found.value is ANYTHING:
                raise _Unbound(self.source.error(node, unassigned(name)), name)
            self._require(found.is_set, UnboundLocalError, unassigned(name))
            found = found.value
        for conflict in conflicts_in(found):
            raise TypeError(f"`{name}` is {conflict.kinds}; give each a name of its own")
        return found

    def _Assign(self, node: ast.Assign) -> None:
        """An expression stays lazy only if its one target is a subscript, as then no write comes between."""
        value = self._visit(node.value)
        if len(node.targets) > 1 or not isinstance(node.targets[0], ast.Subscript):
            value = self.arrays.materialized(value)
        for target in node.targets:
            self._assign(target, value)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        return self.arrays.materialized(super()._NamedExpr(node))

    def _Expr(self, node: ast.Expr) -> None:
        self.arrays.consume(self._visit(node.value))

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Subscript):
            return self.numbers.indexing.write(self._selection(target), self._operand(value))
        value = self.arrays.materialized(value)
        if isinstance(target, ast.Tuple | ast.List) and isinstance(value, ArrayView):
            size, count = value.shape[0], len(target.elts)
            self.arrays.require(self.b.equal(size, count), f"cannot unpack {{}} values into {count}", size)
            value = tuple(self.numbers.item(value, k) for k in range(count))
        elif isinstance(target, ast.Name) and not self._is_library_code:
            _name_value(value, target.id)
        return super()._assign(target, value)

    def _operand(self, value: Any) -> Any:
        return self.numbers.array(value) if isinstance(value, tuple) else value

    def _selection(self, target: ast.Subscript) -> Any:
        if not isinstance(owner := self.arrays.materialized(self._visit(target.value)), ArrayView):
            raise TypeError(
                f"cannot assign to an item of `{ast.unparse(target.value)}`, which is not an array; "
                "make it one with np.array"
            )
        return self.numbers.indexing.subscript(owner, self._visit(target.slice))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        indexing, target = self.numbers.indexing, node.target
        selection = self._selection(target) if isinstance(target, ast.Subscript) else None
        old = self._visit(target) if selection is None else indexing.read(selection)
        earlier, operand = len(self.b.written), self._visit(node.value)
        is_addition = isinstance(node.op, ast.Add | ast.Sub)
        if selection is not None and is_addition and self._can_add(selection.view, old, operand, earlier):
            term = self.b.cast(number(operand), old.dtype)
            buffer, index, owners = self.arrays.locate(selection.view, ())
            if isinstance(node.op, ast.Sub):
                term = self.b.call(scalar_ops.negative, term)
            return self.b.add_to(buffer, index, term, owners)
        if isinstance(old, ARRAYS) and isinstance(operand, ARRAYS) and not isinstance(node.op, ast.MatMult):
            operand = self.arrays.broadcast_for_assignment(operand, old.shape)
        new = self._operate(node.op, old, operand)
        if isinstance(old, ARRAYS) and new.dtype.kind == "f" and old.dtype.kind != "f":
            raise TypeError(
                f"this update gives {new.dtype}, which cannot be stored in an array of {old.dtype}; "
                "convert the array with astype"
            )
        if selection is not None:
            indexing.write(selection, new)
        elif isinstance(old, ArrayView):
            self.arrays.assign(old, new)
        else:
            may_reorder = self.options["fastmath"] and isinstance(node.op, ast.Add)
            if may_reorder and isinstance(new, Value) and new.dtype.kind == "f":
                new = self.b.call(unordered_add, *(self.b.cast(number(x), new.dtype) for x in (old, operand)))
            self._assign(target, new)
        return None

    def _can_add(self, target: ArrayView, old: Any, operand: Any, earlier: int) -> bool:
        """Return whether `+=` on an element can be an ADD_TO, which parallel iterations can share.

        An ADD_TO rounds a wider float before adding it, which is accepted only within a parallel loop.
        """
        if not (isinstance(old, Value) and isinstance(operand, NUMBERS) and target.is_writable):
            return False
        if any(may_alias(dataclasses.replace(target, buffer=x), target) for x in self.b.written[earlier:]):
            return False
        if old.dtype.kind == "f":
            return widened(old, operand) == old.dtype or self.arrays.counter is not None
        return old.dtype.kind != "b" and number(operand).dtype.kind != "f"

    # Expressions

    def _List(self, node: ast.List) -> Any:
        return tuple(self._items(node.elts))

    def _Attribute(self, node: ast.Attribute) -> Any:
        return self.numbers.attribute(self._visit(node.value), node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.numbers.item(self.arrays.materialized(self._visit(node.value)), self._visit(node.slice))

    def _Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) == 1:
            return self._operate(node.ops[0], self._visit(node.left), self._visit(node.comparators[0]))
        return super()._Compare(node)

    def _operate(self, op: ast.AST, *values: Any) -> Any:
        if isinstance(op, ast.In | ast.NotIn):
            found = self.numbers.contains(*values)
            return found if isinstance(op, ast.In) else self.numbers.operate(operator.not_, found)
        found = super()._operate(op, *values)
        return self.numbers.truth(found) if isinstance(found, Value) and found.dtype.kind == "b" else found


def _at_end(variables: dict[str, Any], name: str) -> Any:
    """Return a variable's value at the end of a path, or ANYTHING if no later code can read it."""
    if name in (RESULT, *_FLAGS):
        return variables.get(name, ANYTHING)
    return ANYTHING if variables[RETURNED] is True else variables.get(name, UNSET)


def _is_short(loop: ast.For, items: Items) -> bool:
    """Return whether to unroll a loop, such as one over three coordinates."""
    if items.count.constant is None or items.count.constant > MAX_UNROLLED or items.is_parallel:
        return False
    return syntax.is_cheap_to_unroll(loop, MAX_UNROLLED)


def _name_value(value: Any, name: str) -> None:
    """Name an IR value after its variable, for error messages and for the generated source."""
    value = value.buffer if isinstance(value, ArrayView) else value
    if isinstance(value, Value) and value.block is not None:
        value.name = value.name or name
