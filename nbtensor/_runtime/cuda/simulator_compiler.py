"""Compiling a CUDA kernel to machine code for the CPU, in which each thread is a coroutine.

The compiled function `(state)` runs the thread that `state` names until it ends, or reaches a barrier or a
warp collective. `simulator_state` has the layout of the state, and `simulator` has the scheduler.
"""

from __future__ import annotations

from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from nbtensor._runtime.cuda import simulator_direct, simulator_numba, simulator_state
from nbtensor._runtime.cuda.intrinsics import SHARED_BYTES
from nbtensor._runtime.cuda.lowering import lowerings_with
from nbtensor._runtime.cuda.scalar_lowering import I64, WORD, constant, external
from nbtensor._runtime.direct.compiler import machine
from nbtensor._runtime.jit import Function

FOREIGN_PREFIXES = ("numba", "_numba", "NRT", "Py", "_Py")
GLUE_FUNCTIONS = ("nbtensor_field", "nbtensor_suspend")
for _name in GLUE_FUNCTIONS:
    llvm.add_symbol(_name, 1)  # Numba links a copy of its own, which is never run

# The kernel is inlined into `start`, so that every suspension is in the coroutine itself.
GLUE = """
@state = internal global ptr null

declare void @kernel({parameters})
declare token @llvm.coro.id.retcon(i32, i32, ptr, ptr, ptr, ptr)
declare ptr @llvm.coro.begin(token, ptr)
declare i1 @llvm.coro.suspend.retcon.i1(...)
declare void @llvm.coro.end(ptr, i1, token)
declare ptr @continuation(ptr, i1)
declare noalias ptr @malloc(i64)
declare void @free(ptr)

define ptr @nbtensor_field(i64 %number) alwaysinline {{
  %state = load ptr, ptr @state
  %field = getelementptr i64, ptr %state, i64 %number
  ret ptr %field
}}

define void @nbtensor_suspend() alwaysinline {{
  call i1 (...) @llvm.coro.suspend.retcon.i1()
  ret void
}}

define internal ptr @start(ptr %frame) presplitcoroutine {{
  %id = call token @llvm.coro.id.retcon(i32 8, i32 8, ptr %frame, ptr @continuation, ptr @malloc, ptr @free)
  %handle = call ptr @llvm.coro.begin(token %id, ptr null)
  {loads}
  call void @kernel({arguments}) alwaysinline
  call void @llvm.coro.end(ptr %handle, i1 false, token none)
  unreachable
}}

define void @{symbol}(ptr %state) {{
  store ptr %state, ptr @state
  %own = call ptr @nbtensor_field(i64 {simulator_state.RECORD})
  %record = load ptr, ptr %own
  %frame = getelementptr i64, ptr %record, i64 {simulator_state.FRAME}
  %waiting = load ptr, ptr %record
  %fresh = icmp eq ptr %waiting, null
  %resume = select i1 %fresh, ptr @start, ptr %waiting
  %next = call ptr %resume(ptr %frame, i1 false) noinline
  store ptr %next, ptr %record
  ret void
}}
"""


def object_code(function: Function, symbol: str) -> bytes:
    """Compile `function`, which takes 64-bit integers, as the C function `symbol`."""
    numbers = range(function.__code__.co_argcount)
    if hasattr(function, "is_direct"):
        module = simulator_direct.lower(function, "kernel")
    else:
        module = simulator_numba.lower(function, "kernel", _linker)
    glue = GLUE.format(
        simulator_state=simulator_state,
        symbol=symbol,
        parameters=", ".join("i64" for _ in numbers),
        arguments=", ".join(f"i64 %a{k}" for k in numbers),
        loads="\n".join(
            f"%p{k} = call ptr @nbtensor_field(i64 {simulator_state.ARGUMENTS + k})\n"
            f"%a{k} = load i64, ptr %p{k}"
            for k in numbers
        ),
    )
    module.link_in(llvm.parse_assembly(glue))
    for name in ("kernel", *GLUE_FUNCTIONS):
        module.get_function(name).linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    # Wide vectors would need more alignment than a coroutine's frame has.
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine(), options)
    with global_compiler_lock:
        builder.getModulePassManager().run(module, builder)
    needed = [f.name for f in module.functions if f.is_declaration and f.name.startswith(FOREIGN_PREFIXES)]
    if needed:
        raise RuntimeError(f"{function.__qualname__} may raise or allocate: it calls {', '.join(needed)}")
    return bytes(machine().emit_object(module))


def _field(builder: Any, number: int) -> Any:
    return external(builder, "nbtensor_field", I64.as_pointer(), I64(number))


def _checked_pointer(builder: Any, address: Any, element: Any, alignment: int) -> Any:
    if alignment > 1:
        flag = _field(builder, simulator_state.MISALIGNED)
        builder.store(builder.or_(builder.load(flag), builder.and_(address, I64(alignment - 1))), flag)
    return builder.inttoptr(address, element.as_pointer())


def _suspend(builder: Any, reason: int, value: Any, lane: Any) -> Any:
    """Suspend this thread at a barrier or a collective, and return the scheduler's answer when it resumes."""
    record = builder.inttoptr(builder.load(_field(builder, simulator_state.RECORD)), I64.as_pointer())
    for field, word in (
        (simulator_state.REASON, I64(reason)),
        (simulator_state.VALUE, value),
        (simulator_state.LANE, lane),
    ):
        builder.store(word, builder.gep(record, [I64(field)]))
    external(builder, "nbtensor_suspend", ir.VoidType())
    return builder.load(builder.gep(record, [I64(simulator_state.ANSWER)]))


_lowerings = lowerings_with(_checked_pointer)
lowers = _lowerings.add


@lowers
def thread_index() -> Any:
    return WORD(), lambda _, builder: builder.load(_field(builder, simulator_state.THREAD))


@lowers
def block_index() -> Any:
    return WORD(), lambda _, builder: builder.load(_field(builder, simulator_state.BLOCK))


@lowers
def block_size() -> Any:
    return WORD(), lambda _, builder: builder.load(_field(builder, simulator_state.THREADS))


@lowers
def shared(scalar_type: Any, count: Any) -> Any:
    kind, length = scalar_type.instance_type, constant(count)

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        start = getattr(builder.module, "shared_bytes", 0)
        builder.module.shared_bytes = start + (length * kind.bitwidth // 8 + 15 & -16)
        assert builder.module.shared_bytes <= SHARED_BYTES, "too much shared memory"
        first = _field(builder, simulator_state.SHARED + start // 8)
        return builder.bitcast(first, context.get_data_type(kind).as_pointer())

    return types.CPointer(kind)(scalar_type, count), emit


@lowers
def barrier() -> Any:
    def emit(_: Any, builder: Any) -> None:
        _suspend(builder, simulator_state.BARRIER, I64(0), I64(0))

    return types.void(), emit


def _warp_shuffle(builder: Any, value: Any, width: int, lane: Any) -> Any:
    bits = ir.IntType(width)
    answer = _suspend(builder, simulator_state.SHUFFLE, builder.zext(builder.bitcast(value, bits), I64), lane)
    return builder.bitcast(builder.trunc(answer, bits), value.type)


@lowers
def shuffle(x: Any, lane: Any) -> Any:
    return x(x, WORD), lambda _, builder, value, lane: _warp_shuffle(builder, value, x.bitwidth, lane)


@lowers
def shuffle_xor(x: Any, bits: Any) -> Any:
    def emit(_: Any, builder: Any, value: Any, bits: Any) -> Any:
        lane = builder.xor(builder.load(_field(builder, simulator_state.THREAD)), bits)
        return _warp_shuffle(builder, value, x.bitwidth, lane)

    return x(x, WORD), emit


def _vote(reason: int) -> Function:
    return lambda _, builder, x: builder.trunc(
        _suspend(builder, reason, builder.zext(x, I64), I64(0)), ir.IntType(32)
    )


@lowers
def ballot(condition: Any) -> Any:
    return types.int32(types.boolean), _vote(simulator_state.BALLOT)


@lowers
def match_any(byte: Any) -> Any:
    return types.int32(types.int32), _vote(simulator_state.MATCH)


_linker = simulator_numba.linker_with(_lowerings)
