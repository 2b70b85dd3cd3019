"""`__array_ufunc__` and `__array_function__`: NumPy's functions run our ops, which keep the graph.

Where we have no op for a call, NumPy's own function runs on the tensors' memory, unless that would drop a
gradient.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base.critical_sections import imported
from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import Array
from nbtensor._core.apply import common_device, view_of
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.state import TensorState, as_tensor, is_tracked
from nbtensor._core.tracing import tracing
from nbtensor._exchange.numpy_writers import WRITERS
from nbtensor._exchange.ufunc_methods import UfuncMethods
from nbtensor._ops import conversion, creation

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


_CREATORS: dict[Any, Callable[..., Tensor]] = {  # these dispatch on their argument `like`
    np.arange: creation.arange,
    np.array: conversion.array,
    np.asarray: conversion.asarray,
    np.empty: creation.empty,
    np.eye: creation.eye,
    np.full: creation.full,
    np.ones: creation.ones,
    np.zeros: creation.zeros,
}
_ARRAYS = (TensorState, np.ndarray)
_READ_NO_VALUES = ("empty_like", "ones_like", "zeros_like")
_IGNORED_OPTIONS = ("kind", "optimize", "overwrite_input")  # options that do not change the result
_FALLBACK_ERRORS = (TypeError, ValueError, IndexError)  # NumPy may accept such a call, or has its own error


def array_ufunc(x: Tensor, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
    operands = (*inputs, *options.get("out", ())) if options else inputs
    for value in operands:
        if not isinstance(value, _ARRAYS) and hasattr(value, "__array_ufunc__"):
            return NotImplemented
    if options and len(options.get("out", ())) == 1:
        (options["out"],) = options["out"]
    ours = _table().TABLE.get(ufunc)
    if ours is None and getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc:
        ours = _scipy_counterpart(ufunc.__name__, inputs, operands)
    if ours is not None and method == "__call__" and (not options or options.keys() <= {"out", "axis"}):
        try:
            return ours(*inputs, **options)
        except _FALLBACK_ERRORS:
            if is_cuda(x._device):
                raise
        ours = None
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if ours is not None and needs_our_ops([operands, *options.values()]):
        with _fallback_on_error(x, TypeError):
            given = {key: value for key, value in options.items() if value is not np._NoValue}
            function = inspect.unwrap(ours)  # an untracked intermediate must not fall back to NumPy
            return getattr(UfuncMethods(ufunc, function, name), method)(*inputs, **given)
    return _run_in_numpy(x, getattr(ufunc, method), name, inputs, options, options.get("out"))


def _scipy_counterpart(name: str, inputs: tuple[Any, ...], operands: tuple[Any, ...]) -> Any:
    """Return our function for a SciPy ufunc, or None where SciPy should keep its own dtypes and scalars.

    Those differ from ours for small integers, halves, mixed operands and 0-d results.
    """
    kinds = {x._array.dtype.char if isinstance(x, TensorState) and x._array.ndim else None for x in inputs}
    is_ours = kinds in ({"f"}, {"d"}) or name in _table().SCIPY_ALWAYS_OURS or needs_our_ops([operands])
    return _table().SCIPY_UFUNCS.get(name) if is_ours else None


def needs_our_ops(values: list[Any]) -> bool:
    """Return whether NumPy would lose a graph, a trace or a GPU. If not, its one loop beats several ops."""
    tensors: list[Tensor] = []
    _map_tensors(values, tensors.append)
    return tracing() is not None or any(is_tracked(x) or is_cuda(x.device) for x in tensors)


def array_function(
    x: Tensor, function: Any, types: Iterable[type], arguments: Any, options: dict[str, Any], /
) -> Any:
    for kind in types:
        if not issubclass(kind, _ARRAYS):
            return NotImplemented
    named = dict(zip(_positional(function), arguments, strict=False)) | options
    is_masked = "where" in named or "initial" in named  # these options take us several ops
    if (ours := _table().TABLE.get(function)) and (
        not is_masked or needs_our_ops([arguments, *options.values()])
    ):
        with _fallback_on_error(x, TypeError) if function.__name__ in WRITERS else _fallback_on_error(x):
            return _call_with_our_parameters(ours, function, arguments, options)
    elif function in _CREATORS and needs_our_ops([x, arguments]):
        with _fallback_on_error(x):
            return _call_with_our_parameters(
                _CREATORS[function], function, arguments, options | {"device": x.device}
            )
    theirs = getattr(function, "_implementation", function)  # this skips dispatch, so it cannot recurse
    return _run_in_numpy(x, theirs, function.__name__, arguments, options, named.get("out"))


def _fallback_on_error(x: Tensor, *errors: type[Exception]) -> contextlib.suppress:
    """Suppress our error so that NumPy can take over, except on a GPU, where it cannot."""
    return contextlib.suppress(*() if is_cuda(x.device) else errors or _FALLBACK_ERRORS)


@functools.cache
def _table() -> Any:
    return imported("nbtensor._exchange.numpy_table")


@functools.cache
def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # functions written in C have no signature in older NumPy
        return {}


@functools.cache
def _operand_count(ours: Any) -> int | None:
    """Return how many arguments our function takes by position, or None for any number."""
    kinds = [parameter.kind for parameter in _parameters(ours).values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return None
    return kinds.count(inspect.Parameter.POSITIONAL_ONLY) or 1


@functools.cache
def _positional(function: Any) -> list[str]:
    return [
        name
        for name, parameter in _parameters(function).items()
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]


def _call_with_our_parameters(ours: Any, theirs: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """Call `ours` with operands by position, and by name the options that do not just repeat a default."""
    if (count := _operand_count(ours)) is not None and len(arguments) <= count and not options:
        return ours(*arguments)
    names, own, options = _positional(theirs), _parameters(ours), dict(options)
    if len(arguments) <= len(names) and count is not None:
        options |= dict(zip(names, arguments, strict=False))
        arguments = [options.pop(name) for name in itertools.takewhile(options.__contains__, names[:count])]
    for name, value in list(options.items()):
        default = getattr(_parameters(theirs).get(name), "default", None)
        repeats = value is default or (type(value) in (str, int) and value == default)
        if value is np._NoValue or (name not in own and (repeats or name in _IGNORED_OPTIONS)):
            del options[name]
    return ours(*arguments, **options)


def _run_in_numpy(
    x: Tensor, function: Any, name: str, arguments: Any, options: dict[str, Any], out: Any
) -> Any:
    """Run NumPy's own function on the tensors' memory, or raise if that would drop a gradient."""
    tensors = [x]

    def memory(tensor: Tensor) -> Array:
        if is_cuda(common_device([x, tensor], name)):
            raise TypeError(
                f"{name}: only NumPy has this function, and it cannot run on {tensor.device}; use .to('cpu')"
            )
        tensors.append(tensor)
        return tensor.numpy()

    target = next(iter(arguments), x) if name in WRITERS or name.endswith(".at") else out
    arguments = _map_tensors(arguments, memory)
    plain = {key: _map_tensors(value, memory) for key, value in options.items()}
    tracked = is_recording() and name not in _READ_NO_VALUES and any(map(is_tracked, tensors))
    if tracked and isinstance(target, np.ndarray):
        raise TypeError(
            f"{name}: writing into a NumPy array would drop the gradient; "
            "make the target a tensor, as with nbt.zeros or np.zeros_like(tensor)"
        )
    if tracked and target is not None:
        raise _dropped_gradient_error(name)
    result = function(*arguments, **plain)
    if tracked and _may_hold_floats(result):
        raise _dropped_gradient_error(name)
    if isinstance(out, tuple):
        return tuple(
            _as_tensors(made, tensors) if given is None else given
            for given, made in zip(out, result, strict=True)
        )
    return _as_tensors(result, tensors) if out is None else out


def _dropped_gradient_error(name: str) -> TypeError:
    return TypeError(
        f"{name}: nbtensor has no such function for these arguments, and NumPy's would drop the gradient; "
        "use nbtensor's ops, or detach() the tensors"
    )


def _map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, TensorState):
        return change(value)
    if isinstance(value, list | tuple | collections.deque):
        return (tuple if isinstance(value, tuple) else list)(_map_tensors(item, change) for item in value)
    return value


def _may_hold_floats(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_may_hold_floats, result))
    if isinstance(result, np.ndarray | np.generic):
        return result.dtype.kind not in "biu"
    return not isinstance(result, int | str | np.dtype | type)


def _as_tensors(result: Any, sources: list[Tensor]) -> Any:
    """Wrap NumPy's results. An array over a source's memory becomes its view, so writes are recorded."""
    if isinstance(result, list | tuple):
        parts = [_as_tensors(part, sources) for part in result]
        return result._make(parts) if hasattr(result, "_make") else type(result)(parts)
    if type(result) is not np.ndarray:
        return result
    for x in sources:
        if result.dtype == x.dtype and np.may_share_memory(result, x._array):
            return view_of(x, result.view())
    with contextlib.suppress(TypeError):  # strings, dates and the like stay as they are
        return as_tensor(result, "asarray", sources[0].device)
    return result
