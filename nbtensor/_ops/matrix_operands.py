"""The operands of factorizations and solvers: their checks, and the dtypes that LAPACK takes."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._core.state import TensorLike, as_tensors, wrap
from nbtensor._ops.diagonals import matrices

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def lapack_operand(x: TensorLike, op: str, square: bool = True) -> Tensor:
    """`x` as matrices of single or double precision."""
    x = matrices(x, op)
    if square and x.shape[-1] != x.shape[-2]:
        raise np.linalg.LinAlgError(f"{op}: needs square matrices, got shape {x.shape}")
    return x.astype(dtypes.computed(dtypes.averaged(x.dtype)), copy=False)


def in_precision_of(given: TensorLike, result: Tensor) -> Tensor:
    """`result`, rounded again if `given` was of half precision."""
    dtype = getattr(given, "dtype", None)
    return result.astype(dtype) if isinstance(dtype, np.dtype) and dtypes.is_half(dtype) else result


def tensor_over(x: Array) -> Tensor:
    """For a forward function that is written in ops."""
    return wrap(x, sys.intern(x.device))


class System(NamedTuple):
    """The matrices and right sides of linear equations, in one dtype. A vector has become a column."""

    a: Tensor
    b: Tensor
    dtype: DType  # of the solution
    is_vector: bool

    @staticmethod
    def of(a: TensorLike, b: TensorLike, op: str, *, square: bool = True, axis: int = -2) -> System:
        """`axis` is the one of `a` that counts the equations."""
        a, b = as_tensors((a, b), op)
        dtype = dtypes.averaged(dtypes.promoted(a.dtype, b.dtype))
        a, b = (
            lapack_operand(a.astype(dtype, copy=False), op, square),
            b.astype(dtypes.computed(dtype), copy=False),
        )
        if not b.ndim or b.shape[max(-2, -b.ndim)] != a.shape[axis]:
            raise ValueError(
                f"{op}: a right side of shape {b.shape} does not fit matrices of shape {a.shape}"
            )
        shapes.broadcast(op, a.shape[:-2], b.shape[:-2])
        return System(a, b[:, None] if b.ndim == 1 else b, dtype, b.ndim == 1)

    def delivered(self, solution: Tensor) -> Tensor:
        return (solution[..., 0] if self.is_vector else solution).astype(self.dtype, copy=False)


def rows_shape(a: Array, b: Array, *_: Array, **__: Any) -> tuple[Shape, DType]:
    """The shape rule of a solver whose right sides are the rows of `b`."""
    return shapes.broadcast("solve", a.shape[:-2], b.shape[:-2]) + b.shape[-2:], b.dtype


def trans_of(trans: int | str, op: str) -> tuple[bool, bool]:
    """Whether SciPy's option transposes the matrix, and whether it also conjugates it."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"{op}: trans must be 0 or 'N', 1 or 'T', or 2 or 'C', not {trans!r}")
    return trans not in (0, "N"), trans in (2, "C")
