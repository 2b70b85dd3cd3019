"""Reductions. `axis` is one axis, several, or None for all. With `keepdims` they stay, with size 1.

`where` picks the elements that count, and `initial` is the starting value. Floats are accumulated in float64,
in an order that does not depend on the number of threads.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.apply import apply
from nbtensor._core.state import TensorLike, as_target, as_tensor
from nbtensor._kernels.cpu import small_statistics
from nbtensor._kernels.scalar.fold import position_of, totalling, truth_of
from nbtensor._kernels.scalar.nest_writer import UNROLLED
from nbtensor._ops.arithmetic import add, multiply
from nbtensor._ops.chain import chain
from nbtensor._ops.creation import ones_like
from nbtensor._ops.definition import Definition, Expr, extremum_of, folded
from nbtensor._ops.join import concat
from nbtensor._ops.reducing import (
    BROADCAST_ALONG,
    Reduction,
    broadcast_along,
    broadcastable,
    count,
    with_kept_axes,
)
from nbtensor._ops.selection import maximum, minimum, where
from nbtensor._ops.views import permute_dims

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def split_among_ties(winners: Tensor, g: Tensor, axes: Shape) -> Tensor:
    """Split the cotangent `g` evenly among the elements that the mask `winners` picks along `axes`."""
    g = broadcastable(g, winners.shape, axes)
    ties = sum(winners, axes, dtype=dtypes.computed(g.dtype), keepdims=True)
    return where(winners, g / ties, 0)


@Definition
def _sum(x: Expr, dtype: Any) -> Expr:
    return folded(totalling(x.dtype, dtype or dtypes.summed(x.dtype), "add"), x)


def _total_kernel(kernels: Any, x: Array, axes: Shape, dtype: Any, combine: Any = "add") -> Array:
    """Run the definition's fold, but also take complex numbers, and check a product for overflow."""
    return kernels.statistics.total(x, axes, dtype or dtypes.summed(x.dtype), combine)


def _small_total(source: dtypes.DType, axes: Shape, keepdims: bool, dtype: Any, combine: Any = "add") -> Any:
    return small_statistics.total(source, axes, keepdims, dtype or dtypes.summed(source), combine)


_SUM = Reduction(
    "sum",
    _sum,
    lambda g, shapes, axes: apply(BROADCAST_ALONG, g, shape=shapes[0], axes=axes),
    empty=0,
    identity=0,
    combine=add,
    small=_small_total,
    kernel=_total_kernel,
)
_SUM.primitive.on_arrays = lambda g, _, shapes, axes, **__: [broadcast_along(g, shapes[0], axes)]


def sum(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """Return the sum. Integers and bools give 64-bit integers, unless `dtype` says otherwise.

    Only the elements that the mask `where` picks count. The others reach neither the result nor the gradient,
    even if they are NaN. `initial` is added to each sum.

    Examples
    --------
    >>> nbt.sum([[1, 2], [3, 4]], axis=0)
    Tensor([4, 6])
    >>> nbt.sum([1, nbt.nan, 2], initial=10, where=[True, False, True])
    Tensor(13.)
    """
    if dtype is not None or out is not None:
        dtype = total_dtype(x, dtype, out, "sum")
    if where is True and initial is None:
        return _SUM(x, axis, keepdims, out, dtype=dtype)
    return _SUM.starting_from(initial, x, where, axis, keepdims, out, dtype=dtype)


@Definition
def _product(x: Expr, dtype: Any) -> Expr:
    return folded(totalling(x.dtype, dtype or dtypes.summed(x.dtype), "multiply"), x)


def _product_rule(g: Tensor, x: Tensor, axes: Shape) -> Tensor:
    order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)
    moved = permute_dims(x.astype(g.dtype, copy=False), order)
    others = products_of_others(moved.reshape(*moved.shape[: x.ndim - len(axes)], count(x.shape, axes)))
    return chain(
        with_kept_axes(g, x.shape, axes),
        permute_dims(others.reshape(moved.shape), shapes.inverse_order(order)),
    )


def products_of_others(x: Tensor) -> Tensor:
    """Return, for each element, the product of the others along the last axis.

    It recurses on the product of the two halves. Nothing is divided, so zeros are safe at any order.
    """
    size = x.shape[-1]
    if size <= 1:
        return ones_like(x)
    if size % 2:
        return products_of_others(concat([x, ones_like(x[..., :1])], -1))[..., :size]
    left, right = x[..., : size // 2], x[..., size // 2 :]
    rest = products_of_others(left * right)
    return concat([rest * right, rest * left], -1)


def _lower_product(trace: Any, x: Tensor, axes: Shape, dtype: Any) -> Tensor | None:
    """Leave a long product of floats to the eager kernel, which notices if a partial product overflows."""
    dtype = dtype or dtypes.summed(x.dtype)
    is_long = dtypes.is_float(dtype) and count(x.shape, axes) > UNROLLED
    if dtype.kind == "c" or (is_long and not trace.is_expanded(x)):
        return None
    return _product.lower(trace, [x], axes, dtype=dtype)


_PROD = Reduction(
    "prod",
    _product,
    _product_rule,
    empty=1,
    identity=1,
    combine=multiply,
    small=functools.partial(_small_total, combine="multiply"),
    kernel=functools.partial(_total_kernel, combine="multiply"),
    lowering=_lower_product,
)


def prod(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """Return the product. Integers and bools give 64-bit integers, unless `dtype` says otherwise.

    Examples
    --------
    >>> nbt.prod([2, 3, 4])
    Tensor(24)
    """
    dtype = total_dtype(x, dtype, out, "prod")
    if where is True and initial is None:
        return _PROD(x, axis, keepdims, out, dtype=dtype)
    return _PROD.starting_from(initial, x, where, axis, keepdims, out, dtype=dtype)


def _extreme_rule(g: Tensor, x: Tensor, out: Tensor, axes: Shape) -> Tensor:
    return split_among_ties((x == broadcastable(out, x.shape, axes)) | (x != x), g, axes)


def _extremum(name: str, largest: bool) -> Reduction:
    return Reduction(
        name,
        Definition(lambda x: extremum_of(x, largest)),
        _extreme_rule,
        compares=True,
        identity=-math.inf if largest else math.inf,
        combine=maximum if largest else minimum,
        small=functools.partial(small_statistics.extreme, largest=largest),
    )


_MAX = _extremum("max", largest=True)


def max(
    x: TensorLike,
    /,
    axis: Axes = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """Return the greatest element, or NaN if any element is NaN. Ties share the gradient evenly.

    A mask `where` needs `initial`, which is the result where it picks nothing.

    Examples
    --------
    >>> nbt.max([[1, 5], [4, 2]], axis=1)
    Tensor([5, 4])
    """
    if where is True and initial is None:
        return _MAX(x, axis, keepdims, out)
    return _MAX.starting_from(initial, x, where, axis, keepdims, out)


_MIN = _extremum("min", largest=False)


def min(
    x: TensorLike,
    /,
    axis: Axes = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """Return the least element, or NaN if any element is NaN. Ties share the gradient evenly.

    A mask `where` needs `initial`, which is the result where it picks nothing.

    Examples
    --------
    >>> nbt.min([[1, 5], [4, 2]], axis=1)
    Tensor([1, 2])
    """
    if where is True and initial is None:
        return _MIN(x, axis, keepdims, out)
    return _MIN.starting_from(initial, x, where, axis, keepdims, out)


def _position(name: str, largest: bool) -> Reduction:
    return Reduction(
        name,
        Definition(lambda x: folded(position_of(x.dtype, largest), x)),
        compares=True,
        small=functools.partial(small_statistics.argmax, largest=largest),
    )


_ARGMAX = _position("argmax", largest=True)


def argmax(
    x: TensorLike, /, axis: int | None = None, out: Tensor | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the index of the first greatest element, or of the first NaN.

    With no `axis`, the index is into the flattened tensor.

    Examples
    --------
    >>> nbt.argmax([3, 7, 7, 3])
    Tensor(1)
    """
    return _ARGMAX(x, None if axis is None else shapes.as_int(axis, "axis", "argmax"), keepdims, out)


_ARGMIN = _position("argmin", largest=False)


def argmin(
    x: TensorLike, /, axis: int | None = None, out: Tensor | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the index of the first least element, or of the first NaN.

    With no `axis`, the index is into the flattened tensor.

    Examples
    --------
    >>> nbt.argmin([3, 7, 7, 3])
    Tensor(0)
    """
    return _ARGMIN(x, None if axis is None else shapes.as_int(axis, "axis", "argmin"), keepdims, out)


_ANY = Reduction(
    "any",
    Definition(lambda x: folded(truth_of(x.dtype, every=False), x)),
    empty=False,
    identity=False,
    small=functools.partial(small_statistics.truth, every=False),
)


def any(
    x: TensorLike,
    /,
    axis: Axes = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    *,
    where: TensorLike = True,
) -> Tensor:
    """Return whether any element is nonzero.

    Examples
    --------
    >>> nbt.any([[0, 1], [1, 1]], axis=1)
    Tensor([ True,  True])
    """
    return _ANY(x, axis, keepdims, out) if where is True else _ANY.over_mask(x, where, axis, keepdims, out)


_ALL = Reduction(
    "all",
    Definition(lambda x: folded(truth_of(x.dtype, every=True), x)),
    empty=True,
    identity=True,
    small=functools.partial(small_statistics.truth, every=True),
)


def all(
    x: TensorLike,
    /,
    axis: Axes = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    *,
    where: TensorLike = True,
) -> Tensor:
    """Return whether every element is nonzero.

    Examples
    --------
    >>> nbt.all([[0, 1], [1, 1]], axis=1)
    Tensor([False,  True])
    """
    return _ALL(x, axis, keepdims, out) if where is True else _ALL.over_mask(x, where, axis, keepdims, out)


def total_dtype(x: TensorLike, dtype: DTypeLike | None, out: Tensor | None, op: str) -> dtypes.DType | None:
    """Check the `dtype` option of a sum or product. With none, an inexact `out` may widen the result."""
    if dtype is None:
        if out is None or as_target(out, op).dtype.kind not in "fVc":
            return None
        return dtypes.promoted(as_tensor(x, op).dtype, out.dtype)
    wanted = dtypes.as_dtype(dtype, op)
    if wanted.kind != "c":
        dtypes.require_real(as_tensor(x, op).dtype, f"{op} as {wanted}")
    return wanted
