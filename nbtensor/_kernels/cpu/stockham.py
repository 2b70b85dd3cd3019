"""Batched FFTs by Stockham's autosort algorithm, with one signal in each lane of a vector.

A group of signals is gathered into scratch, with the real and imaginary parts separate. Each pass then goes
from one half of the scratch to the other, with no shuffle. A real signal is treated as a complex one of half
the length.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from nbtensor._base.dtypes import Array, DType, int64, real_of
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.complex_maths import complex_scaled, over_i
from nbtensor._kernels.scalar.program import define
from nbtensor._runtime import native
from nbtensor._runtime.intrinsics import address_of, advance, call, fma, like, select
from nbtensor._runtime.jit import ConstPointer, Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.lanes import gather_lanes, lane_numbers, load_lanes, scatter_lanes, store_lanes

RADICES = (4, 2, 3, 5, 7)
LONGEST = 1 << 14  # a group of longer signals does not fit in cache
WORK = 8  # the cost of an element, in the units of `tuning.task_size`


def suits(family: str, length: int, lines: int, dtype: DType) -> bool:
    """Whether the length has only small prime factors, and the signals fill half of the lanes."""
    is_real = family in ("rfft", "irfft")
    fits = 2 <= length <= LONGEST and not (is_real and length % 2)
    return fits and 2 * lines >= _width(dtype) and math.prod(_radices(length)) == length


def transform(family: str, x: Array, out: Array, axis: int, scale: float) -> None:
    """Transform `x` into `out`. Both are complex and in C order, and may be the same array.

    A real signal is viewed as complex pairs, along the last axis.
    """
    sizes, inner = (x.shape[axis], out.shape[axis]), math.prod(x.shape[axis + 1 :])
    length = min(sizes)
    lines = x.size // x.shape[axis]
    width = _width(x.dtype)
    passes = [(radix, _pass(radix, x.dtype)) for radix in _radices(length)]
    tasks = tuning.task_count(WORK * x.size, -(-lines // width))
    _kernel(family, x.dtype).run(
        tasks, tasks, x, out, lines, length, inner, scale, _twiddles(2 * length, x.dtype),
        np.array(passes or [(0, 0)], int64), len(passes), Scratch(real_of(x.dtype), 4 * width * length),
    )  # fmt: skip


def _width(dtype: DType) -> int:
    return tuning.register_bytes() // real_of(dtype).itemsize


def _radices(length: int) -> list[int]:
    radices = []
    for radix in RADICES:
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices


@functools.lru_cache(maxsize=32)
def _twiddles(count: int, dtype: DType) -> Array:
    """Return the roots of unity, clockwise. Multiples of pi / 2 are factored out, so those are exact."""
    quarters, rest = np.divmod(8 * np.arange(count) + count, 2 * count)
    rotations = np.exp(-0.25j * np.pi * ((rest - count) / count))
    return (np.array([1, -1j, -1, 1j])[quarters % 4] * rotations).astype(dtype)


@jitable
def _get(p: Pointer, k: int, width: int) -> Scalar:
    return complex(
        load_lanes(p, 2 * k * width, width, width), load_lanes(p, (2 * k + 1) * width, width, width)
    )


@jitable
def _put(p: Pointer, k: int, width: int, z: Scalar) -> None:
    store_lanes(p, 2 * k * width, width, z.real)
    store_lanes(p, (2 * k + 1) * width, width, z.imag)


@jitable
def _apply_twiddle(z: Scalar, w: Scalar) -> Scalar:
    return complex(fma(z.real, w.real, -z.imag * w.imag), fma(z.real, w.imag, z.imag * w.real))


@jitable
def _conjugate(z: Scalar) -> Scalar:
    return complex(z.real, -z.imag)


@jitable
def _split_step(z: Scalar, mirrored: Scalar, w: Scalar) -> Scalar:
    """Return twice a real signal's DFT bin, from two bins of the complex signal that holds it in pairs."""
    return z + _conjugate(mirrored) + over_i(_apply_twiddle(z - _conjugate(mirrored), w))


@functools.cache
def _kernel(family: str, dtype: DType) -> Kernel:
    """Return the kernel that gathers a group of signals, runs the passes, and scatters the results.

    An inverse transform is a forward one between two conjugates.
    """
    width, is_inverse = _width(dtype), family[0] == "i"
    reads_half, writes_half = family == "irfft", family == "rfft"

    def transform_lines(
        task: int, tasks: int, x: ConstPointer, out: Pointer, lines: int, length: int, inner: int,
        scale: float, twiddles: ConstPointer, passes: ConstPointer, count: int, scratch: Pointer,
    ) -> None:  # fmt: skip
        groups = (lines + width - 1) // width
        for group in range(groups * task // tasks, groups * (task + 1) // tasks):
            line = min(group * width + lane_numbers(width), lines - 1)  # unused lanes repeat the last
            block, source, target = line // inner * inner, scratch, advance(scratch, 2 * width * length)
            starts = line + block * (length + reads_half - 1)
            for k in range(length):
                z = gather_lanes(advance(x, k * inner), starts)
                if reads_half:
                    mirrored = gather_lanes(advance(x, length - k), starts)
                    if k == 0:
                        z, mirrored = like(z, z.real), like(z, mirrored.real)
                    z = _split_step(_conjugate(z), _conjugate(mirrored), twiddles[k])
                elif is_inverse:
                    z = _conjugate(z)
                _put(source, k, width, z)
            stride = 1
            for step in range(count):
                radix, function = passes[2 * step], passes[2 * step + 1]
                call(
                    function,
                    address_of(source),
                    address_of(target),
                    address_of(twiddles),
                    length // (stride * radix),
                    stride,
                )
                source, target, stride = target, source, stride * radix
            starts = line + block * (length + writes_half - 1)
            for k in range(length + writes_half):
                if writes_half:
                    mirrored = _get(source, select(k == 0, 0, length - k), width)
                    z = _split_step(_get(source, select(k == length, 0, k), width), mirrored, twiddles[k])
                else:
                    z = _conjugate(_get(source, k, width)) if is_inverse else _get(source, k, width)
                z = complex_scaled(z, scale * 0.5 if writes_half else scale)
                scatter_lanes(advance(out, k * inner), starts, width, z)

    return Kernel(transform_lines, (family, dtype), native.DIRECT)


@native.direct
def _pass(radix: int, dtype: DType) -> Function:
    """Return the pass that splits each of `stride` interleaved transforms into `radix` of length `rest`."""
    width, others = _width(dtype), range(1, radix)
    inner = [f"a{j} = get(x, q + stride * (p + {j} * rest), {width})" for j in range(radix)]
    inner += _butterfly(radix)
    inner += [
        f"put(y, q + stride * ({radix} * p + {j}), {width}, {f'twiddled(b{j}, w{j})' if j else 'b0'})"
        for j in range(radix)
    ]
    body = [
        f"x, y = pointer(source, np.{real_of(dtype)}), pointer(target, np.{real_of(dtype)})",
        "for p in range(rest):",
        *(f"    w{j} = pointer(twiddles, np.{dtype})[{2 * j} * p * stride]" for j in others),
        "    for q in range(stride):",
        *(f"        {line}" for line in inner),
    ]
    return define(
        "one_pass(source, target, twiddles, rest, stride)", body, get=_get, put=_put, twiddled=_apply_twiddle
    )


def _butterfly(radix: int) -> list[str]:
    """Return source that computes the DFT of a0, a1 and so on, as b0, b1 and so on."""
    if radix == 2:
        return ["b0, b1 = a0 + a1, a0 - a1"]
    if radix == 4:
        return [
            "s, d, t, e = a0 + a2, a0 - a2, a1 + a3, over_i(a1 - a3)",
            "b0, b1, b2, b3 = s + t, d + e, s - t, d - e",
        ]
    half = range(1, radix // 2 + 1)
    lines = [f"s{j}, d{j} = a{j} + a{radix - j}, a{j} - a{radix - j}" for j in half]
    lines.append("b0 = a0" + "".join(f" + s{j}" for j in half))
    for k in half:
        even, odd = (
            " + ".join(f"complex_scaled({name}{j}, {wave(math.tau * (j * k % radix) / radix)})" for j in half)
            for name, wave in (("s", math.cos), ("d", math.sin))
        )
        lines += [f"even, odd = a0 + {even}, over_i({odd})", f"b{k}, b{radix - k} = even + odd, even - odd"]
    return lines
