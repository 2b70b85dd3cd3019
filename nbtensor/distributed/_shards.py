"""Shards as Dask's lazy values, and combining what is computed from them.

All that we add to a graph can be computed again, so a result survives a worker if its shards do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import dask
import dask.array
from distributed import Client, Future, get_client

from nbtensor.distributed._chunks import refuse_tracked

Shards: TypeAlias = Any
"""A Dask array, or a list of futures, delayed values or local tensors."""

Lazy: TypeAlias = Any

FAN_IN = 16  # results that one task combines


def client_for(op: str, client: Client | None) -> Any:
    try:
        return client or get_client()
    except ValueError:
        raise RuntimeError(f"{op}: there is no Dask client; start one with distributed.Client()") from None


def lazy(value: Any) -> Lazy:
    """One node of a graph. Dask does not look inside it."""
    return dask.delayed(_Box(value), traverse=False).value if not _is_remote(value) else dask.delayed(value)


def task(function: Callable[..., Any], *arguments: Any) -> Lazy:
    return dask.delayed(function)(*arguments)


def by_rows(shards: Shards, op: str) -> list[Lazy]:
    """A Dask array is cut along its first axis alone."""
    if isinstance(shards, dask.array.Array) and shards.ndim:
        return list(shards.rechunk(dict.fromkeys(range(1, shards.ndim), -1)).to_delayed().ravel())
    if not isinstance(shards, list | tuple) or not shards:
        raise TypeError(f"{op}: needs a Dask array with an axis, or a list of shards, not {shards!r:.60}")
    for shard in shards:
        refuse_tracked(shard, op)
    return [*map(lazy, shards)]


def combined(combine: Callable[..., Any], parts: Sequence[Lazy], *options: Any) -> Lazy:
    """By `combine(list of parts, *options)`, in a fixed tree that keeps their order."""
    while True:
        parts = [task(combine, parts[k : k + FAN_IN], *options) for k in range(0, len(parts), FAN_IN)]
        if len(parts) == 1:
            return parts[0]


class _Box:
    def __init__(self, value: Any) -> None:
        self.value = value


def _is_remote(value: Any) -> bool:
    parts = value if type(value) is tuple else [value]
    return any(isinstance(part, Future) or dask.is_dask_collection(part) for part in parts)
