"""Reductions, which keep the dtype. An `axis` of None or of an empty tuple reduces over all axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base import shapes
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor.compat.mxnet._state import operator


def _reduction(name: str, function: Callable[..., Tensor]) -> Any:
    def run(data: Tensor, axis: Any = None, keepdims: bool = False, exclude: bool = False) -> Tensor:
        axes = _axes(axis, data, name, exclude)
        return function(data, axes, keepdims=bool(keepdims)).astype(data.dtype, copy=False)

    run.__doc__ = f"Return the {name} over `axis`, or with `exclude`, over the other axes."
    return operator(run, name=name)


def _axes(axis: Any, x: Tensor, op: str, exclude: bool = False) -> Shape:
    named = () if axis is None else shapes.as_axes(axis, x.ndim, op)
    return tuple(k for k in range(x.ndim) if not named or (k in named) != bool(exclude))


_TIED = Primitive(
    "extreme",
    lambda kernels, x, found: kernels.elementwise.copy(found),
    lambda g, x, found: nbt.where(x == found, g, 0),
    shape=lambda x, found: (found.shape, found.dtype),
)


def _extreme(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `max` or `min` so that, as in MXNet, each tied element gets the whole gradient."""

    def run(x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
        found = function(x.detach(), axes, keepdims=True)
        found = apply(_TIED, x, found) if x.requires_grad else found
        return found if keepdims else found.squeeze(axes)

    return run


sum = _reduction("sum", nbt.sum)
nansum = _reduction("nansum", nbt.nansum)
prod = _reduction("prod", nbt.prod)
nanprod = _reduction("nanprod", nbt.nanprod)
mean = _reduction("mean", nbt.mean)
max = _reduction("max", _extreme(nbt.max))
min = _reduction("min", _extreme(nbt.min))


@operator
def norm(data: Tensor, ord: int = 2, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Return the 1-norm or 2-norm of the elements, over any axes."""
    if ord not in (1, 2):
        raise ValueError(f"norm: ord must be 1 or 2, not {ord!r}")
    found = nbt.linalg.vector_norm(data, axis=_axes(axis, data, "norm"), keepdims=bool(keepdims), ord=ord)
    return found.astype(data.dtype, copy=False)


@operator
def argmax(data: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the index of the first maximum, in the dtype of `data`."""
    return nbt.argmax(data, axis, keepdims=bool(keepdims)).astype(data.dtype)


@operator
def argmin(data: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the index of the first minimum, in the dtype of `data`."""
    return nbt.argmin(data, axis, keepdims=bool(keepdims)).astype(data.dtype)


@operator
def argmax_channel(data: Tensor) -> Tensor:
    """Return `argmax` over axis 1."""
    return nbt.argmax(data, 1).astype(data.dtype)
