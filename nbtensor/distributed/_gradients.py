"""Data-parallel gradients: a loss and its gradient, summed over shards that stay on their workers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import dask.array
import numpy as np
from distributed import Client

import nbtensor as nbt
from nbtensor._base.trees import leaves_of, mapped, rebuilt
from nbtensor.distributed._shards import Lazy, Shards, client_for, lazy, row_shards, task, tree_reduce


def value_and_grad(
    f: Callable[..., Any], shards: Shards, *, client: Client | None = None
) -> Callable[..., tuple[Any, Any]]:
    """Return a function that computes a loss and its gradient, summed over the shards.

    The function takes `parameters` and any further arguments, and sums ``f(parameters, shard, *arguments)``
    and its gradient in shard order. The shards are computed immediately, and persist on their workers as long
    as the function exists. Only the parameters and gradients are transferred.

    Parameters
    ----------
    f
        The loss, as for `nbtensor.value_and_grad`. It receives a shard's arrays as tensors.
    shards
        A Dask array, a tuple of Dask arrays with equally many rows (such as inputs and targets), or a list of
        shards.
    client
        The Dask client to run on. The default is the current one.

    Examples
    --------
    >>> loss = nbt.distributed.value_and_grad(lambda w, x: (w * x).sum(), [nbt.ones(2), nbt.ones(2)])
    >>> loss(np.array([1.0, 2.0]))
    (np.float64(6.0), array([2., 2.]))
    """
    dask_client = client_for("value_and_grad", client)
    if not callable(f):
        raise TypeError(f"value_and_grad: needs a function, not {type(f).__name__}")
    function, *persisted = dask_client.persist([lazy(f), *_zipped_shards(shards)])

    def summed(parameters: Any, *arguments: Any) -> tuple[Any, Any]:
        sent = lazy([mapped(lambda x: x.detach() if isinstance(x, nbt.Tensor) else x, parameters), arguments])
        return dask_client.compute(
            tree_reduce(
                _tree_sum, [task(_shard_value_and_grad, function, sent, shard) for shard in persisted]
            )
        ).result()

    return summed


def _zipped_shards(shards: Shards) -> list[Lazy]:
    if not (isinstance(shards, tuple) and shards and all(isinstance(x, dask.array.Array) for x in shards)):
        return row_shards(shards, "value_and_grad")
    if any(x.ndim and math.isnan(x.shape[0]) for x in shards):
        raise ValueError(
            "value_and_grad: an array's number of rows is unknown; call compute_chunk_sizes() on each array"
        )
    if len({x.shape[:1] for x in shards}) > 1:
        raise ValueError(
            f"value_and_grad: the arrays must have the same number of rows, but their shapes are "
            f"{[x.shape for x in shards]}"
        )
    columns = [row_shards(x.rechunk({0: shards[0].chunks[0]}), "value_and_grad") for x in shards]
    return [task(tuple, list(row)) for row in zip(*columns, strict=True)]


def _shard_value_and_grad(f: Callable[..., Any], sent: Any, shard: Any) -> tuple[Any, Any]:
    data = mapped(
        lambda x: nbt.asarray(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else x, shard
    )
    return nbt.value_and_grad(lambda parameters: f(parameters, data, *sent[1]))(sent[0])


def _tree_sum(parts: list[Any]) -> Any:
    columns = zip(*map(leaves_of, parts), strict=True)
    return rebuilt(parts[0], (functools.reduce(operator.add, column) for column in columns))
