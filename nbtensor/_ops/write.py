"""The one writer, behind setitem, `out=` and the in-place operators.

A write counts up the storage's version. If gradients are involved it is also recorded, as a scatter
into the base tensor, and each view of that base is derived from it afresh when it is next used.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import dtypes, indexing, shapes
from nbtensor._base.dtypes import Array, DType, int64
from nbtensor._core.apply import apply, common_device, kernels_for, node_of, record
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor, is_tracked, storage_of, wrap
from nbtensor._ops.chain import flat
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.index import GATHER, SPREAD, Selected
from nbtensor._ops.selection import where
from nbtensor._runtime.kernel import address

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def setitem(x: Tensor, key: Any, value: TensorLike, /) -> None:
    """Assign as NumPy does. Where an index repeats, the last value wins."""
    selected = Selected(x, key, "setitem")
    target, axis, kernels = selected.view, selected.axis, kernels_for(x.device)
    source = as_tensor(value, "setitem", x.device, x.dtype)
    if x.dtype.kind not in "bc":
        dtypes.require_real(source.dtype, f"setitem into {x.dtype}")
    recorded = _admit(target, [source], "setitem")
    mask = selected.whole_mask()
    if mask is not None and not source.ndim and not recorded:
        fill = kernels.elementwise.copy(source._data, x.dtype)
        _write(target, lambda: kernels.mask.fill(target._data, _apart(mask, target, aligned=True), fill))
        return
    indices = [_apart(index, target) for index in selected.indices()]
    shape = indexing.gathered_shape(target.shape, axis, [index.shape for index in indices])
    source = _fitted(source, shape)
    if indices:
        values = _apart(source if source.dtype == x.dtype else source.astype(x.dtype), target)
        action = lambda: kernels.index.scatter(target._data, axis, indices, values, add=False)  # noqa: E731
    elif _same_elements(source._data, target._data):  # as at the end of `x[i] += y`
        action = lambda: None  # noqa: E731
    else:
        action = lambda: kernels.elementwise.assign(target._data, _apart(source, target))  # noqa: E731
    _write(target, action, (source, axis, indices) if recorded else None)


def compute_into(out: Tensor, op: Elementwise, values: Sequence[Any]) -> Tensor:
    """`op` with `out=`, and so the in-place operators."""
    operands, loop, size = op.bind(values)
    shape = shapes.broadcast(op.name, *[x.shape for x in operands])
    _check_fit(shape, loop.program.dtype, out, op.name)
    if _admit(out, operands, op.name):  # the rule may need values that the write is about to replace
        sharing = [np.may_share_memory(x._data, out._data) for x in operands]
        out[...] = op(
            *(x.copy() if shares else v for v, x, shares in zip(values, operands, sharing, strict=True))
        )
    elif shapes.may_overlap_itself(out._data) or shape != out.shape:
        out[...] = op(*values)
    else:
        program = loop.program
        if program.dtype != out.dtype:
            program, size = program.then("x", out.dtype, out.dtype), -1 if out.dtype.kind == "c" else size
        arrays = [_apart(x, out, aligned=True) for x in operands]
        _write(
            out,
            lambda: kernels_for(out.device).elementwise.compute(program, loop.ufunc, arrays, size, out._data),
        )
    return out


def store(out: Tensor, result: Tensor, op: str) -> Tensor:
    """`out=` for an op that has computed its result elsewhere."""
    if result.shape != out.shape:
        raise ValueError(f"{op}: the result has shape {result.shape}, but out has {out.shape}")
    _check_fit(result.shape, result.dtype, out, op)
    _admit(out, [result], op)
    out[...] = result
    return out


def _check_fit(shape: tuple[int, ...], dtype: DType, out: Tensor, op: str) -> None:
    if not dtypes.same_kind(dtype, out.dtype):
        raise TypeError(f"{op}: cannot store a result of {dtype} in {out.dtype}")
    if not shapes.broadcasts_to(shape, out.shape):
        raise ValueError(f"{op}: cannot store a result of shape {shape} in {out.shape}")


def catch_up(x: Tensor) -> None:
    """Bring the node of `x` up to date with the writes to its storage."""
    base, version = _base_of(x), storage_of(x).version
    if base._node is not None and not base._node.is_leaf:
        if base._version != version:
            raise RuntimeError(
                "this tensor was overwritten under no_grad or through a detached alias, so its graph "
                "no longer describes it; detach() it, or make the write with gradients on"
            )
        if x is not base:
            x._node = record(_VIEW, x, [base, wrap(_positions(x._data, base._data), x.device)], {})
    x._version = version


def _admit(target: Tensor, sources: Sequence[Tensor], op: str) -> bool:
    """Raise unless `target` may be written, and return whether the write must be recorded."""
    common_device([target, *sources], op)
    if not target._data.flags.writeable:
        raise ValueError(f"{op}: the tensor is read-only; write to a copy instead")
    base = _base_of(target)
    if not is_recording() or target.dtype.kind not in "fVc" or not any(map(is_tracked, (base, *sources))):
        return False
    if (node := node_of(base)) is not None and node.is_leaf:
        raise RuntimeError(
            f"{op}: cannot write to a leaf that requires gradients; use no_grad(), or write to a copy"
        )
    if shapes.may_overlap_itself(base._data):
        raise RuntimeError(
            f"{op}: cannot differentiate a write to overlapping memory; write to a copy instead"
        )
    return True


def _write(
    target: Tensor, action: Callable[[], object], history: tuple[Tensor, int, list[Array]] | None = None
) -> None:
    """Run `action`. `history` is the source, and the axis and indices at which it goes into `target`."""
    base, storage, node = _base_of(target), storage_of(target), None
    if history is not None:
        source, axis, indices = history
        if not indices and _same_elements(target._data, base._data):
            node = record(_REPLACE, base, [base, source], {})
        else:
            positions = _positions(target._data, base._data)
            if indices:
                positions = kernels_for(target.device).index.gather(positions, axis, indices)
            node = record(
                _SCATTER, base, [base, source, wrap(positions, target.device)], {"repeats": bool(indices)}
            )
    storage.version += 1  # first, so that an interrupted write still counts
    action()
    if node is not None:
        base._node, base._version = node, storage.version


def _recorded_only(_: Any, x: Array, source: Array, positions: Array) -> Array:
    raise AssertionError("the writer does this in place")


def _erase(kernels: Any, x: Array, positions: Array) -> Array:
    out = kernels.elementwise.copy(x)
    kernels.index.scatter(out.reshape(-1), 0, [positions], np.zeros((), x.dtype), add=False)
    return out


def _last_writes(kernels: Any, positions: Array, *, size: int) -> Array:
    turns, last = np.arange(positions.size).reshape(positions.shape), np.empty(size, int64)
    kernels.index.scatter(last, 0, [positions], turns, add=False)
    return np.asarray(kernels.index.gather(last, 0, [positions]) == turns)


def _source_rule(g: Tensor, positions: Tensor, repeats: bool) -> Tensor:
    picked = apply(GATHER, g.reshape(-1), positions, axis=0)
    return where(apply(_LAST_WRITES, positions, size=g.size), picked, 0) if repeats else picked


def _view_rule(g: Tensor, positions: Tensor, shapes: list[tuple[int, ...]]) -> Tensor:
    return apply(SPREAD, g, positions, axis=0, shape=(int(np.prod(shapes[0])),)).reshape(shapes[0])


def _erase_rule(g: Tensor, positions: Tensor) -> Tensor:
    return apply(_ERASE, g, positions)


_ERASE = Primitive("setitem", _erase, _erase_rule)
_LAST_WRITES = Primitive("setitem", _last_writes)
_SCATTER = Primitive("setitem", _recorded_only, _erase_rule, _source_rule)
_REPLACE = Primitive("setitem", _recorded_only, flat, lambda g: g)
_VIEW = Primitive("view", _recorded_only, _view_rule, inputs=("x", "positions"))


def _base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def _positions(view: Array, base: Array) -> Array:
    """Where each element of `view` is in `base`, counted in C order."""
    lines: Sequence[Array] = np.indices(view.shape, sparse=True)
    offsets = np.full(view.shape, address(view) - address(base), int64)
    for line, stride in zip(lines, view.strides, strict=True):
        offsets += line * stride
    if base.flags.c_contiguous:
        return np.asarray(offsets // base.itemsize)
    axes = [
        axis
        for axis in zip(base.strides, base.shape, shapes.dense_strides(base.shape), strict=True)
        if axis[1] > 1
    ]
    offsets -= sum(stride * (size - 1) for stride, size, _ in axes if stride < 0)
    positions = np.zeros(view.shape, int64)
    for stride, size, step in sorted(axes, key=lambda axis: -abs(axis[0])):
        index, offsets = np.divmod(offsets, abs(stride))
        positions += (index if stride > 0 else size - 1 - index) * step
    return positions


def _fitted(source: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`source` without the leading axes of size 1 that it has beyond those of `shape`."""
    extra = max(0, source.ndim - len(shape))
    if source.shape[:extra] != (1,) * extra or not shapes.broadcasts_to(source.shape[extra:], shape):
        raise ValueError(f"setitem: cannot broadcast a value of shape {source.shape} to {shape}")
    return source.reshape(source.shape[extra:]) if extra else source


def _same_elements(a: Array, b: Array) -> bool:
    return address(a) == address(b) and (a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype)


def _apart(source: Tensor, target: Tensor, aligned: bool = False) -> Array:
    """The data of `source`, copied if the write could change it. `aligned` reads each element just before."""
    data = source._data
    if not np.may_share_memory(data, target._data) or (aligned and _same_elements(data, target._data)):
        return data
    return kernels_for(source.device).elementwise.copy(data)
