"""Where the entries of a matrix are, and knowing whether SciPy has moved them since."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import numpy as np

from nbtensor._base.dtypes import Array
from nbtensor._core.targets import on_host
from nbtensor._tensor import Tensor


class Pattern(NamedTuple):
    """That of a CSR matrix with so many `columns`, or if `transposed`, of its transpose."""

    indices: Tensor
    indptr: Tensor
    columns: int
    transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        rows = len(self.indptr) - 1
        return (self.columns, rows) if self.transposed else (rows, self.columns)

    @property
    def T(self) -> Pattern:
        return self._replace(transposed=not self.transposed)


def require_sound(indices: Array, indptr: Array, columns: int, op: str) -> None:
    """For arrays on the host."""
    if indptr[0] != 0 or indptr[-1] != len(indices):
        fault = f"indptr runs from {indptr[0]} to {indptr[-1]}, but there are {len(indices)} stored values"
    elif (falls := indptr[1:] < indptr[:-1]).any():
        fault = f"indptr decreases after position {falls.argmax()}"
    elif len(indices) and (indices.min() < 0 or indices.max() >= columns):
        culprit = indices.min() if indices.min() < 0 else indices.max()
        fault = f"index {culprit} is out of bounds for an axis of size {columns}"
    else:
        return
    raise ValueError(f"{op}: the pattern is damaged: {fault}. If SciPy changed it in place, wrap it again")


def report_damage(indices: Array, indptr: Array, columns: int, op: str) -> NoReturn:
    """For a pattern that a kernel has refused."""
    require_sound(on_host(indices), on_host(indptr), columns, op)
    raise ValueError(f"{op}: the pattern changed while it was being read")


class Origin:
    """A SciPy matrix whose memory is shared, and what its arrays were when it was wrapped."""

    def __init__(self, matrix: Any) -> None:
        self._matrix, self._shape = matrix, matrix.shape
        self._arrays = _, indices, indptr = matrix.data, matrix.indices, matrix.indptr
        descents = np.zeros(len(indices) + 1, bool)
        np.less(indices[1:], indices[:-1], out=descents[1:-1])
        descents[indptr] = False
        # An entry whose column is below that of the one before, or 0. Sorting leaves no such entry.
        self._descent = int(descents.argmax())

    def change(self, needs_order: bool) -> str | None:
        """What SciPy has done that the shared memory does not follow. It takes constant time.

        Sorting moves SciPy's values with their indices, so it matters only to one who `needs_order`.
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
    """SciPy's own checks replace each array by a view of all of it."""
    return now is before or getattr(now, "__array_interface__", None) == before.__array_interface__
