"""Fourier transforms, which go to cuFFT through CuPy. The transformed axes are first moved to the end."""

from __future__ import annotations

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape, inverse_order
from nbtensor._kernels.cuda import elementwise
from nbtensor._kernels.layout import transform_result
from nbtensor._runtime.cuda.intrinsics import VECTOR_BYTES


def transform(family: str, x: DeviceArray, *, axes: Shape, length: int, norm: str) -> DeviceArray:
    """Transform `x` over `axes`. The arguments are those of the CPU's `transform`."""
    if not x.size:
        return x.gpu.empty(*transform_result(family, x, axes, length))
    order, dtype = (*(k for k in range(x.ndim) if k not in axes), *axes), np.result_type(x.dtype, 1j)
    x, last = x.transpose(order), tuple(range(x.ndim - len(axes), x.ndim))
    if family == "irfft":
        x = elementwise.copy(x, dtype)
        if len(axes) > 1:
            x = _dense(x.gpu.call("fft", "ifftn", [x], {"axes": last[:-1], "norm": norm}), dtype)
        # The imaginary parts at zero and the Nyquist frequency should be ignored, but cuFFT's result is
        # undefined unless they are zero.
        ends = x.imag[..., :: length if length % 2 else length // 2]
        elementwise.assign(ends, np.zeros((), ends.dtype))
        out = x.gpu.call("fft", "irfft", [x], {"n": length, "norm": norm})
    else:
        x = _dense(x, x.dtype if family == "rfft" else dtype)
        out = x.gpu.call("fft", f"{family}n", [x], {"axes": last, "norm": norm})
    return out.transpose(inverse_order(order))


def _dense(x: DeviceArray, dtype: DType) -> DeviceArray:
    """`x` as a contiguous and aligned array of `dtype`. cuFFT reads even real numbers as aligned pairs."""
    is_ready = x.dtype == dtype and x.c_contiguous and not x.address % VECTOR_BYTES
    return x if is_ready else elementwise.copy(x, dtype)
