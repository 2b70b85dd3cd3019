"""Integer products of a few int8 vectors with quantized rows, which read the codes once and store no copy.

A warp takes a few rows, which share its loads of the vectors. Its threads take adjacent runs of codes, so
their loads coalesce, and each thread has the loads of all its rows in flight at once.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._kernels.cuda import byte_runs, tuning
from nbtensor._kernels.cuda.byte_runs import RUN, WORDS, DotConfig, RowAddresses
from nbtensor._kernels.cuda.coded import words_of
from nbtensor._kernels.cuda.team import WARP_BITS
from nbtensor._kernels.schemes.scheme import CodedRows
from nbtensor._runtime.cuda.intrinsics import WARP, block_index, registers, shuffle_xor, thread_index
from nbtensor._runtime.cuda.kernel import direct, kernel_family, min_blocks
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import pointer, select
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable

THREADS = 128  # in a thread block: few, so that a small matrix still spreads over the GPU
HEIGHT = 4  # rows for each warp; more reuse each load of a vector, but take registers
MOST_VECTORS = WARP // HEIGHT  # vectors in one pass, which leaves each thread at most one sum to store
BLOCK_ROWS = HEIGHT * THREADS // WARP


def multiply(x: DeviceArray, steps: DeviceArray, rows: CodedRows, out: DeviceArray) -> None:
    """Fill `out` with `x * steps @ rows.T`, for vectors that are padded with zeros to whole runs.

    `steps` has a scale for each vector, or for each of its runs.
    """
    (batch, count), runs = out.shape, x.shape[1] // RUN
    passes = tuning.ceil_div(batch, MOST_VECTORS)
    kernel = _byte_dots(DotConfig.of(rows, steps), tuning.ceil_div(batch, passes))
    sizes = batch, count, runs, steps.shape[1], passes
    blocks = passes * tuning.ceil_div(count, BLOCK_ROWS)
    kernel.run(x.gpu, blocks, *sizes, x, steps, out, *words_of(rows), threads=THREADS)


@jitable
def _reduce_scatter(sums: Pointer, count: int) -> Scalar:
    """Reduce-scatter `count` sums over the warp, and return the total of sum `lane * count // WARP`.

    At each level, partners keep half of their sums each. That takes about one shuffle for each sum instead of
    five.
    """
    for level in unrolled_range(1, WARP_BITS + 1):
        half, bit = count >> level, WARP >> level
        is_upper = thread_index() & bit != 0
        for k in unrolled_range(half):
            lower, upper = sums[k], sums[k + half]
            sums[k] = select(is_upper, upper, lower) + shuffle_xor(select(is_upper, lower, upper), bit)
        if not half:
            sums[0] += shuffle_xor(sums[0], bit)
    return sums[0]


@kernel_family
def _byte_dots(config: DotConfig, vectors: int) -> Function:
    area, number, factor = HEIGHT << tuning.ceil_log2(vectors), type(config.zero), config.factor
    duplicates = WARP // area  # threads that end with the same total

    def run(
        batch: int, count: int, runs: int, step_pitch: int, passes: int, x: int, steps: int, out: int,
        codes: int, scales: int, offsets: int, pitch: int, scale_pitch: int, reciprocal: int, shift: int,
    ) -> None:  # fmt: skip
        rows = RowAddresses(codes, scales, offsets, pitch, scale_pitch, reciprocal, shift)
        band, pass_number = byte_runs.divmod32(block_index(), passes)  # later passes find the band in cache
        top, lane = band * BLOCK_ROWS + thread_index() // WARP * HEIGHT, thread_index() % WARP
        first = min(pass_number * vectors, batch - vectors)  # the last pass may overlap the one before
        own, sums = [min(top + r, count - 1) for r in range(HEIGHT)], registers(number, area)
        for n in unrolled_range(area):
            sums[n] = 0
        lines, own_steps = x + first * runs * RUN, pointer(steps + 4 * first * step_pitch, np.float32)
        # Offsets within a pass have 32 bits, or the compiler would keep two addresses for each vector.
        run: Scalar = np.uint32(lane)
        while run < runs:
            held = [byte_runs.load_codes(rows, own[r], run, config) for r in range(HEIGHT)]
            groups = [byte_runs.load_scales(rows, own[r], run, config) for r in range(HEIGHT)]
            levels = [byte_runs.unpack_levels(held[r], config) for r in range(HEIGHT)]
            at, step_at = run, np.uint32(min(run, step_pitch - 1))
            for m in unrolled_range(vectors):
                line, step = byte_runs.load_words(lines + at * RUN, WORDS), own_steps[step_at]
                at, step_at = np.uint32(at + runs), np.uint32(step_at + step_pitch)
                for r in unrolled_range(HEIGHT):
                    n, (scale, offset) = m * HEIGHT + r, groups[r]
                    sums[n] = byte_runs.add_dot(sums[n], levels[r], factor(scale), offset, line, step, config)
            run += WARP
        total, place = _reduce_scatter(sums, area), lane // duplicates
        row, vector = top + place % HEIGHT, first + place // HEIGHT
        if lane % duplicates == 0 and row < count and pass_number * vectors <= vector < first + vectors:
            result = byte_runs.finish_sum(total, rows, row, steps, vector, config)
            pointer(out, np.float32)[vector * count + row] = result

    # With a launch bound, the assembler issues as many loads as it has registers for. Loads of single bytes
    # would then spill, so that variant has no bound.
    blocks = 2 if config.shifted and vectors > 4 else 3
    return direct(run) if config.width == 1 else min_blocks(blocks, direct(run))
