"""Machine operations that kernels need and Python cannot express. `direct/builtins.py` has their LLVM IR."""

from __future__ import annotations

from typing import Any

from nbtensor._runtime.jit import Pointer, Scalar, intrinsic

# As in Numba, `float32 * 0.5` and `int8 + int8` widen to 64 bits, which at least halves the lanes in a
# vector. The functions below keep the type of their first numeric argument.


@intrinsic
def like(x: Scalar, value: Scalar) -> Scalar:
    """`value` converted to the type of `x`."""


@intrinsic
def for_width(x: Scalar, pair: tuple[Any, Any]) -> Any:
    """The first of `pair` if `x` has at most 32 bits, else the second."""


@intrinsic
def select(condition: bool, a: Scalar, b: Scalar) -> Scalar:
    """`a if condition else b`, without a branch."""


@intrinsic
def fma(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    """`a * b + c`, rounded once where the processor can."""


@intrinsic
def polynomial(x: Scalar, coefficients: tuple[float, ...]) -> Scalar:
    """The polynomial with these coefficients, constant term first.

    It is evaluated by Horner's rule, or by Estrin's scheme in a function that is marked `scalar_code`.
    """


@intrinsic
def lookup(table: tuple[float, ...], index: Scalar) -> Scalar:
    """`table[index]` as a float32, by a tree of selects, which vectorizes.

    The length must be a power of two.
    """


@intrinsic
def add_in_any_order(a: Scalar, b: Scalar) -> Scalar:
    """`a + b`, which the compiler may reassociate, so that a sum in a loop can vectorize."""


@intrinsic
def multiply_in_any_order(a: Scalar, b: Scalar) -> Scalar:
    """`a * b`, which the compiler may reassociate, so that a product in a loop can vectorize."""


@intrinsic
def round_integral(x: Scalar, mode: str) -> Scalar:
    """Round a float to an integral value. `mode` is the literal "floor", "ceil", "trunc" or "rint"."""


@intrinsic
def fmod(x: Scalar, y: Scalar) -> Scalar:
    """The remainder of two floats, with the sign of `x`."""


@intrinsic
def to_bits(x: Scalar) -> Scalar:
    """The bits of a number, as the signed integer of its width."""


@intrinsic
def from_bits(x: Scalar, bits: Scalar) -> Scalar:
    """The number of the type of `x` that has these bits."""


@intrinsic
def bit_width(x: Scalar) -> Scalar:
    """How many bits the type of `x` has."""


@intrinsic
def is_single(x: Scalar) -> Scalar:
    """Whether `x` is a float32."""


@intrinsic
def converts_halves() -> Scalar:
    """Whether the processor converts float16. Call `widen_half` and `narrow_half` only if it does.

    LLVM's software fallback for those is not linked.
    """


@intrinsic
def widen_half(bits: Scalar) -> Scalar:
    """The float32 for the bits of a float16."""


@intrinsic
def narrow_half(x: Scalar) -> Scalar:
    """The bits of the float16 nearest to a float32."""


@intrinsic
def converts_bfloat16() -> Scalar:
    """Whether the processor converts to bfloat16. Call `narrow_bfloat16` only if it does."""


@intrinsic
def narrow_bfloat16(x: Scalar) -> Scalar:
    """The bits of the bfloat16 nearest to a float32."""


@intrinsic
def bit_length(n: Scalar) -> Scalar:
    """How many bits `n` needs, read as an unsigned 64-bit integer."""


@intrinsic
def multiply_high(a: int, b: int) -> Scalar:
    """The upper half of the product of two unsigned 64-bit integers."""


# Memory


@intrinsic
def pointer(address: int, scalar_type: Any) -> Pointer:
    """A pointer to numbers of `scalar_type`, such as `np.float32`, at `address`."""


@intrinsic
def on_stack(scalar_type: Any, count: int) -> Pointer:
    """Allocate an array of constant length on the stack. The compiler knows that nothing aliases it."""


@intrinsic
def address_of(p: Pointer) -> Scalar:
    """The address that `p` holds."""


@intrinsic
def advance(p: Pointer, count: int) -> Pointer:
    """Pointer arithmetic: `p + count`, in elements."""


@intrinsic
def prefetch(address: int) -> None:
    """Start loading the cache line at `address`, which need not be valid."""


@intrinsic
def stream_line(target: int, source: int) -> None:
    """Copy 64 bytes to an aligned address with a non-temporal store. Follow the last one with `fence`."""


@intrinsic
def multiply_by_tables(
    out: Pointer,
    pitch: int,
    a: int,
    a_rows: Pointer,
    a_steps: Pointer,
    b: int,
    b_steps: Pointer,
    depth: int,
    rows: int,
    lines: int,
) -> None:
    """A register-tiled matrix product with indirect addressing, which is added to `out`.

    `out` has `rows` rows of `lines` x 64 bytes, `pitch` elements apart. `rows` and `lines` are constants.
    Term `k` of row `r` is the number at `a + a_rows[r] + a_steps[k]` times the lines at `b + b_steps[k]`.
    """


# Threads


@intrinsic
def call(address: int, *arguments: int) -> None:
    """Call the C function at `address`, with 64-bit integers or pointers. Its result is read as int64."""


@intrinsic
def atomic_load(p: Pointer, i: int) -> Scalar:
    """Read `p[i]`. Like the other atomics, this takes int64 and is sequentially consistent."""


@intrinsic
def atomic_swap(p: Pointer, i: int, value: int) -> Scalar:
    """Set `p[i]` and return what it held."""


@intrinsic
def atomic_add(p: Pointer, i: int, value: int) -> Scalar:
    """Add to `p[i]` and return what it held."""


@intrinsic
def fence() -> None:
    """Finish all earlier stores, including non-temporal ones."""


@intrinsic
def pause() -> None:
    """A spin-wait hint: idle for some tens of cycles, and leave the core to any other hardware thread."""
