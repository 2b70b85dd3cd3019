"""What scalar code can tell the optimizer, where `direct` compiles it."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from nbtensor._runtime.jit import Function, Pointer, Scalar, intrinsic


def scalar_code(function: Function) -> Function:
    """Have LLVM optimize this function in full, and turn its loops into vectors."""
    vars(function)["is_scalar"] = True
    return function


@intrinsic
def in_space(p: Pointer, space: int) -> Pointer:
    """`p`, with a promise: it meets no memory that a pointer with another constant for `space` does."""


@intrinsic
def rarely(condition: bool) -> bool:
    """`condition`, which is seldom true."""


@intrinsic
def rare_range(count: int) -> range:
    """For a loop that is not worth unrolling or turning into vectors."""


@intrinsic
def unrolled_range(count: int) -> range:
    """For a loop of constant length, with no `break` or `continue`, whose counter is to be a constant too."""


@intrinsic
def extreme(x: Scalar, y: Scalar, which: str) -> Scalar:
    """The "maximum" or "minimum" of two floats, or NaN if either is. A chain of these can run in vectors."""
