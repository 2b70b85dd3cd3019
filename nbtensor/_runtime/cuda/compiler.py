"""Compiling a Python function to PTX through numba-cuda. This needs no GPU and no driver.

This module is slow to import, so it loads only on a miss in the disk cache, or if `cuda.pathfinder` does not
find libNVVM.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda, types
from numba.core.compiler_lock import global_compiler_lock
from numba.cuda import dispatcher
from numba.cuda.cudadrv import libs
from numba.cuda.extending import intrinsic, overload

from nbtensor._runtime.cuda.linker import Linker
from nbtensor._runtime.cuda.lowering import lowerings_with
from nbtensor._runtime.cuda.scalar_lowering import (
    I1,
    I16,
    I32,
    I64,
    SINGLE,
    WORD,
    Lowerings,
    constant,
    external,
)
from nbtensor._runtime.intrinsics import from_bits, to_bits
from nbtensor._runtime.jit import Function, Scalar

GLOBAL_SPACE, SHARED_SPACE = 1, 3
EVERY_LANE = 0xFFFFFFFF


def libnvvm() -> str:
    """The path at which numba-cuda finds libNVVM. Raises RuntimeError if it finds none."""
    return libs.get_cudalib("nvvm")


def libdevice() -> str:
    """The path of NVIDIA's maths functions, as bitcode."""
    return libs.get_libdevice()


def ptx(function: Function, name: str, threads: int, capability: tuple[int, int]) -> str:
    """Compile `function` as the kernel `name`, for thread blocks of up to `threads`."""
    signature = types.void(*[WORD] * function.__code__.co_argcount)
    bounds = (threads, function.min_blocks) if hasattr(function, "min_blocks") else threads
    with global_compiler_lock, _compiling_for(capability):
        code, _ = cuda.compile_ptx(
            _linker(capability).link(function), signature, cc=capability, launch_bounds=bounds
        )
    code = re.sub(r"(?m)^\.common .*NumbaEnv.*\n", "", code)  # globals that nothing reads
    return code.replace(re.findall(r"\.entry\s+([\w$]+)", code)[0], name)


@contextlib.contextmanager
def _compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    """Patch around two problems of numba-cuda 0.30 during a compile.

    It asks the driver which GPU to compile device functions for, and it uses `np.row_stack`, which NumPy 2.5
    removed.
    """
    original, lacks_row_stack = dispatcher.get_current_device, not hasattr(np, "row_stack")
    try:
        dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
        if lacks_row_stack:
            vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        yield
    finally:
        dispatcher.get_current_device = original
        if lacks_row_stack:
            del vars(np)["row_stack"]


@functools.cache
def _linker(capability: tuple[int, int]) -> Linker:
    """One linker for each compute capability, since compiled device functions are specific to it."""
    jit = cuda.jit(device=True, forceinline=True)
    lowerings = _lowerings | (_ampere_lowerings if capability >= (8, 0) else {})
    intrinsics = {name: intrinsic(typer) for name, typer in lowerings.items()}
    linker = Linker(
        intrinsics, jit, functools.partial(overload, jit_options={"forceinline": True}, strict=False)
    )
    for function in (barrier, shuffle, shuffle_xor, ballot, multiply_high):
        intrinsics[function.__name__] = jit(linker.link(function))
    return linker


def barrier() -> None:
    cuda.syncthreads()


def shuffle(x: Scalar, lane: int) -> Scalar:
    return from_bits(x, cuda.shfl_sync(EVERY_LANE, to_bits(x), lane))


def shuffle_xor(x: Scalar, bits: int) -> Scalar:
    return from_bits(x, cuda.shfl_xor_sync(EVERY_LANE, to_bits(x), bits))


def ballot(condition: bool) -> Scalar:
    return np.int32(cuda.ballot_sync(EVERY_LANE, condition))


def multiply_high(a: int, b: int) -> Scalar:
    return np.int64(cuda.libdevice.umul64hi(a, b))


def _generic_pointer(builder: Any, p: Any, element: Any) -> Any:
    """Cast to the generic address space, which Numba's pointers use. NVVM infers the original space again."""
    return builder.addrspacecast(p, element.as_pointer())


_lowerings = lowerings_with(
    lambda builder, address, element, _: _generic_pointer(
        builder, builder.inttoptr(address, element.as_pointer(GLOBAL_SPACE)), element
    )
)
lowers, _ampere_lowerings = _lowerings.add, Lowerings()


def _special_register(name: str) -> Any:
    return WORD(), lambda _, builder: builder.zext(
        external(builder, f"llvm.nvvm.read.ptx.sreg.{name}.x", I32), I64
    )


@lowers
def thread_index() -> Any:
    return _special_register("tid")


@lowers
def block_index() -> Any:
    return _special_register("ctaid")


@lowers
def block_size() -> Any:
    return _special_register("ntid")


@lowers
def shared(scalar_type: Any, count: Any) -> Any:
    kind, length = scalar_type.instance_type, constant(count)

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        element, module = context.get_data_type(kind), builder.module
        array = ir.GlobalVariable(
            module, ir.ArrayType(element, length), module.get_unique_name("tile"), SHARED_SPACE
        )
        array.linkage, array.align, array.initializer = "internal", 16, array.value_type(ir.Undefined)
        return _generic_pointer(builder, builder.gep(array, [I32(0), I32(0)]), element)

    return types.CPointer(kind)(scalar_type, count), emit


def _from_libdevice(name: str, builder: Any, *values: Any) -> Any:
    return external(builder, f"__nv_{name}{'f' * (values[0].type == SINGLE)}", values[0].type, *values)


@lowers
def round_integral(x: Any, mode: Any) -> Any:
    name = constant(mode)
    return x(x, mode), lambda _, builder, x, mode: _from_libdevice(name, builder, x)


@lowers
def fmod(x: Any, y: Any) -> Any:
    return x(x, x), lambda _, builder, x, y: _from_libdevice("fmod", builder, x, y)


@lowers
def converts_halves() -> Any:
    return types.boolean(), lambda *_: I1(True)


def _instruction(builder: Any, text: str, constraints: str, result: Any, x: Any) -> Any:
    return builder.asm(ir.FunctionType(result, [x.type]), text, constraints, [x], side_effect=False)


@lowers
def match_any(byte: Any) -> Any:
    """Emulate `match.any` with one ballot for each bit. In Python this compiles to twice the instructions."""
    votes = "".join(
        f"and.b32 votes, $1, {1 << bit}; setp.ne.u32 one, votes, 0; vote.sync.ballot.b32 votes, one, -1; "
        "@!one not.b32 votes, votes; and.b32 peers, peers, votes; "
        for bit in range(8)
    )
    text = f"{{ .reg .pred one; .reg .b32 votes, peers; mov.b32 peers, -1; {votes}mov.b32 $0, peers; }}"
    return types.int32(types.int32), lambda _, builder, byte: builder.asm(
        ir.FunctionType(I32, [I32]), text, "=r,r", [byte], side_effect=True
    )


@lowers
def widen_half(bits: Any) -> Any:
    return types.float32(types.uint16), lambda _, builder, bits: _instruction(
        builder, "cvt.f32.f16 $0, $1;", "=f,h", SINGLE, bits
    )


@lowers
def narrow_half(x: Any) -> Any:
    return types.uint16(types.float32), lambda _, builder, x: _instruction(
        builder, "cvt.rn.f16.f32 $0, $1;", "=h,f", I16, x
    )


@_ampere_lowerings.add
def converts_bfloat16() -> Any:
    return types.boolean(), lambda *_: I1(True)


@_ampere_lowerings.add
def narrow_bfloat16(x: Any) -> Any:
    return types.uint16(types.float32), lambda _, builder, x: _instruction(
        builder, "cvt.rn.bf16.f32 $0, $1;", "=h,f", I16, x
    )
