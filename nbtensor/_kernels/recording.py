"""Recording a call of the library's kernels as commands of the executor, so that a replay needs no Python.

The call's Python runs once, on placeholder arrays with fake addresses, and its launches are stored instead of
run. NumPy refuses such arrays, so a call that reads a value cannot be recorded, and stays a step in Python.
"""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType
from nbtensor._base.scopes import Scope
from nbtensor._base.shapes import Shape
from nbtensor._base.windows import Window
from nbtensor._kernels.scalar.nest import Launch, Memory
from nbtensor._runtime.executor import ZERO_SLOT

SPACING = 1 << 44  # bytes between the fake addresses of two allocations

# A `Memory` among the steps holds a flag. If its first byte is set on replay, the call falls back to Python.
RecordedSteps: TypeAlias = list[Launch | Memory]


def is_clear(flag: Any) -> bool:
    """Return whether a flag, which is a new array of one element that is 0 or 1, is 0.

    A recording assumes that it is, and adds a step that checks the flag on each replay.
    """
    if not isinstance(flag, DeviceArray):
        return not flag.item()
    if isinstance(flag.gpu, Recorder):
        flag.gpu.steps.append(flag.gpu.locate(flag)[0])
        return True
    flag.gpu.read(flag.address, value := np.empty((), flag.dtype))
    return not value


def _redirect(launch: Launch, destinations: dict[Memory, Memory]) -> Launch:
    """Return `launch` with each of its memories replaced by its destination, if it has one."""
    words = [destinations.get(word, word) if isinstance(word, Memory) else word for word in launch.words]
    return launch._replace(words=words)


class Recorder(abc.ABC):
    """The part of recording that the CPU and CUDA targets share."""

    device: str
    first_address: int  # the lowest fake address, far from any integer that a kernel takes
    steps: RecordedSteps
    _lock: threading.Lock
    _memories: list[Memory]

    @abc.abstractmethod
    def _active(self) -> Scope:
        """Return a scope within which the target's kernels report their launches to this recorder."""

    @abc.abstractmethod
    def _array(self, address: int, shape: Shape, dtype: DType) -> DeviceArray:
        """Return a contiguous placeholder array at this address."""

    @abc.abstractmethod
    def _copy(self, x: Any) -> Any:
        """Copy an array with the target's `elementwise.copy`."""

    def record(
        self,
        function: Callable[..., Any],
        operands: Sequence[tuple[Memory, Window, DType]],
        results: dict[int, tuple[Memory, Shape, DType]],
    ) -> RecordedSteps | None:
        """Return the steps of `function`, or None if it needs Python.

        `results` maps the position of each wanted result to the memory, shape and dtype that it must have.
        """
        with self._lock, self._active():
            self._memories, self.steps = [], []
            try:
                destinations = self._assign_results(function, operands, results)
            except Exception:  # an error of the op's own is raised again by the step in Python
                return None
            return [
                step if isinstance(step, Memory) else _redirect(step, destinations) for step in self.steps
            ]

    def _assign_results(
        self,
        function: Callable[..., Any],
        operands: Sequence[tuple[Memory, Window, DType]],
        results: dict[int, tuple[Memory, Shape, DType]],
    ) -> dict[Memory, Memory]:
        """Call `function`, and map each memory that holds a result to the one where that result belongs."""
        arrays = [
            self.array_over(memory, (), dtype).restrided(
                window.shape, [n * dtype.itemsize for n in window.strides], window.offset * dtype.itemsize
            )
            for memory, window, dtype in operands
        ]
        destinations = {memory: memory for memory in self._memories}
        returned = function(*arrays)
        for number, (memory, shape, dtype) in results.items():
            array = returned[number] if isinstance(returned, tuple | list) else returned
            if (array.shape, array.dtype) != (shape, dtype):
                self.refuse()
            if array.size:
                actual, offset = self.locate(array)
                fills_memory = not offset and actual.nbytes == array.nbytes and array.c_contiguous
                if actual in destinations or actual.constant is not None or not fills_memory:
                    actual = self.locate(self._copy(array))[0]
                destinations[actual] = memory
        return destinations

    def array_over(self, memory: Memory, shape: Shape, dtype: DType) -> DeviceArray:
        """Return a contiguous placeholder array over `memory`."""
        if memory not in self._memories:
            self._memories.append(memory)
        return self._array(self.first_address + self._memories.index(memory) * SPACING, shape, dtype)

    def locate(self, x: Any) -> tuple[Memory, int]:
        """Return the memory that a placeholder array points into, and its offset in bytes."""
        memory, offset = self.split_address(x.address) if getattr(x, "gpu", None) is self else (None, 0)
        return (memory, offset) if isinstance(memory, Memory) else self.refuse()

    def split_address(self, word: int) -> tuple[Any, int]:
        """Split a fake address into a memory and an offset.

        Any other integer is an offset from `ZERO_SLOT`.
        """
        number, offset = divmod(word - self.first_address + SPACING // 2, SPACING)
        if 0 <= number < len(self._memories):
            return self._memories[number], offset - SPACING // 2
        return ZERO_SLOT, word

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        """Abandon the recording. `record` catches the error."""
        raise NotImplementedError("this call cannot be recorded, so it has to run as a step in Python")
