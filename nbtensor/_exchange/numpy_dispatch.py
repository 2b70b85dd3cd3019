"""NumPy's functions on tensors. Ours serve where they can, and keep the graph.

Otherwise NumPy's own runs on the tensors' memory, unless that would drop a gradient.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import devices
from nbtensor._base.dtypes import Array
from nbtensor._core.apply import common_device
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.state import TensorState, as_tensor, is_tracked

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


# These return nothing, and write to their first argument.
_WRITERS = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)


def array_ufunc(_: Tensor, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
    operands = (*inputs, *options.get("out", ()))
    if any(hasattr(x, "__array_ufunc__") and not isinstance(x, TensorState | np.ndarray) for x in operands):
        return NotImplemented
    if len(options.get("out", ())) == 1:
        (options["out"],) = options["out"]
    if method != "__call__":
        return _call(None, getattr(ufunc, method), f"{ufunc.__name__}.{method}", inputs, options)
    ours = _table().TABLE.get(ufunc)
    if ours is None and getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc:
        ours = _table().SCIPY_UFUNCS.get(ufunc.__name__)
    return _call(ours, ufunc, ufunc.__name__, inputs, options)


def array_function(
    _: Tensor, function: Any, types: Iterable[type], arguments: Any, options: dict[str, Any], /
) -> Any:
    if not all(issubclass(kind, TensorState | np.ndarray) for kind in types):
        return NotImplemented
    return _call(_table().TABLE.get(function), function, function.__name__, arguments, options)


@functools.cache
def _table() -> Any:
    from nbtensor._exchange import numpy_table

    return numpy_table


def _call(
    ours: Callable[..., Any] | None, theirs: Any, name: str, arguments: Any, options: dict[str, Any]
) -> Any:
    out = options.get("out")
    if ours is not None and (out is None or isinstance(out, TensorState)):
        given = {key: value for key, value in options.items() if not _is_default(key, value)}
        with contextlib.suppress(
            TypeError, ValueError
        ):  # NumPy may take what we do not, or has its own error
            return ours(*arguments, **given)
    tensors: list[Tensor] = []
    _replaced((arguments, [*options.values()]), tensors.append)
    device = common_device(tensors, name) if tensors else devices.CPU
    tracked = is_recording() and any(map(is_tracked, tensors))
    if tracked and (out is not None or theirs in _WRITERS or name.endswith(".at")):
        raise _dropped(name)
    plain = {key: _replaced(value, _memory) for key, value in options.items()}
    result = theirs(*_replaced(arguments, _memory), **plain)
    if tracked and _may_hold_floats(result):
        raise _dropped(name)
    return _as_tensors(result, device) if out is None else out


def _is_default(key: str, value: Any) -> bool:
    return (value is None and key in ("dtype", "out", "order", "kind")) or value is np._NoValue


def _dropped(name: str) -> TypeError:
    return TypeError(
        f"{name}: nbtensor has no such function for these arguments, and NumPy's would drop the gradient; "
        "use nbtensor's ops, or detach() the tensors"
    )


def _memory(x: Tensor) -> Array:
    return x.numpy()


def _replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, TensorState):
        return change(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_replaced(item, change) for item in value)
    return value


def _may_hold_floats(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_may_hold_floats, result))
    if isinstance(result, np.ndarray | np.generic):
        return result.dtype.kind not in "biu"
    return not isinstance(result, int | str | np.dtype | type)


def _as_tensors(result: Any, device: str) -> Any:
    if isinstance(result, list | tuple):
        parts = [_as_tensors(part, device) for part in result]
        return result._make(parts) if hasattr(result, "_make") else type(result)(parts)
    if type(result) is np.ndarray:
        with contextlib.suppress(TypeError):  # strings, dates and the like stay as they are
            return as_tensor(result, "asarray", device)
    return result
