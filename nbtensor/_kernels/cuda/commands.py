"""GPU work as commands for the executor, which calls the driver and cuBLAS without returning to Python."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import Array, DType, uint8
from nbtensor._base.scopes import Scope, setting
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, nest
from nbtensor._kernels.recording import Recorder
from nbtensor._kernels.scalar.nest import Launch, Memory
from nbtensor._runtime.cuda import blas
from nbtensor._runtime.cuda.discovery import gpu_for, recorder
from nbtensor._runtime.cuda.gpu import Gpu, LoadedKernel
from nbtensor._runtime.cuda.kernel import THREADS
from nbtensor._runtime.executor import STATUS_SLOT, ZERO_SLOT
from nbtensor._runtime.jit import Function

# The source of a command that calls cuLaunchKernel. Its words are that function, the kernel, the numbers of
# blocks, threads and arguments, scratch memory, and then a slot and an offset for each argument.
_LAUNCH = f"""\
count, places = words[4], pointer(slots[words[5]] + words[6], np.int64)
for k in range(count):
    places[count + k] = slots[words[7 + 2 * k]] + words[8 + 2 * k]
    places[k] = address_of(advance(places, count + k))
status = call(words[0], words[1], words[2], 1, 1, words[3], 1, 1, 0, 0, address_of(places), 0)
slots[{STATUS_SLOT}] = np.uint32(status)"""


def fused(launch: Launch, device: str) -> Launch:
    """The command that starts a fused kernel, for a launch that `nest` generated."""
    gpu, pairs = gpu_for(device), [(x, 0) if isinstance(x, Memory) else (ZERO_SLOT, x) for x in launch.words]
    handle = nest.compiled(launch.source, len(pairs)).loaded(gpu).handle
    return _launch(gpu, handle, launch.tasks, THREADS, pairs)


def read_byte(source: Memory, target: Memory) -> Launch:
    """The command that copies one byte to the host, once earlier work is done."""
    return _call(gpu_for(source.device), "cuMemcpyDtoH_v2", [(target, 0), (source, 0), (ZERO_SLOT, 1)])


def recorder_for(device: str) -> Recorder:
    """The recorder of launches on `device`. It assumes that every buffer is aligned for any vector load."""
    return _recorder_of(gpu_for(device))


def _launch(gpu: Gpu, kernel: int, blocks: int, threads: int, pairs: Sequence[tuple[Any, int]]) -> Launch:
    head = _address_of(gpu, "cuLaunchKernel"), kernel, blocks, threads, len(pairs)
    return Launch(
        _LAUNCH, [*head, Memory(16 * len(pairs), "cpu"), 0, *(x for pair in pairs for x in pair)], 1
    )


def _call(gpu: Gpu, name: str, pairs: Sequence[tuple[Any, int]]) -> Launch:
    """The command that calls a function of the driver or of cuBLAS.

    Each argument is a pair of a slot and an offset. For cuBLAS, the first is the address of its handle.
    """
    arguments, failure = [f"slots[words[{k}]] + words[{k + 1}]" for k in range(1, 2 * len(pairs), 2)], 0
    if name in blas.PARAMETERS:
        arguments[0], failure = f"pointer({arguments[0]}, np.int64)[0]", blas.FAILED
    source = f"status = np.uint32(call(words[0], {', '.join(arguments)}))\n"
    source += f"slots[{STATUS_SLOT}] = status + {failure} * (status != 0)"
    return Launch(source, [_address_of(gpu, name), *(word for pair in pairs for word in pair)], 1)


def _address_of(gpu: Gpu, name: str) -> int:
    return ctypes.cast(gpu.function(name), ctypes.c_void_p).value or 0


class _GpuRecorder(Gpu, Recorder):
    """Takes the place of a GPU, and records work instead of running it. Only constants get real memory."""

    first_address = 1 << 70  # too large to reach a real kernel by mistake

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu.device, gpu.number)
        self._gpu = gpu

    def _active(self) -> Scope:
        return setting(recorder, self)

    def _array(self, address: int, shape: Shape, dtype: DType) -> DeviceArray:
        return DeviceArray(self, None, address, shape, dtype)

    def _copy(self, x: Any) -> Any:
        return elementwise.copy(x)

    def allocate(self, size: int) -> tuple[int, object]:
        return self.array_over(Memory(size, self.device), (), uint8).address, None

    def upload(self, array: Array) -> DeviceArray:
        real = self._gpu.upload(array)
        return DeviceArray(self, real, real.address, real.shape, real.dtype)

    def load(
        self, name: str, description: str, make: Callable[[], Function], most_threads: int
    ) -> LoadedKernel:
        handle = self._gpu.load(name, description, make, most_threads).handle

        def launch(blocks: int, threads: int, arguments: Sequence[Any]) -> None:
            self.steps.append(_launch(self._gpu, handle, blocks, threads, [*map(self._pair, arguments)]))

        return LoadedKernel(launch, handle)

    def multiply(self, a: blas.Matrices, b: blas.Matrices, out: DeviceArray) -> None:
        arrays = {x.array.address: x.array for x in (a, b)}  # which may be constants, to be kept alive
        words = [self._gpu.blas_handle_address(), *(arrays.get(x, x) for x in blas.arguments(a, b, out))]
        self.steps.append(_call(self._gpu, blas.MULTIPLY, [*map(self._pair, words)]))

    def _pair(self, argument: int | DeviceArray) -> tuple[Any, Any]:
        """An argument as a slot and an offset.

        A constant array stands for its own address, so it stays alive.
        """
        memory, offset = self.split_address(argument if isinstance(argument, int) else argument.address)
        return memory, offset if isinstance(memory, Memory) else argument

    write = read = call = function = blas_handle = error = Recorder.refuse


_recorder_of = functools.cache(_GpuRecorder)
