"""Fourier transforms, which go to SciPy, or in a recording to the loops behind `numpy.fft`."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.fft
from numpy.fft import _pocketfft_umath as loops  # type: ignore[attr-defined]

from nbtensor._base.dtypes import Array
from nbtensor._kernels.cpu import tuning
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.recorders import recorder
from nbtensor._runtime.thread_count import get_num_threads


def call(name: str, x: Array, **options: Any) -> Array:
    """The function of `scipy.fft` with this name."""
    if recorder():
        return _recorded(name, x, **options)
    try:
        workers = tuning.task_count(x.size, get_num_threads())
        result = buffer_pool.reclaiming(getattr(scipy.fft, name), x, **options, workers=workers)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return np.array(result, np.result_type(x, 1j)) if result is x else result  # over no axes


def _recorded(name: str, x: Any, norm: str | None, **options: Any) -> Any:
    """One axis at a time. The last axis is the real one, and so comes first for rfft and last for irfft."""
    axes, sizes = (options["axes"], options["s"]) if name[-1] == "n" else ([options["axis"]], [options["n"]])
    *others, last = zip(axes, sizes or [None] * len(axes), strict=True)
    name, each = name.removesuffix("n"), "ifft" if name[0] == "i" else "fft"
    passes = [(each, *pair) for pair in others]
    passes.insert(len(others) if name == "irfft" else 0, (name, *last))
    if name in ("hfft", "ihfft") or x.size > tuning.recorded_fft or len(set(axes)) < len(axes):
        x.gpu.refuse()
    if norm not in (None, "backward", "ortho", "forward"):  # for SciPy to raise
        x.gpu.refuse()
    for name, axis, size in passes:
        x = _along_last_axis(name, x.swapaxes(axis, -1), size, norm).swapaxes(axis, -1)
    return x


def _along_last_axis(name: str, x: Any, size: int | None, norm: str | None) -> Any:
    whole, real = np.result_type(x.dtype, 1j), x.real.dtype
    size = size or (2 * x.shape[-1] - 2 if name == "irfft" else x.shape[-1])
    is_divided = (name[0] == "i") != (norm == "forward")
    factor = np.array(size**-0.5 if norm == "ortho" else 1 / size if is_divided else 1, real)
    if name == "rfft":
        loop, size = loops.rfft_n_odd if size % 2 else loops.rfft_n_even, size // 2 + 1
    else:
        loop, x = getattr(loops, name), x.astype(whole, copy=False)
    return x.gpu.ufunc(
        loop, [x, factor], [x.gpu.empty((*x.shape[:-1], size), real if name == "irfft" else whole)]
    )
