"""Sparsity patterns, and detecting that SciPy has changed one in place."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import numpy as np

from nbtensor._base.dtypes import Array
from nbtensor._core.targets import on_host
from nbtensor._tensor import Tensor


class SparsityPattern(NamedTuple):
    """The index arrays of a CSR matrix with `columns` columns, or if `transposed`, of its transpose."""

    indices: Tensor
    indptr: Tensor
    columns: int
    transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        rows = len(self.indptr) - 1
        return (self.columns, rows) if self.transposed else (rows, self.columns)

    @property
    def T(self) -> SparsityPattern:
        return self._replace(transposed=not self.transposed)


def require_valid(indices: Array, indptr: Array, columns: int, op: str) -> None:
    """Raise ValueError unless the host arrays `indices` and `indptr` are a valid CSR pattern."""
    if indptr[0] != 0 or indptr[-1] != len(indices):
        problem = f"indptr runs from {indptr[0]} to {indptr[-1]}, but there are {len(indices)} stored values"
    elif (decreases := indptr[1:] < indptr[:-1]).any():
        problem = f"indptr decreases after position {decreases.argmax()}"
    elif len(indices) and (indices.min() < 0 or indices.max() >= columns):
        bad_index = indices.min() if indices.min() < 0 else indices.max()
        problem = f"index {bad_index} is out of bounds for an axis of size {columns}"
    else:
        return
    raise ValueError(f"{op}: the pattern is damaged: {problem}. If SciPy changed it in place, wrap it again")


def raise_invalid(indices: Array, indptr: Array, columns: int, op: str) -> NoReturn:
    """Raise the error for a pattern that a kernel has rejected."""
    require_valid(on_host(indices), on_host(indptr), columns, op)
    raise ValueError(f"{op}: the pattern changed while it was being read")


class SharedMatrix:
    """A SciPy matrix whose memory is shared, with the arrays that it had when it was wrapped."""

    def __init__(self, matrix: Any) -> None:
        self._matrix, self._shape = matrix, matrix.shape
        self._arrays = _, indices, indptr = matrix.data, matrix.indices, matrix.indptr
        descents = np.zeros(len(indices) + 1, bool)
        np.less(indices[1:], indices[:-1], out=descents[1:-1])
        descents[indptr] = False
        # The position of one out-of-order index, or 0 if they are sorted. Sorting would fix that position.
        self._descent = int(descents.argmax())

    def change(self, needs_order: bool) -> str | None:
        """Describe a change by SciPy that invalidates the shared arrays, or return None. It takes O(1) time.

        Sorting moves SciPy's values along with their indices, so it counts only if `needs_order`.
        """
        matrix, (data, indices, indptr) = self._matrix, self._arrays
        if not (
            matrix.shape == self._shape
            and _is_same(matrix.data, data)
            and _is_same(matrix.indices, indices)
            and _is_same(matrix.indptr, indptr)
        ):
            return "the SciPy matrix has been given other arrays or another shape"
        if needs_order and self._descent and indices[self._descent] >= indices[self._descent - 1]:
            return "SciPy has sorted the indices, and so changed the order of the stored values"
        return None


def _is_same(now: Array, before: Array) -> bool:
    """Return whether two arrays are the same view, since SciPy's checks replace arrays by full views."""
    return now is before or getattr(now, "__array_interface__", None) == before.__array_interface__
