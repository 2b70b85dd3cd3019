"""Device names. A device is a lower-case string, "cuda" is GPU 0, and "cpu:N" a label over host memory."""

from __future__ import annotations

import re
import sys

CPU = "cpu"


def as_device(device: str, op: str) -> str:
    """The canonical spelling of `device`, interned so that devices compare by identity."""
    if not isinstance(device, str):
        raise TypeError(f"{op}: a device is a string such as 'cpu', not {device!r}")
    if device == CPU:
        return CPU
    match = re.fullmatch(r"(cpu|cuda)(?::([0-9]+))?", device.lower())
    if match is None:
        raise ValueError(f"{op}: unknown device {device!r}; use 'cpu', 'cuda' or 'cuda:N'")
    number = int(match[2] or 0)
    return sys.intern(f"{match[1]}:{number}" if number else match[1])


def is_cuda(device: str) -> bool:
    return device[1] == "u"
