"""Turning a call of the library's kernels into commands of the executor, so that a replay needs no Python.

The call's Python runs once, on arrays with made-up addresses, and its launches are noted instead of made.
NumPy refuses such arrays. So a call that would read a value cannot be recorded, and stays a step in Python.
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

SPACING = 1 << 44  # between made-up addresses

# A memory among the steps holds a flag. If its first byte is set, Python has to make the call after all.
Steps: TypeAlias = list[Launch | Memory]


def is_clear(flag: Any) -> bool:
    """Whether the one element of a new array, which is 0 or 1, is 0. A recording takes it to be."""
    if not isinstance(flag, DeviceArray):
        return not flag.item()
    if isinstance(flag.gpu, Recorder):
        flag.gpu.steps.append(flag.gpu.located(flag)[0])
        return True
    flag.gpu.read(flag.address, found := np.empty((), flag.dtype))
    return not found


class Recorder(abc.ABC):
    device: str
    first_address: int  # of those that are made up, which no argument of a kernel comes near
    steps: Steps
    _lock: threading.Lock
    _memories: list[Memory]

    @abc.abstractmethod
    def _active(self) -> Scope:
        """Within this block, the target's kernels report to it."""

    @abc.abstractmethod
    def _array(self, address: int, shape: Shape, dtype: DType) -> DeviceArray:
        """A dense one."""

    @abc.abstractmethod
    def _copy(self, x: Any) -> Any:
        """The target's `elementwise.copy`."""

    def record(
        self,
        function: Callable[..., Any],
        operands: Sequence[tuple[Memory, Window, DType]],
        results: dict[int, tuple[Memory, Shape, DType]],
    ) -> Steps | None:
        """The steps of `function`, or None if it needs Python. `results` are the wanted ones, by number."""
        with self._lock, self._active():
            self._memories, self.steps = [], []
            try:
                homes = self._homes(function, operands, results)
            except Exception:  # an error of the op's own is raised again by the step in Python
                return None
            return [
                x
                if isinstance(x, Memory)
                else x._replace(words=[homes.get(w, w) if isinstance(w, Memory) else w for w in x.words])
                for x in self.steps
            ]

    def _homes(
        self,
        function: Callable[..., Any],
        operands: Sequence[tuple[Memory, Window, DType]],
        results: dict[int, tuple[Memory, Shape, DType]],
    ) -> dict[Memory, Memory]:
        """Make the call, and say which of its memories stand for those of the results."""
        arrays = [
            self.over(memory, (), dtype).restrided(
                window.shape, [n * dtype.itemsize for n in window.strides], window.offset * dtype.itemsize
            )
            for memory, window, dtype in operands
        ]
        homes, found = {memory: memory for memory in self._memories}, function(*arrays)
        for number, (memory, shape, dtype) in results.items():
            array = found[number] if isinstance(found, tuple | list) else found
            if (array.shape, array.dtype) != (shape, dtype):
                self.refuse()
            if array.size:
                own, offset = self.located(array)
                fills = not offset and own.nbytes == array.nbytes and array.c_contiguous
                if own in homes or own.constant is not None or not fills:
                    own = self.located(self._copy(array))[0]
                homes[own] = memory
        return homes

    def over(self, memory: Memory, shape: Shape, dtype: DType) -> DeviceArray:
        if memory not in self._memories:
            self._memories.append(memory)
        return self._array(self.first_address + self._memories.index(memory) * SPACING, shape, dtype)

    def located(self, x: Any) -> tuple[Memory, int]:
        """The memory of one of its arrays, and the offset in bytes."""
        memory, offset = self.pair(x.address) if getattr(x, "gpu", None) is self else (None, 0)
        return (memory, offset) if isinstance(memory, Memory) else self.refuse()

    def pair(self, word: int) -> tuple[Any, int]:
        """A made-up address as a memory and an offset, and any other number as an offset from zero."""
        number, offset = divmod(word - self.first_address + SPACING // 2, SPACING)
        if 0 <= number < len(self._memories):
            return self._memories[number], offset - SPACING // 2
        return ZERO_SLOT, word

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("this cannot be recorded")
