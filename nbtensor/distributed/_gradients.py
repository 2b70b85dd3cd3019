"""A loss and its gradient, summed over shards that stay where they are."""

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
from nbtensor.distributed._shards import Lazy, Shards, by_rows, client_for, combined, lazy, task


def value_and_grad(
    f: Callable[..., Any], shards: Shards, *, client: Client | None = None
) -> Callable[..., tuple[Any, Any]]:
    """Return a function of `parameters` that sums ``f(parameters, shard)`` and its gradient over the shards.

    The shards are computed now, and kept on their workers while the function lives. Only the parameters and
    gradients travel, and the sum is in the shards' order. Further arguments are passed on to `f`.

    Parameters
    ----------
    f
        As for `nbtensor.value_and_grad`. It gets a shard's arrays as tensors.
    shards
        A Dask array, a tuple of those with the same rows, such as inputs and targets, or a list of shards.

    Examples
    --------
    >>> loss = nbt.distributed.value_and_grad(lambda w, x: (w * x).sum(), [nbt.ones(2), nbt.ones(2)])
    >>> loss(np.array([1.0, 2.0]))
    (np.float64(6.0), array([2., 2.]))
    """
    runner = client_for("value_and_grad", client)
    if not callable(f):
        raise TypeError(f"value_and_grad: needs a function, not {type(f).__name__}")
    function, *kept = runner.persist([lazy(f), *_paired(shards)])

    def summed(parameters: Any, *arguments: Any) -> tuple[Any, Any]:
        sent = lazy([mapped(lambda x: x.detach() if isinstance(x, nbt.Tensor) else x, parameters), arguments])
        return runner.compute(
            combined(_added, [task(_of_shard, function, sent, shard) for shard in kept])
        ).result()

    return summed


def _paired(shards: Shards) -> list[Lazy]:
    if not (isinstance(shards, tuple) and shards and all(isinstance(x, dask.array.Array) for x in shards)):
        return by_rows(shards, "value_and_grad")
    if any(x.ndim and math.isnan(x.shape[0]) for x in shards):
        raise ValueError("value_and_grad: the arrays' rows must be known; call compute_chunk_sizes() on each")
    if len({x.shape[:1] for x in shards}) > 1:
        raise ValueError(
            f"value_and_grad: the arrays must have the same rows, unlike {[x.shape for x in shards]}"
        )
    columns = [by_rows(x.rechunk({0: shards[0].chunks[0]}), "value_and_grad") for x in shards]
    return [task(tuple, list(row)) for row in zip(*columns, strict=True)]


def _of_shard(f: Callable[..., Any], sent: Any, shard: Any) -> tuple[Any, Any]:
    data = mapped(
        lambda x: nbt.asarray(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else x, shard
    )
    return nbt.value_and_grad(lambda parameters: f(parameters, data, *sent[1]))(sent[0])


def _added(parts: list[Any]) -> Any:
    columns = zip(*map(leaves_of, parts), strict=True)
    return rebuilt(parts[0], (functools.reduce(operator.add, column) for column in columns))
