"""Sparse solves by SciPy's SuperLU. The cached factors also solve the transpose, which gradients need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base.critical_sections import imported, no_fork
from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._tensor import Tensor
from nbtensor.sparse._pattern import SparsityPattern, require_valid
from nbtensor.sparse._products import sampled_product

OP = "sparse.solve"


class FactorizationCache:
    """A cache of the last LU factorization. It copies the matrix's arrays, to detect in-place changes."""

    def __init__(self) -> None:
        self._last: tuple[list[Array], list[Any]] | None = None

    def of(self, data: Array, indices: Array, indptr: Array) -> list[Any]:
        """Return a factorization for each row of `data`, or None for a row that is not finite."""
        arrays, last = (data, indices, indptr), self._last
        if last is None or last[0][0].dtype != data.dtype or not all(map(np.array_equal, arrays, last[0])):
            data, indices, indptr = copies = [x.copy() for x in arrays]
            require_valid(indices, indptr, len(indptr) - 1, OP)
            last = self._last = copies, [_factorize(values, indices, indptr) for values in data]
        return last[1]


def _factorize(data: Array, indices: Array, indptr: Array) -> Any:
    if not np.isfinite(data).all():
        return None
    size = len(indptr) - 1
    matrix = imported("scipy.sparse").csr_array((data, indices, indptr), (size, size)).tocsc()
    matrix = type(matrix)((matrix.data, *map(_as_c_int, (matrix.indices, matrix.indptr))), matrix.shape)
    matrix.sum_duplicates()
    # SuperLU can crash on a structurally singular matrix.
    if not matrix.diagonal().all() and imported("scipy.sparse.csgraph").structural_rank(matrix.T) < size:
        raise np.linalg.LinAlgError(f"{OP}: the matrix is singular, whatever its stored values")
    splu = imported("scipy.sparse.linalg").splu
    try:
        with no_fork():
            return splu(matrix)
    except RuntimeError as error:
        raise np.linalg.LinAlgError(f"{OP}: the matrix is singular (SuperLU: {error})") from None


def _as_c_int(positions: Array) -> Array:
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
    factors: FactorizationCache,
    stacked: bool = False,
) -> Array:
    """Solve on the host. If `stacked`, the leading axes of `data` are batch axes that `b` has too."""
    out, stack = np.full(b.shape, np.nan, b.dtype), data.shape[:-1]
    if out.size:
        factorizations = factors.of(data.reshape(math.prod(stack), len(indices)), indices, indptr)
        for place, factor in zip(np.ndindex(stack), factorizations, strict=True):
            if factor is not None:
                right, target = (x[place].swapaxes(0, axis) for x in (b, out))
                lines = factor.solve(right.reshape(len(right), -1), "T" if transposed else "N")
                target[...] = lines.reshape(target.shape)
    return out


def _batching(
    flags: Sequence[bool], size: int, stacked: bool = False, **_: Any
) -> tuple[Sequence[bool], dict[str, Any]] | None:
    """The batching rule: the values and the right-hand sides may be batched, but not the pattern."""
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
    factors: FactorizationCache,
    positions: Sequence[int],
) -> list[Tensor]:
    pattern = SparsityPattern(indices, indptr, len(indptr) - 1, transposed)
    b_cotangent = superlu_solve(data, pattern.T, g.astype(data.dtype, copy=False), axis, factors)
    return [
        b_cotangent if position else sampled_product(pattern, -b_cotangent, out, axis, OP)
        for position in positions
    ]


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


def superlu_solve(
    data: Tensor, pattern: SparsityPattern, b: Tensor, axis: int, factors: FactorizationCache
) -> Tensor:
    """Solve for each vector of `b` along `axis`. `b` has the dtype of `data`, which is one of LAPACK's."""
    indices, indptr, _, transposed = pattern
    return apply(_SOLVE, data, indices, indptr, b, transposed=transposed, axis=axis, factors=factors)
