"""Keeps old pickles loading. A pickle names each class and function by the private module that defined it."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from nbtensor._base.critical_sections import imported

# For each module that is gone, the names that it defined, by the module that has them now.
REMOVED: dict[str, dict[str, tuple[str, ...]]] = {
    "_backward": {"_reverse.backward": ("backward", "gradient", "register_hook")},
    "_fusion": {},
    "_fusion.explanation": {
        "_compile.commands": ("Step",),
        "_compile.explanation": ("Explanation", "explain"),
    },
    "_fusion.replay": {"_compile.fuse": ("Fused", "fuse")},
    "_fusion.scalar_function": {"_frontend.scalar_function": ("elementwise", "ScalarFunction")},
    "_nearest": {"quant._nearest": ("Nearest", "nearest")},
    "_sharing": {"io._shared_memory": ("is_shared", "to_shared")},
    "nn.functional._pair_losses": {
        "nn.functional": ("binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div", "mse_loss")
    },
}


def forward(namespace: dict[str, Any], moves: dict[str, tuple[str, ...]]) -> None:
    """Let the module with these globals give the names that have moved out of it. They load on demand."""

    def find(name: str) -> Any:
        for module, names in moves.items():
            if name in names:
                return getattr(imported(f"nbtensor.{module}"), name)
        raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")

    namespace["__getattr__"] = find


def add_removed_modules() -> None:
    for name, moves in REMOVED.items():
        module = sys.modules[f"nbtensor.{name}"] = ModuleType(f"nbtensor.{name}")
        forward(vars(module), moves)
