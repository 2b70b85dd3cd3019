"""The state of a trace: which symbol each tensor holds, and how to fall back to eager execution.

A traced tensor is an ordinary tensor whose data is an `AbstractArray`. A write gives that array's buffer a
new symbol, and reaches the caller's memory only when the compiled program runs.

If the function needs something that a graph cannot give, such as a value to branch on, the trace is
abandoned: the graph so far is run, every live tensor gets real memory, and the function continues eagerly.
Unlike a graph break in `torch.compile`, tracing does not resume. No Python code runs twice.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.device_array import dense_strides
from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.diagnostics import Location
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._core.node import next_number
from nbtensor._core.observers import observers
from nbtensor._core.state import alias, wrap
from nbtensor._core.storage import Saved
from nbtensor._core.targets import on_host
from nbtensor._core.tracing import stop_tracing, traced_by
from nbtensor._graph import holders, writes
from nbtensor._graph.abstract import ESCAPED, AbstractArray, Buffer
from nbtensor._graph.builder import Builder
from nbtensor._graph.errors import Obstacle, Untraceable
from nbtensor._graph.growth import Growth
from nbtensor._graph.sources import InputSources
from nbtensor._graph.symbols import Kind, Symbol, ancestors
from nbtensor._graph.try_blocks import is_within_try
from nbtensor._kernels.layout import result_layout
from nbtensor._kernels.scalar.program import ScalarStep
from nbtensor._tensor import Tensor

# Up to this many elements, a value that had to be computed during tracing stays in the graph as a constant.
MAX_KEPT_CONSTANT = 1 << 16

_result_layout = functools.lru_cache(maxsize=1024)(result_layout)


class TraceState:
    """The graph of one traced call, and the link between its symbols and the function's tensors.

    `run(trace, symbols, with_effects)` computes real arrays for some symbols. With `with_effects`, it also
    performs the writes and effects so far. With `strict`, an obstacle is raised rather than recorded. The
    trace is abandoned once its graph has more than `max_symbols` symbols.
    """

    def __init__(
        self,
        sources: InputSources,
        run: Callable[[TraceState, list[Symbol], bool], list[Array]],
        strict: bool = False,
        max_symbols: float = math.inf,
    ) -> None:
        self.graph = Builder()
        self.sources, self._run, self._strict = sources, run, strict
        self.first_node = next_number()  # autograd nodes from this number on were recorded within the trace
        self.obstacle: Obstacle | None = None  # why the trace cannot be cached, if it cannot
        self.is_abandoned = False
        self.walks_graph = False  # whether it calls `backward` or `gradient`, which can go past the arguments
        self.undos: list[Callable[[], Any]] = []  # what `roll_back` calls
        self._holders: list[weakref.ref[Any]] = []  # the tensors and saved values with abstract arrays
        self.selections = weakref.WeakValueDictionary[int, Any]()  # each deferred `x[mask]`, by id
        self.caller: FrameType | None = None  # the frame that calls the traced function
        self._is_lowering = False  # whether a primitive's `lowering` is running
        self._growth = Growth(max_symbols)
        sources.trace = self

    # Between tensors and symbols

    def adopt(self, holder: Any) -> None:
        """Register a new tensor or saved value. A tensor over a new real array becomes a constant."""
        if self.is_abandoned:
            return stop_tracing()
        data = holder.array if type(holder) is Saved else holder._array
        if type(data) is not AbstractArray:
            if type(holder) is Saved or holder._storage is not None:
                return None
            holder._array = self.constant(data, holder._device)
        return self._holders.append(weakref.ref(holder))

    def constant(self, array: Array, device: str) -> Any:
        return self.array_for(self.graph.constant(array, device))

    def empty(self, shape: Shape, dtype: DType, device: str) -> Any:
        return self.array_for(self.graph.new(Kind.EMPTY, shape, dtype, device))

    def iota(self, shape: Shape, device: str) -> Any:
        return self.array_for(
            self.graph.new(Kind.IOTA if 0 not in shape else Kind.EMPTY, shape, dtypes.int64, device)
        )

    def duplicate(self, array: Any) -> Any:
        return self.array_for(self.read(array)) if type(array) is AbstractArray else None

    def view_for(self, symbol: Symbol) -> Any:
        """Return an abstract array for `symbol` without copying a view. The array must not be written."""
        if symbol.kind is not Kind.VIEW or symbol.dtype != symbol.inputs[0].dtype:
            return self.array_for(symbol)
        (offset, shape, strides), size = symbol.detail, symbol.dtype.itemsize
        return self.array_for(symbol.inputs[0]).restrided(shape, [n * size for n in strides], offset * size)

    def array_for(self, symbol: Symbol) -> Any:
        """Return a contiguous abstract array that holds `symbol`, in a buffer of its own."""
        buffer, shape, dtype = Buffer.holding(self, self.graph.dense(symbol)), symbol.shape, symbol.dtype
        array = AbstractArray(
            buffer, buffer.address, shape, dtype, shape and dense_strides(shape, dtype.itemsize)
        )
        array.whole = symbol
        return array

    def tensor_for(self, symbol: Symbol) -> Tensor:
        return wrap(self.array_for(symbol), symbol.device)

    def try_lift(self, tensors: Sequence[Tensor]) -> bool:
        """Prepare to trace an op on `tensors`, making each real one an input.

        Returns False if the op cannot be traced. The trace is then abandoned, and the caller must run the op
        eagerly.
        """
        for observer in observers():
            if observer.needs_every_op:
                self.abandon("it uses detect_anomaly, which must see every op; put that around the call")
        if not (self.is_abandoned or self._is_lowering):
            graph, growth = self.graph, self._growth
            if is_within_try(self.caller):
                self.abandon(_INSIDE_TRY)
            elif graph.size > growth.checked_from and graph.scope is None and growth.must_stop(graph.size):
                self.abandon_if_too_long()
        for x in tensors:
            array: Any = x._array
            if type(array) is not AbstractArray or array.owner.trace is not self:
                self.lifted(x)
        if self.is_abandoned:
            stop_tracing()
        return not self.is_abandoned

    def lifted(self, x: Tensor) -> Tensor:
        """Return `x` if it is abstract, and otherwise the abstract tensor that stands in for it."""
        array: Any = x._array
        if type(array) is not AbstractArray:
            return x if self.is_abandoned else self.sources.stand_in(x)
        if array.owner.trace is not self:
            raise RuntimeError(ESCAPED)
        return x

    def borrowed(self, array: Array, dtype: DType, device: str) -> Tensor:
        """Return a tensor over a NumPy array's memory, or a copy if that is misaligned or not `dtype`."""
        if dtype != array.dtype or not array.flags.aligned:
            self.sources.took_numpy_values = True
            return wrap(np.array(array, dtype), device)
        data = self.sources.borrowed(array)
        return alias(data, self.sources.storage_for(data.owner), CPU).to(device)

    def read(self, array: AbstractArray) -> Symbol:
        """Return the symbol for the values that `array` has at this point of the program."""
        buffer = array.owner
        if buffer.source is None:
            if (scope := buffer.value.scope) is not None and scope.is_closed:
                raise scope.escape()
            if array.whole is buffer.value:
                return buffer.value
        elif buffer.source.snapshot is not None:
            self.sources.refresh(array)
        return self.graph.view(buffer.value, array.window, array.dtype)

    def symbol_of(self, x: Tensor) -> Symbol:
        return self.read(self.lifted(x)._array)  # type: ignore[arg-type]

    def pick_selections(self) -> None:
        """Resolve every deferred `x[mask]` now, ahead of code in which the trace could not be abandoned."""
        while self.selections:
            if type(x := self.selections.popitem()[1]) is not Tensor:  # picking makes it a Tensor
                x.pick()

    def known_values(self, array: Any) -> Array | None:
        """Return the real values of `array`, if they come only from constants and captured NumPy arrays.

        The values of those arrays are then guarded. Returns None if anything else is involved.
        """
        if type(array) is not AbstractArray or self.is_abandoned:
            return None
        if (known := self.graph.constant_value(symbol := self.read(array))) is not None:
            return known
        needed = ancestors([symbol])
        if symbol.scope is not None or any(x.kind is Kind.CALL and x.detail.has_effect for x in needed):
            return None
        if not self.sources.guard_values({x for x in needed if x.kind is Kind.INPUT}):
            return None
        # Live intermediates become constants too. Otherwise a Python loop that reads a value in each
        # iteration would rerun all the earlier iterations each time.
        small = {
            x for x in needed if x.size <= MAX_KEPT_CONSTANT and x.kind not in (Kind.CONSTANT, Kind.EMPTY)
        }
        alive = holders.live_holders(self._holders) if self.graph.scope is None else []
        kept = {x.owner: None for _, x in alive if x.owner.source is None and x.owner.value in small}
        with traced_by(None):
            known, *others = map(on_host, self._run(self, [symbol, *(x.value for x in kept)], False))
        for buffer, values in zip(kept, others, strict=True):
            buffer.value = self.graph.constant(values, buffer.value.device)
        return known

    def values_of(self, array: Any) -> Array:
        """Return a real array for Python to read, abandoning the trace if the values are not known."""
        if (known := self.known_values(array)) is not None:
            return known
        self.abandon(_DATA_DEPENDENT_PYTHON, [array] if type(array) is AbstractArray else [])
        return array.real_array() if type(array) is AbstractArray else array

    # Operations on abstract arrays, which the general path and the fast paths share

    def map_symbols(
        self, step: ScalarStep, symbols: Sequence[Symbol], arrays: Sequence[Any], ufunc: Any
    ) -> Any:
        """Apply `step` elementwise, and lay the result out as an eager op on `arrays` would.

        `arrays` has None in the place of a Python number.
        """
        order = None
        for x in symbols:
            if len(x.shape) > 1 and not is_cuda(x.device):
                shape, order = _result_layout(tuple([(a.shape, a.strides) for a in arrays if a is not None]))
                break
        if order is None:
            return self.array_for(self.graph.map(step, symbols, ufunc))
        logical, inverse = tuple(shape[axis] for axis in order), shapes.inverse_order(order)
        transposed = [
            self.graph.with_window(x, lambda own: own.broadcast(logical).transposed(inverse)) for x in symbols
        ]
        return self.array_for(self.graph.map(step, transposed, ufunc)).transpose(order)

    def can_write(self, array: Any, recorded: bool) -> bool:
        """Whether a replay could write to `array`. If not, the trace is abandoned.

        `recorded` says that autograd records the write.
        """
        if self.graph.scope not in (None, array.owner.scope):
            self.abandon("it writes to a tensor from outside; return the new values, or write to a copy")
        elif array.size > 1 and shapes.may_overlap_itself(array):
            self.abandon("it writes to a view whose elements overlap; write to a copy")
        elif array.owner.source is not None and (
            reason := self.sources.write_obstacle(array.owner, recorded)
        ):
            self.abandon(reason)
        return not self.is_abandoned

    def store(self, array: Any, values: Symbol, axis: int, picks: Sequence[Symbol], adds: bool) -> None:
        """Give the buffer of `array` a new symbol, in which `values` have been written."""
        graph, buffer = self.graph, array.owner
        outer, graph.name = graph.name, graph.name or "setitem"
        written = writes.write(
            graph, graph.bitcast(buffer.value, array.dtype), array.window, values, axis, picks, adds
        )
        buffer.value = graph.bitcast(written, buffer.value.dtype)
        graph.name = outer
        if buffer.source is not None:
            buffer.source.is_written = True

    # Ending the trace

    def close(self) -> None:
        """Break the cycle with the buffers, which would keep the arguments alive until a collection."""
        self.is_abandoned = True
        self._growth.end()
        del self.sources, self.graph, self.undos, self.caller

    def mark_uncacheable(self, reason: str, location: Location | None = None) -> None:
        """Record that the trace is right for this call, but must not be reused. Tracing goes on."""
        self.obstacle = self.obstacle or Obstacle(reason, location)
        if self._strict:
            raise self.obstacle

    def abandon_if_too_long(self, location: Location | None = None) -> None:
        if self.graph.size > self._growth.max_symbols:
            remedy = "write its long loops with nbt.scan, or compile them with nbt.njit"
            self.abandon(
                f"its trace has more than {self._growth.max_symbols:,} values; {remedy}", (), location
            )

    def abandon(
        self, reason: str, keeping: Sequence[AbstractArray] = (), location: Location | None = None
    ) -> None:
        """Stop tracing, and let the function continue eagerly. The arrays in `keeping` also get memory.

        `reason` is shown to the user after "because". It says what the function did, and then a remedy.
        """
        if not self.is_abandoned:
            if (scope := self.graph.scope) is not None:
                raise Untraceable(scope.op, reason)
            self.mark_uncacheable(reason, location)
            self.materialize(keeping)
        stop_tracing()

    def materialize(self, keeping: Sequence[AbstractArray] = ()) -> None:
        """Run the graph, and give real memory to each tensor and saved value that is still alive."""
        stop_tracing()
        self.is_abandoned = True
        alive = holders.live_holders(self._holders)
        buffers = dict.fromkeys([*(array.owner for _, array in alive), *(array.owner for array in keeping)])
        inner = [buffer for buffer in buffers if buffer.source is None]
        try:
            memories = self._run(self, [buffer.value for buffer in inner], True)
        except BaseException:
            self.roll_back()
            raise
        finally:
            self._growth.end()
        for buffer, memory in zip(inner, memories, strict=True):
            buffer.memory = memory
        for buffer in buffers:
            buffer.memory = buffer.memory if buffer.source is None else buffer.source.vector
        for holder, array in alive:
            holders.make_concrete(holder, array, self.sources.stand_ins)
        self._holders.clear()
        self.pick_selections()

    def roll_back(self) -> None:
        """Remove the abstract tensors, which will never get values, from `.grad` and from library objects."""
        self.sources.restore_gradients()
        for undo in reversed(self.undos):
            undo()


_INSIDE_TRY = (
    "it runs an op inside `try`, but compiled ops raise only after it returns; put the `try` around the call"
)
_DATA_DEPENDENT_PYTHON = (
    "Python code needs a tensor's value; use nbt.where, nbt.cond or nbt.while_loop, or read the value outside"
)
