"""Adding a write to a graph, in the cheapest form that gives the same values.

A write gives a new symbol, and leaves its base unchanged. It becomes a copy of the values if it replaces
everything, a `where` if its values are a broadcast, a call of the library's kernel if it is a large or
parallel scatter, and otherwise a `WRITE`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nbtensor._base import dtypes, indexing
from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import Array, bool_
from nbtensor._base.windows import Window
from nbtensor._core.targets import kernel_package
from nbtensor._graph.builder import Builder
from nbtensor._graph.symbols import Kind, Symbol, Write, is_store_to
from nbtensor._kernels.scalar.fold import accumulator
from nbtensor._kernels.scalar.program import formula

# Above this many elements, the library's parallel scatter-add is faster than a generated loop.
MAX_GENERATED_SCATTER = 1 << 16


def write(
    graph: Builder, base: Symbol, window: Window, values: Symbol, axis: int, indices: Sequence[Symbol],
    adds: bool, in_bounds: bool = False,
) -> Symbol:  # fmt: skip
    """Return `base` with `values` stored or added in `window`, at any `indices` from `axis` on.

    Only a write with indices can add. `in_bounds` is as for `Builder.gather`.
    """
    window, shape = window.plain(), window.shape
    if indices:
        shape = indexing.gathered_shape(shape, axis, [index.shape for index in indices])
    if 0 in shape or not base.size:
        return base
    values = values if values.dtype == base.dtype else graph.astype(values, base.dtype)
    # If every element is replaced, the result does not depend on `base`.
    if not indices and math.prod(shape) == base.size and (order := window.memory_order()) is not None:
        return graph.dense(graph.with_window(values, lambda own: own.broadcast(shape).transposed(order)))
    if not (indices or adds) and is_store_to(base, window):  # the earlier store is dead
        base = base.inputs[0]
    if not indices and values.is_expanded and (merged := _write_as_select(graph, base, window, values)):
        return merged
    if not (indices or adds):
        inputs = [base, graph.broadcast(values, shape)]
        return graph.interned(Kind.WRITE, base.shape, base.dtype, inputs, Write(window, axis, adds))
    repeats = any(index.size > 1 for index in indices)
    # A single index cannot repeat, so a load and a store will do, at a cost of the values' size alone.
    if adds and indices and not repeats and base.dtype.kind in "fVciu":
        old = graph.gather(graph.view(base, window), axis, indices, in_bounds)
        add = formula("x + y", (base.dtype,) * 2, base.dtype, dtypes.computed(base.dtype))
        values = graph.evaluate(add, [old, values])
        adds = False
    indices = list(indices) if in_bounds else graph.clamp_indices(indices, window.shape[axis:])
    large = max(math.prod(shape), base.size) > MAX_GENERATED_SCATTER
    # On a GPU, generated code would race on a repeated index. On the CPU it is serial.
    if (repeats or (indices and adds)) and (is_cuda(base.device) or (large and adds)):
        return _write_by_library(graph, base, Write(window, axis, adds), values, indices)
    # Narrow floats are summed in a wider copy, and rounded once.
    if adds and dtypes.is_inexact(base.dtype) and base.dtype != accumulator(base.dtype):
        total = write(graph, graph.copy(base, accumulator(base.dtype)), window, values, axis, indices, adds)
        return graph.copy(total, base.dtype)
    inputs = [base, graph.broadcast(values, shape), *indices]
    return graph.interned(Kind.WRITE, base.shape, base.dtype, inputs, Write(window, axis, adds))


def _write_as_select(graph: Builder, base: Symbol, window: Window, values: Symbol) -> Symbol | None:
    """Express a write to a strided box of `base` as a `where`, so that broadcast values need no memory.

    Returns None if the window is no such box, or if `base` is not an elementwise result or a view.
    """
    if base.kind not in (Kind.MAP, Kind.VIEW) or not (coordinates := window.coordinates(base.shape)):
        return None
    (start, steps), ndim = coordinates, len(base.shape)
    moves = [(k, axis, n) for k, step in enumerate(steps) for axis, n in enumerate(step) if n]
    if not len(moves) == len({k for k, _, _ in moves}) == len({axis for _, axis, _ in moves}):
        return None
    # For each axis of `base` that the window moves along: the window's own axis, and its step.
    along = {axis: (k, n) for k, axis, n in moves}
    inside = graph.constant(np.array(True), base.device)

    def on_base_axes(view: Window) -> Window:
        pairs = [
            (view.shape[along[a][0]], view.strides[along[a][0]]) if a in along else (1, 0)
            for a in range(ndim)
        ]
        return Window(view.offset, *zip(*pairs, strict=True))

    values = graph.with_window(graph.broadcast(values, window.shape), on_base_axes)
    both = formula("x & y", (bool_, bool_), bool_).steps[0]
    for axis, size in enumerate(base.shape):
        count, step = values.shape[axis], along.get(axis, (0, 1))[1]
        if (count, step) != (size, 1):
            places, rest = np.divmod(np.arange(size) - start[axis], step)
            mask = (rest == 0) & (places >= 0) & (places < count)
            inside = graph.map(
                both, [inside, graph.constant(mask.reshape(-1, *[1] * (ndim - axis - 1)), base.device)]
            )
            if count > 1:
                values = graph.gather(values, axis, [graph.constant(places.clip(0), base.device)])
    return graph.map(
        formula("select(x, y, z)", (bool_, *[base.dtype] * 2), base.dtype).steps[0],
        [inside, values, base],
    )


def _write_by_library(
    graph: Builder, base: Symbol, write: Write, values: Symbol, indices: list[Symbol]
) -> Symbol:
    """Express a scatter as a call of the library's kernel, on a copy of `base`."""

    def scatter(dense: Array, source: Array, *picks: Array) -> Array:
        out = kernel_package(base.device).elementwise.copy(dense)
        store(write, base.device, write.window.onto(out), source, *picks)
        return out

    return graph.call(scatter, [base, values, *indices], [(base.shape, base.dtype)], base.device)[0]


def store(write: Write, device: str, target: Array, source: Array, *picks: Array) -> None:
    """Perform `write` on real arrays, with the library's kernels. `target` is the view of its window."""
    if picks:
        kernel_package(device).index.scatter(target, write.axis, picks, source, write.adds)
    else:
        kernel_package(device).elementwise.assign(target, source)
