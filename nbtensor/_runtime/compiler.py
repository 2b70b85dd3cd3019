"""From a Python function to self-contained object code.

Numba types and lowers the function and each one that it calls. LLVM then optimizes the whole once,
which is quicker than Numba's round for each. Only a miss in the disk cache imports this module.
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

from nbtensor._runtime.byte_lowering import BYTE_LOWERINGS
from nbtensor._runtime.direct.compiler import machine
from nbtensor._runtime.jit import Function
from nbtensor._runtime.linker import Linker
from nbtensor._runtime.lowering import LOWERINGS, Lowerings

# Kernels neither allocate nor raise, so their code needs nothing from Numba once it is compiled.
OPTIONS = {"_nrt": False, "error_model": "numpy", "boundscheck": False, "forceinline": True}
INLINED = {**OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
FOREIGN_PREFIXES = ("numba", "_numba", "NRT", "Py", "_Py")

# Vectors in flight in each loop. LLVM would pick 1 for long polynomials, which then wait on each step.
INTERLEAVE = 4


def linker_with(lowerings: Lowerings) -> Linker:
    return Linker(
        {name: intrinsic(typer) for name, typer in lowerings.items()},
        numba.njit(**INLINED),
        functools.partial(overload, jit_options=INLINED, strict=False),
    )


_LINKER = linker_with(Lowerings(LOWERINGS | BYTE_LOWERINGS))


def object_code(function: Function, symbol: str) -> bytes:
    """Compile `function`, which takes 64-bit integers and returns nothing, as the C function `symbol`."""
    return machine_code(_optimized(function, symbol), function.__qualname__)


def assembly(function: Function) -> str:
    """The assembly of what `object_code` compiles, for reading while tuning."""
    return str(_target_machine().emit_assembly(_optimized(function, "kernel")))


def lowered(function: Function, symbol: str, linker: Linker) -> Any:
    """An LLVM module in which only `symbol` is visible, and all else is to be inlined into that."""
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    with _our_settings():
        compiled = numba.cfunc(signature, **OPTIONS)(linker.linked(function))
        module = llvm.parse_assembly(compiled.inspect_llvm().replace(" noinline", " alwaysinline"))
        for value in (*module.functions, *module.global_variables):
            if value.name == compiled.native_name:
                value.name = symbol
            elif not value.is_declaration:
                value.linkage = "internal"
    return module


def optimize(module: Any, fully: bool) -> None:
    """If not `fully`, it is quick, and makes no vectors."""
    options = llvm.create_pipeline_tuning_options(speed_level=3 if fully else 1)
    if not fully:
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    with _our_settings():
        builder = llvm.create_pass_builder(_target_machine(), options)
        builder.getModulePassManager().run(module, builder)


def machine_code(module: Any, name: str) -> bytes:
    needed = [f.name for f in module.functions if f.is_declaration and f.name.startswith(FOREIGN_PREFIXES)]
    if needed:
        raise RuntimeError(f"{name} may raise or allocate: it calls {', '.join(needed)}")
    return bytes(_target_machine().emit_object(module))


def _optimized(function: Function, symbol: str) -> Any:
    module = lowered(function, symbol, _LINKER)
    optimize(module, fully=True)
    return module


@functools.cache
def _target_machine() -> Any:
    return (cpu_target.target_context.codegen(), machine())[1]


@contextlib.contextmanager
def _our_settings() -> Iterator[None]:
    """Numba's and LLVM's settings are global. Under the compiler lock, no other compile sees these."""
    with global_compiler_lock:
        _target_machine()  # Numba sets its own up with the user's settings
        config.reload_config()
        theirs = config.OPT, config.LOOP_VECTORIZE, config.DISABLE_JIT
        try:
            config.OPT, config.LOOP_VECTORIZE, config.DISABLE_JIT = type(config.OPT)(0), 0, 0
            llvm.set_option("", f"--force-vector-interleave={INTERLEAVE}")
            yield
        finally:
            config.OPT, config.LOOP_VECTORIZE, config.DISABLE_JIT = theirs
            llvm.set_option("", "--force-vector-interleave=0")
