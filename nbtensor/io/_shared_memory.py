"""Tensors that several processes read and write."""

from __future__ import annotations

import sys

from nbtensor._base import shared_memory
from nbtensor._base.devices import is_cuda
from nbtensor._core.grad_mode import no_grad
from nbtensor._core.state import TensorLike, alias, as_tensor
from nbtensor._core.storage import Storage, owner_of
from nbtensor._core.tracing import leave_trace
from nbtensor._runtime import buffer_pool
from nbtensor._tensor import Tensor


def to_shared(x: TensorLike, /) -> Tensor:
    """Return a copy of `x` in shared memory, detached from the autograd graph.

    `multiprocessing` and `ProcessPoolExecutor` send the tensor, or a view of it, without copying, so each
    process sees the others' writes. The sender must stay alive until the tensor has been received. Pickling
    it in any other way copies the values.

    Examples
    --------
    >>> table = nbt.to_shared(nbt.zeros((4, 2)))
    >>> nbt.is_shared(table[1:]), nbt.is_shared(table + 1)
    (True, False)
    """
    x = as_tensor(x, "to_shared")
    if is_cuda(x.device):
        raise ValueError(f"to_shared: a tensor on {x.device} cannot be shared; use .to('cpu')")
    if sys.platform == "win32":
        raise NotImplementedError("to_shared: Windows is not supported")
    shared = alias(
        buffer_pool.reclaiming(shared_memory.empty, x.shape, x.dtype), Storage(exposed=True), x.device
    )
    with no_grad():
        shared[...] = x
    return shared


def is_shared(x: TensorLike, /) -> bool:
    """Return whether the memory of `x` came from `to_shared`, in this process or another.

    Examples
    --------
    >>> nbt.is_shared(nbt.zeros(2))
    False
    """
    leave_trace("it asks whether a tensor is in shared memory; ask that outside")
    return isinstance(owner_of(as_tensor(x, "is_shared")._array), shared_memory.SharedBlock)
