"""The distinct elements of a tensor, in ascending order. Each NaN counts as distinct, and they come last."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from nbtensor._base import dtypes
from nbtensor._base.devices import is_cuda
from nbtensor._core.state import TensorLike, as_tensor, wrap
from nbtensor._core.targets import kernels_for
from nbtensor._core.tracing import tracing
from nbtensor._ops.creation import empty_like, ones
from nbtensor._ops.cumulative import cumulative_sum, diff
from nbtensor._ops.float_parts import imag, real
from nbtensor._ops.index import nonzero
from nbtensor._ops.sort import argsort, lexsort, sort

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


class UniqueAll(NamedTuple):
    """The result of `unique_all`."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """The result of `unique_counts`."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The result of `unique_inverse`."""

    values: Tensor
    inverse_indices: Tensor


def unique_values(x: TensorLike, /) -> Tensor:
    """Return the distinct elements. The gradient goes to the first occurrence of each.

    Examples
    --------
    >>> nbt.unique_values([3, 1, 3])
    Tensor([1, 3])
    """
    ordered = _sorted(as_tensor(x, "unique_values"))
    return ordered[_run_starts(ordered)]


def unique_counts(x: TensorLike, /) -> UniqueCounts:
    """Return the distinct elements, and how often each occurs.

    Examples
    --------
    >>> nbt.unique_counts([3, 1, 3])
    UniqueCounts(values=Tensor([1, 3]), counts=Tensor([1, 2]))
    """
    ordered = _sorted(as_tensor(x, "unique_counts"))
    (firsts,) = nonzero(_run_starts(ordered))
    return UniqueCounts(ordered[firsts], diff(firsts, append=ordered.size))


def unique_inverse(x: TensorLike, /) -> UniqueInverse:
    """Return the distinct elements, and the indices into them that give `x` back.

    Examples
    --------
    >>> nbt.unique_inverse([3, 1, 3])
    UniqueInverse(values=Tensor([1, 3]), inverse_indices=Tensor([1, 0, 1]))
    """
    x = as_tensor(x, "unique_inverse")
    is_hashable = x.dtype.kind in "iu" and not is_cuda(x.device) and tracing() is None
    if is_hashable and (arrays := kernels_for(x.device).hashing.unique_inverse(x._array)):
        return UniqueInverse(*[wrap(array, x.device) for array in arrays])
    _, ordered, starts, inverse = _sorted_runs(x)
    return UniqueInverse(ordered[starts], inverse)


def unique_all(x: TensorLike, /) -> UniqueAll:
    """Return the distinct elements, the flat index of each one's first occurrence, the inverse and counts.

    Examples
    --------
    >>> nbt.unique_all([3, 1, 3]).indices
    Tensor([1, 0])
    """
    x = as_tensor(x, "unique_all")
    order, ordered, starts, inverse = _sorted_runs(x)
    (firsts,) = nonzero(starts)
    return UniqueAll(ordered[firsts], order[firsts], inverse, diff(firsts, append=x.size))


def _sorted_runs(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the argsort, the sorted elements, a mask of where their runs start, and the inverse indices."""
    order = _order(x.reshape(-1))
    ordered, inverse = x.reshape(-1)[order], empty_like(order)
    starts = _run_starts(ordered)
    inverse[order] = cumulative_sum(starts) - 1
    return order, ordered, starts, inverse.reshape(x.shape)


def _order(flat: Tensor) -> Tensor:
    return lexsort([imag(flat), real(flat)]) if flat.dtype.kind == "c" else argsort(flat)


def _sorted(x: Tensor) -> Tensor:
    flat = x.reshape(-1)
    return flat[_order(flat)] if x.dtype.kind == "c" else sort(flat)


def _run_starts(ordered: Tensor) -> Tensor:
    """Return a mask of the first element of each run of equal ones."""
    starts = ones(ordered.shape, dtypes.bool_, device=ordered.device)
    starts[1:] = ordered[1:] != ordered[:-1]
    return starts
