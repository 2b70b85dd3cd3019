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
    _, watching, recording = current_mode()
    items = key if type(key) is tuple else (key,)
    if not BASIC.issuperset(map(type, items)):
        return None if watching else selections.selected(trace, x, key)
    if watching or (own := _lifted(trace, x)) is None:
        return None
    try:
        array = own._array[items]
    except INDEX_ERRORS:
        return None
    if trace.is_abandoned:  # a slice's bound may be a tensor, whose value was read
        return None
    trace.adopt(view := untraced_view(own, array, recording))
    return view


def setitem(trace: TraceState, x: Tensor, key: Any, value: Any) -> bool:
    if type(value) is Selection:
        return selections.assigned(trace, x, key, value)
    items = key if type(key) is tuple else (key,)
    if not (isinstance(value, TensorState) and BASIC.issuperset(map(type, items))):
        return False
    own, given = _lifted(trace, x), _lifted(trace, value)
    if own is None or given is None or own._device is not given._device:
        return False
    source = given._array
    try:
        target = own._array[items]
    except INDEX_ERRORS:
        return False
    if trace.is_abandoned or not target.writeable or target.dtype != source.dtype:
        return False
    if target.owner is source.owner and target.address == source.address and target.shape == source.shape:
        return target.strides == source.strides  # a self-assignment, as at the end of `x[i] += y`
    fits = source.shape == target.shape or shapes.broadcasts_to(source.shape, target.shape)
    if not (fits and trace.try_lift(()) and trace.can_write(target, False)):
        return False
    _store(trace, own, target, trace.read(source))
    return True


def elementwise(trace: TraceState, op: Elementwise, values: Sequence[Any], out: Any) -> Tensor | None:
    if trace.selections and Selection in map(type, (*values, out)):
        return selections.mapped(trace, op, values, out)
    kinds: list[Any] = []
    arrays: list[Any] = []
    device = None
    for x in values:
        if type(x) in WEAK:
            kinds.append(type(x))
            arrays.append(None)
        elif (own := _lifted(trace, x)) is not None and (device is None or device is own._device):
            kinds.append(own._array.dtype)
            arrays.append(own._array)
            device = own._device
        else:
            return None
    loop = op.loops.get(tuple(kinds))
    if loop is None or device is None or not loop.compiles or current_mode()[1]:
        return None
    step = loop.program.steps[0]
    if out is not None:
        if (written := _lifted(trace, out)) is None or written._device is not device:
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
        result = trace.mapped(step, symbols, arrays, loop.ufunc)
    except ValueError:
        return None
    finally:
        graph.name = outer
    if out is not None:
        _store(trace, written, target, trace.read(result))
        return out
    trace.adopt(found := untraced(result, device))
    return found


def _lifted(trace: TraceState, x: Any) -> Any:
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
    own = trace.sources.stand_ins.get(id(x))
    return own if own is not None and own._node is None else None


def _store(trace: TraceState, x: Tensor, target: Any, values: Symbol) -> None:
    (x._storage or storage_of(x)).before_write(target, True, None)
    trace.store(target, values, 0, (), False)
