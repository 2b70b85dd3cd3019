"""CUDA kernels: functions of 64-bit integers, each made by a factory and compiled at its first launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

from nbtensor._runtime.cuda.gpu import Gpu, Loaded
from nbtensor._runtime.jit import Function

THREADS = 256  # in a block, unless a launch says otherwise


class Kernel:
    """What `factory(*variant)` makes. The repr of `variant` must say everything that it depends on."""

    def __init__(self, factory: Callable[..., Function], variant: tuple[Hashable, ...]) -> None:
        self._make = functools.partial(factory, *variant)
        self._name = f"nbtensor_{factory.__name__.lstrip('_')}"
        self._description = f"{factory.__module__}.{factory.__name__}{variant!r}"
        self._loaded: dict[tuple[Gpu, int], Loaded] = {}

    def run(self, gpu: Gpu, blocks: int, *arguments: Any, threads: int = THREADS) -> None:
        """Arguments are ints, or arrays, which arrive as their addresses."""
        loaded = self._loaded.get((gpu, threads)) or self.loaded(gpu, threads)
        loaded.launch(blocks, threads, arguments)

    def loaded(self, gpu: Gpu, threads: int = THREADS) -> Loaded:
        """Larger blocks compile apart."""
        if (gpu, threads) not in self._loaded:
            description = f"{self._description} in blocks of {threads}"
            self._loaded[gpu, threads] = gpu.load(self._name, description, self._make, threads)
        return self._loaded[gpu, threads]


def kernel_family(factory: Callable[..., Function]) -> Callable[..., Kernel]:
    """Turn a factory of kernel functions into one of kernels."""
    return functools.cache(functools.wraps(factory)(lambda *variant: Kernel(factory, variant)))


def direct(function: Function) -> Function:
    """Have a kernel function compiled straight to LLVM IR."""
    vars(function)["is_direct"] = True
    return function


def resident(blocks: int, function: Function) -> Function:
    """Hold a kernel function to so few registers that this many blocks fit a multiprocessor."""
    vars(function)["resident"] = blocks
    return function
