"""Fourier transforms, which go to cuFFT through CuPy.

Signals are first cut, padded and laid out here, since CuPy reads `s` and `axes` in its own way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise
from nbtensor._runtime.cuda.intrinsics import VECTOR_BYTES

FROM_REAL, TO_REAL = ("rfft", "rfftn", "ihfft"), ("irfft", "irfftn", "hfft")


def call(name: str, x: DeviceArray, *, norm: str, **where: Any) -> DeviceArray:
    """The function of `scipy.fft` with this name, on an array of single or double precision."""
    axes, given = (
        (where["axes"], where["s"]) if "axes" in where else ((where["axis"],), where["n"] and (where["n"],))
    )
    if norm not in ("backward", "ortho", "forward", None):
        raise ValueError(f"{name}: norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    complex_type, lengths = np.result_type(x.dtype, 1j), _lengths(name, x.shape, axes, given)
    if not axes:
        return elementwise.copy(x, complex_type)
    order = [*(k for k in range(x.ndim) if k not in axes), *axes]
    x = x.transpose(order)
    whole = (*x.shape[: -len(axes)], *lengths)
    half, last = (*whole[:-1], whole[-1] // 2 + 1), tuple(range(x.ndim - len(axes), x.ndim))
    if 0 in whole:
        real_type = np.dtype(complex_type.char.lower())
        out = x.gpu.empty(
            half if name in FROM_REAL else whole, real_type if name in TO_REAL else complex_type
        )
    elif name in TO_REAL:
        x = _fitted(x, half, complex_type)
        if len(axes) > 1:
            x = _dense(x.gpu.call("fft", "ifftn", [x], {"axes": last[:-1], "norm": norm}), half, complex_type)
        # These imaginary parts do not count, but cuFFT is undefined unless they are zero.
        ends = x.imag[..., :: whole[-1] if whole[-1] % 2 else whole[-1] // 2]
        elementwise.assign(ends, _zero(ends))
        out = x.gpu.call("fft", name.removesuffix("n"), [x], {"n": whole[-1], "norm": norm})
    else:
        x = _dense(x, whole, x.dtype if name in FROM_REAL else complex_type)
        out = x.gpu.call("fft", name, [x], {"norm": norm} | ({"axes": last} if "axes" in where else {}))
    return out.transpose([order.index(k) for k in range(x.ndim)])


def _lengths(name: str, shape: Shape, axes: Shape, given: Sequence[int] | None) -> list[int]:
    """Of the real or whole signal. -1 stands for the size that the axis has."""
    if not axes and name not in ("fftn", "ifftn"):
        raise ValueError(f"{name}: needs at least one axis")
    if given is not None and len(given) != len(axes):
        raise ValueError(f"{name}: there are {len(given)} lengths for {len(axes)} axes")
    lengths = [shape[k] if n == -1 else n for k, n in zip(axes, given or [-1] * len(axes), strict=True)]
    if given is None and name in TO_REAL:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if min(lengths, default=1) < 1:
        raise ValueError(f"{name}: lengths must be positive, not {tuple(lengths)}")
    return lengths


def _dense(x: DeviceArray, shape: Shape, dtype: DType) -> DeviceArray:
    """cuFFT reads even real numbers as aligned pairs."""
    ready = x.shape == shape and x.dtype == dtype and x.c_contiguous and not x.address % VECTOR_BYTES
    return x if ready else _fitted(x, shape, dtype)


def _fitted(x: DeviceArray, shape: Shape, dtype: DType) -> DeviceArray:
    """A copy, cut or padded with zeros."""
    out, common = x.gpu.empty(shape, dtype), tuple(map(slice, map(min, shape, x.shape)))
    if out[common].size < out.size:
        elementwise.assign(out, _zero(out))
    elementwise.assign(out[common], x[common])
    return out


def _zero(like: DeviceArray) -> Any:
    return np.zeros((), like.dtype)
