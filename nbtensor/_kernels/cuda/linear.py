"""Products of float32 or int8 vectors with quantized rows, computed directly from the codes.

For a few float vectors, one warp takes each row. Int8 vectors go to `byte_dots`, or to `byte_tiles` if there
are many.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import float32
from nbtensor._kernels.cuda import byte_dots, byte_runs, byte_tiles, elementwise, tuning
from nbtensor._kernels.cuda.byte_runs import RUN
from nbtensor._kernels.cuda.coded import fits, four_values, words_of
from nbtensor._kernels.cuda.team import WARP_BITS, combiner_for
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

FEW = 8  # the most vectors for which this beats dequantizing the rows for cuBLAS
QUADS = 4  # groups of four values that a thread has in flight
VALUES = 4 * QUADS
CONCURRENT_TILES = 128  # tiles that a large GPU runs at once, so fewer take no less time


def with_floats(x: DeviceArray, rows: CodedRows) -> DeviceArray | None:
    """`x @ rows.T` for a contiguous float32 matrix, or None if decoding the rows for cuBLAS is quicker."""
    if len(x) > FEW or not fits(rows) or x.address % VECTOR_BYTES:
        return None
    count = len(rows.codes)
    out, kernel = x.gpu.empty((len(x), count), float32), _dots(rows.scheme, rows.offset is not None)
    kernel.run(
        x.gpu, tuning.ceil_div(count * WARP, THREADS), len(x), count, rows.length, x, out, *words_of(rows)
    )
    return out


def with_bytes(x: DeviceArray, steps: DeviceArray, rows: CodedRows) -> DeviceArray | None:
    """`x * steps @ rows.T` for a newly allocated int8 matrix without -128, or None for unsupported rows.

    `steps` has a scale for each vector, or for each 32 of its values.
    """
    if not byte_runs.supports(rows):
        return None
    out, runs = x.gpu.empty((len(x), len(rows.codes)), float32), tuning.ceil_div(rows.length, RUN)
    if rows.length < runs * RUN:
        padded = elementwise.filled(x.gpu, (len(x), runs * RUN), 0, x.dtype)
        elementwise.assign(padded[:, : rows.length], x)
        x = padded
    module = byte_tiles if _tiles_are_quicker(len(x), len(rows.codes), runs) else byte_dots
    module.multiply(x, steps, rows, out)
    return out


def _tiles_are_quicker(batch: int, count: int, runs: int) -> bool:
    """Compare the two kernels' padded work.

    `byte_dots` loads four times as much, so its work counts double.
    """
    tiles = (
        max(CONCURRENT_TILES, byte_tiles.tiles_for(batch, count))
        * byte_tiles.ROWS
        * byte_tiles.VECTORS
        * runs
    )
    return batch > byte_dots.MOST_VECTORS and tiles < 2 * batch * count * tuning.ceil_div(runs, WARP) * WARP


@kernel_family
def _dots(scheme: Scheme, shifted: bool) -> Function:
    """A warp decodes its row into registers once, and multiplies each part by all the vectors."""
    decode, join = four_values(scheme, shifted), combiner_for("add", float32).join

    def run(
        vectors: int, count: int, length: int, x: int, out: int,
        codes: int, scales: int, offsets: int, pitch: int, scale_pitch: int, inverse: int, shift: int,
    ) -> None:  # fmt: skip
        rows, scratch = (codes, scales, offsets, pitch, scale_pitch, inverse, shift), shared(np.float32, 1)
        values, others = registers(np.float32, VALUES), registers(np.float32, 4)
        totals = registers(np.float32, FEW)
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
