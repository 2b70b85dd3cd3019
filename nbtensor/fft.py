"""Discrete Fourier transforms, computed by SciPy on `get_num_threads()` threads.

`n`, or `s` for several axes, cuts or pads the signal to that length. `norm` says which direction divides by
the length: "backward", "forward", or "ortho" for the root of it in both. Gradients cannot pass through a
transform, since it is complex on one side.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.shapes import Axes
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops.conversion import convert
from nbtensor._ops.repetition import roll
from nbtensor._tensor import Tensor

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

Norm = Literal["backward", "ortho", "forward"]


def fft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the transform along `axis`.

    Examples
    --------
    >>> abs(nbt.fft.fft([1.0, 1.0]))
    Tensor([2., 0.])
    """
    return _along("fft", x, n, axis, norm)


def ifft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the inverse of `fft`.

    Examples
    --------
    >>> nbt.fft.ifft([2.0, 0.0]).real
    Tensor([1., 1.])
    """
    return _along("ifft", x, n, axis, norm)


def rfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return `fft` of a real signal, for the frequencies from 0 up.

    Examples
    --------
    >>> nbt.fft.rfft([1.0, 1.0, 1.0, 1.0])
    Tensor([4.+0.j, 0.+0.j, 0.+0.j])
    """
    return _along("rfft", x, n, axis, norm)


def irfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the inverse of `rfft`. By default its length is even.

    Examples
    --------
    >>> nbt.fft.irfft([4.0, 0.0, 0.0])
    Tensor([1., 1., 1., 1.])
    """
    return _along("irfft", x, n, axis, norm)


def hfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the real transform of a Hermitian signal, given its first half.

    Examples
    --------
    >>> nbt.fft.hfft([1.0, 1.0, 1.0])
    Tensor([4., 0., 0., 0.])
    """
    return _along("hfft", x, n, axis, norm)


def ihfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the inverse of `hfft`.

    Examples
    --------
    >>> nbt.fft.ihfft([4.0, 0.0, 0.0, 0.0]).real
    Tensor([1., 1., 1.])
    """
    return _along("ihfft", x, n, axis, norm)


def fftn(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """Return `fft` along each of `axes`, by default all.

    Examples
    --------
    >>> nbt.fft.fftn(nbt.ones((2, 3))).shape
    (2, 3)
    """
    return _over("fftn", x, s, axes, norm)


def ifftn(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """Return the inverse of `fftn`.

    Examples
    --------
    >>> nbt.fft.ifftn(nbt.ones((2, 3))).shape
    (2, 3)
    """
    return _over("ifftn", x, s, axes, norm)


def rfftn(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """Return `fftn` of a real signal, with half of the last of `axes`.

    Examples
    --------
    >>> nbt.fft.rfftn(nbt.ones((2, 4))).shape
    (2, 3)
    """
    return _over("rfftn", x, s, axes, norm)


def irfftn(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """Return the inverse of `rfftn`.

    Examples
    --------
    >>> nbt.fft.irfftn(nbt.ones((2, 3))).shape
    (2, 4)
    """
    return _over("irfftn", x, s, axes, norm)


def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Return the frequency of each element of `fft`, for `n` samples that are `d` apart.

    Examples
    --------
    >>> nbt.fft.fftfreq(4, d=0.5)
    Tensor([ 0. ,  0.5, -1. , -0.5])
    """
    return convert(np.fft.fftfreq(_length(n, "fftfreq"), d), dtype, device, True, False, "fftfreq")


def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Return the frequency of each element of `rfft`, for `n` samples that are `d` apart.

    Examples
    --------
    >>> nbt.fft.rfftfreq(4, d=0.5)
    Tensor([0. , 0.5, 1. ])
    """
    return convert(np.fft.rfftfreq(_length(n, "rfftfreq"), d), dtype, device, True, False, "rfftfreq")


def fftshift(x: TensorLike, /, axes: Axes = None) -> Tensor:
    """Return `x` with frequency 0 moved to the middle of each of `axes`, by default all.

    Examples
    --------
    >>> nbt.fft.fftshift([0, 1, -2, -1])
    Tensor([-2, -1,  0,  1])
    """
    return _shifted(x, axes, 1, "fftshift")


def ifftshift(x: TensorLike, /, axes: Axes = None) -> Tensor:
    """Return the inverse of `fftshift`.

    Examples
    --------
    >>> nbt.fft.ifftshift([-1, 0, 1])
    Tensor([ 0,  1, -1])
    """
    return _shifted(x, axes, -1, "ifftshift")


def _shifted(x: TensorLike, axes: Axes, direction: int, op: str) -> Tensor:
    x = as_tensor(x, op)
    axes = shapes.as_axes(axes, x.ndim, op)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)


def _length(n: int, op: str) -> int:
    if shapes.as_int(n, "the length", op) < 1:
        raise ValueError(f"{op}: the length must be positive, not {n}")
    return int(n)


def _along(op: str, x: TensorLike, n: int | None, axis: int, norm: Norm) -> Tensor:
    x = _signal(x, op)
    return apply(
        _transform(op),
        x,
        n=None if n is None else _length(n, op),
        axis=shapes.as_axis(axis, x.ndim, op),
        norm=norm,
    )


def _over(op: str, x: TensorLike, s: Sequence[int] | None, axes: Sequence[int] | None, norm: Norm) -> Tensor:
    x = _signal(x, op)
    chosen = shapes.as_ordered_axes(range(-len(s), 0) if axes is None and s is not None else axes, x.ndim, op)
    return apply(
        _transform(op), x, s=None if s is None else shapes.as_ints(s, "a length", op), axes=chosen, norm=norm
    )


def _signal(x: TensorLike, op: str) -> Tensor:
    x = as_tensor(x, op)
    if op in ("rfft", "rfftn", "ihfft"):
        dtypes.require_real(x.dtype, op)
    return x.astype(dtypes.computed(dtypes.averaged(x.dtype)), copy=False)


@functools.cache
def _transform(op: str) -> Primitive:
    def refuse(g: Tensor) -> Tensor:
        raise NotImplementedError(
            f"{op}: has no gradient, as its input is taken to be complex; detach() that"
        )

    def shape(x: Any, **options: Any) -> tuple[shapes.Shape, dtypes.DType] | None:
        axes = options["axes"] if "axes" in options else (options["axis"],)
        given = options["s"] if "axes" in options else options["n"] and (options["n"],)
        sizes, to_real = list(x.shape), op in ("irfft", "irfftn", "hfft")
        if not axes or not x.size or (given is not None and (len(given) != len(axes) or min(given) < 1)):
            return None
        for axis, length in zip(axes, given or (), strict=False):
            sizes[axis] = length
        if to_real and given is None:
            sizes[axes[-1]] = 2 * sizes[axes[-1]] - 2
        elif op in ("rfft", "rfftn", "ihfft"):
            sizes[axes[-1]] = sizes[axes[-1]] // 2 + 1
        dtype = dtypes.promoted(x.dtype, complex)
        return (tuple(sizes), np.empty(0, dtype).real.dtype if to_real else dtype) if all(sizes) else None

    return Primitive(
        op, lambda kernels, x, **options: kernels.fft.call(op, x, **options), refuse, stacks=True, shape=shape
    )
