"""Pooling over contiguous (planes, height, width). Each axis has a table of (first index, count) by result."""

from __future__ import annotations

from collections.abc import Sequence

from nbtensor._base.dtypes import Array, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.pooling import window_peak, window_sum
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import advance
from nbtensor._runtime.jit import Pointer
from nbtensor._runtime.kernel import Kernel


def sums(x: Array, tables: Sequence[Array]) -> Array:
    out = buffer_pool.empty((len(x), *map(len, tables)), x.dtype)
    tasks = tuning.task_count(x.size + out.size, len(x) * out.shape[1])
    _sums.run(tasks, x, out, *tables, *x.shape, *out.shape[1:], tasks)
    return out


def peaks(x: Array, tables: Sequence[Array], dilation: Shape) -> tuple[Array, Array]:
    """And their places within each plane."""
    out, places = (buffer_pool.empty((len(x), *map(len, tables)), dtype) for dtype in (x.dtype, int64))
    tasks = tuning.task_count(x.size, len(x) * out.shape[1])
    _peaks.run(tasks, x, out, places, *tables, *x.shape, *out.shape[1:], *dilation, tasks)
    return out, places


def returned(g: Array, places: Array, tables: Sequence[Array]) -> Array:
    """`g`, added at the `places` of planes of zeros. The tables say which windows may cover each element."""
    out = buffer_pool.empty((len(g), *map(len, tables)), g.dtype)
    tasks = tuning.task_count(out.size, len(g))
    _returned.run(tasks, g, places, out, len(g), g.shape[1] * g.shape[2], out.shape[1] * out.shape[2], tasks)
    return out


@Kernel
def _sums(
    task: int, x: Pointer, out: Pointer, rows: Pointer, columns: Pointer,
    planes: int, height: int, width: int, tall: int, wide: int, tasks: int,
) -> None:  # fmt: skip
    for line in range(planes * tall * task // tasks, planes * tall * (task + 1) // tasks):
        plane, row = advance(x, line // tall * height * width), advance(rows, 2 * (line % tall))
        for j in range(wide):
            out[line * wide + j] = window_sum(plane, width, row, advance(columns, 2 * j))


@Kernel
def _peaks(
    task: int, x: Pointer, out: Pointer, places: Pointer, rows: Pointer, columns: Pointer,
    planes: int, height: int, width: int, tall: int, wide: int, down: int, across: int, tasks: int,
) -> None:  # fmt: skip
    for line in range(planes * tall * task // tasks, planes * tall * (task + 1) // tasks):
        plane, row = advance(x, line // tall * height * width), advance(rows, 2 * (line % tall))
        for j in range(wide):
            k = line * wide + j
            out[k], places[k] = window_peak(plane, width, row, advance(columns, 2 * j), down, across)


@Kernel
def _returned(
    task: int, g: Pointer, places: Pointer, out: Pointer, planes: int, results: int, size: int, tasks: int
) -> None:
    for p in range(planes * task // tasks, planes * (task + 1) // tasks):
        plane = advance(out, p * size)
        for i in range(size):
            plane[i] = 0
        for k in range(p * results, (p + 1) * results):
            plane[places[k]] += g[k]
