"""softmax, log_softmax and logsumexp, of float arrays. Halves are computed as float32."""

from __future__ import annotations

import functools

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType, float64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, rows
from nbtensor._kernels.cuda.row_kernel import powers
from nbtensor._kernels.scalar.fold import Fold, extreme_of, summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._kernels.scalar.recipe import Recipe, Stage


def softmax(x: DeviceArray, axes: Shape, logarithm: bool) -> DeviceArray:
    """With `logarithm`, log_softmax."""
    out = x.gpu.empty(x.shape, x.dtype)
    rows.run(_softmax(x.dtype, logarithm), [x], axes, out)
    return out


def softmax_gradient(grad: DeviceArray, out: DeviceArray, axes: Shape, in_place: bool) -> DeviceArray:
    """`out * (grad - sum(grad * out))`, in which a zero `out` silences an infinite `grad`."""
    result = grad if in_place else out.gpu.empty(out.shape, out.dtype)
    rows.run(_gradient(out.dtype), [out, grad], axes, result)
    return result


def logsumexp(x: DeviceArray, axes: Shape) -> DeviceArray:
    if not x.size:
        return elementwise.filled(x.gpu, shapes.collapsed(x.shape, axes), -np.inf, x.dtype)
    return rows.run(_logsumexp(x.dtype), [x], axes)[0]


def peak_and_log_sum(x: DeviceArray, axes: Shape) -> list[DeviceArray]:
    """The two parts of `logsumexp`, the second as float64, for float32 or float64 that is not empty."""
    return rows.run(Recipe(_logsumexp(x.dtype).stages[:2], kept=(1, 2)), [x], axes)


def _sum_of_powers(source: DType, finish: str, dtype: DType) -> Stage:
    """Of `x` less the stage before."""
    return Stage(summing(powers(source), finish, dtype), (0, 1))


@functools.cache
def _softmax(dtype: DType, logarithm: bool) -> Recipe:
    """The compiler sees that two stages take the same exponentials, and keeps them.

    A NaN that the peak misses still reaches the sum.
    """
    number = dtypes.computed(dtype)
    finish, last = (
        ("log(x)", "x - y - z")
        if logarithm
        else (f"np.{number}(1) / np.{number}(x)", "exp_nonpositive(x - y) * z")
    )
    peak = Fold(formula("x", (dtype,), number), "max", formula("x", (number, float64), number))
    stages = Stage(peak, (0,)), _sum_of_powers(dtype, finish, number)
    return Recipe(stages, Stage(formula(last, (dtype, number, number), dtype), (0, 1, 2)))


@functools.cache
def _gradient(dtype: DType) -> Recipe:
    number = dtypes.computed(dtype)
    mean = summing(formula("chain_either(x, y)", (dtype, dtype), float64), "x", number)
    return Recipe(
        (Stage(mean, (0, 1)),),
        Stage(formula("chain_either(x, y - z)", (dtype, dtype, number), dtype), (0, 1, 2)),
    )


@functools.cache
def _logsumexp(dtype: DType) -> Recipe:
    joined = formula("select(abs(x) < math.inf, x + y, x)", (dtypes.computed(dtype), float64), dtype, float64)
    peak = extreme_of(formula("x", (dtype,), dtypes.computed(dtype)), True)
    return Recipe(
        (Stage(peak, (0,)), _sum_of_powers(dtype, "log(x)", float64), Stage(joined, (1, 2))), kept=(3,)
    )
