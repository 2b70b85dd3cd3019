"""`explain`: showing what was compiled, and why a call was not a cache hit."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtensor._base.scopes import setting
from nbtensor._compile.commands import Step
from nbtensor._compile.fuse import Event, report
from nbtensor._core.node import Node
from nbtensor._core.observers import Observer, observed_by, observers
from nbtensor._core.primitive import Primitive
from nbtensor._tensor import Tensor


class Explanation(NamedTuple):
    """The result of `explain`: the `steps` that ran, the `graph` as text, and `reasons` for cache misses."""

    steps: list[Step]
    graph: str = ""
    reasons: Sequence[str] = ()

    @property
    def source(self) -> str:
        """The code of each fused kernel."""
        kernels = [step for step in self.steps if step.source]
        return "\n\n".join(
            f"# {step}\ndef kernel(...):\n{textwrap.indent(step.source or '', '    ')}" for step in kernels
        )

    def __repr__(self) -> str:
        unexpected = [f"# {reason}" for reason in self.reasons if "first call" not in reason]
        return "\n".join([*unexpected, *map(str, self.steps)])


class _EagerOpObserver(Observer):
    """Adds a step to the report for each op that runs eagerly."""

    needs_every_op = False

    def __init__(self, events: list[Any]) -> None:
        self.events = events

    def on_op(
        self,
        primitive: Primitive,
        out: Any,
        inputs: Sequence[Tensor],
        options: dict[str, Any],
        node: Node | None,
    ) -> None:
        if not primitive.view:
            self.events.append(Step((primitive.name,), (out[0] if primitive.results else out).shape, None))


def explain(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Explanation:
    """Call `function`, and return what ran.

    `steps` are the fused kernels and the unfused ops, without views or the eager ops of a backward pass.
    `source` is the code of the kernels, and `graph` lists the graph of each compiled call. `reasons` say why
    a call was traced or ran eagerly, and are empty if every call was a cache hit.

    Examples
    --------
    >>> nbt.explain(nbt.fuse(lambda x: nbt.sort((x[:, None] * x).sum(1))), nbt.ones(5))
    fused over (5, 5): multiply, sum
    sort to (5,)
    """
    events: list[Any] = [Event()]
    with setting(report, events), observed_by(*observers(), _EagerOpObserver(events)):
        function(*arguments, **options)
    programs = [x.program for x in events if type(x) is Event and x.program]
    steps: list[Step] = []
    for event in events:
        if type(event) is Step:
            steps.append(event)
        elif event.program:
            steps += event.program.steps
    reasons = [x.reason for x in events if type(x) is Event and x.reason]
    return Explanation(steps, "\n\n".join(program.listing() for program in programs), reasons)
