"""Pooling over contiguous (planes, height, width), with a thread for each result.

As on the CPU, a table for each axis gives the start and the length of every window.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import Array, DType, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import tuning
from nbtensor._kernels.layout import SlidingWindow
from nbtensor._kernels.scalar.pooling import window_sum
from nbtensor._runtime.cuda.intrinsics import block_index, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.intrinsics import advance, pointer, select
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable

SUM, MAX, MAX_BACKWARD = range(3)


def sums(x: DeviceArray, tables: Sequence[Array]) -> DeviceArray:
    return _pool(SUM, x, tables, 0)


def maxima(
    x: DeviceArray, tables: Sequence[Array], windows: Sequence[SlidingWindow]
) -> tuple[DeviceArray, DeviceArray]:
    """The maximum of each window, and its flat position within the plane."""
    places = x.gpu.empty((len(x), *map(len, tables)), int64)
    return _pool(MAX, x, tables, places, tuple(window.dilation for window in windows)), places


def scatter_to_maxima(g: DeviceArray, places: DeviceArray, tables: Sequence[Array]) -> DeviceArray:
    """The gradient of max pooling: zeros, with `g` added at the flat positions `places` of each plane.

    The tables say which windows may cover each element, so each thread gathers and needs no atomics.
    """
    return _pool(MAX_BACKWARD, g, tables, places)


def _pool(
    mode: int, x: DeviceArray, tables: Sequence[Array], places: Any, dilation: Shape = (1, 1)
) -> DeviceArray:
    out = x.gpu.empty((len(x), *map(len, tables)), x.dtype)
    if out.size:
        arrays, sizes = (x, out, places, x.gpu.upload(np.concatenate(tables))), (*x.shape[1:], *out.shape[1:])
        _windows(mode, x.dtype).run(
            x.gpu, tuning.ceil_div(out.size, THREADS), *arrays, out.size, *sizes, *dilation
        )
    return out


@jitable
def _window_max(
    plane: Pointer, width: int, rows: Pointer, columns: Pointer, down: int, across: int
) -> tuple[Scalar, int]:
    """A window's first maximum, or its last NaN, with the position. `down` and `across` are the dilations."""
    place = rows[0] * width + columns[0]
    best = plane[place]
    for i in range(rows[1]):
        for j in range(columns[1]):
            at = (rows[0] + i * down) * width + columns[0] + j * across
            wins = (plane[at] > best) | (plane[at] != plane[at])
            best, place = select(wins, plane[at], best), select(wins, at, place)
    return best, place


@kernel_family
def _windows(mode: int, dtype: DType) -> Function:
    item = dtype.type

    def run(
        x: int, out: int, places: int, tables: int, count: int, height: int, width: int,
        out_height: int, out_width: int, down: int, across: int,
    ) -> None:  # fmt: skip
        k = block_index() * THREADS + thread_index()
        if k >= count:
            return
        line = k // out_width
        start, i, j = line // out_height * height * width, line % out_height, k - line * out_width
        plane, table = advance(pointer(x, item), start), pointer(tables, np.int64)
        rows, columns = advance(table, 2 * i), advance(table, 2 * (out_height + j))
        if mode == SUM:
            pointer(out, item)[k] = window_sum(plane, width, rows, columns)
        elif mode == MAX:
            pointer(out, item)[k], pointer(places, np.int64)[k] = _window_max(
                plane, width, rows, columns, down, across
            )
        else:
            total = 0.0
            for r in range(rows[0], rows[0] + rows[1]):
                for at in range(r * width + columns[0], r * width + columns[0] + columns[1]):
                    total += select(pointer(places, np.int64)[start + at] == i * out_width + j, plane[at], 0)
            pointer(out, item)[k] = total

    return run
