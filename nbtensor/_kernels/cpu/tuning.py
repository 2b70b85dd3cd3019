"""Sizes at which the CPU kernels change strategy. Tests shrink them to reach every path."""

from __future__ import annotations

import contextlib
import functools
import glob
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from nbtensor._base.disturbances import undisturbed
from nbtensor._base.dtypes import DType
from nbtensor._runtime.recorders import recorder, recorders
from nbtensor._runtime.thread_count import get_num_threads

Planner = TypeVar("Planner", bound=Callable[..., Any])

# Below this many elements, NumPy's own loop serves where its results are ours: it needs no compile,
# and is done before a kernel's launch would be.
small_size = 1 << 13
PLAIN_BYTES = 32  # so many bytes of a copy or of plain arithmetic count as one of those, if all is contiguous

# The least work worth a task of its own, in elements. Less spreads small jobs over more threads,
# and spends more on claiming tasks.
task_size = 1 << 14

# Bytes of one operand in a tile. A few tiles must fit the first-level cache together.
tile_bytes = 1 << 13

# Results in a slab: the part of an array that a reduction of several passes finishes at a time.
slab_results = 1 << 16

# Lengths of row that the fused kernels take. Shorter ones fill no vector, and longer ones no cache.
fused_rows = (32, 1 << 16)

# Rows longer than this are dealt into buckets of about `bucket_size` before they are radix-sorted or
# argsorted. That is also the shortest piece of a row that is sorted apart and merged.
long_row = 1 << 16
bucket_size = 1 << 13

# NumPy's 64-bit sort beats our radix sort only with AVX-512, and within `simd_sort_bytes`.
packed_argsort = np._core._multiarray_umath.__cpu_features__.get("AVX512_SKX", False)  # type: ignore[attr-defined]

# Single elements are scattered into a smaller target by one thread: sifting them would cost more.
# Float64 totals of a smaller target stay in cache, so rows are added into them without grouping.
lone_scatter_bytes = 1 << 20

# Multiply-adds from which a matrix product runs on our threads, and up to which it does so if BLAS has it.
# BLAS starts no threads for smaller ones, and larger ones outlast its spinning.
# `product_task` is the least worth waking a thread for.
shared_products = (1 << 18, 1 << 32)
product_task = 1 << 22

# Multiply-adds in one matrix from which Apple's BLAS keeps a product, since only it reaches the matrix unit.
# Smaller ones, and stacks of them, do better on all the cores.
matrix_unit_work = 1 << 22

# A tiled product takes so many terms of each sum at a time, and packs so many bytes of the right operand.
# Six rows of those terms should stay in the first-level cache, and those bytes in the second.
product_blocks = (256, 1 << 18)
tiled_task = 1 << 19  # its `product_task`, which is less since no thread of BLAS has to be held back

# Sides of a matrix from which LAPACK may start BLAS's threads, and up to which a program calls it with no
# Python between. Larger ones gain by those threads, and a step in Python costs them nothing.
recorded_lapack = (48, 96)

# Elements up to which a program calls NumPy's FFT with no Python between. SciPy's is quicker on more.
recorded_fft = 1 << 13

# A band of a convolution has at most so many results for each channel, and about so many bytes of input.
band = (1 << 10, 1 << 19)

# The queries and the keys in a block of attention, forward and then backward. All that a block reads and
# writes should fit the second-level cache.
attention_blocks = ((384, 256), (144, 192))

# Elements that one piece of a ragged segment may have. Longer segments are cut, so that threads share them.
segment_piece = 1 << 15

# A transposed sparse product is cut into pieces that each have a copy of the result. Beyond two, a piece
# needs so many entries for each row of that. The copies get so many elements, or else one for each entry.
sparse_piece = 4
sparse_copies = 1 << 22

TASKS_PER_THREAD = 16  # enough that a thread which falls behind holds the others up only briefly


_planners: list[Any] = []


def planner(function: Planner) -> Planner:
    """Cache what `function` works out from shapes, strides and these sizes."""
    _planners.append(functools.lru_cache(maxsize=512)(function))
    return _planners[-1]


def forget_plans() -> None:
    """Call this after changing a size."""
    for cached in _planners:
        cached.cache_clear()


def left_to_numpy(elements: int, *dtypes: DType) -> bool:
    """Whether it is complex, or too small for a kernel. In a recording, a launch is always cheap."""
    if elements < small_size and not (recorders and recorder()):
        return True
    for dtype in dtypes:
        if dtype.kind == "c":
            return True
    return not elements


def patience(dtype: DType) -> int:
    """How many times `small_size` NumPy keeps up for, where memory is the only limit."""
    return max(1, PLAIN_BYTES // dtype.itemsize)


def task_count(elements: int, limit: int) -> int:
    """How many tasks to cut a job into, at most `limit`, when its result does not depend on that."""
    return max(1, min(limit, elements // task_size, TASKS_PER_THREAD * get_num_threads()))


@functools.cache
def _name_and_features() -> tuple[str, str]:
    with undisturbed():
        from nbtensor._runtime import disk_cache  # which loads LLVM

        return disk_cache.processor()


def processor() -> str:
    """LLVM's name for the one that kernels are compiled for."""
    return _name_and_features()[0]


@functools.cache
def is_arm() -> bool:
    """Whether kernels are compiled for Arm. `platform.machine` is wrong for x86 Python on Arm Windows."""
    with undisturbed():
        from llvmlite import binding as llvm

        return llvm.get_process_triple().startswith(("aarch64", "arm64"))


@functools.cache
def register_bytes() -> int:
    """Of one vector register of that processor."""
    features = _name_and_features()[1].split(",")
    return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16


def register_count() -> int:
    """How many vector registers it has."""
    return 32 if register_bytes() == 64 or is_arm() else 16


def masks_are_free() -> bool:
    """Whether a part of a vector is loaded and stored as quickly as a whole one."""
    return register_bytes() == 64


def tiles_match_blas() -> bool:
    """Whether ours use the vector instructions that BLAS would. For a generic x86 it may find wider ones."""
    return register_bytes() >= 32 or is_arm()


def simd_sort_bytes() -> int:
    """The longest row to give NumPy's sort. On Zen 4 it takes up to four times as long as our radix sort."""
    return 1 << 13 if processor() == "znver4" else 1 << 37


@functools.cache
def cache_bytes() -> int:
    """How much memory a job can touch and still find its result in cache afterwards.

    Larger jobs stream their results past the cache, which spares reading the lines they overwrite.
    """
    sizes = []
    for path in glob.glob("/sys/devices/system/cpu/cpu0/cache/index*/size"):
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            sizes.append(int(file.read().strip().removesuffix("K")) << 10)
    most_that_is_ours = 32 << 20  # a larger cache is shared with many other cores
    return min(max(sizes, default=most_that_is_ours), most_that_is_ours)
