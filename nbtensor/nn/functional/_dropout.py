"""Dropout. The mask is a hash of a seed and each element's index, so it is recomputed, not stored."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, int64
from nbtensor._core import targets
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.state import TensorLike, wrap
from nbtensor._kernels.scalar.program import Program, named_formula
from nbtensor._tensor import Tensor
from nbtensor.nn._random import generator
from nbtensor.nn.functional._arguments import as_floats, as_fraction, maybe_inplace

# The input is viewed as rows of this length. An element's index is its row's start plus an offset in the row,
# so two short tables of indices replace one as long as the input.
ROW_LENGTH = 1 << 10


def _dropout_program(dtype: dtypes.DType, p: float) -> tuple[Program, Array, Array]:
    """Return the scalar program, and its last two operands: the threshold and the scale."""
    number = dtypes.computed(dtype)
    source = "select(random_bits(key, start + step) < threshold, like(scale, 0), x * scale)"
    program = named_formula(
        source, dtype, x=dtype, start=int64, step=int64, key=int64, threshold=int64, scale=number
    )
    return program, np.array(round(p * 2**32)), np.array(1 / (1 - p) if p < 1 else 0, number)


def _traced_dropout(trace: Any, x: Tensor, key: Tensor, *, p: float) -> Tensor:
    program, threshold, scale = _dropout_program(x.dtype, p)
    start, indices, *last = (
        wrap(a, x.device) for a in (np.array(0), trace.iota(x.shape, x.device), threshold, scale)
    )
    return trace.evaluate(program, [x, start, indices, key, *last])


def _forward(kernels: Any, x: Array, key: Array, *, p: float) -> Array:
    program, *constants = _dropout_program(x.dtype, p)
    out = targets.empty(x.shape, x.dtype, x.device)
    source, target = kernels.elementwise.contiguous(x).reshape(-1), out.reshape(-1)
    whole = x.size - x.size % ROW_LENGTH
    for first, stop, length in ((0, whole, ROW_LENGTH), (whole, x.size, x.size - whole)):
        if first < stop:
            starts = targets.placed(np.arange(first, stop, ROW_LENGTH)[:, None], x.device)
            steps = targets.arange(length, x.device)
            values, results = (a[first:stop].reshape((-1, length)) for a in (source, target))
            kernels.elementwise.evaluate(program, [values, starts, steps, key, *constants], results)
    return out


_DROPOUT: Primitive = Primitive(
    "dropout",
    _forward,
    lambda g, key, p: apply(_DROPOUT, g, key, p=p),
    shape=like_first,
    lowering=_traced_dropout,
)


def new_seed(device: str) -> Tensor:
    return generator.integers(2**63, device=device)


def seeded_dropout(x: Tensor, seed: Tensor, p: float) -> Tensor:
    return apply(_DROPOUT, x, seed, p=p)


def dropout(input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others by ``1 / (1 - p)``.

    If `training` is False, the input is returned unchanged. With `inplace`, the result is written to `input`.
    `nn.manual_seed` seeds the mask.

    Examples
    --------
    >>> nbt.nn.manual_seed(0)
    >>> nbt.nn.functional.dropout(nbt.ones(6))
    Tensor([0., 2., 0., 2., 0., 0.])
    """
    (x,), _ = as_floats("dropout", input, widen=False)
    p = as_fraction(p, "p", "dropout")
    if not training or not p:
        return x
    return maybe_inplace(seeded_dropout(x, new_seed(x.device), p), input, inplace)
