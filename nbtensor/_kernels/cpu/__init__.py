"""The CPU target. Ops use its modules as attributes, so another target needs only the same names.

Each module is imported on first use, which keeps `import nbtensor` fast.
"""

import importlib.util
from types import ModuleType

from nbtensor._base.critical_sections import imported


def __getattr__(name: str) -> ModuleType:
    if not name.isidentifier() or name.startswith("_") or not importlib.util.find_spec(f"{__name__}.{name}"):
        raise AttributeError(name)
    return imported(f"{__name__}.{name}")
