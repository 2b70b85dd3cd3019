"""Turning parallel loops into tasks for the thread pool, or into kernels for a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nbtensor._base.dtypes import int64
from nbtensor._njit.builder import INDEPENDENT
from nbtensor._njit.program import ONE, SHARED, WRITES, ZERO, Block, Kind, Op, Program, Value, constant
from nbtensor._njit.reductions import Joining
from nbtensor._njit.rewriting import Rewriter, pruned
from nbtensor._njit.sharing import Sharing

MOST_COPIES = 16  # of a buffer that all iterations may add to
COPIED_ELEMENTS = 1 << 24  # in all of them together
INNER_ITERATIONS = 32  # that a loop within an iteration is taken to have


def with_launches(program: Program, on_gpu: bool, saves: bool) -> Program:
    """With `saves`, each piece has local arrays of its own, as the reverse sweep goes by address."""
    if not on_gpu and not any(map(_is_parallel, program.body.walk())):
        return program
    joined = pruned(Joining().program(program), None)
    return pruned((_OnGpu() if on_gpu else _OnPool(saves)).program(joined), None)


def _is_parallel(op: Op) -> bool:
    return op.kind is Kind.LOOP and op.detail.parallel is not None


def is_work_for_one_thread(op: Op) -> bool:
    """Whether this is a loop that uses arrays, and holds none that is parallel."""
    inner = [*op.blocks[0].walk()] if op.kind is Kind.LOOP and not _is_parallel(op) else []
    return any(x.reads or x.writes for x in inner) and not any(map(_is_parallel, inner))


class _Launching(Rewriter):
    def _launch(self, tasks: Value, task: Callable[[Value, Value], object]) -> None:
        b = self.b
        with b.within(body := Block(b.block, True)):
            body.parameters = [Value(int64, body, name=name) for name in ("task", "thread")]
            body.parameters[0].is_natural = True
            task(*body.parameters)
        b.compound(Kind.LAUNCH, [tasks], [], [body])

    def op(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        return [] if op.kind is Kind.WORK else super().op(op, inputs)

    def _apart(self, sharing: Sharing, tasks: Value) -> Value:
        """`tasks`, or at most one if they could get in each other's way."""
        b, alone = self.b, self.b.least(tasks, 1)
        for pair in sharing.distinct:
            tasks = b.select(b.equal(*map(b.address, self.each(pair))), alone, tasks)
        return alone if sharing.obstacle else tasks


class _OnPool(_Launching):
    def __init__(self, saves: bool) -> None:
        super().__init__()
        self._saves = saves

    def begin(self, old: Program, new: Program) -> None:
        self._program = new

    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        if not _is_parallel(op):
            return super().loop(op, inputs)
        b, (body,), (pieces,), sharing = self.b, op.blocks, inputs, Sharing(op)
        if sharing.obstacle:
            sharing.distinct, sharing.copied, sharing.in_turns = [], [], []
        shared = self.each(sharing.copied)
        sizes = [*map(self._size, shared)]
        tasks = self._apart(
            sharing, b.least(pieces, self._affordable(body, sum(sizes, ZERO))) if shared else pieces
        )
        turns = 2 if sharing.in_turns else 1
        if sharing.in_turns:  # an even number, since the first task may meet the last
            tasks = b.most(tasks & -2, b.least(tasks, 1))
        copies = [
            b.allocate(b.most(tasks - 1, 0) * n, x.dtype, x.space) for x, n in zip(shared, sizes, strict=True)
        ]

        def run(task: Value, thread: Value) -> None:
            for old, x, copy, size in zip(sharing.copied, shared, copies, sizes, strict=True):
                self.values[old] = self._own_copy(task, x, copy, size)

            def piece(k: Value) -> None:
                self.values[body.parameters[0]] = number = first + k
                number.is_natural = True
                b.emit(Kind.RUNTIME, [number if self._saves else thread], [], "context")
                self.block(body)

            first = pieces * task // tasks
            b.repeat(pieces * (task + 1) // tasks - first, piece)

        b.repeat(
            turns,
            lambda turn: self._launch(
                (tasks + (turns - 1) - turn) // turns, lambda k, thread: run(k * turns + turn, thread)
            ),
        )
        self.values |= zip(sharing.copied, shared, strict=True)
        for x, copy, size in zip(shared, copies, sizes, strict=True):
            self._gather(x, copy, size, b.most(tasks - 1, 0))
        return inputs

    def _affordable(self, body: Block, size: Value) -> Value:
        """How many tasks can have copies, at a cost that is small beside the work."""
        b, work = self.b, next(self.value(op.inputs[0]) for op in body.ops if op.kind is Kind.WORK)
        deepest = max(op.block.depth for op in body.walk()) - body.depth - 1
        room = b.least(work * INNER_ITERATIONS ** min(max(deepest, 0), 2), COPIED_ELEMENTS)
        return b.least(room // b.most(size, 1) + 1, MOST_COPIES)

    def _size(self, pointer: Value, start: int = 0) -> Value:
        """A buffer that is not an argument has its size before it."""
        b, program = self.b, self._program
        for k in range(start, len(program.sizes)):
            if program.buffers[k].space is pointer.space:
                is_it = b.equal(b.address(pointer), b.address(program.buffers[k]))
                return b.branch(is_it, lambda: [program.sizes[k]], lambda: [self._size(pointer, k + 1)])[0]  # noqa: B023
        return b.single(Kind.RUNTIME, [b.address(pointer)], int64, "block_size") // pointer.dtype.itemsize

    def _own_copy(self, task: Value, shared: Value, copies: Value, size: Value) -> Value:
        """The first task adds to the buffer itself."""
        b, is_first = self.b, self.b.equal(task, 0)
        address = b.select(
            is_first, b.address(shared), b.address(copies) + (task - 1) * size * shared.dtype.itemsize
        )
        own = b.pointer(address, shared.dtype, shared.space)
        b.repeat(b.select(is_first, 0, size), lambda k: b.store(own, k, constant(-0.0, own.dtype)))
        return own

    def _gather(self, shared: Value, copies: Value, size: Value, count: Value) -> None:
        b = self.b
        b.repeat(count, lambda n: b.repeat(size, lambda k: b.add_to(shared, k, b.load(copies, n * size + k))))


class _OnGpu(_Launching):
    """Additions that may meet are atomic. Any other loop over an array is one thread's."""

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
            return self._alone(op, inputs)
        threads = inputs[0]
        if _is_parallel(op):
            sharing = Sharing(op)
            sharing.distinct *= not sharing.obstacle
            threads = self._apart(sharing, threads)
            for x in body.walk():
                if x.kind in WRITES and x.inputs[0] in (*sharing.copied, *sharing.in_turns):
                    x.detail = SHARED
        elif any(x.blocks for x in body.ops):
            return self._alone(op, inputs)

        def piece(k: Value) -> None:
            self.values[body.parameters[0]] = k
            self.block(body)

        self._kernel(threads, lambda k: b.repeat(inputs[0] // threads, lambda j: piece(k + j)))
        return inputs

    def _alone(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        b, cells = self.b, []
        for x in op.outputs:
            cells.append(b.allocate(1, int64 if x.space else x.dtype))

        def run(_: Value) -> None:
            for cell, x in zip(cells, Rewriter.loop(self, op, inputs), strict=True):
                b.store(cell, constant(0), b.address(x))

        self._kernel(ONE, run)
        found = [b.load(cell, constant(0)) for cell in cells]
        return [
            b.pointer(y, x.dtype, x.space) if x.space else y for x, y in zip(op.outputs, found, strict=True)
        ]
