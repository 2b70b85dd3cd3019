"""Discrete Fourier transforms, with gradients.

`n`, or `s` for several axes, crops or zero-pads the input to that length. `norm` selects the direction that
is divided by the length: "backward" (the default) or "forward", or "ortho" to divide both by its square root.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive, Rule
from nbtensor._core.state import TensorLike, as_tensor, wrap
from nbtensor._core.targets import placed
from nbtensor._kernels.layout import transform_result
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import zeros
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.join import concat
from nbtensor._ops.repetition import roll
from nbtensor._ops.views import broadcast_to, sliced
from nbtensor._pytorch.calls import hint_module as _hint_module
from nbtensor._tensor import Tensor

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

Norm = Literal["backward", "ortho", "forward"]
_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def fft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the 1-D discrete Fourier transform along `axis`.

    Parameters
    ----------
    x
        A real or complex signal. Half precision is computed in float32, and integers in float64.
    n
        The length of the transform. `x` is cropped or padded with zeros to it. The default is the size of
        `axis`.
    axis
        The axis to transform.
    norm
        Which direction is divided by the length: "backward" (the inverse transform), "forward", or "ortho" to
        divide both by its square root.

    Examples
    --------
    >>> abs(nbt.fft.fft([1.0, 1.0]))
    Tensor([2., 0.])
    """
    return _transform_1d("fft", x, n, axis, norm)


def ifft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the 1-D inverse discrete Fourier transform along `axis`.

    The parameters are those of `fft`.

    Examples
    --------
    >>> nbt.fft.ifft([2.0, 0.0]).real
    Tensor([1., 1.])
    """
    return _transform_1d("ifft", x, n, axis, norm)


def rfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the 1-D discrete Fourier transform of a real input, for the non-negative frequencies.

    A signal of length `n` gives ``n // 2 + 1`` values. The parameters are those of `fft`.

    Examples
    --------
    >>> nbt.fft.rfft([1.0, 1.0, 1.0, 1.0])
    Tensor([4.+0.j, 0.+0.j, 0.+0.j])
    """
    return _transform_1d("rfft", x, n, axis, norm)


def irfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the inverse of `rfft`, which is real.

    `n` is the length of the result. For `m` inputs it defaults to ``2 * (m - 1)``, so pass it to recover a
    signal of odd length. The other parameters are those of `fft`.

    Examples
    --------
    >>> nbt.fft.irfft([4.0, 0.0, 0.0])
    Tensor([1., 1., 1., 1.])
    """
    return _transform_1d("irfft", x, n, axis, norm)


def hfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the discrete Fourier transform of a Hermitian signal, given its first half. The result is real.

    The parameters are those of `irfft`.

    Examples
    --------
    >>> nbt.fft.hfft([1.0, 1.0, 1.0])
    Tensor([4., 0., 0., 0.])
    """
    return _transform_1d("hfft", x, n, axis, norm)


def ihfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the inverse of `hfft`, for a real input.

    A length of `n` gives ``n // 2 + 1`` values. The parameters are those of `fft`.

    Examples
    --------
    >>> nbt.fft.ihfft([4.0, 0.0, 0.0, 0.0]).real
    Tensor([1., 1., 1.])
    """
    return _transform_1d("ihfft", x, n, axis, norm)


def fftn(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """Return the N-D discrete Fourier transform over `axes`, by default all of them.

    Parameters
    ----------
    x
        A real or complex signal.
    s
        The length of the transform along each of `axes`. `x` is cropped or padded with zeros to it, and -1
        keeps an axis's size.
    axes
        The axes to transform. If only `s` is given, they are the last ``len(s)``.
    norm
        Which direction is divided by the length: "backward" (the inverse transform), "forward", or "ortho" to
        divide both by its square root.

    Examples
    --------
    >>> nbt.fft.fftn(nbt.ones((2, 3))).shape
    (2, 3)
    """
    return _transform_nd("fftn", x, s, axes, norm)


def ifftn(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """Return the N-D inverse discrete Fourier transform over `axes`, by default all of them.

    The parameters are those of `fftn`.

    Examples
    --------
    >>> nbt.fft.ifftn(nbt.ones((2, 3))).shape
    (2, 3)
    """
    return _transform_nd("ifftn", x, s, axes, norm)


def rfftn(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """Return the N-D discrete Fourier transform of a real input.

    The last of `axes` holds only the non-negative frequencies. The parameters are those of `fftn`.

    Examples
    --------
    >>> nbt.fft.rfftn(nbt.ones((2, 4))).shape
    (2, 3)
    """
    return _transform_nd("rfftn", x, s, axes, norm)


def irfftn(
    x: TensorLike,
    /,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """Return the inverse of `rfftn`, which is real.

    `s` is the shape of the result along `axes`. By default the last of them, of size `m`, gives ``2 * (m -
    1)`` values. The other parameters are those of `fftn`.

    Examples
    --------
    >>> nbt.fft.irfftn(nbt.ones((2, 3))).shape
    (2, 4)
    """
    return _transform_nd("irfftn", x, s, axes, norm)


def fft2(
    x: TensorLike, /, s: Sequence[int] | None = None, axes: Sequence[int] = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """Return the 2-D discrete Fourier transform, by default over the last two axes.

    The parameters are those of `fftn`.

    Examples
    --------
    >>> nbt.fft.fft2(nbt.ones((2, 3))).shape
    (2, 3)
    """
    return _transform_nd("fft2", x, s, axes, norm)


def ifft2(
    x: TensorLike, /, s: Sequence[int] | None = None, axes: Sequence[int] = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """Return the 2-D inverse discrete Fourier transform, by default over the last two axes.

    The parameters are those of `fftn`.

    Examples
    --------
    >>> nbt.fft.ifft2(nbt.ones((2, 3))).shape
    (2, 3)
    """
    return _transform_nd("ifft2", x, s, axes, norm)


def rfft2(
    x: TensorLike, /, s: Sequence[int] | None = None, axes: Sequence[int] = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """Return the 2-D discrete Fourier transform of a real input.

    The last of `axes` holds only the non-negative frequencies. The parameters are those of `fftn`.

    Examples
    --------
    >>> nbt.fft.rfft2(nbt.ones((2, 4))).shape
    (2, 3)
    """
    return _transform_nd("rfft2", x, s, axes, norm)


def irfft2(
    x: TensorLike, /, s: Sequence[int] | None = None, axes: Sequence[int] = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """Return the inverse of `rfft2`, which is real.

    The parameters are those of `irfftn`.

    Examples
    --------
    >>> nbt.fft.irfft2(nbt.ones((2, 3))).shape
    (2, 4)
    """
    return _transform_nd("irfft2", x, s, axes, norm)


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
    """Shift the zero frequency to the centre of each of `axes`, by default all of them.

    Examples
    --------
    >>> nbt.fft.fftshift([0, 1, -2, -1])
    Tensor([-2, -1,  0,  1])
    """
    return _shift(x, axes, 1, "fftshift")


def ifftshift(x: TensorLike, /, axes: Axes = None) -> Tensor:
    """Return the inverse of `fftshift`.

    Examples
    --------
    >>> nbt.fft.ifftshift([-1, 0, 1])
    Tensor([ 0,  1, -1])
    """
    return _shift(x, axes, -1, "ifftshift")


def _shift(x: TensorLike, axes: Axes, direction: int, op: str) -> Tensor:
    x = as_tensor(x, op)
    axes = shapes.as_axes(axes, x.ndim, op)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)


def _length(n: int, op: str) -> int:
    if shapes.as_int(n, "the length", op) < 1:
        raise ValueError(f"{op}: the length must be positive, not {n}")
    return int(n)


def _transform_1d(op: str, x: TensorLike, n: int | None, axis: int, norm: Norm) -> Tensor:
    return _transform_nd(
        op, x, None if n is None else [_length(n, op)], [shapes.as_int(axis, "axis", op)], norm
    )


def _transform_nd(
    op: str, x: TensorLike, s: Sequence[int] | None, axes: Sequence[int] | None, norm: Norm
) -> Tensor:
    """Run the transform `op` over `axes`. A Hermitian one is the opposite real transform, conjugated."""
    x = as_tensor(x, op)
    family = op.rstrip("2n")
    norm = "backward" if norm is None else norm
    if norm not in _OPPOSITE:
        raise ValueError(f"{op}: norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    if family in ("rfft", "ihfft"):
        dtypes.require_real(x.dtype, op)
    x = x.astype(dtypes.computed(dtypes.averaged(x.dtype)), copy=False)
    given = None if s is None else shapes.as_ints(s, "a length", op)
    chosen = shapes.as_ordered_axes(
        range(-len(given), 0) if axes is None and given is not None else axes, x.ndim, op
    )
    if not chosen:
        if family not in ("fft", "ifft"):
            raise ValueError(f"{op}: needs at least one axis")
        return x.astype(_complex(x.dtype))
    lengths = _lengths(op, x.shape, chosen, given, family in ("irfft", "hfft"))
    if family == "hfft":
        return _apply_primitive("irfft", conjugated(x), lengths, chosen, _OPPOSITE[norm])
    if family == "ihfft":
        return conjugated(_apply_primitive("rfft", x, lengths, chosen, _OPPOSITE[norm]))
    return _apply_primitive(family, x, lengths, chosen, norm)


def _lengths(op: str, shape: Shape, axes: Shape, given: Shape | None, is_halved: bool) -> Shape:
    """Return the full signal's length along each axis. A length of -1 means the axis's current size."""
    if given is not None and len(given) != len(axes):
        raise ValueError(f"{op}: s has {len(given)} lengths for {len(axes)} axes; give one for each axis")
    lengths = [shape[k] if n == -1 else n for k, n in zip(axes, given or [-1] * len(axes), strict=True)]
    if given is None and is_halved:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if min(lengths) < 1:
        raise ValueError(f"{op}: lengths must be positive, not {tuple(lengths)}")
    return tuple(lengths)


def _apply_primitive(family: str, x: Tensor, lengths: Shape, axes: Shape, norm: str) -> Tensor:
    """Crop or pad `x` and transform it, so that a primitive needs only the length of a real result."""
    sizes = (*lengths[:-1], lengths[-1] // 2 + 1) if family == "irfft" else lengths
    for axis, size in zip(axes, sizes, strict=True):
        if size < x.shape[axis]:
            x = sliced(x, axis, None, size)
        elif size > x.shape[axis]:
            missing = (*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :])
            x = concat([x, broadcast_to(zeros((), x.dtype, device=x.device), missing)], axis)
    return apply(_PRIMITIVES[family], x, axes=axes, length=lengths[-1], norm=norm)


def _complex(dtype: dtypes.DType) -> dtypes.DType:
    return dtypes.promoted(dtype, complex)


def _multiplicities(half: Tensor, axis: int, length: int) -> Tensor:
    """Return how many times each frequency of a half spectrum occurs in the full spectrum."""
    counts = np.full(length // 2 + 1, 2, dtypes.real_of(half.dtype))
    counts[[0, 0 if length % 2 else -1]] = 1
    return wrap(placed(counts.reshape(-1, *[1] * (half.ndim - axis - 1)), half.device), half.device)


def _rfft_rule(g: Tensor, axes: Shape, length: int, norm: str) -> Tensor:
    half = conjugated(g) * (1 / _multiplicities(g, axes[-1], length))
    return apply(_PRIMITIVES["irfft"], half, axes=axes, length=length, norm=_OPPOSITE[norm])


def _irfft_rule(g: Tensor, axes: Shape, length: int, norm: str) -> Tensor:
    half = apply(_PRIMITIVES["rfft"], g, axes=axes, length=length, norm=_OPPOSITE[norm])
    return conjugated(half) * _multiplicities(half, axes[-1], length)


def _primitive(family: str, rule: Rule | None = None) -> Primitive:
    """Make a transform's primitive. The DFT matrix is symmetric, so the default rule is the transform."""

    def itself(g: Tensor, axes: Shape, length: int, norm: str) -> Tensor:
        return apply(primitive, g, axes=axes, length=length, norm=norm)

    def tangent(given: dict[int, Tensor], named: Callable[[str], Any]) -> Tensor:
        return apply(primitive, given[0], **{name: named(name) for name in ("axes", "length", "norm")})

    primitive = Primitive(
        family,
        lambda kernels, x, **options: kernels.fft.transform(family, x, **options),
        rule or itself,
        stacks=True,
        shape=lambda x, *, axes, length, norm: transform_result(family, x, axes, length),
        tangent=tangent,
    )
    return primitive


_PRIMITIVES: dict[str, Primitive] = {
    "fft": _primitive("fft"),
    "ifft": _primitive("ifft"),
    "rfft": _primitive("rfft", _rfft_rule),
    "irfft": _primitive("irfft", _irfft_rule),
}

_hint_module(globals())
