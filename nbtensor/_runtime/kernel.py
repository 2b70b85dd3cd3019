"""Kernels: plain loops over pointers, compiled for the dtypes of their arguments and run as tasks."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor._runtime import buffer_pool, intrinsics, native, thread_pool
from nbtensor._runtime.jit import Function, jitable
from nbtensor._runtime.thread_count import get_num_threads

_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts an array's data pointer right after the header
_word_at = ctypes.c_ssize_t.from_address
_BYTE = np.dtype(np.uint8)


def address(array: NDArray[Any]) -> int:
    """`array.ctypes.data`, at a fifth of the cost."""
    return _word_at(id(array) + _DATA_FIELD).value


class Scratch(NamedTuple):
    """An argument that gives each thread a pointer to `length` uninitialised elements of its own."""

    dtype: np.dtype[Any]
    length: int


class Kernel:
    """A function `(task, *arguments)` that runs once for each task, on any thread, in any order.

    Arrays arrive as pointers to their first element, ints as int64 and floats as float64.
    """

    def __init__(self, function: Function, variant: tuple[Hashable, ...] = ()) -> None:
        self._function = function
        self._description = f"{function.__module__}.{function.__qualname__}{variant!r}"
        self._compiled: dict[tuple[Any, ...], tuple[int, Callable[..., bytes]]] = {}

    def run(self, tasks: int, *arguments: Any, threads: int | None = None) -> None:
        """Run tasks 0 to `tasks - 1` on at most `threads` threads. With no tasks, just get ready."""
        threads = max(1, min(tasks, threads or tasks, get_num_threads()))
        kinds: list[Any] = []
        words: list[int | float] = []
        scratch = []  # kept alive until the run ends
        for argument in arguments:
            kind = type(argument)
            if kind is np.ndarray:
                kinds.append(argument.dtype)
                words.append(_word_at(id(argument) + _DATA_FIELD).value)
            elif kind is Scratch:
                share = (argument.length * argument.dtype.itemsize + 127) & -64
                scratch.append(buffer_pool.empty((threads * share,), _BYTE))
                kinds.append((argument.dtype,))
                words += (address(scratch[-1]) + 63 & -64, share)
            else:
                kinds.append("float" if kind is float else "int")
                words.append(argument)
        signature = tuple(kinds)
        function, pack = self._compiled.get(signature) or self._compile(signature)
        thread_pool.run(function, pack(*words), tasks, threads)

    def _compile(self, kinds: tuple[Any, ...]) -> tuple[int, Callable[..., bytes]]:
        function = native.load(f"{self._description}{kinds!r}", lambda: self._entry(kinds))
        codes = ("qq" if type(kind) is tuple else "d" if str(kind) == "float" else "q" for kind in kinds)
        self._compiled[kinds] = function, struct.Struct("".join(codes)).pack
        return self._compiled[kinds]

    def _entry(self, kinds: tuple[Any, ...]) -> Function:
        """The function that the pool calls: it unpacks the words that `run` packed."""
        unpacked, slot = [], 0
        for kind in kinds:
            if type(kind) is tuple:
                unpacked.append(f"pointer(words[{slot}] + thread * words[{slot + 1}], np.{kind[0].name})")
                slot += 1
            elif isinstance(kind, np.dtype):
                unpacked.append(f"pointer(words[{slot}], np.{kind.name})")
            else:
                unpacked.append(f"pointer(arguments, np.{kind}64)[{slot}]")
            slot += 1
        source = (
            "def entry(arguments, task, thread):\n"
            "    words = pointer(arguments, np.int64)\n"
            f"    body(task, {', '.join(unpacked)})\n"
        )
        scope = {
            "__name__": __name__,
            "np": np,
            "pointer": intrinsics.pointer,
            "body": jitable(self._function),
        }
        exec(source, scope)
        return scope["entry"]  # type: ignore[return-value]


def kernel_family(factory: Callable[..., Function]) -> Callable[..., Kernel]:
    """Turn a factory of kernel functions into one of kernels, told apart by its arguments' reprs."""
    return functools.cache(functools.wraps(factory)(lambda *variant: Kernel(factory(*variant), variant)))
