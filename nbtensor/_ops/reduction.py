"""Reductions. `axis` is one axis, several, or None for all. With `keepdims` they stay, as size 1.

`where` picks the elements that count, and `initial` is one more. Floats are accumulated in float64, in an
order that does not depend on the number of threads.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.apply import apply
from nbtensor._core.state import TensorLike, as_target, as_tensor, wrap
from nbtensor._kernels.cpu import small_statistics
from nbtensor._kernels.scalar.fold import Fold, extreme_of, position_of, totalling, truth_of
from nbtensor._kernels.scalar.nest_writer import UNROLLED
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._ops.arithmetic import add, multiply
from nbtensor._ops.chain import chain
from nbtensor._ops.creation import ones_like
from nbtensor._ops.join import concat
from nbtensor._ops.masking import masked
from nbtensor._ops.reducing import (
    SPREAD,
    Reduction,
    aligned,
    count,
    kept,
    position_kernel,
    repeated,
)
from nbtensor._ops.selection import maximum, minimum, where
from nbtensor._ops.views import permute_dims

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def shared_among(winners: Tensor, g: Tensor, axes: Shape) -> Tensor:
    """`g`, split evenly among the `winners` along `axes`."""
    return where(
        winners,
        aligned(g, winners.shape, axes) / sum(winners, axes, dtype=dtypes.computed(g.dtype), keepdims=True),
        0,
    )


def _traced_total(trace: Any, x: Tensor, axes: Shape, dtype: Any, combine: Any = "add") -> Tensor | None:
    """A long product of floats is left to the library, which notices if a partial one leaves the range."""
    dtype = dtype or dtypes.summed(x.dtype)
    risky = combine == "multiply" and dtypes.is_float(dtype) and count(x.shape, axes) > UNROLLED
    if (dtype.kind, combine) == ("c", "multiply") or (risky and not trace.is_expanded(x)):
        return None
    return trace.fold(totalling(x.dtype, dtype, combine), [x], axes)


def _small_total(source: dtypes.DType, axes: Shape, keepdims: bool, dtype: Any, combine: Any = "add") -> Any:
    return small_statistics.total(source, axes, keepdims, dtype or dtypes.summed(source), combine)


def traced_extreme(trace: Any, x: Tensor, axes: Shape, largest: bool = True) -> Tensor:
    return trace.fold(extreme_of(Program((x.dtype,)), largest), [x], axes)


def _traced_position(trace: Any, x: Tensor, axes: Shape, largest: bool) -> Tensor:
    """A short key and its position fit one integer. A long one takes a second pass."""
    int64, float64 = dtypes.int64, dtypes.float64
    keys = trace.evaluate(position_of(x.dtype, largest).terms, [x])
    places = wrap(trace.iota(tuple(n if k in axes else 1 for k, n in enumerate(x.shape)), x.device), x.device)
    if keys.dtype.itemsize <= 4 and places.size < 1 << 32:
        terms = formula("(x << 32) + (4294967295 - y)", (keys.dtype, int64), int64, int64)
        return trace.fold(
            Fold(terms, "max", formula("~x & 4294967295", (int64, float64), int64)), [keys, places], axes
        )
    terms = formula(f"select(x == y, -z, {-(1 << 62)})", (keys.dtype, keys.dtype, int64), int64)
    best = trace.fold(
        Fold(Program((keys.dtype,)), "max", formula("x", (keys.dtype, float64), keys.dtype)), [keys], axes
    )
    return trace.fold(Fold(terms, "max", formula("-x", (int64, float64), int64)), [keys, best, places], axes)


_SUM = Reduction(
    "sum",
    lambda kernels, x, axes, dtype: kernels.statistics.total(x, axes, dtype or dtypes.summed(x.dtype)),
    lambda g, shapes, axes: apply(SPREAD, g, shape=shapes[0], axes=axes),
    lowering=_traced_total,
    dtype=dtypes.summed,
    small=_small_total,
)
_SUM.primitive.on_arrays = lambda g, _, shapes, axes, **__: [repeated(g, shapes[0], axes)]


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

    Only the elements that the mask `where` picks count, and `initial` is one more. The others reach neither
    the result nor the gradient, even if they are NaN.

    Examples
    --------
    >>> nbt.sum([[1, 2], [3, 4]], axis=0)
    Tensor([4, 6])
    >>> nbt.sum([1, nbt.nan, 2], initial=10, where=[True, False, True])
    Tensor(13.)
    """
    dtype = None if dtype is None is out else total_type(x, dtype, out, "sum")
    if where is True and initial is None:
        return _SUM(x, axis, keepdims, out, dtype=dtype)
    return _SUM.starting_from(initial, add, masked(x, where, 0, "sum"), axis, keepdims, out, dtype=dtype)


def _product_rule(g: Tensor, x: Tensor, axes: Shape) -> Tensor:
    order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)
    moved = permute_dims(x.astype(g.dtype, copy=False), order)
    others = products_of_others(moved.reshape(*moved.shape[: x.ndim - len(axes)], count(x.shape, axes)))
    return chain(
        kept(g, x.shape, axes), permute_dims(others.reshape(moved.shape), shapes.inverse_order(order))
    )


def products_of_others(x: Tensor) -> Tensor:
    """Along the last axis, by halving. Nothing is divided, so zeros are no trouble at any order."""
    size = x.shape[-1]
    if size <= 1:
        return ones_like(x)
    if size % 2:
        return products_of_others(concat([x, ones_like(x[..., :1])], -1))[..., :size]
    left, right = x[..., : size // 2], x[..., size // 2 :]
    rest = products_of_others(left * right)
    return concat([rest * right, rest * left], -1)


_PROD = Reduction(
    "prod",
    lambda kernels, x, axes, dtype: kernels.statistics.total(
        x, axes, dtype or dtypes.summed(x.dtype), "multiply"
    ),
    _product_rule,
    lowering=functools.partial(_traced_total, combine="multiply"),
    dtype=dtypes.summed,
    small=functools.partial(_small_total, combine="multiply"),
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
    dtype = total_type(x, dtype, out, "prod")
    if where is True and initial is None:
        return _PROD(x, axis, keepdims, out, dtype=dtype)
    x = masked(x, where, 1, "prod")
    return _PROD.starting_from(initial, multiply, x, axis, keepdims, out, dtype=dtype)


def _extreme_rule(g: Tensor, x: Tensor, out: Tensor, axes: Shape) -> Tensor:
    return shared_among((x == aligned(out, x.shape, axes)) | (x != x), g, axes)


_MAX = Reduction(
    "max",
    lambda kernels, x, axes: kernels.statistics.extreme(x, axes, largest=True),
    _extreme_rule,
    lowering=traced_extreme,
    small=functools.partial(small_statistics.extreme, largest=True),
    by_order=True,
)


def max(
    x: TensorLike,
    /,
    axis: Axes = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """Return the greatest element, or NaN if there is one. Ties share the gradient evenly.

    A mask `where` needs `initial`, which is the result where it picks nothing.

    Examples
    --------
    >>> nbt.max([[1, 5], [4, 2]], axis=1)
    Tensor([5, 4])
    """
    if where is True and initial is None:
        return _MAX(x, axis, keepdims, out)
    return _MAX.starting_from(initial, maximum, masked(x, where, -math.inf, "max"), axis, keepdims, out)


_MIN = Reduction(
    "min",
    lambda kernels, x, axes: kernels.statistics.extreme(x, axes, largest=False),
    _extreme_rule,
    lowering=functools.partial(traced_extreme, largest=False),
    small=functools.partial(small_statistics.extreme, largest=False),
    by_order=True,
)


def min(
    x: TensorLike,
    /,
    axis: Axes = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """Return the least element, or NaN if there is one. Ties share the gradient evenly.

    A mask `where` needs `initial`, which is the result where it picks nothing.

    Examples
    --------
    >>> nbt.min([[1, 5], [4, 2]], axis=1)
    Tensor([1, 2])
    """
    if where is True and initial is None:
        return _MIN(x, axis, keepdims, out)
    return _MIN.starting_from(initial, minimum, masked(x, where, math.inf, "min"), axis, keepdims, out)


_ARGMAX = Reduction(
    "argmax",
    position_kernel("statistics", largest=True),
    lowering=functools.partial(_traced_position, largest=True),
    small=functools.partial(small_statistics.position_of_extreme, largest=True),
    dtype=lambda _: dtypes.int64,
    by_order=True,
)


def argmax(
    x: TensorLike, /, axis: int | None = None, out: Tensor | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the index of the first greatest element, or of the first NaN. None counts in C order.

    Examples
    --------
    >>> nbt.argmax([3, 7, 7, 3])
    Tensor(1)
    """
    return _ARGMAX(x, None if axis is None else shapes.as_int(axis, "axis", "argmax"), keepdims, out)


_ARGMIN = Reduction(
    "argmin",
    position_kernel("statistics", largest=False),
    lowering=functools.partial(_traced_position, largest=False),
    small=functools.partial(small_statistics.position_of_extreme, largest=False),
    dtype=lambda _: dtypes.int64,
    by_order=True,
)


def argmin(
    x: TensorLike, /, axis: int | None = None, out: Tensor | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the index of the first least element, or of the first NaN. None counts in C order.

    Examples
    --------
    >>> nbt.argmin([3, 7, 7, 3])
    Tensor(0)
    """
    return _ARGMIN(x, None if axis is None else shapes.as_int(axis, "axis", "argmin"), keepdims, out)


_ANY = Reduction(
    "any",
    lambda kernels, x, axes: kernels.statistics.truth(x, axes, every=False),
    lowering=lambda trace, x, axes: trace.fold(truth_of(x.dtype, False), [x], axes),
    small=functools.partial(small_statistics.truth, every=False),
    dtype=lambda _: dtypes.bool_,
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
    """Return whether any element is other than zero.

    Examples
    --------
    >>> nbt.any([[0, 1], [1, 1]], axis=1)
    Tensor([ True,  True])
    """
    return _ANY(x if where is True else masked(x, where, 0, "any"), axis, keepdims, out)


_ALL = Reduction(
    "all",
    lambda kernels, x, axes: kernels.statistics.truth(x, axes, every=True),
    lowering=lambda trace, x, axes: trace.fold(truth_of(x.dtype, True), [x], axes),
    small=functools.partial(small_statistics.truth, every=True),
    dtype=lambda _: dtypes.bool_,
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
    """Return whether every element is other than zero.

    Examples
    --------
    >>> nbt.all([[0, 1], [1, 1]], axis=1)
    Tensor([False,  True])
    """
    return _ALL(x if where is True else masked(x, where, 1, "all"), axis, keepdims, out)


def total_type(x: TensorLike, dtype: DTypeLike | None, out: Tensor | None, op: str) -> dtypes.DType | None:
    """The checked `dtype` option of a sum or product. A float `out` widens it."""
    if dtype is None:
        if out is None or as_target(out, op).dtype.kind not in "fVc":
            return None
        return dtypes.promoted(as_tensor(x, op).dtype, out.dtype)
    wanted = dtypes.as_dtype(dtype, op)
    if wanted.kind != "c":
        dtypes.require_real(as_tensor(x, op).dtype, f"{op} as {wanted}")
    return wanted
