"""What the derivative rules of factorizations share.

Those rules are written as the literature has them, with adjoints, and so for the gradients that users see.
Cotangents are the conjugates of those, so a rule is applied to the conjugates of the factors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._core.apply import apply_several, check, refusal
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import is_tracked
from nbtensor._ops.chain import chain_over
from nbtensor._ops.creation import arange
from nbtensor._ops.diagonals import tril
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.selection import where

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


ROUNDING = 256  # ulps of 1, below which a cotangent may be nothing but the noise of terms that cancel


def adjoint(x: Tensor) -> Tensor:
    return conjugated(x).mT


def on_diagonal(x: Tensor) -> Tensor:
    """The mask, which fuses, as `eye` need not."""
    places = arange(x.shape[-1], device=x.device)
    return places[:, None] == places


def hermitian(x: Tensor) -> Tensor:
    """The matrix that the lower triangle of `x` stands for."""
    places = arange(x.shape[-1], device=x.device)
    mirrored = where(places[:, None] >= places, x, adjoint(x))
    return where(on_diagonal(x), x.real, mirrored) if x.dtype.kind == "c" else mirrored


def folded(g: Tensor) -> Tensor:
    """The gradient of a Hermitian matrix as that of its lower triangle, which is all that was read."""
    return where(on_diagonal(g), g.real, tril(g + adjoint(g)))


def over_gaps(g: Tensor, values: Tensor) -> Tensor:
    """`g[i, j] / (values[j] - values[i])`, and zeros on the diagonal."""
    return chain_over(g, where(on_diagonal(g), math.inf, values[..., None, :] - values[..., None]))


def factors_of(primitive: Primitive, x: Tensor, **options: Any) -> list[Tensor]:
    """Tracked ones are copies, so that a write to one does not spoil the gradients of the others."""
    return [part.copy() if is_tracked(part) else part for part in apply_several(primitive, x, **options)]


def added(g: list[Tensor | None], *rules: Callable[[Tensor], Tensor]) -> Tensor:
    """The sum of the rules of those results that are in use, since the others may have no derivative."""
    first, *rest = (rule(pull) for rule, pull in zip(rules, g, strict=True) if pull is not None)
    return sum(rest, first)


def check_phases(op: str, g: Tensor, vectors: Tensor) -> None:
    """Raise if the loss would change as a complex column of `vectors`, whose cotangent is `g`, turns."""
    if g.size:
        g, eps = g.detach(), float(np.finfo(g.dtype).eps)
        slopes, scale = (g * vectors.detach()).imag.sum(-2), abs(g).max((-2, -1))[..., None]
        message = (
            f"{op}: the phase of a complex vector is arbitrary, so a result that depends on it has no "
            "gradient; use the vectors through abs, or in products with their conjugates"
        )
        check(abs(slopes) > math.sqrt(eps) * scale + ROUNDING * eps, refusal(RuntimeError, message))
