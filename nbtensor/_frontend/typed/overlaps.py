"""Arguments that share memory with a written argument. Each such group becomes views of one new buffer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbtensor._base import shapes
from nbtensor._base.windows import Window
from nbtensor._core.state import is_tracked
from nbtensor._core.storage import overlap
from nbtensor._core.tracing import lifted
from nbtensor._ops.creation import zeros
from nbtensor._ops.history import address, base_of, window_view
from nbtensor._tensor import Tensor


class Overlaps:
    """Finds the groups, and lays out their buffers.

    `leaders` maps each member of a group to the group's first member. `numbers` has each member's buffer
    size, offset and strides, in the order in which `signatures.Parameters` takes them.
    """

    def __init__(self, inputs: Sequence[Tensor], written: Sequence[int], names: Sequence[str]) -> None:
        self._inputs, self._names = [*map(lifted, inputs)], names
        self.leaders: dict[int, int] = {}
        self.numbers: list[int] = []
        self._windows: dict[int, Window] = {}
        self._sizes: dict[int, int] = {}
        arrays, groups = [x._array for x in self._inputs], list[set[int]]()
        for k in written:
            if shapes.may_overlap_itself(arrays[k]):
                raise ValueError(
                    f"njit: the function writes to `{names[k]}`, whose elements share memory, as in a "
                    "broadcast view; pass a copy"
                )
            group = {j for j, x in enumerate(arrays) if j == k or overlap(x, arrays[k])}
            groups = [x for x in groups if not x & group] + [group.union(*(x for x in groups if x & group))]
        for members in (sorted(x) for x in groups if len(x) > 1):
            self._lay_out(members, [arrays[k] for k in members])
        self.leaders = dict(sorted(self.leaders.items()))
        for k, leader in self.leaders.items():
            self.numbers += self._sizes[leader], self._windows[k].offset, *self._windows[k].strides

    def _lay_out(self, group: list[int], arrays: list[Any]) -> None:
        size, start = arrays[0].itemsize, address(arrays[0])
        steps = [n for x in arrays for n in (address(x) - start, *x.strides)]
        tensors = [self._inputs[k] for k in group]
        is_mixed = any(map(is_tracked, tensors)) and len({id(base_of(x)) for x in tensors}) > 1
        if is_mixed or any(x.dtype != arrays[0].dtype for x in arrays) or any(n % size for n in steps):
            listed = " and ".join(f"`{self._names[k]}`" for k in group)
            raise ValueError(
                f"njit: {listed} share memory that the function writes to, but are not views of one tensor "
                "with one dtype; pass copies"
            )
        windows = [
            Window((address(x) - start) // size, x.shape, tuple(n // size for n in x.strides)) for x in arrays
        ]
        low, high = min(x.ends()[0] for x in windows), max(x.ends()[1] for x in windows)
        self._sizes[group[0]] = high - low + 1
        for k, window in zip(group, windows, strict=True):
            self.leaders[k], self._windows[k] = group[0], window._replace(offset=window.offset - low)

    def merged_inputs(self) -> list[Tensor]:
        """Return the inputs, with a group's buffer in place of its leader, and its other members empty."""
        found = list(self._inputs)
        for k, leader in self.leaders.items():
            x, window = self._inputs[k], self._windows[k]
            found[k] = zeros(self._sizes[k] if k == leader else 0, x.dtype, device=x.device)
            once = tuple(slice(None) if n else slice(1) for n in window.strides)
            window_view(window, found[leader])[*once, ...] = x[*once, ...]
        return found

    def part(self, position: int, buffers: dict[int, Tensor]) -> Tensor:
        """Return the new values of the input at `position`, given the buffers that the call wrote."""
        if position not in self.leaders:
            return buffers[position]
        return window_view(self._windows[position], buffers[self.leaders[position]])
