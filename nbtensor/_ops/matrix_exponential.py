"""The matrix exponential, by scaling and squaring with a Padé approximant.

Only the number of squarings depends on values, so only the squaring is a primitive. The rest is written in
ops, which bring their own derivatives.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.state import TensorLike
from nbtensor._ops.creation import eye, zeros_like
from nbtensor._ops.exponential import log2
from nbtensor._ops.join import concat
from nbtensor._ops.matrix_operands import in_precision_of, lapack_operand, tensor_over
from nbtensor._ops.rounding import ceil
from nbtensor._ops.selection import maximum, where
from nbtensor._ops.solvers import solve

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


DEGREE = 9  # of the approximant: a higher one needs fewer squarings, but more products
MAX_NORM = 2.0  # the norm up to which that degree is exact in double precision
# The numerator's coefficients. Those of the denominator differ only in the sign of the odd ones.
PADE = [math.comb(DEGREE, k) / math.perm(2 * DEGREE, k) for k in range(DEGREE + 1)]


def _squared(kernels: Any, x: Array, times: Array) -> Array:
    if (result := kernels.solvers.squared(x, times)) is not None:
        return result
    out, counts = tensor_over(x).copy(), tensor_over(times)
    for k in range(int(counts.max()) if counts.size else 0):
        out = where(counts > k, out @ out, out)
    return out._array


def _derivative(x: Tensor, direction: Tensor, times: Tensor) -> Tensor:
    """Return the Fréchet derivative of the repeated squaring of `x` in `direction`.

    A power of `[[x, direction], [0, x]]` has that power of `x` on its diagonal, and the derivative above it.
    """
    blocks = concat([concat([x, direction], -1), concat([zeros_like(x), x], -1)], -2)
    return apply(_SQUARED, blocks, times)[..., : x.shape[-1], x.shape[-1] :]


_SQUARED: Primitive = Primitive(
    "expm",
    _squared,
    lambda g, x, times: _derivative(x.mT, g, times),
    stacks=True,
    shape=like_first,
    tangent=lambda given, named: _derivative(named("x"), given[0], named("times")),
)


def _halvings(x: Tensor) -> Tensor:
    """Return how many halvings bring each matrix within `MAX_NORM`. A matrix that is not finite gets none.

    The norm alone would overscale a matrix with a large off-diagonal corner, and each squaring costs
    accuracy. Roots of the norms of powers also bound the error, and for `abs(x)` they take only products with
    a vector.
    """
    magnitudes = abs(x)
    sums, norms = magnitudes.sum(-2, keepdims=True), []
    for power in range(1, 6):
        norms.append(log2(sums.max(-1, keepdims=True)) / power)
        sums = sums @ magnitudes
    tighter = maximum(norms[3], norms[4])
    needed = ceil(where(tighter < norms[0], tighter, norms[0]) - math.log2(MAX_NORM))
    return where((needed > 0) & (needed < math.inf), needed, 0)


def expm(a: TensorLike, /) -> Tensor:
    """Return the exponential of each matrix, so that ``expm(t * a) @ y`` solves ``dy/dt = a @ y``.

    Examples
    --------
    >>> nbt.linalg.expm([[0.0, 3.0], [0.0, 0.0]])
    Tensor([[1., 3.],
            [0., 1.]])
    """
    x = lapack_operand(a, "expm")
    if not x.size:
        return in_precision_of(a, x.copy())
    times = _halvings(x.detach())
    x = x * 0.5**times
    square = x @ x
    fourth = square @ square
    powers = (
        eye(x.shape[-1], dtype=x.dtype, device=x.device),
        square,
        fourth,
        fourth @ square,
        fourth @ fourth,
    )
    even, odd = (sum(c * power for c, power in zip(PADE[k::2], powers, strict=True)) for k in (0, 1))
    odd = x @ odd
    return in_precision_of(a, apply(_SQUARED, solve(even - odd, even + odd), times.astype(dtypes.int64)))
