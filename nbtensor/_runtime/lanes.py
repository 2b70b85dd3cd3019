"""Vectors, for the code that `direct` compiles. Arithmetic and the scalar maths act on each lane."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Sequence

from nbtensor._runtime.jit import Pointer, Scalar, intrinsic


@intrinsic
def spread(x: Scalar, width: int) -> Scalar:
    """`x` in each of `width` lanes. Like every width, that is a constant and a power of two."""


@intrinsic
def lane_numbers(width: int) -> Scalar:
    """0, 1, 2 and so on."""


@intrinsic
def first_lanes(count: int, width: int) -> Scalar:
    """True in the first `count` lanes."""


@intrinsic
def any_lane(mask: Scalar) -> Scalar:
    """Whether any lane is true."""


@intrinsic
def fold_lanes(x: Scalar, combine: str) -> Scalar:
    """The "add", "multiply" or "max" of the lanes, in a fixed tree."""


@intrinsic
def sums_of_four(vectors: Sequence[Scalar]) -> Scalar:
    """Four lanes, with the sums of four vectors of at least that width. They share their shuffles."""


@intrinsic
def transposed_lanes(rows: Sequence[Scalar]) -> Sequence[Scalar]:
    """The columns of a square of vectors."""


@intrinsic
def picked_lanes(vectors: Sequence[Scalar], numbers: Sequence[int]) -> Scalar:
    """A vector as wide as each of these, from their lanes laid end to end. The `numbers` are constants."""


@intrinsic
def settled(x: Scalar) -> Scalar:
    """A float or a vector of them, which is computed before any load that follows.

    On Arm, LLVM would start many loads early, and spill sums to make room. Elsewhere this does nothing.
    """


@intrinsic
def load_lanes(p: Pointer, offset: int, count: int, width: int) -> Scalar:
    """`count` elements from `p[offset]` on. The other lanes are not read, and hold any value."""


@intrinsic
def store_lanes(p: Pointer, offset: int, count: int, x: Scalar) -> None:
    """Write the first `count` lanes from `p[offset]` on."""


@intrinsic
def stream_lanes(p: Pointer, offset: int, count: int, x: Scalar) -> None:
    """`store_lanes` around the cache, to an address that is a multiple of the vector's size or of 64."""


@intrinsic
def gather_lanes(p: Pointer, offsets: Scalar) -> Scalar:
    """`p[offsets]`. Every lane is read."""


@intrinsic
def scatter_lanes(p: Pointer, offsets: Scalar, count: int, x: Scalar) -> None:
    """`p[offsets] = x` for the first `count` lanes, in order."""
