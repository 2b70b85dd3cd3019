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

    if last is not None:
        out = buffer_pool.empty(x.shape, last.dtype) if out is None else out
        for key in slabs(x.shape, axes) if x.size else ():
            in_passes(reduce, elementwise.evaluate, recipe, _slab(arrays, key), axes, out[key], parameters)
        return [out]

    shape = shapes.collapsed(x.shape, axes)
    if math.prod(shape) <= tuning.slab_results:
        return in_passes(reduce, elementwise.evaluate, recipe, arrays, axes, None, parameters)
    results = [buffer_pool.empty(shape, stages[k - len(arrays)].dtype) for k in kept]
    for key in slabs(x.shape, axes):
        parts = in_passes(reduce, elementwise.evaluate, recipe, _slab(arrays, key), axes, None, parameters)
        for result, part in zip(results, parts, strict=True):
            elementwise.assign(result[key], part)
    return results


def _slab(arrays: Sequence[Array], key: tuple[Any, ...]) -> list[Array]:
    return [x[key] if x.ndim else x for x in arrays]
