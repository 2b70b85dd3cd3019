"""Finding the GPUs, real or simulated, and opening each once."""

from __future__ import annotations

import os
from contextvars import ContextVar

from nbtensor._runtime.cuda.gpu import Gpu

opened: dict[str, Gpu] = {}
recorder: ContextVar[Gpu | None] = ContextVar("nbtensor_recorder", default=None)  # which stands for its GPU


def gpu_for(device: str) -> Gpu:
    """Raises RuntimeError, which says what is missing, if there is no such GPU."""
    if (standing_in := recorder.get()) is not None:
        return standing_in
    if device not in opened:
        number, (kind, found) = int(device[5:] or 0), provider()
        if number >= found:
            raise RuntimeError(f"there is no device {device!r}: the GPUs are numbered from 0 to {found - 1}")
        opened.setdefault(device, kind(device, number))
    return opened[device]


def provider() -> tuple[type[Gpu], int]:
    """The kind of GPU that there is, and how many."""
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
