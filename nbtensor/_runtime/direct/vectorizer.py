"""Object code for kernels that are written as scalar loops, which LLVM vectorizes."""

from __future__ import annotations

from typing import Any

from nbtensor._runtime.direct.byte_builtins import BYTE_BUILTINS
from nbtensor._runtime.direct.compiler import build_module, machine, run_full_pipeline
from nbtensor._runtime.jit import Function

# The vectors that each loop iteration handles. LLVM would pick 1 for long polynomials, which are then bound
# by latency. A larger count needs more registers.
INTERLEAVE = 4


def object_code(function: Function, symbol: str) -> bytes:
    """Compile `function`, whose arguments and any result are int64, as the C function `symbol`."""
    return bytes(machine().emit_object(_optimized_module(function, symbol)))


def assembly(function: Function) -> str:
    """The assembly of what `object_code` compiles, for reading while tuning."""
    return str(machine().emit_assembly(_optimized_module(function, "kernel")))


def _optimized_module(function: Function, symbol: str) -> Any:
    module = build_module(function, symbol, BYTE_BUILTINS, infers_types=True)
    return run_full_pipeline(module, force_vector_interleave=(str(INTERLEAVE), "0"))
