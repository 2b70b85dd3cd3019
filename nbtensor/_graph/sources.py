"""The memory that exists before a traced call, in arguments and captured objects, as inputs of the graph."""

from __future__ import annotations

import collections
import sys
from collections.abc import Collection, Sequence
from types import CodeType, FrameType
from typing import Any

import numpy as np

from nbtensor._base.diagnostics import package_of
from nbtensor._base.dtypes import Array
from nbtensor._base.windows import Window
from nbtensor._core.apply import node_of
from nbtensor._core.state import alias
from nbtensor._core.storage import Storage
from nbtensor._core.tracing import traced_by
from nbtensor._graph.abstract import (
    AbstractArray,
    ActiveTrace,
    Buffer,
    InputSource,
    array_window,
    view_through,
)
from nbtensor._graph.symbols import Kind, Symbol
from nbtensor._ops.history import address
from nbtensor._tensor import Tensor


class InputSources:
    """The real tensors and arrays that one trace has used.

    `tensors` and `arrays` are those that the guards can reach, and so that a replay can fetch again. `owners`
    has the ids of the reachable objects, such as generators and optimizers, whose state a replay may advance.
    """

    trace: ActiveTrace

    def __init__(
        self, tensors: Sequence[Tensor] = (), arrays: Sequence[Array] = (), owners: Collection[int] = ()
    ) -> None:
        self.tensors, self.arrays, self.owners = {id(x): x for x in tensors}, arrays, owners
        self.buffers: dict[int, Buffer] = {}  # by the id of the tensor or array
        self.stand_ins: dict[int, Tensor] = {}  # the abstract tensor for each real one, by the real one's id
        # The `.grad` attributes that the function read or set, with their values from before the call.
        self.grads_read: dict[Tensor, Tensor | None] = {}
        self.grads_set: dict[Tensor, Tensor | None] = {}
        # For each captured array, how often each bytecode instruction passed it to an op.
        self.arrivals: dict[int, collections.Counter[tuple[CodeType, int]]] = {}
        self.values_read: set[int] = set()  # ids of the captured arrays whose values must be guarded
        self.took_numpy_values = False  # whether an op got an array that NumPy may have computed
        self._storages: dict[Buffer, Storage] = collections.defaultdict(Storage)

    def storage_for(self, buffer: Buffer) -> Storage:
        """Return a stand-in for the real storage, which learns of writes only when the program runs."""
        return self._storages[buffer]

    def stand_in(self, x: Tensor) -> Tensor:
        """Return the abstract tensor for the real `x`, and make `x` an input at its first use.

        The stand-in shares the autograd node of `x`, which links the traced ops to the caller's graph.
        """
        if id(x) not in self.stand_ins:
            self._require_known(x)
            with traced_by(None):
                data, node = x._array, node_of(x)
            if x._base is not None and node is not None and node.number >= self.trace.first_node:
                self.trace.abandon(_UNREACHABLE.format("view"))
            elif any(stride % data.itemsize for stride in data.strides):
                self.trace.abandon("a tensor's strides are not multiples of its itemsize; pass a copy")
            elif any(other.is_written for other in self._overlapping(_span(data))):
                self.trace.abandon(WRITES_ALIAS)
            if self.trace.is_abandoned:
                return x
            buffer = self._buffer(x, data, x._device)
            stand_in = self.stand_ins[id(x)] = alias(
                _abstract_view(buffer, data), self.storage_for(buffer), x._device
            )
            stand_in._node = node
        return self.stand_ins[id(x)]

    def _overlapping(self, span: tuple[int, int]) -> list[InputSource]:
        """Return the inputs that have memory within this range of addresses."""
        (low, high), sources = span, [buffer.source for buffer in self.buffers.values()]
        return [x for x in sources if x and x.span[0] < high and low < x.span[1]]

    def _require_known(self, x: Tensor) -> None:
        """Mark the trace uncacheable if the guards did not reach `x`, since a replay could not fetch it."""
        if id(x) not in self.tensors:
            self.trace.mark_uncacheable(_UNREACHABLE.format("tensor"))

    def borrowed(self, array: Array) -> Any:
        """Return an abstract array for a NumPy operand.

        A captured array, or a view of one, is an input that each replay reads afresh. Any other is a
        constant.
        """
        low, high = _span(array)
        captured = [other for other in self.arrays if _overlap(other, array)]
        if not captured or not array.size:
            self.took_numpy_values = True
            if (buffer := self.buffers.get(id(root := _root(array)))) is None:
                if not array.size or not root.flags.forc or root.dtype != array.dtype:
                    return self.trace.constant(array.copy(), "cpu")
                buffer = self._buffer(root, root, "cpu")
                buffer.value = self.trace.graph.constant(buffer.source.vector.copy(), "cpu")  # type: ignore[union-attr]
            return _abstract_view(buffer, array)
        exact = [other for other in captured if other is array] or captured
        parent = exact[0]
        fits = parent.dtype == array.dtype and _span(parent)[0] <= low and high <= _span(parent)[1]
        is_aligned = not any(
            n % array.itemsize for n in (*parent.strides, *array.strides, low - _span(parent)[0])
        )
        # If it is no simple view, it becomes a constant, and its values are guarded.
        if not (len(exact) == 1 and fits and is_aligned):
            self.values_read.update(map(id, captured))
            return self.trace.constant(array.copy(), "cpu")
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and package_of(frame) == "nbtensor":
            frame = frame.f_back
        if frame is not None:
            self.arrivals.setdefault(id(parent), collections.Counter())[frame.f_code, frame.f_lasti] += 1
        return _abstract_view(self.buffers.get(id(parent)) or self._buffer(parent, parent, "cpu"), array)

    def _buffer(self, owner: Any, data: Array, device: str) -> Buffer:
        """Make `data`, the memory of `owner`, an input of the graph, and return its buffer."""
        window = array_window(data)
        size = window.ends()[1] + 1 if data.size else 0
        symbol = self.trace.graph.new(Kind.INPUT, (size,), data.dtype, device)
        source = InputSource(owner, data, window, symbol, _span(data))
        if isinstance(data, np.ndarray) and (
            owner is data or any(_overlap(data, other) for other in self.arrays)
        ):
            source.snapshot = source.vector.copy() if _root(data).flags.writeable else None
        start = address(data) - window.offset * data.itemsize
        return self.buffers.setdefault(id(owner), Buffer(self.trace, symbol, start, source))

    def refresh(self, array: AbstractArray) -> None:
        """If NumPy has changed the memory that an op is about to read, make its new values a constant."""
        buffer, source = array.owner, array.owner.source
        if source is None or source.snapshot is None:
            return
        seen = source.snapshot if buffer.value is source.symbol else buffer.value.detail
        window = array.window.plain()
        window = Window(
            window.offset,
            tuple(n if step else 1 for n, step in zip(*window[1:], strict=True)),
            window.strides,
        )
        if not _same_bits(*(view_through(vector, window, array.dtype) for vector in (seen, source.vector))):
            if buffer.value is source.symbol:
                self.trace.mark_uncacheable(CHANGED_BY_NUMPY)
            buffer.value = self.trace.graph.constant(source.vector.copy(), buffer.value.device)

    def changed_by_numpy(self) -> bool:
        """Whether a captured array no longer holds what the graph read from it."""
        sources = [
            buffer.source
            for buffer in self.buffers.values()
            if buffer.source and buffer.value is buffer.source.symbol
        ]
        return any(x.snapshot is not None and not _same_bits(x.snapshot, x.vector) for x in sources)

    def guard_values(self, inputs: set[Symbol]) -> bool:
        """If `inputs` are all NumPy arrays, make replays require the same values in them, and return True."""
        sources = [
            buffer.source
            for buffer in self.buffers.values()
            if buffer.source and buffer.source.symbol in inputs
        ]
        if any(source.owner is not source.array for source in sources):
            return False
        self.values_read.update(id(source.owner) for source in sources)
        return True

    def write_obstacle(self, buffer: Buffer, recorded: bool) -> str | None:
        """Return the reason why a replay could not write to this input's buffer, or None if it could."""
        source: Any = buffer.source
        if not source.is_written and (
            source.owner is source.array or any(_overlap(source.array, other) for other in self.arrays)
        ):
            return (
                "it writes to a tensor that shares memory with a captured NumPy array; use the tensor alone"
            )
        node = self.stand_ins[id(source.owner)]._node
        if recorded or not (node is None or node.is_leaf):
            return (
                "it writes to a tensor from outside, and autograd would record that write; "
                "return the new values instead"
            )
        if not source.is_written and any(other is not source for other in self._overlapping(source.span)):
            return WRITES_ALIAS
        return None

    def note_grad(self, x: Tensor, is_read: bool) -> None:
        self._require_known(x)
        if x not in self.grads_set:
            (self.grads_read if is_read else self.grads_set)[x] = x._grad
            if is_read and x._grad is not None:
                self.tensors.setdefault(id(x._grad), x._grad)

    def restore_gradients(self) -> None:
        """Put back each `.grad` that the function set."""
        for x, grad in self.grads_set.items():
            x._grad = grad


_UNREACHABLE = (
    "it uses a {} that is not reachable from its arguments, closure or globals; pass that as an argument"
)
WRITES_ALIAS = (
    "it writes to a tensor that shares memory with another that it uses; pass one, and take views inside"
)
CHANGED_BY_NUMPY = "it changes a captured NumPy array; make that a tensor with nbt.asarray, outside"


def _abstract_view(buffer: Buffer, array: Array) -> Any:
    """Return an abstract array in `buffer` with the layout of the real `array`."""
    return AbstractArray(
        buffer, address(array), array.shape, array.dtype, array.strides, array.flags.writeable
    )


def _root(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _span(array: Array) -> tuple[int, int]:
    """Return the range of addresses that `array` covers. That of an empty array overlaps no other."""
    if not array.size:
        return 0, 0
    low, high = Window(address(array), array.shape, array.strides).ends()
    return low, high + array.itemsize


def _overlap(a: Array, b: Array) -> bool:
    (first, stop), (low, high) = _span(a), _span(b)
    return first < high and low < stop


def _same_bits(a: Array, b: Array) -> bool:
    bits = f"V{a.itemsize}" if a.itemsize > 8 else f"u{a.itemsize}"
    return a.tobytes() == b.tobytes() if a.size < 1 << 12 else np.array_equal(a.view(bits), b.view(bits))
