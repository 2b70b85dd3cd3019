"""Quantizing and dequantizing rows whose groups are contiguous, in one pass over memory.

Codes of 8 bits use a `Recipe`. For narrower ones, a thread takes 32 values, which it can pack by itself.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType, float32, float64, int32, uint8
from nbtensor._kernels.cuda import tuning
from nbtensor._kernels.cuda.coded import fits, four_values, place_of_top, words_of
from nbtensor._kernels.cuda.offsets import divisor, quotient
from nbtensor._kernels.cuda.operands import bits_of
from nbtensor._kernels.cuda.rows import run
from nbtensor._kernels.cuda.team import combiner_for
from nbtensor._kernels.scalar.fold import Fold, extreme_of
from nbtensor._kernels.scalar.keys import exact_key, from_key
from nbtensor._kernels.scalar.program import formula, in_memory, scalar_function
from nbtensor._kernels.scalar.recipe import Recipe, Stage
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime.cuda.intrinsics import (
    VECTOR_BYTES,
    block_index,
    load,
    registers,
    shared,
    store,
    thread_index,
)
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.intrinsics import advance, from_bits, pointer, select, to_bits
from nbtensor._runtime.jit import Function

RUN = 32  # values that a thread encodes
QUADS = 4  # groups of four values that a thread decodes
DECODED = 4 * QUADS


def encode_rows(x: DeviceArray, rows: CodedRows, clip: float) -> bool:
    """Fill `rows` from the contiguous float matrix `x`. Return False if no kernel here takes their groups.

    A group with a value that is not finite in float32 gets a scale that is not finite either.
    """
    scheme, codes, scale, offset, length, block = rows
    if length % block:
        return False
    if not scheme.packed:
        recipe, groups = _recipe(scheme, x.dtype, offset is not None), (x.size // block, block)
        kept = [part.reshape((-1, 1)) for part in (scale, offset) if part is not None]
        run(recipe, [x.reshape(groups), np.array(clip, float32)], (1,), codes.reshape(groups), kept=kept)
        return True
    bits = tuning.ceil_log2(block // RUN)
    if block != RUN << bits or block > RUN * THREADS or x.address % VECTOR_BYTES:
        return False
    kernel, threads = _encode_packed(scheme, x.dtype, offset is not None), x.size // RUN
    kernel.run(
        x.gpu,
        tuning.ceil_div(threads, THREADS),
        threads,
        bits,
        bits_of(clip),
        x,
        codes,
        scale,
        0 if offset is None else offset,
    )
    return True


def decode_rows(rows: CodedRows, out: DeviceArray) -> bool:
    """Fill the contiguous float32 matrix `out`. Return False unless it can go in aligned groups of four."""
    if not fits(rows) or out.address % VECTOR_BYTES:
        return False
    quads, kernel = out.size // 4, _decode(rows.scheme, rows.offset is not None)
    sizes = quads, rows.length // 4, *divisor(rows.length // 4)
    kernel.run(out.gpu, tuning.ceil_div(quads, THREADS * QUADS), *sizes, out, *words_of(rows))
    return True


@functools.cache
def _recipe(scheme: Scheme, source: DType, shifted: bool) -> Recipe:
    """The recipe that encodes groups in 8 bits. Its operands are the values and the clipping factor.

    Magnitudes are compared as bits, so NaN is highest.
    """
    codes = formula(scheme.encoded(shifted), (source, float32, float32), scheme.code, float32)
    if shifted:
        values = formula("x", (source,), float32, float32)
        stages = [Stage(extreme_of(values, largest), (0,)) for largest in (False, True)]
        stages += [
            Stage(program, (2, 3, 1)) for program in (scheme.step_program(True), scheme.offset_program)
        ]
        return Recipe(tuple(stages), Stage(codes, (0, 4, 5)), (4, 5))
    sizes = formula("to_bits(x) & 0x7FFFFFFF", (source,), int32, float32)
    extreme = Fold(sizes, "max", formula("from_bits(np.float32(0), x)", (int32, float64), float32))
    stages = [
        Stage(extreme, (0,)),
        Stage(scheme.step_program(False), (2, 2, 1)),
        Stage(scheme.to_scale, (3,)),
    ]
    return Recipe(tuple(stages), Stage(codes, (0, 3, 3)), (4,))


@kernel_family
def _encode_packed(scheme: Scheme, source: DType, shifted: bool) -> Function:
    """Encode and pack a run in each thread. `2**bits` adjacent threads share a group, and so its scale.

    With `scheme.signed_peak` a group must be a single run, since threads do not exchange the peak's sign.
    """
    number, join = scalar_function(formula("x", (source,), float32, float32)), combiner_for("max", int32).join
    step_of, offset_of = scalar_function(scheme.step_program(shifted)), scalar_function(scheme.offset_program)
    code_of = scalar_function(formula(scheme.encoded(shifted), (source, float32, float32), uint8, float32))
    element, width, size = in_memory(source).type, VECTOR_BYTES // source.itemsize, source.itemsize
    scale_type, scale_of = in_memory(scheme.scale).type, scalar_function(scheme.to_scale)
    distance, signed, first_shift = scheme.pair_distance, scheme.signed_peak, 4 * scheme.high_first
    code_bits, top_bytes, run_bytes = scheme.bits, scheme.top_bytes, scheme.bytes_for(RUN)
    stored = math.gcd(run_bytes, VECTOR_BYTES)  # bytes at a time, to which each run is aligned

    def kernel(threads: int, bits: int, clip: int, x: int, codes: int, scales: int, offsets: int) -> None:
        values, own = registers(element, RUN), registers(np.uint8, run_bytes)
        scratch = shared(np.int32, THREADS)
        i, zero = block_index() * THREADS + thread_index(), np.int64(0)
        factor = np.float32(from_bits(0.0, clip))
        for u in range(RUN // width):
            load(values, u * width, x + (min(i, threads - 1) * RUN + u * width) * size, width)
        least = greatest = np.int32(-(2**31))
        extreme = np.float32(0)
        for k in range(RUN):
            value = number(values[k])
            key = exact_key(value, 0) if shifted else to_bits(abs(value))
            extreme = select(key > greatest, value, extreme)
            least, greatest = max(least, exact_key(value, -1)), max(greatest, key)
        low = high = extreme
        if not signed:
            low = high = from_key(extreme, join(greatest, zero, zero, bits, scratch, scratch)[0], 0)
        if shifted:
            low = from_key(extreme, join(least, zero, zero, bits, scratch, scratch)[0], -1)
        step, offset = step_of(low, high, factor), offset_of(low, high, factor) if shifted else np.float32(0)
        if i >= threads:
            return
        for k in range(top_bytes):
            own[k] = 0
        for k in range(RUN // 2):
            first = k + k // distance * distance
            one, other = code_of(values[first], step, offset), code_of(values[first + distance], step, offset)
            own[top_bytes + k] = (one & 15) << first_shift | (other & 15) << 4 - first_shift
            if top_bytes:
                byte, bit = place_of_top(first, code_bits)
                own[byte] |= one >> 4 << bit
                byte, bit = place_of_top(first + distance, code_bits)
                own[byte] |= other >> 4 << bit
        for u in range(run_bytes // stored):
            store(codes + i * run_bytes + u * stored, own, u * stored, stored)
        if i & (1 << bits) - 1 == 0:
            pointer(scales, scale_type)[i >> bits] = scale_of(step)
            if shifted:
                pointer(offsets, np.float32)[i >> bits] = offset

    return kernel


@kernel_family
def _decode(scheme: Scheme, shifted: bool) -> Function:
    decode = four_values(scheme, shifted)

    def kernel(
        quads: int, width: int, reciprocal: int, exponent: int, out: int,
        codes: int, scales: int, offsets: int, pitch: int, scale_pitch: int, inverse: int, shift: int,
    ) -> None:  # fmt: skip
        rows = codes, scales, offsets, pitch, scale_pitch, inverse, shift
        values = registers(np.float32, DECODED)
        first = block_index() * THREADS * QUADS + thread_index()
        for u in range(QUADS):
            quad = min(first + u * THREADS, quads - 1)
            row = quotient(quad, reciprocal, exponent)
            decode(rows, row, 4 * (quad - row * width), advance(values, 4 * u))
        for u in range(QUADS):
            if first + u * THREADS < quads:
                store(out + 16 * (first + u * THREADS), values, 4 * u, 4)

    return kernel
