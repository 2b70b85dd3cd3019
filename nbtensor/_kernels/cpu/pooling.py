"""Pooling over contiguous (planes, height, width). Each axis has a table of each window's (start, count)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base.dtypes import SIGNED, Array, DType, float64, int32, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.bands import (
    ACROSS,
    DOWN,
    EXTENT,
    LENGTH,
    RESULTS,
    STRIDE,
    band_at,
    bands_of,
    stager,
)
from nbtensor._kernels.layout import SlidingWindows
from nbtensor._kernels.scalar.pooling import window_sum
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, call, select
from nbtensor._runtime.jit import ConstPointer, Pointer, jitable
from nbtensor._runtime.kernel import Kernel, Scratch


def sums(x: Array, tables: Sequence[Array]) -> Array:
    """Return the sum of each window, accumulated in float64."""
    out = buffer_pool.empty((len(x), *map(len, tables)), x.dtype)
    tasks = tuning.task_count(x.size + out.size, len(x) * out.shape[1])
    _sums.run(tasks, x, out, *tables, *x.shape, *out.shape[1:], tasks)
    return out


def maxima(x: Array, tables: Sequence[Array], windows: SlidingWindows) -> tuple[Array, Array]:
    """Return each window's maximum, and its flat index in the plane."""
    out, places = (buffer_pool.empty((len(x), *map(len, tables)), dtype) for dtype in (x.dtype, int64))
    plan = _plan(x.shape, x.strides, x.dtype, windows, out.shape[1:])
    tasks = tuning.task_count(x.size, plan[-1])
    _maxima.run(tasks, x, out, places, *tables, *plan, tasks)
    return out, places


@tuning.planner
def _plan(
    shape: Shape, strides: Shape, dtype: DType, windows: SlidingWindows, results: Shape
) -> tuple[Any, ...]:
    """Return the arguments of `_maxima` that depend only on the layout."""
    size = dtype.itemsize
    bands = bands_of((1, *shape[1:]), strides, size, windows, results)
    down, across = (window.start + np.arange(window.size) * window.dilation for window in windows)
    tables = bands.record, bands.taps // size, (down[:, None] * shape[2] + across).ravel()
    scratch = Scratch(dtype, bands.staged), Scratch(dtype, bands.run), Scratch(int32, bands.run)
    lowest = np.array(-np.inf, dtype).view(SIGNED[size]).item()
    sizes = len(bands.taps) - 1, bands.per_image, bands.run, shape[0] * bands.per_image
    return *tables, *scratch, stager(size), lowest, *sizes


def scatter_to_maxima(g: Array, places: Array, tables: Sequence[Array]) -> Array:
    """Return planes of zeros with `g` added at `places`.

    The tables list the windows that cover each element.
    """
    out = buffer_pool.empty((len(g), *map(len, tables)), g.dtype)
    tasks = tuning.task_count(out.size, len(g))
    overlaps = g.dtype != float64 and any(table[:, 1].max(initial=0) > 1 for table in tables)
    results, size = g.shape[1] * g.shape[2], out.shape[1] * out.shape[2]
    _scatter_to_maxima.run(
        tasks, g, places, out, Scratch(float64, size * overlaps), len(g), results, size, overlaps, tasks
    )
    return out


@Kernel
def _sums(
    task: int, x: Pointer, out: Pointer, rows: ConstPointer, columns: ConstPointer,
    planes: int, height: int, width: int, tall: int, wide: int, tasks: int,
) -> None:  # fmt: skip
    for line in range(planes * tall * task // tasks, planes * tall * (task + 1) // tasks):
        plane, row = advance(x, line // tall * height * width), advance(rows, 2 * (line % tall))
        for j in range(wide):
            out[line * wide + j] = window_sum(plane, width, row, advance(columns, 2 * j))


@Kernel
def _maxima(
    task: int, x: Pointer, out: Pointer, places: Pointer, firsts: ConstPointer, lefts: ConstPointer,
    record: ConstPointer, taps: ConstPointer, shifts: ConstPointer,
    staged: Pointer, best: Pointer, winners: Pointer, stage: int, lowest: int,
    count: int, bands: int, run: int, units: int, tasks: int,
) -> None:  # fmt: skip
    """Stage each band, and compare it with the maxima so far in one vector loop for each tap.

    Of equal maxima the first wins, and of NaNs the last.
    """
    down, across = advance(record, DOWN), advance(record, ACROSS)
    width, step = across[LENGTH], across[STRIDE]
    for unit in range(units * task // tasks, units * (task + 1) // tasks):
        plane, (top, left, rows, columns) = unit // bands, band_at(record, unit % bands)
        source = address_of(advance(x, plane * down[LENGTH] * width))
        call(stage, address_of(record), source, top, left, address_of(staged), lowest)
        for i in range(run):
            best[i], winners[i] = -math.inf, -1
        for tap in range(count):
            values = advance(staged, taps[tap])
            for i in range(run):
                wins = (values[i] > best[i]) | (values[i] != values[i])
                best[i], winners[i] = (
                    select(wins, values[i], best[i]),
                    select(wins, np.int32(tap), winners[i]),
                )
        for r in range(rows):
            at, row = (plane * down[RESULTS] + top + r) * across[RESULTS] + left, r * across[EXTENT]
            corner = (top + r) * down[STRIDE] * width + left * step
            for c in range(columns):
                out[at + c], winner = best[row + c], winners[row + c]
                if winner >= 0:
                    places[at + c] = corner + c * step + shifts[winner]
                else:  # all are minus infinity, and the padding must not win
                    places[at + c] = firsts[2 * (top + r)] * width + lefts[2 * (left + c)]


@jitable
def _add_up(plane: Pointer, size: int, g: Pointer, places: Pointer, first: int, stop: int) -> None:
    for i in range(size):
        plane[i] = 0
    for k in range(first, stop):
        plane[places[k]] += g[k]


@Kernel
def _scatter_to_maxima(
    task: int, g: Pointer, places: Pointer, out: Pointer, totals: Pointer,
    planes: int, results: int, size: int, overlaps: int, tasks: int,
) -> None:  # fmt: skip
    """Zero each plane, and add its cotangents at their `places`.

    Where windows overlap an element can win many times, so the plane is summed in float64 `totals`.
    """
    for p in range(planes * task // tasks, planes * (task + 1) // tasks):
        plane = advance(out, p * size)
        if overlaps:
            _add_up(totals, size, g, places, p * results, (p + 1) * results)
            for i in range(size):
                plane[i] = totals[i]
        else:
            _add_up(plane, size, g, places, p * results, (p + 1) * results)
