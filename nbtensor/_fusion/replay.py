"""`fuse`: tracing a function, and keeping the traces that can stand in for it."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from nbtensor._core.grad_mode import is_recording
from nbtensor._core.state import as_tensor, device_of
from nbtensor._core.tracing import traced_by, tracing
from nbtensor._fusion.surroundings import PLAIN, Path, Surroundings
from nbtensor._fusion.tape import Tape
from nbtensor._fusion.tracer import Tracer
from nbtensor._tensor import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MOST_TRACES = 32  # of one function; the one that has gone unused for longest is dropped


class Fused(Generic[Parameters, Result]):
    """What `fuse` returns."""

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        if not callable(function):
            raise TypeError(f"{type(self).__name__}: needs a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: dict[Hashable, tuple[Tape, Any]] = {}
        self._own: set[Path] = set()  # the counts and logs that the function itself keeps

    def __call__(self, *arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        device = device_of([*arguments, *options.values()])

        def converted(value: Any) -> Any:
            return as_tensor(value, "fuse", device) if isinstance(value, np.ndarray) else value

        return self._call(
            [*map(converted, arguments)], {name: converted(value) for name, value in options.items()}
        )

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name if it has one, as functions are. Traces are left behind."""
        name = getattr(self, "__qualname__", "")
        home: Any = sys.modules.get(self.__module__)
        found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), home)
        return name if found is self and self.__module__ != "__main__" else (type(self), (self._function,))

    def __repr__(self) -> str:
        return f"<fused {getattr(self, '__qualname__', self._function)}>"

    def _surroundings(self) -> list[tuple[str, Any]]:
        return [("function", self._function)]

    def _run(self, arguments: list[Any], options: dict[str, Any]) -> Any:
        return self._function(*arguments, **options)

    def _call(self, arguments: list[Any], options: dict[str, Any]) -> Any:
        if tracing() is not None:
            return self._run(arguments, options)
        roots = arguments, options, self._function
        before = Surroundings(roots, self._own)
        if before.is_clear and (found := self._traces.pop(key := _key(before), None)):
            self._traces[key] = found
            results = iter(found[0].replay(before.tensors))
            return _mapped(found[1], lambda leaf: next(results) if leaf is Tensor else leaf)
        tracer, leaves = Tracer(before.tensors), list[Any]()
        with traced_by(tracer):
            result = self._run(arguments, options)
        _mapped(result, leaves.append)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        tracer.realize(tensors)
        if escaped := tracer.waiting():
            tracer.realize(escaped)
        tracer.tape.finish(tensors)
        plain = all(isinstance(leaf, (Tensor, float, complex, *PLAIN)) for leaf in leaves)
        if before.is_clear and plain and not (escaped or tracer.tape.spoiled):
            self._keep(
                roots, before, tracer.tape, _mapped(result, lambda x: Tensor if isinstance(x, Tensor) else x)
            )
        return result

    def _keep(self, roots: Any, before: Surroundings, tape: Tape, outline: Any) -> None:
        after = Surroundings(roots, self._own)
        if not after.is_clear or [*map(id, after.tensors)] != [*map(id, before.tensors)]:
            return
        if changed := {path for path in before.tallies if after.facts.get(path) != before.facts[path]}:
            self._own = self._own | changed
        old, new = (
            {path: fact for path, fact in seen.facts.items() if not any(path[: len(p)] == p for p in changed)}
            for seen in (before, after)
        )
        if old != new:  # such as an attribute that is set at the first call, which the next may read
            return
        after = Surroundings(roots, self._own) if changed else after
        self._traces[_key(after)] = tape, outline
        for key in list(self._traces)[:-MOST_TRACES]:
            self._traces.pop(key, None)


def _key(surroundings: Surroundings) -> Hashable:
    return is_recording(), *surroundings.facts.items()


def _mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    if type(tree) is dict:
        return {key: _mapped(value, change) for key, value in tree.items()}
    if type(tree) in (list, tuple) or hasattr(tree, "_make"):
        return getattr(tree, "_make", type(tree))([_mapped(value, change) for value in tree])
    return change(tree)


def fuse(function: Callable[Parameters, Result], /) -> Fused[Parameters, Result]:
    """Return `function`, with its elementwise ops, broadcasts and reductions merged into single kernels.

    That holds for its gradients too, and a broadcast that is then reduced never gets memory. Other ops run as
    they are. NumPy arrays among the arguments become tensors.

    The first call with given shapes traces the function, and later ones replay that, so its Python side
    effects may not happen again. Tensors that it captures are read afresh, and get gradients.

    Raises
    ------
    RuntimeError
        If the function branches on a tensor's value, or makes a Python number of it.

    Examples
    --------
    >>> @nbt.fuse
    ... def density(x, y):
    ...     return nbt.exp(-((x[:, None] - y) ** 2)).mean(1)
    >>> density(nbt.zeros(2), nbt.Tensor([0.0, 100.0]))
    Tensor([0.5, 0.5])
    """
    return Fused(function)
