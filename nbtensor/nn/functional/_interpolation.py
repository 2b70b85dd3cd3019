"""Resizing sequences, images and volumes, one axis after another."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Shape
from nbtensor._core import targets
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops.index import take
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import Sizes, as_floats, as_sizes, as_type
from nbtensor.nn.functional._filters import Band, bands, nearest_indices

Factors: TypeAlias = float | Sequence[float]

OP = "interpolate"
# The modes for any number of spatial axes, and the number that each other mode needs.
ANY_RANK_MODES = ("nearest", "nearest-exact", "area")
MODE_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def _output_shape(x: Array, *, axis: int, band: Band, **_: Any) -> tuple[Shape, dtypes.DType]:
    return (*x.shape[:axis], band.spans.shape[1], *x.shape[axis + 1 :]), x.dtype


def _resample(kernels: Any, x: Array, *, axis: int, band: Band, adjoint: Band) -> Array:
    shape, dtype = _output_shape(x, axis=axis, band=band)
    if not x.size:
        return targets.empty(shape, dtype, x.device)
    blocks = kernels.elementwise.contiguous(x).reshape((math.prod(shape[:axis]), x.shape[axis], -1))
    return kernels.resample.resample(blocks, *band).reshape(shape)


_RESAMPLE: Primitive = Primitive(
    OP,
    _resample,
    lambda g, axis, band, adjoint: apply(_RESAMPLE, g, axis=axis, band=adjoint, adjoint=band),
    stacks=True,
    shape=_output_shape,
)


def interpolate(
    input: TensorLike,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the spatial axes of an input of shape (batch, channels, ...), which has one to three of them.

    Parameters
    ----------
    size, scale_factor
        The output's spatial sizes, or the factors that multiply the input's. Give exactly one of the two.
    mode
        "nearest" takes the input sample at the start of each output pixel, and "nearest-exact" the one at its
        centre. These two keep any dtype, and the others return floats. "area" averages the samples that an
        output pixel covers. "linear" is for one axis, "bilinear" and "bicubic" for two, and "trilinear" for
        three.
    align_corners
        For the linear and cubic modes: align the centres of the corner pixels, instead of their outer edges.
    recompute_scale_factor
        Interpolate by the ratio of the sizes after rounding down, instead of by `scale_factor` itself.
    antialias
        For "bilinear" and "bicubic": widen the filter when downsampling, so that every sample contributes.

    Examples
    --------
    >>> nbt.nn.functional.interpolate([[[0.0, 4.0]]], scale_factor=2, mode="linear")
    Tensor([[[0., 1., 3., 4.]]])
    >>> nbt.nn.functional.interpolate([[[7, 9]]], 4)
    Tensor([[[7, 7, 9, 9]]])
    """
    x = as_tensor(input, OP)
    _check_mode(x, mode, align_corners, antialias)
    lengths = x.shape[2:]
    counts, steps = _sizes_and_steps(x, size, scale_factor, recompute_scale_factor)
    if align_corners:
        steps = [(n - 1) / (m - 1) if m > 1 else 0.0 for n, m in zip(lengths, counts, strict=True)]
    elif mode.endswith("linear") or antialias:  # PyTorch leaves alone an axis that keeps its size
        steps = [1.0 if n == m else step for n, m, step in zip(lengths, counts, steps, strict=True)]
    if mode.startswith("nearest") and not dtypes.is_float(x.dtype):
        for axis, line in enumerate(zip(lengths, counts, steps, strict=True), 2):
            x = take(x, nearest_indices(mode, *line), axis=axis)
        return x
    (x,), dtype = as_floats(OP, x)
    # The last axis costs the most per element, so it is resized when the tensor is smallest.
    shrinking = [k for k in range(len(counts)) if counts[k] < lengths[k]]
    growing = [
        k for k in range(len(counts)) if k not in shrinking and (counts[k], steps[k]) != (lengths[k], 1)
    ]
    for k in [*shrinking, *reversed(growing)] or [0]:
        band, adjoint = bands(mode, lengths[k], counts[k], steps[k], bool(align_corners), bool(antialias))
        x = apply(_RESAMPLE, x, axis=k + 2, band=band, adjoint=adjoint)
    return as_type(x, dtype)


def _check_mode(x: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    if mode not in (*ANY_RANK_MODES, *MODE_RANKS):
        raise ValueError(
            f"{OP}: mode must be one of {', '.join(map(repr, (*ANY_RANK_MODES, *MODE_RANKS)))}, not {mode!r}"
        )
    if x.ndim - 2 not in ((1, 2, 3) if mode in ANY_RANK_MODES else (MODE_RANKS[mode],)) or 0 in x.shape[2:]:
        raise ValueError(
            f"{OP}: mode {mode!r} needs (batch, channels) and {MODE_RANKS.get(mode, '1 to 3')} non-empty "
            f"spatial axes, not shape {x.shape}"
        )
    if align_corners is not None and mode in ANY_RANK_MODES:
        raise ValueError(f"{OP}: mode {mode!r} takes no align_corners; leave it as None")
    if antialias and MODE_RANKS.get(mode) != 2:
        raise ValueError(f"{OP}: antialias needs mode 'bilinear' or 'bicubic', not {mode!r}")


def _sizes_and_steps(x: Tensor, size: Any, scale: Any, recompute: bool | None) -> tuple[Shape, list[float]]:
    """Return the output size of each spatial axis, and the spacing of its outputs in input samples."""
    lengths = x.shape[2:]
    if (size is None) == (scale is None):
        raise ValueError(f"{OP}: give either size or scale_factor, and not both")
    if size is None:
        factors = list(scale) if isinstance(scale, Sequence) else [scale] * len(lengths)
        if len(factors) != len(lengths) or not all(
            isinstance(factor, numbers.Real) and 1 <= length * float(factor) < math.inf
            for length, factor in zip(lengths, factors, strict=True)
        ):
            raise ValueError(
                f"{OP}: scale_factor must be a number, or one for each of the sizes {lengths}, that leaves "
                f"each at least 1, not {scale!r}"
            )
        counts = tuple(int(length * float(factor)) for length, factor in zip(lengths, factors, strict=True))
        if not recompute:
            return counts, [1 / float(factor) for factor in factors]
    elif recompute:
        raise ValueError(f"{OP}: recompute_scale_factor needs scale_factor, not size")
    else:
        counts = as_sizes(size, len(lengths), "size", OP)
    return counts, [length / count for length, count in zip(lengths, counts, strict=True)]
