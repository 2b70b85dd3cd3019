"""Finding the GPUs, real or simulated, and opening each once."""

from __future__ import annotations

import os
from contextvars import ContextVar

from nbtensor._runtime.cuda.gpu import Gpu

opened: dict[str, Gpu] = {}
# While launches are being recorded, the recorder takes the place of the GPU.
recorder: ContextVar[Gpu | None] = ContextVar("nbtensor_recorder", default=None)


def gpu_for(device: str) -> Gpu:
    """The `Gpu` for a device such as "cuda:1". If there is none, the RuntimeError says what is missing."""
    if (recording := recorder.get()) is not None:
        return recording
    if device not in opened:
        number, (kind, gpu_count) = int(device[5:] or 0), provider()
        if number >= gpu_count:
            raise RuntimeError(
                f"there is no device {device!r}: the GPUs are numbered from 0 to {gpu_count - 1}"
            )
        opened.setdefault(device, kind(device, number))
    return opened[device]


def provider() -> tuple[type[Gpu], int]:
    """The class that implements `Gpu` in this process, and the number of GPUs."""
    if is_simulated():
        from nbtensor._runtime.cuda import simulator

        return simulator.Simulator, simulator.COUNT
    from nbtensor._runtime.cuda import nvidia

    return nvidia.Nvidia, nvidia.count()


def count() -> int:
    """How many GPUs can be used."""
    try:
        return provider()[1]
    except RuntimeError:
        return 0


def is_simulated() -> bool:
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0").strip() not in ("", "0")
