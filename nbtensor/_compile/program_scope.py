"""The functions that a program's generated source calls when it runs. `SCOPE` has its globals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base.critical_sections import no_fork
from nbtensor._base.dtypes import Array, DType, uint8
from nbtensor._base.shapes import Shape
from nbtensor._compile.arena import ALIGNMENT
from nbtensor._core import targets
from nbtensor._graph.abstract import vector_of, view_through
from nbtensor._kernels import cuda
from nbtensor._runtime import blas_threads, buffer_pool, executor


def _allocate_aligned(size: int) -> Array:
    memory = np.empty(size + ALIGNMENT, uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :]


def _allocate_large(shape: Shape, dtype: DType) -> Array:
    """Allocate an array that is aligned to a cache line, as the pool's blocks are."""
    if (size := int(np.prod(shape)) * dtype.itemsize) < buffer_pool.POOLED_BYTES:
        return _allocate_aligned(size)[:size].view(dtype).reshape(shape)
    return buffer_pool.empty(shape, dtype)


def _with_blas(run: Callable[..., int], frame: Array, *arrays: Array) -> int:
    with no_fork():
        return blas_threads.with_one_thread(lambda threads: run(frame, executor.control(threads), *arrays))


def _report(function: Callable[..., Any], *arrays: Array) -> None:
    """Call a failed check's function, which should raise."""
    function(*arrays)
    raise RuntimeError(
        "fuse: a tensor changed while it was being checked; do not write to it from another thread meanwhile"
    )


def _call_in_reverse(calls: Sequence[Sequence[Any]]) -> None:
    for function, *arrays in reversed(calls):
        function(*arrays)


def _redo(results: dict[int, Array], function: Callable[..., Any], *arrays: Array) -> None:
    """Run an op in Python, and copy what it returns into the program's own `results`."""
    returned = function(*arrays)
    for number, target in results.items():
        source = _checked_result(returned, number, "a step", target.shape, target.dtype)
        targets.kernel_package(target.device).elementwise.assign(target, source)


def _checked_result(returned: Any, number: int, name: str, shape: Shape, dtype: DType) -> Array:
    """Return result `number` of a call as a dense array. Kernels trust its shape and dtype, so check them."""
    array = returned[number] if isinstance(returned, tuple | list) else returned
    if (array.shape, array.dtype) != (shape, dtype):
        raise RuntimeError(
            f"fuse: {name} returned {array.dtype} of shape {array.shape}, "
            f"but was traced as returning {dtype} of shape {shape}"
        )
    return array if array.flags.c_contiguous and array.flags.writeable else targets.duplicate(array)


SCOPE: dict[str, Any] = {
    "SERIAL": executor.SERIAL,
    "aligned": _allocate_aligned,
    "call_in_reverse": _call_in_reverse,
    "checked_result": _checked_result,
    "control": executor.control,
    "cuda": cuda,
    "duplicate": targets.duplicate,
    "empty_on": targets.empty,
    "large": _allocate_large,
    "redo": _redo,
    "report": _report,
    "small": np.empty,
    "vector_of": vector_of,
    "view_through": view_through,
    "with_blas": _with_blas,
}
