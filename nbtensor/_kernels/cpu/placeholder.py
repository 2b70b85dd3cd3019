"""The array that stands in for a NumPy array while a call is recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType, real_of


class Placeholder(DeviceArray):
    """An array with a layout and a fake address, but no values.

    Its `gpu` is the recorder, which records ufuncs and copies. Anything else that needs values raises.
    """

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def _refuse(self, *_: Any) -> Any:
        self.gpu.refuse()

    __bool__ = __eq__ = __ne__ = _refuse

    def restrided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Placeholder:
        return Placeholder(self.gpu, None, self.address + offset, tuple(shape), self.dtype, tuple(strides))

    def view(self, dtype: DType | None = None) -> DeviceArray:
        """Reinterpret the dtype. As in NumPy, the last axis changes length if the item size does."""
        if dtype is None or dtype.itemsize == self.itemsize:
            return super().view(dtype)
        if not self.c_contiguous or self.shape[-1] * self.itemsize % dtype.itemsize:
            self._refuse()
        shape = (*self.shape[:-1], self.shape[-1] * self.itemsize // dtype.itemsize)
        return Placeholder(self.gpu, None, self.address, shape, dtype)

    def reshape(self, *shape: Any, copy: bool | None = None) -> DeviceArray:
        return super().reshape(shape if len(shape) > 1 else shape[0])

    def copy(self) -> Any:
        return self.astype(self.dtype)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if not copy and self.dtype == dtype:
            return self
        return self.gpu.assign(self.gpu.empty(self.shape, np.dtype(dtype)), self)

    @property
    def real(self) -> DeviceArray:
        return super().view(real_of(self.dtype))

    @property
    def mT(self) -> DeviceArray:
        return self.swapaxes(-2, -1)

    @property
    def T(self) -> DeviceArray:
        return self.transpose(range(self.ndim)[::-1])

    def __getitem__(self, key: Any) -> DeviceArray:
        if any(isinstance(item, bool | np.ndarray) for item in (key if isinstance(key, tuple) else [key])):
            self._refuse()
        return super().__getitem__(key)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:  # type: ignore[override]
        return self.gpu.ufunc(ufunc, inputs, **options) if method == "__call__" else self._refuse()
