"""`fuse`: replay a cached program if its guards hold, and otherwise trace the function or run it eagerly.

`Fused._dispatch` makes that choice, and `Fused._traced` is the whole of a first call.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import types
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np

from nbtensor._base.diagnostics import Location, PerformanceWarning, warn
from nbtensor._compile import captured_arrays
from nbtensor._compile.code_analysis import CodeAnalysis
from nbtensor._compile.guard_code import CacheMiss
from nbtensor._compile.guards import Guards
from nbtensor._compile.interpreter import run_so_far
from nbtensor._compile.purity import is_immutable
from nbtensor._compile.replay import ALIASING, Replay
from nbtensor._compile.side_effects import detecting_calls, first_difference
from nbtensor._core.apply import node_of
from nbtensor._core.observers import observed_by, observers
from nbtensor._core.state import as_tensor, device_of
from nbtensor._core.tracing import traced_by, tracing
from nbtensor._graph.errors import NotReplayable, Obstacle
from nbtensor._graph.sources import CHANGED_BY_NUMPY, WRITES_ALIAS, InputSources
from nbtensor._graph.trace import Trace
from nbtensor._runtime import progress
from nbtensor._tensor import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MAX_TRACES = 32  # cached for one function; the least recently used is dropped
MAX_MISSES = 8  # consecutive cache misses on Python values, after which the function runs eagerly
# The function runs eagerly once this many consecutive traces have changed what they read. Fewer are normal,
# as when a first call initializes some state.
MAX_CHANGES = 3
EAGER_CALLS = 5000  # after a fallback, before tracing is tried again
MAX_SYMBOLS = 500_000  # in one trace, whose first call then takes about 20 seconds and 1 GB
STRICT_FACTOR = 10  # multiplies that limit for a strict function, whose user would rather wait than fall back

report: ContextVar[list[Any] | None] = ContextVar("nbtensor_report", default=None)  # for `explain`


class Event(NamedTuple):
    """An entry in the report for `explain`: why a call was not a cache hit, or the program that it ran."""

    reason: str | None = None
    program: Any = None


class Fused(Generic[Parameters, Result]):
    """A function and its cache of compiled traces, as `fuse` returns it."""

    _needs_trace = False  # true in subclasses whose function cannot run eagerly, and has no side effects

    def __init__(self, function: Callable[Parameters, Result], strict: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"fuse: needs a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._strict, self._analysis = function, strict, CodeAnalysis()
        # Most recently used first. The list is replaced, never changed, since other threads may read it.
        self._replays: list[Replay] = []
        self._misses = self._changes = self._eager_calls = 0
        self._eager_flags: list[Any] = []  # the `_flags` of the last call that fell back
        self._obstacle = ""  # why that call fell back
        self._warned: set[str] = set()

    def __call__(self, *arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        # The fast path tries only the most recent replay, or if there is none, continues an eager fallback.
        if not (tracing() or observers() or report.get()):
            for replay in self._replays:
                if type(result := replay.checked(arguments, options)) is not CacheMiss:
                    self._misses = 0
                    return result
                break
            else:
                if self._eager_calls and _flags((*arguments, *options.values())) == self._eager_flags:
                    self._eager_calls -= 1
                    return self._function(*arguments, **options)
        device = device_of([*arguments, *options.values()])

        def converted(value: Any) -> Any:
            return as_tensor(value, "fuse", device) if isinstance(value, np.ndarray) else value

        return self._call([*map(converted, arguments)], {name: converted(x) for name, x in options.items()})

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """Pickle by name where possible, as functions are. The cached traces are left behind."""
        name = getattr(self, "__qualname__", "")
        home: Any = sys.modules.get(self.__module__)
        by_name = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), home)
        by_value = type(self), ((self._function, True) if self._strict else (self._function,))
        return name if by_name is self and self.__module__ != "__main__" else by_value

    def __repr__(self) -> str:
        return f"<fused {getattr(self, '__qualname__', self._function)}>"

    def _guarded(self, taken: Collection[str], reflects: bool) -> Any:
        """Tell an outer function's guards to inspect the wrapped function, and not this object's cache."""
        return self._function

    def _run(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        return self._function(*arguments, **options)

    def _call(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        """Dispatch the call, unless an outer trace or an observer must see the function's own ops."""
        if tracing() is not None:
            return self._run(arguments, options)
        if watching := observers():
            if any(observer.needs_every_op for observer in watching) and not self._needs_trace:
                return self._run(arguments, options)
            with observed_by():
                return self._dispatch(arguments, options, watching)
        return self._dispatch(arguments, options, ())

    def _dispatch(self, arguments: Sequence[Any], options: dict[str, Any], watching: Sequence[Any]) -> Any:
        """Run the first replay whose guards hold. On a cache miss, trace the function or run it eagerly."""
        replays, miss = self._replays, None
        for replay in replays:
            if type(result := replay.checked(arguments, options)) is not CacheMiss:
                _note(Event(None, replay.program))
                self._replays = [replay, *(other for other in replays if other is not replay)]
                self._misses = 0
                return result
            miss = miss or result
        flags = _flags((*arguments, *options.values())) or []
        if self._eager_calls and flags == self._eager_flags:
            self._eager_calls -= 1
            _note(Event(f"ran eagerly, because {self._obstacle}"))
        elif (guards := self._guards(arguments, options, miss, flags)) is not None:
            cause = (
                "traced, at its first call" if miss is None else f"traced again, because {miss.path} changed"
            )
            _note(Event(cause))
            _refresh_view_nodes(guards.tensors)
            max_symbols = (
                math.inf if self._needs_trace else MAX_SYMBOLS * (STRICT_FACTOR if self._strict else 1)
            )
            sources = InputSources(guards.tensors, guards.arrays, guards.owners)
            trace = Trace(sources, run_so_far, self._strict, max_symbols)
            try:
                return self._traced(trace, guards, arguments, options, flags)
            finally:
                trace.close()
        with observed_by(*watching):
            return self._run(arguments, options)

    def _guards(
        self, arguments: Sequence[Any], options: dict[str, Any], miss: CacheMiss | None, flags: list[Any]
    ) -> Guards | None:
        """Return the guards for a new trace, or fall back and return None if it could not be reused."""
        guards = Guards(self._function, arguments, options, self._analysis)
        obstacle = guards.obstacle
        if miss is not None:
            self._misses += 1
            if (
                self._misses >= (MAX_TRACES if miss.of_layout else MAX_MISSES)
                and not self._replays[0].is_large
            ):
                remedy = "pad it to a few fixed shapes" if miss.of_layout else "pass what changes as a tensor"
                reason = f"`{miss.path}` differs at every call; {remedy}"
                if miss.path == ALIASING:
                    reason = WRITES_ALIAS
                obstacle = obstacle or Obstacle(reason, miss.location)
        if obstacle is None or self._needs_trace:
            return guards
        self._fall_back(obstacle, flags)
        return None

    def _fall_back(self, obstacle: Obstacle, flags: list[Any], keeps_tracing: bool = False) -> None:
        """Raise `obstacle` if the function is strict, and otherwise warn about it once.

        Later calls with these `flags` run eagerly, or with `keeps_tracing` are traced again.
        """
        if self._strict:
            raise obstacle
        if self._needs_trace:
            return
        self._obstacle, self._misses = f"{obstacle.reason}\n  at {obstacle.location}", 0
        _note(Event(f"cannot be cached, because {self._obstacle}"))
        if not keeps_tracing:
            self._eager_calls, self._eager_flags = EAGER_CALLS, flags
        if obstacle.reason not in self._warned:
            outcome = "is traced at every call" if keeps_tracing else "falls back to eager execution"
            name = getattr(self, "__name__", type(self._function).__name__)
            warn(f"fuse: {name} {outcome}, because {obstacle.reason}", PerformanceWarning, obstacle.location)
            self._warned.add(obstacle.reason)

    def _traced(
        self,
        trace: Trace,
        guards: Guards,
        arguments: Sequence[Any],
        options: dict[str, Any],
        flags: list[Any],
    ) -> Any:
        """Trace the function, compile and run the graph, and cache the replay if later calls can reuse it.

        If the trace is abandoned on the way, the function has finished eagerly, and its result is returned as
        it is.
        """
        contents = captured_arrays.contents_of(guards)
        replay = None
        is_repeatable = guards.obstacle is None
        trace.caller = sys._getframe()
        with traced_by(trace):
            try:
                with detecting_calls(trace, guards.assumed_getattrs, ran := set[types.CodeType]()):
                    # Ops add symbols and compute nothing, so `result` holds abstract tensors.
                    result = self._run(arguments, options)
                trace.pick_selections()
                trace.abandon_if_too_long(_start_of(self._function))
                if not trace.is_abandoned:
                    escaped, changed = self._side_effects(guards, trace, arguments, options)
                    is_repeatable &= not (changed or ran)
                    self._analysis.needed_getattrs.update(() if changed else ran)
                    captured_arrays.guard_values(guards, trace, contents)
                    if trace.sources.changed_by_numpy():
                        trace.mark_uncacheable(CHANGED_BY_NUMPY)
                    try:
                        replay = None if escaped else Replay(trace, guards, result, Traced)
                    except NotReplayable as reason:
                        trace.mark_uncacheable(str(reason), _start_of(self._function))
            except Exception:  # the ops before the error take effect, as they would eagerly
                if not trace.is_abandoned:
                    trace.materialize()
                raise
            except BaseException:
                if not trace.is_abandoned:
                    trace.roll_back()
                raise
            # With no replay to build the results, the traced tensors themselves get real memory.
            if replay is None and not trace.is_abandoned:
                trace.materialize()
        is_cached = is_repeatable and trace.obstacle is None
        if replay is not None:
            trace.sources.restore_gradients()  # The replay sets `.grad` itself, to real tensors.
            with progress.reported():
                first = replay.finish(is_cached)
            _note(Event(None, replay.program))
            result = first()
            if is_cached:
                self._replays, self._eager_calls = [replay, *self._replays[: MAX_TRACES - 1]], 0
        if trace.obstacle is not None:
            self._fall_back(trace.obstacle, flags, replay is not None and replay.is_large)
        return result

    def _side_effects(
        self, before: Guards, trace: Trace, arguments: Sequence[Any], options: dict[str, Any]
    ) -> tuple[bool, bool]:
        """Find the guards again, and compare them with those from `before` the call.

        Returns whether the call stored a traced tensor or an unguardable object in something that it can
        reach, and whether it changed anything that it reads.
        """
        with traced_by(None):
            after = Guards(self._function, arguments, options, self._analysis)
        for log, length, origin in before.logs:
            # A bounded deque drops its old items, so any of them may be new.
            first_new = length if getattr(log, "maxlen", None) is None else 0
            if not is_immutable(tuple(log)[first_new:]):
                trace.mark_uncacheable(
                    f"it appends to `{origin.path}`; return the values instead", origin.location
                )
                return True, True
        miss, is_number = first_difference(before, after)
        self._changes = 0 if miss is None else self._changes + 1
        if miss is not None and (is_number or self._changes >= MAX_CHANGES):
            remedy = "keep that in a tensor and write to it in place, or change it outside"
            trace.mark_uncacheable(f"it changes `{miss.path}`; {remedy}", miss.location)
        has_new_obstacle = before.obstacle is None and after.obstacle is not None
        return after.escaped is not None or has_new_obstacle, miss is not None


class Traced(Fused[..., Any]):
    """A fused function of the library's that cannot run eagerly, such as a compiled backward pass."""

    _needs_trace = True


def _flags(values: Sequence[Any]) -> list[Any] | None:
    """Return the bool and str arguments, or None if an argument is a NumPy array, which must be converted.

    A fallback applies only to calls with the same flags, since a flag may switch off the code that caused it.
    """
    flags = []
    for x in values:
        if (kind := type(x)) is bool or kind is str:
            flags.append(x)
        elif kind is not Tensor and isinstance(x, np.ndarray):
            return None
    return flags


def _refresh_view_nodes(tensors: Sequence[Tensor]) -> None:
    """Update the nodes of views whose bases were written, so that the new nodes predate the trace."""
    for x in tensors:
        with contextlib.suppress(RuntimeError):  # an op that uses the tensor will raise this again
            node_of(x)


def _note(event: Event) -> None:
    if (events := report.get()) is not None:
        events.append(event)


def _start_of(function: Any) -> Location | None:
    code = getattr(function, "__code__", None)
    return code and Location(code.co_filename, code.co_firstlineno, function.__globals__)


def fuse(function: Callable[Parameters, Result] | None = None, /, *, strict: bool = False) -> Any:
    """Return `function`, compiled as a whole: its ops, gradients, writes and optimizer steps run natively.

    Elementwise ops, broadcasts, gathers and reductions merge into single kernels, and a broadcast that is
    then reduced never gets memory. NumPy arrays among the arguments become tensors. Tensors and arrays that
    the function captures are read afresh at each call, and the tensors get gradients.

    The first call traces the function. A later call replays the compiled trace if the shapes, and all the
    Python values that the function can read, are the same. A replay runs none of the function's Python, so
    it prints nothing. A function that cannot be replayed safely, such as one that branches on a tensor's
    value, runs eagerly with one `PerformanceWarning`.

    Parameters
    ----------
    function
        If it is left out, the result is a decorator.
    strict
        Raise RuntimeError instead of running the function eagerly.

    Examples
    --------
    >>> @nbt.fuse
    ... def density(x, y):
    ...     return nbt.exp(-((x[:, None] - y) ** 2)).mean(1)
    >>> density(nbt.zeros(2), nbt.Tensor([0.0, 100.0]))
    Tensor([0.5, 0.5])
    """
    return functools.partial(Fused, strict=strict) if function is None else Fused(function, strict)
