"""Polynomials, as vectors of coefficients from the highest power down."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._core.state import TensorLike, as_tensors
from nbtensor._ops.convolution import convolve
from nbtensor._ops.creation import arange, as_count, ones, zeros, zeros_like
from nbtensor._ops.cumulative import cumulative_prod
from nbtensor._ops.data_types import finfo
from nbtensor._ops.join import concat
from nbtensor._ops.norm import vector_norm
from nbtensor._ops.rank import pinv
from nbtensor._ops.views import broadcast_to, flip, require_ndim

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def polyval(p: TensorLike, x: TensorLike, /) -> Tensor:
    """Return ``p[0] * x**(n - 1) + ... + p[n - 1]``, by Horner's rule.

    Examples
    --------
    >>> nbt.polyval([1, 0, -1], [0, 2, 3])
    Tensor([-1,  3,  8])
    """
    if isinstance(x, np.poly1d):
        raise TypeError("polyval: x must be numbers, not a polynomial")
    p, x = as_tensors((p, x), "polyval")
    shapes.broadcast("polyval", require_ndim(p, 1, "polyval").shape[1:], x.shape)
    total = zeros_like(x)
    for coefficient in p:
        total = total * x + coefficient
    return total


# The functions below are not public. NumPy's functions of the same names dispatch to them.


def _vectors(op: str, *given: TensorLike) -> list[Tensor]:
    tensors = as_tensors(given, op)
    for x in tensors:
        if x.ndim > 1:
            raise ValueError(f"{op}: needs a vector, not shape {x.shape}")
    return [x.reshape(-1) for x in tensors]


def _padded_to_one_length(op: str, *given: TensorLike) -> list[Tensor]:
    tensors = _vectors(op, *given)
    size = max(map(len, tensors))
    return [concat([zeros(size - len(p), p.dtype, device=p.device), p]) for p in tensors]


def polyadd(p: TensorLike, q: TensorLike, /) -> Tensor:
    p, q = _padded_to_one_length("polyadd", p, q)
    return p + q


def polysub(p: TensorLike, q: TensorLike, /) -> Tensor:
    p, q = _padded_to_one_length("polysub", p, q)
    return p - q


def polymul(p: TensorLike, q: TensorLike, /) -> Tensor:
    """Unlike NumPy, keep leading zeros, since they have gradients."""
    p, q = _vectors("polymul", p, q)
    return convolve(p, q)


def polyder(p: TensorLike, /, m: int = 1) -> Tensor:
    (p,) = _vectors("polyder", require_ndim(p, 1, "polyder"))
    for _ in range(as_count(m, "m", "polyder")):
        p = p[:-1] * arange(len(p) - 1, 0, -1, device=p.device)
    return p


def polyint(p: TensorLike, /, m: int = 1, k: TensorLike | None = None) -> Tensor:
    m = as_count(m, "m", "polyint")
    p, k = _vectors("polyint", p, 0.0 if k is None else k)
    if len(k) != 1 and len(k) < m:
        raise ValueError(f"polyint: k must be one number, or at least {m}, not {len(k)}")
    for step in range(m):
        p = concat([p / arange(len(p), 0, -1, device=p.device), k[step % len(k), None]])
    return p


def poly(roots: TensorLike, /) -> Tensor:
    """Take only real roots, since whether complex ones give real coefficients depends on their values."""
    (roots,) = _vectors("poly", roots)
    dtypes.require_real(roots.dtype, "poly")
    one = p = ones(1, dtypes.computed(dtypes.averaged(roots.dtype)), device=roots.device)
    for root in roots.astype(p.dtype):
        p = convolve(p, concat([one, -root[None]]))
    return p


def vander(x: TensorLike, /, N: int | None = None, increasing: bool = False) -> Tensor:
    (x,) = _vectors("vander", require_ndim(x, 1, "vander"))
    count = len(x) if N is None else as_count(N, "N", "vander")
    factors = broadcast_to(x[:, None], (len(x), max(count - 1, 0)))
    powers = cumulative_prod(factors, 1, dtype=dtypes.promoted(x.dtype, dtypes.int64), include_initial=True)
    return powers[:, :count] if increasing else flip(powers[:, :count], 1).copy()


def polyfit(
    x: TensorLike, y: TensorLike, /, deg: int, rcond: float | None = None, w: TensorLike | None = None
) -> Tensor:
    x, y, w = as_tensors((x, y, 1.0 if w is None else w), "polyfit")
    if x.ndim != 1 or not x.size or y.ndim > 2 or y.shape[:1] != x.shape or w.shape not in ((), x.shape):
        raise TypeError(
            "polyfit: x must be a non-empty vector, and y and w must have its length, "
            f"but their shapes are {x.shape}, {y.shape} and {w.shape}"
        )
    cutoff = len(x) * float(finfo(dtypes.averaged(x.dtype)).eps) if rcond is None else rcond
    design = vander(x * 1.0, as_count(deg, "deg", "polyfit") + 1) * w[..., None]
    scale = vector_norm(design, axis=0)  # scaling the columns improves the conditioning
    return (pinv(design / scale, rtol=cutoff) / scale[:, None] * w) @ y
