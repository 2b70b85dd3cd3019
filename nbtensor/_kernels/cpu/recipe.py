"""Running any `Recipe`, with one pass over the input for each fold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.reduce import reduce, slabs
from nbtensor._kernels.scalar.recipe import Recipe, in_passes
from nbtensor._runtime import buffer_pool


def run(
    recipe: Recipe, arrays: Sequence[Array], axes: Shape, parameters: Sequence[float], out: Array | None
) -> list[Array]:
    """Return the elementwise result if the recipe has one, in `out` if that is given, or else the kept ones.

    `arrays` are inputs of one shape, and then 0-d constants. Only an elementwise result may be empty.
    """
    x, (stages, last, kept) = arrays[0], recipe
    if last is None and len(stages) == 1:
        fold: Any = stages[0].work
        return [reduce(fold, [arrays[k] for k in stages[0].operands], axes, parameters[0])]

    if last is not None and out is None:
        out = buffer_pool.empty(x.shape, last.dtype)
    if out is not None and not x.size:
        return [out]
    slab_size = tuning.slab_results
    if x.size <= slab_size or math.prod(shapes.after_reduction(x.shape, axes)) <= slab_size:  # a single slab
        results = in_passes(reduce, elementwise.evaluate, recipe, arrays, axes, out, parameters)
        return results if out is None else [out]

    shape = shapes.after_reduction(x.shape, axes)
    results = [buffer_pool.empty(shape, stages[k - len(arrays)].dtype) for k in kept]
    for key in slabs(x.shape, axes):
        slab = [array[key] if array.ndim else array for array in arrays]
        target = None if out is None else out[key]
        parts = in_passes(reduce, elementwise.evaluate, recipe, slab, axes, target, parameters)
        for result, part in zip(results, parts, strict=True):
            elementwise.assign(result[key], part)
    return results if out is None else [out]
