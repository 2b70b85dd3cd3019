"""Optimizing the translator's LLVM IR, and compiling it to object code for the CPU."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Mapping
from typing import Any

from llvmlite import binding as llvm

from nbtensor._base.critical_sections import numba_lock
from nbtensor._runtime import disk_cache
from nbtensor._runtime.direct.builtins import BUILTINS, FOR_SCALARS
from nbtensor._runtime.direct.byte_builtins import BYTE_BUILTINS
from nbtensor._runtime.direct.emitter import Emitter
from nbtensor._runtime.direct.translator import translate
from nbtensor._runtime.jit import Function

# By default LLVM uses only half of each AVX-512 register. It also emits gathers, which microcode security
# fixes have made very slow.
X86_TUNING = "-prefer-256-bit,+prefer-no-gather,+prefer-no-scatter"


def object_code(function: Function, symbol: str) -> bytes:
    """Compile `function`, whose arguments and any result are int64, as the C function `symbol`."""
    return bytes(machine().emit_object(_optimized_module(function, symbol)))


def assembly(function: Function) -> str:
    """The assembly of what `object_code` compiles, for reading while tuning."""
    return str(machine().emit_assembly(_optimized_module(function, "kernel")))


@functools.cache
def machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target, (cpu, features) = llvm.Target.from_triple(llvm.get_process_triple()), disk_cache.processor()
    relocation = "pic" if "ppc" in target.name else "default"
    if target.name.startswith("x86"):
        relocation = "static"
        features = ",".join(filter(None, (features, X86_TUNING)))
    # On Arm the large code model spends four instructions on the address of each constant. The small one is
    # safe there, since llvmlite keeps an object's sections together, and external calls go through stubs.
    model = "small" if target.name == "aarch64" and sys.platform == "linux" else "jitdefault"
    return target.create_target_machine(cpu, features, opt=3, reloc=relocation, codemodel=model, jit=True)


def build_module(
    function: Function, symbol: str, builtins: Mapping[Any, Function], infers_types: bool = False
) -> Any:
    """Translate `function` into an LLVM module, as `symbol`. `builtins` add to or override `BUILTINS`."""
    e = Emitter(llvm.get_process_triple(), disk_cache.processor()[1], {**BUILTINS, **builtins}, infers_types)
    module = llvm.parse_assembly(translate(e, function, symbol))
    module.data_layout = str(machine().target_data)
    module.verify()
    return module


def run_full_pipeline(module: Any, **settings: tuple[str, str]) -> Any:
    """Run LLVM's full pipeline on `module`. Each setting is an LLVM option, as (our value, its default).

    The options are global, so Numba's lock keeps them from affecting a user's compile in another thread.
    """
    builder = llvm.create_pass_builder(machine(), llvm.create_pipeline_tuning_options(speed_level=3))
    with numba_lock() or contextlib.nullcontext():
        try:
            for name, (ours, _) in settings.items():
                llvm.set_option("", f"--{name.replace('_', '-')}={ours}")
            builder.getModulePassManager().run(module, builder)
        finally:
            for name, (_, default) in settings.items():
                llvm.set_option("", f"--{name.replace('_', '-')}={default}")
    return module


def _optimized_module(function: Function, symbol: str) -> Any:
    """Translate and optimize `function`. Unless it is `scalar_code`, a few cleanup passes are enough.

    NewGVN is not among them: it gains nothing that we can measure, and aborts on some long kernels.
    """
    if hasattr(function, "is_scalar"):
        # LLVM would hoist its runtime alias checks out of a whole loop nest, and the rows of a stencil then
        # fail them.
        return run_full_pipeline(
            build_module(function, symbol, FOR_SCALARS), hoist_runtime_checks=("false", "true")
        )
    module = build_module(function, symbol, BYTE_BUILTINS)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine(), llvm.create_pipeline_tuning_options(2)))
    return module
