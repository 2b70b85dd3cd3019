"""Layer, RMS, group and batch norm of contiguous float32 or float64.

The rank of the input selects the norm. (rows, length) has a weight for each column. (batch, channels, length)
and (batch, groups, channels, length) have one for each channel. A group, the elements that share a mean and a
variance, lies in contiguous runs of that length. It stays in cache through all its passes, while the next
group is prefetched.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, float64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, statistics, tuning
from nbtensor._kernels.cpu.move import prefetch_bytes, stream_bytes
from nbtensor._kernels.cpu.reduce import reduce
from nbtensor._kernels.cpu.rows import CHUNK
from nbtensor._kernels.scalar import standardize as recipes
from nbtensor._kernels.scalar.recipe import Recipe, in_passes
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import add_in_any_order, address_of, advance, fence, like
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.kernel import Scratch, kernel_family

SHORTEST_RUN = 16  # with fewer elements of a channel in one image, the recipe vectorizes across channels
# A segment's rows add their weight gradients in the data's own dtype, so longer segments lose precision, and
# shorter ones leave more partial sums to merge. Up to that limit, rows are cut into `SEGMENTS` segments.
SEGMENT_ROWS = 128
SEGMENTS = 32


def standardize(x: Array, weight: Array, bias: Array, axes: Shape, eps: float, centred: bool) -> list[Array]:
    """Return the result, and the mean and variance of each group."""
    out = buffer_pool.empty(x.shape, x.dtype)
    runs, groups, length = _sizes(x)
    if x.ndim > 2 and length < SHORTEST_RUN:
        recipe = recipes.forward(x.dtype, centred)
        return [out, *_in_passes(recipe, [x, weight, bias, np.array(eps)], axes, out)]
    moments = buffer_pool.empty((2, *shapes.after_reduction(x.shape, axes)), float64)
    tasks = tuning.task_count(x.size, groups)
    arrays = x, weight, bias, out, moments, Scratch(x.dtype, CHUNK)
    _forward(x.ndim).run(
        tasks, *arrays, runs, groups, length, weight.size, eps, centred, _is_streamed(x), tasks
    )
    return [out, *moments]


def gradients(
    x: Array, g: Array, weight: Array, moments: Sequence[Array], axes: Shape, eps: float, centred: bool
) -> list[Array]:
    """Return the gradient of `x`, followed by those of the weight and the bias unless the runs are short."""
    out = buffer_pool.empty(x.shape, x.dtype)
    runs, groups, length = _sizes(x)
    if x.ndim > 2 and length < SHORTEST_RUN:
        _in_passes(
            recipes.backward(x.dtype, centred, True), [x, g, weight, np.array(eps), *moments], axes, out
        )
        return [out]
    per_segment = 1 if x.ndim > 2 else min(SEGMENT_ROWS, max(8, groups // SEGMENTS))
    segments = -(-groups // per_segment)
    sums = buffer_pool.empty((segments, 2, (length, 1, runs)[x.ndim - 2]), x.dtype)
    arrays = x, g, weight, *moments, out, sums, Scratch(x.dtype, CHUNK)
    tasks = tuning.task_count(x.size, segments)
    _backward(x.ndim).run(
        tasks, *arrays, runs, groups, length, weight.size, eps, centred, _is_streamed(x), per_segment, tasks
    )
    if x.ndim == 4:
        sums = sums.reshape((len(x), -1, 2, runs))
    totals = sums if x.ndim == 3 else statistics.total(sums, (0,), x.dtype)
    return [out, *(elementwise.copy(totals[..., k, :]).reshape(weight.shape) for k in range(2))]


def _sizes(x: Array) -> Shape:
    """Return the number of runs in a group, the number of groups, and the length of a run."""
    return (x.shape[2], len(x) * x.shape[1], x.shape[3]) if x.ndim == 4 else (1, *x.shape)[-3:]


def _in_passes(recipe: Recipe, arrays: Sequence[Array], axes: Shape, out: Array) -> list[Array]:
    counts = [float(math.prod(out.shape[axis] for axis in axes))] * len(recipe.stages)
    return in_passes(reduce, elementwise.evaluate, recipe, arrays, axes, out, counts)


def _is_streamed(x: Array) -> bool:
    return 2 * x.nbytes > tuning.cache_bytes()


@jitable
def _nbytes(p: Pointer, count: int) -> int:
    return address_of(advance(p, count)) - address_of(p)


@jitable
def _run_index(rank: int, runs: int, groups: int, group: int, r: int) -> int:
    """Return the index among all runs of a group's run `r`."""
    return group * runs + r if rank == 4 else r * groups + group


@kernel_family
def _forward(rank: int) -> Function:
    """Three passes over a group in cache: its mean, its variance, and the result.

    With `streamed`, each chunk of the result is built in `scratch`, and written by non-temporal stores.
    """

    def run(
        task: int, x: Pointer, weight: Pointer, bias: Pointer, out: Pointer, moments: Pointer,
        scratch: Pointer, runs: int, groups: int, length: int, weights: int,
        eps: float, centred: int, streamed: int, tasks: int,
    ) -> None:  # fmt: skip
        ahead = _run_index(rank, runs, groups, 1, 0) * length
        # Where a group's runs are adjacent, they are summed as one stretch.
        stretches, stretch = (1, runs * length) if rank == 4 else (runs, length)
        for group in range(groups * task // tasks, groups * (task + 1) // tasks):
            total = square = 0.0
            for r in range(stretches if centred else 0):
                row = advance(x, _run_index(rank, runs, groups, group, r) * length)
                for i in range(stretch):
                    total = add_in_any_order(total, np.float64(row[i]))
            mean = total / (runs * length)
            for r in range(stretches):
                row = advance(x, _run_index(rank, runs, groups, group, r) * length)
                for i in range(stretch):
                    square = add_in_any_order(square, (row[i] - mean) * (row[i] - mean))
            moments[group], moments[groups + group] = mean, square / (runs * length)
            inverse = 1 / math.sqrt(moments[groups + group] + eps)
            for r in range(runs):
                channel = (group * runs + r) % weights if rank == 4 else group
                for chunk in range((length + CHUNK - 1) // CHUNK):
                    start, count = chunk * CHUNK, min(CHUNK, length - chunk * CHUNK)
                    at = _run_index(rank, runs, groups, group, r) * length + start
                    prefetch_bytes(address_of(advance(x, at + ahead)), _nbytes(x, count))
                    target = scratch if streamed else advance(out, at)
                    for i in range(count):
                        k = start + i if rank == 2 else channel
                        target[i] = like(x[0], (x[at + i] - mean) * inverse) * weight[k] + bias[k]
                    if streamed:
                        stream_bytes(address_of(advance(out, at)), address_of(scratch), _nbytes(x, count))
        fence()

    return run


@kernel_family
def _backward(rank: int) -> Function:
    """Two passes over a group in cache: the sums of `g` and of `g * standard`, and then the gradient of `x`.

    The first pass also gives partial gradients of the weight and the bias, in `sums`, for each `per_segment`
    groups.
    """

    def run(
        task: int, x: Pointer, g: Pointer, weight: Pointer, means: Pointer, variances: Pointer, out: Pointer,
        sums: Pointer, scratch: Pointer,
        runs: int, groups: int, length: int, weights: int,
        eps: float, centred: int, streamed: int, per_segment: int, tasks: int,
    ) -> None:  # fmt: skip
        segments = (groups + per_segment - 1) // per_segment
        ahead = _run_index(rank, runs, groups, 1, 0) * length
        width, zero = length if rank == 2 else 1 if rank == 3 else runs, like(x[0], 0)
        for group in range(
            segments * task // tasks * per_segment, min(groups, segments * (task + 1) // tasks * per_segment)
        ):
            mean, inverse, shift, slope = means[group], 1 / math.sqrt(variances[group] + eps), 0.0, 0.0
            for_weight = advance(sums, group // per_segment * 2 * width)
            for_bias = advance(for_weight, width)
            for i in range(0 if group % per_segment else 2 * width):
                for_weight[i] = 0
            for r in range(runs):
                run_shift = run_slope = 0.0
                for chunk in range((length + CHUNK - 1) // CHUNK):
                    start, g_sum, product_sum = chunk * CHUNK, zero, zero
                    at = _run_index(rank, runs, groups, group, r) * length + start
                    for i in range(min(CHUNK, length - start)):
                        standard, g_i = like(zero, (x[at + i] - mean) * inverse), g[at + i]
                        if rank == 2:
                            for_weight[start + i] += g_i * standard
                            for_bias[start + i] += g_i
                            g_i *= weight[start + i]
                        g_sum, product_sum = (
                            add_in_any_order(g_sum, g_i),
                            add_in_any_order(product_sum, g_i * standard),
                        )
                    run_shift, run_slope = run_shift + g_sum, run_slope + product_sum
                if rank == 4:
                    for_weight[r], for_bias[r], gain = (
                        run_slope,
                        run_shift,
                        weight[(group * runs + r) % weights],
                    )
                    run_shift, run_slope = run_shift * gain, run_slope * gain
                shift, slope = shift + run_shift, slope + run_slope
            if rank == 3:
                for_weight[0], for_bias[0] = slope, shift
                shift, slope = shift * weight[group], slope * weight[group]
            mean_shift, mean_slope = (
                like(zero, shift / (runs * length) if centred else 0.0),
                like(zero, slope / (runs * length)),
            )
            for r in range(runs):
                channel = (group * runs + r) % weights if rank == 4 else group
                for chunk in range((length + CHUNK - 1) // CHUNK):
                    start, count = chunk * CHUNK, min(CHUNK, length - chunk * CHUNK)
                    at = _run_index(rank, runs, groups, group, r) * length + start
                    prefetch_bytes(address_of(advance(x, at + ahead)), _nbytes(x, count))
                    prefetch_bytes(address_of(advance(g, at + ahead)), _nbytes(x, count))
                    target = scratch if streamed else advance(out, at)
                    for i in range(count):
                        g_i = g[at + i] * weight[start + i if rank == 2 else channel]
                        standard = like(zero, (x[at + i] - mean) * inverse)
                        target[i] = (g_i - mean_shift - standard * mean_slope) * like(zero, inverse)
                    if streamed:
                        stream_bytes(address_of(advance(out, at)), address_of(scratch), _nbytes(x, count))
        fence()

    return run
