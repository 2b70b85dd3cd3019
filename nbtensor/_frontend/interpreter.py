"""An interpreter of a Python function's AST, on symbolic values that stand for its run-time values.

This is the part that `elementwise` and `njit` share: statements, expressions, names and calls. A `break`,
`continue` or `return` sets flags, and the code after it runs in a branch on those flags. So a subclass has to
provide only two kinds of control flow, a branch and a loop.
"""

from __future__ import annotations

import abc
import ast
import builtins
import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from nbtensor._frontend.messages import unassigned, unsupported_syntax
from nbtensor._frontend.numbers import OPERATORS
from nbtensor._frontend.source import CannotCompile, source_of
from nbtensor._frontend.syntax import breaks

# Hidden variables: whether the next statement runs, whether the loop continues, whether the function has
# returned, and what it returned. The leading space keeps them apart from the user's names.
RUNNING, LOOPING, RETURNED, RESULT = " running", " looping", " returned", " result"
MAX_CALL_DEPTH = 12  # calls are inlined, so this limit is what stops recursion
MAX_UNROLLED_ITEMS = 256  # iterations, each of which adds a copy of the loop's body to compile


class Frame(abc.ABC):
    """The interpreter of one call. `numbers` implements arithmetic and library functions on its values.

    Each type of AST node is handled by the method of the same name, such as `_If`.
    """

    op: str  # the decorator's name, with which error messages start
    remedy: str  # the advice in the error for a call, or any other code, that cannot be compiled

    def __init__(self, function: types.FunctionType, numbers: Any, depth: int = 0) -> None:
        self.function, self.source = function, source_of(function, self.op)
        self.numbers, self.depth = numbers, depth
        self.variables: dict[str, Any] = {}

    @abc.abstractmethod
    def _branch(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Interpret both sides, and merge their variables and values.

        A constant `condition` picks one side.
        """

    @abc.abstractmethod
    def _loop(self, first: Any, test: Callable[[], Any], iterate: Callable[[], None], node: ast.stmt) -> None:
        """Interpret a loop that runs `iterate` if `first` holds, and then again while `test` does."""

    @abc.abstractmethod
    def _captured(self, key: Hashable, read: Callable[[], Any]) -> Any:
        """Return the symbolic value of a global, closure variable or default, which `read` fetches."""

    @abc.abstractmethod
    def _callee_frame(self, function: types.FunctionType, given: Any) -> Frame:
        """Return the frame for an inlined call of `given`, which is `function` or a wrapper of it."""

    def _bind(self, arguments: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
        try:
            bound = inspect.signature(self.function, follow_wrapped=False).bind(*arguments, **options)
        except TypeError as error:
            raise TypeError(f"{self.function.__name__}: {error}") from None
        given = {*bound.arguments}
        bound.apply_defaults()
        return {
            name: x
            if name in given
            else self._captured((self.function, "=", name), functools.partial(_itself, x))
            for name, x in bound.arguments.items()
        }

    def _run(self, variables: dict[str, Any]) -> None:
        self.variables = variables | {RUNNING: True, LOOPING: True, RETURNED: False}
        self._block(self.source.body)

    def call(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        self._run(self._bind(arguments, options))
        if self.variables[RUNNING] is not False:
            raise self.source.error(
                self.source.body[-1],
                "the function may end without returning a value; add a `return` to every path",
            )
        return self.variables[RESULT]

    def _visit(self, node: Any) -> Any:
        try:
            method = getattr(self, f"_{type(node).__name__}", None)
            if method is None:
                raise TypeError(unsupported_syntax(node, self.remedy))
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
        def run_action() -> None:
            self.variables |= {RUNNING: True, LOOPING: True, RETURNED: False}
            action()

        self._branch(self.variables[flag], run_action, lambda: self.variables.update({RUNNING: False}))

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
            evaluate, keep = functools.partial(self._visit, other), functools.partial(_itself, value)
            sides = (evaluate, keep) if isinstance(node.op, ast.And) else (keep, evaluate)
            value = self._branch(self.numbers.truth(value), *sides)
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
            self._loop(first, lambda: self._test(node.test), lambda: self._block(node.body), node)
        endless = isinstance(node.test, ast.Constant) and bool(node.test.value) and not breaks(node.body)
        self._after_loop(node, endless)

    def _iteration(self, node: ast.For, item: Any) -> None:
        self._assign(node.target, item)
        self._block(node.body)

    def _after_loop(self, node: ast.For | ast.While, endless: bool) -> None:
        if node.orelse:
            raise TypeError("the `else` of a loop cannot be compiled; set a flag before `break`, and test it")
        running = not endless and self.numbers.negated(self.variables[RETURNED])
        self.variables |= {RUNNING: running, LOOPING: running}

    # Other statements and expressions

    def _Pass(self, _: ast.Pass) -> None:
        return None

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
        elif not isinstance(target, ast.Tuple | ast.List):
            raise TypeError(
                f"cannot assign to `{ast.unparse(target)}`; assign to a local variable, and return it"
            )
        elif not isinstance(value, tuple) or len(value) != len(target.elts):
            given = len(value) if isinstance(value, tuple) else "a single one"
            raise TypeError(f"`{ast.unparse(target)}` needs {len(target.elts)} values, but gets {given}")
        else:
            for part, item in zip(target.elts, value, strict=True):
                self._assign(part, item)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self._assign(node.target, value := self._visit(node.value))
        return value

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self._items(node.elts))

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for part in nodes:
            if not isinstance(part, ast.Starred):
                values.append(self._visit(part))
            elif isinstance(items := self._visit(part.value), tuple):
                values += items
            else:
                raise TypeError(
                    f"`*` needs a tuple, which `{ast.unparse(part.value)}` is not; write out the items"
                )
        return values

    def _Name(self, node: ast.Name) -> Any:
        code, name = self.function.__code__, node.id
        if name in self.variables:
            return self.variables[name]
        if name in code.co_freevars:
            cell = (self.function.__closure__ or ())[code.co_freevars.index(name)]
            return self._captured(id(cell), lambda: cell.cell_contents)
        for scope in () if name in code.co_varnames else (self.function.__globals__, vars(builtins)):
            if name in scope:
                return self._captured((id(scope), name), functools.partial(scope.get, name))
        if name in code.co_varnames:
            raise NameError(unassigned(name))
        raise NameError(f"the name `{name}` is not defined; define or import it before the first call")

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(
            *(None if part is None else self._visit(part) for part in (node.lower, node.upper, node.step))
        )

    def _operate(self, op: ast.AST, *values: Any) -> Any:
        if isinstance(op, ast.In | ast.NotIn):
            raise TypeError("`in` cannot be compiled here; compare with `==`, and join the tests with `or`")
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
        function, values = self._visit(node.func), self._items(node.args)
        if any(keyword.arg is None for keyword in node.keywords):
            raise TypeError("`**` in a call cannot be compiled; pass each keyword argument by its name")
        options = {str(keyword.arg): self._visit(keyword.value) for keyword in node.keywords}
        if (found := self.numbers.call(function, values, options)) is not NotImplemented:
            return found
        inner = unwrapped(function)
        if not isinstance(inner, types.FunctionType) or str(inner.__module__).partition(".")[0] in _LIBRARIES:
            raise TypeError(f"this call of `{ast.unparse(node.func)}` cannot be compiled; {self.remedy}")
        if self.depth == MAX_CALL_DEPTH:
            raise TypeError(
                f"calls are inlined, and these nest more than {MAX_CALL_DEPTH} deep; "
                "write a loop in place of recursion"
            )
        return self._callee_frame(inner, function).call(values, options)


def unwrapped(function: Any) -> Any:
    """Return the Python function behind an `njit`, `elementwise` or fused function, or a Numba dispatcher."""
    # `wraps` may have copied a wrapper's attributes onto a plain function.
    if isinstance(function, types.FunctionType | types.MethodType):
        return function
    return getattr(function, "_function", None) or getattr(function, "py_func", function)


def _itself(x: Any) -> Any:
    return x


_LIBRARIES = {"nbtensor", "numba", "numpy", "scipy", *sys.stdlib_module_names} - {"__main__"}
