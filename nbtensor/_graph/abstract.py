"""The data of a traced tensor: a shape and strides over a buffer whose contents are a symbol.

Views, aliasing and autograd's bookkeeping look only at layouts, so they work unchanged under a trace.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.diagnostics import Location
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._base.windows import Window
from nbtensor._core.tracing import tracing
from nbtensor._graph.builder import Builder
from nbtensor._graph.symbols import BodyScope, Symbol
from nbtensor._tensor import Tensor

_addresses = itertools.count()
# Buffers get fake addresses, beyond any real memory and far apart, so that overlap tests still work.
_FIRST_ADDRESS, _SPACING, _ADDRESSES = 1 << 60, 1 << 40, 1 << 22

ESCAPED = (
    "fuse: a tensor from within a traced function has no values, and was used after the call "
    "or in another thread; return it from the function instead"
)


class ActiveTrace(Protocol):
    """What buffers and input sources need from the `TraceState` that owns them."""

    graph: Builder
    first_node: int
    is_abandoned: bool

    def constant(self, array: Array, device: str) -> Any: ...

    def mark_uncacheable(self, reason: str, location: Location | None = None) -> None: ...

    def abandon(
        self, reason: str, keeping: Sequence[AbstractArray] = (), location: Location | None = None
    ) -> None: ...


@dataclass(eq=False, slots=True)
class Buffer:
    """A mutable piece of traced memory. `value` is the symbol that it holds at this point of the program."""

    trace: ActiveTrace
    value: Symbol
    address: int
    source: InputSource | None = None  # set if the memory existed before the call
    memory: Array | None = None  # its elements as a real vector, once the trace has been abandoned
    scope: BodyScope | None = None  # the body in which it was made, and so may be written

    @staticmethod
    def holding(trace: ActiveTrace, value: Symbol) -> Buffer:
        """Return a new buffer for `value`, at the next fake address."""
        address = next(_addresses) % _ADDRESSES * _SPACING + _FIRST_ADDRESS
        return Buffer(trace, value, address, scope=trace.graph.scope)


@dataclass(eq=False, slots=True)
class InputSource:
    """Memory that existed before the call. It belongs to `owner`, which is a tensor or a NumPy array."""

    owner: Tensor | Array
    array: Array
    window: Window  # where `array` lies within `symbol`
    symbol: Symbol  # the graph's `INPUT`
    span: tuple[int, int]  # the range of addresses that `array` covers
    snapshot: Array | None = None  # a copy of `vector` from its first read, if NumPy could write to it
    is_written: bool = False  # whether a traced op has written to it

    @property
    def vector(self) -> Array:
        return vector_of(self.array)

    def as_first_read(self) -> Array:
        """Return `array` with the values that the trace first read, before any change through NumPy."""
        return (
            self.array
            if self.snapshot is None
            else view_through(self.snapshot, self.window, self.array.dtype)
        )


class AbstractArray(DeviceArray):
    """An array with a layout but no values, whose `owner` is a `Buffer`.

    `whole` saves building a view: while the buffer still holds that symbol, the array is exactly that symbol.
    """

    __slots__ = ("_strides", "whole")

    owner: Buffer

    def __init__(
        self, buffer: Buffer, address: int, shape: Shape, dtype: DType, strides: Shape, writeable: bool = True
    ) -> None:
        self.gpu, self.owner, self.address = None, buffer, address
        self.shape, self.dtype, self._strides = shape, dtype, strides
        self.size, self.writeable = math.prod(shape), writeable
        self.whole: Symbol | None = None

    @property
    def device(self) -> str:
        device = self.owner.value.device
        return device if device[1] == "u" else "cpu"  # a quick test for "cuda"

    @property
    def strides(self) -> Shape:
        """Raises outside the trace. Every kernel reads the strides first, so none uses a fake address."""
        if tracing() is not self.owner.trace:
            raise RuntimeError(ESCAPED)
        return self._strides

    @strides.setter
    def strides(self, strides: Shape) -> None:
        self._strides = strides

    @property
    def window(self) -> Window:
        size = self.dtype.itemsize
        strides = self._strides and _in_elements(self._strides, size)
        return Window((self.address - self.owner.address) // size, self.shape, strides)

    def restrided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> AbstractArray:
        return AbstractArray(
            self.owner, self.address + offset, tuple(shape), self.dtype, tuple(strides), self.writeable
        )

    def real_array(self) -> Array:
        """Return the real array with this layout. The trace must have been abandoned."""
        assert self.owner.memory is not None
        return view_through(self.owner.memory, self.window, self.dtype, self.writeable)

    def __repr__(self) -> str:
        return f"AbstractArray(shape={self.shape}, dtype={self.dtype})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self.owner.memory is None:
            assert self.strides is not None  # reading the strides raises outside the trace
            self.owner.trace.abandon(
                "NumPy reads a tensor's values; compute with nbtensor's functions", [self]
            )
        return np.array(self.real_array(), dtype, copy=copy)


@functools.lru_cache(maxsize=1024)
def _in_elements(strides: Shape, itemsize: int) -> Shape:
    return tuple([stride // itemsize for stride in strides])


def is_abstract(array: object) -> bool:
    return type(array) is AbstractArray


def array_window(array: Array) -> Window:
    """Return the window through which a real array views `vector_of(array)`."""
    window = Window(0, array.shape, tuple(stride // array.itemsize for stride in array.strides))
    return window._replace(offset=-window.ends()[0]) if array.size else window


def vector_of(array: Array) -> Array:
    """Return the memory of a real array as a vector, from its lowest element to its highest."""
    if array.flags.c_contiguous:
        return array.reshape(-1)
    upward: Any = (*[slice(None, None, -1 if stride < 0 else 1) for stride in array.strides], ...)
    return shapes.restrided(array[upward], (array_window(array).ends()[1] + 1,), (array.itemsize,))


def view_through(dense: Any, window: Window, dtype: DType, writeable: bool = True) -> Any:
    """Return the view through `window` of the real, contiguous array `dense`, reinterpreted as `dtype`."""
    strides = tuple([stride * dtype.itemsize for stride in window.strides])
    offset = window.offset * dtype.itemsize if 0 not in window.shape else 0
    if type(dense) is np.ndarray:
        view: Any = np.ndarray(window.shape, dtype, dense.reshape(-1).view(np.uint8), offset, strides)
    else:
        view = dense.view(dtype).restrided(window.shape, strides, offset)
    if not writeable:
        view.flags.writeable = False
    return view
