"""Factorizations and solvers, which go to cuSOLVER through CuPy. Each waits, to learn of failure."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._kernels.cuda import elementwise, memory, statistics
from nbtensor._kernels.cuda.operands import unsupported
from nbtensor._kernels.cuda.reduce import reduce
from nbtensor._kernels.scalar.fold import extreme_of
from nbtensor._kernels.scalar.program import formula


def call(name: str, *arrays: DeviceArray, **options: Any) -> Any:
    """The function of `numpy.linalg` with this name, on arrays of single or double precision."""
    gpu = arrays[0].gpu
    if name in ("eig", "eigvals"):
        unsupported(name)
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


def svd(x: DeviceArray, **options: bool) -> Any:
    """A matrix that is not finite gives NaN or infinity, as on the CPU."""
    if not x.size:
        return call("svd", x, **options)
    real = x.real.dtype
    peaks = reduce(extreme_of(formula("abs(x)", (x.dtype,), real), True), [x], (x.ndim - 2, x.ndim - 1))
    if np.isfinite(memory.download(statistics.extreme(peaks, tuple(range(x.ndim)), True))).all():
        return call("svd", x, **options)
    left, values, right = call(
        "svd", _unless_finite(peaks, x, np.array(0, x.dtype)), **options | {"compute_uv": True}
    )
    values, unknown = _unless_finite(peaks[..., 0], values, peaks[..., 0]), np.array(np.nan, x.dtype)
    if not options.get("compute_uv", True):
        return values
    return _unless_finite(peaks, left, unknown), values, _unless_finite(peaks, right, unknown)


def _unless_finite(peaks: DeviceArray, x: DeviceArray, instead: Any) -> DeviceArray:
    program = formula("select(x < like(x, math.inf), y, z)", (peaks.dtype, x.dtype, x.dtype), x.dtype)
    return elementwise.evaluate(program, [peaks, x, instead])
