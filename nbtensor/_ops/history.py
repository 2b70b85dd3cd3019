"""In-place writes as autograd sees them.

A write gives the base tensor a new node, and the nodes of its views are derived from that when they are next
used. A view is located in its base by a `Window` onto the base's elements in C order. In the backward pass,
the gradient of the base is changed in place within that window, so a write costs only its own size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, bool_, int64
from nbtensor._base.shapes import Shape
from nbtensor._base.windows import Window
from nbtensor._core import targets
from nbtensor._core.apply import apply, record
from nbtensor._core.grad_mode import written_in_transform
from nbtensor._core.node import Node
from nbtensor._core.observers import observed_by
from nbtensor._core.primitive import IndexedCotangent, Primitive, slicing_primitive
from nbtensor._core.state import storage_of, wrap
from nbtensor._kernels.scalar.program import formula
from nbtensor._ops.creation import zeros
from nbtensor._ops.float_parts import from_parts
from nbtensor._ops.index import GATHER, recheck_indices
from nbtensor._ops.join import stack
from nbtensor._ops.selection import where
from nbtensor._runtime import kernel

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def address(array: Any) -> int:
    return kernel.address(array) if isinstance(array, np.ndarray) else array.address


def same_elements(a: Array, b: Array) -> bool:
    """Return whether the arrays are views of the same memory in the same layout."""
    return a is b or (
        a.shape == b.shape and (address(a), a.strides, a.dtype) == (address(b), b.strides, b.dtype)
    )


def record_write(
    target: Tensor, source: Tensor, axis: int, indices: Sequence[Tensor], add: bool = False
) -> Node | None:
    """Return the new node of `target`'s base, once `source` is set or added at `indices` from `axis` on."""
    base = base_of(target)
    if (written := written_in_transform()) is not None:
        written[id(base)] = base
    if target.dtype != base.dtype:  # the real or imaginary part of a complex tensor
        part = wrap(target._array, target.device)
        part._base = pairs = _as_pairs(base)
        pairs._node = record_write(part, source, axis, indices, add)
        return record(_FROM_PAIRS, base, [pairs], {})
    if not indices and same_elements(target._array, base._array):
        return record(_REPLACE, base, [source], {"shape": base.shape, "dtype": base.dtype})
    if (window := _window(target._array, base._array)) is None:
        positions = wrap(targets.placed(_positions(target._array, base._array), base.device), base.device)
        if indices:
            with observed_by():
                positions = apply(GATHER, positions, *indices, axis=axis)
        window, axis, indices = _flat(base.shape), 0, [positions]
    return record(_WRITE, base, [source, base, *indices], {"window": window, "axis": axis, "add": add})


def refresh_node(x: Tensor) -> None:
    """Bring the node of `x` up to date with the writes to its storage."""
    base, version = base_of(x), storage_of(x).version
    if base._node is None:
        x._node = None
    elif not base._node.is_leaf:
        if base._version != version:
            raise RuntimeError(
                "this tensor was overwritten under no_grad or through a detached alias, so its graph "
                "no longer describes it; detach() it, or make the write with gradients on"
            )
        if x is not base:
            x._node = _view_node(x, base)
    x._version = version


def _as_pairs(z: Tensor) -> Tensor:
    """View a complex tensor as floats, with a last axis for the real and imaginary parts."""
    floats = z._array.real
    pairs = wrap(shapes.restrided(floats, (*z.shape, 2), (*floats.strides, floats.itemsize)), z.device)
    pairs._node = record(_TO_PAIRS, pairs, [z], {})
    return pairs


def _from_pairs(kernels: Any, pairs: Array) -> Array:
    joining = formula("complex(x, y)", (pairs.dtype,) * 2, np.result_type(pairs.dtype, 1j))
    return kernels.elementwise.evaluate(joining, [pairs[..., 0], pairs[..., 1]])


def _view_node(view: Tensor, base: Tensor) -> Node | None:
    """Return a node that computes `view` from the current value of `base`."""
    base = base if view.dtype == base.dtype else _as_pairs(base)
    if not shapes.may_overlap_itself(view._array) and (window := _window(view._array, base._array)):
        return record(_WINDOW, view, [base], {"key": window})
    return record(
        _GATHER_FLAT,
        view,
        [base, wrap(targets.placed(_positions(view._array, base._array), view.device), view.device)],
        {},
    )


_WINDOW = slicing_primitive(
    "view", lambda kernels, x, *, key: key.onto(x if x.flags.c_contiguous else kernels.elementwise.copy(x))
)
_GATHER_FLAT = Primitive(
    "view",
    lambda kernels, x, index: kernels.index.gather(kernels.elementwise.contiguous(x).reshape(-1), 0, [index]),
    lambda g, index, shapes: IndexedCotangent(g, ((_WINDOW, {"key": _flat(shapes[0])}),), 0, [index]),
)


def window_view(window: Window, x: Tensor) -> Tensor:
    """Return the view of the contiguous tensor `x` that `window` describes."""
    return apply(_WINDOW, x, key=window)


def _write_forward(
    kernels: Any,
    source: Array,
    x: Array,
    *indices: Array,
    window: Window,
    axis: int,
    add: bool,
    may_overwrite: bool = False,
) -> Array:
    """Return `x` after the write, which is made on a copy unless `may_overwrite` is set."""
    values = kernels.elementwise.copy(source, x.dtype)
    out = x if may_overwrite and x.flags.c_contiguous else kernels.elementwise.copy(x)
    if indices:
        kernels.index.scatter(window.onto(out), axis, indices, values, add)
    else:
        kernels.elementwise.assign(window.onto(out), values)
    return out


def _winners(kernels: Any, *indices: Array, sizes: Shape) -> Array:
    """Return a mask of the writes that survive: those whose index no later write repeats."""
    shape = shapes.broadcast("setitem", *(index.shape for index in indices))
    device = indices[0].device
    order = targets.arange(math.prod(shape), device).reshape(shape)
    last = targets.empty(sizes, int64, device)
    kernels.index.scatter(last, 0, indices, order, add=False)
    pair = kernels.index.gather(last, 0, indices), order
    return kernels.elementwise.compute(formula("x == y", (int64, int64), bool_), np.equal, pair, order.size)


def _lower_winners(trace: Any, *indices: Tensor, sizes: Shape) -> Tensor:
    shape, device = shapes.broadcast("setitem", *(index.shape for index in indices)), indices[0].device
    order, last = wrap(trace.iota(shape, device), device), wrap(trace.empty(sizes, int64, device), device)
    trace.write(last, order, 0, indices, False)
    return trace.gather(last, 0, indices) == order


def _source_rule(g: Tensor, indices: list[Tensor], window: Window, axis: int, add: bool) -> Tensor:
    region, stop = apply(_WINDOW, g, key=window), axis + len(indices)
    if not indices:
        return region.copy()
    gathered = apply(GATHER, region, *recheck_indices(indices, window.shape, axis), axis=axis)
    if add:
        return gathered
    winners = apply(_WINNERS, *indices, sizes=window.shape[axis:stop])
    return where(winners[..., *[None] * (region.ndim - stop)], gathered, 0)


def _base_rule(g: Tensor, indices: list[Tensor], window: Window, axis: int, add: bool) -> Tensor:
    if not add:
        apply(_WINDOW, g, key=window)[*[slice(None)] * axis, *indices] = 0
    return g


def _lower_write(
    trace: Any, source: Tensor, x: Tensor, *indices: Tensor, window: Window, axis: int, add: bool
) -> Tensor:
    out = trace.copy(x, None)
    trace.write(apply(_WINDOW, out, key=window), source, axis, indices, add)
    return out


def _write_tangent(given: dict[int, Tensor], named: Callable[[str], Any]) -> Tensor:
    """Make the same write, of the source's tangent into the base's."""
    zero, options = named("zero"), {name: named(name) for name in ("window", "axis", "add")}
    source = given[0] if 0 in given else zeros((), zero.dtype, device=zero.device)
    return apply(_WRITE, source, given.get(1, zero), *named("indices"), **options)


_WINNERS = Primitive(
    "setitem",
    _winners,
    shape=lambda *indices, sizes: (shapes.broadcast("setitem", *(x.shape for x in indices)), bool_),
    lowering=_lower_winners,
)
_WRITE = Primitive(
    "setitem",
    _write_forward,
    _source_rule,
    _base_rule,
    None,
    consumes=True,
    shape=lambda source, x, *_, **__: (x.shape, x.dtype),
    lowering=_lower_write,
    tangent=_write_tangent,
)
_REPLACE = Primitive(
    "setitem",
    lambda kernels, source, *, shape, dtype: kernels.elementwise.assign(
        targets.empty(shape, dtype, source.device), source
    ),
    lambda g: g,
)
_TO_PAIRS = Primitive(
    "view",
    lambda kernels, z: kernels.elementwise.concatenate(
        [z.real[..., None], z.imag[..., None]], z.ndim, z.real.dtype
    ),
    lambda g: from_parts(g[..., 0], -g[..., 1]),
)
_FROM_PAIRS = Primitive("setitem", _from_pairs, lambda g: stack([g.real, -g.imag], -1))


def _flat(shape: Shape) -> Window:
    return Window(0, (math.prod(shape),), (1,))


def _window(view: Array, base: Array) -> Window | None:
    """Locate `view` in the C order of `base`.

    Return None if no constant strides do that, as when the view merges axes that are not in C order.
    """
    if not view.size:
        return Window(0, view.shape, (0,) * view.ndim)
    offset = address(view) - address(base)
    if base.flags.c_contiguous:
        return Window(
            offset // base.itemsize, view.shape, tuple(stride // base.itemsize for stride in view.strides)
        )
    moves = [stride if size > 1 else 0 for stride, size in zip(view.strides, view.shape, strict=True)]
    places = _coordinates(offset + np.array([0, *moves]), base)
    first, steps = places[:, 0], places[:, 1:] - places[:, :1]
    reaches = steps * (np.array(view.shape, int64) - 1)
    if (first + reaches.clip(max=0).sum(1) < 0).any() or (first + reaches.clip(0).sum(1) >= base.shape).any():
        return None
    dense = np.array(shapes.dense_strides(base.shape))
    return Window(int(dense @ first), view.shape, tuple((dense @ steps).tolist()))


def _positions(view: Array, base: Array) -> Array:
    """Return the flat index in `base` of each element of `view`."""
    lines: Sequence[Array] = np.indices(view.shape, sparse=True)
    offsets = np.full(view.shape, address(view) - address(base), int64)
    for line, stride in zip(lines, view.strides, strict=True):
        offsets += line * stride
    return np.tensordot(np.array(shapes.dense_strides(base.shape), int64), _coordinates(offsets, base), 1)


def _coordinates(offsets: Array, base: Array) -> Array:
    """Return, for each axis of `base`, the indices of the elements at these byte `offsets` from its first."""
    axes = [
        (axis, stride, size)
        for axis, (stride, size) in enumerate(zip(base.strides, base.shape, strict=True))
        if size > 1
    ]
    offsets = offsets - sum(stride * (size - 1) for _, stride, size in axes if stride < 0)
    coordinates = np.zeros((base.ndim, *offsets.shape), int64)
    for axis, stride, size in sorted(axes, key=lambda axis: -abs(axis[1])):
        index, offsets = np.divmod(offsets, abs(stride))
        coordinates[axis] = index if stride > 0 else size - 1 - index
    return coordinates
