"""Every in-place write goes through here: setitem, `out=` and the in-place operators.

A write is first checked in full (`_check_write`), then announced to the storage, which notifies the values
that were saved from it, and then made. If gradients are involved, `history.py` records it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import dtypes, indexing, shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._core.apply import apply, common_device, node_of
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.node import Node
from nbtensor._core.observers import observers
from nbtensor._core.state import TensorLike, as_tensor, is_tracked, storage_of
from nbtensor._core.targets import kernels_for
from nbtensor._core.tracing import lifted, tracing, tracing_with
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.history import base_of, record_write, same_elements
from nbtensor._ops.index import ParsedKey
from nbtensor._ops.selection import where

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def setitem(x: Tensor, key: Any, value: TensorLike, /) -> None:
    """Implement `x[key] = value`, for any key and in any mode."""
    parsed = ParsedKey(x, key, "setitem")
    target, axis = parsed.view, parsed.axis
    source = as_tensor(value, "setitem", x.device, x.dtype)
    if source.dtype.kind == "c" and x.dtype.kind not in "bc":
        dtypes.require_real(source.dtype, f"setitem into {x.dtype}")
    recorded = _check_write(target, [source], "setitem")
    if not parsed.picks:
        _assign(target, _fit_source(source, target.shape), recorded)
        return
    if tracing() is not None and (mask := _fixed_mask(parsed, source)) is not None:
        _assign(target, where(mask, source.astype(x.dtype, copy=False), target), recorded)
        return
    mask = parsed.whole_mask()
    if mask is not None and not source.ndim and not recorded:
        kernels = kernels_for(x.device)
        fill, flags = kernels.elementwise.copy(source._array, x.dtype), _unaliased(mask, target, aligned=True)
        _write(target, lambda: kernels.mask.fill(target._array, flags, fill), whole=False)
        return
    picks = parsed.indices()
    source = _fit_source(source, indexing.gathered_shape(target.shape, axis, [pick.shape for pick in picks]))
    scatter(target, axis, picks, source, recorded)


def _fixed_mask(parsed: ParsedKey, source: Tensor) -> Tensor | None:
    """Return the only advanced index, ready to broadcast, if it is a mask and `where` can do the write.

    That needs `source` to be the same for every element that the mask picks. It keeps a trace's shapes fixed.
    """
    mask, view = parsed.picks[0], parsed.view
    rest = view.shape[parsed.axis + mask.ndim :]
    if len(parsed.picks) > 1 or mask.dtype.kind != "b" or not mask.size:
        return None
    return mask[..., *[None] * len(rest)] if shapes.broadcasts_to(source.shape, rest) else None


def scatter(
    target: Tensor, axis: int, picks: Sequence[Tensor], source: Tensor, recorded: bool, add: bool = False
) -> None:
    """Assign or add at bounds-checked indices. The write must have passed `_check_write`."""
    history = (lambda: record_write(target, source, axis, picks, add)) if recorded else None
    if (trace := tracing_with(target, source, *picks)) is not None:
        target, source, picks = lifted(target), lifted(source), [*map(lifted, picks)]
        return _write(target, lambda: trace.write(target, source, axis, picks, add), history, whole=False)
    indices, kernels = [_unaliased(pick, target) for pick in picks], kernels_for(target.device)
    values = _unaliased(source if source.dtype == target.dtype else source.astype(target.dtype), target)
    return _write(
        target, lambda: kernels.index.scatter(target._array, axis, indices, values, add), history, whole=False
    )


def update_at(target: Tensor, picks: Sequence[Tensor], source: Tensor, op: str, add: bool = False) -> None:
    """Check a write at bounds-checked indices for the first axes, and then `scatter`."""
    _check_fit((), source.dtype, target, op)
    scatter(target, 0, picks, source, _check_write(target, [source], op), add)


def _assign(target: Tensor, source: Tensor, recorded: bool) -> None:
    """Do `target[...] = source`. The write must have passed `_check_write`."""
    if (trace := tracing_with(target, source)) is not None:
        target, source = lifted(target), lifted(source)
    if same_elements(source._array, target._array):  # as at the end of `x[i] += y`
        if not recorded or base_of(source) is base_of(target):
            return
        source = source.copy()
    history = (lambda: record_write(target, source, 0, ())) if recorded else None
    if trace is not None:
        _write(target, lambda: trace.write(target, source, 0, (), False), history)
    else:
        values = _unaliased(source, target)
        _write(target, lambda: kernels_for(target.device).elementwise.assign(target._array, values), history)


def compute_into(out: Tensor, op: Elementwise, values: Sequence[Any]) -> Tensor:
    """Apply an elementwise `op` with `out=`. The in-place operators use this too."""
    operands, loop = op.bind(values, out)
    shape = shapes.broadcast(op.name, *[x._array.shape for x in operands])
    _check_fit(shape, loop.program.dtype, out, op.name)
    recorded = _check_write(out, operands, op.name)
    if recorded or observers() or tracing() or shapes.may_overlap_itself(out._array) or shape != out.shape:
        _assign(out, apply(op.primitive, *operands, loop=loop), recorded)
    else:
        program = loop.program
        if program.dtype != out.dtype:
            program = program.then("x", out.dtype, out.dtype)
        arrays = [_unaliased(x, out, aligned=True) for x in operands]
        _write(
            out,
            lambda: kernels_for(out.device).elementwise.compute(
                program, loop.ufunc, arrays, loop.effective_size(arrays), out._array
            ),
        )
    return out


def store(out: Tensor, result: Tensor, op: str) -> Tensor:
    """Implement `out=` for an op that has computed its result in other memory."""
    if result.shape != out.shape:
        raise ValueError(f"{op}: the result has shape {result.shape}, but out has {out.shape}")
    _check_fit(result.shape, result.dtype, out, op)
    _assign(out, result, _check_write(out, [result], op))
    return out


def overwrite(targets: Sequence[Tensor], action: Callable[[], object], op: str) -> None:
    """Run `action`, a kernel that overwrites all of several tensors, and record no gradient."""
    announce(targets, op)
    action()


def announce(targets: Sequence[Tensor], op: str) -> None:
    """Check and announce writes to all of each of `targets`, which the caller then makes."""
    for target in targets:
        _check_write(target, targets, op)
    for target in targets:
        storage_of(target).before_write(target._array, True, None)


def replace(targets: Sequence[Tensor], sources: Sequence[Tensor], op: str) -> None:
    """Give each target the values of its source. If any write would be refused, none is made."""
    flags = [_check_write(target, [source], op) for target, source in zip(targets, sources, strict=True)]
    for target, source, recorded in zip(targets, sources, flags, strict=True):
        _assign(target, source, recorded or _is_recorded(target, [source], op))


def _check_fit(shape: tuple[int, ...], dtype: DType, out: Tensor, op: str) -> None:
    if not dtypes.same_kind(dtype, out.dtype):
        raise TypeError(f"{op}: cannot store a result of {dtype} in {out.dtype}; convert with astype")
    if not shapes.broadcasts_to(shape, out.shape):
        raise ValueError(f"{op}: cannot store a result of shape {shape} in {out.shape}")


def _check_write(target: Tensor, sources: Sequence[Tensor], op: str) -> bool:
    """Raise unless `target` may be written, and return whether the write must be recorded."""
    common_device([target, *sources], op)
    if not target._array.flags.writeable:
        raise ValueError(f"{op}: the tensor is read-only; write to a copy instead")
    recorded = _is_recorded(target, sources, op)
    if (trace := tracing_with(target, *sources)) is not None:
        trace.prepare_write(target, recorded)
    return recorded


def _is_recorded(target: Tensor, sources: Sequence[Tensor], op: str) -> bool:
    base = base_of(target)
    if not is_recording() or target.dtype.kind not in "fVc" or not any(map(is_tracked, (base, *sources))):
        return False
    if (node := node_of(base)) is not None and node.is_leaf:
        raise RuntimeError(
            f"{op}: cannot write to a leaf that requires gradients; use no_grad(), or write to a copy"
        )
    if shapes.may_overlap_itself(base._array):
        raise RuntimeError(
            f"{op}: cannot differentiate a write to overlapping memory; write to a copy instead"
        )
    return True


def _write(
    target: Tensor,
    action: Callable[[], object],
    history: Callable[[], Node | None] | None = None,
    whole: bool = True,
) -> None:
    """Run `action`, which changes some of `target`, or the `whole` of it. `history` returns the new node."""
    storage, node = storage_of(target), history() if history else None
    storage.before_write(target._array, whole, node)  # first, so that an interrupted write still counts
    action()
    if history:
        base = base_of(target)
        base._node, base._version = node, storage.version


def _fit_source(source: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Check that `source` broadcasts to `shape`, after dropping any extra leading axes of size 1."""
    extra = max(0, source.ndim - len(shape))
    if source.shape[:extra] != (1,) * extra or not shapes.broadcasts_to(source.shape[extra:], shape):
        raise ValueError(f"setitem: cannot broadcast a value of shape {source.shape} to {shape}")
    return source.reshape(source.shape[extra:]) if extra else source


def _unaliased(source: Tensor, target: Tensor, aligned: bool = False) -> Array:
    """Return the data of `source`, copied if the write to `target` could change it.

    `aligned` says that the kernel reads each element just before writing that position, so `source` may be
    `target` itself.
    """
    data = source._array
    if not np.may_share_memory(data, target._array) or (aligned and same_elements(data, target._array)):
        return data
    return kernels_for(source.device).elementwise.copy(data)
