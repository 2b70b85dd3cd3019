"""Fourier transforms, which go to SciPy."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.fft

from nbtensor._base.dtypes import Array
from nbtensor._kernels.cpu import tuning
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.thread_count import get_num_threads


def call(name: str, x: Array, **options: Any) -> Array:
    """The function of `scipy.fft` with this name."""
    try:
        workers = tuning.task_count(x.size, get_num_threads())
        result = buffer_pool.reclaiming(getattr(scipy.fft, name), x, **options, workers=workers)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return np.array(result, np.result_type(x, 1j)) if result is x else result  # over no axes
