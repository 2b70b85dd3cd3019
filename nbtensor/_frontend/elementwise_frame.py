"""The interpreter of `elementwise`, which runs a scalar function on traced tensors to build its graph.

Both sides of a branch run, and `where` merges their variables. A loop's body is traced on placeholders, again
and again until the types of its variables reach a fixed point.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import operator
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from nbtensor._base import shapes
from nbtensor._base.trees import leaves_of, mapped, rebuilt
from nbtensor._core.observers import observed_by, observers
from nbtensor._frontend.interpreter import LOOPING, MAX_UNROLLED_ITEMS, RESULT, RETURNED, RUNNING, Frame
from nbtensor._frontend.loops import LoopBodyRecorder
from nbtensor._frontend.numbers import Numbers, as_python, value_count
from nbtensor._frontend.syntax import needs_unrolling
from nbtensor._tensor import Tensor


class ElementwiseFrame(Frame):
    """`predicate` marks the elements that execute the current code. On the others, a loop might never end."""

    op = "elementwise"
    remedy = "use arithmetic, branches, loops and `math` on single numbers, or nbt.njit for code on arrays"
    numbers: Numbers

    def __init__(
        self, function: types.FunctionType, numbers: Numbers, predicate: Any = True, depth: int = 0
    ) -> None:
        super().__init__(function, numbers, depth)
        self.predicate = predicate

    def call(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        return super().call([*map(as_python, arguments)], {name: as_python(x) for name, x in options.items()})

    def _captured(self, key: Hashable, read: Callable[[], Any]) -> Any:
        return as_python(read())

    def _callee_frame(self, function: types.FunctionType, given: Any) -> Frame:
        return ElementwiseFrame(function, self.numbers, self.predicate, self.depth + 1)

    # Branches

    def _branch(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if not isinstance(condition, Tensor):
            return then() if condition else otherwise()
        before, sides = self.variables, []
        for truth, action in ((condition, then), (~condition, otherwise)):
            with self._predicated(truth):
                self.variables = dict(before)
                sides.append((action(), self.variables))
        (first, left), (second, right) = sides
        for side, other in ((left, right), (right, left)):
            # This side continues, so it may read a variable that it has not assigned.
            if side[RUNNING] is not False:
                side |= {name: math.nan for name in other if name not in side and self._is_float(name, other)}
        self.variables = left | right
        for name in (name for name in left if name in right):
            self.variables[name] = self.numbers.select(condition, left[name], right[name])
        return self.numbers.select(condition, first, second)

    def _is_float(self, name: str, variables: dict[str, Any]) -> bool:
        value = variables[name]
        return (
            name != RESULT and isinstance(value, Tensor | float) and self.numbers.dtype_of(value).kind == "f"
        )

    @contextlib.contextmanager
    def _predicated(self, truth: Any) -> Iterator[None]:
        before, self.predicate = self.predicate, self.numbers.both(self.predicate, truth)
        yield
        self.predicate = before

    # Loops

    def _For(self, node: ast.For) -> None:
        bounds = self._range_bounds(node.iter)
        if bounds and (any(isinstance(x, Tensor) for x in bounds) or not needs_unrolling(node)):
            self._range_loop(node, *bounds)
        elif (
            not isinstance(items := self._visit(node.iter), tuple | range) or len(items) > MAX_UNROLLED_ITEMS
        ):
            for index in (part for part in ast.walk(node) if bounds and isinstance(part, ast.Subscript)):
                raise self.source.error(index, _INDEXING)
            raise TypeError(
                f"cannot loop over `{ast.unparse(node.iter)}`; loop over a range, or over a tuple of up to "
                f"{MAX_UNROLLED_ITEMS} items, or use nbt.njit for a loop over an array"
            )
        else:  # unroll the loop
            for item in items:
                self._if_running(functools.partial(self._iteration, node, item), LOOPING)
        self._after_loop(node, False)

    def _range_bounds(self, node: ast.expr) -> list[Any]:
        """Return the start, stop and step of a `range` or a reversed one with step 1, and else `[]`."""
        if not isinstance(node, ast.Call):
            return []
        function = self._visit(node.func)
        if function is reversed and (inner := self._range_bounds(node.args[0])) and repr(inner[2]) == "1":
            return [*(self.numbers.operate(operator.sub, x, 1) for x in inner[1::-1]), -1]
        given = [self._visit(x) for x in node.args] if function is range else []
        if len(given) == 1:
            given = [0, *given]
        return [*given, 1][:3] if given else []

    def _range_loop(self, node: ast.For, start: Any, stop: Any, step: Any) -> None:
        numbers, counter = self.numbers, f" counter {id(node)}"
        if numbers.dtype_of(start, stop, step).kind == "f":
            raise TypeError("range needs integers, but gets a float; convert it with int()")
        if isinstance(step, int) and not step:
            raise TypeError("the step of a range cannot be zero")

        def test() -> Any:
            if not isinstance(step, Tensor):
                return numbers.operate(
                    operator.lt if step > 0 else operator.gt, self.variables[counter], stop
                )
            remaining = numbers.operate(operator.sub, stop, self.variables[counter])
            direction = (step > 0).astype(int) - (step < 0)
            return remaining * direction > 0

        def iterate() -> None:
            item = self.variables[counter]
            if numbers.is_nonnegative(start) and numbers.is_nonnegative(step):
                numbers.note_nonnegative(item)
            self.variables[counter] = numbers.operate(operator.add, item, step)
            self._iteration(node, item)

        self.variables[counter] = start
        self._loop(test(), test, iterate, node)
        del self.variables[counter]

    def _loop(self, first: Any, test: Callable[[], Any], iterate: Callable[[], None], node: ast.stmt) -> None:
        numbers, first = self.numbers, self.numbers.both(self.predicate, first)
        before, predicate, outer = self.variables, self.predicate, observers()
        templates: dict[str, Any] = {}  # a zero of the type of each variable that an iteration changes
        shape: shapes.Shape = ()
        while True:
            body = LoopBodyRecorder(shape, numbers.device)
            active, carried = mapped(lambda x: body.variable(numbers.dtype_of(x)), (True, templates))  # noqa: B023
            self.variables, self.predicate = before | carried | {RETURNED: False}, active
            with observed_by(body):
                iterate()
                continues = self._branch(self.variables[LOOPING], test, lambda: False)
            after = {name: x for name, x in self.variables.items() if name not in (RUNNING, LOOPING)}
            changed = [name for name, x in after.items() if name in templates or x is not before.get(name)]
            found = {
                name: self._template(after[name], templates.get(name, before.get(name, after[name])))
                for name in changed
            }
            used = leaves_of((first, continues, *(before.get(k, 0) for k in found), *map(after.get, found)))
            widest = shapes.broadcast("elementwise", shape, *(x.shape for x in used if isinstance(x, Tensor)))
            if repr(found) == repr(templates) and widest == shape:
                break
            templates, shape = found, widest
        unset = {
            name: math.nan if self._is_float(name, templates) else template
            for name, template in templates.items()
        }

        def typed(values: Any) -> list[Tensor]:
            return [
                numbers.tensor(x, like.dtype)
                for x, like in zip(leaves_of(values), body.variables, strict=True)
            ]

        starts = typed((first, *(before.get(name, unset[name]) for name in templates)))
        with observed_by(body):
            ends = typed((continues, *map(after.get, templates)))
        self.variables = before | rebuilt(templates, body.run(starts, ends, outer)[1:])
        self.predicate = predicate

    def _template(self, a: Any, b: Any) -> Any:
        """Return a Python zero of the common type of `a` and `b`, or a tuple of such zeros."""
        if not isinstance(a, tuple) and not isinstance(b, tuple):
            return self.numbers.dtype_of(a, b).type(0).item()
        if not (isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b)):
            raise TypeError(
                f"a variable holds {value_count(b)} before an iteration, and {value_count(a)} after it; "
                "keep the number of values the same"
            )
        return tuple(map(self._template, a, b))

    # Attributes and subscripts

    def _Attribute(self, node: ast.Attribute) -> Any:
        if isinstance(owner := self._visit(node.value), Tensor):
            raise TypeError(f"`.{node.attr}` cannot be compiled on a single number; use a function of `math`")
        return as_python(getattr(owner, node.attr))

    def _Subscript(self, node: ast.Subscript) -> Any:
        items, key = self._visit(node.value), self._visit(node.slice)
        if isinstance(items, Tensor) or isinstance(key, Tensor):
            raise TypeError(_INDEXING)
        return as_python(items[key])


_INDEXING = (
    f"only a tuple can be indexed, by a constant or the counter of a range of up to {MAX_UNROLLED_ITEMS}; "
    "a loop that indexes an array belongs in an nbt.njit function"
)
