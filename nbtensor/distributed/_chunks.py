"""Tensors as the chunks of Dask arrays."""

from __future__ import annotations

from typing import Any

import dask.array
import numpy as np
from dask.array import dispatch

import nbtensor as nbt


def as_tensor_chunks(x: Any, /, chunks: Any = None) -> Any:
    """Return a Dask array whose chunks are tensors, from a Dask array, a tensor or a NumPy array.

    `chunks` is as in Dask. By default a Dask array keeps its own.

    Examples
    --------
    >>> nbt.distributed.as_tensor_chunks(np.arange(6), 2).cumsum(0).compute(scheduler="sync")
    Tensor([ 0,  1,  3,  6, 10, 15])
    """
    if not isinstance(x, dask.array.Array):
        refuse_tracked(x, "as_tensor_chunks")
        x = dask.array.from_array(
            x if hasattr(x, "shape") else nbt.asarray(x), "auto" if chunks is None else chunks
        )
    elif chunks is not None:
        x = x.rechunk(chunks)
    return x.map_blocks(nbt.asarray, meta=nbt.empty((0,) * x.ndim, x.dtype))


def refuse_tracked(x: Any, op: str) -> None:
    if isinstance(x, nbt.Tensor) and x.requires_grad:
        raise ValueError(f"{op}: no graph crosses processes; detach() it, or use distributed.value_and_grad")


def _percentile(x: nbt.Tensor, *arguments: Any, **options: Any) -> Any:
    return dispatch.percentile_lookup(np.asarray(x), *arguments, **options)


dask.array.register_chunk_type(nbt.Tensor)
dispatch.percentile_lookup.register(nbt.Tensor, _percentile)
