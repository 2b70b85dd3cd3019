"""Layer, RMS, group and batch norm of contiguous float32 or float64.

The rank tells which. (rows, length) has a weight for each column. (batch, channels, length) and
(batch, groups, channels, length) have one for each channel. What is standardized together lies in runs of
that length, and stays in cache through all its passes, while the next is fetched.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, float64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, statistics, tuning
from nbtensor._kernels.cpu.move import fetch, stream
from nbtensor._kernels.cpu.reduce import reduce
from nbtensor._kernels.cpu.rows import CHUNK
from nbtensor._kernels.scalar import standardize as recipes
from nbtensor._kernels.scalar.recipe import Recipe, in_passes
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import add_in_any_order, address_of, advance, fence, like
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.kernel import Scratch, kernel_family

SHORTEST_RUN = 16  # of a channel in one image; shorter ones are reduced across the channels
SEGMENT_ROWS = 128  # at most, whose gradients for the weight are summed in the data's own type
SEGMENTS = 32  # that fewer rows are cut into, by size alone


def standardize(x: Array, weight: Array, bias: Array, axes: Shape, eps: float, centred: bool) -> list[Array]:
    """The result, and the mean and variance of each group."""
    out, (runs, groups, length) = buffer_pool.empty(x.shape, x.dtype), _sizes(x)
    if x.ndim > 2 and length < SHORTEST_RUN:
        return [
            out,
            *_in_passes(recipes.forward(x.dtype, centred), [x, weight, bias, np.array(eps)], axes, out),
        ]
    moments, tasks = (
        buffer_pool.empty((2, *shapes.collapsed(x.shape, axes)), float64),
        tuning.task_count(x.size, groups),
    )
    arrays = x, weight, bias, out, moments, Scratch(x.dtype, CHUNK)
    _forward(x.ndim).run(tasks, *arrays, runs, groups, length, weight.size, eps, centred, _streamed(x), tasks)
    return [out, *moments]


def gradients(
    x: Array, g: Array, weight: Array, moments: Sequence[Array], axes: Shape, eps: float, centred: bool
) -> list[Array]:
    """That of `x`, and where they come with it, those of the weight and the bias."""
    out, (runs, groups, length) = buffer_pool.empty(x.shape, x.dtype), _sizes(x)
    if x.ndim > 2 and length < SHORTEST_RUN:
        _in_passes(
            recipes.backward(x.dtype, centred, True), [x, g, weight, np.array(eps), *moments], axes, out
        )
        return [out]
    share = 1 if x.ndim > 2 else min(SEGMENT_ROWS, max(8, groups // SEGMENTS))
    segments = -(-groups // share)
    sums = buffer_pool.empty((segments, 2, (length, 1, runs)[x.ndim - 2]), x.dtype)
    arrays, tasks = (
        (x, g, weight, *moments, out, sums, Scratch(x.dtype, CHUNK)),
        tuning.task_count(x.size, segments),
    )
    _backward(x.ndim).run(
        tasks, *arrays, runs, groups, length, weight.size, eps, centred, _streamed(x), share, tasks
    )
    if x.ndim == 4:
        sums = sums.reshape((len(x), -1, 2, runs))
    totals = sums if x.ndim == 3 else statistics.total(sums, (0,), x.dtype)
    return [out, *(elementwise.copy(totals[..., k, :]).reshape(weight.shape) for k in range(2))]


def _sizes(x: Array) -> Shape:
    """The runs in a group, the groups, and the length of a run."""
    return (x.shape[2], len(x) * x.shape[1], x.shape[3]) if x.ndim == 4 else (1, *x.shape)[-3:]


def _in_passes(recipe: Recipe, arrays: Sequence[Array], axes: Shape, out: Array) -> list[Array]:
    counts = [float(math.prod(out.shape[axis] for axis in axes))] * len(recipe.stages)
    return in_passes(reduce, elementwise.evaluate, recipe, arrays, axes, out, counts)


def _streamed(x: Array) -> bool:
    return 2 * x.nbytes > tuning.cache_bytes()


@jitable
def _bytes(p: Pointer, count: int) -> int:
    return address_of(advance(p, count)) - address_of(p)


@jitable
def _run(rank: int, runs: int, groups: int, group: int, r: int) -> int:
    """The place of a group's run `r` among all runs."""
    return group * runs + r if rank == 4 else r * groups + group


@kernel_family
def _forward(rank: int) -> Function:
    def run(
        task: int, x: Pointer, weight: Pointer, bias: Pointer, out: Pointer, moments: Pointer, spare: Pointer,
        runs: int, groups: int, length: int, weights: int,
        eps: float, centred: int, streamed: int, tasks: int,
    ) -> None:  # fmt: skip
        ahead = _run(rank, runs, groups, 1, 0) * length
        stretches, stretch = (1, runs * length) if rank == 4 else (runs, length)  # where runs adjoin
        for group in range(groups * task // tasks, groups * (task + 1) // tasks):
            total = square = 0.0
            for r in range(stretches if centred else 0):
                row = advance(x, _run(rank, runs, groups, group, r) * length)
                for i in range(stretch):
                    total = add_in_any_order(total, np.float64(row[i]))
            mean = total / (runs * length)
            for r in range(stretches):
                row = advance(x, _run(rank, runs, groups, group, r) * length)
                for i in range(stretch):
                    square = add_in_any_order(square, (row[i] - mean) * (row[i] - mean))
            moments[group], moments[groups + group] = mean, square / (runs * length)
            inverse = 1 / math.sqrt(moments[groups + group] + eps)
            for r in range(runs):
                channel = (group * runs + r) % weights if rank == 4 else group
                for chunk in range((length + CHUNK - 1) // CHUNK):
                    start, count = chunk * CHUNK, min(CHUNK, length - chunk * CHUNK)
                    at = _run(rank, runs, groups, group, r) * length + start
                    fetch(address_of(advance(x, at + ahead)), _bytes(x, count))
                    target = spare if streamed else advance(out, at)
                    for i in range(count):
                        k = start + i if rank == 2 else channel
                        target[i] = like(x[0], (x[at + i] - mean) * inverse) * weight[k] + bias[k]
                    if streamed:
                        stream(address_of(advance(out, at)), address_of(spare), _bytes(x, count))
        fence()

    return run


@kernel_family
def _backward(rank: int) -> Function:
    def run(
        task: int, x: Pointer, g: Pointer, weight: Pointer, means: Pointer, variances: Pointer, out: Pointer,
        sums: Pointer, spare: Pointer,
        runs: int, groups: int, length: int, weights: int,
        eps: float, centred: int, streamed: int, share: int, tasks: int,
    ) -> None:  # fmt: skip
        segments, ahead = (groups + share - 1) // share, _run(rank, runs, groups, 1, 0) * length
        width, zero = length if rank == 2 else 1 if rank == 3 else runs, like(x[0], 0)
        for group in range(
            segments * task // tasks * share, min(groups, segments * (task + 1) // tasks * share)
        ):
            mean, inverse, shift, slope = means[group], 1 / math.sqrt(variances[group] + eps), 0.0, 0.0
            for_weight = advance(sums, group // share * 2 * width)
            for_bias = advance(for_weight, width)
            for i in range(0 if group % share else 2 * width):
                for_weight[i] = 0
            for r in range(runs):
                run_shift = run_slope = 0.0
                for chunk in range((length + CHUNK - 1) // CHUNK):
                    start, plain, scaled = chunk * CHUNK, zero, zero
                    at = _run(rank, runs, groups, group, r) * length + start
                    for i in range(min(CHUNK, length - start)):
                        standard, pull = like(zero, (x[at + i] - mean) * inverse), g[at + i]
                        if rank == 2:
                            for_weight[start + i] += pull * standard
                            for_bias[start + i] += pull
                            pull *= weight[start + i]
                        plain, scaled = (
                            add_in_any_order(plain, pull),
                            add_in_any_order(scaled, pull * standard),
                        )
                    run_shift, run_slope = run_shift + plain, run_slope + scaled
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
            less, tilt = (
                like(zero, shift / (runs * length) if centred else 0.0),
                like(zero, slope / (runs * length)),
            )
            for r in range(runs):
                channel = (group * runs + r) % weights if rank == 4 else group
                for chunk in range((length + CHUNK - 1) // CHUNK):
                    start, count = chunk * CHUNK, min(CHUNK, length - chunk * CHUNK)
                    at = _run(rank, runs, groups, group, r) * length + start
                    fetch(address_of(advance(x, at + ahead)), _bytes(x, count))
                    fetch(address_of(advance(g, at + ahead)), _bytes(x, count))
                    target = spare if streamed else advance(out, at)
                    for i in range(count):
                        pull = g[at + i] * weight[start + i if rank == 2 else channel]
                        standard = like(zero, (x[at + i] - mean) * inverse)
                        target[i] = (pull - less - standard * tilt) * like(zero, inverse)
                    if streamed:
                        stream(address_of(advance(out, at)), address_of(spare), _bytes(x, count))
        fence()

    return run
