"""Cutting an axis into blocks, of which the last may be short."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from nbtensor._base.dtypes import Array


class Run(NamedTuple):
    """`blocks` blocks of `size` elements along `axis`, from block number `first` and element `start`."""

    axis: int
    first: int
    start: int
    blocks: int
    size: int

    def of_values(self, x: Array) -> Array:
        """A view of these blocks, with their elements along a new axis after `axis`."""
        part = x[(slice(None),) * self.axis + (slice(self.start, self.start + self.blocks * self.size),)]
        return part.reshape(
            (*x.shape[: self.axis], self.blocks, self.size, *x.shape[self.axis + 1 :]), copy=False
        )

    def of_scales(self, scales: Array) -> Array:
        """A view of their scales, which broadcasts to `of_values`."""
        return scales[(slice(None),) * self.axis + (slice(self.first, self.first + self.blocks), None)]


def runs(axis: int, length: int, block_size: int) -> Iterator[Run]:
    whole, rest = divmod(length, block_size)
    if whole:
        yield Run(axis, 0, 0, whole, block_size)
    if rest:
        yield Run(axis, whole, whole * block_size, 1, rest)
