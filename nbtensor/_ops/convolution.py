"""Convolution and correlation of vectors, as sums over a view of their windows."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._core import targets
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensors
from nbtensor._kernels.scalar.fold import Fold, accumulator, summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._ops.float_parts import conjugated, from_parts
from nbtensor._ops.views import flip

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

Mode = Literal["full", "same", "valid"]

# Near the ends, results are computed in bands of this many. Shorter bands skip more padding, in more calls.
BAND = 512


def _products(dtype: DType, padded: bool) -> Fold:
    """Return the fold that sums products. It skips padding, marked by -0.0, since 0 times infinity is NaN."""
    wide, term = accumulator(dtype), "x * y"
    if padded and dtypes.is_float(dtype):
        term = f"select(to_bits(x) == {-(2**63)}, 0.0, x * y)"
    return summing(formula(term, (dtype, dtype), wide, wide), "x", dtype)


def _band(kernels: Any, x: Array, taps: Array, start: int, count: int) -> Array:
    """Return `count` results of `_correlation`, from a sliding-window view of `x`, padded if need be."""
    size, dtype = x.shape[-1], x.dtype
    skipped = max(0, 1 - start - count)  # taps that meet only padding
    taps, start = taps[..., skipped : size - start], start + skipped
    needed = count + taps.shape[-1] - 1
    before, x = max(0, -start), x[..., max(0, start) : start + needed]
    if padded := x.shape[-1] < needed:
        line = kernels.elementwise.assign(
            targets.empty((*x.shape[:-1], needed), dtype, x.device), np.array(-0.0).astype(dtype)
        )
        no_negative_zero = formula("x + like(x, 0)" if dtypes.is_float(dtype) else "x", (dtype,), dtype)
        kernels.elementwise.evaluate(no_negative_zero, [x], line[..., before : before + x.shape[-1]])
        x = line
    windows = shapes.restrided(x, (*x.shape[:-1], count, taps.shape[-1]), (*x.strides, x.strides[-1]))
    return kernels.reduce.reduce(_products(dtype, padded), [windows, taps[..., None, :]], (x.ndim,))[..., 0]


def _correlation(kernels: Any, x: Array, taps: Array, *, start: int, count: int) -> Array:
    """`out[i]` is the sum of `x[start + i + j] * taps[j]` over each `j` that stays within `x`."""
    taps = kernels.elementwise.contiguous(taps)
    inner = x.shape[-1] - taps.shape[-1] - start + 1  # the first result whose window passes the end of `x`
    cuts = {0, count}
    if count > BAND:  # cut so that the middle is not copied, and the ends skip most of their padding
        cuts |= {*range(0, -start, BAND), *range(inner, count, BAND), -start}
    bands = [
        _band(kernels, x, taps, start + first, last - first)
        for first, last in itertools.pairwise(sorted(cut for cut in cuts if 0 <= cut <= count))
    ]
    return bands[0] if len(bands) == 1 else kernels.elementwise.concatenate(bands, x.ndim - 1, x.dtype)


_CORRELATE: Primitive = Primitive(
    "correlate",
    _correlation,
    lambda g, taps, start, shapes: apply(
        _CORRELATE, g, flip(taps), start=1 - len(taps) - start, count=shapes[0][0]
    ),
    lambda g, x, start, shapes: apply(_CORRELATE, x, g, start=start, count=shapes[1][0]),
    stacks=True,
    shape=lambda x, taps, *, start, count: ((*x.shape[:-1], count), x.dtype),
)


def convolve(x: TensorLike, y: TensorLike, /, mode: Mode = "full") -> Tensor:
    """Return the convolution of two vectors: the sum of ``x[j] * y[i - j]`` for each ``i``.

    Parameters
    ----------
    mode
        "full" gives every shift at which the vectors overlap. "same" gives the middle of that, as long as
        the longer vector. "valid" gives the shifts at which the shorter lies within the longer.

    Examples
    --------
    >>> nbt.convolve([1, 2, 3], [1, 10])
    Tensor([ 1, 12, 23, 30])
    """
    x, y = sorted(_vectors(x, y, mode, "convolve", 0), key=len, reverse=True)
    return _correlate_vectors(x, flip(y), mode, len(y) // 2)


def correlate(x: TensorLike, y: TensorLike, /, mode: Mode = "valid") -> Tensor:
    """Return the sum of ``x[i + j] * conj(y[j])`` for each shift ``i``. The modes are those of `convolve`.

    Examples
    --------
    >>> nbt.correlate([1, 2, 3], [1, 10])
    Tensor([21, 32])
    """
    x, y = _vectors(x, y, mode, "correlate", 1)
    if len(x) >= len(y):
        return _correlate_vectors(x, conjugated(y), mode, len(y) // 2)
    return _correlate_vectors(flip(conjugated(y)), flip(x), mode, (len(x) - 1) // 2)


def _vectors(x: TensorLike, y: TensorLike, mode: str, op: str, least_ndim: int) -> list[Tensor]:
    """Check the arguments, and return two vectors of one precision. A real one stays real."""
    pair = as_tensors((x, y), op)
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"{op}: mode must be 'full', 'same' or 'valid', not {mode!r}")
    if not all(least_ndim <= t.ndim <= 1 and t.size for t in pair):
        raise ValueError(
            f"{op}: needs two vectors that are not empty, not shapes {pair[0].shape} and {pair[1].shape}"
        )
    dtype = dtypes.promoted(*(t.dtype for t in pair))
    return [
        t.reshape(-1).astype(dtype if t.dtype.kind == "c" else dtypes.real_of(dtype), copy=False)
        for t in pair
    ]


def _correlate_vectors(x: Tensor, taps: Tensor, mode: str, overhang: int) -> Tensor:
    """Correlate `x` with the shorter vector `taps`. In mode "same", `overhang` taps start before `x`."""
    if x.dtype.kind == "c":
        a, b = (
            _correlate_vectors(x.real, taps, mode, overhang),
            _correlate_vectors(x.imag, taps, mode, overhang),
        )
        return from_parts(a.real - b.imag, a.imag + b.real) if taps.dtype.kind == "c" else from_parts(a, b)
    if taps.dtype.kind == "c":
        return from_parts(
            _correlate_vectors(x, taps.real, mode, overhang), _correlate_vectors(x, taps.imag, mode, overhang)
        )
    overlap = len(taps) - 1
    before, extra = {"full": (overlap, overlap), "same": (overhang, 0), "valid": (0, -overlap)}[mode]
    return apply(_CORRELATE, x, taps, start=-before, count=len(x) + extra)
