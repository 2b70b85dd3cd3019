"""The functions that a scalar expression may call by name.

These are the compiler's intrinsics, and every public compiled function that a module of this folder defines.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Mapping
from typing import Any

from nbtensor._base.critical_sections import imported
from nbtensor._kernels import scalar
from nbtensor._runtime.jit import CompiledOnly, Function

FUNCTIONS: dict[str, Any] = {}
"""Functions from outside this folder. Each quantization scheme registers its own here."""


def public_functions(namespace: Mapping[str, Any]) -> dict[str, Function]:
    """Return the compiled functions in a module's namespace whose names have no leading underscore."""
    return {name: x for name, x in namespace.items() if isinstance(x, CompiledOnly) and name[0] != "_"}


def scalar_scope() -> dict[str, Function]:
    """Return a new dict of every function that an expression may call."""
    return _library() | FUNCTIONS


@functools.cache
def _library() -> dict[str, Function]:
    functions = public_functions(vars(imported("nbtensor._runtime.intrinsics")))
    for module in pkgutil.iter_modules(scalar.__path__, f"{scalar.__name__}."):
        functions |= public_functions(vars(imported(module.name)))
    return functions
