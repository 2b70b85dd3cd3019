"""The door that ops pass through: it picks the target, runs the op and records the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbtensor._core.grad_mode import is_recording
from nbtensor._core.node import Node
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import alias, is_tracked, storage_of, wrap
from nbtensor._kernels import cpu

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def apply(primitive: Primitive, /, *inputs: Tensor, **options: Any) -> Tensor:
    first = inputs[0]
    device = first._device if len(inputs) == 1 else common_device(inputs, primitive.name)
    data = primitive.forward(kernels_for(device), *[x._data for x in inputs], **options)
    recording = is_recording()
    if primitive.view:
        out = alias(data, storage_of(first), device)
        if recording or not is_tracked(first):  # else it is as good as detached
            out._base = first if first._base is None else first._base
    else:
        out = wrap(data, device)
    if recording and data.dtype.kind in "fVc":
        for x in inputs:
            if x._node is not None or x._base is not None:
                out._node = record(primitive, out, inputs, options)
                break
    return out


def record(
    primitive: Primitive, out: Tensor, inputs: Sequence[Tensor], options: dict[str, Any]
) -> Node | None:
    """The node that says `out` is `primitive` of `inputs`, or None if no gradient would flow."""
    parents = [node_of(x) if primitive.rules[primitive.slot(k)] else None for k, x in enumerate(inputs)]
    if not any(parents):
        return None
    if out._data.dtype.kind == "c":
        raise NotImplementedError(f"{primitive.name}: complex results have no gradients; detach() the inputs")
    return Node(out, primitive, inputs, parents, options)


def node_of(tensor: Tensor) -> Node | None:
    """The node for the values that `tensor` holds now."""
    if tensor._storage is not None and tensor._storage.version != tensor._version:
        tensor._catch_up()
    return tensor._node


def kernels_for(device: str) -> Any:
    """The package of kernels that runs on `device`."""
    return cpu


def common_device(tensors: Sequence[Tensor], op: str) -> str:
    device = tensors[0]._device
    for x in tensors:
        if x._device is not device:
            raise ValueError(f"{op}: tensors are on {device} and {x._device}; move one with .to(device)")
    return device
