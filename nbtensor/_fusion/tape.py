"""The steps that a trace ran, to be run again on other tensors of the same layouts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nbtensor._core.grad_mode import is_recording, recording

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


class _Step(NamedTuple):
    function: Callable[..., Any]
    inputs: list[int]
    outputs: range
    records: bool


class Tape:
    """Each tensor has a slot. One from elsewhere spoils the tape, since it might be another next time."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.spoiled = False
        self._slots = {id(x): k for k, x in enumerate(inputs)}
        self._alive = list(inputs)  # so that their ids stay theirs
        self._start: list[Any] = [None] * len(inputs)
        self._steps: list[_Step] = []
        self._results: list[int] = []
        self._spent: list[list[int]] = []

    def add_constant(self, x: Tensor) -> None:
        self._start[self._added([x])[0]] = x

    def add_alias(self, x: Tensor, same: Tensor) -> None:
        self._slots[id(x)] = self._slot(same)
        self._alive.append(x)

    def add_step(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor], records: bool
    ) -> None:
        slots = [*map(self._slot, inputs)]
        if not self.spoiled:
            self._steps.append(_Step(function, slots, self._added(outputs), records))

    def finish(self, results: Sequence[Tensor]) -> None:
        self._results = [*map(self._slot, results)]
        last_uses = {slot: k for k, step in enumerate(self._steps) for slot in step.inputs}
        self._spent = [[] for _ in self._steps]
        for slot in last_uses.keys() - set(self._results):
            self._spent[last_uses[slot]].append(slot)
        self._slots, self._alive = {}, []

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        slots = [*inputs, *self._start[len(inputs) :]]
        for (function, sources, outputs, records), spent in zip(self._steps, self._spent, strict=True):
            slots[outputs.start : outputs.stop] = run_step(function, [slots[k] for k in sources], records)
            for k in spent:
                slots[k] = None
        return [slots[k] for k in self._results]

    def _slot(self, x: Tensor) -> int:
        self.spoiled |= id(x) not in self._slots
        return self._slots.get(id(x), 0)

    def _added(self, tensors: Sequence[Tensor]) -> range:
        slots = range(len(self._start), len(self._start) + len(tensors))
        self._slots |= zip(map(id, tensors), slots, strict=True)
        self._alive += tensors
        self._start += [None] * len(tensors)
        return slots


def run_step(function: Callable[..., Any], inputs: Sequence[Tensor], records: bool) -> list[Tensor]:
    if records == is_recording():
        found = function(*inputs)
    else:
        with recording(records):
            found = function(*inputs)
    return found if type(found) is list else [found]
