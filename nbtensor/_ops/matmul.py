"""The matrix product."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbtensor._base import dtypes, shapes
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensors
from nbtensor._ops.reduction import delivered

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _right_rule(g: Tensor, x: Tensor, shapes: list[tuple[int, ...]]) -> Tensor:
    if len(shapes[1]) == 2 and x.ndim > 2 and x.size and g.size:  # one product, not a stack of them to sum
        return x.reshape(-1, x.shape[-1]).mT @ g.reshape(-1, g.shape[-1])
    return x.mT @ g


def product_shape(x: Any, y: Any, **_: Any) -> tuple[shapes.Shape, dtypes.DType]:
    stack = shapes.broadcast("matmul", x.shape[:-2], y.shape[:-2])
    return (*stack, x.shape[-2], y.shape[-1]), dtypes.promoted(x.dtype, y.dtype)


MATMUL = Primitive(
    "matmul",
    lambda kernels, x, y: kernels.matmul.matmul(x, y, dtypes.promoted(x.dtype, y.dtype)),
    lambda g, y: g @ y.mT,
    _right_rule,
    stacks=True,
    shape=product_shape,
    lowering=lambda trace, x, y: trace.matmul(x, y),
)


def matmul(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x @ y``. Leading axes broadcast, and a vector counts as a row or a column.

    Examples
    --------
    >>> nbt.matmul([[1, 2], [3, 4]], [1, 1])
    Tensor([3, 7])
    """
    x, y = as_tensors((x, y), "matmul", out)
    if not x.ndim or not y.ndim or x.shape[-1] != y.shape[max(-2, -y.ndim)]:
        raise ValueError(
            f"matmul: cannot multiply shapes {x.shape} and {y.shape}; their inner sizes must agree"
        )
    try:
        shapes.broadcast("matmul", x.shape[:-2], y.shape[:-2])
    except ValueError:
        raise ValueError(f"matmul: the leading axes of {x.shape} and {y.shape} do not broadcast") from None
    product = apply(MATMUL, x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y)
    dropped = [-2] * (x.ndim == 1) + [-1] * (y.ndim == 1)
    return delivered(product.squeeze(dropped) if dropped else product, out, "matmul")
