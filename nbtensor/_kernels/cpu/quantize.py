"""Quantizing and dequantizing rows whose groups are runs, in one trip through memory.

A segment of whole groups is measured, and then encoded while it is still in cache and the next is on its way.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from nbtensor._base.dtypes import Array, DType, float32
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.coded import LENGTH, PIECE, ROWS, decoder, described, packer, spreader, workspace
from nbtensor._kernels.cpu.move import fetch, stream
from nbtensor._kernels.scalar.keys import exact_key, from_key
from nbtensor._kernels.scalar.program import Program, formula, in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime.byte_intrinsics import FILLED, NIBBLES
from nbtensor._runtime.intrinsics import address_of, advance, call, fence, from_bits, select, to_bits
from nbtensor._runtime.jit import ConstPointer, Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, kernel_family

SEGMENT = 4096  # values, or more if that is what holds whole groups


def encode_rows(x: Array, rows: CodedRows, clip: float) -> bool:
    """Fill `rows` from the contiguous float matrix `x`, unless its groups are too long for the cache.

    A group with a value that is not finite in float32 gets a scale that is not finite either.
    """
    scheme, codes, scale, offset, length, block = rows
    if (
        plan := _plan(scheme, x.dtype, offset is not None, len(codes), codes.shape[1], length, block)
    ) is None:
        return False
    kernel, units, arguments = plan
    arrays = [_as_stored(x), codes, scale := _as_stored(scale), scale if offset is None else offset]
    tasks = tuning.task_count(x.size, units)
    kernel.run(tasks, *arrays, *arguments, float(clip), tasks)
    return True


def _as_stored(x: Array) -> Array:
    return x if x.itemsize != 2 else x.view(in_memory(x.dtype))


@tuning.planner
def _plan(
    scheme: Scheme, source: DType, shifted: bool, count: int, pitch: int, length: int, block: int
) -> tuple[Kernel, int, tuple[Scratch | int, ...]] | None:
    if length % block == 0 and pitch * 8 == length * scheme.bits and length % (2 * scheme.pair_distance) == 0:
        count, length = 1, count * length  # nothing marks where a row ends
    segment = math.lcm(block, NIBBLES)
    segment = min(length, segment * max(1, SEGMENT // segment))
    if segment > tuning.fused_rows[1]:
        return None
    units, groups = count * -(-length // segment), Scratch(float32, -(-segment // block))
    values = Scratch(float32, PIECE + FILLED)
    scratch = groups, groups, values, values, Scratch(scheme.code, PIECE + NIBBLES)
    return _encode(scheme, source, shifted), units, (*scratch, units, length, block, segment, pitch)


def decode_rows(rows: CodedRows, out: Array) -> bool:
    """Fill the contiguous float32 matrix `out`, unless its rows are too short to pay."""
    if rows.length < tuning.fused_rows[0]:
        return False
    units, streamed = len(out) * -(-rows.length // SEGMENT), out.nbytes > tuning.cache_bytes()
    tasks, decode = tuning.task_count(out.size, units), decoder(rows.scheme, rows.offset is not None)
    _decode.run(
        tasks, described(rows), out, Scratch(float32, PIECE), workspace(), decode, units, streamed, tasks
    )
    return True


@Kernel
def _decode(
    task: int,
    rows: ConstPointer,
    out: Pointer,
    staged: Pointer,
    spare: Pointer,
    decode: int,
    units: int,
    streamed: int,
    tasks: int,
) -> None:
    length = rows[LENGTH]
    segments = units // rows[ROWS]
    for unit in range(units * task // tasks, units * (task + 1) // tasks):
        row, first = unit // segments, unit % segments * SEGMENT
        for piece in range((min(SEGMENT, length - first) + PIECE - 1) // PIECE):
            start = first + piece * PIECE
            target, count = address_of(advance(out, row * length + start)), min(PIECE, length - start)
            call(
                decode,
                address_of(rows),
                row,
                start,
                count,
                address_of(staged) if streamed else target,
                address_of(spare),
            )
            if streamed:
                stream(target, address_of(staged), 4 * count)
    fence()


@functools.cache
def _measurer(source: DType, shifted: bool, signed: bool) -> Function:
    number = scalar_function(formula("x", (source,), float32, float32))

    @jitable
    def measure(x: Pointer, count: int) -> tuple[Scalar, Scalar]:
        """The least and greatest values if `shifted`, and else the peak twice. NaN wins, by its bits."""
        if not (shifted or signed):
            peak = np.int32(0)
            for i in range(count):
                peak = max(peak, to_bits(abs(number(x[i]))))
            return from_bits(np.float32(0), peak), from_bits(np.float32(0), peak)
        least = greatest = np.int32(-(2**31))
        for i in range(count):
            least, greatest = (
                max(least, exact_key(number(x[i]), -1)),
                max(greatest, exact_key(number(x[i]), 0)),
            )
        low, high = from_key(np.float32(0), least, -1), from_key(np.float32(0), greatest, 0)
        if shifted:
            return low, high
        first = select(-low > high, low, high)
        if -low == high:
            k = 0
            while k < count - 1 and abs(number(x[k])) != high:
                k += 1
            first = number(x[k])
        return first, first

    return measure


@kernel_family
def _encode(scheme: Scheme, source: DType, shifted: bool) -> Function:
    measure, spread = _measurer(source, shifted, scheme.signed_peak), spreader(Program((float32,)))
    step_of, offset_of = (scalar_function(p) for p in (scheme.step_program(shifted), scheme.offset_program))
    code_of = scalar_function(
        formula(scheme.encoded(shifted), (source, float32, float32), scheme.code, float32)
    )
    scale_of, size = scalar_function(scheme.to_scale), source.itemsize
    packed, bits, pack = scheme.packed, scheme.bits, packer(scheme)

    def run(
        task: int, x: Pointer, codes: Pointer, scales: Pointer, offsets: Pointer,
        lows: Pointer, highs: Pointer, steps: Pointer, shifts: Pointer, unpacked: Pointer,
        units: int, length: int, block: int, segment: int, pitch: int, clip: float, tasks: int,
    ) -> None:  # fmt: skip
        segments, factor = (length + segment - 1) // segment, np.float32(clip)
        for unit in range(units * task // tasks, units * (task + 1) // tasks):
            row, first = unit // segments, unit % segments * segment
            values, count = advance(x, row * length + first), min(segment, length - first)
            groups, group = (
                (count + block - 1) // block,
                row * ((length + block - 1) // block) + first // block,
            )
            for g in range(groups):
                lows[g], highs[g] = measure(advance(values, g * block), min(block, count - g * block))
            for g in range(groups):  # from here on, these hold offsets and steps
                low, high = lows[g], highs[g]
                highs[g] = step_of(low, high, factor)
                scales[group + g] = scale_of(highs[g])
                if shifted:
                    offsets[group + g] = lows[g] = offset_of(low, high, factor)
            for piece in range((count + PIECE - 1) // PIECE):
                start, many = piece * PIECE, min(PIECE, count - piece * PIECE)
                fetch(address_of(advance(values, count + start)), many * size)
                spread(highs, block, start, many, steps)
                if shifted:
                    spread(lows, block, start, many, shifts)
                place = advance(codes, row * pitch + (first + start) * bits // 8)
                target = unpacked if packed else place
                for i in range(many):
                    target[i] = code_of(values[start + i], steps[i], shifts[i])
                if packed:
                    pack(unpacked, many, place)

    return run
