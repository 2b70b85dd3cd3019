"""The operands of factorizations and solvers: their checks, and the dtypes that LAPACK takes."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._core.state import TensorLike, TensorState, as_tensors, wrap
from nbtensor._ops.diagonals import matrices

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


_LAPACK_CODES = "fdFD"  # the character codes of the dtypes that LAPACK takes


def lapack_operand(x: Any, op: str, square: bool = True) -> Tensor:
    """Return `x` as a stack of matrices of single or double precision."""
    a: Any = x if isinstance(x, TensorState) and x._array.ndim >= 2 else matrices(x, op)
    shape, dtype = a._array.shape, a._array.dtype
    if square and shape[-1] != shape[-2]:
        raise np.linalg.LinAlgError(f"{op}: needs square matrices, got shape {shape}")
    return a if dtype.char in _LAPACK_CODES else a.astype(dtypes.computed(dtypes.averaged(dtype)))


def in_precision_of(given: TensorLike, result: Tensor) -> Tensor:
    """Return `result`, rounded to half precision if `given` had that."""
    dtype = getattr(given._array if isinstance(given, TensorState) else given, "dtype", None)
    return result.astype(dtype) if isinstance(dtype, np.dtype) and dtypes.is_half(dtype) else result


def tensor_over(x: Array) -> Tensor:
    """Wrap an array as a tensor, for a forward function that is written in ops."""
    return wrap(x, sys.intern(x.device))


def equations(a: Any, b: Any, op: str, square: bool = True, axis: int = -2) -> tuple[Tensor, Tensor, DType]:
    """Return the matrices and right-hand sides in one dtype that LAPACK takes, and the solution's dtype.

    `axis` is the axis of `a` that counts the equations.
    """
    if not (isinstance(a, TensorState) and isinstance(b, TensorState)):
        a, b = as_tensors((a, b), op)
    dtype = a._array.dtype
    if dtype is not b._array.dtype or dtype.char not in _LAPACK_CODES:
        dtype = dtypes.averaged(dtypes.promoted(dtype, b.dtype))
        a, b = a.astype(dtype, copy=False), b.astype(dtypes.computed(dtype), copy=False)
    a = lapack_operand(a, op, square)
    left, right = a._array.shape, b._array.shape
    if not right or right[-2 if len(right) > 1 else 0] != left[axis]:
        raise ValueError(f"{op}: a right side of shape {right} does not fit matrices of shape {left}")
    if len(right) > 2:
        shapes.broadcast(op, left[:-2], right[:-2])
    return a, b, dtype


def vector_shape(a: Array, b: Array, **_: Any) -> tuple[Shape, DType]:
    """The shape rule of a solver whose right-hand sides are vectors along the last axis of `b`."""
    return shapes.broadcast("solve", a.shape[:-2], b.shape[:-1]) + b.shape[-1:], b.dtype


class System(NamedTuple):
    """The matrices and right-hand sides of linear equations, in one dtype. A vector has become a column."""

    a: Tensor
    b: Tensor
    dtype: DType  # of the solution
    is_vector: bool

    @staticmethod
    def of(a: TensorLike, b: TensorLike, op: str, *, square: bool = True, axis: int = -2) -> System:
        a, b, dtype = equations(a, b, op, square, axis)
        return System(a, b[:, None] if b.ndim == 1 else b, dtype, b.ndim == 1)

    def as_result(self, solution: Tensor) -> Tensor:
        """Return `solution` in the rank and dtype that the caller expects."""
        return (solution[..., 0] if self.is_vector else solution).astype(self.dtype, copy=False)


def rows_shape(a: Array, b: Array, *_: Array, **__: Any) -> tuple[Shape, DType]:
    """The shape rule of a solver whose right-hand sides are the rows of `b`."""
    return shapes.broadcast("solve", a.shape[:-2], b.shape[:-2]) + b.shape[-2:], b.dtype


def trans_of(trans: int | str, op: str) -> tuple[bool, bool]:
    """Return whether SciPy's option `trans` transposes the matrix, and whether it also conjugates it."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"{op}: trans must be 0 or 'N', 1 or 'T', or 2 or 'C', not {trans!r}")
    return trans not in (0, "N"), trans in (2, "C")
