"""What CUDA kernels need beyond `_runtime.intrinsics`. Grids and blocks have one dimension.

A `count` must be a constant, which in a kernel is a literal, a global or a variable of its factory.
"""

from __future__ import annotations

from typing import Any

from nbtensor._runtime.jit import Pointer, Scalar, intrinsic

WARP = 32
SHARED_BYTES = 48 << 10  # that a block may declare
VECTOR_BYTES = 16  # that a thread can move in one instruction


@intrinsic
def thread_index() -> Scalar:
    """Within the block."""


@intrinsic
def block_index() -> Scalar:
    """Within the grid."""


@intrinsic
def block_size() -> Scalar:
    """The threads in a block."""


# Memory


@intrinsic
def registers(scalar_type: Any, count: int) -> Pointer:
    """An array of the thread's own. It stays in registers if its loops can all be unrolled."""


@intrinsic
def shared(scalar_type: Any, count: int) -> Pointer:
    """An array of the block's own. Declare it in the kernel itself, and pass it to helpers."""


@intrinsic
def load(to: Pointer, start: int, address: int, count: int) -> None:
    """Read `count` elements into `to[start:]` as one vector, from an address aligned to its size.

    A direct kernel may give a pointer into shared memory instead.
    """


@intrinsic
def store(address: int, source: Pointer, start: int, count: int) -> None:
    """The reverse of `load`."""


@intrinsic
def increase(p: Pointer, i: int, value: Scalar) -> Scalar:
    """Add to the 32- or 64-bit `p[i]` atomically, and return what it held. Floats need a direct kernel."""


# Cooperation. Every thread of the block, or of the warp, must make the call.


@intrinsic
def barrier() -> None:
    """Wait for the block, whose stores can then be seen."""


@intrinsic
def shuffle(x: Scalar, lane: int) -> Scalar:
    """The 32- or 64-bit `x` of that lane of the warp."""


@intrinsic
def swap(x: Scalar, bits: int) -> Scalar:
    """`shuffle`, with the lane whose number differs from this one's in these bits."""


@intrinsic
def ballot(condition: bool) -> Scalar:
    """An int32 with a bit set for each lane of the warp in which `condition` holds."""


@intrinsic
def peers_of(byte: Scalar) -> Scalar:
    """The `ballot` of the lanes whose `byte` equals this one's."""


@intrinsic
def count_bits(bits: Scalar) -> Scalar:
    """How many of the lowest 32 bits are set."""


@intrinsic
def byte_of(x: Scalar, shift: int) -> Scalar:
    """The 8 bits of an integer from `shift` on, as an int32. Numba's own shift would take 64 bits."""


# Words of four bytes, in a direct kernel. The first byte is the lowest.


@intrinsic
def dp4a(a: Scalar, b: Scalar, total: Scalar) -> Scalar:
    """`total` plus the dot product of the signed bytes of two words, as an int32."""


@intrinsic
def pick_bytes(a: Scalar, b: Scalar, picks: tuple[int, int, int, int]) -> Scalar:
    """The word of these bytes, numbered by constants from 0 to 3 in `a`, and from 4 to 7 in `b`."""
