"""A batch of sequences of different lengths."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from nbtensor._base import shapes
from nbtensor._core.state import TensorLike, as_tensor, as_tensors, device_of
from nbtensor._ops.creation import full
from nbtensor._ops.join import concat
from nbtensor._tensor import Tensor
from nbtensor.ragged._segments import Segments, checked_lengths


class Ragged:
    """Sequences end to end along the first axis of `data`, and the `lengths` of each, which stay on the host.

    An integer index gives one sequence. A slice, an integer array or a mask gives a `Ragged`. Gradients
    flow through indexing, and through the conversions.

    Examples
    --------
    >>> batch = nbt.ragged.Ragged.from_list([[1, 2], [], [3]])
    >>> batch.to_padded()
    Tensor([[1, 2],
            [0, 0],
            [3, 0]])
    >>> nbt.ragged.segment_sum(batch.data, batch.lengths)
    Tensor([3, 0, 3])
    """

    def __init__(self, data: TensorLike, lengths: TensorLike) -> None:
        self._data = as_tensor(data, "Ragged", device_of([lengths]))
        self._segments = Segments(lengths, self._data, "Ragged")
        self._segments.lengths.flags.writeable = False

    @property
    def data(self) -> Tensor:
        """The rows of all the sequences, end to end."""
        return self._data

    @property
    def lengths(self) -> Tensor:
        """How many rows each sequence has. It is read-only."""
        return as_tensor(self._segments.lengths, "Ragged")

    @classmethod
    def from_list(cls, sequences: Iterable[TensorLike]) -> Ragged:
        """Concatenate `sequences`. An empty list among them takes the dtype and row shape of the others."""
        given = list(sequences)
        parts = as_tensors(given, "from_list")
        if any(not part.ndim for part in parts):
            raise ValueError(
                "from_list: each sequence needs an axis, but one is a single number; put it in a list"
            )
        typed = [x for x, value in zip(parts, given, strict=True) if len(x) or hasattr(value, "dtype")]
        if len({part.shape[1:] for part in typed}) > 1:
            raise ValueError(f"from_list: the rows differ in shape: {sorted({x.shape[1:] for x in typed})}")
        return cls(concat(typed) if typed else [], [len(part) for part in parts])

    @classmethod
    def from_padded(cls, padded: TensorLike, lengths: TensorLike) -> Ragged:
        """Take the first `lengths[i]` rows of `padded[i]`, where `padded` is (batch, length, ...)."""
        x = as_tensor(padded, "from_padded", device_of([lengths]))
        counts = checked_lengths(lengths, "from_padded")
        if x.ndim < 2 or len(counts) != len(x) or counts.max(initial=0) > x.shape[1]:
            raise ValueError(
                f"from_padded: {len(counts)} lengths of up to {counts.max(initial=0)} do not fit shape "
                f"{x.shape}, which must be (batch, length, ...)"
            )
        return cls(x[np.arange(x.shape[1]) < counts[:, None]], counts)

    def to_list(self) -> list[Tensor]:
        """Return a view of each sequence."""
        return [self._data[start:stop] for start, stop in itertools.pairwise(self._segments.bounds.tolist())]

    def to_padded(self, fill: float = 0, length: int | None = None) -> Tensor:
        """Return a tensor of (batch, length, ...), padded with `fill`. `length` defaults to the longest."""
        counts, x = self._segments.lengths, self._data
        longest = int(counts.max(initial=0))
        length = longest if length is None else shapes.as_int(length, "length", "to_padded")
        if length < longest:
            raise ValueError(
                f"to_padded: a length of {length} would cut a sequence of {longest}; give at least that"
            )
        out = full((len(counts), length, *x.shape[1:]), fill, x.dtype, device=x.device)
        out[np.arange(length) < counts[:, None]] = x
        return out

    def to(self, device: str, /) -> Ragged:
        """Return these sequences on `device`."""
        return Ragged(self._data.to(device), self._segments.lengths)

    def __len__(self) -> int:
        return len(self._segments.lengths)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.to_list())

    def __getitem__(self, key: Any) -> Any:
        key = key.to("cpu").numpy() if isinstance(key, Tensor) else key
        starts, counts = self._segments.bounds[:-1][key], self._segments.lengths[key]
        if not counts.ndim:
            return self._data[operator.index(starts) : operator.index(starts + counts)]
        if counts.ndim > 1:
            raise IndexError("a Ragged takes an integer, a slice, or a vector of integers or bools")
        new_starts = counts.cumsum() - counts
        rows = np.repeat(starts - new_starts, counts) + np.arange(counts.sum())
        return Ragged(self._data[rows], counts)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("a Ragged cannot become an array; use its data and lengths, or to_padded()")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._data, self._segments.lengths)

    def __repr__(self) -> str:
        lengths = np.array2string(self._segments.lengths, separator=", ", threshold=20)
        return f"Ragged(shape={self._data.shape}, dtype={self._data.dtype}, lengths={lengths})"
