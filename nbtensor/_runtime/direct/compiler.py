"""Object code for what `translator` emits."""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import binding as llvm

from nbtensor._runtime import disk_cache
from nbtensor._runtime.direct.builtins import BUILTINS, FOR_SCALARS
from nbtensor._runtime.direct.byte_builtins import BYTE_BUILTINS
from nbtensor._runtime.direct.emitter import Emitter
from nbtensor._runtime.direct.translator import translated
from nbtensor._runtime.jit import Function

# LLVM would use half of each AVX-512 register, and gathers, which security fixes have made very slow.
X86_TUNING = "-prefer-256-bit,+prefer-no-gather,+prefer-no-scatter"


def object_code(function: Function, symbol: str) -> bytes:
    """Compile `function`, from 64-bit integers to one or nothing, as the C function `symbol`."""
    return bytes(_machine().emit_object(_optimized(function, symbol)))


def assembly(function: Function) -> str:
    """The assembly of what `object_code` compiles, for reading while tuning."""
    return str(_machine().emit_assembly(_optimized(function, "kernel")))


def target_machine(triple: str, cpu: str, features: str) -> Any:
    target = llvm.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "pic" if "ppc" in target.name else "default"
    if target.name.startswith("x86"):
        features = ",".join(filter(None, (features, X86_TUNING)))
    return target.create_target_machine(cpu, features, opt=3, reloc=relocation, jit=True)


@functools.cache
def _machine() -> Any:
    return target_machine(llvm.get_process_triple(), *disk_cache.processor())


def _optimized(function: Function, symbol: str) -> Any:
    """Unless it `is_scalar`, the code is in vectors already, so a few passes of cleaning up are enough.

    NewGVN is not among them: it gains nothing that we can measure, and aborts on some long kernels.
    """
    is_scalar = hasattr(function, "is_scalar")
    emitter = Emitter(
        llvm.get_process_triple(),
        disk_cache.processor()[1],
        BUILTINS | (FOR_SCALARS if is_scalar else BYTE_BUILTINS),
    )
    module = llvm.parse_assembly(translated(emitter, function, symbol))
    module.data_layout = str(_machine().target_data)
    module.verify()
    if is_scalar:
        return _vectorized(module)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options(2)))
    return module


def _vectorized(module: Any) -> Any:
    """LLVM would test for overlap once for a whole nest of loops, which the rows of a stencil fail."""
    builder = llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options(speed_level=3))
    try:
        llvm.set_option("", "--hoist-runtime-checks=false")
        builder.getModulePassManager().run(module, builder)
    finally:
        llvm.set_option("", "--hoist-runtime-checks=true")
    return module
