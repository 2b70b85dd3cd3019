"""The direct compiler's builtins for the CUDA intrinsics that are the same on a GPU and the simulator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._base.dtypes import DType, int64
from nbtensor._runtime import intrinsics as common
from nbtensor._runtime.cuda import intrinsics
from nbtensor._runtime.direct.builtins import BUILTINS
from nbtensor._runtime.direct.emitter import Emitter, Register


class Builtins(dict[Any, Callable[..., Any]]):
    def add(self, function: Callable[..., Any]) -> None:
        """Register `function` as the implementation of the intrinsic with the same name."""
        self[getattr(intrinsics, function.__name__, None) or getattr(common, function.__name__)] = function


def builtins_with(global_pointer: Callable[[Emitter, Register, DType, int], Register]) -> Builtins:
    """The shared builtins. `global_pointer(e, address, dtype, alignment)` points into the GPU's memory."""
    builtins = Builtins(BUILTINS | {intrinsics.registers: BUILTINS[common.on_stack]})

    @builtins.add
    def pointer(e: Emitter, address: Any, scalar_type: Any) -> Register:
        return global_pointer(e, e.cast(address, int64), np.dtype(scalar_type), 1)

    @builtins.add
    def load(e: Emitter, to: Register, start: Any, address: Any, count: int) -> None:
        size, model = count * to.dtype.itemsize, e.cast(0, to.dtype, count)
        is_shared = isinstance(address, Register) and address.is_pointer
        source = address if is_shared else global_pointer(e, e.cast(address, int64), to.dtype, size)
        e.store(e.advance(to, start), e.emit(f"load {model.type}, {source}, align {size}", to.dtype, count))

    @builtins.add
    def store(e: Emitter, address: Any, source: Register, start: Any, count: int) -> None:
        size = count * source.dtype.itemsize
        vector = e.load(e.advance(source, start), e.cast(0, source.dtype, count))
        target = global_pointer(e, e.cast(address, int64), source.dtype, size)
        e.lines.append(f"store {vector}, {target}, align {size}")

    @builtins.add
    def fetch_add(e: Emitter, p: Register, i: Any, value: Any) -> Register:
        name = "fadd" if p.dtype.kind == "f" else "add"
        return e.emit(f"atomicrmw {name} {e.advance(p, i)}, {e.cast(value, p.dtype)} monotonic", p.dtype)

    return builtins
