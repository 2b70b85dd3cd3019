"""The fast path of elementwise ops on the CPU, for when no trace or observer is active.

On small arrays, Python's overhead is most of an op's cost. So each function here reads the mode once, finds
its `ElementwiseLoop` by the operands' dtypes, and lets NumPy check the shapes. If there is no loop yet, or
NumPy refuses the operands, it falls back to the general function, which builds the loop or raises the error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import asarray

from nbtensor._base import shapes
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import WEAK, Array, OperandType
from nbtensor._base.quiet import quiet
from nbtensor._core.apply import node_for
from nbtensor._core.mode import current_mode
from nbtensor._core.state import TensorState, as_tensor, storage_of, untraced
from nbtensor._kernels import cpu
from nbtensor._kernels.cpu import tuning

if TYPE_CHECKING:
    from nbtensor._ops.elementwise import Elementwise
    from nbtensor._tensor import Tensor

NUMBERS: dict[type, OperandType] = {kind: kind for kind in WEAK} | {
    kind: np.dtype(kind) for kind in (np.float32, np.float64, np.int32, np.int64, np.complex128)
}
"""The kind, for type promotion, of each common type of number."""


def unary(op: Elementwise) -> Callable[..., Tensor]:
    """Return the fast path of an op with one operand."""
    loops, primitive = op.loops, op.primitive

    def run(x: Any, out: Tensor | None = None) -> Tensor:
        trace, watching, recording = current_mode()
        if trace or watching or out is not None or not isinstance(x, TensorState) or x._device is not CPU:
            return op(x, out=out)
        a = x._array
        if (loop := loops.get((a.dtype,))) is None:
            return op(x)
        if a.size < tuning.small_size and loop.ufunc:
            data = asarray(quiet().run(loop.ufunc, a))
        else:
            data = loop.compute(cpu, a)
        result = untraced(data)
        may_track = x._node is not None or (x._base is not None and x._base._node is not None)
        if may_track and recording and data.dtype.kind in "fVc":
            result._node = node_for(primitive, result, (x,), loop.options)  # type: ignore[arg-type]
        return result

    return run


def binary(op: Elementwise, general: Callable[[Any, Any, Any], Any]) -> Callable[..., Tensor]:
    """Return the fast path of an op with two operands. It falls back to `general(x, y, out)`."""
    loops, primitive = op.loops, op.primitive

    def run(x: Any, y: Any, out: Tensor | None = None) -> Tensor:
        trace, watching, recording = current_mode()
        if trace or watching or out is not None:
            return general(x, y, out)
        try:
            if not isinstance(x, TensorState):
                if type(x) is np.ndarray:
                    return run(as_tensor(x, op.name, y._device), y)
                b, loop = y._array, loops[NUMBERS[type(x)], y._array.dtype]
                a, first = loop.number(0, x), y
                second = y
            elif isinstance(y, TensorState):
                a, b = x._array, y._array
                loop, first, second = loops[a.dtype, b.dtype], x, y
            elif type(y) is np.ndarray:
                return run(x, as_tensor(y, op.name, x._device))
            else:
                a, loop = x._array, loops[x._array.dtype, NUMBERS[type(y)]]
                b, first = loop.number(1, y), x
                second = x
            if first._device is not CPU or second._device is not CPU:
                data = None
            elif not (a.ndim or b.ndim) and loop.on_scalars and tuning.small_size:
                data = asarray(quiet().run(loop.on_scalars, a[()], b[()]))
            elif loop.ufunc and (
                (size := a.size) * b.size < tuning.small_size  # which bounds the broadcast size
                or (size < tuning.small_size and a.shape == b.shape)
            ):
                data = asarray(quiet().run(loop.ufunc, a, b))
            else:
                data = loop.compute(cpu, a, b)
        except (AttributeError, KeyError, OverflowError, ValueError):
            data = None
        if data is None:
            return general(x, y, None)
        result = untraced(data)
        if (
            first._node is not None
            or second._node is not None
            or (first._base is not None and first._base._node is not None)
            or (second._base is not None and second._base._node is not None)
        ) and (recording and data.dtype.kind in "fVc"):
            inputs = x if x is first else untraced(a), y if y is second else untraced(b)
            result._node = node_for(primitive, result, inputs, loop.options)
        return result

    return run


def in_place(op: Elementwise, general: Callable[..., Tensor]) -> Callable[[Tensor, Any], Tensor]:
    """Return the fast path of an operator such as `x += y`. It falls back to `general(x, y, out=x)`."""
    loops = op.loops

    def run(x: Tensor, y: Any) -> Tensor:
        trace, watching, recording = current_mode()
        if trace or watching:
            return general(x, y, out=x)
        a: Any = x._array
        if isinstance(y, TensorState):
            other: Any = y
            loop = loops.get((a.dtype, y._array.dtype))
        else:
            other, loop = x, loops.get((a.dtype, NUMBERS.get(type(y))))
        storage = x._storage or storage_of(x)
        if (
            not (loop and loop.can_run_in_place and x._device is CPU is other._device)
            or storage.saved  # saved values must not be notified of a write before it has been checked
            or (recording and (x._node is not None or (x._base is not None and x._base._node is not None)))
            or (recording and (other._node is not None or (other._base is not None and other._base._node)))
        ):
            return general(x, y, out=x)
        b = y._array if y is other else loop.number(1, y)
        is_large = a.size >= tuning.small_size
        if is_large and not _can_overwrite(a, b):
            return general(x, y, out=x)
        storage.version += 1
        try:
            if is_large:
                cpu.elementwise.evaluate(loop.program, (a, b), a)
            elif a.ndim or b.ndim:
                quiet().run(loop.ufunc, a, b, a)  # NumPy copies an operand that overlaps the output
            else:
                a[()] = quiet().run(loop.on_scalars, a[()], b[()])
        except ValueError:
            storage.version -= 1
        else:
            return x
        return general(x, y, out=x)

    return run


def _can_overwrite(a: Array, b: Array) -> bool:
    """Return whether a kernel may write to `a` while it reads both arrays."""
    fits = not b.ndim or b.shape == a.shape or shapes.broadcasts_to(b.shape, a.shape)
    return fits and a.flags.writeable and not (shapes.may_overlap_itself(a) or np.may_share_memory(a, b))
