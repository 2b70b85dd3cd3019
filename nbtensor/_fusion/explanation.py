"""Showing what was fused."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtensor._base.scopes import setting
from nbtensor._core.node import Node
from nbtensor._core.observers import Observer, observed_by, observers
from nbtensor._core.primitive import Primitive
from nbtensor._fusion.region import Region, launches
from nbtensor._tensor import Tensor


class Step(NamedTuple):
    """A fused kernel, with the shape that it loops over, or a lone op, with that of its result."""

    ops: tuple[str, ...]
    shape: tuple[int, ...]
    source: str | None

    def __str__(self) -> str:
        counts = collections.Counter(self.ops)
        ops = ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())
        return f"fused over {self.shape}: {ops}" if self.source else f"{ops} to {self.shape}"


class Explanation(NamedTuple):
    """The result of `explain`."""

    steps: list[Step]

    @property
    def source(self) -> str:
        """The code that Numba compiled, for each fused kernel."""
        kernels = [step for step in self.steps if step.source]
        return "\n\n".join(
            f"# {step}\ndef kernel(...):\n{textwrap.indent(step.source or '', '    ')}" for step in kernels
        )

    def __repr__(self) -> str:
        return "\n".join(map(str, self.steps))


class _Watcher(Observer):
    def __init__(self, log: list[Any]) -> None:
        self.log = log

    def on_op(
        self,
        primitive: Primitive,
        out: Tensor,
        inputs: Sequence[Tensor],
        options: dict[str, Any],
        node: Node | None,
    ) -> None:
        if "region" not in options and not primitive.view:
            self.log.append(Step((primitive.name,), out.shape, None))


def explain(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Explanation:
    """Call `function`, and return the `steps` that ran and the `source` of the fused kernels among them.

    Views are left out, and so are the lone ops of a backward pass.

    Examples
    --------
    >>> nbt.explain(nbt.fuse(lambda x: nbt.sort((x[:, None] * x).sum(1))), nbt.ones(5))
    fused over (5, 5): multiply, sum
    sort to (5,)
    """
    log: list[Any] = []
    with setting(launches, log), observed_by(*observers(), _Watcher(log)):
        function(*arguments, **options)
    return Explanation(
        [Step(tuple(x.names), x.space, x.runner.source) if isinstance(x, Region) else x for x in log]
    )
