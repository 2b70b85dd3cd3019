"""The reverse walk: from an output's gradient to those of the tensors that it was computed from.

Within the walk, the cotangent of a complex `x + iy` is `dL/dx - i dL/dy`. A holomorphic op then has the rule
that it has for real numbers, with no conjugate. Users see the conjugate of that, so whatever takes a
gradient from them or hands one to them passes it through `conjugated`.
"""

from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.quiet import silence
from nbtensor._core.apply import apply
from nbtensor._core.grad_mode import is_recording, recording
from nbtensor._core.mode import ambient, set_mode
from nbtensor._core.node import Node
from nbtensor._core.observers import observed_by
from nbtensor._core.primitive import Part, Share
from nbtensor._core.state import as_tensor, is_tracked, untraced, wrap
from nbtensor._core.storage import Saved
from nbtensor._core.targets import kernels_for, placed
from nbtensor._core.tracing import tracing
from nbtensor._kernels import cpu
from nbtensor._kernels.cpu import tuning
from nbtensor._ops.arithmetic import ADD
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import zeros
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.fused_rules import elementwise_part, rules_on_arrays
from nbtensor._ops.join import concat
from nbtensor._ops.write import scatter

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

_LEADING: Any = (((), (1,)), ((0,), (0, 1)))  # which of two inputs lead on, looked up for speed


class Walk:
    """The ways through `nodes`, which have their parents first, that lead to `targets`."""

    def __init__(self, nodes: Sequence[Node], targets: Collection[Node]) -> None:
        self.targets = targets
        self.edges: dict[Node, tuple[int, ...]] = {}  # for each node on a way, the inputs that lead on
        edges = self.edges
        for node in nodes:
            parents = node.parents
            if (count := len(parents)) == 2:
                leading = _LEADING[parents[0] in edges][parents[1] in edges]
            elif count == 1:
                leading = (0,) if parents[0] in edges else ()
            else:
                leading = tuple([k for k, parent in enumerate(parents) if parent in edges])
            if leading or node in targets:
                edges[node] = leading

    def check(self) -> None:
        """Raise unless every rule on the way can run."""
        for node, positions in self.edges.items():
            if node.saved:
                for saved in node.saved.values():
                    if type(saved) is not Saved or saved.overwritten or saved.fingerprint:
                        node.check(positions)
                        break
            elif node.saved is None:
                node.check(positions)

    def run(
        self,
        seeds: dict[Node, Tensor],
        *,
        create_graph: bool = False,
        free: bool = False,
        skip_zeros: bool = False,
    ) -> dict[Node, Tensor]:
        """The gradient of each target that is reached, in memory of its own.

        With `skip_zeros`, a gradient that is one constant zero goes no further.
        """
        self.check()
        trace, watching, _ = ambient()
        if trace is not None:
            with recording(create_graph), observed_by():
                return self._gradients(_Totals(seeds), create_graph, free, False, watching)
        own = contextvars.copy_context()  # which an interrupt cannot leave in force, unlike `errstate`
        own.run(set_mode, (None, (), create_graph))
        own.run(silence)
        return own.run(self._gradients, _Totals(seeds), create_graph, free, skip_zeros, watching)

    def _gradients(
        self, totals: _Totals, tracked: bool, free: bool, skip_zeros: bool, watching: Sequence[Any]
    ) -> dict[Node, Tensor]:
        found, targets, arrays = {}, self.targets, totals.arrays
        cache: dict[Any, Any] = {}
        takes_arrays = not (tracked or watching or tracing())
        for node, positions in reversed(self.edges.items()):
            if node not in arrays and node not in totals:
                continue
            is_watched = node.hooks or node in targets
            if is_watched or not (
                takes_arrays and _passed_on_arrays(node, positions, totals, cache, skip_zeros)
            ):
                if node in arrays:
                    totals.gather(node)
                if node.hooks:
                    totals.replace(node, _hooked(node, totals[node]))
                if node in targets:
                    found[node] = totals[node].copy() if positions else totals.own(node)
                if positions and not (skip_zeros and is_zero(totals[node])):
                    self._pass(node, positions, totals, tracked, cache, watching)
            if free and node.saved:
                node.saved = None
        return found

    def _pass(
        self,
        node: Any,
        positions: tuple[int, ...],
        totals: _Totals,
        tracked: bool,
        cache: dict[Any, Any],
        watching: Sequence[Any],
    ) -> None:
        """Add what the total of `node` gives to those of its parents."""
        if node.primitive.consumes:
            totals.own(node, dense=True)
        total = totals.pop(node)
        owned = node in totals.owned and not watching
        handed_on = node.primitive.consumes or (owned and len(positions) == 1)
        if tracked or "loop" not in node.options or tracing() is not None:
            parts = node.pull_back(positions, total, tracked, cache, handed_on and not tracked)
        else:
            parts = [
                elementwise_part(node, position, total, cache, False, self._is_closed)
                for position in positions[:-1]
            ]
            spent = owned and all(part is not total for part in parts)
            parts.append(elementwise_part(node, positions[-1], total, cache, spent, self._is_closed))
        for position, part in zip(positions, parts, strict=True):
            parent = node.parents[position]
            if type(part) is Share:
                totals.add_share(parent, part)
                continue
            for observer in watching:
                observer.on_gradient(node, _joined(total), part.values if type(part) is Part else part)
            if type(part) is Part:
                totals.add_part(*self._passed_on(parent, part))
            else:
                part = _conformed(part, parent)
                same = part is total or (not tracked and node.primitive.view and _is_all_of(part, total))
                totals.add(parent, part, handed_on if same else part._storage is None)
                for observer in watching:  # infinities can cancel in the sum
                    observer.on_gradient(node, part, totals[parent])

    @functools.cached_property
    def _is_closed(self) -> bool:
        """Whether none of the user's code runs on the way, so that no saved value can change meanwhile."""
        return not any(node.hooks or (node.primitive and not node.primitive.replays) for node in self.edges)

    def _passed_on(self, node: Any, part: Part) -> tuple[Node, Part]:
        """`part`, handed through views to the tensor that they show, so that theirs are never filled."""
        while node.primitive and node.primitive.one_to_one and node not in self.targets and not node.hooks:
            part = part._replace(steps=((node.primitive, node.options), *part.steps))
            node = node.parents[0]
        return node, part


class _Totals(dict[Node, "Tensor"]):
    """The gradients so far. Those that nothing else refers to are owned, and are added to in place."""

    def __init__(self, seeds: dict[Node, Tensor]) -> None:
        super().__init__(seeds)
        self.owned: set[Node] = set()
        self.arrays: dict[Node, Any] = {}  # more terms of small totals, as NumPy's arrays or scalars
        self.fresh: set[Node] = set()  # like `owned`, for those

    def gather(self, node: Node) -> None:
        """Make the tensor for `node` its whole total."""
        self.add(node, untraced(np.asarray(self.arrays.pop(node)), node.device), node in self.fresh)

    def replace(self, node: Node, total: Tensor) -> None:
        self[node] = total
        self.owned.discard(node)

    def own(self, node: Node, dense: bool = False) -> Tensor:
        """The total of `node`, in memory that may be written. With `dense`, in C order."""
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

    def add_share(self, node: Node, share: Share) -> None:
        """The total of an op with several results is a list."""
        values, position, count = share
        total: Any = self.setdefault(node, [None] * count)  # type: ignore[arg-type]
        total[position] = values[...] if total[position] is None else total[position] + values

    def add_part(self, node: Node, part: Part) -> None:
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


def _zeros_for(node: Node) -> Tensor:
    if tracing() is not None:
        return zeros(node.shape, node.dtype, device=node.device)
    zero = placed(np.zeros((), node.dtype), node.device)
    return wrap(kernels_for(node.device).elementwise.full(node.shape, zero), node.device)


def _joined(total: Any) -> Tensor:
    """For an observer, the cotangents of several results as one tensor."""
    return concat([g for g in total if g is not None], None) if type(total) is list else total


def _is_all_of(part: Tensor, total: Tensor) -> bool:
    """Whether `part` is a dense view that shows each element of `total` once."""
    shared = part._storage is not None and part._storage is total._storage
    return shared and part.size == total.size and part._array.flags.c_contiguous


def is_zero(total: Tensor) -> bool:
    return not isinstance(total, list) and total.size == 1 and not is_tracked(total) and not total


def _passed_on_arrays(
    node: Any, positions: tuple[int, ...], totals: _Totals, cache: dict[Any, Any], skip_zeros: bool
) -> bool:
    """`Walk._pass` for a small elementwise op or view, where tensors would take most of the time."""
    arrays, options, parents = totals.arrays, node.options, node.parents
    rules: Any = None
    if loop := options.get("loop"):
        if not (rules := loop.fused.get(positions) or rules_on_arrays(node, positions)):
            return False
    elif (
        not node.primitive.one_to_one
        or skip_zeros
        or not (parents[0].shape and math.prod(parents[0].shape) < tuning.small_size)
        or parents[0].dtype is not node.dtype
    ):
        return False
    if node not in totals:
        g = arrays.pop(node)
    elif totals[node]._device is CPU and totals[node]._array.size < tuning.small_size:
        g = totals.pop(node)._array[()]
        g = g + arrays.pop(node) if node in arrays else g
    else:
        return False
    if not loop:
        if (parent := parents[0]) not in totals.fresh or not arrays[parent].flags.c_contiguous:
            totals.fresh.add(parent)
            arrays[parent] = (
                arrays[parent].copy() if parent in arrays else np.zeros(parent.shape, parent.dtype)
            )
        region = node.primitive.forward(cpu, arrays[parent], **options)
        if node.shape:
            region += g
        else:
            region[()] += g
        return True
    for position, part in rules(g, node.saved, cache):
        if (parent := parents[position]).shape == node.shape:
            arrays[parent] = arrays[parent] + part if parent in arrays else part
        else:
            totals.add(parent, _conformed(untraced(np.asarray(part)), parent), False)
    return True


def _hooked(node: Node, total: Tensor) -> Tensor:
    for hook in list((node.hooks or {}).values()):
        given = conjugated(total).copy()
        result = hook(given)
        total = conjugated(given if result is None else as_tensor(result, "register_hook", node.device))
        if total.shape != node.shape:
            raise ValueError(
                f"register_hook: a hook returned shape {total.shape} for a gradient of {node.shape}"
            )
    return _conformed(total, node)


def _conformed(part: Tensor, node: Node) -> Tensor:
    """A rule's result with the shape, dtype and device of its tensor: broadcasting is undone here."""
    if part._array.dtype is node.dtype and part._array.shape == node.shape and part._device is node.device:
        return part
    if part._array.dtype.kind == "c" != node.dtype.kind:
        part = part.real
    if part._array.shape != node.shape:
        extra = part.ndim - len(node.shape)
        spread = [k for k, size in enumerate(node.shape, extra) if size == 1]
        part = part.sum((*range(extra), *spread), keepdims=not extra)
        if part.shape != node.shape:
            part = part.reshape(node.shape)
    if part._array.dtype != node.dtype or part._device is not node.device:
        part = convert(part, node.dtype, node.device, None, False, "backward")
    return part
