"""Attention over ragged sequences, by one learned query."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops.chain import chain
from nbtensor._tensor import Tensor
from nbtensor.nn._module import Module
from nbtensor.nn._parameter import normal_parameter
from nbtensor.nn.functional._arguments import as_sizes
from nbtensor.ragged import Ragged, segment_argmax, segment_softmax
from nbtensor.ragged._segments import Segments

# The gradient is a straight-through estimate: each chosen score is treated as if it were the weight.
_HARD_ATTENTION = Primitive(
    "hard_attention",
    lambda kernels, scores, chosen: kernels.elementwise.copy(chosen),
    lambda g, chosen: chain(chosen, g),
    shape=lambda scores, chosen: (chosen.shape, chosen.dtype),
)


class ParametricAttention(Module):
    """Attention over variable-length sequences, with one learned query.

    Each row is scaled by the softmax, over its sequence, of its dot product with `query`. The layer maps a
    `Ragged` to a `Ragged`, or concatenated rows and their `lengths` to rows. Pool the result with
    `ragged.segment_sum`.

    Parameters
    ----------
    width
        The number of features in a row. `query` is initialized from a normal distribution with variance
        ``1 / width``.
    hard
        Use hard attention: the first highest-scoring row of each sequence gets weight 1, and the others 0.
    device, dtype
        The device and dtype of the parameters. The defaults are the CPU and float32.

    Examples
    --------
    >>> layer = nbt.nn.ParametricAttention(2, hard=True)
    >>> layer.query.data = [[1.0], [0.0]]
    >>> layer([[1.0, 5.0], [2.0, 6.0], [0.0, 7.0]], [2, 1])
    Tensor([[0., 0.],
            [2., 6.],
            [0., 7.]], requires_grad=True)
    """

    _repr_fields = ("width", "hard")

    def __init__(
        self, width: int, hard: bool = False, device: str | None = None, dtype: DTypeLike | None = None
    ) -> None:
        (self.width,) = as_sizes(width, 1, "width", "ParametricAttention")
        self.hard = hard
        self.query = normal_parameter((width, 1), width**-0.5, device, dtype)

    def forward(self, input: Ragged | TensorLike, lengths: TensorLike | None = None) -> Any:
        rows = self._ragged(input, lengths)
        weighted = rows.data * self._weights(rows)
        return Ragged(weighted, rows.lengths) if isinstance(input, Ragged) else weighted

    def weights(self, input: Ragged | TensorLike, lengths: TensorLike | None = None) -> Any:
        """Return the attention weight of each row, as a `Ragged` if `input` is one."""
        rows = self._ragged(input, lengths)
        weights = self._weights(rows)[:, 0]
        return Ragged(weights, rows.lengths) if isinstance(input, Ragged) else weights

    def _ragged(self, input: Any, lengths: Any) -> Ragged:
        op = "ParametricAttention"
        if isinstance(input, Ragged) != (lengths is None):
            raise TypeError(f"{op}: pass either a Ragged alone, or a matrix of rows and their lengths")
        rows = input if lengths is None else Ragged(as_tensor(input, op, self.query.device), lengths)
        if rows.data.shape[1:] != (self.width,):
            raise ValueError(f"{op}: needs rows of width {self.width}, not shape {rows.data.shape}")
        return rows

    def _weights(self, rows: Ragged) -> Tensor:
        scores = rows.data @ self.query
        if not self.hard:
            return segment_softmax(scores, rows.lengths)
        segments = Segments(rows.lengths, scores, "ParametricAttention")
        chosen = segments.positions()[:, None] == segments.spread(segment_argmax(scores, rows.lengths))
        return apply(_HARD_ATTENTION, scores, chosen.astype(scores.dtype))
