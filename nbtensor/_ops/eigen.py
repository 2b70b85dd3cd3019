"""Eigenvalues and eigenvectors, over any leading axes.

The vectors of equal eigenvalues are not unique, and their derivatives come out infinite or NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, DType
from nbtensor._core.apply import apply, check, raiser
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, is_tracked
from nbtensor._ops.creation import arange
from nbtensor._ops.diagonals import diagonal
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.matrix_operands import in_precision_of, lapack_operand
from nbtensor._ops.matrix_rules import (
    adjoint,
    check_phases,
    factors_of,
    hermitian,
    lower_triangle_gradient,
    over_gaps,
    sum_of_rules,
)
from nbtensor._ops.selection import where
from nbtensor._ops.solvers import inv

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


class Eigen(NamedTuple):
    """The result of `eigh` and `eig`. The vectors are columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def _eigh_rule(g: list[Tensor | None], values: Tensor, vectors: Tensor) -> Tensor:
    if vectors.dtype.kind == "c" and g[1] is not None:
        check_phases("eigh", g[1], vectors)
    conjugates = conjugated(vectors)
    inner = sum_of_rules(
        g, lambda g: conjugates * g[..., None, :], lambda g: conjugates @ over_gaps(vectors.mT @ g, values)
    )
    return lower_triangle_gradient(inner @ vectors.mT)


def _eigh_tangent(given: dict[int, Tensor], named: Callable[[str], Tensor]) -> list[Tensor]:
    """Return the tangents for which no eigenvector changes its phase.

    They cannot be derived from the reverse rule, which raises for cotangents that depend on the phase.
    """
    vectors = named("vectors")
    inner = adjoint(vectors) @ hermitian(given[0]) @ vectors
    return [diagonal(inner).real, vectors @ over_gaps(inner, named("values"))]


_EIGH, _COMPLEX_EIGH = (
    Primitive(
        "eigh",
        lambda kernels, x: kernels.linalg.call("eigh", x),
        _eigh_rule,
        results=("values", "vectors"),
        stacks=True,
        shape=lambda x: [(x.shape[:-1], dtypes.real_of(x.dtype)), (x.shape, x.dtype)],
        tangent=tangent,
    )
    for tangent in (None, _eigh_tangent)
)
_EIGVALSH = Primitive(
    "eigvalsh",
    lambda kernels, x: kernels.linalg.call("eigvalsh", x),
    stacks=True,
    shape=lambda x: (x.shape[:-1], dtypes.real_of(x.dtype)),
)


def eigh(x: TensorLike, /) -> Eigen:
    """Return the eigenvalues, in ascending order, and eigenvectors of a symmetric or Hermitian matrix.

    Only the lower triangle of `x` is read, and gets a gradient. The phase of a complex eigenvector is
    arbitrary, so the gradient of a result that depends on it raises.

    Examples
    --------
    >>> nbt.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues
    Tensor([1., 3.])
    """
    a = lapack_operand(x, "eigh")
    return Eigen(
        *(in_precision_of(x, part) for part in factors_of(_COMPLEX_EIGH if a.dtype.kind == "c" else _EIGH, a))
    )


def eigvalsh(x: TensorLike, /) -> Tensor:
    """Return the eigenvalues of `eigh` alone.

    Examples
    --------
    >>> nbt.linalg.eigvalsh([[2.0, 1.0], [1.0, 2.0]])
    Tensor([1., 3.])
    """
    a = lapack_operand(x, "eigvalsh")
    if is_recording() and is_tracked(a):
        return eigh(x).eigenvalues
    return in_precision_of(x, apply(_EIGVALSH, a))


def _before_normalization(g: Tensor, vectors: Tensor) -> Tensor:
    """Pull `g` back through LAPACK's scaling of each vector to length 1, with a real largest element."""
    magnitudes = abs(vectors.detach().real)
    is_largest = arange(g.shape[-1], device=g.device)[:, None] == magnitudes.argmax(-2, keepdims=True)
    along = (g * vectors).sum(-2, keepdims=True)
    largest = where(is_largest, vectors.real, 0).sum(-2, keepdims=True)
    return g - along.real * conjugated(vectors) - where(is_largest, along.imag / largest, 0) * 1j


def _eig_rule(g: list[Tensor | None], values: Tensor, vectors: Tensor) -> Tensor:
    inner = sum_of_rules(
        g,
        lambda g: g[..., None] * vectors.mT,
        lambda g: over_gaps(vectors.mT @ _before_normalization(g, vectors), values) @ vectors.mT,
    )
    left = inv(vectors).mT  # the left eigenvectors, whose norms are the eigenvalues' condition numbers
    message = "eig: a matrix has too few independent eigenvectors, and so has no gradient"
    check(
        abs(left.detach()) > float(np.finfo(left.dtype).eps) ** -0.75, raiser(np.linalg.LinAlgError, message)
    )
    return left @ inner


def _complex_dtype(x: Array) -> DType:
    return dtypes.promoted(x.dtype, complex)


_EIG = Primitive(
    "eig",
    lambda kernels, x: [part.astype(_complex_dtype(x), copy=False) for part in kernels.linalg.call("eig", x)],
    _eig_rule,
    results=("values", "vectors"),
    stacks=True,
    shape=lambda x: [(x.shape[:-1], _complex_dtype(x)), (x.shape, _complex_dtype(x))],
)
_EIGVALS = Primitive(
    "eigvals",
    lambda kernels, x: kernels.linalg.call("eigvals", x).astype(_complex_dtype(x), copy=False),
    stacks=True,
    shape=lambda x: (x.shape[:-1], _complex_dtype(x)),
)


def eig(x: TensorLike, /) -> Eigen:
    """Return the eigenvalues and eigenvectors of any square matrix. They are always complex.

    Each vector has length 1, and its largest element is real. A matrix with too few eigenvectors has no
    gradient.

    Examples
    --------
    >>> nbt.linalg.eig([[2.0, 1.0], [0.0, 3.0]]).eigenvalues
    Tensor([2.+0.j, 3.+0.j])
    """
    return Eigen(*factors_of(_EIG, lapack_operand(x, "eig")))


def eigvals(x: TensorLike, /) -> Tensor:
    """Return the eigenvalues of `eig` alone.

    Examples
    --------
    >>> nbt.linalg.eigvals([[0.0, -1.0], [1.0, 0.0]])
    Tensor([0.+1.j, 0.-1.j])
    """
    a = lapack_operand(x, "eigvals")
    return eig(a).eigenvalues if is_recording() and is_tracked(a) else apply(_EIGVALS, a)
