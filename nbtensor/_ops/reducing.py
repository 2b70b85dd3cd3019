"""The record from which a reduction gets its checks, its kernels and its gradient, and helpers for rules."""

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
from nbtensor._core import targets
from nbtensor._core.apply import apply, node_for
from nbtensor._core.mode import current_mode
from nbtensor._core.primitive import Primitive, Rule
from nbtensor._core.state import TensorLike, TensorState, as_target, as_tensor, untraced
from nbtensor._kernels import cpu
from nbtensor._kernels.cpu import tuning
from nbtensor._ops import masking
from nbtensor._ops.arithmetic import add
from nbtensor._ops.definition import Definition

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


MAX_PLANS = 256  # cached for one reduction

# The axes, the options of the primitive, and the functions that reduce a small and a large array on the CPU.
_Plan: TypeAlias = tuple[Shape, dict[str, Any], Any, Any]


class Reduction:
    """An op that reduces some axes of one tensor. Calling it checks the arguments and records the gradient.

    Most need only a `definition` and a `rule`. Of the functions below, all but `small` and `masked` keep the
    reduced axes, with size 1.

    Parameters
    ----------
    definition
        What the op computes, on every target and in a trace.
    rule
        The derivative rule, which may ask for `axes` and the options.
    empty
        The result for a slice with no elements, or a function of the options that returns it.
    compares
        Whether the op orders its elements, as max does. It then refuses complex numbers and empty slices.
    identity, combine
        The element that changes no result, and the elementwise op that joins two results, such as 0 and
        `add`. They give the op NumPy's options `where` and `initial`.
    masked
        `masked(x, where, axis, keepdims, **options)` gives the option `where` to an op with no `identity`.
    linear
        Whether a complex result is the op on the real part and on the imaginary part.
    small
        A fast path that uses NumPy and compiles nothing. `small(dtype, axes, keepdims, **options)` returns a
        function that reduces a small array on the host.
    tuned
        A fast path on the CPU. `tuned(dtype, axes, **options)` returns a function that reduces an array that
        is not empty, or None to use the definition.
    kernel
        `kernel(kernels, x, axes, **options)` replaces the definition in eager code, on every target. `x` is
        never empty.
    lowering
        `lowering(trace, x, axes, **options)` replaces the definition in a trace. If it returns None, the
        compiled program calls the eager kernel.
    """

    def __init__(
        self,
        name: str,
        definition: Definition,
        rule: Rule | None = None,
        *,
        empty: float | Callable[..., float] = math.nan,
        compares: bool = False,
        identity: float | None = None,
        combine: Callable[[Tensor, Tensor], Tensor] | None = None,
        masked: Callable[..., Tensor] | None = None,
        linear: bool = False,
        small: Callable[..., Callable[[Array], Array]] | None = None,
        tuned: Callable[..., Callable[[Array], Array] | None] | None = None,
        kernel: Callable[..., Array] | None = None,
        lowering: Callable[..., Tensor | None] | None = None,
    ) -> None:
        def forward(kernels: Any, x: Array, *, axes: Shape, keepdims: bool, **options: Any) -> Array:
            out = self._compute(kernels, x, axes, options)
            return out if keepdims else out.squeeze(axes)

        def shape(x: Array, *, axes: Shape, keepdims: bool, **options: Any) -> tuple[Shape, dtypes.DType]:
            dtype = definition.result_dtype(x.dtype, **options)
            return shapes.after_reduction(x.shape, axes, keepdims), dtype

        def lower(trace: Any, x: Tensor, *, axes: Shape, keepdims: bool, **options: Any) -> Tensor | None:
            if lowering:
                out = lowering(trace, x, axes, **options)
            else:
                out = definition.lower(trace, [x], axes, **options)
            return out if keepdims or out is None else out.squeeze(axes)

        self.name, self.compares = name, compares
        self._definition, self._empty, self._linear = definition, empty, linear
        self.takes_mask = identity is not None or masked is not None
        self._identity, self._combine, self._masked = identity, combine, masked
        self._small, self._tuned, self._kernel = small, tuned, kernel
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self.primitive = Primitive(name, forward, rule, stacks=True, shape=shape, lowering=lower)

    def __call__(
        self, x: TensorLike, axis: Axes, keepdims: bool, out: Tensor | None = None, **options: Any
    ) -> Tensor:
        tensor: Any = x if isinstance(x, TensorState) else as_tensor(x, self.name)
        given = axis if axis is None or type(axis) is int else shapes.as_ints(axis, "axis", self.name)
        trace, watching, recording = current_mode()
        if trace and (result := trace.reduced(self, tensor, given, keepdims, options)) is not None:
            return store_if_out(result, out, self.name)
        a = tensor._array
        key = a.dtype, a.ndim, given, not keepdims, *options.values()
        axes, all_options, small, large = self._plans.get(key) or self._plan(key, options)
        if trace or watching or out is not None or tensor._device is not CPU or not a.size:
            if self.compares and not count(a.shape, axes):
                raise ValueError(f"{self.name}: shape {a.shape} has no elements along axis {axis} to compare")
            return store_if_out(apply(self.primitive, tensor, **all_options), out, self.name)
        if small and a.size < tuning.small_size:
            data = quiet().run(small, a)
        else:
            data = large(a)
            data = data if keepdims else data.squeeze(axes)
        result = untraced(data)
        if recording and (tensor._node is not None or tensor._base is not None) and data.dtype.kind in "fVc":
            result._node = node_for(self.primitive, result, (tensor,), all_options)
        return result

    def _plan(self, key: tuple[Any, ...], options: dict[str, Any]) -> _Plan:
        source, ndim, axis, drops_axes = key[:4]
        axes, keepdims = shapes.as_axes(axis, ndim, self.name), not drops_axes
        if self.compares:
            dtypes.require_real(source, self.name)
        if len(self._plans) >= MAX_PLANS:
            self._plans.clear()
        small = self._small and self._small(source, axes, keepdims, **options)
        large = self._cpu_reducer(source, axes, options)
        plan = self._plans[key] = axes, {"axes": axes, "keepdims": keepdims, **options}, small, large
        return plan

    def _cpu_reducer(self, source: dtypes.DType, axes: Shape, options: dict[str, Any]) -> Any:
        """Return a function that does what `_compute` does on the CPU, for an array that is not empty."""
        if kernel := self._kernel:
            return lambda x: kernel(cpu, x, axes, **options)
        if source.kind == "c":
            return lambda x: self._compute(cpu, x, axes, options)
        tuned = self._tuned and self._tuned(source, axes, **options)
        return tuned or self._definition.cpu_reducer(source, axes, **options)

    def _compute(self, kernels: Any, x: Array, axes: Shape, options: dict[str, Any]) -> Array:
        if not x.size:
            return self._result_of_empty(kernels, x, axes, options)
        if self._kernel:
            return self._kernel(kernels, x, axes, **options)
        is_complex = x.dtype.kind == "c"
        # The CPU's folds take no complex numbers.
        if (
            kernels is cpu
            and self._small
            and (tuning.left_to_numpy(x.size) or (is_complex and not self._linear))
        ):
            return quiet().run(self._small(x.dtype, axes, True, **options), x)
        if is_complex and self._linear:
            return kernels.statistics.by_parts(
                lambda part: self._compute(kernels, part, axes, options), x, axes, x.dtype
            )
        if kernels is cpu and self._tuned and (tuned := self._tuned(x.dtype, axes, **options)):
            return tuned(x)
        return self._definition.run(kernels, [x], axes, **options)

    def _result_of_empty(self, kernels: Any, x: Array, axes: Shape, options: dict[str, Any]) -> Array:
        dtype = self._definition.result_dtype(x.dtype, **options)
        out = targets.empty(shapes.after_reduction(x.shape, axes), dtype, x.device)
        if out.size:
            value = self._empty(**options) if callable(self._empty) else self._empty
            by_parts = self._linear and out.dtype.kind == "c"
            kernels.elementwise.assign(out, np.array(complex(value, value) if by_parts else value, out.dtype))
        return out

    def over_mask(
        self, x: TensorLike, where: TensorLike, axis: Axes, keepdims: bool, out: Tensor | None, **options: Any
    ) -> Tensor:
        """Reduce only the elements that the mask `where` picks. The op must have `takes_mask`."""
        if self._masked:
            return store_if_out(self._masked(x, where, axis, keepdims, **options), out, self.name)
        assert self._identity is not None
        return self(masking.masked(x, where, self._identity, self.name), axis, keepdims, out, **options)

    def starting_from(
        self,
        initial: TensorLike | None,
        x: TensorLike,
        where: TensorLike,
        axis: Axes,
        keepdims: bool,
        out: Tensor | None,
        **options: Any,
    ) -> Tensor:
        """Reduce as `over_mask` does, and combine `initial` into each result."""
        assert self._identity is not None and self._combine is not None
        x, combine = masking.masked(x, where, self._identity, self.name), self._combine
        if initial is None:
            if self.compares:
                raise ValueError(f"{self.name}: where needs initial, for a slice in which it picks nothing")
            return self(x, axis, keepdims, out, **options)
        if self.compares and not count(x.shape, shapes.as_axes(axis, x.ndim, self.name)):
            result, combine = (
                x.sum(axis, x.dtype, keepdims=keepdims),
                add,
            )  # zeros, to leave `initial`
        else:
            result = self(x, axis, keepdims, **options)
        return store_if_out(combine(result, masking.as_initial(initial, result, self.name)), out, self.name)


def store_if_out(result: Tensor, out: Tensor | None, op: str) -> Tensor:
    """Return `result`, or if `out` is given, store the result there and return `out`."""
    return result if out is None else as_target(out, op)._store(result, op)


def count(shape: Shape, axes: Shape) -> int:
    """Return the number of elements that go into each result."""
    return math.prod([shape[axis] for axis in axes])


def with_kept_axes(reduced: Tensor, shape: Shape, axes: Shape) -> Tensor:
    """Return a result or its cotangent as with `keepdims`, so that it broadcasts to the input's `shape`."""
    return (
        reduced if reduced._array.ndim == len(shape) else reduced.reshape(shapes.after_reduction(shape, axes))
    )


def broadcastable(reduced: Tensor, shape: Shape, axes: Shape) -> Tensor:
    """Make `reduced` broadcast to `shape`, with no reshape if only leading axes are missing."""
    return reduced if not axes or axes[-1] == len(axes) - 1 else with_kept_axes(reduced, shape, axes)


def broadcast_along(g: Array, shape: Shape, axes: Shape) -> Array:
    """Return a read-only view that broadcasts the reduced array `g` along `axes`, to `shape`."""
    g = g.reshape(shapes.after_reduction(shape, axes))
    # Building the view directly is quicker, but needs an array that exports a contiguous buffer.
    if type(g) is not np.ndarray or not g.flags.c_contiguous or g.dtype.kind == "V":
        return np.broadcast_to(g, shape)
    view: Array = np.ndarray(shape, g.dtype, g, 0, [0 if k in axes else n for k, n in enumerate(g.strides)])
    view.setflags(write=False)
    return view


BROADCAST_ALONG = Primitive(
    "broadcast_to",
    lambda _, g, *, shape, axes: broadcast_along(g, shape, axes),
    lambda g, shapes, axes: g.sum(axes, keepdims=len(shapes[0]) == g.ndim),
    view=True,
)
"""Broadcasts a result or its cotangent along the reduced axes. It is the transpose of a sum."""
