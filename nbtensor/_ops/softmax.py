"""softmax and its logarithms. Each subtracts the maximum first, so nothing overflows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, float64
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.apply import apply
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.primitive import Primitive, Rule, like_first
from nbtensor._core.state import TensorLike, as_tensor, wrap
from nbtensor._core.targets import kernels_for
from nbtensor._core.tracing import tracing
from nbtensor._kernels import cpu
from nbtensor._ops.chain import chain, chain_either
from nbtensor._ops.definition import (
    Definition,
    Expr,
    converted,
    extremum_of,
    mapped,
    sum_of,
    unchecked_maximum_of,
)
from nbtensor._ops.exponential import exp
from nbtensor._ops.reducing import Reduction, with_kept_axes

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _exponentials(x: Expr, maximum: Expr) -> Expr:
    """Return `exp(x - maximum)`. The GPU's online softmax matches this expression, so keep its form."""
    return mapped("exp_nonpositive(x - y)", x, maximum, dtype=maximum.dtype)


@Definition
def _softmax(x: Expr, logarithm: bool) -> Expr:
    working = dtypes.computed(x.dtype)
    maximum = unchecked_maximum_of(converted(x, working))  # a NaN that this misses still reaches the sum
    exponentials = _exponentials(x, maximum)
    if logarithm:
        return mapped("x - y - z", x, maximum, sum_of(exponentials, "log(x)", working), dtype=x.dtype)
    reciprocal = sum_of(exponentials, f"np.{working}(1) / np.{working}(x)", working)
    return mapped("x * y", exponentials, reciprocal, dtype=x.dtype)


def _softmax_primitive(name: str, logarithm: bool, rule: Rule) -> Primitive:
    def forward(kernels: Any, x: Array, *, axes: Shape) -> Array:
        if kernels is cpu:
            return kernels.softmax.softmax(x, axes, logarithm, fallback=_softmax.run_on_cpu)
        return _softmax.run(kernels, [x], axes, logarithm=logarithm)

    def lowering(trace: Any, x: Tensor, *, axes: Shape) -> Tensor | None:
        return None if trace.is_large(x) else _softmax.lower(trace, [x], axes, logarithm=logarithm)

    return Primitive(name, forward, rule, stacks=True, shape=like_first, lowering=lowering)


@Definition
def _softmax_gradient(out: Expr, g: Expr) -> Expr:
    weighted_mean = sum_of(mapped("chain_either(x, y)", out, g), dtype=dtypes.computed(out.dtype))
    return mapped("chain_either(x, y - z)", out, g, weighted_mean, dtype=out.dtype)


def _softmax_rule(g: Tensor, out: Tensor, axes: Shape, may_overwrite: bool) -> Tensor:
    if is_recording() or tracing() is not None:
        return chain_either(out, g - chain_either(out, g).sum(axes, keepdims=True))
    kernels = kernels_for(g.device)
    if kernels is cpu:
        data = kernels.softmax.softmax_gradient(
            g._array, out._array, axes, may_overwrite, _softmax_gradient.run_on_cpu
        )
    else:
        data = _softmax_gradient.run(
            kernels, [out._array, g._array], axes, g._array if may_overwrite else None
        )
    return wrap(data, g.device)


_SOFTMAX = _softmax_primitive("softmax", False, _softmax_rule)


def softmax(x: TensorLike, /, axis: Axes = -1) -> Tensor:
    """Return ``exp(x)`` scaled to sum to 1 along `axis`.

    An element of ``-inf`` gives exactly 0. A slice that is all ``-inf``, or holds ``inf`` or NaN, gives NaN.

    Examples
    --------
    >>> nbt.softmax([1000.0, 1000.0, -nbt.inf])
    Tensor([0.5, 0.5, 0. ])
    """
    x = _as_floats(x, "softmax")
    return apply(_SOFTMAX, x, axes=shapes.as_axes(axis, x.ndim, "softmax"))


_LOG_SOFTMAX = _softmax_primitive(
    "log_softmax", True, lambda g, out, axes: g - chain(g.sum(axes, keepdims=True), exp(out))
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


@Definition
def logsumexp_terms(x: Expr) -> tuple[Expr, Expr]:
    """Give the maximum, and `log(sum(exp(x - maximum)))` as float64. Cross entropy needs them apart."""
    maximum = extremum_of(converted(x, dtypes.computed(x.dtype)))
    return maximum, sum_of(_exponentials(x, maximum), "log(x)")


def maximum_and_log_sum(kernels: Any, x: Array, axes: Shape) -> Any:
    """Compute `logsumexp_terms` for an array of float32 or float64 that is not empty."""
    if kernels is cpu:
        return kernels.softmax.maximum_and_log_sum(x, axes, fallback=logsumexp_terms.run_on_cpu)
    return logsumexp_terms.run(kernels, [x], axes)


@Definition
def _logsumexp(x: Expr) -> Expr:
    maximum, log_sum = logsumexp_terms.function(x)
    return mapped("select(abs(x) < math.inf, x + y, x)", maximum, log_sum, dtype=x.dtype, working=float64)


_LOGSUMEXP = Reduction(
    "logsumexp",
    _logsumexp,
    lambda g, x, axes: chain(with_kept_axes(g, x.shape, axes), softmax(x, axes)),
    empty=-math.inf,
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
