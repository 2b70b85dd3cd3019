"""NumPy's functions on tensors. Ours serve where they can, and keep the graph.

Otherwise NumPy's own runs on the tensors' memory, unless that would drop a gradient.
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

from nbtensor._base.devices import is_cuda
from nbtensor._base.disturbances import imported
from nbtensor._base.dtypes import Array
from nbtensor._core.apply import common_device, view_of
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.state import TensorState, as_tensor, is_tracked
from nbtensor._core.tracing import tracing
from nbtensor._exchange.numpy_writers import WRITERS
from nbtensor._exchange.ufunc_methods import Ufunc
from nbtensor._ops import conversion, creation

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


_CREATORS: dict[Any, Callable[..., Tensor]] = {  # which come here for the tensor that is given as `like`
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
_HINTS = ("kind", "optimize", "overwrite_input")  # options that do not change the result
_NOT_OURS = (TypeError, ValueError, IndexError)  # NumPy may take what we do not, or else has its own error


def array_ufunc(x: Tensor, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
    operands = (*inputs, *options.get("out", ())) if options else inputs
    for value in operands:
        if not isinstance(value, _ARRAYS) and hasattr(value, "__array_ufunc__"):
            return NotImplemented
    if options and len(options.get("out", ())) == 1:
        (options["out"],) = options["out"]
    ours = _table().TABLE.get(ufunc)
    if ours is None and getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc:
        ours = _from_special(ufunc.__name__, inputs, operands)
    if ours is not None and method == "__call__" and (not options or options.keys() <= {"out", "axis"}):
        try:
            return ours(*inputs, **options)
        except _NOT_OURS:
            if is_cuda(x._device):
                raise
        ours = None
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if ours is not None and is_beyond_numpy([operands, *options.values()]):
        with _attempt(x, TypeError):
            given = {key: value for key, value in options.items() if value is not np._NoValue}
            function = inspect.unwrap(ours)  # which must not defer to NumPy for a step that is untracked
            return getattr(Ufunc(ufunc, function, name), method)(*inputs, **given)
    return _in_numpy(x, getattr(ufunc, method), name, inputs, options, options.get("out"))


def _from_special(name: str, inputs: tuple[Any, ...], operands: tuple[Any, ...]) -> Any:
    """SciPy has its own dtypes for small integers, halves and mixed operands, and its own scalars."""
    kinds = {x._array.dtype.char if isinstance(x, TensorState) and x._array.ndim else None for x in inputs}
    is_ours = kinds in ({"f"}, {"d"}) or name in _table().SCIPY_ALWAYS_OURS or is_beyond_numpy([operands])
    return _table().SCIPY_UFUNCS.get(name) if is_ours else None


def is_beyond_numpy(values: list[Any]) -> bool:
    """Whether NumPy would lose a graph, a trace or a GPU. If not, its one loop beats our several ops."""
    tensors: list[Tensor] = []
    _replaced(values, tensors.append)
    return tracing() is not None or any(is_tracked(x) or is_cuda(x.device) for x in tensors)


def array_function(
    x: Tensor, function: Any, types: Iterable[type], arguments: Any, options: dict[str, Any], /
) -> Any:
    for kind in types:
        if not issubclass(kind, _ARRAYS):
            return NotImplemented
    named = dict(zip(_positional(function), arguments, strict=False)) | options
    is_masked = "where" in named or "initial" in named  # which takes us several ops
    if (ours := _table().TABLE.get(function)) and (
        not is_masked or is_beyond_numpy([arguments, *options.values()])
    ):
        with _attempt(x, TypeError) if function.__name__ in WRITERS else _attempt(x):
            return _respelled(ours, function, arguments, options)
    elif function in _CREATORS and is_beyond_numpy([x, arguments]):
        with _attempt(x):
            return _respelled(_CREATORS[function], function, arguments, options | {"device": x.device})
    theirs = getattr(function, "_implementation", function)  # which does not come back here
    return _in_numpy(x, theirs, function.__name__, arguments, options, named.get("out"))


def _attempt(x: Tensor, *errors: type[Exception]) -> contextlib.suppress:
    """NumPy cannot take over on a GPU, so there our own error is the one to show."""
    return contextlib.suppress(*() if is_cuda(x.device) else errors or _NOT_OURS)


@functools.cache
def _table() -> Any:
    return imported("nbtensor._exchange.numpy_table")


@functools.cache
def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # as for functions in C, in older NumPy
        return {}


@functools.cache
def _operand_count(ours: Any) -> int | None:
    """How many arguments it takes by position, or None for any number."""
    kinds = [parameter.kind for parameter in _parameters(ours).values()]
    return (
        None
        if inspect.Parameter.VAR_POSITIONAL in kinds
        else kinds.count(inspect.Parameter.POSITIONAL_ONLY) or 1
    )


@functools.cache
def _positional(function: Any) -> list[str]:
    return [
        name
        for name, parameter in _parameters(function).items()
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]


def _respelled(ours: Any, theirs: Any, arguments: Any, options: dict[str, Any]) -> Any:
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
        if value is np._NoValue or (name not in own and (repeats or name in _HINTS)):
            del options[name]
    return ours(*arguments, **options)


def _in_numpy(x: Tensor, function: Any, name: str, arguments: Any, options: dict[str, Any], out: Any) -> Any:
    tensors = [x]

    def memory(tensor: Tensor) -> Array:
        if is_cuda(common_device([x, tensor], name)):
            raise TypeError(
                f"{name}: only NumPy has this function, and it cannot run on {tensor.device}; use .to('cpu')"
            )
        tensors.append(tensor)
        return tensor.numpy()

    target = next(iter(arguments), x) if name in WRITERS or name.endswith(".at") else out
    arguments, plain = (
        _replaced(arguments, memory),
        {key: _replaced(value, memory) for key, value in options.items()},
    )
    tracked = is_recording() and name not in _READ_NO_VALUES and any(map(is_tracked, tensors))
    if tracked and isinstance(target, np.ndarray):
        raise TypeError(
            f"{name}: writing into a NumPy array would drop the gradient; "
            "make the target a tensor, as with nbt.zeros or np.zeros_like(tensor)"
        )
    if tracked and target is not None:
        raise _dropped(name)
    result = function(*arguments, **plain)
    if tracked and _may_hold_floats(result):
        raise _dropped(name)
    if isinstance(out, tuple):
        return tuple(
            _as_tensors(made, tensors) if given is None else given
            for given, made in zip(out, result, strict=True)
        )
    return _as_tensors(result, tensors) if out is None else out


def _dropped(name: str) -> TypeError:
    return TypeError(
        f"{name}: nbtensor has no such function for these arguments, and NumPy's would drop the gradient; "
        "use nbtensor's ops, or detach() the tensors"
    )


def _replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, TensorState):
        return change(value)
    if isinstance(value, list | tuple | collections.deque):
        return (tuple if isinstance(value, tuple) else list)(_replaced(item, change) for item in value)
    return value


def _may_hold_floats(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_may_hold_floats, result))
    if isinstance(result, np.ndarray | np.generic):
        return result.dtype.kind not in "biu"
    return not isinstance(result, int | str | np.dtype | type)


def _as_tensors(result: Any, sources: list[Tensor]) -> Any:
    """An array over the memory of one of `sources` becomes a view of it, so that writes are recorded."""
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
