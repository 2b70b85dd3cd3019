"""Factorizations and solvers, which go to cuSOLVER through CuPy. Each synchronizes, to check for failure."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, memory, solvers
from nbtensor._kernels.cuda.operands import unsupported
from nbtensor._kernels.cuda.reduce import reduce
from nbtensor._kernels.layout import READ_LOWER_TRIANGLE
from nbtensor._kernels.scalar.fold import extreme_of
from nbtensor._kernels.scalar.program import formula, named_formula


def call(name: str, x: DeviceArray, *rest: DeviceArray, **options: Any) -> Any:
    """Call the function `name` of `numpy.linalg`, or "lu_factor", on arrays of single or double precision.

    A matrix of `x` that is not finite gives NaN throughout its results, as on the CPU.
    """
    if name in ("eig", "eigvals"):
        unsupported(name)
    if name in READ_LOWER_TRIANGLE and x.size:
        x = _hermitian(x)
    if not x.size or np.isfinite(memory.download(_max_magnitudes(x, tuple(range(x.ndim))))).all():
        return _cusolver(name, x, *rest, **options)
    magnitudes = _max_magnitudes(x, (x.ndim - 2, x.ndim - 1))
    identity = elementwise.evaluate(formula("x == y", (int64, int64), x.dtype), _rows_and_columns(x))
    result = _cusolver(name, _unless_finite(magnitudes, x, identity), *rest, **options)

    def with_nan(part: DeviceArray) -> DeviceArray:
        if part.dtype.kind == "i":
            return part
        own_axes = 2 if rest else part.ndim - x.ndim + 2  # a right side may add leading axes
        flags = magnitudes.reshape(x.shape[:-2] + (1,) * own_axes)
        return _unless_finite(flags, part, np.array(np.nan, part.dtype))

    return tuple(map(with_nan, result)) if isinstance(result, tuple) else with_nan(result)


def svd(x: DeviceArray, **options: bool) -> Any:
    """The SVD. A matrix with an infinity and no NaN gets infinite singular values, as on the CPU."""
    result = call("svd", x, **options)
    if not x.size:
        return result
    magnitudes = _max_magnitudes(x, (x.ndim - 2, x.ndim - 1))[..., 0]
    if not isinstance(result, tuple):
        return _unless_finite(magnitudes, result, magnitudes)
    return result[0], _unless_finite(magnitudes, result[1], magnitudes), result[2]


def _cusolver(name: str, *arrays: DeviceArray, **options: Any) -> Any:
    if name == "lu_factor":
        return solvers.lu_factor(*arrays)
    gpu = arrays[0].gpu
    if not all(x.size for x in arrays):  # the result depends on the shapes alone
        models = [np.broadcast_to(np.eye(*x.shape[-2:], dtype=x.dtype), x.shape) for x in arrays]
        result = getattr(np.linalg, name)(*models, **options)
        return tuple(map(gpu.upload, result)) if isinstance(result, tuple) else gpu.upload(result)
    stack = shapes.broadcast(name, *(x.shape[:-2] for x in arrays))
    dense = [elementwise.contiguous(x.broadcast(stack + x.shape[-2:])) for x in arrays]
    try:
        return gpu.call("linalg", name, dense, options)
    except np.linalg.LinAlgError as error:
        cause = {"cholesky": "not positive definite", "solve": "singular", "inv": "singular"}.get(name)
        raise np.linalg.LinAlgError(f"{name}: {f'a matrix is {cause}' if cause else error}") from None


def _hermitian(x: DeviceArray) -> DeviceArray:
    """The full Hermitian matrices for the lower triangles of `x`.

    LAPACK ignores the imaginary parts of the diagonal, but cuSOLVER needs them to be zero. One that is not
    finite makes the real part NaN, so that the result is NaN as on the CPU.
    """
    diagonal, above = "x", "y"
    if x.dtype.kind == "c":
        diagonal = "complex(x.real + (x.imag - x.imag), like(x.real, 0))"
        above = "complex(y.real, -y.imag)"
    expression = f"select(row == column, {diagonal}, select(row > column, x, {above}))"
    program = named_formula(expression, x.dtype, x=x.dtype, y=x.dtype, row=int64, column=int64)
    swapped = x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
    return elementwise.evaluate(program, [x, swapped, *_rows_and_columns(x)])


def _rows_and_columns(x: DeviceArray) -> list[DeviceArray]:
    return [memory.arange(x.shape[-2], x.device)[:, None], memory.arange(x.shape[-1], x.device)]


def _max_magnitudes(x: DeviceArray, axes: Shape) -> DeviceArray:
    """The largest absolute values over `axes`, or NaN where there is one."""
    return reduce(extreme_of(formula("abs(x)", (x.dtype,), x.real.dtype), True), [x], axes)


def _unless_finite(magnitudes: DeviceArray, x: DeviceArray, instead: Any) -> DeviceArray:
    """`x` where `magnitudes` is finite, and `instead` elsewhere."""
    program = formula("select(x < like(x, math.inf), y, z)", (magnitudes.dtype, x.dtype, x.dtype), x.dtype)
    return elementwise.evaluate(program, [magnitudes, x, instead])
