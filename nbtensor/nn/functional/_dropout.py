"""Dropout. Its mask is a hash of one key and each position, so it is computed again rather than stored."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, int64
from nbtensor._core import targets
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.state import TensorLike, wrap
from nbtensor._kernels.scalar.program import Program, named
from nbtensor._tensor import Tensor
from nbtensor.nn._random import generator
from nbtensor.nn.functional._arguments import delivered, floats, fraction

ROW = 1 << 10  # a position is the sum of two short tables: the starts of such rows, and the steps within one


def _dropping(dtype: dtypes.DType, p: float) -> tuple[Program, Array, Array]:
    """The program, and its last two operands."""
    number, kept = (
        dtypes.computed(dtype),
        "select(random_bits(key, start + step) < bar, like(scale, 0), x * scale)",
    )
    program = named(kept, dtype, x=dtype, start=int64, step=int64, key=int64, bar=int64, scale=number)
    return program, np.array(round(p * 2**32)), np.array(1 / (1 - p) if p < 1 else 0, number)


def _traced(trace: Any, x: Tensor, key: Tensor, *, p: float) -> Tensor:
    program, bar, scale = _dropping(x.dtype, p)
    start, places, *last = (
        wrap(a, x.device) for a in (np.array(0), trace.iota(x.shape, x.device), bar, scale)
    )
    return trace.evaluate(program, [x, start, places, key, *last])


def _dropped(kernels: Any, x: Array, key: Array, *, p: float) -> Array:
    (program, *constants), out = _dropping(x.dtype, p), targets.empty(x.shape, x.dtype, x.device)
    source, target, whole = kernels.elementwise.contiguous(x).reshape(-1), out.reshape(-1), x.size & -ROW
    for first, stop, length in ((0, whole, ROW), (whole, x.size, x.size - whole)):
        if first < stop:
            starts, steps = (
                targets.placed(np.arange(first, stop, ROW)[:, None], x.device),
                targets.arange(length, x.device),
            )
            values, results = (a[first:stop].reshape((-1, length)) for a in (source, target))
            kernels.elementwise.evaluate(program, [values, starts, steps, key, *constants], results)
    return out


_DROPOUT: Primitive = Primitive(
    "dropout", _dropped, lambda g, key, p: apply(_DROPOUT, g, key, p=p), shape=like_first, lowering=_traced
)


def new_seed(device: str) -> Tensor:
    return generator.integers(2**63, device=device)


def seeded_dropout(x: Tensor, seed: Tensor, p: float) -> Tensor:
    return apply(_DROPOUT, x, seed, p=p)


def dropout(input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In `training`, return `input` with each element zeroed with chance `p`, and the rest over ``1 - p``.

    Examples
    --------
    >>> nbt.nn.manual_seed(0)
    >>> nbt.nn.functional.dropout(nbt.ones(6))
    Tensor([0., 2., 0., 2., 0., 0.])
    """
    ((x,), _), p = floats("dropout", input, widen=False), fraction(p, "p", "dropout")
    if not training or not p:
        return x
    return delivered(seeded_dropout(x, new_seed(x.device), p), input, inplace)
