"""What an NDArray holds, and how a function of tensors becomes an op on those.

Its own tensor is never tracked. While recording, an op runs on tracked shadows, which share the memory of
floats and are float64 copies of integers, since MXNet differentiates those too.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base import dtypes
from nbtensor._base.dtypes import DType
from nbtensor._base.quiet import quiet
from nbtensor._core.grad_mode import recording
from nbtensor._core.state import storage_of
from nbtensor.compat.mxnet.base import MXNetError, translated
from nbtensor.compat.mxnet.context import Context

modes = ContextVar("mxnet_modes", default=(False, False))  # recording, and training


@dataclass(eq=False)
class Record:
    """How an array came about. Each use of a `leaf` has its own. `shadow` is None once the graph is freed."""

    shadow: Tensor | None
    parents: Sequence[Record] = ()
    leaf: State | None = None


class State:
    """The base of `NDArray`."""

    _class: Any
    _tensor: Tensor
    _context: Context
    _record: Record | None = None
    _grad: Any = None
    _grad_req: str | None = None

    def __init_subclass__(cls) -> None:
        State._class = getattr(State, "_class", cls)


def wrapped(tensor: Tensor, context: Context, record: Record | None = None) -> Any:
    array = object.__new__(State._class)
    array._tensor, array._context, array._record = tensor, context, record
    return array


def is_recorded(x: State) -> bool:
    """An array of a graph that has been freed counts as a constant."""
    return x._grad_req is not None or (x._record is not None and x._record.shadow is not None)


def refuse_write() -> None:
    raise MXNetError("Inplace operations (+=, -=, x[:]=, etc) are not supported when recording with autograd")


def operator(function: Callable[..., Any], *, view: bool = False, name: str | None = None) -> Any:
    """`function` on NDArrays, with `out=`. Results have an axis, and but for a `view`, their own memory."""
    op = name or function.__name__

    @functools.wraps(function)
    def on_arrays(*arguments: Any, out: Any = None, name: str | None = None, **options: Any) -> Any:
        arrays = [x for x in (*arguments, *options.values()) if isinstance(x, State)]
        if not arrays or any(isinstance(x, Tensor) for x in (*arguments, *options.values())):
            given = [type(x).__name__ for x in (*arguments, *options.values())]
            raise TypeError(f"{op}: needs NDArrays, not {given}; mx.nd.array and mx.nd.from_tensor make them")

        def run(tensor_of: Callable[[State], Tensor]) -> Any:
            def taken(x: Any) -> Any:
                return tensor_of(x) if isinstance(x, State) else x

            return function(*map(taken, arguments), **{key: taken(x) for key, x in options.items()})

        with translated():
            results, several = _evaluated(run, arrays, view, out)
        if out is not None:
            targets = out if isinstance(out, list | tuple) else [out]
            if len(targets) != len(results):
                raise MXNetError(f"{op}: gives {len(results)} results, but out has {len(targets)}")
            for target, result in zip(targets, results, strict=True):
                store(target, result, op)
            return out
        return results if several else results[0]

    on_arrays.__name__ = on_arrays.__qualname__ = op
    return on_arrays


def _evaluated(run: Callable[..., Any], arrays: list[State], view: bool, out: Any) -> tuple[list[Any], bool]:
    def finished(found: Any) -> list[Tensor]:
        given = [storage_of(x._tensor) for x in arrays]
        parts = [
            x.reshape(1) if not x.ndim and all(a._tensor.ndim for a in arrays) else x for x in _listed(found)
        ]
        apart = [view or (x._storage not in given and x._data.flags.c_contiguous) for x in parts]
        return [x if own else x.copy() for x, own in zip(parts, apart, strict=True)]

    records = {id(x): _record_of(x) for x in arrays if is_recorded(x)} if modes.get()[0] else {}
    integers, context = (
        any(x._tensor.dtype.kind in "biu" and id(x) in records for x in arrays),
        arrays[0]._context,
    )
    if not records or integers:
        values = finished(found := run(lambda x: x._tensor))
        if not records:
            return [wrapped(x, context) for x in values], isinstance(found, list)

    def shadow(x: State) -> Any:
        if id(x) in records:
            return records[id(x)].shadow
        return _as_floats(x._tensor) if integers else x._tensor.copy() if x is out else x._tensor

    with recording(True):
        shadows = finished(found := run(shadow))
        if integers:  # whose arithmetic rounds and wraps
            shadows = [
                _as_floats(x) + (s - s.detach()) if s.requires_grad else _as_floats(x)
                for x, s in zip(values, shadows, strict=True)
            ]
        else:
            values, shadows = [x.detach() for x in shadows], [*map(_as_floats, shadows)]
    made = [wrapped(x, context, Record(s, [*records.values()])) for x, s in zip(values, shadows, strict=True)]
    return made, isinstance(found, list)


def _listed(found: Any) -> list[Tensor]:
    return found if isinstance(found, list) else [found]


def _as_floats(x: Tensor) -> Tensor:
    return x if dtypes.is_float(x.dtype) else x.astype(nbt.float64)


def _record_of(x: State) -> Record:
    if x._grad_req is None:
        assert x._record is not None
        return x._record
    return Record(_as_floats(x._tensor).detach().requires_grad_(x._grad_req != "null"), (), x)


def store(out: Any, result: State, op: str) -> Any:
    """`out`, with the values and the history of `result`."""
    if not isinstance(out, State):
        raise TypeError(f"{op}: out must be an NDArray, not {type(out).__name__}")
    if modes.get()[0] and is_recorded(out):
        refuse_write()
    ours, theirs = ((x._tensor.shape, x._tensor.dtype.name) for x in (result, out))
    if ours != theirs:
        raise MXNetError(f"{op}: the result is {ours}, but it would be stored in {theirs}")
    with translated():
        out._tensor[...] = result._tensor
    out._record = result._record or out._record
    return out


def as_dtype(dtype: Any, op: str) -> DType:
    """float32 by default."""
    return dtypes.as_dtype("float32" if dtype is None else dtype, op)


def alike(op: str, *values: Any) -> list[Tensor]:
    """Tensors of one dtype. A number is cast to it."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    if len({x.dtype for x in tensors}) > 1:
        raise MXNetError(
            f"{op}: the arrays have types {[x.dtype.name for x in tensors]}; convert with astype"
        )
    for x in (x for x in values if not isinstance(x, Tensor | numbers.Real | np.bool_)):
        raise TypeError(f"{op}: type {type(x).__name__} is not supported; make an NDArray of it")
    return [x if isinstance(x, Tensor) else number(x, tensors[0].dtype, tensors[0].device) for x in values]


def number(value: Any, dtype: DType, device: str) -> Tensor:
    return nbt.asarray(quiet().run(np.array(value).astype, dtype), device=device)
