"""Optimization hints for scalar code that the direct compiler translates."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from nbtensor._runtime.jit import Function, Pointer, Scalar, intrinsic


def scalar_code(function: Function) -> Function:
    """Mark a function for LLVM's full optimization pipeline, including loop vectorization."""
    vars(function)["is_scalar"] = True
    return function


@intrinsic
def in_space(p: Pointer, space: int) -> Pointer:
    """Return `p` in an alias class: it never overlaps a pointer that has another constant for `space`."""


@intrinsic
def unlikely(condition: bool) -> bool:
    """Return `condition`, with a branch prediction hint that it is seldom true."""


@intrinsic
def rare_range(count: int) -> range:
    """A `range` for a loop that is not worth unrolling or vectorizing."""


@intrinsic
def unrolled_range(count: int) -> range:
    """A constant `range` that is fully unrolled, so its counter is a constant.

    It allows no `break` or `continue`.
    """


@intrinsic
def extreme(x: Scalar, y: Scalar, which: str) -> Scalar:
    """The "maximum" or "minimum" of two floats, or NaN if either is NaN.

    A reduction by this can vectorize.
    """
