"""The LLVM IR for the intrinsics that hold whole cache lines in registers."""

from __future__ import annotations

from typing import Any

from nbtensor._base.dtypes import DType, int64
from nbtensor._runtime import intrinsics
from nbtensor._runtime.direct.builtins import BUILTINS, builtin
from nbtensor._runtime.direct.emitter import Emitter, Register

LINE = 64  # bytes


def load_at(e: Emitter, address: Any, dtype: DType, lanes: int = 1) -> Register:
    return e.load(BUILTINS[intrinsics.pointer](e, address, dtype), e.cast(0, dtype, lanes))


@builtin
def stream_line(e: Emitter, target: Any, source: Any) -> None:
    line, to = load_at(e, source, int64, LINE // 8), BUILTINS[intrinsics.pointer](e, target, int64)
    e.lines.append(f"store {line}, {to}, align {LINE}, !nontemporal !0")


@builtin
def multiply_by_tables(
    e: Emitter, out: Register, pitch: Any, a: Any, a_rows: Register, a_steps: Register,
    b: Any, b_steps: Register, depth: Any, rows: int, lines: int,
) -> None:  # fmt: skip
    zeros = e.cast(0, out.dtype, LINE // out.dtype.itemsize)
    together = lines if "+avx512f" in e.features else 1  # lines that fit the registers
    starts = [e.binary("+", a, e.read(a_rows, r)) for r in range(rows)]
    for first in range(0, lines, together):
        columns = range(first, first + together)
        sums = {(r, c): e.on_stack(zeros) for r in range(rows) for c in columns}
        for total in sums.values():
            e.store(total, zeros)
        with e.counted_loop(depth) as k:
            across, down = e.read(a_steps, k), e.binary("+", b, e.read(b_steps, k))
            factors = {c: load_at(e, e.binary("+", down, LINE * c), out.dtype, zeros.lanes) for c in columns}
            for (r, c), total in sums.items():
                weight = load_at(e, e.binary("+", starts[r], across), out.dtype)
                e.store(total, BUILTINS[intrinsics.fma](e, weight, factors[c], e.load(total, zeros)))
        for (r, c), total in sums.items():
            place = e.advance(out, e.binary("+", e.binary("*", pitch, r), c * zeros.lanes))
            e.store(place, e.binary("+", e.load(total, zeros), e.load(place, zeros)))
