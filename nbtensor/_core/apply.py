"""Dispatch: `apply` hands an op to the trace, or runs it on its device's kernels and records its node."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import Array
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.mode import current_mode
from nbtensor._core.node import Node
from nbtensor._core.observers import observers
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import is_tracked, storage_of, untraced, untraced_view, wrap
from nbtensor._core.storage import SURVIVES, Saved
from nbtensor._core.targets import kernel_package
from nbtensor._core.tracing import tracing_with
from nbtensor._kernels import cpu

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

_shape_of = operator.attrgetter("_array.shape")


def apply(primitive: Primitive, /, *inputs: Tensor, **options: Any) -> Tensor:
    """Run an op with one result. Every small op pays for this, so `is_tracked` and others are inlined."""
    trace, active_observers, recording = current_mode()
    if trace is not None and trace.try_lift(inputs):
        return trace.apply(primitive, inputs, options)
    device, arrays, may_track = inputs[0]._device, [], False
    for x in inputs:
        arrays.append(x._array)
        if x._device is not device:
            common_device(inputs, primitive.name)
        if x._node is not None or (x._base is not None and x._base._node is not None):
            may_track = recording
    data = primitive.forward(cpu if device is CPU else kernel_package(device), *arrays, **options)
    out = untraced_view(inputs[0], data, recording) if primitive.view else untraced(data, device)
    if may_track and data.dtype.kind in "fVc":
        out._node = node_for(primitive, out, inputs, options)
    for observer in active_observers:
        observer.on_op(primitive, out, inputs, options, out._node)
    return out


def apply_several(primitive: Primitive, /, *inputs: Tensor, **options: Any) -> tuple[Tensor, ...]:
    """Run an op that has several `results`."""
    if (trace := tracing_with(*inputs)) is not None:
        return trace.apply(primitive, inputs, options)
    device = common_device(inputs, primitive.name)
    arrays = primitive.forward(kernel_package(device), *[x._array for x in inputs], **options)
    return record_results(primitive, tuple([wrap(array, device) for array in arrays]), inputs, options)


def check(wrong: Tensor, report: Callable[..., Any], *operands: Tensor) -> None:
    """If any element of `wrong` is true, call `report(*operands)`, which raises.

    Unlike an `if`, this can be traced, so that a compiled function repeats the check at each call.
    """
    if (trace := tracing_with(wrong, *operands)) is not None:
        trace.check(wrong, report, operands)
    elif wrong.size and wrong.any():
        report(*operands)


def raiser(kind: type[Exception], message: str) -> Callable[..., NoReturn]:
    """A `report` for `check` that raises `kind`. The values of the operands fill the braces in `message`."""

    def report(*operands: Tensor) -> NoReturn:
        raise kind(message.format(*[x.tolist() for x in operands]))

    return report


def view_of(x: Tensor, data: Array) -> Tensor:
    trace, _, recording = current_mode()
    out = untraced_view(x, data, recording)
    if trace is not None:
        trace.adopt(out)
    return out


def record_result(
    primitive: Primitive, out: Tensor, inputs: Sequence[Tensor], options: dict[str, Any]
) -> Tensor:
    """Record the node of a result that the caller has computed itself, and tell the observers."""
    _, active_observers, recording = current_mode()
    for x in inputs if recording else ():
        if x._node is not None or (x._base is not None and x._base._node is not None):
            out._node = node_for(primitive, out, inputs, options) if out._array.dtype.kind in "fVc" else None
            break
    for observer in active_observers:
        observer.on_op(primitive, out, inputs, options, out._node)
    return out


def record_results(
    primitive: Primitive, results: tuple[Tensor, ...], inputs: Sequence[Tensor], options: dict[str, Any]
) -> tuple[Tensor, ...]:
    if not (is_recording() and any(map(is_tracked, inputs))):
        for observer in observers():
            observer.on_op(primitive, results, inputs, options, None)
    elif (node := record(primitive, results, inputs, options)) is not None:
        if primitive.auxiliary:
            results[0]._node = node
        else:
            attach_results(node, results)
    return results


def attach_results(node: Node, results: Sequence[Tensor]) -> None:
    """Give each float among `results` a node of its own, whose one parent is `node`."""
    for k, result in enumerate(results):
        if result._array.dtype.kind in "fVc":
            result._node = node.result_node(result, k, len(results))


def record(primitive: Primitive, out: Any, inputs: Sequence[Tensor], options: dict[str, Any]) -> Node | None:
    """Make the node as `node_for` does, and tell the observers."""
    node = node_for(primitive, out, inputs, options)
    for observer in observers():
        observer.on_op(primitive, out, inputs, options, node)
    return node


def node_for(
    primitive: Primitive, out: Any, inputs: Sequence[Tensor], options: dict[str, Any]
) -> Node | None:
    """The node for `out = primitive(*inputs)` with its saved values, or None if no gradient would flow."""
    rules, tracked = primitive.rules, 0  # `tracked` has a bit for each rule whose input needs a gradient
    if len(inputs) == 1:  # the commonest case, where a loop would cost more than its body
        if (x := inputs[0])._storage is not None and x._storage.version != x._version and rules[0]:
            x._catch_up()
        parents, tracked = [x._node], 1 if rules[0] and x._node else 0
    else:
        parents, bit = [], 1
        if (extra := len(inputs) - len(rules)) > 0:  # these share the last rule, and its bit
            rules = rules + rules[-1:] * extra
        for x in inputs:
            if rules[len(parents)] is None:
                parents.append(None)
            else:
                if x._storage is not None and x._storage.version != x._version:
                    x._catch_up()
                parents.append(x._node)
                if x._node is not None:
                    tracked |= bit
            if bit < primitive.last_bit:
                bit += bit
    if not tracked:
        return None
    node = Node(out[0] if primitive.results else out, primitive, parents, options)
    node.rules = rules
    if primitive.needs_shapes:
        node.shapes = [*map(_shape_of, inputs)]
    if not (wanted := primitive.saves[tracked]):
        return node
    saved: dict[str, Any] = {}
    node.saved = saved
    reader = SURVIVES if primitive.copies_on_write else node.number
    for name, place in wanted:
        if type(place) is int and place >= 0:
            x = inputs[place]
            saved[name] = Saved(x._array, x._storage or storage_of(x), parents[place], reader)
        elif not isinstance(place, slice):
            x = out if place is None else out[~place]
            saved[name] = Saved(x._array, storage_of(x), None, reader if reader == SURVIVES else None)
        else:
            saved[name] = _all_saved(inputs[place], parents[place], reader)
    return node


def _all_saved(inputs: Sequence[Tensor], nodes: Sequence[Node | None], reader: int) -> list[Saved]:
    return [Saved(x._array, storage_of(x), node, reader) for x, node in zip(inputs, nodes, strict=True)]


def node_of(tensor: Tensor) -> Node | None:
    """The node for the values that `tensor` holds now. A view gets a new one after a write to its base."""
    if tensor._storage is not None and tensor._storage.version != tensor._version:
        tensor._catch_up()
    return tensor._node


def common_device(tensors: Sequence[Tensor], op: str) -> str:
    device = tensors[0]._device
    for x in tensors:
        if x._device is not device:
            raise ValueError(f"{op}: tensors are on {device} and {x._device}; move one with .to(device)")
    return device
