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

# Up to this many elements, letting `dot` copy the operands costs less than checking whether it would.
MAX_COPIED_SIZE = 1 << 11


def product_shape(x: Any, y: Any, **_: Any) -> tuple[Shape, DType]:
    """The shape rule for stacks of matrices."""
    stack = shapes.broadcast("matmul", x.shape[:-2], y.shape[:-2])
    return (*stack, x.shape[-2], y.shape[-1]), dtypes.promoted(x.dtype, y.dtype)


def _as_matrices(x: Array, labels: str, wanted: str) -> Array:
    """View `x`, whose last axes have `labels`, as matrices whose two axes are labelled `wanted`."""
    if len(labels) == 2:
        return x if labels == wanted else x.swapaxes(-2, -1)
    if not labels:
        return x[..., None, None]
    return x[..., None] if labels == wanted[0] else x[..., None, :]


def _result_shape(shape: Shape, labels: str) -> Shape:
    """Return the shape of a stack of matrices, without those of its axes `i` and `j` that `labels` lacks."""
    return (*shape[:-2], *(size for label, size in zip("ij", shape[-2:], strict=True) if label in labels))


def _suits_blas(x: Array) -> bool:
    """Return whether BLAS can read `x` in place."""
    least = min(x.strides)
    return least > 0 if x.ndim == 1 else least == x.itemsize


def _are_small_rows(x: Array, y: Array) -> bool:
    """Return whether NumPy's `vecdot` will do. It would conjugate, and would sum float16 in float16."""
    is_real = x.dtype is y.dtype and x.dtype.char in "fd"
    return is_real and x.size < tuning.small_size and (y.ndim == 1 or x.shape == y.shape)


def _forward(left: str, right: str) -> Callable[..., Array]:
    """Return the forward function of the product with these labels.

    Small operands with no stack go straight to NumPy, except half-precision ones, which it would accumulate
    in half precision.
    """
    left_rank, right_rank = len(left), len(right)
    summed = left.find("k")  # the axis of the left operand, or -1
    transposes_left, transposes_right = left == "ki", right == "jk"
    gives_matrix = "i" in left and "j" in right
    is_dot = left == right == "k"
    dropped = (..., *(slice(None) if label in left + right else 0 for label in "ij"))
    ndarray, dot, asarray = np.ndarray, np.ndarray.dot, np.asarray

    def forward(kernels: Any, x: Array, y: Array) -> Array:
        if (
            type(x) is ndarray
            and x.ndim == left_rank
            and y.ndim == right_rank
            and x.itemsize > 2
            and y.itemsize > 2
        ):
            pairs = x.size * y.size
            if summed < 0:
                if pairs < tuning.small_size:
                    return quiet().run(np.multiply, x[:, None] if gives_matrix else x, y)
            elif (
                pairs < tuning.parallel_products[0] * (depth := x.shape[summed]) and depth < tuning.small_size
            ):
                # `dot` is quicker to call than `matmul`. But it copies a sliced matrix, and it treats a sum
                # of one term as a scaling, which it skips if the factor is zero, so that a NaN is lost.
                is_sliced = (
                    not is_dot and x.size + y.size > MAX_COPIED_SIZE and not (x.flags.forc and y.flags.forc)
                )
                multiply = (
                    np.matmul if depth == 1 or (is_sliced and _suits_blas(x) and _suits_blas(y)) else dot
                )
                return asarray(
                    quiet().run(multiply, x.T if transposes_left else x, y.T if transposes_right else y)
                )
        elif is_dot and type(x) is ndarray and _are_small_rows(x, y):
            return quiet().run(np.vecdot, x, y)
        a, b = _as_matrices(x, left, "ik"), _as_matrices(y, right, "kj")
        out = kernels.matmul.matmul(
            a, b, x.dtype if x.dtype is y.dtype else dtypes.promoted(x.dtype, y.dtype)
        )
        return out if gives_matrix else out[dropped]

    return forward


def _product_key(first: str, second: str, result: str) -> tuple[str, str]:
    """Return the key in `PRODUCTS` for operands with any labels. In `result`, those of `first` come first."""
    return (
        "".join("i" if label in result else "k" for label in first),
        "".join("j" if label in result else "k" for label in second),
    )


def _gradient_factors(own: str, other: str, result: str, is_left: bool) -> tuple[bool, str, str]:
    """Describe the product that gives the gradient of the operand labelled `own`.

    Return whether the cotangent is its left factor, and the labels of its left and right factors.
    """
    cotangent_first = own[0] in result if len(own) == 2 else is_left
    return (True, result, other) if cotangent_first else (False, other, result)


def _on_arrays(left: str, right: str, result: str) -> Callable[..., list[Array] | None]:
    """Return the product's rules on NumPy arrays, for small cotangents with no stack."""
    gradient_products = []
    for own, other, is_left in (left, right, True), (right, left, False):
        cotangent_first, first, second = _gradient_factors(own, other, result, is_left)
        gradient_products.append((cotangent_first, _forward(*_product_key(first, second, own))))

    def rules(
        g: Array, positions: Sequence[int], x: Any = None, y: Any = None, shapes: Any = None
    ) -> list[Array] | None:
        if g.ndim > len(result):
            return None
        parts = []
        for position in positions:
            (cotangent_first, forward), factor = gradient_products[position], x if position else y
            parts.append(forward(cpu, g, factor) if cotangent_first else forward(cpu, factor, g))
        return parts

    return rules


def _pullback(own: str, other: str, result: str, is_left: bool) -> Callable[[Tensor, Tensor, Shape], Tensor]:
    """Return the rule for the operand labelled `own`.

    The rule takes the cotangent, the other operand, and the shape of this one.
    """
    cotangent_first, first, second = _gradient_factors(own, other, result, is_left)
    key = _product_key(first, second, own)
    # To sum over a stack, each factor's stack and summed axes are merged into one axis, labelled `*`.
    rests = ["".join(label for label in labels if label in own) for labels in (first, second)]
    merged = _product_key("*" + rests[0], "*" + rests[1], own)
    can_merge = first.endswith(rests[0]) and second.endswith(rests[1])

    def pull_back(g: Tensor, factor: Tensor, shape: Shape) -> Tensor:
        a, b = (g, factor) if cotangent_first else (factor, g)
        if g._array.ndim > len(result) and can_merge and len(shape) == len(own) and a.size and b.size:
            # The whole stack shares this operand, so it takes one product, and not a stack of them to sum.
            a, b = (
                x.reshape(-1, *x.shape[x.ndim - len(rest) :]) for x, rest in zip((a, b), rests, strict=True)
            )
            return apply(PRODUCTS[merged], a, b)
        return apply(PRODUCTS[key], a, b)

    return pull_back


def _primitive(left: str, right: str) -> Primitive:
    both, is_matmul = left + right, (left, right) == ("ik", "kj")
    result = both.replace("k", "")
    left_rule, right_rule = _pullback(left, right, result, True), _pullback(right, left, result, False)

    def shape(x: Array, y: Array) -> tuple[Shape, DType]:
        whole, dtype = product_shape(_as_matrices(x, left, "ik"), _as_matrices(y, right, "kj"))
        return _result_shape(whole, both), dtype

    def lowering(trace: Any, x: Tensor, y: Tensor) -> Tensor | None:
        if is_matmul:
            return trace.matmul(x, y)
        a = x if left == "ik" else wrap(_as_matrices(x._array, left, "ik"), x._device)
        b = y if right == "kj" else wrap(_as_matrices(y._array, right, "kj"), y._device)
        if (out := trace.matmul(a, b)) is None:
            out = apply(MATMUL, a, b)
        return (
            out if len(result) == 2 else wrap(out._array.reshape(_result_shape(out.shape, both)), x._device)
        )

    primitive = Primitive(
        "matmul",
        _forward(left, right),
        lambda g, y, shapes: left_rule(g, y, shapes[0]),
        lambda g, x, shapes: right_rule(g, x, shapes[1]),
        stacks=is_matmul,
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
"""The primitives, keyed by the labels of their two operands. All have the name "matmul"."""

MATMUL = PRODUCTS["ik", "kj"]
