"""Factorizations and solvers, which go to cuSOLVER through CuPy. Each waits, to learn of failure."""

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
from nbtensor._kernels.scalar.program import formula, named


def call(name: str, x: DeviceArray, *rest: DeviceArray, **options: Any) -> Any:
    """The function of `numpy.linalg` with this name, or "lu_factor", on arrays of single or double precision.

    A matrix of `x` that is not finite gives NaN throughout its results, as on the CPU.
    """
    if name in ("eig", "eigvals"):
        unsupported(name)
    if name in READ_LOWER_TRIANGLE and x.size:
        x = _hermitian(x)
    if not x.size or np.isfinite(memory.download(_peaks(x, tuple(range(x.ndim))))).all():
        return _cusolver(name, x, *rest, **options)
    peaks = _peaks(x, (x.ndim - 2, x.ndim - 1))
    identity = elementwise.evaluate(formula("x == y", (int64, int64), x.dtype), _rows_and_columns(x))
    result = _cusolver(name, _unless_finite(peaks, x, identity), *rest, **options)

    def blanked(part: DeviceArray) -> DeviceArray:
        if part.dtype.kind == "i":
            return part
        own_axes = 2 if rest else part.ndim - x.ndim + 2  # a right side may add leading axes
        flags = peaks.reshape(x.shape[:-2] + (1,) * own_axes)
        return _unless_finite(flags, part, np.array(np.nan, part.dtype))

    return tuple(map(blanked, result)) if isinstance(result, tuple) else blanked(result)


def svd(x: DeviceArray, **options: bool) -> Any:
    """The singular values of a matrix with an infinity and no NaN are infinite, as on the CPU."""
    result = call("svd", x, **options)
    if not x.size:
        return result
    peaks = _peaks(x, (x.ndim - 2, x.ndim - 1))[..., 0]
    if not isinstance(result, tuple):
        return _unless_finite(peaks, result, peaks)
    return result[0], _unless_finite(peaks, result[1], peaks), result[2]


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
    """The matrices that the lower triangles stand for.

    LAPACK ignores the imaginary parts of a diagonal, but cuSOLVER needs them to be zero. One that is not
    finite moves to the real part, so that it gives NaN as on the CPU.
    """
    diagonal, above = "x", "y"
    if x.dtype.kind == "c":
        diagonal = "complex(x.real + (x.imag - x.imag), like(x.real, 0))"
        above = "complex(y.real, -y.imag)"
    expression = f"select(row == column, {diagonal}, select(row > column, x, {above}))"
    program = named(expression, x.dtype, x=x.dtype, y=x.dtype, row=int64, column=int64)
    swapped = x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
    return elementwise.evaluate(program, [x, swapped, *_rows_and_columns(x)])


def _rows_and_columns(x: DeviceArray) -> list[DeviceArray]:
    return [memory.arange(x.shape[-2], x.device)[:, None], memory.arange(x.shape[-1], x.device)]


def _peaks(x: DeviceArray, axes: Shape) -> DeviceArray:
    """The greatest sizes, or NaN."""
    return reduce(extreme_of(formula("abs(x)", (x.dtype,), x.real.dtype), True), [x], axes)


def _unless_finite(peaks: DeviceArray, x: DeviceArray, instead: Any) -> DeviceArray:
    program = formula("select(x < like(x, math.inf), y, z)", (peaks.dtype, x.dtype, x.dtype), x.dtype)
    return elementwise.evaluate(program, [peaks, x, instead])
