"""Running any `Recipe`: a single fold as a plain reduction, and the others as `rows` chooses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import rows
from nbtensor._kernels.cuda.reduce import reduce
from nbtensor._kernels.scalar.recipe import Recipe


def run(
    recipe: Recipe, arrays: Sequence[Any], axes: Shape, parameters: Sequence[float], out: DeviceArray | None
) -> list[DeviceArray]:
    """Return the elementwise result if the recipe has one, in `out` if that is given, or else the kept ones.

    `arrays` are inputs of one shape, and then 0-d constants on the host.
    """
    x, (stages, last, _) = arrays[0], recipe
    if last is not None:
        result = x.gpu.empty(x.shape, last.dtype) if out is None else out
        rows.run(recipe, arrays, axes, result, parameters)
        return [result]
    if len(stages) == 1:
        fold: Any = stages[0].work
        return [reduce(fold, [arrays[k] for k in stages[0].operands], axes, parameters[0])]
    return rows.run(recipe, arrays, axes, None, parameters)
