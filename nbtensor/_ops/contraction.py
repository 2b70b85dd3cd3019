"""The primitives of products: one for each way in which two operands can be matrices, vectors or scalars.

An operand's last axes have labels, as in `einsum`: `i` for the rows of the result, `j` for its columns, and
`k` for what is summed. Axes before those are a stack, which broadcasts. The derivative of such a product is
another one, so neither a product nor its gradient needs a view op.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import wrap
from nbtensor._kernels import cpu
from nbtensor._kernels.cpu import tuning

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

COPIED = 1 << 11  # elements up to which copying them costs less than finding out whether that is needed


def product_shape(x: Any, y: Any, **_: Any) -> tuple[Shape, DType]:
    """The shape rule for stacks of matrices."""
    stack = shapes.broadcast("matmul", x.shape[:-2], y.shape[:-2])
    return (*stack, x.shape[-2], y.shape[-1]), dtypes.promoted(x.dtype, y.dtype)


def _as_matrices(x: Array, labels: str, wanted: str) -> Array:
    if len(labels) == 2:
        return x if labels == wanted else x.swapaxes(-2, -1)
    return x[..., None, None] if not labels else x[..., None] if labels == wanted[0] else x[..., None, :]


def _kept(shape: Shape, labels: str) -> Shape:
    """The shape of a stack of matrices, with only those of its axes `i` and `j` that are among `labels`."""
    return shape[:-2] + shape[-2:-1] * ("i" in labels) + shape[-1:] * ("j" in labels)


def _suits_blas(x: Array) -> bool:
    least = min(x.strides)
    return least > 0 if x.ndim == 1 else least == x.itemsize


def _are_small_rows(x: Array, y: Array) -> bool:
    """Whether NumPy's `vecdot` serves. It would conjugate complex numbers, and sum halves in halves."""
    is_real = x.dtype is y.dtype and x.dtype.char in "fd"
    return is_real and x.size < tuning.small_size and (y.ndim == 1 or x.shape == y.shape)


def _forward(left: str, right: str) -> Callable[..., Array]:
    """Single small operands go straight to NumPy, unless they are halves, which it would sum in halves."""
    left_rank, right_rank, summed, both = len(left), len(right), left.find("k"), left + right
    turns_left, turns_right, is_whole = left == "ki", right == "jk", "i" in left and "j" in right
    is_dot, dropped = both == "kk", (..., *(slice(None) if label in both else 0 for label in "ij"))
    ndarray, dot, asarray = np.ndarray, np.ndarray.dot, np.asarray

    def forward(kernels: Any, x: Array, y: Array) -> Array:
        if (
            type(x) is ndarray
            and x.ndim == left_rank
            and y.ndim == right_rank
            and x.itemsize > 2 < y.itemsize
        ):
            pairs = x.size * y.size
            if summed < 0:
                if pairs < tuning.small_size:
                    return quiet().run(np.multiply, x[:, None] if is_whole else x, y)
            elif pairs < tuning.shared_products[0] * (depth := x.shape[summed]) and depth < tuning.small_size:
                # `dot` is quicker to call. But it copies a slice of a matrix, and takes one term for a scale,
                # which it skips if that is zero.
                is_sliced = not is_dot and x.size + y.size > COPIED and not (x.flags.forc and y.flags.forc)
                multiply = (
                    np.matmul if depth == 1 or (is_sliced and _suits_blas(x) and _suits_blas(y)) else dot
                )
                return asarray(quiet().run(multiply, x.T if turns_left else x, y.T if turns_right else y))
        elif is_dot and type(x) is ndarray and _are_small_rows(x, y):
            return quiet().run(np.vecdot, x, y)
        a, b = _as_matrices(x, left, "ik"), _as_matrices(y, right, "kj")
        out = kernels.matmul.matmul(
            a, b, x.dtype if x.dtype is y.dtype else dtypes.promoted(x.dtype, y.dtype)
        )
        return out if is_whole else out[dropped]

    return forward


def _labelled(first: str, second: str, result: str) -> tuple[str, str]:
    """The key in `PRODUCTS` for operands with any labels. The result has those of the first one first."""
    return (
        "".join("i" if label in result else "k" for label in first),
        "".join("j" if label in result else "k" for label in second),
    )


def _factors(own: str, other: str, result: str, is_left: bool) -> tuple[bool, str, str]:
    """Of the gradient of the operand labelled `own`: whether the cotangent is the first, and their labels."""
    leads = own[0] in result if len(own) == 2 else is_left
    return (True, result, other) if leads else (False, other, result)


def _on_arrays(left: str, right: str, result: str) -> Callable[..., list[Array] | None]:
    ways = []
    for own, other, is_left in (left, right, True), (right, left, False):
        leads, first, second = _factors(own, other, result, is_left)
        ways.append((leads, _forward(*_labelled(first, second, own))))

    def rules(
        g: Array, positions: Sequence[int], x: Any = None, y: Any = None, shapes: Any = None
    ) -> list[Array] | None:
        if g.ndim > len(result):
            return None
        parts = []
        for position in positions:
            (leads, forward), factor = ways[position], x if position else y
            parts.append(forward(cpu, g, factor) if leads else forward(cpu, factor, g))
        return parts

    return rules


def _pullback(own: str, other: str, result: str, is_left: bool) -> Callable[[Tensor, Tensor, Shape], Tensor]:
    """For the operand labelled `own`: a function of the cotangent, the other operand, and its own shape."""
    leads, first, second = _factors(own, other, result, is_left)
    key = _labelled(first, second, own)
    rests = ["".join(label for label in labels if label in own) for labels in (first, second)]
    merged = _labelled("*" + rests[0], "*" + rests[1], own)
    can_merge = first.endswith(rests[0]) and second.endswith(rests[1])

    def pull_back(g: Tensor, factor: Tensor, shape: Shape) -> Tensor:
        a, b = (g, factor) if leads else (factor, g)
        if g._array.ndim > len(result) and can_merge and len(shape) == len(own) and a.size and b.size:
            # The whole stack shares this operand, so it takes one product, and not a stack of them to sum.
            a, b = (
                x.reshape(-1, *x.shape[x.ndim - len(rest) :]) for x, rest in zip((a, b), rests, strict=True)
            )
            return apply(PRODUCTS[merged], a, b)
        return apply(PRODUCTS[key], a, b)

    return pull_back


def _primitive(left: str, right: str) -> Primitive:
    both, is_plain = left + right, (left, right) == ("ik", "kj")
    result = both.replace("k", "")
    by_left, by_right = _pullback(left, right, result, True), _pullback(right, left, result, False)

    def shape(x: Array, y: Array) -> tuple[Shape, DType]:
        whole, dtype = product_shape(_as_matrices(x, left, "ik"), _as_matrices(y, right, "kj"))
        return _kept(whole, both), dtype

    def lowering(trace: Any, x: Tensor, y: Tensor) -> Tensor | None:
        if is_plain:
            return trace.matmul(x, y)
        a = x if left == "ik" else wrap(_as_matrices(x._array, left, "ik"), x._device)
        b = y if right == "kj" else wrap(_as_matrices(y._array, right, "kj"), y._device)
        if (out := trace.matmul(a, b)) is None:
            out = apply(MATMUL, a, b)
        return out if len(result) == 2 else wrap(out._array.reshape(_kept(out.shape, both)), x._device)

    primitive = Primitive(
        "matmul",
        _forward(left, right),
        lambda g, y, shapes: by_left(g, y, shapes[0]),
        lambda g, x, shapes: by_right(g, x, shapes[1]),
        stacks=is_plain,
        shape=shape,
        lowering=lowering,
    )
    primitive.on_arrays = _on_arrays(left, right, result)
    return primitive


PRODUCTS = {
    (left, right): _primitive(left, right)
    for lefts, rights in [(("ik", "ki", "k"), ("kj", "jk", "k")), (("i", ""), ("j", ""))]
    for left in lefts
    for right in rights
    if left or right
}
"""By the labels of the two operands. All have the name "matmul"."""

MATMUL = PRODUCTS["ik", "kj"]
