"""An array in a GPU's memory: an address and a layout, with NumPy's methods for making views.

It has no arithmetic, and NumPy refuses it, so no computation can fall back to the host unnoticed.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType, real_of
from nbtensor._base.shapes import Shape

dense_strides = functools.lru_cache(maxsize=1024)(shapes.dense_strides)


class DeviceArray:
    """`owner` keeps the memory of `gpu` alive. Strides are in bytes."""

    __slots__ = ("address", "dtype", "gpu", "owner", "shape", "size", "strides", "writeable")
    __array_ufunc__ = None

    def __init__(
        self, gpu: Any, owner: object, address: int, shape: Shape, dtype: DType, strides: Shape | None = None
    ) -> None:
        self.gpu, self.owner, self.address, self.shape, self.dtype = gpu, owner, address, shape, dtype
        self.strides = dense_strides(shape, dtype.itemsize) if strides is None else strides
        self.size, self.writeable = math.prod(shape), True

    @property
    def device(self) -> str:
        return self.gpu.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def flags(self) -> DeviceArray:
        """Stands for `ndarray.flags`, since the array itself has `writeable`, `c_contiguous` and `forc`."""
        return self

    @property
    def c_contiguous(self) -> bool:
        return _is_dense(self.shape, self.strides, self.dtype.itemsize)

    @property
    def forc(self) -> bool:
        return self.c_contiguous or _is_dense(self.shape[::-1], self.strides[::-1], self.dtype.itemsize)

    @property
    def real(self) -> DeviceArray:
        return self.view(real_of(self.dtype))

    @property
    def imag(self) -> DeviceArray:
        """A view of the imaginary parts. The array must be complex."""
        return self.real.restrided(self.shape, self.strides, self.itemsize // 2)

    def restrided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> DeviceArray:
        """A view from `offset` bytes on. Nothing checks that it stays within bounds."""
        address = self.address + offset
        view = DeviceArray(self.gpu, self.owner, address, tuple(shape), self.dtype, tuple(strides))
        view.writeable = self.writeable
        return view

    def view(self, dtype: DType | None = None) -> DeviceArray:
        """A view with the same strides. A narrower `dtype` shows the first bytes of each element."""
        view = self.restrided(self.shape, self.strides)
        view.dtype = self.dtype if dtype is None else dtype
        return view

    def transpose(self, axes: Sequence[int]) -> DeviceArray:
        shape, strides = self.shape, self.strides
        return self.restrided([shape[axis] for axis in axes], [strides[axis] for axis in axes])

    def swapaxes(self, first: int, second: int) -> DeviceArray:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def squeeze(self, axes: Shape) -> DeviceArray:
        return self.transpose([axis for axis in range(self.ndim) if axis not in axes])

    def broadcast(self, shape: Shape) -> DeviceArray:
        view = self.restrided(shape, shapes.broadcast_strides(self.shape, self.strides, len(shape)))
        view.writeable = False
        return view

    def reshape(self, shape: int | Sequence[int], *, copy: bool = False) -> DeviceArray:
        """Always a view. Raises ValueError if the layout allows none."""
        sizes = [shape] if isinstance(shape, int) else list(shape)
        if -1 in sizes:
            sizes[sizes.index(-1)] = self.size // -math.prod(sizes)
        if self.c_contiguous:
            return self.restrided(sizes, dense_strides(tuple(sizes), self.itemsize))
        old, strides = _squeezed(self.shape, self.strides), []
        # Old axes are merged from the right until the next new size divides what is `left` of them.
        left, stride = 1, self.itemsize
        for size in reversed(sizes):
            while left % size:
                more, step = old.pop()
                if left > 1 and step != stride * left:
                    raise ValueError("this layout cannot be reshaped without a copy")
                left, stride = left * more, stride if left > 1 else step
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.restrided(sizes, strides[::-1])

    def __getitem__(self, key: Any) -> DeviceArray:
        """Basic indexing, by integers, slices, None and an ellipsis. A bad key raises as in NumPy."""
        items = key if isinstance(key, tuple) else (key,)
        sizes, steps, axis, offset, has_ellipsis = self.shape, self.strides, 0, 0, False
        shape: Shape = ()
        strides: Shape = ()
        for item in items:
            if item is ...:
                if has_ellipsis:
                    raise IndexError("an index can have only one ellipsis")
                has_ellipsis, stop = True, axis + len(sizes) + 1 - len(items) + items.count(None)
                if stop > axis:
                    shape, strides, axis = shape + sizes[axis:stop], strides + steps[axis:stop], stop
            elif item is None:
                shape, strides = (*shape, 1), (*strides, 0)
            elif axis == len(sizes):
                raise IndexError(f"too many indices for shape {sizes}")
            elif type(item) is slice:
                picked, stride = range(sizes[axis])[item], steps[axis]
                if count := len(picked):
                    offset += picked.start * stride
                shape += (count,)
                strides += (stride * picked.step if count > 1 else stride,)
                axis += 1
            else:
                index, size = item if type(item) is int else _as_int(item), sizes[axis]
                if not -size <= index < size:
                    raise IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")
                offset += index % size * steps[axis]
                axis += 1
        return self.restrided(shape + sizes[axis:], strides + steps[axis:], offset)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(f"NumPy cannot read memory on {self.device}; copy the tensor with .to('cpu')")

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: dict[str, Any]) -> Any:
        """Supports only the functions of NumPy that read an array's layout and none of its elements."""
        if function is np.broadcast_to:
            return self.broadcast(arguments[1])
        if function in (np.shares_memory, np.may_share_memory):
            # This skips NumPy's dispatcher, a Python function whose arguments a traceback could print.
            return function._implementation(*map(unsafe_numpy_view, arguments), **options)
        return self.__array__()


def unsafe_numpy_view(x: DeviceArray) -> Array:
    """A NumPy array at the same address. Reading or printing it crashes the process, if the GPU is real.

    Tracebacks print variables and arguments. So unless the GPU is simulated, pass the result straight to a
    function that is written in C, and never assign it or pass it to Python code.
    """
    interface = {
        "data": (x.address or 1 << 12, not x.writeable),
        "shape": x.shape,
        "strides": x.strides,
        "typestr": f"V{x.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=x)).view(x.dtype)


def _as_int(item: Any) -> int:
    if isinstance(item, bool) or not hasattr(item, "__index__"):
        raise IndexError(f"indices must be integers, slices, ... or None, not {item!r}")
    return operator.index(item)


@functools.lru_cache(maxsize=1024)
def _is_dense(shape: Shape, strides: Shape, itemsize: int) -> bool:
    return 0 in shape or _squeezed(shape, strides) == _squeezed(shape, dense_strides(shape, itemsize))


def _squeezed(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """The size and stride of each axis whose size is not 1."""
    return [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
