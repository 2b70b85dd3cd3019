"""The kernel that runs any fold over any axes of broadcast arrays.

Loads are coalesced: neighbouring threads read neighbouring memory, whether that runs along a reduced axis or
a kept one. When there are too few results to fill the GPU, each is cut into segments, whose partial results a
second launch folds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import float64, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import team, tuning
from nbtensor._kernels.cuda.offsets import locator, table_for
from nbtensor._kernels.cuda.operands import (
    Form,
    Reader,
    bits_of,
    compound,
    define_direct,
    forms_and_arguments,
    in_vectors,
    layouts_of,
    loop,
    vector_width,
    vectors_for,
)
from nbtensor._kernels.layout import Axis, axes_of, coalesce
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.program import Program, formula, in_memory, stored
from nbtensor._runtime.cuda.gpu import Gpu
from nbtensor._runtime.cuda.kernel import THREADS, CudaKernel, kernel_family
from nbtensor._runtime.jit import Function


def reduce(fold: Fold, arrays: Sequence[Any], axes: Shape, parameter: float = 0.0) -> DeviceArray:
    """Fold `arrays`, which broadcast to the first, over `axes`. The reduced axes stay, with size 1."""
    gpu, shape = arrays[0].gpu, shapes.after_reduction(arrays[0].shape, axes)
    out = gpu.empty(shape, int64 if fold.finish is None else fold.finish.dtype)
    if not out.size:
        return out
    inputs, merging = [arrays[0].view() if not shape else arrays[0], *arrays[1:]], False
    while True:
        forms, words = forms_and_arguments(inputs, gpu)
        kernel, blocks, segments, arguments = _plan(gpu, fold, forms, axes, merging)
        if segments == 1:
            kernel.run(gpu, blocks, *arguments, bits_of(parameter), *words, out, 0)
            return out
        combiner = team.combiner_for(fold.combine, fold.terms.dtype)
        parts = gpu.empty((segments, out.size), combiner.dtype)
        tags = gpu.empty(parts.shape, int64) if combiner.tagged else parts
        kernel.run(gpu, blocks, *arguments, 0, *words, parts, tags)
        inputs, axes, merging = [tags, parts] if combiner.tagged else [parts], (0,), True
        fold = fold._replace(terms=Program(tuple(x.dtype for x in inputs)))


def greatest(terms: Program, x: DeviceArray) -> int:
    """Return the maximum of the signed integer `terms` over all of `x`, which is not empty.

    This synchronizes with the GPU anyway, so the host merges the segments, which saves the second launch.
    """
    gpu, dtype = x.gpu, team.combiner_for("max", terms.dtype).dtype
    fold = Fold(terms, "max", formula("x", (dtype, float64), dtype))
    forms, words = forms_and_arguments([x.view()], gpu)
    kernel, blocks, segments, arguments = _plan(gpu, fold, forms, tuple(range(x.ndim)), False)
    parts = gpu.empty((segments,), dtype)
    kernel.run(gpu, blocks, *arguments, 0, *words, parts, 0)
    gpu.read(parts.address, maxima := np.empty(parts.shape, parts.dtype))
    return int(maxima.max())


@tuning.planner
def _plan(
    gpu: Gpu, fold: Fold, forms: tuple[Form, ...], reduced: Shape, merging: bool
) -> tuple[CudaKernel, int, int, tuple[Any, ...]]:
    """Return the kernel, its numbers of thread blocks and of segments, and its leading arguments.

    One more operand follows the inputs: the flat index of the result.
    """
    shape, kinds = forms[0][0], fold.terms.inputs
    kept_shape, unit = shapes.after_reduction(shape, reduced), Axis(1, (0,) * (len(forms) + 1))
    axes = axes_of(shape, (*layouts_of(forms), (kept_shape, shapes.dense_strides(kept_shape))), reduced)
    by_stride = sorted(axes, key=lambda axis: -abs(axis.strides[0]))
    kept = coalesce([axis for axis in by_stride if not axis.reduced]) or [unit]
    in_order = axes if fold.finish is None else by_stride  # argmax counts positions in C order
    folded = coalesce([axis for axis in in_order if axis.reduced]) or [unit]
    across = 0 < abs(kept[-1].strides[0]) < (abs(folded[-1].strides[0]) or math.inf)
    along = kept if across else folded
    large = math.prod(shape) >= max(1, tuning.small_size)
    inner, count = along[-1], math.prod(axis.size for axis in folded)
    width = 1
    if large and not merging:
        width = vector_width(kinds, forms, inner, [axis for axis in kept + folded if axis is not inner])
        width = 1 if inner.size % width else width
    along[-1] = in_vectors(inner, width)
    results, length = (math.prod(axis.size for axis in group) for group in (kept, folded))
    reader = Reader.of(kinds, forms, inner, width, vectors_for(width) if width > 1 or not large else 8)
    partition = team.split(results, length, across, reader.vectors, count)
    kernel = _reduce(fold, reader, across and width > 1, large and len(folded) == 1, merging)
    tables = (table_for(gpu, group, len(forms) + 1) for group in (kept, folded))
    sizes = results, length, math.prod(kept_shape), inner.strides[-1]
    return kernel, partition.groups * partition.segments, partition.segments, (*partition, *sizes, *tables)


@kernel_family
def _reduce(fold: Fold, reader: Reader, across: bool, one_stride: bool, merging: bool) -> Function:
    """Each thread accumulates a strided share of a result's elements, and then its team joins the totals.

    With `across`, vectors run along a kept axis, so each element of a vector has its own accumulator. With
    `one_stride`, the reduced axes are one axis with a constant stride. With `merging`, the inputs are the
    partial results of an earlier launch.
    """
    combiner, operands = team.combiner_for(fold.combine, fold.terms.dtype), len(reader.kinds) + 1
    own, slot = (reader.width, "e") if across else (1, "0")
    if merging and combiner.tagged:
        tag = "v0"
    elif fold.finish is None:
        tag = "j" if across else f"j * {reader.width} + e"
    else:
        tag = "np.int64(0)"

    def offset(k: int) -> str:
        return f"base[{k}] + " + (
            f"min(j, stop - 1) * step{k}" if one_stride else f"at[u * {operands} + {k}]"
        )

    def over_vectors(*lines: str) -> list[str]:
        return loop("u", reader.vectors, "j = first + u * lanes", *lines)

    if fold.finish is None:
        finish = ["pointer(out, np.int64)[place] = tag"]
    else:
        kind = fold.finish.dtype
        finish = [
            f"v0, v1 = np.{fold.finish.inputs[0]}(value_of(total, tag)), from_bits(0.0, parameter)",
            *fold.finish.statements(),
            f"pointer(out, np.{in_memory(kind)})[place] = {stored(kind, fold.finish.result)}",
        ]
    part = [f"pointer(out, np.{combiner.dtype})[place] = total"]
    if combiner.tagged:
        part.append("pointer(out_tags, np.int64)[place] = tag")
    term = f"select(j < stop, np.{combiner.dtype}({fold.terms.result}), START)"
    body = [
        f"values, tags = registers(np.{combiner.dtype}, {own}), registers(np.int64, {own})",
        f"team_values, team_tags = shared(np.{combiner.dtype}, {THREADS}), shared(np.int64, {THREADS})",
        f"base, at = registers(np.int64, {operands}), registers(np.int64, {reader.vectors * operands})",
        *reader.declarations(),
        "result, segment, rank = team_position(low, high, groups)",
        "locate_result(kept, result, 0, results - 1, base)",
        *(f"step{k} = pointer(folded, np.int64)[{1 + k}]" for k in range(operands - 1) if one_stride),
        *loop("e", own, f"values[e], tags[e] = START, {combiner.first_tag}"),
        "lanes, first, stop = 1 << high - low, segment * span + rank, min(length, segment * span + span)",
        *compound(
            "while first < stop",
            *([] if one_stride else ["locate(folded, first, lanes, stop - 1, at)"]),
            *over_vectors(*reader.loads(offset)),
            *over_vectors(
                *loop(
                    "e",
                    reader.width,
                    *reader.values(),
                    *fold.terms.statements(),
                    f"term, tag = {term}, select(j < stop, {tag}, {combiner.first_tag})",
                    f"values[{slot}], tags[{slot}] = merge(values[{slot}], tags[{slot}], term, tag)",
                )
            ),
            f"first += {reader.vectors} * lanes",
        ),
        *loop(
            "index",
            own,
            "total, tag, _, _ = join(values[0], tags[0], low, high, team_values, team_tags)",
            *loop("e", own - 1, "values[e], tags[e] = values[e + 1], tags[e + 1]"),
            f"place = segment * size + base[{operands - 1}] + index * spacing",
            *compound(
                "if (rank == 0) & (result < results)",
                *compound("if segments > 1", *part),
                *compound("else", *finish),
            ),
        ),
    ]
    sizes = "low, high, groups, segments, span, results, length, size, spacing"
    return define_direct(
        f"run({sizes}, kept, folded, parameter, {reader.parameters}, out, out_tags)",
        body,
        START=combiner.start,
        merge=combiner.merge,
        join=combiner.join,
        value_of=combiner.value,
        team_position=team.team_position,
        locate=locator(operands, reader.vectors),
        locate_result=locator(operands, 1),
    )
