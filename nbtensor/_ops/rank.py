"""Determinants, rank, condition and the pseudo-inverse: what stays defined for a singular matrix."""

from __future__ import annotations

import cmath
import math
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.quiet import quiet
from nbtensor._core.apply import apply, apply_several, check, raiser
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._kernels import cpu
from nbtensor._kernels.recording import is_clear
from nbtensor._ops.chain import chain
from nbtensor._ops.creation import eye
from nbtensor._ops.factorizations import svd, svdvals
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.matrix_operands import in_precision_of, lapack_operand, tensor_over
from nbtensor._ops.matrix_rules import adjoint, sum_of_rules
from nbtensor._ops.norm import matrix_norm
from nbtensor._ops.reduction import products_of_others, sum
from nbtensor._ops.selection import where
from nbtensor._ops.solvers import inv

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _per_matrix(g: Tensor) -> Tensor:
    return g[..., None, None] if g._array.ndim else g


def _is_invertible(determinant: Tensor) -> Tensor:
    return (determinant != 0) & (abs(determinant) < math.inf)


def _cofactors(kernels: Any, x: Array, determinant: Array) -> Array:
    """Return the cofactor matrix: `det(x) * inv(x).mT`, or from the SVD if a matrix has no inverse."""
    if type(x) is np.ndarray and x.ndim == 2 and (value := determinant.item()) and cmath.isfinite(value):
        return quiet().run(np.multiply, determinant, kernels.linalg.call("inv", x).T)
    if is_clear((~_is_invertible(tensor_over(determinant))).any()._array):
        return (tensor_over(determinant)[..., None, None] * inv(tensor_over(x)).mT)._array
    u, s, vh = svd(tensor_over(x))
    return (det(u @ vh)[..., None, None] * conjugated(u * products_of_others(s)[..., None, :] @ vh))._array


def _cofactors_rule(g: Tensor, x: Tensor, determinant: Tensor, out: Tensor) -> Tensor:
    message = "det: only its first derivative is available at a singular matrix"
    check(~_is_invertible(determinant), raiser(NotImplementedError, message))
    inverse = inv(x).mT
    # The two terms of the result cancel, and lose digits in proportion to Skeel's condition number. That
    # ignores the scaling of the rows, or in its other form, of the columns.
    a, b = abs(x.detach()), abs(inverse.detach()).mT
    by_rows, by_columns = matrix_norm(b @ a, ord=math.inf), matrix_norm(a @ b, ord=1)
    limit = 1 / (16 * np.finfo(x.dtype).eps)
    check((by_rows > limit) & (by_columns > limit), raiser(NotImplementedError, message))
    return sum(g * out, (-2, -1), keepdims=True) * inverse - out @ g.mT @ inverse


_DET = Primitive(
    "det",
    lambda kernels, x: kernels.linalg.call("det", x),
    lambda g, x, out: chain(_per_matrix(g), apply(_COFACTORS, x, out.detach())),
    stacks=True,
    shape=lambda x: (x.shape[:-2], x.dtype),
)
_DET.on_arrays = lambda g, _, x, out: None if g.ndim or not g else [g * _cofactors(cpu, x, out)]
_COFACTORS: Primitive = Primitive("det", _cofactors, _cofactors_rule, shape=like_first)


def det(x: TensorLike, /) -> Tensor:
    """Return the determinant of each matrix.

    Examples
    --------
    >>> nbt.linalg.det([[2.0, 1.0], [0.0, 1.0]])
    Tensor(2.)
    """
    return in_precision_of(x, apply(_DET, lapack_operand(x, "det")))


class SignedLogarithm(NamedTuple):
    """The result of `slogdet`."""

    sign: Tensor
    logabsdet: Tensor


def _complex_slogdet_rule(g: list[Tensor | None], x: Tensor, sign: Tensor) -> Tensor:
    """Use that `log(det(x))` has `logabsdet` as its real part, and the sign's angle as its imaginary part."""
    return chain(sum_of_rules(g, lambda g: g, lambda g: (g * sign).imag * 1j)[..., None, None], inv(x).mT)


_SLOGDET, _COMPLEX_SLOGDET = (
    Primitive(
        "slogdet",
        lambda kernels, x: kernels.linalg.call("slogdet", x)[::-1],
        _complex_slogdet_rule if is_complex else lambda g, x: chain(_per_matrix(g), inv(x).mT),
        results=("logabsdet", "sign"),
        auxiliary=not is_complex,
        stacks=True,
        shape=lambda x: [(x.shape[:-2], dtypes.real_of(x.dtype)), (x.shape[:-2], x.dtype)],
    )
    for is_complex in (False, True)
)


def slogdet(x: TensorLike, /) -> SignedLogarithm:
    """Return the sign of the determinant, and the logarithm of its magnitude, which does not overflow.

    Examples
    --------
    >>> nbt.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]])
    SignedLogarithm(sign=Tensor(-1.), logabsdet=Tensor(0.))
    """
    a = lapack_operand(x, "slogdet")
    value, sign = apply_several(_COMPLEX_SLOGDET if a.dtype.kind == "c" else _SLOGDET, a)
    return SignedLogarithm(in_precision_of(x, sign), in_precision_of(x, value))


def _rank(_: Any, x: Array, rtol: Array) -> Array:
    values = svdvals(tensor_over(x))
    if not (values < math.inf).all():
        raise np.linalg.LinAlgError("matrix_rank: a matrix is not finite, or its norm overflows")
    return sum(_significant(values, tensor_over(rtol)), -1)._array


def _stack_of(x: Array, rtol: Array) -> shapes.Shape:
    return shapes.broadcast("rtol", x.shape[:-2], rtol.shape)


_RANK = Primitive("matrix_rank", _rank, shape=lambda x, rtol: (_stack_of(x, rtol), np.dtype(np.int64)))


def matrix_rank(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    """Return how many singular values are above `rtol` times the greatest.

    By default `rtol` is the longer side times machine epsilon of the dtype that LAPACK works in. A matrix
    with NaN or infinity raises LinAlgError.

    Examples
    --------
    >>> nbt.linalg.matrix_rank([[1.0, 2.0], [2.0, 4.0]])
    Tensor(1)
    """
    a = lapack_operand(x, "matrix_rank", square=False).detach()
    return apply(_RANK, a, _tolerance(a, rtol, "matrix_rank"))


def cond(x: TensorLike, /, p: float | Literal["fro", "nuc"] | None = None) -> Tensor:
    """Return the condition number: the `matrix_norm` of order `p`, by default 2, times that of the inverse.

    It is infinite for a singular matrix. For 2 and -2 it is a ratio of singular values, and `x` need not be
    square.

    Examples
    --------
    >>> nbt.linalg.cond([[4.0, 0.0], [0.0, 0.5]])
    Tensor(8.)
    """
    if p not in (None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"cond: p must be 'fro', 'nuc', or plus or minus 1, 2 or inf, not {p!r}")
    a = lapack_operand(x, "cond", square=p not in (None, 2, -2))
    if 0 in a.shape[-2:]:
        raise np.linalg.LinAlgError(f"cond: empty matrices have no condition number, got shape {a.shape}")
    if p is None or p in (2, -2):
        s = svdvals(a)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        is_singular = slogdet(a.detach()).sign == 0
        invertible = where(is_singular[..., None, None], eye(a.shape[-1], dtype=a.dtype, device=a.device), a)
        ratio = where(
            is_singular, math.inf, matrix_norm(invertible, ord=p) * matrix_norm(inv(invertible), ord=p)
        )
    return in_precision_of(x, where((ratio != ratio) & (a == a).all((-2, -1)), math.inf, ratio))


def _pseudo_inverse(_: Any, x: Array, rtol: Array) -> Array:
    u, s, vh = svd(tensor_over(x), full_matrices=False)
    inverse = vh.mT * where(_significant(s, tensor_over(rtol)), 1 / s, 0)[..., None, :] @ u.mT
    return conjugated(inverse)._array


def _pinv_rule(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """Assume that the rank stays constant."""
    left, right = g.mT @ out @ adjoint(out), adjoint(out) @ out @ g.mT
    return conjugated(left - x @ (out @ left) + right - (right @ out) @ x) - out.mT @ g @ out.mT


_PINV = Primitive(
    "pinv",
    _pseudo_inverse,
    _pinv_rule,
    shape=lambda x, rtol: ((*_stack_of(x, rtol), *x.shape[:-3:-1]), x.dtype),
)


def pinv(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    """Return the pseudo-inverse. Singular values that `matrix_rank` does not count are treated as zero.

    Examples
    --------
    >>> nbt.linalg.pinv([[2.0, 0.0], [0.0, 0.0]])
    Tensor([[0.5, 0. ],
            [0. , 0. ]])
    """
    a = lapack_operand(x, "pinv", square=False)
    return in_precision_of(x, apply(_PINV, a, _tolerance(a, rtol, "pinv")))


def _tolerance(x: Tensor, rtol: TensorLike | None, op: str) -> Tensor:
    tolerance = as_tensor(max(x.shape[-2:]) * np.finfo(x.dtype).eps if rtol is None else rtol, op, x.device)
    shapes.broadcast(op, tolerance.shape, x.shape[:-2])
    return tolerance


def _significant(values: Tensor, rtol: Tensor) -> Tensor:
    """Return a mask of the singular values that count toward the rank."""
    return ~(values <= rtol[..., None] * values[..., :1])
