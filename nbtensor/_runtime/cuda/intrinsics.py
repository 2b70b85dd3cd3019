"""The intrinsics that CUDA kernels need beyond `_runtime.intrinsics`. Grids and blocks have one dimension.

A `count` must be a constant, which in a kernel is a literal, a global or a variable of its factory.
"""

from __future__ import annotations

from typing import Any

from nbtensor._runtime.jit import Pointer, Scalar, intrinsic

WARP = 32
SHARED_BYTES = 48 << 10  # the most static shared memory in a thread block
VECTOR_BYTES = 16  # the widest load or store of one thread


@intrinsic
def thread_index() -> Scalar:
    """`threadIdx.x`."""


@intrinsic
def block_index() -> Scalar:
    """`blockIdx.x`."""


@intrinsic
def block_size() -> Scalar:
    """`blockDim.x`."""


# Memory


@intrinsic
def registers(scalar_type: Any, count: int) -> Pointer:
    """Allocate a thread-local array. It stays in registers if the loops that index it can all be unrolled."""


@intrinsic
def shared(scalar_type: Any, count: int) -> Pointer:
    """Allocate an array in shared memory. Declare it in the kernel itself, and pass it to helpers."""


@intrinsic
def load(to: Pointer, start: int, address: int, count: int) -> None:
    """Read `count` elements into `to[start:]` as one vector, from an address aligned to its size.

    A direct kernel may give a pointer into shared memory instead.
    """


@intrinsic
def store(address: int, source: Pointer, start: int, count: int) -> None:
    """Write `count` elements of `source[start:]` as one vector, to an address aligned to its size."""


@intrinsic
def fetch_add(p: Pointer, i: int, value: Scalar) -> Scalar:
    """Add to the 32- or 64-bit `p[i]` atomically, and return what it held. Floats need a direct kernel."""


# Collective operations. Every thread of the block, or of the warp, must make the call.


@intrinsic
def barrier() -> None:
    """`__syncthreads`: wait for all threads of the block, whose stores are then visible."""


@intrinsic
def shuffle(x: Scalar, lane: int) -> Scalar:
    """`__shfl_sync`: the 32- or 64-bit `x` of another lane of the warp."""


@intrinsic
def shuffle_xor(x: Scalar, bits: int) -> Scalar:
    """`__shfl_xor_sync`: the `x` of the lane whose number is this one's XOR `bits`."""


@intrinsic
def ballot(condition: bool) -> Scalar:
    """An int32 with a bit set for each lane of the warp in which `condition` holds."""


@intrinsic
def match_any(byte: Scalar) -> Scalar:
    """`__match_any_sync`: a mask of the lanes whose `byte` equals this lane's."""


@intrinsic
def popcount(bits: Scalar) -> Scalar:
    """`__popc`: how many of the lowest 32 bits are set."""


@intrinsic
def byte_of(x: Scalar, shift: int) -> Scalar:
    """The 8 bits of an integer from `shift` on, as an int32. Numba's own shift would take 64 bits."""


# Words of four bytes, in a direct kernel. The first byte is the lowest.


@intrinsic
def dp4a(a: Scalar, b: Scalar, total: Scalar) -> Scalar:
    """`total` plus the dot product of the signed bytes of two words, as an int32."""


@intrinsic
def pick_bytes(a: Scalar, b: Scalar, picks: tuple[int, int, int, int]) -> Scalar:
    """`__byte_perm`: a word of four bytes, picked by constants that number `a`'s 0 to 3 and `b`'s 4 to 7."""
