"""Deferring `x[mask]` in a trace, for as long as nothing needs its data-dependent length.

The selection is kept as all of `x`, together with the mask. Elementwise ops work on all of `x`, a reduction
skips what the mask leaves out, and `y[mask] = ...` becomes a `where`. Anything else reads the tensor's array,
which selects the elements after all. That abandons the trace unless the mask's values are known, so no shape
is ever guessed.

Only tensors that do not require gradients are deferred, since a tensor that is selected late could not be the
target of a gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes, indexing, shapes
from nbtensor._base.diagnostics import Location, user_location
from nbtensor._base.dtypes import WEAK, DType
from nbtensor._core.apply import check, raiser
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.state import TensorState, is_tracked, wrap
from nbtensor._core.tracing import tracing
from nbtensor._graph.state import TraceState
from nbtensor._graph.symbols import Symbol
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.reducing import Reduction
from nbtensor._ops.selection import where
from nbtensor._tensor import Tensor


class Mask(NamedTuple):
    """A mask as it was when the user's code at `location` indexed with it. Equal symbols select alike."""

    symbol: Symbol
    tensor: Tensor
    location: Location

    def over(self, x: Tensor) -> Tensor:
        """Return the mask with trailing axes added, so that it broadcasts against `x`."""
        return self.tensor[..., *[None] * (x.ndim - self.tensor.ndim)]


class Selection(Tensor):
    """A deferred `_whole[_mask.tensor]`. Reading its array turns it into an ordinary tensor."""

    def __init__(self, trace: TraceState, whole: Tensor, mask: Mask) -> None:
        self._whole, self._mask, self._device, self._version = whole, mask, whole._device, 0
        self._storage = self._node = self._base = None
        trace.selections[id(self)] = self

    @property
    def _array(self) -> Any:  # type: ignore[override]
        self.pick()
        return self._array

    @property
    def dtype(self) -> DType:
        return self._whole.dtype

    @property
    def ndim(self) -> int:
        return self._whole.ndim - self._mask.tensor.ndim + 1

    def astype(self, *arguments: Any, **options: Any) -> Tensor:
        if (trace := tracing()) is not None and len(arguments) == 1 and not options:
            whole = self._whole.astype(*arguments)
            if type(self) is Selection:  # unless that op abandoned the trace, which calls `pick`
                return Selection(trace, whole, self._mask)
        return Tensor.astype(self, *arguments, **options)

    def pick(self) -> None:
        """Select the elements now, and become a `Tensor`."""
        whole, mask = self._whole, self._mask.tensor
        if (trace := tracing()) is not None:
            if (known := trace.known_values(mask._array)) is None:
                trace.abandon(_DATA_DEPENDENT_SHAPE, (), self._mask.location)
                return self.pick() if type(self) is Selection else None
            mask = wrap(known, mask._device)
        array = whole[mask]._array
        if type(self) is not Selection:  # indexing abandoned the trace, which called `pick` again
            return None
        del self._whole, self._mask
        self.__class__ = Tensor  # type: ignore[assignment]
        self._array = array  # type: ignore[misc]
        return trace and trace.adopt(self)


def try_select(trace: TraceState, x: Tensor, key: Any) -> Tensor | None:
    """Return `x[key]` deferred, or None if it cannot be.

    A constant mask is not deferred, since selecting at once leaves less to compute.
    """
    if trace.graph.scope is not None or _is_recorded(x) or (found := _split(trace, x, key)) is None:
        return None
    view, symbol = found
    if trace.graph.constant_value(symbol) is not None:
        return None
    whole = trace.tensor_for(trace.symbol_of(view))
    return Selection(trace, whole, Mask(symbol, trace.tensor_for(symbol), user_location()))


def try_assign(trace: TraceState, x: Tensor, key: Any, value: Selection) -> bool:
    """Trace `x[key] = value` as a `where`, if `key` has the mask that made `value`.

    Returns whether it did.
    """
    if (found := _split(trace, x, key)) is None or type(value) is not Selection:
        return False
    (view, symbol), whole, mask = found, value._whole, value._mask
    drops_imaginary = whole.dtype.kind == "c" and x.dtype.kind != "c"
    if symbol is not mask.symbol or whole.ndim != view.ndim or drops_imaginary:
        return False
    if not shapes.broadcasts_to(whole.shape, view.shape):
        return False
    view[...] = where(mask.over(view), whole.astype(x.dtype, copy=False), view)
    return True


def _split(trace: TraceState, x: Tensor, key: Any) -> tuple[Tensor, Symbol] | None:
    """Split a key that is a mask followed by integers and slices into a view of `x` and the mask's symbol."""
    mask, *rest = key if type(key) is tuple and key else (key,)
    if not (isinstance(mask, Tensor) and mask.dtype.kind == "b" and mask._device is x._device):
        return None
    if not indexing.is_constant(tuple(rest)) or not trace.try_lift((x, mask)):
        return None
    if not (mask.ndim and x.size and mask.shape == x.shape[: mask.ndim]):
        return None
    try:
        return x[*[slice(None)] * mask.ndim, *rest], trace.symbol_of(mask)
    except indexing.INDEX_ERRORS:
        return None


def try_map(trace: TraceState, op: Elementwise, values: Sequence[Any], out: Any) -> Tensor | None:
    """Apply `op` to selections without picking their elements, or return None.

    Every operand must be a selection by the same mask, or be the same for all the selected elements.
    """
    first = next(x for x in (*values, out) if type(x) is Selection)
    mask, ndim, wholes = first._mask, first.ndim, list[Any]()
    if not trace.try_lift([x for x in values if isinstance(x, Tensor) and type(x) is not Selection]):
        return None
    for x in values if out is None else (*values, out):
        if type(x) is Selection and x._mask.symbol is mask.symbol and x.ndim == ndim:
            wholes.append(x._whole)
        elif x is not out and type(x) is not Selection and _is_same_for_all(x, ndim):
            wholes.append(x)
        else:
            return None
    try:
        whole = op(*wholes) if out is None else op(*wholes[:-1], out=wholes[-1])
    except ValueError:  # its message would show shapes that the user never made
        return None
    return Selection(trace, whole, mask) if out is None else out


def _is_recorded(x: Tensor) -> bool:
    return is_recording() and is_tracked(x)


def _is_same_for_all(x: Any, ndim: int) -> bool:
    """Return whether the operand `x` broadcasts along the first axis of a selection with `ndim` axes."""
    if isinstance(x, TensorState):
        return x._array.ndim < ndim and not _is_recorded(x)  # type: ignore[arg-type]
    return type(x) in WEAK or (isinstance(x, np.ndarray | np.generic) and x.ndim < ndim)


def try_reduce(
    trace: TraceState,
    op: Reduction,
    x: Tensor,
    axis: shapes.Axes,
    keepdims: bool,
    options: dict[str, Any],
) -> Tensor | None:
    """Reduce the selection `x` along `axis` without picking its elements, or return None."""
    if type(x) is not Selection or not trace.try_lift(()) or not x._whole.size:
        return None
    whole, mask, axes = x._whole, x._mask, shapes.as_axes(axis, x.ndim, op.name)
    extra = mask.tensor.ndim - 1  # the selection's first axis stands for all the mask's axes
    later = tuple(k + extra for k in axes if k)
    if 0 not in axes:
        return Selection(trace, op(whole, later, keepdims, **options), mask)
    if not op.takes_mask:
        return None
    if op.compares:
        dtypes.require_real(x.dtype, op.name)
        message = f"{op.name}: the mask picks no elements, so there is nothing to compare"
        check(~mask.tensor.any(), raiser(ValueError, message))
    result = op.over_mask(whole, mask.over(whole), (*range(extra + 1), *later), keepdims, None, **options)
    return result.reshape(result.shape[extra:]) if keepdims else result


_DATA_DEPENDENT_SHAPE = "the shape of `x[mask]` depends on values; keep shapes fixed with nbt.where"
