"""``with`` blocks that change context-local state, and that Ctrl-C cannot leave half done.

Python raises KeyboardInterrupt between bytecodes. If `__enter__` or `__exit__` were written in Python, it
could arrive after the one had changed the state, or before the other had restored it. So both are composed
from callables written in C, such as `map` and `functools.partial`, which an interrupt cannot split.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Function = TypeVar("Function", bound=Callable[..., Any])


class _Method(property):
    """A method that each instance holds as a callable. `contextlib.ExitStack` calls it on the class."""

    def __call__(self, instance: Any, *arguments: Any) -> Any:
        return self.__get__(instance)(*arguments)


class _Advancing(itertools.chain[Any]):
    advance = property(next)


# Reads `advance` of its first argument, ignores the three that `__exit__` is given, and returns "".
_ADVANCE = "{.advance!s:.0}".format


class Scope:
    """A context manager. Entering advances the iterator `entries` by one item, and leaving advances `exits`.

    Neither iterator may run Python code. A scope that a `decorating` function returns is also a decorator.
    """

    __slots__ = ("_enter", "_exit", "renew")

    renew: Callable[[], Scope]

    def __init__(self, entries: Iterator[Any], exits: Iterator[Any]) -> None:
        self._enter = functools.partial(next, entries)
        self._exit = functools.partial(_ADVANCE, _Advancing(exits))

    if TYPE_CHECKING:

        def __enter__(self) -> Any: ...
        def __exit__(self, *_: object) -> None: ...
    else:
        __enter__ = _Method(operator.attrgetter("_enter"))
        __exit__ = _Method(operator.attrgetter("_exit"))

    def __call__(self, function: Function) -> Function:
        """`function`, with the scope around its body. A generator leaves the scope at each ``yield``."""
        renew = self.renew

        def plain(*arguments: Any, **options: Any) -> Any:
            with renew():
                return function(*arguments, **options)

        async def coroutine(*arguments: Any, **options: Any) -> Any:
            with renew():
                return await function(*arguments, **options)

        def generator(*arguments: Any, **options: Any) -> Generator[Any, Any, Any]:
            inner = function(*arguments, **options)
            resume, sent = inner.send, None
            while True:
                try:
                    with renew():
                        item = resume(sent)
                except StopIteration as end:
                    return end.value
                try:
                    resume, sent = inner.send, (yield item)
                except BaseException as error:  # GeneratorExit too
                    resume, sent = inner.throw, error

        async def async_generator(*arguments: Any, **options: Any) -> AsyncGenerator[Any, Any]:
            inner = function(*arguments, **options)
            resume, sent = inner.asend, None
            while True:
                try:
                    with renew():
                        item = await resume(sent)
                except StopAsyncIteration:
                    return
                try:
                    resume, sent = inner.asend, (yield item)
                except BaseException as error:
                    resume, sent = inner.athrow, error

        wrapper: Any = plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.isasyncgenfunction(function):
            wrapper = async_generator
        return functools.update_wrapper(wrapper, function)  # type: ignore[return-value]


def setting(variable: ContextVar[Any], value: Any) -> Scope:
    """The scope in which `variable` has `value`."""
    tokens: list[Token[Any]] = []
    return Scope(
        map(tokens.append, map(variable.set, itertools.repeat(value))),
        map(variable.reset, iter(tokens.pop, None)),
    )


def calls(*functions: Callable[[], Any]) -> Iterator[Any]:
    """An endless iterator that calls all of `functions` in order, each time that it is advanced."""
    return zip(*[map(operator.call, itertools.repeat(function)) for function in functions], strict=True)


def decorating(make: Callable[Parameters, Scope]) -> Callable[Parameters, Scope]:
    """Let the scopes that `make` returns decorate functions. Each call of one gets a new scope."""

    @functools.wraps(make)
    def made(*arguments: Parameters.args, **options: Parameters.kwargs) -> Scope:
        scope = make(*arguments, **options)
        scope.renew = functools.partial(make, *arguments, **options)
        return scope

    return made
