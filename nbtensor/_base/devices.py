"""Device names. A device is a lower-case string, and "cpu:N" is a label over host memory."""

from __future__ import annotations

import re
import sys

CPU = "cpu"


def as_device(device: str, op: str) -> str:
    """The one spelling of `device`, interned so that devices compare by identity."""
    if not isinstance(device, str):
        raise TypeError(f"{op}: a device is a string such as 'cpu', not {device!r}")
    match = re.fullmatch(r"(cpu|cuda)(?::([0-9]+))?", device.lower())
    if match is None:
        raise ValueError(f"{op}: unknown device {device!r}; use 'cpu' or 'cpu:N'")
    if match[1] == "cuda":
        raise RuntimeError(f"{op}: this release of nbtensor has no CUDA target; use device='cpu'")
    number = int(match[2] or 0)
    return sys.intern(f"cpu:{number}") if number else CPU
