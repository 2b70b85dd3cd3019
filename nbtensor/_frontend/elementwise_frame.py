"""Running a scalar Python function on traced tensors, which adds what it does to the graph.

Both sides of a branch run, and their variables are merged by `where`. A loop's body runs on placeholders,
until the types that it gives its variables have settled.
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
from nbtensor._frontend.interpreter import LONGEST_UNROLLED, LOOPING, RESULT, RETURNED, RUNNING, Frame
from nbtensor._frontend.loops import Body
from nbtensor._frontend.numbers import Numbers, plain
from nbtensor._tensor import Tensor


class ElementwiseFrame(Frame):
    """`guard` is where the call matters at all: a loop elsewhere might never end."""

    op, covers = "elementwise", "scalar arithmetic, a branch or a loop"
    remedy = "write it as a function of scalars"
    numbers: Numbers

    def __init__(
        self, function: types.FunctionType, numbers: Numbers, guard: Any = True, depth: int = 0
    ) -> None:
        super().__init__(function, numbers, depth)
        self.guard = guard

    def call(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        return super().call([*map(plain, arguments)], {name: plain(x) for name, x in options.items()})

    def _outside(self, key: Hashable, read: Callable[[], Any]) -> Any:
        return plain(read())

    def _inner(self, function: types.FunctionType, given: Any) -> Frame:
        return ElementwiseFrame(function, self.numbers, self.guard, self.depth + 1)

    # Branches

    def _branch(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if not isinstance(condition, Tensor):
            return then() if condition else otherwise()
        before, sides = self.variables, []
        for truth, action in ((condition, then), (~condition, otherwise)):
            with self._guarded(truth):
                self.variables = dict(before)
                sides.append((action(), self.variables))
        (first, left), (second, right) = sides
        for side, other in ((left, right), (right, left)):
            if side[RUNNING] is not False:  # and so may yet read what it has not assigned
                side |= {name: math.nan for name in other if name not in side and self._is_float(name, other)}
        self.variables = left | right
        for name in (name for name in left if name in right):
            self.variables[name] = self.numbers.choice(condition, left[name], right[name])
        return self.numbers.choice(condition, first, second)

    def _is_float(self, name: str, variables: dict[str, Any]) -> bool:
        value = variables[name]
        return name != RESULT and isinstance(value, Tensor | float) and self.numbers.kind(value).kind == "f"

    @contextlib.contextmanager
    def _guarded(self, truth: Any) -> Iterator[None]:
        before, self.guard = self.guard, self.numbers.both(self.guard, truth)
        yield
        self.guard = before

    # Loops

    def _For(self, node: ast.For) -> None:
        bounds = self._bounds(node.iter)
        if bounds and (any(isinstance(x, Tensor) for x in bounds) or not _needs_unrolling(node)):
            self._counted(node, *bounds)
        elif not isinstance(items := self._visit(node.iter), tuple | range) or len(items) > LONGEST_UNROLLED:
            for index in (part for part in ast.walk(node) if bounds and isinstance(part, ast.Subscript)):
                raise self.source.error(index, _INDEXING)
            raise TypeError(f"a loop goes over a range, or over a tuple of up to {LONGEST_UNROLLED} items")
        else:
            for item in items:
                self._if_running(functools.partial(self._turn, node, item), LOOPING)
        self._after_loop(node, False)

    def _bounds(self, node: ast.expr) -> list[Any]:
        """The start, stop and step, if this is a range or the reverse of one that has no step."""
        if not isinstance(node, ast.Call):
            return []
        function = self._visit(node.func)
        if function is reversed and (inner := self._bounds(node.args[0])) and repr(inner[2]) == "1":
            return [*(self.numbers.operate(operator.sub, x, 1) for x in inner[1::-1]), -1]
        given = [self._visit(x) for x in node.args] if function is range else []
        return given and [*([0, *given] if len(given) == 1 else given), 1][:3]

    def _counted(self, node: ast.For, start: Any, stop: Any, step: Any) -> None:
        numbers, counter = self.numbers, f" counter {id(node)}"
        if numbers.kind(start, stop, step).kind == "f" or (isinstance(step, int) and not step):
            raise TypeError("range takes integers, and a step that is not zero")

        def test() -> Any:
            if not isinstance(step, Tensor):
                return numbers.operate(
                    operator.lt if step > 0 else operator.gt, self.variables[counter], stop
                )
            return (
                numbers.operate(operator.sub, stop, self.variables[counter])
                * ((step > 0).astype(int) - (step < 0))
                > 0
            )

        def turn() -> None:
            item = self.variables[counter]
            if numbers.is_natural(start) and numbers.is_natural(step):
                numbers.note_natural(item)
            self.variables[counter] = numbers.operate(operator.add, item, step)
            self._turn(node, item)

        self.variables[counter] = start
        self._loop(test(), test, turn, node)
        del self.variables[counter]

    def _loop(self, first: Any, test: Callable[[], Any], turn: Callable[[], None], node: ast.stmt) -> None:
        numbers, first = self.numbers, self.numbers.both(self.guard, first)
        before, guard, outer = self.variables, self.guard, observers()
        models: dict[str, Any] = {}  # of the variables that a turn changes: values of their types
        shape: shapes.Shape = ()
        while True:
            body = Body(shape, numbers.device)
            active, carried = mapped(lambda model: body.variable(numbers.kind(model)), (True, models))  # noqa: B023
            self.variables, self.guard = before | carried | {RETURNED: False}, active
            with observed_by(body):
                turn()
                going = self._branch(self.variables[LOOPING], test, lambda: False)
            after = {name: x for name, x in self.variables.items() if name not in (RUNNING, LOOPING)}
            changed = [name for name, x in after.items() if name in models or x is not before.get(name)]
            found = {
                name: self._model(after[name], models.get(name, before.get(name, after[name])))
                for name in changed
            }
            every = [
                x
                for x in leaves_of((first, going, *(before.get(k, 0) for k in found), *map(after.get, found)))
                if isinstance(x, Tensor)
            ]
            widest = shapes.broadcast("elementwise", shape, *(x.shape for x in every))
            if repr(found) == repr(models) and widest == shape:
                break
            models, shape = found, widest
        unset = {name: math.nan if self._is_float(name, models) else model for name, model in models.items()}

        def typed(values: Any) -> list[Tensor]:
            return [
                numbers.tensor(x, like.dtype)
                for x, like in zip(leaves_of(values), body.variables, strict=True)
            ]

        starts = typed((first, *(before.get(name, unset[name]) for name in models)))
        with observed_by(body):
            ends = typed((going, *map(after.get, models)))
        self.variables, self.guard = before | rebuilt(models, body.run(starts, ends, outer)[1:]), guard

    def _model(self, a: Any, b: Any) -> Any:
        """Zeros in Python, of the types that hold both."""
        if not isinstance(a, tuple) and not isinstance(b, tuple):
            return self.numbers.kind(a, b).type(0).item()
        if not (isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b)):
            raise TypeError("a variable changes its number of values in this loop")
        return tuple(map(self._model, a, b))

    # All else

    def _Attribute(self, node: ast.Attribute) -> Any:
        if isinstance(owner := self._visit(node.value), Tensor):
            raise TypeError("a number has no attributes here; use `math`")
        return plain(getattr(owner, node.attr))

    def _Subscript(self, node: ast.Subscript) -> Any:
        items, key = self._visit(node.value), self._visit(node.slice)
        if isinstance(items, Tensor) or isinstance(key, Tensor):
            raise TypeError(_INDEXING)
        return plain(items[key])


_INDEXING = (
    f"only a tuple can be indexed, by a constant or the counter of a range of up to {LONGEST_UNROLLED}; "
    "a loop that indexes an array belongs in an nbt.njit function"
)
_ONLY_IN_PYTHON = {"comb", "factorial", "gamma", "perm"}


def _needs_unrolling(loop: ast.For) -> bool:
    """Whether its counter is an index, or goes to a function that only Python has."""
    keys: list[ast.AST] = [node.slice for node in ast.walk(loop) if isinstance(node, ast.Subscript)]
    keys += [
        node
        for node in ast.walk(loop)
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _ONLY_IN_PYTHON
    ]
    targets = {
        node.id for node in ast.walk(loop) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store
    }
    return any(isinstance(node, ast.Name) and node.id in targets for key in keys for node in ast.walk(key))
