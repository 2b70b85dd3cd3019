"""The CUDA target. Its modules have the names and functions of the CPU's, and load on first use too."""

import importlib
import importlib.util
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if not name.isidentifier() or name.startswith("_") or not importlib.util.find_spec(f"{__name__}.{name}"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
