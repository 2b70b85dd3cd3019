"""Cumulative sums and products, differences and integrals along one axis."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor, as_tensors, device_of
from nbtensor._ops.chain import chain
from nbtensor._ops.creation import full, ones_like
from nbtensor._ops.join import concat
from nbtensor._ops.reducing import store_if_out
from nbtensor._ops.reduction import sum, total_dtype
from nbtensor._ops.views import broadcast_to, flip, moveaxis, reshape, sliced

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


_CUMULATIVE_SUM = Primitive(
    "cumulative_sum",
    lambda kernels, x, *, axis, dtype: kernels.scan.scan(x, axis, dtype, multiply=False),
    lambda g, axis: flip(cumulative_sum(flip(g, axis), axis=axis), axis),
    stacks=True,
    shape=lambda x, *, axis, dtype: (x.shape, dtype),
)


def cumulative_sum(
    x: TensorLike,
    /,
    axis: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return the cumulative sums along `axis`, which is optional for a vector. Dtypes are those of `sum`.

    With `include_initial`, the result starts with a 0.

    Examples
    --------
    >>> nbt.cumulative_sum([1, 2, 3], include_initial=True)
    Tensor([0, 1, 3, 6])
    """
    return _cumulative(_CUMULATIVE_SUM, x, axis, dtype, 0 if include_initial else None, out)


def _product_rule(g: Tensor, x: Tensor, out: Tensor, axis: int) -> Tensor:
    """Solve the recurrence `later[i] = g[i] + x[i + 1] * later[i + 1]` by recursive doubling.

    Nothing is divided, so zeros in `x` are safe.
    """
    later = moveaxis(g, axis, 0)
    factors = moveaxis(x, axis, 0)[1:].astype(g.dtype, copy=False)
    distance = 1
    while distance < len(later):
        later = concat([later[:-distance] + chain(later[distance:], factors), later[-distance:]])
        factors, distance = factors[:-distance] * factors[distance:], 2 * distance
    products = moveaxis(out, axis, 0)
    return moveaxis(chain(later, concat([ones_like(products[:1]), products[:-1]])), 0, axis)


_CUMULATIVE_PROD = Primitive(
    "cumulative_prod",
    lambda kernels, x, *, axis, dtype: kernels.scan.scan(x, axis, dtype, multiply=True),
    _product_rule,
    stacks=True,
    shape=lambda x, *, axis, dtype: (x.shape, dtype),
)


def cumulative_prod(
    x: TensorLike,
    /,
    axis: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return the cumulative products along `axis`, which is optional for a vector. Dtypes follow `prod`.

    With `include_initial`, the result starts with a 1.

    Examples
    --------
    >>> nbt.cumulative_prod([1, 2, 3])
    Tensor([1, 2, 6])
    """
    return _cumulative(_CUMULATIVE_PROD, x, axis, dtype, 1 if include_initial else None, out)


def cumsum(
    x: TensorLike, /, axis: int | None = None, *, dtype: DTypeLike | None = None, out: Tensor | None = None
) -> Tensor:
    """Return the cumulative sums along `axis`, as NumPy does. With no `axis`, `x` is flattened first.

    Examples
    --------
    >>> nbt.cumsum([[1, 2], [3, 4]])
    Tensor([ 1,  3,  6, 10])
    """
    return cumulative_sum(reshape(x, -1) if axis is None else x, axis, dtype=dtype, out=out)


def cumprod(
    x: TensorLike, /, axis: int | None = None, *, dtype: DTypeLike | None = None, out: Tensor | None = None
) -> Tensor:
    """Return the cumulative products along `axis`, as NumPy does. With no `axis`, `x` is flattened first.

    Examples
    --------
    >>> nbt.cumprod([[1, 2], [3, 4]])
    Tensor([ 1,  2,  6, 24])
    """
    return cumulative_prod(reshape(x, -1) if axis is None else x, axis, dtype=dtype, out=out)


def _cumulative(
    primitive: Primitive,
    x: TensorLike,
    axis: int | None,
    dtype: DTypeLike | None,
    initial: int | None,
    out: Tensor | None,
) -> Tensor:
    op = primitive.name
    x = as_tensor(x, op)
    if axis is None and x.ndim > 1:
        raise ValueError(f"{op}: needs an axis for shape {x.shape}; give one, or flatten x")
    x = x if x.ndim else x[None]
    axis = shapes.as_axis(0 if axis is None else axis, x.ndim, op)
    result = apply(primitive, x, axis=axis, dtype=total_dtype(x, dtype, out, op) or dtypes.summed(x.dtype))
    if initial is not None:
        result = concat(
            [full(shapes.after_reduction(x.shape, (axis,)), initial, result.dtype, device=x.device), result],
            axis,
        )
    return store_if_out(result, out, op)


def diff(
    x: TensorLike,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: TensorLike | None = None,
    append: TensorLike | None = None,
) -> Tensor:
    """Return the differences of neighbours along `axis`, taken `n` times. Bools give where they differ.

    `prepend` and `append` are concatenated to `x` first.

    Examples
    --------
    >>> nbt.diff([1, 4, 9, 16], prepend=0)
    Tensor([1, 3, 5, 7])
    """
    x = given = as_tensor(x, "diff", device_of((prepend, append)))
    axis, n = shapes.as_axis(axis, x.ndim, "diff"), shapes.as_int(n, "n", "diff")
    if n < 0:
        raise ValueError(f"diff: n cannot be negative, got {n}")
    if prepend is not None or append is not None:
        parts = as_tensors([part for part in (prepend, x, append) if part is not None], "diff")
        edge = shapes.after_reduction(x.shape, (axis,))
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(min(n, x.shape[axis])):
        after, before = sliced(x, axis, 1, None), sliced(x, axis, None, -1)
        x = after != before if x.dtype.kind == "b" else after - before
    return x.copy() if x is given else x


def trapezoid(y: TensorLike, /, x: TensorLike | None = None, dx: TensorLike = 1.0, axis: int = -1) -> Tensor:
    """Integrate `y` along `axis` by the trapezoidal rule, with samples at the points `x`, or `dx` apart.

    Examples
    --------
    >>> nbt.trapezoid([0, 2, 2], x=[0, 1, 3])
    Tensor(5.)
    """
    y = as_tensor(y, "trapezoid", device_of((x, dx)))
    axis, y = shapes.as_axis(axis, y.ndim, "trapezoid"), y.astype(dtypes.averaged(y.dtype), copy=False)
    if x is not None:
        x = as_tensor(x, "trapezoid", y.device)
        if x.ndim == 1:
            x = x.reshape(x.size, *[1] * (y.ndim - axis - 1))
        if x.ndim < y.ndim - axis or x.shape[axis - y.ndim] != y.shape[axis]:
            raise ValueError(
                f"trapezoid: x must have the {y.shape[axis]} points that y has along axis {axis}, "
                f"but has shape {x.shape}"
            )
        dx = diff(x.astype(dtypes.averaged(x.dtype), copy=False), axis=axis - y.ndim)
    return sum((sliced(y, axis, 1, None) / 2 + sliced(y, axis, None, -1) / 2) * dx, axis - y.ndim)
