"""Gradient checkpointing: recomputing values during the backward pass, rather than saving them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from nbtensor._base.dtypes import Array
from nbtensor._core.node import Node
from nbtensor._core.observers import Observer, observed_by, observers
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import storage_of
from nbtensor._core.storage import Saved, Storage, are_unchanged
from nbtensor._core.targets import duplicate, kernels_for
from nbtensor._core.tracing import tracing
from nbtensor._tensor import Tensor

_numbers = itertools.count()

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def checkpoint(f: Callable[Parameters, Result], /) -> Callable[Parameters, Result]:
    """Wrap `f` so that the autograd graph saves only its inputs, and recomputes its intermediates.

    The gradients are the same, at the price of about one more forward pass. The recorded ops are repeated,
    not `f` itself, so random draws and side effects happen once. Operands of those ops that do not require
    gradients are saved.

    Examples
    --------
    >>> block = nbt.autograd.checkpoint(lambda x: nbt.tanh(nbt.exp(x) * x))
    >>> nbt.grad(lambda x: block(block(x)))(0.0)
    np.float64(1.0)
    """

    @functools.wraps(f, updated=())
    def checkpointed(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        if tracing() is not None:  # the compiler chooses for itself what to recompute
            return f(*arguments, **options)
        others = [observer for observer in observers() if not isinstance(observer, _TapeRecorder)]
        with observed_by(*others, _TapeRecorder()):
            return f(*arguments, **options)

    return checkpointed


class _Input(Saved):
    """A saved input. Integers that NumPy can change are copied, not sampled, as a replay trusts indices."""

    __slots__ = ()

    def protect(self) -> None:
        if self.array.dtype.kind in "iu":
            self.array = duplicate(self.array)
        else:
            super().protect()


class _TapeEntry(NamedTuple):
    primitive: Primitive
    inputs: list[int | Saved]  # the number of an earlier step, or a saved input
    options: dict[str, Any]
    device: str


class _CheckpointTape:
    """The ops of one checkpointed call. Their nodes refer to it, so to avoid a cycle it refers to none."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.steps: list[_TapeEntry] = []
        self.wanted: set[int] = set()  # the steps whose results the nodes need
        self.outside: list[Saved] = []  # the inputs that no step computes
        self.last_use: dict[int, int] = {}  # for each step, the last step that reads its result

    def replay(self) -> dict[int, Array]:
        """Rerun the ops, and return the wanted values, each in memory that nothing else can write to."""
        live: dict[int, Array] = {}
        values = {}
        for k, (primitive, inputs, options, device) in enumerate(self.steps[: max(self.wanted) + 1]):
            kernels = kernels_for(device)
            arrays = [live[i] if isinstance(i, int) else i.array for i in inputs]
            if primitive.consumes and isinstance(inputs[1], int):  # a write, to a tensor of this tape
                options = {
                    **options,
                    "may_overwrite": self.last_use[inputs[1]] == k and inputs[1] not in self.wanted,
                }
            out = primitive.forward(kernels, *arrays, **options)
            live[k] = out[0] if primitive.results else out
            if k in self.wanted:
                values[k] = kernels.elementwise.copy(live[k]) if primitive.view else live[k]
            for step in (*inputs, k):
                if isinstance(step, int) and self.last_use.get(step, step) == k:
                    live.pop(step, None)
        return values


class _Recomputed:
    """Replaces a `Saved` in a node, and gets its value by replaying the tape."""

    def __init__(self, tape: _CheckpointTape, step: int, node: Node | None) -> None:
        self.tape, self.step, self.node = tape, step, node
        tape.wanted.add(step)

    @property
    def storage(self) -> Storage:
        return Storage()

    def is_intact(self, postponed: list[Saved] | None = None) -> bool:
        return True  # the tape's inputs are checked once, when it is replayed

    def load(self, cache: dict[Any, Any]) -> Array:
        """Replay the tape once in each backward pass, and evict later tapes, which the pass has left."""
        if self.tape not in cache:
            for tape in [tape for tape in cache if tape.number > self.tape.number]:
                del cache[tape]
            postponed: list[Saved] = []
            if not (
                all(saved.is_intact(postponed) for saved in self.tape.outside) and are_unchanged(postponed)
            ):
                raise RuntimeError(
                    "checkpoint: an input was overwritten after the forward pass, and the backward pass "
                    "needs it to recompute the saved values; write to a copy instead"
                )
            cache[self.tape] = self.tape.replay()
        return cache[self.tape][self.step]


class _TapeRecorder(Observer):
    """Adds each recorded op to a tape, and replaces the values that its node saved with `_Recomputed`."""

    def __init__(self) -> None:
        self.tape = _CheckpointTape()
        self.steps: dict[Node | None, int] = {}

    def on_op(
        self,
        primitive: Primitive,
        out: Any,
        inputs: Sequence[Tensor],
        options: dict[str, Any],
        node: Node | None,
    ) -> None:
        if (
            node is None
            or node.saved is None
            or not primitive.replays
            or (primitive.results and not primitive.auxiliary)
        ):
            return
        tape, step = self.tape, len(self.tape.steps)
        sources: list[int | Saved] = []
        for x, parent in zip(inputs, node.parents, strict=True):
            if parent in self.steps:
                sources.append(self.steps[parent])
                tape.last_use[self.steps[parent]] = step
            else:
                tape.outside.append(_Input(x._array, storage_of(x), None, node.number))
                sources.append(tape.outside[-1])
        tape.steps.append(_TapeEntry(primitive, sources, options, node.device))
        self.steps[node] = step
        for name, saved in node.saved.items():
            if name == "out":
                node.saved[name] = _Recomputed(tape, step, None)
            elif isinstance(saved, Saved) and saved.node in self.steps:
                node.saved[name] = _Recomputed(tape, self.steps[saved.node], saved.node)
