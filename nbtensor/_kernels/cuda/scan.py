"""Prefix sums and products. Floats are accumulated in float64.

A thread scans a few adjacent elements, and a scan over its team supplies the total before them. If the lines
are too few to fill the GPU, each is split into segments, whose totals a first launch computes.
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType, int64
from nbtensor._kernels.cuda import elementwise, team, tuning
from nbtensor._kernels.cuda.operands import unsupported
from nbtensor._kernels.cuda.team import team_position
from nbtensor._kernels.scalar.fold import accumulator
from nbtensor._kernels.scalar.program import cast, formula, in_memory, scalar_function
from nbtensor._runtime.cuda.intrinsics import VECTOR_BYTES, load, registers, shared, store
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family, min_blocks
from nbtensor._runtime.intrinsics import advance, pointer, select
from nbtensor._runtime.jit import Function

RUN = 8  # adjacent elements that a thread scans serially
MOST_SEGMENTS = 16  # for each thread of a team, since the team adds up all earlier segments itself


def scan(x: DeviceArray, axis: int, dtype: DType, multiply: bool) -> DeviceArray:
    """The inclusive prefix sums or products of `x` along `axis`, in `dtype`."""
    if dtype.kind == "c":
        if multiply:
            unsupported("cumulative_prod of complex numbers")
        return elementwise.by_parts(lambda part: scan(part, axis, part.dtype, False), x, dtype)
    x, gpu, length, inner = elementwise.contiguous(x), x.gpu, x.shape[axis], math.prod(x.shape[axis + 1 :])
    out = gpu.empty(x.shape, dtype)
    if not x.size:
        return out
    lines, width = x.size // length, min(RUN, VECTOR_BYTES // max(x.itemsize, dtype.itemsize))
    if inner > 1 or x.size < tuning.small_size or x.address % VECTOR_BYTES or length % width:
        width = 1
    team_size = THREADS >> min(team.WARP_BITS, tuning.ceil_log2(lines)) if inner > 1 else THREADS
    partition = team.split(lines, length, inner > 1, RUN, MOST_SEGMENTS * team_size)
    kernel, blocks = _scan(x.dtype, dtype, multiply, width), partition.groups * partition.segments
    parts = gpu.empty((2, lines, partition.segments if partition.segments > 1 else 0), int64)
    if partition.segments > 1:
        kernel.run(gpu, blocks, *partition, lines, length, inner, x, 0, parts)
    kernel.run(gpu, blocks, *partition, lines, length, inner, x, out, parts)
    return out


@kernel_family
def _scan(source: DType, dtype: DType, multiply: bool, width: int) -> Function:
    """The kernel for both launches. If `out` is null, it writes only the segments' totals and tags."""
    wide = accumulator(dtype)
    _, start, _, _, merge, value_of, join = team.combiner_for("multiply" if multiply else "add", wide)
    widen, narrow = scalar_function(formula("x", (source,), wide, dtype)), scalar_function(cast(wide, dtype))
    element, result, number = in_memory(source).type, in_memory(dtype).type, wide.type
    source_size, result_size = source.itemsize, dtype.itemsize

    def run(
        low: int, high: int, groups: int, segments: int, span: int,
        lines: int, length: int, inner: int, x: int, out: int, parts: int,
    ) -> None:  # fmt: skip
        elements, results = registers(element, RUN), registers(result, RUN)
        values, tags = registers(number, RUN), registers(np.int64, RUN)
        team_values, team_tags = shared(number, THREADS), shared(np.int64, THREADS)
        wanted, segment, rank = team_position(low, high, groups)
        line, lanes, zero = min(wanted, lines - 1), 1 << high - low, np.int64(0)
        origin = line + line // inner * inner * (length - 1)
        totals = advance(pointer(parts, number), line * segments)
        total_tags = advance(pointer(parts, np.int64), (lines + line) * segments)
        carry, carry_tag = start, zero
        if out and segment:
            earlier = rank
            while earlier < segment:
                carry, carry_tag = merge(carry, carry_tag, totals[earlier], total_tags[earlier])
                earlier += lanes
            carry, carry_tag, _, _ = join(carry, carry_tag, low, high, team_values, team_tags)
        position, stop = segment * span, min(length, segment * span + span)
        while position < stop:
            first, total, tag = position + rank * RUN, start, zero
            for u in range(RUN // width):
                place = origin + min(first + u * width, stop - width) * inner
                load(elements, u * width, x + place * source_size, width)
            for i in range(RUN):
                total, tag = merge(total, tag, select(first + i < stop, widen(elements[i]), start), zero)
                values[i], tags[i] = total, tag
            total, tag, before, before_tag = join(total, tag, low, high, team_values, team_tags)
            if out and wanted < lines:
                before, before_tag = merge(carry, carry_tag, before, before_tag)
                for i in range(RUN):
                    running, running_tag = merge(before, before_tag, values[i], tags[i])
                    results[i] = narrow(value_of(running, running_tag))
                for u in range(RUN // width):
                    if first + u * width < stop:
                        store(
                            out + (origin + (first + u * width) * inner) * result_size,
                            results,
                            u * width,
                            width,
                        )
            carry, carry_tag = merge(carry, carry_tag, total, tag)
            position += lanes * RUN
        if not out and rank == 0 and wanted < lines:
            totals[segment], total_tags[segment] = carry, carry_tag

    return min_blocks(3, run)
