"""Accumulating cotangents during a backward pass, and undoing broadcasting."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import asarray

from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import apply
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.node import Node
from nbtensor._core.primitive import IndexedCotangent, ResultCotangent
from nbtensor._core.state import is_tracked, untraced, wrap
from nbtensor._core.targets import kernels_for, placed
from nbtensor._core.tracing import tracing
from nbtensor._kernels import cpu
from nbtensor._kernels.cpu import tuning
from nbtensor._ops.arithmetic import ADD
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import zeros
from nbtensor._ops.fused_rules import rules_on_arrays
from nbtensor._ops.write import scatter

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


class Cotangents(dict[Node, "Tensor"]):
    """The sum so far of each node's cotangents.

    A sum that nothing else refers to is `owned`, and is added to in place. Small ops on the CPU pass their
    cotangents as bare NumPy arrays, which is much quicker. Those are summed apart, in `arrays`.
    """

    def __init__(self, seeds: dict[Node, Tensor]) -> None:
        super().__init__(seeds)
        self.owned: set[Node] = set()
        self.arrays: dict[Node, Any] = {}
        self.owned_arrays: set[Node] = set()  # the nodes whose `arrays` may be written

    def whole(self, node: Node) -> Tensor:
        """The total of `node`, including its terms in `arrays`."""
        if node in self.arrays:
            self.add(node, untraced(asarray(self.arrays.pop(node))), node in self.owned_arrays)
        return self[node]

    def replace(self, node: Node, total: Tensor) -> None:
        self[node] = total
        self.owned.discard(node)

    def own(self, node: Node, dense: bool = False) -> Tensor:
        """The total of `node`, in memory that may be written. With `dense`, it is C-contiguous."""
        if node not in self:
            self[node] = _zeros_for(node)
        elif node not in self.owned or (dense and not self[node]._array.flags.c_contiguous):
            self[node] = self[node].copy()
        self.owned.add(node)
        return self[node]

    def add(self, node: Node, part: Tensor, owned: bool) -> None:
        total = self.get(node)
        if total is None:
            self[node] = part
        elif (
            part._array.size >= tuning.small_size and node in self.owned and part._node is total._node is None
        ):
            total += part
            return
        else:
            self[node], owned = ADD.binary(total, part), True
        if owned:
            self.owned.add(node)

    def add_result(self, node: Node, cotangent: ResultCotangent) -> None:
        """For an op with several results, whose total is a list with a cotangent or None for each."""
        values, position, count = cotangent
        total: Any = self.setdefault(node, [None] * count)  # type: ignore[arg-type]
        total[position] = values[...] if total[position] is None else total[position] + values

    def add_part(self, node: Node, part: IndexedCotangent) -> None:
        values, steps, axis, indices = part
        values = values.real if values._array.dtype.kind == "c" != node.dtype.kind else values
        is_first, region = node not in self, self.own(node, dense=True)
        small = values.size < tuning.small_size and not is_cuda(node.device) and tracing() is None
        if small and not (indices or is_tracked(region) or is_tracked(values)):
            array = region._array
            for primitive, options in steps:
                array = primitive.forward(kernels_for(node.device), array, **options)
            array += values._array
            return
        for primitive, options in steps:
            region = apply(primitive, region, **options)
        if not indices and is_first and tracing() is not None:
            region[...] = values
        elif not indices:
            region += values
        else:
            recorded = is_recording() and (is_tracked(values) or is_tracked(region))
            scatter(region, axis, indices, values, recorded, add=True)

    def propagate_on_arrays(
        self, node: Any, positions: tuple[int, ...], cache: dict[Any, Any], skip_zeros: bool
    ) -> bool:
        """The fast path: run the rules of a small op on bare arrays, and add the results to its parents.

        It takes elementwise ops, views, and ops with rules `on_arrays`. For others it returns False.
        """
        arrays, is_array = self.arrays, node not in self
        if is_array:
            g = arrays[node]
        else:
            total: Any = self[node]
            if node.device is not CPU or type(total) is list or total._array.size >= tuning.small_size:
                return False
            g = total._array[()] + arrays[node] if node in arrays else total._array[()]
        if loop := node.options.get("loop"):
            rules = loop.fused.get(positions) or rules_on_arrays(node, positions)
            parts = rules and rules(g, node.saved, cache)
        elif skip_zeros:
            return False
        elif node.primitive.on_arrays:
            parts = _run_array_rules(node, positions, g, cache)
        else:
            parts = () if node.primitive.one_to_one and self._add_through_view(node, g) else None
        if parts is None:
            return False
        for k, part in enumerate(parts):
            parent = node.parents[positions[k]]
            if (
                (node.shape != parent.shape)
                if loop
                else (part.shape != parent.shape or part.dtype is not parent.dtype)
            ):
                part = _unbroadcast_array(part, parent)
            arrays[parent] = arrays[parent] + part if parent in arrays else part
        if is_array:
            del arrays[node]
        else:
            del self[node]
            arrays.pop(node, None)
        return True

    def _add_through_view(self, view: Any, g: Any) -> bool:
        """The rule of a one-to-one view: add `g` to the same view of its parent's total."""
        arrays, (node,) = self.arrays, view.parents
        if not node.shape or prod(node.shape) >= tuning.small_size or node.dtype is not view.dtype:
            return False
        if node not in self.owned_arrays or not arrays[node].flags.c_contiguous:
            self.owned_arrays.add(node)
            arrays[node] = arrays[node].copy() if node in arrays else np.zeros(node.shape, node.dtype)
        region = view.primitive.forward(cpu, arrays[node], **view.options)
        if view.shape:
            region += g
        else:
            region[()] += g
        return True


def _run_array_rules(
    node: Any, positions: tuple[int, ...], g: Any, cache: dict[Any, Any]
) -> Sequence[Any] | None:
    for position in positions:
        if prod(node.parents[position].shape) >= tuning.small_size:
            return None
    named = node.options.copy()
    if node.primitive.needs_shapes:
        named["shapes"] = node.shapes
    for name in node.saved:
        named[name] = node.saved[name].load(cache)
    return node.primitive.on_arrays(asarray(g), positions, **named)


def _unbroadcast_array(part: Any, node: Node) -> Any:
    """`unbroadcast` for a bare array. NumPy's sum is as accurate as ours only in double precision."""
    if part.dtype is node.dtype and part.dtype.char in "dD":
        return np.add.reduce(part, _broadcast_axes(part.ndim, node.shape)).reshape(node.shape)
    return unbroadcast(untraced(asarray(part)), node)._array[()]


def _zeros_for(node: Node) -> Tensor:
    if tracing() is not None:
        return zeros(node.shape, node.dtype, device=node.device)
    zero = placed(np.zeros((), node.dtype), node.device)
    return wrap(kernels_for(node.device).elementwise.full(node.shape, zero), node.device)


@functools.lru_cache(maxsize=1024)
def _broadcast_axes(ndim: int, shape: Shape) -> Shape:
    """The axes along which `shape` may have been broadcast to `ndim` axes."""
    extra = ndim - len(shape)
    return (*range(extra), *[k for k, size in enumerate(shape, extra) if size == 1])


def unbroadcast(part: Tensor, node: Node) -> Tensor:
    """Sum a rule's result over the axes that were broadcast, and give it the dtype and device of `node`."""
    if part._array.dtype is node.dtype and part._array.shape == node.shape and part._device is node.device:
        return part
    if part._array.dtype.kind == "c" != node.dtype.kind:
        part = part.real
    if part._array.shape != node.shape:
        part = part.sum(_broadcast_axes(part.ndim, node.shape), keepdims=part.ndim == len(node.shape))
        if part.shape != node.shape:
            part = part.reshape(node.shape)
    if part._array.dtype != node.dtype or part._device is not node.device:
        part = convert(part, node.dtype, node.device, None, False, "backward")
    return part
