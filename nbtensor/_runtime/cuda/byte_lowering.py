"""The CUDA intrinsics on words of four packed bytes, for the direct compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nbtensor._base.dtypes import int8, int32, uint32
from nbtensor._runtime.cuda.intrinsics import dp4a, pick_bytes
from nbtensor._runtime.direct.emitter import Emitter, Register

FIRST_WITH_DP4A = (6, 1)


def byte_builtins(capability: tuple[int, int] | None) -> dict[Any, Callable[..., Any]]:
    """The builtins for a GPU of this compute capability, or for the simulator if it is None."""
    has_dp4a = capability is not None and capability >= FIRST_WITH_DP4A
    return {dp4a: _dp4a if has_dp4a else _portable_dp4a, pick_bytes: _pick_bytes}


def _bytes(e: Emitter, word: Any) -> Register:
    return e.emit(f"bitcast {e.cast(word, int32)} to <4 x i8>", int8, 4)


def _dp4a(e: Emitter, a: Any, b: Any, total: Any) -> Register:
    operands = e.cast_all(int32, a, b, total)
    return e.call("llvm.nvvm.idp4a.s.s", operands[0], *operands)


def _portable_dp4a(e: Emitter, a: Any, b: Any, total: Any) -> Register:
    left, right = e.cast_all(int32, _bytes(e, a), _bytes(e, b))
    products, total = e.emit(f"mul {left}, {right.name}", int32, 4), e.cast(total, int32)
    return e.emit(f"add {total}, {e.call('llvm.vector.reduce.add.v4i32', total, products).name}", int32)


def _pick_bytes(e: Emitter, a: Any, b: Any, picks: Sequence[int]) -> Register:
    """A GPU does this shuffle in one `prmt` instruction."""
    return e.emit(f"bitcast {e.shuffle(_bytes(e, a), picks, _bytes(e, b))} to i32", uint32)
