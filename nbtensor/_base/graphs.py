"""Topological sorting, without recursion, so that a graph may have any depth."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


def topological_order(roots: Iterable[Item], sources: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """`roots` and their ancestors, each after its sources."""
    found: dict[Item, None] = {}
    for root in roots:
        pending = [] if root in found else [(root, iter(sources(root)))]
        while pending:
            for source in pending[-1][1]:
                if source not in found:
                    pending.append((source, iter(sources(source))))
                    break
            else:
                found[pending.pop()[0]] = None
    return list(found)
