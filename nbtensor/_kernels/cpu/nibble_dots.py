"""The inner loop of `coded_dots` for int8 vectors and 4-bit blocks of 32, a whole register at a time.

The codes are never shuffled. Each run of a vector is split instead, into the half that multiplies the low
nibbles and the half that multiplies the high ones. A span is as many runs as fill a register.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.coded import (
    CODES,
    LENGTH,
    PITCH,
    QUADS,
    RUN,
    SCALE_PITCH,
    SCALES,
)
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.scalar.program import in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.byte_lanes import (
    add_quads,
    shuffle_pair,
    some_lanes,
    view_lanes,
)
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, fma, pointer, prefetch
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable
from nbtensor._runtime.lanes import load_lanes, splat


def span_of_runs() -> int:
    """Return the number of runs of 4-bit codes that fill a register."""
    return 1 if tuning.is_arm() else max(2, tuning.register_bytes() // (RUN // 2))


def sum_lanes() -> int:
    """Return the width of an accumulator for int8 vectors: a lane for each quad, or one register on Arm."""
    return QUADS // 2 if tuning.is_arm() else QUADS


def tile_for(scheme: Scheme, height: int, vectors: int, prefetch_distance: int) -> Function:
    """Return the function that sums the rows' whole spans, into `sum_lanes` lanes for each row and vector."""
    span = span_of_runs()
    half = RUN // 2
    flip = scheme.integer_flip
    scale = in_memory(scheme.scale).type
    factor_of = scalar_function(scheme.from_scale)
    size = span * half
    width = 4 * span
    orders = [
        tuple(k // 4 * 8 + k % 4 + 4 * (side != scheme.high_first) for k in range(width)) for side in (0, 1)
    ]
    run_of_lane = tuple(k // 4 for k in range(width))

    @jitable
    def split(x: Pointer) -> tuple[Scalar, Scalar, Scalar]:
        """Return the halves for the low and the high nibbles, and the zero point's correction."""
        a, b = [view_lanes(load_lanes(x, k * size, size, size), np.int32) for k in range(2)]
        low, high = [view_lanes(shuffle_pair(a, b, orders[k]), np.int8) for k in range(2)]
        zero = splat(np.uint8(8), size)
        return low, high, np.int32(-add_quads(add_quads(splat(np.int32(0), width), zero, low), zero, high))

    @jitable
    def products(codes: Scalar, line: Sequence[Scalar]) -> Scalar:
        low, high = np.uint8((codes & 15) ^ flip), np.uint8((codes >> 4) ^ flip)
        return np.float32(add_quads(add_quads(line[2], low, line[0]), high, line[1]))

    @jitable
    def for_quads(factors: Scalar) -> Scalar:
        return shuffle_pair(factors, factors, run_of_lane) if span > 1 else splat(factors, width)

    @jitable
    def tile(
        rows: Pointer, indices: Sequence[int], x: Pointer, steps: Pointer, step_pitch: int
    ) -> Sequence[Scalar]:
        pitch, runs = rows[PITCH], rows[LENGTH] // RUN
        starts = [pointer(rows[CODES] + indices[r] * pitch, np.uint8) for r in range(height)]
        scales = [
            advance(pointer(rows[SCALES], scale), indices[r] * rows[SCALE_PITCH]) for r in range(height)
        ]
        sums = [splat(np.float32(0), width) for _ in range(height * vectors)]
        prefetched = address_of(starts[0]) + height * pitch + prefetch_distance
        for run in range(0, runs - span + 1, span):
            for line in unrolled_range(0, height * size, LINE):
                prefetch(prefetched + run * height * half + line)
            prefetch(address_of(advance(scales[0], height * (2 * runs + run))))
            lines = [split(advance(x, (m * runs + run) * RUN)) for m in range(vectors)]
            lane_steps = [
                for_quads(load_lanes(steps, m * step_pitch + run, span, span)) for m in range(vectors)
            ]
            codes = [load_lanes(starts[r], run * half, size, size) for r in range(height)]
            factors = [for_quads(factor_of(load_lanes(scales[r], run, span, span))) for r in range(height)]
            sums = [
                fma(
                    products(codes[k // vectors], lines[k % vectors]),
                    factors[k // vectors] * lane_steps[k % vectors],
                    sums[k],
                )
                for k in range(len(sums))
            ]
        return [
            np.float32(some_lanes(sums[k], 0, QUADS) + some_lanes(sums[k], QUADS, QUADS))
            if width > QUADS
            else sums[k]
            for k in range(len(sums))
        ]

    return tile
