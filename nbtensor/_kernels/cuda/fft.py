"""Fourier transforms, which go to cuFFT through CuPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._kernels.cuda import elementwise


def call(name: str, x: DeviceArray, **options: Any) -> DeviceArray:
    """The function of `numpy.fft` with this name, on an array of single or double precision."""
    complex_type = np.result_type(x.dtype, 1j)
    if options.get("axes") == () and name in ("fftn", "ifftn"):
        return elementwise.copy(x, complex_type)
    if options.get("axes") == ():
        raise ValueError(f"{name}: needs at least one axis")
    if name in ("irfft", "irfftn", "hfft"):
        x = elementwise.contiguous(x, complex_type)
    try:
        return x.gpu.call("fft", name, [elementwise.contiguous(x)], options)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
