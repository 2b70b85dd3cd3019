"""Kernels: plain loops over pointers, compiled for the dtypes of their arguments and run as tasks."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor._base.device_array import DeviceArray
from nbtensor._runtime import native
from nbtensor._runtime import python_abi as abi
from nbtensor._runtime.intrinsics import call, pointer
from nbtensor._runtime.jit import Function, jitable
from nbtensor._runtime.launcher import (
    CAPACITY,
    SCRATCH,
    launch,
    launcher_arguments,
    request_scratch,
    run_tasks,
)
from nbtensor._runtime.python_abi import BODY, data_of
from nbtensor._runtime.recorders import recorder, recorders
from nbtensor._runtime.thread_count import get_num_threads

_word_at = ctypes.c_ssize_t.from_address


def address(array: NDArray[Any]) -> int:
    """`array.ctypes.data`, at a fifth of the cost. During a recording, the recorder gives the address."""
    if recorders and (recording := recorder()):
        return recording.address(array)
    return _word_at(id(array) + BODY).value


class Scratch(NamedTuple):
    """An argument that gives each thread a pointer to `length` uninitialized elements of its own."""

    dtype: np.dtype[Any]
    length: int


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
        self._read_only = {
            k for k, x in enumerate(names) if function.__annotations__.get(x) == "ConstPointer"
        }
        self._by_kinds: dict[tuple[Any, ...], int] = {}
        self._by_signature: dict[bytes, int] = {}  # the same functions, by a key that is quicker to make

    def run(self, tasks: int, *arguments: Any, threads: int | None = None) -> None:
        """Run tasks 0 to `tasks - 1` on at most `threads` threads. With no tasks, just compile."""
        if recorders and recorder():
            return self.bind(*arguments).run(tasks, threads=threads)
        pack, launcher = _builtins()
        signature, words, scratch_bytes = pack(*arguments)
        if (function := self._by_signature.get(signature)) is None:
            function = self._by_signature[signature] = self._compile(arguments)
        return launch(launcher, threads, function, tasks, scratch_bytes, words)

    def bind(self, *arguments: Any) -> BoundKernel:
        """Compile for these arguments and pack them, once for any number of launches."""
        values = [recorder().address(x) if isinstance(x, DeviceArray) else x for x in arguments]
        _, words, scratch_bytes = _builtins()[0](*values)
        return BoundKernel(self._compile(arguments), words, scratch_bytes, arguments, self._read_only)

    def _compile(self, arguments: tuple[Any, ...]) -> int:
        """The address of the task function for the types of these arguments."""
        if (kinds := tuple(map(_kind, arguments))) not in self._by_kinds:
            description = f"{self._description}{kinds!r}"
            self._by_kinds[kinds] = native.load(description, lambda: self._entry(kinds), self._compiler)
        return self._by_kinds[kinds]

    def _entry(self, kinds: tuple[Any, ...]) -> Function:
        """Generate the task function that the thread pool calls, which unpacks the arguments.

        They are followed by the scratch size for each thread, and the address of the scratch memory.
        """
        unpacked, count = [], len(kinds)
        for slot, kind in enumerate(kinds):
            if type(kind) is tuple:
                unpacked.append(f"pointer(scratch + words[{slot}], np.{kind[0].name})")
            elif isinstance(kind, np.dtype):
                unpacked.append(f"pointer(words[{slot}], np.{kind.name})")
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


class BoundKernel(NamedTuple):
    """A kernel with its arguments packed."""

    function: int
    words: bytes
    scratch_bytes: int  # bytes of scratch for each thread
    arguments: tuple[Any, ...]  # kept alive
    read_only: set[int]  # the positions of the arguments that the kernel only reads

    def run(self, tasks: int, *, threads: int | None = None) -> None:
        if recorders and (recording := recorder()):
            return recording.launch(self, tasks, min(tasks, threads or tasks, get_num_threads()) or 1)
        return launch(_builtins()[1], threads, self.function, tasks, self.scratch_bytes, self.words)


def _kind(argument: Any) -> Any:
    """What a kernel is specialized on: an array's dtype, a scratch's dtype in a tuple, "float" or "int"."""
    if type(argument) is np.ndarray or isinstance(argument, DeviceArray):  # the latter only in a recording
        return argument.dtype
    if type(argument) is Scratch:
        return (argument.dtype,)
    return "float" if type(argument) is float else "int"


@functools.cache
def _builtins() -> tuple[Callable[..., tuple[bytes, bytes, int]], Callable[..., int]]:
    return abi.builtin(_pack(), id(np.ndarray), id(Scratch), id(float)), abi.builtin(_launch())


@native.direct
def _pack() -> Function:
    """A built-in function that packs a kernel's arguments into a launch.

    It returns a key that identifies their types, their 64-bit words, and the scratch size for each thread.
    """

    def pack(bound: int, arguments: int, count: int) -> int:
        # `types` holds ndarray, Scratch and float. Anything else is read as an int.
        (api, types), given, scratch_bytes = abi.tables_of(bound), pointer(arguments, np.int64), 0
        result = call(api[abi.NEW_TUPLE], 3)
        if not result:
            return 0
        for k in range(2):
            made = call(api[abi.NEW_BYTES], 0, 8 * (count + k))
            if not made:
                call(api[abi.DISCARD], result)
                return 0
            call(api[abi.SET_ITEM], result, k, made)
        key = pointer(call(api[abi.BYTES_START], call(api[abi.GET_ITEM], result, 0)), np.int64)
        words = pointer(call(api[abi.BYTES_START], call(api[abi.GET_ITEM], result, 1)), np.int64)
        for k in range(count):
            key[k] = kind = abi.type_of(given[k])
            if kind == types[0]:
                key[k], words[k] = abi.number_and_size(abi.dtype_of(given[k]))[0], data_of(given[k])
            elif kind == types[1]:
                number, size = abi.number_and_size(call(api[abi.GET_ITEM], given[k], 0))
                key[k], words[k] = ~number, scratch_bytes
                # Round up to whole cache lines, and add one, so that threads never share a line.
                scratch_bytes += (
                    call(api[abi.INT_VALUE], call(api[abi.GET_ITEM], given[k], 1)) * size + 127 & -64
                )
            elif kind == types[2]:
                words[k] = abi.float_bits(given[k])
            else:
                words[k] = call(api[abi.INT_VALUE], given[k])
        words[count] = scratch_bytes
        call(api[abi.SET_ITEM], result, 2, call(api[abi.NEW_INT], scratch_bytes))
        if call(api[abi.FAILED]):
            call(api[abi.DISCARD], result)
            return 0
        return result

    return pack


@native.direct
def _launch() -> Function:
    """The launcher for a packed kernel.

    It copies the words, and appends the address of the scratch memory.
    """

    def launcher(bound: int, arguments: int, count: int) -> int:
        api, given = abi.tables_of(bound)[0], pointer(arguments, np.int64)
        context, threads = launcher_arguments(api, given)
        function, tasks, scratch_bytes = [call(api[abi.INT_VALUE], given[k]) for k in range(2, 5)]
        length = call(api[abi.BYTES_SIZE], given[5]) >> 3
        used = 8 * length + 8 + 63 & -64
        if call(api[abi.FAILED]):
            return 0
        if used > context[CAPACITY]:
            return request_scratch(api, used, 1)
        words, own = (
            pointer(call(api[abi.BYTES_START], given[5]), np.int64),
            pointer(context[SCRATCH], np.int64),
        )
        for k in range(length):
            own[k] = words[k]
        own[length] = context[SCRATCH] + used
        return run_tasks(api, context, function, tasks, threads, used, scratch_bytes)

    return launcher


def kernel_family(factory: Callable[..., Function]) -> Callable[..., Kernel]:
    """Turn a factory of kernel functions into a cached factory of kernels.

    The reprs of its arguments identify each kernel in the disk cache.
    """
    return functools.cache(functools.wraps(factory)(lambda *variant: Kernel(factory(*variant), variant)))
