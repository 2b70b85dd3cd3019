"""Turning parallel loops into tasks for the thread pool, or into kernels for a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nbtensor._base.dtypes import int64
from nbtensor._njit.builder import INDEPENDENT
from nbtensor._njit.chunking import PartialReductions
from nbtensor._njit.dependences import Dependences
from nbtensor._njit.program import ONE, SHARED, WRITES, ZERO, Block, LoopProgram, Op, Opcode, Value, constant
from nbtensor._njit.rewriting import Rewriter, pruned

# Privatization trades memory, and the time to zero and sum the copies, for parallelism.
MAX_COPIES = 16  # of one buffer
MAX_COPIED_ELEMENTS = 1 << 24  # in all copies together
INNER_ITERATIONS = 32  # the trip count that the cost model assumes for a loop within an iteration


def with_launches(program: LoopProgram, on_gpu: bool, saves: bool) -> LoopProgram:
    """Replace parallel loops with launches.

    With `saves`, each chunk has its own local arrays rather than its thread's, because the reverse sweep
    finds them by their addresses.
    """
    if not on_gpu and not any(map(_is_parallel, program.body.walk())):
        return program
    reduced = pruned(PartialReductions().program(program), None)
    return pruned((_OnGpu() if on_gpu else _OnPool(saves)).program(reduced), None)


def _is_parallel(op: Op) -> bool:
    return op.kind is Opcode.LOOP and op.detail.parallel is not None


def is_work_for_one_thread(op: Op) -> bool:
    """Return whether `op` is a serial loop that accesses memory and contains no parallel loop."""
    inner = [*op.blocks[0].walk()] if op.kind is Opcode.LOOP and not _is_parallel(op) else []
    return any(x.reads or x.writes for x in inner) and not any(map(_is_parallel, inner))


class _Launching(Rewriter):
    def _launch(self, tasks: Value, task: Callable[[Value, Value], object]) -> None:
        b = self.b
        with b.within(body := Block(b.block, True)):
            body.parameters = [Value(int64, body, name=name) for name in ("task", "thread")]
            body.parameters[0].is_nonnegative = True
            task(*body.parameters)
        b.compound(Opcode.LAUNCH, [tasks], [], [body])

    def op(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        return [] if op.kind is Opcode.WORK else super().op(op, inputs)

    def _unless_racing(self, dependences: Dependences, tasks: Value) -> Value:
        """Return `tasks`, or at most one task if they could race with each other."""
        b, alone = self.b, self.b.minimum(tasks, 1)
        for pair in dependences.distinct:
            tasks = b.select(b.equal(*map(b.address, self.each(pair))), alone, tasks)
        return alone if dependences.serial_reason else tasks


class _OnPool(_Launching):
    def __init__(self, saves: bool) -> None:
        super().__init__()
        self._saves = saves

    def begin(self, old: LoopProgram, new: LoopProgram) -> None:
        self._program = new

    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        if not _is_parallel(op):
            return super().loop(op, inputs)
        b, (body,), (chunks,), dependences = self.b, op.blocks, inputs, Dependences(op)
        if dependences.serial_reason:
            dependences.distinct, dependences.copied, dependences.red_black = [], [], []
        shared = self.each(dependences.copied)
        sizes = [*map(self._size, shared)]
        tasks = b.minimum(chunks, self._max_private_copies(body, sum(sizes, ZERO))) if shared else chunks
        tasks = self._unless_racing(dependences, tasks)
        phases = 2 if dependences.red_black else 1
        if dependences.red_black:  # an even number of tasks, since the first may collide with the last
            tasks = b.maximum(tasks & -2, b.minimum(tasks, 1))
        copies = [
            b.allocate(b.maximum(tasks - 1, 0) * n, x.dtype, x.alias_set)
            for x, n in zip(shared, sizes, strict=True)
        ]

        def run(task: Value, thread: Value) -> None:
            for old, x, copy, size in zip(dependences.copied, shared, copies, sizes, strict=True):
                self.values[old] = self._own_copy(task, x, copy, size)

            def chunk(k: Value) -> None:
                self.values[body.parameters[0]] = number = first + k
                number.is_nonnegative = True
                b.emit(Opcode.RUNTIME, [number if self._saves else thread], [], "context")
                self.block(body)

            first = chunks * task // tasks
            b.repeat(chunks * (task + 1) // tasks - first, chunk)

        def launch_phase(phase: Value) -> None:
            count = (tasks + (phases - 1) - phase) // phases
            self._launch(count, lambda k, thread: run(k * phases + phase, thread))

        b.repeat(phases, launch_phase)
        self.values |= zip(dependences.copied, shared, strict=True)
        for x, copy, size in zip(shared, copies, sizes, strict=True):
            self._sum_copies(x, copy, size, b.maximum(tasks - 1, 0))
        return inputs

    def _max_private_copies(self, body: Block, size: Value) -> Value:
        """Return how many tasks can have private copies of `size` elements, cheaply relative to the work."""
        b, work = self.b, next(self.value(op.inputs[0]) for op in body.ops if op.kind is Opcode.WORK)
        deepest = max(op.block.depth for op in body.walk()) - body.depth - 1
        affordable = b.minimum(work * INNER_ITERATIONS ** min(max(deepest, 0), 2), MAX_COPIED_ELEMENTS)
        return b.minimum(affordable // b.maximum(size, 1) + 1, MAX_COPIES)

    def _size(self, pointer: Value, start: int = 0) -> Value:
        """Return the number of elements of a buffer. A local array has its size in the word before it."""
        b, program = self.b, self._program
        for k in range(start, len(program.sizes)):
            if program.buffers[k].alias_set is pointer.alias_set:
                is_it = b.equal(b.address(pointer), b.address(program.buffers[k]))
                return b.branch(is_it, lambda: [program.sizes[k]], lambda: [self._size(pointer, k + 1)])[0]  # noqa: B023
        return b.single(Opcode.RUNTIME, [b.address(pointer)], int64, "block_size") // pointer.dtype.itemsize

    def _own_copy(self, task: Value, shared: Value, copies: Value, size: Value) -> Value:
        """Return the task's zeroed private copy of `shared`. The first task adds to `shared` itself."""
        b, is_first = self.b, self.b.equal(task, 0)
        address = b.select(
            is_first, b.address(shared), b.address(copies) + (task - 1) * size * shared.dtype.itemsize
        )
        own = b.pointer(address, shared.dtype, shared.alias_set)
        b.repeat(b.select(is_first, 0, size), lambda k: b.store(own, k, constant(-0.0, own.dtype)))
        return own

    def _sum_copies(self, shared: Value, copies: Value, size: Value, count: Value) -> None:
        """Add the private copies to `shared`, in order."""
        b = self.b
        b.repeat(count, lambda n: b.repeat(size, lambda k: b.add_to(shared, k, b.load(copies, n * size + k))))


class _OnGpu(_Launching):
    """Turns loops into kernels.

    Additions that may collide are atomic, and a serial loop runs on one thread.
    """

    _is_inside = False

    def _kernel(self, threads: Value, thread: Callable[[Value], object]) -> None:
        self._is_inside = True
        self._launch(threads, lambda k, _: thread(k))
        self._is_inside = False

    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        b, (body,) = self.b, op.blocks
        if self._is_inside or not (_is_parallel(op) or is_work_for_one_thread(op)):
            return super().loop(op, inputs)
        if not _is_parallel(op) and not (op.detail == INDEPENDENT and len(inputs) == 1):
            return self._on_one_thread(op, inputs)
        threads = inputs[0]
        if _is_parallel(op):
            dependences = Dependences(op)
            if dependences.serial_reason:
                dependences.distinct = []
            threads = self._unless_racing(dependences, threads)
            for x in body.walk():
                if x.kind in WRITES and x.inputs[0] in (*dependences.copied, *dependences.red_black):
                    x.detail = SHARED
        elif any(x.blocks for x in body.ops):
            return self._on_one_thread(op, inputs)

        def chunk(k: Value) -> None:
            self.values[body.parameters[0]] = k
            self.block(body)

        self._kernel(threads, lambda k: b.repeat(inputs[0] // threads, lambda j: chunk(k + j)))
        return inputs

    def _on_one_thread(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        """Run a loop as a kernel of one thread, which returns its outputs through device memory."""
        b = self.b
        cells = [b.allocate(1, int64 if x.alias_set else x.dtype) for x in op.outputs]

        def run(_: Value) -> None:
            for cell, x in zip(cells, Rewriter.loop(self, op, inputs), strict=True):
                b.store(cell, constant(0), b.address(x))

        self._kernel(ONE, run)
        found = [b.load(cell, constant(0)) for cell in cells]
        return [
            b.pointer(y, x.dtype, x.alias_set) if x.alias_set else y
            for x, y in zip(op.outputs, found, strict=True)
        ]
