"""Kernels: plain loops over pointers, compiled for the dtypes of their arguments and run as tasks."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor._base.device_array import DeviceArray
from nbtensor._runtime import buffer_pool, native, thread_pool
from nbtensor._runtime.intrinsics import pointer
from nbtensor._runtime.jit import Function, jitable
from nbtensor._runtime.recorders import recorder, recorders
from nbtensor._runtime.thread_count import get_num_threads

KEPT_SCRATCH = 1 << 20  # bytes

_kept = threading.local()
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts an array's data pointer right after the header
_word_at = ctypes.c_ssize_t.from_address
_BYTE = np.dtype(np.uint8)


def address(array: NDArray[Any]) -> int:
    """`array.ctypes.data`, at a fifth of the cost."""
    if recorders and (recording := recorder()):
        return recording.address(array)
    return _word_at(id(array) + _DATA_FIELD).value


@jitable
def data_of(array_id: int) -> int:
    """`address`, in a kernel, of a live array whose `id` is given. That spares Python the work."""
    return pointer(array_id + _DATA_FIELD, np.int64)[0]


class Scratch(NamedTuple):
    """An argument that gives each thread a pointer to `length` uninitialised elements of its own."""

    dtype: np.dtype[Any]
    length: int


LATE = object()
"""An argument that points to the int64 values given at each launch."""


class Kernel:
    """A function `(task, *arguments)` that runs once for each task, on any thread, in any order.

    Arrays arrive as pointers to their first element, ints as int64 and floats as float64.
    """

    def __init__(
        self, function: Function, variant: tuple[Hashable, ...] = (), compiler: str = native.VECTORIZER
    ) -> None:
        self._function, self._compiler = function, compiler
        self._description = f"{function.__module__}.{function.__qualname__}{variant!r}"
        names = function.__code__.co_varnames[1 : function.__code__.co_argcount]
        self._constants = {
            k for k, x in enumerate(names) if function.__annotations__.get(x) == "ConstPointer"
        }
        self._compiled: dict[tuple[Any, ...], tuple[int, Callable[..., bytes]]] = {}

    def run(self, tasks: int, *arguments: Any, threads: int | None = None) -> None:
        """Run tasks 0 to `tasks - 1` on at most `threads` threads. With no tasks, just compile."""
        self.bind(*arguments).run(tasks, threads=threads)

    def bind(self, *arguments: Any) -> Launch:
        """Compile for these arguments and pack them, once for any number of launches."""
        kinds: list[Any] = []
        words: list[int | float] = []
        share = 0
        for argument in arguments:
            kind = type(argument)
            if kind is np.ndarray:
                kinds.append(argument.dtype)
                words.append(_word_at(id(argument) + _DATA_FIELD).value)
            elif kind is Scratch:
                kinds.append((argument.dtype,))
                words.append(share)
                share += (argument.length * argument.dtype.itemsize + 127) & -64
            elif kind is int:
                kinds.append("int")
                words.append(argument)
            elif argument is LATE:
                kinds.append("late")
                words.append(0)
            elif isinstance(argument, DeviceArray):  # which stands for an array in a recording
                kinds.append(argument.dtype)
                words.append(recorder().address(argument))
            else:
                kinds.append("float" if kind is float else "int")
                words.append(argument)
        signature = tuple(kinds)
        function, pack = self._compiled.get(signature) or self._compile(signature)
        return Launch(function, pack(*words, share), share, arguments, self._constants)

    def _compile(self, kinds: tuple[Any, ...]) -> tuple[int, Callable[..., bytes]]:
        function = native.load(f"{self._description}{kinds!r}", lambda: self._entry(kinds), self._compiler)
        codes = "".join("d" if str(kind) == "float" else "q" for kind in kinds)
        self._compiled[kinds] = function, struct.Struct(f"{codes}q").pack
        return self._compiled[kinds]

    def _entry(self, kinds: tuple[Any, ...]) -> Function:
        """What the pool calls. The arguments are followed by `Launch.share` and what `Launch.run` adds."""
        unpacked, count = [], len(kinds)
        for slot, kind in enumerate(kinds):
            if type(kind) is tuple:
                unpacked.append(f"pointer(scratch + words[{slot}], np.{kind[0].name})")
            elif isinstance(kind, np.dtype):
                unpacked.append(f"pointer(words[{slot}], np.{kind.name})")
            elif kind == "late":
                unpacked.append(f"pointer(arguments + {8 * count + 16}, np.int64)")
            else:
                unpacked.append(f"pointer(arguments, np.{kind}64)[{slot}]")
        source = (
            "def entry(arguments, task, thread):\n"
            "    words = pointer(arguments, np.int64)\n"
            f"    scratch = words[{count + 1}] + thread * words[{count}]\n"
            f"    body(task, {', '.join(unpacked)})\n"
        )
        scope: dict[str, Any] = {
            "__name__": __name__,
            "np": np,
            "pointer": pointer,
            "body": jitable(self._function),
        }
        exec(source, scope)
        scope["entry"].source = source
        return scope["entry"]


class Launch(NamedTuple):
    """A kernel with its arguments packed."""

    function: int
    words: bytes
    share: int  # bytes of scratch for each thread
    arguments: tuple[Any, ...]  # kept alive
    constants: set[int]  # the places of those that it only reads

    def run(self, tasks: int, *late: int, threads: int | None = None) -> None:
        threads = min(tasks, threads or tasks, get_num_threads()) or 1
        if recorders and (recording := recorder()):
            return recording.launch(self, tasks, threads)
        start, _memory = _scratch(threads * self.share)
        words = self.words + _packer(len(late))(start, *late)
        return thread_pool.run(self.function, words, tasks, threads)


@functools.cache
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{count + 1}q").pack


def _scratch(size: int) -> tuple[int, NDArray[Any]]:
    """An aligned address, and the array that owns it. Each calling thread keeps a small one for reuse."""
    kept = getattr(_kept, "scratch", None)
    if kept is None or len(kept[1]) < size + 64:
        memory = buffer_pool.empty((size + 64,), _BYTE)
        kept = address(memory) + 63 & -64, memory
        if size <= KEPT_SCRATCH:
            _kept.scratch = kept
    return kept


def kernel_family(factory: Callable[..., Function]) -> Callable[..., Kernel]:
    """Turn a factory of kernel functions into one of kernels, told apart by its arguments' reprs."""
    return functools.cache(functools.wraps(factory)(lambda *variant: Kernel(factory(*variant), variant)))
