"""The fields of an NDArray, and the wrapper that turns a function of tensors into an op on NDArrays.

An NDArray's own tensor never requires gradients. While recording, an op runs on proxies instead: tensors with
the array's current values and the autograd node of its `Record`. The proxy of a float array shares its
memory. That of an integer array is a float64 copy, since MXNet differentiates integers too.
"""

from __future__ import annotations

import functools
import math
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
from nbtensor._core.apply import node_of
from nbtensor._core.grad_mode import recording
from nbtensor._core.node import Node
from nbtensor._core.state import storage_of
from nbtensor.compat.mxnet.base import MXNetError, translated
from nbtensor.compat.mxnet.context import Context

modes = ContextVar("mxnet_modes", default=(False, False))  # (is_recording, is_training)


@dataclass(eq=False)
class Record:
    """An array's entry in MXNet's graph. `node` is None if no gradient flows to the array."""

    node: Node | None
    parents: Sequence[Record] = ()
    freed: bool = False


@dataclass(eq=False, kw_only=True)
class Leaf(Record):
    """The record of an array whose gradient goes to `grad`. `grad_req` is "write", "add" or "null"."""

    proxy: Tensor
    grad: Any
    grad_req: str
    is_fresh: bool = False  # set by `backward`, for a training loop to clear


class State:
    """The base class of `NDArray`, which lets ops create NDArrays without importing that class."""

    _class: Any
    _tensor: Tensor
    _context: Context
    _record: Record | None = None

    def __init_subclass__(cls) -> None:
        State._class = getattr(State, "_class", cls)


def wrapped(tensor: Tensor, context: Context, record: Record | None = None) -> Any:
    array = object.__new__(State._class)
    array._tensor, array._context, array._record = tensor, context, record
    return array


def is_recorded(x: State) -> bool:
    """Return whether `x` is in a graph. An array whose graph has been freed counts as a constant."""
    return x._record is not None and not x._record.freed


def proxy_of(x: State) -> Tensor:
    proxy = as_floats(x._tensor).detach()
    proxy._node = x._record.node if x._record else None
    return proxy


def refuse_write() -> None:
    raise MXNetError("Inplace operations (+=, -=, x[:]=, etc) are not supported when recording with autograd")


def operator(
    function: Callable[..., Any], *, view: bool = False, casts: bool = False, name: str | None = None
) -> Any:
    """Wrap `function` as an op on NDArrays that takes `out=`.

    Scalar results get shape (1,) unless an input is 0-d, and results have their own memory unless the op is a
    `view`. If the op only `casts` its input, gradients pass through it whatever the dtype.
    """
    op = name or function.__name__
    function.__qualname__ = op if function.__module__.startswith(__package__) else function.__qualname__

    @functools.wraps(function)
    def on_arrays(*arguments: Any, out: Any = None, name: str | None = None, **options: Any) -> Any:
        arrays = [x for x in (*arguments, *options.values()) if isinstance(x, State)]
        if not arrays or any(isinstance(x, Tensor) for x in (*arguments, *options.values())):
            given = [type(x).__name__ for x in (*arguments, *options.values())]
            raise TypeError(f"{op}: needs NDArrays, not {given}; mx.nd.array and mx.nd.from_tensor make them")

        def run(convert: Callable[[Any], Any]) -> Any:
            return function(*map(convert, arguments), **{key: convert(x) for key, x in options.items()})

        with translated():
            results, several = _evaluated(run, arrays, view, casts, out)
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


def _evaluated(
    run: Callable[..., Any], arrays: list[State], view: bool, casts: bool, out: Any
) -> tuple[list[Any], bool]:
    """Return the results of an op, and whether it returned a list.

    `run(convert)` calls the op's function, with `convert` applied to each argument.
    """

    def finished(found: Any) -> list[Tensor]:
        given = [storage_of(x._tensor) for x in arrays]
        parts = [
            x.reshape(1) if not x.ndim and all(a._tensor.ndim for a in arrays) else x for x in _listed(found)
        ]
        is_separate = [view or (x._storage not in given and x._array.flags.c_contiguous) for x in parts]
        return [x if own else x.copy() for x, own in zip(parts, is_separate, strict=True)]

    def as_proxy(x: Any) -> Any:
        if not isinstance(x, State):
            return int(x) if all_integers and isinstance(x, float) and math.isfinite(x) else x
        if is_recorded(x):
            return proxy_of(x)
        if integers:
            return as_floats(x._tensor)
        return x._tensor.copy() if x is out else x._tensor

    recorded = [x for x in arrays if is_recorded(x)] if modes.get()[0] else []
    context = arrays[0]._context
    # Integer arithmetic rounds and wraps, so its values are computed apart from the float proxies.
    integers = any(x._tensor.dtype.kind in "biu" for x in recorded)
    if not recorded or integers or casts:
        values = finished(found := run(lambda x: x._tensor if isinstance(x, State) else x))
        if not recorded:
            return [wrapped(x, context) for x in values], isinstance(found, list)
    all_integers = all(x._tensor.dtype.kind in "biu" for x in arrays)
    with recording(True):
        proxies = [proxy_of(arrays[0])] if casts else finished(found := run(as_proxy))
        if not integers and not casts:
            values = [x.detach() for x in proxies]
        nodes = [
            node_of(proxy.astype(_float_dtype(x.dtype), device=x.device, copy=False))
            for x, proxy in zip(values, proxies, strict=True)
        ]
    parents = [x._record for x in recorded if x._record]
    made = [wrapped(x, context, Record(node, parents)) for x, node in zip(values, nodes, strict=True)]
    return made, isinstance(found, list)


def _listed(found: Any) -> list[Tensor]:
    return found if isinstance(found, list) else [found]


def _float_dtype(dtype: DType) -> DType:
    return dtype if dtypes.is_float(dtype) else dtypes.float64


def as_floats(x: Tensor) -> Tensor:
    return x.astype(_float_dtype(x.dtype), copy=False)


def store(out: Any, result: State, op: str) -> Any:
    """Copy the values and the history of `result` into `out`, and return `out`."""
    if not isinstance(out, State):
        raise TypeError(f"{op}: out must be an NDArray, not {type(out).__name__}")
    base = out._tensor._base
    # The base of a partial view would not get the view's history.
    partial = base is not None and base.size != out._tensor.size
    if modes.get()[0] and (is_recorded(out) or (partial and is_recorded(result))):
        refuse_write()
    source, target = result._tensor, out._tensor
    if (source.shape, source.dtype.name) != (target.shape, target.dtype.name):
        raise MXNetError(
            f"{op}: the result has shape {source.shape} and dtype {source.dtype}, but the array to store it "
            f"in has {target.shape} and {target.dtype}"
        )
    with translated():
        out._tensor[...] = result._tensor
    out._record = result._record or out._record
    return out


def as_dtype(dtype: Any, op: str) -> DType:
    """Return `dtype` as a NumPy dtype, where None means float32."""
    return dtypes.as_dtype("float32" if dtype is None else dtype, op)


def same_dtype(op: str, *values: Any) -> list[Tensor]:
    """Return `values` as tensors, which must have a single dtype. Numbers are cast to that dtype."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    if len({x.dtype for x in tensors}) > 1:
        raise MXNetError(
            f"{op}: needs arrays of one dtype, not {[x.dtype.name for x in tensors]}; convert with astype"
        )
    for x in (x for x in values if not isinstance(x, Tensor | numbers.Real | np.bool_)):
        raise TypeError(f"{op}: type {type(x).__name__} is not supported; make an NDArray of it")
    return [x if isinstance(x, Tensor) else number(x, tensors[0].dtype, tensors[0].device) for x in values]


def number(value: Any, dtype: DType, device: str) -> Tensor:
    return nbt.asarray(quiet().run(np.array(value).astype, dtype), device=device)
