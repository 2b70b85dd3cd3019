"""The checks that every segment op makes of its rows, and of their lengths or ids."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._core.apply import apply, check, common_device
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import as_tensor, device_of
from nbtensor._ops.groups import Grouping, Groups
from nbtensor._tensor import Tensor
from nbtensor.ragged._segments import Segments

MAX_SEGMENTS = 1 << 36  # no memory holds so many, so such ids must be raw keys, given by mistake
_ADVICE = "unique_inverse turns any keys into ids"

# Viewed as unsigned, negative ids are the greatest, so one maximum tests both ends of the range.
_UNSIGNED = Primitive("unsigned", lambda _, x: x.view(np.dtype(f"u{x.itemsize}")), view=True)


def rows_and_segments(
    x: Any, lengths: Any, ids: Any, num_segments: int | None, op: str
) -> tuple[Tensor, Grouping]:
    """Check the arguments of a segment op, and return `x` as a tensor with the grouping of its rows."""
    if (lengths is None) == (ids is None) or (ids is None and num_segments is not None):
        raise TypeError(f"{op}: takes either lengths, or ids and optionally num_segments")
    rows = as_tensor(x, op, device_of([lengths, ids]))
    dtypes.require_real(rows.dtype, op)
    if ids is None:
        return rows, Segments(lengths, rows, op)
    return rows, _groups(as_tensor(ids, op, rows.device), num_segments, rows, op)


def _groups(ids: Tensor, num_segments: int | None, x: Tensor, op: str) -> Groups:
    common_device([x, ids], op)
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"{op}: ids must be integers, not {ids.dtype}; {_ADVICE}")
    if not x.ndim or ids.shape != x.shape[:1]:
        raise ValueError(
            f"{op}: needs a vector with an id for each row, but x has shape {x.shape} and ids {ids.shape}"
        )
    size = None if num_segments is None else shapes.as_int(num_segments, "num_segments", op)
    if size is not None and size < 0:
        raise ValueError(f"{op}: num_segments cannot be negative, got {size}")
    if not ids.size:
        return Groups(ids.astype(dtypes.int64), size or 0)

    def out_of_range(ids: Tensor) -> None:
        row = int(ids.argmin() if ids.min() < 0 else ids.argmax())
        needed = "must be at least 0" if size is None else f"must be at least 0 and less than {size}"
        raise IndexError(f"{op}: ids {needed}, but that of row {row} is {ids[row].item()}; {_ADVICE}")

    greatest, limit = apply(_UNSIGNED, ids).max(), dtypes.limits(ids.dtype)[1]
    check(greatest > min(limit, limit if size is None else size - 1), out_of_range, ids)
    if size is not None:
        return Groups(ids, size)
    if (last := greatest.item()) >= MAX_SEGMENTS:
        raise ValueError(f"{op}: an id of {last} asks for too many segments; {_ADVICE}")
    return Groups(ids, last + 1)
