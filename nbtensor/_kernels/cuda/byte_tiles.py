"""Integer products of many int8 vectors with quantized rows, as a tiled matrix product.

A thread block unpacks two runs of its rows into shared memory, beside those of its vectors, and prefetches
the next two into registers while it multiplies. Its threads form 16 teams of 16. A team owns adjacent
vectors, and each of its threads keeps their sums with every 16th row in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._kernels.cuda import byte_runs, tuning
from nbtensor._kernels.cuda.byte_runs import RUN, WORDS, DotConfig, RowAddresses
from nbtensor._kernels.cuda.coded import words_of
from nbtensor._kernels.schemes.scheme import CodedRows
from nbtensor._runtime.cuda.intrinsics import barrier, block_index, load, registers, shared, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, direct, kernel_family, min_blocks
from nbtensor._runtime.hints import rare_range, unrolled_range
from nbtensor._runtime.intrinsics import advance, pointer
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable

TEAM = 16
DEPTH = 2  # runs in shared memory
# The size of a tile. Each thread copies one run of a row, and half a run of a vector.
ROWS, VECTORS = THREADS // DEPTH, THREADS // DEPTH // 2
OWN_ROWS, OWN_VECTORS = ROWS // TEAM, VECTORS * TEAM // THREADS
HALF = WORDS // 2
PITCH = DEPTH * WORDS + 4  # in words, padded so that eight neighbouring rows start in different banks


class _SharedTile(NamedTuple):
    """A thread block's shared memory. `scales`, `offsets` and `steps` have one number for each run."""

    levels: Pointer
    lines: Pointer
    scales: Pointer
    offsets: Pointer
    steps: Pointer


class _Prefetched(NamedTuple):
    """The data that a thread has loaded from global memory, and has yet to copy to the shared tile."""

    codes: Sequence[Scalar]
    group: tuple[Scalar, Scalar]
    words: Sequence[Scalar]
    step: Scalar


def tiles_for(batch: int, count: int) -> int:
    return tuning.ceil_div(batch, VECTORS) * tuning.ceil_div(count, ROWS)


def multiply(x: DeviceArray, steps: DeviceArray, rows: CodedRows, out: DeviceArray) -> None:
    """Fill `out` with `x * steps @ rows.T`. The operands are as for `byte_dots.multiply`."""
    sizes = *out.shape, x.shape[1] // RUN, steps.shape[1], tuning.ceil_div(len(x), VECTORS)
    kernel = _byte_tiles(DotConfig.of(rows, steps))
    kernel.run(x.gpu, tiles_for(*out.shape), *sizes, x, steps, out, *words_of(rows))


@jitable
def _fetch(
    rows: RowAddresses, row: int, x: int, steps: int, step_pitch: int, vector: int, first: int, runs: int,
    config: DotConfig,
) -> _Prefetched:  # fmt: skip
    """Load this thread's part of the runs from `first` on. Runs past the end repeat the last one."""
    thread = thread_index()
    run, other = min(first + thread % DEPTH, runs - 1), min(first + thread // 2 % DEPTH, runs - 1)
    return _Prefetched(
        byte_runs.load_codes(rows, row, run, config),
        byte_runs.load_scales(rows, row, run, config),
        byte_runs.load_words(x + (vector * runs + other) * RUN + thread % 2 * 4 * HALF, HALF),
        pointer(steps, np.float32)[vector * step_pitch + min(other, step_pitch - 1)],
    )


@jitable
def _stage(tile: _SharedTile, prefetched: _Prefetched, config: DotConfig) -> None:
    """Unpack what this thread has prefetched, and copy it to shared memory."""
    thread, levels = thread_index(), byte_runs.unpack_levels(prefetched.codes, config)
    for k in unrolled_range(WORDS):
        tile.levels[thread // DEPTH * PITCH + thread % DEPTH * WORDS + k] = levels[k]
    for k in unrolled_range(HALF):
        tile.lines[thread // (2 * DEPTH) * PITCH + thread % (2 * DEPTH) * HALF + k] = prefetched.words[k]
    if not config.whole_rows:
        tile.scales[thread] = config.factor(prefetched.group[0])
        if config.shifted:
            tile.offsets[thread] = prefetched.group[1]
        if thread % 2 == 0:
            tile.steps[thread // 2] = prefetched.step


@jitable
def _run_of(lines: Pointer, line: int, run: int) -> Sequence[Scalar]:
    words = registers(np.uint32, WORDS)
    for k in unrolled_range(0, WORDS, HALF):
        load(words, k, advance(lines, line * PITCH + run * WORDS + k), HALF)
    return [words[k] for k in range(WORDS)]


@jitable
def _own_row(r: int) -> int:
    return thread_index() % TEAM + r * TEAM


@jitable
def _own_vector(m: int) -> int:
    return thread_index() // TEAM * OWN_VECTORS + m


@jitable
def _add_run(sums: Pointer, tile: _SharedTile, run: int, config: DotConfig) -> None:
    lines = [_run_of(tile.lines, _own_vector(m), run) for m in range(OWN_VECTORS)]
    steps = [tile.steps[_own_vector(m) * DEPTH + run] for m in range(OWN_VECTORS)]
    for r in unrolled_range(OWN_ROWS):
        levels, group = _run_of(tile.levels, _own_row(r), run), _own_row(r) * DEPTH + run
        scale, offset = tile.scales[group], tile.offsets[group]
        for m in unrolled_range(OWN_VECTORS):
            n = m * OWN_ROWS + r
            sums[n] = byte_runs.add_dot(sums[n], levels, scale, offset, lines[m], steps[m], config)


@kernel_family
def _byte_tiles(config: DotConfig) -> Function:
    number = type(config.zero)

    def run(
        batch: int, count: int, runs: int, step_pitch: int, across: int, x: int, steps: int, out: int,
        codes: int, scales: int, offsets: int, pitch: int, scale_pitch: int, reciprocal: int, shift: int,
    ) -> None:  # fmt: skip
        rows = RowAddresses(codes, scales, offsets, pitch, scale_pitch, reciprocal, shift)
        tile = _SharedTile(
            shared(np.uint32, ROWS * PITCH),
            shared(np.uint32, VECTORS * PITCH),
            shared(np.float32, ROWS * DEPTH),
            shared(np.float32, ROWS * DEPTH),
            shared(np.float32, VECTORS * DEPTH),
        )
        band, tile_column = byte_runs.divmod32(block_index(), across)
        top, left, sums = band * ROWS, tile_column * VECTORS, registers(number, OWN_ROWS * OWN_VECTORS)
        row = min(top + thread_index() // DEPTH, count - 1)
        vector = min(left + thread_index() // (2 * DEPTH), batch - 1)
        for n in unrolled_range(OWN_ROWS * OWN_VECTORS):
            sums[n] = 0
        prefetched = _fetch(rows, row, x, steps, step_pitch, vector, 0, runs, config)
        for first in range(0, runs, DEPTH):
            _stage(tile, prefetched, config)
            # Load before the barrier, so that the compiler cannot sink these loads below the products.
            prefetched = _fetch(rows, row, x, steps, step_pitch, vector, first + DEPTH, runs, config)
            barrier()
            for run in rare_range(min(DEPTH, runs - first)):
                _add_run(sums, tile, run, config)
            barrier()
        for n in unrolled_range(OWN_ROWS * OWN_VECTORS):
            row, vector = top + _own_row(n % OWN_ROWS), left + _own_vector(n // OWN_ROWS)
            result = byte_runs.finish_sum(
                sums[n], rows, min(row, count - 1), steps, min(vector, batch - 1), config
            )
            if row < count and vector < batch:
                pointer(out, np.float32)[vector * count + row] = result

    return min_blocks(1 if config.width == 1 else 2, direct(run))  # single bytes take a register each
