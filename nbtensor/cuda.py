"""Querying and synchronizing GPUs. Put a tensor on one with ``device="cuda"`` or ``.to("cuda")``."""

from __future__ import annotations

from nbtensor._base import devices
from nbtensor._pytorch.calls import hint_module as _hint_module
from nbtensor._runtime.cuda import discovery, gpu

__all__ = ["device_count", "device_name", "is_available", "synchronize"]


def is_available() -> bool:
    """Return whether ``device="cuda"`` works. If not, using it raises an error that says what is missing.

    CUDA needs a GPU, its driver, numba-cuda, CuPy, and libNVVM, which compiles the kernels. This call
    initializes the driver, which a process that is forked afterwards cannot use.

    Examples
    --------
    >>> device = "cuda" if nbt.cuda.is_available() else "cpu"
    >>> nbt.ones(3, device=device).sum().item()
    3.0
    """
    return device_count() > 0


def device_count() -> int:
    """Return the number of usable GPUs.

    Examples
    --------
    >>> gpus = [f"cuda:{number}" for number in range(nbt.cuda.device_count())]
    """
    return discovery.count()


def device_name(device: str = "cuda") -> str:
    """Return the model name of the GPU `device`, which is "cuda" or "cuda:N".

    Examples
    --------
    >>> name = nbt.cuda.device_name() if nbt.cuda.is_available() else "none"
    """
    return _gpu(device, "device_name").name


def synchronize(device: str | None = None) -> None:
    """Wait for all queued work on a GPU to finish, by default on every GPU that nbtensor has used.

    GPU ops are asynchronous. Reading a result waits automatically, so this is needed only for timing.

    Examples
    --------
    >>> nbt.cuda.synchronize()
    """
    for each in list(discovery.opened.values()) if device is None else [_gpu(device, "synchronize")]:
        each.synchronize()


def _gpu(device: str, op: str) -> gpu.Gpu:
    device = devices.as_device(device, op)
    if not devices.is_cuda(device):
        raise ValueError(f"{op}: needs a GPU such as 'cuda', not {device!r}")
    return discovery.gpu_for(device)


_hint_module(globals())
