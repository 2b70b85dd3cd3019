"""Translating a `direct` kernel for the simulator. `simulator_compiler` turns it into a coroutine."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import binding as llvm

from nbtensor._base.dtypes import SIGNED, DType, int64
from nbtensor._runtime import disk_cache
from nbtensor._runtime.cuda import simulator_state
from nbtensor._runtime.cuda.byte_lowering import byte_builtins
from nbtensor._runtime.cuda.direct_lowering import builtins_with
from nbtensor._runtime.cuda.intrinsics import SHARED_BYTES
from nbtensor._runtime.direct.emitter import Emitter, Register
from nbtensor._runtime.direct.translator import translate
from nbtensor._runtime.jit import Function

_WORD = Register("", int64)


def lower(function: Function, symbol: str) -> Any:
    """The LLVM module in which `symbol` is `function`."""
    e = Emitter(llvm.get_process_triple(), disk_cache.processor()[1], _builtins | byte_builtins(None))
    return llvm.parse_assembly(translate(e, function, symbol))


def _field(e: Emitter, number: int, dtype: DType = int64) -> Register:
    e.declarations["nbtensor_field"] = "declare ptr @nbtensor_field(i64)"
    return e.emit(f"call ptr @nbtensor_field(i64 {number})", dtype, is_pointer=True)


def _checked_pointer(e: Emitter, address: Register, dtype: DType, alignment: int) -> Register:
    if alignment > 1:
        flag = _field(e, simulator_state.MISALIGNED)
        e.store(flag, e.binary("|", e.load(flag, _WORD), e.binary("&", address, alignment - 1)))
    return e.emit(f"inttoptr {address} to ptr", dtype, is_pointer=True)


def _suspend(e: Emitter, reason: int, value: Any, lane: Any) -> Register:
    """Suspend this thread at a barrier or a collective, and return the scheduler's answer when it resumes."""
    record = _checked_pointer(e, e.load(_field(e, simulator_state.RECORD), _WORD), int64, 1)
    for field, word in (
        (simulator_state.REASON, reason),
        (simulator_state.VALUE, value),
        (simulator_state.LANE, lane),
    ):
        e.store(e.advance(record, field), e.cast(word, int64))
    e.call("nbtensor_suspend", None)
    return e.load(e.advance(record, simulator_state.ANSWER), _WORD)


_builtins = builtins_with(_checked_pointer)
builtin = _builtins.add


@builtin
def thread_index(e: Emitter) -> Register:
    return e.load(_field(e, simulator_state.THREAD), _WORD)


@builtin
def block_index(e: Emitter) -> Register:
    return e.load(_field(e, simulator_state.BLOCK), _WORD)


@builtin
def shared(e: Emitter, scalar_type: Any, count: int) -> Register:
    start, dtype = e.shared_bytes, np.dtype(scalar_type)
    e.shared_bytes += count * dtype.itemsize + 15 & -16
    assert e.shared_bytes <= SHARED_BYTES, "too much shared memory"
    return _field(e, simulator_state.SHARED + start // 8, dtype)


@builtin
def barrier(e: Emitter) -> None:
    _suspend(e, simulator_state.BARRIER, 0, 0)


def _warp_shuffle(e: Emitter, x: Register, lane: Any) -> Register:
    bits = e.bitcast(x, SIGNED[x.dtype.itemsize])
    return e.bitcast(e.cast(_suspend(e, simulator_state.SHUFFLE, bits, lane), bits.dtype), x.dtype)


@builtin
def shuffle(e: Emitter, x: Register, lane: Any) -> Register:
    return _warp_shuffle(e, x, lane)


@builtin
def shuffle_xor(e: Emitter, x: Register, bits: Any) -> Register:
    return _warp_shuffle(e, x, e.binary("^", e.load(_field(e, simulator_state.THREAD), _WORD), bits))
