"""Sizes at which the CPU kernels change strategy. Tests shrink them to reach every path."""

from __future__ import annotations

import contextlib
import functools
import glob
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from nbtensor._base.critical_sections import uninterrupted
from nbtensor._base.dtypes import DType
from nbtensor._runtime.recorders import recorder, recorders
from nbtensor._runtime.thread_count import get_num_threads

Planner = TypeVar("Planner", bound=Callable[..., Any])

# Below this many elements, NumPy's own loop is used wherever it gives the same results as ours. It needs no
# compilation, and finishes sooner than a kernel can be launched.
small_size = 1 << 13
# For a contiguous copy or simple arithmetic, this many bytes count as one element towards `small_size`.
BYTES_PER_ELEMENT = 32

# The minimum work for a task, in elements. A lower value spreads small jobs over more threads, and spends
# more time on claiming tasks.
task_size = 1 << 14

# Bytes of one operand in a tile. A few tiles must fit the first-level cache together.
tile_bytes = 1 << 13

# Results in a slab, which is the part of an array that a multi-pass reduction finishes at a time.
slab_results = 1 << 16

# The shortest and the longest row for the fused row kernels. Shorter rows do not fill a vector, and longer
# ones do not fit in cache.
fused_rows = (32, 1 << 16)

# Rows longer than this are partitioned into buckets of about `bucket_size` before a radix sort or an argsort.
# `bucket_size` is also the shortest piece of a row that the parallel merge sort gives to a thread.
long_sort_row = 1 << 16
bucket_size = 1 << 13

# Whether argsort packs each key with its index and uses NumPy's 64-bit sort. That beats our radix sort only
# with AVX-512, and within `simd_sort_bytes`.
packed_argsort = np._core._multiarray_umath.__cpu_features__.get("AVX512_SKX", False)  # type: ignore[attr-defined]

# Below this target size, one thread scatters single elements, since filtering the indices for each thread
# would cost more. Float64 accumulators below it also stay in cache, so rows are added without a sort.
serial_scatter_bytes = 1 << 20

# The range of multiply-adds in which a matrix product runs on our threads. BLAS starts no threads for smaller
# products. The upper bound applies only to those that go to BLAS: larger ones last so long that the spinning
# of its threads afterwards does not matter.
# `blas_task_work` is the fewest multiply-adds that are worth waking a thread to call BLAS.
parallel_products = (1 << 18, 1 << 32)
blas_task_work = 1 << 22

# From this many multiply-adds in one matrix, a product goes to Apple's Accelerate, which alone can use the
# matrix unit. Smaller products, and stacks of them, are faster on all the cores.
matrix_unit_work = 1 << 22

# Cache blocking for a tiled product: the elements of the inner dimension in a block, and the bytes of the
# right operand that are packed at once. Six rows of a block should fit in L1, and the packed bytes in L2.
product_blocks = (256, 1 << 18)
# The fewest multiply-adds for a thread of a tiled product. That is below `blas_task_work`, since BLAS's
# thread count need not be changed.
tiled_task_work = 1 << 19

# Two matrix sizes: above the first, LAPACK may start BLAS's threads, and up to the second, a compiled program
# calls it without Python. Larger matrices gain from those threads, and barely notice a step in Python.
recorded_lapack = (48, 96)

# Up to this many elements, a compiled program calls NumPy's FFT without Python. SciPy's is faster on more.
recorded_fft = 1 << 13

# Limits on a band of a convolution: the results for each channel, and the approximate bytes of input.
convolution_band = (1 << 10, 1 << 19)

# The queries and the keys in a block of attention, for the forward and then the backward pass. Everything
# that a block reads and writes should fit in L2.
attention_blocks = ((384, 256), (144, 192))

# The most elements in one piece of a ragged segment. Longer segments are split, so that threads share them.
segment_piece = 1 << 15

# A transposed sparse product is split into pieces, each with its own copy of the result. For more than two
# pieces, each needs `sparse_piece` stored entries for every row of the result. The copies may have
# `sparse_copies` elements in all, or one for each stored entry if that is more.
sparse_piece = 4
sparse_copies = 1 << 22

TASKS_PER_THREAD = 16  # enough that a slow thread delays the others only briefly


_planners: list[Any] = []


def planner(function: Planner) -> Planner:
    """Cache a function of shapes, strides and the sizes in this module, until `forget_plans` is called."""
    _planners.append(functools.lru_cache(maxsize=512)(function))
    return _planners[-1]


def forget_plans() -> None:
    """Clear the caches of every `planner`. Call this after changing a size."""
    for cached in _planners:
        cached.cache_clear()


def left_to_numpy(elements: int, *dtypes: DType) -> bool:
    """Return whether NumPy should do a job because it is complex, empty, or too small for a kernel.

    In a recording a launch is always cheap, so no job is too small.
    """
    if elements < small_size and not (recorders and recorder()):
        return True
    for dtype in dtypes:
        if dtype.kind == "c":
            return True
    return not elements


def numpy_cutoff_factor(dtype: DType) -> int:
    """Return the multiple of `small_size` up to which NumPy is as fast as a kernel on a memory-bound op."""
    return max(1, BYTES_PER_ELEMENT // dtype.itemsize)


def task_count(elements: int, limit: int) -> int:
    """Return the number of tasks for a job, at most `limit`.

    That depends on the thread count, so the job's result must not depend on how it is split.
    """
    return max(1, min(limit, elements // task_size, TASKS_PER_THREAD * get_num_threads()))


@functools.cache
def _name_and_features() -> tuple[str, str]:
    with uninterrupted():
        from nbtensor._runtime import disk_cache  # imported late, since it loads LLVM

        return disk_cache.processor()


def processor() -> str:
    """Return LLVM's name for the processor that kernels are compiled for."""
    return _name_and_features()[0]


@functools.cache
def is_arm() -> bool:
    """Whether kernels are compiled for Arm. `platform.machine` is wrong for x86 Python on Arm Windows."""
    with uninterrupted():
        from llvmlite import binding as llvm

        return llvm.get_process_triple().startswith(("aarch64", "arm64"))


@functools.cache
def register_bytes() -> int:
    """Return the size of a vector register."""
    features = _name_and_features()[1].split(",")
    return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16


def register_count() -> int:
    """Return the number of vector registers."""
    return 32 if register_bytes() == 64 or is_arm() else 16


def masks_are_free() -> bool:
    """Whether masked vector loads and stores are as fast as whole ones."""
    return register_bytes() == 64


def tiles_match_blas() -> bool:
    """Whether our vectors are as wide as BLAS's. They may not be, if we compile for generic x86."""
    return register_bytes() >= 32 or is_arm()


def simd_sort_bytes() -> int:
    """Return the size of the longest row to give to NumPy's SIMD sort.

    On Zen 4 that sort takes up to four times as long as our radix sort.
    """
    return 1 << 13 if processor() == "znver4" else 1 << 37


@functools.cache
def cache_bytes() -> int:
    """Return how much memory a job can touch and still find its result in cache afterwards.

    Larger jobs use non-temporal stores, which avoid reading the cache lines that they overwrite.
    """
    sizes = []
    for path in glob.glob("/sys/devices/system/cpu/cpu0/cache/index*/size"):
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            sizes.append(int(file.read().strip().removesuffix("K")) << 10)
    ceiling = 32 << 20  # a larger cache is shared with many other cores
    return min(max(sizes, default=ceiling), ceiling)
