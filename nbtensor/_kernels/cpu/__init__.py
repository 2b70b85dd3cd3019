"""The CPU target. Ops reach its modules as attributes, so another target needs only the same names.

Each is imported when it is first reached, which keeps `import nbtensor` quick.
"""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
