"""Tensors as the chunks of Dask arrays."""

from __future__ import annotations

from typing import Any

import dask.array
import distributed.shuffle
import numpy as np
from dask.array import dispatch

import nbtensor as nbt


def as_tensor_chunks(x: Any, /, chunks: Any = None) -> Any:
    """Convert a Dask array, a tensor or a NumPy array to a Dask array whose chunks are tensors.

    `chunks` gives the chunk sizes, as in Dask. By default, a Dask array keeps its current chunks.

    Examples
    --------
    >>> nbt.distributed.as_tensor_chunks(np.arange(6), 2).cumsum(0).compute(scheduler="sync")
    Tensor([ 0,  1,  3,  6, 10, 15])
    """
    if not isinstance(x, dask.array.Array):
        require_detached(x, "as_tensor_chunks")
        x = dask.array.from_array(
            x if hasattr(x, "shape") else nbt.asarray(x), "auto" if chunks is None else chunks
        )
    elif chunks is not None:
        x = x.rechunk(chunks)
    device = x._meta.device if isinstance(x._meta, nbt.Tensor) else None
    return x.map_blocks(nbt.asarray, meta=nbt.empty((0,) * x.ndim, x.dtype, device=device))


def require_detached(x: Any, op: str) -> None:
    if isinstance(x, nbt.Tensor) and x.requires_grad:
        raise ValueError(
            f"{op}: an autograd graph cannot cross processes; detach() the tensor, or use "
            "distributed.value_and_grad"
        )


def _percentile(x: nbt.Tensor, *arguments: Any, **options: Any) -> Any:
    return dispatch.percentile_lookup(np.asarray(x), *arguments, **options)


def _rechunk_p2p(x: Any, chunks: Any, **options: Any) -> Any:
    """Rechunk tensors by Dask's peer-to-peer transfer, which accepts only the buffer protocol.

    Dask has no hook for other chunk types, so tensors are sent as NumPy arrays. GPU tensors, and dtypes that
    a buffer cannot describe, fall back on task-based rechunking.
    """
    if not isinstance(x._meta, nbt.Tensor):
        return _dask_rechunk_p2p(x, chunks, **options)
    if x._meta.device != "cpu" or x.dtype.kind == "V":
        return x.rechunk(chunks, method="tasks", **options)
    arrays = x.map_blocks(np.asarray, meta=np.empty((0,) * x.ndim, x.dtype))
    return as_tensor_chunks(_dask_rechunk_p2p(arrays, chunks, **options))


_dask_rechunk_p2p, distributed.shuffle.rechunk_p2p = distributed.shuffle.rechunk_p2p, _rechunk_p2p
dask.array.register_chunk_type(nbt.Tensor)
dispatch.percentile_lookup.register(nbt.Tensor, _percentile)
