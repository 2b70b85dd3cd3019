"""Distributed top-k and search. Each shard's results are merged so that ties go to the lowest index."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import dask.array
import numpy as np
from distributed import Client

import nbtensor as nbt
from nbtensor._base import dtypes, shapes
from nbtensor._core.state import TensorLike
from nbtensor._ops.sort import TopK
from nbtensor.distributed._chunks import require_detached
from nbtensor.distributed._shards import Shards, client_for, lazy, row_shards, task, tree_reduce
from nbtensor.quant._nearest import Metric, Nearest


class _Best(NamedTuple):
    values: nbt.Tensor
    indices: nbt.Tensor
    total: int  # how many candidates these were selected from
    dtype: dtypes.DType  # the dtype of the final values


def top_k(
    x: Shards,
    k: int,
    /,
    axis: int = -1,
    *,
    mode: Literal["largest", "smallest"] = "largest",
    client: Client | None = None,
) -> TopK:
    """Return `nbtensor.top_k` of a Dask array, or of a list of shards concatenated along `axis`.

    The values and indices are local tensors. The indices count along the whole axis, across the shards.

    Parameters
    ----------
    x
        A Dask array, or a list of futures, delayed values or tensors.
    k, axis, mode
        See `nbtensor.top_k`.
    client
        The Dask client to run on. The default is the current one.

    Examples
    --------
    >>> nbt.distributed.top_k([nbt.Tensor([1, 7]), nbt.Tensor([7, 9])], 2)
    TopK(values=Tensor([9, 7]), indices=Tensor([3, 1]))
    """
    dask_client, k = client_for("top_k", client), _as_count(k, "top_k")

    def along(shards: Any) -> Any:
        return tree_reduce(_merge, [task(_top, shard, k, axis, mode) for shard in shards], k, axis, mode)

    if not isinstance(x, dask.array.Array):
        return TopK(*_final_result(dask_client.compute(along(row_shards(x, "top_k"))).result(), k, "top_k"))
    blocks = np.moveaxis(x.to_delayed(), axis := shapes.as_axis(axis, x.ndim, "top_k"), -1)
    results = dask_client.gather(
        dask_client.compute([along(line) for line in blocks.reshape(-1, blocks.shape[-1])])
    )
    grid = (*x.numblocks[:axis], 1, *x.numblocks[axis + 1 :])
    values, indices = zip(*(_final_result(best, k, "top_k") for best in results), strict=True)
    return TopK(_concat_grid(values, grid), _concat_grid(indices, grid))


def nearest(
    queries: TensorLike, corpus: Shards, k: int, metric: Metric = "dot", *, client: Client | None = None
) -> Nearest:
    """Return `nbtensor.nearest` over the rows of a Dask array, or of a list of float or quantized shards.

    Only the queries, and each shard's `k` best results per query, are transferred.

    Parameters
    ----------
    queries, k, metric
        See `nbtensor.nearest`.
    corpus
        A Dask array, or a list of futures, delayed values or tensors, such as `distributed.quantize` returns.
        The indices count rows across all the shards.
    client
        The Dask client to run on. The default is the current one.

    Examples
    --------
    >>> nbt.distributed.nearest([1.0, 0.0], [nbt.eye(2), 3 * nbt.eye(2)], 2)
    Nearest(values=Tensor([3., 1.]), indices=Tensor([2, 0]))
    """
    dask_client, k = client_for("nearest", client), _as_count(k, "nearest")
    require_detached(queries, "nearest")
    sent = lazy(nbt.asarray(queries))
    parts = [task(_nearest, sent, shard, k, metric) for shard in row_shards(corpus, "nearest")]
    best = tree_reduce(_merge, parts, k, -1, "smallest" if metric == "l2" else "largest")
    return Nearest(*_final_result(dask_client.compute(best).result(), k, "nearest"))


def _top(shard: Any, k: int, axis: int, mode: Any) -> _Best:
    x = nbt.asarray(shard)
    size = x.shape[shapes.as_axis(axis, x.ndim, "top_k")]
    return _Best(*nbt.top_k(x, min(k, size), axis, mode=mode), size, x.dtype)


def _nearest(queries: nbt.Tensor, shard: Any, k: int, metric: Metric) -> _Best:
    """Search one shard. As on one machine, half precision is ranked in float32 and rounded at the end."""
    dtype = nbt.nearest(queries, shard, 0, metric).values.dtype
    best = nbt.nearest(queries.astype(dtypes.computed(dtype), copy=False), shard, min(k, len(shard)), metric)
    return _Best(*best, len(shard), dtype)


def _merge(parts: list[_Best], k: int, axis: int, mode: Any) -> _Best:
    starts = np.cumsum([0, *(part.total for part in parts)]).tolist()
    indices = nbt.concat([part.indices + start for part, start in zip(parts, starts, strict=False)], axis)
    values, places = nbt.top_k(
        nbt.concat([part.values for part in parts], axis), min(k, starts[-1]), axis, mode=mode
    )
    dtype = nbt.result_type(*(part.dtype for part in parts))
    return _Best(values, nbt.take_along_axis(indices, places, axis), starts[-1], dtype)


def _as_count(k: Any, op: str) -> int:
    if (k := shapes.as_int(k, "k", op)) < 0:
        raise ValueError(f"{op}: k must be non-negative, not {k}")
    return k


def _final_result(best: _Best, k: int, op: str) -> tuple[nbt.Tensor, nbt.Tensor]:
    if k > best.total:
        raise ValueError(f"{op}: k is {k}, but all the shards together have {best.total} candidates")
    return best.values.astype(best.dtype), best.indices.copy()


def _concat_grid(parts: Any, grid: shapes.Shape) -> nbt.Tensor:
    """Concatenate a grid of blocks, which are listed in C order."""
    for axis, count in reversed([*enumerate(grid)]):
        parts = [nbt.concat(parts[k : k + count], axis) for k in range(0, len(parts), count)]
    return parts[0]
