"""Fast paths for tracing indexing, assignment and elementwise ops on tensors that do not require gradients.

A long Python loop consists mostly of these ops. Each function adds the same symbols as the general path, but
skips autograd's bookkeeping. For any other case, or any error, it returns None or False and the general path
runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbtensor._base import shapes
from nbtensor._base.dtypes import WEAK
from nbtensor._base.indexing import BASIC, INDEX_ERRORS
from nbtensor._core.mode import current_mode
from nbtensor._core.state import TensorState, storage_of, untraced, untraced_view
from nbtensor._graph import selections
from nbtensor._graph.abstract import AbstractArray
from nbtensor._graph.selections import Selection
from nbtensor._graph.state import TraceState
from nbtensor._graph.symbols import Symbol
from nbtensor._ops.elementwise import Elementwise
from nbtensor._tensor import Tensor


def getitem(trace: TraceState, x: Tensor, key: Any) -> Tensor | None:
    """Trace `x[key]`, for a key that gives a view or that has a mask."""
    _, watching, recording = current_mode()
    items = key if type(key) is tuple else (key,)
    if not BASIC.issuperset(map(type, items)):
        return None if watching else selections.try_select(trace, x, key)
    if watching or (stand_in := _untracked_stand_in(trace, x)) is None:
        return None
    try:
        array = stand_in._array[items]
    except INDEX_ERRORS:
        return None
    if trace.is_abandoned:  # a slice's bound may be a tensor, whose value was read
        return None
    trace.adopt(view := untraced_view(stand_in, array, recording))
    return view


def setitem(trace: TraceState, x: Tensor, key: Any, value: Any) -> bool:
    """Trace `x[key] = value`, for a basic key and a tensor of the same dtype, or for a deferred selection."""
    if type(value) is Selection:
        return selections.try_assign(trace, x, key, value)
    items = key if type(key) is tuple else (key,)
    if not (isinstance(value, TensorState) and BASIC.issuperset(map(type, items))):
        return False
    stand_in, given = _untracked_stand_in(trace, x), _untracked_stand_in(trace, value)
    if stand_in is None or given is None or stand_in._device is not given._device:
        return False
    source = given._array
    try:
        target = stand_in._array[items]
    except INDEX_ERRORS:
        return False
    if trace.is_abandoned or not target.writeable or target.dtype != source.dtype:
        return False
    if target.owner is source.owner and target.address == source.address and target.shape == source.shape:
        return target.strides == source.strides  # a self-assignment, as at the end of `x[i] += y`
    fits = source.shape == target.shape or shapes.broadcasts_to(source.shape, target.shape)
    if not (fits and trace.try_lift(()) and trace.can_write(target, False)):
        return False
    _store(trace, stand_in, target, trace.read(source))
    return True


def elementwise(trace: TraceState, op: Elementwise, values: Sequence[Any], out: Any) -> Tensor | None:
    """Trace `op` on tensors and Python numbers, if its loop for their dtypes has been resolved before."""
    if trace.selections and Selection in map(type, (*values, out)):
        return selections.try_map(trace, op, values, out)
    kinds: list[Any] = []
    arrays: list[Any] = []
    device = None
    for x in values:
        if type(x) in WEAK:
            kinds.append(type(x))
            arrays.append(None)
        elif (stand_in := _untracked_stand_in(trace, x)) is not None and (
            device is None or device is stand_in._device
        ):
            kinds.append(stand_in._array.dtype)
            arrays.append(stand_in._array)
            device = stand_in._device
        else:
            return None
    loop = op.loops.get(tuple(kinds))
    if loop is None or device is None or not loop.compiles or current_mode()[1]:
        return None
    step = loop.program.steps[0]
    if out is not None:
        if (written := _untracked_stand_in(trace, out)) is None or written._device is not device:
            return None
        target = written._array
        if not target.writeable or target.dtype != step.dtype:
            return None
        given = [a.shape for a in arrays if a is not None and a.shape]
        if given != [target.shape] * len(given) or (target.shape and not given):
            return None
    if not trace.try_lift(()) or not (out is None or trace.can_write(target, False)):
        return None
    graph, symbols = trace.graph, []
    outer, graph.name = graph.name, graph.name or op.name
    try:
        for k, array in enumerate(arrays):
            if array is None:
                symbols.append(graph.constant(loop.number(k, values[k]), device))
            elif array.size:
                symbols.append(trace.read(array))
            else:
                return None
        result = trace.map_symbols(step, symbols, arrays, loop.ufunc)
    except ValueError:
        return None
    finally:
        graph.name = outer
    if out is not None:
        _store(trace, written, target, trace.read(result))
        return out
    trace.adopt(tensor := untraced(result, device))
    return tensor


def _untracked_stand_in(trace: TraceState, x: Any) -> Any:
    """Return `x` or its stand-in, if the trace has seen it and it does not require gradients. Else None."""
    if (
        not isinstance(x, TensorState)
        or x._node is not None
        or (x._base is not None and x._base._node is not None)
    ):
        return None
    array: Any = x._array
    if trace.is_abandoned:
        return None
    if type(array) is AbstractArray:
        return x if array.owner.trace is trace else None
    stand_in = trace.sources.stand_ins.get(id(x))
    return stand_in if stand_in is not None and stand_in._node is None else None


def _store(trace: TraceState, x: Tensor, target: Any, values: Symbol) -> None:
    (x._storage or storage_of(x)).before_write(target, True, None)
    trace.store(target, values, 0, (), False)
