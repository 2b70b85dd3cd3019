"""The CUDA target. Its modules mirror the names and functions of the CPU's, and load on first use.

A "team" in these modules is a group of threads in one block that cooperate on one result. See `team`.
A "pitch" is the stride between rows. A kernel's arguments are "words": 64-bit integers, or addresses.
"""

import importlib.util
from types import ModuleType

from nbtensor._base.critical_sections import imported


def __getattr__(name: str) -> ModuleType:
    if not name.isidentifier() or name.startswith("_") or not importlib.util.find_spec(f"{__name__}.{name}"):
        raise AttributeError(name)
    return imported(f"{__name__}.{name}")
