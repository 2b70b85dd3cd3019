"""Compiling a `direct` kernel to PTX, with the direct compiler and LLVM's own NVPTX back end."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding as llvm

from nbtensor._base.critical_sections import imported
from nbtensor._base.dtypes import SIGNED, DType, int32, int64, uint16, uint32
from nbtensor._runtime.cuda.byte_lowering import byte_builtins
from nbtensor._runtime.cuda.direct_lowering import builtins_with
from nbtensor._runtime.direct.builtins import IN_LIBM, libm
from nbtensor._runtime.direct.emitter import Emitter, Register, type_of
from nbtensor._runtime.direct.translator import translate
from nbtensor._runtime.jit import Function

TRIPLE = "nvptx64-nvidia-cuda"
NEWEST = (9, 0)  # later GPUs accept PTX for this capability, so LLVM need not know them
VERSION = "+ptx81"  # the first in which a kernel may have more than 4 KiB of arguments
EVERY_LANE, LAST_LANE = -1, 31


def ptx(function: Function, name: str, threads: int, capability: tuple[int, int]) -> str:
    """Compile `function` as the kernel `name`, for thread blocks of up to `threads`."""
    machine = _machine(min(capability, NEWEST))
    features = "+bfloat16" if capability >= (8, 0) else ""
    e = Emitter(TRIPLE, features, _builtins | byte_builtins(capability))
    bounds = f'"nvvm.maxntid"="{threads}"'
    if hasattr(function, "min_blocks"):
        bounds += f' "nvvm.minctasm"="{function.min_blocks}"'
    text = translate(e, function, name).replace("define", "define ptx_kernel", 1)
    module = llvm.parse_assembly(text.replace("nounwind", f"nounwind convergent {bounds}", 1))
    module.data_layout = str(machine.target_data)
    module.verify()
    if any(declared.startswith("__nv_") for declared in e.declarations):
        _link_libdevice(module, name)
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return str(machine.emit_assembly(module))


@functools.cache
def _machine(capability: tuple[int, int]) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.set_option("", "--nvvm-reflect-add=__CUDA_PREC_SQRT=1")  # or libdevice's sqrt is approximate
    return llvm.Target.from_triple(TRIPLE).create_target_machine(
        "sm_{}{}".format(*capability), VERSION, opt=3
    )


def _link_libdevice(module: Any, name: str) -> None:
    library = llvm.parse_bitcode(Path(imported("nbtensor._runtime.cuda.compiler").libdevice()).read_bytes())
    library.triple, library.data_layout = module.triple, module.data_layout
    module.link_in(library)
    for function in module.functions:
        if function.name != name and not function.is_declaration:
            function.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(_machine(NEWEST), llvm.create_pipeline_tuning_options(0)))


def _generic_pointer(e: Emitter, pointer: str, space: int, dtype: DType) -> Register:
    """Cast to the generic address space. LLVM infers the original space again."""
    return e.emit(f"addrspacecast ptr addrspace({space}) {pointer} to ptr", dtype, is_pointer=True)


_builtins = builtins_with(
    lambda e, address, dtype, _: _generic_pointer(
        e, e.emit(f"inttoptr {address} to ptr addrspace(1)", dtype).name, 1, dtype
    )
)
_builtins |= {getattr(math, name): functools.partial(libm, f"__nv_{name}") for name in IN_LIBM}
builtin = _builtins.add


def _special_register(e: Emitter, name: str) -> Register:
    return e.cast(e.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", e.cast(0, uint32)), int64)


@builtin
def thread_index(e: Emitter) -> Register:
    return _special_register(e, "tid")


@builtin
def block_index(e: Emitter) -> Register:
    return _special_register(e, "ctaid")


@builtin
def shared(e: Emitter, scalar_type: Any, count: int) -> Register:
    name, dtype = f"@tile_{e.label()}", np.dtype(scalar_type)
    e.declarations[name] = (
        f"{name} = internal addrspace(3) global [{count} x {type_of(dtype)}] undef, align 16"
    )
    return _generic_pointer(e, name, 3, dtype)


@builtin
def barrier(e: Emitter) -> None:
    e.call("llvm.nvvm.barrier.cta.sync.aligned.all", None, e.cast(0, int32))


def _warp_shuffle(e: Emitter, mode: str, x: Register, lane: Any) -> Register:
    """A warp shuffle. The instruction moves 32 bits, so a 64-bit value takes two."""
    bits = e.bitcast(x, SIGNED[x.dtype.itemsize])
    if bits.dtype == int64:
        low, high = (
            _warp_shuffle(e, mode, e.cast(half, uint32), lane) for half in (bits, e.binary(">>", bits, 32))
        )
        return e.bitcast(e.binary("|", low, e.binary("<<", high, 32)), x.dtype)
    operands = [e.cast(operand, int32) for operand in (EVERY_LANE, bits, lane, LAST_LANE)]
    return e.bitcast(e.call(f"llvm.nvvm.shfl.sync.{mode}.i32", bits, *operands), x.dtype)


@builtin
def shuffle(e: Emitter, x: Register, lane: Any) -> Register:
    return _warp_shuffle(e, "idx", x, lane)


@builtin
def shuffle_xor(e: Emitter, x: Register, bits: Any) -> Register:
    return _warp_shuffle(e, "bfly", x, bits)


@builtin
def fmod(e: Emitter, x: Register, y: Any) -> Register:
    return libm("__nv_fmod", e, x, e.cast(y, x.dtype))


@builtin
def converts_halves(e: Emitter) -> bool:
    return True


@builtin
def converts_bfloat16(e: Emitter) -> bool:
    return "+bfloat16" in e.features


@builtin
def narrow_bfloat16(e: Emitter, x: Register) -> Register:
    return e.emit(f"bitcast bfloat {e.emit(f'fptrunc {x} to bfloat', uint16).name} to i16", uint16)
