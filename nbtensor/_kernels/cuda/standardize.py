"""Layer, RMS, group and batch norm of contiguous floats. A row stays in registers through all its passes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import rows
from nbtensor._kernels.scalar import standardize as recipes


def standardize(
    x: DeviceArray, weight: DeviceArray, bias: DeviceArray, axes: Shape, eps: float, centred: bool
) -> list[DeviceArray]:
    """Return the result, and the mean and variance of each group."""
    out, count = x.gpu.empty(x.shape, x.dtype), math.prod(x.shape[axis] for axis in axes)
    recipe = recipes.forward(x.dtype, centred)
    return [out, *rows.run(recipe, [x, weight, bias, np.array(eps)], axes, out, [count] * 2)]


def gradients(
    x: DeviceArray, g: DeviceArray, weight: DeviceArray, moments: Any, axes: Shape, eps: float, centred: bool
) -> list[DeviceArray]:
    """Return only the gradient of `x`.

    Unless the batch axis is reduced, the moments are recomputed from the row in registers, which reads no
    extra memory.
    """
    out = x.gpu.empty(x.shape, x.dtype)
    count = math.prod(x.shape[axis] for axis in axes)
    measured = 0 in axes
    recipe, arrays = recipes.backward(x.dtype, centred, measured), [x, g, weight, np.array(eps)]
    rows.run(recipe, [*arrays, *moments] if measured else arrays, axes, out, [count] * len(recipe.stages))
    return [out]
