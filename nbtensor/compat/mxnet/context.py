"""MXNet's devices. All the "cpu" contexts are the same host memory, so their arrays mix freely."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, ClassVar

import nbtensor as nbt

__all__ = ["Context", "cpu", "cpu_pinned", "current_context", "gpu", "num_gpus"]

_entered: ContextVar[tuple[Context, ...]] = ContextVar("mxnet_contexts", default=())


class Context:
    """A device. Within a ``with`` block it is the default for new arrays."""

    devstr2type: ClassVar = {"cpu": 1, "gpu": 2, "cpu_pinned": 3, "cpu_shared": 5}

    def __init__(self, device_type: str | Context, device_id: int = 0) -> None:
        if isinstance(device_type, Context):
            device_id, device_type = device_type.device_id, device_type.device_type
        self.device_type: str = device_type
        self.device_id: int = device_id
        self.device_typeid = self.devstr2type[device_type]

    @property
    def device(self) -> str:
        """The name of this device in nbtensor."""
        return f"cuda:{self.device_id}".removesuffix(":0") if self.device_type == "gpu" else "cpu"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Context) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"{self.device_type}({self.device_id})"

    def __enter__(self) -> Context:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: Any) -> None:
        _entered.set(_entered.get()[:-1])


def cpu(device_id: int = 0) -> Context:
    """Return the context of the host."""
    return Context("cpu", device_id)


def cpu_pinned(device_id: int = 0) -> Context:
    """Return a context of the host that differs from `cpu` only in name."""
    return Context("cpu_pinned", device_id)


def gpu(device_id: int = 0) -> Context:
    """Return the context of a CUDA device."""
    return Context("gpu", device_id)


def num_gpus() -> int:
    """Return the number of CUDA devices."""
    return nbt.cuda.device_count()


def current_context() -> Context:
    """Return the default context for new arrays."""
    return (_entered.get() or [cpu()])[-1]
