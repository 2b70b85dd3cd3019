"""Running a Python function on typed values, which adds what it does to a program. Each call is inlined."""

from __future__ import annotations

import ast
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import nbtensor as nbt
from nbtensor._base.dtypes import float64
from nbtensor._frontend import interpreter
from nbtensor._frontend.interpreter import LONGEST_UNROLLED, LOOPING, RESULT, RETURNED, RUNNING, Frame
from nbtensor._frontend.typed import merging, routines
from nbtensor._frontend.typed.arithmetic import widened
from nbtensor._frontend.typed.arrays import ARRAYS, UNROLLED, Array, may_alias, number, static
from nbtensor._frontend.typed.library import NUMBERS, Items, Library
from nbtensor._frontend.typed.merging import ANYTHING, UNSET, Conflict, Maybe
from nbtensor._frontend.typed.options import options_of
from nbtensor._njit.builder import Loop
from nbtensor._njit.formulas import unordered_add
from nbtensor._njit.program import ENDLESS, Block, Schedule, Value, constant

_FLAGS = (RUNNING, LOOPING, RETURNED)
_GONE = {RUNNING: False, LOOPING: False, RETURNED: True}
UNROLLED_NODES = 1000  # of syntax, that a short loop may have once it is written out


class _Unbound(Exception):
    """A variable is read before its assignment, which an earlier iteration may yet have made."""


class TypedFrame(Frame):
    """`options` are `parallel` and `fastmath`, and the positions of the `floats` that a signature names."""

    op, covers = "njit", "among the statements and expressions that can be compiled"
    remedy = "write it as a loop, or call it outside"
    numbers: Library

    def __init__(
        self, function: types.FunctionType, library: Library, options: dict[str, Any], depth: int = 0
    ) -> None:
        super().__init__(function, library, depth)
        self.b, self.arrays, self.options = library.b, library.arrays, options
        self._loops, self._missed = 0, False
        self._is_ours = function.__globals__ is vars(routines)  # so errors name the caller's line

    def call(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        stored = self.arrays.stored
        arguments, options = [*map(stored, arguments)], {name: stored(x) for name, x in options.items()}
        self.arrays.settle()
        return self.call_with(self._bound(arguments, options))

    def call_with(self, variables: dict[str, Any]) -> Any:
        for k, (name, x) in enumerate(variables.items()):
            if k in self.options["floats"] and not isinstance(x, Array) and number(x).dtype.kind != "f":
                variables[name] = self.b.cast(number(x), float64)
        try:
            self._run(variables)
        except _Unbound as error:
            raise error.args[0] from None
        result = self.variables.get(RESULT)
        if self.variables[RUNNING] is not False and result is not None:
            self._require(self.variables[RETURNED], TypeError, "the function has ended with no return")
        for conflict in _conflicts(result):
            raise self.source.error(self.source.body[-1], f"the result is {conflict.kinds}")
        return result

    def _Call(self, node: ast.Call) -> Any:
        if self._is_ours and isinstance(node.func, ast.Name) and node.func.id in self.function.__globals__:
            function, values = self._visit(node.func), [*map(self._visit, node.args)]
            return (
                function(*static((*values,)))
                if function is routines.wrong_rank
                else self._inner(function, function).call(values, {})
            )
        return super()._Call(node)

    def _inner(self, function: types.FunctionType, given: Any) -> Frame:
        return TypedFrame(function, self.numbers, self.options | options_of(given), self.depth + 1)

    def _outside(self, key: Hashable, read: Callable[[], Any]) -> Any:
        return read() if self._is_ours else self.numbers.captured(key, read)

    def _visit(self, node: Any) -> Any:
        if self._is_ours:
            return getattr(self, f"_{type(node).__name__}")(node)
        outer, self.b.place = self.b.place, self.source.place(node)
        try:
            return super()._visit(node)
        finally:
            self.b.place = outer

    def _require(self, holds: Any, kind: type[BaseException], message: str) -> None:
        text = message.replace("{", "{{").replace("}", "}}")
        self.b.check(self.b.negated(constant(holds)), self.arrays.failure(kind, text))

    # Branches

    def _branch(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if not isinstance(condition, Value):
            return then() if condition else otherwise()
        self.arrays.settle()
        b, before = self.b, self.variables
        blocks, sides = [Block(b.block), Block(b.block)], []
        for block, action in zip(blocks, (then, otherwise), strict=True):
            with b.within(block):
                self.variables = dict(before)
                sides.append((self._side(action), self.variables))
        names = [*(sides[0][1] | sides[1][1])]
        ends = [(value, *(_at_end(own, name) for name in names)) for value, own in sides]
        model = merging.joined(ends[0], ends[1], blocks[0].holds)
        for block, end in zip(blocks, ends, strict=True):
            with b.within(block):
                block.results = merging.contents(b, model, end)
        value, *found = merging.filled(model, iter(b.joined(condition, blocks)))
        self._set(dict(zip(names, found, strict=True)))
        for conflict in _conflicts(value):
            raise TypeError(f"this is {conflict.kinds}")
        return value

    def _side(self, action: Callable[[], Any]) -> Any:
        try:
            return self.arrays.stored(action())
        except _Unbound as error:
            self.arrays.forget()
            self._missed = True
            self._require(False, UnboundLocalError, f"`{error.args[1]}` has no value here")
            self.variables |= _GONE
            return ANYTHING

    def _set(self, variables: dict[str, Any]) -> None:
        self.variables = {name: x for name, x in variables.items() if x is not ANYTHING}
        self.variables |= {flag: self.numbers.truth(variables[flag]) for flag in _FLAGS}

    def _Return(self, node: ast.Return) -> None:
        super()._Return(node)
        self.variables[RESULT] = self.arrays.stored(self.variables[RESULT])

    def _Raise(self, node: ast.Raise) -> None:
        call = node.exc if isinstance(node.exc, ast.Call) else None
        kind = node.exc and self._visit(call.func if call else node.exc)
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise TypeError("`raise` needs a class of exceptions, or a call of one")
        self._require(False, kind, self._message(call.args if call else []))
        self.variables |= _GONE

    def _Assert(self, node: ast.Assert) -> None:
        self._require(self._test(node.test), AssertionError, self._message([node.msg] if node.msg else []))

    def _message(self, parts: Sequence[ast.expr]) -> str:
        """What is not a constant stands as it is written."""
        return " ".join(str(x.value) if isinstance(x, ast.Constant) else ast.unparse(x) for x in parts)

    # Loops

    def _loop(self, first: Any, test: Callable[[], Any], turn: Callable[[], None], node: ast.stmt) -> None:
        self._repeat(self.b.select(constant(first), ENDLESS, 0), False, test, lambda _: turn(), node)

    def _For(self, node: ast.For) -> None:
        items = self.numbers.items(self._visit(node.iter))
        if isinstance(items, Items) and _is_short(node, items):
            items = tuple(functools.partial(items.item, constant(k)) for k in range(static(items.count)))
        elif isinstance(items, tuple):
            items = tuple(functools.partial(lambda x: x, x) for x in items)
        if isinstance(items, Items):
            is_parallel = items.is_parallel and self.options["parallel"] and self.arrays.counter is None
            item = items.item
            self._repeat(items.count, is_parallel, lambda: True, lambda k: self._turn(node, item(k)), node)
        elif len(items) > LONGEST_UNROLLED:
            raise TypeError(f"a loop goes over a tuple of up to {LONGEST_UNROLLED} items; make it an array")
        else:
            for read in items:
                self._if_running(functools.partial(lambda read: self._turn(node, read()), read), LOOPING)
        self._after_loop(node, False)

    def _repeat(
        self,
        count: Value,
        is_parallel: bool,
        test: Callable[[], Any],
        turn: Callable[[Value], None],
        node: ast.stmt,
    ) -> None:
        """The body runs again until the models of the variables that it hands on have settled.

        Those that it is the first to set are `late`. They need no second pass, unless one iteration's value
        may be read after another has begun.
        """
        b, before, outer, missed = self.b, self.variables, self.arrays.counter, self._missed
        before.pop(RESULT, None)
        models = {name: _opened(before[name]) for name in _assigned(node, before)}
        while True:
            loop = Loop(b, count, Schedule(is_ours=self._is_ours))
            if is_parallel:
                self.arrays.counter, loop.schedule = loop.counter, Schedule(parallel=loop.counter.number)
            firsts = merging.contents(b, (*models.values(),), [before.get(name, UNSET) for name in models])
            self._loops, self._missed = self._loops + 1, False
            try:
                with b.within(loop.body):
                    carried = merging.filled((*models.values(),), map(loop.carry, firsts))
                    self.variables = before | dict(zip(models, carried, strict=True))
                    for name in () if self._is_ours else models:
                        _name(self.variables[name], name)
                    turn(loop.counter)
                    goes_on = self._branch(self.variables[LOOPING], test, lambda: False)
            finally:
                self._loops, self.arrays.counter = self._loops - 1, outer
            after, holds = self.variables, loop.body.holds
            settled = {name: merging.joined(x, _at_end(after, name), holds) for name, x in models.items()}
            new = [name for name in after if name not in models and (name not in before or name == RETURNED)]
            late = {name: merging.joined(_at_end(before, name), _at_end(after, name), holds) for name in new}
            settled |= {
                name: x
                for name, x in late.items()
                if isinstance(x, Maybe)
                and (self._missed or (isinstance(after[name], Maybe) and self._is_read_outside(name, node)))
            }
            if settled == models:
                break
            models = settled
        for first in merging.contents(b, (*late.values(),), [_at_end(before, name) for name in late]):
            loop.carry(first)
        models, self._missed = models | late, missed or self._missed
        with b.within(loop.body):
            nexts = merging.contents(b, (*models.values(),), [_at_end(after, name) for name in models])
        lasts = merging.filled(
            (*models.values(),), iter(loop.close(constant(self.numbers.truth(goes_on)), nexts)[1:])
        )
        self._set(before | dict(zip(models, lasts, strict=True)))

    def _is_read_outside(self, name: str, loop: ast.stmt) -> bool:
        """If so, an iteration that does not set it must hand on what an earlier one did."""
        inside = set(ast.walk(loop))
        reads = (
            x for part in self.source.body for x in ast.walk(part) if isinstance(x, ast.Name) and x.id == name
        )
        return any(x not in inside and (type(x.ctx) is ast.Load or x in self._updated()) for x in reads)

    def _updated(self) -> set[ast.expr]:
        return {x.target for part in self.source.body for x in ast.walk(part) if isinstance(x, ast.AugAssign)}

    # Variables

    def _Name(self, node: ast.Name) -> Any:
        name = node.id
        if name not in self.variables and self._loops and name in self.function.__code__.co_varnames:
            raise _Unbound(self.source.error(node, f"`{name}` has no value here"), name)
        found = super()._Name(node)
        if isinstance(found, Maybe):
            self._missed = True
            if found.value is ANYTHING:
                raise _Unbound(self.source.error(node, f"`{name}` has no value here"), name)
            self._require(found.is_set, UnboundLocalError, f"`{name}` has no value here")
            found = found.value
        for conflict in _conflicts(found):
            raise TypeError(f"`{name}` is {conflict.kinds}; give each a name of its own")
        return found

    def _Assign(self, node: ast.Assign) -> None:
        """Only a lone subscript can take an expression as it is, since it reads that before any write."""
        value = self._visit(node.value)
        if len(node.targets) > 1 or not isinstance(node.targets[0], ast.Subscript):
            value = self.arrays.stored(value)
        for target in node.targets:
            self._assign(target, value)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        return self.arrays.stored(super()._NamedExpr(node))

    def _Expr(self, node: ast.Expr) -> None:
        self.arrays.used(self._visit(node.value))

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Subscript):
            return self.numbers.indexing.write(self._selection(target), self._operand(value))
        value = self.arrays.stored(value)
        if isinstance(target, ast.Tuple | ast.List) and isinstance(value, Array):
            size, count = value.shape[0], len(target.elts)
            self.arrays.require(self.b.equal(size, count), f"cannot unpack {{}} values into {count}", size)
            value = tuple(self.numbers.item(value, k) for k in range(count))
        elif isinstance(target, ast.Name) and not self._is_ours:
            _name(value, target.id)
        return super()._assign(target, value)

    def _operand(self, value: Any) -> Any:
        return self.numbers.array(value) if isinstance(value, tuple) else value

    def _selection(self, target: ast.Subscript) -> Any:
        if not isinstance(owner := self.arrays.stored(self._visit(target.value)), Array):
            raise TypeError("only an array's items can be assigned; make it one with np.array")
        return self.numbers.indexing.selected(owner, self._visit(target.slice))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        indexing, target = self.numbers.indexing, node.target
        selection = self._selection(target) if isinstance(target, ast.Subscript) else None
        old = self._visit(target) if selection is None else indexing.read(selection)
        earlier, operand = len(self.b.written), self._visit(node.value)
        if (
            selection is not None
            and isinstance(node.op, ast.Add | ast.Sub)
            and self._can_add(selection.view, old, operand, earlier)
        ):
            term = self.b.cast(number(operand), old.dtype)
            buffer, index, owners = self.arrays.place(selection.view, ())
            return self.b.add_to(
                buffer,
                index,
                term if isinstance(node.op, ast.Add) else self.b.call(nbt.negative, term),
                owners,
            )
        if isinstance(old, ARRAYS) and isinstance(operand, ARRAYS) and not isinstance(node.op, ast.MatMult):
            operand = self.arrays.fitted(operand, old.shape)
        new = self._operate(node.op, old, operand)
        if isinstance(old, ARRAYS) and new.dtype.kind == "f" != old.dtype.kind:
            raise TypeError(f"cannot store a result of {new.dtype} in {old.dtype}")
        if selection is not None:
            indexing.write(selection, new)
        elif isinstance(old, Array):
            self.arrays.assign(old, new)
        else:
            if (
                self.options["fastmath"]
                and isinstance(node.op, ast.Add)
                and isinstance(new, Value)
                and new.dtype.kind == "f"
            ):
                new = self.b.call(unordered_add, *(self.b.cast(number(x), new.dtype) for x in (old, operand)))
            self._assign(target, new)
        return None

    def _can_add(self, target: Array, old: Any, operand: Any, earlier: int) -> bool:
        """Whether `+=` on an element needs no read of it, so that parallel iterations can share the element.

        That rounds a wider float first, which only a parallel loop has a reason to do.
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
        return self.numbers.item(self.arrays.stored(self._visit(node.value)), self._visit(node.slice))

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
    if name in (RESULT, *_FLAGS):
        return variables.get(name, ANYTHING)
    return ANYTHING if variables[RETURNED] is True else variables.get(name, UNSET)


def _opened(x: Any) -> Any:
    """The likeliest model of a variable that a loop assigns, which spares a second pass over its body."""
    if isinstance(x, Array):
        return dataclasses.replace(x, buffer=merging.slot_for(x.buffer))  # type: ignore[arg-type]
    if isinstance(x, Maybe):
        return Maybe(_opened(x.value), _opened(x.is_set))
    return merging.slot_for(number(x)) if isinstance(x, Value | bool | int | float) else x


def _assigned(node: ast.stmt, variables: dict[str, Any]) -> list[str]:
    """Those of `variables` that it rebinds. An operator such as `+=` changes an array where it is."""
    updated = {x.target for x in ast.walk(node) if isinstance(x, ast.AugAssign)}
    names = [
        x
        for x in ast.walk(node)
        if isinstance(x, ast.Name) and type(x.ctx) is ast.Store and x.id in variables
    ]
    return [*dict.fromkeys(x.id for x in names if not (x in updated and isinstance(variables[x.id], Array)))]


def _conflicts(x: Any) -> list[Conflict]:
    return (
        [y for part in x for y in _conflicts(part)] if isinstance(x, tuple) else [x] * isinstance(x, Conflict)
    )


def _is_short(node: ast.For, items: Items) -> bool:
    """Such as a loop over three coordinates. Any call might hide much more."""
    if items.count.constant is None or items.count.constant > UNROLLED or items.is_parallel:
        return False
    parts = [x for statement in node.body for x in ast.walk(statement)]
    if interpreter.breaks(node.body) or any(isinstance(x, ast.While) for x in parts):
        return False
    calls = {x.func.id for x in parts if isinstance(x, ast.Call) and isinstance(x.func, ast.Name)}
    loops = sum(isinstance(x, ast.For) for x in parts)
    return (
        calls <= {"abs", "len", "max", "min", "range"}
        and len(parts) * UNROLLED ** (loops + 1) <= UNROLLED_NODES
    )


def _name(value: Any, name: str) -> None:
    """For messages, and for the printed code."""
    value = value.buffer if isinstance(value, Array) else value
    if isinstance(value, Value) and value.block is not None:
        value.name = value.name or name
