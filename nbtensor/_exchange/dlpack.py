"""Export and import through DLPack, on the host and on GPUs."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from nbtensor._base import capsules
from nbtensor._base.devices import is_cuda
from nbtensor._core import targets
from nbtensor._core.state import TensorState, foreign, is_tracked
from nbtensor._core.tracing import leave_trace
from nbtensor._ops.conversion import EXPORTED, convert, exported

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


UNORDERED = -1  # the stream that a consumer names if it does its own synchronization


def require_untracked(x: Tensor) -> None:
    """Refuse to export the memory of a tensor that requires gradients, by any protocol."""
    if is_tracked(x):
        raise BufferError("a tracked tensor cannot be exported, as its gradient would be lost; detach() it")


def dlpack_device(x: Tensor, /) -> tuple[int, int]:
    """Return DLPack's type and number for the device."""
    return (capsules.CUDA, int(x.device[5:] or 0)) if is_cuda(x.device) else (capsules.HOST, 0)


def to_dlpack(
    x: Tensor,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[Any, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Return a DLPack capsule over the same memory."""
    if not copy:
        require_untracked(x)
    leave_trace(EXPORTED)
    if not is_cuda(x.device):
        array = x._array if copy else x.numpy()
        return capsules.exported(
            array, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )
    if dl_device is not None and tuple(dl_device) != dlpack_device(x):
        if copy is False or tuple(dl_device) != (capsules.HOST, 0):
            raise BufferError(
                f"a tensor on {x.device} cannot be exported to {dl_device}; move it with .to(device)"
            )
        return capsules.exported(targets.on_host(x._array), max_version=max_version)
    from nbtensor._runtime.cuda.gpu import OUR_STREAM

    data: Any = targets.duplicate(x._array) if copy else exported(x)
    if stream not in (None, UNORDERED, 0, OUR_STREAM):
        data.gpu.order(OUR_STREAM, operator.index(stream))
    return capsules.exported(data, max_version=max_version)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Return a tensor over the memory of any array that supports DLPack, such as PyTorch's.

    ``copy=True`` always copies, and False never does.

    Examples
    --------
    >>> nbt.from_dlpack(np.arange(3))
    Tensor([0, 1, 2])
    """
    if isinstance(x, TensorState):
        return convert(x, None, device, copy, False, "from_dlpack")
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: {type(x).__name__} has no __dlpack__; use asarray")
    from nbtensor._runtime.cuda import exchange

    if exchange.is_on_gpu(x):
        return convert(foreign(exchange.imported(x, "from_dlpack")), None, device, copy, False, "from_dlpack")
    array = capsules.imported(x, device="cpu" if device else None, copy=False if copy is False else None)
    return convert(array, None, device, copy, False, "from_dlpack")
