"""SIMD intrinsics for kernels with explicit vectors. Arithmetic and the scalar maths act on each lane."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Sequence

from nbtensor._runtime.jit import Pointer, Scalar, intrinsic


@intrinsic
def splat(x: Scalar, width: int) -> Scalar:
    """Broadcast `x` to a vector of `width` lanes. Every `width` must be a constant and a power of two."""


@intrinsic
def lane_numbers(width: int) -> Scalar:
    """The vector 0, 1, ..., `width - 1`."""


@intrinsic
def first_lanes(count: int, width: int) -> Scalar:
    """A mask that is true in the first `count` lanes."""


@intrinsic
def any_lane(mask: Scalar) -> Scalar:
    """Whether any lane is true."""


@intrinsic
def fold_lanes(x: Scalar, combine: str) -> Scalar:
    """Reduce the lanes to a scalar by "add", "multiply" or "max", in a fixed tree."""


@intrinsic
def sums_of_four(vectors: Sequence[Scalar]) -> Scalar:
    """The horizontal sums of four vectors of at least four lanes, as one vector.

    They share their shuffles.
    """


@intrinsic
def transposed_lanes(rows: Sequence[Scalar]) -> Sequence[Scalar]:
    """Transpose a square matrix whose rows are vectors."""


@intrinsic
def picked_lanes(vectors: Sequence[Scalar], numbers: Sequence[int]) -> Scalar:
    """Shuffle: select lanes from the concatenated `vectors`, by a constant for each result lane."""


@intrinsic
def scheduling_barrier(x: Scalar) -> Scalar:
    """Return `x`, a float or a vector of floats, and have it computed before any later load.

    On Arm, LLVM would hoist many loads, and spill accumulators to make room. Elsewhere this does nothing.
    """


@intrinsic
def load_lanes(p: Pointer, offset: int, count: int, width: int) -> Scalar:
    """Load `count` elements from `p[offset]` on.

    The other lanes read no memory, and their values are undefined.
    """


@intrinsic
def store_lanes(p: Pointer, offset: int, count: int, x: Scalar) -> None:
    """Write the first `count` lanes from `p[offset]` on."""


@intrinsic
def stream_lanes(p: Pointer, offset: int, count: int, x: Scalar) -> None:
    """A non-temporal `store_lanes`. The address must be a multiple of the vector's size or of 64."""


@intrinsic
def gather_lanes(p: Pointer, offsets: Scalar) -> Scalar:
    """`p[offsets]`. Every lane is read."""


@intrinsic
def scatter_lanes(p: Pointer, offsets: Scalar, count: int, x: Scalar) -> None:
    """`p[offsets] = x` for the first `count` lanes, in order."""
