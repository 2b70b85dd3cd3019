"""Work for a GPU as commands of the executor, which calls the driver and cuBLAS with no Python between.

The library's own kernels get there by recording: their Python runs once, on arrays with made-up addresses.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._base.windows import Window
from nbtensor._kernels.cuda import elementwise, nest
from nbtensor._kernels.scalar.nest import Launch, Memory
from nbtensor._runtime.cuda import blas
from nbtensor._runtime.cuda.gpu import Gpu, Loaded, gpu_for, recorder
from nbtensor._runtime.cuda.kernel import THREADS
from nbtensor._runtime.executor import STATUS_SLOT, ZERO_SLOT
from nbtensor._runtime.jit import Function

# A made-up address numbers its memory from this bit on. It is too large to reach a real kernel by mistake.
MEMORY_BIT = 70

# The words are the function, the kernel and its grid, scratch memory, and a slot and an offset an argument.
_LAUNCH = f"""\
count, places = words[4], pointer(slots[words[5]] + words[6], np.int64)
for k in range(count):
    places[count + k] = slots[words[7 + 2 * k]] + words[8 + 2 * k]
    places[k] = address_of(advance(places, count + k))
status = call(words[0], words[1], words[2], 1, 1, words[3], 1, 1, 0, 0, address_of(places), 0)
slots[{STATUS_SLOT}] = np.uint32(status)"""


def fused(launch: Launch, device: str) -> Launch:
    """For a launch of `nest`."""
    gpu, pairs = gpu_for(device), [(x, 0) if isinstance(x, Memory) else (ZERO_SLOT, x) for x in launch.words]
    handle = nest.compiled(launch.source, len(pairs)).loaded(gpu).handle
    return _launch(gpu, handle, launch.tasks, THREADS, pairs)


def read_byte(source: Memory, target: Memory) -> Launch:
    """To the host, once earlier work is done."""
    return _call(gpu_for(source.device), "cuMemcpyDtoH_v2", 0, [(target, 0), (source, 0), (ZERO_SLOT, 1)])


def recorded(
    function: Callable[..., Any],
    operands: Sequence[tuple[Memory, Window, DType]],
    results: dict[int, tuple[Memory, Shape, DType]],
    device: str,
) -> list[Launch] | None:
    """What `function` launches, or None if it waits for the GPU, or needs Python in another way.

    It is taken that each memory is aligned for any vector. `results` are those that are wanted, by number.
    """
    standing_in = _recorder_of(gpu_for(device))
    token = recorder.set(standing_in)
    try:
        return standing_in.record(function, operands, results)
    except Exception:  # an error of the op's own is raised again by the step in Python
        return None
    finally:
        recorder.reset(token)


def _launch(gpu: Gpu, kernel: int, blocks: int, threads: int, pairs: Sequence[tuple[Any, int]]) -> Launch:
    head = _address_of(gpu, "cuLaunchKernel"), kernel, blocks, threads, len(pairs)
    return Launch(
        _LAUNCH, [*head, Memory(16 * len(pairs), "cpu"), 0, *(x for pair in pairs for x in pair)], 1
    )


def _call(gpu: Gpu, name: str, failure: int, pairs: Sequence[tuple[Any, int]]) -> Launch:
    """`failure` is added to a status that is not zero."""
    arguments = ", ".join(f"slots[words[{k}]] + words[{k + 1}]" for k in range(1, 2 * len(pairs), 2))
    source = f"status = np.uint32(call(words[0], {arguments}))\n"
    source += f"slots[{STATUS_SLOT}] = status + {failure} * (status != 0)"
    return Launch(source, [_address_of(gpu, name), *(word for pair in pairs for word in pair)], 1)


def _address_of(gpu: Gpu, name: str) -> int:
    return ctypes.cast(gpu.function(name), ctypes.c_void_p).value or 0


class _Recorder(Gpu):
    """It notes work instead of doing it. Only what is sent from the host, which is constant, gets memory."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu.device, gpu.number)
        self._gpu, self._recording = gpu, threading.Lock()
        self._memories: list[Memory] = []
        self._launches: list[Launch] = []

    def record(
        self,
        function: Callable[..., Any],
        operands: Sequence[tuple[Memory, Window, DType]],
        results: dict[int, tuple[Memory, Shape, DType]],
    ) -> list[Launch]:
        with self._recording:
            self._memories, self._launches = [], []
            arrays = [
                DeviceArray(self, None, self._start(memory), (), dtype).restrided(
                    window.shape,
                    [step * dtype.itemsize for step in window.strides],
                    window.offset * dtype.itemsize,
                )
                for memory, window, dtype in operands
            ]
            homes: dict[Any, Memory] = {memory: memory for memory in self._memories}
            found = function(*arrays)
            for number, (memory, shape, dtype) in results.items():
                array = found[number] if isinstance(found, tuple | list) else found
                if (array.shape, array.dtype, array.gpu) != (shape, dtype, self):
                    self._refuse()
                own, offset = self._pair(array.address)
                fills = isinstance(own, Memory) and not offset and own.nbytes == array.nbytes
                if array.size and (own in homes or not (fills and array.c_contiguous)):
                    own = self._pair(elementwise.copy(array).address)[0]
                homes[own] = memory
            return [
                x._replace(
                    words=[homes.get(word, word) if isinstance(word, Memory) else word for word in x.words]
                )
                for x in self._launches
            ]

    def allocate(self, size: int) -> tuple[int, object]:
        return self._start(Memory(size, self.device)), None

    def upload(self, array: Array) -> DeviceArray:
        real = self._gpu.upload(array)
        return DeviceArray(self, real, real.address, real.shape, real.dtype)

    def load(self, name: str, description: str, make: Callable[[], Function], most_threads: int) -> Loaded:
        handle = self._gpu.load(name, description, make, most_threads).handle

        def launch(blocks: int, threads: int, arguments: Sequence[Any]) -> None:
            self._launches.append(_launch(self._gpu, handle, blocks, threads, [*map(self._pair, arguments)]))

        return Loaded(launch, handle)

    def multiply(self, a: blas.Matrices, b: blas.Matrices, out: DeviceArray) -> None:
        arrays = {x.array.address: x.array for x in (a, b)}  # which may be constants, to be kept alive
        words = self._gpu.blas_handle(), *(arrays.get(word, word) for word in blas.arguments(a, b, out))
        self._launches.append(_call(self._gpu, blas.MULTIPLY, blas.FAILED, [*map(self._pair, words)]))

    def _start(self, memory: Memory) -> int:
        if memory not in self._memories:
            self._memories.append(memory)
        return self._memories.index(memory) + 1 << MEMORY_BIT

    def _pair(self, argument: int | DeviceArray) -> tuple[Any, Any]:
        """A memory and an offset, or else the slot of zero and the argument, which stays alive."""
        word = argument if isinstance(argument, int) else argument.address
        if number := word + (1 << MEMORY_BIT - 1) >> MEMORY_BIT:
            return self._memories[number - 1], word - (number << MEMORY_BIT)
        return ZERO_SLOT, argument

    def _refuse(self, *_: Any) -> NoReturn:
        raise NotImplementedError

    write = read = call = function = blas_handle = error = _refuse


_recorder_of = functools.cache(_Recorder)
