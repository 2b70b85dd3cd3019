"""New arrays, which are float32 by default."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base import dtypes
from nbtensor.compat.mxnet._state import State, as_dtype, number, store, wrapped
from nbtensor.compat.mxnet.base import MXNetError, translated
from nbtensor.compat.mxnet.context import Context, current_context


def create(op: str, make: Callable[..., Tensor], ctx: Context | None, dtype: Any, out: Any = None) -> Any:
    """Create an array with `make(dtype=, device=)`. The context and dtype default to those of `out`."""
    ctx = ctx or (current_context() if out is None else out.context)
    if dtype is None:
        dtype = getattr(out, "dtype", None)
    with translated():
        if not isinstance(ctx, Context):
            raise TypeError(f"{op}: ctx must be a Context, such as mx.cpu(), not {ctx!r}")
        result = wrapped(make(dtype=as_dtype(dtype, op), device=ctx.device), ctx)
    return result if out is None else store(out, result, op)


def array(source_array: Any, ctx: Context | None = None, dtype: Any = None) -> Any:
    """Return a copy of `source_array`.

    The default dtype is float32, or that of the source if it is an NDArray.
    """
    if isinstance(source_array, State):
        source_array, dtype = source_array._tensor, source_array._tensor.dtype if dtype is None else dtype
    return create("array", lambda **options: Tensor(nbt.asarray(source_array), **options), ctx, dtype)


def full(shape: Any, val: float, ctx: Context | None = None, dtype: Any = None, out: Any = None) -> Any:
    """Return an array of `val`."""
    return create("full", lambda **options: nbt.full(shape, number(val, **options)), ctx, dtype, out)


def zeros(
    shape: Any, ctx: Context | None = None, dtype: Any = None, stype: str | None = None, *, out: Any = None
) -> Any:
    """Return an array of zeros."""
    if stype not in (None, "default"):
        raise MXNetError(f"zeros: sparse arrays, such as {stype!r}, are not supported")
    return full(shape, 0, ctx, dtype, out)


def ones(shape: Any, ctx: Context | None = None, dtype: Any = None, *, out: Any = None) -> Any:
    """Return an array of ones."""
    return full(shape, 1, ctx, dtype, out)


def empty(shape: Any, ctx: Context | None = None, dtype: Any = None) -> Any:
    """Return an uninitialized array."""
    return create("empty", lambda **options: nbt.empty(shape, **options), ctx, dtype)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    ctx: Context | None = None,
    dtype: Any = None,
    *,
    out: Any = None,
) -> Any:
    """Return the numbers from `start` to `stop`, each `repeat` times. `start` and `step` are cast first."""
    first, last = (0, start) if stop is None else (start, stop)
    if not step or repeat < 1 or (last - first) / step <= 0:
        raise MXNetError(
            f"arange: needs a range that is not empty and repeat >= 1, not {first} to {last} in steps of "
            f"{step} with repeat={repeat}"
        )
    whole = all(value % 1 == 0 for value in (first, last, step))
    count = len(range(int(first), int(last), int(step))) if whole else math.ceil((last - first) / step)

    def make(dtype: Any, device: str) -> Tensor:
        origin, stride = (float(x) if dtypes.is_float(dtype) else int(x) for x in (first, step))
        return (nbt.arange(count, device=device) * stride + origin).astype(dtype).repeat(repeat)

    return create("arange", make, ctx, dtype, out)


def linspace(
    start: float, stop: float, num: int, endpoint: bool = True, ctx: Context | None = None, dtype: Any = None
) -> Any:
    """Return `num` evenly spaced numbers."""
    return create(
        "linspace", lambda **options: nbt.linspace(start, stop, num, endpoint=endpoint, **options), ctx, dtype
    )


def eye(
    N: int, M: int = 0, k: int = 0, ctx: Context | None = None, dtype: Any = None, *, out: Any = None
) -> Any:
    """Return ones on diagonal `k`. With no `M`, the matrix is square."""
    return create("eye", lambda **options: nbt.eye(N, M or N, k=k, **options), ctx, dtype, out)
