"""thinc 7's `ParametricAttention`, with NumPy arrays in and out.

The softmax here is exact. thinc clips the scores to between -20 and 20, but ignores that in the gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

import nbtensor as nbt
from nbtensor._base.dtypes import Array
from nbtensor._core.grad_mode import recording

__all__ = ["ParametricAttention"]

Batch: TypeAlias = tuple[Array, Any]


class ParametricAttention:
    """`nn.ParametricAttention` with thinc's interface, in which a batch is a pair of rows and lengths.

    `Q` is the query, of shape (nO, 1), and `dQ` is its accumulated gradient. Both are created on first use,
    and may be assigned.

    Examples
    --------
    >>> layer, rows = ParametricAttention(nO=2), np.ones((2, 2), np.float32)
    >>> (output, lengths), backward = layer.begin_update((rows, [2]))
    >>> output[0], backward(np.zeros_like(rows)).shape
    (array([0.5, 0.5], dtype=float32), (2, 2))
    """

    name = "para-attn"

    def __init__(self, nO: int | None = None, hard: bool = False, **kwargs: Any) -> None:
        self.nO, self.hard, self.drop_factor = nO, hard, kwargs.get("drop_factor", 1.0)

    @property
    def id(self) -> int:
        """The key under which an optimizer keeps this layer's state."""
        return id(self)

    @functools.cached_property
    def Q(self) -> Array:
        return self._layer.query.numpy().copy()

    @functools.cached_property
    def dQ(self) -> Array:
        return np.zeros_like(self.Q)

    @functools.cached_property
    def _layer(self) -> nbt.nn.ParametricAttention:
        if self.nO is None:
            raise ValueError("ParametricAttention: set nO to the width of the rows")
        return nbt.nn.ParametricAttention(self.nO)

    def begin_update(self, Xs_lengths: Batch, drop: float | None = 0.0) -> tuple[Batch, Callable[..., Array]]:
        """Return the weighted rows with their lengths, and the function for the backward pass.

        That function takes the output's gradient, adds to `dQ`, calls `sgd` with `Q`, `dQ` and ``key=id`` if
        it is given, and returns the gradient of the rows.
        """
        (rows, lengths), layer = Xs_lengths, self._layer
        if self.hard and not np.all(lengths):
            raise ValueError("ParametricAttention: hard attention cannot choose from an empty sequence")
        x, query = nbt.Tensor(rows, requires_grad=True), nbt.nn.Parameter(np.reshape(self.Q, (-1, 1)))
        layer.query, layer.hard = query, self.hard
        with recording(True):
            output = layer(x, lengths)

        def backward(d_output: Array, sgd: Callable[..., Any] | None = None) -> Array:
            for_rows, for_query = output.gradient(x, query, gradient=d_output)
            self.dQ += for_query.numpy().reshape(self.dQ.shape)
            if sgd is not None:
                sgd(self.Q.reshape(-1), self.dQ.reshape(-1), key=self.id)
            return for_rows.numpy()

        return (np.array(output.numpy()), lengths), backward

    def predict(self, Xs_lengths: Batch) -> Batch:
        """Return the weighted rows with their lengths."""
        return self.begin_update(Xs_lengths)[0]

    __call__ = predict
