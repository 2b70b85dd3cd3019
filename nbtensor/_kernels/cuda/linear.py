"""Products of float32 vectors, or int8 ones, with quantized rows, straight from their codes.

A few float vectors take a warp to a row. Int8 ones take `byte_dots`, or if they are many, `byte_tiles`.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import float32
from nbtensor._kernels.cuda import byte_dots, byte_runs, byte_tiles, elementwise, tuning
from nbtensor._kernels.cuda.byte_runs import RUN
from nbtensor._kernels.cuda.coded import fits, four_values, words_of
from nbtensor._kernels.cuda.team import WARP_BITS, totals_for
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime.cuda.intrinsics import (
    VECTOR_BYTES,
    WARP,
    block_index,
    load,
    registers,
    shared,
    thread_index,
)
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.intrinsics import advance, fma, pointer
from nbtensor._runtime.jit import Function

FEW = 8  # vectors up to which this is quicker than decoding the rows for cuBLAS
QUADS = 4  # that a thread has in flight
VALUES = 4 * QUADS
FULL_CARD = 128  # tiles that a large card runs side by side, so that fewer take no less time


def with_floats(x: DeviceArray, rows: CodedRows) -> DeviceArray | None:
    """`x @ rows.T` for a contiguous float32 matrix, or None if decoding the rows for cuBLAS is quicker."""
    if len(x) > FEW or not fits(rows) or x.address % VECTOR_BYTES:
        return None
    count = len(rows.codes)
    out, kernel = x.gpu.empty((len(x), count), float32), _dots(rows.scheme, rows.offset is not None)
    kernel.run(
        x.gpu, tuning.parts(count * WARP, THREADS), len(x), count, rows.length, x, out, *words_of(rows)
    )
    return out


def with_bytes(x: DeviceArray, steps: DeviceArray, rows: CodedRows) -> DeviceArray | None:
    """`x * steps @ rows.T` for a new matrix of int8 from -127 on. None if the rows are not runs of integers.

    There is a step for each vector, or for each 32 of its values.
    """
    if not byte_runs.suits(rows):
        return None
    out, runs = x.gpu.empty((len(x), len(rows.codes)), float32), tuning.parts(rows.length, RUN)
    if rows.length < runs * RUN:
        padded = elementwise.filled(x.gpu, (len(x), runs * RUN), 0, x.dtype)
        elementwise.assign(padded[:, : rows.length], x)
        x = padded
    way = byte_tiles if _tiles_are_quicker(len(x), len(rows.codes), runs) else byte_dots
    way.multiply(x, steps, rows, out)
    return out


def _tiles_are_quicker(many: int, count: int, runs: int) -> bool:
    """By the products that each way has room for. Dots load four times as much, so theirs count twice."""
    tiles = max(FULL_CARD, byte_tiles.tiles_for(many, count)) * byte_tiles.ROWS * byte_tiles.VECTORS * runs
    return many > byte_dots.MOST_VECTORS and tiles < 2 * many * count * tuning.parts(runs, WARP) * WARP


@kernel_family
def _dots(scheme: Scheme, shifted: bool) -> Function:
    decode, join = four_values(scheme, shifted), totals_for("add", float32).join

    def run(
        vectors: int, count: int, length: int, x: int, out: int,
        codes: int, scales: int, offsets: int, pitch: int, scale_pitch: int, inverse: int, shift: int,
    ) -> None:  # fmt: skip
        rows, scratch = (codes, scales, offsets, pitch, scale_pitch, inverse, shift), shared(np.float32, 1)
        values, others, totals = (
            registers(np.float32, VALUES),
            registers(np.float32, 4),
            registers(np.float32, FEW),
        )
        row, lane = block_index() * THREADS + thread_index() >> WARP_BITS, thread_index() & WARP - 1
        for m in range(FEW):
            totals[m] = 0
        first, zero = 4 * lane, np.int64(0)
        while first < length:
            for u in range(QUADS):
                decode(
                    rows, min(row, count - 1), min(first + 4 * u * WARP, length - 4), advance(values, 4 * u)
                )
            for m in range(FEW):
                for u in range(QUADS):
                    if m < vectors and first + 4 * u * WARP < length:
                        load(others, 0, x + 4 * (m * length + first + 4 * u * WARP), 4)
                        for k in range(4):
                            totals[m] = fma(others[k], values[4 * u + k], totals[m])
            first += VALUES * WARP
        for m in range(FEW):
            if m < vectors:
                total = join(totals[m], zero, zero, np.int64(WARP_BITS), scratch, scratch)[0]
                if lane == 0 and row < count:
                    pointer(out, np.float32)[m * count + row] = total

    return run
