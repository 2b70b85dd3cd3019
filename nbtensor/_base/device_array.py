"""An array in a GPU's memory: an address and a layout, with NumPy's ways of viewing it.

It has no arithmetic, and NumPy refuses it, so no work can drift to the host unseen.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType, real_of
from nbtensor._base.shapes import Shape

_dense_strides = functools.lru_cache(maxsize=1024)(shapes.dense_strides)


class DeviceArray:
    """`owner` keeps the memory of `gpu` alive. Strides are in bytes."""

    __slots__ = ("address", "dtype", "gpu", "owner", "shape", "size", "strides", "writeable")
    __array_ufunc__ = None

    def __init__(
        self, gpu: Any, owner: object, address: int, shape: Shape, dtype: DType, strides: Shape | None = None
    ) -> None:
        self.gpu, self.owner, self.address, self.shape, self.dtype = gpu, owner, address, shape, dtype
        self.strides = _dense_strides(shape, dtype.itemsize) if strides is None else strides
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
        """It is its own flags: `writeable` and the next two."""
        return self

    @property
    def c_contiguous(self) -> bool:
        dense = _dense_strides(self.shape, self.dtype.itemsize)
        return (
            self.strides == dense
            or not self.size
            or _moves(self.shape, self.strides) == _moves(self.shape, dense)
        )

    @property
    def forc(self) -> bool:
        return self.c_contiguous or self.transpose(range(self.ndim)[::-1]).c_contiguous

    @property
    def real(self) -> DeviceArray:
        return self.view(real_of(self.dtype))

    @property
    def imag(self) -> DeviceArray:
        """Of a complex array."""
        return self.real.restrided(self.shape, self.strides, self.itemsize // 2)

    def restrided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> DeviceArray:
        """A view from `offset` bytes on. Nothing checks that it stays within bounds."""
        address = self.address + offset
        view = DeviceArray(self.gpu, self.owner, address, tuple(shape), self.dtype, tuple(strides))
        view.writeable = self.writeable
        return view

    def view(self, dtype: DType | None = None) -> DeviceArray:
        """With `dtype`, of the first bytes of each element."""
        view = self.restrided(self.shape, self.strides)
        view.dtype = self.dtype if dtype is None else dtype
        return view

    def transpose(self, axes: Sequence[int]) -> DeviceArray:
        return self.restrided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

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
            return self.restrided(sizes, _dense_strides(tuple(sizes), self.itemsize))
        old, strides = _moves(self.shape, self.strides), []
        left, stride = 1, self.itemsize  # of the run of old axes that is being cut into new ones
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
        """By checked integers, slices, None and an ellipsis."""
        items = key if isinstance(key, tuple) else (key,)
        skipped = self.ndim - sum(item is not None and item is not ... for item in items)
        rest, offset = list(zip(self.shape, self.strides, strict=True)), 0
        axes: list[tuple[int, int]] = []
        for item in items:
            if item is None:
                axes.append((1, 0))
            elif item is ...:
                axes, rest = axes + rest[:skipped], rest[skipped:]
            else:
                size, stride = rest.pop(0)
                picked = range(size)[item]
                if isinstance(picked, int):
                    offset += picked * stride
                else:
                    offset += picked.start * stride if picked else 0
                    axes.append((len(picked), stride * picked.step if len(picked) > 1 else stride))
        axes += rest
        return self.restrided([size for size, _ in axes], [stride for _, stride in axes], offset)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(f"NumPy cannot read memory on {self.device}; copy the tensor with .to('cpu')")

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: dict[str, Any]) -> Any:
        """The functions of NumPy that read layouts alone."""
        if function is np.broadcast_to:
            return self.broadcast(arguments[1])
        if function in (np.shares_memory, np.may_share_memory):
            # Past NumPy's dispatcher, which is a Python function and would have the outlines as arguments.
            return function._implementation(*map(outline_of, arguments), **options)
        return self.__array__()


def outline_of(x: DeviceArray) -> Array:
    """A NumPy array at the same address. To read or print one over a real GPU's memory is to crash.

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


def _moves(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
