"""Running a scalar Python function on traced tensors, which adds what it does to the graph.

Both sides of a branch run, and their variables are merged by `where`. A loop's body runs on placeholders,
until the types that it gives its variables have settled.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nbtensor._base import shapes
from nbtensor._base.trees import leaves_of, mapped, rebuilt
from nbtensor._core.observers import observed_by, observers
from nbtensor._frontend.loops import Body
from nbtensor._frontend.numbers import OPERATORS, Numbers, plain
from nbtensor._frontend.scalar_source import CannotCompile, source_of
from nbtensor._tensor import Tensor

# Variables of our own: whether the next statement runs, whether the loop goes on, and any return.
RUNNING, LOOPING, RETURNED, RESULT = " running", " looping", " returned", " result"
DEEPEST_CALL, LONGEST_UNROLLED = 12, 256


class Frame:
    """One call. `guard` is where it matters at all: a loop elsewhere might never end."""

    def __init__(
        self,
        function: types.FunctionType,
        numbers: Numbers,
        guard: Any = True,
        depth: int = 0,
    ) -> None:
        self.function, self.source = function, source_of(function)
        self.numbers, self.guard, self.depth = numbers, guard, depth
        self.variables: dict[str, Any] = {}

    def call(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        bound = inspect.signature(self.function, follow_wrapped=False).bind(*arguments, **options)
        bound.apply_defaults()
        self.variables = {name: plain(x) for name, x in bound.arguments.items()} | {
            RUNNING: True,
            LOOPING: True,
            RETURNED: False,
        }
        self._block(self.source.body)
        if self.variables[RUNNING] is not False:
            raise self.source.error(self.source.body[-1], "the function may end with no return")
        return self.variables[RESULT]

    def _visit(self, node: Any) -> Any:
        try:
            method = getattr(self, f"_{type(node).__name__}", None)
            if method is None:
                raise TypeError(
                    f"`{ast.unparse(node).splitlines()[0]:.40}` is not scalar arithmetic, a branch or a loop"
                )
            return method(node)
        except CannotCompile:
            raise
        except (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError) as error:
            raise self.source.error(node, str(error)) from None

    # Branches

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for k, statement in enumerate(statements):
            self._visit(statement)
            if self.variables[RUNNING] is not True:
                return self._if_running(functools.partial(self._block, statements[k + 1 :]))

    def _if_running(self, action: Callable[[], None], flag: str = RUNNING) -> None:
        def going() -> None:
            self.variables |= {RUNNING: True, LOOPING: True, RETURNED: False}
            action()

        self._branch(self.variables[flag], going, lambda: self.variables.update({RUNNING: False}))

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

    def _test(self, node: ast.expr) -> Any:
        return self.numbers.truth(self._visit(node))

    def _If(self, node: ast.If) -> None:
        self._branch(self._test(node.test), lambda: self._block(node.body), lambda: self._block(node.orelse))

    def _IfExp(self, node: ast.IfExp) -> Any:
        return self._branch(
            self._test(node.test), lambda: self._visit(node.body), lambda: self._visit(node.orelse)
        )

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        value = self._visit(node.values[0])
        for other in node.values[1:]:
            sides = functools.partial(self._visit, other), functools.partial(lambda kept: kept, value)
            value = self._branch(
                self.numbers.truth(value), *sides[:: 1 if isinstance(node.op, ast.And) else -1]
            )
        return value

    def _Return(self, node: ast.Return) -> None:
        result = None if node.value is None else self._visit(node.value)
        self.variables |= {RESULT: result, RETURNED: True, RUNNING: False, LOOPING: False}

    def _Break(self, _: ast.Break) -> None:
        self.variables |= {RUNNING: False, LOOPING: False}

    def _Continue(self, _: ast.Continue) -> None:
        self.variables[RUNNING] = False

    # Loops

    def _While(self, node: ast.While) -> None:
        if (first := self._test(node.test)) is not False:
            self._loop(first, lambda: self._test(node.test), lambda: self._block(node.body))
        endless = isinstance(node.test, ast.Constant) and bool(node.test.value) and not _breaks(node.body)
        self._after_loop(node, endless)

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

    def _turn(self, node: ast.For, item: Any) -> None:
        self._assign(node.target, item)
        self._block(node.body)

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
        self._loop(test(), test, turn)
        del self.variables[counter]

    def _loop(self, first: Any, test: Callable[[], Any], turn: Callable[[], None]) -> None:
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

    def _after_loop(self, node: ast.For | ast.While, endless: bool) -> None:
        if node.orelse:
            raise TypeError("a loop cannot have an else")
        running = not endless and self.numbers.negated(self.variables[RETURNED])
        self.variables |= {RUNNING: running, LOOPING: running}

    # All else

    def _Pass(self, _: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        self._visit(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self._visit(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self._assign(node.target, self._visit(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(node.target, self._operate(node.op, self._visit(node.target), self._visit(node.value)))

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        elif not isinstance(target, ast.Tuple):
            raise TypeError("only local variables can be assigned")
        elif not isinstance(value, tuple) or len(value) != len(target.elts):
            raise TypeError(f"this does not give {len(target.elts)} values")
        else:
            for part, item in zip(target.elts, value, strict=True):
                self._assign(part, item)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self._assign(node.target, value := self._visit(node.value))
        return value

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(map(self._visit, node.elts))

    def _Name(self, node: ast.Name) -> Any:
        code, name = self.function.__code__, node.id
        if name in self.variables:
            return self.variables[name]
        if name in code.co_freevars:
            return plain((self.function.__closure__ or ())[code.co_freevars.index(name)].cell_contents)
        for scope in () if name in code.co_varnames else (self.function.__globals__, vars(builtins)):
            if name in scope:
                return plain(scope[name])
        raise NameError(f"`{name}` has no value here")

    def _Attribute(self, node: ast.Attribute) -> Any:
        if isinstance(owner := self._visit(node.value), Tensor):
            raise TypeError("a number has no attributes here; use `math`")
        return plain(getattr(owner, node.attr))

    def _Subscript(self, node: ast.Subscript) -> Any:
        items, key = self._visit(node.value), self._visit(node.slice)
        if isinstance(items, Tensor) or isinstance(key, Tensor):
            raise TypeError(_INDEXING)
        return plain(items[key])

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(
            *(None if part is None else self._visit(part) for part in (node.lower, node.upper, node.step))
        )

    def _operate(self, op: ast.AST, *values: Any) -> Any:
        if type(op) not in OPERATORS:
            raise TypeError("this operator is not for numbers")
        return self.numbers.operate(OPERATORS[type(op)], *values)

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self._operate(node.op, self._visit(node.left), self._visit(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self._operate(node.op, self._visit(node.operand))

    def _Compare(self, node: ast.Compare) -> Any:
        def from_link(k: int, left: Any) -> Any:
            found = self._operate(node.ops[k], left, right := self._visit(node.comparators[k]))
            if k + 1 == len(node.ops):
                return found
            return self._branch(found, lambda: from_link(k + 1, right), lambda: False)

        return from_link(0, self._visit(node.left))

    def _Call(self, node: ast.Call) -> Any:
        function, values = self._visit(node.func), [self._visit(part) for part in node.args]
        options = {str(keyword.arg): self._visit(keyword.value) for keyword in node.keywords}
        if not options and (found := self.numbers.call(function, values)) is not NotImplemented:
            return found
        function = getattr(function, "_function", None) or getattr(
            function, "py_func", function
        )  # ours, or Numba's
        if (
            not isinstance(function, types.FunctionType)
            or str(function.__module__).partition(".")[0] in _LIBRARIES
        ):
            raise TypeError(
                f"`{ast.unparse(node.func)}` cannot be compiled with these arguments; "
                "write it as a function of scalars"
            )
        if self.depth == DEEPEST_CALL:
            raise TypeError("calls go too deep; write a loop in place of recursion")
        return Frame(function, self.numbers, self.guard, self.depth + 1).call(values, options)


_INDEXING = (
    f"only a tuple can be indexed, by a constant or the counter of a range of up to {LONGEST_UNROLLED}; "
    "a loop that indexes an array belongs in a numba.njit function, which custom_vjp can give a derivative"
)
_ONLY_IN_PYTHON = {"comb", "factorial", "gamma", "perm"}
_LIBRARIES = {"nbtensor", "numpy", "scipy", *sys.stdlib_module_names} - {"__main__"}


def _breaks(nodes: Sequence[ast.AST]) -> bool:
    """Out of the loop whose body this is."""
    inner = (node for node in nodes if not isinstance(node, ast.For | ast.While))
    return any(isinstance(node, ast.Break) or _breaks(list(ast.iter_child_nodes(node))) for node in inner)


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
