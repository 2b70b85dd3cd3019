"""Writes as the graph sees them: a new value of the base tensor, from which its views are derived afresh.

A view is located in its base by a window onto the base's elements in C order. On the way back, the
gradient of the base is changed in place within that window, so a write costs only its own size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, int64
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import apply, kernels_for, record
from nbtensor._core.node import Node
from nbtensor._core.primitive import Part, Primitive, narrowing
from nbtensor._core.state import storage_of, wrap
from nbtensor._ops.chain import flat
from nbtensor._ops.index import GATHER, rechecked
from nbtensor._ops.selection import where
from nbtensor._runtime.kernel import address

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


class Window(NamedTuple):
    """Counted in elements."""

    offset: int
    shape: Shape
    strides: Shape

    def onto(self, dense: Array) -> Array:
        strides = [stride * dense.itemsize for stride in self.strides]
        return shapes.restrided(dense.reshape(-1)[self.offset :], self.shape, strides)


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def same_elements(a: Array, b: Array) -> bool:
    return address(a) == address(b) and (a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype)


def record_write(target: Tensor, source: Tensor, axis: int, indices: Sequence[Tensor]) -> Node | None:
    """The node of the base of `target`, once `source` is assigned at `indices`, from `axis` on."""
    base = base_of(target)
    if target.dtype != base.dtype or (not indices and same_elements(target._data, base._data)):
        return record(_REPLACE, base, [source, base], {})  # a complex base has no gradient either way
    if base._data.flags.c_contiguous:
        window = _window(target._data, base._data)
    else:
        positions = _positions(target._data, base._data)
        if indices:
            positions = kernels_for(base.device).index.gather(
                positions, axis, [index._data for index in indices]
            )
        window, axis, indices = _flat(base.shape), 0, [wrap(positions, base.device)]
    return record(_WRITE, base, [source, base, *indices], {"window": window, "axis": axis})


def catch_up(x: Tensor) -> None:
    """Bring the node of `x` up to date with the writes to its storage."""
    base, version = base_of(x), storage_of(x).version
    if base._node is not None and not base._node.is_leaf:
        if base._version != version:
            raise RuntimeError(
                "this tensor was overwritten under no_grad or through a detached alias, so its graph "
                "no longer describes it; detach() it, or make the write with gradients on"
            )
        if x is base:
            pass
        elif base._data.flags.c_contiguous and not shapes.may_overlap_itself(x._data):
            x._node = record(_WINDOW, x, [base], {"key": _window(x._data, base._data)})
        else:
            x._node = record(_PICK, x, [base, wrap(_positions(x._data, base._data), x.device)], {})
    x._version = version


_WINDOW = narrowing("view", lambda kernels, x, *, key: key.onto(kernels.elementwise.contiguous(x)))
_PICK = Primitive(
    "view",
    lambda kernels, x, index: kernels.index.gather(x.reshape(-1), 0, [index]),
    lambda g, index, shapes: Part(g, ((_WINDOW, {"key": _flat(shapes[0])}),), 0, [index]),
)


def _written(kernels: Any, source: Array, x: Array, *indices: Array, window: Window, axis: int) -> Array:
    """What the writer does in place."""
    out = kernels.elementwise.copy(x)
    if indices:
        kernels.index.scatter(window.onto(out), axis, indices, source.astype(x.dtype), add=False)
    else:
        kernels.elementwise.assign(window.onto(out), source)
    return out


def _winners(kernels: Any, *indices: Array, sizes: Shape) -> Array:
    """Which picks no later one repeats."""
    shape = shapes.broadcast("setitem", *(index.shape for index in indices))
    turns, last = np.arange(math.prod(shape)).reshape(shape), np.empty(sizes, int64)
    kernels.index.scatter(last, 0, indices, turns, add=False)
    return np.asarray(kernels.index.gather(last, 0, indices) == turns)


def _source_rule(g: Tensor, indices: list[Tensor], window: Window, axis: int) -> Tensor:
    region, stop = apply(_WINDOW, g, key=window), axis + len(indices)
    if not indices:
        return region.copy()
    picked = apply(GATHER, region, *rechecked(indices, window.shape, axis), axis=axis)
    winners = apply(_WINNERS, *indices, sizes=window.shape[axis:stop])
    return where(winners[..., *[None] * (region.ndim - stop)], picked, 0)


def _base_rule(g: Tensor, indices: list[Tensor], window: Window, axis: int) -> Tensor:
    apply(_WINDOW, g, key=window)[*[slice(None)] * axis, *indices] = 0
    return g


_WINNERS = Primitive("setitem", _winners)
_WRITE = Primitive("setitem", _written, _source_rule, _base_rule, None, consumes=True)
_REPLACE = Primitive(
    "setitem",
    lambda kernels, source, x: kernels.elementwise.assign(np.empty_like(x), source),
    lambda g: g,
    flat,
)


def _flat(shape: Shape) -> Window:
    return Window(0, (math.prod(shape),), (1,))


def _window(view: Array, base: Array) -> Window:
    offset = (address(view) - address(base)) // base.itemsize if view.size else 0
    return Window(offset, view.shape, tuple(stride // base.itemsize for stride in view.strides))


def _positions(view: Array, base: Array) -> Array:
    """Where each element of `view` is in `base`, counted in C order."""
    lines: Sequence[Array] = np.indices(view.shape, sparse=True)
    offsets = np.full(view.shape, address(view) - address(base), int64)
    for line, stride in zip(lines, view.strides, strict=True):
        offsets += line * stride
    if base.flags.c_contiguous:
        return np.asarray(offsets // base.itemsize)
    axes = [
        axis
        for axis in zip(base.strides, base.shape, shapes.dense_strides(base.shape), strict=True)
        if axis[1] > 1
    ]
    offsets -= sum(stride * (size - 1) for stride, size, _ in axes if stride < 0)
    positions = np.zeros(view.shape, int64)
    for stride, size, step in sorted(axes, key=lambda axis: -abs(axis[0])):
        index, offsets = np.divmod(offsets, abs(stride))
        positions += (index if stride > 0 else size - 1 - index) * step
    return positions
