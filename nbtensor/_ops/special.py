"""The special functions of the main namespace, and the record builders that `nbtensor.special` uses.

The error function is within 3 ulp everywhere.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from nbtensor._base.dtypes import DType, OperandType, float64
from nbtensor._core.primitive import Rule
from nbtensor._core.state import TensorLike
from nbtensor._kernels import cpu
from nbtensor._kernels.scalar.program import Shortcut
from nbtensor._ops.chain import chain
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.exponential import exp
from nbtensor._ops.signatures import floating, real_floating

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def real_op(
    name: str, expression: str, *rules: Rule, wide: bool = False, shortcut: Shortcut | None = None
) -> Elementwise:
    """Return the record of a real op that NumPy lacks. If `wide`, it works in float64 and rounds once."""
    signature = _float64_signature if wide else real_floating
    return Elementwise(name, expression, None, *rules, signature=signature, shortcut=shortcut)


def scipy_op(name: str, *rules: Rule, ufunc: str | None = None) -> Elementwise:
    """Return the record of a CPU-only op that runs a SciPy ufunc in float64, by default its namesake."""
    return Elementwise(
        name,
        None,
        lambda *x: cpu.scipy_loops.evaluate(ufunc or name, *x),
        *rules,
        signature=_float64_signature,
    )


def unimplemented_rule(message: str) -> Rule:
    """Return a rule that raises, for a derivative that exists but is not implemented."""

    def rule(g: Tensor) -> NoReturn:
        raise NotImplementedError(message)

    return rule


def _float64_signature(*kinds: OperandType) -> Sequence[DType]:
    return [*[float64] * len(kinds), real_floating(*kinds)[-1]]


def _erf_derivative(x: Tensor) -> Tensor:
    return exp(-x * x) * (2 / math.sqrt(math.pi))


_ERF = Elementwise("erf", "erf(x)", None, lambda g, x: chain(g, _erf_derivative(x)), signature=floating)


def erf(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the error function.

    Examples
    --------
    >>> nbt.erf([0.0, 1.0])
    Tensor([0.        , 0.84270079])
    """
    return _ERF.unary(x, out)


_ERFC = Elementwise(
    "erfc", "math.erfc(x)", None, lambda g, x: -chain(g, _erf_derivative(x)), signature=floating
)


def erfc(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``1 - erf(x)``, accurately for large `x`.

    Examples
    --------
    >>> nbt.erfc([0.0, 10.0])
    Tensor([1.00000000e+00, 2.08848758e-45])
    """
    return _ERFC.unary(x, out)


_LGAMMA = Elementwise("lgamma", "math.lgamma(x)", None, lambda g, x: chain(g, digamma(x)), signature=floating)


def lgamma(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the logarithm of the absolute value of the gamma function.

    Examples
    --------
    >>> nbt.lgamma([1.0, 4.0])
    Tensor([0.        , 1.79175947])
    """
    return _LGAMMA.unary(x, out)


@functools.cache
def digamma_derivative(order: int) -> Elementwise:
    """Return the op that computes the derivative of `digamma` of this positive order."""
    from nbtensor._kernels.scalar import polygamma  # here, since importing nbtensor needs no scalar maths

    return real_op(
        "polygamma",
        f"polygamma(x, {polygamma.constants(order)})",
        lambda g, x: chain(g, digamma_derivative(order + 1)(x)),
        wide=True,
    )


_DIGAMMA = real_op("digamma", "digamma(x)", lambda g, x: chain(g, digamma_derivative(1)(x)))


def digamma(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the derivative of `lgamma`.

    Examples
    --------
    >>> nbt.digamma([1.0, 2.0])
    Tensor([-0.57721566,  0.42278434])
    """
    return _DIGAMMA.unary(x, out)
