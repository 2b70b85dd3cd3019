"""The memory of one call, and the handlers of the requests that its machine code makes to Python.

The arenas of `_runtime/workspace.py` grow one slab at a time. Slabs come from the buffer pool, so the next
call reuses the same pages.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor._base.critical_sections import no_fork
from nbtensor._base.dtypes import Array, DType, int64, uint8
from nbtensor._base.shapes import Shape
from nbtensor._njit.callback import running_calls
from nbtensor._njit.chunking import MAX_CHUNKS
from nbtensor._njit.executable import Executable
from nbtensor._runtime import buffer_pool, scheduler, thread_pool, workspace
from nbtensor._runtime.kernel import address
from nbtensor._runtime.thread_count import get_num_threads
from nbtensor._runtime.workspace import ARRAYS, COTANGENTS, END, OWN, STACK

# The bounds on the bytes of a slab. Larger slabs need fewer calls to Python, but may go partly unused.
# Between the bounds, each slab of the stack is three times as large as all earlier ones together.
MIN_SLAB, MAX_SLAB = 1 << 14, 1 << 25

Located: TypeAlias = tuple[int, Shape, DType]  # the address, shape and dtype of a result

_ARENA = struct.Struct(f"q{8 * END - 8}xq")  # packs the start and the end of the arena for arrays


class OverBudget(Exception):
    """The saved values do not fit, so the call must start again with checkpoints."""


class ArenaFull(Exception):
    """A GPU's kernels needed `args[0]` bytes, so the call must start again with a larger arena."""


class Checkpoint(NamedTuple):
    context: Array
    slabs: list[int]  # the number of slabs that each arena had in use
    contents: list[Array]
    iterations: list[int]  # the segment's trip count, appended once the segment has run


class CallMemory:
    """The state, arenas and checkpoints of one call on the CPU.

    When saved values exceed `budget` bytes, the call raises `OverBudget` or, with `in_segments`, ends a
    segment. `written` are the arguments that the call writes to, which a checkpoint must copy.
    """

    state: Any
    error: BaseException | None = None
    stack_bytes = 0  # the size of the stack since the last checkpoint
    expected = 0  # the `stack_bytes` of an earlier call, as a hint for the size of the first slab
    _contexts: Array | None = None
    _is_reversing = False

    def __init__(
        self,
        code: Executable,
        budget: float = math.inf,
        in_segments: bool = False,
        written: Sequence[Array] = (),
    ) -> None:
        self.code, self.state = code, code.first_state.copy()
        self._budget, self._in_segments, self._written = budget, in_segments, written
        self._address = address(self.state)
        self._slabs: list[list[Any]] = [[self.state[code.spare :]], [], []]
        self._used = [1, 0, 0]
        self._checkpoints: list[Checkpoint] = []
        self._start()

    def _start(self) -> None:
        code, start = self.code, self._address
        _ARENA.pack_into(self.state, 8 * OWN, start + 8 * code.spare, start + self.state.nbytes)
        if code.tables.has_contexts:
            words = code.tables.context_words + 15 & -16  # padded, so that contexts share no cache line
            self._contexts = np.zeros((MAX_CHUNKS, words), int64)
            self.state[workspace.CONTEXTS] = address(self._contexts)
            self.state[workspace.CONTEXT_WORDS] = words

    # Running

    def run(self, name: str, buffers: Sequence[Array], numbers: Sequence[Any]) -> list[Located]:
        """Run the sweep `name`, and return where its results are."""
        code, state, start = self.code, self.state, self._address
        self._is_reversing = name == "reverse"
        entry, given, words = code.entry(name), code.arguments[name], 8 * code.words
        try:
            given.pack_into(state, words, *map(self.address_of, buffers), *numbers)
        except struct.error:
            raise OverflowError(
                "njit: an integer argument does not fit in int64; pass it as a float"
            ) from None
        if code.uses_pool:
            state[workspace.RUN_JOB] = scheduler.run_job()
            state[workspace.BOARD], state[workspace.THREADS] = thread_pool.board(get_num_threads())
        try:
            running_calls[start] = self
            if code.calls_blas:
                with no_fork():
                    entry(start, start + words, code.callees)
            else:
                entry(start, start + words, code.callees)
        finally:
            running_calls.pop(start, None)
        if state.item(workspace.STATUS):
            self._raise(*state[: workspace.SECOND + 1].tolist())
        if self._is_reversing:
            return []
        found = code.returned.unpack_from(state, words + given.size)
        return [(found[k], found[k + 1 : stop], dtype) for k, stop, dtype in code.results]

    def _raise(self, status: int, *operands: int) -> None:
        if status == workspace.RAISED:
            error, self.error = self.error or KeyboardInterrupt(), None
            try:
                raise error
            finally:
                del error  # or its traceback would keep this call's memory in a cycle
        kind, message, location = [*self.code.tables.failures][status - 1]
        raise kind(f"{message.format(*operands)}\n{location}")

    def results(self, located: Sequence[Located], given: Sequence[Array], shares: bool) -> list[Array]:
        """Return the results as arrays.

        With `shares` the call is over, so a result may take over its buffer.
        """
        found, taken = [], set()
        for start, shape, dtype in located:
            if 0 <= (offset := start - self._address) < self.state.nbytes:
                found.append(np.ndarray(shape, dtype, self.state, offset).copy())
                continue
            if not (size := math.prod(shape) * dtype.itemsize):
                found.append(self.empty(shape, dtype))
                continue
            owner_array = next(
                x for x in (*self._slabs[ARRAYS], *given) if 0 <= start - self.address_of(x) < x.nbytes
            )
            view = self.view(owner_array, start - self.address_of(owner_array), shape, dtype)
            is_own = any(owner_array is x for x in (*self._written, *self._slabs[ARRAYS][1:]))
            keeps_buffer = shares and is_own and 2 * size > owner_array.nbytes and start not in taken
            found.append(view if keeps_buffer else self.copy(view))
            taken.add(start)
        return found

    # Device operations, which `GpuMemory` overrides

    address_of = staticmethod(address)
    empty = staticmethod(buffer_pool.empty)

    @staticmethod
    def view(owner_array: Array, offset: int, shape: Shape, dtype: DType) -> Array:
        return np.ndarray(shape, dtype, owner_array, offset)

    def copy(self, x: Array) -> Array:
        out = self.empty(x.shape, x.dtype)
        out[...] = x
        return out

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        out = self.empty(shape, dtype)
        out.fill(0)
        return out

    # Requests

    def serve(self, request: int, first: int, second: int) -> int:
        """Handle a request from machine code.

        A request is the start or the end of a segment, or else the number of an arena that is to grow.
        """
        if request == workspace.BEGIN_SEGMENT:
            return self._restore_checkpoint() if self._is_reversing else self._take_checkpoint(first)
        if request == workspace.END_SEGMENT:
            return self._end_segment(first)
        slab = self._next_slab(request, first)
        self.state[OWN + request] = start = self.address_of(slab)
        self.state[OWN + END + request] = start + slab.nbytes
        return 0

    def _next_slab(self, arena: int, wanted: int) -> Any:
        """Return an arena's next slab.

        A recomputed segment gets its old slabs, so its arrays keep their addresses.
        """
        slabs, number = self._slabs[arena], self._used[arena]
        if number == len(slabs) or slabs[number].nbytes < wanted:
            size = max(wanted, MIN_SLAB) if arena != STACK else self._stack_slab_size(wanted)
            try:
                slabs[number:] = [
                    (self.zeros if arena == COTANGENTS else self.empty)((size + 7 & -8,), uint8)
                ]
            except MemoryError:
                what = (
                    "values that the gradient needs; try a lower stack_budget"
                    if arena == STACK
                    else "a local array"
                )
                raise MemoryError(f"njit: there is no memory for {size / 2**20:,.0f} MiB of {what}") from None
        self._used[arena] += 1
        return slabs[number]

    def _stack_slab_size(self, wanted: int) -> int:
        """Return the size of the stack's next slab, and flag the end of the segment if the stack is full.

        A segment may save as many bytes as all checkpoints hold, so both grow as the square root of the
        iterations.
        """
        likely = max(3 * self.stack_bytes, MIN_SLAB, self.expected - self.stack_bytes)
        size = int(max(wanted, min(likely, MAX_SLAB, self._budget / 8)))
        self.stack_bytes += size
        if not self._in_segments and self.stack_bytes > self._budget:
            raise OverBudget
        if self._checkpoints and not self._is_reversing:
            self.state[workspace.IS_FULL] = self.stack_bytes > max(self._budget / 2, self._checkpoint_bytes())
        return size

    def _checkpoint_bytes(self) -> int:
        return len(self._checkpoints) * sum(x.nbytes for x in self._checkpoints[-1].contents)

    def _contents(self) -> list[Array]:
        return [*self._written, *self._slabs[ARRAYS][: self._used[ARRAYS]]]

    def _take_checkpoint(self, max_iterations: int) -> int:
        context, contents = self.state[OWN : self.code.words].copy(), [*map(self.copy, self._contents())]
        self._checkpoints.append(Checkpoint(context, self._used.copy(), contents, []))
        self._drop_stack(self._checkpoints[-1])
        return max_iterations

    def _end_segment(self, iterations: int) -> int:
        if not self._is_reversing:
            self._checkpoints[-1].iterations.append(iterations)
            self._drop_stack(self._checkpoints[-1])
        return 0

    def _restore_checkpoint(self) -> int:
        checkpoint = self._checkpoints.pop()
        self.state[OWN : self.code.words], self._used = checkpoint.context, checkpoint.slabs.copy()
        for target, source in zip(self._contents(), checkpoint.contents, strict=True):
            target[...] = source
        self._drop_stack(checkpoint)
        return checkpoint.iterations[0]

    def _drop_stack(self, checkpoint: Checkpoint) -> None:
        """Truncate the stack to its size at the checkpoint, which also frees parallel chunks' memory."""
        self._used[STACK] = checkpoint.slabs[STACK]
        self.stack_bytes = self.state[workspace.IS_FULL] = 0
        del self._slabs[STACK][self._used[STACK] :]
        self.state[[OWN + STACK, OWN + END + STACK]] = checkpoint.context[[STACK, END + STACK]]
        if self._contexts is not None:
            self._contexts.fill(0)
