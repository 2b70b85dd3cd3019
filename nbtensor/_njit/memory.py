"""The memory of one call, and the requests that its machine code makes of Python.

The arenas of `_runtime/workspace.py` are filled a chunk at a time from the buffer pool, so the next call
finds the same pages again.
"""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor._base.disturbances import no_fork
from nbtensor._base.dtypes import Array, DType, int64, uint8
from nbtensor._base.shapes import Shape
from nbtensor._njit.reductions import PIECES
from nbtensor._runtime import buffer_pool, scheduler, thread_pool, workspace
from nbtensor._runtime.kernel import address
from nbtensor._runtime.thread_count import get_num_threads
from nbtensor._runtime.workspace import ARRAYS, COTANGENTS, END, OWN, STACK

if TYPE_CHECKING:
    from nbtensor._njit.executable import Executable

LEAST_CHUNK, MOST_CHUNK = 1 << 14, 1 << 25  # in bytes; each chunk of the stack is thrice all before it

Located: TypeAlias = tuple[int, Shape, DType]  # a result, by its address

_ARENA = struct.Struct(f"q{8 * END - 8}xq")  # the start and the end of the first
_running: dict[int, Memory] = {}  # by the address of the state


class OverBudget(Exception):
    """The saved values do not fit, so the call must start again with checkpoints."""


class NoRoom(Exception):
    """A GPU's kernels asked for so many bytes, and the call must start again with a larger arena."""


class Checkpoint(NamedTuple):
    context: Array
    chunks: list[int]  # how many each arena had in use
    contents: list[Array]
    iterations: list[int]  # of the segment, once it has run


def _service(state: int, request: int, first: int, second: int) -> None:
    memory = _running[state]
    try:
        memory.state[workspace.ANSWER] = memory.serve(request, first, second)
        memory.state[workspace.DONE] = 1
    except BaseException as error:
        memory.error = error


_callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(_service)
SERVICE = ctypes.cast(_callback, ctypes.c_void_p).value or 0


class Memory:
    """Beyond `budget` bytes of saved values it raises OverBudget, or with `in_segments`, ends a segment.

    `written` are the arguments that a checkpoint must hold.
    """

    state: Any
    error: BaseException | None = None
    stack_bytes = 0  # since the last checkpoint
    expected = 0  # likewise, going by an earlier call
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
        self._chunks: list[list[Any]] = [[self.state[code.spare :]], [], []]
        self._used = [1, 0, 0]
        self._checkpoints: list[Checkpoint] = []
        self._start()

    def _start(self) -> None:
        code, start = self.code, self._address
        _ARENA.pack_into(self.state, 8 * OWN, start + 8 * code.spare, start + self.state.nbytes)
        if code.tables.has_contexts:
            self._contexts = np.zeros(
                (PIECES, code.tables.context_words + 15 & -16), int64
            )  # a cache line apart
            self.state[[workspace.CONTEXTS, workspace.CONTEXT_WORDS]] = (
                address(self._contexts),
                self._contexts.shape[1],
            )

    # Running

    def run(self, name: str, buffers: Sequence[Array], numbers: Sequence[Any]) -> list[Located]:
        code, state, start, self._is_reversing = self.code, self.state, self._address, name == "reverse"
        entry, given, words = code.entry(name), code.arguments[name], 8 * code.words
        try:
            given.pack_into(state, words, *map(self.address_of, buffers), *numbers)
        except struct.error:
            raise OverflowError("njit: an integer among the arguments does not fit int64") from None
        if code.uses_pool:
            state[workspace.RUN_JOB] = scheduler.run_job()
            state[workspace.BOARD], state[workspace.THREADS] = thread_pool.board(get_num_threads())
        try:
            _running[start] = self
            if code.calls_blas:
                with no_fork():
                    entry(start, start + words, code.callees)
            else:
                entry(start, start + words, code.callees)
        finally:
            _running.pop(start, None)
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
        kind, message, place = [*self.code.tables.failures][status - 1]
        raise kind(f"{message.format(*operands)}\n{place}")

    def results(self, located: Sequence[Located], given: Sequence[Array], shares: bool) -> list[Array]:
        """With `shares`, the call is over, so a result that fills a buffer can have it."""
        found, taken = [], set()
        for start, shape, dtype in located:
            if 0 <= (offset := start - self._address) < self.state.nbytes:
                found.append(np.ndarray(shape, dtype, self.state, offset).copy())
                continue
            if not (size := math.prod(shape) * dtype.itemsize):
                found.append(self.empty(shape, dtype))
                continue
            home = next(
                x for x in (*self._chunks[ARRAYS], *given) if 0 <= start - self.address_of(x) < x.nbytes
            )
            view = self.view(home, start - self.address_of(home), shape, dtype)
            is_own = any(home is x for x in (*self._written, *self._chunks[ARRAYS][1:]))
            found.append(
                view
                if shares and is_own and 2 * size > home.nbytes and start not in taken
                else self.copy(view)
            )
            taken.add(start)
        return found

    # Where the buffers are

    address_of = staticmethod(address)
    empty = staticmethod(buffer_pool.empty)

    @staticmethod
    def view(home: Array, offset: int, shape: Shape, dtype: DType) -> Array:
        return np.ndarray(shape, dtype, home, offset)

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
        if request == workspace.BEGIN_SEGMENT:
            return self._go_back() if self._is_reversing else self._take_checkpoint(first)
        if request == workspace.END_SEGMENT:
            return self._end_segment(first)
        chunk = self._next_chunk(request, first)
        self.state[OWN + request] = start = self.address_of(chunk)
        self.state[OWN + END + request] = start + chunk.nbytes
        return 0

    def _next_chunk(self, arena: int, wanted: int) -> Any:
        """A segment that runs again gets the chunks that it had, so its arrays have the same addresses."""
        chunks, number = self._chunks[arena], self._used[arena]
        if number == len(chunks) or chunks[number].nbytes < wanted:
            size = max(wanted, LEAST_CHUNK) if arena != STACK else self._stack_chunk(wanted)
            try:
                chunks[number:] = [
                    (self.zeros if arena == COTANGENTS else self.empty)((size + 7 & -8,), uint8)
                ]
            except MemoryError:
                what = "values that the gradient needs" if arena == STACK else "a local array"
                raise MemoryError(f"njit: there is no memory for {size / 2**20:,.0f} MiB of {what}") from None
        self._used[arena] += 1
        return chunks[number]

    def _stack_chunk(self, wanted: int) -> int:
        """A segment may save as much as all the checkpoints hold, so both grow as a square root."""
        likely = max(3 * self.stack_bytes, LEAST_CHUNK, self.expected - self.stack_bytes)
        size = int(max(wanted, min(likely, MOST_CHUNK, self._budget / 8)))
        self.stack_bytes += size
        if not self._in_segments and self.stack_bytes > self._budget:
            raise OverBudget
        if self._checkpoints and not self._is_reversing:
            self.state[workspace.IS_FULL] = self.stack_bytes > max(self._budget / 2, self._held())
        return size

    def _held(self) -> int:
        return len(self._checkpoints) * sum(x.nbytes for x in self._checkpoints[-1].contents)

    def _contents(self) -> list[Array]:
        return [*self._written, *self._chunks[ARRAYS][: self._used[ARRAYS]]]

    def _take_checkpoint(self, most: int) -> int:
        context, contents = self.state[OWN : self.code.words].copy(), [*map(self.copy, self._contents())]
        self._checkpoints.append(Checkpoint(context, self._used.copy(), contents, []))
        self._drop_stack(self._checkpoints[-1])
        return most

    def _end_segment(self, iterations: int) -> int:
        if not self._is_reversing:
            self._checkpoints[-1].iterations.append(iterations)
            self._drop_stack(self._checkpoints[-1])
        return 0

    def _go_back(self) -> int:
        checkpoint = self._checkpoints.pop()
        self.state[OWN : self.code.words], self._used = checkpoint.context, checkpoint.chunks.copy()
        for target, source in zip(self._contents(), checkpoint.contents, strict=True):
            target[...] = source
        self._drop_stack(checkpoint)
        return checkpoint.iterations[0]

    def _drop_stack(self, checkpoint: Checkpoint) -> None:
        """Back to what it held at the checkpoint. The pieces of parallel loops lose their memory with it."""
        self._used[STACK], self.stack_bytes, self.state[workspace.IS_FULL] = checkpoint.chunks[STACK], 0, 0
        del self._chunks[STACK][self._used[STACK] :]
        self.state[[OWN + STACK, OWN + END + STACK]] = checkpoint.context[[STACK, END + STACK]]
        if self._contexts is not None:
            self._contexts.fill(0)
