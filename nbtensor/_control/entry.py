"""Starting a trace for the ops that need one, and checking the trees that their functions return."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor._base import dtypes
from nbtensor._base.diagnostics import PerformanceWarning, warn
from nbtensor._base.dtypes import DType
from nbtensor._base.trees import leaves_of, mapped, paths_of
from nbtensor._compile.fuse import Traced
from nbtensor._core.state import as_tensor, device_of
from nbtensor._core.tracing import tracing, tracing_with
from nbtensor._graph.errors import Obstacle
from nbtensor._tensor import Tensor

NUMBERS = (bool, int, float, complex)


def traced(op: str, function: Callable[..., Any], user: Any, *arguments: Any) -> Any:
    """Call `function(user, *arguments)` in the active trace, or else as a fused function of its own.

    `user` is the user's function, whose code selects the cache of traces.
    """
    if (trace := tracing()) is not None:
        trace.pick_selections()
    if tracing_with(*[x for x in leaves_of(arguments) if isinstance(x, Tensor)]) is not None:
        return function(user, *arguments)
    code: Any = user.__code__ if hasattr(user, "__code__") else type(user)
    return _entry(op, code)(function, user, *arguments)


@functools.lru_cache(maxsize=256)
def _entry(op: str, code: object) -> _Entry:
    """Return the fused function for `op` on this code. Closures of the same code share their traces."""
    return _Entry(op)


class _Entry(Traced):
    """A fused function for an op that is called outside `fuse`. Where `fuse` would fall back, it retraces."""

    def __init__(self, op: str) -> None:
        super().__init__(_within_trace)
        self._op = op

    def _guards(self, *arguments: Any) -> Any:
        guards: Any = super()._guards(*arguments)
        if guards.obstacle is not None:
            self._fall_back(guards.obstacle, [])
        return guards

    def _fall_back(self, obstacle: Obstacle, flags: list[Any], keeps_tracing: bool = False) -> None:
        if obstacle.reason not in self._warned:
            self._warned.add(obstacle.reason)
            message = (
                f"{self._op}: its function is traced again at every call, because {obstacle.reason}. "
                "Its Python runs once a call, so a NumPy random draw is the same for every step or example"
            )
            warn(message, PerformanceWarning, obstacle.location)


def _within_trace(function: Callable[..., Any], *arguments: Any) -> Any:
    if tracing_with(*[x for x in leaves_of(arguments[1:]) if isinstance(x, Tensor)]) is None:
        raise RuntimeError(
            "cannot trace a tensor whose strides are not multiples of its itemsize; pass a copy"
        )
    return function(*arguments)


def traced_once(function: Callable[[], Any]) -> Any:
    """Call `function()` in the active trace, or else in a new trace that is not cached."""
    return function() if tracing() is not None else Traced(_call_opaque)(_Opaque(function))


class _Opaque:
    """Hides a function from the guards, which do not inspect the library's private objects."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function


def _call_opaque(opaque: _Opaque) -> Any:
    return opaque.function()


def require_function(function: Any, op: str, name: str) -> None:
    if not callable(function):
        raise TypeError(f"{op}: {name} must be a function, not {type(function).__name__}")


def tensors_of(tree: Any, op: str, others: Any = ()) -> Any:
    """Convert each leaf of `tree` to a tensor, on the device of the first tensor in `tree` or `others`."""
    device = device_of(leaves_of((tree, others)))
    return mapped(lambda leaf: as_tensor(leaf, op, device), tree)


def weak_leaves(tree: Any) -> tuple[bool, ...]:
    """Return which leaves are Python numbers, which are weakly typed: they take their successors' dtypes."""
    return tuple(type(leaf) in NUMBERS for leaf in leaves_of(tree))


class DtypeChanged(Exception):
    """Raised to trace a body again, because a value that began as a Python number needs another dtype."""

    def __init__(self, kinds: list[DType]) -> None:
        self.dtypes = kinds


def cast_weak(x: Tensor, dtype: DType, op: str) -> Tensor:
    """Cast `x`, which was a Python number, to `dtype`. As in NumPy, an integer must fit."""

    def report(number: Tensor) -> None:
        raise OverflowError(f"{op}: the Python integer {number.tolist()} does not fit {dtype}")

    cast = x.astype(dtype, copy=False)
    if x.dtype != dtype and x.dtype.kind == "i" and dtype.kind in "iu":
        wrong = x < 0 if dtype == dtypes.uint64 else cast != x
        tracing().check(wrong, report, [x])
    return cast


def matching_leaves(
    template: Any,
    firsts: Sequence[Tensor],
    tree: Any,
    weak: Sequence[bool],
    op: str,
    name: str,
    ends: tuple[str, str],
) -> list[Tensor]:
    """Return the leaves of `tree` in the order of those of `template`, checked against the types of `firsts`.

    For error messages, `name` says what the tree is, and `ends` describes the template and then the tree, as
    "at first" and "after a step" do.
    """
    paths, leaf_at = paths_of(template), dict(zip(paths_of(tree), leaves_of(tree), strict=True))
    if sorted(paths) != sorted(leaf_at):
        before, after = (", ".join(name + path for path in part) or "no leaves" for part in (paths, leaf_at))
        raise TypeError(
            f"{op}: {name} must keep its structure, but has {before} {ends[0]} and {after} {ends[1]}"
        )
    leaves, kinds = [], [first.dtype for first in firsts]
    for k, (path, first) in enumerate(zip(paths, firsts, strict=True)):
        leaf = leaf_at[path]
        fits = type(leaf) in NUMBERS and dtypes.promoted(first.dtype, type(leaf)) == first.dtype
        leaves.append(x := as_tensor(leaf, op, first.device, first.dtype if fits else None))
        may_change = dtypes.same_kind(first.dtype, x.dtype) or first.dtype.kind + x.dtype.kind == "iu"
        if weak and weak[k] and may_change:
            kinds[k] = x.dtype
        for part in ("shape", "device", *(["dtype"] if kinds[k] == first.dtype else [])):
            if (old := getattr(first, part)) != (new := getattr(x, part)):
                kind = TypeError if part == "dtype" else ValueError
                raise kind(
                    f"{op}: {name}{path} has {part} {old} {ends[0]}, but {new} {ends[1]}; they must agree"
                )
    if kinds != [first.dtype for first in firsts]:
        raise DtypeChanged(kinds)
    return leaves


def as_predicate(value: Any, op: str, what: str, device: str) -> Tensor:
    """Convert a value with one element to a 0-d bool tensor."""
    x = as_tensor(value, op, device)
    if x.size != 1:
        raise ValueError(
            f"{op}: {what} must have one element, not shape {x.shape}; reduce it with any or all"
        )
    return (x.detach() if x.dtype.kind == "b" else x != 0).reshape(())
