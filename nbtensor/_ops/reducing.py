"""The record from which a reduction gets its checks, its kernels and its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import Array
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.apply import apply, node_for
from nbtensor._core.mode import ambient
from nbtensor._core.primitive import Primitive, Rule
from nbtensor._core.state import TensorLike, TensorState, as_target, as_tensor, untraced
from nbtensor._kernels import cpu
from nbtensor._kernels.cpu import tuning
from nbtensor._ops.arithmetic import add
from nbtensor._ops.masking import as_initial

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


MOST_PLANS = 256  # of one reduction

_Plan: TypeAlias = tuple[Shape, dict[str, Any], Any]  # the axes, a node's options, and the result of `small`


class Reduction:
    """`kernel(kernels, x, axes, **options)` keeps the reduced axes. `rule` may ask for `axes`.

    So does `lowering(trace, x, axes, **options)`. `dtype` gives the result's from that of `x`, unless there
    is an option of that name. `small(dtype, axes, keepdims, **options)` gives a function that does the same
    to a small array on the host, with no more to work out.
    """

    def __init__(
        self,
        name: str,
        kernel: Callable[..., Array],
        rule: Rule | None = None,
        *,
        lowering: Callable[..., Tensor | None] = lambda *_, **__: None,
        dtype: Callable[[dtypes.DType], dtypes.DType] = lambda dtype: dtype,
        by_order: bool = False,
        small: Callable[..., Callable[[Array], Array]] | None = None,
    ) -> None:
        def forward(kernels: Any, x: Array, *, axes: Shape, keepdims: bool, **options: Any) -> Array:
            out = kernel(kernels, x, axes, **options)
            return out if keepdims else out.squeeze(axes)

        def shape(x: Array, *, axes: Shape, keepdims: bool, **options: Any) -> tuple[Shape, dtypes.DType]:
            return shapes.collapsed(x.shape, axes, keepdims), options.get("dtype") or dtype(x.dtype)

        def lowered(trace: Any, x: Tensor, *, axes: Shape, keepdims: bool, **options: Any) -> Tensor | None:
            out = lowering(trace, x, axes, **options)
            return out if keepdims or out is None else out.squeeze(axes)

        self.name, self.by_order, self._kernel, self._small = name, by_order, kernel, small
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self.primitive = Primitive(name, forward, rule, stacks=True, shape=shape, lowering=lowered)

    def __call__(
        self, x: TensorLike, axis: Axes, keepdims: bool, out: Tensor | None = None, **options: Any
    ) -> Tensor:
        tensor: Any = x if isinstance(x, TensorState) else as_tensor(x, self.name)
        given = axis if axis is None or type(axis) is int else shapes.as_ints(axis, "axis", self.name)
        trace, watching, recording = ambient()
        if trace and (found := trace.reduced(self, tensor, given, keepdims, options)) is not None:
            return delivered(found, out, self.name)
        a = tensor._array
        key = a.dtype, a.ndim, given, not keepdims, *options.values()
        axes, settled, reducer = self._plans.get(key) or self._plan(key, options)
        if trace or watching or out is not None or tensor._device is not CPU or not a.size:
            if self.by_order and not count(a.shape, axes):
                raise ValueError(f"{self.name}: shape {a.shape} has no elements along axis {axis}")
            return delivered(apply(self.primitive, tensor, **settled), out, self.name)
        if reducer and a.size < tuning.small_size:
            data = quiet().run(reducer, a)
        else:
            data = self._kernel(cpu, a, axes, **options)
            data = data if keepdims else data.squeeze(axes)
        result = untraced(data)
        if recording and (tensor._node is not None or tensor._base is not None) and data.dtype.kind in "fVc":
            result._node = node_for(self.primitive, result, (tensor,), settled)
        return result

    def _plan(self, key: tuple[Any, ...], options: dict[str, Any]) -> _Plan:
        source, axes, keepdims = key[0], shapes.as_axes(key[2], key[1], self.name), not key[3]
        if self.by_order:
            dtypes.require_real(source, self.name)
        if len(self._plans) >= MOST_PLANS:
            self._plans.clear()
        reducer = self._small and self._small(source, axes, keepdims, **options)
        plan = self._plans[key] = axes, {"axes": axes, "keepdims": keepdims, **options}, reducer
        return plan

    def starting_from(
        self,
        initial: TensorLike | None,
        combine: Callable[[Tensor, Tensor], Tensor],
        x: Tensor,
        axis: Axes,
        keepdims: bool,
        out: Tensor | None,
        **options: Any,
    ) -> Tensor:
        """The reduction, with `initial` joined to each result by `combine`."""
        if initial is None:
            if self.by_order:
                raise ValueError(f"{self.name}: where needs initial, for a slice in which it picks nothing")
            return self(x, axis, keepdims, out, **options)
        if self.by_order and not count(x.shape, shapes.as_axes(axis, x.ndim, self.name)):
            result, combine = x.sum(axis, x.dtype, keepdims=keepdims), add
        else:
            result = self(x, axis, keepdims, **options)
        return delivered(combine(result, as_initial(initial, result, self.name)), out, self.name)


def delivered(result: Tensor, out: Tensor | None, op: str) -> Tensor:
    """`result`, or `out` with that stored in it."""
    return result if out is None else as_target(out, op)._store(result, op)


def position_kernel(module: str, largest: bool) -> Callable[..., Array]:
    """The kernels look along one axis or all of them. Under `vmap`, "all" leaves out the first ones."""

    def kernel(kernels: Any, x: Array, axes: Shape) -> Array:
        find = getattr(kernels, module).position_of_extreme
        if len(axes) in (1, x.ndim):
            return find(x, axes, largest)
        kept = x.shape[: x.ndim - len(axes)]
        rows = kernels.elementwise.contiguous(x).reshape((*kept, count(x.shape, axes)))
        return find(rows, (len(kept),), largest).reshape(shapes.collapsed(x.shape, axes))

    return kernel


def count(shape: Shape, axes: Shape) -> int:
    """How many elements go into each result."""
    return math.prod([shape[axis] for axis in axes])


def kept(reduced: Tensor, shape: Shape, axes: Shape) -> Tensor:
    """A result or its gradient with the reduced axes back in place, so that it broadcasts to `shape`."""
    return reduced if reduced._array.ndim == len(shape) else reduced.reshape(shapes.collapsed(shape, axes))


def aligned(reduced: Tensor, shape: Shape, axes: Shape) -> Tensor:
    """`kept`, unless it broadcasts as it is, because only leading axes are missing."""
    return reduced if not axes or axes[-1] == len(axes) - 1 else kept(reduced, shape, axes)


def repeated(g: Array, shape: Shape, axes: Shape) -> Array:
    """The array of `SPREAD`."""
    g = g.reshape(shapes.collapsed(shape, axes))
    if type(g) is not np.ndarray or not g.flags.c_contiguous or g.dtype.kind == "V":  # so it has no buffer
        return np.broadcast_to(g, shape)
    view: Array = np.ndarray(shape, g.dtype, g, 0, [0 if k in axes else n for k, n in enumerate(g.strides)])
    view.setflags(write=False)
    return view


SPREAD = Primitive(
    "broadcast_to",
    lambda _, g, *, shape, axes: repeated(g, shape, axes),
    lambda g, shapes, axes: g.sum(axes, keepdims=len(shapes[0]) == g.ndim),
    view=True,
)
"""A result or its gradient, repeated along the reduced axes."""
