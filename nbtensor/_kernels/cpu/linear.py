"""Products of float32 vectors, or int8 ones, with quantized rows, straight from their codes.

A few vectors take dot products, which read the codes once at the memory's speed. Many take `byte_tiles`.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import Array, float32, int8, int32
from nbtensor._kernels.cpu import byte_tiles, elementwise, scores, statistics, tuning
from nbtensor._kernels.cpu.byte_tiles import CHUNK, SUMS, begin
from nbtensor._kernels.cpu.coded import (
    BLOCK,
    CODES,
    LENGTH,
    PITCH,
    ROWS,
    SCALE_PITCH,
    SCALES,
    described,
)
from nbtensor._kernels.cpu.move import LINE, mover
from nbtensor._kernels.scalar.program import in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.byte_intrinsics import LANES, NIBBLES, dot_bytes
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer
from nbtensor._runtime.jit import ConstPointer, Function, Pointer
from nbtensor._runtime.kernel import Kernel, Scratch, kernel_family

FEW_BYTES = 12  # vectors up to which dot products are the quicker way
PANELS = 8  # that meet a chunk of rows once it is loaded


def with_floats(x: Array, rows: CodedRows) -> Array | None:
    """`x @ rows.T` for a contiguous float32 matrix, or None if decoding the rows for BLAS is quicker."""
    return scores.scores_of(x, rows)


def with_bytes(x: Array, steps: Array, rows: CodedRows) -> Array | None:
    """`x * steps @ rows.T` for int8 from -127 on, without offsets. None if the rows are not integers."""
    if not byte_tiles.suits(rows):
        return None
    count, scheme = len(rows.codes), rows.scheme
    out = buffer_pool.empty((len(x), count), float32)
    if len(x) <= FEW_BYTES and not scheme.top_bytes:
        others, biases = _beside_codes(x, scheme)
        scratch = Scratch(float32, 4 * others.shape[1]), Scratch(int8, LINE)
        tasks = tuning.task_count(rows.codes.size, count)
        _byte_dots(scheme).run(tasks, described(rows), others, biases, steps, out, *scratch, len(x), tasks)
        return out
    panels, padded = byte_tiles.panels_of(x), elementwise.padded(steps[:, 0], (len(x) + LANES,))
    units = -(-count // CHUNK) * -(-len(panels) // PANELS)
    tasks = tuning.task_count(out.size * rows.length // 16, units)
    functions = byte_tiles.loader(scheme), byte_tiles.multiplier(), mover(4)
    arrays = described(rows), panels, padded, out, byte_tiles.scratch_for(rows)
    _byte_products.run(tasks, *arrays, *functions, len(x), panels[0].nbytes, LANES, units, tasks)
    return out


def _beside_codes(x: Array, scheme: Scheme) -> tuple[Array, Array]:
    """`x` as (vector, line, byte) in the order of `dot_bytes`, and the biases that take 8 off each code."""
    per_line = LINE * 8 // scheme.bits
    lines = -(-x.shape[1] // per_line)
    padded = elementwise.padded(x, (len(x), lines * per_line)).reshape(len(x), lines, per_line)
    if scheme.bits == 8:
        return padded, np.zeros(0, int32)
    pairs = padded.reshape(len(x), lines, -1, 2, scheme.pair_distance)
    halves = elementwise.contiguous(pairs.swapaxes(2, 3)[:, :, :: -1 if scheme.high_first else 1])
    sums = statistics.total(halves.reshape(len(x), lines, 2, 16, 4), (2, 4), int32)
    return halves.reshape(padded.shape), np.multiply(sums, -8)


@kernel_family
def _byte_dots(scheme: Scheme) -> Function:
    bits, flip, runs = scheme.bits, scheme.integer_flip, 16 // scheme.bits
    scale, factor_of = in_memory(scheme.scale).type, scalar_function(scheme.from_scale)

    def run(
        task: int, rows: ConstPointer, others: Pointer, biases: Pointer, steps: Pointer, out: Pointer,
        factors: Pointer, tail: Pointer, vectors: int, tasks: int,
    ) -> None:  # fmt: skip
        count, pitch, length, share = rows[ROWS], rows[PITCH], rows[LENGTH], rows[BLOCK] // NIBBLES
        whole, lines, single = pitch // LINE, (pitch + LINE - 1) // LINE, rows[BLOCK] == length
        for k in range(lines * runs):
            factors[k] = 1
        for row in range(count * task // tasks, count * (task + 1) // tasks):
            codes, scales = (
                rows[CODES] + row * pitch,
                advance(pointer(rows[SCALES], scale), row * rows[SCALE_PITCH]),
            )
            if share == 1 and not single:
                for k in range((length + NIBBLES - 1) // NIBBLES):
                    factors[k] = factor_of(scales[k])
            elif not single:
                k, g = 0, 0
                while k * NIBBLES < length:
                    for j in range(k, min(k + share, lines * runs)):
                        factors[j] = factor_of(scales[g])
                    k, g = k + share, g + 1
            for i in range(pitch - whole * LINE):
                tail[i] = pointer(codes, np.int8)[whole * LINE + i]
            for m in range(vectors):
                first, last = m * lines, m * lines + whole
                vector, rest = (
                    address_of(others) + first * NIBBLES * runs,
                    address_of(others) + last * NIBBLES * runs,
                )
                total = dot_bytes(codes, whole, vector, advance(biases, 16 * first), factors, bits, flip)
                if lines > whole:
                    ends = advance(factors, whole * runs)
                    total += dot_bytes(
                        address_of(tail), 1, rest, advance(biases, 16 * last), ends, bits, flip
                    )
                out[m * count + row] = (total * factor_of(scales[0]) if single else total) * steps[m]

    return run


@Kernel
def _byte_products(
    task: int, rows: ConstPointer, panels: Pointer, steps: Pointer, out: Pointer, own: Pointer,
    load: int, multiply: int, move: int, vectors: int, panel_bytes: int, lanes: int, units: int, tasks: int,
) -> None:  # fmt: skip
    begin(rows, own)
    total, chunks, sums = rows[ROWS], (rows[ROWS] + CHUNK - 1) // CHUNK, pointer(own[SUMS], np.float32)
    for unit in range(units * task // tasks, units * (task + 1) // tasks):
        first, batch = unit % chunks * CHUNK, unit // chunks * PANELS
        count = min(CHUNK, total - first)
        call(load, address_of(rows), address_of(own), first, count, 0)
        for panel in range(batch, min(batch + PANELS, (vectors + LANES - 1) // LANES)):
            call(
                multiply,
                address_of(rows),
                address_of(own),
                count,
                address_of(panels) + panel * panel_bytes,
                lanes,
            )
            for r in range(count):
                for m in range(lanes):
                    sums[r * LANES + m] *= steps[panel * LANES + m]
            target = address_of(advance(out, panel * LANES * total + first))
            call(
                move,
                target,
                4 * total,
                4,
                own[SUMS],
                4,
                4 * LANES,
                min(LANES, vectors - panel * LANES),
                count,
            )
