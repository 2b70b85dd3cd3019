"""Quantizing and dequantizing rows whose groups are contiguous, in one pass over memory.

The kernel finds the range of each group in a segment, and then encodes the segment while it is still in cache
and the next one is being prefetched.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from nbtensor._base.dtypes import Array, DType, float32
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.coded import (
    LENGTH,
    PIECE,
    ROWS,
    decoder,
    descriptor_of,
    packer,
    scale_expander,
    workspace,
)
from nbtensor._kernels.cpu.move import prefetch_bytes, stream_bytes
from nbtensor._kernels.scalar.keys import exact_key, from_key
from nbtensor._kernels.scalar.program import Program, formula, in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime.byte_intrinsics import LINE_FLOATS, NIBBLES
from nbtensor._runtime.intrinsics import address_of, advance, call, fence, from_bits, select, to_bits
from nbtensor._runtime.jit import ConstPointer, Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, kernel_family

SEGMENT = 4096  # values in a segment, or more if that is needed to hold whole groups


def encode_rows(x: Array, rows: CodedRows, clip: float) -> bool:
    """Fill `rows` from a contiguous float matrix. Return False if its groups are too long for the cache.

    A group with a value that is not finite in float32 gets a scale that is not finite either.
    """
    scheme, codes, scale, offset, length, block = rows
    plan = _plan(scheme, x.dtype, offset is not None, len(codes), codes.shape[1], length, block)
    if plan is None:
        return False
    kernel, units, arguments = plan
    scale = _as_stored(scale)
    arrays = [_as_stored(x), codes, scale, scale if offset is None else offset]
    tasks = tuning.task_count(x.size, units)
    kernel.run(tasks, *arrays, *arguments, float(clip), tasks)
    return True


def _as_stored(x: Array) -> Array:
    """View a half-precision array as the 16-bit integers that kernels take."""
    return x if x.itemsize != 2 else x.view(in_memory(x.dtype))


@tuning.planner
def _plan(
    scheme: Scheme, source: DType, shifted: bool, count: int, pitch: int, length: int, block: int
) -> tuple[Kernel, int, tuple[Scratch | int, ...]] | None:
    """Return the kernel, its number of segments and its other arguments, or None if a segment is too long."""
    if length % block == 0 and pitch * 8 == length * scheme.bits and length % (2 * scheme.pair_distance) == 0:
        count, length = 1, count * length  # rows have no padding, so they can be treated as one
    segment = math.lcm(block, NIBBLES)
    segment = min(length, segment * max(1, SEGMENT // segment))
    if segment > tuning.fused_rows[1]:
        return None
    units = count * -(-length // segment)
    groups = Scratch(float32, -(-segment // block))
    values = Scratch(float32, PIECE + LINE_FLOATS)
    scratch = groups, groups, values, values, Scratch(scheme.code, PIECE + NIBBLES)
    return _encode(scheme, source, shifted), units, (*scratch, units, length, block, segment, pitch)


def decode_rows(rows: CodedRows, out: Array) -> bool:
    """Fill the contiguous float32 matrix `out`. Return False if its rows are too short for this kernel."""
    if rows.length < tuning.fused_rows[0]:
        return False
    units = len(out) * -(-rows.length // SEGMENT)
    streamed = out.nbytes > tuning.cache_bytes()
    tasks = tuning.task_count(out.size, units)
    decode = decoder(rows.scheme, rows.offset is not None)
    _decode.run(
        tasks, descriptor_of(rows), out, Scratch(float32, PIECE), workspace(), decode, units, streamed, tasks
    )
    return True


@Kernel
def _decode(
    task: int,
    rows: ConstPointer,
    out: Pointer,
    staged: Pointer,
    scratch_at: Pointer,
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
                address_of(scratch_at),
            )
            if streamed:
                stream_bytes(target, address_of(staged), 4 * count)
    fence()


@functools.cache
def _measurer(source: DType, shifted: bool, signed: bool) -> Function:
    number = scalar_function(formula("x", (source,), float32, float32))

    @jitable
    def measure(x: Pointer, count: int) -> tuple[Scalar, Scalar]:
        """Return the minimum and the maximum if `shifted`, and otherwise the largest magnitude twice.

        If `signed`, that is the first value of largest magnitude, with its sign. Values are compared as
        integer keys, so NaN propagates.
        """
        if not (shifted or signed):
            absmax = np.int32(0)
            for i in range(count):
                absmax = max(absmax, to_bits(abs(number(x[i]))))
            return from_bits(np.float32(0), absmax), from_bits(np.float32(0), absmax)
        least = greatest = np.int32(-(2**31))
        for i in range(count):
            least = max(least, exact_key(number(x[i]), -1))
            greatest = max(greatest, exact_key(number(x[i]), 0))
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
    measure = _measurer(source, shifted, scheme.signed_peak)
    expand = scale_expander(Program((float32,)))
    step_of, offset_of = (scalar_function(p) for p in (scheme.step_program(shifted), scheme.offset_program))
    code_of = scalar_function(
        formula(scheme.encoded(shifted), (source, float32, float32), scheme.code, float32)
    )
    scale_of, size = scalar_function(scheme.to_scale), source.itemsize
    packed = scheme.packed
    bits = scheme.bits
    pack = packer(scheme)

    def run(
        task: int, x: Pointer, codes: Pointer, scales: Pointer, offsets: Pointer,
        lows: Pointer, highs: Pointer, steps: Pointer, shifts: Pointer, unpacked: Pointer,
        units: int, length: int, block: int, segment: int, pitch: int, clip: float, tasks: int,
    ) -> None:  # fmt: skip
        segments, factor = (length + segment - 1) // segment, np.float32(clip)
        for unit in range(units * task // tasks, units * (task + 1) // tasks):
            row, first = unit // segments, unit % segments * segment
            values, count = advance(x, row * length + first), min(segment, length - first)
            groups = (count + block - 1) // block
            group = row * ((length + block - 1) // block) + first // block
            for g in range(groups):
                lows[g], highs[g] = measure(advance(values, g * block), min(block, count - g * block))
            for g in range(groups):  # from here on, `lows` holds offsets and `highs` holds steps
                low, high = lows[g], highs[g]
                highs[g] = step_of(low, high, factor)
                scales[group + g] = scale_of(highs[g])
                if shifted:
                    offsets[group + g] = lows[g] = offset_of(low, high, factor)
            for piece in range((count + PIECE - 1) // PIECE):
                start, valid = piece * PIECE, min(PIECE, count - piece * PIECE)
                prefetch_bytes(address_of(advance(values, count + start)), valid * size)
                expand(highs, block, start, valid, steps)
                if shifted:
                    expand(lows, block, start, valid, shifts)
                place = advance(codes, row * pitch + (first + start) * bits // 8)
                target = unpacked if packed else place
                for i in range(valid):
                    target[i] = code_of(values[start + i], steps[i], shifts[i])
                if packed:
                    pack(unpacked, valid, place)

    return run
