"""Solving by SciPy's SuperLU. A matrix keeps its factors, which serve its transpose and so its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base.disturbances import imported, no_fork
from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._tensor import Tensor
from nbtensor.sparse._pattern import Pattern, require_sound
from nbtensor.sparse._products import sampled

OP = "sparse.solve"


class Factors:
    """The last factorization, with copies of the arrays that it is of, since those can change unseen."""

    def __init__(self) -> None:
        self._last: tuple[list[Array], list[Any]] | None = None

    def of(self, data: Array, indices: Array, indptr: Array) -> list[Any]:
        """One for each row of `data`, or None where that is not finite."""
        arrays, last = (data, indices, indptr), self._last
        if last is None or last[0][0].dtype != data.dtype or not all(map(np.array_equal, arrays, last[0])):
            data, indices, indptr = copies = [x.copy() for x in arrays]
            require_sound(indices, indptr, len(indptr) - 1, OP)
            last = self._last = copies, [_factorized(values, indices, indptr) for values in data]
        return last[1]


def _factorized(data: Array, indices: Array, indptr: Array) -> Any:
    if not np.isfinite(data).all():
        return None
    size = len(indptr) - 1
    matrix = imported("scipy.sparse").csr_array((data, indices, indptr), (size, size)).tocsc()
    matrix = type(matrix)((matrix.data, *map(_narrowed, (matrix.indices, matrix.indptr))), matrix.shape)
    matrix.sum_duplicates()
    # SuperLU can crash if no order of the rows fills the diagonal.
    if not matrix.diagonal().all() and imported("scipy.sparse.csgraph").structural_rank(matrix.T) < size:
        raise np.linalg.LinAlgError(f"{OP}: the matrix is singular, whatever its stored values")
    splu = imported("scipy.sparse.linalg").splu
    try:
        with no_fork():
            return splu(matrix)
    except RuntimeError as error:
        raise np.linalg.LinAlgError(f"{OP}: the matrix is singular (SuperLU: {error})") from None


def _narrowed(positions: Array) -> Array:
    if positions.max(initial=0) > np.iinfo(np.intc).max:
        raise ValueError(f"{OP}: the matrix is too large for SuperLU, whose indices have 32 bits")
    return positions.astype(np.intc, copy=False)


def _solution(
    kernels: Any,
    data: Array,
    indices: Array,
    indptr: Array,
    b: Array,
    *,
    transposed: bool,
    axis: int,
    factors: Factors,
    stacked: bool = False,
) -> Array:
    """If `stacked`, the leading axes of `data` are also those of `b`."""
    out, stack = np.full(b.shape, np.nan, b.dtype), data.shape[:-1]
    if out.size:
        found = factors.of(data.reshape(math.prod(stack), len(indices)), indices, indptr)
        for place, factor in zip(np.ndindex(stack), found, strict=True):
            if factor is not None:
                right, target = (x[place].swapaxes(0, axis) for x in (b, out))
                lines = factor.solve(right.reshape(len(right), -1), "T" if transposed else "N")
                target[...] = lines.reshape(target.shape)
    return out


def _batching(
    flags: Sequence[bool], size: int, stacked: bool = False, **_: Any
) -> tuple[Sequence[bool], dict[str, Any]] | None:
    stacked |= flags[0]
    return None if flags[1] or flags[2] else ((stacked, False, False, True), {"stacked": stacked})


def _rule(
    g: Tensor,
    data: Tensor,
    indices: Tensor,
    indptr: Tensor,
    out: Tensor,
    transposed: bool,
    axis: int,
    factors: Factors,
    positions: Sequence[int],
) -> list[Tensor]:
    pattern = Pattern(indices, indptr, len(indptr) - 1, transposed)
    by_right = solved(data, pattern.T, g.astype(data.dtype, copy=False), axis, factors)
    return [by_right if position else sampled(pattern, -by_right, out, axis, OP) for position in positions]


_SOLVE = Primitive(
    OP,
    _solution,
    _rule,
    None,
    None,
    _rule,
    shape=lambda data, indices, indptr, b, **_: (b.shape, b.dtype),
    batching=_batching,
)


def solved(data: Tensor, pattern: Pattern, b: Tensor, axis: int, factors: Factors) -> Tensor:
    """For each line of `b` along `axis`. It has the dtype of `data`, which is one of LAPACK's."""
    indices, indptr, _, transposed = pattern
    return apply(_SOLVE, data, indices, indptr, b, transposed=transposed, axis=axis, factors=factors)
