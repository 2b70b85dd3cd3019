"""Translating a kernel for the simulator with Numba. `simulator_compiler` turns it into a coroutine.

Numba types and lowers the function and each one that it calls, with optimization off. LLVM then optimizes the
whole once, which is quicker than Numba's pass over each function.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numba
from llvmlite import binding as llvm
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic, overload

from nbtensor._runtime.cuda.linker import Linker
from nbtensor._runtime.cuda.scalar_lowering import Lowerings
from nbtensor._runtime.jit import Function

# Kernels neither allocate nor raise, so their code needs nothing from Numba once it is compiled.
OPTIONS = {"_nrt": False, "error_model": "numpy", "boundscheck": False, "forceinline": True}
INLINED = {**OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def linker_with(lowerings: Lowerings) -> Linker:
    return Linker(
        {name: intrinsic(typer) for name, typer in lowerings.items()},
        numba.njit(**INLINED),
        functools.partial(overload, jit_options=INLINED, strict=False),
    )


def lower(function: Function, symbol: str, linker: Linker) -> Any:
    """An LLVM module in which only `symbol` is visible, and all else is to be inlined into that."""
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    with _our_settings():
        compiled = numba.cfunc(signature, **OPTIONS)(linker.link(function))
        module = llvm.parse_assembly(compiled.inspect_llvm().replace(" noinline", " alwaysinline"))
        for value in (*module.functions, *module.global_variables):
            if value.name == compiled.native_name:
                value.name = symbol
            elif not value.is_declaration:
                value.linkage = "internal"
    return module


@contextlib.contextmanager
def _our_settings() -> Iterator[None]:
    """Turn Numba's optimization off. Its settings are global, so its compiler lock hides this from others."""
    with global_compiler_lock:
        cpu_target.target_context.codegen()  # so Numba's own codegen gets the user's settings
        config.reload_config()
        saved = config.OPT, config.LOOP_VECTORIZE, config.DISABLE_JIT
        try:
            config.OPT, config.LOOP_VECTORIZE, config.DISABLE_JIT = type(config.OPT)(0), 0, 0
            yield
        finally:
            config.OPT, config.LOOP_VECTORIZE, config.DISABLE_JIT = saved
