"""Fourier transforms, one axis at a time. Those that do not suit our kernel go to SciPy."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.fft
from numpy.fft import _pocketfft_umath as loops  # type: ignore[attr-defined]

from nbtensor._base.dtypes import Array, real_of
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, stockham, tuning
from nbtensor._kernels.layout import transform_result
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.recorders import recorder
from nbtensor._runtime.thread_count import get_num_threads


def transform(family: str, x: Array, *, axes: Shape, length: int, norm: str) -> Array:
    """Compute an "fft", "ifft", "rfft" or "irfft".

    `length` is that of the signal along the last of `axes`.
    """
    passes = [("ifft" if family[0] == "i" else "fft", axis, x.shape[axis]) for axis in axes[:-1]]
    passes.insert(len(passes) if family == "irfft" else 0, (family, axes[-1], length))
    given = x
    for name, axis, size in passes:
        scale = _scale_for(name, size, norm)
        if not tuning.left_to_numpy(x.size) and stockham.suits(name, size, x.size // x.shape[axis], x.dtype):
            x = _by_kernel(name, x, axis, size, scale, may_overwrite=x is not given)
        elif recorder():
            x = _by_numpy_loop(name, x.swapaxes(axis, -1), size, scale).swapaxes(axis, -1)
        else:
            function = getattr(scipy.fft, name)
            workers = tuning.task_count(x.size, get_num_threads())
            x = buffer_pool.reclaiming(function, x, size, axis, norm, workers=workers)
    return x


def _scale_for(family: str, length: int, norm: str) -> float:
    if norm == "ortho":
        return length**-0.5
    is_inverse = family[0] == "i"
    return 1 / length if is_inverse != (norm == "forward") else 1.0


def _by_kernel(family: str, x: Array, axis: int, length: int, scale: float, may_overwrite: bool) -> Array:
    complex_dtype = np.result_type(x.dtype, 1j)
    if family in ("fft", "ifft"):
        source = elementwise.contiguous(x, complex_dtype)
        out = source if may_overwrite or source is not x else buffer_pool.empty(x.shape, complex_dtype)
        stockham.transform(family, source, out, axis, scale)
        return out
    source = elementwise.contiguous(x.swapaxes(axis, -1), x.dtype if family == "rfft" else complex_dtype)
    out = buffer_pool.empty(*transform_result(family, source, (-1,), length))
    stockham.transform(family, source.view(complex_dtype), out.view(complex_dtype), x.ndim - 1, scale)
    return out.swapaxes(axis, -1)


def _by_numpy_loop(family: str, x: Any, length: int, scale: float) -> Any:
    """Record a transform along the last axis as a call of NumPy's gufunc."""
    if x.size > tuning.recorded_fft:
        x.gpu.refuse()
    if family == "rfft":
        loop = loops.rfft_n_odd if length % 2 else loops.rfft_n_even
    else:
        loop = getattr(loops, family)
        x = x.astype(np.result_type(x.dtype, 1j), copy=False)
    out = x.gpu.empty(*transform_result(family, x, (-1,), length))
    return x.gpu.ufunc(loop, [x, np.array(scale, real_of(x.dtype))], [out])
