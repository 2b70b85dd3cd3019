"""Numba's lowerings of the CUDA intrinsics that are the same on a GPU and the simulator."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types

from nbtensor._runtime.cuda.intrinsics import VECTOR_BYTES
from nbtensor._runtime.cuda.scalar_lowering import I32, I64, LOWERINGS, WORD, Lowerings, constant
from nbtensor._runtime.jit import Function


def lowerings_with(global_pointer: Function) -> Lowerings:
    """The shared lowerings. `global_pointer(builder, address, element, alignment)` points into GPU memory."""
    lowerings = Lowerings(LOWERINGS)

    @lowerings.add
    def pointer(address: Any, scalar_type: Any) -> Any:
        def emit(context: Any, builder: Any, address: Any, _: Any) -> Any:
            return global_pointer(builder, address, context.get_data_type(scalar_type.instance_type), 1)

        return types.CPointer(scalar_type.instance_type)(WORD, scalar_type), emit

    @lowerings.add
    def registers(scalar_type: Any, count: Any) -> Any:
        kind, length = scalar_type.instance_type, constant(count)

        def emit(context: Any, builder: Any, *_: Any) -> Any:
            with builder.goto_entry_block():
                array = builder.alloca(ir.ArrayType(context.get_data_type(kind), length))
            return builder.gep(array, [I32(0), I32(0)])

        return types.CPointer(kind)(scalar_type, count), emit

    @lowerings.add
    def load(to: Any, start: Any, address: Any, count: Any) -> Any:
        vector = _PackedVector(to.dtype, constant(count))

        def emit(context: Any, builder: Any, to: Any, start: Any, address: Any, _: Any) -> None:
            words = builder.load(
                global_pointer(builder, address, vector.type, vector.size), align=vector.size
            )
            for slot, word, shift in vector.parts(context, builder, to, start):
                bits = builder.lshr(builder.extract_element(words, I32(word)), vector.word(shift))
                builder.store(builder.bitcast(builder.trunc(bits, vector.bits), vector.part(context)), slot)

        return types.void(to, WORD, WORD, count), emit

    @lowerings.add
    def store(address: Any, source: Any, start: Any, count: Any) -> Any:
        vector = _PackedVector(source.dtype, constant(count))

        def emit(context: Any, builder: Any, address: Any, source: Any, start: Any, _: Any) -> None:
            words = ir.Constant(vector.type, None)
            for slot, word, shift in vector.parts(context, builder, source, start):
                bits = builder.zext(builder.bitcast(builder.load(slot), vector.bits), vector.word)
                joined = builder.or_(
                    builder.extract_element(words, I32(word)), builder.shl(bits, vector.word(shift))
                )
                words = builder.insert_element(words, joined, I32(word))
            builder.store(
                words, global_pointer(builder, address, vector.type, vector.size), align=vector.size
            )

        return types.void(WORD, source, WORD, count), emit

    @lowerings.add
    def fetch_add(p: Any, i: Any, value: Any) -> Any:
        def emit(_: Any, builder: Any, p: Any, i: Any, value: Any) -> Any:
            return builder.atomic_rmw("add", builder.gep(p, [i]), value, "monotonic")

        return p.dtype(p, WORD, p.dtype), emit

    @lowerings.add
    def popcount(bits: Any) -> Any:
        return WORD(types.int32), lambda _, builder, bits: builder.zext(builder.ctpop(bits), I64)

    @lowerings.add
    def byte_of(x: Any, shift: Any) -> Any:
        def emit(context: Any, builder: Any, value: Any, shift: Any) -> Any:
            return builder.zext(builder.trunc(builder.lshr(value, shift), ir.IntType(8)), I32)

        return types.int32(x, x), emit

    return lowerings


class _PackedVector:
    """A vector of elements that are packed into words, since a GPU has no vector load of small types.

    A part is an element, or the real or imaginary half of a complex one.
    """

    def __init__(self, kind: Any, count: int) -> None:
        self.size = kind.bitwidth * count // 8
        assert self.size <= VECTOR_BYTES
        self._part = getattr(kind, "underlying_float", kind)
        self.bits = ir.IntType(self._part.bitwidth)
        self.word = ir.IntType(min(max(32, self.bits.width), 8 * self.size))
        self.type = ir.VectorType(self.word, 8 * self.size // self.word.width)

    def part(self, context: Any) -> Any:
        return context.get_data_type(self._part)

    def parts(self, context: Any, builder: Any, array: Any, start: Any) -> Iterator[tuple[Any, int, int]]:
        """Yield each part's pointer into `array`, the number of its word, and its bit offset there."""
        first = builder.bitcast(builder.gep(array, [start]), self.part(context).as_pointer())
        for k in range(8 * self.size // self.bits.width):
            yield builder.gep(first, [I64(k)]), *divmod(k * self.bits.width, self.word.width)
