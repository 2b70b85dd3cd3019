"""Helpers for the derivative rules of factorizations.

The rules are written as in the literature, with adjoints, which suits the gradients that users see. The
backward pass holds the conjugates of those gradients, so a rule is applied to the conjugates of the factors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._core.apply import apply_several, check, raiser
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import is_tracked
from nbtensor._ops.chain import chain_over
from nbtensor._ops.creation import arange
from nbtensor._ops.diagonals import tril
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.selection import where

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


NOISE_ULPS = 256  # below this many ulps of 1, a cotangent may be only the rounding of terms that cancel


def adjoint(x: Tensor) -> Tensor:
    """Return the conjugate transpose of each matrix."""
    return conjugated(x).mT


def on_diagonal(x: Tensor) -> Tensor:
    """Return a mask of the diagonal. It is computed from indices, so it fuses, which `eye` may not."""
    indices = arange(x.shape[-1], device=x.device)
    return indices[:, None] == indices


def hermitian(x: Tensor) -> Tensor:
    """Return the Hermitian matrix that has the lower triangle of `x`."""
    indices = arange(x.shape[-1], device=x.device)
    mirrored = where(indices[:, None] >= indices, x, adjoint(x))
    return where(on_diagonal(x), x.real, mirrored) if x.dtype.kind == "c" else mirrored


def lower_triangle_gradient(g: Tensor) -> Tensor:
    """Turn the gradient of a Hermitian matrix into that of its lower triangle, which is all that was read."""
    return where(on_diagonal(g), g.real, tril(g + adjoint(g)))


def over_gaps(g: Tensor, values: Tensor) -> Tensor:
    """Return `g[i, j] / (values[j] - values[i])`, with zeros on the diagonal."""
    return chain_over(g, where(on_diagonal(g), math.inf, values[..., None, :] - values[..., None]))


def factors_of(primitive: Primitive, x: Tensor, **options: Any) -> list[Tensor]:
    """Apply a factorization, and copy the factors that require gradients.

    The rule saves all the factors, so a write to an original would invalidate the gradients of the others.
    """
    return [part.copy() if is_tracked(part) else part for part in apply_several(primitive, x, **options)]


def sum_of_rules(g: list[Tensor | None], *rules: Callable[[Tensor], Tensor]) -> Tensor:
    """Sum each result's rule applied to its cotangent. Skip unused results, which may have no derivative."""
    first, *rest = (
        rule(cotangent) for rule, cotangent in zip(rules, g, strict=True) if cotangent is not None
    )
    return sum(rest, first)


def check_phases(op: str, g: Tensor, vectors: Tensor) -> None:
    """Raise if the loss depends on the phase of a complex column of `vectors`, whose cotangent is `g`."""
    if g.size:
        g, eps = g.detach(), float(np.finfo(g.dtype).eps)
        slopes, scale = (g * vectors.detach()).imag.sum(-2), abs(g).max((-2, -1))[..., None]
        message = (
            f"{op}: the phase of a complex vector is arbitrary, so a result that depends on it has no "
            "gradient; use the vectors through abs, or in products with their conjugates"
        )
        check(abs(slopes) > math.sqrt(eps) * scale + NOISE_ULPS * eps, raiser(RuntimeError, message))
