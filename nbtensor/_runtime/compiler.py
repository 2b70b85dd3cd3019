"""From a Python function to self-contained object code.

Numba types and lowers the function and each one that it calls. LLVM then optimizes the whole once,
which is quicker than Numba's round for each. Only a miss in the disk cache imports this module.
"""

from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

import numba
from llvmlite import binding as llvm
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import overload
from numba.np.numpy_support import as_dtype

from nbtensor._runtime.jit import ByKind, Function, Intrinsic, Jitable
from nbtensor._runtime.lowering import LOWERINGS

# Kernels neither allocate nor raise, so their code needs nothing from Numba once it is compiled.
OPTIONS = {"_nrt": False, "error_model": "numpy", "boundscheck": False, "forceinline": True}
INLINED = {**OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
FOREIGN_PREFIXES = ("numba", "_numba", "NRT", "Py", "_Py")

# Vectors in flight in each loop. LLVM would pick 1 for long polynomials, which then wait on each step.
INTERLEAVE = 4

# LLVM would use half of each AVX-512 register, and gathers, which security fixes have made very slow.
X86_TUNING = "-prefer-256-bit,+prefer-no-gather,+prefer-no-scatter"


def object_code(function: Function, symbol: str) -> bytes:
    """Compile `function`, which takes 64-bit integers and returns nothing, as the C function `symbol`."""
    module = _optimized_module(function, symbol)
    needed = [f.name for f in module.functions if f.is_declaration and f.name.startswith(FOREIGN_PREFIXES)]
    if needed:
        raise RuntimeError(f"{function.__qualname__} may raise or allocate: it calls {', '.join(needed)}")
    return bytes(_target_machine().emit_object(module))


def assembly(function: Function) -> str:
    """The assembly of what `object_code` compiles, for reading while tuning."""
    return str(_target_machine().emit_assembly(_optimized_module(function, "kernel")))


def _optimized_module(function: Function, symbol: str) -> Any:
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    with global_compiler_lock:
        machine = _target_machine()
        with _our_settings():
            lowered = numba.cfunc(signature, **OPTIONS)(_linked(function))
            module = llvm.parse_assembly(lowered.inspect_llvm())
            for value in (*module.functions, *module.global_variables):
                if value.name == lowered.native_name:
                    value.name = symbol
                elif not value.is_declaration:
                    value.linkage = "internal"
            builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
            builder.getModulePassManager().run(module, builder)
    return module


@functools.cache
def _target_machine() -> Any:
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    target = llvm.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "pic" if "ppc" in target.name else "default"
    if target.name.startswith("x86"):
        features = ",".join(filter(None, (features, X86_TUNING)))
    return target.create_target_machine(cpu, features, opt=3, reloc=relocation, jit=True)


@contextlib.contextmanager
def _our_settings() -> Iterator[None]:
    """Numba's and LLVM's settings are global. Under the compiler lock, no other compile sees these."""
    config.reload_config()
    theirs = config.OPT, config.LOOP_VECTORIZE, config.DISABLE_JIT
    try:
        config.OPT, config.LOOP_VECTORIZE, config.DISABLE_JIT = type(config.OPT)(0), 0, 0
        llvm.set_option("", f"--force-vector-interleave={INTERLEAVE}")
        yield
    finally:
        config.OPT, config.LOOP_VECTORIZE, config.DISABLE_JIT = theirs
        llvm.set_option("", "--force-vector-interleave=0")


def _linked(function: Any) -> Function:
    """A copy of `function` that sees Numba's own objects in place of the markers of `jit`."""
    code, scope = function.__code__, function.__globals__
    used = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    names = {name: _resolved(scope[name]) for name in (*used, "__name__") if name in scope}
    cells = tuple(CellType(_resolved(cell.cell_contents)) for cell in function.__closure__ or ())
    return FunctionType(code, names, function.__name__, function.__defaults__, cells)


def _resolved(value: Any) -> Any:
    return _translated(value) if isinstance(value, Jitable | Intrinsic | ByKind) else value


@functools.cache
def _translated(marker: Any) -> Any:
    if isinstance(marker, Intrinsic):
        return LOWERINGS[marker.name]
    if isinstance(marker, Jitable):
        return numba.njit(**INLINED)(_linked(marker.function))

    def chosen(*arguments: Any) -> None: ...

    def choose(*types: Any) -> Function:
        return _linked(marker.versions[as_dtype(types[0]).kind].function)

    overload(chosen, jit_options=INLINED, strict=False)(choose)
    return chosen
