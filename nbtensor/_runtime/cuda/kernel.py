"""CUDA kernels: functions of 64-bit integers, each made by a factory and compiled at its first launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

from nbtensor._runtime.cuda.gpu import Gpu, LoadedKernel
from nbtensor._runtime.jit import Function

THREADS = 256  # in a thread block, unless a launch says otherwise


class CudaKernel:
    """The kernel that `factory(*variant)` makes. The repr of `variant` must cover all that it depends on."""

    def __init__(self, factory: Callable[..., Function], variant: tuple[Hashable, ...]) -> None:
        self._make = functools.partial(factory, *variant)
        self._name = f"nbtensor_{factory.__name__.lstrip('_')}"
        self._description = f"{factory.__module__}.{factory.__name__}{variant!r}"
        self._loaded: dict[tuple[Gpu, int], LoadedKernel] = {}

    def run(self, gpu: Gpu, blocks: int, *arguments: Any, threads: int = THREADS) -> None:
        """Launch the kernel. Arguments are ints, or arrays, which arrive as their addresses."""
        loaded = self._loaded.get((gpu, threads)) or self.loaded(gpu, threads)
        loaded.launch(blocks, threads, arguments)

    def loaded(self, gpu: Gpu, threads: int = THREADS) -> LoadedKernel:
        """The kernel, loaded on `gpu`. It is compiled separately for each size of thread block."""
        if (gpu, threads) not in self._loaded:
            description = f"{self._description} in blocks of {threads}"
            self._loaded[gpu, threads] = gpu.load(self._name, description, self._make, threads)
        return self._loaded[gpu, threads]


def kernel_family(factory: Callable[..., Function]) -> Callable[..., CudaKernel]:
    """Turn a factory of kernel functions into a cached factory of kernels."""
    return functools.cache(functools.wraps(factory)(lambda *variant: CudaKernel(factory, variant)))


def direct(function: Function) -> Function:
    """Mark a kernel function for the direct compiler, which skips Numba."""
    vars(function)["is_direct"] = True
    return function


def min_blocks(blocks: int, function: Function) -> Function:
    """As `__launch_bounds__`: limit a kernel's registers, so that `blocks` blocks fit on a multiprocessor."""
    vars(function)["min_blocks"] = blocks
    return function
