"""Shards as Dask delayed values, and tree reductions over them.

Every task added here can be recomputed, so a result survives the loss of a worker if its shards do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import dask
import dask.array
from distributed import Client, Future, get_client

from nbtensor.distributed._chunks import require_detached

Shards: TypeAlias = Any
"""A Dask array, or a list of futures, delayed values or local tensors."""

Lazy: TypeAlias = Any
"""A Dask delayed value."""

FAN_IN = 16  # how many results one task combines. More means fewer tasks, each with more to fetch


def client_for(op: str, client: Client | None) -> Any:
    try:
        return client or get_client()
    except ValueError:
        raise RuntimeError(f"{op}: there is no Dask client; start one with distributed.Client()") from None


def lazy(value: Any) -> Lazy:
    """Wrap `value` as one node of a task graph, which Dask does not traverse."""
    return dask.delayed(value) if _is_remote(value) else dask.delayed(_Box(value), traverse=False).value


def task(function: Callable[..., Any], *arguments: Any) -> Lazy:
    return dask.delayed(function)(*arguments)


def row_shards(shards: Shards, op: str) -> list[Lazy]:
    """Return a delayed value for each shard. A Dask array is split along its first axis only."""
    if isinstance(shards, dask.array.Array) and shards.ndim:
        return list(shards.rechunk(dict.fromkeys(range(1, shards.ndim), -1)).to_delayed().ravel())
    if not isinstance(shards, list | tuple) or not shards:
        raise TypeError(
            f"{op}: needs a Dask array with at least one axis, or a non-empty list of shards, "
            f"not {shards!r:.60}"
        )
    for shard in shards:
        require_detached(shard, op)
    return [*map(lazy, shards)]


def tree_reduce(combine: Callable[..., Any], parts: Sequence[Lazy], *options: Any) -> Lazy:
    """Reduce `parts` with `combine(list_of_parts, *options)`, in a fixed tree that keeps their order."""
    while True:
        parts = [task(combine, parts[k : k + FAN_IN], *options) for k in range(0, len(parts), FAN_IN)]
        if len(parts) == 1:
            return parts[0]


class _Box:
    """Hides a value from Dask, which would look for tasks inside a tuple, list or dict."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _is_remote(value: Any) -> bool:
    parts = value if type(value) is tuple else [value]
    return any(isinstance(part, Future) or dask.is_dask_collection(part) for part in parts)
