"""softmax and its logarithms. Each subtracts the maximum first, so nothing overflows."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import float64
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.apply import apply
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.state import TensorLike, as_tensor, wrap
from nbtensor._core.targets import kernels_for
from nbtensor._core.tracing import tracing
from nbtensor._kernels.scalar.fold import summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._ops.chain import chain, chain_either
from nbtensor._ops.exponential import exp
from nbtensor._ops.reducing import Reduction, kept
from nbtensor._ops.reduction import traced_extreme

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _softmax_rule(g: Tensor, out: Tensor, axes: Shape, spent: bool) -> Tensor:
    if not is_recording() and tracing() is None:
        return wrap(
            kernels_for(g.device).softmax.softmax_gradient(g._array, out._array, axes, spent), g.device
        )
    return chain_either(out, g - chain_either(out, g).sum(axes, keepdims=True))


def traced_peak_and_sum(trace: Any, x: Tensor, axes: Shape, finish: str, dtype: dtypes.DType) -> list[Tensor]:
    """The maximum, and `finish` of the sum of the exponentials below it."""
    peak = traced_extreme(trace, x, axes)
    powers = trace.evaluate(formula("exp_nonpositive(x - y)", (x.dtype, x.dtype), x.dtype), [x, peak])
    return [
        peak,
        trace.fold(summing(formula("x", (x.dtype,), float64), finish, dtype), [powers], axes),
        powers,
    ]


def _traced_softmax(trace: Any, x: Tensor, *, axes: Shape, logarithm: bool = False) -> Tensor | None:
    if trace.is_large(x):
        return None
    wide = x.astype(dtypes.computed(x.dtype), copy=False)
    peak, total, powers = traced_peak_and_sum(
        trace, wide, axes, "log(x)" if logarithm else "1 / x", wide.dtype
    )
    return (wide - peak - total if logarithm else powers * total).astype(x.dtype, copy=False)


def _traced_logsumexp(trace: Any, x: Tensor, axes: Shape) -> Tensor:
    wide = x.astype(dtypes.computed(x.dtype), copy=False)
    joined = formula("select(abs(x) < math.inf, x + y, x)", (wide.dtype, float64), x.dtype, float64)
    return trace.evaluate(joined, traced_peak_and_sum(trace, wide, axes, "log(x)", float64)[:2])


_SOFTMAX = Primitive(
    "softmax",
    lambda kernels, x, *, axes: kernels.softmax.softmax(x, axes, False),
    _softmax_rule,
    stacks=True,
    shape=like_first,
    lowering=_traced_softmax,
)


def softmax(x: TensorLike, /, axis: Axes = -1) -> Tensor:
    """Return ``exp(x)`` scaled to sum to 1 along `axis`.

    An element of ``-inf`` gives exactly 0. A slice with nothing else, or with ``inf`` or NaN, gives NaN.

    Examples
    --------
    >>> nbt.softmax([1000.0, 1000.0, -nbt.inf])
    Tensor([0.5, 0.5, 0. ])
    """
    x = _as_floats(x, "softmax")
    return apply(_SOFTMAX, x, axes=shapes.as_axes(axis, x.ndim, "softmax"))


_LOG_SOFTMAX = Primitive(
    "log_softmax",
    lambda kernels, x, *, axes: kernels.softmax.softmax(x, axes, True),
    lambda g, out, axes: g - chain(g.sum(axes, keepdims=True), exp(out)),
    stacks=True,
    shape=like_first,
    lowering=functools.partial(_traced_softmax, logarithm=True),
)


def log_softmax(x: TensorLike, /, axis: Axes = -1) -> Tensor:
    """Return the logarithm of `softmax`, which stays finite where that underflows.

    Examples
    --------
    >>> nbt.log_softmax([0.0, -1000.0])
    Tensor([    0., -1000.])
    """
    x = _as_floats(x, "log_softmax")
    return apply(_LOG_SOFTMAX, x, axes=shapes.as_axes(axis, x.ndim, "log_softmax"))


_LOGSUMEXP = Reduction(
    "logsumexp",
    lambda kernels, x, axes: kernels.softmax.logsumexp(x, axes),
    lambda g, x, axes: chain(kept(g, x.shape, axes), softmax(x, axes)),
    lowering=_traced_logsumexp,
)


def logsumexp(
    x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """Return ``log(sum(exp(x)))`` over `axis`, or over all elements.

    Examples
    --------
    >>> nbt.logsumexp([[1000.0, 1000.0], [-nbt.inf, -nbt.inf]], axis=1)
    Tensor([1000.69314718,          -inf])
    """
    return _LOGSUMEXP(_as_floats(x, "logsumexp"), axis, keepdims, out)


def _as_floats(x: TensorLike, op: str) -> Tensor:
    x = as_tensor(x, op)
    dtypes.require_real(x.dtype, op)
    return x if dtypes.is_float(x.dtype) else x.astype(dtypes.floating(x.dtype))
