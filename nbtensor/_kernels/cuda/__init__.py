"""The CUDA target. Its modules have the names and functions of the CPU's, and load on first use too."""

import importlib.util
from types import ModuleType

from nbtensor._base.disturbances import imported


def __getattr__(name: str) -> ModuleType:
    if not name.isidentifier() or name.startswith("_") or not importlib.util.find_spec(f"{__name__}.{name}"):
        raise AttributeError(name)
    return imported(f"{__name__}.{name}")
